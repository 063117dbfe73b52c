//! `srun`, as far as batch scripts need it: it runs one step of a job, on the job's host.

mod input;
mod pmi;
mod slots;
mod streams;
mod tasks;

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Error, Result, bail, ensure};
use apollo_process_node::runner::environment::{STEP_THREADS, THREAD_COUNTS};

use self::slots::{Pool, Slots};
use super::compile::JobStep;
use super::compile::options::{self, Tool};
use super::list_in;
use super::sbatch::about;
use crate::client::local::machine_name;
use crate::output::{self, status};

const USAGE: &str = "srun [OPTIONS] COMMAND [ARGUMENTS]

Within a job from sbatch, starts --ntasks copies of a command on the job's host.";
const CPUS: &str = "APOLLO_CPUS";
const GPUS: &str = "CUDA_VISIBLE_DEVICES";

pub(super) fn srun(words: Vec<OsString>) -> Result<u8> {
    let (options, argv) = options::parse(Tool::Srun, words, None).map_err(Error::msg)?;
    if let Some(text) = about(Tool::Srun, &options, USAGE) {
        return output::print(text).map(|()| status::DONE);
    }
    if std::env::var_os("SLURM_JOB_ID").is_none() {
        bail!("it works only within a job from sbatch; to run a command in the cluster, use `apollo run -- COMMAND`");
    }
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let mut variables: Vec<(String, OsString)> = variables.collect();
    let (program, arguments) = argv.split_first().context("give a command to run")?;
    // MPICH's `mpiexec` starts this as one task, which then starts all the ranks. One task's share of GPUs would be too few.
    if Path::new(program).ends_with("hydra_pmi_proxy") {
        variables.retain(|(name, _)| name != "SLURM_GPUS_PER_TASK" && name != "SLURM_GPU_BIND");
    }
    let step = JobStep::new(&options, &variables).map_err(Error::msg)?;
    if let Some(dir) = step.dir.as_ref().map(Path::new) {
        ensure!(dir.is_dir(), "--chdir: there is no directory {}", dir.display());
    }
    step.host.as_deref().map(check_host).transpose()?;

    let slots = Slots::wait_for(pools(&step)?, step.overlaps)?;
    let gpus = slots.ids(GPUS).map_or_else(|| list_in(GPUS), <[String]>::to_vec);
    let threads = thread_counts(&step);
    let mut outputs = streams::Outputs::new();
    let task = |rank: u32| {
        let mut command = Command::new(program);
        command.args(arguments);
        if let Some(dir) = &step.dir {
            command.current_dir(dir);
        }
        if let Some(environment) = &step.environment {
            command.env_clear().envs(environment.iter().cloned());
        }
        command.envs(threads.iter().cloned()).envs(slots.holders());
        command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string())));
        command
            .envs(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"].map(|name| (name, step.tasks.to_string())));
        command.envs(step.cpus_per_task.map(|cpus| ("SLURM_CPUS_PER_TASK", cpus.to_string())));
        for variable in step.resources.iter().map(|(name, _)| variable_of(name)) {
            command.envs(slots.ids(&variable).map(|ids| (&variable, ids.join(","))));
        }
        if step.gpus.is_some() || !gpus.is_empty() {
            command.env(GPUS, step.binding.choose(rank, &gpus).map_err(Error::msg)?.join(","));
            command.env("SLURM_STEP_GPUS", gpus.join(",")).env("SLURM_GPUS_ON_NODE", gpus.len().to_string());
        }
        outputs.connect(&step, rank, &mut command)?;
        Ok(command)
    };
    let status = tasks::run(&step, (0..step.tasks).map(task).collect::<Result<_>>()?);
    outputs.finish();
    status
}

fn number(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The variable that lists the job's ids of a named resource.
fn variable_of(resource: &str) -> String {
    format!("APOLLO_RESOURCE_{}", resource.to_uppercase())
}

/// Checks that `--nodelist` names the job's host, either as Apollo does or as `hostname` does.
fn check_host(wanted: &str) -> Result<()> {
    let own = std::env::var("SLURMD_NODENAME").unwrap_or_default();
    let machine = machine_name();
    let is_here = wanted == own || wanted == machine || machine.split('.').next() == Some(wanted);
    ensure!(is_here, "--nodelist: the job runs on {own}, so no step of it can run on {wanted}");
    Ok(())
}

/// The CPUs and devices that the step wants to itself, out of all that the job has.
fn pools(step: &JobStep) -> Result<Vec<Pool>> {
    let mut pools = Vec::new();
    if let Some(cpus) = number(CPUS).filter(|_| step.is_exact) {
        let wanted = step.tasks.saturating_mul(step.cpus_per_task.unwrap_or(1)).min(cpus) as usize;
        pools.push(Pool { variable: CPUS.into(), ids: (0..cpus).map(|cpu| cpu.to_string()).collect(), wanted });
    }
    let gpus = step.gpus.map(|wanted| ("gpu", GPUS.to_owned(), wanted));
    let named = step.resources.iter().map(|(name, wanted)| (name.as_str(), variable_of(name), *wanted));
    // A resource that is only counted has no ids to share out.
    let named = named.filter(|(_, variable, _)| !list_in(variable).is_empty());
    for (name, variable, wanted) in gpus.into_iter().chain(named) {
        let (ids, wanted) = (list_in(&variable), wanted as usize);
        ensure!(wanted <= ids.len(), "--gres: the step needs {name}:{wanted}, and the job has {name}:{}", ids.len());
        pools.push(Pool { variable, ids, wanted });
    }
    Ok(pools)
}

/// Lowers the thread-count variables to one task's share, or each task would start as many threads as the whole job has
/// CPUs. A count that the user has chosen stays.
fn thread_counts(step: &JobStep) -> Vec<(&'static str, String)> {
    let Some(whole) = number(STEP_THREADS).or(number(CPUS)) else { return Vec::new() };
    let each = step.cpus_per_task.unwrap_or(whole / step.tasks).min(whole).max(1);
    let lowered = THREAD_COUNTS.into_iter().filter(|name| number(name) == Some(whole));
    lowered.chain([STEP_THREADS]).map(|name| (name, each.to_string())).collect()
}
