//! The task table: each task's [`Phase`], with its live attempts and its record for the ledger beside it.
//!
//! Every change of phase goes through this file to [`TaskGraph::set_phase`], which keeps the counts. A task that waits,
//! or whose end has been recorded, is one byte in the graph and has no entry in any map here.

mod attempts;
mod calls;
mod invariants;
mod journal;
mod parked;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::ids::{AttemptId, HostId, LeaseGeneration, StepId, TaskId};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment, Skew, Timing};
use apollo_shared::stored::record::{
    AttemptRecord, Corrections, Ending, Intent, JobState, Placement, Summary, TaskRecord, TaskState, Usage,
};
use apollo_shared::stored::spec::{Segment, Step};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::message::Dispatch;
use rustc_hash::{FxHashMap, FxHashSet};

use self::attempts::Totals;
pub use self::attempts::{Attempt, LASTING};
use self::journal::Journal;
pub use self::parked::ParkedFor;
use self::parked::ParkedTasks;
use self::turns::Turns;
use crate::estimate::Estimator;
use crate::forecast::{self, Situation};
use crate::graph::{Completion, Mark, Phase, Ready, Shape, Starvation, TaskGraph, Tier};
use crate::plan::{GrowthError, Plan};

/// How often a task is killed for room before its [`Starvation`] is mild, and before it is severe.
const MILD_AFTER: u32 = 3;
const SEVERE_AFTER: u32 = 6;

/// Why the job is ending before all its tasks have.
struct Stop {
    state: JobState,
    cause: Option<String>,
    hosts_told: bool,
}

pub struct TaskTable {
    /// See [`Self::on_temporary_hosts`].
    is_timed: bool,
    graph: TaskGraph,
    pub journal: Journal,
    attempts: BTreeMap<AttemptId, Attempt>,
    totals: Totals,
    /// The dispatches of the tasks in [`Phase::AwaitingIntent`].
    unsent: BTreeMap<AttemptId, Arc<Dispatch>>,
    /// The calls that ride in each run, and the calls whose ends have yet to be reported.
    riders: BTreeMap<AttemptId, Vec<Ready>>,
    ended_calls: Vec<TaskId>,
    pub parked: ParkedTasks,
    pub turns: Turns,
    /// How often each task has been bounced, and how often recalled, since it last started.
    given_back: FxHashMap<TaskId, (u32, u32)>,
    /// A straggler is duplicated only once, so that a task which hangs anywhere does not go round the cluster.
    pub duplicated: FxHashSet<TaskId>,
    /// The tasks that the user has cancelled, and that have yet to end.
    cancelling: BTreeSet<TaskId>,
    /// How often a task that had succeeded has been set to run again.
    reopenings: u64,
    pub corrections: Corrections,
    stop: Option<Stop>,
    /// No task is to start.
    pub is_held: bool,
    /// Why the job will fail once its other tasks have run, where none of the user's tasks tells.
    pub cause: Option<String>,
    /// Records are in the cluster's time, and all else in this host's.
    pub skew: Skew,
}

/// Reading the table.
impl TaskTable {
    pub fn new(graph: TaskGraph, corrections: Corrections, skew: Skew) -> Self {
        Self {
            is_timed: false,
            graph,
            journal: Journal::default(),
            attempts: BTreeMap::new(),
            totals: Totals::default(),
            unsent: BTreeMap::new(),
            riders: BTreeMap::new(),
            ended_calls: Vec::new(),
            parked: ParkedTasks::default(),
            turns: Turns::default(),
            given_back: FxHashMap::default(),
            duplicated: FxHashSet::default(),
            cancelling: BTreeSet::new(),
            reopenings: 0,
            corrections,
            stop: None,
            is_held: false,
            cause: None,
            skew,
        }
    }

    pub fn plan(&self) -> &Arc<Plan> {
        self.graph.plan()
    }

    pub fn step_of(&self, task: TaskId) -> &Step {
        self.plan().step(self.plan().step_of(task))
    }

    pub fn graph(&self) -> &TaskGraph {
        &self.graph
    }

    pub fn estimator(&self) -> &Estimator {
        self.graph.estimator()
    }

    pub fn phase(&self, task: TaskId) -> Phase {
        self.graph.phase(task)
    }

    pub fn record(&self, task: TaskId) -> Option<&TaskRecord> {
        self.journal.get(task)
    }

    /// The live attempts, oldest first.
    pub fn attempts(&self) -> &BTreeMap<AttemptId, Attempt> {
        &self.attempts
    }

    /// The attempts whose tasks are in [`Phase::AwaitingIntent`].
    pub fn unsent(&self) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        self.unsent.keys().map(|id| (*id, &self.attempts[id]))
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn cancelling(&self) -> &BTreeSet<TaskId> {
        &self.cancelling
    }

    pub fn reopenings(&self) -> u64 {
        self.reopenings
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// Whether there are ready tasks to place.
    pub fn has_backlog(&self) -> bool {
        self.graph.backlog() > 0 && !self.is_stopped() && !self.is_held
    }

    /// Whether every task has succeeded. A job that was stopped does not count, since its results may be on one host only.
    pub fn is_complete(&self) -> bool {
        self.stop.as_ref().is_none_or(|stop| stop.state == JobState::Succeeded) && self.graph.have_all_succeeded()
    }

    /// The job's final state and its cause, once no task is left.
    pub fn final_state(&self) -> (JobState, Option<String>) {
        let counts = self.graph.own_counts();
        match &self.stop {
            Some(stop) => (stop.state, stop.cause.clone()),
            None if counts.failed > 0 || self.cause.is_some() => (JobState::Failed, self.cause.clone()),
            None if counts.cancelled > 0 && !self.plan().spec().is_executor => {
                (JobState::Cancelled, (counts.succeeded > 0).then(|| "in part".into()))
            }
            None => (JobState::Succeeded, None),
        }
    }

    /// What the task's past has made it ask for. `None` if it has none.
    pub fn tier(&self, task: TaskId) -> Option<Tier> {
        let has_turn = self.turns.has(task);
        let Some(record) = self.record(task) else {
            return has_turn.then(|| Tier { starvation: Starvation::Severe, ..Tier::default() });
        };
        let starvation = match record.preemptions {
            _ if has_turn => Starvation::Severe,
            ..MILD_AFTER => Starvation::None,
            MILD_AFTER..SEVERE_AFTER => Starvation::Mild,
            SEVERE_AFTER.. => Starvation::Severe,
        };
        let cut_after = if self.is_timed { (4.0 * record.cut_after().secs_f64().ln_1p()) as u8 } else { 0 };
        Some(Tier { mem_tier: record.mem_tier, starvation, cut_after, ..Tier::default() })
    }

    /// The cluster has temporary hosts. From now on, a task that is too long for them holds up no shorter ones.
    pub fn on_temporary_hosts(&mut self) {
        if !std::mem::replace(&mut self.is_timed, true) {
            self.graph.separate_steps();
        }
    }

    /// `None` if the attempt has not started.
    pub fn time_so_far(&self, now: Moment, id: AttemptId) -> Option<Timing> {
        let attempt = self.attempts.get(&id)?;
        let record = self.record(attempt.ready.task)?.attempts.iter().rfind(|past| past.id == id)?;
        Some(Timing { runtime: attempt.frozen_since.unwrap_or(now) - attempt.started?, ..record.actual })
    }

    /// The run time of a task whose successful attempt took `last`. With checkpoints, the earlier attempts did a part.
    pub fn whole_runtime(&self, task: TaskId, last: Micros) -> Micros {
        let attempts =
            self.record(task).filter(|_| self.step_of(task).checkpoint).into_iter().flat_map(|it| &it.attempts);
        let did_a_part = |past: &&AttemptRecord| {
            !matches!(past.ending, None | Some(Ending::Exited(0) | Ending::Superseded | Ending::Vanished))
        };
        attempts.filter(did_a_part).fold(last, |sum, past| sum + past.actual.runtime)
    }

    /// How long until the attempt should end, by what is known now of its step and its host.
    pub fn remaining(&self, now: Moment, attempt: &Attempt, view: &dyn ClusterView) -> Micros {
        let slowness = view.report(attempt.host).map_or(attempt.slowness, |(report, _)| report.load.slowness);
        let runtime = self.estimator().runtime(attempt.ready.step, Some(attempt.input)).on(slowness);
        match attempt.started {
            Some(started) => runtime.remaining(attempt.frozen_since.unwrap_or(now) - started),
            None => attempt.expected_start() - now + runtime.mean,
        }
    }
}

/// Changes of phase.
impl TaskTable {
    /// Changes the phase, and the task's record too if users would see a difference.
    fn set_phase(&mut self, now: Moment, task: TaskId, phase: Phase) {
        let before = self.graph.set_phase(task, phase);
        match phase.state() {
            state if state == before.state() => {}
            TaskState::Skipped => self.journal.skip(now, task),
            TaskState::Cancelled if self.plan().spec().is_executor => self.journal.pass_over(now, task, phase.state()),
            state => self.journal.edit(now, task).state = state,
        }
    }

    /// The best ready task whose shape is not `blocked`, now [`Phase::Placing`].
    pub fn take(&mut self, blocked: &BTreeSet<Shape>) -> Option<Ready> {
        self.graph.take(blocked)
    }

    /// Takes a task out of turn, unless it is taken already or has ended.
    pub fn claim(&mut self, now: Moment, task: TaskId) -> Option<Ready> {
        self.graph.claim(now, task)
    }

    /// Returns a task that was taken, and has no attempt, to the head of the ready queue.
    pub fn put_back(&mut self, ready: Ready) {
        self.graph.put_back(ready);
    }

    /// Returns the tasks to the head of the ready queue, in their order.
    pub fn put_back_all(&mut self, tasks: Vec<Ready>) {
        tasks.into_iter().rev().for_each(|ready| self.graph.put_back(ready));
    }

    pub fn begin_lookup(&mut self, task: TaskId) {
        self.graph.set_phase(task, Phase::LookingUp);
    }

    pub fn park(&mut self, ready: Ready, reason: ParkedFor) {
        self.graph.set_phase(ready.task, Phase::Parked);
        self.parked.add(ready, reason);
    }

    /// Ends a task's wait for a host, or its backoff.
    pub fn unpark(&mut self, task: TaskId) {
        let parked = self.parked.take(task);
        self.put_back_all(parked);
    }

    pub fn unpark_due(&mut self, now: Moment) {
        let due = self.parked.take_due(now);
        self.put_back_all(due);
    }

    /// Gives a task that was taken its attempt, or a task on a host a second one.
    pub fn add_attempt(&mut self, id: AttemptId, attempt: Attempt) {
        let task = attempt.ready.task;
        let is_running = attempt.started.is_some() || self.phase(task) == Phase::Running;
        self.graph.set_phase(task, if is_running { Phase::Running } else { Phase::Queued });
        if let Some(sibling) = attempt.sibling.and_then(|sibling| self.attempts.get_mut(&sibling)) {
            sibling.sibling = Some(id);
        }
        self.totals.count(self.graph.plan(), id, &attempt, true);
        self.attempts.insert(id, attempt);
    }

    /// Keeps the dispatch of a new attempt back until the ledger has recorded the intent to send it.
    pub fn await_intent(&mut self, now: Moment, host: HostId, dispatch: Arc<Dispatch>) {
        self.set_phase(now, dispatch.task, Phase::AwaitingIntent);
        let Dispatch { task, attempt, info, .. } = *dispatch;
        self.intend(now, task, Intent { attempt, host, info, followers: Vec::new() });
        self.unsent.insert(attempt, dispatch);
    }

    pub fn intend(&mut self, now: Moment, task: TaskId, intent: Intent) {
        self.journal.edit(now, task).intent = Some(intent);
        self.journal.hurry(now);
    }

    /// Gives the dispatch to send, unless the attempt has been withdrawn meanwhile.
    pub fn on_intent_recorded(&mut self, id: AttemptId) -> Option<Arc<Dispatch>> {
        self.unsent.remove(&id).inspect(|dispatch| _ = self.graph.set_phase(dispatch.task, Phase::Queued))
    }

    fn clear_intent(&mut self, now: Moment, task: TaskId, id: AttemptId) -> Option<Intent> {
        self.record(task)?.intent.as_ref().filter(|intent| intent.attempt == id)?;
        self.unsent.remove(&id);
        self.journal.edit(now, task).intent.take()
    }

    /// `actual` has the wait and the transfer. Nothing happens if the attempt has started already.
    pub fn start(&mut self, now: Moment, id: AttemptId, actual: Timing) {
        let Some(attempt) = self.attempts.get_mut(&id).filter(|attempt| attempt.started.is_none()) else { return };
        let started = *attempt.started.insert(attempt.dispatched + actual.wait + actual.transfer);
        let Attempt { ready: Ready { task, step, .. }, host, info, sibling, placement, .. } = *attempt;
        self.turns.on_started(step, task);
        self.corrections.duplicated += u64::from(sibling.is_some_and(|sibling| sibling < id));
        let followers = self.clear_intent(now, task, id).map(|intent| intent.followers).unwrap_or_default();
        self.set_phase(now, task, Phase::Running);
        let (bounced, recalled) = self.given_back.remove(&task).unwrap_or_default();
        self.journal.edit(now, task).attempts.push(AttemptRecord {
            id,
            host,
            started: self.skew.to_cluster(started),
            info,
            actual,
            ending: None,
            frozen_since: None,
            placement: Placement { bounced, recalled, ..placement },
            usage: Usage::default(),
            followers,
        });
    }

    /// The task keeps its phase, so the caller must go on to say what becomes of it.
    pub fn remove_attempt(&mut self, id: AttemptId) -> Option<Attempt> {
        let attempt = self.attempts.remove(&id)?;
        self.totals.count(self.graph.plan(), id, &attempt, false);
        if let Some(riders) = self.riders.remove(&id) {
            self.put_back_all(riders);
        }
        if let Some(sibling) = attempt.sibling.and_then(|sibling| self.attempts.get_mut(&sibling)) {
            sibling.sibling = None;
        }
        Some(attempt)
    }

    /// Removes an attempt that never started, and so leaves no record. A task with no other is [`Phase::Placing`] again.
    pub fn withdraw(&mut self, now: Moment, id: AttemptId) -> Option<Attempt> {
        let attempt = self.remove_attempt(id)?;
        self.clear_intent(now, attempt.ready.task, id);
        match attempt.sibling {
            Some(_) => _ = self.duplicated.remove(&attempt.ready.task),
            None => self.set_phase(now, attempt.ready.task, Phase::Placing),
        }
        Some(attempt)
    }

    /// The other attempt of a duplicated task has ended without success, so the task's phase is that of this one.
    pub fn fall_back_on(&mut self, now: Moment, id: AttemptId) {
        if let Some(&Attempt { ready, started: None, .. }) = self.attempts.get(&id) {
            self.set_phase(now, ready.task, Phase::Queued);
        }
    }

    /// The task's last attempt has ended without success, and the task is to have another.
    pub fn retry(&mut self, now: Moment, ready: Ready) {
        self.set_phase(now, ready.task, Phase::Placing);
        self.put_back(Ready { since: now, ..ready });
    }

    /// As [`Self::retry`], but not before `until`.
    pub fn retry_later(&mut self, now: Moment, ready: Ready, host: HostId, until: Moment) {
        self.set_phase(now, ready.task, Phase::Placing);
        self.park(Ready { since: until, ..ready }, ParkedFor::Backoff(host, until));
    }

    /// The task's last attempt has ended because the job is stopping.
    pub fn cut_short(&mut self, now: Moment, task: TaskId) {
        self.set_phase(now, task, Phase::Stopped);
    }

    /// Ends a task in `phase`, and releases or skips the tasks that wait for it.
    pub fn end(&mut self, now: Moment, task: TaskId, phase: Phase) {
        self.set_phase(now, task, phase);
        self.turns.on_ended(task);
        self.ended_calls.extend(self.plan().spec().is_executor.then_some(task));
        self.settle(now, task);
    }

    /// `cause` says why, where the task's last attempt does not tell.
    pub fn fail(&mut self, now: Moment, task: TaskId, cause: Option<String>) {
        self.journal.edit(now, task).cause = cause;
        self.end(now, task, Phase::Failed);
        self.on_failed(task);
    }

    /// See [`TaskGraph::grow`].
    pub fn grow(&mut self, now: Moment, segment: Segment) -> Result<(), GrowthError> {
        self.graph.grow(now, segment).map(|skipped| skipped.into_iter().for_each(|task| self.journal.skip(now, task)))
    }

    /// Ends a task as an earlier manager recorded it, which gives the ledger nothing new.
    pub fn restore_end(&mut self, now: Moment, task: TaskId, phase: Phase) {
        if !self.phase(task).has_ended() {
            self.graph.set_phase(task, phase);
            self.settle(now, task);
        }
        if phase == Phase::Failed {
            self.on_failed(task);
        }
    }

    /// As [`Self::restore_end`], for runs of tasks that have no records here.
    pub fn restore_runs(&mut self, now: Moment, runs: impl Iterator<Item = (Range<u32>, Phase)> + Clone) {
        self.graph.restore_runs(now, runs.clone()).into_iter().for_each(|task| self.journal.skip(now, task));
        if runs.into_iter().any(|(_, phase)| phase == Phase::Failed) {
            self.mind_max_failures();
        }
    }

    /// See [`TaskGraph::on_summary_restored`].
    pub fn on_summary_restored(&mut self, summary: &Summary) {
        self.graph.on_summary_restored(summary);
    }

    fn settle(&mut self, now: Moment, task: TaskId) {
        let completion = match self.phase(task).has_succeeded() {
            true if self.record(task).is_some_and(|record| record.incomplete) => Completion::Incomplete,
            true => Completion::Whole,
            false => Completion::Missing,
        };
        let skipped = self.graph.settle(now, task, completion);
        skipped.iter().for_each(|&task| self.journal.skip(now, task));
        for task in std::iter::once(task).chain(skipped) {
            let readers = self.parked.take_readers(task);
            self.put_back_all(readers);
        }
    }

    /// What a task's failure means for the job.
    fn on_failed(&mut self, task: TaskId) {
        if let Some(record) = self.record(task).filter(|_| task >= self.plan().first_builtin_task()) {
            let told = match record.attempts.last().and_then(|attempt| attempt.ending.as_ref()) {
                Some(Ending::Unstartable { reason, .. } | Ending::Broken(reason) | Ending::BadOutputs(reason)) => {
                    reason
                }
                _ => "its host went away",
            };
            let mut doing = self.plan().task_name(task);
            if self.step_of(task).lists().is_none() {
                doing.clone_from(&self.step_of(task).name);
            }
            let cause =
                format!("could not {}: {}", doing.replacen('[', " for [", 1), record.cause.as_deref().unwrap_or(told));
            self.cause.get_or_insert(cause);
        }
        self.mind_max_failures();
    }

    fn mind_max_failures(&mut self) {
        if let Some(most) = self.plan().spec().max_failures.filter(|&most| self.graph.own_counts().failed > most) {
            self.stop(JobState::Failed, Some(format!("more tasks failed than max_failures = {most} allows")));
        }
    }

    /// Has a task that has succeeded run again.
    pub fn reopen(&mut self, now: Moment, task: TaskId) {
        self.reopenings += 1;
        self.graph.reopen(now, task);
        // A record that an earlier manager has reopened already stays as it is.
        if self.record(task).is_some_and(|record| record.state == TaskState::Succeeded) {
            self.journal.edit(now, task).state = TaskState::Waiting;
        }
    }

    /// Ends those of the cancelled tasks that are waiting. One that is on a host, or parked, ends once it is back.
    pub fn end_cancelled(&mut self, now: Moment) {
        for task in std::mem::take(&mut self.cancelling) {
            if self.claim(now, task).is_some() {
                self.end(now, task, Phase::Cancelled);
            } else if !self.phase(task).has_ended() {
                self.cancelling.insert(task);
            }
        }
    }
}

/// Changes that leave every phase as it is.
impl TaskTable {
    pub fn estimator_mut(&mut self) -> &mut Estimator {
        self.graph.estimator_mut()
    }

    /// See [`forecast::expect_inputs`].
    pub fn expect_inputs(&mut self, situation: &mut Situation) {
        forecast::expect_inputs(&mut self.graph, situation);
    }

    /// For the fields that [`Totals`] does not depend on. The class and `frozen_since` have methods of their own.
    pub fn attempt_mut(&mut self, id: AttemptId) -> Option<&mut Attempt> {
        self.attempts.get_mut(&id)
    }

    fn change_attempt(&mut self, id: AttemptId, change: impl FnOnce(&mut Attempt)) -> Option<&mut Attempt> {
        let attempt = self.attempts.get_mut(&id)?;
        self.totals.count(self.graph.plan(), id, attempt, false);
        change(attempt);
        self.totals.count(self.graph.plan(), id, attempt, true);
        Some(attempt)
    }

    /// The attempt counts as of this class until its host says otherwise.
    pub fn set_class(&mut self, id: AttemptId, class: Class) -> Option<&mut Attempt> {
        self.change_attempt(id, |attempt| attempt.info.class = class)
    }

    /// Takes the host's word for an attempt's class.
    pub fn on_classed(&mut self, now: Moment, id: AttemptId, class: Class) {
        let Some(task) = self.set_class(id, class).map(|attempt| attempt.ready.task) else { return };
        let is_outdated = |past: &AttemptRecord| past.id == id && past.info.class != class;
        if let Some(position) = self.record(task).and_then(|record| record.attempts.iter().rposition(is_outdated)) {
            let info = &mut self.journal.edit(now, task).attempts[position].info;
            (info.class, info.is_upgraded) = (class, class == Class::Regular);
            self.corrections.upgraded += u64::from(info.is_upgraded);
        }
    }

    pub fn on_frozen(&mut self, now: Moment, id: AttemptId, is_frozen: bool) {
        let is_news = |attempt: &&Attempt| attempt.frozen_since.is_some() != is_frozen;
        let Some(task) = self.attempts.get(&id).filter(is_news).map(|attempt| attempt.ready.task) else { return };
        self.change_attempt(id, |attempt| {
            if let Some(since) = std::mem::replace(&mut attempt.frozen_since, is_frozen.then_some(now)) {
                attempt.started = attempt.started.map(|started| started + (now - since));
            }
        });
        self.corrections.preempted += u64::from(is_frozen);
        let (attempts, now) = (&mut self.journal.edit(now, task).attempts, self.skew.to_cluster(now));
        if let Some(record) = attempts.iter_mut().rfind(|past| past.id == id)
            && let Some(since) = std::mem::replace(&mut record.frozen_since, is_frozen.then_some(now))
        {
            record.usage.frozen += now - since;
        }
    }

    /// Moves a frozen exclusive attempt to its host's new lease generation. The host is told only once the ledger has
    /// that, or a later manager would take the attempt for frozen still, and start the task beside it.
    pub fn renew(&mut self, now: Moment, id: AttemptId, lease_generation: LeaseGeneration) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        (attempt.info.lease_generation, attempt.awaits_renewal, attempt.absent_since) = (lease_generation, true, None);
        let recorded = self.journal.edit(now, attempt.ready.task).attempts.iter_mut();
        recorded.filter(|past| past.id == id).for_each(|past| past.info.lease_generation = lease_generation);
        self.journal.hurry(now);
    }

    /// Takes back the ending of an attempt that was given up for lost, since its host still has it.
    pub fn revive(&mut self, now: Moment, task: TaskId, id: AttemptId) {
        let state = self.phase(task).state();
        let record = self.journal.edit(now, task);
        record.attempts.iter_mut().filter(|past| past.id == id).for_each(|past| past.ending = None);
        (record.state, record.crashes) = (state, record.crashes.saturating_sub(1));
    }

    /// Counts a bounce, or with `is_recall` a recall.
    pub fn count_given_back(&mut self, task: TaskId, is_recall: bool) {
        let (Corrections { bounced, recalled, .. }, own) =
            (&mut self.corrections, self.given_back.entry(task).or_default());
        let (of_task, of_job) = if is_recall { (&mut own.1, recalled) } else { (&mut own.0, bounced) };
        *of_task = of_task.saturating_add(1);
        *of_job += u64::from(self.stop.is_none());
    }

    pub fn mark(&mut self, task: TaskId, mark: Mark) {
        self.graph.mark(task, mark);
    }

    /// `ranges` may hold tasks that have ended, or were cancelled before.
    pub fn cancel(&mut self, ranges: &[Range<u32>]) {
        let (graph, plan) = (&self.graph, self.graph.plan());
        let known = |range: &Range<u32>| {
            Vec::from_iter(plan.id_ranges().map(|ids| range.start.max(ids.start)..range.end.min(ids.end)))
        };
        let tasks = ranges.iter().flat_map(known).flatten().map(TaskId);
        self.cancelling.extend(tasks.filter(|&task| plan.contains(task) && !graph.phase(task).has_ended()));
    }

    /// See [`TaskGraph::reorder`] and [`TaskGraph::set_pressed`].
    pub fn reorder(&mut self, now: Moment, is_disk_pressed: bool) {
        self.graph.reorder(now);
        self.graph.set_pressed(is_disk_pressed);
    }

    /// None of the step's tasks is taken until [`Self::resume`].
    pub fn pause(&mut self, step: StepId) {
        self.graph.pause(step);
    }

    /// See [`TaskGraph::limit`].
    pub fn limit(&mut self, step: StepId, most: u32) {
        self.graph.limit(step, most);
    }

    pub fn resume(&mut self) {
        self.graph.resume();
    }

    /// The job starts nothing more, and ends in `state` once its attempts have stopped. The first reason stands.
    pub fn stop(&mut self, state: JobState, cause: Option<String>) {
        self.stop.get_or_insert(Stop { state, cause, hosts_told: false });
    }

    /// True once for a job that is stopping, and once more after each [`Self::repeat_stop`].
    pub fn should_announce_stop(&mut self) -> bool {
        self.stop.as_mut().is_some_and(|stop| !std::mem::replace(&mut stop.hosts_told, true))
    }

    pub fn repeat_stop(&mut self) {
        self.stop.iter_mut().for_each(|stop| stop.hosts_told = false);
    }

    /// Has hosts told again to stop the attempts of cancelled tasks.
    pub fn repeat_halts(&mut self) {
        self.attempts.values_mut().for_each(|attempt| attempt.is_halted = false);
    }
}
