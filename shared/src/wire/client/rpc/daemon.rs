//! The requests that a daemon answers. Where one names a host, any other daemon forwards it to that host.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{
    Call, DataStream, EventStream, Following, Frame, Handover, HostStatus, Identity, LedgerRequest, LedgerStatus,
    Refusal, Reply, ReplyTo, SoleCopies, Source, Streaming, requests,
};
use crate::model::files::{Blob, BlobKind, Digest, Pin};
use crate::model::ids::AttemptId;
use crate::model::ids::{FileId, HostId, JobId, JobKey, TaskId};
use crate::model::time::Micros;
use crate::stored::record::{HostRecord, JobRecord, PoolId};
use crate::stored::spec::{BuildFailure, JobSpec, Recipe, Software};
use crate::wire::client::checkup::Checkup;
use crate::wire::client::directory::{Challenge, DirectoryMatch, VisibilityQuery};
use crate::wire::client::overview::{HostQuery, Overview};
use crate::wire::client::pools::{Backlog, PoolStatus};
use crate::wire::client::running::{Nudge, RunningAttempt};
use crate::wire::client::streams::{LogFile, LogPiece, LogRequest, LogWanted, StdinProgress, StdinWrite};
use crate::wire::client::why::Why;
use crate::wire::forecast::{Forecast, Outline, Timetable};
use crate::wire::lookup::{Inspection, LookupResult, Lookups};
use crate::wire::peer::message::Keep;

requests! {
    /// Any request, as it travels and as its handler sees it.
    enum Request {
        /// Any host forwards this to the ledger's leader.
        Ledger(LedgerRequest),
        /// As [`Self::Ledger`], for a gateway, which goes through no other.
        Gateway(LedgerRequest),
        /// Only the leader answers this. Any other host gives [`Refusal::Unreachable`].
        Leader(LedgerRequest),
    }
    enum DaemonReply in Frame::Daemon;

    // The daemon and its cluster.
    Identify {} -> Identity;
    /// Without `with_reports`, the hosts of a large cluster may come without their reports.
    ListHosts { with_reports: bool } -> Vec<HostStatus>;
    /// A page of hosts, and how many match in all.
    SearchHosts { query: HostQuery } -> (Vec<HostStatus>, usize);
    /// The cluster's state, with its use over the last `span` in a few hundred steps at most.
    GetOverview { span: Micros } -> Overview;
    /// Facts about `host` for `apollo doctor`. That host also tries to reach the address `dial` from a new port.
    GetCheckup { host: HostId, dial: Option<SocketAddr> } -> Box<Checkup>;
    /// The tasks that wait with the receiver's managers.
    GetBacklog {} -> Vec<Backlog>;
    /// How a pool is doing. `None` if its host has yet to look at it.
    GetPoolStatus { pool: PoolId } -> Option<PoolStatus>;
    /// Stops the daemon, which copies nothing to other hosts first. The connection closes once it has stopped.
    Stop { only_if_idle: bool } -> ();
    /// Stops the daemon after it has handed its results and logs over to other hosts.
    Leave {} -> Handover;

    // Jobs.
    /// Refuses the job unless some host could run each of its steps.
    Admit { spec: Arc<JobSpec> } -> ();
    SubmitJob { key: JobKey, spec: Arc<JobSpec>, blobs: Vec<Blob>, after: Vec<JobId> } -> JobRecord;
    /// Gives a job of services the next revision of its spec. Each file is in the receiver's store, or on one of `holders`.
    ApplyJob { key: JobKey, spec: Arc<JobSpec>, blobs: Vec<Blob>, holders: Vec<HostId> } -> JobRecord;
    /// Has `host` resolve a recipe, whose file has this `text`. With a `pin`, it also builds and stores the environment.
    BuildSoftware { host: HostId, recipe: Recipe, text: ByteBuf, pin: Option<Pin> } -> Result<(Software, Blob), BuildFailure>;
    /// Sets the environment of a job's tasks. Only a private daemon accepts one.
    SetEnvironment { job: JobKey, variables: Vec<(String, OsString)> } -> ();
    CancelJob { job: JobId } -> JobRecord;
    RetryJob { job: JobId } -> JobRecord;
    /// Does something to an attempt that runs on `host`. False if it does not run there.
    NudgeAttempt { host: HostId, attempt: AttemptId, nudge: Nudge } -> bool;
    /// What runs on each of `hosts`, or `None` for one that does not answer.
    ListRunning { hosts: Vec<HostId> } -> Vec<Option<Vec<RunningAttempt>>>;
    /// What a task waits for. `None` if it does not wait, or if the job has no manager on that host.
    ExplainTask { manager: HostId, job: JobId, task: TaskId } -> Option<Why>;
    /// Whether a job that the receiver manages has files which only `host` has. `None` if it has no manager there.
    GetSoleCopies { job: JobId, host: HostId } -> Option<SoleCopies>;

    // Python executors.
    /// Opens a line between a job's agent and its manager, which replaces those of lower numbers. After the reply, the
    /// caller sends [`Order`](crate::wire::calls::Order)s, and gets [`Event`](crate::wire::calls::Event)s as options, with a
    /// `None` at each beat.
    Attach { manager: HostId, job: JobId, line: u32 } -> ();
    /// For a caller on the receiver's machine: moves a file into the store, or links to a stored one.
    AdoptFile { pin: Pin, digest: Digest, path: String } -> ();
    LinkFile { digest: Digest, path: String } -> ();

    // Forecasts. The ledger's leader makes them, and any other host forwards a request that has not been forwarded yet.
    /// The outlines of the jobs that `host` manages.
    GetOutlines { host: HostId } -> Vec<Outline>;
    /// The forecasts of those of `jobs` that have one. An `is_optional` request, which may be one of thousands, gets new
    /// ones only if they cost little. With no `jobs`, it waits for the forecasts of jobs that have just ended to be recorded.
    GetForecasts { jobs: Vec<JobId>, is_optional: bool, is_forwarded: bool } -> Vec<Forecast>;
    GetTimetable { job: JobId, is_forwarded: bool } -> Option<Timetable>;
    /// The timetable of a job that has not been submitted, if it were now.
    TryOutline { outline: Arc<Outline>, after: Vec<JobId>, is_forwarded: bool } -> Option<Timetable>;

    // The submit directory, and cached results.
    /// The hosts to ask first whether they see the job's submit directory.
    ListHostsFor { spec: Arc<JobSpec> } -> Vec<HostRecord>;
    /// Puts the challenge to each of `hosts`, and gives their answers in the same order.
    CheckDirectory { challenge: Challenge, hosts: Vec<HostId> } -> Vec<DirectoryMatch>;
    /// Has a host that sees the directory make the challenges. There is one answer for each host that is asked about.
    SurveyDirectory { survey: VisibilityQuery } -> Vec<DirectoryMatch>;
    /// Looks for cached results. The reply covers the first few tasks, or all of them if they fit in a page.
    LookUp { lookups: Lookups } -> Vec<LookupResult>;
    /// The hash of each task's toolchain on the receiver.
    Inspect { inspection: Inspection } -> Vec<u64>;

    // Files.
    /// The caller streams a file, and the reply follows its end.
    Upload { pin: Pin, kind: BlobKind } -> Blob => DataStream;
    /// In place of an upload: pins those of these blobs that the receiver has already, and says which they are.
    PinStored { job: JobKey, files: Vec<(FileId, Digest)> } -> Vec<bool>;
    /// A blob from the store of `holder`.
    Download { blob: Blob, holder: HostId } => DataStream;
    /// Many small blobs from the receiver's store. One that it lacks, or that is not small, comes back empty.
    Gather { digests: Vec<Digest> } -> Vec<ByteBuf>;
    /// Asks the receiver to supply the pieces of a large blob. The reply names a host to ask instead. Or else the receiver
    /// supplies them until the asker ends the stream, on which it sends no data.
    Supply { blob: Blob, to: HostId, source: Source } -> Option<HostId> => DataStream;
    /// A part of a blob that the receiver has agreed to supply.
    Piece { digest: Digest, to: HostId, index: u64 } => DataStream;
    /// Which of these blobs the store of `holder` lists.
    HasBlobs { holder: HostId, digests: Vec<Digest> } -> Vec<bool>;
    /// Makes a second copy of a job's inputs. It is kept while this channel is open, and after that if the job exists.
    KeepInputs { job: JobKey, keep: Arc<Keep> } -> ();

    // A task's standard streams.
    WriteStdin { write: StdinWrite } -> StdinProgress;
    ReadLog { log: LogRequest } => DataStream;
    /// Reads the receiver's copy of another host's log. It gives [`Refusal::Absent`] if it has none, or after the data if
    /// it has only a part.
    ReadLogCopy { log: LogRequest } => DataStream;
    /// Lists logs for the receiver to keep. It refuses them all if its disk is nearly full.
    OfferLogs { files: Vec<LogFile> } -> Vec<LogWanted>;
    /// Stores pieces of offered logs. An empty list is answered once all that came before is on the disk.
    KeepLogs { pieces: Vec<LogPiece> } -> ();

    // The ledger's own traffic.
    /// Subscribes to the ledger's feed, at the leader or at a relay.
    Follow { following: Following } => EventStream;
    /// A message between copies of the ledger, in an encoding of their own. Only a snapshot uses the stream.
    Raft { message: ByteBuf } -> ByteBuf => DataStream;
    /// Gives a voter a compressed command that is about to be proposed.
    Stage { packed: ByteBuf } -> ();
    /// What the receiver knows of the ledger's leader.
    ProbeLedger {} -> LedgerStatus;
    /// An image of the ledger. With `may_forward`, a host that does not lead gets it from the leader.
    Backup { may_forward: bool } => DataStream;
}

impl ListRunning {
    pub const MOST_HOSTS: usize = 256;
}

impl From<LedgerRequest> for Request {
    fn from(request: LedgerRequest) -> Self {
        Self::Ledger(request)
    }
}
