//! Congestion control: CUBIC, which on a long path overlooks the losses that no queue has caused.
//!
//! CUBIC takes every loss for a sign of a full queue. On a path of 160 ms that loses one packet in fifty by chance, it so
//! sends a few packets in each round trip. On a short path this controller is CUBIC unchanged.
//!
//! quinn's BBR is as fast on such a path. But it overrates the link, and with a shallow buffer half of its packets overflow.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn::congestion::{Controller, ControllerFactory, CubicConfig};
use quinn_proto::RttEstimator;

/// On a shorter path, the window is won back quickly enough.
const LONG_PATH: Duration = Duration::from_millis(5);
/// A queue has built up once a round trip takes longer than the shortest by this part of it.
const QUEUE_PART: u32 = 8;
/// A shallow buffer overflows before any delay shows. So a higher rate of loss than this is congestion in any case.
const MOST_RANDOM_LOSS: f64 = 0.04;
/// That rate is taken over about so many packets, and a few losses among the first say nothing of it.
const REMEMBERED_PACKETS: f64 = 2_000.0;
const FREE_LOSSES: f64 = 5.0;

pub(super) struct Factory;

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let cubic = Arc::new(CubicConfig::default()).build(now, mtu);
        Box::new(Tolerant { cubic, losses: Losses::default(), mtu })
    }
}

/// Tells losses by chance from those by congestion.
#[derive(Clone, Copy, Default)]
struct Losses {
    /// The path is short, or this sender has built up a queue. Neither is known during the handshake.
    is_any_loss_congestion: bool,
    /// Recent packets, in units of a full one.
    acked: f64,
    lost: f64,
}

impl Losses {
    fn on_acked(&mut self, packets: f64, round_trip: Duration, shortest: Duration, is_window_full: bool) {
        let has_queue = is_window_full && round_trip > shortest + shortest / QUEUE_PART;
        self.is_any_loss_congestion = shortest < LONG_PATH || has_queue;
        self.acked += packets;
        if self.acked > REMEMBERED_PACKETS {
            (self.acked, self.lost) = (self.acked / 2.0, self.lost / 2.0);
        }
    }

    fn is_by_chance(&mut self, packets: f64) -> bool {
        self.lost += packets;
        !self.is_any_loss_congestion && self.lost <= FREE_LOSSES + MOST_RANDOM_LOSS * (self.acked + self.lost)
    }
}

struct Tolerant {
    cubic: Box<dyn Controller>,
    losses: Losses,
    mtu: u16,
}

impl Controller for Tolerant {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, is_app_limited: bool, rtt: &RttEstimator) {
        self.losses.on_acked(bytes as f64 / f64::from(self.mtu), rtt.get(), rtt.min(), !is_app_limited);
        self.cubic.on_ack(now, sent, bytes, is_app_limited, rtt);
    }

    /// With no lost bytes, a router has marked a packet instead of dropping it.
    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        if !self.losses.is_by_chance(lost_bytes as f64 / f64::from(self.mtu)) || is_persistent || lost_bytes == 0 {
            self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
        }
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.mtu = mtu;
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), ..*self })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of losses that are overlooked, of 100,000 packets.
    fn overlooked(loss: f64, round_trip_ms: u64, shortest_ms: u64) -> f64 {
        let (mut losses, mut rng, mut verdicts) = (Losses::default(), fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..100_000 {
            match rng.f64() < loss {
                true => verdicts.push(losses.is_by_chance(1.0)),
                false => {
                    losses.on_acked(1.0, Duration::from_millis(round_trip_ms), Duration::from_millis(shortest_ms), true)
                }
            }
        }
        verdicts.iter().filter(|&&is_by_chance| is_by_chance).count() as f64 / verdicts.len() as f64
    }

    #[test]
    fn only_a_few_losses_on_a_long_path_with_no_queue_are_overlooked() {
        assert_eq!([overlooked(0.02, 165, 160), overlooked(0.02, 200, 160), overlooked(0.02, 1, 1)], [1.0, 0.0, 0.0]);
        assert!(overlooked(0.08, 160, 160) < 0.01);
    }
}
