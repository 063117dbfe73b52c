//! Which ready tasks go to a host now, and where the rest leave their interest.
//!
//! Host queues stay short: a task is sent only when sending it later would delay it. The backlog stays here, where it
//! can still go anywhere and in any order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_shared::codec::{MAX_PAYLOAD, encoded_size};
use apollo_shared::ids::{AttemptId, HostId, TaskId};
use apollo_shared::message::{Dispatch, Offer, Standing, ToHost};
use apollo_shared::record::Ending;
use apollo_shared::time::{Micros, Timing};

use super::backlog::{Ready, Shape};
use super::catalog::Locality;
use super::placement::{Decision, Pass, Want};
use super::{Context, Live, Manager};

/// How deep into the backlog a pass looks for a task that suits room which better tasks passed up.
const MOST_HELD: usize = 256;
/// With no room anywhere, how many tasks of a shape are looked at for a fetch that could start early.
const MOST_MISSES: usize = 8;
const MOST_INTERESTS: usize = 64;
const LARGEST_POOL: usize = 1_024;
/// Scheduling noise alone should not bounce a task.
const LEAST_TOLERANCE: Micros = Micros::from_millis(25);
const MOST_TOLERANCE: Micros = Micros::from_secs(1);
const LEAST_RECHECK: Micros = Micros::from_millis(20);
/// Finding where more inputs than this are costs too much to repeat in every pass.
const MANY_INPUTS: u64 = 64;

/// What a pass decided.
#[derive(Default)]
struct Outcome {
    send: Vec<(Ready, Decision)>,
    /// Where the tasks that stay would like to run, the most important first.
    wanted: Vec<HostId>,
}

impl Manager {
    pub(super) fn place(&mut self, cx: &mut Context) {
        let offers = std::mem::take(&mut self.offers);
        self.recheck = None;
        let can_place = self.stop.is_none() && !self.journal.is_full() && self.backlog.len() > 0;
        let Outcome { send, wanted } = if can_place { self.pass(cx, &offers) } else { Outcome::default() };
        for (ready, decision) in send {
            self.dispatch(cx, ready, &decision);
        }
        self.declare_interest(cx, &offers, wanted);
    }

    pub fn standing(&self) -> Standing {
        Standing { priority: self.plan.spec().priority, work: self.estimator.work(), job: self.job }
    }

    fn pass(&mut self, cx: &mut Context, offers: &BTreeMap<HostId, Offer>) -> Outcome {
        let (plan, pool_size) = (self.plan.clone(), LARGEST_POOL.min(self.backlog.len() + 8));
        let mut pass = Pass::new(cx.now, cx.here, cx.view, self.standing(), offers, pool_size);
        let (mut outcome, mut held) = (Outcome::default(), Vec::new());
        let (mut blocked, mut misses) = (BTreeSet::new(), BTreeMap::<Shape, usize>::new());
        while held.len() < MOST_HELD
            && let Some(ready) = self.backlog.take(&blocked)
        {
            if self.dag.is_settled(ready.task) || !plan.contains(ready.task) {
                self.backlog.retire(ready.step);
                continue;
            }
            let locality = self.locality(ready.task);
            let want = Want {
                shape: ready.shape,
                step: plan.step(ready.step),
                learnt_mem: self.estimator.peak_mem(ready.step),
                runtime: self.estimator.runtime(ready.step),
                locality: &locality,
            };
            let Some(decision) = pass.decide(&want, cx.rng) else {
                blocked.insert(ready.shape);
                held.push(ready);
                continue;
            };
            let best = decision.best;
            if !best.claimed && (best.slack == Micros::ZERO || self.should_reserve(best.host, offers, &outcome)) {
                self.catalog.on_dispatched(&plan.input_files(ready.task), best.host);
                outcome.send.push((ready, decision));
                continue;
            }

            held.push(ready);
            outcome.wanted.push(best.host);
            // Hosts say when room frees up, but not when a fetch should start or when waiting has stopped paying.
            if decision.room_somewhere || best.fetch > Micros::ZERO {
                let recheck = cx.now + best.slack.max(LEAST_RECHECK);
                self.recheck = Some(self.recheck.map_or(recheck, |earlier| earlier.min(recheck)));
            }
            let missed = misses.entry(ready.shape).or_default();
            if !decision.room_somewhere {
                *missed += if locality.files() == 0 { MOST_MISSES } else { 1 };
            }
            if *missed >= MOST_MISSES {
                blocked.insert(ready.shape);
            }
        }
        held.into_iter().rev().for_each(|ready| self.backlog.put_back(ready));
        let share = self.interest_limit().div_ceil(misses.len().max(1));
        outcome.wanted.extend(misses.keys().flat_map(|&shape| pass.pool_hosts(shape).iter().take(share)));
        outcome
    }

    /// A task that does not fit the room on offer is queued there all the same if other jobs would otherwise take that
    /// room bit by bit. One such task to a host is enough.
    fn should_reserve(&self, host: HostId, offers: &BTreeMap<HostId, Offer>, outcome: &Outcome) -> bool {
        offers.get(&host).is_some_and(|offer| offer.contested)
            && outcome.send.iter().all(|(_, decision)| decision.best.host != host)
            && self.live.values().all(|live| live.host != host || live.started)
    }

    fn locality(&mut self, task: TaskId) -> Locality {
        if let Some(known) = self.localities.get(&task) {
            return known.clone();
        }
        let locality = self.catalog.locality(&self.plan.input_files(task));
        if locality.files() > MANY_INPUTS {
            self.localities.insert(task, locality.clone());
        }
        locality
    }

    fn dispatch(&mut self, cx: &mut Context, ready: Ready, decision: &Decision) {
        let (Ready { task, step, .. }, choice) = (ready, decision.best);
        let Timing { wait, transfer, runtime } = choice.timing;
        self.localities.remove(&task);
        self.serial += 1;
        let attempt = AttemptId { job: self.job, epoch: self.epoch, serial: self.serial };
        let number = self.journal.get(task).map_or(0, |record| record.attempts.len() as u32) + 1;
        let find = |file| self.catalog.input(file, self.plan.file_path(file), choice.host);
        // The longer the second-best host would take, the less a bounce can gain.
        let tolerance =
            (runtime / 4).clamp(LEAST_TOLERANCE, MOST_TOLERANCE) + decision.regret.min(runtime + choice.fetch);
        let successors = self.plan.downstream_of(step).iter().map(|&next| self.backlog.path(next));
        let dispatch = Dispatch {
            attempt,
            standing: self.standing(),
            path: self.backlog.path(step),
            need: choice.need,
            fetch: choice.fetch,
            runtime,
            patience: wait + transfer + tolerance,
            successor_path: successors.max(),
            work: self.plan.work(self.key, task, number, find),
        };
        let live = Live { ready, host: choice.host, dispatched: cx.now, predicted: choice.timing, started: false };
        self.live.insert(attempt, live);
        if encoded_size(&dispatch) > MAX_PAYLOAD {
            let reason = format!("its script and paths are over the limit of {} MiB for a task", MAX_PAYLOAD >> 20);
            return self.on_finished(cx.now, attempt, Timing::default(), Ending::Broken(reason).into());
        }
        self.hosts_used.insert(choice.host);
        cx.view.book(choice.host, choice.need, choice.fetch, runtime);
        self.send(cx, choice.host, ToHost::Dispatch(Arc::new(dispatch)));
    }

    fn interest_limit(&self) -> usize {
        MOST_INTERESTS.min(2 + 2 * self.backlog.len())
    }

    /// Answers every offer, and moves the job's interest to the `wanted` hosts with as few messages as it can.
    fn declare_interest(&mut self, cx: &mut Context, offers: &BTreeMap<HostId, Offer>, wanted: Vec<HostId>) {
        let mut keep = BTreeSet::new();
        let still_useful =
            self.interests.iter().copied().filter(|host| !wanted.is_empty() && !offers.contains_key(host));
        for host in wanted.iter().copied().chain(still_useful) {
            if keep.len() < self.interest_limit() {
                keep.insert(host);
            }
        }
        let before = std::mem::replace(&mut self.interests, keep);
        let changed = before.symmetric_difference(&self.interests).filter(|host| !offers.contains_key(host));
        for &host in changed.chain(offers.keys()) {
            let standing = self.interests.contains(&host).then(|| self.standing());
            self.send(cx, host, ToHost::Interest { standing, turn: offers.get(&host).map(|offer| offer.turn) });
        }
    }
}
