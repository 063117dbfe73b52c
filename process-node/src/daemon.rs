//! Drives a [`Node`] with a real clock, network, disk and processes. The node decides, and this carries out.
//!
//! All of it runs on one thread, apart from disk work. Whatever is ready when the loop wakes is fed to the node
//! before the node acts, so batches grow by themselves under load and nothing waits for one when there is none.

mod driver;
mod executor;
mod feed;
mod files;
mod forecasts;
mod handle;
mod handover;
mod logs;
mod pools;
mod serve;
mod start;

use std::fs::File;
use std::net::SocketAddr;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_shared::model::named::NamedResource;
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::term::Tenure;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::PoolId;
use apollo_shared::stored::spec::Labels;
use apollo_shared::transport::{Token, random_u64};
use apollo_shared::tuning::Tuning;
use apollo_shared::wire::client::rpc::{Handover, Identity, Refusal};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{JoinError, JoinHandle};
use tokio::time::{sleep, timeout};

use self::driver::Driver;
use self::executor::{CallRunner, Executor};
use self::files::builtin::BuiltinRunner;
use self::files::transfer::Transfers;
use self::files::{gc, traffic};
use self::forecasts::Forecasting;
use self::handle::NodeHandle;
use self::logs::copier::{self, LogCopier};
use self::pools::Pools;
pub use self::pools::{AllocationState, BatchSystem};
use self::serve::agents::Lines;
pub use self::serve::checkup::examine;
use self::serve::metrics::Counts;
pub use self::serve::metrics::Metrics;
use self::serve::{listeners, overview};
use self::start::equipment::Equipment;
pub use self::start::equipment::Gpus;
use self::start::join::{self, Admitted};
use crate::clock::Clock;
use crate::ledger::Ledger;
pub use crate::ledger::{Recovered, check_backup, recover};
pub use crate::net::address;
use crate::net::peers::Peers;
pub use crate::node::StopMode;
use crate::node::{Input, Node};
use crate::runner::environment::WITHHELD;
pub use crate::runner::process::stop_unattended_tasks;
use crate::runner::process::{ProcessRunner, Reaper};
use crate::runner::reaper::protocol::Settings;
use crate::store::blobs::Store;
pub use crate::store::home::{Contact, Home, Membership};

/// A running task takes six descriptors of the reaper, and a transfer or a command one or two of the daemon.
pub const OPEN_FILES: u64 = 12_288;
/// The longest that a starting daemon waits to hear from the other hosts. It is short, because some may be down.
const GREETING_TIME: Duration = Duration::from_secs(1);
/// A restarted daemon waits this long for the ledger, and then starts without it, since the other voters may be waiting
/// for their turn to start.
const REJOIN_TIME: Duration = Duration::from_secs(3);
const FIRST_JOIN_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("a daemon is already running in this home; `apollo down` stops it")]
pub struct AlreadyRunning;

#[derive(Default)]
pub struct Options {
    /// Makes the daemon a private one, which listens on loopback only and stops once it has been idle this long.
    pub private_for: Option<Duration>,
    pub listen: Option<String>,
    pub advertise: Option<String>,
    pub join: Option<String>,
    pub token: Option<Token>,
    pub name: Option<String>,
    pub cpus: Option<MilliCpus>,
    pub mem: Option<Bytes>,
    pub gpus: Option<Gpus>,
    pub resources: Vec<NamedResource>,
    /// The most processes and threads that one task may have.
    pub most_processes: Option<u32>,
    /// Other hosts run on this machine, and their tasks are no load from outside.
    pub is_one_of_many: bool,
    pub labels: Labels,
    pub log_cap: Bytes,
    /// How long tasks go on once this daemon is gone, unless another comes.
    pub unattended_for: Micros,
    /// The budget for the store and the logs. Without it, half of their file system.
    pub disk: Option<Bytes>,
    /// Where the dashboard is served. The daemon only passes this on to commands.
    pub http: Option<SocketAddr>,
    /// Makes the host a temporary one. Its end is a Unix time.
    pub tenure: Option<Tenure>,
    /// The pool that has started this temporary host, and the id of its allocation.
    pub allocation: Option<(PoolId, String)>,
    /// Where this host's own pools start their hosts.
    pub batch_system: Option<Arc<dyn BatchSystem>>,
}

/// What the daemon's tasks share.
pub(crate) struct Host {
    identity: Identity,
    home: Home,
    token: Token,
    /// Why this host's tasks get no cgroups, if they do not.
    no_cgroup: Option<String>,
    no_images: Option<String>,
    clock: Clock,
    node: NodeHandle,
    peers: Arc<Peers>,
    ledger: Arc<Ledger>,
    store: Arc<Store>,
    transfers: Arc<Transfers>,
    executor: Executor,
    /// One of the executor's runners. It also has the logs, the stdin and the environments of tasks.
    processes: Arc<ProcessRunner>,
    lines: Lines,
    log_copier: LogCopier,
    pools: Pools,
    forecasting: Forecasting,
    counts: Counts,
    connections: parking_lot::Mutex<listeners::Connections>,
    history: parking_lot::Mutex<overview::History>,
    /// How many commands are connected.
    commands: watch::Sender<usize>,
    /// The node has every host's record up to this version. `None` until it has joined.
    roster_version: watch::Sender<Option<u64>>,
    /// These ask the daemon to stop: at once, or after it has copied its results and logs to other hosts.
    stop: Notify,
    leave: Notify,
    /// The outcome of that hand-over, once there is one.
    handover: watch::Sender<Option<Handover>>,
}

/// A daemon's lock on its home, and the process settings that it found when it started.
pub struct Claim {
    home: Home,
    _lock: File,
    /// The user's umask, which tasks get. The daemon's own files are for its user alone.
    pub user_umask: Mode,
    /// The user's limit on open files, which tasks get. The daemon raises its own.
    pub user_open_files: Rlimit,
}

impl Claim {
    /// Fails with [`AlreadyRunning`] if another daemon has the home.
    pub fn new(home: Home) -> Result<Self> {
        let lock = home.try_lock()?.ok_or(AlreadyRunning)?;
        let user_umask = rustix::process::umask(Mode::from_bits_truncate(0o077));
        Ok(Self { home, _lock: lock, user_umask, user_open_files: rustix::process::getrlimit(Resource::Nofile) })
    }
}

pub struct Daemon {
    host: Arc<Host>,
    driver: JoinHandle<Result<()>>,
    follower: JoinHandle<Refusal>,
    /// Warnings for whoever started the daemon.
    pub warnings: Vec<String>,
}

impl Daemon {
    /// Returns once the daemon takes commands. Needs a single-threaded runtime.
    ///
    /// The future is boxed, or every crate that awaits it would compile the whole daemon again.
    pub fn start(claim: Claim, options: Options) -> Pin<Box<dyn Future<Output = Result<Self>>>> {
        Box::pin(Self::assemble(claim, options))
    }

    async fn assemble(claim: Claim, options: Options) -> Result<Self> {
        let home = claim.home.clone();
        let files = claim.user_open_files;
        let wanted = files.current.map(|current| current.max(files.maximum.unwrap_or(u64::MAX).min(OPEN_FILES)));
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: wanted, ..files });
        // If the reaper is killed, its tasks come here and not to init.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let equipment = Equipment::find(&options).map_err(|error| Refusal::Invalid(format!("{error:#}")))?;
        let settings = Settings {
            daemon: std::process::id(),
            home: home.path().into(),
            logs: home.logs().into(),
            environment: std::env::vars_os().filter(|(name, _)| WITHHELD.iter().all(|other| name != other)).collect(),
            unattended_for: options.unattended_for,
            log_cap: options.log_cap,
            umask: claim.user_umask.bits(),
            open_files: files.current.unwrap_or(u64::MAX),
            cgroup: equipment.cgroup.clone().ok().map(Into::into),
            most_processes: equipment.most_processes,
            detected: if options.is_one_of_many { Default::default() } else { equipment.detected },
        };
        let reaper = Reaper::start(&home, settings).await?;

        let Admitted { endpoint, membership, host: record, contact, is_new } =
            join::admit(&home, &options, &equipment).await?;
        let store =
            Arc::new(Store::open(home.store(), home.work(), options.disk).context("cannot open the file store")?);
        let (clock, (handle, inbox), (dialled, connections)) = (Clock::start(), NodeHandle::new(), mpsc::channel(64));
        let peers = Arc::new(Peers::new(&record, endpoint.clone(), dialled.clone()));
        membership.contacts.iter().for_each(|contact| peers.on_contact(contact.clone()));
        if let Some((other, connection)) = contact {
            peers.adopt(other.id, other.boot, &connection);
            dialled.send((other.id, connection)).await?;
        }
        let (ledger, damage) = Ledger::open(&home, &record, &membership, is_new, clock, peers.clone()).await?;
        let mut node = Node::new(clock.now(), record.clone(), random_u64()?, tuning());
        node.handle(clock.now(), Input::MostTasks(equipment.most_tasks));
        options.tenure.into_iter().for_each(|tenure| node.handle(clock.now(), Input::Tenure(tenure)));
        // The stored host records stand in until the ledger answers, so that commands can show who is up.
        let contacts = peers.known();
        for other in ledger.stored_hosts().into_iter().filter(|other| other.id != record.id && !other.is_forgotten) {
            if !contacts.contains(&other.id) {
                peers.on_host(&other);
            }
            node.handle(clock.now(), Input::Host(Box::new(other)));
        }
        let told = handle.clone();
        let on_measured = move |measurement| {
            let node = told.clone();
            async move { node.tell(Input::Measured(measurement)).await }
        };
        let (processes, reaper) = ProcessRunner::new(
            (&record, membership.token.clone()),
            &home,
            reaper,
            store.clone(),
            options.gpus.is_some(),
            on_measured,
        );
        let (collector, room_requests) = mpsc::channel(gc::MOST_ROOM_REQUESTS);
        let transfers = Arc::new(Transfers::new(record.id, store.clone(), peers.clone(), collector));
        let builtins = Arc::new(BuiltinRunner {
            here: record.id,
            home: home.clone(),
            node: handle.clone(),
            ledger: ledger.clone(),
            store: store.clone(),
            transfers: transfers.clone(),
            records: Default::default(),
        });
        let parts = (processes.clone(), store.clone(), transfers.clone());
        let calls = CallRunner::new(&record, &home, options.log_cap, handle.clone(), parts);
        let executor = Executor::new(processes.clone(), builtins, calls, &home, handle.clone());
        for survivor in executor.adopt() {
            node.handle(clock.now(), Input::Survived(Box::new(survivor)));
        }
        let private = membership.private;
        let host = Arc::new(Host {
            transfers,
            identity: Identity { host: record, private, pid: std::process::id(), http: options.http, now: clock.now() },
            home,
            token: membership.token.clone(),
            no_cgroup: equipment.cgroup.err(),
            no_images: equipment.no_images,
            clock,
            node: handle,
            peers,
            ledger,
            store,
            executor,
            processes,
            lines: Lines::default(),
            log_copier: LogCopier::default(),
            pools: Pools::default(),
            forecasting: Forecasting::default(),
            counts: Counts::new()?,
            connections: Default::default(),
            history: Default::default(),
            commands: watch::Sender::new(0),
            roster_version: watch::Sender::new(None),
            stop: Notify::new(),
            leave: Notify::new(),
            handover: watch::Sender::new(None),
        });
        let listener = host.home.listen().context("cannot make the daemon's socket")?;
        tokio::spawn(listeners::accept_hosts(host.clone(), endpoint.clone(), connections));
        tokio::spawn(copier::run(host.clone()));
        let follower = tokio::spawn(feed::follow(host.clone(), membership));
        let driver =
            Driver { host: host.clone(), node, inbox, endpoint, follower: follower.abort_handle(), _claim: claim };
        let driver = tokio::spawn(driver.run(reaper));
        let mut daemon = Self { host: host.clone(), driver, follower, warnings: Vec::from_iter(damage) };
        let patience = if is_new || daemon.is_alone() { FIRST_JOIN_TIME } else { REJOIN_TIME };
        daemon.settle_in(patience).await?;
        tokio::spawn(listeners::accept_commands(host.clone(), listener));
        tokio::spawn(gc::run(host.clone(), room_requests));
        tokio::spawn(forecasts::run(host.clone()));
        tokio::spawn(traffic::report(host.transfers.traffic.clone(), host.node.clone()));
        tokio::spawn(overview::keep_history(host.clone()));
        if let Some(system) = options.batch_system {
            tokio::spawn(pools::run(host.clone(), system));
        }
        if let Some(idle) = options.private_for {
            tokio::spawn(stop_when_idle(host.clone(), idle));
        }
        let profile = &host.identity.host.profile;
        tracing::info!(name = profile.name, address = %profile.address, capacity = %profile.capacity, "up");
        Ok(daemon)
    }

    /// Waits for the daemon to join and be greeted, so that the first command, here or anywhere, finds the cluster
    /// whole.
    async fn settle_in(&mut self, patience: Duration) -> Result<()> {
        let (host, mut version) = (&self.host, self.host.roster_version.subscribe());
        let has_joined = tokio::select! {
            joined = timeout(patience, async { version.wait_for(Option::is_some).await.is_ok() }) => joined.is_ok(),
            refusal = &mut self.follower => {
                host.home.remove_socket();
                return Err(refusal?.into());
            }
        };
        if !has_joined {
            let waiting = format!("it takes no work until it reaches the ledger: {}", host.ledger.what_is_missing());
            tracing::warn!("{waiting}");
            self.warnings.push(waiting);
            return Ok(());
        }
        let voters = host.ledger.voters();
        host.node.wait_until(GREETING_TIME, move |node, now| node.has_settled_in(now, voters.borrow().len())).await;
        Ok(())
    }

    pub fn identity(&self) -> &Identity {
        &self.host.identity
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.host.clone())
    }

    pub fn token(&self) -> &Token {
        &self.host.token
    }

    pub fn is_alone(&self) -> bool {
        self.host.peers.count() == 0
    }

    /// Gives the outcome of the hand-over, once the daemon has stopped.
    pub fn handover(&self) -> impl FnOnce() -> Option<Handover> + use<> {
        let handover = self.host.handover.subscribe();
        move || handover.borrow().clone()
    }

    /// Runs until `stop` resolves or a command says to stop. Then `before_leaving` runs, and then this host leaves. If
    /// `stop` resolves again meanwhile, it gives up copying its results and logs to other hosts. Gives how it stopped.
    /// A restart that is overtaken by a stop gives [`StopMode::AtOnce`], and has left its tasks running all the same.
    pub async fn run(
        mut self,
        mut stop: impl AsyncFnMut() -> StopMode,
        before_leaving: impl AsyncFnOnce(StopMode),
    ) -> Result<StopMode> {
        let (mode, refusal) = tokio::select! {
            ended = &mut self.driver => return joined(ended)?.map(|()| StopMode::AtOnce),
            refusal = &mut self.follower => (StopMode::AtOnce, Some(joined(refusal)?)),
            mode = stop() => (mode, None),
            () = self.host.leave.notified() => (StopMode::Thorough, None),
            () = self.host.stop.notified() => (StopMode::AtOnce, None),
        };
        // A hand-over may take long, so if there is to be one, commands are answered until it is over.
        let mut mode = if self.is_alone() && mode != StopMode::Restart { StopMode::AtOnce } else { mode };
        if mode == StopMode::AtOnce {
            self.host.home.remove_socket();
        }
        if mode != StopMode::Restart {
            self.host.pools.wind_up().await;
        }
        before_leaving(mode).await;
        let (host, mut voters) = (&self.host, self.host.ledger.voters());
        let present = Input::Voters(voters.borrow_and_update().clone());
        host.node.tell(present).await;
        host.node.tell(Input::Stop(mode)).await;
        let mut may_cut_short = mode != StopMode::AtOnce;
        loop {
            let input = tokio::select! {
                ended = &mut self.driver => break joined(ended)??,
                again = stop(), if may_cut_short => match again {
                    StopMode::Restart => continue,
                    _ => Input::Stop(StopMode::AtOnce),
                },
                () = host.stop.notified() => Input::Stop(StopMode::AtOnce),
                () = host.leave.notified(), if mode == StopMode::Restart => Input::Stop(StopMode::AtOnce),
                Ok(()) = voters.changed() => Input::Voters(voters.borrow_and_update().clone()),
            };
            if matches!(input, Input::Stop(_)) {
                (mode, may_cut_short) = (StopMode::AtOnce, false);
            }
            host.node.tell(input).await;
        }
        refusal.map_or(Ok(mode), |refusal| Err(refusal.into()))
    }
}

/// Passes a task's panic on, so that the daemon's supervisor can tell a crash from an error.
fn joined<T>(outcome: Result<T, JoinError>) -> Result<T, JoinError> {
    outcome.map_err(|error| error.try_into_panic().map_or_else(|other| other, |panic| resume_unwind(panic)))
}

/// Tests make blocks small, so that a few daemons are a large cluster.
fn tuning() -> Tuning {
    #[cfg(feature = "testing")]
    if let Some(block) = std::env::var("APOLLO_TEST_BLOCK").ok().and_then(|text| text.parse().ok()) {
        return Tuning::default().with_blocks_of(block);
    }
    Tuning::default()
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
