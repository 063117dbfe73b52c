//! Slurm's commands, for jobs of several nodes.

use super::{hosts_of, sorted};
use crate::harness::{Host, wait_until};
use crate::slurm::{output_of, sbatch, sh, wait_for_queue};

#[test]
fn srun_lays_its_tasks_out_over_the_jobs_nodes() {
    let [a, _b, _c] = Host::cluster(2);
    let place = "sh -c 'echo $SLURM_PROCID:$SLURM_NODEID.$SLURM_LOCALID' | sort | xargs";
    let script = format!(
        "echo $SLURM_JOB_NUM_NODES $SLURM_TASKS_PER_NODE $(scontrol show hostnames | wc -l)
        srun {place}; srun -N1 -n2 {place}; srun -n1 -w $(scontrol show hostnames | tail -1) {place}
        srun -m cyclic {place}
        srun -N3 true 2>/dev/null || echo refused"
    );
    assert_eq!(
        output_of(&a, "-N2 -n3", &script),
        "2 2,1 2\n0:0.0 1:0.1 2:1.0\n0:0.0 1:0.1\n0:0.0\n0:0.0 1:1.0 2:0.1\nrefused\n"
    );
    assert_eq!(sorted(&output_of(&a, "-n6", "srun printenv SLURMD_NODENAME")), "a, a, b, b, c, c");
    assert_eq!(sorted(&output_of(&a, "-w b,c", "srun -l echo hi")), "0: hi, 1: hi");
    assert_eq!(sorted(&hosts_of(&a, "last")[0].join("\n")), "b, c");
    assert_eq!(sh(&a, "squeue -h -t all -o '%D %C'; sacct -nXP -j 2 -o NNodes").stdout, "2 4\n3 6\n2 2\n3\n");
    sh(&a, "sbatch -N4 --wrap true").exits(1).says("4 hosts");
    a.ok(&["run", "--hosts=2", "--cpus=2", "--", "true"]);
    assert_eq!(sh(&a, "sacct -nXP -j 4 -o NNodes,AllocCPUS").stdout, "2|4\n");
    let inner = "--wrap 'echo $PATH $GLOO_SOCKET_IFNAME $HYDRA_HOST_FILE; declare -F'";
    let said = output_of(&a, "-N2", &format!("sbatch -Q -W -o inner {inner} >/dev/null; echo ${{APOLLO_GANG%/*}}"));
    assert!(!a.read("inner").contains(said.trim()) && !a.read("inner").contains("mpirun"), "{}", a.read("inner"));
}

#[test]
fn a_signal_for_the_job_reaches_its_tasks_on_every_node_once() {
    let [a, _b] = Host::cluster(1);
    a.write("rank", "trap 'echo USR1 >> got$SLURM_PROCID' USR1; touch ready$SLURM_PROCID\nuntil [ -e go ]; do sleep 0.05 & wait; done; true\n");
    let job = sbatch(&a, "-N2 --wrap 'srun bash rank'");
    wait_until("both are ready", || ["ready0", "ready1"].iter().all(|file| a.dir.join(file).exists()));
    sh(&a, &format!("scancel --signal=USR1 {job}")).exits(0);
    wait_until("both have got it", || ["got0", "got1"].iter().all(|file| a.dir.join(file).exists()));
    a.open("go");
    wait_for_queue(&a, "", &["1 CD"]);
    assert_eq!(["got0", "got1"].map(|file| a.read(file)), ["USR1\n"; 2]);
}

#[test]
fn srun_and_salloc_outside_a_job_make_one_and_end_with_its_status() {
    let [a, _b] = Host::cluster(1);
    assert_eq!(sorted(&sh(&a, "srun -N2 printenv SLURMD_NODENAME").exits(0).stdout), "a, b");
    assert_eq!(sh(&a, "echo in | srun sh -c 'cat; echo err >&2; exit 4'").exits(4).says("err\n").stdout, "in\n");
    let allocated = sh(&a, "salloc -N2 sh -c 'srun echo $SLURM_JOB_ID; exit 5'").exits(5);
    assert_eq!(allocated.says("Granted job allocation 3").stdout, "3\n3\n");
    wait_for_queue(&a, "", &["1 CD", "2 F", "3 F"]);
}
