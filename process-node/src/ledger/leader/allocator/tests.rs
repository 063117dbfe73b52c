use apollo_shared::model::ids::Epoch;
use apollo_shared::model::sharing::{Group, JobRank};
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn cpus(count: u32) -> Resources {
    Resources::new(MilliCpus::whole(count), Bytes::ZERO)
}

fn allocator(quotas: &[(&str, u32)], cluster: u32) -> QuotaAllocator {
    let group =
        |&(name, count): &(&str, u32)| (name.into(), Group { cpus: Some(cpus(count).cpus), ..Group::default() });
    let mut allocator = QuotaAllocator::default();
    allocator.set_quotas(quotas.iter().map(group).collect(), cpus(cluster));
    allocator
}

/// A job on a host of its own. The lower its number, the higher its rank.
struct Job {
    demand: Demand,
    allowed: Moment,
}

impl Job {
    fn new(number: u64, group: &str, wanted: u32, unit: u32) -> Self {
        let demand = Demand {
            epoch: Epoch(1),
            group: Some(group.into()),
            job_rank: JobRank { job: JobId(number), ..JobRank::default() },
            tokens: Resources::NONE,
            used: ByClass::default(),
            loaned: Resources::NONE,
            wants_loan: false,
            yielding: Resources::NONE,
            for_good: Resources::NONE,
            is_lasting: true,
            wanted: cpus(wanted),
            wanted_in_all: cpus(wanted),
            unit: cpus(unit),
            may_grow: false,
        };
        Self { demand, allowed: Moment(0) }
    }

    fn ask(&self, allocator: &mut QuotaAllocator, secs: u64) -> (Moment, TokenLimit) {
        let (host, asked) = (HostId(self.demand.job_rank.job.0 as u32), Moment(secs * 1_000_000));
        let (demands, allowed) = (vec![self.demand.clone()], self.allowed);
        let renewal = Renewal {
            is_calm: false,
            is_spared: false,
            activity: None,
            host,
            boot: Boot(1),
            voter_id: None,
            lease_generation: None,
            asked,
            managers: 1,
            jobs: Vec::new(),
            demands,
            allowed,
        };
        (asked, allocator.lend(asked, &renewal, true)[0].token_limit.unwrap())
    }

    fn renew(&mut self, allocator: &mut QuotaAllocator, secs: u64) -> u32 {
        let (asked, token_limit) = self.ask(allocator, secs);
        (self.allowed, self.demand.tokens) = (asked, token_limit.tokens);
        token_limit.tokens.cpus.0 / 1_000
    }
}

fn settled<const N: usize>(mut allocator: QuotaAllocator, mut jobs: [Job; N]) -> [u32; N] {
    (1..5).map(|secs| jobs.each_mut().map(|job| job.renew(&mut allocator, secs))).fold([0; N], |_, tokens| tokens)
}

#[test]
fn quotas_shrink_in_proportion_once_the_hosts_have_less_than_was_promised() {
    let tokens = |cluster| {
        settled(
            allocator(&[("a", 8), ("b", 4)], cluster),
            [(1, "a"), (2, "b"), (3, "c")].map(|(job, group)| Job::new(job, group, 99, 1)),
        )
    };
    assert_eq!([tokens(16), tokens(12), tokens(6)], [[8, 4, 4], [8, 4, 0], [4, 2, 0]]);
}

#[test]
fn groups_without_a_quota_share_the_rest_evenly_and_in_whole_tasks() {
    let jobs = |unit| [(1, "x"), (2, "x"), (3, "y")].map(|(job, group)| Job::new(job, group, 99, unit));
    assert_eq!(settled(allocator(&[("a", 2)], 10), jobs(1)), [4, 0, 4]);
    assert_eq!(settled(allocator(&[("a", 2)], 10), jobs(5)), [8, 0, 0]);
}

#[test]
fn a_better_job_gets_tokens_as_the_running_tasks_of_a_worse_one_end_and_takes_none_from_them() {
    let (allocator, mut worse, mut better) =
        (&mut allocator(&[("a", 4)], 8), Job::new(2, "a", 99, 1), Job::new(1, "a", 99, 1));
    assert_eq!(worse.renew(allocator, 1), 4);
    worse.demand.used.regular = cpus(3);
    assert_eq!(
        [better.renew(allocator, 2), worse.renew(allocator, 3), worse.renew(allocator, 4), better.renew(allocator, 5)],
        [0, 0, 0, 1]
    );
    assert_eq!(worse.ask(allocator, 6).1.kept, Resources::UNLIMITED);
}

#[test]
fn a_quota_that_shrinks_takes_only_the_excess_and_only_from_tasks_that_can_yield() {
    for (worse_can_yield, kept) in [(true, [4, 1]), (false, [1, 4])] {
        let (allocator, mut jobs) = (&mut allocator(&[("a", 5)], 20), [1, 2].map(|job| Job::new(job, "a", 99, 1)));
        for (job, can_yield) in jobs.iter_mut().zip([true, worse_can_yield]) {
            (job.demand.used.regular, job.demand.yielding) = (cpus(4), cpus(if can_yield { 4 } else { 0 }));
            job.renew(allocator, 1);
        }
        assert_eq!(jobs.map(|job| job.ask(allocator, 2).1.kept.cpus.0.min(4_000) / 1_000), kept);
    }
}

proptest! {
    #[test]
    fn whichever_answers_are_lost_jobs_never_go_by_more_than_the_quota(steps in vec((0..4usize, 0..9u32, any::<bool>(), any::<bool>()), 1..60)) {
        let (mut allocator, mut jobs) = (allocator(&[("a", 6)], 20), [1, 2, 3, 4].map(|job| Job::new(job, "a", 0, 1)));
        let mut delayed = [None; 4];
        for (secs, (job, wanted, may_grow, is_delayed)) in (1..).zip(steps) {
            (jobs[job].demand.wanted, jobs[job].demand.may_grow) = (cpus(wanted), may_grow);
            let answer = jobs[job].ask(&mut allocator, secs);
            let arrived = if is_delayed { delayed[job].replace(answer) } else { Some(answer) };
            if let Some((asked, token_limit)) = arrived.filter(|&(asked, _)| asked > jobs[job].allowed) {
                (jobs[job].allowed, jobs[job].demand.tokens) = (asked, token_limit.tokens);
            }
            prop_assert!(jobs.iter().map(|job| job.demand.tokens.cpus.0).sum::<u32>() <= 6_000);
        }
    }
}
