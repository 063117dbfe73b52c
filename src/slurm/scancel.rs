//! `scancel`.

use super::Clusters;
use super::compile::values;
use super::rows::{self, Row};
use super::scontrol::nudge_running;
use anyhow::{Context, Error, Result, bail};
use apollo_shared::stored::record::{Command, TaskRecord};
use apollo_shared::wire::client::rpc::CancelJob;
use apollo_shared::wire::client::rpc::NudgeAttempt;
use apollo_shared::wire::client::running::{Nudge, Reach};
use clap::Parser;
use futures_util::StreamExt;

use super::queue::{Filter, Partitions, Selection, State, entries, is_array, resolve, visit_members};
use super::{complain, connect, flags, refuse_variables, site};
use crate::client::local::user_name;
use crate::client::{Client, Site, plan_of, propose};
use crate::output::clock::now;

/// How many cancels are sent at once. Snakemake gives 20 ids and two seconds, and cancels that come together share a
/// ledger write.
const AT_ONCE: usize = 20;

/// Cancels Apollo's jobs as Slurm would.
#[derive(Parser)]
#[command(name = "scancel", version, infer_long_args = true)]
struct Flags {
    /// Jobs, or members by their numbers or such as 12_3 and 12_[4-9]
    jobs: Vec<String>,
    #[command(flatten)]
    filter: Filter,
    /// Has no effect, since a job that has ended is no error
    #[arg(short = 'Q', long)]
    quiet: bool,
    /// Send this signal to the processes that srun has started, and cancel nothing
    #[arg(short, long, value_parser = values::signal_named)]
    signal: Option<i32>,
    /// Send it to the script's shell in their place
    #[arg(short, long)]
    batch: bool,
    /// Send it to all the job's processes
    #[arg(short, long)]
    full: bool,
    #[command(flatten)]
    clusters: Clusters,
}

/// Tries every job, and fails at the end if any could not be cancelled.
pub(super) async fn scancel() -> Result<()> {
    let mut flags: Flags = flags();
    flags.filter.read_variables(["SCANCEL_USER", "SCANCEL_NAME", "SCANCEL_PARTITION", "SCANCEL_STATE"]);
    refuse_variables(&[
        "SCANCEL_ACCOUNT",
        "SCANCEL_BATCH",
        "SCANCEL_FULL",
        "SCANCEL_INTERACTIVE",
        "SCANCEL_QOS",
        "SCANCEL_WCKEY",
    ])?;
    flags.clusters.check()?;
    if flags.jobs.is_empty() && flags.filter.is_empty() {
        bail!("No job identification provided");
    }
    let (mut chosen, mut failures) = (Vec::new(), Vec::new());
    for selection in Selection::all_in(&flags.jobs) {
        selection.map_or_else(|reason| failures.push(Error::msg(reason)), |selection| chosen.push(selection));
    }
    let site = site()?;
    let mut client = connect(&site).await?;
    let chosen = resolve(&mut client, chosen).await?;
    let reach = if flags.full {
        Reach::All
    } else if flags.batch {
        Reach::Shell
    } else {
        Reach::Steps
    };
    if let Some(signal) = flags.signal.filter(|&signal| signal != libc::SIGKILL || reach != Reach::Steps) {
        if failures.is_empty() {
            send(&mut client, &flags.filter, &chosen, Nudge::Signal(signal, reach), &mut failures).await?;
        }
    } else if !flags.filter.is_empty() && failures.is_empty() {
        cancel_matching(&site, &mut client, &flags.filter, &chosen, &mut failures).await?;
    } else if flags.filter.is_empty() {
        cancel_all(&site, &chosen, &mut failures).await;
    }
    let last = failures.pop();
    failures.iter().for_each(|error| complain("scancel", error));
    last.map_or(Ok(()), Err)
}

async fn send(
    client: &mut Client,
    filter: &Filter,
    chosen: &[Selection],
    nudge: Nudge,
    failures: &mut Vec<Error>,
) -> Result<()> {
    if filter.is_empty() {
        for selection in chosen {
            let sent = match nudge_running(client, selection, nudge).await {
                Ok(false) => Err(Error::msg("it is not running")),
                outcome => outcome,
            };
            failures.extend(sent.with_context(|| format!("cannot signal job {}", selection.job)).err());
        }
        return Ok(());
    }
    let (states, user) = (State::all_named(&filter.states)?, user_name());
    let each = async |client: &mut Client, row: Row<'_>| {
        let is_hit = states.contains(&row.state) && filter.admits_partition(row.partition);
        if let Some((attempt, _)) = row.attempt.filter(|(attempt, _)| is_hit && attempt.ending.is_none()) {
            failures.extend(
                client
                    .call(NudgeAttempt { host: attempt.host, attempt: attempt.id, nudge })
                    .await
                    .err()
                    .map(Into::into),
            );
        }
        Ok(())
    };
    rows::visit(client, chosen, now(), |job| job.annotations.is_some() && filter.admits(job, &user), each)
        .await
        .map(drop)
}

async fn cancel_all(site: &Site, chosen: &[Selection], failures: &mut Vec<Error>) {
    let cancel = async |selection: &Selection| {
        let mut client = connect(site).await?;
        if selection.is_whole() {
            return Ok(client.call(CancelJob { job: selection.job }).await.map(drop)?);
        }
        let tasks = selection.tasks(&plan_of(&mut client, selection.job).await?)?;
        propose(&mut client, Command::Drop(selection.job, tasks)).await
    };
    let each = chosen
        .iter()
        .map(async |selection| cancel(selection).await.with_context(|| format!("cannot cancel job {}", selection.job)));
    let outcomes: Vec<_> = futures_util::stream::iter(each).buffered(AT_ONCE).collect().await;
    failures.extend(outcomes.into_iter().filter_map(Result::err));
}

/// Cancels the jobs that pass a filter. Only jobs from `sbatch` can, so that it spares work that Slurm's users do not
/// know of.
async fn cancel_matching(
    site: &Site,
    client: &mut Client,
    filter: &Filter,
    chosen: &[Selection],
    failures: &mut Vec<Error>,
) -> Result<()> {
    let (states, user, mut whole) = (State::all_named(&filter.states)?, user_name(), Vec::new());
    let only = (!chosen.is_empty()).then(|| chosen.iter().map(|selection| selection.job).collect());
    let entries = entries(client, now(), only).await?;
    let partitions = Partitions::for_entries(client, &entries).await?;
    for (job, task) in entries {
        if job.state.has_ended() || job.annotations.is_none() || !filter.admits(&job, &user) {
            continue;
        }
        let is_chosen = |index| chosen.is_empty() || chosen.iter().any(|selection| selection.has(job.id, index));
        let is_placed = |task: Option<&TaskRecord>| filter.admits_partition(partitions.of(&job, task));
        if !is_array(&job) || (!filter.tells_members_apart(&job) && is_chosen(None)) {
            let is_hit =
                is_chosen(None) && is_placed(task.as_ref()) && states.contains(&State::of_job(&job, task.as_ref()));
            whole.extend(is_hit.then(|| Selection::whole(job.id)));
            continue;
        }
        let mut tasks: Vec<std::ops::Range<u32>> = Vec::new();
        let pick = async |_: &mut Client, index: u64, record: &TaskRecord| {
            let (state, task) = (State::of_member(&job, record), record.task.0);
            match tasks.last_mut() {
                _ if state.has_ended()
                    || !states.contains(&state)
                    || !is_chosen(Some(index))
                    || !is_placed(Some(record)) => {}
                Some(run) if run.end == task => run.end += 1,
                _ => tasks.push(task..task + 1),
            }
            Ok(())
        };
        visit_members(client, job.id, pick).await?;
        failures.extend(propose(client, Command::Drop(job.id, tasks)).await.err());
    }
    cancel_all(site, &whole, failures).await;
    Ok(())
}
