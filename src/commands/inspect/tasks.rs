//! `tasks`.

use anyhow::Result;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;

use crate::client::{Client, JobRef, Records, plan_of};
use crate::output::clock::{actual, present};
use crate::output::describe;
use crate::output::describe::cause;
use crate::output::json::{Task, TaskState};
use crate::output::{JsonArray, coloured, hide_if_empty, note, print_wide_table, safe, table};

const MOST_ROWS: usize = 1_000;

pub async fn tasks(client: &mut Client, job: JobRef, filter: Option<TaskState>, json: bool) -> Result<()> {
    let job = client.job(job).await?;
    let plan = plan_of(client, job.id).await?;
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
    let mut is_cut = false;
    for task in plan.tasks() {
        let record = records.of(client, task).await?;
        let state = TaskState::of(&job, record.state);
        if filter.is_some_and(|filter| filter != state) {
            continue;
        }
        if json {
            array.push(&Task::new(client, &job, &plan, &record).await?)?;
            continue;
        }
        let (name, step) = (plan.task_name(task), &plan.sized_step(task));
        is_cut = rows.row_count() == MOST_ROWS;
        if is_cut {
            break;
        }
        let mut row = vec![safe(&name), coloured(state)];
        if let Some(last) = record.deciding() {
            let (actual, predicted) = (actual(last, present(&job)), last.info.predicted);
            let both = |actual: Micros, predicted: Micros| {
                format!(
                    "{actual} {}",
                    console::style(format!("{:>7}", format!("({})", describe::predicted(predicted)))).dim()
                )
            };
            let beside = |used: String, asked: String| {
                let used = if last.ending.is_some() { &used } else { "-" };
                format!("{used} {}", console::style(format!("({asked})")).dim())
            };
            let ending = last.ending.as_ref().filter(|_| matches!(state, TaskState::Failed | TaskState::Waiting));
            let cause = ending.map(|ending| record.cause.clone().unwrap_or_else(|| cause(ending, last.usage, step)));
            let learnt = || Some(last.info.reserved_mem).filter(|mem| mem.0 > 0).map(|mem| format!("~{mem}"));
            let mem = step.mem_at(last.info.mem_tier).map(|mem| mem.to_string()).or_else(learnt).unwrap_or("-".into());
            row.extend([
                match last.followers.len() {
                    0 => safe(&client.host_name(last.host).await?),
                    more => format!("{} +{more}", safe(&client.host_name(last.host).await?)),
                },
                record.attempts.len().to_string(),
                both(actual.wait, predicted.wait),
                both(actual.transfer, predicted.transfer),
                both(actual.runtime, predicted.runtime),
                beside(last.usage.cpu.to_string(), format!("×{}", step.cpus)),
                beside(last.usage.peak_mem.to_string(), mem),
                match (last.info.class, last.info.is_upgraded) {
                    _ if last.frozen_since.is_some() => "frozen",
                    (Class::Regular, _) if last.info.is_loan => "on loan",
                    (Class::Opportunistic, _) => "opportunistic",
                    (Class::Regular, true) => "upgraded",
                    (Class::Regular, false) => "",
                }
                .into(),
                console::truncate_str(&safe(&cause.unwrap_or_default()), 60, "…").into_owned(),
            ]);
        } else if let Some(reuse) = record.reuse() {
            row.resize(10, String::new());
            row.push(format!("reused from job {}", reuse.job));
        }
        rows.add_row(row);
    }
    if json {
        return array.finish();
    }
    hide_if_empty(&mut rows, 9);
    hide_if_empty(&mut rows, 10);
    print_wide_table(&rows, &["TRANSFER", "CPU TIME", "WAIT", "TRIES", "PEAK MEM", "CLASS"])?;
    for (id, step) in plan.steps().filter(|_| !job.state.has_ended()) {
        if let Some(axis) = plan.open_axes(id).first() {
            note(format_args!(
                "Step {} may get more tasks, once the values of `{}` are known.",
                safe(&step.name),
                safe(axis)
            ));
        }
    }
    note("Times are actual (predicted). Use is beside (what was asked, or ~predicted).");
    if is_cut {
        note(format_args!("Only the first {MOST_ROWS} tasks are shown; see --state and --json."));
    }
    Ok(())
}
