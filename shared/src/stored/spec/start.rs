//! What keeps a job from starting tasks, other than a lack of room.

use serde::{Deserialize, Serialize};

use crate::model::ids::JobId;
use crate::model::time::Moment;

/// A job that is held starts no task. Those that are running go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    /// It is held until it is released.
    pub is_on: bool,
    /// It is held until then, by the cluster's clock.
    pub not_before: Moment,
}

impl Hold {
    pub fn applies(self, now: Moment) -> bool {
        self.is_on || now < self.not_before
    }
}

/// What a job wants of the jobs that it runs after, where that is neither their success nor just their end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    /// These must end, and not succeed.
    pub failure: Vec<JobId>,
    /// These need only start, or end.
    pub start: Vec<JobId>,
    /// It is enough if one job does as it must.
    pub is_either: bool,
    /// The job also runs after the end of all earlier ones that have its name and its user.
    pub is_singleton: bool,
}
