//! One process that a launcher is to start.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

pub struct Process {
    /// A position among the task's hosts.
    pub host: usize,
    pub argv: Vec<OsString>,
    pub dir: Option<PathBuf>,
    /// The variables that it has in place of the launcher's, and those that it has besides.
    pub variables: Option<Vec<(String, OsString)>>,
    pub set: Vec<(String, OsString)>,
    pub streams: [OwnedFd; 3],
}

impl Process {
    /// One with the launcher's own streams.
    pub fn new(host: usize, argv: Vec<OsString>) -> io::Result<Self> {
        let [input, output, errors] =
            [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()].map(|fd| fd.try_clone_to_owned());
        Ok(Self { host, argv, dir: None, variables: None, set: Vec::new(), streams: [input?, output?, errors?] })
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.set.push((name.into(), value.to_string().into()));
    }
}
