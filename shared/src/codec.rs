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
/// The largest job or dispatch. It leaves room for what travels with it in a frame.
pub const MAX_PAYLOAD: usize = 48 << 20;

/// Bincode counts a number at its size in memory, which is up to eight times its encoded size.
const DECODE_BUDGET: usize = 8 * MAX_FRAME;
const CONFIG: Configuration<LittleEndian, Varint, Limit<DECODE_BUDGET>> = bincode::config::standard().with_limit();

/// A family of encoded types that change version together.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    name: &'static str,
    pub version: u8,
}

/// Between hosts, and between a command and its daemon.
pub const WIRE: Format = Format { name: "protocol", version: 1 };
/// On disk.
pub const STORED: Format = Format { name: "storage format", version: 1 };

#[derive(Debug, thiserror::Error)]
pub enum CodecError {
    #[error("found {name} version {found}, but this Apollo has version {ours}")]
    Version { name: &'static str, found: u8, ours: u8 },
    #[error("malformed data: {0}")]
    Malformed(String),
}

impl Format {
    pub fn encode(self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128);
        self.encode_into(value, &mut bytes);
        bytes
    }

    pub fn encode_into(self, value: &impl Serialize, bytes: &mut Vec<u8>) {
        bytes.push(self.version);
        bincode::serde::encode_into_std_write(value, bytes, CONFIG).expect("plain data encodes into memory");
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, CodecError> {
        let (&found, body) = bytes.split_first().ok_or_else(|| CodecError::Malformed("nothing to read".into()))?;
        if found != self.version {
            return Err(CodecError::Version { name: self.name, found, ours: self.version });
        }
        match bincode::serde::borrow_decode_from_slice(body, CONFIG) {
            Ok((value, used)) if used == body.len() => Ok(value),
            Ok((_, used)) => Err(CodecError::Malformed(format!("{} bytes too many", body.len() - used))),
            Err(error) => Err(CodecError::Malformed(error.to_string())),
        }
    }
}

pub fn encoded_size(value: &impl Serialize) -> usize {
    let mut size = SizeWriter::default();
    bincode::serde::encode_into_writer(value, &mut size, CONFIG).expect("plain data can be measured");
    size.bytes_written
}
