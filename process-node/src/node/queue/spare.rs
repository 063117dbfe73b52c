//! The room that regular tasks leave, and how opportunistic tasks give it back: they are frozen if only CPUs are short,
//! and killed if anything else is. Those with the least progress go first.

use std::cmp::Reverse;

use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::Timeline;
use apollo_shared::wire::peer::message::{LOOKAHEAD, ToManager};
use apollo_shared::wire::peer::report::Spare;

use super::devices::{Devices, Portion};
use super::running::{Running, State};
use super::waiting::Waiting;
use super::{Effect, Output, Queue};
use crate::node::{Measurement, RunMode};

/// Room that a regular task frees is kept from opportunistic ones for this long, since the next regular task may be a
/// round trip away.
const COOLING: Micros = Micros(2 * LOOKAHEAD.0);
/// Other programs' load is forecast to last this long, since nothing says when it will stop.
const OUTSIDE_LASTS: Micros = Micros::from_secs(3_600);

/// With more of a CPU in use by replicas than this, a task that shared it would hardly get on.
const MOST_SHARED: MilliCpus = MilliCpus(750);

fn without_cpus(amount: Resources) -> Resources {
    Resources { cpus: MilliCpus(0), ..amount }
}

impl Queue {
    pub fn on_measured(&mut self, now: Moment, Measurement { tasks, outside }: Measurement) {
        for (attempt, used) in tasks {
            self.running.entry(attempt).and_modify(|running| running.observe(now, used, self.tuning.reclaims()));
        }
        self.running.values_mut().for_each(|running| running.squeeze_into(self.capacity - outside));
        (self.outside, self.due) = (outside, Some(now));
    }

    pub(super) fn of_class(&self, class: Class) -> impl Iterator<Item = &Running> + Clone {
        self.running.values().filter(move |running| running.task.class == class)
    }

    /// The devices that are free to a task of this class.
    pub(super) fn devices_for(&self, class: Class) -> Devices {
        let counted =
            self.running.values().take_while(|_| !self.stocks.is_empty()).filter(|running| running.task.class <= class);
        Devices::less(&self.stocks, counted.flat_map(|running| &running.devices))
    }

    /// What opportunistic tasks may have in all.
    fn left_over(&self) -> Resources {
        self.capacity + self.shared_cpu() - self.outside - self.of_class(Class::Regular).map(Running::taken).sum()
    }

    /// The part of a CPU that replicas use beyond whole ones. An opportunistic task may share that CPU, since it yields to
    /// them. Otherwise the rest of it would stay idle for as long as they run.
    fn shared_cpu(&self) -> Resources {
        let replicas = self.of_class(Class::Regular).filter(|running| running.is_replica());
        let part = MilliCpus(replicas.map(Running::taken).sum::<Resources>().cpus.0 % MilliCpus::whole(1).0);
        Resources::new(if part <= MOST_SHARED { part } else { MilliCpus(0) }, Bytes::ZERO)
    }

    fn by_progress(&self, now: Moment, chosen: impl Fn(&Running) -> bool) -> Vec<AttemptId> {
        let mut found: Vec<_> = self.of_class(Class::Opportunistic).filter(|running| chosen(running)).collect();
        found.sort_by_key(|running| Reverse(running.progress(now)));
        found.into_iter().map(|running| running.task.dispatch.attempt).collect()
    }

    /// Kills the opportunistic tasks that stand in the way of regular ones which need `incoming` and these `devices`.
    /// False until they are gone.
    pub(super) fn make_way(&mut self, now: Moment, incoming: Resources, devices: &[Portion], out: &mut Output) -> bool {
        if self.opportunists == 0 {
            return true;
        }
        let (mut room, mut free) = (without_cpus(self.left_over() - incoming), self.devices_for(Class::Regular));
        free.take(devices);
        let mut slots = self.free_slots(Class::Regular).saturating_sub((incoming != Resources::NONE).into());
        let mut fits = |running: &Running| {
            let taken = without_cpus(running.taken());
            let fits = slots > 0 && room.covers(taken) && free.take(&running.devices);
            slots -= usize::from(fits);
            room -= if fits { taken } else { Resources::NONE };
            fits
        };
        for attempt in self.by_progress(now, |running| running.state != State::Dying) {
            if !fits(&self.running[&attempt]) {
                self.set_state(now, attempt, State::Dying, out);
            }
        }
        self.running.values().filter(|running| running.state == State::Dying).all(fits)
    }

    pub(super) fn set_state(&mut self, now: Moment, attempt: AttemptId, state: State, out: &mut Output) {
        let Some(running) = self.running.get_mut(&attempt) else { return };
        running.set_state(now, state);
        if state == State::Dying {
            return out.effects.push(Effect::Preempt(attempt));
        }
        let is_frozen = running.is_frozen();
        out.effects.push(Effect::Control(attempt, RunMode { class: running.task.class, is_frozen }));
        running.task.sender.tell(out, ToManager::Frozen(attempt, is_frozen));
    }

    /// Moves a running attempt to another class. An upgrade takes regular room like any new task, and does not go ahead
    /// of a better job's.
    pub(super) fn reclass(&mut self, now: Moment, attempt: AttemptId, class: Class, out: &mut Output) {
        let free = self.capacity - self.held - self.of_class(Class::Regular).map(Running::need).sum();
        let Some(running) = self.running.get_mut(&attempt) else { return };
        let is_better = |task: &Waiting| task.sender != running.task.sender && task.job_rank < running.task.job_rank;
        let is_behind = self.lanes.regular.waiting.iter().any(is_better);
        let is_allowed = class == Class::Opportunistic || (free.covers(running.need()) && !is_behind);
        let has_changed = running.task.class != class && running.state != State::Dying && is_allowed;
        if has_changed {
            running.set_class(now, class);
            self.opportunists = self.opportunists.saturating_add_signed(if class == Class::Regular { -1 } else { 1 });
            self.lanes.regular.claims.on_room_freed();
        }
        running.task.sender.tell(out, ToManager::Classed(attempt, running.task.class));
        if has_changed {
            self.set_state(now, attempt, State::Awake, out);
        }
    }

    /// Settles the opportunistic lane, after the regular one. `incoming` is what the regular tasks that are about to
    /// start need, and `first_end` is how long until the regular room next changes.
    pub(super) fn settle_spare(
        &mut self,
        now: Moment,
        incoming: Resources,
        first_end: Micros,
        out: &mut Output,
    ) -> Spare {
        let left_over = self.left_over() - incoming - self.held;
        if now < self.cooling.1 || left_over != self.cooling.0 {
            // When the wait is over, all room that was freed meanwhile is released too. Otherwise a stream of short
            // regular tasks would keep it for ever.
            self.cooling = match self.cooling {
                (cool, _) if cool.covers(left_over) => (left_over, Moment(0)),
                (cool, Moment(0)) => (cool.least(left_over), now + COOLING),
                (cool, until) if now < until => (cool.least(left_over), until),
                _ => (left_over, Moment(0)),
            };
        }
        let lane = &self.lanes.opportunistic;
        let is_unused = self.opportunists == 0 && lane.waiting.is_empty() && lane.claims.is_empty();
        // This rough forecast promises the whole host, which a replica never leaves.
        if is_unused && self.takes_tasks() && !self.running.values().any(Running::is_replica) {
            let timeline = Timeline::stepped(left_over, first_end.min(OUTSIDE_LASTS) + COOLING, self.capacity);
            return Spare { timeline, claim: None };
        }
        self.make_way(now, incoming, &[], out);
        let mut cpus = left_over.cpus + self.held.cpus;
        for attempt in self.by_progress(now, |running| running.state == State::Awake) {
            match self.running[&attempt].spare_cpus() {
                need if need <= cpus => cpus = cpus - need,
                _ => self.set_state(now, attempt, State::Frozen(now), out),
            }
        }

        let mut shared = self.shared_cpu();
        let unfrozen =
            self.running.values().filter(|running| !running.is_frozen()).map(|running| match running.state {
                State::Dying => (running.taken(), COOLING),
                _ if running.task.class == Class::Regular && running.is_replica() => {
                    let own = shared.least(running.taken());
                    shared -= own;
                    (running.taken() - own, running.left(now))
                }
                _ if running.task.class == Class::Regular => (running.taken(), running.left(now) + COOLING),
                _ => (running.taken(), running.left(now)),
            });
        let warm = left_over - self.cooling.0 + incoming + self.held;
        let others =
            [(self.outside, OUTSIDE_LASTS), (warm, COOLING)].into_iter().filter(|other| other.0 != Resources::NONE);
        let mut forecast = Timeline::draining(self.capacity, unfrozen.chain(others));
        // A frozen task has its memory already, and goes ahead of any new one.
        for attempt in self.by_progress(now, Running::is_frozen) {
            let running = &self.running[&attempt];
            let (cpus, left) = (Resources::new(running.spare_cpus(), Bytes::ZERO), running.left(now));
            let start = forecast.earliest(cpus, Micros::ZERO, left).unwrap_or(OUTSIDE_LASTS);
            forecast.book(cpus, start, left);
            forecast.book(running.taken(), Micros::ZERO, start + left);
            if start == Micros::ZERO {
                self.set_state(now, attempt, State::Awake, out);
            }
        }
        let free = forecast.free_now();
        if !self.last_spare.covers(free) {
            self.lanes.opportunistic.claims.on_room_freed();
        }
        let played = self.play(now, Class::Opportunistic, forecast, out);
        self.last_spare = played.timeline.free_now();
        self.due = self.due.into_iter().chain((self.cooling.1 > now).then_some(self.cooling.1)).min();
        Spare { timeline: played.timeline, claim: played.claim }
    }
}
