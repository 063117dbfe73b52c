//! Compiles a job file to a [`Plan`], reporting every problem that it can find at once.

mod axes;
mod cells;
mod link;
mod names;
mod needs;
mod overlap;
mod pairs;
mod params;
mod part;
pub(crate) mod path_parts;
mod problem;
pub mod range;
pub(crate) mod script;
pub mod sheet;
mod step;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use apollo_shared::codec::{MAX_PAYLOAD, encoded_size};
use apollo_shared::model::ids::StepId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::group_name;
use apollo_shared::stored::spec::JobSpec;
use toml::de::DeTable;
use walkdir::WalkDir;

pub use self::part::Selection;
pub use self::problem::Problems;
use self::problem::Span;
use self::value::Entry;
use super::text;
use crate::plan::{MAX_GROWING, MAX_LIST, MAX_TASKS, Plan, PlanError};

pub const MAX_FILE: Bytes = Bytes::mib(16);
pub const MAX_LIST_FILE: Bytes = Bytes::mib(48);
const TOP_KEYS: [&str; 9] =
    ["name", "group", "priority", "max_failures", "params", "axes", "defaults", "step", "service"];

/// Where a job's text came from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    File(&'a Path),
    /// Written from command-line flags. The user has never seen the text, so messages do not quote it, and braces in
    /// a path are a mistake only in a file.
    Flags,
}

/// What a command's flags say of how to read a job.
#[derive(Clone, Default)]
pub struct Settings {
    /// An input need not exist yet. [`super::dataflow`] then checks that one of the earlier jobs may write it.
    pub follows_jobs: bool,
    /// Values that the caller has read itself, as from standard input. They replace those of the axis of that name.
    pub values: BTreeMap<String, Vec<String>>,
    /// Empty, or all axes in the user's order. Then the n-th values of all make one task, and are not crossed.
    pub paired: Vec<String>,
    /// Parameters, with the values that replace those in the file.
    pub set: Vec<(String, String)>,
    pub selection: Selection,
}

pub struct Compiled {
    pub plan: Plan,
    pub warnings: Problems,
}

/// Reads and compiles a job file. Its folder is the submit directory.
pub fn load(path: &Path) -> Result<Compiled, Problems> {
    load_with(path, Settings::default())
}

pub fn load_with(path: &Path, settings: Settings) -> Result<Compiled, Problems> {
    let text = text::read(File::open(path), MAX_FILE, &format!("the job file {}", path.display()))
        .map_err(Problems::single)?;
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    compile_with(&text, dir, Origin::File(path), settings)
}

/// The bytes in each of [`JobSpec::files`], as they are on disk now.
pub fn input_sizes(spec: &JobSpec) -> Vec<Bytes> {
    let size = |file: &String| {
        let entries = WalkDir::new(Path::new(&*spec.dir).join(file)).follow_links(true).into_iter().flatten();
        let files = entries.filter_map(|entry| entry.metadata().ok()).filter(|meta| meta.is_file());
        Bytes(files.map(|meta| meta.len()).sum())
    };
    spec.files.iter().map(size).collect()
}

pub fn compile(text: &str, dir: &Path, origin: Origin) -> Result<Compiled, Problems> {
    compile_with(text, dir, origin, Settings::default())
}

pub fn compile_with(text: &str, dir: &Path, origin: Origin, settings: Settings) -> Result<Compiled, Problems> {
    let mut problems = Problems::new(text, origin);
    let mut dropped = Vec::new();
    if settings.selection.leaves_out_tasks() {
        // What needs what is learnt from the whole job. Inputs that only the rest needs may be missing.
        let lenient = Settings { follows_jobs: true, selection: Selection::default(), ..settings.clone() };
        let whole = compile_with(text, dir, origin, lenient)?.plan;
        dropped = settings.selection.dropped_steps(&whole, &mut problems);
        if problems.has_errors() {
            return Err(problems);
        }
    }
    match build(text, dir, origin, (settings, &dropped), &mut problems) {
        Some(plan) if !problems.has_errors() => Ok(Compiled { plan, warnings: problems }),
        _ => Err(problems),
    }
}

/// `dropped` names the steps to leave out.
fn build(
    text: &str,
    dir: &Path,
    origin: Origin,
    (mut settings, dropped): (Settings, &[String]),
    problems: &mut Problems,
) -> Option<Plan> {
    let mut document = match DeTable::parse(text) {
        Ok(document) => document,
        Err(error) => {
            let (problem, at) =
                (problems.error(error.span(), error.message()), error.span().map_or(0, |span| span.start));
            let start = text[..text.floor_char_boundary(at)].rfind('\n').map_or(0, |end| end + 1);
            if text[start..].lines().next().is_some_and(|line| line.contains(['“', '”', '‘', '’', '\u{a0}'])) {
                problem
                    .help("this line has curly quotes or a no-break space, as a word processor makes them; retype it");
            }
            return None;
        }
    };
    let dir = match dir.canonicalize().map(|dir| dir.into_os_string().into_string()) {
        Ok(Ok(dir)) => dir,
        Ok(Err(dir)) => return problems.error(None, format!("the path of {} is not UTF-8", dir.display())).none(),
        Err(error) => return problems.error(None, format!("cannot use {}: {error}", dir.display())).none(),
    };
    let mut spec = JobSpec { dir: dir.as_str().into(), ..JobSpec::default() };
    if let Origin::File(path) = origin {
        spec.name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    }

    let params = Entry::all(text, document.get_ref()).into_iter().find(|entry| entry.key == "params");
    let params = params.map(|entry| entry.table(problems)).unwrap_or_default();
    spec.params = params::read(&params, &settings.set, matches!(origin, Origin::Flags), problems);
    params::fill_in(document.get_mut(), &spec.params);
    let [mut axes, mut defaults, mut steps, mut services]: [Vec<Entry>; 4] = Default::default();
    for entry in Entry::all(text, document.get_ref()) {
        match entry.key {
            "name" => spec.name = entry.name(problems).unwrap_or_default(),
            "priority" => spec.priority = entry.integer(problems, i32::MIN..=i32::MAX).unwrap_or_default(),
            "max_failures" => spec.max_failures = entry.integer(problems, 0..=u32::MAX),
            "params" => {}
            "axes" => axes = entry.table(problems),
            "defaults" => defaults = entry.table(problems),
            "step" => steps = entry.table(problems),
            "service" => services = entry.table(problems),
            "group" => spec.group = entry.checked(problems, group_name).map(Into::into),
            _ => entry.unknown(problems, &TOP_KEYS),
        }
    }
    if steps.is_empty() && services.is_empty() && !problems.has_errors() {
        problems.error(None, "the job has no steps").help("add one: `[step.NAME]`, and under it `run = \"...\"`");
    }
    for entry in axes.iter().filter(|entry| spec.params.iter().any(|(name, _)| name == entry.key)) {
        problems.error(entry.key_span.clone(), format!("`{}` is both a parameter and an axis", entry.key));
    }
    let axes::Read { axes: mut read, sources: mut axis_sources, growing } =
        axes::read(&axes, &steps, Path::new(&dir), &mut settings, problems);
    let paired = pairs::join(&settings.paired, &mut read, &mut axis_sources, problems);
    axes::growing::add_columns(&mut read, &growing, &defaults, &steps);
    path_parts::add_columns(&mut read, text);
    if !growing.is_empty() {
        axes::growing::nest(&mut read, &growing, problems);
    }
    spec.axes = read.into();
    steps.retain(|step| !dropped.iter().any(|name| name == step.key));
    services.retain(|service| !dropped.iter().any(|name| name == service.key));
    let mut places = step::read(&mut spec, &defaults, (&steps, &services), (origin, paired), problems);
    axis_sources.resize_with(spec.axes.len(), Default::default);
    settings.selection.apply(&mut spec, dropped, problems);
    cells::refuse_empty_names(&spec, &axis_sources, &places, problems);
    if problems.has_errors() {
        return None;
    }
    if paired.is_none() && dropped.is_empty() {
        names::warn_of_unused_axes(&spec, &axes, problems);
    }
    axes::growing::add_listers(&mut spec, &growing, &mut places, problems);

    let planned = link::resolve(&mut spec, &axis_sources, &places, settings.follows_jobs, problems);
    if problems.has_errors() {
        return None;
    }
    if encoded_size(&spec) + 64 * spec.files.len() > MAX_PAYLOAD {
        let message = format!("the job's values, scripts and paths are over the limit of {} MiB", MAX_PAYLOAD >> 20);
        return problems.error(None, message).help("use ranges in place of long lists, or split the job").none();
    }
    let spec = Arc::new(spec);
    let plan = planned.and_then(|()| Plan::new(spec.clone()));
    let mut plan = plan.map_err(|error| explain(error, &spec, &places, problems)).ok()?;
    if plan.task_count() == 0 {
        return problems.error(None, "`exclude` or `when` leaves the job with no tasks").none();
    }
    step::check_order(&plan, &places, problems);
    plan.axis_sources = axis_sources.into();
    Some(plan)
}

/// Where a step and its files are declared.
struct Place {
    step: Span,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
}

fn explain(error: PlanError, spec: &JobSpec, places: &[Place], problems: &mut Problems) {
    let name = |step: StepId| &spec.steps[step.index()].name;
    let (step, message, help) = match error {
        PlanError::TooManyTasks(step) => (
            step,
            format!("step `{}` takes the job over the limit of 10,000,000 tasks", name(step)),
            format!("let each task do more, or split the job; at most {MAX_TASKS} count, before `exclude`"),
        ),
        PlanError::ListTooLong(step, file) => (
            step,
            format!("`{file}` of step `{}` is over the limit of {MAX_LIST} files in a list", name(step)),
            "add an axis to `each`, or gather the files in two stages".into(),
        ),
        PlanError::TooManyGrowing(step) => (
            step,
            format!("the job is over the limit of {MAX_GROWING} steps with an axis that grows"),
            "split the job".into(),
        ),
        PlanError::Cycle(steps) if steps.iter().any(|step| spec.steps[step.index()].lists().is_some()) => {
            let axis = steps
                .iter()
                .find_map(|step| spec.steps[step.index()].lists())
                .map_or("", |axis| &spec.axes[axis.index()].name);
            let step = steps.iter().copied().min().unwrap_or_default();
            let help = format!(
                "the step that writes the files of `{axis}` cannot use `{{{axis}}}`; declare their folder as its output"
            );
            (step, format!("step `{}` needs the values of axis `{axis}`, which come from it", name(step)), help)
        }
        PlanError::Cycle(steps) => {
            let round: Vec<_> = steps.iter().chain(&steps[..1]).map(|&step| format!("`{}`", name(step))).collect();
            (
                steps[0],
                format!("the steps form a cycle: {}", round.join(" needs ")),
                "a step cannot read its own outputs, even by way of others; rename an output, or drop an `after`"
                    .into(),
            )
        }
        PlanError::Malformed => {
            (StepId(0), "the job compiled to a malformed plan".into(), "this is a bug in Apollo".into())
        }
    };
    problems.error(places[step.index()].step.clone(), message).help(help);
}
