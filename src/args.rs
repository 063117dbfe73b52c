//! What users type. These names are fixed once released.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::Result;
use apollo_process_node::daemon::Gpus;
use apollo_shared::ids::JobId;
use apollo_shared::named::{GPUS, Stock, check_name};
use apollo_shared::resources::{Bytes, MilliCpus};
use apollo_shared::sharing::{Group, group_name};
use apollo_shared::time::Micros;
use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::json::{By, TaskState};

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

// Building every command's flags would take longer than running most of them.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Submit a job, show its progress, wait, and copy its results here; Ctrl-C cancels
    Run(RunArgs),
    /// Submit a job and print its id
    Submit(SubmitArgs),
    /// Check a job and show its steps, tasks, bytes, critical path and predicted time, without running it
    Plan(JobArgs),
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
    },
    /// Cancel jobs
    Cancel {
        /// Job ids, or `last`
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<JobRef>,
    },
    /// Run again the tasks of a job that did not succeed
    Retry {
        /// A job's id, or `last`
        job: JobRef,
    },
    /// List jobs
    Jobs {
        /// Show every job in the table, not only the newest and the unfinished
        #[arg(short, long)]
        all: bool,
    },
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
        /// A task, such as 'map[book=emma]', or a step [default: a task of each step that waits, else one that failed or the last]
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
    /// Run a job, a recorded workflow or a trace on a made-up cluster, in virtual time
    Simulate(apollo_bench::sim::Options),
    /// Run this host's daemon: found a cluster, join one, or come back to one
    Up(UpArgs),
    /// Stop this host's daemon and its tasks, once its jobs and its vote have moved to other hosts
    Down,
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
pub struct UpArgs {
    /// Return once the daemon is ready, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    /// Join the cluster of this host; needs APOLLO_TOKEN or --token-file
    #[arg(long, value_name = "ADDR")]
    pub join: Option<String>,
    /// Read the cluster's token from this file
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The UDP address for other hosts [default: as last time, else 0.0.0.0:7477]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// The address that other hosts should dial, if the one found is wrong
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// This host's name [default: as last time, else the machine's]
    #[arg(long, value_parser = host_name)]
    pub name: Option<String>,
    /// CPUs to offer [default: all that this process may use]
    #[arg(long, value_name = "N")]
    pub cpus: Option<MilliCpus>,
    /// Memory to offer, such as 64G [default: all that this process may use]
    #[arg(long, value_name = "SIZE")]
    pub mem: Option<Bytes>,
    /// How many GPUs to offer, or their ids, such as 4,5 or 4, [default: those of CUDA_VISIBLE_DEVICES, else all]
    #[arg(long, value_name = "N|IDS", value_parser = gpus)]
    pub gpus: Option<Gpus>,
    /// Something else for steps to ask for: an amount, such as licence=4, or ids, such as fpga=a,b
    #[arg(long, value_name = "K=N", value_parser = stock)]
    pub resource: Vec<Stock>,
    /// Kill a task with more processes and threads than this [default: 4096, or a quarter of `ulimit -u`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4_000_000))]
    pub max_processes: Option<u32>,
    /// A label for steps to ask for with `on`
    #[arg(long, value_name = "K=V", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Where to serve the dashboard, the API and /metrics, or `off` [default: 127.0.0.1:7478, if it is free]
    #[arg(long, value_name = "ADDR|off")]
    pub http: Option<String>,
    /// Another name under which browsers reach that, such as a proxy's
    #[arg(long, value_name = "NAME")]
    pub http_name: Vec<String>,
    /// Write the daemon's log as one JSON object a line
    #[arg(long)]
    pub log_json: bool,
    /// How much of each task's stdout, and of its stderr, to keep
    #[arg(long, value_name = "SIZE", default_value = "256M")]
    pub log_cap: Bytes,
    /// How much the store and the logs may take [default: half of their file system]
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<Bytes>,
    /// Start this many hosts on loopback, to try things out
    #[arg(long, value_name = "N", conflicts_with_all = ["join", "advertise"], value_parser = clap::value_parser!(u32).range(1..=256))]
    pub local: Option<u32>,
    /// Tell the command that started this process when it is ready, or why it is not.
    #[arg(long, hide = true)]
    pub background: bool,
    /// Stop when standard input closes.
    #[arg(long, hide = true)]
    pub tethered: bool,
    /// Be a private daemon, and stop after this long idle.
    #[arg(long, hide = true)]
    pub private_for: Option<Micros>,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub submit: SubmitArgs,
    /// Show no progress, and with --each no task's output
    #[arg(short, long)]
    pub quiet: bool,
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
#[command(group(ArgGroup::new("what").required(true).args(["file", "script", "argv"])))]
pub struct JobArgs {
    /// A job file
    #[arg(value_name = "JOB.toml")]
    pub file: Option<PathBuf>,
    /// A bash script
    #[arg(short = 'c', value_name = "SCRIPT", allow_hyphen_values = true)]
    pub script: Option<String>,
    /// A command and its arguments, run with no shell; {NAME} is an axis's value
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
    #[command(flatten)]
    pub step: StepArgs,
}

// The step keys of a job file, as flags, checked where a file's are. As a doc comment this would be the commands' help.
#[derive(Args)]
#[command(next_help_heading = "For a command or script")]
#[group(conflicts_with = "file")]
pub struct StepArgs {
    /// One task for each value: i=1-100, f='*.txt', url=@list.txt, row=@sheet.csv or size=s,m,l
    #[arg(long, value_name = "NAME=VALUES", value_parser = pair)]
    pub each: Vec<(String, String)>,
    /// Leave out a combination, such as size=l,seed=3
    #[arg(long, value_name = "K=V,...")]
    pub exclude: Vec<String>,
    /// A file or directory to send with each task
    #[arg(short, long = "in", value_name = "PATH", allow_hyphen_values = true)]
    pub input: Vec<String>,
    /// A file, or a directory/, to bring back from each task
    #[arg(short, long = "out", value_name = "PATH", allow_hyphen_values = true)]
    pub output: Vec<String>,
    /// CPUs for each task [default: 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<String>,
    /// The memory limit of each task, such as 4G; with 4G,16G it gets more if it runs out
    #[arg(long, value_name = "SIZE")]
    pub mem: Option<String>,
    /// GPUs for each task, or a part of one
    #[arg(long, value_name = "N")]
    pub gpus: Option<String>,
    /// How much each task takes of something that hosts offer with `up --resource`
    #[arg(long, visible_alias = "resources", value_name = "K=N", value_parser = pair)]
    pub resource: Vec<(String, String)>,
    /// regular, opportunistic, or auto: regular within the group's quota and opportunistic beyond it [default: auto]
    #[arg(long)]
    pub class: Option<String>,
    /// Only on hosts with this label; every host has name=ITS_NAME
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

#[derive(Args)]
pub struct DashboardArgs {
    /// Open at this job: an id, or `last`
    pub job: Option<JobRef>,
    /// Give a link that can look, but not submit, cancel or retry
    #[arg(long)]
    pub read_only: bool,
    /// First make all earlier links and tokens of this home stop working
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

#[derive(Clone, Copy)]
pub enum JobRef {
    Id(JobId),
    /// The newest job submitted from this home.
    Last,
}

impl FromStr for JobRef {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(id) => Ok(Self::Id(JobId(id))),
            Err(_) if text == "last" => Ok(Self::Last),
            Err(_) => Err("give a job's number, or `last`"),
        }
    }
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err(format!("`{text}` is not of the form NAME=VALUE")),
    }
}

fn label(text: &str) -> Result<(String, String), String> {
    match pair(text)? {
        (key, _) if key == "name" => Err("the label `name` is set with --name".into()),
        _ if text.len() > 200 => Err("a label is at most 200 bytes long".into()),
        label => Ok(label),
    }
}

fn weight(text: &str) -> Result<f64, String> {
    let weight = text.parse().ok().filter(|weight| Group::WEIGHTS.contains(weight));
    weight.ok_or_else(|| format!("give a number from {} to {}", Group::WEIGHTS.start(), Group::WEIGHTS.end()))
}

fn gpus(text: &str) -> Result<Gpus, String> {
    match text.parse() {
        Ok(count) if count as usize <= Stock::MOST_IDS => Ok(Gpus::Count(count)),
        _ if text.contains(',') || text.starts_with("GPU-") || text.starts_with("MIG-") => {
            Stock::listed(GPUS, text).map(Gpus::Ids)
        }
        _ => Err(format!("give a count of up to {}, or ids with commas", Stock::MOST_IDS)),
    }
}

fn stock(text: &str) -> Result<Stock, String> {
    let (name, value) = pair(text)?;
    check_name(&name)?;
    match value.contains(',') {
        true => Stock::listed(&name, &value),
        false => Ok(Stock { name, amount: value.parse()?, ids: Vec::new() }),
    }
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_plain = (1..=200).contains(&text.len()) && !text.contains(|c: char| c.is_whitespace() || c.is_control());
    is_plain.then(|| text.into()).ok_or("a name is 1 to 200 bytes long, without spaces")
}

/// Homes are often on NFS, so each machine has a folder of its own there.
pub fn default_home() -> Result<PathBuf> {
    let user = std::env::home_dir().ok_or_else(|| crate::usage("this user has no home directory; set APOLLO_HOME"))?;
    Ok(user.join(".local/state/apollo").join(&*rustix::system::uname().nodename().to_string_lossy()))
}
