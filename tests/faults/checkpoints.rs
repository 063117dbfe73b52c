//! A task's checkpoint directory follows it from attempt to attempt.

use crate::harness::*;

/// Counts on from its checkpoint, five times a second, until the gate `go` opens. It notes where each attempt began and
/// each number that it has saved. On TERM it saves a mark, which the next attempt notes too.
fn counter(host: &Host) -> String {
    let (began, saved, go) = (host.path("began"), host.path("saved"), host.path("go"));
    format!(
        r#"cd "$APOLLO_CHECKPOINT"; n=$(cat n 2>/dev/null || echo 0)
        trap 'sleep 1; echo warned > mark.tmp; mv mark.tmp mark; exit 0' TERM
        echo "$APOLLO_HOST $n $(cat mark 2>/dev/null || echo unwarned)" >> {began}
        until [ -e {go} ]; do echo $((++n)) > n.tmp; mv n.tmp n; echo $n >> {saved}; sleep 0.2 || true; done"#
    )
}

/// The host of each attempt, the number that it began with, and whether the attempt before it was warned.
#[track_caller]
fn starts(host: &Host, count: usize) -> Vec<(String, usize, bool)> {
    wait_until("the attempt has begun", || host.lines("began").len() >= count);
    let parse = |line: &String| {
        let words = Vec::from_iter(line.split(' '));
        (words[0].into(), words[1].parse().unwrap(), words[2] == "warned")
    };
    host.lines("began").iter().map(parse).collect()
}

#[test]
fn a_retry_finds_what_a_failed_attempt_saved_and_each_task_has_its_own() {
    let host = Host::alone(2);
    let script = r#"cd "$APOLLO_CHECKPOINT"; mkdir -p deep; echo "$i" >> deep/seen; [ ! -e half.tmp ]; touch half.tmp; [ $(wc -l < deep/seen) = 3 ] && cat deep/seen"#;
    for place in ["--retries=1", "--sandbox"] {
        host.apollo(&["run", "--checkpoint", "--each=i=1-2", place, "-c", script]).exits(1);
        while host.apollo(&["retry", "last"]).code == 0 && host.apollo(&["wait", "last"]).code != 0 {
            assert!(host.attempts("last").len() < 6);
        }
        assert_eq!(host.attempts("last").len(), 6);
        let logs = host.ok(&["logs", "last"]);
        assert!(logs.contains("1\n1\n1\n") && logs.contains("2\n2\n2\n"), "{logs}");
    }
    let linked = r#"C=$APOLLO_CHECKPOINT; cat $C/latest || { echo 5 > $C/step5; ln -s $C/step5 $C/latest; exit 1; }"#;
    assert_eq!(host.ok(&["run", "--checkpoint", "--retries=1", "-c", linked]), "5\n");
    wait_until("no checkpoint is left", || host.stored_files() == 0);
    host.apollo(&["run", "-c", "echo $APOLLO_CHECKPOINT"]).exits(1).says("unbound variable");
}

#[test]
fn a_task_goes_on_from_its_checkpoint_after_its_host_is_lost_and_after_the_next_is_stopped() {
    let mut hosts = Host::cluster::<4>(1);
    let submitter = Host::new();
    let job = hosts[0].submit(&["--checkpoint", "--sandbox", "-c", &counter(&submitter)]);
    let first = starts(&submitter, 1).remove(0).0;
    let observer = hosts.iter().position(|host| host.name() != first).unwrap();
    // Each copy replaces the one before, so once another host has had a third, the ledger has the second.
    let mut copies = std::collections::BTreeSet::new();
    wait_until("another host has had three checkpoints", || {
        let stores = hosts.iter().filter(|host| host.name() != first).map(|host| host.home.join("store"));
        let jobs = stores.flat_map(std::fs::read_dir).flatten().flatten();
        copies.extend(
            jobs.flat_map(|job| std::fs::read_dir(job.path())).flatten().flatten().map(|file| file.file_name()),
        );
        copies.len() >= 3
    });
    assert!(hosts.iter().all(|host| host.stored_files() <= 3), "old checkpoints pile up");
    named(&mut hosts, &first).crash();
    let (second, resumed, was_warned) = starts(&submitter, 2).remove(1);
    assert!(second != first && resumed > 0 && !was_warned, "{second} {resumed}");

    hosts[observer].wait_for_ledger();
    hosts[observer].wait_for_voters(3);
    named(&mut hosts, &second).down();
    let (third, resumed_again, was_warned) = starts(&submitter, 3).remove(2);
    assert!(resumed_again > resumed && was_warned, "{resumed_again}");
    // The stopped attempt wrote nothing, so its host has handed no log over.
    named(&mut hosts, &third).ok(&["logs", &job, "--attempt=2"]);
    submitter.open("go");
    named(&mut hosts, &third).ok(&["wait", &job]);
}

#[test]
fn a_task_is_warned_before_a_timeout_and_before_it_is_preempted() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=2", "--mem=1G"]);
    let job = host.submit(&["--checkpoint", "--class=opportunistic", "--mem=800M", "-c", &counter(&host)]);
    starts(&host, 1);
    host.ok(&["run", "--class=regular", "--mem=800M", "--", "true"]);
    assert!(starts(&host, 2)[1].2, "the preempted task was not warned");
    host.ok(&["cancel", &job]);
    host.apollo(&["wait", &job]).exits(1);

    host.write("began", "");
    host.apollo(&["run", "--checkpoint", "--timeout=2s", "--retries=1", "-c", &counter(&host)]).exits(124);
    let (_, resumed, was_warned) = starts(&host, 2).remove(1);
    assert!(resumed > 0 && was_warned);
}

#[test]
fn checkpoints_go_on_being_kept_after_the_daemon_restarts() {
    let mut host = Host::alone(1);
    let job = host.submit(&["--checkpoint", "-c", &counter(&host)]);
    starts(&host, 1);
    host.wait_for_tasks(&job, "running", 1);
    host.ok(&["restart"]);
    let before = host.lines("saved").len();
    wait_until("it has counted on", || host.lines("saved").len() > before + 1);
    host.down();
    host.up(&[]);
    let (_, resumed, was_warned) = starts(&host, 2).remove(1);
    assert!(resumed > before && was_warned, "{resumed}");
}

#[test]
fn the_output_of_a_task_that_went_on_from_its_checkpoint_is_that_of_all_its_attempts() {
    let script =
        r#"cd "$APOLLO_CHECKPOINT"; if [ -e half ]; then echo second; else echo first; touch half; sleep 600; fi"#;
    for each in [&[][..], &["--each=i=1"]] {
        let [a, mut b, _c] = Host::cluster(1);
        let flags = [&["run", "--checkpoint", "--on=name=b"], each, &["-c", script]].concat();
        let printed = std::thread::scope(|scope| {
            let running = scope.spawn(|| a.ok(&flags));
            wait_until("it has begun", || a.apollo(&["logs", "1"]).stdout == "first\n");
            b.down();
            b.up(&[]);
            running.join().unwrap()
        });
        assert_eq!([printed, a.ok(&["logs", "1"])], ["first\nsecond\n"; 2]);
    }
}
