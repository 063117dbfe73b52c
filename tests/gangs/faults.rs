//! What the loss of a host, a daemon or a manager does to a gang.

use super::hosts_of;
use crate::harness::{Host, is_alive, named, wait_until};

/// A script whose process on each host notes its id and waits for the gate `go`.
fn waiting(host: &Host) -> String {
    host.write("member", format!("echo $$ >> {}; {}", host.path("pids"), host.gate("go")));
    format!("spread -- sh {}", host.path("member"))
}

#[test]
fn the_loss_of_any_member_stops_the_rest_and_the_task_goes_on_from_its_checkpoint() {
    for position in 0..2 {
        let (mut hosts, files) = (Host::cluster::<3>(1), Host::new());
        let show = "spread -- sh -c 'cat $APOLLO_CHECKPOINT/saved 2>/dev/null || echo nothing'";
        let script = format!("{show}; echo state > $APOLLO_CHECKPOINT/saved; {}", waiting(&files));
        let job = hosts[0].submit(&["--hosts=2", "--sandbox", "--checkpoint", "-c", &script]);
        let pids = files.pids("pids", 2);
        wait_until("the checkpoint is stored", || hosts.iter().filter(|host| host.stored_files() > 0).count() > 1);
        hosts[0].wait_for_tasks(&job, "running", 1);
        let lost = hosts_of(&hosts[0], &job)[0][position].clone();
        named(&mut hosts, &lost).crash();
        files.pids("pids", 4);
        assert!(!pids.iter().any(|&pid| is_alive(pid)));
        files.open("go");
        let host = hosts.iter().find(|host| host.is_running()).unwrap();
        host.ok(&["wait", &job]);
        assert_eq!(host.outcomes(&job).concat(), ["lost", "succeeded"]);
        assert!(host.ok(&["logs", &job]).ends_with("state\nstate\n"));
    }
}

#[test]
fn a_gang_outlives_its_manager_and_a_restart_of_its_daemons_and_a_cancel_ends_it_everywhere() {
    let (mut hosts, files) = (Host::cluster::<3>(1), Host::new());
    let job = hosts[0].submit(&["--hosts=2", "--sandbox", "--on=name!=a", "-c", &format!("{0}; {0}", waiting(&files))]);
    files.pids("pids", 2);
    assert_eq!(hosts[0].manager(&job), "a");
    for host in &mut hosts[1..] {
        host.kill_daemon();
        host.up(&[]);
        host.wait_for_ledger();
    }
    hosts[0].crash();
    hosts[1].wait_for_takeover(&job, "a");
    files.open("go");
    hosts[1].ok(&["wait", &job]);
    assert_eq!((hosts[1].outcomes(&job).concat(), files.lines("pids").len()), (vec!["succeeded".into()], 4));

    let files = Host::new();
    let job = hosts[1].submit(&["--hosts=2", "--sandbox", "-c", &waiting(&files)]);
    let pids = files.pids("pids", 2);
    hosts[1].ok(&["cancel", &job]);
    wait_until("no process is left", || !pids.iter().any(|&pid| is_alive(pid)));
    hosts[1].ok(&["run", "--hosts=2", "--sandbox", "--", "true"]);
}

#[test]
fn a_gang_whose_script_has_ended_keeps_its_result_if_a_follower_s_daemon_goes_while_it_is_being_stopped() {
    let restart = |host: &mut Host| {
        host.kill_daemon();
        host.up(&[]);
    };
    for upset in [restart, Host::down_now] {
        let (mut hosts, files) = (Host::cluster::<3>(1), Host::new());
        let (pids, stopping) = (files.path("pids"), files.path("stopping"));
        files.write("linger", format!("trap 'echo $$ >> {stopping}' TERM; echo $$ >> {pids}; {}", files.gate("never")));
        let member = format!("[ $APOLLO_HOST = b ] || setsid sh {} <&- >/dev/null 2>&1 &", files.path("linger"));
        files.write("member", member);
        let script = format!("spread -- sh {}; until [ -s {pids} ]; do sleep 0.05; done", files.path("member"));
        let job = hosts[0].submit(&["--hosts=2", "--sandbox", "--once", "--on=name!=a", "-c", &script]);
        files.pids("stopping", 1);
        upset(&mut hosts[2]);
        hosts[0].ok(&["wait", &job]);
        assert_eq!(hosts[0].outcomes(&job).concat(), ["succeeded"]);
    }
}
