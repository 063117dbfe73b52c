//! Converts each type of version 1 to the live one. When a live type gains a field, its line here stops compiling: add
//! a `;` and the value that an old record should get, as the line for [`home::Membership`] does.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::{estimate, files, ids, named, program, resources, sharing, time};
use apollo_shared::stored::{launch, record, reuse, spec};
use apollo_shared::transport::Token;

use super::v1;
use crate::ledger::raft::stored;
use crate::store::home;

pub(super) trait Upgrade<Live> {
    fn upgrade(self) -> Live;
}

/// Builds a struct or a variant from old fields that are in scope. A field that has been renamed is written `old as new`.
macro_rules! build {
    ([$($path:tt)*] { $($done:tt)* }) => { $($path)* { $($done)* } };
    ($path:tt { $($done:tt)* } $old:ident as $new:ident, $($rest:tt)*) => {
        build!($path { $($done)* $new: $old.upgrade(), } $($rest)*)
    };
    ($path:tt { $($done:tt)* } $same:ident, $($rest:tt)*) => { build!($path { $($done)* } $same as $same, $($rest)*) };
}

/// Lists every old field, and after a `;` the new ones with their values, which may borrow from the old fields.
macro_rules! upgrade_struct {
    ($old:ident => $live:path { $($field:ident $(as $renamed:ident)?),* $(; $($new:ident: $value:expr),*)? }) => {
        impl Upgrade<$live> for v1::$old {
            fn upgrade(self) -> $live {
                type Live = $live;
                let Self { $($field),* } = self;
                build!([Live] { $($($new: $value,)*)? } $($field $(as $renamed)?,)*)
            }
        }
    };
}

macro_rules! variant {
    ($path:tt { $($fields:tt)* }) => { build!($path {} $($fields)*) };
    ([$($path:tt)*] $($items:tt)?) => { $($path)* $($items)? };
}

/// Lists every old variant. A new variant needs no mention.
macro_rules! upgrade_enum {
    ($old:ident => $live:path { $($variant:ident $(($($item:ident),*))? $({ $($field:ident $(as $renamed:ident)?),* })?),* }) => {
        impl Upgrade<$live> for v1::$old {
            fn upgrade(self) -> $live {
                type Live = $live;
                match self {
                    $(Self::$variant $(($($item),*))? $({ $($field),* })? => {
                        variant!([Live::$variant] $(($($item.upgrade()),*))? $({ $($field $(as $renamed)?,)* })?)
                    })*
                }
            }
        }
    };
}

macro_rules! upgrade_with {
    ($($old:ty => $live:ty: $how:expr),* $(,)?) => {
        $(impl Upgrade<$live> for $old {
            fn upgrade(self) -> $live {
                $how(self)
            }
        })*
    };
}

macro_rules! unchanged {
    ($($plain:ty),*) => { upgrade_with!($($plain => $plain: std::convert::identity),*); };
}

macro_rules! wrapped {
    ($old:ty => $($live:path),*) => { upgrade_with!($($old => $live: $live),*); };
}

unchanged!(bool, u8, i32, u32, u64, f64, String, OsString, SocketAddr, Range<u32>, BTreeSet<u64>, v1::Labels);
wrapped!(u8 => ids::MemTier);
wrapped!(u32 => ids::AxisId, ids::Boot, ids::Epoch, ids::HostId, ids::StepId, ids::TaskId, ids::LeaseGeneration);
wrapped!(u32 => named::Units, resources::MilliCpus);
wrapped!(u64 => ids::LedgerGeneration, ids::FileId, ids::HostKey, ids::JobId, ids::JobKey, ids::VoterId, ids::HistoryKey);
wrapped!(u64 => resources::Bytes, time::Micros, time::Moment);
wrapped!(v1::Digest => files::Digest);
wrapped!(v1::Recipe => reuse::CacheKey);
upgrade_with! {
    v1::Token => Token: Token::from,
    String => Arc<str>: Arc::from,
    v1::Variables => program::Variables: Arc::from,
    v1::Named => named::Named: |old: v1::Named| named::Named::of(old.into_iter().map(named::Units)),
    v1::Versions => files::Versions: versions,
    Vec<v1::Axis> => Arc<[spec::Axis]>: |old: Vec<v1::Axis>| old.into_iter().map(Upgrade::upgrade).collect(),
    Vec<u32> => spec::Among: spec::Among::Positions,
    v1::JobSpec => Arc<spec::JobSpec>: shared,
    v1::Program => Arc<program::Program>: shared,
    v1::Slurm => Arc<launch::LaunchOptions>: shared,
}

fn shared<Live>(old: impl Upgrade<Live>) -> Arc<Live> {
    Arc::new(old.upgrade())
}

/// The `Versions` of a single digest is that digest's first eight bytes, so any digest that starts with them will do.
fn versions(old: v1::Versions) -> files::Versions {
    let mut digest = files::Digest::default();
    digest.0[..8].copy_from_slice(&old.to_le_bytes());
    files::Versions::from_iter([files::Contents::from(digest)])
}

impl<Old: Upgrade<Live>, Live> Upgrade<Option<Live>> for Option<Old> {
    fn upgrade(self) -> Option<Live> {
        self.map(Old::upgrade)
    }
}

impl<Old: Upgrade<Live>, Live> Upgrade<Box<Live>> for Box<Old> {
    fn upgrade(self) -> Box<Live> {
        Box::new(Old::upgrade(*self))
    }
}

impl<Old: Upgrade<Live>, Live> Upgrade<Vec<Live>> for Vec<Old> {
    fn upgrade(self) -> Vec<Live> {
        self.into_iter().map(Old::upgrade).collect()
    }
}

impl<Old: Upgrade<Live>, Live> Upgrade<[Live; 2]> for [Old; 2] {
    fn upgrade(self) -> [Live; 2] {
        self.map(Old::upgrade)
    }
}

impl<OldA: Upgrade<A>, OldB: Upgrade<B>, A, B> Upgrade<(A, B)> for (OldA, OldB) {
    fn upgrade(self) -> (A, B) {
        (self.0.upgrade(), self.1.upgrade())
    }
}

// The home

upgrade_struct!(Membership => home::Membership {
    token, key, host, boot, private, voters, contacts, name, listen, advertise; former_tokens: Vec::new()
});
upgrade_struct!(Contact => home::Contact { id, name, address });

// Raft

upgrade_struct!(Position => stored::Position { term, leader, index });
upgrade_struct!(Ballot => stored::Ballot { term, candidate, won });
upgrade_struct!(Members => stored::Members { voters, all });
upgrade_struct!(Applied => stored::Applied { last, members, members_since });

// Commands

upgrade_enum!(Command => record::Command {
    Join { profile, id, boot, rename }, Presence { host, tenure as lease_generation, presence }, Drain { host, is_draining }, Forget(a),
    Submit(a), Record(a), Cancel { job, at }, Retry { job, epoch, manager }, Takeover { job, epoch, manager },
    Repair { job, epoch, manager }, Retain(a), Prune(a), Group(a, b), Drop(a, b)
});
upgrade_struct!(Submit => record::Submit { key, submission, tasks, after, manager, input_holders, head_start as initial_watermark, at });
upgrade_struct!(Retention => record::Retention { age, jobs });
upgrade_struct!(Ended => record::Ended { at, job });
impl Upgrade<record::FileLocations> for v1::Custody {
    /// Version 1 did not record which file was on which host. So each host may have the only copy of one, unless two
    /// have all.
    fn upgrade(self) -> record::FileLocations {
        let keepers: Vec<ids::HostId> = self.keepers.upgrade();
        let holders = keepers.chunks(if keepers.len() == 2 && !self.is_short { 2 } else { 1 }).map(<[_]>::to_vec);
        record::FileLocations { holders: holders.collect(), is_short: self.is_short, single_copy: None }
    }
}
upgrade_struct!(Batch => record::Batch { job, epoch, number, tasks, progress, input_holders, cleared as watermarks, end;
    segments: Vec::new(), supersession: None, functions: Vec::new(), calls: Vec::new(), summarised: Vec::new(),
    scope: Vec::new()
});
upgrade_struct!(JobEnd => record::JobEnd { state, cause, at, learnt, custody as file_locations; is_abrupt: false });
upgrade_struct!(Group => sharing::Group { cpus, mem, weight });
upgrade_enum!(Class => sharing::Class { Regular, Opportunistic });
impl Upgrade<estimate::StepHistory> for v1::Experience {
    /// Version 1 kept no variance, so that is made up of what the input's size explains and of the mean error.
    fn upgrade(self) -> estimate::StepHistory {
        let Self {
            samples,
            secs: mean,
            input_bytes: input,
            bytes_variance: input_variance,
            covariance,
            error,
            peak_mem,
        } = self;
        let unexplained = if samples > 2 { (1.25 * error * mean).powi(2) } else { 0.0 };
        let variance = unexplained + if input_variance > 0.0 { covariance.powi(2) / input_variance } else { 0.0 };
        let runtime = estimate::Fit { samples, mean, variance, input, input_variance, covariance };
        estimate::StepHistory { runtime, error, peak_mem: peak_mem.upgrade(), ..Default::default() }
    }
}

// Hosts

upgrade_struct!(HostRecord => record::HostRecord {
    id, boot, profile, tenure as lease_generation, presence, is_draining, is_forgotten, version;
    last_job: None, log_holder: None, pools: Vec::new(), relabelled: Vec::new()
});
upgrade_enum!(Presence => record::Presence { Up, Leaving, Left, Lost });
upgrade_struct!(HostProfile => record::HostProfile {
    key, name, address, capacity, labels, stocks, isolation; temporary: None, abilities: Vec::new()
});
upgrade_enum!(Isolation => record::Isolation { Watch, Cgroup });
upgrade_struct!(Resources => resources::Resources { cpus, mem, named });
upgrade_struct!(Stock => named::NamedResource { name, amount, ids });

// Jobs

upgrade_struct!(JobRecord => record::JobRecord {
    id, key, name, group, state, manager, epoch, after, after_any, settled, is_repairing, cause, submitted, ended,
    progress, batches, input_holders, head_start as initial_watermark, is_rationed, dropped, ticket as annotations;
    user: ticket.as_ref().map(|ticket| ticket.user.clone()).unwrap_or_default(), single_copy: None, is_fetched: false,
    last_manager: None, segments: 0, calls: None, revision: None, software: Vec::new(), conditions: spec::Conditions::default(),
    hold: spec::Hold::default(), updates: 0
});
upgrade_enum!(JobState => record::JobState { Pending, Running, Succeeded, Failed, Cancelled });
impl Upgrade<record::Progress> for v1::Progress {
    /// A job's end is forecast anew when someone asks, and is no longer stored.
    fn upgrade(self) -> record::Progress {
        let Self { tasks, corrections, expected_end: _dropped, awaited, lack, frozen } = self;
        build!([record::Progress] {} tasks, corrections, awaited, lack, frozen,)
    }
}
upgrade_enum!(Lack => record::Lack { Tokens, Host(a) });
upgrade_struct!(TaskCounts => record::TaskCounts { total, running, succeeded, failed, skipped, cancelled, reused });
upgrade_struct!(Corrections => record::Corrections { bounced, requeued, recalled, duplicated, preempted, upgraded });

// Tasks

upgrade_struct!(TaskRecord => record::TaskRecord {
    task, state, attempts, retries_spent, crashes, mishaps as host_errors, preemptions, rung as mem_tier, incomplete, has_succeeded, outputs,
    holders, promise as intent, cause, reused; undeclared: Vec::new(), toolchain: None, checkpoints: Vec::new(),
    is_handed_over: false, segment: None, remains: None, replica: None
});
upgrade_struct!(Promise => record::Intent { attempt, host, terms as info; followers: Vec::new() });
upgrade_struct!(Terms => record::DispatchInfo { tenure as lease_generation, read, recipe as cache_key, backlog, predicted, rung as mem_tier, is_loan, class, is_upgraded; cpus: None, reserved_mem: resources::Bytes::ZERO });
upgrade_enum!(TaskState => record::TaskState { Waiting, Running, Succeeded, Failed, Skipped, Cancelled });
upgrade_struct!(AttemptRecord => record::AttemptRecord {
    id, host, started, terms as info, actual, ending, frozen_since, usage, placing as placement;
    followers: Vec::new()
});
upgrade_struct!(Placing => record::Placement { runners_up, bounced, recalled, is_requeued, is_duplicate });
upgrade_struct!(Candidate => record::Candidate { host, timing, is_avoided });
upgrade_enum!(Ending => record::Ending {
    Exited(a), Signalled(a), TimedOut, Unstartable { code, reason }, BadOutputs(a), Broken(a), Lost, Evicted, Vanished,
    Cancelled, Superseded, Preempted, OutOfMemory(a), TooManyProcesses(a)
});
upgrade_struct!(Usage => record::Usage { cpu, peak_mem, frozen, fetched, logged, log_cut });
upgrade_struct!(AttemptId => ids::AttemptId { job, epoch, serial });
upgrade_struct!(Timing => time::Timing { wait, transfer, runtime });
upgrade_struct!(Reuse => reuse::Reuse { job, recipe as cache_key, read });

/// Version 1 kept no file times, and of a mode only the executable bit. Every replica must give a file the same time,
/// so all files get a fixed one: the start of 2026.
impl Upgrade<files::Blob> for v1::Blob {
    fn upgrade(self) -> files::Blob {
        let (digest, modified) = (files::Digest(self.digest), files::FileTime::new(1_767_225_600, 0));
        let (kind, mode) = match self.kind {
            v1::BlobKind::File => (files::BlobKind::File, 0o644),
            v1::BlobKind::Executable => (files::BlobKind::File, 0o755),
            v1::BlobKind::Directory => (files::BlobKind::Directory(digest.into()), 0o755),
        };
        files::Blob { digest, size: self.size.upgrade(), kind, mode, modified }
    }
}

// Submissions

upgrade_struct!(Submission => spec::Submission { spec, blobs, history });
upgrade_struct!(JobSpec => spec::JobSpec {
    name, group, priority, max_failures, dir, axes, steps, files, resumes, environment, after_any, slurm as launch;
    user: slurm.as_ref().map(|slurm| slurm.ticket.user.clone()).unwrap_or_default(),
    visibility: None, earlier: spec::EarlierJobs::default(), restored: Vec::new(), job_file: None, umask: None,
    has_stdin: false, has_terminal: false, params: Vec::new(), is_executor: false, software: Vec::new(), revision: 0, updates: 0,
    hold: spec::Hold::default(), conditions: spec::Conditions::default()
});
upgrade_struct!(Axis => spec::Axis {
    name, values, columns; key: Vec::new(), within: Vec::new(), groups: Vec::new(), growth: None
});
upgrade_enum!(Values => spec::Values { List(a), Numbers { runs, width } });
upgrade_struct!(NumberRun => spec::NumberRun { first, stride, end });
upgrade_struct!(Step => spec::Step {
    name, program, each, exclude, inputs, outputs, after, cpus, mem, gpus, resources, class, on, estimate, timeout,
    retries, max_parallel, partial, once;
    builtin: None, scripts: None, sandbox: false, awaited_inputs: Vec::new(), inherits: Vec::new(),
    checkpoint: false, takes_all: spec::Whole::default(), sized_by: Vec::new(), params: None, is_forced: false, takes_calls: false,
    recipe: None, service: None, uses: Vec::new(), hosts: 0
});
upgrade_struct!(Program => program::Program { run, setup, env; software: None });
upgrade_enum!(Run => program::Run { Script(a), Argv(a) });
upgrade_struct!(Input => spec::Input { name, pattern, source; is_optional: false });
upgrade_enum!(Source => spec::Source { Host, Output { step, output }, Listed { ends, files } });
upgrade_struct!(Output => spec::Output { name, pattern, keep });
upgrade_struct!(Pattern => spec::Pattern { parts, directory });
upgrade_enum!(Part => spec::Part { Text(a), Field(a) });
upgrade_struct!(Field => spec::Field { axis, column });
upgrade_struct!(Slurm => launch::LaunchOptions { ticket as annotations, name, arguments, streams, warning; umask: None, limits: Vec::new(), ranks: 0, is_attached: false });
// An array of version 1 has files that are named by `JOB_INDEX`, so its members keep those ids.
upgrade_struct!(Ticket => launch::Annotations { user, partition, dir, is_array, cpus, mem, time_limit; members: None, hosts: 1 });
upgrade_struct!(Streams => launch::Streams<String> { input, output, error, appends });
upgrade_struct!(Warning => launch::WarningSignal { signal, lead, is_for_shell });
