//! The tasks that are ready and not dispatched, longest remaining path first. Consecutive tasks are stored as one
//! range, so an array costs the same whatever its size.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use apollo_shared::model::ids::{MemTier, StepId, TaskId};
use apollo_shared::model::resources::Resources;
use apollo_shared::model::time::{Micros, Moment};

use apollo_shared::stored::spec::{Needs, Size, Step};

use crate::plan::Plan;

/// Steps that ask the same of a host have the same shape: if one finds no room, neither will the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    kind: usize,
    pub tier: Tier,
}

/// How a task's own past or its own columns have changed what it asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tier {
    pub mem_tier: MemTier,
    pub starvation: Starvation,
    /// Grows with how long the task had run when a host left. Tasks that need a host to stay for longer are kept apart.
    pub cut_after: u8,
    pub size: Size,
    /// Of an executor's calls, the deepest go first: so a recursion holds few workers, and a reduction few values.
    pub depth: u8,
}

impl Tier {
    pub fn needs(self, step: &Step) -> Needs<'_> {
        self.size.apply(step.needs(self.mem_tier))
    }

    pub fn total(self, step: &Step) -> Resources {
        self.needs(step).amount.times(step.host_count().into())
    }
}

/// How badly a task has suffered from preemption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Starvation {
    #[default]
    None,
    /// The task has been killed so often that it is regular if there is a token, whatever its step asks for.
    Mild,
    /// The task has been killed so often, or crowded out for so long, that it runs only as regular, with a token or a loan.
    Severe,
}

/// Ranges of tasks in the order of their turns, each with the time since which it has been ready.
type Runs = VecDeque<(Range<u32>, Moment)>;

/// A task that has been taken from the queue, with what it takes to put it back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ready {
    pub task: TaskId,
    pub step: StepId,
    pub shape: Shape,
    pub since: Moment,
}

impl Ready {
    /// The resources that the task's step declares for it, on all its hosts together.
    pub fn need(self, plan: &Plan) -> Resources {
        self.shape.tier.total(plan.step(self.step))
    }
}

struct StepQueue {
    kind: usize,
    rank: Micros,
    /// Only the first tier is there from the start.
    tiers: Vec<(Tier, Runs)>,
    /// How many of the step's tasks are in a phase that counts against `max_parallel`.
    taken: u32,
    max_parallel: u32,
    is_paused: bool,
}

impl StepQueue {
    fn new(step: &Step, kind: usize, rank: Micros) -> Self {
        let max_parallel = step.max_parallel.unwrap_or(u32::MAX);
        Self { kind, rank, tiers: vec![Default::default()], taken: 0, max_parallel, is_paused: false }
    }

    fn runs(&mut self, tier: Tier) -> &mut Runs {
        match self.tiers.iter().position(|(other, _)| *other == tier) {
            Some(position) => &mut self.tiers[position].1,
            None => &mut self.tiers.push_mut((tier, Runs::new())).1,
        }
    }
}

pub(super) struct ReadyQueue {
    steps: Vec<StepQueue>,
    /// The steps that have a task to give.
    open: BTreeMap<Shape, BTreeSet<(Reverse<Micros>, StepId)>>,
    len: usize,
}

impl ReadyQueue {
    pub fn new(plan: &Plan, ranks: impl Iterator<Item = Micros>) -> Self {
        let mut shapes = BTreeMap::new();
        let steps = plan.steps().zip(ranks).map(|((_, step), rank)| {
            let (next, hosts) = (shapes.len(), (&step.on, step.needs_directory(), step.service.is_some(), step.hosts));
            let kind =
                *shapes.entry((step.cpus, &step.mem, step.gpus, &step.resources, step.class, hosts)).or_insert(next);
            StepQueue::new(step, kind, rank)
        });
        Self { steps: steps.collect(), open: BTreeMap::new(), len: 0 }
    }

    /// Adds a last step, with a shape of its own.
    pub fn add_step(&mut self, step: &Step) {
        self.steps.push(StepQueue::new(step, self.steps.len(), Micros::ZERO));
    }

    /// Gives each step a shape of its own.
    pub fn separate_steps(&mut self) {
        self.steps.iter_mut().enumerate().for_each(|(kind, step)| step.kind = kind);
        for (Shape { tier, .. }, steps) in std::mem::take(&mut self.open) {
            let own = |entry: (_, StepId)| (Shape { kind: entry.1.index(), tier }, BTreeSet::from([entry]));
            self.open.extend(steps.into_iter().map(own));
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn rank(&self, step: StepId) -> Micros {
        self.steps[step.index()].rank
    }

    /// How many tasks of its own step would be taken before this one, and how many of other steps.
    pub fn ahead_of(&self, step: StepId, task: TaskId) -> (u64, u64) {
        fn runs(queue: &StepQueue) -> impl Iterator<Item = &Range<u32>> {
            queue.tiers.iter().flat_map(|(_, runs)| runs).map(|(tasks, _)| tasks)
        }
        let (own, count) = (&self.steps[step.index()], |tasks: &Range<u32>| tasks.len() as u64);
        let within = runs(own).find(|tasks| tasks.contains(&task.0)).map_or(0, |tasks| task.0 - tasks.start);
        let before: u64 = runs(own).take_while(|tasks| !tasks.contains(&task.0)).map(count).sum();
        let steps = (0..).map(StepId).zip(&self.steps);
        let better = steps.filter(|(id, queue)| (Reverse(queue.rank), *id) < (Reverse(own.rank), step));
        (before + u64::from(within), better.flat_map(|(_, queue)| runs(queue)).map(count).sum())
    }

    pub fn best_rank(&self) -> Option<Micros> {
        self.open.values().filter_map(BTreeSet::first).map(|&(Reverse(rank), _)| rank).max()
    }

    pub fn shape(&self, step: StepId) -> Shape {
        Shape { kind: self.steps[step.index()].kind, tier: Tier::default() }
    }

    /// For each step and tier, how many tasks could be given out, up to `most`.
    pub fn counts(&self, most: u32) -> impl Iterator<Item = (StepId, Shape, u32)> {
        (0..).map(StepId).zip(&self.steps).flat_map(move |(step, queue)| {
            queue.tiers.iter().filter(|(_, runs)| !runs.is_empty()).map(move |(tier, runs)| {
                let count: usize = runs.iter().take(most as usize).map(|(tasks, _)| tasks.len()).sum();
                let allowed = queue.max_parallel.saturating_sub(queue.taken);
                (step, Shape { kind: queue.kind, tier: *tier }, (count as u32).min(most).min(allowed))
            })
        })
    }

    pub fn first(&self, step: StepId, shape: Shape) -> Option<Ready> {
        let (_, runs) = self.steps[step.index()].tiers.iter().find(|(tier, _)| *tier == shape.tier)?;
        runs.front().map(|(tasks, since)| Ready { task: TaskId(tasks.start), step, shape, since: *since })
    }

    pub fn taken(&self, step: StepId) -> u32 {
        self.steps[step.index()].taken
    }

    /// All the ranges of tasks in the queue.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> {
        self.steps.iter().flat_map(|queue| &queue.tiers).flat_map(|(_, runs)| runs).map(|(tasks, _)| tasks.clone())
    }

    pub fn push(&mut self, step: StepId, tasks: Range<u32>, since: Moment) {
        self.push_in(step, Tier::default(), tasks, since);
    }

    pub fn push_in(&mut self, step: StepId, tier: Tier, tasks: Range<u32>, since: Moment) {
        self.len += tasks.len();
        let runs = self.steps[step.index()].runs(tier);
        match runs.back_mut() {
            Some((last, at)) if last.end == tasks.start && *at == since => last.end = tasks.end,
            _ if tasks.is_empty() => {}
            _ => runs.push_back((tasks, since)),
        }
        self.relist(step);
    }

    /// The best task whose shape is not `blocked`. The caller must go on to [`Self::set_taken`].
    pub fn take(&mut self, blocked: &BTreeSet<Shape>) -> Option<Ready> {
        let open = self.open.iter().filter(|(shape, _)| !blocked.contains(shape));
        let firsts =
            open.filter_map(|(&shape, steps)| Some((Reverse(shape.tier.depth), steps.first()?, Reverse(shape))));
        let (_, &(_, step), Reverse(shape)) = firsts.min()?;
        self.take_of(step, shape)
    }

    /// As [`Self::take`], for the next task of this step and shape.
    pub fn take_of(&mut self, step: StepId, shape: Shape) -> Option<Ready> {
        let queue = &mut self.steps[step.index()];
        let runs = queue.runs(shape.tier);
        let (tasks, since) = runs.front_mut()?;
        let ready = Ready { task: TaskId(tasks.next()?), step, shape, since: *since };
        runs.pop_front_if(|(tasks, _)| Range::is_empty(tasks));
        self.len -= 1;
        Some(ready)
    }

    /// Returns a task to the head of its step's queue. The caller must go on to [`Self::set_taken`].
    pub fn put_back(&mut self, ready: Ready) {
        let runs = self.steps[ready.step.index()].runs(ready.shape.tier);
        match runs.front_mut() {
            Some((first, at)) if first.start == ready.task.0 + 1 && *at == ready.since => first.start = ready.task.0,
            _ => runs.push_front((ready.task.0..ready.task.0 + 1, ready.since)),
        }
        self.len += 1;
    }

    pub fn retain(&mut self, is_kept: impl Fn(TaskId) -> bool) {
        self.len = 0;
        for step in (0..self.steps.len() as u32).map(StepId) {
            for (_, runs) in &mut self.steps[step.index()].tiers {
                for (mut tasks, since) in std::mem::take(runs) {
                    while let Some(first) = tasks.find(|&task| is_kept(TaskId(task))) {
                        let end = tasks.find(|&task| !is_kept(TaskId(task))).unwrap_or(tasks.end);
                        self.len += runs.push_back_mut((first..end, since)).0.len();
                    }
                }
            }
            self.relist(step);
        }
    }

    pub fn set_taken(&mut self, step: StepId, taken: u32) {
        self.steps[step.index()].taken = taken;
        self.relist(step);
    }

    pub fn set_max_parallel(&mut self, step: StepId, most: u32) {
        if std::mem::replace(&mut self.steps[step.index()].max_parallel, most) != most {
            self.relist(step);
        }
    }

    pub fn pause(&mut self, step: StepId, is_paused: bool) {
        self.steps[step.index()].is_paused = is_paused;
        self.relist(step);
    }

    pub fn reorder(&mut self, ranks: impl Iterator<Item = Micros>) {
        self.open.clear();
        for (step, rank) in (0..).map(StepId).zip(ranks) {
            self.steps[step.index()].rank = rank;
            self.relist(step);
        }
    }

    /// Brings `open` up to date for one step.
    fn relist(&mut self, step: StepId) {
        let queue = &self.steps[step.index()];
        let key = (Reverse(queue.rank), step);
        for (tier, runs) in &queue.tiers {
            let shape = Shape { kind: queue.kind, tier: *tier };
            if !queue.is_paused && queue.taken < queue.max_parallel && !runs.is_empty() {
                self.open.entry(shape).or_default().insert(key);
            } else if let Some(steps) = self.open.get_mut(&shape)
                && steps.remove(&key)
                && steps.is_empty()
            {
                self.open.remove(&shape);
            }
        }
    }
}
