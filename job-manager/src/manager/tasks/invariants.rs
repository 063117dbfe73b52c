//! What must hold of the task table between any two inputs.

use apollo_shared::model::ids::{AttemptId, TaskId};
use apollo_shared::stored::record::{TaskRecord, TaskState};

use super::TaskTable;
use super::attempts::{Attempt, Totals};
use crate::graph::Phase;

impl TaskTable {
    /// `looking_up` lists the tasks that wait for a cached result.
    pub fn check_invariants(&self, looking_up: impl Iterator<Item = TaskId>) -> Result<(), String> {
        self.graph.check_invariants()?;
        self.journal.check_invariants()?;
        let mut totals = Totals::default();
        // Each task that is taken is held in exactly one place, which implies its phase.
        let mut held = Vec::from_iter(looking_up.map(|task| (task, Phase::LookingUp)));
        for (task, producer) in self.parked.all() {
            held.push((task, Phase::Parked));
            let ended = producer.filter(|&producer| self.phase(producer).has_ended());
            ensure!(ended.is_none(), "task {task} is parked for a task that has ended");
        }
        for (run, riders) in &self.riders {
            ensure!(self.attempts.contains_key(run), "calls ride with attempt {run}, which is not live");
            held.extend(riders.iter().map(|ready| (ready.task, Phase::Placing)));
        }
        for (&id, attempt) in &self.attempts {
            totals.count(self.plan(), id, attempt, true);
            let phase = self.check_attempt(id, attempt)?;
            if attempt.sibling < Some(id) {
                held.push((attempt.ready.task, phase));
            }
        }
        ensure!(totals == self.totals, "the attempts add up to {totals:?}, and not to {:?}", self.totals);
        ensure!(self.unsent.keys().all(|id| self.attempts.contains_key(id)), "a dispatch is kept for no attempt");
        held.sort_unstable_by_key(|&(task, _)| task);
        let taken =
            Vec::from_iter(self.plan().tasks().map(|task| (task, self.phase(task))).filter(|it| it.1.is_taken()));
        ensure!(held == taken, "the tasks that are taken are {taken:?}, but those that are held are {held:?}");
        self.journal.records().try_for_each(|record| self.check_record(record))
    }

    /// Gives the phase that the attempt implies for its task.
    fn check_attempt(&self, id: AttemptId, attempt: &Attempt) -> Result<Phase, String> {
        let task = attempt.ready.task;
        let sibling = attempt.sibling.and_then(|sibling| self.attempts.get(&sibling));
        let is_mutual = sibling.is_some_and(|sibling| sibling.sibling == Some(id) && sibling.ready.task == task);
        ensure!(attempt.sibling.is_none() || is_mutual, "attempt {id} has a sibling that does not have it");
        ensure!(sibling.is_none() || !self.step_of(task).is_exclusive(), "exclusive task {task} has two attempts");
        let mut recorded = self.record(task).into_iter().flat_map(|record| &record.attempts);
        let is_open = recorded.any(|past| past.id == id && past.ending.is_none());
        ensure!(is_open == attempt.started.is_some(), "attempt {id} and its record differ on whether it runs");
        if self.unsent.contains_key(&id) {
            let intent = self.record(task).and_then(|record| record.intent.as_ref());
            ensure!(intent.is_some_and(|intent| intent.attempt == id), "attempt {id} is unsent and has no intent");
            return Ok(Phase::AwaitingIntent);
        }
        let is_running = is_open || sibling.is_some_and(|sibling| sibling.started.is_some());
        Ok(if is_running { Phase::Running } else { Phase::Queued })
    }

    fn check_record(&self, record: &TaskRecord) -> Result<(), String> {
        let (task, phase, state) = (record.task, self.phase(record.task), record.state);
        // A task that waits may still have the state in which an earlier manager left it.
        let is_left_over =
            phase.state() == TaskState::Waiting && !matches!(state, TaskState::Succeeded | TaskState::Failed);
        ensure!(state == phase.state() || is_left_over, "task {task} is {phase:?}, but recorded as {state:?}");
        ensure!(record.reuse().is_some() == (phase == Phase::Reused), "task {task} is {phase:?}, against its record");
        Ok(())
    }
}
