//! The state that every decision of a manager works on, and what the end of an attempt does to it.

mod directory;
mod gangs;
mod health;
mod pace;
mod replicas;
mod rollout;
mod runs;
mod scope;

use std::collections::BTreeSet;
use std::ops::Range;

use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{AttemptId, FileId, HostId, MemTier, TaskId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::stored::record::{DispatchInfo, Ending, JobRecord, TaskRecord};
use apollo_shared::stored::reuse::Toolchain;
use apollo_shared::stored::spec::Hold;
use apollo_shared::stored::spec::Step;
use apollo_shared::wire::peer::message::{Absent, Exit, ToHost};

use self::directory::Viewers;
pub use self::gangs::{Gang, Gangs};
use self::health::Health;
use self::pace::Pacer;
use self::replicas::Services;
pub use self::scope::Scope;
use super::calls::Calls;
use super::checkpoints::Checkpoints;
use super::context::{Context, Outgoing};
use super::files::{Files, STALE_ONCE};
use super::growth::{Admission, Growth};
use super::replication::Replicator;
use super::tasks::{Attempt, TaskTable};
use crate::graph::{Mark, Phase, Ready, TaskGraph};

/// Endings that are not the command's fault spend no retry, but this many in a row fail the task.
const MOST_HOST_ERRORS: u32 = 5;
/// A task whose host dies this many times in a row is taken to be the cause.
pub const MOST_CRASHES: u32 = 4;

/// A job's tasks and files, and what it has learnt of hosts. A part of the manager that may end an attempt takes this,
/// and any other takes only the fields that it needs.
pub struct ManagedJob {
    pub tasks: TaskTable,
    pub files: Files,
    pub growth: Growth,
    pub calls: Calls,
    pub replicator: Replicator,
    pub checkpoints: Checkpoints,
    pub viewers: Viewers,
    pub health: Health,
    pub gangs: Gangs,
    pub scope: Scope,
    pub out: Outgoing,
    /// The hosts that may come back with an attempt that was given up, and are then to be asked for it.
    pub hosts_to_ask: Vec<HostId>,
    pacer: Pacer,
    services: Services,
    /// For the host's metrics: see [`super::News`].
    pub successes: Vec<(DispatchInfo, Timing, Bytes)>,
}

impl ManagedJob {
    pub fn new(cx: &Context, record: &JobRecord, scope: Vec<Range<u32>>, graph: TaskGraph) -> Self {
        Self {
            files: Files::new(record.key, graph.plan()),
            services: Services::new(graph.plan()),
            growth: Growth::new(graph.plan()),
            calls: Calls::new(cx.now, graph.plan().spec().is_executor),
            replicator: Replicator::new(record.input_holders.clone()),
            checkpoints: Checkpoints::new(record.key),
            viewers: Viewers::new(cx.now, graph.plan().spec().visibility.as_ref()),
            tasks: TaskTable::new(graph, record.progress.corrections, cx.skew),
            health: Health::default(),
            gangs: Gangs::default(),
            scope: Scope::new(cx, record.epoch, scope),
            out: Outgoing::new(record.id, record.epoch),
            hosts_to_ask: Vec::new(),
            pacer: Pacer::default(),
            successes: Vec::new(),
        }
    }

    /// Removes an attempt that never started. Gives its task to place again, unless that has another attempt.
    pub fn withdraw(&mut self, now: Moment, id: AttemptId) -> Option<Ready> {
        self.release_gang(now, id).then_some(())?;
        let Attempt { ready, host, sibling, .. } = self.tasks.withdraw(now, id)?;
        self.files.catalog.on_not_fetched(ready.task, host);
        sibling.is_none().then_some(ready)
    }

    /// Withdraws an attempt, and returns its task to the ready queue.
    pub fn take_back(&mut self, now: Moment, id: AttemptId) {
        if let Some(ready) = self.withdraw(now, id) {
            self.tasks.put_back(ready);
        }
    }

    /// Takes back the chosen ones of the attempts that wait for their intents to be recorded.
    pub fn take_back_unsent(&mut self, now: Moment, chosen: impl Fn(&TaskTable, &Attempt) -> bool) {
        let unsent = self.tasks.unsent().filter(|(_, attempt)| chosen(&self.tasks, attempt)).map(|(id, _)| id);
        unsent.collect::<Vec<_>>().into_iter().for_each(|id| self.take_back(now, id));
    }

    /// The attempt's host will not answer for it. With `may_have_started`, the host might not have got to report a start.
    pub fn give_up(&mut self, now: Moment, id: AttemptId, ending: Ending, may_have_started: bool) {
        let Some(&attempt) = self.tasks.attempts().get(&id) else { return };
        let task = attempt.ready.task;
        let is_suspect = self.tasks.step_of(task).once || (ending == Ending::Lost && attempt.due_to_start() <= now);
        let is_suspect = self.gangs.may_have_run(id).unwrap_or(is_suspect);
        let was_sent = self.tasks.phase(task) != Phase::AwaitingIntent;
        let unseen = (may_have_started && is_suspect && was_sent).then(Timing::default);
        self.out.defer(attempt.host, ToHost::Supersede(id));
        match self.tasks.time_so_far(now, id).or(unseen) {
            Some(actual) => self.finish(now, id, actual, ending.into(), false),
            None => self.take_back(now, id),
        }
    }

    /// Gives up an attempt whose host is silent. If the attempt could still count, the host is not told, so that it keeps it.
    pub fn give_up_for_now(&mut self, now: Moment, id: AttemptId) {
        let attempt = self.tasks.attempts().get(&id).filter(|attempt| self.may_revive(attempt.ready.task));
        match attempt.map(|attempt| attempt.host).zip(self.tasks.time_so_far(now, id)) {
            Some((host, actual)) => {
                self.finish(now, id, actual, Ending::Lost.into(), false);
                self.hosts_to_ask.push(host);
                self.out.wake_by(now);
            }
            None => self.give_up(now, id, Ending::Lost, true),
        }
    }

    /// Whether an attempt of the task that was given up for lost still counts if its host comes back with it. An
    /// exclusive one does not, and one that is fed from a pipe has lost its place there.
    pub fn may_revive(&self, task: TaskId) -> bool {
        let step = self.tasks.step_of(task);
        !step.is_exclusive()
            && step.service.is_none()
            && !self.tasks.plan().spec().has_stdin
            && !self.tasks.is_stopped()
    }

    /// Hosts have said that they lack files which they were thought to have.
    pub fn on_absent(&mut self, now: Moment, absent: &[Absent]) {
        self.checkpoints.on_absent(now, &mut self.tasks, absent);
        let others = Vec::from_iter(absent.iter().copied().filter(|absent| !absent.file.is_checkpoint()));
        self.replicator.on_absent(now, &mut self.tasks, &mut self.files, &others);
    }

    /// Ends an attempt, and decides what becomes of its task. `is_in_doubt` if some host may still be running tasks for
    /// an earlier manager.
    pub fn finish(&mut self, now: Moment, id: AttemptId, actual: Timing, mut exit: Exit, is_in_doubt: bool) {
        if let Some(attempt) = self.tasks.attempts().get(&id).filter(|attempt| attempt.started.is_none()) {
            self.files.catalog.on_not_fetched(attempt.ready.task, attempt.host);
            self.tasks.start(now, id, actual);
        }
        if !exit.calls.is_empty() {
            return self.finish_run(now, id, actual, exit);
        }
        if !self.admit_values(now, id, &mut exit) {
            return self.growth.held.push((id, actual, exit));
        }
        if let Some(checkpoint) = exit.checkpoint.take() {
            self.checkpoints.on_saved(now, &mut self.tasks, id, checkpoint, false);
        }
        let Some((actual, mut exit, at_fault)) = self.conclude_gang(now, id, (actual, exit)) else { return };
        let Some(attempt) = self.tasks.remove_attempt(id) else { return };
        let Ready { task, step, .. } = attempt.ready;
        if exit.ending.is_success() && exit.outputs.len() != self.tasks.plan().output_count(task) {
            exit.ending = Ending::Broken("its host reported the wrong number of outputs".into());
        }
        self.on_absent(now, &exit.absent);
        self.replicator.on_logged(attempt.host, exit.usage);
        let is_own = is_commands_own(&exit.ending);
        if self.tasks.plan().step(step).service.is_some() {
            exit.ending = self.services.ending_of(id, exit.ending);
            let record = self.tasks.journal.edit(now, task);
            record_ending(record, id, actual, &exit);
            record.remains = exit.remains.take().or(record.remains.take());
            return self.on_replica_ended(now, &attempt, actual.runtime, &exit.ending);
        }
        if is_own && attempt.info.read != self.files.catalog.versions(task) {
            exit.ending = Ending::Superseded;
        }
        let is_host_error = matches!(exit.ending, Ending::Broken(_)) && exit.absent.is_empty();
        if (is_own || is_host_error) && !matches!(exit.ending, Ending::OutOfMemory(Some(_))) {
            let host = at_fault.unwrap_or(attempt.host);
            for (host, is_blamed) in self.health.on_ended(now, step, host, exit.ending.is_success()) {
                self.out.defer(host, ToHost::Blame(is_blamed));
            }
        }
        let record = self.tasks.journal.edit(now, task);
        record_ending(record, id, actual, &exit);
        if let Some(remains) = exit.remains.take() {
            record.remains = Some(remains);
        }
        (record.crashes, record.host_errors) = match is_own {
            true => (0, 0),
            false => (
                record.crashes.saturating_add((exit.ending == Ending::Lost).into()),
                record.host_errors.saturating_add(is_host_error.into()),
            ),
        };
        if exit.ending == Ending::Preempted {
            record.preemptions = record.preemptions.saturating_add(1);
            self.tasks.estimator_mut().observe_peak(step, exit.usage.peak_mem);
            self.tasks.corrections.preempted += u64::from(attempt.frozen_since.is_none());
        }
        match attempt.sibling {
            _ if exit.ending.is_success() => self.on_success(now, &attempt, actual, exit, is_in_doubt),
            Some(sibling) => self.tasks.fall_back_on(now, sibling),
            None => self.on_failure(now, &attempt, &exit),
        }
    }

    /// Gives the plan the values that an attempt has found, if it lists an axis. False if its end has to wait for the ledger.
    fn admit_values(&mut self, now: Moment, id: AttemptId, exit: &mut Exit) -> bool {
        let Some(attempt) = self.tasks.attempts().get(&id).filter(|_| exit.ending.is_success()) else { return true };
        let task = attempt.ready.task;
        if self.tasks.plan().step(attempt.ready.step).lists().is_none() {
            return true;
        }
        let is_current = attempt.info.read == self.files.catalog.versions(task);
        let admission = match exit.listing.as_ref().filter(|_| is_current) {
            Some(listing) => self.growth.admit(now, &mut self.tasks, &mut self.files.catalog, task, listing),
            None => Admission::Unwanted,
        };
        match admission {
            Admission::Recorded(segment) => self.tasks.journal.edit(now, task).segment = Some(segment),
            Admission::Pending => return false,
            Admission::Unwanted => exit.ending = Ending::Superseded,
            Admission::Refused(reason) => exit.ending = Ending::BadOutputs(reason),
        }
        true
    }

    /// Tries again to end the attempts whose values the ledger lacked.
    pub fn finish_held(&mut self, now: Moment) {
        for (id, actual, exit) in std::mem::take(&mut self.growth.held) {
            self.finish(now, id, actual, exit, false);
        }
    }

    /// Stops the attempts that have followed from values which are being superseded. `are_others_quiet` if there can be
    /// none that this manager does not have.
    pub fn halt_voided(&mut self, now: Moment, are_others_quiet: bool) {
        let voided = self.tasks.attempts().iter().filter(|(_, attempt)| self.growth.is_voiding(attempt.ready.task));
        let voided = BTreeSet::from_iter(voided.map(|(_, attempt)| attempt.ready.task));
        let is_voided = |_: &TaskTable, attempt: &Attempt| voided.contains(&attempt.ready.task);
        self.halt(now, is_voided);
        let is_quiet = are_others_quiet && !self.tasks.attempts().values().any(|it| is_voided(&self.tasks, it));
        self.growth.review(now, &mut self.tasks, is_quiet);
        if !self.growth.is_replacing() {
            self.finish_held(now);
        }
    }

    fn on_failure(&mut self, now: Moment, attempt: &Attempt, exit: &Exit) {
        let (task, plan) = (attempt.ready.task, self.tasks.plan().clone());
        let (is_cancelled, is_stopped) = (self.tasks.cancelling().contains(&task), self.tasks.is_stopped());
        let (record, step) = (self.tasks.journal.edit(now, task), plan.step(attempt.ready.step));
        let is_own = is_commands_own(&exit.ending);
        let next_mem_tier = MemTier(attempt.info.mem_tier.0.saturating_add(1));
        let moves_up = matches!(exit.ending, Ending::OutOfMemory(_))
            && next_mem_tier.index() < step.mem.len().min(Step::MOST_MEM_TIERS);
        if moves_up {
            record.mem_tier = record.mem_tier.max(next_mem_tier);
        }
        let may_retry = match is_own {
            // A cancelled task goes back to the ready queue, and is ended from there.
            _ if is_cancelled => true,
            _ if step.once => !exit.absent.is_empty(),
            true => moves_up || record.retries_spent < step.retries,
            false => record.crashes < MOST_CRASHES && record.host_errors < MOST_HOST_ERRORS,
        };
        if is_stopped && (may_retry || exit.ending == Ending::Cancelled) {
            return self.tasks.cut_short(now, task);
        }
        if may_retry {
            record.retries_spent += u32::from(is_own && !moves_up);
            return self.tasks.retry(now, attempt.ready);
        }
        let cause = match exit.ending {
            Ending::Lost | Ending::Evicted | Ending::Cancelled if step.once => {
                Some("its host went away, and a `once` task is never started again".into())
            }
            Ending::Superseded => Some(STALE_ONCE.into()),
            Ending::Lost => {
                Some(format!("its host died under it {MOST_CRASHES} times in a row, so it may be what kills them"))
            }
            _ => None,
        };
        self.tasks.fail(now, task, cause);
    }

    fn on_success(&mut self, now: Moment, attempt: &Attempt, actual: Timing, exit: Exit, is_in_doubt: bool) {
        let Ready { task, step, .. } = attempt.ready;
        if let Some(sibling) = attempt.sibling {
            self.supersede(now, sibling);
        }
        self.successes.push((attempt.info, actual, exit.usage.fetched));
        self.checkpoints.on_succeeded(now, &mut self.tasks, task);
        let runtime = self.tasks.whole_runtime(task, actual.runtime);
        self.tell_pace(attempt, runtime);
        let on_usual_host = runtime.times(1.0 / attempt.slowness.factor());
        self.tasks.estimator_mut().observe(step, attempt.input, on_usual_host, exit.usage.peak_mem);
        if !exit.outputs.is_empty() {
            let plan = self.tasks.plan().clone();
            self.tasks.estimator_mut().observe_outputs(&plan, task, attempt.input, &exit.outputs);
        }
        // A `partial` task may have been started by a manager that saw tasks fail which here succeed.
        if attempt.is_fresh && is_in_doubt && self.tasks.plan().steps().all(|(_, step)| !step.partial) {
            self.tasks.mark(task, Mark::Fresh);
        }
        let holders = Vec::from_iter(exit.outputs.iter().any(|blob| !blob.is_nothing()).then_some(attempt.host));
        let record = self.tasks.journal.edit(now, task);
        record.undeclared = exit.undeclared;
        record.toolchain = exit.toolchain.map(|hash| Toolchain { host: attempt.host, hash });
        self.succeed(now, task, Phase::Succeeded, exit.outputs, holders);
    }

    /// Drops the losing attempt of a duplicated task. The job does not wait for it to stop: its host may be the trouble.
    pub fn supersede(&mut self, now: Moment, id: AttemptId) {
        let so_far = self.tasks.time_so_far(now, id);
        let Some(attempt) = self.tasks.remove_attempt(id) else { return };
        if let Some(actual) = so_far {
            record_ending(self.tasks.journal.edit(now, attempt.ready.task), id, actual, &Ending::Superseded.into());
            if actual.runtime > attempt.info.predicted.runtime * 2 && !attempt.fell_silent {
                self.tell_pace(&attempt, actual.runtime);
            }
        } else {
            self.files.catalog.on_not_fetched(attempt.ready.task, attempt.host);
        }
        self.out.defer(attempt.host, ToHost::Supersede(id));
    }

    fn tell_pace(&mut self, attempt: &Attempt, runtime: Micros) {
        let (estimator, step) = (self.tasks.estimator(), attempt.ready.step);
        // An opportunistic attempt is slow when others are busy, which says nothing of its host.
        if estimator.is_trusted(step) && attempt.info.class == Class::Regular {
            let usual = estimator.runtime(step, Some(attempt.input));
            if let Some(pace) = self.pacer.compare(attempt.host, attempt.slowness, usual, runtime) {
                self.out.defer(attempt.host, ToHost::Pace(pace));
            }
        }
    }

    /// Ends a task in [`Phase::Succeeded`] or [`Phase::Reused`], with these outputs.
    pub fn succeed(&mut self, now: Moment, task: TaskId, phase: Phase, mut outputs: Vec<Blob>, holders: Vec<HostId>) {
        let is_incomplete = self.tasks.graph().has(task, Mark::Incomplete);
        let record = self.tasks.journal.edit(now, task);
        // A lost file that has come out the same must not look newer than what was made from it.
        for (new, old) in outputs.iter_mut().zip(&record.outputs).filter(|(new, old)| new.contents() == old.contents())
        {
            new.modified = old.modified;
        }
        let pairs = (0..).zip(outputs.iter().zip(&record.outputs));
        let changed = pairs.filter(|(_, (new, old))| new.contents() != old.contents());
        let changed = Vec::from_iter(changed.map(|(position, _)| FileId::output(task, position)));
        (record.has_succeeded, record.incomplete, record.outputs, record.holders) =
            (true, is_incomplete, outputs, holders);
        record.is_handed_over = false;
        self.tasks.end(now, task, phase);
        self.publish(task);
        self.files.on_succeeded(now, &mut self.tasks, task, &changed);
    }

    /// Makes the outputs in a task's record known to their readers, and has those copied that must be kept.
    pub fn publish(&mut self, task: TaskId) {
        if self.files.publish(&mut self.tasks, task) {
            self.replicator.add(Some(task));
        }
    }

    /// Stops the attempts of the tasks that the user has cancelled, and ends those that have none.
    pub fn cancel_tasks(&mut self, now: Moment) {
        if self.tasks.cancelling().is_empty() {
            return;
        }
        self.halt(now, |tasks, attempt| tasks.cancelling().contains(&attempt.ready.task));
        self.tasks.end_cancelled(now);
    }

    /// When a hold begins, the attempts that wait on hosts are called back.
    pub fn mind_hold(&mut self, cx: &Context, hold: Hold) {
        let is_held = hold.applies(cx.skew.to_cluster(cx.now));
        if is_held && !hold.is_on {
            self.out.wake_by(cx.skew.to_local(hold.not_before));
        }
        if !std::mem::replace(&mut self.tasks.is_held, is_held) && is_held {
            self.take_back_unsent(cx.now, |_, _| true);
            let queued = self.tasks.attempts().iter().filter(|(_, attempt)| attempt.started.is_none());
            queued.for_each(|(&id, attempt)| self.out.defer(attempt.host, ToHost::Recall(id)));
        }
    }

    /// Has hosts stop the chosen attempts, and takes back those that have not been sent.
    fn halt(&mut self, now: Moment, chosen: impl Fn(&TaskTable, &Attempt) -> bool) {
        self.take_back_unsent(now, &chosen);
        let running = self.tasks.attempts().iter().filter(|(_, it)| !it.is_halted && chosen(&self.tasks, it));
        for id in running.map(|(&id, _)| id).collect::<Vec<_>>() {
            if let Some(attempt) = self.tasks.attempt_mut(id) {
                attempt.is_halted = true;
                self.out.defer(attempt.host, ToHost::Halt(id));
            }
        }
    }

    /// Tells the hosts that have attempts to stop them, if the job is stopping and they have not been told.
    pub fn announce_stop(&mut self, cx: &mut Context) {
        if self.tasks.should_announce_stop() {
            self.take_back_unsent(cx.now, |_, _| true);
            let busy: BTreeSet<_> = self.tasks.attempts().values().map(|attempt| attempt.host).collect();
            busy.into_iter().for_each(|host| self.out.send(cx, host, ToHost::Stop));
        }
    }
}

fn record_ending(record: &mut TaskRecord, id: AttemptId, actual: Timing, exit: &Exit) {
    if let Some(past) = record.attempts.iter_mut().rfind(|past| past.id == id) {
        (past.actual, past.usage, past.ending) = (actual, exit.usage, Some(exit.ending.clone()));
        past.frozen_since = None;
    }
}

/// Whether the ending is the command's doing, and not its host's or Apollo's.
fn is_commands_own(ending: &Ending) -> bool {
    matches!(
        ending,
        Ending::Exited(_)
            | Ending::Signalled(_)
            | Ending::TimedOut
            | Ending::Unstartable { .. }
            | Ending::BadOutputs(_)
            | Ending::OutOfMemory(_)
            | Ending::TooManyProcesses(_)
    )
}
