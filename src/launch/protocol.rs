//! What a launcher and an agent say to each other. Each connection carries one [`Request`].

use std::ffi::OsString;

use anyhow::Result;
use apollo_shared::transport::{SecureStream, frame, read_frame};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncWriteExt, BufReader, ReadHalf, WriteHalf};

pub(super) const CHUNK: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The launcher [sends](super::mirror) what is new in its sandbox. The agent answers with its variables.
    Prepare,
    /// The agent sends what is new in its own.
    Gather,
    Run(Spawn),
}

/// A process to start. In all its texts, the agent replaces each of `places` by its own.
#[derive(Serialize, Deserialize)]
pub(super) struct Spawn {
    pub places: Vec<OsString>,
    pub argv: Vec<OsString>,
    pub dir: OsString,
    /// How its variables differ from the agent's.
    pub set: Vec<(OsString, OsString)>,
    pub unset: Vec<OsString>,
    pub umask: u32,
    /// The soft values of [`LIMITS`](super::hosts::LIMITS).
    pub limits: Vec<Option<u64>>,
    pub has_pmi: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToProcess {
    /// No more follows until it has been [taken](FromProcess::InputTaken). It is empty at the end.
    Input(ByteBuf),
    Pmi(ByteBuf),
    Signal {
        number: i32,
        is_for_tree: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromProcess {
    /// To stdout, or with `true` to stderr.
    Output(bool, ByteBuf),
    Pmi(ByteBuf),
    InputTaken,
    /// With the status that `wait` gave, or why it could not start.
    Ended(Result<i32, String>),
}

pub(super) struct Reader(BufReader<ReadHalf<SecureStream>>);
pub(super) struct Writer(WriteHalf<SecureStream>);

pub(super) fn halves(stream: SecureStream) -> (Reader, Writer) {
    let (reader, writer) = tokio::io::split(stream);
    (Reader(BufReader::new(reader)), Writer(writer))
}

impl Reader {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(read_frame(&mut self.0).await?)
    }
}

impl Writer {
    pub async fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let mut bytes = Vec::new();
        frame(value, &mut bytes)?;
        self.0.write_all(&bytes).await?;
        Ok(self.0.flush().await?)
    }
}
