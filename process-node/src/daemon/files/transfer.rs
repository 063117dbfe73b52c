//! Moves blobs between stores, and between a store and a command.
//!
//! A large blob moves between hosts in [`pieces`], which its receiver [`pull`]s from the hosts that [`supply`] it.

mod pieces;
mod pull;
mod supply;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use apollo_shared::model::files::{Blob, Digest, Pin};
use apollo_shared::model::ids::HostId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::transport::{CHUNK, Channel};
use apollo_shared::wire::client::rpc::{DataStream, Download, Gather, Refusal, Response};
use apollo_shared::wire::peer::message::{Absent, Dispatch, FetchFailure, InputFile, Keep};
use apollo_shared::wire::peer::report::Sending;
use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;

use self::pull::Pull;
use self::supply::Supplies;
use super::traffic::Traffic;
use crate::net::peers::Peers;
use crate::net::stream::{read_up_to, send_rest_noting};
use crate::store::blobs::{Incoming, Space, Store};
use crate::store::blocking;

/// How many files are fetched at once, for one attempt and on the whole host. That hides the round trips between small
/// ones.
const PER_ATTEMPT: usize = 8;
const PER_HOST: usize = 32;
const MOST_ABSENT: usize = 4_096;
/// Files this small are fetched many to a request, since a stream and its trips to the thread pool cost more than their
/// bytes.
const SMALL: Bytes = Bytes(16 << 10);
const GATHERED: usize = 256;
/// A host that has not answered one fetch is skipped for this long by the others that were waiting their turn.
const PASSED_OVER: Duration = Duration::from_secs(1);
/// The free space is not looked at for inputs smaller than this, which short tasks would pay for.
const LEAST_WEIGHED: Bytes = Bytes::mib(1);
/// How long to wait for the garbage collector, which has to ask the ledger what it may drop.
const GC_TIME: Duration = Duration::from_secs(10);

fn not_whole() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "what came has the wrong length or hash")
}

fn keep_if_whole(store: &Store, incoming: Incoming, pin: Pin, blob: Blob) -> io::Result<Blob> {
    let came = incoming.blob(blob.kind);
    if !blob.is(came.digest, came.size) {
        return Err(not_whole());
    }
    store.commit_as(&incoming, pin, Blob { digest: blob.digest, ..came })
}

/// Runs fetches a few at a time. It stops at the first failure, unless that is a holder which lacks its file: the
/// manager should hear of all such files at once.
async fn a_few_at_once<T: Send + 'static>(
    here: HostId,
    work: Vec<impl Future<Output = Result<T, FetchFailure>> + Send + 'static>,
) -> Result<Vec<T>, FetchFailure> {
    let (mut work, mut running, mut done, mut failure) =
        (work.into_iter(), JoinSet::new(), Vec::new(), None::<FetchFailure>);
    loop {
        work.by_ref().take(PER_ATTEMPT - running.len()).for_each(|next| _ = running.spawn(next));
        match running.join_next().await.map(|ended| ended.unwrap_or_else(|panic| Err(local(panic)))) {
            Some(Ok(value)) => done.push(value),
            Some(Err(mut next)) => {
                let may_go_on = !next.is_local && next.absent.iter().any(|absent| absent.host != here);
                next.absent = [failure.map(|earlier| earlier.absent).unwrap_or_default(), next.absent].concat();
                if !may_go_on || next.absent.len() >= MOST_ABSENT {
                    return Err(next);
                }
                failure = Some(next);
            }
            None => return failure.map_or(Ok(done), Err),
        }
    }
}

/// Turns another host's refusal into one that does not blame this host's disk.
fn theirs(error: Refusal) -> Refusal {
    if let Refusal::Failed(reason) = error { Refusal::Unreachable(reason) } else { error }
}

fn local(error: impl std::fmt::Display) -> FetchFailure {
    FetchFailure { reason: format!("cannot store a file: {error}"), is_local: true, absent: Vec::new() }
}

/// A file that has come over a stream. All but its last piece has been written to a temporary file.
pub(crate) struct Received {
    store: Arc<Store>,
    incoming: Option<Incoming>,
    unwritten: Vec<u8>,
}

impl Received {
    fn write(&mut self) -> io::Result<Incoming> {
        let mut incoming = self.incoming.take().map_or_else(|| self.store.incoming(), Ok)?;
        incoming.write_all(&self.unwritten).map(|()| incoming)
    }

    /// Writes the last piece, and calls `keep`, which may put the file in the store.
    pub async fn keep(
        mut self,
        keep: impl FnOnce(&Store, Incoming) -> io::Result<Blob> + Send + 'static,
    ) -> Result<Blob, Refusal> {
        blocking(move || self.write().and_then(|incoming| keep(&self.store, incoming))).await
    }
}

/// Asks the garbage collector to have this much free on the file system. It drops `done` once it has done what it can.
pub(crate) struct RoomRequest {
    pub free: Bytes,
    pub done: oneshot::Sender<()>,
}

pub(crate) struct Transfers {
    here: HostId,
    store: Arc<Store>,
    peers: Arc<Peers>,
    gc: mpsc::Sender<RoomRequest>,
    slots: Semaphore,
    /// A lock for each blob that is being fetched, so that it comes once however many tasks want it.
    turns: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
    /// When each host last failed to answer.
    silent: Mutex<HashMap<HostId, Instant>>,
    supplies: Supplies,
    pub traffic: Arc<Traffic>,
    /// The bytes of files that this host has sent, not counting small ones that were sent together.
    pub sent: AtomicU64,
}

impl Transfers {
    pub fn new(here: HostId, store: Arc<Store>, peers: Arc<Peers>, gc: mpsc::Sender<RoomRequest>) -> Self {
        let (turns, silent, supplies, traffic, sent) = Default::default();
        Self { here, store, peers, gc, slots: Semaphore::new(PER_HOST), turns, silent, supplies, traffic, sent }
    }

    /// Fetches the inputs that this host does not hold. Gives the bytes that had to be moved.
    pub async fn fetch_inputs(self: Arc<Self>, dispatch: Arc<Dispatch>) -> Result<Bytes, FetchFailure> {
        let missing: Vec<_> =
            dispatch.work.files().filter(|input| !input.holders.contains(&self.here)).cloned().collect();
        if missing.iter().fold(Bytes::ZERO, |sum, input| sum + input.blob.size) >= LEAST_WEIGHED {
            // Inputs may use the reserve, so only a write that fails is a failure.
            let _ = self.make_room(self.size_of_lacking(&missing)).await;
        }
        self.fetch_all(missing)
            .await
            .inspect_err(|failure| tracing::warn!(task = dispatch.work.task, "{}", failure.reason))
    }

    /// How many bytes have come of those that [`Self::fetch_inputs`] has to get, and how many those are.
    pub fn progress(&self, dispatch: &Dispatch) -> [Bytes; 2] {
        let missing = dispatch.work.files().filter(|input| !input.holders.contains(&self.here));
        missing.fold([Bytes::ZERO; 2], |[done, all], InputFile { blob, .. }| {
            let received = || self.traffic.coming(blob.digest).map_or(0, |partial| partial.borrow().received);
            [done + if self.store.lists(blob.digest) { blob.size } else { Bytes(received()) }, all + blob.size]
        })
    }

    pub async fn keep(self: Arc<Self>, keep: &Keep) -> Result<(), FetchFailure> {
        if keep.files.is_empty() {
            return Ok(());
        }
        let lacking = self.pin_present(keep.files.clone()).await?;
        self.make_room(self.size_of_lacking(&lacking)).await.map_err(|failure| {
            let absent = |file: &InputFile| Absent { host: self.here, file: file.pin.file, digest: file.blob.digest };
            FetchFailure { absent: lacking.iter().take(MOST_ABSENT).map(absent).collect(), ..failure }
        })?;
        let (began, moved) = (Instant::now(), self.clone().fetch_all(lacking).await?);
        if moved >= Sending::LARGE {
            self.traffic.copied.send_replace((moved, began.elapsed().into()));
        }
        if keep.sync {
            let files: Vec<_> = keep.files.iter().map(|file| (file.pin, file.blob.digest)).collect();
            blocking(move || self.store.sync(&files)).await.map_err(local)?;
        }
        Ok(())
    }

    /// Pins those of the files that the store has, and gives the others.
    async fn pin_present(&self, files: Vec<InputFile>) -> Result<Vec<InputFile>, FetchFailure> {
        let store = self.store.clone();
        let wanted = Vec::from_iter(files.iter().map(|file| (file.pin, file.blob.digest)));
        let shared = blocking(move || Ok(store.share_all(&wanted))).await.map_err(local)?;
        Ok(files.into_iter().zip(shared).filter(|(_, is_shared)| !is_shared).map(|(file, _)| file).collect())
    }

    fn size_of_lacking(&self, files: &[InputFile]) -> Bytes {
        let mut seen = HashSet::new();
        let lacking = files.iter().filter(|file| seen.insert(file.blob.digest) && !self.store.lists(file.blob.digest));
        lacking.fold(Bytes::ZERO, |sum, file| sum + file.blob.size)
    }

    async fn space(&self) -> Result<Space, FetchFailure> {
        let store = self.store.clone();
        blocking(move || Ok(store.space())).await.map_err(local)
    }

    /// Has cached files dropped if the disk is too full for this much more. Fails if that is not enough.
    pub async fn make_room(&self, size: Bytes) -> Result<(), FetchFailure> {
        if size == Bytes::ZERO {
            return Ok(());
        }
        let before = self.space().await?;
        // A small file is taken even by a disk that is into its reserve.
        let free = size + before.reserve.min(size);
        if before.free >= free {
            return Ok(());
        }
        let (done, swept) = oneshot::channel();
        let asking = async { tokio::join!(self.gc.send(RoomRequest { free, done }), swept) };
        let _ = tokio::time::timeout(GC_TIME, asking).await;
        if self.space().await?.free >= free {
            return Ok(());
        }
        let reason = format!("has no room for {size} in {}", self.store.root().display());
        Err(FetchFailure { reason, is_local: true, absent: Vec::new() })
    }

    /// Asks a host something, unless it has just failed to answer.
    async fn ask<T>(
        &self,
        holder: HostId,
        asking: impl AsyncFnOnce(Channel) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if self.silent.lock().get(&holder).is_some_and(|since| since.elapsed() < PASSED_OVER) {
            return Err(Refusal::Unreachable("it does not answer".into()));
        }
        let answer = match self.peers.channel(holder).await {
            Ok(channel) => asking(channel).await,
            Err(error) => Err(error),
        };
        if matches!(answer, Err(Refusal::Unreachable(_))) {
            self.silent.lock().insert(holder, Instant::now());
        }
        answer
    }

    async fn fetch_all(self: Arc<Self>, missing: Vec<InputFile>) -> Result<Bytes, FetchFailure> {
        let (mut small, mut singly, mut seen) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), HashSet::new());
        for input in missing {
            match input.holders.first().filter(|_| input.blob.size <= SMALL && seen.insert(input.blob.digest)) {
                Some(&holder) => small.entry(holder).or_default().push(input),
                None => singly.push(input),
            }
        }
        let batches =
            small.iter().flat_map(|(&holder, inputs)| inputs.chunks(GATHERED).map(move |batch| (holder, batch)));
        let gathers: Vec<_> = batches.map(|(holder, batch)| self.clone().gather(holder, batch.to_vec())).collect();
        let mut moved = Bytes::ZERO;
        for (bytes, left) in a_few_at_once(self.here, gathers).await? {
            moved += bytes;
            singly.extend(left);
        }
        let fetches: Vec<_> = singly.into_iter().map(|input| self.clone().fetch(input)).collect();
        Ok(a_few_at_once(self.here, fetches).await?.into_iter().fold(moved, |moved, bytes| moved + bytes))
    }

    /// Fetches small files with one request. Gives the bytes moved, and the files that have to be fetched one by one.
    async fn gather(
        self: Arc<Self>,
        holder: HostId,
        inputs: Vec<InputFile>,
    ) -> Result<(Bytes, Vec<InputFile>), FetchFailure> {
        let (mut wanted, mut left, mut turns) = (Vec::new(), Vec::new(), Vec::new());
        for input in inputs {
            match self.turn(input.blob.digest).try_lock_owned().map(|turn| turns.push(turn)) {
                Ok(()) => wanted.push(input),
                Err(_) => left.push(input),
            }
        }
        let wanted = self.pin_present(wanted).await?;
        if wanted.is_empty() {
            return Ok((Bytes::ZERO, left));
        }
        let _slot = self.slots.acquire().await;
        let request = Gather { digests: wanted.iter().map(|input| input.blob.digest).collect() };
        let reply = self.ask(holder, async move |mut channel: Channel| channel.call(request).await);
        let contents = reply.await.unwrap_or_default();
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
        kept.await.map_err(|error| self.cannot_store(error))
    }

    pub async fn serve_small(&self, digests: Vec<Digest>) -> Result<Vec<ByteBuf>, Refusal> {
        let store = self.store.clone();
        let read = move |digest| {
            let whole = store.read(digest).and_then(|file| read_up_to(&file, SMALL.0 as usize + 1));
            whole.ok().filter(|bytes| bytes.len() as u64 <= SMALL.0).unwrap_or_default().into()
        };
        blocking(move || Ok(digests.into_iter().take(GATHERED).map(read).collect())).await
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

    fn cannot_store(&self, error: Refusal) -> FetchFailure {
        let reason = format!("cannot store a file in {}: {error}", self.store.root().display());
        FetchFailure { reason, ..local(error) }
    }

    async fn fetch(self: Arc<Self>, input: InputFile) -> Result<Bytes, FetchFailure> {
        let InputFile { pin, blob, .. } = input;
        let _turn = self.turn(blob.digest).lock_owned().await;
        let store = self.store.clone();
        if blocking(move || Ok(store.share(pin, blob.digest))).await.unwrap_or(false) {
            return Ok(Bytes::ZERO);
        }
        let _slot = self.slots.acquire().await;
        let absent = |host| Absent { host, file: pin.file, digest: blob.digest };
        let mut failure = FetchFailure {
            reason: format!("does not have `{}`", input.path),
            is_local: false,
            absent: vec![absent(self.here)],
        };
        let holders = Vec::from_iter(input.holders.iter().copied().filter(|&holder| holder != self.here));
        let mut pull = (blob.size >= Sending::LARGE).then(|| Pull::new(self.clone(), pin, blob));
        // A failure in the tree is ignored. Only the holders' own answers, which come next, say where the file is.
        if let Some(pull) = &mut pull
            && pull.through_tree(&holders).await.is_ok()
        {
            return Ok(blob.size);
        }
        for holder in holders {
            let fetched = match &mut pull {
                Some(pull) => pull.directly(holder).await,
                None => self.clone().download(holder, pin, blob).await,
            };
            match fetched {
                Ok(()) => return Ok(blob.size),
                Err(error @ Refusal::Failed(_)) => {
                    return Err(FetchFailure { absent: failure.absent, ..self.cannot_store(error) });
                }
                Err(error) => {
                    failure.absent.extend(matches!(error, Refusal::Absent(_)).then(|| absent(holder)));
                    failure.reason =
                        format!("cannot fetch `{}` from `{}`: {error}", input.path, self.peers.name(holder));
                }
            }
        }
        Err(failure)
    }

    async fn download(self: Arc<Self>, holder: HostId, pin: Pin, blob: Blob) -> Result<(), Refusal> {
        let transfers = self.clone();
        let download = async move |mut channel: Channel| {
            let stream = channel.open(Download { blob, holder }).await?;
            let received = transfers.receive(&mut channel, stream, blob.size).await?;
            received.keep(move |store, incoming| keep_if_whole(store, incoming, pin, blob)).await.map(drop)
        };
        self.ask(holder, download).await
    }

    /// Receives a file of at most `most` bytes. Fails with [`Refusal::Failed`] only if this host's disk does.
    pub async fn receive(&self, channel: &mut Channel, stream: DataStream, most: Bytes) -> Result<Received, Refusal> {
        let (mut received, mut size) =
            (Received { store: self.store.clone(), incoming: None, unwritten: Vec::new() }, Bytes::ZERO);
        let mut next = channel.data(stream).await;
        while let Some(data) = next.map_err(theirs)? {
            size += Bytes(data.len() as u64);
            if size > most {
                return Err(Refusal::Absent("more came than was expected".into()));
            }
            // Writing lags one piece behind, so that a small file takes one trip to the pool of threads.
            let writing = async move {
                if received.unwritten.is_empty() {
                    return Ok(received);
                }
                blocking(move || received.write().map(|incoming| Received { incoming: Some(incoming), ..received }))
                    .await
            };
            let written;
            (written, next) = tokio::join!(writing, channel.data(stream));
            received = Received { unwritten: data, ..written? };
        }
        Ok(received)
    }

    pub async fn serve(&self, blob: Blob, channel: &mut Channel, stream: DataStream) -> Response {
        let (store, mut outgoing) = (self.store.clone(), self.traffic.send(blob.size));
        let opening = blocking(move || match store.read(blob.digest) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Err(Refusal::Absent(error.to_string()))),
            opened => {
                let file = opened?;
                Ok(Ok((read_up_to(&file, CHUNK)?, file)))
            }
        });
        let (first, file) = channel.working(opening).await???;
        let is_all = first.len() < CHUNK;
        channel.send_data(stream, first).await?;
        if !is_all {
            send_rest_noting(file, channel, stream, |bytes| outgoing.iter_mut().for_each(|it| it.on_sent(bytes)))
                .await?;
        }
        self.sent.fetch_add(blob.size.0, Ordering::Relaxed);
        stream.end()
    }
}
