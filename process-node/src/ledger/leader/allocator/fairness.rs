//! Computes each job's target number of tokens, and how much of its group's use counts against its share.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::ByClass;
use apollo_shared::model::time::Micros;
use apollo_shared::wire::peer::quota::Demand;

use super::{Borrower, Buckets, finite};

/// How long a group that gets nothing takes to earn the largest [`credit`].
const CREDIT_TIME: Micros = Micros::from_millis(400);

/// One group's jobs, the highest-ranked first.
pub(super) struct GroupJobs<'a> {
    pub group: String,
    weight: f64,
    pub jobs: Vec<&'a mut Borrower>,
    /// The position of the first job that could use more tokens.
    next: usize,
    given: Resources,
}

/// Sets the jobs' targets by weighted dominant-resource fairness: the group with the least share is served next. Jobs
/// are served in whole tasks, or two jobs could each get half of what one task needs.
pub(super) fn fill(groups: &mut [GroupJobs], mut buckets: Buckets, cluster: Resources) {
    for own in groups.iter_mut() {
        for job in &mut own.jobs {
            job.target = job.demand.for_good.least(job.spent());
            buckets.take(&own.group, job.target);
            own.given += job.target;
        }
    }
    let sharers = groups.iter().filter(|own| buckets.is_shared(&own.group)).count() as u64;
    let mut turns: BinaryHeap<_> =
        groups.iter().enumerate().map(|(position, own)| Reverse((own.share(cluster), position))).collect();
    while let Some(Reverse((_, position))) = turns.pop() {
        let own = &mut groups[position];
        let Some(job) = own.jobs.get_mut(own.next) else { continue };
        let (left, missing, unit) = (buckets.left(&own.group), job.demand.wanted - job.target, job.demand.unit);
        // Handing out a small part of the remainder each turn is as fair as one task a turn, and takes far fewer turns.
        let parts = if sharers > 1 && buckets.is_shared(&own.group) { 8 * sharers } else { 1 };
        let more = unit.times((left.slots(unit) / parts).max(1)).least(missing);
        if more.cpus > MilliCpus(0) && left.covers(more) {
            buckets.take(&own.group, more);
            job.target += more;
            own.given += more;
        } else {
            own.next += 1;
        }
        turns.push(Reverse((own.share(cluster), position)));
    }
    // The remainder is less than a job's usual task, but its tasks of other sizes may fit in it.
    for own in groups.iter_mut() {
        for job in own.jobs.iter_mut().filter(|job| job.target != Resources::NONE) {
            let remainder = (job.demand.wanted - job.target).least(buckets.left(&own.group));
            buckets.take(&own.group, remainder);
            job.target += remainder;
        }
    }
    // Jobs whose demand may grow get half of the unwanted tokens. The other half stays free for new jobs.
    for own in groups {
        let mut growing: Vec<_> = own.jobs.iter_mut().filter(|job| job.demand.may_grow).collect();
        let (left, parts) = (finite(buckets.left(&own.group)), 2 * growing.len().max(1) as u32);
        let spare = Resources::new(MilliCpus(left.cpus.0 / parts), Bytes(left.mem.0 / u64::from(parts)));
        for job in &mut growing {
            buckets.take(&own.group, spare);
            job.target += spare;
        }
    }
}

/// Updates each group's credit, from -1 to 1. A job of short tasks may end before its group's next job hears of it, so a
/// stream of such jobs would get too little. A group that is behind the others which want more earns credit, and its short
/// jobs count for that fraction less. A group that is ahead loses credit, and then its lower-ranked jobs count too.
pub(super) fn credit(
    groups: &[GroupJobs],
    before: &BTreeMap<String, f64>,
    cluster: Resources,
    span: Micros,
) -> BTreeMap<String, f64> {
    let share = |own: &GroupJobs| {
        let used: Resources = own.jobs.iter().map(|job| job.demand.used.total()).sum();
        let wants_more = !used.covers(own.jobs.iter().map(|job| job.demand.wanted_in_all).sum());
        wants_more.then(|| (own.group.clone(), used.dominant_share(cluster) / own.weight))
    };
    let shares: Vec<_> = groups.iter().filter_map(share).collect();
    let mean = (shares.iter().map(|(_, share)| share).sum::<f64>() / shares.len() as f64).max(1e-12);
    let adjusted = |(group, share): (String, f64)| {
        let change = (1.0 - share / mean) * (span.secs_f64() / CREDIT_TIME.secs_f64()).min(1.0);
        let credit = (before.get(&group).unwrap_or(&0.0) + change).clamp(-1.0, 1.0);
        (group, credit)
    };
    shares.into_iter().map(adjusted).collect()
}

impl<'a> GroupJobs<'a> {
    pub fn new(group: String, weight: f64, mut jobs: Vec<&'a mut Borrower>) -> Self {
        jobs.sort_by_key(|job| job.demand.job_rank);
        Self { group, weight, jobs, next: 0, given: Resources::NONE }
    }

    fn share(&self, cluster: Resources) -> u64 {
        (self.given.dominant_share(cluster) / self.weight * 1e9) as u64
    }

    /// Sets how much of the group's use counts against each job. Higher-ranked jobs count as if they had all that they
    /// want, so that no job overtakes them. Lower-ranked jobs count only for what they will not give up soon. A group
    /// thus gains nothing by submitting many jobs.
    pub fn count_others(&mut self, credit: f64) {
        let mut sum = ByClass::<Resources>::default();
        for job in &mut self.jobs {
            job.others = sum;
            let Demand { wanted, wanted_in_all, used, is_lasting, .. } = job.demand;
            let is_short_lived = !is_lasting && used.total() != Resources::NONE;
            let counted =
                |amount: Resources| if is_short_lived { amount.scaled(1.0 - credit.max(0.0)) } else { amount };
            sum.regular += counted(wanted.least(job.target).most(used.regular));
            sum.opportunistic += counted(wanted_in_all);
        }
        sum = ByClass::default();
        for job in self.jobs.iter_mut().rev() {
            job.others.regular += sum.regular;
            job.others.opportunistic += sum.opportunistic;
            let part = if job.demand.is_lasting { 1.0 } else { (-credit).max(0.0) };
            sum.regular += job.demand.used.regular.scaled(part);
            sum.opportunistic += job.demand.used.total().scaled(part);
        }
    }
}
