//! What the ledger's parts on one host share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use apollo_shared::model::ids::HostId;
use apollo_shared::transport::Token;
use apollo_shared::wire::client::rpc::{LedgerStatus, ProbeLedger};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::clock::Clock;
use crate::net::peers::Peers;

pub(super) const PROBE_TIME: Duration = Duration::from_millis(400);
pub(super) const MOST_PROBED: usize = 16;

pub(super) struct LedgerContext {
    pub here: HostId,
    pub name: String,
    pub path: PathBuf,
    pub token: Token,
    /// A directory for images that are being sent or received.
    pub scratch: PathBuf,
    pub clock: Clock,
    pub peers: Arc<Peers>,
    pub leader: watch::Sender<Option<HostId>>,
    pub voters: watch::Sender<Vec<HostId>>,
    /// Signalled when this host's replica has given some job to a manager.
    pub assigned: Notify,
}

impl LedgerContext {
    pub(super) fn set_leader(&self, host: HostId) {
        self.leader.send_if_modified(|leader| leader.replace(host) != Some(host));
    }
}

/// Probes `hosts` in parallel. An answer is `None` if it is late, or comes from an earlier ledger generation.
pub(super) fn probe_all(
    peers: &Arc<Peers>,
    hosts: impl Iterator<Item = HostId>,
) -> JoinSet<Option<(HostId, LedgerStatus)>> {
    let probe = |host| {
        let peers = peers.clone();
        async move {
            let probe = timeout(PROBE_TIME, peers.call(host, ProbeLedger {})).await.ok()?.ok()?;
            peers.on_ledger_generation(probe.ledger_generation).then_some(())?;
            for &(voter, address) in probe.voters.iter().take(MOST_PROBED) {
                address.inspect(|&address| peers.suggest(voter, address));
            }
            Some((host, probe))
        }
    };
    hosts.map(probe).collect()
}
