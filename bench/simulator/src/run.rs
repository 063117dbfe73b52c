//! Runs jobs under the policy that the setup names.

use std::io::Write;

use anyhow::{Result, ensure};
use apollo_shared::model::sharing::Groups;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::JobSpec;

use crate::job::Job;
use crate::outcome::Outcome;
use crate::setup::{MOST_HOSTS, Policy, Setup, check_fit};
use crate::world::World;
use crate::{apollo, baselines};

/// Fails if a job fits no host, or if a checker finds a fault. `events` gets a line for each event.
pub fn simulate(setup: &Setup, jobs: &[Job], events: Option<&mut dyn Write>) -> Result<Outcome> {
    ensure!((1..=MOST_HOSTS).contains(&setup.hosts), "a simulated cluster has 1 to {MOST_HOSTS} hosts");
    ensure!(!jobs.is_empty(), "there is no job to simulate");
    let has = |test: fn(&JobSpec) -> bool| jobs.iter().any(|job| test(job.plan.spec()));
    ensure!(!has(JobSpec::has_only_services), "a job of services alone never ends; add a step that uses them");
    ensure!(setup.policy == Policy::Apollo || !has(JobSpec::has_services), "only the policy `apollo` runs services");
    let has_gangs = has(|spec| spec.steps.iter().any(|step| step.hosts > 1));
    ensure!(setup.policy == Policy::Apollo || !has_gangs, "only the policy `apollo` runs tasks on several hosts");
    check_fit(setup, jobs)?;
    let events = events.map(|events| events as &mut dyn Write);
    match setup.policy {
        Policy::Apollo => apollo::run(World::new(setup, jobs, events), None, None),
        Policy::Central => baselines::run(baselines::Central::new(setup), World::new(setup, jobs, events)),
        Policy::Oracle => baselines::run(baselines::Oracle::new(setup), World::new(setup, jobs, events)),
        Policy::Sparrow => baselines::run(baselines::Sparrow::new(setup), World::new(setup, jobs, events)),
        Policy::Omega => baselines::run(baselines::Omega::new(setup), World::new(setup, jobs, events)),
        Policy::Mesos => baselines::run(baselines::Mesos::new(setup), World::new(setup, jobs, events)),
        Policy::Apollo2014 => baselines::run(baselines::Apollo2014::new(setup), World::new(setup, jobs, events)),
    }
}

/// Simulates Apollo with groups, and so with real leases. It stops `until` after the first arrival, if the jobs have
/// not ended by then, and keeps every [`Segment`].
pub fn simulate_groups(setup: &Setup, groups: &Groups, jobs: &[Job], until: Micros) -> Result<Outcome> {
    check_fit(setup, jobs)?;
    apollo::run(World::new(setup, jobs, None).keeping_segments(until), Some(groups), None)
}
