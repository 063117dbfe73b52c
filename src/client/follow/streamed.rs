//! The output of a single command, as it is written.
//!
//! If Apollo has to start the command again, stdout must still end up with the output of one attempt. Most commands
//! write the same again, so only what is new is printed. Otherwise a file is rewound, and a pipe makes `run` fail.

use std::collections::HashSet;
use std::io::{self, IsTerminal};

use anyhow::{Context, Result, anyhow, bail};
use apollo_shared::model::ids::{AttemptId, TaskId};
use apollo_shared::stored::record::{AttemptRecord, Ending, TaskRecord};
use apollo_shared::stored::spec::Step;
use apollo_shared::wire::client::streams::LogStream;
use rustix::fs::{FileType, OFlags, SeekFrom};

use crate::client::logs::{self, Reader};
use crate::client::{Client, Site};
use crate::output::{self, describe};

#[derive(Default)]
pub(super) struct Streamed {
    seen: HashSet<AttemptId>,
    /// The attempt that was printed last.
    last: Option<AttemptId>,
    /// The `last` attempt had not reported its end when it was printed, so it may have written more.
    was_running: bool,
    stdout: Printed,
    /// How much of the `last` attempt's stderr has been printed.
    stderr_read: u64,
    /// Why the output of the `last` attempt is not whole, if it is not.
    missing: Option<anyhow::Error>,
}

impl Streamed {
    pub async fn on_task(&mut self, site: &Site, step: &Step, record: &TaskRecord) -> Result<()> {
        for (position, attempt) in record.attempts.iter().enumerate() {
            if self.seen.contains(&attempt.id) {
                continue;
            }
            let before = record.attempts.iter().enumerate().find(|(_, before)| Some(before.id) == self.last);
            if let Some((index, before)) = before {
                // While the earlier attempt runs, or if it has succeeded, this one is a duplicate and is not printed.
                let Some(ending) = before.ending.as_ref().filter(|ending| !ending.is_success()) else { break };
                let cause = describe::cause(ending, before.usage, step);
                output::note(format_args!("Starting again, after attempt {}: {}", index + 1, output::safe(&cause)));
                // The output of a command that failed by itself stays on stdout, as it would in a shell's retry loop.
                // So does that of a command which goes on from its checkpoint, and will not print it again.
                if !is_cut_short(ending) || step.checkpoint || is_for_people() {
                    self.stdout.begin_anew();
                }
            }
            self.seen.insert(attempt.id);
            let has_lost = attempt.ending == Some(Ending::Superseded) && record.deciding_number() != Some(position + 1);
            if !has_lost {
                (self.last, self.stderr_read) = (Some(attempt.id), 0);
                self.was_running = matches!(attempt.ending, None | Some(Ending::Lost));
                self.missing = match Box::pin(self.print(site, record.task, attempt)).await {
                    Err(error) if output::is_unwritten(&error) => return Err(error),
                    printed => printed.err(),
                };
            }
        }
        Ok(())
    }

    async fn print(&mut self, site: &Site, task: TaskId, attempt: &AttemptRecord) -> Result<()> {
        let stderr = async {
            if !logs::is_known_empty(attempt, LogStream::Stderr) {
                let mut client = Client::beside(site).await?;
                let mut reader = Reader::new(&mut client, attempt, LogStream::Stderr, None, Some(task));
                let mut read = 0;
                while let Some(data) = reader.next().await? {
                    let repeated = self.stderr_read.saturating_sub(read).min(data.len() as u64);
                    logs::emit(LogStream::Stderr, &data[repeated as usize..])?;
                    read += data.len() as u64;
                    self.stderr_read = self.stderr_read.max(read);
                }
            }
            anyhow::Ok(())
        };
        tokio::try_join!(self.stdout.copy(site, task, attempt), stderr).map(drop)
    }

    /// Fails unless stdout has all that the task's deciding attempt wrote there, and nothing of an attempt that was cut
    /// short.
    pub async fn finish(&mut self, site: &Site, record: &TaskRecord) -> Result<()> {
        let Some(attempt) = record.deciding() else { return Ok(()) };
        // An attempt that was given up for lost may have come back since, and counted after all.
        let counts = attempt.ending.as_ref().is_some_and(|ending| !is_cut_short(ending));
        let is_other = self.last.is_some_and(|last| last != attempt.id);
        let is_short =
            self.missing.is_some() || [self.stdout.read, self.stderr_read] != attempt.usage.logged.map(|size| size.0);
        if counts && (is_other || (self.was_running && is_short)) {
            if is_other {
                output::note("An earlier attempt came back, and is the one that counts.");
                (self.last, self.stderr_read) = (Some(attempt.id), 0);
            }
            self.missing = Box::pin(self.print(site, record.task, attempt)).await.err();
        }
        if self.last != Some(attempt.id) {
            return Ok(());
        }
        let logs = format!("`apollo logs {}`", attempt.id.job);
        if let Some(error) = self.missing.take() {
            return Err(anyhow!("{error:#}")).context(format!("the output is not whole ({logs} tries again)"));
        }
        if attempt.ending.as_ref().is_none_or(is_cut_short) {
            return Ok(());
        }
        if self.stdout.read < self.stdout.length {
            self.stdout.take_back()?;
            Box::pin(self.stdout.copy(site, record.task, attempt)).await?;
        }
        if self.stdout.is_mixed {
            bail!(
                "stdout begins with the output of an attempt that was cut short, and the next one wrote something else; \
                 {logs} has the last attempt's alone"
            );
        }
        logs::check_length(attempt, LogStream::Stdout, self.stdout.read).context("the output is not whole")
    }
}

/// Whether the attempt was ended, or its result thrown away, by something other than its own command.
fn is_cut_short(ending: &Ending) -> bool {
    matches!(
        ending,
        Ending::Lost
            | Ending::Evicted
            | Ending::Requeued
            | Ending::Vanished
            | Ending::Superseded
            | Ending::Preempted
            | Ending::Cancelled
            | Ending::Broken(_)
            | Ending::OutOfMemory(_)
    )
}

/// Whether stdout is a terminal or goes where stderr does. It is then a log for people, in which each attempt is announced.
fn is_for_people() -> bool {
    let [out, err] = [rustix::stdio::stdout(), rustix::stdio::stderr()]
        .map(|stream| rustix::fs::fstat(stream).map(|stat| (stat.st_dev, stat.st_ino)));
    io::stdout().is_terminal() || out == err
}

/// What has gone to stdout.
#[derive(Default)]
struct Printed {
    length: u64,
    hasher: blake3::Hasher,
    /// The offset in stdout at which the printed bytes begin, if stdout is a file that can be rewound.
    start: Option<u64>,
    /// How much of the last attempt's stdout has been read.
    read: u64,
    /// Something was printed that should not have been, and could not be taken back.
    is_mixed: bool,
}

impl Printed {
    async fn copy(&mut self, site: &Site, task: TaskId, attempt: &AttemptRecord) -> Result<()> {
        while !self.extend(site, task, attempt).await? {
            self.take_back()?;
        }
        Ok(())
    }

    /// Prints what the attempt writes beyond what has been printed. False if it does not begin with the same bytes.
    async fn extend(&mut self, site: &Site, task: TaskId, attempt: &AttemptRecord) -> Result<bool> {
        self.read = 0;
        if logs::is_known_empty(attempt, LogStream::Stdout) {
            return Ok(true);
        }
        let (mut client, mut repeat) = (Client::beside(site).await?, blake3::Hasher::new());
        let mut reader = Reader::new(&mut client, attempt, LogStream::Stdout, None, Some(task));
        while let Some(data) = reader.next().await? {
            let (repeated, new) = data.split_at((self.length - self.read).min(data.len() as u64) as usize);
            self.read += data.len() as u64;
            repeat.update(repeated);
            if !repeated.is_empty() && self.read >= self.length && repeat.finalize() != self.hasher.finalize() {
                return Ok(false);
            }
            if self.length == 0 {
                self.start = end_of_file();
            }
            logs::emit(LogStream::Stdout, new)?;
            self.hasher.update(new);
            self.length += new.len() as u64;
        }
        Ok(true)
    }

    fn begin_anew(&mut self) {
        *self = Self { is_mixed: self.is_mixed, ..Self::default() };
    }

    fn take_back(&mut self) -> io::Result<()> {
        // If the file has another length than we wrote, someone else has written to it too, and it must not be cut.
        match self.start.filter(|start| end_of_file() == Some(start + self.length)) {
            Some(start) => {
                let out = rustix::stdio::stdout();
                let rewound =
                    rustix::fs::ftruncate(out, start).and_then(|()| rustix::fs::seek(out, SeekFrom::Start(start)));
                rewound.map_err(|error| output::stdout().failure(error.into()))?;
            }
            None => self.is_mixed = true,
        }
        self.begin_anew();
        Ok(())
    }
}

/// Stdout's position, if that is the end of a regular file which is not open for appending.
fn end_of_file() -> Option<u64> {
    let out = rustix::stdio::stdout();
    let (stat, flags) = (rustix::fs::fstat(out).ok()?, rustix::fs::fcntl_getfl(out).ok()?);
    let is_own = FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile && !flags.contains(OFlags::APPEND);
    rustix::fs::tell(out).ok().filter(|&position| is_own && position == stat.st_size as u64)
}
