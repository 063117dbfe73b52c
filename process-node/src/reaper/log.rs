//! One output stream of one attempt, on its way from a pipe to a file.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use apollo_shared::ids::AttemptId;
use apollo_shared::resources::Bytes;
use apollo_shared::rpc::LogStream;

/// Past the cap, the end is still kept: that is where errors are.
const TAIL: usize = 64 << 10;

pub(crate) fn log_path(logs: &Path, attempt: AttemptId, stream: LogStream) -> PathBuf {
    let extension = if stream == LogStream::Stdout { "out" } else { "err" };
    logs.join(format!("{}/{}-{}.{extension}", attempt.job, attempt.epoch, attempt.serial))
}

/// The file is made at the first byte, so a silent task costs the disk nothing.
#[derive(Default)]
pub(super) struct Log {
    file: Option<File>,
    pub seen: Bytes,
    kept: Bytes,
    tail: Vec<u8>,
    failed: bool,
}

impl Log {
    pub fn append(&mut self, bytes: &[u8], cap: Bytes, path: impl FnOnce() -> PathBuf) {
        self.seen += Bytes(bytes.len() as u64);
        let (head, rest) = bytes.split_at(bytes.len().min((cap - self.kept).0.try_into().unwrap_or(usize::MAX)));
        if !self.failed {
            let written = match &mut self.file {
                Some(file) => file.write_all(head),
                None => create(&path()).and_then(|file| self.file.insert(file).write_all(head)),
            };
            if let Err(error) = written {
                eprintln!("apollo: cannot write a task's log: {error}");
                self.failed = true;
            }
            self.kept += Bytes(head.len() as u64);
        }
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(TAIL).min(self.tail.len()));
        self.tail.extend(&rest[rest.len().saturating_sub(TAIL)..]);
    }

    /// True if anything was left out.
    pub fn finish(&mut self, cap: Bytes) -> bool {
        let left_out = (self.seen - self.kept).0.saturating_sub(self.tail.len() as u64);
        if let Some(file) = self.file.as_mut().filter(|_| !self.failed) {
            let marker = match left_out {
                0 => String::new(),
                _ => format!(
                    "\n[apollo: log truncated at its cap of {cap}; {left_out} bytes left out, the last {TAIL} follow]\n"
                ),
            };
            self.failed = file.write_all(marker.as_bytes()).and_then(|()| file.write_all(&self.tail)).is_err();
        }
        left_out > 0 || self.failed
    }
}

fn create(path: &Path) -> io::Result<File> {
    let open = || File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    open().or_else(|_| {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        open()
    })
}
