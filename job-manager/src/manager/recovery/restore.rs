//! Takes up what earlier managers recorded, so that no finished task runs again.

use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{AttemptId, FileId, HostId};
use apollo_shared::model::time::Moment;
use apollo_shared::stored::record::{AttemptRecord, DispatchInfo, GangFollower, JobRecord, TaskRecord, TaskState};

use crate::graph::{Phase, Ready, Tier};
use crate::manager::files::is_remembered;
use crate::manager::job::{Gang, ManagedJob};
use crate::manager::tasks::Attempt;

/// `inputs` are the submitted files, and `records` all that the ledger has of the job's tasks.
pub fn restore_job(
    now: Moment,
    job: &mut ManagedJob,
    stored: &JobRecord,
    inputs: Vec<Blob>,
    mut records: Vec<TaskRecord>,
) {
    let plan = job.tasks.plan().clone();
    let step_of = |record: &TaskRecord| plan.step(plan.step_of(record.task));
    job.out.hosts_used.extend(&stored.input_holders);
    for (position, blob) in (0..).zip(inputs) {
        job.files.catalog.add(FileId::submitted(position), blob, &stored.input_holders, None);
        job.replicator.add(None);
    }
    records.retain(|record| plan.contains(record.task));
    for record in &mut records {
        record.has_succeeded &= record.outputs.len() == plan.output_count(record.task);
        if record.state == TaskState::Succeeded && !record.has_succeeded {
            record.state = TaskState::Waiting;
        }
        job.out.hosts_used.extend(record.attempts.iter().flat_map(AttemptRecord::hosts).chain(record.holders.clone()));
        job.out.hosts_used.extend(record.checkpoints.iter().flat_map(|kept| &kept.holders));
        job.tasks.journal.restore(record.clone());
        if !stored.is_repairing {
            job.checkpoints.restore(record);
            record.attempts.iter().for_each(|attempt| job.replicator.on_logged(attempt.host, attempt.usage));
        }
    }
    let in_place = records.iter().filter(|record| step_of(record).needs_directory());
    job.viewers.add(in_place.flat_map(|record| &record.attempts).map(|attempt| attempt.host));
    // All successes come first, so that no failure skips a task that has run.
    for record in records.iter().filter(|record| record.has_succeeded) {
        job.tasks.restore_end(now, record.task, record.reuse().map_or(Phase::Succeeded, |_| Phase::Reused));
        job.publish(record.task);
    }
    for record in &records {
        match record.state {
            TaskState::Succeeded => learn_from(job, record),
            _ if record.has_succeeded => job.tasks.reopen(now, record.task),
            _ => {}
        }
    }
    for record in records.iter().filter(|record| record.state == TaskState::Failed) {
        job.tasks.restore_end(now, record.task, Phase::Failed);
    }
    // The earlier manager has told the hosts to unpin these already.
    job.files.release_inputs(&job.tasks, &records);
    if !stored.is_repairing {
        records.iter().for_each(|record| restore_attempts(now, job, record));
        // The earlier manager may have recorded a new output, and died before recording who must run again for it.
        job.files.redo_stale(now, &mut job.tasks, records.iter().map(|record| record.task).collect(), &[]);
    }
    job.tasks.journal.forget(|record| record.state == TaskState::Succeeded && !is_remembered(&plan, record));
}

/// Notes what a task that has succeeded read, where, and how long it took.
fn learn_from(job: &mut ManagedJob, record: &TaskRecord) {
    job.files.on_read(job.tasks.plan(), record.task);
    let Some(accepted) = record.deciding().filter(|_| record.replica.is_none()) else { return };
    job.files.catalog.on_fetched(record.task, accepted.host);
    let (step, input) = (job.tasks.plan().step_of(record.task), job.files.catalog.locality(record.task).input());
    let runtime = job.tasks.whole_runtime(record.task, accepted.actual.runtime);
    job.tasks.estimator_mut().observe(step, input, runtime, accepted.usage.peak_mem);
    let plan = job.tasks.plan().clone();
    job.tasks.estimator_mut().observe_outputs(&plan, record.task, input, &record.outputs);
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
