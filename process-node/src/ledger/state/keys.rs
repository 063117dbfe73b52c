//! The ledger's keys: a tag, then big-endian numbers. They are part of the stored format. The comment on each key says
//! what value is stored under it.

use apollo_shared::model::ids::{HistoryKey, HostId, HostKey, JobId, JobKey, StepId, TaskId};
use apollo_shared::stored::record::Ended;
use apollo_shared::stored::reuse::CacheKey;

fn key(tag: u8, numbers: &[u64]) -> Vec<u8> {
    [tag].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
}

/// The highest `HostId` given out.
pub const LAST_HOST: &[u8] = b"#host";
/// The highest `JobId` given out.
pub const LAST_JOB: &[u8] = b"#job";
/// The number that the next member of an array gets.
pub const NEXT_MEMBER: &[u8] = b"#member";

/// The highest `HostRecord::version`.
pub const ROSTER: &[u8] = b"#roster";
/// The version of the roster at which a record was last dropped from it.
pub const LAST_DROP: &[u8] = b"#last-drop";
/// The `Retention` settings.
pub const RETENTION: &[u8] = b"#retention";
/// The `Groups` that have a quota or a weight.
pub const GROUPS: &[u8] = b"#groups";
/// The `GroupsSummary`.
pub const GROUPS_SUMMARY: &[u8] = b"#groups-summary";
/// How many jobs are listed under [`ended`].
pub const ENDED: &[u8] = b"#ended";

/// The host's `HostRecord`.
pub fn host(id: HostId) -> Vec<u8> {
    key(b'h', &[id.0.into()])
}

/// The `HostId` of the host with this key.
pub fn host_by_key(host: HostKey) -> Vec<u8> {
    key(b'K', &[host.0])
}

/// The `HostId` of the host with this name.
pub fn host_by_name(name: &str) -> Vec<u8> {
    [b"N", name.as_bytes()].concat()
}

/// The job's `JobRecord`.
pub fn job(id: JobId) -> Vec<u8> {
    key(b'j', &[id.0])
}

/// The `JobId` of the job with this key.
pub fn job_by_key(job: JobKey) -> Vec<u8> {
    key(b'k', &[job.0])
}

/// The `JobId` of the array whose last member has this number.
pub fn array(last_member: u64) -> Vec<u8> {
    key(b'a', &[last_member])
}

/// The job's `Submission`.
pub fn submission(job: JobId) -> Vec<u8> {
    key(b's', &[job.0])
}

/// The `Segment` of this number.
pub fn segment(job: JobId, number: u32) -> Vec<u8> {
    key(b'g', &[job.0, number.into()])
}

/// The task's `TaskRecord`.
pub fn task(job: JobId, task: TaskId) -> Vec<u8> {
    key(b't', &[job.0, task.0.into()])
}

/// A page of the job's `Summary`.
pub fn summary(job: JobId, page: u32) -> Vec<u8> {
    key(b'u', &[job.0, page.into()])
}

/// The ranges of host ids that the job's managers may dispatch to.
pub fn scope(job: JobId) -> Vec<u8> {
    key(b'o', &[job.0])
}

/// The `TaskId`s that a batch changed.
pub fn batch(job: JobId, number: u64) -> Vec<u8> {
    key(b'b', &[job.0, number])
}

/// The `JobId` of an unsettled job that a host manages.
pub fn managed(host: HostId, job: JobId) -> Vec<u8> {
    key(b'm', &[host.0.into(), job.0])
}

/// The `JobId` of a job that waits for another, or for a member of an array.
pub fn dependant(awaited: JobId, waiting: JobId) -> Vec<u8> {
    key(b'd', &[awaited.0, waiting.0])
}

/// The step's `StepHistory`, and the `JobId` of the job that last updated it.
pub fn history(step: HistoryKey) -> Vec<u8> {
    key(b'e', &[step.0])
}

/// The `HistoryKey`s of the histories that the job has updated.
pub fn updated_histories(job: JobId) -> Vec<u8> {
    key(b'l', &[job.0])
}

/// The `StepId`, and the step's dispatch watermark.
pub fn watermarks(job: JobId, step: StepId) -> Vec<u8> {
    key(b'w', &[job.0, step.0.into()])
}

/// The `JobId` and `Epoch` of a job that has had more than one manager. The newest jobs come first.
pub fn fence(job: JobId) -> Vec<u8> {
    key(b'f', &[!job.0])
}

/// The `JobId` and `FileLocations` of a settled job that has files.
pub fn file_locations(job: JobId) -> Vec<u8> {
    key(b'c', &[job.0])
}

/// The `PastForecasts` of a job that has succeeded.
pub fn forecasts(job: JobId) -> Vec<u8> {
    key(b'p', &[job.0])
}

/// An `Ended` for each settled job, so that they can be listed by their end times.
pub fn ended(ended: Ended) -> Vec<u8> {
    key(b'z', &[ended.at.0, ended.job.0])
}

/// The `JobId` and `TaskId` of the newest success with this cache key.
pub fn cached(cache_key: CacheKey) -> Vec<u8> {
    [&b"r"[..], &cache_key.0].concat()
}

/// The `JobId` of the newest job with the environment of this key, that `Software`, and its `Blob`.
pub fn software(key: apollo_shared::model::files::Contents) -> Vec<u8> {
    [&b"S"[..], &key.0].concat()
}
