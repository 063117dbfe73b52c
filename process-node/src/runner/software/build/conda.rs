//! Builds a conda environment with `micromamba`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use apollo_shared::model::files::Contents;
use apollo_shared::stored::spec::Software;
use serde_json::Value;

use super::python::take_stock;
use super::tool::{self, items, text};
use super::{Build, Built, Manifest, Result};

/// A host can only shorten a path inside a binary, and packages leave room for 255 bytes.
const PREFIX_LENGTH: usize = 240;

fn root_of(build: &Build) -> PathBuf {
    let padding = PREFIX_LENGTH.saturating_sub(build.scratch.as_os_str().len() + 1);
    build.scratch.join("_".repeat(padding.max(1)))
}

/// Gives micromamba's report.
fn create(build: &Build, is_dry_run: bool) -> Result<Value> {
    let mut command = Command::new(std::env::var_os("MAMBA_EXE").unwrap_or("micromamba".into()));
    command.args(["create", "--yes", "--json", "--prefix"]).arg(root_of(build)).current_dir(&build.dir);
    // Without this, the build would be listed among the user's environments.
    command.env("MAMBA_REGISTER_ENVS", "false").env("PYTHONNOUSERSITE", "1").env_remove("PYTHONPATH");
    command.args(is_dry_run.then_some("--dry-run")).args(build.recipe.file.iter().flat_map(|file| ["--file", file]));
    let printed = tool::run(command.args(&build.recipe.items), "micromamba")?;
    // The `pip:` section prints around the report.
    let starts = (0..printed.len()).filter(|&at| printed[at] == b'{' && (at == 0 || printed[at - 1] == b'\n'));
    let mut documents =
        starts.filter_map(|at| serde_json::Deserializer::from_slice(&printed[at..]).into_iter().next()?.ok());
    documents.find(|document: &Value| document["actions"].is_object()).map_or_else(|| tool::json(&printed), Ok)
}

/// `more` has the parts that the solver knows nothing of.
fn describe(build: &Build, report: &Value, more: Vec<String>) -> Result<Software> {
    let (mut packages, asked) = (Vec::from_iter(items(&report["actions"]["LINK"])), asked_for(build)?);
    let is_in_name = |letter: char| letter.is_alphanumeric() || "_-".contains(letter);
    packages.sort_by_key(|it| {
        (asked.split(|letter| !is_in_name(letter)).all(|word| it["name"] != word), text(&it["name"]))
    });
    let fields = |keys: &[&str]| {
        Vec::from_iter(packages.iter().map(|it| Vec::from_iter(keys.iter().map(|&key| text(&it[key]))).join(" ")))
    };
    let exact = [fields(&["name", "version", "build", "sha256", "md5"]), more].concat();
    Ok(build.software(fields(&["name", "version"]), exact, vec![std::env::consts::ARCH.into()]))
}

fn asked_for(build: &Build) -> Result<String> {
    let Some(file) = &build.recipe.file else { return Ok(build.recipe.items.join(" ")) };
    Ok(String::from_utf8_lossy(&fs::read(build.dir.join(file))?).into())
}

/// The file's text counts too, for its variables. What a `pip:` section gives is known beforehand only if all in it is pinned.
fn key_of(build: &Build, report: &Value) -> Result<Contents> {
    let text = if build.recipe.file.is_some() { asked_for(build)? } else { String::new() };
    let for_pip = text.split_once("pip:").map_or("", |(_, rest)| rest).split(['\n', ',']);
    let mut entries = for_pip
        .filter_map(|line| line.split('#').next())
        .filter(|it| it.contains(char::is_alphanumeric) || it.contains('.'));
    let is_known = entries.all(|entry| entry.contains("==") || entry.starts_with("prefix:"));
    Ok(if is_known { describe(build, report, vec![text.clone()])?.key } else { Software::UNKNOWN })
}

pub fn resolve(build: &Build) -> Result<Software> {
    let report = create(build, true)?;
    Ok(Software { key: key_of(build, &report)?, ..describe(build, &report, Vec::new())? })
}

pub fn build(build: &Build) -> Result<Built> {
    let (report, root) = (create(build, false)?, root_of(build));
    let state = fs::read(root.join("conda-meta/state")).map_or(Ok(Value::Null), |bytes| tool::json(&bytes))?;
    let mut variables = Vec::new();
    let of_packages = fs::read_dir(root.join("etc/conda/env_vars.d")).into_iter().flatten().flatten();
    for set in
        of_packages.filter_map(|file| tool::json(&fs::read(file.path()).ok()?).ok()).chain([state["env_vars"].clone()])
    {
        variables.extend(set.as_object().into_iter().flatten().map(|(name, value)| (name.clone(), text(value))));
    }
    let (by_pip, hashes): (Vec<_>, Vec<_>) = take_stock(&root)?.into_iter().unzip();
    let mut software = describe(build, &report, [hashes, vec![state["env_vars"].to_string()]].concat())?;
    software.key = key_of(build, &report)?;
    software.versions.splice(..0, by_pip);
    // These have the channels' URLs, perhaps with tokens.
    fs::remove_dir_all(root.join("conda-meta")).and_then(|()| fs::create_dir(root.join("conda-meta")))?;
    Ok(Built { software, manifest: Manifest { prefix: super::utf8(&root)?, python: String::new(), variables }, root })
}
