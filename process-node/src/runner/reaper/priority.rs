//! Makes an opportunistic task yield to others: for CPU time, for the disk, and when the kernel is out of memory.
//!
//! Without privilege a process cannot get its nice value or its policy back, so that part of an upgrade to regular may fail.

use std::fs;

use apollo_shared::model::sharing::Class;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, getpriority_process, setpriority_pgrp, setpriority_process};

const NICEST: i32 = 19;
/// A task that has only just started has few processes.
const MOST_FORKED: usize = 32;
const IO_OF_THREAD: libc::c_int = 1;
const IO_OF_GROUP: libc::c_int = 2;
const IO_IDLE: libc::c_long = 3 << 13;
const OOM_FIRST: &str = "1000";

fn set_io(kind: libc::c_int, id: Pid, priority: libc::c_long) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_ioprio_set, kind, id.as_raw_pid(), priority) };
}

/// A thread that wakes takes a CPU from `SCHED_IDLE` at once, where it would wait out the slice of one that is only nice.
fn set_policy(thread: Pid, class: Class) {
    let policy = if class == Class::Regular { libc::SCHED_OTHER } else { libc::SCHED_IDLE };
    // SAFETY: the kernel only reads the priority, which is the one field of its `struct sched_param`.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread.as_raw_pid(), policy, &0 as *const libc::c_int) };
}

/// Makes this process the OOM killer's first choice. It runs between `clone` and `exec`, so it must not allocate.
pub(super) fn volunteer_for_oom() {
    if let Ok(file) = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()) {
        let _ = rustix::io::write(file, OOM_FIRST.as_bytes());
    }
}

/// Lowers the priorities of a task that has just called `exec`, and of what it has forked since. Any sooner, the reaper
/// would be waiting for a process that yields to all others. `with_nice` is false if a cgroup's weight does that part.
pub(super) fn lower(group: Pid, with_nice: bool) {
    let _ = with_nice.then(|| setpriority_pgrp(Some(group), NICEST));
    let mut open = Vec::from_iter(with_nice.then_some(group));
    for _ in 0..MOST_FORKED {
        let Some(process) = open.pop() else { break };
        super::tree::threads(process).for_each(|thread| set_policy(thread, Class::Opportunistic));
        open.extend(super::tree::children(process));
    }
    set_io(IO_OF_GROUP, group, IO_IDLE);
}

/// Gives processes the priorities of their class. A regular task has those of the reaper.
pub(super) fn set(processes: &[Pid], class: Class, with_nice: bool) {
    let (nice, io, oom) = match class {
        Class::Opportunistic => (NICEST, IO_IDLE, OOM_FIRST.into()),
        Class::Regular => (
            getpriority_process(None).unwrap_or(0),
            // SAFETY: the call takes only numbers.
            unsafe { libc::syscall(libc::SYS_ioprio_get, IO_OF_THREAD, 0) }.max(0),
            fs::read_to_string("/proc/self/oom_score_adj").unwrap_or("0".into()),
        ),
    };
    for &process in processes {
        let _ = fs::write(format!("/proc/{process}/oom_score_adj"), &oom);
        for thread in super::tree::threads(process) {
            set_io(IO_OF_THREAD, thread, io);
            if with_nice {
                let _ = setpriority_process(Some(thread), nice);
                set_policy(thread, class);
            }
        }
    }
}

/// With autogroups, the kernel shares CPUs between sessions first, so the session needs a nice value of its own.
/// Returns false if this should be tried again: the kernel accepts ten such changes a second from all users together.
pub(super) fn set_for_session(leader: Pid, class: Class) -> bool {
    let nice = if class == Class::Regular { 0 } else { NICEST };
    let written = fs::write(format!("/proc/{leader}/autogroup"), nice.to_string());
    !written.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}
