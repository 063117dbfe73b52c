//! Holding, requeueing, changing and signalling batch jobs, and the kinds of dependency.

use super::{output_of, sbatch, sh, wait_for_queue};
use crate::harness::{Host, wait_until};

#[test]
fn a_job_waits_for_its_release_or_for_its_time() {
    let host = Host::alone(2);
    sbatch(&host, "--hold -t 5 --wrap true");
    sbatch(&host, "--begin=now+1hour --wrap true");
    sh(&host, "date +%s > asked; sbatch --begin=now+2 --wait --wrap 'date +%s > began'").exits(0);
    assert!(host.read("began").trim().parse::<u64>().unwrap() >= host.read("asked").trim().parse::<u64>().unwrap() + 2);
    assert_eq!(sh(&host, "squeue -h -o '%i %r'").stdout, "1 JobHeldUser\n2 BeginTime\n");
    sh(&host, "scontrol update JobId=1 TimeLimit+=10 JobName=new MinMemoryNode=50").exits(0);
    assert_eq!(sh(&host, "squeue -h -j 1 -o '%j %l %m'").stdout, "new 15:00 50M\n");
    sh(&host, "scontrol update JobId=1 NumNodes=2").exits(1).says("cannot be honoured");
    sh(&host, "scontrol release 1 && scontrol update job 2 StartTime=now").exits(0);
    wait_for_queue(&host, "", &["1 CD", "2 CD", "3 CD"]);
}

#[test]
fn a_process_that_is_forked_just_as_its_job_is_cancelled_gets_term_too() {
    let host = Host::alone(16);
    host.write("child", "while kill -0 $1; do sleep 0.1; done; echo $$ >> missed");
    sh(&host, "sbatch --wait --array=1-200 -o /dev/null --wrap 'scancel $SLURM_JOB_ID; sh child $$; true'");
    assert_eq!(sh(&host, "sacct -XnP -o State").stdout, "CANCELLED\n".repeat(200));
    assert!(host.lines("missed").is_empty());
}

#[test]
fn a_script_that_requeues_itself_starts_again_whatever_it_then_exits_with() {
    let host = Host::alone(2);
    let script = "echo run ${SLURM_RESTART_COUNT-0}; trap '' TERM
        if [ -z $SLURM_RESTART_COUNT ]; then scontrol requeue $SLURM_JOB_ID && echo requeued; exit 255; fi";
    for options in ["", "--array=4"] {
        let said = output_of(&host, options, script);
        assert_eq!(Vec::from_iter(said.lines().filter(|line| !line.contains("***"))), ["run 0", "requeued", "run 1"]);
    }
    let once = sbatch(&host, "--no-requeue --wrap 'sleep 600'");
    sh(&host, &format!("scontrol requeue {once}")).exits(1).says("--no-requeue");
}

#[test]
fn scancel_signals_the_steps_the_script_or_all() {
    let host = Host::alone(2);
    let listen =
        |name: &str| format!("for s in USR1 USR2 HUP; do trap \"echo {name} $s >> got\" $s; done; touch {name}");
    host.write("step", format!("{}; while :; do read -t 0.05 <> <(:); done", listen("step-up")));
    host.write("script", format!("#!/bin/bash\n{}; srun bash step & while :; do wait; done", listen("shell-up")));
    let job = sbatch(&host, "script");
    wait_until("the traps are set", || host.dir.join("step-up").exists());
    for (flags, count) in [("--signal=USR1", 1), ("-b -s SIGUSR2", 2), ("--full -s 1 --me", 4)] {
        sh(&host, &format!("scancel {job} {flags}")).exits(0);
        wait_until("the signal has come", || host.lines("got").len() >= count);
    }
    let mut got = host.lines("got");
    got[2..].sort();
    assert_eq!(got, ["step-up USR1", "shell-up USR2", "shell-up HUP", "step-up HUP"]);
    wait_for_queue(&host, "", &["1 R"]);
    sh(&host, "scancel -s KILL 1").exits(0);
    wait_for_queue(&host, "", &["1 CA"]);
    sh(&host, "scancel -s USR1 1").exits(1).says("not running");
}

#[test]
fn a_job_runs_after_a_failure_a_start_either_of_two_or_its_namesakes() {
    let host = Host::alone(8);
    sbatch(&host, &format!("-J one --hold --wrap \"{}; exit 1\"", host.gate("fail")));
    sbatch(&host, &format!("-J two --wrap \"{}\"", host.gate("succeed")));
    let dependencies = [
        "afternotok:1",
        "afternotok:2",
        "after:1",
        "afterok:1?afterok:2",
        "afterok:1?afternotok:2",
        "singleton -J two",
    ];
    dependencies.iter().for_each(|kind| _ = sbatch(&host, &format!("-d {kind} --wrap true")));
    let expect = |states: &str| {
        let lines = Vec::from_iter((1..).zip(states.split(' ')).map(|(id, state)| format!("{id} {state}")));
        wait_for_queue(&host, "", &Vec::from_iter(lines.iter().map(String::as_str)));
    };
    expect("PD R PD PD PD PD PD PD");
    sh(&host, "scontrol release 1").exits(0);
    expect("R R PD PD CD PD PD PD");
    host.open("fail");
    expect("F R CD PD CD PD PD PD");
    host.open("succeed");
    expect("F CD CD CA CD CD CA CD");
    assert!(host.ok(&["status", "4"]).contains("after job 2, which did not fail"));
}

#[test]
fn a_step_writes_to_files_of_its_own_and_labels_its_lines() {
    let host = Host::alone(2);
    let script = r#"echo old > 1_1.log
        srun -o %j_%t.log -e logs/%03t.err sh -c 'echo out $SLURM_PROCID; echo err >&2'
        srun --output=both sh -c 'echo out; echo err >&2'
        srun -l printf 'a\nb' | sort"#;
    assert_eq!(output_of(&host, "-n2", script), "0: a\n0: b\n1: a\n1: b\n");
    assert_eq!(["1_0.log", "1_1.log", "logs/001.err"].map(|file| host.read(file)), ["out 0\n", "out 1\n", "err\n"]);
    assert_eq!(host.lines("both").len(), 4);
}
