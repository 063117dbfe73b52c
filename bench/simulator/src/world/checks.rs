//! The invariants of every policy. They are checked against what happens on the machines, not what a policy reports.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use apollo_job_manager::graph::{Phase, TaskGraph};
use apollo_shared::model::ids::TaskId;
use apollo_shared::model::resources::{MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Moment;
use rustc_hash::{FxHashMap, FxHashSet};

use super::processes::{ProcessState, Run};
use crate::Job;

struct OpenJob {
    /// The job's task graph, fed with the tasks that have really ended.
    graph: TaskGraph,
    /// `None` with `--resume`, where a task may follow one that has run in another job, and if the job can gain tasks.
    startable: Option<Vec<bool>>,
    /// The ready tasks that have yet to start, each with when it became ready.
    waiting: FxHashMap<TaskId, Moment>,
    /// Where each task has run to its end.
    completed: FxHashSet<(TaskId, usize)>,
    accepted: FxHashSet<TaskId>,
}

impl OpenJob {
    fn release(&mut self, now: Moment) {
        while let Some(ready) = self.graph.take(&BTreeSet::new()) {
            self.startable.iter_mut().for_each(|startable| startable[ready.task.index()] = true);
            self.waiting.insert(ready.task, now);
            self.graph.set_phase(ready.task, Phase::Waiting);
        }
    }
}

pub(crate) struct Checks {
    capacity: Resources,
    /// What the regular tasks hold on each host.
    used: Vec<Resources>,
    open: FxHashMap<usize, OpenJob>,
}

impl Checks {
    pub fn new(hosts: usize, capacity: Resources) -> Self {
        Self { capacity, used: vec![Resources::default(); hosts], open: FxHashMap::default() }
    }

    pub fn on_arrival(&mut self, now: Moment, number: usize, job: &Job) {
        let graph = TaskGraph::new(Moment(0), job.plan.clone(), &[]);
        let startable = (!job.plan.spec().resumes && !job.plan.can_grow() && !job.plan.spec().has_only_services())
            .then(|| vec![false; job.runtimes.len()]);
        let (waiting, completed, accepted) = Default::default();
        let open = OpenJob { graph, startable, waiting, completed, accepted };
        self.open.entry(number).or_insert(open).release(now);
    }

    /// A `partial` task may follow one that was cancelled, and so never ran to its end.
    #[cfg(feature = "testing")]
    pub fn on_drop(&mut self, job: usize) {
        let Some(OpenJob { graph, startable: Some(startable), .. }) = self.open.get_mut(&job) else { return };
        let partial = graph.plan().steps().filter(|(_, step)| step.partial);
        partial.flat_map(|(step, _)| graph.plan().tasks_of(step)).for_each(|task| startable[task.index()] = true);
    }

    pub fn on_classed(&mut self, run: Run, before: Class, class: Class) -> Result<()> {
        let (used, regular) =
            (&mut self.used[run.host], |class| if class == Class::Regular { run.need } else { Resources::NONE });
        *used = *used - regular(before) + regular(class);
        ensure!(self.capacity.covers(*used), "{run} took its host over capacity, to {used}");
        Ok(())
    }

    /// Checks that one host's opportunistic tasks fit beside what its regular ones are known to use. They may share
    /// the one CPU that its replicas use a part of.
    pub fn spare<'a>(&self, jobs: &[Job], states: impl Iterator<Item = &'a ProcessState>) -> Result<()> {
        let taken = |state: &ProcessState| match state.class {
            Class::Regular => Resources { named: state.run.need.named, ..state.known_use },
            Class::Opportunistic if state.end().is_some() => state.run.need,
            Class::Opportunistic => Resources { cpus: Default::default(), ..state.run.need },
        };
        let (mut all, mut shared) = (Resources::NONE, Resources::NONE);
        for state in states {
            let (plan, task) = (&jobs[state.run.job].plan, state.run.task);
            all += taken(state);
            if plan.contains(task) && plan.step(plan.step_of(task)).service.is_some() {
                shared.cpus = (shared.cpus + state.known_use.cpus).min(MilliCpus::whole(1));
            }
        }
        ensure!((self.capacity + shared).covers(all), "opportunistic tasks took a host over capacity, to {all}");
        Ok(())
    }

    /// Checks that the task may start. For its first start, gives when it became ready.
    pub fn on_start(&mut self, run: Run, class: Class, has_inputs: bool) -> Result<Option<Moment>> {
        self.on_classed(run, Class::Opportunistic, class)?;
        let open = self.open.get_mut(&run.job).with_context(|| format!("{run} started outside its job's life"))?;
        ensure!(
            open.startable.as_ref().is_none_or(|all| all[run.task.index()]),
            "{run} started before a task that it needs had ended"
        );
        ensure!(has_inputs, "{run} started before its inputs were there");
        Ok(open.waiting.remove(&run.task))
    }

    pub fn on_exit(&mut self, now: Moment, run: Run, class: Class, is_complete: bool) {
        if class == Class::Regular {
            self.used[run.host] -= run.need;
        }
        if let Some(open) = self.open.get_mut(&run.job).filter(|open| {
            is_complete && !open.graph.plan().can_grow() && !open.graph.plan().spec().has_only_services()
        }) {
            open.completed.insert((run.task, run.host));
            open.graph.succeed(Moment(0), run.task);
            open.release(now);
        }
    }

    pub fn on_accepted(&mut self, job: usize, task: TaskId, host: usize) -> Result<()> {
        let open = self.open.get_mut(&job).with_context(|| format!("job {job} accepted a result outside its life"))?;
        let was_made = open.completed.contains(&(task, host));
        ensure!(was_made, "job {job} accepted a result of task {task} that was never made");
        ensure!(open.accepted.insert(task), "job {job} accepted two results of task {task}");
        Ok(())
    }

    pub fn on_end(&mut self, job: usize) -> Result<()> {
        let open = self.open.remove(&job).with_context(|| format!("job {job} ended twice"))?;
        let plan = open.graph.plan();
        let ending = plan.steps().filter(|(_, step)| step.service.is_none()).map(|(id, _)| plan.step_size(id) as usize);
        let missing = ending.sum::<usize>() - open.accepted.len();
        ensure!(missing == 0, "job {job} ended with no result for {missing} tasks");
        Ok(())
    }

    pub fn unstarted(&self) -> impl Iterator<Item = Moment> {
        self.open.values().flat_map(|open| open.waiting.values().copied())
    }

    pub fn first_open(&self) -> Option<usize> {
        self.open.keys().copied().min()
    }
}
