//! `srun` within a job: it runs one step, on some of the job's hosts.

mod input;
mod slots;
mod streams;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use apollo_process_node::runner::tools::TERMINAL;
use apollo_shared::stored::launch::ranks_per_host;
use apollo_shared::stored::launch::slurm_names::{STEP_LAUNCHER, counts, host_list};

use self::slots::{Pool, Slots};
use super::compile::JobStep;
use super::compile::options::{self, Tool};
use super::sbatch::about;
use crate::launch::{self, Hosts, Process, Step, terminal};
use crate::output::{self, status};

const USAGE: &str = "srun [OPTIONS] COMMAND [ARGUMENTS]

Within a job, starts --ntasks copies of a command on the job's hosts.";
const CPUS: &str = "APOLLO_CPUS";
const GPUS: &str = "CUDA_VISIBLE_DEVICES";

pub(super) fn is_in_job() -> bool {
    std::env::var_os("SLURM_JOB_ID").is_some() || Hosts::are_known()
}

pub(super) fn srun(words: Vec<OsString>) -> Result<u8> {
    let (options, argv) = options::parse(Tool::Srun, words, None).map_err(Error::msg)?;
    if let Some(text) = about(Tool::Srun, &options, USAGE) {
        return output::print(text).map(|()| status::DONE);
    }
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let (mut variables, mut hosts) = (Vec::from_iter(variables), Hosts::of_this_task()?);
    let program = Path::new(argv.first().context("give a command to run")?);
    // MPICH's `mpiexec` starts this as one task, which then starts all the ranks. One task's share of GPUs would be too few.
    if program.ends_with("hydra_pmi_proxy") {
        variables.retain(|(name, _)| name != "SLURM_GPUS_PER_TASK" && name != "SLURM_GPU_BIND");
    }
    let step = JobStep::new(&options, &variables, hosts.names.len() as u32).map_err(Error::msg)?;
    if let Some(dir) = step.dir.as_ref().map(Path::new) {
        ensure!(dir.is_dir(), "--chdir: there is no directory {}", dir.display());
    }
    let (required, allowed) = hosts_for(&step, &hosts)?;
    hosts.prepare(allowed.iter().copied())?;
    let shares = Vec::from_iter(ranks_per_host(step.tasks, step.nodes));
    let places =
        slots::wait_for(&required, &allowed, &shares, step.overlaps, |host, tasks| pools(&step, &hosts, host, tasks))?;

    let (inputs, broadcast) = input::open(&step.input, step.tasks)?;
    let (mut outputs, mut processes) = (streams::Outputs::new(), Vec::new());
    let mut layout =
        Vec::from_iter(places.iter().enumerate().flat_map(|(node, it)| (0..it.tasks).map(move |local| (node, local))));
    if step.is_cyclic {
        layout.sort_by_key(|&(_, local_rank)| local_rank);
    }
    let mut neighbours = vec![Vec::new(); places.len()];
    layout.iter().enumerate().for_each(|(rank, &(node, _))| neighbours[node].push(rank.to_string()));
    for ((node, local_rank), input) in layout.into_iter().zip(inputs) {
        let slots = &places[node];
        let (rank, mut process) = (processes.len() as u32, Process::new(slots.host, argv.clone())?);
        process.set("SLURM_GTIDS", neighbours[node].join(","));
        (process.dir, process.variables) = (step.dir.clone().map(Into::into), step.environment.clone());
        process.streams[0] = input;
        describe_step(&step, &hosts, &places, &mut process);
        describe_task(&step, &hosts, slots, [rank, local_rank, node as u32], &mut process)?;
        if program.ends_with("torchrun") && step.tasks == step.nodes {
            launch::torch_variables(&mut process, node, places.len());
        }
        outputs.connect(&step, (rank, node, &hosts.names[slots.host]), &mut process)?;
        processes.push(process);
    }
    // A task on this host has the terminal of `srun` already.
    if let Some(tools) = Hosts::tools().filter(|_| step.has_terminal && processes[0].host > 0) {
        processes[0].argv.splice(..0, [tools.join("apollo").into(), TERMINAL.into()]);
        processes[0].streams[0] = terminal::capture()?.into();
    }
    broadcast.map(input::Broadcast::start).transpose()?;
    let JobStep { time, kills_on_bad_exit, serves_pmi, .. } = step;
    let status = launch::run(
        &Step { name: Some(STEP_LAUNCHER), time, kills_on_bad_exit, serves_pmi, gathers: true },
        &hosts,
        processes,
    );
    outputs.finish();
    status
}

/// The hosts that the step must have, and all that it may.
fn hosts_for(step: &JobStep, hosts: &Hosts) -> Result<(Vec<usize>, Vec<usize>)> {
    let missing =
        |name| format!("--nodelist: the job runs on {}, so no step of it can run on {name}", hosts.names.join(","));
    let required =
        step.hosts.iter().map(|name| hosts.find(name).with_context(|| missing(name))).collect::<Result<Vec<_>>>()?;
    ensure!(required.len() <= step.nodes as usize, "--nodelist names more hosts than the step has tasks");
    let is_allowed = |host: &usize| match required.len() == step.nodes as usize {
        true => required.contains(host),
        false => !step.excluded.contains(&hosts.names[*host]),
    };
    let allowed = Vec::from_iter((0..hosts.names.len()).filter(is_allowed));
    ensure!(allowed.len() >= step.nodes as usize, "the step needs {} hosts, and is left {}", step.nodes, allowed.len());
    Ok((required, allowed))
}

/// Sets the variables that are the same for all of the step's tasks.
fn describe_step(step: &JobStep, hosts: &Hosts, places: &[Slots], process: &mut Process) {
    let names = host_list(places.iter().map(|slots| hosts.names[slots.host].as_str()));
    let named = [
        ("NTASKS NPROCS STEP_NUM_TASKS", Some(step.tasks.to_string())),
        ("NNODES STEP_NUM_NODES", Some(step.nodes.to_string())),
        ("STEP_NODELIST", Some(names)),
        ("TASKS_PER_NODE STEP_TASKS_PER_NODE", Some(counts(places.iter().map(|slots| slots.tasks)))),
        ("CPUS_PER_TASK", step.cpus_per_task.map(|cpus| cpus.to_string())),
        ("LAUNCH_NODE_IPADDR", Some(std::env::var("APOLLO_LEADER").unwrap_or("127.0.0.1".into()))),
        ("STEP_ID STEPID", Some(std::process::id().to_string())),
    ];
    for (names, value) in named.into_iter().filter_map(|(names, value)| Some((names, value?))) {
        names.split(' ').for_each(|name| process.set(&format!("SLURM_{name}"), &value));
    }
}

/// Sets a task's own numbers and devices. `numbers` are its rank in the step and on its host, and that host's in the step.
fn describe_task(step: &JobStep, hosts: &Hosts, slots: &Slots, numbers: [u32; 3], process: &mut Process) -> Result<()> {
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"]
        .into_iter()
        .zip(numbers)
        .for_each(|(name, it)| process.set(name, it));
    hosts.share_threads(process, step.cpus_per_task, slots.tasks);
    slots.holders().for_each(|(name, holder)| process.set(&name, holder));
    for variable in step.resources.iter().map(|(name, _)| variable_of(name)) {
        slots.ids(&variable).into_iter().for_each(|ids| process.set(&variable, ids.join(",")));
    }
    let gpus = slots.ids(GPUS).map_or_else(|| list_on(hosts, slots.host, GPUS), <[String]>::to_vec);
    if step.gpus(slots.tasks).is_some() || !gpus.is_empty() {
        process.set(GPUS, step.binding.choose(numbers[1], &gpus).map_err(Error::msg)?.join(","));
        process.set("SLURM_STEP_GPUS", gpus.join(","));
        process.set("SLURM_GPUS_ON_NODE", gpus.len());
    }
    Ok(())
}

fn list_on(hosts: &Hosts, host: usize, variable: &str) -> Vec<String> {
    hosts
        .variable(host, variable)
        .unwrap_or_default()
        .split(',')
        .filter(|id| !id.is_empty())
        .map(String::from)
        .collect()
}

/// The variable that lists the job's ids of a named resource.
fn variable_of(resource: &str) -> String {
    format!("APOLLO_RESOURCE_{}", resource.to_uppercase())
}

/// The CPUs and devices that so many of the step's tasks want to themselves on a host, out of all that the job has there.
fn pools(step: &JobStep, hosts: &Hosts, host: usize, tasks: u32) -> Result<Vec<Pool>> {
    let mut pools = Vec::new();
    if let Some(cpus) = hosts.variable(host, CPUS).and_then(|cpus| cpus.parse().ok()).filter(|_| step.is_exact) {
        let wanted = tasks.saturating_mul(step.cpus_per_task.unwrap_or(1)).min(cpus) as usize;
        pools.push(Pool { variable: CPUS.into(), ids: (0..cpus).map(|cpu| cpu.to_string()).collect(), wanted });
    }
    let gpus = step.gpus(tasks).map(|wanted| ("gpu", GPUS.to_owned(), wanted));
    let named = step.resources.iter().map(|(name, wanted)| (name.as_str(), variable_of(name), *wanted));
    // A resource that is only counted has no ids to share out.
    let named = named.filter(|(_, variable, _)| !list_on(hosts, host, variable).is_empty());
    for (name, variable, wanted) in gpus.into_iter().chain(named) {
        let (ids, wanted) = (list_on(hosts, host, &variable), wanted as usize);
        ensure!(wanted <= ids.len(), "--gres: the step needs {name}:{wanted}, and the job has {name}:{}", ids.len());
        pools.push(Pool { variable, ids, wanted });
    }
    Ok(pools)
}
