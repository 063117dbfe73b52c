//! `apply`, on a job that is running.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{answers, apply, ready, web};
use crate::harness::{Host, begin, finish, named, wait_until};

fn version(name: &str, keys: &str) -> String {
    web(&format!("sandbox = true\nenv.version = '{name}'\n{keys}"), "sleep 0.3; [ $version != broken ]")
}

fn versions(host: &Host) -> Vec<String> {
    answers(host).into_iter().map(|(version, _)| version).collect()
}

/// The fewest replicas that a client found to answer, while `change` ran.
fn fewest_during(host: &Host, change: impl FnOnce() + Send) -> usize {
    let (is_over, mut fewest) = (AtomicBool::new(false), usize::MAX);
    std::thread::scope(|scope| {
        let changing = scope.spawn(change);
        while !is_over.swap(changing.is_finished(), Ordering::Relaxed) {
            fewest = fewest.min(answers(host).len());
        }
    });
    fewest
}

#[test]
fn a_rolling_update_of_three_replicas_always_leaves_two_ready_even_with_no_room_to_spare() {
    let [host, _b, _c] = &Host::cluster::<3>(1);
    apply(host, &version("one", "replicas = 3\ncpus = 0.5")).exits(0);
    assert!(fewest_during(host, || _ = apply(host, &version("two", "replicas = 3")).exits(0)) >= 2);
    assert_eq!(versions(host), ["two"; 3]);
    let before = answers(host);
    apply(host, &version("two", "replicas = 3")).exits(0).says("already");
    assert_eq!((answers(host), host.list(&["jobs"]).len()), (before, 1));
}

#[test]
fn a_version_that_never_gets_ready_is_given_up_and_the_old_replicas_stay() {
    let host = Host::alone(2);
    let keys = "replicas = 2\ncpus = 0.1";
    apply(&host, &version("one", keys)).exits(0);
    let before = answers(&host);
    assert_eq!(fewest_during(&host, || _ = apply(&host, &version("broken", keys)).exits(1).says("given up")), 2);
    assert_eq!(answers(&host), before);
    apply(&host, &version("one", keys)).exits(0);
    assert!(
        host.list(&["services"])[0]["trouble"].is_null() && host.ok(&["status", "1"]).contains("web: 2 of 2 ready")
    );
    host.write("other/job.toml", version("stranger", keys));
    host.apollo(&["apply", "other/job.toml"]).exits(2).says("--name job");
    assert_eq!(answers(&host), before);
    apply(&host, &version("three", "replicas = 3\ncpus = 0.1")).exits(0);
    assert_eq!(versions(&host), ["three"; 3]);

    let other = "[service.idle]\nready = 'true'\ncpus = 0.1\nrun = 'sleep 600'\n";
    let before = answers(&host);
    apply(&host, &(version("three", "replicas = 3\ncpus = 0.1") + other)).exits(0);
    assert!(before.iter().all(|&(_, pid)| crate::harness::is_alive(pid)));
    apply(&host, other).exits(0).says("Stopping web");
    assert!(host.list(&["services"]).len() == 1 && !before.iter().any(|&(_, pid)| crate::harness::is_alive(pid)));
}

#[test]
fn a_changed_input_rolls_out_and_a_new_manager_finishes_the_rollout() {
    let mut hosts = Host::cluster::<4>(1);
    let script = format!("export version=$(cat page); [ $version = one ] || {}", hosts[0].gate("listen"));
    let job = web("replicas = 2\ncpus = 0.2\nin.page = 'page'", &script);
    hosts[0].write("page", "one");
    apply(&hosts[0], &job).exits(0);
    let manager = hosts[0].manager("1");
    let dir = hosts[0].dir.clone();
    let asker = hosts.iter().position(|host| host.name() != manager).unwrap();
    hosts[0].write("page", "two");
    let applying = begin(hosts[asker].command(&["apply", "job.toml"]).current_dir(dir));
    wait_until("a new replica starts", || hosts[asker].list(&["services"])[0]["replicas"][2]["state"] == "starting");
    named(&mut hosts, &manager).crash();
    hosts[0].open("listen");
    finish(applying).exits(0);
    wait_until("both are ready", || ready(&hosts[asker]).len() == 2);
    assert_eq!(versions(&hosts[asker]), ["two"; 2]);
}

#[test]
fn a_replica_does_not_make_way_where_that_would_not_help() {
    let host = Host::alone(2);
    host.write("other.toml", "service.idle = { ready = 'true', cpus = 0.5, run = 'sleep 600' }");
    apply(&host, &version("one", "cpus = 0.1")).exits(0);
    host.ok(&["apply", "other.toml"]);
    let before = answers(&host);
    host.write("job.toml", version("two", "cpus = 2"));
    host.ok(&["apply", "--no-wait", "job.toml"]);
    host.ok(&["run", "--cpus=0.1", "--", "sleep", "5"]);
    assert_eq!(answers(&host), before);
    host.ok(&["cancel", "2"]);
    wait_until("the new version answers", || versions(&host) == ["two"]);
}
