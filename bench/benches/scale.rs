//! `cargo bench -p apollo-bench --bench scale`: the paper's cluster, simulated, and smaller ones under the same load.

use std::time::Instant;

use anyhow::Result;
use apollo_bench::usage;
use apollo_shared::model::time::Micros;
use apollo_simulator::Setup;
use apollo_simulator::experiments::scale::{self, Figures, LEADER, Traffic, VOTERS};
use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Args {
    #[arg(long, value_delimiter = ',', default_value = "2500,20000,50000")]
    hosts: Vec<u32>,
    #[arg(long, default_value_t = 16)]
    cpus: u32,
    /// The work that arrives, as a share of the CPUs
    #[arg(long, default_value_t = 0.85)]
    load: f64,
    /// How many simulated seconds to measure
    #[arg(long, default_value_t = 20)]
    seconds: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn show(figures: &Figures, seconds: f64) {
    let Figures { jobs_at_once, placements_a_second, cpu_use, hosts, writes, outcome, .. } = figures;
    println!(
        "  {jobs_at_once:.0} jobs at once, {placements_a_second:.0} placements a second, {:.1}% of the CPUs in use",
        cpu_use * 100.0
    );
    let [p50, p95, p99] = [50, 95, 99].map(|percent| figures.wait_percentile(percent));
    println!("  from ready to running: p50 {p50}, p95 {p95}, p99 {p99}");
    let accuracy = &outcome.accuracy;
    println!("  the jobs that ended had {} bounces in {} tasks", accuracy.corrections.bounced, accuracy.wait.count);
    let others = &hosts[VOTERS.min(hosts.len() - 1)..];
    let row = |name, unit: f64, part: fn(&Traffic) -> u64| {
        let mean = hosts.iter().map(part).sum::<u64>() as f64 / hosts.len() as f64;
        let [mean, most, leader] =
            [mean, others.iter().map(part).max().unwrap_or(0) as f64, part(&hosts[LEADER]) as f64]
                .map(|count| count / unit);
        println!("  {name:18} mean {mean:8.1}   busiest without a vote {most:8.0}   the ledger's leader {leader:8.0}");
    };
    row("KB a second", seconds * 1e3, |host| host.bytes);
    row("packets a second", seconds, |host| host.packets);
    row("connections", 1.0, |host| host.connections);
    let [commands, records, bytes, sent] =
        [writes.commands, writes.task_records, writes.bytes, writes.sent_bytes].map(|count| count as f64 / seconds);
    println!(
        "  the ledger takes {commands:.0} commands a second, with {records:.0} task records and {:.2} MB, sent as {:.2}",
        bytes / 1e6,
        sent / 1e6
    );
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    for &hosts in &args.hosts {
        let (setup, start) = (Setup { seed: args.seed, ..Setup::new(hosts, args.cpus) }, Instant::now());
        let figures = scale::steady_state(&setup, args.load, Micros::from_secs(args.seconds))?;
        let peak = usage::mebibytes(std::process::id(), "VmHWM") / 1_024.0;
        println!("Simulated: {hosts} hosts of {} CPUs, in {:.0?} and {peak:.1} GiB", args.cpus, start.elapsed());
        show(&figures, args.seconds as f64);
    }
    Ok(())
}
