//! The host's short queue. It starts tasks in order of rank, backfills gaps, bounces what would wait longer than its
//! manager accepts, and offers free room to interested managers.

#[cfg(test)]
mod tests;

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_resource_monitor::{Bandwidth, Forecast, remaining};
use apollo_shared::ids::{AttemptId, Epoch, HostId, JobId};
use apollo_shared::matrix::Load;
use apollo_shared::message::{Body, Dispatch, Exit, LOOKAHEAD, Message, Offer, Standing, ToHost, ToManager};
use apollo_shared::record::Ending;
use apollo_shared::resources::{Bytes, Resources};
use apollo_shared::time::{Micros, Moment, Timing};
use apollo_shared::timeline::{SHORTEST, Timeline};

use super::claims::Claims;
use super::fences::Fences;
use super::{Effect, Output};

const LONGEST_QUEUE: usize = 4_096;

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

/// The lesser starts first.
type Rank = (Standing, Reverse<Micros>);

#[derive(Clone, Copy, PartialEq)]
enum Inputs {
    Missing,
    Coming,
    /// Here since this time.
    Here(Moment),
}

struct Waiting {
    dispatch: Arc<Dispatch>,
    sender: Sender,
    /// The job's latest standing, so that its tasks keep their order among themselves.
    standing: Standing,
    arrived: Moment,
    inputs: Inputs,
    fetched: Bytes,
    /// When it could first have started, had its inputs been here.
    room_at: Option<Moment>,
}

impl Waiting {
    fn rank(&self) -> Rank {
        (self.standing, Reverse(self.dispatch.path))
    }

    fn bounce(&self, out: &mut Output) {
        let fetched = matches!(self.inputs, Inputs::Here(_));
        self.sender.tell(out, ToManager::Bounced { attempt: self.dispatch.attempt, fetched });
    }

    /// A slow fetch does not use up the time allowed for waiting.
    fn deadline(&self) -> Moment {
        let overrun = match self.inputs {
            Inputs::Here(since) => since - self.arrived - self.dispatch.fetch,
            Inputs::Missing | Inputs::Coming => Micros::ZERO,
        };
        self.arrived + self.dispatch.patience + overrun
    }

    /// Its wait and its transfer, if it leaves the queue now.
    fn timing(&self, now: Moment) -> Timing {
        let inputs_at = if let Inputs::Here(since) = self.inputs { since } else { now };
        let transfer = self.room_at.map_or(Micros::ZERO, |room_at| inputs_at - room_at);
        Timing { wait: now - self.arrived - transfer, transfer, runtime: Micros::ZERO }
    }
}

struct Running {
    task: Waiting,
    started: Moment,
}

/// What the queue looks like once it has settled.
pub(super) struct Outlook {
    pub timeline: Timeline,
    pub claim: Option<Standing>,
    pub load: Load,
}

pub(super) struct Queue {
    here: HostId,
    capacity: Resources,
    waiting: Vec<Waiting>,
    running: BTreeMap<AttemptId, Running>,
    fences: Fences,
    claims: Claims,
    /// Room that tasks with successors have freed since the queue last settled.
    vacated: Vec<(Rank, Resources)>,
    /// Kept back for as long as the present offer is out.
    held: Resources,
    bandwidth: Bandwidth,
    fetches: u32,
    /// The link has been busy, and that time not yet counted, since then.
    fetching_since: Moment,
    due: Option<Moment>,
}

impl Queue {
    pub fn new(here: HostId, capacity: Resources) -> Self {
        Self {
            here,
            capacity,
            waiting: Vec::new(),
            running: BTreeMap::new(),
            fences: Fences::default(),
            claims: Claims::default(),
            vacated: Vec::new(),
            held: Resources::default(),
            bandwidth: Bandwidth::default(),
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
        self.due = Some(now);
        match self.fences.raise(sender.job, sender.epoch) {
            Ordering::Less => return,
            Ordering::Equal => {}
            Ordering::Greater if sender.epoch == Epoch(1) => {}
            Ordering::Greater => self.evict(now, |other| other.job == sender.job, out),
        }
        match message {
            ToHost::Dispatch(dispatch) => self.on_dispatch(now, sender, dispatch, out),
            ToHost::Interest { standing: Some(standing), turn } => self.claims.set(sender, standing, turn),
            ToHost::Interest { standing: None, .. } => self.claims.remove(sender.job),
            ToHost::Stop => self.evict(now, |other| other == sender, out),
            ToHost::Unpin(pins) => out.effects.push(Effect::Unpin(pins)),
            ToHost::Sync(key) => out.effects.push(Effect::Sync(key, sender)),
            ToHost::Close { key, purge } => {
                self.claims.remove(sender.job);
                out.effects.push(Effect::Close { key, purge });
            }
        }
    }

    fn on_dispatch(&mut self, now: Moment, sender: Sender, dispatch: Arc<Dispatch>, out: &mut Output) {
        let standing = dispatch.standing;
        let out_of_turn = self.claims.offered_to() != Some(sender.job)
            && self.claims.front().is_some_and(|front| front.job != sender.job && front < standing);
        if out_of_turn || self.waiting.len() >= LONGEST_QUEUE {
            return sender.tell(out, ToManager::Bounced { attempt: dispatch.attempt, fetched: false });
        }
        self.waiting.iter_mut().filter(|task| task.sender == sender).for_each(|task| task.standing = standing);
        let all_here = dispatch.work.inputs.iter().all(|input| input.holders.contains(&self.here));
        let inputs = if all_here { Inputs::Here(now) } else { Inputs::Missing };
        self.waiting.push(Waiting {
            dispatch,
            sender,
            standing,
            arrived: now,
            inputs,
            fetched: Bytes::ZERO,
            room_at: None,
        });
    }

    /// Gives back these managers' queued tasks, stops their running ones, and forgets their interest.
    pub fn evict(&mut self, now: Moment, gone: impl Fn(Sender) -> bool, out: &mut Output) {
        self.due = Some(now);
        for task in self.waiting.extract_if(.., |task| gone(task.sender)) {
            task.bounce(out);
        }
        let stopping = self.running.iter().filter(|(_, running)| gone(running.task.sender));
        out.effects.extend(stopping.map(|(&attempt, _)| Effect::Stop(attempt)));
        self.claims.remove_where(gone);
        self.claims.on_room_freed();
    }

    pub fn on_fetched(&mut self, now: Moment, attempt: AttemptId, moved: Result<Bytes, String>, out: &mut Output) {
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
            Err(reason) => {
                let task = self.waiting.remove(position);
                let exit = Box::new(Ending::Broken(reason).into());
                task.sender.tell(out, ToManager::Finished { attempt, actual: task.timing(now), exit });
                self.claims.on_room_freed();
            }
        }
    }

    pub fn on_exit(&mut self, now: Moment, attempt: AttemptId, mut exit: Box<Exit>, out: &mut Output) {
        let Some(Running { task, started }) = self.running.remove(&attempt) else { return };
        self.due = Some(now);
        self.claims.on_room_freed();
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
        task.sender.tell(out, ToManager::Finished { attempt, actual, exit });
    }

    /// Plays the queue forward, and starts, bounces and offers accordingly.
    pub fn settle(&mut self, now: Moment, out: &mut Output) -> Outlook {
        self.claims.expire(now);
        self.hold_for_successors(now, out);
        let running = self
            .running
            .values()
            .map(|Running { task, started }| (task.dispatch.need, remaining(task.dispatch.runtime, now - *started)));
        let held = (self.held != Resources::default()).then_some((self.held, SHORTEST));
        let mut forecast = Forecast::new(self.capacity, running.chain(held));
        let mut queue = std::mem::take(&mut self.waiting);
        queue.sort_by_key(|task| (task.rank(), task.dispatch.attempt));
        let mut arrivals: Vec<_> = queue.iter().map(|task| (task.arrived, task.dispatch.attempt)).collect();
        let mut fetching = Micros::ZERO;

        for mut task in queue {
            let Dispatch { attempt, need, runtime, fetch, .. } = *task.dispatch;
            let ready_in =
                if let Inputs::Here(_) = task.inputs { Micros::ZERO } else { remaining(fetch, now - task.arrived) };
            let start = forecast.start(need, ready_in, runtime);
            let Some(start) = start.filter(|&start| start == ready_in || now + start <= task.deadline()) else {
                task.bounce(out);
                arrivals.retain(|&(_, other)| other != attempt);
                if task.arrived < now {
                    self.claims.on_room_freed();
                }
                continue;
            };
            if task.room_at.is_none() && forecast.start(need, Micros::ZERO, runtime) == Some(Micros::ZERO) {
                task.room_at = Some(now);
            }
            forecast.admit(need, start, runtime);
            if start == Micros::ZERO {
                arrivals.retain(|&(_, other)| other != attempt);
                let requeued = arrivals.iter().any(|&(arrived, _)| arrived < task.arrived);
                self.start(now, task, requeued, out);
            } else {
                self.fetch(now, &mut task, out);
                fetching = fetching.max(ready_in);
                self.waiting.push(task);
            }
        }

        let timeline = forecast.into_timeline();
        let has_room = timeline.has_room_within(LOOKAHEAD);
        if has_room {
            self.offer(now, Resources::default(), out);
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
        };
        Outlook { timeline, claim: if has_room { self.claims.front() } else { self.claims.best() }, load }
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
            self.offer(now, self.held, out);
        }
    }

    fn offer(&mut self, now: Moment, held: Resources, out: &mut Output) {
        if let Some((sender, turn)) = self.claims.offer(now) {
            let mut tenants = self.waiting.iter().chain(self.running.values().map(|running| &running.task));
            let contested = self.claims.has_other_than(sender.job) || tenants.any(|task| task.sender.job != sender.job);
            sender.tell(out, ToManager::Offer(Offer { turn, contested, held }));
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
        self.running.insert(attempt, Running { task, started: now });
    }
}
