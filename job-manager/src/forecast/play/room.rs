//! What a play has in use of hosts, quotas and links, and where another cohort fits.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;

use super::{Cohort, times};
use crate::forecast::model::{Kind, Lane, Model};

#[derive(Clone, Default)]
struct BinUse {
    used: Resources,
    cohorts: Vec<usize>,
    /// A task waits here for room that it will have at this time, when this much will be left beside it.
    reservation: Option<(Micros, Resources)>,
    link_free_at: Micros,
}

/// A cohort that is about to start.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub node: usize,
    pub now: Micros,
    /// Since when its slice has been ready.
    pub ready_at: Micros,
    /// Of one task on a usual host.
    pub runtime: Micros,
    /// How many tasks it runs in all, and in how many waves.
    pub tasks: u32,
    pub waves: u32,
}

pub(super) struct Room {
    bins: Vec<BinUse>,
    /// How many tasks run in each place.
    places: Vec<u32>,
    groups: Vec<Resources>,
    /// The tokens that are spent of each quota.
    buckets: Vec<Resources>,
    /// When the hosts that hold each job's submitted files will have sent all that was asked of them.
    source_free_at: Vec<Micros>,
    /// How many bins have no CPU left.
    full_bins: usize,
    /// The positions of the opportunistic cohorts that run.
    pub opportunists: BTreeSet<usize>,
}

impl Room {
    pub fn new(model: &Model) -> Self {
        Self {
            bins: vec![BinUse::default(); model.bins.len()],
            places: vec![0; model.places.len()],
            groups: vec![Resources::NONE; model.groups.len()],
            buckets: vec![Resources::NONE; model.buckets.len()],
            source_free_at: vec![Micros::ZERO; model.jobs.len()],
            full_bins: 0,
            opportunists: BTreeSet::new(),
        }
    }

    pub fn used_by(&self, group: usize) -> Resources {
        self.groups[group]
    }

    /// How many more of a lane's tasks could be regular.
    pub fn tokens(&self, model: &Model, lane: usize) -> u32 {
        let Lane { group, kind } = model.lanes[lane];
        let (kind, bucket) = (&model.kinds[kind], model.groups[group].bucket);
        match kind.class {
            Some(Class::Opportunistic) => 0,
            _ if model.buckets[bucket] == Resources::UNLIMITED => u32::MAX,
            _ => (model.buckets[bucket] - self.buckets[bucket]).slots(kind.declared).min(u32::MAX.into()) as u32,
        }
    }

    /// Makes an opportunistic cohort regular, if its quota has the tokens for that.
    pub fn upgrade(&mut self, model: &Model, position: usize, cohort: &mut Cohort) -> bool {
        let lane = model.queues[model.nodes[cohort.node].queue];
        cohort.is_regular = self.tokens(model, lane) >= cohort.count;
        if cohort.is_regular {
            let Lane { group, kind } = model.lanes[lane];
            self.buckets[model.groups[group].bucket] += times(model.kinds[kind].declared, cohort);
            self.opportunists.remove(&position);
        }
        cohort.is_regular
    }

    fn free(&self, model: &Model, bin: usize) -> Resources {
        model.bins[bin].capacity - self.bins[bin].used
    }

    pub fn has_free_cpus(&self) -> bool {
        self.full_bins < self.bins.len()
    }

    pub fn may_have_room(&self) -> bool {
        self.has_free_cpus() || !self.opportunists.is_empty()
    }

    pub fn drop_reservations(&mut self) {
        self.bins.iter_mut().for_each(|bin| bin.reservation = None);
    }

    pub fn take(&mut self, model: &Model, position: usize, cohort: &Cohort) {
        self.count(model, cohort, true);
        self.opportunists.extend((!cohort.is_regular).then_some(position));
        if let Some(place) = cohort.place.map(|place| &model.places[place]) {
            let bin = &mut self.bins[place.bin];
            bin.cohorts.push(position);
            if let Some((_, left)) = bin.reservation.as_mut().filter(|(at, _)| cohort.end > *at) {
                *left -= times(place.need, cohort);
            }
        }
    }

    pub fn give_back(&mut self, model: &Model, position: usize, cohort: &Cohort) {
        self.count(model, cohort, false);
        self.opportunists.remove(&position);
        if let Some(cohorts) = cohort.place.map(|place| &mut self.bins[model.places[place].bin].cohorts)
            && let Some(index) = cohorts.iter().position(|&other| other == position)
        {
            cohorts.swap_remove(index);
        }
    }

    /// Adds a cohort to the sums, or with `is_in` false takes it out.
    fn count(&mut self, model: &Model, cohort: &Cohort, is_in: bool) {
        let apply = |sum: &mut Resources, need: Resources| match is_in {
            true => *sum += times(need, cohort),
            false => *sum -= times(need, cohort),
        };
        let node = &model.nodes[cohort.node];
        let (kind, group) = (model.kind_of(node.queue), model.jobs[node.job].group);
        apply(&mut self.groups[group], kind.declared);
        if cohort.is_regular {
            apply(&mut self.buckets[model.groups[group].bucket], kind.declared);
        }
        if let Some(place) = cohort.place {
            let (bin, tasks) = (model.places[place].bin, &mut self.places[place]);
            *tasks = if is_in { tasks.saturating_add(cohort.count) } else { tasks.saturating_sub(cohort.count) };
            let is_full = |bins: &[BinUse]| usize::from(bins[bin].used.cpus >= model.bins[bin].capacity.cpus);
            self.full_bins -= is_full(&self.bins);
            apply(&mut self.bins[bin].used, model.places[place].need);
            self.full_bins += is_full(&self.bins);
        }
    }

    /// The place where a task would end first, and how many tasks fit there. Its slice has `unplaced` tasks left.
    pub fn best_place(&self, model: &Model, request: Request, unplaced: u32) -> Option<(usize, u32)> {
        let Request { node, now, runtime, .. } = request;
        let (own, places) = (&model.nodes[node], model.kind_of(model.nodes[node].queue).places.clone());
        // Rather than fetch a submitted file for longer than that, tasks take turns on a host that has it.
        let at_source =
            places.clone().map(|it| &model.places[it]).filter(|it| model.jobs[own.job].sources.contains(&it.bin));
        let slots_at_source =
            if model.slice(node).0.traffic.submitted > Bytes::ZERO { at_source.map(|it| it.slots).max() } else { None };
        let patience = slots_at_source.map_or(Micros::MAX, |slots| runtime * u64::from(unplaced / slots.max(1) + 1));
        let options = places.filter_map(|position| {
            let place = &model.places[position];
            let (bin, mut free) = (&model.bins[place.bin], self.free(model, place.bin));
            (free.cpus >= place.need.cpus).then_some(())?;
            let arrival = self.arrival(model, place.bin, request);
            let end = arrival.start + runtime.times(bin.slowness);
            if let Some((_, left)) = self.bins[place.bin].reservation.filter(|&(at, _)| end > at) {
                free = free.least(left);
            }
            let room = (free.slots(place.need) as u32).min(place.slots.saturating_sub(self.places[position]));
            let fullness = i64::from(free.cpus.0) * if model.has_wide_work { 1 } else { -1 };
            (room > 0 && end <= bin.closes && arrival.from_source - now <= patience)
                .then_some((end, fullness, position, room))
        });
        options.min().map(|(.., position, room)| (position, room))
    }

    /// Places for all the members of a gang, each on a host of its own, and how many go in each.
    pub fn gang_places(&self, model: &Model, request: Request) -> Option<Vec<(usize, u32)>> {
        let (kind, mut found) = (model.kind_of(model.nodes[request.node].queue), Vec::new());
        let mut missing = kind.hosts;
        for position in kind.places.clone() {
            let place = &model.places[position];
            let (bin, mut free) = (&model.bins[place.bin], self.free(model, place.bin));
            let end = request.now + request.runtime.times(bin.slowness);
            if let Some((_, left)) = self.bins[place.bin].reservation.filter(|&(at, _)| end > at) {
                free = free.least(left);
            }
            let count = (free.slots(place.need).min(bin.hosts.into()) as u32).min(missing);
            if count > 0 && end <= bin.closes {
                found.push((position, count));
                missing -= count;
            }
        }
        (missing == 0).then_some(found)
    }

    /// When a cohort has enough of its inputs to start without stalling later.
    fn arrival(&self, model: &Model, bin: usize, request: Request) -> Arrival {
        let Request { node, now, ready_at, runtime, tasks, waves } = request;
        let (traffic, job, own) = (model.slice(node).0.traffic, model.nodes[node].job, &model.bins[bin]);
        let (link_free_at, source_free_at) = (self.bins[bin].link_free_at, self.source_free_at[job]);
        let mut arrival = Arrival { start: now, from_source: now, link_free_at, source_free_at };
        let submitted = if model.jobs[job].sources.contains(&bin) { Bytes::ZERO } else { traffic.submitted };
        if traffic.made + submitted == Bytes::ZERO {
            return arrival;
        }
        let time = |bytes: Bytes, links: u32| Micros::from_secs_f64(bytes.0 as f64 / own.bandwidth / f64::from(links));
        let of_all = |bytes: Bytes| Bytes(bytes.0.saturating_mul(tasks.into()));
        // A fetch overlaps the wait for room, but begins no sooner than it must.
        let begin = ready_at.max(now - time(traffic.made + submitted, 1) - runtime);
        let meanwhile = runtime * u64::from(waves - 1);
        arrival.link_free_at = link_free_at.max(begin) + time(of_all(traffic.made + submitted), own.hosts);
        if submitted > Bytes::ZERO {
            arrival.source_free_at = source_free_at.max(begin) + time(of_all(submitted), 1);
            arrival.from_source = arrival.source_free_at - meanwhile;
        }
        let first = ready_at + time(traffic.first.max(traffic.made) + submitted, 1);
        arrival.start =
            [first, arrival.link_free_at - meanwhile, arrival.from_source].into_iter().fold(now, Micros::max);
        arrival
    }

    /// Books a cohort's fetches, and gives its start.
    pub fn fetch(&mut self, model: &Model, place: usize, request: Request) -> Micros {
        let bin = model.places[place].bin;
        let arrival = self.arrival(model, bin, request);
        self.bins[bin].link_free_at = arrival.link_free_at;
        self.source_free_at[model.nodes[request.node].job] = arrival.source_free_at;
        arrival.start
    }

    /// Keeps room for up to `tasks` of a kind that has found none, on the hosts that will have it first. Other tasks may
    /// use it only if they end by then. Gives the effort that this took.
    pub fn reserve(&mut self, model: &Model, now: Micros, kind: &Kind, tasks: u32, cohorts: &[Cohort]) -> u64 {
        let open = || model.places[kind.places.clone()].iter().filter(|it| self.bins[it.bin].reservation.is_none());
        if open().all(|place| self.free(model, place.bin).cpus == MilliCpus(0)) {
            return 0;
        }
        let mut effort = 0;
        let options = open().filter_map(|place| {
            let running = self.bins[place.bin].cohorts.iter().map(|&position| &cohorts[position]);
            let mut ends =
                Vec::from_iter(running.filter_map(|it| Some((it.end, times(model.places[it.place?].need, it)))));
            effort += 4 + 2 * ends.len() as u64;
            ends.sort_unstable_by_key(|&(end, _)| end);
            let need = place.need.times(tasks.min(model.bins[place.bin].hosts).into());
            let mut used = self.bins[place.bin].used;
            [(now, Resources::NONE)].into_iter().chain(ends).find_map(|(end, freed)| {
                used -= freed;
                let free = model.bins[place.bin].capacity - used;
                free.covers(need).then_some((end, place.bin, free - need))
            })
        });
        // A task that has room now lacks something else, such as its input.
        let mut options = Vec::from_iter(options.filter(|&(at, ..)| at > now));
        options.sort_unstable_by_key(|&(at, bin, _)| (at, bin));
        for (at, bin, left) in options.into_iter().take(tasks as usize) {
            self.bins[bin].reservation = Some((at, left));
        }
        effort
    }

    /// The youngest opportunistic cohorts in one bin whose room would let a regular task of the lane start.
    pub fn victims(&self, model: &Model, lane: usize, cohorts: &[Cohort]) -> Vec<usize> {
        let places = model.kinds[model.lanes[lane].kind].places.clone().take_while(|_| !self.opportunists.is_empty());
        let in_place = |position: usize| {
            let place = &model.places[position];
            let (mut running, mut used) = (self.bins[place.bin].cohorts.clone(), self.bins[place.bin].used);
            let fits = |used: Resources| (model.bins[place.bin].capacity - used).covers(place.need);
            (!fits(used)).then_some(())?;
            running.sort_unstable_by_key(|&cohort| Reverse(cohort));
            running.retain(|&cohort| {
                let cohort = &cohorts[cohort];
                let goes = !fits(used) && !cohort.is_regular;
                if let Some(theirs) = cohort.place.filter(|_| goes) {
                    used -= times(model.places[theirs].need, cohort);
                }
                goes
            });
            fits(used).then_some(running)
        };
        places.into_iter().find_map(in_place).unwrap_or_default()
    }
}

struct Arrival {
    start: Micros,
    /// When the submitted files alone would let the cohort start.
    from_source: Micros,
    link_free_at: Micros,
    source_free_at: Micros,
}
