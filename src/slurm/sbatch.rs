//! `sbatch`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};
use apollo_job_manager::compile::jobfile::MAX_FILE;
use apollo_job_manager::compile::text;
use apollo_job_manager::plan::Plan;
use apollo_process_node::runner::environment::own_environment;
use apollo_shared::model::ids::JobKey;
use apollo_shared::stored::record::{Ending, JobRecord, JobState};
use apollo_shared::stored::spec::{JobSpec, Step};
use apollo_shared::transport::random_u64;

use super::compile::options::{self, Given, Key, Tool};
use super::compile::{LIMITS, Script, Settings, Submitter};
use super::queue::{number_of, roster};
use super::{complain, connect, is_unreachable, site};
use crate::client::local::{machine_name, own_umask, user_name};
use crate::client::{Client, RETRY_PAUSE, Records, Site, Watch, submit};
use crate::output::{self, status};

const USAGE: &str = "sbatch [OPTIONS] [SCRIPT [ARGUMENTS]]\n\nSubmits a Slurm batch script to Apollo.";
/// How long `sbatch` waits out a failover, since a workflow engine takes a failed submit for a failed task.
const FAILOVER_PATIENCE: Duration = Duration::from_secs(30);

pub(super) async fn sbatch(words: Vec<OsString>) -> Result<u8> {
    let (options, rest) = options::parse(Tool::Sbatch, words, None).map_err(Error::msg)?;
    if let Some(text) = about(Tool::Sbatch, &options, USAGE) {
        return output::print(text).map(|()| status::DONE);
    }
    let (script, submitter) = (script(&options, &rest)?, submitter()?);
    let mut settings = Settings::gather(&script, &submitter, &options).map_err(Error::msg)?;
    let site = site()?;
    let mut client = connect(&site).await?;
    let spec = compile(&site, &mut client, &mut settings, script, &submitter).await?;
    let plan = Plan::new(Arc::new(spec)).map_err(|_| anyhow!("the array is over the limit of 10,000,000 members"))?;
    let Some(job) = submit(&site, &mut client, &settings, &plan).await? else {
        output::note("sbatch: the job would be accepted");
        return Ok(status::DONE);
    };
    if settings.is_parsable {
        output::print(job.id)?;
    } else if !settings.is_quiet {
        output::print(format_args!("Submitted batch job {}", job.id))?;
    }
    if settings.waits { wait(&mut client, job, &plan).await } else { Ok(status::DONE) }
}

/// Makes the job's spec, with what only the cluster can tell.
pub(super) async fn compile(
    site: &Site,
    client: &mut Client,
    settings: &mut Settings,
    script: Script,
    submitter: &Submitter,
) -> Result<JobSpec> {
    for member in settings.awaited_members() {
        let number = async |client: &mut Client| number_of(client, member.array, member.index).await;
        let number = patiently(site, client, number).await.context("--dependency")?;
        settings.await_member(member, number).map_err(Error::msg).context("--dependency")?;
    }
    let hosts = if settings.needs_hosts() { patiently(site, client, roster).await? } else { Vec::new() };
    let values_of = |key: &str| {
        let present = hosts.iter().filter(|host| !host.is_forgotten).filter_map(|host| host.profile.label(key));
        present.map(String::from).collect::<BTreeSet<_>>().into_iter().collect()
    };
    let mut spec = settings.compile(script.clone(), submitter, values_of).map_err(Error::msg)?;
    let fits = |step: &Step| {
        let fitting = hosts.iter().filter(|host| host.takes_work() && host.profile.fit(step.first_needs()).is_some());
        fitting.count() >= step.host_count() as usize
    };
    // Tasks that no one host has room for go on the fewest hosts that have.
    let is_too_large = !fits(&spec.steps[0]);
    for nodes in settings.other_sizes().take_while(|&nodes| is_too_large && nodes as usize <= hosts.len()) {
        settings.set_size(nodes);
        let wider = settings.compile(script.clone(), submitter, values_of).map_err(Error::msg)?;
        if fits(&wider.steps[0]) {
            spec = wider;
            break;
        }
    }
    if let Some(text) = &settings.begin {
        spec.hold.not_before =
            super::times::moment(text, output::clock::now(), true).map_err(Error::msg).context("--begin")?;
    }
    Ok(spec)
}

/// `None` if the job was only to be tested.
pub(super) async fn submit(
    site: &Site,
    client: &mut Client,
    settings: &Settings,
    plan: &Plan,
) -> Result<Option<JobRecord>> {
    // Every try has the same key, so no number of tries makes a second job.
    let key = JobKey(random_u64()?);
    let submit_once = async |client: &mut Client| {
        let request = submit::stage(client, plan, key, settings.after(), false, &mut drop).await?;
        if settings.is_test { Ok(None) } else { submit::commit(client, &request).await.map(Some) }
    };
    patiently(site, client, submit_once).await.map_err(without_flag)
}

/// Leaves out the advice to pass a flag that only `apollo` has.
fn without_flag(error: Error) -> Error {
    let text = format!("{error:#}");
    let rest = text.strip_suffix(" --wait-for-hosts to queue it anyway");
    rest.and_then(|rest| rest.strip_suffix(", or pass").or(rest.strip_suffix(". Pass")))
        .map_or(error, |rest| anyhow!("{rest}"))
}

/// The text to print, if the options have `--help` or `--version`.
pub(super) fn about(tool: Tool, options: &[Given], usage: &str) -> Option<String> {
    match options.iter().map(|given| given.key).find(|key| matches!(key, Key::Help | Key::Version))? {
        Key::Version => Some(format!("apollo {}", env!("CARGO_PKG_VERSION"))),
        _ => {
            let wrapping = textwrap::Options::new(100).initial_indent("  ").subsequent_indent("  ");
            let wrapping = wrapping.word_splitter(textwrap::WordSplitter::NoHyphenation);
            let [honoured, ignored, refused] = options::lists(tool).map(|list| textwrap::fill(&list, &wrapping));
            Some(format!("Usage: {usage}\n\nHonoured:\n{honoured}\n\nIgnored:\n{ignored}\n\nRefused:\n{refused}"))
        }
    }
}

/// Reads the script now, so that its file may change or go once `sbatch` has returned.
fn script(options: &[Given], rest: &[OsString]) -> Result<Script> {
    let (name, read) = match (Script::wrapped(options), rest.first().map(Path::new)) {
        (Some(_), Some(_)) => bail!("--wrap takes the place of a script; give only one of them"),
        (Some(script), None) => return Ok(script),
        (None, Some(path)) => {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            (name, text::read(File::open(path), MAX_FILE, &format!("the batch script {}", path.display())))
        }
        (None, None) if io::stdin().is_terminal() => bail!("give a script, or --wrap COMMAND; see `sbatch --help`"),
        (None, None) => ("sbatch".into(), text::read(Ok(io::stdin()), MAX_FILE, "the batch script")),
    };
    let arguments = rest.iter().skip(1).map(|word| word.to_str().map(String::from)).collect::<Option<_>>();
    let arguments = arguments.context("an argument of the script is not UTF-8")?;
    Ok(Script { name, text: read.map_err(Error::msg)?, arguments })
}

pub(super) fn submitter() -> Result<Submitter> {
    let dir = std::env::current_dir().context("cannot tell the working directory")?;
    Ok(Submitter {
        user: user_name(),
        uid: rustix::process::getuid().as_raw(),
        gid: rustix::process::getgid().as_raw(),
        host: machine_name(),
        dir: dir.to_str().context("the path of the working directory is not UTF-8")?.into(),
        environment: own_environment().collect(),
        umask: Some(umask()),
        limits: LIMITS.iter().filter_map(|&(_, limit)| Some((limit, soft_limit(limit)?))).collect(),
    })
}

fn umask() -> u32 {
    let given = std::env::var("SLURM_UMASK").ok().and_then(|text| u32::from_str_radix(&text, 8).ok());
    given.unwrap_or(own_umask()) & 0o777
}

fn soft_limit(limit: u32) -> Option<u64> {
    let mut found = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live local.
    (unsafe { libc::getrlimit64(limit as _, &mut found) } == 0).then_some(found.rlim_cur)
}

async fn patiently<T>(site: &Site, client: &mut Client, work: impl AsyncFn(&mut Client) -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match work(client).await {
            Err(error) if is_unreachable(&error) && start.elapsed() < FAILOVER_PATIENCE => {}
            outcome => return outcome,
        }
        tokio::time::sleep(RETRY_PAUSE).await;
        site.drop_connection();
        if let Ok(fresh) = connect(site).await {
            *client = fresh;
        }
    }
}

/// `--wait`. Returns the highest exit status of any member, with 1 for one that was stopped or that a signal ended.
async fn wait(client: &mut Client, job: JobRecord, plan: &Plan) -> Result<u8> {
    client.outlast_faults().await?;
    let (mut watch, mut watched) = (Watch::new(job, None), Arc::new(plan.clone()));
    while watch.next(client, &mut watched).await?.is_some() {}
    if watch.job.state == JobState::Succeeded {
        return Ok(status::DONE);
    }
    let (mut records, mut highest) = (Records::new(watch.job.id, plan), status::FAILED);
    while let Some(record) = records.next(client).await? {
        let ending = record.deciding().and_then(|attempt| attempt.ending.as_ref());
        if let (Some(Ending::Unstartable { reason, .. }), status::FAILED) = (ending, highest) {
            complain("sbatch", &anyhow!(reason.clone()));
        }
        if let Some(&(Ending::Exited(code) | Ending::Unstartable { code, .. })) = ending {
            highest = highest.max(code as u8);
        }
    }
    Ok(highest)
}
