//! The feed: the stream by which a host learns of changes to the roster, and to the jobs that it manages. It comes from
//! the leader, or in a large cluster through a relay of the host's block, or a gateway.

use std::sync::Arc;

use apollo_shared::model::ids::HostId;
use apollo_shared::stored::record::JobRecord;
use apollo_shared::transport::{Channel, SILENCE};
use apollo_shared::wire::client::rpc::{
    Call, EventStream, FeedEvent, Follow, Following, GetFeedStart, HostRecords, LedgerRequest, Refusal, Response, Way,
};
use tokio::sync::broadcast;
use tokio::time::timeout;

use super::{Ledger, PATIENCE};
use crate::ledger::replica::not_leading;
use crate::ledger::state::Change;

/// Whether this host relays its own feed to other hosts.
#[derive(Default)]
pub(crate) enum Passing {
    /// This host is one of its block's relays, but has no feed at the moment.
    #[default]
    Soon,
    Now(broadcast::Sender<Arc<Change>>),
    Never,
}

impl Ledger {
    pub async fn feed(
        self: &Arc<Self>,
        relay: Option<HostId>,
        following: Following,
    ) -> Result<(Channel, EventStream), Refusal> {
        *self.relay.lock() = relay;
        self.open_feed(relay, following).await
    }

    async fn open_feed(
        self: &Arc<Self>,
        relay: Option<HostId>,
        following: Following,
    ) -> Result<(Channel, EventStream), Refusal> {
        let open = async |source| {
            if source != self.context.here {
                let mut channel = self.context.peers.channel(source).await?;
                let stream = channel.open(Follow { following: following.clone() }).await?;
                return Ok((channel, stream));
            }
            let (ledger, following, (ours, theirs)) = (self.clone(), following.clone(), tokio::io::duplex(64 << 10));
            let [ours, mut theirs] =
                [ours, theirs].map(tokio::io::split).map(|(reader, writer)| Channel::new(reader, writer));
            let stream = EventStream::default();
            tokio::spawn(async move { ledger.serve_as_leader(following, &mut theirs, stream).await });
            Ok((ours, stream))
        };
        match relay {
            Some(relay) => open(relay).await,
            None => self.with_leader(PATIENCE, open).await,
        }
    }

    /// For requests that every host makes now and then. Going through the relay spares the leader a connection to each host.
    pub async fn call_through_relay<R: Call + Into<LedgerRequest>>(&self, request: R) -> Result<R::Reply, Refusal> {
        let Some(relay) = *self.relay.lock() else { return self.call(request).await };
        self.context.peers.call(relay, request).await
    }

    /// Ends the feeds that this host was relaying until now.
    pub fn set_passing(&self, passing: Passing) {
        self.passed_on.send_replace(passing);
    }

    pub fn pass_on(&self, change: impl FnOnce() -> Change) {
        if let Passing::Now(followers) = &*self.passed_on.borrow() {
            let _ = followers.send(Arc::new(change()));
        }
    }

    /// Streams the feed to another host. Fails with [`Refusal::Invalid`] if it is asked to relay, and is no relay.
    pub async fn serve_feed(
        self: &Arc<Self>,
        following: Following,
        channel: &mut Channel,
        stream: EventStream,
    ) -> Response {
        match following.way {
            Way::Leader => self.serve_as_leader(following, channel, stream).await,
            Way::Relay => self.serve_as_relay(following, channel, stream).await,
            Way::Gateway => self.serve_as_gateway(following, channel, stream).await,
        }
    }

    async fn serve_as_leader(&self, following: Following, channel: &mut Channel, stream: EventStream) -> Response {
        let replica = self.working_replica()?;
        let changes = replica.feed.subscribe();
        let present = channel.working(replica.call(GetFeedStart { following: following.clone() })).await??;
        tokio::select! {
            biased;
            () = replica.leadership_lost() => Err(not_leading()),
            ended = self.send_feed(&following, present, changes, || replica.voters(), channel, stream) => ended,
        }
    }

    async fn serve_as_gateway(
        self: &Arc<Self>,
        following: Following,
        channel: &mut Channel,
        stream: EventStream,
    ) -> Response {
        // The follower may reach the leader though this host cannot, so it is told to look elsewhere.
        let cut_off = |error: Refusal| Refusal::Invalid(error.to_string());
        let opening = self.open_feed(None, Following { way: Way::Leader, ..following });
        let (mut feed, incoming) = channel.working(opening).await?.map_err(cut_off)?;
        let mut leader_changed = std::pin::pin!(self.leader_changed());
        loop {
            let next = async {
                tokio::select! {
                    event = feed.event(incoming) => event.map_err(|error| cut_off(error.into()))?,
                    () = &mut leader_changed => Err(not_leading()),
                }
            };
            let event = channel.working(next).await??;
            channel.send_event(stream, event).await?;
        }
    }

    async fn serve_as_relay(&self, following: Following, channel: &mut Channel, stream: EventStream) -> Response {
        let mut passing = self.passed_on.subscribe();
        let subscribing = async {
            match timeout(SILENCE, passing.wait_for(|passing| !matches!(passing, Passing::Soon))).await.ok()?.as_deref()
            {
                Ok(Passing::Now(followers)) => Some(followers.subscribe()),
                _ => None,
            }
        };
        let changes = channel.working(subscribing).await?;
        let changes = changes.ok_or_else(|| Refusal::Invalid("this host passes on no feed".into()))?;
        let present = channel.working(self.call(GetFeedStart { following: following.clone() })).await??;
        self.send_feed(&following, present, changes, || self.context.voters.borrow().clone(), channel, stream).await
    }

    async fn send_feed(
        &self,
        following: &Following,
        (roster, jobs): (HostRecords, Vec<JobRecord>),
        mut changes: broadcast::Receiver<Arc<Change>>,
        voters: impl Fn() -> Vec<HostId>,
        channel: &mut Channel,
        stream: EventStream,
    ) -> Response {
        let (mut told, mut voter_changes) = (roster.voters.clone(), self.context.voters.subscribe());
        voter_changes.mark_changed();
        let managed = jobs.iter().map(|job| (job.id, job.epoch)).collect();
        let leader = self.leader().unwrap_or(self.context.here);
        channel.send_event(stream, FeedEvent::Opened { leader, managed }).await?;
        channel.send_event(stream, FeedEvent::Hosts(roster)).await?;
        for job in jobs {
            channel.send_event(stream, FeedEvent::Assignment(following.host, job)).await?;
        }
        let is_wanted = |host: &HostId| {
            *host == following.host || following.block.as_ref().is_some_and(|block| block.contains(host))
        };
        loop {
            let next = async {
                loop {
                    let change = tokio::select! {
                        biased;
                        change = changes.recv() => change.map_err(|error| Refusal::Unreachable(error.to_string()))?,
                        _ = voter_changes.changed() => if told == voters() { continue } else { break Ok::<_, Refusal>(None) },
                    };
                    if !matches!(&*change, Change::Duty(host, _) if !is_wanted(host)) {
                        break Ok(Some(change));
                    }
                }
            };
            let hosts = match channel.working(next).await??.as_deref() {
                Some(Change::Host(record)) => vec![record.clone()],
                Some(Change::Duty(host, job)) => {
                    channel.send_event(stream, FeedEvent::Assignment(*host, job.clone())).await?;
                    continue;
                }
                _ => Vec::new(),
            };
            told = voters();
            channel
                .send_event(stream, FeedEvent::Hosts(HostRecords { hosts, all_ids: None, voters: told.clone() }))
                .await?;
        }
    }
}
