//! Fetches a large blob in pieces, from several hosts at once.
//!
//! Each source is asked for a new piece whenever one of its own has come, so it sends in proportion to its speed. How many
//! it is asked for at a time follows from its link.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use apollo_shared::model::files::{Blob, Pin};
use apollo_shared::model::ids::HostId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::Channel;
use apollo_shared::wire::client::rpc::{DataStream, Piece, Refusal, Source, Supply};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::pieces::{self, Assembly};
use super::{Transfers, theirs};
use crate::daemon::files::fanout::MOST_REFERRALS;
use crate::daemon::files::traffic::Partial;
use crate::store::blocking;

/// All of a host's fetches together have asked for at most this much at a time.
const MOST_ASKED: Bytes = Bytes::mib(32);
const LEAST_WINDOW: usize = 8;
/// A source is asked for as much as it has sent in so many round trips. A piece takes one, and one more for each time that
/// a packet of it is lost.
const ROUND_TRIPS: u32 = 4;
/// A smaller blob has come before a further source is up to speed.
const LEAST_SHARED: Bytes = Bytes::mib(8);
const MOST_SOURCES: usize = 4;

/// A host that has agreed to send pieces, for as long as `line` is open.
struct Supplier {
    host: HostId,
    line: (Channel, DataStream),
    asked: BTreeSet<u64>,
    /// When its latest pieces came.
    arrivals: VecDeque<Instant>,
}

impl Supplier {
    fn window(&mut self, round_trip: Duration) -> usize {
        while self.arrivals.pop_front_if(|at| at.elapsed() > round_trip * ROUND_TRIPS).is_some() {}
        LEAST_WINDOW.max(self.arrivals.len() + 2)
    }
}

enum Event {
    Agreed(Box<Supplier>),
    Declined,
    Piece(HostId, u64, Result<(), Refusal>),
}

/// What has come is kept from one try to the next.
struct Progress {
    assembly: Arc<Assembly>,
    partial: Arc<watch::Sender<Partial>>,
}

pub(super) struct Pull {
    transfers: Arc<Transfers>,
    pin: Pin,
    blob: Blob,
    progress: Option<Progress>,
}

/// The error inside is the host to ask instead.
async fn ask(
    transfers: Arc<Transfers>,
    host: HostId,
    blob: Blob,
    source: Source,
) -> Result<Result<Supplier, HostId>, Refusal> {
    let to = transfers.here;
    let asking = async move |mut channel: Channel| {
        let stream = channel.open(Supply { blob, to, source }).await?;
        let referred = channel.reply::<Supply>().await.map_err(theirs)?;
        let line = (channel, stream);
        Ok(referred.map_or(Ok(Supplier { host, line, asked: BTreeSet::new(), arrivals: VecDeque::new() }), Err))
    };
    transfers.ask(host, asking).await
}

async fn fetch_piece(transfers: &Transfers, host: HostId, piece: Piece, into: Arc<Assembly>) -> Result<(), Refusal> {
    // The piece may wait long behind others, so it is the host as a whole that must not fall silent.
    let (mut channel, silence) = transfers.peers.watched_channel(host).await?;
    let (index, stream) = (piece.index, channel.open(piece).await?);
    let data = tokio::select! {
        data = channel.data(stream) => data.map_err(theirs)?.unwrap_or_default(),
        silent = silence => return Err(silent),
    };
    blocking(move || into.add(index, &data)).await
}

impl Pull {
    pub fn new(transfers: Arc<Transfers>, pin: Pin, blob: Blob) -> Self {
        Self { transfers, pin, blob, progress: None }
    }

    /// Follows the first holder's referrals to a parent, and takes the help of the other holders.
    pub async fn through_tree(&mut self, holders: &[HostId]) -> Result<(), Refusal> {
        let mut next = holders.first().copied();
        for _ in 0..MOST_REFERRALS {
            let Some(host) = next.filter(|&host| host != self.transfers.here) else { break };
            match ask(self.transfers.clone(), host, self.blob, Source::Parent).await? {
                Ok(parent) => {
                    let is_shared = self.blob.size >= LEAST_SHARED;
                    let further = holders[1..].iter().copied().filter(|&other| other != host && is_shared);
                    return self.pull(parent, further.take(MOST_SOURCES - 1).collect()).await;
                }
                Err(referred) => next = Some(referred),
            }
        }
        Err(Refusal::Absent("the referrals lead nowhere".into()))
    }

    /// Fails with [`Refusal::Failed`] only if this host's disk does.
    pub async fn directly(&mut self, holder: HostId) -> Result<(), Refusal> {
        let supplier = ask(self.transfers.clone(), holder, self.blob, Source::LastResort).await?;
        self.pull(supplier.map_err(|_| Refusal::unexpected())?, Vec::new()).await
    }

    async fn pull(&mut self, first: Supplier, further: Vec<HostId>) -> Result<(), Refusal> {
        let (store, pin, blob) = (self.transfers.store.clone(), self.pin, self.blob);
        let progress = match self.progress.take() {
            Some(progress) => progress,
            None => {
                let store = store.clone();
                let assembly = Arc::new(blocking(move || Assembly::new(&store, blob)).await?);
                Progress { partial: self.transfers.traffic.expect(blob.digest, assembly.file.clone()), assembly }
            }
        };
        let suppliers = match self.collect(&progress, first, further).await {
            Ok(suppliers) => suppliers,
            Err(error) => {
                self.progress = Some(progress);
                return Err(error);
            }
        };
        let assembly = progress.assembly.clone();
        blocking(move || assembly.keep(&store, pin)).await?;
        for Supplier { line: (mut channel, stream), .. } in suppliers {
            let _ = channel.respond(&stream.end()).await;
        }
        Ok(())
    }

    /// Gets the pieces that have yet to come. Returns the suppliers that have not failed.
    async fn collect(
        &self,
        progress: &Progress,
        first: Supplier,
        further: Vec<HostId>,
    ) -> Result<Vec<Supplier>, Refusal> {
        let (Self { transfers, blob, .. }, mut events) = (self, JoinSet::new());
        // They are asked only now that this host is sure of the blob, since they will refer others to it.
        for host in further {
            let asking = ask(transfers.clone(), host, *blob, Source::Further);
            events.spawn(async {
                asking.await.ok().and_then(Result::ok).map_or(Event::Declined, |it| Event::Agreed(it.into()))
            });
        }
        let mut suppliers = vec![first];
        let (mut unasked, mut given_back) = (0..pieces::count(blob.size), BTreeSet::new());
        let lacks = |index: &u64| !progress.partial.borrow().has(*index);
        while progress.partial.borrow().received < blob.size.0 {
            let share = MOST_ASKED.0 / pieces::LENGTH / transfers.traffic.count_coming().max(1);
            let share = (share as usize / suppliers.len().max(1)).max(1);
            for at in 0..suppliers.len() {
                let host = suppliers[at].host;
                let window = suppliers[at].window(transfers.peers.round_trip(host)).min(share);
                while suppliers[at].asked.len() < window {
                    let next = std::iter::from_fn(|| given_back.pop_first().or_else(|| unasked.next())).find(lacks);
                    // At the end, a source that has nothing left to do is asked for what slower ones still owe.
                    let owed = || suppliers.iter().flat_map(|it| &it.asked).copied().filter(lacks).max();
                    let Some(index) = next.or_else(|| owed().filter(|_| suppliers[at].asked.is_empty())) else { break };
                    suppliers[at].asked.insert(index);
                    let (transfers, into) = (transfers.clone(), progress.assembly.clone());
                    let piece = Piece { digest: blob.digest, to: transfers.here, index };
                    events.spawn(
                        async move { Event::Piece(host, index, fetch_piece(&transfers, host, piece, into).await) },
                    );
                }
            }
            let Some(event) = events.join_next().await else { return Err(Refusal::unexpected()) };
            match event.map_err(|panic| Refusal::Failed(panic.to_string()))? {
                Event::Agreed(supplier) => suppliers.push(*supplier),
                Event::Declined => {}
                Event::Piece(_, _, Err(error @ Refusal::Failed(_))) => return Err(error),
                Event::Piece(host, _, Err(error)) => {
                    given_back.extend(suppliers.extract_if(.., |it| it.host == host).flat_map(|it| it.asked));
                    if suppliers.is_empty() {
                        return Err(error);
                    }
                }
                Event::Piece(host, index, Ok(())) => {
                    let range = pieces::range(blob.size, index);
                    progress.partial.send_modify(|partial| partial.add(index, range.end - range.start));
                    for supplier in suppliers.iter_mut().filter(|it| it.host == host) {
                        supplier.asked.remove(&index);
                        supplier.arrivals.push_back(Instant::now());
                    }
                }
            }
        }
        Ok(suppliers)
    }
}
