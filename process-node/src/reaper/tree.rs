//! Finding a task's processes without root or cgroups.
//!
//! A process can leave its group and its session, clear its environment and outlive its parent. It still comes back to
//! its subreaper, and it still has its resource limits. Linux has ignored the limit on file locks since 2.4, so each
//! task starts with a number of its own there, which all its descendants inherit.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};

/// Far above any limit that someone would set on purpose.
const MARK_BASE: u64 = 1 << 48;
const MOST_PROCESSES: usize = 1 << 22;

/// Marks the processes that this one starts from now on. Under a hard limit it does nothing, and sessions must do.
pub(super) fn set_mark(mark: u64) {
    let _ = setrlimit(Resource::Locks, Rlimit { current: Some(MARK_BASE + mark), maximum: None });
}

pub(super) fn can_mark() -> bool {
    getrlimit(Resource::Locks).maximum.is_none()
}

pub(super) fn mark_of(pid: Pid) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let soft = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?.split_whitespace().next()?;
    soft.parse::<u64>().ok()?.checked_sub(MARK_BASE)
}

/// Lists this process's children. It must have one thread.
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

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|&pid: &i32| pid > 0)?)
}

/// Every process on the machine as (parent, child), sorted.
fn parents() -> Vec<(i32, Pid)> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pairs: Vec<_> = (processes.filter_map(|entry| parse_pid(entry.file_name().to_str()?)))
        .filter_map(|pid| {
            let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
            // The command's name comes before the parent, and may hold anything.
            let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
            Some((fields.split_whitespace().nth(1)?.parse().ok()?, pid))
        })
        .collect();
    pairs.sort_unstable_by_key(|&(parent, _)| parent);
    pairs
}

fn children_of(parent: Pid, parents: &[(i32, Pid)]) -> Vec<Pid> {
    let from = &parents[parents.partition_point(|&(other, _)| other < parent.as_raw_pid())..];
    from.iter().take_while(|&&(other, _)| other == parent.as_raw_pid()).map(|&(_, child)| child).collect()
}

/// Signals `roots` and all their descendants.
pub(crate) fn signal_trees(mut roots: Vec<Pid>, signals: &[Signal]) {
    if roots.is_empty() {
        return;
    }
    let (parents, mut next) = (parents(), 0);
    while let Some(&pid) = roots.get(next).filter(|_| next < MOST_PROCESSES) {
        next += 1;
        roots.extend(children_of(pid, &parents));
        for &signal in signals {
            let _ = kill_process(pid, signal);
        }
    }
}

pub(crate) fn children(parent: Pid) -> Vec<Pid> {
    children_of(parent, &parents())
}
