//! The loop that owns the node, and carries out its effects.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use apollo_shared::stored::record::{Batch, Command, Verdict};
use apollo_shared::transport::Endpoint;
use apollo_shared::wire::client::running::Nudge;
use apollo_shared::wire::lookup::LookupResult;
use apollo_shared::wire::peer::note::Note;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinHandle, spawn_blocking};
use tokio::time::{sleep, sleep_until, timeout};

use super::files::{directory, resume};
use super::handle::{Event, INBOX};
use super::{Claim, Host, feed, handover};
use crate::node::{Effect, Input, Node, Parting};
use crate::runner::Signal;
use crate::runner::reaper::protocol::Order;
use crate::runner::reaper::tree::{self, Marks};

const LAST_RECORD_TIME: Duration = Duration::from_secs(1);
/// The longest that a job's end waits for its logs to be copied. The copying goes on after that.
const LOG_COPY_TIME: Duration = Duration::from_secs(10);
const PROGRESS_GAP: Duration = Duration::from_millis(500);
const DETACHING_GAP: Duration = Duration::from_millis(5);

pub(super) struct Driver {
    pub host: Arc<Host>,
    pub node: Node,
    pub inbox: mpsc::Receiver<Event>,
    pub endpoint: Endpoint,
    /// The task that follows the ledger's feed.
    pub follower: AbortHandle,
    pub _claim: Claim,
}

impl Driver {
    pub async fn run(mut self, mut reaper: JoinHandle<()>) -> Result<()> {
        let clock = self.host.clock;
        let (mut events, mut effects, mut exits) = (Vec::new(), Vec::new(), false);
        let mut alarm_at = clock.now();
        let mut alarm = std::pin::pin!(sleep_until(clock.instant(alarm_at)));
        while !exits {
            tokio::select! {
                biased;
                _ = self.inbox.recv_many(&mut events, INBOX) => {}
                () = &mut alarm => {}
                _ = &mut reaper => {
                    tree::signal_trees(tree::children(rustix::process::getpid()), &[rustix::process::Signal::KILL]);
                    // The tasks of a reaper that an earlier daemon started do not come to this one.
                    Marks::of_home(self.host.home.path()).kill_leftovers();
                    self.host.home.remove_socket();
                    return Err(anyhow!("the reaper was killed, so this daemon has killed its tasks and stopped"));
                }
            }
            let now = clock.now();
            for event in events.drain(..) {
                match event {
                    Event::Input(input) => self.node.handle(now, input),
                    Event::Question(question) => question(&mut self.node, now),
                }
            }
            self.node.flush(now, &mut effects);
            exits = effects.iter().any(|effect| matches!(effect, Effect::Exit));
            effects.drain(..).for_each(|effect| self.perform(effect));
            // An alarm that is too early costs one idle turn; moving it on every turn would cost more.
            let wake_at = self.node.wake_at();
            if wake_at < alarm_at || alarm_at <= now || alarm.is_elapsed() {
                alarm_at = wake_at;
                alarm.as_mut().reset(clock.instant(alarm_at));
            }
        }
        self.leave(reaper).await;
        Ok(())
    }

    fn perform(&self, effect: Effect) {
        let (host, runners) = (&self.host, self.host.executor.runners());
        match effect {
            Effect::Send(to, mut packet) => {
                for note in &mut packet.notes {
                    if let Note::Renew(renewal) = note {
                        renewal.voter_id = host.ledger.voter_id();
                    }
                }
                host.peers.send(to, packet)
            }
            Effect::Start(dispatch, granted, queued) => host.executor.start(dispatch, granted, queued),
            Effect::Extend(attempt, lease_generation) => {
                host.processes.order_soon(Order::Extend(attempt, lease_generation))
            }
            Effect::Checkpoint(attempt) => {
                let (node, saved) = (host.node.clone(), host.processes.clone().next_checkpoint(attempt));
                tokio::spawn(async move {
                    if let Some(checkpoint) = saved.await {
                        node.tell(Input::Checkpointed(attempt, checkpoint)).await;
                    }
                });
            }
            Effect::Probe(attempt) => {
                let host = host.clone();
                tokio::spawn(async move {
                    if let Some(probed) = host.processes.agent_of(attempt).await {
                        host.node.tell(Input::Probed(attempt, probed)).await;
                    }
                    while let Some(probed) = host.processes.next_probed(attempt).await {
                        host.node.tell(Input::Probed(attempt, probed)).await;
                    }
                });
            }
            Effect::Timeout(attempt, timeout) => {
                host.processes.order_soon(Order::Nudge(attempt, Nudge::Timeout(timeout)))
            }
            Effect::Forget(attempts) => host.processes.order_soon(Order::Forget(attempts)),
            Effect::Detach => self.answer(|host| async move {
                while !host.executor.detach() {
                    sleep(DETACHING_GAP).await;
                }
                Input::Detached
            }),
            Effect::Preempt(attempt) => runners.for_each(|runner| runner.signal(attempt, Signal::Preempt)),
            Effect::Control(attempt, mode) => runners.for_each(|runner| runner.freeze(attempt, mode)),
            Effect::Reply(attempt, reply) => host.executor.calls.pass_on(attempt, *reply),
            Effect::Events(job, line, events) => host.lines.send(job, line, events),
            Effect::HangUp(job, line) => host.lines.hang_up(job, line),
            Effect::Stop(attempt) => runners.for_each(|runner| runner.signal(attempt, Signal::Stop)),
            Effect::Evict(attempt) => host.processes.evict(attempt),
            Effect::Record(batches) => self.answer(|host| record(host, batches)),
            Effect::LookUp(job, epoch, lookups) => self.answer(|host| async move {
                let found = resume::look_up(&host, lookups).await.unwrap_or_default();
                Input::CachedResults(job, epoch, found.into_iter().map(LookupResult::valid).collect())
            }),
            Effect::Survey(job, epoch, survey) => self.answer(|host| async move {
                let hosts = survey.hosts.clone();
                let sights = directory::survey(&host, survey).await.unwrap_or_default();
                Input::Surveyed(job, epoch, hosts.into_iter().zip(sights).collect())
            }),
            Effect::Fetch(dispatch) => self.answer(|host| async move {
                let mut fetching = std::pin::pin!(async {
                    let moved = host.transfers.clone().fetch_inputs(dispatch.clone()).await?;
                    host.processes.clone().install(dispatch.clone()).await.map(|()| moved)
                });
                loop {
                    match timeout(PROGRESS_GAP, &mut fetching).await {
                        Ok(moved) => return Input::Fetched(dispatch.attempt, moved),
                        Err(_) => {
                            host.node.tell(Input::Fetching(dispatch.attempt, host.transfers.progress(&dispatch))).await
                        }
                    }
                }
            }),
            Effect::Keep(sender, keep) => self.answer(|host| async move {
                Input::Kept(sender, keep.serial, host.transfers.clone().keep(&keep).await.err())
            }),
            Effect::Renew(renewals) => _ = tokio::spawn(feed::renew(host.clone(), renewals)),
            Effect::Lease(lease_generation, until) => {
                host.processes.order_soon(Order::Lease(lease_generation, host.clock.uptime_at(until)))
            }
            Effect::Load(job) => self.answer(|host| async move {
                let loaded =
                    feed::load(&host, *job).await.inspect_err(|error| tracing::debug!(%error, "cannot load a job"));
                loaded.map_or(Input::LoadFailed, |assignment| Input::Loaded(Box::new(assignment)))
            }),
            Effect::CopyLogs(sender, serial) => self.answer(|host| async move {
                let _ = timeout(LOG_COPY_TIME, host.log_copier.flush()).await;
                Input::Kept(sender, serial, None)
            }),
            Effect::Leave(why) => {
                match why {
                    Parting::Forgotten => tracing::warn!("this host has been forgotten, and so stops"),
                    Parting::TimeUp => tracing::info!("this host's time is nearly up, and so it stops"),
                    Parting::Idle => tracing::info!("this host has had no task for a while, and so stops"),
                }
                host.leave.notify_one();
            }
            Effect::Announce(presence, command) => self
                .answer(|host| async move { Input::Announced(presence, host.ledger.propose(command).await.map(drop)) }),
            Effect::Ask(query) => {
                self.answer(|host| async move { Input::Answered(Box::new(handover::answer(&host, query).await)) })
            }
            Effect::HandedOver(outcome) => {
                if outcome.trouble.is_some() || !outcome.stranded.is_empty() {
                    tracing::warn!(jobs = outcome.stranded.len(), outcome.trouble, "not everything was handed over");
                }
                host.home.remove_socket();
                host.handover.send_replace(Some(outcome));
            }
            Effect::Exit => {}
            Effect::Count(news) => host.counts.add(news),
            Effect::GaveUp(other) => tracing::warn!(host = host.peers.name(other), "a host is down"),
            Effect::Unpin(pins) => {
                let store = host.store.clone();
                spawn_blocking(move || store.release(pins));
            }
            Effect::Close { key, purge } => {
                runners.for_each(|runner| runner.close_job(key, !purge));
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

    /// The last steps of a shutdown. Other hosts run this one's tasks again as soon as it says goodbye, so any that are
    /// left are killed first. A daemon that restarts says no goodbye, and leaves its tasks to the reaper.
    async fn leave(self, reaper: JoinHandle<()>) {
        let Self { host, node, inbox, endpoint, follower, _claim } = self;
        drop(inbox);
        follower.abort();
        let (batches, goodbyes) = node.leave(host.clock.now());
        host.home.remove_socket();
        host.processes.shut_down().await;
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
        host.ledger.close().await;
        if let Err(error) = feed::remember_voters(&host) {
            tracing::warn!("{error:#}");
        }
        tracing::info!("stopped");
    }
}

async fn record(host: Arc<Host>, batches: Vec<Batch>) -> Input {
    Input::Recorded(match host.ledger.propose(Command::Record(batches)).await {
        Ok(Verdict::Recorded { deposed }) => Some(deposed),
        failed => {
            tracing::warn!(error = ?failed.err().map(|error| error.to_string()), "cannot record results yet");
            None
        }
    })
}
