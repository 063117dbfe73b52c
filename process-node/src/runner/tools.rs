//! A folder of commands that run Apollo's own program, for an attempt that needs it. They work in an image too.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::DEFAULT_PATH;
use super::command::quote;
use super::reaper::protocol::Launch;

/// The hidden subcommands that the binary must have.
pub const AGENT: &str = "__gang-agent";
pub const GATHER: &str = "__gather";
pub const MPIRUN: &str = "__mpirun";
pub const RSH: &str = "__rsh";
pub const SRUN: &str = "__srun";
pub const TERMINAL: &str = "__terminal";

pub(super) struct Tools {
    pub dir: PathBuf,
    /// The words that start the program.
    program: Vec<OsString>,
    /// The host's files that an image must have for that, each with its path there.
    pub mounts: Vec<(PathBuf, PathBuf)>,
}

/// The shared libraries that this process has loaded, with their loader.
fn libraries() -> io::Result<Vec<PathBuf>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let paths =
        maps.lines().filter(|line| line.contains(" r-xp ")).filter_map(|line| line.find('/').map(|at| &line[at..]));
    let is_library = |path: &&str| path.rsplit('/').next().is_some_and(|name| name.contains(".so"));
    Ok(paths.filter(is_library).map(|path| path.trim_end_matches(" (deleted)").into()).collect())
}

impl Tools {
    pub fn dir_of(stem: &Path) -> PathBuf {
        stem.with_extension("bin")
    }

    pub fn make(stem: &Path, is_for_image: bool) -> io::Result<Self> {
        // After an upgrade the new binary is at this path, though no daemon has been started from it yet.
        let own = PathBuf::from(std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)"));
        own.metadata().map_err(|error| io::Error::other(format!("its daemon's program {}: {error}", own.display())))?;
        let mut tools = Self { dir: Self::dir_of(stem), program: vec![own.clone().into()], mounts: Vec::new() };
        DirBuilder::new().mode(0o700).create(&tools.dir)?;
        if is_for_image {
            let folder = tools.dir.join("host");
            fs::create_dir(&folder)?;
            let inside = |path: PathBuf| (path.clone(), folder.join(path.file_name().unwrap_or_default()));
            tools.mounts = libraries()?.into_iter().map(inside).chain([(own, folder.join("apollo"))]).collect();
            tools.mounts.iter().try_for_each(|(_, inside)| File::create(inside).map(drop))?;
            let is_loader =
                |path: &&PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"));
            let loader = tools.mounts.iter().map(|mount| &mount.1).find(is_loader);
            let loading =
                loader.into_iter().flat_map(|loader| [loader.into(), "--library-path".into(), folder.clone().into()]);
            tools.program = loading.chain([folder.join("apollo").into()]).collect();
        }
        tools.add("apollo", &[])?;
        Ok(tools)
    }

    /// Adds a command that gives the program these words before its own.
    pub fn add(&self, name: &str, words: &[&str]) -> io::Result<()> {
        let mut script = b"#!/bin/sh\nexec".to_vec();
        self.program
            .iter()
            .map(OsString::as_os_str)
            .chain(words.iter().map(OsStr::new))
            .for_each(|it| quote(it, &mut script));
        script.extend(b" \"$@\"\n");
        File::options().write(true).create_new(true).mode(0o700).open(self.dir.join(name))?.write_all(&script)
    }

    /// Has a hidden subcommand start in the launch's place, with that for its arguments.
    pub fn wrap(&self, launch: &mut Launch, subcommand: &str) {
        launch.argv.splice(..0, self.program.iter().cloned().chain([subcommand.into()]));
    }

    pub fn put_on_path(&self, launch: &mut Launch) {
        let own = launch.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
        let mut path = self.dir.clone().into_os_string();
        path.extend([":".into(), own.or_else(|| std::env::var_os("PATH")).unwrap_or(DEFAULT_PATH.into())]);
        launch.env.push(("PATH".into(), path));
    }
}
