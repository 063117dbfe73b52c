//! What a manager publishes of its job's remaining work, and the forecasts that are made from all jobs' outlines.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::estimate::{Basis, Interval};
use crate::model::ids::{HostId, JobId, StepId, TaskId};
use crate::model::named::Units;
use crate::model::resources::{Bytes, Resources};
use crate::model::sharing::Class;
use crate::model::time::{Micros, Moment};
use crate::stored::spec::Whole;
use crate::stored::spec::{Labels, Needs};

/// A summary of the work that a job has left. Its size follows the job's steps and running tasks, not its waiting ones.
/// Its times count from when it was made.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outline {
    pub job: JobId,
    pub group: String,
    pub priority: i32,
    /// How long the job has had its manager, and the age at which it is overdue if it places nothing more.
    pub age: Micros,
    pub overdue_age: Micros,
    /// How long a task's room stands empty between one task and the next.
    pub turnaround: Micros,
    /// The hosts that hold the submitted files.
    pub sources: Vec<HostId>,
    /// The room that the job's replicas take. Services are not among `steps`.
    pub replicas: Vec<(HostId, Resources)>,
    /// The job has only services.
    pub is_endless: bool,
    pub requirements: Vec<Requirements>,
    pub steps: Vec<StepOutline>,
    /// Each comes after all that it waits for.
    pub slices: Vec<Slice>,
    pub placed: Vec<Placed>,
    /// About how long it took to make, by a count of the tasks and files that were looked at.
    pub cost: Micros,
}

impl Outline {
    /// Whether every position in the outline points at something. An outline may come from a peer.
    pub fn is_sound(&self) -> bool {
        let is_sound = |(own, slice): (u32, &Slice)| {
            (slice.step as usize) < self.steps.len()
                && (slice.requirements as usize) < self.requirements.len()
                && slice.after.iter().all(|&other| other < own)
        };
        (0..).zip(&self.slices).all(is_sound)
            && self.placed.iter().all(|placed| (placed.slice as usize) < self.slices.len())
    }

    /// The outline after this much time, had no task started or ended.
    pub fn aged(&self, by: Micros) -> Self {
        let aged = |&placed: &Placed| Placed {
            age: if placed.is_frozen { placed.age } else { placed.age + (by - placed.start_in) },
            start_in: placed.start_in - by,
            ..placed
        };
        Self { age: self.age + by, placed: self.placed.iter().map(aged).collect(), ..self.clone() }
    }

    /// About how many items the outline has, for a measure of what it costs to send and to play.
    pub fn size(&self) -> usize {
        1 + self.steps.len() + self.placed.len() + self.slices.iter().map(|it| 1 + it.after.len() / 8).sum::<usize>()
    }
}

/// All that a task asks of a host: an owned [`Needs`], with the class that the task must have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Requirements {
    /// Of the memory in `amount`, all beyond `least_mem` is only predicted, and rules no host out.
    pub amount: Resources,
    pub least_mem: Bytes,
    pub among: Option<Arc<[HostId]>>,
    pub named: Vec<(String, Units)>,
    pub on: Labels,
    pub takes_all: Whole,
    pub class: Option<Class>,
    /// On how many hosts at once.
    pub hosts: u32,
}

impl Requirements {
    /// What a host must have.
    pub fn needs(&self) -> Needs<'_> {
        let Self { amount, least_mem, among, named, on, takes_all, .. } = self;
        let amount = Resources { mem: *least_mem, ..*amount };
        Needs { amount, among: among.as_deref(), named, on, takes_all: *takes_all, time: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepOutline {
    pub id: StepId,
    /// Among the job's steps, the one with the higher rank goes first.
    pub rank: Micros,
    /// The CPU time that each waiting task counts for in the job's own rank.
    pub counted_work: Micros,
    pub max_parallel: u32,
    /// `None` for a step that Apollo has added to move files.
    pub basis: Option<Basis>,
    /// How far the step's mean run time may be off, as a share of it, besides what the basis leaves open for the whole job.
    pub doubt: f32,
    /// No task of the step takes less than `shortest`, or more than `longest`.
    pub shortest: Micros,
    pub longest: Micros,
    /// The mean size of a waiting task's input, if that is known or can be predicted.
    pub input: Option<Bytes>,
}

/// Consecutive tasks of one step that are taken to be alike. One without tasks only joins those that it comes after.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Slice {
    /// Positions in [`Outline::steps`] and [`Outline::requirements`].
    pub step: u32,
    pub requirements: u32,
    /// The positions of the slices that must end before this one starts.
    pub after: Vec<u32>,
    pub tasks: Range<u32>,
    /// How many of the tasks have not ended and are on no host.
    pub unplaced: u32,
    /// A task's mean run time on a usual host, and its standard deviation as a share of that.
    pub runtime: Micros,
    pub scatter: f32,
    /// No task takes more than this many times the mean. It may be infinite.
    pub slowest: f32,
    pub traffic: Traffic,
}

/// The bytes that have to move for one task. A file that many tasks read is divided among them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// From the hosts that made them, and from [`Outline::sources`].
    pub made: Bytes,
    pub submitted: Bytes,
    /// What the first task on a host has to wait for of the files that other tasks make.
    pub first: Bytes,
}

/// A task that is on a host, or one member of a gang.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Placed {
    pub slice: u32,
    pub host: HostId,
    /// Its whole run time on a usual host, and how much of that has passed.
    pub runtime: Micros,
    pub age: Micros,
    /// Zero once it has started.
    pub start_in: Micros,
    pub is_frozen: bool,
    pub is_regular: bool,
}

/// When a job should start and end, if no other job arrives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub job: JobId,
    /// `None` if the hosts that are up will not get so far.
    pub start: Option<Interval>,
    pub end: Option<Interval>,
    /// The weakest basis among the work that has a say in the start, and in the end.
    pub start_basis: Basis,
    pub basis: Basis,
}

/// A job's forecast in detail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timetable {
    pub made: Moment,
    pub forecast: Forecast,
    pub slices: Vec<SliceTimes>,
    /// The jobs that it runs after, and then those that take the room which it waits for, the largest part first.
    pub blocked_by: Vec<JobId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SliceTimes {
    pub step: StepId,
    pub tasks: Range<u32>,
    pub unplaced: u32,
    /// When the first and the last of the unplaced tasks should start.
    pub starts: Option<[Moment; 2]>,
    pub end: Option<Moment>,
}

impl Timetable {
    /// When a task that is on no host should start. A slice's tasks are taken to start in order, at even gaps.
    pub fn start_of(&self, task: TaskId) -> Option<Moment> {
        let slice = self.slices.iter().find(|slice| slice.tasks.contains(&task.0))?;
        let ([first, last], behind) = (slice.starts?, slice.tasks.end - 1 - task.0);
        Some(last - (last - first).times((f64::from(behind) / f64::from(slice.unplaced.max(2) - 1)).min(1.0)))
    }
}
