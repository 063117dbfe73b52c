//! Reads the state of services from the ledger.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{StepId, TaskId};
use apollo_shared::stored::record::{JobRecord, JobState, Readiness, TaskRecord, TaskState};
use apollo_shared::wire::client::overview::{JobCursor, JobQuery};
use apollo_shared::wire::client::rpc::SearchJobs;

use crate::client::{Client, Records, plan_of};
use crate::output::json::{Replica, ReplicaState, Service};

const PAGE: usize = 1_000;

/// The jobs with services that have not ended, the oldest first.
pub async fn jobs(client: &mut Client) -> Result<Vec<JobRecord>> {
    let (mut query, mut found) = (JobQuery::newest(vec![JobState::Pending, JobState::Running], PAGE), Vec::new());
    loop {
        let page = client.call(SearchJobs { query: query.clone() }).await?;
        let Some(last) = page.last() else { return Ok(found.into_iter().rev().collect()) };
        query.cursor = JobCursor::Before(last.id);
        found.extend(page.into_iter().filter(|job| job.revision.is_some()));
    }
}

/// A record for each task of the job's services.
pub async fn records(client: &mut Client, job: &JobRecord, plan: &Plan) -> Result<BTreeMap<TaskId, TaskRecord>> {
    let (mut records, mut found) = (Records::new(job.id, plan), BTreeMap::new());
    for task in plan.steps().filter(|(_, step)| step.service.is_some()).flat_map(|(id, _)| plan.tasks_of(id)) {
        found.insert(task, records.skip_to(client, task).await?);
    }
    Ok(found)
}

pub async fn list(client: &mut Client) -> Result<Vec<Service>> {
    let mut all = Vec::new();
    for job in jobs(client).await? {
        let plan = plan_of(client, job.id).await?;
        let records = records(client, &job, &plan).await?;
        all.extend(describe(client, &job, &plan, &records).await?);
    }
    Ok(all)
}

pub async fn describe(
    client: &mut Client,
    job: &JobRecord,
    plan: &Plan,
    records: &BTreeMap<TaskId, TaskRecord>,
) -> Result<Vec<Service>> {
    let up = BTreeSet::from_iter(client.hosts_in_brief().await?.into_iter().filter(|it| it.up).map(|it| it.host.id));
    let has_failed = |task| matches!(records[&task].state, TaskState::Failed | TaskState::Skipped);
    let mut all = Vec::new();
    for (name, versions) in plan.services() {
        let (current, mut replicas) = (plan.current_version(&versions, has_failed), Vec::new());
        for (version, &step) in (1..).zip(&versions) {
            for record in plan.tasks_of(step).map(|task| &records[&task]) {
                let running = record.attempts.iter().rfind(|attempt| attempt.ending.is_none());
                let own = record.replica.as_deref().cloned().unwrap_or_default();
                let state = match (running, own.readiness) {
                    (None, _) if Some(step) != current => continue,
                    (None, _) => ReplicaState::Waiting,
                    (_, Readiness::Starting) => ReplicaState::Starting,
                    (Some(attempt), Readiness::Ready) if up.contains(&attempt.host) => ReplicaState::Ready,
                    (_, Readiness::Ready | Readiness::Unready) => ReplicaState::Unready,
                    (_, Readiness::Stopping) => ReplicaState::Stopping,
                };
                let host = match running {
                    Some(attempt) => Some(client.host_name(attempt.host).await?),
                    None => None,
                };
                let address = running.and(own.address).map(|address| address.to_string());
                replicas.push(Replica {
                    task: plan.task_name(record.task),
                    index: record.task.index() as u64,
                    version,
                    host,
                    address,
                    state,
                    restarts: own.restarts,
                });
            }
        }
        let is_wanted = |step: &&StepId| plan.step(**step).service.as_ref().is_some_and(|service| !service.is_removed);
        let failed =
            versions.last().filter(is_wanted).and_then(|&newest| plan.tasks_of(newest).find(|&task| has_failed(task)));
        let trouble = failed.map(|task| records[&task].cause.clone().unwrap_or("it could not start".into()));
        if current.is_some() || trouble.is_some() || !replicas.is_empty() {
            all.push(Service {
                job: job.id.0,
                job_name: job.name.clone(),
                name,
                wanted: current.map_or(0, |step| plan.step_size(step)),
                ready: replicas.iter().filter(|replica| replica.state == ReplicaState::Ready).count() as u32,
                version: (1..).zip(&versions).find(|&(_, &step)| Some(step) == current).map(|(number, _)| number),
                trouble,
                replicas,
            });
        }
    }
    Ok(all)
}
