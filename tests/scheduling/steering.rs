//! Changing a job after its submit, and seeing what runs and what has run.

use serde_json::json;

use crate::harness::http::served;
use crate::harness::{Host, named, text, wait_until};

#[test]
fn a_held_job_starts_nothing_even_under_a_new_manager_until_it_is_released() {
    let mut hosts = Host::cluster::<3>(1);
    let job = hosts[0].submit(&["--each=i=1-9", "--sandbox", "-c", &hosts[0].gate("go")]);
    hosts[0].wait_for_tasks(&job, "running", 3);
    hosts[1].ok(&["hold", &job]);
    let status = hosts[2].json(&["status", &job]);
    assert_eq!((&status["held"], &status["time_left_ms"]), (&true.into(), &json!(null)));
    assert_eq!(hosts[2].list(&["why", &job])[0]["waits_for"], "release");
    let other = hosts[0].submit(&["--priority=-1", "--each=i=1-3", "--sandbox", "--", "true"]);
    hosts[0].open("go");
    hosts[0].ok(&["wait", &other]);
    hosts[0].wait_for_tasks(&job, "succeeded", 3);

    let manager = hosts[0].manager(&job);
    named(&mut hosts, &manager).crash();
    let host = hosts.iter().find(|host| host.is_running()).unwrap();
    host.wait_for_takeover(&job, &manager);
    host.ok(&["run", "--priority=-1", "--each=i=1-6", "--sandbox", "--", "sleep", "0.3"]);
    assert!(host.attempts(&job).len() == 3 && host.ok(&["jobs"]).contains("held"));
    host.ok(&["release", &job]);
    host.ok(&["wait", &job]);
    host.apollo(&["hold", &job]).exits(2).says("has ended");
}

#[test]
fn an_update_changes_waiting_tasks_and_the_timeout_of_running_ones() {
    let host = Host::alone(4);
    let job = format!(
        "axes.i.range = '1-4'
        step.long = {{ timeout = '4s', cpus = 0.1, run = \"{}\" }}
        step.doomed = {{ cpus = 0.1, run = 'sleep 600' }}
        step.many = {{ each = 'i', max_parallel = 1, cpus = 0.5, run = \"echo $APOLLO_CPUS >> cpus; {}\" }}",
        host.gate("end"),
        host.gate("go")
    );
    host.write("job.toml", job);
    let job = host.submit(&["job.toml"]);
    host.wait_for_tasks(&job, "running", 3);
    host.ok(&["update", &job, "--step=long", "--timeout=none"]);
    host.ok(&["update", &job, "--step=doomed", "--timeout=5s"]);
    host.ok(&["update", &job, "--step=many", "--cpus=1.5", "--max-parallel=none", "--name=renamed"]);
    wait_until("more tasks have started", || host.lines("cpus").len() == 3);
    host.wait_for_tasks(&job, "failed", 1);
    ["go", "end"].into_iter().for_each(|gate| host.open(gate));
    host.apollo(&["wait", &job]).exits(1).says("(renamed)").says("timeout of 5");
    assert_eq!(host.lines("cpus"), ["1", "2", "2", "2"]);
    assert_eq!(
        host.outcomes(&job).concat(),
        ["succeeded", "timeout", "succeeded", "succeeded", "succeeded", "succeeded"]
    );
    let reserved = Vec::from_iter(host.attempts(&job)[2..].iter().map(|attempt| attempt["cpus"].as_f64().unwrap()));
    assert_eq!(reserved, [0.5, 1.5, 1.5, 1.5]);

    let refused = [("--cpus=64", "no host fits"), ("--mem=lots", "lots"), ("--step=mnay", "say what to change")];
    refused.into_iter().for_each(|(flag, said)| _ = host.apollo(&["update", &job, flag]).exits(2).says(said));
    host.apollo(&["update", &job, "--step=mnay", "--retries=1"]).exits(2).says("it has long, doomed, many");
}

#[test]
fn a_job_that_ran_out_of_memory_gets_more_for_its_retry_and_a_priority_moves_a_job_ahead() {
    let host = Host::alone(1);
    host.apollo(&["run", "--mem=20M", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=100"]).exits(137);
    host.apollo(&["update", "last", "--mem=400M"]).exits(0).says("apollo retry 1");
    host.ok(&["retry", "1"]);
    host.ok(&["wait", "1"]);

    let blocker = host.submit(&["--estimate=1h", "-c", &host.gate("go")]);
    host.wait_for_tasks(&blocker, "running", 1);
    let jobs = ["first", "second"].map(|name| host.submit(&["-c", &format!("echo {name} >> order")]));
    host.ok(&["update", &jobs[1], "--priority=5"]);
    wait_until("its new manager answers", || host.list(&["why", &jobs[1]])[0]["waits_for"] == "room");
    host.open("go");
    jobs.iter().for_each(|job| _ = host.ok(&["wait", job]));
    assert_eq!(host.lines("order"), ["second", "first"]);
}

#[test]
fn one_task_is_cancelled_with_what_needs_it_and_the_rest_go_on() {
    let host = Host::alone(2);
    let job = format!(
        "axes.i.range = '1-4'\nstep.a = {{ each = 'i', run = \"{}\" }}\nstep.b = {{ each = 'i', after = 'a', run = 'true' }}",
        host.gate("go")
    );
    host.write("job.toml", job);
    let job = host.submit(&["job.toml"]);
    host.wait_for_tasks(&job, "running", 2);
    host.apollo(&["cancel", &job, "--task=a[i=9]"]).exits(2).says("no task or step");
    host.ok(&["cancel", &job, "--task=a[i=1]", "--task=a[i=4]", "--task=b[i=2]"]);
    host.wait_for_tasks(&job, "cancelled", 3);
    host.open("go");
    host.apollo(&["wait", &job]);
    let states = Vec::from_iter(host.list(&["tasks", &job]).iter().map(|task| text(&task["state"]))).join(" ");
    assert_eq!(states, "cancelled succeeded succeeded cancelled skipped cancelled succeeded skipped");
}

#[test]
fn top_shows_what_runs_where_and_usage_adds_it_up() {
    let ([a, b], api) = served::<2>(2);
    a.submit(&["--on=name=a", "--name=idle", "--cpus=2", "-c", &a.gate("end")]);
    a.submit(&["--on=name=b", "--group=lab", "--mem=1G", "--each=i=7", "-c", "until [ -e end ]; do :; done"]);
    wait_until("the busy task is first", || b.json(&["top"])["tasks"][0]["used_cpus"].as_f64() > Some(0.15));
    let top = api.json("running");
    let rows = [0, 1].map(|row| ["task", "host"].map(|key| text(&top["tasks"][row][key])));
    assert_eq!((rows, &top["total"]), ([["run[i=7]", "b"], ["run", "a"]].map(|row| row.map(String::from)), &2.into()));
    assert!(b.ok(&["top", "--host=a"]).contains("idle") && !b.ok(&["top", "--limit=1"]).contains("idle"));
    b.apollo(&["top", "--host=c"]).exits(2);

    a.open("end");
    let hours = ["1", "2"]
        .map(|job| (a.ok(&["wait", job]), a.attempts(job)[0]["actual"]["runtime_ms"].as_f64().unwrap() / 3.6e6).1);
    let by_group = b.list(&["usage", "--by=group", "--since=1h"]);
    let of = |group: &str, key: &str| by_group.iter().find(|sum| sum["name"] == group).unwrap()[key].as_f64().unwrap();
    let pairs = [
        (of("default", "cpu_hours"), 2.0 * hours[0]),
        (of("lab", "cpu_hours"), hours[1]),
        (of("lab", "mem_gib_hours"), hours[1]),
    ];
    assert!(
        pairs.iter().all(|(sum, wanted)| (sum - wanted).abs() < 1e-6) && of("lab", "used_cpu_hours") > 0.0,
        "{pairs:?}"
    );
    assert_eq!((&api.json("usage")[0]["jobs"], api.json("usage?since=2999-01-01")), (&2.into(), json!([])));
    b.apollo(&["usage", "--since=lately"]).exits(2).says("such as 7d");
}

#[test]
fn the_api_steers_a_job() {
    let ([host], api) = served::<1>(2);
    let job = host.submit(&["--each=i=1-3", "--max-parallel=1", "-c", &host.gate("go")]);
    host.wait_for_tasks(&job, "running", 1);
    assert_eq!(api.post("jobs/1/hold", &json!(null)).json["held"], true);
    assert_eq!(api.post("jobs/1/update", &json!({ "name": "new", "keys": { "max_parallel": 2 } })).json["name"], "new");
    let bad = [json!({ "keys": { "run": "true" } }), json!({ "keys": { "cpus": 0 } }), json!({})];
    assert_eq!(bad.map(|change| api.post("jobs/1/update", &change).status), [422; 3]);
    assert_eq!(api.post("jobs/1/tasks/1/cancel", &json!(null)).status, 200);
    assert_eq!(api.post("jobs/1/release", &json!(null)).json["held"], false);
    host.wait_for_tasks(&job, "running", 2);
    host.open("go");
    host.wait_for_tasks(&job, "succeeded", 2);
    assert_eq!(api.post("jobs/9/hold", &json!(null)).status, 404);
}
