//! Measures a host, reports its load, and keeps its view of the other hosts. It knows nothing of job files or graphs.
//!
//! This crate is a part of the `apollo` command and has no stable Rust interface.

mod accuracy;
mod bandwidth;
mod broadcast;
mod outside;
mod probe;
mod relay;
mod reputation;
mod reservation;
mod roster;
mod sample;
mod shortlist;
mod sizes;
mod view;

pub use accuracy::Scorecard;
pub use bandwidth::Bandwidth;
pub use broadcast::{Broadcast, QueueState};
pub use outside::Outside;
pub use probe::{detect_capacity, detect_gpus, make_gpu_files, own_cgroup};
pub use relay::Relay;
pub use reputation::Reputation;
pub use reservation::Reservation;
pub use roster::Roster;
pub use view::{Heard, View};
