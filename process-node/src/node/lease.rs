//! When this host asks for its lease, and what it makes of the answers. Any of them may be lost, repeated or late.

use std::collections::BTreeSet;

use apollo_shared::ids::{Boot, HostId, JobId, Tenure};
use apollo_shared::lease::{Grant, LEASE, Renewal};
use apollo_shared::sharing::Demand;
use apollo_shared::time::{Micros, Moment, Skew};

/// Renewals are also how the leader knows that this host is alive, so they come far more often than leases end.
const RENEWALS_PER_LEASE: u64 = 20;
/// While groups share, tokens follow the demand this closely. And a job that waits for its own is asked after this soon.
const SHARING_GAP: Micros = Micros::from_millis(100);
const LEAST_GAP: Micros = Micros::from_millis(5);
const JOBS_GAP: Micros = Micros::from_secs(2);
const JOBS_AT_ONCE: usize = 256;
/// An answer that took longer than this does not tell the time.
const PROMPT: Micros = Micros::from_secs(1);

#[derive(Default)]
pub(super) struct Renewer {
    due: Moment,
    held: Option<(Tenure, Moment)>,
    skew: Skew,
    asked: Moment,
    /// The request whose allowances the managers go by.
    allowed: Moment,
    /// When to ask after jobs next, and from which one on.
    jobs_due: (Moment, JobId),
}

impl Renewer {
    pub fn due(&self) -> Moment {
        self.due
    }

    pub fn hurry(&mut self) {
        self.due = Moment(0);
    }

    pub fn ask_soon(&mut self) {
        self.due = self.due.min(self.asked + LEAST_GAP);
    }

    /// False for allowances that are older than those in force.
    pub fn takes_allowances(&mut self, grant: &Grant, is_sharing: bool) -> bool {
        if grant.asked <= self.allowed || grant.allowances.is_empty() {
            return false;
        }
        self.allowed = grant.asked;
        if is_sharing && grant.asked == self.asked {
            self.due = self.due.min(self.asked + SHARING_GAP);
        }
        true
    }

    pub fn skew(&self) -> Skew {
        self.skew
    }

    pub fn renew(
        &mut self,
        now: Moment,
        host: HostId,
        boot: Boot,
        managers: u32,
        demands: Vec<Demand>,
        jobs: impl FnOnce() -> BTreeSet<JobId>,
    ) -> Renewal {
        (self.asked, self.due) = (now, now + LEASE / RENEWALS_PER_LEASE);
        let mut asked_after = Vec::new();
        if self.jobs_due.0 <= now {
            let jobs = jobs();
            let mut rest = jobs.range(self.jobs_due.1..).copied();
            asked_after.extend(rest.by_ref().take(JOBS_AT_ONCE));
            self.jobs_due = rest.next().map_or((now + JOBS_GAP, JobId(0)), |next| (now, next));
        }
        Renewal {
            host,
            boot,
            seat: None,
            tenure: self.held.map(|(tenure, _)| tenure),
            asked: now,
            managers,
            jobs: asked_after,
            demands,
            allowed: self.allowed,
        }
    }

    /// Gives the lease, if this has made it longer.
    pub fn on_granted(&mut self, now: Moment, grant: &Grant) -> Option<(Tenure, Moment)> {
        if now - grant.asked < PROMPT {
            self.skew = Some(Skew::between(now, grant.time)).filter(|skew| skew.is_large()).unwrap_or_default();
        }
        let lease = (grant.tenure?, grant.asked.min(now) + grant.lasts);
        if Some(lease) <= self.held {
            return None;
        }
        self.held = Some(lease);
        // Only in the simulator is a lease longer.
        if grant.lasts > LEASE {
            self.due = grant.asked + grant.lasts / RENEWALS_PER_LEASE;
        }
        self.held
    }
}
