//! Where tasks and managers go.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;

use crate::harness::{Host, begin, finish, text, wait_until};

const DATA: usize = 32 << 20;

/// Passes datagrams between one client and `server`, at under a megabyte a second for as long as it is slow.
struct Link {
    address: SocketAddr,
    is_slow: Arc<AtomicBool>,
}

impl Link {
    fn to(server: SocketAddr) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let link = Self { address: socket.local_addr().unwrap(), is_slow: Arc::new(AtomicBool::new(true)) };
        let is_slow = Arc::downgrade(&link.is_slow);
        std::thread::spawn(move || {
            let (mut buffer, mut client) = ([0; 65_536], server);
            while let Some(is_slow) = is_slow.upgrade() {
                let Ok((length, from)) = socket.recv_from(&mut buffer) else { continue };
                client = if from == server { client } else { from };
                if is_slow.load(Ordering::Relaxed) {
                    std::thread::sleep(Duration::from_micros(length as u64));
                }
                let _ = socket.send_to(&buffer[..length], if from == server { client } else { server });
            }
        });
        link
    }
}

/// Host `a` has the data, and is busy for about `queue`. Host `b` is idle, and has learnt that fetching the data would
/// take it some 20 s. Gives the attempt of the task that reads the data.
fn place_behind(queue: &str, expected_host: &str) -> Value {
    let (a, mut b) = (Host::alone(1), Host::new());
    let link = Link::to(a.address().parse().unwrap());
    b.join(&link.address.to_string(), &a.token(), &["--name=b", "--cpus=1"]);
    // Submitted files would be on both hosts from the start, so tasks on `a` make these.
    let make = |size: usize| {
        format!("step.make = {{ on.name = 'a', out.data = 'data', run = 'head -c {size} /dev/urandom > data' }}\n")
    };
    a.run_file(&(make(2 << 20) + "step.read = { on.name = 'b', in.data = 'data', run = 'true' }")).exits(0);
    let bandwidth = || a.list(&["hosts"])[1]["bandwidth_bytes_per_s"].as_u64().unwrap();
    wait_until("`a` knows of the slow link", || bandwidth() < 1_500_000);
    link.is_slow.store(false, Ordering::Relaxed);

    let steps = format!(
        "step.busy = {{ on.name = 'a', after = ['make'], estimate = '{queue}', run = {:?} }}
     step.tail = {{ on.name = 'b', after = ['busy'], estimate = '30s', run = 'true' }}
     step.read = {{ in.data = 'data', estimate = '20s', run = 'true' }}",
        a.gate("go")
    );
    a.write("job.toml", make(DATA) + &steps);
    let job = a.submit(&["job.toml"]);
    let task = |position: usize| a.list(&["tasks", &job])[position].clone();
    wait_until("`a` is busy", || task(1)["state"] == "running");
    wait_until("the reader has left, if it is to", || expected_host == "a" || task(3)["state"] == "succeeded");
    a.open("go");
    a.ok(&["wait", &job]);
    let attempt = task(3)["attempts"][0].clone();
    assert_eq!(attempt["host"], expected_host);
    attempt
}

#[test]
fn a_task_leaves_its_data_when_the_queue_there_is_long() {
    let attempt = place_behind("1h", "b");
    assert_eq!(attempt["fetched_bytes"], DATA);
    assert!(attempt["predicted"]["transfer_ms"].as_u64().unwrap() > 20_000, "{attempt}");
}

#[test]
fn a_task_stays_with_its_data_when_the_queue_there_is_short() {
    assert_eq!(place_behind("5s", "a")["fetched_bytes"], 0);
}

/// The tasks themselves write down when they hold room, so the check does not rest on Apollo's own books.
#[test]
fn twenty_jobs_at_once_all_finish_with_managers_spread_and_no_host_over_capacity() {
    let first = Host::new();
    let mut hosts = vec![first];
    hosts[0].up(&["--name=a", "--cpus=4", "--mem=4G"]);
    for name in ["--name=b", "--name=c", "--name=d"] {
        hosts.push(hosts[0].add(&[name, "--cpus=4", "--mem=4G"]));
    }
    hosts.iter().for_each(|host| host.wait_for_hosts(4));
    let script = |gib| {
        let note = |sign| format!("echo $APOLLO_HOST {sign}$APOLLO_CPUS {sign}{gib} >> {:?}", hosts[0].dir.join("use"));
        format!("{}; {}; sleep 0.03; {}", note("+"), hosts[0].gate("go"), note("-"))
    };
    let submit = |number: usize| {
        let (cpus, gib) = [(1, 1), (2, 1), (1, 3), (4, 2), (1, 0)][number % 5];
        let need = [format!("--cpus={cpus}"), if gib > 0 { format!("--mem={gib}G") } else { "--class=auto".into() }];
        begin(&mut hosts[number % 4].command(&["submit", &need[0], &need[1], "--each=i=1-10", "-c", &script(gib)]))
    };
    let submits: Vec<_> = (0..20).map(submit).collect();
    let jobs: Vec<_> = submits.into_iter().map(|submit| finish(submit).exits(0).stdout).collect();
    hosts[0].open("go");
    jobs.iter().for_each(|job| _ = hosts[1].ok(&["wait", job.trim()]));

    let mut managers = BTreeMap::<String, u32>::new();
    hosts[2].list(&["jobs"]).iter().for_each(|job| *managers.entry(job["manager"].to_string()).or_default() += 1);
    assert!(managers.len() == 4 && managers.values().all(|&count| count <= 10), "{managers:?}");
    let (record, mut used) = (hosts[0].read("use"), BTreeMap::<&str, [i32; 2]>::new());
    assert_eq!(record.lines().count(), 400);
    for line in record.lines() {
        let mut words = line.split(' ');
        let now = used.entry(words.next().unwrap()).or_default();
        now.iter_mut().zip(words).for_each(|(amount, change)| *amount += change.parse::<i32>().unwrap());
        assert!(now[0] <= 4 && now[1] <= 4, "{now:?} after `{line}`");
    }
    assert_eq!(used.len(), 4);
}

#[test]
fn jobs_from_one_host_get_managers_on_all() {
    let hosts = Host::cluster::<3>(1);
    let jobs = [(); 6].map(|()| hosts[0].submit(&["-c", &hosts[0].gate("go")]));
    let mut managers = jobs.map(|job| hosts[0].json(&["status", &job])["manager"].to_string()).to_vec();
    managers.sort();
    managers.dedup();
    assert_eq!(managers.len(), 3);
}

#[test]
fn a_higher_priority_takes_the_next_room() {
    let host = Host::alone(1);
    host.wait_for_tasks(&host.submit(&["--estimate=1h", "-c", &host.gate("go")]), "running", 1);
    let low = host.submit(&["-c", "echo low >> order"]);
    let high = host.submit(&["--priority=5", "--estimate=1m", "-c", "echo high >> order"]);
    let waits_for_room = |job: &&String| host.list(&["why", job])[0]["waits_for"] == "room";
    wait_until("both jobs wait for room", || [&low, &high].iter().all(waits_for_room));
    host.open("go");
    [low, high].iter().for_each(|job| _ = host.ok(&["wait", job]));
    assert_eq!(host.read("order"), "high\nlow\n");
}

#[test]
fn labels_match_lists_and_negations_and_change_with_no_restart() {
    let mut hosts = Host::cluster::<3>(1);
    let used = |host: &Host, on: &str| {
        host.run_file(&format!("axes.i.range = '1-9'\nstep.s = {{ each = 'i', on = {on}, run = 'sleep 0.2' }}"))
            .exits(0);
        Vec::from_iter(std::collections::BTreeSet::from_iter(host.attempts("last").iter().map(|it| text(&it["host"]))))
    };
    hosts[0].ok(&["label", "b", "rack=1"]);
    hosts[0].ok(&["label", "c", "rack=2", "disk=ssd"]);
    assert_eq!(used(&hosts[0], "{ rack = [1, 2] }"), ["b", "c"]);
    assert_eq!(used(&hosts[0], "{ rack = { not = 2 } }"), ["a", "b"]);
    assert_eq!(used(&hosts[0], "{ rack = { not = [1, 3] }, name = { not = 'a' } }"), ["c"]);

    let waiting = hosts[0].submit(&["--wait-for-hosts", "--on=disk=tape", "--", "true"]);
    hosts[2].ok(&["label", "a", "disk=tape"]);
    hosts[0].ok(&["wait", &waiting]);
    hosts[0].ok(&["label", "c", "disk="]);
    hosts[2].down();
    hosts[2].up(&[]);
    hosts[0].wait_for_hosts(3);
    assert_eq!(hosts[0].list(&["hosts"])[2]["labels"], serde_json::json!({ "rack": "2" }));
    hosts[0].apollo(&["label", "a", "name=b"]).exits(2);
}
