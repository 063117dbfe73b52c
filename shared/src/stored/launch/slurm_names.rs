//! Slurm's names for what a batch script learns from its host. These are the only names of Slurm's that the core knows.
//!
//! `sbatch` puts the variables whose values it knows in the job's spec. The values of these are known only on the task's
//! host, and no stored spec carries their names.

/// The name of an array's one axis, and so of the variable that holds a member's index.
pub const INDEX: &str = "SLURM_ARRAY_TASK_ID";
pub const OWN_ID: &[&str] = &["SLURM_JOB_ID", "SLURM_JOBID"];
pub const HOST: &[&str] = &["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"];
pub const ARRAY_ID: &[&str] = &["SLURM_ARRAY_JOB_ID"];
pub const RESTARTS: &[&str] = &["SLURM_RESTART_COUNT"];
pub const PARTITION: &str = "SLURM_JOB_PARTITION";
pub const GPUS: &str = "SLURM_JOB_GPUS";
pub const CPUS: [&str; 2] = ["SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"];
/// What `%a` expands to in a job that is no array.
pub const NO_INDEX: &str = "4294967294";
pub const MEM_MIB: &str = "SLURM_MEM_PER_NODE";
/// The name of the process with which a script starts the processes that a warning signal is for.
pub const STEP_LAUNCHER: &str = "srun";
