//! The garbage collector. It keeps the store and the logs within the disk budget, makes room on a full disk, and drops
//! what belongs to jobs that the ledger has pruned. What goes first is decided in [`eviction`].

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apollo_shared::model::ids::JobId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::until_beat;
use apollo_shared::wire::client::rpc::{GetStages, JobStage, Refusal};
use tokio::sync::mpsc;

use super::transfer::RoomRequest;
use crate::daemon::Host;
use crate::node::Input;
use crate::node::eviction::{self, Droppable, EvictionOrder, Sizes, Stages, Stored};
use crate::store::blocking;

const ASKED_AT_ONCE: usize = 4_096;
/// A submit that got no answer may take effect, or be repeated, for this long.
const SUBMIT_TIME: Duration = Duration::from_secs(60);
/// An environment is not dropped between one task and the next.
const SOFTWARE_IDLE: Duration = Duration::from_secs(5);
pub(crate) const MOST_ROOM_REQUESTS: usize = 64;

pub(crate) async fn run(host: Arc<Host>, mut requests: mpsc::Receiver<RoomRequest>) {
    let logs = host.home.logs();
    for (job, size) in blocking(move || Ok(measure_logs(&logs))).await.unwrap_or_default() {
        *host.processes.logged.lock().entry(job).or_default() += size;
    }
    let (mut stages, mut told, mut swept) = (Stages::new(), None, Instant::now());
    // `left` is the use that the last sweep found.
    let (mut asked, mut left) = (Vec::<RoomRequest>::new(), Bytes::ZERO);
    loop {
        let sizes = sizes(&host);
        let mut disk = eviction::usage(host.store.budget(), &sizes, &stages);
        disk.used += host.processes.shelf.usage();
        if told.replace(disk) != Some(disk) {
            host.node.tell(Input::Disk(disk)).await;
        }
        let gap = eviction::sweep_gap(disk, left, &sizes, host.peers.count());
        if !asked.is_empty() || swept.elapsed() >= Duration::from(gap) {
            let (wanted, _waiting): (Vec<_>, Vec<_>) = asked.drain(..).map(|asked| (asked.free, asked.done)).unzip();
            match sweep(&host, &sizes, &stages, wanted).await {
                Ok(found) => stages = found,
                Err(error) => tracing::debug!(%error, "cannot tell what may be dropped"),
            }
            (swept, left) = (Instant::now(), disk.used);
        }
        let _ = tokio::time::timeout(until_beat(), requests.recv_many(&mut asked, MOST_ROOM_REQUESTS)).await;
    }
}

fn sizes(host: &Host) -> Sizes {
    let files = host.store.usage().into_iter().map(|(job, size)| (Stored::Files(job), size));
    let cache = host.store.cache_usage().into_iter().map(|(job, size)| (Stored::Cache(job), size));
    files
        .chain(cache)
        .chain(host.processes.logged.lock().iter().map(|(&job, &size)| (Stored::Logs(job), size)))
        .collect()
}

fn size(host: &Host, stored: Stored) -> Bytes {
    match stored {
        Stored::Files(key) => host.store.usage_of(key),
        Stored::Cache(key) => host.store.cache_usage_of(key),
        Stored::Logs(job) => host.processes.logged.lock().get(&job).copied().unwrap_or_default(),
    }
}

fn measure_logs(logs: &Path) -> Vec<(JobId, Bytes)> {
    let list = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let measure = |folder: fs::DirEntry| {
        let size = list(&folder.path()).filter_map(|log| log.metadata().ok()).map(|meta| meta.len()).sum();
        Some((JobId(folder.file_name().to_str()?.parse().ok()?), Bytes(size)))
    };
    list(logs).filter_map(measure).collect()
}

/// Asks the ledger how far these jobs have come. All files must be listed before all logs.
pub(crate) async fn stages(host: &Host, stored: &[Stored], may_use_relay: bool) -> Result<Stages, Refusal> {
    let mut stages = Stages::new();
    for asked in stored.chunks(ASKED_AT_ONCE) {
        let (mut keys, mut jobs) = (Vec::new(), Vec::new());
        asked.iter().for_each(|&stored| match stored {
            Stored::Files(key) | Stored::Cache(key) => keys.push(key),
            Stored::Logs(job) => jobs.push(job),
        });
        let request = GetStages { keys, jobs };
        let found = if may_use_relay {
            host.ledger.call_through_relay(request).await?
        } else {
            host.ledger.call(request).await?
        };
        stages.extend(asked.iter().copied().zip(found));
    }
    Ok(stages)
}

async fn sweep(host: &Arc<Host>, sizes: &Sizes, before: &Stages, wanted: Vec<Bytes>) -> Result<Stages, Refusal> {
    // A submit may reach the ledger just after the ledger has said that it knows no such job, so this is asked both
    // before and after.
    let may_be_submitted =
        |host: &Host, stored| matches!(stored, Stored::Files(key) if host.store.may_be_submitted(key, SUBMIT_TIME));
    let known: BTreeSet<_> =
        before.iter().filter(|(_, stage)| **stage != JobStage::Unknown).map(|(&stored, _)| stored).collect();
    let (new, asking) = (Vec::from_iter(sizes.keys().copied().filter(|stored| !known.contains(stored))), host.clone());
    let spared: BTreeSet<_> =
        blocking(move || Ok(new.into_iter().filter(|&stored| may_be_submitted(&asking, stored)).collect())).await?;
    let stages = stages(host, &Vec::from_iter(sizes.keys().copied()), true).await?;
    let mut news = stages.clone();
    news.retain(|stored, stage| *stage == JobStage::Unknown || before.get(stored) != Some(&*stage));
    let (host, now) = (host.clone(), host.node.now().await?);
    blocking(move || {
        for (stored, stage) in news {
            match (stored, stage) {
                (_, JobStage::Unknown)
                    if spared.contains(&stored) || (!known.contains(&stored) && may_be_submitted(&host, stored)) => {}
                (_, JobStage::Unknown) => drop_all(&host, stored),
                // The job's manager may not have reached this host to say that the job is over.
                (Stored::Files(key), JobStage::Settled { is_complete, .. }) => host.store.close(key, is_complete),
                _ => {}
            }
        }
        let order = EvictionOrder::new(now, &stages);
        let over_budget = |job, what| evict(&host, job, what, "over the disk budget");
        let (budget, sizes, shelf) = (host.store.budget(), self::sizes(&host), &host.processes.shelf);
        while eviction::is_software_in_the_way(budget, &sizes, shelf.usage()) && shelf.drop_one(SOFTWARE_IDLE) {}
        order.keep_to_budget(budget - shelf.usage(), &sizes, over_budget);
        make_room(&host, &order, &wanted);
        Ok(stages)
    })
    .await
}

fn drop_all(host: &Host, stored: Stored) {
    match stored {
        Stored::Files(key) => host.store.drop_job(key),
        Stored::Cache(key) => host.store.drop_cache(key),
        Stored::Logs(job) => {
            host.processes.logged.lock().remove(&job);
            let _ = fs::remove_dir_all(host.home.logs().join(job.to_string()));
        }
    }
}

/// Drops something of a job, and logs why. Gives the bytes that were freed.
fn evict(host: &Host, job: JobId, what: Droppable, why: &str) -> Bytes {
    let (stored, name) = match what {
        Droppable::Cache(key) => (Stored::Cache(key), "cached files"),
        Droppable::Leftovers(key) => (Stored::Files(key), "files that were kept for a retry"),
        Droppable::Results(key) => (Stored::Files(key), "results, which had been fetched"),
        Droppable::Logs => (Stored::Logs(job), "logs"),
    };
    let before = size(host, stored);
    match what {
        Droppable::Leftovers(key) => {
            host.store.close(key, true);
            host.store.drop_cache(key);
        }
        Droppable::Cache(_) | Droppable::Results(_) | Droppable::Logs => drop_all(host, stored),
    }
    let freed = before - size(host, stored);
    if matches!(what, Droppable::Cache(_)) {
        tracing::debug!(%job, "{why}, so dropped a job's {name}");
    } else if freed > Bytes::ZERO {
        tracing::warn!(%job, budget = %host.store.budget(), "{why}, so dropped a job's {name}");
    }
    freed
}

/// Drops files until the file system has its reserve free, and the most that is `wanted` and can be had. The cache also
/// goes while it takes more than is free.
fn make_room(host: &Host, order: &EvictionOrder, wanted: &[Bytes]) {
    let mut cached = host.store.cache_usage().into_values().fold(Bytes::ZERO, |sum, size| sum + size);
    for (job, what) in order.files().filter(|(_, what)| matches!(what, Droppable::Cache(_))) {
        if cached <= host.store.space().free {
            break;
        }
        cached = cached - evict(host, job, what, "the disk is filling up");
    }
    let space = host.store.space();
    if wanted.iter().chain([&space.reserve]).all(|&goal| goal <= space.free) {
        return;
    }
    host.store.drop_spares();
    let most = wanted.iter().copied().fold(space.reserve, Bytes::max);
    while host.store.space().free < most && host.processes.shelf.drop_one(SOFTWARE_IDLE) {}
    let goal = order.reachable_goal(host.store.space().free, &sizes(host), wanted).max(space.reserve);
    for (job, what) in order.files().take_while(|_| host.store.space().free < goal) {
        evict(host, job, what, "the disk is full");
    }
}
