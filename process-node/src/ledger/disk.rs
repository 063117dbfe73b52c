//! The ledger's database file, with Raft's log and the records that result from it. It holds only bytes and integers.

use std::fs::{self, File};
use std::io;
use std::ops::{Bound, ControlFlow};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use apollo_shared::codec::ledger_versions;
use crossbeam::channel::{self, RecvTimeoutError};
use redb::{
    Database, DatabaseError, Durability, ReadTransaction, ReadableDatabase, ReadableTable, StorageError, Table,
    TableDefinition, WriteTransaction,
};
use tokio::sync::oneshot;

use super::state::{self, LedgerError, Records, RecordsMut, Visitor};

type Key = &'static [u8];

/// Raft's log entries, by index.
pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// Raft's other state, such as its vote, by name.
pub(super) const RAFT: TableDefinition<&[u8], &[u8]> = TableDefinition::new("raft");
/// The key in [`RAFT`] that lists each kind of record in the file, with its format version.
pub(super) const VERSIONS: &[u8] = b"versions";
/// The records of the state machine.
pub(super) const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

const CACHE: usize = 8 << 20;
/// Raft has at most two writes under way: one to its log and one to its state machine.
const WRITE_QUEUE: usize = 16;
/// A run of fewer adjacent keys than this is inserted key by key, without a cursor.
const LEAST_RUN: usize = 8;

/// A [`Commit::Synced`] is sealed once no other commit has followed it for this long.
const SEALING_DELAY: Duration = Duration::from_millis(50);

type Write = (Commit, Box<dyn FnOnce(&Database) + Send>);

/// How durable a commit is once it has returned. It makes all earlier commits as durable.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Commit {
    Unsynced,
    /// Survives a crash. Until a later sync, damage to it looks like a crash during the commit, and is not reported.
    Synced,
    /// Survives a crash, and damage to it is reported. That takes a second sync.
    Sealed,
}

impl Commit {
    fn make<T>(self, database: &Database, change: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        let mut transaction = database.begin_write()?;
        transaction.set_durability(if self == Self::Unsynced { Durability::None } else { Durability::Immediate })?;
        transaction.set_two_phase_commit(self == Self::Sealed);
        let value = change(&transaction)?;
        transaction.commit()?;
        Ok(value)
    }
}

fn write_in_turn(database: &Database, writes: &channel::Receiver<Write>) {
    let mut seal_at = None;
    loop {
        match seal_at.map_or_else(|| writes.recv().map_err(Into::into), |at| writes.recv_deadline(at)) {
            Ok((commit, write)) => {
                write(database);
                if commit != Commit::Unsynced {
                    seal_at = (commit == Commit::Synced).then(|| Instant::now() + SEALING_DELAY);
                }
            }
            Err(RecvTimeoutError::Timeout) => {
                // A failure can be ignored here, because the next write would fail too, and report it.
                let _ = Commit::Synced.make(database, |_| Ok(()));
                seal_at = None;
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[derive(Clone)]
pub(super) struct LedgerDb {
    database: Arc<Database>,
    writer: channel::Sender<Write>,
}

/// The ledger's file is missing or corrupt, so that opening it again would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Damaged(pub String);

impl Damaged {
    pub fn entry(index: u64, why: impl std::fmt::Display) -> Self {
        Self(format!("damaged (entry {index} of its log cannot be read: {why})"))
    }
}

impl LedgerDb {
    pub fn create<T>(path: &Path, fill: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        let database = Database::builder().set_cache_size(CACHE).create(path)?;
        let write = database.begin_write()?;
        write.open_table(LOG)?;
        write.open_table(RAFT)?.insert(VERSIONS, ledger_versions().as_slice())?;
        write.open_table(RECORDS)?;
        let filled = fill(&write)?;
        write.commit()?;
        Ok(filled)
    }

    /// Opens the file and checks every page. Fails with [`Damaged`] if it is missing or corrupt.
    pub fn open_database(path: &Path) -> Result<Database> {
        use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        let opened = std::panic::catch_unwind(|| {
            Database::builder().set_cache_size(CACHE).set_check_integrity_on_open(true).open(path)
        });
        let why = match opened {
            Err(_) => "damaged".into(),
            Ok(Err(DatabaseError::Storage(error))) => match error {
                StorageError::Io(io) if io.kind() == NotFound => "missing".into(),
                StorageError::Io(io) if matches!(io.kind(), InvalidData | UnexpectedEof) => format!("damaged ({io})"),
                StorageError::Corrupted(reason) => format!("damaged ({reason})"),
                other => return Err(DatabaseError::Storage(other).into()),
            },
            Ok(opened) => return Ok(opened?),
        };
        Err(Damaged(why).into())
    }

    pub fn new(database: Database) -> Result<Self> {
        let database = Arc::new(database);
        let (writer, writes) = channel::bounded::<Write>(WRITE_QUEUE);
        let own = database.clone();
        std::thread::Builder::new().name("ledger".into()).spawn(move || write_in_turn(&own, &writes))?;
        Ok(Self { database, writer })
    }

    /// Runs `change` on the writer's thread, and commits it unless it fails.
    pub async fn write<T: Send + 'static>(
        &self,
        commit: Commit,
        change: impl FnOnce(&WriteTransaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let queued =
            self.writer.try_send((commit, Box::new(move |database| _ = done.send(commit.make(database, change)))));
        queued.ok().context("the ledger's writer is not taking work")?;
        result.await.context("the ledger's writer has stopped")?
    }

    /// Seals the last commit now, for a process that is about to exit and cannot wait for [`SEALING_DELAY`].
    pub async fn seal(&self) -> Result<()> {
        self.write(Commit::Sealed, |_| Ok(())).await
    }

    pub fn read(&self) -> Result<ReadTransaction> {
        Ok(self.database.begin_read()?)
    }
}

/// Adapts the [`RECORDS`] table to the state machine's traits.
pub(super) struct RecordTable<T>(pub T);

fn storage(error: impl std::fmt::Display) -> LedgerError {
    LedgerError::Storage(error.to_string())
}

impl<T: ReadableTable<Key, Key>> Records for RecordTable<T> {
    fn get(&self, key: &[u8]) -> state::Result<Option<Vec<u8>>> {
        Ok(self.0.get(key).map_err(storage)?.map(|value| value.value().to_vec()))
    }

    fn scan(&self, from: &[u8], to: &[u8], visit: Visitor) -> state::Result<()> {
        for entry in self.0.range(from..=to).map_err(storage)? {
            if visit(entry.map_err(storage)?.1.value())? == ControlFlow::Break(()) {
                break;
            }
        }
        Ok(())
    }
}

impl RecordsMut for RecordTable<Table<'_, Key, Key>> {
    fn put(&mut self, key: &[u8], value: &[u8]) -> state::Result<()> {
        self.0.insert(key, value).map(drop).map_err(storage)
    }

    fn put_run(&mut self, run: &[(Vec<u8>, Vec<u8>)]) -> state::Result<()> {
        let ([(first, _), .., (last, _)], true) = (run, run.len() >= LEAST_RUN) else {
            return run.iter().try_for_each(|(key, value)| self.put(key, value));
        };
        self.0.retain_in(first.as_slice()..=last.as_slice(), |_, _| false).map_err(storage)?;
        let mut cursor = self.0.lower_bound_mut(Bound::Included(first.as_slice())).map_err(storage)?;
        for (key, value) in run {
            cursor.insert_before(key.as_slice(), value.as_slice()).map_err(storage)?;
        }
        cursor.close().map_err(storage)
    }

    fn remove(&mut self, key: &[u8]) -> state::Result<()> {
        self.0.remove(key).map(drop).map_err(storage)
    }

    fn remove_range(&mut self, from: &[u8], to: &[u8], most: usize) -> state::Result<usize> {
        let keys = self.0.range(from..=to).map_err(storage)?.take(most).map(|entry| Ok(entry?.0.value().to_vec()));
        let keys = keys.collect::<Result<Vec<_>, StorageError>>().map_err(storage)?;
        keys.iter().try_for_each(|key| self.remove(key)).map(|()| keys.len())
    }
}

/// Builds a new file beside `path` and renames it, so that it appears whole or not at all. `make_way` runs in between.
pub(super) fn build<T>(
    path: &Path,
    fill: impl FnOnce(&WriteTransaction) -> Result<T>,
    make_way: impl FnOnce() -> io::Result<()>,
) -> Result<T> {
    let new = path.with_extension("new");
    let _ = fs::remove_file(&new);
    let filled = LedgerDb::create(&new, fill).inspect_err(|_| _ = fs::remove_file(&new))?;
    make_way()?;
    fs::rename(&new, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()?;
    Ok(filled)
}

pub(super) fn set_aside(path: &Path, why: &str) -> io::Result<()> {
    if path.exists() { fs::rename(path, path.with_extension(why)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    const ENTRY: &[u8] = b"an entry that was acknowledged";

    async fn disk_with_an_entry(path: &Path) -> LedgerDb {
        LedgerDb::create(path, |_| Ok(())).unwrap();
        let disk = LedgerDb::new(LedgerDb::open_database(path).unwrap()).unwrap();
        disk.write(Commit::Synced, |write| Ok(write.open_table(LOG)?.insert(1, ENTRY).map(drop)?)).await.unwrap();
        disk
    }

    /// Damages a copy of the file, as a crash at this moment would leave it, and opens that copy.
    fn damage_to_the_entry_is_reported(path: &Path) -> bool {
        let (mut bytes, copy) = (std::fs::read(path).unwrap(), tempfile::NamedTempFile::new().unwrap());
        let at = bytes.windows(ENTRY.len()).position(|window| window == ENTRY).unwrap();
        bytes[at] ^= 1;
        std::fs::write(&copy, bytes).unwrap();
        LedgerDb::open_database(copy.path()).is_err_and(|error| error.is::<Damaged>())
    }

    #[tokio::test]
    async fn the_last_entry_is_sealed_after_a_pause() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ledger");
        let _disk = disk_with_an_entry(&path).await;
        assert!((0..200).any(|_| {
            std::thread::sleep(SEALING_DELAY);
            damage_to_the_entry_is_reported(&path)
        }));
    }

    #[tokio::test]
    async fn the_last_entry_is_sealed_when_asked() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ledger");
        let disk = disk_with_an_entry(&path).await;
        disk.seal().await.unwrap();
        assert!(damage_to_the_entry_is_reported(&path));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(16))]
        #[test]
        fn a_run_is_put_as_its_keys_would_be_one_by_one(runs in prop::collection::vec((0..200u16, 0..60u16), 1..12)) {
            let dir = tempfile::tempdir().unwrap();
            LedgerDb::create(&dir.path().join("ledger"), |write| {
                let (mut table, mut model) = (RecordTable(write.open_table(RECORDS)?), BTreeMap::new());
                for (round, (first, length)) in runs.into_iter().enumerate() {
                    let entry = |key: u16| (key.to_be_bytes().to_vec(), vec![round as u8; 100 + round]);
                    let run = Vec::from_iter((first..first + length).map(entry));
                    table.put_run(&run)?;
                    model.extend(run);
                }
                let stored = table.0.iter()?.map(|entry| entry.unwrap());
                let stored = stored.map(|(key, value)| (key.value().to_vec(), value.value().to_vec()));
                assert_eq!(BTreeMap::from_iter(stored), model);
                Ok(())
            })
            .unwrap();
        }
    }
}
