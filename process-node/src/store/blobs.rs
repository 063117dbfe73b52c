//! The content-addressed store.
//!
//! A blob has one hard link for each [`Pin`], at `JOB/DIGEST.FILE` or, for a result, `JOB/DIGEST.FILE.result`. The
//! names are the whole index, so no database has to agree with the disk. Commands get copies of these files, and Python
//! maps them privately.
//!
//! A file that no task needs any more goes to the [`cache`], as a pin of its own kind. A job that takes many
//! stored files at once has [`borrowed`] pins for them.

mod borrowed;
mod cache;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use apollo_shared::model::files::{Blob, BlobKind, Digest, Pin};
use apollo_shared::model::ids::{FileId, HostId, JobKey};
use apollo_shared::model::resources::Bytes;
use apollo_shared::wire::peer::message::{Absent, Work};
use parking_lot::Mutex;
use tempfile::{NamedTempFile, TempPath};

pub(crate) use self::cache::cache_pin;

/// Beyond this many files, one `syncfs` is cheaper than an `fsync` for each.
const MOST_FSYNCS: usize = 64;
const LARGEST_RESERVE: Bytes = Bytes::mib(256);

/// A file's length and modification time when its hash was last known to be right. A file that differs from this is
/// hashed again before use, as is one left by an earlier daemon, which may have lost power.
type Verified = (u64, i64, i64);

fn stamp(meta: &Metadata) -> Verified {
    (meta.len(), meta.mtime(), meta.mtime_nsec())
}

#[derive(Default)]
struct Index {
    /// A pin has two digests if this host ran one attempt of a task, and also fetched the output of a duplicate attempt.
    by_pin: BTreeMap<(Pin, Digest), Option<Verified>>,
    by_digest: BTreeSet<(Digest, Pin)>,
    borrowed: BTreeSet<(Pin, Digest)>,
    /// Copies of blobs that a task has left unchanged, which the next task can take without copying.
    spares: BTreeMap<Digest, Vec<TempPath>>,
    /// The size of each distinct blob of each job. `usage` has their sum, for each job that has a folder.
    sizes: BTreeMap<(JobKey, Digest), Bytes>,
    usage: BTreeMap<JobKey, Bytes>,
    /// The job that has each blob in its cache, the blob's size, and each job's sum of those.
    cached: BTreeMap<Digest, (JobKey, Bytes)>,
    cache_usage: BTreeMap<JobKey, Bytes>,
    /// How many uploads are under way for each job. See [`Hold`].
    holds: BTreeMap<JobKey, usize>,
}

impl Index {
    fn pins_of(&self, digest: Digest) -> impl Iterator<Item = Pin> {
        let from = self.by_digest.range((digest, Pin::default())..);
        from.take_while(move |(other, _)| *other == digest).map(|&(_, pin)| pin)
    }

    fn digests_of(&self, pin: Pin) -> Vec<Digest> {
        let from = self.by_pin.range((pin, Digest::default())..);
        from.take_while(|((other, _), _)| *other == pin).map(|(&(_, digest), _)| digest).collect()
    }

    fn of_job(&self, job: JobKey) -> Vec<(Pin, Digest)> {
        let from = self.by_pin.range((Pin { job, ..Pin::default() }, Digest::default())..);
        from.map(|(&key, _)| key).take_while(|(pin, _)| pin.job == job).collect()
    }

    fn size_of(&self, pin: Pin, digest: Digest) -> Option<Bytes> {
        self.sizes.get(&(pin.job, digest)).or(self.cached.get(&digest).map(|(_, size)| size)).copied()
    }

    /// False if the pin was borrowed, and so has no link to remove.
    fn remove(&mut self, pin: Pin, digest: Digest) -> bool {
        self.by_pin.remove(&(pin, digest));
        self.by_digest.remove(&(digest, pin));
        self.spares.remove(&digest);
        if pin.file == FileId::CACHED {
            self.count_out_of_cache(pin.job, digest);
        } else if !self.is_needed_by(pin.job, digest)
            && let Some(size) = self.sizes.remove(&(pin.job, digest))
        {
            self.usage.entry(pin.job).and_modify(|usage| *usage = *usage - size);
        }
        !self.borrowed.remove(&(pin, digest))
    }

    /// Whether the job has the blob pinned, other than in its cache.
    fn is_needed_by(&self, job: JobKey, digest: Digest) -> bool {
        let from = self.by_digest.range((digest, Pin { job, ..Pin::default() })..);
        from.take_while(|(other, pin)| (*other, pin.job) == (digest, job)).any(|(_, pin)| pin.file != FileId::CACHED)
    }

    fn insert(&mut self, pin: Pin, digest: Digest, size: Bytes, stamp: Option<Verified>) {
        if pin.file == FileId::CACHED {
            self.count_into_cache(pin.job, digest, size);
        } else if self.sizes.insert((pin.job, digest), size).is_none() {
            *self.usage.entry(pin.job).or_default() += size;
        }
        self.by_pin.insert((pin, digest), stamp);
        self.by_digest.insert((digest, pin));
    }
}

/// The free space on the store's file system.
#[derive(Clone, Copy)]
pub(crate) struct Space {
    pub free: Bytes,
    /// What should be left free for the ledger and for running tasks.
    pub reserve: Bytes,
}

pub(crate) struct Store {
    root: PathBuf,
    /// A directory on the same file system, for files that are still being written.
    scratch: PathBuf,
    budget: Bytes,
    index: Mutex<Index>,
}

/// Keeps a job's files from being garbage-collected while they are uploaded, when the ledger may not know the job yet.
pub(crate) struct Hold(Arc<Store>, JobKey);

impl Hold {
    pub fn job(&self) -> JobKey {
        self.1
    }

    pub fn release(self, is_unwanted: bool) {
        if is_unwanted && self.0.index.lock().holds.get(&self.1) == Some(&1) {
            self.0.drop_job(self.1);
        } else if let Ok(folder) = File::open(self.0.folder(self.1)) {
            let _ = folder.set_modified(SystemTime::now());
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let holds = &mut self.0.index.lock().holds;
        if let Some(others @ 1..) = holds.remove(&self.1).map(|count| count - 1) {
            holds.insert(self.1, others);
        }
    }
}

/// A blob that is being written.
pub(crate) struct Incoming {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Incoming {
    /// Shares the file's position, so it must be used only at given offsets. What is written to it is not hashed.
    pub fn file(&self) -> io::Result<File> {
        self.file.as_file().try_clone()
    }

    pub fn blob(&self, kind: BlobKind) -> Blob {
        Blob { digest: self.hasher.finalize().into(), size: Bytes(self.hasher.count()), kind, ..Blob::default() }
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
    pub fn open(root: PathBuf, scratch: PathBuf, budget: Option<Bytes>) -> io::Result<Self> {
        fs::create_dir_all(&root)?;
        let mut index = Index::default();
        for folder in fs::read_dir(&root)? {
            let folder = folder?;
            let Some(job) = folder.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok()) else {
                continue;
            };
            index.usage.insert(JobKey(job), Bytes::ZERO);
            for file in fs::read_dir(folder.path())? {
                let file = file?;
                if let Some((pin, digest)) = file.file_name().to_str().and_then(|name| parse_name(JobKey(job), name)) {
                    index.insert(pin, digest, Bytes(file.metadata()?.len()), None);
                }
            }
        }
        let disk = rustix::fs::statvfs(&root)?;
        // Some file systems do not say how large they are.
        let half = Some(disk.f_blocks.saturating_mul(disk.f_frsize) / 2).filter(|&half| half > 0).unwrap_or(u64::MAX);
        let jobs = Vec::from_iter(index.usage.keys().copied());
        let store = Self { root, scratch, budget: budget.unwrap_or(Bytes(half)), index: Mutex::new(index) };
        jobs.into_iter().for_each(|job| store.read_borrowed(job));
        Ok(store)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn budget(&self) -> Bytes {
        self.budget
    }

    /// A file system that does not say how large it is counts as having room.
    pub fn space(&self) -> Space {
        let Some(disk) = rustix::fs::statvfs(&self.root).ok().filter(|disk| disk.f_blocks > 0) else {
            return Space { free: Bytes(u64::MAX), reserve: Bytes::ZERO };
        };
        let bytes = |blocks: u64| Bytes(blocks.saturating_mul(disk.f_frsize));
        Space { free: bytes(disk.f_bavail), reserve: bytes(disk.f_blocks / 20).min(LARGEST_RESERVE) }
    }

    pub fn usage(&self) -> BTreeMap<JobKey, Bytes> {
        self.index.lock().usage.clone()
    }

    pub fn usage_of(&self, job: JobKey) -> Bytes {
        self.index.lock().usage.get(&job).copied().unwrap_or_default()
    }

    /// Whether the index lists the blob. Unlike [`Self::has`], this does not check the file.
    pub fn lists(&self, digest: Digest) -> bool {
        self.index.lock().pins_of(digest).next().is_some()
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.open_sound(digest).is_ok()
    }

    /// The inputs of `work` that have no sound copy in this store, which is that of `host`.
    pub fn absent_inputs(&self, host: HostId, work: &Work) -> Vec<Absent> {
        let missing = work.files().filter(|input| !self.has(input.blob.digest));
        missing.map(|input| Absent { host, file: input.pin.file, digest: input.blob.digest }).collect()
    }

    pub fn hold(self: &Arc<Self>, job: JobKey) -> Hold {
        *self.index.lock().holds.entry(job).or_default() += 1;
        Hold(self.clone(), job)
    }

    /// Whether a job that the ledger does not know may be about to be submitted: it is held, or has only recent inputs.
    pub fn may_be_submitted(&self, job: JobKey, within: Duration) -> bool {
        let age =
            self.folder(job).metadata().and_then(|meta| meta.modified()).map(|at| at.elapsed().unwrap_or_default());
        let index = self.index.lock();
        let has_only_inputs = index.of_job(job).iter().all(|(pin, _)| pin.file.producer().is_none());
        index.holds.contains_key(&job) || (has_only_inputs && age.is_ok_and(|age| age < within))
    }

    /// Drops all of a job's files, its results too.
    pub fn drop_job(&self, job: JobKey) {
        let files = self.index.lock().of_job(job);
        self.drop_files(files);
        self.close(job, true);
        self.drop_cache(job);
    }

    fn folder(&self, job: JobKey) -> PathBuf {
        self.root.join(format!("{:016x}", job.0))
    }

    fn path(&self, pin: Pin, digest: Digest) -> PathBuf {
        self.folder(pin.job).join(file_name((pin, digest)))
    }

    /// Where a blob is kept for this pin, for a worker that only reads it. `None` unless it is there, and sound.
    pub fn locate(&self, pin: Pin, digest: Digest) -> Option<PathBuf> {
        self.share(pin, digest).then_some(())?;
        let index = self.index.lock();
        let linked = if index.borrowed.contains(&(pin, digest)) { index.linked(digest)? } else { pin };
        Some(self.path(linked, digest))
    }

    pub fn link(&self, digest: Digest, to: &Path) -> io::Result<()> {
        fs::hard_link(self.path(self.open_sound(digest)?.1, digest), to)
    }

    pub fn read(&self, digest: Digest) -> io::Result<File> {
        self.open_sound(digest).map(|(file, ..)| file)
    }

    /// Opens an undamaged copy of the blob, and drops any damaged copy that it comes across.
    fn open_sound(&self, digest: Digest) -> io::Result<(File, Pin, Verified)> {
        let mut failure = "it is not in the host's store, perhaps for its disk budget";
        loop {
            let (pin, known, opened) = {
                let index = self.index.lock();
                let pin = index.linked(digest).ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, failure))?;
                (pin, index.by_pin.get(&(pin, digest)).copied().flatten(), File::open(self.path(pin, digest)))
            };
            match opened {
                Ok(mut file) => {
                    let found = stamp(&file.metadata()?);
                    if known == Some(found) {
                        return Ok((file, pin, found));
                    }
                    if !digest.is_name() && super::stamp::digest(&file)? == digest {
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
        self.commit_as(&incoming, pin, blob)
    }

    pub fn commit_as(&self, incoming: &Incoming, pin: Pin, blob: Blob) -> io::Result<Blob> {
        self.adopt(incoming.file.path(), pin, blob.digest).map(|()| blob)
    }

    /// Moves into the store a file that nothing else links to or writes to. If the store has the blob, the file is left
    /// alone.
    pub fn adopt(&self, from: &Path, pin: Pin, digest: Digest) -> io::Result<()> {
        if self.share(pin, digest) {
            return Ok(());
        }
        // The mode changes after the move, so that a daemon which dies here leaves no output with the wrong mode behind.
        let put =
            |to: &Path| fs::rename(from, to).and_then(|()| fs::set_permissions(to, Permissions::from_mode(0o600)));
        self.place(pin, digest, stamp(&from.metadata()?), put)
    }

    /// Adds a pin to a blob that is already stored. Returns false if it is not.
    pub fn share(&self, pin: Pin, digest: Digest) -> bool {
        let Ok((_, other, stamp)) = self.open_sound(digest) else { return false };
        let is_pinned = self.index.lock().by_pin.contains_key(&(pin, digest));
        is_pinned || self.place(pin, digest, stamp, |to| fs::hard_link(self.path(other, digest), to)).is_ok()
    }

    fn place(
        &self,
        pin: Pin,
        digest: Digest,
        stamp: Verified,
        put: impl Fn(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut index = self.index.lock();
        let to = self.path(pin, digest);
        put(&to).or_else(|_| fs::create_dir_all(self.folder(pin.job)).and_then(|()| put(&to)))?;
        index.insert(pin, digest, Bytes(stamp.0), Some(stamp));
        Ok(())
    }

    pub fn unpin(&self, pins: impl IntoIterator<Item = Pin>) {
        for pin in pins {
            let mut index = self.index.lock();
            index.digests_of(pin).into_iter().for_each(|digest| self.remove(&mut index, pin, digest));
        }
    }

    fn drop_files(&self, files: impl IntoIterator<Item = (Pin, Digest)>) {
        files.into_iter().for_each(|(pin, digest)| self.remove(&mut self.index.lock(), pin, digest));
    }

    fn remove(&self, index: &mut Index, pin: Pin, digest: Digest) {
        if index.remove(pin, digest) {
            self.unlink(index, pin, digest);
        }
    }

    /// Tidies up after a job that has ended. With `purge`, all but its results goes to the cache.
    pub fn close(&self, job: JobKey, purge: bool) {
        let files = self.index.lock().of_job(job);
        self.release(files.iter().map(|&(pin, _)| pin).filter(|pin| purge && !pin.result));
        let mut index = self.index.lock();
        files.iter().for_each(|(_, digest)| _ = index.spares.remove(digest));
        let _ = self.trim_borrowed(&index, job);
        let is_gone = || fs::remove_dir(self.folder(job)).is_ok() || !self.folder(job).exists();
        let left = index.of_job(job);
        if left.iter().all(|(pin, _)| pin.file == FileId::CACHED) && (!left.is_empty() || is_gone()) {
            index.usage.remove(&job);
        }
    }

    /// Syncs files of one job, so that they survive a power cut.
    pub fn sync(&self, files: &[(Pin, Digest)]) -> io::Result<()> {
        if files.len() > MOST_FSYNCS || files.iter().any(|file| self.index.lock().borrowed.contains(file)) {
            return Ok(rustix::fs::syncfs(File::open(&self.root)?)?);
        }
        let folders = files.first().into_iter().flat_map(|(pin, _)| [self.folder(pin.job), self.root.clone()]);
        let paths = files.iter().map(|&(pin, digest)| self.path(pin, digest));
        paths.chain(folders).try_for_each(|path| File::open(path)?.sync_all())
    }

    /// Moves a spare copy to `to`, if there is one.
    pub fn take_spare(&self, digest: Digest, to: &Path) -> bool {
        let spare = self.index.lock().spares.get_mut(&digest).and_then(Vec::pop);
        spare.is_some_and(|spare| spare.persist(to).is_ok())
    }

    pub fn drop_spares(&self) {
        let spares = std::mem::take(&mut self.index.lock().spares);
        drop(spares);
    }

    /// Keeps an unchanged copy as a spare, for as long as its job has the blob pinned.
    pub fn give_spare(&self, pin: Pin, digest: Digest, from: &Path) -> io::Result<()> {
        // The file gets an unused name, because ext4 flushes a file at once when it is renamed over another.
        let spare = tempfile::Builder::new().rand_bytes(16).make_in(&self.scratch, |to| fs::rename(from, to))?;
        let spare = spare.into_temp_path();
        let mut index = self.index.lock();
        if [false, true].iter().any(|&result| index.by_pin.contains_key(&(Pin { result, ..pin }, digest))) {
            index.spares.entry(digest).or_default().push(spare);
        }
        Ok(())
    }
}

fn file_name((pin, digest): (Pin, Digest)) -> String {
    format!("{digest}.{:x}{}", pin.file.0, if pin.result { ".result" } else { "" })
}

fn parse_name(job: JobKey, name: &str) -> Option<(Pin, Digest)> {
    let (name, result) = name.strip_suffix(".result").map_or((name, false), |name| (name, true));
    let (digest, file) = name.split_once('.')?;
    Some((Pin { job, file: FileId(u64::from_str_radix(file, 16).ok()?), result }, Digest::from_hex(digest)?))
}
