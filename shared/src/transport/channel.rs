//! Frames on a byte stream: a little-endian 32-bit length, then that many bytes of the [`WIRE`] format.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::codec::{CodecError, Format, MAX_FRAME, WIRE};
use crate::wire::client::rpc::{
    Call, DataStream, EventStream, FeedEvent, Frame, Refusal, Reply, Request, Response, Streaming,
};

/// How much of a file or log goes in one frame.
pub const CHUNK: usize = 256 << 10;
pub const LARGE_CHUNK: usize = 4 * CHUNK;
const HEADER: usize = 4;
/// Data of at least this size follows its frame as raw bytes, which avoids copying it into and out of the frame.
const LEAST_RAW: usize = 16 << 10;
/// How long a host that owes a reply may send nothing. While it works, it sends a sign of life at each
/// [beat](until_beat).
pub const SILENCE: Duration = Duration::from_secs(3);
const PART_OF_PATIENCE: Duration = Duration::from_millis(750);

/// The time until the next beat, which is a whole or half second of the clock between 0.6 and 1.1 s from now. An idle
/// daemon spends most of its CPU time on waking up, so all that it does about once a second happens on the same beat.
pub fn until_beat() -> Duration {
    let past = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_micros();
    Duration::from_micros((1_100_000 - (past + 100_000) % 500_000).into())
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the connection closed")]
    Closed,
    #[error("it has stopped answering")]
    Silent,
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME}")]
    Oversized(usize),
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for FrameError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

impl From<FrameError> for Refusal {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Closed | FrameError::Silent | FrameError::Io(_) => Self::Unreachable(error.to_string()),
            FrameError::Oversized(_) | FrameError::Codec(_) => Self::Invalid(error.to_string()),
        }
    }
}

fn checked(length: usize) -> Result<usize, FrameError> {
    if length > MAX_FRAME { Err(FrameError::Oversized(length)) } else { Ok(length) }
}

/// Appends `value` to `bytes` as one frame.
pub fn frame(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), FrameError> {
    frame_as(WIRE, value, bytes)
}

pub fn frame_as(format: Format, value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), FrameError> {
    let start = bytes.len();
    bytes.extend([0; HEADER]);
    format.encode_into(value, bytes);
    let length = checked(bytes.len() - start - HEADER).inspect_err(|_| bytes.truncate(start))?;
    bytes[start..start + HEADER].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(())
}

/// Takes the first frame off `bytes`, if all of it is there.
pub fn take_frame<T: DeserializeOwned>(format: Format, bytes: &mut &[u8]) -> Result<Option<T>, FrameError> {
    let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
    let Some((body, rest)) = rest.split_at_checked(checked(u32::from_le_bytes(*header) as usize)?) else {
        return Ok(None);
    };
    *bytes = rest;
    Ok(Some(format.decode(body)?))
}

pub async fn read_frame<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> Result<T, FrameError> {
    read_frame_within(reader, None).await
}

/// Reads one frame. The buffer grows with the bytes that arrive, not with the length that the sender claims.
async fn read_frame_within<T: DeserializeOwned>(
    reader: &mut (impl AsyncRead + Unpin),
    patience: Option<Duration>,
) -> Result<T, FrameError> {
    let length = checked(within(patience, reader.read_u32_le()).await? as usize)?;
    Ok(WIRE.decode(&read_bytes(reader, length, patience).await?)?)
}

async fn read_bytes(
    reader: &mut (impl AsyncRead + Unpin),
    length: usize,
    patience: Option<Duration>,
) -> Result<Vec<u8>, FrameError> {
    let mut body = Vec::new();
    while body.len() < length {
        let left = length - body.len();
        body.reserve(left.min(LARGE_CHUNK));
        if within(patience, (&mut *reader).take(left as u64).read_buf(&mut body)).await? == 0 {
            return Err(FrameError::Closed);
        }
    }
    Ok(body)
}

async fn within<T>(patience: Option<Duration>, read: impl Future<Output = io::Result<T>>) -> Result<T, FrameError> {
    let Some(patience) = patience else { return Ok(read.await?) };
    let mut read = std::pin::pin!(read);
    // The wait is cut into parts, so that a pause of this process is not mistaken for silence at the other end.
    for _ in 0..patience.as_millis().div_ceil(PART_OF_PATIENCE.as_millis()) {
        if let Ok(read) = tokio::time::timeout(PART_OF_PATIENCE, &mut read).await {
            return Ok(read?);
        }
    }
    Err(FrameError::Silent)
}

trait Outlet: AsyncWrite + Any + Send + Sync + Unpin {}

impl<T: AsyncWrite + Any + Send + Sync + Unpin> Outlet for T {}

/// Both directions of a stream that carries requests, one at a time.
pub struct Channel {
    reader: BufReader<Box<dyn AsyncRead + Send + Sync + Unpin>>,
    writer: Box<dyn Outlet>,
    patience: Option<Duration>,
    _held: Option<Arc<()>>,
}

impl Channel {
    pub fn new(
        reader: impl AsyncRead + Send + Sync + Unpin + 'static,
        writer: impl AsyncWrite + Send + Sync + Unpin + 'static,
    ) -> Self {
        Self { reader: BufReader::new(Box::new(reader)), writer: Box::new(writer), patience: None, _held: None }
    }

    /// Makes the channel give up on a reply once no byte has come for this long.
    pub fn patient_for(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// Keeps `count` alive with the channel, so that its reference count shows how many channels are open.
    pub fn holding(self, count: Arc<()>) -> Self {
        Self { _held: Some(count), ..self }
    }

    /// From now on the channel sends only when the others of its connection have nothing to send, but for those that
    /// give way later.
    pub fn give_way(&mut self) {
        static EARLIER: AtomicU32 = AtomicU32::new(0);
        if let Some(stream) = (&*self.writer as &dyn Any).downcast_ref::<quinn::SendStream>() {
            let _ = stream.set_priority(-1 - (EARLIER.fetch_add(1, Ordering::Relaxed) as i32 & i32::MAX));
        }
    }

    /// Gives up requests and replies, for a conversation in which both ends speak at any time.
    pub fn into_halves(self) -> (impl AsyncRead + Send + Sync + Unpin, impl AsyncWrite + Send + Sync + Unpin) {
        (self.reader, self.writer)
    }

    /// Does `work`, and meanwhile shows the caller that this end is alive. Fails if the caller has gone.
    pub async fn working<T>(&mut self, work: impl Future<Output = T>) -> Result<T, FrameError> {
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(until_beat(), &mut work).await {
                Ok(done) => return Ok(done),
                Err(_) => self.send_frame(Frame::Working).await?,
            }
        }
    }

    async fn send(&mut self, value: &impl Serialize) -> Result<(), FrameError> {
        let mut bytes = Vec::new();
        frame(value, &mut bytes)?;
        Ok(self.writer.write_all(&bytes).await?)
    }

    async fn send_frame(&mut self, frame: Frame) -> Result<(), FrameError> {
        self.respond(&Ok(Reply(frame))).await
    }

    pub async fn respond(&mut self, response: &Response) -> Result<(), FrameError> {
        self.send(response).await
    }

    pub async fn next_request(&mut self) -> Result<Request, FrameError> {
        read_frame(&mut self.reader).await
    }

    /// Resolves when the other end goes away while it should be waiting for an answer.
    pub async fn abandoned(&mut self) {
        let _ = self.reader.read_u8().await;
    }

    pub async fn call<R: Call>(&mut self, request: R) -> Result<R::Reply, Refusal> {
        R::unwrap(self.exchange(&request.request()).await??)
    }

    /// Sends a request of any type, and reads the response. Here and below, the outer error is this channel's, and the
    /// inner one is the other end's refusal.
    pub async fn exchange(&mut self, request: &Request) -> Result<Response, FrameError> {
        self.send(request).await?;
        self.response().await
    }

    /// Sends a request that streams, and gives the token with which to read or write the stream.
    pub async fn open<R: Streaming>(&mut self, request: R) -> Result<R::Stream, FrameError> {
        // The request is freed before the wait, since it may be one of several large appends to the ledger's followers.
        let mut bytes = Vec::new();
        frame(&request.into(), &mut bytes)?;
        self.writer.write_all(&bytes).await?;
        Ok(R::Stream::default())
    }

    /// Reads the reply to a request that was sent by [`Self::open`].
    pub async fn reply<R: Call + Streaming>(&mut self) -> Result<R::Reply, Refusal> {
        R::unwrap(self.response().await??)
    }

    async fn response(&mut self) -> Result<Response, FrameError> {
        loop {
            match read_frame_within(&mut self.reader, self.patience).await? {
                Ok(Reply(Frame::Working)) => {}
                Ok(Reply(Frame::Raw(length))) => {
                    let data = read_bytes(&mut self.reader, checked(length as usize)?, self.patience).await?;
                    return Ok(Ok(Reply(Frame::Data(ByteBuf::from(data)))));
                }
                response => return Ok(response),
            }
        }
    }

    pub async fn send_data(&mut self, _: DataStream, data: Vec<u8>) -> Result<(), FrameError> {
        if data.len() < LEAST_RAW {
            return self.send_frame(Frame::Data(ByteBuf::from(data))).await;
        }
        self.send_frame(Frame::Raw(checked(data.len())? as u32)).await?;
        Ok(self.writer.write_all(&data).await?)
    }

    /// The next piece of data, or `None` after the last. The end has a frame of its own, because a dropped QUIC stream
    /// looks like a finished one.
    pub async fn try_data(&mut self, _: DataStream) -> Result<Result<Option<Vec<u8>>, Refusal>, FrameError> {
        Ok(self.response().await?.and_then(|Reply(frame)| match frame {
            Frame::Data(data) => Ok(Some(data.into_vec())),
            Frame::End => Ok(None),
            _ => Err(Refusal::unexpected()),
        }))
    }

    /// As [`Self::try_data`], for a caller that treats both kinds of error alike.
    pub async fn data(&mut self, stream: DataStream) -> Result<Option<Vec<u8>>, Refusal> {
        self.try_data(stream).await?
    }

    pub async fn send_event(&mut self, _: EventStream, event: FeedEvent) -> Result<(), FrameError> {
        self.send_frame(Frame::Event(event)).await
    }

    pub async fn event(&mut self, _: EventStream) -> Result<Result<FeedEvent, Refusal>, FrameError> {
        Ok(self.response().await?.and_then(|Reply(frame)| match frame {
            Frame::Event(event) => Ok(event),
            _ => Err(Refusal::unexpected()),
        }))
    }
}
