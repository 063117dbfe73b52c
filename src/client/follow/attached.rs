//! What a command does that stays with its job: it feeds the job's task, cancels the job on Ctrl-C, and takes its status.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::{Ending, JobRecord};
use apollo_shared::wire::client::rpc::CancelJob;

use super::stdin::Stdin;
use crate::client::{Client, Interrupts, Site};
use crate::output::{self, describe, status};

pub fn command_status(ending: Option<&Ending>) -> u8 {
    if ending == Some(&Ending::TimedOut) {
        return status::TIMED_OUT;
    }
    ending.and_then(describe::exit_code).filter(|&code| code != 0).map_or(status::OWN_FAILURE, |code| code as u8)
}

/// Passes stdin on to the job's task. If that fails the job is cancelled, since the task would wait for its input in vain.
pub async fn feed(site: &Site, stdin: Option<Stdin>, job: JobRecord, plan: &Arc<Plan>) -> Result<()> {
    let (Some(stdin), id) = (stdin, job.id) else { return Ok(()) };
    let fed = stdin.serve(site, job, plan.clone()).await;
    if fed.is_err() {
        cancel(site, id).await?;
    }
    fed
}

pub async fn cancel(site: &Site, job: JobId) -> Result<()> {
    Client::another(site, Duration::ZERO).await?.call(CancelJob { job }).await?;
    Ok(())
}

pub async fn cancel_on_interrupt(site: Site, job: JobId, mut interrupts: Interrupts) {
    interrupts.next().await;
    output::note(format_args!("\nCancelling job {job}. Ctrl-C again stops waiting for its tasks to end."));
    let cancelling = async {
        if let Err(error) = cancel(&site, job).await {
            let advice = format!("job {job} may still be running; stop it later with `apollo cancel {job}`");
            std::process::exit(output::report(&error.context(advice)).into());
        }
    };
    tokio::join!(cancelling, interrupts.next());
    output::note(format_args!("`apollo logs {job}` has any output that was not shown."));
    std::process::exit(status::FAILED.into());
}
