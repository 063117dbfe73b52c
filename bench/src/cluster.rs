//! Real daemons on loopback, driven through the command line as a user would.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::usage;
use crate::workload::Workload;

pub struct Cluster {
    binary: PathBuf,
    home: PathBuf,
    /// The first daemon. It stops, with the others, when its standard input closes: even if the benchmark is killed.
    first: Child,
}

impl Cluster {
    pub fn start(binary: &Path, home: &Path, hosts: u32, cpus: u32) -> Result<Self> {
        Self::start_by(Command::new(binary), binary, home, hosts, cpus)
    }

    /// The daemons find `hidden` empty, as other machines would.
    pub fn start_without(hidden: &Path, binary: &Path, home: &Path, hosts: u32, cpus: u32) -> Result<Self> {
        let mut up = Command::new("unshare");
        up.args(["-rm", "sh", "-c", r#"mount -t tmpfs none "$0" && exec "$@""#]).arg(hidden).arg(binary);
        Self::start_by(up, binary, home, hosts, cpus)
    }

    fn start_by(mut up: Command, binary: &Path, home: &Path, hosts: u32, cpus: u32) -> Result<Self> {
        up.args(["up", "--tethered", "--http=127.0.0.1:0", &format!("--local={hosts}"), &format!("--cpus={cpus}")]);
        up.env("APOLLO_HOME", home).env("APOLLO_LOG", "warn,openraft=off").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut first = up.spawn().with_context(|| format!("cannot run {}", binary.display()))?;
        let greeting = first.stdout.take().and_then(|out| io::BufRead::lines(io::BufReader::new(out)).next());
        let cluster = Self { binary: binary.into(), home: home.into(), first };
        greeting.context("the daemons did not start")??;
        Ok(cluster)
    }

    /// The daemons' process ids.
    pub fn daemons(&self) -> Vec<u32> {
        let is_daemon =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("\0up\0"));
        [self.first.id()].into_iter().chain(usage::children(self.first.id()).into_iter().filter(is_daemon)).collect()
    }

    /// The most memory that any daemon has held.
    pub fn peak_mebibytes(&self) -> f64 {
        self.daemons().into_iter().map(|pid| usage::mebibytes(pid, "VmHWM")).fold(0.0, f64::max)
    }

    /// Has `wrapper` run one of Apollo's commands on this cluster.
    pub fn add_command<'a>(&self, wrapper: &'a mut Command, args: &[&str]) -> &'a mut Command {
        wrapper.arg(&self.binary).args(args).env("APOLLO_HOME", &self.home)
    }

    /// How long a command takes, in seconds.
    pub fn time(&self, args: &[&str], dir: &Path) -> Result<f64> {
        let start = Instant::now();
        self.apollo(args, dir).map(|_| start.elapsed().as_secs_f64())
    }

    /// Runs a command and parses what it prints, so `args` must ask for JSON.
    pub fn apollo(&self, args: &[&str], dir: &Path) -> Result<Value> {
        let output = Command::new(&self.binary).args(args).env("APOLLO_HOME", &self.home).current_dir(dir).output()?;
        ensure!(output.status.success(), "apollo {args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// The whole life of `apollo run`: reading the job file, sending inputs, running, and copying results back.
    pub fn run(&self, workload: &Workload) -> Result<Duration> {
        let start = Instant::now();
        let job = self.apollo(&["run", "--json", "--quiet", "job.toml"], &workload.dir)?;
        let took = start.elapsed();
        ensure!(job["tasks"]["succeeded"] == workload.tasks.len(), "not every task ran: {job}");
        Ok(took)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.first.wait();
        let _ = fs::remove_dir_all(&self.home);
    }
}
