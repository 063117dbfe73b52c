//! Turns packets that may be lost, repeated or late into messages that arrive once and in order, or else a reset that
//! both sides learn of. QUIC promises that much only within one connection.

use std::collections::VecDeque;

use apollo_shared::codec::encoded_size;
use apollo_shared::ids::{Boot, HostId};
use apollo_shared::message::{Message, Packet, Session};
use apollo_shared::time::{Micros, Moment};

/// News that nobody is waiting for stays this long, in the hope of a packet to ride on.
const UNHURRIED: Micros = Micros::from_millis(20);
const ACK_DELAY: Micros = Micros::from_millis(150);
const FIRST_RESEND: Micros = Micros::from_millis(500);
const SLOWEST_RESEND: Micros = Micros::from_secs(4);
const PACKET_BYTES: usize = 1 << 20;
const MOST_UNACKED: usize = 200_000;

#[derive(Default)]
pub(super) struct Link {
    ours: Session,
    theirs: Option<Session>,
    /// This start of the peer's daemon has said goodbye.
    left: Option<Boot>,
    /// The peer has shown that it knows our session.
    greeted: bool,
    conversation: Conversation,
    send_at: Option<Moment>,
}

/// All that a reset forgets.
#[derive(Default)]
struct Conversation {
    unacked: VecDeque<Message>,
    acked: u64,
    /// How many of `unacked` have been sent.
    sent: usize,
    taken: u64,
    resend_at: Option<Moment>,
    resend_gap: Micros,
}

pub(super) struct Received {
    /// The peer restarted or gave up on us. It has forgotten all that went before these messages.
    pub reset: bool,
    pub messages: Vec<Message>,
    /// How many of our messages the packet's report includes.
    pub taken: u64,
}

impl Link {
    pub fn new(boot: Boot) -> Self {
        Self { ours: (boot, 0), ..Self::default() }
    }

    pub fn is_greeted(&self) -> bool {
        self.greeted
    }

    pub fn is_overflowing(&self) -> bool {
        self.conversation.unacked.len() > MOST_UNACKED
    }

    /// Gives the number of messages that the peer has taken once it has this one.
    pub fn send(&mut self, now: Moment, message: Message, urgent: bool) -> u64 {
        self.conversation.unacked.push_back(message);
        self.send_by(if urgent { now } else { now + UNHURRIED });
        self.conversation.acked + self.conversation.unacked.len() as u64
    }

    pub fn send_by(&mut self, at: Moment) {
        self.send_at = Some(self.send_at.map_or(at, |earlier| earlier.min(at)));
    }

    /// Forgets the conversation. The peer does the same when it sees our new session.
    pub fn give_up(&mut self) {
        self.ours.1 += 1;
        self.conversation = Conversation::default();
    }

    /// `None` for a packet from a session that is over.
    pub fn receive(&mut self, now: Moment, packet: &mut Packet) -> Option<Received> {
        if Some(packet.session) < self.theirs || Some(packet.session.0) <= self.left {
            return None;
        }
        if packet.leaving {
            self.left = Some(packet.session.0);
        }
        let before = self.theirs.replace(packet.session);
        let reset = before.is_some_and(|before| before != packet.session);
        if reset {
            self.conversation = Conversation::default();
        }
        if before != self.theirs || packet.echo != Some(self.ours) {
            self.send_by(now);
        }
        if packet.echo != Some(self.ours) {
            return Some(Received { reset, messages: Vec::new(), taken: 0 });
        }
        self.greeted = true;

        let talk = &mut self.conversation;
        let newly_acked = packet.ack.saturating_sub(talk.acked).min(talk.unacked.len() as u64) as usize;
        if newly_acked > 0 {
            talk.unacked.drain(..newly_acked);
            talk.acked += newly_acked as u64;
            talk.sent = talk.sent.saturating_sub(newly_acked);
            talk.resend_gap = Micros::ZERO;
            talk.resend_at = (!talk.unacked.is_empty()).then(|| now + FIRST_RESEND);
        }
        let mut messages = std::mem::take(&mut packet.messages);
        let wants_ack = !messages.is_empty();
        // After a gap nothing is taken: the sender will go back to it.
        let repeats = talk.taken.checked_sub(packet.offset).map_or(usize::MAX, |repeats| repeats as usize);
        messages.drain(..repeats.min(messages.len()));
        talk.taken += messages.len() as u64;
        if wants_ack {
            self.send_by(now + ACK_DELAY);
        }
        Some(Received { reset, messages, taken: packet.ack })
    }

    pub fn due(&self) -> Option<Moment> {
        self.send_at.into_iter().chain(self.conversation.resend_at).min()
    }

    /// The next packet, without a report. If more remains, the link is still due.
    pub fn take_packet(&mut self, now: Moment, from: HostId) -> Packet {
        let talk = &mut self.conversation;
        if talk.resend_at.take_if(|at| *at <= now).is_some() {
            talk.sent = 0;
        }
        if !talk.unacked.is_empty() && talk.resend_at.is_none() {
            talk.resend_gap = (talk.resend_gap * 2).clamp(FIRST_RESEND, SLOWEST_RESEND);
            talk.resend_at = Some(now + talk.resend_gap);
        }
        let offset = talk.acked + talk.sent as u64;
        let (mut messages, mut bytes) = (Vec::new(), 0);
        // Until the peer's session is known, a message could reach the wrong one.
        let sendable = if self.theirs.is_some() { talk.unacked.len() } else { 0 };
        while talk.sent < sendable && bytes < PACKET_BYTES {
            bytes += encoded_size(&talk.unacked[talk.sent]);
            messages.push(talk.unacked[talk.sent].clone());
            talk.sent += 1;
        }
        self.send_at = (talk.sent < sendable).then_some(now);
        Packet {
            from,
            session: self.ours,
            echo: self.theirs,
            ack: talk.taken,
            offset,
            messages,
            report: None,
            leaving: false,
        }
    }
}
