//! Plays a queue forward. The process node starts exactly the tasks that this places at zero, so the matrix and the
//! queue cannot follow different rules.

use apollo_shared::resources::Resources;
use apollo_shared::time::Micros;
use apollo_shared::timeline::{SHORTEST, Timeline};

/// How much longer something estimated at `estimate` should take when it is `age` old. Past its estimate it is
/// expected to overrun by as much again, and never to end at once.
pub fn remaining(estimate: Micros, age: Micros) -> Micros {
    if age < estimate { estimate - age } else { (age - estimate).max(estimate / 20) }.max(SHORTEST)
}

pub struct Forecast {
    timeline: Timeline,
}

impl Forecast {
    /// `running` gives what each running task holds, and for how much longer.
    pub fn new(capacity: Resources, running: impl Iterator<Item = (Resources, Micros)>) -> Self {
        let mut timeline = Timeline::idle(capacity);
        for (need, span) in running {
            timeline.book(need, Micros::ZERO, span);
        }
        Self { timeline }
    }

    /// When the next task in the queue's order would start: in the first gap that delays none before it.
    pub fn start(&self, need: Resources, ready_in: Micros, runtime: Micros) -> Option<Micros> {
        self.timeline.earliest(need, ready_in, runtime)
    }

    pub fn admit(&mut self, need: Resources, start: Micros, runtime: Micros) {
        self.timeline.book(need, start, runtime);
    }

    pub fn into_timeline(self) -> Timeline {
        self.timeline
    }
}
