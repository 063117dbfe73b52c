//! Tasks in Python and conda environments.

use std::collections::BTreeSet;

use super::{assert_not_stored, cluster, has, publish, put, run_a_hundred, serve_packages, sh};
use crate::harness::{Host, run, text};

fn downloads(server: &Host, file: &str) -> usize {
    sh(server, "cat served.log").lines().filter(|line| line.contains("\"GET ") && line.contains(file)).count()
}

fn steps_that_ran(host: &Host) -> Vec<String> {
    let tasks = host.list(&["tasks", "last"]);
    tasks.iter().filter(|task| task["attempts"][0].is_object()).map(|task| text(&task["name"])).collect()
}

#[test]
fn three_hosts_of_which_one_reaches_the_index_build_a_python_environment_once() {
    let Some((hosts, _namespaces)) = has("pip3").and_then(|()| cluster::<3>()) else { return };
    let (gateway, submitter) = (&hosts[2], &hosts[1]);
    ["1.0", "1.1", "2.0"].iter().for_each(|version| publish(gateway, &format!("wheel public/simple greet {version}")));
    let _server = serve_packages(gateway);
    put(
        submitter,
        "requirements.txt",
        "\u{feff}# loose\r\n--index-url http://user:sesame@127.0.0.1:8000/simple\r\ngreet<2\r\n",
    );
    let script = "echo $(greet) $(python -Sc 'print(1)')";
    assert_eq!(Vec::from_iter(run_a_hundred(submitter, "python = 'requirements.txt'", script)), ["greet 1.1 1"]);
    // This index lists no metadata, so pip also fetches the wheel to resolve it.
    assert_eq!(downloads(gateway, ".whl"), 2);
    assert!(submitter.ok(&["status", "last"]).contains("greet 1.1"));
    let ask = ["shell", "1", "on1", "-c", "python -c 'import greet; print(greet.VERSION)'"];
    assert_eq!(hosts[0].ok(&ask), "1.1\n");
    assert_not_stored(&hosts, "sesame");

    let broken = gateway.apollo(&["run", "--python=greet>5", "--each=i=1-50", "--", "true"]).exits(2);
    assert_eq!(broken.stderr.matches("No matching distribution found for greet>5").count(), 1);
    assert_eq!(gateway.list(&["jobs"]).len(), 1);
}

#[test]
fn three_hosts_of_which_one_reaches_the_channel_build_a_conda_environment_once() {
    let Some((hosts, _namespaces)) = has("micromamba").and_then(|()| cluster::<3>()) else { return };
    let (gateway, submitter) = (&hosts[2], &hosts[1]);
    ["1.0", "1.1", "2.0"].iter().for_each(|version| publish(gateway, &format!("conda public/lab greet {version}")));
    let _server = serve_packages(gateway);
    put(submitter, "environment.yml", "name: mine\nchannels: [lab]\ndependencies: ['greet<2']\n");
    for _ in 0..2 {
        let printed = run_a_hundred(submitter, "conda = 'environment.yml'", "greet");
        assert_eq!((Vec::from_iter(printed), downloads(gateway, ".tar.bz2")), (vec!["greet 1.1 activated".into()], 1));
        sh(gateway, "find .. -name pkgs -prune -exec rm -r {} +");
    }
    gateway.apollo(&["run", "--conda=nothing", "--", "true"]).exits(2).says("nothing was submitted").says("nothing");
}

#[test]
fn a_changed_requirement_reruns_exactly_the_steps_that_use_it() {
    let Some(([host], _namespaces)) = has("pip3 micromamba").and_then(|()| cluster::<1>()) else { return };
    let packages = ["wheel public/simple first 1.0", "wheel public/simple second 1.0", "conda public/lab third 1.0"];
    packages.iter().for_each(|package| publish(&host, package));
    let _server = serve_packages(&host);
    let job = "
        step.a = { python = 'requirements.txt', out.x = 'a.txt', run = 'first > $x' }
        step.b = { python = 'pyproject.toml', out.x = 'b.txt', run = 'second > $x' }
        step.c = { conda = ['third'], out.x = 'c.txt', run = 'third > $x' }
        step.d = { out.x = 'd.txt', run = 'echo plain > $x' }";
    put(&host, "job.toml", job);
    put(&host, "requirements.txt", "first==1.0");
    put(&host, "pyproject.toml", "project.dependencies = ['second']");
    let resume = || (host.ok(&["run", "--resume", "job.toml"]), steps_that_ran(&host)).1;
    assert_eq!(resume(), ["a", "b", "c", "d"]);
    publish(&host, "wheel public/simple first 2.0");
    put(&host, "requirements.txt", "# The same, in other words.\nfirst < 2");
    assert_eq!(resume(), [""; 0]);
    put(&host, "requirements.txt", "first==2.0");
    assert_eq!(resume(), ["a"]);
    publish(&host, "conda public/lab third 2.0");
    assert_eq!(resume(), ["c"]);
    assert_eq!(sh(&host, "cat ?.txt"), "first 2.0\nsecond 1.0\nthird 2.0 activated\nplain\n");
}

/// The channels are stand-ins on loopback, whose packages hold this machine's programs.
#[test]
fn the_example_with_real_tools_takes_them_from_conda() {
    let tools = "micromamba bwa samtools bcftools";
    let Some((hosts, _namespaces)) = has(tools).and_then(|()| cluster::<3>()) else { return };
    let (host, outside) = (&hosts[1], Host::new());
    ["lab", "conda-forge"].iter().for_each(|channel| publish(host, &format!("conda public/{channel} unused 1.0")));
    for (tool, version) in [("bwa", "0.7.17"), ("samtools", "1.16"), ("bcftools", "1.16")] {
        publish(host, &format!("conda public/bioconda {tool} {version} {tool}"));
    }
    let _server = serve_packages(host);
    outside.copy_example("variants");
    run(outside.program("python3").arg("make_data.py")).exits(0);
    run(host.program("cp").arg("-r").arg(outside.dir.join(".")).arg(".")).exits(0);
    host.apollo(&["run", "variants.toml", "--conda", "environment.yml"]).exits(0).says("samtools 1.16");
    assert_eq!(sh(host, "grep -v '^#' variants.vcf | cut -f1,2"), outside.read("data/truth.txt"));
    assert_eq!(BTreeSet::from_iter(host.attempts("last").iter().map(|attempt| text(&attempt["host"]))).len(), 3);
    assert!(host.ok(&["shell", "last", "gather", "-c", "which bcftools"]).contains("/software/"));
}

#[test]
fn what_only_a_build_can_tell_is_built_again_and_no_token_is_kept() {
    let Some((hosts @ [_], _namespaces)) = has("pip3").and_then(|()| cluster::<1>()) else { return };
    let host = &hosts[0];
    publish(host, "wheel public greet 1.0");
    let _server = serve_packages(host);
    put(
        host,
        "project/pyproject.toml",
        "build-system = { requires = [], build-backend = 'backend', backend-path = ['.'] }",
    );
    put(host, "project/backend.py", include_str!("backend.py"));
    let url = "http://127.0.0.1:8000/greet/greet-1.0-py3-none-any.whl?token=sesame";
    put(host, "requirements.txt", &format!("./project\ngreet @ {url}"));
    put(
        host,
        "job.toml",
        "step.s = { python = 'requirements.txt', out.x = 'x', run = 'tool > $x; if pip list; then exit 1; fi' }",
    );
    for (word, ran) in [("one", 1), ("one", 0), ("two", 1)] {
        put(host, "project/tool", &format!("#!/bin/sh\necho {word}"));
        assert_eq!(host.ok(&["plan", "--resume", "job.toml"]).contains("software has changed"), word == "two");
        host.ok(&["run", "--resume", "job.toml"]);
        assert_eq!((sh(host, "cat x").trim(), steps_that_ran(host).len()), (word, ran));
    }
    assert_not_stored(&hosts, "sesame");
}
