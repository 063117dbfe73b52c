//! The files that tasks read: their contents as of now, and which hosts hold them.

use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_shared::model::files::{Blob, Pin, Versions};
use apollo_shared::model::ids::{FileId, HostId, JobKey, TaskId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::wire::peer::message::{Absent, InputFile};
use rustc_hash::FxHashMap;

use crate::plan::Plan;

/// A dispatch names this many places to fetch each file from.
const NAMED_HOLDERS: usize = 3;
/// A file that many hosts have does not make all of them candidates.
const LOCAL_CANDIDATES: usize = 4;
/// Finding where more inputs than this are costs too much to repeat in every pass.
const MANY_INPUTS: u64 = 64;

struct File {
    blob: Blob,
    /// The first holder made the file, or was given it at submit.
    holders: Vec<HostId>,
    /// Hosts that are fetching it for a queued attempt.
    fetchers: Vec<HostId>,
    /// The last host to say that it lacks the file. Tasks that it was sent before then start without fetching it.
    lacker: Option<HostId>,
    /// The readers that have yet to succeed. `None` for a file that stays until the job has succeeded.
    readers_left: Option<u32>,
}

/// An amount of a task's inputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Portion {
    pub bytes: Bytes,
    pub files: u64,
    /// Some of it is still on its way.
    pub in_transit: bool,
}

/// An input that a host does not have.
pub struct Lacking {
    pub file: FileId,
    pub size: Bytes,
    /// The host that it will be asked of first, and how many hosts are fetching it.
    pub source: HostId,
    pub fetchers: usize,
}

/// Where one task's inputs are.
#[derive(Clone, Debug, Default)]
pub struct Locality {
    /// What a host with none of them would have to fetch.
    pub all: Portion,
    /// The part of that which is its software.
    software: Bytes,
    held: BTreeMap<HostId, Portion>,
}

impl Locality {
    /// The size of the task's data, on which its run time may depend.
    pub fn input(&self) -> Bytes {
        self.all.bytes - self.software
    }

    /// What `host` would have to fetch, and whether it must also wait for fetches under way.
    pub fn missing_on(&self, host: HostId) -> Portion {
        let held = self.held.get(&host).copied().unwrap_or_default();
        Portion { bytes: self.all.bytes - held.bytes, files: self.all.files - held.files, in_transit: held.in_transit }
    }

    /// The hosts that hold the most.
    pub fn best_holders(&self) -> impl Iterator<Item = HostId> {
        let mut holders: Vec<_> =
            self.held.iter().map(|(&host, portion)| (std::cmp::Reverse(portion.bytes), host)).collect();
        holders.sort_unstable();
        holders.into_iter().take(LOCAL_CANDIDATES).map(|(_, host)| host)
    }
}

pub struct Catalog {
    pub key: JobKey,
    plan: Arc<Plan>,
    files: FxHashMap<FileId, File>,
    /// Remembered for the waiting tasks that have many inputs.
    localities: FxHashMap<TaskId, Locality>,
    /// The large values of the calls that need any.
    values: FxHashMap<TaskId, Vec<FileId>>,
}

impl Catalog {
    pub fn new(key: JobKey, plan: Arc<Plan>) -> Self {
        Self { key, plan, files: FxHashMap::default(), localities: FxHashMap::default(), values: FxHashMap::default() }
    }

    pub fn set_plan(&mut self, plan: Arc<Plan>) {
        self.plan = plan;
    }

    pub fn set_values(&mut self, call: TaskId, mut files: Vec<FileId>) {
        files.sort_unstable();
        files.dedup();
        _ = if files.is_empty() { self.values.remove(&call) } else { self.values.insert(call, files) };
        self.forget_locality(call);
    }

    pub fn inputs(&self, task: TaskId) -> Vec<FileId> {
        self.values.get(&task).cloned().unwrap_or_else(|| self.plan.input_files(task))
    }

    /// All that a host must have to run the task: its inputs, and its software.
    pub fn needed(&self, task: TaskId) -> Vec<FileId> {
        let mut files = self.inputs(task);
        files.extend(self.plan.software_file(task));
        files
    }

    /// Gives the hosts that have the file, or are fetching it.
    pub fn remove(&mut self, id: FileId) -> Vec<HostId> {
        self.files.remove(&id).map(|file| [file.holders, file.fetchers].concat()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// A number of `readers` counts only when the file is first made. Copies of other contents are forgotten.
    pub fn add(&mut self, id: FileId, blob: Blob, holders: &[HostId], readers: Option<u32>) {
        let file = self.files.entry(id).or_insert(File {
            blob,
            holders: Vec::new(),
            fetchers: Vec::new(),
            lacker: None,
            readers_left: readers,
        });
        file.readers_left = readers.and(file.readers_left);
        let same = std::mem::replace(&mut file.blob, blob).digest == blob.digest;
        file.holders.retain(|holder| same && !holders.contains(holder));
        file.fetchers.retain(|fetcher| same && !holders.contains(fetcher));
        file.holders.splice(..0, holders.iter().copied());
    }

    pub fn blob(&self, id: FileId) -> Option<Blob> {
        self.files.get(&id).map(|file| file.blob)
    }

    pub fn holders(&self, id: FileId) -> &[HostId] {
        self.files.get(&id).map_or(&[], |file| &file.holders)
    }

    /// Whether there is nothing to fetch, or one of the chosen hosts has it.
    pub fn is_available(&self, id: FileId, chosen: impl Fn(HostId) -> bool) -> bool {
        self.files.get(&id).is_some_and(|file| file.blob.is_nothing() || file.holders.iter().copied().any(chosen))
    }

    /// Whether some task has yet to read the file, and some host has it.
    pub fn is_wanted(&self, id: FileId) -> bool {
        self.files.get(&id).is_some_and(|file| file.readers_left != Some(0) && !file.holders.is_empty())
    }

    /// The files that `host` has made or was given first, in no order.
    pub fn made_on(&self, host: HostId) -> impl Iterator<Item = FileId> {
        self.files.iter().filter(move |(_, file)| file.holders.first() == Some(&host)).map(|(&id, _)| id)
    }

    /// The present versions of a task's inputs.
    pub fn versions(&self, task: TaskId) -> Versions {
        let contents = self.plan.input_files(task).into_iter().filter_map(|id| self.blob(id)).map(Blob::contents);
        contents.chain(self.plan.listed_version(task)).collect()
    }

    pub fn on_absent(&mut self, absent: Absent) {
        if let Some(file) = self.files.get_mut(&absent.file).filter(|file| file.blob.digest == absent.digest) {
            file.holders.retain(|&holder| holder != absent.host);
            file.lacker = Some(absent.host);
        }
        self.forget_localities();
    }

    pub fn cached_locality(&mut self, task: TaskId) -> Locality {
        if let Some(known) = self.localities.get(&task) {
            return known.clone();
        }
        let locality = self.locality(task);
        if locality.all.files > MANY_INPUTS {
            self.localities.insert(task, locality.clone());
        }
        locality
    }

    pub fn forget_locality(&mut self, task: TaskId) {
        self.localities.remove(&task);
    }

    pub fn forget_localities(&mut self) {
        self.localities.clear();
    }

    pub fn locality(&self, task: TaskId) -> Locality {
        let (mut locality, inputs) = (Locality::default(), self.needed(task));
        locality.software = self.plan.software_file(task).and_then(|file| self.blob(file)).unwrap_or_default().size;
        for file in inputs.iter().filter_map(|file| self.files.get(file)).filter(|file| !file.blob.is_nothing()) {
            let add = |portion: &mut Portion, in_transit: bool| {
                portion.bytes += file.blob.size;
                portion.files += 1;
                portion.in_transit |= in_transit;
            };
            add(&mut locality.all, false);
            file.holders.iter().for_each(|&host| add(locality.held.entry(host).or_default(), false));
            file.fetchers.iter().for_each(|&host| add(locality.held.entry(host).or_default(), true));
        }
        locality
    }

    pub fn lacking(&self, task: TaskId, host: HostId) -> impl Iterator<Item = Lacking> {
        self.needed(task).into_iter().filter_map(move |id| {
            let file = self.files.get(&id).filter(|file| !file.blob.is_nothing() && !file.holders.contains(&host))?;
            Some(Lacking {
                file: id,
                size: file.blob.size,
                source: *file.holders.last()?,
                fetchers: file.fetchers.len(),
            })
        })
    }

    /// The file as an input of a task on `host`. The newest copies come first, to spare the original's host.
    pub fn input(&self, id: FileId, host: HostId, is_heard: impl Fn(HostId) -> bool) -> Option<InputFile> {
        let file = self.files.get(&id)?;
        let heard = |holder: &&HostId| is_heard(**holder);
        let holders = match file.holders.split_first()? {
            _ if file.holders.contains(&host) => vec![host],
            (original, copies) => copies
                .iter()
                .rev()
                .filter(heard)
                .take(NAMED_HOLDERS - 1)
                .chain(Some(original).filter(heard))
                .copied()
                .collect(),
        };
        Some(InputFile { path: self.plan.file_path(id), pin: self.pin(id), blob: file.blob, holders })
    }

    /// A copy is never the result itself, so it can go when its readers are done.
    fn pin(&self, file: FileId) -> Pin {
        Pin { job: self.key, file, result: false }
    }

    pub fn on_dispatched(&mut self, task: TaskId, host: HostId) {
        self.each_not_held(&self.needed(task), host, |file| {
            file.fetchers.push(host);
            file.lacker.take_if(|lacker| *lacker == host);
        });
    }

    pub fn on_fetched(&mut self, task: TaskId, host: HostId) {
        self.each_not_held(&self.needed(task), host, |file| {
            file.holders.extend((file.lacker != Some(host)).then_some(host))
        });
    }

    pub fn on_copied(&mut self, files: &[FileId], host: HostId) {
        self.each_not_held(files, host, |file| file.holders.push(host));
    }

    pub fn on_not_fetched(&mut self, task: TaskId, host: HostId) {
        self.each_not_held(&self.needed(task), host, |_| {});
    }

    fn each_not_held(&mut self, inputs: &[FileId], host: HostId, change: impl Fn(&mut File)) {
        for id in inputs {
            if let Some(file) = self.files.get_mut(id).filter(|file| !file.holders.contains(&host)) {
                file.fetchers.retain(|&fetcher| fetcher != host);
                change(file);
            }
        }
    }

    /// A task needs its inputs no longer. Adds those that no other task needs to `unpin`. Their holders stay
    /// listed, since they keep the files for as long as they have room.
    pub fn release(&mut self, inputs: &[FileId], unpin: &mut BTreeMap<HostId, Vec<Pin>>) {
        for &id in inputs {
            let pin = self.pin(id);
            let Some(File { readers_left: Some(left), holders, .. }) = self.files.get_mut(&id) else { continue };
            *left = left.saturating_sub(1);
            if *left == 0 {
                holders.iter().for_each(|&holder| unpin.entry(holder).or_default().push(pin));
            }
        }
    }

    /// A task that had released its inputs is to run again.
    pub fn reclaim(&mut self, inputs: &[FileId]) {
        for id in inputs {
            if let Some(File { readers_left: Some(left), .. }) = self.files.get_mut(id) {
                *left += 1;
            }
        }
    }
}
