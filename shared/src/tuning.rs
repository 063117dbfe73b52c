//! Settings that turn parts of the scheduler off, so that the simulator can measure what each part is worth. No flag,
//! file or variable sets them for a daemon, which runs with the defaults. Those that only tests and benchmarks need
//! exist only with the `testing` feature.

use crate::model::time::Micros;

const PATIENCE_PERCENT: u64 = 10;
/// The longest that a manager waits for a silent host, whatever is at stake.
pub const MOST_PATIENCE: Micros = Micros::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// Without bouncing, a host queues whatever it is sent.
    pub bounce: bool,
    /// Without requeueing, a host starts tasks strictly in the order that they came.
    pub requeue: bool,
    /// Without recalls, a queued task stays on its host.
    pub recall: bool,
    pub duplicate: bool,
    /// Without the matrix, a host reports only what room is free now, and not when the rest will be.
    pub matrix: bool,
    /// Without matching by regret, ready tasks pick their hosts one at a time, in order.
    pub regret: bool,
    pub locality: Locality,
    /// Without reclaiming, a regular task keeps all that it asked for, used or not.
    #[cfg(feature = "testing")]
    pub reclaim: bool,
    /// How many hosts keep each input and result.
    pub copies: usize,
    /// Without fencing, a host obeys a manager that has been replaced. This shows that the fault simulator notices the
    /// damage.
    #[cfg(feature = "testing")]
    pub fence: bool,
    /// A silent host is waited for this many hundredths of the time that its attempt has run.
    #[cfg(feature = "testing")]
    pub patience_percent: u64,
    /// The longest time between a host's reports. Every timeout for a silent host is a multiple of it.
    pub heartbeat: Micros,
    /// How many host ids make a block. A cluster of more hosts than this uses relays, and then it must be 64 at most.
    pub block: u32,
    /// About how many hosts of a large cluster a manager's host has in view.
    pub sample: u32,
    /// In a cluster of more blocks than this, hosts reach the ledger's leader through the relays of the first so many.
    pub gateways: usize,
    /// A new manager learns about a step from the records of this many of its first successes, and of a few later ones.
    pub examples: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Locality {
    /// Transfer time counts like any other time.
    Weighed,
    /// A task runs only where most of its input is.
    Always,
    Ignored,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            bounce: true,
            requeue: true,
            recall: true,
            duplicate: true,
            matrix: true,
            regret: true,
            locality: Locality::Weighed,
            #[cfg(feature = "testing")]
            reclaim: true,
            copies: 2,
            #[cfg(feature = "testing")]
            fence: true,
            #[cfg(feature = "testing")]
            patience_percent: PATIENCE_PERCENT,
            heartbeat: Micros::from_secs(1),
            block: 64,
            sample: 512,
            gateways: 64,
            examples: 256,
        }
    }
}

impl Tuning {
    /// Whether a host refuses the messages of a manager that has been replaced.
    pub fn fences(&self) -> bool {
        cfg_select! { feature = "testing" => self.fence, _ => true }
    }

    /// Whether opportunistic tasks may use what regular tasks reserve and leave unused.
    pub fn reclaims(&self) -> bool {
        cfg_select! { feature = "testing" => self.reclaim, _ => true }
    }

    /// How long a host may be silent before an attempt that has `run` for so long there is started elsewhere.
    pub fn patience(&self, run: Micros) -> Micros {
        let percent = cfg_select! { feature = "testing" => self.patience_percent, _ => PATIENCE_PERCENT };
        (run / 100 * percent).min(MOST_PATIENCE)
    }

    /// Makes a small cluster behave as a large one, with blocks of this many hosts, a sample of two blocks and two gateways.
    #[cfg(feature = "testing")]
    pub fn with_blocks_of(self, hosts: u32) -> Self {
        let block = hosts.clamp(1, self.block);
        Self { block, sample: 2 * block, gateways: 2, ..self }
    }
}
