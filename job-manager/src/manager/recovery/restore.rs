//! Takes up what earlier managers recorded, so that no finished task runs again.

use std::collections::BTreeSet;

use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{AttemptId, FileId, HostId, TaskId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{
    AttemptRecord, DispatchInfo, GangFollower, JobRecord, Recorded, TaskRecord, TaskState,
};

use crate::graph::{Phase, Ready, Tier};
use crate::manager::files::{is_final, is_remembered};
use crate::manager::job::{Gang, ManagedJob};
use crate::manager::tasks::Attempt;

/// `inputs` are the submitted files.
pub fn restore_job(now: Moment, job: &mut ManagedJob, stored: &JobRecord, inputs: Vec<Blob>, recorded: Recorded) {
    let (plan, Recorded { summary, records, .. }) = (job.tasks.plan().clone(), recorded);
    job.out.hosts_used.extend(&stored.input_holders);
    for (position, blob) in (0..).zip(inputs) {
        job.files.catalog.add(FileId::submitted(position), blob, &stored.input_holders, None);
        job.replicator.add(None);
    }
    // The records of successes, which may be millions, are not copied. `others` has the rest as the ledger has them.
    let (mut succeeded, mut others, mut viewers) = (Vec::new(), Vec::new(), BTreeSet::new());
    for mut record in records.into_iter().filter(|record| plan.contains(record.task)) {
        record.has_succeeded &= record.outputs.len() == plan.output_count(record.task);
        if record.state == TaskState::Succeeded && !record.has_succeeded {
            record.state = TaskState::Waiting;
        }
        job.out.hosts_used.extend(record.attempts.iter().flat_map(AttemptRecord::hosts).chain(record.holders.clone()));
        job.out.hosts_used.extend(record.checkpoints.iter().flat_map(|kept| &kept.holders));
        if !stored.is_repairing {
            job.checkpoints.restore(&record);
            record.attempts.iter().for_each(|attempt| job.replicator.on_logged(attempt.host, attempt.usage));
        }
        if job.tasks.step_of(record.task).needs_directory() {
            viewers.extend(record.attempts.iter().map(|attempt| attempt.host));
        }
        if record.has_succeeded {
            succeeded.push((
                record.task,
                record.reuse().map_or(Phase::Succeeded, |_| Phase::Reused),
                is_final(&record),
            ));
        }
        if record.state != TaskState::Succeeded {
            others.push(record.clone());
        }
        job.tasks.journal.restore(record);
    }
    job.viewers.add(viewers.into_iter());
    // All successes come first, so that no failure skips a task that has run.
    let runs = summary.0.iter().map(|(tasks, outcome)| (tasks.clone(), Phase::from(*outcome)));
    job.tasks.restore_runs(now, runs.clone().filter(|(_, phase)| phase.has_succeeded()));
    for &(task, phase, _) in &succeeded {
        job.tasks.restore_end(now, task, phase);
        job.publish(task);
    }
    for &(task, ..) in &succeeded {
        match job.tasks.record(task).is_some_and(|record| record.state == TaskState::Succeeded) {
            true => learn_from(job, task),
            false => job.tasks.reopen(now, task),
        }
    }
    job.tasks.restore_runs(now, runs.filter(|(_, phase)| !phase.has_succeeded()));
    for record in others.iter().filter(|record| record.state == TaskState::Failed) {
        job.tasks.restore_end(now, record.task, Phase::Failed);
    }
    if !summary.0.is_empty() {
        job.tasks.on_summary_restored(&summary);
    }
    // The earlier manager has told the hosts to unpin these already.
    job.files.release_inputs(&job.tasks, succeeded.iter().filter(|(.., is_final)| *is_final).map(|&(task, ..)| task));
    if !stored.is_repairing {
        others.iter().for_each(|record| restore_attempts(now, job, record));
        // The earlier manager may have recorded a new output, and died before recording who must run again for it.
        job.files.redo_stale(now, &mut job.tasks, succeeded.into_iter().map(|(task, ..)| task).collect(), &[]);
    }
    job.tasks.journal.forget(|record| record.state == TaskState::Succeeded && !is_remembered(&plan, record));
}

/// Notes what a task that has succeeded read, where, and how long it took.
fn learn_from(job: &mut ManagedJob, task: TaskId) {
    job.files.on_read(job.tasks.plan(), task);
    let Some(record) = job.tasks.record(task).filter(|record| record.replica.is_none()) else { return };
    let Some(&AttemptRecord { host, actual, usage, .. }) = record.deciding() else { return };
    let (plan, outputs) = (job.tasks.plan().clone(), record.outputs.clone());
    job.files.catalog.on_fetched(task, host);
    let (input, runtime) = (job.files.catalog.locality(task).input(), job.tasks.whole_runtime(task, actual.runtime));
    job.tasks.estimator_mut().observe(plan.step_of(task), input, runtime, usage.peak_mem);
    job.tasks.estimator_mut().observe_outputs(&plan, task, input, &outputs);
}

/// The attempts that were running, or had an intent, count as live until their hosts say otherwise.
fn restore_attempts(now: Moment, job: &mut ManagedJob, record: &TaskRecord) {
    let (task, skew) = (record.task, job.tasks.skew);
    let running = record.attempts.iter().filter(|past| past.ending.is_none());
    let running = running.map(|it| (it.id, it.host, it.info, Some(skew.to_local(it.started).min(now)), &it.followers));
    let intended = record.intent.as_ref().map(|it| (it.attempt, it.host, it.info, None, &it.followers));
    let open: Vec<_> = running.chain(intended).take(2).collect();
    let Some(ready) = (!open.is_empty()).then(|| job.tasks.claim(now, task)).flatten() else { return };
    for &(id, host, info, started, followers) in &open {
        let sibling = open.iter().map(|&(other, ..)| other).find(|&other| other != id);
        let attempt = inherited(job, ready, host, info, started.unwrap_or(now));
        inherit(job, id, Attempt { started, sibling, ..attempt });
        if job.tasks.step_of(task).is_gang() {
            let leader = GangFollower { host, lease_generation: info.lease_generation, is_at_fault: false };
            job.out.hosts_used.extend(followers.iter().map(|follower| follower.host));
            job.gangs.add(id, Gang::recorded(task, [leader].into_iter().chain(followers.iter().copied())));
        }
    }
    let state = job.tasks.phase(task).state();
    if job.tasks.record(task).is_some_and(|record| record.state != state) {
        job.tasks.journal.edit(now, task).state = state;
    }
}

/// An attempt that another manager dispatched, as if it had not started.
pub fn inherited(job: &ManagedJob, mut ready: Ready, host: HostId, info: DispatchInfo, dispatched: Moment) -> Attempt {
    let size = job.tasks.plan().size_of(ready.task).unwrap_or_default();
    ready.shape.tier = Tier { mem_tier: info.mem_tier, size, ..job.tasks.tier(ready.task).unwrap_or_default() };
    let input = job.files.catalog.locality(ready.task).input();
    Attempt { ready, host, dispatched, info, input, ..Attempt::default() }
}

pub fn inherit(job: &mut ManagedJob, id: AttemptId, attempt: Attempt) {
    job.out.hosts_used.insert(attempt.host);
    job.tasks.add_attempt(id, attempt);
    job.tasks.repeat_stop();
}
