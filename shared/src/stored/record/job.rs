//! A job, as the ledger stores it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::estimate::{Basis, Interval};
use crate::model::ids::{Epoch, HostId, JobId, JobKey, StepId};
use crate::model::time::Moment;
use crate::stored::launch::Annotations;
use crate::stored::spec::{Conditions, Hold};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    pub key: JobKey,
    pub name: String,
    pub group: String,
    /// Who submitted the job. Empty if that was not recorded.
    pub user: String,
    pub state: JobState,
    pub manager: HostId,
    pub epoch: Epoch,
    /// The host from which the job was taken over, if this epoch began with that.
    pub last_manager: Option<HostId>,
    /// Jobs that must still succeed before this one starts.
    pub after: Vec<JobId>,
    /// The jobs in `after` that need only end, whether or not they succeed.
    pub after_any: Vec<JobId>,
    pub conditions: Conditions,
    pub hold: Hold,
    /// As in its submission.
    pub updates: u32,
    /// The manager has nothing more to record. A cancelled job settles only once its attempts have stopped.
    pub settled: bool,
    /// The job is settled or waits for other jobs, and has a manager only to make new copies of its files.
    pub is_repairing: bool,
    /// Why the job ended, where its tasks do not tell.
    pub cause: Option<String>,
    pub submitted: Moment,
    pub ended: Option<Moment>,
    pub progress: Progress,
    /// How many batches have been recorded, in all epochs.
    pub batches: u64,
    /// How many [segments](crate::stored::spec::Segment) the job has added to its plan.
    pub segments: u32,
    /// `Some` for an executor's job: how many calls each of its steps has so far.
    pub calls: Option<Vec<u32>>,
    /// `Some` for a job with services: the [revision](crate::stored::spec::JobSpec::revision) of its submission.
    pub revision: Option<u32>,
    /// A line about each of its environments.
    pub software: Vec<String>,
    /// The hosts that keep the submitted files.
    pub input_holders: Vec<HostId>,
    /// Each step's [dispatch watermark](super::Batch::watermarks) before the first batch.
    pub initial_watermark: u32,
    /// Some group had a quota when this epoch began, so the manager has no tokens until the quota allocator gives it
    /// some.
    pub is_rationed: bool,
    /// The tasks that have been cancelled individually, as sorted ranges.
    pub dropped: Vec<Range<u32>>,
    pub annotations: Option<Box<Annotations>>,
    /// Why some of the job's results have only one copy, although the cluster has other hosts.
    pub single_copy: Option<String>,
    /// All the job's results have been copied out of the cluster, so hosts that are short of disk may drop their
    /// copies.
    pub is_fetched: bool,
}

impl JobRecord {
    pub fn needs_manager(&self) -> bool {
        !self.settled || self.is_repairing
    }

    /// A job that waits for others has a host named as its manager, which starts one only when the wait is over.
    pub fn has_manager(&self) -> bool {
        self.is_repairing || (!self.settled && self.after.is_empty())
    }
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
    /// A host that is out of reach, and for whose files or lease some tasks wait.
    pub awaited: Option<HostId>,
    pub lack: Option<Lack>,
    /// How many of the running attempts are frozen.
    pub frozen: u32,
}

/// What had been forecast of a job's end at its submit, and a quarter, a half and three quarters of the way to that end.
pub type PastForecasts = [Option<(Interval, Basis)>; 4];

/// What some ready tasks wait for, other than room.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lack {
    /// The tasks must run as regular ones, and the job lacks the tokens for that.
    Tokens,
    /// No host that is up could run this step.
    Host(StepId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskCounts {
    pub total: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub skipped: u32,
    pub cancelled: u32,
    /// How many of the succeeded tasks took a cached result.
    pub reused: u32,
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
    /// Times that an attempt was frozen or killed to make room.
    pub preempted: u64,
    pub upgraded: u64,
}

impl Corrections {
    pub fn by_name(self) -> [(&'static str, u64); 6] {
        let Self { bounced, requeued, recalled, duplicated, preempted, upgraded } = self;
        [
            ("bounced", bounced),
            ("requeued", requeued),
            ("recalled", recalled),
            ("duplicated", duplicated),
            ("preempted", preempted),
            ("upgraded", upgraded),
        ]
    }
}
