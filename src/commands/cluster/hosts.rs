//! `hosts`, and the wait-time matrices as heat maps.

use anyhow::Result;
use apollo_shared::model::named::Units;
use apollo_shared::model::resources::{Bytes, Resources};
use apollo_shared::model::sharing::ByClass;
use apollo_shared::model::time::Micros;
use apollo_shared::model::timeline::{NEVER, SHORTEST};
use apollo_shared::wire::client::rpc::HostStatus;
use apollo_shared::wire::peer::report::Blame;

use crate::client::Client;
use crate::output::json::{Host, HostState, Millis, blame, waits};
use crate::output::{coloured, count, hide_if_empty, note, print, print_json, print_wide_table, safe, table};

/// The shades of the heat map: the least wait of each, its colour among the terminal's 256, and its mark without colour.
const SHADES: [(Micros, u8, char); 5] = [
    (Micros::ZERO, 114, ' '),
    (SHORTEST, 193, '░'),
    (Micros::from_secs(1), 227, '▒'),
    (Micros::from_secs(60), 215, '▓'),
    (Micros::from_secs(3_600), 203, '█'),
];

/// Prints a sentence on each thing that is out of the ordinary about a host.
fn print_remarks(status: &HostStatus) -> Result<()> {
    let name = safe(&status.host.profile.name);
    let Some((report, _)) = status.report.as_ref().filter(|_| status.up) else { return Ok(()) };
    let (load, slowness) = (report.load, report.load.slowness.factor());
    let blamed = blame(status).map(|Blame { job, left }| {
        format!("{name} is blamed, and avoided for {left} more: tasks of job {job} fail there and succeed elsewhere.")
    });
    let lapsed = (load.running > 0 && load.lease_generation.is_none())
        .then(|| format!("{name} has no lease from the ledger, so its in-place tasks stand still."));
    let frozen = (load.frozen > 0)
        .then(|| format!("{name} has {} frozen for regular ones.", count(load.frozen, "opportunistic task")));
    let reclaimed = (load.used.opportunistic != Resources::NONE && load.reclaimed != Resources::NONE)
        .then(|| format!("On {name}, regular tasks leave {} of their requests unused.", load.reclaimed));
    let outside = (load.outside.dominant_share(status.host.profile.capacity) > 0.25)
        .then(|| format!("On {name}, other programs use {}.", load.outside));
    let slow = (slowness != 1.0).then(|| format!("{name} takes {slowness:.1} times as long as usual over a task."));
    [blamed, lapsed, frozen, reclaimed, outside, slow].into_iter().flatten().try_for_each(print)
}

/// Rounds a size down to the tenth that is shown, so that a task which asks for the size that its user reads does fit.
fn rounded_down(size: Bytes) -> Bytes {
    let unit = 1u128 << (10 * (size.0.max(1).ilog2() / 10).min(5));
    // A tenth of a unit is seldom a whole number of bytes.
    Bytes(((u128::from(size.0) * 10 + 5) / unit * unit / 10) as u64)
}

/// The use of one resource, such as "3+1", where the second number is opportunistic.
pub(super) fn both_classes<T: Default + PartialEq + std::fmt::Display>(
    used: ByClass<Resources>,
    part: fn(Resources) -> T,
) -> String {
    let more = Some(part(used.opportunistic)).filter(|more| *more != T::default());
    format!("{}{}", part(used.regular), more.map_or(String::new(), |more| format!("+{more}")))
}

pub async fn hosts(client: &mut Client, matrix: bool, json: bool) -> Result<()> {
    let hosts = client.hosts().await?;
    if json {
        return print_json(&hosts.iter().map(Host::from).collect::<Vec<_>>());
    }
    if matrix {
        print("How long a new task would wait, by its CPUs (down) and memory (across).")?;
        if hosts.iter().any(|status| status.up && status.report.as_ref().is_some_and(|(it, _)| it.load.has_guesses)) {
            print("A wait with a ? is a guess: some task there has no estimate, or has run far beyond it.")?;
        }
        return hosts.iter().try_for_each(|status| print(format_args!("\n{}", heat_map(status))));
    }
    let mut rows = table(&[
        "NAME",
        "ADDRESS",
        "STATE",
        ">CPUS",
        ">MEMORY",
        ">DISK",
        ">RUN",
        ">QUEUE",
        ">JOBS",
        ">STAYS",
        "LEDGER",
        "ISOLATION",
        "RESOURCES",
        "LABELS",
    ]);
    for status in &hosts {
        let host = &status.host.profile;
        let load = status.report.as_ref().filter(|_| status.up).map(|(report, _)| report.load).unwrap_or_default();
        let known = |text: String| if status.up && status.report.is_none() { "?".into() } else { text };
        let role = match (status.leader, status.voter) {
            (true, _) => "leader",
            (false, true) => "voter",
            (false, false) => "",
        };
        let stays = match load.term {
            Some(term) => (term.closes - client.identity.now).to_string(),
            None => if status.host.is_temporary() && status.up { "a while" } else { "" }.into(),
        };
        let stocks = host.stocks.iter().zip(load.used.total().named.0).filter(|(stock, _)| stock.amount > Units(0));
        let stocks: Vec<_> = stocks.map(|(stock, used)| format!("{}={used}/{}", stock.name, stock.amount)).collect();
        rows.add_row([
            safe(&host.name),
            host.address.to_string(),
            coloured(HostState::from(status)),
            format!("{}/{}", known(both_classes(load.used, |amount| amount.cpus)), host.capacity.cpus),
            format!("{}/{}", known(both_classes(load.used, |amount| amount.mem)), rounded_down(host.capacity.mem)),
            if load.is_disk_full {
                console::style("full").red().to_string()
            } else if load.disk.budget < Bytes(u64::MAX) {
                format!("{}/{}", load.disk.used, load.disk.budget)
            } else {
                String::new()
            },
            known(load.running.to_string()),
            known(load.queued.to_string()),
            known(load.managers.to_string()),
            stays,
            role.into(),
            Host::from(status).isolation.into(),
            safe(&stocks.join(" ")),
            safe(&host.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")),
        ]);
    }
    hide_if_empty(&mut rows, 12);
    hide_if_empty(&mut rows, 9);
    print_wide_table(&rows, &["ISOLATION", "JOBS", "ADDRESS", "LEDGER", "DISK", "QUEUE", "LABELS"])?;
    let mut reports = hosts.iter().filter_map(|status| status.report.as_ref());
    if reports.any(|(report, _)| report.load.used.opportunistic != Resources::NONE) {
        note("Use is regular+opportunistic/capacity.");
    }
    if !hosts.iter().any(|status| status.leader) {
        note("warning: this host is not in touch with the ledger, so the table may be out of date");
    }
    hosts.iter().try_for_each(print_remarks)
}

fn heat_map(status: &HostStatus) -> String {
    let name = console::style(safe(&status.host.profile.name)).bold();
    let Some((report, age)) = status.report.as_ref().filter(|_| status.up) else {
        return format!("{name}: {}", coloured(if status.up { "not heard yet" } else { "down" }));
    };
    if HostState::from(status) == HostState::Draining {
        return format!("{name}: {}, so it takes no new task", coloured(HostState::Draining));
    }
    if report.load.is_disk_full {
        return format!("{name}: its disk is full, so it takes no new task");
    }
    let (running, queued, heard) = (report.load.running, report.load.queued, status.heard.unwrap_or(*age));
    let mut map = format!("{name}: {running} running, {queued} queued, as of {heard} ago\n{:6}", "");
    let mut last = String::new();
    for mem in report.matrix.mem_sizes() {
        let size = if mem == Bytes::ZERO { "0".into() } else { rounded_down(mem).to_string() };
        // The host's whole memory may be a trifle more than the size before it.
        last = if size == last { size + "+" } else { size };
        map += &format!("{last:>8} ");
    }
    for (cpus, row) in report.matrix.cpu_sizes().zip(waits(&report.matrix, *age)) {
        map += &format!("\n{:>5} ", cpus.to_string());
        map.extend(row.into_iter().map(|Millis(wait)| {
            let (_, colour, mark) = SHADES[SHADES.partition_point(|shade| shade.0 <= wait) - 1];
            let text = match wait {
                Micros::ZERO => "now".into(),
                _ if wait >= NEVER => "never".into(),
                _ if report.load.has_guesses => format!("{wait}?"),
                _ => wait.to_string(),
            };
            match console::colors_enabled() {
                true => console::style(format!("{text:>8} ")).color256(16).on_color256(colour).to_string(),
                false => format!("{text:>8}{mark}"),
            }
        }));
    }
    map
}
