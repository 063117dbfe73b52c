//! Measures a host, forecasts its queue, and keeps the aged view of all hosts. It knows nothing of job files or DAGs.
//!
//! This crate is a part of the `apollo` command and has no stable Rust interface.

mod accuracy;
mod bandwidth;
mod broadcast;
mod forecast;
mod probe;
mod reputation;
mod view;

pub use accuracy::Scorecard;
pub use bandwidth::Bandwidth;
pub use broadcast::{Broadcast, Outlook};
pub use forecast::Forecast;
pub use probe::detect_capacity;
pub use reputation::Reputation;
pub use view::View;
