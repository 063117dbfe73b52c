//! Slurm's names for what a batch script learns from its host. These are the only names of Slurm's that the core knows.
//!
//! `sbatch` puts the variables whose values it knows in the job's spec. The values of these are known only on the task's
//! host, and no stored spec carries their names.

/// The name of an array's one axis, and so of the variable that holds a member's index.
pub const INDEX: &str = "SLURM_ARRAY_TASK_ID";
pub const OWN_ID: &[&str] = &["SLURM_JOB_ID", "SLURM_JOBID"];
pub const HOST: &[&str] = &["SLURMD_NODENAME"];
pub const HOSTS: &[&str] = &["SLURM_JOB_NODELIST", "SLURM_NODELIST"];
pub const ARRAY_ID: &[&str] = &["SLURM_ARRAY_JOB_ID"];
pub const RESTARTS: &[&str] = &["SLURM_RESTART_COUNT"];
pub const PARTITION: &str = "SLURM_JOB_PARTITION";
pub const GPUS: &str = "SLURM_JOB_GPUS";
pub const CPUS: &str = "SLURM_CPUS_ON_NODE";
pub const CPUS_PER_HOST: &str = "SLURM_JOB_CPUS_PER_NODE";
/// What `%a` expands to in a job that is no array.
pub const NO_INDEX: &str = "4294967294";
pub const MEM_MIB: &str = "SLURM_MEM_PER_NODE";
/// The name of the process with which a script starts the processes that a warning signal is for.
pub const STEP_LAUNCHER: &str = "srun";
/// Its name while some of those are on other hosts. It then gets the signal too, and passes it on to them.
pub const STEP_RELAY: &str = "srun-relay";

/// Counts for each host, as in `4(x2),3`.
pub fn counts(counts: impl Iterator<Item = u32>) -> String {
    let run = |run: &[u32]| if run.len() > 1 { format!("{}(x{})", run[0], run.len()) } else { run[0].to_string() };
    Vec::from_iter(Vec::from_iter(counts).chunk_by(|a, b| a == b).map(run)).join(",")
}

/// Hosts in their order, as in `n[08-10,03],gpu`.
pub fn host_list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let split = |name: &'a str| name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let is_numbered = |digits: &str| (1..10).contains(&digits.len());
    let follows = |a: &(&str, &str), b: &(&str, &str)| {
        a.1.parse::<u32>().is_ok_and(|number| format!("{:01$}", number + 1, a.1.len()) == b.1)
    };
    let range = |run: &[(&str, &str)]| match run {
        [first, .., last] => format!("{}-{}", first.1, last.1),
        _ => run[0].1.into(),
    };
    let group = |alike: &[(&str, &str)]| match alike {
        [(prefix, digits)] => format!("{prefix}{digits}"),
        _ => format!("{}[{}]", alike[0].0, Vec::from_iter(alike.chunk_by(follows).map(range)).join(",")),
    };
    let names = Vec::from_iter(names.map(split));
    Vec::from_iter(names.chunk_by(|a, b| a.0 == b.0 && is_numbered(a.1) && is_numbered(b.1)).map(group)).join(",")
}
