//! The standard output and error of a step's tasks: files of their own, and labels on their lines.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_shared::stored::launch::{expand, slurm_names};

use crate::slurm::compile::JobStep;

/// A longer line is passed on in pieces, each with a label.
const LONGEST_LINE: u64 = 1 << 20;
/// What a task has left running may hold its pipes open for ever.
const DRAINING_TIME: Duration = Duration::from_secs(10);

pub(super) struct Outputs {
    /// The files that have been emptied. Several tasks may write to one.
    begun: HashSet<PathBuf>,
    /// Each thread that labels lines has a clone of the sender, and drops it at its end.
    labellers: (mpsc::Sender<()>, mpsc::Receiver<()>),
}

impl Outputs {
    pub fn new() -> Self {
        Self { begun: HashSet::new(), labellers: mpsc::channel() }
    }

    pub fn connect(&mut self, step: &JobStep, rank: u32, command: &mut Command) -> Result<()> {
        let patterns = [step.output.as_ref(), step.error.as_ref().or(step.output.as_ref())];
        for (is_error, pattern) in [false, true].into_iter().zip(patterns) {
            let mut target: OwnedFd = match pattern {
                Some(pattern) => self.open(step, rank, pattern)?.into(),
                None if !step.has_labels => continue,
                None if is_error => io::stderr().as_fd().try_clone_to_owned()?,
                None => io::stdout().as_fd().try_clone_to_owned()?,
            };
            if step.has_labels {
                target = self.label(format!("{rank:>0$}: ", (step.tasks - 1).to_string().len()), target.into())?;
            }
            if is_error {
                command.stderr(target)
            } else {
                command.stdout(target)
            };
        }
        Ok(())
    }

    fn open(&mut self, step: &JobStep, rank: u32, pattern: &str) -> Result<File> {
        let variable = |name: &str| std::env::var(format!("SLURM_{name}")).ok();
        let name = expand(pattern, |letter| match letter {
            'j' => variable("JOB_ID"),
            'J' => variable("JOB_ID").map(|job| format!("{job}.{}", std::process::id())),
            's' => Some(std::process::id().to_string()),
            'A' => variable("ARRAY_JOB_ID").or(variable("JOB_ID")),
            'a' => variable("ARRAY_TASK_ID").or(Some(slurm_names::NO_INDEX.into())),
            'r' => variable("RESTART_COUNT").or(Some("0".into())),
            't' => Some(rank.to_string()),
            'n' => Some("0".into()),
            'x' => variable("JOB_NAME"),
            'u' => variable("JOB_USER"),
            'N' => variable("JOB_NODELIST"),
            _ => None,
        });
        let path = Path::new(step.dir.as_deref().unwrap_or(".")).join(name);
        let empties = self.begun.insert(path.clone()) && !step.appends && variable("RESTART_COUNT").is_none();
        let open = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            empties.then(|| File::create(&path)).transpose()?;
            File::options().create(true).append(true).open(&path)
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Gives a pipe whose lines go to `target`, each after `label`.
    fn label(&self, label: String, mut target: File) -> io::Result<OwnedFd> {
        let ((outlet, inlet), alive) = (io::pipe()?, self.labellers.0.clone());
        std::thread::Builder::new().spawn(move || {
            // Signals are for the main thread, which reads them from a descriptor.
            // SAFETY: the set is initialised before its use.
            unsafe {
                let mut all = std::mem::MaybeUninit::zeroed();
                libc::sigfillset(all.as_mut_ptr());
                libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
            }
            let (_alive, mut lines, mut line) = (alive, BufReader::new(outlet), label.clone().into_bytes());
            while (&mut lines).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|read| read > 0) {
                line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
                if target.write_all(&line).is_err() {
                    break;
                }
                line.truncate(label.len());
            }
        })?;
        Ok(inlet.into())
    }

    /// Waits until the lines that the tasks have written are passed on.
    pub fn finish(self) {
        let (own, others) = self.labellers;
        drop(own);
        let _ = others.recv_timeout(DRAINING_TIME);
    }
}
