//! One UDP port that both accepts and dials QUIC connections.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::crypto::{CryptoError, HmacKey};
use quinn::{Connection, ConnectionError, Incoming, TransportConfig, TransportErrorCode, VarInt};
use quinn_proto::HashedConnectionIdGenerator;
use socket2::{Domain, Socket, Type};

use super::token::{SERVER_NAME, Token};
use crate::codec::WIRE;

/// How many bytes fit in a datagram on any network path.
pub const DATAGRAM_BUDGET: usize = 1_100;
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
const SOCKET_BUFFER: usize = 4 << 20;
/// Larger UDP packets cost far less CPU, where the path allows them. Ten of this size fit in the 64 KiB of one system
/// call.
const LARGEST_PACKET: u16 = 6_400;
const MAX_HANDSHAKES: usize = 1_024;
/// The TLS alert `no_application_protocol`.
const NO_COMMON_PROTOCOL: u8 = 120;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("{0} did not answer; check that its daemon is up and that this UDP port is open")]
    Silent(SocketAddr),
    #[error("{0} has another token; `apollo token` on that host prints the right one")]
    WrongToken(SocketAddr),
    #[error("{0} runs a version of Apollo that does not speak protocol {version}; run the same version on all hosts", version = WIRE.version)]
    WrongVersion(SocketAddr),
    #[error("cannot connect to {0}: {1}")]
    Other(SocketAddr, String),
}

/// The key for QUIC's stateless resets. It is the same for each start of a daemon, so that a restarted one can tell its
/// peers at once that their old connections are dead.
struct ResetKey([u8; 32]);

impl HmacKey for ResetKey {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        blake3::Hasher::new_keyed(&self.0).update(data).finalize_xof().fill(signature);
    }

    fn signature_len(&self) -> usize {
        blake3::OUT_LEN
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        (blake3::keyed_hash(&self.0, data) == *signature).then_some(()).ok_or(CryptoError)
    }
}

#[derive(Clone)]
pub struct Endpoint(quinn::Endpoint);

impl Endpoint {
    pub fn bind(address: SocketAddr, token: &Token) -> io::Result<Self> {
        let (mut server, mut client) = token.tls().map_err(io::Error::other)?;
        server.alpn_protocols = vec![format!("apollo/{}", WIRE.version).into_bytes()];
        client.alpn_protocols = server.alpn_protocols.clone();
        let transport = Arc::new(transport());
        let server = QuicServerConfig::try_from(server).map_err(io::Error::other)?;
        let mut server = quinn::ServerConfig::with_crypto(Arc::new(server));
        server.transport_config(transport.clone()).max_incoming(MAX_HANDSHAKES);
        let client = QuicClientConfig::try_from(client).map_err(io::Error::other)?;
        let mut client = quinn::ClientConfig::new(Arc::new(client));
        client.transport_config(transport);

        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
        socket.bind(&address.into())?;
        let runtime = Arc::new(quinn::TokioRuntime);
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        let machine = std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let key = token.derive("stateless reset", &[&machine, bound.to_string().as_bytes()].concat());
        let mut config = quinn::EndpointConfig::new(Arc::new(ResetKey(key)));
        config.cid_generator(|| Box::new(HashedConnectionIdGenerator::from_key(0)));
        config.max_udp_payload_size(LARGEST_PACKET).map_err(io::Error::other)?;
        let mut endpoint = quinn::Endpoint::new(config, Some(server), socket.into(), runtime)?;
        endpoint.set_default_client_config(client);
        Ok(Self(endpoint))
    }

    /// Dials from a new port that is for this connection alone.
    pub async fn visit(address: SocketAddr, token: &Token) -> Result<Connection, DialError> {
        let own = match address.ip() {
            ip if ip.is_loopback() => ip,
            ip if ip.is_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let endpoint =
            Self::bind((own, 0).into(), token).map_err(|error| DialError::Other(address, error.to_string()))?;
        endpoint.dial(address).await
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    pub async fn accept(&self) -> Option<Incoming> {
        self.0.accept().await
    }

    pub async fn dial(&self, address: SocketAddr) -> Result<Connection, DialError> {
        let dialling =
            self.0.connect(address, SERVER_NAME).map_err(|error| DialError::Other(address, error.to_string()))?;
        let error = match tokio::time::timeout(DIAL_TIMEOUT, dialling).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(ConnectionError::TimedOut)) | Err(_) => return Err(DialError::Silent(address)),
            Ok(Err(error)) => error,
        };
        Err(match error {
            error if is_other_version(&error) => DialError::WrongVersion(address),
            error if is_tls_alert(&error) => DialError::WrongToken(address),
            error => DialError::Other(address, error.to_string()),
        })
    }

    /// Closes every connection and tells its peer, so that no peer waits for a timeout.
    pub async fn close(&self) {
        self.0.close(VarInt::from_u32(0), b"leaving");
        let _ = tokio::time::timeout(Duration::from_millis(100), self.0.wait_idle()).await;
    }
}

fn code_of(error: &ConnectionError) -> Option<TransportErrorCode> {
    match error {
        ConnectionError::TransportError(error) => Some(error.code),
        ConnectionError::ConnectionClosed(close) => Some(close.error_code),
        _ => None,
    }
}

pub fn is_other_version(error: &ConnectionError) -> bool {
    code_of(error) == Some(TransportErrorCode::crypto(NO_COMMON_PROTOCOL))
}

/// Whether the TLS handshake was refused, as it is for another token or another protocol version.
pub fn is_tls_alert(error: &ConnectionError) -> bool {
    code_of(error).is_some_and(|code| (0x100..0x200).contains(&u64::from(code)))
}

fn transport() -> TransportConfig {
    let (mut config, mut discovery) = (TransportConfig::default(), quinn::MtuDiscoveryConfig::default());
    discovery.upper_bound(LARGEST_PACKET);
    config
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(super::congestion::Factory))
        .max_idle_timeout(Some(VarInt::from_u32(15_000).into()))
        .keep_alive_interval(Some(Duration::from_secs(4)))
        .initial_rtt(Duration::from_millis(10))
        .max_concurrent_bidi_streams(VarInt::from_u32(1_024))
        .max_concurrent_uni_streams(VarInt::from_u32(4))
        .stream_receive_window(VarInt::from_u32(2 << 20))
        .receive_window(VarInt::from_u32(64 << 20))
        // A peer asks for at most half of this in pieces of files, so those never keep a message from being written.
        .send_window(64 << 20);
    config
}
