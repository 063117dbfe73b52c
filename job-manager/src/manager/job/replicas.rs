//! What happens to one replica of a service, and what the tasks that use a service are told of it.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;

use apollo_shared::model::ids::{AttemptId, HostId, MemTier, StepId, TaskId};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Ending, Readiness, Replica, TaskRecord};
use apollo_shared::stored::spec::Probe;
use apollo_shared::wire::peer::message::{Probed, Variable};
use rustc_hash::{FxHashMap, FxHasher};

use super::ManagedJob;
use crate::graph::{Phase, Ready};
use crate::manager::context::Context;
use crate::manager::tasks::Attempt;
use crate::plan::Plan;

const FIRST_BACKOFF: Micros = Micros::from_millis(250);
const LONGEST_BACKOFF: Micros = Micros::from_secs(30);
/// A replica that has run for this long starts again at once.
const STEADY_AFTER: Micros = Micros::from_secs(60);
/// A replica's record lists this many of its attempts.
const MOST_ATTEMPTS: usize = 20;
/// What it is worth waiting to keep a replica from a host that has another of its service, or where it did not start.
const SPREADING: Micros = Micros::from_secs(10);

#[derive(Default)]
pub(super) struct Services {
    /// The versions of each service, oldest first.
    pub versions: BTreeMap<String, Vec<StepId>>,
    /// The steps that use a service and are none, and all those that the services end with.
    pub users: Vec<StepId>,
    pub steps: Vec<StepId>,
    /// Since when each running attempt has not been ready.
    pub unready_since: FxHashMap<AttemptId, Moment>,
    /// The attempts that are to stop, each with when, and whether that is for not being ready in time.
    pub stopping: BTreeMap<AttemptId, (Moment, bool)>,
    /// Since when the next replica of a new version has found no room.
    pub cramped_since: FxHashMap<StepId, Moment>,
}

impl Services {
    pub fn new(plan: &Plan) -> Self {
        let is_needed = plan.spec().has_services() && !plan.spec().has_only_services();
        let steps = || plan.steps().filter(move |(_, step)| is_needed && step.service.is_none());
        Self {
            versions: plan.services(),
            users: steps().filter(|(_, step)| !step.uses.is_empty()).map(|(id, _)| id).collect(),
            steps: steps().map(|(id, _)| id).collect(),
            ..Self::default()
        }
    }

    /// Forgets an attempt that has ended, and gives the ending to record.
    pub fn ending_of(&mut self, id: AttemptId, ending: Ending) -> Ending {
        self.unready_since.remove(&id);
        match self.stopping.remove(&id) {
            Some((_, true)) if ending == Ending::Cancelled => Ending::TimedOut,
            _ => ending,
        }
    }
}

impl ManagedJob {
    pub(super) fn replica(&self, task: TaskId) -> Option<&Replica> {
        self.tasks.record(task)?.replica.as_deref()
    }

    pub(super) fn replica_mut(&mut self, now: Moment, task: TaskId) -> &mut Replica {
        self.tasks.journal.edit(now, task).replica.get_or_insert_default()
    }

    /// The attempt of a replica that has started.
    pub(super) fn running(&self, task: TaskId) -> Option<(AttemptId, &Attempt)> {
        let id = self.tasks.record(task)?.attempts.iter().rfind(|past| past.ending.is_none())?.id;
        Some((id, self.tasks.attempts().get(&id)?))
    }

    /// Where a replica can be reached, if it is ready and its host is heard.
    pub(super) fn address(&self, cx: &Context, task: TaskId) -> Option<SocketAddr> {
        let replica = self.replica(task).filter(|replica| replica.readiness == Readiness::Ready)?;
        replica.address.filter(|_| self.running(task).is_some_and(|(_, it)| cx.view.is_heard(cx.now, it.host)))
    }

    /// The replicas of all versions of a service that have not ended.
    pub(super) fn replicas_of(&self, service: &str) -> impl Iterator<Item = TaskId> {
        let versions = self.services.versions.get(service).into_iter().flatten();
        let live = versions.filter(|&&step| !self.tasks.graph().has_ended(step));
        live.flat_map(|&step| self.tasks.plan().tasks_of(step)).filter(|&task| !self.tasks.phase(task).has_ended())
    }

    pub(super) fn addresses(&self, cx: &Context, service: &str) -> Vec<SocketAddr> {
        self.replicas_of(service).filter_map(|task| self.address(cx, task)).collect()
    }

    /// A hash of the addresses of all that a step uses.
    pub(super) fn addresses_used(&self, cx: &Context, step: StepId) -> u64 {
        let mut hasher = FxHasher::default();
        self.tasks.plan().step(step).uses.iter().for_each(|name| self.addresses(cx, name).hash(&mut hasher));
        hasher.finish()
    }

    /// For a task that is being dispatched: the variables of the services that it uses, and a replica's probe and last port.
    #[allow(clippy::type_complexity, reason = "these are two fields of `Work`")]
    pub fn connect(
        &mut self,
        cx: &Context,
        task: TaskId,
    ) -> (Vec<(String, Variable)>, Option<Box<(Probe, Option<u16>)>>) {
        let (step, mut variables) = (self.tasks.step_of(task), Vec::new());
        for name in &step.uses {
            let all = self.addresses(cx, name);
            let own = task.index().checked_rem(all.len()).map(|position| all[position]);
            let values = [
                ("address", own.map(|own| own.to_string())),
                ("host", own.map(|own| own.ip().to_string())),
                ("port", own.map(|own| own.port().to_string())),
                ("addresses", Some(Vec::from_iter(all.iter().map(SocketAddr::to_string)).join(" "))),
            ];
            variables.extend(
                values.map(|(part, value)| (format!("{name}_{part}"), Variable::One(value.unwrap_or_default()))),
            );
        }
        let Some(probe) = step.service.as_ref().map(|service| service.probe.clone()) else { return (variables, None) };
        // Replicas are placed one at a time, so that each knows where the others are.
        self.out.wake_by(cx.now);
        let given = self.addresses_used(cx, self.tasks.plan().step_of(task));
        let replica = self.replica_mut(cx.now, task);
        (replica.given, replica.readiness) = (given, Readiness::Starting);
        let port = replica.address.filter(|_| replica.failed_starts == 0).map(|address| address.port());
        (variables, Some(Box::new((probe, port))))
    }

    /// The hosts that a replica should rather not go to, each with how long a wait that is worth.
    pub fn hosts_to_spare(&self, Ready { task, step, .. }: Ready) -> Vec<(HostId, Micros)> {
        let (plan, mut penalties) = (self.tasks.plan(), BTreeMap::<HostId, Micros>::new());
        let name = |step: StepId| plan.step(step).service.as_ref().map(|service| &service.name);
        for other in self.tasks.attempts().values().filter(|other| name(other.ready.step) == name(step)) {
            *penalties.entry(other.host).or_default() +=
                if other.ready.step == step { SPREADING } else { SPREADING / 100 };
        }
        let failures = self.replica(task).map_or(0, |replica| replica.failed_starts as usize);
        for past in self.tasks.record(task).into_iter().flat_map(|record| record.attempts.iter().rev().take(failures)) {
            *penalties.entry(past.host).or_default() += SPREADING * 2;
        }
        penalties.into_iter().collect()
    }

    pub fn on_probed(&mut self, now: Moment, id: AttemptId, Probed { address, is_ready }: Probed) {
        let attempt = self.tasks.attempts().get(&id).filter(|_| !self.services.stopping.contains_key(&id));
        let Some(task) = attempt.filter(|it| it.started.is_some()).map(|it| it.ready.task) else { return };
        let replica = self.replica_mut(now, task);
        replica.address = Some(address);
        if is_ready {
            (replica.readiness, replica.has_served, replica.failed_starts) = (Readiness::Ready, true, 0);
        } else if replica.readiness != Readiness::Starting {
            replica.readiness = Readiness::Unready;
        }
        self.tasks.journal.hurry(now);
    }

    /// Starts a replica again, ever later if it keeps ending, or gives its version up.
    pub(super) fn on_replica_ended(&mut self, now: Moment, attempt: &Attempt, runtime: Micros, ending: &Ending) {
        let (Ready { task, step: id, .. }, plan) = (attempt.ready, self.tasks.plan().clone());
        let (step, is_fault) = (plan.step(id), super::is_commands_own(ending) || matches!(ending, Ending::Broken(_)));
        let TaskRecord { attempts, replica, mem_tier, .. } = self.tasks.journal.edit(now, task);
        attempts.drain(..attempts.len().saturating_sub(MOST_ATTEMPTS));
        let moves_up = matches!(ending, Ending::OutOfMemory(_)) && mem_tier.index() + 1 < step.mem.len();
        *mem_tier = MemTier(mem_tier.0 + u8::from(moves_up));
        let replica = replica.get_or_insert_default();
        let has_failed_start = is_fault && !moves_up && replica.readiness == Readiness::Starting;
        replica.readiness = Readiness::Starting;
        replica.restarts = replica.restarts.saturating_add((*ending != Ending::Cancelled).into());
        replica.short_runs =
            if runtime < STEADY_AFTER { replica.short_runs.saturating_add(is_fault.into()) } else { 0 };
        replica.failed_starts = replica.failed_starts.saturating_add(has_failed_start.into());
        let (short_runs, failed_starts) = (replica.short_runs, replica.failed_starts);
        self.tasks.journal.hurry(now);
        if self.tasks.is_stopped() {
            self.tasks.cut_short(now, task);
        } else if has_failed_start
            && (failed_starts > step.retries || *ending == Ending::TimedOut)
            && self.may_give_up(id)
        {
            let cause = match step.service.as_ref().filter(|_| *ending == Ending::TimedOut) {
                Some(service) => format!("it was not ready within {}; `timeout` gives it longer", service.patience),
                None if failed_starts == 1 => "it ended before it was ready".into(),
                None => format!("it ended {failed_starts} times in a row before it was ready"),
            };
            self.tasks.fail(now, task, Some(cause));
        } else if is_fault && short_runs > 0 {
            let backoff = (FIRST_BACKOFF * (1 << (short_runs - 1).min(16))).min(LONGEST_BACKOFF);
            self.tasks.retry_later(now, attempt.ready, attempt.host, now + backoff);
        } else {
            self.tasks.retry(now, attempt.ready);
        }
    }

    /// An older version that has served, and has not been replaced in full.
    pub(super) fn fallback(&self, version: StepId) -> Option<StepId> {
        let (plan, name) = (self.tasks.plan(), &self.tasks.plan().step(version).service.as_ref()?.name);
        let has_served = |&task: &TaskId| self.replica(task).is_some_and(|replica| replica.has_served);
        let mut older =
            self.replicas_of(name).filter(has_served).map(|task| plan.step_of(task)).filter(|&it| it < version);
        older.find(|&step| plan.current_version(&[step], |task| self.tasks.phase(task) == Phase::Failed).is_some())
    }

    /// A version that has served is tried for ever, unless there is one to go back to, or steps wait for it in vain.
    fn may_give_up(&self, version: StepId) -> bool {
        let mut replicas = self.tasks.plan().tasks_of(version).filter_map(|task| self.replica(task));
        let is_alone = self.services.steps.is_empty();
        self.fallback(version).is_some()
            || !replicas
                .any(|replica| if is_alone { replica.has_served } else { replica.readiness == Readiness::Ready })
    }
}
