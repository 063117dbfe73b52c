//! The ledger on the host that keeps it: proposals go through Raft, and reads go to the disk.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use apollo_job_manager::ledger::{self, Change, Reader};
use apollo_resource_monitor::Scorecard;
use apollo_shared::ids::{HostId, JobId};
use apollo_shared::record::{Command, JobRecord, Verdict};
use apollo_shared::rpc::{Accuracy, Changes, LedgerRequest, Refusal, Reply, Response, Roster};
use apollo_shared::transport::Channel;
use openraft::{Config, Raft, ServerState, SnapshotPolicy};
use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc, oneshot, watch};

use super::alone::Alone;
use super::disk::{Disk, RECORDS, RecordTable};
use super::storage::{Storage, Types};
use crate::daemon::transfer::blocking;

/// The host that founds a cluster is the first to join it.
pub(in crate::daemon) const FOUNDER: HostId = HostId(1);
pub(super) const LONG_POLL: Duration = Duration::from_secs(5);
const PROPOSAL_QUEUE: usize = 256;
/// A follower that falls this far behind is dropped, and starts again from the present.
const FEED: usize = 1_024;
/// `accuracy` with no job goes back through the jobs until it has this many attempts or has read this many jobs.
const ACCURACY_ATTEMPTS: usize = 100_000;
const ACCURACY_JOBS: usize = 10_000;

type Proposal = (Command, oneshot::Sender<Result<Verdict, Refusal>>);
type Watchers = Mutex<HashMap<JobId, watch::Sender<()>>>;

pub(in crate::daemon) struct Voter {
    raft: Raft<Types>,
    disk: Disk,
    proposals: mpsc::Sender<Proposal>,
    feed: broadcast::Sender<Arc<Change>>,
    watchers: Arc<Watchers>,
}

impl Voter {
    /// Returns once it leads.
    pub async fn open(path: &Path) -> Result<Self> {
        let (feed, watchers) = (broadcast::Sender::new(FEED), Arc::<Watchers>::default());
        let (followers, watching) = (feed.clone(), watchers.clone());
        let on_applied = move |changes: Vec<Change>| {
            for change in changes {
                match change {
                    Change::Job(job) => _ = watching.lock().remove(&job),
                    change => _ = followers.send(Arc::new(change)),
                }
            }
        };
        let disk = Disk::open(path)?;
        let storage = Storage { disk: disk.clone(), on_applied: Arc::new(on_applied) };
        let config = Config {
            heartbeat_interval: 250,
            election_timeout_min: 1_000,
            election_timeout_max: 2_000,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(256),
            max_in_snapshot_log_to_keep: 64,
            ..Config::default()
        };
        let raft = Raft::new(FOUNDER.0.into(), Arc::new(config.validate()?), Alone, storage.clone(), storage).await?;
        if !raft.is_initialized().await? {
            raft.initialize(BTreeSet::from([u64::from(FOUNDER.0)])).await?;
        }
        raft.wait(Some(Duration::from_secs(20)))
            .state(ServerState::Leader, "lead")
            .await
            .context("it did not come to lead")?;
        let (proposals, queued) = mpsc::channel(PROPOSAL_QUEUE);
        tokio::spawn(commit_in_groups(raft.clone(), queued));
        Ok(Self { raft, disk, proposals, feed, watchers })
    }

    pub async fn close(&self) {
        let _ = self.raft.shutdown().await;
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Reader) -> ledger::Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let disk = self.disk.clone();
        let read = move || -> Result<T> { Ok(read(Reader(&RecordTable(disk.read()?.open_table(RECORDS)?)))?) };
        blocking(move || read().map_err(std::io::Error::other)).await
    }

    /// Reads something of a job that must exist.
    async fn read_job<T: Send + 'static>(
        &self,
        job: JobId,
        read: impl FnOnce(Reader, JobRecord) -> ledger::Result<Option<T>> + Send + 'static,
    ) -> Result<T, Refusal> {
        let found = self.read(move |reader| reader.job(job)?.map_or(Ok(None), |record| read(reader, record))).await?;
        found.ok_or_else(|| Refusal::Invalid(format!("there is no job {job}; `apollo jobs` lists them")))
    }

    pub async fn call(&self, request: LedgerRequest) -> Response {
        Ok(match request {
            LedgerRequest::Propose(command) => {
                let (answer, answered) = oneshot::channel();
                let _ = self.proposals.send((command, answer)).await;
                Reply::Verdict(answered.await.map_err(|_| Refusal::Unreachable("the ledger is stopping".into()))??)
            }
            LedgerRequest::Roster => {
                Reply::Roster(Roster { hosts: self.read(|reader| reader.hosts()).await?, voters: self.voters() })
            }
            LedgerRequest::Job(job) => Reply::Job(self.read_job(job, |_, record| Ok(Some(record))).await?),
            LedgerRequest::Jobs(from) => Reply::Jobs(self.read(move |reader| reader.jobs(from)).await?),
            LedgerRequest::Submission(job) => {
                Reply::Submission(self.read_job(job, move |reader, _| reader.submission(job)).await?)
            }
            LedgerRequest::Tasks(job, from) => Reply::Tasks(self.read(move |reader| reader.tasks(job, from)).await?),
            LedgerRequest::Changes { job, seen, tasks_from } => {
                Reply::Changes(self.changes(job, seen, tasks_from).await?)
            }
            LedgerRequest::History(steps) => Reply::History(self.read(move |reader| reader.history(steps)).await?),
            LedgerRequest::Accuracy(Some(job)) => Reply::Accuracy(
                self.read_job(job, move |reader, _| accuracy(reader, [job].into_iter()).map(Some)).await?,
            ),
            LedgerRequest::Accuracy(None) => Reply::Accuracy(
                self.read(|reader| accuracy(reader, (1..=reader.last_job()?.0).rev().map(JobId))).await?,
            ),
        })
    }

    fn voters(&self) -> Vec<HostId> {
        self.raft.metrics().borrow().membership_config.voter_ids().map(|id| HostId(id as u32)).collect()
    }

    async fn changes(
        &self,
        job: JobId,
        seen: Option<Box<JobRecord>>,
        tasks_from: Option<u64>,
    ) -> Result<Changes, Refusal> {
        let read = || {
            self.read_job(job, move |reader, record| {
                let (tasks, next_batch) =
                    tasks_from.map_or(Ok((Vec::new(), record.batches)), |from| reader.changed_tasks(job, from))?;
                Ok(Some(Changes { job: record, tasks, next_batch }))
            })
        };
        // The sender is dropped when the job changes.
        let mut changed = self.watchers.lock().entry(job).or_default().subscribe();
        let mut changes = read().await;
        if changes.as_ref().is_ok_and(|now| Some(&now.job) == seen.as_deref() && now.tasks.is_empty()) {
            let _ = tokio::time::timeout(LONG_POLL, changed.changed()).await;
            changes = read().await;
        }
        drop(changed);
        let mut watchers = self.watchers.lock();
        if watchers.get(&job).is_some_and(watch::Sender::is_closed) {
            watchers.remove(&job);
        }
        changes
    }

    /// Sends the hosts and the jobs that `host` manages, and then every change to them.
    pub async fn feed(&self, host: HostId, channel: &mut Channel) -> Response {
        let mut feed = self.feed.subscribe();
        channel.answer(self.call(LedgerRequest::Roster).await?).await?;
        for job in self.read(move |reader| reader.managed_by(host)).await? {
            channel.answer(Reply::Job(job)).await?;
        }
        loop {
            let change = tokio::select! {
                change = feed.recv() => change.map_err(|error| Refusal::Failed(error.to_string()))?,
                () = channel.abandoned() => return Ok(Reply::End),
            };
            match &*change {
                Change::Host(record) => {
                    channel.answer(Reply::Roster(Roster { hosts: vec![record.clone()], voters: self.voters() })).await?
                }
                Change::Duty(job) if job.manager == host => channel.answer(Reply::Job(job.clone())).await?,
                Change::Duty(_) | Change::Job(_) => {}
            }
        }
    }
}

/// The disk has no group commit, so all that arrives during one sync shares the next.
async fn commit_in_groups(raft: Raft<Types>, mut queued: mpsc::Receiver<Proposal>) {
    let mut group = Vec::new();
    while queued.recv_many(&mut group, PROPOSAL_QUEUE).await > 0 {
        let (commands, answers): (Vec<_>, Vec<_>) = group.drain(..).unzip();
        match raft.client_write(commands).await {
            Ok(written) => {
                answers.into_iter().zip(written.data).for_each(|(answer, verdict)| _ = answer.send(Ok(verdict)))
            }
            Err(error) => {
                let refusal = Refusal::Unreachable(format!("the ledger cannot record anything: {error}"));
                answers.into_iter().for_each(|answer| _ = answer.send(Err(refusal.clone())));
            }
        }
    }
}

fn accuracy(reader: Reader, jobs: impl Iterator<Item = JobId>) -> ledger::Result<Box<Accuracy>> {
    let mut card = Scorecard::default();
    for job in jobs.take(ACCURACY_JOBS) {
        if card.count() >= ACCURACY_ATTEMPTS {
            break;
        }
        card.add_corrections(reader.job(job)?.map(|record| record.progress.corrections).unwrap_or_default());
        reader.visit_tasks(job, |task| task.attempts.iter().for_each(|attempt| card.add(attempt)))?;
    }
    Ok(Box::new(card.summary()))
}
