//! The `apollo` command.

// The futures of the commands nest more deeply than the default allows.
#![recursion_limit = "256"]

mod client;
mod commands;
mod http;
mod launch;
mod output;
mod python;
mod slurm;

use std::process::ExitCode;

use anyhow::Result;
use apollo_process_node::runner::{reaper, tools};
use clap::Parser;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use crate::commands::args::Cli;
use crate::commands::dispatch;
use crate::output::{report, status};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The most threads for blocking disk work. More would only compete with the tasks.
const DISK_THREADS: usize = 64;

/// A freed block of this many KiB goes back to the system at once. Otherwise a daemon would keep each copy that it has
/// made of a large message.
const LARGE_BLOCK: std::ffi::c_long = 1024;
/// With this, the allocator does not give its pages back one by one just before the kernel takes them all.
const NO_WORK_AT_EXIT: std::ffi::c_long = 2;

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet that might read the options.
    unsafe {
        libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_arena_purge_immediate_size, LARGE_BLOCK);
        libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_destroy_on_exit, NO_WORK_AT_EXIT);
    }
    if let Some(shim) = slurm::invoked() {
        return run(async { Ok(slurm::run(shim, 1).await) });
    }
    match std::env::args_os()
        .nth(1)
        .and_then(|first| first.into_string().ok())
        .filter(|it| it.starts_with("__"))
        .as_deref()
    {
        Some(reaper::SUBCOMMAND) => {
            return reaper::run().map_or_else(|error| report(&error.into()), |()| status::DONE).into();
        }
        Some(tools::SRUN) => return run(async { Ok(slurm::run("srun", 2).await) }),
        Some(hidden) => {
            if let Some(status) = launch::helper(hidden, std::env::args_os().skip(2).collect()) {
                return status.into();
            }
        }
        None => {}
    }
    match Cli::try_parse() {
        Ok(cli) => run(dispatch(cli)),
        Err(error) if error.use_stderr() => with_tip(error).exit(),
        Err(help) => {
            run(async { Ok(help.print().map(|()| status::DONE).map_err(|error| output::stdout().failure(error))?) })
        }
    }
}

/// Adds a tip to clap's error, since an unexpected word after `run` is most often a command that lacks its `--`.
fn with_tip(mut error: clap::Error) -> clap::Error {
    let is_word =
        matches!(error.get(ContextKind::InvalidArg), Some(ContextValue::String(word)) if !word.starts_with('-'));
    let takes_job = std::env::args_os().nth(1).is_some_and(|first| first == "run" || first == "submit");
    if error.kind() == ErrorKind::UnknownArgument && is_word && takes_job {
        let tip = "a command goes after `--`, as in `apollo run -- echo hello`";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

fn run(command: impl Future<Output = Result<u8>>) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(DISK_THREADS).enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command);
        // The runtime is leaked so that a daemon's sockets close only as its process exits, which is what `down` waits for.
        std::mem::forget(runtime);
        outcome
    });
    let outcome = match outcome {
        Ok(status::DONE) => output::finish_stdout().map(|()| status::DONE).map_err(Into::into),
        outcome => outcome,
    };
    outcome.unwrap_or_else(|error| report(&error)).into()
}
