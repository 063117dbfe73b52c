//! What this host knows of other hosts: their last reports, how old those are, and what it has dispatched to them since. All
//! the managers on a host share one view. In a large cluster it has only some hosts, which [`scope`] chooses.

mod questions;
mod scope;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use apollo_shared::model::ids::{Boot, HostId};
use apollo_shared::model::matrix::{CPU_SIZES, MEM_SIZES};
use apollo_shared::model::resources::Resources;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::term::Term;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{HostRecord, Pool};
use apollo_shared::stored::spec::Needs;
use apollo_shared::tuning::Tuning;
use apollo_shared::view::{ClusterView, DOUBTED_AFTER, DOWN_AFTER};
use apollo_shared::wire::peer::message::LOOKAHEAD;
use apollo_shared::wire::peer::report::Report;
use ndarray::Array3;
use rustc_hash::FxHashMap;

use crate::roster::Roster;
use crate::sample::Sample;
use crate::sizes::{Size, Sizes};

const NEVER: Moment = Moment(u64::MAX);

struct HostState {
    /// As in `record`, which a search need then not load.
    id: HostId,
    record: Arc<HostRecord>,
    heard: Moment,
    /// True from the host's first report until it leaves or falls silent.
    up: bool,
    is_down: bool,
    report: Option<(Arc<Report>, Moment)>,
    /// The term in `report`, which is kept here to spare a search the loading of each host's report.
    term: Option<Term>,
    /// The sequence number of `report`.
    sequence: (Boot, u64),
    /// Dispatches that the report does not include yet, oldest first.
    bookings: VecDeque<Booking>,
    /// The host is listed in [`View::stale`].
    is_stale: bool,
    /// The host's size, while it is counted in [`View::sizes`].
    counted: Option<Size>,
}

/// A dispatch that is counted against its host's capacity until a report includes it.
struct Booking {
    class: Class,
    need: Resources,
    ready_in: Micros,
    runtime: Micros,
    /// The dispatch's number among the messages to its host. A report that has seen so many includes it. `None` until
    /// it is sent.
    included_at: Option<u64>,
}

/// What a report has changed in the view.
pub enum Heard {
    /// The report was ignored: its host is not in view, or a newer report is known.
    Nothing,
    Again,
    /// The report's host is new, has restarted or is back.
    CameUp,
}

pub struct View {
    roster: Arc<Roster>,
    sample: Sample,
    hosts: Vec<HostState>,
    positions: FxHashMap<HostId, usize>,
    heartbeat: Micros,
    /// The hosts whose cells in `free_at` do not yet reflect their last reports.
    stale: Vec<usize>,
    /// When a task could start, by CPU size, memory size and host. One cell across all hosts is contiguous.
    free_at: Array3<Moment>,
    /// How many rows and columns of `free_at` the largest hosts reach. The others need no updating.
    filled: (usize, usize),
    /// The sizes of the working hosts in view.
    sizes: Sizes,
    /// The hosts that are near their disk budgets.
    pressed: BTreeSet<HostId>,
    /// The round trip to each host that is far away, in view or not.
    far: FxHashMap<HostId, Micros>,
    /// The ledger's voters.
    pub voters: Vec<HostId>,
    /// See [`Tuning::gateways`].
    gateways: usize,
}

impl View {
    pub fn new(tuning: Tuning) -> Self {
        Self {
            roster: Arc::new(Roster::new(tuning.block)),
            sample: Sample::new(tuning),
            hosts: Vec::new(),
            positions: FxHashMap::default(),
            heartbeat: tuning.heartbeat,
            stale: Vec::new(),
            free_at: Array3::from_elem((CPU_SIZES.len(), MEM_SIZES.len(), 0), NEVER),
            filled: (1, 1),
            sizes: Sizes::default(),
            pressed: BTreeSet::new(),
            far: FxHashMap::default(),
            voters: Vec::new(),
            gateways: tuning.gateways,
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Returns false if the roster already has this record, or a newer one.
    pub fn on_host(&mut self, now: Moment, record: HostRecord) -> bool {
        if !self.roster.is_news(&record) {
            return false;
        }
        let (id, was_large) = (record.id, self.roster.is_large());
        if record.is_history() {
            self.far.remove(&id);
        }
        if record.is_history() && self.positions.contains_key(&id) {
            self.exclude(|_, other| other == id);
        }
        Arc::make_mut(&mut self.roster).insert(Arc::new(record));
        if was_large != self.roster.is_large() {
            self.on_roster(now, self.roster.clone());
        } else if !was_large || self.positions.contains_key(&id) {
            self.include(now, id);
        }
        true
    }

    /// Replaces the whole roster. The simulator uses this to share one among its hosts.
    pub fn on_roster(&mut self, now: Moment, roster: Arc<Roster>) {
        self.roster = roster;
        self.sample.hurry(now);
        let ids = if self.roster.is_large() { self.ids().collect() } else { self.host_ids() };
        ids.into_iter().for_each(|id| self.include(now, id));
    }

    /// Brings the host into view if it is not there, and updates its record.
    pub fn include(&mut self, now: Moment, id: HostId) {
        let Some(record) = self.roster.get(id).filter(|record| !record.is_history()).cloned() else { return };
        let position = *self.positions.entry(id).or_insert(self.hosts.len());
        match self.hosts.get_mut(position) {
            Some(known) => known.record = record,
            None => self.hosts.push(HostState {
                id,
                record,
                heard: now,
                up: false,
                is_down: false,
                report: None,
                term: None,
                sequence: Default::default(),
                bookings: VecDeque::new(),
                is_stale: false,
                counted: None,
            }),
        }
        self.on_membership(position);
    }

    /// Takes in a report that is `age` old, and was made after the host had handled `taken` of this host's messages.
    pub fn on_report(&mut self, now: Moment, id: HostId, report: Arc<Report>, age: Micros, taken: u64) -> Heard {
        let Some(&position) = self.positions.get(&id) else { return Heard::Nothing };
        let host = &mut self.hosts[position];
        // Bookings are cleared even by an outdated report, since a relay may have brought a newer one, which has no `taken`.
        while host.bookings.pop_front_if(|booking| booking.included_at.is_some_and(|at| at <= taken)).is_some() {}
        if host.sequence > report.sequence {
            return Heard::Nothing;
        }
        let came_up = std::mem::replace(&mut host.sequence, report.sequence).0 != report.sequence.0 || !host.up;
        if report.load.disk.is_pressed() {
            self.pressed.insert(id);
        } else {
            self.pressed.remove(&id);
        }
        host.term = report.load.term;
        (host.report, host.heard, host.is_down, host.up) =
            (Some((report, Moment(now.0.saturating_sub(age.0)))), now, false, true);
        if came_up {
            self.on_membership(position);
            return Heard::CameUp;
        }
        self.mark_stale(position);
        Heard::Again
    }

    pub fn on_round_trip(&mut self, id: HostId, time: Micros) {
        if time > LOOKAHEAD {
            self.far.insert(id, time)
        } else {
            self.far.remove(&id)
        };
    }

    pub fn on_down(&mut self, id: HostId) {
        if let Some(&position) = self.positions.get(&id) {
            (self.hosts[position].up, self.hosts[position].is_down) = (false, true);
            self.pressed.remove(&id);
            self.on_membership(position);
        }
    }

    /// Forgets the dispatches that were on their way to the host, since they will not arrive.
    pub fn drop_bookings(&mut self, id: HostId) {
        if let Some(host) = self.host_mut(id) {
            host.bookings.clear();
        }
    }

    /// Notes that the oldest booked and unsent dispatch to the host has gone out as message number `count`.
    pub fn on_sent(&mut self, id: HostId, count: u64) {
        if let Some(host) = self.host_mut(id) {
            let first_unsent = host.bookings.partition_point(|booking| booking.included_at.is_some());
            if let Some(booking) = host.bookings.get_mut(first_unsent) {
                booking.included_at = Some(count);
            }
        }
    }

    /// Call this when this host itself was paused, since the silence of others meanwhile proves nothing.
    pub fn on_own_pause(&mut self, now: Moment) {
        self.hosts.iter_mut().filter(|host| !host.is_down).for_each(|host| host.heard = now);
        self.sample.on_own_pause(now);
    }

    pub fn silent(&self, now: Moment) -> Vec<HostId> {
        let silent = self.hosts.iter().filter(|host| host.up && now - host.heard > self.heartbeat * DOWN_AFTER);
        silent.map(|host| host.id).collect()
    }

    /// The hosts that are in view.
    pub fn ids(&self) -> impl Iterator<Item = HostId> {
        self.hosts.iter().map(|host| host.id)
    }

    /// The records of all hosts, in view or not.
    pub fn records(&self) -> impl Iterator<Item = &HostRecord> {
        self.roster.records().map(|record| &**record)
    }

    /// The records of all hosts that have not been forgotten.
    pub fn remembered(&self) -> impl Iterator<Item = &HostRecord> {
        self.records().filter(|record| !record.is_forgotten)
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.remembered().flat_map(|record| &record.pools)
    }

    /// The hosts that are up and take work. In a large cluster that is by the roster, less those known here to be down.
    pub fn records_working(&self) -> impl Iterator<Item = &HostRecord> {
        self.records().filter(|record| self.counts_as_working(record))
    }

    fn counts_as_working(&self, record: &HostRecord) -> bool {
        match self.roster.is_large() {
            true => record.takes_work() && !self.is_down(record.id),
            false => self.is_working(record.id),
        }
    }

    /// Whether the host is in view, is up and takes work.
    pub fn is_working(&self, id: HostId) -> bool {
        self.host(id).is_some_and(HostState::is_working)
    }

    /// Whether the host is in view, and the ledger lists it as present.
    pub fn expects(&self, id: HostId) -> bool {
        self.host(id).is_some_and(|host| !host.record.is_gone())
    }

    /// Whether users are told that the host is up.
    pub fn seems_up(&self, record: &HostRecord) -> bool {
        !record.is_gone() && if self.roster.is_large() { !self.is_down(record.id) } else { self.is_up(record.id) }
    }

    /// Whether the host is down, by this host's own knowledge or else the ledger's.
    pub fn is_out_of_reach(&self, id: HostId) -> bool {
        self.is_down(id)
            || (self.roster.is_large() && !self.is_up(id) && self.record(id).is_some_and(HostRecord::is_gone))
    }

    /// How long ago the host was last heard, directly or through a relay.
    pub fn age(&self, now: Moment, id: HostId) -> Option<Micros> {
        self.host(id).filter(|host| host.report.is_some()).map(|host| now - host.heard)
    }

    fn sizes_up(&self) -> &Sizes {
        if self.roster.is_large() { &self.roster.sizes } else { &self.sizes }
    }

    fn host(&self, id: HostId) -> Option<&HostState> {
        self.positions.get(&id).map(|&position| &self.hosts[position])
    }

    fn silence_of(&self, now: Moment, host: &HostState) -> Micros {
        now - host.heard - self.heartbeat * DOUBTED_AFTER
    }

    fn host_mut(&mut self, id: HostId) -> Option<&mut HostState> {
        self.positions.get(&id).map(|&position| &mut self.hosts[position])
    }

    fn on_membership(&mut self, position: usize) {
        let host = &mut self.hosts[position];
        let size = host.is_working().then(|| Size::of(&host.record));
        self.sizes.replace(std::mem::replace(&mut host.counted, size), size);
        self.mark_stale(position);
    }

    fn mark_stale(&mut self, position: usize) {
        if !std::mem::replace(&mut self.hosts[position].is_stale, true) {
            self.stale.push(position);
        }
    }

    fn fill_cells(&mut self, position: usize) {
        let host = &self.hosts[position];
        let Resources { cpus, mem, .. } = host.record.profile.capacity;
        self.filled.0 = self.filled.0.max(CPU_SIZES.partition_point(|&size| size <= cpus));
        self.filled.1 = self.filled.1.max(MEM_SIZES.partition_point(|&size| size <= mem));
        let report = host.report.as_ref().filter(|_| host.up);
        for row in 0..self.filled.0 {
            let mut waits = report.map(|(report, at)| report.matrix.common_row(row).map(|wait| *at + wait));
            for column in 0..self.filled.1 {
                self.free_at[[row, column, position]] = waits.as_mut().and_then(Iterator::next).unwrap_or(NEVER);
            }
        }
    }
}

impl HostState {
    /// A restarted daemon gets no work until the ledger has its new boot, since that ends the lease generation in a
    /// dispatch.
    fn is_working(&self) -> bool {
        self.up && self.record.takes_work() && self.sequence.0 == self.record.boot
    }

    fn fit(&self, needs: Needs) -> Option<Resources> {
        let size = self.counted.filter(|_| needs.allows(self.id) && needs.fits_in(self.term))?;
        // Most tasks need only CPUs and memory, which can be checked without loading the host's record.
        if needs.is_plain() {
            size.covers(needs.amount).then_some(needs.amount)
        } else {
            self.record.profile.fit(needs)
        }
    }
}
