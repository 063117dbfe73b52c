//! From a job file or flags to the job that is submitted.

pub mod dataflow;
pub mod jobfile;
pub mod listing;
pub mod revision;
pub mod text;
