//! Names for file contents. The bytes themselves never enter a state machine.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::{FileId, JobKey};
use crate::resources::Bytes;

/// A BLAKE3 hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn from_hex(text: &str) -> Option<Self> {
        blake3::Hash::from_hex(text).ok().map(Self::from)
    }
}

impl From<blake3::Hash> for Digest {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlobKind {
    #[default]
    File,
    Executable,
    /// A tar archive of a directory's contents.
    Directory,
}

/// The contents of one input or output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub digest: Digest,
    pub size: Bytes,
    pub kind: BlobKind,
}

/// Why a host stores a blob. Pins are by file and not by contents, so dropping one file cannot take away another
/// that happens to hold the same bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pin {
    pub job: JobKey,
    pub file: FileId,
    /// A result outlives its job.
    pub result: bool,
}

/// Stands for the contents of all of a task's inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions(u64);

impl FromIterator<Digest> for Versions {
    fn from_iter<I: IntoIterator<Item = Digest>>(digests: I) -> Self {
        // Digests are random already, so an odd multiplier is enough to make their order count.
        let mix = |sum: u64, Digest([a, b, c, d, e, f, g, h, ..])| {
            sum.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(u64::from_le_bytes([a, b, c, d, e, f, g, h]))
        };
        Self(digests.into_iter().fold(0, mix))
    }
}
