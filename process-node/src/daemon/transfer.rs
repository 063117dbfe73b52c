//! Moves blobs between stores, and between a store and a command.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Weak};

use apollo_shared::files::{Blob, Digest, Pin};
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
/// A stream and its trips to the pool of threads cost more than the bytes of a file this small, so many share them.
const SMALL: Bytes = Bytes(16 << 10);
const GATHERED: usize = 256;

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
        (file, data) = blocking(move || read_up_to(&file, CHUNK).map(|data| (file, data))).await?;
        let is_last = data.len() < CHUNK;
        if !data.is_empty() {
            channel.send_data(data).await?;
        }
        if is_last {
            return Ok(file);
        }
    }
}

fn read_up_to(file: &File, most: usize) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(most);
    file.take(most as u64).read_to_end(&mut data).map(|_| data)
}

fn keep_if_whole(store: &Store, incoming: Incoming, pin: Pin, blob: Blob) -> io::Result<Blob> {
    if incoming.blob(blob.kind) != blob {
        return Err(io::Error::other("what came has the wrong length or hash"));
    }
    store.commit(incoming, pin, blob.kind)
}

/// Stops at the first failure.
async fn a_few_at_once<T: Send + 'static>(
    work: Vec<impl Future<Output = Result<T, String>> + Send + 'static>,
) -> Result<Vec<T>, String> {
    let (mut work, mut running, mut done) = (work.into_iter(), JoinSet::new(), Vec::new());
    loop {
        work.by_ref().take(PER_ATTEMPT - running.len()).for_each(|next| _ = running.spawn(next));
        let Some(ended) = running.join_next().await else { return Ok(done) };
        done.push(ended.map_err(|error| error.to_string())??);
    }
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
        let missing = dispatch.work.inputs.iter().filter(|input| !input.holders.contains(&self.here));
        let (mut small, mut singly, mut seen) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), HashSet::new());
        for input in missing.cloned() {
            match input.holders.first().filter(|_| input.blob.size <= SMALL && seen.insert(input.blob.digest)) {
                Some(&holder) => small.entry(holder).or_default().push(input),
                None => singly.push(input),
            }
        }
        let batches =
            small.iter().flat_map(|(&holder, inputs)| inputs.chunks(GATHERED).map(move |batch| (holder, batch)));
        let gathers: Vec<_> = batches.map(|(holder, batch)| self.clone().gather(holder, batch.to_vec())).collect();
        let mut moved = Bytes::ZERO;
        for (bytes, left) in a_few_at_once(gathers).await? {
            moved += bytes;
            singly.extend(left);
        }
        let fetches: Vec<_> = singly.into_iter().map(|input| self.clone().fetch(input)).collect();
        Ok(a_few_at_once(fetches).await?.into_iter().fold(moved, |moved, bytes| moved + bytes))
    }

    /// Fetches small files with one request. Gives the bytes moved, and the files that have to be fetched one by one.
    async fn gather(
        self: Arc<Self>,
        holder: HostId,
        inputs: Vec<InputFile>,
    ) -> Result<(Bytes, Vec<InputFile>), String> {
        let (mut wanted, mut left, mut turns) = (Vec::new(), Vec::new(), Vec::new());
        for input in inputs {
            match self.turn(input.blob.digest).try_lock_owned().map(|turn| turns.push(turn)) {
                Ok(()) => wanted.push(input),
                Err(_) => left.push(input),
            }
        }
        let store = self.store.clone();
        let lacking = blocking(move || {
            wanted.retain(|input| !store.share(input.pin, input.blob.digest));
            Ok(wanted)
        });
        let wanted = lacking.await.map_err(|error| error.to_string())?;
        if wanted.is_empty() {
            return Ok((Bytes::ZERO, left));
        }
        let _slot = self.slots.acquire().await;
        let request = Request::Gather(wanted.iter().map(|input| input.blob.digest).collect());
        let reply = async { self.peers.channel(holder).await?.call(&request).await };
        let contents = if let Ok(Reply::Blobs(contents)) = reply.await { contents } else { Vec::new() };
        let store = self.store.clone();
        let kept = blocking(move || {
            let mut moved = Bytes::ZERO;
            for (position, input) in wanted.into_iter().enumerate() {
                let mut incoming = store.incoming()?;
                incoming.write_all(contents.get(position).map_or(&[], |bytes| bytes))?;
                match keep_if_whole(&store, incoming, input.pin, input.blob) {
                    Ok(blob) => moved += blob.size,
                    Err(_) => left.push(input),
                }
            }
            Ok((moved, left))
        });
        kept.await.map_err(|error| format!("cannot store the inputs: {error}"))
    }

    pub async fn serve_small(&self, digests: Vec<Digest>) -> Result<Reply, Refusal> {
        let store = self.store.clone();
        let read = move |digest| {
            let whole = store.read(digest).and_then(|file| read_up_to(&file, SMALL.0 as usize + 1));
            whole.ok().filter(|bytes| bytes.len() as u64 <= SMALL.0).unwrap_or_default().into()
        };
        blocking(move || Ok(Reply::Blobs(digests.into_iter().take(GATHERED).map(read).collect()))).await
    }

    fn turn(&self, digest: Digest) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        if turns.len() == turns.capacity() {
            turns.retain(|_, turn| turn.strong_count() > 0);
        }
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
                let keep = move |store: &Store, incoming| keep_if_whole(store, incoming, pin, blob);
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
        let opened = blocking(move || store.read(blob.digest).and_then(|file| Ok((read_up_to(&file, CHUNK)?, file))));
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
