//! The ledger's state machine: what each command does to the records. It is deterministic, and knows neither Raft nor
//! the disk, which is behind [`Records`].

mod commands;
mod dependencies;
mod file_locations;
mod groups;
mod growth;
mod hosts;
mod keys;
mod members;
mod pools;
mod prune;
mod read;
mod revisions;
mod software;
mod summary;
#[cfg(test)]
pub(crate) mod tests;
mod updates;

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use apollo_shared::codec::CodecError;
use apollo_shared::model::ids::{HostId, JobId};
use apollo_shared::stored::record::{HostRecord, JobRecord};

pub use self::commands::{apply, recover};
pub use self::read::Reader;

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("the ledger's storage failed: {0}")]
    Storage(String),
    #[error("the ledger holds a record that cannot be read: {0}")]
    Record(#[from] CodecError),
}

pub type Result<T> = std::result::Result<T, LedgerError>;
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8]) -> Result<ControlFlow<()>>;

/// The state machine's storage: an ordered map from bytes to bytes.
pub trait Records {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>>;
    /// Visits the values from key `from` to key `to`, both included.
    fn scan(&self, from: &[u8], to: &[u8], visit: Visitor) -> Result<()>;
}

pub trait RecordsMut: Records {
    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()>;
    fn remove(&mut self, key: &[u8]) -> Result<()>;

    /// Puts keys in ascending order, between which no other key can exist. A database can do that faster than one by one.
    fn put_run(&mut self, run: &[(Vec<u8>, Vec<u8>)]) -> Result<()> {
        run.iter().try_for_each(|(key, value)| self.put(key, value))
    }

    /// Removes the first `most` keys from `from` to `to`, and returns how many it removed.
    fn remove_range(&mut self, from: &[u8], to: &[u8], most: usize) -> Result<usize>;
}

/// For running the ledger without a disk.
pub type MemoryRecords = BTreeMap<Vec<u8>, Vec<u8>>;

impl Records for MemoryRecords {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(Self::get(self, key).cloned())
    }

    fn scan(&self, from: &[u8], to: &[u8], visit: Visitor) -> Result<()> {
        for (_, value) in self.range(from.to_vec()..=to.to_vec()) {
            if visit(value)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

impl RecordsMut for MemoryRecords {
    fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.insert(key.to_vec(), value.to_vec());
        Ok(())
    }

    fn remove(&mut self, key: &[u8]) -> Result<()> {
        Self::remove(self, key);
        Ok(())
    }

    fn remove_range(&mut self, from: &[u8], to: &[u8], most: usize) -> Result<usize> {
        Ok(self.extract_if(from.to_vec()..=to.to_vec(), |_, _| true).take(most).count())
    }
}

/// A change to the records that hosts or clients are waiting to hear of.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "they are passed on at once")]
pub enum Change {
    Host(HostRecord),
    /// This host must act on the job: start its manager, stop it, or leave it to another host.
    Duty(HostId, JobRecord),
    Job(JobId),
}

/// Applies one command. Each kind of command adds its methods in a module of its own.
struct Writer<'a> {
    records: &'a mut dyn RecordsMut,
    changes: &'a mut Vec<Change>,
}
