//! Says which task failed, where, and why.

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::{AttemptRecord, Ending, JobRecord, TaskRecord, TaskState};
use apollo_shared::wire::client::streams::LogStream;

use super::logs::Reader;
use super::{Client, Records};
use crate::output::describe::cause;
use crate::output::{safe, shell_word};

/// More failures than this are only counted.
pub const MOST_FAILURES: usize = 5;
const TAIL_BYTES: u64 = 4 << 10;
const TAIL_LINES: usize = 10;

/// A line of a log without its colours, and with only the last state of a progress bar.
fn as_last_drawn(line: &str) -> String {
    let plain = console::strip_ansi_codes(line);
    safe(&plain.rsplit('\r').find(|part| !part.trim().is_empty()).unwrap_or_default().replace('\t', "    "))
}

/// Describes a failed task: its name, its host, the cause and, `with_stderr`, the last lines of its stderr. It ends with
/// the command that opens its sandbox.
pub async fn failure(
    client: &mut Client,
    job: JobId,
    plan: &Plan,
    record: &TaskRecord,
    with_stderr: bool,
) -> Result<String> {
    let task = safe(&plan.task_name(record.task));
    let Some((last, ending)) = record.deciding().and_then(|last| Some((last, last.ending.as_ref()?))) else {
        return Ok(format!("Task {task} failed: {}", safe(record.cause.as_deref().unwrap_or("it never started"))));
    };
    let host = safe(&client.host_name(last.ended_on()).await?);
    let step = &plan.sized_step(record.task);
    let cause = safe(&record.cause.clone().unwrap_or_else(|| cause(ending, last.usage, step)));
    let attempt = if record.attempts.len() > 1 {
        format!(" (attempt {})", record.deciding_number().unwrap_or_default())
    } else {
        String::new()
    };
    let mut text = format!("Task {task} failed on {host}{attempt}: {cause}");
    let work = plan.work_on(record.task, |_| None);
    let made: Vec<_> = work.outputs.iter().filter(|output| output.directory && !work.keeps_undeclared).collect();
    let tail = match with_stderr || (!made.is_empty() && matches!(ending, Ending::Exited(_))) {
        true => stderr_tail(client, last).await.unwrap_or_else(|error| format!("({error:#})")),
        false => String::new(),
    };
    if with_stderr {
        let left_out = tail.lines().count().saturating_sub(TAIL_LINES);
        text.extend(tail.lines().skip(left_out).map(|line| format!("\n  | {}", as_last_drawn(line))));
    }
    let blames = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or(path);
        let mut words = tail.lines().flat_map(|line| line.split(['\'', '"', '‘', '’', '`', ' ', ':']));
        tail.to_lowercase().contains("exist") || words.any(|word| word.trim_end_matches('/').ends_with(name))
    };
    if let Some(path) = made.iter().find(|output| blames(&output.path)).map(|output| safe(&output.path)) {
        text += &format!(
            "\nThe directory `{path}/` was made for it. If the command must make that itself, name the output without the \
             slash: `-o {path}`, or `out.NAME = \"{path}\"`."
        );
    }
    if step.takes_calls {
        return Ok(text);
    }
    Ok(format!("{text}\nTo look around: apollo shell {job} {}", shell_word(&plan.task_name(record.task))))
}

async fn stderr_tail(client: &mut Client, attempt: &AttemptRecord) -> Result<String> {
    let (mut reader, mut bytes) = (Reader::new(client, attempt, LogStream::Stderr, Some(TAIL_BYTES), None), Vec::new());
    while let Some(data) = reader.next().await? {
        bytes.extend(data);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Describes the first few failed tasks of a job.
pub async fn failures(client: &mut Client, job: &JobRecord, plan: &Plan) -> Result<Vec<String>> {
    let (mut records, mut found) = (Records::new(job.id, plan), Vec::new());
    while found.len() < MOST_FAILURES.min(job.progress.tasks.failed as usize)
        && let Some(record) = records.next(client).await?
    {
        if record.state == TaskState::Failed {
            found.push(failure(client, job.id, plan, &record, true).await?);
        }
    }
    Ok(found)
}
