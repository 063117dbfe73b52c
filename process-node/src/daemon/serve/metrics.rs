//! This host's metrics, in Prometheus's text format. No label holds a user's text or a job's id, so their number is fixed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use apollo_job_manager::manager::News;
use apollo_shared::model::resources::Resources;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::view::ClusterView;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder,
};

use super::overview::working_leader;
use crate::daemon::Host;
use crate::node::Node;

const BUCKETS: [f64; 12] = [0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1_000.0, 10_000.0];
const COMPONENTS: [&str; 4] = ["wait", "transfer", "runtime", "finish"];

/// Counters for the jobs that this host manages, so that the sum over all hosts counts everything once.
pub(crate) struct Counts {
    registry: Registry,
    errors: [Histogram; 4],
    /// How long tasks waited: with their manager, and in a host's queue.
    queueing: [Histogram; 2],
    corrections: IntCounterVec,
    fetched: IntCounter,
}

impl Counts {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let histograms = |name: &str, help: &str, label: &str| {
            let all = HistogramVec::new(HistogramOpts::new(name, help).buckets(BUCKETS.into()), &[label])?;
            registry.register(Box::new(all.clone())).map(|()| all)
        };
        let help = "How far predictions were from the facts, in attempts that succeeded.";
        let errors = histograms("apollo_estimate_error_seconds", help, "component")?;
        let help = "How long those attempts had waited, with their manager and on their host.";
        let queueing = histograms("apollo_queueing_seconds", help, "place")?;
        let help = "Placements that were corrected afterwards.";
        let corrections = IntCounterVec::new(Opts::new("apollo_corrections_total", help), &["kind"])?;
        let help = "Inputs moved between hosts for attempts that succeeded.";
        let fetched = IntCounter::new("apollo_transferred_bytes_total", help)?;
        registry.register(Box::new(corrections.clone()))?;
        registry.register(Box::new(fetched.clone()))?;
        let counts = Self {
            errors: COMPONENTS.map(|component| errors.with_label_values(&[component])),
            queueing: ["manager", "host"].map(|place| queueing.with_label_values(&[place])),
            registry,
            corrections,
            fetched,
        };
        // Adding nothing makes every series exist from the start.
        counts.add(News { successes: Vec::new(), corrections: Default::default() });
        Ok(counts)
    }

    pub fn add(&self, News { successes, corrections: [before, now] }: News) {
        let parts =
            |timing: Timing| [timing.wait, timing.transfer, timing.runtime, timing.total()].map(Micros::secs_f64);
        for (info, actual, fetched) in successes {
            for ((errors, predicted), actual) in self.errors.iter().zip(parts(info.predicted)).zip(parts(actual)) {
                errors.observe((predicted - actual).abs());
            }
            self.queueing[0].observe(info.backlog.secs_f64());
            self.queueing[1].observe(actual.wait.secs_f64());
            self.fetched.inc_by(fetched.0);
        }
        for ((kind, now), (_, before)) in now.by_name().into_iter().zip(before.by_name()) {
            self.corrections.with_label_values(&[kind]).inc_by(now.saturating_sub(before));
        }
    }
}

#[derive(Clone)]
pub struct Metrics(pub(crate) Arc<Host>);

impl Metrics {
    pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

    pub async fn text(&self) -> Result<String> {
        let host = self.0.clone();
        let present = self.0.node.ask(move |node, now| measure(&host, node, now)).await??;
        Ok(TextEncoder::new().encode_to_string(&[self.0.counts.registry.gather(), present.gather()].concat())?)
    }
}

/// The metrics that are read off the host's state at each scrape.
fn measure(host: &Host, node: &Node, now: Moment) -> Result<Registry> {
    let (here, view, leader) = (host.identity.host.id, node.view(), working_leader(host)(node, now));
    let load = view.report(here).map(|(report, _)| report.load).unwrap_or_default();
    let (up, down): (Vec<_>, Vec<_>) = view.remembered().partition(|other| view.seems_up(other));
    let view_age = up.iter().filter_map(|other| view.age(now, other.id)).max().unwrap_or_default();
    let registry = Registry::new();
    let labelled = |name: &str, help: &str, label: &[&str], values: &[(&str, f64)]| {
        let gauges = GaugeVec::new(Opts::new(format!("apollo_{name}"), help), label)?;
        values.iter().for_each(|&(of, value)| gauges.with_label_values(&[of][..label.len()]).set(value));
        registry.register(Box::new(gauges))
    };
    let amounts = [
        ("capacity", host.identity.host.profile.capacity),
        ("regular", load.used.regular),
        ("opportunistic", load.used.opportunistic),
        ("reclaimed", load.reclaimed),
        ("outside", load.outside),
    ];
    let of = |part: fn(Resources) -> f64| amounts.map(|(kind, amount)| (kind, part(amount)));
    labelled(
        "cpus",
        "The CPUs that this host offers, and what takes them.",
        &["kind"],
        &of(|amount| amount.cpus.as_f64()),
    )?;
    labelled("memory_bytes", "The same for memory.", &["kind"], &of(|amount| amount.mem.0 as f64))?;
    labelled("gpus", "The same for GPUs.", &["kind"], &of(|amount| amount.named.gpus().as_f64()))?;
    let tasks =
        [("queued", load.queued), ("running", load.running.saturating_sub(load.frozen)), ("frozen", load.frozen)];
    labelled("tasks", "The tasks on this host.", &["state"], &tasks.map(|(state, count)| (state, count.into())))?;
    let [ready, unready] = host.processes.replicas().map(|count| count as f64);
    labelled(
        "replicas",
        "The replicas of services on this host.",
        &["state"],
        &[("ready", ready), ("unready", unready)],
    )?;
    let hosts = [("up", up.len() as f64), ("down", down.len() as f64)];
    labelled("hosts", "The hosts, as this one sees them.", &["state"], &hosts)?;
    let (voters, subscribers) = (host.ledger.voters().borrow().len(), node.subscribers());
    for (name, help, value) in [
        ("managers", "The jobs that this host manages.", load.managers.into()),
        ("view_age_seconds", "The longest silence of a host that is up and in view.", view_age.secs_f64()),
        ("view_hosts", "The hosts that this one has in view.", view.ids().count() as f64),
        ("relay_subscribers", "The hosts to which this one passes on its block's reports.", subscribers as f64),
        ("connections", "The open QUIC connections.", host.connections.lock().count() as f64),
        ("bandwidth_bytes_per_second", "How fast this host expects to fetch files.", load.bandwidth.0 as f64),
        ("disk_used_bytes", "What the store, the logs and the installed software take.", load.disk.used.0 as f64),
        ("ledger_voters", "The hosts that vote in the ledger.", voters as f64),
        ("ledger_has_leader", "1 if this host hears from a leader, and from most voters.", leader.is_some().into()),
        ("ledger_is_leader", "1 if this host leads the ledger.", (leader == Some(here)).into()),
        ("ledger_has_lease", "1 if this host may run tasks in place.", node.has_lease(now).into()),
    ] {
        labelled(name, help, &[], &[("", value)])?;
    }
    let counter = |name: &str, help: &str, count: u64| {
        let counter = IntCounter::new(format!("apollo_{name}"), help)?;
        counter.inc_by(count);
        registry.register(Box::new(counter))
    };
    let (files, all) = (host.transfers.sent.load(Ordering::Relaxed), host.connections.lock().sent_bytes());
    counter("sent_bytes_total", "Files that this host has sent from its store, but for batches of small ones.", files)?;
    counter("udp_sent_bytes_total", "All that this host has sent over QUIC.", all)?;
    Ok(registry)
}
