//! `tasks`.

use anyhow::Result;
use apollo_shared::record::{AttemptRecord, Ending, JobRecord, TaskRecord, TaskState};
use apollo_shared::sharing::Class;
use apollo_shared::spec::Step;
use apollo_shared::time::{Micros, Timing};
use serde_json::{Value, json};

use super::failure::{cause, exit_code};
use super::hosts::cpus_json;
use super::jobs::{now, timestamp};
use super::{JsonArray, coloured, hide_if_empty, note, print_table, safe, table};
use crate::args::{JobRef, TaskFilter};
use crate::client::Client;
use crate::job::{Records, plan_of};
use crate::site::Site;

const MOST_ROWS: usize = 1_000;

/// A task that had not ended when its job did was cancelled with it.
pub(super) fn state_of(job: &JobRecord, record: &TaskRecord) -> (TaskFilter, &'static str) {
    match record.state {
        TaskState::Waiting if !job.state.has_ended() => (TaskFilter::Waiting, "waiting"),
        TaskState::Running if !job.state.has_ended() => (TaskFilter::Running, "running"),
        TaskState::Succeeded => (TaskFilter::Succeeded, "succeeded"),
        TaskState::Failed => (TaskFilter::Failed, "failed"),
        TaskState::Skipped => (TaskFilter::Skipped, "skipped"),
        TaskState::Waiting | TaskState::Running | TaskState::Cancelled => (TaskFilter::Cancelled, "cancelled"),
    }
}

fn outcome(ending: &Ending) -> &'static str {
    match ending {
        Ending::Exited(0) => "succeeded",
        Ending::Exited(_)
        | Ending::Signalled(_)
        | Ending::Unstartable { .. }
        | Ending::BadOutputs(_)
        | Ending::TooManyProcesses(_) => "failed",
        Ending::OutOfMemory(_) => "out_of_memory",
        Ending::Preempted => "preempted",
        Ending::TimedOut => "timeout",
        Ending::Broken(_) | Ending::Lost | Ending::Evicted | Ending::Vanished => "lost",
        Ending::Cancelled => "cancelled",
        Ending::Superseded => "superseded",
    }
}

/// While an attempt runs, its run time is the time so far.
pub(super) fn actual(attempt: &AttemptRecord) -> Timing {
    if attempt.ending.is_some() {
        attempt.actual
    } else {
        Timing {
            runtime: attempt.frozen_since.unwrap_or_else(now) - attempt.started - attempt.usage.frozen,
            ..attempt.actual
        }
    }
}

pub(super) fn attempt_json(attempt: &AttemptRecord, host: String, step: &Step) -> Value {
    let timing = |timing: Timing| json!({ "wait_ms": timing.wait.millis(), "transfer_ms": timing.transfer.millis(), "runtime_ms": timing.runtime.millis() });
    let ending = attempt.ending.as_ref();
    json!({
        "host": host,
        "class": if attempt.terms.class == Class::Regular { "regular" } else { "opportunistic" },
    "upgraded": attempt.terms.is_upgraded,
        "outcome": ending.map(outcome),
        "exit_code": ending.and_then(exit_code),
        "cause": ending.filter(|ending| !ending.is_success()).map(|ending| cause(ending, attempt.usage, step)),
        "predicted": timing(attempt.terms.predicted),
        "actual": timing(actual(attempt)),
        "backlog_ms": attempt.terms.backlog.millis(),
        "started_at": timestamp(attempt.started).to_string(),
        "fetched_bytes": attempt.usage.fetched.0,
    "cpus": cpus_json(step.cpus),
    "mem_bytes": step.mem_at(attempt.terms.rung).map(|mem| mem.0),
    "gpus": step.gpus.as_f64(),
    "cpu_ms": ending.map(|_| attempt.usage.cpu.millis()),
    "peak_mem_bytes": ending.map(|_| attempt.usage.peak_mem.0),
    "frozen": attempt.frozen_since.is_some(),
    "frozen_ms": (attempt.usage.frozen + attempt.frozen_since.map_or(Micros::ZERO, |since| now() - since)).millis(),
    })
}

pub async fn tasks(site: &Site, job: JobRef, filter: Option<TaskFilter>, json: bool) -> Result<()> {
    let mut client = Client::connect(site).await?;
    let job = client.job(job).await?;
    let plan = plan_of(&mut client, job.id).await?;
    let (mut records, mut array) = (Records::new(job.id, &plan), JsonArray::new());
    let mut rows = table(&[
        "TASK",
        "STATE",
        "HOST",
        ">TRIES",
        ">WAIT",
        ">TRANSFER",
        ">RUNTIME",
        ">CPU TIME",
        ">PEAK MEM",
        "CLASS",
        "CAUSE",
    ]);
    let (mut next_recorded, mut is_cut) = (records.next(&mut client).await?, false);
    for task in plan.tasks() {
        let record = match next_recorded.take_if(|record| record.task == task) {
            Some(record) => {
                next_recorded = records.next(&mut client).await?;
                record
            }
            None => TaskRecord::default(),
        };
        let (kind, state) = state_of(&job, &record);
        if filter.is_some_and(|filter| filter != kind) {
            continue;
        }
        let (name, step) = (plan.task_name(task), plan.step(plan.step_of(task)));
        if json {
            let mut attempts = Vec::new();
            for attempt in &record.attempts {
                attempts.push(attempt_json(attempt, client.host_name(attempt.host).await?, step));
            }
            let mut holders = Vec::new();
            for &host in &record.holders {
                holders.push(client.host_name(host).await?);
            }
            array.push(&json!({ "name": name, "step": step.name, "state": state, "cause": record.cause, "holders": holders, "attempts": attempts }))?;
            continue;
        }
        is_cut = rows.row_count() == MOST_ROWS;
        if is_cut {
            break;
        }
        let mut row = vec![safe(&name), coloured(state)];
        if let Some(last) = record.deciding() {
            let (actual, predicted) = (actual(last), last.terms.predicted);
            let both = |actual: Micros, predicted: Micros| {
                format!("{actual} {}", console::style(format!("{:>7}", format!("({predicted})"))).dim())
            };
            let beside = |used: String, asked: String| {
                format!(
                    "{} {}",
                    if last.ending.is_some() { &used } else { "-" },
                    console::style(format!("({asked})")).dim()
                )
            };
            let cause = last
                .ending
                .as_ref()
                .filter(|_| matches!(kind, TaskFilter::Failed | TaskFilter::Waiting))
                .map(|ending| safe(&record.cause.clone().unwrap_or_else(|| cause(ending, last.usage, step))));
            row.extend([
                safe(&client.host_name(last.host).await?),
                record.attempts.len().to_string(),
                both(actual.wait, predicted.wait),
                both(actual.transfer, predicted.transfer),
                both(actual.runtime, predicted.runtime),
                beside(last.usage.cpu.to_string(), format!("×{}", step.cpus)),
                beside(
                    last.usage.peak_mem.to_string(),
                    step.mem_at(last.terms.rung).map_or("-".into(), |mem| mem.to_string()),
                ),
                match (last.terms.class, last.terms.is_upgraded) {
                    _ if last.frozen_since.is_some() => "frozen",
                    (Class::Regular, _) if last.terms.is_loan => "on loan",
                    (Class::Opportunistic, _) => "opportunistic",
                    (Class::Regular, true) => "upgraded",
                    (Class::Regular, false) => "",
                }
                .into(),
                console::truncate_str(&cause.unwrap_or_default(), 60, "…").into_owned(),
            ]);
        }
        rows.add_row(row);
    }
    if json {
        return array.finish();
    }
    hide_if_empty(&mut rows, 9);
    print_table(&rows)?;
    note("Times are actual (predicted). CPU time and memory are used (asked for).");
    if is_cut {
        note(format_args!("Only the first {MOST_ROWS} tasks are shown; see --state and --json."));
    }
    Ok(())
}
