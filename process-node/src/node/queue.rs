//! The host's short queue. It starts tasks in order of rank, backfills gaps, bounces what would wait longer than its
//! manager accepts, and offers free room to interested managers.

mod ownership;
#[cfg(test)]
mod tests;
mod waiting;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_resource_monitor::{Bandwidth, Forecast, Outlook, Reputation};
use apollo_shared::ids::{AttemptId, Epoch, HostId, JobId, Tenure};
use apollo_shared::matrix::{Disk, Load};
use apollo_shared::message::{
    Body, Dispatch, Exit, FetchFailure, Held, LOOKAHEAD, Message, Offer, Standing, ToHost, ToManager,
};
use apollo_shared::record::Ending;
use apollo_shared::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::time::{Micros, Moment, Timing};
use apollo_shared::timeline::{BUSY, SHORTEST, Timeline};
use apollo_shared::tuning::Tuning;

use self::waiting::{Inputs, Rank, Waiting};
use super::claims::Claims;
use super::fences::Fences;
use super::{Effect, Output};

const LONGEST_QUEUE: usize = 4_096;
/// For this long after a wide task, more are expected.
const WIDE_MEMORY: Micros = Micros::from_secs(600);

/// A job's manager, as its messages name it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sender {
    pub host: HostId,
    pub job: JobId,
    pub epoch: Epoch,
}

impl Sender {
    pub(super) fn tell(self, out: &mut Output, message: ToManager) {
        out.messages.push((self.host, Message { job: self.job, epoch: self.epoch, body: Body::ToManager(message) }));
    }
}

struct Running {
    task: Waiting,
    started: Moment,
    /// Nobody wants its result.
    superseded: bool,
}

pub(super) struct Queue {
    here: HostId,
    capacity: Resources,
    tuning: Tuning,
    reputation: Reputation,
    waiting: Vec<Waiting>,
    running: BTreeMap<AttemptId, Running>,
    /// Results that the ledger may not have yet, each with when its attempt started.
    finished: BTreeMap<AttemptId, (Held, Moment)>,
    /// The last lease, and when it ends.
    lease: Option<(Tenure, Moment)>,
    /// The daemon is stopping.
    is_closed: bool,
    pub disk: Disk,
    fences: Fences,
    claims: Claims,
    /// Room that tasks with successors have freed since the queue last settled.
    vacated: Vec<(Rank, Resources)>,
    /// Kept back for as long as the present offer is out.
    held: Resources,
    bandwidth: Bandwidth,
    wide_until: Moment,
    fetches: u32,
    /// The link has been busy, and that time not yet counted, since then.
    fetching_since: Moment,
    due: Option<Moment>,
}

impl Queue {
    pub fn new(here: HostId, capacity: Resources, tuning: Tuning) -> Self {
        Self {
            here,
            capacity,
            tuning,
            reputation: Reputation::default(),
            waiting: Vec::new(),
            running: BTreeMap::new(),
            finished: BTreeMap::new(),
            lease: None,
            is_closed: false,
            disk: Disk::default(),
            fences: Fences::default(),
            claims: Claims::default(),
            vacated: Vec::new(),
            held: Resources::default(),
            bandwidth: Bandwidth::default(),
            wide_until: Moment(0),
            fetches: 0,
            fetching_since: Moment(0),
            due: None,
        }
    }

    /// When to call [`Self::settle`]. After any event, that is at once.
    pub fn due(&self) -> Option<Moment> {
        self.due
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn on_message(&mut self, now: Moment, sender: Sender, message: ToHost, out: &mut Output) {
        if !self.obeys(now, sender.job, sender.epoch, out) {
            return;
        }
        self.due = Some(now);
        match message {
            ToHost::Dispatch(dispatch) => self.on_dispatch(now, sender, dispatch, out),
            ToHost::Interest { standing: Some(standing), turn } => {
                self.rerank(sender, standing);
                self.claims.set(sender, standing, turn);
            }
            ToHost::Interest { standing: None, .. } => self.claims.remove(sender.job),
            ToHost::Recall(attempt) => self.recall(attempt, out),
            ToHost::Supersede(attempt) => {
                self.recall(attempt, out);
                self.dismiss(attempt..=attempt, out);
            }
            ToHost::Pace(pace) => self.reputation.on_pace(now, pace),
            ToHost::Blame(true) => self.reputation.on_blame(now, sender.job),
            ToHost::Blame(false) => self.reputation.on_forgiven(sender.job),
            ToHost::Stop => {
                self.give_back(now, |other| other == sender, out);
                let stopping = self.running.iter().filter(|(_, running)| running.task.sender == sender);
                out.effects.extend(stopping.map(|(&attempt, _)| Effect::Stop(attempt)));
            }
            ToHost::Adopt => self.on_adopt(now, sender, out),
            ToHost::Recorded(attempts) => attempts.iter().for_each(|attempt| _ = self.finished.remove(attempt)),
            ToHost::Unpin(pins) => out.effects.push(Effect::Unpin(pins)),
            ToHost::Keep(keep) => out.effects.push(Effect::Keep(sender, keep)),
            ToHost::Close { key, purge } => {
                self.on_over(now, sender.job, sender.epoch, out);
                out.effects.push(Effect::Close { key, purge });
            }
        }
    }

    fn on_dispatch(&mut self, now: Moment, sender: Sender, dispatch: Arc<Dispatch>, out: &mut Output) {
        let standing = dispatch.standing;
        let out_of_turn = self.claims.offered_to() != Some(sender.job)
            && self.claims.front().is_some_and(|front| front.job != sender.job && front < standing);
        let all_here = dispatch.work.inputs.iter().all(|input| input.holders.contains(&self.here));
        let task = Waiting::new(now, sender, dispatch, if all_here { Inputs::Here(now) } else { Inputs::Missing });
        if (out_of_turn && self.tuning.bounce) || self.waiting.len() >= LONGEST_QUEUE || self.is_closed {
            return task.give_back(out);
        }
        let need = task.dispatch.need;
        if need.cpus > MilliCpus::whole(1) && need.cpus + need.cpus >= self.capacity.cpus {
            self.wide_until = now + WIDE_MEMORY + task.dispatch.runtime.mean;
        }
        self.rerank(sender, standing);
        self.waiting.push(task);
    }

    fn rerank(&mut self, sender: Sender, standing: Standing) {
        self.waiting.iter_mut().filter(|task| task.sender == sender).for_each(|task| task.standing = standing);
    }

    fn recall(&mut self, attempt: AttemptId, out: &mut Output) {
        for task in self.waiting.extract_if(.., |task| task.dispatch.attempt == attempt) {
            task.give_back(out);
            self.claims.on_room_freed();
        }
    }

    /// Gives back these managers' queued tasks, and forgets their interest.
    pub fn give_back(&mut self, now: Moment, gone: impl Fn(Sender) -> bool, out: &mut Output) {
        self.due = Some(now);
        for task in self.waiting.extract_if(.., |task| gone(task.sender)) {
            task.give_back(out);
        }
        self.claims.remove_where(gone);
        self.claims.on_room_freed();
    }

    pub fn on_fetched(
        &mut self,
        now: Moment,
        attempt: AttemptId,
        moved: Result<Bytes, FetchFailure>,
        out: &mut Output,
    ) {
        self.due = Some(now);
        self.fetches = self.fetches.saturating_sub(1);
        // An attempt that only waited for another's fetch of the same file leaves the time to that one.
        if moved != Ok(Bytes::ZERO) {
            let took = now - std::mem::replace(&mut self.fetching_since, now);
            self.bandwidth.observe(moved.clone().unwrap_or_default(), took);
        }
        let Some(position) = self.waiting.iter().position(|task| task.dispatch.attempt == attempt) else { return };
        match moved {
            Ok(bytes) => (self.waiting[position].inputs, self.waiting[position].fetched) = (Inputs::Here(now), bytes),
            Err(failure) => {
                self.waiting.remove(position).sender.tell(out, ToManager::Unfetched { attempt, failure });
                self.claims.on_room_freed();
            }
        }
    }

    pub fn on_exit(&mut self, now: Moment, attempt: AttemptId, mut exit: Box<Exit>, out: &mut Output) {
        let Some(Running { task, started, superseded }) = self.running.remove(&attempt) else { return };
        self.due = Some(now);
        self.claims.on_room_freed();
        if superseded {
            return;
        }
        if self.is_closed && exit.ending == Ending::Cancelled {
            exit.ending = Ending::Evicted;
        }
        if let Some(path) = task.dispatch.successor_path.filter(|_| exit.ending.is_success()) {
            // The manager cannot have asked for room for a task that only now becomes ready.
            let (rank, job) = ((task.standing, Reverse(path)), task.sender.job);
            let outranks_queue = self.waiting.iter().any(|other| match other.sender == task.sender {
                true => path > other.dispatch.path,
                false => rank < other.rank(),
            });
            if !self.claims.has(job) && (outranks_queue || self.claims.has_other_than(job)) {
                self.claims.set(task.sender, task.standing, None);
            }
            if outranks_queue {
                self.vacated.push((rank, task.dispatch.need));
            }
        }
        exit.usage.fetched = task.fetched;
        let actual = Timing { runtime: now - started, ..task.timing(started) };
        self.finished.insert(attempt, (Held { actual, exit: Some(exit.clone()), ..task.held(started) }, started));
        task.sender.tell(out, ToManager::Finished { attempt, actual, exit });
    }

    /// Plays the queue forward, and starts, bounces and offers accordingly.
    pub fn settle(&mut self, now: Moment, out: &mut Output) -> Outlook {
        self.claims.expire(now);
        self.hold_for_successors(now, out);
        let (mut first_end, mut doubt) = (Micros::MAX, Micros::ZERO);
        let running = self.running.values().map(|Running { task, started, .. }| {
            let left = task.dispatch.runtime.remaining(now - *started);
            if left < first_end {
                (first_end, doubt) = (left, task.dispatch.runtime.doubt());
            }
            (task.dispatch.need, left)
        });
        let held = (self.held != Resources::default()).then_some((self.held, SHORTEST));
        let mut forecast = Forecast::new(self.capacity, running.chain(held));
        let (mut queue, tenure) = (std::mem::take(&mut self.waiting), self.lease(now));
        for task in
            queue.extract_if(.., |task| task.dispatch.work.is_exclusive && Some(task.dispatch.terms.tenure) != tenure)
        {
            task.give_back(out);
        }
        if self.tuning.requeue {
            queue.sort_by_key(|task| (task.rank(), task.dispatch.attempt));
        }
        let mut arrivals: Vec<_> = queue.iter().map(|task| (task.arrived, task.dispatch.attempt)).collect();
        let (mut fetching, mut last_start) = (Micros::ZERO, Micros::ZERO);
        // The job whose turn it is would go ahead of the tasks that it outranks, so it is shown the room without them.
        let (front, mut for_front) = (self.claims.front().filter(|_| self.tuning.requeue), None);
        for mut task in queue {
            if for_front.is_none() && front.is_some_and(|front| front.job != task.sender.job && front < task.standing) {
                for_front = Some(forecast.clone());
            }
            let Dispatch { attempt, need, runtime, .. } = *task.dispatch;
            let (runtime, ready_in) = (runtime.mean, task.ready_in(now));
            let start =
                forecast.start(need, if self.tuning.requeue { ready_in } else { ready_in.max(last_start) }, runtime);
            // Too long a wait bounces a new task, and recalls one whose forecast has broken since.
            let may_stay = !if task.accepted { self.tuning.recall } else { self.tuning.bounce };
            let is_in_time = |start| start == ready_in || now + start <= task.deadline();
            let Some(start) = start.filter(|&start| is_in_time(start) || may_stay) else {
                task.give_back(out);
                arrivals.retain(|&(_, other)| other != attempt);
                if task.accepted {
                    self.claims.on_room_freed();
                }
                continue;
            };
            if !is_in_time(start) {
                task.patience += start;
            }
            (task.accepted, last_start) = (true, start);
            if task.room_at.is_none() && forecast.start(need, Micros::ZERO, runtime) == Some(Micros::ZERO) {
                task.room_at = Some(now);
            }
            forecast.admit(need, start, runtime);
            if start == Micros::ZERO {
                arrivals.retain(|&(_, other)| other != attempt);
                for_front.iter_mut().for_each(|forecast| forecast.admit(need, start, runtime));
                let requeued = arrivals.iter().any(|&(arrived, _)| arrived < task.arrived);
                self.start(now, task, requeued, out);
            } else {
                self.fetch(now, &mut task, out);
                fetching = fetching.max(ready_in);
                self.waiting.push(task);
            }
        }

        if !self.tuning.requeue && last_start > Micros::ZERO {
            forecast.admit(self.capacity, Micros::ZERO, last_start);
        }
        if self.is_closed {
            forecast.admit(self.capacity, Micros::ZERO, BUSY);
        }
        let timeline = forecast.into_timeline();
        let has_room = timeline.has_room_within(LOOKAHEAD);
        if has_room {
            let timeline = for_front
                .map(Forecast::into_timeline)
                .map(|timeline| if self.tuning.matrix { timeline } else { timeline.flattened() });
            self.offer(now, Resources::default(), timeline, out);
        }
        let deadlines = self.waiting.iter().map(Waiting::deadline).filter(|&deadline| deadline > now);
        self.due = deadlines.chain(self.claims.deadline()).min();
        let load = Load {
            used: self.running.values().fold(Resources::default(), |used, running| used + running.task.dispatch.need),
            running: self.running.len() as u32,
            queued: self.waiting.len() as u32,
            managers: 0,
            bandwidth: self.bandwidth.per_second(),
            fetching,
            has_wide_work: now < self.wide_until,
            slowness: self.reputation.slowness(now),
            blame: self.reputation.blame(now),
            tenure,
            disk: self.disk,
        };
        let claim = if has_room { self.claims.front() } else { self.claims.best() };
        Outlook { timeline, doubt, claim, is_offering: self.claims.offered_to().is_some(), load }
    }

    /// A finished task whose successor outranks the queue keeps its room for the round trip to its manager.
    fn hold_for_successors(&mut self, now: Moment, out: &mut Output) {
        let vacated = std::mem::take(&mut self.vacated);
        if self.claims.offered_to().is_some() {
            return;
        }
        let front = self.claims.front().map(|standing| standing.job);
        let own = vacated.iter().filter(|((standing, _), _)| Some(standing.job) == front);
        self.held = own.fold(Resources::default(), |held, &(_, need)| held + need);
        if self.held != Resources::default() {
            self.offer(now, self.held, None, out);
        }
    }

    fn offer(&mut self, now: Moment, held: Resources, timeline: Option<Timeline>, out: &mut Output) {
        if let Some((sender, turn)) = self.claims.offer(now) {
            let mut tenants = self.waiting.iter().chain(self.running.values().map(|running| &running.task));
            let contested = self.claims.has_other_than(sender.job) || tenants.any(|task| task.sender.job != sender.job);
            sender.tell(out, ToManager::Offer(Offer { turn, contested, held, timeline }));
        }
    }

    fn fetch(&mut self, now: Moment, task: &mut Waiting, out: &mut Output) {
        if task.inputs == Inputs::Missing {
            task.inputs = Inputs::Coming;
            if self.fetches == 0 {
                self.fetching_since = now;
            }
            self.fetches += 1;
            out.effects.push(Effect::Fetch(task.dispatch.clone()));
        }
    }

    fn start(&mut self, now: Moment, task: Waiting, requeued: bool, out: &mut Output) {
        let (attempt, Timing { wait, transfer, .. }) = (task.dispatch.attempt, task.timing(now));
        task.sender.tell(out, ToManager::Started { attempt, wait, transfer, requeued });
        out.effects.push(Effect::Start(task.dispatch.clone()));
        self.running.insert(attempt, Running { task, started: now, superseded: false });
    }
}
