//! `jobs` and `status`.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::Result;
use apollo_shared::model::ids::JobId;
use apollo_shared::model::sharing::DEFAULT_GROUP;
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{JobRecord, JobState, Lack};
use apollo_shared::wire::client::overview::JobSearch;
use apollo_shared::wire::client::rpc::ListJobs;
use apollo_shared::wire::forecast::Timetable;

use crate::client::failure::failures;
use crate::client::{Client, JobRef, forecast, plan_of, services};
use crate::commands::args::JobsArgs;
use crate::output::clock::{elapsed, now, timestamp};
use crate::output::describe::{self, tally};
use crate::output::forecast::{self as words, later_start, time_until};
use crate::output::{
    JsonArray, coloured, count, hide_if_empty, json, note, print, print_json, print_wide_table, safe, table,
};

const NEWEST_SHOWN: usize = 40;
const NAME_WIDTH: usize = 32;

fn local_time(at: Moment) -> String {
    timestamp(at).to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// Returns the jobs that match the filters, the oldest first, and whether the cluster has any job at all.
async fn matching(client: &mut Client, args: &JobsArgs) -> Result<(Vec<JobRecord>, bool)> {
    let [name, group, user] = [&args.name, &args.group, &args.user].map(|text| text.as_deref().unwrap_or_default());
    let (search, mut jobs, mut from) = (JobSearch::new(&args.words.join(" "), name, group, user), Vec::new(), JobId(0));
    loop {
        let page = client.call(ListJobs { from }).await?;
        let Some(last) = page.last() else { return Ok((jobs, from > JobId(0))) };
        from = JobId(last.id.0.saturating_add(1));
        jobs.extend(page.into_iter().filter(|job| search.matches(job)));
    }
}

/// The positions in `jobs` of the page that is asked for.
fn page(jobs: &[JobRecord], args: &JobsArgs, json: bool) -> Range<usize> {
    let limit = args.limit.map_or(if args.all || json { usize::MAX } else { NEWEST_SHOWN }, |limit| limit.get());
    let end = args.before.map_or(jobs.len(), |before| jobs.partition_point(|job| job.id.0 < before));
    match args.after.map(|after| jobs.partition_point(|job| job.id.0 <= after)) {
        Some(start) => start..end.min(start.saturating_add(limit)),
        None => end.saturating_sub(limit)..end,
    }
}

/// Cuts long names, but none that would then look like another.
fn short_names(jobs: &[&JobRecord]) -> Vec<String> {
    let cut = |job: &JobRecord| console::truncate_str(&safe(&job.name), NAME_WIDTH, "…").into_owned();
    let mut alike = HashMap::<_, HashSet<_>>::new();
    for job in jobs {
        alike.entry(cut(job)).or_default().insert(&job.name);
    }
    jobs.iter().map(|job| if alike[&cut(job)].len() > 1 { safe(&job.name) } else { cut(job) }).collect()
}

pub async fn jobs(client: &mut Client, args: &JobsArgs, json: bool) -> Result<()> {
    let (jobs, has_any) = matching(client, args).await?;
    let page = page(&jobs, args, json);
    if json {
        let (forecasts, mut array) = (forecast::of_all(client, jobs[page.clone()].iter()).await?, JsonArray::new());
        for job in &jobs[page] {
            array.push(&json::Job::new(client, job, forecasts.get(&job.id).copied()).await?)?;
        }
        return array.finish();
    }
    if page.is_empty() {
        note(if has_any { "No job matches." } else { "There are no jobs yet. Try `apollo run -- echo hello`." });
        return Ok(());
    }
    let is_paged = args.before.is_some() || args.after.is_some() || args.limit.is_some();
    let unfinished = jobs[..page.start].iter().filter(|job| !is_paged && !job.state.has_ended());
    let shown: Vec<_> = unfinished.chain(&jobs[page.clone()]).collect();
    let has_several_users = shown.iter().any(|job| job.user != shown[0].user);
    let mut rows =
        table(&[">ID", "NAME", "USER", "GROUP", "STATE", ">DONE", ">FAILED", "SUBMITTED", ">TIME", "MANAGER"]);
    for (job, name) in shown.iter().zip(short_names(&shown)) {
        let tasks = job.progress.tasks;
        rows.add_row([
            job.id.to_string(),
            name,
            if has_several_users { safe(&job.user) } else { String::new() },
            if job.group == DEFAULT_GROUP { String::new() } else { safe(&job.group) },
            describe::hold(job).map_or_else(|| coloured(json::JobState::from(job.state)), |_| coloured("held")),
            format!("{}/{}", tasks.succeeded, tasks.total),
            tasks.failed.to_string(),
            local_time(job.submitted),
            elapsed(job).to_string(),
            safe(&client.host_name(job.manager).await?),
        ]);
    }
    hide_if_empty(&mut rows, 2);
    hide_if_empty(&mut rows, 3);
    print_wide_table(&rows, &["MANAGER", "USER", "SUBMITTED", "GROUP"])?;
    let (older, newer) = (page.end - shown.len(), jobs.len() - page.end);
    if older > 0 {
        let first = jobs[page.start].id;
        note(format_args!("Not shown: {}; see --before {first} or --all.", count(older as u32, "older job")));
    }
    if newer > 0 {
        note(format_args!("Not shown: {}; see --after {}.", count(newer as u32, "newer job"), jobs[page.end - 1].id));
    }
    Ok(())
}

fn print_forecast(job: &JobRecord, Timetable { forecast, blocked_by, .. }: &Timetable) -> Result<()> {
    let (now, indent) = (now(), "             ");
    let start = later_start(forecast, now).filter(|_| job.state == JobState::Pending);
    for (title, interval, basis) in [("start", start, forecast.start_basis), ("finish", forecast.end, forecast.basis)] {
        if let Some(interval) = interval {
            let (at, left) = (local_time(interval.likely), time_until(interval, basis, now));
            print(format_args!("  {title:11}predicted at {at},\n{indent}in {left}"))?;
        }
    }
    let others = Vec::from_iter(blocked_by.iter().copied().filter(|other| !job.after.contains(other)));
    if others.is_empty() { Ok(()) } else { print(format_args!("  delayed by {}", words::jobs(&others))) }
}

pub async fn status(client: &mut Client, job: JobRef, json: bool) -> Result<()> {
    let job = client.job(job).await?;
    if json {
        return print_json(&forecast::shown(client, &job).await?);
    }
    let manager = safe(&client.host_name(job.manager).await?);
    print(format_args!("Job {} ({}): {}", job.id, safe(&job.name), coloured(json::JobState::from(job.state))))?;
    print(format_args!("  tasks      {} in all: {}", job.progress.tasks.total, tally(job.progress.tasks)))?;
    print(format_args!("  submitted  {}", local_time(job.submitted)))?;
    print(format_args!("  time       {}", elapsed(&job)))?;
    if let Some(timetable) = forecast::timetable(client, &job).await? {
        print_forecast(&job, &timetable)?;
    }
    print(format_args!("  manager    {manager}"))?;
    if !job.user.is_empty() {
        print(format_args!("  user       {}", safe(&job.user)))?;
    }
    if job.group != DEFAULT_GROUP {
        print(format_args!("  group      {}", safe(&job.group)))?;
    }
    let mut has_current_failures = job.progress.tasks.failed > 0;
    if job.revision.is_some() && !job.state.has_ended() {
        let plan = plan_of(client, job.id).await?;
        let records = services::records(client, &job, &plan).await?;
        let all = services::describe(client, &job, &plan, &records).await?;
        for json::Service { name, ready, wanted, .. } in &all {
            print(format_args!("  service    {}: {ready} of {wanted} ready", safe(name)))?;
        }
        has_current_failures &= !plan.spec().has_only_services() || all.iter().any(|service| service.trouble.is_some());
    }
    job.software.iter().try_for_each(|software| print(format_args!("  software   {}", safe(software))))?;
    describe::hold(&job).iter().try_for_each(|until| print(format_args!("  held       {until}")))?;
    if job.progress.frozen > 0 {
        let frozen = job.progress.frozen;
        print(format_args!("  frozen     {frozen} of the running tasks, until regular ones leave room"))?;
    }
    match job.progress.lack {
        Some(Lack::Tokens) => {
            print(format_args!("  waiting    for the quota of group {}; see `apollo group list`", safe(&job.group)))?
        }
        Some(Lack::Host(step)) => {
            let plan = plan_of(client, job.id).await?;
            let dir = safe(&plan.spec().dir);
            let wanted = match plan.spec().steps.get(step.index()) {
                Some(step) if step.needs_directory() => format!("could run step {} and sees {dir}", safe(&step.name)),
                Some(step) => format!("could run step {}", safe(&step.name)),
                None => format!("sees {dir}"),
            };
            print(format_args!("  waiting    for a host that {wanted}; see `apollo why {}`", job.id))?;
        }
        None => {}
    }
    if !job.after.is_empty() && !job.state.has_ended() {
        let after: Vec<_> = job.after.iter().map(|other| format!("job {other}")).collect();
        print(format_args!("  after      {}", after.join(", ")))?;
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
    if let Some(why) = &job.single_copy {
        print(format_args!("  copies     some results have only one copy: {}", safe(why)))?;
    }
    if has_current_failures {
        let plan = plan_of(client, job.id).await?;
        failures(client, &job, &plan).await?.iter().try_for_each(|failure| print(format_args!("\n{failure}")))?;
    }
    Ok(())
}
