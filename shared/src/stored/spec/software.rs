//! The software that a job brings along: as its user has asked for it, and as it was fixed at submit.

use serde::{Deserialize, Serialize};

use crate::model::files::Contents;
use crate::model::program::{SoftwareId, SoftwareKind};

/// A step's `image`, `python` or `conda`. It may hold credentials, so it is taken out of a job before that is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub kind: SoftwareKind,
    /// A path from the submit directory. With `None`, `items` has the packages, or the one reference of an image.
    pub file: Option<String>,
    pub items: Vec<String>,
    /// The Python to build for, if not `python3`.
    pub interpreter: Option<String>,
}

/// An environment at exact versions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Software {
    pub id: SoftwareId,
    /// A hash of all that was known before it was built. A later job that resolves to the same takes the same build.
    pub key: Contents,
    /// Each package with its version, or the image's name with its digest.
    pub versions: Vec<String>,
    /// What a host must be able to run it.
    pub abilities: Vec<String>,
    /// The position of its archive among the job's submitted files.
    pub file: u32,
}

impl Software {
    /// The `key` of an environment that has to be built to tell what is in it, such as one with a package from a folder.
    pub const UNKNOWN: Contents = Contents([0; 16]);

    /// One line for a user.
    pub fn summary(&self) -> String {
        const MOST_NAMED: usize = 6;
        let named = self.versions[..self.versions.len().min(MOST_NAMED)].join(", ");
        match self.versions.len().saturating_sub(MOST_NAMED) {
            0 => format!("{}: {named}", self.id.kind.key()),
            more => format!("{}: {named} and {more} more", self.id.kind.key()),
        }
    }
}

/// Why a machine could not resolve or build an environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{log}")]
pub struct BuildFailure {
    /// The end of what the tool printed, without credentials.
    pub log: String,
    /// The machine lacks the tool or does not reach the registry, so another might do better.
    pub is_local: bool,
}

impl From<std::io::Error> for BuildFailure {
    fn from(error: std::io::Error) -> Self {
        Self { log: error.to_string(), is_local: false }
    }
}
