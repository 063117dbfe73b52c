//! A service.

use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct Service {
    pub job: u64,
    pub job_name: String,
    pub name: String,
    /// How many replicas it should have. Zero if it has been taken out of its job, or has failed.
    pub wanted: u32,
    pub ready: u32,
    /// The version that should run. Each change by `apply` is a version, and the first is 1.
    pub version: Option<u32>,
    /// Why its newest version was given up.
    pub trouble: Option<String>,
    /// While a version rolls out, the last one's are here too.
    pub replicas: Vec<Replica>,
}

#[derive(Serialize, ToSchema)]
pub struct Replica {
    /// Its name for `logs`, `why` and `shell`.
    pub task: String,
    /// Its position among the job's tasks.
    pub index: u64,
    pub version: u32,
    /// This and the address are null while it waits.
    pub host: Option<String>,
    pub address: Option<String>,
    pub state: ReplicaState,
    /// How often it has ended without being told to.
    pub restarts: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaState {
    /// It waits for room, for its turn, or for its next start.
    Waiting,
    Starting,
    Ready,
    /// It has been ready, and now fails its check, or its host is down.
    Unready,
    Stopping,
}
