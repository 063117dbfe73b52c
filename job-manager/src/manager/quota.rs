//! The job's tokens and its share of the cluster: what it is allowed, and so which class a task may have.
//!
//! The ledger's leader lends tokens ahead of need, and they stay good until it says otherwise. Only a job that has just
//! begun, or has just outgrown its tokens, waits a moment to hear from it.

mod reclass;

use std::collections::{BTreeMap, BTreeSet};

use apollo_shared::model::resources::{MilliCpus, Resources};
use apollo_shared::model::sharing::{Class, JobRank, Share};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::spec::Step;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::quota::{Allowance, Demand, FairShare, TokenLimit};

use super::job::ManagedJob;
use super::tasks::{LASTING, TaskTable};
use crate::graph::{Ready, Shape, Starvation, Tier};
use crate::plan::Plan;

/// After this, the job goes on without the leader's answer.
const ANSWER_TIME: Micros = Micros::from_millis(250);
/// A job that has found no room for this long asks only for its next task's tokens, and leaves the rest to others.
const CRAMPED_AFTER: Micros = Micros::from_secs(1);

#[derive(Default)]
pub struct Quota {
    token_limit: Option<TokenLimit>,
    fair_share: Option<FairShare>,
    /// The leader has answered at least once.
    has_heard: bool,
    /// Until then, the leader's answer is worth waiting for.
    awaited: Option<Moment>,
    /// The leader should hear from the job now.
    is_urgent: bool,
    /// The tokens that the last demand wanted, and whether the leader had that many to lend.
    asked: Resources,
    was_served: bool,
    /// Whether there were ready tasks at the last demand, and the CPUs that it reported in use.
    had_backlog: bool,
    reported_use: MilliCpus,
    /// Since then, the job has had tokens and no room to use them.
    cramped_since: Option<Moment>,
    /// Some step has asked to be opportunistic.
    has_opportunistic_step: bool,
    /// Upgrades were put off last time, for a more critical task that waited.
    has_deferred_upgrades: bool,
    /// The last pass found no regular room for these shapes, on hosts of which services hold a part for good.
    pub behind_services: BTreeSet<Shape>,
}

/// What the tasks of one class need that a pass has chosen so far, and not yet sent.
#[derive(Clone, Copy, Default)]
pub struct Chosen {
    pub amount: Resources,
    loaned: Resources,
}

/// The class that a task must have, if any.
pub fn required_class(step: &Step, tier: Tier) -> Option<Class> {
    match (tier.starvation, step.class) {
        (Starvation::Severe, _) => Some(Class::Regular),
        (Starvation::Mild, Some(Class::Opportunistic)) => None,
        (_, class) => class,
    }
}

/// The tokens that the job's attempts take.
fn spent(tasks: &TaskTable) -> Resources {
    tasks.totals().used.regular - tasks.totals().loaned
}

impl Quota {
    /// If groups may matter to the job, it places nothing until the leader has answered or has had time to.
    pub fn new(now: Moment, plan: &Plan, is_rationed: bool, is_contested: bool) -> Self {
        let is_urgent = is_rationed || is_contested || plan.spec().group.is_some();
        let nothing = TokenLimit { tokens: Resources::NONE, kept: Resources::UNLIMITED, has_loan: false };
        Self {
            token_limit: is_rationed.then_some(nothing),
            awaited: is_urgent.then_some(now + ANSWER_TIME),
            is_urgent,
            has_opportunistic_step: plan.steps().any(|(_, step)| step.class == Some(Class::Opportunistic)),
            ..Self::default()
        }
    }

    /// An executor's job may have gained steps.
    pub fn on_steps(&mut self, plan: &Plan) {
        self.has_opportunistic_step = plan.steps().any(|(_, step)| step.class == Some(Class::Opportunistic));
    }

    /// Whether any of the job's tasks could have this class.
    pub fn may_use(&self, class: Class) -> bool {
        class == Class::Regular
            || self.has_opportunistic_step
            || self.token_limit.is_some()
            || !self.behind_services.is_empty()
    }

    /// Whether some group has a quota.
    pub fn is_rationed(&self) -> bool {
        self.token_limit.is_some()
    }

    /// Whether the leader has anything to say of this job.
    pub fn is_sharing(&self) -> bool {
        self.token_limit.is_some() || self.fair_share.is_some() || self.awaited.is_some()
    }

    fn has_tokens_for(&self, tasks: &TaskTable, more: Resources) -> bool {
        self.token_limit.is_none_or(|token_limit| (token_limit.tokens - spent(tasks)).covers(more))
    }

    /// How many of a step's tasks could run at once, given the hosts and the tokens.
    pub fn slots(&self, job: &ManagedJob, step: &Step, view: &dyn ClusterView) -> u64 {
        let token_limit = self.token_limit.filter(|_| step.class == Some(Class::Regular));
        let allowed = token_limit
            .map(|token_limit| token_limit.tokens.most(spent(&job.tasks)).slots(Tier::default().total(step)));
        (view.slots(job.viewers.needs(step, Tier::default())) / u64::from(step.host_count()))
            .min(allowed.unwrap_or(u64::MAX))
    }

    /// The job's share in `class`, if it had `more` in it.
    pub fn share(&self, tasks: &TaskTable, class: Class, more: Resources) -> Share {
        let mut used = tasks.totals().used;
        used[class] += more;
        self.fair_share.map_or(Share(0), |fair_share| fair_share.share(class, used))
    }

    pub fn job_rank(&self, now: Moment, job: &ManagedJob, class: Class, view: &dyn ClusterView) -> JobRank {
        let share = self.share(&job.tasks, class, Resources::NONE);
        JobRank { share, ..job.tasks.graph().job_rank(now, job.out.job, view.cpus_up()) }
    }

    /// Until when the job waits for the leader's answer. The wait is over once that time has come.
    pub fn awaited_until(&mut self, now: Moment) -> Option<Moment> {
        self.awaited.take_if(|until| *until <= now);
        self.awaited
    }

    /// Whether the job is still waiting for the leader's first answer.
    pub fn is_uninformed(&mut self, now: Moment) -> bool {
        self.awaited_until(now).is_some() && !self.has_heard
    }

    /// `is_cramped` if the pass had tokens for all its tasks, and no room for some.
    pub fn on_pass(&mut self, now: Moment, is_cramped: bool) {
        self.cramped_since = self.cramped_since.or(Some(now)).filter(|_| is_cramped);
    }

    /// A task has found no token. If the leader lent all that was asked, it may well have more.
    pub fn on_short(&mut self, now: Moment, has_hosts: bool) {
        if self.was_served && has_hosts {
            self.was_served = false;
            (self.awaited, self.is_urgent) = (Some(now + ANSWER_TIME), true);
        }
    }

    /// Whether the task is to be regular without a token. That keeps preemption from starving a job that can get none.
    pub fn gets_loan(&self, tasks: &TaskTable, ready: Ready, chosen: Chosen) -> bool {
        ready.shape.tier.starvation == Starvation::Severe
            && self.token_limit.is_some_and(|token_limit| token_limit.has_loan)
            && tasks.totals().loaned + chosen.loaned == Resources::NONE
            && !self.has_tokens_for(tasks, chosen.amount + ready.need(tasks.plan()))
    }

    /// Adds a task to `chosen`.
    pub fn choose(&self, tasks: &TaskTable, class: Class, ready: Ready, chosen: &mut Chosen) {
        let need = ready.need(tasks.plan());
        if class == Class::Regular && self.gets_loan(tasks, ready, *chosen) {
            chosen.loaned = need;
        }
        chosen.amount += need;
    }

    pub fn may_run_as(&self, tasks: &TaskTable, class: Class, ready: Ready, chosen: Chosen) -> bool {
        let (required, need) =
            (required_class(tasks.plan().step(ready.step), ready.shape.tier), ready.need(tasks.plan()));
        match (class, required) {
            _ if self.gets_loan(tasks, ready, chosen) => class == Class::Regular,
            (_, Some(required)) if required != class => false,
            (Class::Regular, _) => self.has_tokens_for(tasks, chosen.amount - chosen.loaned + need),
            (Class::Opportunistic, Some(_)) => true,
            (Class::Opportunistic, None) if self.behind_services.contains(&ready.shape) => true,
            // Tasks that there are tokens for wait for regular room.
            (Class::Opportunistic, None) => {
                self.awaited.is_none() && !self.has_tokens_for(tasks, need.times(tasks.graph().backlog() as u64 + 1))
            }
        }
    }

    /// Whether the leader should get the job's demand now, and not with the next renewal.
    pub fn take_urgency(&mut self, tasks: &TaskTable) -> bool {
        // The next job of its group is held back for as long as this one is thought to want more.
        let has_drained = tasks.graph().backlog() == 0 && std::mem::take(&mut self.had_backlog);
        // A job's end is heard of at once, so its growth must be too, or its group would seem to use less than it does.
        let has_grown = tasks.totals().used.total().cpus > self.reported_use + self.reported_use;
        std::mem::take(&mut self.is_urgent) || ((has_drained || has_grown) && self.fair_share.is_some())
    }

    pub fn demand(&mut self, now: Moment, job: &ManagedJob, view: &dyn ClusterView) -> Demand {
        let (tasks, plan, graph, totals) = (&job.tasks, job.tasks.plan(), job.tasks.graph(), job.tasks.totals());
        let (mut shapes, mut wants_loan) = (BTreeMap::new(), false);
        if self.is_sharing() && tasks.has_backlog() {
            for (step, shape, count) in graph.ready_counts(view.cpus_up().0) {
                shapes.entry(shape).or_insert((step, 0u64)).1 += u64::from(count);
            }
        }
        let (mut wanted, mut wanted_in_all) = (spent(tasks) + totals.tokenless_use, totals.used.total());
        let mut units: Vec<_> = totals.tokenless.keys().map(|&step| plan.step(step).first_needs().amount).collect();
        let is_cramped =
            self.token_limit.is_some() && self.cramped_since.is_some_and(|since| now - since > CRAMPED_AFTER);
        for (shape, (step, count)) in shapes {
            let step = plan.step(step);
            let slots = view.slots(job.viewers.needs(step, shape.tier)) / u64::from(step.host_count());
            let (need, count) = (shape.tier.total(step), count.min(slots));
            wanted_in_all += need.times(count);
            wants_loan |= count > 0 && shape.tier.starvation == Starvation::Severe;
            if count > 0 && required_class(step, shape.tier) != Some(Class::Opportunistic) {
                wanted += need.times(if is_cramped { 1 } else { count });
                units.push(need);
            }
        }
        let attempts = || tasks.attempts().values();
        let running = || attempts().find(|it| it.info.class == Class::Regular).map(|it| it.ready.need(plan));
        let has_replicas = self.is_rationed() && plan.steps().any(|(_, step)| step.service.is_some());
        let replicas = attempts().take_while(|_| has_replicas);
        let replicas =
            replicas.filter(|it| it.info.class == Class::Regular && plan.step(it.ready.step).service.is_some());
        let oldest = attempts().next().and_then(|attempt| attempt.started);
        (self.asked, self.had_backlog, self.reported_use) = (wanted, graph.backlog() > 0, totals.used.total().cpus);
        Demand {
            epoch: job.out.epoch,
            group: plan.spec().group.clone(),
            job_rank: graph.job_rank(now, job.out.job, view.cpus_up()),
            tokens: self.token_limit.map(|token_limit| token_limit.tokens).unwrap_or_default(),
            used: totals.used,
            loaned: totals.loaned,
            yielding: totals.yielding,
            for_good: replicas.map(|it| it.ready.need(plan)).sum(),
            wants_loan,
            is_lasting: totals.lasting > 0 || oldest.is_some_and(|started| now - started > LASTING),
            wanted,
            wanted_in_all,
            unit: units.into_iter().min_by_key(|unit| (unit.cpus, unit.mem)).or_else(running).unwrap_or_default(),
            may_grow: !tasks.is_held
                && graph.waiting() as usize > graph.backlog()
                && wanted != Resources::NONE
                && !is_cramped,
        }
    }

    /// True if the manager should act on it.
    pub fn on_allowance(&mut self, Allowance { token_limit, fair_share, .. }: Allowance) -> bool {
        let is_news = self.awaited.take().is_some() || (token_limit, fair_share) != (self.token_limit, self.fair_share);
        (self.token_limit, self.fair_share, self.has_heard) = (token_limit, fair_share, true);
        self.was_served = token_limit.is_some_and(|token_limit| token_limit.tokens.covers(self.asked));
        is_news
    }
}
