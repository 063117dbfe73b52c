//! The cluster to simulate, and the policy that schedules it.

use anyhow::{Result, ensure};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::time::Micros;
use apollo_shared::tuning::Tuning;

use crate::job::Job;

pub const MOST_HOSTS: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Policy {
    /// The daemons' own code
    Apollo,
    /// One FIFO queue, as in Borg or YARN
    Central,
    /// One queue with no delay and fresh state, in Apollo's order and with its estimates
    Oracle,
    /// Batch sampling and late binding
    Sparrow,
    /// Shared state and optimistic commits
    Omega,
    /// Offers by dominant share
    Mesos,
    /// Early binding into FIFO queues, as in the paper
    #[value(name = "apollo-2014")]
    Apollo2014,
}

impl std::fmt::Display for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        clap::ValueEnum::to_possible_value(self).map_or(Ok(()), |value| f.pad(value.get_name()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub hosts: u32,
    pub capacity: Resources,
    /// Bytes a second, into and out of each host.
    pub bandwidth: Bytes,
    /// How long a message takes, one way.
    pub delay: Micros,
    /// How many hosts share a rack, and the bandwidth into and out of each rack.
    pub racks: Option<(u32, Bytes)>,
    /// This share of the hosts takes this many times as long over a task.
    pub slow_hosts: (f64, f64),
    /// What starting and reaping a process adds to each task.
    pub start_cost: Micros,
    pub policy: Policy,
    pub tuning: Tuning,
    pub seed: u64,
    /// The ledger's leader forecasts jobs' ends, as a real one does when nobody asks, and those are scored.
    pub forecasts: bool,
}

impl Setup {
    pub fn new(hosts: u32, cpus: u32) -> Self {
        Self {
            hosts,
            capacity: Resources::new(MilliCpus::whole(cpus), Bytes::mib(4_096 * u64::from(cpus))),
            bandwidth: Bytes(125_000_000),
            delay: Micros(200),
            racks: None,
            slow_hosts: (0.0, 1.0),
            start_cost: Micros::from_millis(1),
            policy: Policy::Apollo,
            tuning: Tuning::default(),
            seed: 1,
            forecasts: false,
        }
    }

    pub fn cpus(&self) -> MilliCpus {
        MilliCpus(self.capacity.cpus.0.saturating_mul(self.hosts))
    }

    /// How many times as long a task takes on `host`. Slow hosts are spread evenly over the ids, and so over the racks.
    pub(crate) fn slowness(&self, host: usize) -> f64 {
        let (share, factor) = self.slow_hosts;
        let slow_among = |hosts: usize| (hosts as f64 * share + 1e-9).floor();
        if slow_among(host + 1) > slow_among(host) { factor } else { 1.0 }
    }
}

pub(crate) fn check_fit(setup: &Setup, jobs: &[Job]) -> Result<()> {
    for (_, step) in jobs.iter().flat_map(|job| job.plan.steps()) {
        let (name, need, capacity) = (&step.name, step.first_needs().amount, setup.capacity);
        ensure!(
            capacity.covers(need),
            "step `{name}` needs {need}, but a host has {capacity}; raise --cpus, --mem or --gpus"
        );
        ensure!(step.hosts <= setup.hosts, "step `{name}` needs {} hosts; raise --hosts", step.hosts);
    }
    Ok(())
}
