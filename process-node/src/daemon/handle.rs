//! How the daemon's other tasks reach the loop that owns the [`Node`].

use std::time::{Duration, Instant, SystemTime};

use apollo_shared::rpc::Refusal;
use apollo_shared::time::{Micros, Moment};
use tokio::sync::{mpsc, oneshot};

use crate::node::{Input, Node};

pub(super) const INBOX: usize = 1_024;

type Question = Box<dyn FnOnce(&mut Node, Moment) + Send>;

pub(super) enum Event {
    Input(Input),
    Question(Question),
    Leave,
}

/// The Unix time at the daemon's start, plus the time since, so that setting the system's clock changes nothing.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    origin: Instant,
    at_origin: Moment,
}

impl Clock {
    pub fn start() -> Self {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { origin: Instant::now(), at_origin: Moment(0) + Micros::from(unix) }
    }

    pub fn now(self) -> Moment {
        self.at_origin + Micros::from(self.origin.elapsed())
    }

    pub fn instant(self, at: Moment) -> tokio::time::Instant {
        (self.origin + Duration::from(at - self.at_origin)).into()
    }
}

#[derive(Clone)]
pub(super) struct NodeHandle(mpsc::Sender<Event>);

impl NodeHandle {
    pub fn new() -> (Self, mpsc::Receiver<Event>) {
        let (sender, inbox) = mpsc::channel(INBOX);
        (Self(sender), inbox)
    }

    /// Once the daemon is stopping, nobody listens.
    pub async fn tell(&self, input: Input) {
        let _ = self.0.send(Event::Input(input)).await;
    }

    pub async fn leave(&self) {
        let _ = self.0.send(Event::Leave).await;
    }

    pub fn tell_from_thread(&self, input: Input) {
        let _ = self.0.blocking_send(Event::Input(input));
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Node, Moment) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send(Event::Question(Box::new(|node, now| _ = answer.send(question(node, now))))).await;
        answered.await.map_err(|_| Refusal::Unreachable("the daemon is stopping".into()))
    }
}
