//! Answers the Raft messages that other replicas send to this one.

use std::io::{self, Seek, Write};
use std::time::Instant;

use apollo_shared::codec::WIRE;
use apollo_shared::model::ids::VoterId;
use apollo_shared::transport::{Channel, SILENCE};
use apollo_shared::wire::client::rpc::{DataStream, Raft, Refusal, ReplyTo};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, VoteRequest};
use openraft::{Snapshot, SnapshotMeta, Vote};
use serde_bytes::ByteBuf;

use super::Ledger;
use crate::ledger::image;
use crate::ledger::raft::Image;
use crate::ledger::raft::network::{Appended, Call, Envelope};
use crate::ledger::raft::stored::{Ballot, Position};
use crate::ledger::replica::Replica;
use crate::store::blocking;

impl Ledger {
    pub async fn serve_raft(
        &self,
        message: &[u8],
        channel: &mut Channel,
        reply: &ReplyTo<Raft>,
        stream: DataStream,
    ) -> Result<ByteBuf, Refusal> {
        let replica = self.working_replica()?;
        let Envelope { ledger_generation, to, vote, call } =
            WIRE.decode(message).map_err(|error| Refusal::Invalid(error.to_string()))?;
        if !replica.context.peers.on_ledger_generation(ledger_generation)
            || (ledger_generation, to) != (replica.ledger_generation, replica.voter_id)
        {
            return Err(Refusal::Unreachable("that copy of the ledger is no more".into()));
        }
        let (raft, vote) = (&replica.raft, Vote::from(vote));
        let answer = match call {
            Call::Append { previous, mut entries, committed } => {
                if !replica.network.staged.fill_in(&mut entries) {
                    return Ok(WIRE.encode(&Appended::Unstaged).into());
                }
                let (prev_log_id, leader_commit) = (previous.map(Into::into), committed.map(Into::into));
                let entries = entries.into_iter().map(Into::into).collect();
                let request = AppendEntriesRequest { vote, prev_log_id, entries, leader_commit };
                let appended = match channel.working(raft.append_entries(request)).await?.map_err(failed)? {
                    AppendEntriesResponse::Success => Appended::All,
                    AppendEntriesResponse::Conflict => Appended::Conflict,
                    AppendEntriesResponse::HigherVote(vote) => Appended::HigherVote((&vote).into()),
                    AppendEntriesResponse::PartialSuccess(_) => return Err(Refusal::unexpected()),
                };
                if !matches!(appended, Appended::HigherVote(_)) {
                    *replica.heard.lock() = Some(Instant::now());
                    replica.context.set_leader(VoterId(vote.leader_id.node_id).host());
                }
                WIRE.encode(&appended)
            }
            Call::Vote { last } => {
                let request = VoteRequest::new(vote, last.map(Into::into));
                // Noted before the vote too, so that this replica does not stand for election while its vote is being synced.
                if request.last_log_id >= raft.data_metrics().borrow().last_log {
                    *replica.last_election.lock() = Some(Instant::now());
                }
                let given = channel.working(raft.vote(request)).await?.map_err(failed)?;
                if given.vote_granted {
                    *replica.last_election.lock() = Some(Instant::now());
                }
                WIRE.encode(&(Ballot::from(&given.vote), given.vote_granted, given.last_log_id.map(Position::from)))
            }
            Call::Busy => {
                let is_followed = raft.server_metrics().borrow().vote.leader_id == vote.leader_id;
                if is_followed {
                    *replica.heard.lock() = Some(Instant::now());
                }
                WIRE.encode(&is_followed)
            }
            Call::Snapshot(applied) => {
                channel.respond(&reply.with(ByteBuf::new())).await?;
                let image = receive_image(&replica, channel, stream).await?;
                let (last_log_id, last_membership) = applied.into_state();
                let meta = SnapshotMeta { snapshot_id: format!("{last_log_id:?}"), last_log_id, last_membership };
                let installing = raft.install_full_snapshot(vote, Snapshot { meta, snapshot: Box::new(image) });
                WIRE.encode(&Ballot::from(&channel.working(installing).await?.map_err(failed)?.vote))
            }
        };
        Ok(answer.into())
    }
}

fn failed(error: impl ToString) -> Refusal {
    Refusal::Unreachable(error.to_string())
}

async fn receive_image(replica: &Replica, channel: &mut Channel, stream: DataStream) -> Result<Image, Refusal> {
    let scratch = replica.context.scratch.clone();
    let mut file = blocking(move || tempfile::tempfile_in(scratch)).await?;
    let silent = |_| Refusal::Unreachable("the leader has stopped sending".into());
    while let Some(data) = tokio::time::timeout(SILENCE * 200, channel.data(stream)).await.map_err(silent)?? {
        file = blocking(move || file.write_all(&data).map(|()| file)).await?;
    }
    let checking = blocking(move || {
        file.rewind()?;
        image::check(&file).map_err(io::Error::other)?;
        file.rewind().map(|()| Image::Received(file))
    });
    channel.working(checking).await?
}
