//! Copies a job's results out of the cluster.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use apollo_job_manager::plan::Plan;
use apollo_process_node::files::archive;
use apollo_shared::files::{Blob, BlobKind, Digest};
use apollo_shared::ids::{FileId, HostId, JobId};
use apollo_shared::record::{JobState, TaskState};
use apollo_shared::resources::Bytes;
use apollo_shared::rpc::{Refusal, Reply, Request};
use apollo_shared::transport::FrameError;
use serde::Serialize;
use walkdir::WalkDir;

use crate::args::JobRef;
use crate::client::Client;
use crate::job::{Records, plan_of};
use crate::show;
use crate::site::Site;

/// With this many results not copied, the rest are unlikely to fare better.
const MOST_FAILURES: usize = 10;

#[derive(Serialize)]
pub struct Copied {
    path: String,
    bytes: u64,
}

pub async fn get(site: &Site, job: JobRef, dir: &Path, json: bool) -> Result<()> {
    let mut client = Client::connect(site).await?;
    let job = client.job(job).await?;
    let plan = plan_of(&mut client, job.id).await?;
    let copied = copy_all(&mut client, job.id, &plan, dir).await?;
    show::note(summary(&copied, dir).unwrap_or_else(|| format!("Job {} has no results.", job.id)));
    if job.state != JobState::Succeeded {
        let progress = job.progress.tasks;
        show::note(format_args!("Only {} of its {} tasks have succeeded.", progress.succeeded, progress.total));
    }
    if json { show::print_json(&copied) } else { Ok(()) }
}

pub fn summary(copied: &[Copied], dir: &Path) -> Option<String> {
    // The deepest path that they all share.
    let shared = copied.iter().map(|file| PathBuf::from(&file.path)).reduce(|shared, path| {
        shared
            .components()
            .zip(path.components())
            .take_while(|(ours, theirs)| ours == theirs)
            .map(|(part, _)| part)
            .collect()
    })?;
    let place = dir.join(shared);
    let here = std::env::current_dir().unwrap_or_default();
    let place = place.strip_prefix(here).unwrap_or(&place).to_string_lossy();
    let bytes = Bytes(copied.iter().map(|file| file.bytes).sum());
    let place = show::safe(if place.is_empty() { "." } else { &place });
    Some(format!("Copied {} ({bytes}) to {place}", show::count(copied.len() as u32, "result")))
}

/// Copies every result that it can, and then fails if there were any that it could not.
pub async fn copy_all(client: &mut Client, job: JobId, plan: &Plan, dir: &Path) -> Result<Vec<Copied>> {
    let (mut copied, mut failures) = (Vec::new(), Vec::new());
    // The hosts that are out of reach, with how many results each still has.
    let mut stranded = BTreeMap::<HostId, u32>::new();
    let mut records = Records::new(job, plan);
    let has_outputs = plan.steps().any(|(_, step)| !step.outputs.is_empty());
    'tasks: while has_outputs && let Some(record) = records.next(client).await? {
        if record.state != TaskState::Succeeded {
            continue;
        }
        for (position, &blob) in (0..).zip(&record.outputs).take(plan.output_count(record.task)) {
            let file = FileId::output(record.task, position);
            if !plan.is_result(file) {
                continue;
            }
            let path = plan.file_path(file);
            match copy_from_any(client, blob, &record.holders, &mut stranded, dir, &path).await? {
                Ok(()) => copied.push(Copied { path, bytes: blob.size.0 }),
                Err(error) => {
                    failures.extend(error.map(|error| error.context(format!("cannot copy the result `{path}`"))))
                }
            }
            if failures.len() >= MOST_FAILURES + stranded.len() {
                break 'tasks;
            }
        }
    }
    stranded.retain(|_, count| *count > 0);
    if failures.is_empty() && !stranded.is_empty() {
        failures.push(Refusal::Unreachable("no host that has them answers".into()).into());
    }
    let Some(last) = failures.pop() else { return Ok(copied) };
    failures.iter().for_each(|error| _ = crate::report(error));
    for (host, count) in stranded {
        let (host, results) = (client.host_name(host).await?, show::count(count, "result"));
        show::note(format_args!("Host {} is out of reach, with {results}.", show::safe(&host)));
    }
    summary(&copied, dir).into_iter().for_each(show::note);
    Err(last.context(format!("some results are still only in the cluster (`apollo get {job} DIR` tries again)")))
}

/// The inner error is `None` if every holder was known to be out of reach.
async fn copy_from_any(
    client: &mut Client,
    blob: Blob,
    holders: &[HostId],
    stranded: &mut BTreeMap<HostId, u32>,
    dir: &Path,
    path: &str,
) -> Result<Result<(), Option<anyhow::Error>>> {
    let mut failure = holders.is_empty().then(|| anyhow!("no host has it any more"));
    let mut untried: Vec<_> = holders.iter().copied().filter(|holder| !stranded.contains_key(holder)).collect();
    untried.sort_by_key(|&holder| holder == client.identity.host.id);
    let mut breaks = 0;
    while let Some(holder) = untried.pop() {
        let Err(error) = copy(client, blob, holder, dir, path).await else { return Ok(Ok(())) };
        let is_cut_off = error.is::<FrameError>();
        // The rest of that file may still be on its way.
        client.reconnect(is_cut_off).await?;
        breaks += usize::from(is_cut_off);
        if is_cut_off && breaks < MOST_FAILURES {
            untried.push(holder);
        } else if matches!(error.downcast_ref(), Some(Refusal::Unreachable(_))) {
            stranded.insert(holder, 0);
        }
        failure = Some(error);
    }
    for holder in holders {
        stranded.entry(*holder).and_modify(|count| *count += 1);
    }
    Ok(Err(failure))
}

async fn copy(client: &mut Client, blob: Blob, holder: HostId, dir: &Path, path: &str) -> Result<()> {
    ensure!(
        Path::new(path).components().all(|part| matches!(part, Component::Normal(_))),
        "it would lie outside {}",
        dir.display()
    );
    let target = dir.join(path);
    let folder = if blob.kind == BlobKind::Directory { &target } else { target.parent().unwrap_or(dir) };
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut temporary = tempfile::Builder::new();
    let mode = if blob.kind == BlobKind::File { 0o666 } else { 0o777 };
    temporary.prefix(".apollo-").permissions(Permissions::from_mode(mode));
    if blob.kind != BlobKind::Directory {
        let mut file = temporary.tempfile_in(folder)?;
        download(client, blob, holder, file.as_file_mut()).await?;
        return Ok(file.persist(&target).map(drop).map_err(io::Error::from)?);
    }
    let (mut packed, unpacked) = (tempfile::tempfile_in(folder)?, temporary.tempdir_in(folder)?);
    download(client, blob, holder, &mut packed).await?;
    packed.rewind()?;
    archive::unpack(packed, unpacked.path())?;
    merge(unpacked.path(), &target)
}

/// Replaces files one by one, and leaves alone whatever else the user keeps in `to`.
fn merge(from: &Path, to: &Path) -> Result<()> {
    // It was made with all bits set, so it has those that the umask allows.
    let allowed = from.metadata()?.permissions().mode();
    for entry in WalkDir::new(from).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let target = to.join(entry.path().strip_prefix(from)?);
        if entry.file_type().is_file() {
            fs::set_permissions(
                entry.path(),
                Permissions::from_mode(entry.path().metadata()?.permissions().mode() & allowed),
            )?;
        }
        let placed =
            if entry.file_type().is_dir() { fs::create_dir_all(&target) } else { fs::rename(entry.path(), &target) };
        placed.with_context(|| format!("cannot write {}", target.display()))?;
    }
    Ok(())
}

async fn download(client: &mut Client, blob: Blob, holder: HostId, to: &mut File) -> Result<()> {
    client.channel.send(&Request::Download { blob, holder }).await?;
    let mut hasher = blake3::Hasher::new();
    while let Reply::Data(data) = client.channel.response().await?? {
        hasher.update(&data);
        to.write_all(&data)?;
    }
    if Digest::from(hasher.finalize()) != blob.digest {
        bail!("the stored copy is damaged: it has the wrong hash");
    }
    Ok(())
}
