//! What runs now, and what has been used.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Class, Cpus, Millis};

#[derive(Serialize, ToSchema)]
pub struct Running {
    /// How many tasks run, listed or not.
    pub total: u64,
    /// The hosts that did not answer, and whose tasks are missing.
    pub silent_hosts: Vec<String>,
    /// Those that use the most CPU first.
    pub tasks: Vec<RunningTask>,
}

#[derive(Serialize, ToSchema)]
pub struct RunningTask {
    pub job: u64,
    pub job_name: String,
    pub user: Option<String>,
    /// Null for work of Apollo's own, such as moving the job's files.
    pub task: Option<String>,
    pub index: u32,
    pub host: String,
    pub class: Class,
    pub frozen: bool,
    pub runtime_ms: Millis,
    /// This and the next two are what it has reserved.
    pub cpus: Cpus,
    pub mem_bytes: u64,
    pub gpus: f64,
    /// This and the next are as last measured, and null for a task that has only just started.
    pub used_cpus: Option<Cpus>,
    pub used_mem_bytes: Option<u64>,
}

/// What use is added up by.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Payer {
    #[default]
    User,
    Group,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Usage {
    /// Empty for the jobs from before users were recorded.
    pub name: String,
    pub jobs: u64,
    pub attempts: u64,
    /// Reserved, as are the GPUs and the memory.
    pub cpu_hours: f64,
    /// The CPU time of the attempts that have ended.
    pub used_cpu_hours: f64,
    pub gpu_hours: f64,
    pub mem_gib_hours: f64,
}
