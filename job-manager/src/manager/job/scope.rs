//! A job's *scope*: in a large cluster, the hosts that its managers may dispatch to.
//!
//! A manager has the ledger record a host before it uses that, so its successor asks only those hosts what they are running.

use std::ops::Range;

use apollo_shared::model::ids::{Epoch, HostId};
use apollo_shared::model::ranges;

use super::ManagedJob;
use crate::manager::context::Context;

pub struct Scope {
    /// The ids that the ledger has. `None` if the job may use any host.
    recorded: Option<Vec<Range<u32>>>,
    /// The ids that it has, or is about to.
    asked: Vec<Range<u32>>,
    unsent: Vec<Range<u32>>,
}

impl Scope {
    /// Only a job's first manager can begin a scope, since an earlier one that had none may have used any host.
    pub fn new(cx: &Context, epoch: Epoch, stored: Vec<Range<u32>>) -> Self {
        let is_limited = !stored.is_empty() || (epoch == Epoch(1) && cx.view.host_count() > cx.tuning.sample as usize);
        Self { recorded: is_limited.then(|| stored.clone()), asked: stored, unsent: Vec::new() }
    }

    pub fn covers(&self, host: HostId) -> bool {
        self.recorded.as_ref().is_none_or(|ids| ranges::contains(ids, host.0))
    }

    /// The ids for the next batch.
    pub fn take(&mut self) -> Vec<Range<u32>> {
        std::mem::take(&mut self.unsent)
    }

    pub fn on_recorded(&mut self, ids: &[Range<u32>]) {
        if let Some(recorded) = self.recorded.as_mut().filter(|_| !ids.is_empty()) {
            ranges::unite(recorded, ids.iter().cloned());
        }
    }
}

impl ManagedJob {
    /// Whether the job may dispatch to the host. If not, it may after the next batch, and so to all that are in view.
    pub fn may_use(&mut self, cx: &Context, host: HostId) -> bool {
        let scope = &mut self.scope;
        if scope.covers(host) {
            return true;
        }
        if !ranges::contains(&scope.asked, host.0) {
            let new = cx.view.in_view().into_iter().chain([host]).filter(|id| !ranges::contains(&scope.asked, id.0));
            ranges::unite(&mut scope.unsent, new.map(|id| id.0..id.0.saturating_add(1)));
            ranges::unite(&mut scope.asked, scope.unsent.iter().cloned());
        }
        self.tasks.journal.hurry(cx.now);
        false
    }
}
