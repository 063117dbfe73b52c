//! Finds the home's reaper or starts one, and writes orders to it.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use apollo_shared::codec::REAPER;
use apollo_shared::transport::{frame_as, take_frame};
use rustix::process::WaitOptions;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::runner::environment::WITHHELD;
use crate::runner::reaper;
use crate::runner::reaper::protocol::{Event, Kept, Order, Settings};
use crate::store::home::{Home, REAPER_SOCKET};
use crate::store::tree::remove_tree;

pub(super) const ORDER_QUEUE: usize = 1_024;
/// The reaper holds a lock on this file of the home for as long as it lives.
const LOCK: &str = "reaper.lock";
const ANSWER_PATIENCE: Duration = Duration::from_secs(30);
const READ_BYTES: usize = 64 << 10;

/// A reaper that has its settings, and no other orders yet.
pub(crate) struct Reaper {
    /// `None` if an earlier daemon started it.
    pub(super) process: Option<Child>,
    pub(super) events: Events,
    pub(super) line: OwnedWriteHalf,
    /// The attempts of earlier daemons.
    pub(super) kept: Vec<Kept>,
}

pub(super) struct Events {
    line: OwnedReadHalf,
    received: Vec<u8>,
    /// How many of the `received` bytes have been taken.
    taken: usize,
}

impl Events {
    /// `None` once the reaper has hung up, or says what this build cannot read.
    pub async fn next(&mut self) -> Option<Event> {
        loop {
            let mut rest = &self.received[self.taken..];
            if let Some(event) = take_frame(REAPER, &mut rest).ok()? {
                self.taken = self.received.len() - rest.len();
                return Some(event);
            }
            self.received.drain(..std::mem::take(&mut self.taken));
            self.received.reserve(READ_BYTES);
            self.line.read_buf(&mut self.received).await.ok().filter(|&read| read > 0)?;
        }
    }
}

fn encode(order: &Order) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    frame_as(REAPER, order, &mut bytes)?;
    Ok(bytes)
}

impl Reaper {
    /// Takes over the reaper of an earlier daemon, with its attempts, or else starts a new one.
    pub async fn start(home: &Home, settings: Settings) -> Result<Self> {
        // A daemon that has replaced another in the same process inherits its ended children.
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
        let greeting = encode(&Order::Attach(settings))?;
        let adopted = timeout(ANSWER_PATIENCE, Self::adopt(home, &greeting)).await.with_context(|| {
            format!(
                "the reaper of this home's last daemon does not answer; `fuser {}` names it",
                home.path().join(LOCK).display()
            )
        })?;
        if let Some(reaper) = adopted {
            let open = reaper.kept.iter().filter(|kept| kept.collected.is_none());
            let (work, stems) = (home.work(), open.map(|kept| kept.attempt.to_string()).collect());
            spawn_blocking(move || clear_work(&work, &stems)).await?.context("cannot prepare the home for tasks")?;
            return Ok(reaper);
        }
        let (lock, work) = (home.lock_file(LOCK)?, home.work());
        let prepared =
            spawn_blocking(move || lock.lock().and_then(|()| clear_work(&work, &BTreeSet::new())).map(|()| lock));
        let lock = prepared.await?.context("cannot prepare the home for tasks")?;
        let listener = home.listen_on(REAPER_SOCKET).context("cannot make the reaper's socket")?.into_std()?;
        listener.set_nonblocking(false)?;
        let socket = home.connect_to(REAPER_SOCKET).await?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("apollo").arg(reaper::SUBCOMMAND).stdin(OwnedFd::from(listener)).stdout(lock);
        WITHHELD.iter().for_each(|name| _ = command.env_remove(name));
        let process = command.spawn().context("cannot start the reaper")?;
        drop(command);
        Ok(Self { process: Some(process), ..Self::greet(socket, &greeting).await? })
    }

    async fn greet(socket: UnixStream, greeting: &[u8]) -> io::Result<Self> {
        let (events, mut line) = socket.into_split();
        line.write_all(greeting).await?;
        Ok(Self {
            process: None,
            events: Events { line: events, received: Vec::new(), taken: 0 },
            line,
            kept: Vec::new(),
        })
    }

    /// `None` if there is no reaper, or it is about to exit.
    async fn adopt(home: &Home, greeting: &[u8]) -> Option<Self> {
        let mut reaper = Self::greet(home.connect_to(REAPER_SOCKET).await.ok()?, greeting).await.ok()?;
        loop {
            match reaper.events.next().await? {
                Event::Kept(kept) => reaper.kept.push(*kept),
                Event::AllKept => return Some(reaper),
                // An attempt that ends before the list is made is in the list.
                _ => {}
            }
        }
    }
}

/// Resolves once the home has no reaper.
pub(super) async fn reaper_exit(home: &Home) -> Result<()> {
    let lock = home.lock_file(LOCK)?;
    Ok(spawn_blocking(move || lock.lock()).await??)
}

/// Stops the tasks that a daemon has left to its reaper, and waits until they are gone. False if it has left no reaper.
pub async fn stop_unattended_tasks(home: &Home) -> Result<bool> {
    if !home.path().join(REAPER_SOCKET).exists() {
        return Ok(false);
    }
    // The lock keeps a daemon from starting meanwhile.
    let Some(_lock) = home.try_lock()? else { return Ok(false) };
    let Ok(mut socket) = home.connect_to(REAPER_SOCKET).await else { return Ok(false) };
    let _ = socket.write_all(&encode(&Order::Close)?).await;
    timeout(ANSWER_PATIENCE, reaper_exit(home)).await.context("the tasks have not stopped yet")?.map(|()| true)
}

/// Empties the folder for sandboxes, but for the sandboxes and scripts with these `stems`.
fn clear_work(work: &Path, stems: &BTreeSet<String>) -> io::Result<()> {
    fs::create_dir_all(work)?;
    for entry in fs::read_dir(work)? {
        let path = entry?.path();
        let is_kept = path.file_prefix().and_then(|stem| stem.to_str()).is_some_and(|stem| stems.contains(stem));
        if !is_kept && fs::remove_file(&path).is_err() {
            remove_tree(&path);
        }
    }
    Ok(())
}

/// Sends the orders that are ready together in one write. `None` closes the socket.
pub(super) async fn write_orders(mut line: OwnedWriteHalf, mut queued: mpsc::Receiver<Option<Order>>) {
    let (mut orders, mut bytes, mut is_open) = (Vec::new(), Vec::new(), true);
    while is_open && queued.recv_many(&mut orders, ORDER_QUEUE).await > 0 {
        is_open = orders.iter().all(Option::is_some);
        for order in orders.drain(..).map_while(|order| order) {
            if let (Err(_), Order::Launch(attempt, launch, record)) = (frame_as(REAPER, &order, &mut bytes), order) {
                // A command too large for a frame is too large for `exec` too. An empty one makes the attempt fail.
                let _ = frame_as(REAPER, &Order::Launch(attempt, launch.without_command(), record), &mut bytes);
            }
        }
        is_open &= line.write_all(&bytes).await.is_ok();
        bytes.clear();
    }
}
