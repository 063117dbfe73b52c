//! The process that stands for a task on each further host of its gang, and starts what the leader's launchers ask for.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_process_node::runner::gang::{Description, Listing};
use apollo_process_node::runner::reaper::signal_trees;
use apollo_shared::transport::{SecureStream, Tcp};
use rustix::fs::Mode;
use rustix::io::FdFlags;
use rustix::process::{Pid, Signal, kill_process};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixStream};
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tokio::time::timeout;

use super::hosts::{allow_many_files, description, set_limits};
use super::mirror;
use super::protocol::{CHUNK, FromProcess, Reader, Request, Spawn, ToProcess, Writer, halves};
use crate::output;

/// So many connections at a time may have yet to prove that they are the task's, each for so long.
const MOST_STRANGERS: usize = 256;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
/// Once a process has ended, what it has left running is listened to until it has been quiet for this long, or has
/// written so many pieces. A pipe holds fewer.
const QUIET: Duration = Duration::from_millis(50);
const LAST_PIECES: usize = 64;

struct Agent {
    gang: Description,
    /// The sandbox's files as the leader last had them.
    known: Mutex<Listing>,
}

/// Prints its port, and serves until it is stopped.
pub(super) fn serve() -> Result<u8> {
    let gang = description()?.context("an agent is started by its daemon")?;
    let (tcp, ip) = (Tcp::new(&gang.secret)?, gang.hosts.first().context("the gang has no hosts")?.1.ip());
    let known = Mutex::new(gang.sandbox.as_ref().map(|start| start.files.clone()).unwrap_or_default());
    let (agent, strangers) = (Arc::new(Agent { gang, known }), Arc::new(Semaphore::new(MOST_STRANGERS)));
    allow_many_files();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::bind((ip, 0)).await.with_context(|| format!("cannot listen on {ip}"))?;
        output::print(listener.local_addr()?.port())?;
        output::finish_stdout()?;
        loop {
            let place = strangers.clone().acquire_owned().await?;
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(QUIET).await;
                continue;
            };
            let (agent, tcp) = (agent.clone(), tcp.clone());
            tokio::spawn(async move {
                let stream = timeout(HANDSHAKE_TIME, tcp.accept(stream)).await??;
                drop(place);
                agent.answer(stream).await
            });
        }
    })
}

/// `text` with each of `from` replaced by the one of `to` in its position.
fn translate(text: &OsStr, from: &[OsString], to: &[OsString]) -> OsString {
    let (mut rest, mut done) = (text.as_encoded_bytes(), Vec::new());
    while let Some((&first, others)) = rest.split_first() {
        let found = from.iter().zip(to).filter(|(from, _)| !from.is_empty());
        let (bytes, after) = found
            .filter_map(|(from, to)| Some((to.as_encoded_bytes(), rest.strip_prefix(from.as_encoded_bytes())?)))
            .next()
            .unwrap_or((std::slice::from_ref(&first), others));
        done.extend(bytes);
        rest = after;
    }
    OsString::from_vec(done)
}

impl Agent {
    async fn answer(&self, stream: SecureStream) -> Result<()> {
        let (mut reader, mut writer) = halves(stream);
        match reader.next().await? {
            Request::Prepare => {
                let followed = match self.gang.sandbox {
                    Some(_) => {
                        mirror::follow(&self.gang, &mut *self.known.lock().await, &mut reader, &mut writer).await
                    }
                    None => Ok(()),
                };
                let variables = followed.map(|()| Vec::from_iter(std::env::vars_os()));
                writer.send(&variables.map_err(|error| format!("on host `{}`: {error:#}", self.gang.hosts[0].0))).await
            }
            Request::Gather => {
                mirror::report(&self.gang, &mut *self.known.lock().await, &mut reader, &mut writer).await
            }
            Request::Run(spawn) => match self.start(spawn) {
                Ok((child, pmi)) => attend(child, pmi, reader, writer).await,
                Err(error) => {
                    writer.send(&FromProcess::Ended(Err(format!("{error:#}")))).await?;
                    hang_up(reader).await
                }
            },
        }
    }

    fn start(&self, spawn: Spawn) -> Result<(Child, Option<UnixStream>)> {
        let here = |text: &OsString| translate(text, &spawn.places, &self.gang.places);
        let (program, arguments) = spawn.argv.split_first().context("there is no command")?;
        let (mut command, dir) = (Command::new(here(program)), here(&spawn.dir));
        std::fs::metadata(&dir).with_context(|| format!("cannot enter {}", dir.display()))?;
        command.args(arguments.iter().map(here)).current_dir(dir);
        spawn.unset.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(spawn.set.iter().map(|(name, value)| (name, here(value))));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (pmi, theirs) = spawn.has_pmi.then(UnixStream::pair).transpose()?.unzip();
        let theirs = theirs.map(UnixStream::into_std).transpose()?;
        if let Some(socket) = &theirs {
            socket.set_nonblocking(false)?;
            command.env("PMI_FD", socket.as_raw_fd().to_string());
        }
        let (umask, limits) = (Mode::from_bits_truncate(spawn.umask), spawn.limits.clone());
        // SAFETY: these calls are async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                rustix::process::umask(umask);
                set_limits(&limits);
                Ok(theirs.iter().try_for_each(|socket| rustix::io::fcntl_setfd(socket, FdFlags::empty()))?)
            });
        }
        Ok((command.spawn().with_context(|| format!("cannot start {}", program.display()))?, pmi))
    }
}

/// Waits for the launcher to close the connection. Closing it first, with bytes unread, could lose those that were sent last.
async fn hang_up(mut reader: Reader) -> Result<()> {
    while reader.next::<ToProcess>().await.is_ok() {}
    Ok(())
}

/// Passes on what comes from a pipe, until it closes or, once the process has ended, falls quiet.
async fn relay(
    pipe: Option<impl AsyncRead + Unpin + Send + 'static>,
    wrap: impl Fn(ByteBuf) -> FromProcess,
    to: &mpsc::Sender<FromProcess>,
    mut has_ended: watch::Receiver<bool>,
) {
    let (Some(mut pipe), mut buffer, mut last_pieces) = (pipe, vec![0; CHUNK], 0) else { return };
    while last_pieces < LAST_PIECES {
        let quiet = async {
            let _ = has_ended.wait_for(|has_ended| *has_ended).await;
            tokio::time::sleep(QUIET).await
        };
        let read = tokio::select! {
            biased;
            read = pipe.read(&mut buffer) => read,
            () = quiet => break,
        };
        let Ok(length @ 1..) = read else { return };
        let _ = to.send(wrap(buffer[..length].to_vec().into())).await;
        last_pieces += usize::from(*has_ended.borrow());
    }
    // A closed pipe would kill what has been left running.
    tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
}

/// Sees a process to its end. It is killed, with all its descendants, if its launcher goes away.
async fn attend(mut child: Child, pmi: Option<UnixStream>, mut reader: Reader, mut writer: Writer) -> Result<()> {
    let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).context("the process has no id")?;
    let ((to_launcher, mut unsent), (to_stdin, mut input)) = (mpsc::channel(4), mpsc::channel::<ByteBuf>(1));
    let ((from_pmi, mut to_pmi), (ended, has_ended)) = (pmi.map(UnixStream::into_split).unzip(), watch::channel(false));
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let taken = to_launcher.clone();
    tokio::spawn(async move {
        let mut stdin = stdin.ok_or(io::ErrorKind::BrokenPipe)?;
        while let Some(bytes) = input.recv().await.filter(|bytes| !bytes.is_empty()) {
            stdin.write_all(&bytes).await?;
            let _ = taken.send(FromProcess::InputTaken).await;
        }
        io::Result::Ok(())
    });
    let running = async {
        let waiting = async {
            let status = child.wait().await;
            ended.send_replace(true);
            status.map(ExitStatusExt::into_raw).map_err(|error| error.to_string())
        };
        let (status, ..) = tokio::join!(
            waiting,
            relay(stdout, |bytes| FromProcess::Output(false, bytes), &to_launcher, has_ended.clone()),
            relay(stderr, |bytes| FromProcess::Output(true, bytes), &to_launcher, has_ended.clone()),
            relay(from_pmi, FromProcess::Pmi, &to_launcher, has_ended.clone()),
        );
        let _ = to_launcher.send(FromProcess::Ended(status)).await;
        std::future::pending().await
    };
    let sending = async {
        while let Some(message) = unsent.recv().await {
            writer.send(&message).await?;
        }
        Ok(())
    };
    let obeying = async {
        loop {
            match reader.next().await? {
                ToProcess::Input(bytes) => _ = to_stdin.try_send(bytes),
                ToProcess::Pmi(bytes) => {
                    if let Some(socket) = &mut to_pmi {
                        let _ = socket.write_all(&bytes).await;
                    }
                }
                ToProcess::Signal { number, is_for_tree } => match Signal::from_named_raw(number) {
                    // The id may be another process's by now.
                    _ if *has_ended.borrow() => {}
                    Some(signal) if is_for_tree => signal_trees(vec![pid], &[signal]),
                    Some(signal) => _ = kill_process(pid, signal),
                    None => {}
                },
            }
        }
    };
    let outcome = tokio::select! {
        outcome = running => outcome,
        outcome = sending => outcome,
        outcome = obeying => outcome,
    };
    if !*has_ended.borrow() {
        signal_trees(vec![pid], &[Signal::KILL]);
        child.wait().await?;
    }
    outcome
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_place_is_replaced_once_wherever_it_stands(pieces in prop::collection::vec("[a-z:= ]{0,5}", 1..6)) {
            let (from, to) = (["/h/1-1-1".into(), "/env".into()], ["/env/1-1-2".into(), "/other".into()]);
            let translated = translate(pieces.join("/h/1-1-1").as_ref(), &from, &to);
            prop_assert_eq!(translated, OsString::from(pieces.join("/env/1-1-2")));
        }
    }
}
