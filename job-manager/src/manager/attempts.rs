//! What the start and the end of an attempt mean for its task, and for the tasks that wait for it.

use std::collections::BTreeMap;

use apollo_shared::files::Pin;
use apollo_shared::ids::{AttemptId, FileId, HostId, TaskId};
use apollo_shared::message::Exit;
use apollo_shared::record::{AttemptRecord, Ending, JobState, TaskRecord, TaskState, Usage};
use apollo_shared::time::{Moment, Timing};

use super::Manager;
use super::backlog::Ready;
use super::dag::{Legacy, Released};

/// Endings that are not the command's fault spend no retry, but this many in a row fail the task.
const MOST_MISHAPS: usize = 5;

impl Manager {
    /// The attempt is gone without having started, so it leaves no record.
    pub(super) fn on_bounced(&mut self, attempt: AttemptId) {
        if let Some(live) = self.live.remove(&attempt) {
            self.catalog.on_not_fetched(&self.plan.input_files(live.ready.task), live.host);
            self.backlog.put_back(live.ready);
        }
    }

    /// `actual` has the wait and the transfer.
    pub(super) fn on_started(&mut self, now: Moment, attempt: AttemptId, actual: Timing) {
        let Some(live) = self.live.get_mut(&attempt).filter(|live| !live.started) else { return };
        live.started = true;
        self.progress.tasks.running += 1;
        let record = self.journal.edit(now, live.ready.task);
        record.state = TaskState::Running;
        record.attempts.push(AttemptRecord {
            id: attempt,
            host: live.host,
            started: live.dispatched + actual.wait + actual.transfer,
            backlog: live.dispatched - live.ready.since,
            predicted: live.predicted,
            actual,
            ending: None,
            usage: Usage::default(),
        });
    }

    pub(super) fn on_finished(&mut self, now: Moment, attempt: AttemptId, actual: Timing, mut exit: Exit) {
        let Some(live) = self.live.get(&attempt).copied() else { return };
        let Ready { task, step, .. } = live.ready;
        if !live.started {
            self.catalog.on_not_fetched(&self.plan.input_files(task), live.host);
            self.on_started(now, attempt, actual);
        }
        self.live.remove(&attempt);
        self.progress.tasks.running -= 1;
        if exit.ending.is_success() && exit.outputs.len() != self.plan.output_count(task) {
            exit.ending = Ending::Broken("its host reported the wrong number of outputs".into());
        }

        let record = self.journal.edit(now, task);
        if let Some(last) = record.attempts.last_mut() {
            (last.actual, last.usage, last.ending) = (actual, exit.usage, Some(exit.ending.clone()));
        }
        let is_mishap = |ending: &Ending| matches!(ending, Ending::Lost | Ending::Broken(_) | Ending::Cancelled);
        let attempts = record.attempts.iter().rev().take_while(|past| past.id.epoch == attempt.epoch);
        let mishaps = attempts.take_while(|past| past.ending.as_ref().is_some_and(is_mishap)).count();
        let may_retry = match mishaps {
            0 => record.retries_spent < self.plan.step(step).retries,
            _ => mishaps < MOST_MISHAPS,
        };
        record.state = match self.stop {
            _ if exit.ending.is_success() => TaskState::Succeeded,
            Some(_) if may_retry || exit.ending == Ending::Cancelled => TaskState::Cancelled,
            None if may_retry => TaskState::Waiting,
            _ => TaskState::Failed,
        };
        match record.state {
            TaskState::Waiting => {
                record.retries_spent += u32::from(mishaps == 0);
                return self.backlog.put_back(Ready { since: now, ..live.ready });
            }
            TaskState::Succeeded => {
                (record.incomplete, record.outputs) = (self.dag.is_incomplete(task), exit.outputs);
                let record = record.clone();
                self.on_succeeded(now, &record, live.host);
            }
            TaskState::Failed => self.on_failed(now, task),
            _ => {}
        }
        self.backlog.retire(step);
    }

    fn on_succeeded(&mut self, now: Moment, record: &TaskRecord, host: HostId) {
        for (position, &blob) in (0..).zip(&record.outputs) {
            let file = FileId::output(record.task, position);
            self.catalog.add(file, blob, host, Some(self.plan.readers(file)));
            if self.plan.is_result(file) {
                self.unsynced.insert(host);
            }
        }
        if let Some(last) = record.attempts.last() {
            self.estimator.observe(self.plan.step_of(record.task), last.actual.runtime, last.usage.peak_mem);
        }
        let legacy = if record.incomplete { Legacy::Incomplete } else { Legacy::Whole };
        self.progress.tasks.succeeded += u32::from(self.settle(now, record.task, legacy));
    }

    fn on_failed(&mut self, now: Moment, task: TaskId) {
        self.progress.tasks.failed += u32::from(self.settle(now, task, Legacy::Missing));
        if let Some(most) = self.plan.spec().max_failures.filter(|&most| self.progress.tasks.failed > most) {
            self.stop_as(JobState::Failed, Some(format!("more tasks failed than max_failures = {most} allows")));
        }
    }

    fn settle(&mut self, now: Moment, task: TaskId, legacy: Legacy) -> bool {
        let mut released = Released::default();
        let is_new = self.dag.settle(&self.plan, task, legacy, &mut released);
        for step in released.skipped.iter().chain([&task]).map(|&task| self.plan.step_of(task)) {
            self.estimator.set_unsettled(step, self.dag.unsettled(step));
        }
        self.on_released(now, released);
        is_new
    }

    pub(super) fn on_released(&mut self, now: Moment, released: Released) {
        for task in released.ready {
            self.backlog.push(self.plan.step_of(task), task.0..task.0 + 1, now);
        }
        self.progress.tasks.skipped += released.skipped.len() as u32;
        released.skipped.into_iter().for_each(|task| self.journal.skip(now, task));
    }

    /// Takes up what earlier managers recorded, so that no finished task runs again.
    pub(super) fn restore(&mut self, now: Moment, mut records: Vec<TaskRecord>) {
        records.retain(|record| self.plan.contains(record.task));
        self.hosts_used.extend(records.iter().flat_map(|record| &record.attempts).map(|attempt| attempt.host));
        let has_ended = |record: &TaskRecord| match record.state {
            TaskState::Succeeded => {
                !record.attempts.is_empty() && record.outputs.len() == self.plan.output_count(record.task)
            }
            state => state == TaskState::Failed,
        };
        let (ended, open): (Vec<_>, Vec<_>) = records.into_iter().partition(has_ended);
        for record in open {
            let (task, was_running) = (record.task, record.state == TaskState::Running);
            self.journal.restore(record);
            if was_running {
                let record = self.journal.edit(now, task);
                record.state = TaskState::Waiting;
                for attempt in &mut record.attempts {
                    attempt.ending.get_or_insert(Ending::Lost);
                }
            }
        }
        for record in &ended {
            match record.attempts.last().filter(|_| record.state == TaskState::Succeeded) {
                Some(last) => self.on_succeeded(now, record, last.host),
                None => self.on_failed(now, record.task),
            }
        }
        // The earlier manager has told the hosts of these already.
        self.release_inputs(&ended);
    }

    /// Gives up the inputs of tasks whose success the ledger has. Any sooner, and a new manager might need them.
    pub(super) fn release_inputs(&mut self, recorded: &[TaskRecord]) -> BTreeMap<HostId, Vec<Pin>> {
        let mut unpin = BTreeMap::new();
        for record in recorded.iter().filter(|record| record.state == TaskState::Succeeded && !record.incomplete) {
            self.catalog.release(&self.plan.input_files(record.task), &mut unpin);
        }
        unpin
    }
}
