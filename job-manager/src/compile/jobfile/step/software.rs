//! Reads a step's `image`, `python` or `conda`. Nothing is resolved until the job is submitted.

use std::fs::File;
use std::path::Path;

use apollo_shared::model::program::SoftwareKind;
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::spec::Recipe;

use crate::compile::jobfile::problem::Problems;
use crate::compile::jobfile::value::Entry;
use crate::compile::text;

const LARGEST_FILE: Bytes = Bytes::mib(4);

/// A step's own key replaces that of the defaults, of whichever kind, and `false` takes it away.
pub(super) fn recipe(own: &[Entry], defaults: &[Entry], dir: &Path, problems: &mut Problems) -> Option<Recipe> {
    let kind_of = |entry: &Entry| SoftwareKind::ALL.into_iter().find(|kind| kind.key() == entry.key);
    let keys = if own.iter().any(|entry| kind_of(entry).is_some()) { own } else { defaults };
    let mut given = keys.iter().filter(|entry| entry.value().as_bool() != Some(false));
    let (entry, kind) = given.find_map(|entry| Some((entry, kind_of(entry)?)))?;
    if let Some(other) = given.find(|other| kind_of(other).is_some()) {
        let message = format!("a step cannot have both `{}` and `{}`", entry.key, other.key);
        let help = "put all in one; an environment.yml can have a `pip:` section";
        return problems.error(other.key_span.clone(), message).help(help).none();
    }
    let recipe = |file, items| Recipe { kind, file, items, interpreter: None };
    if kind != SoftwareKind::Image && !entry.value().is_array() {
        return entry.checked(problems, |path| read_file(kind, dir, path)).map(|(file, items)| recipe(file, items));
    }
    let items = if kind == SoftwareKind::Image { vec![entry.clone()] } else { entry.items() };
    let word = |item: &Entry| match item.text(problems)?.trim() {
        text if text.is_empty() || text.starts_with('-') || text.contains('\n') || item.value().is_bool() => {
            item.expected(problems, if kind == SoftwareKind::Image { "an image's name" } else { "a list of packages" })
        }
        text if kind == SoftwareKind::Python && is_version(text) => {
            let help = format!("for that version of Python, write conda = [\"python={text}\"]");
            problems.error(item.span(), format!("`{text}` is no package")).help(help).none()
        }
        text => Some(text.to_owned()),
    };
    match items.iter().map(word).collect::<Option<Vec<_>>>()? {
        items if items.is_empty() && kind == SoftwareKind::Conda => entry.expected(problems, "one package at least"),
        items => Some(recipe(None, items)),
    }
}

fn is_version(text: &str) -> bool {
    text.starts_with("3.") && text.chars().all(|c| c.is_ascii_digit() || c == '.')
}

/// Gives the path, or for a `pyproject.toml` its dependencies.
fn read_file(kind: SoftwareKind, dir: &Path, path: &str) -> Result<(Option<String>, Vec<String>), String> {
    let is_yaml = path.ends_with(".yml") || path.ends_with(".yaml");
    if !dir.join(path).is_file() && (is_yaml || path.ends_with(".txt") || path.ends_with(".toml")) {
        return Err(format!("there is no file `{path}`"));
    } else if !dir.join(path).is_file() {
        return Err(format!("there is no file `{path}`; for a package, write a list: {} = [\"{path}\"]", kind.key()));
    } else if is_yaml != (kind == SoftwareKind::Conda) {
        return Err("a .yml file goes with `conda`, and a requirements.txt or a pyproject.toml with `python`".into());
    } else if !path.ends_with(".toml") {
        return Ok((Some(path.into()), Vec::new()));
    }
    let text = text::read(File::open(dir.join(path)), LARGEST_FILE, path)?;
    let project: toml::Table = text.parse().map_err(|error: toml::de::Error| format!("{path}: {}", error.message()))?;
    let listed = project.get("project").and_then(|project| project.get("dependencies")?.as_array());
    let listed = listed.and_then(|items| items.iter().map(|item| item.as_str().map(str::to_owned)).collect());
    Ok((None, listed.ok_or_else(|| format!("{path} has no list of `dependencies` under [project]"))?))
}
