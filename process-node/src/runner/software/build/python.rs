//! Builds a virtual environment with `pip`. It has no interpreter of its own: each host adds its `python3.N`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use apollo_shared::stored::spec::Software;
use serde_json::Value;
use walkdir::WalkDir;

use super::tool::{self, items, text};
use super::{Build, Built, Manifest, Result, refusal};

/// Without this, `pip` in a task would be the host's, and change or list the host's packages.
const NO_PIP: &str = "#!/bin/sh
echo \"pip: this environment was fixed at submit; add what is missing, or pip itself, to the step's 'python'\" >&2
exit 1
";

/// With a space in the path, pip starts its scripts in a way that works for any path.
fn root_of(build: &Build) -> PathBuf {
    build.scratch.join("an environment")
}

/// Gives pip's report.
fn install(build: &Build, is_dry_run: bool) -> Result<Value> {
    let (recipe, root, report) = (&build.recipe, root_of(build), build.scratch.join("report.json"));
    let python = || {
        let mut command = Command::new(recipe.interpreter.as_deref().unwrap_or("python3"));
        // Otherwise pip would take packages that only this machine has for installed.
        command.current_dir(&build.dir).env_remove("PYTHONPATH").env_remove("PYTHONHOME").env_remove("PIP_USER");
        command
    };
    if !root.exists() {
        tool::run(python().args(["-I", "-m", "venv", "--without-pip"]).arg(&root), "Python")?;
    }
    let listed = build.scratch.join("listed.txt");
    // A list goes in a file, since a URL in it may have a password. The first line lets pip take an empty one.
    fs::write(&listed, format!("#\n{}", recipe.items.join("\n")))?;
    let mut pip = python();
    pip.args(["-m", "pip", "--python"]).arg(root.join("bin/python"));
    pip.args(["install", "--quiet", "--no-input", "--disable-pip-version-check", "--retries=2", "--report"])
        .arg(&report);
    pip.args(is_dry_run.then_some("--dry-run")).arg("-r").arg(recipe.file.as_ref().map_or(listed, Into::into));
    tool::run(&mut pip, "Python, with pip 22.3 or later")?;
    tool::json(&fs::read(report)?)
}

/// `from_folders` stands for the packages that come from a folder, and so have no hash.
fn describe(build: &Build, report: &Value, from_folders: &str) -> Result<Software> {
    let mut packages = Vec::from_iter(items(&report["install"]));
    packages.sort_by_key(|package| package["requested"] != true);
    let (mut versions, mut exact) = (Vec::new(), Vec::new());
    for package in packages {
        let (name, source) = (text(&package["metadata"]["name"]), &package["download_info"]);
        if source["dir_info"]["editable"] == true {
            return Err(refusal(format!(
                "`{name}` is editable, so its files would stay on this machine; drop the `-e`"
            )));
        }
        let version = versions.push_mut(format!("{name} {}", text(&package["metadata"]["version"])));
        let hash = source["archive_info"]["hash"].as_str().or(source["vcs_info"]["commit_id"].as_str());
        let is_fixed = package["is_direct"] != true;
        exact.push(format!("{version} {}", hash.unwrap_or(if is_fixed { "" } else { from_folders })));
    }
    let python = format!("python{}", text(&report["environment"]["python_version"]));
    versions.extend(versions.is_empty().then(|| "no packages".into()));
    Ok(build.software(versions, exact, vec![python, std::env::consts::ARCH.into()]))
}

pub fn resolve(build: &Build) -> Result<Software> {
    let report = install(build, true)?;
    let (software, other) = (describe(build, &report, "")?, describe(build, &report, "other contents")?);
    Ok(Software { key: if software.key == other.key { software.key } else { Software::UNKNOWN }, ..software })
}

pub fn build(build: &Build) -> Result<Built> {
    let (report, root) = (install(build, false)?, root_of(build));
    let installed = take_stock(&root)?;
    let software = describe(build, &report, &String::from_iter(installed.into_iter().map(|(_, hash)| hash)))?;
    for entry in fs::read_dir(root.join("bin"))?.flatten() {
        if entry.file_type()?.is_symlink() {
            fs::remove_file(entry.path())?;
        }
    }
    for path in ["bin/pip", "bin/pip3"].map(|name| root.join(name)).iter().filter(|path| !path.exists()) {
        fs::write(path, NO_PIP).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
    }
    let manifest =
        Manifest { prefix: super::utf8(&root)?, python: software.abilities[0].clone(), variables: Vec::new() };
    Ok(Built { software, manifest, root })
}

/// Gives each package that pip has put in an environment: its name and version, and a hash of its files. Removes pip's note
/// of where each came from, since a URL may have a token.
pub fn take_stock(root: &Path) -> Result<Vec<(String, String)>> {
    let (mut found, prefix) = (Vec::new(), super::utf8(root)?);
    for entry in WalkDir::new(root.join("lib")).min_depth(3).max_depth(3).sort_by_file_name().into_iter().flatten() {
        let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_suffix(".dist-info")) else { continue };
        let read = |file: &str| fs::read_to_string(entry.path().join(file)).unwrap_or_default();
        if read("INSTALLER").trim() != "pip" {
            continue;
        }
        let (origin, mut hasher) = (entry.path().join("direct_url.json"), blake3::Hasher::new());
        origin.exists().then(|| fs::remove_file(&origin)).transpose()?;
        for line in read("RECORD").lines().filter(|line| !line.contains("/direct_url.json,")) {
            // A script has the path of the build in it, so its listed hash differs each time.
            let path = line.rsplitn(3, ',').last().filter(|path| path.starts_with("..") && !path.ends_with(".pyc"));
            let script =
                path.and_then(|path| Some((path, fs::read_to_string(entry.path().with_file_name(path)).ok()?)));
            hasher.update(
                script.map_or(line.into(), |(path, text)| path.to_owned() + &text.replace(&prefix, "")).as_bytes(),
            );
        }
        found.push((name.replacen('-', " ", 1), hasher.finalize().to_string()));
    }
    Ok(found)
}
