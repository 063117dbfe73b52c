//! Makes each task read what the work before it left, wherever that work ran.
//!
//! A compiled job has edges only for the files that it declares. Other files are left in three places: the submit directory,
//! by steps that run in place; the store, by sandboxed steps; and the store again, by earlier jobs. This pass runs at submit,
//! once it is known which steps run in place, and adds what carries files between them:
//!
//! | Writer, and then reader | Carried by |
//! |---|---|
//! | A sandboxed step, and an in-place one | A [`Builtin::Deliver`] step |
//! | An in-place step or job, and a sandboxed step | A [`Builtin::Snapshot`] step, in place of the snapshot at submit |
//! | A sandboxed step with no declared outputs, and a sandboxed one | An [`Inheritance`] |
//! | The same, with an in-place step between them | A [`Builtin::Refresh`] step, which the reader inherits from |
//! | Nobody, and a sandboxed step with a growing axis in the path | A [`Builtin::Snapshot`] step too |
//! | An earlier job's results, and an in-place step | A [`Builtin::DeliverJobs`] step |
//! | An earlier job's results, and a sandboxed step | A [`Builtin::Import`] step |
//!
//! Built-in steps are ordinary steps to the manager, so they are placed, retried and taken over like any other. They come
//! last, so the user's tasks keep their numbers, and users are shown the job [without them](own_steps). Each is named for what it
//! does, which a message completes to "could not …".

mod deliveries;
mod earlier;
mod links;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_shared::model::ids::{AxisId, FileId, StepId, TaskId};
use apollo_shared::model::mentions::may_write;
use apollo_shared::model::resources::MilliCpus;
use apollo_shared::stored::spec::{Builtin, Inheritance, Input, JobSpec, Output, Source, Step};
use rustc_hash::FxHashSet;

pub use self::earlier::{EarlierWork, relative_to};
pub use self::links::linked_files;
use crate::plan::{Axes, MAX_LIST, Plan, Point, Space, lay_out, path};

/// Over all steps. Each step of a long chain of sandboxes with no declared files inherits from all before it.
const MOST_INHERITANCES: usize = 2_000_000;

/// Adds to `spec` what carries files between its steps. It must have the steps of `plan`, of which more may be sandboxed.
pub fn connect(plan: &Plan, spec: &mut JobSpec, earlier: &EarlierWork) -> Result<(), String> {
    earlier.refuse_stale_axes(plan)?;
    spec.earlier = earlier.jobs.clone();
    if earlier.jobs.with_results.is_empty() && !spec.steps.iter().any(Step::is_sandboxed) {
        return Ok(());
    }
    let mut flow = Dataflow::new(plan, spec, earlier);
    for &step in plan.steps_in_order() {
        flow.feed(step)?;
    }
    flow.add_deliveries();
    flow.add_earlier_jobs();
    flow.drop_unread_files();
    Ok(())
}

/// The job without the steps that move files, as far as showing it and fetching its results go. It cannot be run.
pub fn own_steps(spec: &Arc<JobSpec>) -> Arc<JobSpec> {
    let count = spec.steps.partition_point(|step| step.builtin.is_none() || step.lists().is_some());
    if count == spec.steps.len() && spec.steps.iter().all(|step| step.inherits.is_empty()) {
        return spec.clone();
    }
    let mut own = JobSpec::clone(spec);
    own.steps.truncate(count);
    let own_tasks = count_tasks(&own);
    for step in &mut own.steps {
        step.inherits.clear();
        for input in &mut step.inputs {
            if let Source::Listed { ends, files } = &mut input.source {
                edit_listed(ends, files, |_, old, new| {
                    new.extend(old.iter().filter(|file| file.producer() < Some(own_tasks)))
                });
            }
            if let Source::Output { step: from, .. } = input.source
                && let Some(snapshot) = spec.steps.get(from.index()).filter(|_| from.index() >= count)
            {
                let new = snapshot.after.iter().filter(|before| !step.after.contains(before));
                step.after.extend(new.copied().collect::<Vec<_>>());
                input.source = Source::Host;
            }
        }
        step.after.retain(|before| before.index() < count);
    }
    Arc::new(own)
}

/// The number of the first task of a step that is added next.
fn count_tasks(spec: &JobSpec) -> TaskId {
    lay_out(&Axes::new(spec.axes.clone()), &spec.steps).map_or(TaskId(0), |(_, next)| next)
}

/// Has `edit` add, for each path of a [`Source::Listed`], its new files. It gets the path's position and its old files.
fn edit_listed(ends: &mut [u32], files: &mut Vec<FileId>, mut edit: impl FnMut(u64, &[FileId], &mut Vec<FileId>)) {
    let (old, mut start) = (std::mem::take(files), 0);
    for (index, end) in (0..).zip(ends) {
        edit(index, old.get(std::mem::replace(&mut start, *end as usize)..*end as usize).unwrap_or_default(), files);
        *end = files.len() as u32;
    }
}

struct Dataflow<'a> {
    /// The job as it was compiled.
    plan: &'a Plan,
    spec: &'a mut JobSpec,
    earlier: &'a EarlierWork,
    ranks: Vec<usize>,
    /// For each step, whether it may write files that it does not declare, and whether some step before it may.
    writes: Vec<bool>,
    follows_writer: Vec<bool>,
    /// The steps whose snapshot must hold what sandboxed steps have written, each with the steps that take it.
    delivered_to: BTreeMap<StepId, Vec<StepId>>,
    /// The [`linked_files`], and the steps whose snapshot is of those files alone.
    linked: FxHashSet<FileId>,
    link_readers: BTreeSet<StepId>,
    /// The sandboxed steps that get all the results of earlier jobs.
    heirs_of_jobs: Vec<StepId>,
    /// The inputs that earlier jobs may leave, each with its position among the outputs of the step that imports them.
    imported: BTreeMap<String, u32>,
    inheritances: usize,
}

impl<'a> Dataflow<'a> {
    fn new(plan: &'a Plan, spec: &'a mut JobSpec, earlier: &'a EarlierWork) -> Self {
        let writes: Vec<_> = spec
            .steps
            .iter()
            .map(|step| step.outputs.is_empty() && step.service.is_none() && may_write(&step.program))
            .collect();
        let mut follows_writer = vec![false; writes.len()];
        for &step in plan.steps_in_order() {
            let upstream = plan.upstream_of(step).iter();
            follows_writer[step.index()] = upstream.map(|step| step.index()).any(|at| writes[at] || follows_writer[at]);
        }
        let is_seen = spec.visibility.as_ref().is_some_and(|known| !known.seen_by.is_empty());
        let linked = if is_seen { linked_files(spec) } else { FxHashSet::default() };
        for step in spec.steps.iter_mut().filter(|step| {
            step.builtin.is_none() && step.service.is_none() && step.is_sandboxed() && step.outputs.is_empty()
        }) {
            step.outputs.push(Output::undeclared("."));
        }
        Self {
            plan,
            spec,
            earlier,
            ranks: plan.ranks(),
            writes,
            follows_writer,
            delivered_to: BTreeMap::new(),
            linked,
            link_readers: BTreeSet::new(),
            heirs_of_jobs: Vec::new(),
            imported: BTreeMap::new(),
            inheritances: 0,
        }
    }

    fn step(&self, id: StepId) -> &Step {
        &self.spec.steps[id.index()]
    }

    fn step_mut(&mut self, id: StepId) -> &mut Step {
        &mut self.spec.steps[id.index()]
    }

    fn add_step(&mut self, name: String, builtin: Builtin, rest: Step) -> StepId {
        self.spec.steps.push(Step { name, builtin: Some(builtin), cpus: MilliCpus(250), ..rest });
        StepId(self.spec.steps.len() as u32 - 1)
    }

    /// Whether a sandboxed step may have any output at all.
    fn leaves_files(&self, id: StepId) -> bool {
        self.step(id).is_sandboxed() && (self.writes[id.index()] || self.step(id).declares_outputs())
    }

    /// Gives a sandboxed step what earlier work may have written.
    fn feed(&mut self, id: StepId) -> Result<(), String> {
        let step = self.step(id);
        if !step.is_sandboxed() {
            return Ok(());
        }
        let mut writers = Vec::new();
        if self.follows_writer[id.index()] {
            writers.extend(self.plan.ancestors([id]).into_iter().filter(|step| self.writes[step.index()]));
            writers.sort_unstable();
        }
        if step.inputs.is_empty() && !step.declares_outputs() {
            // The step declares no files, so like a step in place it may read any.
            self.heirs_of_jobs.push(id);
            return self.inherit(id, &writers, |flow, from| flow.leaves_files(from));
        }
        self.feed_inputs(id, &writers)?;
        let reads_all = self.reads_whole_directory(id);
        if !reads_all && !writers.iter().any(|&writer| self.step(writer).is_sandboxed()) {
            return Ok(());
        }
        self.inherit(id, &writers, |flow, from| flow.leaves_files(from) && (reads_all || flow.writes[from.index()]))
    }

    /// Whether `.` is an input. A copy of the whole directory must have all that the steps before it leave there.
    fn reads_whole_directory(&self, id: StepId) -> bool {
        let mut patterns = self.step(id).inputs.iter().map(|input| &input.pattern);
        patterns.any(|pattern| {
            path::fields(pattern).next().is_none() && path::render(&self.plan.axes, pattern, &Point::default()) == "."
        })
    }

    /// Connects a step's declared inputs. `writers` are the steps before it that may write files which they do not declare.
    fn feed_inputs(&mut self, id: StepId, writers: &[StepId]) -> Result<(), String> {
        let is_late = |input: &Input| input.source == Source::Late;
        let late =
            Vec::from_iter((0..).zip(&self.step(id).inputs).filter(|(_, input)| is_late(input)).map(|(at, _)| at));
        if !late.is_empty() {
            self.add_snapshot(id, &late, writers);
        }
        let step = self.step(id);
        let overwritable = self.plan.ancestors(writers.iter().copied());
        // The inputs that a writer may have replaced: those from the disk, and those that were made before it ran.
        let exposed: Vec<_> = (0..step.inputs.len())
            .filter(|position| !late.contains(position) && !self.is_picked(&step.inputs[*position]))
            .filter(|&position| {
                let input = &step.inputs[position];
                let is_open = |from: &StepId| overwritable.contains(from) && self.step(*from).exclude.is_empty();
                step.awaited_inputs.contains(&(position as u32))
                    || matches!(&input.source, Source::Listed { files, .. } if files.iter().any(|file| file.producer().is_none()))
                    || self.producers(input).iter().any(is_open)
            })
            .collect();
        if exposed.is_empty() {
            return Ok(());
        }
        self.refuse_intermediates(id)?;
        if self.earlier.jobs.write_in_place || writers.iter().any(|&writer| !self.step(writer).is_sandboxed()) {
            let mut writers = writers.to_vec();
            if self.reads_whole_directory(id) {
                let ancestors = self.plan.ancestors([id]).into_iter();
                writers.extend(ancestors.filter(|&step| self.step(step).declares_outputs()));
            }
            self.add_snapshot(id, &exposed, &writers);
            return Ok(());
        }
        // Only the submit directory has the links, so what lies behind one is read there.
        let (linked, exposed): (Vec<_>, Vec<_>) = exposed.into_iter().partition(|&position| {
            let Source::Listed { files, .. } = &step.inputs[position].source else { return false };
            !writers.is_empty()
                && files.iter().any(|file| self.linked.contains(file))
                && files.iter().all(|file| file.producer().is_none())
        });
        if !linked.is_empty() {
            self.link_readers.insert(id);
            self.add_snapshot(id, &linked, writers);
        }
        self.import_inputs(id, &exposed, !writers.is_empty())
    }

    /// Whether the input is a file that the step which lists its axis has picked. That step has what was written before it.
    fn is_picked(&self, input: &Input) -> bool {
        matches!(input.source, Source::Output { step, .. } if self.step(step).lists().is_some())
    }

    fn producers(&self, input: &Input) -> FxHashSet<StepId> {
        match &input.source {
            Source::Host | Source::Late => FxHashSet::default(),
            Source::Matched(outputs) => outputs.iter().map(|&(step, _)| step).collect(),
            Source::Output { step, .. } => [*step].into_iter().collect(),
            Source::Listed { files, .. } => {
                files.iter().filter_map(|file| file.producer()).map(|task| self.plan.step_of(task)).collect()
            }
        }
    }

    /// Gives `heir` the outputs of the chosen steps before it: all of those that it directly waits for, and else the results.
    fn inherit(
        &mut self,
        heir: StepId,
        writers: &[StepId],
        chosen: impl Fn(&Self, StepId) -> bool,
    ) -> Result<(), String> {
        let mut ancestors = Vec::from_iter(self.plan.ancestors([heir]));
        ancestors.sort_unstable_by_key(|step| std::cmp::Reverse(self.ranks[step.index()]));
        // A task waits for the earlier tasks that agree with it on the axes which every step between the two has.
        let mut shared = BTreeMap::from([(heir, self.step(heir).each.clone())]);
        let mut inherits = Vec::new();
        for step in ancestors {
            let mut axes = self.step(step).each.clone();
            for next in self.plan.downstream_of(step).iter().filter_map(|next| shared.get(next)) {
                axes.retain(|axis| next.contains(axis));
            }
            if chosen(self, step) {
                let only_results = !self.plan.upstream_of(heir).contains(&step);
                inherits.push(Inheritance { step, axes: axes.clone(), only_results });
            }
            shared.insert(step, axes);
        }
        self.inheritances += inherits.len();
        if self.inheritances > MOST_INHERITANCES {
            return Err(format!(
                "at step `{}`, too many sandboxed steps follow one another without declaring their files; declare them",
                self.step(heir).name
            ));
        }
        let in_place = self.plan.ancestors(writers.iter().copied().filter(|&writer| !self.step(writer).is_sandboxed()));
        if inherits.iter().any(|inheritance| in_place.contains(&inheritance.step)) {
            inherits = vec![self.add_refresh(heir, inherits)];
        }
        self.step_mut(heir).inherits = inherits;
        Ok(())
    }

    /// Has what `heir` would inherit taken from the submit directory, since a step in place may have changed it there.
    fn add_refresh(&mut self, heir: StepId, inherits: Vec<Inheritance>) -> Inheritance {
        let (after, step) = (self.plan.upstream_of(heir).to_vec(), self.step(heir));
        let each = self.axes_shared_with(heir, &after);
        let name = format!("take the files for step `{}` from the submit directory", step.name);
        let outputs = vec![Output::undeclared(".")];
        let rest = Step { each: each.clone(), after, inherits, outputs, partial: step.partial, ..Step::default() };
        let refresh = self.add_step(name, Builtin::Refresh, rest);
        self.step_mut(heir).after.push(refresh);
        self.link_readers.remove(&heir);
        self.delivered_to.entry(heir).or_default().push(refresh);
        Inheritance { step: refresh, axes: each, only_results: false }
    }

    /// Has the `exposed` inputs of a step copied from the submit directory once `writers` have run.
    fn add_snapshot(&mut self, id: StepId, exposed: &[usize], writers: &[StepId]) {
        let step = self.step(id).clone();
        let inputs = || exposed.iter().map(|&position| &step.inputs[position]);
        let needs_deliveries = writers.iter().any(|&writer| self.step(writer).is_sandboxed())
            || inputs().any(|input| !self.producers(input).is_empty());
        // One task will do after writers that are single tasks. Otherwise each waits for what its readers wait for.
        let (after, mut each) =
            match needs_deliveries || writers.iter().any(|&writer| !self.step(writer).each.is_empty()) {
                true => (self.plan.upstream_of(id).to_vec(), self.axes_shared_with(id, self.plan.upstream_of(id))),
                false => (writers.to_vec(), Vec::new()),
            };
        let (axes, own) = (&self.plan.axes, Space::new(&self.plan.axes, each.iter().copied()));
        let lists = inputs().map(|input| path::space_of(axes, &input.pattern).without(&own));
        let files = lists.map(|list| if list.is_flat(axes) { list.size(axes) } else { u64::MAX });
        if files.fold(0, u64::saturating_add) > MAX_LIST {
            each.clone_from(&step.each);
        }
        let outputs =
            inputs().map(|input| Output { name: input.name.clone(), pattern: input.pattern.clone(), keep: false });
        let rest = Step { each, after, outputs: outputs.collect(), partial: step.partial, ..Step::default() };
        let name = format!("take the inputs of step `{}` from the submit directory", step.name);
        let snapshot = self.add_step(name, Builtin::Snapshot, rest);
        if needs_deliveries {
            self.delivered_to.entry(id).or_default().push(snapshot);
        }
        let step = self.step_mut(id);
        for (output, &position) in (0..).zip(exposed) {
            step.inputs[position].source = Source::Output { step: snapshot, output };
        }
        step.awaited_inputs.retain(|&position| !exposed.contains(&(position as usize)));
        step.awaited_inputs.extend(exposed.iter().map(|&position| position as u32));
    }

    /// The axes of a step that any of `others` has too.
    fn axes_shared_with(&self, id: StepId, others: &[StepId]) -> Vec<AxisId> {
        let is_shared = |axis: &&AxisId| others.iter().any(|&other| self.step(other).each.contains(axis));
        self.step(id).each.iter().filter(is_shared).copied().collect()
    }

    /// What is no longer taken from the disk at submit need not be sent.
    fn drop_unread_files(&mut self) {
        let mut paths: Vec<_> = std::mem::take(&mut self.spec.files).into_iter().map(|path| (path, None)).collect();
        for input in self.spec.steps.iter_mut().flat_map(|step| &mut step.inputs) {
            let Source::Listed { files, .. } = &mut input.source else { continue };
            for file in files.iter_mut().filter(|file| file.producer().is_none()) {
                let (path, renumbered) = &mut paths[file.position() as usize];
                *file = *renumbered.get_or_insert_with(|| {
                    self.spec.files.push(std::mem::take(path));
                    FileId::submitted(self.spec.files.len() as u32 - 1)
                });
            }
        }
    }
}
