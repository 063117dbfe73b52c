//! What a pool is told of waiting tasks, and what it tells of itself.

use serde::{Deserialize, Serialize};

use crate::model::named::Units;
use crate::model::resources::Resources;
use crate::model::term::TimeNeeded;
use crate::model::time::Micros;
use crate::stored::spec::Whole;
use crate::stored::spec::{Labels, Needs};

/// The ready tasks of one step that no host has yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    /// These four are each task's [`Needs`].
    pub amount: Resources,
    pub named: Vec<(String, Units)>,
    pub on: Labels,
    pub takes_all: Whole,
    /// How many of the tasks may run at once.
    pub count: u32,
    /// `None` while it is only a guess.
    pub runtime: Option<Micros>,
    pub time_needed: TimeNeeded,
    /// How long the first would wait on the best of the present hosts. `None` if none of them could take it.
    pub wait: Option<Micros>,
    /// How many such tasks the present hosts could run at once.
    pub slots: u64,
}

impl Backlog {
    pub fn needs(&self) -> Needs<'_> {
        let Self { amount, ref named, ref on, takes_all, .. } = *self;
        Needs { amount, among: None, named, on, takes_all, time: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolStatus {
    /// The allocations that wait in the other scheduler's queue, and its reason for the oldest.
    pub queued: u32,
    pub queued_for: Option<String>,
    /// The allocations that run, and have no host in the cluster.
    pub starting: u32,
    /// How many more hosts the waiting tasks could use.
    pub wanted: u32,
    /// The last thing that went wrong, until a host of the pool runs a task.
    pub trouble: Option<String>,
    /// How long the pool still holds back because of that.
    pub retry_in: Option<Micros>,
}
