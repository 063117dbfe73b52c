//! Which hosts of a large cluster are in view: those of the sample, and those that this host's managers rely on.

use apollo_shared::model::ids::HostId;
use apollo_shared::model::resources::MilliCpus;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::note::{Bulletin, Note};
use fastrand::Rng;
use ndarray::Array3;
use rustc_hash::FxHashSet;

use super::{HostState, NEVER, View};

/// A new manager of an old job may rely on every host. At most this many of them come into view at a time.
const MOST_INCLUDED: usize = 512;

impl View {
    /// When to call [`Self::rescope`].
    pub fn rescope_due(&self) -> Option<Moment> {
        self.sample.due()
    }

    pub fn rescope_soon(&mut self, now: Moment) {
        if self.roster.is_large() {
            self.sample.hurry(now);
        }
    }

    /// Brings every host into view for a while. Returns true if that had not been asked for already.
    pub fn widen(&mut self, now: Moment) -> bool {
        self.roster.is_large() && self.sample.want_whole(now)
    }

    pub fn is_whole(&self) -> bool {
        let is_known = |host: &HostState| host.report.is_some() || host.record.is_gone() || host.record.is_forgotten;
        !self.roster.is_large() || (self.sample.is_whole(&self.roster) && self.hosts.iter().all(is_known))
    }

    pub fn rescope(
        &mut self,
        now: Moment,
        has_managers: bool,
        needed: &FxHashSet<HostId>,
        rng: &mut Rng,
        notes: &mut Vec<(HostId, Note)>,
    ) {
        let spared = Vec::from_iter(self.voters.iter().copied().filter(|&id| self.sparing(id) > Micros::ZERO));
        let Self { roster, sample, hosts, positions, .. } = self;
        let is_open = |host: &HostState| host.is_working() && !spared.contains(&host.id);
        let free = |host: &HostState| Some(host.report.as_ref().filter(|_| is_open(host))?.0.timeline.free_now().cpus);
        let room = |block| {
            let rooms = roster.members(block).filter_map(|record| free(&hosts[*positions.get(&record.id)?]));
            rooms.fold(MilliCpus(0), |sum, cpus| sum + cpus)
        };
        sample.choose(now, roster, has_managers, room, rng);
        sample.ask(now, roster, notes);
        if !roster.is_large() {
            return;
        }
        let sampled = sample.blocks().flat_map(|block| roster.members(block)).map(|record| record.id);
        let is_missing =
            |id: &HostId| !positions.contains_key(id) && roster.get(*id).is_some_and(|record| !record.is_history());
        let missing: Vec<_> =
            sampled.filter(is_missing).chain(needed.iter().copied().filter(is_missing).take(MOST_INCLUDED)).collect();
        self.exclude(|view, id| !view.sample.has(view.roster.block_of(id)) && !needed.contains(&id));
        missing.into_iter().for_each(|id| self.include(now, id));
    }

    pub(super) fn exclude(&mut self, chosen: impl Fn(&Self, HostId) -> bool) {
        let count = self.hosts.len();
        for position in (0..count).rev() {
            if chosen(self, self.hosts[position].record.id) {
                let gone = self.hosts.swap_remove(position);
                self.positions.remove(&gone.record.id);
                self.pressed.remove(&gone.record.id);
                self.sizes.replace(gone.counted, None);
                if let Some(moved) = self.hosts.get_mut(position) {
                    moved.is_stale = true;
                    self.positions.insert(moved.record.id, position);
                }
            }
        }
        if self.hosts.len() < count {
            self.stale = (0..self.hosts.len()).filter(|&position| self.hosts[position].is_stale).collect();
        }
        if self.hosts.len() < self.hosts.capacity() / 8 {
            self.hosts.shrink_to_fit();
            self.positions.shrink_to_fit();
            self.free_at = Array3::from_elem((self.free_at.dim().0, self.free_at.dim().1, 0), NEVER);
            (0..self.hosts.len()).for_each(|position| self.mark_stale(position));
        }
    }

    /// Returns false if the sender is not one of this host's relays. Otherwise the caller passes on the bulletin's reports.
    pub fn on_bulletin(&mut self, now: Moment, from: HostId, bulletin: &Bulletin) -> bool {
        self.sample.on_bulletin(now, self.roster.block_of(from), from, bulletin)
    }

    /// Call this when a relay says that the host's last report still holds.
    pub fn on_unchanged(&mut self, now: Moment, id: HostId) {
        match self.host_mut(id) {
            Some(host) if host.up => host.heard = now,
            Some(host) if !host.record.is_gone() => self.sample.on_gap(now, self.roster.block_of(id)),
            _ => {}
        }
    }

    pub fn on_relay_full(&mut self, now: Moment, relay: HostId) {
        self.sample.on_full(now, &self.roster, relay);
    }
}
