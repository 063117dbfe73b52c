//! What the start and the end of an attempt mean for its task, and for the tasks that wait for it.

use std::collections::BTreeMap;

use apollo_shared::files::Pin;
use apollo_shared::ids::{AttemptId, FileId, HostId, TaskId};
use apollo_shared::message::{Exit, ToHost};
use apollo_shared::record::{AttemptRecord, Ending, JobState, TaskRecord, TaskState, Usage};
use apollo_shared::time::{Micros, Moment, Timing};

use super::{Live, Manager};
use crate::agenda::{Legacy, Ready};

/// Endings that are not the command's fault spend no retry, but this many in a row fail the task.
const MOST_MISHAPS: usize = 5;

impl Manager {
    /// The attempt is gone without having started, so it leaves no record.
    pub(super) fn on_bounced(&mut self, attempt: AttemptId) {
        match self.remove_live(attempt) {
            Some(Live { twin: None, ready, .. }) => self.agenda.put_back(ready),
            Some(Live { ready, .. }) => self.review.on_single_again(ready.task),
            None => {}
        }
    }

    fn remove_live(&mut self, attempt: AttemptId) -> Option<Live> {
        let live = self.live.remove(&attempt)?;
        if live.started.is_none() {
            self.catalog.on_not_fetched(&self.plan.input_files(live.ready.task), live.host);
        }
        if let Some(twin) = live.twin.and_then(|twin| self.live.get_mut(&twin)) {
            twin.twin = None;
        }
        Some(live)
    }

    /// `actual` has the wait and the transfer.
    pub(super) fn on_started(&mut self, now: Moment, attempt: AttemptId, actual: Timing) {
        let Some(live) = self.live.get_mut(&attempt).filter(|live| live.started.is_none()) else { return };
        let started = *live.started.insert(live.dispatched + actual.wait + actual.transfer);
        self.progress.corrections.duplicated += u64::from(live.twin.is_some_and(|twin| twin < attempt));
        let record = self.journal.edit(now, live.ready.task);
        self.progress.tasks.running += u32::from(record.state != TaskState::Running);
        record.state = TaskState::Running;
        record.attempts.push(AttemptRecord {
            id: attempt,
            host: live.host,
            started,
            backlog: live.dispatched - live.ready.since,
            predicted: live.predicted,
            actual,
            ending: None,
            usage: Usage::default(),
        });
    }

    /// `None` if the attempt has not started.
    pub(super) fn time_so_far(&self, now: Moment, attempt: AttemptId) -> Option<Timing> {
        let record =
            self.journal.get(self.live.get(&attempt)?.ready.task)?.attempts.iter().rfind(|past| past.id == attempt)?;
        Some(Timing { runtime: now - record.started, ..record.actual })
    }

    fn record_ending(&mut self, now: Moment, task: TaskId, attempt: AttemptId, actual: Timing, exit: &Exit) {
        if let Some(record) = self.journal.edit(now, task).attempts.iter_mut().rfind(|past| past.id == attempt) {
            (record.actual, record.usage, record.ending) = (actual, exit.usage, Some(exit.ending.clone()));
        }
    }

    pub(super) fn on_finished(&mut self, now: Moment, attempt: AttemptId, actual: Timing, mut exit: Exit) {
        if let Some(live) = self.live.get(&attempt).filter(|live| live.started.is_none()) {
            self.catalog.on_not_fetched(&self.plan.input_files(live.ready.task), live.host);
            self.on_started(now, attempt, actual);
        }
        let Some(live) = self.remove_live(attempt) else { return };
        let Ready { task, step, .. } = live.ready;
        if exit.ending.is_success() && exit.outputs.len() != self.plan.output_count(task) {
            exit.ending = Ending::Broken("its host reported the wrong number of outputs".into());
        }
        self.record_ending(now, task, attempt, actual, &exit);
        if !matches!(exit.ending, Ending::Lost | Ending::Cancelled) {
            let verdicts = self.health.on_ended(now, step, live.host, exit.ending.is_success());
            self.unsent.extend(verdicts.into_iter().map(|(host, is_blamed)| (host, ToHost::Blame(is_blamed))));
        }
        match live.twin {
            Some(twin) if exit.ending.is_success() => self.supersede(now, twin),
            // The task's fate is its twin's now.
            Some(twin) if self.live.get(&twin).is_some_and(|twin| twin.started.is_some()) => return,
            Some(_) => {
                self.progress.tasks.running -= 1;
                return self.journal.edit(now, task).state = TaskState::Waiting;
            }
            None => {}
        }
        self.progress.tasks.running -= 1;

        let record = self.journal.edit(now, task);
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
                return self.agenda.put_back(Ready { since: now, ..live.ready });
            }
            TaskState::Succeeded => {
                (record.incomplete, record.outputs) = (self.agenda.is_incomplete(task), exit.outputs);
                let record = record.clone();
                self.tell_pace(&live, actual.runtime);
                self.agenda.observe(
                    step,
                    live.input,
                    actual.runtime.times(1.0 / live.slowness.factor()),
                    exit.usage.peak_mem,
                );
                self.on_succeeded(now, &record, live.host);
            }
            TaskState::Failed => self.on_failed(now, task),
            _ => {}
        }
        self.agenda.retire(step);
    }

    /// The job does not wait to hear that the attempt has stopped, since its host may be the trouble.
    fn supersede(&mut self, now: Moment, attempt: AttemptId) {
        let so_far = self.time_so_far(now, attempt);
        let Some(live) = self.remove_live(attempt) else { return };
        let task = live.ready.task;
        if let Some(actual) = so_far {
            self.record_ending(now, task, attempt, actual, &Ending::Superseded.into());
            if actual.runtime > live.predicted.runtime * 2 && !live.fell_silent {
                self.tell_pace(&live, actual.runtime);
            }
        }
        // It may have ended already, with that news on its way.
        let results = self.plan.work(self.key, task, 0, |_| None).result_pins();
        self.unsent.extend([(live.host, ToHost::Supersede(attempt)), (live.host, ToHost::Unpin(results))]);
    }

    fn tell_pace(&mut self, live: &Live, runtime: Micros) {
        let estimator = self.agenda.estimator();
        if estimator.is_trusted(live.ready.step) {
            let pace = self.pacer.compare(
                live.host,
                live.slowness,
                estimator.runtime(live.ready.step, Some(live.input)),
                runtime,
            );
            self.unsent.extend(pace.map(|pace| (live.host, ToHost::Pace(pace))));
        }
    }

    fn on_succeeded(&mut self, now: Moment, record: &TaskRecord, host: HostId) {
        for (position, &blob) in (0..).zip(&record.outputs) {
            let file = FileId::output(record.task, position);
            self.catalog.add(file, blob, host, Some(self.plan.readers(file)));
            if self.plan.is_result(file) {
                self.unsynced.insert(host);
            }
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
        let is_new = self.agenda.settle(now, task, legacy);
        self.record_skipped(now);
        is_new
    }

    pub(super) fn record_skipped(&mut self, now: Moment) {
        for task in self.agenda.take_skipped() {
            self.progress.tasks.skipped += 1;
            self.journal.skip(now, task);
        }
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
            match record.deciding().filter(|_| record.state == TaskState::Succeeded) {
                Some(accepted) => {
                    let (step, input) = (
                        self.plan.step_of(record.task),
                        self.catalog.locality(&self.plan.input_files(record.task)).bytes(),
                    );
                    self.agenda.observe(step, input, accepted.actual.runtime, accepted.usage.peak_mem);
                    self.on_succeeded(now, record, accepted.host);
                }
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
