//! One task in a host's queue.

use std::cmp::Reverse;
use std::sync::Arc;

use apollo_shared::model::estimate::Estimate;
use apollo_shared::model::ids::LeaseGeneration;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::{Class, JobRank};
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::stored::record::DispatchInfo;
use apollo_shared::wire::peer::message::{Dispatch, Held, ToManager};

use super::Sender;
use super::hold::Hold;
use crate::node::Output;

/// A task's place in the queue: by its job's rank, and then by the longest path to its job's end. The lesser starts
/// first.
pub(super) type Rank = (JobRank, Reverse<Micros>);

/// A manager is told of a new start if it is off by this much, and by a quarter of the wait that it was last told.
const LEAST_NEWS: Micros = Micros::from_millis(50);
/// The weight of the newest sample in a fetch's rate.
const RATE_WEIGHT: f64 = 0.3;

/// How far a fetch had come when it was last looked at.
#[derive(Clone, Copy)]
struct Progress {
    at: Moment,
    /// So far, and in all.
    bytes: [Bytes; 2],
    per_second: f64,
    is_told: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Inputs {
    Missing,
    Coming,
    /// They have all been here since this time.
    Here(Moment),
}

#[derive(Clone)]
pub(super) struct Waiting {
    pub dispatch: Arc<Dispatch>,
    pub sender: Sender,
    /// The job's latest rank. All its queued tasks get the same, so that they keep their order among themselves.
    pub job_rank: JobRank,
    pub class: Class,
    /// At first that of the dispatch. A manager may move an exclusive attempt that has started to a later one.
    pub lease_generation: LeaseGeneration,
    pub arrived: Moment,
    /// The queue has settled with this task in it, so giving it back now counts as a recall and not as a bounce.
    pub accepted: bool,
    pub patience: Micros,
    pub inputs: Inputs,
    pub fetched: Bytes,
    /// When it could first have started, had its inputs been here.
    pub room_at: Option<Moment>,
    progress: Option<Progress>,
    /// When its manager expects it to start.
    told_start: Moment,
    /// Set if the task is a part of a gang.
    pub hold: Option<Box<Hold>>,
}

impl Waiting {
    pub fn new(now: Moment, sender: Sender, dispatch: Arc<Dispatch>, inputs: Inputs) -> Self {
        let Dispatch { job_rank, patience, info, .. } = *dispatch;
        Self {
            class: info.class,
            lease_generation: info.lease_generation,
            hold: Hold::of(now, &dispatch),
            dispatch,
            sender,
            job_rank,
            arrived: now,
            accepted: false,
            patience,
            inputs,
            fetched: Bytes::ZERO,
            room_at: None,
            progress: None,
            told_start: now + info.predicted.wait + info.predicted.transfer,
        }
    }

    pub fn rank(&self) -> Rank {
        (self.job_rank, Reverse(self.dispatch.path))
    }

    pub fn give_back(&self, out: &mut Output) {
        let fetched = matches!(self.inputs, Inputs::Here(_));
        self.sender.tell(out, ToManager::Bounced { attempt: self.dispatch.attempt, fetched, recalled: self.accepted });
    }

    pub fn held(&self, started: Moment) -> Held {
        let Dispatch { attempt, task, info, .. } = *self.dispatch;
        Held {
            attempt,
            task,
            info: DispatchInfo { class: self.class, lease_generation: self.lease_generation, ..info },
            is_frozen: false,
            age: Micros::ZERO,
            actual: self.timing(started),
            checkpoint: None,
            probed: None,
            exit: None,
        }
    }

    pub fn on_progress(&mut self, now: Moment, bytes: [Bytes; 2]) {
        let (since, before) = self.progress.map_or((self.arrived, Bytes::ZERO), |last| (last.at, last.bytes[0]));
        let rate = (bytes[0] - before).0 as f64 / (now - since).secs_f64().max(1e-3);
        let last = self.progress.map(|last| last.per_second).filter(|&last| last > 0.0).unwrap_or(rate);
        self.progress =
            Some(Progress { at: now, bytes, per_second: last + RATE_WEIGHT * (rate - last), is_told: false });
    }

    /// When the inputs should all be here: by the rate of their fetch so far, or else as the manager predicted.
    fn fetch_end(&self) -> Moment {
        match self.progress.filter(|progress| progress.per_second >= 1.0) {
            Some(Progress { at, bytes: [done, all], per_second, .. }) => {
                at + Micros::from_secs_f64((all - done).0 as f64 / per_second)
            }
            None => self.arrived + self.dispatch.fetch,
        }
    }

    /// Tells the manager if the task will not start when it expects, or if its fetch has moved on.
    pub fn keep_manager_informed(&mut self, now: Moment, start_in: Micros, out: &mut Output) {
        let progress = self.progress.as_mut().filter(|_| self.inputs == Inputs::Coming);
        let (fetched, has_moved) = progress.map(|it| (it.bytes, !std::mem::replace(&mut it.is_told, true))).unzip();
        let off_by = Micros((now + start_in).0.abs_diff(self.told_start.0));
        if has_moved == Some(true) || off_by > LEAST_NEWS.max((self.told_start - self.arrived) / 4) {
            self.told_start = now + start_in;
            self.sender.tell(out, ToManager::Queued { attempt: self.dispatch.attempt, start_in, fetched });
        }
    }

    /// How long until the task's inputs should all be here.
    pub fn ready_in(&self, now: Moment) -> Micros {
        match self.inputs {
            Inputs::Here(_) => Micros::ZERO,
            Inputs::Missing | Inputs::Coming => {
                Estimate::exactly(self.fetch_end() - self.arrived).remaining(now - self.arrived)
            }
        }
    }

    /// The latest start that the task's manager accepts. A slow fetch moves it back.
    pub fn deadline(&self) -> Moment {
        let inputs_at = if let Inputs::Here(since) = self.inputs { since } else { self.fetch_end() };
        self.arrived + self.patience + (inputs_at - self.arrived - self.dispatch.fetch)
    }

    /// How long the task has waited for room and for its inputs, if it leaves the queue now.
    pub fn timing(&self, now: Moment) -> Timing {
        let inputs_at = if let Inputs::Here(since) = self.inputs { since } else { now };
        let transfer = self.room_at.map_or(Micros::ZERO, |room_at| inputs_at - room_at);
        Timing { wait: now - self.arrived - transfer, transfer, runtime: Micros::ZERO }
    }
}
