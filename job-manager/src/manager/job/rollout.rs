//! Keeps each service at its current version and size. It decides which replicas may start and which must stop.
//!
//! All follows from the tasks' records, so a new manager goes on where the last one was. While a new version rolls out, the
//! old one's replicas are only stopped, and not ended. If the new one fails, the two change places and roll back.

use std::cmp::Reverse;

use apollo_shared::model::files::Pin;
use apollo_shared::model::ids::{AttemptId, FileId, HostId, StepId, TaskId};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::{FOREVER, NEVER};
use apollo_shared::stored::record::{JobState, Readiness};
use apollo_shared::wire::peer::message::ToHost;

use super::ManagedJob;
use crate::graph::{Phase, Tier};
use crate::manager::context::Context;

/// A ready replica is listed as stopping for this long before it is stopped, so that its clients can go elsewhere.
const NOTICE: Micros = Micros::from_secs(1);
/// If a new replica finds no room for this long, an old one makes way for it, if that gives it room.
const MAKE_WAY_AFTER: Micros = Micros::from_secs(3);
/// A host's silence is no event, and has to be looked for.
const REVIEW_GAP: Micros = Micros::from_secs(1);

impl ManagedJob {
    /// Comes before each placement.
    pub fn tend_services(&mut self, cx: &mut Context) {
        if self.services.versions.is_empty() || self.tasks.is_stopped() {
            return;
        }
        let steps = &self.services.steps;
        let are_steps_over = !steps.is_empty() && steps.iter().all(|&step| self.tasks.graph().has_ended(step));
        for name in Vec::from_iter(self.services.versions.keys().cloned()) {
            match self.current_version(&name) {
                None if !self.services.steps.is_empty() => {
                    return self.tasks.stop(JobState::Failed, Some(format!("service `{name}` did not get ready")));
                }
                // No replica is stopped while none could take its place.
                Some(_) if !are_steps_over && self.tasks.is_held => {}
                Some(version) if !are_steps_over => self.roll_towards(cx, &name, version),
                _ => self.retire(cx.now, Vec::from_iter(self.replicas_of(&name)), !are_steps_over),
            }
        }
        for step in self.services.users.clone() {
            self.tasks.limit(step, if self.has_all_it_uses(cx, step) { u32::MAX } else { 0 });
        }
        self.stop_those_due(cx.now);
        self.out.wake_by(cx.now + REVIEW_GAP);
    }

    fn current_version(&self, name: &str) -> Option<StepId> {
        let has_failed = |task| matches!(self.tasks.phase(task), Phase::Failed | Phase::Skipped);
        self.tasks.plan().current_version(self.services.versions.get(name)?, has_failed)
    }

    /// A service is there once all its replicas have been ready, and for as long as one is.
    fn has_all_it_uses(&self, cx: &Context, step: StepId) -> bool {
        self.tasks.plan().step(step).uses.iter().all(|name| {
            let Some(version) = self.current_version(name) else { return false };
            let is_whole = |version| {
                self.tasks.plan().tasks_of(version).all(|task| self.replica(task).is_some_and(|it| it.has_served))
            };
            let is_left_out = self.tasks.plan().step_size(version) == 0;
            is_left_out
                || ((is_whole(version) || self.fallback(version).is_some()) && !self.addresses(cx, name).is_empty())
        })
    }

    /// Whether a step's tasks are held back for a service that they use, or for other replicas of their own.
    pub fn awaits_service(&self, cx: &Context, step: StepId) -> bool {
        let service = self.tasks.plan().step(step).service.as_ref();
        let is_old = service.is_some_and(|service| self.current_version(&service.name) != Some(step));
        is_old
            || !self.has_all_it_uses(cx, step)
            || (self.fallback(step).is_some() && !self.services.cramped_since.contains_key(&step))
    }

    fn roll_towards(&mut self, cx: &mut Context, name: &str, version: StepId) {
        let plan = self.tasks.plan().clone();
        let own = Vec::from_iter(plan.tasks_of(version));
        for &task in &own {
            // The service has been ended, and the job has gone on all the same.
            if self.tasks.phase(task).has_succeeded() {
                self.tasks.reopen(cx.now, task);
            }
            self.mind_readiness(cx.now, task);
        }
        let others = Vec::from_iter(self.replicas_of(name).filter(|&task| plan.step_of(task) != version));
        let ready = own.iter().filter(|&&task| self.address(cx, task).is_some()).count();
        let (fallback, may_start) = (self.fallback(version), self.has_all_it_uses(cx, version));
        let is_rolling = fallback.is_some() || others.iter().any(|&task| self.running(task).is_some());
        let most = if !may_start {
            0
        } else if is_rolling {
            ready + 1
        } else {
            own.len()
        };
        self.allow(version, most);
        if ready == own.len() || !is_rolling {
            self.services.cramped_since.remove(&version);
            self.retire(cx.now, others, true);
            return self.renew_one(cx, &own);
        }
        let is_cramped = self.is_cramped(cx.now, version, most, fallback.is_some());
        let in_the_way = is_cramped.then(|| self.in_the_way(cx, version, &others)).flatten();
        self.keep_best(cx, others, (own.len() - ready - usize::from(in_the_way.is_some()), in_the_way), fallback);
    }

    /// One of the `others` without which its host has room for a replica of `version`. It may have made way already.
    fn in_the_way(&self, cx: &Context, version: StepId, others: &[TaskId]) -> Option<TaskId> {
        let (plan, needs) = (self.tasks.plan(), self.viewers.needs(self.tasks.plan().step(version), Tier::default()));
        let is_enough = |task: TaskId| {
            let host = self.tasks.record(task)?.attempts.last()?.host;
            let freed = self.running(task).map(|(_, attempt)| attempt.ready.need(plan)).unwrap_or_default();
            let free = cx.view.outlook(cx.now, host, Class::Regular, None)?.free_now();
            Some((free + freed).covers(cx.view.fit(host, needs)?))
        };
        others.iter().copied().rfind(|&task| is_enough(task) == Some(true))
    }

    fn taken(&self, version: StepId) -> usize {
        self.tasks.plan().tasks_of(version).filter(|&task| self.tasks.phase(task).is_taken()).count()
    }

    /// Lets one more of a version's replicas be placed, up to `most` in all.
    fn allow(&mut self, version: StepId, most: usize) {
        self.tasks.limit(version, most.min(self.taken(version) + 1) as u32);
    }

    /// Whether a replica that may start has long found no room. With a version to go back to, it is given up in the end.
    fn is_cramped(&mut self, now: Moment, version: StepId, most: usize, may_fail: bool) -> bool {
        let plan = self.tasks.plan().clone();
        let waiting = plan.tasks_of(version).find(|&task| self.tasks.phase(task) == Phase::Waiting);
        let Some(task) = waiting.filter(|_| self.taken(version) < most) else {
            self.services.cramped_since.remove(&version);
            return false;
        };
        let waited = now - *self.services.cramped_since.entry(version).or_insert(now);
        let patience = plan.step(version).service.as_ref().map_or(Micros::MAX, |service| service.patience);
        if may_fail && waited > MAKE_WAY_AFTER * 10 + patience && self.tasks.claim(now, task).is_some() {
            self.tasks.fail(now, task, Some(format!("no host had room for it within {waited}")));
            self.out.wake_by(now);
        }
        waited >= MAKE_WAY_AFTER
    }

    /// Stops all but `count` of the replicas of other versions, `last` before other ready ones, and lets the `fallback` make up that number.
    fn keep_best(
        &mut self,
        cx: &Context,
        others: Vec<TaskId>,
        (count, last): (usize, Option<TaskId>),
        fallback: Option<StepId>,
    ) {
        let plan = self.tasks.plan().clone();
        let mut placed = self.attempts_of(&others);
        placed.retain(|(id, _)| !self.services.stopping.contains_key(id));
        placed.sort_by_key(|&(_, task)| (Reverse(self.address(cx, task).is_some()), Some(task) == last, task));
        for (id, task) in placed.split_off(count.min(placed.len())) {
            self.stop_replica(cx.now, id, task, true);
        }
        let strangers = placed.iter().filter(|&&(_, task)| Some(plan.step_of(task)) != fallback).count();
        for &task in &others {
            self.tasks.limit(plan.step_of(task), 0);
            self.mind_readiness(cx.now, task);
        }
        if let Some(fallback) = fallback.filter(|&it| self.has_all_it_uses(cx, it)) {
            self.allow(fallback, count - strangers);
        }
    }

    fn attempts_of(&self, replicas: &[TaskId]) -> Vec<(AttemptId, TaskId)> {
        let all = self.tasks.attempts().iter().take_while(|_| !replicas.is_empty());
        all.map(|(&id, attempt)| (id, attempt.ready.task))
            .filter(|(_, task)| replicas.binary_search(task).is_ok())
            .collect()
    }

    /// Stops these replicas for good. They count as having succeeded.
    fn retire(&mut self, now: Moment, replicas: Vec<TaskId>, gives_notice: bool) {
        self.attempts_of(&replicas).into_iter().for_each(|(id, task)| self.stop_replica(now, id, task, gives_notice));
        for task in replicas {
            self.tasks.unpark(task);
            if self.tasks.claim(now, task).is_some() {
                self.succeed(now, task, Phase::Succeeded, Vec::new(), Vec::new());
            }
            // What is left of an ended version in the ready queue goes only by being taken.
            let step = self.tasks.plan().step_of(task);
            self.tasks.limit(step, if self.tasks.graph().has_ended(step) { u32::MAX } else { 0 });
        }
    }

    fn stop_replica(&mut self, now: Moment, id: AttemptId, task: TaskId, gives_notice: bool) {
        if self.services.stopping.contains_key(&id) {
            return;
        }
        let was_ready =
            std::mem::replace(&mut self.replica_mut(now, task).readiness, Readiness::Stopping) == Readiness::Ready;
        self.services.stopping.insert(id, (if was_ready && gives_notice { now + NOTICE } else { now }, false));
        self.tasks.journal.hurry(now);
    }

    fn stop_those_due(&mut self, now: Moment) {
        let (stopping, attempts) = (&mut self.services.stopping, self.tasks.attempts());
        stopping.retain(|id, _| attempts.contains_key(id));
        stopping.values().filter(|&&(at, _)| at > now).for_each(|&(at, _)| self.out.wake_by(at));
        let due =
            Vec::from_iter(stopping.iter().filter(|(_, (at, _))| *at <= now).map(|(id, _)| attempts[id].ready.task));
        if !due.is_empty() {
            self.halt(now, |_, attempt| due.contains(&attempt.ready.task));
        }
    }

    /// Stops a replica that has run for too long without being ready.
    fn mind_readiness(&mut self, now: Moment, task: TaskId) {
        let Some((id, attempt)) = self.running(task) else { return };
        let is_ready = self.replica(task).is_some_and(|replica| replica.readiness == Readiness::Ready);
        if is_ready || attempt.frozen_since.is_some() || attempt.absent_since.is_some() {
            self.services.unready_since.remove(&id);
        } else if let Some(service) = &self.tasks.step_of(task).service
            && now - *self.services.unready_since.entry(id).or_insert(now) >= service.patience
        {
            self.services.stopping.entry(id).or_insert((now, true));
        }
    }

    /// Starts one replica again whose host is draining, or that has old addresses of a service. It waits until the others
    /// are ready, unless that one is not ready itself.
    fn renew_one(&mut self, cx: &mut Context, own: &[TaskId]) {
        let Some(version) = own.first().map(|&task| self.tasks.plan().step_of(task)) else { return };
        let is_settled = |name: &String| self.replicas_of(name).all(|task| self.address(cx, task).is_some());
        let uses = &self.tasks.plan().step(version).uses;
        let addresses = (!uses.is_empty() && uses.iter().all(is_settled)).then(|| self.addresses_used(cx, version));
        let are_ready = own.iter().all(|&task| self.address(cx, task).is_some());
        for &task in own {
            let Some(((id, attempt), replica)) = self.running(task).zip(self.replica(task)) else { continue };
            let is_stale = addresses.is_some_and(|now| now != replica.given) && self.has_all_it_uses(cx, version);
            let is_draining = cx.view.record(attempt.host).is_some_and(|host| host.is_draining);
            if (are_ready || replica.readiness != Readiness::Ready)
                && (is_stale || (is_draining && self.has_room(cx, version)))
            {
                return self.stop_replica(cx.now, id, task, true);
            }
        }
    }

    /// Whether some host that takes work has room for a replica, or will have.
    fn has_room(&self, cx: &mut Context, version: StepId) -> bool {
        cx.view.refresh();
        let needs = self.viewers.needs(self.tasks.plan().step(version), Tier::default());
        let best = cx.view.best(cx.now, Class::Regular, needs, 4, cx.rng);
        let wait = |host: HostId| {
            cx.view.outlook(cx.now, host, Class::Regular, None)?.earliest(
                cx.view.fit(host, needs)?,
                Micros::ZERO,
                FOREVER,
            )
        };
        best.into_iter().filter_map(wait).any(|wait| wait < NEVER)
    }

    /// Has hosts let go of the files that only replaced versions had.
    pub fn release_old_files(&mut self, cx: &Context) {
        let files = (0..self.tasks.plan().spec().files.len() as u32).map(FileId::submitted);
        let old = files.filter(|&file| self.files.catalog.blob(file).is_some_and(|blob| blob.is_nothing()));
        let pins = Vec::from_iter(old.map(|file| Pin { job: self.files.catalog.key, file, result: false }));
        for host in cx.view.host_ids().into_iter().filter(|&host| !pins.is_empty() && cx.view.is_up(host)) {
            self.out.defer(host, ToHost::Unpin(pins.clone()));
        }
    }
}
