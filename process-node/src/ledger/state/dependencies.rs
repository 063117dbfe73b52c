//! Jobs that run after others: when each may start, and when it never can.

use apollo_shared::model::ids::{Epoch, JobId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{JobEnd, JobRecord, JobState, Verdict};

use super::members::Awaited;
use super::{Result, Writer, keys};

/// Why a job can never start: one that it is to run after does not exist, or did not end as it had to.
pub(super) enum Obstacle {
    Missing(JobId),
    Unmet(JobId),
}

impl Obstacle {
    pub fn refusal(self) -> Verdict {
        Verdict::Refused(match self {
            Self::Missing(id) => format!("there is no job {id} to run after"),
            Self::Unmet(id) => format!("job {id} did not succeed, so nothing can run after it"),
        })
    }
}

/// Whether `other` has done what `job` wants of it. `None` while that is open, or its tasks are still being stopped.
fn is_met(job: &JobRecord, &Awaited { id, state, settled }: &Awaited) -> Option<bool> {
    match state {
        _ if job.conditions.start.contains(&id) => (state != JobState::Pending).then_some(true),
        JobState::Pending | JobState::Running => None,
        JobState::Succeeded => Some(!job.conditions.failure.contains(&id)),
        _ if job.after_any.contains(&id) => settled.then_some(true),
        JobState::Failed | JobState::Cancelled => Some(false),
    }
}

impl Writer<'_> {
    /// Has a singleton wait for the earlier jobs of its name and its user.
    pub(super) fn await_namesakes(&mut self, job: &mut JobRecord) -> Result<()> {
        let active =
            if job.conditions.is_singleton { self.read().active(Moment(u64::MAX), usize::MAX)? } else { [].into() };
        for id in active {
            let is_namesake = |other: JobRecord| other.name == job.name && other.user == job.user;
            if self.read().job(id)?.is_some_and(is_namesake) && !job.after.contains(&id) {
                job.after.push(id);
                job.after_any.push(id);
            }
        }
        Ok(())
    }

    /// Leaves in `job.after` only the jobs that it still has to wait for. Returns an obstacle if it could never start.
    pub(super) fn await_others(&mut self, job: &mut JobRecord) -> Result<Option<Obstacle>> {
        let (mut open, mut unmet, mut has_one) = (Vec::new(), None, false);
        for &id in &job.after {
            let Some(other) = self.read().awaited(id)? else { return Ok(Some(Obstacle::Missing(id))) };
            match is_met(job, &other) {
                None => open.push(id),
                Some(true) => has_one = true,
                Some(false) => unmet = unmet.or(Some(id)),
            }
        }
        if job.conditions.is_either && has_one {
            open.clear();
        } else if let Some(id) = unmet.filter(|_| !job.conditions.is_either || open.is_empty()) {
            return Ok(Some(Obstacle::Unmet(id)));
        }
        for &id in &open {
            self.put(&keys::dependant(id, job.id), &job.id)?;
        }
        job.after = open;
        Ok(None)
    }

    /// Starts or cancels the jobs that wait for `job`, which has started or ended.
    pub(super) fn release(&mut self, job: &JobRecord, at: Moment) -> Result<()> {
        let changed = self.read().with_awaited_members(job)?;
        self.release_all(changed, at)
    }

    pub(super) fn release_all(&mut self, mut changed: Vec<Awaited>, at: Moment) -> Result<()> {
        while let Some(other @ Awaited { id, .. }) = changed.pop() {
            let (from, to) = (keys::dependant(id, JobId(0)), keys::dependant(id, JobId(u64::MAX)));
            for waiting in self.read().values(&from, &to, usize::MAX)? {
                if let Some(mut job) =
                    self.read().job(waiting)?.filter(|job| !job.state.has_ended() && job.after.contains(&id))
                {
                    let Some(is_met) = is_met(&job, &other) else { continue };
                    let is_either = job.conditions.is_either;
                    if !is_met && (!is_either || job.after.len() == 1) {
                        let at = at.max(job.submitted);
                        let cancelled = self.cancel_dependant(job, id, at)?;
                        changed.extend(self.read().with_awaited_members(&cancelled)?);
                    } else {
                        job.after.retain(|&awaited| awaited != id && !(is_met && is_either));
                        // If a repair manager has copied the job's inputs, it has used up the epoch, so the real manager
                        // needs a new one.
                        match (job.after.is_empty() && job.epoch > Epoch(1), job.manager) {
                            (true, manager) => self.reassign(JobRecord { is_repairing: false, ..job }, manager)?,
                            (false, _) => self.assign(job)?,
                        };
                    }
                }
                self.records.remove(&keys::dependant(id, waiting))?;
            }
        }
        Ok(())
    }

    /// Cancels a job that has not started, because `other` did not end as it had to.
    pub(super) fn cancel_dependant(&mut self, job: JobRecord, other: JobId, at: Moment) -> Result<JobRecord> {
        let did = if job.conditions.failure.contains(&other) { "did not fail" } else { "did not succeed" };
        let cause = Some(format!("it was to run after job {other}, which {did}"));
        self.mark_ended(JobRecord { settled: true, ..job }, JobEnd::bare(JobState::Cancelled, cause, at))
    }
}
