//! Reading a stored job: its plan, and its tasks page by page.

use std::collections::VecDeque;

use anyhow::{Result, anyhow};
use apollo_job_manager::plan::Plan;
use apollo_shared::ids::{JobId, TaskId};
use apollo_shared::record::{JobRecord, TaskRecord};
use apollo_shared::rpc::LedgerRequest;

use crate::client::{Client, take_reply};

pub async fn plan_of(client: &mut Client, job: JobId) -> Result<Plan> {
    let submission = take_reply!(client.ledger(LedgerRequest::Submission(job)).await?, Submission);
    Plan::new(submission.spec).map_err(|_| anyhow!("job {job} is stored in a form that makes no sense"))
}

/// The tasks that have a record, in order.
pub struct Records<'a> {
    job: JobId,
    plan: &'a Plan,
    page: VecDeque<TaskRecord>,
    next_page: Option<TaskId>,
}

impl<'a> Records<'a> {
    pub fn new(job: JobId, plan: &'a Plan) -> Self {
        Self { job, plan, page: VecDeque::new(), next_page: Some(TaskId(0)) }
    }

    pub async fn next(&mut self, client: &mut Client) -> Result<Option<TaskRecord>> {
        while let Some(from) = self.next_page.filter(|_| self.page.is_empty()) {
            let page = take_reply!(client.ledger(LedgerRequest::Tasks(self.job, from)).await?, Tasks);
            self.next_page = page.last().and_then(|last| last.task.0.checked_add(1)).map(TaskId);
            self.page = page.into_iter().filter(|record| self.plan.contains(record.task)).collect();
        }
        Ok(self.page.pop_front())
    }
}

/// A job's changes, from some batch on, until it is over.
pub struct Watch {
    pub job: JobRecord,
    /// `None` if tasks are not wanted.
    next_batch: Option<u64>,
    /// Polls in a row that found the job ended and its manager silent.
    quiet_polls: u32,
}

impl Watch {
    pub fn new(job: JobRecord, tasks_from: Option<u64>) -> Self {
        Self { job, next_batch: tasks_from, quiet_polls: 0 }
    }

    /// The tasks that changed, or `None` once the job is over and all has been given.
    pub async fn next(&mut self, client: &mut Client, plan: &Plan) -> Result<Option<Vec<TaskRecord>>> {
        // A cancelled job does not settle while one of its tasks is on a host that is out of reach.
        let is_over = self.job.settled || self.quiet_polls >= 2;
        if is_over && self.next_batch.is_none_or(|next| next >= self.job.batches) {
            return Ok(None);
        }
        let mut changes = client.changes(&self.job, self.next_batch).await?;
        self.quiet_polls = if changes.job == self.job && self.job.state.has_ended() { self.quiet_polls + 1 } else { 0 };
        self.next_batch = self.next_batch.map(|_| changes.next_batch);
        self.job = changes.job;
        changes.tasks.retain(|record| plan.contains(record.task));
        Ok(Some(changes.tasks))
    }
}
