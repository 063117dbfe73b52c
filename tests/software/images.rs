//! Tasks in images.

use rustix::process::Signal;

use super::{assert_not_stored, cluster, has, publish, put, run_a_hundred, serve, sh};
use crate::harness::{Host, is_alive, run, signal, text, wait_until};

const PROGRAMS: &str = "bash sh cat id sleep env dd setsid ls";
const REGISTRY: &str = "version: 0.1
storage: { filesystem: { rootdirectory: registry } }
http: { addr: '127.0.0.1:5000' }
auth: { htpasswd: { realm: lab, path: users } }";
/// The password is `sesame`.
const USERS: &str = "user:$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW\n";
const IMAGE: &str = "--image=oci:image";

/// A host that is not root, with an image in its directory.
fn host_with_image(programs: &str, flags: &[&str]) -> Option<Host> {
    has("skopeo bwrap")?;
    let mut host = Host::ordinary();
    host.wrapper.extend(["env".into(), format!("HOME={}", host.dir.display())]);
    host.up(&[&["--name=a", "--cpus=2"], flags].concat());
    publish(&host, &format!("image image one {programs}"));
    Some(host)
}

#[test]
fn three_hosts_of_which_one_reaches_the_registry_pull_an_image_once() {
    let Some((hosts, _namespaces)) = has("skopeo bwrap docker-registry").and_then(|()| cluster::<3>()) else { return };
    let (gateway, submitter) = (&hosts[2], &hosts[1]);
    put(gateway, "registry.yml", REGISTRY);
    put(gateway, "users", USERS);
    put(gateway, "../.config/containers/registries.conf", "[[registry]]\nlocation = '127.0.0.1:5000'\ninsecure = true");
    put(gateway, "../.docker/config.json", r#"{"auths": {"127.0.0.1:5000": {"auth": "dXNlcjpzZXNhbWU="}}}"#);
    let registry = run(std::process::Command::new("sh").args(["-c", "command -v docker-registry"])).stdout;
    let _server = serve(gateway, &format!("'{}' serve registry.yml", registry.trim()), 5000);
    let push = |mark: &str| {
        publish(gateway, &format!("image image {mark} {PROGRAMS}"));
        sh(gateway, "skopeo copy --quiet oci:image docker://127.0.0.1:5000/tools:latest");
    };
    let pulls = || {
        let base = sh(gateway, "ls -S image/blobs/sha256 | head -1");
        sh(gateway, "cat served.log").matches(&format!("\"GET /v2/tools/blobs/sha256:{} ", base.trim())).count()
    };
    let (image, script) = ("image = '127.0.0.1:5000/tools'", "echo $(cat /etc/mark) $FLAVOUR $(id -u)");

    push("one");
    assert_eq!(Vec::from_iter(run_a_hundred(submitter, image, script)), ["one own 1000"]);
    assert_eq!(pulls(), 1);
    assert!(submitter.ok(&["status", "last"]).contains("127.0.0.1:5000/tools@sha256:"));
    assert_eq!(Vec::from_iter(run_a_hundred(&hosts[0], image, script)), ["one own 1000"]);
    assert_eq!(pulls(), 1);

    // The tag moves while a job waits.
    let flags = ["--image=127.0.0.1:5000/tools", "--sandbox"];
    let gate = submitter.submit(&["-c", &submitter.gate("moved")]);
    let waiting = submitter.submit(&[&flags[..], &["--after", &gate, "--", "cat", "/etc/mark"]].concat());
    push("two");
    assert_eq!(submitter.ok(&[&["run"], &flags[..], &["--", "cat", "/etc/mark"]].concat()), "two\n");
    put(submitter, "moved", "");
    submitter.ok(&["wait", &waiting]);
    assert_eq!(submitter.ok(&["logs", &waiting]), "one\n");

    let missing = submitter.apollo(&["run", "--image=127.0.0.1:5000/tools:none", "--", "true"]);
    missing.exits(2).says("nothing was submitted").says("manifest unknown");
    ["sesame", "dXNlcjpzZXNhbWU"].iter().for_each(|secret| assert_not_stored(&hosts, secret));
}

#[test]
fn a_task_sees_its_image_its_directory_and_its_inputs_and_no_more() {
    let Some(host) = host_with_image(PROGRAMS, &[]) else { return };
    let root = host.dir.parent().unwrap().display().to_string();
    sh(&host, "echo near > near.txt; echo far > ../far.txt; echo hidden > ../hidden.txt");
    let script = format!(
        "cat near.txt; echo made > made.txt; echo scratch > /tmp/own; cat /tmp/own; id -un > /dev/null
        for path in /etc/deleted /usr/bin/python3 {root}/hidden.txt \"$APOLLO_HOME/ledger.redb\"; do [ ! -e $path ]; done
        if echo > /etc/mark; then exit 1; fi"
    );
    assert_eq!(
        host.ok(&["run", IMAGE, "-c", &script.replace("$APOLLO_HOME", &format!("{root}/home"))]),
        "near\nscratch\n"
    );
    assert_eq!(sh(&host, "stat -c %u made.txt"), sh(&host, "id -u"));

    let job = format!(
        "[step.join]\nimage = 'oci:image'\nin = {{ near = 'near.txt', far = '{root}/far.txt' }}\nout.both = 'both.txt'
        run = 'cat \"$near\" \"$far\" /etc/mark > \"$both\"; [ ! -e made.txt ]; if echo > \"$far\"; then exit 1; fi'"
    );
    host.run_file(&job).exits(0);
    assert_eq!(host.read("both.txt"), "near\nfar\none\n");
    assert_eq!(host.ok(&["shell", "last", "join", "-c", "cat /etc/mark near.txt"]), "one\nnear\n");

    host.apollo(&["run", IMAGE, "--", "python3"]).says("python3");
    host.apollo(&["run", "--image=oci:nowhere", "--", "true"]).exits(2).says("nothing was submitted");
}

#[test]
fn an_image_without_bash_runs_a_script_with_sh() {
    let Some(host) = host_with_image("sh cat", &[]) else { return };
    assert_eq!(host.ok(&["run", IMAGE, "--each=i=7", "-c", "echo $i; cat /etc/mark"]), "7\none\n");
    host.apollo(&["run", IMAGE, "-c", "cat missing; echo not reached"]).exits(1);
}

#[test]
fn limits_signals_freezing_and_adoption_reach_into_an_image() {
    let Some(mut host) = host_with_image(PROGRAMS, &[]) else { return };
    host.ok(&["run", IMAGE, "--mem=20M,400M", "--", "dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=100"]);
    assert_eq!(host.outcomes("last"), [["out_of_memory", "succeeded"]]);
    host.apollo(&["run", IMAGE, "-c", "exit 7"]).exits(7);
    host.apollo(&["run", IMAGE, "-c", "kill -SEGV $$"]).says("SEGV");

    let script =
        "trap 'sleep 0.3; echo tidied > tidied; exit' TERM; setsid sleep 600 & echo $! >> pids; echo $$ >> pids; wait";
    let job = host.submit(&[IMAGE, "--class=opportunistic", "-c", script]);
    let pids = host.pids("pids", 2);
    let is_stopped = |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    let busy = host.submit(&["--class=regular", "--cpus=2", "-c", "until [ -e calm ]; do :; done"]);
    wait_until("the task is frozen", || pids.iter().all(is_stopped));
    host.open("calm");
    host.ok(&["wait", &busy]);
    wait_until("the task is thawed", || !pids.iter().any(is_stopped));

    signal(host.pid(), Signal::KILL);
    host.exit_status();
    host.up(&[]);
    host.wait_for_tasks(&job, "running", 1);
    host.ok(&["cancel", &job]);
    wait_until("its processes have ended", || !pids.iter().copied().any(is_alive));
    assert_eq!((host.lines("tidied"), host.lines("pids").len()), (vec!["tidied".into()], 2));
}

#[test]
fn a_host_that_cannot_run_images_is_not_chosen_and_says_why() {
    let Some(able) = host_with_image(PROGRAMS, &[]) else { return };
    let mut unable = Host::new();
    unable.write("bin/bwrap", "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1");
    sh(&unable, "chmod +x bin/bwrap");
    unable.wrapper = vec!["env".into(), format!("PATH={}/bin:/usr/bin:/bin", unable.dir.display())];
    unable.join(able.address(), &able.token(), &["--name=b", "--cpus=8"]);
    able.wait_for_hosts(2);
    able.ok(&["run", IMAGE, "--sandbox", "--each=i=1-8", "--", "sleep", "0.1"]);
    assert!(able.attempts("last").iter().all(|attempt| text(&attempt["host"]) == "a"));
    able.apollo(&["run", IMAGE, "--sandbox", "--on=name=b", "--", "true"]).exits(2).says("support for images");
    assert!(unable.apollo(&["doctor"]).stdout.contains("No permissions to create new namespace"));
}

#[test]
fn an_image_counts_against_the_disk_budget_and_stays_while_it_is_in_use() {
    let Some(host) = host_with_image(PROGRAMS, &["--disk=10M"]) else { return };
    let installed = || std::fs::read_dir(host.home.join("software")).unwrap().count();
    let job = host.submit(&[IMAGE, "-c", &format!("{}; cat /etc/mark", host.gate("end"))]);
    host.wait_for_tasks(&job, "running", 1);
    publish(&host, &format!("image other two {PROGRAMS}"));
    assert_eq!(host.ok(&["run", "--image=oci:other", "--", "cat", "/etc/mark"]), "two\n");
    wait_until("the idle image is dropped", || installed() == 1);
    host.open("end");
    host.ok(&["wait", &job]);
    assert_eq!(host.ok(&["logs", &job]), "one\n");
}
