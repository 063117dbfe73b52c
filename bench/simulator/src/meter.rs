//! Counts what hosts send each other and the ledger in a window of time. Bytes are those of the encoded packets, leases
//! and commands. Left out are QUIC's headers and acknowledgements, the ledger's feed, and what daemons read from the ledger.

use std::ops::Range;

use apollo_process_node::ledger::packing::{LEAST_RENEWALS, pack, pack_command};
use apollo_shared::codec::encoded_size;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::Command;
use apollo_shared::wire::peer::lease::{Grant, Renewal};
use rustc_hash::FxHashSet;
use serde::Serialize;

/// The first host leads the ledger, and the next few have the other votes.
pub const LEADER: usize = 0;
pub const VOTERS: usize = 5;
/// A daemon closes a connection that has not been used for at most this long.
const CONNECTION_LASTS: Micros = Micros::from_secs(20);
/// What an append has of a staged command: a length of zero, and a checksum.
const CHECKSUM: [u8; 9] = [0; 9];

/// One host's traffic, sent and received together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    /// The connections that are open at the end of the measured window.
    pub connections: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Writes {
    pub commands: u64,
    pub task_records: u64,
    pub bytes: u64,
    /// As they reach the leader, some of them compressed.
    pub sent_bytes: u64,
}

#[derive(Default)]
pub struct Meter {
    window: Range<Moment>,
    pub hosts: Vec<Traffic>,
    pub writes: Writes,
    connected: FxHashSet<(u32, u32)>,
}

impl Meter {
    pub(super) fn new(hosts: usize, window: Range<Moment>) -> Self {
        Self { window, hosts: vec![Traffic::default(); hosts], ..Self::default() }
    }

    pub(super) fn count(&mut self, now: Moment, from: usize, to: usize, sent: &impl Serialize) {
        if !self.window.contains(&now) || from == to {
            return;
        }
        let is_new = self.window.end - now <= CONNECTION_LASTS
            && self.connected.insert((from.min(to) as u32, from.max(to) as u32));
        let size = encoded_size(sent) as u64;
        for end in [from, to] {
            let Traffic { bytes, packets, connections } = &mut self.hosts[end];
            (*bytes, *packets, *connections) = (*bytes + size, *packets + 1, *connections + u64::from(is_new));
        }
    }

    fn on_call(&mut self, now: Moment, from: usize, request: &impl Serialize, reply: &impl Serialize) {
        self.count(now, from, LEADER, request);
        self.count(now, LEADER, from, reply);
    }

    pub(super) fn on_renewals(&mut self, now: Moment, from: usize, renewals: &[Renewal], grants: &[Grant]) {
        match renewals.len() >= LEAST_RENEWALS && self.window.contains(&now) {
            true => self.on_call(now, from, &pack(&renewals), &pack(&grants)),
            false => self.on_call(now, from, &renewals, &grants),
        }
    }

    /// The command goes as a daemon sends it: through the host's `gateway`, if it has one, which may stage it at the voters.
    pub(super) fn on_command(&mut self, now: Moment, from: usize, gateway: Option<usize>, command: &Command) {
        let sender = if from == LEADER { from } else { gateway.unwrap_or(from) };
        let followers = 1..VOTERS.min(self.hosts.len());
        self.count(now, from, sender, command);
        self.count(now, sender, from, &());
        if let Some(packed) = gateway.filter(|_| self.window.contains(&now)).and_then(|_| pack_command(command)) {
            self.on_call(now, sender, &packed, &());
            followers.clone().for_each(|voter| self.count(now, sender, voter, &packed));
            followers.for_each(|voter| self.count(now, LEADER, voter, &CHECKSUM));
            self.writes.sent_bytes += packed.len() as u64;
        } else {
            self.on_call(now, sender, command, &());
            followers.for_each(|voter| self.count(now, LEADER, voter, command));
            self.writes.sent_bytes += if self.window.contains(&now) { encoded_size(command) as u64 } else { 0 };
        }
        if self.window.contains(&now) {
            self.writes.commands += 1;
            self.writes.bytes += encoded_size(command) as u64;
            if let Command::Record(batches) = command {
                self.writes.task_records += batches.iter().map(|batch| batch.tasks.len() as u64).sum::<u64>();
            }
        }
    }
}
