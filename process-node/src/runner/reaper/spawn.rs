//! Starts a task's process. Unlike `posix_spawn`, it can start the process in a cgroup and as the OOM killer's first
//! choice, and it waits for the `exec` briefly or not at all. Where neither is needed, it copies none of the reaper's memory.
//!
//! Only the new process touches the task's directory, program and files, so a mount that hangs holds up that task alone.

mod child;

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use apollo_shared::model::sharing::Class;
use apollo_shared::stored::record::Ending;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::Mode;
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};

use self::child::Start;
use super::protocol::{Launch, Settings};
use crate::runner::DEFAULT_PATH;

const STACK_BYTES: usize = 64 << 10;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// Each process whose `exec` has yet to be seen holds a descriptor and a stack, so with this many they are looked at.
const MOST_UNSEEN: usize = 16;
/// The longest that the reaper waits for one process to call `exec`.
const EXEC_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

pub(super) struct Spawner {
    /// The daemon's variables: each name, and its `NAME=value`.
    inherited: Rc<[(OsString, CString)]>,
    path: OsString,
    /// The stacks that no process is using.
    spare_stacks: Vec<Vec<u128>>,
    /// The limit on open files for tasks, if it is lower than the reaper's.
    open_files: Option<u64>,
    /// The new processes, until they are known to have called `exec`, or are reaped.
    unseen: FxHashMap<Pid, Starting>,
}

/// The descriptors that a new process starts with.
#[derive(Clone, Copy)]
pub(super) struct Descriptors<'a> {
    /// Standard input, output and error, unless the launch names files for them.
    pub streams: [BorrowedFd<'a>; 3],
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// A process on its way to `exec`, and the memory that it may be using until then.
struct Starting {
    start: Box<Start>,
    stack: Vec<u128>,
    _inherited: Rc<[(OsString, CString)]>,
    /// A pipe that closes at `exec`. A process that fails writes the reason first.
    report: OwnedFd,
    was_awaited: bool,
}

impl Starting {
    fn poll(&self, patience: &Timespec) -> PollFlags {
        let mut polled = [PollFd::new(&self.report, PollFlags::IN)];
        rustix::event::poll(&mut polled, Some(patience)).map_or(PollFlags::empty(), |_| polled[0].revents())
    }

    /// Waits for that only the first time.
    fn has_started(&mut self) -> bool {
        let was_awaited = std::mem::replace(&mut self.was_awaited, true);
        self.poll(&if was_awaited { Timespec::default() } else { EXEC_TIME }) == PollFlags::HUP
    }

    /// Call it only once the process has ended.
    fn failure(&self) -> Option<Ending> {
        let mut report = [0; 2];
        (rustix::io::read(&self.report, &mut report) == Ok(2)).then(|| self.start.explain(report))
    }
}

fn assignment(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    CString::from_vec_with_nul([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat()).map_err(io::Error::other)
}

impl Spawner {
    /// The caller must neither catch nor ignore any signal, or a new process would run the handler, or go on ignoring
    /// it. This raises the reaper's limit on open files to the maximum.
    pub fn new(settings: &Settings) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let (inherited, path, spare_stacks, open_files, unseen) = Default::default();
        let mut spawner = Self { inherited, path, spare_stacks, open_files, unseen };
        spawner.configure(settings);
        spawner
    }

    /// Takes the variables, the umask and the limit on open files that tasks start with from now on.
    pub fn configure(&mut self, Settings { environment, umask, open_files, .. }: &Settings) {
        let assigned =
            environment.iter().filter_map(|(name, value)| Some((name.clone(), assignment(name, value).ok()?)));
        self.inherited = assigned.collect();
        self.path =
            environment.iter().find(|(name, _)| name == "PATH").map_or(DEFAULT_PATH.into(), |path| path.1.clone());
        self.open_files = Some(*open_files).filter(|&limit| Some(limit) != getrlimit(Resource::Nofile).maximum);
        rustix::process::umask(Mode::from_bits_truncate(*umask));
    }

    /// Starts the command in a session of its own. If it cannot, [`Self::on_reaped`] mostly says why.
    pub fn spawn(&mut self, launch: &Launch, descriptors: Descriptors) -> Result<Pid, Ending> {
        // In a burst, each is given time to get there once, so that no more descriptors are taken.
        if self.unseen.len() >= MOST_UNSEEN {
            let has_started = |_: &Pid, starting: &mut Starting| starting.has_started();
            Vec::from_iter(self.unseen.extract_if(has_started)).into_iter().for_each(|(_, done)| self.keep_stack(done));
        }
        let (pid, starting) = self.begin(launch, descriptors).map_err(|error| child::unstartable(launch, &error))?;
        self.unseen.insert(pid, starting);
        Ok(pid)
    }

    /// Gives a new process time to call `exec`, unless it has had that. Before then it should not be frozen, since it may
    /// hold other tasks' pipes. One that has failed is not waited for, since it may hang in closing its files.
    pub fn await_exec(&mut self, pid: Pid) {
        self.unseen.get_mut(&pid).map(Starting::has_started);
    }

    /// Whether the process has yet to call `exec`. Until then it may lack a session, and share the reaper's memory.
    pub fn is_starting(&self, pid: Pid) -> bool {
        self.unseen.get(&pid).is_some_and(|starting| starting.poll(&Timespec::default()) != PollFlags::HUP)
    }

    /// Gives why the process could not start, if it could not.
    pub fn on_reaped(&mut self, pid: Pid) -> Option<Ending> {
        let starting = self.unseen.remove(&pid)?;
        let failure = starting.failure();
        self.keep_stack(starting);
        failure
    }

    fn keep_stack(&mut self, done: Starting) {
        self.spare_stacks.extend((self.spare_stacks.len() < MOST_UNSEEN).then_some(done.stack));
    }

    fn begin(&mut self, launch: &Launch, descriptors: Descriptors) -> io::Result<(Pid, Starting)> {
        let mut set = FxHashSet::with_capacity_and_hasher(launch.env.len() + launch.unset.len(), FxBuildHasher);
        let own = launch.env.iter().rev().filter(|(name, _)| set.insert(OsStr::new(name)));
        let own = own.map(|(name, value)| assignment(name.as_ref(), value)).collect::<io::Result<Vec<_>>>()?;
        set.extend(launch.unset.iter().map(OsString::as_os_str));
        let inherited = self.inherited.iter().filter(|(name, _)| !set.contains(name.as_os_str())).map(|(_, both)| both);
        let path = launch.env.iter().rfind(|(name, _)| name == "PATH").map_or(&self.path, |(_, path)| path);
        let (report, inlet) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let fds = (descriptors.streams.map(|fd| fd.as_raw_fd()), inlet.as_raw_fd());
        let start = Box::new(Start::new(launch, path, inherited, own, fds, self.open_files)?);
        let mut stack = self.spare_stacks.pop().unwrap_or_else(|| vec![0; STACK_BYTES / size_of::<u128>()]);
        let pid = match descriptors.cgroup {
            // The process starts in its cgroup, because moving it there later would take milliseconds in the kernel.
            Some(cgroup) => {
                let arguments =
                    [CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
                // SAFETY: the array is a `struct clone_args`. As after `fork`, the child has a copy of all memory. It
                // takes no lock, and never returns.
                match unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) } {
                    0 => start.become_task(),
                    pid => pid as libc::pid_t,
                }
            }
            None => {
                // Processes that share their memory also share their standing with the OOM killer.
                let shares = if launch.class == Class::Regular { libc::CLONE_VM } else { 0 };
                let (top, start) = (stack.as_mut_ptr_range().end.cast(), std::ptr::from_ref(&*start).cast_mut().cast());
                // SAFETY: the child runs on a stack of its own, writes to no other memory but a cell of its `Start`, and has no signal handler.
                // `Starting` keeps that stack and all that the child reads until it has called `exec` or has ended.
                unsafe { libc::clone(enter, top, shares | libc::SIGCHLD, start) }
            }
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        Ok((pid, Starting { start, stack, _inherited: self.inherited.clone(), report, was_awaited: false }))
    }
}

impl Drop for Spawner {
    /// A process that is stuck in the kernel may outlast the reaper, and keeps the memory that they share.
    fn drop(&mut self) {
        self.unseen.drain().for_each(std::mem::forget);
    }
}

extern "C" fn enter(start: *mut libc::c_void) -> libc::c_int {
    // SAFETY: `start` points to a boxed `Start`, which the reaper neither changes nor frees while this process can see it.
    unsafe { &*start.cast::<Start>() }.become_task()
}

/// Whether `clone3` is allowed. Containers often forbid it.
pub(super) fn can_start_in_cgroups() -> bool {
    // SAFETY: with no arguments the call can only fail.
    unsafe { libc::syscall(libc::SYS_clone3, 0usize, 0usize) };
    io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}
