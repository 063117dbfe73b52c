//! Which manager each attempt on this host answers to, and whether it may run: epochs, adoption, and the lease.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use apollo_shared::codec::encoded_size;
use apollo_shared::model::ids::{AttemptId, Epoch, JobId, LeaseGeneration};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Moment;
use apollo_shared::wire::peer::lease::JobUpdate;
use apollo_shared::wire::peer::message::{Held, ToManager};

use super::running::Running;
use super::{Queue, Sender};
use crate::node::{Effect, Output};

const HOLDING_BYTES: usize = 1 << 20;

/// A job's attempts of this epoch and earlier ones.
fn through(job: JobId, epoch: Epoch) -> RangeInclusive<AttemptId> {
    AttemptId { job, epoch: Epoch(0), serial: 0 }..=AttemptId { job, epoch, serial: u64::MAX }
}

impl Queue {
    /// Whether a manager of this epoch is still the job's. The first sign of a later one takes the earlier ones' tasks
    /// out of the queue.
    pub(super) fn obeys(&mut self, now: Moment, job: JobId, epoch: Epoch, out: &mut Output) -> bool {
        let order = self.fences.raise(job, epoch);
        if order == Ordering::Greater && epoch > Epoch(1) {
            self.give_back(now, |sender| sender.job == job, out);
        }
        order != Ordering::Less || !self.tuning.fences()
    }

    pub(super) fn on_adopt(&mut self, now: Moment, sender: Sender, out: &mut Output) {
        self.give_back(now, |other| other.job == sender.job, out);
        let mut listed = Vec::new();
        for (&attempt, running) in self.running.range_mut(through(sender.job, sender.epoch)) {
            // What has passed between a call and its agent may have been lost, so the call starts over.
            out.effects.extend(running.is_caller.then_some(Effect::Stop(attempt)));
            // An attempt that is being stopped is listed too, since its task may not start elsewhere until it has
            // ended.
            (running.task.sender, running.superseded) = (sender, false);
            listed.push(running.held(now));
        }
        let finished = self.finished.range(through(sender.job, sender.epoch));
        listed.extend(finished.map(|(_, (held, started))| Held { age: now - *started, ..held.clone() }));
        let lease_generation = self.lease.map(|(lease_generation, _)| lease_generation);
        let (mut attempts, mut bytes) = (Vec::new(), 0);
        for held in listed {
            bytes += encoded_size(attempts.push_mut(held));
            if bytes > HOLDING_BYTES {
                let attempts = std::mem::take(&mut attempts);
                sender.tell(out, ToManager::Holding { attempts, lease_generation, is_last: false });
                bytes = 0;
            }
        }
        sender.tell(out, ToManager::Holding { attempts, lease_generation, is_last: true });
    }

    /// Stops these attempts, and forgets their results.
    pub(super) fn dismiss(&mut self, attempts: RangeInclusive<AttemptId>, out: &mut Output) {
        let forgotten = Vec::from_iter(self.finished.extract_if(attempts.clone(), |_, _| true).map(|(id, _)| id));
        if !forgotten.is_empty() {
            out.effects.push(Effect::Forget(forgotten));
        }
        for (_, running) in self.running.range_mut(attempts).filter(|(_, running)| !running.superseded) {
            running.superseded = true;
            out.effects.push(running.cut_short());
        }
    }

    pub(super) fn on_over(&mut self, now: Moment, job: JobId, epoch: Epoch, out: &mut Output) {
        Class::BOTH.into_iter().for_each(|class| self.lanes[class].claims.remove(job));
        if self.waiting().any(|task| task.sender.job == job) {
            self.give_back(now, |sender| sender.job == job, out);
        }
        self.dismiss(through(job, epoch), out);
        self.fences.on_ended(job, epoch);
    }

    pub fn on_job_update(&mut self, now: Moment, JobUpdate { job, epoch, is_over }: JobUpdate, out: &mut Output) {
        if self.obeys(now, job, epoch, out) && is_over {
            self.on_over(now, job, epoch, out);
        }
    }

    pub fn on_lease(&mut self, now: Moment, lease_generation: LeaseGeneration, until: Moment, out: &mut Output) {
        if self.lease(now) != Some(lease_generation) {
            self.due = Some(now);
            self.on_room_freed();
        }
        if self.lease.replace((lease_generation, until)).is_none_or(|(before, _)| before != lease_generation) {
            let mut told = Vec::new();
            for Running { task, .. } in self.running.values().filter(|running| !running.superseded) {
                let has_lapsed = task.dispatch.work.is_exclusive && task.lease_generation < lease_generation;
                if has_lapsed && !told.contains(&task.sender) {
                    told.push_mut(task.sender).tell(out, ToManager::Lapsed);
                }
            }
        }
        out.effects.push(Effect::Lease(lease_generation, until));
    }

    pub(super) fn renew(&mut self, attempt: AttemptId, lease_generation: LeaseGeneration, out: &mut Output) {
        if let Some(running) = self.running.get_mut(&attempt).filter(|running| !running.superseded) {
            running.task.lease_generation = lease_generation;
            out.effects.push(Effect::Extend(attempt, lease_generation));
        }
    }

    pub fn lease(&self, now: Moment) -> Option<LeaseGeneration> {
        self.lease.filter(|&(_, until)| now < until).map(|(lease_generation, _)| lease_generation)
    }

    /// The jobs with an attempt here that runs or is unrecorded. A job may be listed more than once.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.running.keys().chain(self.finished.keys()).map(|attempt| attempt.job)
    }

    /// Gives back the queued tasks, and takes no more.
    pub fn close(&mut self, now: Moment, out: &mut Output) {
        self.is_closed = true;
        self.give_back(now, |_| true, out);
    }

    pub fn stop_all(&self, out: &mut Output) {
        out.effects.extend(self.running.values().map(Running::cut_short));
    }
}
