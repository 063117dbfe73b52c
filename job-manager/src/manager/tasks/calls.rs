//! The changes to the task table that only an executor's calls go through.

use apollo_shared::model::estimate::StepHistory;
use apollo_shared::model::ids::{AttemptId, StepId, TaskId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{Ending, TaskState};
use apollo_shared::stored::spec::Step;

use super::{Attempt, TaskTable};
use crate::graph::{Phase, Ready};

fn end_phase(state: TaskState) -> Phase {
    match state {
        TaskState::Succeeded => Phase::Succeeded,
        TaskState::Failed => Phase::Failed,
        TaskState::Skipped => Phase::Skipped,
        _ => Phase::Cancelled,
    }
}

impl TaskTable {
    pub fn add_function(&mut self, step: Step, history: Option<&StepHistory>) -> Option<()> {
        self.graph.add_function(step, history)
    }

    pub fn count_calls(&mut self, now: Moment, step: StepId, count: u32) -> Option<()> {
        self.journal.schedule(now);
        self.graph.count_calls(step, count)
    }

    /// Makes a call ready. One that has ended runs again.
    pub fn release(&mut self, now: Moment, call: TaskId, depth: u8) {
        if self.phase(call).has_ended() {
            self.ended_calls.retain(|&other| other != call);
            let record = self.journal.edit(now, call);
            record.revoke(&Ending::Vanished);
            (record.state, record.has_succeeded, record.cause) = (TaskState::Waiting, false, None);
        }
        self.graph.release(now, call, depth);
    }

    pub fn hold_back(&mut self, call: TaskId) {
        self.graph.hold_back(call);
    }

    /// Ends a call that has been taken, as its agent says that it has ended.
    pub fn end_untried(&mut self, now: Moment, call: TaskId, state: TaskState) {
        if state == TaskState::Succeeded {
            self.journal.edit(now, call).has_succeeded = true;
        }
        self.end(now, call, end_phase(state));
    }

    pub fn take_ended_calls(&mut self) -> Vec<TaskId> {
        std::mem::take(&mut self.ended_calls)
    }

    pub fn take_like(&mut self, first: Ready) -> Option<Ready> {
        self.graph.take_like(first)
    }

    /// The calls stay [`Phase::Placing`], and go back to the ready queue if the run's attempt is removed.
    pub fn set_riders(&mut self, run: AttemptId, riders: Vec<Ready>) {
        self.riders.extend((!riders.is_empty()).then_some((run, riders)));
    }

    pub fn take_riders(&mut self, run: AttemptId) -> Vec<Ready> {
        self.riders.remove(&run).unwrap_or_default()
    }

    /// The attempt of the run that a call rides in.
    pub fn run_of(&self, call: TaskId) -> Option<&Attempt> {
        self.attempts.get(self.riders.iter().find(|(_, riders)| riders.iter().any(|ready| ready.task == call))?.0)
    }

    /// A call that lends out its CPUs does not count them against its group's quota.
    pub fn on_lending(&mut self, id: AttemptId, is_lending: bool) {
        self.change_attempt(id, |attempt| attempt.is_lending = is_lending);
    }
}
