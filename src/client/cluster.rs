//! What is asked of the cluster as a whole, and not of one job.

pub mod pools;
pub mod running;
pub mod services;
pub mod usage;
