//! `shell`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IsTerminal, Seek};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use apollo_job_manager::plan::Plan;
use apollo_process_node::runner::shell::SandboxCopy;
use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{AttemptId, FileId, HostId, TaskId};
use apollo_shared::stored::record::{HostProfile, JobRecord, TaskRecord, TaskState};
use apollo_shared::wire::peer::message::{Dispatch, Work};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{Client, Records, find_tasks, holders, outputs_of, submission_of};
use crate::commands::args::ShellArgs;
use crate::output::{count, note, safe, shell_word, usage};

const MOST_NAMED: usize = 3;

/// A file for the copy, with the path that it goes to. A checkpoint has none.
type Wanted = (Option<String>, Blob);

pub async fn shell(mut client: Client, args: &ShellArgs) -> Result<u8> {
    let job = client.job(args.job).await?;
    let (plan, submitted) = submission_of(&mut client, job.id).await?;
    let record = choose(&mut client, &job, &plan, args.task.as_deref()).await?;
    let (made, mut likely) = inputs_made(&mut client, &job, &plan, record.task).await?;
    let contents = |file: FileId| {
        file.producer().map_or(Some(&submitted), |task| made.get(&task))?.get(file.position() as usize).copied()
    };
    let work = Work { number: record.deciding_number().unwrap_or(1) as u32, ..plan.work_on(record.task, contents) };
    if let Some(dir) = work.in_place.as_deref().filter(|dir| !Path::new(dir).is_dir()) {
        bail!("task {} runs in place, in {dir}, which is not on this machine", work.task);
    }
    let unmade = plan.input_files(record.task).into_iter().filter(|&file| contents(file).is_none());
    warn_of(unmade.map(|file| plan.file_path(file)), "not been made");

    let mut wanted = Vec::from_iter(work.inputs.iter().map(|input| (Some(input.path.clone()), input.blob)));
    if !args.fresh {
        wanted.extend(written(&plan, &record));
    }
    let hosts = record.attempts.iter().rev().map(|attempt| attempt.host).chain(record.holders.iter().copied());
    likely.extend(hosts.chain(record.checkpoints.iter().flat_map(|kept| kept.holders.clone())));
    let root =
        tempfile::Builder::new().prefix("apollo-shell-").tempdir().context("cannot make a folder for the copy")?;
    let mut copy = SandboxCopy::new(root.keep(), &work)?;
    tokio::select! {
        filled = async {
            fill(&mut client, &mut copy, wanted, likely.clone()).await?;
            add_software(&mut client, &mut copy, &work, likely).await
        } => filled?,
        _ = tokio::signal::ctrl_c() => return Ok(130),
    }

    if args.script.is_none() && std::io::stdin().is_terminal() {
        let place = if work.in_place.is_some() {
            "its own directory, where it ran in place"
        } else {
            "a copy of its sandbox, which goes when you exit"
        };
        note(format_args!("Task {} of job {}: this is {place}.", safe(&work.task), job.id));
        let names = Vec::from_iter(
            work.variables.iter().filter(|(name, _)| !name.contains('.')).map(|(name, _)| format!("${name}")),
        );
        note(format_args!(
            "{}$APOLLO_SCRIPT runs its command.",
            if names.is_empty() { String::new() } else { format!("It has {}. ", names.join(" ")) }
        ));
    }
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let host = HostProfile { name, ..client.identity.host.profile.clone() };
    let (attempt, need) =
        (AttemptId { job: job.id, ..AttemptId::default() }, plan.sized_step(record.task).first_needs().amount);
    let dispatch = Dispatch { attempt, task: record.task, need, work, ..Dispatch::default() };
    let shell = copy.shell(&dispatch, &host, args.script.as_deref())?;
    drop(client);
    wait_for(shell).await
}

/// The terminal's signals reach the shell by themselves. This process outlives it, to remove the copy.
async fn wait_for(mut shell: std::process::Command) -> Result<u8> {
    let (_quits, mut hangups, mut ends) =
        (signal(SignalKind::quit())?, signal(SignalKind::hangup())?, signal(SignalKind::terminate())?);
    let mut child = shell.spawn().context("cannot start bash")?;
    let id = rustix::process::Pid::from_child(&child);
    let mut waiting = tokio::task::spawn_blocking(move || child.wait());
    loop {
        tokio::select! {
            status = &mut waiting => {
                let status = status??;
                return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
            }
            _ = hangups.recv() => {}
            _ = ends.recv() => {}
        }
        let _ = rustix::process::kill_process(id, rustix::process::Signal::HUP);
    }
}

/// The named task. Of a step or the whole job, the first task that has failed, or else the first.
async fn choose(client: &mut Client, job: &JobRecord, plan: &Plan, name: Option<&str>) -> Result<TaskRecord> {
    let (own, mut records) = (plan.clone().without_builtins(), Records::new(job.id, plan));
    if let Some((_, Some(task))) = name.map(|name| find_tasks(&own, name)).transpose()? {
        return records.skip_to(client, task).await;
    }
    let is_named =
        |task: &TaskId| own.contains(*task) && name.is_none_or(|name| own.step(own.step_of(*task)).name == name);
    let first = own.tasks().find(is_named).ok_or_else(|| usage("that step has no tasks, or none so far"))?;
    let mut chosen = records.skip_to(client, first).await?;
    while job.progress.tasks.failed > 0
        && chosen.state != TaskState::Failed
        && let Some(record) = records.next(client).await?
    {
        if record.state == TaskState::Failed && is_named(&record.task) {
            chosen = record;
        }
    }
    if own.task_count() > 1 {
        note(format_args!("Taking task {}.", shell_word(&own.task_name(chosen.task))));
    }
    Ok(chosen)
}

/// The outputs of the tasks that this one reads, and the hosts that are likely to have them or the submitted files.
async fn inputs_made(
    client: &mut Client,
    job: &JobRecord,
    plan: &Plan,
    task: TaskId,
) -> Result<(BTreeMap<TaskId, Vec<Blob>>, Vec<HostId>)> {
    let (mut made, mut likely, mut records) = (BTreeMap::new(), job.input_holders.clone(), Records::new(job.id, plan));
    for producer in BTreeSet::from_iter(plan.input_files(task).into_iter().filter_map(FileId::producer)) {
        let record = records.skip_to(client, producer).await?;
        likely.extend(record.holders);
        made.extend(record.has_succeeded.then_some((producer, record.outputs)));
    }
    Ok((made, likely))
}

/// The outputs of a task that has succeeded, or else what its last failed attempt has left.
fn written(plan: &Plan, record: &TaskRecord) -> Vec<Wanted> {
    if record.state == TaskState::Succeeded {
        return outputs_of(plan, record.task, &record.outputs)
            .map(|(file, blob)| (Some(plan.file_path(file)), blob))
            .collect();
    }
    if let Some(left_out @ 1..) = record.remains.as_ref().map(|remains| remains.left_out) {
        note(format_args!(
            "warning: of what the attempt wrote, the {} too large to keep",
            count(left_out, "largest file") + if left_out == 1 { " was" } else { " were" }
        ));
    }
    let checkpoint = record.checkpoints.last().map(|kept| (None, kept.checkpoint.blob));
    record.remains.iter().map(|remains| (Some(".".into()), remains.blob)).chain(checkpoint).collect()
}

async fn fill(client: &mut Client, copy: &mut SandboxCopy, mut wanted: Vec<Wanted>, likely: Vec<HostId>) -> Result<()> {
    wanted.retain(|(_, blob)| !blob.is_nothing());
    let found = holders::find(client, &Vec::from_iter(wanted.iter().map(|&(_, blob)| blob)), likely).await?;
    let mut gone = Vec::new();
    for (path, blob) in wanted {
        let name = match path.as_deref() {
            Some(".") => "the files that a task wrote",
            path => path.unwrap_or("the checkpoint"),
        };
        let Some(&holder) = found.get(&blob.digest) else {
            gone.push(name.to_owned());
            continue;
        };
        let mut file = tempfile::tempfile()?;
        holders::download(client, blob, holder, &file).await.with_context(|| format!("cannot fetch `{name}`"))?;
        file.rewind()?;
        let put = if let Some(path) = &path { copy.put(path, blob, file) } else { copy.put_checkpoint(blob, file) };
        put.with_context(|| {
            format!("cannot write `{name}` in {}; TMPDIR names another place", std::env::temp_dir().display())
        })?;
    }
    warn_of(gone.into_iter(), "left the caches of the hosts that are up");
    Ok(())
}

async fn add_software(client: &mut Client, copy: &mut SandboxCopy, work: &Work, likely: Vec<HostId>) -> Result<()> {
    let Some((id, archive)) = work.program.software.zip(work.software.as_ref()) else { return Ok(()) };
    let (kind, blob, mut file) = (id.kind.key(), archive.blob, tempfile::tempfile()?);
    let holder = holders::find(client, &[blob], likely).await?.remove(&blob.digest);
    let holder =
        holder.with_context(|| format!("no host that is up has the task's `{kind}` any more; run the job again"))?;
    holders::download(client, blob, holder, &file)
        .await
        .with_context(|| format!("cannot fetch the task's `{kind}`"))?;
    file.rewind()?;
    copy.put_software(id.kind, file).with_context(|| format!("cannot install the task's `{kind}`"))
}

fn warn_of(mut paths: impl Iterator<Item = String>, what: &str) {
    let named = Vec::from_iter(paths.by_ref().take(MOST_NAMED).map(|path| format!("`{}`", safe(&path))));
    match (named.len(), paths.count()) {
        (0, _) => {}
        (1, _) => note(format_args!("warning: {} is missing, as it has {what}", named[0])),
        (_, 0) => note(format_args!("warning: {} are missing, as they have {what}", named.join(", "))),
        (_, more) => {
            note(format_args!("warning: {} and {more} more are missing, as they have {what}", named.join(", ")))
        }
    }
}
