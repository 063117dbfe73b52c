//! The QUIC connections to other hosts. A connection serves both directions, whichever side dialled it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use apollo_shared::codec::WIRE;
use apollo_shared::ids::{Boot, HostId};
use apollo_shared::message::Packet;
use apollo_shared::record::HostRecord;
use apollo_shared::rpc::{Hello, Refusal};
use apollo_shared::transport::{Channel, DATAGRAM_BUDGET, Endpoint, frame};
use parking_lot::Mutex;
use quinn::{Connection, SendStream, VarInt};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

/// Packets beyond this are dropped, and the node sends their messages again.
const OUTBOX: usize = 256;

struct Route {
    name: String,
    advertised: SocketAddr,
    /// Where its last connection came from or went to, for when the advertised address does not work from here.
    proven: Option<SocketAddr>,
    connection: Option<Connection>,
}

/// One start of one host's daemon.
struct Peer {
    boot: Boot,
    line: Arc<Line>,
    outbox: mpsc::Sender<Packet>,
    sender: AbortHandle,
}

struct Line {
    route: Mutex<Route>,
    dialling: tokio::sync::Mutex<()>,
    endpoint: Endpoint,
    dialled: mpsc::Sender<Connection>,
}

pub(super) struct Peers {
    here: HostId,
    boot: Boot,
    endpoint: Endpoint,
    /// Takes each connection that we dial, so that it is served like one that we accept.
    dialled: mpsc::Sender<Connection>,
    peers: Mutex<BTreeMap<HostId, Peer>>,
}

impl Peers {
    pub fn new(host: &HostRecord, endpoint: Endpoint, dialled: mpsc::Sender<Connection>) -> Self {
        Self { here: host.id, boot: host.boot, endpoint, dialled, peers: Mutex::default() }
    }

    pub fn on_host(&self, host: &HostRecord) {
        if host.id == self.here {
            return;
        }
        let (name, advertised) = (host.profile.name.clone(), host.profile.address);
        let mut peers = self.peers.lock();
        match peers.get(&host.id) {
            Some(known) if known.boot > host.boot => {}
            Some(known) if known.boot == host.boot => {
                let mut route = known.line.route.lock();
                (route.name, route.advertised) = (name, advertised);
            }
            _ => {
                self.replace(&mut peers, host.id, host.boot, Route { name, advertised, proven: None, connection: None })
            }
        }
    }

    /// `connection` is known to lead to this start of this host.
    pub fn adopt(&self, host: HostId, boot: Boot, connection: &Connection) {
        let address = connection.remote_address();
        let mut peers = self.peers.lock();
        match peers.get(&host) {
            Some(known) if known.boot > boot => {}
            Some(known) if known.boot == boot => {
                let mut route = known.line.route.lock();
                route.proven = Some(address);
                route.connection = route.live().or(Some(connection.clone()));
            }
            known => {
                let name = known.map_or_else(|| address.to_string(), |known| known.line.route.lock().name.clone());
                let route = Route { name, advertised: address, proven: None, connection: Some(connection.clone()) };
                self.replace(&mut peers, host, boot, route);
            }
        }
    }

    /// The connection to a daemon that has restarted is dead, though it would take an idle timeout to say so.
    fn replace(&self, peers: &mut BTreeMap<HostId, Peer>, host: HostId, boot: Boot, route: Route) {
        let (endpoint, dialled) = (self.endpoint.clone(), self.dialled.clone());
        let line =
            Arc::new(Line { route: Mutex::new(route), dialling: tokio::sync::Mutex::default(), endpoint, dialled });
        let (outbox, packets) = mpsc::channel(OUTBOX);
        let hello = Hello { from: self.here, boot: self.boot, to: host };
        let sender = tokio::spawn(send_packets(line.clone(), hello, packets)).abort_handle();
        if let Some(old) = peers.insert(host, Peer { boot, line, outbox, sender }) {
            old.sender.abort();
            if let Some(connection) = old.line.route.lock().connection.take() {
                connection.close(VarInt::from_u32(0), b"restarted");
            }
        }
    }

    pub fn send(&self, host: HostId, packet: Packet) {
        if let Some(peer) = self.peers.lock().get(&host) {
            let _ = peer.outbox.try_send(packet);
        }
    }

    pub fn name(&self, host: HostId) -> String {
        self.peers.lock().get(&host).map_or_else(|| format!("#{host}"), |peer| peer.line.route.lock().name.clone())
    }

    /// A new stream for requests.
    pub async fn channel(&self, host: HostId) -> Result<Channel, Refusal> {
        let unreachable =
            |reason: String| Refusal::Unreachable(format!("host `{}` is out of reach: {reason}", self.name(host)));
        let line = self.peers.lock().get(&host).map(|peer| peer.line.clone());
        let connection =
            line.ok_or_else(|| unreachable("it is not known here".into()))?.connection().await.map_err(unreachable)?;
        let (writer, reader) = connection.open_bi().await.map_err(|error| unreachable(error.to_string()))?;
        Ok(Channel::new(reader, writer))
    }
}

impl Route {
    fn live(&self) -> Option<Connection> {
        self.connection.clone().filter(|connection| connection.close_reason().is_none())
    }
}

impl Line {
    async fn connection(&self) -> Result<Connection, String> {
        if let Some(connection) = self.route.lock().live() {
            return Ok(connection);
        }
        // Those who wait here share the outcome of the dial that is under way.
        let Ok(_dialling) = self.dialling.try_lock() else {
            let _done = self.dialling.lock().await;
            return self.route.lock().live().ok_or_else(|| "it does not answer".into());
        };
        let address = {
            let mut route = self.route.lock();
            route.proven.take().unwrap_or(route.advertised)
        };
        let connection = self.endpoint.dial(address).await.map_err(|error| error.to_string())?;
        let _ = self.dialled.send(connection.clone()).await;
        let mut route = self.route.lock();
        route.proven = Some(address);
        route.connection = route.live().or(Some(connection.clone()));
        Ok(route.connection.clone().unwrap_or(connection))
    }
}

async fn send_packets(line: Arc<Line>, hello: Hello, mut packets: mpsc::Receiver<Packet>) {
    let mut open: Option<(Connection, SendStream)> = None;
    let (mut batch, mut bytes) = (Vec::new(), Vec::new());
    while packets.recv_many(&mut batch, OUTBOX).await > 0 {
        bytes.clear();
        bytes.shrink_to(64 << 10);
        let is_new = open.as_ref().is_none_or(|(connection, _)| connection.close_reason().is_some());
        if is_new {
            open = match line.connection().await {
                Ok(connection) => connection.open_uni().await.ok().map(|stream| (connection, stream)),
                Err(reason) => {
                    tracing::debug!(host = %hello.to, reason, "cannot connect");
                    None
                }
            };
            let _ = frame(&hello, &mut bytes);
        }
        let Some((connection, stream)) = &mut open else {
            batch.clear();
            while packets.try_recv().is_ok() {}
            continue;
        };
        // Nothing is lost with a packet that holds only a report, since the next says more.
        if let [packet] = batch.as_slice()
            && packet.messages.is_empty()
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
                tracing::error!(host = %hello.to, %error, "cannot send a packet");
            }
        }
        if stream.write_all(&bytes).await.is_err() {
            open = None;
        }
    }
}
