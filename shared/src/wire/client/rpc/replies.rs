//! The values that requests and replies carry, where they have no module of their own.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::ids::{Epoch, HostId, JobId, LedgerGeneration};
use crate::model::time::{Micros, Moment};
use crate::stored::record::{HostRecord, JobRecord, TaskRecord};
use crate::wire::peer::report::Report;

/// What a host learns from the ledger's feed.
#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "one is made for each request, and none is kept")]
pub enum FeedEvent {
    /// The first event: the ledger's leader, and all the jobs that the follower manages.
    Opened { leader: HostId, managed: Vec<(JobId, Epoch)> },
    /// The hosts whose records have changed, and the present voters.
    Hosts(HostRecords),
    /// That host has something to do about the job: start a manager for it, tell its manager of a change, or stop that.
    Assignment(HostId, JobRecord),
}

/// A host's subscription to the ledger's feed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Following {
    pub host: HostId,
    /// The version of the roster that the follower has already.
    pub since: u64,
    pub way: Way,
    /// If the follower is a relay, the hosts whose assignments it passes on.
    pub block: Option<Range<HostId>>,
}

/// As what a follower asks a host for the feed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Way {
    Leader,
    /// The host passes its own feed on to its block.
    Relay,
    /// The host opens a feed at the leader for the follower.
    Gateway,
}

/// Whether a given host has the only copy of some of a job's files. Copies on hosts that are silent or leaving do not
/// count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SoleCopies {
    None,
    /// The host may have such files, and the job's manager is having them copied.
    Copying,
    /// The host has such files, and no other host would take a copy.
    Stuck,
}

/// What a daemon that is stopping could not hand over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Handover {
    /// The jobs with files that no other host has.
    pub stranded: BTreeSet<JobId>,
    /// What kept the daemon from finishing its hand-over.
    pub trouble: Option<String>,
}

/// How far a job has come, which decides whether hosts must keep its files.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobStage {
    /// The job was never submitted, or has been pruned.
    Unknown,
    Live(JobId),
    /// The job has ended. Unless it `is_complete`, a retry would need its other files as well as its results.
    Settled {
        job: JobId,
        at: Moment,
        is_complete: bool,
        is_fetched: bool,
    },
}

/// What one host knows of the ledger's leader and voters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LedgerStatus {
    pub ledger_generation: LedgerGeneration,
    pub leads: bool,
    /// The host is the leader, or has just heard from one.
    pub is_led: bool,
    /// The host has a copy of the ledger, and is waiting for no leader or candidate.
    pub would_vote: bool,
    /// The term, leader and index of the last entry in the host's Raft log.
    pub last: Option<(u64, u64, u64)>,
    /// The hosts that this one believes to be voters, each with the address at which it last reached them.
    pub voters: Vec<(HostId, Option<SocketAddr>)>,
}

/// What a daemon says of itself when a connection begins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub host: HostRecord,
    pub private: bool,
    pub pid: u32,
    pub http: Option<SocketAddr>,
    /// The present time by the cluster's clock.
    pub now: Moment,
}

/// Hosts' records, all of them or those that have changed, and the present voters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostRecords {
    pub hosts: Vec<HostRecord>,
    /// The sorted ids of all hosts, for a reader that may have missed the dropping of some.
    pub all_ids: Option<Vec<HostId>>,
    pub voters: Vec<HostId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostStatus {
    pub host: HostRecord,
    pub up: bool,
    pub voter: bool,
    pub leader: bool,
    /// The newest report and its age.
    pub report: Option<(Report, Micros)>,
    /// How long ago the host was last heard from. Its report may be older, since a relay passes on only reports that
    /// say something new.
    pub heard: Option<Micros>,
}

/// A job's record, with the tasks that have changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changes {
    pub job: JobRecord,
    pub tasks: Vec<TaskRecord>,
    /// The first batch that `tasks` does not cover.
    pub next_batch: u64,
}

/// What a host that is asked for a large blob is to be to the asker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// Its parent in the tree that spreads the blob. The host may be fetching it still, and may refer the asker to another.
    Parent,
    /// One more beside that. The host must have the whole blob, and may refer the asker.
    Further,
    /// The tree has failed the asker. The host must have the whole blob, and refers nobody.
    LastResort,
}
