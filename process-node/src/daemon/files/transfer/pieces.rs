//! A large blob as pieces, which may come in any order.
//!
//! BLAKE3 is a tree, and each piece is one of its subtrees. So a piece is hashed as it comes, and never read again.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use apollo_shared::model::files::{Blob, Digest, Pin};
use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::CHUNK;
use blake3::hazmat::{ChainingValue, HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root};
use parking_lot::Mutex;

use super::not_whole;
use crate::store::blobs::{Incoming, Store};

/// Larger pieces would save requests. But the allocator gives large buffers back to the system at once, and having their
/// pages cleared again costs more.
pub(super) const LENGTH: u64 = CHUNK as u64;

pub(super) fn count(size: Bytes) -> u64 {
    size.0.div_ceil(LENGTH)
}

/// It is empty for a piece beyond the end.
pub(super) fn range(size: Bytes, index: u64) -> Range<u64> {
    let start = index.saturating_mul(LENGTH).min(size.0);
    start..start.saturating_add(LENGTH).min(size.0)
}

/// The hashes of the two subtrees above two or more pieces.
fn halves(hashes: &[ChainingValue]) -> [ChainingValue; 2] {
    let (left, right) = hashes.split_at(hashes.len().next_power_of_two() / 2);
    [left, right].map(|part| match part {
        [one] => *one,
        _ => {
            let [left, right] = halves(part);
            merge_subtrees_non_root(&left, &right, Mode::Hash)
        }
    })
}

fn digest_of(hashes: &[ChainingValue]) -> Digest {
    let [left, right] = halves(hashes);
    merge_subtrees_root(&left, &right, Mode::Hash).into()
}

fn hash_of(offset: u64, piece: &[u8]) -> ChainingValue {
    blake3::Hasher::new().set_input_offset(offset).update(piece).finalize_non_root()
}

/// A blob of at least two pieces that is being put together. All its methods block.
pub(super) struct Assembly {
    blob: Blob,
    incoming: Incoming,
    pub file: Arc<File>,
    /// The hash of each piece that has been written. Its lock is held while one is, as the file system would do anyway.
    hashes: Mutex<Vec<Option<ChainingValue>>>,
}

impl Assembly {
    pub fn new(store: &Store, blob: Blob) -> io::Result<Self> {
        let incoming = store.incoming()?;
        Ok(Self { blob, file: Arc::new(incoming.file()?), incoming, hashes: Mutex::default() })
    }

    /// A piece that has come before is left out, or the file could differ from what was hashed.
    pub fn add(&self, index: u64, piece: &[u8]) -> io::Result<()> {
        let Range { start, end } = range(self.blob.size, index);
        if piece.is_empty() || piece.len() as u64 != end - start {
            return Err(not_whole());
        }
        let hash = if self.blob.digest.is_name() { ChainingValue::default() } else { hash_of(start, piece) };
        let (mut hashes, index) = (self.hashes.lock(), index as usize);
        if hashes.len() <= index {
            hashes.resize(index + 1, None);
        }
        if hashes[index].is_none() {
            self.file.write_all_at(piece, start)?;
            hashes[index] = Some(hash);
        }
        Ok(())
    }

    /// Puts the blob in the store, if all of it has come and is right.
    pub fn keep(&self, store: &Store, pin: Pin) -> io::Result<()> {
        let hashes = Vec::from_iter(self.hashes.lock().iter().flatten().copied());
        let is_whole = hashes.len() as u64 == count(self.blob.size) && self.blob.is(digest_of(&hashes), self.blob.size);
        if is_whole { store.commit_as(&self.incoming, pin, self.blob).map(drop) } else { Err(not_whole()) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn pieces_in_any_order_make_the_blob_and_a_wrong_one_is_found(length in CHUNK + 1..12 * CHUNK, seed: u64, is_spoilt: bool) {
            let (dir, mut rng, mut bytes) = (tempfile::tempdir()?, fastrand::Rng::with_seed(seed), vec![0; length]);
            let store = Store::open(dir.path().join("store"), dir.path().into(), None)?;
            rng.fill(&mut bytes);
            let blob = Blob { digest: blake3::hash(&bytes).into(), size: Bytes(length as u64), ..Blob::default() };
            let (assembly, mut order) = (Assembly::new(&store, blob)?, Vec::from_iter(0..count(blob.size)));
            rng.shuffle(&mut order);
            bytes[rng.usize(..length)] ^= u8::from(is_spoilt);
            for index in order {
                prop_assert!(assembly.keep(&store, Pin::default()).is_err());
                let Range { start, end } = range(blob.size, index);
                assembly.add(index, &bytes[start as usize..end as usize])?;
                assembly.add(index, &vec![0; (end - start) as usize])?;
            }
            prop_assert!(assembly.add(u64::MAX, &[]).is_err() && assembly.add(0, &[1]).is_err());
            prop_assert_eq!(assembly.keep(&store, Pin::default()).is_err(), is_spoilt);
            let mut stored = Vec::new();
            prop_assert!(is_spoilt || (store.read(blob.digest)?.read_to_end(&mut stored).is_ok() && stored == bytes));
        }
    }
}
