//! A view of hosts whose state the script sets. Each has one CPU.

use apollo_shared::model::ids::{Boot, HostId, HostKey};
use apollo_shared::model::matrix::WaitMatrix;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::Timeline;
use apollo_shared::stored::record::{HostProfile, HostRecord};
use apollo_shared::stored::spec::Needs;
use apollo_shared::view::{ClusterView, Sought};
use apollo_shared::wire::peer::report::{Load, Report, Spare};
use fastrand::Rng;

const CAPACITY: Resources = Resources::new(MilliCpus::whole(1), Bytes::mib(8_192));
/// Every output has this size, and takes ten seconds to fetch.
pub const FILE_SIZE: Bytes = Bytes(1_000_000_000);

pub struct FakeHost {
    pub record: HostRecord,
    report: Report,
    /// The job's attempts, each with its run time.
    pub booked: Vec<(Class, Resources, Micros)>,
    /// How long other jobs keep the whole host busy.
    pub busy_for: Micros,
    pub silence: Micros,
    pub is_down: bool,
}

/// The hosts are numbered from 1.
pub struct FakeCluster(Vec<FakeHost>);

impl FakeCluster {
    pub fn new(hosts: u32) -> Self {
        let host = |id: u32| {
            let profile =
                HostProfile::plain(HostKey(id.into()), format!("h{id}"), ([127, 0, 0, 1], 0).into(), CAPACITY);
            let (record, timeline) = (HostRecord::unconfirmed(HostId(id), Boot(1), profile), Timeline::idle(CAPACITY));
            let (bandwidth, lease_generation) = (Bytes(FILE_SIZE.0 / 10), Some(record.lease_generation));
            let report = Report {
                hold: None,
                sequence: (Boot(1), 0),
                matrix: WaitMatrix::new(CAPACITY, &timeline),
                spare: Spare { timeline: timeline.clone(), claim: None },
                timeline,
                doubt: Micros::ZERO,
                claim: None,
                load: Load { bandwidth, lease_generation, ..Load::default() },
            };
            FakeHost {
                record,
                report,
                booked: Vec::new(),
                busy_for: Micros::ZERO,
                silence: Micros::ZERO,
                is_down: false,
            }
        };
        Self((1..=hosts).map(host).collect())
    }

    pub fn host(&mut self, host: u32) -> &mut FakeHost {
        &mut self.0[host as usize - 1]
    }

    fn get(&self, id: HostId) -> Option<&FakeHost> {
        self.0.iter().find(|host| host.record.id == id)
    }

    fn suitable(&self, needs: Needs) -> Vec<HostId> {
        self.host_ids().into_iter().filter(|&id| self.fit(id, needs).is_some()).collect()
    }
}

impl ClusterView for FakeCluster {
    fn record(&self, id: HostId) -> Option<&HostRecord> {
        self.get(id).map(|host| &host.record)
    }

    fn host_ids(&self) -> Vec<HostId> {
        self.0.iter().map(|host| host.record.id).collect()
    }

    fn in_view(&self) -> Vec<HostId> {
        self.host_ids()
    }

    fn host_count(&self) -> usize {
        self.0.len()
    }

    fn lasting_count(&self) -> usize {
        self.0.iter().filter(|host| !host.record.is_temporary()).count()
    }

    fn report(&self, id: HostId) -> Option<(&Report, Moment)> {
        self.get(id).map(|host| (&host.report, Moment(0)))
    }

    fn is_up(&self, id: HostId) -> bool {
        self.get(id).is_some_and(|host| !host.is_down)
    }

    fn is_down(&self, id: HostId) -> bool {
        self.get(id).is_some_and(|host| host.is_down)
    }

    fn may_answer(&self, now: Moment, id: HostId) -> bool {
        self.is_heard(now, id)
    }

    fn is_cold(&self) -> bool {
        false
    }

    fn seek(&mut self, _: Moment, _: Needs, _: &mut Rng) -> Sought {
        Sought::Needless
    }

    fn partner(&self, now: Moment, holders: &[HostId], shunned: &[HostId], _: u64) -> Option<HostId> {
        self.host_ids().into_iter().find(|id| self.is_heard(now, *id) && !holders.contains(id) && !shunned.contains(id))
    }

    fn safekeeper(&self, now: Moment) -> Option<HostId> {
        let keepers = self.0.iter().filter(|host| host.record.is_safekeeper()).map(|host| host.record.id);
        keepers.max_by_key(|&id| self.can_keep(now, id))
    }

    fn largest_disk(&self, needs: Needs) -> Option<Bytes> {
        self.0.iter().filter(|host| host.record.profile.fit(needs).is_some()).map(|it| it.report.load.disk.budget).max()
    }

    fn is_disk_pressed(&self) -> bool {
        false
    }

    fn cpus_up(&self) -> MilliCpus {
        MilliCpus::whole(self.0.iter().filter(|host| !host.is_down).count() as u32)
    }

    fn slots(&self, needs: Needs) -> u64 {
        self.suitable(needs).len() as u64
    }

    fn fitting(&self, needs: Needs, count: usize) -> Vec<HostId> {
        self.host_ids().into_iter().filter(|&id| self.fit(id, needs).is_some()).take(count).collect()
    }

    fn fit(&self, id: HostId, needs: Needs) -> Option<Resources> {
        self.get(id).filter(|host| !host.is_down && needs.allows(id))?.record.profile.fit(needs)
    }

    fn refresh(&mut self) {}

    fn best(&self, _: Moment, _: Class, needs: Needs, count: usize, _: &mut Rng) -> Vec<HostId> {
        self.suitable(needs).into_iter().take(count).collect()
    }

    fn outlook(&self, _: Moment, id: HostId, class: Class, _: Option<&Timeline>) -> Option<Timeline> {
        let host = self.get(id)?;
        let own = host.booked.iter().filter(|booked| booked.0 <= class).map(|&(_, need, runtime)| (need, runtime));
        let others = (host.busy_for > Micros::ZERO).then_some((CAPACITY, host.busy_for));
        Some(Timeline::draining(CAPACITY, own.chain(others)))
    }

    fn silence(&self, _: Moment, id: HostId) -> Micros {
        self.get(id).map_or(Micros::ZERO, |host| host.silence)
    }

    fn round_trip(&self, _: HostId) -> Micros {
        Micros::ZERO
    }

    fn fetching(&self, _: Moment, _: HostId) -> Micros {
        Micros::ZERO
    }

    fn book(&mut self, id: HostId, class: Class, need: Resources, _: Micros, runtime: Micros) {
        self.host(id.0).booked.push((class, need, runtime));
    }
}
