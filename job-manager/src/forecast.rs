//! When jobs will start and end, on the cluster as it is.
//!
//! Each manager sums up its job's remaining work in an [`Outline`]. A forecast plays all outlines forward on a model of the
//! hosts, by the scheduler's own order. It does that several times, with run times drawn from what is known of them, and
//! the spread of the results is the range. No placement depends on a forecast.

mod model;
mod outline;
mod play;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use apollo_shared::model::estimate::{Basis, Interval, Slowness};
use apollo_shared::model::ids::JobId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::HostRecord;
use apollo_shared::wire::client::groups::GroupList;
use apollo_shared::wire::forecast::{Forecast, Outline, SliceTimes, Timetable};

use self::model::Model;
pub use self::outline::{OnHost, Situation, expect_inputs, outline, outline_unstarted};
use self::play::{Draw, JobTimes, Played, play};

/// The work is played this often at most, and less often if that would take longer than the budget.
const MOST_PLAYS: u32 = 32;
const BUDGET: Micros = Micros::from_millis(4);
/// Work that takes longer than this to play is played twice, and any other at least four times.
const LONG_PLAY: Micros = Micros::from_millis(50);
/// The standard deviation of what the model leaves out, as a share of the time until an event.
const MODEL_ERROR: f64 = 0.015;
/// Four values in five are within this many standard deviations of the mean.
const FOUR_IN_FIVE: f64 = 1.28;
const MOST_BLOCKERS: usize = 8;

/// A host that takes work.
#[derive(Clone)]
pub struct Host {
    pub record: Arc<HostRecord>,
    pub slowness: Slowness,
    /// In bytes a second.
    pub bandwidth: Bytes,
    /// When a temporary host stops its tasks, unless its pool will replace it.
    pub closes_in: Option<Micros>,
}

/// All that a forecast rests on.
#[derive(Clone)]
pub struct Facts {
    /// By the cluster's clock.
    pub now: Moment,
    pub hosts: Vec<Host>,
    pub groups: GroupList,
    /// Each job's outline, and the jobs that must end before it starts. It never starts if one of those is not listed.
    pub jobs: Vec<(Arc<Outline>, Vec<JobId>)>,
    /// Some running job has given no outline, so every forecast is a guess.
    pub is_partial: bool,
}

/// The forecasts of all jobs.
pub struct Forecasts {
    facts: Facts,
    model: Model,
    /// The first is the play in which every step takes its mean.
    plays: Vec<Played>,
    forecasts: BTreeMap<JobId, (usize, Forecast)>,
}

impl Forecasts {
    pub fn new(mut facts: Facts) -> Self {
        facts.jobs.retain(|(outline, _)| outline.is_sound());
        for &(id, taken) in facts.jobs.iter().flat_map(|(outline, _)| &outline.replicas) {
            if let Some(host) = facts.hosts.iter_mut().find(|host| host.record.id == id) {
                std::sync::Arc::make_mut(&mut host.record).profile.capacity -= taken;
            }
        }
        let model = Model::new(&facts);
        let first = play(&model, None);
        let count = match first.cost {
            cost if cost > LONG_PLAY => 2,
            cost => (1 << (BUDGET.0 / cost.0.max(1)).max(4).ilog2().min(MOST_PLAYS.ilog2())) as u32,
        };
        let others = (0..count).map(|number| play(&model, Some(Draw { number, count })).without_log());
        let plays = Vec::from_iter([first].into_iter().chain(others));
        let mut all = Self { facts, model, plays, forecasts: BTreeMap::new() };
        for (position, (outline, _)) in all.facts.jobs.iter().enumerate() {
            let (start, end) = (all.interval(|it| it.jobs[position].start), all.interval(|it| it.jobs[position].end));
            let end = end.filter(|_| !outline.is_endless);
            let JobTimes { start_basis, basis, .. } = all.plays[0].jobs[position];
            let [start_basis, basis] = if all.facts.is_partial { [Basis::Guess; 2] } else { [start_basis, basis] };
            all.forecasts
                .insert(outline.job, (position, Forecast { job: outline.job, start, end, start_basis, basis }));
        }
        all
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    /// About how long it took to make the forecasts. It is counted and not timed, so that it is the same on any machine.
    pub fn cost(&self) -> Micros {
        self.plays.iter().fold(self.model.cost, |sum, played| sum + played.cost)
    }

    pub fn of(&self, job: JobId) -> Option<Forecast> {
        self.forecasts.get(&job).map(|&(_, forecast)| forecast)
    }

    pub fn all(&self) -> impl Iterator<Item = Forecast> {
        self.forecasts.values().map(|&(_, forecast)| forecast)
    }

    pub fn timetable(&self, job: JobId) -> Option<Timetable> {
        let &(position, forecast) = self.forecasts.get(&job)?;
        let (outline, after) = &self.facts.jobs[position];
        let own = self.model.jobs[position].nodes.clone().zip(&outline.slices);
        let slices = own.filter(|(_, slice)| !slice.tasks.is_empty()).map(|(node, slice)| {
            let likely = |time: &dyn Fn(&Played) -> Option<Micros>| self.interval(time).map(|it| it.likely);
            let start = |which: usize| likely(&|it| Some(it.nodes[node].starts?[which]));
            SliceTimes {
                step: outline.steps[slice.step as usize].id,
                tasks: slice.tasks.clone(),
                unplaced: slice.unplaced,
                starts: start(0).zip(start(1)).map(Into::into),
                end: likely(&|it| it.nodes[node].end),
            }
        });
        let in_the_way = self.plays[0].in_the_way(&self.model, position).into_iter();
        let in_the_way = in_the_way.map(|other| self.facts.jobs[other].0.job).filter(|other| !after.contains(other));
        let blocked_by = after.iter().copied().chain(in_the_way.take(MOST_BLOCKERS)).collect();
        Some(Timetable { made: self.facts.now, forecast, slices: slices.collect(), blocked_by })
    }

    /// Sums up when something happened in the plays. `None` unless it did so in most of them.
    fn interval(&self, time: impl Fn(&Played) -> Option<Micros>) -> Option<Interval> {
        let plays = &self.plays[1..];
        // Errors are shares of a time, so the sums are over logarithms. A time may be zero.
        let mut logs: Vec<_> = plays.iter().filter_map(time).map(|time| (time.0 as f64 / 1e3).ln_1p()).collect();
        (2 * logs.len() > plays.len()).then_some(())?;
        logs.sort_unstable_by(f64::total_cmp);
        let middle = &logs[logs.len() / 4..logs.len() - logs.len() / 4];
        let likely = middle.iter().sum::<f64>() / middle.len() as f64;
        // Each side has a spread of its own, and with many plays reaches no further than they did.
        let reach = |sign: f64| {
            let beyond = || logs.iter().map(|log| (sign * (log - likely)).max(0.0));
            let spread = (2.0 * beyond().map(|by| by * by).sum::<f64>() / logs.len() as f64).sqrt();
            let furthest = if logs.len() > 8 { beyond().fold(0.0, f64::max) } else { f64::MAX };
            (FOUR_IN_FIVE * spread).min(furthest).hypot(FOUR_IN_FIVE * MODEL_ERROR)
        };
        let at = |log: f64| self.facts.now + Micros((log.exp_m1() * 1e3) as u64);
        Some(Interval { low: at(likely - reach(-1.0)), likely: at(likely), high: at(likely + reach(1.0)) })
    }
}
