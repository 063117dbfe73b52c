//! The directory that an attempt runs in: filling it, taking the outputs out, and removing it.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use apollo_shared::files::{Blob, BlobKind};
use apollo_shared::message::{InputFile, OutputFile, Work};
use apollo_shared::record::Ending;
use apollo_shared::resources::Bytes;
use walkdir::WalkDir;

use super::archive;
use super::store::Store;

/// A task gets a copy of each input, since a link would let it change the stored one. From this size on, a copy that
/// it leaves unchanged goes to the next task, so a large reference is copied once for each slot and not each task.
const WORTH_REUSING: Bytes = Bytes(64 << 10);
const MOST_NAMED: usize = 5;
/// A file system keeps back a little from a write that does not fit.
const FULL: Bytes = Bytes::mib(1);

/// Any write, link, rename or change of mode alters one of these.
fn fingerprint(meta: &Metadata) -> [i64; 7] {
    [
        meta.ino() as i64,
        meta.size() as i64,
        meta.nlink() as i64,
        meta.mtime(),
        meta.mtime_nsec(),
        meta.ctime(),
        meta.ctime_nsec(),
    ]
}

pub struct Sandbox {
    root: PathBuf,
    dir: PathBuf,
    /// Reusable inputs, by position, as they were handed over.
    lent: Vec<(usize, [i64; 7])>,
}

impl Sandbox {
    /// Touches no disk.
    pub fn new(root: PathBuf, work: &Work) -> Self {
        // Inputs above the job's folder need as many folders above the task's.
        let ups = work.inputs.iter().map(|input| input.path.split('/').take_while(|&part| part == "..").count()).max();
        let dir = (0..ups.unwrap_or(0)).fold(root.clone(), |dir, _| dir.join(".apollo"));
        Self { root, dir, lent: Vec::new() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn fill(&mut self, work: &Work, store: &Store) -> Result<(), Ending> {
        if let Some(path) = work.host_inputs.iter().find(|path| !Path::new(path).exists()) {
            return Err(Ending::Unstartable { code: 125, reason: format!("the input `{path}` is not on this host") });
        }
        let broken =
            |path: &str, error: io::Error| Ending::Broken(format!("cannot put `{path}` in the sandbox: {error}"));
        fs::create_dir_all(&self.dir).map_err(|error| broken(".", error))?;
        // In the past, so that even an immediate write shows; and the same for all, so that no index looks stale.
        let modified = SystemTime::now() - Duration::from_secs(2);
        for (position, input) in work.inputs.iter().enumerate() {
            let meta = self.copy_in(input, modified, store).map_err(|error| broken(&input.path, error))?;
            self.lent
                .extend(meta.filter(|_| input.blob.size >= WORTH_REUSING).map(|meta| (position, fingerprint(&meta))));
        }
        let (mut last, has_folder) = (None, work.inputs.iter().any(|input| input.blob.kind == BlobKind::Directory));
        for output in &work.outputs {
            let path = Path::new(&output.path);
            if has_folder {
                self.clear_for(path, work);
            }
            let folder =
                if output.directory { Some(path) } else { path.parent().filter(|parent| *parent != Path::new("")) };
            if let Some(folder) = folder.filter(|&folder| last.replace(folder) != Some(folder)) {
                fs::create_dir_all(self.dir.join(folder)).map_err(|error| broken(&output.path, error))?;
            }
        }
        Ok(())
    }

    /// An input folder may hold an earlier run's output, which must not pass for this one's.
    fn clear_for(&self, output: &Path, work: &Work) {
        let path = self.dir.join(output);
        let is_inside = || Some(path.parent()?.canonicalize().ok()?.starts_with(self.root.canonicalize().ok()?));
        let is_stale = path.symlink_metadata().is_ok()
            && work.inputs.iter().all(|input| !Path::new(&input.path).starts_with(output));
        if is_stale && is_inside() == Some(true) && fs::remove_file(&path).is_err() {
            remove_tree(&path);
        }
    }

    fn copy_in(&self, input: &InputFile, modified: SystemTime, store: &Store) -> io::Result<Option<Metadata>> {
        let (path, Blob { digest, size, kind }) = (self.dir.join(&input.path), input.blob);
        if kind == BlobKind::Directory {
            return archive::unpack(store.read(digest)?, &path).map(|()| None);
        }
        if input.path.contains('/') {
            fs::create_dir_all(path.parent().unwrap_or(&self.dir))?;
        }
        let file = if size >= WORTH_REUSING && store.take_spare(digest, &path) {
            File::open(&path)?
        } else {
            // A directory input may have brought the same name, perhaps as a link.
            let mut file =
                File::create_new(&path).or_else(|_| fs::remove_file(&path).and_then(|()| File::create_new(&path)))?;
            if io::copy(&mut store.read(digest)?, &mut file)? != size.0 {
                return Err(io::Error::other("the stored copy has the wrong length"));
            }
            file
        };
        file.set_permissions(Permissions::from_mode(if kind == BlobKind::Executable { 0o755 } else { 0o644 }))?;
        file.set_modified(modified)?;
        file.metadata().map(Some)
    }

    /// What a command does on a full disk is no fault of its own, and its outputs may be cut short whatever it exits with.
    pub fn check_space(&self) -> Result<(), Ending> {
        let Ok(disk) = rustix::fs::statvfs(self.root.parent().unwrap_or(&self.root)) else { return Ok(()) };
        let free = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
        let is_full = (disk.f_blocks > 0 && free.saturating_mul(disk.f_frsize) < FULL.0)
            || (disk.f_files > 0 && disk.f_ffree == 0);
        if is_full {
            Err(Ending::Broken(format!("the host's disk is full: no space is left for {}", self.root.display())))
        } else {
            Ok(())
        }
    }

    /// Stores the outputs of an attempt whose command succeeded. After a failure, any that were stored go with the job.
    pub fn collect(&mut self, work: &Work, store: &Store) -> Result<Vec<Blob>, Ending> {
        if let Some(dir) = &work.in_place {
            return self.check_scratch_is_empty(dir).map(|()| Vec::new());
        }
        let missing =
            work.outputs.iter().map(|output| output.path.clone()).filter(|path| !self.dir.join(path).exists());
        if let Some(names) = name_some(missing) {
            return Err(Ending::BadOutputs(format!("exited with 0 but did not write its declared output {names}")));
        }
        // Those that are copied go first, since they may be links to those that are moved.
        let real_dir = self.dir.canonicalize().unwrap_or_default();
        let mut order: Vec<_> = (0..)
            .zip(&work.outputs)
            .map(|(at, output)| (is_movable(&real_dir.join(&output.path)), at, output))
            .collect();
        order.sort_by_key(|&(movable, ..)| movable);
        let mut blobs = vec![Blob::default(); order.len()];
        for (movable, at, output) in order {
            blobs[at] = self.store_output(output, movable, store).map_err(|error| {
                let reason = format!("cannot store the output `{}`: {error}", output.path);
                if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                    Ending::Broken(reason)
                } else {
                    Ending::BadOutputs(reason)
                }
            })?;
        }
        Ok(blobs)
    }

    fn store_output(&self, output: &OutputFile, movable: bool, store: &Store) -> io::Result<Blob> {
        let path = self.dir.join(&output.path);
        let meta = path.metadata()?;
        if Bytes(meta.len()) > store.budget() {
            let reason = format!("it is {}, and the host's disk budget is {}", Bytes(meta.len()), store.budget());
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, reason));
        }
        if meta.is_dir() {
            let mut incoming = store.incoming()?;
            archive::pack(&path, BufWriter::with_capacity(256 << 10, &mut incoming))?;
            return store.commit(incoming, output.pin, BlobKind::Directory);
        }
        if !meta.is_file() || output.directory {
            return Err(io::Error::other(if output.directory { "it is not a directory" } else { "it is not a file" }));
        }
        let kind = if meta.mode() & 0o100 != 0 { BlobKind::Executable } else { BlobKind::File };
        let mut file = File::open(&path)?;
        if movable {
            let mut hasher = blake3::Hasher::new();
            let digest = hasher.update_reader(file)?.finalize().into();
            return store.adopt(&path, output.pin, digest).map(|()| Blob { digest, size: Bytes(hasher.count()), kind });
        }
        let mut incoming = store.incoming()?;
        io::copy(&mut file, &mut incoming)?;
        store.commit(incoming, output.pin, kind)
    }

    fn check_scratch_is_empty(&self, submit_dir: &str) -> Result<(), Ending> {
        let left = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let Some(names) = name_some(left.map(|entry| entry.file_name().to_string_lossy().into_owned())) else {
            return Ok(());
        };
        Err(Ending::BadOutputs(format!(
            "left {names} in a scratch directory, as this host has no {submit_dir}; declare each with -o PATH \
             (`out.NAME` in a job file) to have it brought back"
        )))
    }

    /// Hands unchanged inputs back for the next task.
    pub fn return_loans(&mut self, work: &Work, store: &Store) {
        for (position, before) in self.lent.drain(..) {
            let input = &work.inputs[position];
            let path = self.dir.join(&input.path);
            if path.symlink_metadata().is_ok_and(|meta| fingerprint(&meta) == before) {
                let _ = store.give_spare(input.pin, input.blob.digest, &path);
            }
        }
    }

    pub fn remove(&self) {
        remove_tree(&self.root);
    }
}

/// Whether this path is the only way to a file, so that taking it away takes nothing else.
fn is_movable(path: &Path) -> bool {
    let is_alone = path.symlink_metadata().is_ok_and(|meta| meta.is_file() && meta.nlink() == 1);
    is_alone && path.canonicalize().is_ok_and(|real| real == path)
}

fn name_some(mut names: impl Iterator<Item = String>) -> Option<String> {
    let first: Vec<_> = names.by_ref().take(MOST_NAMED).map(|name| format!("`{name}`")).collect();
    match names.count() {
        _ if first.is_empty() => None,
        0 => Some(first.join(", ")),
        more => Some(format!("{} and {more} more", first.join(", "))),
    }
}

/// Removes a directory, even if a task has made parts of it read-only.
pub fn remove_tree(root: &Path) {
    if fs::remove_dir_all(root).is_ok() || !root.exists() {
        return;
    }
    for entry in WalkDir::new(root).into_iter().flatten().filter(|entry| entry.file_type().is_dir()) {
        let _ = fs::set_permissions(entry.path(), Permissions::from_mode(0o700));
    }
    if let Err(error) = fs::remove_dir_all(root) {
        tracing::warn!(path = %root.display(), %error, "cannot remove a sandbox");
    }
}
