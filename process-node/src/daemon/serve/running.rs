//! Gathers what runs on each host.

use std::time::Duration;

use apollo_shared::model::ids::HostId;
use apollo_shared::wire::client::rpc::{ListRunning, Refusal};
use apollo_shared::wire::client::running::RunningAttempt;
use futures_util::StreamExt;

use crate::daemon::Host;

const AT_ONCE: usize = 64;
const PATIENCE: Duration = Duration::from_secs(2);

/// `None` stands for a host that has not answered.
pub(super) async fn on(host: &Host, hosts: Vec<HostId>) -> Result<Vec<Option<Vec<RunningAttempt>>>, Refusal> {
    if hosts.len() > ListRunning::MOST_HOSTS {
        return Err(Refusal::Invalid(format!("ask about {} hosts at most", ListRunning::MOST_HOSTS)));
    }
    let ask = |other: HostId| async move {
        if other == host.identity.host.id {
            return host.node.ask(|node, now| node.running(now)).await.ok();
        }
        tokio::time::timeout(PATIENCE, host.peers.call(other, ListRunning { hosts: vec![other] }))
            .await
            .ok()?
            .ok()?
            .pop()?
    };
    Ok(futures_util::stream::iter(hosts).map(ask).buffered(AT_ONCE).collect().await)
}
