//! `plan`.

mod commands;
mod reruns;
mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use apollo_job_manager::compile::jobfile;
use apollo_job_manager::estimate::Estimator;
use apollo_job_manager::plan::Plan;
use apollo_process_node::store::delivery::Entries;
use apollo_shared::model::estimate::Interval;
use apollo_shared::model::ids::StepId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::JobState;
use apollo_shared::stored::spec::Quantity;
use apollo_shared::wire::forecast::Timetable;
use serde_json::json;

use self::trial::Trial;
use super::flags;
use crate::client::submit::{self, resume};
use crate::client::{Client, JobRef, Site};
use crate::commands::args::PlanArgs;
use crate::output::forecast::{self, later_start, time_until};
use crate::output::json::{Basis, Cpus};
use crate::output::{count, hide_if_empty, note, print, print_json, print_wide_table, safe, shell_word, table};
use apollo_shared::stored::spec::JobSpec;

const NO_JOBS: &str = "there are no jobs to run after";

/// The steps along the longest path.
fn critical_path(plan: &Plan, estimator: &Estimator) -> Vec<StepId> {
    let longest =
        |steps: &mut dyn Iterator<Item = StepId>| steps.min_by_key(|&step| std::cmp::Reverse(estimator.path(step)));
    let first = longest(&mut plan.steps().map(|(id, _)| id).filter(|&id| plan.upstream_of(id).is_empty()));
    std::iter::successors(first, |&step| longest(&mut plan.downstream_of(step).iter().copied())).collect()
}

/// Connects to the cluster, if there is one. No private daemon is started in a home that was never used.
async fn connect(site: Option<Site>) -> Result<Option<Client>> {
    match site.filter(|site| site.is_remote() || !matches!(site.home.membership(), Ok(None))) {
        Some(site) => Client::connect(&site).await.map(Some),
        None => Ok(None),
    }
}

async fn try_out(site: Option<Site>, plan: &Arc<Plan>, after: &[JobRef]) -> Result<Trial> {
    if !after.is_empty() {
        let (mut client, mut unfinished) = (connect(site).await?.context(NO_JOBS)?, Vec::new());
        for &job in after {
            let job = client.job(job).await?;
            ensure!(
                job.state == JobState::Succeeded || !job.state.has_ended(),
                "job {} has not succeeded, so nothing runs after it",
                job.id
            );
            unfinished.extend((!job.state.has_ended()).then_some(job.id));
        }
        return trial::on_cluster(&mut client, plan.clone(), unfinished).await;
    }
    let on_cluster = async {
        let Some(mut client) = connect(site).await? else { return Ok(None) };
        trial::on_cluster(&mut client, plan.clone(), Vec::new()).await.map(Some)
    };
    let tried = on_cluster.await.unwrap_or_else(|error| {
        note(format_args!("warning: predicting for this machine alone, with no history: {error:#}"));
        None
    });
    tried.map_or_else(|| trial::on_this_machine(plan.clone()), Ok)
}

pub async fn plan(site: Option<Site>, PlanArgs { after, commands, job: args }: &PlanArgs, json: bool) -> Result<()> {
    let Some(plan) = flags::compile(args, !after.is_empty())? else { return flags::no_work(json) };
    let mut plan = if after.is_empty() {
        submit::preview(&plan)?
    } else {
        let mut client = connect(site.clone()).await?.context(NO_JOBS)?;
        let after = after.iter().map(|&job| client.resolve(job)).collect::<Result<Vec<_>>>()?;
        submit::preview_after(&mut client, &plan, &after).await?
    };
    let reruns = match args.resume {
        true => {
            let record = Entries::read(Path::new(&*plan.spec().dir))?;
            // Results on this disk count even for a home that has never been used.
            let mut client = match site.as_ref().filter(|_| record.knows_any_cache_key()) {
                Some(site) => Some(Client::connect(site).await?),
                None => connect(site.clone()).await?,
            };
            if let Some(client) = client.as_mut().filter(|_| plan.steps().any(|(_, step)| step.recipe.is_some())) {
                let mut spec = JobSpec::clone(plan.spec());
                submit::software::preview(client, &mut spec).await?;
                plan = submit::amend(&plan, |old| *old = spec)?;
            }
            Some(resume::forecast(client.as_mut(), &mut plan, &record).await?)
        }
        false => None,
    };
    let whole = Arc::new(submit::without_added_steps(plan)?);
    let plan = Plan::clone(&whole).without_builtins();
    if *commands {
        return self::commands::print_all(&plan, reruns.as_ref(), json);
    }
    let Trial { graph, timetable: Timetable { made, forecast, blocked_by, .. }, place, cpus } =
        try_out(site, &whole, after).await?;
    let (spec, estimator) = (plan.spec(), graph.estimator());
    let bytes = jobfile::input_sizes(spec).into_iter().fold(Bytes::ZERO, |sum, size| sum + size);
    let runtime = |step| estimator.is_informed(step).then(|| estimator.runtime(step, None).mean);
    let path = critical_path(&plan, estimator);
    let length = path.iter().all(|&step| estimator.is_informed(step)).then(|| estimator.critical_path());
    let is_blind = plan.steps().all(|(id, step)| !estimator.is_informed(id) && step.timeout.is_none());
    let end = forecast.end.filter(|_| !is_blind);
    let after =
        |interval: Option<Interval>, part: fn(Interval) -> Moment| interval.map(|it| (part(it) - made).millis());
    let names = |steps: &[StepId]| steps.iter().map(|&step| plan.step(step).name.as_str()).collect::<Vec<_>>();
    if json {
        let steps = plan.steps().map(|(id, step)| {
            json!({
                "name": step.name,
                "tasks": plan.step_size(id),
                "open_axes": plan.open_axes(id),
                "hosts": step.host_count(),
                "cpus": Cpus(step.cpus),
                "mem_bytes": step.mem.first().map(|mem| mem.0),
                "gpus": step.gpus.as_f64(),
                "estimate_ms": step.estimate.map(Micros::millis),
                "predicted_ms": runtime(id).map(Micros::millis),
                "sandboxed": step.is_sandboxed(),
                "needs": names(plan.upstream_of(id)),
            })
        });
        return print_json(&json!({
            "name": spec.name,
            "tasks": plan.task_count(),
            "params": BTreeMap::from_iter(spec.params.iter().cloned()),
            "input_files": spec.files.len(),
            "input_bytes": bytes.0,
            "steps": steps.collect::<Vec<_>>(),
            "critical_path": names(&path),
            "critical_path_ms": length.map(Micros::millis),
            "predicted_ms": after(end, |end| end.likely),
            "predicted_low_ms": after(end, |end| end.low),
            "predicted_high_ms": after(end, |end| end.high),
            "basis": end.map(|_| Basis::from(forecast.basis)),
            "start_in_ms": after(forecast.start, |start| start.likely),
            "blocked_by": Vec::from_iter(blocked_by.iter().map(|job| job.0)),
            "resume": reruns.map(|reruns| self::reruns::as_json(&plan, &reruns)),
        }));
    }
    let open = BTreeSet::from_iter(plan.steps().flat_map(|(id, _)| plan.open_axes(id)));
    let steps = count(plan.steps().count() as u32, "step");
    let tasks = count(plan.task_count(), "task") + if open.is_empty() { "" } else { " and more to come" };
    let inputs = count(spec.files.len() as u32, "input");
    print(format_args!("Job {}: {steps}, {tasks}, {inputs} to send ({bytes})\n", safe(&spec.name)))?;
    let mut rows = table(&["STEP", ">TASKS", ">CPUS", ">MEMORY", ">GPUS", ">TASK TIME", "RUNS", "NEEDS"]);
    for (id, step) in plan.steps() {
        let shown = |quantity, amount: String| match step.sized_by.iter().find(|(own, _)| *own == quantity) {
            Some(&(_, field)) => format!("{{{}}}", safe(plan.name_of(field))),
            None => amount,
        };
        let mem = step.mem.iter().map(Bytes::to_string).reduce(|less, more| format!("{less}, {more}"));
        rows.add_row([
            safe(&step.name),
            match (plan.step_size(id), plan.open_axes(id).is_empty()) {
                (known, true) => known.to_string(),
                (0, false) => "?".into(),
                (known, false) => format!("{known} + ?"),
            },
            shown(Quantity::Cpus, step.cpus.to_string())
                + &if step.hosts > 1 { format!(" × {} hosts", step.hosts) } else { String::new() },
            shown(Quantity::Mem, mem.unwrap_or("-".into())),
            shown(Quantity::Gpus, if step.gpus.0 > 0 { step.gpus.to_string() } else { String::new() }),
            runtime(id).map_or("-".into(), |runtime| runtime.to_string()),
            if step.is_sandboxed() { "in a sandbox" } else { "in place" }.into(),
            console::truncate_str(&safe(&names(plan.upstream_of(id)).join(", ")), 60, "…").into_owned(),
        ]);
    }
    hide_if_empty(&mut rows, 4);
    print_wide_table(&rows, &["RUNS"])?;
    if !open.is_empty() {
        print(format_args!("\n? The job finds the values of {} as it runs.", safe(&Vec::from_iter(open).join(", "))))?;
    }
    if !spec.params.is_empty() {
        let params = Vec::from_iter(spec.params.iter().map(|(name, value)| format!("{name}={}", shell_word(value))));
        print(format_args!("\nParameters: {}", params.join(" ")))?;
    }
    let length = length.map_or(String::new(), |length| format!(" (about {length})"));
    print(format_args!("\nCritical path: {}{length}", safe(&names(&path).join(" → "))))?;
    if let Some(reruns) = reruns {
        return self::reruns::print_reruns(&plan, &reruns);
    }
    if let Some(start) = later_start(&forecast, made) {
        print(format_args!("Predicted start: after {}", time_until(start, forecast.start_basis, made)))?;
    }
    match forecast.end {
        None if spec.has_only_services() => print("Predicted finish: none, as its services run until they are stopped"),
        None if blocked_by.is_empty() => print(format_args!(
            "Predicted finish: none, as some step is too large for {place} or for the quota, or lacks its labels or resources"
        )),
        None => print(format_args!(
            "Predicted finish: none, as some step cannot run on {place}, or too much work goes first ({})",
            forecast::jobs(&blocked_by)
        )),
        Some(end) if is_blind => {
            print(format_args!("Predicted finish: after {}", time_until(end, forecast.basis, made)))?;
            print("  It is unknown until the job has run once, or its steps have an `estimate`.")
        }
        Some(end) => {
            print(format_args!("Predicted finish: after {}", time_until(end, forecast.basis, made)))?;
            let others = if blocked_by.is_empty() {
                String::new()
            } else {
                format!(", delayed by {}", forecast::jobs(&blocked_by))
            };
            print(format_args!("  on {place} ({cpus} CPUs){others}"))
        }
    }
}
