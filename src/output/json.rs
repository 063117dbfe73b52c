//! The JSON that both `--json` and the HTTP API give. Once released, a field is never removed, renamed or retyped.
//! The comments on these types are published in the OpenAPI document.

mod accuracy;
mod host;
mod job;
mod pool;
mod service;
mod task;
mod usage;

use apollo_shared::model::ids::HostId;
use apollo_shared::model::resources::MilliCpus;
use apollo_shared::model::time::{Micros, Moment};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

pub use self::accuracy::{Accuracy, By, Part, Times};
pub use self::host::{Group, Host, HostState, blame, waits};
pub use self::job::{Basis, Counts, Job, JobState};
pub use self::pool::Pool;
pub use self::service::{Replica, ReplicaState, Service};
pub use self::task::{Attempt, Candidate, Class, Fetch, Outcome, Task, TaskState, Timing, WaitsFor, Why};
pub use self::usage::{Payer, Running, RunningTask, Usage};

/// Looks up a host's name. Records have only its id.
pub trait HostNames {
    async fn name_of(&mut self, host: HostId) -> anyhow::Result<String>;
}

/// Shows a variant as the word that JSON has for it.
macro_rules! display_as_json {
    ($($kind:ty),*) => {$(
        impl std::fmt::Display for $kind {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_json!(HostState, JobState, ReplicaState, TaskState);

/// Whole milliseconds.
#[derive(Clone, Copy, Default, ToSchema)]
#[schema(value_type = u64)]
pub struct Millis(pub Micros);

impl Serialize for Millis {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_u64(self.0.millis())
    }
}

/// A number of CPUs, which is an integer if it is whole.
#[derive(Clone, Copy, ToSchema)]
#[schema(value_type = f64)]
pub struct Cpus(pub MilliCpus);

impl Serialize for Cpus {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let Self(cpus) = self;
        if cpus.0.is_multiple_of(1_000) { (cpus.0 / 1_000).serialize(out) } else { cpus.as_f64().serialize(out) }
    }
}

/// By the cluster's clock.
#[derive(Clone, Copy, ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(pub Moment);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&super::clock::timestamp(self.0))
    }
}
