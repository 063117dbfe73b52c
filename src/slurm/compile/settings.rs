//! The settings that the options add up to. Of two options that set the same thing, the later wins.

use apollo_shared::model::named::Units;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::launch::WarningSignal;
use apollo_shared::stored::spec::Step;

use super::binding::Binding;
use super::options::{Given, Key};
use super::values::{self, Array, Awaited, Export};

/// Whether an amount of memory is for the whole job, for each CPU or for each GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Per {
    Job,
    Cpu,
    Gpu,
}

impl Per {
    pub fn count(self, cpus: u32, gpus: u32) -> u64 {
        match self {
            Self::Job => 1,
            Self::Cpu => cpus.into(),
            Self::Gpu => gpus.into(),
        }
    }
}

#[derive(Debug, Default)]
pub struct Settings {
    pub is_parsable: bool,
    pub is_quiet: bool,
    pub is_test: bool,
    pub waits: bool,
    /// As it was typed, since only the cluster's clock tells what it means.
    pub begin: Option<String>,
    pub(super) is_held: bool,
    pub(super) is_exclusive: bool,
    pub(super) least_cpus: u32,
    pub(super) cpus_per_gpu: Option<u32>,
    pub(super) features: Vec<Vec<String>>,
    pub(super) excluded: Vec<String>,
    pub(super) name: Option<String>,
    pub(super) dir: Option<String>,
    pub(super) input: Option<String>,
    pub(super) output: Option<String>,
    pub(super) error: Option<String>,
    pub(super) appends: bool,
    pub(super) time: Option<Micros>,
    pub(super) warning: Option<WarningSignal>,
    /// The least and the most.
    pub(super) nodes: Option<(u32, u32)>,
    pub(super) ntasks: Option<u32>,
    pub(super) ntasks_per_node: Option<u32>,
    pub(super) cpus_per_task: Option<u32>,
    pub(super) mem: Option<(Bytes, Per)>,
    pub(super) total_gpus: Option<u32>,
    pub(super) gpus_per_task: Option<u32>,
    /// The last total came from `--gpus`, which together with `--gpus-per-task` says how many tasks there are.
    gpus_count_tasks: bool,
    gpus_are_per_node: bool,
    pub(super) gpu_bind: Option<String>,
    pub(super) gpu_kind: Option<String>,
    pub(super) resources: Vec<(String, Units)>,
    pub(super) partitions: Vec<String>,
    pub(super) hosts: Vec<String>,
    pub(super) array: Option<Array>,
    pub(super) after: Awaited,
    pub(super) export: Export,
    pub(super) priority: i32,
    pub(super) is_once: bool,
    /// How ranks go to hosts, such as `cyclic`. What it said of sockets and cores is left out.
    pub(super) distribution: Option<String>,
    /// The resource limits to pass on. `None` is all.
    pub(super) propagated: Option<Vec<u32>>,
}

impl Settings {
    /// An option that a later one overrides is not looked at, so the command line can mend a script.
    pub fn of<'a>(options: impl Iterator<Item = &'a Given>) -> Result<Self, String> {
        let (options, mut settings) = (Vec::from_iter(options), Self::default());
        let mut last: Vec<&Given> = Vec::new();
        for given in options.into_iter().rev() {
            last.extend(last.iter().all(|later| later.key != given.key).then_some(given));
        }
        for given in last.into_iter().rev() {
            settings.set(given.key, &given.value).map_err(|reason| given.refuse(&reason))?;
        }
        Ok(settings)
    }

    /// How many processes `srun` starts on so many hosts, if any option says.
    pub(super) fn given_tasks(&self, nodes: u32) -> Option<u32> {
        let all_gpus = self.total_gpus.map(|gpus| gpus.saturating_mul(if self.gpus_are_per_node { nodes } else { 1 }));
        let by_gpus = || all_gpus.filter(|_| self.gpus_count_tasks)?.checked_div(self.gpus_per_task?);
        let by_nodes = self.ntasks_per_node.map(|each| each.saturating_mul(nodes));
        self.ntasks.or(by_nodes).or_else(|| by_gpus().filter(|&tasks| tasks > 0))
    }

    /// How many hosts the options ask for, if they do.
    pub(super) fn given_nodes(&self) -> Option<u32> {
        self.nodes.map(|(least, _)| least).max((!self.hosts.is_empty()).then_some(self.hosts.len() as u32))
    }

    /// The job's hosts, of which each has a task at least.
    pub(super) fn nodes(&self) -> u32 {
        let for_tasks = self.ntasks.zip(self.ntasks_per_node).map(|(all, each)| all.div_ceil(each));
        self.given_nodes().max(for_tasks).unwrap_or(1).min(self.ntasks.unwrap_or(u32::MAX))
    }

    pub(super) fn tasks(&self) -> u32 {
        self.given_tasks(self.nodes()).unwrap_or(self.nodes())
    }

    /// The GPUs that were asked for by their number, for each of so many hosts.
    pub(super) fn gpus_per_node(&self, nodes: u32) -> Option<u32> {
        self.total_gpus.map(|gpus| if self.gpus_are_per_node { gpus } else { gpus.div_ceil(nodes) })
    }

    /// The job's GPUs on each host.
    pub(super) fn gpus(&self) -> u32 {
        let for_tasks = self.gpus_per_task.unwrap_or(0).saturating_mul(self.tasks().div_ceil(self.nodes()));
        for_tasks.max(self.gpus_per_node(self.nodes()).unwrap_or(0)).min(values::MOST_CPUS)
    }

    /// The greater numbers of hosts that the options leave open, for a job whose tasks do not fit on fewer.
    pub fn other_sizes(&self) -> std::ops::RangeInclusive<u32> {
        let most = self.nodes.map_or(Step::MOST_HOSTS, |(_, most)| most).min(Step::MOST_HOSTS);
        self.nodes() + 1..=most.min(self.ntasks.filter(|_| self.hosts.is_empty()).unwrap_or(0))
    }

    pub fn set_size(&mut self, nodes: u32) {
        self.nodes = Some((nodes, nodes));
    }

    fn set(&mut self, key: Key, value: &str) -> Result<(), String> {
        let text = || if value.is_empty() { Err("it needs a value") } else { Ok(Some(value.to_owned())) };
        let file = || text().map(|path| path.map(|path| if path == "none" { "/dev/null".into() } else { path }));
        match key {
            Key::Parsable => self.is_parsable = true,
            Key::Begin => self.begin = text()?,
            Key::Hold => self.is_held = true,
            // A cluster has one user, so no other user's jobs can share the host.
            Key::Exclusive if ["", "user", "mcs", "topo"].contains(&value) => {
                self.is_exclusive = ["", "topo"].contains(&value)
            }
            Key::Exclusive => return Err("give no value, or user".into()),
            Key::MinCpus => self.least_cpus = values::count(value)?,
            Key::CpusPerGpu => self.cpus_per_gpu = Some(values::count(value)?),
            Key::Constraint if value.is_empty() => self.features.clear(),
            Key::Constraint => self.features = values::features(value)?,
            Key::Exclude | Key::NodeList if value.contains('/') => {
                return Err("a file of hosts cannot be honoured; list them".into());
            }
            Key::Exclude => self.excluded = values::hosts(value)?,
            Key::Distribution => self.distribution = value.split([':', ',']).next().map(Into::into),
            Key::Quiet => self.is_quiet = true,
            Key::TestOnly => self.is_test = true,
            Key::Wait => self.waits = true,
            Key::NoRequeue | Key::Requeue => self.is_once = key == Key::NoRequeue,
            Key::JobName => self.name = text()?,
            Key::Chdir => self.dir = text()?,
            Key::Input => self.input = file()?,
            Key::Output => self.output = file()?,
            Key::Error => self.error = file()?,
            Key::OpenMode if ["append", "a", "truncate", "t"].contains(&value) => self.appends = value.starts_with('a'),
            Key::OpenMode => return Err("give append or truncate".into()),
            Key::Time => self.time = values::time(value)?,
            Key::Signal => self.warning = Some(values::signal(value)?),
            Key::Ntasks => self.ntasks = Some(values::count(value)?),
            Key::NtasksPerNode => self.ntasks_per_node = Some(values::count(value)?),
            Key::CpusPerTask => self.cpus_per_task = Some(values::count(value)?),
            Key::Nodes => {
                let (least, most) = value.split_once('-').unwrap_or((value, value));
                match (values::count(least)?, values::count(most)?) {
                    (least, most) if least > most => return Err(format!("the range {value} runs backwards")),
                    (least, _) if least > Step::MOST_HOSTS => return Err(format!("the limit is {}", Step::MOST_HOSTS)),
                    range => self.nodes = Some(range),
                }
            }
            Key::Mem => self.mem = Some((values::size(value)?, Per::Job)),
            Key::MemPerCpu => self.mem = Some((values::size(value)?, Per::Cpu)),
            Key::MemPerGpu => self.mem = Some((values::size(value)?, Per::Gpu)),
            Key::Gpus | Key::GpusPerNode => {
                self.gpus_are_per_node = key == Key::GpusPerNode;
                let (kind, count) = values::devices(value)?;
                (self.gpu_kind, self.total_gpus, self.gpus_count_tasks) = (kind, Some(count), true);
            }
            Key::GpusPerTask => {
                let (kind, count) = values::devices(value)?;
                (self.gpu_kind, self.gpus_per_task) = (kind.or(self.gpu_kind.take()), Some(count));
            }
            Key::GpuBind => self.gpu_bind = value.parse::<Binding>().map(|_| Some(value.into()))?,
            Key::Propagate => self.propagated = Some(values::limits(value)?),
            Key::Gres => {
                let gres = values::gres(value)?;
                if let Some((kind, count)) = gres.gpus {
                    (self.gpu_kind, self.total_gpus, self.gpus_count_tasks) = (kind, Some(count), false);
                    self.gpus_are_per_node = true;
                }
                self.resources = gres.others;
            }
            Key::Partition if value.len() > 200 => return Err("it is at most 200 bytes long".into()),
            Key::Partition => {
                self.partitions = value.split(',').filter(|name| !name.is_empty()).map(Into::into).collect()
            }
            Key::NodeList => {
                self.hosts = values::hosts(value)?;
                self.hosts.sort_unstable();
                self.hosts.dedup();
            }
            Key::Array => self.array = Some(values::array(value)?),
            Key::Dependency => self.after = values::dependency(value)?,
            Key::Export => self.export = values::export(value)?,
            Key::Nice if value.is_empty() => self.priority = -100,
            Key::Nice => self.priority = value.parse::<i32>().map_err(|_| "give a whole number")?.saturating_neg(),
            Key::Help | Key::Version | Key::Wrap => {}
            // Only steps have these.
            Key::Exact | Key::KillOnBadExit | Key::Label | Key::Mpi | Key::Overlap | Key::Pty => {}
        }
        Ok(())
    }
}
