//! What makes an opportunistic task give way to others for CPU time, for the disk, and when the kernel is out of memory.
//!
//! Without privilege a process cannot be made less nice again, so that part of an upgrade may fail.

use std::fs;

use apollo_shared::sharing::Class;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, getpriority_process, setpriority_process};

const NICEST: i32 = 19;
const IO_OF_THREAD: libc::c_int = 1;
const IO_IDLE: libc::c_long = 3 << 13;
const FIRST_TO_GO: &str = "1000";

fn set_io(thread: libc::pid_t, priority: libc::c_long) {
    // SAFETY: it takes only numbers.
    unsafe { libc::syscall(libc::SYS_ioprio_set, IO_OF_THREAD, thread, priority) };
}

/// For a new process before its `exec`, so it only makes system calls. A cgroup's weight takes the place of `nice`.
pub(super) fn lower_own(with_nice: bool) {
    if with_nice {
        let _ = setpriority_process(None, NICEST);
    }
    set_io(0, IO_IDLE);
    if let Ok(file) = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()) {
        let _ = rustix::io::write(file, FIRST_TO_GO.as_bytes());
    }
}

/// A regular task has the priorities of this process.
pub(super) fn set(processes: &[Pid], class: Class, with_nice: bool) {
    let (nice, io, oom) = match class {
        Class::Opportunistic => (NICEST, IO_IDLE, FIRST_TO_GO.into()),
        Class::Regular => (
            getpriority_process(None).unwrap_or(0),
            // SAFETY: it takes only numbers.
            unsafe { libc::syscall(libc::SYS_ioprio_get, IO_OF_THREAD, 0) }.max(0),
            fs::read_to_string("/proc/self/oom_score_adj").unwrap_or("0".into()),
        ),
    };
    for &process in processes {
        let _ = fs::write(format!("/proc/{process}/oom_score_adj"), &oom);
        for thread in super::tree::threads(process) {
            set_io(thread.as_raw_pid(), io);
            let _ = with_nice.then(|| setpriority_process(Some(thread), nice));
        }
    }
}

/// Where the kernel shares CPUs between sessions first, `nice` counts only within one, and a session has a number of
/// its own. False if it should be tried again: the kernel takes ten such changes a second from all users together.
pub(super) fn set_for_session(leader: Pid, class: Class) -> bool {
    let nice = if class == Class::Regular { 0 } else { NICEST };
    let written = fs::write(format!("/proc/{leader}/autogroup"), nice.to_string());
    !written.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}
