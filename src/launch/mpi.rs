//! What lets an unchanged `mpirun` reach a gang's hosts.

use std::ffi::OsString;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use apollo_process_node::runner::gang::MPICH_HOSTS;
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
        "in sandboxes, a script must start MPI by the plain name `mpirun` or `mpiexec`, since only so do its ranks find their files; \
         give it no folder and no `exec`, and put it below another command as in `timeout 60 bash -c 'mpirun ./solve'`"
    );
    hosts.prepare([host].into_iter())?;
    let argv = vec!["/bin/sh".into(), "-c".into(), words.join(" ".as_ref())];
    run(&Step::default(), &hosts, vec![Process::new(host, argv)?])
}

/// `NAME ARGUMENTS…` runs the real launcher of that name, with the threads shared out among its ranks.
pub(super) fn mpirun(mut words: Vec<OsString>) -> Result<u8> {
    let (name, path) =
        (words.first_mut().context("give a launcher's name")?, std::env::var_os("PATH").unwrap_or_default());
    let others = std::env::split_paths(&path).filter(|folder| Some(folder) != Hosts::tools().as_ref());
    let real = others.map(|folder| folder.join(&*name)).find(|program| program.is_file());
    *name = real.with_context(|| format!("there is no `{}` on the PATH", name.display()))?.into();
    let hosts = Hosts::of_this_task()?;
    // Ranks would be sent to this sandbox's path. On each host, this one leads to that host's own sandbox.
    if hosts.has_sandboxes()
        && !words.iter().any(|word| ["-wdir", "--wdir", "-wd", "--wd"].iter().any(|flag| word == flag))
    {
        let programs = words.iter().enumerate().filter(|&(at, word)| at == 0 || word == ":").map(|(at, _)| at + 1);
        Vec::from_iter(programs.rev())
            .into_iter()
            .for_each(|at| _ = words.splice(at..at, ["-wdir".into(), "/proc/self/cwd".into()]));
    }
    let listed = std::fs::read_to_string(Hosts::tools().unwrap_or_default().join(MPICH_HOSTS)).unwrap_or_default();
    let slots = listed.lines().next().and_then(|line| line.rsplit(':').next()?.parse().ok()).unwrap_or(1);
    let (neighbours, mut process) = (most_on_a_host(&words, slots, hosts.names.len() as u32), Process::new(0, words)?);
    hosts.share_threads(&mut process, None, neighbours);
    process.set(WRAPPED, 1);
    let status = run(&Step::default(), &hosts, vec![process])?;
    hosts.gather_after(status, 0..hosts.names.len())
}

/// How many ranks a launcher's command line puts on one host, where each has so many `slots`.
fn most_on_a_host(words: &[OsString], slots: u32, hosts: u32) -> u32 {
    let values = |flags: &'static [&str]| {
        let pairs = words.windows(2).filter(|pair| flags.iter().any(|flag| pair[0] == *flag));
        pairs.filter_map(|pair| pair[1].to_str())
    };
    let told = values(&["-ppn", "-N", "-npernode", "--npernode"]).find_map(|count| count.parse().ok());
    let mapped =
        values(&["--map-by", "-map-by"]).find_map(|it| it.strip_prefix("ppr:")?.split_once(":node")?.0.parse().ok());
    let ranks = values(&["-n", "-np", "--np"]).find_map(|count| count.parse::<u32>().ok());
    told.or(mapped).or(ranks.map(|ranks| ranks.min(slots).max(ranks.div_ceil(hosts)))).unwrap_or(slots).max(1)
}

/// Runs a command, and if it succeeds brings the files that the other hosts have written into this sandbox.
pub(super) fn then_gather(words: Vec<OsString>) -> Result<u8> {
    let hosts = Hosts::of_this_task()?;
    let status = run(&Step::default(), &hosts, vec![Process::new(0, words)?])?;
    hosts.gather_after(status, (0..hosts.names.len()).filter(|_| status == 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_fill_a_hosts_slots_unless_they_are_told_otherwise() {
        let lines =
            ["./a", "-n 2 ./a", "-np 6 ./a", "-n 30 ./a", "-ppn 1 ./a", "-n 6 --map-by ppr:2:node:PE=2 ./a", "-n 0"];
        let most = lines.map(|line| most_on_a_host(&Vec::from_iter(line.split(' ').map(Into::into)), 4, 3));
        assert_eq!(most, [4, 2, 4, 10, 1, 2, 1]);
    }
}
