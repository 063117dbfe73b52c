//! What job managers and process nodes say to each other.

mod dispatch;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::dispatch::{
    Absent, Dispatch, Exit, FetchFailure, GangPlace, InputFile, Keep, ListOrder, OutputFile, PathPiece, Probed,
    Variable, Work,
};
use super::note::Note;
use super::report::Report;
use crate::model::estimate::Pace;
use crate::model::files::Pin;
use crate::model::ids::{AttemptId, Boot, Epoch, HostId, JobId, JobKey, LeaseGeneration, LedgerGeneration, TaskId};
use crate::model::resources::{Bytes, Resources};
use crate::model::sharing::{Class, JobRank, Share};
use crate::model::time::{Micros, Timing};
use crate::model::timeline::Timeline;
use crate::stored::record::{Checkpoint, DispatchInfo};
use crate::wire::calls::python::{Reply, Request};

/// Room that frees up within this time counts as free: a task queued for it hides a round trip and gives up little.
pub const LOOKAHEAD: Micros = Micros::from_millis(5);

/// One side's id for a conversation between two hosts. It rises when that side restarts or gives up on the other.
pub type Session = (Boot, u32);

/// All that one host has to tell another at one time. It may be lost, repeated or late.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Packet {
    pub from: HostId,
    pub session: Session,
    /// The receiver's session, as far as the sender knows. `ack` and `messages` belong to this pair of sessions.
    pub echo: Option<Session>,
    /// How many of the receiver's messages the sender has acted on. `report` includes their effect.
    pub ack: u64,
    /// How many messages came before these.
    pub offset: u64,
    pub messages: Vec<Message>,
    pub report: Option<Arc<Report>>,
    pub notes: Vec<Note>,
    /// The sender is shutting down.
    pub leaving: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub job: JobId,
    pub epoch: Epoch,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    ToHost(ToHost),
    ToManager(ToManager),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    Dispatch(Arc<Dispatch>),
    /// The job has ready tasks that could use this host. With no `job_rank`, it no longer has.
    Interest {
        class: Class,
        job_rank: Option<JobRank>,
        answer: Option<OfferAnswer>,
    },
    /// Give this attempt back, unless it is running. A frozen attempt is killed.
    Recall(AttemptId),
    /// Move an attempt that has started to this class. Answered by [`ToManager::Classed`] if it is still there.
    Reclass(AttemptId, Class),
    /// This attempt no longer counts. Drop or stop it, and forget its result.
    Supersede(AttemptId),
    Pace(Pace),
    /// The job's tasks keep failing on this host while the same work succeeds elsewhere. `false` takes that back.
    Blame(bool),
    /// Stop all the job's attempts, and still report how each one ends.
    Stop,
    /// No task will read these files again, so they are only a cache from now on.
    Unpin(Vec<Pin>),
    /// The job has a new manager, or its manager has been out of touch. Give back what is queued, answer to this manager
    /// for the rest, and list it in [`ToManager::Holding`].
    Adopt,
    /// The ledger has recorded these attempts' results, so the host may forget them.
    Recorded(Vec<AttemptId>),
    /// Fetch and keep these files. Answered by [`ToManager::Kept`].
    Keep(Arc<Keep>),
    /// The job is over. With `purge`, all its files but the results are only a cache from now on.
    Close {
        key: JobKey,
        purge: bool,
    },
    /// Stop one attempt, and still report how it ends.
    Halt(AttemptId),
    /// This exclusive attempt, frozen since its own lease generation ended, may go on under the one given.
    Renew(AttemptId, LeaseGeneration),
    /// The attempt's last [`ToManager::Checkpointed`] is dealt with, so send another once its directory has changed.
    NextCheckpoint(AttemptId),
    /// Copy the logs of the attempts that have ended to another host. Answered by [`ToManager::Kept`] with this serial.
    CopyLogs(u64),
    /// From the job's agent, for a call that is running.
    Reply(AttemptId, Box<Reply>),
    /// The attempt's step has this timeout now.
    Timeout(AttemptId, Option<Micros>),
    /// For an attempt that is queued as a part of a gang.
    Gang(AttemptId, GangOrder),
}

/// A gang's attempts start only by these orders. Until then each is a *hold* on its host's room.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GangOrder {
    /// Renews the hold, which is for the time at which all hosts should have room. With `is_waiting`, some have none now.
    Hold { job_rank: JobRank, start_in: Micros, is_waiting: bool },
    /// A follower starts, and the leader keeps its room. One that cannot do so at once is given back.
    Commit,
    /// The leader starts, with these [`GangPlace::agents`].
    Launch(Vec<(String, std::net::SocketAddr)>),
}

impl GangOrder {
    /// A hold is renewed after so many heartbeats, and lapses after so many.
    pub const RENEWED_AFTER: u64 = 2;
    pub const LAPSES_AFTER: u64 = 7;
}

/// When a hold could start, if it did not have to wait for the gang's other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HoldOutlook {
    /// Until there is room, and until the inputs are here too.
    pub room_in: Micros,
    pub start_in: Micros,
    /// A task that was let into the hold's gap has overrun a guess.
    pub is_overtaken: bool,
}

impl ToHost {
    /// Whether this message may change the host's report.
    pub fn bears_on_room(&self) -> bool {
        !matches!(
            self,
            Self::Recorded(_) | Self::Unpin(_) | Self::NextCheckpoint(_) | Self::CopyLogs(_) | Self::Reply(..)
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToManager {
    /// The host gives the attempt back without having started it. With `fetched`, it keeps the inputs all the same.
    /// With `recalled`, the attempt had been accepted into the queue.
    Bounced {
        attempt: AttemptId,
        fetched: bool,
        recalled: bool,
    },
    /// The attempt has started. With `requeued`, it went ahead of a task that had arrived earlier.
    Started {
        attempt: AttemptId,
        wait: Micros,
        transfer: Micros,
        requeued: bool,
    },
    Finished {
        attempt: AttemptId,
        actual: Timing,
        exit: Box<Exit>,
    },
    Offer(Offer),
    /// The attempt's class after a [`ToHost::Reclass`]. It is unchanged if there was no room for the change.
    Classed(AttemptId, Class),
    /// An opportunistic attempt has been frozen, or with `false` is running again.
    Frozen(AttemptId, bool),
    /// The attempt has not started and never will, as another host did not give one of its inputs.
    Unfetched {
        attempt: AttemptId,
        failure: FetchFailure,
    },
    /// Answers [`ToHost::Adopt`] with the job's attempts that are running on the host, or have ended and are not yet
    /// recorded. The list may take several messages, of which the final one `is_last`.
    Holding {
        attempts: Vec<Held>,
        lease_generation: Option<LeaseGeneration>,
        is_last: bool,
    },
    Kept {
        serial: u64,
        failure: Option<FetchFailure>,
    },
    /// The host has a new lease generation, and holds attempts that are frozen until a [`ToHost::Renew`].
    Lapsed,
    Checkpointed(AttemptId, Checkpoint),
    /// A queued attempt should start at another time than its manager was last told, or its fetch has moved on.
    /// `fetched` has the bytes so far and in all, while they are on their way.
    Queued {
        attempt: AttemptId,
        start_in: Micros,
        fetched: Option<[Bytes; 2]>,
    },
    /// A run of calls has taken too long, and ends with the call that is running now. If that is not its first, the call
    /// goes on as an attempt of its own, and the run's [`Self::Finished`] follows.
    Split {
        run: AttemptId,
        attempt: AttemptId,
        task: TaskId,
    },
    /// Whether a call lends out its CPUs.
    Lending(AttemptId, bool),
    /// From a call that is running, for the job's agent.
    Request(AttemptId, Box<Request>),
    /// A replica or a follower has become ready, or is so no longer.
    Probed(AttemptId, Probed),
    Outlook(AttemptId, HoldOutlook),
}

/// An attempt that has started, as its host knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub attempt: AttemptId,
    pub task: TaskId,
    pub info: DispatchInfo,
    /// The time since the attempt started.
    pub age: Micros,
    pub actual: Timing,
    pub is_frozen: bool,
    /// Its last checkpoint, if no manager has asked for the next.
    pub checkpoint: Option<Checkpoint>,
    /// `None` until this daemon has probed the replica.
    pub probed: Option<Probed>,
    /// `None` while the attempt is running.
    pub exit: Option<Box<Exit>>,
}

/// Counts the times that room has freed up on a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Turn(pub u64);

/// A job's answer to an [`Offer`]. It follows the dispatches that the job has sent in response.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OfferAnswer {
    /// The job has taken all that it wants of the room that freed up in this turn.
    Done(Turn),
    /// The job would take more, but another group now has the smaller share.
    Yields,
}

/// Gives a job first pick of a host's room, until the job answers with [`ToHost::Interest`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub class: Class,
    pub turn: Turn,
    /// The least share among the other jobs that have yet to be asked.
    pub rival: Option<Share>,
    /// Other jobs use this host, so room that is passed up now will be taken.
    pub contested: bool,
    /// Room kept back from the queue for a finished task's successor. The host's report shows it as taken.
    pub held: Resources,
    /// If the job outranks some of the queue, the host's timeline without that part.
    pub timeline: Option<Timeline>,
}

/// The first frame of a stream of packets.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub from: HostId,
    pub boot: Boot,
    pub to: HostId,
    pub ledger_generation: LedgerGeneration,
}
