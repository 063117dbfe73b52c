//! `srun`, as far as batch scripts need it: it starts a command, or several copies, within the job.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use anyhow::{Context, Error, Result, bail};
use apollo_job_manager::sbatch::Settings;
use apollo_job_manager::sbatch::options::{self, Given, Key};
use apollo_process_node::files::THREAD_COUNTS;

use super::sbatch::about;
use crate::{show, status};

const USAGE: &str = "srun [OPTIONS] COMMAND [ARGUMENTS]

Within a job from sbatch, starts --ntasks copies of a command on the job's host. They share all that the job has.
It reads the options of sbatch, and takes only --ntasks and --chdir from them.";

pub(super) fn srun(mut words: Vec<OsString>) -> Result<u8> {
    // For a step it only means a part of the job's own CPUs.
    if let Some(at) = words.iter().position(|word| word == "--exclusive")
        && options::parse(&words[..at], None).is_ok_and(|(_, rest)| rest.is_empty())
    {
        words.remove(at);
    }
    let (options, argv) = options::parse(words, None).map_err(Error::msg)?;
    if let Some(text) = about(&options, USAGE) {
        return show::print(text).map(|()| status::DONE);
    }
    if std::env::var_os("SLURM_JOB_ID").is_none() {
        bail!("it works only within a job from sbatch; to run a command in the cluster, use `apollo run -- COMMAND`");
    }
    if let Some(given) = options.iter().find(|given| would_change_the_result(given)) {
        bail!(given.refuse("it cannot be honoured for a step; give it to sbatch, or use the shell"));
    }
    let number = |name: &str| std::env::var(name).ok()?.parse::<u32>().ok();
    let inherited = || number("SLURM_NTASKS");
    let count = Settings::of(options.iter()).map_err(Error::msg)?.given_tasks().or_else(inherited).unwrap_or(1);
    let (program, arguments) = argv.split_first().context("give a command to run")?;
    // Each copy would start as many threads as the whole job has CPUs.
    let whole = number("APOLLO_CPUS");
    let threads = whole.and_then(|cpus| cpus.checked_div(count)).map(|each| each.max(1).to_string());
    let lowered = THREAD_COUNTS.map(|name| Some(name).filter(|name| number(name) == whole).zip(threads.as_ref()));
    let copy = |rank: u32| {
        let mut command = Command::new(program);
        command.args(arguments).envs(lowered.into_iter().flatten());
        command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string())));
        command.envs(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"].map(|name| (name, count.to_string())));
        options.iter().filter(|given| given.key == Key::Chdir).for_each(|dir| _ = command.current_dir(&dir.value));
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        command
    };
    let cannot_start = || format!("cannot start {}", program.display());
    if count == 1 {
        return Err(copy(0).exec()).with_context(cannot_start);
    }
    let copies = (0..count).map(|rank| copy(rank).spawn()).collect::<Result<Vec<_>, _>>().with_context(cannot_start)?;
    copies.into_iter().try_fold(status::DONE, |highest, mut copy| {
        let ended = copy.wait()?;
        Ok(highest.max(ended.code().or(ended.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
    })
}

fn would_change_the_result(given: &Given) -> bool {
    match given.key {
        Key::Input | Key::Output | Key::Error | Key::Array | Key::Dependency | Key::Wrap | Key::TestOnly => true,
        Key::Export => !given.value.eq_ignore_ascii_case("all"),
        _ => false,
    }
}
