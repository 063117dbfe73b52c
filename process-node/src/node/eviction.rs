//! What the garbage collector may drop to keep within the disk budget, in which order, and how often it looks.
//!
//! Nothing but the cache is dropped without the ledger's word that its job is over, and no result that the user has yet to fetch.

use std::collections::{BTreeMap, BTreeSet};

use apollo_shared::model::ids::{JobId, JobKey};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::wire::client::rpc::JobStage;
use apollo_shared::wire::peer::report::DiskUse;

/// A sweep asks the ledger about every job on the disk, so the gap between sweeps grows with the jobs and the hosts.
const SWEEP_GAP: Micros = Micros::from_secs(4);
const SWEEP_GAP_PER_JOB: Micros = Micros::from_millis(10);
const SWEEP_GAP_PER_HOST: Micros = Micros::from_millis(5);
/// A job's logs stay this long after its end, so that `apollo run` can print them.
const READING_TIME: Micros = Micros::from_secs(60);
/// Logs keep one part in this many of the budget, however much of it is taken by what cannot be dropped.
const LOGS_SHARE: u64 = 10;

/// What a host keeps on its disk for one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stored {
    Files(JobKey),
    /// Files that the job no longer needs.
    Cache(JobKey),
    Logs(JobId),
}

pub type Sizes = BTreeMap<Stored, Bytes>;
/// How far each job had come when the ledger was last asked.
pub type Stages = BTreeMap<Stored, JobStage>;

/// Something that may be dropped. All but the cache must be of a job that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Droppable {
    Cache(JobKey),
    /// The job's inputs and intermediate files, which only a retry would need.
    Leftovers(JobKey),
    /// Results that the user has fetched.
    Results(JobKey),
    Logs,
}

fn total(sizes: &Sizes, counts: impl Fn(&Stored) -> bool) -> Bytes {
    sizes.iter().filter(|(stored, _)| counts(stored)).fold(Bytes::ZERO, |sum, (_, &size)| sum + size)
}

pub fn usage(budget: Bytes, sizes: &Sizes, stages: &Stages) -> DiskUse {
    let is_live = |stored: &Stored| {
        !matches!(stored, Stored::Cache(_)) && !matches!(stages.get(stored), Some(JobStage::Settled { .. }))
    };
    DiskUse { budget, used: total(sizes, |_| true), live: total(sizes, is_live) }
}

/// Whether an idle environment should go, when they take `software` in all. Up to half the budget, the cache goes first.
pub fn is_software_in_the_way(budget: Bytes, sizes: &Sizes, software: Bytes) -> bool {
    let counts = |stored: &Stored| software.0 > budget.0 / 2 || !matches!(stored, Stored::Cache(_));
    total(sizes, counts) + software > budget
}

/// The time between sweeps. Being over budget is no reason to hurry while the use is what it was at the last sweep.
pub fn sweep_gap(disk: DiskUse, used_at_last_sweep: Bytes, sizes: &Sizes, hosts: usize) -> Micros {
    let gap = SWEEP_GAP + SWEEP_GAP_PER_JOB * sizes.len() as u64 + SWEEP_GAP_PER_HOST * hosts as u64;
    if (disk.used > disk.budget && disk.used != used_at_last_sweep) || disk.is_pressed() { gap / 8 } else { gap }
}

/// All that may be dropped: first the cache, then what only a retry would need, and then logs and fetched results.
/// Within each of the three, the job that ended first goes first.
pub struct EvictionOrder(Vec<(JobId, Droppable)>);

impl EvictionOrder {
    pub fn new(now: Moment, stages: &Stages) -> Self {
        let mut order = Vec::new();
        for (&stored, &stage) in stages {
            if let (Stored::Cache(key), JobStage::Live(job)) = (stored, stage) {
                order.push((0, now, job, Droppable::Cache(key)));
            }
            let JobStage::Settled { job, at, is_complete, is_fetched } = stage else { continue };
            let turn = |what| match what {
                Droppable::Cache(_) => 0,
                Droppable::Leftovers(_) => 1,
                Droppable::Results(_) | Droppable::Logs => 2,
            };
            let mut add = |what| order.push((turn(what), at, job, what));
            match stored {
                Stored::Cache(key) => add(Droppable::Cache(key)),
                Stored::Files(key) => {
                    if !is_complete {
                        add(Droppable::Leftovers(key));
                    }
                    if is_fetched {
                        add(Droppable::Results(key));
                    }
                }
                Stored::Logs(_) if now - at >= READING_TIME => add(Droppable::Logs),
                Stored::Logs(_) => {}
            }
        }
        order.sort_unstable();
        Self(order.into_iter().map(|(.., job, what)| (job, what)).collect())
    }

    /// Calls `evict`, which gives the bytes that it freed, until the use is within the budget.
    pub fn keep_to_budget(&self, budget: Bytes, sizes: &Sizes, mut evict: impl FnMut(JobId, Droppable) -> Bytes) {
        let (mut used, mut logs) = (total(sizes, |_| true), total(sizes, |stored| matches!(stored, Stored::Logs(_))));
        for &(job, what) in &self.0 {
            if used > budget && (what != Droppable::Logs || logs.0 > budget.0 / LOGS_SHARE) {
                let freed = evict(job, what);
                used = used - freed;
                if what == Droppable::Logs {
                    logs = logs - freed;
                }
            }
        }
    }

    /// What may be dropped when the file system is full. Logs are not.
    pub fn files(&self) -> impl Iterator<Item = (JobId, Droppable)> {
        self.0.iter().copied().filter(|&(_, what)| what != Droppable::Logs)
    }

    /// The most of `wanted` that could be free once all of [`Self::files`] are dropped. Nothing goes for a lost cause.
    pub fn reachable_goal(&self, free: Bytes, sizes: &Sizes, wanted: &[Bytes]) -> Bytes {
        let stored = |(_, what)| match what {
            Droppable::Leftovers(key) | Droppable::Results(key) => Some(Stored::Files(key)),
            Droppable::Cache(key) => Some(Stored::Cache(key)),
            Droppable::Logs => None,
        };
        let droppable: BTreeSet<_> = self.files().filter_map(stored).collect();
        let at_best = free + total(sizes, |stored| droppable.contains(stored));
        wanted.iter().copied().filter(|&goal| goal <= at_best).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Five jobs, each with 100 bytes of files and 10 of logs.
    fn disk() -> (EvictionOrder, Sizes) {
        let at = |secs| Moment(0) + Micros::from_secs(secs);
        let settled = |job, secs, is_complete, is_fetched| JobStage::Settled {
            job: JobId(job),
            at: at(secs),
            is_complete,
            is_fetched,
        };
        let stages = [
            JobStage::Live(JobId(0)),
            settled(1, 20, false, false),
            settled(2, 10, true, false),
            settled(3, 990, true, true),
            JobStage::Unknown,
        ];
        let both = |(job, stage)| [(Stored::Files(JobKey(job)), stage), (Stored::Logs(JobId(job)), stage)];
        let stages: Stages = (0..).zip(stages).flat_map(both).collect();
        let size = |&stored: &Stored| (stored, Bytes(if matches!(stored, Stored::Logs(_)) { 10 } else { 100 }));
        (EvictionOrder::new(at(1_000), &stages), stages.keys().map(size).collect())
    }

    fn evicted(budget: u64) -> Vec<(u64, Droppable)> {
        let ((order, sizes), mut evicted) = (disk(), Vec::new());
        order.keep_to_budget(Bytes(budget), &sizes, |job, what| {
            evicted.push((job.0, what));
            Bytes(if what == Droppable::Logs { 10 } else { 100 })
        });
        evicted
    }

    const LEFTOVERS: (u64, Droppable) = (1, Droppable::Leftovers(JobKey(1)));
    const RESULTS: (u64, Droppable) = (3, Droppable::Results(JobKey(3)));

    #[test]
    fn leftovers_go_first_then_the_oldest_and_never_results_that_nobody_has_fetched() {
        assert_eq!(evicted(0), [LEFTOVERS, (2, Droppable::Logs), (1, Droppable::Logs), RESULTS]);
    }

    #[test]
    fn eviction_stops_at_the_budget_and_leaves_logs_their_tenth() {
        assert_eq!(evicted(550), []);
        assert_eq!(evicted(450), [LEFTOVERS]);
        assert_eq!(evicted(400), [LEFTOVERS, (2, Droppable::Logs), RESULTS]);
    }

    #[test]
    fn the_cache_goes_before_all_else_even_that_of_a_job_that_runs() {
        let settled = JobStage::Settled { job: JobId(1), at: Moment(0), is_complete: false, is_fetched: false };
        let [old, new] = [1, 2].map(JobKey);
        let stages = [
            (Stored::Files(old), settled),
            (Stored::Cache(old), settled),
            (Stored::Cache(new), JobStage::Live(JobId(2))),
        ];
        let order = Vec::from_iter(EvictionOrder::new(Moment(9), &stages.into()).files().map(|(_, what)| what));
        assert_eq!(order, [Droppable::Cache(old), Droppable::Cache(new), Droppable::Leftovers(old)]);
    }

    #[test]
    fn room_that_cannot_be_had_is_not_aimed_at() {
        let (order, sizes) = disk();
        assert_eq!(order.reachable_goal(Bytes(5), &sizes, &[50, 205, 206].map(Bytes)), Bytes(205));
    }
}
