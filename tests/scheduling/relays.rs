//! Clusters that use relays. Their blocks are cut to four hosts, and a manager has two blocks in view.

use rustix::process::Signal;

use crate::harness::http::{ON_LOOPBACK, scrape, value};
use crate::harness::{Host, named, signal, text, wait_until};

/// Hosts named `h1` and so on, as the ledger numbers them. The first relays are `h3`, `h7` and `h11`.
fn cluster(count: usize) -> Vec<Host> {
    let mut hosts: Vec<Host> = Vec::new();
    for number in 1..=count {
        let mut host = Host::new();
        host.wrapper = vec!["env".into(), "APOLLO_TEST_BLOCK=4".into()];
        let flags = [&format!("--name=h{number}"), "--cpus=1", ON_LOOPBACK];
        match hosts.first() {
            Some(first) => host.join(first.address(), &first.token(), &flags),
            None => host.up(&flags),
        }
        hosts.push(host);
    }
    hosts
}

fn metric(host: &Host, name: &str) -> usize {
    value(&scrape(host), name) as usize
}

#[test]
fn a_job_finds_every_host_beyond_its_sample_and_any_host_can_list_them_all() {
    let hosts = cluster(12);
    let (own, other) = (&hosts[11], &hosts[5]);
    wait_until("a host with no manager has only itself in view", || metric(other, "view_hosts") == 1);
    own.write("given", "text\n");
    for name in ["h1", "h6", "h10"] {
        let printed =
            own.ok(&["run", &format!("--on=name={name}"), "-i", "given", "-c", "cat given; echo $APOLLO_HOST"]);
        assert_eq!(printed, format!("text\n{name}\n"));
    }
    let job = own.submit(&["--each=i=1-12", "-o", "{i}", "-c", &format!("{}; touch $i", own.gate("go"))]);
    own.wait_for_tasks(&job, "running", 12);
    wait_until("all are listed as busy", || {
        other.names_where(|host| host["running"] == 1 && host["state"] == "up").len() == 12
    });
    own.open("go");
    own.ok(&["wait", &job]);
    // A holder that was slow to answer may have caused a third copy.
    for task in own.list(&["tasks", &job]) {
        assert!(task["holders"].as_array().unwrap().len() >= 2, "{task}");
    }
}

#[test]
fn a_relay_that_is_killed_is_replaced_and_costs_no_other_host_its_task_its_lease_or_its_jobs() {
    let mut hosts = cluster(8);
    let job = hosts[1].submit(&["--each=i=1-8", "-c", &hosts[1].gate("go")]);
    hosts[1].wait_for_tasks(&job, "running", 8);
    wait_until("the relay has the manager's host", || metric(&hosts[6], "relay_subscribers") > 0);
    named(&mut hosts, "h7").kill();
    wait_until("the next has taken its place", || metric(&hosts[7], "relay_subscribers") > 0);
    // `h6` hears of its jobs through the relay.
    let second = hosts[5].submit(&["--on=name=h6", "--", "true"]);
    assert_eq!(hosts[5].manager(&second), "h6");
    wait_until("the ledger has lost the relay", || hosts.iter().any(|host| host.log().contains("a host is lost")));
    hosts[1].open("go");
    hosts[1].ok(&["wait", &job]);
    hosts[5].ok(&["wait", &second]);
    let failed = hosts[1].attempts(&job).into_iter().filter(|attempt| attempt["outcome"] != "succeeded");
    assert_eq!(Vec::from_iter(failed.map(|attempt| text(&attempt["host"]))), ["h7"]);
    let down = || hosts[5].names_where(|host| host["state"] == "down");
    wait_until("the news has reached the relay's block", || !down().is_empty());
    assert_eq!(down(), ["h7"]);
}

#[test]
fn a_host_whose_news_is_held_up_refuses_no_job_for_what_is_no_longer_so() {
    let hosts = cluster(6);
    let (first, relay, behind) = (&hosts[0], &hosts[4], &hosts[5]);
    first.ok(&["drain", "h6"]);
    wait_until("it knows", || behind.names_where(|host| host["state"] == "draining") == ["h6"]);
    behind.apollo(&["submit", "--on=name=h6", "--", "true"]).exits(2).says("draining");
    signal(relay.pid(), Signal::STOP);
    first.ok(&["undrain", "h6"]);
    let job = behind.submit(&["--on=name=h6", "--", "true"]);
    signal(relay.pid(), Signal::CONT);
    behind.ok(&["wait", &job]);
}

#[test]
fn no_result_is_lost_when_the_cluster_shrinks_until_it_needs_no_relays() {
    let mut hosts = cluster(5);
    let (mut last, first) = (hosts.remove(4), &hosts[0]);
    last.down();
    let job = first.submit(&["--each=i=1-100000", "--", "true"]);
    let succeeded = || first.json(&["status", &job])["tasks"]["succeeded"].as_u64().unwrap();
    wait_until("the job is under way", || succeeded() > 20);
    first.ok(&["forget", "h5"]);
    wait_until("all are in view", || metric(&hosts[1], "view_hosts") > 1);
    let before = succeeded();
    wait_until("the job goes on", || succeeded() > before + 20);
    // A cancelled job keeps its manager until the end of every attempt has been reported.
    first.ok(&["cancel", &job]);
    wait_until("it has no manager", || hosts.iter().all(|host| metric(host, "managers") == 0));
}

#[test]
fn through_gateways_a_job_is_recorded_and_a_new_manager_repeats_no_task_of_its_summary() {
    // Of four blocks, the first two have the gateways, and `h14` goes through `h7`.
    let mut hosts = cluster(14);
    let script = format!("echo $i >> ran; [ $i -gt 4 ] || {{ {}; }}", hosts[13].gate("go"));
    let job = hosts[13].submit(&["--each=i=1-400", "-c", &script]);
    let succeeded = |host: &Host| host.json(&["status", &job])["tasks"]["succeeded"].as_u64().unwrap();
    wait_until("all but the first four have run", || succeeded(&hosts[13]) == 396);
    let manager = hosts[13].manager(&job);
    let tasks = hosts[13].list(&["tasks", &job]);
    assert_eq!(tasks.iter().filter(|task| task["state"] == "succeeded").count(), 396);
    let witness = if manager == "h10" { 8 } else { 9 };
    named(&mut hosts, &manager).kill();
    wait_until("the job has another manager", || hosts[witness].manager(&job) != manager);
    hosts[13].open("go");
    hosts[witness].ok(&["wait", &job]);
    let ran = hosts[13].read("ran");
    let mut later = Vec::from_iter(ran.lines().map(|line| line.parse::<u32>().unwrap()).filter(|&i| i > 4));
    later.sort_unstable();
    assert_eq!(later, Vec::from_iter(5..=400), "no finished task runs again");
}
