//! Picks the host with the least wait + transfer + runtime for one task after another.
//!
//! A pass works on its own copy of each host's timeline. Every choice is booked there, even for a task that then stays
//! in the backlog, so the next task sees the queue that is really ahead of it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use apollo_shared::model::estimate::{Estimate, Slowness};
use apollo_shared::model::ids::HostId;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::{Class, JobRank, Share};
use apollo_shared::model::term::{Term, TimeNeeded};
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::model::timeline::{BUSY, Timeline};
use apollo_shared::stored::record::Candidate;
use apollo_shared::stored::spec::{Needs, Step};
use apollo_shared::tuning::Locality as Policy;
use apollo_shared::wire::peer::message::LOOKAHEAD;
use apollo_shared::wire::peer::report::{Blame, Load};
use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::interest::Offers;
use crate::graph::{Ready, Shape};
use crate::manager::context::Context;
use crate::manager::files::{Locality, Portion};

/// A decision scores the holders of its inputs, this host, and hosts from the pool: until this many were as good as
/// they were thought to be, and never more than `MOST_DRAWN`.
const CONFIRMED: usize = 3;
const MOST_DRAWN: usize = 16;
const PREFETCHED: usize = 16;
/// What any fetch costs, and what each file adds.
const FETCH_LATENCY: Micros = Micros(500);
const FILE_LATENCY: Micros = Micros(100);
/// A host may be this far behind with its fetches and still be given more, or as far as one task takes.
const FETCH_BACKLOG: Micros = Micros::from_millis(100);

/// What it is worth waiting to keep a task from a host that fails its step.
pub const SUSPECT_PENALTY: Micros = Micros::from_secs(365 * 86_400);

/// The costs of preempting opportunistic tasks. They are so small that they decide only among hosts that are otherwise equal.
const FREEZING: Micros = Micros(200);
const KILLING: Micros = Micros(400);

/// A task must fit on a temporary host even if it starts this much later than planned, so that the host accepts it.
const DISPATCH_TIME: Micros = Micros::from_secs(1);

/// One task, as placement sees it.
pub struct Want<'a> {
    pub ready: Ready,
    pub step: &'a Step,
    /// What the task asks of a host, apart from its time and the submit directory: see [`Self::host_needs`].
    pub needs: Needs<'a>,
    /// For a task that needs the submit directory, the hosts that see it.
    pub viewers: Option<Arc<[HostId]>>,
    /// The memory that the task is predicted to need. It is reserved where the step declares none, but is never a reason to rule a host out.
    pub learnt_mem: Bytes,
    /// The run time on a usual host.
    pub runtime: Estimate,
    /// How many calls that is for, if the task is the first of a run.
    pub run_length: u32,
    pub time_needed: TimeNeeded,
    /// How much longer the task could take without putting off the job's end.
    pub spare: Micros,
    /// Hosts to keep from, each with how long it is worth waiting for another.
    pub shunned: Vec<(HostId, Micros)>,
    pub locality: Locality,
}

impl Want<'_> {
    pub(super) fn host_needs(&self, start: Moment) -> Needs<'_> {
        Needs { among: self.viewers.as_deref(), time: Some((start, self.time_needed)), ..self.needs }
    }
}

/// One host, scored for one task.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub host: HostId,
    pub class: Class,
    pub need: Resources,
    /// What the task counts for on the host: see [`Resources::squeezed_into`].
    booked: Resources,
    pub timing: Timing,
    pub slowness: Slowness,
    /// The task's total time, less what the job can spare of a slow host's extra, plus any penalty. The least wins.
    pub cost: Micros,
    /// The part of the cost that any task of this shape would have here.
    delay: Micros,
    /// Zero for a host that is near.
    pub round_trip: Micros,
    /// How long until all the task's inputs are there.
    pub fetch: Micros,
    /// As in a dispatch.
    pub contention: Bytes,
    /// How long the dispatch can be put off without delaying the task. Zero means that it should go now.
    pub slack: Micros,
    /// A better-placed job has first claim on the host.
    pub claimed: bool,
    /// Some of the host's room will be free before there is enough for this task.
    pub is_wide: bool,
    /// The task is opportunistic and needs most of the host. Regular tasks leave room there, but too little.
    pub is_crowded_out: bool,
    /// The host has a lease, or the task needs none. And if the host is temporary, the task would not start too late.
    pub is_able: bool,
    /// These three are of the host without the task, and settle ties.
    free_cpus: MilliCpus,
    drained_in: Micros,
    has_wide_work: bool,
}

impl Choice {
    pub fn candidate(&self) -> Candidate {
        Candidate {
            host: self.host,
            timing: self.timing,
            is_avoided: self.delay > self.timing.wait && self.cost > self.timing.total(),
        }
    }

    /// The timing as the host will measure it, from when the dispatch arrives.
    pub fn predicted(&self) -> Timing {
        Timing { wait: self.timing.wait - self.round_trip, ..self.timing }
    }

    pub fn is_due(&self) -> bool {
        self.is_able && !self.claimed && self.slack == Micros::ZERO
    }
}

/// The best of the hosts that hold none of a task's input.
pub struct Elsewhere {
    delay: Micros,
    behind: Micros,
    bandwidth: Bytes,
}

impl Elsewhere {
    pub fn cost(&self, want: &Want) -> Micros {
        self.delay.max(self.behind + fetch_time(want.locality.all, self.bandwidth)) + want.runtime.mean
    }
}

/// How long before a host's timeline has room a task is sent there. A far host's report is half a round trip old, and the
/// dispatch takes the other half. One more round trip bridges the loss of a packet.
fn lead(round_trip: Micros) -> Micros {
    LOOKAHEAD + round_trip * 2
}

pub(super) fn fetch_time(missing: Portion, bandwidth: Bytes) -> Micros {
    match missing.files {
        0 => Micros::ZERO,
        files => {
            FETCH_LATENCY
                + FILE_LATENCY * files
                + Micros::from_secs_f64(missing.bytes.0 as f64 / bandwidth.0.max(1) as f64)
        }
    }
}

pub struct Decision {
    pub best: Choice,
    /// What the task would lose on its second-best host.
    pub regret: Micros,
    /// Some candidate had room at once, though it may not be the best.
    pub room_somewhere: bool,
    pub runners_up: [Option<Candidate>; 2],
}

/// One host, as this pass has left it.
struct HostState<'a> {
    load: &'a Load,
    timeline: Timeline,
    is_replaced: bool,
    capacity: Resources,
    /// How long the host's link is busy, with this pass's fetches and without.
    fetching: Micros,
    fetching_before: Micros,
    has_lease: bool,
    /// The share of a task's run time that a recent blame adds to its cost.
    risk: f64,
    /// How long the host's report is overdue. No room is counted on there until as long again has passed.
    silence: Micros,
    round_trip: Micros,
    sparing: Micros,
    /// The job with the first claim on the host, if that is another.
    claim: Option<JobRank>,
    /// The host has offered its room, but only until this job's share has passed this one.
    rival: Option<Share>,
    /// For regular tasks on a host with opportunistic ones: the room that those leave.
    spare: Option<Resources>,
    /// The CPUs that other programs use.
    outside: MilliCpus,
}

/// The hosts with the least matrix wait for one shape.
struct Pool {
    hosts: Vec<HostId>,
    /// By the delay last seen, then by turn, so that equal hosts are drawn in rotation.
    queue: BinaryHeap<Reverse<(Micros, usize, HostId)>>,
    turns: usize,
}

impl Pool {
    /// Called when a whole draw has found no host with less than this delay. Untried hosts rank lower by the matrix, so they
    /// must not hide a host that had room when it was last tried. If they did, gives them this delay and returns true.
    fn doubt_the_untried(&mut self, delay: Micros) -> bool {
        let count = self.hosts.len();
        let is_untried = |&Reverse((thought, turn, _)): &Reverse<_>| thought == Micros::ZERO && turn < count;
        let had_room = |&Reverse((thought, turn, _)): &Reverse<_>| thought <= LOOKAHEAD && turn > count;
        let hide = delay > LOOKAHEAD && self.queue.peek().is_some_and(is_untried) && self.queue.iter().any(had_room);
        if hide {
            let doubted = |entry @ Reverse((_, turn, host))| {
                if is_untried(&entry) { Reverse((delay, turn, host)) } else { entry }
            };
            self.queue = self.queue.drain().map(doubted).collect();
        }
        hide
    }
}

/// One pass over the backlog for one class, with the hosts as its choices so far have left them.
pub struct Pass<'a, 'cx> {
    cx: &'a Context<'cx>,
    class: Class,
    /// Its share grows as the pass chooses tasks.
    pub job_rank: JobRank,
    offers: &'a Offers,
    pool_size: usize,
    hosts: FxHashMap<HostId, Box<HostState<'a>>>,
    pools: FxHashMap<Shape, Pool>,
}

impl<'a, 'cx> Pass<'a, 'cx> {
    /// The view must have been refreshed.
    pub fn new(cx: &'a Context<'cx>, class: Class, job_rank: JobRank, offers: &'a Offers, pool_size: usize) -> Self {
        Self { cx, class, job_rank, offers, pool_size, hosts: FxHashMap::default(), pools: FxHashMap::default() }
    }

    /// The earliest start that a temporary host is asked for, by the cluster's clock.
    fn earliest_start(&self) -> Moment {
        self.cx.skew.to_cluster(self.cx.now) + DISPATCH_TIME
    }

    /// `None` if no host that is up could ever run the task.
    pub fn consider(&mut self, want: &Want, rng: &mut Rng) -> Option<Decision> {
        let mut choices = self.draw(want, rng);
        let is_local = self.cx.tuning.locality != Policy::Ignored;
        for host in want.locality.best_holders().filter(|_| is_local).chain([self.cx.here]) {
            if choices.iter().all(|choice| choice.host != host) {
                choices.extend(self.score(host, want));
            }
        }
        let is_held =
            |host| want.shunned.iter().any(|&(shunned, penalty)| shunned == host && penalty >= SUSPECT_PENALTY);
        let has_room = |choice: &Choice| choice.timing.wait <= lead(choice.round_trip);
        let is_open = |host| !is_held(host) && self.cx.view.sparing(host) == Micros::ZERO;
        let room_somewhere = choices.iter().any(|choice| has_room(choice) && is_open(choice.host));
        if self.cx.tuning.locality == Policy::Always {
            let missing = |choice: &Choice| want.locality.missing_on(choice.host).bytes;
            let least = choices.iter().map(missing).min();
            choices.retain(|choice| Some(missing(choice)) == least);
        }
        // Among equals: the faster host, the one that fetches less, the emptier, and this one, which needs no round trip.
        // But where there is wide work, first the host that will be busy for as long anyway, so that others empty.
        let packs = choices.iter().any(|choice| choice.has_wide_work);
        let mut ranked = Vec::from_iter(&choices);
        ranked.sort_by_key(|choice| {
            let outlasts = packs.then(|| choice.timing.total() - choice.drained_in);
            let fetch = if is_local { choice.fetch } else { Micros::ZERO };
            (choice.cost, choice.slowness, fetch, outlasts, Reverse(choice.free_cpus), choice.host != self.cx.here)
        });
        let best = **ranked.first()?;
        Some(Decision {
            best,
            regret: ranked.get(1).map_or(Micros::MAX, |second| second.cost - best.cost),
            room_somewhere,
            runners_up: [1, 2].map(|place| ranked.get(place).map(|choice| choice.candidate())),
        })
    }

    pub fn book(&mut self, choice: &Choice) {
        if let Some(state) = self.hosts.get_mut(&choice.host) {
            let Timing { wait, transfer, runtime } = choice.timing;
            state.timeline.book(choice.booked.packed(), wait + transfer, runtime);
            state.fetching = state.fetching.max(choice.fetch);
            state.spare = state.spare.map(|spare| spare - choice.need);
        }
    }

    /// Up to `count` hosts that suit, the least matrix wait first.
    pub(super) fn suitable(&self, want: &Want, count: usize, rng: &mut Rng) -> Vec<HostId> {
        self.cx.view.best(self.cx.now, self.class, want.host_needs(self.earliest_start()), count, rng)
    }

    /// From now on the pass takes this for the host's reported timeline.
    pub(super) fn replace_timeline(&mut self, host: HostId, timeline: &Timeline) {
        if self.hosts.get(&host).is_none_or(|state| !state.is_replaced)
            && let Some(timeline) = self.cx.view.outlook(self.cx.now, host, self.class, Some(timeline))
            && let Some(state) = self.host_state(host)
        {
            self.hosts.insert(host, Box::new(HostState { timeline, is_replaced: true, ..state }));
        }
    }

    /// Scores the pool's best hosts.
    fn draw(&mut self, want: &Want, rng: &mut Rng) -> Vec<Choice> {
        let mut pool = self
            .pools
            .remove(&want.ready.shape)
            .unwrap_or_else(|| self.pool(want.host_needs(self.earliest_start()), rng));
        let (mut choices, mut confirmed) = (Vec::with_capacity(2 * CONFIRMED), 0);
        while confirmed < CONFIRMED
            && choices.len() < MOST_DRAWN
            && let Some(Reverse((thought, turn, host))) = pool.queue.pop()
        {
            if turn.is_multiple_of(PREFETCHED) && turn < pool.hosts.len() {
                self.cx.view.prefetch(&pool.hosts[turn..pool.hosts.len().min(turn + PREFETCHED)]);
            }
            if let Some(choice) = self.score(host, want) {
                confirmed += usize::from(choice.delay <= thought);
                choices.push(choice);
            }
        }
        for choice in &choices {
            pool.turns += 1;
            pool.queue.push(Reverse((choice.delay, pool.turns, choice.host)));
        }
        let least = choices.iter().map(|choice| choice.delay).min().filter(|_| choices.len() == MOST_DRAWN);
        let has_better = least.is_some_and(|least| pool.doubt_the_untried(least));
        self.pools.insert(want.ready.shape, pool);
        if has_better { self.draw(want, rng) } else { choices }
    }

    pub fn cost(&mut self, host: HostId, want: &Want) -> Micros {
        self.score(host, want).map_or(Micros::MAX, |choice| choice.cost)
    }

    pub fn elsewhere(&mut self, want: &Want, rng: &mut Rng) -> Option<Elsewhere> {
        let drawn = self.draw(want, rng);
        let behind = |choice: &Choice| self.hosts[&choice.host].fetching_before;
        let best = *drawn.iter().min_by_key(|choice| choice.delay.max(behind(choice)))?;
        Some(Elsewhere { delay: best.delay, behind: behind(&best), bandwidth: self.hosts[&best.host].load.bandwidth })
    }

    /// About how long all of the task's input takes to move.
    pub fn fetch_time(&self, want: &Want) -> Micros {
        let here = self.cx.view.report(self.cx.here);
        here.map_or(Micros::ZERO, |(report, _)| fetch_time(want.locality.all, report.load.bandwidth))
    }

    /// The hosts that were considered for a shape, the best first.
    pub fn pool_hosts(&self, shape: Shape) -> &[HostId] {
        self.pools.get(&shape).map_or(&[], |pool| &pool.hosts)
    }

    fn pool(&self, needs: Needs, rng: &mut Rng) -> Pool {
        let mut hosts: Vec<_> =
            self.offers.keys().copied().filter(|&host| self.cx.view.fit(host, needs).is_some()).collect();
        let best = self.cx.view.best(self.cx.now, self.class, needs, self.pool_size, rng);
        hosts.extend(best.into_iter().filter(|host| !self.offers.contains_key(host)));
        let queue = hosts.iter().enumerate().map(|(turn, &host)| Reverse((Micros::ZERO, turn, host))).collect();
        Pool { turns: hosts.len(), hosts, queue }
    }

    pub(super) fn score(&mut self, host: HostId, want: &Want) -> Option<Choice> {
        let earliest_start = self.earliest_start();
        let mut need = self.cx.view.fit(host, want.host_needs(earliest_start))?;
        let state = match self.hosts.get(&host) {
            Some(known) => known,
            None => {
                let new = Box::new(self.host_state(host)?);
                &*self.hosts.entry(host).or_insert(new)
            }
        };
        need.cpus = need.cpus.max(state.load.least_cpus);
        if want.step.mem.is_empty() && !want.step.takes_all.mem {
            // An opportunistic task uses some, and must not start on a host that has none. But a guess must not keep it
            // from every host either, and other programs may never leave all of one.
            need.mem = match self.class {
                Class::Regular => want.learnt_mem.min(state.capacity.mem),
                Class::Opportunistic => want.learnt_mem.max(Bytes::mib(1)).min(Bytes(state.capacity.mem.0 / 2)),
            };
        }
        let asked = need;
        if self.class == Class::Opportunistic {
            need = need.squeezed_into(state.capacity - state.load.outside);
        }
        let beside_regular = state.capacity - state.load.used.regular;
        let is_most_of_host = || need.dominant_share(state.capacity) > 0.5 && beside_regular.cpus > MilliCpus(0);
        let claimed_for = match state.claim.filter(|claim| *claim < self.job_rank) {
            Some(claim) => Some(self.cx.view.cpus_up().time_for(claim.work).max(LOOKAHEAD * 2)),
            None => state.rival.filter(|&rival| rival < self.job_rank.share).map(|_| LOOKAHEAD * 2),
        };
        let missing = want.locality.missing_on(host);
        // What else the source is sending counts in the prediction, and not in the choice. Counted here, it made data-heavy
        // jobs 4% slower in the simulator.
        let own_fetch = fetch_time(missing, state.load.bandwidth);
        let behind = if missing.files > 0 || missing.in_transit { state.fetching } else { Micros::ZERO };
        let fetch = behind + own_fetch;

        let is_able = state.has_lease || !want.step.is_exclusive();
        let largest = state.load.largest[self.class];
        let is_scattered = !largest.covers(need.named) && state.timeline.free_now().named.covers(need.named);
        let gathered = state.timeline.first_change().filter(|_| is_scattered).map(|change| change.max(LOOKAHEAD * 2));
        let not_before =
            claimed_for.max(gathered).unwrap_or_default() + state.silence + if is_able { Micros::ZERO } else { BUSY };
        // A replica does not end any sooner on a fast host.
        let is_replica = want.step.service.is_some();
        let runtime = if is_replica { want.runtime.mean } else { want.runtime.on(state.load.slowness).mean };
        let wait = state.timeline.earliest(need, not_before, runtime)?;
        let start = if fetch > wait { state.timeline.earliest(need, fetch, runtime)? } else { wait };
        let is_in_time = |term: Term| term.fits(earliest_start + start, want.time_needed);
        let is_able = is_able && state.load.term.is_none_or(is_in_time);
        let link_slack =
            if missing.files > 0 { behind - FETCH_BACKLOG.max(own_fetch).max(runtime) } else { Micros::ZERO };

        // While the job has other work for longer than this, a slow host's help is better than none.
        let crowding = (state.outside + need.cpus - state.timeline.free_now().cpus).min(state.outside);
        let extra =
            runtime.times(1.0 + state.risk + crowding.as_f64() / state.capacity.cpus.as_f64()) - want.runtime.mean;
        let extra = if is_replica { Micros::ZERO } else { extra };
        let displacing = match state.spare {
            Some(spare) if !spare.covers(Resources { cpus: MilliCpus(0), ..need }) => KILLING,
            Some(spare) if spare.cpus < need.cpus => FREEZING,
            _ => Micros::ZERO,
        };
        let penalties = want.shunned.iter().filter(|(shunned, _)| *shunned == host).map(|&(_, penalty)| penalty);
        let too_small = (want.locality.all.bytes > state.load.disk.budget).then_some(SUSPECT_PENALTY * 2);
        // A far host's wait is a round trip shorter by the time that the task is there, and its result is that much later.
        let (round_trip, lead) = (state.round_trip, lead(state.round_trip));
        let handicap = (extra + if is_replica { Micros::ZERO } else { round_trip } - want.spare)
            + displacing
            + state.sparing
            + penalties.chain(too_small).max().unwrap_or_default();
        // Fetches that this pass has booked are left out of the cost. Counted, they would scatter a group of tasks away from its
        // data, and their sources, which are as likely to be the narrow link, would only have more to send.
        let counted_start = if self.cx.tuning.locality == Policy::Ignored {
            wait
        } else {
            start - (start - wait).min(behind - state.fetching_before)
        };
        Some(Choice {
            host,
            class: self.class,
            need: asked,
            booked: need,
            timing: Timing { wait, transfer: start - wait, runtime },
            slowness: state.load.slowness,
            cost: (counted_start - round_trip.min(wait)) + runtime.min(want.runtime.mean) + handicap,
            delay: (wait - round_trip) + handicap,
            round_trip,
            fetch,
            contention: Bytes::ZERO,
            slack: (wait - own_fetch - lead).max(link_slack),
            claimed: claimed_for.is_some(),
            is_able,
            free_cpus: state.timeline.free_now().cpus,
            drained_in: state.timeline.drained_in(),
            has_wide_work: state.load.has_wide_work,
            is_crowded_out: self.class == Class::Opportunistic
                && is_most_of_host()
                && wait > LOOKAHEAD
                && !beside_regular.covers(need),
            is_wide: wait > lead
                && !state.timeline.free_now().covers(need)
                && state.timeline.has_room_within(wait - lead),
        })
    }

    fn host_state(&self, host: HostId) -> Option<HostState<'a>> {
        let (now, view, offer) = (self.cx.now, &*self.cx.view, self.offers.get(&host));
        let mut timeline = view.outlook(now, host, self.class, offer.and_then(|offer| offer.timeline.as_ref()))?;
        let (report, record) = (view.report(host)?.0, view.record(host)?);
        let (load, fetching) = (&report.load, view.fetching(now, host));
        let mut claim = report.claim(self.class).filter(|claim| claim.job != self.job_rank.job);
        let displaces = self.class == Class::Regular && load.used.opportunistic != Resources::NONE;
        let spare = displaces.then(|| view.outlook(now, host, Class::Opportunistic, None)).flatten();
        if let Some(offer) = offer {
            timeline.widen(offer.held);
            claim = None;
        }
        Some(HostState {
            load,
            timeline,
            is_replaced: false,
            capacity: record.profile.capacity,
            fetching,
            fetching_before: fetching,
            has_lease: load.lease_generation == Some(record.lease_generation),
            risk: load.blame.map_or(0.0, |blame| blame.left.min(Blame::LASTS).secs_f64() / Blame::LASTS.secs_f64()),
            silence: view.silence(now, host),
            round_trip: view.round_trip(host),
            sparing: view.sparing(host),
            claim,
            rival: offer.and_then(|offer| offer.rival),
            spare: spare.map(|timeline| timeline.free_now()),
            outside: if self.class == Class::Regular { load.outside.cpus } else { MilliCpus(0) },
        })
    }
}
