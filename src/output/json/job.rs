//! A job.

use anyhow::Result;
use apollo_shared::model::estimate;
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{self, JobRecord, Lack, TaskCounts};
use apollo_shared::wire::forecast::Forecast;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{HostNames, Millis, Time};
use crate::output::clock::{elapsed, now};
use crate::output::forecast::pending_start;

#[derive(Serialize, ToSchema)]
pub struct Job {
    id: u64,
    name: String,
    group: String,
    /// The submitter's login name. Null for a job from before users were recorded.
    user: Option<String>,
    state: JobState,
    /// The host that manages it, or did.
    manager: String,
    tasks: Counts,
    /// The jobs that must still succeed before it starts.
    after: Vec<u64>,
    /// It starts no task, until it is released or until `held_until`.
    held: bool,
    held_until: Option<Time>,
    /// Why it ended, where its tasks do not tell.
    cause: Option<String>,
    /// Why some of its results have only one copy. Null once they have two.
    single_copy: Option<String>,
    /// A host that is out of reach, and for which some tasks wait.
    awaited_host: Option<String>,
    /// Some tasks wait for the group's quota.
    lacks_tokens: bool,
    /// No host that is up could run some step.
    lacks_host: bool,
    /// How many of the running tasks are frozen.
    frozen: u32,
    /// How many of the tasks that have succeeded took an earlier result, and did not run.
    reused: u32,
    /// A line on each image or environment, with the versions that it was fixed at.
    software: Vec<String>,
    submitted_at: Time,
    ended_at: Option<Time>,
    elapsed_ms: Millis,
    /// This and the next three are null unless the job is pending.
    predicted_start_at: Option<Time>,
    start_in_ms: Option<Millis>,
    start_in_low_ms: Option<Millis>,
    start_in_high_ms: Option<Millis>,
    /// This and the rest are null if the job has ended, or the hosts that are up will not get it done.
    predicted_end_at: Option<Time>,
    time_left_ms: Option<Millis>,
    /// Four finishes in five fall between this and the next, unless later jobs go ahead.
    time_left_low_ms: Option<Millis>,
    time_left_high_ms: Option<Millis>,
    basis: Option<Basis>,
}

/// The weakest thing that a forecast rests on: the job's finished tasks, earlier jobs, an `estimate`, or none of those.
#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Measured,
    History,
    Hint,
    Guess,
}

impl From<estimate::Basis> for Basis {
    fn from(basis: estimate::Basis) -> Self {
        match basis {
            estimate::Basis::Measured => Self::Measured,
            estimate::Basis::History => Self::History,
            estimate::Basis::Hint => Self::Hint,
            estimate::Basis::Guess => Self::Guess,
        }
    }
}

impl Job {
    pub async fn new(hosts: &mut impl HostNames, job: &JobRecord, forecast: Option<Forecast>) -> Result<Self> {
        let (now, forecast) = (now(), forecast.filter(|_| !job.state.has_ended()));
        let (start, end) = (forecast.and_then(|it| pending_start(job, &it)), forecast.and_then(|it| it.end));
        let until = |at: Moment| Millis(at - now);
        let awaited_host = match job.progress.awaited {
            Some(host) => Some(hosts.name_of(host).await?),
            None => None,
        };
        Ok(Self {
            id: job.id.0,
            name: job.name.clone(),
            group: job.group.clone(),
            user: Some(job.user.clone()).filter(|user| !user.is_empty()),
            state: job.state.into(),
            manager: hosts.name_of(job.manager).await?,
            tasks: job.progress.tasks.into(),
            after: job.after.iter().map(|job| job.0).collect(),
            held: !job.state.has_ended() && job.hold.applies(now),
            held_until: (!job.state.has_ended() && job.hold.not_before > now).then_some(Time(job.hold.not_before)),
            cause: job.cause.clone(),
            single_copy: job.single_copy.clone(),
            awaited_host,
            lacks_tokens: job.progress.lack == Some(Lack::Tokens),
            lacks_host: matches!(job.progress.lack, Some(Lack::Host(_))),
            frozen: job.progress.frozen,
            reused: job.progress.tasks.reused,
            software: job.software.clone(),
            submitted_at: Time(job.submitted),
            ended_at: job.ended.map(Time),
            elapsed_ms: Millis(elapsed(job)),
            predicted_start_at: start.map(|start| Time(start.likely)),
            start_in_ms: start.map(|start| until(start.likely)),
            start_in_low_ms: start.map(|start| until(start.low)),
            start_in_high_ms: start.map(|start| until(start.high)),
            predicted_end_at: end.map(|end| Time(end.likely)),
            time_left_ms: end.map(|end| until(end.likely)),
            time_left_low_ms: end.map(|end| until(end.low)),
            time_left_high_ms: end.map(|end| until(end.high)),
            basis: end.and(forecast).map(|forecast| forecast.basis.into()),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl From<record::JobState> for JobState {
    fn from(state: record::JobState) -> Self {
        match state {
            record::JobState::Pending => Self::Pending,
            record::JobState::Running => Self::Running,
            record::JobState::Succeeded => Self::Succeeded,
            record::JobState::Failed => Self::Failed,
            record::JobState::Cancelled => Self::Cancelled,
        }
    }
}

/// Tasks, by state.
#[derive(Serialize, ToSchema)]
pub struct Counts {
    total: u32,
    waiting: u32,
    running: u32,
    succeeded: u32,
    failed: u32,
    skipped: u32,
    cancelled: u32,
}

impl From<TaskCounts> for Counts {
    fn from(tasks: TaskCounts) -> Self {
        let TaskCounts { total, running, succeeded, failed, skipped, cancelled, .. } = tasks;
        Self { total, waiting: tasks.waiting(), running, succeeded, failed, skipped, cancelled }
    }
}
