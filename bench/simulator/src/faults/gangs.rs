//! Jobs with gangs, and the checks that a gang starts whole and never meets the attempt before it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use apollo_shared::model::ids::{AttemptId, JobKey};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::JobSpec;
use apollo_shared::wire::peer::message::Dispatch;
use fastrand::Rng;

use super::script::{Script, Scripted};
use crate::Job;
use crate::workloads::mixes::log_uniform;

/// The size of a crowded script.
const JOBS: usize = 200;
const LARGEST: f64 = 32.0;

impl Script {
    /// Gives most steps several hosts, but no more than could ever run them.
    pub(super) fn make_gangs(&mut self, rng: &mut Rng) -> Result<()> {
        let (hosts, cpus) = (self.hosts as u32, self.hosts as u32 * self.capacity.cpus.0 / 1_000);
        let quota = self.groups.get("a").and_then(|group| group.cpus).map(|quota| quota.0 / 1_000);
        let most = if self.is_directory_hidden { hosts.div_ceil(2) } else { hosts };
        let most = quota.map_or(most, |quota| most.min(quota).min(cpus - quota));
        for Scripted { job, .. } in &mut self.jobs {
            let mut spec = JobSpec::clone(job.plan.spec());
            for step in spec.steps.iter_mut().filter(|step| step.builtin.is_none()) {
                if rng.u8(..3) > 0 {
                    (step.hosts, step.class) = (rng.u32(1..=most).max(rng.u32(1..=most)), Some(Class::Regular));
                }
            }
            job.plan = Job::new(spec, |_| Micros::ZERO)?.plan;
        }
        Ok(())
    }

    /// Replaces the jobs by many, of which half are a gang and half a few small tasks.
    pub(super) fn crowd(&mut self, rng: &mut Rng) -> Result<()> {
        self.jobs.clear();
        for _ in 0..JOBS {
            let keys = match rng.bool() {
                true => format!(
                    "hosts = {}, cpus = {}",
                    log_uniform(rng, 2.0, LARGEST + 1.0) as u32,
                    rng.u32(1..=self.capacity.cpus.0 / 1_000)
                ),
                false => "each = ['i']".into(),
            };
            let text =
                format!("axes.i.range = '1-{}'\nstep.s = {{ {keys}, sandbox = {} }}", rng.u32(1..=6), rng.bool());
            let job = Job::from_toml(&text, |_| Micros::from_secs_f64(log_uniform(rng, 0.2, 4.0)))?;
            let arrival = Micros::from_secs_f64(1.0 + rng.f64());
            self.jobs.push(Scripted { job: Job { arrival, ..job }, random: 0, doomed: None, after: Vec::new() });
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct GangChecks {
    /// For each leader, how many of its followers have started.
    started: BTreeMap<AttemptId, u32>,
    /// For each task, the followers that run and are not frozen, each with its leader.
    awake: BTreeMap<(JobKey, String), BTreeMap<AttemptId, AttemptId>>,
    /// The leaders that have started, and those of them that run.
    launched: BTreeSet<AttemptId>,
    running: BTreeSet<AttemptId>,
    /// The leaders that have lost a follower while they ran.
    pub broken: BTreeSet<AttemptId>,
}

fn leader_of(dispatch: &Dispatch) -> AttemptId {
    let rank = dispatch.work.gang.as_ref().map_or(0, |gang| gang.rank);
    AttemptId { serial: dispatch.attempt.serial - u64::from(rank), ..dispatch.attempt }
}

impl GangChecks {
    fn awake(&mut self, dispatch: &Dispatch) -> &mut BTreeMap<AttemptId, AttemptId> {
        self.awake.entry((dispatch.work.key, dispatch.work.task.clone())).or_default()
    }

    pub fn on_start(&mut self, dispatch: &Dispatch) -> Result<()> {
        let (Some(gang), leader) = (&dispatch.work.gang, leader_of(dispatch)) else { return Ok(()) };
        if gang.rank > 0 {
            *self.started.entry(leader).or_default() += 1;
            self.awake(dispatch).insert(dispatch.attempt, leader);
            return Ok(());
        }
        let is_whole = self.started.get(&leader).copied().unwrap_or(0) + 1 == gang.size;
        ensure!(is_whole && gang.agents.len() as u32 + 1 == gang.size, "{leader} started without all of its gang");
        let others = self.awake(dispatch).clone();
        let earlier = others.iter().find(|(_, other)| self.launched.contains(other));
        ensure!(earlier.is_none(), "{leader} started beside the follower {earlier:?} of an earlier attempt");
        self.launched.insert(leader);
        self.running.insert(leader);
        Ok(())
    }

    pub fn on_frozen(&mut self, dispatch: &Dispatch) {
        self.awake(dispatch).remove(&dispatch.attempt);
    }

    /// `last_started` is the newest attempt of the follower's task.
    pub fn on_thawed(&mut self, dispatch: &Dispatch, last_started: Option<AttemptId>) -> Result<()> {
        let (attempt, leader) = (dispatch.attempt, leader_of(dispatch));
        ensure!(
            !self.launched.contains(&leader) || last_started == Some(leader),
            "{attempt} was thawed beside a later gang"
        );
        self.awake(dispatch).insert(attempt, leader);
        Ok(())
    }

    pub fn on_end(&mut self, dispatch: &Dispatch) {
        let leader = leader_of(dispatch);
        if dispatch.work.is_follower() {
            self.on_frozen(dispatch);
            self.broken.extend(self.running.get(&leader));
        } else {
            self.running.remove(&leader);
        }
    }
}
