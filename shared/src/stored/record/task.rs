//! A task and its attempts, as the ledger stores them.

use serde::{Deserialize, Serialize};

use crate::model::files::{Blob, UndeclaredFile, Versions};
use crate::model::ids::{AttemptId, FileId, HostId, LeaseGeneration, MemTier, TaskId};
use crate::model::resources::Bytes;
use crate::model::resources::MilliCpus;
use crate::model::sharing::Class;
use crate::model::time::{Micros, Moment, Timing};
use crate::stored::reuse::{CacheKey, Reuse, Toolchain};

/// A task's state and attempts. A task that never started and was not skipped has no record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub task: TaskId,
    pub state: TaskState,
    pub attempts: Vec<AttemptRecord>,
    pub retries_spent: u32,
    /// Counted since the command last ended by itself: `crashes` are attempts whose host died, and `host_errors` are
    /// those in which Apollo could not do its part.
    pub crashes: u32,
    pub host_errors: u32,
    /// Attempts that were killed to make room.
    pub preemptions: u32,
    pub mem_tier: MemTier,
    /// The task is of a `partial` step or follows one, and succeeded without some upstream output. A retry of the job
    /// runs it again.
    pub incomplete: bool,
    /// The tasks that wait for this one have been released. That stays true while it runs again to remake lost outputs.
    pub has_succeeded: bool,
    /// The outputs of the task's last success.
    pub outputs: Vec<Blob>,
    /// The hosts that keep the task's results. Its other outputs are only on the host that made them, and on those that
    /// read them.
    pub holders: Vec<HostId>,
    /// The task's host was temporary and has left, so `holders` also keep the other outputs that tasks still need.
    pub is_handed_over: bool,
    pub intent: Option<Intent>,
    /// Why the task failed, where its last attempt does not tell.
    pub cause: Option<String>,
    /// The cached result that the task took. This stays set if the task has to run after all, so read it through
    /// [`Self::reuse`].
    pub reused: Option<Reuse>,
    /// `undeclared` and `toolchain` are those of the task's last success. Without a toolchain, its outputs are not
    /// reused.
    pub undeclared: Vec<UndeclaredFile>,
    pub toolchain: Option<Toolchain>,
    /// Oldest first. An older one stays until a newer one has its second copy.
    pub checkpoints: Vec<KeptCheckpoint>,
    /// The number of the segment that has the task's values, if it has listed an axis.
    pub segment: Option<u32>,
    pub remains: Option<Box<Remains>>,
    /// `Some` once a task of a service has been dispatched.
    pub replica: Option<Box<Replica>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    /// That of its last attempt which has said any.
    pub address: Option<std::net::SocketAddr>,
    pub readiness: Readiness,
    /// Some attempt of it has been ready.
    pub has_served: bool,
    /// How often it has ended without being told to.
    pub restarts: u32,
    /// Of its last attempts in a row, how many have soon ended, and how many were never ready.
    pub short_runs: u32,
    pub failed_starts: u32,
    /// A hash of the addresses that it was given of the services that it uses.
    pub given: u64,
}

/// The state of a replica's attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Readiness {
    #[default]
    Starting,
    Ready,
    /// It has been ready, and now fails its probe.
    Unready,
    Stopping,
}

/// What the task's last failed attempt wrote in its sandbox. Its host keeps that in its cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remains {
    pub attempt: AttemptId,
    pub blob: Blob,
    /// How many files were too large to keep.
    pub left_out: u32,
}

/// A task's checkpoint directory as it was at one moment, in a host's store.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub file: FileId,
    pub blob: Blob,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptCheckpoint {
    pub checkpoint: Checkpoint,
    /// The versions of the inputs that its attempt read. An attempt that reads others does not get it.
    pub read: Versions,
    pub holders: Vec<HostId>,
}

/// A write-ahead record of an attempt, which is dispatched only once the ledger has this. It is not known to have
/// started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    pub attempt: AttemptId,
    pub host: HostId,
    pub info: DispatchInfo,
    pub followers: Vec<GangFollower>,
}

/// One of a gang's hosts after the first. Its attempt is [`AttemptId::follower`] of the first host's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GangFollower {
    pub host: HostId,
    pub lease_generation: LeaseGeneration,
    /// The attempt's ending is this host's.
    pub is_at_fault: bool,
}

/// What a manager knew of an attempt when it sent it, which its successor needs to know too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DispatchInfo {
    /// The lease generation of the attempt's host.
    pub lease_generation: LeaseGeneration,
    pub read: Versions,
    pub cache_key: Option<CacheKey>,
    /// How long the task waited with its manager, from being ready to being dispatched.
    pub backlog: Micros,
    pub predicted: Timing,
    pub mem_tier: MemTier,
    /// The memory that its step declares or was predicted to need. Zero if there was neither.
    pub reserved_mem: Bytes,
    /// The CPUs that it has asked for. `None` in a record of format 1, whose step tells.
    pub cpus: Option<MilliCpus>,
    /// The attempt is regular without a token.
    pub is_loan: bool,
    /// Unlike the other fields, `class` and `is_upgraded` may change while the attempt runs.
    pub class: Class,
    pub is_upgraded: bool,
}

impl TaskRecord {
    /// The cached result on which the task's success rests, if it succeeded without running.
    pub fn reuse(&self) -> Option<Reuse> {
        self.reused.filter(|_| self.state == TaskState::Succeeded && self.attempts.is_empty())
    }

    /// The inputs and the cache key that the task's success rests on.
    pub fn basis(&self) -> Option<(Versions, Option<CacheKey>)> {
        let accepted = self.deciding().filter(|_| self.state == TaskState::Succeeded && self.replica.is_none());
        let own = accepted.map(|attempt| (attempt.info.read, attempt.info.cache_key));
        own.or(self.reuse().map(|reuse| (reuse.read, Some(reuse.cache_key))))
    }

    /// The longest that an attempt ran before its host stopped it in order to leave.
    pub fn cut_after(&self) -> Micros {
        let evicted = self.attempts.iter().filter(|attempt| attempt.ending == Some(Ending::Evicted));
        evicted.map(|attempt| attempt.actual.runtime).max().unwrap_or_default()
    }

    /// Whether the task has succeeded at once and left nothing, so that [`Self::stand_in`] can replace its record.
    pub fn is_barren(&self) -> bool {
        let has_files = self.outputs.iter().any(|blob| !blob.is_nothing()) || !self.undeclared.is_empty();
        let is_plain = self.attempts.len() + usize::from(self.reused.is_some()) == 1 && !self.incomplete;
        self.state == TaskState::Succeeded && is_plain && !has_files && self.segment.is_none()
    }

    /// The record of a [barren](Self::is_barren) task for a manager that has forgotten it, and must run the task again.
    /// If the task `has_run`, its attempt is a blank, which the ledger [fills in](Self::filled_in).
    pub fn stand_in(task: TaskId, outputs: usize, has_run: bool) -> Self {
        let blank = AttemptRecord { ending: Some(Ending::Superseded), ..AttemptRecord::default() };
        let (attempts, outputs) = (Vec::from_iter(has_run.then_some(blank)), vec![Blob::NOTHING; outputs]);
        Self { task, state: TaskState::Succeeded, has_succeeded: true, attempts, outputs, ..Self::default() }
    }

    pub fn has_blank(&self) -> bool {
        self.attempts.first().is_some_and(|first| first.id == AttemptId::default())
    }

    /// The record with the first attempt of the `stored` one in place of its blank.
    pub fn filled_in(&self, stored: Option<&Self>) -> Self {
        let first = stored.and_then(|stored| stored.attempts.first().cloned());
        let first = first.map(|first| AttemptRecord { ending: Some(Ending::Superseded), ..first });
        let mut whole = self.clone();
        whole.attempts.splice(..usize::from(self.has_blank()), first.filter(|_| self.has_blank()));
        whole
    }

    /// Withdraws the task's success, by giving the successful attempt the ending `why`.
    pub fn revoke(&mut self, why: &Ending) {
        let endings = self.attempts.iter_mut().filter_map(|attempt| attempt.ending.as_mut());
        endings.filter(|ending| ending.is_success()).for_each(|ending| ending.clone_from(why));
    }

    /// Makes the task one that has yet to run, since the values of an axis that it followed from are superseded. Its
    /// attempts stay listed, and none that has ended can count again.
    pub fn void(&mut self) {
        let endings = self.attempts.iter_mut().filter_map(|attempt| attempt.ending.as_mut());
        endings
            .filter(|ending| matches!(ending, Ending::Exited(0) | Ending::Lost))
            .for_each(|it| *it = Ending::Superseded);
        let is_running = self.attempts.iter().any(|attempt| attempt.ending.is_none());
        *self = Self {
            task: self.task,
            state: if is_running { TaskState::Running } else { TaskState::Waiting },
            attempts: std::mem::take(&mut self.attempts),
            checkpoints: std::mem::take(&mut self.checkpoints),
            intent: self.intent.take(),
            ..Self::default()
        };
    }

    /// The attempt that the task's state rests on. It is the last one, unless attempts ran side by side.
    pub fn deciding(&self) -> Option<&AttemptRecord> {
        let decides = |attempt: &&AttemptRecord| match self.state {
            TaskState::Succeeded => attempt.ending.as_ref().is_some_and(Ending::is_success),
            _ => attempt.ending.is_none(),
        };
        // Of attempts that ran side by side, the one that started last need not have ended last.
        let end = |attempt: &&AttemptRecord| attempt.started + attempt.actual.runtime + attempt.usage.frozen;
        let has_failed = self.state == TaskState::Failed;
        let last = || if has_failed { self.attempts.iter().max_by_key(end) } else { self.attempts.last() };
        self.attempts.iter().rfind(decides).or_else(last)
    }

    /// The number of the [deciding](Self::deciding) attempt, counted from 1.
    pub fn deciding_number(&self) -> Option<usize> {
        let id = self.deciding()?.id;
        self.attempts.iter().rposition(|attempt| attempt.id == id).map(|index| index + 1)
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub host: HostId,
    pub started: Moment,
    pub info: DispatchInfo,
    pub actual: Timing,
    /// `None` while the attempt is running.
    pub ending: Option<Ending>,
    pub frozen_since: Option<Moment>,
    pub usage: Usage,
    pub placement: Placement,
    pub followers: Vec<GangFollower>,
}

impl AttemptRecord {
    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        [self.host].into_iter().chain(self.followers.iter().map(|follower| follower.host))
    }

    /// The host on which its ending came about.
    pub fn ended_on(&self) -> HostId {
        self.followers.iter().find(|follower| follower.is_at_fault).map_or(self.host, |follower| follower.host)
    }
}

/// How an attempt's host was chosen. This is empty for an attempt that a new manager has adopted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub runners_up: [Option<Candidate>; 2],
    /// How often the task had been bounced, and recalled, since its last attempt.
    pub bounced: u32,
    pub recalled: u32,
    pub is_requeued: bool,
    pub is_duplicate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub host: HostId,
    pub timing: Timing,
    /// The host was ranked below its predicted times, because of failures, outside load, or the tasks that would be
    /// preempted.
    pub is_avoided: bool,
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
    /// The command exited with 0, but its files are unfinished or not as declared. Or its stdout was too large to keep.
    BadOutputs(String),
    /// Apollo could not do its part.
    Broken(String),
    /// The attempt's host died, or stopped answering.
    Lost,
    /// The host's daemon was stopped, or the host's lease ran out.
    Evicted,
    /// The attempt succeeded, but its outputs were lost afterwards.
    Vanished,
    Cancelled,
    /// Another attempt of the same task succeeded first, or its inputs were made anew and came out differently.
    Superseded,
    /// The attempt was opportunistic, and was killed to make room.
    Preempted,
    /// The attempt used more memory than this limit, or with `None` more than its host had.
    OutOfMemory(Option<Bytes>),
    /// The attempt had more processes and threads than this limit.
    TooManyProcesses(u32),
    /// A user has had it stopped, so that its task starts again.
    Requeued,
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
    /// The time spent frozen to make room for regular tasks. It is not part of the run time.
    pub frozen: Micros,
    /// The bytes fetched from other hosts for this attempt.
    pub fetched: Bytes,
    /// The bytes written to stdout and to stderr, whether they were kept or not.
    pub logged: [Bytes; 2],
    /// A log is not whole: stderr reached its cap, or the attempt failed for want of room for a log.
    pub log_cut: bool,
}
