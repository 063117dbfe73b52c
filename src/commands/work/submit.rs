//! `submit`.

use std::io::IsTerminal;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::JobKey;
use apollo_shared::stored::record::JobRecord;
use apollo_shared::stored::spec::JobSpec;
use apollo_shared::transport::random_u64;
use apollo_shared::wire::client::rpc::{CancelJob, SubmitJob};

use super::flags;
use crate::client::local::own_umask;
use crate::client::submit::{commit, job_file_digest, lend_environment, stage_spec};
use crate::client::{Client, Site, forecast};
use crate::commands::args::SubmitArgs;
use crate::output;
use crate::output::clock::now;
use crate::output::forecast::{later_start, time_until};

pub async fn submit(site: &Site, args: &SubmitArgs, json: bool) -> Result<()> {
    let Some(plan) = flags::compile(&args.job, !args.after.is_empty())? else { return flags::no_work(json) };
    let mut client = Client::connect(site).await?;
    let (request, _) = prepare(&mut client, &plan, args, (false, false)).await?;
    let job = commit(&mut client, &request).await?;
    let printed =
        if json { output::print_json(&forecast::shown_new(&mut client, &job).await?) } else { output::print(job.id) };
    // A caller that does not get the id takes the submit for failed and would submit again, so the job is cancelled.
    if printed.as_ref().is_err_and(|error| output::is_unwritten(error) && !output::is_closed_pipe(error)) {
        client.call(CancelJob { job: job.id }).await?;
        output::note(format_args!("Job {} is cancelled, as its id could not be printed.", job.id));
    }
    if printed.is_ok() && !json && std::io::stderr().is_terminal() {
        tell_forecast(&mut client, &job).await;
    }
    printed
}

async fn tell_forecast(client: &mut Client, job: &JobRecord) {
    let Ok(Some(forecast)) = forecast::of(client, job).await else { return };
    let (now, id) = (now(), job.id);
    if let Some(start) = later_start(&forecast, now) {
        output::note(format_args!("Job {id} should start in {}.", time_until(start, forecast.start_basis, now)));
    }
    match forecast.end {
        Some(end) => output::note(format_args!("Job {id} should end in {}.", time_until(end, forecast.basis, now))),
        None => output::note(format_args!("Job {id} has no forecast on the hosts that are up. See `apollo why {id}`.")),
    }
}

/// Stages the job with what `run` and `submit` add to it: the job file's hash, the umask, and whether it has stdin and a terminal.
pub async fn prepare(
    client: &mut Client,
    plan: &Plan,
    args: &SubmitArgs,
    (has_stdin, has_terminal): (bool, bool),
) -> Result<(SubmitJob, Plan)> {
    let after = args.after.iter().map(|&job| client.resolve(job)).collect::<Result<_>>()?;
    let (key, job_file) = (JobKey(random_u64()?), args.job.file.as_deref().and_then(job_file_digest));
    let spec = JobSpec { job_file, has_stdin, has_terminal, umask: Some(own_umask()), ..JobSpec::clone(plan.spec()) };
    let staged =
        stage_spec(client, (plan, spec), key, after, args.wait_for_hosts, &mut |text| output::note(text)).await?;
    lend_environment(client, key).await?;
    Ok(staged)
}
