//! Starts processes from inside a task, on its own host and on the others of its gang.
//!
//! `spread`, `srun` and the stand-in for `ssh` that MPI calls all work through [`run`]. On each further host an [`agent`]
//! starts the processes, so they are under that host's limits for the task, and end with it.

mod agent;
mod hosts;
mod mirror;
mod mpi;
mod pmi;
mod process;
mod protocol;
mod remote;
mod spread;
mod tasks;
pub mod terminal;

use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;

use anyhow::Result;
use apollo_process_node::runner::tools;

pub use self::hosts::Hosts;
pub use self::process::Process;
pub use self::spread::{spread, torch_variables};
pub use self::tasks::{Step, run};
use crate::output::{self, status};

/// Runs the hidden subcommand of this name, if it is one of this module's.
pub fn helper(name: &str, words: Vec<OsString>) -> Option<u8> {
    let outcome: Result<u8> = match name {
        tools::AGENT => agent::serve(),
        tools::GATHER => mpi::then_gather(words),
        tools::MPIRUN => mpi::mpirun(words),
        tools::RSH => mpi::rsh(words),
        tools::TERMINAL => terminal::host(words),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        complain("apollo", &error);
        status::OWN_FAILURE
    }))
}

pub fn complain(program: &str, error: &anyhow::Error) {
    output::note(format_args!("{program}: error: {}", output::safe(&format!("{error:#}"))));
}

/// Starts a thread that gets no signals, nor do the threads that it starts. Signals are for a launcher's main thread, which
/// reads them from a descriptor. A thread that blocked them by itself could swallow one before it had done so.
pub fn in_background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: both sets are initialised before their use.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
        let started = std::thread::Builder::new().spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        started.map(drop)
    }
}
