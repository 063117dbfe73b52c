//! The dispatch watermarks, which tell the ledger which in-place tasks this manager may be running.
//!
//! A manager that is cut off goes on dispatching until its hosts' leases run out, and cannot say what. If its successor
//! had to allow for any task, it could start none for as long. So a manager keeps to each step's first so many tasks,
//! and raises that number ahead of need in its ordinary batches. The successor holds back only those.

use std::collections::BTreeSet;

use apollo_shared::model::ids::StepId;
use apollo_shared::stored::spec::Step;
use rustc_hash::FxHashMap;

/// Whether the step's tasks are dispatched only below its watermark. A `once` task or a gang has an intent in place of that.
pub fn needs_watermark(step: &Step) -> bool {
    !step.is_sandboxed() && !step.once && !step.is_gang()
}

/// One step's watermark: as earlier managers left it, as the ledger has it now, and as this manager wants it.
#[derive(Clone, Copy)]
struct Limits {
    inherited: u32,
    recorded: u32,
    asked: u32,
}

pub struct Watermarks {
    initial_watermark: u32,
    steps: FxHashMap<StepId, Limits>,
    unsent: BTreeSet<StepId>,
}

impl Limits {
    fn all(limit: u32) -> Self {
        Self { inherited: limit, recorded: limit, asked: limit }
    }
}

impl Watermarks {
    pub fn new(initial_watermark: u32, watermarks: Vec<(StepId, u32)>) -> Self {
        let steps = watermarks.into_iter().map(|(step, limit)| (step, Limits::all(limit))).collect();
        Self { initial_watermark, steps, unsent: BTreeSet::new() }
    }

    fn limits(&self, step: StepId) -> Limits {
        self.steps.get(&step).copied().unwrap_or(Limits::all(self.initial_watermark))
    }

    /// Whether an earlier manager may have dispatched the task at this position in its step.
    pub fn is_inherited(&self, step: StepId, position: u32) -> bool {
        position < self.limits(step).inherited
    }

    pub fn covers(&self, step: StepId, position: u32) -> bool {
        position < self.limits(step).recorded
    }

    pub fn raise(&mut self, step: StepId, limit: u32) {
        let limits = self.limits(step);
        if limit > limits.asked {
            self.steps.insert(step, Limits { asked: limit, ..limits });
            self.unsent.insert(step);
        }
    }

    /// The raised watermarks, for the next batch.
    pub fn take(&mut self) -> Vec<(StepId, u32)> {
        std::mem::take(&mut self.unsent).into_iter().map(|step| (step, self.limits(step).asked)).collect()
    }

    pub fn on_recorded(&mut self, watermarks: &[(StepId, u32)]) {
        for &(step, recorded) in watermarks {
            self.steps.insert(step, Limits { recorded, ..self.limits(step) });
        }
    }
}
