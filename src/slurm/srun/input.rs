//! The standard input of a step's tasks.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::launch::{complain, in_background};
use crate::output::status;
use crate::slurm::compile::Input;

const CHUNK: usize = 64 << 10;
/// A task that has read this many bytes more than another waits for it.
const LONGEST_SPOOL: u64 = 1 << 30;
/// After a task has waited this long for another, `srun` says why.
const STALL: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
const BACKGROUND_GAP: Duration = Duration::from_millis(100);

/// Opens one stdin for each task. If they cannot each read the source by themselves, it also returns a [`Broadcast`] to run.
pub(super) fn open(input: &Input, tasks: u32) -> Result<(Vec<OwnedFd>, Option<Broadcast>)> {
    let own = || io::stdin().as_fd().try_clone_to_owned().map(File::from).context("cannot read the standard input");
    let only = |reader| {
        let open = |rank| Ok(if Some(rank) == reader { own()? } else { File::open("/dev/null")? }.into());
        Ok(((0..tasks).map(open).collect::<Result<_>>()?, None))
    };
    match input {
        Input::None => only(None),
        Input::Task(reader) => only(Some(*reader)),
        Input::All => for_all(own()?, tasks).context("cannot pass on the standard input"),
        Input::File(path) => File::open(path)
            .and_then(|file| for_all(file, tasks))
            .with_context(|| format!("--input: cannot read {path}")),
    }
}

fn for_all(mut source: File, tasks: u32) -> io::Result<(Vec<OwnedFd>, Option<Broadcast>)> {
    let meta = source.metadata()?;
    let is_null =
        std::fs::metadata("/dev/null").is_ok_and(|null| (null.mode(), null.rdev()) == (meta.mode(), meta.rdev()));
    if tasks == 1 || is_null {
        return Ok(((0..tasks).map(|_| source.try_clone().map(OwnedFd::from)).collect::<io::Result<_>>()?, None));
    }
    if meta.is_file() {
        // The first task has the file itself, so a script that reads on from it misses only what that task has read.
        let start = source.stream_position()?;
        let reopen = |_| {
            let mut file = File::open(format!("/proc/self/fd/{}", source.as_raw_fd()))?;
            file.seek(SeekFrom::Start(start)).map(|_| OwnedFd::from(file))
        };
        let others = (1..tasks).map(reopen).collect::<io::Result<Vec<_>>>()?;
        return Ok(([source.into()].into_iter().chain(others).collect(), None));
    }
    let (mut streams, mut readers) = (Vec::new(), Vec::new());
    for _ in 0..tasks {
        let (outlet, pipe) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        streams.push(outlet.into());
        readers.push(Reader { pipe, sent: 0 });
    }
    Ok((streams, Some(Broadcast { source: Some(source), spool: tempfile::tempfile()?, spooled: 0, readers })))
}

struct Reader {
    pipe: PipeWriter,
    /// How many bytes of the spool this task has been sent.
    sent: u64,
}

/// Copies a stream to every task. What some have yet to read is kept in a file, so one that never reads holds up
/// no other until [`LONGEST_SPOOL`] is reached.
pub(super) struct Broadcast {
    /// The input. `None` once it has ended.
    source: Option<File>,
    spool: File,
    spooled: u64,
    readers: Vec<Reader>,
}

impl Broadcast {
    pub fn start(mut self) -> io::Result<()> {
        in_background(move || {
            // Tasks must not take a part of their input for the whole.
            if let Err(error) = self.run() {
                complain("srun", &anyhow!(error).context("cannot pass on the standard input"));
                std::process::exit(status::FAILED.into());
            }
        })
    }

    /// Returns when every task has been sent all, or has closed its input. After an error the pipes are still open.
    fn run(&mut self) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        while !self.readers.is_empty() {
            if self.readers.iter().all(|reader| reader.sent == self.spooled) {
                self.readers.iter_mut().for_each(|reader| reader.sent = 0);
                self.spooled = 0;
            }
            let ready = self.wait()?;
            if let Some(source) = self.source.as_mut().filter(|_| ready.get(self.readers.len()) == Some(&true)) {
                match source.read(&mut buffer) {
                    Ok(0) => self.source = None,
                    Ok(read) => {
                        self.spool.write_all_at(&buffer[..read], self.spooled)?;
                        self.spooled += read as u64;
                    }
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                    // The step is in the background, so what is typed is not for it.
                    Err(error) if error.raw_os_error() == Some(libc::EIO) && source.is_terminal() => {
                        std::thread::sleep(BACKGROUND_GAP)
                    }
                    Err(error) => return Err(error),
                }
            }
            for (index, &is_ready) in ready[..self.readers.len()].iter().enumerate().rev() {
                let is_open = !is_ready || self.feed(index, &mut buffer)?;
                if !is_open || (self.source.is_none() && self.readers[index].sent == self.spooled) {
                    self.readers.swap_remove(index);
                }
            }
        }
        Ok(())
    }

    /// Whether each reader is ready, and last whether the source is, if more of it is wanted.
    fn wait(&self) -> io::Result<Vec<bool>> {
        let is_behind = |reader: &Reader| reader.sent < self.spooled;
        let wish = |reader| if is_behind(reader) { PollFlags::OUT } else { PollFlags::empty() };
        let mut fds = Vec::from_iter(self.readers.iter().map(|reader| PollFd::new(&reader.pipe, wish(reader))));
        let (is_full, wants_more) = (self.spooled >= LONGEST_SPOOL, !self.readers.iter().all(is_behind));
        if let Some(source) = self.source.as_ref().filter(|_| wants_more && !is_full) {
            fds.push(PollFd::new(source, PollFlags::IN));
        }
        if wants_more && is_full && rustix::io::retry_on_intr(|| poll(&mut fds, Some(&STALL)))? == 0 {
            eprintln!(
                "srun: waiting for a task that is 1G behind with its standard input; if only one task reads it, give --input=0"
            );
        }
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
    }

    /// False if the task has closed its input.
    fn feed(&mut self, index: usize, buffer: &mut [u8]) -> io::Result<bool> {
        let reader = &mut self.readers[index];
        let chunk = &mut buffer[..CHUNK.min((self.spooled - reader.sent) as usize)];
        // With nothing to send, a pipe is ready only when its other end is gone.
        if chunk.is_empty() {
            return Ok(false);
        }
        self.spool.read_exact_at(chunk, reader.sent)?;
        match reader.pipe.write(chunk) {
            Ok(written) => reader.sent += written as u64,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(_) => return Ok(false),
        }
        Ok(true)
    }
}
