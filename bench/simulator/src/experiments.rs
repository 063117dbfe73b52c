//! Simulations that answer one question each, with their own workloads and figures.

pub mod forecasts;
pub mod gangs;
pub mod scale;
pub mod sharing;
