//! The content-addressed store.
//!
//! A blob has one hard link for each [`Pin`], at `JOB/DIGEST.FILE` or, for a result, `JOB/DIGEST.FILE.result`. The
//! names are the whole index, so no database has to agree with the disk. Tasks never see these files, only copies.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use apollo_shared::files::{Blob, BlobKind, Digest, Pin};
use apollo_shared::ids::{FileId, JobKey};
use apollo_shared::resources::Bytes;
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempPath};

/// Beyond this many files, one `syncfs` is cheaper than an `fsync` for each.
const MOST_FSYNCS: usize = 64;

/// A file's length and time of last write when its contents were known to be right. One that differs from that, or
/// that an earlier daemon left, perhaps in a power cut, is hashed again before it is used.
type Stamp = (u64, i64, i64);

fn stamp(meta: &Metadata) -> Stamp {
    (meta.len(), meta.mtime(), meta.mtime_nsec())
}

#[derive(Default)]
struct Index {
    /// A pin has two contents where this host both ran a duplicate and fetched what its twin made.
    by_pin: BTreeMap<(Pin, Digest), Option<Stamp>>,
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

    fn digests_of(&self, pin: Pin) -> Vec<Digest> {
        let from = self.by_pin.range((pin, Digest::default())..);
        from.take_while(|((other, _), _)| *other == pin).map(|(&(_, digest), _)| digest).collect()
    }

    fn of_job(&self, job: JobKey) -> Vec<(Pin, Digest)> {
        let from = self.by_pin.range((Pin { job, ..Pin::default() }, Digest::default())..);
        from.map(|(&key, _)| key).take_while(|(pin, _)| pin.job == job).collect()
    }

    fn insert(&mut self, pin: Pin, digest: Digest, stamp: Option<Stamp>) {
        self.by_pin.insert((pin, digest), stamp);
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
                    index.insert(pin, digest, None);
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
        self.open_sound(digest).map(|(file, ..)| file)
    }

    /// Drops any damaged copy that it comes across.
    fn open_sound(&self, digest: Digest) -> io::Result<(File, Pin, Stamp)> {
        let mut failure = "it is not in the host's store";
        loop {
            let (pin, known, opened) = {
                let index = self.index.lock();
                let pin =
                    index.pins_of(digest).next().ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, failure))?;
                (pin, index.by_pin.get(&(pin, digest)).copied().flatten(), File::open(self.path(pin, digest)))
            };
            match opened {
                Ok(mut file) => {
                    let found = stamp(&file.metadata()?);
                    if known == Some(found) {
                        return Ok((file, pin, found));
                    }
                    if Digest::from(blake3::Hasher::new().update_reader(&file)?.finalize()) == digest {
                        self.index.lock().by_pin.entry((pin, digest)).and_modify(|known| *known = Some(found));
                        return file.rewind().map(|()| (file, pin, found));
                    }
                    tracing::warn!(%digest, "dropped a damaged file from the store");
                    failure = "the stored copy is damaged: it has the wrong hash";
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            self.remove(&mut self.index.lock(), pin, digest);
        }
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
        if self.share(pin, digest) {
            return Ok(());
        }
        fs::set_permissions(from, Permissions::from_mode(0o600))?;
        self.place(pin, digest, stamp(&from.metadata()?), |to| fs::rename(from, to))
    }

    /// Pins contents that are already here. False if they are not.
    pub fn share(&self, pin: Pin, digest: Digest) -> bool {
        let Ok((_, other, stamp)) = self.open_sound(digest) else { return false };
        let is_pinned = self.index.lock().by_pin.contains_key(&(pin, digest));
        is_pinned || self.place(pin, digest, stamp, |to| fs::hard_link(self.path(other, digest), to)).is_ok()
    }

    fn place(&self, pin: Pin, digest: Digest, stamp: Stamp, put: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        let mut index = self.index.lock();
        // Only the newest result can be the accepted one, and nothing later would remove another.
        if pin.result {
            self.unpin_locked(&mut index, pin);
        }
        let to = self.path(pin, digest);
        put(&to).or_else(|_| fs::create_dir_all(self.folder(pin.job)).and_then(|()| put(&to)))?;
        index.insert(pin, digest, Some(stamp));
        Ok(())
    }

    pub fn unpin(&self, pins: impl IntoIterator<Item = Pin>) {
        pins.into_iter().for_each(|pin| self.unpin_locked(&mut self.index.lock(), pin));
    }

    fn unpin_locked(&self, index: &mut Index, pin: Pin) {
        index.digests_of(pin).into_iter().for_each(|digest| self.remove(index, pin, digest));
    }

    fn remove(&self, index: &mut Index, pin: Pin, digest: Digest) {
        index.by_pin.remove(&(pin, digest));
        index.by_digest.remove(&(digest, pin));
        index.spares.remove(&digest);
        let _ = fs::remove_file(self.path(pin, digest));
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
        if [false, true].iter().any(|&result| index.by_pin.contains_key(&(Pin { result, ..pin }, digest))) {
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
