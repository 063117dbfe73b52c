//! One made-up process: how far it has come, and what it uses.

use std::fmt;

use apollo_shared::model::ids::TaskId;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};

use crate::{Segment, TrueUse};

pub(crate) struct ProcessState {
    pub run: Run,
    pub class: Class,
    /// It only keeps room for a gang's leader.
    pub is_follower: bool,
    length: Micros,
    true_use: TrueUse,
    /// How long the process had run by `since`.
    pub progress: Micros,
    /// When `progress` was last brought up to date. `None` while the process is frozen.
    since: Option<Moment>,
    /// What the process used when its host last measured it.
    pub known_use: Resources,
    pub segments: Vec<Segment>,
}

impl ProcessState {
    pub fn new(now: Moment, run: Run, class: Class, length: Micros, true_use: Option<TrueUse>) -> Self {
        let true_use = true_use.unwrap_or(TrueUse { first: run.need, change: Micros::MAX, then: run.need });
        let (progress, known_use) = (Micros::ZERO, true_use.first);
        Self {
            run,
            class,
            is_follower: false,
            length,
            true_use,
            progress,
            since: Some(now),
            known_use,
            segments: Vec::new(),
        }
    }

    /// When the process will exit. `None` while it is frozen.
    pub fn end(&self) -> Option<Moment> {
        self.since.map(|since| since + (self.length - self.progress))
    }

    pub fn measure(&mut self, now: Moment) -> Resources {
        let progress = self.progress + self.since.map_or(Micros::ZERO, |since| now - since);
        self.known_use = if progress < self.true_use.change { self.true_use.first } else { self.true_use.then };
        self.known_use
    }

    /// Brings the progress up to `now`. The process is frozen from then on, unless `runs`.
    pub fn advance(&mut self, now: Moment, runs: bool) {
        let Some(since) = std::mem::replace(&mut self.since, runs.then_some(now)) else { return };
        let (TrueUse { first, change, then }, Run { job, host, need, .. }) = (self.true_use, self.run);
        let middle = now.min(since + (change - self.progress));
        for (from, to, used) in [(since, middle, first), (middle, now, then)].into_iter().filter(|part| part.0 < part.1)
        {
            let (from, to) = (from - FIRST_ARRIVAL, to - FIRST_ARRIVAL);
            self.segments.push(Segment { job, host, class: self.class, need, used, from, to, is_wasted: false });
        }
        self.progress += now - since;
    }
}

/// The first job arrives once the hosts have met.
pub(crate) const FIRST_ARRIVAL: Moment = Moment(1_000_000);

/// One task on one host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub job: usize,
    pub task: TaskId,
    pub host: usize,
    pub need: Resources,
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "job {} task {} host {}", self.job, self.task, self.host)
    }
}
