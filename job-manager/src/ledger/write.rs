//! The ledger's commands.

use apollo_shared::codec::STORED;
use apollo_shared::ids::{Boot, Epoch, HostId, JobId};
use apollo_shared::record::{
    Batch, Command, HostProfile, HostRecord, JobEnd, JobRecord, JobState, Progress, TaskCounts, TaskState, Verdict,
};
use apollo_shared::time::Moment;
use serde::Serialize;

use super::{Reader, RecordsMut, Result, keys};

/// What those who follow the ledger need to hear of.
#[derive(Clone, Debug)]
pub enum Change {
    Host(HostRecord),
    /// The job's manager has something to do: start, or stop.
    Duty(JobRecord),
    Job(JobId),
}

pub fn apply(records: &mut dyn RecordsMut, command: Command, changes: &mut Vec<Change>) -> Result<Verdict> {
    let mut ledger = Writer { records, changes };
    match command {
        Command::Join { profile, start, rename } => ledger.join(profile, start, rename),
        Command::Submit { key, mut submission, tasks, after, manager, at } => {
            if let Some(id) = ledger.read().value(&keys::job_by_key(key))? {
                return ledger.with_job(id, |_, job| Ok(Verdict::Job(job)));
            }
            let id = JobId(ledger.read().last_job()?.0 + 1);
            let mut job = JobRecord {
                id,
                key,
                name: submission.spec.name.clone(),
                state: JobState::Pending,
                manager,
                epoch: Epoch(1),
                after,
                settled: false,
                cause: None,
                submitted: at,
                ended: None,
                progress: Progress {
                    tasks: TaskCounts { total: tasks, ..TaskCounts::default() },
                    ..Progress::default()
                },
                batches: 0,
            };
            if let Some(refusal) = ledger.await_others(&mut job)? {
                return Ok(refusal);
            }
            submission.history = ledger.read().history(submission.spec.signatures())?;
            ledger.put(keys::LAST_JOB, &id)?;
            ledger.put(&keys::job_by_key(key), &id)?;
            ledger.put(&keys::submission(id), &submission)?;
            ledger.assign(job)
        }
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
    }
}

struct Writer<'a> {
    records: &'a mut dyn RecordsMut,
    changes: &'a mut Vec<Change>,
}

impl Writer<'_> {
    fn read(&self) -> Reader<'_> {
        Reader(self.records)
    }

    fn put(&mut self, key: &[u8], value: &impl Serialize) -> Result<()> {
        self.records.put(key, &STORED.encode(value))
    }

    fn with_job(&mut self, id: JobId, then: impl FnOnce(&mut Self, JobRecord) -> Result<Verdict>) -> Result<Verdict> {
        match self.read().job(id)? {
            Some(job) => then(self, job),
            None => Ok(Verdict::Refused(format!("there is no job {id}"))),
        }
    }

    fn save(&mut self, job: &JobRecord) -> Result<()> {
        if job.settled {
            self.records.remove(&keys::managed(job.manager, job.id))?;
        }
        self.changes.push(Change::Job(job.id));
        self.put(&keys::job(job.id), job)
    }

    /// Saves a job and tells its manager's host.
    fn assign(&mut self, job: JobRecord) -> Result<Verdict> {
        self.put(&keys::managed(job.manager, job.id), &job.id)?;
        self.save(&job)?;
        self.changes.push(Change::Duty(job.clone()));
        Ok(Verdict::Job(job))
    }

    fn join(&mut self, mut profile: HostProfile, start: u64, rename: bool) -> Result<Verdict> {
        let known: Option<(HostId, u64)> = self.read().value(&keys::host_by_key(profile.key))?;
        let before = known.map(|(id, _)| self.read().host(id)).transpose()?.flatten();
        if let Some(host) = before.clone().filter(|_| known.is_some_and(|(_, last)| last == start)) {
            return Ok(Verdict::Joined(host));
        }
        let last: HostId = self.read().value(keys::LAST_HOST)?.unwrap_or_default();
        let id = known.map_or(HostId(last.0 + 1), |(id, _)| id);
        let wanted = profile.name.clone();
        for suffix in 2.. {
            match self.read().value::<HostId>(&keys::host_by_name(&profile.name))? {
                Some(other) if other != id && rename => profile.name = format!("{wanted}-{suffix}"),
                Some(other) if other != id => {
                    return Ok(Verdict::Refused(format!(
                        "another host is named `{wanted}`; choose another with --name"
                    )));
                }
                _ => break,
            }
        }
        if let Some(before) = &before {
            self.records.remove(&keys::host_by_name(&before.profile.name))?;
        }
        let host = HostRecord { id, boot: Boot(before.map_or(1, |before| before.boot.0 + 1)), profile };
        self.put(keys::LAST_HOST, &last.max(id))?;
        self.put(&keys::host_by_key(host.profile.key), &(id, start))?;
        self.put(&keys::host_by_name(&host.profile.name), &id)?;
        self.put(&keys::host(id), &host)?;
        self.changes.push(Change::Host(host.clone()));

        // The managers that the host had died with its last daemon.
        for mut job in self.read().managed_by(id)? {
            job.epoch.0 += 1;
            self.assign(job)?;
        }
        Ok(Verdict::Joined(host))
    }

    /// Leaves in `job.after` the jobs that have yet to succeed, or refuses if one of them never will.
    fn await_others(&mut self, job: &mut JobRecord) -> Result<Option<Verdict>> {
        let mut open = Vec::new();
        for &id in &job.after {
            let refusal = match self.read().job(id)?.map(|other| other.state) {
                None => format!("there is no job {id} to run after"),
                Some(JobState::Failed | JobState::Cancelled) => {
                    format!("job {id} did not succeed, so nothing can run after it")
                }
                Some(JobState::Succeeded) => continue,
                Some(JobState::Pending | JobState::Running) => {
                    open.push(id);
                    continue;
                }
            };
            return Ok(Some(Verdict::Refused(refusal)));
        }
        for &id in &open {
            self.put(&keys::dependant(id, job.id), &job.id)?;
        }
        job.after = open;
        Ok(None)
    }

    fn record(&mut self, mut job: JobRecord, batch: Batch) -> Result<()> {
        if batch.number != job.batches || job.settled {
            return Ok(());
        }
        for task in &batch.tasks {
            self.put(&keys::task(job.id, task.task), task)?;
        }
        self.put(&keys::batch(job.id, job.batches), &batch.tasks.iter().map(|task| task.task).collect::<Vec<_>>())?;
        for (step, experience) in batch.end.iter().flat_map(|end| &end.learnt) {
            self.put(&keys::history(*step), experience)?;
        }
        job.batches += 1;
        job.progress = batch.progress;
        job.settled = batch.end.is_some();
        match batch.end {
            // The cancel came first, and was acknowledged.
            _ if job.state == JobState::Cancelled => job.progress.tasks.cancel_rest(),
            Some(end) => return self.end(job, end).map(drop),
            None if !batch.tasks.is_empty() => job.state = JobState::Running,
            None => {}
        }
        self.save(&job)
    }

    fn cancel(&mut self, mut job: JobRecord, at: Moment) -> Result<Verdict> {
        if !job.state.has_ended() {
            // A job that waits for others has no manager yet.
            job.settled = !job.after.is_empty();
            job = self.end(job, JobEnd { state: JobState::Cancelled, cause: None, at, learnt: Vec::new() })?;
            self.changes.push(Change::Duty(job.clone()));
        }
        Ok(Verdict::Job(job))
    }

    /// Ends a job, and starts or cancels those that wait for it.
    fn end(&mut self, job: JobRecord, end: JobEnd) -> Result<JobRecord> {
        let at = end.at;
        let job = self.mark_ended(job, end)?;
        let mut ended = vec![(job.id, job.state)];
        while let Some((id, state)) = ended.pop() {
            let (from, to) = (keys::dependant(id, JobId(0)), keys::dependant(id, JobId(u64::MAX)));
            for waiting in self.read().values(&from, &to, usize::MAX)? {
                self.records.remove(&keys::dependant(id, waiting))?;
                let Some(mut waiting) = self.read().job(waiting)?.filter(|job| !job.state.has_ended()) else {
                    continue;
                };
                if state == JobState::Succeeded {
                    waiting.after.retain(|&awaited| awaited != id);
                    self.assign(waiting)?;
                } else {
                    let cause = Some(format!("it was to run after job {id}, which did not succeed"));
                    waiting.settled = true;
                    let waiting =
                        self.mark_ended(waiting, JobEnd { state: JobState::Cancelled, cause, at, learnt: Vec::new() })?;
                    ended.push((waiting.id, waiting.state));
                }
            }
        }
        Ok(job)
    }

    fn mark_ended(&mut self, mut job: JobRecord, end: JobEnd) -> Result<JobRecord> {
        (job.state, job.cause, job.ended) = (end.state, end.cause, Some(end.at));
        job.progress.tasks.cancel_rest();
        job.progress.expected_end = None;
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
            JobState::Pending | JobState::Running => {
                return Ok(Verdict::Refused(format!("job {id} has not ended; wait for it or cancel it first")));
            }
            JobState::Failed | JobState::Cancelled => {}
        }
        if let Some(refusal) = self.await_others(&mut job)? {
            return Ok(refusal);
        }
        let (mut again, mut succeeded) = (Vec::new(), 0);
        self.read().visit_tasks(id, |task| {
            if task.state == TaskState::Succeeded && !task.incomplete { succeeded += 1 } else { again.push(task) }
        })?;
        for mut task in again {
            (task.state, task.retries_spent, task.incomplete) = (TaskState::Waiting, 0, false);
            task.outputs.clear();
            self.put(&keys::task(id, task.task), &task)?;
        }
        self.records.remove(&keys::managed(job.manager, id))?;
        job.progress.tasks = TaskCounts { total: job.progress.tasks.total, succeeded, ..TaskCounts::default() };
        let epoch = Epoch(epoch.0 + 1);
        self.assign(JobRecord {
            state: JobState::Pending,
            manager,
            epoch,
            settled: false,
            cause: None,
            ended: None,
            ..job
        })
    }
}
