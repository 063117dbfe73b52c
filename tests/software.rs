//! The images, Python environments and conda environments that tasks bring along.

mod environments;
mod images;

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use crate::harness::namespaces::{Holder, isolated_hosts};
use crate::harness::{Host, run, skip, text, wait_until};

/// What a host's commands and daemon get, so that its tools know only of the servers that a test starts on loopback.
const SETTINGS: [&str; 8] = [
    "PATH=/usr/bin:/bin:/usr/local/bin",
    "PIP_CONFIG_FILE=/dev/null",
    "PIP_FIND_LINKS=",
    "PIP_NO_CACHE_DIR=1",
    "PIP_INDEX_URL=http://127.0.0.1:8000/simple",
    "MAMBA_CHANNEL_ALIAS=http://127.0.0.1:8000",
    "MAMBA_MAX_RETRIES=0",
    "no_proxy=127.0.0.1",
];

fn has(tools: &str) -> Option<()> {
    let script = format!("for tool in {tools}; do command -v $tool || exit; done");
    (run(Command::new("sh").args(["-c", &script])).code == 0).then_some(()).or_else(|| skip(&format!("needs {tools}")))
}

/// Runs a script on the host, and gives what it has printed.
#[track_caller]
fn sh(host: &Host, script: &str) -> String {
    run(host.program("sh").args(["-ec", script])).exits(0).stdout
}

#[track_caller]
fn put(host: &Host, path: &str, text: &str) {
    run(host.program("sh").args(["-ec", r#"mkdir -p "$(dirname "$0")"; printf %s "$1" > "$0""#, path, text])).exits(0);
}

#[track_caller]
fn publish(host: &Host, words: &str) {
    run(host.program("/usr/bin/python3").args(["-c", include_str!("software/publish.py")]).args(words.split(' ')))
        .exits(0);
}

/// Starts a server on the host's loopback, whose output goes to `served.log`.
fn serve(host: &Host, command: &str, port: u16) -> Holder {
    let script = format!("{command} >> served.log 2>&1 </dev/null & cat; kill $!");
    let server = Holder(host.program("sh").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap());
    let connect = format!(": < /dev/tcp/127.0.0.1/{port}");
    wait_until("the server listens", || run(host.program("bash").args(["-c", &connect])).code == 0);
    server
}

/// Serves the folder `public`, as a package index and as conda's channels.
fn serve_packages(host: &Host) -> Holder {
    put(host, "../.condarc", "channels: [lab]\nlocal_repodata_ttl: 0\n");
    serve(host, "python3 -m http.server --bind 127.0.0.1 --directory public 8000", 8000)
}

/// A cluster of hosts that share no files, and whose user is not root.
fn cluster<const N: usize>() -> Option<([Host; N], Vec<Holder>)> {
    let (mut hosts, namespaces) = isolated_hosts::<N>()?;
    for host in &mut hosts {
        let home = format!("HOME={}", host.dir.parent().unwrap().display());
        let as_user = ["unshare", "--map-user=1000", "--map-group=1000", "env", &home];
        host.wrapper.extend(as_user.into_iter().chain(SETTINGS).map(String::from));
    }
    hosts[0].up(&["--listen=:7477", "--cpus=2"]);
    let token = hosts[0].token();
    hosts[1..].iter_mut().for_each(|host| host.join("10.77.0.1", &token, &["--listen=:7477", "--cpus=2"]));
    hosts.iter().for_each(|host| host.wait_for_hosts(N));
    Some((hosts, namespaces))
}

/// Runs a hundred tasks, some of them on each of three hosts, and gives the lines that they have printed.
#[track_caller]
fn run_a_hundred(host: &Host, software: &str, script: &str) -> BTreeSet<String> {
    let step = |name: &str, keys: &str| format!("[step.{name}]\n{keys}\nsandbox = true\nrun = '''{script}'''\n");
    let pinned = String::from_iter((1..=3).map(|n| step(&format!("on{n}"), &format!("on.name = 'node{n}'"))));
    let rest = step("anywhere", "each = ['i']");
    put(host, "job.toml", &format!("axes.i.range = '1-97'\ndefaults.{software}\n{pinned}{rest}"));
    host.apollo(&["run", "job.toml"]).exits(0).says("Using ");
    let attempts = host.attempts("last");
    assert_eq!((attempts.len(), BTreeSet::from_iter(attempts.iter().map(|it| text(&it["host"]))).len()), (100, 3));
    let printed = host.ok(&["logs", "last"]);
    printed.lines().filter(|line| !line.is_empty() && !line.starts_with("==>")).map(String::from).collect()
}

#[track_caller]
fn assert_not_stored(hosts: &[Host], secret: &str) {
    for host in hosts {
        let found = run(host.program("grep").args(["-rlF", "--devices=skip", secret]).arg(&host.home));
        assert_eq!((found.stdout.as_str(), host.log().contains(secret)), ("", false));
    }
}
