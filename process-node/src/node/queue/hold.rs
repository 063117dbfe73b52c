//! What a host knows of a gang whose part is in its queue.

use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::wire::peer::message::{Dispatch, HoldOutlook, LOOKAHEAD};

/// A manager is told of a new start if it is off by this much, and by this part of the wait.
pub(super) const LEAST_NEWS: Micros = Micros::from_millis(50);
const PARTS_OF_WAIT: u64 = 32;

#[derive(Clone)]
pub(super) struct Hold {
    pub is_committed: bool,
    pub may_start: bool,
    /// When the whole gang should start, and whether it waits for room on some host.
    pub gang_start: Moment,
    pub is_waiting: bool,
    pub renewed: Moment,
    pub told: Option<(Moment, HoldOutlook)>,
}

impl Hold {
    pub fn of(now: Moment, dispatch: &Dispatch) -> Option<Box<Self>> {
        let predicted = dispatch.work.gang.as_ref().map(|_| dispatch.info.predicted)?;
        Some(Box::new(Self {
            is_committed: false,
            may_start: false,
            gang_start: now + predicted.wait + predicted.transfer,
            is_waiting: predicted.wait > LOOKAHEAD,
            renewed: now,
            told: None,
        }))
    }

    pub fn is_news(&self, now: Moment, new: HoldOutlook) -> bool {
        let facts = |it: HoldOutlook| (it.start_in == Micros::ZERO, it.room_in > LOOKAHEAD, it.is_overtaken);
        self.told.is_none_or(|(at, old)| {
            let off_by = Micros((old.start_in - (now - at)).0.abs_diff(new.start_in.0));
            facts(old) != facts(new) || off_by > LEAST_NEWS.max(new.start_in / PARTS_OF_WAIT)
        })
    }
}
