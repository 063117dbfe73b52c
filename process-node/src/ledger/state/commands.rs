//! Applies commands, and has the rules for those that change jobs.

use std::ops::Range;

use apollo_job_manager::plan::Plan;
use apollo_shared::codec::STORED;
use apollo_shared::model::ids::{Epoch, HostId, JobId, LeaseGeneration, TaskId};
use apollo_shared::model::ranges;
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{
    Batch, Command, Ending, HostRecord, JobEnd, JobRecord, JobState, Presence, Progress, Submit, TaskCounts, TaskState,
    Verdict,
};
use serde::Serialize;

use super::dependencies::Obstacle;
use super::{Change, Reader, RecordsMut, Result, Writer, keys, prune};

/// A job's record is rewritten with each batch, so its list of cancelled task ranges has to stay small.
const MOST_DROPPED_RANGES: usize = 4_096;
const TASKS_AT_ONCE: usize = 4_096;

pub fn apply(records: &mut dyn RecordsMut, command: Command, changes: &mut Vec<Change>) -> Result<Verdict> {
    let mut ledger = Writer { records, changes };
    match command {
        Command::Join { profile, id, boot, rename } => ledger.join(profile, id, boot, rename),
        Command::Presence { host, lease_generation, presence } => ledger.set_presence(host, lease_generation, presence),
        Command::Drain { host, is_draining } => ledger.change_host(host, |host| host.is_draining = is_draining),
        Command::Forget(host) => ledger.forget(host),
        Command::Submit(submit) => ledger.submit(*submit),
        Command::Apply(submit) => ledger.revise(*submit),
        Command::Update(job, update) => ledger.with_job(job, |ledger, job| ledger.update(job, *update)),
        Command::Label(host, changes) => ledger.relabel(host, changes),
        Command::Record(batches) => {
            let mut deposed = Vec::new();
            for batch in batches {
                match ledger.read().job(batch.job)? {
                    Some(job) if job.epoch == batch.epoch => ledger.record(job, batch)?,
                    _ => deposed.push(batch.job),
                }
            }
            Ok(Verdict::Recorded { deposed })
        }
        Command::Cancel { job, at } => ledger.with_job(job, |ledger, job| ledger.cancel(job, at)),
        Command::Retry { job, epoch, manager } => ledger.with_job(job, |ledger, job| ledger.retry(job, epoch, manager)),
        Command::Takeover { job, epoch, manager } => match ledger.read().job(job)? {
            Some(job) if job.epoch == epoch && job.needs_manager() => {
                let last_manager = Some(job.manager).filter(|&last| last != manager);
                ledger.move_job(JobRecord { last_manager, ..job }, manager)
            }
            _ => Ok(Verdict::Done),
        },
        Command::Repair { job, epoch, manager } => match ledger.read().job(job)? {
            Some(job) if job.epoch == epoch && !job.has_manager() => {
                ledger.reassign(JobRecord { is_repairing: true, ..job }, manager)
            }
            _ => Ok(Verdict::Done),
        },
        Command::Retain(retention) => ledger.put(keys::RETENTION, &retention).map(|()| Verdict::Done),
        Command::Prune(ended) => ledger.prune(ended),
        Command::Group(name, group) => ledger.set_group(name, group),
        Command::Drop(job, tasks) => ledger.with_job(job, |ledger, job| ledger.drop_tasks(job, tasks)),
        Command::Fetched(ended) => ledger.mark_fetched(ended),
        Command::LogHolder { host, log_holder } => ledger.change_host(host, |host| host.log_holder = Some(log_holder)),
        Command::DropHost(host) => ledger.drop_host(host),
        Command::AddPool(settings) => ledger.add_pool(*settings),
        Command::RemovePool(pool) => ledger.remove_pool(pool),
        Command::Forecasts(jobs) => {
            for (job, forecasts) in jobs {
                ledger.read().job(job)?.map(|_| ledger.put(&keys::forecasts(job), &forecasts)).transpose()?;
            }
            Ok(Verdict::Done)
        }
    }
}

/// Makes a possibly outdated copy fit to be the ledger. Hosts may have seen later numbers than it has, so every counter
/// leaps past them, and by means of `now` also past those of an earlier recovery. Returns an unused host id.
pub fn recover(records: &mut dyn RecordsMut, now: Moment) -> Result<HostId> {
    const LEAP: u32 = 10_000;
    let leap = |number: u32| number.saturating_add(LEAP).max((now.0 / 1_000_000) as u32);
    let mut ledger = Writer { records, changes: &mut Vec::new() };
    let last_host: HostId = ledger.read().value(keys::LAST_HOST)?.unwrap_or_default();
    let free = HostId(last_host.0.saturating_add(100 * LEAP));
    ledger.put(keys::LAST_HOST, &free)?;
    ledger.put(keys::LAST_JOB, &JobId(ledger.read().last_job()?.0.saturating_add(100 * u64::from(LEAP))))?;
    ledger.skip_member_numbers()?;
    ledger.put(keys::ROSTER, &ledger.read().roster_version()?.saturating_add(u32::MAX.into()).max(now.0))?;
    for host in ledger.read().hosts()? {
        let (id, lease_generation) = (host.id, LeaseGeneration(leap(host.lease_generation.0)));
        ledger.save_host(HostRecord { lease_generation, presence: Presence::Lost, ..host })?;
        for job in ledger.read().managed_by(id)? {
            // The scope may have grown since, so the job's managers ask every host from now on.
            ledger.records.remove(&keys::scope(job.id))?;
            ledger.reassign(JobRecord { epoch: Epoch(leap(job.epoch.0)), ..job }, id)?;
        }
    }
    Ok(free)
}

impl Writer<'_> {
    pub fn read(&self) -> Reader<'_> {
        Reader(self.records)
    }

    pub fn put(&mut self, key: &[u8], value: &impl Serialize) -> Result<()> {
        self.records.put(key, &STORED.encode(value))
    }

    fn with_job(&mut self, id: JobId, then: impl FnOnce(&mut Self, JobRecord) -> Result<Verdict>) -> Result<Verdict> {
        match self.read().job(id)? {
            Some(job) => then(self, job),
            None => Ok(Verdict::Refused(format!("there is no job {id}"))),
        }
    }

    pub(super) fn save(&mut self, job: &JobRecord) -> Result<()> {
        if !job.needs_manager() {
            self.records.remove(&keys::managed(job.manager, job.id))?;
        }
        prune::ended(job).map(|ended| self.list_ended(ended, true)).transpose()?;
        self.changes.push(Change::Job(job.id));
        self.put(&keys::job(job.id), job)
    }

    /// Saves a job, and tells the host of its manager.
    pub(super) fn assign(&mut self, mut job: JobRecord) -> Result<Verdict> {
        job.is_rationed = self.read().groups_summary()?.has_quota;
        self.put(&keys::managed(job.manager, job.id), &job.id)?;
        self.save(&job)?;
        self.changes.push(Change::Duty(job.manager, job.clone()));
        Ok(Verdict::Job(job))
    }

    /// Gives the job to a new manager, perhaps on the same host, under a new epoch.
    pub fn reassign(&mut self, job: JobRecord, manager: HostId) -> Result<Verdict> {
        self.move_job(JobRecord { last_manager: None, ..job }, manager)
    }

    fn move_job(&mut self, job: JobRecord, manager: HostId) -> Result<Verdict> {
        let (before, epoch) = (job.manager, Epoch(job.epoch.0.saturating_add(1)));
        let job = JobRecord { manager, epoch, ..job };
        self.records.remove(&keys::managed(before, job.id))?;
        if !job.is_repairing {
            self.put(&keys::fence(job.id), &(job.id, job.epoch))?;
        }
        if before != manager {
            self.changes.push(Change::Duty(before, job.clone()));
        }
        self.assign(job)
    }

    fn submit(&mut self, submit: Submit) -> Result<Verdict> {
        let Submit { key, mut submission, tasks, after, manager, input_holders, initial_watermark, at } = submit;
        if let Some(id) = self.read().value(&keys::job_by_key(key))? {
            return self.with_job(id, |_, job| Ok(Verdict::Job(job)));
        }
        let id = JobId(self.read().last_job()?.0 + 1);
        let mut job = JobRecord {
            id,
            key,
            name: submission.spec.name.clone(),
            group: submission.spec.group().into(),
            user: submission.spec.user.clone(),
            state: JobState::Pending,
            manager,
            epoch: Epoch(1),
            last_manager: None,
            after,
            after_any: submission.spec.after_any.clone(),
            conditions: submission.spec.conditions.clone(),
            hold: submission.spec.hold,
            updates: 0,
            settled: false,
            is_repairing: false,
            cause: None,
            submitted: at,
            ended: None,
            progress: Progress { tasks: TaskCounts { total: tasks, ..TaskCounts::default() }, ..Progress::default() },
            batches: 0,
            segments: 0,
            calls: submission.spec.is_executor.then(Vec::new),
            revision: submission.spec.has_services().then_some(0),
            software: Vec::new(),
            input_holders,
            initial_watermark,
            is_rationed: false,
            dropped: Vec::new(),
            annotations: submission.spec.launch.as_ref().map(|options| Box::new(options.annotations.clone())),
            single_copy: None,
            is_fetched: false,
        };
        self.await_namesakes(&mut job)?;
        // A script that submits a chain of jobs must not fail just because one of them fails early, so the job is cancelled.
        let failed = match self.await_others(&mut job)? {
            Some(Obstacle::Unmet(other)) if job.annotations.is_some() => Some(other),
            Some(obstacle) => return Ok(obstacle.refusal()),
            None => None,
        };
        self.number_members(&mut job, &mut submission)?;
        submission.history = self.read().history(submission.spec.history_keys())?;
        self.list_software(&mut job, &submission)?;
        self.put(keys::LAST_JOB, &id)?;
        self.put(&keys::job_by_key(key), &id)?;
        self.put(&keys::submission(id), &submission)?;
        if !job.after.is_empty() && !submission.blobs.is_empty() {
            self.list_inputs(&job)?;
        }
        match failed {
            Some(other) => self.cancel_dependant(job, other, at).map(Verdict::Job),
            None => self.assign(job),
        }
    }

    fn record(&mut self, mut job: JobRecord, mut batch: Batch) -> Result<()> {
        if let Some(end) = batch.end.as_ref().filter(|end| end.is_abrupt) {
            return self.abort(job, end.clone());
        }
        if batch.number != job.batches || !job.needs_manager() {
            return Ok(());
        }
        self.add_segments(&mut job, &batch.segments)?;
        self.add_calls(&mut job, &batch)?;
        for task in batch.tasks.iter_mut().filter(|task| task.has_blank()) {
            *task = task.filled_in(self.read().value(&keys::task(job.id, task.task))?.as_ref());
        }
        let mut sorted =
            Vec::from_iter(batch.tasks.iter().map(|it| (it, ranges::contains(&batch.summarised, it.task.0))));
        sorted.sort_by_key(|(task, _)| task.task);
        self.put_tasks(job.id, &sorted)?;
        for task in &batch.tasks {
            // A repair only moves files, so its records must not displace a newer cached result.
            if let Some((_, Some(cache_key))) = task.basis().filter(|_| !job.is_repairing) {
                self.put(&keys::cached(cache_key), &(job.id, task.task))?;
            }
        }
        self.put(&keys::batch(job.id, job.batches), &batch.tasks.iter().map(|task| task.task).collect::<Vec<_>>())?;
        for watermarks in &batch.watermarks {
            self.put(&keys::watermarks(job.id, watermarks.0), watermarks)?;
        }
        if !batch.scope.is_empty() {
            let mut scope = self.read().scope(job.id)?;
            ranges::unite(&mut scope, batch.scope);
            self.put(&keys::scope(job.id), &scope)?;
        }
        (job.batches, job.input_holders) = (job.batches + 1, batch.input_holders);
        if let Some(JobEnd { file_locations, .. }) = &batch.end {
            self.set_file_locations(job.id, file_locations)?;
            job.single_copy.clone_from(&file_locations.single_copy);
        }
        if job.is_repairing {
            job.is_repairing = batch.end.is_none();
            return self.save(&job);
        }
        if let Some(JobEnd { learnt, .. }) = batch.end.as_ref().filter(|end| !end.learnt.is_empty()) {
            learnt.iter().try_for_each(|(step, learnt)| self.put(&keys::history(*step), &(learnt, job.id)))?;
            self.put(&keys::updated_histories(job.id), &learnt.iter().map(|(step, _)| step).collect::<Vec<_>>())?;
        }
        self.release_members(&job, &batch.tasks)?;
        job.progress = batch.progress;
        job.settled = batch.end.is_some();
        match batch.end {
            // The job has ended already: a cancel was acknowledged first, or an earlier manager failed.
            end if job.state.has_ended() => {
                job.progress.tasks.cancel_rest();
                end.map(|end| self.release(&job, end.at)).transpose()?;
            }
            Some(end) => return self.end(job, end).map(drop),
            None if !batch.tasks.is_empty() && job.state == JobState::Pending => {
                job.state = JobState::Running;
                self.release(&job, job.submitted)?;
            }
            None => {}
        }
        match batch.supersession {
            Some(supersession) => self.supersede(job, supersession),
            None => self.save(&job),
        }
    }

    /// Handles a manager that has failed. The job fails, and one more manager gets the chance to stop its tasks and
    /// secure its results. If that one fails too, hosts learn from their lease grants that the job is over.
    fn abort(&mut self, mut job: JobRecord, end: JobEnd) -> Result<()> {
        let manager = job.manager;
        match job.state.has_ended() {
            _ if !job.has_manager() => Ok(()),
            _ if job.is_repairing => self.save(&JobRecord { is_repairing: false, ..job }),
            false => self.end(job, end).and_then(|job| self.reassign(job, manager)).map(drop),
            true if job.cause.is_none() => self.reassign(JobRecord { cause: end.cause, ..job }, manager).map(drop),
            true => {
                job.settled = true;
                self.save(&job)?;
                self.release(&job, end.at)
            }
        }
    }

    fn cancel(&mut self, mut job: JobRecord, at: Moment) -> Result<Verdict> {
        if !job.state.has_ended() {
            // A job that waits for others has no manager to stop its tasks, so it is settled at once.
            job.settled = !job.after.is_empty();
            job = self.end(job, JobEnd::bare(JobState::Cancelled, None, at))?;
            self.changes.push(Change::Duty(job.manager, job.clone()));
        }
        Ok(Verdict::Job(job))
    }

    fn drop_tasks(&mut self, mut job: JobRecord, tasks: Vec<Range<u32>>) -> Result<Verdict> {
        if job.state.has_ended() {
            return Ok(Verdict::Job(job));
        }
        ranges::unite(&mut job.dropped, tasks);
        if job.dropped.len() > MOST_DROPPED_RANGES {
            let advice = "cancel runs of neighbours, or the whole job";
            return Ok(Verdict::Refused(format!("a job can have {MOST_DROPPED_RANGES} gaps at most; {advice}")));
        }
        self.save(&job)?;
        self.changes.push(Change::Duty(job.manager, job.clone()));
        Ok(Verdict::Job(job))
    }

    pub(super) fn end(&mut self, job: JobRecord, end: JobEnd) -> Result<JobRecord> {
        let at = end.at;
        let job = self.mark_ended(job, end)?;
        self.release(&job, at).map(|()| job)
    }

    pub(super) fn mark_ended(&mut self, mut job: JobRecord, end: JobEnd) -> Result<JobRecord> {
        (job.state, job.cause, job.ended) = (end.state, end.cause, Some(end.at));
        job.progress.tasks.cancel_rest();
        job.progress = Progress { awaited: None, lack: None, frozen: 0, ..job.progress };
        self.save(&job)?;
        Ok(job)
    }

    fn retry(&mut self, mut job: JobRecord, epoch: Epoch, manager: HostId) -> Result<Verdict> {
        let id = job.id;
        match job.state {
            _ if job.epoch != epoch => return Ok(Verdict::Job(job)),
            JobState::Succeeded => {
                return Ok(Verdict::Refused(format!("job {id} succeeded, so there is nothing to retry")));
            }
            _ if job.calls.is_some() => {
                return Ok(Verdict::Refused(format!(
                    "job {id} is a Python executor's, and only its client had its calls"
                )));
            }
            JobState::Pending | JobState::Running => {
                return Ok(Verdict::Refused(format!("job {id} has not ended; wait for it or cancel it first")));
            }
            JobState::Failed | JobState::Cancelled => {}
        }
        if let Some(obstacle) = self.await_others(&mut job)? {
            return Ok(obstacle.refusal());
        }
        let (mut again, mut kept) =
            (Vec::new(), TaskCounts { total: job.progress.tasks.total, ..TaskCounts::default() });
        let plan = self.read().submission(id)?.and_then(|submission| Plan::new(submission.spec).ok());
        let first_builtin = plan.map_or(TaskId(u32::MAX), |plan| plan.first_builtin_task());
        self.read().visit_tasks(id, |task| {
            if task.state == TaskState::Succeeded && !task.incomplete {
                kept.succeeded += u32::from(task.task < first_builtin);
                kept.reused += u32::from(task.reuse().is_some());
            } else {
                again.push(task);
            }
        })?;
        for task in &mut again {
            if std::mem::take(&mut task.incomplete) {
                (task.has_succeeded, task.outputs, task.holders) = (false, Vec::new(), Vec::new());
                task.revoke(&Ending::Superseded);
            }
            (task.state, task.retries_spent, task.crashes, task.host_errors, task.cause) =
                (TaskState::Waiting, 0, 0, 0, None);
            task.replica.iter_mut().for_each(|replica| (replica.short_runs, replica.failed_starts) = (0, 0));
        }
        for part in again.chunks(TASKS_AT_ONCE) {
            self.put_tasks(id, &Vec::from_iter(part.iter().map(|task| (task, false))))?;
        }
        prune::ended(&job).map(|ended| self.list_ended(ended, false)).transpose()?;
        job.progress.tasks = kept;
        let job = JobRecord {
            state: JobState::Pending,
            settled: false,
            is_repairing: false,
            cause: None,
            ended: None,
            dropped: Vec::new(),
            hold: Default::default(),
            single_copy: None,
            is_fetched: false,
            ..job
        };
        self.reassign(job, manager)
    }
}
