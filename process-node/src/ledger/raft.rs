//! What openraft needs from us: its types, a network, storage and a runtime.

pub(super) mod network;
mod runtime;
pub(super) mod staging;
pub(super) mod storage;
pub(super) mod stored;

use std::fs::File;

use apollo_shared::stored::record::Verdict;
use openraft::EmptyNode;
use redb::ReadTransaction;

use self::runtime::Patient;
use self::stored::Encoded;

openraft::declare_raft_types!(
    /// One log entry holds all the commands that came while the entry before it was being synced.
    pub(super) Types: D = Vec<Encoded>, R = Vec<Verdict>, Node = EmptyNode, SnapshotData = Image, AsyncRuntime = Patient
);

/// The data of a Raft snapshot.
pub(super) enum Image {
    None,
    Open(ReadTransaction),
    /// In the format of [`image`](super::image).
    Received(File),
}
