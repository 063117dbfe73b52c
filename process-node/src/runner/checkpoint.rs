//! An attempt's checkpoint directory: filling it from the last checkpoint, and storing it as it was at one moment.
//!
//! A task writes each file under a name that ends in `.tmp`, and then renames it. So the files under other names never
//! change, and hard links to them keep their contents however long the storing takes.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use apollo_shared::model::files::{FileTime, Pin};
use apollo_shared::model::ids::{FileId, JobKey, TaskId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::record::Checkpoint;
use apollo_shared::transport::random_u64;
use apollo_shared::wire::peer::message::InputFile;
use walkdir::WalkDir;

use super::sandbox::USUAL_UMASK;
use crate::store::archive::{self, Pick};
use crate::store::blobs::Store;
use crate::store::tree::{Tree, remove_tree};
use crate::store::{capture, stamp};

/// The least time between two looks at a directory.
const LEAST_GAP: Duration = Duration::from_secs(1);
/// Looking and storing take at most one part in this many of the time.
const REST_PER_WORK: u32 = 5;
/// After this many looks in a row have found a file being written in place, such as a log, it is stored as it is found.
const MOST_DISCARDS: u32 = 2;

/// Each entry's path, with the inode, the size and the time of one that is not a directory.
type Listing = Vec<(PathBuf, Option<(u64, u64, FileTime)>)>;

pub(super) fn dir_of(stem: &Path) -> PathBuf {
    stem.with_extension("checkpoint")
}

pub(super) struct CheckpointDir {
    dir: PathBuf,
    job: JobKey,
    task: TaskId,
    /// What the directory held when it was filled or last stored. `None` until it is filled.
    stored: Option<Listing>,
    /// How many looks in a row have been discarded.
    discards: u32,
    pub last: Option<Checkpoint>,
    /// How long to wait before the next look.
    pub gap: Duration,
}

fn list(dir: &Path) -> io::Result<Listing> {
    let walk = WalkDir::new(dir).min_depth(1).sort_by_file_name().into_iter();
    let mut listing = Listing::new();
    for entry in walk.filter_entry(|entry| !entry.file_name().as_encoded_bytes().ends_with(b".tmp")) {
        let entry = entry?;
        let (meta, name) =
            (entry.path().symlink_metadata()?, entry.path().strip_prefix(dir).map_err(io::Error::other)?);
        if meta.is_dir() || meta.is_file() || meta.is_symlink() {
            listing.push((name.into(), (!meta.is_dir()).then(|| (meta.ino(), meta.len(), stamp::modified(&meta)))));
        }
    }
    Ok(listing)
}

impl CheckpointDir {
    /// Touches no disk. A directory that an earlier daemon filled counts as changed.
    pub fn new(stem: &Path, job: JobKey, task: TaskId, is_filled: bool) -> Self {
        Self {
            dir: dir_of(stem),
            job,
            task,
            stored: is_filled.then(Listing::new),
            discards: 0,
            last: None,
            gap: LEAST_GAP,
        }
    }

    /// Unless it `is_saved`, it is made read-only, so that no task takes what it writes there for saved.
    pub fn fill(&mut self, from: Option<&InputFile>, store: &Store, is_saved: bool) -> io::Result<()> {
        let mut tree = Tree::new(self.dir.clone(), std::iter::empty(), USUAL_UMASK);
        tree.make_dir(&self.dir)?;
        if let Some(&InputFile { blob, .. }) = from {
            tree.unpack(&self.dir, store.read(blob.digest)?, blob, |_| true, |_, _| {})?;
        }
        for (name, _) in list(&self.dir)? {
            let link = self.dir.join(name);
            if let Some(target) = fs::read_link(&link).ok().and_then(|target| self.moved_here(&target)) {
                fs::remove_file(&link).and_then(|()| std::os::unix::fs::symlink(target, &link))?;
            }
        }
        tree.finish()?;
        let listing = list(&self.dir)?;
        if is_saved {
            self.stored = Some(listing);
            return Ok(());
        }
        for path in
            listing.iter().map(|(name, _)| self.dir.join(name)).chain([self.dir.clone()]).filter(|it| !it.is_symlink())
        {
            fs::set_permissions(&path, fs::Permissions::from_mode(path.metadata()?.mode() & 0o555))?;
        }
        Ok(())
    }

    /// If a link's absolute `target` is in an earlier attempt's checkpoint directory, the same place in this one.
    fn moved_here(&self, target: &Path) -> Option<PathBuf> {
        fn kind(dir: &Path) -> (Option<&OsStr>, Option<&OsStr>) {
            (dir.parent().and_then(Path::file_name), dir.extension())
        }
        let earlier = target.ancestors().find(|dir| dir.is_absolute() && kind(dir) == kind(&self.dir))?;
        Some(self.dir.join(target.strip_prefix(earlier).ok()?))
    }

    /// Stores the directory if it has changed, and was not being changed just then.
    pub fn save(&mut self, store: &Store) -> io::Result<Option<Checkpoint>> {
        let (started, links) = (Instant::now(), self.dir.with_extension("links"));
        let saved = self.save_through(&links, store);
        remove_tree(&links);
        self.gap = (started.elapsed() * (REST_PER_WORK - 1)).max(LEAST_GAP);
        match saved {
            // The task has renamed or removed something under the walk.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            saved => saved.inspect(|&saved| self.last = saved.or(self.last)),
        }
    }

    fn save_through(&mut self, links: &Path, store: &Store) -> io::Result<Option<Checkpoint>> {
        let Some(stored) = &self.stored else { return Ok(None) };
        let listing = list(&self.dir)?;
        if listing == *stored {
            return Ok(None);
        }
        let size = Bytes(listing.iter().filter_map(|(_, file)| Some(file.as_ref()?.1)).sum());
        if size > store.budget() {
            self.stored = Some(listing);
            return Err(io::Error::other(format!("it is {size}, and the host's disk budget is {}", store.budget())));
        }
        remove_tree(links);
        fs::create_dir(links)?;
        for (name, file) in &listing {
            let (from, to) = (self.dir.join(name), links.join(name));
            if file.is_some() { fs::hard_link(from, to) } else { fs::create_dir(to) }?;
        }
        if !self.is_unchanged(&listing, &list(&self.dir)?) {
            return Ok(None);
        }
        let pin = Pin { job: self.job, file: FileId::checkpoint(self.task, random_u64()? as u32), result: false };
        let (archived, packed) = capture::store_archive(&archive::list(links, |_, _| Pick::TakeAsIs)?, pin, store)?;
        // A file that is written in place changes under its link too.
        if !self.is_unchanged(&listing, &list(links)?) {
            store.unpin([pin]);
            return Ok(None);
        }
        // The checkpoint before this one is dropped once the ledger has this, so this one must survive a power cut.
        store.sync(&[(pin, archived.digest)])?;
        (self.stored, self.discards) = (Some(listing), 0);
        Ok(Some(Checkpoint { file: pin.file, blob: capture::directory_blob(archived, &links.metadata()?, &packed) }))
    }

    /// Whether two listings show one state. A file that is for ever being written must not keep the others from being stored.
    fn is_unchanged(&mut self, before: &Listing, after: &Listing) -> bool {
        let inodes =
            |listing: &Listing| Vec::from_iter(listing.iter().map(|(name, file)| (name.clone(), file.map(|it| it.0))));
        let is_unchanged = before == after || (self.discards >= MOST_DISCARDS && inodes(before) == inodes(after));
        self.discards = self.discards.saturating_add((!is_unchanged).into());
        is_unchanged
    }

    /// The directory is moved aside first, so that no later daemon takes what is left of it for a checkpoint.
    pub fn remove(&mut self) {
        let aside = self.dir.with_extension("done");
        let is_moved = fs::rename(&self.dir, &aside).is_ok();
        remove_tree(if is_moved { &aside } else { &self.dir });
        self.stored = None;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn a_log_that_keeps_growing_delays_a_checkpoint_and_does_not_prevent_it() {
        let mut dir = CheckpointDir::new("unused".as_ref(), JobKey(1), TaskId(0), false);
        let log = |inode, size| vec![(PathBuf::from("log"), Some((inode, size, FileTime(0))))];
        let looks = [(); 3].map(|()| dir.is_unchanged(&log(1, 10), &log(1, 20)));
        assert_eq!((looks, dir.is_unchanged(&log(1, 10), &log(2, 10))), ([false, false, true], false));
    }

    #[test]
    fn a_checkpoint_is_a_state_that_the_directory_was_in_however_fast_that_changes() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::open(root.path().join("store"), root.path().into(), None).unwrap();
        let open = |name: &str| CheckpointDir::new(&root.path().join(name), JobKey(1), TaskId(0), false);
        let (mut first, is_done) = (open("first"), AtomicBool::new(false));
        first.fill(None, &store, true).unwrap();
        assert_eq!(first.save(&store).unwrap(), None);
        let (dir, mut saved) = (first.dir.clone(), Vec::new());
        std::thread::scope(|scope| {
            // In every state of the directory, `a` is at the same round as `b` or one ahead.
            scope.spawn(|| {
                for round in (1..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    for name in ["a", "b"] {
                        fs::write(dir.join("next.tmp"), format!("{round:09}").repeat(20_000)).unwrap();
                        fs::rename(dir.join("next.tmp"), dir.join(name)).unwrap();
                    }
                }
            });
            while saved.len() < 30 {
                saved.extend(first.save(&store).unwrap());
            }
            is_done.store(true, Ordering::Relaxed);
        });
        for Checkpoint { blob, .. } in saved {
            let mut next = open("next");
            next.fill(
                Some(&InputFile { path: String::new(), pin: Pin::default(), blob, holders: Vec::new() }),
                &store,
                true,
            )
            .unwrap();
            let [a, b] = ["a", "b"].map(|name| {
                let Ok(text) = fs::read_to_string(next.dir.join(name)) else { return 0 };
                assert!(text == text[..9].repeat(20_000), "a file is not whole");
                text[..9].parse::<u64>().unwrap()
            });
            assert!((a == b || a == b + 1) && !next.dir.join("next.tmp").exists(), "{a} {b}");
            next.remove();
        }
    }
}
