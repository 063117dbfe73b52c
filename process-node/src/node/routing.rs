//! Which other host to turn to: for the ledger and its feed, to read or keep a log, and to check a step's programs.

use std::collections::BTreeSet;
use std::ops::Range;

use apollo_shared::model::ids::HostId;
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{HostRecord, Presence};
use apollo_shared::stored::spec::Step;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::rpc::{Refusal, Way};
use apollo_shared::wire::peer::note::RELAYS_TRIED;

use super::Node;

/// Where this host reads the ledger's feed. In a small cluster that is always the leader.
#[derive(Default, PartialEq)]
pub struct FeedSources {
    /// The relays to try before the leader. They are only those ahead of this host in its block, so that no feed goes
    /// round in a circle, and then its gateways.
    pub relays: Vec<(HostId, Way)>,
    /// See [`Node::gateways`].
    pub gateways: Vec<HostId>,
    /// The hosts that this one passes the feed on to, if it is a relay itself.
    pub block: Option<Range<HostId>>,
}

/// Where to read the logs that a host wrote.
pub struct LogSources {
    /// The host itself is worth asking.
    pub is_present: bool,
    /// The hosts that may have a copy, the likeliest first.
    pub holders: Vec<HostId>,
    /// The answer if none of them has.
    pub refusal: Refusal,
}

/// A log has passed through at most this many log holders that are still worth asking.
const MOST_LOG_SOURCES: usize = 4;

impl Node {
    pub fn feed_sources(&self) -> FeedSources {
        let roster = self.view.roster();
        if !roster.is_large() {
            return FeedSources::default();
        }
        let block = roster.block_of(self.here);
        let ahead = roster.relays(block).take(RELAYS_TRIED).take_while(|&relay| relay != self.here);
        let (mut relays, gateways) = (Vec::from_iter(ahead.map(|relay| (relay, Way::Relay))), self.gateways(self.here));
        let passed_to = (relays.len() < RELAYS_TRIED).then(|| roster.ids(block));
        let elsewhere = gateways.iter().filter(|&&gateway| roster.block_of(gateway) != block);
        relays.extend(elsewhere.map(|&gateway| (gateway, Way::Gateway)));
        FeedSources { block: passed_to, relays, gateways }
    }

    /// The hosts through which `host` and the ledger's leader talk, in the order in which they are tried. Only a very large
    /// cluster has any. They keep the leader's connections from growing with the hosts and the jobs.
    pub fn gateways(&self, host: HostId) -> Vec<HostId> {
        let roster = self.view.roster();
        let block = roster.gateway_block(host, self.tuning.gateways).filter(|_| roster.is_large());
        block.into_iter().flat_map(|block| roster.relays(block).take(RELAYS_TRIED)).collect()
    }

    pub fn log_sources(&self, writer: HostId) -> LogSources {
        let view = &self.view;
        let is_away = |other: HostId| {
            let is_gone = view.record(other).is_some_and(|record| record.is_gone()) && !view.is_up(other);
            other != self.here && (is_gone || view.is_out_of_reach(other))
        };
        let refusal = match view.record(writer) {
            Some(host) if host.is_forgotten => {
                Refusal::Absent(format!("it was on host `{}`, which has left the cluster", host.profile.name))
            }
            Some(host) => Refusal::Unreachable(format!("host `{}` is down", host.profile.name)),
            None => Refusal::Unreachable(format!("host #{writer} is not known here")),
        };
        // A log holder passes on the logs of hosts that are gone, and that chain may be a circle.
        let (mut seen, mut holders) = (BTreeSet::from([writer]), Vec::new());
        let chain = std::iter::successors(Some(writer), |&host| view.record(host)?.log_holder).skip(1);
        let chain = chain.take_while(|&holder| seen.insert(holder));
        holders.extend(chain.filter(|&holder| !is_away(holder)).take(MOST_LOG_SOURCES));
        LogSources { is_present: !is_away(writer), holders, refusal }
    }

    /// The host that should keep a copy of this one's logs, unless it is among the `shunned`. It stays the same for as long
    /// as it can, since a new one needs all the logs again. While this host is leaving, its hand-over chooses.
    pub fn log_holder(&self, now: Moment, shunned: &[HostId]) -> Option<&HostRecord> {
        let (view, here) = (&self.view, self.here);
        let own = view.record(here).filter(|own| own.version > 0 && self.shutdown.is_none())?;
        let is_fit = |host: &&HostRecord| host.takes_work() && !view.is_down(host.id) && !shunned.contains(&host.id);
        let present = own.log_holder.and_then(|holder| view.record(holder)).filter(is_fit);
        let best = || view.record(view.partner(now, &[here], shunned, here.0.into())?);
        match present {
            Some(present) if present.is_temporary() => best().filter(|best| !best.is_temporary()).or(Some(present)),
            present => present.or_else(best),
        }
    }

    /// Whether this host, which has copies of that one's logs, has to see to their second copies.
    pub fn stands_in_for(&self, writer: HostId) -> bool {
        writer == self.here || self.view.record(writer).is_none_or(|host| host.presence != Presence::Up)
    }

    /// The host on which to check that a step's programs are still those that made a cached result: `maker`, which ran
    /// it, if the step could run there now, and else one where it could.
    pub fn host_to_inspect(&self, now: Moment, step: &Step, maker: HostId) -> HostId {
        let fits = |id| self.view.record(id).is_some_and(|host| host.profile.fit(step.first_needs()).is_some());
        let mut hosts = [maker].into_iter().chain(self.view.records_working().map(|record| record.id));
        hosts.find(|&id| self.view.may_answer(now, id) && fits(id)).unwrap_or(self.here)
    }

    /// The ledger's `leader`, if this host hears it and a majority of the `voters`. A leader that has lost its majority
    /// does not know so itself.
    pub fn working_leader(&self, now: Moment, leader: Option<HostId>, voters: &[HostId]) -> Option<HostId> {
        let is_heard =
            |host: &HostId| self.view.may_answer(now, *host) && (!self.view.roster().is_large() || self.has_lease(now));
        leader.filter(|leader| is_heard(leader) && 2 * voters.iter().copied().filter(is_heard).count() > voters.len())
    }
}
