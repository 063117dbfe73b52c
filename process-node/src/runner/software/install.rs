//! Unpacks an environment on this machine, and starts commands in it.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use apollo_shared::model::program::SoftwareKind;
use apollo_shared::model::resources::Bytes;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::archive::{self, MANIFEST, ROOT};
use super::relocate::relocate;
use super::{Manifest, Mounts, container, on_path};
use crate::runner::DEFAULT_PATH;
use crate::runner::environment::Environment;
use crate::runner::reaper::protocol::Launch;
use crate::store::tree::remove_tree;

/// It is written last, so a folder without it is not whole.
const RECORD: &str = "installed.json";
/// Through these, a host's own modules would stand in for the environment's.
const OF_OTHER_PYTHONS: [&str; 2] = ["PYTHONPATH", "PYTHONHOME"];
const ACTIVATE: &str = r#"for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    if [ -f "$script" ]; then source "$script" >&2; fi
done; exec env -0"#;

#[derive(Serialize, Deserialize)]
pub(crate) struct Installed {
    kind: SoftwareKind,
    /// The environment's `/`, or its prefix.
    pub root: PathBuf,
    pub size: Bytes,
    /// But for an image, `PATH` has only the folders that go before the task's own.
    variables: Vec<(String, String)>,
    pub has_bash: bool,
}

impl Installed {
    /// `None` unless the folder has a whole environment, which was made for that path.
    pub fn open(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(RECORD)).ok()?).ok().filter(|it: &Self| it.root == dir.join(ROOT))
    }

    pub fn install(kind: SoftwareKind, archive: impl Read, dir: &Path) -> io::Result<Self> {
        Self::remove(dir);
        Self::fill(kind, archive, dir).inspect_err(|_| Self::remove(dir))
    }

    pub fn remove(dir: &Path) {
        let _ = fs::remove_file(dir.join(RECORD));
        remove_tree(dir);
    }

    fn fill(kind: SoftwareKind, archive: impl Read, dir: &Path) -> io::Result<Self> {
        archive::unpack(archive, dir, false)?;
        let (manifest, root) = (serde_json::from_slice::<Manifest>(&fs::read(dir.join(MANIFEST))?)?, dir.join(ROOT));
        if !root.symlink_metadata()?.is_dir() || manifest.prefix.is_empty() != (kind == SoftwareKind::Image) {
            return Err(io::Error::other("its archive makes no sense"));
        }
        let variables = match kind {
            SoftwareKind::Image => container::furnish(&root, manifest.variables),
            SoftwareKind::Python => {
                relocate(&root, &manifest.prefix).and_then(|()| add_python(&root, &manifest.python))
            }
            SoftwareKind::Conda => relocate(&root, &manifest.prefix).and_then(|()| activate(&root, manifest)),
        }?;
        let mut size = Bytes::ZERO;
        for entry in WalkDir::new(&root) {
            let entry = entry?;
            let meta = entry.path().symlink_metadata()?;
            size += Bytes(meta.blocks() * 512 / if meta.is_file() { meta.nlink().max(1) } else { 1 });
            // Every task shares these files, so none may install more. An image is mounted read-only.
            if kind != SoftwareKind::Image && !meta.is_symlink() {
                fs::set_permissions(entry.path(), Permissions::from_mode(meta.mode() & 0o555))?;
            }
        }
        let has_bash = kind != SoftwareKind::Image || container::has_program(&root, &variables, "bash");
        let installed = Self { kind, root, size, variables, has_bash };
        rustix::fs::syncfs(File::open(dir)?)?;
        fs::write(dir.join(RECORD), serde_json::to_vec(&installed)?)?;
        Ok(installed)
    }

    /// What a task in this environment starts from, in place of `own`. `is_exported` if that came with its job.
    pub fn environment(&self, mut own: Environment, is_exported: bool) -> Environment {
        let is_image = self.kind == SoftwareKind::Image;
        let is_foreign = |name: &str| match is_image {
            true => container::is_of_the_host(name, is_exported),
            false => OF_OTHER_PYTHONS.contains(&name),
        };
        own.set.retain(|(name, _)| !is_foreign(name));
        match is_image {
            true => {
                own.unset.extend(std::env::vars_os().map(|it| it.0).filter(|name| is_foreign(&name.to_string_lossy())))
            }
            false => own.unset.extend(OF_OTHER_PYTHONS.map(Into::into)),
        }
        let variables = self.variables.iter().filter(|(name, _)| is_image || name != "PATH");
        own.set.extend(variables.map(|(name, value)| (name.clone(), value.into())));
        own
    }

    /// Makes a launch that has this [environment](Self::environment) run in the software. For an image it looks at the disk.
    pub fn enter(&self, launch: &mut Launch, mounts: impl FnOnce() -> Mounts) -> io::Result<()> {
        if self.kind == SoftwareKind::Image {
            return container::wrap(&self.root, launch, mounts());
        }
        self.put_on_path(launch);
        Ok(())
    }

    /// As [`Self::enter`], for what is no image.
    pub fn put_on_path(&self, launch: &mut Launch) {
        let own = launch.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let mut path = OsString::from(
            self.variables.iter().find(|it| it.0 == "PATH").map_or(String::new(), |it| it.1.clone() + ":"),
        );
        path.push(own.or_else(|| std::env::var_os("PATH")).unwrap_or(DEFAULT_PATH.into()));
        launch.env.push(("PATH".into(), path));
    }
}

/// Makes a virtual environment of this machine's interpreter `name`, and gives its variables.
fn add_python(root: &Path, name: &str) -> io::Result<Vec<(String, String)>> {
    // What is on the `PATH` may be a script that picks an interpreter, or part of another environment.
    let real = |path: PathBuf| {
        let script = "import os, sys; print(os.path.realpath(sys.executable), end='')";
        let ran = Command::new(path).args(["-I", "-c", script]).stdin(Stdio::null()).output().ok()?;
        String::from_utf8(ran.stdout).ok().filter(|_| ran.status.success()).map(PathBuf::from)
    };
    let missing = || io::Error::other(format!("no `{name}` on its daemon's PATH runs"));
    let python = on_path(name).find_map(real).ok_or_else(missing)?;
    let home = python.parent().unwrap_or(&python).display();
    fs::write(root.join("pyvenv.cfg"), format!("home = {home}\ninclude-system-site-packages = false\n"))?;
    ["python", "python3", name].iter().try_for_each(|link| symlink(&python, root.join("bin").join(link)))?;
    let root = root.display();
    Ok(vec![("VIRTUAL_ENV".into(), root.to_string()), ("PATH".into(), format!("{root}/bin"))])
}

/// Runs the activation scripts of a conda environment's packages, and gives the variables that they set.
fn activate(root: &Path, manifest: Manifest) -> io::Result<Vec<(String, String)>> {
    let (prefix, mut bash) = (root.display().to_string(), Command::new("bash"));
    let own = manifest.variables.iter().map(|(name, value)| (name, value.replace(&manifest.prefix, &prefix)));
    bash.args(["-c", ACTIVATE]).env_clear().envs(own).env("CONDA_PREFIX", &prefix).env("PYTHONNOUSERSITE", "1");
    let ran = bash.env("PATH", format!("{prefix}/bin:{DEFAULT_PATH}")).stdin(Stdio::null()).output()?;
    if !ran.status.success() {
        return Err(io::Error::other(format!(
            "an activation script has failed: {}",
            String::from_utf8_lossy(&ran.stderr)
        )));
    }
    let printed = String::from_utf8_lossy(&ran.stdout).replace(&format!(":{DEFAULT_PATH}"), "");
    let pairs = printed.split('\0').filter_map(|pair| pair.split_once('='));
    let set = pairs.filter(|(name, _)| !["PWD", "OLDPWD", "SHLVL", "_"].contains(name));
    Ok(set.map(|(name, value)| (name.into(), value.into())).collect())
}
