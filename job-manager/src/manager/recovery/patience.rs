//! How long a manager waits for an attempt whose host is out of touch. The longer the attempt has run, the longer the wait.

use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{HostRecord, Presence};
use apollo_shared::view::{DOUBTED_AFTER, DOWN_AFTER};

use super::has_outlived;
use crate::manager::context::Context;
use crate::manager::correction::{is_worth_waiting, may_run_twice};
use crate::manager::job::ManagedJob;
use crate::manager::tasks::{Attempt, TaskTable};

/// Every attempt is waited for this long, which is the silence after which the ledger declares a host lost.
const LEAST: Micros = Micros::from_secs(12);

/// When the attempt's host fell silent, if the attempt may be given up. Silence is enough for an attempt that is safe to
/// repeat. An exclusive attempt must surely be frozen or gone, which only the end of its lease generation proves.
pub(super) fn absent_since(cx: &Context, tasks: &TaskTable, attempt: &Attempt) -> Option<Moment> {
    let (host, is_down) = (attempt.host, cx.view.is_down(attempt.host));
    let is_outlived = has_outlived(cx.view, host, attempt.info.lease_generation);
    let is_absent = match tasks.plan().step(attempt.ready.step).is_exclusive() {
        true => is_outlived,
        false => is_down || (is_outlived && !cx.view.is_up(host)),
    };
    // A host that is down or lost has been silent for some time. One whose daemon has just restarted has not.
    let is_long_silent = is_down || cx.view.record(host).is_some_and(HostRecord::is_gone);
    let since = if is_long_silent { cx.now - LEAST } else { cx.now };
    is_absent.then(|| attempt.absent_since.map_or(since, |earlier| earlier.min(since)))
}

/// When to give up an attempt whose host has been out of touch `since` then.
pub(super) fn deadline(cx: &Context, tasks: &TaskTable, attempt: &Attempt, since: Moment) -> Moment {
    let stays_away =
        |host: &HostRecord| host.is_forgotten || matches!(host.presence, Presence::Leaving | Presence::Left);
    if cx.view.record(attempt.host).is_some_and(stays_away) {
        return cx.now;
    }
    let is_wanted = !tasks.is_stopped() && !tasks.cancelling().contains(&attempt.ready.task);
    // A replica has no work to lose, and is needed now.
    let at_stake = if is_wanted && tasks.step_of(attempt.ready.task).service.is_none() {
        attempt.work_by(since)
    } else {
        Micros::ZERO
    };
    since + cx.tuning.patience(at_stake).max(LEAST)
}

/// About how long it will be until the task can start again elsewhere, if the attempt's silent hosts stay so. `None` while
/// all its hosts are heard, if it has done enough work to be worth waiting for, or if the task may never start again.
pub fn replaced_in(cx: &Context, job: &ManagedJob, id: AttemptId, attempt: &Attempt) -> Option<Micros> {
    let (step, heartbeat) = (job.tasks.plan().step(attempt.ready.step), cx.tuning.heartbeat);
    let hosts = job.gangs.get(id).into_iter().flat_map(|gang| gang.hosts()).chain([attempt.host]);
    let overdue = hosts.map(|host| cx.view.silence(cx.now, host)).max()?;
    if overdue == Micros::ZERO || is_worth_waiting(cx, attempt, overdue) || step.once {
        return None;
    }
    let longest_silence = match step.is_exclusive() {
        _ if may_run_twice(cx, step) => Micros::ZERO,
        true => LEAST,
        false => heartbeat * DOWN_AFTER,
    };
    Some(longest_silence - (heartbeat * DOUBTED_AFTER + overdue))
}
