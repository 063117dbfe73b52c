//! The wait-time matrix: how long a new task of each size would wait on a host.

use serde::{Deserialize, Serialize};

use super::resources::{Bytes, MilliCpus, Resources};
use super::time::Micros;
use super::timeline::Timeline;

/// All hosts use the same sizes, so that one cell can be compared across the cluster.
pub const CPU_SIZES: [MilliCpus; 9] = {
    let cpus = MilliCpus::whole;
    [cpus(1), cpus(2), cpus(4), cpus(8), cpus(16), cpus(32), cpus(64), cpus(128), cpus(256)]
};
pub const MEM_SIZES: [Bytes; 8] = {
    let mib = Bytes::mib;
    [mib(0), mib(256), mib(1 << 10), mib(4 << 10), mib(16 << 10), mib(64 << 10), mib(256 << 10), mib(1 << 20)]
};

/// How long a new task of each size would wait on one host, however long it then runs. The rows and columns are the
/// common sizes below the host's capacity, and then the capacity itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitMatrix {
    capacity: Resources,
    wait_ms: Vec<u32>,
}

fn sizes<T: Copy + Ord>(common: &[T], capacity: T) -> impl Iterator<Item = T> {
    common.iter().copied().take_while(move |&size| size < capacity).chain([capacity])
}

impl WaitMatrix {
    pub fn new(capacity: Resources, timeline: &Timeline) -> Self {
        let columns = sizes(&MEM_SIZES, capacity.mem).count();
        let mut wait_ms = Vec::with_capacity(columns * sizes(&CPU_SIZES, capacity.cpus).count());
        for cpus in sizes(&CPU_SIZES, capacity.cpus) {
            wait_ms.extend(sizes(&MEM_SIZES, capacity.mem).map(|mem| {
                let wait = timeline.free_for_good(cpus, mem);
                wait.and_then(|wait| wait.0.div_ceil(1_000).try_into().ok()).unwrap_or(u32::MAX)
            }));
        }
        Self { capacity, wait_ms }
    }

    pub fn capacity(&self) -> Resources {
        self.capacity
    }

    pub fn cpu_sizes(&self) -> impl Iterator<Item = MilliCpus> {
        sizes(&CPU_SIZES, self.capacity.cpus)
    }

    pub fn mem_sizes(&self) -> impl Iterator<Item = Bytes> {
        sizes(&MEM_SIZES, self.capacity.mem)
    }

    /// The waits for one of the common CPU sizes and each common memory size that fits. A host with less than one CPU
    /// counts as having one.
    pub fn common_row(&self, row: usize) -> impl Iterator<Item = Micros> {
        let fits = row == 0 || CPU_SIZES.get(row).is_some_and(|&cpus| cpus <= self.capacity.cpus);
        let fitting = if fits { MEM_SIZES.iter().filter(|&&mem| mem <= self.capacity.mem).count() } else { 0 };
        let cells = self.wait_ms.iter().skip(row * self.mem_sizes().count()).take(fitting);
        cells.map(|&cell| Micros::from_millis(cell.into()))
    }

    pub fn cells(&self) -> impl Iterator<Item = Micros> {
        self.wait_ms.iter().map(|&cell| Micros::from_millis(cell.into()))
    }

    /// The smallest cell that holds `need`, or `None` if the host is too small.
    pub fn wait(&self, need: Resources) -> Option<Micros> {
        let row = self.cpu_sizes().position(|cpus| cpus >= need.cpus)?;
        let column = self.mem_sizes().position(|mem| mem >= need.mem)?;
        let cell = self.wait_ms.get(row * self.mem_sizes().count() + column)?;
        Some(Micros::from_millis(u64::from(*cell)))
    }
}
