//! Keeps the store and the logs within the disk budget, and drops what belongs to jobs that the ledger has pruned.
//! It drops nothing without the ledger's word that the job is over.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apollo_shared::ids::{JobId, JobKey};
use apollo_shared::matrix::Disk;
use apollo_shared::resources::Bytes;
use apollo_shared::rpc::{LedgerRequest, Refusal, Reply, Stage};
use apollo_shared::time::{Micros, Moment};
use apollo_shared::transport::until_beat;

use super::Host;
use super::transfer::blocking;
use crate::node::Input;

/// The more jobs there are to ask after, and hosts that ask, the less often.
const SWEEP_GAP: Duration = Duration::from_secs(4);
const SWEEP_GAP_PER_JOB: Duration = Duration::from_millis(10);
const SWEEP_GAP_PER_HOST: Duration = Duration::from_millis(5);
const ASKED_AT_ONCE: usize = 4_096;
/// A submit that got no answer may take effect, or be repeated, for this long.
const SUBMIT_TIME: Duration = Duration::from_secs(60);
/// For `run` to copy the results of a job that has just ended.
const COPYING_TIME: Micros = Micros::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Holding {
    Files(JobKey),
    Logs(JobId),
}

pub(super) async fn run(host: Arc<Host>) {
    let logs = host.home.logs();
    for (job, size) in blocking(move || Ok(measure_logs(&logs))).await.unwrap_or_default() {
        *host.executor.logged.lock().entry(job).or_default() += size;
    }
    let (mut stages, mut told, mut swept) = (BTreeMap::new(), None, Instant::now());
    loop {
        let sizes = sizes(&host);
        let is_live = |holding: &Holding| !matches!(stages.get(holding), Some(Stage::Settled { .. }));
        let disk = Disk {
            budget: host.store.budget(),
            used: sum(sizes.values()),
            live: sum(sizes.iter().filter(|(holding, _)| is_live(holding)).map(|(_, size)| size)),
        };
        if told.replace(disk) != Some(disk) {
            host.node.tell(Input::Disk(disk)).await;
        }
        let gap = SWEEP_GAP + SWEEP_GAP_PER_JOB * sizes.len() as u32 + SWEEP_GAP_PER_HOST * host.peers.count() as u32;
        if swept.elapsed() >= if disk.used > disk.budget || disk.is_pressed() { gap / 8 } else { gap } {
            match sweep(&host, &sizes, &stages).await {
                Ok(found) => stages = found,
                Err(error) => tracing::debug!(%error, "cannot tell what may be dropped"),
            }
            swept = Instant::now();
        }
        tokio::time::sleep(until_beat()).await;
    }
}

fn sum<'a>(sizes: impl Iterator<Item = &'a Bytes>) -> Bytes {
    sizes.fold(Bytes::ZERO, |sum, &size| sum + size)
}

fn sizes(host: &Host) -> BTreeMap<Holding, Bytes> {
    let files = host.store.usage().into_iter().map(|(job, size)| (Holding::Files(job), size));
    files.chain(host.executor.logged.lock().iter().map(|(&job, &size)| (Holding::Logs(job), size))).collect()
}

fn size(host: &Host, holding: Holding) -> Bytes {
    match holding {
        Holding::Files(key) => host.store.usage_of(key),
        Holding::Logs(job) => host.executor.logged.lock().get(&job).copied().unwrap_or_default(),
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

async fn sweep(
    host: &Arc<Host>,
    sizes: &BTreeMap<Holding, Bytes>,
    before: &BTreeMap<Holding, Stage>,
) -> Result<BTreeMap<Holding, Stage>, Refusal> {
    // A submit may reach the ledger just after its answer, so this is asked both before and after.
    let may_be_submitted =
        |host: &Host, holding| matches!(holding, Holding::Files(key) if host.store.may_be_submitted(key, SUBMIT_TIME));
    let known: BTreeSet<_> =
        before.iter().filter(|(_, stage)| **stage != Stage::Unknown).map(|(&holding, _)| holding).collect();
    let (new, asking) =
        (Vec::from_iter(sizes.keys().copied().filter(|holding| !known.contains(holding))), host.clone());
    let spared: BTreeSet<_> =
        blocking(move || Ok(new.into_iter().filter(|&holding| may_be_submitted(&asking, holding)).collect())).await?;
    let mut stages = BTreeMap::new();
    for asked in Vec::from_iter(sizes.keys().copied()).chunks(ASKED_AT_ONCE) {
        let (mut keys, mut ids) = (Vec::new(), Vec::new());
        asked.iter().for_each(|&holding| match holding {
            Holding::Files(key) => keys.push(key),
            Holding::Logs(id) => ids.push(id),
        });
        let Reply::Stages(found) = host.ledger.call_through_relay(LedgerRequest::Stages(keys, ids)).await? else {
            return Err(Refusal::unexpected());
        };
        stages.extend(asked.iter().copied().zip(found));
    }
    let news: Vec<_> = stages
        .iter()
        .filter(|&(holding, stage)| *stage == Stage::Unknown || before.get(holding) != Some(stage))
        .map(|(&holding, &stage)| (holding, stage))
        .collect();
    let (host, now) = (host.clone(), host.now().await?);
    blocking(move || {
        for (holding, stage) in news {
            match (holding, stage) {
                (_, Stage::Unknown)
                    if spared.contains(&holding) || (!known.contains(&holding) && may_be_submitted(&host, holding)) => {
                }
                (_, Stage::Unknown) => drop_all(&host, holding),
                // Its manager may not have reached this host to say so.
                (Holding::Files(key), Stage::Settled { is_complete, .. }) => host.store.close(key, is_complete),
                _ => {}
            }
        }
        evict(&host, &stages, now);
        Ok(stages)
    })
    .await
}

fn drop_all(host: &Host, holding: Holding) {
    match holding {
        Holding::Files(key) => host.store.drop_job(key),
        Holding::Logs(job) => {
            host.executor.logged.lock().remove(&job);
            let _ = fs::remove_dir_all(host.home.logs().join(job.to_string()));
        }
    }
}

fn evict(host: &Host, stages: &BTreeMap<Holding, Stage>, now: Moment) {
    let mut used = sum(sizes(host).values());
    for (holding, job, with_results) in eviction_order(stages, now) {
        if used <= host.store.budget() {
            return;
        }
        let before = size(host, holding);
        match holding {
            Holding::Files(key) if !with_results => host.store.close(key, true),
            _ => drop_all(host, holding),
        }
        let freed = before - size(host, holding);
        used = used - freed;
        if freed > Bytes::ZERO {
            let what = match holding {
                Holding::Logs(_) => "logs",
                Holding::Files(_) if with_results => "results",
                Holding::Files(_) => "files that were kept for a retry",
            };
            tracing::warn!(%job, budget = %host.store.budget(), "over the disk budget, so dropped a job's {what}");
        }
    }
}

/// First what only a retry would need, and then logs and results. Within each, the job that ended first.
fn eviction_order(stages: &BTreeMap<Holding, Stage>, now: Moment) -> Vec<(Holding, JobId, bool)> {
    let mut order = Vec::new();
    for (&holding, &stage) in stages {
        if let Stage::Settled { job, at, is_complete } = stage {
            order.extend((!is_complete && matches!(holding, Holding::Files(_))).then_some((false, at, job, holding)));
            order.extend((now - at >= COPYING_TIME).then_some((true, at, job, holding)));
        }
    }
    order.sort_unstable();
    order.into_iter().map(|(with_results, _, job, holding)| (holding, job, with_results)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_go_last_and_oldest_first_and_a_live_or_just_ended_job_keeps_them() {
        let at = |secs| Moment(0) + Micros::from_secs(secs);
        let settled = |job, secs, is_complete| Stage::Settled { job: JobId(job), at: at(secs), is_complete };
        let stages =
            [Stage::Live(JobId(0)), settled(1, 20, false), settled(2, 10, true), settled(3, 990, true), Stage::Unknown];
        let stages = (0..).map(|key| Holding::Files(JobKey(key))).zip(stages).collect();
        let order = eviction_order(&stages, at(1_000)).into_iter().map(|(_, job, with_results)| (job.0, with_results));
        assert_eq!(order.collect::<Vec<_>>(), [(1, false), (2, true), (1, true)]);
    }
}
