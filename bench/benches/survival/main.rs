//! `cargo bench -p apollo-bench --bench survival`: real daemons on loopback, under faults and under load.

mod failover;
mod soak;
mod takeover;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use apollo_bench::fleet::Fleet;
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Trial {
    Failover,
    Takeover,
    Soak,
    Saturation,
}

#[derive(Parser)]
struct Args {
    /// Run only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Trial>,
    /// How often to repeat each kind of failover
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How many tasks finish before a takeover
    #[arg(long, default_value_t = 1_000_000)]
    done: u64,
    /// For the soak and for saturation [default: 20 and 5]
    #[arg(long)]
    minutes: Option<u64>,
    /// Use this binary, and build none
    #[arg(long)]
    binary: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    let binary = args.binary.clone().map_or_else(apollo_bench::binary::build, Ok)?;
    let lasting = |usual| Duration::from_secs(60 * args.minutes.unwrap_or(usual));
    for trial in if args.only.is_empty() { Trial::value_variants() } else { &args.only } {
        match trial {
            Trial::Failover => failover::measure(&binary, args.rounds)?,
            Trial::Takeover => takeover::measure(&binary, args.done, args.rounds)?,
            Trial::Soak => soak::run(&binary, lasting(20))?,
            Trial::Saturation => saturate(&binary, lasting(5))?,
        }
    }
    Ok(())
}

/// Eight tasks that never sleep for each core, on five hosts.
fn saturate(binary: &Path, lasting: Duration) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    let (tasks, cpus) = (8 * cores, (8 * cores).div_ceil(5));
    let fleet = Fleet::start(binary, 5, cpus)?;
    let script = format!("while [ $SECONDS -lt {} ]; do :; done", lasting.as_secs());
    let job = fleet.json(0, &["submit", &format!("--each=i=1-{tasks}"), "-c", &script])?["id"].to_string();
    let (start, mut looks, mut down, mut oldest) = (Instant::now(), 0, 0, 0);
    while start.elapsed() < lasting {
        for host in fleet.json(looks % 5, &["hosts"])?.as_array().into_iter().flatten() {
            down += usize::from(host["state"] != "up");
            oldest = oldest.max(host["report_age_ms"].as_u64().unwrap_or(0));
        }
        looks += 1;
        std::thread::sleep(Duration::from_millis(500));
    }
    fleet.json(0, &["wait", &job])?;
    let listed = fleet.json(0, &["tasks", &job])?;
    let attempts: usize =
        listed.as_array().into_iter().flatten().map(|task| task["attempts"].as_array().map_or(0, Vec::len)).sum();
    let [given_up, takeovers, info] =
        [&["a host is down", "a host is lost"][..], &["gets a new manager"], &["leading the ledger"]]
            .map(|texts| texts.iter().map(|text| fleet.count_in_logs(text)).sum::<usize>());
    println!("\n{tasks} busy loops on {cores} cores for {lasting:?}, on 5 hosts");
    println!(
        "  hosts shown as down in {looks} looks: {down}; given up, by the logs: {given_up}; oldest report: {oldest} ms"
    );
    println!("  takeovers: {takeovers}; elections after the first: {}; attempts: {attempts}", info - 1);
    ensure!(down + given_up == 0 && attempts == tasks, "a healthy host was taken for down");
    Ok(())
}
