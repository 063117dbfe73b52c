//! What the ledger remembers, and the commands that change it. All of this is stored: a change to any type here
//! needs a new [`STORED`](crate::codec::STORED) version and a migration.

use std::net::SocketAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::estimate::Experience;
use crate::files::{Blob, Versions};
use crate::ids::{AttemptId, Boot, Epoch, HostId, HostKey, JobId, JobKey, Rung, Signature, StepId, TaskId, Tenure};
use crate::named::Stock;
use crate::resources::{Bytes, Resources};
use crate::resume::{Recipe, Reuse};
use crate::sharing::{Class, Group};
use crate::slurm::Ticket;
use crate::spec::{Labels, Needs, Submission};
use crate::time::{Micros, Moment, Timing};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub id: HostId,
    pub boot: Boot,
    pub profile: HostProfile,
    pub tenure: Tenure,
    pub presence: Presence,
    pub is_draining: bool,
    pub is_forgotten: bool,
    /// How many changes to any host's record there had been, with the last to this one.
    pub version: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Up,
    /// Its daemon is stopping its tasks.
    Leaving,
    Left,
    /// It was silent until its lease had run out.
    Lost,
}

impl HostRecord {
    /// As a daemon knows itself before the ledger has answered.
    pub fn unconfirmed(id: HostId, boot: Boot, profile: HostProfile) -> Self {
        Self {
            id,
            boot,
            profile,
            tenure: Tenure(0),
            presence: Presence::Up,
            is_draining: false,
            is_forgotten: false,
            version: 0,
        }
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.presence, Presence::Left | Presence::Lost)
    }

    /// Whether it may be given tasks, managers and files to keep.
    pub fn takes_work(&self) -> bool {
        self.presence == Presence::Up && !self.is_draining && !self.is_forgotten
    }

    /// Whether all that ran under the leases of `tenure` has surely stopped.
    pub fn has_outlived(&self, tenure: Tenure) -> bool {
        self.tenure > tenure || (self.tenure == tenure && self.is_gone())
    }
}

/// What a host says of itself when it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostProfile {
    pub key: HostKey,
    pub name: String,
    pub address: SocketAddr,
    pub capacity: Resources,
    pub labels: Labels,
    /// What the named part of `capacity` stands for. If there are any, GPUs are the first.
    pub stocks: Vec<Stock>,
    pub isolation: Isolation,
}

/// How a host holds tasks to their limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Isolation {
    /// The reaper looks at each task's processes several times a second.
    #[default]
    Watch,
    Cgroup,
}

impl HostProfile {
    /// With no labels, no named resources and no cgroups.
    pub fn plain(key: HostKey, name: String, address: SocketAddr, capacity: Resources) -> Self {
        Self { key, name, address, capacity, labels: Labels::new(), stocks: Vec::new(), isolation: Isolation::Watch }
    }

    /// What a task would take of this host's capacity. `None` if it could never run here.
    pub fn fit(&self, needs: Needs) -> Option<Resources> {
        let mut need = needs.amount;
        for (name, amount) in needs.named {
            let (place, stock) = need.named.0.iter_mut().zip(&self.stocks).find(|(_, stock)| stock.name == *name)?;
            *place = if stock.ids.is_empty() { *amount } else { amount.in_devices() };
        }
        (self.capacity.covers(need) && self.matches(needs.on)).then_some(need)
    }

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
    pub group: String,
    pub state: JobState,
    pub manager: HostId,
    pub epoch: Epoch,
    /// Jobs that must still succeed before this one starts.
    pub after: Vec<JobId>,
    /// Those of them that need only end.
    pub after_any: Vec<JobId>,
    /// The manager has nothing more to record. A cancelled job settles only once its attempts have stopped.
    pub settled: bool,
    /// It is settled, but has a manager again to make new copies of its files.
    pub is_repairing: bool,
    /// Why the job ended, where its tasks do not tell.
    pub cause: Option<String>,
    pub submitted: Moment,
    pub ended: Option<Moment>,
    pub progress: Progress,
    /// How many batches have been recorded, in all epochs.
    pub batches: u64,
    /// The hosts that keep the submitted files.
    pub input_holders: Vec<HostId>,
    /// How many tasks of each step are [cleared](Batch::cleared) from the start.
    pub head_start: u32,
    /// Some group had a quota when this epoch began, so its manager has no tokens until it is lent some.
    pub is_rationed: bool,
    /// The tasks that have been cancelled by themselves, in order.
    pub dropped: Vec<Range<u32>>,
    pub ticket: Option<Box<Ticket>>,
}

impl JobRecord {
    pub fn needs_manager(&self) -> bool {
        !self.settled || self.is_repairing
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
    /// The manager's guess, as of the last batch.
    pub expected_end: Option<Moment>,
    /// A host that is out of reach, and for whose files or lease some tasks wait.
    pub awaited: Option<HostId>,
    pub lack: Option<Lack>,
    /// How many of the running attempts are frozen.
    pub frozen: u32,
}

/// What some ready tasks wait for, other than room.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lack {
    /// They must be regular.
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
    /// Of those that have succeeded.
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

/// A task that never started and was not skipped has no record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub task: TaskId,
    pub state: TaskState,
    pub attempts: Vec<AttemptRecord>,
    pub retries_spent: u32,
    /// Since the command last ended by itself: attempts whose host died, and those in which Apollo could not do its part.
    pub crashes: u32,
    pub mishaps: u32,
    /// Attempts that were killed to make room.
    pub preemptions: u32,
    pub rung: Rung,
    /// It succeeded without something upstream, by way of a `partial` step. A retry of the job runs it again.
    pub incomplete: bool,
    /// Those that wait for it have been let go. That stays so while it runs again to remake its outputs.
    pub has_succeeded: bool,
    /// Of its last success.
    pub outputs: Vec<Blob>,
    /// The hosts that keep its results. Other outputs are only on the host that made them, and on their readers'.
    pub holders: Vec<HostId>,
    pub promise: Option<Promise>,
    /// Why it failed, where its last attempt does not tell.
    pub cause: Option<String>,
    /// It stays if the task has to run after all: see [`Self::reuse`].
    pub reused: Option<Reuse>,
}

/// An attempt that is dispatched only once the ledger has this, and is not known to have started.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    pub attempt: AttemptId,
    pub host: HostId,
    pub terms: Terms,
}

/// What a manager knew of an attempt when it sent it, which its successor needs to know too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// Its host's.
    pub tenure: Tenure,
    pub read: Versions,
    pub recipe: Option<Recipe>,
    /// From ready to dispatched, spent with the manager.
    pub backlog: Micros,
    pub predicted: Timing,
    pub rung: Rung,
    /// It is regular without a token.
    pub is_loan: bool,
    /// Unlike the rest, these two may change while it runs.
    pub class: Class,
    pub is_upgraded: bool,
}

impl TaskRecord {
    /// If it has succeeded on another task's outputs.
    pub fn reuse(&self) -> Option<Reuse> {
        self.reused.filter(|_| self.state == TaskState::Succeeded && self.attempts.is_empty())
    }

    /// The inputs and the recipe that its success rests on.
    pub fn basis(&self) -> Option<(Versions, Option<Recipe>)> {
        let accepted = self.deciding().filter(|_| self.state == TaskState::Succeeded);
        let own = accepted.map(|attempt| (attempt.terms.read, attempt.terms.recipe));
        own.or(self.reuse().map(|reuse| (reuse.read, Some(reuse.recipe))))
    }

    /// Its result no longer counts, so the attempt that made it gets another ending.
    pub fn revoke(&mut self, why: &Ending) {
        let endings = self.attempts.iter_mut().filter_map(|attempt| attempt.ending.as_mut());
        endings.filter(|ending| ending.is_success()).for_each(|ending| ending.clone_from(why));
    }

    /// The attempt that the task's state rests on. It is the last one, unless the task was duplicated.
    pub fn deciding(&self) -> Option<&AttemptRecord> {
        let decides = |attempt: &&AttemptRecord| match self.state {
            TaskState::Succeeded => attempt.ending.as_ref().is_some_and(Ending::is_success),
            _ => attempt.ending.is_none(),
        };
        self.attempts.iter().rfind(decides).or(self.attempts.last())
    }

    /// From 1.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub host: HostId,
    pub started: Moment,
    pub terms: Terms,
    pub actual: Timing,
    /// `None` while it runs.
    pub ending: Option<Ending>,
    pub frozen_since: Option<Moment>,
    pub usage: Usage,
    pub placing: Placing,
}

/// How an attempt came to its host. An attempt that a manager has adopted has none of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placing {
    pub runners_up: [Option<Candidate>; 2],
    /// How often its task had been sent and given back since the last attempt.
    pub bounced: u32,
    pub recalled: u32,
    pub is_requeued: bool,
    pub is_duplicate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub host: HostId,
    pub timing: Timing,
    /// It counted as worse than its times, for failures, load from outside or what it would preempt.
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
    /// The command exited with 0, but its files are not as declared.
    BadOutputs(String),
    /// Apollo could not do its part.
    Broken(String),
    /// Its host died, or fell silent.
    Lost,
    /// Its host's daemon was stopped, or its lease had run out.
    Evicted,
    /// It succeeded, but its outputs were lost.
    Vanished,
    Cancelled,
    /// Another attempt of the same task succeeded first, or its inputs were made anew and came out differently.
    Superseded,
    /// It was opportunistic, and was killed to make room.
    Preempted,
    /// It used more than this limit of its own, or with `None` more than its host had.
    OutOfMemory(Option<Bytes>),
    /// It had more processes and threads than this.
    TooManyProcesses(u32),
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
    /// Spent frozen for regular tasks. It is no part of the run time.
    pub frozen: Micros,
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
    /// `id` is the one that the host was given before, if any. With `rename`, a name that is taken gets a suffix.
    Join {
        profile: HostProfile,
        id: Option<HostId>,
        boot: Boot,
        rename: bool,
    },
    /// Takes effect only if the host is still in `tenure`. [`Presence::Up`] takes back a host that was lost.
    Presence {
        host: HostId,
        tenure: Tenure,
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
    /// These three take effect only if the job is still in `epoch`.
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
    /// Drops a job that is still as it ended. A large one takes several of these.
    Prune(Ended),
    /// `None` removes it.
    Group(String, Option<Group>),
    /// Cancels these tasks of a job, and lets the others go on.
    Drop(JobId, Vec<Range<u32>>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submit {
    pub key: JobKey,
    pub submission: Submission,
    pub tasks: u32,
    pub after: Vec<JobId>,
    pub manager: HostId,
    pub input_holders: Vec<HostId>,
    pub head_start: u32,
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

/// Where a settled job's files are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Custody {
    pub keepers: Vec<HostId>,
    /// Some have fewer copies than they should.
    pub is_short: bool,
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
    pub input_holders: Vec<HostId>,
    /// How many of a step's first tasks may be dispatched in place from now on. Should the manager be cut off, its
    /// successor knows that no other can be running on a host that is silent.
    pub cleared: Vec<(StepId, u32)>,
    pub end: Option<JobEnd>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEnd {
    pub state: JobState,
    pub cause: Option<String>,
    pub at: Moment,
    /// For later jobs with the same steps.
    pub learnt: Vec<(Signature, Experience)>,
    pub custody: Custody,
}

impl JobEnd {
    pub fn bare(state: JobState, cause: Option<String>, at: Moment) -> Self {
        Self { state, cause, at, learnt: Vec::new(), custody: Custody::default() }
    }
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
    /// The name is that of this other host, which has not been given up for lost.
    NameTaken(HostId),
    Refused(String),
}
