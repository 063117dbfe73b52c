//! Moves blobs between stores, and between a store and a command.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Weak};

use apollo_shared::files::{Blob, Digest};
use apollo_shared::ids::HostId;
use apollo_shared::message::{Dispatch, InputFile};
use apollo_shared::resources::Bytes;
use apollo_shared::rpc::{Refusal, Reply, Request};
use apollo_shared::transport::{CHUNK, Channel};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::peers::Peers;
use crate::files::store::{Incoming, Store};

/// Enough at once to hide round trips between small files.
const PER_ATTEMPT: usize = 8;
const PER_HOST: usize = 32;

/// Runs disk work off the daemon's one thread.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let done = tokio::task::spawn_blocking(work).await.map_err(io::Error::other);
    done.flatten().map_err(|error| Refusal::Failed(error.to_string()))
}

/// Sends the rest of a file as data, and gives the file back.
pub(super) async fn send_rest(mut file: File, channel: &mut Channel) -> Result<File, Refusal> {
    loop {
        let data;
        (file, data) = blocking(move || read_chunk(&file).map(|data| (file, data))).await?;
        let is_last = data.len() < CHUNK;
        if !data.is_empty() {
            channel.send_data(data).await?;
        }
        if is_last {
            return Ok(file);
        }
    }
}

fn read_chunk(file: &File) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(CHUNK);
    file.take(CHUNK as u64).read_to_end(&mut data).map(|_| data)
}

/// Passes on the data that another host sends in answer to `request`.
pub(super) async fn relay(mut from: Channel, request: &Request, to: &mut Channel) -> Result<Reply, Refusal> {
    from.send(request).await?;
    loop {
        let data = tokio::select! {
            data = from.data() => data?,
            () = to.abandoned() => None,
        };
        let Some(data) = data else { return Ok(Reply::End) };
        to.send_data(data).await?;
    }
}

pub(super) struct Transfers {
    here: HostId,
    store: Arc<Store>,
    peers: Arc<Peers>,
    slots: Semaphore,
    /// Held by whoever is fetching those contents, so that they come once however many tasks want them.
    turns: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

impl Transfers {
    pub fn new(here: HostId, store: Arc<Store>, peers: Arc<Peers>) -> Self {
        Self { here, store, peers, slots: Semaphore::new(PER_HOST), turns: Mutex::default() }
    }

    /// Gives the bytes that had to be moved.
    pub async fn fetch_inputs(self: Arc<Self>, dispatch: Arc<Dispatch>) -> Result<Bytes, String> {
        let mut missing = dispatch.work.inputs.iter().filter(|input| !input.holders.contains(&self.here));
        let (mut fetches, mut moved) = (JoinSet::new(), Bytes::ZERO);
        loop {
            for input in missing.by_ref().take(PER_ATTEMPT - fetches.len()) {
                fetches.spawn(self.clone().fetch(input.clone()));
            }
            let Some(fetched) = fetches.join_next().await else { return Ok(moved) };
            moved += fetched.map_err(|error| error.to_string())??;
        }
    }

    fn turn(&self, digest: Digest) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        turns.get(&digest).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turn = Arc::default();
            turns.insert(digest, Arc::downgrade(&turn));
            turn
        })
    }

    async fn fetch(self: Arc<Self>, input: InputFile) -> Result<Bytes, String> {
        let InputFile { pin, blob, .. } = input;
        let _turn = self.turn(blob.digest).lock_owned().await;
        let store = self.store.clone();
        if blocking(move || Ok(store.share(pin, blob.digest))).await.unwrap_or(false) {
            return Ok(Bytes::ZERO);
        }
        let _slot = self.slots.acquire().await;
        let mut failure = "no host has it".to_owned();
        for &holder in &input.holders {
            let download = async {
                let mut channel = self.peers.channel(holder).await?;
                channel.send(&Request::Download { blob, holders: Vec::new() }).await?;
                let keep = move |store: &Store, incoming: Incoming| match incoming.blob(blob.kind) == blob {
                    true => store.commit(incoming, pin, blob.kind),
                    false => Err(io::Error::other("what came has the wrong length or hash")),
                };
                self.receive(&mut channel, blob.size, keep).await
            };
            match download.await {
                Ok(_) => return Ok(blob.size),
                Err(error) => failure = format!("from `{}`: {error}", self.peers.name(holder)),
            }
        }
        Err(format!("cannot fetch the input `{}` {failure}", input.path))
    }

    /// Writes a run of data to a new file, which `keep` then puts in the store or not.
    pub async fn receive(
        &self,
        channel: &mut Channel,
        most: Bytes,
        keep: impl FnOnce(&Store, Incoming) -> io::Result<Blob> + Send + 'static,
    ) -> Result<Blob, Refusal> {
        let write = |store: &Store, incoming: Option<Incoming>, data: &[u8]| {
            let mut incoming = incoming.map_or_else(|| store.incoming(), Ok)?;
            incoming.write_all(data).map(|()| incoming)
        };
        // Writing lags one piece behind, so that a small file takes one trip to the pool of threads.
        let (mut incoming, mut unwritten, mut size) = (None, Vec::new(), Bytes::ZERO);
        while let Some(data) = channel.data().await? {
            size += Bytes(data.len() as u64);
            if size > most {
                return Err(Refusal::Failed("more came than was expected".into()));
            }
            let (store, data) = (self.store.clone(), std::mem::replace(&mut unwritten, data));
            if !data.is_empty() {
                incoming = Some(blocking(move || write(&store, incoming, &data)).await?);
            }
        }
        let store = self.store.clone();
        blocking(move || keep(&store, write(&store, incoming, &unwritten)?)).await
    }

    /// Sends a blob from this store, or else passes it on from the first of `holders` that can be reached.
    pub async fn serve(&self, blob: Blob, holders: &[HostId], channel: &mut Channel) -> Result<Reply, Refusal> {
        let store = self.store.clone();
        let opened = blocking(move || store.read(blob.digest).and_then(|file| Ok((read_chunk(&file)?, file))));
        let mut failure = match opened.await {
            Ok((first, file)) => {
                let is_all = first.len() < CHUNK;
                channel.send_data(first).await?;
                return if is_all { Ok(Reply::End) } else { send_rest(file, channel).await.map(|_| Reply::End) };
            }
            Err(failure) => failure,
        };
        for &holder in holders.iter().filter(|&&holder| holder != self.here) {
            match self.peers.channel(holder).await {
                Ok(from) => return relay(from, &Request::Download { blob, holders: Vec::new() }, channel).await,
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}
