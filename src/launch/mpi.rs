//! What lets an unchanged `mpirun` reach a gang's hosts.

use std::ffi::OsString;
use std::fs::File;

use anyhow::{Context, Result, ensure};

use rustix::process::{Signal, getppid, kill_process};

use super::{Hosts, Process, Step, complain, run};
use crate::output::status;

/// Set for a launcher that [`mpirun`] has started.
const WRAPPED: &str = "APOLLO_MPIRUN";

/// A stand-in for `ssh`: `[OPTIONS] HOST WORDS…` runs the words as a shell's command on one of the task's hosts.
pub(super) fn rsh(words: Vec<OsString>) -> Result<u8> {
    // Some releases of MPICH would wait for ever for that host. Once stopped, the launcher passes on no message.
    run_remotely(words).or_else(|error| {
        let Some(launcher) = getppid() else { return Err(error) };
        let _ = File::options().append(true).open(format!("/proc/{launcher}/fd/2")).map(rustix::stdio::dup2_stderr);
        complain("apollo", &error);
        let _ = kill_process(launcher, Signal::HUP);
        Ok(status::OWN_FAILURE)
    })
}

fn run_remotely(words: Vec<OsString>) -> Result<u8> {
    let mut words = words.into_iter().skip_while(|word| word.as_encoded_bytes().starts_with(b"-"));
    let (name, mut hosts) = (words.next().context("give a host and a command")?, Hosts::of_this_task()?);
    let missing =
        || format!("`{}` is not among this task's hosts, which are {}", name.display(), hosts.names.join(", "));
    let (host, mut words) = (hosts.find(&name.to_string_lossy()).with_context(missing)?, Vec::from_iter(words));
    // MPICH tells its proxy to call back by this machine's name, which other hosts may not know.
    if let Some(callback) = words.iter_mut().skip_while(|word| *word != "--control-port").nth(1)
        && let (Some((_, port)), Ok(leader)) =
            (callback.to_string_lossy().rsplit_once(':'), std::env::var("APOLLO_LEADER"))
        && !leader.contains(':')
    {
        *callback = format!("{leader}:{port}").into();
    }
    ensure!(
        !hosts.has_sandboxes() || std::env::var_os(WRAPPED).is_some(),
        "in sandboxes, start MPI by the plain name `mpirun` or `mpiexec`, with its folder on the PATH; only so do its ranks find their files"
    );
    hosts.prepare([host].into_iter())?;
    let argv = vec!["/bin/sh".into(), "-c".into(), words.join(" ".as_ref())];
    run(&Step::default(), &hosts, vec![Process::new(host, argv)?])
}

/// `NAME ARGUMENTS…` runs the real launcher of that name, for a gang in sandboxes.
pub(super) fn mpirun(mut words: Vec<OsString>) -> Result<u8> {
    let (name, path) =
        (words.first_mut().context("give a launcher's name")?, std::env::var_os("PATH").unwrap_or_default());
    let others = std::env::split_paths(&path).filter(|folder| Some(folder) != Hosts::tools().as_ref());
    let real = others.map(|folder| folder.join(&*name)).find(|program| program.is_file());
    *name = real.with_context(|| format!("there is no `{}` on the PATH", name.display()))?.into();
    // Ranks would be sent to this sandbox's path. On each host, this one leads to that host's own sandbox.
    if !words.iter().any(|word| ["-wdir", "--wdir", "-wd", "--wd"].iter().any(|flag| word == flag)) {
        let programs = words.iter().enumerate().filter(|&(at, word)| at == 0 || word == ":").map(|(at, _)| at + 1);
        Vec::from_iter(programs.rev())
            .into_iter()
            .for_each(|at| _ = words.splice(at..at, ["-wdir".into(), "/proc/self/cwd".into()]));
    }
    let mut process = Process::new(0, words)?;
    process.set(WRAPPED, 1);
    gather_after(process)
}

/// Runs a command, and if it succeeds brings the files that the other hosts have written into this sandbox.
pub(super) fn then_gather(words: Vec<OsString>) -> Result<u8> {
    gather_after(Process::new(0, words)?)
}

fn gather_after(process: Process) -> Result<u8> {
    let hosts = Hosts::of_this_task()?;
    let status = run(&Step::default(), &hosts, vec![process])?;
    hosts.gather((0..hosts.names.len()).filter(|_| status == 0)).map(|()| status)
}
