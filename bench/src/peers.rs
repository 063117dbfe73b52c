//! Other schedulers, given the same tasks and the same CPUs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::workload::Workload;

const DRIVER: &str = include_str!("../peers/drive.py");
/// HyperQueue listens on every address, so the peers get a network of their own with only loopback in it.
const ISOLATE: [&str; 7] = [
    "--map-root-user",
    "--net",
    "--uts",
    "sh",
    "-ec",
    r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo up; hostname localhost; exec "$@""#,
    "sh",
];

pub struct Peer {
    /// The scheduler's name, with its version.
    pub name: String,
    kind: Kind,
}

enum Kind {
    /// It is run by `peers/drive.py`, which knows it as `package`.
    Python {
        interpreter: PathBuf,
        package: &'static str,
    },
    Parallel,
}

fn first_line(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", errors.lines().last().unwrap_or("it failed"));
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// Each peer, or why it cannot be run.
pub fn find(python: &Path) -> Vec<Result<Peer>> {
    let in_python = |name: &str, package: &'static str| {
        let ask = format!("from importlib.metadata import version; print(version('{package}'))");
        let version = first_line(Command::new("unshare").args(ISOLATE).arg(python).args(["-c", &ask]))
            .context(name.to_owned())?;
        Ok(Peer { name: format!("{name} {version}"), kind: Kind::Python { interpreter: python.into(), package } })
    };
    let parallel = first_line(Command::new("parallel").arg("--version")).context("GNU parallel");
    let hq = first_line(Command::new("hq").arg("--version")).context("HyperQueue's `hq`");
    vec![
        hq.map(|name| Peer { name, kind: Kind::Python { interpreter: python.into(), package: "hq" } }),
        in_python("Dask", "distributed"),
        in_python("Ray", "ray"),
        parallel.map(|name| Peer { name, kind: Kind::Parallel }),
    ]
}

impl Peer {
    /// The time from submit until the user knows that the last task has ended, without start-up. `None` if this peer cannot express the workload.
    /// A peer that has a cluster runs the workload on it `repeats` times, and gives the median.
    pub fn run(&self, workload: &Workload, hosts: u32, cpus: u32, repeats: u32) -> Result<Option<Duration>> {
        let dir = tempfile::tempdir_in(&workload.dir)?;
        let scratch = dir.path();
        let Kind::Python { interpreter, package } = &self.kind else {
            return run_parallel(workload, hosts * cpus, scratch);
        };
        if *package == "distributed" && workload.tasks.iter().any(|task| task.cpus > 1) {
            return Ok(None);
        }
        let (driver, mut command) = (scratch.join("drive.py"), Command::new("unshare"));
        fs::write(&driver, DRIVER)?;
        command.args(ISOLATE).arg(interpreter).arg(driver).arg(package);
        command.args([hosts, cpus, repeats].map(|number| number.to_string())).arg(scratch);
        first_line(command.current_dir(&workload.dir)).with_context(|| format!("{} failed", self.name))?;
        Ok(Some(Duration::try_from_secs_f64(fs::read_to_string(scratch.join("seconds"))?.parse()?)?))
    }
}

/// GNU parallel knows no dependencies, but a chain is the same as one task at a time.
fn run_parallel(workload: &Workload, slots: u32, scratch: &Path) -> Result<Option<Duration>> {
    let tasks = &workload.tasks;
    let is_array = tasks.iter().all(|task| task.after.is_empty());
    let is_chain =
        tasks.iter().enumerate().all(|(position, task)| task.after.last().copied() == position.checked_sub(1));
    if !(is_array || is_chain) || tasks.iter().any(|task| task.cpus > 1) {
        return Ok(None);
    }
    let slots = if is_array { slots } else { 1 };
    let commands = scratch.join("commands");
    fs::write(&commands, workload.tasks.iter().map(|task| task.argv.join(" ") + "\n").collect::<String>())?;
    let mut parallel = Command::new("parallel");
    parallel.args(["--plain", "--jobs", &slots.to_string()]);
    parallel.env("PARALLEL_HOME", scratch).env("PARALLEL_SHELL", "/bin/sh");
    let start = Instant::now();
    let status = parallel.stdin(File::open(commands)?).stdout(File::create(scratch.join("log"))?).status()?;
    ensure!(status.success(), "GNU parallel failed");
    Ok(Some(start.elapsed()))
}
