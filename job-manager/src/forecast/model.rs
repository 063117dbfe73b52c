//! The facts of a forecast, laid out once for all its plays: the hosts in bins, and every job's slices in one graph.

use std::ops::Range;
use std::sync::Arc;

use apollo_shared::model::ids::HostId;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::wire::forecast::{Outline, Placed, Requirements, Slice, StepOutline};
use rustc_hash::FxHashMap;

use super::{Facts, Host};

/// In a cluster of more hosts than this, like hosts share a bin.
const MOST_APART: usize = 32;
/// Tasks move in cohorts that take about one part in this many of the room that they could have.
const COHORTS: u32 = 32;

/// One host, or many like ones whose room is taken as one.
pub(super) struct Bin {
    pub hosts: u32,
    pub capacity: Resources,
    pub slowness: f64,
    /// Of each host, in bytes a second.
    pub bandwidth: f64,
    pub closes: Micros,
}

/// A bin that suits a kind of task: what one task takes there, and how many fit.
pub(super) struct Place {
    pub bin: usize,
    pub need: Resources,
    pub slots: u32,
}

/// The tasks of any job that ask the same of a host.
pub(super) struct Kind {
    /// What a task takes of its group's quota.
    pub declared: Resources,
    pub class: Option<Class>,
    pub places: Range<usize>,
    pub slots: u32,
    /// No host has room for two.
    pub is_most_of_host: bool,
    /// With more than 1, a task is a gang, and the cohorts count its members.
    pub hosts: u32,
}

impl Kind {
    pub fn cohort_size(&self) -> u32 {
        (self.slots / COHORTS).max(1)
    }
}

pub(super) struct Group {
    pub weight: f64,
    /// Groups that have no quota share the first bucket.
    pub bucket: usize,
}

/// The ready tasks of one kind in one group. If the best of them finds no room, none of them does.
pub(super) struct Lane {
    pub group: usize,
    pub kind: usize,
}

pub(super) struct Job {
    pub outline: Arc<Outline>,
    pub group: usize,
    /// Its positions among all jobs' slices, and among their queues, of which it has one for each of its requirements.
    pub nodes: Range<usize>,
    pub queues: Range<usize>,
    /// How many jobs it runs after, and the jobs that run after it.
    pub awaited: u32,
    pub followers: Vec<usize>,
    /// The bins that hold its submitted files, if each is one host.
    pub sources: Vec<usize>,
}

/// A slice, with its positions in the model.
pub(super) struct Node {
    pub job: usize,
    pub step: usize,
    pub queue: usize,
    pub followers: Vec<usize>,
}

/// Tasks that are on hosts already, and started at about the same time.
pub(super) struct UnderWay {
    pub node: usize,
    /// `None` if the host takes no more work.
    pub place: Option<usize>,
    pub count: u32,
    pub placed: Placed,
}

#[derive(Default)]
pub(super) struct Model {
    pub bins: Vec<Bin>,
    pub capacity: Resources,
    pub places: Vec<Place>,
    pub kinds: Vec<Kind>,
    pub groups: Vec<Group>,
    /// What the regular tasks of each bucket's groups may use.
    pub buckets: Vec<Resources>,
    pub lanes: Vec<Lane>,
    /// The lane of each job's each queue.
    pub queues: Vec<usize>,
    pub jobs: Vec<Job>,
    pub steps: usize,
    pub nodes: Vec<Node>,
    pub under_way: Vec<UnderWay>,
    /// Some task takes half a host or more, so hosts are filled one by one and not evenly.
    pub has_wide_work: bool,
    pub cost: Micros,
}

impl Model {
    pub fn new(facts: &Facts) -> Self {
        let (mut model, mut kinds, mut requirements) = (Self::default(), FxHashMap::default(), Vec::new());
        for own in facts.jobs.iter().flat_map(|(outline, _)| &outline.requirements) {
            kinds.entry(own).or_insert_with(|| {
                requirements.push(own);
                requirements.len() - 1
            });
        }
        let (bin_of, samples) = model.fill_bins(&facts.hosts, &requirements);
        requirements.iter().for_each(|requirements| model.add_kind(requirements, &samples));
        model.buckets.push(facts.groups.unpromised);
        let (mut groups, mut lanes) = (FxHashMap::default(), FxHashMap::default());
        for (outline, after) in &facts.jobs {
            let group = *groups.entry(&outline.group).or_insert_with(|| model.add_group(facts, &outline.group));
            let first_queue = model.queues.len();
            for kind in outline.requirements.iter().map(|own| kinds[own]) {
                model.queues.push(*lanes.entry((group, kind)).or_insert_with(|| {
                    model.lanes.push(Lane { group, kind });
                    model.lanes.len() - 1
                }));
            }
            let sources = outline.sources.iter().filter_map(|host| bin_of.get(host).copied());
            let job = Job {
                outline: outline.clone(),
                group,
                nodes: model.nodes.len()..model.nodes.len() + outline.slices.len(),
                queues: first_queue..model.queues.len(),
                awaited: after.len() as u32,
                followers: Vec::new(),
                sources: sources.filter(|&bin| model.bins[bin].hosts == 1).collect(),
            };
            model.add_job(job, &bin_of);
        }
        let positions = FxHashMap::from_iter(facts.jobs.iter().map(|(outline, _)| outline.job).zip(0usize..));
        for (follower, (_, after)) in facts.jobs.iter().enumerate() {
            for &awaited in after.iter().filter_map(|awaited| positions.get(awaited)) {
                model.jobs[awaited].followers.push(follower);
            }
        }
        model
    }

    pub fn slice(&self, node: usize) -> (&Slice, &StepOutline) {
        let Job { outline, nodes, .. } = &self.jobs[self.nodes[node].job];
        let slice = &outline.slices[node - nodes.start];
        (slice, &outline.steps[slice.step as usize])
    }

    pub fn kind_of(&self, queue: usize) -> &Kind {
        &self.kinds[self.lanes[self.queues[queue]].kind]
    }

    /// Gives each host's bin, and one host of each bin. Hosts are alike if no waiting task can tell them apart.
    fn fill_bins<'a>(
        &mut self,
        hosts: &'a [Host],
        requirements: &[&Requirements],
    ) -> (FxHashMap<HostId, usize>, Vec<&'a Host>) {
        let choosy = Vec::from_iter(requirements.iter().filter(|own| !own.needs().is_plain() || own.among.is_some()));
        let (mut bins, mut bin_of, mut samples) = (FxHashMap::default(), FxHashMap::default(), Vec::new());
        for host in hosts {
            let (id, capacity) = (host.record.id, host.record.profile.capacity);
            let suits = Vec::from_iter(choosy.iter().map(|own| need_on(host, own).is_some()));
            let [mem, slowness, closes] =
                [capacity.mem.0 as f64, host.slowness.factor(), host.closes_in.unwrap_or(Micros::MAX).secs_f64()]
                    .map(|amount| (4.0 * amount.log2()).round() as i64);
            let own = (hosts.len() <= MOST_APART).then_some(id);
            let bin = *bins
                .entry((own, capacity.cpus, capacity.named, mem, slowness, closes, suits))
                .or_insert(samples.len());
            if bin == samples.len() {
                samples.push(host);
                self.bins.push(Bin {
                    hosts: 0,
                    capacity: Resources::NONE,
                    slowness: host.slowness.factor(),
                    bandwidth: host.bandwidth.0.max(1) as f64,
                    closes: host.closes_in.unwrap_or(Micros::MAX),
                });
            }
            self.bins[bin].hosts += 1;
            self.bins[bin].capacity += samples[bin].record.profile.capacity;
            self.capacity += capacity.portable();
            bin_of.insert(id, bin);
        }
        self.cost += Micros((hosts.len() * (4 + choosy.len()) / 16) as u64);
        (bin_of, samples)
    }

    fn add_kind(&mut self, requirements: &Requirements, samples: &[&Host]) {
        let first = self.places.len();
        for (bin, host) in samples.iter().enumerate() {
            let (Some(need), capacity) = (need_on(host, requirements), host.record.profile.capacity) else { continue };
            let slots = capacity.slots(need).saturating_mul(self.bins[bin].hosts.into());
            self.has_wide_work |= need.cpus.0 > 1_000 && need.cpus + need.cpus >= capacity.cpus;
            self.places.push(Place { bin, need, slots: slots.try_into().unwrap_or(u32::MAX) });
        }
        let slots = self.places[first..].iter().fold(0u32, |sum, place| sum.saturating_add(place.slots));
        let (declared, class) = (requirements.needs().amount, requirements.class);
        let is_most_of_host = self.places[first..].iter().all(|place| place.slots <= self.bins[place.bin].hosts);
        self.kinds.push(Kind {
            declared,
            class,
            places: first..self.places.len(),
            slots,
            is_most_of_host,
            hosts: requirements.hosts,
        });
    }

    fn add_group(&mut self, facts: &Facts, name: &str) -> usize {
        let status = facts.groups.groups.iter().find(|group| group.name == name);
        let set = status.and_then(|status| status.set).unwrap_or_default();
        let own = status.filter(|_| set.has_quota()).map(|status| {
            self.buckets.push(status.limit);
            self.buckets.len() - 1
        });
        self.groups.push(Group { weight: set.weight, bucket: own.unwrap_or(0) });
        self.groups.len() - 1
    }

    fn add_job(&mut self, job: Job, bin_of: &FxHashMap<HostId, usize>) {
        let (outline, first) = (&job.outline, job.nodes.start);
        for (node, slice) in (first..).zip(&outline.slices) {
            let (step, queue) = (self.steps + slice.step as usize, job.queues.start + slice.requirements as usize);
            self.nodes.push(Node { job: self.jobs.len(), step, queue, followers: Vec::new() });
            slice.after.iter().for_each(|&before| self.nodes[first + before as usize].followers.push(node));
        }
        let under_way = outline.placed.iter().map(|&placed| {
            let (node, bin) = (first + placed.slice as usize, bin_of.get(&placed.host));
            let place =
                self.kind_of(self.nodes[node].queue).places.clone().find(|&it| Some(&self.places[it].bin) == bin);
            UnderWay { node, place, count: 1, placed }
        });
        let mut under_way = Vec::from_iter(under_way);
        let key = |it: &UnderWay| (it.node, it.place, it.placed.is_frozen, it.placed.is_regular);
        under_way.sort_unstable_by_key(|it| (key(it), it.placed.start_in, it.placed.age));
        for alike in under_way.chunk_by(|one, next| key(one) == key(next)) {
            let size =
                (self.kind_of(self.nodes[alike[0].node].queue).cohort_size() as usize).min(alike.len().div_ceil(4));
            let merged = alike.chunks(size).map(|run| UnderWay { count: run.len() as u32, ..run[run.len() / 2] });
            self.under_way.extend(merged);
        }
        self.steps += outline.steps.len();
        self.cost += Micros(outline.size() as u64 / 4);
        self.jobs.push(job);
    }
}

/// What a task would take of a host. `None` if it could never run there.
fn need_on(host: &Host, requirements: &Requirements) -> Option<Resources> {
    let (needs, profile) = (requirements.needs(), &host.record.profile);
    let need = profile.fit(needs).filter(|_| needs.allows(host.record.id))?;
    Some(Resources { mem: need.mem.max(requirements.amount.mem).min(profile.capacity.mem), ..need }.packed())
}
