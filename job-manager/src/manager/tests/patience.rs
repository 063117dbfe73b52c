//! How long the manager waits for a host that is out of touch, and what it does when the host comes back.

use apollo_shared::model::ids::{HostId, LeaseGeneration};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::Ending;
use apollo_shared::wire::forecast::Outline;

use super::harness::{Harness, SUCCESS};
use super::{CHAIN, SINGLE};
use crate::graph::Phase;

const SANDBOXED: &str = "step.a.out.made = 'a.txt'";

/// A job whose one task has run on host 1 for this long.
fn running_for(secs: u64, steps: &str) -> Harness {
    let mut job = Harness::new(2, steps);
    job.expect(&["1: dispatch a"]);
    job.start(1, "a").record();
    job.wait(secs);
    job
}

#[test]
fn a_lost_host_is_waited_for_a_tenth_of_the_time_that_its_task_had_run_and_ten_minutes_at_most() {
    // A host that is declared lost has been silent for 12 s.
    for (had_run, patience) in [(200, 20), (36_000, 600)] {
        let mut job = running_for(had_run + 12, SINGLE);
        assert_eq!(job.lose(1).record().progress.awaited, Some(HostId(1)));
        job.wait(patience - 13).expect(&[]);
        job.wait(1).expect(&["1: supersede a"]);
    }
}

#[test]
fn a_frozen_task_goes_on_only_once_the_ledger_has_its_new_lease_generation() {
    let mut job = running_for(300, SINGLE);
    job.lose(1).come_back(1).expect(&["1: adopt"]);
    job.holding(1, &["a"]).record();
    job.expect(&["1: renew a to 1"]);
    assert_eq!(job.stored("a").attempts[0].info.lease_generation, LeaseGeneration(1));
    assert_eq!(job.wait(600).phase("a"), Phase::Running);
}

#[test]
fn a_short_task_outlives_a_restart_of_its_daemon_unless_the_host_has_lost_it() {
    let mut job = running_for(1, SINGLE);
    job.come_back(1).expect(&["1: adopt"]);
    job.holding(1, &["a"]).record();
    job.expect(&["1: renew a to 1"]);
    job.come_back(1).expect(&["1: adopt"]);
    job.holding(1, &[]).expect(&["1: supersede a"]);
}

#[test]
fn a_frozen_task_that_the_ledger_never_knew_of_is_not_renewed() {
    let mut job = Harness::new(2, SINGLE);
    job.expect(&["1: dispatch a"]);
    job.cluster.host(1).record.lease_generation.0 += 1;
    job.take_over().expect(&["1: adopt", "2: adopt"]);
    job.holding(1, &["a"]).expect(&["1: supersede a"]);
    job.holding(2, &[]).expect(&["2: dispatch a"]);
}

#[test]
fn a_cancelled_job_does_not_wait_for_a_lost_host() {
    let mut job = running_for(36_000, SINGLE);
    job.lose(1).input(|manager, _| manager.on_cancel()).expect(&["1: stop"]);
    job.wait(1).expect(&["1: supersede a"]);
    assert!(job.manager.is_ending());
}

#[test]
fn a_long_sandboxed_task_is_duplicated_only_after_a_longer_silence() {
    let mut job = running_for(200, SANDBOXED);
    job.cluster.host(1).silence = Micros::from_secs(15);
    job.wait(1).expect(&[]);
    job.cluster.host(1).silence = Micros::from_secs(21);
    job.wait(1).expect(&["2: dispatch a"]);
}

#[test]
fn a_sandboxed_attempt_that_comes_back_before_its_copy_has_finished_still_counts() {
    let mut job = running_for(5, SANDBOXED);
    job.go_down(1).expect(&["2: dispatch a"]);
    job.start(2, "a").wait(1).come_back(1).expect(&["1: adopt"]);
    job.holding_since(1, &["a"], Micros::from_secs(6)).expect(&["2: supersede a"]);
    job.finish(1, "a", SUCCESS).expect(&["2: keep a.txt", "2: keep a.txt"]);
    let endings = Vec::from_iter(job.record().tasks[0].attempts.iter().map(|attempt| attempt.ending.clone()));
    job.expect(&["1: recorded a"]);
    assert_eq!(endings, [Some(SUCCESS), Some(Ending::Superseded)]);
}

/// The host, age and time to the start of each attempt that a forecast is told of, once `host` is overdue by so long.
fn placed_when_silent(mut job: Harness, host: u32, secs: u64) -> Vec<(u32, f64, f64)> {
    let mut outline = Outline::default();
    job.cluster.host(host).silence = Micros::from_secs(secs);
    job.input(|manager, cx| outline = manager.outline(cx)).take_sent();
    assert_eq!(outline.slices[0].unplaced, u32::from(outline.placed.is_empty()));
    outline.placed.iter().map(|placed| (placed.host.0, placed.age.secs_f64(), placed.start_in.secs_f64())).collect()
}

#[test]
fn a_forecast_has_a_silent_hosts_task_start_again_once_it_is_not_worth_waiting_for() {
    let placed = |had_run, overdue, steps| placed_when_silent(running_for(had_run, steps), 1, overdue);
    assert_eq!(placed(10, 0, SINGLE), [(1, 10.0, 0.0)]);
    assert_eq!(placed(100, 5, SINGLE), [(1, 100.0, 0.0)]);
    assert_eq!(placed(10, 5, SINGLE), [(1, 0.0, 5.0)]);
    assert_eq!(placed(10, 5, "step.a = { sandbox = true, max_parallel = 1 }"), [(1, 0.0, 3.0)]);
    assert_eq!(placed(10, 5, SANDBOXED), []);
}

#[test]
fn a_forecast_goes_by_the_first_attempt_if_the_host_of_its_duplicate_is_silent() {
    let mut job = running_for(0, CHAIN);
    job.wait(17).expect(&["2: dispatch a"]);
    assert_eq!(placed_when_silent(job, 2, 5), [(1, 17.0, 0.0)]);
}

#[test]
fn a_forecast_never_has_a_once_task_start_again() {
    let mut job = Harness::new(2, "step.a.once = true");
    job.record();
    job.expect(&["1: dispatch a"]);
    job.start(1, "a").wait(10);
    assert_eq!(placed_when_silent(job, 1, 5), [(1, 10.0, 0.0)]);
}
