//! The highest epoch seen of each job.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use apollo_shared::ids::{Epoch, JobId};

/// The oldest jobs are forgotten beyond this many.
const MOST: usize = 65_536;

#[derive(Default)]
pub(super) struct Fences(BTreeMap<JobId, Epoch>);

impl Fences {
    /// Raises the job's fence to `epoch`, and says how `epoch` compared with it before.
    pub fn raise(&mut self, job: JobId, epoch: Epoch) -> Ordering {
        if self.0.len() > MOST {
            self.0.pop_first();
        }
        let fence = self.0.entry(job).or_default();
        let order = epoch.cmp(fence);
        *fence = epoch.max(*fence);
        order
    }
}
