//! Takes connections from commands and from other hosts, and reads what comes over them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use apollo_shared::codec::WIRE;
use apollo_shared::model::ids::HostId;
use apollo_shared::model::time::Micros;
use apollo_shared::transport::{Channel, Endpoint, FrameError, is_other_version, is_tls_alert, read_frame};
use apollo_shared::wire::peer::message::{Hello, LOOKAHEAD};
use quinn::{Connection, Incoming, RecvStream, VarInt};
use tokio::io::BufReader;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, mpsc};

use super::requests;
use crate::daemon::Host;
use crate::node::Input;

const MOST_COMMANDS: usize = 2_048;
/// Closes a connection whose peer broke the protocol.
const MALFORMED: VarInt = VarInt::from_u32(1);
const IDLE: VarInt = VarInt::from_u32(2);
/// The host that dialled closes a connection that has not been used for this long, or twice as long at most.
const IDLE_TIME: Duration = Duration::from_secs(10);

/// The open connections to other hosts, which the metrics count.
#[derive(Default)]
pub(crate) struct Connections {
    open: HashMap<usize, Connection>,
    /// The bytes sent over connections that have since closed.
    sent: u64,
}

impl Connections {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent + self.open.values().map(|connection| connection.stats().udp_tx.bytes).sum::<u64>()
    }

    fn close(&mut self, connection: &Connection) {
        self.open.remove(&connection.stable_id());
        self.sent += connection.stats().udp_tx.bytes;
    }
}

pub(crate) async fn accept_commands(host: Arc<Host>, listener: UnixListener) {
    let (user, slots) = (rustix::process::geteuid().as_raw(), Arc::new(Semaphore::new(MOST_COMMANDS)));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == user) => {
                let (host, (reader, writer)) = (host.clone(), stream.into_split());
                tokio::spawn(async move {
                    host.commands.send_modify(|count| *count += 1);
                    requests::serve(&host, Channel::new(reader, writer)).await;
                    host.commands.send_modify(|count| *count -= 1);
                    drop(slot);
                });
            }
            Ok(_) => tracing::warn!("refused a command from another user"),
            Err(error) => {
                tracing::warn!(%error, "cannot accept a command");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

pub(crate) async fn accept_hosts(
    host: Arc<Host>,
    endpoint: Endpoint,
    mut dialled: mpsc::Receiver<(HostId, Connection)>,
) {
    loop {
        let host = host.clone();
        tokio::select! {
            Some((to, connection)) = dialled.recv() => tokio::spawn(serve_connection(host, connection, Some(to))),
            Some(incoming) = endpoint.accept() => tokio::spawn(accept_host(host, incoming)),
            else => return,
        };
    }
}

async fn accept_host(host: Arc<Host>, incoming: Incoming) {
    let from = incoming.remote_address();
    match incoming.await {
        Ok(connection) => serve_connection(host, connection, None).await,
        Err(error) if is_other_version(&error) => {
            tracing::warn!(%from, "refused a connection from another version of Apollo")
        }
        Err(error) if is_tls_alert(&error) => tracing::warn!(%from, %error, "refused a connection"),
        // The other side has given up its dial.
        Err(error) => tracing::debug!(%from, %error, "a handshake came to nothing"),
    }
}

/// `dialled` is the host that this one dialled, if it did.
async fn serve_connection(host: Arc<Host>, connection: Connection, dialled: Option<HostId>) {
    host.connections.lock().open.insert(connection.stable_id(), connection.clone());
    let (peer, served) = (Arc::new(OnceLock::new()), Arc::new(()));
    let requests = async {
        while let Ok((writer, reader)) = connection.accept_bi().await {
            let (host, channel) = (host.clone(), Channel::new(reader, writer).holding(served.clone()));
            tokio::spawn(async move { requests::serve(&host, channel).await });
        }
    };
    let packets = async {
        while let Ok(stream) = connection.accept_uni().await {
            let (host, connection, peer) = (host.clone(), connection.clone(), peer.clone());
            tokio::spawn(async move {
                if let Err(error @ (FrameError::Oversized(_) | FrameError::Codec(_))) =
                    read_packets(&host, &connection, stream, &peer).await
                {
                    tracing::warn!(from = %connection.remote_address(), %error, "closed a connection");
                    connection.close(MALFORMED, error.to_string().as_bytes());
                }
            });
        }
    };
    let datagrams = async {
        while let Ok(datagram) = connection.read_datagram().await {
            match WIRE.decode(&datagram) {
                // Until the peer has said hello, a datagram may be meant for a host that had this address before.
                _ if peer.get().is_none() => {}
                Ok(packet) => host.node.tell(Input::Packet(packet)).await,
                Err(error) => tracing::debug!(from = %connection.remote_address(), %error, "dropped a datagram"),
            }
        }
    };
    let is_in_use = || Arc::strong_count(&served) > 1 || dialled.is_none_or(|to| host.peers.has_channel_to(to));
    tokio::select! {
        _ = async { tokio::join!(requests, packets, datagrams) } => {}
        () = fallen_idle(&connection, is_in_use), if dialled.is_some() => connection.close(IDLE, b"not in use"),
    }
    host.connections.lock().close(&connection);
    dialled.or(peer.get().copied()).into_iter().for_each(|other| host.peers.on_closed(other));
}

async fn fallen_idle(connection: &Connection, is_in_use: impl Fn() -> bool) {
    let frames = || {
        let stats = connection.stats();
        [stats.frame_tx.stream, stats.frame_tx.datagram, stats.frame_rx.stream, stats.frame_rx.datagram]
    };
    loop {
        let before = frames();
        tokio::time::sleep(IDLE_TIME).await;
        if frames() == before && !is_in_use() {
            return;
        }
    }
}

async fn read_packets(
    host: &Host,
    connection: &Connection,
    stream: RecvStream,
    peer: &OnceLock<HostId>,
) -> Result<(), FrameError> {
    let mut stream = BufReader::new(stream);
    let hello: Hello = read_frame(&mut stream).await?;
    if hello.to != host.identity.host.id {
        connection.close(MALFORMED, b"this address is another host's now");
        return Ok(());
    }
    let _ = peer.set(hello.from);
    host.peers.on_ledger_generation(hello.ledger_generation);
    host.peers.adopt(hello.from, hello.boot, connection);
    let mut told = Micros::MAX;
    loop {
        let packet = read_frame(&mut stream).await?;
        // The shortest round trip only ever gets shorter, so that of a near host is not looked at again.
        if told > LOOKAHEAD
            && let shortest = Micros::from(connection.stats().path.min_rtt)
            && shortest < told - told / 8
        {
            told = shortest;
            host.node.tell(Input::RoundTrip(hello.from, shortest)).await;
        }
        host.node.tell(Input::Packet(packet)).await;
    }
}
