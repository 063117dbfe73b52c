//! Adds the values that a job's tasks find to its plan.
//!
//! A new manager must give every task the same id, so no task may start before the ledger has its segment. The task that
//! has listed the values therefore counts as running until then, and all that depends on them waits for that task.
//!
//! If a place gets other values than before, this manager places nothing more, and stops what has followed from the old
//! ones. The ledger then voids those tasks, adds the segment and gives the job a new manager, all in one command.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::ids::{AttemptId, TaskId};
use apollo_shared::model::time::{Moment, Timing};
use apollo_shared::stored::record::{Batch, Supersession};
use apollo_shared::stored::spec::{Listing, Segment};
use apollo_shared::wire::peer::message::Exit;
use rustc_hash::FxHashSet;

use super::files::Catalog;
use super::tasks::TaskTable;
use crate::graph::{Phase, followers};
use crate::plan::Plan;

const BATCH_BYTES: usize = 1 << 20;

/// What becomes of values that a task has found.
pub enum Admission {
    /// The ledger has them, as the segment of this number.
    Recorded(u32),
    /// Ask again once the ledger has taken another batch.
    Pending,
    /// They are not wanted: the job is stopping, or the task follows from values that are being superseded.
    Unwanted,
    /// The task fails with this cause.
    Refused(String),
}

/// A segment that is to supersede another.
struct Replacement {
    lister: TaskId,
    segment: Segment,
    followers: Vec<Range<u32>>,
    /// No attempt of a follower can be running.
    is_quiet: bool,
    is_sent: bool,
}

pub struct Growth {
    /// How many of the plan's segments the ledger has.
    recorded: u32,
    unsent: VecDeque<Segment>,
    /// The results of the attempts whose values are [`Admission::Pending`].
    pub held: Vec<(AttemptId, Timing, Exit)>,
    replacement: Option<Replacement>,
    /// Under an earlier manager, some place has got other values.
    pub has_superseded: bool,
}

impl Growth {
    pub fn new(plan: &Plan) -> Self {
        let places = FxHashSet::from_iter(plan.segments().iter().map(|segment| (segment.axis, &segment.within)));
        let (recorded, has_superseded) = (plan.segments().len() as u32, places.len() < plan.segments().len());
        Self { recorded, unsent: VecDeque::new(), held: Vec::new(), replacement: None, has_superseded }
    }

    pub fn is_replacing(&self) -> bool {
        self.replacement.is_some()
    }

    /// Whether the task has followed from values that are being superseded.
    pub fn is_voiding(&self, task: TaskId) -> bool {
        self.replacement.as_ref().is_some_and(|Replacement { lister, followers, .. }| {
            let after = followers.partition_point(|ids| ids.end <= task.0);
            task != *lister && followers.get(after).is_some_and(|ids| ids.contains(&task.0))
        })
    }

    pub fn admit(
        &mut self,
        now: Moment,
        tasks: &mut TaskTable,
        catalog: &mut Catalog,
        task: TaskId,
        listing: &Arc<Listing>,
    ) -> Admission {
        let known = tasks.plan().listed_by(task).map(|(number, known)| (number, known == listing));
        let Some(segment) = tasks.plan().segment_of(task, listing.clone()) else { return Admission::Unwanted };
        match known {
            _ if self.is_voiding(task) => return Admission::Unwanted,
            Some((number, true)) if number < self.recorded => return Admission::Recorded(number),
            Some((_, true)) => {}
            _ if tasks.is_stopped() => return Admission::Unwanted,
            _ if self.is_replacing() => {}
            Some((_, false)) => {
                if let Err(error) = Plan::clone(tasks.plan()).grow(segment.clone()) {
                    return Admission::Refused(tasks.plan().explain(&error));
                }
                let followers = followers(tasks.plan(), task);
                self.replacement =
                    Some(Replacement { lister: task, segment, followers, is_quiet: false, is_sent: false });
            }
            None => {
                // A plan that the catalog shares would be copied.
                catalog.set_plan(Arc::default());
                let grown = tasks.grow(now, segment.clone());
                catalog.set_plan(tasks.plan().clone());
                if let Err(error) = grown {
                    return Admission::Refused(tasks.plan().explain(&error));
                }
                self.unsent.push_back(segment);
                tasks.journal.hurry(now);
            }
        }
        Admission::Pending
    }

    /// Call it whenever the manager acts while it [is replacing](Self::is_replacing). `is_quiet` if no attempt of a task
    /// that is to be voided can be running.
    pub fn review(&mut self, now: Moment, tasks: &mut TaskTable, is_quiet: bool) {
        self.replacement.take_if(|replacement| tasks.is_stopped() && !replacement.is_sent);
        if let Some(replacement) = self.replacement.as_mut().filter(|replacement| !replacement.is_sent) {
            replacement.is_quiet = is_quiet;
            if is_quiet {
                tasks.journal.hurry(now);
            }
        }
    }

    /// The segments for the next batch. Call it after the journal has given that its records.
    pub fn take(&mut self, now: Moment, tasks: &mut TaskTable) -> (Vec<Segment>, Option<Supersession>) {
        let (mut segments, mut bytes) = (Vec::new(), 0);
        while let Some(segment) =
            self.unsent.pop_front_if(|next| bytes == 0 || bytes + next.listing.size() < BATCH_BYTES)
        {
            bytes += 64 + segments.push_mut(segment).listing.size();
        }
        let is_last = segments.is_empty() && tasks.journal.is_empty();
        let due = self.replacement.as_mut().filter(|replacement| replacement.is_quiet && !replacement.is_sent);
        if !self.unsent.is_empty() || (due.is_some() && !is_last) {
            tasks.journal.hurry(now);
        }
        let Some(Replacement { lister, segment, followers, is_sent, .. }) = due.filter(|_| is_last) else {
            return (segments, None);
        };
        *is_sent = true;
        let failure = started_once(tasks, followers).map(|task| {
            let (axis, task) = (&tasks.plan().axes[segment.axis.index()].name, tasks.plan().task_name(task));
            let cause = format!(
                "a lost file was made again and gave the axis `{axis}` other values, but the `once` task {task} had started \
                 with the old ones; `apollo retry` goes on with the new"
            );
            (cause, tasks.skew.to_cluster(now))
        });
        debug_assert!(followers.iter().any(|ids| ids.contains(&lister.0)));
        (vec![segment.clone()], Some(Supersession { tasks: followers.clone(), failure }))
    }

    pub fn on_recorded(&mut self, batch: &Batch) {
        if batch.supersession.is_none() {
            self.recorded += batch.segments.len() as u32;
        }
    }

    /// Whether the ledger has every segment of the plan.
    pub fn is_recorded(&self, plan: &Plan) -> bool {
        self.recorded as usize == plan.segments().len()
    }
}

fn started_once(tasks: &TaskTable, among: &[Range<u32>]) -> Option<TaskId> {
    among.iter().cloned().flatten().map(TaskId).find(|&task| {
        let has_attempts = || tasks.record(task).is_some_and(|record| !record.attempts.is_empty());
        tasks.step_of(task).once && (matches!(tasks.phase(task), Phase::Succeeded | Phase::Failed) || has_attempts())
    })
}
