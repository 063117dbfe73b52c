//! `scontrol`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use apollo_shared::model::ids::JobId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::launch::slurm_names::host_list;
use apollo_shared::stored::launch::{expand, slurm_names};
use apollo_shared::stored::record::{JobRecord, JobState, Update};
use apollo_shared::stored::spec::JobSpec;
use apollo_shared::wire::client::rpc::{GetJob, GetSubmission, NudgeAttempt, RetryJob};
use apollo_shared::wire::client::running::Nudge;
use clap::Parser;

use super::compile::{WHOLE_CLUSTER, values};
use super::queue::{Selection, State, resolve};
use super::rows::{self, Row};
use super::sinfo::Node;
use super::squeue::HORIZON;
use super::{CLUSTER, Clusters, connect, flags, site, times};
use crate::client::submit::lend_environment;
use crate::client::{Client, steer};
use crate::output::clock::now;
use crate::output::{print, safe};

/// The ledger hears of an attempt's start within about this long.
const RECORDING_TIME: Duration = Duration::from_secs(2);

/// Shows and steers Apollo's jobs as Slurm would.
#[derive(Parser)]
#[command(name = "scontrol", version, args_override_self = true, infer_long_args = true)]
struct Flags {
    /// show job|node|partition|config|hostnames|hostlist [WHICH]; hold, release or requeue JOBS; update JobId=JOB KEY=VALUE…; ping
    #[arg(required = true, allow_negative_numbers = true)]
    words: Vec<String>,
    /// One line for each record
    #[arg(short, long)]
    oneliner: bool,
    /// Has no effect
    #[arg(short, long, short_aliases = ['a', 'Q'], aliases = ["all", "quiet"], action = clap::ArgAction::Count)]
    details: u8,
    #[command(flatten)]
    clusters: Clusters,
}

fn is_short_for(word: &str, whole: &str) -> bool {
    word.len() > 2 && whole.starts_with(&word.to_lowercase())
}

pub(super) async fn scontrol() -> Result<()> {
    let Flags { words, oneliner, clusters, .. } = flags();
    clusters.check()?;
    let (verb, rest) = words.split_first().context("give a command")?;
    let is = |whole| is_short_for(verb, whole);
    if is("show") {
        return show(rest, oneliner).await;
    } else if !["hold", "uhold", "release", "requeue", "update", "ping"].into_iter().any(is) {
        bail!("`{verb}` cannot be honoured: there are show, hold, release, requeue, update and ping");
    }
    let client = &mut connect(&site()?).await?;
    if is("ping") {
        return print(format_args!("Slurmctld(primary) at {} is UP", safe(&client.identity.host.profile.name)));
    } else if is("update") {
        return update(client, rest).await;
    }
    let ids = Vec::from_iter(rest.iter().map(|word| word.split_once('=').map_or(word.clone(), |(_, id)| id.into())));
    ensure!(!ids.is_empty(), "too few arguments for keyword:{verb}");
    for selection in resolve(client, rows::selections(&ids)?).await? {
        if is("requeue") {
            requeue(client, &selection).await?;
        } else {
            steer::hold(client, whole_job(&selection)?, !is("release")).await?;
        }
    }
    Ok(())
}

fn whole_job(selection: &Selection) -> Result<JobId> {
    ensure!(selection.is_whole(), "single members cannot be held or changed; name the array, {}", selection.job);
    Ok(selection.job)
}

async fn requeue(client: &mut Client, selection: &Selection) -> Result<()> {
    // A script that requeues itself is stopped with all its processes, and must not see this one fail.
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    let job = client.call(GetJob { job: selection.job }).await?;
    if job.state.has_ended() {
        ensure!(
            job.state != JobState::Succeeded && selection.is_whole(),
            "only a whole job that has failed or was cancelled can run again; submit it anew"
        );
        steer::retry::let_settle(client, &job).await?;
        lend_environment(client, job.key).await?;
        return Ok(client.call(RetryJob { job: job.id }).await.map(drop)?);
    }
    ensure!(job.annotations.is_some(), "job {} is not from sbatch", job.id);
    let spec = client.call(GetSubmission { job: job.id }).await?.spec;
    ensure!(spec.steps.iter().all(|step| !step.once), "job {} has --no-requeue", job.id);
    ensure!(nudge_running(client, selection, Nudge::Requeue).await?, "Job is pending execution for job {}", job.id);
    Ok(())
}

/// False if none of what is chosen is running.
pub(super) async fn nudge_running(client: &mut Client, selection: &Selection, nudge: Nudge) -> Result<bool> {
    let began = tokio::time::Instant::now();
    loop {
        let (mut has_reached, mut may_start) = (false, false);
        let each = async |client: &mut Client, row: Row<'_>| {
            may_start |= !row.state.has_ended();
            if let Some((attempt, _)) = row.attempt.filter(|(attempt, _)| attempt.ending.is_none()) {
                has_reached |= client.call(NudgeAttempt { host: attempt.host, attempt: attempt.id, nudge }).await?;
            }
            Ok(())
        };
        rows::visit_one(client, selection, each).await?;
        if has_reached || !may_start || began.elapsed() > RECORDING_TIME {
            return Ok(has_reached);
        }
        tokio::time::sleep(RECORDING_TIME / 20).await;
    }
}

async fn update(client: &mut Client, words: &[String]) -> Result<()> {
    let mut pairs = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let pair = word.split_once('=').or_else(|| Some((word, words.next()?)));
        pairs.push(
            pair.map(|(key, value)| (key.to_lowercase(), value)).with_context(|| format!("`{word}` has no value"))?,
        );
    }
    let Some((_, ids)) = pairs.extract_if(.., |(key, _)| key == "jobid" || key == "job").last() else {
        bail!(
            "only jobs can be changed, as in `scontrol update JobId=12 TimeLimit=30`; for hosts see `apollo drain` and `apollo label`"
        );
    };
    for selection in resolve(client, rows::selections(&[ids.into()])?).await? {
        let (job, mut update) = (client.call(GetJob { job: whole_job(&selection)? }).await?, Update::default());
        ensure!(!job.state.has_ended(), "Job has already finished for job {}", job.id);
        for (key, value) in &pairs {
            set(&mut update, &job, key, value).map_err(Error::msg).with_context(|| key.clone())?;
        }
        steer::update(client, &job, update, &[], true).await?;
    }
    Ok(())
}

fn set(update: &mut Update, job: &JobRecord, key: &str, value: &str) -> Result<(), String> {
    match key {
        "jobname" | "name" => update.name = Some(value.into()),
        "nice" => update.priority = Some(value.parse::<i32>().map_err(|_| "give a whole number")?.saturating_neg()),
        "starttime" | "eligibletime" => update.not_before = Some(times::moment(value, now(), true)?),
        "arraytaskthrottle" => {
            update.keys.max_parallel =
                Some(Some(value.parse().map_err(|_| "give a whole number")?).filter(|&most| most > 0))
        }
        "minmemorynode" if job.state == JobState::Pending => {
            update.keys.mem = Some(Vec::from_iter(Some(values::size(value)?).filter(|size| size.0 > 0)))
        }
        "minmemorynode" => return Err("Job is no longer pending execution".into()),
        "timelimit" | "timelimit+" | "timelimit-" => {
            let signed =
                if key == "timelimit" { value.to_owned() } else { format!("{}{value}", &key[key.len() - 1..]) };
            let old = || {
                job.annotations.as_ref().and_then(|it| it.time_limit).ok_or("the job has no limit to change by that")
            };
            let span = |text| values::time(text).map(Option::unwrap_or_default);
            update.keys.timeout = Some(match signed.split_at_checked(1) {
                Some(("+", more)) => Some(old()? + span(more)?),
                Some(("-", less)) => Some((old()? - span(less)?).max(Micros::from_secs(60))),
                _ => values::time(value)?,
            });
        }
        _ => {
            return Err("it cannot be honoured: there are JobName, Nice, StartTime, TimeLimit, MinMemoryNode and ArrayTaskThrottle".into());
        }
    }
    Ok(())
}

/// Prints a record, whose first line is not indented.
fn print_record(lines: &[String], oneliner: bool) -> Result<()> {
    let lines = Vec::from_iter(lines.iter().map(|line| safe(line)));
    if oneliner { print(lines.join(" ")) } else { print(lines.join("\n   ") + "\n") }
}

async fn show(words: &[String], oneliner: bool) -> Result<()> {
    let first = words.first().context("say what to show, such as `job 12`")?;
    let (what, which) =
        first.split_once('=').map_or((&**first, words.get(1).map(String::as_str)), |it| (it.0, Some(it.1)));
    let is = |whole| is_short_for(what, whole);
    if is("hostnames") || is("hostlist") {
        let list =
            which.map(String::from).or(std::env::var("SLURM_JOB_NODELIST").ok()).context("host list is empty")?;
        let names = Vec::from_iter(values::hosts(&list).map_err(Error::msg)?.iter().map(|name| safe(name)));
        return print(if is("hostnames") { names.join("\n") } else { host_list(names.iter().map(String::as_str)) });
    } else if !["jobs", "jobid", "nodes", "partitions", "config"].into_iter().any(is) {
        bail!("`{what}` cannot be shown: there are job, node, partition, config, hostnames and hostlist");
    }
    let client = &mut connect(&site()?).await?;
    if is("config") {
        return show_config();
    } else if is("jobs") || is("jobid") {
        return show_jobs(client, which, oneliner).await;
    }
    let nodes = Node::all(client).await?;
    let records = if is("nodes") {
        let only = which.map(values::hosts).transpose().map_err(Error::msg)?;
        let is_wanted = |node: &&Node| only.as_ref().is_none_or(|only| only.iter().any(|name| name == node.name()));
        Vec::from_iter(nodes.iter().filter(is_wanted).map(of_node))
    } else {
        let names = BTreeSet::from_iter(
            nodes.iter().flat_map(Node::partitions).filter(|&name| which.is_none_or(|it| it == name)),
        );
        names.into_iter().map(|name| of_partition(name, &nodes)).collect()
    };
    ensure!(
        !records.is_empty(),
        "{} {} not found",
        if is("nodes") { "Node" } else { "Partition" },
        which.unwrap_or_default()
    );
    records.iter().try_for_each(|record| print_record(record, oneliner))
}

fn show_config() -> Result<()> {
    let settings = [
        ("ClusterName", CLUSTER.into()),
        ("JobRequeue", "1".into()),
        ("KillWait", format!("{} sec", apollo_shared::stored::launch::GRACE_PERIOD.millis() / 1_000)),
        ("MaxArraySize", apollo_job_manager::plan::MAX_TASKS.to_string()),
        ("MinJobAge", format!("{} sec", HORIZON.millis() / 1_000)),
        ("MpiDefault", "pmi2".into()),
        ("SelectType", "select/cons_tres".into()),
    ];
    print(format_args!("Configuration data as of {}", times::date(now())))?;
    settings.iter().try_for_each(|(name, value): &(&str, String)| print(format_args!("{name:23} = {value}")))
}

fn of_node(node: &Node) -> Vec<String> {
    let (name, features) = (node.name(), node.features());
    vec![
        format!("NodeName={name}"),
        format!("CPUAlloc={} CPUTot={}", node.used_cpus(), node.cpus()),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", node.gres()),
        format!("NodeAddr={} NodeHostName={name}", node.0.host.profile.address.ip()),
        format!("RealMemory={} AllocMem={}", node.mebibytes(), node.used().mem.0 >> 20),
        format!("State={}", node.state()[1].to_uppercase()),
        format!("Partitions={}", Vec::from_iter(node.partitions()).join(",")),
    ]
}

fn of_partition(name: &str, nodes: &[Node]) -> Vec<String> {
    let own = Vec::from_iter(nodes.iter().filter(|node| node.partitions().any(|own| own == name)));
    vec![
        format!("PartitionName={name}"),
        format!("AllocNodes=ALL Default={}", if name == WHOLE_CLUSTER { "YES" } else { "NO" }),
        "DefaultTime=NONE MaxTime=UNLIMITED".into(),
        format!("Nodes={}", host_list(own.iter().map(|node| node.name()))),
        format!("State=UP TotalCPUs={} TotalNodes={}", own.iter().map(|node| node.cpus()).sum::<u32>(), own.len()),
    ]
}

async fn show_jobs(client: &mut Client, which: Option<&str>, oneliner: bool) -> Result<()> {
    let (chosen, mut last) = (rows::selections(&Vec::from_iter(which.map(String::from)))?, None);
    let each = async |client: &mut Client, row: Row<'_>| {
        let (id, spec) = match last.take().filter(|(id, _)| *id == row.job.id) {
            Some(known) => known,
            None => (row.job.id, client.call(GetSubmission { job: row.job.id }).await?.spec),
        };
        print_record(&of_job(&row, &last.insert((id, spec)).1), oneliner)
    };
    match rows::visit(client, &chosen, Moment(now().0.saturating_sub(HORIZON.0)), |_| true, each).await? {
        0 if which.is_some() => bail!("Invalid job id specified"),
        0 => print("No jobs in the system"),
        _ => Ok(()),
    }
}

fn of_job(row: &Row, spec: &JobSpec) -> Vec<String> {
    let (job, date) = (row.job, |at: Option<Moment>| at.map_or("Unknown".into(), times::date));
    let array = row.index.as_ref().map_or(String::new(), |index| format!(" ArrayJobId={} ArrayTaskId={index}", job.id));
    let awaited = Vec::from_iter(job.after.iter().map(|other| {
        let kind = match other {
            _ if job.conditions.start.contains(other) => "after",
            _ if job.conditions.failure.contains(other) => "afternotok",
            _ if job.after_any.contains(other) => "afterany",
            _ => "afterok",
        };
        format!("{kind}:{other}(unfulfilled)")
    }));
    let is_waiting = !awaited.is_empty() && row.state == State::Pending;
    let dependency =
        if is_waiting { awaited.join(if job.conditions.is_either { "?" } else { "," }) } else { "(null)".into() };
    let mem = job.annotations.as_ref().and_then(|it| it.mem).map_or("0".into(), |mem| format!("{}M", mem.0 >> 20));
    let mut lines = vec![
        format!("JobId={}{array} JobName={}", row.id, job.name),
        format!("UserId={}", job.user),
        format!("Nice={} Account={} QOS=normal", spec.priority.saturating_neg(), job.group),
        format!("JobState={} Reason={} Dependency={dependency}", row.state.names()[1], row.reason()),
        format!(
            "Requeue={} Restarts={} BatchFlag=1 ExitCode={}",
            u8::from(spec.steps.iter().all(|step| !step.once)),
            row.restarts,
            row.exit_code()
        ),
        format!(
            "RunTime={} TimeLimit={}",
            times::full(row.used()),
            row.limit().map_or("UNLIMITED".into(), times::full)
        ),
        format!(
            "SubmitTime={} EligibleTime={}",
            date(Some(job.submitted)),
            date(Some(job.submitted.max(job.hold.not_before)))
        ),
        format!("StartTime={} EndTime={}", date(row.start()), date(row.end())),
        format!("Partition={}", row.partition.unwrap_or(WHOLE_CLUSTER)),
        format!("NodeList={}", row.hosts().unwrap_or("(null)".into())),
    ];
    lines.extend(row.host().map(|host| format!("BatchHost={host}")));
    lines.extend(row.cpus().map(|cpus| format!("NumNodes={} NumCPUs={cpus}", row.nodes())));
    lines.extend([format!("MinMemoryNode={mem}"), format!("WorkDir={}", spec.dir)]);
    if let Some(options) = &spec.launch {
        let value_of = |letter| match letter {
            'j' | 'J' => Some(row.id.clone()),
            'A' => Some(job.id.to_string()),
            'a' => Some(row.index.clone().unwrap_or(slurm_names::NO_INDEX.into())),
            'x' => Some(options.name.clone()),
            'u' => Some(job.user.clone()),
            'N' => row.host(),
            _ => None,
        };
        let (streams, path) = (&options.streams, |pattern: &str| Path::new(&*spec.dir).join(expand(pattern, value_of)));
        lines.push(format!("StdErr={}", path(streams.error.as_ref().unwrap_or(&streams.output)).display()));
        lines.push(format!("StdIn={}", path(streams.input.as_deref().unwrap_or("/dev/null")).display()));
        lines.push(format!("StdOut={}", path(&streams.output).display()));
    }
    lines
}
