//! What a host does for a member of a gang beyond running it: it gives it a secret, and learns where its agent listens.

use std::net::SocketAddr;

use apollo_shared::model::ids::AttemptId;
use apollo_shared::transport::Token;
use apollo_shared::wire::client::streams::LogStream;
use apollo_shared::wire::peer::message::{Dispatch, GangPlace, Probed};

use super::ProcessRunner;
use super::replicas::free_port;
use crate::runner::reaper::log_path;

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
