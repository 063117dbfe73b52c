//! The commands that show what jobs are doing or have done.

pub mod accuracy;
pub mod dashboard;
pub mod jobs;
pub mod logs;
pub mod services;
pub mod tasks;
pub mod trace;
pub mod usage;
pub mod why;
