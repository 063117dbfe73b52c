//! The reaper: one small process that is the parent of all of a host's tasks.
//!
//! It is a separate process so that tasks outlive their daemon, and are frozen if the daemon hangs; so that the daemon's
//! memory does not count in their peak; and so that orphans come to it, and no library reaps them. It has one thread,
//! which never waits long for a file of the user's: see [`spawn`] and [`errand`].
//! Its standard input is a listening socket in the home, on which one daemon after another speaks the [`protocol`]. Its
//! standard output is a locked file, which keeps a second reaper from starting while any task of this one is left.

pub(crate) mod cgroup;
mod errand;
mod leftovers;
mod log;
mod pipe;
mod priority;
mod procfs;
pub(crate) mod protocol;
mod redirect;
mod spawn;
mod stdin;
mod supervisor;
pub(crate) mod tree;

pub(crate) use self::log::{Bound, Log, log_path, older};
pub(crate) use self::stdin::FEEDER_PATIENCE;
pub use self::supervisor::run;
pub use self::tree::{children, signal_trees};

/// The hidden subcommand with which the binary must call [`run`].
pub const SUBCOMMAND: &str = "__reaper";

/// A task takes both ends of two pipes, and two log files.
const DESCRIPTORS_PER_TASK: u64 = 6;
/// Descriptors kept back for the reaper itself, and for files that it opens only for a moment.
const SPARE_DESCRIPTORS: u64 = 64;

/// How many tasks the reaper can run at once, under this hard limit on open files.
pub(crate) fn most_tasks(open_files: u64) -> u64 {
    open_files.saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_PER_TASK
}
