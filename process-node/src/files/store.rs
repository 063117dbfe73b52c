//! The content-addressed store.
//!
//! A blob has one hard link for each [`Pin`], at `JOB/DIGEST.FILE` or, for a result, `JOB/DIGEST.FILE.result`. The
//! names are the whole index, so no database has to agree with the disk. Tasks never see these files, only copies.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use apollo_shared::files::{Blob, BlobKind, Digest, Pin};
use apollo_shared::ids::{FileId, JobKey};
use apollo_shared::resources::Bytes;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempPath};

/// Beyond this many files, one `syncfs` is cheaper than an `fsync` for each.
const MOST_FSYNCS: usize = 64;

#[derive(Default)]
struct Index {
    by_pin: BTreeMap<Pin, Digest>,
    by_digest: BTreeSet<(Digest, Pin)>,
    /// Copies that a task has had and left unchanged, for the next task to have.
    spares: BTreeMap<Digest, Vec<TempPath>>,
}

impl Index {
    fn pins_of(&self, digest: Digest) -> impl Iterator<Item = Pin> {
        self.by_digest
            .range((digest, Pin::default())..)
            .take_while(move |(other, _)| *other == digest)
            .map(|&(_, pin)| pin)
    }

    fn of_job(&self, job: JobKey) -> Vec<(Pin, Digest)> {
        let from = self.by_pin.range(Pin { job, ..Pin::default() }..);
        from.take_while(|(pin, _)| pin.job == job).map(|(&pin, &digest)| (pin, digest)).collect()
    }

    fn insert(&mut self, pin: Pin, digest: Digest) {
        self.by_pin.insert(pin, digest);
        self.by_digest.insert((digest, pin));
    }
}

pub struct Store {
    root: PathBuf,
    /// For files that are not whole yet. It is on the same file system.
    scratch: PathBuf,
    index: Mutex<Index>,
}

/// A blob that is being written.
pub struct Incoming {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Incoming {
    pub fn blob(&self, kind: BlobKind) -> Blob {
        Blob { digest: self.hasher.finalize().into(), size: Bytes(self.hasher.count()), kind }
    }
}

impl Write for Incoming {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Store {
    pub fn open(root: PathBuf, scratch: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&root)?;
        let mut index = Index::default();
        for folder in fs::read_dir(&root)? {
            let folder = folder?;
            let Some(job) = folder.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok()) else {
                continue;
            };
            for file in fs::read_dir(folder.path())? {
                if let Some((pin, digest)) = file?.file_name().to_str().and_then(|name| parse_name(JobKey(job), name)) {
                    index.insert(pin, digest);
                }
            }
        }
        Ok(Self { root, scratch, index: Mutex::new(index) })
    }

    fn folder(&self, job: JobKey) -> PathBuf {
        self.root.join(format!("{:016x}", job.0))
    }

    fn path(&self, pin: Pin, digest: Digest) -> PathBuf {
        self.folder(pin.job).join(format!("{digest}.{:x}{}", pin.file.0, if pin.result { ".result" } else { "" }))
    }

    pub fn read(&self, digest: Digest) -> io::Result<File> {
        let index = self.index.lock();
        let found = index.pins_of(digest).find_map(|pin| File::open(self.path(pin, digest)).ok());
        found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "it is not in the host's store"))
    }

    pub fn incoming(&self) -> io::Result<Incoming> {
        Ok(Incoming { file: NamedTempFile::new_in(&self.scratch)?, hasher: blake3::Hasher::new() })
    }

    pub fn commit(&self, incoming: Incoming, pin: Pin, kind: BlobKind) -> io::Result<Blob> {
        let blob = incoming.blob(kind);
        self.adopt(incoming.file.path(), pin, blob.digest).map(|()| blob)
    }

    /// Takes over a file that nothing else links to or writes to. It may be left where it is, as a duplicate.
    pub fn adopt(&self, from: &Path, pin: Pin, digest: Digest) -> io::Result<()> {
        let mut index = self.index.lock();
        if !self.share_locked(&mut index, pin, digest) {
            fs::set_permissions(from, Permissions::from_mode(0o600))?;
            self.place(&mut index, pin, digest, |to| fs::rename(from, to))?;
        }
        Ok(())
    }

    /// Pins contents that are already here. False if they are not.
    pub fn share(&self, pin: Pin, digest: Digest) -> bool {
        self.share_locked(&mut self.index.lock(), pin, digest)
    }

    fn share_locked(&self, index: &mut Index, pin: Pin, digest: Digest) -> bool {
        if index.by_pin.get(&pin) == Some(&digest) {
            return self.path(pin, digest).exists();
        }
        let Some(from) = index.pins_of(digest).next().map(|other| self.path(other, digest)) else { return false };
        self.place(index, pin, digest, |to| fs::hard_link(&from, to)).is_ok()
    }

    fn place(
        &self,
        index: &mut Index,
        pin: Pin,
        digest: Digest,
        put: impl Fn(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        self.unpin_locked(index, pin);
        let to = self.path(pin, digest);
        put(&to).or_else(|_| fs::create_dir_all(self.folder(pin.job)).and_then(|()| put(&to)))?;
        index.insert(pin, digest);
        Ok(())
    }

    pub fn unpin(&self, pins: impl IntoIterator<Item = Pin>) {
        pins.into_iter().for_each(|pin| self.unpin_locked(&mut self.index.lock(), pin));
    }

    fn unpin_locked(&self, index: &mut Index, pin: Pin) {
        if let Some(digest) = index.by_pin.remove(&pin) {
            index.by_digest.remove(&(digest, pin));
            index.spares.remove(&digest);
            let _ = fs::remove_file(self.path(pin, digest));
        }
    }

    /// A job is over. With `purge`, only its results stay.
    pub fn close(&self, job: JobKey, purge: bool) {
        let files = self.index.lock().of_job(job);
        self.unpin(files.iter().map(|&(pin, _)| pin).filter(|pin| purge && !pin.result));
        let mut index = self.index.lock();
        files.iter().for_each(|(_, digest)| _ = index.spares.remove(digest));
        if !files.is_empty() || purge {
            let _ = fs::remove_dir(self.folder(job));
        }
    }

    /// Makes a job's files durable: its results, or with `all` the others too.
    pub fn sync(&self, job: JobKey, all: bool) -> io::Result<()> {
        let mut files = self.index.lock().of_job(job);
        files.retain(|(pin, _)| all || pin.result);
        if files.len() > MOST_FSYNCS {
            return Ok(rustix::fs::syncfs(File::open(&self.root)?)?);
        }
        let folders = [self.folder(job), self.root.clone()].into_iter().filter(|_| !files.is_empty());
        files
            .iter()
            .map(|&(pin, digest)| self.path(pin, digest))
            .chain(folders)
            .try_for_each(|path| File::open(path)?.sync_all())
    }

    /// Moves a spare copy to `to`, if there is one.
    pub fn take_spare(&self, digest: Digest, to: &Path) -> bool {
        let spare = self.index.lock().spares.get_mut(&digest).and_then(Vec::pop);
        spare.is_some_and(|spare| spare.persist(to).is_ok())
    }

    /// Keeps a copy that is known to be unchanged, for as long as its job wants the contents.
    pub fn give_spare(&self, pin: Pin, digest: Digest, from: &Path) -> io::Result<()> {
        // To a name that is not taken: ext4 writes a file out at once when it is renamed over another.
        let spare = tempfile::Builder::new().rand_bytes(16).make_in(&self.scratch, |to| fs::rename(from, to))?;
        let spare = spare.into_temp_path();
        let mut index = self.index.lock();
        if [false, true].iter().any(|&result| index.by_pin.contains_key(&Pin { result, ..pin })) {
            index.spares.entry(digest).or_default().push(spare);
        }
        Ok(())
    }
}

fn parse_name(job: JobKey, name: &str) -> Option<(Pin, Digest)> {
    let (name, result) = name.strip_suffix(".result").map_or((name, false), |name| (name, true));
    let (digest, file) = name.split_once('.')?;
    Some((Pin { job, file: FileId(u64::from_str_radix(file, 16).ok()?), result }, Digest::from_hex(digest)?))
}
