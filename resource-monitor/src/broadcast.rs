//! Makes this host's reports, and says when all hosts should get one.

use std::sync::Arc;

use apollo_shared::ids::Boot;
use apollo_shared::matrix::{Load, Report, WaitMatrix};
use apollo_shared::message::Standing;
use apollo_shared::resources::Resources;
use apollo_shared::time::{Micros, Moment};
use apollo_shared::timeline::Timeline;

const HEARTBEAT: Micros = Micros::from_secs(1);
/// Managers with work on a host get a report with every reply, so broadcasts can be this far apart.
const LEAST_GAP: Micros = Micros::from_millis(100);
/// Keeps a report within one datagram.
const REPORTED_LEVELS: usize = 24;

pub struct Broadcast {
    capacity: Resources,
    sequence: (Boot, u64),
    last: Option<Moment>,
    changed: bool,
}

impl Broadcast {
    pub fn new(boot: Boot, capacity: Resources) -> Self {
        Self { capacity, sequence: (boot, 0), last: None, changed: false }
    }

    pub fn report(&mut self, timeline: Timeline, claim: Option<Standing>, load: Load) -> Arc<Report> {
        self.sequence.1 += 1;
        let matrix = WaitMatrix::new(self.capacity, &timeline);
        Arc::new(Report { sequence: self.sequence, matrix, timeline: timeline.shortened(REPORTED_LEVELS), claim, load })
    }

    pub fn on_change(&mut self) {
        self.changed = true;
    }

    pub fn due(&self) -> Moment {
        self.last.map_or(Moment(0), |last| last + if self.changed { LEAST_GAP } else { HEARTBEAT })
    }

    pub fn on_sent(&mut self, now: Moment) {
        self.last = Some(now);
        self.changed = false;
    }
}
