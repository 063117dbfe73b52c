//! `sinfo`, and hosts as Slurm's nodes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Error, Result, bail};
use apollo_shared::model::named::GPUS;
use apollo_shared::model::resources::Resources;
use apollo_shared::stored::launch::PARTITION;
use apollo_shared::stored::launch::slurm_names::host_list;
use apollo_shared::wire::client::rpc::{HostStatus, ListHosts};
use clap::{ArgAction, Parser};

use super::compile::{WHOLE_CLUSTER, values};
use super::format::Format;
use super::times::in_words;
use super::{Clusters, connect, flags, site};
use crate::client::Client;
use crate::output::{self, clock::now};

/// Lists Apollo's hosts as Slurm would. The partition `apollo` has them all.
#[derive(Parser)]
#[command(name = "sinfo", version, disable_help_flag = true, args_override_self = true, infer_long_args = true)]
struct Flags {
    /// Such as '%P %c %m'
    #[arg(short = 'o', long, env = "SINFO_FORMAT")]
    format: Option<String>,
    /// Such as Partition,CPUs:5
    #[arg(short = 'O', long = "Format")]
    by_name: Option<String>,
    /// A line for each host
    #[arg(short = 'N', long = "Node")]
    by_node: bool,
    /// A line for each partition
    #[arg(short, long)]
    summarize: bool,
    /// Also show the time and more fields
    #[arg(short, long)]
    long: bool,
    /// Only hosts that take no jobs, with the reason
    #[arg(short = 'R', long)]
    list_reasons: bool,
    /// Only hosts that are down
    #[arg(short, long)]
    dead: bool,
    /// Only hosts that are up
    #[arg(short, long)]
    responding: bool,
    /// Only these partitions
    #[arg(short, long, env = "SINFO_PARTITION", value_delimiter = ',')]
    partition: Vec<String>,
    /// Only these hosts
    #[arg(short, long)]
    nodes: Option<String>,
    /// Only hosts in these states: idle, mix, alloc, drain, drng or down
    #[arg(short = 't', long, value_delimiter = ',')]
    states: Vec<String>,
    /// Print no header
    #[arg(short = 'h', long)]
    noheader: bool,
    /// Has no effect, since nothing is hidden
    #[arg(short, long)]
    all: bool,
    /// Has no effect, since unlike hosts never share a line
    #[arg(short, long)]
    exact: bool,
    #[command(flatten)]
    clusters: Clusters,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

const STATES: [[&str; 2]; 6] = [
    ["idle", "idle"],
    ["mix", "mixed"],
    ["alloc", "allocated"],
    ["drain", "drained"],
    ["drng", "draining"],
    ["down*", "down*"],
];

pub(super) struct Node(pub HostStatus);

impl Node {
    pub async fn all(client: &mut Client) -> Result<Vec<Self>> {
        let mut hosts = client.call(ListHosts { with_reports: true }).await?;
        hosts.retain(|status| !status.host.is_forgotten);
        hosts.sort_by(|a, b| a.host.profile.name.cmp(&b.host.profile.name));
        Ok(hosts.into_iter().map(Self).collect())
    }

    pub fn name(&self) -> &str {
        &self.0.host.profile.name
    }

    pub fn cpus(&self) -> u32 {
        self.0.host.profile.capacity.cpus.0 / 1_000
    }

    pub fn mebibytes(&self) -> u64 {
        self.0.host.profile.capacity.mem.0 >> 20
    }

    /// What regular tasks have reserved, since others make way for a batch job.
    pub fn used(&self) -> Resources {
        self.0.report.as_ref().filter(|_| self.0.up).map_or(Resources::NONE, |(report, _)| report.load.used.regular)
    }

    pub fn used_cpus(&self) -> u32 {
        self.used().cpus.0.div_ceil(1_000).min(self.cpus())
    }

    /// The short name and the long one.
    pub fn state(&self) -> [&'static str; 2] {
        STATES[match (self.0.host.is_draining, self.used_cpus()) {
            _ if !self.0.up => 5,
            (true, used) => 3 + used.min(1) as usize,
            (false, 0) => 0,
            (false, used) => 1 + usize::from(used == self.cpus()),
        }]
    }

    /// Why it takes no jobs.
    fn reason(&self) -> Option<&'static str> {
        if self.0.up { self.0.host.is_draining.then_some("apollo drain") } else { Some("Not responding") }
    }

    pub fn partitions(&self) -> impl Iterator<Item = &str> {
        [WHOLE_CLUSTER].into_iter().chain(self.0.host.profile.label(PARTITION).filter(|&name| name != WHOLE_CLUSTER))
    }

    /// What `--constraint` can name.
    pub fn features(&self) -> String {
        let labels = self.0.host.profile.labels.iter().filter(|(key, _)| *key != PARTITION);
        or_null(BTreeSet::from_iter(labels.flat_map(|(key, value)| [key.clone(), value.clone()])))
    }

    pub fn gres(&self) -> String {
        let profile = &self.0.host.profile;
        let stocks = profile.stocks.iter().filter(|stock| stock.amount.as_f64() > 0.0);
        or_null(stocks.map(|stock| match (&*stock.name, profile.label("gpu")) {
            (GPUS, Some(kind)) => format!("gpu:{kind}:{}", stock.amount),
            (GPUS, None) => format!("gpu:{}", stock.amount),
            (name, _) => format!("{name}:{}", stock.amount),
        }))
    }
}

fn or_null(items: impl IntoIterator<Item = String>) -> String {
    Some(Vec::from_iter(items).join(",")).filter(|text| !text.is_empty()).unwrap_or("(null)".into())
}

/// The hosts of one partition that have the same line.
struct Line<'a> {
    partition: &'a str,
    nodes: Vec<&'a Node>,
}

impl Line<'_> {
    /// The numbers that are allocated, idle, neither, and in all.
    fn split(&self, of: impl Fn(&Node) -> (u32, u32)) -> [u32; 4] {
        let mut sums = [0; 4];
        for node in &self.nodes {
            let (used, all) = of(node);
            sums[if node.0.up && !node.0.host.is_draining { 1 } else { 2 }] += all - used;
            (sums[0], sums[3]) = (sums[0] + used, sums[3] + all);
        }
        sums
    }

    fn nodes_by_state(&self) -> [String; 4] {
        self.split(|node| (node.used_cpus().min(1), 1)).map(|count| count.to_string())
    }
}

/// The fields that sum a line's hosts up, and so do not tell them apart.
const SUMS: &str = "NDAFC";

type Field = ((char, &'static str, &'static str), fn(&Line) -> String);

const FIELDS: [Field; 30] = [
    (('P', "Partition", "PARTITION"), |line| {
        line.partition.to_owned() + if line.partition == WHOLE_CLUSTER { "*" } else { "" }
    }),
    (('R', "PartitionName", "PARTITION"), |line| line.partition.into()),
    (('a', "Available", "AVAIL"), |_| "up".into()),
    (('l', "Time", "TIMELIMIT"), |_| "infinite".into()),
    (('L', "DefaultTime", "DEFAULTTIME"), |_| "n/a".into()),
    (('p', "PriorityTier", "PRIO_TIER"), |_| "1".into()),
    (('s', "Size", "JOB_SIZE"), |_| "1-infinite".into()),
    (('r', "Root", "ROOT"), |_| "no".into()),
    (('h', "OverSubscribe", "OVERSUBSCRIBE"), |_| "NO".into()),
    (('g', "Groups", "GROUPS"), |_| "all".into()),
    (('D', "Nodes", "NODES"), |line| line.nodes.len().to_string()),
    (('A', "NodeAI", "NODES(A/I)"), |line| line.nodes_by_state()[..2].join("/")),
    (('F', "NodeAIOT", "NODES(A/I/O/T)"), |line| line.nodes_by_state().join("/")),
    (('C', "CPUsState", "CPUS(A/I/O/T)"), |line| {
        line.split(|node| (node.used_cpus(), node.cpus())).map(|count| count.to_string()).join("/")
    }),
    (('N', "NodeList", "NODELIST"), |line| host_list(line.nodes.iter().map(|node| node.name()))),
    (('n', "NodeHost", "HOSTNAMES"), |line| line.nodes[0].name().into()),
    (('o', "NodeAddr", "NODE_ADDR"), |line| line.nodes[0].0.host.profile.address.ip().to_string()),
    (('t', "StateCompact", "STATE"), |line| line.nodes[0].state()[0].into()),
    (('T', "StateLong", "STATE"), |line| line.nodes[0].state()[1].into()),
    (('c', "CPUs", "CPUS"), |line| line.nodes[0].cpus().to_string()),
    (('m', "Memory", "MEMORY"), |line| line.nodes[0].mebibytes().to_string()),
    (('z', "SocketCoreThread", "S:C:T"), |line| format!("{}:1:1", line.nodes[0].cpus())),
    (('d', "Disk", "TMP_DISK"), |_| "0".into()),
    (('w', "Weight", "WEIGHT"), |_| "1".into()),
    (('E', "Reason", "REASON"), |line| line.nodes[0].reason().unwrap_or("none").into()),
    (('u', "User", "USER"), |_| "Unknown".into()),
    (('H', "TimeStamp", "TIMESTAMP"), |_| "Unknown".into()),
    (('G', "Gres", "GRES"), |line| line.nodes[0].gres()),
    (('f', "Features", "AVAIL_FEATURES"), |line| line.nodes[0].features()),
    (('b', "features_act", "ACTIVE_FEATURES"), |line| line.nodes[0].features()),
];

pub(super) async fn sinfo() -> Result<()> {
    let (flags, names): (Flags, _) = (flags(), FIELDS.map(|field| field.0));
    flags.clusters.check()?;
    let nodes = Node::all(&mut connect(&site()?).await?).await?;
    let widest = |texts: &mut dyn Iterator<Item = &str>, least: usize| texts.map(str::len).fold(least, usize::max);
    let (partition, node) =
        (widest(&mut nodes.iter().flat_map(Node::partitions), 9), widest(&mut nodes.iter().map(Node::name), 9));
    let usual = match (flags.by_node, flags.summarize) {
        _ if flags.list_reasons && flags.long => "%20E %12u %19H %6t %N".into(),
        _ if flags.list_reasons => "%20E %9u %19H %N".into(),
        (true, _) if flags.long => format!("%{node}N %.6D %.{partition}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, _) => format!("%{node}N %.6D %.{partition}P %6t"),
        (false, true) => format!("%{partition}P %.5a %.10l %.16F %N"),
        (false, false) if flags.long => format!("%{partition}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
        (false, false) => format!("%{partition}P %.5a %.10l %.6D %.6t %N"),
    };
    let format = match &flags.by_name {
        Some(fields) => Format::by_name(fields, &names),
        None => Format::by_letter(flags.format.as_ref().unwrap_or(&usual), &names),
    };
    let (format, only) =
        (format.map_err(Error::msg)?, flags.nodes.as_deref().map(values::hosts).transpose().map_err(Error::msg)?);
    let is_named = |names: [&str; 2], state: &String| {
        names.iter().any(|name| name.trim_end_matches('*').eq_ignore_ascii_case(state))
    };
    if let Some(state) = flags.states.iter().find(|state| STATES.iter().all(|&names| !is_named(names, state))) {
        bail!("Invalid node state specified: {state}");
    }
    let mut lines = BTreeMap::<_, Line>::new();
    for (node, partition) in nodes.iter().flat_map(|node| node.partitions().map(move |partition| (node, partition))) {
        if (flags.partition.is_empty() || flags.partition.iter().any(|name| name == partition))
            && only.as_ref().is_none_or(|only| only.iter().any(|name| name == node.name()))
            && (flags.states.is_empty() || flags.states.iter().any(|state| is_named(node.state(), state)))
            && (!flags.list_reasons || node.reason().is_some())
            && !(if node.0.up { flags.dead } else { flags.responding })
        {
            let alone = Line { partition, nodes: vec![node] };
            let own =
                format.fields().filter(|&field| !SUMS.contains(names[field].0)).map(|field| FIELDS[field].1(&alone));
            let key = (flags.by_node.then(|| (node.name(), partition)), Vec::from_iter(own));
            let line = lines.entry(key).or_insert(Line { partition, nodes: Vec::new() });
            line.nodes.extend(line.nodes.last().is_none_or(|last| last.name() != node.name()).then_some(node));
        }
    }
    if !flags.noheader {
        if flags.long {
            output::print(in_words(now()))?;
        }
        output::print(format.header())?;
    }
    lines.values().try_for_each(|line| output::print(format.line(|field| FIELDS[field].1(line))))
}
