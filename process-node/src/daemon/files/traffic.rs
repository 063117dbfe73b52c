//! The large transfers that are under way on this host's link: how far each incoming file has come, and how much is
//! still to be sent.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::Duration;

use apollo_shared::model::files::Digest;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::Micros;
use apollo_shared::wire::peer::report::Sending;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::daemon::handle::NodeHandle;
use crate::node::Input;

/// The node hears of the host's sending at most this often.
const REPORT_GAP: Duration = Duration::from_millis(50);

/// The part of a file that has come. Its hash has yet to be checked.
pub(crate) struct Partial {
    pub file: Arc<File>,
    /// Which pieces are in `file`, and how many bytes those have.
    pieces: Vec<bool>,
    pub received: u64,
}

impl Partial {
    pub fn has(&self, piece: u64) -> bool {
        self.pieces.get(piece as usize) == Some(&true)
    }

    pub fn add(&mut self, piece: u64, length: u64) {
        self.pieces.resize(self.pieces.len().max(piece as usize + 1), false);
        if !std::mem::replace(&mut self.pieces[piece as usize], true) {
            self.received += length;
        }
    }
}

#[derive(Default)]
pub(crate) struct Traffic {
    /// The large blobs that another host has agreed to send here. That host has them, or is itself sure to get them.
    /// An entry must not keep its file open, or the file's space would stay taken after the store has dropped it.
    coming: Mutex<HashMap<Digest, Weak<watch::Sender<Partial>>>>,
    sending: watch::Sender<Sending>,
    /// The size of the last copy that this host was asked to keep, and how long that took to come.
    pub copied: watch::Sender<(Bytes, Micros)>,
}

/// Counts a file as being sent, until it is dropped.
pub(crate) struct Outgoing {
    sending: watch::Sender<Sending>,
    left: Bytes,
}

impl Traffic {
    /// The blob counts as coming until the result is dropped.
    pub fn expect(&self, digest: Digest, file: Arc<File>) -> Arc<watch::Sender<Partial>> {
        let partial = Partial { file, pieces: Vec::new(), received: 0 };
        let (sender, mut coming) = (Arc::new(watch::Sender::new(partial)), self.coming.lock());
        coming.retain(|_, other| other.strong_count() > 0);
        coming.insert(digest, Arc::downgrade(&sender));
        sender
    }

    pub fn count_coming(&self) -> u64 {
        self.coming.lock().values().filter(|partial| partial.strong_count() > 0).count() as u64
    }

    pub fn coming(&self, digest: Digest) -> Option<watch::Receiver<Partial>> {
        Some(self.coming.lock().get(&digest)?.upgrade()?.subscribe())
    }

    /// `None` for a file that is too small to count.
    pub fn send(&self, size: Bytes) -> Option<Outgoing> {
        (size >= Sending::LARGE).then(|| {
            self.sending.send_modify(|all| *all = Sending { files: all.files + 1, bytes: all.bytes + size });
            Outgoing { sending: self.sending.clone(), left: size }
        })
    }
}

impl Outgoing {
    pub fn on_sent(&mut self, bytes: usize) {
        let sent = Bytes(bytes as u64).min(self.left);
        self.left = self.left - sent;
        self.sending.send_modify(|all| all.bytes = all.bytes - sent);
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.sending.send_modify(|all| *all = Sending { files: all.files - 1, bytes: all.bytes - self.left });
    }
}

/// Keeps the node informed.
pub(in crate::daemon) async fn report(traffic: Arc<Traffic>, node: NodeHandle) {
    let (mut sending, mut copied) = (traffic.sending.subscribe(), traffic.copied.subscribe());
    loop {
        let input = tokio::select! {
            _ = sending.changed() => Input::Sending(*sending.borrow_and_update()),
            _ = copied.changed() => {
                let (bytes, took) = *copied.borrow_and_update();
                Input::Copied(bytes, took)
            }
        };
        node.tell(input).await;
        tokio::time::sleep(REPORT_GAP).await;
    }
}
