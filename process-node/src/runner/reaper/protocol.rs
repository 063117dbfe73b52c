//! What a daemon and its reaper say to each other, in the format [`REAPER`](apollo_shared::codec::REAPER).
//!
//! After an upgrade the reaper is of an earlier build than the daemon, so these types are frozen like stored ones.

use std::ffi::OsString;

use apollo_shared::model::ids::{AttemptId, LeaseGeneration};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::launch::{Streams, WarningSignal};
use apollo_shared::stored::record::{Ending, Usage};
use apollo_shared::wire::client::running::Nudge;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::runner::{Measurement, RunMode, Signal};

/// How a daemon wants its tasks run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub daemon: u32,
    pub home: OsString,
    pub logs: OsString,
    /// The daemon's variables, which tasks inherit.
    pub environment: Vec<(OsString, OsString)>,
    /// The most that is kept of an attempt's stderr.
    pub log_cap: Bytes,
    /// The user's umask, for tasks. The daemon itself runs with a stricter one.
    pub umask: u32,
    /// The user's soft limit on open files, for tasks. The daemon has raised its own.
    pub open_files: u64,
    /// The cgroup under which each task gets one of its own.
    pub cgroup: Option<OsString>,
    /// The limit on each task's processes and threads.
    pub most_processes: u32,
    /// The detected part of the host's capacity, which is reduced by what other programs use.
    pub detected: Resources,
    /// How long tasks go on once this daemon is gone, unless another comes.
    pub unattended_for: Micros,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// A daemon's first order. A reaper that has had another daemon freezes its exclusive tasks, and answers with an
    /// [`Event::Kept`] for each attempt and then [`Event::AllKept`].
    Attach(Settings),
    /// Stop all tasks, and exit.
    Close,
    /// The bytes are the daemon's record of the attempt, which the reaper keeps for a later daemon.
    Launch(AttemptId, Launch, ByteBuf),
    Control(AttemptId, Desired),
    /// Asks for one [`Event::Wrote`] once the attempt has written to a log since the last. A launch implies this order.
    Watch(AttemptId),
    /// Tasks of this lease generation are frozen from this uptime on, unless it is renewed. Those of others are frozen.
    Lease(LeaseGeneration, Micros),
    /// Moves an exclusive task to this lease generation.
    Extend(AttemptId, LeaseGeneration),
    /// A task that writes more than this to its stdout fails.
    DiskBudget(Bytes),
    /// Answered by [`Event::Fed`] while the attempt runs.
    Feed(AttemptId, Feed),
    /// The daemon has stored the outputs of an attempt that has ended. The bytes are its record of them.
    Collected(AttemptId, ByteBuf),
    /// No later daemon needs to hear of these attempts.
    Forget(Vec<AttemptId>),
    Nudge(AttemptId, Nudge),
}

/// What the node wants of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Desired {
    Run(RunMode),
    /// A stop is SIGTERM, and SIGKILL after a grace period. A preemption has a shorter one, or none.
    End(Signal),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub argv: Vec<OsString>,
    /// Variables to add to the daemon's own environment. A later value replaces an earlier one.
    pub env: Vec<(String, OsString)>,
    /// Variables of the daemon's environment to leave out.
    pub unset: Vec<OsString>,
    pub dir: OsString,
    pub timeout: Option<Micros>,
    /// Set for a task that may run only while the host holds a lease of this generation.
    pub lease_generation: Option<LeaseGeneration>,
    pub class: Class,
    pub cpus: MilliCpus,
    pub mem_limit: Option<Bytes>,
    /// The task's stdin is a pipe that [`Order::Feed`] fills, in place of `/dev/null`.
    pub has_stdin: bool,
    /// The task may run for ever, so only the end of its logs is kept.
    pub rotates_logs: bool,
    /// Files of the user's to use as standard streams, in place of the logs.
    pub streams: Option<Box<Streams<OsString>>>,
    pub warning: Option<WarningSignal>,
    /// The time between SIGTERM and SIGKILL, if not the default.
    pub grace: Option<Micros>,
    /// The same for a preemption. Without it, there is no SIGTERM.
    pub preemption_grace: Option<Micros>,
    /// The umask of the process and of the files in `streams`, if not the user's.
    pub umask: Option<u32>,
    /// Soft limits by their `RLIMIT_` number, with `u64::MAX` for unlimited. Each is capped at its hard limit.
    pub limits: Vec<(u32, u64)>,
    /// The paths of the declared outputs, relative to `dir`.
    pub outputs: Vec<String>,
}

impl Launch {
    /// Drops the arguments and the environment, which may be large.
    pub fn without_command(self) -> Self {
        Self { argv: Vec::new(), env: Vec::new(), unset: Vec::new(), ..self }
    }
}

/// Bytes for a task's stdin. Those that the pipe has had already are skipped.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Feed {
    /// Where in the input `data` begins.
    pub offset: u64,
    pub data: ByteBuf,
    /// The input ends at `offset`.
    pub is_end: bool,
}

/// How much of its stdin has gone into a task's pipe, and how much the task has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fed {
    pub written: u64,
    pub consumed: u64,
    /// The task gets no more: it has had the end of its input, or has read past what it was given.
    pub is_closed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Kept(Box<Kept>),
    AllKept,
    Wrote(AttemptId),
    Fed(AttemptId, Fed),
    /// All of the attempt's processes are gone, and its logs are complete.
    Ended(AttemptId, End),
    Measured(Measurement),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct End {
    pub ending: Ending,
    pub usage: Usage,
    /// The size of the attempt's logs.
    pub logged: Bytes,
    pub stdin: Option<Fed>,
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        Self { ending, usage: Usage::default(), logged: Bytes::ZERO, stdin: None }
    }
}

/// An attempt that an earlier daemon launched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Kept {
    pub attempt: AttemptId,
    /// From [`Order::Launch`], and from [`Order::Collected`] if that has come.
    pub record: ByteBuf,
    pub collected: Option<ByteBuf>,
    /// The time from its launch until now, or until its end. `frozen_for` is the part in which it had made room for others.
    pub age: Micros,
    pub frozen_for: Micros,
    pub mode: RunMode,
    pub end: Option<End>,
    /// An earlier daemon may have heard of its end, and begun to take its outputs out of the sandbox.
    pub is_end_known: bool,
}
