//! What the ledger remembers, and the commands that change it. All of this is stored: a change to any type here
//! needs a new [`STORED`](crate::codec::STORED) version and a migration.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::estimate::Experience;
use crate::files::Blob;
use crate::ids::{AttemptId, Boot, Epoch, HostId, HostKey, JobId, JobKey, Signature, TaskId};
use crate::resources::{Bytes, Resources};
use crate::spec::{Labels, Submission};
use crate::time::{Micros, Moment, Timing};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub id: HostId,
    pub boot: Boot,
    pub profile: HostProfile,
}

/// What a host says of itself when it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostProfile {
    pub key: HostKey,
    pub name: String,
    pub address: SocketAddr,
    pub capacity: Resources,
    pub labels: Labels,
}

impl HostProfile {
    pub fn label(&self, key: &str) -> Option<&str> {
        if key == "name" { Some(&self.name) } else { self.labels.get(key).map(String::as_str) }
    }

    pub fn matches(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.label(key) == Some(value))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    pub key: JobKey,
    pub name: String,
    pub state: JobState,
    pub manager: HostId,
    pub epoch: Epoch,
    /// Jobs that must still succeed before this one starts.
    pub after: Vec<JobId>,
    /// The manager has nothing more to record. A cancelled job settles only once its attempts have stopped.
    pub settled: bool,
    /// Why the job ended, where its tasks do not tell.
    pub cause: Option<String>,
    pub submitted: Moment,
    pub ended: Option<Moment>,
    pub progress: Progress,
    /// How many batches have been recorded, in all epochs.
    pub batches: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobState {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub tasks: TaskCounts,
    pub corrections: Corrections,
    /// The manager's guess, as of the last batch.
    pub expected_end: Option<Moment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskCounts {
    pub total: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub skipped: u32,
    pub cancelled: u32,
}

impl TaskCounts {
    pub fn ended(self) -> u32 {
        [self.failed, self.skipped, self.cancelled].into_iter().fold(self.succeeded, u32::saturating_add)
    }

    pub fn waiting(self) -> u32 {
        self.total.saturating_sub(self.ended()).saturating_sub(self.running)
    }

    /// Counts every task that has not ended as cancelled.
    pub fn cancel_rest(&mut self) {
        self.running = 0;
        self.cancelled += self.waiting();
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Corrections {
    pub bounced: u64,
    pub requeued: u64,
    pub recalled: u64,
    pub duplicated: u64,
}

/// A task that never started and was not skipped has no record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub task: TaskId,
    pub state: TaskState,
    pub attempts: Vec<AttemptRecord>,
    pub retries_spent: u32,
    /// It succeeded without something upstream, by way of a `partial` step. A retry of the job runs it again.
    pub incomplete: bool,
    /// Made by the [deciding](Self::deciding) attempt, on its host.
    pub outputs: Vec<Blob>,
}

impl TaskRecord {
    /// The attempt that the task's state rests on. It is the last one, unless the task was duplicated.
    pub fn deciding(&self) -> Option<&AttemptRecord> {
        let decides = |attempt: &&AttemptRecord| match self.state {
            TaskState::Succeeded => attempt.ending.as_ref().is_some_and(Ending::is_success),
            _ => attempt.ending.is_none(),
        };
        self.attempts.iter().rfind(decides).or(self.attempts.last())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskState {
    #[default]
    Waiting,
    Running,
    Succeeded,
    Failed,
    Skipped,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub host: HostId,
    pub started: Moment,
    /// From ready to dispatched, spent with the manager.
    pub backlog: Micros,
    pub predicted: Timing,
    pub actual: Timing,
    /// `None` while it runs.
    pub ending: Option<Ending>,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    /// The command could not be started: `code` is what a shell would give.
    Unstartable {
        code: i32,
        reason: String,
    },
    /// The command exited with 0, but its files are not as declared.
    BadOutputs(String),
    /// Apollo could not do its part.
    Broken(String),
    /// Its host or its manager went away.
    Lost,
    Cancelled,
    /// Another attempt of the same task succeeded first.
    Superseded,
}

impl Ending {
    pub fn is_success(&self) -> bool {
        *self == Self::Exited(0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: Micros,
    pub peak_mem: Bytes,
    /// Moved from other hosts for this attempt.
    pub fetched: Bytes,
    /// Written to stdout and to stderr, whether kept or not.
    pub logged: [Bytes; 2],
    /// A log reached its cap.
    pub log_cut: bool,
}

/// Every command may be repeated without harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// `start` is drawn anew for each start of the daemon. With `rename`, a name that is taken gets a suffix.
    Join {
        profile: HostProfile,
        start: u64,
        rename: bool,
    },
    Submit {
        key: JobKey,
        submission: Submission,
        tasks: u32,
        after: Vec<JobId>,
        manager: HostId,
        at: Moment,
    },
    Record(Vec<Batch>),
    Cancel {
        job: JobId,
        at: Moment,
    },
    /// Takes effect only if the job is still in `epoch`.
    Retry {
        job: JobId,
        epoch: Epoch,
        manager: HostId,
    },
}

/// What changed in one job since its last batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub job: JobId,
    pub epoch: Epoch,
    /// [`JobRecord::batches`] before this one.
    pub number: u64,
    pub tasks: Vec<TaskRecord>,
    pub progress: Progress,
    pub end: Option<JobEnd>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEnd {
    pub state: JobState,
    pub cause: Option<String>,
    pub at: Moment,
    /// For later jobs with the same steps.
    pub learnt: Vec<(Signature, Experience)>,
}

/// The ledger's answer to a command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    #[default]
    Done,
    Joined(HostRecord),
    Job(JobRecord),
    /// All batches were taken but those of these jobs, which have a newer manager.
    Recorded {
        deposed: Vec<JobId>,
    },
    Refused(String),
}
