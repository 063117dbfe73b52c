//! What daemons take when idle, with a huge job queued, and while they move a large file.

mod stream;

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use apollo_bench::binary::build;
use apollo_bench::cluster::Cluster;
use apollo_bench::spread::spread;
use apollo_bench::usage::{children, cpu_seconds, mebibytes};
use clap::{Parser, ValueEnum};

const WATCHED: Duration = Duration::from_secs(20);
const FILE_BYTES: u64 = 2_000_000_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Idle,
    Queued,
    Transfer,
}

#[derive(Parser)]
struct Args {
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    let (binary, scratch) = (build()?, tempfile::tempdir()?);
    let start = |hosts| Cluster::start(&binary, &scratch.path().join("home"), hosts, 4);
    let wanted = |part| args.only.is_empty() || args.only.contains(&part);
    if wanted(Part::Idle) {
        idle(&start(4)?);
    }
    if wanted(Part::Queued) {
        queued(&start(4)?, scratch.path())?;
    }
    if wanted(Part::Transfer) {
        println!("\nA file of {} GB between two hosts", FILE_BYTES / 1_000_000_000);
        for _ in 0..args.rounds {
            transfer(&start(2)?, scratch.path())?;
        }
    }
    Ok(())
}

fn idle(cluster: &Cluster) {
    println!("\nFour idle daemons over {WATCHED:?}. The first leads the ledger and serves HTTP.");
    std::thread::sleep(Duration::from_secs(3));
    let daemons = cluster.daemons();
    let reaper = |daemon| children(daemon).into_iter().find(|child| !daemons.contains(child)).unwrap_or_default();
    let used = || Vec::from_iter(daemons.iter().map(|&daemon| cpu_seconds(daemon) + cpu_seconds(reaper(daemon))));
    let before = used();
    std::thread::sleep(WATCHED);
    for ((&daemon, before), after) in daemons.iter().zip(before).zip(used()) {
        let [resident, own, reapers] = [(daemon, "VmRSS"), (daemon, "RssAnon"), (reaper(daemon), "RssAnon")]
            .map(|(pid, field)| mebibytes(pid, field));
        let share = (after - before) / WATCHED.as_secs_f64() * 100.0;
        println!(
            "  {share:.2}% of a core; {resident:.1} MiB resident, of which {own:.1} is not the binary; its reaper adds {reapers:.1}"
        );
    }
}

fn queued(cluster: &Cluster, dir: &Path) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..9 {
        for (size, times) in ["i=1-10", "i=1-1000000"].into_iter().zip(&mut times) {
            // The id is JSON as it is. With `--json` the command would also wait for a forecast.
            times.push(cluster.time(&["submit", "--each", size, "--", "sleep", "600"], dir)?);
            std::thread::sleep(Duration::from_millis(300));
        }
    }
    let [small, large] = times.map(|times| spread(times)[1] * 1e3);
    println!("\nNine arrays of 1,000,000 tasks queued, in turn with nine of ten");
    println!("  a submit takes {large:.1} ms against {small:.1} ms: {:.2} ×", large / small);
    println!("  the largest daemon peaked at {:.1} MiB", cluster.peak_mebibytes());
    Ok(())
}

fn transfer(cluster: &Cluster, dir: &Path) -> Result<()> {
    let job = format!(
        "step.make = {{ on.name = 'local-1', out.f = 'big', run = 'head -c {FILE_BYTES} < <(yes) > $f' }}
        step.read = {{ on.name = 'local-2', in.f = 'big', run = 'test $(stat -c %s $f) = {FILE_BYTES}' }}"
    );
    std::fs::write(dir.join("job.toml"), job)?;
    let (floor, before) = (stream::bytes_a_second(FILE_BYTES)?, cluster.peak_mebibytes());
    let written = write_bytes_a_second(dir)?;
    cluster.apollo(&["run", "--json", "--quiet", "job.toml"], dir)?;
    let millis = cluster.apollo(&["tasks", "--json", "last"], dir)?[1]["attempts"][0]["actual"]["transfer_ms"].as_f64();
    let rate = FILE_BYTES as f64 / millis.context("the file was not moved")? * 1e3;
    println!(
        "  {:.0} MB/s, against a bare stream's {:.0} ({:.2} ×) and a bare write's {:.0} ({:.2} ×); the peak went from {before:.0} to {:.0} MiB",
        rate / 1e6,
        floor / 1e6,
        rate / floor,
        written / 1e6,
        rate / written,
        cluster.peak_mebibytes()
    );
    Ok(std::fs::remove_file(dir.join("bare"))?)
}

/// The speed of writing to the page cache, as a transfer does. The file stays, or the transfer would reuse its pages.
fn write_bytes_a_second(dir: &Path) -> Result<f64> {
    let (start, mut file, chunk) = (Instant::now(), std::fs::File::create(dir.join("bare"))?, vec![7; 1_000_000]);
    (0..FILE_BYTES / 1_000_000).try_for_each(|_| file.write_all(&chunk))?;
    Ok(FILE_BYTES as f64 / start.elapsed().as_secs_f64())
}
