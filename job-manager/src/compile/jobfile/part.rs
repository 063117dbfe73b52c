//! Runs a part of a job: `--until`, `--only` and `--force`. A task that is left runs just as it would in the whole job.

use std::collections::BTreeMap;

use apollo_shared::model::ids::StepId;
use apollo_shared::stored::spec::{Among, Exclusion, Field, JobSpec, Step};

use super::names::Fields;
use super::problem::Problems;
use super::step::settled;
use crate::plan::{Axes, Plan, path};

#[derive(Clone, Default)]
pub struct Selection {
    /// Only these steps run, and those that they need.
    pub until: Vec<String>,
    /// An axis or a column, and a value to keep.
    pub only: Vec<(String, String)>,
    /// The steps that run even under `--resume`.
    pub force: Vec<String>,
}

impl Selection {
    pub(super) fn leaves_out_tasks(&self) -> bool {
        !self.until.is_empty() || !self.only.is_empty()
    }

    fn by_name(&self) -> BTreeMap<&str, Vec<String>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        self.only.iter().for_each(|(name, value)| all.entry(name.as_str()).or_default().push(value.clone()));
        all
    }

    /// The names of the steps of the `whole` job that are not to run.
    pub(super) fn dropped_steps(&self, whole: &Plan, problems: &mut Problems) -> Vec<String> {
        let (axes, fields) = (&whole.axes, Fields::new(&whole.axes, false));
        let targets =
            Vec::from_iter(self.until.iter().filter_map(|name| find_step(whole.spec(), "--until", name, problems)));
        let mut needed = whole.prerequisites(targets.iter().copied());
        needed.extend(&targets);
        let chosen =
            self.by_name().into_iter().filter_map(|(name, values)| checked_field(&fields, name, &values, problems));
        let chosen = Vec::from_iter(chosen.map(|field| field.axis));
        let mut gathers = vec![false; whole.spec().steps.len()];
        for &id in whole.steps_in_order() {
            let (step, upstream) = (whole.step(id), whole.upstream_of(id));
            let is_gathered = |axis| {
                step.inputs.iter().any(|input| path::space_of(axes, &input.pattern).has(axis))
                    || upstream.iter().any(|&before| whole.step(before).each.contains(&axis))
            };
            gathers[id.index()] = upstream.iter().any(|before| gathers[before.index()])
                || chosen.iter().any(|&axis| !step.each.contains(&axis) && is_gathered(axis));
        }
        let own = || whole.steps().filter(|(_, step)| step.builtin.is_none());
        let is_wanted = |id: &StepId| self.until.is_empty() || needed.contains(id);
        let partial =
            own().filter(|(id, _)| is_wanted(id) && gathers[id.index()]).map(|(_, step)| format!("`{}`", step.name));
        let partial = Vec::from_iter(partial).join(", ");
        if own().all(|(id, _)| gathers[id.index()] || !is_wanted(&id)) && !problems.has_errors() {
            problems.error(None, "--only leaves nothing to run, since every step needs all the values");
        } else if !partial.is_empty() {
            problems.warn(None, format!("--only leaves out the steps that need all the values: {partial}"));
        }
        own().filter(|(id, _)| !is_wanted(id) || gathers[id.index()]).map(|(_, step)| step.name.clone()).collect()
    }

    /// Call it once the steps are read. `dropped` names those that have been left out.
    pub(super) fn apply(&self, spec: &mut JobSpec, dropped: &[String], problems: &mut Problems) {
        for name in self.force.iter().filter(|name| !dropped.contains(name)) {
            find_step(spec, "--force", name, problems)
                .into_iter()
                .for_each(|id| spec.steps[id.index()].is_forced = true);
        }
        let axes = Axes::new(spec.axes.clone());
        let fields = Fields::new(&axes, false);
        for (name, texts) in self.by_name() {
            let Some(Field { axis, column }) = fields.field(name, &[]) else { continue };
            let rule: Exclusion = vec![(axis, settled(&axes, axis, Among::Texts { column, texts, is_negated: true }))];
            spec.steps
                .iter_mut()
                .filter(|step| step.each.contains(&axis))
                .for_each(|step| step.exclude.push(rule.clone()));
        }
    }
}

fn find_step(spec: &JobSpec, flag: &str, name: &str, problems: &mut Problems) -> Option<StepId> {
    let names = spec.steps.iter().filter(|step| step.builtin.is_none()).map(|step: &Step| step.name.as_str());
    let found = names.clone().position(|own| own == name).map(|step| StepId(step as u32));
    found.or_else(|| {
        problems.error(None, format!("{flag} names `{name}`, but the job has no such step")).suggest(name, names).none()
    })
}

fn checked_field(fields: &Fields, name: &str, values: &[String], problems: &mut Problems) -> Option<Field> {
    let (axes, known) = (fields.axes, fields.axes.iter().map(|axis| axis.name.as_str()));
    let Some(field) = fields.field(name, &[]) else {
        let message = format!("--only names `{name}`, but the job has no such axis or column");
        return problems.error(None, message).suggest(name, known).none();
    };
    let cells = || (0..axes[field.axis.index()].values.count()).map(|position| axes.cell(field, position));
    if let Some(value) = values.iter().find(|value| !axes.grows(field.axis) && cells().all(|cell| cell != **value)) {
        let some = Vec::from_iter(cells().take(2_000));
        let problem = problems.error(None, format!("--only: `{name}` is never `{value}`"));
        return problem.suggest(value, some.iter().map(|cell| &**cell)).none();
    }
    if axes.grows(field.axis) {
        problems.warn(None, format!("--only: the job finds `{name}` as it runs, so a misspelt value keeps no task"));
    }
    Some(field)
}
