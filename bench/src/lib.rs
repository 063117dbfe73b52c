//! Benchmarks of real clusters against a bare spawn loop and other schedulers.
//!
//! This crate is a part of the `apollo` project and has no stable Rust interface.

pub mod binary;
pub mod browser;
pub mod cluster;
pub mod cores;
pub mod far;
pub mod fleet;
pub mod floor;
pub mod peers;
pub mod placement;
pub mod replay;
pub mod reports;
pub mod spread;
pub mod stand_in;
pub mod usage;
pub mod workload;

/// A benchmark's flags. `None` if Cargo means only to test it, and so has not passed `--bench`.
pub fn flags<T: clap::Parser>() -> Option<T> {
    let (marks, words): (Vec<_>, Vec<_>) = std::env::args_os().partition(|word| word == "--bench");
    (!marks.is_empty()).then(|| T::parse_from(words))
}
