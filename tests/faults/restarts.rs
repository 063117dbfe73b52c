//! Tasks outlive their daemon.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::*;

/// A script that notes its start, counts on stdout until the gate `go` opens, and writes how far it came to `count`.
fn counter(host: &Host, name: &str) -> String {
    let (started, go) = (host.path(name), host.path("go"));
    format!("echo $$ >> {started}; n=0; until [ -e {go} ]; do echo $((++n)); sleep 0.05; done; echo $n > count-{name}")
}

/// One counting job in place and one in a sandbox, on the host named `a`.
struct Counters([String; 2]);

impl Counters {
    const NAMES: [&str; 2] = ["in-place", "sandboxed"];

    fn start(host: &Host) -> Self {
        let [in_place, sandboxed] = Self::NAMES.map(|name| counter(host, name));
        let jobs = [
            host.submit(&["--on=name=a", "-c", &in_place]),
            host.submit(&["--on=name=a", "-o", "count-sandboxed", "-c", &sandboxed]),
        ];
        for (job, name) in jobs.iter().zip(Self::NAMES) {
            host.pids(name, 1);
            host.wait_for_tasks(job, "running", 1);
        }
        Self(jobs)
    }

    #[track_caller]
    fn wait_until_counting(&self, host: &Host) {
        for job in &self.0 {
            let mut first = None;
            wait_until("the task counts on", || {
                let log = host.apollo(&["logs", job]);
                log.code == 0 && *first.get_or_insert(log.stdout.len()) < log.stdout.len()
            });
        }
    }

    #[track_caller]
    fn expect_one_whole_run(self, host: &Host) {
        host.open("go");
        for (job, name) in self.0.iter().zip(Self::NAMES) {
            host.ok(&["wait", job]);
            host.ok(&["get", job]);
            assert_eq!((host.lines(name).len(), host.outcomes(job).concat()), (1, vec!["succeeded".into()]), "{name}");
            let count: u32 = host.read(&format!("count-{name}")).trim().parse().unwrap();
            assert_eq!(host.ok(&["logs", job]), String::from_iter((1..=count).map(|n| format!("{n}\n"))));
        }
    }
}

#[test]
fn tasks_start_once_and_keep_whole_logs_through_a_restart_a_kill_and_another_binary() {
    let mut host = Host::alone(2);
    let counters = Counters::start(&host);
    assert_eq!(host.json(&["restart"])["pid"], host.pid());
    counters.wait_until_counting(&host);
    host.kill_daemon();
    host.up(&[]);
    counters.wait_until_counting(&host);

    let other = host.root.path().canonicalize().unwrap().join("other-build");
    run(host.program("cp").arg(APOLLO).arg(&other)).exits(0);
    run(host.program(other.to_str().unwrap()).arg("restart")).exits(0);
    assert_eq!(fs::read_link(format!("/proc/{}/exe", host.pid())).unwrap(), other);
    counters.wait_until_counting(&host);
    counters.expect_one_whole_run(&host);
}

#[test]
fn tasks_go_on_when_every_daemon_restarts_at_once() {
    let hosts: [Host; 3] = Host::cluster(2);
    let counters = Counters::start(&hosts[0]);
    let restarts = hosts.each_ref().map(|host| begin(&mut host.command(&["restart"])));
    restarts.into_iter().for_each(|restart| _ = finish(restart).exits(0));
    hosts[0].wait_for_ledger();
    counters.wait_until_counting(&hosts[0]);
    counters.expect_one_whole_run(&hosts[0]);
}

#[test]
fn the_hosts_of_a_local_cluster_restart_together_with_their_tasks() {
    let mut host = Host::new();
    host.up(&["--local=2", "--cpus=1"]);
    let job = host.submit(&["--each", "i=1-2", "-c", &format!("echo $$ >> pids; {}", host.gate("go"))]);
    host.pids("pids", 2);
    host.wait_for_tasks(&job, "running", 2);
    host.ok(&["restart"]);
    assert!(host.home.join("local-2/daemon.sock").exists(), "`restart` did not wait for the second host");
    host.open("go");
    host.ok(&["wait", &job]);
    assert_eq!(host.lines("pids").len(), 2);
}

#[test]
fn a_task_that_ends_with_no_daemon_keeps_its_status_its_log_and_its_files() {
    let mut host = Host::alone(3);
    let script = |end: &str| format!("echo $$ >> {}; {}; echo late; {end}", host.path("pids"), host.gate("go"));
    let jobs = [
        host.submit(&["-c", &script("exit 7")]),
        host.submit(&["-o", "declared", "-c", &script("echo one > declared")]),
        host.submit(&["--sandbox", "-c", &script("echo two > undeclared")]),
    ];
    let pids = host.pids("pids", 3);
    jobs.iter().for_each(|job| host.wait_for_tasks(job, "running", 1));
    host.kill_daemon();
    host.open("go");
    wait_until("the sandboxed tasks have ended", || pids.iter().filter(|&&pid| is_alive(pid)).count() <= 1);
    host.up(&[]);
    host.apollo(&["wait", &jobs[0]]).exits(1);
    assert_eq!(host.attempts(&jobs[0])[0]["exit_code"], 7);
    for job in &jobs[1..] {
        host.ok(&["wait", job]);
        host.ok(&["get", job]);
    }
    assert_eq!([host.read("declared"), host.read("undeclared")], ["one\n", "two\n"]);
    assert!(jobs.iter().all(|job| host.ok(&["logs", job]) == "late\n"));
    assert_eq!(host.lines("pids").len(), 3);
}

#[test]
fn an_adopted_task_keeps_its_timeout_its_memory_limit_and_its_gpu() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=4", "--gpus=2"]);
    let note = |name: &str| format!("echo $CUDA_VISIBLE_DEVICES >> {}", host.path(name));
    let greedy = format!("{}; {}; head -c 400M /dev/zero | tail", note("first"), host.gate("go"));
    let holder = host.submit(&["--gpus=1", "--mem=50M", "-c", &greedy]);
    let slow = host.submit(&["--timeout=15s", "--", "sleep", "999"]);
    let second = note("second");
    [&holder, &slow].iter().for_each(|job| host.wait_for_tasks(job, "running", 1));
    host.ok(&["restart"]);
    host.ok(&["run", "--gpus=1", "-c", &second]);
    assert_ne!(host.read("first"), host.read("second"));
    host.open("go");
    for (job, outcome) in [(&holder, "out_of_memory"), (&slow, "timeout")] {
        host.apollo(&["wait", job]).exits(1);
        assert_eq!(host.outcomes(job).concat(), [outcome]);
    }
}

#[test]
fn a_task_reads_all_its_stdin_across_the_death_of_its_daemon() {
    let mut host = Host::alone(1);
    let mut command = host.command(&["run", "-c", "echo $$ >> pids; tee seen"]);
    let mut running = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = running.stdin.take().unwrap();
    stdin.write_all(b"before\n").unwrap();
    wait_until("the task has read a line", || host.lines("seen") == ["before"]);
    host.kill_daemon();
    stdin.write_all(b"after\n").unwrap();
    drop(stdin);
    host.up(&[]);
    assert_eq!(finish(running).exits(0).stdout, "before\nafter\n");
    assert_eq!(host.lines("pids").len(), 1);
}

#[test]
fn no_task_is_left_once_the_wait_for_a_daemon_is_over_or_its_home_is_gone() {
    for (keep, removes_home) in [("--keep-tasks=1s", false), ("--keep-tasks=1h", true)] {
        let mut host = Host::new();
        host.up(&[keep]);
        host.submit(&["-c", "echo $PPID >> pids; setsid sleep 999 & echo $! >> pids; wait"]);
        let pids = host.pids("pids", 2);
        host.kill_daemon();
        if removes_home {
            fs::remove_dir_all(&host.home).unwrap();
        }
        wait_until("the task and the reaper are gone", || !pids.iter().copied().any(is_alive));
    }
}

#[test]
fn a_daemon_that_cannot_adopt_a_task_in_its_new_cluster_kills_it() {
    let (other, mut host) = (Host::alone(1), Host::new());
    host.submit(&["-c", "echo $$ >> pids; sleep 999"]);
    let task = host.pids("pids", 1)[0];
    host.apollo(&["restart"]).exits(2).says("private");
    let reaper = parent_of(task).unwrap();
    signal(parent_of(reaper).unwrap(), Signal::KILL);
    wait_until("the private daemon is gone", || host.apollo(&["restart"]).code == 3);
    host.join(other.address(), &other.token(), &["--name=b"]);
    wait_until("the task is gone", || !is_alive(task));
    assert_eq!(host.ok(&["run", "--on=name=b", "--", "echo", "fine"]), "fine\n");
}

#[test]
fn a_supervisor_starts_a_crashed_daemon_again_and_ends_with_one_that_is_stopped() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=2", "--supervise"]);
    let counters = Counters::start(&host);
    signal(host.pid(), Signal::KILL);
    counters.wait_until_counting(&host);
    counters.expect_one_whole_run(&host);
    host.down();
}

#[test]
fn a_sandboxed_attempt_that_comes_back_counts_and_its_output_is_printed_once() {
    let [host, b, c]: [Host; 3] = Host::cluster(1);
    let mut workers = [b, c];
    host.ok(&["drain", "a"]);
    let script =
        format!("echo early; echo $APOLLO_HOST >> {}; {}; echo late", host.path("hosts"), host.gate("$APOLLO_HOST"));
    let script = script.replace("$APOLLO_HOST'", "'$APOLLO_HOST");
    let running = begin(&mut host.command(&["run", "--sandbox", "-c", &script]));
    wait_until("the task has started", || host.lines("hosts").len() == 1);
    let first = named(&mut workers, &host.lines("hosts")[0]);
    host.wait_for_tasks("last", "running", 1);
    first.kill_daemon();
    host.wait_for_ledger();
    let outcomes = || host.apollo(&["--json", "tasks", "last"]).stdout;
    wait_until("it is given up, and has started elsewhere", || {
        outcomes().contains("\"lost\"") && host.lines("hosts").len() == 2
    });
    host.open(&first.name());
    first.up(&[]);
    assert_eq!(finish(running).exits(0).stdout, "early\nlate\n");
    assert_eq!(host.outcomes("last").concat(), ["succeeded", "superseded"]);
}
