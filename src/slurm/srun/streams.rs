//! The standard output and error of a step's tasks: files of their own, and labels on their lines.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_shared::stored::launch::{expand, slurm_names};

use crate::launch::{Process, in_background};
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

    /// `place` is the task's rank, and its host's number in the step and name.
    pub fn connect(&mut self, step: &JobStep, place: (u32, usize, &str), process: &mut Process) -> Result<()> {
        let patterns = [step.output.as_ref(), step.error.as_ref().or(step.output.as_ref())];
        for (stream, pattern) in process.streams[1..].iter_mut().zip(patterns) {
            if let Some(pattern) = pattern {
                *stream = self.open(step, place, pattern)?.into();
            } else if step.has_terminal && place.0 > 0 {
                *stream = File::create("/dev/null")?.into();
            }
            if step.has_labels {
                let label = format!("{:>1$}: ", place.0, (step.tasks - 1).to_string().len());
                *stream = self.label(label, stream.try_clone()?.into())?;
            }
        }
        Ok(())
    }

    fn open(&mut self, step: &JobStep, (rank, node, host): (u32, usize, &str), pattern: &str) -> Result<File> {
        let variable = |name: &str| std::env::var(format!("SLURM_{name}")).ok();
        let name = expand(pattern, |letter| match letter {
            'j' => variable("JOB_ID"),
            'J' => variable("JOB_ID").map(|job| format!("{job}.{}", std::process::id())),
            's' => Some(std::process::id().to_string()),
            'A' => variable("ARRAY_JOB_ID").or(variable("JOB_ID")),
            'a' => variable("ARRAY_TASK_ID").or(Some(slurm_names::NO_INDEX.into())),
            'r' => variable("RESTART_COUNT").or(Some("0".into())),
            't' => Some(rank.to_string()),
            'n' => Some(node.to_string()),
            'x' => variable("JOB_NAME"),
            'u' => variable("JOB_USER"),
            'N' => Some(host.into()),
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
        in_background(move || {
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
