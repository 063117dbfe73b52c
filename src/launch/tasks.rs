//! Starts a step's processes and sees them to their end.
//!
//! The launcher stays as the parent of those on its own host, and adopts their orphans, because the reaper knows a step's
//! processes as those below an `srun`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use apollo_process_node::runner::reaper::{children, signal_trees};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::launch::GRACE_PERIOD;
use apollo_shared::stored::launch::slurm_names::{STEP_LAUNCHER, STEP_RELAY};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::FdFlags;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process};

use super::hosts::{Hosts, set_limits};
use super::process::Process;
use super::remote::Remote;
use super::{complain, pmi};

/// The signals that go on to the tasks, when a script sends them to their launcher.
const FORWARDED: [Signal; 9] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::URG,
    Signal::XCPU,
];
/// The programs that signal every process below a launcher by themselves. A task must not get their signals twice.
const SIGNAL_ALL: [&str; 4] = ["apollo-reaper", STEP_LAUNCHER, STEP_RELAY, "spread"];
/// The status of a process that could not be started, as `srun` has it.
const UNSTARTED: u8 = 2;

/// Processes that are started together.
#[derive(Default)]
pub struct Step {
    /// The launcher's, for messages. With `None` it only stands between its caller and one process, and says nothing.
    pub name: Option<&'static str>,
    pub time: Option<Micros>,
    pub kills_on_bad_exit: bool,
    /// Its processes are the ranks of one MPI program, if they use MPI.
    pub serves_pmi: bool,
    /// What its processes write in other hosts' sandboxes is brought to this one.
    pub gathers: bool,
}

#[derive(Default)]
struct Tasks<'a> {
    name: Option<&'static str>,
    /// The name of each rank's host.
    hosts: Vec<&'a str>,
    /// The ranks that run here, and elsewhere.
    local: Vec<(usize, Pid)>,
    remote: BTreeMap<usize, Remote>,
    has_one_ended: bool,
    /// The highest status of those that have ended.
    status: u8,
    /// When the step is next stopped: at its time limit with TERM, and after a TERM with KILL.
    deadline: Option<Instant>,
    /// The step's status, once it has been stopped for a task's failure. The other tasks' statuses then say nothing.
    forced_status: Option<u8>,
    is_stopping: bool,
}

/// Runs one process for each rank, and returns the step's exit status. Their hosts must have been prepared.
pub fn run(step: &Step, hosts: &Hosts, processes: Vec<Process>) -> Result<u8> {
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let (mut signals, mask) = catch_signals().context("cannot catch signals")?;
    let (places, size) = (Vec::from_iter(processes.iter().map(|process| process.host)), processes.len());
    if let Some(name) = step.name {
        let is_relay = name == STEP_LAUNCHER && places.iter().any(|&host| host > 0);
        let _ = rustix::thread::set_name(&CString::new(if is_relay { STEP_RELAY } else { name })?);
    }
    let names = places.iter().map(|&host| hosts.names[host].as_str()).collect();
    let (mut tasks, mut pmi) = (Tasks { name: step.name, hosts: names, ..Tasks::default() }, pmi::Server::new(&places));
    let ((mut bell, ringer), (ends, ended)) = (io::pipe()?, mpsc::sync_channel(size));
    let ringer = Arc::new(ringer);
    for (rank, mut process) in processes.into_iter().enumerate() {
        let socket = step.serves_pmi.then(|| pmi.add_rank()).transpose().context("cannot make a task's socket")?;
        if socket.is_some() {
            process.set("PMI_RANK", rank);
            process.set("PMI_SIZE", size);
            process.set(pmi::REFUSE_OPEN_MPI.0, pmi::REFUSE_OPEN_MPI.1);
        }
        if process.host > 0 {
            let (ends, ringer) = (ends.clone(), ringer.clone());
            let on_end = move |status| _ = ends.send((rank, status)).map(|()| (&*ringer).write(&[0]));
            tasks.remote.insert(rank, Remote::start(hosts, process, socket, on_end)?);
            continue;
        }
        match start(process, socket, hosts.limits.clone(), mask) {
            Ok(pid) => tasks.local.push((rank, pid)),
            Err(error) => tasks.on_ended(rank, Err(error)),
        }
    }

    tasks.deadline = step.time.and_then(|time| Instant::now().checked_add(time.into()));
    while tasks.are_running() {
        // The other ranks of an MPI program would wait for ever.
        let is_doomed = tasks.status != 0 && (step.kills_on_bad_exit || pmi.is_in_use);
        if !tasks.is_stopping && (is_doomed || pmi.abort.is_some() || (tasks.has_one_ended && pmi.waiting > 0)) {
            tasks.forced_status = Some(pmi.abort.unwrap_or(tasks.status));
            tasks.stop("A TASK THAT ENDED EARLY");
        }
        if tasks.deadline.is_some_and(|at| at <= Instant::now()) {
            tasks.on_deadline();
        }
        let ([is_signalled, has_rung], readable) = wait([signals.as_fd(), bell.as_fd()], &pmi, tasks.deadline)?;
        readable.into_iter().for_each(|rank| pmi.on_readable(rank));
        if is_signalled {
            tasks.on_signal(&mut signals)?;
        }
        if has_rung && bell.read(&mut [0; 256])? > 0 {
            ended.try_iter().for_each(|(rank, status)| tasks.on_ended(rank, status));
        }
    }
    if tasks.is_stopping {
        signal_trees(children(getpid()), &[Signal::KILL]);
    }
    // A step that was stopped is no success, whatever its tasks exit with.
    let status = tasks.forced_status.unwrap_or(tasks.status).max(tasks.is_stopping.into());
    hosts.gather_after(status, BTreeSet::from_iter(places).into_iter().filter(|_| step.gathers))
}

/// Blocks the forwarded signals and SIGCHLD. Returns a file to read them from, and the signal mask as it was.
fn catch_signals() -> io::Result<(File, libc::sigset_t)> {
    let (mut caught, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: both sets are initialised before their use, and nothing else owns the new descriptor.
    unsafe {
        // With SIGCHLD ignored, exits would be reaped unseen.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigemptyset(caught.as_mut_ptr());
        for signal in FORWARDED.iter().chain(&[Signal::CHILD]) {
            libc::sigaddset(caught.as_mut_ptr(), signal.as_raw());
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, caught.as_ptr(), before.as_mut_ptr());
        match libc::signalfd(-1, caught.as_ptr(), libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok((File::from_raw_fd(fd), before.assume_init())),
        }
    }
}

/// Starts a process on this host with the signal mask `mask`. It is killed if its launcher ends before it.
fn start(process: Process, pmi: Option<UnixStream>, limits: Vec<Option<u64>>, mask: libc::sigset_t) -> Result<Pid> {
    let (program, arguments) = process.argv.split_first().context("give a command to run")?;
    let (mut command, [input, output, errors]) = (Command::new(program), process.streams);
    command.args(arguments).stdin(input).stdout(output).stderr(errors);
    process.dir.iter().for_each(|dir| _ = command.current_dir(dir));
    process.variables.into_iter().for_each(|all| _ = command.env_clear().envs(all));
    command.envs(process.set).envs(pmi.as_ref().map(|socket| ("PMI_FD", socket.as_raw_fd().to_string())));
    // SAFETY: these calls are async-signal-safe, and `mask` is a valid set.
    unsafe {
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
            set_limits(&limits);
            pmi.iter().try_for_each(|socket| rustix::io::fcntl_setfd(socket, FdFlags::empty()))?;
            Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
        });
    }
    command.spawn().map(|child| Pid::from_child(&child)).with_context(|| format!("cannot start {}", program.display()))
}

/// Waits for an event or `until`. Returns which of `own` can be read, and which ranks have written.
fn wait(own: [BorrowedFd; 2], pmi: &pmi::Server, until: Option<Instant>) -> io::Result<([bool; 2], Vec<usize>)> {
    let mut fds = Vec::from_iter(own.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
    fds.extend(pmi.sockets().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)));
    let timeout = until.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    let readable = pmi.sockets().zip(&fds[2..]).filter(|(_, fd)| !fd.revents().is_empty()).map(|((rank, _), _)| rank);
    Ok(([0, 1].map(|position| !fds[position].revents().is_empty()), readable.collect()))
}

impl Tasks<'_> {
    fn are_running(&self) -> bool {
        !self.local.is_empty() || !self.remote.is_empty()
    }

    fn on_signal(&mut self, signals: &mut File) -> io::Result<()> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        signals.read_exact(&mut bytes)?;
        // SAFETY: the struct is plain numbers, and the kernel has written one.
        let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
        if let Some(&signal) = FORWARDED.iter().find(|signal| signal.as_raw() as u32 == info.ssi_signo) {
            let sender = std::fs::read_to_string(format!("/proc/{}/comm", info.ssi_pid)).unwrap_or_default();
            let is_for_all = SIGNAL_ALL.contains(&sender.trim_end());
            self.local.iter().filter(|_| !is_for_all).for_each(|&(_, task)| _ = kill_process(task, signal));
            self.remote.values().for_each(|task| task.signal(signal.as_raw(), is_for_all));
        }
        while let Ok(Some((pid, ended))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(position) = self.local.iter().position(|&(_, task)| task == pid) {
                let (rank, _) = self.local.swap_remove(position);
                self.on_ended(rank, Ok(ExitStatus::from_raw(ended.as_raw())));
            }
        }
        Ok(())
    }

    fn on_ended(&mut self, rank: usize, ended: Result<ExitStatus>) {
        let (status, how) = match ended.as_ref().map(|status| (status.code(), status.signal())) {
            Ok((Some(code), _)) => (code as u8, format!("Exited with exit code {code}")),
            Ok((_, signal)) => (128 + signal.unwrap_or(0) as u8, format!("Killed by signal {}", signal.unwrap_or(0))),
            Err(error) => (if self.name == Some(STEP_LAUNCHER) { UNSTARTED } else { 127 }, format!("{error:#}")),
        };
        if status != 0 && !self.is_stopping && (self.name.is_some() || ended.is_err()) {
            complain(self.name.unwrap_or("apollo"), &anyhow!("{}: task {rank}: {how}", self.hosts[rank]));
        }
        self.remote.remove(&rank);
        (self.status, self.has_one_ended) = (self.status.max(status), true);
    }

    fn signal_all(&self, signals: &[Signal]) {
        signal_trees(children(getpid()), signals);
        self.remote.values().for_each(|task| signals.iter().for_each(|signal| task.signal(signal.as_raw(), true)));
    }

    fn on_deadline(&mut self) {
        if self.is_stopping {
            self.deadline = None;
            self.signal_all(&[Signal::KILL]);
        } else {
            self.stop("TIME LIMIT");
        }
    }

    fn stop(&mut self, cause: &str) {
        if self.name == Some(STEP_LAUNCHER) {
            complain(STEP_LAUNCHER, &anyhow!("*** STEP CANCELLED DUE TO {cause} ***"));
        }
        (self.is_stopping, self.deadline) = (true, Instant::now().checked_add(GRACE_PERIOD.into()));
        self.signal_all(&[Signal::TERM, Signal::CONT]);
    }
}
