//! The QUIC connections to other hosts. A connection serves both directions, whichever side dialled it.
//! One that is not used is closed, and a host that is never talked to costs only its address.
//! None of this waits for the ledger, whose own copies have to find each other through it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use apollo_shared::codec::WIRE;
use apollo_shared::model::ids::{Boot, HostId, LedgerGeneration};
use apollo_shared::stored::record::HostRecord;
use apollo_shared::transport::{Channel, DATAGRAM_BUDGET, DialError, Endpoint, FrameError, SILENCE, frame};
use apollo_shared::wire::client::rpc::{Call, Refusal};
use apollo_shared::wire::peer::message::{Hello, Packet};
use apollo_shared::wire::peer::note::Note;
use parking_lot::Mutex;
use quinn::{Connection, SendStream};
use tokio::sync::{mpsc, watch};

use crate::store::home::Contact;

/// The most packets that may wait for one host. More are dropped, and the node sends their messages again.
const OUTBOX: usize = 256;
const PARTS_OF_SILENCE: u32 = 4;

/// The queue of packets for one host. `None` until there is something to send.
type Outbox = Option<mpsc::Sender<Packet>>;

#[derive(Default)]
struct Route {
    name: Option<String>,
    advertised: Option<SocketAddr>,
    /// Where the host was last reached, for when its advertised address is old or does not work from here.
    proven: Option<SocketAddr>,
    /// The latest start of the host's daemon that has spoken to this one.
    boot: Boot,
    connection: Option<Connection>,
    is_dialling: bool,
    failure: String,
    /// The last dial was refused for the version of the protocol.
    is_other_version: bool,
}

struct Line {
    host: HostId,
    route: watch::Sender<Route>,
    /// Counts the open channels to the host: each holds a clone.
    users: Arc<()>,
    own: Arc<Own>,
}

struct Own {
    host: HostId,
    boot: Boot,
    ledger_generation: watch::Sender<LedgerGeneration>,
    endpoint: Endpoint,
    /// Takes each connection that we dial, so that it is served like one that we accept.
    dialled: mpsc::Sender<(HostId, Connection)>,
}

pub(crate) struct Peers {
    own: Arc<Own>,
    lines: Mutex<BTreeMap<HostId, (Arc<Line>, Outbox)>>,
}

impl Peers {
    pub fn new(host: &HostRecord, endpoint: Endpoint, dialled: mpsc::Sender<(HostId, Connection)>) -> Self {
        let own =
            Own { host: host.id, boot: host.boot, ledger_generation: watch::Sender::default(), endpoint, dialled };
        Self { own: Arc::new(own), lines: Mutex::default() }
    }

    /// The latest generation of the ledger that this host has heard of.
    pub fn ledger_generation(&self) -> watch::Receiver<LedgerGeneration> {
        self.own.ledger_generation.subscribe()
    }

    /// Notes a generation of the ledger. False if a later one is known.
    pub fn on_ledger_generation(&self, ledger_generation: LedgerGeneration) -> bool {
        let latest = &self.own.ledger_generation;
        latest.send_if_modified(|known| ledger_generation > std::mem::replace(known, ledger_generation.max(*known)));
        *latest.borrow() == ledger_generation
    }

    fn change(&self, host: HostId, change: impl FnOnce(&mut Route)) {
        if host != self.own.host {
            let mut lines = self.lines.lock();
            let line = || {
                Arc::new(Line { host, route: watch::Sender::default(), users: Arc::default(), own: self.own.clone() })
            };
            let (line, _) = lines.entry(host).or_insert_with(|| (line(), None));
            line.route.send_modify(change);
        }
    }

    fn line(&self, host: HostId) -> Option<Arc<Line>> {
        self.lines.lock().get(&host).map(|(line, _)| line.clone())
    }

    pub fn on_contact(&self, contact: Contact) {
        self.change(contact.id, |route| {
            let has_moved = route.advertised.replace(contact.address).is_some_and(|before| before != contact.address);
            if has_moved && route.live().is_none() {
                route.proven = None;
            }
            route.name = Some(contact.name);
        });
    }

    pub fn on_host(&self, host: &HostRecord) {
        if host.is_forgotten && host.is_gone() {
            self.lines.lock().remove(&host.id);
        } else {
            self.on_contact(host.into());
        }
    }

    /// Notes an address at which some other host has reached `host`.
    pub fn suggest(&self, host: HostId, address: SocketAddr) {
        self.change(host, |route| route.proven = route.proven.filter(|_| route.live().is_some()).or(Some(address)));
    }

    /// Uses `connection` for this start of the host's daemon. One to an earlier start is dead, even if it has not timed
    /// out yet.
    pub fn adopt(&self, host: HostId, boot: Boot, connection: &Connection) {
        self.change(host, |route| {
            if boot > route.boot || route.live().is_none() {
                (route.boot, route.proven) = (boot.max(route.boot), Some(connection.remote_address()));
                route.connection = Some(connection.clone());
            }
        });
    }

    pub fn send(&self, host: HostId, packet: Packet) {
        if let Some((line, outbox)) = self.lines.lock().get_mut(&host) {
            let outbox = outbox.get_or_insert_with(|| {
                let (outbox, packets) = mpsc::channel(OUTBOX);
                tokio::spawn(send_packets(line.clone(), packets));
                outbox
            });
            let _ = outbox.try_send(packet);
        }
    }

    pub fn has_channel_to(&self, host: HostId) -> bool {
        self.line(host).is_some_and(|line| Arc::strong_count(&line.users) > 1)
    }

    /// Notes that one of the connections to `host` has closed.
    pub fn on_closed(&self, host: HostId) {
        if let Some((line, outbox)) = self.lines.lock().get_mut(&host) {
            let is_closed = |connection: &mut Connection| connection.close_reason().is_some();
            if line.route.send_if_modified(|route| route.connection.take_if(is_closed).is_some()) {
                *outbox = None;
            }
        }
    }

    pub fn count(&self) -> usize {
        self.lines.lock().len()
    }

    pub fn known(&self) -> Vec<HostId> {
        self.lines.lock().keys().copied().collect()
    }

    pub fn reached_at(&self, host: HostId) -> Option<SocketAddr> {
        Some(self.line(host)?.route.borrow().live()?.remote_address())
    }

    pub fn name(&self, host: HostId) -> String {
        self.line(host).and_then(|line| line.route.borrow().name.clone()).unwrap_or_else(|| format!("#{host}"))
    }

    pub fn runs_other_version(&self, host: HostId) -> bool {
        self.line(host).is_some_and(|line| {
            let route = line.route.borrow();
            route.is_other_version && route.live().is_none()
        })
    }

    pub async fn call<R: Call>(&self, host: HostId, request: R) -> Result<R::Reply, Refusal> {
        self.channel(host).await?.call(request).await
    }

    /// A new stream for requests.
    pub async fn channel(&self, host: HostId) -> Result<Channel, Refusal> {
        Ok(self.open_channel(host).await?.0.patient_for(SILENCE))
    }

    /// A channel that waits for as long as it takes, and what resolves once nothing at all comes from its host any more.
    pub async fn watched_channel(&self, host: HostId) -> Result<(Channel, impl Future<Output = Refusal>), Refusal> {
        let (channel, connection) = self.open_channel(host).await?;
        // The wait is cut into parts, so that a pause of this process is not mistaken for silence at the other end.
        let silence = async move {
            let (mut heard, mut silent_parts) = (0, 0);
            while silent_parts < PARTS_OF_SILENCE {
                tokio::time::sleep(SILENCE / PARTS_OF_SILENCE).await;
                let before = std::mem::replace(&mut heard, connection.stats().udp_rx.datagrams);
                silent_parts = if before == heard { silent_parts + 1 } else { 0 };
            }
            FrameError::Silent.into()
        };
        Ok((channel, silence))
    }

    /// With the queues on the way. It is zero for a host with no connection.
    pub fn round_trip(&self, host: HostId) -> Duration {
        self.line(host).and_then(|line| Some(line.route.borrow().live()?.rtt())).unwrap_or_default()
    }

    async fn open_channel(&self, host: HostId) -> Result<(Channel, Connection), Refusal> {
        let unreachable =
            |reason: String| Refusal::Unreachable(format!("host `{}` is out of reach: {reason}", self.name(host)));
        let line = self.line(host).ok_or_else(|| unreachable("it is not known here".into()))?;
        let connection = line.connection().await.map_err(unreachable)?;
        let (writer, reader) = connection.open_bi().await.map_err(|error| unreachable(error.to_string()))?;
        Ok((Channel::new(reader, writer).holding(line.users.clone()), connection))
    }
}

impl Route {
    fn live(&self) -> Option<Connection> {
        self.connection.clone().filter(|connection| connection.close_reason().is_none())
    }
}

impl Line {
    /// Gives a connection to the host. All callers share one dial, and take a connection that the other side makes
    /// meanwhile.
    async fn connection(self: &Arc<Self>) -> Result<Connection, String> {
        let mut route = self.route.subscribe();
        let begins_dial =
            |route: &mut Route| route.live().is_none() && !std::mem::replace(&mut route.is_dialling, true);
        if self.route.send_if_modified(begins_dial) {
            tokio::spawn(self.clone().dial());
        }
        let route = route.wait_for(|route| route.live().is_some() || !route.is_dialling).await;
        let route = route.map_err(|error| error.to_string())?;
        route.live().ok_or_else(|| route.failure.clone())
    }

    async fn dial(self: Arc<Self>) {
        let mut address = None;
        self.route.send_modify(|route| address = route.proven.take().or(route.advertised));
        let Some(address) = address else {
            let failure = "its address is not known".into();
            return self.route.send_modify(|route| (route.is_dialling, route.failure) = (false, failure));
        };
        let dialled = self.own.endpoint.dial(address).await;
        if let Ok(connection) = &dialled {
            let _ = self.open(connection).await;
            let _ = self.own.dialled.send((self.host, connection.clone())).await;
        }
        self.route.send_modify(|route| {
            route.is_dialling = false;
            route.is_other_version = matches!(dialled, Err(DialError::WrongVersion(_)));
            match dialled {
                Ok(connection) => (route.proven, route.connection) = (Some(address), route.live().or(Some(connection))),
                Err(error) => {
                    let is_news = std::mem::replace(&mut route.failure, error.to_string()) != route.failure;
                    if is_news && matches!(error, DialError::WrongVersion(_) | DialError::WrongToken(_)) {
                        tracing::warn!(host = route.name, "{error}");
                    }
                }
            }
        });
    }

    /// Opens a stream for packets. Even with none, its first frame tells the other side whose the connection is.
    async fn open(&self, connection: &Connection) -> Option<SendStream> {
        let ledger_generation = *self.own.ledger_generation.borrow();
        let hello = Hello { from: self.own.host, boot: self.own.boot, to: self.host, ledger_generation };
        let (mut stream, mut bytes) = (connection.open_uni().await.ok()?, Vec::new());
        frame(&hello, &mut bytes).ok()?;
        stream.write_all(&bytes).await.ok().map(|()| stream)
    }
}

async fn send_packets(line: Arc<Line>, mut packets: mpsc::Receiver<Packet>) {
    let mut open: Option<(usize, SendStream)> = None;
    let (mut batch, mut bytes) = (Vec::new(), Vec::new());
    while packets.recv_many(&mut batch, OUTBOX).await > 0 {
        bytes.clear();
        bytes.shrink_to(64 << 10);
        let Ok(connection) = line.connection().await else {
            (open, batch) = (None, Vec::new());
            while packets.try_recv().is_ok() {}
            continue;
        };
        let is_new = open.as_ref().is_none_or(|(id, _)| *id != connection.stable_id());
        if is_new {
            open = line.open(&connection).await.map(|stream| (connection.stable_id(), stream));
        }
        // A bare report may go as a datagram, since the next one replaces it. Bulletins may not, since they build on
        // each other.
        if let [packet] = batch.as_slice()
            && packet.messages.is_empty()
            && !packet.notes.iter().any(|note| matches!(note, Note::Bulletin(_)))
            && !is_new
            && !packet.leaving
            && let datagram = WIRE.encode(packet)
            && datagram.len() <= DATAGRAM_BUDGET
            && connection.send_datagram(datagram.into()).is_ok()
        {
            batch.clear();
            continue;
        }
        for packet in batch.drain(..) {
            if let Err(error) = frame(&packet, &mut bytes) {
                tracing::error!(host = %line.host, %error, "cannot send a packet");
            }
        }

        if let Some((_, stream)) = &mut open
            && stream.write_all(&bytes).await.is_err()
        {
            open = None;
        }
    }
}
