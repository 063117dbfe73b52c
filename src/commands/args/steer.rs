//! The flags of `update`.

use clap::Args;

use super::pair;
use crate::client::JobRef;

#[derive(Args)]
pub struct UpdateArgs {
    /// A job's id, or `last`
    pub job: JobRef,
    /// The job's name
    #[arg(long)]
    pub name: Option<String>,
    /// Higher goes first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// The step that the flags below are for [default: all]
    #[arg(long, value_name = "STEP")]
    pub step: Vec<String>,
    /// CPUs for each task that has yet to start
    #[arg(long, value_name = "N")]
    pub cpus: Option<String>,
    /// Memory for each task that has yet to start: a size, a rising list with commas, or `none`
    #[arg(long, value_name = "SIZE")]
    pub mem: Option<String>,
    /// GPUs for each task that has yet to start
    #[arg(long, value_name = "N")]
    pub gpus: Option<String>,
    /// The time that a task may run, or `none`; it holds for running tasks too
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<String>,
    /// Further tries after a task fails
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// The most tasks to run at once, or `none`
    #[arg(long, value_name = "N")]
    pub max_parallel: Option<String>,
    /// Replace what the step asks of this label; twice for either value, or K!=V
    #[arg(long, value_name = "K=V", value_parser = pair)]
    pub on: Vec<(String, String)>,
    /// Take the change even if no present host could run the tasks then
    #[arg(long)]
    pub wait_for_hosts: bool,
}
