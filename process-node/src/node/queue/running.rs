//! One attempt that has started on this host.

use std::sync::Arc;

use apollo_resource_monitor::Reservation;
use apollo_shared::model::estimate::Estimate;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::SHORTEST;
use apollo_shared::stored::record::Checkpoint;
use apollo_shared::wire::peer::message::{Dispatch, Held, Probed};

use super::devices::Portion;
use super::waiting::Waiting;
use crate::node::Effect;

const LEAST_OVERRUN: Micros = Micros::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Awake,
    /// It has been frozen since this time.
    Frozen(Moment),
    /// It has been preempted, and holds its memory and devices until it is gone.
    Dying,
}

pub(super) struct Running {
    pub task: Waiting,
    pub started: Moment,
    /// No manager wants the attempt's result any more.
    pub superseded: bool,
    /// It is a call that has asked its agent for something, and one that now waits for the calls that it has submitted.
    pub is_caller: bool,
    pub is_lending: bool,
    pub state: State,
    pub devices: Vec<Portion>,
    /// Its last checkpoint, until its manager asks for the next.
    pub checkpoint: Option<Checkpoint>,
    pub probed: Option<Probed>,
    /// As it was last measured.
    pub used: Option<Resources>,
    /// How long it was frozen in all, up to its last thaw.
    pub frozen_for: Micros,
    /// How much of its request is still kept for it, and when it started or last changed its class.
    reservation: (Reservation, Moment),
    mem: Bytes,
    /// This and `runtime` are copied from the dispatch, since each report reads them.
    need: Resources,
    runtime: Estimate,
    /// What it counts for while it is opportunistic: see [`Resources::squeezed_into`].
    squeezed: Resources,
}

impl Running {
    /// Stops the attempt, though no manager has halted it.
    pub fn cut_short(&self) -> Effect {
        let Dispatch { attempt, work, .. } = &*self.task.dispatch;
        if work.is_follower() { Effect::Evict(*attempt) } else { Effect::Stop(*attempt) }
    }

    /// `room` is what other programs leave of the host.
    pub fn new(now: Moment, task: Waiting, devices: Vec<Portion>, room: Resources) -> Self {
        let (need, runtime) = (task.dispatch.need, task.dispatch.runtime);
        let reservation = (Reservation::new(need), now);
        Self {
            need,
            runtime,
            squeezed: need.squeezed_into(room),
            task,
            started: now,
            superseded: false,
            is_caller: false,
            is_lending: false,
            state: State::Awake,
            devices,
            checkpoint: None,
            probed: None,
            used: None,
            frozen_for: Micros::ZERO,
            reservation,
            mem: Bytes::ZERO,
        }
    }

    /// The attempt that takes this one's place, in the same process.
    pub fn successor(&self, now: Moment, dispatch: Arc<Dispatch>) -> Self {
        let mut task = self.task.clone();
        (task.dispatch, task.fetched) = (dispatch, Bytes::ZERO);
        let state = if self.is_frozen() { State::Frozen(now) } else { self.state };
        Self { task, state, started: now, frozen_for: Micros::ZERO, devices: self.devices.clone(), ..*self }
    }

    pub fn need(&self) -> Resources {
        self.less_lent(self.need)
    }

    fn less_lent(&self, amount: Resources) -> Resources {
        if self.is_lending { Resources { cpus: MilliCpus(0), ..amount } } else { amount }
    }

    pub fn squeeze_into(&mut self, room: Resources) {
        self.squeezed = self.need.squeezed_into(room);
    }

    /// The CPUs that it needs to run as an opportunistic task.
    pub fn spare_cpus(&self) -> MilliCpus {
        self.less_lent(self.squeezed).cpus
    }

    pub fn is_replica(&self) -> bool {
        self.task.dispatch.work.replica.is_some()
    }

    pub fn is_frozen(&self) -> bool {
        matches!(self.state, State::Frozen(_))
    }

    pub fn set_state(&mut self, now: Moment, state: State) {
        (self.frozen_for, self.state) = (self.frozen_for(now), state);
    }

    pub fn set_class(&mut self, now: Moment, class: Class) {
        (self.task.class, self.reservation) = (class, (Reservation::new(self.need), now));
    }

    pub fn frozen_for(&self, now: Moment) -> Micros {
        self.frozen_for + if let State::Frozen(since) = self.state { now - since } else { Micros::ZERO }
    }

    /// How long the attempt has run, not counting the time that it was frozen.
    pub fn progress(&self, now: Moment) -> Micros {
        now - self.started - self.frozen_for(now)
    }

    pub fn left(&self, now: Moment) -> Micros {
        let (progress, limit) = (self.progress(now), self.task.dispatch.work.timeout.unwrap_or(Micros::MAX));
        self.runtime.remaining(progress).min((limit - progress).max(SHORTEST))
    }

    /// Whether [`Self::left`] is a guess: the attempt came with no estimate, or has left that far behind.
    pub fn is_guess(&self, now: Moment) -> bool {
        self.task.dispatch.is_guess
            || self.progress(now) > self.runtime.mean + (self.runtime.spread * 3).max(LEAST_OVERRUN)
    }

    pub fn observe(&mut self, now: Moment, used: Resources, may_reclaim: bool) {
        let (reservation, since) = &mut self.reservation;
        reservation.observe(if may_reclaim { now - *since } else { Micros::ZERO }, used);
        (self.mem, self.used) = (used.mem, Some(used));
    }

    /// The room that the attempt keeps from opportunistic tasks.
    pub fn taken(&self) -> Resources {
        let cpus = if self.state == State::Awake { self.spare_cpus() } else { MilliCpus(0) };
        match self.task.class {
            Class::Regular => self.less_lent(self.reservation.0.kept()),
            Class::Opportunistic => Resources { cpus, mem: self.squeezed.mem.max(self.mem), ..self.need() },
        }
    }

    pub fn held(&self, now: Moment) -> Held {
        Held {
            age: now - self.started,
            is_frozen: self.is_frozen(),
            checkpoint: self.checkpoint,
            probed: self.probed,
            ..self.task.held(self.started)
        }
    }
}
