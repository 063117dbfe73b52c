//! Keeps each job's [`Summary`] in step with its tasks' records, and reads what a new manager needs of both.

use std::ops::ControlFlow;

use apollo_shared::codec::STORED;
use apollo_shared::model::ids::{JobId, TaskId};
use apollo_shared::stored::record::{Outcome, Recorded, Summary, TaskRecord};

use super::{Reader, Result, Writer, keys};

/// A summary is stored in pages of this many task ids, so that a batch rewrites little of it.
const PAGE_TASKS: u32 = 4_096;
const REPLY_BYTES: usize = 1 << 20;

impl Writer<'_> {
    /// The one way in which tasks' records are written. They are sorted, and each says whether it goes into the summary.
    pub(super) fn put_tasks(&mut self, job: JobId, tasks: &[(&TaskRecord, bool)]) -> Result<()> {
        for run in tasks.chunk_by(|(task, _), (next, _)| task.task.0.checked_add(1) == Some(next.task.0)) {
            let run = run.iter().map(|(task, _)| (keys::task(job, task.task), STORED.encode(task)));
            self.records.put_run(&Vec::from_iter(run))?;
        }
        for changes in tasks.chunk_by(|(task, _), (next, _)| task.task.0 / PAGE_TASKS == next.task.0 / PAGE_TASKS) {
            let page = changes[0].0.task.0 / PAGE_TASKS;
            let (key, first) = (keys::summary(job, page), page * PAGE_TASKS);
            let stored: Option<Summary> = self.read().value(&key)?;
            if stored.is_none() && changes.iter().all(|&(_, is_summarised)| !is_summarised) {
                continue;
            }
            let mut outcomes = [None; PAGE_TASKS as usize];
            for (tasks, outcome) in stored.unwrap_or_default().0 {
                let places = tasks.start.wrapping_sub(first) as usize..tasks.end.wrapping_sub(first) as usize;
                outcomes.get_mut(places).unwrap_or_default().fill(Some(outcome));
            }
            for &(record, is_summarised) in changes {
                let outcome = Outcome::of(record).filter(|_| is_summarised && record.task.0 < u32::MAX);
                outcomes[(record.task.0 - first) as usize] = outcome;
            }
            let mut summary = Summary::default();
            for (task, outcome) in (first..u32::MAX).zip(outcomes) {
                outcome.into_iter().for_each(|outcome| summary.push(task..task + 1, outcome));
            }
            self.put(&key, &summary)?;
        }
        Ok(())
    }
}

impl Reader<'_> {
    /// A page of what the ledger has of the job's tasks, starting at `from`.
    pub fn recorded(self, job: JobId, from: TaskId) -> Result<Recorded> {
        self.recorded_within(job, from, REPLY_BYTES)
    }

    fn recorded_within(self, job: JobId, from: TaskId, mut budget: usize) -> Result<Recorded> {
        let (first, last) = (keys::summary(job, from.0 / PAGE_TASKS), keys::summary(job, u32::MAX));
        let (mut runs, mut end) = (Summary::default(), u32::MAX);
        self.0.scan(&first, &last, &mut |bytes| {
            let page = STORED.decode::<Summary>(bytes)?.0.into_iter().filter(|(tasks, _)| tasks.end > from.0);
            page.for_each(|(tasks, outcome)| runs.push(tasks.start.max(from.0)..tasks.end, outcome));
            match runs.0.last() {
                Some((tasks, _)) if size_of_val(runs.0.as_slice()) >= budget => end = tasks.end,
                _ => return Ok(ControlFlow::Continue(())),
            }
            Ok(ControlFlow::Break(()))
        })?;
        let mut page = Recorded { next: (end < u32::MAX).then_some(TaskId(end)), ..Recorded::default() };
        let mut at = from.0;
        for run in runs.0.into_iter().map(Some).chain([None]) {
            let until = run.as_ref().map_or(end, |(tasks, _)| tasks.start);
            if at < until {
                self.0.scan(&keys::task(job, TaskId(at)), &keys::task(job, TaskId(until - 1)), &mut |bytes| {
                    page.records.push(STORED.decode(bytes)?);
                    budget = budget.saturating_sub(bytes.len());
                    Ok(if budget == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
                })?;
            }
            if budget == 0 {
                page.next = page.records.last().and_then(|last| last.task.0.checked_add(1)).map(TaskId);
                break;
            }
            at = run.as_ref().map_or(at, |(tasks, _)| tasks.end);
            page.summary.0.extend(run);
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use apollo_shared::stored::record::TaskState;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::ledger::state::MemoryRecords;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn each_task_is_read_once_and_as_it_was_last_written_however_small_the_pages(
            writes in vec((PAGE_TASKS - 40..PAGE_TASKS + 40, select(&[0, 3 * PAGE_TASKS][..]), 1..30u32,
                select(&[TaskState::Running, TaskState::Succeeded, TaskState::Failed][..]), any::<bool>()), 0..20),
            budget in 1..400usize,
        ) {
            let (job, mut records, mut model) = (JobId(1), MemoryRecords::new(), BTreeMap::new());
            for (near, offset, count, state, is_summarised) in writes {
                let record = |task| TaskRecord { task: TaskId(offset + task), state, ..TaskRecord::default() };
                let tasks = Vec::from_iter((near..near + count).map(record));
                let mut writer = Writer { records: &mut records, changes: &mut Vec::new() };
                writer.put_tasks(job, &Vec::from_iter(tasks.iter().map(|task| (task, is_summarised))))?;
                for task in tasks {
                    model.insert(task.task.0, Outcome::of(&task).filter(|_| is_summarised).ok_or(task));
                }
            }
            let mut all = Recorded { next: Some(TaskId(0)), ..Recorded::default() };
            while let Some(from) = all.next {
                all.append(Reader(&records).recorded_within(job, from, budget)?);
            }
            let summarised = all.summary.0.into_iter().flat_map(|(tasks, outcome)| tasks.map(move |task| (task, Ok(outcome))));
            let mut read = Vec::from_iter(summarised.chain(all.records.into_iter().map(|record| (record.task.0, Err(record)))));
            read.sort_by_key(|&(task, _)| task);
            prop_assert_eq!(read, Vec::from_iter(model));
        }
    }
}
