//! What a manager gives the ledger, and what it does once the ledger has it.

mod summariser;

use std::collections::BTreeMap;

use apollo_shared::model::ids::{AttemptId, HostId};
use apollo_shared::model::ranges;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::{Moment, Timing};
use apollo_shared::stored::record::{Batch, Corrections, DispatchInfo, JobEnd, JobRecord, Lack, Progress, TaskRecord};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::message::ToHost;

use self::summariser::Summariser;
use super::context::Context;
use super::files::{is_final, is_remembered};
use super::job::ManagedJob;
use super::placement::Watermarks;
use super::tasks::TaskTable;

/// What has happened to a job since this was last taken, for its host's metrics.
#[derive(Debug)]
pub struct News {
    /// Each attempt that succeeded, with what it really took and the bytes that were fetched for it.
    pub successes: Vec<(DispatchInfo, Timing, Bytes)>,
    /// The job's counts before, and now.
    pub corrections: [Corrections; 2],
}

pub struct Recorder {
    next_batch: u64,
    /// As of the last batch, but for `awaited` and `lack`, which are kept up to date.
    progress: Progress,
    /// The job's counts as of the last [`News`].
    reported: Corrections,
    summariser: Summariser,
}

impl Recorder {
    pub fn new(record: &JobRecord, examples: u32) -> Self {
        let progress = Progress { awaited: None, lack: None, ..record.progress };
        Self {
            next_batch: record.batches,
            progress,
            reported: progress.corrections,
            summariser: Summariser::new(examples),
        }
    }

    pub fn set_lack(&mut self, now: Moment, tasks: &mut TaskTable, lack: Option<Lack>) {
        if std::mem::replace(&mut self.progress.lack, lack) != lack {
            tasks.journal.schedule(now);
        }
    }

    pub fn set_awaited(&mut self, now: Moment, tasks: &mut TaskTable, awaited: Option<HostId>) {
        if std::mem::replace(&mut self.progress.awaited, awaited) != awaited {
            tasks.journal.schedule(now);
        }
    }

    pub fn take_news(&mut self, job: &mut ManagedJob) -> News {
        let before = std::mem::replace(&mut self.reported, job.tasks.corrections);
        News { successes: std::mem::take(&mut job.successes), corrections: [before, self.reported] }
    }

    pub fn take_batch(
        &mut self,
        now: Moment,
        job: &mut ManagedJob,
        watermarks: &mut Watermarks,
        view: &dyn ClusterView,
    ) -> Batch {
        let (plan, at) = (job.tasks.plan().clone(), job.tasks.skew.to_cluster(now));
        // A task with files may have to run again, or to have them copied, long after it has ended.
        job.calls.report(now, &mut job.tasks, &mut job.files.catalog, view);
        let has_files = |record: &TaskRecord| match plan.spec().is_executor {
            true => job.calls.has_value(record.task),
            false => is_remembered(&plan, record),
        };
        let records = job.tasks.journal.take(now, view.host_count(), has_files);
        let (mut summarised, plain) =
            (Vec::new(), records.iter().filter(|it| self.summariser.can_summarise(&plan, it)));
        ranges::unite(&mut summarised, plain.map(|record| record.task.0..record.task.0 + 1));
        let (segments, supersession) = job.growth.take(now, &mut job.tasks);
        let end = (job.replicator.is_finished() && job.tasks.journal.is_empty()).then(|| {
            let ((state, cause), learnt) = (job.tasks.final_state(), job.tasks.estimator().learnt(&plan));
            let file_locations = std::mem::take(&mut job.replicator.locations);
            JobEnd { state, cause, at, learnt, file_locations, is_abrupt: false }
        });
        self.progress = Progress {
            tasks: job.tasks.graph().own_counts(),
            corrections: job.tasks.corrections,
            frozen: job.tasks.totals().frozen,
            ..self.progress
        };
        self.next_batch += 1;
        Batch {
            job: job.out.job,
            epoch: job.out.epoch,
            number: self.next_batch - 1,
            tasks: records,
            summarised,
            segments,
            supersession,
            functions: std::mem::take(&mut job.calls.unrecorded),
            calls: plan.calls().unwrap_or_default().into(),
            progress: self.progress,
            input_holders: job.replicator.input_holders.clone(),
            watermarks: watermarks.take(),
            scope: job.scope.take(),
            end,
        }
    }
}

/// Sends what had to wait until the ledger had the batch.
pub fn acknowledge(cx: &mut Context, job: &mut ManagedJob, batch: &Batch) {
    let ManagedJob { tasks, files, checkpoints, out, gangs, .. } = job;
    for (host, pins) in files.release_inputs(tasks, batch.tasks.iter().filter(|it| is_final(it)).map(|it| it.task)) {
        pins.chunks(100_000).for_each(|pins| out.send(cx, host, ToHost::Unpin(pins.to_vec())));
    }
    if batch.end.is_some() {
        // A job that did not succeed keeps its files for `retry`.
        let (key, purge) = (files.catalog.key, tasks.is_complete() || tasks.plan().spec().is_executor);
        return out.hosts_used.iter().for_each(|&host| out.send(cx, host, ToHost::Close { key, purge }));
    }
    let mut receipts = BTreeMap::<_, Vec<_>>::new();
    for record in &batch.tasks {
        checkpoints.on_recorded(cx, out, record);
        let ended = record.attempts.iter().filter(|past| past.ending.is_some());
        let attempts =
            ended.flat_map(|past| (past.id.serial..).map(|serial| AttemptId { serial, ..past.id }).zip(past.hosts()));
        for (id, host) in attempts.filter(|(id, _)| tasks.journal.receipts_owed.remove(id)) {
            receipts.entry(host).or_default().push(id);
        }
        for past in record.attempts.iter().filter(|past| past.ending.is_none()) {
            let lease_generation = past.info.lease_generation;
            if let Some(attempt) = tasks.attempt_mut(past.id).filter(|it| it.info.lease_generation == lease_generation)
                && std::mem::take(&mut attempt.awaits_renewal)
            {
                out.send(cx, past.host, ToHost::Renew(past.id, lease_generation));
            }
        }
        if let Some(intent) = &record.intent {
            gangs.on_intent_recorded(intent.attempt);
            tasks.on_intent_recorded(intent.attempt).into_iter().for_each(|it| out.send_dispatch(cx, intent.host, it));
        }
    }
    receipts.into_iter().for_each(|(host, attempts)| out.send(cx, host, ToHost::Recorded(attempts)));
    tasks.resume();
    batch.tasks.iter().flat_map(|record| &record.attempts).for_each(|past| job.on_gang_recorded(past));
    job.growth.on_recorded(batch);
    job.finish_held(cx.now);
}
