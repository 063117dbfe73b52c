//! `why`: what a task waits for, or how it came to its host.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::ids::{StepId, TaskId};
use apollo_shared::record::{AttemptRecord, Candidate, Ending, JobRecord, Placing, TaskRecord, TaskState};
use apollo_shared::rpc::{LedgerRequest, Obstacle, Refusal, Request, Why};
use apollo_shared::spec::JobSpec;
use apollo_shared::time::{Micros, Timing};
use serde_json::{Value, json};

use super::failure::cause;
use super::tasks::state_of;
use super::{coloured, count, hide_if_empty, print, print_json, print_table, safe, table};
use crate::args::{JobRef, TaskFilter};
use crate::client::{Client, take_reply};
use crate::job::{Records, plan_of};
use crate::site::Site;

const MOST_STEPS: usize = 10;

#[derive(Default)]
struct Account {
    /// The name of what it waits for.
    waits_for: Option<&'static str>,
    reason: String,
    start_in: Option<Micros>,
    candidates: Vec<Candidate>,
    corrections: Vec<String>,
}

impl Account {
    fn waiting(waits_for: &'static str, reason: String) -> Self {
        Self { waits_for: Some(waits_for), reason, ..Self::default() }
    }
}

/// The first waiting task of each step, or else the one that started last.
async fn pick(client: &mut Client, job: &JobRecord, plan: &Plan, only: Option<&str>) -> Result<Vec<TaskRecord>> {
    let mut records = Records::new(job.id, plan);
    let (mut next, mut waiting, mut steps, mut last) =
        (records.next(client).await?, Vec::new(), BTreeSet::<StepId>::new(), None);
    for task in plan.tasks() {
        let record = next.take_if(|record| record.task == task);
        if record.is_some() {
            next = records.next(client).await?;
        }
        let (record, step) = (record.unwrap_or(TaskRecord { task, ..TaskRecord::default() }), plan.step_of(task));
        let started = |record: &TaskRecord| record.attempts.last().map(|attempt| attempt.started);
        if only.is_some_and(|name| name != plan.step(step).name) {
            continue;
        } else if state_of(job, &record).0 == TaskFilter::Waiting {
            waiting.extend(steps.insert(step).then_some(record));
        } else if last.as_ref().is_none_or(|last| started(last) < started(&record)) {
            last = Some(record);
        }
        if waiting.len() == MOST_STEPS {
            break;
        }
    }
    Ok(if waiting.is_empty() { Vec::from_iter(last) } else { waiting })
}

async fn record_of(client: &mut Client, job: &JobRecord, task: TaskId) -> Result<TaskRecord> {
    let page = take_reply!(client.ledger(LedgerRequest::Tasks(job.id, task)).await?, Tasks);
    Ok(page.into_iter().find(|record| record.task == task).unwrap_or(TaskRecord { task, ..TaskRecord::default() }))
}

async fn waiting(client: &mut Client, job: &JobRecord, plan: &Plan, task: TaskId, why: Why) -> Result<Account> {
    let step = plan.step(plan.step_of(task));
    let (name, reason) = match why.obstacle {
        Obstacle::Upstream { tasks, count: all, steps } => {
            let mut named: Vec<_> =
                tasks.iter().filter(|&&task| plan.contains(task)).map(|&task| plan.task_name(task)).collect();
            named.extend((all as usize > tasks.len()).then(|| format!("{} more", all as usize - tasks.len())));
            let inputs = (all > 0).then(|| format!("for its inputs from {}", named.join(", ")));
            let steps = steps.iter().filter_map(|step| plan.spec().steps.get(step.index()));
            let all: Vec<_> = inputs.into_iter().chain(steps.map(|step| format!("for step {}", step.name))).collect();
            ("input", format!("It waits {}.", all.join(", and ")))
        }
        Obstacle::Parallel => (
            "max_parallel",
            format!("Its step has the {} that max_parallel allows.", count(step.max_parallel.unwrap_or(0), "task")),
        ),
        Obstacle::Tokens => ("quota", format!("It must be regular, and waits for the quota of group {}.", job.group)),
        Obstacle::NoHost => {
            let alone = Arc::new(JobSpec { steps: vec![step.clone()], ..JobSpec::default() });
            let found = match client.call(&Request::Admit(alone)).await {
                Err(Refusal::Invalid(reason)) => reason,
                _ => "no host that is up has the memory that it has moved up to".into(),
            };
            // The advice is for a submit.
            let found = [" Ask for less", " Pass --wait"]
                .iter()
                .fold(found.as_str(), |text, advice| text.rsplit_once(advice).map_or(text, |parts| parts.0));
            ("host", format!("It waits for a host: {}.", found.trim_end_matches('.')))
        }
        Obstacle::Room(0) => ("room", format!("It waits for {}, and is next in its job.", step.first_needs().amount)),
        Obstacle::Room(ahead) => {
            ("room", format!("It waits for {}, behind {ahead} more of its job.", step.first_needs().amount))
        }
        Obstacle::Queue(host) => (
            "queue",
            format!(
                "It has been sent to {}, and waits there for room or for its inputs.",
                client.host_name(host).await?
            ),
        ),
        Obstacle::Contact(Some(host)) => (
            "contact",
            format!(
                "It waits to hear from {}, which may be running it or has its inputs.",
                client.host_name(host).await?
            ),
        ),
        Obstacle::Contact(None) => ("contact", "It waits for a host that is in touch with the ledger.".into()),
    };
    Ok(Account { start_in: why.start_in, candidates: why.candidates, ..Account::waiting(name, reason) })
}

async fn placed(client: &mut Client, plan: &Plan, record: &TaskRecord, attempt: &AttemptRecord) -> Result<Account> {
    let (Placing { runners_up, bounced, recalled, is_requeued, is_duplicate }, terms) =
        (attempt.placing, attempt.terms);
    let mut corrections = Vec::new();
    for other in record.attempts.iter().filter(|other| other.id != attempt.id) {
        let step = plan.step(plan.step_of(record.task));
        let end =
            other.ending.as_ref().map_or("it still runs".into(), |ending: &Ending| cause(ending, other.usage, step));
        corrections.push(format!("another attempt on {}: {end}", client.host_name(other.host).await?));
    }
    let own = [
        (bounced > 0, format!("bounced {} before", count(bounced, "time"))),
        (recalled > 0, format!("recalled {} before", count(recalled, "time"))),
        (is_duplicate, "started as a duplicate".into()),
        (is_requeued, "requeued ahead of an earlier task".into()),
        (attempt.usage.frozen > Micros::ZERO, format!("frozen for {}", attempt.usage.frozen)),
        (attempt.frozen_since.is_some(), "frozen now".into()),
        (terms.is_upgraded, "upgraded to regular".into()),
    ];
    corrections.extend(own.into_iter().filter_map(|(has, text)| has.then_some(text)));
    let chosen = Candidate { host: attempt.host, timing: terms.predicted, is_avoided: false };
    let reason =
        format!("It went to {}, after {} with its manager.", client.host_name(attempt.host).await?, terms.backlog);
    let candidates = [chosen].into_iter().chain(runners_up.into_iter().flatten()).collect();
    Ok(Account { reason, candidates, corrections, ..Account::default() })
}

async fn account(client: &mut Client, job: &JobRecord, plan: &Plan, record: &TaskRecord) -> Result<Account> {
    let said = |reason: &str| Account { reason: reason.into(), ..Account::default() };
    if state_of(job, record).0 != TaskFilter::Waiting {
        return match (record.deciding(), &record.cause) {
            (Some(attempt), _) => placed(client, plan, record, attempt).await,
            (None, Some(cause)) => Ok(said(&format!("It never started: {cause}."))),
            (None, None) if record.state == TaskState::Skipped => Ok(said("A task that it needs did not succeed.")),
            (None, None) => Ok(said("Its job ended before it started.")),
        };
    }
    if let Some(other) = job.after.first() {
        return Ok(Account::waiting("job", format!("It waits for job {other} to succeed.")));
    }
    match take_reply!(client.call(&Request::Why { manager: job.manager, job: job.id, task: record.task }).await?, Why) {
        Some(why) => waiting(client, job, plan, record.task, why).await,
        None => Ok(Account::waiting(
            "manager",
            "It has only just stopped waiting, or its job is between managers. Ask again.".into(),
        )),
    }
}

pub async fn why(site: &Site, job: JobRef, name: Option<&str>, json: bool) -> Result<()> {
    let client = &mut Client::connect(site).await?;
    let job = client.job(job).await?;
    let plan = plan_of(client, job.id).await?;
    let records = match name.map(|name| crate::logs::find(&plan, name)).transpose()? {
        Some((_, Some(task))) => vec![record_of(client, &job, task).await?],
        _ => pick(client, &job, &plan, name).await?,
    };
    let mut listed = Vec::<Value>::new();
    for (position, record) in records.iter().enumerate() {
        let (task, state) = (plan.task_name(record.task), state_of(&job, record).1);
        let Account { waits_for, reason, start_in, candidates, corrections } =
            account(client, &job, &plan, record).await?;
        let (mut rows, mut hosts) = (table(&["  HOST", ">WAIT", ">TRANSFER", ">RUNTIME", ">FINISH", ""]), Vec::new());
        for Candidate { host, timing: timing @ Timing { wait, transfer, runtime }, is_avoided } in candidates {
            let (host, times) =
                (client.host_name(host).await?, [wait, transfer, runtime, timing.total()].map(|time| time.to_string()));
            rows.add_row(
                [format!("  {}", safe(&host))].into_iter().chain(times).chain([if is_avoided {
                    "avoided"
                } else {
                    ""
                }
                .into()]),
            );
            hosts.push(json!({ "host": host, "wait_ms": wait.millis(), "transfer_ms": transfer.millis(), "runtime_ms": runtime.millis(), "avoided": is_avoided }));
        }
        if json {
            listed.push(json!({
                "task": task, "state": state, "waits_for": waits_for, "reason": reason,
                "start_in_ms": start_in.map(Micros::millis), "candidates": hosts, "corrections": corrections,
            }));
            continue;
        }
        let start = start_in.map_or(String::new(), |wait| format!("\n  It should start in about {wait}."));
        print(format_args!(
            "{}{}: {}\n  {}{start}",
            if position > 0 { "\n" } else { "" },
            safe(&task),
            coloured(state),
            safe(&reason)
        ))?;
        if !hosts.is_empty() {
            hide_if_empty(&mut rows, 5);
            print_table(&rows)?;
        }
        corrections.iter().try_for_each(|correction| print(format_args!("  Correction: {}.", safe(correction))))?;
    }
    if json { print_json(&listed) } else { Ok(()) }
}
