//! The only module that knows the encoding: one version byte, then bincode. Bincode cannot evolve a schema, so any
//! change to an encoded type is a new version.

#[cfg(test)]
mod tests;

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use bincode::enc::write::SizeWriter;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest frame or stored value.
pub const MAX_FRAME: usize = 64 << 20;
/// The largest encoded job or dispatch. The limit leaves room for what travels with one in a frame.
pub const MAX_PAYLOAD: usize = 48 << 20;

/// Bincode counts a number at its size in memory, which is up to eight times its encoded size.
const DECODE_BUDGET: usize = 8 * MAX_FRAME;
const CONFIG: Configuration<LittleEndian, Varint, Limit<DECODE_BUDGET>> = bincode::config::standard().with_limit();

/// A family of encoded types that change version together.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub name: &'static str,
    pub version: u8,
    is_stored: bool,
    is_fixed: bool,
}

/// The protocol between hosts, and between a command and its daemon. The ledger's records and commands travel too, so a
/// new version of any of those needs a new version of the protocol.
pub const WIRE: Format = Format { name: "protocol", version: 2, is_stored: false, is_fixed: false };

/// Between Python and the process beside it. Its numbers have fixed sizes, which Python reads fastest.
pub const PYTHON: Format = Format { name: "Python protocol", version: 1, is_stored: false, is_fixed: true };
/// The file `membership`.
pub const MEMBERSHIP: Format = Format::stored("membership", 2);
/// The file `http-secret`.
pub const HTTP_SECRET: Format = Format::stored("HTTP secret", 1);
/// All that a daemon and its reaper say to each other, with the records of attempts that the reaper keeps. A reaper
/// outlives an upgrade, so a later release must go on speaking each released version.
pub const REAPER: Format = Format::stored("reaper protocol", 1);
/// The files in a home's `stamps`, and the file `.apollo/axes` beside a job's results. Both only save work, so one of
/// another version is passed over.
pub const STAMPS: Format = Format::stored("stamps", 1);
pub const LISTINGS: Format = Format::stored("listings", 1);
/// The framing of a backup or a snapshot.
pub const BACKUP: Format = Format::stored("backup", 2);
/// Raft's own values, and the entries of its log.
pub const RAFT: Format = Format::stored("Raft log", 2);
/// A command inside an entry of Raft's log.
pub const COMMAND: Format = Format::stored("command", 2);
/// How every record of the ledger is encoded, whatever its kind. The kinds' versions are in [`LEDGER`].
pub const STORED: Format = Format::stored("record encoding", 1);

/// The kinds of record in the ledger. A ledger's file and a backup each hold this list, so that a release can tell on
/// opening one whether it can read all of it.
pub const LEDGER: [Format; 15] = [
    RAFT,
    COMMAND,
    STORED,
    Format::stored("host record", 2),
    Format::stored("job record", 2),
    Format::stored("submission", 2),
    Format::stored("segment", 1),
    Format::stored("task record", 2),
    Format::stored("summary", 1),
    Format::stored("custody record", 2),
    Format::stored("step history", 2),
    Format::stored("forecast record", 1),
    Format::stored("group record", 1),
    Format::stored("retention record", 1),
    Format::stored("ledger index", 1),
];

#[derive(Debug, thiserror::Error)]
pub enum CodecError {
    #[error("found {name} version {found}, but this Apollo has version {ours}")]
    Version { name: &'static str, found: u8, ours: u8 },
    #[error("a newer release of Apollo wrote it ({name} version {found}); use that release, or a later one")]
    Newer { name: String, found: u8 },
    #[error("malformed data: {0}")]
    Malformed(String),
}

impl Format {
    pub const fn stored(name: &'static str, version: u8) -> Self {
        Self { name, version, is_stored: true, is_fixed: false }
    }

    /// Fails unless `found` is this version.
    pub fn check(self, found: u8) -> Result<(), CodecError> {
        if found == self.version {
            Ok(())
        } else if found > self.version && self.is_stored {
            Err(CodecError::Newer { name: self.name.into(), found })
        } else {
            Err(CodecError::Version { name: self.name, found, ours: self.version })
        }
    }

    pub fn encode(self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128);
        self.encode_into(value, &mut bytes);
        bytes
    }

    pub fn encode_into(self, value: &impl Serialize, bytes: &mut Vec<u8>) {
        bytes.push(self.version);
        let encoded = match self.is_fixed {
            true => bincode::serde::encode_into_std_write(value, bytes, CONFIG.with_fixed_int_encoding()),
            false => bincode::serde::encode_into_std_write(value, bytes, CONFIG),
        };
        encoded.expect("plain data encodes into memory");
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, CodecError> {
        let (&found, body) = bytes.split_first().ok_or_else(|| CodecError::Malformed("nothing to read".into()))?;
        self.check(found)?;
        let decoded = match self.is_fixed {
            true => bincode::serde::borrow_decode_from_slice(body, CONFIG.with_fixed_int_encoding()),
            false => bincode::serde::borrow_decode_from_slice(body, CONFIG),
        };
        match decoded {
            Ok((value, used)) if used == body.len() => Ok(value),
            Ok((_, used)) => Err(CodecError::Malformed(format!("{} bytes too many", body.len() - used))),
            Err(error) => Err(CodecError::Malformed(error.to_string())),
        }
    }
}

/// The list of [`LEDGER`]'s kinds and their versions, as it is stored.
pub fn ledger_versions() -> Vec<u8> {
    STORED.encode(&LEDGER.map(|kind| (kind.name, kind.version)).as_slice())
}

/// Fails unless this release has each kind in `stored`, which came from [`ledger_versions`], at the same version.
pub fn check_ledger_versions(stored: &[u8]) -> Result<(), CodecError> {
    STORED.decode::<Vec<(String, u8)>>(stored)?.into_iter().try_for_each(|(name, found)| {
        LEDGER.iter().find(|kind| kind.name == name).ok_or(CodecError::Newer { name, found })?.check(found)
    })
}

pub fn encoded_size(value: &impl Serialize) -> usize {
    let mut size = SizeWriter::default();
    bincode::serde::encode_into_writer(value, &mut size, CONFIG).expect("plain data can be measured");
    size.bytes_written
}
