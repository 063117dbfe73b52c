//! Raft's values as they are stored. These types are our own, so that a new version of openraft changes no file.

use std::collections::BTreeSet;

use apollo_shared::codec::{COMMAND, CodecError, RAFT};
use apollo_shared::model::ids::{HostId, VoterId};
use apollo_shared::stored::record::Command;
use openraft::{CommittedLeaderId, EmptyNode, Entry, EntryPayload, LogId, Membership, StoredMembership, Vote};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Types;
use crate::ledger::disk::Damaged;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Position {
    pub term: u64,
    pub leader: u64,
    pub index: u64,
}

impl From<LogId<u64>> for Position {
    fn from(id: LogId<u64>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for LogId<u64> {
    fn from(position: Position) -> Self {
        Self::new(CommittedLeaderId::new(position.term, position.leader), position.index)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub term: u64,
    pub candidate: u64,
    pub won: bool,
}

impl From<&Vote<u64>> for Ballot {
    fn from(vote: &Vote<u64>) -> Self {
        Self { term: vote.leader_id.term, candidate: vote.leader_id.node_id, won: vote.committed }
    }
}

impl From<Ballot> for Vote<u64> {
    fn from(ballot: Ballot) -> Self {
        Self { committed: ballot.won, ..Self::new(ballot.term, ballot.candidate) }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Members {
    /// One set of voters, or two during a change of membership (joint consensus).
    pub voters: Vec<BTreeSet<u64>>,
    pub all: BTreeSet<u64>,
}

impl From<&Membership<u64, EmptyNode>> for Members {
    fn from(membership: &Membership<u64, EmptyNode>) -> Self {
        Self { voters: membership.get_joint_config().clone(), all: membership.nodes().map(|(&id, _)| id).collect() }
    }
}

impl From<Members> for Membership<u64, EmptyNode> {
    fn from(members: Members) -> Self {
        Self::new(members.voters, members.all)
    }
}

/// How far the log has been applied to the records.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Applied {
    pub last: Option<Position>,
    pub members: Members,
    pub members_since: Option<Position>,
}

impl Applied {
    pub fn new(last: Option<LogId<u64>>, members: &StoredMembership<u64, EmptyNode>) -> Self {
        Self {
            last: last.map(Position::from),
            members: members.membership().into(),
            members_since: members.log_id().map(Position::from),
        }
    }

    pub fn voters(&self) -> Vec<HostId> {
        let hosts = self.members.voters.iter().flatten().map(|&voter_id| VoterId(voter_id).host());
        Vec::from_iter(BTreeSet::from_iter(hosts))
    }

    pub fn into_state(self) -> (Option<LogId<u64>>, StoredMembership<u64, EmptyNode>) {
        (self.last.map(LogId::from), StoredMembership::new(self.members_since.map(LogId::from), self.members.into()))
    }
}

/// A command as it is in the log. It stays encoded, because it is copied many times and only applying it looks inside.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Encoded {
    bytes: ByteBuf,
    /// Distinguishes a command that is damaged on one replica from a command that no replica can decode.
    checksum: Checksum,
}

pub(crate) type Checksum = [u8; 8];

fn checksum(bytes: &[u8]) -> Checksum {
    let hash = blake3::hash(bytes);
    std::array::from_fn(|place| hash.as_bytes()[place])
}

impl Encoded {
    pub fn new(command: &Command) -> Self {
        Self::of_bytes(COMMAND.encode(command))
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        Self { checksum: checksum(&bytes), bytes: bytes.into() }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn checksum(&self) -> Checksum {
        self.checksum
    }

    /// Leaves only the checksum, for an append to a follower that has the rest.
    pub fn leave_out(&mut self) {
        self.bytes.clear();
    }

    pub fn decode(&self) -> Result<Command, CodecError> {
        COMMAND.decode(&self.bytes)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LogEntry {
    pub position: Position,
    pub payload: Payload,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Payload {
    Blank,
    Commands(Vec<Encoded>),
    Members(Members),
}

impl LogEntry {
    /// Decodes and checks the entry that is stored at `index`.
    pub fn read(index: u64, bytes: &[u8]) -> Result<Self, Damaged> {
        let entry: Self = RAFT.decode(bytes).map_err(|error| Damaged::entry(index, error))?;
        match &entry.payload {
            Payload::Commands(commands) if commands.iter().any(|own| checksum(&own.bytes) != own.checksum) => {
                Err(Damaged::entry(index, "a command's checksum is wrong"))
            }
            _ => Ok(entry),
        }
    }
}

impl From<Entry<Types>> for LogEntry {
    fn from(entry: Entry<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(commands) => Payload::Commands(commands),
            EntryPayload::Membership(membership) => Payload::Members((&membership).into()),
        };
        Self { position: entry.log_id.into(), payload }
    }
}

impl From<LogEntry> for Entry<Types> {
    fn from(entry: LogEntry) -> Self {
        let payload = match entry.payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Commands(commands) => EntryPayload::Normal(commands),
            Payload::Members(members) => EntryPayload::Membership(members.into()),
        };
        Self { log_id: entry.position.into(), payload }
    }
}
