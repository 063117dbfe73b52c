//! The subcommands and flags of `apollo`. Their names are fixed once released, and their doc comments are the help text.

mod host;
mod job;
mod stay;
mod steer;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::Result;
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::sharing::{Group, group_name};
use apollo_shared::model::time::Micros;
use clap::{Args, Parser, Subcommand};

pub use self::host::{DoctorArgs, PoolCommand, UpArgs};
pub use self::job::{ApplyArgs, JobArgs, PlanArgs, RunArgs, ShellArgs, StepArgs, SubmitArgs};
pub use self::stay::Stay;
pub use self::steer::UpdateArgs;
use crate::client::JobRef;
use crate::output::json::Payer;
use crate::output::json::{By, TaskState};

/// A batch and DAG scheduler with no head node and no shared disk.
///
/// With no set-up, `apollo run -- COMMAND` or `apollo run JOB.toml` runs on this machine. To use more machines, run
/// `apollo up` on the first; it prints the line that joins the next.
#[derive(Parser)]
#[command(name = "apollo", version, max_term_width = 100)]
pub struct Cli {
    /// The directory of this machine's daemon [default: ~/.local/state/apollo/HOSTNAME]
    #[arg(long, global = true, env = "APOLLO_HOME", value_name = "DIR", help_heading = "For all commands")]
    pub home: Option<PathBuf>,
    /// Use the cluster of this host, with APOLLO_TOKEN, and no daemon here; several may be given, with commas
    #[arg(long, global = true, env = "APOLLO_CLUSTER", value_name = "ADDR", help_heading = "For all commands")]
    pub cluster: Option<String>,
    /// Print JSON
    #[arg(long, global = true, help_heading = "For all commands")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

// `defer` builds only the chosen command's flags. Building them all would take longer than most commands run.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Submit a job, show its progress, wait, and copy its results here; Ctrl-C cancels
    Run(RunArgs),
    /// Submit a job and print its id
    Submit(SubmitArgs),
    /// Start a job of services, or roll the running one of that name over to this file, one replica at a time
    Apply(ApplyArgs),
    /// Check a job and show its steps, tasks, bytes, critical path and predicted time, without running it
    Plan(PlanArgs),
    /// Write a job file to start from, and its JSON Schema for editors
    Init {
        #[arg(default_value = "job.toml", value_name = "JOB.toml")]
        file: PathBuf,
    },
    /// Wait for a job to end; Ctrl-C only stops waiting
    Wait {
        /// A job's id, or `last`
        job: JobRef,
    },
    /// Copy a job's results
    Get {
        /// A job's id, or `last`
        job: JobRef,
        /// Where to put them
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// Copy this step's outputs in place of the results, whether or not other steps have read them
        #[arg(long, value_name = "STEP")]
        step: Vec<String>,
    },
    /// Open a shell in a copy of a task's sandbox, with its variables and its script
    Shell(ShellArgs),
    /// Inside a task: run a command on each of its hosts, with APOLLO_RANK and APOLLO_SIZE
    Spread {
        /// How many copies in all, shared out evenly [default: one on each host]
        #[arg(short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_536))]
        count: Option<u32>,
        /// A command and its arguments, run with no shell
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
        argv: Vec<std::ffi::OsString>,
    },
    /// Cancel jobs
    Cancel {
        /// Job ids, or `last`
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<JobRef>,
        /// Cancel only this task, such as 'map[book=emma]', or this step, and what needs it
        #[arg(long, value_name = "TASK")]
        task: Vec<String>,
    },
    /// Start no more of these jobs' tasks; those that are running go on
    Hold {
        /// Job ids, or `last`
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<JobRef>,
    },
    /// Let jobs that are held go on
    Release {
        /// Job ids, or `last`
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<JobRef>,
    },
    /// Change a job's priority or name, or what its steps ask for, while it runs or before a retry
    Update(UpdateArgs),
    /// Run again the tasks of a job that did not succeed
    Retry {
        /// A job's id, or `last`
        job: JobRef,
        /// Use the job file and the inputs as they were submitted, even if they have changed since
        #[arg(long)]
        as_submitted: bool,
    },
    /// List jobs, or search them by name, group and user
    Jobs(JobsArgs),
    /// Show a job's state, and why its tasks failed
    Status {
        /// A job's id, or `last`
        job: JobRef,
    },
    /// List a job's tasks, with their predicted and actual times
    Tasks {
        /// A job's id, or `last`
        job: JobRef,
        /// Only tasks in this state
        #[arg(long)]
        state: Option<TaskState>,
    },
    /// Print what a job's tasks wrote
    Logs(LogsArgs),
    /// List the running services, with the state and the address of each replica
    Services,
    /// Show what runs where, and what it uses; at a terminal it keeps looking until Ctrl-C
    Top {
        /// Only on the host of this name
        #[arg(long)]
        host: Option<String>,
        /// Only this many tasks, those that use the most CPU [default: a screenful, and all in a pipe]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
        /// Look only once
        #[arg(long)]
        once: bool,
    },
    /// Add up the CPU-hours of the retained jobs
    Usage {
        /// Whose hours to add up
        #[arg(long, value_name = "WHAT", default_value = "user")]
        by: Payer,
        /// Only since then: a span such as 7d, or a date such as 2027-01-31
        #[arg(long, value_name = "TIME")]
        since: Option<String>,
    },
    /// List the cluster's hosts
    Hosts {
        /// Show how long a new task of each size would wait on each host
        #[arg(long)]
        matrix: bool,
    },
    /// Compare predicted wait, transfer and run times with what happened
    Accuracy {
        /// A job's id, or `last` [default: the newest jobs]
        job: Option<JobRef>,
        /// Also score each job, step or host apart, the worst first
        #[arg(long, value_name = "WHAT")]
        by: Option<By>,
    },
    /// Say what a task waits for and when it should start, or why it went where it did
    Why {
        /// A job's id, or `last`
        job: JobRef,
        /// A task, such as 'map[book=emma]', or a step [default: each step's first waiting task; if none waits, one that failed, or the last to start]
        task: Option<String>,
    },
    /// Print a job's attempts as trace events, which Perfetto opens as a timeline
    Trace {
        /// A job's id, or `last`
        job: JobRef,
    },
    /// Print a link that opens the dashboard, logged in; its token also serves for the HTTP API
    Dashboard(DashboardArgs),
    /// Give groups quotas and weights, and see what they use
    #[command(subcommand)]
    Group(GroupCommand),
    /// Get temporary hosts from Slurm while tasks wait
    #[command(subcommand)]
    Pool(PoolCommand),
    /// Run a job, a recorded workflow or a trace on a made-up cluster, in virtual time
    Simulate(apollo_simulator::Options),
    /// Run this host's daemon: found a cluster, join one, or come back to one
    Up(UpArgs),
    /// Stop this host's daemon and its tasks, once other hosts have its jobs, its vote, its results and its logs
    Down {
        /// Copy no results or logs first, as when every host is being stopped
        #[arg(long)]
        now: bool,
    },
    /// Start this host's daemon anew, from this binary; its tasks go on
    Restart,
    /// Print the secret that joins a host to this cluster
    Token,
    /// Give a host no new work, and move its jobs, its vote and its copies of files to others
    Drain {
        /// Its name
        host: String,
    },
    /// Give a drained host work again
    Undrain {
        /// Its name
        host: String,
    },
    /// Change a host's labels, with no restart; running tasks stay where they are
    Label {
        /// Its name
        host: String,
        /// A label to set; K= takes it away
        #[arg(required = true, value_name = "K=V", value_parser = host::label)]
        labels: Vec<(String, String)>,
    },
    /// Remove a host that is down or draining, for good
    Forget {
        /// Its name
        host: String,
    },
    /// Show or set how long ended jobs are kept, with their logs and results
    Retention {
        /// Drop a job this long after its end [at first: 30d]
        #[arg(long, value_name = "TIME")]
        age: Option<Micros>,
        /// Drop the oldest ended jobs beyond this many [at first: 100000]
        #[arg(long, value_name = "N")]
        jobs: Option<u64>,
    },
    /// Save the ledger in a file: hosts, jobs and history, but no results, logs or token
    Backup {
        /// Where to write it
        file: PathBuf,
    },
    /// With every daemon stopped, make this host the only voter of the ledger in a backup
    Restore {
        /// What `apollo backup` wrote
        file: PathBuf,
    },
    /// When most voters are gone for good, make this stopped host the only voter, with its own copy of the ledger
    Recover {
        /// Even if another host has, or had, a later copy
        #[arg(long)]
        force: bool,
    },
    /// Check the way to each host and back, the token, versions, disk, limits and isolation, and say how to fix each
    Doctor(DoctorArgs),
    /// Install sbatch, squeue and Slurm's other commands, and a status command for Snakemake, as links to this program
    Shims {
        /// A directory on your PATH
        dir: PathBuf,
    },
    /// Print a systemd unit for this host's daemon
    ///
    /// Save it as ~/.config/systemd/user/apollo.service, then run `systemctl --user enable --now apollo` and
    /// `loginctl enable-linger`. With --system, it goes in /etc/systemd/system.
    Unit {
        /// For the system's manager; the daemon still runs as you
        #[arg(long)]
        system: bool,
        /// The flags of `apollo up`
        #[arg(last = true, value_name = "FLAGS")]
        flags: Vec<String>,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages
    Man {
        /// Such as ~/.local/share/man/man1
        dir: PathBuf,
    },
    /// Serves a Python executor. Only the package `apollo_batch` runs this.
    #[command(name = "__agent", hide = true)]
    Agent,
}

#[derive(Subcommand)]
pub enum GroupCommand {
    /// Make a group, or change what is given of it
    Set {
        #[arg(value_parser = group_name)]
        name: String,
        /// The CPUs that its regular tasks may use, and that are kept for them, or `none`
        #[arg(long, value_name = "N")]
        cpus: Option<Quota<MilliCpus>>,
        /// The same for memory, such as 256G, or `none`
        #[arg(long, value_name = "SIZE")]
        mem: Option<Quota<Bytes>>,
        /// Its part of the room that groups compete for [at first: 1]
        #[arg(long, value_name = "W", value_parser = weight, allow_negative_numbers = true)]
        weight: Option<f64>,
    },
    /// List the groups, with their quotas and their use
    List,
    /// Take away a group's quota and weight; its jobs go on
    Remove {
        #[arg(value_parser = group_name)]
        name: String,
    },
}

#[derive(Clone, Copy)]
pub struct Quota<T>(pub Option<T>);

impl<T: FromStr<Err = String> + Default> FromStr for Quota<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(match text {
            "none" => None,
            "0" => Some(T::default()),
            amount => Some(amount.parse()?),
        }))
    }
}

#[derive(Args)]
pub struct JobsArgs {
    /// Only jobs that have each of these in their name, group or user; no filter minds case
    #[arg(value_name = "WORD")]
    pub words: Vec<String>,
    /// Only jobs with this in their name
    #[arg(long, value_name = "TEXT")]
    pub name: Option<String>,
    /// Only this group's jobs
    #[arg(long)]
    pub group: Option<String>,
    /// Only jobs that this user submitted
    #[arg(long)]
    pub user: Option<String>,
    /// Show the page of jobs just below this id
    #[arg(long, value_name = "ID")]
    pub before: Option<u64>,
    /// Show the page of jobs just above this id
    #[arg(long, value_name = "ID", conflicts_with = "before")]
    pub after: Option<u64>,
    /// The jobs in a page [default: 40, and all with --json]
    #[arg(long, value_name = "N", conflicts_with = "all")]
    pub limit: Option<NonZeroUsize>,
    /// Show every job in the table, not only the newest and the unfinished
    #[arg(short, long)]
    pub all: bool,
}

#[derive(Args)]
pub struct DashboardArgs {
    /// Open at this job: an id, or `last`
    pub job: Option<JobRef>,
    /// Give a link that can look, but not submit, cancel or retry
    #[arg(long)]
    pub read_only: bool,
    /// Make all links and tokens of this home stop working; a new one is printed only with --read-only, --serve or --json
    #[arg(long)]
    pub revoke: bool,
    /// Serve it from this command until Ctrl-C, as is needed with --cluster or `up --http off`
    #[arg(long, value_name = "ADDR", num_args = 0..=1, require_equals = true, default_missing_value = "127.0.0.1:0")]
    pub serve: Option<String>,
}

#[derive(Args)]
pub struct LogsArgs {
    /// A job's id, or `last`
    pub job: JobRef,
    /// A task, such as 'map[book=emma]', or a whole step
    pub task: Option<String>,
    /// Keep printing until the tasks have ended
    #[arg(short, long, conflicts_with = "json")]
    pub follow: bool,
    /// Print only what went to stderr, and print it on stdout
    #[arg(long)]
    pub stderr: bool,
    /// Only tasks that failed
    #[arg(long)]
    pub failed: bool,
    /// This attempt of each task, from 1 [default: the one that counts]
    #[arg(long, value_name = "N", conflicts_with = "follow", value_parser = clap::value_parser!(u32).range(1..))]
    pub attempt: Option<u32>,
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err(format!("`{text}` is not of the form NAME=VALUE")),
    }
}

fn weight(text: &str) -> Result<f64, String> {
    let weight = text.parse().ok().filter(|weight| Group::WEIGHTS.contains(weight));
    weight.ok_or_else(|| format!("give a number from {} to {}", Group::WEIGHTS.start(), Group::WEIGHTS.end()))
}
