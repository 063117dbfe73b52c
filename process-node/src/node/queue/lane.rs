//! The waiting tasks of one class, and the one rule by which they start: in order of rank, each takes the earliest
//! place in a forecast of the host's room, and starts if that place is now. The same forecast goes into the host's
//! report, so the matrix and the queue cannot follow different rules.

use apollo_shared::model::named::Named;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::sharing::{Class, JobRank};
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::model::timeline::{BUSY, NEVER, Timeline};
use apollo_shared::wire::peer::message::{Dispatch, LOOKAHEAD, Offer, ToManager};
use apollo_shared::wire::peer::report::WaitingHold;

use super::claims::Claims;
use super::devices::{self, Portion};
use super::running::Running;
use super::waiting::Waiting;
use super::{Effect, Output, Queue, Sender};
use crate::node::Queued;

#[derive(Default)]
pub(super) struct Lane {
    pub waiting: Vec<Waiting>,
    pub claims: Claims,
}

impl Lane {
    pub fn rerank(&mut self, sender: Sender, job_rank: JobRank) {
        let own = self.waiting.iter_mut().filter(|task| task.sender == sender && task.hold.is_none());
        own.for_each(|task| task.job_rank = job_rank);
    }

    /// Returns the chosen tasks to their managers. True if there were any.
    pub fn give_back(&mut self, chosen: impl Fn(&Waiting) -> bool, out: &mut Output) -> bool {
        self.waiting.extract_if(.., |task| chosen(task)).map(|task| task.give_back(out)).count() > 0
    }
}

pub(super) struct Played {
    pub timeline: Timeline,
    pub claim: Option<JobRank>,
    /// How long until the inputs of all queued tasks should be here.
    pub fetching: Micros,
    /// The needs of the tasks that will start as soon as preempted ones are gone.
    pub incoming: Resources,
    pub hold: Option<WaitingHold>,
}

impl Queue {
    /// Starts and bounces the tasks of one lane, and offers what room is left. `forecast` comes with the running tasks
    /// in it.
    pub(super) fn play(&mut self, now: Moment, class: Class, mut forecast: Timeline, out: &mut Output) -> Played {
        let lease = self.lease(now);
        let lacks_lease = |task: &Dispatch| task.work.is_exclusive && Some(task.info.lease_generation) != lease;
        self.lanes[class].give_back(|task| lacks_lease(&task.dispatch), out);
        let mut queue = std::mem::take(&mut self.lanes[class].waiting);
        if self.tuning.requeue {
            queue.sort_by_key(|task| (task.rank(), task.dispatch.attempt));
        }
        // A gang's other hosts count on the room of a hold that is committed.
        if queue.iter().any(|task| task.hold.is_some()) {
            queue.sort_by_key(|task| task.hold.as_ref().is_none_or(|hold| !hold.is_committed));
        }
        let mut waiting_hold = None;
        let mut arrivals: Vec<_> = queue.iter().map(|task| (task.arrived, task.dispatch.attempt)).collect();
        let (mut fetching, mut last_start, mut incoming) = (Micros::ZERO, Micros::ZERO, Resources::NONE);
        // The job whose turn it is would go ahead of the tasks that it outranks, so it is shown the room without them.
        let (front, mut for_front) = (self.lanes[class].claims.front().filter(|_| self.tuning.requeue), None);
        for mut task in queue {
            let is_committed = task.hold.as_ref().is_some_and(|hold| hold.is_committed);
            if for_front.is_none()
                && !is_committed
                && front.is_some_and(|front| front.job != task.sender.job && front < task.job_rank)
            {
                for_front = Some(forecast.clone());
            }
            let Dispatch { attempt, need, runtime, time_needed, .. } = *task.dispatch;
            let need = if class == Class::Regular { need } else { need.squeezed_into(self.capacity - self.outside) };
            let (runtime, ready_in, devices) =
                (runtime.mean, task.ready_in(now), self.pick_devices(now, class, need.named));
            let not_before = ready_in.max(devices.as_ref().err().copied().unwrap_or_default());
            let not_before = if self.tuning.requeue { not_before } else { not_before.max(last_start) };
            let is_hold = task.hold.is_some();
            let start = if is_hold {
                let kept = self.keep_hold(now, &mut task, &forecast, not_before, waiting_hold.is_some(), out);
                if kept.as_ref().is_some_and(|kept| kept.is_waiting) {
                    waiting_hold = Some(WaitingHold { job_rank: task.job_rank, timeline: forecast.clone() });
                }
                kept.map(|kept| kept.start)
            } else {
                // The task takes the first gap in which it delays no task ahead of it.
                let start = forecast.earliest(need, not_before, runtime).filter(|&start| start < NEVER);
                start.filter(|&start| self.term.is_none_or(|term| term.fits(now + start, time_needed)))
            };
            // Too long a wait bounces a new task, and recalls one whose forecast has broken since.
            let may_stay = !if task.accepted { self.tuning.recall } else { self.tuning.bounce };
            let is_in_time = |start| is_hold || start == ready_in || now + start <= task.deadline();
            let Some(start) = start.filter(|&start| is_in_time(start) || may_stay) else {
                task.give_back(out);
                arrivals.retain(|&(_, other)| other != attempt);
                if task.accepted {
                    self.lanes[class].claims.on_room_freed();
                }
                continue;
            };
            if !is_in_time(start) {
                task.patience += start;
            }
            (task.accepted, last_start) = (true, start);
            if task.room_at.is_none() && forecast.earliest(need, Micros::ZERO, runtime) == Some(Micros::ZERO) {
                task.room_at = Some(now);
            }
            forecast.book(need, start, runtime);
            if let (Micros::ZERO, Ok(devices), true) = (start, devices, is_committed || !is_hold) {
                let others = for_front.iter_mut().chain(waiting_hold.iter_mut().map(|hold| &mut hold.timeline));
                others.for_each(|forecast| forecast.book(need, start, runtime));
                let has_way = class == Class::Opportunistic || self.make_way(now, incoming + need, &devices, out);
                if has_way && task.hold.as_ref().is_none_or(|hold| hold.may_start) {
                    arrivals.retain(|&(_, other)| other != attempt);
                    let requeued = arrivals.iter().any(|&(arrived, _)| arrived < task.arrived);
                    self.start(now, task, devices, requeued, out);
                    continue;
                }
                incoming += need;
            }
            self.fetch(now, &mut task, out);
            if !is_hold {
                task.keep_manager_informed(now, start, out);
            }
            fetching = fetching.max(ready_in);
            self.lanes[class].waiting.push(task);
        }

        if !self.tuning.requeue && last_start > Micros::ZERO {
            forecast.book(self.capacity, Micros::ZERO, last_start);
        }
        if let Some(wait) = if self.takes_tasks() { self.wait_for_slot(now, class) } else { Some(BUSY) } {
            forecast.book(self.capacity, Micros::ZERO, wait);
        }
        let has_room = forecast.has_room_within(LOOKAHEAD);
        if has_room {
            let timeline = for_front.map(|timeline| if self.tuning.matrix { timeline } else { timeline.flattened() });
            self.offer(now, class, Resources::NONE, timeline, out);
        }
        let Lane { waiting, claims } = &self.lanes[class];
        let deadlines = waiting.iter().map(Waiting::deadline).filter(|&deadline| deadline > now);
        self.due = deadlines.chain(claims.deadline()).chain(self.due).min();
        let claim = if has_room { claims.front() } else { claims.best() };
        Played { timeline: forecast, claim, fetching, incoming, hold: waiting_hold }
    }

    /// How long until a running task ends, if the host runs as many as it can.
    fn wait_for_slot(&self, now: Moment, class: Class) -> Option<Micros> {
        if self.free_slots(class) > 0 {
            return None;
        }
        self.running.values().filter(|running| running.task.class <= class).map(|running| running.left(now)).min()
    }

    /// Chooses a task's devices. If no slot is free, or the free devices are too scattered, the error is how long it is
    /// until that could change.
    fn pick_devices(&self, now: Moment, class: Class, need: Named) -> Result<Vec<Portion>, Micros> {
        if let Some(wait) = self.wait_for_slot(now, class) {
            return Err(wait);
        }
        if need == Named::NONE {
            return Ok(Vec::new());
        }
        self.devices_for(class).pick(need, &self.devices_for(Class::Opportunistic)).ok_or_else(|| {
            let holders =
                self.running.values().filter(|running| running.task.class <= class && !running.devices.is_empty());
            holders.map(|running| running.left(now)).min().unwrap_or(BUSY)
        })
    }

    pub(super) fn offer(
        &mut self,
        now: Moment,
        class: Class,
        held: Resources,
        timeline: Option<Timeline>,
        out: &mut Output,
    ) {
        if let Some((sender, turn)) = self.lanes[class].claims.offer(now) {
            let Lane { waiting, claims } = &self.lanes[class];
            let mut tenants = waiting.iter().chain(self.of_class(class).map(|running| &running.task));
            let contested = claims.has_other_than(sender.job) || tenants.any(|task| task.sender.job != sender.job);
            sender.tell(out, ToManager::Offer(Offer { class, turn, rival: claims.rival(), contested, held, timeline }));
        }
    }

    fn start(&mut self, now: Moment, task: Waiting, devices: Vec<Portion>, requeued: bool, out: &mut Output) {
        let (attempt, Timing { wait, transfer, .. }) = (task.dispatch.attempt, task.timing(now));
        task.sender.tell(out, ToManager::Started { attempt, wait, transfer, requeued });
        let queued = Queued { wait, transfer, fetched: task.fetched };
        out.effects.push(Effect::Start(task.dispatch.clone(), devices::ids(&self.stocks, &devices), queued));
        let work = &task.dispatch.work;
        out.effects.extend((work.replica.is_some() || work.is_follower()).then_some(Effect::Probe(attempt)));
        if work.saves_checkpoints() {
            out.effects.push(Effect::Checkpoint(attempt));
        }
        self.opportunists += usize::from(task.class == Class::Opportunistic);
        self.running.insert(attempt, Running::new(now, task, devices, self.capacity - self.outside));
    }
}
