//! `salloc`, and `srun` outside a job. Each submits a job of one command, and stays with it as `apollo run` does.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow};
use apollo_job_manager::plan::Plan;
use apollo_shared::model::sharing::Class;
use apollo_shared::stored::record::{Ending, JobState};

use super::compile::options::{self, Given, Key, Tool};
use super::compile::{Script, Settings};
use super::sbatch::{about, compile, submit, submitter};
use super::{connect, site};
use crate::client::Interrupts;
use crate::client::follow::attached::{cancel, cancel_on_interrupt, feed};
use crate::client::follow::stdin::Stdin;
use crate::client::follow::{Follower, Output};
use crate::launch::terminal;
use crate::output::{self, ProgressBar, describe, status};

const SRUN_USAGE: &str =
    "srun [OPTIONS] COMMAND [ARGUMENTS]\n\nRuns --ntasks copies of a command as a job, and waits for it.";
const SALLOC_USAGE: &str =
    "salloc [OPTIONS] [COMMAND [ARGUMENTS]]\n\nRuns a command, or your shell, on the first host of a new job.";
/// The options of `srun` that are for the step, or for both the step and its job.
const FOR_STEP: [Key; 11] = [
    Key::Distribution,
    Key::Input,
    Key::Output,
    Key::Error,
    Key::OpenMode,
    Key::Label,
    Key::Mpi,
    Key::KillOnBadExit,
    Key::GpuBind,
    Key::CpusPerTask,
    Key::Export,
];
const IN_ALLOCATION: &str = r#"#!/bin/sh
echo "salloc: Granted job allocation $SLURM_JOB_ID" >&2
"$@"
status=$?
echo "salloc: Relinquishing job allocation $SLURM_JOB_ID" >&2
exit $status
"#;

fn texts(words: Vec<OsString>) -> Result<Vec<String>> {
    words.into_iter().map(|word| word.into_string().map_err(|_| anyhow!("an argument is not UTF-8"))).collect()
}

pub(super) async fn srun(words: Vec<OsString>) -> Result<u8> {
    let (options, argv) = options::parse(Tool::SrunAlone, words, None).map_err(Error::msg)?;
    if let Some(text) = about(Tool::SrunAlone, &options, SRUN_USAGE) {
        return output::print(text).map(|()| status::DONE);
    }
    let argv = texts(argv)?;
    let name = Path::new(argv.first().context("give a command to run")?)
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into();
    let has_terminal = options.iter().any(|given| given.key == Key::Pty);
    let own = options.iter().filter(|given| FOR_STEP.contains(&given.key)).map(Given::word);
    let arguments = own.chain(has_terminal.then(|| "--pty".into())).chain(["--".into()]).chain(argv).collect();
    let script = Script { name, text: "#!/bin/sh\nexec srun \"$@\"\n".into(), arguments };
    attach(Tool::SrunAlone, &options, script, has_terminal).await
}

pub(super) async fn salloc(words: Vec<OsString>) -> Result<u8> {
    let (options, mut argv) = options::parse(Tool::Salloc, words, None).map_err(Error::msg)?;
    if let Some(text) = about(Tool::Salloc, &options, SALLOC_USAGE) {
        return output::print(text).map(|()| status::DONE);
    }
    let name =
        argv.first().and_then(|program| Path::new(program).file_name()).map(|name| name.to_string_lossy().into());
    argv.extend(argv.is_empty().then(|| std::env::var_os("SHELL").unwrap_or("/bin/sh".into())));
    let is_quiet = options.iter().any(|given| given.key == Key::Quiet);
    let text = if is_quiet { "#!/bin/sh\nexec \"$@\"\n" } else { IN_ALLOCATION }.into();
    let script = Script { name: name.unwrap_or("interactive".into()), text, arguments: texts(argv)? };
    attach(Tool::Salloc, &options, script, io::stdin().is_terminal() && io::stdout().is_terminal()).await
}

async fn attach(tool: Tool, options: &[Given], script: Script, has_terminal: bool) -> Result<u8> {
    let submitter = submitter()?;
    let from_variables = options::of_variables(tool, &submitter.environment).map_err(Error::msg)?;
    let (mut settings, site) = (Settings::of(from_variables.iter().chain(options)).map_err(Error::msg)?, site()?);
    let mut client = connect(&site).await?;
    let mut spec = compile(&site, &mut client, &mut settings, script, &submitter).await?;
    if has_terminal {
        rustix::stdio::dup2_stdin(terminal::capture()?)?;
    }
    let (stdin, step) = (Stdin::open(), &mut spec.steps[0]);
    // As a gang it has `srun` on its `PATH`, even on one host.
    (step.hosts, step.once, step.class) = (step.host_count(), true, Some(Class::Regular));
    (spec.has_stdin, spec.has_terminal) = (stdin.is_some(), has_terminal);
    spec.launch.iter_mut().for_each(|launch| Arc::make_mut(launch).is_attached = true);
    let plan = Arc::new(Plan::new(Arc::new(spec)).map_err(|_| anyhow!("the job makes no sense"))?);

    let interrupts = Interrupts::catch()?;
    let job = submit(&site, &mut client, &settings, &plan).await?.context("the job was not submitted")?;
    let id = job.id;
    tokio::spawn(cancel_on_interrupt(site.clone(), id, interrupts));
    let mut follower = Follower::new(plan.clone(), Output::Streamed, ProgressBar::new(!settings.is_quiet, true));
    follower.is_terse = true;
    let followed = async {
        let feeding = feed(&site, stdin, job.clone(), &plan);
        let (job, ()) = tokio::try_join!(follower.follow(&mut client, job, true), feeding)?;
        follower.finish_output(&mut client).await.map(|()| job)
    };
    let followed = followed.await;
    terminal::restore();
    match (followed, follower.last_ending()) {
        (Err(error), _) => cancel(&site, id).await.and(Err(error)),
        (Ok(job), _) if job.state == JobState::Succeeded => Ok(status::DONE),
        (Ok(_), Some(&Ending::Exited(code))) if code != 0 => Ok(code as u8),
        (Ok(job), _) if job.state == JobState::Cancelled => Err(anyhow!(describe::outcome(&job))),
        (Ok(_), _) => Ok(status::FAILED),
    }
}
