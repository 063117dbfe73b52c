//! Runs commands, and looks at and signals processes.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc;

use rustix::process::{Pid, Signal, kill_process};

use super::wait::PATIENCE;

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A zombie counts as ended, though its parent has yet to reap it.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no `{text}` in: {}", self.stderr);
        self
    }
}

/// Gives the command the usual handling of Ctrl-C. If a shell runs the tests in the background, they inherit "ignore".
pub fn interruptible(command: &mut Command) -> &mut Command {
    // SAFETY: `signal` is async-signal-safe, and the default action runs no code of ours.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    }
}

pub fn begin(command: &mut Command) -> Child {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
pub fn finish(child: Child) -> Ran {
    let (pid, (done, ended)) = (child.id(), mpsc::channel());
    std::thread::spawn(move || done.send(child.wait_with_output().unwrap()));
    let Ok(Output { status, stdout, stderr }) = ended.recv_timeout(PATIENCE) else {
        signal(pid, Signal::KILL);
        panic!("the command did not end");
    };
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: status.code().unwrap_or(-1), stdout: text(&stdout), stderr: text(&stderr), bytes: stdout }
}

#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    finish(begin(command))
}

/// `None` once the process has gone.
pub fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
