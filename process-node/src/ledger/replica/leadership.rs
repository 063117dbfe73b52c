//! What a replica does while it leads: it keeps its leader lease, runs the [`Controller`], and changes the voters.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use apollo_shared::model::ids::VoterId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Command, Presence};
use apollo_shared::wire::client::rpc::Refusal;
use apollo_shared::wire::peer::lease::{Grant, LEADER_LEASE, Renewal};
use openraft::{ChangeMembers, EmptyNode};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Replica, not_leading};
use crate::ledger::leader::controller::Controller;
use crate::ledger::leader::voters::VoterPlan;
use crate::ledger::raft::network::Network;
use crate::ledger::state::{self, Reader};

const HEARTBEAT: Duration = Duration::from_micros(Controller::TICK.0);
/// A learner becomes a voter only within this many entries of the leader, so that no commit waits for it to catch up.
const MOST_LAG: u64 = 16;
const CATCHING_UP: Duration = Duration::from_millis(10);
/// A large job or a slow disk may hold up a heartbeat. For this long, that deposes no leader and fails no request.
const LONGEST_STALL: Micros = Micros::from_secs(15);
/// Requests still wait for a lease this long after a majority last answered, since an overloaded machine answers slowly.
const LEASE_GRACE: Micros = Micros::from_secs(3);
const CHANGE_TIME: Duration = Duration::from_secs(10);

/// What a replica has only while it leads, for one term.
pub(crate) struct Leadership {
    term: u64,
    /// The end of the leader lease.
    until: Moment,
    /// Until this time an expired leader lease may still be renewed, so requests wait for it.
    grace_until: Moment,
    controller: Controller,
}

impl Replica {
    pub fn leads(&self) -> bool {
        self.leadership.lock().as_ref().is_some_and(|leadership| self.context.clock.now() < leadership.until)
    }

    /// The time until the next multiple of `beats` heartbeats. An idle leader's CPU time goes mostly on waking up, so
    /// all its periodic work is aligned to the heartbeat, which is half as fast while no job runs.
    fn until_beat(&self, beats: u64) -> Duration {
        let is_idle = self.leadership.lock().as_ref().is_some_and(|leadership| leadership.controller.is_idle());
        let gap = Micros::from(HEARTBEAT).0 * beats * if is_idle { 2 } else { 1 };
        Micros(gap - self.context.clock.now().0 % gap).into()
    }

    pub fn may_lead(&self) -> bool {
        self.leadership.lock().as_ref().is_some_and(|leadership| self.context.clock.now() < leadership.grace_until)
    }

    pub async fn leadership_lost(&self) {
        while self.may_lead() {
            sleep(HEARTBEAT).await;
        }
    }

    /// Waits for a valid leader lease. No work begins without one, or a request to a minority could take effect later.
    pub async fn leader_lease(&self) -> Result<(), Refusal> {
        let waiting = async {
            while !self.leads() {
                sleep(HEARTBEAT / 4).await;
            }
        };
        timeout(LONGEST_STALL.into(), waiting).await.map_err(|_| not_leading())
    }

    /// Returns after [`LONGEST_STALL`], and meanwhile tells the voters that this leader is only busy. It goes quiet
    /// once a majority stops answering, or a leader that can send but not receive would keep the others from electing.
    async fn ride_out_stall(&self) {
        let reassuring = async {
            loop {
                sleep(HEARTBEAT).await;
                let server = self.raft.server_metrics().borrow().clone();
                let others = server.membership_config.voter_ids().map(VoterId).filter(|&to| to != self.voter_id);
                let say = |to| Network { to, ..self.network.clone() }.say_busy(server.vote);
                let mut said: JoinSet<_> = others.map(say).collect();
                let mut needed = said.len().div_ceil(2);
                while needed > 0 {
                    let Some(is_followed) = said.join_next().await else { return std::future::pending::<()>().await };
                    needed -= usize::from(is_followed.unwrap_or(false));
                }
                said.detach_all();
                let now = self.context.clock.now();
                self.leadership.lock().iter_mut().for_each(|leadership| leadership.grace_until = now + LEASE_GRACE);
            }
        };
        let _ = timeout(LONGEST_STALL.into(), reassuring).await;
    }

    pub fn with_controller<T>(
        &self,
        act: impl FnOnce(&mut Controller, Moment, Reader) -> state::Result<T>,
    ) -> Result<T, Refusal> {
        let (now, mut leadership) = (self.context.clock.now(), self.leadership.lock());
        let leadership = leadership.as_mut().filter(|leadership| now < leadership.until).ok_or_else(not_leading)?;
        self.read_now(|ledger| act(&mut leadership.controller, now, ledger))
    }

    pub fn on_renewals(&self, renewals: &[Renewal]) -> Result<Vec<Grant>, Refusal> {
        self.with_controller(|controller, now, ledger| {
            let mut grants = Vec::new();
            for renewal in renewals {
                let grant = controller.on_renewal(now, ledger, renewal)?;
                self.wakeup.send_if_modified(|()| {
                    grant.as_ref().is_some_and(|grant| grant.lease_generation != renewal.lease_generation)
                });
                grants.extend(grant);
            }
            Ok(grants)
        })
    }

    /// Renews the leader lease by asking the voters whether this host still leads. That request is also the heartbeat.
    pub async fn keep_leader_lease(&self) -> Infallible {
        let (mut server, clock) = (self.raft.server_metrics(), self.context.clock);
        for beat in (0..4).cycle() {
            let seen = server.borrow_and_update().clone();
            let (term, members) = (seen.vote.leader_id.term, seen.membership_config.membership());
            let is_leader = seen.state.is_leader() && members.voter_ids().any(|id| id == self.voter_id.0);
            self.leadership.lock().take_if(|leadership| !is_leader || leadership.term != term);
            if !is_leader {
                let _ = timeout(Duration::from_secs(3_600), server.changed()).await;
                tokio::task::yield_now().await;
                continue;
            }
            let mut watching = server.clone();
            let (began, is_new) = (clock.now(), self.leadership.lock().is_none());
            let asking = async {
                if is_new { self.catch_up().await.is_ok() } else { self.raft.get_read_log_id().await.is_ok() }
            };
            let is_confirmed = tokio::select! {
                is_confirmed = asking => is_confirmed,
                () = self.ride_out_stall() => false,
                _ = watching.wait_for(|server| !server.state.is_leader()) => false,
            };
            if is_confirmed && server.borrow().vote.leader_id.term == term {
                let (now, until) = (clock.now(), began + LEADER_LEASE);
                let before = self.leadership.lock().take();
                let last_leader = self.context.leader.borrow().filter(|&leader| leader != self.context.here);
                let controller =
                    before.map_or_else(|| Controller::succeeding(now, last_leader), |before| before.controller);
                *self.leadership.lock() = Some(Leadership { term, until, grace_until: now + LEASE_GRACE, controller });
                self.context.set_leader(self.context.here);
                if is_new {
                    tracing::info!(term, "leading the ledger");
                    self.wakeup.send_replace(());
                }
            }
            // A learner is not asked about the leadership, so it learns what has been committed from this heartbeat.
            if beat == 0 && members.learner_ids().count() > 0 {
                let _ = self.raft.trigger().heartbeat().await;
            }
            let is_fresh = clock.now() - began < LEADER_LEASE / 2 && self.leads();
            let _ = timeout(if is_fresh { self.until_beat(1) } else { HEARTBEAT / 10 }, server.changed()).await;
        }
        std::future::pending().await
    }

    async fn until_leading(&self) {
        let mut wakeup = self.wakeup.subscribe();
        while self.leadership.lock().is_none() {
            let _ = wakeup.changed().await;
        }
    }

    pub async fn run_controller(self: &std::sync::Arc<Self>) -> Infallible {
        let mut wakeup = self.wakeup.subscribe();
        loop {
            self.until_leading().await;
            let commands = self.with_controller(Controller::tick).unwrap_or_default();
            let mut proposals = JoinSet::new();
            for command in commands {
                self.log(&command);
                let replica = self.clone();
                proposals.spawn(async move { replica.propose(command).await });
            }
            tokio::select! {
                biased;
                _ = proposals.join_all() => {}
                () = self.note_running() => {}
            }
            let urgent = self.leadership.lock().as_ref().and_then(|leadership| leadership.controller.urgent_tick());
            let gap = urgent.map_or(Duration::MAX, Duration::from).min(self.until_beat(1));
            let _ = timeout(gap, wakeup.changed()).await;
        }
    }

    /// Keeps the controller from taking a slow proposal for a pause. Returns when this host stops leading.
    async fn note_running(&self) {
        while self.may_lead() {
            sleep(HEARTBEAT).await;
            let _ = self.with_controller(|controller, now, _| {
                controller.note_running(now);
                Ok(())
            });
        }
    }

    fn log(&self, command: &Command) {
        let name =
            |host| if host == self.context.here { self.context.name.clone() } else { self.context.peers.name(host) };
        match *command {
            Command::Presence { host, presence: Presence::Lost, .. } => {
                tracing::warn!(host = name(host), "a host is lost")
            }
            Command::Presence { host, .. } => tracing::info!(host = name(host), "a host is back"),
            Command::Takeover { job, manager, .. } => {
                tracing::info!(%job, manager = name(manager), "a job gets a new manager")
            }
            _ => tracing::debug!(?command, "the leader proposes"),
        }
    }

    pub async fn manage_voters(&self) -> Infallible {
        let mut wakeup = self.wakeup.subscribe();
        loop {
            self.until_leading().await;
            let is_settled = timeout(CHANGE_TIME, self.change_voters()).await.is_ok_and(|step| step.unwrap_or(true));
            let _ = timeout(if is_settled { self.until_beat(2) } else { CATCHING_UP }, wakeup.changed()).await;
        }
    }

    /// Takes one step towards the voters that the controller wants. Returns true if there is none left to take.
    async fn change_voters(&self) -> anyhow::Result<bool> {
        let metrics = self.raft.metrics().borrow().clone();
        let members = metrics.membership_config.membership();
        let (voters, all): (BTreeSet<_>, BTreeSet<_>) =
            (members.voter_ids().collect(), members.nodes().map(|(&id, _)| id).collect());
        let current = VoterPlan {
            voters: voters.iter().copied().map(VoterId).collect(),
            spare: members.learner_ids().next().map(VoterId),
        };
        let wanted =
            self.with_controller(|controller, now, _| Ok(controller.plan_voters(now, &current, self.voter_id)))?;
        let wanted_voters: BTreeSet<_> = wanted.voters.iter().map(|voter_id| voter_id.0).collect();
        let wanted_all: BTreeSet<_> =
            wanted_voters.iter().copied().chain(wanted.spare.map(|voter_id| voter_id.0)).collect();
        let surplus: BTreeSet<_> = all.difference(&wanted_all).copied().filter(|id| !voters.contains(id)).collect();
        let has_caught_up = |id: &u64| {
            let matched = metrics.replication.as_ref().and_then(|replication| *replication.get(id)?);
            matched.is_some_and(|matched| Some(matched.index + MOST_LAG) >= metrics.last_log_index)
        };
        if let [_, next] = members.get_joint_config().as_slice() {
            self.raft.change_membership(next.clone(), true).await?;
        } else if let Some(&new) = wanted_all.difference(&all).next() {
            self.raft.add_learner(new, EmptyNode {}, false).await?;
        } else if wanted_voters != voters && wanted_voters.difference(&voters).all(has_caught_up) {
            tracing::info!(hosts = ?Vec::from_iter(wanted.voters.iter().map(|voter_id| voter_id.host().0)), "changing the ledger's voters");
            self.raft.change_membership(wanted_voters, true).await?;
        } else if !surplus.is_empty() {
            self.raft.change_membership(ChangeMembers::RemoveNodes(surplus), false).await?;
        } else {
            return Ok(wanted_voters == voters);
        }
        Ok(false)
    }
}
