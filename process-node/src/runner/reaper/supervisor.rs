//! The reaper's event loop.

mod attachment;
mod control;
mod linger;
mod watch;

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use apollo_shared::model::ids::{AttemptId, LeaseGeneration};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::launch::WarningSignal;
use apollo_shared::stored::record::{Ending, Usage};
use apollo_shared::wire::client::streams::LogStream;
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::{Pid, getpid};
use serde_bytes::ByteBuf;

use self::attachment::{Door, LOOK_GAP};
use self::linger::Linger;
use self::watch::{Meter, Monitor};
use super::cgroup::{self, Cgroup};
use super::errand::{self, Outcome};
use super::leftovers::Inode;
use super::log::{Bound, Log, log_path};
use super::pipe::Pipe;
use super::protocol::{End, Event, Kept, Launch, Settings};
use super::spawn::{Descriptors, Spawner};
use super::stdin::Stdin;
use super::tree::{self, Marks, OwnChildren};
use super::{priority, procfs, redirect};
use crate::clock::uptime;
use crate::runner::RunMode;

/// A process that survives SIGKILL for this long is stuck in the kernel, and its task ends without it.
const LAST_WAIT: Duration = Duration::from_secs(5);
const STREAMS: [LogStream; 2] = [LogStream::Stdout, LogStream::Stderr];
const DAEMON: u64 = u64::MAX;
const SIGNALS: u64 = u64::MAX - 1;
const LISTENER: u64 = u64::MAX - 2;
/// What is left in a pipe once its writers are dead fits in this many reads.
const MOST_DRAINS: usize = 32;
/// Epoll's timeout does not count time spent suspended, so while a task needs a lease no wait is longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The task has been sent SIGTERM.
    Stopping,
    Killing,
    GivenUp,
}

/// The reaper's children that are no task's main process, by the mark of their task.
type Orphans = FxHashMap<Option<u64>, Vec<Pid>>;

/// A time in which a task is frozen to make room for regular tasks.
#[derive(Clone, Copy)]
struct Pause {
    since: Micros,
    /// What is left of the task's timeout, if it has one.
    left: Option<Duration>,
}

struct Task {
    attempt: AttemptId,
    /// The daemon's record of the attempt, for a later daemon.
    record: ByteBuf,
    /// The uptime at its launch.
    started: Micros,
    mark: u64,
    launch: Launch,
    main: Pid,
    /// How the task's main process ended.
    exit: Option<Ending>,
    /// Set once other processes have outlived the main one.
    linger: Option<Box<Linger>>,
    phase: Phase,
    /// When the next phase begins: the timeout, the end of the grace period, or the end of [`LAST_WAIT`].
    deadline: Option<Instant>,
    /// Why the reaper is stopping the task. The first reason wins, and a stopped task fails whatever it exits with.
    ending: Option<Ending>,
    usage: Usage,
    /// `None` if the task writes to files of the user's.
    pipes: Option<[Pipe; 2]>,
    logs: [Log; 2],
    /// `None` if the task's stdin is `/dev/null`, or a file of the user's.
    stdin: Option<Inode>,
    feed: Option<Stdin>,
    /// The signal to send ahead of the timeout. `None` once it has been sent.
    warning: Option<WarningSignal>,
    /// Whether the daemon waits to hear of a write to the logs, and whether there has been one that it has not heard of.
    watched: bool,
    has_untold_output: bool,
    /// Its lease has expired. Another attempt may be running by now, so this one stays frozen until it has a lease again.
    has_lapsed: bool,
    paused: Option<Pause>,
    /// The sum of its earlier pauses.
    paused_for: Micros,
    /// The processes are frozen, because of `has_lapsed` or `paused`.
    is_frozen: bool,
    class: Class,
    /// The class that the priority of the task's session was last set for.
    session_class: Class,
    cgroup: Option<Cgroup>,
    meter: Meter,
}

impl Task {
    /// The processes from which all the task's others descend.
    fn roots(&self, orphans: &mut Orphans) -> Vec<Pid> {
        let own = orphans.remove(&Some(self.mark)).unwrap_or_default();
        self.exit.is_none().then_some(self.main).into_iter().chain(own).collect()
    }

    fn warn_at(&self) -> Option<Instant> {
        let lead = self.warning.filter(|_| self.phase == Phase::Running)?.lead;
        self.deadline?.checked_sub(lead.into())
    }

    fn kill(&mut self, why: Ending) {
        (self.phase, self.deadline) = (Phase::Killing, Some(Instant::now() + LAST_WAIT));
        self.ending.get_or_insert(why);
    }
}

struct Supervisor {
    settings: Settings,
    /// `None` once the reaper is stopping.
    door: Option<Door>,
    daemon: Option<UnixStream>,
    /// A connection that has yet to say anything.
    caller: Option<UnixStream>,
    /// The uptime at which the last daemon went away.
    unattended_since: Micros,
    received: Vec<u8>,
    unsent: Vec<u8>,
    disk_budget: Bytes,
    poller: Rc<OwnedFd>,
    null: File,
    spawner: Spawner,
    children: OwnChildren,
    /// The tasks by their marks. See [`Marks`].
    tasks: FxHashMap<u64, Task>,
    /// The attempts that have ended, until their results are recorded.
    ended: FxHashMap<AttemptId, Kept>,
    marks: Marks,
    last_mark: u32,
    buffer: Vec<u8>,
    needs_sweep: bool,
    lease: (LeaseGeneration, Micros),
    monitor: Monitor,
}

/// Serves one daemon after another. Returns when it is told to, or has no daemon and nothing to keep for one.
pub fn run() -> io::Result<()> {
    // In a session of its own, the reaper gets none of the signals that a terminal sends the daemon.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"apollo-reaper");
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let mut signals = File::from(signal_fd()?);
    let (null, listener) = (File::open("/dev/null")?, io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(&null)?;
    let (door, daemon, settings) = Door::open(listener.into())?;
    // The reaper may outlive its daemon, and must keep no file system from being unmounted.
    std::env::set_current_dir("/")?;
    // The allocator has turned transparent huge pages off, and tasks would inherit that.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    let marks = Marks::of_home(settings.home.as_ref());
    marks.kill_leftovers();
    settings.cgroup.iter().for_each(|base| cgroup::clear(base.as_ref()));
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&poller, &daemon, EventData::new_u64(DAEMON), EventFlags::IN)?;
    epoll::add(&poller, &signals, EventData::new_u64(SIGNALS), EventFlags::IN)?;
    let mut supervisor = Supervisor {
        door: Some(door),
        daemon: Some(daemon),
        caller: None,
        unattended_since: Micros::ZERO,
        received: Vec::new(),
        unsent: Vec::new(),
        disk_budget: Bytes(u64::MAX),
        poller: Rc::new(poller),
        null,
        spawner: Spawner::new(&settings),
        children: OwnChildren::open(),
        tasks: FxHashMap::default(),
        ended: FxHashMap::default(),
        marks,
        last_mark: 0,
        buffer: vec![0; 64 << 10],
        needs_sweep: false,
        lease: Default::default(),
        monitor: Monitor::new(settings.detected),
        settings,
    };

    let mut ready = Vec::with_capacity(256);
    while supervisor.is_needed() {
        let deadlines = supervisor.tasks.values().flat_map(|task| [task.warn_at().or(task.deadline), task.look_at()]);
        let deadline = deadlines.flatten().chain(supervisor.next_measurement()).min();
        let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()).min(Duration::from_secs(3_600)));
        let timeout =
            timeout.into_iter().chain(supervisor.next_look()).min().and_then(|timeout| timeout.try_into().ok());
        match epoll::wait(&supervisor.poller, rustix::buffer::spare_capacity(&mut ready), timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut has_orders = false;
        for event in ready.drain(..) {
            match event.data.u64() {
                DAEMON => has_orders = true,
                LISTENER => supervisor.on_knock(),
                SIGNALS => supervisor.on_signals(&mut signals),
                pipe => _ = supervisor.on_output(pipe / 2, (pipe % 2) as usize),
            }
        }
        // The sweep comes first, so that a task which has ended by itself is not stopped.
        supervisor.sweep();
        supervisor.enforce();
        supervisor.warn();
        supervisor.look_at_leftovers();
        supervisor.look_at_stdins();
        supervisor.look_at_attendance();
        supervisor.on_deadlines();
        supervisor.measure();
        supervisor.sweep();
        // Endings are sent before new launches, which take this thread a while.
        supervisor.send();
        if has_orders {
            supervisor.greet_caller();
            supervisor.on_orders();
            supervisor.enforce();
            supervisor.sweep();
            supervisor.send();
        }
    }
    supervisor.shut_door();
    Ok(())
}

fn signal_fd() -> io::Result<OwnedFd> {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: the set is initialised before its use, and nothing else owns the new descriptor.
    unsafe {
        // Tasks would inherit the signals that the daemon's parent ignored. With SIGCHLD ignored, exits would go unseen.
        libc::sigfillset(set.as_mut_ptr());
        libc::sigprocmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
        (1..=libc::SIGRTMAX()).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
        match libc::signalfd(-1, set.as_ptr(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// Whether this `signalfd_siginfo` is of a SIGTERM from one of the reaper's ancestors.
fn is_term_from_above(info: &[u8]) -> bool {
    let field = |offset: usize| info[offset..].first_chunk().map(|&bytes| i32::from_ne_bytes(bytes));
    let sender = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_pid));
    field(0) == Some(libc::SIGTERM) && tree::ancestors().any(|ancestor| Some(ancestor) == sender)
}

/// Reaps one ended child. Also returns the CPU time and peak memory of it and of the descendants that it waited for.
fn reap() -> Option<(Pid, Ending, Micros, Bytes)> {
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are to live locals, and all zeros is a valid `rusage`.
    let (pid, usage) =
        unsafe { (libc::wait4(-1, &mut status, libc::WNOHANG, usage.as_mut_ptr()), usage.assume_init()) };
    let ending = if libc::WIFEXITED(status) {
        Ending::Exited(libc::WEXITSTATUS(status))
    } else {
        Ending::Signalled(libc::WTERMSIG(status))
    };
    let span = |time: libc::timeval| Micros::from_secs(time.tv_sec as u64) + Micros(time.tv_usec as u64);
    let (cpu, peak_mem) = (span(usage.ru_utime) + span(usage.ru_stime), Bytes(usage.ru_maxrss as u64 * 1_024));
    Some((Pid::from_raw(pid.max(0))?, ending, cpu, peak_mem))
}

impl Supervisor {
    fn launch(&mut self, attempt: AttemptId, launch: Launch, mut record: ByteBuf) {
        let mode = RunMode { class: launch.class, is_frozen: false };
        if let Err(ending) = self.try_launch(attempt, launch, &mut record) {
            let (age, frozen_for, end) = (Micros::ZERO, Micros::ZERO, Some(ending.into()));
            self.on_end(Kept { attempt, record, collected: None, age, frozen_for, mode, end, is_end_known: false });
        }
    }

    fn try_launch(&mut self, attempt: AttemptId, launch: Launch, record: &mut ByteBuf) -> Result<(), Ending> {
        let has_lapsed = launch.lease_generation.is_some_and(|own| own != self.lease.0 || uptime() >= self.lease.1);
        if has_lapsed || self.door.is_none() {
            return Err(Ending::Evicted);
        }
        self.last_mark = self.last_mark.wrapping_add(1);
        let mark = u64::from(self.last_mark);
        let pipe = |stream: u64| Pipe::new(&self.poller, 2 * mark + stream);
        let broken = |error: rustix::io::Errno| Ending::Broken(format!("the host cannot make a pipe: {error}"));
        let pipes =
            if launch.streams.is_none() { Some([pipe(0).map_err(broken)?, pipe(1).map_err(broken)?]) } else { None };
        self.marks.set(mark);
        let Settings { cgroup, most_processes, .. } = &self.settings;
        // If the cgroup cannot be made, the task still runs, and its limits are enforced by measuring it.
        let made = cgroup.as_ref().map(|base| Cgroup::new(base.as_ref(), attempt, &launch, *most_processes));
        // Not `eprintln!`, which panics if the daemon's log is on a full disk.
        let warn = |error: &io::Error| _ = writeln!(io::stderr(), "apollo: cannot make a task's cgroup: {error}");
        let (cgroup, opened) = made.and_then(|made| made.inspect_err(warn).ok()).unzip();
        let fed = launch.has_stdin.then(Stdin::new).transpose();
        let (feed, fed) = fed.map_err(|error| Ending::Broken(format!("the host cannot make a pipe: {error}")))?.unzip();
        let (null, input) = (self.null.as_fd(), fed.as_ref().unwrap_or(&self.null).as_fd());
        let piped = pipes.as_ref().map_or([null; 3], |[out, err]| [input, out.inlet(), err.inlet()]);
        let descriptors = Descriptors { streams: piped, cgroup: opened.as_ref().map(File::as_fd) };
        let stdin =
            Some(descriptors.streams[0]).filter(|stdin| stdin.as_raw_fd() != null.as_raw_fd()).and_then(Inode::of);
        let main = self.spawner.spawn(&launch, descriptors)?;
        if launch.class == Class::Opportunistic {
            self.spawner.await_exec(main);
            let uses_nice = cgroup.as_ref().is_none_or(|cgroup| cgroup.weigh(launch.class, launch.cpus).is_err());
            if self.spawner.is_starting(main) {
                priority::set(&[main], launch.class, uses_nice);
            }
            priority::lower(main, uses_nice);
        }
        // The kernel allows few such changes, so they usually wait until a task has proved long. A service cannot wait for that.
        let has_yielded = launch.class == Class::Opportunistic
            && self.tasks.values().any(|task| task.launch.rotates_logs)
            && rustix::process::getsid(Some(main)) == Ok(main)
            && priority::set_for_session(main, launch.class);
        let task = Task {
            attempt,
            record: std::mem::take(record),
            started: uptime(),
            mark,
            main,
            exit: None,
            linger: None,
            phase: Phase::Running,
            deadline: launch.timeout.and_then(|timeout| Instant::now().checked_add(timeout.into())),
            ending: None,
            usage: Usage::default(),
            pipes,
            logs: Default::default(),
            stdin,
            feed,
            warning: launch.warning,
            watched: true,
            has_untold_output: false,
            has_lapsed: false,
            paused: None,
            paused_for: Micros::ZERO,
            is_frozen: false,
            class: launch.class,
            session_class: if has_yielded { Class::Opportunistic } else { Class::Regular },
            cgroup,
            meter: Meter::new(),
            launch: launch.without_command(),
        };
        self.tasks.insert(mark, task);
        Ok(())
    }

    /// Copies one read of a task's stream to its log. Returns true if there may be more to read.
    fn on_output(&mut self, mark: u64, stream: usize) -> bool {
        let Some(task) = self.tasks.get_mut(&mark) else { return false };
        let Some(pipes) = &mut task.pipes else { return false };
        let Ok(read @ 1..) = pipes[stream].file.read(&mut self.buffer) else { return false };
        let (attempt, logs) = (task.attempt, self.settings.logs.as_ref());
        let bound = [Bound::Budget(self.disk_budget), Bound::Cap(self.settings.log_cap)][stream];
        let bound = if task.launch.rotates_logs { Bound::Rotate } else { bound };
        task.logs[stream].append(&self.buffer[..read], bound, || log_path(logs, attempt, STREAMS[stream]));
        if let Some(fault) = task.logs[stream].fault.clone().filter(|_| task.phase == Phase::Running) {
            task.kill(fault);
            self.needs_sweep = true;
        }
        task.has_untold_output = !task.watched;
        if std::mem::take(&mut task.watched) {
            self.tell(&Event::Wrote(attempt));
        }
        true
    }

    fn on_signals(&mut self, signals: &mut File) {
        let read = signals.read(&mut self.buffer).unwrap_or(0);
        // A scheduler that ends the whole allocation signals the tasks too, so how they end then is not their doing. All
        // other signals are caught only so that no task can stop its host by signalling its parent.
        if self.buffer[..read].chunks_exact(size_of::<libc::signalfd_siginfo>()).any(is_term_from_above) {
            self.evict_all();
        }
        while let Some((pid, ending, cpu, peak_mem)) = reap() {
            let ending = self.spawner.on_reaped(pid).unwrap_or(ending);
            self.needs_sweep = true;
            if let Some(task) = self.tasks.values_mut().find(|task| task.main == pid && task.exit.is_none()) {
                // The kernel starts a child's peak at the reaper's own, so a peak no higher than that says less than a
                // measurement.
                let is_own = task.usage.peak_mem > Bytes::ZERO && peak_mem <= procfs::own_peak();
                let peak_mem = if is_own { Bytes::ZERO } else { peak_mem };
                (task.exit, task.usage.cpu, task.usage.peak_mem) =
                    (Some(ending), task.usage.cpu.max(cpu), task.usage.peak_mem.max(peak_mem));
            }
        }
    }

    /// How long the loop may sleep before it must sweep, check a lease or another wait, or retry a write to the daemon.
    fn next_look(&self) -> Option<Duration> {
        if self.needs_sweep {
            return Some(Duration::ZERO);
        }
        let mut leased = self.tasks.values().filter(|task| task.launch.lease_generation.is_some() && !task.has_lapsed);
        let is_leased = leased.any(|task| matches!(task.phase, Phase::Running | Phase::Stopping));
        let lapse = is_leased.then(|| Duration::from(self.lease.1 - uptime()).min(LONGEST_WAIT));
        let unattended = self.time_unattended_left().map(|left| Duration::from(left).min(LOOK_GAP));
        let feeding = self.tasks.values().any(|task| task.feed.is_some()).then_some(LOOK_GAP);
        [lapse, unattended, feeding, (!self.unsent.is_empty()).then_some(LONGEST_WAIT / 100)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Stops a task that reads on though the command which fed it is gone. A host without a lease may be cut off, and
    /// then the command's silence proves nothing.
    fn look_at_stdins(&mut self) {
        for task in self.tasks.values_mut().filter(|task| task.phase == Phase::Running) {
            let Some(stdin) = &mut task.feed else { continue };
            if uptime() >= self.lease.1 {
                stdin.fed_at = Instant::now();
            }
            stdin.bait(Instant::now());
            if let Some(starved) = stdin.starvation() {
                task.kill(starved);
                self.needs_sweep = true;
            }
        }
    }

    fn finish(&mut self, mark: u64) {
        for stream in 0..STREAMS.len() {
            (0..MOST_DRAINS).all(|_| self.on_output(mark, stream));
        }
        let Some(mut task) = self.tasks.remove(&mark) else { return };
        task.ending = task.feed.as_ref().and_then(Stdin::starvation).or(task.ending).or(task.exit.take());
        if matches!(task.ending, Some(Ending::Exited(_) | Ending::Signalled(_))) {
            task.ending = task.logs.iter().find_map(|log| log.fault.clone()).or(task.ending);
        }
        task.take_last_count(self.settings.most_processes, &mut self.monitor);
        if let Some(streams) = task.launch.streams.take()
            && let Some(ending) =
                task.ending.clone().filter(|it| !matches!(it, Ending::Exited(0) | Ending::Unstartable { .. }))
        {
            // The end of the user's error file is copied to the log, so that `apollo status` can say why the task failed.
            let read_and_end = move || (redirect::error_tail(&streams), redirect::explain(&streams, &ending)).0;
            if let Outcome::Done(Ok(tail)) = errand::run(read_and_end) {
                let path = || log_path(self.settings.logs.as_ref(), task.attempt, LogStream::Stderr);
                task.logs[1].append(&tail, Bound::Cap(self.settings.log_cap), path);
            }
        }
        for (stream, log) in task.logs.iter_mut().enumerate() {
            task.usage.logged[stream] = log.seen;
            task.usage.log_cut |= log.finish(self.settings.log_cap);
        }
        let (logged, stdin) = (task.logs[0].kept + task.logs[1].kept, task.feed.as_ref().map(Stdin::progress));
        let end = End { ending: task.ending.take().unwrap_or(Ending::Lost), usage: task.usage, logged, stdin };
        self.on_end(task.kept(Some(end)));
    }
}
