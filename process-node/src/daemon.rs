//! Drives a [`Node`] with a real clock, network, disk and processes. It decides nothing.
//!
//! All of it runs on one thread, apart from disk work. Whatever is ready when the loop wakes is fed to the node
//! before the node acts, so batches grow by themselves under load and nothing waits for one when there is none.

pub mod address;
mod executor;
mod handle;
mod home;
mod join;
mod ledger;
mod listeners;
mod peers;
mod requests;
mod transfer;

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use apollo_shared::record::{Command, Verdict};
use apollo_shared::resources::{Bytes, MilliCpus};
use apollo_shared::rpc::Identity;
use apollo_shared::spec::Labels;
use apollo_shared::transport::{Endpoint, Token, random_u64};
use apollo_shared::tuning::Tuning;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, Signal};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, sleep_until, timeout};

use self::executor::{Executor, Reaper};
use self::handle::{Clock, Event, INBOX, NodeHandle};
pub use self::home::{Home, Membership};
use self::join::{Joined, Seat};
use self::ledger::Ledger;
use self::peers::Peers;
use self::transfer::{Transfers, blocking};
use crate::files::store::Store;
use crate::node::{Effect, Input, Node};
use crate::reaper::{Settings, tree};

/// A running task takes four descriptors of the reaper, and a transfer or a command one or two of the daemon.
const OPEN_FILES: u64 = 8_192;
/// How long a starting daemon waits to be greeted by hosts that may be down.
const GREETING_TIME: Duration = Duration::from_secs(1);
const LAST_RECORD_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("a daemon is already running in this home; `apollo down` stops it")]
pub struct AlreadyRunning;

#[derive(Default)]
pub struct Options {
    /// Makes it a private daemon: on loopback only, and gone once it has been idle this long.
    pub private_for: Option<Duration>,
    pub listen: Option<String>,
    pub advertise: Option<String>,
    pub join: Option<String>,
    pub token: Option<Token>,
    pub name: Option<String>,
    pub cpus: Option<MilliCpus>,
    pub mem: Option<Bytes>,
    pub labels: Labels,
    pub log_cap: Bytes,
    /// Only to tell commands.
    pub http: Option<SocketAddr>,
}

/// What the daemon's tasks share.
struct Host {
    identity: Identity,
    home: Home,
    clock: Clock,
    node: NodeHandle,
    peers: Arc<Peers>,
    ledger: Ledger,
    store: Arc<Store>,
    transfers: Arc<Transfers>,
    executor: Arc<Executor>,
    /// How many commands are connected.
    commands: watch::Sender<usize>,
    stop: Notify,
}

/// A daemon's hold on its home.
pub struct Claim {
    home: Home,
    _lock: File,
    user_umask: Mode,
}

impl Claim {
    /// Fails with [`AlreadyRunning`] if another daemon has the home.
    pub fn new(home: Home) -> Result<Self> {
        let lock = home.try_lock()?.ok_or(AlreadyRunning)?;
        Ok(Self { home, _lock: lock, user_umask: rustix::process::umask(Mode::from_bits_truncate(0o077)) })
    }

    /// What tasks get. The daemon's own files are for its user alone.
    pub fn user_umask(&self) -> Mode {
        self.user_umask
    }
}

pub struct Daemon {
    host: Arc<Host>,
    token: Token,
    driver: JoinHandle<Result<()>>,
}

impl Daemon {
    /// Returns once it is in its cluster and takes commands. Needs a single-threaded runtime.
    pub async fn start(claim: Claim, options: Options) -> Result<Self> {
        let home = claim.home.clone();
        let files = rustix::process::getrlimit(Resource::Nofile);
        let wanted = files.current.map(|current| current.max(files.maximum.unwrap_or(u64::MAX).min(OPEN_FILES)));
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: wanted, ..files });
        // If the reaper is killed, its tasks come here and not to init.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let settings = Settings { logs: home.logs().into(), log_cap: options.log_cap, umask: claim.user_umask.bits() };
        let reaper = Reaper::start(&home, &settings).await?;

        let Joined { endpoint, membership, host: record, roster, seat } = join::join(&home, &options).await?;
        let store = Arc::new(Store::open(home.store(), home.work()).context("cannot open the file store")?);
        let (clock, (handle, inbox), (dialled, connections)) = (Clock::start(), NodeHandle::new(), mpsc::channel(64));
        let peers = Arc::new(Peers::new(&record, endpoint.clone(), dialled.clone()));
        let mut node = Node::new(clock.now(), record.clone(), random_u64()?, Tuning::default());
        for other in roster.hosts {
            peers.on_host(&other);
            node.handle(clock.now(), Input::Host(other));
        }
        let ledger = match seat {
            Seat::Voter(voter) => Ledger::Here(voter),
            Seat::Guest(contact, connection) => {
                peers.adopt(contact.id, contact.boot, &connection);
                dialled.send(connection).await?;
                Ledger::At(*roster.voters.first().context("the ledger has no voter")?, peers.clone())
            }
        };
        let (executor, reaper) =
            Executor::new(record.profile.name.clone(), &home, reaper, store.clone(), handle.clone());
        let host = Arc::new(Host {
            transfers: Arc::new(Transfers::new(record.id, store.clone(), peers.clone())),
            identity: Identity {
                host: record,
                private: membership.private,
                pid: std::process::id(),
                http: options.http,
            },
            home,
            clock,
            node: handle,
            peers,
            ledger,
            store,
            executor,
            commands: watch::Sender::new(0),
            stop: Notify::new(),
        });

        let listener = host.home.listen().context("cannot make the daemon's socket")?;
        tokio::spawn(listeners::accept_hosts(host.clone(), endpoint.clone(), connections));
        let driver = tokio::spawn(Driver { host: host.clone(), node, inbox, endpoint, _claim: claim }.run(reaper));
        // So that the first command here, or anywhere, sees the whole cluster.
        let greeted = async {
            while !host.node.ask(|node, _| node.is_greeted_by_all()).await.unwrap_or(true) {
                sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::spawn(host.ledger.clone().follow(host.identity.host.id, host.peers.clone(), host.node.clone()));
        let _ = timeout(GREETING_TIME, greeted).await;
        tokio::spawn(listeners::accept_commands(host.clone(), listener));
        if let Some(idle) = options.private_for {
            tokio::spawn(stop_when_idle(host.clone(), idle));
        }
        let profile = &host.identity.host.profile;
        tracing::info!(name = profile.name, address = %profile.address, capacity = %profile.capacity, "up");
        Ok(Self { host, token: membership.token, driver })
    }

    pub fn identity(&self) -> &Identity {
        &self.host.identity
    }

    pub fn token(&self) -> &Token {
        &self.token
    }

    pub fn keeps_ledger(&self) -> bool {
        matches!(self.host.ledger, Ledger::Here(_))
    }

    /// Runs until `stop` resolves or a command says to stop. Then `before_leaving` runs, and then this host leaves.
    pub async fn run(mut self, stop: impl Future<Output = ()>, before_leaving: impl Future<Output = ()>) -> Result<()> {
        tokio::select! {
            ended = &mut self.driver => return ended?,
            () = stop => {}
            () = self.host.stop.notified() => {}
        }
        self.host.home.remove_socket();
        before_leaving.await;
        self.host.node.leave().await;
        self.driver.await?
    }
}

async fn stop_when_idle(host: Arc<Host>, idle: Duration) {
    let (mut commands, mut idle_looks) = (host.commands.subscribe(), 0);
    const LOOKS: u32 = 20;
    while idle_looks < LOOKS {
        sleep(idle / LOOKS).await;
        let was_used = commands.has_changed().unwrap_or(false) | (*commands.borrow_and_update() > 0);
        idle_looks =
            if !was_used && host.node.ask(|node, _| node.is_idle()).await.unwrap_or(true) { idle_looks + 1 } else { 0 };
    }
    host.stop.notify_one();
}

/// The loop that owns the node.
struct Driver {
    host: Arc<Host>,
    node: Node,
    inbox: mpsc::Receiver<Event>,
    endpoint: Endpoint,
    _claim: Claim,
}

impl Driver {
    async fn run(mut self, mut reaper: JoinHandle<()>) -> Result<()> {
        let clock = self.host.clock;
        let (mut events, mut effects, mut leaving) = (Vec::new(), Vec::new(), false);
        let mut alarm_at = clock.now();
        let mut alarm = std::pin::pin!(sleep_until(clock.instant(alarm_at)));
        while !leaving {
            tokio::select! {
                biased;
                _ = self.inbox.recv_many(&mut events, INBOX) => {}
                () = &mut alarm => {}
                _ = &mut reaper => {
                    tree::signal_trees(tree::children(rustix::process::getpid()), &[Signal::KILL]);
                    self.host.home.remove_socket();
                    return Err(anyhow!("the reaper was killed, so this daemon has killed its tasks and stopped"));
                }
            }
            let now = clock.now();
            for event in events.drain(..) {
                match event {
                    Event::Input(input) => self.node.handle(now, input),
                    Event::Question(question) => question(&mut self.node, now),
                    Event::Leave => leaving = true,
                }
            }
            self.node.flush(now, &mut effects);
            effects.drain(..).for_each(|effect| self.perform(effect));
            // An alarm that is too early costs one idle turn; moving it on every turn would cost more.
            let wake_at = self.node.wake_at();
            if wake_at < alarm_at || alarm_at <= now {
                alarm_at = wake_at;
                alarm.as_mut().reset(clock.instant(alarm_at));
            }
        }
        self.leave(reaper).await;
        Ok(())
    }

    fn perform(&self, effect: Effect) {
        let host = &self.host;
        match effect {
            Effect::Send(to, packet) => host.peers.send(to, packet),
            Effect::Start(dispatch) => host.executor.start(dispatch),
            Effect::Stop(attempt) => host.executor.stop(attempt),
            Effect::Record(batches) => self.answer(|host| async move {
                Input::Recorded(match host.ledger.propose(Command::Record(batches)).await {
                    Ok(Verdict::Recorded { deposed }) => Some(deposed),
                    failed => {
                        tracing::warn!(error = ?failed.err().map(|error| error.to_string()), "cannot record results yet");
                        None
                    }
                })
            }),
            Effect::Fetch(dispatch) => {
                self.answer(|host| async move { Input::Fetched(dispatch.attempt, host.transfers.clone().fetch_inputs(dispatch).await) });
            }
            Effect::Sync(key, sender) => self.answer(|host| async move {
                let synced = blocking(move || host.store.sync(key, false)).await;
                Input::Synced(sender, synced.err().map(|error| error.to_string()))
            }),
            Effect::Unpin(pins) => {
                let store = host.store.clone();
                spawn_blocking(move || store.unpin(pins));
            }
            Effect::Close { key, purge } => {
                host.executor.forget(key);
                let store = host.store.clone();
                spawn_blocking(move || store.close(key, purge));
            }
        }
    }

    /// Does something in the background, and gives the node what comes of it.
    fn answer<F: Future<Output = Input> + Send + 'static>(&self, work: impl FnOnce(Arc<Host>) -> F) {
        let (node, work) = (self.host.node.clone(), work(self.host.clone()));
        tokio::spawn(async move { node.tell(work.await).await });
    }

    /// Others rerun this host's tasks as soon as it says goodbye, so those are stopped first.
    async fn leave(self, reaper: JoinHandle<()>) {
        let Self { host, node, inbox, endpoint, _claim } = self;
        drop(inbox);
        let (batches, goodbyes) = node.leave(host.clock.now());
        host.executor.shut_down().await;
        if !batches.is_empty() {
            let _ = timeout(LAST_RECORD_TIME, host.ledger.propose(Command::Record(batches))).await;
        }
        let _ = reaper.await;
        if !goodbyes.is_empty() {
            goodbyes.into_iter().for_each(|(to, goodbye)| host.peers.send(to, goodbye));
            // Closing a connection discards what it has not delivered.
            sleep(Duration::from_millis(50)).await;
        }
        endpoint.close().await;
        if let Ledger::Here(voter) = &host.ledger {
            voter.close().await;
        }
        tracing::info!("stopped");
    }
}
