//! Sends other hosts the pieces of large blobs: those that this host has, and those that are still on their way here.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use apollo_shared::model::files::{Blob, Digest};
use apollo_shared::model::ids::HostId;
use apollo_shared::transport::Channel;
use apollo_shared::wire::client::rpc::{DataStream, Refusal, ReplyTo, Response, Source, Supply};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Transfers, pieces};
use crate::daemon::files::fanout::{self, Fanout};
use crate::daemon::files::traffic::{Outgoing, Partial};
use crate::store::blocking;

const AGREEMENT_TIME: Duration = Duration::from_secs(5);
/// A disk that takes longer than this for one piece is taken to hang.
const READING_TIME: Duration = Duration::from_secs(30);

/// A blob that this host has agreed to supply to another.
struct Promise {
    blob: Blob,
    file: Arc<File>,
    /// Which pieces are in `file`, unless all are. The receiver checks the hash for itself.
    coming: Option<watch::Receiver<Partial>>,
    outgoing: Mutex<Option<Outgoing>>,
}

#[derive(Default)]
pub(super) struct Supplies {
    fanout: Mutex<Fanout>,
    promises: Mutex<HashMap<(Digest, HostId), Weak<Promise>>>,
}

impl Transfers {
    pub async fn supply(
        &self,
        Supply { blob, to, source }: Supply,
        channel: &mut Channel,
        reply: ReplyTo<Supply>,
        stream: DataStream,
    ) -> Response {
        let Supplies { fanout, promises } = &self.supplies;
        if source != Source::LastResort
            && let referred @ Some(_) = fanout.lock().refer(Instant::now(), blob, to)
        {
            return reply.with(referred);
        }
        let supplying = async {
            let promise = Arc::new(channel.working(self.promise(blob, source)).await??);
            promises.lock().retain(|_, other| other.strong_count() > 0);
            promises.lock().insert((blob.digest, to), Arc::downgrade(&promise));
            channel.respond(&reply.with(None)).await?;
            channel.data(stream).await.and_then(|_| stream.end())
        };
        supplying.await.inspect_err(|_| fanout.lock().on_failed(blob, to))
    }

    async fn promise(&self, blob: Blob, source: Source) -> Result<Promise, Refusal> {
        let coming = || self.traffic.coming(blob.digest).filter(|_| source == Source::Parent);
        // Referrals may be out of date, so without this two hosts could each wait for the other.
        let agreed = async {
            while source == Source::Parent && self.turn(blob.digest).try_lock().is_err() && coming().is_none() {
                tokio::time::sleep(AGREEMENT_TIME / 500).await;
            }
        };
        timeout(AGREEMENT_TIME, agreed)
            .await
            .map_err(|_| Refusal::Absent("it is waiting for the file itself".into()))?;
        let (coming, store) = (coming(), self.store.clone());
        let file = match coming.as_ref().map(|partial| partial.borrow().file.clone()) {
            Some(file) => file,
            None => {
                let opening = blocking(move || match store.read(blob.digest) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        Ok(Err(Refusal::Absent(error.to_string())))
                    }
                    opened => opened.map(Ok),
                });
                Arc::new(opening.await??)
            }
        };
        Ok(Promise { blob, file, coming, outgoing: Mutex::new(self.traffic.send(blob.size)) })
    }

    pub async fn send_piece(
        &self,
        digest: Digest,
        to: HostId,
        index: u64,
        channel: &mut Channel,
        stream: DataStream,
    ) -> Response {
        let promise = self.supplies.promises.lock().get(&(digest, to)).and_then(Weak::upgrade);
        let promise = promise.ok_or_else(|| Refusal::Unreachable("it has stopped sending the file".into()))?;
        if let Some(mut coming) = promise.coming.clone() {
            let has_come = async { coming.wait_for(|partial| partial.has(index)).await.is_ok() };
            if !channel.working(timeout(fanout::patience(promise.blob), has_come)).await?.unwrap_or(false) {
                return Err(Refusal::Absent("it has not got the file itself".into()));
            }
        }
        let (range, file) = (pieces::range(promise.blob.size, index), promise.file.clone());
        let reading = blocking(move || {
            let mut data = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut data, range.start).map(|()| data)
        });
        let hangs = |_| Refusal::Failed("its disk does not answer".into());
        let data = channel.working(timeout(READING_TIME, reading)).await?.map_err(hangs)??;
        self.sent.fetch_add(data.len() as u64, Ordering::Relaxed);
        promise.outgoing.lock().iter_mut().for_each(|outgoing| outgoing.on_sent(data.len()));
        // Leases and votes go first. And pieces go one after another, so that they are asked for at a steady rate.
        channel.give_way();
        channel.send_data(stream, data).await?;
        stream.end()
    }
}
