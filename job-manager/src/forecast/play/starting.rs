//! Whose turn it is in a play, and how many of its tasks start where.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use apollo_shared::model::sharing::{Class, JobRank, Share};
use apollo_shared::model::time::Micros;

use super::room::Request;
use super::{Cohort, MOST_EFFORT, Play};
use crate::graph::{LEAST_SHARE, wait_for_turn};

/// A cohort's waves take at most this share of the time so far, or this long if that is more.
const STRIDE: f64 = 0.03;
const LEAST_STRIDE: Micros = Micros::from_millis(50);

/// A lane's best slice. Regular tasks go first, and then the order is by the job's rank, which has its group's share in it,
/// and by the step's. The slice and the lane come last.
type Head = (bool, JobRank, Reverse<Micros>, usize, usize);

impl Play<'_> {
    pub(super) fn start_all_that_fit(&mut self) {
        self.is_stuck.fill(false);
        self.room.drop_reservations();
        // A start may change the order, and a lane that finds no room does not.
        while self.effort < MOST_EFFORT && self.room.may_have_room() {
            let mut heads = self.heads();
            let has_started = std::iter::from_fn(|| heads.pop()).any(|Reverse((.., node, lane))| {
                self.is_stuck[lane] = !self.try_to_start(lane, node);
                !self.is_stuck[lane]
            });
            if !has_started {
                break;
            }
        }
        self.upgrade(None);
    }

    /// Gives spare tokens to the opportunistic cohorts of the jobs that rank before `before`, or of all. True if any got some.
    fn upgrade(&mut self, before: Option<JobRank>) -> bool {
        let (model, cohorts) = (self.model, &mut self.played.cohorts);
        self.effort += self.room.opportunists.len() as u64;
        let mut waiting = Vec::from_iter(self.room.opportunists.iter().filter_map(|&position| {
            let node = &model.nodes[cohorts[position].node];
            let rank = self.jobs[node.job].rank;
            let may =
                before.is_none_or(|before| rank < before) && self.room.tokens(model, model.queues[node.queue]) > 0;
            may.then_some((rank, position))
        }));
        waiting.sort_unstable();
        waiting.into_iter().filter(|&(_, position)| self.room.upgrade(model, position, &mut cohorts[position])).count()
            > 0
    }

    /// How many of the slice's tasks could be regular. A wide one that has waited long beside free room gets its turn.
    fn tokens(&self, lane: usize, node: usize) -> u32 {
        let (own, tokens) = (&self.model.nodes[node], self.room.tokens(self.model, lane));
        let kind = self.model.kind_of(own.queue);
        if tokens > 0 || !kind.is_most_of_host || kind.class == Some(Class::Regular) || !self.room.has_free_cpus() {
            return tokens;
        }
        let is_first = self.played.jobs[own.job].start.is_none();
        let before = if is_first { self.model.jobs[own.job].outline.age } else { Micros::ZERO };
        let waited = before + (self.now - self.jobs[own.job].waiting_since);
        u32::from(waited >= wait_for_turn(self.model.slice(node).0.runtime))
    }

    fn heads(&mut self) -> BinaryHeap<Reverse<Head>> {
        let model = self.model;
        self.effort += 1 + model.lanes.len() as u64;
        let open = (0..model.lanes.len()).filter(|&lane| !self.is_stuck[lane]);
        let heads = open.filter_map(|lane| {
            let &(rank, queue) = self.lanes[lane].first()?;
            let (&(step_rank, Reverse(node)), group) = (self.queues[queue].peek()?, model.lanes[lane].group);
            let share = self.room.used_by(group).dominant_share(model.capacity) / model.groups[group].weight;
            let rank = JobRank { share: Share((share * 1e9) as u64), ..rank };
            Some((self.tokens(lane, node) == 0, rank, Reverse(step_rank), node, lane))
        });
        heads.map(Reverse).collect()
    }

    /// False if the slice finds no room, so that the rest of its lane will not either.
    fn try_to_start(&mut self, lane: usize, node: usize) -> bool {
        let model = self.model;
        let ((slice, step), own) = (model.slice(node), &model.nodes[node]);
        let (kind, tokens) = (model.kind_of(own.queue), self.tokens(lane, node));
        let allowed = step.max_parallel.saturating_sub(self.steps[own.step].running);
        if allowed == 0 {
            self.dequeue(node);
            self.steps[own.step].held.push(node);
            return true;
        }
        // Tokens go to jobs by their ranks, whether to start a task or to upgrade one.
        if (1..u32::MAX).contains(&tokens) && self.upgrade(Some(self.jobs[own.job].rank)) {
            return true;
        }
        if tokens < kind.hosts && kind.class == Some(Class::Regular) {
            return false;
        }
        let (unplaced, ready_at) = (self.nodes[node].unplaced, self.nodes[node].ready_at);
        let runtime = self.chance.mean(model, node, slice.runtime) + model.jobs[own.job].outline.turnaround;
        self.effort += 2 * kind.places.len() as u64;
        let request = Request { node, now: self.now, ready_at, runtime, tasks: 1, waves: 1 };
        let gang = (kind.hosts > 1).then(|| self.room.gang_places(model, request));
        if let Some(Some(places)) = gang {
            self.start_gang(request, &places);
            return true;
        }
        let Some((place, room)) = self.room.best_place(model, request, unplaced).filter(|_| gang.is_none()) else {
            let victims = if tokens > 0 { self.room.victims(model, lane, &self.played.cohorts) } else { Vec::new() };
            if victims.is_empty() {
                let count = if kind.hosts > 1 { kind.hosts } else { unplaced.min(allowed) };
                self.effort += self.room.reserve(model, self.now, kind, count, &self.played.cohorts);
            }
            return victims.into_iter().map(|cohort| self.preempt(cohort)).count() > 0;
        };
        let count = [room, allowed, kind.cohort_size(), if tokens > 0 { tokens } else { room }]
            .into_iter()
            .fold(unplaced, u32::min);
        let slowness = model.bins[model.places[place].bin].slowness;
        let within_stride = self.now.times(STRIDE).max(LEAST_STRIDE).0 / runtime.times(slowness).0.max(1);
        let fair_part = unplaced / kind.slots.min(step.max_parallel).max(count);
        let waves = u64::from(fair_part).min(within_stride).max(1) as u32;
        let tasks = count * waves;
        let start = self.room.fetch(model, place, Request { tasks, waves, ..request });
        let credit = (self.nodes[node].credit / count.into()).min(runtime.times(0.9));
        self.nodes[node].credit = self.nodes[node].credit - credit * count.into();
        let each = self.chance.runtime(model, node, slice.runtime.times(slowness), count, waves);
        let [end, last_end] =
            each.map(|each| start + (each + model.jobs[own.job].outline.turnaround) * waves.into() - credit);
        self.count_as_placed(node, tasks, [start, end - (end - start) / waves.into()]);
        self.run(
            Cohort { node, place: Some(place), count, waves, start, end, is_regular: tokens > 0, is_live: true },
            last_end,
        );
        true
    }

    /// Starts one task, as a cohort in each of its places.
    fn start_gang(&mut self, request: Request, places: &[(usize, u32)]) {
        let (model, node) = (self.model, request.node);
        let fetch = |&(place, tasks): &(usize, u32)| self.room.fetch(model, place, Request { tasks, ..request });
        let start = places.iter().map(fetch).fold(self.now, Micros::max);
        let slowness = places.iter().map(|it| model.bins[model.places[it.0].bin].slowness).fold(0.0, f64::max);
        let [each, _] = self.chance.runtime(model, node, model.slice(node).0.runtime.times(slowness), 1, 1);
        let end = start + each + model.jobs[model.nodes[node].job].outline.turnaround;
        self.count_as_placed(node, 1, [start; 2]);
        for &(place, count) in places {
            self.run(
                Cohort { node, place: Some(place), count, waves: 1, start, end, is_regular: true, is_live: true },
                end,
            );
        }
    }

    /// So many of a slice's tasks start, the first and the last at these times.
    fn count_as_placed(&mut self, node: usize, tasks: u32, [start, last_start]: [Micros; 2]) {
        let (model, own, step) = (self.model, &self.model.nodes[node], self.model.slice(node).1);
        let first_start = self.played.nodes[node].starts.map_or(start, |[first, _]| first.min(start));
        self.played.nodes[node].starts = Some([first_start, last_start.max(first_start)]);
        let since = std::mem::replace(&mut self.jobs[own.job].waiting_since, self.now);
        self.jobs[own.job].delays[self.freed_by as usize] += self.now - since;
        self.note_wait(own.job, since, self.now);
        self.on_start(own.job, start);
        self.nodes[node].unplaced -= tasks;
        if self.nodes[node].unplaced == 0 {
            self.dequeue(node);
        }
        let work = step.counted_work * tasks.into();
        self.jobs[own.job].overdue_age += model.capacity.cpus.time_for(work) * LEAST_SHARE;
        self.rerank(own.job, self.jobs[own.job].rank.work - work);
    }

    /// Returns a cohort's unfinished tasks to their slice. They keep their progress, as frozen tasks do.
    fn preempt(&mut self, position: usize) {
        let Cohort { node, count, waves, start, end, .. } = self.played.cohorts[position];
        let (each, so_far) = ((end - start) / waves.into(), self.now - start);
        let done = (so_far.0 / each.0.max(1)).min(u64::from(waves - 1));
        let (state, job, returned) = (&mut self.nodes[node], self.model.nodes[node].job, count * (waves - done as u32));
        (state.unplaced, state.last_end) = (state.unplaced.saturating_add(returned), Micros::ZERO);
        state.credit += (so_far - each * done) * count.into();
        self.rerank(job, self.jobs[job].rank.work + self.model.slice(node).1.counted_work * returned.into());
        self.stop(position);
    }
}
