//! Builds this host's reports, and decides when the next is to be broadcast.

use std::sync::Arc;

use apollo_shared::model::ids::Boot;
use apollo_shared::model::matrix::WaitMatrix;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::sharing::JobRank;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::{BUSY, Timeline};
use apollo_shared::tuning::Tuning;
use apollo_shared::wire::peer::report::{Load, Report, Spare, WaitingHold};

/// The least time between broadcasts. Managers with work on a host get a report with every reply, so need no more.
pub(crate) const LEAST_GAP: Micros = Micros::from_millis(100);
/// A report's timeline is cut to this many levels, so that the report fits in one datagram.
const REPORTED_LEVELS: usize = 24;
const SPARE_LEVELS: usize = 8;

/// The state of the host's queue once it has started all that it can. A report is made from it.
pub struct QueueState {
    pub timeline: Timeline,
    pub doubt: Micros,
    pub claim: Option<JobRank>,
    pub spare: Spare,
    pub hold: Option<WaitingHold>,
    /// Free capacity is on offer to a job, and will most likely be taken within a round trip, so it is not worth a
    /// broadcast.
    pub is_offering: bool,
    pub load: Load,
}

pub struct Broadcast {
    capacity: Resources,
    tuning: Tuning,
    sequence: (Boot, u64),
    sent: Option<(Arc<Report>, Moment)>,
    has_news: bool,
}

impl Broadcast {
    pub fn new(boot: Boot, capacity: Resources, tuning: Tuning) -> Self {
        Self { capacity, tuning, sequence: (boot, 0), sent: None, has_news: false }
    }

    pub fn report(&mut self, now: Moment, outlook: QueueState) -> Arc<Report> {
        let QueueState { mut timeline, mut doubt, claim, mut spare, hold, is_offering, load } = outlook;
        spare.timeline = spare.timeline.shortened(SPARE_LEVELS);
        let hold = hold.map(|hold| Box::new(WaitingHold { timeline: hold.timeline.shortened(SPARE_LEVELS), ..hold }));
        if !self.tuning.matrix {
            (timeline, doubt) = (timeline.flattened(), BUSY);
        }
        self.sequence.1 += 1;
        let (matrix, timeline) = (WaitMatrix::new(self.capacity, &timeline), timeline.shortened(REPORTED_LEVELS));
        let report = Arc::new(Report { sequence: self.sequence, matrix, timeline, doubt, claim, spare, hold, load });
        if !is_offering {
            self.has_news = self.sent.as_ref().is_none_or(|(sent, at)| is_news(&report, sent, now - *at));
        }
        report
    }

    pub fn hurry(&mut self) {
        self.sent = None;
    }

    pub fn due(&self) -> Moment {
        let gap = if self.has_news { LEAST_GAP } else { self.tuning.heartbeat };
        self.sent.as_ref().map_or(Moment(0), |(_, at)| *at + gap)
    }

    pub fn on_sent(&mut self, now: Moment, report: Arc<Report>) {
        self.sent = Some((report, now));
        self.has_news = false;
    }
}

/// Whether `report` says more than other hosts can work out by ageing `sent`, the report that they have.
pub(crate) fn is_news(report: &Report, sent: &Report, age: Micros) -> bool {
    let facts = |report: &Report| {
        let Load { managers, blame, used, lease_generation, disk, sending, is_bandwidth_measured, .. } = report.load;
        let room = report.timeline.free_now().cpus;
        (
            room,
            used.regular.cpus,
            report.timeline.free_now().named,
            report.spare.timeline.has_room_within(Micros::ZERO),
            [report.claim, report.spare.claim, report.hold.as_ref().map(|hold| hold.job_rank)]
                .map(|claim| claim.map(|claim| (claim.job, claim.overdue))),
            managers,
            blame.is_some(),
            lease_generation,
            disk.is_pressed(),
            (sending.files.checked_ilog2(), is_bandwidth_measured, report.load.has_guesses),
        )
    };
    let has_moved = |(wait, before): (Micros, Micros)| {
        let error = wait.0.abs_diff((before - age).0);
        (wait == Micros::ZERO) != (before == Micros::ZERO) || Micros(error) > (LEAST_GAP * 10).max(wait / 4)
    };
    facts(report) != facts(sent) || report.matrix.cells().zip(sent.matrix.cells()).any(has_moved)
}
