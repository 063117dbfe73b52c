//! Leases, which each host keeps renewing with the ledger's leader. A host runs tasks that must not run twice at once
//! only while it holds a lease, and the leader declares a host lost only after its lease has surely run out.

use serde::{Deserialize, Serialize};

use super::quota::{Allowance, Demand};
use super::report::Report;
use crate::model::ids::{Boot, Epoch, HostId, JobId, LeaseGeneration, VoterId};
use crate::model::resources::{Bytes, MilliCpus, Resources};
use crate::model::sharing::ByClass;
use crate::model::time::{Micros, Moment};

pub const LEASE: Micros = Micros::from_secs(10);

/// Renewals are also how the leader knows that a host is alive, so they come far more often than leases end.
pub const RENEWAL_GAP: Micros = Micros::from_millis(500);
/// The gap for a host that manages jobs, which have to be moved within a second or so if it dies.
pub const MANAGING_GAP: Micros = Micros::from_millis(250);
/// The gap between renewals for a host that is idle, or that manages no job in a large cluster. If such a host dies,
/// nothing has to be moved from it in a hurry.
pub const CALM_GAP: Micros = Micros::from_secs(2);

/// A leader may act for this long, counted from when it began to ask a majority whether it still leads.
pub const LEADER_LEASE: Micros = Micros::from_secs(1);

/// A host's request to the ledger's leader for a longer lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    pub host: HostId,
    pub boot: Boot,
    /// `None` while the host's disk cannot hold a copy of the ledger.
    pub voter_id: Option<VoterId>,
    /// The generation of the last lease that this daemon held.
    pub lease_generation: Option<LeaseGeneration>,
    /// When the host asked, by its own clock.
    pub asked: Moment,
    pub managers: u32,
    /// The host's next renewal will come after [`CALM_GAP`].
    pub is_calm: bool,
    /// The host is [spared](crate::view::ClusterView::sparing), and so is the last choice to manage a job.
    pub is_spared: bool,
    /// The host's load. It is sent only in a large cluster, where no host hears from every other.
    pub activity: Option<Activity>,
    /// The jobs that the host is working for, in case it has missed that one has ended or has a new manager.
    pub jobs: Vec<JobId>,
    /// The demands of the jobs that the host manages.
    pub demands: Vec<Demand>,
    /// The `asked` of the renewal whose allowances those jobs are now using.
    pub allowed: Moment,
}

/// The leader's answer to a [`Renewal`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub host: HostId,
    pub boot: Boot,
    pub asked: Moment,
    /// `None` if the host has been declared lost, and has yet to be taken back.
    pub lease_generation: Option<LeaseGeneration>,
    /// How long the lease lasts, counted from `asked`.
    pub lasts: Micros,
    /// The cluster's clock: the median of its hosts'.
    pub time: Moment,
    /// News of the jobs that the renewal listed. A new lease generation also gets news of the jobs that have changed
    /// managers.
    pub job_updates: Vec<JobUpdate>,
    pub allowances: Vec<Allowance>,
    /// The sum of all hosts' activity, if this host sent its own.
    pub activity: Option<Activity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobUpdate {
    pub job: JobId,
    pub epoch: Epoch,
    /// No manager of this epoch or an earlier one needs anything more from the host.
    pub is_over: bool,
}

/// What tasks take of one host, or of all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub used: ByClass<Resources>,
    /// What no task has asked for. One host's tasks may ask for more than it has, which leaves no less idle on another.
    pub idle_cpus: MilliCpus,
    pub idle_mem: Bytes,
    pub running: u32,
    pub queued: u32,
}

impl From<&Report> for Activity {
    fn from(Report { load, matrix, .. }: &Report) -> Self {
        let idle = matrix.capacity() - load.used.total();
        Self { used: load.used, idle_cpus: idle.cpus, idle_mem: idle.mem, running: load.running, queued: load.queued }
    }
}

impl std::iter::Sum for Activity {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            used: ByClass {
                regular: sum.used.regular + one.used.regular,
                opportunistic: sum.used.opportunistic + one.used.opportunistic,
            },
            idle_cpus: sum.idle_cpus + one.idle_cpus,
            idle_mem: sum.idle_mem + one.idle_mem,
            running: sum.running.saturating_add(one.running),
            queued: sum.queued.saturating_add(one.queued),
        })
    }
}
