//! What each parked task waits for.

use apollo_shared::model::ids::{HostId, TaskId};
use apollo_shared::model::time::{Micros, Moment};
use rustc_hash::FxHashMap;

use crate::graph::Ready;

const LOOK_AGAIN: Micros = Micros::from_millis(250);
const LOOK_AGAIN_PER_TASK: Micros = Micros(100);

#[derive(Clone, Copy)]
pub enum ParkedFor {
    /// An output of this task, which is being made again.
    Output(TaskId),
    /// A host that has an input, may be running the task, or has too small a disk for it.
    Host(HostId),
    /// The time to try again, after a fetch that failed on this host.
    Backoff(HostId, Moment),
}

/// A parked task still counts against `max_parallel`. That matters for one that an unreachable host may be running.
#[derive(Default)]
pub struct ParkedTasks {
    by_producer: FxHashMap<TaskId, Vec<Ready>>,
    /// Each with the host that it waits for, and the end of its backoff if it has one.
    by_host: Vec<(Ready, HostId, Option<Moment>)>,
    look_at: Option<Moment>,
}

impl ParkedTasks {
    pub(super) fn add(&mut self, ready: Ready, reason: ParkedFor) {
        match reason {
            ParkedFor::Output(producer) => self.by_producer.entry(producer).or_default().push(ready),
            ParkedFor::Host(host) => self.by_host.push((ready, host, None)),
            ParkedFor::Backoff(host, until) => self.by_host.push((ready, host, Some(until))),
        }
    }

    pub(super) fn take_readers(&mut self, producer: TaskId) -> Vec<Ready> {
        if self.by_producer.is_empty() { Vec::new() } else { self.by_producer.remove(&producer).unwrap_or_default() }
    }

    pub(super) fn take_due(&mut self, now: Moment) -> Vec<Ready> {
        if self.look_at.take_if(|at| *at <= now).is_none() {
            return Vec::new();
        }
        self.by_host.extract_if(.., |&mut (.., until)| until <= Some(now)).map(|(ready, ..)| ready).collect()
    }

    pub(super) fn take(&mut self, task: TaskId) -> Vec<Ready> {
        self.by_host.extract_if(.., |(ready, ..)| ready.task == task).map(|(ready, ..)| ready).collect()
    }

    /// Each task, with the producer that it waits for if it waits for one.
    pub(super) fn all(&self) -> impl Iterator<Item = (TaskId, Option<TaskId>)> {
        let readers = self.by_producer.iter().flat_map(|(&producer, all)| all.iter().map(move |it| (it, producer)));
        let others = self.by_host.iter().map(|(ready, ..)| (ready.task, None));
        readers.map(|(ready, producer)| (ready.task, Some(producer))).chain(others)
    }

    /// Has the tasks that wait for a host tried again when the manager next acts.
    pub fn look_now(&mut self) {
        self.look_at = Some(Moment(0));
    }

    /// When to try the tasks that wait for a host again, if there are any.
    pub fn next_look(&mut self, now: Moment) -> Option<Moment> {
        let count = self.by_host.len() as u64;
        (count > 0).then(|| *self.look_at.get_or_insert(now + LOOK_AGAIN + LOOK_AGAIN_PER_TASK * count))
    }

    pub fn awaited_by(&self, task: TaskId) -> Option<HostId> {
        self.by_host.iter().find(|(ready, ..)| ready.task == task).map(|&(_, host, _)| host)
    }

    pub fn first_awaited(&self) -> Option<HostId> {
        self.by_host.iter().find(|(.., until)| until.is_none()).map(|&(_, host, _)| host)
    }
}
