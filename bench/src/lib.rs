//! The simulator and its workloads, and benchmarks of real clusters against a bare spawn loop and other schedulers.
//!
//! This crate is a part of the `apollo` project and has no stable Rust interface.

pub mod binary;
pub mod browser;
pub mod cluster;
pub mod cores;
pub mod fleet;
pub mod floor;
pub mod peers;
pub mod placement;
pub mod replay;
pub mod reports;
pub mod sim;
pub mod spread;
pub mod usage;
pub mod wfformat;
pub mod workload;
