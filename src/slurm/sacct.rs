//! `sacct` and `sacctmgr`. An account is a group.

use std::io::{BufWriter, Write};

use anyhow::{Error, Result, bail};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::DEFAULT_GROUP;
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{JobRecord, Usage};
use apollo_shared::wire::client::rpc::GetGroups;
use clap::{ArgAction, Parser};

use super::columns::{Columns, Kind, Style};
use super::queue::State;
use super::rows::{self, Row};
use super::{CLUSTER, Clusters, connect, flags, site, times};
use crate::client::Client;
use crate::client::local::user_name;
use crate::output::{self, clock::now};

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const LONG: &str =
    "JobID,JobIDRaw,JobName,Partition,MaxRSS,AveRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES";

/// Lists Apollo's jobs, past and present, as Slurm would.
#[derive(Parser)]
#[command(name = "sacct", version, args_override_self = true, infer_long_args = true)]
struct Flags {
    /// Only these jobs, or members by their numbers or such as 12_3
    #[arg(short, long, alias = "job")]
    jobs: Vec<String>,
    /// Such as JobID,State%20
    #[arg(short = 'o', long, alias = "fields", env = "SACCT_FORMAT", action = ArgAction::Append)]
    format: Vec<String>,
    /// The same as --format JobID,State,ExitCode
    #[arg(short, long)]
    brief: bool,
    /// Show more fields, among them what each job has used
    #[arg(short, long)]
    long: bool,
    /// List the fields
    #[arg(short = 'e', long)]
    helpformat: bool,
    /// Leave out the line of each job's script
    #[arg(short = 'X', long)]
    allocations: bool,
    /// Only jobs that had not ended by then [default: midnight, or with --jobs any time]
    #[arg(short = 'S', long)]
    starttime: Option<String>,
    /// Only jobs that had been submitted by then
    #[arg(short = 'E', long)]
    endtime: Option<String>,
    /// Only jobs that are in these states now
    #[arg(short, long, value_delimiter = ',')]
    state: Vec<String>,
    /// Only jobs with these names
    #[arg(long, value_delimiter = ',')]
    name: Vec<String>,
    /// Only these users' jobs [default: your own, or with --jobs anyone's]
    #[arg(short, long, alias = "uid", value_delimiter = ',')]
    user: Vec<String>,
    /// Everyone's jobs
    #[arg(short, long)]
    allusers: bool,
    /// Only these groups' jobs
    #[arg(short = 'A', long, value_delimiter = ',')]
    accounts: Vec<String>,
    /// Only jobs in these partitions
    #[arg(short = 'r', long, value_delimiter = ',')]
    partition: Vec<String>,
    /// Show sizes in K, M, G or T
    #[arg(long, value_parser = ["K", "M", "G", "T"], ignore_case = true)]
    units: Option<String>,
    /// Has no effect, since each member of an array has a line anyway
    #[arg(long, alias = "noconvert")]
    array: bool,
    #[command(flatten)]
    clusters: Clusters,
    #[command(flatten)]
    style: Style,
}

/// A line of `sacct`: a job's, or with `is_script` that of its step `batch`.
struct Line<'a> {
    row: &'a Row<'a>,
    is_script: bool,
    units: Option<&'a str>,
}

impl Line<'_> {
    fn of_job(&self, text: Option<impl Into<String>>) -> String {
        text.filter(|_| !self.is_script).map(Into::into).unwrap_or_default()
    }

    fn step(&self, id: &str) -> String {
        format!("{id}{}", if self.is_script { ".batch" } else { "" })
    }

    fn usage(&self) -> Usage {
        self.row.attempt.as_ref().map(|(attempt, _)| attempt.usage).unwrap_or_default()
    }

    /// The CPUs that it has been given.
    fn cpus(&self) -> u32 {
        self.row.attempt.as_ref().and(self.row.cpus()).unwrap_or(0)
    }

    fn nodes(&self) -> u32 {
        if self.is_script { 1 } else { self.row.nodes() }
    }

    fn size(&self, size: Bytes, usual: &str) -> String {
        let unit = self.units.unwrap_or(usual).to_uppercase();
        let amount = size.0 as f64 / 1_024f64.powi("KMGT".find(&unit).unwrap_or(0) as i32 + 1);
        if amount.fract() == 0.0 || unit == "K" { format!("{amount:.0}{unit}") } else { format!("{amount:.2}{unit}") }
    }

    fn mem(&self) -> Option<String> {
        let mem = self.row.job.annotations.as_ref()?.mem?;
        Some(self.size(mem, if mem.0.is_multiple_of(1 << 30) { "G" } else { "M" }))
    }

    fn peak(&self) -> String {
        if self.is_script && self.row.state.has_ended() { self.size(self.usage().peak_mem, "K") } else { String::new() }
    }

    fn resources(&self, cpus: u32) -> String {
        let mem = self.mem().map_or(String::new(), |mem| format!("mem={mem},"));
        if cpus == 0 { String::new() } else { format!("cpu={cpus},{mem}node={}", self.nodes()) }
    }

    /// A job that Slurm stops has the signal only in the line of its script.
    fn exit_code(&self) -> String {
        let is_stopped = matches!(self.row.state, State::Cancelled | State::TimedOut);
        if is_stopped && !self.is_script { "0:0".into() } else { self.row.exit_code() }
    }

    fn state(&self) -> &'static str {
        match self.row.state {
            State::Completing => "CANCELLED",
            State::TimedOut if self.is_script => "CANCELLED",
            state => state.names()[1],
        }
    }
}

fn date(at: Option<Moment>) -> String {
    at.map_or("Unknown".into(), times::date)
}

type Field = (Kind, fn(&Line) -> String);

const FIELDS: [Field; 38] = [
    (("Account", 10), |line| line.row.job.group.clone()),
    (("AllocCPUS", 10), |line| line.cpus().to_string()),
    (("AllocNodes", 10), |line| (line.cpus().min(1) * line.row.nodes()).to_string()),
    (("AllocTRES", 10), |line| line.resources(line.cpus())),
    (("AveRSS", 10), |line| line.peak()),
    (("Cluster", 10), |_| CLUSTER.into()),
    (("Comment", 14), |_| String::new()),
    (("CPUTime", 10), |line| times::full(line.row.used() * line.cpus().into())),
    (("CPUTimeRAW", 10), |line| (line.row.used().millis() / 1_000 * u64::from(line.cpus())).to_string()),
    (("Elapsed", 10), |line| times::full(line.row.used())),
    (("ElapsedRaw", 10), |line| (line.row.used().millis() / 1_000).to_string()),
    (("Eligible", 19), |line| date(Some(line.row.job.submitted.max(line.row.job.hold.not_before)))),
    (("End", 19), |line| date(line.row.end())),
    (("ExitCode", 8), |line| line.exit_code()),
    (("JobID", -12), |line| line.step(&line.row.full_id())),
    (("JobIDRaw", -12), |line| line.step(&line.row.id)),
    (("JobName", 10), |line| if line.is_script { "batch".into() } else { line.row.job.name.clone() }),
    (("MaxRSS", 10), |line| line.peak()),
    (("NCPUS", 10), |line| line.row.cpus().unwrap_or(0).to_string()),
    (("NNodes", 8), |line| line.nodes().to_string()),
    (("NodeList", 15), |line| {
        if line.is_script { line.row.host() } else { line.row.hosts() }.unwrap_or("None assigned".into())
    }),
    (("NTasks", 8), |line| if line.is_script { "1".into() } else { String::new() }),
    (("Partition", 10), |line| line.of_job(line.row.partition)),
    (("QOS", 10), |line| line.of_job(Some("normal"))),
    (("Reason", 22), |line| {
        line.of_job(Some(if line.row.state == State::Pending { line.row.reason() } else { "None" }))
    }),
    (("ReqCPUS", 8), |line| line.row.job.annotations.as_ref().map_or(String::new(), |it| it.cpus.to_string())),
    (("ReqMem", 10), |line| line.of_job(line.mem())),
    (("ReqNodes", 8), |line| line.nodes().to_string()),
    (("ReqTRES", 10), |line| line.of_job(line.row.cpus().map(|cpus| line.resources(cpus)))),
    (("Restarts", 8), |line| line.of_job(Some(line.row.restarts.to_string()))),
    (("Start", 19), |line| date(line.row.start())),
    (("State", 10), |line| line.state().into()),
    (("Submit", 19), |line| date(Some(line.row.job.submitted))),
    (("Timelimit", 10), |line| line.of_job(Some(line.row.limit().map_or("UNLIMITED".into(), times::full)))),
    (("TimelimitRaw", 12), |line| {
        line.of_job(Some(line.row.limit().map_or("UNLIMITED".into(), |limit| (limit.millis() / 60_000).to_string())))
    }),
    (("TotalCPU", 10), |line| times::precise(line.usage().cpu)),
    (("User", 9), |line| line.of_job(Some(&line.row.job.user))),
    (("WorkDir", 20), |line| line.of_job(line.row.job.annotations.as_ref().map(|it| &it.dir))),
];

pub(super) async fn sacct() -> Result<()> {
    let (mut flags, kinds): (Flags, _) = (flags(), FIELDS.map(|field| field.0));
    if flags.helpformat {
        return output::print(textwrap::fill(&kinds.map(|kind| kind.0).join(" "), 80));
    }
    flags.clusters.check()?;
    flags.format.extend(flags.brief.then(|| "JobID,State,ExitCode".into()));
    flags.format.extend(flags.long.then(|| LONG.into()));
    let format = if flags.format.is_empty() { USUAL.into() } else { flags.format.join(",") };
    let columns = Columns::new(&format, &kinds, &flags.style)?;
    let ids = Vec::from_iter(flags.jobs.iter().map(|ids| ids.replace(".batch", "")));
    let (chosen, mut client) = (rows::selections(&ids)?, connect(&site()?).await?);
    let states = if flags.state.is_empty() { State::ALL.into() } else { State::all_named(&flags.state)? };
    let read = |text: &str| times::moment(text, now(), false).map_err(Error::msg);
    let usual_start = chosen.is_empty().then_some("today");
    let since = flags.starttime.as_deref().or(usual_start).map(read).transpose()?.unwrap_or_default();
    // These times are whole seconds.
    let until = flags.endtime.as_deref().map(read).transpose()?.map_or(u64::MAX, |at| at.0.saturating_add(999_999));
    flags.user.extend((flags.user.is_empty() && !flags.allusers && chosen.is_empty()).then(user_name));
    let is_in = |list: &[String], value: &String| list.is_empty() || list.contains(value);
    let admits = |job: &JobRecord| {
        job.submitted.0 <= until
            && is_in(&flags.user, &job.user)
            && is_in(&flags.name, &job.name)
            && is_in(&flags.accounts, &job.group)
    };
    let mut out = BufWriter::new(output::stdout());
    write!(out, "{}", columns.header())?;
    let show = async |_: &mut Client, row: Row<'_>| {
        let state = if row.state == State::Completing { State::Cancelled } else { row.state };
        let is_placed = row.partition.unwrap_or_default().split(',').any(|name| is_in(&flags.partition, &name.into()));
        if states.contains(&state) && is_placed && row.end().is_none_or(|end| end >= since) {
            let has_script = !flags.allocations && row.attempt.is_some() && row.job.annotations.is_some();
            for is_script in [false].into_iter().chain(has_script.then_some(true)) {
                let line = Line { row: &row, is_script, units: flags.units.as_deref() };
                write!(out, "{}", columns.line(|field| FIELDS[field].1(&line)))?;
            }
        }
        Ok(())
    };
    rows::visit(&mut client, &chosen, since, admits, show).await?;
    Ok(out.flush()?)
}

/// Lists Apollo's groups as Slurm's accounts. Every user may use every group.
#[derive(Parser)]
#[command(name = "sacctmgr", version, args_override_self = true, infer_long_args = true)]
struct ManagerFlags {
    /// list or show; then user, account, association, cluster or qos; then names, and format=FIELDS
    words: Vec<String>,
    /// List a user once for each account
    #[arg(short = 's', long)]
    associations: bool,
    #[command(flatten)]
    style: Style,
}

const MANAGER_KINDS: [Kind; 9] = [
    ("Account", 10),
    ("User", 10),
    ("Cluster", 10),
    ("DefaultAccount", 10),
    ("QOS", 20),
    ("Name", 10),
    ("Partition", 10),
    ("MaxWall", 11),
    ("MaxJobs", 7),
];

pub(super) async fn sacctmgr() -> Result<()> {
    let ManagerFlags { words, associations, style } = flags();
    let is_short_for = |word: &str, whole: &str| word.len() > 1 && whole.starts_with(&word.to_lowercase());
    let [verb, entity, rest @ ..] = &words[..] else { bail!("say what to list, as in `sacctmgr list account`") };
    if !is_short_for(verb, "list") && !is_short_for(verb, "show") {
        bail!("`{verb}` cannot be honoured: accounts are groups here, which `apollo group` changes");
    }
    let entities = [
        ("users", "User,DefaultAccount"),
        ("accounts", "Account"),
        ("associations", "Cluster,Account,User,Partition,QOS"),
        ("clusters", "Cluster"),
        ("qos", "Name"),
    ];
    let Some((entity, usual)) = entities.into_iter().find(|(name, _)| is_short_for(entity, name)) else {
        bail!("`{entity}` cannot be listed; there are user, account, association, cluster and qos");
    };
    let (mut format, mut users, mut accounts) = (usual, Vec::new(), Vec::new());
    let mut has_accounts = associations || entity.starts_with('a');
    for word in rest.iter().filter(|word| !word.eq_ignore_ascii_case("where")) {
        match word.split_once('=').unwrap_or((entity, word)) {
            _ if word.eq_ignore_ascii_case("withassoc") => has_accounts = true,
            (key, value) if is_short_for(key, "format") => format = value,
            (key, value) if is_short_for(key, "users") => users.extend(value.split(',').map(String::from)),
            (key, value) if is_short_for(key, "accounts") => accounts.extend(value.split(',').map(String::from)),
            (key, _) if is_short_for(key, "clusters") || key == "qos" => {}
            _ => bail!("`{word}` cannot be honoured; there are format=, user= and account="),
        }
    }
    let columns = Columns::new(format, &MANAGER_KINDS, &style)?;
    let known = connect(&site()?).await?.call(GetGroups {}).await?.groups.into_iter().map(|group| group.name);
    let mut groups =
        Vec::from_iter([DEFAULT_GROUP.to_owned()].into_iter().chain(known.filter(|name| name != DEFAULT_GROUP)));
    groups.retain(|name| accounts.is_empty() || accounts.contains(name));
    groups.truncate(if has_accounts { usize::MAX } else { 1 });
    users.extend(users.is_empty().then(user_name));
    let mut text = columns.header();
    for (user, group) in users.iter().flat_map(|user| groups.iter().map(move |group| (user, group))) {
        let values = [group, user, CLUSTER, DEFAULT_GROUP, "normal", "normal", "", "", ""];
        text += &columns.line(|field| values[field].into());
    }
    Ok(write!(output::stdout(), "{text}")?)
}
