//! Scores predictions against what happened. It works in whole milliseconds, as `apollo tasks --json` shows them, so
//! that anyone can repeat the sums.

use apollo_shared::record::{AttemptRecord, Corrections, Ending};
use apollo_shared::rpc::{Accuracy, Errors};
use apollo_shared::time::Timing;

#[derive(Default)]
pub struct Scorecard {
    /// Wait, transfer, runtime and their sum.
    parts: [Part; 4],
    corrections: Corrections,
}

#[derive(Default)]
struct Part {
    errors_ms: Vec<u64>,
    signed_sum_ms: f64,
    close: u64,
}

fn millis(timing: Timing) -> [u64; 4] {
    let [wait, transfer, runtime] = [timing.wait, timing.transfer, timing.runtime].map(|part| part.millis());
    [wait, transfer, runtime, wait + transfer + runtime]
}

impl Scorecard {
    /// Only successes count: an attempt that was cut short says nothing of its estimate.
    pub fn add(&mut self, attempt: &AttemptRecord) {
        if !attempt.ending.as_ref().is_some_and(Ending::is_success) {
            return;
        }
        for ((part, predicted), actual) in
            self.parts.iter_mut().zip(millis(attempt.predicted)).zip(millis(attempt.actual))
        {
            let error = predicted.abs_diff(actual);
            part.errors_ms.push(error);
            part.signed_sum_ms += predicted as f64 - actual as f64;
            part.close += u64::from(error * 4 <= actual);
        }
    }

    pub fn add_corrections(&mut self, more: Corrections) {
        self.corrections.bounced = self.corrections.bounced.saturating_add(more.bounced);
        self.corrections.requeued = self.corrections.requeued.saturating_add(more.requeued);
    }

    pub fn count(&self) -> usize {
        self.parts[0].errors_ms.len()
    }

    pub fn summary(self) -> Accuracy {
        let [wait, transfer, runtime, finish] = self.parts.map(Part::summary);
        Accuracy { wait, transfer, runtime, finish, corrections: self.corrections }
    }
}

impl Part {
    fn summary(mut self) -> Errors {
        let count = self.errors_ms.len();
        if count == 0 {
            return Errors::default();
        }
        self.errors_ms.sort_unstable();
        let nearest_rank = |percent: usize| self.errors_ms[(count * percent).div_ceil(100) - 1];
        Errors {
            count: count as u64,
            p50_ms: nearest_rank(50),
            p95_ms: nearest_rank(95),
            bias_ms: self.signed_sum_ms / count as f64,
            within_25_percent: self.close as f64 / count as f64,
        }
    }
}
