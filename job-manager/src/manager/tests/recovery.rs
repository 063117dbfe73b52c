//! What the manager does when hosts, files or earlier managers are lost, and how it guards against that.

use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::HostId;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::Ending;

use super::cluster::FakeCluster;
use super::harness::{Harness, SUCCESS};
use super::{CHAIN, SINGLE};
use crate::graph::Phase;

#[test]
fn a_sandboxed_task_runs_again_as_soon_as_its_host_is_down() {
    let mut job = Harness::new(2, CHAIN);
    job.expect(&["1: dispatch a"]);
    job.start(1, "a").go_down(1).expect(&["2: dispatch a"]);
}

#[test]
fn a_task_in_place_runs_again_only_when_its_hosts_lease_has_run_out() {
    let mut job = Harness::new(2, SINGLE);
    job.expect(&["1: dispatch a"]);
    job.start(1, "a").go_down(1).expect(&[]);
    job.lose(1).expect(&["1: supersede a"]);
    // The ledger must know that the first attempt was given up, or a later manager might let it go on.
    assert_eq!(job.record().tasks[0].attempts[0].ending, Some(Ending::Lost));
    job.expect(&["2: dispatch a"]);
}

#[test]
fn a_once_task_fails_with_its_host() {
    let mut job = Harness::new(2, "step.a.once = true");
    job.record();
    job.expect(&["1: dispatch a"]);
    job.lose(1).expect(&["1: supersede a"]);
    assert_eq!(job.phase("a"), Phase::Failed);
}

#[test]
fn a_dispatch_that_was_lost_with_a_connection_is_sent_again() {
    let mut job = Harness::new(1, SINGLE);
    job.expect(&["1: dispatch a"]);
    job.input(|manager, cx| manager.on_reset(cx.now, HostId(1))).expect(&["1: adopt"]);
    job.holding(1, &[]).expect(&["1: supersede a", "1: dispatch a"]);
}

#[test]
fn a_new_manager_adopts_running_tasks_whether_they_were_recorded_or_not() {
    let mut job = Harness::new(2, "step = { a = {}, b = {} }");
    job.expect(&["1: dispatch a", "2: dispatch b"]);
    job.start(1, "a").record();
    job.start(2, "b").take_over().expect(&["1: adopt", "2: adopt"]);
    assert_eq!([job.phase("a"), job.phase("b")], [Phase::Running, Phase::Waiting]);
    assert_eq!(job.holding(1, &["a"]).holding(2, &["b"]).phase("b"), Phase::Running);
    assert!(job.finish(1, "a", SUCCESS).finish(2, "b", SUCCESS).manager.is_ending());
}

#[test]
fn a_new_manager_runs_no_finished_task_again() {
    let mut job = Harness::new(1, "step = { a = {}, b.after = ['a'] }");
    job.expect(&["1: dispatch a"]);
    job.finish(1, "a", SUCCESS).expect(&["1: dispatch b"]);
    job.record();
    job.expect(&["1: recorded a"]);
    job.take_over().expect(&["1: adopt"]);
    job.holding(1, &[]).expect(&["1: dispatch b"]);
}

#[test]
fn a_new_manager_parks_a_task_in_place_that_a_silent_host_may_be_running() {
    let mut job = Harness::new(2, SINGLE);
    job.expect(&["1: dispatch a"]);
    job.cluster.host(1).silence = Micros::from_secs(1);
    job.take_over().expect(&["1: adopt", "2: adopt"]);
    assert_eq!(job.holding(2, &[]).phase("a"), Phase::Parked);
    assert_eq!(job.record().progress.awaited, Some(HostId(1)));
    job.lose(1).expect(&["2: dispatch a"]);
}

#[test]
fn a_lost_input_is_rebuilt_while_its_reader_is_parked() {
    let mut job = Harness::new(2, CHAIN);
    job.expect(&["1: dispatch a"]);
    job.finish(1, "a", SUCCESS).expect(&["1: dispatch b"]);
    job.lose(1).expect(&["1: supersede b", "2: dispatch a"]);
    assert_eq!(job.phase("b"), Phase::Parked);
    job.finish(2, "a", SUCCESS).expect(&["2: dispatch b"]);
}

#[test]
fn a_task_runs_again_if_its_input_is_rebuilt_with_other_contents() {
    let last = "step.c = { after = ['b'], in.first = 'a.txt', out.made = 'c.txt' }";
    let mut job = Harness::new(2, &format!("{CHAIN}\n{last}"));
    job.expect(&["1: dispatch a"]);
    job.finish(1, "a", SUCCESS).expect(&["1: dispatch b"]);
    job.finish(1, "b", SUCCESS).expect(&["2: keep b.txt", "1: dispatch c"]);
    job.kept(2).lose(1).expect(&["1: supersede c", "2: dispatch a"]);
    job.finish(2, "a", SUCCESS).expect(&["2: dispatch b"]);
    job.record();
    job.expect(&["1: recorded a b", "2: recorded a"]);
    assert_eq!(job.stored("b").attempts[0].ending, Some(Ending::Superseded));
}

#[test]
fn a_job_ends_only_when_its_result_is_synced_on_two_hosts() {
    let mut job = Harness::new(2, "step.a.out.made = 'a.txt'");
    job.expect(&["1: dispatch a"]);
    // The task's end orders a copy, and so does the final check, which begins at once.
    job.finish(1, "a", SUCCESS).expect(&["2: keep a.txt", "2: keep a.txt"]);
    job.kept(2).expect(&["1: sync a.txt", "2: sync a.txt"]);
    assert!(!job.kept(1).manager.is_ending());
    assert_eq!(job.kept(2).record().end.unwrap().file_locations.holders, [[HostId(1), HostId(2)]]);
    job.expect(&["1: close", "2: close"]);
}

#[test]
fn an_input_is_unpinned_only_when_the_ledger_has_its_readers_success() {
    let mut job = Harness::new(1, CHAIN);
    job.expect(&["1: dispatch a"]);
    job.finish(1, "a", SUCCESS).expect(&["1: dispatch b"]);
    job.finish(1, "b", SUCCESS).expect(&["1: sync b.txt"]);
    job.record();
    job.expect(&["1: unpin", "1: recorded a b"]);
}

#[test]
fn a_job_ends_only_once_a_lasting_host_has_its_results() {
    let mut job = Harness::new(3, "step.a.out.made = 'a.txt'");
    job.expect(&["1: dispatch a"]);
    (1..=2).for_each(|host| job.cluster.host(host).record.profile.temporary = Some(Box::default()));
    job.go_down(3).finish(1, "a", SUCCESS).expect(&["2: keep a.txt", "2: keep a.txt"]);
    job.kept(2).wait(1).expect(&[]);
    assert_eq!(job.record().progress.awaited, Some(HostId(3)));
    (job.cluster.host(3).is_down, job.cluster.host(3).silence) = (false, Micros::ZERO);
    job.expect(&["1: recorded a"]);
    job.wait(1).expect(&["3: keep a.txt"]);
    job.kept(3).expect(&["1: sync a.txt", "2: sync a.txt", "3: sync a.txt"]);
}

#[test]
fn a_host_with_no_room_for_a_copy_that_it_lost_does_not_fail_the_results_that_only_it_has() {
    let mut job = Harness::new(2, "step = { a.out.made = 'a.txt', b = { after = ['a'], out.made = 'b.txt' } }");
    job.expect(&["1: dispatch a"]);
    job.finish(1, "a", SUCCESS).expect(&["2: keep a.txt", "1: dispatch b"]);
    job.kept(2).cluster.host(2).silence = Micros::from_secs(3);
    job.finish(1, "b", SUCCESS).expect(&["1: sync a.txt"]);
    assert_eq!(job.has_no_room(1).record().progress.awaited, Some(HostId(2)));
    job.expect(&["1: recorded a b"]);
    assert!(!job.manager.is_ending());
    assert_eq!([job.stored("a").holders.clone(), job.stored("b").holders.clone()], [[HostId(2)], [HostId(1)]]);
}

#[test]
fn a_task_that_left_nothing_is_forgotten_and_still_runs_again_if_its_input_changes() {
    let steps = "step.a = { out.made = 'a.txt' }\nstep.b = { in.first = 'a.txt' }
        step.c = { after = ['b'], in.first = 'a.txt', out.made = 'c.txt' }";
    let mut job = Harness::new(2, steps);
    job.expect(&["1: dispatch a"]);
    job.finish(1, "a", SUCCESS).expect(&["1: dispatch b"]);
    job.leave(1, "b", SUCCESS, Blob::NOTHING).expect(&["1: dispatch c"]);
    job.record();
    job.expect(&["1: recorded a b"]);
    assert_eq!(job.manager.job.tasks.record(job.task("b")), None);
    let first = job.stored("b").attempts[0].id;
    job.lose(1).expect(&["1: supersede c", "2: dispatch a"]);
    job.finish(2, "a", SUCCESS).expect(&["2: dispatch b"]);
    job.leave(2, "b", SUCCESS, Blob::NOTHING).expect(&["2: dispatch c"]);
    job.record();
    job.expect(&["2: recorded a b"]);
    let attempts = &job.stored("b").attempts;
    assert_eq!((attempts.len(), attempts[0].id, &attempts[0].ending), (2, first, &Some(Ending::Superseded)));
}

#[test]
fn a_new_manager_reads_few_records_of_a_large_step_and_goes_on_where_the_last_left_off() {
    let steps = "axes.i.range = '1-1000'\nstep = { a.each = ['i'], b = { each = ['i'], after = ['a'] } }";
    let mut job = Harness::new(1, steps);
    for i in 1..1_000 {
        assert_eq!(job.take_sent(), [format!("1: dispatch a[i={i}]")]);
        job.finish(1, &format!("a[i={i}]"), if i % 100 == 0 { Ending::Exited(1) } else { SUCCESS });
    }
    job.take_sent();
    job.record();
    job.take_sent();
    assert!(job.summarised.len() > 700, "{}", job.summarised.len());
    let counts = job.manager.job.tasks.graph().own_counts();
    job.take_over().expect(&["1: adopt"]);
    assert_eq!(job.manager.job.tasks.graph().own_counts(), counts);
    assert_eq!(job.manager.job.tasks.graph().backlog(), 1 + 990);
    assert_eq!(
        ["a[i=900]", "b[i=900]", "a[i=901]"].map(|task| job.phase(task)),
        [Phase::Failed, Phase::Skipped, Phase::Succeeded]
    );
    job.holding(1, &[]).expect(&["1: dispatch a[i=1000]"]);
}

#[test]
fn in_a_large_cluster_hosts_are_recorded_before_they_are_used_and_a_new_manager_asks_no_others() {
    let mut job = Harness::new(600, SINGLE);
    job.expect(&[]);
    assert_eq!(job.record().scope, Vec::from_iter(Some(1..601)));
    job.expect(&["1: dispatch a"]);
    job.cluster = FakeCluster::new(700);
    assert_eq!(job.take_over().take_sent(), Vec::from_iter((1..=600).map(|host| format!("{host}: adopt"))));
}
