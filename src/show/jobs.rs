//! `jobs` and `status`.

use anyhow::Result;
use apollo_shared::ids::JobId;
use apollo_shared::record::{JobRecord, JobState, Lack, TaskCounts};
use apollo_shared::rpc::LedgerRequest;
use apollo_shared::sharing::DEFAULT_GROUP;
use apollo_shared::time::Moment;

use super::{JsonArray, coloured, count, failures, note, print, print_json, print_table, safe, table};
use crate::args::JobRef;
use crate::client::{Client, take_reply};
use crate::clock::{now, timestamp};
use crate::job::{elapsed, plan_of, time_left};
use crate::json;
use crate::site::Site;

const NEWEST_SHOWN: usize = 40;

fn local_time(at: Moment) -> String {
    timestamp(at).to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// Such as "3 succeeded, 1 failed".
pub(super) fn tally(tasks: TaskCounts) -> String {
    let counts = [
        (tasks.succeeded.saturating_sub(tasks.reused), "succeeded"),
        (tasks.reused, "reused"),
        (tasks.running, "running"),
        (tasks.waiting(), "waiting"),
        (tasks.failed, "failed"),
        (tasks.skipped, "skipped"),
        (tasks.cancelled, "cancelled"),
    ];
    let present = counts.iter().filter(|(number, _)| *number > 0).map(|(number, state)| format!("{number} {state}"));
    present.collect::<Vec<_>>().join(", ")
}

/// The last word on a job that has ended.
pub fn outcome(job: &JobRecord) -> String {
    let (id, name, took, tasks) = (job.id, safe(&job.name), elapsed(job), job.progress.tasks);
    let cause = job.cause.as_ref().map_or(String::new(), |cause| format!(" ({})", safe(cause)));
    match job.state {
        JobState::Succeeded if tasks.reused > 0 => format!(
            "Job {id} ({name}) succeeded: {} in {took}, {} of them reused.",
            count(tasks.total, "task"),
            tasks.reused
        ),
        JobState::Succeeded => format!("Job {id} ({name}) succeeded: {} in {took}.", count(tasks.total, "task")),
        JobState::Cancelled => format!("Job {id} ({name}) was cancelled after {took}{cause}: {}.", tally(tasks)),
        _ => format!(
            "Job {id} ({name}) failed after {took}{cause}: {}.\nSee `apollo logs {id} --failed`; `apollo retry {id}` runs again what did not succeed.",
            tally(tasks)
        ),
    }
}

pub async fn jobs(site: &Site, all: bool, json: bool) -> Result<()> {
    let mut client = Client::connect(site).await?;
    let mut jobs: Vec<JobRecord> = Vec::new();
    loop {
        let from = JobId(jobs.last().map_or(0, |last| last.id.0.saturating_add(1)));
        let page = take_reply!(client.ledger(LedgerRequest::Jobs(from)).await?, Jobs);
        if page.is_empty() {
            break;
        }
        jobs.extend(page);
    }
    if json {
        let mut array = JsonArray::new();
        for job in &jobs {
            array.push(&json::Job::new(&mut client, job).await?)?;
        }
        return array.finish();
    }
    if jobs.is_empty() {
        note("There are no jobs yet. Try `apollo run -- echo hello`.");
        return Ok(());
    }
    let mut rows = table(&[">ID", "NAME", "GROUP", "STATE", ">DONE", ">FAILED", "SUBMITTED", ">TIME", "MANAGER"]);
    let first_shown = if all { 0 } else { jobs.len().saturating_sub(NEWEST_SHOWN) };
    for (_, job) in jobs.iter().enumerate().filter(|(index, job)| *index >= first_shown || !job.state.has_ended()) {
        let tasks = job.progress.tasks;
        rows.add_row([
            job.id.to_string(),
            console::truncate_str(&safe(&job.name), 32, "…").into_owned(),
            if job.group == DEFAULT_GROUP { String::new() } else { safe(&job.group) },
            coloured(json::JobState::from(job.state)),
            format!("{}/{}", tasks.succeeded, tasks.total),
            tasks.failed.to_string(),
            local_time(job.submitted),
            elapsed(job).to_string(),
            safe(&client.host_name(job.manager).await?),
        ]);
    }
    super::hide_if_empty(&mut rows, 2);
    print_table(&rows)?;
    if rows.row_count() < jobs.len() {
        note(format_args!("{} older jobs are not shown; see --all.", jobs.len() - rows.row_count()));
    }
    Ok(())
}

pub async fn status(site: &Site, job: JobRef, json: bool) -> Result<()> {
    let mut client = Client::connect(site).await?;
    let job = client.job(job).await?;
    if json {
        return print_json(&json::Job::new(&mut client, &job).await?);
    }
    let manager = safe(&client.host_name(job.manager).await?);
    print(format_args!("Job {} ({}): {}", job.id, safe(&job.name), coloured(json::JobState::from(job.state))))?;
    print(format_args!("  tasks      {} in all: {}", job.progress.tasks.total, tally(job.progress.tasks)))?;
    print(format_args!("  submitted  {}", local_time(job.submitted)))?;
    print(format_args!("  time       {}", elapsed(&job)))?;
    if let Some(left) = time_left(&job) {
        print(format_args!("  finish     predicted at {}, in about {left}", local_time(now() + left)))?;
    }
    print(format_args!("  manager    {manager}"))?;
    if job.group != DEFAULT_GROUP {
        print(format_args!("  group      {}", safe(&job.group)))?;
    }
    if job.progress.frozen > 0 {
        print(format_args!(
            "  frozen     {} of the running tasks, until regular ones leave room",
            job.progress.frozen
        ))?;
    }
    match job.progress.lack {
        Some(Lack::Tokens) => {
            print(format_args!("  waiting    for the quota of group {}; see `apollo group list`", safe(&job.group)))?
        }
        Some(Lack::Host(step)) => {
            let plan = plan_of(&mut client, job.id).await?;
            let step = plan.spec().steps.get(step.index()).map_or("", |step| &step.name);
            print(format_args!("  waiting    for a host that could run step {}; see `apollo hosts`", safe(step)))?;
        }
        None => {}
    }
    if !job.after.is_empty() && !job.state.has_ended() {
        print(format_args!(
            "  after      job {}",
            job.after.iter().map(JobId::to_string).collect::<Vec<_>>().join(", job ")
        ))?;
    }
    if let Some(host) = job.progress.awaited {
        let host = safe(&client.host_name(host).await?);
        print(format_args!(
            "  waiting    for host {host}, which is out of reach; if it is gone for good, `apollo forget` it"
        ))?;
    }
    if let Some(cause) = &job.cause {
        print(format_args!("  cause      {}", safe(cause)))?;
    }
    if job.progress.tasks.failed > 0 {
        let plan = plan_of(&mut client, job.id).await?;
        failures(&mut client, &job, &plan).await?.iter().try_for_each(|failure| print(format_args!("\n{failure}")))?;
    }
    Ok(())
}
