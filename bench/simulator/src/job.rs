//! A job for the simulator: the plan that a scheduler sees, and the true run times and sizes that it does not.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use apollo_job_manager::compile::jobfile::{self, Origin};
use apollo_job_manager::graph::TaskGraph;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{FileId, TaskId};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::spec::{JobSpec, Step};
use fastrand::Rng;
use rustc_hash::FxHashMap;

#[derive(Clone)]
pub struct Job {
    pub arrival: Micros,
    pub plan: Arc<Plan>,
    /// Each task's true run time on a host that is not slow, which is zero for a replica. In a job that grows, each step's usual one.
    pub runtimes: Vec<Micros>,
    pub sizes: FxHashMap<FileId, Bytes>,
    /// The size of every file that is not in `sizes`.
    pub other_size: Bytes,
    /// What each task really uses. If this is empty, each uses all that it asks for.
    pub true_uses: Vec<TrueUse>,
}

/// What a task really uses: one amount at first, and another once it has run for a while.
#[derive(Clone, Copy)]
pub struct TrueUse {
    pub first: Resources,
    pub change: Micros,
    pub then: Resources,
}

impl Job {
    pub fn new(spec: JobSpec, mut runtime: impl FnMut(&Step) -> Micros) -> Result<Self> {
        let plan =
            Arc::new(Plan::new(Arc::new(spec)).map_err(|error| anyhow!("the job cannot be planned: {error:?}"))?);
        let mut runtime = |step: &Step| if step.service.is_some() { Micros::ZERO } else { runtime(step) };
        let runtimes = match plan.can_grow() {
            true => plan.steps().map(|(_, step)| runtime(step)).collect(),
            false => (0..plan.id_limit()).map(|task| runtime(plan.step(plan.step_of(TaskId(task))))).collect(),
        };
        Ok(Self {
            arrival: Micros::ZERO,
            plan,
            runtimes,
            sizes: FxHashMap::default(),
            other_size: Bytes::ZERO,
            true_uses: Vec::new(),
        })
    }

    /// Compiles the text of a job file that submits no files. Its steps need no `run`.
    pub fn from_toml(text: &str, runtime: impl FnMut(&Step) -> Micros) -> Result<Self> {
        let compiled = jobfile::compile(&format!("defaults.run = 'true'\n{text}"), Path::new("/"), Origin::Flags)?;
        Self::new(JobSpec::clone(compiled.plan.spec()), runtime)
    }

    /// `plan` is the job's, as far as it has grown.
    pub fn runtime(&self, plan: &Plan, task: TaskId) -> Micros {
        match plan.can_grow() {
            true => self.runtimes[plan.step_of(task).index()].times(0.5 + f64::from(task.0 % 5) / 4.0),
            false => self.runtimes[task.index()],
        }
    }

    pub fn size(&self, file: FileId) -> Bytes {
        self.sizes.get(&file).copied().unwrap_or(self.other_size)
    }

    pub fn outputs(&self, task: TaskId) -> impl Iterator<Item = FileId> + use<> {
        (0..self.plan.output_count(task) as u32).map(move |position| FileId::output(task, position))
    }

    /// Sets the size of each file that a task makes.
    pub fn size_outputs(&mut self, mut size: impl FnMut(&Step) -> Bytes) {
        for task in self.plan.tasks() {
            let step = self.plan.step(self.plan.step_of(task));
            self.sizes.extend(self.outputs(task).map(|file| (file, size(step))));
        }
    }

    fn change_estimates(&mut self, mut change: impl FnMut(Micros) -> Micros) -> Result<()> {
        let mut spec = JobSpec::clone(self.plan.spec());
        spec.steps.iter_mut().for_each(|step| step.estimate = step.estimate.map(&mut change));
        self.plan = Self::new(spec, |_| Micros::ZERO)?.plan;
        Ok(())
    }

    pub fn scale_time(&mut self, factor: f64) -> Result<()> {
        self.arrival = self.arrival.times(factor);
        self.runtimes.iter_mut().for_each(|runtime| *runtime = runtime.times(factor));
        self.change_estimates(|estimate| estimate.times(factor))
    }

    /// Makes each step's estimate too high or too low by `factor`.
    pub fn spoil_estimates(&mut self, factor: f64, rng: &mut Rng) -> Result<()> {
        self.change_estimates(|estimate| estimate.times(if rng.bool() { factor } else { 1.0 / factor }))
    }

    pub fn task_work(&self, task: TaskId) -> Micros {
        let step = self.plan.step(self.plan.step_of(task));
        step.cpus.work(self.runtime(&self.plan, task)) * step.host_count().into()
    }

    /// The work of all the job's tasks, in CPU seconds.
    pub fn work(&self) -> f64 {
        self.plan.tasks().map(|task| self.task_work(task).secs_f64()).sum()
    }

    /// How long the job takes with unlimited hosts and instant transfers.
    pub fn critical_path(&self) -> Micros {
        let (mut graph, mut running, mut now) =
            (TaskGraph::new(Moment(0), self.plan.clone(), &[]), BinaryHeap::new(), Moment(0));
        loop {
            while let Some(ready) = graph.take(&BTreeSet::new()) {
                running.push(Reverse((now + self.runtime(&self.plan, ready.task), ready.task)));
            }
            let Some(Reverse((end, task))) = running.pop() else { return now - Moment(0) };
            now = end;
            graph.succeed(now, task);
        }
    }
}

/// Stretches the arrivals until the work, over `cpus` times their span, is `load`.
pub fn fit_load(jobs: &mut [Job], load: f64, cpus: MilliCpus) -> Result<()> {
    let arrivals = || jobs.iter().map(|job| job.arrival);
    let (first, last) = (arrivals().min().unwrap_or_default(), arrivals().max().unwrap_or_default());
    ensure!(last > first, "--load needs jobs that arrive at different times");
    let span = jobs.iter().map(Job::work).sum::<f64>() / (cpus.as_f64() * load);
    jobs.iter_mut().for_each(|job| job.arrival = (job.arrival - first).times(span / (last - first).secs_f64()));
    Ok(())
}
