//! The cluster's pools, each with what its own host says of it.

use anyhow::Result;
use apollo_shared::model::resources::{Bytes, Resources};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::HostRecord;
use apollo_shared::wire::client::rpc::{GetPoolStatus, GetRoster};

use crate::client::Client;
use crate::output::json::{self, Cpus, Millis};

/// Asks the ledger, so it shows a pool that has only just been added.
pub async fn list(client: &mut Client) -> Result<Vec<json::Pool>> {
    let roster = client.call(GetRoster {}).await?.hosts;
    list_among(client, roster).await
}

/// Goes by what the daemon has heard, which spares the ledger.
pub async fn list_as_heard(client: &mut Client) -> Result<Vec<json::Pool>> {
    let roster = client.hosts_in_brief().await?.into_iter().map(|status| status.host).collect();
    list_among(client, roster).await
}

async fn list_among(client: &mut Client, roster: Vec<HostRecord>) -> Result<Vec<json::Pool>> {
    let mut pools = Vec::new();
    let all = Vec::from_iter(roster.iter().flat_map(|owner| owner.pools.iter().map(move |pool| (owner, pool))));
    for (owner, pool) in all {
        let (settings, name) = (&pool.settings, &owner.profile.name);
        let status = match owner.is_gone() {
            true => None,
            false => client.call(GetPoolStatus { pool: settings.id }).await.ok().map(Option::unwrap_or_default),
        };
        let down = || format!("its host `{name}` is down, so it asks for no allocations");
        let trouble = status.as_ref().map_or_else(|| Some(down()), |status| status.trouble.clone());
        let members = roster.iter().filter(|host| host.profile.allocation().is_some_and(|(id, _)| id == settings.id));
        let (status, sample) = (status.unwrap_or_default(), pool.sample.as_ref());
        let span: Option<Micros> = sample.and_then(|sample| sample.temporary.as_ref()?.span);
        pools.push(json::Pool {
            name: settings.name.clone(),
            host: name.clone(),
            max: settings.most,
            idle_ms: Millis(settings.idle),
            labels: settings.labels.clone(),
            sbatch_flags: settings.flags.clone(),
            hosts: members.filter(|host| !host.is_gone()).map(|host| host.profile.name.clone()).collect(),
            starting: status.starting,
            queued: status.queued,
            queued_for: status.queued_for,
            wanted: status.wanted,
            host_cpus: sample.map(|sample| Cpus(sample.capacity.cpus)),
            host_mem_bytes: sample.map(|sample| sample.capacity.mem.0),
            host_time_ms: span.map(Millis),
            trouble,
            retry_in_ms: status.retry_in.map(Millis),
        });
    }
    Ok(pools)
}

/// A sentence on what a pool is doing for tasks that wait, or why it does nothing.
pub fn describe(pool: &json::Pool) -> Option<String> {
    let name = &pool.name;
    Some(match (&pool.trouble, pool.retry_in_ms, &pool.queued_for) {
        (Some(trouble), Some(Millis(left)), _) => format!("Pool {name} tries again in {left}: {trouble}."),
        (Some(trouble), None, _) => format!("Pool {name} has had trouble: {trouble}."),
        (None, _, Some(reason)) => format!("Pool {name} waits in Slurm's queue, whose reason is {reason}."),
        _ if pool.queued + pool.starting > 0 => {
            format!("Pool {name} has asked for {} more.", pool.queued + pool.starting)
        }
        _ if pool.wanted > 0 && pool.hosts.len() as u32 >= pool.max => {
            format!("Pool {name} is at its --max of {}.", pool.max)
        }
        _ => return None,
    })
}

/// A sentence on what a pool's hosts are like, for a task that it asks no host for.
pub fn describe_hosts(pool: &json::Pool) -> Option<String> {
    let size = Resources::new(pool.host_cpus?.0, Bytes(pool.host_mem_bytes?));
    let time = pool.host_time_ms.map_or(String::new(), |Millis(time)| format!(", and stay {time}"));
    Some(format!("Pool {} asks for no host that the task would not fit: its hosts have {size}{time}.", pool.name))
}
