//! Counts what daemons and their reapers do for a job, by `perf`, which needs root for this. Counts are steady where times are not.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use apollo_bench::cluster::Cluster;
use apollo_bench::usage;

const EVENTS: [(&str, &str); 3] = [
    ("wake-ups and preemptions", "context-switches"),
    ("system calls", "raw_syscalls:sys_enter"),
    ("sends to other hosts", "syscalls:sys_enter_sendmsg"),
];
const ALLOCATIONS: (&str, &str) = ("allocations", "apollo_bench:*");
/// The functions through which the `mimalloc` crate gets a new block.
const ALLOCATORS: [&str; 6] =
    ["mi_wmalloc_small", "mi_wzalloc_small", "mi_malloc", "mi_zalloc", "mi_malloc_aligned", "mi_zalloc_aligned"];

fn perf(command: &mut Command) -> Result<String> {
    let output = command.output().context("cannot run perf")?;
    let text = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "perf failed: {text}");
    Ok(text)
}

fn count(cluster: &Cluster, dir: &Path, events: &[(&'static str, &str)]) -> Result<Vec<(&'static str, f64)>> {
    let mut processes = cluster.daemons();
    processes.extend(processes.clone().into_iter().flat_map(usage::children));
    processes.sort_unstable();
    processes.dedup();
    let (mut stat, pids) = (Command::new("perf"), Vec::from_iter(processes.iter().map(u32::to_string)).join(","));
    stat.args(["stat", "-x,", "--no-inherit", "-p", &pids]).args(events.iter().flat_map(|(_, event)| ["-e", event]));
    let text = perf(cluster.add_command(stat.arg("--"), &["run", "--quiet", "job.toml"]).current_dir(dir))?;
    let counted = |event: &str| {
        let lines = text.lines().filter(|line| line.contains(event.trim_end_matches('*')));
        lines.map(|line| line.split(',').next()?.parse::<f64>().ok()).reduce(|sum, count| Some(sum? + count?))?
    };
    events.iter().map(|&(name, event)| Ok((name, counted(event).with_context(|| text.clone())?))).collect()
}

/// Runs the `job.toml` in `dir`. Allocations are counted in a second run, since a probe on them slows all else.
pub fn of_job(binary: &Path, cluster: &Cluster, dir: &Path) -> Result<Vec<(&'static str, f64)>> {
    let mut counts = count(cluster, dir, &EVENTS)?;
    let probes = ALLOCATORS.map(|name| format!("--add=apollo_bench:{name}={name}"));
    perf(Command::new("perf").args(["probe", "-x"]).arg(binary).args(probes))?;
    let allocations = count(cluster, dir, &[ALLOCATIONS]);
    perf(Command::new("perf").args(["probe", "--del", ALLOCATIONS.1]))?;
    counts.extend(allocations?);
    Ok(counts)
}
