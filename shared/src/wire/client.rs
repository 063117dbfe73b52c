//! Requests that get a reply: from a command to its daemon, or from one daemon to another.

pub mod accuracy;
pub mod checkup;
pub mod directory;
pub mod groups;
pub mod overview;
pub mod pools;
pub mod rpc;
pub mod running;
pub mod streams;
pub mod why;
