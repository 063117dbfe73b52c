//! A job's spec, laid out so that any task's name, files and neighbours can be worked out from its number.

mod axes;
pub(crate) mod axis_source;
mod calls;
mod faults;
pub(crate) mod glob;
mod growth;
mod inheritance;
mod layout;
mod numbering;
mod order;
pub(crate) mod path;
mod readers;
mod services;
mod space;
mod variables;
mod work;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use apollo_shared::model::ids::{AxisId, FileId, StepId, TaskId};
use apollo_shared::model::readable::Readable;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::{Field, JobSpec, Segment, Source, Step};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::axes::{Axes, MAX_DEPTH, Point};
pub use self::growth::{Grown, GrowthError};
pub(crate) use self::layout::{Layout, lay_out};
pub use self::layout::{MAX_GROWING, PerTask, call_id, call_place};
pub(crate) use self::numbering::Numbering;
pub(crate) use self::readers::Reads;
pub(crate) use self::space::Space;

/// The most tasks in a job, counted before `exclude`.
pub const MAX_TASKS: u64 = 10_000_000;
/// The most files in one input or output of one task.
pub const MAX_LIST: u64 = 100_000;

#[derive(Debug, PartialEq)]
pub enum PlanError {
    TooManyTasks(StepId),
    ListTooLong(StepId, String),
    TooManyGrowing(StepId),
    /// Each step needs the next, and the last needs the first.
    Cycle(Vec<StepId>),
    /// No job file compiles to this.
    Malformed,
}

#[derive(Clone, Default)]
pub struct Plan {
    /// Where each axis was read from. Only a plan that has just been compiled has these.
    pub axis_sources: Arc<[axis_source::AxisSource]>,
    spec: Arc<JobSpec>,
    pub(crate) axes: Axes,
    segments: Vec<Segment>,
    /// The bytes of all the segments' listings.
    listed_bytes: usize,
    layouts: Vec<Layout>,
    /// How many of the first steps the plan shows. See [`Self::without_builtins`].
    shown: usize,
    /// For each step, how many tasks are left after `exclude`.
    counts: Vec<u32>,
    graph: order::Graph,
    /// The step that lists each axis that grows, and for each step those of these that it waits for.
    listers: FxHashMap<AxisId, StepId>,
    awaited_listers: Vec<Vec<StepId>>,
    /// How the paths of listed inputs are numbered.
    listed_paths: FxHashMap<Space, Numbering>,
    readers: readers::Readers,
    /// For each step, those that inherit its outputs, each with the position in its [`Step::inherits`].
    heirs: FxHashMap<StepId, Vec<(StepId, usize)>>,
    readable: Vec<OnceLock<Readable>>,
}

impl Plan {
    /// Checks all that the other methods rely on, since a spec may come from a disk or a peer.
    pub fn new(spec: Arc<JobSpec>) -> Result<Self, PlanError> {
        let axes = Axes::new(spec.axes.clone());
        let has_archives = spec.software.iter().all(|software| (software.file as usize) < spec.files.len());
        if !axes.are_sound()
            || !has_archives
            || !calls::are_sound(&spec)
            || !spec.steps.is_sorted_by_key(|step| step.builtin.is_some())
        {
            return Err(PlanError::Malformed);
        }
        let steps = || (0..).map(StepId).zip(&spec.steps);
        let mut plan = Self {
            spec: spec.clone(),
            layouts: lay_out(&axes, &spec.steps)?.0,
            axes,
            shown: spec.steps.len(),
            listers: steps().filter_map(|(id, step)| Some((step.lists()?, id))).collect(),
            readable: vec![OnceLock::new(); spec.steps.len()],
            ..Self::default()
        };
        let mut all = Vec::new();
        for (id, step) in steps() {
            let upstream = all.push_mut(plan.upstream(step).ok_or(PlanError::Malformed)?);
            let listers = plan.listers_for(id, upstream).ok_or(PlanError::Malformed)?;
            upstream.extend(plan.awaited_listers.push_mut(listers).iter());
            upstream.sort_unstable();
            upstream.dedup();
        }
        plan.graph = order::Graph::new(all).map_err(PlanError::Cycle)?;
        for (id, step) in steps() {
            let count = plan.count_tasks(id, &plan.layout(id).space, &Point::default());
            plan.counts.push(if step.takes_calls { 0 } else { count });
            for input in step.inputs.iter().filter(|input| matches!(input.source, Source::Listed { .. })) {
                let paths = path::space_of(&plan.axes, &input.pattern);
                plan.listed_paths.entry(paths).or_insert_with_key(|paths| Numbering::new(&plan.axes, paths));
            }
            for (position, inheritance) in step.inherits.iter().enumerate() {
                plan.heirs.entry(inheritance.step).or_default().push((id, position));
            }
        }
        plan.readers = readers::Readers::new(&plan);
        Ok(plan)
    }

    /// The plan as its user wrote it. The steps that Apollo has added are no longer listed or counted, and the user's own
    /// need each other directly. It cannot be run.
    pub fn without_builtins(mut self) -> Self {
        let own = self.spec.steps.partition_point(|step| step.builtin.is_none());
        if own < self.shown {
            self.graph = self.graph.first(own);
            self.shown = own;
        }
        self
    }

    /// The steps that `step` needs, or `None` if it names something that does not exist.
    fn upstream(&self, step: &Step) -> Option<Vec<StepId>> {
        let mut upstream = step.after.clone();
        for inheritance in &step.inherits {
            let from = self.spec.steps.get(inheritance.step.index())?;
            inheritance.axes.iter().all(|axis| step.each.contains(axis) && from.each.contains(axis)).then_some(())?;
            upstream.push(inheritance.step);
        }
        for input in &step.inputs {
            match &input.source {
                Source::Host | Source::Late => {}
                Source::Matched(outputs) => {
                    for &(step, output) in outputs {
                        self.spec.steps.get(step.index())?.outputs.get(output as usize)?;
                        upstream.push(step);
                    }
                }
                Source::Output { step, output } => {
                    let output = self.spec.steps.get(step.index())?.outputs.get(*output as usize)?;
                    (output.pattern == input.pattern).then_some(())?;
                    upstream.push(*step);
                }
                Source::Listed { ends, files } => {
                    let paths = path::space_of(&self.axes, &input.pattern);
                    let whole =
                        ends.len() as u64 == paths.size(&self.axes) && ends.last() == Some(&(files.len() as u32));
                    (whole && ends.is_sorted() && !paths.grows(&self.axes)).then_some(())?;
                    for file in files {
                        let Some(task) = file.producer() else {
                            self.spec.files.get(file.position() as usize)?;
                            continue;
                        };
                        let producer = self.step_of(task);
                        self.layouts.get(producer.index())?.tasks.contains(&task.0).then_some(())?;
                        ((file.position() as usize) < self.output_count(task)).then_some(())?;
                        if upstream.last() != Some(&producer) {
                            upstream.push(producer);
                        }
                    }
                }
            }
        }
        upstream.sort_unstable();
        upstream.dedup();
        upstream.iter().all(|step| step.index() < self.layouts.len()).then_some(upstream)
    }

    /// How many of a step's known tasks agree with `base`, where `free` holds the step's other axes.
    pub(crate) fn count_tasks(&self, step: StepId, free: &Space, base: &Point) -> u32 {
        let exclusions = &self.step(step).exclude;
        if exclusions.is_empty() {
            return free.count(&self.axes, base) as u32;
        }
        let mut count = 0;
        free.visit(&self.axes, base, |point| count += u32::from(!self.axes.excludes(exclusions, point)));
        count
    }

    pub fn spec(&self) -> &Arc<JobSpec> {
        &self.spec
    }

    pub fn step(&self, id: StepId) -> &Step {
        &self.spec.steps[id.index()]
    }

    pub fn steps(&self) -> impl Iterator<Item = (StepId, &Step)> {
        (0..).map(StepId).zip(&self.spec.steps[..self.shown])
    }

    pub(crate) fn layout(&self, step: StepId) -> &Layout {
        &self.layouts[step.index()]
    }

    pub fn step_size(&self, step: StepId) -> u32 {
        self.counts[step.index()]
    }

    pub fn task_count(&self) -> u32 {
        self.counts[..self.shown].iter().sum()
    }

    /// The number of tasks, without those of the steps that Apollo has added.
    pub fn own_task_count(&self) -> u32 {
        self.steps().filter(|(_, step)| step.builtin.is_none()).map(|(id, _)| self.step_size(id)).sum()
    }

    /// The tasks of the steps that Apollo has added come after all the others, from this one on.
    pub fn first_builtin_task(&self) -> TaskId {
        let own = self.spec.steps.partition_point(|step| step.builtin.is_none());
        let beyond = if self.spec.is_executor { u32::MAX } else { self.id_limit() };
        TaskId(self.layouts.get(own).map_or(beyond, |layout| layout.tasks.start))
    }

    /// One more than the highest task id. Excluded tasks keep their numbers.
    pub fn id_limit(&self) -> u32 {
        self.id_ranges().next_back().map_or(0, |ids| ids.end)
    }

    /// Each step's task ids, of which some may be excluded or superseded.
    pub fn id_ranges(&self) -> impl DoubleEndedIterator<Item = Range<u32>> {
        self.layouts[..self.shown].iter().map(|layout| layout.tasks.clone())
    }

    pub fn tasks(&self) -> impl Iterator<Item = TaskId> {
        self.id_ranges().flatten().map(TaskId).filter(|&task| self.contains(task))
    }

    /// The steps, each after all that it needs.
    pub fn steps_in_order(&self) -> &[StepId] {
        &self.graph.order
    }

    pub fn tasks_of(&self, step: StepId) -> impl DoubleEndedIterator<Item = TaskId> {
        self.layout(step).tasks.clone().map(TaskId).filter(|&task| self.contains(task))
    }

    pub fn contains(&self, task: TaskId) -> bool {
        let step = self.step_of(task);
        let Some(layout) = self.layouts[..self.shown].get(step.index()) else { return false };
        let exclusions = &self.step(step).exclude;
        layout.tasks.contains(&task.0)
            && !layout.numbering.is_superseded((task.0 - layout.tasks.start).into())
            && (exclusions.is_empty() || !self.axes.excludes(exclusions, &layout.point_of(task)))
    }

    pub fn step_of(&self, task: TaskId) -> StepId {
        StepId(self.layouts.partition_point(|layout| layout.tasks.end <= task.0) as u32)
    }

    pub(crate) fn locate(&self, task: TaskId) -> (StepId, Point) {
        let step = self.step_of(task);
        (step, self.layout(step).point_of(task))
    }

    /// The task of `step` that agrees with `point`. `None` if it is excluded, or not known yet.
    pub(crate) fn task_at(&self, step: StepId, point: &Point) -> Option<TaskId> {
        self.layout(step).task_at(point).filter(|_| !self.axes.excludes(&self.step(step).exclude, point))
    }

    /// The name that users see, such as `map[book=emma]`. A row of a sheet stands for the groups that it is in.
    pub fn task_name(&self, task: TaskId) -> String {
        let (step, point) = self.locate(task);
        let (step, axes) = (self.step(step), &self.axes);
        if step.takes_calls {
            return format!("{}[{}]", step.name, call_place(task).1);
        }
        let is_implied = |axis| step.each.iter().any(|&inner| !axes.grows(inner) && axes.within(inner).contains(&axis));
        let (mut name, mut separator) = (step.name.clone(), "[");
        for (axis, own) in
            step.each.iter().filter_map(|&id| Some((id, axes.get(id.index()).filter(|_| !is_implied(id))?)))
        {
            for column in own.key.iter().copied().map(Some).chain(own.key.is_empty().then_some(None)) {
                let field = Field { axis, column };
                name.extend([
                    std::mem::replace(&mut separator, ","),
                    axes.name(field),
                    "=",
                    &axes.value(field, &point),
                ]);
            }
        }
        if !step.each.is_empty() {
            name.push(']');
        }
        name
    }

    pub fn name_of(&self, field: Field) -> &str {
        self.axes.name(field)
    }

    /// What one of a task's axes, or a column of one, has for it.
    pub fn value_of(&self, task: TaskId, name: &str) -> Option<String> {
        let (step, point) = self.locate(task);
        self.step(step).each.iter().find_map(|&axis| {
            let own = self.axes.get(axis.index())?;
            let column = own.columns.iter().position(|(other, _)| other == name).map(|column| column as u32);
            let field = (own.name == name || column.is_some()).then_some(Field { axis, column })?;
            Some(self.axes.value(field, &point).into_owned())
        })
    }

    /// The steps whose tasks a step's own wait for, as far as those have the same values on shared axes: its `after`, and
    /// the steps that list the axes which it depends on.
    pub(crate) fn after(&self, step: StepId) -> impl Iterator<Item = StepId> {
        self.step(step).after.iter().chain(&self.awaited_listers[step.index()]).copied()
    }

    /// Visits the tasks that `task` waits for, some perhaps more than once.
    pub fn visit_needed(&self, task: TaskId, visit: &mut dyn FnMut(TaskId)) {
        let mut needed = Vec::from_iter(self.input_files(task).into_iter().filter_map(FileId::producer));
        for before in self.after(self.step_of(task)) {
            self.visit_awaited(task, before, |other| needed.push(other));
        }
        needed.dedup();
        for other in needed {
            if self.step_of(other).index() < self.shown { visit(other) } else { self.visit_needed(other, visit) }
        }
    }

    /// Visits those tasks of `before` that agree with `task` on the axes that they share.
    pub(crate) fn visit_awaited(&self, task: TaskId, before: StepId, mut visit: impl FnMut(TaskId)) {
        let (step, point) = self.locate(task);
        let free = self.layout(before).space.without(&self.layout(step).space);
        free.visit(&self.axes, &point, |point| self.task_at(before, point).into_iter().for_each(&mut visit));
    }

    pub fn upstream_of(&self, step: StepId) -> &[StepId] {
        &self.graph.upstream[step.index()]
    }

    /// Whether `later` waits for `earlier`, directly or through other steps.
    pub fn precedes(&self, earlier: StepId, later: StepId) -> bool {
        self.ancestors([later]).contains(&earlier)
    }

    /// All the steps that any of these waits for, directly or through others.
    pub fn ancestors(&self, steps: impl IntoIterator<Item = StepId>) -> FxHashSet<StepId> {
        let (mut found, mut open) = (FxHashSet::default(), Vec::from_iter(steps));
        while let Some(step) = open.pop() {
            open.extend(self.upstream_of(step).iter().filter(|&&before| found.insert(before)));
        }
        found
    }

    /// Each step's position in [`Self::steps_in_order`].
    pub fn ranks(&self) -> Vec<usize> {
        let mut ranks = vec![0; self.layouts.len()];
        self.graph.order.iter().enumerate().for_each(|(rank, step)| ranks[step.index()] = rank);
        ranks
    }

    pub fn downstream_of(&self, step: StepId) -> &[StepId] {
        &self.graph.downstream[step.index()]
    }

    /// For each step, how many steps the longest chain before it has.
    pub fn levels(&self) -> Vec<u64> {
        let mut levels = vec![0; self.shown];
        for &next in &self.graph.order {
            let above = self.upstream_of(next).iter().map(|&before| levels[before.index()] + 1);
            levels[next.index()] = above.max().unwrap_or_default();
        }
        levels
    }

    /// For each step, the longest time from the start of one of its tasks to the end of the job.
    pub fn longest_paths(&self, runtime: impl Fn(StepId) -> Micros) -> Vec<Micros> {
        let mut paths = vec![Micros::ZERO; self.layouts.len()];
        for &step in self.graph.order.iter().rev() {
            let rest = self.downstream_of(step).iter().map(|next| paths[next.index()]).max();
            paths[step.index()] = runtime(step) + rest.unwrap_or_default();
        }
        paths
    }
}
