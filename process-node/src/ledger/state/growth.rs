//! Keeps what jobs add to their plans: segments, and the functions and calls of executors.

use std::sync::Arc;

use apollo_shared::model::ids::TaskId;
use apollo_shared::stored::record::{Batch, JobEnd, JobRecord, JobState, Supersession, TaskRecord};
use apollo_shared::stored::spec::Segment;

use super::{Result, Writer, keys};

const PAGE: usize = 1 << 20;

impl Writer<'_> {
    pub(super) fn add_segments(&mut self, job: &mut JobRecord, segments: &[Segment]) -> Result<()> {
        for segment in segments {
            self.put(&keys::segment(job.id, job.segments), segment)?;
            job.segments += 1;
        }
        Ok(())
    }

    pub(super) fn add_calls(&mut self, job: &mut JobRecord, batch: &Batch) -> Result<()> {
        let Some(calls) = &mut job.calls else { return Ok(()) };
        if batch.calls.len() >= calls.len() {
            calls.clone_from(&batch.calls);
        }
        if !batch.functions.is_empty()
            && let Some(mut submission) = self.read().submission(job.id)?
        {
            let (steps, histories): (Vec<_>, Vec<_>) = batch.functions.iter().cloned().unzip();
            Arc::make_mut(&mut submission.spec).steps.extend(steps);
            submission.history.extend(histories);
            self.put(&keys::submission(job.id), &submission)?;
        }
        Ok(())
    }

    /// Voids the tasks that followed from superseded values. Their manager has them as they were, so the job gets a new one.
    pub(super) fn supersede(
        &mut self,
        mut job: JobRecord,
        Supersession { tasks, failure }: Supersession,
    ) -> Result<()> {
        for mut ids in tasks {
            while !ids.is_empty() {
                let [from, to] = [ids.start, ids.end - 1].map(|id| keys::task(job.id, TaskId(id)));
                let mut page: Vec<TaskRecord> = self.read().values(&from, &to, PAGE)?;
                ids.start = page.last().map_or(ids.end, |last| last.task.0 + 1);
                page.iter_mut().for_each(TaskRecord::void);
                self.put_tasks(job.id, &Vec::from_iter(page.iter().map(|record| (record, false))))?;
            }
        }
        if let Some((cause, at)) = failure.filter(|_| !job.state.has_ended()) {
            job = self.end(job, JobEnd::bare(JobState::Failed, Some(cause), at))?;
        }
        let manager = job.manager;
        self.reassign(job, manager).map(drop)
    }
}
