//! Values as Slurm spells them.

use std::collections::BTreeMap;

use apollo_job_manager::compile::jobfile::range;
use apollo_shared::model::ids::JobId;
use apollo_shared::model::named::{Named, Units, check_name};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::launch::WarningSignal;
use apollo_shared::stored::launch::is_member;
use apollo_shared::stored::spec::Conditions;
use apollo_shared::stored::spec::Values;

pub(super) const MOST_CPUS: u32 = 100_000;
const ONE_KIND: &str = "a job can ask for only one kind of GPU";
const LONGEST_SECS: u64 = 3_650 * 86_400;
const SIGNALS: [(&str, i32); 17] = [
    ("HUP", libc::SIGHUP),
    ("INT", libc::SIGINT),
    ("QUIT", libc::SIGQUIT),
    ("KILL", libc::SIGKILL),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("ALRM", libc::SIGALRM),
    ("TERM", libc::SIGTERM),
    ("URG", libc::SIGURG),
    ("XCPU", libc::SIGXCPU),
    ("ABRT", libc::SIGABRT),
    ("CONT", libc::SIGCONT),
    ("STOP", libc::SIGSTOP),
    ("TSTP", libc::SIGTSTP),
    ("TTIN", libc::SIGTTIN),
    ("TTOU", libc::SIGTTOU),
    ("WINCH", libc::SIGWINCH),
];
/// The resource limits that a job takes from its submitter.
#[allow(clippy::unnecessary_cast, reason = "their type differs between C libraries")]
pub const LIMITS: [(&str, u32); 10] = [
    ("AS", libc::RLIMIT_AS as u32),
    ("CORE", libc::RLIMIT_CORE as u32),
    ("CPU", libc::RLIMIT_CPU as u32),
    ("DATA", libc::RLIMIT_DATA as u32),
    ("FSIZE", libc::RLIMIT_FSIZE as u32),
    ("MEMLOCK", libc::RLIMIT_MEMLOCK as u32),
    ("NOFILE", libc::RLIMIT_NOFILE as u32),
    ("NPROC", libc::RLIMIT_NPROC as u32),
    ("RSS", libc::RLIMIT_RSS as u32),
    ("STACK", libc::RLIMIT_STACK as u32),
];

pub(super) fn count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=MOST_CPUS).contains(count));
    count.ok_or_else(|| format!("`{text}` is not a whole number from 1 to {MOST_CPUS}"))
}

/// The seconds in a time as Slurm writes it.
pub fn seconds(text: &str) -> Option<u64> {
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts: Vec<u32> = clock.splitn(4, ':').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let units: &[u64] = match parts.len() {
        1 | 2 if days.is_none() => &[60, 1],
        1..=3 => &[3_600, 60, 1],
        _ => return None,
    };
    let clock: u64 = parts.iter().zip(units).map(|(&part, unit)| u64::from(part) * unit).sum();
    Some(clock + 86_400 * u64::from(days.map_or(Some(0), |days| days.parse::<u32>().ok())?))
}

/// Parses a time limit, and rounds it up to whole minutes. `None` is no limit.
pub fn time(text: &str) -> Result<Option<Micros>, String> {
    if ["unlimited", "infinite", "-1"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(None);
    }
    match seconds(text) {
        Some(secs) if secs <= LONGEST_SECS => Ok((secs > 0).then(|| Micros::from_secs(secs.next_multiple_of(60)))),
        Some(_) => Err(format!("`{text}` is longer than the limit of 3650 days")),
        None => Err(format!("`{text}` is not a time; write M, M:S, H:M:S, D-H, D-H:M or D-H:M:S")),
    }
}

/// Parses a size, which without a unit is in MiB. It is at least 1 MiB, unless it is zero.
pub fn size(text: &str) -> Result<Bytes, String> {
    let is_bare = text.ends_with(|c: char| c.is_ascii_digit());
    let size: Result<Bytes, _> = if is_bare { format!("{text}M").parse() } else { text.parse() };
    let size = size.map_err(|_| format!("`{text}` is not a size; write it like 4000 (in MiB), 512M or 4G"))?;
    Ok(if size == Bytes::ZERO { size } else { size.max(Bytes::mib(1)) })
}

pub fn signal_named(name: &str) -> Result<i32, String> {
    let upper = name.to_ascii_uppercase();
    let is_named =
        |&(known, number): &(&str, i32)| known == upper.trim_start_matches("SIG") || name.parse() == Ok(number);
    let found = SIGNALS.into_iter().find(is_named).map(|(_, number)| number);
    found.ok_or_else(|| format!("`{name}` is not one of {}", SIGNALS.map(|(name, _)| name).join(", ")))
}

/// Parses `--signal`: `[B:]SIGNAL[@SECONDS]`.
pub(super) fn signal(text: &str) -> Result<WarningSignal, String> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, lead) = rest.split_once('@').unwrap_or((rest, "60"));
    let lead = lead.parse::<u16>().ok().filter(|_| flags.chars().all(|c| "BR".contains(c)));
    let lead = Micros::from_secs(lead.ok_or_else(|| format!("`{text}` is not like B:USR1@60"))?.into());
    Ok(WarningSignal { signal: signal_named(name)?, lead, is_for_shell: flags.contains('B') })
}

/// Expands a list of hosts such as `n[01-03,7],gpu[1-2]-ib`.
pub fn hosts(text: &str) -> Result<Vec<String>, String> {
    const MOST: usize = 100_000;
    const MOST_BYTES: usize = 16 << 20;
    let malformed = || format!("`{text}` is not a list of up to {MOST} hosts, such as n[01-03],gpu1");
    let (mut all, mut is_inside, mut bytes) = (Vec::new(), false, 0);
    let items = text.split(|c: char| {
        is_inside = c == '[' || (is_inside && c != ']');
        (c == ',' || c.is_whitespace()) && !is_inside
    });
    for mut rest in items.filter(|item| !item.is_empty()) {
        let (mut names, length) = (vec![String::new()], rest.len());
        while let Some((before, after)) = rest.split_once('[') {
            let ((ranges, tail), mut numbers) = (after.split_once(']').ok_or_else(malformed)?, Vec::new());
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (from, to) = first
                    .parse::<u32>()
                    .ok()
                    .zip(last.parse::<u32>().ok())
                    .filter(|it| it.0 <= it.1)
                    .ok_or_else(malformed)?;
                let count = (numbers.len() + (to - from) as usize + 1).saturating_mul(names.len());
                bytes += count.saturating_mul(length).min(MOST_BYTES + 1);
                (all.len() + count <= MOST && bytes <= MOST_BYTES).then_some(()).ok_or_else(malformed)?;
                numbers.extend((from..=to).map(|number| format!("{number:0>0$}", first.len().min(20))));
            }
            names = names
                .iter()
                .flat_map(|name| numbers.iter().map(move |number| format!("{name}{before}{number}")))
                .collect();
            rest = tail;
        }
        all.extend(names.into_iter().map(|name| name + rest));
    }
    Ok(all)
}

/// Parses `--constraint`. A host must have one feature of each list.
pub(super) fn features(text: &str) -> Result<Vec<Vec<String>>, String> {
    let clauses = Vec::from_iter(text.split(['&', ',']).map(str::trim));
    let read = |clause: &&str| {
        let inside = clause.strip_prefix(['(', '[']).and_then(|rest| rest.strip_suffix([')', ']']));
        let any = Vec::from_iter(inside.unwrap_or(clause).split('|').map(|name| name.trim().to_owned()));
        let is_plain = any.iter().all(|name| !name.is_empty() && !name.contains(['(', ')', '[', ']', '*']));
        (is_plain && (inside.is_some() || any.len() == 1 || clauses.len() == 1)).then_some(any)
    };
    let all = clauses.iter().map(read).collect::<Option<_>>();
    all.ok_or_else(|| format!("`{text}` cannot be honoured; write it like a&b, a|b or (a|b)&c"))
}

/// Parses a number of devices: `[KIND:]COUNT`, or a kind alone for one.
pub(super) fn devices(text: &str) -> Result<(Option<String>, u32), String> {
    if text.contains(',') {
        return Err(ONE_KIND.into());
    }
    let (kind, amount) = match text.rsplit_once(':') {
        Some(both) => both,
        None if text.bytes().all(|byte| byte.is_ascii_digit()) && !text.is_empty() => ("", text),
        None => (text, "1"),
    };
    Ok(((!kind.is_empty()).then(|| kind.into()), if amount == "0" { 0 } else { count(amount)? }))
}

#[derive(Default)]
pub(super) struct Gres {
    pub gpus: Option<(Option<String>, u32)>,
    /// Sorted by name.
    pub others: Vec<(String, Units)>,
}

pub(super) fn gres(text: &str) -> Result<Gres, String> {
    let mut gres = Gres::default();
    for item in text.split(',').filter(|item| !item.eq_ignore_ascii_case("none")) {
        let item = item.trim_start_matches("gres/").trim_start_matches("gres:");
        let (name, rest) = item.split_once(':').unwrap_or((item, ""));
        match (name, devices(rest)?) {
            ("gpu", _) if gres.gpus.is_some() => return Err(ONE_KIND.into()),
            ("gpu", gpus) => gres.gpus = Some(gpus),
            (_, (Some(_), _)) => return Err(format!("`{item}` must be NAME:COUNT; only a GPU has a kind")),
            (_, (None, 0)) => {}
            _ if gres.others.len() + 1 == Named::KINDS => {
                return Err("it names more resources than a host can have".into());
            }
            (_, (None, count)) => {
                check_name(name)?;
                gres.others.retain(|(other, _)| other != name);
                gres.others.push((name.into(), Units::whole(count)));
            }
        }
    }
    gres.others.sort();
    Ok(gres)
}

#[derive(Debug)]
pub(super) struct Array {
    pub indices: Values,
    pub most_at_once: Option<u32>,
}

/// Parses `--array`, such as `1-100:2%20`.
pub(super) fn array(text: &str) -> Result<Array, String> {
    let (indices, most) = text.split_once('%').map_or((text, None), |(indices, most)| (indices, Some(most)));
    let mut indices = range::parse(indices.trim_start_matches('[').trim_end_matches(']'))?;
    if let Values::Numbers { width, .. } = &mut indices {
        *width = 0;
    }
    let most =
        most.map(|most| most.trim_end_matches(']').parse().map_err(|_| format!("`{most}` is not a number of tasks")));
    Ok(Array { indices, most_at_once: most.transpose()?.filter(|&most| most > 0) })
}

#[derive(Debug, Default)]
pub(super) struct Awaited {
    wanted: BTreeMap<JobId, Wanted>,
    /// Without its lists of jobs.
    pub conditions: Conditions,
    pub by_index: Vec<AwaitedMember>,
}

/// What a job waits for another to do. Each of the last two implies those before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wanted {
    Start,
    End,
    Success,
    Failure,
}

/// A dependency such as `afterok:12_3`. Only the ledger knows that member's number.
#[derive(Clone, Copy, Debug)]
pub struct AwaitedMember {
    pub array: JobId,
    pub index: u64,
    pub(super) kind: Wanted,
}

pub(super) fn dependency(text: &str) -> Result<Awaited, String> {
    let mut awaited = Awaited::default();
    awaited.conditions.is_either = text.contains('?');
    if awaited.conditions.is_either
        && (text.contains(',') || text.contains("singleton") || text.split('?').any(|it| it.matches(':').count() > 1))
    {
        return Err("with `?`, each part names one job, as in afterok:12?afterany:13".into());
    }
    for item in text.split([',', '?']).filter(|item| !item.is_empty()) {
        let is_bare = item.starts_with(|c: char| c.is_ascii_digit());
        let (kind, ids) = if is_bare { ("afterany", item) } else { item.split_once(':').unwrap_or((item, "")) };
        let kind = match kind {
            "afterok" => Wanted::Success,
            "afterany" => Wanted::End,
            "afternotok" => Wanted::Failure,
            "after" => Wanted::Start,
            "singleton" => {
                awaited.conditions.is_singleton = true;
                continue;
            }
            _ => {
                return Err(format!(
                    "`{kind}` cannot be honoured: there are afterok, afternotok, afterany, after and singleton"
                ));
            }
        };
        for id in ids.split(':') {
            let number = |text: &str| text.parse().map_err(|_| format!("`{id}` is not a job's id"));
            match id.split_once('_').unwrap_or((id, "*")) {
                _ if id.contains('+') => return Err(format!("the delay in `{id}` cannot be honoured; use --begin")),
                (job, "*") => awaited.add(kind, JobId(number(job)?))?,
                (job, index) => {
                    awaited.by_index.push(AwaitedMember { array: JobId(number(job)?), index: number(index)?, kind })
                }
            }
        }
    }
    Ok(awaited)
}

impl Awaited {
    pub fn add(&mut self, kind: Wanted, job: JobId) -> Result<(), String> {
        if kind == Wanted::Start && is_member(job) {
            return Err("`after` cannot be honoured for one member of an array".into());
        }
        match self.wanted.entry(job).or_insert(kind) {
            earlier if *earlier == kind => {}
            earlier if self.conditions.is_either => *earlier = (*earlier).min(kind).min(Wanted::End),
            earlier if (*earlier).min(kind) <= Wanted::End => *earlier = (*earlier).max(kind),
            _ => return Err(format!("job {job} cannot both succeed and fail")),
        }
        Ok(())
    }

    pub fn jobs(&self, chosen: impl Fn(Wanted) -> bool) -> Vec<JobId> {
        self.wanted.iter().filter(|(_, kind)| chosen(**kind)).map(|(&job, _)| job).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Export {
    /// Only the named variables go, and not the submitter's whole environment.
    pub is_partial: bool,
    /// The named variables. One without a value takes the submitter's.
    pub named: Vec<(String, Option<String>)>,
}

pub(super) fn export(text: &str) -> Result<Export, String> {
    let mut export = Export { is_partial: true, named: Vec::new() };
    for item in items(text).filter(|item| !item.is_empty()) {
        let (name, value) = item.split_once('=').map_or((item, None), |(name, value)| (name, Some(value.into())));
        match (name.to_ascii_uppercase().as_str(), &value) {
            ("ALL", None) => export.is_partial = false,
            ("NONE" | "NIL", None) => {}
            ("", _) => return Err(format!("`{item}` has no name")),
            _ => export.named.push((name.into(), value)),
        }
    }
    Ok(export)
}

/// Splits at the commas that are not inside quotes. As in Slurm, quotes are taken off only if they are around a whole item.
fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let (text, mut end) = (rest?, 0);
        loop {
            end = text[end..].find([',', '"', '\'']).map_or(text.len(), |found| end + found);
            let Some(quote) = text[end..].chars().next().filter(|&c| c != ',') else { break };
            // A quote that is never closed is plain text.
            end += 1 + text[end + 1..].find(quote).map_or(0, |close| close + 1);
        }
        rest = text.get(end + 1..);
        let item = &text[..end];
        Some(['"', '\''].into_iter().find_map(|quote| item.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(item))
    })
}

/// The numbers of the resource limits that `--propagate` names.
pub(super) fn limits(text: &str) -> Result<Vec<u32>, String> {
    let mut chosen = Vec::new();
    for name in text.to_ascii_uppercase().split(',') {
        match LIMITS.iter().find(|(known, _)| *known == name.trim_start_matches("RLIMIT_")) {
            Some(&(_, number)) => chosen.push(number),
            None if name.is_empty() || name == "ALL" => chosen.extend(LIMITS.map(|(_, number)| number)),
            None if name == "NONE" => {}
            None => {
                return Err(format!("`{name}` is not ALL, NONE or one of {}", LIMITS.map(|(name, _)| name).join(", ")));
            }
        }
    }
    Ok(chosen)
}
