//! Decides which records a new manager can do without, so that their tasks go into the job's summary.
//!
//! A record is left out of the summary if it is the first to show something: that the job has used a host, that a host has
//! logs or inputs, or that a step needs more memory. So are enough examples of each step to learn its run time from.

use std::hash::BuildHasher;

use apollo_shared::model::ids::{FileId, StepId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::record::{Outcome, TaskRecord, Usage};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::manager::files::is_remembered;
use crate::plan::{Plan, Reads};

/// Each time that a step's successes have doubled, it has gained this part of its first examples.
const LATER_PART: u32 = 16;

pub struct Summariser {
    examples: u32,
    /// Hashes of what records have shown about hosts.
    shown: FxHashSet<u64>,
    /// For each large step, how many of its tasks have succeeded, and the highest peak that an example has.
    steps: FxHashMap<StepId, (u32, Bytes)>,
}

impl Summariser {
    pub fn new(examples: u32) -> Self {
        Self { examples, shown: FxHashSet::default(), steps: FxHashMap::default() }
    }

    /// The caller must have the record stored, since later ones may count on what it shows.
    pub fn can_summarise(&mut self, plan: &Plan, record: &TaskRecord) -> bool {
        let (Some(outcome), id) = (Outcome::of(record), plan.step_of(record.task)) else { return false };
        // An executor's agent tells a new manager all else.
        if plan.spec().is_executor {
            return true;
        }
        let is_closed = record.intent.is_none() && record.attempts.iter().all(|attempt| attempt.ending.is_some());
        let has_nothing = record.checkpoints.is_empty() && record.holders.is_empty();
        let is_large = plan.step_size(id) > self.examples && plan.step(id).builtin.is_none();
        if !is_closed || !has_nothing || !is_large || plan.spec().has_services() {
            return false;
        }
        let mut files = Vec::new();
        let is_plain = match outcome {
            Outcome::Succeeded | Outcome::Reused => {
                files = plan.input_files(record.task);
                files.extend(plan.software_file(record.task));
                stands_alone(plan, record, &files)
            }
            Outcome::Failed => !record.has_succeeded,
            Outcome::Skipped | Outcome::Cancelled => !record.has_succeeded && record.attempts.is_empty(),
        };
        if !is_plain {
            return false;
        }
        let (known, sees_directory) = (self.shown.len(), plan.step(id).needs_directory());
        for attempt in &record.attempts {
            let shown = (attempt.usage.logged != Usage::default().logged, sees_directory, &files);
            self.shown.extend(attempt.hosts().map(|host| FxBuildHasher.hash_one((host, shown))));
        }
        let is_example = outcome == Outcome::Succeeded && self.is_example(id, record);
        !is_example && self.shown.len() == known
    }

    fn is_example(&mut self, step: StepId, record: &TaskRecord) -> bool {
        let (count, highest) = self.steps.entry(step).or_default();
        let peak = record.deciding().map(|attempt| attempt.usage.peak_mem).unwrap_or_default();
        *count = count.saturating_add(1);
        let gap = (*count / (self.examples / LATER_PART).max(1)).checked_next_power_of_two().unwrap_or(u32::MAX);
        let is_example =
            *count <= self.examples || count.is_multiple_of(gap) || peak > *highest + Bytes(highest.0 / 32);
        if is_example {
            *highest = peak.max(*highest);
        }
        is_example
    }
}

/// Whether a task that has succeeded has no part in the flow of files between tasks.
fn stands_alone(plan: &Plan, record: &TaskRecord, inputs: &[FileId]) -> bool {
    let (task, outputs) = (record.task, plan.output_count(record.task));
    !is_remembered(plan, record)
        && !record.incomplete
        && record.outputs.len() == outputs
        && (0..outputs as u32).all(|position| plan.readers(FileId::output(task, position)) == Reads::Known(0))
        && inputs.iter().all(|file| file.producer().is_none())
        && plan.listed_version(task).is_none()
}
