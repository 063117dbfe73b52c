//! When gangs start, and what runs while they gather.

use crate::harness::{Host, text, wait_until};

#[test]
fn gangs_of_many_managers_each_get_all_their_hosts() {
    let hosts = Host::cluster::<3>(1);
    // A host that had two members at once would fail to make its folder.
    let member = format!("cd {}; mkdir $APOLLO_HOST && sleep 0.01 && rmdir $APOLLO_HOST", hosts[0].path("."));
    let submit = |host: &Host, size: &str| {
        host.submit(&[size, "--each=i=1-15", "--sandbox", "--", "spread", "--", "sh", "-c", &member])
    };
    let jobs = Vec::from_iter(hosts.iter().flat_map(|host| ["--hosts=2", "--hosts=3"].map(|size| submit(host, size))));
    for job in jobs {
        hosts[0].ok(&["wait", &job]);
        assert_eq!(hosts[0].outcomes(&job).concat(), ["succeeded"; 15]);
    }
}

#[test]
fn short_tasks_fill_the_room_that_a_gang_holds_and_long_ones_wait_for_it() {
    let [a, _b] = Host::cluster(1);
    let busy = a.submit(&["--on=name=a", "--estimate=1h", "-c", &a.gate("go")]);
    a.wait_for_tasks(&busy, "running", 1);
    let gang = a.submit(&["--hosts=2", "--estimate=1m", "-c", "echo gang >> order"]);
    wait_until("the gang gathers", || {
        a.list(&["why", &gang]).first().is_some_and(|it| text(&it["reason"]).contains("until a has"))
    });
    a.ok(&["run", "--estimate=1s", "-c", "echo short >> order"]);
    let long = a.submit(&["--on=name=b", "--estimate=2h", "-c", "echo long >> order"]);
    a.ok(&["run", "--estimate=1s", "-c", "echo short >> order"]);
    a.open("go");
    a.ok(&["wait", &long]);
    assert_eq!(a.lines("order"), ["short", "short", "gang", "long"]);
}

#[test]
fn a_quota_and_the_usage_count_every_host_of_a_gang() {
    let [a, _b] = Host::cluster(2);
    a.ok(&["group", "set", "lab", "--cpus=3"]);
    a.apollo(&["run", "--group=lab", "--hosts=2", "--cpus=2", "--", "true"]).exits(2).says("needs 4 CPUs");
    let job = a.submit(&[
        "--group=lab",
        "--hosts=2",
        "--each=i=1-2",
        "-c",
        &format!("mkdir only; {}; rmdir only", a.gate("go")),
    ]);
    a.wait_for_tasks(&job, "running", 1);
    a.ok(&["run", "--", "sleep", "0.5"]);
    a.open("go");
    a.ok(&["wait", &job]);
    let usage = a.list(&["usage", "--by=group"]);
    let hours = usage.iter().find(|row| row["name"] == "lab").unwrap()["cpu_hours"].as_f64().unwrap();
    assert!(hours * 3600.0 >= 1.0, "{usage:?}");
}
