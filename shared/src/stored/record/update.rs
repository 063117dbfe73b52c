//! What a user can change in a job after its submit.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::ids::StepId;
use crate::model::named::Units;
use crate::model::resources::{Bytes, MilliCpus};
use crate::model::time::{Micros, Moment};
use crate::stored::spec::{Hold, JobSpec, Labels, Quantity, Step};

/// Each `None` leaves a setting as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub is_held: Option<bool>,
    pub not_before: Option<Moment>,
    pub name: Option<String>,
    pub priority: Option<i32>,
    /// The steps that `keys` are for.
    pub steps: Vec<StepId>,
    pub keys: StepUpdate,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepUpdate {
    pub cpus: Option<MilliCpus>,
    pub mem: Option<Vec<Bytes>>,
    pub gpus: Option<Units>,
    pub timeout: Option<Option<Micros>>,
    pub retries: Option<u32>,
    pub max_parallel: Option<Option<u32>>,
    /// Each replaces the step's condition on the same label.
    pub on: Labels,
}

impl Update {
    pub fn applied_to(&self, hold: Hold) -> Hold {
        Hold { is_on: self.is_held.unwrap_or(hold.is_on), not_before: self.not_before.unwrap_or(hold.not_before) }
    }

    /// Changes all but the hold and the name, which count only as the job's record has them.
    pub fn apply(&self, spec: &mut JobSpec) {
        spec.priority = self.priority.unwrap_or(spec.priority);
        for id in &self.steps {
            spec.steps.get_mut(id.index()).into_iter().for_each(|step| self.keys.apply(step));
        }
        if let Some((options, step)) = spec.launch.as_mut().zip(spec.steps.first()) {
            let annotations = &mut Arc::make_mut(options).annotations;
            (annotations.cpus, annotations.time_limit) = (step.cpus, step.timeout);
            annotations.mem = step.mem.first().copied().or(step.takes_all.mem.then_some(Bytes::ZERO));
        }
    }
}

impl StepUpdate {
    fn apply(&self, step: &mut Step) {
        step.sized_by.retain(|(quantity, _)| match quantity {
            Quantity::Cpus => self.cpus.is_none(),
            Quantity::Mem => self.mem.is_none(),
            Quantity::Gpus => self.gpus.is_none(),
            Quantity::Timeout => self.timeout.is_none(),
        });
        step.takes_all.cpus &= self.cpus.is_none();
        step.takes_all.mem &= self.mem.is_none();
        step.cpus = self.cpus.unwrap_or(step.cpus);
        step.mem = self.mem.clone().unwrap_or(std::mem::take(&mut step.mem));
        step.gpus = self.gpus.unwrap_or(step.gpus);
        step.timeout = self.timeout.unwrap_or(step.timeout);
        step.retries = self.retries.unwrap_or(step.retries);
        step.max_parallel = self.max_parallel.unwrap_or(step.max_parallel);
        step.on.extend(self.on.clone());
    }
}
