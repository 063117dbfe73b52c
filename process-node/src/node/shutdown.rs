//! The order in which a host leaves its cluster.
//!
//! First, unless it must stop at once, it has its files and logs copied ([`handover`]). Then it goes through the
//! [`Step`]s, each of which has a time limit. A host that cannot finish them exits all the same, and the others treat it
//! as if it had crashed.
//!
//! A restart is no leaving. The daemon gives back what is queued, leaves its tasks to the reaper, and says no goodbye.

mod handover;

use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Command, Presence};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::rpc::{Handover, Refusal};
use apollo_shared::wire::peer::message::Work;

use self::handover::Copying;
use super::{Answer, Effect, Node, StopMode};

/// The time limit of each step but [`Step::StoppingTasks`].
const STEP_TIME: Micros = Micros::from_secs(2);
/// The reaper gives a task a few seconds after TERM, and a few more after KILL.
const STOPPING_TIME: Micros = Micros::from_secs(10);
/// How long a restart waits for sandboxes to be filled and emptied. An attempt that is still at either then runs again.
const DETACHING_TIME: Micros = Micros::from_secs(60);
const FLUSHING_TIME: Micros = Micros::from_millis(500);
const NEVER: Moment = Moment(u64::MAX);

pub(super) struct Shutdown {
    step: Step,
    /// When the step is given up.
    deadline: Moment,
}

enum Step {
    HandingOver(Box<Copying>),
    /// Waits for the ledger to record the host as leaving, and later as left.
    Announcing(Presence),
    StoppingTasks {
        /// The ledger has recorded the host as leaving.
        is_announced: bool,
    },
    /// Waits for the ledger to have this host's results, and for its jobs to get managers elsewhere.
    MovingManagers,
    /// Waits for another host to take this one's place among the ledger's voters.
    MovingVote,
    /// For a restart: waits for [`Effect::Detach`] to be answered.
    Detaching,
    /// For a restart: waits for other hosts to have this one's last messages, such as the tasks that it gave back.
    Flushing,
    Exited {
        is_restart: bool,
    },
}

impl Shutdown {
    pub fn due(&self) -> Moment {
        if let Step::HandingOver(copying) = &self.step { copying.due().min(self.deadline) } else { self.deadline }
    }

    pub fn is_restart(&self) -> bool {
        matches!(self.step, Step::Exited { is_restart: true })
    }

    fn of(step: Step, deadline: Moment) -> Self {
        Self { step, deadline }
    }
}

impl Node {
    pub(super) fn on_stop(&mut self, now: Moment, mode: StopMode) {
        match &mut self.shutdown {
            Some(Shutdown { step: Step::HandingOver(_), deadline }) if mode == StopMode::AtOnce => *deadline = now,
            Some(_) => {}
            None if mode == StopMode::Restart => {
                self.queue.close(now, &mut self.out);
                self.out.effects.push(Effect::Detach);
                self.shutdown = Some(Shutdown::of(Step::Detaching, now + DETACHING_TIME));
            }
            None => {
                self.queue.close(now, &mut self.out);
                self.queue.stop_all(&mut self.out);
                self.shutdown = Some(if mode == StopMode::AtOnce || !self.has_working_peer() {
                    self.end_handover(now, Handover::default())
                } else {
                    let deadline = if let StopMode::Within(limit) = mode { now + Micros::from(limit) } else { NEVER };
                    let deadline = deadline.min(self.stay.tenure.copying_deadline().unwrap_or(NEVER));
                    self.announce(Presence::Leaving);
                    Shutdown::of(Step::HandingOver(Box::default()), deadline)
                });
            }
        }
    }

    pub(super) fn on_detached(&mut self, now: Moment) {
        if let Some(shutdown @ Shutdown { step: Step::Detaching, .. }) = &mut self.shutdown {
            *shutdown = Shutdown::of(Step::Flushing, now + FLUSHING_TIME);
        }
    }

    pub(super) fn on_announced(&mut self, now: Moment, presence: Presence, outcome: Result<(), Refusal>) {
        self.change_shutdown(|node, shutdown| match &mut shutdown.step {
            Step::HandingOver(copying) => copying.on_announced(now + node.stopping_time(), outcome),
            Step::Announcing(awaited) if *awaited == presence => {
                *shutdown = node.after_announcing(now, presence, outcome.is_ok())
            }
            _ => {}
        });
    }

    pub(super) fn on_answered(&mut self, now: Moment, answer: Result<Answer, Refusal>) {
        self.change_shutdown(|node, shutdown| {
            if let Step::HandingOver(copying) = &mut shutdown.step {
                copying.on_answer(now, node, answer);
            }
        });
    }

    /// Takes every step whose condition holds or whose time is up.
    pub(super) fn advance_shutdown(&mut self, now: Moment) {
        self.change_shutdown(|node, shutdown| {
            while let Some(next) = node.next_step(now, shutdown) {
                *shutdown = next;
            }
        });
    }

    fn change_shutdown(&mut self, change: impl FnOnce(&mut Self, &mut Shutdown)) {
        if let Some(mut shutdown) = self.shutdown.take() {
            change(self, &mut shutdown);
            self.shutdown = Some(shutdown);
        }
    }

    fn next_step(&mut self, now: Moment, Shutdown { step, deadline }: &mut Shutdown) -> Option<Shutdown> {
        let is_late = *deadline <= now;
        match *step {
            Step::HandingOver(ref mut copying) => {
                let outcome = if is_late { copying.cut_short() } else { copying.advance(now, self)? };
                Some(self.end_handover(now, outcome))
            }
            Step::Announcing(presence) => is_late.then(|| self.after_announcing(now, presence, false)),
            Step::StoppingTasks { is_announced: true } if self.queue.is_idle() => {
                Some(Shutdown::of(Step::MovingManagers, now + STEP_TIME))
            }
            // Others would run the tasks of a host that has left again, so it must not say so while any is alive.
            Step::StoppingTasks { .. } => (is_late || self.queue.is_idle()).then(|| self.exit()),
            Step::MovingManagers => {
                let have_moved = self.has_emptied() && (self.managers.count() == 0 || self.is_last_host(now));
                (is_late || have_moved).then(|| self.start_announcing(now, Presence::Left))
            }
            Step::MovingVote => {
                (is_late || !self.view.voters.contains(&self.here) || self.is_last_host(now)).then(|| self.exit())
            }
            Step::Detaching => is_late.then(|| Shutdown::of(Step::Flushing, now + FLUSHING_TIME)),
            Step::Flushing => (is_late || self.links.all().all(|(_, link)| link.is_acked()))
                .then(|| Shutdown { step: Step::Exited { is_restart: true }, ..self.exit() }),
            Step::Exited { .. } => None,
        }
    }

    fn end_handover(&mut self, now: Moment, outcome: Handover) -> Shutdown {
        self.out.effects.push(Effect::HandedOver(outcome));
        self.start_announcing(now, Presence::Leaving)
    }

    fn start_announcing(&mut self, now: Moment, presence: Presence) -> Shutdown {
        // A daemon whose record has never come from the ledger has not joined, so there is nothing to withdraw.
        if self.view.record(self.here).is_none_or(|own| own.version == 0) {
            return self.after_announcing(now, presence, false);
        }
        self.announce(presence);
        Shutdown::of(Step::Announcing(presence), now + STEP_TIME)
    }

    fn announce(&mut self, presence: Presence) {
        let lease_generation = self.view.record(self.here).map(|own| own.lease_generation).unwrap_or_default();
        let command = Command::Presence { host: self.here, lease_generation, presence };
        self.out.effects.push(Effect::Announce(presence, command));
    }

    fn after_announcing(&mut self, now: Moment, presence: Presence, is_announced: bool) -> Shutdown {
        match presence {
            Presence::Leaving => Shutdown::of(Step::StoppingTasks { is_announced }, now + self.stopping_time()),
            _ if is_announced => Shutdown::of(Step::MovingVote, now + STEP_TIME),
            _ => self.exit(),
        }
    }

    fn stopping_time(&self) -> Micros {
        STOPPING_TIME + if self.queue.has_checkpoints() { Work::SAVING_TIME } else { Micros::ZERO }
    }

    fn exit(&mut self) -> Shutdown {
        self.out.effects.push(Effect::Exit);
        Shutdown::of(Step::Exited { is_restart: false }, NEVER)
    }

    /// Whether some other host answers, and could take copies of files.
    pub fn has_working_peer(&self) -> bool {
        let (view, Some(own)) = (&self.view, self.view.record(self.here)) else { return false };
        let draining = view.remembered().filter(|other| other.is_draining && view.seems_up(other));
        view.records_working().chain(draining).any(|other| other.id != own.id && other.may_take_over_from(own))
    }

    /// Whether no other host could take this one's managers or vote. Even a draining host can.
    fn is_last_host(&self, now: Moment) -> bool {
        let mut others = self.view.remembered().filter(|other| other.id != self.here);
        !others.any(|other| other.presence == Presence::Up && self.view.may_answer(now, other.id))
    }
}
