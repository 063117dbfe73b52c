//! `srun`, and the MPI programs that count on it.

use super::{output_of, sbatch, sh, wait_for_queue};
use crate::harness::namespaces::Holder;
use crate::harness::{Host, skip, wait_until};

/// A line of shell that waits until there are `count` files whose names start with `prefix`.
fn until_there_are(count: usize, prefix: &str) -> String {
    format!("until [ $(ls | grep -c ^{prefix}) -ge {count} ]; do sleep 0.05; done")
}

#[test]
fn a_warning_signal_reaches_only_the_processes_of_steps() {
    let host = Host::alone(2);
    host.write("rank", "trap 'echo rank $SLURM_PROCID saved; exit' USR1\nsleep 600 & wait\n");
    let script = "sleep 600 & plain=$!
        srun bash rank | sort; echo srun ${PIPESTATUS[0]}
        kill $plain; wait $plain; echo plain $?";
    // The signal comes 12 s after the start, by when both ranks have to have set their traps.
    assert_eq!(output_of(&host, "-n2 -t1 --signal=USR1@48", script), "rank 0 saved\nrank 1 saved\nsrun 0\nplain 143\n");
}

#[test]
fn a_task_gets_each_signal_once_whether_it_is_for_srun_or_for_the_whole_job() {
    let host = Host::alone(2);
    let rank =
        "trap 'echo USR1 >> got$SLURM_PROCID' USR1; trap 'echo TERM >> got$SLURM_PROCID; end=$((SECONDS + 2))' TERM
        touch ready$SLURM_PROCID; end=600; while ((SECONDS < end)); do sleep 0.01; done";
    host.write("rank", rank);
    host.write("job", format!("#!/bin/bash\nsrun bash rank &\n{}\nkill -USR1 $!\nwait\n", until_there_are(2, "ready")));
    sbatch(&host, "-n2 job");
    wait_until("both tasks have the signal", || ["got0", "got1"].iter().all(|file| host.lines(file) == ["USR1"]));
    sh(&host, "scancel 1").exits(0);
    wait_for_queue(&host, "", &["1 CA"]);
    wait_until("both tasks have the cancel", || ["got0", "got1"].iter().all(|file| host.lines(file).len() > 1));
    assert_eq!(["got0", "got1"].map(|file| host.read(file)), ["USR1\nTERM\n"; 2]);
}

#[test]
fn tasks_and_parallel_steps_get_gpus_of_their_own() {
    let mut host = Host::new();
    host.up(&["--name=a", "--cpus=2", "--gpus=4,5"]);
    let show = "sh -c 'echo $SLURM_PROCID:$CUDA_VISIBLE_DEVICES' | sort | xargs";
    let script = format!("srun {show}; srun --gpu-bind=none {show}; srun -n1 --gres=none {show}");
    assert_eq!(output_of(&host, "-n2 --gpus-per-task=1", &script), "0:4 1:5\n0:4,5 1:4,5\n0:\n");

    // A step fails if its GPU is in use, and ends only once both have been. So the third has to wait.
    let gpu = "$CUDA_VISIBLE_DEVICES";
    let both = until_there_are(2, "used");
    host.write(
        "step",
        format!("mkdir busy{gpu} || exit\ntouch used{gpu}\n{both}\nsleep 0.3\nrmdir busy{gpu}\necho fine\n"),
    );
    let script = "for step in 1 2 3; do srun --gres=gpu:1 sh step & done; wait
        srun --gres=gpu:2 srun --gres=gpu:1 printenv CUDA_VISIBLE_DEVICES
        srun --gres=gpu:3 true || echo refused";
    let refusal = "srun: error: --gres: the step needs gpu:3, and the job has gpu:2\nrefused\n";
    assert_eq!(output_of(&host, "--gres=gpu:2", script), format!("fine\nfine\nfine\n4\n{refusal}"));
}

#[test]
fn exclusive_steps_wait_for_the_jobs_cpus() {
    let host = Host::alone(2);
    let second = until_there_are(2, "began");
    host.write("step", format!("touch busy$1 began$1\n{second}\nsleep 0.2\nls | grep -c ^busy\nrm busy$1\n"));
    let said = output_of(&host, "-n2", "for step in 1 2 3 4 5; do srun --exclusive -n1 sh step $step & done; wait");
    assert_eq!((said.lines().count(), said.lines().max()), (5, Some("2")), "{said}");
}

#[test]
fn every_task_of_a_step_reads_its_input() {
    let host = Host::alone(2);
    let script = r#"count() { srun "$@" sh -c 'echo $SLURM_PROCID:$(wc -l)' | sort | xargs; }
        seq 100000 > lines
        seq 100000 | count; { read -r first; count; } < lines; count --input=lines
        count -i none < lines; count -i 1 < lines
        # One task reads only after the other has read all.
        seq 100000 | srun sh -c '[ $SLURM_PROCID = 0 ] || until [ -e read ]; do sleep 0.05; done; wc -l; touch read'
        yes | srun head -n 1"#;
    let expected =
        "0:100000 1:100000\n0:99999 1:99999\n0:100000 1:100000\n0:0 1:0\n0:0 1:100000\n100000\n100000\ny\ny\n";
    assert_eq!(output_of(&host, "-n2", script), expected);
}

#[test]
fn a_step_runs_only_on_its_jobs_host_and_refuses_what_it_cannot_honour() {
    let host = Host::alone(2);
    assert_eq!(output_of(&host, "", "srun -w a echo here; srun -w $(uname -n) echo here"), "here\nhere\n");
    for option in ["--nodelist=b", "--wait=5", "--mpi=pmix", "--output=0", "--input=%t"] {
        let said = output_of(&host, "", &format!("! srun {option} echo ran"));
        assert!(said.starts_with(&format!("srun: error: {}", option.split('=').next().unwrap())), "{said}");
    }
    let said = output_of(&host, "-n2", "srun -K sh -c '[ $SLURM_PROCID = 1 ] && exit 3; sleep 600'; echo $?");
    assert!(said.ends_with("***\n3\n"), "{said}");
}

/// With an argument, rank 1 ends with that status before the others are done.
pub const MPI_SUM: &str = r#"#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == 1) exit(atoi(argv[1]));
    MPI_Allreduce(&size, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks, sum %d\n", size, sum);
    return MPI_Finalize();
}
"#;

#[test]
fn mpich_programs_run_under_mpiexec_and_under_srun() {
    let mut host = Host::new();
    host.write("sum.c", MPI_SUM);
    // MPICH listens on every address, so it gets a network with only loopback.
    let holder =
        Holder::new(&["unshare", "--map-root-user", "--net", "--uts"], "ip link set lo up; hostname localhost");
    let Some(holder) = holder.filter(|_| sh(&host, "command -v mpiexec.mpich && mpicc.mpich -o sum sum.c").code == 0)
    else {
        return skip("this test needs MPICH with its compiler, `ip`, `unshare` and unprivileged user namespaces")
            .unwrap_or(());
    };
    let enter = format!("nsenter -t {} -U -n -u --preserve-credentials", holder.0.id());
    host.wrapper = enter.split(' ').map(String::from).collect();
    host.up(&["--name=a", "--cpus=2", "--gpus=4,5"]);
    assert_eq!(output_of(&host, "-n2", "timeout 100 mpiexec.mpich -n 2 ./sum"), "2 ranks, sum 4\n");
    let gpus = "timeout 100 mpiexec.mpich -n 2 printenv CUDA_VISIBLE_DEVICES";
    assert_eq!(output_of(&host, "-n2 --gpus-per-task=1", gpus), "4,5\n4,5\n");
    assert_eq!(output_of(&host, "-n2", "srun ./sum"), "2 ranks, sum 4\n");
    assert_eq!(output_of(&host, "-n2", "srun --mpi=none ./sum"), "1 ranks, sum 1\n".repeat(2));
    assert!(output_of(&host, "-n2", "srun ./sum 3; echo status $?").ends_with("status 3\n"));
    host.down();
}
