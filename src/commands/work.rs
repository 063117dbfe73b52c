//! The commands that start or stop work, or predict it.

pub mod apply;
pub mod control;
pub mod flags;
pub mod get;
pub mod plan;
pub mod run;
pub mod shell;
pub mod simulate;
pub mod submit;
