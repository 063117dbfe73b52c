//! The host's short queue. It starts tasks in order of rank, backfills gaps, bounces what would wait longer than its
//! manager accepts, and offers free room to interested managers. Regular and opportunistic tasks each have a lane of
//! their own, and the regular lane takes no notice of the other.

mod calls;
mod claims;
mod devices;
mod fetching;
mod gangs;
mod hold;
mod invariants;
mod lane;
mod ownership;
mod running;
mod spare;
mod survivors;
#[cfg(test)]
mod tests;
mod waiting;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_resource_monitor::{Bandwidth, QueueState, Reputation};
use apollo_shared::model::ids::{AttemptId, HostId, LeaseGeneration};
use apollo_shared::model::named::NamedResource;
use apollo_shared::model::resources::{MilliCpus, Resources};
use apollo_shared::model::sharing::{ByClass, Class};
use apollo_shared::model::term::Term;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::model::timeline::{SHORTEST, Timeline};
use apollo_shared::stored::record::{Checkpoint, Ending};
use apollo_shared::tuning::Tuning;
use apollo_shared::wire::client::running::RunningAttempt;
use apollo_shared::wire::peer::message::{Body, Dispatch, Exit, Held, Message, Probed, ToHost, ToManager};
use apollo_shared::wire::peer::report::{DiskUse, Load, Sending};

use self::lane::{Lane, Played};
use self::running::{Running, State};
use self::waiting::{Inputs, Rank, Waiting};
use super::fences::Fences;
use super::{Effect, Output, Sender};

const LONGEST_QUEUE: usize = 4_096;
/// After a task that takes half the host's CPUs or more, the host reports for this long that it expects more such.
const WIDE_MEMORY: Micros = Micros::from_secs(600);

impl Sender {
    pub(super) fn tell(self, out: &mut Output, message: ToManager) {
        out.messages.push((self.host, Message { job: self.job, epoch: self.epoch, body: Body::ToManager(message) }));
    }
}

#[derive(Default)]
pub(super) struct Queue {
    here: HostId,
    capacity: Resources,
    tuning: Tuning,
    reputation: Reputation,
    stocks: Vec<NamedResource>,
    lanes: ByClass<Lane>,
    running: BTreeMap<AttemptId, Running>,
    /// How many of the running attempts are opportunistic.
    opportunists: usize,
    /// What other programs take of the capacity.
    outside: Resources,
    /// The room that opportunistic tasks may start in now, and when the room that regular tasks have freed since is
    /// added.
    cooling: (Resources, Moment),
    /// The room that was free to opportunistic tasks when the queue last settled.
    last_spare: Resources,
    /// Results that the ledger may not have yet, each with when its attempt started.
    finished: BTreeMap<AttemptId, (Held, Moment)>,
    /// The last lease, and when it ends.
    lease: Option<(LeaseGeneration, Moment)>,
    /// The daemon is stopping.
    is_closed: bool,
    pub disk: DiskUse,
    is_disk_full: bool,
    /// The most tasks that may run at once, of both classes together.
    pub most_tasks: u32,
    /// By this host's own clock.
    pub term: Option<Term>,
    pub fences: Fences,
    /// Room that tasks with successors have freed since the queue last settled.
    vacated: Vec<(Rank, Resources)>,
    /// The part of the vacated room that is kept for a successor, for as long as the present offer is out.
    held: Resources,
    pub bandwidth: Bandwidth,
    sending: Sending,
    wide_until: Moment,
    fetches: u32,
    /// Since when fetches have been under way without that time counting towards the bandwidth estimate.
    fetching_since: Moment,
    due: Option<Moment>,
}

impl Queue {
    pub fn new(here: HostId, capacity: Resources, stocks: Vec<NamedResource>, tuning: Tuning) -> Self {
        let (cooling, last_spare) = ((capacity, Moment(0)), capacity);
        Self { here, capacity, tuning, stocks, cooling, last_spare, most_tasks: u32::MAX, ..Self::default() }
    }

    /// When to call [`Self::settle`]. After any event, that is at once.
    pub fn due(&self) -> Option<Moment> {
        self.due
    }

    pub fn is_idle(&self) -> bool {
        self.waiting().next().is_none() && self.running.is_empty()
    }

    fn waiting(&self) -> impl Iterator<Item = &Waiting> {
        self.lanes.regular.waiting.iter().chain(&self.lanes.opportunistic.waiting)
    }

    fn takes_tasks(&self) -> bool {
        !self.is_closed && !self.is_disk_full
    }

    /// While the disk is full, queued tasks are given back and no more are taken. Running ones go on.
    pub fn on_disk_full(&mut self, now: Moment, is_full: bool, out: &mut Output) {
        (self.is_disk_full, self.due) = (is_full, Some(now));
        for class in Class::BOTH {
            self.lanes[class].give_back(|_| is_full, out);
        }
        self.on_room_freed();
    }

    /// How many more tasks could start, if those of a lower class made way.
    fn free_slots(&self, class: Class) -> usize {
        let lower = if class == Class::Regular { self.opportunists } else { 0 };
        (self.most_tasks as usize).saturating_sub(self.running.len() - lower)
    }

    fn on_room_freed(&mut self) {
        Class::BOTH.into_iter().for_each(|class| self.lanes[class].claims.on_room_freed());
    }

    pub fn on_message(&mut self, now: Moment, sender: Sender, message: ToHost, out: &mut Output) {
        if !self.obeys(now, sender.job, sender.epoch, out) {
            return;
        }
        if message.bears_on_room() {
            self.due = Some(now);
        }
        match message {
            ToHost::Dispatch(dispatch) => self.on_dispatch(now, sender, dispatch, out),
            ToHost::Interest { class, job_rank: Some(job_rank), answer } => {
                self.lanes[class].rerank(sender, job_rank);
                self.lanes[class].claims.set(sender, job_rank, answer);
            }
            ToHost::Interest { class, job_rank: None, .. } => self.lanes[class].claims.remove(sender.job),
            ToHost::Recall(attempt) if self.running.get(&attempt).is_some_and(Running::is_frozen) => {
                self.set_state(now, attempt, State::Dying, out)
            }
            ToHost::Recall(attempt) => self.recall(attempt, out),
            ToHost::Reclass(attempt, class) => self.reclass(now, attempt, class, out),
            ToHost::Supersede(attempt) => {
                self.recall(attempt, out);
                self.dismiss(attempt..=attempt, out);
            }
            ToHost::Pace(pace) => self.reputation.on_pace(now, pace),
            ToHost::Blame(true) => self.reputation.on_blame(now, sender.job),
            ToHost::Blame(false) => self.reputation.on_forgiven(sender.job),
            ToHost::Stop => {
                self.give_back(now, |other| other == sender, out);
                // A follower stays until its leader has ended, which may need it to save its work.
                let is_stopped = |task: &Waiting| task.sender == sender && !task.dispatch.work.is_follower();
                let stopping = self.running.iter().filter(|(_, running)| is_stopped(&running.task));
                out.effects.extend(stopping.map(|(&attempt, _)| Effect::Stop(attempt)));
            }
            ToHost::Halt(attempt) => {
                self.recall(attempt, out);
                out.effects.extend(self.running.contains_key(&attempt).then_some(Effect::Stop(attempt)));
            }
            ToHost::Adopt => self.on_adopt(now, sender, out),
            ToHost::NextCheckpoint(attempt) => {
                if self.running.get_mut(&attempt).and_then(|running| running.checkpoint.take()).is_some() {
                    out.effects.push(Effect::Checkpoint(attempt));
                }
            }
            ToHost::Renew(attempt, lease_generation) => self.renew(attempt, lease_generation, out),
            ToHost::Recorded(mut attempts) => {
                attempts.retain(|attempt| self.finished.remove(attempt).is_some());
                out.effects.push(Effect::Forget(attempts));
            }
            ToHost::Timeout(attempt, timeout) => {
                if let Some(running) = self.running.get_mut(&attempt) {
                    Arc::make_mut(&mut running.task.dispatch).work.timeout = timeout;
                    out.effects.push(Effect::Timeout(attempt, timeout));
                }
            }
            ToHost::Gang(attempt, order) => self.on_gang_order(now, attempt, order),
            ToHost::Reply(attempt, reply) => out.effects.push(Effect::Reply(attempt, reply)),
            ToHost::Unpin(pins) => out.effects.push(Effect::Unpin(pins)),
            ToHost::Keep(keep) => out.effects.push(Effect::Keep(sender, keep)),
            ToHost::CopyLogs(serial) => out.effects.push(Effect::CopyLogs(sender, serial)),
            ToHost::Close { key, purge } => {
                self.on_over(now, sender.job, sender.epoch, out);
                out.effects.push(Effect::Close { key, purge });
            }
        }
    }

    fn on_dispatch(&mut self, now: Moment, sender: Sender, dispatch: Arc<Dispatch>, out: &mut Output) {
        let takes_tasks = self.takes_tasks();
        let (job_rank, lane) = (dispatch.job_rank, &mut self.lanes[dispatch.info.class]);
        let out_of_turn = dispatch.work.gang.is_none()
            && lane.claims.offered_to() != Some(sender.job)
            && lane.claims.front().is_some_and(|front| front.job != sender.job && front < job_rank);
        // Software may have yet to be installed, though its archive is here.
        let all_here =
            dispatch.work.software.is_none() && dispatch.work.files().all(|input| input.holders.contains(&self.here));
        let task = Waiting::new(now, sender, dispatch, if all_here { Inputs::Here(now) } else { Inputs::Missing });
        if (out_of_turn && self.tuning.bounce) || lane.waiting.len() >= LONGEST_QUEUE || !takes_tasks {
            return task.give_back(out);
        }
        let cpus = task.dispatch.need.cpus;
        if task.class == Class::Regular && cpus > MilliCpus::whole(1) && cpus + cpus >= self.capacity.cpus {
            self.wide_until = now + WIDE_MEMORY + task.dispatch.runtime.mean;
        }
        if task.hold.is_none() {
            lane.rerank(sender, job_rank);
        }
        lane.waiting.push(task);
    }

    fn recall(&mut self, attempt: AttemptId, out: &mut Output) {
        for class in Class::BOTH {
            if self.lanes[class].give_back(|task| task.dispatch.attempt == attempt, out) {
                self.lanes[class].claims.on_room_freed();
            }
        }
    }

    /// Gives back the queued tasks of the managers that are `gone`, and forgets their interest.
    pub fn give_back(&mut self, now: Moment, gone: impl Fn(Sender) -> bool, out: &mut Output) {
        self.due = Some(now);
        for class in Class::BOTH {
            self.lanes[class].give_back(|task| gone(task.sender), out);
            self.lanes[class].claims.remove_where(&gone);
        }
        self.on_room_freed();
    }

    pub fn on_checkpoint(&mut self, attempt: AttemptId, checkpoint: Checkpoint, out: &mut Output) {
        if let Some(running) = self.running.get_mut(&attempt) {
            running.checkpoint = Some(checkpoint);
            running.task.sender.tell(out, ToManager::Checkpointed(attempt, checkpoint));
        }
    }

    pub fn on_probed(&mut self, attempt: AttemptId, probed: Probed, out: &mut Output) {
        if let Some(running) = self.running.get_mut(&attempt) {
            running.probed = Some(probed);
            running.task.sender.tell(out, ToManager::Probed(attempt, probed));
        }
    }

    pub fn running(&self, now: Moment) -> impl Iterator<Item = RunningAttempt> {
        self.running.iter().map(move |(&attempt, running)| RunningAttempt {
            attempt,
            task: running.task.dispatch.task,
            host: self.here,
            class: running.task.class,
            is_frozen: running.is_frozen(),
            runtime: running.progress(now),
            need: running.need(),
            used: running.used,
        })
    }

    /// Whether some running attempt gets time to save a checkpoint when it is stopped.
    pub fn has_checkpoints(&self) -> bool {
        self.running.values().any(|running| running.task.dispatch.work.has_checkpoint)
    }

    pub fn on_exit(&mut self, now: Moment, attempt: AttemptId, mut exit: Box<Exit>, out: &mut Output) {
        let Some(running) = self.running.remove(&attempt) else { return };
        let (task, started) = (&running.task, running.started);
        self.due = Some(now);
        self.opportunists -= usize::from(task.class == Class::Opportunistic);
        for class in Class::BOTH.into_iter().filter(|&class| class >= task.class) {
            self.lanes[class].claims.on_room_freed();
            self.lanes[class].claims.lower_share(task.sender.job, task.dispatch.stake);
        }
        if running.superseded {
            return out.effects.push(Effect::Forget(vec![attempt]));
        }
        if self.is_closed && exit.ending == Ending::Cancelled && !task.dispatch.work.is_follower() {
            exit.ending = Ending::Evicted;
        }
        if let Some(path) =
            task.dispatch.successor_path.filter(|_| exit.ending.is_success() && task.class == Class::Regular)
        {
            // The successor becomes ready only now, so its manager has left no interest for it yet. The queue does that
            // for it.
            let (rank, job) = ((task.job_rank, Reverse(path)), task.sender.job);
            let Lane { waiting, claims } = &mut self.lanes.regular;
            let outranks_queue = waiting.iter().any(|other| match other.sender == task.sender {
                true => path > other.dispatch.path,
                false => rank < other.rank(),
            });
            if !claims.has(job) && (outranks_queue || claims.has_other_than(job)) {
                claims.set(task.sender, task.job_rank, None);
            }
            if outranks_queue {
                self.vacated.push((rank, task.dispatch.need));
            }
        }
        (exit.usage.fetched, exit.usage.frozen) = (task.fetched, running.frozen_for(now));
        let actual = Timing { runtime: running.progress(now), ..task.timing(started) };
        self.finished.insert(attempt, (Held { actual, exit: Some(exit.clone()), ..task.held(started) }, started));
        task.sender.tell(out, ToManager::Finished { attempt, actual, exit });
    }

    /// Forecasts when each queued task would start, and starts, bounces, preempts and offers accordingly. Gives what
    /// the host should report.
    pub fn settle(&mut self, now: Moment, out: &mut Output) -> QueueState {
        self.due = None;
        Class::BOTH.into_iter().for_each(|class| self.lanes[class].claims.expire(now));
        self.hold_for_successors(now, out);
        let (mut first_end, mut doubt) = (Micros::MAX, Micros::ZERO);
        let running = self.of_class(Class::Regular).map(|running| {
            let left = running.left(now);
            if left < first_end {
                (first_end, doubt) = (left, running.task.dispatch.runtime.doubt());
            }
            (running.need(), left)
        });
        let held = (self.held != Resources::NONE).then_some((self.held, SHORTEST));
        let forecast = Timeline::draining(self.capacity, running.chain(held));
        let Played { timeline, claim, fetching, incoming, hold } = self.play(now, Class::Regular, forecast, out);
        let spare = self.settle_spare(now, incoming, timeline.first_change().unwrap_or(Micros::MAX), out);
        let is_offering = self.lanes.regular.claims.offered_to().is_some();
        QueueState { timeline, doubt, claim, spare, hold, is_offering, load: self.load(now, fetching) }
    }

    fn load(&self, now: Moment, fetching: Micros) -> Load {
        let mut load = Load {
            outside: self.outside,
            largest: ByClass {
                regular: self.devices_for(Class::Regular).largest(),
                opportunistic: self.devices_for(Class::Opportunistic).largest(),
            },
            running: self.running.len() as u32,
            queued: self.waiting().count() as u32,
            bandwidth: self.bandwidth.per_second(),
            is_bandwidth_measured: self.bandwidth.is_measured(),
            sending: self.sending,
            has_guesses: self.lanes.regular.waiting.iter().any(|task| task.dispatch.is_guess),
            fetching,
            has_wide_work: now < self.wide_until,
            slowness: self.reputation.slowness(now),
            blame: self.reputation.blame(now),
            lease_generation: self.lease(now),
            disk: self.disk,
            is_disk_full: self.is_disk_full,
            least_cpus: MilliCpus(self.capacity.cpus.0.div_ceil(self.most_tasks)).min(MilliCpus::whole(1)),
            ..Load::default()
        };
        for running in self.running.values() {
            match running.task.class {
                Class::Regular => {
                    load.used.regular += running.need();
                    load.has_guesses |= running.is_guess(now);
                    load.reclaimed += running.need() - running.taken();
                }
                Class::Opportunistic => load.used.opportunistic += running.taken().least(running.need()),
            }
            load.frozen += u32::from(running.is_frozen());
        }
        load
    }

    /// If a finished task's successor outranks the queue, keeps the task's room free for one round trip to its manager.
    fn hold_for_successors(&mut self, now: Moment, out: &mut Output) {
        let (vacated, claims) = (std::mem::take(&mut self.vacated), &self.lanes.regular.claims);
        if claims.offered_to().is_some() {
            return;
        }
        let front = claims.front().map(|job_rank| job_rank.job);
        self.held =
            vacated.iter().filter(|((job_rank, _), _)| Some(job_rank.job) == front).map(|&(_, need)| need).sum();
        if self.held != Resources::NONE {
            self.offer(now, Class::Regular, self.held, None, out);
        }
    }
}
