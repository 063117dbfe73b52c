//! What a task waits for, as `apollo why` shows it.

use serde::{Deserialize, Serialize};

use crate::model::ids::{HostId, StepId, TaskId};
use crate::model::resources::Bytes;
use crate::model::time::Micros;
use crate::stored::record::Candidate;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Why {
    pub obstacle: Obstacle,
    /// The hosts that could run the task, best first.
    pub candidates: Vec<Candidate>,
}

/// What a task waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Obstacle {
    /// The first few of the `count` tasks that have yet to make its inputs, and the steps that it comes `after`.
    Upstream {
        tasks: Vec<TaskId>,
        count: u32,
        steps: Vec<StepId>,
    },
    Parallel,
    Tokens,
    NoHost,
    /// Only so many hosts could take a part in the task's gang.
    TooFewHosts(u32),
    /// The task's gang holds room on its hosts, of which this one will have it last.
    Gang {
        last: HostId,
        start_in: Micros,
    },
    /// Each host that could run the task leaves too soon. It should take this long, if that is known.
    Time(Option<Micros>),
    /// The task waits for room, behind this many of its job's ready tasks.
    Room(u64),
    /// The task is in this host's queue. While its inputs are on their way, `fetched` has the bytes so far and in all.
    Queue {
        host: HostId,
        start_in: Micros,
        fetched: Option<[Bytes; 2]>,
    },
    /// A host that is out of reach may be running the task, or has its inputs. With `None`, no host has a lease.
    Contact(Option<HostId>),
    /// The ledger has yet to say whether the task has a cached result.
    CachedResult,
    /// The task is a call that its agent has not released.
    Agent,
    /// The task waits for a service that it uses, or as a replica for its turn.
    Service,
}
