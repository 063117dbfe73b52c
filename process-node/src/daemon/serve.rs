//! Answers commands, other hosts and metrics scrapes.

pub mod agents;
pub mod checkup;
pub mod listeners;
pub mod metrics;
pub mod overview;
pub mod requests;
pub mod running;
mod software;
mod submit;
