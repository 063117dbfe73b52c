//! Inputs, outputs, sandboxes and the store.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use walkdir::WalkDir;

use crate::harness::{Host, noise, wait_until};

/// How the name of a cached file ends.
const CACHED: &str = ".fffffffe00000000";
const AWKWARD: [&str; 9] =
    ["a b", "it's", "\"quoted\"", "$HOME", "$(touch pwned)", "*", "{name}", "-n", "back\\slash `id`"];

#[test]
fn awkward_names_stay_text_in_paths_scripts_and_argvs() {
    let [a, _b] = Host::cluster(2);
    AWKWARD.iter().for_each(|name| a.write(&format!("{name}.in"), format!("<{name}>\n")));
    let job = r#"
        axes.name.glob = "{name}.in"
        [step.script]
        each = ["name"]
        on.name = "b"
        in.text = "{name}.in"
        out.copy = "{name}.mid"
        run = '''cat "$text" > "$copy"; printf '%s\n' "$name" >> "$copy"'''
        [step.argv]
        each = ["name"]
        on.name = "a"
        in.mid = "{name}.mid"
        out.copy = "{name}.out"
        keep = ["copy"]
        run = ["cp", "{mid}", "{copy}"]
        [step.gather]
        in.all = "{name}.out"
        out.both = "both.txt"
        run = '''cat "${all[@]}" > "$both"; wc -l < "$all_list" >> "$both"; test ! -e pwned'''"#;
    a.run_file(job).exits(0);
    let mut names = AWKWARD;
    names.sort_unstable();
    let texts = names.map(|name| format!("<{name}>\n{name}\n"));
    assert_eq!(names.map(|name| a.read(&format!("{name}.out"))), texts);
    assert_eq!(a.read("both.txt"), texts.concat() + "9\n");
}

#[test]
fn awkward_values_stay_text_on_the_command_line() {
    let host = Host::alone(1);
    host.write("values.txt", AWKWARD.join("\n"));
    let printed = host.ok(&["run", "-k", "--each=name=@values.txt", "--", "printf", r"[%s]\n", "{name}", "{other}"]);
    assert_eq!(printed, AWKWARD.map(|value| format!("[{value}]\n[{{other}}]\n")).concat());
}

#[test]
fn exit_0_without_a_declared_output_fails_and_names_the_file() {
    let host = Host::alone(1);
    host.apollo(&["run", "-o", "made.txt", "-o", "sub/forgotten.txt", "--", "touch", "made.txt"])
        .exits(125)
        .says("`sub/forgotten.txt`");
    assert!(!host.dir.join("made.txt").exists());
    assert_eq!(host.json(&["status", "last"])["state"], "failed");
}

/// Large inputs take another way into a sandbox than small ones.
#[test]
fn a_task_that_writes_into_its_input_corrupts_nothing() {
    let host = Host::alone(1);
    let (small, large) = (noise("small", 100), noise("large", 2 << 20));
    host.write("small", &small);
    host.write("large", &large);
    let job = r#"
        axes.i.range = "1-3"
        [step.make]
        in.large = "large"
        out.made = "made"
        keep = ["made"]
        run = "cp large made"
        [step.vandal]
        each = ["i"]
        in = { small = "small", large = "large", made = "made" }
        out.seen = "seen/{i}"
        run = '''
        cat small large made > "$seen"
        for file in small large made; do
            touch -r $file stamp; chmod u+w $file
            printf spoilt | dd of=$file conv=notrunc status=none; touch -r stamp $file
        done'''"#;
    host.run_file(job).exits(0);
    let read = |path: &str| fs::read(host.dir.join(path)).unwrap();
    let whole = [&small[..], &large, &large].concat();
    assert!(["seen/1", "seen/2", "seen/3"].iter().all(|seen| read(seen) == whole));
    assert!(read("made") == large && read("large") == large && read("small") == small);
}

#[test]
fn one_task_takes_ten_thousand_inputs_from_another_host() {
    let [a, _b] = Host::cluster(1);
    let job = r#"
        axes.i.range = "1-10000"
        [step.split]
        on.name = "a"
        out.parts = "a/folder/with/a/name/that/is/long/enough/to/fill/an/environment/{i}"
        run = 'for part in "${parts[@]}"; do echo ${part##*/} > "$part"; done'
        [step.sum]
        on.name = "b"
        in.parts = "a/folder/with/a/name/that/is/long/enough/to/fill/an/environment/{i}"
        out.total = "total"
        run = '''echo ${#parts[@]} $(xargs cat < "$parts_list" | awk '{ n += $1 } END { print n }') > total'''"#;
    a.run_file(job).exits(0);
    assert_eq!(a.read("total"), "10000 50005000\n");
}

#[test]
fn directories_and_executables_travel_and_any_host_gets_the_results() {
    let [a, b, c] = Host::cluster(1);
    a.write("tools/deep/tool.sh", "#!/bin/sh\necho made > out/sub/file; cp \"$0\" out/tool\n");
    fs::set_permissions(a.dir.join("tools/deep/tool.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    let job = a.submit(&["--on=name=b", "-i", "tools/", "-o", "out/", "-c", "mkdir out/sub; tools/deep/tool.sh"]);
    b.ok(&["wait", &job]);
    c.write("here/out/mine", "kept");
    c.write("here/out/sub/file", "old");
    c.ok(&["get", &job, "here"]);
    assert_eq!((c.read("here/out/sub/file"), c.read("here/out/mine")), ("made\n".into(), "kept".into()));
    assert_ne!(c.dir.join("here/out/tool").metadata().unwrap().permissions().mode() & 0o100, 0);
}

#[test]
fn inputs_are_snapshotted_at_submit() {
    let host = Host::alone(1);
    let first = host.submit(&["-c", &host.gate("go")]);
    host.write("data", "before");
    let job = host.submit(&["--after", &first, "-i", "data", "--", "cat", "data"]);
    host.write("data", "after");
    assert_eq!(host.json(&["status", &job])["state"], "pending");
    host.open("go");
    host.ok(&["wait", &job]);
    assert_eq!(host.ok(&["logs", &job]), "before");
}

#[test]
fn a_shared_input_is_fetched_once_and_only_results_and_the_cache_outlive_the_job() {
    let [a, b] = Host::cluster(4);
    a.write("given", noise("reference", 3 << 20));
    let job = r#"
        axes.i.range = "1-8"
        defaults.on.name = "b"
        step.make = { on.name = "a", in.given = "given", out.made = "reference", run = "{ echo; cat given; } > reference" }
        [step.use]
        each = ["i"]
        in.reference = "reference"
        out.part = "parts/{i}"
        run = 'echo $i > "$part"'
        [step.join]
        in.parts = "parts/{i}"
        out.all = "all"
        run = 'cat "${parts[@]}" > all'"#;
    a.run_file(job).exits(0);
    let fetched: u64 = a.attempts("last").iter().map(|attempt| attempt["fetched_bytes"].as_u64().unwrap()).sum();
    assert_eq!(fetched, (3 << 20) + 1);
    assert!(!a.dir.join("parts").exists());
    let files = |host: &Host| {
        let places = ["store", "sandboxes.tmp"].map(|folder| WalkDir::new(host.home.join(folder)));
        let files = places.into_iter().flatten().flatten().filter(|entry| entry.file_type().is_file());
        files.filter(|entry| !entry.file_name().to_string_lossy().ends_with(CACHED)).count()
    };
    wait_until("only the result is stored outside the cache", || (files(&a), files(&b)) == (1, 1));
}

#[test]
fn a_damaged_stored_copy_is_never_handed_over() {
    let host = Host::alone(1);
    host.ok(&["wait", &host.submit(&["-o", "result", "-c", "echo right > result"])]);
    let stored = WalkDir::new(host.home.join("store")).into_iter().flatten().last().unwrap();
    fs::write(stored.path(), "wrong\n").unwrap();
    host.apollo(&["get", "last"]).exits(1).says("damaged");
    assert!(!host.dir.join("result").exists());
}

#[test]
fn a_damaged_stored_copy_spoils_no_later_job_with_the_same_contents() {
    let host = Host::alone(1);
    host.ok(&["run", "-o", "result", "-c", "echo right > result"]);
    let stored = WalkDir::new(host.home.join("store")).into_iter().flatten().last().unwrap();
    fs::write(stored.path(), "wrong\n").unwrap();
    assert_eq!(host.ok(&["run", "-i", "result", "--", "cat", "result"]), "right\n");
}

#[test]
fn an_old_output_inside_an_input_folder_does_not_pass_for_a_new_one() {
    let host = Host::alone(1);
    host.write("folder/result", "stale");
    host.apollo(&["run", "-i", "folder/", "-o", "folder/result", "--", "true"]).exits(125).says("`folder/result`");
}

#[test]
fn get_copies_all_that_the_hosts_which_are_up_have() {
    let mut hosts = vec![Host::new()];
    hosts[0].up(&["--name=a", "--cpus=1", "--label=rack=1"]);
    // A result's second copy goes to the other rack, and only `b` is there.
    for (name, rack) in [("--name=b", "--label=rack=2"), ("--name=c", "--label=rack=1")] {
        hosts.push(hosts[0].add(&[name, rack, "--cpus=1"]));
    }
    hosts.iter().for_each(|host| host.wait_for_hosts(3));
    let job = "axes.i.range = '1-15'\ndefaults = { each = ['i'], run = 'echo $made > $made' }\n\
               step = { far = { on.name = 'c', out.made = 'far/{i}' }, near = { on.name = 'a', out.made = 'near/{i}' } }";
    hosts[0].run_file(job).exits(0);
    hosts[1..].iter_mut().for_each(Host::down_now);
    hosts[0].apollo(&["get", "last", "again"]).exits(3).says("Host c is out of reach, with 15 results");
    assert_eq!(hosts[0].read("again/near/15"), "near/15\n");
}
