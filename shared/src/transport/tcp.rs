//! TLS over TCP, between holders of one token.
//!
//! The processes of a gang talk this way. Unlike a QUIC connection, it outlasts any time for which they are frozen, and ends
//! as soon as one of them is killed.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::token::{SERVER_NAME, Token};

pub type SecureStream = TlsStream<TcpStream>;

#[derive(Clone)]
pub struct Tcp(TlsAcceptor, TlsConnector);

impl Tcp {
    pub fn new(token: &Token) -> io::Result<Self> {
        let (server, client) = token.tls().map_err(io::Error::other)?;
        Ok(Self(Arc::new(server).into(), Arc::new(client).into()))
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<SecureStream> {
        stream.set_nodelay(true)?;
        self.0.accept(stream).await.map(Into::into)
    }

    pub async fn dial(&self, address: SocketAddr) -> io::Result<SecureStream> {
        let (stream, name) = (TcpStream::connect(address).await?, ServerName::try_from(SERVER_NAME));
        stream.set_nodelay(true)?;
        self.1.connect(name.map_err(io::Error::other)?, stream).await.map(Into::into)
    }
}
