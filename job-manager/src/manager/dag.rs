//! Which tasks wait for which, without an edge for each pair.
//!
//! Tasks that need the same set of producers wait at one *gate*, which counts those producers as they end. A shuffle
//! of m × n tasks has one gate: each map task bumps it once, and its opening releases the n reducers.

use apollo_shared::ids::{StepId, TaskId};
use apollo_shared::spec::{Input, Source};
use rustc_hash::FxHashMap;

use crate::plan::{Plan, Point, Space, path};

/// What a task that has ended leaves to those that wait for it. A gate keeps the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Legacy {
    Whole,
    /// It succeeded, but without something upstream.
    Incomplete,
    Missing,
}

/// The gates of one input or one `after`: one for each combination of the `key` axes.
struct Link {
    consumer: StepId,
    key: Space,
    /// The producers that have yet to end, and the worst legacy so far.
    gates: Vec<(u32, Legacy)>,
}

const SETTLED: u8 = 1;
const INCOMPLETE: u8 = 2;

#[derive(Default)]
pub(super) struct Released {
    pub ready: Vec<TaskId>,
    pub skipped: Vec<TaskId>,
}

pub(super) struct Dag {
    links: Vec<Link>,
    /// For each step, the links whose gate follows from a producer's axes.
    joined: Vec<Vec<usize>>,
    /// The links and gates of producers that were matched path by path.
    listed: FxHashMap<TaskId, Vec<(usize, u32)>>,
    /// For each step, how many gates each of its tasks must pass.
    gates_in: Vec<u32>,
    /// These two start as zeros, so a task costs no memory until it is touched.
    passed: Vec<u32>,
    flags: Vec<u8>,
    unsettled: Vec<u32>,
}

impl Dag {
    /// `released` gets the tasks that pass all their gates at once. Those of a step that [is free](Self::is_free) are
    /// not listed.
    pub fn new(plan: &Plan, released: &mut Released) -> Self {
        let steps = plan.spec().steps.len();
        let mut dag = Self {
            links: Vec::new(),
            joined: vec![Vec::new(); steps],
            listed: FxHashMap::default(),
            gates_in: vec![0; steps],
            passed: vec![0; plan.id_limit() as usize],
            flags: vec![0; plan.id_limit() as usize],
            unsettled: plan.steps().map(|(id, _)| plan.step_size(id)).collect(),
        };
        for (consumer, step) in plan.steps() {
            let mut producers = step.after.clone();
            for input in &step.inputs {
                match &input.source {
                    Source::Output { step, .. } => producers.push(*step),
                    Source::Listed { files, .. } if files.iter().any(|file| file.producer().is_some()) => {
                        dag.link_listed(plan, consumer, input);
                    }
                    Source::Listed { .. } | Source::Host => {}
                }
            }
            producers.sort_unstable();
            producers.dedup();
            producers.into_iter().for_each(|producer| dag.link_joined(plan, consumer, producer));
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

    fn link_joined(&mut self, plan: &Plan, consumer: StepId, producer: StepId) {
        let producers = &plan.layout(producer).space;
        let key = plan.layout(consumer).space.shared_with(producers);
        let (rest, mut gates) = (producers.without(&key), Vec::new());
        key.visit(&Point::default(), |point| gates.push((plan.count_tasks(producer, &rest, point), Legacy::Whole)));
        self.joined[producer.index()].push(self.links.len());
        self.add(Link { consumer, key, gates });
    }

    fn link_listed(&mut self, plan: &Plan, consumer: StepId, input: &Input) {
        let key = plan.layout(consumer).space.shared_with(&path::space_of(&plan.spec().axes, &input.pattern));
        let mut gates = Vec::new();
        key.visit(&Point::default(), |point| {
            let (gate, mut producers) = ((self.links.len(), gates.len() as u32), 0);
            plan.visit_input(consumer, input, point, |_, files| {
                for producer in files.iter().filter_map(|file| file.producer()) {
                    let feeds = self.listed.entry(producer).or_default();
                    if feeds.last() != Some(&gate) {
                        feeds.push(gate);
                        producers += 1;
                    }
                }
            });
            gates.push((producers, Legacy::Whole));
        });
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

    pub fn is_settled(&self, task: TaskId) -> bool {
        self.flags[task.index()] & SETTLED != 0
    }

    /// Whether something upstream of the task is missing.
    pub fn is_incomplete(&self, task: TaskId) -> bool {
        self.flags[task.index()] & INCOMPLETE != 0
    }

    pub fn unsettled(&self, step: StepId) -> u32 {
        self.unsettled[step.index()]
    }

    /// Ends a task. False if it had ended already.
    pub fn settle(&mut self, plan: &Plan, task: TaskId, legacy: Legacy, released: &mut Released) -> bool {
        if !self.mark_settled(plan, task) {
            return false;
        }
        let mut next_skipped = released.skipped.len();
        self.pass_on(plan, task, legacy, released);
        while let Some(&skipped) = released.skipped.get(next_skipped) {
            next_skipped += 1;
            self.pass_on(plan, skipped, Legacy::Missing, released);
        }
        true
    }

    fn mark_settled(&mut self, plan: &Plan, task: TaskId) -> bool {
        let is_new = !self.is_settled(task);
        self.flags[task.index()] |= SETTLED;
        self.unsettled[plan.step_of(task).index()] -= u32::from(is_new);
        is_new
    }

    fn pass_on(&mut self, plan: &Plan, task: TaskId, legacy: Legacy, released: &mut Released) {
        let mut feeds = self.listed.remove(&task).unwrap_or_default();
        let joined = &self.joined[plan.step_of(task).index()];
        if !joined.is_empty() {
            let point = plan.locate(task).1;
            feeds.extend(joined.iter().map(|&link| (link, self.links[link].key.index(&point) as u32)));
        }
        for (link, gate) in feeds {
            let (left, worst) = &mut self.links[link].gates[gate as usize];
            (*left, *worst) = (*left - 1, legacy.max(*worst));
            if *left == 0 {
                self.open(plan, link, gate as usize, released);
            }
        }
    }

    fn open(&mut self, plan: &Plan, link: usize, gate: usize, released: &mut Released) {
        let Link { consumer, ref key, ref gates } = self.links[link];
        let (step, legacy, base) = (plan.step(consumer), gates[gate].1, key.point(gate as u64));
        plan.layout(consumer).space.without(key).visit(&base, |point| {
            let task = plan.task_at(consumer, point);
            if point.is_excluded(&step.exclude) || self.is_settled(task) {
                return;
            }
            if legacy == Legacy::Missing && !step.partial {
                self.mark_settled(plan, task);
                return released.skipped.push(task);
            }
            if legacy != Legacy::Whole {
                self.flags[task.index()] |= INCOMPLETE;
            }
            self.passed[task.index()] += 1;
            if self.passed[task.index()] == self.gates_in[consumer.index()] {
                released.ready.push(task);
            }
        });
    }
}
