//! What a host does for a member of a gang beyond running it: it gives it a secret, learns where its agent listens, and
//! notes why it stops it.

use std::net::SocketAddr;

use apollo_shared::model::ids::AttemptId;
use apollo_shared::transport::Token;
use apollo_shared::wire::client::running::Nudge;
use apollo_shared::wire::client::streams::LogStream;
use apollo_shared::wire::peer::message::{Dispatch, GangPlace, Probed};

use super::ProcessRunner;
use super::replicas::free_port;
use crate::runner::Signal;
use crate::runner::reaper::log_path;
use crate::runner::reaper::protocol::{Desired, Order};

impl ProcessRunner {
    /// This host's name and address, and the secret that every host of the gang derives alike. A leader gets a free port.
    pub(super) fn place_in_gang(&self, dispatch: &Dispatch, place: &GangPlace) -> ((String, SocketAddr), Token) {
        let (AttemptId { epoch, serial, .. }, ip) = (dispatch.attempt, self.host.address.ip());
        let leader = [dispatch.work.key.0, epoch.0.into(), serial.wrapping_sub(place.rank.into())];
        let port = if place.rank == 0 { free_port(ip, None, |_| false) } else { 0 };
        (
            (self.host.name.clone(), (ip, port).into()),
            self.token.derive("gang", &leader.map(u64::to_le_bytes).concat()).into(),
        )
    }

    /// Stops a follower that its leader may still need.
    pub fn evict(&self, attempt: AttemptId) {
        if let Some(active) = self.active.lock().get_mut(&attempt) {
            active.is_evicted |= matches!(*active.desired.borrow(), Desired::Run(_));
        }
        self.desire(attempt, Desired::End(Signal::Stop));
    }

    /// The reaper is told of an eviction as of a requeue, which no follower has otherwise. It keeps that as the cause of
    /// the end, for whichever daemon hears of it.
    pub(super) fn order_for(&self, attempt: AttemptId, desired: Desired) -> Order {
        let is_evicted = || self.active.lock().get(&attempt).is_some_and(|active| active.is_evicted);
        match desired {
            Desired::End(Signal::Stop) if is_evicted() => Order::Nudge(attempt, Nudge::Requeue),
            _ => Order::Control(attempt, desired),
        }
    }

    /// Waits until a follower's agent has printed its port. `None` if the attempt ends first, or is no follower.
    pub async fn agent_of(&self, attempt: AttemptId) -> Option<Probed> {
        self.active.lock().get(&attempt).filter(|active| active.is_follower)?;
        loop {
            let mut wrote = self.watch(attempt).await?;
            let printed = tokio::fs::read_to_string(log_path(&self.logs, attempt, LogStream::Stdout)).await;
            if let Some(port) = printed.ok().and_then(|text| text.strip_suffix('\n')?.parse().ok()) {
                return Some(Probed { address: SocketAddr::new(self.host.address.ip(), port), is_ready: true });
            }
            wrote.changed().await.ok()?;
        }
    }
}
