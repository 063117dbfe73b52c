//! The checks before a retry: that the job has settled, and that the user has not changed what it was made from.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail};
use apollo_job_manager::compile::jobfile::{self, Settings};
use apollo_job_manager::plan::Plan;
use apollo_process_node::store::delivery::Entries;
use apollo_process_node::store::{APOLLO_DIR, stamp};
use apollo_shared::model::files::Blob;
use apollo_shared::stored::record::{JobRecord, JobState};
use apollo_shared::stored::spec::Builtin;
use walkdir::WalkDir;

use crate::client::submit::{inputs, job_file_digest};
use crate::client::{Client, Records, Site, Watch, outputs_of, plan_of, submission_of};
use crate::output::usage;

/// Fails if the job file or an input has changed. A retry runs the job as it was submitted, which is not what someone
/// wants who has just mended it. A machine that lacks the job's directory cannot tell, and lets the retry pass.
pub async fn refuse_if_changed(client: &mut Client, job: &JobRecord) -> Result<()> {
    if !matches!(job.state, JobState::Failed | JobState::Cancelled) {
        return Ok(());
    }
    let (plan, submitted) = submission_of(client, job.id).await?;
    let mut files: Vec<_> = plan.spec().files.iter().cloned().zip(submitted).collect();
    let mut positions = 0..;
    files
        .retain(|_| positions.next().is_some_and(|position| plan.spec().software.iter().all(|it| it.file != position)));
    if plan.steps().any(|(_, step)| step.builtin == Some(Builtin::Snapshot)) {
        let mut records = Records::new(job.id, &plan);
        while let Some(record) = records.next(client).await? {
            if plan.step(plan.step_of(record.task)).builtin == Some(Builtin::Snapshot) {
                let outputs = outputs_of(&plan, record.task, &record.outputs);
                files.extend(outputs.map(|(file, blob)| (plan.file_path(file), blob)));
            }
        }
    }
    let (site, record) = (client.site.clone(), job.clone());
    let Some(what) = tokio::task::spawn_blocking(move || first_change(&record, &plan, files, &site)).await? else {
        return Ok(());
    };
    let id = job.id;
    bail!(usage(format!(
        "{what} has changed since job {id} was submitted, and a retry would use the old one. To run the job as it is now and \
         keep what has succeeded, use `apollo run --resume`; to use the old one, `apollo retry --as-submitted {id}`"
    )))
}

fn first_change(job: &JobRecord, plan: &Plan, mut files: Vec<(String, Blob)>, site: &Site) -> Option<String> {
    let spec = plan.spec();
    if !Path::new(&*spec.dir).is_dir() {
        return None;
    }
    // A job file that a program wrote for one submit may well be gone.
    if let Some((path, digest)) = &spec.job_file
        && let Some((_, now)) = job_file_digest(Path::new(path))
    {
        if now != *digest {
            return Some(format!("the job file {path}"));
        }
        let settings = Settings { follows_jobs: true, set: spec.params.clone(), ..Settings::default() };
        let axes = jobfile::load_with(Path::new(path), settings).map(|compiled| compiled.plan.spec().axes.clone());
        if let Some((old, _)) = spec.axes.iter().zip(axes.unwrap_or_default().iter()).find(|(old, new)| old != new) {
            return Some(format!("what the axis `{}` is read from", old.name));
        }
    }
    files.sort_by(|one, other| one.0.cmp(&other.0));
    files.dedup();
    let essence = |blob: Blob| (blob.contents(), blob.mode & 0o100);
    let has_changed = |(path, blob): &&(String, Blob)| {
        !path.starts_with('/')
            && essence(inputs::fingerprint(&spec.dir, path, &site.home).unwrap_or(Blob::NOTHING)) != essence(*blob)
    };
    let (dir, record) = (Path::new(&*spec.dir), Entries::read(Path::new(&*spec.dir)).unwrap_or_default());
    let changed = files.iter().filter(has_changed).find(|(path, _)| !has_only_own_results(job, dir, path, &record));
    changed.map(|(path, _)| format!("the input `{path}`"))
}

/// Whether an input directory differs only by the results that this job has delivered into it.
fn has_only_own_results(job: &JobRecord, dir: &Path, input: &str, record: &Entries) -> bool {
    let input = Path::new(if input == "." { "" } else { input });
    let is_own_or_older = |entry: walkdir::DirEntry| {
        let path = entry.path();
        let own = path.strip_prefix(dir).ok().and_then(|path| record.delivered(path)).filter(|own| own.job == job.key);
        match own {
            Some(own) if entry.file_type().is_file() => {
                File::open(path).and_then(|file| stamp::digest(&file)).is_ok_and(|now| own.contents == now.into())
            }
            Some(_) => true,
            None => path.metadata().is_ok_and(|meta| meta.is_dir() || stamp::changed(&meta) < job.submitted.into()),
        }
    };
    let mut entries = WalkDir::new(dir.join(input)).into_iter().filter_entry(|entry| entry.file_name() != APOLLO_DIR);
    record.is_from(job.key, input) && entries.all(|entry| entry.is_ok_and(is_own_or_older))
}

/// Waits for a cancelled job's attempts to end. They may be in their grace period, and must not run beside their successors.
pub async fn let_settle(client: &mut Client, job: &JobRecord) -> Result<()> {
    if job.state.has_ended() && !job.settled {
        let mut plan = plan_of(client, job.id).await?.into();
        let mut watch = Watch::new(job.clone(), None);
        while watch.next(client, &mut plan).await?.is_some() && watch.job.state.has_ended() {}
    }
    Ok(())
}
