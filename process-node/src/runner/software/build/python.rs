//! Builds a virtual environment with `pip`. It has no interpreter of its own: each host adds its `python3.N`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use apollo_shared::stored::spec::Software;
use apollo_shared::transport::random_u64;
use serde_json::Value;
use walkdir::WalkDir;

use super::tool::{self, items, text};
use super::{Build, Built, Manifest, Result, refusal};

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
    describe(build, &install(build, true)?, &random_u64()?.to_string())
}

pub fn build(build: &Build) -> Result<Built> {
    let (report, root) = (install(build, false)?, root_of(build));
    let installed = installed_by_pip(&root);
    let software = describe(build, &report, &String::from_iter(installed.into_iter().map(|(_, hash)| hash)))?;
    for entry in fs::read_dir(root.join("bin"))?.flatten() {
        if entry.file_type()?.is_symlink() {
            fs::remove_file(entry.path())?;
        }
    }
    let manifest =
        Manifest { prefix: super::utf8(&root)?, python: software.abilities[0].clone(), variables: Vec::new() };
    Ok(Built { software, manifest, root })
}

/// Each package that pip has put in an environment: its name and version, and a hash of its modules.
pub fn installed_by_pip(root: &Path) -> Vec<(String, String)> {
    let describe = |entry: walkdir::DirEntry| {
        let name = entry.file_name().to_str()?.strip_suffix(".dist-info")?;
        fs::read_to_string(entry.path().join("INSTALLER")).ok().filter(|installer| installer.trim() == "pip")?;
        let record = fs::read_to_string(entry.path().join("RECORD")).ok()?;
        // The scripts in `bin` have the path of the build in them.
        let modules = String::from_iter(record.lines().filter(|line| !line.starts_with("..")));
        Some((name.replacen('-', " ", 1), blake3::hash(modules.as_bytes()).to_string()))
    };
    WalkDir::new(root.join("lib"))
        .min_depth(3)
        .max_depth(3)
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .filter_map(describe)
        .collect()
}
