//! Reading a stored job: its plan, and its tasks page by page.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use apollo_job_manager::compile::dataflow;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{FileId, JobId, TaskId};
use apollo_shared::stored::record::{Command, JobRecord, TaskRecord, Verdict};
use apollo_shared::stored::spec::{JobSpec, Submission};
use apollo_shared::wire::client::rpc::{GetJob, GetSubmission, GetTasks, ListSegments, ListTasks, Propose, WatchJob};

use super::Client;
use crate::output::usage;

/// One record for each of `tasks`. A task of which the ledger has none gets a blank one.
pub async fn records_of(client: &mut Client, job: JobId, tasks: &[TaskId]) -> Result<Vec<TaskRecord>> {
    let found = client.call(GetTasks { job, tasks: tasks.to_vec() }).await?;
    let mut found = found.into_iter().peekable();
    let record = |&task: &TaskId| {
        found.next_if(|record| record.task == task).unwrap_or(TaskRecord { task, ..TaskRecord::default() })
    };
    Ok(tasks.iter().map(record).collect())
}

/// The job's plan as its user wrote it, without the steps that Apollo has added to move files.
pub async fn plan_of(client: &mut Client, job: JobId) -> Result<Plan> {
    let Submission { spec, .. } = client.call(GetSubmission { job }).await?;
    Ok(planned(client, job, dataflow::own_steps(&spec)).await?.without_builtins())
}

/// The job's whole plan, with the added steps, and the contents of its submitted files.
pub async fn submission_of(client: &mut Client, job: JobId) -> Result<(Plan, Vec<Blob>)> {
    let Submission { spec, blobs, .. } = client.call(GetSubmission { job }).await?;
    Ok((planned(client, job, spec).await?, blobs))
}

async fn planned(client: &mut Client, job: JobId, spec: Arc<JobSpec>) -> Result<Plan> {
    // Planning a job that has exclusions visits every task, which would hold up the runtime.
    let plan = tokio::task::spawn_blocking(|| Plan::new(spec)).await?;
    let mut plan = plan.map_err(|_| malformed(job))?;
    if plan.spec().is_executor {
        let record = client.call(GetJob { job }).await?;
        return with_calls(client, &record, &plan).await;
    }
    while plan.can_grow() && grow(client, job, &mut plan).await? {}
    Ok(plan)
}

/// The plan of an executor's job, with at least the functions and calls that its record counts.
async fn with_calls(client: &mut Client, job: &JobRecord, plan: &Plan) -> Result<Plan> {
    let mut spec = plan.spec().clone();
    if spec.steps.len() < job.calls.as_ref().map_or(0, Vec::len) {
        spec = client.call(GetSubmission { job: job.id }).await?.spec;
    }
    Ok(Plan::new(spec).map_err(|_| malformed(job.id))?.with_calls(plan.calls()).with_calls(job.calls.as_deref()))
}

fn malformed(job: JobId) -> anyhow::Error {
    anyhow!("job {job} is stored in a form that makes no sense")
}

/// Adds a page of the segments that the plan lacks. False if there was none.
async fn grow(client: &mut Client, job: JobId, plan: &mut Plan) -> Result<bool> {
    let page = client.call(ListSegments { job, from: plan.segments().len() as u32 }).await?;
    let has_any = !page.is_empty();
    page.into_iter().try_for_each(|segment| plan.grow(segment).map(drop)).map_err(|_| malformed(job))?;
    Ok(has_any)
}

/// Whether the job's record counts segments, calls or revisions that the plan lacks.
pub fn has_outgrown(job: &JobRecord, plan: &Plan) -> bool {
    plan.segments().len() < job.segments as usize
        || plan.calls() < job.calls.as_deref()
        || Some(plan.spec().revision) < job.revision
        || plan.spec().updates < job.updates
}

/// Gives the plan all the segments, calls and revisions that the job's record counts.
pub async fn catch_up(client: &mut Client, job: &JobRecord, plan: &mut Arc<Plan>) -> Result<()> {
    if job.calls.is_some() && has_outgrown(job, plan) {
        *plan = Arc::new(with_calls(client, job, plan).await?);
    }
    if Some(plan.spec().revision) < job.revision || plan.spec().updates < job.updates {
        *plan = Arc::new(plan_of(client, job.id).await?);
    }
    while plan.segments().len() < job.segments as usize && grow(client, job.id, Arc::make_mut(plan)).await? {}
    Ok(())
}

/// Reads the records of a job's tasks in order, a page at a time. A task that nothing has happened to has none.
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

    /// As [`Self::of`], for any task after the last one.
    pub async fn skip_to(&mut self, client: &mut Client, task: TaskId) -> Result<TaskRecord> {
        while self.page.pop_front_if(|record| record.task < task).is_some() {}
        self.next_page = self.next_page.map(|next| if self.page.is_empty() { next.max(task) } else { next });
        self.of(client, task).await
    }

    pub async fn next(&mut self, client: &mut Client) -> Result<Option<TaskRecord>> {
        self.fill(client).await?;
        Ok(self.page.pop_front())
    }

    /// The record of `task`, or a blank one. Call it for every task in order.
    pub async fn of(&mut self, client: &mut Client, task: TaskId) -> Result<TaskRecord> {
        self.fill(client).await?;
        Ok(self.page.pop_front_if(|record| record.task == task).unwrap_or(TaskRecord { task, ..TaskRecord::default() }))
    }

    async fn fill(&mut self, client: &mut Client) -> Result<()> {
        while let Some(from) = self.next_page.filter(|_| self.page.is_empty()) {
            let page = client.call(ListTasks { job: self.job, from }).await?;
            self.next_page = page.last().and_then(|last| last.task.0.checked_add(1)).map(TaskId);
            self.page = page.into_iter().filter(|record| self.plan.contains(record.task)).collect();
        }
        Ok(())
    }
}

/// Polls the ledger for a job's changes until the job is over.
pub struct Watch {
    pub job: JobRecord,
    /// The first batch of task updates that has not been read. `None` if the caller wants only the job's record.
    next_batch: Option<u64>,
    /// Polls in a row that found the job ended and its manager silent.
    quiet_polls: u32,
}

impl Watch {
    pub fn new(job: JobRecord, tasks_from: Option<u64>) -> Self {
        Self { job, next_batch: tasks_from, quiet_polls: 0 }
    }

    /// The tasks that changed, or `None` once the job is over and all has been given. The plan grows as the job's does.
    pub async fn next(&mut self, client: &mut Client, plan: &mut Arc<Plan>) -> Result<Option<Vec<TaskRecord>>> {
        // A cancelled job does not settle while one of its tasks is on a host that is out of reach, so only a few polls
        // wait for that. A poll lasts 5 s, and a batch script has a grace period of 30 s.
        let patience = if self.job.annotations.is_some() { 8 } else { 2 };
        let is_over = self.job.settled || self.quiet_polls >= patience;
        catch_up(client, &self.job, plan).await?;
        if is_over && self.next_batch.is_none_or(|next| next >= self.job.batches) {
            return Ok(None);
        }
        // The answer comes when the job differs from `seen`, or after a few seconds.
        let seen = Some(Box::new(self.job.clone()));
        let mut changes = client.call(WatchJob { job: self.job.id, seen, tasks_from: self.next_batch }).await?;
        self.quiet_polls = if changes.job == self.job && self.job.state.has_ended() { self.quiet_polls + 1 } else { 0 };
        self.next_batch = self.next_batch.map(|_| changes.next_batch);
        self.job = changes.job;
        catch_up(client, &self.job, plan).await?;
        changes.tasks.retain(|record| plan.contains(record.task));
        Ok(Some(changes.tasks))
    }
}

/// Writes `command` to the ledger. A refusal is the user's mistake.
pub async fn propose(client: &mut Client, command: Command) -> Result<()> {
    match client.call(Propose { command }).await? {
        Verdict::Refused(reason) => Err(usage(reason)),
        _ => Ok(()),
    }
}

/// Looks up the name of a step or a task. Returns how many tasks it stands for, and which task if it is just one.
pub fn find_tasks(plan: &Plan, name: &str) -> Result<(u32, Option<TaskId>)> {
    let step_name = name.split('[').next().unwrap_or(name);
    let step = plan.steps().find(|(_, step)| step.name == step_name).map(|(id, _)| id);
    let mut tasks = plan.tasks().filter(|&task| step.is_none_or(|step| plan.step_of(task) == step)).peekable();
    let example = tasks.peek().map(|&task| plan.task_name(task)).unwrap_or_default();
    let found = match step {
        Some(step) if name == step_name && !plan.open_axes(step).is_empty() => {
            Some((plan.step_size(step).max(2), None))
        }
        Some(step) if name == step_name && plan.step_size(step) != 1 => Some((plan.step_size(step), None)),
        Some(_) => tasks.find(|&task| name == step_name || plan.task_name(task) == name).map(|task| (1, Some(task))),
        None => None,
    };
    found.ok_or_else(|| usage(format!("the job has no task or step `{name}`; its tasks are named like '{example}'")))
}

/// Pairs each of a task's declared outputs with its contents, out of all the `blobs` that the task left.
pub fn outputs_of<'a>(plan: &Plan, task: TaskId, blobs: &'a [Blob]) -> impl Iterator<Item = (FileId, Blob)> + use<'a> {
    (0..plan.output_count(task) as u32).map(move |position| FileId::output(task, position)).zip(blobs.iter().copied())
}
