//! How frames travel: over QUIC between hosts that hold the same token, or over any other byte stream.

mod channel;
mod congestion;
mod endpoint;
mod frames;
mod tcp;
mod token;

pub use channel::{
    CHUNK, Channel, FrameError, LARGE_CHUNK, SILENCE, frame, frame_as, read_frame, take_frame, until_beat,
};
pub use endpoint::{DATAGRAM_BUDGET, DialError, Endpoint, is_other_version, is_tls_alert};
pub use frames::Frames;
pub use tcp::{SecureStream, Tcp};
pub use token::Token;

/// A random number from the operating system, for ids that must differ between hosts and between runs.
pub fn random_u64() -> std::io::Result<u64> {
    getrandom::u64().map_err(std::io::Error::other)
}
