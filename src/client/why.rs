//! Tells what a task waits for, or how it came to its host.

use std::sync::Arc;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::{AttemptRecord, Candidate, JobRecord, JobState, Placement, TaskRecord, TaskState};
use apollo_shared::stored::spec::{JobSpec, Step};
use apollo_shared::wire::client::overview::LARGEST_PAGE;
use apollo_shared::wire::client::rpc::{Admit, ExplainTask, HostStatus, Refusal};
use apollo_shared::wire::client::why::{Obstacle, Why};
use apollo_shared::wire::forecast::Timetable;

use super::{Client, records_of};
use crate::output::clock::now;
use crate::output::count;
use crate::output::describe::{self, cause};
use crate::output::json::{self, Millis, WaitsFor};

#[derive(Default)]
struct Explanation {
    waits_for: Option<WaitsFor>,
    reason: String,
    /// For a task in a host's queue, what that host says.
    start_in: Option<Micros>,
    fetched: Option<[Bytes; 2]>,
    candidates: Vec<Candidate>,
    corrections: Vec<String>,
}

impl Explanation {
    fn waiting(waits_for: WaitsFor, reason: String) -> Self {
        Self { waits_for: Some(waits_for), reason, ..Self::default() }
    }
}

async fn waiting(
    client: &mut Client,
    job: &JobRecord,
    plan: &Plan,
    record: &TaskRecord,
    why: Why,
) -> Result<Explanation> {
    let step = &*plan.sized_step(record.task);
    let amount = step.needs(record.mem_tier).amount;
    let lacks_room = matches!(why.obstacle, Obstacle::Room(_));
    let could_use_hosts =
        lacks_room || matches!(why.obstacle, Obstacle::NoHost | Obstacle::TooFewHosts(_) | Obstacle::Time(_));
    let pools = if could_use_hosts { super::pools::list_as_heard(client).await? } else { Vec::new() };
    let (start_in, fetched) = match why.obstacle {
        Obstacle::Queue { start_in, fetched, .. } => (Some(start_in), fetched),
        Obstacle::Gang { start_in, .. } => (Some(start_in), None),
        _ => (None, None),
    };
    let (name, mut reason) = match why.obstacle {
        // All that the task waits for are steps that Apollo has added to move files, whose names the user does not know.
        Obstacle::Upstream { tasks, steps, .. }
            if tasks.iter().all(|&task| !plan.contains(task))
                && steps.iter().all(|step| step.index() >= plan.spec().steps.len()) =>
        {
            let reason = "It waits for the files of earlier steps or jobs to be moved to where it reads them.";
            (WaitsFor::Input, reason.into())
        }
        Obstacle::Upstream { tasks, count: all, steps } => {
            let mut named: Vec<_> =
                tasks.iter().filter(|&&task| plan.contains(task)).map(|&task| plan.task_name(task)).collect();
            named.extend((all as usize > tasks.len()).then(|| format!("{} more", all as usize - tasks.len())));
            let what = if step.after.is_empty() { "its inputs from " } else { "" };
            let inputs = (all > 0).then(|| format!("for {what}{}", named.join(", ")));
            let steps = steps.iter().filter_map(|step| plan.spec().steps.get(step.index()));
            let all: Vec<_> = inputs.into_iter().chain(steps.map(|step| format!("for step {}", step.name))).collect();
            (WaitsFor::Input, format!("It waits {}.", all.join(", and ")))
        }
        Obstacle::Parallel => (
            WaitsFor::MaxParallel,
            format!("Its step has the {} that max_parallel allows.", count(step.max_parallel.unwrap_or(0), "task")),
        ),
        Obstacle::Tokens => {
            (WaitsFor::Quota, format!("It must be regular, and waits for the quota of group {}.", job.group))
        }
        Obstacle::NoHost => {
            let alone = Arc::new(JobSpec { steps: vec![step.clone()], ..JobSpec::default() });
            let found = match client.call(Admit { spec: alone }).await {
                Err(Refusal::Invalid(reason)) => reason,
                Err(refusal) => return Err(refusal.into()),
                Ok(_) if !pools.is_empty() && !has_fitting_host(client, step, record).await? => {
                    "none that is up fits it".into()
                }
                Ok(_) if step.needs_directory() && record.mem_tier.0 == 0 => format!(
                    "none that is up and could run it is known to see {}; to use the others, submit it with --sandbox, or \
                     with its files declared",
                    plan.spec().dir
                ),
                Ok(_) => "no host that is up has the memory that it has moved up to".into(),
            };
            // The refusal ends with advice for someone who is submitting, which does not apply here.
            let found = [" Ask for less", " Pass --wait"]
                .iter()
                .fold(found.as_str(), |text, advice| text.rsplit_once(advice).map_or(text, |parts| parts.0));
            (WaitsFor::Host, format!("It waits for a host: {}.", found.trim_end_matches('.')))
        }
        Obstacle::Time(runtime) => {
            let takes = match (runtime, step.timeout) {
                (Some(runtime), _) => format!(" It needs at least {runtime}."),
                (None, Some(timeout)) => format!(" It has no estimate, so its timeout of {timeout} counts."),
                (None, None) => String::new(),
            };
            (WaitsFor::Host, format!("It waits for a host: those that fit it leave before it would be done.{takes}"))
        }
        Obstacle::TooFewHosts(fitting) => (
            WaitsFor::Host,
            format!("It needs {} hosts, and only {fitting} of those that are up would do.", step.hosts),
        ),
        Obstacle::Gang { last, .. } => {
            let last = client.host_name(last).await?;
            (
                WaitsFor::Room,
                format!("It holds its place on {} hosts, and waits until {last} has {amount} too.", step.hosts),
            )
        }
        Obstacle::Room(_) if step.hosts > 1 => (
            WaitsFor::Room,
            format!("It waits for {amount} on each of {} hosts, behind other tasks that need several.", step.hosts),
        ),
        Obstacle::Room(0) => (WaitsFor::Room, format!("It waits for {amount}, and is next in its job.")),
        Obstacle::Room(ahead) => (WaitsFor::Room, format!("It waits for {amount}, behind {ahead} more of its job.")),
        Obstacle::Queue { host, fetched: Some([done, all]), .. } => {
            let (host, share) = (client.host_name(host).await?, 100 * u128::from(done.0) / u128::from(all.0.max(1)));
            (
                WaitsFor::Queue,
                format!("It has been sent to {host}, which has fetched {done} of {all} of its inputs ({share}%)."),
            )
        }
        Obstacle::Queue { host, .. } => {
            let host = client.host_name(host).await?;
            (WaitsFor::Queue, format!("It has been sent to {host}, and waits there for room or for its inputs."))
        }
        Obstacle::Contact(Some(host)) => {
            let host = client.host_name(host).await?;
            (WaitsFor::Contact, format!("It waits to hear from {host}, which may be running it or has its inputs."))
        }
        Obstacle::Agent => (
            WaitsFor::Input,
            "It waits for the futures among its arguments, or behind many calls of its function.".into(),
        ),
        Obstacle::Service => {
            let uses = &plan.step(plan.step_of(record.task)).uses;
            let reason = match uses.is_empty() {
                true => "It waits for its turn, as the replicas of a service change one at a time.".into(),
                false => format!("It waits for service {} to be ready; see `apollo services`.", uses.join(" and ")),
            };
            (WaitsFor::Service, reason)
        }
        Obstacle::CachedResult => (WaitsFor::Contact, "It waits for the ledger to look for a stored result.".into()),
        Obstacle::Contact(None) => (WaitsFor::Contact, "It waits for a host that is in touch with the ledger.".into()),
    };
    if lacks_room {
        let is_full = |status: &HostStatus| {
            let fits = status.up && status.host.profile.fit(step.needs(record.mem_tier)).is_some();
            fits && status.report.as_ref().is_some_and(|(report, _)| report.load.is_disk_full)
        };
        if let Some(full) = client.hosts_in_brief().await?.into_iter().find(is_full) {
            reason += &format!(" Host {} takes no tasks while its disk is full.", full.host.profile.name);
        }
    }
    let remark =
        |pool| super::pools::describe(pool).or_else(|| super::pools::describe_hosts(pool).filter(|_| !lacks_room));
    reason.extend(pools.iter().filter_map(remark).map(|remark| format!(" {remark}")));
    Ok(Explanation { start_in, fetched, candidates: why.candidates, ..Explanation::waiting(name, reason) })
}

async fn has_fitting_host(client: &mut Client, step: &Step, record: &TaskRecord) -> Result<bool> {
    let fits = |status: &HostStatus| status.up && status.host.profile.fit(step.needs(record.mem_tier)).is_some();
    Ok(client.hosts_in_brief().await?.iter().any(fits))
}

async fn placed(client: &mut Client, plan: &Plan, record: &TaskRecord, attempt: &AttemptRecord) -> Result<Explanation> {
    let (Placement { runners_up, bounced, recalled, is_requeued, is_duplicate }, info) =
        (attempt.placement, attempt.info);
    let mut corrections = Vec::new();
    for other in record.attempts.iter().filter(|other| other.id != attempt.id) {
        let step = &*plan.sized_step(record.task);
        let end = other.ending.as_ref().map_or("it still runs".into(), |ending| cause(ending, other.usage, step));
        let order = if other.started <= attempt.started { "an earlier" } else { "a later" };
        corrections.push(format!("{order} attempt on {}: {end}", client.host_name(other.host).await?));
    }
    let own = [
        (bounced > 0, format!("bounced {} before", count(bounced, "time"))),
        (recalled > 0, format!("recalled {} before", count(recalled, "time"))),
        (is_duplicate, "started as a duplicate".into()),
        (is_requeued, "requeued ahead of an earlier task".into()),
        (attempt.usage.frozen > Micros::ZERO, format!("frozen for {}", attempt.usage.frozen)),
        (attempt.frozen_since.is_some(), "frozen now".into()),
        (info.is_upgraded, "upgraded to regular".into()),
    ];
    corrections.extend(own.into_iter().filter_map(|(has, text)| has.then_some(text)));
    let chosen = Candidate { host: attempt.host, timing: info.predicted, is_avoided: false };
    let reason =
        format!("It went to {}, after {} with its manager.", client.host_name(attempt.host).await?, info.backlog);
    let candidates = [chosen].into_iter().chain(runners_up.into_iter().flatten()).collect();
    Ok(Explanation { reason, candidates, corrections, ..Explanation::default() })
}

async fn skipped(client: &mut Client, job: &JobRecord, plan: &Plan, record: &TaskRecord) -> Result<String> {
    let mut needed = Vec::new();
    plan.visit_needed(record.task, &mut |task| {
        needed.extend((needed.len() < LARGEST_PAGE && plan.contains(task)).then_some(task))
    });
    let named = |other: TaskRecord| match other.state {
        TaskState::Failed => Some(format!("It needs {}, which failed.", plan.task_name(other.task))),
        TaskState::Skipped => Some(format!("It needs {}, which was skipped.", plan.task_name(other.task))),
        _ => None,
    };
    let found = records_of(client, job.id, &needed).await?.into_iter().find_map(named);
    Ok(found.unwrap_or_else(|| "A task that it needs did not succeed.".into()))
}

async fn explanation(client: &mut Client, job: &JobRecord, plan: &Plan, record: &TaskRecord) -> Result<Explanation> {
    let said = |reason: &str| Explanation { reason: reason.into(), ..Explanation::default() };
    if let Some(reuse) = record.reuse() {
        return Ok(said(&format!("It did not run: job {} had run the same command on the same inputs.", reuse.job)));
    }
    if json::TaskState::of(job, record.state) != json::TaskState::Waiting {
        return match (record.deciding(), &record.cause) {
            (Some(attempt), _) => placed(client, plan, record, attempt).await,
            (None, Some(cause)) => Ok(said(&format!("It never started: {cause}."))),
            (None, None) if record.state == TaskState::Skipped => Ok(said(&skipped(client, job, plan, record).await?)),
            (None, None) if record.state == TaskState::Cancelled => Ok(said("It was cancelled before it started.")),
            (None, None) => Ok(said("Its job ended before it started.")),
        };
    }
    if let Some(held) = describe::hold(job) {
        return Ok(Explanation::waiting(WaitsFor::Release, format!("Its job is held {held}.")));
    } else if let Some(other) = job.after.first() {
        let end = match other {
            _ if job.conditions.start.contains(other) => "start",
            _ if job.conditions.failure.contains(other) => "fail",
            _ if job.after_any.contains(other) => "end",
            _ => "succeed",
        };
        return Ok(Explanation::waiting(WaitsFor::Job, format!("It waits for job {other} to {end}.")));
    }
    match client.call(ExplainTask { manager: job.manager, job: job.id, task: record.task }).await? {
        Some(why) => waiting(client, job, plan, record, why).await,
        None => Ok(Explanation::waiting(
            WaitsFor::Manager,
            "It has only just stopped waiting, or its job is between managers. Ask again.".into(),
        )),
    }
}

/// `timetable` is the job's.
pub async fn explain(
    client: &mut Client,
    job: &JobRecord,
    plan: &Plan,
    record: &TaskRecord,
    timetable: Option<&Timetable>,
) -> Result<json::Why> {
    let Explanation { waits_for, reason, start_in, fetched, candidates, corrections } =
        explanation(client, job, plan, record).await?;
    // A forecast knows nothing of hosts that have yet to come, or to come back.
    let timetable = timetable.filter(|_| !matches!(waits_for, None | Some(WaitsFor::Host | WaitsFor::Contact)));
    let start_in = start_in.or_else(|| Some(timetable?.start_of(record.task)? - now()));
    let basis = timetable.filter(|_| start_in.is_some() && fetched.is_none()).map(|Timetable { forecast, .. }| {
        let is_first = job.state == JobState::Pending && forecast.start.map(|it| it.high - now()) >= start_in;
        if is_first { forecast.start_basis } else { forecast.basis }
    });
    let blocked_by =
        timetable.map_or(&job.after, |timetable| &timetable.blocked_by).iter().filter(|_| waits_for.is_some());
    let mut named = Vec::new();
    for Candidate { host, timing, is_avoided } in candidates {
        named.push(json::Candidate { host: client.host_name(host).await?, timing: timing.into(), avoided: is_avoided });
    }
    let (task, state) = (plan.task_name(record.task), json::TaskState::of(job, record.state));
    Ok(json::Why {
        task,
        state,
        waits_for,
        reason,
        start_in_ms: start_in.map(Millis),
        basis: basis.map(Into::into).or(fetched.map(|_| json::Basis::Measured)),
        blocked_by: blocked_by.map(|job| job.0).collect(),
        fetch: fetched.map(|[done, all]| json::Fetch { fetched_bytes: done.0, total_bytes: all.0 }),
        candidates: named,
        corrections,
    })
}
