//! `apply`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use apollo_job_manager::compile::revision::{Revision, revise};
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{JobId, StepId};
use apollo_shared::stored::record::{JobRecord, TaskState};
use apollo_shared::stored::spec::Step;
use apollo_shared::wire::client::rpc::{ApplyJob, GetJob, SubmitJob};

use super::flags;
use super::submit::prepare;
use crate::client::{Client, Site, failure, plan_of, services, submission_of, submit};
use crate::commands::args::{ApplyArgs, SubmitArgs};
use crate::commands::inspect;
use crate::output::json::{ReplicaState, Service};
use crate::output::{describe, note, note_once, safe, shell_word, status, usage};

const POLL_GAP: Duration = Duration::from_millis(200);
/// A replica that waits for longer than this is worth a message.
const USUAL_WAIT: Duration = Duration::from_secs(5);

pub async fn apply(site: &Site, args: ApplyArgs, json: bool) -> Result<u8> {
    let (file, has_flag) = (args.file.clone(), args.name.is_some());
    let (waits, args) = (!args.no_wait, SubmitArgs::from(args));
    let Some(plan) = flags::compile(&args.job, false)?.filter(|plan| plan.spec().has_only_services()) else {
        bail!(usage("`apply` is for a job of services alone; `apollo run` runs one that has steps"));
    };
    let is_named = has_flag || file.file_stem().is_none_or(|stem| *stem != *plan.spec().name);
    let mut client = Client::connect(site).await?;
    let running = find_running(&mut client, &plan, is_named).await?;
    let (request, _) = prepare(&mut client, &plan, &args, (false, false)).await?;
    let (job, added) = match running {
        Some(job) => change(&mut client, job, request).await?,
        None => {
            let job = submit::commit(&mut client, &request).await?;
            note(format_args!("Started job {} ({}).", job.id, safe(&job.name)));
            (job.id, plan.steps().map(|(id, _)| id).collect())
        }
    };
    client.outlast_faults().await?;
    follow(&mut client, job, &added, waits, json).await
}

/// `is_named` if the user has chosen the job's name, which is otherwise that of its file.
async fn find_running(client: &mut Client, plan: &Plan, is_named: bool) -> Result<Option<JobRecord>> {
    let (spec, mut named) = (plan.spec(), services::jobs(client).await?);
    named.retain(|job| job.name == spec.name);
    let name = safe(&spec.name);
    if let [one, other, ..] = &named[..] {
        bail!(usage(format!("jobs {} and {} are both named `{name}`; cancel one", one.id, other.id)));
    }
    let Some(job) = named.pop() else { return Ok(None) };
    let other = plan_of(client, job.id).await?;
    // Many job files have the same name, and so would their jobs.
    if other.spec().dir != spec.dir && !is_named {
        let (id, dir) = (job.id, safe(&other.spec().dir));
        bail!(usage(format!(
            "job {id} is named `{name}` too, and came from {dir}; give this one a `name` of its own, or to change that job \
             from here, say --name {}",
            shell_word(&spec.name)
        )));
    } else if !other.spec().has_only_services() {
        bail!(usage(format!("job {} is named `{name}` too, and has steps; give this one a `name`", job.id)));
    }
    Ok(Some(job))
}

/// Gives the job, and the versions that are new.
async fn change(client: &mut Client, job: JobRecord, staged: SubmitJob) -> Result<(JobId, Vec<StepId>)> {
    let (running, blobs) = submission_of(client, job.id).await?;
    let records = services::records(client, &job, &running).await?;
    let Revision { spec, blobs, added, removed } =
        revise(&running, &blobs, |task| records[&task].state, (&staged.spec, &staged.blobs)).map_err(usage)?;
    let is_same = (&spec.group, spec.priority) == (&running.spec().group, running.spec().priority);
    let is_given_up = |step: &Step| step.service.as_ref().is_some_and(|service| service.is_removed);
    let mut newest = running.services().into_values().filter_map(|versions| versions.last().copied());
    let forgets_failure = newest.any(|id| is_given_up(&spec.steps[id.index()]) && !is_given_up(running.step(id)));
    if added.is_empty() && removed.is_empty() && is_same && !forgets_failure {
        note(format_args!("Job {} is as the file says already.", job.id));
        return Ok((job.id, added));
    }
    let news = added.iter().map(|step| format!("Rolling out {}.", safe(&spec.steps[step.index()].name)));
    let news = Vec::from_iter(news.chain(removed.iter().map(|name| format!("Stopping {}.", safe(name)))));
    submit::lend_environment(client, job.key).await?;
    client.call(ApplyJob { key: job.key, spec: spec.into(), blobs, holders: job.input_holders }).await?;
    note(format_args!("Changed job {}. {}", job.id, news.join(" ")));
    Ok((job.id, added))
}

fn is_settled(service: &Service) -> bool {
    let is_current = |version| Some(version) == service.version;
    service.replicas.iter().all(|replica| replica.state == ReplicaState::Ready && is_current(replica.version))
}

/// Waits until each service has one version, all of whose replicas are ready. That is an old one if one of `added` fails.
async fn follow(client: &mut Client, id: JobId, added: &[StepId], waits: bool, json: bool) -> Result<u8> {
    let (mut has_failed, mut waiting_since) = (false, Instant::now());
    loop {
        let (job, plan) = (client.call(GetJob { job: id }).await?, plan_of(client, id).await?);
        let records = services::records(client, &job, &plan).await?;
        let mut replicas = added.iter().flat_map(|&step| plan.tasks_of(step)).map(|task| &records[&task]);
        if let Some(failed) = replicas.find(|record| record.state == TaskState::Failed).filter(|_| !has_failed) {
            note(failure::failure(client, id, &plan, failed, true).await?);
            has_failed = true;
        }
        if job.state.has_ended() {
            note(describe::outcome(&job));
            return Ok(status::FAILED);
        }
        let all = services::describe(client, &job, &plan, &records).await?;
        if !waits || all.iter().all(is_settled) || (has_failed && all.iter().any(|service| service.version.is_none())) {
            inspect::services::print(&all, json)?;
            return Ok(if has_failed { status::FAILED } else { status::DONE });
        }
        let mut unsettled = all.iter().flat_map(|service| &service.replicas).map(|replica| replica.state);
        if unsettled.any(|state| !matches!(state, ReplicaState::Ready | ReplicaState::Waiting)) {
            waiting_since = Instant::now();
        } else if waiting_since.elapsed() > USUAL_WAIT {
            note_once(&format!(
                "A replica waits to start; `apollo why {id}` says for what. Ctrl-C only stops waiting."
            ));
        }
        tokio::time::sleep(POLL_GAP).await;
    }
}
