//! A replica: one host's copy of the ledger, and the Raft instance that keeps it in step with the others.

mod accuracy;
mod election;
mod leadership;
mod queries;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use apollo_shared::model::ids::{HostId, JobId, LedgerGeneration, VoterId};
use apollo_shared::stored::record::{Command, Verdict};
use apollo_shared::wire::client::rpc::Refusal;
use openraft::storage::RaftLogStorage;
use openraft::{Config, LogId, Raft, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::task::JoinSet;

use self::election::VOTE_TIME;
use self::leadership::Leadership;
use super::context::LedgerContext;
use super::disk::{LedgerDb, RECORDS, RecordTable};
use super::raft::Types;
use super::raft::network::Network;
use super::raft::storage::Storage;
use super::raft::stored::Encoded;
use super::state::{self, Change, Reader};
use super::{recovery, secrets};
use crate::store::blocking;

const PROPOSAL_QUEUE: usize = 256;
/// An entry of this size does not wait for the one before, so that writing, replicating and applying overlap under load. The
/// database rounds an entry up to a power of two, so this leaves room below 1 MiB for the entry's last command.
const ENTRY_BYTES: usize = 960 << 10;
const ENTRIES_UNDER_WAY: usize = 4;
/// A subscriber to the feed that falls this many changes behind is dropped, and starts again from the present state.
const FEED: usize = 1_024;

type Proposal = (Command, oneshot::Sender<Verdict>);
type Watchers = Mutex<HashMap<JobId, watch::Sender<()>>>;

pub(super) struct Replica {
    pub context: Arc<LedgerContext>,
    pub voter_id: VoterId,
    pub ledger_generation: LedgerGeneration,
    pub raft: Raft<Types>,
    pub network: Network,
    pub disk: LedgerDb,
    pub feed: broadcast::Sender<Arc<Change>>,
    pub watchers: Arc<Watchers>,
    /// Signalled when the controller may have something to do.
    pub wakeup: watch::Sender<()>,
    pub leadership: Mutex<Option<Leadership>>,
    /// When a leader last sent this replica a message.
    pub heard: Mutex<Option<Instant>>,
    /// When this replica last stood for election, or was asked for its vote by a candidate that could win it.
    pub last_election: Mutex<Option<Instant>>,
    storage: Storage,
    /// The last entry of the log when this replica was opened.
    opened_with: Option<LogId<u64>>,
    proposals: mpsc::Sender<Proposal>,
}

pub(super) fn not_leading() -> Refusal {
    Refusal::Unreachable("this host does not lead the ledger".into())
}

/// Openraft ties its timeouts together: an append gets one heartbeat interval, which is too little for a large job, and
/// a silent leader is waited for longer still. So its timers are off, and [`election`] and [`leadership`] keep the
/// time. The three timeouts below have only the effects that their comments name.
pub(super) fn config() -> Config {
    Config {
        enable_tick: false,
        // The time limit of an append. One that makes no progress is ended much sooner, by the transport.
        heartbeat_interval: 600_000,
        // Only has to be less than the maximum. The real time limit of a vote comes from `raft::runtime`.
        election_timeout_min: VOTE_TIME.as_millis() as u64,
        // A replica grants no vote for this long after a leader's message.
        election_timeout_max: VOTE_TIME.as_millis() as u64 + 1,
        max_payload_entries: 64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(256),
        max_in_snapshot_log_to_keep: 256,
        ..Config::default()
    }
}

impl Replica {
    /// Fails with [`Damaged`](super::disk::Damaged) if the file is corrupt, or is missing though not `may_be_new`.
    pub async fn open(context: &Arc<LedgerContext>, may_be_new: bool) -> Result<Arc<Self>> {
        let (own, ledger_generation) = (context.clone(), *context.peers.ledger_generation().borrow());
        let opening = move || recovery::open(&own.path, &own.token, own.here, ledger_generation, may_be_new);
        let (disk, voter_id, ledger_generation) = tokio::task::spawn_blocking(opening).await??;
        context.peers.on_ledger_generation(ledger_generation);
        let (feed, watchers, wakeup) =
            (broadcast::Sender::new(FEED), Arc::<Watchers>::default(), watch::Sender::new(()));
        let (followers, watching, waking, told) = (feed.clone(), watchers.clone(), wakeup.clone(), context.clone());
        let on_applied = move |changes: Vec<Change>, voters: Option<Vec<HostId>>| {
            for change in changes {
                match change {
                    Change::Job(job) => _ = watching.lock().remove(&job),
                    change => {
                        waking.send_if_modified(|()| matches!(change, Change::Host(_)));
                        if matches!(change, Change::Duty(..)) {
                            told.assigned.notify_one();
                        }
                        let _ = followers.send(Arc::new(change));
                    }
                }
            }
            voters.into_iter().for_each(|voters| _ = told.voters.send_replace(voters));
        };
        let mut storage = Storage::new(disk.clone(), Arc::new(on_applied))?;
        let opened_with = storage.get_log_state().await?.last_log_id;
        let network = Network { context: context.clone(), staged: Arc::default(), ledger_generation, to: VoterId(0) };
        let raft = Raft::new(voter_id.0, Arc::new(config()), network.clone(), storage.clone(), storage.clone())
            .await
            .context("cannot start Raft")?;
        let (proposals, queued) = mpsc::channel(PROPOSAL_QUEUE);
        tokio::spawn(commit_in_groups(raft.clone(), queued));
        Ok(Arc::new(Self {
            context: context.clone(),
            voter_id,
            ledger_generation,
            raft,
            network,
            disk,
            feed,
            watchers,
            wakeup,
            leadership: Mutex::default(),
            heard: Mutex::default(),
            last_election: Mutex::default(),
            storage,
            opened_with,
            proposals,
        }))
    }

    /// Runs elections and the leader's duties. Returns only if Raft stops, with the reason.
    pub async fn run(self: Arc<Self>) -> String {
        let mut metrics = self.raft.metrics();
        let stopped = async {
            let ended = metrics.wait_for(|metrics| metrics.running_state.is_err()).await;
            let fatal = ended.ok().and_then(|metrics| metrics.running_state.clone().err());
            fatal.map_or("Raft has ended".into(), |fatal| fatal.to_string())
        };
        tokio::select! {
            reason = stopped => reason,
            never = self.campaign() => match never {},
            never = self.keep_leader_lease() => match never {},
            never = self.run_controller() => match never {},
            never = self.manage_voters() => match never {},
        }
    }

    pub async fn close(&self) {
        *self.leadership.lock() = None;
        let _ = self.raft.shutdown().await;
        let _ = self.disk.seal().await;
    }

    pub fn has_records(&self) -> bool {
        self.raft.metrics().borrow().last_applied.is_some()
    }

    /// The voters, as of the last entry applied.
    pub fn voters(&self) -> Vec<HostId> {
        self.storage.voters().unwrap_or_default()
    }

    /// Reads on the daemon's own thread, so it is only for a few small records.
    pub fn read_now<T>(&self, read: impl FnOnce(Reader) -> state::Result<T>) -> Result<T, Refusal> {
        read_records(&self.disk, read).map_err(|error| Refusal::Unreachable(error.to_string()))
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Reader) -> state::Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let disk = self.disk.clone();
        let read = blocking(move || read_records(&disk, read).map_err(std::io::Error::other)).await;
        read.map_err(|error| Refusal::Unreachable(error.to_string()))
    }

    /// Returns once this replica has applied every entry that any leader has acknowledged.
    pub async fn catch_up(&self) -> Result<(), Refusal> {
        catch_up(&self.raft, self.opened_with).await
    }

    pub async fn propose(&self, mut command: Command) -> Result<Verdict, Refusal> {
        if let Command::Submit(submit) | Command::Apply(submit) = &mut command {
            secrets::encrypt(&mut submit.submission, &self.context.token);
        }
        let (answer, answered) = oneshot::channel();
        let _ = self.proposals.send((command, answer)).await;
        answered.await.map_err(|_| not_leading())
    }
}

/// A leader that restarts resumes its old term, and openraft then counts as committed only the entries whose effects
/// were synced. Any later entry in its log may have been acknowledged too, so this waits until `opened_with` is
/// applied. That spares a second sync for each commit. In a new term, the first entry comes after `opened_with` anyway.
pub(super) async fn catch_up(raft: &Raft<Types>, opened_with: Option<LogId<u64>>) -> Result<(), Refusal> {
    raft.ensure_linearizable().await.map_err(|_| not_leading())?;
    let mut metrics = raft.metrics();
    let applied = metrics.wait_for(|metrics| metrics.last_applied >= opened_with).await;
    applied.map(drop).map_err(|_| not_leading())
}

fn read_records<T>(disk: &LedgerDb, read: impl FnOnce(Reader) -> state::Result<T>) -> Result<T> {
    Ok(read(Reader(&RecordTable(disk.read()?.open_table(RECORDS)?)))?)
}

/// Group commit: all the commands that arrive during one sync share the next log entry.
async fn commit_in_groups(raft: Raft<Types>, mut queued: mpsc::Receiver<Proposal>) {
    let mut writes = JoinSet::new();
    while let Some(first) = queued.recv().await {
        let (mut commands, mut answers, mut bytes, mut next) = (Vec::new(), Vec::new(), 0, Some(first));
        while let Some((command, answer)) = next {
            // A command whose proposer has given up is dropped, so that it does not take effect long afterwards.
            if !answer.is_closed() {
                bytes += commands.push_mut(Encoded::new(&command)).size();
                answers.push(answer);
            }
            next = (bytes < ENTRY_BYTES).then(|| queued.try_recv().ok()).flatten();
        }
        if !commands.is_empty() {
            let raft = raft.clone();
            writes.spawn(async move {
                if let Ok(written) = raft.client_write(commands).await {
                    answers.into_iter().zip(written.data).for_each(|(answer, verdict)| _ = answer.send(verdict));
                }
            });
        }
        let is_behind = bytes >= ENTRY_BYTES;
        while writes.len() >= if is_behind { ENTRIES_UNDER_WAY } else { 1 } {
            writes.join_next().await;
        }
    }
}
