//! `hosts`, and the wait-time matrices as heat maps.

use anyhow::Result;
use apollo_shared::matrix::{Blame, Load, WaitMatrix};
use apollo_shared::named::{Stock, Units};
use apollo_shared::record::{HostProfile, Isolation};
use apollo_shared::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::rpc::HostStatus;
use apollo_shared::sharing::ByClass;
use apollo_shared::time::Micros;
use apollo_shared::timeline::SHORTEST;
use serde_json::{Value, json};

use super::{coloured, count, hide_if_empty, print, print_json, print_table, safe, table};
use crate::client::Client;
use crate::site::Site;

/// The least wait of each shade, its colour among the terminal's 256, and its mark where there is no colour.
const SHADES: [(Micros, u8, char); 5] = [
    (Micros::ZERO, 114, ' '),
    (SHORTEST, 193, '░'),
    (Micros::from_secs(1), 227, '▒'),
    (Micros::from_secs(60), 215, '▓'),
    (Micros::from_secs(3_600), 203, '█'),
];

fn state(host: &HostStatus) -> &'static str {
    match (host.up, host.host.takes_work()) {
        (true, true) => "up",
        (true, false) => "draining",
        (false, _) => "down",
    }
}

/// The waits as of now, a row for each CPU size. A wait that was not zero does not become zero by age alone.
fn waits(matrix: &WaitMatrix, age: Micros) -> Vec<Vec<Micros>> {
    let cell = |cpus, mem| match matrix.wait(Resources::new(cpus, mem)).unwrap_or_default() {
        Micros::ZERO => Micros::ZERO,
        wait => (wait - age).max(SHORTEST),
    };
    matrix.cpu_sizes().map(|cpus| matrix.mem_sizes().map(|mem| cell(cpus, mem)).collect()).collect()
}

/// A whole number of CPUs is an integer.
pub(super) fn cpus_json(cpus: MilliCpus) -> Value {
    if cpus.0.is_multiple_of(1_000) { json!(cpus.0 / 1_000) } else { json!(cpus.as_f64()) }
}

fn blame(status: &HostStatus) -> Option<Blame> {
    let (report, age) = status.report.as_ref().filter(|_| status.up)?;
    report.load.blame.filter(|blame| blame.left > *age).map(|blame| Blame { left: blame.left - *age, ..blame })
}

/// What is out of the ordinary about a host.
fn remarks(status: &HostStatus) -> impl Iterator<Item = String> {
    let name = safe(&status.host.profile.name);
    let blamed = blame(status).map(|Blame { job, left }| {
        format!("{name} is blamed, and avoided for {left} more: tasks of job {job} fail there and succeed elsewhere.")
    });
    let slowness =
        status.report.as_ref().filter(|_| status.up).map_or(1.0, |(report, _)| report.load.slowness.factor());
    let load = status.report.as_ref().filter(|_| status.up).map(|(report, _)| report.load).unwrap_or_default();
    let frozen = (load.frozen > 0)
        .then(|| format!("{name} has {} frozen for regular ones.", count(load.frozen, "opportunistic task")));
    let is_lent = load.used.opportunistic != Resources::NONE && load.reclaimed != Resources::NONE;
    let reclaimed =
        is_lent.then(|| format!("On {name}, regular tasks leave {} of their requests unused.", load.reclaimed));
    let outside = (load.outside.dominant_share(status.host.profile.capacity) > 0.25)
        .then(|| format!("On {name}, other programs use {}.", load.outside));
    blamed
        .into_iter()
        .chain(frozen)
        .chain(reclaimed)
        .chain(outside)
        .chain((slowness != 1.0).then(|| format!("{name} takes {slowness:.1} times as long as usual over a task.")))
}

fn isolation(host: &HostProfile) -> &'static str {
    match host.isolation {
        Isolation::Watch => "watch",
        Isolation::Cgroup => "cgroup",
    }
}

/// Each with how much of it is in use.
fn stocks<'a>(host: &'a HostProfile, load: &Load) -> impl Iterator<Item = (&'a Stock, Units)> {
    host.stocks.iter().zip(load.used.total().named.0)
}

fn amount_json(amount: Resources) -> Value {
    json!({ "cpus": cpus_json(amount.cpus), "mem_bytes": amount.mem.0 })
}

/// Such as 3+1, where the second number is opportunistic.
pub(super) fn both_classes<T: Default + PartialEq + std::fmt::Display>(
    used: ByClass<Resources>,
    part: fn(Resources) -> T,
) -> String {
    let more = Some(part(used.opportunistic)).filter(|more| *more != T::default());
    format!("{}{}", part(used.regular), more.map_or(String::new(), |more| format!("+{more}")))
}

fn host_json(status: &HostStatus) -> Value {
    let (host, report) = (&status.host.profile, status.report.as_ref().filter(|_| status.up));
    let load = report.map(|(report, _)| report.load).unwrap_or_default();
    let matrix = report.map_or(json!({ "cpus": [], "mem_bytes": [], "wait_ms": [] }), |(report, age)| {
        let rows =
            waits(&report.matrix, *age).into_iter().map(|row| row.into_iter().map(Micros::millis).collect::<Vec<_>>());
        json!({
            "cpus": report.matrix.cpu_sizes().map(cpus_json).collect::<Vec<_>>(),
            "mem_bytes": report.matrix.mem_sizes().map(|mem| mem.0).collect::<Vec<_>>(),
            "wait_ms": rows.collect::<Vec<_>>(),
        })
    });
    json!({
        "name": host.name,
        "address": host.address,
        "state": state(status),
        "cpus": cpus_json(host.capacity.cpus),
        "mem_bytes": host.capacity.mem.0,
        "labels": host.labels,
        "ledger_voter": status.voter,
        "ledger_leader": status.leader,
        "disk_budget_bytes": Some(load.disk.budget.0).filter(|&budget| budget < u64::MAX),
        "disk_used_bytes": load.disk.used.0,
        "isolation": isolation(host),
    "gpus": host.capacity.named.gpus().0 / 1_000,
    "gpu_ids": host.stocks.first().map(|gpus| gpus.ids.clone()).unwrap_or_default(),
    "resources": stocks(host, &load).skip(1).map(|(stock, used)| (&stock.name, json!({ "amount": stock.amount.as_f64(), "used": used.as_f64(), "ids": stock.ids }))).collect::<Value>(),
    "used_cpus": cpus_json(load.used.total().cpus),
    "used_mem_bytes": load.used.total().mem.0,
    "used_gpus": load.used.total().named.gpus().as_f64(),
    "opportunistic": amount_json(load.used.opportunistic),
    "reclaimed": amount_json(load.reclaimed),
    "outside": amount_json(load.outside),
    "frozen": load.frozen,
        "running": load.running,
        "queued": load.queued,
        "managers": load.managers,
        "bandwidth_bytes_per_s": load.bandwidth.0,
        "slowness": load.slowness.factor(),
        "blamed": blame(status).map(|blame| json!({ "job": blame.job.0, "left_ms": blame.left.millis() })),
        "report_age_ms": status.report.as_ref().map(|(_, age)| age.millis()),
        "matrix": matrix,
    })
}

pub async fn hosts(site: &Site, matrix: bool, json: bool) -> Result<()> {
    let mut hosts = Client::connect(site).await?.hosts().await?;
    hosts.sort_by_key(|status| status.host.id);
    if json {
        return print_json(&hosts.iter().map(host_json).collect::<Vec<_>>());
    }
    if matrix {
        print("How long a new task would wait, by its CPUs (down) and memory (across).")?;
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
        "LEDGER",
        "ISOLATION",
        "RESOURCES",
        "LABELS",
    ]);
    for status in &hosts {
        let host = &status.host.profile;
        let load = status.report.as_ref().filter(|_| status.up).map(|(report, _)| report.load).unwrap_or_default();
        rows.add_row([
            safe(&host.name),
            host.address.to_string(),
            coloured(state(status)),
            format!("{}/{}", both_classes(load.used, |amount| amount.cpus), host.capacity.cpus),
            format!("{}/{}", both_classes(load.used, |amount| amount.mem), host.capacity.mem),
            if load.disk.budget < Bytes(u64::MAX) {
                format!("{}/{}", load.disk.used, load.disk.budget)
            } else {
                String::new()
            },
            load.running.to_string(),
            load.queued.to_string(),
            load.managers.to_string(),
            if status.leader {
                "leader"
            } else if status.voter {
                "voter"
            } else {
                ""
            }
            .into(),
            isolation(host).into(),
            safe(
                &stocks(host, &load)
                    .filter(|(stock, _)| stock.amount > Units(0))
                    .map(|(stock, used)| format!("{}={used}/{}", stock.name, stock.amount))
                    .collect::<Vec<_>>()
                    .join(" "),
            ),
            safe(&host.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")),
        ]);
    }
    hide_if_empty(&mut rows, 11);
    print_table(&rows)?;
    if hosts
        .iter()
        .filter_map(|status| status.report.as_ref())
        .any(|(report, _)| report.load.used.opportunistic != Resources::NONE)
    {
        super::note("Use is regular+opportunistic/capacity.");
    }
    if !hosts.iter().any(|status| status.leader) {
        super::note("warning: this host is not in touch with the ledger, so the table may be out of date");
    }
    hosts.iter().flat_map(remarks).try_for_each(print)
}

fn heat_map(status: &HostStatus) -> String {
    let name = console::style(safe(&status.host.profile.name)).bold();
    let Some((report, age)) = status.report.as_ref().filter(|_| status.up) else {
        return format!("{name}: {}", coloured("down"));
    };
    let mut map =
        format!("{name}: {} running, {} queued, as of {age} ago\n{:6}", report.load.running, report.load.queued, "");
    map.extend(
        report
            .matrix
            .mem_sizes()
            .map(|mem| format!("{:>8} ", if mem == Bytes::ZERO { "0".into() } else { mem.to_string() })),
    );
    for (cpus, row) in report.matrix.cpu_sizes().zip(waits(&report.matrix, *age)) {
        map += &format!("\n{:>5} ", cpus.to_string());
        map.extend(row.into_iter().map(|wait| {
            let (_, colour, mark) = SHADES[SHADES.partition_point(|shade| shade.0 <= wait) - 1];
            let text = if wait == Micros::ZERO { "now".into() } else { wait.to_string() };
            match console::colors_enabled() {
                true => console::style(format!("{text:>8} ")).color256(16).on_color256(colour).to_string(),
                false => format!("{text:>8}{mark}"),
            }
        }));
    }
    map
}
