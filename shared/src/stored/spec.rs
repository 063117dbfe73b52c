//! A job as the cluster stores it: checked, with names resolved to positions, and with arrays not expanded.

mod axes;
mod files;
pub mod labels;
mod segment;
mod service;
mod sizing;
mod software;
mod start;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::axes::{Among, Axis, Exclusion, Growth, ListFormat, NumberRun, Values, is_off};
pub use self::files::{Field, Inheritance, Input, Output, Part, Pattern, Source};
pub use self::labels::Labels;
pub use self::segment::Segment;
pub use self::service::{Probe, Service};
pub use self::sizing::{Quantity, Size};
pub use self::software::{BuildFailure, Recipe, Software};
pub use self::start::{Conditions, Hold};
use super::launch::LaunchOptions;
pub use super::listing::Listing;
use super::reuse::{CacheKey, CachedResult};
use crate::model::directory::Visibility;
use crate::model::estimate::StepHistory;
use crate::model::fields::FieldHasher;
use crate::model::files::{Blob, Digest};
use crate::model::ids::{AxisId, HistoryKey, HostId, JobId, MemTier, StepId};
use crate::model::mentions::Mentions;
use crate::model::named::{Named, Units};
use crate::model::program::{Program, Variables};
use crate::model::resources::{Bytes, MilliCpus, Resources};
use crate::model::sharing::{Class, DEFAULT_GROUP};
use crate::model::term::{Term, TimeNeeded};
use crate::model::time::{Micros, Moment};

/// A job with the snapshot of its inputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub spec: Arc<JobSpec>,
    /// One for each of [`JobSpec::files`].
    pub blobs: Vec<Blob>,
    /// What earlier jobs had shown of each of [`JobSpec::history_keys`]. The ledger fills it in.
    pub history: Vec<Option<StepHistory>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub group: Option<Arc<str>>,
    /// The submitter's login name, as the submitting machine gave it.
    pub user: String,
    pub priority: i32,
    pub max_failures: Option<u32>,
    /// The absolute path of the submit directory.
    pub dir: Arc<str>,
    pub axes: Arc<[Axis]>,
    /// The job's parameters, with the values that it runs with.
    pub params: Vec<(String, String)>,
    pub steps: Vec<Step>,
    /// The paths of the inputs that no task makes.
    pub files: Vec<String>,
    /// The job's tasks take the outputs of earlier tasks with the same [`CacheKey`].
    pub resumes: bool,
    /// The submitter's environment, which the tasks get in place of their daemon's.
    pub environment: Option<Variables>,
    /// Among the jobs that this one runs after, those that need only end, whether or not they succeed.
    pub after_any: Vec<JobId>,
    pub launch: Option<Arc<LaunchOptions>>,
    /// Which hosts see `dir`. With `None`, a task that runs in place takes any directory at that path.
    pub visibility: Option<Visibility>,
    pub earlier: EarlierJobs,
    /// Results that the cluster had dropped, and that the submitter had on disk and has stored again. Sorted by cache
    /// key.
    pub restored: Vec<(CacheKey, CachedResult)>,
    /// The absolute path of the job file and a hash of it, for `retry` to tell whether it has changed.
    pub job_file: Option<(String, Digest)>,
    /// The submitter's umask. Sandboxed tasks run with it, so that their files come back with the modes that the user
    /// expects.
    pub umask: Option<u32>,
    /// The command that submitted the job passes its standard input on to the job's one task.
    pub has_stdin: bool,
    /// That input comes from a terminal, and the task gets one of its own.
    pub has_terminal: bool,
    /// The job is that of a Python executor. It starts with no steps, and gains one for each function.
    pub is_executor: bool,
    /// The environments of the steps. Their archives are among `files`, under names that are no paths.
    pub software: Vec<Software>,
    /// How often `apply` has changed the job.
    pub revision: u32,
    /// How often [`Update`](super::record::Update)s have changed it.
    pub updates: u32,
    /// As the job was submitted. Its record has the present one.
    pub hold: Hold,
    /// The jobs that these name are in `after_any` too.
    pub conditions: Conditions,
}

/// What a job knows of the jobs that it runs after, and passes on to the jobs that run after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EarlierJobs {
    /// The earlier jobs whose results may not be in their submit directory yet, oldest first.
    pub with_results: Vec<JobId>,
    /// An earlier job that had not ended when this one was submitted runs in place, and so may write any file.
    pub write_in_place: bool,
}

impl JobSpec {
    pub fn group(&self) -> &str {
        self.group.as_deref().unwrap_or(DEFAULT_GROUP)
    }

    pub fn has_services(&self) -> bool {
        self.steps.iter().any(|step| step.service.is_some())
    }

    /// Whether the job runs until it is cancelled.
    pub fn has_only_services(&self) -> bool {
        self.has_services() && self.steps.iter().all(|step| step.service.is_some() || step.builtin.is_some())
    }

    pub fn software_of(&self, step: &Step) -> Option<&Software> {
        let id = step.program.software?;
        self.software.iter().find(|software| software.id == id)
    }

    /// The history keys of the first few thousand steps. No history is kept for later ones.
    pub fn history_keys(&self) -> impl Iterator<Item = HistoryKey> {
        self.steps.iter().take(4_096).map(Step::history_key)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub program: Arc<Program>,
    /// The host does this itself, in place of running `program`.
    pub builtin: Option<Builtin>,
    /// The words in the scripts among the step's inputs that may name programs, files or variables.
    pub scripts: Option<Arc<Mentions>>,
    /// The step runs in a sandbox even if it declares no files.
    pub sandbox: bool,
    /// Each axis comes after those that it is nested in, which are all here too.
    pub each: Vec<AxisId>,
    pub exclude: Vec<Exclusion>,
    pub inputs: Vec<Input>,
    /// The positions of the inputs that were not snapshotted at submit, because earlier work is to write them.
    pub awaited_inputs: Vec<u32>,
    /// Outputs of earlier steps that this step gets without having declared them.
    pub inherits: Vec<Inheritance>,
    pub outputs: Vec<Output>,
    pub after: Vec<StepId>,
    pub cpus: MilliCpus,
    /// The memory limits, in rising order. A task moves up one [`MemTier`] each time that it runs out.
    pub mem: Vec<Bytes>,
    pub gpus: Units,
    pub resources: Vec<(String, Units)>,
    /// The quantities that each task reads from an axis or a column. The step's own are then the largest that are known.
    pub sized_by: Vec<(Quantity, Field)>,
    /// The positions of the only parameters that the tasks get. With `None` they get all.
    pub params: Option<Vec<u32>>,
    /// The tasks run even if there are stored results for them.
    pub is_forced: bool,
    /// With `None`, tasks are regular within the group's quota and opportunistic beyond it.
    pub class: Option<Class>,
    pub on: Labels,
    pub estimate: Option<Micros>,
    pub timeout: Option<Micros>,
    pub retries: u32,
    pub max_parallel: Option<u32>,
    pub partial: bool,
    pub once: bool,
    /// Each task has a directory that its next attempt finds again.
    pub checkpoint: bool,
    pub takes_all: Whole,
    /// The tasks are [calls](crate::wire::calls) of a function, which come as the job runs. `program` starts a worker.
    pub takes_calls: bool,
    /// Submit turns this into the `software` of `program`.
    pub recipe: Option<Box<Recipe>>,
    pub service: Option<Box<Service>>,
    /// The names of the services that must be ready before a task starts.
    pub uses: Vec<String>,
    /// With 1 or more, each task is a *gang*: it has its resources on this many hosts at once.
    pub hosts: u32,
}

impl Step {
    pub const MOST_MEM_TIERS: usize = 16;
    /// As many as a manager has in view.
    pub const MOST_HOSTS: u32 = 512;

    pub fn is_gang(&self) -> bool {
        self.hosts > 0
    }

    /// On how many hosts a task has its resources.
    pub fn host_count(&self) -> u32 {
        self.hosts.max(1)
    }

    pub fn mem_at(&self, mem_tier: MemTier) -> Option<Bytes> {
        self.mem.get(mem_tier.index()).or(self.mem.last()).copied()
    }

    pub fn needs(&self, mem_tier: MemTier) -> Needs<'_> {
        let mem = self.mem_at(mem_tier).unwrap_or_default();
        let amount = Resources { cpus: self.cpus, mem, named: Named::of([self.gpus]) };
        Needs { amount, among: None, named: &self.resources, on: &self.on, takes_all: self.takes_all, time: None }
    }

    /// What a task's first attempt asks for.
    pub fn first_needs(&self) -> Needs<'_> {
        self.needs(MemTier(0))
    }

    /// The key under which the step's history is kept. A changed `estimate` suggests that the work has changed, so it
    /// starts a new history too.
    pub fn history_key(&self) -> HistoryKey {
        let mut fields = FieldHasher::new("step history");
        fields.add("name", &self.name).add_number("cpus", self.cpus.0);
        self.program.hash_command(&mut fields);
        for (name, value) in &self.program.env {
            fields.add("variable", name).add("value", value);
        }
        if let Some(estimate) = self.estimate {
            fields.add_number("estimate", estimate.0);
        }
        if self.hosts > 1 {
            fields.add_number("hosts", self.hosts);
        }
        HistoryKey(u64::from_le_bytes(fields.finish()))
    }

    /// Whether the step's files go through the store, as those of a built-in step do too. If not, the step runs in
    /// place.
    pub fn is_sandboxed(&self) -> bool {
        self.sandbox || !self.inputs.is_empty() || !self.outputs.is_empty() || self.builtin.is_some()
    }

    /// Whether the step can run only on a host that sees the submit directory.
    pub fn needs_directory(&self) -> bool {
        self.builtin
            .as_ref()
            .map_or(!self.is_sandboxed(), |builtin| !matches!(builtin, Builtin::Import(_) | Builtin::List(_)))
    }

    /// The axis whose values this step lists.
    pub fn lists(&self) -> Option<AxisId> {
        if let Some(Builtin::List(axis)) = self.builtin { Some(axis) } else { None }
    }

    pub fn reads_files(&self) -> bool {
        !self.inputs.is_empty() || !self.inherits.is_empty()
    }

    pub fn declares_outputs(&self) -> bool {
        self.outputs.iter().any(|output| !output.is_undeclared())
    }

    /// Whether the step's outputs could not be made again, and so are kept on two hosts until the job has succeeded.
    pub fn has_unique_outputs(&self) -> bool {
        self.once || matches!(self.builtin, Some(Builtin::Snapshot | Builtin::Refresh))
    }

    /// Whether two attempts of one task must never run together.
    pub fn is_exclusive(&self) -> bool {
        self.once || !self.is_sandboxed() || self.is_gang()
    }
}

/// A step that Apollo adds to a job, to move files between the submit directory, sandboxes and other jobs, or to read them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Builtin {
    /// Puts the files that it inherits in the submit directory.
    Deliver,
    /// Takes its outputs from the submit directory, as that is when it runs.
    Snapshot,
    /// Puts the results of these jobs, oldest first, in their submit directories.
    DeliverJobs(Vec<JobId>),
    /// Takes its outputs from the results of these jobs, oldest first.
    Import(Vec<JobId>),
    /// Gives in its one output the files that it inherits, as the submit directory has them when it runs.
    Refresh,
    /// Reads the values of an axis that grows from its inputs. Its outputs are files of those inputs, one for each value,
    /// so that a task need not fetch a whole directory for one of them.
    List(AxisId),
}

/// Which of its host's resources a task reserves whole, whichever host that is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Whole {
    pub cpus: bool,
    pub mem: bool,
}

impl Whole {
    pub const NONE: Self = Self { cpus: false, mem: false };
}

/// All that a task asks of a host.
#[derive(Clone, Copy, Debug)]
pub struct Needs<'a> {
    /// The CPUs, memory and GPUs.
    pub amount: Resources,
    /// The only hosts that may run the task, sorted by id.
    pub among: Option<&'a [HostId]>,
    pub named: &'a [(String, Units)],
    pub on: &'a Labels,
    pub takes_all: Whole,
    /// When the task could start at the earliest, by the cluster's clock, and how long its host must stay from then.
    pub time: Option<(Moment, TimeNeeded)>,
}

impl Needs<'_> {
    /// Whether a host with this term stays long enough. A lasting host has none.
    pub fn fits_in(&self, term: Option<Term>) -> bool {
        term.zip(self.time).is_none_or(|(term, (start, time))| term.fits(start, time))
    }

    pub fn allows(&self, host: HostId) -> bool {
        self.among.is_none_or(|hosts| hosts.binary_search(&host).is_ok())
    }

    /// Whether the task asks only for CPUs and memory, and for the same amounts on any host.
    pub fn is_plain(&self) -> bool {
        self.on.is_empty() && self.named.is_empty() && self.amount.named == Named::NONE && self.takes_all == Whole::NONE
    }
}
