//! Typed names for hosts, jobs, steps, tasks, attempts and files.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl $name {
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A host's number. The ledger gives it when the host first joins, and never reuses it.
    HostId(u32);
    /// A random number for each home, by which a repeated join finds the same host.
    HostKey(u64);
    /// Counts the starts of a host's daemon.
    Boot(u32);
    /// Rises each time that a host joins, restarts, or comes back after its lease had run out. An attempt that must not
    /// run twice at once belongs to one lease generation of its host, and has surely stopped when that is over.
    LeaseGeneration(u32);
    /// Names one copy of the ledger by its host and a random number. A copy that is lost forgets how it voted, so the
    /// next copy on that host must be a different voter to Raft.
    VoterId(u64);
    /// Rises when the ledger is recovered by hand. Copies of an earlier generation are set aside.
    LedgerGeneration(u64);
    /// A job's number, as users see it. The ledger gives it.
    JobId(u64);
    /// A random number drawn before a job is submitted. It names the job's files before the job has an id, and makes a
    /// repeated submit harmless.
    JobKey(u64);
    /// Rises whenever a job gets a new manager. Hosts and the ledger refuse older ones.
    Epoch(u32);
    /// A position in [`JobSpec::axes`](crate::stored::spec::JobSpec::axes).
    AxisId(u32);
    /// A position in [`JobSpec::steps`](crate::stored::spec::JobSpec::steps).
    StepId(u32);
    /// A position in [`Step::mem`](crate::stored::spec::Step::mem).
    MemTier(u8);
    /// The key of a step's history. Steps that do the same work have the same key, in whatever job.
    HistoryKey(u64);
    /// A position among all the tasks of a job, step after step. There is a gap after each step that can grow.
    TaskId(u32);
    /// One of a job's submitted files, or one output file of one of its tasks.
    FileId(u64);
}

impl VoterId {
    pub fn new(host: HostId, drawn: u32) -> Self {
        Self(u64::from(host.0) << 32 | u64::from(drawn))
    }

    pub fn host(self) -> HostId {
        HostId((self.0 >> 32) as u32)
    }
}

impl FileId {
    pub fn submitted(position: u32) -> Self {
        Self(position.into())
    }

    pub fn output(task: TaskId, position: u32) -> Self {
        Self((u64::from(task.0) + 1) << 32 | u64::from(position))
    }

    /// One of a task's checkpoints, which `drawn` tells from its others. Its position is beyond those of all outputs.
    pub fn checkpoint(task: TaskId, drawn: u32) -> Self {
        Self::output(task, drawn | 1 << 31)
    }

    /// Stands for any file that a host keeps only in case someone asks for it.
    pub const CACHED: Self = Self(u64::MAX >> 33 << 33);

    /// A large value of a Python executor, by its digest. No task's output has such an id.
    pub fn value([a, b, c, d, e, f, g, ..]: [u8; 32]) -> Self {
        Self(u64::from_be_bytes([0xff, a >> 1, b, c, d, e, f, g]))
    }

    pub fn is_value(self) -> bool {
        self.0 >> 55 == 0x1fe
    }

    pub fn is_checkpoint(self) -> bool {
        self.producer().is_some() && self.position() >> 31 == 1
    }

    pub fn producer(self) -> Option<TaskId> {
        ((self.0 >> 32) as u32).checked_sub(1).filter(|_| !self.is_value()).map(TaskId)
    }

    /// The file's position among the submitted files, or among its producer's outputs.
    pub fn position(self) -> u32 {
        self.0 as u32
    }
}

/// One dispatch of a task. No two managers can make the same id, since it holds the epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    pub epoch: Epoch,
    pub serial: u64,
}

impl AttemptId {
    /// Names a Python worker to the reaper. No manager has this epoch.
    pub fn worker(job: JobId, serial: u64) -> Self {
        Self { job, epoch: Epoch(0), serial }
    }

    /// The attempt that goes with this one on a gang's further host, counted from 0.
    pub fn follower(self, position: usize) -> Self {
        Self { serial: self.serial.saturating_add(1 + position as u64), ..self }
    }

    pub fn is_worker(self) -> bool {
        self.epoch == Epoch(0)
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.job, self.epoch, self.serial)
    }
}
