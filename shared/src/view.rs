//! What a job manager may ask of the resource monitor. The trait is in this crate so that neither imports the other.

use fastrand::Rng;

use crate::model::ids::HostId;
use crate::model::resources::{Bytes, MilliCpus, Resources};
use crate::model::sharing::Class;
use crate::model::time::{Micros, Moment};
use crate::model::timeline::Timeline;
use crate::stored::record::{HostRecord, Presence};
use crate::stored::spec::Needs;
use crate::wire::peer::report::Report;

/// After this many heartbeats of silence a host's wait is taken to grow, and after [`DOWN_AFTER`] the host is down.
pub const DOUBTED_AFTER: u64 = 2;
pub const DOWN_AFTER: u64 = 10;

/// What came of [`ClusterView::seek`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sought {
    /// All hosts are always in view.
    Needless,
    /// The last search is still under way.
    NotYet,
    Begun,
}

pub trait ClusterView {
    fn record(&self, id: HostId) -> Option<&HostRecord>;

    fn host_ids(&self) -> Vec<HostId>;

    /// In a large cluster, the only hosts that [`Self::best`] and [`Self::fit`] know.
    fn in_view(&self) -> Vec<HostId>;

    /// The number of hosts in the cluster, whether they are in view or not.
    fn host_count(&self) -> usize;

    /// The number of those that are not temporary.
    fn lasting_count(&self) -> usize;

    /// The newest report, and when it came.
    fn report(&self, id: HostId) -> Option<(&Report, Moment)>;

    fn is_up(&self, id: HostId) -> bool;

    /// Whether the host has announced that it is leaving, or has been silent for too long. A host that was never heard
    /// from is neither up nor down.
    fn is_down(&self, id: HostId) -> bool;

    /// Whether the host is up, and its next report is not overdue.
    fn is_heard(&self, now: Moment, id: HostId) -> bool {
        self.is_up(id) && self.silence(now, id) == Micros::ZERO
    }

    /// Whether the host is [heard](Self::is_heard), or is outside the sample that this host watches in a large cluster.
    fn may_answer(&self, now: Moment, id: HostId) -> bool;

    /// Whether the view has only begun to sample a large cluster, so that the hosts in it say little about the rest.
    fn is_cold(&self) -> bool;

    /// Asks the view to sample other hosts, because those in it have no room for such a task.
    fn seek(&mut self, now: Moment, needs: Needs, rng: &mut Rng) -> Sought;

    /// Picks a host for another copy of the files that `holders` have. It prefers a lasting host, then another rack,
    /// and `salt` breaks ties. It picks no temporary host if a lasting one has the files, since the copy would have to be
    /// made again each time that its host left.
    fn partner(&self, now: Moment, holders: &[HostId], shunned: &[HostId], salt: u64) -> Option<HostId>;

    /// A [safekeeper](HostRecord::is_safekeeper), and if possible one that [can take files](Self::can_keep) now.
    fn safekeeper(&self, now: Moment) -> Option<HostId>;

    /// Whether the host could be sent files now, if only as a last resort.
    fn can_keep(&self, now: Moment, id: HostId) -> bool {
        self.record(id).is_some_and(|host| host.presence == Presence::Up) && self.may_answer(now, id)
    }

    /// One of the lasting hosts, if all of them are stopped or silent. What temporary hosts make is then safe nowhere.
    fn absent_safekeeper(&self, now: Moment) -> Option<HostId> {
        self.safekeeper(now).filter(|&id| !self.can_keep(now, id))
    }

    /// The largest disk budget among the hosts that could run the task, whether they are up or not, or are yet to come from
    /// a pool. `None` if there is none.
    fn largest_disk(&self, needs: Needs) -> Option<Bytes>;

    /// Whether running jobs have nearly used up some host's disk budget.
    fn is_disk_pressed(&self) -> bool;

    fn cpus_up(&self) -> MilliCpus;

    /// How many tasks of this kind the hosts that are up could run at once.
    fn slots(&self, needs: Needs) -> u64;

    /// Up to `count` hosts that could run the task, whether they are in view or not.
    fn fitting(&self, needs: Needs, count: usize) -> Vec<HostId>;

    /// What the task would take of the host, if that is up, takes work, and has all that it needs.
    fn fit(&self, id: HostId, needs: Needs) -> Option<Resources>;

    /// Indexes the reports that have come since the last call, which [`Self::best`] needs. Most reports are replaced
    /// before anyone calls this, and so are never indexed.
    fn refresh(&mut self);

    /// Up to `count` hosts that suit, the least matrix wait first. Ties fall at random, so that managers do not all
    /// pick the same idle hosts.
    fn best(&self, now: Moment, class: Class, needs: Needs, count: usize, rng: &mut Rng) -> Vec<HostId>;

    /// Brings what is known of these hosts into the CPU's cache. In a large view, each would else be waited for in turn.
    fn prefetch(&self, _: &[HostId]) {}

    /// The best guess at a host's free resources from now on: its report, aged, less our dispatches since.
    /// An `offered` timeline takes the place of the report's.
    fn outlook(&self, now: Moment, id: HostId, class: Class, offered: Option<&Timeline>) -> Option<Timeline>;

    /// How long overdue the host's next report is.
    fn silence(&self, now: Moment, id: HostId) -> Micros;

    /// How long a message to the host and its answer take. It is zero for a host that is near.
    fn round_trip(&self, id: HostId) -> Micros;

    /// How long it is worth waiting to keep a task from the host. It is zero but for the ledger's voters in a cluster with
    /// gateways, whose CPUs and links all other hosts depend on.
    fn sparing(&self, _: HostId) -> Micros {
        Micros::ZERO
    }

    /// How long the host's link should still be busy with fetches, ours included.
    fn fetching(&self, now: Moment, id: HostId) -> Micros;

    /// Counts a dispatch or an upgrade against a host until a report includes it.
    fn book(&mut self, id: HostId, class: Class, need: Resources, ready_in: Micros, runtime: Micros);
}
