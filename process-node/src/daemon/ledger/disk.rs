//! The ledger's one file: Raft's log and the records that it has been applied to. Only bytes and integers go in.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use apollo_job_manager::ledger::{self, LedgerError, Records, RecordsMut, Visitor};
use crossbeam::channel;
use redb::{
    Database, DatabaseError, Durability, ReadTransaction, ReadableDatabase, ReadableTable, StorageError, Table,
    TableDefinition, WriteTransaction,
};
use tokio::sync::oneshot;

type Key = &'static [u8];

/// Raft's entries, by index.
pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// Raft's own few values, by name.
pub(super) const RAFT: TableDefinition<&[u8], &[u8]> = TableDefinition::new("raft");
/// The state machine's.
pub(super) const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

const CACHE: usize = 16 << 20;
/// Raft has a write to its log and one to its state machine under way at most.
const WRITE_QUEUE: usize = 16;

type Write = Box<dyn FnOnce(&Database) + Send>;

#[derive(Clone)]
pub(super) struct Disk {
    database: Arc<Database>,
    writer: channel::Sender<Write>,
}

/// The file cannot be trusted, and never will be.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Damaged(pub String);

impl Disk {
    pub fn create<T>(path: &Path, fill: impl FnOnce(&WriteTransaction) -> Result<T>) -> Result<T> {
        let database = Database::builder().set_cache_size(CACHE).create(path)?;
        let write = database.begin_write()?;
        write.open_table(LOG)?;
        write.open_table(RAFT)?;
        write.open_table(RECORDS)?;
        let filled = fill(&write)?;
        write.commit()?;
        Ok(filled)
    }

    /// Checks every page first.
    pub fn open(path: &Path) -> Result<Self> {
        use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        let opened = std::panic::catch_unwind(|| {
            Database::builder().set_cache_size(CACHE).set_check_integrity_on_open(true).open(path)
        });
        let database = Arc::new(match opened.map_err(|_| Damaged("damaged".into()))? {
            Err(DatabaseError::Storage(StorageError::Io(error))) if error.kind() == NotFound => {
                Err(Damaged("missing".into()))?
            }
            Err(DatabaseError::Storage(StorageError::Io(error)))
                if matches!(error.kind(), InvalidData | UnexpectedEof) =>
            {
                Err(Damaged(format!("damaged ({error})")))?
            }
            Err(DatabaseError::Storage(StorageError::Corrupted(reason))) => {
                Err(Damaged(format!("damaged ({reason})")))?
            }
            opened => opened?,
        });
        let (writer, writes) = channel::bounded::<Write>(WRITE_QUEUE);
        let own = database.clone();
        std::thread::Builder::new()
            .name("ledger".into())
            .spawn(move || writes.into_iter().for_each(|write| write(&own)))?;
        Ok(Self { database, writer })
    }

    /// Commits what `change` does, or nothing. A durable commit makes all earlier ones durable too.
    pub async fn write<T: Send + 'static>(
        &self,
        durability: Durability,
        change: impl FnOnce(&WriteTransaction) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let commit = move |database: &Database| {
            let mut transaction = database.begin_write()?;
            transaction.set_durability(durability)?;
            // With one phase, damage to the last commit would pass for a crash during it, and a vote be forgotten.
            transaction.set_two_phase_commit(true);
            let value = change(&transaction)?;
            transaction.commit()?;
            Ok(value)
        };
        let queued = self.writer.try_send(Box::new(move |database| _ = done.send(commit(database))));
        queued.ok().context("the ledger's writer is not taking work")?;
        result.await.context("the ledger's writer has stopped")?
    }

    pub fn read(&self) -> Result<ReadTransaction> {
        Ok(self.database.begin_read()?)
    }
}

/// [`RECORDS`], as the state machine wants it.
pub(super) struct RecordTable<T>(pub T);

fn storage(error: redb::StorageError) -> LedgerError {
    LedgerError::Storage(error.to_string())
}

impl<T: ReadableTable<Key, Key>> Records for RecordTable<T> {
    fn get(&self, key: &[u8]) -> ledger::Result<Option<Vec<u8>>> {
        Ok(self.0.get(key).map_err(storage)?.map(|value| value.value().to_vec()))
    }

    fn scan(&self, from: &[u8], to: &[u8], visit: Visitor) -> ledger::Result<()> {
        for entry in self.0.range(from..=to).map_err(storage)? {
            if visit(entry.map_err(storage)?.1.value())? == ControlFlow::Break(()) {
                break;
            }
        }
        Ok(())
    }
}

impl RecordsMut for RecordTable<Table<'_, Key, Key>> {
    fn put(&mut self, key: &[u8], value: &[u8]) -> ledger::Result<()> {
        self.0.insert(key, value).map(drop).map_err(storage)
    }

    fn remove(&mut self, key: &[u8]) -> ledger::Result<()> {
        self.0.remove(key).map(drop).map_err(storage)
    }

    fn remove_range(&mut self, from: &[u8], to: &[u8], most: usize) -> ledger::Result<usize> {
        let keys = self.0.range(from..=to).map_err(storage)?.take(most).map(|entry| Ok(entry?.0.value().to_vec()));
        let keys = keys.collect::<Result<Vec<_>, _>>().map_err(storage)?;
        keys.iter().try_for_each(|key| self.remove(key)).map(|()| keys.len())
    }
}
