//! What this host knows of all hosts: their last reports, how old those are, and what it has sent them since.
//! All the managers on a host share one view.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use apollo_shared::ids::HostId;
use apollo_shared::matrix::{CPU_SIZES, MEM_SIZES, Report};
use apollo_shared::message::LOOKAHEAD;
use apollo_shared::named::Named;
use apollo_shared::record::HostRecord;
use apollo_shared::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::sharing::Class;
use apollo_shared::spec::Needs;
use apollo_shared::time::{Micros, Moment};
use apollo_shared::timeline::Timeline;
use apollo_shared::view::ClusterView;
use fastrand::Rng;
use ndarray::{Array3, s};
use rustc_hash::FxHashMap;

use crate::broadcast::LEAST_GAP;
use crate::shortlist::shortlist;

/// After this many heartbeats of silence a host is doubted, and after that many it is down.
const DOUBTED_AFTER: u64 = 2;
const DOWN_AFTER: u64 = 10;
const NEVER: Moment = Moment(u64::MAX);
/// In a view of more hosts than this, only a shortlist from the cell is looked at more closely.
const LOOKED_AT: usize = 1_024;

struct Host {
    record: HostRecord,
    heard: Moment,
    /// From its first report until it leaves or falls silent.
    up: bool,
    is_down: bool,
    report: Option<(Arc<Report>, Moment)>,
    /// Dispatches that the report does not include yet, oldest first.
    bookings: VecDeque<Booking>,
    /// It is listed in [`View::stale`].
    is_stale: bool,
    /// Its CPUs and memory, while they count in [`View::cpus_up`] and [`View::sizes_up`].
    counted: Option<(MilliCpus, Bytes)>,
}

struct Booking {
    class: Class,
    need: Resources,
    ready_in: Micros,
    runtime: Micros,
    /// How many messages the host has taken once it has this dispatch. `None` until it is sent.
    included_at: Option<u64>,
}

pub struct View {
    hosts: Vec<Host>,
    positions: FxHashMap<HostId, usize>,
    heartbeat: Micros,
    /// The hosts whose cells are behind their reports.
    stale: Vec<usize>,
    /// When a task could start, by CPU size, memory size and host. One cell across all hosts is contiguous.
    free_at: Array3<Moment>,
    cpus_up: MilliCpus,
    /// How many working hosts there are of each size.
    sizes_up: BTreeMap<(MilliCpus, Bytes), u64>,
    /// The hosts that are near their disk budgets.
    pressed: BTreeSet<HostId>,
}

impl View {
    pub fn new(heartbeat: Micros) -> Self {
        let free_at = Array3::from_elem((CPU_SIZES.len(), MEM_SIZES.len(), 0), NEVER);
        Self {
            hosts: Vec::new(),
            positions: FxHashMap::default(),
            heartbeat,
            stale: Vec::new(),
            free_at,
            cpus_up: MilliCpus(0),
            sizes_up: BTreeMap::new(),
            pressed: BTreeSet::new(),
        }
    }

    /// False if the record is not news.
    pub fn on_host(&mut self, now: Moment, record: HostRecord) -> bool {
        let position = *self.positions.entry(record.id).or_insert(self.hosts.len());
        match self.hosts.get_mut(position) {
            None => self.hosts.push(Host {
                record,
                heard: now,
                up: false,
                is_down: false,
                report: None,
                bookings: VecDeque::new(),
                is_stale: false,
                counted: None,
            }),
            Some(known) if known.record.version >= record.version => return false,
            Some(known) => known.record = record,
        }
        let (rows, columns, room) = self.free_at.dim();
        if position >= room {
            let mut grown = Array3::from_elem((rows, columns, (2 * room).max(8)), NEVER);
            grown.slice_mut(s![.., .., ..room]).assign(&self.free_at);
            self.free_at = grown;
        }
        self.on_membership(position);
        true
    }

    /// Takes a report made after the host acted on `taken` of our messages. False if a newer one is known.
    pub fn on_report(&mut self, now: Moment, id: HostId, report: Arc<Report>, taken: u64) -> bool {
        let Some(&position) = self.positions.get(&id) else { return false };
        let host = &mut self.hosts[position];
        if host.report.as_ref().is_some_and(|(known, _)| known.sequence > report.sequence) {
            return false;
        }
        if report.load.disk.is_pressed() {
            self.pressed.insert(id);
        } else {
            self.pressed.remove(&id);
        }
        (host.report, host.heard, host.is_down) = (Some((report, now)), now, false);
        while host.bookings.pop_front_if(|booking| booking.included_at.is_some_and(|at| at <= taken)).is_some() {}
        host.up = true;
        self.on_membership(position);
        true
    }

    pub fn on_down(&mut self, id: HostId) {
        if let Some(&position) = self.positions.get(&id) {
            (self.hosts[position].up, self.hosts[position].is_down) = (false, true);
            self.pressed.remove(&id);
            self.on_membership(position);
        }
    }

    /// What was on its way to the host will not arrive.
    pub fn drop_bookings(&mut self, id: HostId) {
        if let Some(host) = self.host_mut(id) {
            host.bookings.clear();
        }
    }

    /// The oldest dispatch to this host that was booked and not sent is now the `count`-th message to it.
    pub fn on_sent(&mut self, id: HostId, count: u64) {
        if let Some(host) = self.host_mut(id) {
            let first_unsent = host.bookings.partition_point(|booking| booking.included_at.is_some());
            if let Some(booking) = host.bookings.get_mut(first_unsent) {
                booking.included_at = Some(count);
            }
        }
    }

    /// This host was not listening for a while, so the silence of others proves nothing.
    pub fn on_own_pause(&mut self, now: Moment) {
        self.hosts.iter_mut().filter(|host| !host.is_down).for_each(|host| host.heard = now);
    }

    pub fn silent(&self, now: Moment) -> Vec<HostId> {
        self.hosts
            .iter()
            .filter(|host| host.up && now - host.heard > self.heartbeat * DOWN_AFTER)
            .map(|host| host.record.id)
            .collect()
    }

    pub fn records(&self) -> impl Iterator<Item = &HostRecord> {
        self.hosts.iter().map(|host| &host.record)
    }

    /// Those that are up and take work.
    pub fn records_working(&self) -> impl Iterator<Item = &HostRecord> {
        self.hosts.iter().filter(|host| host.is_working()).map(|host| &host.record)
    }

    fn host(&self, id: HostId) -> Option<&Host> {
        self.positions.get(&id).map(|&position| &self.hosts[position])
    }

    fn silence_of(&self, now: Moment, host: &Host) -> Micros {
        now - host.heard - self.heartbeat * DOUBTED_AFTER
    }

    fn host_mut(&mut self, id: HostId) -> Option<&mut Host> {
        self.positions.get(&id).map(|&position| &mut self.hosts[position])
    }

    fn on_membership(&mut self, position: usize) {
        let host = &mut self.hosts[position];
        let Resources { cpus, mem, .. } = host.record.profile.capacity;
        let size = host.is_working().then_some((cpus, mem));
        let before = std::mem::replace(&mut host.counted, size);
        if before != size {
            let cpus = |size: Option<(MilliCpus, Bytes)>| size.unwrap_or_default().0;
            self.cpus_up = self.cpus_up - cpus(before) + cpus(size);
            size.into_iter().for_each(|size| *self.sizes_up.entry(size).or_default() += 1);
            if let Some(Entry::Occupied(mut count)) = before.map(|size| self.sizes_up.entry(size)) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        self.mark_stale(position);
    }

    fn mark_stale(&mut self, position: usize) {
        if !std::mem::replace(&mut self.hosts[position].is_stale, true) {
            self.stale.push(position);
        }
    }

    /// Call it before placing tasks. Most reports are replaced before anyone does, and so cost nothing.
    pub fn refresh(&mut self) {
        while let Some(position) = self.stale.pop() {
            self.hosts[position].is_stale = false;
            self.fill_cells(position);
        }
    }

    fn fill_cells(&mut self, position: usize) {
        let host = &self.hosts[position];
        let report = host.report.as_ref().filter(|_| host.up);
        for (row, &cpus) in CPU_SIZES.iter().enumerate() {
            // The first row also stands for fractions of a CPU, which a host with less than one can still run.
            let cpus = if row == 0 { cpus.min(host.record.profile.capacity.cpus) } else { cpus };
            for (column, &mem) in MEM_SIZES.iter().enumerate() {
                let free_at =
                    report.and_then(|(report, at)| Some(*at + report.matrix.wait(Resources::new(cpus, mem))?));
                self.free_at[[row, column, position]] = free_at.unwrap_or(NEVER);
            }
        }
    }
}

impl Host {
    /// A daemon that has restarted gets no work until the ledger knows, since that ends the tenure that the work would name.
    fn is_working(&self) -> bool {
        self.up
            && self.record.takes_work()
            && self.report.as_ref().is_some_and(|(report, _)| report.sequence.0 == self.record.boot)
    }

    fn fit(&self, needs: Needs) -> Option<Resources> {
        self.is_working().then(|| self.record.profile.fit(needs))?
    }
}

impl ClusterView for View {
    fn record(&self, id: HostId) -> Option<&HostRecord> {
        self.host(id).map(|host| &host.record)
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

    fn host_ids(&self) -> Vec<HostId> {
        self.records().map(|record| record.id).collect()
    }

    fn partner(&self, now: Moment, holders: &[HostId], shunned: &[HostId], salt: u64) -> Option<HostId> {
        let racks: Vec<_> = holders.iter().filter_map(|&id| self.record(id)?.profile.label("rack")).collect();
        let is_free = |host: &&Host| {
            let id = host.record.id;
            host.is_working() && self.is_heard(now, id) && !holders.contains(&id) && !shunned.contains(&id)
        };
        let order = |host: &&Host| {
            let is_near = host.record.profile.label("rack").is_some_and(|rack| racks.contains(&rack));
            (
                self.pressed.contains(&host.record.id),
                is_near,
                Rng::with_seed(salt ^ u64::from(host.record.id.0)).u64(..),
            )
        };
        self.hosts.iter().filter(is_free).min_by_key(order).map(|host| host.record.id)
    }

    fn largest_disk(&self, needs: Needs) -> Option<Bytes> {
        let fits = |host: &&Host| !host.record.is_forgotten && host.record.profile.fit(needs).is_some();
        let budget = |host: &Host| host.report.as_ref().map(|(report, _)| report.load.disk).unwrap_or_default().budget;
        self.hosts.iter().filter(fits).map(budget).max()
    }

    fn is_disk_pressed(&self) -> bool {
        !self.pressed.is_empty()
    }

    fn cpus_up(&self) -> MilliCpus {
        self.cpus_up
    }

    fn slots(&self, needs: Needs) -> u64 {
        if needs.on.is_empty() && needs.named.is_empty() && needs.amount.named == Named::NONE {
            let of_size =
                |(&(cpus, mem), count): (_, &u64)| Resources::new(cpus, mem).slots(needs.amount).saturating_mul(*count);
            return self.sizes_up.iter().map(of_size).fold(0, u64::saturating_add);
        }
        self.hosts.iter().filter_map(|host| Some(host.record.profile.capacity.slots(host.fit(needs)?))).sum()
    }

    fn fit(&self, id: HostId, needs: Needs) -> Option<Resources> {
        self.host(id)?.fit(needs)
    }

    /// One scan of the cell at or just below what is needed. The caller refines its picks with their timelines. No cell
    /// knows of spare room or of named resources, so for those it is a scan of the timelines.
    fn best(&self, now: Moment, class: Class, needs: Needs, count: usize, rng: &mut Rng) -> Vec<HostId> {
        let row = CPU_SIZES.iter().rposition(|&cpus| cpus <= needs.amount.cpus).unwrap_or(0);
        let column = MEM_SIZES.iter().rposition(|&mem| mem <= needs.amount.mem).unwrap_or(0);
        let cell = self.free_at.slice(s![row, column, ..self.hosts.len()]);
        let cell = cell.as_slice().unwrap_or_default();
        let free_at = |cell: Moment, host: &Host| {
            let need = (cell != NEVER).then(|| host.fit(needs))??;
            if class == Class::Regular && need.named == Named::NONE {
                return Some(cell);
            }
            let (report, at) = host.report.as_ref()?;
            Some(*at + report.timeline(class).earliest(need, Micros::ZERO, Micros::MAX)?)
        };
        let weigh = |position: usize, rng: &mut Rng| {
            let host = &self.hosts[position];
            let free_at = free_at(cell[position], host)?;
            // Others may have acted on a report since it was made, though news would have come within a gap.
            // Chance in that proportion keeps managers with the same reports from all picking the same hosts.
            let unseen = (now - host.heard).min(LEAST_GAP) + LOOKAHEAD;
            Some((free_at.max(now) + self.silence_of(now, host) + Micros(rng.u64(..unseen.0)), host.record.id))
        };
        let mut found = Vec::new();
        if cell.len() > LOOKED_AT
            && class == Class::Regular
            && needs.named.is_empty()
            && needs.amount.named == Named::NONE
        {
            let listed = shortlist(cell, now, 2 * count, rng.usize(..cell.len()));
            found.extend(listed.into_iter().filter_map(|position| weigh(position, rng)));
        }
        // Labels may rule out most of a shortlist.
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

    fn outlook(&self, now: Moment, id: HostId, class: Class, offered: Option<&Timeline>) -> Option<Timeline> {
        let host = self.host(id).filter(|host| host.up)?;
        let (report, at) = host.report.as_ref()?;
        let mut timeline = offered.unwrap_or(report.timeline(class)).aged(now - *at, report.doubt);
        for booking in host.bookings.iter().filter(|booking| booking.class <= class) {
            if let Some(start) = timeline.earliest(booking.need, booking.ready_in, booking.runtime) {
                timeline.book(booking.need.packed(), start, booking.runtime);
            }
        }
        Some(timeline)
    }

    fn silence(&self, now: Moment, id: HostId) -> Micros {
        self.host(id).map_or(Micros::ZERO, |host| self.silence_of(now, host))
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
