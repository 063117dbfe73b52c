//! The variables that a batch script expects, as far as they are known at submit. Its host adds the rest.

use std::collections::BTreeMap;
use std::ffi::OsString;

use apollo_shared::model::program::{Variables, is_exportable};
use apollo_shared::stored::launch::{Annotations, ranks_per_host, slurm_names};

use super::settings::Per;
use super::values::Export;
use super::{Settings, Submitter};

/// The variables that a job gets even if `--export` names none, or only some.
const LOGIN: [&str; 6] = ["HOME", "LANG", "LOGNAME", "PATH", "SHELL", "USER"];

/// The variables that describe a job or a step, without their prefix `SLURM_`.
const DESCRIBING: &str = "ARRAY_JOB_ID ARRAY_TASK_COUNT ARRAY_TASK_ID ARRAY_TASK_MAX ARRAY_TASK_MIN ARRAY_TASK_STEP CLUSTER_NAME \
    CPUS_ON_NODE CPUS_PER_GPU CPUS_PER_TASK GPU_BIND GPUS GPUS_ON_NODE GPUS_PER_TASK JOB_CPUS_PER_NODE JOB_GPUS JOB_ID JOB_NAME \
    JOB_NODELIST JOB_NUM_NODES JOB_PARTITION JOB_USER JOBID LOCALID MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE NNODES NODEID \
    NODELIST NPROCS NTASKS NTASKS_PER_NODE OPEN_MODE PROCID RESTART_COUNT STEP_GPUS STEP_NODELIST STEP_NUM_NODES STEP_NUM_TASKS \
    STEP_TASKS_PER_NODE STEP_ID STEPID GTIDS DISTRIBUTION LAUNCH_NODE_IPADDR JOB_ACCOUNT JOB_QOS JOB_UID JOB_GID SUBMIT_DIR SUBMIT_HOST \
    TASKS_PER_NODE";

/// Whether a variable of a submitter that is itself a batch job is about that job, and so is untrue of a new one.
fn describes_a_job(name: &str) -> bool {
    name.strip_prefix("SLURM_").is_some_and(|rest| DESCRIBING.split(' ').any(|known| known == rest))
        || ["SLURMD_NODENAME", "PMI_FD", "PMI_RANK", "PMI_SIZE"].contains(&name)
}

/// A job's environment, in place of the daemon's.
pub(super) fn exported(export: &Export, submitter: &Submitter) -> Variables {
    let is_in_job = submitter.environment.iter().any(|(name, _)| name == "SLURM_JOB_ID");
    let own =
        submitter.environment.iter().filter(|(name, _)| is_exportable(name) && !(is_in_job && describes_a_job(name)));
    choose(export, &Vec::from_iter(own.cloned())).into()
}

/// The environment of a step with `--export`. It keeps the variables that say which job it is in, and which devices that has.
pub(super) fn of_step(export: &Export, own: &[(String, OsString)]) -> Vec<(String, OsString)> {
    own.iter().filter(|(name, _)| !is_exportable(name)).cloned().chain(choose(export, own)).collect()
}

/// The variables that `export` passes on, each name once. Those that start with `SLURM` are always passed on.
fn choose(export: &Export, own: &[(String, OsString)]) -> Vec<(String, OsString)> {
    let is_named = |name: &str| export.named.iter().any(|(other, _)| other == name);
    let goes = |name: &str| !export.is_partial || LOGIN.contains(&name) || name.starts_with("SLURM") || is_named(name);
    let given = export.named.iter().filter_map(|(name, value)| Some((name.clone(), value.as_ref()?.into())));
    BTreeMap::from_iter(own.iter().filter(|(name, _)| goes(name)).cloned().chain(given)).into_iter().collect()
}

pub(super) fn of_job(
    settings: &Settings,
    submitter: &Submitter,
    name: &str,
    annotations: &Annotations,
) -> Vec<(String, String)> {
    let text = |text: &str| Some(text.to_owned());
    let number = |number: Option<u32>| number.map(|number| number.to_string());
    let (cpus, gpus) = (annotations.cpus.0 / 1_000, Some(settings.gpus()).filter(|&gpus| gpus > 0));
    let nodes = annotations.hosts;
    let indices = settings.array.as_ref().map(|array| &array.indices);
    let stride = indices.and_then(|indices| {
        let at = |position| indices.get(position).parse::<u64>().ok();
        at(1).zip(at(0)).map(|(second, first)| second - first).or(Some(1))
    });
    let mem_per = |wanted| settings.mem.filter(|&(_, per)| per == wanted).map(|(size, _)| size);
    let per_cpu = mem_per(Per::Cpu);
    let named = [
        ("JOB_NAME", text(name)),
        ("JOB_USER", text(&annotations.user)),
        ("CLUSTER_NAME", text("apollo")),
        ("SUBMIT_DIR", text(&submitter.dir)),
        ("SUBMIT_HOST", text(&submitter.host)),
        ("JOB_NUM_NODES NNODES", number(Some(nodes))),
        ("JOB_UID", number(Some(submitter.uid))),
        ("JOB_GID", number(Some(submitter.gid))),
        ("JOB_ACCOUNT", text("default")),
        ("JOB_QOS", text("normal")),
        ("DISTRIBUTION", settings.distribution.clone()),
        ("PROCID LOCALID NODEID GTIDS", text("0")),
        ("NTASKS NPROCS", number(settings.given_tasks(nodes))),
        ("NTASKS_PER_NODE", number(settings.ntasks_per_node)),
        ("TASKS_PER_NODE", Some(slurm_names::counts(ranks_per_host(settings.tasks(), nodes)))),
        ("CPUS_PER_TASK", number(settings.cpus_per_task)),
        ("CPUS_ON_NODE JOB_CPUS_PER_NODE", number(Some(cpus))),
        ("GPUS", number(gpus.map(|each| each.saturating_mul(nodes)))),
        ("GPUS_ON_NODE", number(gpus)),
        ("GPUS_PER_TASK", number(settings.gpus_per_task)),
        ("OPEN_MODE", settings.appends.then(|| "a".into())),
        ("CPUS_PER_GPU", number(settings.cpus_per_gpu)),
        ("GPU_BIND", settings.gpu_bind.clone()),
        ("MEM_PER_GPU", mem_per(Per::Gpu).map(|mem| (mem.0 >> 20).to_string())),
        ("MEM_PER_NODE", annotations.mem.filter(|_| per_cpu.is_none()).map(|mem| (mem.0 >> 20).to_string())),
        ("MEM_PER_CPU", per_cpu.map(|mem| (mem.0 >> 20).to_string())),
        ("ARRAY_TASK_COUNT", number(indices.map(|indices| indices.count()))),
        ("ARRAY_TASK_MIN", indices.map(|indices| indices.get(0).into())),
        ("ARRAY_TASK_MAX", indices.map(|indices| indices.get(indices.count().saturating_sub(1)).into())),
        ("ARRAY_TASK_STEP", stride.map(|stride| stride.to_string())),
    ];
    let present = named.into_iter().filter_map(|(names, value)| Some((names, value?)));
    present
        .flat_map(|(names, value)| names.split(' ').map(move |name| (format!("SLURM_{name}"), value.clone())))
        .collect()
}
