//! What a job's group and its quota mean for the job at submit.

use anyhow::Result;
use apollo_shared::model::ids::MemTier;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::sharing::{Class, DEFAULT_GROUP};
use apollo_shared::stored::spec::{JobSpec, Step};
use apollo_shared::wire::client::groups::GroupList;
use apollo_shared::wire::client::rpc::{GetGroups, GetRoster};

use crate::client::Client;
use crate::output::{Warn, describe, usage};

/// Returns what the group's regular tasks may use, and warns if the group may be misspelt.
pub async fn limit(client: &mut Client, spec: &JobSpec, warn: Warn<'_>) -> Result<Resources> {
    if spec.group.is_none() && spec.steps.iter().all(|step| step.class != Some(Class::Regular)) {
        return Ok(Resources::UNLIMITED);
    }
    let (GroupList { groups, unpromised }, name) = (client.call(GetGroups {}).await?, spec.group());
    let own = groups.iter().find(|group| group.name == name);
    if name != DEFAULT_GROUP && own.is_none_or(|group| group.set.is_none()) {
        warn(format!("warning: group `{name}` has not been set, so it has no quota and a weight of 1"));
    }
    // The limit grows with the hosts, which a pool starts only for tasks that wait.
    if client.call(GetRoster {}).await?.hosts.iter().any(|host| !host.pools.is_empty()) {
        let quota = own.and_then(|group| group.set).unwrap_or_default();
        let all = Resources::UNLIMITED;
        return Ok(Resources { cpus: quota.cpus.unwrap_or(all.cpus), mem: quota.mem.unwrap_or(all.mem), ..all });
    }
    Ok(own.map_or(unpromised, |group| group.limit))
}

/// Refuses a step that must be regular and could need more than `limit`, since it would wait for ever.
pub fn admit(spec: &JobSpec, limit: Resources) -> Result<()> {
    let most = |step: &Step| step.needs(MemTier(u8::MAX)).amount.times(step.host_count().into());
    match spec.steps.iter().find(|step| step.class == Some(Class::Regular) && !limit.covers(most(step))) {
        None => Ok(()),
        Some(step) => Err(usage(format!(
            "step `{}` must be regular{}, and needs {}{}, but on the present hosts group `{}` may use only {} for that. See \
 `apollo group list`, or pass --wait-for-hosts to queue it anyway",
            step.name,
            match step.once {
                true => " since it has `once`",
                false if step.hosts > 1 => " since it has several hosts",
                false => "",
            },
            if step.mem.len() > 1 { "up to " } else { "" },
            most(step),
            spec.group(),
            describe::limit(limit),
        ))),
    }
}
