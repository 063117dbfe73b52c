//! The files that a job's tasks read and write: making lost ones again, and running again what read an old version.
//!
//! Nothing is rebuilt until a task needs it, and the task that rebuilds it has its own inputs checked like any other, so
//! a loss is followed back through as many steps as it takes. Each attempt names the versions that it reads, and counts
//! only while those are the present ones.

mod catalog;
mod conflicts;

use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_shared::model::files::Pin;
use apollo_shared::model::ids::{FileId, HostId, JobKey, TaskId};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Ending, TaskRecord, TaskState};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::catalog::{Catalog, Locality, Portion};
use self::conflicts::Conflicts;
use super::context::Context;
use super::tasks::{ParkedFor, TaskTable};
use crate::graph::{Mark, Phase, Ready};
use crate::plan::{Plan, Reads};

/// A silent host is waited for about as long as making its file again would take, within these bounds.
const LEAST_PATIENCE: Micros = Micros::from_secs(1);
const MOST_PATIENCE: Micros = Micros::from_secs(60);
const MOST_REBUILDS: usize = 20;
pub const STALE_ONCE: &str =
    "an input of it was lost and came out differently when made again, and a `once` task is never started again";

/// What can be done about a file that only silent hosts have, or none.
pub enum Recourse {
    Rebuild,
    Await(HostId),
    /// The file was submitted with the job, so no task can make it.
    None,
}

impl Recourse {
    pub fn find(cx: &Context, tasks: &TaskTable, producer: Option<TaskId>, holders: &[HostId]) -> Self {
        let may_return = |host: &&HostId| cx.view.record(**host).is_some_and(|record| !record.is_forgotten);
        let nearest = holders.iter().filter(may_return).map(|&host| (cx.view.silence(cx.now, host), host)).min();
        let repeatable = producer.filter(|&task| !tasks.step_of(task).once).map(|task| tasks.plan().step_of(task));
        let patience = repeatable.map(|step| patience(tasks.estimator().runtime(step, None).mean));
        match nearest {
            Some((silence, host)) if patience.is_none_or(|patience| silence < patience) => Self::Await(host),
            _ if producer.is_some() => Self::Rebuild,
            _ => Self::None,
        }
    }
}

/// How long a host may be overdue before `work` that it has done is given up.
pub fn patience(work: Micros) -> Micros {
    work.clamp(LEAST_PATIENCE, MOST_PATIENCE)
}

/// Whether a manager keeps the record of a task that has succeeded, once the ledger has it.
pub fn is_remembered(plan: &Plan, record: &TaskRecord) -> bool {
    let step = plan.step(plan.step_of(record.task));
    let is_needed = step.once || step.checkpoint || step.builtin.is_some() || !record.is_barren();
    step.service.is_some() || (step.is_sandboxed() && is_needed)
}

/// Whether the task has succeeded, and a retry of its job would not run it again.
pub fn is_final(record: &TaskRecord) -> bool {
    record.state == TaskState::Succeeded && !record.incomplete
}

pub struct Files {
    pub catalog: Catalog,
    conflicts: Conflicts,
    /// For each task, the tasks that have succeeded on its outputs.
    readers: FxHashMap<TaskId, Vec<TaskId>>,
    /// The tasks that no longer keep their inputs pinned.
    released: FxHashSet<TaskId>,
}

impl Files {
    pub fn new(key: JobKey, plan: &Arc<Plan>) -> Self {
        let (catalog, conflicts) = (Catalog::new(key, plan.clone()), Conflicts::new(plan));
        Self { catalog, conflicts, readers: FxHashMap::default(), released: FxHashSet::default() }
    }

    /// Lists the outputs in the task's record. True if some of them must be kept on two hosts.
    pub fn publish(&mut self, tasks: &mut TaskTable, task: TaskId) -> bool {
        if tasks.cause.is_none() {
            tasks.cause = self.conflicts.on_succeeded(tasks, task);
        }
        let Some(record) = tasks.record(task) else { return false };
        let (plan, is_unique, mut has_kept) = (tasks.plan(), tasks.step_of(task).has_unique_outputs(), false);
        // What was made again stays. Otherwise two steps with random output could outdate each other's readers for ever.
        let is_remade =
            record.attempts.iter().any(|attempt| matches!(attempt.ending, Some(Ending::Vanished | Ending::Superseded)));
        let maker = record.deciding().map(|accepted| accepted.host);
        for (position, &blob) in (0..).zip(&record.outputs) {
            let file = FileId::output(task, position);
            let (readers, is_kept) = (plan.readers(file), is_unique || plan.is_result(file));
            has_kept |= is_kept && !blob.is_nothing();
            if readers != Reads::Known(0) {
                let has_copies = is_kept || record.is_handed_over;
                has_kept |= record.is_handed_over;
                let holders = if has_copies || maker.is_none() { &record.holders[..] } else { maker.as_slice() };
                let readers = if let Reads::Known(readers) = readers { Some(readers) } else { None };
                self.catalog.add(file, blob, holders, readers.filter(|_| !is_kept && !is_remade));
            }
        }
        has_kept
    }

    /// Whether a task that is being placed can get its inputs. If not, it is parked or ended, and what it lacks is rebuilt.
    pub fn secure_inputs(&mut self, cx: &Context, tasks: &mut TaskTable, ready: Ready) -> bool {
        let (mut awaited_task, mut awaited_host) = (None, None);
        for file in tasks.plan().input_files(ready.task).into_iter().chain(tasks.plan().software_file(ready.task)) {
            let producer = file.producer();
            if producer.is_none_or(|producer| tasks.phase(producer).has_succeeded()) {
                if self.catalog.is_available(file, |host| cx.view.is_heard(cx.now, host)) {
                    continue;
                }
                match (Recourse::find(cx, tasks, producer, self.catalog.holders(file)), producer) {
                    (Recourse::Await(host), _) => {
                        awaited_host = Some(host);
                        continue;
                    }
                    (Recourse::Rebuild, Some(producer)) => self.redo(cx.now, tasks, producer, Ending::Vanished),
                    _ => {
                        let path = tasks.plan().file_path(file);
                        let cause = format!("no host has its input `{path}` any more; submit the job again");
                        tasks.fail(cx.now, ready.task, Some(cause));
                        return false;
                    }
                }
            }
            if producer.is_some_and(|producer| !tasks.phase(producer).has_ended()) {
                awaited_task = producer;
            } else if tasks.plan().step(ready.step).partial || does_without(tasks, ready, file) {
                tasks.mark(ready.task, Mark::Incomplete);
            } else {
                tasks.end(cx.now, ready.task, Phase::Skipped);
                return false;
            }
        }
        let reason = awaited_host.map(ParkedFor::Host).or(awaited_task.map(ParkedFor::Output));
        reason.inspect(|&reason| tasks.park(ready, reason)).is_none()
    }

    /// Whether an attempt of the task could get its inputs just now.
    pub fn are_inputs_at_hand(&self, cx: &Context, tasks: &TaskTable, task: TaskId) -> bool {
        tasks.plan().input_files(task).into_iter().all(|file| match file.producer().map(|made| tasks.phase(made)) {
            Some(phase) if !phase.has_succeeded() => phase.has_ended() && tasks.graph().has(task, Mark::Incomplete),
            _ => self.catalog.is_available(file, |host| cx.view.is_heard(cx.now, host)),
        })
    }

    /// Has a task that has succeeded run again, or fails it if it must not. `why` becomes its accepted attempt's ending.
    pub fn redo(&mut self, now: Moment, tasks: &mut TaskTable, task: TaskId, why: Ending) {
        let was_reused = tasks.phase(task) == Phase::Reused;
        if tasks.record(task).is_none() {
            tasks.journal.restore(TaskRecord::stand_in(task, tasks.plan().output_count(task), !was_reused));
        }
        tasks.reopen(now, task);
        let record = tasks.journal.edit(now, task);
        record.revoke(&why);
        record.holders.clear();
        let rebuilds = record.attempts.iter().filter(|attempt| attempt.ending == Some(Ending::Vanished)).count();
        self.catalog.forget_localities();
        if self.released.remove(&task) {
            self.catalog.reclaim(&tasks.plan().input_files(task));
        }
        let cause = match (tasks.step_of(task).once, why) {
            _ if was_reused => return,
            (true, Ending::Vanished) => "its outputs were lost, and a `once` task is never started again".into(),
            (true, _) => STALE_ONCE.into(),
            (false, Ending::Vanished) if rebuilds % MOST_REBUILDS == 0 => {
                format!("its outputs were lost {rebuilds} times")
            }
            (false, _) => return,
        };
        tasks.fail(now, task, Some(cause));
    }

    /// Notes which tasks' outputs `reader` has succeeded on.
    pub fn on_read(&mut self, plan: &Plan, reader: TaskId) {
        for producer in plan.input_files(reader).into_iter().filter_map(FileId::producer) {
            let readers = self.readers.entry(producer).or_default();
            if readers.last() != Some(&reader) {
                readers.push(reader);
            }
        }
    }

    /// A task has succeeded. If that was not the first time, the `changed` outputs differ from those that others have read.
    pub fn on_succeeded(&mut self, now: Moment, tasks: &mut TaskTable, task: TaskId, changed: &[FileId]) {
        self.on_read(tasks.plan(), task);
        if let Some(readers) = self.readers.get(&task) {
            self.redo_stale(now, tasks, readers.clone(), changed);
        }
    }

    /// Reopens those of `suspects` whose inputs have changed since they ran, and at once all that follows from them, so
    /// that nothing starts on a mixture of versions meanwhile. A task whose record is forgotten has read the versions
    /// that there were until just now, when those in `changed` have changed.
    pub fn redo_stale(&mut self, now: Moment, tasks: &mut TaskTable, mut suspects: Vec<TaskId>, changed: &[FileId]) {
        suspects.retain(|&task| match tasks.record(task) {
            Some(record) => record.basis().is_some_and(|(read, _)| read != self.catalog.versions(task)),
            None => tasks.plan().input_files(task).iter().any(|file| changed.binary_search(file).is_ok()),
        });
        while let Some(task) = suspects.pop() {
            if tasks.phase(task).has_succeeded() {
                self.redo(now, tasks, task, Ending::Superseded);
            }
            suspects.extend(self.readers.remove(&task).into_iter().flatten());
        }
    }

    /// Gives up the inputs of tasks whose [final](is_final) success the ledger has. Any sooner, and a new manager might need them.
    pub fn release_inputs(
        &mut self,
        tasks: &TaskTable,
        recorded: impl Iterator<Item = TaskId>,
    ) -> BTreeMap<HostId, Vec<Pin>> {
        let mut unpin = BTreeMap::new();
        for task in recorded {
            let inputs = tasks.plan().input_files(task);
            if !inputs.is_empty() && tasks.phase(task).has_succeeded() && self.released.insert(task) {
                self.catalog.release(&inputs, &mut unpin);
            }
        }
        unpin
    }
}

/// A task that comes after a `partial` one may have been released though a step that it inherits files from has failed.
fn does_without(tasks: &TaskTable, ready: Ready, file: FileId) -> bool {
    let from = file.producer().map(|producer| tasks.plan().step_of(producer));
    tasks.graph().has(ready.task, Mark::Incomplete)
        && tasks.plan().step(ready.step).inherits.iter().any(|inheritance| Some(inheritance.step) == from)
}
