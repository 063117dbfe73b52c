//! `group list`, and what `group set` says.

use anyhow::Result;
use apollo_shared::resources::Resources;
use apollo_shared::sharing::{GroupStatus, Roll};
use serde_json::{Value, json};

use super::hosts::cpus_json;
use super::{note, print, print_json, print_table, safe, table};

const ALL: Resources = Resources::UNLIMITED;

/// Only the resources that have one.
pub fn limit(limit: Resources) -> String {
    let cpus = (limit.cpus < ALL.cpus).then(|| Resources::new(limit.cpus, Default::default()).to_string());
    let mem = (limit.mem < ALL.mem).then(|| format!("{} of memory", limit.mem));
    cpus.into_iter().chain(mem).collect::<Vec<_>>().join(" and ")
}

fn quota(status: &GroupStatus) -> Resources {
    let set = status.set.unwrap_or_default();
    Resources::new(set.cpus.unwrap_or(ALL.cpus), set.mem.unwrap_or(ALL.mem))
}

fn has_shrunk(status: &GroupStatus) -> bool {
    let set = status.set.unwrap_or_default();
    set.cpus > Some(status.limit.cpus) || set.mem > Some(status.limit.mem)
}

fn group_json(status: &GroupStatus) -> Value {
    let (set, limit) = (status.set.unwrap_or_default(), status.limit);
    let amount = |used: Resources| json!({ "cpus": cpus_json(used.cpus), "mem_bytes": used.mem.0, "gpus": used.named.gpus().as_f64() });
    json!({
        "name": status.name,
        "cpus": set.cpus.map(cpus_json),
        "mem_bytes": set.mem.map(|mem| mem.0),
        "weight": set.weight,
        "limit": {
            "cpus": (limit.cpus < ALL.cpus).then(|| cpus_json(limit.cpus)),
            "mem_bytes": (limit.mem < ALL.mem).then_some(limit.mem.0),
        },
        "jobs": status.jobs,
        "regular": amount(status.used.regular),
        "opportunistic": amount(status.used.opportunistic),
        "dominant_share": status.dominant_share,
    })
}

fn warn_if_shrunk(roll: &Roll) {
    if roll.groups.iter().any(has_shrunk) {
        note("warning: the quotas come to more than the hosts have, so all have shrunk in proportion");
    }
}

pub fn group(roll: &Roll, name: &str, json: bool) -> Result<()> {
    let Some(status) = roll.groups.iter().find(|status| status.name == name) else { return Ok(()) };
    let quota = Some(limit(quota(status))).filter(|quota| !quota.is_empty());
    let quota = quota.map_or("no quota".into(), |quota| format!("a quota of {quota},"));
    note(format_args!("Group {} has {quota} and a weight of {}.", safe(name), status.set.unwrap_or_default().weight));
    warn_if_shrunk(roll);
    if json { print_json(&group_json(status)) } else { Ok(()) }
}

pub fn groups(roll: &Roll, json: bool) -> Result<()> {
    if json {
        return print_json(&roll.groups.iter().map(group_json).collect::<Vec<_>>());
    }
    let mut rows = table(&["GROUP", ">WEIGHT", ">JOBS", ">CPUS", ">MEMORY", ">MORE CPUS", ">MORE MEMORY", ">SHARE"]);
    for status in &roll.groups {
        let (set, used, limit) = (status.set.unwrap_or_default(), status.used, status.limit);
        let of = |used: String, quota: Option<String>, limit: String| match quota {
            None => used,
            Some(quota) if quota == limit => format!("{used}/{quota}"),
            Some(quota) => format!("{used}/{limit} (of {quota})"),
        };
        rows.add_row([
            safe(&status.name),
            set.weight.to_string(),
            status.jobs.to_string(),
            of(used.regular.cpus.to_string(), set.cpus.map(|cpus| cpus.to_string()), limit.cpus.to_string()),
            of(used.regular.mem.to_string(), set.mem.map(|mem| mem.to_string()), limit.mem.to_string()),
            used.opportunistic.cpus.to_string(),
            used.opportunistic.mem.to_string(),
            format!("{:.0}%", status.dominant_share * 100.0),
        ]);
    }
    print_table(&rows)?;
    warn_if_shrunk(roll);
    match limit(roll.unpromised) {
        rest if rest.is_empty() => {
            print("\nNo group has a quota, so only tasks that ask to be are opportunistic (MORE).")
        }
        rest => print(format_args!(
            "\nUse is regular/quota, and MORE is opportunistic. Groups without a quota share {rest}."
        )),
    }
}
