use apollo_shared::model::named::{Named, Units};
use apollo_shared::model::sharing::{Class, Group};

use super::*;
use crate::experiments::sharing::*;

fn at(secs: u64, job: Job) -> Job {
    Job { arrival: Micros::from_secs(secs), ..job }
}

#[test]
fn opportunistic_work_fills_the_cluster_and_costs_regular_jobs_next_to_nothing() {
    let found = filling(&Setup::new(3, 8), 20, true, false).unwrap();
    assert!(found.use_alone < 0.7 && found.cpu_use > 0.95 && found.slowdown < 1.02, "{found:?}");
    assert!(found.wasted > 0.0 && found.wasted < 0.05, "{found:?}");
}

#[test]
fn a_group_that_comes_to_a_full_cluster_has_its_quota_within_two_seconds() {
    assert!(arrival(&Setup::new(4, 4), 3).unwrap() < Micros::from_secs(2));
}

#[test]
fn managers_that_have_yet_to_hear_of_a_large_cluster_leave_no_task_queued_behind_a_collision() {
    for seed in 1..=3 {
        let small = Setup::new(12, 4);
        let setup = Setup { tuning: small.tuning.with_blocks_of(6), seed, ..small };
        assert!(arrival(&setup, 12).unwrap() < Micros::from_secs(2));
    }
}

#[test]
fn groups_get_their_weights_in_either_class_however_many_jobs_they_have() {
    for keys in ["", "class = 'opportunistic'"] {
        let rivals = [(1.0, 8), (2.0, 1), (3.0, 2)].map(|(weight, jobs)| Rival { weight, jobs, keys });
        let running = rivalry(&Setup::new(3, 8), &rivals, Micros::from_secs(4)).unwrap();
        assert!(
            running.iter().zip([4.0, 8.0, 12.0]).all(|(got, due)| (got / due - 1.0).abs() < 0.05),
            "{keys}: {running:?}"
        );
    }
}

/// From Ghodsi et al., NSDI 2011.
#[test]
fn the_textbook_example_of_dominant_resource_fairness_comes_out_right() {
    let rivals = ["cpus = 1\nmem = '4G'", "cpus = 3\nmem = '1G'"].map(|keys| Rival { weight: 1.0, jobs: 1, keys });
    let setup = Setup { capacity: Resources::new(MilliCpus::whole(9), Bytes(18 << 30)), ..Setup::new(1, 9) };
    let running = rivalry(&setup, &rivals, Micros::from_secs(10)).unwrap();
    assert!((running[0] - 3.0).abs() < 0.02 && (running[1] - 2.0).abs() < 0.02, "{running:?}");
}

#[test]
fn reclamation_carries_a_workload_on_fewer_hosts() {
    let hosts = |reclaim| compaction(&with(&Setup::new(6, 16), |tuning| tuning.reclaim = reclaim)).unwrap();
    assert!(hosts(true) < hosts(false));
}

#[test]
fn a_freed_token_goes_to_the_most_critical_task_in_place() {
    let groups = Groups::from([("a".into(), quota(1.0))]);
    let first = job("group = 'a'\nstep.first.estimate = '5s'");
    let second = job(
        "group = 'a'\nstep = { idle.estimate = '20s', head = { estimate = '10s', mem = '1G' }, tail = { after = ['head'], estimate = '20s' } }",
    );
    let segments =
        simulate_groups(&Setup::new(1, 4), &groups, &[first, at(1, second)], Micros::from_secs(8)).unwrap().segments;
    let regular: Vec<_> =
        segments.iter().filter(|segment| segment.job == 1 && segment.class == Class::Regular).collect();
    assert_eq!(
        regular.iter().map(|segment| (segment.need.mem, segment.from.millis() / 1_000)).collect::<Vec<_>>(),
        [(Bytes(1 << 30), 5)]
    );
    assert!(segments.iter().all(|segment| !segment.is_wasted));
}

#[test]
fn a_task_that_is_killed_again_and_again_ends_all_the_same() {
    let mut jobs = vec![job("step.long = { class = 'opportunistic', mem = '3G', estimate = '10s' }")];
    jobs.extend((1..40).map(|number| at(5 * number, job("step.short = { mem = '3G', estimate = '1s' }"))));
    let outcome = run(&Setup::new(1, 1), &jobs);
    assert!(outcome.job_times[0] < Micros::from_secs(30) && outcome.accuracy.corrections.preempted == 3, "{outcome:?}");
}

#[test]
fn starved_jobs_with_no_tokens_all_end_and_take_promised_room_one_task_at_a_time() {
    let filler = job("step.long = { mem = '3G', estimate = '10s' }");
    let mut jobs = vec![filler; 3];
    jobs.extend(
        (1..30).map(|number| at(4 * number, job("group = 'a'\nstep.short = { mem = '12G', estimate = '1s' }"))),
    );
    let outcome =
        simulate_groups(&Setup::new(1, 3), &Groups::from([("a".into(), quota(3.0))]), &jobs, Micros::MAX).unwrap();
    assert!(outcome.job_times[..3].iter().all(|&time| time < Micros::from_secs(80)), "{:?}", outcome.job_times);
    let mut loans: Vec<_> =
        outcome.segments.iter().filter(|segment| segment.job < 3 && segment.class == Class::Regular).collect();
    loans.sort_by_key(|segment| segment.from);
    assert!(loans.len() == 3 && loans.is_sorted_by(|first, next| first.to <= next.from), "{loans:?}");
}

#[test]
fn a_job_of_mixed_sizes_gets_tokens_that_its_tasks_fit() {
    let groups = Groups::from([("a".into(), Group { mem: Some(Bytes(4 << 30)), ..quota(2.0) })]);
    for (steps, secs) in [
        ("step = { x = { cpus = 1, mem = '4G' }, y = { cpus = 2, mem = '3G' } }", 21),
        ("axes.i.range = '1-9'\nstep = { x = { mem = '1G', estimate = '100s' }, y.each = ['i'] }", 101),
    ] {
        let jobs = [job(&format!("group = 'a'\ndefaults.class = 'regular'\ndefaults.estimate = '10s'\n{steps}"))];
        let took = simulate_groups(&Setup::new(1, 8), &groups, &jobs, Micros::from_secs(secs)).unwrap().job_times[0];
        assert!(took > Micros::ZERO, "{steps}");
    }
}

#[test]
fn a_job_that_has_no_room_for_its_tokens_leaves_them_to_the_next() {
    let jobs = [
        job(
            "group = 'a'\npriority = 1\naxes.i.range = '1-20'\nstep.x = { each = ['i'], on.name = 'h1', estimate = '60s', class = 'regular' }",
        ),
        at(5, job("group = 'a'\nstep.y = { class = 'regular', estimate = '1s' }")),
    ];
    let outcome =
        simulate_groups(&Setup::new(2, 2), &Groups::from([("a".into(), quota(4.0))]), &jobs, Micros::from_secs(8));
    assert!(outcome.unwrap().job_times[1] > Micros::ZERO);
}

#[test]
fn a_task_that_stays_frozen_moves_to_a_host_with_room() {
    let jobs = [
        job("step.busy = { on.name = 'h2', estimate = '5s' }"),
        at(1, job("step.filler = { class = 'opportunistic', estimate = '10s' }")),
        at(2, job("step.long = { on.name = 'h1', estimate = '1000s' }")),
    ];
    assert!(run(&Setup::new(2, 1), &jobs).job_times[1] < Micros::from_secs(20));
}

#[test]
fn the_wait_for_a_gpu_is_forecast() {
    let usual = Setup::new(2, 8);
    let setup = Setup { capacity: Resources { named: Named::of([Units::whole(2)]), ..usual.capacity }, ..usual };
    for (gpus, waves) in [("1", 6.0), ("0.5", 3.0), ("0.6", 6.0), ("2", 12.0)] {
        let outcome = run(
            &setup,
            &[job(&format!("axes.i.range = '1-24'\nstep.fit = {{ each = ['i'], gpus = {gpus}, estimate = '10s' }}"))],
        );
        assert!((outcome.makespan.secs_f64() - 10.0 * waves).abs() < 0.5, "{gpus}: {}", outcome.makespan);
        assert!(outcome.accuracy.wait.p95_ms < 100, "{gpus}: {:?}", outcome.accuracy);
    }
}

#[test]
fn services_and_batch_work_need_fewer_hosts_together_than_apart() {
    let [together, services, batch] = crate::experiments::sharing::segregation(&Setup::new(12, 16)).unwrap();
    assert!(together < services + batch, "{together} against {services} + {batch}");
}
