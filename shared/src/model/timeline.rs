//! A host's free resources from now on, as a step function.

use serde::{Deserialize, Serialize};

use super::resources::{Bytes, MilliCpus, Resources};
use super::time::Micros;

/// No task is expected to take less time than this, so that every booking shows in a timeline.
pub const SHORTEST: Micros = Micros::from_millis(1);

/// Stands for a wait of unknown length.
pub const BUSY: Micros = Micros::from_secs(86_400);
/// The run time of a service's replica. A wait of [`NEVER`] or more is one for its end.
pub const FOREVER: Micros = Micros::from_secs(3_650 * 86_400);
pub const NEVER: Micros = Micros::from_secs(45 * 86_400);

/// Levels of free resources, each with the offset at which it begins. The first begins at zero, and the last lasts for
/// ever.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(Micros, Resources)>")]
pub struct Timeline(Vec<(Micros, Resources)>);

impl TryFrom<Vec<(Micros, Resources)>> for Timeline {
    type Error = &'static str;

    fn try_from(levels: Vec<(Micros, Resources)>) -> Result<Self, Self::Error> {
        let starts_now = levels.first().is_some_and(|level| level.0 == Micros::ZERO);
        if starts_now && levels.is_sorted_by_key(|level| level.0) {
            Ok(Self(levels))
        } else {
            Err("a timeline must start at zero and run forwards")
        }
    }
}

impl Timeline {
    /// `free` until `change`, and all of `capacity` from then on.
    pub fn stepped(free: Resources, change: Micros, capacity: Resources) -> Self {
        Self(vec![(Micros::ZERO, free), (change.max(SHORTEST), capacity)])
    }

    pub fn levels(&self) -> &[(Micros, Resources)] {
        &self.0
    }

    pub fn first_change(&self) -> Option<Micros> {
        self.0.get(1).map(|level| level.0)
    }

    pub fn idle(capacity: Resources) -> Self {
        Self(vec![(Micros::ZERO, capacity)])
    }

    /// The timeline that results from booking each of the `running` tasks from now on, for as long as it has left.
    pub fn draining(capacity: Resources, running: impl Iterator<Item = (Resources, Micros)>) -> Self {
        let mut levels = Vec::with_capacity(running.size_hint().0.max(16) + 2);
        levels.push((Micros::ZERO, Resources::NONE));
        levels.extend(running.map(|(need, left)| (left.max(SHORTEST), need)));
        levels.sort_unstable_by_key(|level| level.0);
        levels.dedup_by(|later, first| {
            first.1 += if later.0 == first.0 { later.1 } else { Resources::NONE };
            later.0 == first.0
        });
        let mut free = capacity;
        for (_, freed) in levels.iter_mut().rev() {
            free -= std::mem::replace(freed, free);
        }
        Self(levels)
    }

    pub fn free_now(&self) -> Resources {
        self.0[0].1
    }

    /// When all that is booked will have ended.
    pub fn drained_in(&self) -> Micros {
        self.0.last().map_or(Micros::ZERO, |level| level.0)
    }

    /// A timeline with only the room that is free now and never booked later. All other room counts as taken until
    /// [`BUSY`].
    pub fn flattened(&self) -> Self {
        let free = self.0.iter().fold(self.free_now(), |least, level| least.least(level.1));
        Self([(Micros::ZERO, free)].into_iter().chain(self.0.last().map(|last| (BUSY, last.1))).collect())
    }

    /// The first offset, from `not_before` on, at which `need` is free for all of `span`.
    pub fn earliest(&self, need: Resources, not_before: Micros, span: Micros) -> Option<Micros> {
        let span = span.max(SHORTEST);
        let mut start = None;
        for (index, &(at, free)) in self.0.iter().enumerate() {
            let until = self.0.get(index + 1).map_or(Micros::MAX, |next| next.0);
            if until <= not_before {
                continue;
            }
            if !free.covers(need) {
                start = None;
            } else if *start.get_or_insert(at.max(not_before)) + span <= until {
                return start;
            }
        }
        None
    }

    /// What [`Self::earliest`] gives for a task that never ends.
    pub(crate) fn free_for_good(&self, cpus: MilliCpus, mem: Bytes) -> Option<Micros> {
        self.0.iter().rev().take_while(|(_, free)| free.cpus >= cpus && free.mem >= mem).last().map(|level| level.0)
    }

    /// Takes `need` out of the time from `start` to `start + span`.
    pub fn book(&mut self, need: Resources, start: Micros, span: Micros) {
        let first = self.split(start);
        let end = self.split(start + span.max(SHORTEST));
        for (_, free) in &mut self.0[first..end] {
            *free -= need;
        }
    }

    /// Adds `room` at all times.
    pub fn widen(&mut self, room: Resources) {
        for (_, free) in &mut self.0 {
            *free += room;
        }
    }

    fn split(&mut self, at: Micros) -> usize {
        let index = self.0.partition_point(|level| level.0 < at);
        if self.0.get(index).is_none_or(|level| level.0 != at) {
            self.0.insert(index, (at, self.0[index - 1].1));
        }
        index
    }

    /// Whether any CPU is free at some time up to `horizon`.
    pub fn has_room_within(&self, horizon: Micros) -> bool {
        self.0.iter().take_while(|level| level.0 <= horizon).any(|level| level.1.cpus > MilliCpus(0))
    }

    /// This timeline as seen `age` later. Hosts report every change, so the first change is never put nearer than
    /// `doubt`. If it is overdue, it has not happened, and it and all later changes are put off by half of its
    /// lateness.
    pub fn aged(&self, age: Micros, doubt: Micros) -> Self {
        // The spare capacity is for the two levels that a booking adds.
        let mut aged = Self(Vec::with_capacity(self.0.len() + 2));
        aged.0.extend_from_slice(&self.0);
        if let Some(&(first_change, _)) = self.0.get(1) {
            let due_in = if first_change > age { first_change - age } else { (age - first_change) / 2 + SHORTEST };
            let due_in = due_in.max(doubt.min(first_change));
            for (at, _) in &mut aged.0[1..] {
                *at = *at - first_change + due_in;
            }
        }
        aged
    }

    /// Cuts this down to about `levels` levels for a report. The near future stays exact, and the rest never
    /// promises more than there is.
    pub fn shortened(mut self, levels: usize) -> Self {
        self.0.dedup_by_key(|level| level.1);
        if self.0.len() > levels {
            let exact = (levels / 2).max(1);
            let far = self.0.split_off(exact);
            if let Some((&last, middle)) = far.split_last() {
                let merged = middle.chunks(middle.len().div_ceil(exact).max(1));
                self.0.extend(merged.map(|run| (run[0].0, run.iter().fold(run[0].1, |low, level| low.least(level.1)))));
                self.0.push(last);
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn room(cpus: u32, mem: u64) -> Resources {
        Resources::new(MilliCpus::whole(cpus), Bytes(mem))
    }

    fn free_at(timeline: &Timeline, at: Micros) -> Resources {
        timeline.0.iter().rfind(|level| level.0 <= at).unwrap().1
    }

    #[test]
    fn an_overdue_change_is_put_off_and_never_taken_for_done() {
        let mut timeline = Timeline::idle(room(1, 0));
        timeline.book(room(1, 0), Micros::ZERO, Micros::from_secs(10));
        let wait = |age| {
            timeline.aged(Micros::from_secs(age), Micros::ZERO).earliest(room(1, 0), Micros::ZERO, SHORTEST).unwrap()
        };
        assert_eq!(wait(4), Micros::from_secs(6));
        assert!(Micros::ZERO < wait(10) && wait(10) < wait(20));
    }

    proptest! {
        #[test]
        fn it_agrees_with_a_table_of_every_second(tasks in vec((1..=4u32, 0..=8u64, 0..10usize, 1..6usize), 1..30)) {
            let (mut timeline, mut table) = (Timeline::idle(room(4, 8)), [room(4, 8); 200]);
            let secs = |secs: usize| Micros::from_secs(secs as u64);
            for (cpus, mem, ready, span) in tasks {
                let need = room(cpus, mem);
                let start = (ready..).find(|&at| table[at..at + span].iter().all(|free| free.covers(need))).unwrap();
                prop_assert_eq!(timeline.earliest(need, secs(ready), secs(span)), Some(secs(start)));
                timeline.book(need, secs(start), secs(span));
                table[start..start + span].iter_mut().for_each(|free| *free -= need);
            }
            let short = timeline.clone().shortened(6);
            prop_assert!(short.0.len() <= 7 && short.free_now() == table[0] && free_at(&short, secs(199)) == room(4, 8));
            for (at, &free) in table.iter().enumerate() {
                prop_assert_eq!(free_at(&timeline, secs(at)), free);
                prop_assert!(free.covers(free_at(&short, secs(at))));
            }
            for need in (1..=5).flat_map(|cpus| (0..=9).map(move |mem| room(cpus, mem))) {
                let for_good = timeline.earliest(need, Micros::ZERO, Micros::MAX);
                prop_assert_eq!(timeline.free_for_good(need.cpus, need.mem), for_good);
            }
        }

        #[test]
        fn draining_is_booking_one_by_one(tasks in vec((0..=4u32, 0..=8u64, 0..6u64), 0..12)) {
            let running = || tasks.iter().map(|&(cpus, mem, left)| (room(cpus, mem), Micros::from_secs(left)));
            let mut booked = Timeline::idle(room(16, 32));
            running().for_each(|(need, left)| booked.book(need, Micros::ZERO, left));
            prop_assert_eq!(Timeline::draining(room(16, 32), running()), booked);
        }
    }
}
