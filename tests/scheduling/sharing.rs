//! Groups, quotas, opportunistic tasks and reclamation.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Host, wait_until};

fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "))
}

/// How many of the job's running attempts are regular, and how many opportunistic.
fn classes(host: &Host, job: &str) -> [usize; 2] {
    let running: Vec<_> = host.attempts(job).into_iter().filter(|attempt| attempt["outcome"].is_null()).collect();
    ["regular", "opportunistic"].map(|class| running.iter().filter(|attempt| attempt["class"] == class).count())
}

fn group(host: &Host, name: &str) -> Value {
    host.list(&["group", "list"]).into_iter().find(|group| group["name"] == name).unwrap_or_default()
}

#[test]
fn short_of_cpus_an_opportunistic_task_is_frozen_and_goes_on_with_its_timeout_unspent() {
    let host = Host::alone(1);
    let script = format!(
        "echo $$ > pid; {}; nice > priority; ionice >> priority; chrt -p $$ | grep -o SCHED_IDLE >> priority",
        host.gate("end")
    );
    let opportunistic = host.submit(&["--class=opportunistic", "--timeout=15s", "-c", &script]);
    let pid = host.pids("pid", 1)[0];

    assert_eq!(host.list(&["hosts"])[0]["matrix"]["wait_ms"][0][0], 0);

    // Each regular task ends before any of its unused CPU is reclaimed.
    let regular = host.submit(&["--each=i=1-1000", "--", "sleep", "1"]);
    wait_until("it is frozen", || is_stopped(pid) && host.json(&["status", &opportunistic])["frozen"] == 1);
    wait_until("it shows", || host.ok(&["tasks", &opportunistic]).contains("frozen"));
    wait_until("its timeout would have run out", || {
        host.json(&["status", &regular])["tasks"]["succeeded"].as_u64() > Some(15)
    });
    host.open("end");
    host.ok(&["cancel", &regular]);
    host.ok(&["wait", &opportunistic]);
    assert_eq!(host.outcomes(&opportunistic), [["succeeded"]]);
    assert_eq!(host.lines("priority"), ["19", "idle", "SCHED_IDLE"]);
    assert!(host.attempts(&opportunistic)[0]["frozen_ms"].as_u64() > Some(0));
}

#[test]
fn short_of_memory_opportunistic_tasks_are_killed_and_spend_no_retry() {
    let mut first = Host::new();
    first.up(&["--name=a", "--cpus=2", "--mem=1G"]);
    let _second = first.add(&["--name=b", "--cpus=2", "--mem=1G"]);
    let script = format!("echo $$ >> pids; {}", first.gate("end"));
    let opportunistic = first.submit(&["--class=opportunistic", "--mem=512M", "--each=i=1-4", "-c", &script]);
    first.pids("pids", 4);
    first.ok(&["run", "--mem=512M", "--", "true"]);
    first.open("end");
    first.ok(&["wait", &opportunistic]);
    let mut outcomes = first.outcomes(&opportunistic);
    outcomes.sort();
    assert_eq!(outcomes, [&["preempted", "succeeded"][..], &["succeeded"], &["succeeded"], &["succeeded"]]);
    assert_eq!(first.json(&["accuracy", &opportunistic])["corrections"]["preempted"], 1);
}

#[test]
fn beyond_its_quota_a_task_is_opportunistic_until_a_token_frees_and_is_then_upgraded_in_place() {
    let [host, other] = Host::cluster(1);
    host.ok(&["group", "set", "lab", "--cpus=1"]);
    let first = other.submit(&["--group=lab", "-c", &host.gate("first")]);
    host.wait_for_tasks(&first, "running", 1);
    let second = host.submit(&["--group=lab", "-c", &format!("echo $$ >> pids; {}; ionice > io", host.gate("second"))]);
    host.wait_for_tasks(&second, "running", 1);
    assert_eq!([classes(&host, &first), classes(&host, &second)], [[1, 0], [0, 1]]);
    wait_until("the use is listed", || {
        ["regular", "opportunistic"].iter().all(|class| group(&other, "lab")[class]["cpus"] == 1)
    });

    let strict = host.submit(&["--group=lab", "--class=regular", "--priority=-1", "--", "true"]);
    wait_until("it says what it waits for", || host.ok(&["status", &strict]).contains("for the quota of group lab"));
    host.open("first");
    wait_until("it is upgraded", || classes(&host, &second) == [1, 0]);
    assert!(host.attempts(&strict).is_empty());
    host.open("second");
    host.ok(&["wait", &strict]);
    host.ok(&["wait", &second]);
    assert_eq!((host.lines("pids").len(), &host.attempts(&second)[0]["upgraded"]), (1, &json!(true)));
    assert_ne!(host.lines("io"), ["idle"]);
    assert_eq!(host.json(&["accuracy", &second])["corrections"]["upgraded"], 1);
}

#[test]
fn a_quota_takes_effect_on_running_tasks_and_shrinks_with_the_cluster() {
    let [host, mut other] = Host::cluster(2);
    let job = host.submit(&["--each=i=1-4", "-c", &host.gate("end")]);
    wait_until("all are regular", || classes(&host, &job) == [4, 0]);
    host.ok(&["group", "set", "a", "--cpus=2", "--weight=3"]);
    host.ok(&["group", "set", "b", "--cpus=1"]);
    wait_until("only what nobody is promised is", || classes(&host, &job) == [1, 3]);
    host.ok(&["group", "set", "b", "--cpus=2"]);
    host.apollo(&["submit", "--once", "--", "true"]).exits(2).says("group `default` may use only 0 CPUs");
    host.ok(&["cancel", &job]);

    other.down();
    wait_until("both have shrunk", || ["a", "b"].iter().all(|name| group(&host, name)["limit"]["cpus"] == 1));
    host.apollo(&["group", "list"]).says("shrunk in proportion");
    host.apollo(&["submit", "--group=a", "--class=regular", "--cpus=2", "--", "true"]).exits(2).says("only 1 CPU");
    let changed = host.json(&["group", "set", "a", "--cpus=none", "--mem=1G"]);
    assert_eq!(
        [&changed["cpus"], &changed["mem_bytes"], &changed["weight"]],
        [&json!(null), &json!(1 << 30), &json!(3.0)]
    );
    host.apollo(&["submit", "--group=a", "--class=regular", "--mem=1G,2G", "--", "true"]).exits(2).says("needs up to");
    host.ok(&["group", "remove", "b"]);
    host.apollo(&["run", "--group=b", "--once", "--", "true"]).exits(0).says("group `b` has not been set");
}

#[test]
fn what_a_regular_task_does_not_use_goes_to_an_opportunistic_one_and_to_no_regular_one() {
    let host = Host::alone(2);
    let idle = host.submit(&["--cpus=2", "--", "sleep", "600"]);
    host.wait_for_tasks(&idle, "running", 1);
    let regular = host.submit(&["--", "true"]);
    host.ok(&["run", "--class=opportunistic", "--", "true"]);
    wait_until("a reclaimed CPU is listed", || host.list(&["hosts"])[0]["reclaimed"]["cpus"].as_f64() >= Some(1.0));
    assert_eq!(host.json(&["status", &regular])["state"], "pending");
}

#[test]
fn other_programs_count_against_detected_capacity_and_not_against_declared() {
    let (mut detected, mut declared) = (Host::new(), Host::new());
    detected.up(&[]);
    declared.up(&["--cpus=1", "--mem=1G"]);
    // Whatever else runs, the kernel itself takes memory. In a container, that may be none of the container's.
    let machine = rustix::system::sysinfo();
    let has_all = detected.list(&["hosts"])[0]["mem_bytes"] == machine.totalram as u64 * u64::from(machine.mem_unit);
    wait_until("it is measured", || {
        !has_all || detected.list(&["hosts"])[0]["outside"]["mem_bytes"].as_u64() > Some(0)
    });
    declared.ok(&["run", "--class=opportunistic", "--mem=1G", "--", "sleep", "1"]);
    assert_eq!(declared.list(&["hosts"])[0]["outside"], json!({ "cpus": 0, "mem_bytes": 0 }));
}

#[test]
fn what_makes_no_sense_is_refused_by_name() {
    let host = Host::new();
    for (args, message) in [
        ("group set a --weight 0", "from 0.01 to 10000"),
        ("group set a/b", "cannot name a group"),
        ("group set a --mem 4", "needs a unit"),
        ("plan --class best -- true", "auto, regular or opportunistic"),
        ("plan --once --class opportunistic -- true", "cannot be opportunistic"),
        ("plan --once --mem 1G,2G -- true", "cannot have a list"),
        ("plan --mem 2G,1G -- true", "a rising list"),
        ("plan --gpus 1.5 -- true", "a part of one GPU"),
        ("plan --resource gpus=1 -- true", "use `gpus`"),
        ("up --listen 127.0.0.1:0 --http off --gpus 1,1", "twice"),
    ] {
        host.apollo(&args.split(' ').collect::<Vec<_>>()).exits(2).says(message);
    }
}
