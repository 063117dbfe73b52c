//! The job-file language: what it means, and what it refuses.

use std::os::unix::fs::symlink;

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
fn an_unused_axis_or_a_stray_placeholder_only_warns() {
    let host = Host::new();
    let job = "axes={i=[1,2],idle=[1]}\nstep.a={out.x='x',run='touch {x}'}\nstep.b.run=['echo','{i}']";
    host.write("job.toml", job);
    let ran = host.apollo(&["plan", "job.toml"]).exits(0).says("no step uses the axis `idle`");
    ran.says("`{x}` in step `a` stays as it is").says("`each` lacks that axis");
}

#[test]
fn a_command_that_would_get_only_a_part_of_a_list_is_refused() {
    let host = Host::new();
    let job = |run| format!("axes={{i=[1,2],j=[1,2,3]}}\n[step.a]\nout={{all='{{i}}.a',more='{{j}}.b'}}\nrun={run}");
    refuses(&host, &job("'touch $all'"), &["only its first path", "${all[@]}"]);
    refuses(&host, &job("['echo','{all}:{more}']"), &["whose lengths differ"]);
}

#[test]
fn an_input_that_is_an_output_under_another_name_is_refused() {
    let host = Host::new();
    host.write("m.txt", "mine");
    host.write("d/x", "mine");
    host.write("../scratch/1/y", "mine");
    for (target, link) in [("m.txt", "link"), ("link", "chain"), (".", "self"), ("d", "e"), ("../scratch", "far")] {
        symlink(target, host.dir.join(link)).unwrap();
    }
    let (absolute, far) = (host.dir.join("m.txt"), host.dir.with_file_name("scratch/{i}/y"));
    let same = [
        ("../work/m.txt", "m.txt"),
        (absolute.to_str().unwrap(), "m.txt"),
        ("link", "m.txt"),
        ("chain", "m.txt"),
        ("self/m.txt", "m.txt"),
        ("m.txt", "self/m.txt"),
        ("e/x", "d/"),
        ("d/", "e/"),
        (far.to_str().unwrap(), "far/{i}/y"),
    ];
    for (input, output) in same {
        let ran = host.apollo(&["plan", "--each=i=1", "-i", input, "-o", output, "-c:"]);
        ran.exits(2).says("is another name for").says("cannot read its own outputs");
    }
    for (input, output) in [("../work/m.txt", "n.txt"), ("e/", "d/sum"), ("m.txt", "far/m.txt"), ("../work", "m2")] {
        host.ok(&["plan", "-i", input, "-o", output, "-c:"]);
    }
    let job = |key, path| format!("defaults.run='true'\nstep.a.out.x='d/x'\nstep.b.{key}.x='{path}'");
    refuses(&host, &job("in", "../work/d/x"), &["write `d/x`, so that the step waits"]);
    refuses(&host, &job("in", "e/"), &["write `d`, so that the step waits"]);
    refuses(&host, &job("out", "e/x"), &["`d/x` and `e/x` are one file"]);
}

#[test]
fn a_folder_that_steps_fill_names_a_file_that_it_leaves_out() {
    let host = Host::new();
    host.write("d/mine", "");
    host.write("job.toml", "defaults.run='true'\nstep.a.out.x='d/x'\nstep.b.in.d='d/'");
    host.apollo(&["plan", "job.toml"]).exits(0).says("and not `d/mine`");
}

#[test]
fn an_axis_from_files_that_the_same_job_writes_grows_or_is_refused() {
    let host = Host::new();
    host.write("ids.txt", "old\n");
    host.write("lists/ids.csv", "x\nold\n");
    host.write("chunks/old.txt", "");
    symlink("ids.txt", host.dir.join("link")).unwrap();
    let job = |axis: &str, make: &str| {
        format!(
            "axes={{x={{{axis}}},i=[1,2]}}\ndefaults.run='true'\nstep.make={{{make}}}\nstep.use={{each=['x'],after=['make']}}"
        )
    };
    let cases = [
        ("lines='../work/link'", "out.o='ids.txt'"),
        ("lines='ids.txt'", "run='seq 3 >ids.txt'"),
        ("glob='*/*.txt'", "out.o='chunks'"),
        ("glob='chunks/{x}.txt'", "each=['i'],out.o='chunks/{i}.txt'"),
        ("glob='**/*.txt'", "out.o='new/deep/a.txt'"),
        ("glob='{x}/'", "out.o='new/a.txt'"),
        ("glob='chunks/*.txt'", "each=['i'],run='echo > \"chunks/$i.txt\"'"),
    ];
    for (axis, make) in cases {
        refuses(&host, &job(axis, make), &["axis `x`", "which step `make` of the same job writes"]);
    }
    let growing =
        [("lines='ids.txt'", "ids.txt"), ("csv='lists/ids.csv'", "lists/"), ("glob='chunks/{x}.txt'", "chunks/")];
    for (axis, output) in growing {
        host.write("job.toml", job(axis, &format!("out.o='{output}'")));
        assert_eq!(host.json(&["plan", "job.toml"])["steps"][1]["open_axes"][0], "x");
    }
    refuses(&host, &job("lines='absent'", "run='true'"), &["add `after = \"STEP\"`"]);
    for (axis, make) in [("glob='chunks/*.txt'", "out.o='chunks/index'"), ("glob='{x}/'", "each=['x'],out.o='{x}/sum'")]
    {
        host.write("job.toml", job(axis, make));
        host.ok(&["plan", "job.toml"]);
    }

    // A glob that would match what is made from its matches is right until those files are there.
    for (each, output, made) in
        [("--each=f=*.txt", "{f}.new.txt", "ids.txt.new.txt"), ("--each=f=*/", "out/{f}", "out/lists")]
    {
        let plan = ["plan", each, "-o", output, "-c:"];
        host.ok(&plan);
        host.write(made, "");
        host.apollo(&plan).exits(2).says("of the same job writes");
    }
}

#[test]
fn a_glob_does_not_pass_over_a_broken_link() {
    let host = Host::new();
    host.write("a.fq", "");
    symlink("unmounted/b.fq", host.dir.join("b.fq")).unwrap();
    host.apollo(&["plan", "--each=f=*.fq", "-i{f}", "-c:"]).exits(2).says("the input `b.fq`");
}

#[test]
fn an_empty_cell_in_a_path_is_refused_with_its_row_and_column() {
    let host = Host::new();
    ["a1", "a2", "b1", "reads/a2"].iter().for_each(|name| host.write(name, ""));
    let job = |more: &str| format!("axes.sample.csv='sheet.csv'\n[step.a]\neach=['sample']\nrun='true'\n{more}");
    for cell in ["", "."] {
        host.write("sheet.csv", format!("sample,fastq_1,fastq_2\nA,a1,a2\nB,b1,{cell}\n"));
        for path in ["in.r2='{fastq_2}'", "in.r2='reads/{fastq_2}'", "out.o='out/{sample}/{fastq_2}'"] {
            refuses(&host, &job(path), &["sheet.csv, line 3", "the row `B`", "the column `fastq_2`"]);
        }
    }
    host.write("sheet.csv", "sample,fastq_1,fastq_2\nA,a1,a2\nB,b1,\n");
    for path in ["in.r2='{fastq_2}/x'", "out.o='out/{fastq_2}.txt'"] {
        refuses(&host, &job(path), &["the row `B`"]);
    }
    for fine in ["in.r2='{fastq_2}'\nexclude=[{fastq_2=''}]", "out.o='{sample}{fastq_2}.txt'", "in.r1='{fastq_1}'"] {
        host.write("job.toml", job(fine));
        host.ok(&["plan", "job.toml"]);
    }
}

#[test]
fn one_bad_cell_gives_one_error() {
    let host = Host::new();
    ["a", "a.idx", "b", "b.idx"].iter().for_each(|name| host.write(name, ""));
    let job = r#"
        axes.sample.csv = "sheet.csv"
        defaults = { each = ["sample"], run = "true", in = { r = "{reads}", i = "{reads}.idx" } }
        step.trim = { out.t = "trim/{tag}", keep = ["t"], exclude = [{ tag = "z" }] }
        step.align = { in.t = "trim/{tag}", out.bam = "bam/{sample}", exclude = [{ tag = "z" }] }"#;
    host.write("job.toml", job);
    let plan = |row| {
        host.write("sheet.csv", format!("sample,reads,tag\nA,a,x\n{row}\nZ,a,z\n"));
        host.apollo(&["plan", "job.toml"])
    };
    plan("B,b,y").exits(0);
    for row in ["B,\"b,y", "B,b,y,extra", ",b,y", "A,b,y", "B,,y", "B,typo,y", "B,b,../../y", "B,b,x"] {
        let ran = plan(row).exits(2);
        assert_eq!(ran.stderr.matches("error: ").count(), 1, "{row}: {}", ran.stderr);
    }
}

#[test]
fn an_indented_script_runs_as_if_it_were_not() {
    let host = Host::alone(1);
    let job = r#"
        [step.python]
        run = """
            #!/usr/bin/env python3
            for word in ["a", "b"]:

                print(word)
            """
        [step.shell]
        after = ["python"]
        run = """
            cat <<END
              c
            END
            echo d
        """"#;
    host.run_file(job).exits(0);
    assert_eq!(host.ok(&["logs", "last"]), "a\nb\n  c\nd\n");
}

#[test]
fn a_date_is_one_value_and_no_range() {
    let host = Host::alone(1);
    let cases = [
        ("2024-01", "2024-01\n"),
        ("2024-12,2025-01", "2024-12\n2025-01\n"),
        ("2023-24", "2023-24\n"),
        ("2024-01-02", "2024-01-02\n"),
        ("01-02,", "01-02\n"),
        ("2023-2024", "2023\n2024\n"),
    ];
    for (values, printed) in cases {
        host.ok(&["run", "-q", &format!("--each=day={values}"), "-c", "echo $day"]);
        assert_eq!(host.ok(&["logs", "last"]), printed);
    }
}

#[test]
fn no_part_of_a_flag_is_dropped_or_misread_in_silence() {
    let host = Host::new();
    assert_eq!(host.json(&["plan", "--each=s=a,b,c", "--exclude=s=a,s=b", "-c:"])["tasks"], 1);
    host.apollo(&["plan", "--on=name=a", "--on=name!=b", "-c:"]).exits(2).says("both `name=`");
    host.apollo(&["plan", "--each=i=1..10", "-c:"]).exits(2).says("i=1-10");
    host.apollo(&["plan", "--out=~/x", "-c:"]).exits(2).says("`~`");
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
