//! What a step's next task will take: learnt from its finished tasks, else the user's `estimate`.

use apollo_shared::ids::StepId;
use apollo_shared::resources::{Bytes, MilliCpus};
use apollo_shared::time::Micros;
use apollo_shared::timeline::SHORTEST;

use crate::plan::Plan;

/// For a step of which nothing is known.
pub const DEFAULT_ESTIMATE: Micros = Micros::from_secs(1);
/// The mean forgets at this many samples, so that it follows a step whose tasks drift.
const MEMORY: u64 = 32;
/// In a task shorter than this, starting it and filling its sandbox stand out from the error of its `estimate`.
const SHORT: Micros = Micros::from_millis(100);

struct Estimate {
    runtime: Micros,
    samples: u64,
    peak_mem: Bytes,
    cpus: MilliCpus,
    /// The CPU time of the step's unsettled tasks.
    work: Micros,
    /// The run time that the job's paths were last worked out with.
    ranked_at: Micros,
}

pub(super) struct Estimator {
    steps: Vec<Estimate>,
    work: Micros,
    /// What short tasks have taken beyond their `estimate`, and how many of them that is the mean of.
    overhead: (Micros, u64),
    informed: bool,
    drifted: bool,
}

impl Estimator {
    pub fn new(plan: &Plan) -> Self {
        let steps = plan.steps().map(|(_, step)| {
            let runtime = step.estimate.unwrap_or(DEFAULT_ESTIMATE).max(SHORTEST);
            Estimate {
                runtime,
                samples: 0,
                peak_mem: Bytes::ZERO,
                cpus: step.cpus,
                work: Micros::ZERO,
                ranked_at: runtime,
            }
        });
        let informed = plan.steps().any(|(_, step)| step.estimate.is_some());
        let mut estimator =
            Self { steps: steps.collect(), work: Micros::ZERO, overhead: (Micros::ZERO, 0), informed, drifted: false };
        plan.steps().for_each(|(step, _)| estimator.set_unsettled(step, plan.step_size(step)));
        estimator
    }

    pub fn runtime(&self, step: StepId) -> Micros {
        let estimate = &self.steps[step.index()];
        estimate.runtime + if estimate.samples == 0 { self.overhead.0 } else { Micros::ZERO }
    }

    /// The most that any finished task of the step used.
    pub fn peak_mem(&self, step: StepId) -> Bytes {
        self.steps[step.index()].peak_mem
    }

    /// The CPU time that the job still needs.
    pub fn work(&self) -> Micros {
        self.work
    }

    /// False while every estimate is the default.
    pub fn is_informed(&self) -> bool {
        self.informed
    }

    pub fn observe(&mut self, step: StepId, runtime: Micros, peak_mem: Bytes) {
        let estimate = &mut self.steps[step.index()];
        if estimate.samples == 0 && estimate.runtime < SHORT {
            let (mean, count) = self.overhead;
            self.overhead = ((mean * count + (runtime - estimate.runtime)) / (count + 1), MEMORY.min(count + 1));
        }
        estimate.samples = MEMORY.min(estimate.samples + 1);
        estimate.runtime = ((estimate.runtime * (estimate.samples - 1) + runtime) / estimate.samples).max(SHORTEST);
        estimate.peak_mem = estimate.peak_mem.max(peak_mem);
        self.informed = true;
    }

    pub fn set_unsettled(&mut self, step: StepId, tasks: u32) {
        let estimate = &mut self.steps[step.index()];
        let before = std::mem::replace(&mut estimate.work, estimate.cpus.work(estimate.runtime) * tasks.into());
        self.work = self.work - before + estimate.work;
        self.drifted |= tasks > 0 && estimate.runtime.0.abs_diff(estimate.ranked_at.0) > estimate.ranked_at.0 / 4;
    }

    /// Whether an estimate has moved far enough to change the order of steps.
    pub fn has_drifted(&self) -> bool {
        self.drifted
    }

    pub fn longest_paths(&mut self, plan: &Plan) -> Vec<Micros> {
        self.drifted = false;
        self.steps.iter_mut().for_each(|estimate| estimate.ranked_at = estimate.runtime);
        plan.longest_paths(|step| self.runtime(step))
    }
}
