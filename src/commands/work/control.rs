//! `cancel`, `hold`, `release`, `update` and `retry`.

use super::flags;
use crate::client::{plan_of, steer};
use crate::commands::args::UpdateArgs;
use anyhow::Result;
use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::JobState;
use apollo_shared::stored::record::{JobRecord, Update};
use apollo_shared::wire::client::rpc::{CancelJob, RetryJob};
use toml::Value;

use crate::client::steer::retry::{let_settle, refuse_if_changed};
use crate::client::submit::lend_environment;
use crate::client::{Client, JobRef};
use crate::output::{self, json};

/// Tries `change` on every job, and fails at the end if it has failed on any.
async fn on_each(
    client: &mut Client,
    jobs: &[JobRef],
    json: bool,
    change: impl AsyncFn(&mut Client, JobId) -> Result<JobRecord>,
) -> Result<()> {
    let (mut shown, mut failure) = (Vec::new(), None);
    for &job in jobs {
        let changed = async {
            let job = change(client, client.resolve(job)?).await?;
            json::Job::new(client, &job, None).await
        };
        match changed.await {
            Ok(job) => shown.push(job),
            Err(error) => _ = failure.replace(error).map(|earlier| output::report(&earlier)),
        }
    }
    if json {
        output::print_json(&shown)?;
    }
    failure.map_or(Ok(()), Err)
}

pub async fn cancel(client: &mut Client, jobs: &[JobRef], json: bool) -> Result<()> {
    let cancel = async |client: &mut Client, job| {
        let job = client.call(CancelJob { job }).await?;
        match job.state {
            JobState::Cancelled => output::note(format_args!("Job {} is cancelled.", job.id)),
            state => output::note(format_args!("Job {} had already {}.", job.id, json::JobState::from(state))),
        }
        Ok(job)
    };
    on_each(client, jobs, json, cancel).await
}

pub async fn cancel_tasks(client: &mut Client, jobs: &[JobRef], names: &[String], json: bool) -> Result<()> {
    let cancel = async |client: &mut Client, id| {
        let plan = plan_of(client, id).await?;
        let tasks = steer::tasks_named(&plan, names)?;
        let count = output::count(tasks.iter().map(|range| range.end - range.start).sum(), "task");
        let job = steer::cancel_tasks(client, id, &plan, tasks).await?;
        match job.state.has_ended() {
            true => output::note(format_args!("Job {id} had ended already.")),
            false => output::note(format_args!("Cancelled {count} of job {id}, but for any that had ended.")),
        }
        Ok(job)
    };
    on_each(client, jobs, json, cancel).await
}

pub async fn hold(client: &mut Client, jobs: &[JobRef], is_held: bool, json: bool) -> Result<()> {
    let hold = async |client: &mut Client, id| {
        let job = steer::hold(client, id, is_held).await?;
        match is_held {
            true => output::note(format_args!("Job {id} starts no more tasks until `apollo release {id}`.")),
            false => output::note(format_args!("Job {id} is released.")),
        }
        Ok(job)
    };
    on_each(client, jobs, json, hold).await
}

pub async fn update(client: &mut Client, args: UpdateArgs, json: bool) -> Result<()> {
    let keys = [
        ("cpus", args.cpus.map(Value::from)),
        ("mem", args.mem.as_deref().map(flags::sizes)),
        ("gpus", args.gpus.map(Value::from)),
        ("timeout", args.timeout.map(Value::from)),
        ("retries", args.retries.map(Value::from)),
        ("max_parallel", args.max_parallel.map(|most| most.parse::<i64>().map_or(most.into(), Value::from))),
        ("on", Some(flags::conditions(&args.on).map_err(output::usage)?.into())),
    ];
    let keys = steer::step_update(keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())?;
    let (job, update) =
        (client.job(args.job).await?, Update { name: args.name, priority: args.priority, keys, ..Update::default() });
    let job = steer::update(client, &job, update, &args.step, !args.wait_for_hosts).await?;
    match job.state {
        JobState::Failed | JobState::Cancelled => {
            output::note(format_args!("Changed job {0}. Next: `apollo retry {0}`.", job.id))
        }
        _ => output::note(format_args!("Changed job {}.", job.id)),
    }
    if json { output::print_json(&json::Job::new(client, &job, None).await?) } else { Ok(()) }
}

pub async fn retry(client: &mut Client, job: JobRef, as_submitted: bool, json: bool) -> Result<()> {
    let job = client.job(job).await?;
    if !as_submitted {
        refuse_if_changed(client, &job).await?;
    }
    let_settle(client, &job).await?;
    lend_environment(client, job.key).await?;
    let job = client.call(RetryJob { job: job.id }).await?;
    let (id, tasks) = (job.id, output::count(job.progress.tasks.waiting(), "task"));
    output::note(format_args!("Job {id} has {tasks} to run again. Next: `apollo wait {id}`, then `apollo get {id}`."));
    if json { output::print_json(&crate::client::forecast::shown_new(client, &job).await?) } else { Ok(()) }
}
