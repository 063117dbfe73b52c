//! The job-file language: what it means, and what it refuses.

use serde_json::json;

use crate::harness::Host;

/// A refused job starts no daemon, so it cannot have been submitted.
#[track_caller]
fn refuses(host: &Host, job: &str, texts: &[&str]) {
    host.write("job.toml", job);
    texts.iter().fold(host.apollo(&["submit", "job.toml"]).exits(2), |ran, text| ran.says(text));
    assert!(!host.home.join("daemon.sock").exists());
}

fn states(host: &Host) -> Vec<String> {
    let line = |task: &serde_json::Value| ["name", "state"].map(|key| task[key].as_str().unwrap()).join(" ");
    host.list(&["tasks", "last"]).iter().map(line).collect()
}

#[test]
fn mistakes_are_refused_with_the_line_and_a_suggestion() {
    let host = Host::new();
    let cycle = "[step.a]\nin.x='x'\nout.y='y'\nrun='true'\n[step.b]\nin.y='y'\nout.x='x'\nrun='true'";
    refuses(&host, cycle, &["cycle", "`a` needs `b` needs `a`", "job.toml:1:", "rename an output"]);
    let clash = "axes.i=[1,2]\n[step.a]\neach=['i']\nout.y='y'\nrun='true'";
    refuses(&host, clash, &["same output, `y`", "job.toml:4:", "put `{i}` in the path"]);
    let two_steps = "[step.a]\nout.y='y'\nrun='true'\n[step.b]\nout.y='./y'\nrun='true'";
    refuses(&host, two_steps, &["both write `y`", "job.toml:5:", "another path"]);
    for outside in ["../y", "/tmp/y", "a/../../y"] {
        refuses(&host, &format!("[step.a]\nout.y='{outside}'\nrun='true'"), &["outside the sandbox", ":2:", "help"]);
    }
    refuses(&host, "axes.i=['../..']\n[step.a]\neach=['i']\nout.y='d/{i}/y'\nrun='true'", &["outside the sandbox"]);
    refuses(&host, "[step.a]\nrun='true'\nretrys=1", &["unknown key `retrys`", "job.toml:3:", "`retries`?"]);
    refuses(&host, "[step.a]\nrun='true'\nin.x='nowhere'", &["`nowhere`", "no step makes it", "job.toml:3:"]);
    refuses(&host, "[step.a\n", &["job.toml:1:"]);
}

#[test]
fn all_mistakes_are_reported_at_once() {
    let job = "[step.a]\nrun='true'\ntimeout='soon'\nafter=['bb']\n[step.b]\ncpus=0";
    refuses(&Host::new(), job, &["`soon` is not a duration", "no step `bb`", "has no `run`", "number of CPUs"]);
}

#[test]
fn an_axis_with_no_values_is_refused() {
    let host = Host::new();
    host.write("sheet.csv", "sample,path\n");
    host.write("list.txt", "\n");
    let job = |axis| format!("axes.x={axis}\n[step.a]\neach=['x']\nrun='true'");
    refuses(&host, &job("{glob='books/{x}.txt'}"), &["no file matches"]);
    refuses(&host, &job("{csv='sheet.csv'}"), &["no rows under its header"]);
    refuses(&host, &job("{lines='list.txt'}"), &["no lines"]);
    refuses(&host, &job("[]"), &["empty"]);
}

#[test]
fn overlapping_ranges_merge_and_senseless_ones_are_refused() {
    let host = Host::new();
    assert_eq!(host.json(&["plan", "--each=i=1-5,3-8", "--", "true"])["tasks"], 8);
    for (range, reason) in [("5-1", "backwards"), ("1-9:0", "stride of 0"), ("0-4294967295", "10,000,000 tasks")] {
        host.apollo(&["submit", &format!("--each=i={range}"), "--", "true"]).exits(2).says(reason);
    }
    host.apollo(&["submit", "--each=i=1-4000", "--each=j=1-4000", "--", "true"]).exits(2).says("10,000,000 tasks");
}

#[test]
fn a_size_needs_a_unit_and_a_file_has_a_limit() {
    let host = Host::new();
    refuses(&host, "[step.a]\nrun='true'\nmem=2147483648", &["needs a unit", "job.toml:3:"]);
    refuses(&host, &"#".repeat((16 << 20) + 1), &["16 MiB"]);
}

#[test]
fn a_job_that_no_host_fits_is_refused_unless_it_may_wait_for_one() {
    let a = Host::alone(8);
    a.apollo(&["submit", "--cpus=64", "--", "true"]).exits(2).says("no host fits").says("`a`, with 8 CPUs");
    a.apollo(&["submit", "--on=disk=ssd", "--", "true"]).exits(2).says("no label `disk`");
    let job = a.submit(&["--wait-for-hosts", "--cpus=64", "--on=disk=ssd", "--", "true"]);
    let _b = a.add(&["--name=b", "--cpus=64", "--label=disk=ssd"]);
    a.ok(&["wait", &job]);
    assert_eq!(a.attempts(&job)[0]["host"], "b");
}

#[test]
fn unused_axes_and_bare_lists_only_warn() {
    let host = Host::new();
    host.write("job.toml", "axes={i=[1,2],idle=[1]}\n[step.a]\nout.all='{i}.txt'\nrun='touch $all'");
    host.apollo(&["plan", "job.toml"]).exits(0).says("no step uses the axis `idle`").says("${all[@]}");
}

#[test]
fn values_keep_their_spelling_and_a_sheets_columns_travel() {
    let host = Host::alone(1);
    host.write("sheet.csv", " Tissue ,Sample\n\"leaf, young\",007\n");
    let job = r#"
        axes = { version = [3.10, "x"], n.range = "08-12:2", sample.csv = "sheet.csv" }
        [step.show]
        each = ["version", "n", "sample"]
        exclude = [{ version = "x" }, { n = "10" }]
        run = 'echo "$version|$n|$sample|$tissue"'"#;
    host.run_file(job).exits(0);
    assert_eq!(host.ok(&["logs", "last"]), "3.10|08|007|leaf, young\n3.10|12|007|leaf, young\n");
    assert_eq!(states(&host)[0], "show[version=3.10,n=08,sample=007] succeeded");
}

#[test]
fn a_failure_skips_only_its_dependants_and_retry_reruns_only_what_is_missing() {
    let host = Host::alone(2);
    let job = r#"
        axes.i = [1, 2]
        [step.make]
        each = ["i"]
        out.part = "parts/{i}"
        run = '''if [ $i = 2 ] && [ $APOLLO_ATTEMPT = 1 ]; then echo out of ink >&2; exit 3; fi; echo $i > "$part"'''
        [step.next]
        each = ["i"]
        after = ["make"]
        run = "true"
        [step.some]
        in.parts = "parts/{i}"
        out.all = "all"
        partial = true
        run = 'cat "${parts[@]}" > all'"#;
    host.run_file(job).exits(1).says("make[i=2] failed on a: exit status 3").says("out of ink");
    let expected =
        ["make[i=1] succeeded", "make[i=2] failed", "next[i=1] succeeded", "next[i=2] skipped", "some succeeded"];
    assert_eq!(states(&host), expected);
    assert_eq!(host.read("all"), "1\n");
    assert_eq!(host.ok(&["logs", "last", "--failed", "--stderr"]), "out of ink\n");

    host.ok(&["retry", "last"]);
    host.ok(&["wait", "last"]);
    host.ok(&["get", "last"]);
    assert_eq!(host.read("all"), "1\n2\n");
    let tries = host.list(&["tasks", "last"]).into_iter().map(|task| task["attempts"].as_array().unwrap().len());
    assert_eq!(tries.collect::<Vec<_>>(), [1, 2, 1, 1, 2]);
}

#[test]
fn retries_are_spent_and_then_the_task_fails() {
    let host = Host::alone(1);
    host.ok(&["run", "--retries=2", "-c", "test $APOLLO_ATTEMPT = 3"]);
    host.apollo(&["run", "--retries=1", "-c", "test $APOLLO_ATTEMPT = 3"]).exits(1);
    assert_eq!(host.attempts("last").iter().map(|attempt| &attempt["outcome"]).collect::<Vec<_>>(), ["failed"; 2]);
}

#[test]
fn max_failures_stops_the_job() {
    let host = Host::alone(1);
    host.apollo(&["run", "--max-failures=2", "--max-parallel=1", "--each=i=1-50", "--", "false"]).exits(1);
    let expected = json!({
        "total": 50, "waiting": 0, "running": 0, "succeeded": 0, "failed": 3, "skipped": 0, "cancelled": 47
    });
    assert_eq!(host.json(&["status", "last"])["tasks"], expected);
}

#[test]
fn max_parallel_holds_across_hosts() {
    let [a, _b] = Host::cluster(4);
    a.ok(&["run", "--max-parallel=1", "--each=i=1-12", "-c", "mkdir lock; sleep 0.02; rmdir lock"]);
}

#[test]
fn the_longest_path_goes_first() {
    let host = Host::alone(1);
    let job = r#"
        defaults = { run = 'echo $APOLLO_TASK >> order', estimate = "10s" }
        step.alone.estimate = "15s"
        step.head = {}
        step.tail.after = ["head"]"#;
    host.run_file(job).exits(0);
    assert_eq!(host.read("order"), "head\nalone\ntail\n");
}

#[test]
fn a_huge_shuffle_is_planned_and_started_without_its_edges() {
    let host = Host::alone(1);
    let job = r#"
        axes = { m.range = "1-50000", r.range = "1-50000" }
        step.map = { each = ["m"], out.parts = "shuffle/{m}/{r}", run = "sleep 999" }
        step.reduce = { each = ["r"], in.parts = "shuffle/{m}/{r}", out.sum = "sums/{r}", run = "true" }"#;
    host.write("job.toml", job);
    let plan = host.json(&["plan", "job.toml"]);
    assert_eq!((&plan["tasks"], &plan["critical_path"]), (&json!(100_000), &json!(["map", "reduce"])));
    host.wait_for_tasks(&host.submit(&["job.toml"]), "running", 1);
}
