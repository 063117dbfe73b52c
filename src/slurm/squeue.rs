//! `squeue`, and the status command for Snakemake.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::ops::RangeInclusive;

use anyhow::{Context, Error, Result, bail};
use apollo_shared::model::ids::TaskId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{JobRecord, TaskRecord};
use apollo_shared::wire::forecast::{Forecast, Timetable};
use clap::{ArgAction, Parser};

use super::Clusters;
use super::compile::values;
use super::format::{Format, Names};
use super::queue::{Filter, Partitions, Selection, State, entries, is_array, resolve, visit_members};
use super::rows::Row;
use super::times::{brief, date, in_words};
use super::{complain, connect, flags, refuse_variables, site};
use crate::client::local::user_name;
use crate::client::{Client, forecast, plan_of, records_of};
use crate::output;
use crate::output::clock::now;

/// How long a job that has ended is listed without being asked for by id.
pub(super) const HORIZON: Micros = Micros::from_secs(600);
const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const STARTS: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

type Field = (Names, fn(&Row) -> Option<String>);

const FIELDS: [Field; 26] = [
    (('i', "JobArrayID", "JOBID"), |row| Some(row.full_id())),
    (('A', "JobID", "JOBID"), |row| Some(row.id.clone())),
    (('F', "ArrayJobID", "ARRAY_JOB_ID"), |row| Some(row.job.id.to_string())),
    (('K', "ArrayTaskID", "ARRAY_TASK_ID"), |row| row.index.clone()),
    (('j', "Name", "NAME"), |row| Some(row.job.name.clone())),
    (('u', "UserName", "USER"), |row| Some(row.job.annotations.as_ref()?.user.clone())),
    (('a', "Account", "ACCOUNT"), |row| Some(row.job.group.clone())),
    (('P', "Partition", "PARTITION"), |row| row.partition.map(String::from)),
    (('t', "StateCompact", "ST"), |row| Some(row.state.names()[0].into())),
    (('T', "State", "STATE"), |row| Some(row.state.names()[1].into())),
    (('M', "TimeUsed", "TIME"), |row| Some(brief(row.used()))),
    (('l', "TimeLimit", "TIME_LIMIT"), |row| Some(row.limit().map_or("UNLIMITED".into(), brief))),
    (('L', "TimeLeft", "TIME_LEFT"), |row| {
        Some(row.limit().map_or("UNLIMITED".into(), |limit| brief(limit - row.used())))
    }),
    (('V', "SubmitTime", "SUBMIT_TIME"), |row| Some(date(row.job.submitted))),
    (('S', "StartTime", "START_TIME"), |row| row.start().map(date)),
    (('e', "EndTime", "END_TIME"), |row| row.end().map(date)),
    (('Y', "SchedNodes", "SCHEDNODES"), |_| Some("(null)".into())),
    (('D', "NumNodes", "NODES"), |row| row.job.annotations.as_ref().map(|_| row.nodes().to_string())),
    (('C', "NumCPUs", "CPUS"), |row| row.job.annotations.as_ref().and(row.cpus()).map(|cpus| cpus.to_string())),
    (('m', "MinMemory", "MIN_MEMORY"), |row| {
        let mib = row.job.annotations.as_ref()?.mem?.0 >> 20;
        Some(if mib > 0 && mib.is_multiple_of(1_024) { format!("{}G", mib >> 10) } else { format!("{mib}M") })
    }),
    (('N', "NodeList", "NODELIST"), |row| Some(row.hosts().unwrap_or_default())),
    (('r', "Reason", "REASON"), |row| Some(row.reason().into())),
    (('R', "ReasonList", "NODELIST(REASON)"), |row| Some(row.hosts().unwrap_or_else(|| format!("({})", row.reason())))),
    (('Z', "WorkDir", "WORK_DIR"), |row| Some(row.job.annotations.as_ref()?.dir.clone())),
    (('B', "BatchHost", "EXEC_HOST"), |row| row.host()),
    (('q', "QOS", "QOS"), |_| Some("normal".into())),
];

fn line(format: &Format, row: &Row) -> String {
    format.line(|field| FIELDS[field].1(row).unwrap_or("N/A".into()))
}

/// Lists Apollo's jobs as Slurm would.
#[derive(Parser)]
#[command(name = "squeue", version, disable_help_flag = true, args_override_self = true, infer_long_args = true)]
struct Flags {
    /// Only these jobs, or members by their numbers or such as 12_3
    #[arg(short, long, alias = "job", num_args = 0..=1)]
    jobs: Vec<String>,
    #[command(flatten)]
    filter: Filter,
    /// Only jobs that have one of these hosts
    #[arg(short = 'w', long)]
    nodelist: Option<String>,
    /// Such as '%i %t'
    #[arg(short = 'o', long, env = "SQUEUE_FORMAT")]
    format: Option<String>,
    /// Such as JobID:10,State
    #[arg(short = 'O', long = "Format", env = "SQUEUE_FORMAT2")]
    by_name: Option<String>,
    #[command(flatten)]
    clusters: Clusters,
    /// Order by these fields' letters, such as t,-S [default: i]
    #[arg(short = 'S', long, env = "SQUEUE_SORT", allow_hyphen_values = true)]
    sort: Option<String>,
    /// Also show time limits
    #[arg(short, long)]
    long: bool,
    /// Show when pending jobs should start, the earliest first
    #[arg(long)]
    start: bool,
    /// Print no header
    #[arg(short = 'h', long)]
    noheader: bool,
    /// Give each pending member of an array a line, as --format does too
    #[arg(short = 'r', long)]
    array: bool,
    /// Has no effect, since nothing is hidden
    #[arg(short, long)]
    all: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

pub(super) async fn squeue() -> Result<()> {
    let mut flags: Flags = flags();
    flags.filter.read_variables(["SQUEUE_USERS", "SQUEUE_NAMES", "SQUEUE_PARTITION", "SQUEUE_STATES"]);
    refuse_variables(&["SQUEUE_ACCOUNT", "SQUEUE_LICENSES", "SQUEUE_QOS"])?;
    flags.clusters.check()?;
    let chosen = Selection::all_in(&flags.jobs).collect::<Result<Vec<_>, _>>().map_err(Error::msg)?;
    let only_pending = flags.start && flags.filter.states.is_empty();
    let states = if only_pending { vec![State::Pending] } else { State::all_named(&flags.filter.states)? };
    let is_folded =
        flags.format.is_none() && flags.by_name.is_none() && !flags.array && std::env::var_os("SQUEUE_ARRAY").is_none();
    let usual = if flags.start {
        STARTS
    } else if flags.long {
        LONG
    } else {
        USUAL
    };
    let format = match (&flags.by_name, FIELDS.map(|field| field.0)) {
        (Some(fields), names) => Format::by_name(fields, &names),
        (None, names) => Format::by_letter(flags.format.as_deref().unwrap_or(usual), &names),
    };
    let (format, user) = (format.map_err(Error::msg)?, user_name());

    let order = flags.sort.as_deref().map_or(Ok(Vec::new()), order)?;
    let hosts = flags.nodelist.as_deref().map(values::hosts).transpose().map_err(Error::msg)?.map(BTreeSet::from_iter);

    let mut client = connect(&site()?).await?;
    let chosen = resolve(&mut client, chosen).await?;
    let since =
        if states.iter().any(|state| state.has_ended()) { Moment(now().0.saturating_sub(HORIZON.0)) } else { now() };
    let only = (!chosen.is_empty()).then(|| chosen.iter().map(|selection| selection.job).collect());
    let mut entries = entries(&mut client, since, only).await?;
    if entries.is_empty() && chosen.len() == 1 {
        bail!("Invalid job id specified");
    }

    let partitions = Partitions::for_entries(&mut client, &entries).await?;
    let forecast_jobs = entries
        .iter()
        .map(|(job, _)| job)
        .filter(|_| flags.start || format.fields().any(|field| "Se".contains(FIELDS[field].0.0)));
    let forecasts = forecast::of_all(&mut client, forecast_jobs).await?;
    let times_of = |job: &JobRecord| times_of_job(forecasts.get(&job.id));
    if flags.start {
        entries.sort_by_key(|(job, _)| times_of(job)[0].unwrap_or(Moment(u64::MAX)));
    }

    let mut out = BufWriter::new(output::stdout());
    if !flags.noheader {
        if flags.long {
            writeln!(out, "{}", in_words(now()))?;
        }
        writeln!(out, "{}", format.header())?;
    }
    let mut unsorted = Vec::new();
    let mut show = |row: &Row| match order.is_empty() {
        _ if hosts.as_ref().is_some_and(|hosts| !row.host_names().any(|name| hosts.contains(name))) => Ok(()),
        true => writeln!(out, "{}", line(&format, row)),
        false => {
            unsorted.push((
                Vec::from_iter(order.iter().map(|&(field, _)| FIELDS[field].1(row).map(sort_key))),
                line(&format, row),
            ));
            Ok(())
        }
    };
    for (job, task) in entries.iter().filter(|(job, _)| flags.filter.admits(job, &user)) {
        let is_wanted = |index, state, task: Option<&TaskRecord>| {
            states.contains(&state)
                && flags.filter.admits_partition(partitions.of(job, task))
                && (chosen.is_empty() || chosen.iter().any(|selection| selection.has(job.id, index)))
        };
        if !is_array(job) {
            let state = State::of_job(job, task.as_ref());
            if is_wanted(None, state, task.as_ref()) {
                let row = Row::new(&mut client, &partitions, job, None, state, task.as_ref()).await?;
                let row = Row { forecast: times_of(job), ..row };
                show(&row)?;
            }
            continue;
        }
        let timetable =
            if forecasts.contains_key(&job.id) { forecast::timetable(&mut client, job).await? } else { None };
        let (mut pending, mut first_pending) = (Vec::<RangeInclusive<u64>>::new(), None);
        let show_member = async |client: &mut Client, index: u64, task: &TaskRecord| {
            match (State::of_member(job, task), pending.last_mut()) {
                (state, _) if !is_wanted(Some(index), state, Some(task)) => {}
                (State::Pending, Some(run)) if run.end() + 1 == index => *run = *run.start()..=index,
                (State::Pending, _) if is_folded => {
                    first_pending.get_or_insert(task.task);
                    pending.push(index..=index)
                }
                (state, _) => {
                    let row = Row::new(client, &partitions, job, Some(index), state, Some(task)).await?;
                    let row = Row { forecast: [start_of(timetable.as_ref(), Some(task.task)), None], ..row };
                    show(&row)?;
                }
            }
            Ok(())
        };
        visit_members(&mut client, job.id, show_member).await?;
        if !pending.is_empty() {
            let folded = Row::new(&mut client, &partitions, job, None, State::Pending, None).await?;
            let forecast = [start_of(timetable.as_ref(), first_pending), times_of(job)[1]];
            let folded = Row { index: Some(in_brackets(&pending)), forecast, ..folded };
            show(&folded)?;
        }
    }
    unsorted.sort_by(|a, b| {
        let each =
            a.0.iter()
                .zip(&b.0)
                .zip(&order)
                .map(|((a, b), &(_, is_falling))| if is_falling { b.cmp(a) } else { a.cmp(b) });
        each.fold(Ordering::Equal, Ordering::then)
    });
    unsorted.iter().try_for_each(|(_, line)| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}

/// Reads `--sort`. Gives each field's position, and whether its largest value comes first.
fn order(letters: &str) -> Result<Vec<(usize, bool)>> {
    let key = |item: &str| {
        // All jobs have the same priority, as far as Slurm's commands show.
        let letter = item.trim_start_matches(['+', '-']).replace(['p', 'Q'], "q");
        let field = FIELDS.iter().position(|field| letter.chars().eq([field.0.0]));
        Ok((field.with_context(|| format!("--sort: there is no field `{item}`"))?, item.starts_with('-')))
    };
    letters.split(',').map(key).collect()
}

/// Orders counts, sizes in MiB or GiB and spans of time by their size, and other texts by their letters.
fn sort_key(text: String) -> (usize, Vec<u64>, String) {
    let (digits, factor) = text.strip_suffix('G').map_or((text.trim_end_matches('M'), 1), |digits| (digits, 1_024));
    let numbers =
        digits.split(['-', ':', '_']).map(|part| part.parse::<u64>().map(|number| number.saturating_mul(factor)));
    match numbers.collect::<Result<Vec<_>, _>>() {
        Ok(numbers) => (if text.contains('_') { 1 } else { numbers.len() }, numbers, text),
        Err(_) => (usize::MAX, Vec::new(), text),
    }
}

fn times_of_job(forecast: Option<&Forecast>) -> [Option<Moment>; 2] {
    forecast.map_or([None; 2], |it| [it.start, it.end].map(|time| time.map(|time| time.likely)))
}

fn start_of(timetable: Option<&Timetable>, member: Option<TaskId>) -> Option<Moment> {
    timetable?.start_of(member?)
}

fn in_brackets(runs: &[RangeInclusive<u64>]) -> String {
    let show = |run: &RangeInclusive<u64>| match (run.start(), run.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    format!("[{}]", runs.iter().map(show).collect::<Vec<_>>().join(","))
}

/// Prints `success`, `failed` or `running` for Snakemake. Any other answer or exit status would end the whole workflow,
/// so a cluster that is out of reach gives `running`.
pub(super) async fn snakemake_status(words: &[OsString]) -> Result<()> {
    let [Ok(selection)] =
        &Vec::from_iter(words.iter().map(|word| word.to_string_lossy().trim().parse::<Selection>()))[..]
    else {
        bail!("give the id of one job, as `sbatch --parsable` prints it");
    };
    let site = site()?;
    let look = async {
        let mut client = connect(&site).await?;
        let Some(selection) = resolve(&mut client, vec![selection.clone()]).await?.pop() else { return Ok(None) };
        let Some((job, task)) = entries(&mut client, now(), Some(vec![selection.job])).await?.pop() else {
            return Ok(None);
        };
        if selection.is_whole() {
            return Ok(Some(State::of_job(&job, task.as_ref())));
        }
        let Ok(members) = selection.tasks(&plan_of(&mut client, job.id).await?) else { return Ok(None) };
        let first = Vec::from_iter(members.first().map(|range| TaskId(range.start)));
        anyhow::Ok(records_of(&mut client, job.id, &first).await?.first().map(|task| State::of_member(&job, task)))
    };
    output::print(match look.await {
        Ok(Some(State::Completed)) => "success",
        Ok(Some(State::Pending | State::Running | State::Completing)) => "running",
        Ok(_) => "failed",
        Err(error) => {
            complain("apollo-snakemake-status", &error);
            "running"
        }
    })
}
