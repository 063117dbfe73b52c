//! The variables that a batch script expects, as far as they are known at submit. Its host adds the rest.

use apollo_shared::slurm::Ticket;
use apollo_shared::spec::{Variables, is_exportable};

use super::values::Export;
use super::{Settings, Submitter};

/// What a job gets that asks for no variables, or only for some.
const LOGIN: [&str; 6] = ["HOME", "LANG", "LOGNAME", "PATH", "SHELL", "USER"];

/// The environment in place of the daemon's, and the variables on top.
pub(super) fn exported(export: &Export, submitter: &Submitter) -> (Variables, Vec<(String, String)>) {
    // The submitter may itself be a batch job.
    let own = || submitter.environment.iter().filter(|(name, _)| is_exportable(name) && !name.starts_with("SLURM"));
    let value_of = |name: &str| Some(own().find(|(other, _)| other == name)?.1.to_string_lossy().into_owned());
    let named =
        export.named.iter().filter_map(|(name, value)| Some((name.clone(), value.clone().or_else(|| value_of(name))?)));
    (own().filter(|(name, _)| !export.is_partial || LOGIN.contains(&name.as_str())).cloned().collect(), named.collect())
}

pub(super) fn of_job(settings: &Settings, submitter: &Submitter, name: &str, ticket: &Ticket) -> Vec<(String, String)> {
    let text = |text: &str| Some(text.to_owned());
    let number = |number: Option<u32>| number.map(|number| number.to_string());
    let (cpus, gpus) = (ticket.cpus.0 / 1_000, Some(settings.gpus(settings.tasks())).filter(|&gpus| gpus > 0));
    let indices = settings.array.as_ref().map(|array| &array.indices);
    let stride = indices.and_then(|indices| {
        let at = |position| indices.get(position).parse::<u64>().ok();
        at(1).zip(at(0)).map(|(second, first)| second - first).or(Some(1))
    });
    let per_cpu = settings.mem.filter(|&(_, per)| per == super::settings::Per::Cpu).map(|(size, _)| size);
    let named = [
        ("JOB_NAME", text(name)),
        ("JOB_USER", text(&ticket.user)),
        ("JOB_PARTITION", text(&ticket.partition)),
        ("CLUSTER_NAME", text("apollo")),
        ("SUBMIT_DIR", text(&submitter.dir)),
        ("SUBMIT_HOST", text(&submitter.host)),
        ("JOB_NUM_NODES NNODES", text("1")),
        ("PROCID LOCALID NODEID", text("0")),
        ("NTASKS NPROCS", number(settings.given_tasks())),
        ("NTASKS_PER_NODE", number(settings.ntasks_per_node)),
        ("TASKS_PER_NODE", number(Some(settings.tasks()))),
        ("CPUS_PER_TASK", number(settings.cpus_per_task)),
        ("CPUS_ON_NODE JOB_CPUS_PER_NODE", number(Some(cpus))),
        ("GPUS GPUS_ON_NODE", number(gpus)),
        ("MEM_PER_NODE", ticket.mem.filter(|_| per_cpu.is_none()).map(|mem| (mem.0 >> 20).to_string())),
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
