//! Takes the attempts of the host's last daemon back into the queue. Their managers find them when they next ask.

use apollo_shared::model::ids::{Epoch, LeaseGeneration};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Moment, Timing};
use apollo_shared::wire::peer::message::Held;

use super::running::{Running, State};
use super::waiting::{Inputs, Waiting};
use super::{Queue, Sender, devices};
use crate::node::{Effect, Output, Survivor};

impl Queue {
    pub fn on_survivor(&mut self, now: Moment, survivor: Survivor, out: &mut Output) {
        let Survivor { dispatch, granted, queued, age, frozen_for, mode, exit } = survivor;
        let (attempt, started) = (dispatch.attempt, now - age);
        // No manager has epoch 0, so whatever is said of the attempt is dropped until a manager has adopted it.
        let sender = Sender { host: self.here, job: attempt.job, epoch: Epoch(0) };
        let room_at = started - queued.transfer;
        let mut task = Waiting::new(room_at - queued.wait, sender, dispatch, Inputs::Here(started));
        (task.room_at, task.fetched, task.class) = (Some(room_at), queued.fetched, mode.class);
        // No lease has generation 0, so an exclusive attempt stays frozen until its manager renews it.
        task.lease_generation = LeaseGeneration(0);
        self.due = Some(now);
        if let Some(mut exit) = exit {
            (exit.usage.fetched, exit.usage.frozen) = (task.fetched, frozen_for);
            let actual = Timing { runtime: age - frozen_for, ..task.timing(started) };
            self.finished.insert(attempt, (Held { actual, exit: Some(exit), ..task.held(started) }, started));
            return;
        }
        out.effects.extend(task.dispatch.work.replica.is_some().then_some(Effect::Probe(attempt)));
        if task.dispatch.work.saves_checkpoints() {
            out.effects.push(Effect::Checkpoint(attempt));
        }
        let devices = devices::portions(&self.stocks, task.dispatch.need.named, &granted);
        let mut running = Running::new(now, task, devices, self.capacity - self.outside);
        (running.started, running.frozen_for) = (started, frozen_for);
        running.state = if mode.is_frozen { State::Frozen(now) } else { State::Awake };
        self.opportunists += usize::from(mode.class == Class::Opportunistic);
        self.running.insert(attempt, running);
    }
}
