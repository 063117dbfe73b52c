//! One output stream of one attempt, on its way from a pipe to a file.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::record::Ending;
use apollo_shared::wire::client::streams::LogStream;

/// This much of the end of a stream is kept even past the cap, because that is where errors are.
const TAIL: usize = 64 << 10;
const ROTATED_AT: Bytes = Bytes::mib(8);

pub(crate) fn log_path(logs: &Path, attempt: AttemptId, stream: LogStream) -> PathBuf {
    let extension = if stream == LogStream::Stdout { "out" } else { "err" };
    logs.join(format!("{}/{}-{}.{extension}", attempt.job, attempt.epoch, attempt.serial))
}

/// Where the part of a rotated log is that came before the file `log`.
pub(crate) fn older(log: &Path) -> PathBuf {
    log.with_added_extension("older")
}

/// How much of a stream may be kept.
#[derive(Clone, Copy)]
pub(crate) enum Bound {
    /// For stderr: output past this size is left out.
    Cap(Bytes),
    /// For stdout, which is data and must not be cut: the attempt fails past this size.
    Budget(Bytes),
    /// For a replica: a file of [`ROTATED_AT`] becomes the [`older`] one, in place of the last.
    Rotate,
}

/// The log's file is created at the first byte, so a silent task costs no disk work.
#[derive(Default)]
pub(crate) struct Log {
    file: Option<File>,
    pub seen: Bytes,
    pub kept: Bytes,
    tail: Vec<u8>,
    /// The part of `kept` that is in the older file.
    rotated: Bytes,
    /// Why the attempt must fail, if its output could not be kept.
    pub fault: Option<Ending>,
}

impl Log {
    pub fn append(&mut self, bytes: &[u8], bound: Bound, path: impl Fn() -> PathBuf) {
        self.seen += Bytes(bytes.len() as u64);
        let room = match bound {
            _ if self.fault.is_some() => return,
            Bound::Cap(cap) => (cap - self.kept).0.try_into().unwrap_or(usize::MAX),
            Bound::Rotate => {
                if self.kept - self.rotated >= ROTATED_AT && std::fs::rename(path(), older(&path())).is_ok() {
                    self.rotated = self.kept - self.rotated;
                    (self.kept, self.file) = (self.rotated, None);
                }
                bytes.len()
            }
            Bound::Budget(budget) if self.seen <= budget => bytes.len(),
            Bound::Budget(budget) => {
                let reason = format!("its stdout passed the host's disk budget of {budget}; see `apollo up --disk`");
                return self.give_up(Ending::BadOutputs(reason));
            }
        };
        let (head, rest) = bytes.split_at(bytes.len().min(room));
        let written = match &mut self.file {
            Some(file) => file.write_all(head),
            None => create(&path()).and_then(|file| self.file.insert(file).write_all(head)),
        };
        if let Err(error) = written {
            let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            let cause = if is_full { "the host's disk is full" } else { "the host cannot keep its output" };
            return self.give_up(Ending::Broken(format!("{cause}: cannot write {}: {error}", path().display())));
        }
        self.kept += Bytes(head.len() as u64);
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(TAIL).min(self.tail.len()));
        self.tail.extend(&rest[rest.len().saturating_sub(TAIL)..]);
    }

    /// Fails the attempt, and keeps only the start of the log. The rest would keep the disk full, or evict others' results.
    fn give_up(&mut self, why: Ending) {
        (self.fault, self.kept) = (Some(why), self.kept.min(Bytes(TAIL as u64)));
        if let Some(file) = &self.file {
            let marker = b"\n[apollo: log truncated; the host had no room for it, so the attempt failed]\n";
            let _ = file.set_len(self.kept.0).and_then(|()| file.write_all_at(marker, self.kept.0));
        }
    }

    /// Appends the kept end of the stream. Returns true if any output was left out.
    pub fn finish(&mut self, cap: Bytes) -> bool {
        if self.fault.is_some() || self.rotated > Bytes::ZERO {
            return self.fault.is_some() || self.seen > self.kept;
        }
        let Some(file) = &mut self.file else { return false };
        let left_out = (self.seen - self.kept).0.saturating_sub(self.tail.len() as u64);
        let marker = match left_out {
            0 => String::new(),
            _ => format!(
                "\n[apollo: log truncated at its cap of {cap}; {left_out} bytes left out, the last {TAIL} follow]\n"
            ),
        };
        self.kept += Bytes(self.tail.len() as u64);
        file.write_all(marker.as_bytes()).and_then(|()| file.write_all(&self.tail)).is_err() || left_out > 0
    }
}

fn create(path: &Path) -> io::Result<File> {
    let open = || File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    open().or_else(|_| {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        open()
    })
}
