//! What a daemon says of itself to `apollo doctor`.

use serde::{Deserialize, Serialize};

use crate::model::resources::Bytes;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkup {
    pub version: String,
    /// Why the daemon could not reach the address that it was asked to dial.
    pub unreached: Option<String>,
    pub machine: MachineFacts,
    /// Why the daemon's tasks get no cgroups.
    pub no_cgroup: Option<String>,
    /// Why the daemon cannot run images.
    pub no_images: Option<String>,
}

/// Facts about a machine and a home, as one process sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineFacts {
    pub home: String,
    /// Why a file could not be written in the home.
    pub unwritable: Option<String>,
    pub free: Option<Bytes>,
    pub is_on_network: bool,
    /// Resource limits, where `None` is unlimited. For open files this is the hard limit, to which a daemon raises its
    /// soft one.
    pub open_files: Option<u64>,
    pub processes: Option<u64>,
    pub has_bash: bool,
}
