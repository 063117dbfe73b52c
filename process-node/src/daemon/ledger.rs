//! The ledger as the rest of the daemon sees it, whether it is kept here or on another host.

mod alone;
mod disk;
mod storage;
mod stored;
mod voter;

use std::sync::Arc;
use std::time::Duration;

use apollo_job_manager::manager::Assignment;
use apollo_shared::ids::{HostId, TaskId};
use apollo_shared::record::{Command, JobRecord, JobState, Verdict};
use apollo_shared::rpc::{LedgerRequest, Refusal, Reply, Request, Response};
use apollo_shared::transport::Channel;

pub(super) use self::voter::{FOUNDER, Voter};
use super::handle::NodeHandle;
use super::peers::Peers;
use crate::node::Input;

const PATIENCE: Duration = Duration::from_secs(10);
const FOLLOW_AGAIN: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) enum Ledger {
    Here(Arc<Voter>),
    At(HostId, Arc<Peers>),
}

impl Ledger {
    pub fn voter(&self) -> HostId {
        match self {
            Self::Here(_) => FOUNDER,
            Self::At(voter, _) => *voter,
        }
    }

    pub async fn call(&self, request: LedgerRequest) -> Response {
        let (voter, peers) = match self {
            Self::Here(voter) => return voter.call(request).await,
            Self::At(voter, peers) => (*voter, peers),
        };
        let patience =
            PATIENCE + if let LedgerRequest::Changes { .. } = request { voter::LONG_POLL } else { Duration::ZERO };
        let request = Request::Ledger(request);
        let call = async {
            // The first try may be the one that finds a connection dead. Every request can be repeated.
            match peers.channel(voter).await?.call(&request).await {
                Err(Refusal::Unreachable(_)) => peers.channel(voter).await?.call(&request).await,
                response => response,
            }
        };
        let silent = || Refusal::Unreachable(format!("host `{}` does not answer", peers.name(voter)));
        match tokio::time::timeout(patience, call).await.unwrap_or_else(|_| Err(silent())) {
            Err(Refusal::Unreachable(reason)) => {
                Err(Refusal::Unreachable(format!("cannot reach the ledger: {reason}")))
            }
            response => response,
        }
    }

    pub async fn propose(&self, command: Command) -> Result<Verdict, Refusal> {
        match self.call(LedgerRequest::Propose(command)).await? {
            Reply::Verdict(Verdict::Refused(reason)) => Err(Refusal::Invalid(reason)),
            Reply::Verdict(verdict) => Ok(verdict),
            _ => Err(Refusal::unexpected()),
        }
    }

    /// Keeps the node told of the hosts and of its duties, for as long as the daemon runs.
    pub async fn follow(self, here: HostId, peers: Arc<Peers>, node: NodeHandle) {
        loop {
            let Err(error) = self.follow_once(here, &peers, &node).await;
            tracing::debug!(%error, "lost the ledger's feed");
            tokio::time::sleep(FOLLOW_AGAIN).await;
        }
    }

    async fn follow_once(
        &self,
        here: HostId,
        peers: &Peers,
        node: &NodeHandle,
    ) -> Result<std::convert::Infallible, Refusal> {
        let mut feed = match self {
            Self::Here(voter) => {
                let (voter, [ours, mut theirs]) = (voter.clone(), in_memory());
                tokio::spawn(async move { voter.feed(here, &mut theirs).await });
                ours
            }
            Self::At(voter, peers) => {
                let mut channel = peers.channel(*voter).await?;
                channel.send(&Request::Follow(here)).await?;
                channel
            }
        };
        loop {
            match feed.reply().await? {
                Reply::Roster(roster) => {
                    for host in roster.hosts {
                        peers.on_host(&host);
                        node.tell(Input::Host(host)).await;
                    }
                }
                Reply::Job(job) if job.settled || !job.after.is_empty() => {}
                Reply::Job(job) => {
                    let (id, epoch, cancelled) = (job.id, job.epoch, job.state == JobState::Cancelled);
                    if !cancelled || !node.ask(move |node, _| node.manages(id, epoch)).await? {
                        tracing::debug!(job = %id, %epoch, "managing");
                        node.tell(Input::Manage(Box::new(self.assignment(job).await?))).await;
                    }
                    if cancelled {
                        node.tell(Input::Cancel(id)).await;
                    }
                }
                _ => return Err(Refusal::unexpected()),
            }
        }
    }

    async fn assignment(&self, record: JobRecord) -> Result<Assignment, Refusal> {
        let Reply::Submission(submission) = self.call(LedgerRequest::Submission(record.id)).await? else {
            return Err(Refusal::unexpected());
        };
        let (mut tasks, mut from) = (Vec::new(), (record.batches > 0).then_some(TaskId(0)));
        while let Some(first) = from {
            let Reply::Tasks(page) = self.call(LedgerRequest::Tasks(record.id, first)).await? else {
                return Err(Refusal::unexpected());
            };
            from = page.last().and_then(|last| last.task.0.checked_add(1)).map(TaskId);
            tasks.extend(page);
        }
        Ok(Assignment { record, submission, tasks })
    }
}

fn in_memory() -> [Channel; 2] {
    let (one, other) = tokio::io::duplex(64 << 10);
    [one, other].map(|end| {
        let (reader, writer) = tokio::io::split(end);
        Channel::new(reader, writer)
    })
}
