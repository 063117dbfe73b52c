//! Jobs with services: their probes, their rolling updates, and the check that they come to rest at their wanted size.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use apollo_job_manager::compile::revision::revise;
use apollo_job_manager::plan::Plan;
use apollo_process_node::node::Input;
use apollo_shared::model::ids::AttemptId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::FOREVER;
use apollo_shared::stored::record::{Command, Readiness, Submit, TaskState};
use apollo_shared::stored::spec::Submission;
use apollo_shared::wire::peer::message::Probed;
use fastrand::Rng;

use super::Cluster;
use super::checks::tasks_of;
use super::events::Event;
use super::script::{Fault, Script, Scripted};
use crate::Job;

/// How long after the last fault services must be at rest. A version that never gets ready takes most of this.
const TO_REST: Micros = Micros::from_secs(300);

/// The replicas are small, so that they leave room on every host.
fn job(rng: &mut Rng, is_broken: bool, has_steps: bool) -> Result<Job> {
    let (version, replicas, front) = (rng.u8(..), rng.u32(1..=3), rng.u32(..=1));
    let broken = if is_broken { ", broken = 'yes'" } else { "" };
    let mut text = format!(
        "defaults.sandbox = true\ndefaults.cpus = 0.05
        service.db = {{ replicas = {replicas}, timeout = '45s', env = {{ version = '{version}'{broken} }} }}"
    );
    text.extend((front > 0).then_some("\nservice.front = { replicas = 2, uses = ['db'] }"));
    text.extend(
        has_steps.then_some("\naxes.i.range = '1-6'\nstep.ask = { each = ['i'], uses = ['db'], max_parallel = 2 }"),
    );
    Job::from_toml(&text, |_| Micros::from_secs_f64(0.5 + 8.0 * rng.f64()))
}

impl Script {
    /// Adds a job whose steps use a service, or else one of services alone, which is changed a few times.
    pub(super) fn add_services(&mut self, rng: &mut Rng) -> Result<()> {
        let (number, has_steps) = (self.jobs.len(), rng.u8(..3) == 0);
        let job = Job { arrival: Micros::from_secs(1), ..job(rng, false, has_steps)? };
        self.jobs.push(Scripted { job, random: 0, doomed: None, after: Vec::new() });
        if !has_steps {
            self.faults.extend((0..rng.u32(..=3)).map(|_| (self.healed.times(rng.f64()), Fault::Apply(number))));
            self.faults.push((self.healed + TO_REST, Fault::Retire(number)));
        }
        Ok(())
    }
}

impl Cluster<'_> {
    /// Until the trouble is over, some replicas end by themselves.
    pub(super) fn replica_life(&mut self) -> Micros {
        let may_end = self.now() < Moment(0) + self.script.healed && self.rng.u8(..5) == 0;
        if may_end { Micros::from_secs_f64(10.0 * self.rng.f64()) } else { FOREVER }
    }

    pub(super) fn probe(&mut self, host: usize, attempt: AttemptId) -> Result<()> {
        let Some(process) = self.machines[host].processes.get(&attempt) else { return Ok(()) };
        let is_ready = process.dispatch.work.program.env.iter().all(|(name, _)| name != "broken");
        let address = ([127, 0, 0, host as u8], attempt.serial as u16).into();
        self.feed(host, vec![Input::Probed(attempt, Probed { address, is_ready })])
    }

    pub(super) fn apply_change(&mut self, number: usize) -> Result<()> {
        let Some(running) = self.checks.job(number, &self.records)?.filter(|job| !job.state.has_ended()) else {
            return Ok(());
        };
        let (is_broken, tasks) = (self.rng.u8(..3) == 0, tasks_of(running.id, &self.records)?);
        let new = job(&mut self.rng, is_broken, false)?;
        let state = |task| tasks.get(&task).map_or(TaskState::Waiting, |record| record.state);
        let revision =
            revise(&self.checks.plan(running.key), &[], state, (new.plan.spec(), &[])).map_err(|it| anyhow!(it))?;
        let plan =
            Arc::new(Plan::new(Arc::new(revision.spec)).map_err(|error| anyhow!("a revision is unsound: {error:?}"))?);
        let submission = Submission { spec: plan.spec().clone(), ..Submission::default() };
        let submit = Submit { key: running.key, submission, tasks: plan.task_count(), ..Submit::default() };
        self.checks.on_revised(number, plan);
        self.apply(Command::Apply(Box::new(submit))).map(drop)
    }

    /// Checks that just the replicas of each service's current version run, all ready, and then cancels the job.
    pub(super) fn retire(&mut self, number: usize) -> Result<()> {
        let Some(job) = self.checks.job(number, &self.records)? else {
            self.after(TO_REST, Event::Fault(Fault::Retire(number)));
            return Ok(());
        };
        let (plan, tasks) = (self.checks.plan(job.key), tasks_of(job.id, &self.records)?);
        let has_failed = |task| tasks.get(&task).is_some_and(|record| record.state == TaskState::Failed);
        let current = |(name, versions): (String, Vec<_>)| Some((name, plan.current_version(&versions, has_failed)?));
        let current = BTreeMap::from_iter(plan.services().into_iter().filter_map(current));
        let processes = self.machines.iter().flat_map(|machine| machine.processes.values());
        let mut running =
            Vec::from_iter(processes.filter(|it| it.dispatch.work.key == job.key).map(|it| it.dispatch.task));
        running.sort_unstable();
        // Without a database, what uses it may go on or wait.
        if current.contains_key("db") {
            let mut wanted = Vec::from_iter(current.values().flat_map(|&version| plan.tasks_of(version)));
            wanted.sort_unstable();
            // Replicas may wait for the room or the tokens of tasks that are still at work.
            let mut processes = self.machines.iter().flat_map(|machine| machine.processes.values());
            if running != wanted
                && processes.any(|it| it.dispatch.work.key != job.key && it.dispatch.work.replica.is_none())
            {
                self.after(TO_REST, Event::Fault(Fault::Retire(number)));
                return Ok(());
            }
            ensure!(running == wanted, "the replicas {running:?} run, and not {wanted:?}: {tasks:?}");
            for task in wanted {
                let replica =
                    tasks.get(&task).and_then(|record| record.replica.as_ref()).context("a replica has no record")?;
                ensure!(replica.readiness == Readiness::Ready, "replica {task} is recorded as {replica:?}");
                self.checks.tally.replicas += 1;
            }
        }
        self.cancel(number)
    }
}
