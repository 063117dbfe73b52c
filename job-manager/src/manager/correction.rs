//! The corrections that a manager makes to attempts that it has sent: it recalls a queued one when a better host has
//! appeared, and duplicates a straggler. Both wait until the job has no backlog to use the room, unless the attempt
//! is overdue in its host's queue.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use apollo_shared::model::ids::{AttemptId, HostId, TaskId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::{ByClass, Class};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::spec::Step;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::message::ToHost;
use rustc_hash::{FxHashMap, FxHashSet};

use super::context::{Context, Outgoing};
use super::files::patience;
use super::job::{MOST_CRASHES, ManagedJob};
use super::placement::{Choice, Decision, Dispatcher, Offers, Pass, Want};
use super::quota::{Chosen, Quota};
use super::tasks::{Attempt, TaskTable};
use crate::graph::Phase;
use crate::plan::Plan;

/// A review looks at every live attempt, so a large job does it less often.
const REVIEW_GAP: Micros = Micros::from_millis(20);
const REVIEW_GAP_PER_ATTEMPT: Micros = Micros(10);
const MOST_REVIEWED: usize = 64;
/// A smaller gain than this is not worth a recall, or a duplicate.
const LEAST_RECALL_GAIN: Micros = Micros::from_millis(50);
const LEAST_DUPLICATE_GAIN: Micros = Micros::from_secs(1);
/// A task is recalled once, or this often if it is overdue each time, so that two hosts cannot pass it back and forth.
const MOST_RECALLS: u8 = 4;
const LEAST_FROZEN: Micros = Micros::from_secs(2);
/// One task in this many may be duplicated, and a few more. A step whose tasks just differ wastes no more than that.
const TASKS_PER_DUPLICATE: u32 = 10;
const FREE_DUPLICATES: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Correction {
    /// Takes back an attempt that is queued, or has been frozen for as long as it had run.
    Recall,
    Duplicate,
    /// A duplicate because the host is silent. That is no guess about the task, so no budget applies.
    Rescue,
}

/// An attempt that is better off elsewhere, if that costs less than `worth`.
struct Case {
    id: AttemptId,
    correction: Correction,
    worth: Micros,
}

/// Whether a task of the step may get a second attempt while its first may still be running.
pub(super) fn may_run_twice(cx: &Context, step: &Step) -> bool {
    // A Python function, a service and what uses one may have effects that nothing has declared.
    let has_effects = step.takes_calls || step.service.is_some() || !step.uses.is_empty();
    cx.tuning.duplicate && !has_effects && !step.is_exclusive() && step.max_parallel.is_none()
}

/// Whether the attempt has done enough work to be waited for, though its host is `overdue` by so long.
pub(super) fn is_worth_waiting(cx: &Context, attempt: &Attempt, overdue: Micros) -> bool {
    overdue < cx.tuning.patience(attempt.work_by(cx.now - overdue))
}

#[derive(Default)]
pub struct Corrector {
    next_review: Moment,
    /// The hosts where room would let some attempt be corrected.
    pub wanted: ByClass<Vec<HostId>>,
    recalls: FxHashMap<TaskId, u8>,
    /// The queued attempts whose hosts have said that they will start later than predicted.
    overdue: FxHashSet<AttemptId>,
}

impl Corrector {
    /// A host has said when a queued attempt should start, and how far its inputs have come.
    pub fn on_queued(&mut self, tasks: &mut TaskTable, id: AttemptId, start: Moment, fetched: Option<[Bytes; 2]>) {
        if let Some(attempt) = tasks.attempt_mut(id).filter(|attempt| attempt.started.is_none()) {
            (attempt.told_start, attempt.fetched) = (Some(start), fetched);
            if start > attempt.due_to_start() + LEAST_RECALL_GAIN {
                self.overdue.insert(id);
            }
        }
    }

    /// Gives the hosts that recalled tasks should go to. Their offers are to stay open until those tasks are back.
    pub fn review(
        &mut self,
        cx: &mut Context,
        job: &mut ManagedJob,
        quota: &Quota,
        dispatcher: &mut Dispatcher,
        offers: &ByClass<Offers>,
    ) -> Vec<(Class, HostId)> {
        let (live, mut reserved) = (job.tasks.attempts().len() as u64, Vec::new());
        self.overdue.retain(|id| job.tasks.attempts().get(id).is_some_and(|attempt| attempt.started.is_none()));
        let has_backlog = job.tasks.graph().backlog() > 0;
        if live == 0 || job.tasks.is_stopped() || job.tasks.is_held || (has_backlog && self.overdue.is_empty()) {
            self.wanted = ByClass::default();
            return reserved;
        }
        if cx.now < self.next_review
            && Class::BOTH.iter().all(|&it| offers[it].is_empty() || self.wanted[it].is_empty())
        {
            job.out.wake_by(self.next_review);
            return reserved;
        }
        self.next_review = cx.now + REVIEW_GAP + REVIEW_GAP_PER_ATTEMPT * live;
        let mut cases = self.find_cases(cx, &job.tasks, &mut job.out);
        cases.retain(|case| !has_backlog || (case.correction == Correction::Recall && self.overdue.contains(&case.id)));
        cases.sort_by_key(|case| Reverse(case.worth));
        cases.truncate(MOST_REVIEWED);
        cases.retain(|case| case.correction == Correction::Recall || self.can_duplicate(cx, job, case));

        // Whatever can be regular is, even if the attempt that it replaces was not.
        let (regular, others): (Vec<_>, Vec<_>) = cases.into_iter().partition(|case| {
            let attempt = &job.tasks.attempts()[&case.id];
            (case.correction == Correction::Recall && attempt.info.class == Class::Regular)
                || quota.may_run_as(&job.tasks, Class::Regular, attempt.ready, Chosen::default())
        });
        let plan = job.tasks.plan().clone();
        for (class, cases) in Class::BOTH.into_iter().zip([regular, others]) {
            let (chosen, wanted) = choose(cx, job, quota, dispatcher, &plan, (class, &offers[class]), cases);
            self.wanted[class] = wanted;
            for (Case { id, correction, .. }, want, decision) in chosen {
                job.out.wake_by(self.next_review);
                let Some(attempt) = job.tasks.attempt_mut(id) else { continue };
                match correction {
                    Correction::Recall => {
                        // The task comes back as a bounce, unless it has started, and is then placed anew.
                        let recalls = self.recalls.entry(want.ready.task).or_default();
                        *recalls = recalls.saturating_add(1);
                        attempt.rests_until = cx.now + LEAST_FROZEN;
                        job.out.send(cx, attempt.host, ToHost::Recall(id));
                        reserved.push((class, decision.best.host));
                    }
                    Correction::Duplicate | Correction::Rescue => {
                        attempt.fell_silent = correction == Correction::Rescue;
                        job.files.catalog.on_dispatched(want.ready.task, decision.best.host);
                        dispatcher.dispatch(cx, job, quota, &want, &decision, Some(id));
                    }
                }
            }
        }
        reserved
    }

    /// If the inputs went silent together with the attempt, that is given up in time, so that they are made again.
    fn can_duplicate(&self, cx: &Context, job: &mut ManagedJob, case: &Case) -> bool {
        let attempt = job.tasks.attempts()[&case.id];
        if job.files.are_inputs_at_hand(cx, &job.tasks, attempt.ready.task) {
            return true;
        }
        let silence = cx.view.silence(cx.now, attempt.host);
        if case.correction == Correction::Rescue && silence >= patience(cx.now - attempt.dispatched - silence) {
            job.give_up_for_now(cx.now, case.id);
        }
        job.out.wake_by(self.next_review.max(cx.now + cx.tuning.heartbeat / 4));
        false
    }

    /// Also sets the time at which some other attempt may have become a case.
    fn find_cases(&self, cx: &Context, tasks: &TaskTable, out: &mut Outgoing) -> Vec<Case> {
        let (now, mut cases) = (cx.now, Vec::new());
        // A job of one task has its output streamed to its user, who would see it twice.
        let may_duplicate = tasks.graph().own_counts().total > 1 && is_within_budget(tasks);
        for (&id, attempt) in tasks.attempts() {
            let (task, step) = (attempt.ready.task, tasks.plan().step(attempt.ready.step));
            if attempt.sibling.is_some() || step.is_gang() || tasks.phase(task) == Phase::AwaitingIntent {
                continue;
            }
            if let (Some(frozen), Some(started)) = (attempt.frozen_since, attempt.started)
                && cx.view.is_heard(now, attempt.host)
            {
                let due = (frozen + (frozen - started).max(LEAST_FROZEN)).max(attempt.rests_until);
                if due <= now {
                    cases.push(Case { id, correction: Correction::Recall, worth: Micros::MAX / 4 });
                }
                out.wake_by(due.max(now + cx.tuning.heartbeat / 4));
                continue;
            }
            if may_run_twice(cx, step) {
                let overdue = cx.view.silence(now, attempt.host);
                if overdue > Micros::ZERO {
                    if !is_worth_waiting(cx, attempt, overdue)
                        && tasks.record(task).map_or(0, |record| record.crashes) < MOST_CRASHES - 1
                    {
                        cases.push(Case { id, correction: Correction::Rescue, worth: Micros::MAX / 2 });
                    }
                    out.wake_by(now + cx.tuning.heartbeat);
                    continue;
                }
                // With checkpoints, attempts do different amounts of work, so none can be told to be late.
                let is_allowed = may_duplicate && !step.checkpoint && !tasks.duplicated.contains(&task);
                match if is_allowed { straggling(now, tasks, attempt, cx.view) } else { Err(None) } {
                    Ok(worth) => {
                        cases.push(Case { id, correction: Correction::Duplicate, worth });
                        continue;
                    }
                    // A host's silence is no event, so that too has to be looked for.
                    Err(late_at) => out.wake_by(late_at.into_iter().fold(now + cx.tuning.heartbeat, Moment::min)),
                }
            }
            let wait = attempt.expected_start() - now;
            let most_recalls = if self.overdue.contains(&id) { MOST_RECALLS } else { 1 };
            if cx.tuning.recall
                && attempt.started.is_none()
                && step.service.is_none()
                && wait > LEAST_RECALL_GAIN
                && attempt.rests_until <= now
                && self.recalls.get(&task).is_none_or(|&recalls| recalls < most_recalls)
            {
                let worth = tasks.remaining(now, attempt, cx.view) - LEAST_RECALL_GAIN.max(wait / 4);
                cases.push(Case { id, correction: Correction::Recall, worth });
            }
        }
        cases
    }
}

/// Gives the cases for which a better host has room in the class, and the hosts where room would help the others.
fn choose<'a>(
    cx: &mut Context,
    job: &mut ManagedJob,
    quota: &Quota,
    dispatcher: &Dispatcher,
    plan: &'a Plan,
    (class, offers): (Class, &Offers),
    cases: Vec<Case>,
) -> (Vec<(Case, Want<'a>, Decision)>, Vec<HostId>) {
    let (job_rank, mut rng) = (quota.job_rank(cx.now, job, class, cx.view), cx.rng.fork());
    let (mut chosen, mut needed, mut unhelped) = (Vec::new(), Chosen::default(), BTreeSet::new());
    if !cases.is_empty() {
        cx.view.refresh();
    }
    let mut pass = Pass::new(cx, class, job_rank, offers, MOST_REVIEWED);
    for case in cases {
        let attempt @ Attempt { ready, host, info, .. } = job.tasks.attempts()[&case.id];
        // A fetch that has proved slow may be as slow to any other host, and there it would start over.
        let cost = |choice: &Choice| choice.cost + choice.fetch.times(attempt.fetch_slip());
        let keeps_class = case.correction == Correction::Recall && info.class == class;
        if !keeps_class && !quota.may_run_as(&job.tasks, class, ready, needed) {
            continue;
        }
        let mut want = dispatcher.want(cx.now, job, plan, ready, Micros::ZERO);
        want.shunned.push((host, Micros::MAX));
        let is_allowed = case.correction != Correction::Duplicate || is_within_budget(&job.tasks);
        match pass.consider(&want, &mut rng).filter(|decision| is_allowed && decision.best.cost < Micros::MAX) {
            Some(decision)
                if decision.best.is_due()
                    && cost(&decision.best) < case.worth
                    && job.may_use(cx, decision.best.host) =>
            {
                if case.correction == Correction::Duplicate {
                    job.tasks.duplicated.insert(ready.task);
                }
                pass.book(&decision.best);
                quota.choose(&job.tasks, class, ready, &mut needed);
                chosen.push((case, want, decision));
            }
            Some(_) => _ = unhelped.insert(ready.shape),
            None => {}
        }
    }
    (chosen, unhelped.into_iter().flat_map(|shape| pass.pool_hosts(shape)).copied().collect())
}

/// Whether the job may duplicate another straggler.
fn is_within_budget(tasks: &TaskTable) -> bool {
    let counts = tasks.graph().own_counts();
    (tasks.duplicated.len() as u32) < FREE_DUPLICATES + (counts.succeeded + counts.running) / TASKS_PER_DUPLICATE
}

/// What a duplicate of the attempt may cost and still be worth it. Else, when the attempt will count as late.
fn straggling(
    now: Moment,
    tasks: &TaskTable,
    attempt: &Attempt,
    view: &dyn ClusterView,
) -> Result<Micros, Option<Moment>> {
    let (step, predicted) = (attempt.ready.step, attempt.info.predicted.runtime);
    let started = attempt.started.filter(|_| tasks.estimator().is_trusted(step)).ok_or(None)?;
    let usual = tasks.estimator().runtime(step, Some(attempt.input));
    let margin = (usual.mean / 2).max(usual.spread * 4).max(LEAST_DUPLICATE_GAIN);
    let left = tasks.remaining(now, attempt, view);
    match now - started {
        // The attempt's host is known to be slow.
        _ if left > usual.mean + margin => Ok(left - margin / 2),
        // Nothing says when the attempt will end, so it is given as long again.
        age if age >= usual.mean + margin && age > predicted + margin => Ok(age),
        _ => Err(Some(started + usual.mean.max(predicted) + margin + REVIEW_GAP)),
    }
}
