//! The layout of the ledger's keys: a tag, then big-endian numbers. It is part of the stored format.

use apollo_shared::ids::{HostId, HostKey, JobId, JobKey, Signature, TaskId};

fn key(tag: u8, numbers: &[u64]) -> Vec<u8> {
    [tag].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
}

/// The highest `HostId` given.
pub const LAST_HOST: &[u8] = b"#host";
/// The highest `JobId` given.
pub const LAST_JOB: &[u8] = b"#job";

/// A `HostRecord`.
pub fn host(id: HostId) -> Vec<u8> {
    key(b'h', &[id.0.into()])
}

/// A `HostId`, and the `start` of its last join.
pub fn host_by_key(host: HostKey) -> Vec<u8> {
    key(b'K', &[host.0])
}

/// A `HostId`.
pub fn host_by_name(name: &str) -> Vec<u8> {
    [b"N", name.as_bytes()].concat()
}

/// A `JobRecord`.
pub fn job(id: JobId) -> Vec<u8> {
    key(b'j', &[id.0])
}

/// A `JobId`.
pub fn job_by_key(job: JobKey) -> Vec<u8> {
    key(b'k', &[job.0])
}

/// A `Submission`.
pub fn submission(job: JobId) -> Vec<u8> {
    key(b's', &[job.0])
}

/// A `TaskRecord`.
pub fn task(job: JobId, task: TaskId) -> Vec<u8> {
    key(b't', &[job.0, task.0.into()])
}

/// The `TaskId`s that a batch changed.
pub fn batch(job: JobId, number: u64) -> Vec<u8> {
    key(b'b', &[job.0, number])
}

/// The `JobId` of an unsettled job that a host manages.
pub fn managed(host: HostId, job: JobId) -> Vec<u8> {
    key(b'm', &[host.0.into(), job.0])
}

/// The `JobId` of a job that waits for another.
pub fn dependant(awaited: JobId, waiting: JobId) -> Vec<u8> {
    key(b'd', &[awaited.0, waiting.0])
}

/// An `Experience`.
pub fn history(step: Signature) -> Vec<u8> {
    key(b'e', &[step.0])
}
