//! All that goes into a [`Node`](super::Node), and all that comes out.

use std::sync::Arc;
use std::time::Duration;

use apollo_job_manager::manager::{Assignment, News};
use apollo_shared::model::files::Pin;
use apollo_shared::model::ids::{AttemptId, Epoch, HostId, JobId, JobKey, LeaseGeneration, TaskId};
use apollo_shared::model::named::NamedResource;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::term::Tenure;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Batch, Checkpoint, Command, FileLocations, HostRecord, JobRecord, Presence};
use apollo_shared::stored::reuse::CachedResult;
use apollo_shared::wire::calls::python::{Reply, Request};
use apollo_shared::wire::calls::{Event, Order};
use apollo_shared::wire::client::directory::{DirectoryMatch, VisibilityQuery};
use apollo_shared::wire::client::rpc::{Handover, Refusal, SoleCopies};
use apollo_shared::wire::lookup::Lookups;
use apollo_shared::wire::peer::lease::{Grant, Renewal};
use apollo_shared::wire::peer::message::{Dispatch, Exit, FetchFailure, Keep, Packet, Probed};
use apollo_shared::wire::peer::report::{DiskUse, Sending};

use crate::runner::{Measurement, Queued, RunMode, Survivor};

#[derive(Debug)]
pub enum Input {
    Packet(Packet),
    /// The shortest that the network has shown to this host.
    RoundTrip(HostId, Micros),
    /// From the ledger's feed: a host's record has changed.
    Host(Box<HostRecord>),
    /// From the ledger's feed: a job that this host manages, is to manage, or managed until now.
    Job(Box<JobRecord>),
    /// From the ledger's feed, first of all each time it is opened: this host manages no jobs but these.
    Managed(Vec<(JobId, Epoch)>),
    /// The ledger's voters.
    Voters(Vec<HostId>),
    /// Answers [`Effect::Load`]. A driver whose jobs never move or change may give this in place of [`Self::Job`].
    Loaded(Box<Assignment>),
    /// Answers [`Effect::Load`] if the ledger was unreachable.
    LoadFailed,
    /// Answers one of the renewals of [`Effect::Renew`], unless that is lost.
    Granted(Grant),
    /// How much of its disk budget the host uses.
    Disk(DiskUse),
    /// Whether the file system is full. While it is, the host takes no tasks.
    DiskFull(bool),
    /// The most tasks that can run at once, however little each needs.
    MostTasks(u32),
    /// The host is temporary. This comes before any task.
    Tenure(Tenure),
    Measured(Measurement),
    /// Answers [`Effect::Record`] with the jobs that have a newer manager, or `None` if the ledger was unreachable.
    Recorded(Option<Vec<JobId>>),
    /// Answers [`Effect::Fetch`] with the bytes that were moved.
    Fetched(AttemptId, Result<Bytes, FetchFailure>),
    /// How many bytes of an [`Effect::Fetch`] have come, and how many are to come in all.
    Fetching(AttemptId, [Bytes; 2]),
    /// This much has come in this time, of files that the host keeps a copy of.
    Copied(Bytes, Micros),
    Sending(Sending),
    /// Answers [`Effect::Start`], once the attempt's processes are gone and its outputs are stored.
    Exited(AttemptId, Box<Exit>),
    /// A run of calls ends with the call that is running now, which is this task. If it is not the first, the calls before
    /// it have ended so, and it is an attempt of its own from now on.
    Split(AttemptId, TaskId, Option<Box<Exit>>),
    /// Whether a call waits for others, and so lends out its CPUs.
    Lending(AttemptId, bool),
    /// From a call, for its job's agent.
    Request(AttemptId, Box<Request>),
    /// From the agent of a job that this host manages, on the line of this number.
    Orders(JobId, u32, Vec<Order>),
    HungUp(JobId, u32),
    /// Answers [`Effect::Checkpoint`], unless the attempt ends first.
    Checkpointed(AttemptId, Checkpoint),
    /// Answers [`Effect::Probe`], each time that there is news.
    Probed(AttemptId, Probed),
    /// The host's last daemon started this attempt, and the reaper has kept it. These come before all else from outside.
    Survived(Box<Survivor>),
    /// Answers [`Effect::Keep`] or [`Effect::CopyLogs`], with the serial number of that order.
    Kept(Sender, u64, Option<FetchFailure>),
    /// Answers [`Effect::LookUp`] for the first few tasks, or for none if the ledger was unreachable.
    CachedResults(JobId, Epoch, Vec<Option<CachedResult>>),
    /// Answers [`Effect::Survey`], with no hosts if the host that was to ask the others was unreachable.
    Surveyed(JobId, Epoch, Vec<(HostId, DirectoryMatch)>),
    /// Begins the shutdown, which ends with [`Effect::Exit`]. A later [`StopMode::AtOnce`] cuts the hand-over short.
    Stop(StopMode),
    /// Answers [`Effect::Detach`].
    Detached,
    /// Answers [`Effect::Announce`].
    Announced(Presence, Result<(), Refusal>),
    /// Answers [`Effect::Ask`]. A refusal ends the hand-over.
    Answered(Box<Result<Answer, Refusal>>),
}

#[derive(Debug)]
pub enum Effect {
    Send(HostId, Packet),
    /// Read from the ledger what a manager needs to take this job on.
    Load(Box<JobRecord>),
    /// Propose these managers' batches to the ledger.
    Record(Vec<Batch>),
    /// Find the cached results that these tasks may reuse.
    LookUp(JobId, Epoch, Lookups),
    /// Ask hosts whether they see the job's submit directory.
    Survey(JobId, Epoch, VisibilityQuery),
    /// Add these to the metrics.
    Count(News),
    /// Bring the inputs that this host does not hold into its store, and install the task's software.
    Fetch(Arc<Dispatch>),
    /// Run the attempt on these devices, such as GPUs.
    Start(Arc<Dispatch>, Vec<NamedResource>, Queued),
    /// Pass this on to a call that is running.
    Reply(AttemptId, Box<Reply>),
    /// Send these to the job's agent, on the line of this number.
    Events(JobId, u32, Vec<Event>),
    HangUp(JobId, u32),
    /// End the attempt, with time to clean up.
    Stop(AttemptId),
    /// The same for a gang's follower that is given up, or whose host shuts down. If it runs, it ends as evicted, also
    /// under a later daemon. A follower that has run and ends as cancelled has lasted for as long as its leader needed it.
    Evict(AttemptId),
    /// Kill the attempt at once, or within seconds if it has a checkpoint to save.
    Preempt(AttemptId),
    /// Freeze or thaw the attempt, or change its class.
    Control(AttemptId, RunMode),
    /// Give the attempt this timeout, counted from its start.
    Timeout(AttemptId, Option<Micros>),
    /// Store the attempt's checkpoint directory, once that has changed.
    Checkpoint(AttemptId),
    /// Probe whether this replica is ready, for as long as it runs. For a follower, wait until its agent listens.
    Probe(AttemptId),
    /// This exclusive attempt now runs under that lease generation.
    Extend(AttemptId, LeaseGeneration),
    /// No manager needs these attempts' results any more, so no later daemon does either.
    Forget(Vec<AttemptId>),
    /// For a restart: wait until the reaper has all that the next daemon needs of each attempt, and leave them to it.
    Detach,
    Unpin(Vec<Pin>),
    /// Bring a copy of these files into the store.
    Keep(Sender, Arc<Keep>),
    /// Copy the logs of the attempts that have ended to the log holder, if it can be done soon. Then answer with
    /// [`Input::Kept`] and this serial number.
    CopyLogs(Sender, u64),
    /// Log that this host takes another for down.
    GaveUp(HostId),
    /// Send the ledger's leader this host's lease renewal, or those that it relays. The driver fills in this host's voter
    /// id, here and in a renewal that a packet carries.
    Renew(Vec<Renewal>),
    /// Exclusive attempts of this lease generation may run until then, and are frozen after, as are those of another.
    Lease(LeaseGeneration, Moment),
    /// A job is over. With `purge`, drop all its files but the results.
    Close {
        key: JobKey,
        purge: bool,
    },
    /// The driver should stop this host, with [`StopMode::Thorough`].
    Leave(Parting),
    /// Propose this command, which changes the host's presence.
    Announce(Presence, Command),
    Ask(Query),
    /// The hand-over has ended or was skipped, and the host need answer no more commands.
    HandedOver(Handover),
    /// The shutdown is over. Call [`Node::leave`](super::Node::leave).
    Exit,
}

/// Why a host leaves without being told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parting {
    /// The user has removed it from the cluster.
    Forgotten,
    TimeUp,
    Idle,
}

/// A job's manager, as its messages name it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sender {
    pub host: HostId,
    pub job: JobId,
    pub epoch: Epoch,
}

/// How a daemon stops: mostly, how much time it may spend on having its files and logs copied to other hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopMode {
    AtOnce,
    Within(Duration),
    Thorough,
    /// Another daemon follows at once. The tasks go on, and nothing is handed over.
    Restart,
}

/// What a hand-over needs from the ledger, the disk or another host. Each is answered by the [`Answer`] of its name.
#[derive(Debug)]
pub enum Query {
    /// The jobs that have files in this host's store, and still need a manager.
    LiveJobs,
    /// A page, from this id on, of the jobs that have no manager and keep files on this host.
    FileLocations(JobId),
    /// Answered by [`Answer::Pruned`] if the ledger no longer has the job.
    Job(JobId),
    /// Ask the job's manager, on that host, whether the job still relies on this one.
    SoleCopies(JobId, HostId),
    /// Answered by [`Answer::Committed`].
    Propose(Command),
    HasLogs,
    /// Answered by [`Answer::LogsCopied`].
    CopyLogs(HostId),
}

#[derive(Debug)]
pub enum Answer {
    LiveJobs(Vec<JobId>),
    /// An empty page is the last.
    FileLocations(Vec<(JobId, FileLocations)>),
    /// The locations are read only for a job that has no manager, and are empty if they do not name this host.
    Job(Box<JobRecord>, FileLocations),
    Pruned(JobId),
    /// `None` if no manager answers.
    SoleCopies(JobId, Option<SoleCopies>),
    Committed(Command),
    HasLogs(bool),
    LogsCopied(Result<(), Refusal>),
}
