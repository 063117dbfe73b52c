//! Where and when tasks run.

mod corrections;
mod gpus;
mod placement;
mod relays;
mod sharing;
mod steering;
