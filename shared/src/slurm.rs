//! What a job from `sbatch` has beyond any other. All of it is stored.

use serde::{Deserialize, Serialize};

use crate::record::{JobRecord, TaskRecord};
use crate::resources::{Bytes, MilliCpus};
use crate::time::Micros;

/// The name of an array's one axis, and so of the variable that holds a member's index.
pub const INDEX: &str = "SLURM_ARRAY_TASK_ID";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slurm {
    pub ticket: Ticket,
    pub name: String,
    pub arguments: Vec<String>,
    pub streams: Streams<String>,
    pub warning: Option<Warning>,
}

/// What `squeue` shows. The job's record has a copy, so that a listing reads no script.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub user: String,
    pub partition: String,
    pub dir: String,
    pub is_array: bool,
    pub cpus: MilliCpus,
    pub mem: Option<Bytes>,
    pub time_limit: Option<Micros>,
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

/// A signal some time before the timeout.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub lead: Micros,
    /// It is for the script's shell alone, and else for all that the shell has started.
    pub is_for_shell: bool,
}

/// A job in the queue, with the record of its task if it has only one.
pub type Entry = (JobRecord, Option<TaskRecord>);
