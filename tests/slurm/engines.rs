//! What workflow engines expect. Snakemake is the real program; Nextflow's calls are replayed.

use std::collections::BTreeSet;
use std::process::Child;

use rustix::process::Signal;

use super::{sh, wait_for_queue, with_shims};
use crate::harness::{Host, begin, finish, interruptible, is_alive, named, signal, skip, text, wait_until};

/// Writes a script as Nextflow's `slurm` executor does, and submits it from the task's folder.
fn nextflow_submit(host: &Host, task: &str, headers: &str, body: &str) -> String {
    let work = host.dir.join(task);
    let work = work.display();
    let script = format!(
        "#!/bin/bash\n#SBATCH -J nf-STEP_({task})\n#SBATCH -o {work}/.command.log\n#SBATCH --no-requeue\n\
         #SBATCH --signal B:USR2@30\n{headers}\nNXF_CHDIR={work}\nset -e\nset -u\n\
         trap 'echo $? > {work}/.exitcode' EXIT\n{body}\n"
    );
    host.write(&format!("{task}/.command.run"), script);
    let ran = sh(host, &format!("cd {task}; sbatch .command.run")).exits(0);
    assert_eq!(ran.stderr, "");
    ran.stdout.strip_prefix("Submitted batch job ").unwrap().strip_suffix('\n').unwrap().into()
}

#[test]
fn nextflows_calls_get_the_answers_that_it_expects() {
    let host = Host::alone(2);
    let tasks = [
        ("#SBATCH -t 01:00:00\n#SBATCH --mem 256M\n#SBATCH -p batch", "echo done"),
        ("", "exit 3"),
        ("#SBATCH --mem 20M", "tail /dev/zero"),
        ("#SBATCH --array 0-1", "echo $SLURM_ARRAY_TASK_ID > member.$SLURM_ARRAY_TASK_ID"),
    ];
    for (id, (headers, body)) in (1..).zip(tasks) {
        assert_eq!(nextflow_submit(&host, &format!("t{id}"), headers, body), id.to_string());
    }
    let user = sh(&host, "squeue -h -t all -j 1 -o %u").stdout;
    let mine = format!("--noheader -u {}", user.trim());
    let ended = ["1 CD", "2 F", "3 OOM", "4_0 CD", "4_1 CD"];
    wait_for_queue(&host, &mine, &ended);
    assert_eq!(
        ["t1/.command.log", "t2/.exitcode", "t4/member.1"].map(|file| host.read(file)),
        ["done\n", "3\n", "1\n"]
    );
    wait_for_queue(&host, &format!("-p batch {mine}"), &["1 CD"]);

    nextflow_submit(&host, "t5", "#SBATCH -c 2", "sleep 600");
    wait_for_queue(&host, "-j 5", &["5 R"]);
    nextflow_submit(&host, "t6", "#SBATCH -c 2", "sleep 600");
    wait_for_queue(&host, "-j 5,6", &["5 R", "6 PD"]);
    let cancelled = sh(&host, "scancel 6 5 1").exits(0);
    assert_eq!(cancelled.stdout + &cancelled.stderr, "");
    wait_for_queue(&host, &mine, &[&ended[..], &["5 CA", "6 CA"]].concat());
}

#[test]
fn a_started_job_is_never_pending_again_and_an_incomplete_view_is_an_error() {
    let mut hosts = Host::cluster::<3>(1);
    let gate = hosts[0].gate("go");
    sh(&hosts[0], &format!("sbatch --wrap \"{gate}\"")).exits(0);
    wait_for_queue(&hosts[0], "", &["1 R"]);
    let lost = text(&hosts[0].attempts("1")[0]["host"]);
    named(&mut hosts, &lost).kill();
    // Even the host whose daemon is gone gets its answers, from another.
    let asking = named(&mut hosts, &lost);
    let mut seen = BTreeSet::new();
    wait_until("the job has started again", || {
        let ran = sh(asking, "squeue --noheader -o '%t %N' -t all");
        assert_eq!(sh(asking, "apollo-snakemake-status 1").exits(0).stdout, "running\n");
        seen.extend(ran.stdout.split(' ').next().filter(|_| ran.code == 0).map(String::from));
        ran.code == 0 && ran.stdout != format!("R {lost}\n")
    });
    assert_eq!(Vec::from_iter(seen), ["R"]);

    let mut living: Vec<_> = hosts.iter_mut().filter(|host| host.name() != lost).collect();
    living[0].kill();
    wait_until("the ledger is out of reach", || sh(living[1], "squeue --noheader -o '%i %t' -t all").code != 0);
    assert_eq!(sh(living[1], "apollo-snakemake-status 1").exits(0).stdout, "running\n");
}

/// Starts Snakemake on these rules. `flags` override the usual ones.
fn snakemake(host: &Host, rules: &str, flags: &[&str]) -> Option<Child> {
    if sh(host, "command -v snakemake").code != 0 {
        return skip("this test needs `snakemake` with snakemake-executor-plugin-cluster-generic");
    }
    host.write("Snakefile", rules);
    let mut command = with_shims(host, "snakemake");
    command.args(["--executor", "cluster-generic", "--jobs", "20", "--seconds-between-status-checks", "1"]);
    command.args(["--cluster-generic-submit-cmd", "sbatch --parsable -c {threads} -o logs/%j.out"]);
    command.args([
        "--cluster-generic-status-cmd",
        "apollo-snakemake-status",
        "--cluster-generic-cancel-cmd",
        "scancel",
    ]);
    Some(begin(interruptible(&mut command).args(flags).env("XDG_CACHE_HOME", host.root.path().join("cache"))))
}

/// Each job costs Snakemake a second of CPU, so there are few. `APOLLO_TEST_SNAKEMAKE_JOBS` sets how many.
#[test]
fn snakemake_runs_a_workflow_and_survives_the_loss_of_a_host() {
    let jobs = std::env::var("APOLLO_TEST_SNAKEMAKE_JOBS").map_or(5, |text| text.parse().unwrap());
    let [mut a, b, mut c] = Host::cluster(1);
    let rules = format!(
        "rule gather:\n input: expand('parts/{{n}}', n=range({parts}))\n output: 'all'\n shell: 'cat {{input}} > {{output}}'\n\
         rule part:\n output: 'parts/{{n}}'\n shell: \"echo $APOLLO_HOST >> hosts; {gate}; echo {{wildcards.n}} > {{output}}\"\n",
        parts = jobs - 1,
        gate = b.gate("go"),
    );
    let Some(running) = snakemake(&b, &rules, &[]) else { return };
    wait_until("each host runs a job", || b.lines("hosts").len() == 3);
    assert_eq!(BTreeSet::from_iter(b.lines("hosts")).len(), 3);
    // The lost host is the leader, unless that is Snakemake's own.
    if b.leader() == c.name() {
        std::mem::swap(&mut a, &mut c);
    }
    a.kill();
    b.open("go");
    finish(running).exits(0);
    assert_eq!(b.lines("all"), Vec::from_iter((0..jobs - 1).map(|n| n.to_string())));
    let states: Vec<_> = c.list(&["jobs"]).iter().map(|job| text(&job["state"])).collect();
    assert_eq!(states, vec!["succeeded"; jobs]);
    assert!((1..=jobs).any(|job| c.outcomes(&job.to_string()) == [["lost", "succeeded"]]));
}

#[test]
fn snakemake_sees_a_failure_and_cancels_on_an_interrupt() {
    let [a, _b, _c] = Host::cluster(1);
    let Some(failing) = snakemake(&a, "rule bad:\n output: 'never'\n shell: 'exit 3'\n", &[]) else { return };
    finish(failing).exits(1).says("Error in rule bad");
    assert_eq!(a.json(&["status", "1"])["state"], "failed");

    let rules =
        "rule all:\n input: 'x.out', 'y.out'\nrule slow:\n output: '{n}.out'\n shell: 'echo $$ >> pids; sleep 600'\n";
    // Snakemake does not cancel the jobs whose status it is asking for just then, so it must not ask. It also kills a cancel
    // that takes 2 s, so a shell stands in between.
    a.write("cancel", "#!/bin/sh\nscancel \"$@\" &\nwait\n");
    sh(&a, "chmod +x cancel").exits(0);
    let flags = ["--seconds-between-status-checks", "300", "--cluster-generic-cancel-cmd", "./cancel"];
    let mut running = snakemake(&a, rules, &flags).unwrap();
    let pids = a.pids("pids", 2);
    signal(running.id(), Signal::INT);
    wait_for_queue(&a, "", &["1 F", "2 CA", "3 CA"]);
    // Snakemake would wait out its 300 s pause before leaving.
    running.kill().unwrap();
    running.wait().unwrap();
    wait_until("its commands have ended", || !pids.iter().any(|&pid| is_alive(pid)));
}

#[test]
fn squeue_lists_pending_jobs_by_when_they_should_start() {
    let host = Host::alone(1);
    let submit = |flags: &[&str]| host.submit(&[flags, &["--name=nap", "-c", &host.gate("end")]].concat());
    host.wait_for_tasks(&submit(&["--estimate=1h"]), "running", 1);
    let [low, high] = ["--priority=0", "--priority=1"].map(|priority| submit(&["--estimate=10h", priority]));
    let never = submit(&["--wait-for-hosts", "--on=disk=ssd"]);
    let mut rows = Vec::new();
    wait_until("both have a start", || {
        let listed = sh(&host, "squeue --start -h").exits(0).stdout;
        rows = Vec::from_iter(listed.lines().map(|line| Vec::from_iter(line.split_whitespace().map(String::from))));
        rows.iter().filter(|row| row[5] != "N/A").count() == 2
    });
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[0])), [&high, &low, &never]);
    assert!(rows[0][5] < rows[1][5] && rows[0][5].len() == "2030-01-01T00:00:00".len(), "{rows:?}");
}

/// `tests/slow/run slurm-clients` has four more.
#[test]
fn submitit_and_snakemakes_slurm_plugin_run_fail_and_cancel() {
    let python = r#""$(dirname "$(command -v snakemake)")/python""#;
    let apart = "PATH=$PATH:/usr/sbin:/sbin unshare --map-root-user --net";
    let host = Host::new();
    if sh(&host, &format!("{apart} {python} -c 'import submitit, snakemake_executor_plugin_slurm'")).code != 0 {
        return skip("this test needs Snakemake with its slurm plugin and submitit, and user namespaces").unwrap_or(());
    }
    host.write("clients.py", include_str!("clients.py"));
    let clients = ["submitit", "snakemake"].map(|client| {
        (
            client,
            begin(host.program("sh").args(["-c", &format!("{apart} {python} clients.py '{}' {client}", host.binary)])),
        )
    });
    for (client, running) in clients {
        assert!(finish(running).exits(0).stdout.contains(&format!("{client} works")));
    }
}
