//! Makes the next revision of a running job of services, for `apply`.
//!
//! Steps, axes and files are only ever added, so that every task and file keeps its id. A service that has changed gets
//! a step for its new version. The files of versions that have ended are blanked.

use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{AxisId, FileId, StepId, TaskId};
use apollo_shared::stored::record::TaskState;
use apollo_shared::stored::spec::{JobSpec, Software, Source, Step};

use crate::plan::Plan;

const MOST_VERSIONS: usize = 2_000;

pub struct Revision {
    pub spec: JobSpec,
    pub blobs: Vec<Blob>,
    /// The new versions.
    pub added: Vec<StepId>,
    pub removed: Vec<String>,
}

/// A job with the contents of its files.
pub type Whole<'a> = (&'a JobSpec, &'a [Blob]);

fn listed(step: &mut Step) -> impl Iterator<Item = &mut FileId> {
    let lists = step.inputs.iter_mut().filter_map(|input| match &mut input.source {
        Source::Listed { files, .. } => Some(files),
        _ => None,
    });
    lists.flatten()
}

/// All that makes one version of a service, without the ids that it has in its job.
fn essence((spec, blobs): Whole, step: &Step) -> impl PartialEq + use<> {
    let replicas = Vec::from_iter(step.each.iter().map(|axis| spec.axes[axis.index()].values.count()));
    let mut step = Step { name: String::new(), each: Vec::new(), ..step.clone() };
    let describe = |file: &mut FileId| {
        let position = std::mem::replace(file, FileId::submitted(0)).position() as usize;
        (spec.files[position].clone(), blobs[position].contents(), blobs[position].mode)
    };
    let files = Vec::from_iter(listed(&mut step).map(describe));
    let dir = (!step.is_sandboxed()).then(|| spec.dir.clone());
    (step, replicas, files, dir, spec.environment.clone())
}

/// `state` is that of each task of the running job, whose files are `blobs`.
pub fn revise(
    running: &Plan,
    blobs: &[Blob],
    state: impl Fn(TaskId) -> TaskState,
    new: Whole,
) -> Result<Revision, String> {
    let old = running.spec();
    if [&**old, new.0].iter().any(|spec| spec.steps.iter().any(|step| step.service.is_none())) {
        return Err("only a job of services alone can be changed while it runs".into());
    } else if old.steps.len() >= MOST_VERSIONS {
        return Err(format!("the job has had {MOST_VERSIONS} versions of its services; cancel it, and apply again"));
    }
    let has_failed = |task| matches!(state(task), TaskState::Failed | TaskState::Skipped);
    let current =
        |(name, versions): (String, Vec<StepId>)| Some((name, running.current_version(&versions, has_failed)?));
    let mut current = BTreeMap::from_iter(running.services().into_iter().filter_map(current));
    let (steps, files, software, revision) =
        (old.steps.clone(), old.files.clone(), old.software.clone(), old.revision + 1);
    let spec = JobSpec { steps, files, software, revision, axes: old.axes.clone(), ..new.0.clone() };
    let mut next = Revision { spec, blobs: blobs.into(), added: Vec::new(), removed: Vec::new() };
    for (id, step) in (0..).map(StepId).zip(&mut next.spec.steps) {
        let has_ended = |task| state(task) == TaskState::Succeeded || has_failed(task);
        let is_spent = running.tasks_of(id).all(has_ended) && current.values().all(|&version| version != id);
        if let Some(service) = &mut step.service {
            service.is_removed |= is_spent || new.0.steps.iter().all(|step| step.name != service.name);
        }
        if is_spent {
            listed(step).for_each(|file| next.blobs[file.position() as usize] = Blob::NOTHING);
            Arc::make_mut(&mut step.program).software = None;
        }
    }
    for step in &new.0.steps {
        let before = current.remove(&step.name).map(|version| essence((old, blobs), running.step(version)));
        if before.is_none_or(|before| before != essence(new, step)) {
            next.add(step.clone(), new);
        }
    }
    let JobSpec { steps, software, .. } = &mut next.spec;
    let is_unused = |software: &mut Software| steps.iter().all(|step| step.program.software != Some(software.id));
    software.extract_if(.., is_unused).for_each(|unused| next.blobs[unused.file as usize] = Blob::NOTHING);
    Ok(Revision { removed: current.into_keys().collect(), ..next })
}

impl Revision {
    fn add(&mut self, mut step: Step, (new, blobs): Whole) {
        let spec = &mut self.spec;
        let versions =
            spec.steps.iter_mut().filter(|other| other.service.as_ref().is_some_and(|it| it.name == step.name));
        (1..).zip(versions).for_each(|(number, older)| older.name = format!("{}@{number}", step.name));
        let mut add_file = |position: u32| {
            spec.files.push(new.files[position as usize].clone());
            self.blobs.push(blobs[position as usize]);
            spec.files.len() as u32 - 1
        };
        listed(&mut step).for_each(|file| *file = FileId::submitted(add_file(file.position())));
        let software = new.software_of(&step).filter(|own| spec.software.iter().all(|other| other.id != own.id));
        spec.software.extend(software.map(|software| Software { file: add_file(software.file), ..software.clone() }));
        let mut axes = spec.axes.to_vec();
        for axis in &mut step.each {
            axes.push(new.axes[axis.index()].clone());
            *axis = AxisId(axes.len() as u32 - 1);
        }
        spec.axes = axes.into();
        self.added.push(StepId(spec.steps.len() as u32));
        spec.steps.push(step);
    }
}
