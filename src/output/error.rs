//! How an error is shown, and which exit status it gives.

use std::io;

use apollo_job_manager::compile::jobfile::Problems;
use apollo_shared::stored::spec::BuildFailure;
use apollo_shared::wire::client::rpc::Refusal;

use super::{note, safe, status};

/// Marks an error as the user's mistake, which gives exit status 2.
pub fn usage(error: impl std::fmt::Display) -> anyhow::Error {
    Refusal::Invalid(format!("{error:#}")).into()
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn status_of(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Refusal::Invalid(_)) => status::USAGE,
        Some(Refusal::Unreachable(_)) => status::UNREACHABLE,
        _ if error.is::<Problems>() || error.is::<BuildFailure>() => status::USAGE,
        _ if is_closed_pipe(error) => status::CLOSED_PIPE,
        _ => status::FAILED,
    }
}

pub fn report(error: &anyhow::Error) -> u8 {
    if error.is::<Problems>() {
        note(error);
    } else if let Some(BuildFailure { log, .. }) = error.downcast_ref() {
        let log = String::from_iter(log.lines().map(|line| format!("\n  | {}", safe(line))));
        note(format_args!("error: {}:{log}", safe(&error.to_string())));
    } else if !is_closed_pipe(error) {
        note(format_args!("error: {}", safe(&format!("{error:#}"))));
    }
    status_of(error)
}
