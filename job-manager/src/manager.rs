//! The job manager: one for each job. It owns the DAG and the estimates, and talks straight to process nodes.
//!
//! Events only change its state. [`Manager::act`] then does all that follows from them at once, so a burst of results
//! costs one placement pass.

mod attempts;
mod catalog;
mod correction;
mod dispatch;
mod health;
mod interest;
mod journal;
mod matching;
mod pace;
mod placement;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_shared::estimate::Slowness;
use apollo_shared::ids::{AttemptId, Epoch, FileId, HostId, JobId, JobKey, TaskId};
use apollo_shared::message::{Body, Message, Offer, Standing, ToHost, ToManager};
use apollo_shared::record::{Batch, Ending, JobEnd, JobRecord, JobState, Progress, TaskCounts, TaskRecord};
use apollo_shared::resources::Bytes;
use apollo_shared::spec::Submission;
use apollo_shared::time::{Micros, Moment, Timing};
use apollo_shared::tuning::Tuning;
use apollo_shared::view::ClusterView;
use fastrand::Rng;
use rustc_hash::FxHashMap;

use self::catalog::{Catalog, Locality};
use self::correction::Review;
use self::health::Health;
use self::journal::Journal;
use self::pace::Pacer;
use crate::agenda::{Agenda, Ready};
use crate::plan::Plan;

/// A job for a host to manage, with all that the ledger knows of it.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub record: JobRecord,
    pub submission: Submission,
    pub tasks: Vec<TaskRecord>,
}

/// What a manager borrows from the host that it runs on.
pub struct Context<'a> {
    pub now: Moment,
    pub here: HostId,
    pub tuning: Tuning,
    pub view: &'a mut dyn ClusterView,
    pub rng: &'a mut Rng,
    pub outbox: &'a mut Vec<(HostId, Message)>,
}

/// An attempt that was dispatched and is not answered for.
#[derive(Clone, Copy)]
struct Live {
    ready: Ready,
    host: HostId,
    dispatched: Moment,
    predicted: Timing,
    input: Bytes,
    /// Its host's, when it was sent.
    slowness: Slowness,
    started: Option<Moment>,

    /// Its host did, so its time says nothing of that host's speed.
    fell_silent: bool,
    /// The other live attempt of the same task.
    twin: Option<AttemptId>,
}

impl Live {
    fn due_to_start(&self) -> Moment {
        self.dispatched + self.predicted.wait + self.predicted.transfer
    }
}

/// Why the job is ending before all its tasks have.
struct Stop {
    state: JobState,
    cause: Option<String>,
    hosts_told: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// All attempts have ended, and hosts are making the results durable.
    Syncing,
    /// Only the ledger has yet to hear.
    Ending,
}

pub struct Manager {
    job: JobId,
    key: JobKey,
    epoch: Epoch,
    plan: Arc<Plan>,
    phase: Phase,
    stop: Option<Stop>,
    progress: Progress,

    agenda: Agenda,
    health: Health,
    pacer: Pacer,
    review: Review,
    catalog: Catalog,
    localities: FxHashMap<TaskId, Locality>,
    live: BTreeMap<AttemptId, Live>,
    serial: u64,

    bounces_in_a_row: u32,

    offers: BTreeMap<HostId, Offer>,
    /// With the standing that each host was last told.
    interests: BTreeMap<HostId, Standing>,
    /// What events have given it to say.
    unsent: Vec<(HostId, ToHost)>,
    /// When the backlog should be looked at again even if nothing happens.
    recheck: Option<Moment>,
    hosts_used: BTreeSet<HostId>,
    /// Hosts with results that may not be on their disks yet.
    unsynced: BTreeSet<HostId>,

    journal: Journal,
    next_batch: u64,
}

impl Manager {
    /// If the stored job makes no sense, gives the batch that fails it.
    pub fn new(now: Moment, Assignment { record, submission, tasks }: Assignment) -> Result<Self, Box<Batch>> {
        let plan = Plan::new(submission.spec).ok().filter(|plan| plan.spec().files.len() == submission.blobs.len());
        let Some(plan) = plan else {
            let cause = Some("the stored job is malformed".into());
            let end = Some(JobEnd { state: JobState::Failed, cause, at: now, learnt: Vec::new() });
            let JobRecord { id: job, epoch, batches: number, progress, .. } = record;
            return Err(Box::new(Batch { job, epoch, number, tasks: Vec::new(), progress, end }));
        };
        let plan = Arc::new(plan);
        let counts = TaskCounts { total: plan.task_count(), ..TaskCounts::default() };
        let mut manager = Self {
            job: record.id,
            key: record.key,
            epoch: record.epoch,
            phase: Phase::Running,
            stop: None,
            progress: Progress { tasks: counts, ..record.progress },
            agenda: Agenda::new(now, plan.clone(), &submission.history),
            health: Health::default(),
            pacer: Pacer::default(),
            review: Review::default(),
            catalog: Catalog::new(record.key),
            localities: FxHashMap::default(),
            live: BTreeMap::new(),
            serial: 0,
            bounces_in_a_row: 0,
            offers: BTreeMap::new(),
            interests: BTreeMap::new(),
            unsent: Vec::new(),
            recheck: None,
            hosts_used: BTreeSet::new(),
            unsynced: BTreeSet::new(),
            journal: Journal::default(),
            next_batch: record.batches,
            plan,
        };
        for (position, blob) in (0..).zip(submission.blobs) {
            manager.catalog.add(FileId::submitted(position), blob, submission.origin, None);
            manager.hosts_used.insert(submission.origin);
        }
        manager.record_skipped(now);
        manager.restore(now, tasks);
        if record.state == JobState::Cancelled {
            manager.on_cancel();
        }
        Ok(manager)
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn has_backlog(&self) -> bool {
        self.agenda.backlog() > 0 && self.stop.is_none()
    }

    /// Whether it should act when some host has room that nobody has claimed.
    pub fn wants_room(&self) -> bool {
        self.has_backlog() || !self.review.wanted.is_empty()
    }

    pub fn standing(&self, now: Moment, view: &dyn ClusterView) -> Standing {
        self.agenda.standing(now, self.job, view.cpus_up())
    }

    /// When to call [`Self::act`] if nothing else happens.
    pub fn wake_at(&self) -> Option<Moment> {
        self.recheck
    }

    fn recheck_by(&mut self, at: Moment) {
        self.recheck = Some(self.recheck.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn on_message(&mut self, now: Moment, from: HostId, message: ToManager) {
        match message {
            ToManager::Bounced { attempt, fetched, recalled } => {
                if let Some(live) = self.live.get(&attempt).filter(|live| live.started.is_none()) {
                    if fetched {
                        self.catalog.on_fetched(&self.plan.input_files(live.ready.task), live.host);
                    }
                    self.bounces_in_a_row = self.bounces_in_a_row.saturating_add(1);
                    let corrections = &mut self.progress.corrections;
                    *if recalled { &mut corrections.recalled } else { &mut corrections.bounced } +=
                        u64::from(self.stop.is_none());
                    self.on_bounced(attempt);
                }
            }
            ToManager::Started { attempt, wait, transfer, requeued } => {
                if let Some(live) = self.live.get(&attempt) {
                    self.catalog.on_fetched(&self.plan.input_files(live.ready.task), live.host);
                    self.bounces_in_a_row = 0;
                    self.progress.corrections.requeued += u64::from(requeued);
                    self.on_started(now, attempt, Timing { wait, transfer, runtime: Micros::ZERO });
                }
            }
            ToManager::Finished { attempt, actual, exit } => self.on_finished(now, attempt, actual, *exit),
            ToManager::Offer(offer) => _ = self.offers.insert(from, offer),
            ToManager::Synced(error) => {
                self.unsynced.remove(&from);
                if let Some(error) = error {
                    self.stop_as(
                        JobState::Failed,
                        Some(format!("a host could not write the results to its disk: {error}")),
                    );
                }
            }
        }
    }

    pub fn on_cancel(&mut self) {
        self.stop_as(JobState::Cancelled, None);
    }

    fn stop_as(&mut self, state: JobState, cause: Option<String>) {
        self.stop.get_or_insert(Stop { state, cause, hosts_told: false });
    }

    /// The host has forgotten all that this manager told it, and stops what it was running for it.
    pub fn on_host_lost(&mut self, now: Moment, host: HostId) {
        let lost: Vec<_> = self.live.iter().filter(|(_, live)| live.host == host).map(|(&id, _)| id).collect();
        for attempt in lost {
            match self.time_so_far(now, attempt) {
                Some(actual) => self.on_finished(now, attempt, actual, Ending::Lost.into()),
                None => self.on_bounced(attempt),
            }
        }
        self.offers.remove(&host);
        self.interests.remove(&host);
        if self.phase == Phase::Syncing {
            self.unsynced.remove(&host);
        }
    }

    /// Dispatches, answers offers, and moves the job towards its end.
    pub fn act(&mut self, cx: &mut Context) {
        self.recheck = None;
        for (host, message) in std::mem::take(&mut self.unsent) {
            self.send(cx, host, message);
        }
        self.agenda.reorder(cx.now);
        self.place(cx);
        if self.stop.as_mut().is_some_and(|stop| !std::mem::replace(&mut stop.hosts_told, true)) {
            let busy: BTreeSet<_> = self.live.values().map(|live| live.host).collect();
            busy.into_iter().for_each(|host| self.send(cx, host, ToHost::Stop));
        }
        let nothing_left = self.stop.is_some() || self.progress.tasks.waiting() == 0;
        if self.phase == Phase::Running && nothing_left && self.live.is_empty() {
            self.phase = Phase::Syncing;
            self.unsynced.retain(|&host| cx.view.is_up(host));
            self.unsynced.iter().for_each(|&host| self.send(cx, host, ToHost::Sync(self.key)));
        }
        if self.phase == Phase::Syncing && self.unsynced.is_empty() {
            self.phase = Phase::Ending;
            self.journal.hurry(cx.now);
        }
    }

    fn send(&self, cx: &mut Context, host: HostId, message: ToHost) {
        cx.outbox.push((host, Message { job: self.job, epoch: self.epoch, body: Body::ToHost(message) }));
    }

    /// When to call [`Self::take_batch`].
    pub fn batch_due(&self) -> Option<Moment> {
        self.journal.due()
    }

    /// The caller offers it to the ledger until it is taken, and takes no other from this manager meanwhile.
    pub fn take_batch(&mut self, now: Moment, view: &dyn ClusterView) -> Batch {
        let tasks = self.journal.take(now);
        let end = (self.phase == Phase::Ending && self.journal.is_empty()).then(|| {
            let (state, cause) = match &self.stop {
                Some(stop) => (stop.state, stop.cause.clone()),
                None if self.progress.tasks.failed > 0 => (JobState::Failed, None),
                None => (JobState::Succeeded, None),
            };
            JobEnd { state, cause, at: now, learnt: self.agenda.estimator().learnt(&self.plan) }
        });
        let is_informed = self.plan.steps().any(|(step, _)| self.agenda.estimator().is_informed(step));
        self.progress.expected_end = is_informed.then(|| now + self.time_left(now, view));
        self.next_batch += 1;
        Batch { job: self.job, epoch: self.epoch, number: self.next_batch - 1, tasks, progress: self.progress, end }
    }

    fn time_left(&self, now: Moment, view: &dyn ClusterView) -> Micros {
        // Of two attempts of one task, the later should end first.
        let placed = self.live.iter().filter(|&(&attempt, live)| live.twin < Some(attempt));
        let placed = placed.map(|(_, live)| (live.ready.step, self.remaining(now, live, view))).collect();
        self.agenda.time_left(placed, view.cpus_up(), |step| view.slots(step.declared_need(), &step.on))
    }

    /// Until the attempt should end, by what is known now of its step and its host.
    fn remaining(&self, now: Moment, live: &Live, view: &dyn ClusterView) -> Micros {
        let slowness = view.report(live.host).map_or(live.slowness, |(report, _)| report.load.slowness);
        let runtime = self.agenda.estimator().runtime(live.ready.step, Some(live.input)).on(slowness);
        match live.started {
            Some(started) => runtime.remaining(now - started),
            None => live.due_to_start() - now + runtime.mean,
        }
    }

    /// The ledger has the batch. True if that was the manager's last act.
    pub fn on_recorded(&mut self, cx: &mut Context, batch: &Batch) -> bool {
        for (host, pins) in self.release_inputs(&batch.tasks) {
            pins.chunks(100_000).for_each(|pins| self.send(cx, host, ToHost::Unpin(pins.to_vec())));
        }
        if batch.end.is_some() {
            // A job that did not succeed keeps its files for `retry`.
            let purge = self.progress.tasks.succeeded == self.progress.tasks.total;
            self.hosts_used.iter().for_each(|&host| self.send(cx, host, ToHost::Close { key: self.key, purge }));
        }
        batch.end.is_some()
    }
}
