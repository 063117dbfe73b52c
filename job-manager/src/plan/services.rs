//! The services of a job, and their versions.

use std::collections::BTreeMap;

use apollo_shared::model::ids::{StepId, TaskId};
use rustc_hash::FxHashSet;

use super::Plan;

impl Plan {
    /// The versions of each service, oldest first.
    pub fn services(&self) -> BTreeMap<String, Vec<StepId>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (id, service) in self.steps().filter_map(|(id, step)| Some((id, step.service.as_ref()?))) {
            all.entry(service.name.clone()).or_default().push(id);
        }
        all
    }

    /// The version that should run: the newest that has not been removed, and of which no replica has failed.
    pub fn current_version(&self, versions: &[StepId], has_failed: impl Fn(TaskId) -> bool) -> Option<StepId> {
        let is_removed = |id: StepId| self.step(id).service.as_ref().is_none_or(|service| service.is_removed);
        versions.iter().copied().rfind(|&id| !is_removed(id) && !self.tasks_of(id).any(&has_failed))
    }

    /// All the steps and services that any of these waits for or uses, directly or through others.
    pub(crate) fn prerequisites(&self, steps: impl IntoIterator<Item = StepId>) -> FxHashSet<StepId> {
        let (services, mut found, mut open) = (self.services(), FxHashSet::default(), Vec::from_iter(steps));
        while let Some(step) = open.pop() {
            let used = self.step(step).uses.iter().filter_map(|name| services.get(name)).flatten();
            open.extend(self.upstream_of(step).iter().chain(used).filter(|&&before| found.insert(before)));
        }
        found
    }
}
