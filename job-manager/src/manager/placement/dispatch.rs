//! Makes an attempt of a task that has been given a host, and takes back one that the host could not start.

use std::sync::Arc;

use apollo_shared::codec::{MAX_PAYLOAD, encoded_size};
use apollo_shared::model::estimate::Estimate;
use apollo_shared::model::ids::{AttemptId, HostId, TaskId};
use apollo_shared::model::sharing::{Class, Share};
use apollo_shared::model::term::TimeNeeded;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::model::timeline::{FOREVER, NEVER};
use apollo_shared::stored::record::{AttemptRecord, DispatchInfo, Ending, GangFollower, Placement, TaskRecord};
use apollo_shared::stored::reuse::CacheKey;
use apollo_shared::wire::peer::message::{Dispatch, FetchFailure, Work};
use rustc_hash::FxHashMap;

use super::contention::Contention;
use super::gathering::Gathered;
use super::preflight::needs_intent;
use super::scoring::{Choice, Decision, SUSPECT_PENALTY, Want};
use super::search::Search;
use crate::graph::Ready;
use crate::manager::context::Context;
use crate::manager::job::{Gang, ManagedJob};
use crate::manager::quota::{Chosen, Quota};
use crate::manager::tasks::{Attempt, ParkedFor};
use crate::plan::Plan;

/// Scheduling noise alone should not bounce a task.
const LEAST_TOLERANCE: Micros = Micros::from_millis(25);
const MOST_TOLERANCE: Micros = Micros::from_secs(1);
const BOUNCES_PER_DOUBLING: u32 = 64;
/// With two run times, what it is worth waiting to try a task on a host that has not failed it.
const RETRY_PENALTY: Micros = Micros::from_secs(5);
/// A host's full disk counts for several failed fetches, since waiting is less likely to help.
const MOST_FAILED_FETCHES: u32 = 20;
const FULL_DISK: u32 = 4;
const BACKOFF_UNIT: Micros = Micros::from_millis(250);
const LONGEST_BACKOFF: Micros = Micros::from_secs(30);

#[derive(Default)]
pub struct Dispatcher {
    last_serial: u64,
    bounces_in_a_row: u32,
    /// How often a task's inputs could not be fetched, and where last.
    failed_fetches: FxHashMap<TaskId, (u32, HostId)>,
    search: Search,
    pub(super) contention: Contention,
}

impl Dispatcher {
    /// The serial number of this manager's newest attempt.
    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    /// Describes a task for scoring. `horizon` is how long the job would keep the whole cluster busy.
    pub fn want<'a>(
        &self,
        now: Moment,
        job: &mut ManagedJob,
        plan: &'a Plan,
        ready: Ready,
        horizon: Micros,
    ) -> Want<'a> {
        let (locality, step) = (job.files.catalog.cached_locality(ready.task), plan.step(ready.step));
        let estimator = job.tasks.estimator();
        let runtime = estimator.runtime(ready.step, Some(locality.input()));
        let (run_length, runtime) =
            if step.takes_calls { job.calls.run_length(&job.tasks, ready, runtime) } else { (1, runtime) };
        let past = job.tasks.record(ready.task).into_iter().flat_map(|record| &record.attempts);
        let cut_after = job.tasks.record(ready.task).map(TaskRecord::cut_after).unwrap_or_default();
        let known = estimator.is_informed(ready.step).then_some(runtime);
        let time_needed = TimeNeeded::new(known, ready.shape.tier.size.timeout.or(step.timeout), cut_after);
        let own_peak = past.clone().map(|past| past.usage.peak_mem).max().unwrap_or_default();
        let failed_on =
            past.filter(|past| !past.ending.as_ref().is_some_and(excuses_host)).map(AttemptRecord::ended_on);
        let failed_on = failed_on.chain(self.failed_fetches.get(&ready.task).map(|&(_, host)| host));
        let suspects = job.health.suspects(now, ready.step).map(|(host, _)| (host, SUSPECT_PENALTY));
        let mut shunned =
            Vec::from_iter(suspects.chain(failed_on.map(|host| (host, RETRY_PENALTY + runtime.mean * 2))));
        let mut runtime = runtime;
        if step.service.is_some() {
            (runtime, shunned) = (Estimate::exactly(FOREVER), job.hosts_to_spare(ready));
            shunned.extend(self.failed_fetches.get(&ready.task).map(|&(_, host)| (host, SUSPECT_PENALTY)));
        }
        Want {
            ready,
            step,
            needs: ready.shape.tier.needs(step),
            viewers: job.viewers.of(step).cloned(),
            learnt_mem: estimator.mem_to_reserve(ready.step, Some(locality.input())).max(own_peak),
            runtime,
            run_length,
            time_needed: if step.checkpoint { time_needed.with_checkpoints() } else { time_needed },
            spare: horizon - estimator.path(ready.step),
            shunned,
            locality,
        }
    }

    /// With `original`, the new attempt is a duplicate of that one.
    pub fn dispatch(
        &mut self,
        cx: &mut Context,
        job: &mut ManagedJob,
        quota: &Quota,
        want: &Want,
        decision: &Decision,
        original: Option<AttemptId>,
    ) {
        let has_intent = original.is_none() && needs_intent(cx, job, want, decision.best.host, self.last_serial + 1);
        let Some(dispatch) = self.add_attempt(cx, job, quota, want, decision, original) else { return };
        if has_intent {
            job.tasks.await_intent(cx.now, decision.best.host, Arc::new(dispatch));
        } else {
            job.out.send_dispatch(cx, decision.best.host, Arc::new(dispatch));
        }
    }

    /// Sends a hold to each of a gang's hosts.
    pub(super) fn dispatch_gang(
        &mut self,
        cx: &mut Context,
        job: &mut ManagedJob,
        quota: &Quota,
        want: &Want,
        gathered: &Gathered,
    ) {
        let (Gathered { choices, standing }, task) = (gathered, want.ready.task);
        let decision = Decision { best: choices[0], regret: Micros::ZERO, room_somewhere: true, runners_up: [None; 2] };
        let Some(first) = self.add_attempt(cx, job, quota, want, &decision, None) else {
            return choices.iter().for_each(|choice| job.files.catalog.on_not_fetched(task, choice.host));
        };
        self.last_serial += choices.len() as u64 - 1;
        let mut members = Vec::new();
        for (rank, &Choice { host, need, fetch, .. }) in (0..).zip(choices) {
            let mut dispatch = Dispatch { job_rank: standing.0, need, fetch, ..first.clone() };
            let lease_generation = cx.view.record(host).map(|host| host.lease_generation).unwrap_or_default();
            (dispatch.attempt.serial, dispatch.info.lease_generation) =
                (first.attempt.serial + u64::from(rank), lease_generation);
            let work = &mut dispatch.work;
            work.gang.iter_mut().for_each(|gang| gang.rank = rank);
            for file in work.inputs.iter_mut().chain(work.software.as_deref_mut()) {
                let found = job.files.catalog.input(file.pin.file, host, |holder| cx.view.is_heard(cx.now, holder));
                file.holders = found.map(|found| found.holders).unwrap_or_default();
            }
            if rank > 0 {
                (work.has_stdin, work.has_terminal, dispatch.successor_path) = (false, false, None);
            }
            members.push(GangFollower { host, lease_generation, is_at_fault: false });
            job.out.hosts_used.insert(host);
            job.out.send_dispatch(cx, host, Arc::new(dispatch));
        }
        job.gangs.add(first.attempt, Gang::new(cx.now, task, members.into_iter(), *standing, first.info.predicted));
        job.out.wake_by(cx.now + cx.tuning.heartbeat);
    }

    /// Gives the new attempt's dispatch, unless that is too large to send.
    fn add_attempt(
        &mut self,
        cx: &Context,
        job: &mut ManagedJob,
        quota: &Quota,
        want: &Want,
        decision: &Decision,
        original: Option<AttemptId>,
    ) -> Option<Dispatch> {
        let (Ready { task, step, .. }, choice) = (want.ready, decision.best);
        job.files.catalog.forget_locality(task);
        self.last_serial += 1;
        let id = AttemptId { job: job.out.job, epoch: job.out.epoch, serial: self.last_serial };
        let (riders, run) =
            want.step.takes_calls.then(|| job.calls.gather_run(&mut job.tasks, want.ready, want.run_length)).unzip();
        self.last_serial += riders.as_ref().map_or(0, |riders| riders.len() as u64);
        let (addresses, replica) = job.connect(cx, task);
        let (tasks, plan, catalog) = (&job.tasks, job.tasks.plan(), &job.files.catalog);
        let number = tasks.record(task).map_or(0, |record| record.attempts.len() as u32) + 1;
        let mut work = plan.work(catalog.key, task, number, |file| {
            file.producer().is_none_or(|producer| tasks.phase(producer).has_succeeded()).then_some(())?;
            catalog.input(file, choice.host, |host| cx.view.is_heard(cx.now, host))
        });
        work.variables.extend(addresses);
        let mut predicted = choice.predicted();
        if let Some(run) = run {
            let value = |file| catalog.input(file, choice.host, |host| cx.view.is_heard(cx.now, host));
            (work.inputs, work.run) = (catalog.inputs(task).into_iter().filter_map(value).collect(), Some(run.into()));
            predicted.runtime = tasks.estimator().runtime(step, Some(want.locality.input())).on(choice.slowness).mean;
        }
        let since = if original.is_some() { cx.now } else { want.ready.since };
        let info = DispatchInfo {
            lease_generation: cx.view.record(choice.host).map(|host| host.lease_generation).unwrap_or_default(),
            read: catalog.versions(task),
            cache_key: CacheKey::of(&work),
            backlog: cx.now - since,
            predicted,
            mem_tier: want.ready.shape.tier.mem_tier,
            reserved_mem: if want.step.mem.is_empty() { want.learnt_mem.min(choice.need.mem) } else { choice.need.mem },
            cpus: Some(if want.step.takes_all.cpus { choice.need.cpus } else { want.needs.amount.cpus }),
            is_loan: choice.class == Class::Regular && quota.gets_loan(tasks, want.ready, Chosen::default()),
            class: choice.class,
            is_upgraded: false,
        };
        let job_rank = quota.job_rank(cx.now, job, choice.class, cx.view);
        let checkpoint = want.step.checkpoint.then(|| job.checkpoints.newest(cx, tasks, task, info.read)).flatten();
        let dispatch = Dispatch {
            attempt: id,
            task,
            job_rank,
            stake: Share(quota.share(tasks, choice.class, want.needs.amount).0.saturating_sub(job_rank.share.0)),
            path: tasks.graph().rank(step),
            need: choice.need,
            fetch: choice.fetch,
            contention: choice.contention,
            runtime: want.runtime.on(choice.slowness),
            is_guess: !tasks.estimator().is_informed(step)
                && want.step.builtin.is_none()
                && want.step.service.is_none(),
            time_needed: want.time_needed,
            patience: self.longest_wait(cx, decision, job_rank.overdue),
            successor_path: plan.downstream_of(step).iter().map(|&next| tasks.graph().rank(next)).max(),
            info,
            work: Work {
                mem_limit: want.ready.shape.tier.size.mem.or(want.step.mem_at(info.mem_tier)),
                checkpoint: checkpoint.map(Box::new),
                replica,
                ..work
            },
        };
        let (runners_up, is_duplicate) = (decision.runners_up, original.is_some());
        let attempt = Attempt {
            ready: Ready { since, ..want.ready },
            host: choice.host,
            dispatched: cx.now,
            info,
            input: want.locality.input(),
            slowness: choice.slowness,
            sibling: original,
            is_fresh: want.step.is_exclusive(),
            placement: Placement { runners_up, is_duplicate, ..Placement::default() },
            ..Attempt::default()
        };
        job.tasks.add_attempt(id, attempt);
        job.tasks.set_riders(id, riders.unwrap_or_default());
        if encoded_size(&dispatch) > MAX_PAYLOAD {
            let reason = format!("its script and paths are over the limit of {} MiB for a task", MAX_PAYLOAD >> 20);
            job.finish(cx.now, id, Timing::default(), Ending::Broken(reason).into(), false);
            return None;
        }
        if job.out.hosts_used.insert(choice.host) {
            self.search.on_found();
        }
        Some(dispatch)
    }

    /// The wait beyond which the host should bounce the task.
    fn longest_wait(&self, cx: &Context, Decision { best, regret, .. }: &Decision, is_overdue: bool) -> Micros {
        let Timing { wait, transfer, runtime } = best.timing;
        let runtime = if runtime >= NEVER { MOST_TOLERANCE } else { runtime };
        // The longer the second-best host would take, the less a bounce can gain. A cold view has yet to see that host.
        // A task that is sent only to reserve room can wait with its manager as well.
        let regret = if cx.view.is_cold() || !best.is_due() { Micros::ZERO } else { *regret };
        let tolerance = (runtime / 4).clamp(LEAST_TOLERANCE, MOST_TOLERANCE) + regret.min(runtime + best.fetch);
        // Whatever makes hosts refuse task after task, it cannot go on for ever.
        let tolerance = tolerance * (1 << (self.bounces_in_a_row / BOUNCES_PER_DOUBLING).min(32));
        // A reservation that is given back loses all the room that it has gathered.
        let reserving = match best.is_due() {
            true => Micros::ZERO,
            false if is_overdue && best.class == Class::Regular => Micros::MAX,
            false => wait / 4,
        };
        wait + transfer + tolerance + reserving
    }

    /// `actual` has the wait and the transfer. `is_requeued` if the attempt went ahead of one that had arrived earlier.
    pub fn on_started(&mut self, now: Moment, job: &mut ManagedJob, id: AttemptId, actual: Timing, is_requeued: bool) {
        let Some(attempt) = job.tasks.attempt_mut(id) else { return };
        attempt.placement.is_requeued = is_requeued;
        job.files.catalog.on_fetched(attempt.ready.task, attempt.host);
        self.bounces_in_a_row = 0;
        job.tasks.corrections.requeued += u64::from(is_requeued);
        job.tasks.start(now, id, actual);
    }

    /// With `has_fetched`, the host keeps the inputs all the same.
    pub fn on_bounced(&mut self, now: Moment, job: &mut ManagedJob, id: AttemptId, has_fetched: bool, is_recall: bool) {
        let id = job.gangs.find(id).map_or(id, |(leader, _)| leader);
        let Some(&Attempt { ready, host, started: None, .. }) = job.tasks.attempts().get(&id) else { return };
        if has_fetched && job.gangs.get(id).is_none() {
            job.files.catalog.on_fetched(ready.task, host);
        }
        self.bounces_in_a_row = self.bounces_in_a_row.saturating_add(1);
        job.tasks.count_given_back(ready.task, is_recall);
        job.take_back(now, id);
    }

    /// The attempt's host could not fetch an input. The task is tried again ever later, and in the end fails.
    pub fn on_unfetched(
        &mut self,
        cx: &Context,
        job: &mut ManagedJob,
        host: HostId,
        id: AttemptId,
        failure: FetchFailure,
    ) {
        let id = job.gangs.find(id).map_or(id, |(leader, _)| leader);
        let Some(Attempt { started: None, .. }) = job.tasks.attempts().get(&id) else { return };
        job.on_absent(cx.now, &failure.absent);
        let Some(ready) = job.withdraw(cx.now, id) else { return };
        if failure.absent.iter().any(|absent| absent.host != host) {
            return job.tasks.put_back(ready);
        }
        let (failures, last) = self.failed_fetches.entry(ready.task).or_insert((0, host));
        (*failures, *last) = (*failures + if failure.is_local { FULL_DISK } else { 1 }, host);
        if *failures < MOST_FAILED_FETCHES {
            let backoff = if failure.is_local { Micros::ZERO } else { BACKOFF_UNIT * ((1 << *failures) / 4) };
            return job.tasks.park(ready, ParkedFor::Backoff(host, cx.now + backoff.min(LONGEST_BACKOFF)));
        }
        let name = cx.view.record(host).map_or("", |record| &record.profile.name);
        job.tasks.fail(cx.now, ready.task, Some(format!("host `{name}` {}", failure.reason)));
    }

    /// Looks for more hosts for the `unplaced` tasks: in other parts of a large cluster, and with the submit directory.
    pub fn look_for_hosts(&mut self, cx: &mut Context, job: &mut ManagedJob, unplaced: &[Ready]) {
        let searches_at = self.search.widen(cx, job.tasks.plan(), unplaced);
        let surveys_at = job.viewers.look_for_more(cx, job.tasks.plan(), unplaced);
        [searches_at, surveys_at].into_iter().flatten().for_each(|at| job.out.wake_by(at));
    }
}

/// Whether an attempt that ended so is no reason to try the task elsewhere.
fn excuses_host(ending: &Ending) -> bool {
    matches!(
        ending,
        Ending::Vanished | Ending::Superseded | Ending::Evicted | Ending::Preempted | Ending::OutOfMemory(Some(_))
    )
}
