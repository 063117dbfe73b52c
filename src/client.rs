//! What the commands, the Slurm shims and the HTTP API ask of a cluster: connect, submit a job, follow it, and deliver its results.

pub mod cluster;
pub mod connect;
pub mod deliver;
pub mod failure;
pub mod follow;
pub mod forecast;
pub mod holders;
mod interrupts;
mod job;
mod listings;
pub mod local;
pub mod logs;
pub mod steer;
pub mod submit;
pub mod why;

pub use self::cluster::{pools, services};
pub use self::connect::site::Site;
pub use self::connect::{Client, JobRef, RETRY_PAUSE};
pub use self::interrupts::Interrupts;
pub use self::job::{
    Records, Watch, catch_up, find_tasks, has_outgrown, outputs_of, plan_of, propose, records_of, submission_of,
};
