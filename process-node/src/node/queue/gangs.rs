//! The parts of gangs that are queued here, and keep room for the time at which their other hosts will have some.
//!
//! A hold takes its place in the queue by its rank, like any task, so short tasks use the gap before it. Its rank comes
//! from its manager alone, and so is the same on all its hosts. Of the holds that wait, a host keeps only the best. So
//! the best gang gets all of its hosts, and no two gangs wait for each other.

use std::sync::Arc;

use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::{NEVER, SHORTEST, Timeline};
use apollo_shared::wire::peer::message::{Dispatch, GangOrder, HoldOutlook, LOOKAHEAD, ToManager};

use super::Queue;
use super::hold::LEAST_NEWS;
use super::running::Running;
use super::waiting::Waiting;
use crate::node::Output;

/// Where a hold goes in the forecast.
pub(super) struct Kept {
    pub start: Micros,
    pub is_waiting: bool,
}

impl Queue {
    pub(super) fn on_gang_order(&mut self, now: Moment, attempt: AttemptId, order: GangOrder) {
        let lane = &mut self.lanes.regular;
        let Some(task) = lane.waiting.iter_mut().find(|task| task.dispatch.attempt == attempt) else { return };
        let Some(hold) = &mut task.hold else { return };
        hold.renewed = now;
        match order {
            GangOrder::Hold { job_rank, start_in, is_waiting } => {
                if now + start_in > hold.gang_start + LEAST_NEWS {
                    lane.claims.on_room_freed();
                }
                (task.job_rank, hold.gang_start, hold.is_waiting) = (job_rank, now + start_in, is_waiting)
            }
            GangOrder::Commit => (hold.is_committed, hold.may_start) = (true, task.dispatch.work.is_follower()),
            GangOrder::Launch(agents) => {
                hold.may_start = true;
                if let Some(gang) = &mut Arc::make_mut(&mut task.dispatch).work.gang {
                    gang.agents = agents;
                }
            }
        }
    }

    /// Finds the place of a hold that could start `not_before` then, and tells its manager any news. `None` if it is to be
    /// given back. `is_behind` if a better gang waits here.
    pub(super) fn keep_hold(
        &self,
        now: Moment,
        task: &mut Waiting,
        forecast: &Timeline,
        not_before: Micros,
        is_behind: bool,
        out: &mut Output,
    ) -> Option<Kept> {
        let Dispatch { attempt, need, runtime, time_needed, .. } = *task.dispatch;
        let earliest = |not_before| forecast.earliest(need, not_before, runtime.mean).filter(|&start| start < NEVER);
        let has_overtaken = |other: &Running| {
            other.started > task.arrived
                && other.task.rank() > task.rank()
                && other.is_guess(now)
                && other.progress(now) > other.task.dispatch.runtime.mean
        };
        let is_overtaken = task.job_rank.overdue && self.of_class(Class::Regular).any(has_overtaken);
        let outlook = HoldOutlook { room_in: earliest(Micros::ZERO)?, start_in: earliest(not_before)?, is_overtaken };
        let hold =
            task.hold.as_mut().filter(|it| now - it.renewed < self.tuning.heartbeat * GangOrder::LAPSES_AFTER)?;
        if hold.is_committed {
            return (outlook.start_in <= SHORTEST).then_some(Kept { start: outlook.start_in, is_waiting: false });
        }
        let is_waiting = hold.is_waiting || outlook.room_in > LOOKAHEAD;
        let start = earliest(not_before.max(hold.gang_start - now))?;
        if (is_waiting && is_behind) || self.term.is_some_and(|term| !term.fits(now + start, time_needed)) {
            return None;
        }
        if hold.is_news(now, outlook) {
            hold.told = Some((now, outlook));
            task.sender.tell(out, ToManager::Outlook(attempt, outlook));
        }
        Some(Kept { start, is_waiting })
    }
}
