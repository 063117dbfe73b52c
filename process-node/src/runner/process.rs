//! Runs an attempt as a plain process under the reaper, in place or in a sandbox.

pub(crate) mod adoption;
mod checkpoints;
mod connection;
mod environments;
mod gangs;
mod replicas;
mod software;
mod stdin;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use apollo_shared::model::ids::{AttemptId, HostId, JobId, JobKey};
use apollo_shared::model::named::{GPUS, NamedResource};
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::record::{Ending, HostProfile, HostRecord, Remains};
use apollo_shared::stored::reuse::CacheKey;
use apollo_shared::transport::Token;
use apollo_shared::wire::client::running::Nudge;
use apollo_shared::wire::lookup;
use apollo_shared::wire::peer::message::{Dispatch, Exit, InputFile, Work};
use parking_lot::Mutex;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};

use self::checkpoints::SharedDir;
pub(crate) use self::connection::Reaper;
pub use self::connection::stop_unattended_tasks;
use self::connection::{ORDER_QUEUE, reaper_exit, write_orders};
use self::environments::Environments;
use self::replicas::{PastAttempts, Replica};
use self::stdin::Stdins;
use super::checkpoint::CheckpointDir;
use super::reaper::protocol::{Desired, End, Event, Kept, Launch, Order};
use super::sandbox::Sandbox;
use super::software::{Installed, Shelf};
use super::toolchain::Inspector;
use super::{Finished, Measurement, Queued, RunMode, Runner, Running, Signal, Survivor, catch_panic, command};
use crate::store::blobs::Store;
use crate::store::home::Home;
use crate::store::{directory, foreign};

const EXIT_TIME: Duration = Duration::from_secs(10);
/// An attempt that is to end while its sandbox is being filled gets this long for that.
const PREPARING_GRACE: Duration = Duration::from_secs(3);

/// Preparing does not count against a task's timeout. A task that has one is still given up if preparing takes a minute
/// longer than that, and than its inputs would take on a very slow disk.
fn preparing_time(work: &Work) -> Duration {
    let copying = |input: &InputFile| Duration::from_millis(input.blob.size.0 >> 10) + Duration::from_millis(100);
    let allowed =
        |timeout| Duration::from_secs(60) + Duration::from(timeout) + work.files().map(copying).sum::<Duration>();
    work.timeout.map_or(Duration::MAX, allowed)
}

/// Resolves when the preparation of an attempt, which may be stuck on a mount that hangs, is to be given up.
async fn abandonment(mut desired: watch::Receiver<Desired>, limit: Duration) -> Ending {
    let ending = async {
        let is_preempted =
            *desired.wait_for(|it| matches!(it, Desired::End(_))).await.ok()? == Desired::End(Signal::Preempt);
        tokio::time::sleep(PREPARING_GRACE).await;
        Some(if is_preempted { Ending::Preempted } else { Ending::Cancelled })
    };
    tokio::time::timeout(limit, ending).await.map_or(Ending::TimedOut, |ending| ending.unwrap_or(Ending::Cancelled))
}

struct Active {
    /// It may change before the reaper has heard of the attempt.
    desired: watch::Sender<Desired>,
    is_launched: bool,
    is_follower: bool,
    /// A script that requeues itself may exit before the reaper has read that order.
    is_requeued: bool,
    /// It is a follower that is stopped while its leader may still need it.
    is_evicted: bool,
    checkpoint: Option<SharedDir>,
    software: Option<Arc<Installed>>,
    replica: Option<Box<Replica>>,
    ended: Option<oneshot::Sender<End>>,
    /// Changes when one of the attempt's logs grows, and closes when they are complete.
    wrote: watch::Sender<()>,
}

/// The other ends of an [`Active`].
struct Watched {
    desired: watch::Receiver<Desired>,
    end: oneshot::Receiver<End>,
}

pub(crate) struct ProcessRunner {
    here: HostId,
    host: HostProfile,
    token: Token,
    /// The host was told which GPUs to offer, so a task that was granted none must see none.
    hides_gpus: bool,
    /// The size of each job's logs.
    pub logged: Mutex<BTreeMap<JobId, Bytes>>,
    /// The attempts that have written logs and ended, until the logs are copied.
    newly_logged: Mutex<Vec<AttemptId>>,
    stdins: Stdins,
    pub environments: Environments,
    pub shelf: Shelf,
    past_attempts: PastAttempts,
    work: PathBuf,
    logs: PathBuf,
    store: Arc<Store>,
    orders: mpsc::Sender<Option<Order>>,
    active: Mutex<HashMap<AttemptId, Active>>,
    /// The jobs whose submit directory this host is known to have.
    have_dir: Mutex<HashSet<JobKey>>,
    /// The attempts of earlier daemons, until they are adopted.
    kept: Mutex<Vec<Kept>>,
    /// The daemon is restarting, and leaves the reaper running.
    is_detached: AtomicBool,
}

impl Runner for ProcessRunner {
    fn start(self: Arc<Self>, dispatch: Arc<Dispatch>, mut granted: Vec<NamedResource>, queued: Queued) -> Running {
        let watched = self.watch_over(&dispatch, RunMode { class: dispatch.info.class, is_frozen: false }, false);
        let dispatch = self.open_replica(dispatch);
        // The empty list of GPUs goes first, so that any which were granted replace it.
        granted.splice(..0, self.hides_gpus.then(|| NamedResource::of_ids(GPUS, Vec::new())));
        Box::pin(self.run(dispatch, granted, queued, watched))
    }

    fn adopt(self: Arc<Self>) -> Vec<(Survivor, Running)> {
        let kept = std::mem::take(&mut *self.kept.lock());
        kept.into_iter().filter_map(|kept| self.take_up(kept)).collect()
    }

    fn detach(&self) -> usize {
        self.is_detached.store(true, Ordering::Relaxed);
        let is_kept =
            |(id, active): &(&AttemptId, &Active)| !id.is_worker() && active.is_launched && active.ended.is_some();
        self.active.lock().iter().filter(is_kept).count()
    }

    fn signal(&self, attempt: AttemptId, signal: Signal) {
        self.desire(attempt, Desired::End(signal));
    }

    fn freeze(&self, attempt: AttemptId, mode: RunMode) {
        self.desire(attempt, Desired::Run(mode));
    }

    fn collect(&self, dispatch: &Dispatch, sandbox: &mut Sandbox, exit: &mut Exit) {
        let work = &dispatch.work;
        if sandbox.may_be_emptied && exit.ending.is_success() && !sandbox.dir().exists() {
            exit.ending = Ending::Lost;
        }
        if matches!(exit.ending, Ending::Exited(_) | Ending::Signalled(_))
            && let Err(full) = sandbox.check_space()
        {
            exit.ending = full;
        }
        if exit.ending.is_success()
            && let Err(ending) = catch_panic("collected", || sandbox.collect(work, &self.store, exit))
        {
            exit.ending = if sandbox.may_be_emptied { Ending::Lost } else { ending };
        }
        let has_failed = !exit.ending.is_success()
            && matches!(
                exit.ending,
                Ending::Exited(_)
                    | Ending::Signalled(_)
                    | Ending::TimedOut
                    | Ending::BadOutputs(_)
                    | Ending::OutOfMemory(_)
                    | Ending::TooManyProcesses(_)
            );
        let keep = AssertUnwindSafe(|| sandbox.keep_remains(work.key, &self.store));
        if has_failed && let Ok(Ok((blob, left_out))) = catch_unwind(keep) {
            exit.remains = Some(Box::new(Remains { attempt: dispatch.attempt, blob, left_out }));
        }
        let _ = self.orders.blocking_send(Some(Order::Collected(dispatch.attempt, adoption::collected(exit))));
        sandbox.retire();
        // The attempt's result does not depend on this clean-up, so a panic in it is ignored.
        let _ = catch_unwind(AssertUnwindSafe(|| {
            sandbox.return_inputs(work, &self.store);
            // The sandbox may be what has filled the disk, and the next attempt may come at once.
            if matches!(exit.ending, Ending::Broken(_)) {
                sandbox.remove();
            }
        }));
    }

    fn close_job(&self, job: JobKey, may_be_retried: bool) {
        self.have_dir.lock().remove(&job);
        self.past_attempts.lock().retain(|&(other, _), _| other != job);
        self.environments.close_job(job, may_be_retried);
    }
}

impl ProcessRunner {
    /// `on_measured` gets each of the reaper's measurements. The handle resolves once the reaper has exited, or has
    /// hung up on a daemon that is restarting.
    pub fn new<F: Future<Output = ()> + Send>(
        (host, token): (&HostRecord, Token),
        home: &Home,
        Reaper { process, mut events, line, kept }: Reaper,
        store: Arc<Store>,
        hides_gpus: bool,
        on_measured: impl Fn(Measurement) -> F + Send + 'static,
    ) -> (Arc<Self>, JoinHandle<()>) {
        let (orders, queued) = mpsc::channel(ORDER_QUEUE);
        let _ = orders.try_send(Some(Order::DiskBudget(store.budget())));
        tokio::spawn(write_orders(line, queued));
        let runner = Arc::new(Self {
            here: host.id,
            host: host.profile.clone(),
            token,
            hides_gpus,
            logged: Mutex::default(),
            newly_logged: Mutex::default(),
            stdins: Stdins::default(),
            environments: Environments::new(home.path().into()),
            shelf: Shelf::open(home.software()),
            past_attempts: Mutex::default(),
            work: home.work(),
            logs: home.logs(),
            store,
            orders,
            active: Mutex::default(),
            have_dir: Mutex::default(),
            kept: Mutex::new(kept),
            is_detached: AtomicBool::new(false),
        });
        let (own, home) = (runner.clone(), home.clone());
        let reading = tokio::spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Event::Wrote(attempt) => _ = own.active.lock().get(&attempt).map(|one| one.wrote.send_replace(())),
                    Event::Fed(attempt, fed) => own.stdins.change(attempt, |progress| progress.fed = fed),
                    Event::Measured(measurement) => on_measured(measurement).await,
                    Event::Ended(attempt, end) => own.on_ended(attempt, end),
                    Event::Kept(_) | Event::AllKept => {}
                }
            }
            match process {
                _ if own.is_detached.load(Ordering::Relaxed) => {}
                // The reaper has hung up, so it is done. But a thread of its may be stuck on a mount, and keep it from ending.
                Some(mut process) => _ = tokio::time::timeout(EXIT_TIME, foreign::spawn(move || process.wait())).await,
                None => _ = reaper_exit(&home).await,
            }
        });
        (runner, reading)
    }

    fn on_ended(&self, attempt: AttemptId, end: End) {
        if self.is_detached.load(Ordering::Relaxed) {
            return;
        }
        self.on_logged(attempt, end.logged);
        match self.active.lock().get_mut(&attempt).and_then(|active| active.ended.take()) {
            Some(ended) => _ = ended.send(end),
            // An earlier daemon's attempt that could not be adopted has been killed.
            None => self.order_soon(Order::Forget(vec![attempt])),
        }
    }

    /// An attempt has ended, with logs of this size.
    pub fn on_logged(&self, attempt: AttemptId, size: Bytes) {
        if size > Bytes::ZERO {
            *self.logged.lock().entry(attempt.job).or_default() += size;
            self.newly_logged.lock().push(attempt);
        }
    }

    /// The attempts with logs that have ended since the last call.
    pub fn take_logged(&self) -> Vec<AttemptId> {
        std::mem::take(&mut self.newly_logged.lock())
    }

    /// Whether the attempt's logs may still grow.
    pub fn is_writing(&self, attempt: AttemptId) -> bool {
        self.active.lock().get(&attempt).is_some_and(|active| active.ended.is_some())
    }

    pub fn writing(&self) -> Vec<AttemptId> {
        self.active.lock().iter().filter(|(_, active)| active.is_launched).map(|(&attempt, _)| attempt).collect()
    }

    /// Has the reaper stop every task and exit. After [`Runner::detach`], this only hangs up.
    pub async fn shut_down(&self) {
        let last = (!self.is_detached.load(Ordering::Relaxed)).then_some(Order::Close);
        let _ = self.orders.send(last).await;
    }

    /// An attempt that is being stopped can only be preempted, never resumed.
    fn desire(&self, attempt: AttemptId, new: Desired) {
        if let Some(Active { desired, .. }) = self.active.lock().get(&attempt)
            && (matches!(*desired.borrow(), Desired::Run(_)) || new == Desired::End(Signal::Preempt))
        {
            desired.send_replace(new);
        }
    }

    /// Queues the order at once if there is room, so that a lease reaches the reaper before the launches that it allows.
    pub fn order_soon(&self, order: Order) {
        if let Err(TrySendError::Full(order)) = self.orders.try_send(Some(order)) {
            let orders = self.orders.clone();
            tokio::spawn(async move { orders.send(order).await });
        }
    }

    /// The receiver changes when the attempt next writes to a log, or ends. `None` if it is not running here.
    pub async fn watch(&self, attempt: AttemptId) -> Option<watch::Receiver<()>> {
        let wrote = self.active.lock().get(&attempt)?.wrote.subscribe();
        self.order(Order::Watch(attempt)).await;
        Some(wrote)
    }

    pub async fn nudge(&self, attempt: AttemptId, nudge: Nudge) {
        self.active.lock().entry(attempt).and_modify(|active| active.is_requeued |= matches!(nudge, Nudge::Requeue));
        self.order(Order::Nudge(attempt, nudge)).await
    }

    pub async fn order(&self, order: Order) {
        // Sending fails only when the reaper is gone, and then the daemon is stopping.
        let _ = self.orders.send(Some(order)).await;
    }

    /// From now on the attempt can be signalled and fed.
    fn watch_over(&self, dispatch: &Dispatch, mode: RunMode, is_adopted: bool) -> Watched {
        let ((desired, changes), (ended, end)) = (watch::channel(Desired::Run(mode)), oneshot::channel());
        let is_filled = is_adopted && !dispatch.work.is_follower();
        let dir = || CheckpointDir::new(&self.stem(dispatch.attempt), dispatch.work.key, dispatch.task, is_filled);
        let checkpoint = dispatch.work.has_checkpoint.then(|| Arc::new(Mutex::new(dir())));
        let active = Active {
            desired,
            is_launched: false,
            is_follower: dispatch.work.is_follower(),
            is_requeued: false,
            is_evicted: false,
            checkpoint,
            software: None,
            replica: None,
            ended: Some(ended),
            wrote: watch::Sender::new(()),
        };
        self.active.lock().insert(dispatch.attempt, active);
        if dispatch.work.has_stdin {
            self.stdins.open(dispatch.attempt);
        }
        Watched { desired: changes, end }
    }

    async fn run(
        self: Arc<Self>,
        dispatch: Arc<Dispatch>,
        granted: Vec<NamedResource>,
        queued: Queued,
        watched: Watched,
    ) -> Option<Finished> {
        let (attempt, mut finished) = (dispatch.attempt, Finished::from(Exit::from(Ending::Lost)));
        let bare = catch_panic("prepared", || Ok(self.bare_launch(&dispatch, &granted)));
        let (launch, record, mut finished) = match bare.transpose() {
            Some(launch) => (launch, self.launched(&dispatch, &granted, queued, &finished), finished),
            None => {
                let (runner, limit) = (self.clone(), preparing_time(&dispatch.work));
                let prepare = move || {
                    let launch = catch_panic("prepared", || runner.prepare(&dispatch, &granted, &mut finished));
                    (launch, runner.launched(&dispatch, &granted, queued, &finished), finished)
                };
                let mut preparing = foreign::spawn(prepare);
                tokio::select! {
                    biased;
                    prepared = &mut preparing => prepared.ok()?,
                    ending = abandonment(watched.desired.clone(), limit) => {
                        tokio::spawn(async move { preparing.await.map(|(.., left)| spawn_blocking(|| left.remove())) });
                        let mut exit = Exit::from(Ending::Lost);
                        self.conclude(attempt, ending.into(), &mut exit);
                        return Some(exit.into());
                    }
                }
            }
        };
        let first = *watched.desired.borrow();
        let ending = match (launch, first) {
            (Err(ending), _) => ending,
            (Ok(_), Desired::End(Signal::Stop)) => Ending::Cancelled,
            (Ok(_), Desired::End(Signal::Preempt)) => Ending::Preempted,
            (Ok(launch), Desired::Run(RunMode { class, .. })) => {
                self.order(Order::Launch(attempt, Launch { class, ..launch }, record)).await;
                return self.supervise(attempt, watched, finished).await;
            }
        };
        let checkpoint = self.conclude(attempt, ending.into(), &mut finished.exit);
        self.last_checkpoint(attempt, checkpoint, &mut finished.exit).await;
        Some(finished)
    }

    /// Passes the node's wishes on to the reaper, which has the attempt, until that has ended.
    async fn supervise(
        self: Arc<Self>,
        attempt: AttemptId,
        mut watched: Watched,
        mut finished: Finished,
    ) -> Option<Finished> {
        self.active.lock().entry(attempt).and_modify(|active| active.is_launched = true);
        self.stdins.change(attempt, |progress| progress.is_launched = true);
        let end = loop {
            let new = tokio::select! {
                end = &mut watched.end => break end.ok()?,
                Ok(()) = watched.desired.changed() => *watched.desired.borrow_and_update(),
            };
            self.order(self.order_for(attempt, new)).await;
        };
        let checkpoint = self.conclude(attempt, end, &mut finished.exit);
        self.last_checkpoint(attempt, checkpoint, &mut finished.exit).await;
        Some(finished)
    }

    /// Gives the attempt's checkpoint directory, if it has one.
    fn conclude(
        &self,
        attempt: AttemptId,
        End { ending, usage, stdin, .. }: End,
        exit: &mut Exit,
    ) -> Option<SharedDir> {
        let active = self.active.lock().remove(&attempt);
        self.stdins.close(attempt, stdin);
        let is_requeued = active.as_ref().is_some_and(|active| active.is_requeued);
        let ending = match (ending, &active) {
            (Ending::Requeued, Some(active)) if active.is_follower => Ending::Evicted,
            (ending, _) => ending,
        };
        let is_own = matches!(ending, Ending::Exited(_) | Ending::Signalled(_));
        (exit.ending, exit.usage) = (if is_requeued && is_own { Ending::Requeued } else { ending }, usage);
        // A task's stdin is no part of its cache key, so if it may have read any, even the end, its outputs are not reused.
        if stdin.is_some_and(|fed| fed.consumed > 0 || fed.is_closed) {
            exit.toolchain = None;
        }
        active?.checkpoint
    }

    /// The path of the attempt's sandbox. Its scripts have the same path, with an extension.
    fn stem(&self, attempt: AttemptId) -> PathBuf {
        self.work.join(attempt.to_string())
    }

    /// The launch of a command that runs in place and needs no script. That takes no disk work, and so no other thread.
    fn bare_launch(&self, dispatch: &Dispatch, granted: &[NamedResource]) -> Option<Launch> {
        let work = &dispatch.work;
        let has_tools = work.gang.is_some() || work.has_terminal;
        let is_bare = !work.has_checkpoint && work.replica.is_none() && !work.program.runs_in_image() && !has_tools;
        let dir = Path::new(work.in_place.as_deref().filter(|_| is_bare)?);
        self.have_dir.lock().get(&work.key)?;
        let software = work.program.software.map_or(Some(None), |id| self.shelf.get(id).map(Some))?;
        let (own, stem) = (self.environments.get(work.key, work.environment.as_ref()), self.stem(dispatch.attempt));
        let mut command = command::build(dispatch, granted, &self.host, (dir, &stem), own, software.as_deref());
        if let Some(software) = software {
            software.put_on_path(&mut command.launch);
            self.active.lock().entry(dispatch.attempt).and_modify(|active| active.software = Some(software));
        }
        command.files.is_empty().then_some(command.launch)
    }

    /// Fills the sandbox and writes the scripts. What it leaves on disk is noted in `finished`, even if it fails.
    fn prepare(
        &self,
        dispatch: &Dispatch,
        granted: &[NamedResource],
        finished: &mut Finished,
    ) -> Result<Launch, Ending> {
        let (work, stem) = (&dispatch.work, self.stem(dispatch.attempt));
        let dir = match work.in_place.as_deref().map(Path::new) {
            Some(dir) if directory::is_usable(dir) => {
                self.have_dir.lock().insert(work.key);
                dir
            }
            Some(dir) if work.launch.is_some() => {
                let reason =
                    format!("this host has no directory {}; a batch script needs it on its host", dir.display());
                return Err(Ending::Unstartable { code: 125, reason });
            }
            Some(dir) => {
                return Err(Ending::Broken(format!("the submit directory {} is gone from this host", dir.display())));
            }
            None => {
                let sandbox = finished.sandbox.insert(Sandbox::new(stem, work));
                if let Err(ending) = sandbox.fill(work, &self.store) {
                    finished.exit.absent = self.store.absent_inputs(self.here, work);
                    return Err(ending);
                }
                if CacheKey::exists_for(work) {
                    let environment = self.environments.get(work.key, work.environment.as_ref());
                    let mut inspector = Inspector::new(&work.program, work.scripts.as_ref(), &environment);
                    finished.exit.toolchain = Some(inspector.hash(&lookup::values(work)));
                }
                sandbox.dir()
            }
        };
        if let Some(checkpoint) = self.checkpoint_dir(dispatch.attempt)
            && let Err(error) =
                checkpoint.lock().fill(work.checkpoint.as_deref(), &self.store, work.saves_checkpoints())
        {
            finished.exit.absent = self.store.absent_inputs(self.here, work);
            return Err(Ending::Broken(format!("cannot restore the task's checkpoint: {error}")));
        }
        let dir = dir.to_owned();
        self.prepare_probe(dispatch, granted, &dir, finished)?;
        self.write_command(dispatch, granted, (&dir, &self.stem(dispatch.attempt)), finished)
    }
}
