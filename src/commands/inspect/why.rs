//! `why`.

use std::collections::BTreeSet;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{JobId, StepId};
use apollo_shared::stored::record::{JobRecord, TaskRecord};

use crate::client::{Client, JobRef, Records, find_tasks, forecast, plan_of, records_of};
use crate::output::describe;
use crate::output::json::{Basis, Candidate, Millis, TaskState, Why};
use crate::output::{coloured, hide_if_empty, print, print_json, print_table, safe, table};

const MOST_STEPS: usize = 10;

/// Picks the tasks to explain: the first waiting task of each step, or else the failed task that started last, or else
/// the task that started last.
async fn pick(client: &mut Client, job: &JobRecord, plan: &Plan, only: Option<&str>) -> Result<Vec<TaskRecord>> {
    let mut records = Records::new(job.id, plan);
    let (mut waiting, mut steps, mut last) = (Vec::new(), BTreeSet::<StepId>::new(), None);
    for task in plan.tasks() {
        let (record, step) = (records.of(client, task).await?, plan.step_of(task));
        let interest = |record: &TaskRecord| {
            let has_failed = TaskState::of(job, record.state) == TaskState::Failed;
            (has_failed, record.attempts.last().map(|attempt| attempt.started))
        };
        if only.is_some_and(|name| name != plan.step(step).name) {
            continue;
        } else if TaskState::of(job, record.state) == TaskState::Waiting {
            if steps.insert(step) {
                waiting.push(record);
            }
        } else if last.as_ref().is_none_or(|last| interest(last) < interest(&record)) {
            last = Some(record);
        }
        if waiting.len() == MOST_STEPS {
            break;
        }
    }
    Ok(if waiting.is_empty() { Vec::from_iter(last) } else { waiting })
}

pub async fn why(client: &mut Client, job: JobRef, name: Option<&str>, json: bool) -> Result<()> {
    let job = client.job(job).await?;
    let plan = plan_of(client, job.id).await?;
    let records = match name.map(|name| find_tasks(&plan, name)).transpose()? {
        Some((_, Some(task))) => records_of(client, job.id, &[task]).await?,
        _ => pick(client, &job, &plan, name).await?,
    };
    let (timetable, mut listed) = (forecast::timetable(client, &job).await?, Vec::new());
    for record in &records {
        listed.push(crate::client::why::explain(client, &job, &plan, record, timetable.as_ref()).await?);
    }
    if json {
        return print_json(&listed);
    }
    for (position, why) in listed.iter().enumerate() {
        let Why { task, state, reason, candidates, corrections, .. } = why;
        let mut start = match why.start_in_ms {
            Some(Millis(wait)) if why.basis == Some(Basis::Guess) => {
                format!("\n  It may start in {wait}, which is a guess.")
            }
            Some(Millis(wait)) => format!("\n  It should start in about {wait}."),
            None => String::new(),
        };
        if !why.blocked_by.is_empty() {
            let others = crate::output::forecast::jobs(&Vec::from_iter(why.blocked_by.iter().copied().map(JobId)));
            start += &format!("\n  In its job's way: {others}.");
        }
        let gap = if position > 0 { "\n" } else { "" };
        print(format_args!("{gap}{}: {}\n  {}{start}", safe(task), coloured(state), safe(reason)))?;
        let mut rows = table(&["  HOST", ">WAIT", ">TRANSFER", ">RUNTIME", ">FINISH", ""]);
        for Candidate { host, timing, avoided } in candidates {
            let [wait, transfer, runtime] = [timing.wait_ms, timing.transfer_ms, timing.runtime_ms].map(|time| time.0);
            let times = [wait, transfer, runtime, wait + transfer + runtime].map(describe::predicted);
            let remark = if *avoided { "avoided" } else { "" };
            rows.add_row([format!("  {}", safe(host))].into_iter().chain(times).chain([remark.into()]));
        }
        if !candidates.is_empty() {
            if why.waits_for.is_some() {
                print("  By the hosts' matrices, which leave out the tasks that other jobs have yet to send:")?;
            }
            hide_if_empty(&mut rows, 5);
            print_table(&rows)?;
        }
        corrections.iter().try_for_each(|correction| print(format_args!("  Correction: {}.", safe(correction))))?;
    }
    Ok(())
}
