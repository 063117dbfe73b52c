//! Builds a copy of a task's sandbox outside any daemon, and a shell with the task's variables, for `apollo shell`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use apollo_shared::model::files::Blob;
use apollo_shared::stored::record::HostProfile;
use apollo_shared::wire::peer::message::{Dispatch, Work};

use super::checkpoint;
use super::command;
use super::environment::Environment;
use super::sandbox::USUAL_UMASK;
use super::software::{Installed, Mounts};
use crate::store::tree::{Tree, remove_tree};
use apollo_shared::model::program::SoftwareKind;

/// It removes its directory when it is dropped.
pub struct SandboxCopy {
    root: PathBuf,
    tree: Tree,
    software: Option<Installed>,
}

impl Drop for SandboxCopy {
    fn drop(&mut self) {
        remove_tree(&self.root);
    }
}

impl SandboxCopy {
    /// `root` must be a new, empty directory.
    pub fn new(root: PathBuf, work: &Work) -> io::Result<Self> {
        let paths = work.inputs.iter().map(|input| input.path.as_str());
        let mut copy = Self {
            tree: Tree::new(root.join("sandbox"), paths, work.umask.unwrap_or(USUAL_UMASK)),
            root,
            software: None,
        };
        copy.tree.make_dir(&copy.tree.locate("."))?;
        let outputs = work.outputs.iter().filter(|_| !work.keeps_undeclared);
        let folders = outputs
            .map(|output| Path::new(&output.path).ancestors().nth((!output.directory).into()).unwrap_or(".".as_ref()));
        for folder in folders.chain(work.folders.iter().map(Path::new)) {
            copy.tree.make_dir(&copy.tree.locate(folder))?;
        }
        Ok(copy)
    }

    /// A later file replaces an earlier one.
    pub fn put(&mut self, path: &str, blob: Blob, bytes: File) -> io::Result<()> {
        let path = self.tree.locate(path);
        match blob.is_archive() {
            true => self.tree.unpack(&path, bytes, blob, |_| true, |_, _| {}),
            false => self.tree.write_file(&path, bytes, blob.mode, blob.modified).map(drop),
        }
    }

    pub fn put_software(&mut self, kind: SoftwareKind, bytes: File) -> io::Result<()> {
        Installed::install(kind, bytes, &self.root.join("software")).map(|installed| self.software = Some(installed))
    }

    pub fn put_checkpoint(&mut self, blob: Blob, bytes: File) -> io::Result<()> {
        let dir = checkpoint::dir_of(&self.root.join("task"));
        Tree::existing(dir.clone(), dir.clone()).unpack(&dir, bytes, blob, |_| true, |_, _| {})
    }

    /// A bash that runs `script`, or else is interactive. It starts in the copy, or where a task that ran in place did.
    /// `$APOLLO_SCRIPT` there is a program that runs the task's command.
    pub fn shell(&mut self, dispatch: &Dispatch, host: &HostProfile, script: Option<&str>) -> io::Result<Command> {
        self.tree.finish()?;
        let (work, stem) = (&dispatch.work, self.root.join("task"));
        let dir = work.in_place.as_deref().map_or(self.tree.dir(), Path::new);
        let own = work.environment.as_ref().map(|all| Environment::of(all.iter().cloned())).unwrap_or_default();
        let software = self.software.as_ref();
        let command::Command { mut launch, files } = command::build(dispatch, &[], host, (dir, &stem), own, software);
        files.into_iter().try_for_each(|(path, contents)| fs::write(path, contents))?;
        if work.has_checkpoint {
            fs::create_dir_all(checkpoint::dir_of(&stem))?;
        }

        let has_bash = software.is_none_or(|software| software.has_bash);
        let (again, mut text) = (
            self.root.join("run"),
            format!("#!{}\ncd --", if has_bash { "/usr/bin/env bash" } else { "/bin/sh" }).into_bytes(),
        );
        command::quote(dir.as_os_str(), &mut text);
        text.extend(b" && exec");
        launch.argv.iter().for_each(|argument| command::quote(argument, &mut text));
        fs::write(&again, text).and_then(|()| fs::set_permissions(&again, fs::Permissions::from_mode(0o700)))?;

        let (start, mut text) = (self.root.join("start"), Vec::new());
        if script.is_none() && has_bash {
            text.extend(b"[ -f ~/.bashrc ] && source ~/.bashrc\nPS1='(task) \\W\\$ '\n");
            // The user's own file may have put other programs first.
            text.extend(software.map_or("", |_| "PATH=$APOLLO_PATH\n").bytes());
        }
        text.extend(work.umask.map(|umask| format!("umask {umask:o}\n")).unwrap_or_default().bytes());
        text.extend(if has_bash {
            command::prelude(work)
        } else {
            work.program.setup.clone().unwrap_or_default().into()
        });
        fs::write(&start, text)?;
        let (name, start) = (if has_bash { "bash" } else { "sh" }, start.as_os_str());
        let words: &[&OsStr] = match script {
            Some(script) => {
                &["-c".as_ref(), r#". "$1"; eval "set --; $2""#.as_ref(), name.as_ref(), start, script.as_ref()]
            }
            None if has_bash => &["--rcfile".as_ref(), start, "-i".as_ref()],
            None => &["-c".as_ref(), r#". "$1"; exec sh -i"#.as_ref(), name.as_ref(), start],
        };
        launch.argv = [name.as_ref()].iter().chain(words).map(Into::into).collect();
        if let Some(software) = software {
            fs::create_dir(Mounts::scratch_of(&stem))?;
            let mut mounts = Mounts::of(work, &[], &stem, dir, Vec::new());
            mounts.writable.push(self.root.clone());
            software.enter(&mut launch, || mounts)?;
            let path = launch.env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
            launch.env.extend(path.map(|path| ("APOLLO_PATH".into(), path)));
        }
        let mut shell = Command::new(&launch.argv[0]);
        launch.unset.iter().for_each(|name| _ = shell.env_remove(name));
        shell.args(&launch.argv[1..]).envs(launch.env).env("APOLLO_SCRIPT", again).current_dir(dir);
        Ok(shell)
    }
}
