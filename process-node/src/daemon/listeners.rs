//! Takes connections from commands and from other hosts, and reads what comes over them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use apollo_shared::codec::WIRE;
use apollo_shared::rpc::Hello;
use apollo_shared::transport::{Channel, Endpoint, FrameError, read_frame};
use quinn::{Connection, RecvStream, VarInt};
use tokio::io::BufReader;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, mpsc};

use super::{Host, requests};
use crate::node::Input;

const MOST_COMMANDS: usize = 2_048;
/// Closes a connection whose peer broke the protocol.
const MALFORMED: VarInt = VarInt::from_u32(1);

pub(super) async fn accept_commands(host: Arc<Host>, listener: UnixListener) {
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

pub(super) async fn accept_hosts(host: Arc<Host>, endpoint: Endpoint, mut dialled: mpsc::Receiver<Connection>) {
    loop {
        let host = host.clone();
        tokio::select! {
            Some(connection) = dialled.recv() => tokio::spawn(serve_connection(host, connection)),
            Some(incoming) = endpoint.accept() => tokio::spawn(async move {
                let from = incoming.remote_address();
                match incoming.await {
                    Ok(connection) => serve_connection(host, connection).await,
                    Err(error) => tracing::warn!(%from, %error, "refused a connection"),
                }
            }),
            else => return,
        };
    }
}

async fn serve_connection(host: Arc<Host>, connection: Connection) {
    let is_meant = Arc::new(AtomicBool::new(false));
    let requests = async {
        while let Ok((writer, reader)) = connection.accept_bi().await {
            let host = host.clone();
            tokio::spawn(async move { requests::serve(&host, Channel::new(reader, writer)).await });
        }
    };
    let packets = async {
        while let Ok(stream) = connection.accept_uni().await {
            let (host, connection, is_meant) = (host.clone(), connection.clone(), is_meant.clone());
            tokio::spawn(async move {
                if let Err(error @ (FrameError::Oversized(_) | FrameError::Codec(_))) =
                    read_packets(&host, &connection, stream, &is_meant).await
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
                // It may be for a host that had this address before.
                _ if !is_meant.load(Ordering::Relaxed) => {}
                Ok(packet) => host.node.tell(Input::Packet(packet)).await,
                Err(error) => tracing::debug!(from = %connection.remote_address(), %error, "dropped a datagram"),
            }
        }
    };
    tokio::join!(requests, packets, datagrams);
}

async fn read_packets(
    host: &Host,
    connection: &Connection,
    stream: RecvStream,
    is_meant: &AtomicBool,
) -> Result<(), FrameError> {
    let mut stream = BufReader::new(stream);
    let hello: Hello = read_frame(&mut stream).await?;
    if hello.to != host.identity.host.id {
        connection.close(MALFORMED, b"this address is another host's now");
        return Ok(());
    }
    is_meant.store(true, Ordering::Relaxed);
    host.peers.on_era(hello.era);
    host.peers.adopt(hello.from, hello.boot, connection);
    loop {
        host.node.tell(Input::Packet(read_frame(&mut stream).await?)).await;
    }
}
