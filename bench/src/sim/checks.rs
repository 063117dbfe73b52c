//! What must hold whatever the policy. It follows what happens on the machines, and takes no policy's word.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use apollo_job_manager::agenda::{Agenda, Legacy};
use apollo_shared::ids::TaskId;
use apollo_shared::resources::Resources;
use apollo_shared::time::Moment;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Job;
use super::world::Run;

struct OpenJob {
    /// Fed with the tasks that have really ended.
    agenda: Agenda,
    startable: Vec<bool>,
    /// Where each task has run to its end.
    completed: FxHashSet<(TaskId, usize)>,
    accepted: FxHashSet<TaskId>,
}

impl OpenJob {
    fn release(&mut self) {
        while let Some(ready) = self.agenda.take(&BTreeSet::new()) {
            self.startable[ready.task.index()] = true;
            self.agenda.retire(ready.task);
        }
    }
}

pub(super) struct Checks {
    capacity: Resources,
    used: Vec<Resources>,
    open: FxHashMap<usize, OpenJob>,
}

impl Checks {
    pub fn new(hosts: usize, capacity: Resources) -> Self {
        Self { capacity, used: vec![Resources::default(); hosts], open: FxHashMap::default() }
    }

    pub fn on_arrival(&mut self, number: usize, job: &Job) {
        let (agenda, startable) = (Agenda::new(Moment(0), job.plan.clone(), &[]), vec![false; job.runtimes.len()]);
        let open = OpenJob { agenda, startable, completed: FxHashSet::default(), accepted: FxHashSet::default() };
        self.open.entry(number).or_insert(open).release();
    }

    pub fn on_start(&mut self, run: Run, has_inputs: bool) -> Result<()> {
        let used = &mut self.used[run.host];
        *used = *used + run.need;
        ensure!(self.capacity.covers(*used), "{run} took its host over capacity, to {used}");
        let open = self.open.get(&run.job).with_context(|| format!("{run} started outside its job's life"))?;
        ensure!(open.startable[run.task.index()], "{run} started before a task that it needs had ended");
        ensure!(has_inputs, "{run} started before its inputs were there");
        Ok(())
    }

    pub fn on_exit(&mut self, run: Run, is_complete: bool) {
        self.used[run.host] = self.used[run.host] - run.need;
        if let Some(open) = self.open.get_mut(&run.job).filter(|_| is_complete) {
            open.completed.insert((run.task, run.host));
            open.agenda.settle(Moment(0), run.task, Legacy::Whole);
            open.release();
        }
    }

    pub fn on_accepted(&mut self, job: usize, task: TaskId, host: usize) -> Result<()> {
        let open = self.open.get_mut(&job).with_context(|| format!("job {job} accepted a result outside its life"))?;
        ensure!(
            open.completed.contains(&(task, host)),
            "job {job} accepted a result of task {task} that was never made"
        );
        ensure!(open.accepted.insert(task), "job {job} accepted two results of task {task}");
        Ok(())
    }

    pub fn on_end(&mut self, job: usize) -> Result<()> {
        let open = self.open.remove(&job).with_context(|| format!("job {job} ended twice"))?;
        let missing = open.agenda.plan().task_count() as usize - open.accepted.len();
        ensure!(missing == 0, "job {job} ended with no result for {missing} tasks");
        Ok(())
    }

    pub fn first_open(&self) -> Option<usize> {
        self.open.keys().copied().min()
    }
}
