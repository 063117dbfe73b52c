//! Finds a task's processes without root or cgroups.
//!
//! A process can leave its group and its session, clear its environment and outlive its parent. It still comes back to
//! its subreaper, and it still has its resource limits. Linux has ignored the limit on file locks since 2.4, so each
//! task starts with a number of its own there, its *mark*, which all its descendants inherit.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use apollo_shared::stored::launch::slurm_names::{STEP_LAUNCHER, STEP_RELAY};
use rustc_hash::FxHashSet;
use rustix::process::{Pid, Resource, Rlimit, Signal, getpid, getrlimit, kill_process, kill_process_group, setrlimit};

const MOST_PROCESSES: usize = 1 << 22;
/// A mark has the task's number in this many low bits, a hash of the home above them, and a bit that no real limit has.
const TASK_BITS: u32 = 32;
const MARKED: u64 = 1 << 62;

/// The marks of one home's tasks.
#[derive(Clone, Copy)]
pub(crate) struct Marks(u64);

impl Marks {
    pub fn of_home(home: &Path) -> Self {
        let place = fs::metadata(home).map(|meta| [meta.dev(), meta.ino()].map(u64::to_le_bytes)).unwrap_or_default();
        let hash = blake3::Hasher::new().update(home.as_os_str().as_bytes()).update(&place.concat()).finalize();
        let tag = hash.as_bytes().first_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes) >> 2);
        Self(MARKED | u64::from(tag) << TASK_BITS)
    }

    /// Marks the processes that the reaper starts from now on. Under a hard limit this fails, and only sessions
    /// identify tasks.
    pub fn set(self, task: u64) {
        let _ = setrlimit(Resource::Locks, Rlimit { current: Some(self.0 | task), maximum: None });
    }

    pub fn on(self, pid: Pid) -> Option<u64> {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
        let soft = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?.split_whitespace().next()?;
        Some(soft.parse::<u64>().ok()? ^ self.0).filter(|task| task >> TASK_BITS == 0)
    }

    /// Kills the processes with this home's marks, which are left if a daemon and its reaper were killed together.
    pub fn kill_leftovers(self) {
        // If one of those tasks started this daemon, then the reaper has the mark too, and would kill itself.
        if self.on(getpid()).is_none() {
            let marked = parents().into_iter().map(|(_, pid)| pid).filter(|&pid| self.on(pid).is_some());
            signal_trees(marked.collect(), &[Signal::KILL]);
        }
    }
}

pub(super) fn can_mark() -> bool {
    getrlimit(Resource::Locks).maximum.is_none()
}

/// Lists the children of this process, which must start them all from its first thread.
pub(super) struct OwnChildren(Option<File>);

impl OwnChildren {
    pub fn open() -> Self {
        Self(File::open("/proc/thread-self/children").ok())
    }

    pub fn list(&self) -> Vec<Pid> {
        let Some(file) = &self.0 else { return children_of(getpid(), &parents()) };
        let (mut text, mut buffer) = (Vec::new(), [0; 4_096]);
        while let Ok(read @ 1..) = file.read_at(&mut buffer, text.len() as u64) {
            text.extend(&buffer[..read]);
        }
        String::from_utf8_lossy(&text).split_whitespace().filter_map(parse_pid).collect()
    }
}

pub(super) fn threads(process: Pid) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| parse_pid(entry.file_name().to_str()?))
}

/// Finds any process's children: from the kernel's own lists, or else from one scan of all processes.
pub(super) struct Family(Option<Vec<(i32, Pid)>>);

impl Family {
    pub fn new(own: &OwnChildren) -> Self {
        Self(own.0.is_none().then(parents))
    }

    pub fn children(&self, parent: Pid, has_threads: bool) -> Vec<Pid> {
        let of_thread = |thread| {
            let listed = fs::read_to_string(format!("/proc/{parent}/task/{thread}/children")).unwrap_or_default();
            listed.split_whitespace().filter_map(parse_pid).collect::<Vec<_>>()
        };
        match &self.0 {
            Some(parents) => children_of(parent, parents),
            None if has_threads => threads(parent).flat_map(of_thread).collect(),
            None => of_thread(parent),
        }
    }
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&pid: &i32| pid > 0)?)
}

/// `None` also for a group whose leader is outside this PID namespace, which rustix's `getpgid` cannot express.
fn group_of(pid: Pid) -> Option<Pid> {
    // SAFETY: the call takes only a number.
    Pid::from_raw(unsafe { libc::getpgid(pid.as_raw_pid()) }.max(0))
}

fn parent_of(pid: i32) -> Option<i32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name comes before the parent's id, and may hold any bytes.
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(1)?.parse().ok().filter(|&parent| parent > 0)
}

/// The ids of this process's parent, of that one's, and so on.
pub(super) fn ancestors() -> impl Iterator<Item = i32> {
    std::iter::successors(parent_of(getpid().as_raw_pid()), |&pid| parent_of(pid)).take(1_000)
}

/// Every process on the machine as (parent, child), sorted.
fn parents() -> Vec<(i32, Pid)> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = processes.filter_map(|entry| parse_pid(entry.file_name().to_str()?));
    let mut pairs: Vec<_> = pids.filter_map(|pid| Some((parent_of(pid.as_raw_pid())?, pid))).collect();
    pairs.sort_unstable_by_key(|&(parent, _)| parent);
    pairs
}

fn children_of(parent: Pid, parents: &[(i32, Pid)]) -> Vec<Pid> {
    let from = &parents[parents.partition_point(|&(other, _)| other < parent.as_raw_pid())..];
    from.iter().take_while(|&&(other, _)| other == parent.as_raw_pid()).map(|&(_, child)| child).collect()
}

/// Signals `roots` and all their descendants. A process group that one of them leads is signalled as a whole, which also
/// reaches a process that is forked meanwhile.
pub fn signal_trees(mut roots: Vec<Pid>, signals: &[Signal]) {
    if roots.is_empty() {
        return;
    }
    let (parents, mut next) = (parents(), 0);
    while let Some(&pid) = roots.get(next).filter(|_| next < MOST_PROCESSES) {
        next += 1;
        roots.extend(children_of(pid, &parents));
    }
    let (found, mut signalled) = (FxHashSet::from_iter(roots.iter().copied()), FxHashSet::default());
    for pid in roots {
        for &signal in signals {
            match group_of(pid).filter(|group| found.contains(group)) {
                Some(group) if signalled.insert((group, signal.as_raw())) => _ = kill_process_group(group, signal),
                Some(_) => {}
                None => _ = kill_process(pid, signal),
            }
        }
    }
}

/// The name of a process's program, as `ps` shows it.
pub(super) fn name(pid: Pid) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).unwrap_or_default()).trim_end().into()
}

/// Among `roots` and their descendants, the processes that are below a [`STEP_LAUNCHER`] and are not one themselves,
/// and each [`STEP_RELAY`].
pub(super) fn in_steps(roots: Vec<Pid>) -> Vec<Pid> {
    let (parents, mut found) = (parents(), Vec::new());
    let mut open: Vec<_> = roots.into_iter().map(|root| (root, false)).collect();
    for _ in 0..MOST_PROCESSES {
        let Some((pid, is_in_step)) = open.pop() else { break };
        let name = name(pid);
        let is_launcher = name == STEP_LAUNCHER || name == STEP_RELAY;
        if (is_in_step && !is_launcher) || name == STEP_RELAY {
            found.push(pid);
        }
        open.extend(children_of(pid, &parents).into_iter().map(|child| (child, is_in_step || is_launcher)));
    }
    found
}

pub fn children(parent: Pid) -> Vec<Pid> {
    children_of(parent, &parents())
}
