//! Runs one process on another host, and carries its streams and signals.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, anyhow};
use apollo_process_node::runner::gang::fingerprint;
use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};

use super::hosts::{Hosts, Line};
use super::process::Process;
use super::protocol::{CHUNK, FromProcess, Request, Spawn, ToProcess};

const MOST_UNSENT: usize = 64;

/// A process that runs on another host.
pub(super) struct Remote(mpsc::Sender<ToProcess>);

impl Remote {
    /// `on_end` is called on another thread, once all the process's output has been written.
    pub fn start(
        hosts: &Hosts,
        process: Process,
        pmi: Option<UnixStream>,
        on_end: impl FnOnce(Result<ExitStatus>) + Send + 'static,
    ) -> Result<Self> {
        let ((runtime, line), (sender, unsent)) = (hosts.line(process.host)?, mpsc::channel(MOST_UNSENT));
        let dir = std::env::current_dir().context("cannot tell the working directory")?;
        let own = process.variables.map_or_else(
            || BTreeMap::from_iter(std::env::vars_os()),
            |all| all.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        );
        // What the script has not changed, each host has a value of its own for.
        let is_changed = |(name, value): &(OsString, OsString)| line.gang.given.get(name) != Some(&fingerprint(value));
        let spawn = Spawn {
            places: line.gang.places.clone(),
            argv: process.argv,
            dir: process.dir.map_or(dir.clone(), |given| dir.join(given)).into(),
            unset: line.gang.given.keys().filter(|name| !own.contains_key(*name)).cloned().collect(),
            set: own
                .into_iter()
                .filter(is_changed)
                .chain(process.set.into_iter().map(|it| (it.0.into(), it.1)))
                .collect(),
            umask: hosts.umask,
            limits: hosts.limits.clone(),
            has_pmi: pmi.is_some(),
        };
        let (streams, to_process) = (process.streams, sender.clone());
        runtime.spawn(async move { on_end(attend(line, spawn, streams, pmi, to_process, unsent).await) });
        Ok(Self(sender))
    }

    pub fn signal(&self, number: i32, is_for_tree: bool) {
        let _ = self.0.try_send(ToProcess::Signal { number, is_for_tree });
    }
}

/// The next bytes. None are left after an error either.
async fn piece(from: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(CHUNK);
    let _ = from.read_buf(&mut bytes).await;
    bytes
}

async fn attend(
    line: Line,
    spawn: Spawn,
    streams: [OwnedFd; 3],
    pmi: Option<UnixStream>,
    to_process: mpsc::Sender<ToProcess>,
    mut unsent: mpsc::Receiver<ToProcess>,
) -> Result<ExitStatus> {
    let (mut reader, mut writer) = line.ask(&Request::Run(spawn)).await?;
    let ([mut stdin, mut stdout, mut stderr], taken) = (streams.map(|fd| File::from_std(fd.into())), Notify::new());
    let pmi = pmi.map(|socket| socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket)));
    let (from_pmi, mut to_pmi) = pmi.transpose()?.map(tokio::net::UnixStream::into_split).unzip();
    let feeding = async {
        loop {
            let bytes = piece(&mut stdin).await;
            let is_end = bytes.is_empty();
            if to_process.send(ToProcess::Input(bytes.into())).await.is_err() || is_end {
                return;
            }
            taken.notified().await;
        }
    };
    let answering = async {
        let Some(mut socket) = from_pmi else { return };
        while let bytes = piece(&mut socket).await
            && !bytes.is_empty()
        {
            let _ = to_process.send(ToProcess::Pmi(bytes.into())).await;
        }
    };
    let sending = async {
        while let Some(message) = unsent.recv().await
            && writer.send(&message).await.is_ok()
        {}
    };
    let listening = async {
        loop {
            match reader.next().await.context("the host has gone")? {
                FromProcess::Output(is_error, bytes) => {
                    let file = if is_error { &mut stderr } else { &mut stdout };
                    let written = async { file.write_all(&bytes).await.and(file.flush().await) };
                    match written.await {
                        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {
                            return Ok(ExitStatus::from_raw(libc::SIGPIPE));
                        }
                        written => written.context("cannot write its output")?,
                    }
                }
                FromProcess::Pmi(bytes) => {
                    if let Some(socket) = &mut to_pmi {
                        let _ = socket.write_all(&bytes).await;
                    }
                }
                FromProcess::InputTaken => taken.notify_one(),
                FromProcess::Ended(status) => {
                    return status.map(ExitStatus::from_raw).map_err(|reason| anyhow!(reason));
                }
            }
        }
    };
    let others = async {
        tokio::join!(feeding, answering, sending);
        std::future::pending().await
    };
    tokio::select! {
        status = listening => status,
        status = others => status,
    }
}
