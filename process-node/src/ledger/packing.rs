//! Compresses what a host passes on to the leader for many others: tasks' records, lease renewals, and their grants.

use apollo_shared::codec::{COMMAND, MAX_FRAME, WIRE};
use apollo_shared::stored::record::Command;
use apollo_shared::wire::client::rpc::Refusal;
use miniz_oxide::deflate::compress_to_vec;
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

/// Fewer renewals have too little in common.
pub const LEAST_RENEWALS: usize = 3;
/// A smaller command is not worth the requests that stage it.
const LEAST_COMMAND: usize = 512;
const LEVEL: u8 = 6;

/// `None` if the command is to go as it is. All but records do, since some hold secrets that only the leader encrypts.
pub fn pack_command(command: &Command) -> Option<ByteBuf> {
    let bytes = matches!(command, Command::Record(_)).then(|| COMMAND.encode(command))?;
    (bytes.len() >= LEAST_COMMAND).then(|| compress_to_vec(&bytes, LEVEL).into())
}

pub fn pack(value: &impl Serialize) -> ByteBuf {
    compress_to_vec(&WIRE.encode(value), LEVEL).into()
}

pub(super) fn malformed(error: impl std::fmt::Display) -> Refusal {
    Refusal::Invalid(format!("a compressed message is malformed: {error}"))
}

pub(super) fn inflate(packed: &[u8]) -> Result<Vec<u8>, Refusal> {
    decompress_to_vec_with_limit(packed, MAX_FRAME).map_err(malformed)
}

pub(super) fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Result<T, Refusal> {
    WIRE.decode(&inflate(packed)?).map_err(malformed)
}
