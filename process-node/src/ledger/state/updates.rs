//! Holds, releases and changes a job.

use std::sync::Arc;

use apollo_shared::stored::record::{JobRecord, Update, Verdict};
use apollo_shared::stored::spec::JobSpec;

use super::{Change, Result, Writer, keys};

impl Writer<'_> {
    /// A change to the submission gives the job a new manager, which starts from that and adopts the running attempts.
    pub(super) fn update(&mut self, mut job: JobRecord, update: Update) -> Result<Verdict> {
        if job.state.has_ended() && update.applied_to(job.hold) != job.hold {
            return Ok(Verdict::Refused(format!("job {} has ended", job.id)));
        }
        (job.hold, job.name) = (update.applied_to(job.hold), update.name.clone().unwrap_or(job.name));
        let is_deep = update.priority.is_some() || !update.steps.is_empty();
        if let Some(mut submission) = if is_deep { self.read().submission(job.id)? } else { None } {
            let mut spec = JobSpec::clone(&submission.spec);
            update.apply(&mut spec);
            if spec != *submission.spec {
                job.updates = job.updates.saturating_add(1);
                spec.updates = job.updates;
                job.annotations = spec.launch.as_ref().map(|options| Box::new(options.annotations.clone()));
                submission.spec = Arc::new(spec);
                self.put(&keys::submission(job.id), &submission)?;
                if job.has_manager() && !job.is_repairing {
                    let manager = job.manager;
                    return self.reassign(job, manager);
                }
            }
        }
        self.save(&job)?;
        self.changes.extend(job.needs_manager().then(|| Change::Duty(job.manager, job.clone())));
        Ok(Verdict::Job(job))
    }
}
