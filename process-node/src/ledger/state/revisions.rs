//! Replaces the submission of a job of services, for `apply`.

use apollo_shared::stored::record::{Submit, Verdict};

use super::{Result, Writer, keys};

impl Writer<'_> {
    pub(super) fn revise(&mut self, Submit { key, submission, tasks, input_holders, .. }: Submit) -> Result<Verdict> {
        let job = self.read().value(&keys::job_by_key(key))?.map_or(Ok(None), |id| self.read().job(id))?;
        let Some(mut job) = job.filter(|job| job.revision.is_some() && !job.state.has_ended() && job.after.is_empty())
        else {
            return Ok(Verdict::Refused("the job to change is not running".into()));
        };
        let spec = &submission.spec;
        if job.revision != spec.revision.checked_sub(1) {
            let is_repeat = self.read().submission(job.id)?.is_some_and(|stored| stored.spec.steps == spec.steps);
            let reason = format!("another `apply` has just changed job {}; try again", job.id);
            return Ok(if is_repeat { Verdict::Job(job) } else { Verdict::Refused(reason) });
        }
        job.updates = spec.updates;
        self.unlist_software(&job)?;
        self.list_software(&mut job, &submission)?;
        self.put(&keys::submission(job.id), &submission)?;
        (job.revision, job.group, job.input_holders) = (Some(spec.revision), spec.group().into(), input_holders);
        job.progress.tasks.total = tasks;
        let manager = job.manager;
        self.reassign(job, manager)
    }
}
