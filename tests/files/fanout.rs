//! Large inputs: one that every host wants, and one on a slow link.

use serde_json::Value;

use crate::harness::http::{ON_LOOPBACK, scrape, value};
use crate::harness::namespaces::isolated_hosts;
use crate::harness::{Host, noise, run, text, wait_until};

const SIZE: usize = 4 << 20;

#[test]
fn it_spreads_from_peer_to_peer_and_no_host_sends_more_than_a_few_copies() {
    let mut source = Host::new();
    source.up(&["--name=source", ON_LOOPBACK]);
    let flags =
        |number| [format!("--name=h{number}"), "--cpus=1".into(), "--label=reads=yes".into(), ON_LOOPBACK.into()];
    let readers: Vec<_> = (0..7).map(|number| source.add(&flags(number).each_ref().map(String::as_str))).collect();
    readers.iter().for_each(|reader| reader.wait_for_hosts(8));
    source.write("wanted", noise("wanted", SIZE));
    let read = format!("cmp $f {} && {}", source.path("wanted"), source.gate("end"));
    source.write(
        "job.toml",
        format!(
            "axes.i.range = '1-7'\n\
        step.make = {{ on.name = 'source', out.f = 'big', run = \"cp {} $f\" }}\n\
        step.read = {{ on.reads = 'yes', each = ['i'], in.f = 'big', run = \"{read}\" }}",
            source.path("wanted")
        ),
    );
    let job = source.submit(&["job.toml"]);
    source.wait_for_tasks(&job, "running", 7);
    source.open("end");
    source.ok(&["wait", &job]);

    let copies = |host: &Host| value(&scrape(host), "sent_bytes_total") as usize / SIZE;
    let sent: Vec<_> = [&source].into_iter().chain(&readers).map(copies).collect();
    assert_eq!(sent.iter().sum::<usize>(), 7, "{sent:?}");
    // Two each, unless this machine is so slow that the tree is given up and begun again.
    assert!(sent.iter().all(|&copies| copies <= 4), "{sent:?}");
}

#[test]
fn a_host_that_is_referred_to_a_dead_one_gets_the_file_from_its_source() {
    let [a, _b, _c, mut d, mut e, _f] = Host::cluster(1);
    a.write("wanted", noise("wanted", SIZE));
    // The tree's two branches are `d` and `e`, and the last reader comes once they are dead.
    a.write(
        "job.toml",
        format!(
            "step.make = {{ on.name = 'a', out.f = 'big', run = \"cp {wanted} $f\" }}
            step.d = {{ on.name = 'd', in.f = 'big', run = 'true' }}
            step.e = {{ on.name = 'e', in.f = 'big', run = 'true' }}
            step.wait = {{ on.name = 'a', after = ['d', 'e'], run = \"{}\" }}
            step.f = {{ on.name = 'f', after = ['wait'], in.f = 'big', run = \"cmp $f {wanted}\" }}",
            a.gate("go"),
            wanted = a.path("wanted")
        ),
    );
    let job = a.submit(&["job.toml"]);
    a.wait_for_tasks(&job, "succeeded", 3);
    [&mut d, &mut e].into_iter().for_each(Host::kill);
    a.open("go");
    a.ok(&["wait", &job]);
    assert_eq!(a.outcomes(&job), [["succeeded"]; 5]);
}

#[test]
fn a_large_file_comes_from_all_its_holders_and_from_the_rest_when_one_dies() {
    let Some((mut hosts, _holders)) = isolated_hosts::<3>() else { return };
    hosts[0].up(&["--listen=:7477"]);
    let token = hosts[0].token();
    hosts[1..].iter_mut().for_each(|host| host.join("10.77.0.1", &token, &["--listen=:7477"]));
    hosts[0].wait_for_voters(3);
    let shape = |host: &Host, how: &str| {
        run(host.program("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin:/sbin tc qdisc {how}")])).exits(0);
    };
    let job = format!(
        "step.make = {{ on.name = 'node2', out.f = 'big', run = 'head -c 40M < <(seq 9999999) > $f' }}
        step.copy = {{ on.name = 'node3', in.f = 'big', run = \"{}\" }}
        step.read = {{ on.name = 'node1', after = ['copy'], in.f = 'big', run = 'cmp $f <(seq 9999999 | head -c 40M)' }}",
        hosts[0].gate("go")
    );
    run(hosts[0].program("sh").args(["-c", "echo \"$0\" > job.toml", &job])).exits(0);
    let job = hosts[0].submit(&["job.toml"]);
    wait_until("the copy has been made", || hosts[0].list(&["tasks", &job])[1]["state"] == "running");
    hosts[1..].iter().for_each(|host| shape(host, "add dev eth0 root tbf rate 8mbit burst 32kb latency 50ms"));
    let sent = |host: &Host| -> u64 {
        let counters = run(host.program("sh").args(["-c", "awk '/eth0/ { print $10 }' /proc/net/dev"]));
        counters.exits(0).stdout.trim().parse().unwrap()
    };
    let before = [sent(&hosts[1]), sent(&hosts[2])];
    hosts[0].open("go");
    wait_until("both have sent a part", || (0..2).all(|at| sent(&hosts[1 + at]) > before[at] + (2 << 20)));
    hosts[1].crash();
    shape(&hosts[2], "del dev eth0 root");
    hosts[0].ok(&["wait", &job]);
    assert_eq!(hosts[0].outcomes(&job), [["succeeded"]; 3]);
}

#[test]
fn a_slow_fetch_shows_how_far_it_has_come_and_when_it_should_end() {
    let Some(([mut a, mut b], _holders)) = isolated_hosts() else { return };
    a.up(&["--listen=:7477"]);
    b.join("10.77.0.1", &a.token(), &["--listen=:7477"]);
    let slow = "PATH=$PATH:/usr/sbin:/sbin tc qdisc add dev eth0 root tbf rate 4mbit burst 32kb latency 50ms";
    run(a.program("sh").args(["-c", slow])).exits(0);
    let job = "step.make = { on.name = 'node1', out.f = 'big', run = 'head -c 200M /dev/urandom > $f' }
        step.read = { on.name = 'node2', in.f = 'big', run = 'true' }";
    run(a.program("sh").args(["-c", "echo \"$0\" > job.toml", job])).exits(0);
    let (job, mut said) = (a.submit(&["job.toml"]), Value::Null);
    wait_until("a megabyte has come", || {
        said = a.list(&["why", &job, "read"]).remove(0);
        said["fetch"]["fetched_bytes"].as_u64() > Some(1 << 20)
    });
    assert!(said["fetch"]["total_bytes"] == 200 << 20 && text(&said["reason"]).contains("of 200M"), "{said}");
    // The link allows no less than seven minutes.
    assert!(said["start_in_ms"].as_u64() > Some(120_000), "{said}");
}
