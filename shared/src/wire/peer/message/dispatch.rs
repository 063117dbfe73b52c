//! What a manager sends a host so that it can run an attempt, and what comes back.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::estimate::Estimate;
use crate::model::files::{Blob, Digest, Pin, UndeclaredFile};
use crate::model::ids::{AttemptId, FileId, HostId, JobKey, TaskId};
use crate::model::mentions::Mentions;
use crate::model::program::{Program, Variables};
use crate::model::resources::{Bytes, Resources};
use crate::model::sharing::{JobRank, Share};
use crate::model::term::TimeNeeded;
use crate::model::time::Micros;
use crate::stored::launch::LaunchOptions;
use crate::stored::record::{Checkpoint, DispatchInfo, Ending, Remains, Usage};
use crate::stored::spec::{Builtin, ListFormat, Listing, Probe};
use crate::wire::calls::{Bundle, CallEnd};

/// Files that a host should have intact in its store, whether or not it has them already.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Keep {
    pub serial: u64,
    pub files: Vec<InputFile>,
    /// The files must be synced to disk, so that they survive a power cut.
    pub sync: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FetchFailure {
    pub reason: String,
    /// The fault is with the disk of the host that was fetching.
    pub is_local: bool,
    pub absent: Vec<Absent>,
}

/// A host has said that it does not have a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Absent {
    pub host: HostId,
    pub file: FileId,
    pub digest: Digest,
}

/// A task for a host to queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dispatch {
    pub attempt: AttemptId,
    pub task: TaskId,
    pub job_rank: JobRank,
    /// How much this task adds to the share in its job's rank.
    pub stake: Share,
    /// The longest path from this task's start to the job's end.
    pub path: Micros,
    pub need: Resources,
    /// How long it should be until the missing inputs have come.
    pub fetch: Micros,
    /// How much longer the fetch should take because its sources serve others too, as the bytes that could come in that time.
    pub contention: Bytes,
    pub runtime: Estimate,
    /// Nothing is known of the step that `runtime` could rest on.
    pub is_guess: bool,
    pub time_needed: TimeNeeded,
    /// The longest wait for room that the manager accepts.
    pub patience: Micros,
    /// The longest path to the job's end among the tasks that wait for this one, if any do.
    pub successor_path: Option<Micros>,
    pub info: DispatchInfo,
    pub work: Work,
}

/// All that a host needs to run one attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub key: JobKey,
    pub task: String,
    /// 1 for a task's first attempt.
    pub number: u32,
    pub program: Arc<Program>,
    /// `builtin` and `scripts` are copied from the [`Step`](crate::stored::spec::Step).
    pub builtin: Option<Box<Builtin>>,
    pub scripts: Option<Arc<Mentions>>,
    pub timeout: Option<Micros>,
    /// The memory limit to enforce. There is none if the amount was only learnt from earlier runs.
    pub mem_limit: Option<Bytes>,
    /// The submit directory for a task that runs in place or is built in; `None` for a sandbox.
    pub in_place: Option<Arc<str>>,
    /// The attempt may run only while its host holds a lease of the generation in its [`DispatchInfo`].
    pub is_exclusive: bool,
    pub variables: Vec<(String, Variable)>,
    /// The parameters and columns among `variables` that the command surely does not read itself. They are no part of
    /// the cache key, and count in the toolchain if a program that the command calls may read them.
    pub unread: Vec<String>,
    /// What a [`Builtin::List`] task is to do. It has no `outputs`, since those depend on what it finds.
    pub list: Option<Box<ListOrder>>,
    /// The calls for a worker to run one after another. The first is the task itself. Their large values are in `inputs`.
    pub run: Option<Box<Bundle>>,
    /// The files to put in the sandbox, in order. A later one overwrites an earlier one.
    pub inputs: Vec<InputFile>,
    /// Inputs that earlier work was to write. The task fails if they are not among `inputs` or inside one.
    pub awaited: Vec<String>,
    /// Input directories that hold nothing.
    pub folders: Vec<String>,
    /// Absolute inputs, which must be on the host already.
    pub host_inputs: Vec<String>,
    pub outputs: Vec<OutputFile>,
    /// The step declares no outputs, and the only one of `outputs` is for whatever the task makes or changes.
    pub keeps_undeclared: bool,
    /// These three are copied from the [`JobSpec`](crate::stored::spec::JobSpec).
    pub umask: Option<u32>,
    pub has_stdin: bool,
    pub has_terminal: bool,
    pub environment: Option<Variables>,
    pub launch: Option<Arc<LaunchOptions>>,
    /// The attempt has a checkpoint directory, which starts as `checkpoint` or else empty.
    pub has_checkpoint: bool,
    pub checkpoint: Option<Box<InputFile>>,
    /// The archive of the program's software.
    pub software: Option<Box<InputFile>>,
    /// For a replica: how to tell that it is ready, and the port that it had last.
    pub replica: Option<Box<(Probe, Option<u16>)>>,
    pub gang: Option<Box<GangPlace>>,
}

/// An attempt's place in a gang. The *leader*, of rank 0, runs the task's command. Each *follower* runs an agent, through
/// which that command starts processes there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GangPlace {
    pub rank: u32,
    pub size: u32,
    /// The name of each follower's host, and its agent's address. The leader learns them as it is launched.
    pub agents: Vec<(String, std::net::SocketAddr)>,
}

/// What a replica's probe has last found, or where a follower's agent listens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probed {
    pub address: std::net::SocketAddr,
    pub is_ready: bool,
}

/// How to read the values of an axis from a task's inputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListOrder {
    pub axis: String,
    pub format: ListFormat,
    /// The path or the glob.
    pub path: String,
    /// The columns that must be there, and the positions of those that name a row.
    pub columns: Vec<String>,
    pub key: Vec<u32>,
    /// The paths to store, each for every value in turn.
    pub members: Vec<Vec<PathPiece>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PathPiece {
    Text(String),
    /// A value that is yet to be read, or one of its columns.
    Cell(Option<u32>),
}

impl Work {
    /// The time between TERM and KILL for an attempt that has a checkpoint to save. It is shorter if a regular task waits.
    pub const SAVING_TIME: Micros = Micros::from_secs(20);
    pub const HURRIED_SAVING_TIME: Micros = Micros::from_secs(5);

    pub fn is_follower(&self) -> bool {
        self.gang.as_ref().is_some_and(|gang| gang.rank > 0)
    }

    /// A follower can only read its task's checkpoint.
    pub fn saves_checkpoints(&self) -> bool {
        self.has_checkpoint && !self.is_follower()
    }

    /// All that must be in the host's store before the attempt starts.
    pub fn files(&self) -> impl Iterator<Item = &InputFile> {
        self.inputs.iter().chain(self.checkpoint.as_deref()).chain(self.software.as_deref())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Variable {
    One(String),
    List(Vec<String>),
}

impl Variable {
    /// Whether Apollo has made up the variable, as it does `f.stem`. Those have a dot, and stay out of the environment.
    pub fn is_derived(name: &str) -> bool {
        name.contains('.')
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputFile {
    pub path: String,
    pub pin: Pin,
    pub blob: Blob,
    pub holders: Vec<HostId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputFile {
    pub path: String,
    pub pin: Pin,
    pub directory: bool,
}

/// How an attempt ended on its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub ending: Ending,
    pub usage: Usage,
    /// On success, one for each of [`Work::outputs`].
    pub outputs: Vec<Blob>,
    pub undeclared: Vec<UndeclaredFile>,
    /// The hash of a [`Toolchain`](crate::stored::reuse::Toolchain), if a later task may take this one's outputs.
    pub toolchain: Option<u64>,
    /// Inputs that the store turned out not to have, so that the command never started.
    pub absent: Vec<Absent>,
    /// What an attempt that did not succeed has left for the next.
    pub checkpoint: Option<Checkpoint>,
    pub remains: Option<Box<Remains>>,
    /// The values that a [`Builtin::List`] task has found.
    pub listing: Option<Arc<Listing>>,
    /// The calls of a [`Work::run`] that have ended, in order. Their endings stand in place of the attempt's own.
    pub calls: Vec<CallEnd>,
}

impl From<Ending> for Exit {
    fn from(ending: Ending) -> Self {
        Self {
            ending,
            usage: Usage::default(),
            outputs: Vec::new(),
            undeclared: Vec::new(),
            toolchain: None,
            absent: Vec::new(),
            checkpoint: None,
            remains: None,
            listing: None,
            calls: Vec::new(),
        }
    }
}
