//! Fixes the software of a job's steps at exact versions, and gets its archives into the store.
//!
//! This machine resolves each recipe, since it has the user's settings and credentials. If it lacks the tool or the
//! registry, a host does. An environment that some host still has from an earlier job is not built again.

use std::fs;
use std::io::{IsTerminal, Seek};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_process_node::runner::software::Build;
use apollo_shared::model::files::{Blob, Pin};
use apollo_shared::model::ids::{FileId, HostId, JobKey};
use apollo_shared::model::program::SoftwareKind;
use apollo_shared::stored::spec::{BuildFailure, JobSpec, Recipe, Software, Step, labels};
use apollo_shared::wire::client::rpc::{Admit, BuildSoftware, GetSoftware, KeepInputs};
use apollo_shared::wire::peer::message::{InputFile, Keep};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::spawn_blocking;

use super::inputs;
use crate::client::{Client, holders};
use crate::output::{self, Warn, count, safe};

/// How many hosts are asked at once, in each round, until one can resolve a recipe.
const ROUNDS: [usize; 3] = [1, 4, 27];

enum Builder {
    Here(Build),
    Host(HostId),
}

/// Replaces each step's recipe with its software, and gives the archives, which it has added to the spec's files.
pub async fn fix(
    client: &mut Client,
    spec: &mut JobSpec,
    key: JobKey,
    must_fit: bool,
    tell: Warn<'_>,
) -> Result<Vec<Blob>> {
    let mut archives = Vec::new();
    while let Some((step, recipe)) = next_recipe(spec) {
        let (builder, resolved) =
            resolve(client, &recipe, &spec.dir).await?.map_err(|it| failed(&step, &recipe, it))?;
        if must_fit {
            let mut trial = spec.clone();
            give(&mut trial, &recipe, &resolved);
            client.call(Admit { spec: Arc::new(trial) }).await?;
        }
        if let Some(same) =
            spec.software.iter().find(|other| other.key == resolved.key && other.key != Software::UNKNOWN).cloned()
        {
            give(spec, &recipe, &same);
            continue;
        }
        let file = spec.files.len() as u32;
        let pin = Pin { job: key, file: FileId::submitted(file), result: false };
        let (software, blob) = match reuse(client, &resolved, pin).await? {
            Some(stored) => stored,
            None => {
                if std::io::stderr().is_terminal() {
                    output::note(format_args!("Fetching the `{}` of step {}.", recipe.kind.key(), safe(&step)));
                }
                build(client, builder, &recipe, &spec.dir, pin).await?.map_err(|it| failed(&step, &recipe, it))?
            }
        };
        tell(format!("Using {}", safe(&software.summary())));
        give(spec, &recipe, &software);
        spec.files.push(format!("<{}>", software.id));
        spec.software.push(Software { file, ..software });
        archives.push(blob);
    }
    Ok(archives)
}

/// As [`fix`], but stores nothing and adds no files. It serves to work out cache keys.
pub async fn preview(client: &mut Client, spec: &mut JobSpec) -> Result<()> {
    while let Some((step, recipe)) = next_recipe(spec) {
        let (builder, resolved) =
            resolve(client, &recipe, &spec.dir).await?.map_err(|it| failed(&step, &recipe, it))?;
        let built = client.call(GetSoftware { key: resolved.key }).await?;
        let software = match (built, builder) {
            (Some((software, _)), _) => software,
            (None, Builder::Here(build)) if resolved.key == Software::UNKNOWN => {
                spawn_blocking(move || build.run(std::io::sink())).await?.map_err(|it| failed(&step, &recipe, it))?
            }
            (None, _) => resolved,
        };
        give(spec, &recipe, &software);
    }
    Ok(())
}

fn next_recipe(spec: &JobSpec) -> Option<(String, Box<Recipe>)> {
    spec.steps.iter().find_map(|step| Some((step.name.clone(), step.recipe.clone()?)))
}

fn give(spec: &mut JobSpec, recipe: &Recipe, software: &Software) {
    spec.steps.iter_mut().filter(|step| step.recipe.as_deref() == Some(recipe)).for_each(|step| equip(step, software));
}

pub fn equip(step: &mut Step, software: &Software) {
    (step.recipe, Arc::make_mut(&mut step.program).software) = (None, Some(software.id));
    step.on.extend(software.abilities.iter().map(|ability| labels::requiring(ability)));
}

fn failed(step: &str, recipe: &Recipe, failure: BuildFailure) -> anyhow::Error {
    let kind = recipe.kind.key();
    anyhow::Error::new(failure).context(format!("cannot get the `{kind}` of step {step}, so nothing was submitted"))
}

fn request(host: HostId, recipe: &Recipe, dir: &str, pin: Option<Pin>) -> Result<BuildSoftware> {
    let read = |file: &String| fs::read(Path::new(dir).join(file)).with_context(|| format!("cannot read {file}"));
    let text = recipe.file.as_ref().map(read).transpose()?.unwrap_or_default();
    Ok(BuildSoftware { host, recipe: recipe.clone(), text: text.into(), pin })
}

async fn resolve(
    client: &mut Client,
    recipe: &Recipe,
    dir: &Arc<str>,
) -> Result<Result<(Builder, Software), BuildFailure>> {
    let (home, own, from) = (client.site.home.clone(), recipe.clone(), dir.clone());
    let here = spawn_blocking(move || {
        let build = Build::new(&home, own, Path::new(&*from))?;
        build.resolve().map(|software| (Builder::Here(build), software))
    });
    let is_on_disk = recipe.kind == SoftwareKind::Image && recipe.items.iter().any(|name| Build::is_on_disk(name));
    let mut failure = match here.await? {
        Err(failure) if failure.is_local && !is_on_disk && !client.identity.private => failure,
        outcome => return Ok(outcome),
    };
    let mut hosts = client.hosts_in_brief().await?;
    hosts.retain(|status| status.up);
    hosts.sort_by_key(|status| (status.host.profile.label("builder").is_none(), status.host.is_temporary()));
    let (mut hosts, mut asked, mut other) = (hosts.into_iter().map(|status| status.host), 0, None);
    for round in ROUNDS {
        let mut answers = FuturesUnordered::new();
        for host in hosts.by_ref().take(round) {
            let (site, request) = (client.site.clone(), request(host.id, recipe, dir, None)?);
            answers.push(async move {
                anyhow::Ok((Client::another(&site, Duration::ZERO).await?.call(request).await?, host))
            });
            asked += 1;
        }
        while let Some(answer) = answers.next().await {
            match answer {
                Ok((Ok((software, _)), host)) => return Ok(Ok((Builder::Host(host.id), software))),
                Ok((Err(theirs), host)) if theirs.log != failure.log => {
                    let log = format!("On host {}:\n{}", host.profile.name, theirs.log);
                    if !theirs.is_local {
                        return Ok(Err(BuildFailure { log, is_local: false }));
                    }
                    other.get_or_insert(log);
                }
                _ => {}
            }
        }
    }
    failure.log +=
        &format!("\nThe {} that were asked did no better.\n{}", count(asked, "host"), other.unwrap_or_default());
    Ok(Err(failure))
}

/// Has the command's daemon pin an archive that `holder` has.
async fn bring(client: &mut Client, blob: Blob, holder: HostId, pin: Pin) -> Result<()> {
    let files = vec![InputFile { path: "the job's software".into(), pin, blob, holders: vec![holder] }];
    Ok(client.call(KeepInputs { job: pin.job, keep: Arc::new(Keep { serial: 0, files, sync: false }) }).await?)
}

async fn reuse(client: &mut Client, resolved: &Software, pin: Pin) -> Result<Option<(Software, Blob)>> {
    let Some((software, blob)) = client.call(GetSoftware { key: resolved.key }).await? else { return Ok(None) };
    let Some(&holder) = holders::find(client, &[blob], []).await?.get(&blob.digest) else { return Ok(None) };
    let software = Software {
        versions: if software.id.kind == SoftwareKind::Image { resolved.versions.clone() } else { software.versions },
        ..software
    };
    Ok(bring(client, blob, holder, pin).await.ok().map(|()| (software, blob)))
}

async fn build(
    client: &mut Client,
    builder: Builder,
    recipe: &Recipe,
    dir: &str,
    pin: Pin,
) -> Result<Result<(Software, Blob), BuildFailure>> {
    match builder {
        Builder::Here(build) => {
            let file = tempfile::tempfile_in(client.site.home.path())?;
            let (built, mut file) = spawn_blocking(move || (build.run(&file), file)).await?;
            let Ok(software) = built else { return Ok(built.map(|it| (it, Blob::NOTHING))) };
            file.rewind()?;
            let blob = inputs::upload(client, pin, file, Blob::default()).await.context("cannot store the software")?;
            Ok(Ok((software, blob)))
        }
        Builder::Host(host) => {
            let built = client.call(request(host, recipe, dir, Some(pin))?).await?;
            if let Ok((_, blob)) = built {
                bring(client, blob, host, pin).await?;
            }
            Ok(built)
        }
    }
}
