//! The environments that are installed on this host. Any can be installed again from its archive, so one that no attempt
//! holds may be dropped.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apollo_shared::model::files::Digest;
use apollo_shared::model::program::SoftwareId;
use apollo_shared::model::resources::Bytes;
use parking_lot::Mutex;

use super::Installed;
use crate::store::blobs::Store;

pub(crate) struct Shelf {
    dir: PathBuf,
    /// By their folders' names, each with when it was last seen in use. An attempt holds one by its `Arc`.
    installed: Mutex<HashMap<String, (Arc<Installed>, Instant)>>,
    /// The lock on each folder, for as long as that is being filled or removed.
    turns: Mutex<HashMap<String, Arc<Mutex<()>>>>,
}

impl Shelf {
    pub fn open(dir: PathBuf) -> Self {
        let mut installed = HashMap::new();
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            match Installed::open(&entry.path()).zip(entry.file_name().into_string().ok()) {
                Some((found, name)) => _ = installed.insert(name, (Arc::new(found), Instant::now())),
                None => Installed::remove(&entry.path()),
            }
        }
        Self { dir, installed: Mutex::new(installed), turns: Mutex::default() }
    }

    pub fn get(&self, id: SoftwareId) -> Option<Arc<Installed>> {
        let mut all = self.installed.lock();
        let (installed, used) = all.get_mut(&id.to_string())?;
        *used = Instant::now();
        Some(installed.clone())
    }

    fn in_turn<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        let turn = self.turns.lock().entry(name.into()).or_default().clone();
        let done = (turn.lock(), work()).1;
        drop(turn);
        self.turns.lock().retain(|_, turn| Arc::strong_count(turn) > 1);
        done
    }

    /// Blocks, unless the environment is there.
    pub fn install(&self, id: SoftwareId, archive: Digest, store: &Store) -> io::Result<Arc<Installed>> {
        let name = id.to_string();
        self.in_turn(&name, || {
            if let Some(installed) = self.get(id) {
                return Ok(installed);
            }
            let installed = Arc::new(Installed::install(id.kind, store.read(archive)?, &self.dir.join(&name))?);
            self.installed.lock().insert(name.clone(), (installed.clone(), Instant::now()));
            Ok(installed)
        })
    }

    pub fn usage(&self) -> Bytes {
        let mut all = self.installed.lock();
        all.values_mut().filter(|(it, _)| Arc::strong_count(it) > 1).for_each(|(_, used)| *used = Instant::now());
        all.values().fold(Bytes::ZERO, |sum, (installed, _)| sum + installed.size)
    }

    /// Drops the environment that has been idle the longest. False if none has been for `least`.
    pub fn drop_one(&self, least: Duration) -> bool {
        let is_idle = |(it, used): &(Arc<Installed>, Instant)| Arc::strong_count(it) == 1 && used.elapsed() >= least;
        let all = self.installed.lock();
        let oldest = all.iter().filter(|(_, entry)| is_idle(entry)).min_by_key(|(_, entry)| entry.1);
        let Some(name) = oldest.map(|(name, _)| name.clone()) else { return false };
        drop(all);
        self.in_turn(&name, || {
            let is_taken_out =
                self.installed.lock().extract_if(|own, entry| *own == name && is_idle(entry)).count() > 0;
            if is_taken_out {
                Installed::remove(&self.dir.join(&name));
            }
        });
        true
    }
}
