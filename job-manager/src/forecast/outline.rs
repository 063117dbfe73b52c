//! Sums up the work that a job has left. Each step is cut into a few slices, and a sample of a slice's tasks stands for all.

mod inputs;

use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::estimate::Basis;
use apollo_shared::model::ids::{FileId, HostId, JobId, MemTier, StepId, TaskId};
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::wire::forecast::{Outline, Placed, Requirements, Slice, StepOutline};
use rustc_hash::FxHashMap;

use self::inputs::Reading;
use crate::graph::TaskGraph;

const MOST_SLICES: usize = 32;
const MOST_SAMPLED: usize = 16;
/// The samples of one step have about this many input files at most, unless one task has more.
const MOST_FILES: usize = 8_192;
/// In a step with more tasks than this, those that wait are taken to be the last.
const MOST_SCANNED: usize = 4_096;
/// A job with more unfinished steps than this divides their share of the limits above among its own.
const STEPS_IN_FULL: usize = 16;
/// What a step that only moves files is taken to cost, until one has.
const BUILTIN_TIME: Micros = Micros::from_millis(20);
const USUAL_TURNAROUND: Micros = Micros::from_millis(1);
/// Less learnt memory than this keeps no task from a host.
const LEAST_MEM: Bytes = Bytes::mib(64);

/// What an outline needs besides the task graph.
pub struct Situation<'a> {
    pub job: JobId,
    pub now: Moment,
    pub hosts: usize,
    pub cpus: MilliCpus,
    pub sources: Vec<HostId>,
    /// The only hosts that see the submit directory, if some host does not.
    pub viewers: Option<Arc<[HostId]>>,
    /// The size of a file that exists, and how many hosts have it.
    pub file: &'a dyn Fn(FileId) -> Option<(Bytes, usize)>,
    pub on_hosts: Vec<OnHost>,
    pub turnaround: Option<Micros>,
}

/// A task that has been sent to a host.
pub struct OnHost {
    pub task: TaskId,
    pub host: HostId,
    /// The other hosts of its gang.
    pub followers: Vec<HostId>,
    pub input: Bytes,
    pub age: Micros,
    pub start_in: Micros,
    pub is_frozen: bool,
    pub is_regular: bool,
}

/// One slice as the steps after it see it. It has no position if all its tasks have ended.
struct Part {
    tasks: Range<u32>,
    position: Option<u32>,
    input: Option<Bytes>,
}

struct Builder<'a> {
    graph: &'a TaskGraph,
    situation: &'a Situation<'a>,
    outline: Outline,
    requirements: FxHashMap<Requirements, u32>,
    parts: Vec<Vec<Part>>,
    /// For each step that another waits for as a whole, the slice that ends when all of its slices have.
    joins: FxHashMap<StepId, u32>,
    /// Each step gets one part in this many of the limits on what is looked at.
    thrift: usize,
}

/// The outline of a job that has no manager yet, and whose submitted files have these `sizes`.
pub fn outline_unstarted(
    graph: &mut TaskGraph,
    sizes: &[Bytes],
    (job, sources): (JobId, Vec<HostId>),
    (hosts, cpus): (usize, MilliCpus),
) -> Outline {
    let copies = sources.len().max(1);
    let file =
        |file: FileId| Some((*sizes.get(file.position() as usize).filter(|_| file.producer().is_none())?, copies));
    let visibility = graph.plan().spec().visibility.as_ref().filter(|known| !known.hidden_from.is_empty());
    let mut viewers = visibility.map(|known| known.seen_by.to_vec());
    viewers.iter_mut().for_each(|hosts| hosts.sort_unstable());
    let (now, viewers, on_hosts) = (graph.born(), viewers.map(Into::into), Vec::new());
    let mut situation = Situation { job, now, hosts, cpus, sources, viewers, file: &file, on_hosts, turnaround: None };
    expect_inputs(graph, &mut situation);
    outline(graph, &mut situation)
}

/// Ranks a job's steps by the run times that follow from the sizes of its inputs, and of the outputs predicted from those.
pub fn expect_inputs(graph: &mut TaskGraph, situation: &mut Situation) {
    if graph.plan().steps().any(|(id, step)| step.reads_files() && graph.estimator().basis(id) == Basis::History) {
        let steps = outline(graph, situation).steps;
        graph.expect_inputs(steps.iter().map(|step| (step.id, step.input)));
    }
}

pub fn outline(graph: &TaskGraph, situation: &mut Situation) -> Outline {
    situation.on_hosts.sort_unstable_by_key(|placed| placed.task);
    let (plan, situation) = (graph.plan(), &*situation);
    let replica = |placed: &OnHost| {
        let step = plan.step(plan.step_of(placed.task));
        (step.service.is_some() && placed.is_regular).then(|| (placed.host, step.first_needs().amount))
    };
    let outline = Outline {
        job: situation.job,
        group: plan.spec().group().into(),
        priority: plan.spec().priority,
        age: situation.now - graph.born(),
        overdue_age: graph.overdue_at(situation.cpus) - graph.born(),
        turnaround: situation.turnaround.unwrap_or(USUAL_TURNAROUND),
        sources: situation.sources.clone(),
        replicas: situation.on_hosts.iter().filter_map(replica).collect(),
        is_endless: plan.spec().has_only_services(),
        ..Outline::default()
    };
    let parts = plan.steps().map(|_| Vec::new()).collect();
    let (requirements, joins) = Default::default();
    let steps =
        || plan.steps_in_order().iter().filter(|&&step| !graph.has_ended(step) && plan.step(step).service.is_none());
    let thrift = steps().filter(|&&step| plan.layout(step).tasks.len() > 1).count().div_ceil(STEPS_IN_FULL).max(1);
    let mut builder = Builder { graph, situation, outline, requirements, parts, joins, thrift };
    steps().for_each(|&step| builder.add_step(step));
    builder.outline
}

impl<'a> Builder<'a> {
    fn on_hosts(&self, tasks: &Range<u32>) -> &'a [OnHost] {
        let all = &self.situation.on_hosts;
        let [start, end] = [tasks.start, tasks.end].map(|id| all.partition_point(|placed| placed.task.0 < id));
        &all[start..end]
    }

    /// How many slices a step is cut into, and how many tasks of each are sampled. Tasks differ only by their inputs, and
    /// by the tasks that they wait for or are waited for by.
    fn cuts(&self, id: StepId) -> (usize, usize) {
        let plan = self.graph.plan();
        let (layout, mut neighbours) = (plan.layout(id), plan.upstream_of(id).iter().chain(plan.downstream_of(id)));
        if layout.tasks.len() == 1 {
            return (1, 1);
        }
        let files = plan.input_files(TaskId(layout.tasks.start)).len();
        if files == 0 && neighbours.all(|&other| plan.layout(other).space.common_runs(&plan.axes, &layout.space) == 1) {
            return (1, 1);
        }
        let sampled = ((MOST_FILES / files.max(1)).min(MOST_SLICES * MOST_SAMPLED) / self.thrift).max(1);
        let slices = sampled.min(MOST_SLICES).min(layout.tasks.len());
        (slices, if files == 0 { 1 } else { (sampled / slices).min(MOST_SAMPLED) })
    }

    /// How many of a slice's tasks wait, and up to `most` of those. `left` of the step's waiting tasks are in this slice
    /// and in those before it.
    fn waiting(&self, id: StepId, tasks: &Range<u32>, left: u32, most: usize) -> (u32, Vec<TaskId>) {
        let (plan, on_hosts) = (self.graph.plan(), self.on_hosts(tasks));
        let spread = |count: usize| (0..most.min(count)).map(move |n| (2 * n + 1) * count / (2 * most.min(count)));
        let ids = plan.layout(id).tasks.len();
        if ids > MOST_SCANNED / self.thrift {
            let own = (tasks.len() as u64 * u64::from(plan.step_size(id))).div_ceil(ids as u64) as u32;
            let count = own.min(left);
            return (count, spread(count as usize).map(|back| TaskId(tasks.end - 1 - back as u32)).collect());
        }
        let is_waiting = |&task: &TaskId| {
            !self.graph.phase(task).has_ended()
                && on_hosts.binary_search_by_key(&task, |placed| placed.task).is_err()
                && plan.contains(task)
        };
        let all = Vec::from_iter(tasks.clone().map(TaskId).filter(is_waiting));
        (all.len() as u32, spread(all.len()).map(|position| all[position]).collect())
    }

    fn add_step(&mut self, id: StepId) {
        let (ids, (count, sampled)) = (self.graph.plan().layout(id).tasks.clone(), self.cuts(id));
        let mut left = self.graph.unfinished(id).saturating_sub(self.on_hosts(&ids).len() as u32);
        let edge = |number: usize| ids.start + (ids.len() as u64 * number as u64 / count as u64) as u32;
        let mut cuts = Vec::from_iter((0..count).rev().map(|number| {
            let tasks = edge(number)..edge(number + 1);
            let (unplaced, sample) = self.waiting(id, &tasks, left, sampled);
            left = left.saturating_sub(unplaced);
            (tasks, unplaced, Vec::from_iter(sample.into_iter().map(|task| self.reading(task))))
        }));
        cuts.reverse();
        let files = cuts.iter().flat_map(|(.., sample)| sample).map(|reading| 1 + reading.files).sum::<usize>();
        self.outline.cost += Micros((files / 2 + ids.len().min(MOST_SCANNED / self.thrift) / 64) as u64);
        let input = inputs::mean(cuts.iter().flat_map(|(.., sample)| sample).map(|reading| reading.input));
        let step = self.sum_up_step(id, input);
        self.outline.steps.push(step);
        for (tasks, unplaced, sample) in cuts {
            let own = self.on_hosts(&tasks);
            let input = inputs::mean(sample.iter().map(|reading| reading.input))
                .or_else(|| inputs::mean(own.iter().map(|placed| Some(placed.input))));
            let has_work = unplaced > 0 || !own.is_empty();
            let position = has_work.then(|| self.add_slice(id, tasks.clone(), unplaced, &sample, input));
            self.parts[id.index()].push(Part { tasks, position, input });
        }
    }

    fn sum_up_step(&self, id: StepId, input: Option<Bytes>) -> StepOutline {
        let (estimator, step) = (self.graph.estimator(), self.graph.plan().step(id));
        let (mut basis, on_hosts) = (estimator.basis(id), self.on_hosts(&self.graph.plan().layout(id).tasks));
        let is_far_beyond = |placed: &OnHost| {
            let expected = estimator.expectation(id, Some(placed.input));
            placed.age > expected.mean.times(1.5 + 3.0 * expected.scatter) + Micros::from_millis(500)
        };
        // If half of a step's first tasks have run for far longer than a hint or a history allows, that no longer holds.
        let overruns = on_hosts.iter().filter(|placed| is_far_beyond(placed)).count();
        if basis < Basis::Measured && overruns > 0 && 2 * overruns >= on_hosts.len() {
            basis = Basis::Guess;
        }
        // Until some task has had to run, any of them may prove to have a stored result.
        let counts = self.graph.own_counts();
        let has_run_none = self.situation.on_hosts.is_empty() && counts.succeeded == counts.reused;
        if self.graph.plan().spec().resumes && has_run_none && self.graph.plan().never_reused(id).is_none() {
            basis = Basis::Guess;
        }
        let oldest = on_hosts.iter().map(|placed| placed.age).max().filter(|_| basis == Basis::Guess);
        StepOutline {
            id,
            rank: self.graph.rank(id),
            counted_work: estimator.counted_work(id),
            max_parallel: step.max_parallel.unwrap_or(u32::MAX).saturating_mul(step.host_count()),
            // Until an axis is listed, nobody knows how many tasks it brings.
            basis: step.builtin.is_none().then_some(basis).or(step.lists().map(|_| Basis::Guess)),
            doubt: estimator.expectation(id, input).doubt as f32,
            shortest: oldest.unwrap_or_default(),
            longest: step.timeout.unwrap_or(Micros::MAX),
            input,
        }
    }

    /// The mean run time of a task of the newest step. One that has run for so long is guessed to take as long again.
    fn runtime(&self, id: StepId, input: Option<Bytes>) -> Micros {
        let (estimator, step) = (self.graph.estimator(), &self.outline.steps[self.outline.steps.len() - 1]);
        match self.graph.plan().step(id).builtin {
            Some(_) if !estimator.is_informed(id) => BUILTIN_TIME,
            _ => estimator.expectation(id, input).mean,
        }
        .max(step.shortest * 2)
        .min(step.longest)
    }

    fn add_slice(
        &mut self,
        id: StepId,
        tasks: Range<u32>,
        unplaced: u32,
        sample: &[Reading],
        input: Option<Bytes>,
    ) -> u32 {
        let runtime = self.runtime(id, input);
        let share = |input| self.runtime(id, input).secs_f64() / runtime.secs_f64().max(1e-6);
        // Tasks differ by the sizes that their inputs have, and by what is left open of those that are predicted.
        let variance = |&Reading { input, doubt, .. }: &Reading| {
            (share(input) - 1.0).powi(2) + (share(input.map(|input| input + doubt)) - share(input)).powi(2)
        };
        let by_size = sample.iter().map(variance).sum::<f64>() / sample.len().max(1) as f64;
        let slice = Slice {
            step: self.outline.steps.len() as u32 - 1,
            requirements: self.requirements_of(id, TaskId(tasks.start), input),
            after: if unplaced > 0 { self.awaited(id, &tasks) } else { Vec::new() },
            scatter: self.graph.estimator().expectation(id, input).scatter.hypot(by_size.sqrt()) as f32,
            slowest: self.graph.estimator().slowest(id).map_or(f64::INFINITY, |it| it * (1.0 + 3.0 * by_size.sqrt()))
                as f32,
            traffic: inputs::mean_traffic(sample),
            tasks: tasks.clone(),
            unplaced,
            runtime,
        };
        let position = self.outline.slices.len() as u32;
        self.outline.slices.push(slice);
        for &OnHost { host, ref followers, input, age, start_in, is_frozen, is_regular, .. } in self.on_hosts(&tasks) {
            let runtime = self.runtime(id, Some(input));
            let placed = |&host| Placed { slice: position, host, runtime, age, start_in, is_frozen, is_regular };
            self.outline.placed.extend([&host].into_iter().chain(followers).map(placed));
        }
        position
    }

    /// `sample` stands for its slice, if a column gives each task its resources.
    fn requirements_of(&mut self, id: StepId, sample: TaskId, input: Option<Bytes>) -> u32 {
        let (estimator, step) = (self.graph.estimator(), self.graph.plan().step(id));
        let tier = input.map_or(MemTier(0), |input| estimator.first_mem_tier(id, input, &step.mem));
        let learnt = Some(estimator.mem_to_reserve(id, input)).filter(|&mem| step.mem.is_empty() && mem >= LEAST_MEM);
        let size = self.graph.plan().size_of(sample).unwrap_or_default();
        let mut amount = size.apply(step.needs(tier)).amount;
        // Rounded to four binary digits, so that a step's slices have few different requirements.
        amount.mem = learnt.map_or(amount.mem, |mem| Bytes(mem.0 >> (mem.0.ilog2() - 3) << (mem.0.ilog2() - 3)));
        let requirements = Requirements {
            amount,
            least_mem: size.apply(step.first_needs()).amount.mem,
            among: self.situation.viewers.clone().filter(|_| step.needs_directory()),
            named: step.resources.clone(),
            on: step.on.clone(),
            takes_all: step.takes_all,
            class: step.class,
            hosts: step.host_count(),
        };
        *self.requirements.entry(requirements).or_insert_with_key(|requirements| {
            self.outline.requirements.push(requirements.clone());
            self.outline.requirements.len() as u32 - 1
        })
    }

    /// The slices that these tasks of a step wait for. Only the axes that two steps have first, in the same order, tell
    /// which tasks belong together. Beyond those, a task is taken to wait for all.
    fn awaited(&mut self, id: StepId, tasks: &Range<u32>) -> Vec<u32> {
        let (plan, mut awaited) = (self.graph.plan(), Vec::new());
        let own = plan.layout(id);
        for &before in plan.upstream_of(id) {
            let theirs = plan.layout(before);
            let runs = theirs.space.common_runs(&plan.axes, &own.space).max(1) as u32;
            let (own_run, their_run) = ((own.tasks.len() as u32 / runs).max(1), theirs.tasks.len() as u32 / runs);
            let [first, last] = [tasks.start, tasks.end - 1].map(|task| (task - own.tasks.start) / own_run);
            let needed = theirs.tasks.start + first * their_run..theirs.tasks.start + (last + 1) * their_run;
            let parts = self.parts[before.index()].iter();
            let parts = parts.filter(|part| part.tasks.start < needed.end && needed.start < part.tasks.end);
            let after = Vec::from_iter(parts.filter_map(|part| part.position));
            if runs > 1 || after.len() < 2 {
                awaited.extend(after);
                continue;
            }
            awaited.push(*self.joins.entry(before).or_insert_with(|| {
                let Slice { step, requirements, .. } = self.outline.slices[after[0] as usize];
                self.outline.slices.push(Slice { step, requirements, after, ..Slice::default() });
                self.outline.slices.len() as u32 - 1
            }));
        }
        awaited
    }
}
