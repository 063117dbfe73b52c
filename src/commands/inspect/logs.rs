//! `logs`.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{AttemptId, TaskId};
use apollo_shared::stored::record::{AttemptRecord, JobRecord, TaskRecord, TaskState};
use apollo_shared::wire::client::streams::LogStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use crate::client::logs::{BOTH, Reader, emit, is_known_empty, print_earlier};
use crate::client::{Client, Records, Site, Watch, find_tasks, plan_of};
use crate::commands::args::LogsArgs;
use crate::output;

/// How many attempts `logs -f` follows at once. The others are printed as these end.
const MOST_FOLLOWED: usize = 64;

/// Output of several tasks is interleaved only at line ends, unless a line is longer than this.
const LONGEST_LINE: usize = 64 << 10;

/// Prints logs on our stdout and stderr, with a heading on stderr whenever the task changes.
struct Printer<'a> {
    plan: Arc<Plan>,
    args: &'a LogsArgs,
    several: bool,
    last: Option<TaskId>,
}

impl Printer<'_> {
    fn streams(&self) -> &'static [LogStream] {
        if self.args.stderr { &[LogStream::Stderr] } else { &BOTH }
    }

    fn print(&mut self, task: TaskId, stream: LogStream, bytes: &[u8]) -> Result<()> {
        if self.several && self.last.replace(task) != Some(task) {
            output::note(format_args!("==> {} <==", output::safe(&self.plan.task_name(task))));
        }
        Ok(emit(if self.args.stderr { LogStream::Stdout } else { stream }, bytes)?)
    }
}

fn wants(args: &LogsArgs, plan: &Plan, record: &TaskRecord) -> bool {
    let is_named = |name: &String| {
        let step = plan.step(plan.step_of(record.task));
        *name == step.name
            || step.service.as_ref().is_some_and(|it| it.name == *name)
            || *name == plan.task_name(record.task)
    };
    (!args.failed || record.state == TaskState::Failed) && args.task.as_ref().is_none_or(is_named)
}

fn is_to_come(plan: &Plan, name: &str) -> bool {
    let step = name.split_once('[').and_then(|(name, _)| plan.steps().find(|(_, step)| step.name == name));
    step.is_some_and(|(id, _)| !plan.open_axes(id).is_empty()) && find_tasks(plan, name).is_err()
}

pub async fn logs(client: &mut Client, args: &LogsArgs, json: bool) -> Result<()> {
    let job = client.job(args.job).await?;
    let plan = Arc::new(plan_of(client, job.id).await?);
    let (count, only) = match &args.task {
        None => (plan.task_count() + u32::from(plan.can_grow()), None),
        // The task may be one that the job has yet to grow by.
        Some(name) if args.follow && is_to_come(&plan, name) => (1, None),
        Some(name) => find_tasks(&plan, name)?,
    };
    let mut printer = Printer { plan: plan.clone(), args, several: count > 1, last: None };
    if args.follow {
        client.outlast_faults().await?;
        return follow(client, job, printer, only).await;
    }
    let mut has_any = false;
    let (mut records, mut listed, mut failure) = (Records::new(job.id, &plan), output::JsonArray::new(), None);
    while let Some(record) = records.next(client).await? {
        let number = args.attempt.map_or(record.deciding_number().unwrap_or(0), |number| number as usize);
        let attempt = number.checked_sub(1).and_then(|index| record.attempts.get(index));
        let Some(attempt) = attempt.filter(|_| wants(args, &plan, &record)) else { continue };
        has_any = true;
        if !json && args.attempt.is_none() {
            let streams = printer.streams();
            print_earlier(client, &plan, &record, streams, |stream, data| printer.print(record.task, stream, data))
                .await?;
        }
        let (mut texts, mut unread) = ([Vec::new(), Vec::new()], [false; 2]);
        for &stream in printer.streams() {
            let mut reader = Reader::new(client, attempt, stream, None, None);
            // One host that is down should not hide the logs of the others.
            let mut give_up = |error| {
                (failure, unread[stream as usize]) = (Some(error), true);
                None
            };
            while let Some(data) = reader.next().await.unwrap_or_else(&mut give_up) {
                if json { texts[stream as usize].extend(data) } else { printer.print(record.task, stream, &data)? }
            }
        }
        if json {
            let [stdout, stderr] = [0, 1].map(|index| (!unread[index]).then(|| String::from_utf8_lossy(&texts[index])));
            let (task, host) = (plan.task_name(record.task), client.host_name(attempt.host).await?);
            listed.push(&serde_json::json!({ "task": task, "attempt": number, "host": host, "stdout": stdout, "stderr": stderr }))?;
        }
    }
    if json {
        listed.finish()?;
    }
    if let Some(number) = args.attempt.filter(|_| !has_any) {
        output::note(format_args!("No such task has an attempt {number}."));
    }
    failure.map_or(Ok(()), Err)
}

async fn follow(client: &mut Client, job: JobRecord, mut printer: Printer<'_>, only: Option<TaskId>) -> Result<()> {
    let (mut plan, site, streams, by_lines) =
        (printer.plan.clone(), client.site.clone(), printer.streams(), printer.several);
    let (pieces, mut arrived) = mpsc::channel(16);
    // The printer names tasks by the newest plan, which has all those that have sent it anything.
    let (first_batch, args, (grown, newest)) = (job.batches, printer.args, tokio::sync::watch::channel(plan.clone()));
    let watch = async move {
        let (slots, mut followers) = (Arc::new(Semaphore::new(MOST_FOLLOWED)), JoinSet::new());
        let (mut started, mut unread) = (HashMap::<TaskId, AttemptId>::new(), Vec::new());
        let mut take = async |plan: &Plan, record: TaskRecord| -> Result<bool> {
            if let Some(attempt) = record.deciding().filter(|_| wants(args, plan, &record))
                && let before = started.insert(record.task, attempt.id)
                && before != Some(attempt.id)
            {
                if let Some(number) = before.and(record.deciding_number()) {
                    let task = output::safe(&plan.task_name(record.task));
                    output::note(format_args!("==> {task}, attempt {number} <=="));
                }
                let slot = Arc::new(slots.clone().acquire_owned().await?);
                for &stream in streams.iter().filter(|&&stream| !is_known_empty(attempt, stream)) {
                    let copy = follow_one(site.clone(), record.task, attempt.clone(), stream, by_lines, pieces.clone());
                    let (slot, task, attempt) = (slot.clone(), record.task, attempt.id);
                    followers.spawn(async move {
                        let copied = copy.await;
                        drop(slot);
                        copied.err().map(|error| (task, attempt, error))
                    });
                }
            }
            while let Some(done) = followers.try_join_next() {
                unread.extend(done?);
            }
            Ok(Some(record.task) == only && !matches!(record.state, TaskState::Waiting | TaskState::Running))
        };
        let (mut records, mut is_done) = (Records::new(job.id, &plan), false);
        while let Some(record) = records.next(client).await? {
            is_done |= take(&plan, record).await?;
        }
        let mut watch = Watch::new(job, Some(first_batch));
        while !is_done && let Some(changed) = watch.next(client, &mut plan).await? {
            grown.send_replace(plan.clone());
            for record in changed {
                is_done |= take(&plan, record).await?;
            }
        }
        unread.extend(followers.join_all().await.into_iter().flatten());
        // An attempt that was lost with its host has been replaced by another, whose log is the one that counts.
        anyhow::Ok(unread.into_iter().find(|(task, attempt, _)| started.get(task) == Some(attempt)))
    };
    let print = async {
        while let Some((task, stream, bytes)) = arrived.recv().await {
            printer.plan = newest.borrow().clone();
            printer.print(task, stream, &bytes)?;
        }
        Ok(())
    };
    match tokio::try_join!(watch, print)? {
        (Some((task, _, error)), ()) => {
            Err(error.context(format!("the log of {} is not whole", newest.borrow().task_name(task))))
        }
        (None, ()) => Ok(()),
    }
}

async fn follow_one(
    site: Site,
    task: TaskId,
    attempt: AttemptRecord,
    stream: LogStream,
    by_lines: bool,
    pieces: mpsc::Sender<(TaskId, LogStream, Vec<u8>)>,
) -> Result<()> {
    let mut client = Client::beside(&site).await?;
    let (mut reader, mut pending) = (Reader::new(&mut client, &attempt, stream, None, Some(task)), Vec::new());
    loop {
        let data = reader.next().await?;
        pending.extend(data.iter().flatten());
        let whole = match pending.iter().rposition(|&byte| byte == b'\n') {
            _ if data.is_none() || !by_lines || pending.len() > LONGEST_LINE => pending.len(),
            line_end => line_end.map_or(0, |end| end + 1),
        };
        if whole > 0 {
            pieces.send((task, stream, pending.drain(..whole).collect())).await?;
        }
        if data.is_none() {
            return Ok(());
        }
    }
}
