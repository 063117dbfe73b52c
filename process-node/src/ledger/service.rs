//! The ledger as the rest of the daemon sees it. Requests go to whichever host leads, and are repeated until one does.
//! Every daemon has a [`Replica`], which stays empty until a leader makes it a voter or a learner.

mod feed;
mod gateway;
mod raft_calls;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use apollo_shared::model::ids::{HostId, VoterId};
use apollo_shared::stored::record::{Command, HostRecord, JobRecord, Verdict};
use apollo_shared::stored::spec::Segment;
use apollo_shared::transport::Channel;
use apollo_shared::wire::client::rpc::{
    Backup, Call, DataStream, GetRetention, LedgerRequest, LedgerStatus, ListSegments, Propose, Refusal, RenewLeases,
    RenewPacked, Request, Response,
};
use apollo_shared::wire::peer::lease::{Grant, Renewal};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub(crate) use self::feed::Passing;
use super::context::{LedgerContext, MOST_PROBED, PROBE_TIME, probe_all};
use super::disk::{self, Damaged};
use super::packing::{LEAST_RENEWALS, pack, unpack};
use super::replica::Replica;
use crate::clock::Clock;
use crate::net::peers::Peers;
use crate::net::stream::relay;
use crate::store::home::{Home, Membership};

/// How long a request waits for a leader: several times what an election takes on sound disks.
const PATIENCE: Duration = Duration::from_secs(8);
const RETRY_GAP: Duration = Duration::from_millis(50);
/// A leader that takes longer than this to answer a renewal may be dead, so the search for another begins.
const RENEWAL_TIME: Duration = Duration::from_millis(500);
const PROBE_GAP_PER_HOST: Duration = Duration::from_micros(100);
/// The non-voters that are probed stay the same for this long, since each one costs a connection.
const REDRAW_GAP: Duration = Duration::from_secs(10);
const REOPEN_GAP: Duration = Duration::from_millis(500);
/// A leader's replica resumes its old term when it is reopened, so a failed one stays closed until another is elected.
const LEADER_REOPEN_GAP: Duration = Duration::from_secs(3);
/// After its replica has failed, a host does not offer to be a voter for this long.
const FAILURE_MEMORY: Duration = Duration::from_secs(10);

pub(crate) struct Ledger {
    context: Arc<LedgerContext>,
    /// `None` while the replica cannot be opened, as on a full disk.
    replica: watch::Sender<Option<Arc<Replica>>>,
    /// When the replica last stopped, and why.
    failure: Mutex<Option<(Instant, String)>>,
    seek: Notify,
    passed_on: watch::Sender<Passing>,
    /// The relay that this host's feed comes through, if any.
    relay: Mutex<Option<HostId>>,
    /// This host's gateways, each with the time from which it may be tried.
    gateways: Mutex<Vec<(HostId, Instant)>>,
    is_closed: watch::Sender<bool>,
}

impl Ledger {
    /// Also returns a warning for the user, if this host's replica was damaged.
    pub async fn open(
        home: &Home,
        host: &HostRecord,
        membership: &Membership,
        is_new: bool,
        clock: Clock,
        peers: Arc<Peers>,
    ) -> Result<(Arc<Self>, Option<String>)> {
        let context = LedgerContext {
            here: host.id,
            name: host.profile.name.clone(),
            path: home.ledger(),
            token: membership.token.clone(),
            scratch: home.work(),
            clock,
            peers,
            leader: watch::Sender::new(None),
            voters: watch::Sender::new(membership.voters.clone()),
            assigned: Notify::new(),
        };
        let ledger = Arc::new(Self {
            context: Arc::new(context),
            replica: watch::Sender::new(None),
            failure: Mutex::default(),
            seek: Notify::new(),
            passed_on: watch::Sender::default(),
            relay: Mutex::default(),
            gateways: Mutex::default(),
            is_closed: watch::Sender::new(false),
        });
        let (replica, damage) = ledger.open_replica(is_new).await?;
        ledger.replica.send_replace(Some(replica));
        tokio::spawn(ledger.clone().keep_open());
        tokio::spawn(ledger.clone().seek_leaders());
        Ok((ledger, damage))
    }

    /// A damaged replica is replaced by an empty one with a new voter id, but only if another host could have the records.
    async fn open_replica(&self, may_be_new: bool) -> Result<(Arc<Replica>, Option<String>)> {
        let LedgerContext { path, here, peers, voters, .. } = &*self.context;
        let error = match Replica::open(&self.context, may_be_new).await {
            Err(error) if error.is::<Damaged>() => format!("the ledger {} is {error}", path.display()),
            opened => return Ok((opened.with_context(|| format!("cannot open the ledger {}", path.display()))?, None)),
        };
        if peers.known().is_empty() {
            bail!("{error}, and no other host has a copy; put it back, or run `apollo restore FILE` with a backup");
        }
        let remedy = match *voters.borrow() == [*here] {
            true => "it was the only voter's, so run `apollo recover` on the host with the other copy",
            false => "it is repaired from the other hosts' copies",
        };
        let damage = format!("{error}; {remedy}");
        tracing::error!("{damage}");
        disk::set_aside(path, "damaged")?;
        Ok((Replica::open(&self.context, true).await?, Some(damage)))
    }

    /// Runs the replica, and reopens it when it has stopped, as on a full disk, or when a recovery elsewhere outdates it.
    async fn keep_open(self: Arc<Self>) {
        let (mut ledger_generation, mut is_closed) =
            (self.context.peers.ledger_generation(), self.is_closed.subscribe());
        while let Some(replica) = self.replica() {
            let mut running = JoinSet::new();
            running.spawn(replica.clone().run());
            let is_outdated = tokio::select! {
                _ = ledger_generation.wait_for(|&ledger_generation| ledger_generation > replica.ledger_generation) => true,
                Some(ended) = running.join_next() => {
                    let error = ended.unwrap_or_else(|panic| panic.to_string());
                    tracing::error!(error, "this host's copy of the ledger has stopped");
                    *self.failure.lock() = Some((Instant::now(), error));
                    false
                }
                _ = is_closed.wait_for(|&is_closed| is_closed) => false,
            };
            running.shutdown().await;
            replica.close().await;
            self.replica.send_replace(None);
            if is_outdated {
                self.context.leader.send_replace(None);
                if replica.has_records() {
                    tracing::warn!("the ledger has been recovered on another host, so this host's copy is set aside");
                }
                let _ = disk::set_aside(&self.context.path, "old");
            }
            drop(replica);
            let mut failure = String::new();
            if !is_outdated {
                let gap = if self.context.voters.borrow().len() > 1 { LEADER_REOPEN_GAP } else { REOPEN_GAP };
                let _ = timeout(gap, is_closed.wait_for(|&is_closed| is_closed)).await;
            }
            while self.replica().is_none() && !*self.is_closed.borrow() {
                match self.open_replica(is_outdated).await {
                    Ok((replica, _)) => _ = self.replica.send_replace(Some(replica)),
                    Err(error) => {
                        if std::mem::replace(&mut failure, format!("{error:#}")) != failure {
                            tracing::warn!("{failure}");
                        }
                        sleep(REOPEN_GAP).await;
                    }
                }
            }
        }
    }

    pub async fn close(&self) {
        self.is_closed.send_replace(true);
        let _ = timeout(RENEWAL_TIME, self.replica.subscribe().wait_for(Option::is_none)).await;
    }

    fn replica(&self) -> Option<Arc<Replica>> {
        self.replica.borrow().clone()
    }

    fn working_replica(&self) -> Result<Arc<Replica>, Refusal> {
        self.replica().ok_or_else(|| Refusal::Unreachable("this host cannot use its copy of the ledger".into()))
    }

    /// The roster as this host's own replica has it, which may be out of date.
    pub fn stored_hosts(&self) -> Vec<HostRecord> {
        self.replica().and_then(|replica| replica.read_now(|ledger| ledger.hosts()).ok()).unwrap_or_default()
    }

    pub fn leader(&self) -> Option<HostId> {
        *self.context.leader.borrow()
    }

    pub async fn leader_changed(&self) {
        let mut leader = self.context.leader.subscribe();
        let _ = leader.wait_for(Option::is_some).await.map(drop);
        let _ = leader.changed().await;
    }

    /// Returns when a job has been submitted, or has got a new manager, since the last call. Only a voter ever hears of one.
    pub async fn job_assigned(&self) {
        self.context.assigned.notified().await
    }

    pub fn voters(&self) -> watch::Receiver<Vec<HostId>> {
        self.context.voters.subscribe()
    }

    pub fn on_leader(&self, leader: HostId) {
        self.context.set_leader(leader);
    }

    pub fn on_voters(&self, voters: Vec<HostId>) {
        self.context.voters.send_replace(voters);
    }

    pub fn probe(&self) -> LedgerStatus {
        let LedgerContext { peers, voters, .. } = &*self.context;
        let voters = voters.borrow().iter().map(|&voter| (voter, peers.reached_at(voter))).collect();
        LedgerStatus {
            ledger_generation: *peers.ledger_generation().borrow(),
            voters,
            ..self.replica().map(|replica| replica.probe()).unwrap_or_default()
        }
    }

    async fn seek_leaders(self: Arc<Self>) {
        let (LedgerContext { peers, leader, voters, here, .. }, mut rng) =
            (&*self.context, fastrand::Rng::with_seed(self.context.clock.now().0));
        loop {
            self.seek.notified().await;
            let (mut hinted, mut gap, mut others, mut drawn) =
                (Vec::new(), RETRY_GAP / 10, Vec::new(), None::<Instant>);
            // Every host may be probing at once, so the gap grows with the cluster.
            let longest_gap = (PROBE_TIME / 2).max(PROBE_GAP_PER_HOST * peers.count() as u32);
            'seeking: while !self.probe().leads {
                if others.len() < MOST_PROBED || drawn.is_none_or(|at| at.elapsed() >= REDRAW_GAP) {
                    (others, drawn) = (peers.known(), Some(Instant::now()));
                    rng.shuffle(&mut others);
                }
                let mut asked: BTreeSet<_> = voters.borrow().iter().copied().chain(hinted.drain(..)).collect();
                asked.extend(others.iter().take(MOST_PROBED.saturating_sub(asked.len())));
                let mut probes = probe_all(peers, asked.into_iter().filter(|host| host != here));
                while let Some(answer) = probes.join_next().await {
                    let Ok(Some((host, probe))) = answer else { continue };
                    if probe.leads {
                        self.context.set_leader(host);
                        break 'seeking;
                    }
                    hinted.extend(probe.voters.iter().take(MOST_PROBED).map(|&(voter, _)| voter));
                }
                // The wait ends early if a leader becomes known, which may be this host.
                let _ = timeout(gap, leader.subscribe().changed()).await;
                gap = (gap + gap / 4).min(longest_gap);
            }
            if self.probe().leads {
                self.context.set_leader(*here);
            }
        }
    }

    /// Runs `act` with the leader. It starts again if that host is unreachable or another comes to lead, for up to
    /// `patience`.
    async fn with_leader<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        patience: Duration,
        act: impl Fn(HostId) -> F,
    ) -> Result<T, Refusal> {
        let (deadline, mut leader) = (Instant::now() + patience, self.context.leader.subscribe());
        while Instant::now() < deadline {
            let Some(current) = *leader.borrow_and_update() else {
                self.seek.notify_one();
                let _ = timeout_at(deadline, leader.changed()).await;
                continue;
            };
            tokio::select! {
                done = act(current) => match done {
                    Err(Refusal::Unreachable(reason)) => tracing::debug!(reason, "the ledger's leader did not answer"),
                    done => return done,
                },
                _ = leader.changed() => continue,
            }
            self.seek.notify_one();
            let _ = timeout(RETRY_GAP, leader.changed()).await;
        }
        Err(Refusal::Unreachable(format!("cannot reach the ledger: {}", self.what_is_missing())))
    }

    fn recent_failure(&self) -> Option<String> {
        self.failure.lock().clone().filter(|(at, _)| at.elapsed() < FAILURE_MEMORY).map(|(_, error)| error)
    }

    pub fn what_is_missing(&self) -> String {
        let LedgerContext { here, name, peers, voters, .. } = &*self.context;
        if let Some(other) = peers.known().into_iter().find(|&host| peers.runs_other_version(host)) {
            let name = peers.name(other);
            return format!("host `{name}` runs another version of Apollo; run the same version on all hosts");
        }
        let name = |&voter: &HostId| format!("`{}`", if voter == *here { name.clone() } else { peers.name(voter) });
        let names: Vec<_> = voters.borrow().iter().map(name).collect();
        match names.as_slice() {
            [] => "no host that answers knows its leader".into(),
            [_] if *voters.borrow() == [*here] => format!(
                "this host is its only voter, and cannot use its copy: {}",
                self.recent_failure().unwrap_or_else(|| "the daemon's log says why".into())
            ),
            [only] => format!(
                "its only voter, last known to be {only}, does not answer; if hosts were stopped one by one, start the last"
            ),
            _ => format!("this host is not in touch with a majority of its voters ({})", names.join(", ")),
        }
    }

    async fn ask(&self, leader: HostId, request: &LedgerRequest) -> Response {
        if leader == self.context.here {
            return self.lead(request.clone()).await;
        }
        self.context.peers.channel(leader).await?.exchange(&Request::Leader(request.clone())).await?
    }

    pub async fn call<R: Call + Into<LedgerRequest>>(&self, request: R) -> Result<R::Reply, Refusal> {
        R::unwrap(self.forward(request.into()).await?)
    }

    /// The future is boxed, since it is large and is part of a great many others.
    fn ask_leader<'a>(&'a self, request: &'a LedgerRequest, patience: Duration) -> BoxFuture<'a, Response> {
        Box::pin(self.with_leader(patience, |leader| self.ask(leader, request)))
    }

    /// All the segments that a job has added to its plan, which may be more than its record counts by now.
    pub async fn segments(&self, job: &JobRecord) -> Result<Vec<Segment>, Refusal> {
        let mut segments = Vec::new();
        while segments.len() < job.segments as usize {
            let page = self.call(ListSegments { job: job.id, from: segments.len() as u32 }).await?;
            if page.is_empty() {
                return Err(Refusal::unexpected());
            }
            segments.extend(page);
        }
        Ok(segments)
    }

    pub async fn propose(&self, command: Command) -> Result<Verdict, Refusal> {
        match self.call(Propose { command }).await? {
            Verdict::Refused(reason) => Err(Refusal::Invalid(reason)),
            verdict => Ok(verdict),
        }
    }

    /// `None` while this host's replica is closed, or has failed recently.
    pub fn voter_id(&self) -> Option<VoterId> {
        self.replica().filter(|_| self.recent_failure().is_none()).map(|replica| replica.voter_id)
    }

    pub async fn renew(&self, mut renewals: Vec<Renewal>) -> Option<Vec<Grant>> {
        for own in renewals.iter_mut().filter(|renewal| renewal.host == self.context.here) {
            own.voter_id = self.voter_id();
        }
        let is_packed = renewals.len() >= LEAST_RENEWALS;
        let request =
            if is_packed { RenewPacked { packed: pack(&renewals) }.into() } else { RenewLeases { renewals }.into() };
        let mut renewing = std::pin::pin!(self.with_leader(RENEWAL_TIME * 2, |leader| self.ask(leader, &request)));
        let reply = match timeout(RENEWAL_TIME, &mut renewing).await {
            Ok(reply) => reply,
            Err(_) => {
                self.seek.notify_one();
                timeout(RENEWAL_TIME * 8, renewing).await.ok()?
            }
        };
        if is_packed {
            unpack(&RenewPacked::unwrap(reply.ok()?).ok()?).ok()
        } else {
            RenewLeases::unwrap(reply.ok()?).ok()
        }
    }

    /// Answers a request if this host is the leader, and refuses it otherwise.
    pub async fn lead(&self, request: LedgerRequest) -> Response {
        self.working_replica()?.answer(request).await
    }

    pub async fn serve_backup(&self, may_forward: bool, channel: &mut Channel, stream: DataStream) -> Response {
        if may_forward {
            channel.working(self.call(GetRetention {})).await??;
        }
        match self.leader().filter(|&leader| may_forward && leader != self.context.here) {
            Some(leader) => {
                relay(self.context.peers.channel(leader), Backup { may_forward: false }, channel, stream).await
            }
            None => self.working_replica()?.send_backup(channel, stream).await,
        }
    }
}
