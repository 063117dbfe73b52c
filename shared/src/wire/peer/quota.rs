//! What a job's manager asks of the quota allocator, and what it is allowed. Both travel with lease renewals.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::ids::{Epoch, JobId};
use crate::model::resources::Resources;
use crate::model::sharing::{ByClass, Class, JobRank, Share};

/// What a job uses and would like to use. The amounts are those that its steps declare.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub epoch: Epoch,
    pub group: Option<Arc<str>>,
    pub job_rank: JobRank,
    /// The tokens that the job's manager believes it has.
    pub tokens: Resources,
    pub used: ByClass<Resources>,
    /// The regular use that takes no tokens: see [`TokenLimit::has_loan`].
    pub loaned: Resources,
    pub wants_loan: bool,
    /// The regular use that could become opportunistic.
    pub yielding: Resources,
    /// The regular use of its replicas, which no other job can wait for.
    pub for_good: Resources,
    /// The job's attempts will not end soon enough to make way for a better-ranked job of its group.
    pub is_lasting: bool,
    /// The tokens that the job could use now, including those in use.
    pub wanted: Resources,
    /// The room of either class that the job could use now, including what it uses.
    pub wanted_in_all: Resources,
    /// What the job's smallest task needs. Fewer tokens than this are of no use to the job.
    pub unit: Resources,
    /// The job has tasks that are not ready yet, and will want tokens for them later.
    pub may_grow: bool,
}

/// What the quota allocator allows a job, until the next allowance replaces it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    pub job: JobId,
    pub epoch: Epoch,
    /// `None` while no group has a quota.
    pub token_limit: Option<TokenLimit>,
    /// `None` while no other group has work.
    pub fair_share: Option<FairShare>,
}

/// How much a job may run as regular tasks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLimit {
    /// A task is made regular only if the job's regular use then stays within these tokens.
    pub tokens: Resources,
    /// Running regular tasks beyond this amount become opportunistic. It is below their use only after a quota has
    /// shrunk.
    pub kept: Resources,
    /// One task that has been killed again and again may be regular without a token.
    pub has_loan: bool,
}

/// What a manager needs to work out its group's [`Share`] as its job's use changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FairShare {
    pub cluster: Resources,
    pub weight: f64,
    /// What the group's other jobs count for when this one competes in each class.
    pub others: ByClass<Resources>,
}

impl FairShare {
    pub fn share(&self, class: Class, used: ByClass<Resources>) -> Share {
        let own = if class == Class::Regular { used.regular } else { used.total() };
        Share(((self.others[class] + own).dominant_share(self.cluster) / self.weight * 1e9) as u64)
    }
}
