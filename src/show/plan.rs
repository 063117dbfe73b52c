//! `plan`.

use std::path::Path;

use anyhow::Result;
use apollo_job_manager::manager::DEFAULT_ESTIMATE;
use apollo_job_manager::plan::Plan;
use apollo_shared::ids::StepId;
use apollo_shared::resources::Bytes;
use apollo_shared::time::Micros;
use serde_json::json;
use walkdir::WalkDir;

use super::hosts::cpus_json;
use super::{count, print, print_json, print_table, safe, table};
use crate::args::JobArgs;
use crate::flags;

/// The steps along the longest path, and its length.
fn critical_path(plan: &Plan) -> (Vec<StepId>, Micros) {
    let paths = plan.longest_paths(|step| plan.step(step).estimate.unwrap_or(DEFAULT_ESTIMATE));
    let longest =
        |steps: &mut dyn Iterator<Item = StepId>| steps.min_by_key(|step| std::cmp::Reverse(paths[step.index()]));
    let first = longest(&mut plan.steps().map(|(id, _)| id).filter(|&id| plan.upstream_of(id).is_empty()));
    let steps = std::iter::successors(first, |&step| longest(&mut plan.downstream_of(step).iter().copied()));
    (steps.collect(), first.map_or(Micros::ZERO, |first| paths[first.index()]))
}

fn input_bytes(plan: &Plan) -> Bytes {
    let spec = plan.spec();
    let entries =
        spec.files.iter().flat_map(|file| WalkDir::new(Path::new(&*spec.dir).join(file)).follow_links(true)).flatten();
    Bytes(entries.filter_map(|entry| entry.metadata().ok()).filter(|meta| meta.is_file()).map(|meta| meta.len()).sum())
}

pub fn plan(args: &JobArgs, json: bool) -> Result<()> {
    let plan = flags::compile(args)?;
    let (spec, bytes, (path, length)) = (plan.spec(), input_bytes(&plan), critical_path(&plan));
    let is_estimated = path.iter().all(|&step| plan.step(step).estimate.is_some());
    let names = |steps: &[StepId]| steps.iter().map(|&step| plan.step(step).name.as_str()).collect::<Vec<_>>();
    if json {
        let steps = plan.steps().map(|(id, step)| {
            json!({
                "name": step.name,
                "tasks": plan.step_size(id),
                "cpus": cpus_json(step.cpus),
                "mem_bytes": step.mem.map(|mem| mem.0),
                "estimate_ms": step.estimate.map(Micros::millis),
                "sandboxed": step.is_sandboxed(),
                "needs": names(plan.upstream_of(id)),
            })
        });
        return print_json(&json!({
            "name": spec.name,
            "tasks": plan.task_count(),
            "input_files": spec.files.len(),
            "input_bytes": bytes.0,
            "steps": steps.collect::<Vec<_>>(),
            "critical_path": names(&path),
            "critical_path_ms": is_estimated.then(|| length.millis()),
        }));
    }
    let (steps, tasks) = (count(spec.steps.len() as u32, "step"), count(plan.task_count(), "task"));
    print(format_args!(
        "Job {}: {steps}, {tasks}, {} to send ({bytes})\n",
        safe(&spec.name),
        count(spec.files.len() as u32, "input")
    ))?;
    let mut rows = table(&["STEP", ">TASKS", ">CPUS", ">MEMORY", ">ESTIMATE", "RUNS", "NEEDS"]);
    for (id, step) in plan.steps() {
        rows.add_row([
            safe(&step.name),
            plan.step_size(id).to_string(),
            step.cpus.to_string(),
            step.mem.map_or("-".into(), |mem| mem.to_string()),
            step.estimate.map_or("-".into(), |estimate| estimate.to_string()),
            if step.is_sandboxed() { "in a sandbox" } else { "in place" }.into(),
            console::truncate_str(&safe(&names(plan.upstream_of(id)).join(", ")), 60, "…").into_owned(),
        ]);
    }
    print_table(&rows)?;
    let length =
        if is_estimated { format!("about {length}") } else { "give each step an `estimate` to see its length".into() };
    print(format_args!("\nCritical path: {} ({length})", safe(&names(&path).join(" → "))))
}
