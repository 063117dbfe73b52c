//! Changes a job after its submit: holds it, gives it other settings, or cancels some of its tasks.

pub mod retry;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use apollo_job_manager::compile::jobfile::{Origin, compile};
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{JobId, TaskId};
use apollo_shared::stored::record::{Command, JobRecord, JobState, StepUpdate, Update, Verdict};
use apollo_shared::stored::spec::{JobSpec, Step};
use apollo_shared::wire::client::rpc::{Admit, Propose, Refusal};
use toml::{Table, Value};

use super::submit::one_step::one_step;
use super::{Client, find_tasks, plan_of};
use crate::output::{safe, usage};

/// The step keys that can be changed.
const KEYS: [&str; 7] = ["cpus", "mem", "gpus", "timeout", "retries", "max_parallel", "on"];
const LONGEST_NAME: usize = 200;

async fn change(client: &mut Client, command: Command) -> Result<JobRecord> {
    match client.call(Propose { command }).await? {
        Verdict::Job(job) => Ok(job),
        Verdict::Refused(reason) => Err(usage(reason)),
        _ => Err(Refusal::unexpected().into()),
    }
}

/// A release also ends the wait for a set time.
pub async fn hold(client: &mut Client, job: JobId, is_held: bool) -> Result<JobRecord> {
    let update = Update { is_held: Some(is_held), not_before: (!is_held).then(Default::default), ..Update::default() };
    change(client, Command::Update(job, Box::new(update))).await
}

/// Reads step keys as a job file has them. `"none"` takes a `mem`, a `timeout` or a `max_parallel` away.
pub fn step_update(mut keys: Table) -> Result<StepUpdate> {
    if let Some(key) = keys.keys().find(|key| !KEYS.contains(&key.as_str())) {
        bail!(usage(format!("`{}` cannot be changed; these can: {}", safe(key), KEYS.join(", "))));
    }
    let given = Vec::from_iter(keys.keys().cloned());
    let has = |key: &str| given.iter().any(|other| other == key);
    keys.retain(|key, value| !["mem", "timeout", "max_parallel"].contains(&key) || value.as_str() != Some("none"));
    keys.insert("run".into(), Value::from("true"));
    let compiled = compile(&one_step("", Table::new(), keys).to_string(), Path::new("/"), Origin::Flags)?;
    let Step { cpus, mem, gpus, timeout, retries, max_parallel, on, .. } = compiled.plan.spec().steps[0].clone();
    Ok(StepUpdate {
        cpus: has("cpus").then_some(cpus),
        mem: has("mem").then_some(mem),
        gpus: has("gpus").then_some(gpus),
        timeout: has("timeout").then_some(timeout),
        retries: has("retries").then_some(retries),
        max_parallel: has("max_parallel").then_some(max_parallel),
        on,
    })
}

/// The update's keys are for the steps of these names, or with no names for all. With `must_fit`, some host must fit them.
pub async fn update(
    client: &mut Client,
    job: &JobRecord,
    mut update: Update,
    steps: &[String],
    must_fit: bool,
) -> Result<JobRecord> {
    if update == Update::default() {
        bail!(usage("say what to change, such as the priority or a step's mem"));
    } else if update.name.as_ref().is_some_and(|name| name.is_empty() || name.chars().count() > LONGEST_NAME) {
        bail!(usage(format!("a name has 1 to {LONGEST_NAME} characters")));
    } else if job.state == JobState::Succeeded && update != (Update { name: update.name.clone(), ..Update::default() })
    {
        bail!(usage(format!("job {} has succeeded, so only its name can be changed", job.id)));
    } else if update.keys == StepUpdate::default() && !steps.is_empty() {
        bail!(usage("the priority and the name are the whole job's, and no step's"));
    }
    if update.keys != StepUpdate::default() {
        let plan = plan_of(client, job.id).await?;
        let own = Vec::from_iter(plan.steps().filter(|(_, step)| step.builtin.is_none()));
        if let Some(name) = steps.iter().find(|&name| own.iter().all(|(_, step)| step.name != *name)) {
            let known = Vec::from_iter(own.iter().take(20).map(|(_, step)| &*step.name)).join(", ");
            bail!(usage(format!("job {} has no step `{name}`; it has {known}", job.id)));
        }
        let is_chosen =
            |step: &Step| if steps.is_empty() { step.service.is_none() } else { steps.contains(&step.name) };
        update.steps = own.iter().filter(|(_, step)| is_chosen(step)).map(|&(id, _)| id).collect();
        let spec = changed_steps(&plan, &update)?;
        if must_fit {
            client.call(Admit { spec: Arc::new(spec) }).await?;
        }
    }
    change(client, Command::Update(job.id, Box::new(update))).await
}

/// A job of just the steps that change, as they will be.
fn changed_steps(plan: &Plan, update: &Update) -> Result<JobSpec> {
    let mut spec = JobSpec::clone(plan.spec());
    update.apply(&mut spec);
    let steps = Vec::from_iter(update.steps.iter().map(|id| spec.steps[id.index()].clone()));
    if steps.iter().any(|step| step.service.is_some()) || spec.has_only_services() {
        bail!(usage("a service is changed by `apollo apply`, which rolls its replicas over"));
    } else if let Some(step) = steps.iter().find(|step| step.once && (step.retries > 0 || step.mem.len() > 1)) {
        bail!(usage(format!("step `{}` has `once`, so it can have no retries and only one mem", step.name)));
    } else if steps.is_empty() {
        bail!(usage("the job has no step yet"));
    }
    Ok(JobSpec { steps, ..JobSpec::default() })
}

/// The tasks that these names of tasks and of steps stand for.
pub fn tasks_named(plan: &Plan, names: &[String]) -> Result<Vec<Range<u32>>> {
    let mut ranges = Vec::<Range<u32>>::new();
    for name in names {
        let whole = plan.steps().find(|(_, step)| step.name == *name).map(|(id, _)| id);
        if whole.is_some_and(|step| !plan.open_axes(step).is_empty()) {
            bail!(usage(format!("step `{name}` may yet get more tasks; name single ones, or cancel the job")));
        }
        let one = if whole.is_none() { find_tasks(plan, name)?.1 } else { None };
        for TaskId(task) in whole.into_iter().flat_map(|step| plan.tasks_of(step)).chain(one) {
            match ranges.last_mut() {
                Some(run) if run.end == task => run.end += 1,
                _ => ranges.push(task..task + 1),
            }
        }
    }
    Ok(ranges)
}

/// The tasks that need these are skipped, and the others go on.
pub async fn cancel_tasks(client: &mut Client, job: JobId, plan: &Plan, tasks: Vec<Range<u32>>) -> Result<JobRecord> {
    if plan.spec().is_executor {
        bail!(usage("a Python call is cancelled through its future"));
    } else if tasks.iter().any(|range| plan.step(plan.step_of(TaskId(range.start))).service.is_some()) {
        bail!(usage("a service keeps its number of replicas; change that with `apollo apply`"));
    }
    change(client, Command::Drop(job, tasks)).await
}
