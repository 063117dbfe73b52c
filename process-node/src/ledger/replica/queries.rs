//! How the leader answers requests.

use std::time::Duration;

use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::{Command, JobRecord, Verdict};
use apollo_shared::stored::spec::Submission;
use apollo_shared::transport::Channel;
use apollo_shared::wire::client::rpc::{
    Call, Changes, DataStream, Following, GetRetention, HostRecords, JobStage, LedgerRequest, Refusal, Response,
};
use tokio::sync::watch;

use super::{Replica, accuracy, not_leading};
use crate::ledger::leader::controller;
use crate::ledger::packing::{pack, unpack};
use crate::ledger::state::{self, Reader};
use crate::ledger::{image, secrets};
use crate::net::stream::send_rest;
use crate::store::blocking;

const LONG_POLL: Duration = Duration::from_secs(5);

impl Replica {
    pub async fn call<R: Call + Into<LedgerRequest>>(&self, request: R) -> Result<R::Reply, Refusal> {
        R::unwrap(self.answer(request.into()).await?)
    }

    pub async fn answer(&self, request: LedgerRequest) -> Response {
        tokio::select! {
            biased;
            () = self.leadership_lost() => Err(not_leading()),
            response = self.answer_as_leader(request) => response,
        }
    }

    async fn answer_as_leader(&self, request: LedgerRequest) -> Response {
        // Most submissions never change, so if this replica has one of those, no proof of leadership is needed.
        if let LedgerRequest::GetSubmission { job, ref reply } = request
            && let Some(submission) = self.read(move |reader| reader.submission(job)).await?
            && !(submission.spec.is_executor || submission.spec.has_services())
        {
            return reply.with(self.decrypted(submission));
        }
        match &request {
            LedgerRequest::Propose { command, reply } => {
                // A repeated submit would be harmless, but it may be large, so it is kept out of the log.
                if let Command::Submit(submit) = command
                    && let JobStage::Live(job) = self.read_now(|reader| reader.stage_by_key(submit.key))?
                {
                    return reply.with(Verdict::Job(self.read_job(job, |_, record| Ok(Some(record))).await?));
                }
                self.leader_lease().await?;
            }
            LedgerRequest::ProposeStaged { .. }
            | LedgerRequest::RenewLeases { .. }
            | LedgerRequest::RenewPacked { .. }
            | LedgerRequest::GetGroups { .. } => self.leader_lease().await?,
            // A client that follows a job keeps asking, so an answer only has to be no older than the last one that it saw.
            LedgerRequest::WatchJob { job, seen: Some(seen), .. } if self.has_as_much_as(*job, seen)? => {
                self.leader_lease().await?
            }
            _ => self.catch_up().await?,
        }
        self.carry_out(request).await
    }

    async fn carry_out(&self, request: LedgerRequest) -> Response {
        use LedgerRequest::*;
        match request {
            Propose { command, reply } => reply.with(self.propose(command).await?),
            ProposeStaged { packed, reply } => reply.with(self.propose(self.network.staged.add(packed).await?).await?),
            RenewLeases { renewals, reply } => reply.with(self.on_renewals(&renewals)?),
            RenewPacked { packed, reply } => reply.with(pack(&self.on_renewals(&unpack::<Vec<_>>(&packed)?)?)),
            GetFeedStart { following: Following { host, since, .. }, reply } => {
                // One transaction, because a manager must know every host that had joined before the job was assigned to it.
                let read = move |reader: Reader| {
                    Ok((reader.hosts_since(since)?, reader.ids_if_dropped_since(since)?, reader.managed_by(host)?))
                };
                let (hosts, all_ids, jobs) = self.read(read).await?;
                reply.with((HostRecords { hosts, all_ids, voters: self.voters() }, jobs))
            }
            GetGroups { reply } => reply.with(self.with_controller(controller::Controller::groups)?),
            GetRoster { reply } => {
                let hosts = self.read(|reader| reader.hosts()).await?;
                reply.with(HostRecords { hosts, all_ids: None, voters: self.voters() })
            }
            GetJob { job, reply } => reply.with(self.read_job(job, |_, record| Ok(Some(record))).await?),
            ListJobs { from, reply } => reply.with(self.read(move |reader| reader.jobs(from)).await?),
            GetSubmission { job, reply } => {
                reply.with(self.decrypted(self.read_job(job, move |reader, _| reader.submission(job)).await?))
            }
            ListTasks { job, from, reply } => {
                reply.with(self.read_job(job, move |reader, _| reader.tasks(job, from).map(Some)).await?)
            }
            ListSegments { job, from, reply } => {
                reply.with(self.read_job(job, move |reader, _| reader.segments(job, from).map(Some)).await?)
            }
            GetRecorded { job, from, reply } => {
                reply.with(self.read_job(job, move |reader, _| reader.recorded(job, from).map(Some)).await?)
            }
            GetDispatchLimits { job, reply } => {
                reply.with(self.read(move |reader| Ok((reader.watermarks(job)?, reader.scope(job)?))).await?)
            }
            WatchJob { job, seen, tasks_from, reply } => reply.with(self.changes(job, seen, tasks_from).await?),
            GetHistory { steps, reply } => reply.with(self.read(move |reader| reader.history(steps)).await?),
            GetSoftware { key, reply } => reply.with(self.read(move |reader| reader.software(key)).await?),
            GetRetention { reply } => reply.with(self.read(|reader| reader.retention()).await?),
            GetStages { keys, jobs, reply } => {
                let read = move |reader: Reader| {
                    let by_key = keys.into_iter().map(|key| reader.stage_by_key(key));
                    by_key.chain(jobs.into_iter().map(|job| reader.stage(job))).collect()
                };
                reply.with(self.read(read).await?)
            }
            GetAccuracy { job: Some(job), split, reply } => reply.with(
                self.read_job(job, move |reader, job| accuracy::score(reader, vec![job], split).map(Some)).await?,
            ),
            GetAccuracy { job: None, split, reply } => {
                reply.with(self.read(move |reader| accuracy::score(reader, accuracy::newest(reader)?, split)).await?)
            }
            GetAccuracyPage { job: Some(job), reply } => {
                reply.with(self.read_job(job, |reader, job| accuracy::survey(reader, vec![job]).map(Some)).await?)
            }
            GetAccuracyPage { job: None, reply } => {
                reply.with(self.read(|reader| accuracy::survey(reader, accuracy::newest(reader)?)).await?)
            }
            GetCachedResults { cache_keys, reply } => {
                reply.with(self.read(move |reader| reader.cached_results(&cache_keys)).await?)
            }
            ListQueue { from, since, only, reply } => {
                reply.with(self.read(move |reader| reader.queue(from, since, only)).await?)
            }
            ListFileLocations { host, jobs, reply } => {
                reply.with(self.read(move |reader| reader.file_locations_on(host, jobs)).await?)
            }
            SearchJobs { query, reply } => reply.with(self.read(|reader| reader.some_jobs(query)).await?),
            ListActiveJobs { since, reply } => reply.with(self.read(move |reader| reader.active_jobs(since)).await?),
            GetTasks { job, tasks, reply } => {
                reply.with(self.read_job(job, move |reader, _| reader.some_tasks(job, &tasks).map(Some)).await?)
            }
        }
    }

    fn decrypted(&self, mut submission: Submission) -> Submission {
        secrets::decrypt(&mut submission, &self.context.token);
        submission
    }

    fn has_as_much_as(&self, job: JobId, seen: &JobRecord) -> Result<bool, Refusal> {
        let progress = |job: &JobRecord| (job.epoch, job.batches);
        Ok(self.read_now(|reader| reader.job(job))?.is_some_and(|own| own == *seen || progress(&own) > progress(seen)))
    }

    /// Reads something about a job. Fails with a message for the user if there is no such job.
    async fn read_job<T: Send + 'static>(
        &self,
        job: JobId,
        read: impl FnOnce(Reader, JobRecord) -> state::Result<Option<T>> + Send + 'static,
    ) -> Result<T, Refusal> {
        let find = move |reader: Reader| {
            Ok((reader.job(job)?.map_or(Ok(None), |record| read(reader, record))?, reader.last_job()?))
        };
        let (found, last) = self.read(find).await?;
        let advice = if (JobId(1)..=last).contains(&job) {
            " any more: it is past `apollo retention`, or was lost in a recovery"
        } else {
            "; `apollo jobs` lists them"
        };
        found.ok_or_else(|| Refusal::Invalid(format!("there is no job {job}{advice}")))
    }

    async fn changes(
        &self,
        job: JobId,
        seen: Option<Box<JobRecord>>,
        tasks_from: Option<u64>,
    ) -> Result<Changes, Refusal> {
        let read = || {
            self.read_job(job, move |reader, record| {
                let (tasks, next_batch) =
                    tasks_from.map_or(Ok((Vec::new(), record.batches)), |from| reader.changed_tasks(job, from))?;
                Ok(Some(Changes { job: record, tasks, next_batch }))
            })
        };
        // The watcher's sender is dropped when the job changes, which ends the long poll.
        let mut changed = self.watchers.lock().entry(job).or_default().subscribe();
        let mut changes = read().await;
        if changes.as_ref().is_ok_and(|now| Some(&now.job) == seen.as_deref() && now.tasks.is_empty()) {
            let _ = tokio::time::timeout(LONG_POLL, changed.changed()).await;
            changes = read().await;
        }
        drop(changed);
        let mut watchers = self.watchers.lock();
        if watchers.get(&job).is_some_and(watch::Sender::is_closed) {
            watchers.remove(&job);
        }
        changes
    }

    pub async fn send_backup(&self, channel: &mut Channel, stream: DataStream) -> Response {
        channel.working(self.call(GetRetention {})).await??;
        let (disk, scratch) = (self.disk.clone(), self.context.scratch.clone());
        let spooling =
            blocking(move || disk.read().and_then(|read| image::spool(&read, &scratch)).map_err(std::io::Error::other));
        let file = channel.working(spooling).await??;
        send_rest(file, channel, stream).await?;
        stream.end()
    }
}
