//! The files of one task, and all else that a host needs to run it, worked out when it is needed.

use std::hash::{Hash, Hasher};

use apollo_shared::model::files::{Blob, Contents, Pin};
use apollo_shared::model::ids::{FileId, JobKey, StepId, TaskId};
use apollo_shared::stored::spec::{Input, Output, Pattern, Source, Step};
use apollo_shared::wire::peer::message::{GangPlace, InputFile, OutputFile, Variable, Work};
use rustc_hash::{FxHashSet, FxHasher};

use super::{Plan, Point, Space, path};

impl Plan {
    /// The axes over which a pattern is a list in a step.
    pub(super) fn list_of(&self, step: StepId, pattern: &Pattern) -> Space {
        path::space_of(&self.axes, pattern).without(&self.layout(step).space)
    }

    /// The file of an output at `point`, which has all the axes of its path and of its step.
    fn file_at(&self, step: StepId, output: u32, point: &Point) -> Option<FileId> {
        let layout = self.layout(step);
        let rank = layout.outputs[output as usize].rank(&self.axes, point) as u32;
        Some(FileId::output(
            self.task_at(step, point)?,
            layout.starts(&self.axes, point)[output as usize].saturating_add(rank),
        ))
    }

    /// Adds the files of these outputs that agree with `point` on the `bound` axes.
    fn add_matched(&self, outputs: &[(StepId, u32)], bound: &Space, point: &Point, files: &mut Vec<FileId>) {
        for &(step, output) in outputs {
            let paths = path::space_of(&self.axes, &self.step(step).outputs[output as usize].pattern);
            paths.without(bound).visit(&self.axes, point, |point| files.extend(self.file_at(step, output, point)));
        }
    }

    /// Visits each path of an input for the task at `point`, with the files behind that path.
    pub(crate) fn visit_input(
        &self,
        step: StepId,
        input: &Input,
        point: &Point,
        mut visit: impl FnMut(&Point, &[FileId]),
    ) {
        let (axes, paths) = (&self.axes, path::space_of(&self.axes, &input.pattern));
        paths.without(&self.layout(step).space).visit(axes, point, |point| match &input.source {
            _ if input.is_optional && path::has_empty_cell(axes, &input.pattern, point) => {}
            Source::Host | Source::Late => visit(point, &[]),
            Source::Output { step, output } => visit(point, self.file_at(*step, *output, point).as_slice()),
            Source::Matched(outputs) => {
                let mut files = Vec::new();
                self.add_matched(outputs, &paths, point, &mut files);
                visit(point, &files);
            }
            Source::Listed { ends, files } => {
                let Some(index) = self.listed_paths.get(&paths).and_then(|paths| paths.number(point)) else { return };
                let start = (index as usize).checked_sub(1).map_or(0, |before| ends[before]);
                visit(point, &files[start as usize..ends[index as usize] as usize]);
            }
        });
    }

    /// The files that a task reads. Each appears no more often than [`Self::readers`] counts this task for it.
    pub fn input_files(&self, task: TaskId) -> Vec<FileId> {
        let mut all = Vec::new();
        if self.step(self.step_of(task)).reads_files() {
            let (step, point) = self.locate(task);
            for input in &self.step(step).inputs {
                match &input.source {
                    Source::Matched(outputs) => {
                        let bound = path::space_of(&self.axes, &input.pattern).shared_with(&self.layout(step).space);
                        self.add_matched(outputs, &bound, &point, &mut all)
                    }
                    _ => self.visit_input(step, input, &point, |_, files| all.extend(files)),
                }
            }
            self.visit_inherited(step, &point, |file| all.push(file));
        }
        all
    }

    /// The archive of the task's software.
    pub fn software_file(&self, task: TaskId) -> Option<FileId> {
        self.spec.software.first()?;
        self.spec.software_of(self.step(self.step_of(task))).map(|software| FileId::submitted(software.file))
    }

    /// A hash of which values a task has in its lists over axes that grow, if it has such lists. Other values make
    /// another task of it, even if the files behind them are the same.
    pub fn listed_version(&self, task: TaskId) -> Option<Contents> {
        let (step, point) = self.can_grow().then(|| self.locate(task))?;
        let lists = path::declared(self.step(step)).filter(|_| self.step(step).lists().is_none());
        let mut hasher = None;
        for list in lists.map(|(_, pattern)| self.list_of(step, pattern)).filter(|list| list.grows(&self.axes)) {
            let hasher = hasher.get_or_insert_with(FxHasher::default);
            list.visit(&self.axes, &point, |point| list.axes().iter().for_each(|&axis| point.on(axis).hash(hasher)));
        }
        Some(Contents(u128::from(hasher?.finish()).to_le_bytes()))
    }

    pub fn output_count(&self, task: TaskId) -> usize {
        let layout = self.layout(self.step_of(task));
        let own = || layout.starts(&self.axes, &layout.point_of(task)).last().copied();
        layout.files_per_task().or_else(own).unwrap_or(0) as usize
    }

    pub fn outputs(&self, task: TaskId) -> impl Iterator<Item = FileId> + use<> {
        (0..self.output_count(task) as u32).map(move |position| FileId::output(task, position))
    }

    /// Where each output's files start among those of a task, and then their end.
    pub(crate) fn output_starts(&self, task: TaskId) -> std::borrow::Cow<'_, [u32]> {
        let layout = self.layout(self.step_of(task));
        layout.starts(&self.axes, &layout.files_per_task().map_or_else(|| layout.point_of(task), |_| Point::default()))
    }

    /// The step and the output that a task's file belongs to, and its point on all the axes of its path.
    pub(crate) fn locate_output(&self, file: FileId) -> Option<(StepId, u32, Point)> {
        let (step, point) = self.locate(file.producer()?);
        let (layout, starts) = (self.layout(step), self.layout(step).starts(&self.axes, &point));
        let output = starts.partition_point(|&start| start <= file.position()) - 1;
        let point = layout.outputs.get(output)?.extend(&self.axes, point, (file.position() - starts[output]).into())?;
        Some((step, output as u32, point))
    }

    pub fn file_path(&self, file: FileId) -> String {
        match self.locate_output(file) {
            Some((step, output, point)) => {
                path::render(&self.axes, &self.step(step).outputs[output as usize].pattern, &point)
            }
            None if file.producer().is_some() => String::new(),
            None if file.is_value() => "a large value".into(),
            None => self.spec.files[file.position() as usize].clone(),
        }
    }

    /// Why no stored result can stand for a task of this step, as a message.
    pub fn never_reused(&self, step: StepId) -> Option<&'static str> {
        let step = self.step(step);
        let has_effects = |other: &Step| other.builtin.is_none() && !other.declares_outputs();
        if step.builtin.is_some() && step.lists().is_none() {
            Some("it only moves files")
        } else if step.is_forced {
            Some("--force names its step")
        } else if !step.uses.is_empty() {
            Some("it uses a service")
        } else if has_effects(step) {
            Some("it declares no outputs")
        } else if step.after.iter().any(|&other| has_effects(self.step(other))) {
            Some("it comes after a step that declares no outputs")
        } else {
            None
        }
    }

    /// The task's work if its inputs had these contents, without what only a dispatch needs.
    pub fn work_on(&self, task: TaskId, contents: impl Fn(FileId) -> Option<Blob>) -> Work {
        self.work(JobKey::default(), task, 0, |file| {
            let pin = Pin { file, ..Pin::default() };
            contents(file).map(|blob| InputFile { path: self.file_path(file), pin, blob, holders: Vec::new() })
        })
    }

    /// What a host needs to run `task`. `find` gives `None` for a file whose producer did not succeed, which only a
    /// `partial` step meets.
    pub(crate) fn work(
        &self,
        key: JobKey,
        task: TaskId,
        number: u32,
        find: impl Fn(FileId) -> Option<InputFile>,
    ) -> Work {
        let (id, point) = self.locate(task);
        let (step, axes) = (self.step(id), &self.axes);
        let mut work = Work {
            key,
            task: self.task_name(task),
            number,
            program: step.program.clone(),
            timeout: self.size_of(task).unwrap_or_default().timeout.or(step.timeout),
            mem_limit: None,
            builtin: step.builtin.clone().map(Box::new),
            scripts: step.scripts.clone(),
            in_place: (!step.is_sandboxed() || (step.builtin.is_some() && step.lists().is_none()))
                .then(|| self.spec.dir.clone()),
            list: self.list_order(id, &point).map(Box::new),
            keeps_undeclared: step.outputs.first().is_some_and(Output::is_undeclared),
            umask: self.spec.umask.filter(|_| step.is_sandboxed()),
            has_stdin: self.spec.has_stdin && step.builtin.is_none(),
            has_terminal: self.spec.has_terminal && step.builtin.is_none(),
            gang: step.is_gang().then(|| Box::new(GangPlace { size: step.hosts, ..GangPlace::default() })),
            has_checkpoint: step.checkpoint,
            software: self.software_file(task).and_then(&find).map(Box::new),
            is_exclusive: step.is_exclusive(),
            environment: self.spec.environment.clone(),
            launch: self.spec.launch.clone(),
            ..Work::default()
        };
        self.add_variables(id, &point, &mut work);

        let (mut seen, find) = (FxHashSet::default(), |file| find(file).filter(|found| !found.blob.is_nothing()));
        for (position, input) in (0..).zip(&step.inputs) {
            let (mut paths, is_list) = (Vec::new(), self.list_of(id, &input.pattern).has_axes());
            self.visit_input(id, input, &point, |point, files| {
                // A task that has been left out may be the one that was to make a path.
                let lacks_maker = !is_list && files.is_empty() && matches!(input.source, Source::Output { .. });
                let is_awaited = !step.partial && (lacks_maker || step.awaited_inputs.contains(&position));
                let path = path::render(axes, &input.pattern, point);
                let mut present = path.starts_with('/');
                if present {
                    work.host_inputs.push(path.clone());
                }
                // A folder for the outputs of an axis that has no values is there all the same.
                if !present && !is_list && files.is_empty() && matches!(input.source, Source::Matched(_)) {
                    present = true;
                    work.folders.push(path.clone());
                }
                for file in files.iter().filter_map(|&file| find(file)) {
                    present = true;
                    if seen.insert(file.pin.file) {
                        work.inputs.push(file);
                    }
                }
                if is_awaited && !present {
                    work.awaited.push(path.clone());
                }
                if present || is_awaited {
                    paths.push(path);
                }
            });
            // Whether a column makes a list may depend on a sheet's rows, and the script must work with any.
            let is_nested = self.layout(id).space.has_axes() && axes.iter().any(|axis| !axis.groups.is_empty());
            let is_list = is_list || (is_nested && self.readable(id).mentions(&format!("{}_list", input.name)));
            work.variables.push((input.name.clone(), variable(paths, is_list)));
        }

        if !step.inherits.is_empty() {
            self.visit_inherited(id, &point, |file| work.inputs.extend(find(file).filter(|_| seen.insert(file))));
            let ranks = self.ranks();
            work.inputs.sort_by_key(|input| input.pin.file.producer().map(|task| ranks[self.step_of(task).index()]));
        }

        for (output, list) in step.outputs.iter().zip(&self.layout(id).outputs).filter(|_| step.lists().is_none()) {
            let mut paths = Vec::new();
            list.visit(axes, &point, |point| {
                let mut path = path::render(axes, &output.pattern, point);
                // A snapshot takes nothing from an absolute path. Without the cell, it would take the whole directory.
                if step.builtin.is_some() && path == "." && path::has_empty_cell(axes, &output.pattern, point) {
                    path = "/".into();
                }
                let file = FileId::output(task, work.outputs.len() as u32);
                let pin = Pin { job: key, file, result: self.is_result(file) };
                work.outputs.push(OutputFile { path: path.clone(), pin, directory: output.pattern.directory });
                paths.push(path);
            });
            if !output.is_undeclared() {
                work.variables.push((output.name.clone(), variable(paths, list.has_axes())));
            }
        }
        work
    }
}

fn variable(mut paths: Vec<String>, is_list: bool) -> Variable {
    // A command would take such a path for an option.
    for path in paths.iter_mut().filter(|path| path.starts_with('-')) {
        path.insert_str(0, "./");
    }
    if is_list { Variable::List(paths) } else { Variable::One(paths.pop().unwrap_or_default()) }
}
