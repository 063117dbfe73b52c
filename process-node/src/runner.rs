//! The ways in which a task can be run. Each is a [`Runner`], and the daemon's executor picks one for each attempt.
//!
//! [`process`] runs commands as plain processes under the [`reaper`]. The steps that only move files have a runner too,
//! and so have Python's calls. Those are in the daemon, because they need the ledger or other hosts. The other modules are parts that any runner may use.

mod checkpoint;
pub mod command;
pub mod environment;
pub mod gang;
mod mpi;
mod options;
pub(crate) mod process;
pub mod reaper;
pub(crate) mod sandbox;
pub mod shell;
pub mod software;
pub mod toolchain;
pub mod tools;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use apollo_shared::model::ids::{AttemptId, JobKey};
use apollo_shared::model::named::NamedResource;
use apollo_shared::model::resources::{Bytes, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::Ending;
use apollo_shared::wire::peer::message::{Dispatch, Exit};
use serde::{Deserialize, Serialize};

use self::sandbox::Sandbox;
use crate::store::tree::remove_tree;

/// Where a command is looked for if its environment has no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Runs attempts in one way. All methods but [`Self::collect`] are called on the daemon's one thread, and must not block.
///
/// Every runner gets every signal and freeze, and ignores those for attempts that it does not have. A runner whose
/// attempts cannot be interrupted keeps the default methods.
pub(crate) trait Runner: Send + Sync {
    /// Takes on an attempt, which can be signalled as soon as this returns. `granted` has the ids of its devices.
    fn start(self: Arc<Self>, dispatch: Arc<Dispatch>, granted: Vec<NamedResource>, queued: Queued) -> Running;

    /// Takes up the attempts that have outlived the host's last daemon. It is called once, before any attempt is started.
    fn adopt(self: Arc<Self>) -> Vec<(Survivor, Running)> {
        Vec::new()
    }

    /// For a restart: from now on, leaves the attempts that end to the next daemon. Gives how many attempts that one could
    /// adopt as they are.
    fn detach(&self) -> usize {
        0
    }

    /// Ends an attempt early. Its [`Running`] still resolves, once nothing of it is left.
    fn signal(&self, _: AttemptId, _: Signal) {}

    /// Freezes or thaws an attempt, and gives it the priority of its class.
    fn freeze(&self, _: AttemptId, _: RunMode) {}

    /// Stores the outputs of an attempt that has left a sandbox, and amends its `exit`. Runs on a thread that may block.
    fn collect(&self, _: &Dispatch, _: &mut Sandbox, _: &mut Exit) {}

    /// Drops what the runner keeps for a job that has ended.
    fn close_job(&self, job: JobKey, may_be_retried: bool);
}

/// Runs an attempt to its end. It resolves to `None` if the daemon is stopping, or the runner has told the node itself.
pub(crate) type Running = Pin<Box<dyn Future<Output = Option<Finished>> + Send>>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Signal {
    /// Asks the attempt to end, and kills it after a grace period.
    Stop,
    /// Kills the attempt to make room for a regular task: at once, unless it has a checkpoint to save.
    Preempt,
}

/// How an attempt ended, and what it has left on disk. The executor removes that after the node has been told.
pub(crate) struct Finished {
    pub exit: Box<Exit>,
    pub sandbox: Option<Sandbox>,
    /// Scripts and lists that were written for the command, and the `/tmp` of its image.
    pub files: Vec<PathBuf>,
}

impl Finished {
    /// Removes what is on the disk, which blocks.
    pub fn remove(self) {
        self.sandbox.into_iter().for_each(|sandbox| sandbox.remove());
        remove_files(&self.files);
    }
}

pub(crate) fn remove_files(files: &[PathBuf]) {
    files.iter().filter(|file| std::fs::remove_file(file).is_err()).for_each(|folder| remove_tree(folder));
}

impl From<Exit> for Finished {
    fn from(exit: Exit) -> Self {
        Self { exit: Box::new(exit), sandbox: None, files: Vec::new() }
    }
}

/// What an attempt spent in its host's queue.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Queued {
    pub wait: Micros,
    pub transfer: Micros,
    pub fetched: Bytes,
}

/// An attempt that an earlier daemon of this host started.
#[derive(Debug)]
pub struct Survivor {
    /// It has only what is needed once an attempt has started.
    pub dispatch: Arc<Dispatch>,
    pub granted: Vec<NamedResource>,
    pub queued: Queued,
    /// The time from its start until now, or until its end. `frozen_for` is the part in which it had made room for others.
    pub age: Micros,
    pub frozen_for: Micros,
    pub mode: RunMode,
    /// `None` while it runs, or its outputs have yet to be stored.
    pub exit: Option<Box<Exit>>,
}

/// Turns a panic into the attempt's failure. Otherwise the node would never hear of its end, and keep its room for ever.
fn catch_panic<T>(stage: &str, work: impl FnOnce() -> Result<T, Ending>) -> Result<T, Ending> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Ending::Broken(format!("the daemon panicked while the task was {stage}: {}", text.unwrap_or("no reason"))))
    })
}

/// What the running attempts and other programs were last measured to use.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// The attempts that have run for long enough to be measured.
    pub tasks: Vec<(AttemptId, Resources)>,
    /// The part of the capacity that other programs take.
    pub outside: Resources,
}

/// How an attempt is to run from now on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunMode {
    pub class: Class,
    pub is_frozen: bool,
}
