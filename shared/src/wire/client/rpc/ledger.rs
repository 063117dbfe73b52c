//! The requests that the ledger's leader answers. Each may be repeated without harm, and any daemon forwards it.
//!
//! Where a reply is a page, the caller asks again from after its last item, until a page is empty.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Call, Changes, Following, Frame, HostRecords, JobStage, Refusal, Reply, ReplyTo, Request, requests};
use crate::model::estimate::StepHistory;
use crate::model::files::{Blob, Contents};
use crate::model::ids::{HistoryKey, HostId, JobId, JobKey, StepId, TaskId};
use crate::model::time::Moment;
use crate::stored::record::{Command, FileLocations, JobRecord, Recorded, Retention, TaskRecord, Verdict};
use crate::stored::reuse::{CacheKey, CachedResult};
use crate::stored::spec::{Segment, Software, Submission};
use crate::wire::client::accuracy::{Accuracy, AccuracyPage, Part, Split};
use crate::wire::client::groups::GroupList;
use crate::wire::client::overview::{JobQuery, QueueEntry};
use crate::wire::peer::lease::{Grant, Renewal};

requests! {
    /// Any request for the ledger, as it travels and as its handler sees it.
    enum LedgerRequest {}
    enum LedgerReply in Frame::Ledger;

    /// Commits a command to the Raft log, and applies it.
    Propose { command: Command } -> Verdict;
    /// As [`Propose`], for a compressed command that the other voters have been sent too.
    ProposeStaged { packed: ByteBuf } -> Verdict;

    // The cluster.
    /// There is no grant for a start of a daemon that the ledger does not know.
    RenewLeases { renewals: Vec<Renewal> } -> Vec<Grant>;
    /// As [`RenewLeases`], with the renewals and the grants compressed.
    RenewPacked { packed: ByteBuf } -> ByteBuf;
    GetRoster {} -> HostRecords;
    /// What a feed begins with: the hosts that have changed, and the jobs that the follower manages.
    GetFeedStart { following: Following } -> (HostRecords, Vec<JobRecord>);
    GetRetention {} -> Retention;
    GetGroups {} -> GroupList;

    // One job.
    GetJob { job: JobId } -> JobRecord;
    GetSubmission { job: JobId } -> Submission;
    /// A page of the segments that the job has added to its plan.
    ListSegments { job: JobId, from: u32 } -> Vec<Segment>;
    /// Waits a few seconds at most for the job to differ from `seen`. With `tasks_from`, the reply has the tasks of the
    /// batches from that number on.
    WatchJob { job: JobId, seen: Option<Box<JobRecord>>, tasks_from: Option<u64> } -> Changes;
    /// A page of task records.
    ListTasks { job: JobId, from: TaskId } -> Vec<TaskRecord>;
    /// The records of those of `tasks` that have one, without their outputs.
    GetTasks { job: JobId, tasks: Vec<TaskId> } -> Vec<TaskRecord>;
    /// A page of what a new manager needs of the job's tasks.
    GetRecorded { job: JobId, from: TaskId } -> Recorded;
    /// What earlier managers may have dispatched: each step's watermark, and the job's scope.
    GetDispatchLimits { job: JobId } -> (Vec<(StepId, u32)>, Vec<Range<u32>>);

    // Many jobs.
    /// A page of all jobs.
    ListJobs { from: JobId } -> Vec<JobRecord>;
    SearchJobs { query: JobQuery } -> Vec<JobRecord>;
    /// The jobs that have a manager, and those that have ended `since` then.
    ListActiveJobs { since: Moment } -> Vec<JobRecord>;
    /// A page of the jobs that have a manager or have ended `since` then. With `only`, just of those among these.
    ListQueue { from: JobId, since: Moment, only: Option<Vec<JobId>> } -> Vec<QueueEntry>;
    /// What has become of the jobs with these `keys`, and then of these `jobs`.
    GetStages { keys: Vec<JobKey>, jobs: Vec<JobId> } -> Vec<JobStage>;
    /// A page of those of `jobs` that have no manager, and that have files on `host`.
    ListFileLocations { host: HostId, jobs: RangeInclusive<JobId> } -> Vec<(JobId, FileLocations)>;

    // What earlier jobs have shown.
    GetHistory { steps: Vec<HistoryKey> } -> Vec<Option<StepHistory>>;
    /// The last build of an environment with this key, and its archive, which hosts may have dropped since.
    GetSoftware { key: Contents } -> Option<(Software, Blob)>;
    /// The reply covers the first few keys, or all of them if they fit in a page.
    GetCachedResults { cache_keys: Vec<CacheKey> } -> Vec<Option<CachedResult>>;
    /// The accuracy of the predictions for one job or for the newest, and that of the worst parts.
    GetAccuracy { job: Option<JobId>, split: Option<Split> } -> Box<(Accuracy, Vec<Part>)>;
    GetAccuracyPage { job: Option<JobId> } -> Box<AccuracyPage>;
}
