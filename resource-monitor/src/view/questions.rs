//! The view's answers to managers: its implementation of [`ClusterView`].

use std::hint::black_box;

use apollo_shared::model::ids::HostId;
use apollo_shared::model::matrix::{CPU_SIZES, MEM_SIZES};
use apollo_shared::model::named::Named;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::Timeline;
use apollo_shared::stored::record::{HostRecord, Pool};
use apollo_shared::stored::spec::Needs;
use apollo_shared::stored::spec::Whole;
use apollo_shared::view::{ClusterView, Sought};
use apollo_shared::wire::peer::message::LOOKAHEAD;
use apollo_shared::wire::peer::report::{DiskUse, Report};
use fastrand::Rng;
use ndarray::{Array3, s};

use super::{Booking, HostState, NEVER, View};
use crate::broadcast::LEAST_GAP;
use crate::shortlist::shortlist;

/// In a view of more hosts than this, only a shortlist from the matrix cell is examined closely.
const LOOKED_AT: usize = 256;
/// The reports of a view of up to this many hosts stay in the CPU's cache.
const CACHED: usize = 1_024;
/// In a large cluster, this many hosts from the roster, in view or not, are also candidates for holding a second copy.
const ROSTER_CANDIDATES: usize = 64;
/// See [`ClusterView::sparing`].
const SPARING: Micros = Micros::from_secs(1);

impl ClusterView for View {
    fn record(&self, id: HostId) -> Option<&HostRecord> {
        self.host(id).map(|host| &host.record).or_else(|| self.roster.get(id)).map(|record| &**record)
    }

    fn report(&self, id: HostId) -> Option<(&Report, Moment)> {
        self.host(id)?.report.as_ref().map(|(report, at)| (&**report, *at))
    }

    fn is_up(&self, id: HostId) -> bool {
        self.host(id).is_some_and(|host| host.up)
    }

    fn is_down(&self, id: HostId) -> bool {
        self.host(id).is_some_and(|host| host.is_down)
    }

    fn host_count(&self) -> usize {
        self.roster.remembered as usize
    }

    fn lasting_count(&self) -> usize {
        self.roster.lasting as usize
    }

    fn host_ids(&self) -> Vec<HostId> {
        self.records().map(|record| record.id).collect()
    }

    fn in_view(&self) -> Vec<HostId> {
        self.ids().collect()
    }

    fn may_answer(&self, now: Moment, id: HostId) -> bool {
        if !self.roster.is_large() {
            return self.is_heard(now, id);
        }
        self.record(id).is_some_and(|record| self.seems_up(record)) && self.silence(now, id) == Micros::ZERO
    }

    fn is_cold(&self) -> bool {
        self.roster.is_large() && self.sample.is_cold(&self.roster)
    }

    fn seek(&mut self, now: Moment, needs: Needs, rng: &mut Rng) -> Sought {
        let is_new = |host: &HostRecord| {
            host.takes_work() && !self.positions.contains_key(&host.id) && host.profile.fit(needs).is_some()
        };
        self.sample.seek(now, &self.roster, is_new, rng)
    }

    fn partner(&self, now: Moment, holders: &[HostId], avoided: &[HostId], salt: u64) -> Option<HostId> {
        let racks: Vec<_> = holders.iter().filter_map(|&id| self.record(id)?.profile.label("rack")).collect();
        let records = || holders.iter().filter_map(|&id| self.record(id));
        let (needs_lasting, is_at_risk) =
            (records().any(HostRecord::is_safekeeper), records().all(HostRecord::is_temporary));
        let is_free = |host: &&HostRecord| {
            let is_new = !holders.contains(&host.id) && !avoided.contains(&host.id);
            self.may_answer(now, host.id) && is_new && !(needs_lasting && host.is_temporary())
        };
        let order = |host: &&HostRecord| {
            let is_near = host.profile.label("rack").is_some_and(|rack| racks.contains(&rack));
            let lot = Rng::with_seed(salt ^ u64::from(host.id.0)).u64(..);
            let is_burdened = self.pressed.contains(&host.id) || self.sparing(host.id) > Micros::ZERO;
            (host.is_temporary(), host.is_draining, is_burdened, is_near, !self.is_up(host.id), lot)
        };
        // Among many temporary hosts, a few that are drawn at random might include no lasting one.
        let is_candidate = |host: &HostRecord| host.takes_work() && (self.roster.lasting == 0 || !host.is_temporary());
        let from_roster = self.roster.records_from(Rng::with_seed(salt).u64(..)).filter(|host| is_candidate(host));
        let is_last_resort = |host: &HostRecord| records().any(|holder| host.may_take_over_from(holder));
        let is_willing =
            |host: &&HostState| host.is_working() || (is_at_risk && host.up && is_last_resort(&host.record));
        let working = self.hosts.iter().filter(is_willing).map(|host| &host.record);
        let hosts = working.chain(from_roster.take(if self.roster.is_large() { ROSTER_CANDIDATES } else { 0 }));
        hosts.map(|record| &**record).filter(is_free).min_by_key(order).map(|host| host.id)
    }

    fn safekeeper(&self, now: Moment) -> Option<HostId> {
        let lasting = self.remembered().filter(|host| !host.is_temporary()).take(self.lasting_count());
        let keepers = lasting.filter(|host| host.is_safekeeper()).map(|host| host.id);
        let mut absent = None;
        keepers.inspect(|&id| absent = Some(id)).find(|&id| self.can_keep(now, id)).or(absent)
    }

    fn largest_disk(&self, needs: Needs) -> Option<Bytes> {
        let fits = |host: &&HostRecord| host.profile.fit(needs).is_some();
        let budget =
            |host: &HostRecord| self.report(host.id).map(|(report, _)| report.load.disk).unwrap_or_default().budget;
        let has_host = |pool: &Pool| {
            let is_member =
                |host: &HostState| host.record.profile.allocation().is_some_and(|(id, _)| id == pool.settings.id);
            self.hosts.iter().any(|host| host.report.is_some() && is_member(host))
        };
        let to_come =
            self.pools().any(|pool| pool.may_fit(needs) && !has_host(pool)).then(|| DiskUse::default().budget);
        to_come.or_else(|| self.remembered().filter(fits).map(budget).max())
    }

    fn is_disk_pressed(&self) -> bool {
        !self.pressed.is_empty()
    }

    fn cpus_up(&self) -> MilliCpus {
        self.sizes_up().cpus()
    }

    fn slots(&self, needs: Needs) -> u64 {
        if let Some(hosts) = needs.among {
            let working = hosts.iter().filter_map(|&id| self.record(id)).filter(|host| self.counts_as_working(host));
            return working.filter_map(|host| Some(host.profile.capacity.slots(host.profile.fit(needs)?))).sum();
        }
        if needs.is_plain() {
            return self.sizes_up().slots(needs.amount);
        }
        self.records_working().filter_map(|host| Some(host.profile.capacity.slots(host.profile.fit(needs)?))).sum()
    }

    fn fitting(&self, needs: Needs, count: usize) -> Vec<HostId> {
        let fits = |host: &&HostRecord| needs.allows(host.id) && host.profile.fit(needs).is_some();
        self.records_working().filter(fits).map(|host| host.id).take(count).collect()
    }

    fn fit(&self, id: HostId, needs: Needs) -> Option<Resources> {
        self.host(id)?.fit(needs)
    }

    fn refresh(&mut self) {
        let (rows, columns, room) = self.free_at.dim();
        if self.hosts.len() > room {
            // The stride is not a power of two, or all of one host's cells would compete for one set of the CPU's cache.
            let mut grown = Array3::from_elem((rows, columns, self.hosts.len().next_power_of_two() + 8), NEVER);
            grown.slice_mut(s![.., .., ..room]).assign(&self.free_at);
            self.free_at = grown;
        }
        while let Some(position) = self.stale.pop() {
            self.hosts[position].is_stale = false;
            self.fill_cells(position);
        }
    }

    /// Scans the matrix cell at or just below what is needed, and the caller refines the picks by their timelines.
    /// Cells say nothing of spare capacity or named resources, so for those the timelines are scanned.
    fn best(&self, now: Moment, class: Class, needs: Needs, count: usize, rng: &mut Rng) -> Vec<HostId> {
        let row = CPU_SIZES.iter().rposition(|&cpus| cpus <= needs.amount.cpus).unwrap_or(0);
        let column = MEM_SIZES.iter().rposition(|&mem| mem <= needs.amount.mem).unwrap_or(0);
        let cell = self.free_at.slice(s![row, column, ..self.hosts.len().min(self.free_at.dim().2)]);
        let cell = cell.as_slice().unwrap_or_default();
        let free_at = |cell: Moment, host: &HostState| {
            let need = (cell != NEVER).then(|| host.fit(needs))??;
            if class == Class::Regular && need.named == Named::NONE && needs.takes_all == Whole::NONE {
                return Some(cell);
            }
            let (report, at) = host.report.as_ref()?;
            Some(*at + report.timeline(class).earliest(need, Micros::ZERO, Micros::MAX)?)
        };
        let weigh = |position: usize, rng: &mut Rng| {
            let host = &self.hosts[position];
            let free_at = free_at(cell[position], host)?;
            // Other managers may have acted on a report for up to a broadcast gap without this host hearing of it.
            // Random noise of that size keeps managers with the same reports from all picking the same hosts.
            let unseen = (now - host.heard).min(LEAST_GAP) + LOOKAHEAD;
            let handicap = self.silence_of(now, host) + self.sparing(host.id) + Micros(rng.u64(..unseen.0));
            Some((free_at.max(now) + handicap, host.id))
        };
        let mut found = Vec::new();
        let is_in_matrix = class == Class::Regular && needs.named.is_empty() && needs.amount.named == Named::NONE;
        if cell.len() > LOOKED_AT && is_in_matrix {
            let listed = shortlist(cell, now, 2 * count, rng.usize(..cell.len()));
            found.extend(listed.into_iter().filter_map(|position| weigh(position, rng)));
        }
        // Labels may rule out most of a shortlist, and then all hosts are weighed.
        if found.len() < count {
            found = (0..cell.len()).filter_map(|position| weigh(position, rng)).collect();
        }
        if found.len() > count {
            found.select_nth_unstable(count);
            found.truncate(count);
        }
        found.sort_unstable();
        found.into_iter().map(|(_, id)| id).collect()
    }

    fn prefetch(&self, ids: &[HostId]) {
        let hosts =
            Vec::from_iter(ids.iter().take_while(|_| self.hosts.len() > CACHED).filter_map(|&id| self.host(id)));
        let reports = || hosts.iter().filter_map(|host| Some(&*host.report.as_ref()?.0));
        // Each loop is short, and has no load that depends on an earlier host's, so the CPU waits for many at once.
        hosts.iter().for_each(|host| _ = black_box((host.record.profile.capacity.cpus, host.record.lease_generation)));
        reports().for_each(|report| _ = black_box((report.load, report.claim, report.doubt)));
        reports().for_each(|report| _ = black_box((report.timeline.free_now().cpus, report.timeline.drained_in())));
        reports()
            .for_each(|report| _ = black_box(report.timeline.levels().iter().step_by(2).map(|level| level.0).max()));
    }

    fn outlook(&self, now: Moment, id: HostId, class: Class, offered: Option<&Timeline>) -> Option<Timeline> {
        let host = self.host(id).filter(|host| host.up)?;
        let (report, at) = host.report.as_ref()?;
        let mut timeline = offered.unwrap_or(report.timeline(class)).aged(now - *at, report.doubt);
        for booking in host.bookings.iter().filter(|booking| booking.class <= class) {
            let need = match booking.class {
                Class::Regular => booking.need,
                Class::Opportunistic => booking.need.squeezed_into(host.record.profile.capacity - report.load.outside),
            };
            if let Some(start) = timeline.earliest(need, booking.ready_in, booking.runtime) {
                timeline.book(need.packed(), start, booking.runtime);
            }
        }
        Some(timeline)
    }

    fn silence(&self, now: Moment, id: HostId) -> Micros {
        self.host(id).map_or(Micros::ZERO, |host| self.silence_of(now, host))
    }

    fn round_trip(&self, id: HostId) -> Micros {
        self.far.get(&id).copied().unwrap_or_default()
    }

    fn sparing(&self, id: HostId) -> Micros {
        if self.roster.block_count() > self.gateways && self.voters.contains(&id) { SPARING } else { Micros::ZERO }
    }

    fn fetching(&self, now: Moment, id: HostId) -> Micros {
        let reported = self.report(id).map_or(Micros::ZERO, |(report, at)| report.load.fetching - (now - at));
        let booked = self.host(id).into_iter().flat_map(|host| &host.bookings).map(|booking| booking.ready_in);
        booked.fold(reported, Micros::max)
    }

    fn book(&mut self, id: HostId, class: Class, need: Resources, ready_in: Micros, runtime: Micros) {
        if let Some(host) = self.host_mut(id) {
            host.bookings.push_back(Booking { class, need, ready_in, runtime, included_at: None });
        }
    }
}
