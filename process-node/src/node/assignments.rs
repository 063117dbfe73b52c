//! Which jobs this host takes on, going by the job records in the ledger's feed.
//!
//! A manager starts from the job's submission and recorded tasks, which the driver loads, one job at a time. The feed
//! goes on meanwhile, so a job may have moved elsewhere by the time it is loaded.

use std::collections::{BTreeMap, BTreeSet};

use apollo_job_manager::manager::{Assignment, Manager};
use apollo_shared::model::ids::{Epoch, JobId};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{JobRecord, JobState};

use super::{Effect, Node};

const RETRY_GAP: Micros = Micros::from_millis(50);

#[derive(Default)]
pub(super) struct Assignments {
    /// The latest record of each job that needs a manager here and has none yet.
    pending: BTreeMap<JobId, JobRecord>,
    load: Load,
}

/// The state of the one [`Effect::Load`] that may be out.
#[derive(Clone, Copy, Default, PartialEq)]
enum Load {
    #[default]
    Idle,
    Out,
    RetryAt(Moment),
}

impl Assignments {
    pub fn due(&self) -> Option<Moment> {
        if let Load::RetryAt(at) = self.load { Some(at) } else { None }
    }

    pub fn on_load_failed(&mut self, now: Moment) {
        self.load = Load::RetryAt(now + RETRY_GAP);
    }

    /// The job to load now: the oldest that is pending, unless a load is out.
    pub fn take_load(&mut self, now: Moment) -> Option<Effect> {
        if self.due().is_some_and(|at| at <= now) {
            self.load = Load::Idle;
        }
        let job = self.pending.values().next().filter(|_| self.load == Load::Idle)?;
        self.load = Load::Out;
        Some(Effect::Load(Box::new(job.clone())))
    }
}

impl Node {
    pub(super) fn on_job(&mut self, now: Moment, job: JobRecord) {
        self.managers.depose(job.id, job.epoch);
        self.assignments.pending.remove(&job.id);
        if job.manager == self.here && job.has_manager() && !self.update_manager(now, &job) {
            self.assignments.pending.insert(job.id, job);
        }
    }

    /// Lets go of the jobs that moved elsewhere while the feed was broken.
    pub(super) fn on_managed(&mut self, jobs: &BTreeSet<(JobId, Epoch)>) {
        self.managers.keep_only(jobs);
        self.assignments.pending.retain(|&id, job| jobs.contains(&(id, job.epoch)));
    }

    pub(super) fn on_loaded(&mut self, now: Moment, assignment: Assignment) {
        let (id, epoch) = (assignment.record.id, assignment.record.epoch);
        let latest = self.assignments.pending.extract_if(id..=id, |_, job| job.epoch == epoch).next();
        // The job has moved, or needs no manager any more.
        if std::mem::take(&mut self.assignments.load) == Load::Out && latest.is_none() {
            return;
        }
        self.with_managers(now, |managers, cx| managers.on_assignment(cx, assignment));
        // This host's own count of managers includes the job from now on.
        if let Some(position) = self.picks.iter().position(|&(picked, _)| picked == self.here) {
            self.picks.remove(position);
        }
        self.view.rescope_soon(now);
        if let Some((_, latest)) = latest {
            self.update_manager(now, &latest);
        }
    }

    /// Tells the job's manager what the user has cancelled or held. False if this host runs no manager of the record's epoch.
    fn update_manager(&mut self, now: Moment, job: &JobRecord) -> bool {
        let is_managed = self.managers.has(job.id, job.epoch);
        if is_managed && job.state == JobState::Cancelled {
            self.managers.tell(now, job.id, Manager::on_cancel);
        } else if is_managed {
            self.managers.tell(now, job.id, |manager| manager.on_steered(job));
        }
        is_managed
    }
}
