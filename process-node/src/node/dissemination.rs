//! How hosts' load reports spread. In a small cluster each host broadcasts to all. In a large one it broadcasts to the
//! relays that watch it, hears of others from their relays, and pings the hosts that its managers rely on.
//!
//! Nothing depends on a relay: without one, a host that matters is pinged before its silence would count against it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_resource_monitor::Relay;
use apollo_shared::model::ids::HostId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::view::{ClusterView, DOWN_AFTER};
use apollo_shared::wire::peer::note::{ASK_AGAIN_AFTER, ASK_LASTS, Bulletin, Note};
use apollo_shared::wire::peer::report::Report;
use rustc_hash::FxHashSet;

use super::{Effect, Node};

/// A host is pinged once its last report is this many heartbeats old. A report that comes through a relay gets to be
/// 1.25 heartbeats old, and at 2 its host is doubted.
const PINGED_AT: f64 = 1.4;
/// A host is also pinged after this many heartbeats without a direct packet, since a relay's bulletin does not show
/// that the two hosts can still reach each other.
const PATH_TRIED_AFTER: u64 = 4;

pub(super) struct Dissemination {
    pub relay: Relay,
    /// The hosts that have asked for this one's broadcasts, each with when its request expires.
    watchers: BTreeMap<HostId, Moment>,
    watch_at: Moment,
}

impl Dissemination {
    pub fn new(here: HostId, heartbeat: Micros) -> Self {
        Self { relay: Relay::new(here, heartbeat), watchers: BTreeMap::new(), watch_at: Moment(0) }
    }
}

impl Node {
    pub(super) fn note(&mut self, now: Moment, to: HostId, note: Note) {
        if to == self.here { self.on_note(now, to, note) } else { self.links.change(to, |link| link.note(now, note)) }
    }

    pub(super) fn on_note(&mut self, now: Moment, from: HostId, note: Note) {
        match note {
            Note::Ping => self.greet(now, from),
            Note::Watch => {
                self.dissemination.watchers.insert(from, now + self.tuning.heartbeat * ASK_LASTS);
                // In a small cluster the next broadcast goes there anyway.
                if self.view.roster().is_large() {
                    self.greet(now, from);
                }
            }
            Note::Subscribe(wants_whole) => {
                if let Some(answer) = self.dissemination.relay.on_subscribe(now, self.view.roster(), from, wants_whole)
                {
                    self.note(now, from, answer);
                }
            }
            Note::Unsubscribe => self.dissemination.relay.on_unsubscribe(from),
            Note::Full => self.view.on_relay_full(now, from),
            Note::Bulletin(bulletin) => self.on_bulletin(now, from, &bulletin),
            Note::Renew(renewal) => self.renewer.pass_on(now, *renewal),
            Note::Grant(grant) => self.on_granted(now, *grant),
        }
    }

    /// Sends this host's report to `host` at once.
    pub(super) fn greet(&mut self, now: Moment, host: HostId) {
        if host != self.here {
            self.links.change(host, |link| link.report(now));
        } else {
            self.broadcast.hurry();
        }
    }

    fn on_bulletin(&mut self, now: Moment, from: HostId, bulletin: &Bulletin) {
        if !self.view.on_bulletin(now, from, bulletin) {
            return self.note(now, from, Note::Unsubscribe);
        }
        for (host, age, report) in &bulletin.reports {
            if self.believes_relay_of(now, *host) {
                self.on_report(now, *host, report.clone(), *age, 0);
            }
        }
        let roster = self.view.roster();
        for host in roster.at_places(roster.block_of(from), bulletin.unchanged) {
            if self.believes_relay_of(now, host) {
                self.view.on_unchanged(now, host);
            }
        }
    }

    /// Whether to accept a relay's news of `host`. A host that does not answer this one is of no use here, however well
    /// its relay hears it.
    fn believes_relay_of(&mut self, now: Moment, host: HostId) -> bool {
        let is_mute = self.links.get(host).is_some_and(|link| {
            link.pinged.map_or(link.unanswered_for(now), |(first, _)| now - first) > self.tuning.heartbeat
        });
        if is_mute {
            self.ping(now, host);
        }
        !is_mute && host != self.here
    }

    fn ping(&mut self, now: Moment, host: HostId) {
        let last = self.links.get(host).and_then(|link| link.pinged);
        let heartbeat = self.tuning.heartbeat;
        if last.is_none_or(|(first, last)| now - last >= (last - first).clamp(heartbeat / 4, heartbeat)) {
            self.note(now, host, Note::Ping);
        }
    }

    pub(super) fn dissemination_due(&self) -> Option<Moment> {
        self.view.rescope_due().into_iter().chain(self.dissemination.relay.due()).min()
    }

    pub(super) fn keep_in_touch(&mut self, now: Moment) {
        let mut notes = Vec::new();
        if self.view.rescope_due().is_some_and(|at| at <= now) {
            let mut needed = FxHashSet::from_iter([self.here]);
            self.managers.hosts_relied_on(&mut needed);
            self.view.rescope(now, self.managers.count() > 0, &needed, &mut self.rng, &mut notes);
            needed.into_iter().for_each(|host| self.ping_if_quiet(now, host));
        }
        if self.dissemination.relay.due().is_some_and(|at| at <= now) {
            self.dissemination.relay.act(now, self.view.roster(), &mut notes);
        }
        notes.into_iter().for_each(|(to, note)| self.note(now, to, note));
    }

    fn ping_if_quiet(&mut self, now: Moment, host: HostId) {
        let heartbeat = self.tuning.heartbeat;
        let heard = self.links.get(host).and_then(|link| link.heard);
        let is_quiet = self.view.age(now, host).is_none_or(|age| age > heartbeat.times(PINGED_AT))
            || heard.is_none_or(|at| now - at > heartbeat * PATH_TRIED_AFTER);
        if is_quiet && host != self.here && self.view.roster().is_large() && self.view.expects(host) {
            self.ping(now, host);
        }
    }

    pub(super) fn give_up_the_silent(&mut self, now: Moment) {
        let patience = self.tuning.heartbeat * DOWN_AFTER;
        let stuck = self.links.busy().filter(|(_, link)| link.is_overflowing() || link.unanswered_for(now) > patience);
        for host in stuck.map(|(host, _)| host).chain(self.view.silent(now)).collect::<BTreeSet<_>>() {
            let is_news = !self.view.is_down(host) && self.view.record(host).is_some_and(|record| !record.is_gone());
            self.out.effects.extend(is_news.then_some(Effect::GaveUp(host)));
            self.on_down(now, host);
        }
    }

    pub(super) fn on_own_pause(&mut self, now: Moment) {
        self.view.on_own_pause(now);
        let busy: Vec<_> = self.links.busy().map(|(host, _)| host).collect();
        busy.into_iter().for_each(|host| self.links.change(host, |link| link.on_own_pause(now)));
    }

    pub(super) fn send_broadcast(&mut self, now: Moment, report: &Arc<Report>) {
        self.broadcast.on_sent(now, report.clone());
        self.dissemination.relay.on_report(now, self.view.roster(), self.here, report);
        self.dissemination.watchers.retain(|_, until| *until > now);
        let is_small = !self.view.roster().is_large();
        // A host that already takes the cluster for large reports only when it is asked.
        let asks = is_small && self.dissemination.watch_at <= now;
        if asks {
            self.dissemination.watch_at = now + self.tuning.heartbeat * ASK_AGAIN_AFTER;
        }
        let all = self.view.ids().take_while(|_| is_small);
        for host in all.chain(self.dissemination.watchers.keys().copied()).filter(|&host| host != self.here) {
            self.links.change(host, |link| {
                link.report(now);
                if asks {
                    link.note(now, Note::Watch);
                }
            });
        }
    }
}
