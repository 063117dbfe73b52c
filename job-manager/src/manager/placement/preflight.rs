//! The last checks on a task that has found room: that it can get its inputs, and that starting it is safe.

use apollo_shared::model::ids::{Epoch, HostId};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::Ending;

use super::watermarks::needs_watermark;
use super::{Round, Want};
use crate::graph::{Mark, Ready};
use crate::manager::checkpoints::awaited_holder;
use crate::manager::context::Context;
use crate::manager::job::ManagedJob;
use crate::manager::tasks::{ParkedFor, TaskTable};

/// Watermarks are raised for the tasks that could start within this time, which is a few batches.
const WATERMARK_LEAD: Micros = Micros::from_millis(300);

pub(super) enum Checked {
    Passed,
    /// The task goes back to the ready queue, and its step waits until the ledger has the next batch.
    Paused,
    /// The task has been parked, or has ended.
    Withheld,
}

impl Round<'_> {
    pub(super) fn preflight(&mut self, cx: &Context, want: &Want, host: HostId) -> Checked {
        let Self { job, watermarks, dispatcher, doubted, .. } = self;
        let Ready { task, step, .. } = want.ready;
        if let Some(cause) = job.tasks.plan().bad_path(task) {
            job.tasks.fail(cx.now, task, Some(cause));
            return Checked::Withheld;
        }
        let has_inputs = !(want.step.reads_files() || want.step.program.software.is_some())
            || (job.files.secure_inputs(cx, &mut job.tasks, want.ready) && fits_a_disk(cx, &mut job.tasks, want, host));
        let has_values = |job: &mut ManagedJob| {
            job.calls.secure_values(cx, &mut job.tasks, &mut job.files.catalog, want.ready)
                && fits_a_disk(cx, &mut job.tasks, want, host)
        };
        if !has_inputs || (want.step.takes_calls && !has_values(job)) {
            return Checked::Withheld;
        }
        if want.step.checkpoint
            && let Some(holder) = awaited_holder(cx, &job.tasks, task)
        {
            job.tasks.park(want.ready, ParkedFor::Host(holder));
            return Checked::Withheld;
        }
        // Attempts of an earlier pass that wait for their intents have no room booked yet, so no more may join them.
        let has_unsent = job.tasks.unsent().next().is_some();
        let mut is_paused = has_unsent && needs_intent(cx, job, want, host, dispatcher.last_serial());
        is_paused |= !job.may_use(cx, host);
        if needs_watermark(want.step) {
            let ids = job.tasks.plan().layout(step).tasks.clone();
            let position = task.0 - ids.start;
            let may_be_running = watermarks.is_inherited(step, position) && !job.tasks.graph().has(task, Mark::Fresh);
            if let Some(host) = doubted.filter(|_| may_be_running) {
                job.tasks.park(want.ready, ParkedFor::Host(host));
                return Checked::Withheld;
            }
            let slots = cx
                .view
                .cpus_up()
                .0
                .div_ceil(want.needs.amount.cpus.0.max(1))
                .min(want.step.max_parallel.unwrap_or(u32::MAX));
            let waves = WATERMARK_LEAD.0.div_ceil(want.runtime.mean.0.max(1)) as u32;
            watermarks.raise(step, (position + 1).saturating_add(slots.saturating_mul(waves)).min(ids.len() as u32));
            if !watermarks.covers(step, position) {
                job.tasks.journal.hurry(cx.now);
                is_paused = true;
            }
        }
        if is_paused {
            job.tasks.pause(step);
        }
        if is_paused { Checked::Paused } else { Checked::Passed }
    }
}

/// Whether the ledger must know of the attempt before it is sent. That holds for a `once` task, and for one that might
/// kill the manager's own host before its start was recorded, since it would never be found out. It also holds after an
/// exclusive attempt was given up: that may only be frozen, and a manager that knew of no later one would renew it.
pub(super) fn needs_intent(cx: &Context, job: &ManagedJob, want: &Want, host: HostId, dispatched: u64) -> bool {
    let last_ending = || job.tasks.record(want.ready.task)?.attempts.last()?.ending.as_ref();
    let replaces_frozen = want.step.is_exclusive() && matches!(last_ending(), Some(Ending::Lost | Ending::Evicted));
    let has_crashed = || job.tasks.record(want.ready.task).is_some_and(|record| record.crashes > 0);
    let is_early = job.out.epoch > Epoch(1) && dispatched < u64::from(cx.view.cpus_up().0.div_ceil(1_000));
    // A gang's intent is recorded when it commits.
    !want.step.is_gang() && (want.step.once || replaces_frozen || (host == cx.here && (is_early || has_crashed())))
}

/// If the inputs are too large for this host, the task is parked. If they are too large for every host, it fails.
fn fits_a_disk(cx: &Context, tasks: &mut TaskTable, want: &Want, host: HostId) -> bool {
    let needed = want.locality.all.bytes;
    if cx.view.report(host).is_none_or(|(report, _)| needed <= report.load.disk.budget) {
        return true;
    }
    let largest = cx.view.largest_disk(want.needs).unwrap_or_default();
    if needed <= largest {
        tasks.park(want.ready, ParkedFor::Host(host));
    } else {
        let cause = format!(
            "its inputs take {needed}, and the largest disk budget of a host that could run it is {largest}; see `apollo up --disk`"
        );
        tasks.fail(cx.now, want.ready.task, Some(cause));
    }
    false
}
