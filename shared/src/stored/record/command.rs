//! The commands that change the ledger, and its answers. They are stored in its log.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{
    HostProfile, HostRecord, JobRecord, JobState, PastForecasts, PoolId, PoolSettings, Presence, Progress, TaskRecord,
};
use crate::model::estimate::StepHistory;
use crate::model::ids::{Boot, Epoch, HistoryKey, HostId, JobId, JobKey, LeaseGeneration, StepId};
use crate::model::sharing::Group;
use crate::model::time::{Micros, Moment};
use crate::stored::spec::{Segment, Step, Submission};

/// A change to the ledger. Every command may be repeated without harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// `id` is the one that the host was given before, if any. With `rename`, a name that is taken gets a suffix.
    Join {
        profile: HostProfile,
        id: Option<HostId>,
        boot: Boot,
        rename: bool,
    },
    /// Takes effect only if the host is still in `lease_generation`. [`Presence::Up`] takes back a host that was lost.
    Presence {
        host: HostId,
        lease_generation: LeaseGeneration,
        presence: Presence,
    },
    Drain {
        host: HostId,
        is_draining: bool,
    },
    Forget(HostId),
    Submit(Box<Submit>),
    Record(Vec<Batch>),
    Cancel {
        job: JobId,
        at: Moment,
    },
    /// `Retry`, `Takeover` and `Repair` give the job a new manager. Each takes effect only if the job is still in
    /// `epoch`.
    Retry {
        job: JobId,
        epoch: Epoch,
        manager: HostId,
    },
    Takeover {
        job: JobId,
        epoch: Epoch,
        manager: HostId,
    },
    Repair {
        job: JobId,
        epoch: Epoch,
        manager: HostId,
    },
    Retain(Retention),
    /// Removes a job, unless it has been retried since it ended. A large job takes several of these commands.
    Prune(Ended),
    /// Sets a group's quota and weight, or with `None` removes the group.
    Group(String, Option<Group>),
    /// Cancels these tasks of a job, and lets the others go on.
    Drop(JobId, Vec<Range<u32>>),
    /// Notes that the user has fetched all of a job's results, unless the job has been retried since it ended.
    Fetched(Ended),
    LogHolder {
        host: HostId,
        log_holder: HostId,
    },
    /// Removes the record of a forgotten host, unless a job may still refer to it.
    DropHost(HostId),
    AddPool(Box<PoolSettings>),
    /// Removes a pool, and drains its hosts.
    RemovePool(PoolId),
    /// Keeps what had been forecast of jobs that have succeeded, for `accuracy` to score.
    Forecasts(Vec<(JobId, PastForecasts)>),
    /// Sets labels of a host, and takes away those with `None`.
    Label(HostId, Vec<(String, Option<String>)>),
    /// Gives the job of services with this key the next revision of its submission, and a new manager to start from that.
    Apply(Box<Submit>),
    Update(JobId, Box<super::Update>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submit {
    pub key: JobKey,
    pub submission: Submission,
    pub tasks: u32,
    pub after: Vec<JobId>,
    pub manager: HostId,
    pub input_holders: Vec<HostId>,
    pub initial_watermark: u32,
    pub at: Moment,
}

/// How long settled jobs are remembered, with their logs and results.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub age: Micros,
    pub jobs: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: Micros::from_secs(30 * 86_400), jobs: 100_000 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    pub at: Moment,
    pub job: JobId,
}

/// Where the files of a job that has no manager are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileLocations {
    /// Each file's holders. Files that have the same ones share an entry.
    pub holders: Vec<Vec<HostId>>,
    /// Some files have fewer copies than they should.
    pub is_short: bool,
    /// The value for [`JobRecord::single_copy`].
    pub single_copy: Option<String>,
}

impl FileLocations {
    /// Every holder, some more than once.
    pub fn keepers(&self) -> impl Iterator<Item = HostId> {
        self.holders.iter().flatten().copied()
    }

    /// Whether `host` has a file that no other host which `stays` has.
    pub fn relies_on(&self, host: HostId, stays: impl Fn(HostId) -> bool) -> bool {
        let has_other = |holders: &[HostId]| holders.iter().any(|&other| other != host && stays(other));
        self.holders.iter().any(|holders| holders.contains(&host) && !has_other(holders))
    }
}

/// What changed in one job since its last batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub job: JobId,
    pub epoch: Epoch,
    /// The value of [`JobRecord::batches`] before this batch.
    pub number: u64,
    pub tasks: Vec<TaskRecord>,
    /// Those of `tasks` that go into the job's [summary](super::Summary), as sorted ranges. The others leave it.
    pub summarised: Vec<Range<u32>>,
    pub segments: Vec<Segment>,
    /// The last of `segments` supersedes an earlier one. The job then gets a new manager, which starts from that.
    pub supersession: Option<Supersession>,
    /// For an executor's job: the steps to add to its submission, each with its history, and [`JobRecord::calls`].
    pub functions: Vec<(Step, Option<StepHistory>)>,
    pub calls: Vec<u32>,
    pub progress: Progress,
    pub input_holders: Vec<HostId>,
    /// For each step, how many of its first tasks may be dispatched in place from now on. If the manager is cut off,
    /// its successor knows that no task beyond this watermark can be running on a silent host.
    pub watermarks: Vec<(StepId, u32)>,
    /// The ids of further hosts that the job's managers may dispatch to. Once a job has named any, they use no others.
    pub scope: Vec<Range<u32>>,
    pub end: Option<JobEnd>,
}

/// What has followed from an axis's old values, and no longer counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Supersession {
    pub tasks: Vec<Range<u32>>,
    /// Why the job must fail, and go on only if it is retried, and when that was found.
    pub failure: Option<(String, Moment)>,
}

impl Batch {
    /// Fails a job whose manager cannot go on.
    pub fn abrupt_end(job: JobId, epoch: Epoch, cause: String, at: Moment) -> Self {
        let end = Some(JobEnd { is_abrupt: true, ..JobEnd::bare(JobState::Failed, Some(cause), at) });
        Self { job, epoch, end, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEnd {
    pub state: JobState,
    pub cause: Option<String>,
    pub at: Moment,
    /// What the job has shown of its steps, for the estimates of later jobs with the same steps.
    pub learnt: Vec<(HistoryKey, StepHistory)>,
    pub file_locations: FileLocations,
    /// The manager has failed, and nothing else in its batch counts.
    pub is_abrupt: bool,
}

impl JobEnd {
    pub fn bare(state: JobState, cause: Option<String>, at: Moment) -> Self {
        Self { state, cause, at, learnt: Vec::new(), file_locations: FileLocations::default(), is_abrupt: false }
    }
}

/// The ledger's answer to a command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "one is made for each command, and none is kept")]
pub enum Verdict {
    #[default]
    Done,
    Joined(HostRecord),
    Job(JobRecord),
    /// All batches were taken but those of these jobs, which have a newer manager.
    Recorded {
        deposed: Vec<JobId>,
    },
    /// The name belongs to this other host, which has not been declared lost.
    NameTaken(HostId),
    Refused(String),
}
