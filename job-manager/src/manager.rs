//! The job manager: one for each job. It owns the job's tasks and estimates, and talks straight to process nodes.
//!
//! Events only change its state. [`Manager::act`] then does all that follows from them at once, so a burst of results
//! costs one placement pass.
//!
//! Each part owns its own fields, and imports only those before it in this list: `context`, `tasks`, `files`,
//! `growth`, `calls`, `replication`, `checkpoints`, `job`, then `quota`, `reuse` and `recovery`, then `placement`, `correction`, `batches`,
//! `explain` and `outliner`.

mod batches;
mod calls;
mod checkpoints;
mod context;
mod correction;
mod explain;
mod files;
mod growth;
mod job;
mod outliner;
mod placement;
mod quota;
mod recovery;
mod replication;
mod reuse;
mod tasks;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::ids::{Epoch, HostId, StepId, TaskId};
use apollo_shared::model::sharing::{Class, JobRank};
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::stored::record::{Batch, JobRecord, JobState, Recorded};
use apollo_shared::stored::reuse::CachedResult;
use apollo_shared::stored::spec::Hold;
use apollo_shared::stored::spec::{Segment, Submission};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::calls::{Event, Order};
use apollo_shared::wire::client::directory::{DirectoryMatch, VisibilityQuery};
use apollo_shared::wire::client::pools::Backlog;
use apollo_shared::wire::client::rpc::SoleCopies;
use apollo_shared::wire::client::why::Why;
use apollo_shared::wire::forecast::Outline;
use apollo_shared::wire::lookup::Lookups;
use apollo_shared::wire::peer::message::ToManager;
use apollo_shared::wire::peer::quota::{Allowance, Demand};

pub use self::batches::News;
use self::batches::{Recorder, acknowledge};
use self::checkpoints::Checkpoints;
pub use self::context::Context;
use self::correction::Corrector;
use self::explain::{backlog, explain_task};
use self::job::ManagedJob;
use self::outliner::Outliner;
use self::placement::{Dispatcher, Interests, Round, Unmet, Watermarks, needs_watermark};
use self::quota::Quota;
use self::recovery::{Recovery, restore_job};
use self::replication::is_going_for_good;
use self::reuse::CacheLookups;
use self::tasks::Attempt;
use crate::graph::TaskGraph;
use crate::plan::Plan;

/// A job for a host to manage, with all that the ledger knows of it.
#[derive(Clone, Debug)]
pub struct Assignment {
    pub record: JobRecord,
    pub submission: Submission,
    pub segments: Vec<Segment>,
    pub tasks: Recorded,
    pub watermarks: Vec<(StepId, u32)>,
    /// See [`Batch::scope`].
    pub scope: Vec<Range<u32>>,
}

impl Assignment {
    /// A job that has recorded nothing yet.
    pub fn new(record: JobRecord, submission: Submission) -> Self {
        let (segments, tasks, watermarks, scope) = Default::default();
        Self { record, submission, segments, tasks, watermarks, scope }
    }
}

pub struct Manager {
    job: ManagedJob,
    quota: Quota,
    lookups: CacheLookups,
    recovery: Recovery,
    dispatcher: Dispatcher,
    watermarks: Watermarks,
    interests: Interests,
    corrector: Corrector,
    recorder: Recorder,
    outliner: Outliner,
    hold: Hold,
    /// Some step is sandboxed or has checkpoints, so the hosts that the job has used may hold its files.
    has_files: bool,
}

impl Manager {
    /// If the stored job makes no sense, gives the batch that fails it. `is_contested` if several groups had work lately.
    pub fn new(
        cx: &Context,
        Assignment { record, submission, segments, tasks, watermarks, scope }: Assignment,
        is_contested: bool,
    ) -> Result<Self, Box<Batch>> {
        let plan = Plan::new(submission.spec).ok().filter(|plan| plan.spec().files.len() == submission.blobs.len());
        let plan = plan.map(|plan| plan.with_calls(record.calls.as_deref()));
        let Some(plan) = plan.and_then(|plan| plan.grown(segments).ok()).map(Arc::new) else {
            let (cause, at) = ("the stored job is malformed".into(), cx.skew.to_cluster(cx.now));
            return Err(Box::new(Batch::abrupt_end(record.id, record.epoch, cause, at)));
        };
        let has_files = plan.spec().is_executor
            || !plan.spec().files.is_empty()
            || plan.steps().any(|(_, step)| step.is_sandboxed() || step.checkpoint);
        let mut job = ManagedJob::new(cx, &record, scope, TaskGraph::new(cx.now, plan.clone(), &submission.history));
        if record.state.has_ended() {
            job.tasks.stop(record.state, None);
        } else if record.is_repairing {
            // The job waits for other jobs, so no task may start. The ledger takes no state from a repair.
            job.tasks.stop(JobState::Cancelled, None);
        }
        restore_job(cx.now, &mut job, &record, submission.blobs, tasks);
        job.tasks.cancel(&record.dropped);
        if plan.spec().revision > 0 {
            job.release_old_files(cx);
        }
        outliner::expect_inputs(cx, &mut job);
        Ok(Self {
            recovery: Recovery::new(cx, &record, &job.scope, has_files),
            job,
            quota: Quota::new(cx.now, &plan, record.is_rationed, is_contested),
            lookups: CacheLookups::default(),
            dispatcher: Dispatcher::default(),
            watermarks: Watermarks::new(record.initial_watermark, watermarks),
            interests: Interests::default(),
            corrector: Corrector::default(),
            recorder: Recorder::new(&record, cx.tuning.examples),
            outliner: Outliner::default(),
            hold: record.hold,
            has_files,
        })
    }

    /// Dispatches, answers offers, and moves the job towards its end.
    pub fn act(&mut self, cx: &mut Context) {
        let job = &mut self.job;
        job.out.wake_at = None;
        job.tasks.skew = cx.skew;
        job.mind_hold(cx, self.hold);
        if job.calls.is_open {
            job.mind_agent(cx);
        }
        if cx.view.host_count() > cx.view.lasting_count() {
            job.tasks.on_temporary_hosts();
        }
        if self.recovery.awaits_holders(cx, &job.out.hosts_used) {
            return job.out.wake_by(cx.now + cx.tuning.heartbeat / 4);
        }
        if !job.replicator.is_finished() {
            self.recovery.review_hosts(cx, job, self.dispatcher.last_serial());
            job.tasks.unpark_due(cx.now);
            self.recovery.adopt(cx, job);
            job.cancel_tasks(cx.now);
            job.tend_services(cx);
            job.tend_gangs(cx);
            if job.growth.is_replacing() {
                let are_others_quiet = self.recovery.halt_unrecorded(cx, job);
                job.halt_voided(cx.now, are_others_quiet);
            }
            job.checkpoints.act(cx, &job.tasks, &mut job.out);
            job.replicator.replicate(cx, &mut job.tasks, &mut job.files, &mut job.out);
        }
        job.out.send_deferred(cx);
        job.tasks.reorder(cx.now, cx.view.is_disk_pressed() && !job.files.catalog.is_empty());
        self.quota.reclass(cx, &mut job.tasks, &mut job.out);
        self.place(cx);
        self.job.announce_stop(cx);

        let ManagedJob { tasks, files, replicator, checkpoints, out, growth, calls, .. } = &mut self.job;
        calls.report(cx.now, tasks, &mut files.catalog, cx.view);
        let is_done = tasks.graph().waiting() == 0 && !calls.is_open;
        let is_over = (tasks.is_stopped() || is_done) && tasks.attempts().is_empty();
        let is_over = is_over && !growth.is_replacing() && growth.is_recorded(tasks.plan());
        if is_over && !checkpoints.is_copying() && !replicator.is_finished() && replicator.finish(cx, tasks, files, out)
        {
            tasks.journal.hurry(cx.now);
        }
        out.send_deferred(cx);
        if !tasks.is_stopped()
            && let Some(at) = tasks.parked.next_look(cx.now)
        {
            out.wake_by(at);
        }
        let awaited = tasks.parked.first_awaited().or(replicator.awaited()).or(self.recovery.absent_host(cx));
        self.recorder.set_awaited(cx.now, tasks, awaited);
    }

    /// Places the backlog, corrects earlier placements, and tells hosts where the job wants room.
    fn place(&mut self, cx: &mut Context) {
        let Self { job, quota, lookups, recovery, dispatcher, watermarks, interests, corrector, recorder, .. } = self;
        let mut offers = std::mem::take(&mut interests.offers);
        let awaits_hosts = recovery.awaited_until(cx.now, cx.view).inspect(|&until| job.out.wake_by(until)).is_some();
        let mut unmet = Unmet::default();
        if !quota.is_uninformed(cx.now) && !awaits_hosts && !job.tasks.journal.is_full() && !job.growth.is_replacing() {
            let doubted = recovery.first_doubted();
            unmet = Round { job, quota, lookups, dispatcher, watermarks, doubted }.place(cx, &offers);
        }
        dispatcher.look_for_hosts(cx, job, &unmet.unplaced);
        let for_recalled = corrector.review(cx, job, quota, dispatcher, &offers);
        // The room for a task that is on its way back, or waits for its intent, stays on offer until that is sent.
        let for_unsent = job.tasks.unsent().map(|(_, attempt)| (attempt.info.class, attempt.host));
        for (class, host) in for_recalled.into_iter().chain(for_unsent) {
            offers[class].remove(&host).into_iter().for_each(|offer| interests.on_offer(host, offer));
        }
        for class in Class::BOTH {
            unmet.wanted[class].extend(&corrector.wanted[class]);
            let job_rank = quota.job_rank(cx.now, job, class, cx.view);
            interests.declare(cx, &job.out, class, job_rank, &offers[class], &unmet.wanted[class]);
        }
        match quota.awaited_until(cx.now) {
            Some(until) => job.out.wake_by(until),
            None => recorder.set_lack(cx.now, &mut job.tasks, unmet.lack),
        }
        let overdue_at = job.tasks.graph().overdue_at(cx.view.cpus_up());
        if job.tasks.has_backlog() && overdue_at > cx.now {
            job.out.wake_by(overdue_at);
        }
    }

    /// When to call [`Self::act`] if nothing else happens.
    pub fn wake_at(&self) -> Option<Moment> {
        self.job.out.wake_at
    }

    pub fn on_message(&mut self, cx: &Context, from: HostId, message: ToManager) {
        let (now, job) = (cx.now, &mut self.job);
        match message {
            ToManager::Bounced { attempt, fetched, recalled } => {
                self.dispatcher.on_bounced(now, job, attempt, fetched, recalled)
            }
            ToManager::Started { attempt, wait, transfer, requeued } => {
                let actual = Timing { wait, transfer, runtime: Micros::ZERO };
                self.dispatcher.on_started(now, job, attempt, actual, requeued)
            }
            ToManager::Queued { attempt, start_in, fetched } => {
                self.corrector.on_queued(&mut job.tasks, attempt, now + start_in, fetched)
            }
            ToManager::Finished { attempt, actual, exit } => {
                self.outliner.on_finished(now, job.tasks.attempts().get(&attempt), actual);
                // The outputs of a task that ends on a host which is leaving have to be handed over too.
                self.recovery.hosts_changed |= self.has_files && cx.view.record(from).is_some_and(is_going_for_good);
                self.recovery.on_result(now, job, from, attempt, actual, exit)
            }
            ToManager::Offer(offer) => self.interests.on_offer(from, offer),
            ToManager::Classed(attempt, class) => job.tasks.on_classed(now, attempt, class),
            ToManager::Frozen(attempt, is_frozen) => job.tasks.on_frozen(now, attempt, is_frozen),
            ToManager::Unfetched { attempt, failure } => self.dispatcher.on_unfetched(cx, job, from, attempt, failure),
            ToManager::Holding { attempts, lease_generation, is_last } => {
                self.recovery.on_holding(cx, job, from, attempts, is_last.then_some(lease_generation))
            }
            ToManager::Split { run, attempt, task } => job.on_split(now, from, run, attempt, task),
            ToManager::Lending(attempt, is_lending) => job.tasks.on_lending(attempt, is_lending),
            ToManager::Request(attempt, request) => job.on_request(from, attempt, *request),
            ToManager::Probed(attempt, probed) if job.on_agent(attempt, probed.address) => {}
            ToManager::Probed(attempt, probed) => job.on_probed(now, attempt, probed),
            ToManager::Outlook(attempt, outlook) => job.gangs.on_outlook(now, attempt, outlook),
            ToManager::Lapsed => self.recovery.inquire(from),
            ToManager::Checkpointed(attempt, checkpoint) => self.recovery.on_checkpoint(now, job, attempt, checkpoint),
            ToManager::Kept { serial, failure } if Checkpoints::has_ordered(serial) => {
                job.checkpoints.on_kept(now, &mut job.tasks, &mut job.out, serial, failure)
            }
            ToManager::Kept { serial, failure } => {
                job.replicator.on_kept(cx, &mut job.tasks, &mut job.files, serial, failure)
            }
        }
    }

    /// Takes orders from the job's agent. False if it should hang up, since the line is not the job's newest.
    pub fn on_orders(&mut self, now: Moment, line: u32, orders: Vec<Order>) -> bool {
        let is_obeyed = self.job.on_orders(now, line, orders);
        self.quota.on_steps(self.job.tasks.plan());
        is_obeyed
    }

    /// The number of the last line that the job's agent has opened to this manager.
    pub fn line(&self) -> Option<u32> {
        Some(self.job.calls.line.number()).filter(|&number| number > 0)
    }

    pub fn on_hangup(&mut self, now: Moment, line: u32) {
        if line == self.job.calls.line.number() {
            self.job.calls.line.on_broken(now);
        }
    }

    /// What to tell the job's agent, and on which line.
    pub fn take_events(&mut self) -> Option<(u32, Vec<Event>)> {
        self.job.calls.line.take()
    }

    pub fn on_cancel(&mut self) {
        self.job.tasks.stop(JobState::Cancelled, None);
    }

    /// Takes the job's hold and its cancelled tasks, whether they are news or not.
    pub fn on_steered(&mut self, record: &JobRecord) {
        self.hold = record.hold;
        self.on_dropped(&record.dropped);
    }

    /// Cancels single tasks.
    pub fn on_dropped(&mut self, tasks: &[Range<u32>]) {
        self.job.tasks.cancel(tasks);
    }

    /// The messages on their way to or from the host will not arrive. Its attempts may still be running.
    pub fn on_reset(&mut self, now: Moment, host: HostId) {
        self.job.take_back_unsent(now, |_, attempt| attempt.host == host);
        self.job.reset_gangs(now, host);
        self.interests.on_reset(host);
        self.job.checkpoints.on_reset(host);
        self.recovery.on_reset(host, self.job.out.hosts_used.contains(&host));
        self.job.replicator.abandon(|other| other == host);
    }

    pub fn on_hosts_changed(&mut self) {
        self.recovery.hosts_changed = true;
    }

    /// When to call [`Self::take_batch`].
    pub fn batch_due(&self) -> Option<Moment> {
        self.job.tasks.journal.due()
    }

    /// The caller offers the batch to the ledger until it is taken, and takes no other from this manager meanwhile.
    pub fn take_batch(&mut self, now: Moment, view: &dyn ClusterView) -> Batch {
        self.recorder.take_batch(now, &mut self.job, &mut self.watermarks, view)
    }

    /// Call it with each batch.
    pub fn take_news(&mut self) -> News {
        self.recorder.take_news(&mut self.job)
    }

    /// The ledger has the batch. True if that was the job's last.
    pub fn on_recorded(&mut self, cx: &mut Context, batch: &Batch) -> bool {
        acknowledge(cx, &mut self.job, batch);
        self.watermarks.on_recorded(&batch.watermarks);
        self.job.scope.on_recorded(&batch.scope);
        batch.end.is_some()
    }

    /// Whether the manager should act once the ledger has taken a batch: it may have been holding back for that.
    pub fn awaits_ledger(&self) -> bool {
        self.has_backlog()
            || self.interests.has_offers()
            || !self.job.checkpoints.is_empty()
            || !self.job.gangs.is_empty()
            || self.job.tasks.plan().can_grow()
    }

    /// What to ask the ledger now. The answer goes to [`Self::on_cached_results`].
    pub fn take_lookups(&mut self, now: Moment) -> Option<Lookups> {
        self.lookups.take(now, &mut self.job)
    }

    pub fn on_cached_results(&mut self, now: Moment, found: Vec<Option<CachedResult>>) {
        let hosts_before = self.job.out.hosts_used.len();
        self.lookups.on_answer(now, &mut self.job, found);
        if self.job.out.hosts_used.len() > hosts_before {
            self.recovery.on_new_holders();
        }
    }

    /// Which hosts to ask whether they see the submit directory. The answer goes to [`Self::on_surveyed`].
    pub fn take_survey(&mut self) -> Option<VisibilityQuery> {
        self.job.viewers.unsent.take()
    }

    pub fn on_surveyed(&mut self, sights: &[(HostId, DirectoryMatch)]) {
        self.job.viewers.on_surveyed(sights);
    }

    /// Whether the ledger's leader has anything to say of this job's tokens or share.
    pub fn is_sharing(&self) -> bool {
        self.quota.is_sharing()
    }

    /// Whether the leader should get the job's [`Self::demand`] now.
    pub fn take_urgency(&mut self) -> bool {
        self.quota.take_urgency(&self.job.tasks)
    }

    pub fn demand(&mut self, now: Moment, view: &dyn ClusterView) -> Demand {
        self.quota.demand(now, &self.job, view)
    }

    /// True if the manager should act on it.
    pub fn on_allowance(&mut self, allowance: Allowance) -> bool {
        self.quota.on_allowance(allowance)
    }

    pub fn epoch(&self) -> Epoch {
        self.job.out.epoch
    }

    /// Whether all attempts have ended and the results are safe, so that only the ledger has yet to hear.
    pub fn is_ending(&self) -> bool {
        self.job.replicator.is_finished()
    }

    pub fn has_backlog(&self) -> bool {
        self.job.tasks.has_backlog()
    }

    /// Whether the manager should act when some host has room for this class that nobody has claimed.
    pub fn wants_room(&self, class: Class) -> bool {
        let gangs = &self.job.gangs;
        self.interests.hosts(class).next().is_some()
            || (class == Class::Regular && (gangs.is_looking || gangs.waiting().is_some()))
    }

    pub fn job_rank(&self, now: Moment, class: Class, view: &dyn ClusterView) -> JobRank {
        self.quota.job_rank(now, &self.job, class, view)
    }

    /// The hosts whose silence would matter to the job, some more than once.
    pub fn hosts_relied_on(&self) -> impl Iterator<Item = HostId> {
        let holders = self.job.out.hosts_used.iter().take_while(|_| self.has_files);
        holders
            .chain(Class::BOTH.into_iter().flat_map(|class| self.interests.hosts(class)))
            .chain(self.job.viewers.first_few())
            .copied()
            .chain(self.job.tasks.attempts().values().map(|attempt| attempt.host))
            .chain(self.job.gangs.hosts())
            .chain(self.recovery.hosts())
    }

    /// Whether the job still needs a host that is stopping, and waits for its files to be copied.
    pub fn reliance(&self, cx: &Context, host: HostId) -> SoleCopies {
        match self.recovery.hosts_changed || self.job.checkpoints.is_copying_from(&self.job.tasks, host) {
            true => SoleCopies::Copying,
            false => self.job.replicator.reliance(cx, &self.job.tasks, &self.job.files, host),
        }
    }

    /// What a task waits for. `None` unless it waits.
    pub fn explain(&mut self, cx: &mut Context, task: TaskId) -> Option<Why> {
        explain_task(cx, &mut self.job, &self.quota, &self.dispatcher, task)
    }

    /// The ready tasks that more hosts could run.
    pub fn backlog(&mut self, cx: &mut Context) -> Vec<Backlog> {
        self.job.tasks.on_temporary_hosts();
        backlog(cx, &mut self.job, &self.quota, &self.dispatcher)
    }

    /// A summary of the job's remaining work. It is empty if the job is stopping, or its manager only copies files.
    pub fn outline(&mut self, cx: &mut Context) -> Outline {
        match self.job.tasks.is_stopped() {
            true => Outline { job: self.job.out.job, ..Outline::default() },
            false => self.outliner.outline(cx, &self.job),
        }
    }

    /// Says what is wrong, if the manager's state contradicts itself. It must hold after every call. It looks at every
    /// task, so it is for tests and the simulator, and no daemon runs it.
    pub fn check_invariants(&self) -> Result<(), String> {
        let ManagedJob { tasks, out, .. } = &self.job;
        tasks.check_invariants(self.lookups.tasks())?;
        for (id, Attempt { ready, host, .. }) in tasks.attempts() {
            ensure!(!self.is_ending(), "the job is ending while attempt {id} is live");
            ensure!(out.hosts_used.contains(host), "the host of attempt {id} would not hear of the job's end");
            ensure!(id.epoch != out.epoch || self.job.scope.covers(*host), "attempt {id} is outside the job's scope");
            let is_gang = tasks.plan().step(ready.step).is_gang();
            ensure!(is_gang == self.job.gangs.get(*id).is_some(), "attempt {id} and its gang have parted");
            let position = ready.task.0 - tasks.plan().layout(ready.step).tasks.start;
            let is_bound = id.epoch == out.epoch && needs_watermark(tasks.plan().step(ready.step));
            ensure!(!is_bound || self.watermarks.covers(ready.step, position), "attempt {id} is above the watermark");
        }
        Ok(())
    }
}
