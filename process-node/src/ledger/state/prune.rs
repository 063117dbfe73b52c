//! Keeps the list of settled jobs, and removes those that are past their retention.

use apollo_shared::model::estimate::StepHistory;
use apollo_shared::model::ids::{HistoryKey, JobId, StepId, TaskId};
use apollo_shared::stored::record::{Ended, JobRecord, TaskRecord, Verdict};

use super::{Change, Result, Writer, keys};

/// One command removes at most this many records, so that it does not hold up other commands for long.
const AT_ONCE: usize = 10_000;
const TASK_BYTES_AT_ONCE: usize = 1 << 20;

pub(super) fn ended(job: &JobRecord) -> Option<Ended> {
    job.ended.filter(|_| job.settled).map(|at| Ended { at, job: job.id })
}

impl Writer<'_> {
    pub(super) fn list_ended(&mut self, ended: Ended, is_listed: bool) -> Result<()> {
        let key = keys::ended(ended);
        if self.records.get(&key)?.is_some() == is_listed {
            return Ok(());
        }
        let count: u64 = self.read().value(keys::ENDED)?.unwrap_or_default();
        self.put(keys::ENDED, &if is_listed { count + 1 } else { count.saturating_sub(1) })?;
        if is_listed { self.put(&key, &ended) } else { self.records.remove(&key) }
    }

    /// Removes a page of a job's tasks, and the cached results that point to them. Returns true if no task is left.
    fn prune_tasks(&mut self, job: JobId) -> Result<bool> {
        let (from, to) = (keys::task(job, TaskId(0)), keys::task(job, TaskId(u32::MAX)));
        let page: Vec<TaskRecord> = self.read().values(&from, &to, TASK_BYTES_AT_ONCE)?;
        for task in &page {
            let own = task.attempts.iter().filter_map(|attempt| attempt.info.cache_key);
            for key in own.chain(task.reused.map(|reuse| reuse.cache_key)).map(keys::cached) {
                if self.read().value(&key)? == Some((job, task.task)) {
                    self.records.remove(&key)?;
                }
            }
        }
        self.records.remove_range(&from, &to, page.len())?;
        Ok(self.read().values::<TaskRecord>(&from, &to, 1)?.is_empty())
    }

    pub(super) fn prune(&mut self, listed: Ended) -> Result<Verdict> {
        let id = listed.job;
        if let Some(job) = self.read().job(id)? {
            if ended(&job) != Some(listed) {
                return Ok(Verdict::Done);
            }
            for step in self.read().value::<Vec<HistoryKey>>(&keys::updated_histories(id))?.unwrap_or_default() {
                if self.read().value::<(StepHistory, JobId)>(&keys::history(step))?.is_some_and(|(_, by)| by == id) {
                    self.records.remove(&keys::history(step))?;
                }
            }
            self.unlist_software(&job)?;
            let own = [
                keys::job,
                keys::submission,
                keys::updated_histories,
                keys::fence,
                keys::file_locations,
                keys::forecasts,
                keys::scope,
            ]
            .map(|key| key(id));
            for key in own.iter().chain(&[keys::job_by_key(job.key), keys::managed(job.manager, id)]) {
                self.records.remove(key)?;
            }
            self.forget_members(&job)?;
            self.changes.push(Change::Job(id));
        }
        let mut left = if self.prune_tasks(id)? { AT_ONCE } else { 0 };
        for (from, to) in [
            (keys::batch(id, 0), keys::batch(id, u64::MAX)),
            (keys::summary(id, 0), keys::summary(id, u32::MAX)),
            (keys::segment(id, 0), keys::segment(id, u32::MAX)),
            (keys::watermarks(id, StepId(0)), keys::watermarks(id, StepId(u32::MAX))),
        ] {
            left -= self.records.remove_range(&from, &to, left)?;
        }
        if left > 0 {
            self.list_ended(listed, false)?;
        }
        Ok(Verdict::Done)
    }
}
