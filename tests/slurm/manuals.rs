//! What Slurm's manuals promise of `sbatch`, `squeue` and `scancel`.

use super::{output_of, sbatch, sh, wait_for_queue};
use crate::harness::{Host, wait_until};

#[test]
fn each_member_of_an_array_has_a_number_of_its_own() {
    let host = Host::alone(4);
    host.write(
        "member",
        format!("#!/bin/sh\necho $SLURM_JOB_ID\n{}\n", host.gate("go$SLURM_ARRAY_TASK_ID").replace('\'', "")),
    );
    let array = sbatch(&host, "--array=3-7%2 -o %j.out member");
    wait_for_queue(&host, "", &["1_3 R", "1_4 R", "1_5 PD", "1_6 PD", "1_7 PD"]);
    let numbers: Vec<i32> = sh(&host, "squeue -h -o %A").stdout.lines().map(|id| id.parse().unwrap()).collect();
    assert!(numbers.is_sorted_by(|a, b| a < b) && !numbers.contains(&array.parse().unwrap()), "{numbers:?}");
    wait_until("the member has told its number", || {
        host.lines(&format!("{}.out", numbers[1])) == [numbers[1].to_string()]
    });
    assert_eq!(sh(&host, &format!("squeue -h -j {} -o '%i %F %K'", numbers[3])).stdout, "1_6 1 6\n");

    let awaited = [
        format!("afterok:{}", numbers[0]),
        format!("afterany:{}", numbers[1]),
        "afterok:1_5".into(),
        "afterok:1_6".into(),
    ];
    let waiting = awaited.map(|awaited| sbatch(&host, &format!("-d {awaited} --wrap true")));
    assert_eq!(waiting, ["2", "3", "4", "5"]);
    sh(&host, "squeue -h -t R -o %A | xargs scancel").exits(0);
    host.open("go5");
    wait_for_queue(&host, "", &["1_3 CA", "1_4 CA", "1_5 CD", "1_6 R", "1_7 R", "2 CA", "3 CD", "4 CD", "5 PD"]);
    assert_eq!(sh(&host, &format!("apollo-snakemake-status {}", numbers[2])).stdout, "success\n");

    sh(&host, &format!("scancel {}", numbers[4] + 1)).exits(1).says("no job");
    sh(&host, "sbatch -d afterok:1_8 --wrap true").exits(1).says("no such member");
    assert!(output_of(&host, "--array=3", "echo $SLURM_JOB_ID").trim().parse::<i32>().unwrap() > numbers[4]);
}

#[test]
fn a_job_has_its_submitters_umask_and_limits() {
    let host = Host::alone(1);
    let seen = |options: &str| {
        let script = "umask; ulimit -s; ulimit -n; touch made; stat -c %a made out";
        let submit = format!("sbatch -QW -o out {options} --wrap '{script}'");
        sh(&host, &format!("rm -f made out; umask 077; ulimit -Ss hard; ulimit -Sn 321; {submit} && cat out"))
            .exits(0)
            .stdout
    };
    let stack = sh(&host, "ulimit -Hs").stdout;
    assert_eq!(seen(""), format!("0077\n{stack}321\n600\n600\n"));
    let some = seen("--propagate=STACK");
    assert!(some.starts_with(&format!("0077\n{stack}")) && !some.contains("321"), "{some}");
}

/// This test takes over a minute, since no time limit is shorter. So it checks all that needs such a limit.
#[test]
fn a_time_limit_is_whole_minutes_and_leaves_a_trap_time_to_save() {
    let host = Host::alone(4);
    let saves = |name: &str, secs: u32| {
        let script = format!("trap 'sleep {secs}; echo saved >> {name}; exit' TERM\ntouch {name}\nsleep 600 & wait");
        host.write(&format!("{name}.sh"), format!("#!/bin/bash\n{script}\n"));
        format!("{name}.sh")
    };
    sbatch(&host, &format!("-t 0:01 {}", saves("job", 5)));
    assert_eq!(sh(&host, "squeue -h -t all -j 1 -o %l").stdout, "1:00\n");
    sbatch(&host, &format!("--wrap 'srun -t 0:01 bash {}; echo step $?'", saves("step", 1)));

    // A cancel leaves as much time, and `--wait` sits it out.
    let cancel = "until [ -e cancelled ]; do sleep 0.05; done; until squeue -h -j 3 -t R | grep -q .; do sleep 0.05; done; scancel 3";
    let line =
        format!("({cancel}; squeue -h -j 3 -o %T) & sbatch -QW {}; echo $?; cat cancelled", saves("cancelled", 17));
    assert_eq!(sh(&host, &line).stdout, "COMPLETING\n1\nsaved\n");

    wait_for_queue(&host, "", &["1 TO", "2 CD", "3 CA"]);
    assert_eq!(["job", "step"].map(|name| host.read(name)), ["saved\n"; 2]);
    assert!(host.read("slurm-1.out").contains("JOB CANCELLED DUE TO TIME LIMIT"));
    assert_eq!(host.read("slurm-2.out"), "srun: error: *** STEP CANCELLED DUE TO TIME LIMIT ***\nstep 1\n");
}

#[test]
fn variables_stand_for_options_and_the_users_own_reach_the_job() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=2", "--gpus=4,5"]);
    let given = "SBATCH_ARRAY_INX=17 SBATCH_GPUS=2 SBATCH_WAIT=1 SBATCH_OUTPUT=%a.%b.%r";
    sh(&host, &format!("{given} sbatch --wrap 'sleep 0.2; echo $CUDA_VISIBLE_DEVICES'")).exits(0);
    assert_eq!(host.read("17.7.0"), "4,5\n");
    sh(&host, "SBATCH_CONSTRAINT=fast sbatch --wrap true").exits(1).says("no feature fast");

    let said = |line: &str| sh(&host, &format!("{line} && cat out")).exits(0).stdout;
    assert_eq!(said("SLURM_MINE=x sbatch -QW -o out --export=NONE --wrap 'echo $SLURM_MINE'"), "x\n");
    let inner = "sbatch -QW -o out --wrap 'echo $SLURM_MINE ${SLURM_ARRAY_TASK_ID-no index} ${SLURM_NTASKS-no tasks}'";
    host.write("outer", format!("#!/bin/sh\n{inner}\n"));
    assert_eq!(said("SLURM_MINE=x sbatch -QW -n1 -a 1 outer"), "x no index no tasks\n");
    let quoted = r#"--export='ALL,A="x,y","B=p,q"'"#;
    assert_eq!(output_of(&host, quoted, "echo $A $B; srun --export=ALL,C=z printenv B C"), "\"x,y\" p,q\np,q\nz\n");
}

#[test]
fn a_job_runs_in_whichever_of_its_partitions_has_room() {
    let mut a = Host::new();
    a.up(&["--name=a", "--cpus=1", "--label=partition=short"]);
    let _b = a.add(&["--name=b", "--cpus=1", "--label=partition=long"]);
    let _c = a.add(&["--name=c", "--cpus=1", "--label=partition=other"]);
    a.wait_for_hosts(3);
    sbatch(&a, "-p short --wrap 'sleep 600'");
    wait_for_queue(&a, "", &["1 R"]);
    sbatch(&a, "-p short,long -o where --wrap 'echo $SLURM_JOB_PARTITION; sleep 600'");
    wait_until("the second job has started", || a.lines("where") == ["long"]);
    sbatch(&a, "-p short,long --wrap true");
    wait_until("each shows its partition", || sh(&a, "squeue -h -o %P").stdout == "short\nlong\nshort,long\n");
    sh(&a, "scancel 3; SCANCEL_PARTITION=short scancel --me").exits(0);
    wait_for_queue(&a, "", &["1 CA", "2 R", "3 CA"]);
}

#[test]
fn a_memory_of_zero_is_all_that_the_host_has() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=4", "--mem=1G"]);
    sbatch(&host, &format!("--mem=100 --wrap \"{}; touch first-done\"", host.gate("go")));
    wait_for_queue(&host, "", &["1 R"]);
    sbatch(&host, "--mem=0 -o all --wrap 'echo $SLURM_MEM_PER_NODE; ls first-done'");
    // A job that needs no memory passes it.
    sh(&host, "sbatch -W --wrap true").exits(0);
    host.open("go");
    host.ok(&["wait", "2"]);
    assert_eq!(host.read("all"), "1024\nfirst-done\n");
}

#[test]
fn slurms_spellings_are_accepted_and_its_endings_are_told() {
    let host = Host::alone(2);
    host.write("hungry", "#!/bin/sh\n#SBATCH --mem=20M# note\n#SBATCH -J 'a#b'\nexec tail /dev/zero\n");
    sh(&host, "sbatch -W hungry").exits(1);
    assert_eq!(sh(&host, "squeue -h --job 1 -t OOM -o '%j %m %T'").exits(0).stdout, "a#b 20M OUT_OF_MEMORY\n");
    assert_eq!(sh(&host, "squeue -h -t BF,deadline,RH,ST").exits(0).stdout, "");
    sh(&host, "sbatch -W --wrap 'kill -SEGV $$'").exits(1);
    sh(&host, "sbatch -W --wrap 'exit 139'").exits(139);
    assert_eq!(sh(&host, "SQUEUE_STATES=F squeue -h -o %i").stdout, "2\n3\n");
    sh(&host, "SCANCEL_ACCOUNT=lab scancel --me").exits(1).says("SCANCEL_ACCOUNT cannot be honoured");
}
