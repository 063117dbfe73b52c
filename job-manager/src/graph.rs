//! The task graph and its ready queue: each task's phase, and what is left to do in what order.
//! It knows nothing of hosts, so a manager, `apollo plan` and the simulator's baselines share one order and one estimate.

mod calls;
mod dag;
mod phase;
mod queue;
mod restore;

use std::collections::BTreeSet;
use std::sync::Arc;

use apollo_shared::model::estimate::StepHistory;
use apollo_shared::model::ids::{JobId, StepId, TaskId};
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::sharing::JobRank;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::TaskCounts;
use apollo_shared::stored::spec::Segment;

pub use self::dag::{Completion, Mark, followers};
use self::dag::{Dag, Released};
pub use self::phase::Phase;
use self::queue::ReadyQueue;
pub use self::queue::{Ready, Shape, Starvation, Tier};
use crate::estimate::Estimator;
use crate::plan::{GrowthError, PerTask, Plan};

/// Working out the paths again takes time in proportion to the steps, so a large job does it less often.
const REORDER_GAP_PER_STEP: Micros = Micros(100);
/// Smaller jobs go ahead of a job until it is this many times as old as it would get alone on the cluster.
const MOST_STRETCH: u64 = 32;
/// An overdue job is sure of one part in this many of the cluster. With more, a few dozen overdue jobs would take it all.
pub(crate) const LEAST_SHARE: u64 = 256;

/// How long a wide opportunistic task of this run time is crowded out before it may run as a regular one. So a step keeps
/// regular tasks from one host for a third of the time at most.
pub(crate) fn wait_for_turn(runtime: Micros) -> Micros {
    (runtime * 3).max(Micros::from_secs(10))
}

type PhaseCounts = [u32; Phase::ALL.len()];

pub struct TaskGraph {
    plan: Arc<Plan>,
    dag: Dag,
    queue: ReadyQueue,
    estimator: Estimator,
    born: Moment,
    next_reorder: Moment,
    /// How many tasks are in each phase: of the user's steps, and of those that Apollo has added.
    counts: [PhaseCounts; 2],
    first_builtin: TaskId,
    /// For each step, how many of its tasks have not ended.
    unfinished: Vec<u32>,
    paused: BTreeSet<StepId>,
    is_pressed: bool,
}

impl TaskGraph {
    pub fn new(now: Moment, plan: Arc<Plan>, history: &[Option<StepHistory>]) -> Self {
        let (mut released, estimator) = (Released::default(), Estimator::new(&plan, history));
        let (dag, mut queue) = (Dag::new(&plan, &mut released), ReadyQueue::new(&plan, estimator.ranks()));
        for (step, _) in plan.steps().filter(|&(step, _)| dag.is_free(step)) {
            queue.push(step, plan.layout(step).tasks.clone(), now);
        }
        let mut counts = [PhaseCounts::default(); 2];
        counts[0][Phase::Waiting as usize] = plan.own_task_count();
        counts[1][Phase::Waiting as usize] = plan.task_count() - plan.own_task_count();
        let mut graph = Self {
            counts,
            first_builtin: plan.first_builtin_task(),
            unfinished: plan.steps().map(|(step, _)| plan.step_size(step)).collect(),
            plan,
            dag,
            queue,
            estimator,
            born: now,
            next_reorder: now,
            paused: BTreeSet::new(),
            is_pressed: false,
        };
        graph.on_released(now, released);
        graph
    }

    /// Adds a segment that supersedes none, and gives the new tasks that are skipped at once. It copies the whole plan if
    /// that is shared.
    pub fn grow(&mut self, now: Moment, segment: Segment) -> Result<Vec<TaskId>, GrowthError> {
        let before = Vec::from_iter(self.plan.steps().map(|(step, _)| self.plan.step_size(step)));
        let (grown, mut released) = (Arc::make_mut(&mut self.plan).grow(segment)?, Released::default());
        for (step, ids) in &grown.tasks {
            let added = self.plan.step_size(*step) - before[step.index()];
            self.counts[usize::from(TaskId(ids.start) >= self.first_builtin)][Phase::Waiting as usize] += added;
            self.unfinished[step.index()] += added;
            self.estimator.add_tasks(*step, added);
        }
        self.dag.grow(&self.plan, &grown, &mut released);
        Ok(self.on_released(now, released))
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    pub fn estimator(&self) -> &Estimator {
        &self.estimator
    }

    pub fn estimator_mut(&mut self) -> &mut Estimator {
        &mut self.estimator
    }

    /// The counts that users see, which leave out the steps that Apollo has added.
    pub fn own_counts(&self) -> TaskCounts {
        task_counts(&self.counts[0])
    }

    /// How many tasks of any step have neither started nor ended.
    pub fn waiting(&self) -> u32 {
        self.counts.iter().map(|counts| task_counts(counts).waiting()).sum()
    }

    pub fn have_all_succeeded(&self) -> bool {
        self.counts.iter().map(task_counts).all(|counts| counts.succeeded == counts.total)
    }

    /// The length of the ready queue. A task that was claimed or ended out of turn counts until its turn comes.
    pub fn backlog(&self) -> usize {
        self.queue.len()
    }

    /// Each step and shape with ready tasks, and how many of them could run at once, up to `most`.
    pub fn ready_counts(&self, most: u32) -> impl Iterator<Item = (StepId, Shape, u32)> {
        self.queue.counts(most)
    }

    pub fn separate_steps(&mut self) {
        self.queue.separate_steps();
    }

    /// The first ready task of this step and shape.
    pub fn first_ready(&self, step: StepId, shape: Shape) -> Option<Ready> {
        self.queue.first(step, shape)
    }

    /// How many ready tasks go before this one: of its own step, and of others.
    pub fn ahead_of(&self, task: TaskId) -> (u64, u64) {
        self.queue.ahead_of(self.plan.step_of(task), task)
    }

    /// How many of the step's tasks have not ended.
    pub fn unfinished(&self, step: StepId) -> u32 {
        self.unfinished[step.index()]
    }

    pub fn has_ended(&self, step: StepId) -> bool {
        self.unfinished[step.index()] == 0
    }

    pub fn is_at_max_parallel(&self, step: StepId) -> bool {
        self.plan.step(step).max_parallel.is_some_and(|most| self.queue.taken(step) >= most)
    }

    /// The task as it would be if it were taken now.
    pub fn peek(&self, now: Moment, task: TaskId) -> Ready {
        let step = self.plan.step_of(task);
        Ready { task, step, shape: self.queue.shape(step), since: now }
    }

    /// The rank of the task which would be taken next.
    pub fn best_rank(&self) -> Option<Micros> {
        self.queue.best_rank()
    }

    /// Among a job's tasks, those of the step with the higher rank go first.
    pub fn rank(&self, step: StepId) -> Micros {
        self.queue.rank(step)
    }

    pub fn has(&self, task: TaskId, mark: Mark) -> bool {
        self.dag.has(task, mark)
    }

    pub fn mark(&mut self, task: TaskId, mark: Mark) {
        self.dag.mark(task, mark);
    }

    /// Whether the task waits for no other.
    pub fn is_ready(&self, task: TaskId) -> bool {
        self.dag.is_ready(&self.plan, task)
    }

    pub fn phase(&self, task: TaskId) -> Phase {
        self.dag.phase(task)
    }

    /// The one place where a single task's phase changes, and with it every count that follows from phases. Gives the old one.
    pub fn set_phase(&mut self, task: TaskId, phase: Phase) -> Phase {
        let before = self.dag.phase(task);
        debug_assert!(before.may_become(phase), "task {task} cannot go from {before:?} to {phase:?}");
        self.dag.store_phase(task, phase);
        let counts = &mut self.counts[usize::from(task >= self.first_builtin)];
        counts[before as usize] -= 1;
        counts[phase as usize] += 1;
        if (before.is_taken(), before.has_ended()) != (phase.is_taken(), phase.has_ended()) {
            let step = self.plan.step_of(task);
            let taken = self.queue.taken(step) + u32::from(phase.is_taken()) - u32::from(before.is_taken());
            let unfinished = &mut self.unfinished[step.index()];
            *unfinished = *unfinished + u32::from(before.has_ended()) - u32::from(phase.has_ended());
            self.queue.set_taken(step, taken);
            self.estimator.set_unplaced(step, *unfinished - taken);
        }
        before
    }

    fn may_take(&self, task: TaskId) -> bool {
        matches!(self.phase(task), Phase::Waiting | Phase::Stopped)
    }

    /// The best ready task whose shape is not `blocked`, now [`Phase::Placing`].
    pub fn take(&mut self, blocked: &BTreeSet<Shape>) -> Option<Ready> {
        loop {
            let ready = self.queue.take(blocked)?;
            if self.accept(ready) {
                return Some(ready);
            }
        }
    }

    /// Makes a task that has come off the queue [`Phase::Placing`], unless its entry there was out of date.
    fn accept(&mut self, ready: Ready) -> bool {
        let is_current = self.may_take(ready.task) && self.plan.contains(ready.task);
        if is_current {
            self.set_phase(ready.task, Phase::Placing);
        } else {
            self.queue.set_taken(ready.step, self.queue.taken(ready.step));
        }
        is_current
    }

    /// Takes a task out of turn, unless it is taken already or has ended.
    pub fn claim(&mut self, now: Moment, task: TaskId) -> Option<Ready> {
        self.may_take(task).then(|| {
            self.set_phase(task, Phase::Placing);
            self.peek(now, task)
        })
    }

    /// Queues a task that has succeeded to run again. The tasks after it do not wait for that: the caller sees to them.
    pub fn reopen(&mut self, now: Moment, task: TaskId) {
        self.set_phase(task, Phase::Waiting);
        self.queue.push(self.plan.step_of(task), task.0..task.0 + 1, now);
    }

    /// None of the step's tasks is given out until [`Self::resume`].
    pub fn pause(&mut self, step: StepId) {
        self.paused.insert(step);
        self.queue.pause(step, true);
    }

    /// At most this many of the step's tasks are taken at once, and never more than its own `max_parallel`.
    pub fn limit(&mut self, step: StepId, most: u32) {
        self.queue.set_max_parallel(step, most.min(self.plan.step(step).max_parallel.unwrap_or(u32::MAX)));
    }

    pub fn resume(&mut self) {
        std::mem::take(&mut self.paused).into_iter().for_each(|step| self.queue.pause(step, false));
    }

    /// Returns a task that was taken to the head of the ready queue.
    pub fn put_back(&mut self, ready: Ready) {
        self.queue.put_back(ready);
        self.set_phase(ready.task, Phase::Waiting);
    }

    /// Ends a task in success, and releases those that waited for it.
    pub fn succeed(&mut self, now: Moment, task: TaskId) {
        self.set_phase(task, Phase::Succeeded);
        self.settle(now, task, Completion::Whole);
    }

    /// Releases or skips the tasks that waited for one that has ended. Gives those that it has skipped.
    pub fn settle(&mut self, now: Moment, task: TaskId, completion: Completion) -> Vec<TaskId> {
        let mut released = Released::default();
        self.dag.settle(&self.plan, task, completion, &mut released);
        self.on_released(now, released)
    }

    fn on_released(&mut self, now: Moment, Released { ready, mut skipped }: Released) -> Vec<TaskId> {
        for task in ready {
            self.queue.push(self.plan.step_of(task), task.0..task.0 + 1, now);
        }
        // A task that an earlier manager left running ends in its own way.
        skipped.retain(|&task| self.phase(task) == Phase::Waiting);
        skipped.iter().for_each(|&task| _ = self.set_phase(task, Phase::Skipped));
        skipped
    }

    /// Brings the order of steps up to date with what has been learnt.
    pub fn reorder(&mut self, now: Moment) {
        if self.estimator.has_drifted() && now >= self.next_reorder {
            self.estimator.refresh(&self.plan);
            self.rerank();
            self.next_reorder = now + REORDER_GAP_PER_STEP * self.plan.spec().steps.len() as u64;
        }
    }

    /// Takes the predicted mean sizes of steps' inputs, on which their run times and so their order depend.
    pub fn expect_inputs(&mut self, inputs: impl Iterator<Item = (StepId, Option<Bytes>)>) {
        inputs.for_each(|(step, input)| self.estimator.expect_input(step, input));
        self.estimator.refresh(&self.plan);
        self.rerank();
    }

    /// While disks are nearly full, the steps nearest the end go first, since they free intermediate files.
    pub fn set_pressed(&mut self, is_pressed: bool) {
        if std::mem::replace(&mut self.is_pressed, is_pressed) != is_pressed {
            self.rerank();
        }
    }

    fn rerank(&mut self) {
        let (is_pressed, above_all) = (self.is_pressed, self.estimator.critical_path() * 2);
        self.queue.reorder(self.estimator.ranks().map(|rank| if is_pressed { above_all - rank } else { rank }));
    }

    /// When smaller jobs stop going ahead of this one, on a cluster of `cpus`. Each task that it places puts that off, so
    /// an overdue job takes a share of the cluster and not all of it, and the small jobs behind it still move.
    pub fn overdue_at(&self, cpus: MilliCpus) -> Moment {
        let (all, unplaced) = (self.estimator.all_work(), self.estimator.unplaced_work());
        let alone = self.estimator.critical_path().max(cpus.time_for(all));
        self.born + alone * MOST_STRETCH + cpus.time_for(all - unplaced) * LEAST_SHARE
    }

    pub fn born(&self) -> Moment {
        self.born
    }

    pub fn job_rank(&self, now: Moment, job: JobId, cpus: MilliCpus) -> JobRank {
        let (priority, work) = (self.plan.spec().priority, self.estimator.unplaced_work());
        JobRank { share: Default::default(), priority, overdue: now >= self.overdue_at(cpus), work, job }
    }

    /// Says what is wrong, if the counts or the ready queue do not agree with the phases.
    pub fn check_invariants(&self) -> Result<(), String> {
        let mut is_queued = PerTask::<bool>::default();
        is_queued.cover(self.plan.id_ranges());
        self.queue.ranges().flatten().for_each(|task| is_queued[TaskId(task)] = true);
        let queued: usize = self.queue.ranges().map(|tasks| tasks.len()).sum();
        ensure!(queued == self.backlog(), "the ready queue has {queued} tasks, but counts {}", self.backlog());
        let mut counts = [PhaseCounts::default(); 2];
        for (step, _) in self.plan.steps() {
            let mut found = (0, 0);
            for task in self.plan.tasks_of(step) {
                let phase = self.phase(task);
                counts[usize::from(task >= self.first_builtin)][phase as usize] += 1;
                found = (found.0 + u32::from(!phase.has_ended()), found.1 + u32::from(phase.is_taken()));
                let is_lost = phase == Phase::Waiting && self.is_ready(task) && !is_queued[task];
                ensure!(!is_lost, "task {task} is ready, but not in the ready queue");
                ensure!(!phase.has_ended() || self.dag.is_settled(task), "task {task} has ended unknown to its gates");
            }
            let counted = (self.unfinished[step.index()], self.queue.taken(step));
            ensure!(found == counted, "{step:?} has {found:?} tasks unfinished and taken, but counts {counted:?}");
        }
        ensure!(counts == self.counts, "the tasks in each phase are {counts:?}, but counted as {:?}", self.counts);
        Ok(())
    }
}

/// A task in [`Phase::Stopped`] counts as waiting, as do all others that a stopped job leaves unfinished.
fn task_counts(counts: &PhaseCounts) -> TaskCounts {
    let of = |phase: Phase| counts[phase as usize];
    TaskCounts {
        total: counts.iter().sum(),
        running: of(Phase::Running),
        succeeded: of(Phase::Succeeded) + of(Phase::Reused),
        failed: of(Phase::Failed),
        skipped: of(Phase::Skipped),
        cancelled: of(Phase::Cancelled),
        reused: of(Phase::Reused),
    }
}
