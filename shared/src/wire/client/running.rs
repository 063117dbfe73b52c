//! The attempts that are running on a host, and what can be done to one there.

use serde::{Deserialize, Serialize};

use crate::model::ids::{AttemptId, HostId, TaskId};
use crate::model::resources::Resources;
use crate::model::sharing::Class;
use crate::model::time::Micros;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunningAttempt {
    pub attempt: AttemptId,
    pub task: TaskId,
    pub host: HostId,
    pub class: Class,
    pub is_frozen: bool,
    /// Without the time that it was frozen.
    pub runtime: Micros,
    pub need: Resources,
    /// As it was last measured. `None` for one that has only just started.
    pub used: Option<Resources>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Nudge {
    Signal(i32, Reach),
    /// Stop it, so that its task starts again.
    Requeue,
    /// Give it this timeout, counted from its start.
    Timeout(Option<Micros>),
}

/// Which of an attempt's processes get a signal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    /// The first one.
    Shell,
    /// Those below a [step launcher](crate::stored::launch::slurm_names::STEP_LAUNCHER).
    Steps,
    All,
}
