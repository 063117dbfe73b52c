//! Typed reads of the ledger.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range, RangeInclusive};

use apollo_shared::codec::{STORED, encoded_size};
use apollo_shared::model::estimate::StepHistory;
use apollo_shared::model::ids::{Epoch, HistoryKey, HostId, JobId, JobKey, StepId, TaskId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{
    Ended, FileLocations, HostRecord, JobRecord, JobState, PastForecasts, Retention, TaskRecord,
};
use apollo_shared::stored::reuse::{CacheKey, CachedResult};
use apollo_shared::stored::spec::{Segment, Submission};
use apollo_shared::wire::client::overview::{JobCursor, JobQuery, LARGEST_PAGE, QueueEntry};
use apollo_shared::wire::client::rpc::JobStage;
use serde::de::DeserializeOwned;

use super::{Records, Result, keys};

/// A page ends with the record that takes it past this many bytes.
const PAGE: usize = 1 << 20;
/// The page size for the controller, which reads on the daemon's own thread.
const SMALL_PAGE: usize = 2 << 10;
/// The most bytes of ids that are read for a list of active jobs: about a hundred thousand ids.
const LONGEST_LIST: usize = 256 << 10;
/// The widest range of job ids that one scan covers.
const LONGEST_SCAN: u64 = 10_000;

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a dyn Records);

impl Reader<'_> {
    pub(super) fn value<T: DeserializeOwned>(self, key: &[u8]) -> Result<Option<T>> {
        Ok(self.0.get(key)?.map(|bytes| STORED.decode(&bytes)).transpose()?)
    }

    pub(super) fn values<T: DeserializeOwned>(self, from: &[u8], to: &[u8], mut budget: usize) -> Result<Vec<T>> {
        let mut values = Vec::new();
        self.0.scan(from, to, &mut |bytes| {
            values.push(STORED.decode(bytes)?);
            budget = budget.saturating_sub(bytes.len());
            Ok(if budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(values)
    }

    pub fn host(self, id: HostId) -> Result<Option<HostRecord>> {
        self.value(&keys::host(id))
    }

    pub fn hosts(self) -> Result<Vec<HostRecord>> {
        self.values(&keys::host(HostId(0)), &keys::host(HostId(u32::MAX)), usize::MAX)
    }

    /// The hosts whose records have changed since this version of the roster.
    pub fn hosts_since(self, version: u64) -> Result<Vec<HostRecord>> {
        let mut hosts = if self.roster_version()? == version { Vec::new() } else { self.hosts()? };
        hosts.retain(|host| host.version > version);
        Ok(hosts)
    }

    pub fn job(self, id: JobId) -> Result<Option<JobRecord>> {
        self.value(&keys::job(id))
    }

    pub fn last_job(self) -> Result<JobId> {
        Ok(self.value(keys::LAST_JOB)?.unwrap_or_default())
    }

    /// The ids of all hosts, if a record has been dropped since this version of the roster.
    pub fn ids_if_dropped_since(self, version: u64) -> Result<Option<Vec<HostId>>> {
        let has_dropped = self.value::<u64>(keys::LAST_DROP)?.is_some_and(|dropped| dropped > version);
        has_dropped.then(|| Ok(self.hosts()?.iter().map(|host| host.id).collect())).transpose()
    }

    pub fn oldest_job(self) -> Result<Option<JobId>> {
        let first: Vec<JobRecord> = self.values(&keys::job(JobId(0)), &keys::job(JobId(u64::MAX)), 1)?;
        Ok(first.first().map(|job| job.id))
    }

    /// A page of jobs, starting at `from`.
    pub fn jobs(self, from: JobId) -> Result<Vec<JobRecord>> {
        self.values(&keys::job(from), &keys::job(JobId(u64::MAX)), PAGE)
    }

    /// Up to `count` jobs before `before`, newest first. Pruning and recoveries leave gaps in the ids, so the scans widen.
    pub fn newest_jobs(
        self,
        before: JobId,
        count: usize,
        wanted: impl Fn(&JobRecord) -> bool,
    ) -> Result<Vec<JobRecord>> {
        let (mut found, mut end, mut span) =
            (Vec::new(), self.last_job()?.0.min(before.0.saturating_sub(1)), count as u64);
        while found.len() < count && end > 0 {
            let start = end.saturating_sub(span);
            let jobs: Vec<JobRecord> = self.values(&keys::job(JobId(start + 1)), &keys::job(JobId(end)), usize::MAX)?;
            (end, span) = (start, span.saturating_mul(2).min(LONGEST_SCAN));
            found.extend(jobs.into_iter().rev().filter(&wanted).take(count - found.len()));
        }
        Ok(found)
    }

    /// Up to `count` jobs after `after`, oldest first.
    fn oldest_jobs(self, after: JobId, count: usize, wanted: impl Fn(&JobRecord) -> bool) -> Result<Vec<JobRecord>> {
        let mut found = Vec::new();
        self.0.scan(&keys::job(after), &keys::job(JobId(u64::MAX)), &mut |bytes| {
            if found.len() == count {
                return Ok(ControlFlow::Break(()));
            }
            let job: JobRecord = STORED.decode(bytes)?;
            if job.id > after && wanted(&job) {
                found.push(job);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(found)
    }

    pub fn some_jobs(self, JobQuery { cursor, states, search, limit }: JobQuery) -> Result<Vec<JobRecord>> {
        // The caller may ask for one job more than a page, to learn whether another page follows.
        let limit = limit.min(LARGEST_PAGE + 1);
        let wanted = |job: &JobRecord| states.contains(&job.state) && search.matches(job);
        let mut jobs = if states.iter().any(|state| state.has_ended()) {
            match cursor {
                JobCursor::Before(before) => self.newest_jobs(before, limit, wanted)?,
                JobCursor::After(after) => self.oldest_jobs(after, limit, wanted)?,
            }
        } else {
            // Only unfinished jobs are wanted, and their index is far shorter than the whole history.
            let mut ids = self.managed(LONGEST_LIST)?;
            ids.sort_unstable();
            let nearest_first: Vec<_> = match cursor {
                JobCursor::Before(before) => ids.into_iter().rev().filter(|&id| id < before).collect(),
                JobCursor::After(after) => ids.into_iter().filter(|&id| id > after).collect(),
            };
            let jobs = nearest_first.into_iter().filter_map(|id| self.job(id).transpose());
            jobs.filter(|job| job.as_ref().map_or(true, wanted)).take(limit).collect::<Result<_>>()?
        };
        jobs.sort_by_key(|job| Reverse(job.id));
        Ok(jobs)
    }

    fn managed(self, budget: usize) -> Result<Vec<JobId>> {
        let [from, to] = [keys::managed(HostId(0), JobId(0)), keys::managed(HostId(u32::MAX), JobId(u64::MAX))];
        self.values(&from, &to, budget)
    }

    /// The jobs that have a manager, and those that have ended since `since`.
    pub(super) fn active(self, since: Moment, budget: usize) -> Result<BTreeSet<JobId>> {
        let [from, to] =
            [(since, 0), (Moment(u64::MAX), u64::MAX)].map(|(at, job)| keys::ended(Ended { at, job: JobId(job) }));
        let ended: Vec<Ended> = self.values(&from, &to, budget)?;
        Ok(self.managed(budget)?.into_iter().chain(ended.iter().map(|ended| ended.job)).collect())
    }

    pub fn active_jobs(self, since: Moment) -> Result<Vec<JobRecord>> {
        self.active(since, LONGEST_LIST)?.into_iter().filter_map(|id| self.job(id).transpose()).collect()
    }

    /// A page of the active jobs, or of those in `only`. Unlike [`Self::active_jobs`], the pages together omit none.
    pub fn queue(self, from: JobId, since: Moment, only: Option<Vec<JobId>>) -> Result<Vec<QueueEntry>> {
        let ids = only.map_or_else(|| self.active(since, usize::MAX), |only| self.jobs_behind(only))?;
        let entry = |job: JobRecord| {
            let only_task = if job.progress.tasks.total == 1 { &[TaskId(0)][..] } else { &[] };
            self.some_tasks(job.id, only_task).map(|mut tasks| (job, tasks.pop()))
        };
        page(ids.range(from..).filter_map(|&id| self.job(id).transpose()).map(|job| entry(job?)))
    }

    /// The result for each of the first cache keys, as many as fit in a page.
    pub fn cached_results(self, cache_keys: &[CacheKey]) -> Result<Vec<Option<CachedResult>>> {
        page(cache_keys.iter().map(|&cache_key| {
            let Some((job, task)) = self.value(&keys::cached(cache_key))? else { return Ok(None) };
            let record: Option<TaskRecord> = self.value(&keys::task(job, task))?;
            let record = record.filter(|record| record.basis().is_some_and(|(_, own)| own == Some(cache_key)));
            let segment = record.as_ref().and_then(|record| record.segment);
            let segment = segment.map(|number| self.value::<Segment>(&keys::segment(job, number))).transpose()?;
            Ok(record.map(|record| CachedResult {
                listing: segment.flatten().map(|segment| segment.listing),
                job: record.reuse().map_or(job, |reuse| reuse.job),
                outputs: record.outputs,
                holders: record.holders,
                toolchain: record.toolchain,
            }))
        }))
    }

    pub fn managed_by(self, host: HostId) -> Result<Vec<JobRecord>> {
        let ids = self.values(&keys::managed(host, JobId(0)), &keys::managed(host, JobId(u64::MAX)), usize::MAX)?;
        ids.into_iter().filter_map(|id| self.job(id).transpose()).collect()
    }

    pub fn history(self, steps: impl IntoIterator<Item = HistoryKey>) -> Result<Vec<Option<StepHistory>>> {
        let learnt = |step| Ok(self.value::<(StepHistory, JobId)>(&keys::history(step))?.map(|(learnt, _)| learnt));
        steps.into_iter().map(learnt).collect()
    }

    pub fn past_forecasts(self, job: JobId) -> Result<PastForecasts> {
        Ok(self.value(&keys::forecasts(job))?.unwrap_or_default())
    }

    pub fn watermarks(self, job: JobId) -> Result<Vec<(StepId, u32)>> {
        self.values(&keys::watermarks(job, StepId(0)), &keys::watermarks(job, StepId(u32::MAX)), usize::MAX)
    }

    pub fn scope(self, job: JobId) -> Result<Vec<Range<u32>>> {
        Ok(self.value(&keys::scope(job))?.unwrap_or_default())
    }

    pub fn retention(self) -> Result<Retention> {
        Ok(self.value(keys::RETENTION)?.unwrap_or_default())
    }

    pub fn roster_version(self) -> Result<u64> {
        Ok(self.value(keys::ROSTER)?.unwrap_or_default())
    }

    pub fn stage(self, job: JobId) -> Result<JobStage> {
        Ok(match self.job(job)? {
            None => JobStage::Unknown,
            Some(record) if record.needs_manager() => JobStage::Live(job),
            Some(record) => {
                let tasks = record.progress.tasks;
                let is_complete = record.state == JobState::Succeeded && tasks.succeeded == tasks.total;
                let at = record.ended.unwrap_or_default();
                JobStage::Settled { job, at, is_complete, is_fetched: record.is_fetched }
            }
        })
    }

    pub fn stage_by_key(self, key: JobKey) -> Result<JobStage> {
        self.value(&keys::job_by_key(key))?.map_or(Ok(JobStage::Unknown), |job| self.stage(job))
    }

    /// A page of the jobs that have had more than one manager, with their epochs, newest first.
    pub(in crate::ledger) fn fences(self) -> Result<Vec<(JobId, Epoch)>> {
        self.values(&keys::fence(JobId(u64::MAX)), &keys::fence(JobId(0)), PAGE)
    }

    /// A small page of the recorded file locations, starting at the job `from`.
    pub(in crate::ledger) fn file_locations_from(self, from: JobId) -> Result<Vec<(JobId, FileLocations)>> {
        self.values(&keys::file_locations(from), &keys::file_locations(JobId(u64::MAX)), SMALL_PAGE)
    }

    /// A page of the file locations that name this host.
    pub fn file_locations_on(self, host: HostId, jobs: RangeInclusive<JobId>) -> Result<Vec<(JobId, FileLocations)>> {
        let (mut found, mut size) = (Vec::new(), 0);
        let [from, to] = [*jobs.start(), *jobs.end().max(jobs.start())].map(keys::file_locations);
        self.0.scan(&from, &to, &mut |bytes| {
            let (job, file_locations): (JobId, FileLocations) = STORED.decode(bytes)?;
            if file_locations.keepers().any(|keeper| keeper == host) {
                found.push((job, file_locations));
                size += bytes.len();
            }
            Ok(if size >= PAGE { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(found)
    }

    /// A small page of the settled jobs, oldest first, and how many there are in all.
    pub(in crate::ledger) fn oldest_ended(self) -> Result<(Vec<Ended>, u64)> {
        let [from, to] = [0, u64::MAX].map(|end| keys::ended(Ended { at: Moment(end), job: JobId(end) }));
        Ok((self.values(&from, &to, SMALL_PAGE)?, self.value(keys::ENDED)?.unwrap_or_default()))
    }

    pub fn submission(self, job: JobId) -> Result<Option<Submission>> {
        self.value(&keys::submission(job))
    }

    /// A page of the job's segments, starting at `from`.
    pub fn segments(self, job: JobId, from: u32) -> Result<Vec<Segment>> {
        self.values(&keys::segment(job, from), &keys::segment(job, u32::MAX), PAGE)
    }

    pub fn all_segments(self, job: JobId) -> Result<Vec<Segment>> {
        self.values(&keys::segment(job, 0), &keys::segment(job, u32::MAX), usize::MAX)
    }

    /// A page of the job's tasks, starting at `from`.
    pub fn tasks(self, job: JobId, from: TaskId) -> Result<Vec<TaskRecord>> {
        self.values(&keys::task(job, from), &keys::task(job, TaskId(u32::MAX)), PAGE)
    }

    /// The given tasks, without their outputs, of which each may have a great many.
    pub fn some_tasks(self, job: JobId, tasks: &[TaskId]) -> Result<Vec<TaskRecord>> {
        let records =
            tasks.iter().take(LARGEST_PAGE).filter_map(|&task| self.value(&keys::task(job, task)).transpose());
        records.map(|record| Ok(TaskRecord { outputs: Vec::new(), ..record? })).collect()
    }

    pub fn visit_tasks(self, job: JobId, visit: impl FnMut(TaskRecord)) -> Result<()> {
        self.visit_one_task_in(1, job, visit)
    }

    /// Visits one task in `so_many`. They are picked by the golden ratio, so that the sample does not line up with any axis.
    pub fn visit_one_task_in(self, so_many: u32, job: JobId, mut visit: impl FnMut(TaskRecord)) -> Result<()> {
        const GOLDEN_RATIO: u32 = 0x9e37_79b9;
        let mut lot = 0u32;
        self.0.scan(&keys::task(job, TaskId(0)), &keys::task(job, TaskId(u32::MAX)), &mut |bytes| {
            lot = lot.wrapping_add(GOLDEN_RATIO);
            if lot <= u32::MAX / so_many.max(1) {
                visit(STORED.decode(bytes)?);
            }
            Ok(ControlFlow::Continue(()))
        })
    }

    /// A page of the tasks that batches from `batch` on have changed, as they are now, and the next batch to ask for.
    pub fn changed_tasks(self, job: JobId, mut batch: u64) -> Result<(Vec<TaskRecord>, u64)> {
        let (mut tasks, mut size) = (Vec::new(), 0);
        while size < PAGE
            && let Some(ids) = self.value::<Vec<TaskId>>(&keys::batch(job, batch))?
        {
            for bytes in ids.into_iter().filter_map(|id| self.0.get(&keys::task(job, id)).transpose()) {
                let bytes = bytes?;
                size += bytes.len();
                tasks.push(STORED.decode(&bytes)?);
            }
            batch += 1;
        }
        Ok((tasks, batch))
    }
}

fn page<T: serde::Serialize>(mut items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while bytes < PAGE
        && let Some(item) = items.next()
    {
        bytes += encoded_size(page.push_mut(item?));
    }
    Ok(page)
}
