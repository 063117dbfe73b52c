//! Makes forecasts while this host leads the ledger, and answers requests for them.
//!
//! One task makes them all, for every job at once. It rests between rounds in proportion to what a round costs: briefly
//! while someone is asking, and for much longer while its forecasts are made only to be scored.

use std::sync::Arc;
use std::time::{Duration, Instant};

use apollo_job_manager::forecast::Forecasts;
use apollo_shared::model::ids::{HostId, JobId};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Command, JobRecord};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::rpc::{Call, GetGroups, GetJob, GetOutlines, GetSubmission, ListActiveJobs, Refusal};
use apollo_shared::wire::forecast::{Forecast, Outline, Timetable};
use rustc_hash::FxHashMap;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Host;
use crate::ledger::leader::forecaster::Forecaster;
use crate::node::Node;
use crate::store::blocking;

/// After a round, the next begins no sooner than this many times its cost: if someone waits for it, if someone has asked
/// and been given an older one, and otherwise.
const URGENT_REST: u32 = 2;
const ASKED_REST: u32 = 20;
const IDLE_REST: u32 = 100;
/// A forecast that is younger than this is good enough for anyone.
const FRESH: Duration = Duration::from_millis(100);
/// A new job is forecast after this long unless someone asks, so that a single short command meets no forecast at all.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(30)];
/// Whoever could have an older forecast waits at most this long for a new one.
const BRIEF: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(2);
/// A new leader's first round waits only this long for the last leader's managers, since that host has most likely died.
const LAST_LEADERS_PATIENCE: Duration = Duration::from_millis(100);
const CHEAP: Duration = Duration::from_millis(2);
/// What a round costs beside its plays: in all, for each host that is asked, each job, and each item of an outline.
const COSTS: [Micros; 4] = [Micros(500), Micros(100), Micros(10), Micros(1)];
const MOST_SUBMISSIONS: usize = 1_024;
const MOST_SCORED: usize = 1_024;

#[derive(Clone)]
struct Round {
    began: Instant,
    ended: Instant,
    cost: Duration,
    /// `None` if the round failed.
    forecasts: Option<Arc<Forecasts>>,
}

#[derive(Default)]
pub(super) struct Forecasting {
    latest: watch::Sender<Option<Round>>,
    wanted: Notify,
    /// When a forecast was last asked for by someone who could do without.
    last_optional: parking_lot::Mutex<Option<Instant>>,
    /// Jobs that have not been submitted are tried one at a time.
    trial: Mutex<()>,
}

impl Forecasting {
    /// The newest forecasts. It waits for new ones if those are old or lack one of `jobs`, unless they would take too long.
    async fn latest(&self, jobs: &[JobId], is_optional: bool) -> Option<Arc<Forecasts>> {
        let (asked, mut rounds) = (Instant::now(), self.latest.subscribe());
        let last = rounds.borrow().clone();
        let has_all = |forecasts: &Arc<Forecasts>| jobs.iter().all(|&job| forecasts.of(job).is_some());
        let is_whole = !jobs.is_empty() && last.as_ref().and_then(|last| last.forecasts.as_ref()).is_some_and(has_all);
        let (age, cost) = last.map_or((Duration::MAX, Duration::ZERO), |last| (last.ended.elapsed(), last.cost));
        let patience = if is_whole { BRIEF } else { PATIENCE };
        let will_come = (cost * URGENT_REST).saturating_sub(age) + cost <= patience;
        let is_in_burst = |last: Instant| cost > CHEAP && asked - last < cost * ASKED_REST;
        let can_go_without = is_optional && self.last_optional.lock().replace(asked).is_some_and(is_in_burst);
        let is_urgent = !is_whole && will_come && !can_go_without;
        if age > FRESH.max(cost * ASKED_REST) || is_urgent {
            self.wanted.notify_one();
            let is_new = |round: &Option<Round>| round.as_ref().is_some_and(|round| round.began >= asked);
            let _ = timeout(if will_come { patience } else { Duration::ZERO }, rounds.wait_for(is_new)).await;
        }
        rounds.borrow().as_ref()?.forecasts.clone()
    }

    pub async fn of(&self, jobs: &[JobId], is_optional: bool) -> Vec<Forecast> {
        let Some(forecasts) = self.latest(jobs, is_optional).await else { return Vec::new() };
        jobs.iter().filter_map(|&job| forecasts.of(job)).collect()
    }

    pub async fn timetable(&self, job: JobId) -> Option<Timetable> {
        let forecasts = self.latest(&[job], false).await?;
        blocking(move || Ok(forecasts.timetable(job))).await.ok()?
    }

    pub async fn try_outline(&self, outline: Arc<Outline>, after: Vec<JobId>) -> Option<Timetable> {
        let (_turn, mut facts) = (self.trial.lock().await, self.latest(&[], false).await?.facts().clone());
        let job = outline.job;
        facts.jobs.push((outline, after));
        blocking(move || Ok(Forecasts::new(facts).timetable(job))).await.ok()?
    }
}

/// Answers a request for forecasts with `answer` if this host leads, and else passes it on as `forwarded`. Forecasts are
/// never worth an error, so the reply is the empty one if the leader does not answer.
pub(super) async fn ask_leader<R: Call<Reply: Default>>(
    host: &Host,
    forwarded: Option<R>,
    answer: impl Future<Output = R::Reply>,
) -> R::Reply {
    match (host.ledger.leader(), forwarded) {
        (Some(leader), _) if leader == host.identity.host.id => answer.await,
        (Some(leader), Some(request)) if may_answer(host, leader).await => {
            timeout(PATIENCE * 4, host.peers.call(leader, request)).await.ok().and_then(Result::ok).unwrap_or_default()
        }
        _ => R::Reply::default(),
    }
}

async fn may_answer(host: &Host, other: HostId) -> bool {
    host.node.ask(move |node, now| node.view().may_answer(now, other)).await.unwrap_or(false)
}

pub(super) async fn run(host: Arc<Host>) {
    let (Forecasting { latest, wanted, .. }, mut forecaster) = (&host.forecasting, Forecaster::default());
    // How long until the next round. `None` while there is no job to forecast.
    let (mut pause, mut last_leader) = (Some(PAUSES[0]), None);
    loop {
        let (since, cost) = latest.borrow().as_ref().map_or((Instant::now(), Duration::ZERO), |it| (it.ended, it.cost));
        let rest = |times: u32| tokio::time::sleep_until((since + cost * times).into());
        let unasked = async {
            tokio::select! {
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
                () = host.ledger.job_assigned() => sleep(FIRST_PAUSE).await,
                () = host.ledger.leader_changed() => sleep(PAUSES[0]).await,
            }
            rest(IDLE_REST).await
        };
        tokio::select! {
            () = wanted.notified() => rest(URGENT_REST).await,
            () = unasked => {}
        }
        let leader = host.ledger.leader();
        if leader != Some(host.identity.host.id) {
            (forecaster, pause, last_leader) = (Forecaster::default(), None, leader.or(last_leader));
            latest.send_replace(None);
            continue;
        }
        let (began, made) = (Instant::now(), round(&host, &mut forecaster, last_leader).await);
        last_leader = last_leader.filter(|_| made.is_err());
        let (forecasts, cost, next) = match made {
            Ok((forecasts, cost, next)) => (Some(forecasts), cost.into(), next.map(Duration::from)),
            Err(_) => (None, Duration::ZERO, Some(PATIENCE)),
        };
        pause = next.map(|next| next.clamp(PAUSES[0], PAUSES[1]));
        latest.send_replace(Some(Round { began, ended: Instant::now(), cost, forecasts }));
    }
}

/// Gives the forecasts, what they have cost, and how long to pause if there are jobs.
async fn round(
    host: &Arc<Host>,
    forecaster: &mut Forecaster,
    last_leader: Option<HostId>,
) -> Result<(Arc<Forecasts>, Micros, Option<Micros>), Refusal> {
    let mut active = host.ledger.call(ListActiveJobs { since: Moment(u64::MAX) }).await?;
    score(host, forecaster, &active).await?;
    // Nothing tells when a job will be released, nor so when those after it will start.
    let (asked_at, mut held) = (host.node.now().await?, std::collections::BTreeSet::new());
    active.sort_unstable_by_key(|job| job.id);
    active.retain(|job| {
        let waits = job.hold.applies(asked_at) || job.after.iter().any(|other| held.contains(other));
        held.extend(waits.then_some(job.id));
        !waits
    });
    let (groups, managers) = (host.ledger.call(GetGroups {}).await?, Forecaster::managers(&active));
    let (now, hosts) = host.node.ask(|node, now| (node.skew().to_cluster(now), node.hosts_to_forecast(now))).await?;
    let published = gather(host, &managers, last_leader).await;
    let mut submissions = Vec::new();
    for job in forecaster.lacking(&active, &published).into_iter().take(MOST_SUBMISSIONS) {
        submissions.extend(host.ledger.call(GetSubmission { job: job.id }).await.ok().map(|it| (job.clone(), it)));
    }
    let counts = [1, managers.len(), active.len(), published.values().map(Outline::size).sum()];
    let making = published.values().fold(Micros::ZERO, |sum, outline| sum + outline.cost).min(PATIENCE.into());
    let gathering = COSTS.into_iter().zip(counts).fold(making, |sum, (each, count)| sum + each * count as u64);
    let (mut own, pause) = (std::mem::take(forecaster), (!active.is_empty()).then(|| Forecaster::pause(now, &active)));
    let forecasts;
    (*forecaster, forecasts) = blocking(move || {
        submissions.into_iter().for_each(|(job, submission)| own.on_submission(&job, submission, &hosts));
        let forecasts = Forecasts::new(own.facts(now, &active, published, hosts, groups));
        own.remember(&active, &forecasts);
        Ok((own, forecasts))
    })
    .await?;
    let cost = gathering + forecasts.cost();
    Ok((Arc::new(forecasts), cost, pause))
}

/// The outlines that these hosts' managers give in time.
async fn gather(host: &Arc<Host>, managers: &[HostId], last_leader: Option<HostId>) -> FxHashMap<JobId, Outline> {
    let ask = |&manager: &HostId| {
        let host = host.clone();
        timeout(if last_leader == Some(manager) { LAST_LEADERS_PATIENCE } else { PATIENCE / 2 }, async move {
            let here = host.identity.host.id;
            if manager == here {
                return host.node.ask(Node::outlines).await.ok();
            }
            let first_step = move |node: &mut Node, now| {
                let may_answer = |&other: &HostId| node.view().may_answer(now, other);
                let gateway = node.gateways(manager).into_iter().find(may_answer).filter(|&gateway| gateway != here);
                may_answer(&manager).then_some(gateway)
            };
            let ask = |other| host.peers.call(other, GetOutlines { host: manager });
            if let Some(gateway) = host.node.ask(first_step).await.ok()??
                && let Ok(Ok(outlines)) = timeout(PATIENCE / 4, ask(gateway)).await
            {
                return Some(outlines);
            }
            ask(manager).await.ok()
        })
    };
    let answers = JoinSet::from_iter(managers.iter().map(ask)).join_all().await;
    answers.into_iter().flatten().flatten().flatten().map(|outline| (outline.job, outline)).collect()
}

/// Has the ledger keep what was forecast of the jobs that have ended since the last round.
async fn score(host: &Host, forecaster: &mut Forecaster, active: &[JobRecord]) -> Result<(), Refusal> {
    let mut scored = Vec::new();
    for job in forecaster.ended(active).into_iter().take(MOST_SCORED) {
        let record = match host.ledger.call(GetJob { job }).await {
            Err(Refusal::Invalid(_)) => None,
            record => Some(record?),
        };
        scored.extend(forecaster.on_ended(job, record.as_ref()).map(|forecasts| (job, forecasts)));
    }
    if !scored.is_empty() {
        host.ledger.propose(Command::Forecasts(scored)).await?;
    }
    Ok(())
}
