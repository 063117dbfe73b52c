//! The report that each host broadcasts about itself.

use serde::{Deserialize, Serialize};

use crate::model::estimate::Slowness;
use crate::model::ids::{Boot, JobId, LeaseGeneration};
use crate::model::matrix::WaitMatrix;
use crate::model::named::Named;
use crate::model::resources::{Bytes, MilliCpus, Resources};
use crate::model::sharing::{ByClass, Class, JobRank};
use crate::model::term::Term;
use crate::model::time::Micros;
use crate::model::timeline::Timeline;

/// What a host tells the others about itself. All times are offsets from when it was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Orders one host's reports, across restarts too.
    pub sequence: (Boot, u64),
    pub matrix: WaitMatrix,
    pub timeline: Timeline,
    /// How unsure the time of the timeline's first change is.
    pub doubt: Micros,
    /// The job that has the first claim on room that frees up.
    pub claim: Option<JobRank>,
    pub spare: Spare,
    pub hold: Option<Box<WaitingHold>>,
    pub load: Load,
}

/// The one gang that waits on a host. A gang of a better rank may take its place, and would find this timeline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingHold {
    pub job_rank: JobRank,
    pub timeline: Timeline,
}

/// A host's room for opportunistic tasks. The rest of a report ignores such tasks, except for its [`Load`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spare {
    pub timeline: Timeline,
    pub claim: Option<JobRank>,
}

impl Report {
    pub fn timeline(&self, class: Class) -> &Timeline {
        if class == Class::Regular { &self.timeline } else { &self.spare.timeline }
    }

    pub fn claim(&self, class: Class) -> Option<JobRank> {
        if class == Class::Regular { self.claim } else { self.spare.claim }
    }
}

/// A host's present load and health.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// What the running tasks asked for. A frozen one counts without its CPUs.
    pub used: ByClass<Resources>,
    /// The part of regular tasks' requests that they leave unused, and opportunistic ones may have.
    pub reclaimed: Resources,
    /// The part of the capacity that other programs take.
    pub outside: Resources,
    /// The most of each named resource that a new task could get now. Free parts of several devices do not add up to
    /// one.
    pub largest: ByClass<Named>,
    pub running: u32,
    pub frozen: u32,
    pub queued: u32,
    pub managers: u32,
    /// How fast this host fetches files, in bytes a second.
    pub bandwidth: Bytes,
    /// The host has measured its bandwidth itself.
    pub is_bandwidth_measured: bool,
    pub sending: Sending,
    /// Some regular task here has no estimate or is far beyond it, so the waits in the matrix are guesses.
    pub has_guesses: bool,
    /// How long the fetches under way should still take.
    pub fetching: Micros,
    /// The host has lately been sent a task that needs more than one CPU, and at least half of the host.
    pub has_wide_work: bool,
    pub slowness: Slowness,
    pub blame: Option<Blame>,
    /// The generation of the host's lease, while it holds one.
    pub lease_generation: Option<LeaseGeneration>,
    pub disk: DiskUse,
    /// The host's file system has no room, so the host takes no tasks.
    pub is_disk_full: bool,
    /// Each task counts as using at least this much CPU, so that a host which runs as many tasks as it can has no CPUs
    /// left.
    pub least_cpus: MilliCpus,
    /// By the cluster's clock. `None` unless the host has an end time.
    pub term: Option<Term>,
}

/// The large files that a host is sending, and how many of their bytes are still to go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sending {
    pub files: u32,
    pub bytes: Bytes,
}

impl Sending {
    /// A file smaller than this is not counted, and does not go through a tree of hosts.
    pub const LARGE: Bytes = Bytes::mib(1);
    /// A host sends a large file to this many hosts, which pass it on to the others.
    pub const BRANCHES: usize = 2;

    /// How many of these bytes go while another transfer of `size` does, since all get equal shares of the link.
    pub fn beside(self, size: Bytes) -> Bytes {
        Bytes(size.0.saturating_mul(self.files.into())).min(self.bytes)
    }
}

/// How much a host may store, and how much it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskUse {
    pub budget: Bytes,
    pub used: Bytes,
    /// The part that belongs to jobs which have not ended, and so cannot be dropped.
    pub live: Bytes,
}

impl Default for DiskUse {
    fn default() -> Self {
        Self { budget: Bytes(u64::MAX), used: Bytes::ZERO, live: Bytes::ZERO }
    }
}

impl DiskUse {
    pub fn is_pressed(self) -> bool {
        self.live.0 > self.budget.0 / 4 * 3
    }
}

/// A job's tasks kept failing on this host while the same work succeeded on others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blame {
    pub job: JobId,
    /// How much longer the blame lasts.
    pub left: Micros,
}

impl Blame {
    pub const LASTS: Micros = Micros::from_secs(60);
}
