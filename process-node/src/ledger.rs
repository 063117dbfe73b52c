//! The ledger: the cluster's replicated record of hosts, jobs and finished tasks. It never places a task.
//!
//! A request enters at [`Ledger`], which finds the leader. The leader's `replica` answers a read from its own copy, and
//! puts a command through `raft`, after which every copy applies it with [`state`]. What the leader decides by itself
//! is in [`leader`]. Those two modules do no I/O, so the simulator runs them too.

mod context;
mod disk;
mod image;
pub mod leader;
mod migration;
pub mod packing;
mod raft;
mod recovery;
mod replica;
mod secrets;
mod service;
pub mod state;

pub use self::migration::check_backup;
pub(crate) use self::migration::upgrade_home;
pub use self::recovery::{Recovered, recover};
pub(crate) use self::recovery::{found, retire_former_tokens};
pub(crate) use self::secrets::is_encrypted;
pub(crate) use self::service::{Ledger, Passing};
