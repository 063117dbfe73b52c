//! Which tasks wait for which, without an edge for each pair.
//!
//! Tasks that need the same set of producers wait at one *gate*, which counts those producers as they end. A shuffle
//! of m × n tasks has one gate: each map task bumps it once, and its opening releases the n reducers.
//!
//! A gate counts the producers that are known, so it closes again when the plan grows. No task gets through too early,
//! because each also waits for the tasks that list the axes which it depends on.

use std::ops::Range;

use apollo_shared::model::ids::{StepId, TaskId};
use apollo_shared::stored::spec::{Input, Source};
use rustc_hash::FxHashMap;

use super::phase::Phase;
use crate::plan::{Grown, Numbering, PerTask, Plan, Point, Space, path};

/// What a task that has ended leaves to those that wait for it. A gate keeps the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Completion {
    Whole,
    /// It succeeded, but without something upstream.
    Incomplete,
    Missing,
}

/// The axes that tell a link's gates apart. Links with the same axes share one, since a job may have a million links.
struct Key {
    space: Space,
    numbering: Numbering,
}

/// The gates of one input or one `after`: one for each combination of its key's axes.
struct Link {
    consumer: StepId,
    key: usize,
    /// For each gate: the producers that have yet to end, their worst completion so far, and [`Mark::Fresh`] if one had it.
    gates: Vec<(u32, Completion, u8)>,
}

/// A fact about a task that passes through the gates to the tasks after it.
#[derive(Clone, Copy)]
pub enum Mark {
    /// Something upstream of the task is missing.
    Incomplete = 0x20,
    /// No earlier manager can have seen the task end, so none can have started what waits for it.
    Fresh = 0x40,
}

/// The bits of a task's byte that hold its [`Phase`].
const PHASE: u8 = 0x0f;
/// The task's completion has been passed to its gates. They stay as they are if it runs again.
const SETTLED: u8 = 0x10;

#[derive(Default)]
pub(super) struct Released {
    pub ready: Vec<TaskId>,
    pub skipped: Vec<TaskId>,
}

pub(super) struct Dag {
    links: Vec<Link>,
    keys: Vec<Key>,
    key_ids: FxHashMap<Space, usize>,
    /// For each step, the links whose gate follows from a producer's axes.
    joined: Vec<Vec<usize>>,
    /// The links and gates of producers that were matched path by path.
    listed: FxHashMap<TaskId, Vec<(usize, u32)>>,
    /// For each step, how many gates each of its tasks must pass.
    gates_in: Vec<u32>,
    /// For each task, the gates that it has passed, and its phase with its marks.
    passed: PerTask<u32>,
    flags: PerTask<u8>,
}

impl Dag {
    /// `released` gets the tasks that pass all their gates at once. Those of a step that [is free](Self::is_free) are
    /// not listed.
    pub fn new(plan: &Plan, released: &mut Released) -> Self {
        let steps = plan.spec().steps.len();
        let mut dag = Self {
            links: Vec::new(),
            keys: Vec::new(),
            key_ids: FxHashMap::default(),
            joined: vec![Vec::new(); steps],
            listed: FxHashMap::default(),
            gates_in: Vec::from_iter(plan.spec().steps.iter().map(|step| step.takes_calls.into())),
            passed: PerTask::default(),
            flags: PerTask::default(),
        };
        dag.passed.cover(plan.id_ranges());
        dag.flags.cover(plan.id_ranges());
        for (consumer, step) in plan.steps() {
            let key = |producer: StepId| plan.layout(consumer).space.shared_with(&plan.layout(producer).space);
            let mut producers = Vec::from_iter(plan.after(consumer).map(|producer| (producer, key(producer))));
            for input in &step.inputs {
                match &input.source {
                    Source::Output { step, .. } => producers.push((*step, key(*step))),
                    Source::Matched(outputs) => {
                        let paths = path::space_of(&plan.axes, &input.pattern);
                        producers.extend(outputs.iter().map(|&(step, _)| (step, key(step).shared_with(&paths))));
                    }
                    Source::Listed { files, .. } if files.iter().any(|file| file.producer().is_some()) => {
                        dag.link_listed(plan, consumer, input);
                    }
                    Source::Listed { .. } | Source::Host | Source::Late => {}
                }
            }
            producers.sort_by_key(|&(producer, _)| producer);
            producers.dedup();
            producers.into_iter().for_each(|(producer, key)| dag.link_joined(plan, consumer, producer, key));
        }
        for link in 0..dag.links.len() {
            for gate in 0..dag.links[link].gates.len() {
                if dag.links[link].gates[gate].0 == 0 {
                    dag.open(plan, link, gate, released);
                }
            }
        }
        dag
    }

    /// Takes in the tasks that a plan has grown by, where no segment was superseded.
    pub fn grow(&mut self, plan: &Plan, Grown { axis, place, tasks }: &Grown, released: &mut Released) {
        self.passed.cover(plan.id_ranges());
        self.flags.cover(plan.id_ranges());
        let new_of = |step: StepId| tasks.iter().find(|(own, _)| *own == step).map_or(0..0, |(_, ids)| ids.clone());
        let points = |step: StepId| {
            let (layout, ids) = (plan.layout(step), new_of(step).map(TaskId));
            ids.filter(|&task| plan.contains(task)).map(move |task| (task, layout.point_of(task)))
        };
        let old_gates = Vec::from_iter(self.links.iter().map(|link| link.gates.len()));
        for Key { numbering, .. } in &mut self.keys {
            numbering.append(numbering.added_by(&plan.axes, *axis, place, u64::MAX));
        }
        for Link { key, gates, .. } in &mut self.links {
            gates.resize(self.keys[*key].numbering.size() as usize, (0, Completion::Whole, 0));
        }
        for &(step, _) in tasks {
            for link in self.joined[step.index()].clone() {
                for (_, point) in points(step) {
                    let Some(gate) = self.gate_at(link, &point) else { continue };
                    let left = &mut self.links[link].gates[gate].0;
                    if std::mem::replace(left, *left + 1) == 0 && gate < old_gates[link] {
                        self.close(plan, link, gate, new_of(self.links[link].consumer));
                    }
                }
            }
        }
        for link in 0..self.links.len() {
            for (task, point) in points(self.links[link].consumer) {
                if let Some(gate) = self.gate_at(link, &point).filter(|&gate| self.links[link].gates[gate].0 == 0) {
                    self.pass(plan, link, gate, task, released);
                }
            }
        }
        self.pass_on_skipped(plan, 0, released);
    }

    /// Takes in the steps and the calls that an executor's plan has gained.
    pub fn cover_calls(&mut self, plan: &Plan) {
        self.joined.resize(plan.spec().steps.len(), Vec::new());
        self.gates_in.resize(plan.spec().steps.len(), 1);
        self.passed.cover(plan.id_ranges());
        self.flags.cover(plan.id_ranges());
    }

    /// A call has one gate, which its agent opens. With `is_open` false, it is as if the call had never passed that.
    pub fn set_gate(&mut self, call: TaskId, is_open: bool) {
        self.passed[call] = is_open.into();
        self.flags[call] &= !SETTLED;
    }

    fn key_of(&mut self, plan: &Plan, space: Space) -> usize {
        *self.key_ids.entry(space).or_insert_with_key(|space| {
            self.keys.push(Key { space: space.clone(), numbering: Numbering::new(&plan.axes, space) });
            self.keys.len() - 1
        })
    }

    /// The link's gate for the tasks at `point`, if that is known.
    fn gate_at(&self, link: usize, point: &Point) -> Option<usize> {
        Some(self.keys[self.links[link].key].numbering.number(point)? as usize)
    }

    fn link_joined(&mut self, plan: &Plan, consumer: StepId, producer: StepId, key: Space) {
        let (rest, key) = (plan.layout(producer).space.without(&key), self.key_of(plan, key));
        let numbering = &self.keys[key].numbering;
        let gate = |number| (plan.count_tasks(producer, &rest, &numbering.point(number)), Completion::Whole, 0);
        let gates = (0..numbering.size()).map(gate).collect();
        self.joined[producer.index()].push(self.links.len());
        self.add(Link { consumer, key, gates });
    }

    fn link_listed(&mut self, plan: &Plan, consumer: StepId, input: &Input) {
        let key =
            self.key_of(plan, plan.layout(consumer).space.shared_with(&path::space_of(&plan.axes, &input.pattern)));
        let (numbering, mut gates) = (&self.keys[key].numbering, Vec::new());
        for point in (0..numbering.size()).map(|number| numbering.point(number)) {
            let (gate, mut producers) = ((self.links.len(), gates.len() as u32), 0);
            plan.visit_input(consumer, input, &point, |_, files| {
                for producer in files.iter().filter_map(|file| file.producer()) {
                    let feeds = self.listed.entry(producer).or_default();
                    if feeds.last() != Some(&gate) {
                        feeds.push(gate);
                        producers += 1;
                    }
                }
            });
            gates.push((producers, Completion::Whole, 0));
        }
        self.add(Link { consumer, key, gates });
    }

    fn add(&mut self, link: Link) {
        self.gates_in[link.consumer.index()] += 1;
        self.links.push(link);
    }

    /// Whether a step's tasks wait for nothing.
    pub fn is_free(&self, step: StepId) -> bool {
        self.gates_in[step.index()] == 0
    }

    pub fn phase(&self, task: TaskId) -> Phase {
        Phase::ALL[usize::from(self.flags[task] & PHASE)]
    }

    pub fn store_phase(&mut self, task: TaskId, phase: Phase) {
        self.flags[task] = (self.flags[task] & !PHASE) | phase as u8;
    }

    /// Unless the task `is_awaited` at some gate, this settles it too.
    pub fn end_if_waiting(&mut self, task: TaskId, phase: Phase, is_awaited: bool) -> bool {
        let flags = &mut self.flags[task];
        let is_waiting = *flags & PHASE == Phase::Waiting as u8;
        if is_waiting {
            *flags |= phase as u8 | if is_awaited { 0 } else { SETTLED };
        }
        is_waiting
    }

    pub fn has(&self, task: TaskId, mark: Mark) -> bool {
        self.flags[task] & mark as u8 != 0
    }

    pub fn mark(&mut self, task: TaskId, mark: Mark) {
        self.flags[task] |= mark as u8;
    }

    pub fn is_settled(&self, task: TaskId) -> bool {
        self.flags[task] & SETTLED != 0
    }

    /// Whether the task waits for no other.
    pub fn is_ready(&self, plan: &Plan, task: TaskId) -> bool {
        self.is_settled(task) || self.passed[task] == self.gates_in[plan.step_of(task).index()]
    }

    /// Passes the task's completion to its gates, the first time that it ends.
    pub fn settle(&mut self, plan: &Plan, task: TaskId, completion: Completion, released: &mut Released) {
        if self.is_settled(task) {
            return;
        }
        self.flags[task] |= SETTLED;
        let next_skipped = released.skipped.len();
        self.pass_on(plan, task, completion, released);
        self.pass_on_skipped(plan, next_skipped, released);
    }

    fn pass_on_skipped(&mut self, plan: &Plan, mut next_skipped: usize, released: &mut Released) {
        while let Some(&skipped) = released.skipped.get(next_skipped) {
            next_skipped += 1;
            self.pass_on(plan, skipped, Completion::Missing, released);
        }
    }

    fn pass_on(&mut self, plan: &Plan, task: TaskId, completion: Completion, released: &mut Released) {
        let mut feeds = self.listed.remove(&task).unwrap_or_default();
        let joined = &self.joined[plan.step_of(task).index()];
        if !joined.is_empty() {
            let point = plan.locate(task).1;
            feeds.extend(joined.iter().filter_map(|&link| Some((link, self.gate_at(link, &point)? as u32))));
        }
        for (link, gate) in feeds {
            let (left, worst, fresh) = &mut self.links[link].gates[gate as usize];
            (*left, *worst) = (*left - 1, completion.max(*worst));
            *fresh |= self.flags[task] & Mark::Fresh as u8;
            if *left == 0 {
                self.open(plan, link, gate as usize, released);
            }
        }
    }

    /// The known tasks that wait at a gate.
    fn consumers(&self, plan: &Plan, link: usize, gate: usize) -> Vec<TaskId> {
        let (Link { consumer, key, .. }, mut tasks) = (&self.links[link], Vec::new());
        let Key { space, numbering } = &self.keys[*key];
        let free = plan.layout(*consumer).space.without(space);
        free.visit(&plan.axes, &numbering.point(gate as u64), |point| tasks.extend(plan.task_at(*consumer, point)));
        tasks
    }

    fn open(&mut self, plan: &Plan, link: usize, gate: usize, released: &mut Released) {
        self.consumers(plan, link, gate).into_iter().for_each(|task| self.pass(plan, link, gate, task, released));
    }

    /// Takes back the opening of a gate, which the `new` tasks have not seen.
    fn close(&mut self, plan: &Plan, link: usize, gate: usize, new: Range<u32>) {
        for task in self.consumers(plan, link, gate) {
            if !new.contains(&task.0) && !self.is_settled(task) {
                self.passed[task] -= 1;
            }
        }
    }

    fn pass(&mut self, plan: &Plan, link: usize, gate: usize, task: TaskId, released: &mut Released) {
        let (consumer, (_, completion, fresh)) = (self.links[link].consumer, self.links[link].gates[gate]);
        if self.is_settled(task) {
            return;
        }
        if completion == Completion::Missing && !plan.step(consumer).partial {
            self.flags[task] |= SETTLED;
            return released.skipped.push(task);
        }
        if completion != Completion::Whole {
            self.mark(task, Mark::Incomplete);
        }
        self.flags[task] |= fresh;
        self.passed[task] += 1;
        if self.passed[task] == self.gates_in[consumer.index()] {
            released.ready.push(task);
        }
    }
}

/// The known tasks that wait for `first`, directly or not, and that task itself.
pub fn followers(plan: &Plan, first: TaskId) -> Vec<Range<u32>> {
    let mut dag = Dag::new(plan, &mut Released::default());
    dag.mark(first, Mark::Incomplete);
    for task in plan.steps_in_order().iter().flat_map(|&step| plan.tasks_of(step)) {
        let completion = if dag.has(task, Mark::Incomplete) { Completion::Incomplete } else { Completion::Whole };
        dag.settle(plan, task, completion, &mut Released::default());
    }
    let mut ranges = Vec::<Range<u32>>::new();
    for TaskId(id) in plan.tasks().filter(|&task| dag.has(task, Mark::Incomplete)) {
        match ranges.last_mut() {
            Some(last) if last.end == id => last.end += 1,
            _ => ranges.push(id..id + 1),
        }
    }
    ranges
}

#[cfg(test)]
mod tests;
