//! The options of a job that runs as a batch script: output files, a warning signal, a grace period, resource limits,
//! annotations, and numbers for an array's members. A front end sets them; the one so far is `sbatch`.

pub mod slurm_names;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::ids::{JobId, TaskId};
use crate::model::resources::{Bytes, MilliCpus};
use crate::model::time::Micros;

/// The label of a host that names its partition.
pub const PARTITION: &str = "partition";
/// The variable that tells one run of a batch script from all others on its machine.
pub const ALLOCATION: &str = "APOLLO_ALLOCATION";
/// The time from TERM to KILL for a task that has [`LaunchOptions`].
pub const GRACE_PERIOD: Micros = Micros::from_secs(30);
/// The members of arrays are numbered from here on, far above any job, and within 31 bits since programs use them as seeds.
pub const FIRST_MEMBER: u64 = 1_000_000_001;

/// Whether an id stands for one member of an array, and not for a job.
pub fn is_member(id: JobId) -> bool {
    id.0 >= FIRST_MEMBER
}

/// How a job's tasks are started. Such a job has one step, which runs in place, and each task is a member of its array.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaunchOptions {
    pub annotations: Annotations,
    /// The job's name, for `%x` in the patterns of `streams`.
    pub name: String,
    /// The script's arguments.
    pub arguments: Vec<String>,
    pub streams: Streams<String>,
    pub warning: Option<WarningSignal>,
    /// The submitter's umask.
    pub umask: Option<u32>,
    /// The submitter's soft resource limits, each with its `RLIMIT_` number. `u64::MAX` is unlimited.
    pub limits: Vec<(u32, u64)>,
    /// How many processes the script is to start on all its hosts together. Zero if that is not known.
    pub ranks: u32,
    /// A command follows the job, so its output goes to its logs and not to `streams`.
    pub is_attached: bool,
}

/// What a front end lists about a job. The job's record has a copy, so that a listing need not read the script.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Annotations {
    pub user: String,
    /// The values of the label [`PARTITION`] that the job may run on, with commas.
    pub partition: String,
    pub dir: String,
    pub is_array: bool,
    pub hosts: u32,
    /// This and `mem` are for each host.
    pub cpus: MilliCpus,
    /// The memory that was asked for. Zero means all of the host's.
    pub mem: Option<Bytes>,
    pub time_limit: Option<Micros>,
    /// The numbers of an array's members, in the order of its tasks. The ledger gives them out. An array that was stored
    /// in format 1 has none.
    pub members: Option<Range<u64>>,
}

impl Annotations {
    pub fn number_of(&self, task: TaskId) -> Option<JobId> {
        Some(JobId(self.members.as_ref()?.start.saturating_add(task.0.into())))
    }

    pub fn task_of(&self, number: JobId) -> Option<TaskId> {
        let members = self.members.as_ref().filter(|members| members.contains(&number.0))?;
        (number.0 - members.start).try_into().ok().map(TaskId)
    }

    /// The id by which a task of `job` knows itself: its member number, or the job's id. `index` is its index in an array.
    pub fn id_of(&self, job: JobId, task: TaskId, index: Option<&str>) -> String {
        match (self.number_of(task), index) {
            (None, Some(index)) => format!("{job}_{index}"),
            (number, _) => number.unwrap_or(job).to_string(),
        }
    }

    /// The partition that the job is in, once it runs on a host with this value of the label.
    pub fn partition_on(&self, label: Option<&str>) -> &str {
        self.partition.split(',').find(|&name| Some(name) == label).unwrap_or(&self.partition)
    }
}

/// The files in place of a task's standard streams: as patterns with `%j` and the like, or as paths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Streams<T> {
    pub input: Option<T>,
    pub output: T,
    /// With `None` it goes with the output.
    pub error: Option<T>,
    pub appends: bool,
}

/// Expands `%j` and the like in the name of a file. A number after the `%` pads a number with zeros. A pattern with a
/// backslash is not expanded.
pub fn expand(pattern: &str, value_of: impl Fn(char) -> Option<String>) -> String {
    const WIDEST: usize = 10;
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (mut path, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (digits, tail) = after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
        let width = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(WIDEST).min(WIDEST) };
        let value = match tail.chars().next().filter(char::is_ascii) {
            Some('%') => Some("%".into()),
            Some(letter @ ('s' | 'x' | 'u' | 'N')) => value_of(letter),
            letter => letter.and_then(&value_of).map(|number| format!("{number:0>width$}")),
        };
        path.extend([before, value.as_deref().unwrap_or("%")]);
        rest = if value.is_some() { &tail[1..] } else { after };
    }
    path + rest
}

/// How many of `ranks` processes go on each of `hosts`: as evenly as can be, and the most on the first.
pub fn ranks_per_host(ranks: u32, hosts: u32) -> impl Iterator<Item = u32> + Clone {
    (0..hosts).map(move |host| ranks / hosts + u32::from(host < ranks % hosts))
}

/// A signal some time before the timeout.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarningSignal {
    pub signal: i32,
    pub lead: Micros,
    /// The signal goes to the script's shell alone. Otherwise it goes to the processes below a
    /// [`slurm_names::STEP_LAUNCHER`].
    pub is_for_shell: bool,
}
