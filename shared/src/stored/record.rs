//! What the ledger remembers, and the commands that change it. All of this is stored: a change to any type here
//! needs a new version of its [kind](crate::codec::LEDGER), and a migration.

mod command;
mod host;
mod job;
mod pool;
mod summary;
mod task;
mod update;

pub use self::command::{Batch, Command, Ended, FileLocations, JobEnd, Retention, Submit, Supersession, Verdict};
pub use self::host::{HostProfile, HostRecord, Isolation, Pool, Presence, Relabelling};
pub use self::job::{Corrections, JobRecord, JobState, Lack, PastForecasts, Progress, TaskCounts};
pub use self::pool::{PoolId, PoolSettings, Temporary};
pub use self::summary::{Outcome, Recorded, Summary};
pub use self::task::{
    AttemptRecord, Candidate, Checkpoint, DispatchInfo, Ending, GangFollower, Intent, KeptCheckpoint, Placement,
    Readiness, Remains, Replica, TaskRecord, TaskState, Usage,
};
pub use self::update::{StepUpdate, Update};
