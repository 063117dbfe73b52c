//! Scores the attempts that the ledger has: all together, and by job, step or host.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use apollo_job_manager::ledger::{Reader, Result};
use apollo_job_manager::plan::Plan;
use apollo_resource_monitor::Scorecard;
use apollo_shared::ids::JobId;
use apollo_shared::rpc::{Accuracy, Split};

/// It goes back through the jobs until it has this many attempts or has read this many jobs.
const MOST_ATTEMPTS: usize = 100_000;
const MOST_JOBS: usize = 10_000;
const MOST_PARTS: usize = 1_000;

type Scores = Box<(Accuracy, Vec<(String, Accuracy)>)>;

pub(super) fn of_newest(reader: Reader, split: Option<Split>) -> Result<Scores> {
    of_jobs(reader, reader.newest_jobs(MOST_JOBS)?, split)
}

/// Steps of one name count as one, in whatever job. The parts with the largest errors of finish come first.
pub(super) fn of_jobs(reader: Reader, jobs: Vec<JobId>, split: Option<Split>) -> Result<Scores> {
    let (mut all, mut parts) = (Scorecard::default(), BTreeMap::<String, Scorecard>::new());
    let hosts = if split == Some(Split::Host) { reader.hosts()? } else { Vec::new() };
    let hosts: BTreeMap<_, _> = hosts.into_iter().map(|host| (host.id, host.profile.name)).collect();
    for job in jobs {
        if all.count() >= MOST_ATTEMPTS {
            break;
        }
        all.add_corrections(reader.job(job)?.map(|record| record.progress.corrections).unwrap_or_default());
        let submission = if split == Some(Split::Step) { reader.submission(job)? } else { None };
        let plan = submission.and_then(|submission| Plan::new(submission.spec).ok());
        reader.visit_tasks(job, |task| {
            for attempt in &task.attempts {
                all.add(attempt);
                let name = split.and_then(|split| match split {
                    Split::Job => Some(job.to_string()),
                    Split::Step => plan
                        .as_ref()
                        .filter(|plan| plan.contains(task.task))
                        .map(|plan| plan.step(plan.step_of(task.task)).name.clone()),
                    Split::Host => hosts.get(&attempt.host).cloned(),
                });
                name.into_iter().for_each(|name| parts.entry(name).or_default().add(attempt));
            }
        })?;
    }
    let scored = parts.into_iter().filter(|(_, card)| card.count() > 0);
    let mut parts: Vec<_> = scored.map(|(name, card)| (name, card.summary())).collect();
    parts.sort_by_key(|(_, part)| Reverse(part.finish.p95_ms));
    parts.truncate(MOST_PARTS);
    Ok(Box::new((all.summary(), parts)))
}
