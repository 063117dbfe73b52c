//! Submitting: all that is done to a compiled job until the ledger has it.

mod directory;
mod earlier;
pub mod groups;
pub mod inputs;
pub mod one_step;
pub mod resume;
mod scripts;
pub mod software;

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use apollo_job_manager::compile::dataflow::{self, EarlierWork};
use apollo_job_manager::plan::{MAX_TASKS, Plan};
use apollo_process_node::runner::environment::own_environment;
use apollo_process_node::store::delivery::Entries;
use apollo_process_node::store::stamp;
use apollo_shared::model::files::Digest;
use apollo_shared::model::ids::{JobId, JobKey};
use apollo_shared::stored::record::JobRecord;
use apollo_shared::stored::spec::{JobSpec, Source, Step};
use apollo_shared::wire::client::rpc::{Admit, GetJob, GetStages, JobStage, Refusal, SetEnvironment, SubmitJob};

use super::Client;
use super::local::own_umask;
use crate::output::{self, Warn, usage};

pub async fn stage(
    client: &mut Client,
    plan: &Plan,
    key: JobKey,
    after: Vec<JobId>,
    wait_for_hosts: bool,
    warn: Warn<'_>,
) -> Result<SubmitJob> {
    Ok(stage_spec(client, (plan, JobSpec::clone(plan.spec())), key, after, wait_for_hosts, warn).await?.0)
}

/// Checks the job against the hosts and stores its inputs. Nothing is left of it if the command stops here. `spec` is
/// the plan's own, with what its submitter has added. Returns the request to send, and the plan as its user will see
/// it.
pub async fn stage_spec(
    client: &mut Client,
    (plan, mut spec): (&Plan, JobSpec),
    key: JobKey,
    after: Vec<JobId>,
    wait_for_hosts: bool,
    warn: Warn<'_>,
) -> Result<(SubmitJob, Plan)> {
    spec.user = super::local::user_name();
    let limit = groups::limit(client, &spec, warn).await?;
    if !wait_for_hosts {
        client.call(Admit { spec: plan.spec().clone() }).await?;
        groups::admit(&spec, limit)?;
    }
    // Each task of a batch job is a member of its array, so no step may be added to move the files of earlier jobs.
    let mut earlier =
        if spec.launch.is_some() { EarlierWork::default() } else { earlier::gather(client, &after, &spec.dir).await? };
    let linked = dataflow::linked_files(&spec).into_iter().min();
    let late = spec
        .steps
        .iter()
        .flat_map(|step| &step.inputs)
        .find(|input| input.source == Source::Late)
        .map(|input| input.name.clone());
    if earlier.jobs.write_in_place || linked.is_some() || late.is_some() || spec.steps.iter().any(Step::needs_directory)
    {
        directory::settle(client, &mut spec, warn).await?;
        let is_seen = spec.visibility.as_ref().is_some_and(|known| !known.seen_by.is_empty());
        earlier.jobs.write_in_place &= is_seen;
        if let Some(name) = late.filter(|_| !is_seen && !wait_for_hosts) {
            return Err(usage(format!(
                "the paths of the input `{name}` are known only once the job runs, so a host must read them here, and none \
                 sees this directory; run `apollo up` on this machine, or have a step write those files"
            )));
        }
        if let Some(file) = linked.filter(|_| !is_seen) {
            warn(format!(
                "warning: no host sees this directory, so the input `{}` has what its link leads to now, even if a step \
                 changes that; name the link's target as the input",
                output::safe(&spec.files[file.position() as usize])
            ));
        }
    }
    let dir = spec.dir.clone();
    let record = spec.resumes.then(|| tokio::task::spawn_blocking(move || Entries::read(Path::new(&*dir))));
    let mut plan = complete(plan, spec, &earlier)?;
    let (own, mut archives) = (plan.spec().clone(), Vec::new());
    if own.steps.iter().any(|step| step.recipe.is_some()) {
        let mut spec = JobSpec::clone(&own);
        archives = software::fix(client, &mut spec, key, !wait_for_hosts, warn).await?;
        plan = replan(Arc::new(spec))?;
    }
    let (blobs, mut spec) = ([inputs::store_all(client, &own, key).await?, archives].concat(), plan.spec().clone());
    if let Some(record) = record {
        Arc::make_mut(&mut spec).restored = resume::restore::store(client, &plan, key, &record.await??).await?;
    }
    Ok((SubmitJob { key, spec, blobs, after }, without_added_steps(plan)?.without_builtins()))
}

/// The plan without the steps that Apollo has added to move files.
pub fn without_added_steps(plan: Plan) -> Result<Plan> {
    let own = dataflow::own_steps(plan.spec());
    let grown =
        |own: Plan| own.grown(plan.segments().to_vec()).map_err(|error| anyhow!("the job no longer grows: {error:?}"));
    if Arc::ptr_eq(&own, plan.spec()) { Ok(plan) } else { replan(own).and_then(grown) }
}

fn replan(spec: Arc<JobSpec>) -> Result<Plan> {
    Plan::new(spec).map_err(|error| anyhow!("the job no longer compiles: {error:?}"))
}

/// The job as it would run on hosts that see its directory, and after no other job.
pub fn preview(plan: &Plan) -> Result<Plan> {
    complete(plan, JobSpec { umask: Some(own_umask()), ..JobSpec::clone(plan.spec()) }, &EarlierWork::default())
}

/// As [`preview`], after these jobs.
pub async fn preview_after(client: &mut Client, plan: &Plan, after: &[JobId]) -> Result<Plan> {
    let earlier = earlier::gather(client, after, &plan.spec().dir).await?;
    complete(plan, JobSpec { umask: Some(own_umask()), ..JobSpec::clone(plan.spec()) }, &earlier)
}

fn complete(plan: &Plan, mut spec: JobSpec, earlier: &EarlierWork) -> Result<Plan> {
    scripts::note_mentions(&mut spec);
    dataflow::connect(plan, &mut spec, earlier).map_err(usage)?;
    Plan::new(Arc::new(spec)).map_err(|_| {
        usage(format!(
            "with the steps that move files to and from its directory, the job is over the limit of {MAX_TASKS} tasks, or \
             of files in a list; declare the files of its in-place steps, or split it"
        ))
    })
}

/// A job file's absolute path and its hash. `None` for a pipe or the like, which cannot be read again.
pub fn job_file_digest(path: &Path) -> Option<(String, Digest)> {
    let path = std::path::absolute(path)
        .ok()
        .filter(|path| path.is_file() && !path.starts_with("/dev") || path.starts_with("/dev/shm"))?;
    Some((path.to_str()?.into(), stamp::digest(&File::open(&path).ok()?).ok()?))
}

/// Gives a private daemon this command's environment for the job, so that its tasks do not depend on which command
/// happened to start the daemon.
pub async fn lend_environment(client: &mut Client, job: JobKey) -> Result<()> {
    if client.identity.private {
        client.call(SetEnvironment { job, variables: own_environment().collect() }).await?;
    }
    Ok(())
}

/// Sends a staged job, and returns once the ledger has it.
pub async fn send(client: &mut Client, request: &SubmitJob, warn: Warn<'_>) -> Result<JobRecord> {
    let reply = match client.try_call(request.clone()).await {
        Err(Refusal::Unreachable(_)) => submit_again(client, request).await,
        response => response.flatten().map_err(Into::into),
    };
    let job = reply.context("the job was not acknowledged")?;
    if !request.blobs.is_empty()
        && job.input_holders.len() < 2
        && !client.identity.private
        && client.hosts_in_brief().await.is_ok_and(|hosts| hosts.len() > 1)
    {
        warn(format!("warning: only this host has the inputs of job {}, until another can take a copy", job.id));
    }
    Ok(job)
}

/// Sends a staged job, and makes it this home's `last`.
pub async fn commit(client: &mut Client, request: &SubmitJob) -> Result<JobRecord> {
    let job = send(client, request, &mut |text| output::note(text)).await?;
    // The id is one write of a fixed length, so no reader sees a mix of two. Replacing the file would make ext4 flush it.
    let remember = || {
        let file = File::options().create(true).write(true).truncate(false).mode(0o600).open(client.site.last_job())?;
        file.write_all_at(format!("{:<20}\n", job.id.0).as_bytes(), 0)
    };
    if let Err(error) = remember() {
        output::note(format_args!("warning: `last` will not mean job {}: {error}", job.id));
    }
    Ok(job)
}

/// Submits again after the daemon went away without answering. The job's key tells whether the ledger has it already.
async fn submit_again(client: &mut Client, request: &SubmitJob) -> Result<JobRecord> {
    client.reconnect(true).await?;
    Ok(match find_by_key(client, request.key).await? {
        Some(job) => client.call(GetJob { job }).await?,
        None => client.call(request.clone()).await?,
    })
}

pub async fn find_by_key(client: &mut Client, key: JobKey) -> Result<Option<JobId>> {
    let stages = client.call(GetStages { keys: vec![key], jobs: Vec::new() }).await?;
    Ok(if let [JobStage::Live(job) | JobStage::Settled { job, .. }] = stages[..] { Some(job) } else { None })
}

/// Plans the job again with `change` made to its spec. It is for settings that come from flags, and not from the job file.
pub fn amend(plan: &Plan, change: impl FnOnce(&mut JobSpec)) -> Result<Plan> {
    let mut spec = JobSpec::clone(plan.spec());
    change(&mut spec);
    let mut amended = replan(Arc::new(spec))?;
    amended.axis_sources = plan.axis_sources.clone();
    Ok(amended)
}
