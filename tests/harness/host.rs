//! One host: its folders, its daemon, and the commands that are run on it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::process::{Ran, is_alive, parent_of, run, signal};
use super::text;
use super::wait::wait_until;

pub const APOLLO: &str = env!("CARGO_BIN_EXE_apollo");

const NOBODY: u32 = 65_534;

/// A loopback address for one daemon, so that no other takes its port while it is down.
fn own_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(Ipv4Addr::new(127, 1, 0, 1).to_bits());
    NEXT.fetch_add(1, Ordering::Relaxed).into()
}

#[track_caller]
pub fn named<'a>(hosts: &'a mut [Host], name: &str) -> &'a mut Host {
    hosts.iter_mut().find(|host| host.name() == name).unwrap()
}

/// A home, a folder to work in, and perhaps a daemon.
pub struct Host {
    pub dir: PathBuf,
    pub home: PathBuf,
    /// What runs each command, such as `taskset` or `nsenter`.
    pub wrapper: Vec<String>,
    pub binary: String,
    pub greeting: Value,
    daemon: Option<Child>,
    pub root: TempDir,
}

impl Host {
    /// A host with no daemon.
    pub fn new() -> Self {
        let root = TempDir::new().unwrap();
        let path = root.path().canonicalize().unwrap();
        fs::create_dir(path.join("work")).unwrap();
        let (dir, home) = (path.join("work"), path.join("home"));
        Self { dir, home, wrapper: Vec::new(), binary: APOLLO.into(), greeting: Value::Null, daemon: None, root }
    }

    /// A host with no daemon, whose commands run without privilege even if the tests have some.
    pub fn ordinary() -> Self {
        let mut host = Self::new();
        if rustix::process::geteuid().is_root() {
            host.binary = host.root.path().join("apollo").display().to_string();
            if fs::hard_link(APOLLO, &host.binary).is_err() {
                // Another test's child could inherit a file that this process is writing, and it could then not be run.
                run(Command::new("cp").args([APOLLO, &host.binary])).exits(0);
            }
            [host.root.path(), &host.dir]
                .iter()
                .for_each(|dir| std::os::unix::fs::chown(dir, Some(NOBODY), None).unwrap());
            let setpriv = format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups");
            host.wrapper = setpriv.split(' ').map(String::from).collect();
        }
        host
    }

    /// A cluster of one host, named `a`.
    pub fn alone(cpus: u32) -> Self {
        let mut host = Self::new();
        host.up(&["--name=a", &format!("--cpus={cpus}")]);
        host
    }

    /// Hosts named `a`, `b` and so on, which all know of each other.
    pub fn cluster<const N: usize>(cpus: u32) -> [Self; N] {
        Self::alone(cpus).grow(cpus)
    }

    pub fn grow<const N: usize>(self, cpus: u32) -> [Self; N] {
        let mut hosts = vec![self];
        for name in ('b'..).take(N - 1) {
            let next = hosts[0].add(&[&format!("--name={name}"), &format!("--cpus={cpus}")]);
            hosts.push(next);
        }
        hosts.iter().for_each(|host| host.wait_for_hosts(N));
        hosts.iter().for_each(|host| _ = host.wait_for_voters(if N < 3 { 1 } else { 3 }));
        hosts.try_into().ok().unwrap()
    }

    pub fn add(&self, flags: &[&str]) -> Self {
        let mut host = Self::new();
        host.join(self.address(), &self.token(), flags);
        host
    }

    pub fn join(&mut self, address: &str, token: &str, flags: &[&str]) {
        let mut command = self.up_command(&[flags, &["--join", address]].concat());
        assert!(self.start(command.env("APOLLO_TOKEN", token)), "the daemon did not start");
    }

    pub fn up(&mut self, flags: &[&str]) {
        assert!(self.try_up(flags), "the daemon did not start");
    }

    pub fn try_up(&mut self, flags: &[&str]) -> bool {
        self.start(&mut self.up_command(flags))
    }

    /// The daemon listens on loopback and has no HTTP port, unless `flags` say otherwise. A restart keeps its address.
    pub fn up_command(&self, flags: &[&str]) -> Command {
        let mut command = self.command(&[&["up", "--tethered", "--json"], flags].concat());
        let lacks = |flag: &str| !flags.iter().any(|given| given.starts_with(flag));
        command.args((lacks("--listen") && self.greeting.is_null()).then(|| format!("--listen={}:0", own_address())));
        command.args(lacks("--http").then_some("--http=off"));
        command
    }

    fn start(&mut self, command: &mut Command) -> bool {
        let log = fs::File::options().create(true).append(true).open(self.root.path().join("log")).unwrap();
        let daemon = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(self.daemon.insert(daemon).stdout.take().unwrap()).read_line(&mut line).unwrap();
        serde_json::from_str(&line).map(|greeting| self.greeting = greeting).is_ok()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.root.path().join("log")).unwrap_or_default()
    }

    /// The host dies, with its tasks.
    pub fn kill(&mut self) {
        self.kill_daemon();
        self.ok(&["down"]);
    }

    /// The host dies, and its tasks get no TERM first. The daemon kills them once its reaper is dead.
    pub fn crash(&mut self) {
        signal(self.reaper(), Signal::KILL);
        self.exit_status();
    }

    /// A reaper that was adopted is no child of the daemon, but any has the home's lock as its standard output.
    fn reaper(&self) -> u32 {
        let lock = self.home.join("reaper.lock");
        let holds_lock = |pid: &u32| fs::read_link(format!("/proc/{pid}/fd/1")).is_ok_and(|file| file == lock);
        let pids =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let holders = Vec::from_iter(pids.filter(holds_lock));
        // A task has the same until it has opened its own.
        *holders.iter().find(|&&pid| parent_of(pid).is_some_and(|parent| !holders.contains(&parent))).unwrap()
    }

    /// Only the daemon dies.
    pub fn kill_daemon(&mut self) {
        let mut daemon = self.daemon.take().unwrap();
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }

    pub fn down(&mut self) {
        self.ok(&["down"]);
        assert!(self.daemon.take().unwrap().wait().unwrap().success());
    }

    /// Stops the daemon without handing over its files.
    pub fn down_now(&mut self) {
        self.ok(&["down", "--now"]);
        assert!(self.daemon.take().unwrap().wait().unwrap().success());
    }

    pub fn is_running(&self) -> bool {
        self.daemon.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.greeting["pid"].as_u64().unwrap() as u32
    }

    pub fn address(&self) -> &str {
        self.greeting["address"].as_str().unwrap()
    }

    pub fn token(&self) -> String {
        self.ok(&["token"]).trim().into()
    }

    pub fn program(&self, program: &str) -> Command {
        let mut words = self.wrapper.iter().map(String::as_str).chain([program]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.dir).env("APOLLO_HOME", &self.home).env_remove("APOLLO_TOKEN");
        command.env_remove("APOLLO_LOG").env_remove("LD_LIBRARY_PATH").env_remove("CUDA_VISIBLE_DEVICES");
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(&self.binary);
        command.args(args);
        command
    }

    #[track_caller]
    pub fn apollo(&self, args: &[&str]) -> Ran {
        run(&mut self.command(args))
    }

    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        self.apollo(args).exits(0).stdout
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[&["--json"], args].concat())).unwrap()
    }

    #[track_caller]
    pub fn list(&self, args: &[&str]) -> Vec<Value> {
        serde_json::from_value(self.json(args)).unwrap()
    }

    /// Submits a job, and gives its id.
    #[track_caller]
    pub fn submit(&self, args: &[&str]) -> String {
        self.ok(&[&["submit"], args].concat()).trim().into()
    }

    #[track_caller]
    pub fn run_file(&self, job: &str) -> Ran {
        self.write("job.toml", job);
        self.apollo(&["run", "job.toml"])
    }

    pub fn name(&self) -> String {
        text(&self.greeting["name"])
    }

    /// Waits for a daemon that stops by itself.
    pub fn exit_status(&mut self) -> Option<i32> {
        wait_until("the daemon has stopped", || !is_alive(self.pid()));
        self.daemon.take().unwrap().wait().unwrap().code()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        match self.daemon.take() {
            // `wait` first closes the daemon's standard input, which stops it.
            Some(mut daemon) => {
                let _ = kill_process(Pid::from_child(&daemon), Signal::CONT);
                let _ = daemon.wait();
            }
            None if self.home.join("daemon.sock").exists() => _ = self.command(&["down"]).output(),
            None => {}
        }
        if std::thread::panicking() {
            eprintln!("--- log of {} ---\n{}", self.greeting["name"], self.log());
        }
    }
}
