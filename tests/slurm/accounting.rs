//! What `sacct`, `sinfo`, `scontrol show` and `sacctmgr` print.

use super::{sbatch, sh, wait_for_queue};
use crate::harness::Host;

#[track_caller]
fn said(host: &Host, line: &str) -> String {
    sh(host, line).exits(0).stdout
}

#[test]
fn sacct_lists_jobs_members_and_their_scripts() {
    let host = Host::alone(2);
    sbatch(&host, "-J a_rather_long_name --mem=1G -t 90 --wrap true");
    sbatch(&host, "-J array --array=3,5 --wrap 'exit $((SLURM_ARRAY_TASK_ID - 3))'");
    sbatch(&host, "-J killed --wrap 'kill -SEGV $$'");
    sbatch(&host, "-J held --hold --wrap true");
    wait_for_queue(&host, "", &["1 CD", "2_3 CD", "2_5 F", "3 F", "4 PD"]);
    let usual = "\
JobID           JobName  Partition    Account  AllocCPUS      State ExitCode 
------------ ---------- ---------- ---------- ---------- ---------- -------- 
1            a_rather_+     apollo    default          1  COMPLETED      0:0 
1.batch           batch               default          1  COMPLETED      0:0 
";
    assert_eq!(said(&host, "sacct -j 1"), usual);
    let all =
        "1|COMPLETED|0:0|a\n2_3|COMPLETED|0:0|a\n2_5|FAILED|2:0|a\n3|FAILED|0:11|a\n4|PENDING|0:0|None assigned\n";
    assert_eq!(said(&host, "sacct -XnP -o jobid,state,exit -o NodeList"), all);
    assert_eq!(said(&host, "sacct -Xp -j 1 -o ReqMem,Timelimit"), "ReqMem|Timelimit|\n1G|01:30:00|\n");
    let raw =
        said(&host, "sacct -X --parsable2 --clusters all -n --format=JobIdRaw -S now-2days -E now --name array -s F");
    assert_eq!(said(&host, &format!("sacct -Xn -o JobID%-4,State%7 -j {raw}")), "2_5   FAILED \n");
    for none in ["-j 99", "-u nobody", "-S now+1hour -s CD", "-E 2020-01-01"] {
        assert_eq!(said(&host, &format!("sacct -n {none}")), "", "{none}");
    }
    sh(&host, "sacct -o Colour").exits(1).says("Invalid field requested");
    sh(&host, "sacct -M other").exits(1).says("cannot be honoured");

    let shown = said(&host, "scontrol -o show job 2_5");
    let parts = ["ArrayJobId=2 ArrayTaskId=5 JobName=array", "JobState=FAILED", "ExitCode=2:0", "/slurm-2_5.out\n"];
    assert!(parts.iter().all(|part| shown.contains(part)), "{shown}");
    sh(&host, "scontrol show job 99").exits(1).says("Invalid job id");
    assert_eq!(
        said(&host, "squeue -h -O JobArrayID:3,StateCompact:.3,Reason"),
        format!("4   PD{:20}\n", "JobHeldUser")
    );
    host.ok(&["group", "set", "lab", "--weight=2"]);
    assert_eq!(said(&host, "sacctmgr -n -s -P list user me format=account,user"), "default|me\nlab|me\n");
    sh(&host, "sacctmgr add account x").exits(1).says("apollo group");
}

#[test]
fn sinfo_shows_hosts_as_nodes_and_sbatch_chooses_among_them() {
    let mut a = Host::new();
    a.up(&["--name=a", "--cpus=2", "--mem=1G", "--label=cpu=skylake"]);
    let _b = a.add(&["--name=b", "--cpus=3", "--mem=2G", "--gpus=1", "--label=partition=gpu", "--label=ssd=yes"]);
    a.wait_for_hosts(2);
    let usual = "\
PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST
apollo*      up   infinite      2   idle a,b
gpu          up   infinite      1   idle b
";
    assert_eq!(said(&a, "sinfo"), usual);
    assert_eq!(said(&a, "sinfo -h -p apollo -o '%c %m %G %f'"), "2 1024 (null) cpu,skylake\n3 2048 gpu:1 ssd,yes\n");
    assert_eq!(said(&a, "scontrol show hostnames 'n[1-2],x'"), "n1\nn2\nx\n");
    assert!(
        said(&a, "scontrol show node b").contains("CPUTot=3") && said(&a, "scontrol show config").contains("MinJobAge")
    );

    let place = |options: &str| super::output_of(&a, options, "echo $SLURMD_NODENAME $SLURM_CPUS_ON_NODE");
    let cases = [
        ("-C skylake -p apollo", "a 1\n"),
        ("-C '(ssd|nvme)&yes' --exclusive", "b 3\n"),
        ("-x 'b,gone[1-4]' --mincpus=2", "a 2\n"),
        ("--gpus=1 --cpus-per-gpu=2", "b 2\n"),
    ];
    cases.into_iter().for_each(|(options, wanted)| assert_eq!(place(options), wanted, "{options}"));
    sh(&a, "sbatch -C 'skylake&ssd' --wrap true").exits(1).says("no host fits");

    sbatch(&a, "-w b --exclusive --wrap 'sleep 600'");
    crate::harness::wait_until("the host is full", || {
        said(&a, "sinfo -h -N -p apollo -o '%N %t %C'") == "a idle 0/2/0/2\nb alloc 3/0/0/3\n"
    });
    crate::harness::wait_until("the job is listed", || said(&a, "squeue -h -w b -o %N") == "b\n");
    assert_eq!(said(&a, "squeue -h -w a"), "");
    a.ok(&["drain", "a"]);
    assert_eq!(said(&a, "sinfo -hR -o '%N %E'"), "a apollo drain\n");
    assert!(said(&a, "sinfo -l").contains("1-infinite   no       NO        all      1     drained a\n"));
}
