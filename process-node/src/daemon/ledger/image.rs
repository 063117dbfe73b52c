//! The ledger's records as one stream of bytes: a snapshot on its way to another copy, or a backup.
//!
//! It is a line that names it, the version of the stored format, each key and value after its 32-bit little-endian
//! length, an empty key, and the BLAKE3 hash of all that.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use apollo_shared::codec::{MAX_FRAME, STORED};
use redb::{ReadTransaction, ReadableTable};

use super::disk::RECORDS;

const TITLE: &[u8; 14] = b"apollo ledger\n";

/// Gives a file with no name, to be read from its start.
pub(super) fn spool(from: &ReadTransaction, scratch: &Path) -> Result<File> {
    let (mut out, mut hasher) = (BufWriter::new(tempfile::tempfile_in(scratch)?), blake3::Hasher::new());
    let mut write =
        |parts: &[&[u8]]| parts.iter().try_for_each(|part| out.write_all(part).map(|()| _ = hasher.update(part)));
    write(&[TITLE, &STORED.encode(&())])?;
    for record in from.open_table(RECORDS)?.iter()? {
        let (key, value) = record?;
        [key.value(), value.value()]
            .iter()
            .try_for_each(|bytes| write(&[&(bytes.len() as u32).to_le_bytes(), bytes]))?;
    }
    write(&[&[0; 4]])?;
    out.write_all(hasher.finalize().as_bytes())?;
    let mut file = out.into_inner()?;
    file.rewind()?;
    Ok(file)
}

/// What `visit` has been given counts only if this succeeds.
pub(super) fn read(from: impl Read, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
    let (mut from, mut hasher) = (BufReader::new(from), blake3::Hasher::new());
    let mut take = |length: usize| -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        from.by_ref().take(length.min(MAX_FRAME) as u64).read_to_end(&mut bytes)?;
        ensure!(bytes.len() == length, "it is damaged or cut short");
        hasher.update(&bytes);
        Ok(bytes)
    };
    ensure!(take(TITLE.len()).is_ok_and(|title| title == TITLE), "it is not a backup of Apollo's ledger");
    STORED.decode::<()>(&take(1)?)?;
    let mut field = || -> Result<_> {
        let length = u32::from_le_bytes(take(4)?.as_slice().try_into()?);
        take(length as usize)
    };
    while let key = field()?
        && !key.is_empty()
    {
        visit(&key, &field()?)?;
    }
    let mut hash = Vec::new();
    from.take(blake3::OUT_LEN as u64 + 1).read_to_end(&mut hash).context("cannot read its end")?;
    ensure!(hasher.finalize() == *hash, "it is damaged: its checksum is wrong");
    Ok(())
}

pub fn check(image: impl Read) -> Result<()> {
    read(image, |_, _| Ok(()))
}
