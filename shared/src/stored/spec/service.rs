//! What makes a step a service. Each of its tasks is a *replica*, which should not end.

use serde::{Deserialize, Serialize};

use crate::model::time::Micros;

/// One version of a service. `apply` adds a step for each new version, and all of those have the same `name` here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub name: String,
    pub probe: Probe,
    /// How long a replica may run without being ready.
    pub patience: Micros,
    /// This version is never to run again.
    pub is_removed: bool,
}

/// How a host tells that a replica is ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Probe {
    /// Its port takes a connection.
    Tcp,
    /// A GET of this path has a status from 200 to 399.
    Http(String),
    /// This script succeeds, with the replica's directory and variables.
    Script(String),
}
