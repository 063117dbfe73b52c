//! Raft's messages between replicas, and the sending of them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use apollo_shared::codec::{WIRE, encoded_size};
use apollo_shared::model::ids::{LedgerGeneration, VoterId};
use apollo_shared::transport::Channel;
use apollo_shared::wire::client::rpc::{DataStream, Raft, Refusal};
use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse};
use openraft::{EmptyNode, RaftNetwork, RaftNetworkFactory, Snapshot, SnapshotMeta, Vote};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::staging::Staged;
use super::stored::{Applied, Ballot, LogEntry, Position};
use super::{Image, Types};
use crate::ledger::context::LedgerContext;
use crate::ledger::image;
use crate::net::stream::send_rest;
use crate::store::blocking;

/// An append stops before the entry that would take it past this size, but always has at least one entry.
const APPEND_BYTES: usize = 8 << 20;
const BACKOFF: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub ledger_generation: LedgerGeneration,
    pub to: VoterId,
    pub vote: Ballot,
    pub call: Call,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Append {
        previous: Option<Position>,
        entries: Vec<LogEntry>,
        committed: Option<Position>,
    },
    Vote {
        last: Option<Position>,
    },
    /// The receiver answers with an empty reply, and the sender then streams the image.
    Snapshot(Applied),
    /// Not a Raft message. It says that the leader is alive, though a slow disk is holding up its heartbeat.
    Busy,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Appended {
    All,
    Conflict,
    HigherVote(Ballot),
    /// A command was left out that is not [staged](super::staging) there.
    Unstaged,
}

#[derive(Clone)]
pub(crate) struct Network {
    pub context: Arc<LedgerContext>,
    pub staged: Arc<Staged>,
    pub ledger_generation: LedgerGeneration,
    pub to: VoterId,
}

type Answer<T> = Result<T, RPCError<u64, EmptyNode, RaftError<u64>>>;

fn unreachable(error: Refusal) -> Unreachable {
    Unreachable::new(&error)
}

async fn answer<T: DeserializeOwned>(channel: &mut Channel) -> Result<T, Refusal> {
    WIRE.decode(&channel.reply::<Raft>().await?).map_err(|error| Refusal::Failed(error.to_string()))
}

impl Network {
    async fn send(&self, vote: &Vote<u64>, call: Call) -> Result<(Channel, DataStream), Refusal> {
        let envelope =
            WIRE.encode(&Envelope { ledger_generation: self.ledger_generation, to: self.to, vote: vote.into(), call });
        let mut channel = self.context.peers.channel(self.to.host()).await?;
        let stream = channel.open(Raft { message: envelope.into() }).await?;
        Ok((channel, stream))
    }

    async fn call<T: DeserializeOwned>(&self, vote: &Vote<u64>, call: Call) -> Result<T, Unreachable> {
        async { answer(&mut self.send(vote, call).await?.0).await }.await.map_err(unreachable)
    }

    /// Sends [`Call::Busy`]. Returns true if the other replica still follows this one.
    pub async fn say_busy(self, vote: Vote<u64>) -> bool {
        self.call(&vote, Call::Busy).await.unwrap_or(false)
    }

    async fn send_snapshot(&self, vote: Vote<u64>, snapshot: Snapshot<Types>) -> Result<Ballot, Refusal> {
        let SnapshotMeta { last_log_id, last_membership, .. } = snapshot.meta;
        let (mut channel, stream) =
            self.send(&vote, Call::Snapshot(Applied::new(last_log_id, &last_membership))).await?;
        channel.reply::<Raft>().await?;
        let (Image::Open(read), scratch) = (*snapshot.snapshot, self.context.scratch.clone()) else {
            return Err(Refusal::unexpected());
        };
        let file = channel.working(blocking(move || image::spool(&read, &scratch).map_err(io::Error::other))).await??;
        send_rest(file, &mut channel, stream).await?;
        channel.respond(&stream.end()).await?;
        answer(&mut channel).await
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Self;

    async fn new_client(&mut self, voter_id: u64, _: &EmptyNode) -> Self {
        Self { to: VoterId(voter_id), ..self.clone() }
    }
}

impl RaftNetwork<Types> for Network {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Answer<AppendEntriesResponse<u64>> {
        let (count, mut bytes) = (request.entries.len(), 0);
        let fits = |entry: &LogEntry| {
            let is_first = bytes == 0;
            bytes += encoded_size(entry);
            is_first || bytes <= APPEND_BYTES
        };
        let mut entries: Vec<_> = request.entries.into_iter().map(LogEntry::from).take_while(fits).collect();
        let last_of_part = entries.last().filter(|_| entries.len() < count).map(|last| last.position.into());
        // The append may have been cut short, and the follower must not commit past the entries that it is known to have.
        let committed =
            request.leader_commit.min(entries.last().map(|last| last.position.into()).or(request.prev_log_id));
        let previous = request.prev_log_id.map(Position::from);
        let append = |entries| Call::Append { previous, entries, committed: committed.map(Position::from) };
        let whole = self.staged.leave_out(&mut entries);
        let appended = match (self.call(&request.vote, append(entries)).await?, whole) {
            (Appended::Unstaged, Some(whole)) => self.call(&request.vote, append(whole)).await?,
            (appended, _) => appended,
        };
        Ok(match appended {
            Appended::Unstaged => return Err(unreachable(Refusal::unexpected()).into()),
            Appended::All if last_of_part.is_some() => AppendEntriesResponse::PartialSuccess(last_of_part),
            Appended::All => AppendEntriesResponse::Success,
            Appended::Conflict => AppendEntriesResponse::Conflict,
            Appended::HigherVote(ballot) => AppendEntriesResponse::HigherVote(ballot.into()),
        })
    }

    async fn vote(&mut self, request: VoteRequest<u64>, _: RPCOption) -> Answer<VoteResponse<u64>> {
        let call = Call::Vote { last: request.last_log_id.map(Position::from) };
        let (ballot, vote_granted, last): (Ballot, bool, Option<Position>) = self.call(&request.vote, call).await?;
        Ok(VoteResponse { vote: ballot.into(), vote_granted, last_log_id: last.map(Into::into) })
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote<u64>,
        snapshot: Snapshot<Types>,
        closed: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<u64>, StreamingError<Types, Fatal<u64>>> {
        tokio::select! {
            sent = self.send_snapshot(vote, snapshot) => Ok(SnapshotResponse::new(sent.map_err(unreachable)?.into())),
            closed = closed => Err(closed.into()),
        }
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(BACKOFF))
    }
}
