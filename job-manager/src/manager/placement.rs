//! Decides which ready tasks go to a host now, and which hosts the rest ask to be told of room on.
//!
//! Host queues stay short: a task is sent only when sending it later would delay it. The backlog stays with the manager,
//! where it can still go anywhere and in any order.

mod contention;
mod dispatch;
mod gathering;
mod interest;
mod matching;
mod preflight;
mod scoring;
mod search;
mod watermarks;

use std::collections::{BTreeMap, BTreeSet};

use apollo_shared::model::ids::{HostId, MemTier, StepId};
use apollo_shared::model::sharing::{ByClass, Class};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::NEVER;
use apollo_shared::stored::record::Lack;
use apollo_shared::tuning::Locality as Policy;

pub use self::dispatch::Dispatcher;
use self::gathering::Gathered;
pub use self::interest::{Interests, Offers};
use self::interest::{MOST_INTERESTS, interest_limit};
use self::matching::MatchGroup;
use self::preflight::Checked;
pub use self::scoring::{Choice, Decision, Pass, Want};
pub use self::watermarks::{Watermarks, needs_watermark};
use super::context::Context;
use super::job::ManagedJob;
use super::quota::{Chosen, Quota, required_class};
use super::reuse::CacheLookups;
use crate::graph::{Ready, Shape, Tier};
use crate::plan::Plan;

/// How deep into the backlog a pass looks for a task that suits room which better tasks passed up.
const MOST_HELD: usize = 256;
/// After so many tasks in a row have moved to another tier, the manager lets other work run for a while.
const MOST_MOVED: u32 = 1_024;
const MOVING_PAUSE: Micros = Micros::from_millis(10);
/// With no room anywhere, how many tasks of a shape are looked at for a fetch that could start early.
const MOST_MISSES: usize = 8;
const LARGEST_POOL: usize = 1_024;
/// Matching takes time too, so a group has one task for each this much of a fetch that it might save.
const FETCH_PER_MATCHED: Micros = Micros::from_millis(2);
const LEAST_RECHECK: Micros = Micros::from_millis(20);

/// What the tasks that stay in the backlog wait for.
#[derive(Default)]
pub struct Unmet {
    /// The hosts where they would like to run, the most important first.
    pub wanted: ByClass<Vec<HostId>>,
    /// A task of each shape for which the view had no room.
    pub unplaced: Vec<Ready>,
    pub lack: Option<Lack>,
}

/// What a pass over the backlog has decided so far.
#[derive(Default)]
struct Decided<'a> {
    send: Vec<(Want<'a>, Decision)>,
    gangs: Vec<(Want<'a>, Gathered)>,
    gangs_rest_until: Option<Moment>,
    /// The tasks that go back to the ready queue.
    held: Vec<Ready>,
    /// The wait that the first held task expects.
    first_wait: Option<Micros>,
    /// For each shape, how many of its tasks found no room.
    misses: BTreeMap<Shape, usize>,
    /// The shapes of which this pass takes no more tasks.
    blocked: BTreeSet<Shape>,
    chosen: Chosen,
    is_short_of_tokens: bool,
    /// These three are as in [`Unmet`].
    wanted: Vec<HostId>,
    unplaced: Vec<Ready>,
    lack: Option<Lack>,
}

impl Decided<'_> {
    fn hold_shape(&mut self, ready: Ready) {
        self.blocked.insert(ready.shape);
        self.held.push(ready);
    }
}

/// The parts of a manager that one round of placement works with.
pub struct Round<'m> {
    pub job: &'m mut ManagedJob,
    pub quota: &'m mut Quota,
    pub lookups: &'m mut CacheLookups,
    pub dispatcher: &'m mut Dispatcher,
    pub watermarks: &'m mut Watermarks,
    /// A host that may be running tasks for an earlier manager.
    pub doubted: Option<HostId>,
}

impl Round<'_> {
    /// Makes one pass over the backlog for each class, and dispatches what those choose.
    pub fn place(mut self, cx: &mut Context, offers: &ByClass<Offers>) -> Unmet {
        let mut unmet = Unmet::default();
        self.job.gangs.is_looking &= cx.now < self.job.gangs.rests_until;
        self.review_waiting_gang(cx);
        for class in Class::BOTH {
            if !self.quota.may_use(class) || !self.job.tasks.has_backlog() {
                continue;
            }
            let (plan, reopenings) = (self.job.tasks.plan().clone(), self.job.tasks.reopenings());
            let mut decided = self.pass(cx, &plan, class, &offers[class]);
            self.dispatcher.contention.settle(cx, &self.job.files.catalog, &mut decided.send);
            if class == Class::Regular {
                self.quota.on_pass(cx.now, !decided.misses.is_empty() && !decided.is_short_of_tokens);
            }
            for (want, decision) in &decided.send {
                let (job, task) = (&mut *self.job, want.ready.task);
                // The preflight check of a later task may have found that a producer of this one has to run again.
                if job.tasks.reopenings() == reopenings || job.files.are_inputs_at_hand(cx, &job.tasks, task) {
                    self.dispatcher.dispatch(cx, job, self.quota, want, decision, None);
                } else {
                    job.files.catalog.on_not_fetched(task, decision.best.host);
                    job.tasks.put_back(want.ready);
                    job.out.wake_by(cx.now);
                }
            }
            for (want, gathered) in &decided.gangs {
                let (job, task) = (&mut *self.job, want.ready.task);
                if job.tasks.reopenings() == reopenings || job.files.are_inputs_at_hand(cx, &job.tasks, task) {
                    self.dispatcher.dispatch_gang(cx, job, self.quota, want, gathered);
                } else {
                    gathered.choices.iter().for_each(|choice| job.files.catalog.on_not_fetched(task, choice.host));
                    job.tasks.put_back(want.ready);
                    job.out.wake_by(cx.now);
                }
            }
            self.job.gangs.rests_until = decided.gangs_rest_until.unwrap_or(self.job.gangs.rests_until);
            unmet.unplaced.extend(decided.unplaced);
            (unmet.wanted[class], unmet.lack) = (decided.wanted, unmet.lack.or(decided.lack));
        }
        unmet
    }

    fn pass<'a>(&mut self, cx: &mut Context, plan: &'a Plan, class: Class, offers: &Offers) -> Decided<'a> {
        let job_rank = self.quota.job_rank(cx.now, self.job, class, cx.view);
        let pool_size = LARGEST_POOL.min(self.job.tasks.graph().backlog() + MOST_INTERESTS);
        let (horizon, mut rng) = (cx.view.cpus_up().time_for(job_rank.work), cx.rng.fork());
        cx.view.refresh();
        let mut pass = Pass::new(cx, class, job_rank, offers, pool_size);
        let (mut decided, standing) =
            (Decided::default(), (job_rank, self.job.tasks.graph().overdue_at(cx.view.cpus_up())));
        while decided.held.len() < MOST_HELD
            && let Some(ready) = self.take(cx, &decided.blocked)
        {
            if !self.admits(cx, class, ready, &mut decided) {
                continue;
            }
            let first = self.dispatcher.want(cx.now, self.job, plan, ready, horizon);
            if first.step.is_gang() {
                self.gather(cx, &mut pass, (first, standing), &mut rng, &mut decided);
                continue;
            }
            let is_matched = cx.tuning.regret && cx.tuning.locality == Policy::Weighed;
            let stake = if is_matched { pass.fetch_time(&first) } else { Micros::ZERO };
            let mut group = self.group(cx, plan, first, stake, horizon, &decided.blocked);
            let most_misses = MOST_MISSES.max(group.len() / 8);
            while !decided.blocked.contains(&ready.shape)
                && let Some(want) = group.next(&mut pass, &mut rng)
            {
                if !self.admits(cx, class, want.ready, &mut decided) {
                    break;
                }
                let Some(decision) = pass.consider(&want, &mut rng) else {
                    self.on_unfit(cx, &want, &mut decided);
                    break;
                };
                let best = decision.best;
                if best.is_crowded_out {
                    let Ready { task, step, .. } = want.ready;
                    let look_at = self.job.tasks.turns.on_crowded_out(cx.now, step, task, want.runtime.mean);
                    look_at.into_iter().for_each(|at| self.job.out.wake_by(at));
                }
                let is_wanted = best.is_due() || self.should_reserve(&best, job_rank.overdue, offers, &decided);
                match is_wanted.then(|| self.preflight(cx, &want, best.host)) {
                    None | Some(Checked::Passed) => {}
                    Some(Checked::Paused) => {
                        decided.held.push(want.ready);
                        decided.wanted.push(best.host);
                        continue;
                    }
                    Some(Checked::Withheld) => {
                        let budget = cx.view.report(best.host).map(|(report, _)| report.load.disk.budget);
                        if budget.is_some_and(|budget| want.locality.all.bytes > budget) {
                            decided.unplaced.push(want.ready);
                        }
                        continue;
                    }
                }
                pass.book(&best);
                group.on_booked(best.host);
                if is_wanted {
                    self.job.files.catalog.on_dispatched(want.ready.task, best.host);
                    self.quota.choose(&self.job.tasks, class, want.ready, &mut decided.chosen);
                    pass.job_rank.share = self.quota.share(&self.job.tasks, class, decided.chosen.amount);
                    decided.send.push((want, decision));
                } else {
                    self.hold(cx.now, &want, &decision, most_misses, &mut decided);
                }
            }
            decided.held.extend(group.into_rest().map(|want| want.ready));
        }
        decided.held.sort_unstable_by_key(|ready| (ready.since, ready.task));
        self.job.tasks.put_back_all(std::mem::take(&mut decided.held));
        let share = interest_limit(self.job.tasks.graph().backlog(), decided.first_wait.unwrap_or_default())
            .div_ceil(decided.misses.len().max(1));
        if class == Class::Regular {
            // A pool has the hosts with the longest waits last.
            let worst = |shape: Shape| pass.pool_hosts(shape).iter().rev().take(MOST_MISSES);
            let has_service =
                |&host: &HostId| cx.view.report(host).is_some_and(|it| it.0.timeline.drained_in() >= NEVER);
            let missed = decided.misses.iter().filter(|&(&shape, &count)| count > 0 && worst(shape).any(has_service));
            self.quota.behind_services = missed.map(|(&shape, _)| shape).collect();
        }
        decided.wanted.extend(decided.misses.keys().flat_map(|&shape| pass.pool_hosts(shape).iter().take(share)));
        decided
    }

    /// The best ready task that is to run. One whose past or whose input has moved it to another tier is first queued under that.
    fn take(&mut self, cx: &Context, blocked: &BTreeSet<Shape>) -> Option<Ready> {
        let (mut moved, mut usable) = (0, None);
        while !self.lookups.is_full() {
            if moved == MOST_MOVED {
                self.job.out.wake_by(cx.now + MOVING_PAUSE);
                break;
            }
            let mut ready = self.job.tasks.take(blocked)?;
            let mut tier = self.job.tasks.tier(ready.task).unwrap_or_default();
            match self.job.tasks.plan().checked_size(ready.task) {
                Ok(size) => tier.size = size,
                Err(cause) => {
                    self.job.tasks.fail(cx.now, ready.task, Some(cause));
                    continue;
                }
            }
            if self.job.tasks.plan().spec().is_executor {
                let Some(depth) = self.job.calls.depth_to_run(cx.now, &mut self.job.tasks, ready.task) else {
                    continue;
                };
                tier.depth = depth;
            }
            tier.mem_tier = tier.mem_tier.max(self.predicted_mem_tier(cx, ready, &mut usable));
            let ManagedJob { tasks, files, .. } = &mut *self.job;
            if tier != ready.shape.tier {
                (ready.shape.tier, moved) = (tier, moved + 1);
            } else if self.lookups.begin(tasks, &files.catalog, ready) {
                continue;
            } else {
                return Some(ready);
            }
            tasks.put_back(ready);
        }
        None
    }

    /// The size in its step's `mem` that a task is predicted to need. A prediction must never keep a task from running, so
    /// the size is one that some host has, and that no quota has to allow. `usable` keeps the last step's highest such size.
    fn predicted_mem_tier(&mut self, cx: &Context, ready: Ready, usable: &mut Option<(StepId, MemTier)>) -> MemTier {
        let Ready { task, step: id, .. } = ready;
        let ManagedJob { tasks, files, viewers, .. } = &mut *self.job;
        let step = tasks.plan().step(id);
        if step.mem.len() < 2 || (step.class == Some(Class::Regular) && self.quota.is_rationed()) {
            return MemTier(0);
        }
        let wanted = tasks.estimator().first_mem_tier(id, files.catalog.cached_locality(task).input(), &step.mem);
        if wanted == MemTier(0) {
            return wanted;
        }
        usable.take_if(|(other, _)| *other != id);
        let mut tiers = (1..step.mem.len() as u8).rev().map(MemTier);
        let highest = || {
            (
                id,
                tiers
                    .find(|&tier| cx.view.slots(viewers.needs(step, Tier { mem_tier: tier, ..Tier::default() })) > 0)
                    .unwrap_or_default(),
            )
        };
        wanted.min(usable.get_or_insert_with(highest).1)
    }

    /// False if the task cannot have this class now. Then neither can the others of its shape.
    fn admits(&mut self, cx: &Context, class: Class, ready: Ready, decided: &mut Decided) -> bool {
        if self.quota.may_run_as(&self.job.tasks, class, ready, decided.chosen) {
            return true;
        }
        let step = self.job.tasks.plan().step(ready.step);
        let required = required_class(step, ready.shape.tier);
        if class == Class::Regular && required != Some(Class::Opportunistic) {
            let needs = self.job.viewers.needs(step, ready.shape.tier);
            decided.is_short_of_tokens = true;
            // No tokens are asked for a task that has too few hosts, so it must not wait for them to look for more.
            let has_hosts = cx.view.slots(needs) >= step.host_count().into();
            decided.unplaced.extend((!has_hosts).then_some(ready));
            self.quota.on_short(cx.now, has_hosts);
            decided.lack = decided.lack.or(required.map(|_| Lack::Tokens));
            let look_at = self.job.tasks.turns.on_short_of_tokens(cx.now, ready.step, ready.task);
            look_at.into_iter().for_each(|at| self.job.out.wake_by(at));
        }
        decided.hold_shape(ready);
        false
    }

    /// No host that is up could run the task. It waits for one, unless it has moved up to more memory than any host has.
    fn on_unfit(&mut self, cx: &Context, want: &Want, decided: &mut Decided) {
        if want.ready.shape.tier.mem_tier.0 > 0 && cx.view.largest_disk(want.needs).is_none() {
            let cause =
                format!("out of memory, and no host has the {} that comes next in `mem`", want.needs.amount.mem);
            return self.job.tasks.fail(cx.now, want.ready.task, Some(cause));
        }
        decided.lack = Some(Lack::Host(want.ready.step));
        decided.unplaced.push(want.ready);
        decided.hold_shape(want.ready);
    }

    /// `first`, and the tasks whose rank is behind its by less than the `stake` that a good match could save.
    fn group<'a>(
        &mut self,
        cx: &Context,
        plan: &'a Plan,
        first: Want<'a>,
        stake: Micros,
        horizon: Micros,
        blocked: &BTreeSet<Shape>,
    ) -> MatchGroup<'a> {
        let (shape, least_rank) = (first.ready.shape, self.job.tasks.graph().rank(first.ready.step) - stake);
        let mut wants = vec![first];
        while wants.len() < MOST_HELD.min((stake.0 / FETCH_PER_MATCHED.0) as usize)
            && let Some(ready) = self.take(cx, blocked)
        {
            if ready.shape != shape || self.job.tasks.graph().rank(ready.step) < least_rank {
                self.job.tasks.put_back(ready);
                break;
            }
            wants.push(self.dispatcher.want(cx.now, self.job, plan, ready, horizon));
        }
        MatchGroup::new(wants)
    }

    /// Leaves a task in the backlog, since it would not start any sooner for being sent now.
    fn hold(&mut self, now: Moment, want: &Want, decision: &Decision, most_misses: usize, decided: &mut Decided) {
        let Ready { step, shape, .. } = want.ready;
        decided.held.push(want.ready);
        decided.wanted.push(decision.best.host);
        decided.first_wait.get_or_insert(decision.best.timing.wait);
        // Hosts say when room frees up, but not when a fetch should start or when waiting has stopped paying.
        if decision.room_somewhere || decision.best.fetch > Micros::ZERO {
            self.job.out.wake_by(now + decision.best.slack.max(LEAST_RECHECK));
        }
        if let Some(forgiven) = self.job.health.suspects(now, step).map(|(_, until)| until).min() {
            self.job.out.wake_by(forgiven);
        }
        let missed = decided.misses.entry(shape).or_default();
        if !decision.room_somewhere {
            if *missed == 0 {
                decided.unplaced.push(want.ready);
            }
            *missed += if want.locality.all.files == 0 { most_misses } else { 1 };
        }
        if *missed >= most_misses {
            decided.blocked.insert(shape);
        }
    }

    /// A wide task that does not fit yet is queued all the same if other jobs would otherwise take its room bit by bit.
    /// One such task to a host is enough.
    fn should_reserve(&self, choice: &Choice, overdue: bool, offers: &Offers, decided: &Decided) -> bool {
        choice.is_wide
            && !choice.is_crowded_out
            && choice.is_able
            && choice.timing.wait < NEVER
            && !choice.claimed
            && (overdue || offers.get(&choice.host).is_some_and(|offer| offer.contested))
            && decided.send.iter().all(|(_, decision)| decision.best.host != choice.host)
            && self.job.tasks.attempts().values().all(|it| it.host != choice.host || it.started.is_some())
    }
}
