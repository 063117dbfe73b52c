//! Services: replicas that are kept ready, and the steps that use them.

mod rollouts;

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::harness::http::{scrape, served, value};
use crate::harness::{Host, is_alive, named, run, skip, text, wait_until};

/// Answers every request with its `$version` and its process id.
const SERVER: &str = r#"exec python3 -Sc '
import os, socket
server = socket.create_server((os.environ["APOLLO_IP"], int(os.environ["PORT"])))
while True:
    with server.accept()[0] as client:
        try:
            client.recv(4096)
            client.sendall(f"""HTTP/1.0 200 OK\r\n\r\n{os.environ.get("version")} {os.getpid()}""".encode())
        except OSError:
            pass
'"#;

/// The service `web`, which runs `script` before it listens.
fn web(keys: &str, script: &str) -> String {
    format!("[service.web]\n{keys}\nrun = '''\n{script}\n{SERVER}\n'''\n")
}

/// The version and the process id of the replica at this address.
fn ask(address: &str) -> Option<(String, u32)> {
    let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    let (version, pid) = answer.lines().last()?.split_once(' ')?;
    Some((version.into(), pid.parse().ok()?))
}

/// The ready replicas of the first service. There are none while the ledger is out of reach.
fn ready(host: &Host) -> Vec<Value> {
    let listed: Value = serde_json::from_str(&host.apollo(&["services", "--json"]).stdout).unwrap_or_default();
    listed[0]["replicas"].as_array().into_iter().flatten().filter(|it| it["state"] == "ready").cloned().collect()
}

fn answers(host: &Host) -> BTreeSet<(String, u32)> {
    ready(host).iter().filter_map(|replica| ask(&text(&replica["address"]))).collect()
}

fn hosts_of(replicas: &[Value]) -> BTreeSet<String> {
    replicas.iter().map(|replica| text(&replica["host"])).collect()
}

#[track_caller]
fn apply(host: &Host, job: &str) -> crate::harness::Ran {
    host.write("job.toml", job);
    host.apollo(&["apply", "job.toml"])
}

#[test]
fn steps_start_once_their_service_is_ready_and_it_ends_with_them() {
    let host = Host::alone(2);
    let step = r#"[step.ask]
        each = ["i"]
        uses = ["web"]
        run = '''
        exec 3<> "/dev/tcp/$web_host/$web_port"; echo >&3; echo "$(tail -1 <&3)" >> answers
        [[ " $web_addresses " == *" $web_address "* && $(wc -w <<< "$web_addresses") == 2 ]]
        '''"#;
    let keys = "replicas = 2\ncpus = 0.1\nready = { http = '/health' }\nenv.version = 'one'";
    host.write("job.toml", format!("axes.i.range = '1-6'\n{}{step}", web(keys, &host.gate("listen"))));
    let job = host.submit(&["job.toml"]);
    host.wait_for_tasks(&job, "running", 2);
    assert!(host.ok(&["why", &job, "ask[i=1]"]).contains("waits for service web"));
    assert_eq!(host.list(&["services"])[0]["ready"], 0);
    host.open("listen");
    host.ok(&["wait", &job]);
    let pids = BTreeSet::from_iter(host.lines("answers").iter().map(|line| line[4..].parse::<u32>().unwrap()));
    assert_eq!((host.lines("answers").len(), pids.len()), (6, 2));
    assert!(!pids.into_iter().any(is_alive) && host.list(&["services"]).is_empty());
}

#[test]
fn a_service_that_never_gets_ready_fails_its_job_with_its_log() {
    let host = Host::alone(2);
    let step = "step.ask = { uses = 'db', run = 'touch ran' }";
    let crashing = host.run_file(&format!("{step}\nservice.db.run = 'echo no such table >&2; exit 3'"));
    crashing.exits(1).says("no such table").says("3 times in a row");
    let deaf = host.run_file(&format!("{step}\nservice.db = {{ timeout = '1s', run = ['sleep', '{{PORT}}'] }}"));
    deaf.exits(1).says("not ready within 1");
    assert!(!host.dir.join("ran").exists());
    host.run_file("step.ask = { uses = 'bd', run = 'true' }\nservice.db.run = 'true'").exits(2).says("`bd`");
    host.run_file("step.ask = { after = 'db', run = 'true' }\nservice.db.run = 'true'").exits(2).says("uses = ");
}

#[test]
fn a_replica_that_ends_or_fails_its_check_starts_again_at_its_address() {
    let ([host], api) = served::<1>(2);
    apply(&host, &web("ready = 'test -e well'\ntimeout = '4s'", "touch well")).exits(0);
    let address = text(&ready(&host)[0]["address"]);
    let next_after = |old: u32| {
        let mut new = None;
        wait_until("another process answers", || {
            new = answers(&host).pop_first().map(|it| it.1).filter(|&pid| pid != old);
            new.is_some()
        });
        new.unwrap()
    };
    let first = next_after(0);
    assert_eq!(value(&scrape(&host), "replicas{state=\"ready\"}"), 1.0);
    crate::harness::signal(first, rustix::process::Signal::KILL);
    let second = next_after(first);
    std::fs::remove_file(host.dir.join("well")).unwrap();
    wait_until("it is unready", || host.list(&["services"])[0]["replicas"][0]["state"] == "unready");
    next_after(second);
    let replica = &api.json("services")[0]["replicas"][0];
    assert_eq!((text(&replica["address"]), &replica["restarts"]), (address, &2.into()));
    assert!(!is_alive(second));
}

#[test]
fn replicas_spread_outlive_their_daemons_and_leave_a_host_that_drains_or_dies() {
    let mut hosts = Host::cluster::<4>(2);
    apply(&hosts[0], &web("replicas = 3\ncpus = 0.5\nsandbox = true", "")).exits(0);
    let before = answers(&hosts[0]);
    assert_eq!((before.len(), hosts_of(&ready(&hosts[0])).len()), (3, 3));

    hosts.iter_mut().for_each(Host::kill_daemon);
    hosts.iter_mut().for_each(|host| host.up(&[]));
    hosts[0].wait_for_hosts(4);
    wait_until("all are ready", || answers(&hosts[0]).len() == 3);
    assert_eq!((answers(&hosts[0]), hosts[0].attempts("1").len()), (before, 3));

    let mut adopters = hosts_of(&ready(&hosts[0]));
    let (drained, killed) = (adopters.pop_last().unwrap(), adopters.pop_last().unwrap());
    hosts[0].ok(&["drain", &drained]);
    let is_whole_without = |host: &Host, name: &str| {
        let replicas = ready(host);
        replicas.len() == 3 && !hosts_of(&replicas).contains(name)
    };
    wait_until("the replica has moved", || is_whole_without(&hosts[0], &drained));
    named(&mut hosts, &killed).crash();
    wait_until("the replica is replaced", || is_whole_without(&hosts[0], &killed));
    let pids = Vec::from_iter(answers(&hosts[0]).into_iter().map(|it| it.1));
    assert_eq!(pids.len(), 3);
    hosts[0].ok(&["cancel", "1"]);
    wait_until("no replica is left", || !pids.iter().copied().any(is_alive));
}

#[test]
fn a_replica_that_runs_in_place_is_replaced_when_its_host_dies() {
    let mut hosts = Host::cluster::<3>(1);
    apply(&hosts[0], &web("replicas = 2\ncpus = 0.5", "")).exits(0);
    let killed = hosts_of(&ready(&hosts[0])).pop_last().unwrap();
    named(&mut hosts, &killed).crash();
    wait_until("it is replaced", || !hosts_of(&ready(&hosts[0])).contains(&killed) && answers(&hosts[0]).len() == 2);
}

#[test]
fn a_job_with_default_settings_runs_in_the_room_that_a_service_reserves_and_does_not_use() {
    let host = Host::alone(2);
    apply(&host, &web("cpus = 2", "")).exits(0);
    assert!(host.ok(&["hosts", "--matrix"]).contains("never"));
    host.ok(&["run", "--each=i=1-3", "--", "true"]);
    assert!(host.attempts("last").iter().all(|attempt| attempt["class"] == "opportunistic"));
}

#[test]
fn a_replica_s_log_rotates() {
    let host = Host::alone(1);
    apply(&host, &web("", "seq 6000000; echo listening")).exits(0);
    let files = walkdir::WalkDir::new(host.home.join("logs")).into_iter().flatten();
    let size: u64 = files.map(|file| file.metadata().unwrap().len()).sum();
    assert!((8 << 20..17 << 20).contains(&size), "{size}");
    wait_until("the log has its end", || host.ok(&["logs", "1"]).ends_with("5999999\n6000000\nlistening\n"));
}

#[test]
fn the_sweep_writes_to_a_redis_of_its_own() {
    let host = Host::new();
    if run(host.program("sh").args(["-c", "command -v redis-server && command -v redis-cli"])).code != 0 {
        return skip("this test needs Redis").unwrap_or(());
    }
    host.copy_example("redis");
    assert!(!host.apollo(&["run", "redis.toml"]).exits(0).stderr.contains("warning"));
    let last: f64 = host.lines("pi.txt")[11].rsplit('\t').next().unwrap().parse().unwrap();
    assert!(host.lines("pi.txt").len() == 12 && (3.0..3.3).contains(&last));
}
