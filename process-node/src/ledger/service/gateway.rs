//! The way to the leader in a very large cluster. A host sends its requests to one of a fixed number of *gateways*, which
//! passes them on, and [stages](crate::ledger::raft::staging) tasks' records at the voters.

use std::time::Duration;

use apollo_shared::model::ids::HostId;
use apollo_shared::stored::record::Command;
use apollo_shared::wire::client::rpc::{Call, LedgerRequest, ProposeStaged, Refusal, Request, Response, Stage};
use serde_bytes::ByteBuf;
use tokio::time::{Instant, timeout};

use super::{Ledger, PATIENCE};
use crate::ledger::packing::pack_command;
use crate::store::blocking;

/// A gateway that has failed is passed over for this long.
const DETOUR: Duration = Duration::from_secs(60);
/// By then the leader has long sent a voter the command itself.
const STAGING_TIME: Duration = Duration::from_secs(1);

/// A gateway looks for a leader only this long, since the host that has asked it may reach one itself.
const GATEWAY_PATIENCE: Duration = Duration::from_secs(2);

/// A gateway that has stood still may pass on a request long after its host has sent it again and gone on. That would do harm
/// with a command such as a cancel, which names no epoch. Those are rare, and go straight to the leader.
fn may_come_late(request: &LedgerRequest) -> bool {
    match request {
        LedgerRequest::Propose { command, .. } => matches!(command, Command::Record(_) | Command::Submit(_)),
        _ => true,
    }
}

impl Ledger {
    pub fn set_gateways(&self, gateways: &[HostId]) {
        *self.gateways.lock() = gateways.iter().map(|&gateway| (gateway, Instant::now())).collect();
    }

    /// Sends a request to the leader. Every request is idempotent, so it is repeated if a gateway fails or the leader changes.
    pub async fn forward(&self, request: LedgerRequest) -> Response {
        let (here, now) = (self.context.here, Instant::now());
        let gateway = self.gateways.lock().iter().find(|&&(_, from)| from <= now).map(|&(gateway, _)| gateway);
        match gateway.filter(|_| may_come_late(&request)) {
            Some(gateway) if gateway == here || self.leader() == Some(here) => {
                return self.stage_and_ask(request, PATIENCE).await;
            }
            Some(gateway) => {
                let asked = Request::Gateway(request.clone());
                match async { self.context.peers.channel(gateway).await?.exchange(&asked).await? }.await {
                    Err(Refusal::Unreachable(reason)) => tracing::debug!(reason, "a gateway did not answer"),
                    answer => return answer,
                }
                self.gateways.lock().iter_mut().filter(|it| it.0 == gateway).for_each(|it| it.1 = now + DETOUR);
            }
            None => {}
        }
        self.ask_leader(&request, PATIENCE).await
    }

    /// What a gateway does with another host's request.
    pub async fn pass_to_leader(&self, request: LedgerRequest) -> Response {
        self.stage_and_ask(request, GATEWAY_PATIENCE).await
    }

    async fn stage_and_ask(&self, request: LedgerRequest, patience: Duration) -> Response {
        let LedgerRequest::Propose { command, reply } = request else {
            return self.ask_leader(&request, patience).await;
        };
        let (packed, command) = blocking(move || Ok((pack_command(&command), command))).await?;
        let Some(packed) = packed else {
            return self.ask_leader(&LedgerRequest::Propose { command, reply }, patience).await;
        };
        let voters = self.context.voters.borrow().clone();
        for voter in voters.into_iter().filter(|&voter| Some(voter) != self.leader()) {
            let (peers, stage) = (self.context.peers.clone(), Stage { packed: packed.clone() });
            tokio::spawn(timeout(STAGING_TIME, async move { peers.call(voter, stage).await }));
        }
        reply.with(ProposeStaged::unwrap(self.ask_leader(&ProposeStaged { packed }.into(), patience).await?)?)
    }

    pub async fn stage(&self, packed: ByteBuf) -> Result<(), Refusal> {
        self.working_replica()?.network.staged.add(packed).await.map(drop)
    }
}
