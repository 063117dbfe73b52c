//! What each host and the ledger's leader say to each other twice a second. A host runs tasks that must not run twice
//! at once only while it holds a lease, and the leader gives it up for lost only after that has surely run out.

use serde::{Deserialize, Serialize};

use crate::ids::{Boot, Epoch, HostId, JobId, Seat, Tenure};
use crate::sharing::{Allowance, Demand};
use crate::time::{Micros, Moment};

pub const LEASE: Micros = Micros::from_secs(10);

/// A leader acts for this long after it began to ask a majority whether it still leads.
pub const MANDATE: Micros = Micros::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    pub host: HostId,
    pub boot: Boot,
    /// `None` while the host's disk cannot hold a copy of the ledger.
    pub seat: Option<Seat>,
    /// That of the last lease that this daemon had.
    pub tenure: Option<Tenure>,
    /// By the host's own clock.
    pub asked: Moment,
    pub managers: u32,
    /// Jobs for which it does something, and might not hear that it should stop.
    pub jobs: Vec<JobId>,
    /// Of the jobs that it manages.
    pub demands: Vec<Demand>,
    /// When it had asked for the allowances that they go by.
    pub allowed: Moment,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub asked: Moment,
    /// `None` if the host has been given up for lost, and has yet to be taken back.
    pub tenure: Option<Tenure>,
    /// Counted from `asked`.
    pub lasts: Micros,
    /// The cluster's clock: the median of its hosts'.
    pub time: Moment,
    /// Of the jobs asked about, and for a new tenure also of those that have changed managers.
    pub fates: Vec<Fate>,
    pub allowances: Vec<Allowance>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fate {
    pub job: JobId,
    pub epoch: Epoch,
    /// No manager of this epoch or an earlier one wants anything more.
    pub is_over: bool,
}
