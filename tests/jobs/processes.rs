//! What happens to a task's command, its descendants and its output.

mod leftovers;
mod limits;

use std::fs;

use rustix::process::Signal;

use crate::harness::{Host, begin, finish, interruptible, is_alive, signal, wait_until};

/// One descendant in a session of its own, one orphaned with an empty environment, and one that ignores TERM.
const ESCAPERS: &str = r#"
setsid sleep 999 & echo $! >> pids
(env -i setsid sleep 999 & echo $! >> pids)
setsid bash -c 'trap "" TERM; echo $$ >> pids; while :; do sleep 999; done' &
trap 'echo term > signalled; exit' TERM
sleep 999 & echo $! >> pids
wait"#;

#[test]
fn an_argv_is_never_joined_into_a_shell_line() {
    let host = Host::alone(1);
    host.ok(&["run", "--", "touch", "a b", "it's"]);
    let mut names: Vec<_> = fs::read_dir(&host.dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["a b", "it's"]);
}

#[test]
fn one_command_streams_both_outputs_and_returns_its_status() {
    let host = Host::alone(1);
    let ran = host.apollo(&["run", "-c", "echo out; echo err >&2; exit 42"]).exits(42).says("err\n");
    assert_eq!(ran.stdout, "out\n");
    host.apollo(&["run", "--", "no-such-program"]).exits(127).says("command not found");
    host.apollo(&["run", "-c", "kill -SEGV $$"]).exits(139).says("SIGSEGV");
}

#[test]
fn a_task_ends_with_its_main_process_and_the_rest_is_killed() {
    let host = Host::alone(1);
    let script = "sleep 999 & echo $! >> pids; setsid sleep 999 & echo $! >> pids; echo done";
    assert_eq!(host.ok(&["run", "-c", script]), "done\n");
    assert!(!host.pids("pids", 2).into_iter().any(is_alive));
}

#[test]
fn cancel_sends_term_then_kill_to_every_descendant_and_spares_the_neighbours() {
    let host = Host::alone(2);
    let neighbour = host.submit(&["-c", &format!("(setsid sleep 999 & echo $! > spared); {}", host.gate("go"))]);
    let job = host.submit(&["-c", ESCAPERS]);
    let (pids, spared) = (host.pids("pids", 4), host.pids("spared", 1)[0]);
    host.ok(&["cancel", &job]);
    host.apollo(&["wait", &job]).exits(1).says("cancelled");
    wait_until("its processes are gone", || !pids.iter().copied().any(is_alive));
    assert_eq!(host.read("signalled"), "term\n");
    assert!(is_alive(spared));
    host.open("go");
    host.ok(&["wait", &neighbour]);
}

#[test]
fn down_stops_every_descendant_that_a_killed_daemon_has_left() {
    let mut host = Host::alone(1);
    host.submit(&["-c", ESCAPERS]);
    let pids = host.pids("pids", 4);
    host.kill();
    wait_until("its processes are gone", || !pids.iter().copied().any(is_alive));
    assert_eq!(host.read("signalled"), "term\n");
}

/// Idle threads of the daemon retire after ten seconds, and a child tied to one of them would die with it.
#[test]
fn a_long_sleep_on_an_idle_daemon_finishes() {
    let host = Host::alone(1);
    assert_eq!(host.ok(&["run", "-c", "sleep 30; echo woke"]), "woke\n");
    assert_eq!(host.attempts("last").len(), 1);
}

#[test]
fn output_bytes_are_untouched() {
    let [a, b] = Host::cluster(1);
    assert_eq!(a.apollo(&["run", "--on=name=b", "--", "printf", r"a\200b\0\r\n"]).exits(0).bytes, b"a\x80b\0\r\n");
    assert_eq!(b.apollo(&["logs", "1"]).bytes, b"a\x80b\0\r\n");
}

#[test]
fn a_flood_of_stderr_is_capped_with_a_marker_and_memory_stays_flat() {
    let mut host = Host::new();
    host.up(&["--log-cap=1M"]);
    let job = host.submit(&["-c", "exec >&2; echo $PPID > reaper; { yes || true; } | head -c 5G; echo the end"]);
    host.ok(&["wait", &job]);
    let log = host.apollo(&["logs", &job]).exits(0).stderr;
    assert!(log.starts_with("y\ny\n") && log.ends_with("y\nthe end\n"));
    assert!(log.contains("[apollo: log truncated at its cap of 1M;") && log.len() < 2 << 20);
    for pid in [host.pid(), host.pids("reaper", 1)[0]] {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        assert!(peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 150 << 10, "{peak}");
    }
}

#[test]
fn status_141_under_pipefail_is_explained() {
    Host::alone(1).apollo(&["run", "-c", "seq 1000000 | head -1"]).exits(141).says("SIGPIPE").says("pipefail");
}

#[test]
fn a_timeout_stops_the_task_even_if_it_then_exits_with_0() {
    let host = Host::alone(1);
    let script = "trap ': > trapped; exit 0' TERM; sleep 999 & wait";
    // On a busy machine the timeout may come before the trap is set, and that run shows nothing.
    wait_until("a run has ended in its trap", || {
        host.apollo(&["run", "--timeout=300ms", "-c", script]).exits(124).says("timeout");
        assert_eq!(host.outcomes("last"), [["timeout"]]);
        host.dir.join("trapped").exists()
    });
}

#[test]
fn a_task_gets_its_variables_and_never_the_token() {
    let a = Host::alone(1);
    let b = a.add(&["--name=b", "--cpus=3"]);
    let env = b.ok(&["run", "--on=name=b", "--cpus=2.5", "--env=MINE=x y", "--each=i=7", "--", "env"]);
    let expected = ["APOLLO_JOB=1", "APOLLO_TASK=run[i=7]", "APOLLO_ATTEMPT=1", "APOLLO_HOST=b", "APOLLO_CPUS=3"];
    for line in expected.into_iter().chain(["OMP_NUM_THREADS=3", "MINE=x y", "i=7"]) {
        assert!(env.lines().any(|found| found == line), "no {line} in {env}");
    }
    assert!(!env.contains(&a.token()));
}

#[test]
fn scripts_are_strict_untemplated_and_may_have_setup_or_their_own_interpreter() {
    let host = Host::alone(1);
    host.apollo(&["run", "-c", "echo $nobody_set_this"]).exits(1).says("unbound");
    assert_eq!(host.ok(&["run", "--each=i=1", "-c", "echo {i} $i"]), "{i} 1\n");
    assert_eq!(host.ok(&["run", "--setup", "greeting=hi$nobody_set_this", "-c", "echo $greeting"]), "hi\n");
    assert_eq!(host.ok(&["run", "-c", "#!/usr/bin/env cat\nhello"]), "#!/usr/bin/env cat\nhello");
}

#[test]
fn ctrl_c_cancels_run_but_only_detaches_wait() {
    let host = Host::alone(2);
    let running = begin(interruptible(&mut host.command(&["run", "-c", "echo $$ > pid; exec sleep 999"])));
    let task = host.pids("pid", 1)[0];
    signal(running.id(), Signal::INT);
    finish(running).exits(1).says("cancelled");
    wait_until("the task is gone", || !is_alive(task));

    let job = host.submit(&["-c", &host.gate("go")]);
    let waiting = begin(interruptible(&mut host.command(&["wait", &job])));
    host.wait_for_tasks(&job, "running", 1);
    wait_until("`wait` has connected", || {
        let files = fs::read_dir(format!("/proc/{}/fd", waiting.id())).unwrap().flatten();
        files.flat_map(|file| fs::read_link(file.path())).any(|target| target.to_string_lossy().starts_with("socket:"))
    });
    signal(waiting.id(), Signal::INT);
    finish(waiting);
    host.open("go");
    host.ok(&["wait", &job]);
}

#[test]
fn a_bash_script_with_its_own_first_line_gets_lists_and_runs_as_itself() {
    let host = Host::alone(1);
    for first in ["#!/bin/bash", "#!/usr/bin/env -S bash -eu"] {
        let script = format!("{first}\n[ $BASH_SOURCE = $0 ] && echo $# | tee ${{all[@]}}");
        host.run_file(&format!("axes.i = [1, 2]\nstep.a = {{ out.all = '{{i}}', run = {script:?} }}")).exits(0);
        assert_eq!(host.read("2"), "0\n");
    }
}

#[test]
fn a_task_cannot_stop_its_host_by_signalling_its_parent() {
    assert_eq!(Host::alone(1).ok(&["run", "-c", "kill $PPID; sleep 0.2; echo fine"]), "fine\n");
}
