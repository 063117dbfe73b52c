mod forecasts;
mod large;
mod sharing;

use apollo_shared::model::ids::TaskId;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Groups;
use apollo_shared::model::time::Micros;
use apollo_shared::tuning::{Locality, Tuning};
use clap::ValueEnum;
use proptest::prelude::*;

use crate::workloads::mixes::{self, Mix};
use crate::workloads::scenarios;
use crate::world::{Event, Run, World};
use crate::*;

fn mix(mix: Mix, count: u32, load: f64, setup: &Setup) -> Vec<Job> {
    let mut jobs = mixes::jobs(mix, count, setup.capacity.cpus, setup.seed).unwrap();
    fit_load(&mut jobs, load, setup.cpus()).unwrap();
    jobs
}

fn job(text: &str) -> Job {
    Job::from_toml(text, |step| step.estimate.unwrap()).unwrap()
}

fn run(setup: &Setup, jobs: &[Job]) -> Outcome {
    simulate(setup, jobs, None).unwrap()
}

fn job_time(setup: &Setup, jobs: &[Job]) -> f64 {
    run(setup, jobs).mean_job_time().secs_f64()
}

fn with(setup: &Setup, change: impl FnOnce(&mut Tuning)) -> Setup {
    let mut setup = *setup;
    change(&mut setup.tuning);
    setup
}

/// What the checkers say of a policy that does `act` when a job of two chained tasks arrives, and `then` at an exit.
fn fault(act: impl Fn(&mut World<()>, [Run; 2]), then: impl Fn(&mut World<()>, [Run; 2])) -> String {
    let jobs = [job("defaults.estimate = '1s'\nstep = { make.out.f = 'f', read.in.f = 'f' }")];
    let setup = Setup::new(2, 1);
    let mut world = World::new(&setup, &jobs, None);
    let runs = [0, 1].map(|task| Run { job: 0, task: TaskId(task), host: task as usize, need: setup.capacity });
    while let Some(event) = world.next() {
        if let Event::Arrival(..) = event { act(&mut world, runs) } else { then(&mut world, runs) }
    }
    format!("{:#}", world.finish().unwrap_err())
}

#[test]
fn each_checker_catches_its_fault() {
    let make = |world: &mut World<()>, [make, _]: [Run; 2]| _ = world.start(make, Default::default(), ());
    let read = |world: &mut World<()>, [_, read]: [Run; 2]| _ = world.start(read, Default::default(), ());
    let accept = |world: &mut World<()>, _| world.accept(0, TaskId(0), 0);
    let faults = [
        (fault(|world, runs| (0..2).for_each(|_| make(world, runs)), |_, _| {}), "over capacity"),
        (fault(read, |_, _| {}), "before a task that it needs had ended"),
        (fault(make, read), "before its inputs were there"),
        (fault(accept, |_, _| {}), "never made"),
        (fault(make, |world, runs| (0..2).for_each(|_| accept(world, runs))), "two results"),
        (fault(make, |world, _| world.end_job(0)), "no result for 2 tasks"),
        (fault(make, accept), "never ended"),
    ];
    faults.iter().for_each(|(found, expected)| assert!(found.contains(expected), "{found}"));
}

#[test]
fn a_far_host_is_kept_busy_with_short_tasks_and_gets_none_of_a_chain() {
    let far = Setup { delay: Micros::from_millis(80), ..Setup::new(2, 2) };
    let array = job("axes.i.range = '1-2000'\nstep.nap = { each = 'i', estimate = '50ms' }");
    assert!(job_time(&far, &[array]) < 1.1 * 25.0);
    let link = |number: u32| format!("step.s{} = {{ after = ['s{number}'] }}\n", number + 1);
    let chain = job(&format!("defaults.estimate = '50ms'\nstep.s0 = {{}}\n{}", String::from_iter((0..99).map(link))));
    assert!(job_time(&far, &[chain]) < 1.2 * 5.0);
}

#[test]
fn a_task_leaves_its_data_only_when_that_ends_it_sooner() {
    let text = |queue| {
        format!(
            "step.make = {{ on.name = 'h1', out.f = 'f', estimate = '1s' }}
        step.busy = {{ on.name = 'h1', after = ['make'], estimate = '{queue}s' }}
        step.tail = {{ on.name = 'h3', after = ['busy'], estimate = '30s' }}
        step.read = {{ in.f = 'f', estimate = '20s' }}"
        )
    };
    let moved = |queue| run(&Setup::new(3, 1), &[Job { other_size: Bytes(1_250_000_000), ..job(&text(queue)) }]).moved;
    assert_eq!((moved(30), moved(5)), (Bytes(1_250_000_000), Bytes::ZERO));
}

#[test]
fn short_jobs_do_as_well_as_under_the_oracle_and_better_than_under_the_rest() {
    let setup = Setup::new(8, 4);
    let jobs = mix(Mix::Short, 150, 0.9, &setup);
    let time = |policy| job_time(&Setup { policy, ..setup }, &jobs);
    let ours = time(Policy::Apollo);
    assert!(ours < 1.1 * time(Policy::Oracle));
    for policy in [Policy::Central, Policy::Sparrow, Policy::Omega, Policy::Mesos, Policy::Apollo2014] {
        assert!(ours < time(policy), "{policy}");
    }
}

#[test]
fn weighing_transfers_beats_both_staying_and_ignoring_them() {
    let setup = Setup::new(8, 4);
    let jobs = mix(Mix::Data, 12, 0.6, &setup);
    let time = |locality| job_time(&with(&setup, |tuning| tuning.locality = locality), &jobs);
    assert!(time(Locality::Weighed) < 0.9 * time(Locality::Always).min(time(Locality::Ignored)));
}

#[test]
fn matching_by_regret_moves_less_than_picking_in_order() {
    let setup = Setup::new(8, 4);
    let jobs = [scenarios::matching_problem(&setup).unwrap().job];
    assert!(run(&setup, &jobs).moved < run(&with(&setup, |tuning| tuning.regret = false), &jobs).moved);
}

#[test]
fn bouncing_repairs_the_collisions_of_a_burst() {
    let setup = Setup::new(8, 4);
    let jobs = scenarios::bursts(&setup, 4).unwrap();
    let outcome = run(&setup, &jobs);
    assert!(outcome.accuracy.corrections.bounced > 0);
    assert!(outcome.mean_job_time().secs_f64() < job_time(&with(&setup, |tuning| tuning.bounce = false), &jobs));
}

/// `wide` reserves the host that should be empty after 40 s, but the other is after 5 s.
#[test]
fn a_reserved_task_is_recalled_when_a_better_host_appears() {
    let mut tenants =
        job("step.a = { on.name = 'h1', estimate = '40s' }\nstep.b = { on.name = 'h2', cpus = 2, estimate = '90s' }");
    tenants.runtimes[1] = Micros::from_secs(5);
    let jobs = [tenants, Job { arrival: Micros::from_secs(1), ..job("step.wide = { cpus = 2, estimate = '10s' }") }];
    let setup = Setup::new(2, 2);
    let outcome = run(&setup, &jobs);
    assert_eq!((outcome.accuracy.corrections.recalled, outcome.job_times[1].0 / 1_000_000), (1, 14));
    assert_eq!(run(&with(&setup, |tuning| tuning.recall = false), &jobs).job_times[1].0 / 1_000_000, 49);
}

#[test]
fn only_sandboxed_stragglers_are_duplicated() {
    let setup = Setup { slow_hosts: (0.1, 5.0), ..Setup::new(10, 2) };
    let [safe, in_place] = [true, false].map(|sandboxed| run(&setup, &scenarios::array(60, sandboxed, 1).unwrap()));
    assert_eq!([&safe, &in_place].map(|outcome| outcome.accuracy.corrections.duplicated), [2, 0]);
    assert!(safe.makespan < in_place.makespan && safe.extra_work < 0.03, "{safe:?} {in_place:?}");
}

#[test]
fn a_slow_host_is_found_out_and_kept_from_the_next_job() {
    let setup = Setup { slow_hosts: (0.25, 5.0), ..Setup::new(4, 4) };
    let next = Job { arrival: Micros::from_secs(200), ..scenarios::array(12, false, 2).unwrap().remove(0) };
    let jobs = [scenarios::array(64, false, 1).unwrap().remove(0), next];
    assert!(run(&setup, &jobs).job_times[1] < Micros::from_secs(12));
}

#[test]
fn a_whole_host_task_is_overtaken_only_for_a_time_in_proportion_to_its_size() {
    let setup = Setup::new(2, 4);
    let outcome = run(&setup, &scenarios::wide_among_small(&setup, 240).unwrap());
    assert!(outcome.job_times[0] < Micros::from_secs(175), "{}", outcome.job_times[0]);
}

#[test]
fn priority_goes_before_least_work_and_that_before_age() {
    let at = |secs, text: &str| Job { arrival: Micros::from_secs(secs), ..job(text) };
    let jobs = [
        at(0, "step.first.estimate = '10s'"),
        at(1, "step.long.estimate = '30s'"),
        at(2, "step.short.estimate = '5s'"),
        at(3, "priority = 1\nstep.urgent.estimate = '20s'"),
    ];
    let ends = run(&Setup::new(1, 1), &jobs)
        .job_times
        .into_iter()
        .zip(&jobs)
        .map(|(time, job)| (time + job.arrival).0 / 1_000_000);
    assert_eq!(ends.collect::<Vec<_>>(), [10, 65, 35, 30]);
}

#[test]
fn forecasts_for_tasks_that_wait_are_far_better_than_predicting_none() {
    let setup = Setup::new(4, 8);
    let found = run(&setup, &mix(Mix::Widths, 150, 0.8, &setup)).accuracy;
    assert!(found.waited.count > 50 && found.waited.mean_ms < found.mean_waited_ms / 2.0, "{found:?}");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn every_policy_passes_the_checkers_on_any_cluster(
        policy in prop_oneof![Just(Policy::Apollo), proptest::sample::select(Policy::value_variants())],
        kind in proptest::sample::select(Mix::value_variants()),
        (hosts, cpus, rack, delay) in (1..6u32, 1..5u32, 1..4u32, 0..20_000u64),
        switches: [bool; 6],
        seed: u64,
    ) {
        let [bounce, requeue, recall, duplicate, matrix, regret] = switches;
        let tuning = Tuning { bounce, requeue, recall, duplicate, matrix, regret, ..Tuning::default() };
        let (racks, delay) = (Some((rack, Bytes::mib(100))), Micros(delay));
        let setup = Setup { policy, tuning, racks, delay, slow_hosts: (0.3, 4.0), seed, ..Setup::new(hosts, cpus) };
        let mut jobs = mix(kind, 3, 2.0, &setup);
        jobs[0].spoil_estimates(5.0, &mut fastrand::Rng::with_seed(seed)).unwrap();
        let outcome = run(&setup, &jobs);
        prop_assert!(outcome.makespan >= outcome.lower_bound && outcome.utilization <= 1.0);
    }
}
