//! The flags of the commands about this machine's daemon.

use std::path::PathBuf;

use apollo_process_node::daemon::Gpus;
use apollo_shared::model::named::{GPUS, NamedResource, check_name};
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::PoolId;
use clap::{Args, Subcommand};

use super::pair;
use super::stay::Stay;

#[derive(Args)]
#[command(
    after_help = "The home remembers these flags for the next `up`, but for --detach, --join, --ssh, --token-file, and \
                  --temporary with its times."
)]
pub struct UpArgs {
    /// Return once the daemon is ready, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    /// Join the cluster of this host; needs APOLLO_TOKEN or --token-file
    #[arg(long, value_name = "ADDR")]
    pub join: Option<String>,
    /// Start daemons on these machines through your `ssh`, with the other flags, and join them to this cluster
    #[arg(long, value_name = "HOST", num_args = 1.., conflicts_with_all = ["local", "supervise"])]
    pub ssh: Vec<String>,
    /// Be a host that will leave; inside a Slurm job, take the time, CPUs, memory and GPUs from the allocation
    #[arg(long, conflicts_with_all = ["local", "supervise"])]
    pub temporary: bool,
    /// Be gone after this long, such as 4h, and take only tasks that should end before
    #[arg(long = "for", value_name = "TIME", requires = "temporary")]
    pub stay_for: Option<Micros>,
    /// Leave after this long with no task
    #[arg(long, value_name = "TIME", requires = "temporary", value_parser = idle_time)]
    pub idle: Option<Micros>,
    /// Read the cluster's token from this file
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The UDP address for other hosts [default: 0.0.0.0:7477]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// The address that other hosts should dial, if the one found is wrong
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// This host's name [default: the machine's]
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
    pub resource: Vec<NamedResource>,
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
    /// How much of each task's stderr to keep
    #[arg(long, value_name = "SIZE", default_value = "256M")]
    pub log_cap: Bytes,
    /// How much the store and the logs may take [default: half of their file system]
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<Bytes>,
    /// How long tasks go on if the daemon dies, for another to adopt them
    #[arg(long, value_name = "TIME", default_value = "10m")]
    pub keep_tasks: Micros,
    /// Start this many hosts on loopback, to try things out
    #[arg(long, value_name = "N", conflicts_with_all = ["join", "advertise"], value_parser = clap::value_parser!(u32).range(1..=256))]
    pub local: Option<u32>,
    /// Drop a flag that this home remembers from an earlier `up`: cpus, label, label=K and so on, or all
    #[arg(long, value_name = "FLAG", value_delimiter = ',', allow_hyphen_values = true)]
    pub unset: Vec<String>,
    /// Tell the command that started this process when it is ready, or why it is not.
    #[arg(long, hide = true)]
    pub background: bool,
    /// Run the daemon as a child, and start it again if it crashes.
    #[arg(long, hide = true, conflicts_with = "detach")]
    pub supervise: bool,
    /// This daemon replaces one that has greeted the user already.
    #[arg(long, hide = true)]
    pub restarted: bool,
    /// Stop when standard input closes. A byte on it says to leave the tasks running for the next daemon.
    #[arg(long, hide = true)]
    pub tethered: bool,
    /// Be a private daemon, and stop after this long idle.
    #[arg(long, hide = true)]
    pub private_for: Option<Micros>,
    /// The pool that has asked for this temporary host.
    #[arg(long, hide = true, requires = "temporary")]
    pub pool: Option<PoolId>,
    /// What an earlier process has made of `--temporary`.
    #[arg(long, hide = true, value_parser = Stay::parse)]
    pub stay: Option<Box<Stay>>,
}

#[derive(Subcommand)]
pub enum PoolCommand {
    /// Have this host ask Slurm for temporary hosts while tasks wait
    Add {
        #[arg(value_parser = pool_name)]
        name: String,
        /// Get the hosts from Slurm, through its `sbatch`
        #[arg(long, required = true)]
        slurm: bool,
        /// The most allocations to have at once, queued or running
        #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=10_000))]
        max: u32,
        /// Let a host go after this long with no task
        #[arg(long, value_name = "TIME", default_value = "1m", value_parser = idle_time)]
        idle: Micros,
        /// A label for its hosts, besides pool=NAME
        #[arg(long, value_name = "K=V", value_parser = label)]
        label: Vec<(String, String)>,
        /// What each allocation asks for, such as --time=4:00:00 --cpus-per-task=32 --partition=long
        #[arg(last = true, value_name = "SBATCH-FLAGS")]
        flags: Vec<String>,
    },
    /// List the pools, with their hosts and what holds them back
    List,
    /// Cancel a pool's queued allocations; its hosts finish their tasks and leave
    Remove {
        #[arg(value_parser = pool_name)]
        name: String,
    },
}

fn pool_name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) && !text.starts_with('-');
    (is_plain && (1..=64).contains(&text.len()))
        .then(|| text.into())
        .ok_or("use up to 64 letters, digits, `-`, `_` and `.`")
}

fn idle_time(text: &str) -> Result<Micros, String> {
    Some(text.parse()?).filter(|&time| time >= Micros::from_secs(1)).ok_or("give at least 1s".into())
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Before joining, try the way to this host and back; needs APOLLO_TOKEN or --token-file
    #[arg(long, value_name = "ADDR")]
    pub join: Option<String>,
    /// Read the cluster's token from this file
    #[arg(long, value_name = "FILE", requires = "join")]
    pub token_file: Option<PathBuf>,
    /// Where this machine's daemon would listen [default: 0.0.0.0:7477]
    #[arg(long, value_name = "ADDR", requires = "join")]
    pub listen: Option<String>,
}

pub(super) fn label(text: &str) -> Result<(String, String), String> {
    match pair(text)? {
        (key, _) if key == "name" => Err("the label `name` is set with --name".into()),
        _ if text.len() > 200 => Err("a label is at most 200 bytes long".into()),
        label => Ok(label),
    }
}

fn gpus(text: &str) -> Result<Gpus, String> {
    match text.parse() {
        Ok(count) if count as usize <= NamedResource::MOST_IDS => Ok(Gpus::Count(count)),
        _ if text.contains(',') || text.starts_with("GPU-") || text.starts_with("MIG-") => {
            NamedResource::listed(GPUS, text).map(Gpus::Ids)
        }
        _ => Err(format!("give a count of up to {}, or ids with commas", NamedResource::MOST_IDS)),
    }
}

fn stock(text: &str) -> Result<NamedResource, String> {
    let (name, value) = pair(text)?;
    check_name(&name)?;
    match value.contains(',') {
        true => NamedResource::listed(&name, &value),
        false => Ok(NamedResource { name, amount: value.parse()?, ids: Vec::new() }),
    }
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_plain = (1..=200).contains(&text.len()) && !text.contains(|c: char| c.is_whitespace() || c.is_control());
    is_plain.then(|| text.into()).ok_or("a name is 1 to 200 bytes long, without spaces")
}
