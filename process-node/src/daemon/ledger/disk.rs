//! The ledger's one file: Raft's log and the records that it has been applied to. Only bytes and integers go in.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use apollo_job_manager::ledger::{self, LedgerError, Records, RecordsMut, Visitor};
use crossbeam::channel;
use redb::{
    Database, Durability, ReadTransaction, ReadableDatabase, ReadableTable, Table, TableDefinition, WriteTransaction,
};
use tokio::sync::oneshot;

type Key = &'static [u8];

/// Raft's entries, by index.
pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// Raft's own few values, by name.
pub(super) const RAFT: TableDefinition<&[u8], &[u8]> = TableDefinition::new("raft");
/// The state machine's.
pub(super) const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

const CACHE: usize = 4 << 20;
/// Raft has a write to its log and one to its state machine under way at most.
const WRITE_QUEUE: usize = 16;

type Write = Box<dyn FnOnce(&Database) + Send>;

#[derive(Clone)]
pub(super) struct Disk {
    database: Arc<Database>,
    writer: channel::Sender<Write>,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let database = Arc::new(Database::builder().set_cache_size(CACHE).create(path)?);
        let tables = database.begin_write()?;
        tables.open_table(LOG)?;
        tables.open_table(RAFT)?;
        tables.open_table(RECORDS)?;
        tables.commit()?;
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
}
