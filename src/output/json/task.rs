//! A task, its attempts, and why it waits or went where it did.

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::sharing;
use apollo_shared::model::time::{self, Micros, Moment};
use apollo_shared::stored::record::{self, AttemptRecord, Ending, JobRecord, TaskRecord};
use apollo_shared::stored::spec::Step;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Cpus, HostNames, Millis, Time};
use crate::output::clock::{actual, present};
use crate::output::describe::{cause, exit_code};

#[derive(Serialize, ToSchema)]
pub struct Task {
    name: String,
    /// Its place in the job, from 0. Excluded tasks leave gaps.
    index: u32,
    step: String,
    state: TaskState,
    /// Why it failed, where its last attempt does not tell.
    cause: Option<String>,
    /// The hosts that have its results, or that made its outputs.
    holders: Vec<String>,
    /// The number of the attempt that its state rests on, from 1.
    deciding_attempt: Option<usize>,
    /// The job in which it really ran, if it took an earlier result.
    reused_from: Option<u64>,
    attempts: Vec<Attempt>,
}

impl Task {
    pub async fn new(hosts: &mut impl HostNames, job: &JobRecord, plan: &Plan, record: &TaskRecord) -> Result<Self> {
        let (step, mut attempts, mut holders) = (&plan.sized_step(record.task), Vec::new(), Vec::new());
        for attempt in &record.attempts {
            attempts.push(Attempt::new(attempt, hosts, step, present(job)).await?);
        }
        for &host in &record.holders {
            holders.push(hosts.name_of(host).await?);
        }
        Ok(Self {
            name: plan.task_name(record.task),
            index: record.task.0,
            step: step.name.clone(),
            state: TaskState::of(job, record.state),
            cause: record.cause.clone(),
            holders,
            deciding_attempt: record.deciding_number(),
            reused_from: record.reuse().map(|reuse| reuse.job.0),
            attempts,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Skipped,
    Cancelled,
}

impl TaskState {
    /// A task that had not ended when its job did was cancelled with it.
    pub fn of(job: &JobRecord, recorded: record::TaskState) -> Self {
        match recorded {
            record::TaskState::Waiting if !job.state.has_ended() => Self::Waiting,
            record::TaskState::Running if !job.state.has_ended() => Self::Running,
            record::TaskState::Succeeded => Self::Succeeded,
            record::TaskState::Failed => Self::Failed,
            record::TaskState::Skipped => Self::Skipped,
            record::TaskState::Waiting | record::TaskState::Running | record::TaskState::Cancelled => Self::Cancelled,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Attempt {
    host: String,
    /// All its hosts, of which `host` is the first. `cpus`, `mem_bytes` and `gpus` are for each.
    hosts: Vec<String>,
    /// The one that it has now, or ended with.
    class: Class,
    upgraded: bool,
    /// Null while it runs.
    outcome: Option<Outcome>,
    exit_code: Option<i32>,
    cause: Option<String>,
    predicted: Timing,
    /// While it runs, its run time is the time so far.
    actual: Timing,
    /// From ready to sent, spent with the job's manager.
    backlog_ms: Millis,
    started_at: Time,
    fetched_bytes: u64,
    cpus: Cpus,
    mem_bytes: Option<u64>,
    /// What the host set aside: `mem_bytes`, or else a prediction.
    reserved_mem_bytes: u64,
    gpus: f64,
    cpu_ms: Option<Millis>,
    peak_mem_bytes: Option<u64>,
    /// Written to stdout and to stderr, whether kept or not.
    stdout_bytes: Option<u64>,
    stderr_bytes: Option<u64>,
    frozen: bool,
    frozen_ms: Millis,
}

impl Attempt {
    pub async fn new(attempt: &AttemptRecord, names: &mut impl HostNames, step: &Step, now: Moment) -> Result<Self> {
        let mut hosts = Vec::new();
        for host in attempt.hosts() {
            hosts.push(names.name_of(host).await?);
        }
        let (ending, info, usage) = (attempt.ending.as_ref(), attempt.info, attempt.usage);
        Ok(Self {
            host: hosts[0].clone(),
            hosts,
            class: info.class.into(),
            upgraded: info.is_upgraded,
            outcome: ending.map(Outcome::from),
            exit_code: ending.and_then(exit_code),
            cause: ending.filter(|ending| !ending.is_success()).map(|ending| cause(ending, usage, step)),
            predicted: info.predicted.into(),
            actual: actual(attempt, now).into(),
            backlog_ms: Millis(info.backlog),
            started_at: Time(attempt.started),
            fetched_bytes: usage.fetched.0,
            cpus: Cpus(info.cpus.unwrap_or(step.cpus)),
            mem_bytes: step
                .mem_at(info.mem_tier)
                .map(|mem| if info.reserved_mem.0 > 0 { info.reserved_mem.0 } else { mem.0 }),
            gpus: step.gpus.as_f64(),
            cpu_ms: ending.map(|_| Millis(usage.cpu)),
            reserved_mem_bytes: info.reserved_mem.0,
            peak_mem_bytes: ending.map(|_| usage.peak_mem.0),
            stdout_bytes: ending.map(|_| usage.logged[0].0),
            stderr_bytes: ending.map(|_| usage.logged[1].0),
            frozen: attempt.frozen_since.is_some(),
            frozen_ms: Millis(usage.frozen + attempt.frozen_since.map_or(Micros::ZERO, |since| now - since)),
        })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Regular,
    Opportunistic,
}

impl From<sharing::Class> for Class {
    fn from(class: sharing::Class) -> Self {
        if class == sharing::Class::Regular { Self::Regular } else { Self::Opportunistic }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Succeeded,
    Failed,
    Timeout,
    OutOfMemory,
    Preempted,
    Lost,
    Superseded,
    Cancelled,
}

impl From<&Ending> for Outcome {
    fn from(ending: &Ending) -> Self {
        match ending {
            Ending::Exited(0) => Self::Succeeded,
            Ending::Exited(_)
            | Ending::Signalled(_)
            | Ending::Unstartable { .. }
            | Ending::BadOutputs(_)
            | Ending::TooManyProcesses(_) => Self::Failed,
            Ending::OutOfMemory(_) => Self::OutOfMemory,
            Ending::Preempted => Self::Preempted,
            Ending::TimedOut => Self::Timeout,
            Ending::Broken(_) | Ending::Lost | Ending::Evicted | Ending::Vanished => Self::Lost,
            Ending::Requeued => Self::Preempted,
            Ending::Cancelled => Self::Cancelled,
            Ending::Superseded => Self::Superseded,
        }
    }
}

#[derive(Clone, Copy, Serialize, ToSchema)]
pub struct Timing {
    /// Queued on the host for room.
    pub wait_ms: Millis,
    /// Fetching inputs, less what the wait hid.
    pub transfer_ms: Millis,
    pub runtime_ms: Millis,
}

impl From<time::Timing> for Timing {
    fn from(timing: time::Timing) -> Self {
        Self { wait_ms: Millis(timing.wait), transfer_ms: Millis(timing.transfer), runtime_ms: Millis(timing.runtime) }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Why {
    pub task: String,
    pub state: TaskState,
    pub waits_for: Option<WaitsFor>,
    /// For people.
    pub reason: String,
    pub start_in_ms: Option<Millis>,
    /// What `start_in_ms` rests on.
    pub basis: Option<super::Basis>,
    /// The ids of the jobs that its job runs after, and then of those that take the room which its job waits for.
    pub blocked_by: Vec<u64>,
    /// Set while a host has been fetching its inputs for a moment or more.
    pub fetch: Option<Fetch>,
    /// The first is the best, or the chosen one.
    pub candidates: Vec<Candidate>,
    /// For people.
    pub corrections: Vec<String>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WaitsFor {
    Input,
    Room,
    Quota,
    MaxParallel,
    Host,
    Queue,
    Contact,
    Job,
    Manager,
    Service,
    Release,
}

#[derive(Serialize, ToSchema)]
pub struct Fetch {
    pub fetched_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Serialize, ToSchema)]
pub struct Candidate {
    pub host: String,
    #[serde(flatten)]
    pub timing: Timing,
    /// The host was scored worse for failures, other programs' load, what the task would preempt, or being a voter.
    pub avoided: bool,
}
