//! Picks the host with the least wait + transfer + runtime for one task after another.
//!
//! A pass works on its own copy of each host's timeline. Every choice is booked there, even for a task that then stays
//! in the backlog, so the next task sees the queue that is really ahead of it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use apollo_shared::ids::HostId;
use apollo_shared::message::{LOOKAHEAD, Offer, Standing};
use apollo_shared::resources::{Bytes, Resources};
use apollo_shared::spec::Step;
use apollo_shared::time::{Micros, Moment, Timing};
use apollo_shared::timeline::Timeline;
use apollo_shared::view::ClusterView;
use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::backlog::Shape;
use super::catalog::Locality;

/// A decision scores the holders of its inputs, this host, and hosts from the pool: until this many were as good as
/// they were thought to be, and never more than `MOST_DRAWN`.
const CONFIRMED: usize = 3;
const MOST_DRAWN: usize = 16;
/// What any fetch costs, and what each file adds.
const FETCH_LATENCY: Micros = Micros(500);
const FILE_LATENCY: Micros = Micros(100);
/// A host may be this far behind with its fetches and still be given more.
const FETCH_BACKLOG: Micros = Micros::from_millis(100);

/// One task, as placement sees it.
pub(super) struct Want<'a> {
    pub shape: Shape,
    pub step: &'a Step,
    /// Reserved where the step declares no memory, but never a reason to rule a host out.
    pub learnt_mem: Bytes,
    pub runtime: Micros,
    pub locality: &'a Locality,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub host: HostId,
    pub need: Resources,
    pub timing: Timing,
    /// Until all its inputs are there.
    pub fetch: Micros,
    /// How long the dispatch can be put off without delaying the task. Zero means that it should go now.
    pub slack: Micros,
    /// A better-placed job has first claim on the host.
    pub claimed: bool,
}

pub(super) struct Decision {
    pub best: Choice,
    /// What the task would lose on its second-best host.
    pub regret: Micros,
    /// Some candidate had room at once, though it may not be the best.
    pub room_somewhere: bool,
}

/// One host, as this pass has left it.
struct Outlook {
    timeline: Timeline,
    capacity: Resources,
    fetching: Micros,
    bandwidth: Bytes,
    /// How long a better-placed job will keep the host to itself.
    claimed_for: Option<Micros>,
}

/// The hosts with the least matrix wait for one shape.
struct Pool {
    hosts: Vec<HostId>,
    /// By the wait last seen, then by turn, so that equal hosts are drawn in rotation.
    queue: BinaryHeap<Reverse<(Micros, usize, HostId)>>,
    turns: usize,
}

pub(super) struct Pass<'a> {
    now: Moment,
    here: HostId,
    view: &'a dyn ClusterView,
    standing: Standing,
    offers: &'a BTreeMap<HostId, Offer>,
    pool_size: usize,
    outlooks: FxHashMap<HostId, Outlook>,
    pools: FxHashMap<Shape, Pool>,
}

impl<'a> Pass<'a> {
    pub fn new(
        now: Moment,
        here: HostId,
        view: &'a dyn ClusterView,
        standing: Standing,
        offers: &'a BTreeMap<HostId, Offer>,
        pool_size: usize,
    ) -> Self {
        Self {
            now,
            here,
            view,
            standing,
            offers,
            pool_size,
            outlooks: FxHashMap::default(),
            pools: FxHashMap::default(),
        }
    }

    /// Chooses a host and books the task there. `None` if no host that is up could ever run it.
    pub fn decide(&mut self, want: &Want, rng: &mut Rng) -> Option<Decision> {
        let mut pool = self.pools.remove(&want.shape).unwrap_or_else(|| self.pool(want.step, rng));
        let (mut choices, mut confirmed) = (Vec::new(), 0);
        while confirmed < CONFIRMED
            && choices.len() < MOST_DRAWN
            && let Some(Reverse((thought, _, host))) = pool.queue.pop()
        {
            if let Some(choice) = self.score(host, want) {
                confirmed += usize::from(choice.timing.wait <= thought);
                choices.push(choice);
            }
        }
        for choice in &choices {
            pool.turns += 1;
            pool.queue.push(Reverse((choice.timing.wait, pool.turns, choice.host)));
        }
        self.pools.insert(want.shape, pool);
        for host in want.locality.best_holders().chain([self.here]) {
            if choices.iter().all(|choice| choice.host != host) {
                choices.extend(self.score(host, want));
            }
        }

        // Among equals: the emptier host, and then this one, which needs no round trip.
        choices.sort_by_key(|choice| {
            let free = self.outlooks[&choice.host].timeline.free_now().cpus;
            (choice.timing.total(), Reverse(free), choice.host != self.here)
        });
        let best = *choices.first()?;
        let outlook = self.outlooks.get_mut(&best.host)?;
        outlook.timeline.book(best.need, best.timing.wait + best.timing.transfer, best.timing.runtime);
        outlook.fetching = outlook.fetching.max(best.fetch);
        Some(Decision {
            best,
            regret: choices.get(1).map_or(Micros::MAX, |second| second.timing.total() - best.timing.total()),
            room_somewhere: choices.iter().any(|choice| choice.timing.wait <= LOOKAHEAD),
        })
    }

    /// The hosts that were considered for a shape, the best first.
    pub fn pool_hosts(&self, shape: Shape) -> &[HostId] {
        self.pools.get(&shape).map_or(&[], |pool| &pool.hosts)
    }

    fn pool(&self, step: &Step, rng: &mut Rng) -> Pool {
        let need = step.declared_need();
        let mut hosts: Vec<_> =
            self.offers.keys().copied().filter(|&host| self.view.suits(host, need, &step.on)).collect();
        let best = self.view.best(self.now, need, &step.on, self.pool_size, rng);
        hosts.extend(best.into_iter().filter(|host| !self.offers.contains_key(host)));
        let queue = hosts.iter().enumerate().map(|(turn, &host)| Reverse((Micros::ZERO, turn, host))).collect();
        Pool { turns: hosts.len(), hosts, queue }
    }

    fn score(&mut self, host: HostId, want: &Want) -> Option<Choice> {
        if !self.view.suits(host, want.step.declared_need(), &want.step.on) {
            return None;
        }
        if !self.outlooks.contains_key(&host) {
            self.outlooks.insert(host, self.outlook(host)?);
        }
        let outlook = &self.outlooks[&host];
        let need =
            Resources { cpus: want.step.cpus, mem: want.step.mem.unwrap_or(want.learnt_mem.min(outlook.capacity.mem)) };
        let missing = want.locality.missing_on(host);
        let own_fetch = match missing.files {
            0 => Micros::ZERO,
            files => {
                let moving = Micros::from_secs_f64(missing.bytes.0 as f64 / outlook.bandwidth.0.max(1) as f64);
                FETCH_LATENCY + FILE_LATENCY * files + moving
            }
        };
        let behind = if missing.files > 0 || missing.in_transit { outlook.fetching } else { Micros::ZERO };
        let fetch = behind + own_fetch;

        let not_before = outlook.claimed_for.unwrap_or_default();
        let wait = outlook.timeline.earliest(need, not_before, want.runtime)?;
        let start = if fetch > wait { outlook.timeline.earliest(need, fetch, want.runtime)? } else { wait };
        let link_slack = if missing.files > 0 { behind - FETCH_BACKLOG.max(own_fetch) } else { Micros::ZERO };
        Some(Choice {
            host,
            need,
            timing: Timing { wait, transfer: start - wait, runtime: want.runtime },
            fetch,
            slack: (wait - own_fetch - LOOKAHEAD).max(link_slack),
            claimed: outlook.claimed_for.is_some(),
        })
    }

    fn outlook(&self, host: HostId) -> Option<Outlook> {
        let mut timeline = self.view.outlook(self.now, host)?;
        let report = self.view.report(host)?.0;
        let mut claim = report.claim.filter(|claim| claim.job != self.standing.job && *claim < self.standing);
        if let Some(offer) = self.offers.get(&host) {
            timeline.widen(offer.held);
            claim = None;
        }
        Some(Outlook {
            timeline,
            capacity: self.view.record(host)?.profile.capacity,
            fetching: self.view.fetching(self.now, host),
            bandwidth: report.load.bandwidth,
            claimed_for: claim.map(|claim| self.view.cpus_up().time_for(claim.work).max(LOOKAHEAD * 2)),
        })
    }
}
