//! The flags that describe a job.

use std::path::PathBuf;

use apollo_shared::model::sharing::group_name;
use clap::{ArgGroup, Args};

use super::pair;
use crate::client::JobRef;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub submit: SubmitArgs,
    /// Show no progress, and with --each no task's output
    #[arg(short, long)]
    pub quiet: bool,
    /// Print the tasks' output in the order of their values, and not as they end
    #[arg(short, long, requires = "each", conflicts_with = "quiet")]
    pub keep_order: bool,
    /// Start each line of output with its task's values and a tab
    #[arg(long, requires = "each", conflicts_with = "quiet")]
    pub tag: bool,
    /// Connect the command to this terminal, as in `run --pty -- bash`; it is never started twice
    #[arg(long, conflicts_with_all = ["each", "file", "retries"])]
    pub pty: bool,
}

#[derive(Args)]
pub struct SubmitArgs {
    /// Start only once this job has succeeded
    #[arg(long, value_name = "JOB")]
    pub after: Vec<JobRef>,
    /// Queue the job even if no present host could run it
    #[arg(long)]
    pub wait_for_hosts: bool,
    #[command(flatten)]
    pub job: JobArgs,
}

#[derive(Args)]
pub struct ApplyArgs {
    /// A job file that has only services
    #[arg(value_name = "JOB.toml")]
    pub file: PathBuf,
    /// The job's name
    #[arg(long)]
    pub name: Option<String>,
    /// Give a parameter this value
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub set: Vec<(String, String)>,
    /// Give the replicas this shell's environment in place of their daemon's; it is stored with the job
    #[arg(long)]
    pub export_env: bool,
    /// Take the file even if no present host could run it
    #[arg(long)]
    pub wait_for_hosts: bool,
    /// Return at once, and do not wait until the replicas are ready
    #[arg(long)]
    pub no_wait: bool,
}

impl From<ApplyArgs> for SubmitArgs {
    fn from(ApplyArgs { file, name, set, export_env, wait_for_hosts, .. }: ApplyArgs) -> Self {
        Self {
            after: Vec::new(),
            wait_for_hosts,
            job: JobArgs { file: Some(file), name, set, export_env, ..JobArgs::default() },
        }
    }
}

#[derive(Args)]
pub struct ShellArgs {
    /// A job's id, or `last`
    pub job: JobRef,
    /// A task, such as 'map[book=emma]'; a step stands for its first failed task, or else its first [default: any step]
    pub task: Option<String>,
    /// Run this bash script there, and exit with its status
    #[arg(short = 'c', value_name = "SCRIPT", allow_hyphen_values = true)]
    pub script: Option<String>,
    /// Only the inputs, without what the task wrote
    #[arg(long)]
    pub fresh: bool,
}

#[derive(Args)]
pub struct PlanArgs {
    /// As if it started only once this job has succeeded
    #[arg(long, value_name = "JOB")]
    pub after: Vec<JobRef>,
    /// Print only each task's command, as a line for bash
    #[arg(long)]
    pub commands: bool,
    #[command(flatten)]
    pub job: JobArgs,
}

#[derive(Args, Default)]
#[command(group(ArgGroup::new("what").required(true).args(["file", "script", "argv"])))]
pub struct JobArgs {
    /// A job file
    #[arg(value_name = "JOB.toml")]
    pub file: Option<PathBuf>,
    /// A bash script
    #[arg(short = 'c', value_name = "SCRIPT", allow_hyphen_values = true)]
    pub script: Option<String>,
    /// A command and its arguments, run with no shell; {NAME} is an axis's value, and {NAME.stem}, {NAME.name} and {NAME.dir} are its parts
    #[arg(last = true, value_name = "COMMAND")]
    pub argv: Vec<String>,
    /// The job's name
    #[arg(long)]
    pub name: Option<String>,
    /// The group whose quota and share it uses [default: default]
    #[arg(long, value_name = "NAME", value_parser = group_name)]
    pub group: Option<String>,
    /// Higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// Stop the job when more tasks than this have failed
    #[arg(long, value_name = "N")]
    pub max_failures: Option<u32>,
    /// Skip each task whose command, programs, variables and input contents match those of a stored result
    #[arg(long)]
    pub resume: bool,
    /// Give a parameter this value
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub set: Vec<(String, String)>,
    /// Run only this step and those that it needs
    #[arg(long, value_name = "STEP")]
    pub until: Vec<String>,
    /// Run only the tasks with this value of an axis or a column, and no step that needs all its values
    #[arg(long, value_name = "AXIS=VALUE", value_parser = pair)]
    pub only: Vec<(String, String)>,
    /// Run this step even with --resume
    #[arg(long, value_name = "STEP")]
    pub force: Vec<String>,
    /// Give the tasks this shell's environment in place of their daemon's; it is stored with the job
    #[arg(long)]
    pub export_env: bool,
    /// Run in this container image: a name in a registry, oci:DIR or oci-archive:FILE
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// Run with this Python package, or with those of a requirements.txt or a pyproject.toml
    #[arg(long, value_name = "WHAT")]
    pub python: Vec<String>,
    /// Run with this conda package, or with those of an environment.yml
    #[arg(long, value_name = "WHAT")]
    pub conda: Vec<String>,
    #[command(flatten)]
    pub step: StepArgs,
}

// The step keys of a job file, as flags. This is no doc comment, since clap would show that as the commands' help.
#[derive(Args, Default)]
#[command(next_help_heading = "For a command or script")]
#[group(conflicts_with = "file")]
pub struct StepArgs {
    /// One task for each value: i=1-100, f='*.txt', url=@list.txt, row=@sheet.csv, size=s,m,l, or x=@- for standard input
    #[arg(long, value_name = "NAME=VALUES", value_parser = pair)]
    pub each: Vec<(String, String)>,
    /// The values in standard input or in a list end in NUL, as from `find -print0`
    #[arg(short = '0', long, requires = "each")]
    pub null: bool,
    /// Pair the values of several --each, first with first, and do not cross them
    #[arg(long, requires = "each")]
    pub link: bool,
    /// Leave out a combination, such as size=l,seed=3
    #[arg(long, value_name = "K=V,...")]
    pub exclude: Vec<String>,
    /// Leave out the tasks for which this column, such as {paired}, is empty, false, no or 0
    #[arg(long, value_name = "{NAME}")]
    pub when: Vec<String>,
    /// An input, such as in2, that a task does without if a column in its path is empty
    #[arg(long, value_name = "NAME")]
    pub optional: Vec<String>,
    /// A file or directory to send with each task
    #[arg(short, long = "in", value_name = "PATH", allow_hyphen_values = true)]
    pub input: Vec<String>,
    /// A file or directory to bring back from each task; one that ends in / is made for it
    #[arg(short, long = "out", value_name = "PATH", allow_hyphen_values = true)]
    pub output: Vec<String>,
    /// Run in a sandbox on any host, though no file is declared; what the task writes there is brought back
    #[arg(long)]
    pub sandbox: bool,
    /// CPUs for each task [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<String>,
    /// The memory limit of each task, such as 4G; with 4G,16G it gets more if it runs out
    #[arg(long, value_name = "SIZE")]
    pub mem: Option<String>,
    /// GPUs for each task, or a part of one
    #[arg(long, value_name = "N")]
    pub gpus: Option<String>,
    /// Give each task its CPUs, memory and GPUs on this many hosts at once; `spread`, `mpirun` and `srun` reach them
    #[arg(long, value_name = "N")]
    pub hosts: Option<u32>,
    /// How much each task takes of something that hosts offer with `up --resource`
    #[arg(long, visible_alias = "resources", value_name = "K=N", value_parser = pair)]
    pub resource: Vec<(String, String)>,
    /// regular, opportunistic, or auto: regular within the group's quota and opportunistic beyond it [default: auto]
    #[arg(long)]
    pub class: Option<String>,
    /// Only on hosts with this label, with any of the values if it is given twice, or with K!=V without it; every host has name=ITS_NAME
    #[arg(long, value_name = "K=V", value_parser = pair)]
    pub on: Vec<(String, String)>,
    /// About how long a task takes, such as 90s
    #[arg(long, value_name = "TIME")]
    pub estimate: Option<String>,
    /// Stop a task that runs longer than this
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<String>,
    /// How often to try a failed task again [default: 0]
    #[arg(long, value_name = "N")]
    pub retries: Option<u32>,
    /// Never start a task twice: it fails if its host is lost
    #[arg(long)]
    pub once: bool,
    /// Give each task a directory, $APOLLO_CHECKPOINT, that its next attempt finds again on any host
    #[arg(long)]
    pub checkpoint: bool,
    /// The most tasks to run at once
    #[arg(long, value_name = "N")]
    pub max_parallel: Option<u32>,
    /// Set a variable
    #[arg(long, value_name = "K=V", value_parser = pair)]
    pub env: Vec<(String, String)>,
    /// Shell lines to run first
    #[arg(long, value_name = "SCRIPT")]
    pub setup: Option<String>,
}
