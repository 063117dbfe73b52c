//! Typed reads of the ledger.

use std::ops::ControlFlow;

use apollo_shared::codec::STORED;
use apollo_shared::estimate::Experience;
use apollo_shared::ids::{HostId, JobId, Signature, TaskId};
use apollo_shared::record::{HostRecord, JobRecord, TaskRecord};
use apollo_shared::spec::Submission;
use serde::de::DeserializeOwned;

use super::{Records, Result, keys};

/// A page ends with the record that takes it past this many bytes.
const PAGE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a dyn Records);

impl Reader<'_> {
    pub(super) fn value<T: DeserializeOwned>(self, key: &[u8]) -> Result<Option<T>> {
        Ok(self.0.get(key)?.map(|bytes| STORED.decode(&bytes)).transpose()?)
    }

    pub(super) fn values<T: DeserializeOwned>(self, from: &[u8], to: &[u8], mut budget: usize) -> Result<Vec<T>> {
        let mut values = Vec::new();
        self.0.scan(from, to, &mut |bytes| {
            values.push(STORED.decode(bytes)?);
            budget = budget.saturating_sub(bytes.len());
            Ok(if budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(values)
    }

    pub fn host(self, id: HostId) -> Result<Option<HostRecord>> {
        self.value(&keys::host(id))
    }

    pub fn hosts(self) -> Result<Vec<HostRecord>> {
        self.values(&keys::host(HostId(0)), &keys::host(HostId(u32::MAX)), usize::MAX)
    }

    pub fn job(self, id: JobId) -> Result<Option<JobRecord>> {
        self.value(&keys::job(id))
    }

    pub fn last_job(self) -> Result<JobId> {
        Ok(self.value(keys::LAST_JOB)?.unwrap_or_default())
    }

    /// A page.
    pub fn jobs(self, from: JobId) -> Result<Vec<JobRecord>> {
        self.values(&keys::job(from), &keys::job(JobId(u64::MAX)), PAGE)
    }

    pub fn managed_by(self, host: HostId) -> Result<Vec<JobRecord>> {
        let ids = self.values(&keys::managed(host, JobId(0)), &keys::managed(host, JobId(u64::MAX)), usize::MAX)?;
        ids.into_iter().filter_map(|id| self.job(id).transpose()).collect()
    }

    pub fn history(self, steps: impl IntoIterator<Item = Signature>) -> Result<Vec<Option<Experience>>> {
        steps.into_iter().map(|step| self.value(&keys::history(step))).collect()
    }

    pub fn submission(self, job: JobId) -> Result<Option<Submission>> {
        self.value(&keys::submission(job))
    }

    /// A page.
    pub fn tasks(self, job: JobId, from: TaskId) -> Result<Vec<TaskRecord>> {
        self.values(&keys::task(job, from), &keys::task(job, TaskId(u32::MAX)), PAGE)
    }

    pub fn visit_tasks(self, job: JobId, mut visit: impl FnMut(TaskRecord)) -> Result<()> {
        self.0.scan(&keys::task(job, TaskId(0)), &keys::task(job, TaskId(u32::MAX)), &mut |bytes| {
            visit(STORED.decode(bytes)?);
            Ok(ControlFlow::Continue(()))
        })
    }

    /// A page of the tasks that batches from `batch` on have changed, as they are now, and the next batch to ask for.
    pub fn changed_tasks(self, job: JobId, mut batch: u64) -> Result<(Vec<TaskRecord>, u64)> {
        let (mut tasks, mut size) = (Vec::new(), 0);
        while size < PAGE
            && let Some(ids) = self.value::<Vec<TaskId>>(&keys::batch(job, batch))?
        {
            for bytes in ids.into_iter().filter_map(|id| self.0.get(&keys::task(job, id)).transpose()) {
                let bytes = bytes?;
                size += bytes.len();
                tasks.push(STORED.decode(&bytes)?);
            }
            batch += 1;
        }
        Ok((tasks, batch))
    }
}
