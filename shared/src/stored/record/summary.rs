//! A job's *summary*: the tasks of which a new manager needs to know only how they ended. It reads none of their records, so
//! a takeover costs no more for a million such tasks than for a thousand.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{TaskRecord, TaskState};
use crate::model::ids::TaskId;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Succeeded,
    Reused,
    Failed,
    Skipped,
    Cancelled,
}

impl Outcome {
    /// `None` if the task has not ended.
    pub fn of(record: &TaskRecord) -> Option<Self> {
        match record.state {
            TaskState::Waiting | TaskState::Running => None,
            TaskState::Succeeded => Some(record.reuse().map_or(Self::Succeeded, |_| Self::Reused)),
            TaskState::Failed => Some(Self::Failed),
            TaskState::Skipped => Some(Self::Skipped),
            TaskState::Cancelled => Some(Self::Cancelled),
        }
    }
}

/// Runs of consecutive tasks with the same outcome, in order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary(pub Vec<(Range<u32>, Outcome)>);

impl Summary {
    /// The tasks must come after all that are listed.
    pub fn push(&mut self, tasks: Range<u32>, outcome: Outcome) {
        match self.0.last_mut() {
            Some((last, same)) if last.end == tasks.start && *same == outcome => last.end = tasks.end,
            _ => self.0.push((tasks, outcome)),
        }
    }
}

/// What the ledger has of some of a job's tasks, for a new manager. No task is in both the summary and the records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recorded {
    pub summary: Summary,
    pub records: Vec<TaskRecord>,
    /// Where the next page begins, unless this is the last.
    pub next: Option<TaskId>,
}

impl Recorded {
    pub fn append(&mut self, page: Self) {
        page.summary.0.into_iter().for_each(|(tasks, outcome)| self.summary.push(tasks, outcome));
        self.records.extend(page.records);
        self.next = page.next;
    }
}
