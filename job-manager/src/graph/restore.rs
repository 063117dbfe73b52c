//! Ends whole runs of tasks as a job's summary has them, at a cost of nanoseconds for each that nothing waits for.

use std::ops::Range;

use apollo_shared::model::ids::{StepId, TaskId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{Outcome, Summary};

use super::{Completion, Phase, TaskGraph};
use crate::plan::Plan;

impl From<Outcome> for Phase {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Succeeded => Self::Succeeded,
            Outcome::Reused => Self::Reused,
            Outcome::Failed => Self::Failed,
            Outcome::Skipped => Self::Skipped,
            Outcome::Cancelled => Self::Cancelled,
        }
    }
}

/// The part of `tasks` that each step has.
fn by_step(plan: &Plan, tasks: Range<u32>) -> impl Iterator<Item = (StepId, Range<u32>)> {
    let steps = (plan.step_of(TaskId(tasks.start)).0..plan.spec().steps.len() as u32).map(StepId);
    let reached = steps.map(|step| (step, &plan.layout(step).tasks)).take_while(move |(_, own)| own.start < tasks.end);
    reached.map(move |(step, own)| (step, own.start.max(tasks.start)..own.end.min(tasks.end)))
}

impl TaskGraph {
    /// Gives the tasks that are skipped for these. All phases are set first, so none that is in a run is among them.
    pub fn restore_runs(
        &mut self,
        now: Moment,
        runs: impl Iterator<Item = (Range<u32>, Phase)> + Clone,
    ) -> Vec<TaskId> {
        let (plan, mut skipped) = (self.plan.clone(), Vec::new());
        let parts = || runs.clone().flat_map(|(tasks, phase)| by_step(&plan, tasks).map(move |part| (part, phase)));
        for ((step, tasks), phase) in parts() {
            let has_all = plan.step_size(step) as usize == plan.layout(step).tasks.len();
            let (is_awaited, mut count) = (!plan.downstream_of(step).is_empty(), 0);
            for task in tasks.clone().map(TaskId).filter(|&task| has_all || plan.contains(task)) {
                count += u32::from(self.dag.end_if_waiting(task, phase, is_awaited));
            }
            let counts = &mut self.counts[usize::from(TaskId(tasks.start) >= self.first_builtin)];
            counts[Phase::Waiting as usize] -= count;
            counts[phase as usize] += count;
            self.unfinished[step.index()] -= count;
            self.estimator.set_unplaced(step, self.unfinished[step.index()] - self.queue.taken(step));
        }
        for ((_, tasks), phase) in parts().filter(|&((step, _), _)| !plan.downstream_of(step).is_empty()) {
            let completion = if phase.has_succeeded() { Completion::Whole } else { Completion::Missing };
            for task in tasks.map(TaskId) {
                if self.phase(task) == phase {
                    skipped.extend(self.settle(now, task, completion));
                }
            }
        }
        skipped
    }

    /// Call it once the records have been learnt from too. It counts the summary's successes, and clears the ready queue of
    /// the tasks that have ended.
    pub fn on_summary_restored(&mut self, summary: &Summary) {
        for (tasks, _) in summary.0.iter().filter(|(_, outcome)| *outcome == Outcome::Succeeded) {
            by_step(&self.plan, tasks.clone())
                .for_each(|(step, own)| self.estimator.add_finished(step, own.len() as u32));
        }
        self.queue.retain(|task| !self.dag.phase(task).has_ended());
    }
}
