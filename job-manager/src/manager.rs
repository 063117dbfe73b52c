//! The job manager: one for each job. It owns the DAG and the estimates, and talks straight to process nodes.
//!
//! Events only change its state. [`Manager::act`] then does all that follows from them at once, so a burst of results
//! costs one placement pass.

mod attempts;
mod backlog;
mod catalog;
mod dag;
mod dispatch;
mod estimator;
mod journal;
mod placement;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_shared::ids::{AttemptId, Epoch, FileId, HostId, JobId, JobKey, TaskId};
use apollo_shared::message::{Body, Message, Offer, ToHost, ToManager};
use apollo_shared::record::{Batch, Ending, JobEnd, JobRecord, JobState, Progress, TaskCounts, TaskRecord};
use apollo_shared::spec::Submission;
use apollo_shared::time::{Micros, Moment, Timing};
use apollo_shared::view::ClusterView;
use fastrand::Rng;
use rustc_hash::FxHashMap;

use self::backlog::{Backlog, Ready};
use self::catalog::{Catalog, Locality};
use self::dag::{Dag, Released};
pub use self::estimator::DEFAULT_ESTIMATE;
use self::estimator::Estimator;
use self::journal::Journal;
use crate::plan::Plan;

/// Working out the paths again takes time in proportion to the steps, so a large job does it less often.
const REORDER_GAP_PER_STEP: Micros = Micros(100);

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
    started: bool,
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

    dag: Dag,
    backlog: Backlog,
    estimator: Estimator,
    next_reorder: Moment,
    catalog: Catalog,
    localities: FxHashMap<TaskId, Locality>,
    live: BTreeMap<AttemptId, Live>,
    serial: u64,

    offers: BTreeMap<HostId, Offer>,
    interests: BTreeSet<HostId>,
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
            let end =
                Some(JobEnd { state: JobState::Failed, cause: Some("the stored job is malformed".into()), at: now });
            let JobRecord { id: job, epoch, batches: number, progress, .. } = record;
            return Err(Box::new(Batch { job, epoch, number, tasks: Vec::new(), progress, end }));
        };
        let (mut released, mut estimator) = (Released::default(), Estimator::new(&plan));
        let counts = TaskCounts { total: plan.task_count(), ..TaskCounts::default() };
        let mut manager = Self {
            job: record.id,
            key: record.key,
            epoch: record.epoch,
            phase: Phase::Running,
            stop: None,
            progress: Progress { tasks: counts, ..record.progress },
            dag: Dag::new(&plan, &mut released),
            backlog: Backlog::new(&plan, &estimator.longest_paths(&plan)),
            estimator,
            next_reorder: now,
            catalog: Catalog::new(record.key),
            localities: FxHashMap::default(),
            live: BTreeMap::new(),
            serial: 0,
            offers: BTreeMap::new(),
            interests: BTreeSet::new(),
            recheck: None,
            hosts_used: BTreeSet::new(),
            unsynced: BTreeSet::new(),
            journal: Journal::default(),
            next_batch: record.batches,
            plan: Arc::new(plan),
        };
        for (position, blob) in (0..).zip(submission.blobs) {
            manager.catalog.add(FileId::submitted(position), blob, submission.origin, None);
            manager.hosts_used.insert(submission.origin);
        }
        for (step, _) in manager.plan.steps().filter(|&(step, _)| manager.dag.is_free(step)) {
            manager.backlog.push(step, manager.plan.layout(step).tasks.clone(), now);
        }
        manager.on_released(now, released);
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
        self.backlog.len() > 0 && self.stop.is_none()
    }

    /// When to call [`Self::act`] if nothing else happens.
    pub fn wake_at(&self) -> Option<Moment> {
        self.recheck
    }

    pub fn on_message(&mut self, now: Moment, from: HostId, message: ToManager) {
        match message {
            ToManager::Bounced { attempt, fetched } => {
                if let Some(live) = self.live.get(&attempt).filter(|live| !live.started) {
                    if fetched {
                        self.catalog.on_fetched(&self.plan.input_files(live.ready.task), live.host);
                    }
                    self.progress.corrections.bounced += u64::from(self.stop.is_none());
                    self.on_bounced(attempt);
                }
            }
            ToManager::Started { attempt, wait, transfer, requeued } => {
                if let Some(live) = self.live.get(&attempt) {
                    self.catalog.on_fetched(&self.plan.input_files(live.ready.task), live.host);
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
        let lost: Vec<_> =
            self.live.iter().filter(|(_, live)| live.host == host).map(|(&id, &live)| (id, live)).collect();
        for (attempt, live) in lost {
            match self.journal.get(live.ready.task).and_then(|record| record.attempts.last()).filter(|_| live.started) {
                Some(last) => {
                    let actual = Timing { runtime: now - last.started, ..last.actual };
                    self.on_finished(now, attempt, actual, Ending::Lost.into());
                }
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
        if self.estimator.has_drifted() && cx.now >= self.next_reorder {
            self.backlog.reorder(&self.estimator.longest_paths(&self.plan));
            self.next_reorder = cx.now + REORDER_GAP_PER_STEP * self.plan.spec().steps.len() as u64;
        }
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
        let end = (self.phase == Phase::Ending && self.journal.is_empty()).then(|| match &self.stop {
            Some(stop) => JobEnd { state: stop.state, cause: stop.cause.clone(), at: now },
            None if self.progress.tasks.failed > 0 => JobEnd { state: JobState::Failed, cause: None, at: now },
            None => JobEnd { state: JobState::Succeeded, cause: None, at: now },
        });
        self.progress.expected_end = self.estimator.is_informed().then(|| now + self.time_left(now, view));
        self.next_batch += 1;
        Batch { job: self.job, epoch: self.epoch, number: self.next_batch - 1, tasks, progress: self.progress, end }
    }

    /// The longer of the longest path, and the work left over all the cluster's CPUs.
    fn time_left(&self, now: Moment, view: &dyn ClusterView) -> Micros {
        let (mut path, mut work) = (self.backlog.longest_path(), self.estimator.work());
        for live in self.live.values() {
            let step = live.ready.step;
            let spent = (now - live.dispatched - live.predicted.wait - live.predicted.transfer)
                .min(self.estimator.runtime(step));
            path = path.max(self.backlog.path(step) - spent);
            work = work - self.plan.step(step).cpus.work(spent);
        }
        path.max(view.cpus_up().time_for(work))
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
