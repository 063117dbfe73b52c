//! What opportunistic work does to the latency of a service that reserves every CPU and uses a fifth.
//!
//! Each replica is this program. Requests fall due at random times, whether or not the earlier ones are done, and their latency
//! counts from then. A timer wakes the replica for each, as a packet from another machine would. Or else a second thread sends
//! them over loopback, and competes for the same CPUs.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use apollo_bench::cluster::Cluster;
use apollo_bench::spread::spread;
use rustix::time::{ClockId, clock_gettime};

/// A replica has this variable, which says what sends its requests.
pub const SENDER: &str = "REQUESTS_FROM";
/// The CPU time of a request.
const WORK: Duration = Duration::from_millis(1);
const LOAD: f64 = 0.2;
const ROUNDS: usize = 5;
const WINDOW: Duration = Duration::from_secs(8);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Whoever connects to `$PORT` gets the latencies since the last time, in seconds.
pub fn replica() -> Result<()> {
    let (start, (record, recorded), mut last) = (Instant::now(), mpsc::channel(), Duration::ZERO);
    let mut next_due = move || {
        last += WORK.mul_f64(-(1.0 - fastrand::f64()).ln() / LOAD);
        sleep(last.saturating_sub(start.elapsed()));
        last.as_secs_f64()
    };
    let serve = move |due: f64| {
        let until = cpu_time() + WORK;
        while cpu_time() < until {}
        record.send(start.elapsed().as_secs_f64() - due)
    };
    if std::env::var(SENDER)? == "timer" {
        spawn(move || while serve(next_due()).is_ok() {});
    } else {
        let inner = TcpListener::bind("127.0.0.1:0")?;
        let (mut sent, mut got, mut due) = (TcpStream::connect(inner.local_addr()?)?, inner.accept()?.0, [0; 8]);
        sent.set_nodelay(true)?;
        spawn(move || while sent.write_all(&next_due().to_le_bytes()).is_ok() {});
        spawn(move || while got.read_exact(&mut due).is_ok() && serve(f64::from_le_bytes(due)).is_ok() {});
    }
    for asker in TcpListener::bind(format!("127.0.0.1:{}", std::env::var("PORT")?))?.incoming() {
        let _ = asker?.write_all(&serde_json::to_vec(&Vec::from_iter(recorded.try_iter()))?);
    }
    Ok(())
}

/// The ticks of all CPUs, busy and idle.
fn ticks() -> Result<(f64, f64)> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let fields = Vec::from_iter(stat.split_whitespace().skip(1).take(7).flat_map(str::parse::<f64>));
    let idle = fields[3] + fields[4];
    Ok((fields.iter().sum::<f64>() - idle, idle))
}

/// In milliseconds.
fn p99(latencies: &mut [f64]) -> f64 {
    latencies.sort_by(f64::total_cmp);
    1e3 * latencies[latencies.len() * 99 / 100]
}

/// The CPU use in percent, and the 99th percentile of latency. The latencies are also added to `all`.
fn measure(addresses: &[&str], all: &mut Vec<f64>) -> Result<[f64; 2]> {
    let take = || -> Result<Vec<f64>> {
        let each = addresses.iter().map(|address| Ok(serde_json::from_reader(TcpStream::connect(address)?)?));
        Ok(each.collect::<Result<Vec<Vec<f64>>>>()?.concat())
    };
    sleep(WINDOW / 2);
    let (_, before) = (take()?, ticks()?);
    sleep(WINDOW);
    let (after, mut latencies) = (ticks()?, take()?);
    all.extend(&latencies);
    let (busy, idle) = (after.0 - before.0, after.1 - before.1);
    Ok([100.0 * busy / (busy + idle), p99(&mut latencies)])
}

pub fn latency(binary: &Path) -> Result<()> {
    ["timer", "thread"].into_iter().try_for_each(|sender| compare(binary, sender))
}

fn compare(binary: &Path, sender: &str) -> Result<()> {
    let (dir, cpus) = (tempfile::tempdir()?, std::thread::available_parallelism()?.get());
    let cluster = Cluster::start(binary, &dir.path().join("home"), 1, cpus as u32)?;
    let apollo = |args: &[&str]| cluster.apollo(&[&["--json"], args].concat(), dir.path());
    let own = std::env::current_exe()?;
    let job = format!("service.web = {{ replicas = {cpus}, env.{SENDER} = '{sender}', run = [{own:?}] }}");
    std::fs::write(dir.path().join("job.toml"), job)?;
    let services = apollo(&["apply", "job.toml"])?;
    let replicas = services[0]["replicas"].as_array().context("no replicas")?;
    let addresses = Vec::from_iter(replicas.iter().filter_map(|replica| replica["address"].as_str()));
    let (mut all_alone, mut all_shared) = (Vec::new(), Vec::new());
    let round = |_| {
        let alone = measure(&addresses, &mut all_alone)?;
        let batch =
            apollo(&["submit", "--each=i=1-1000", "-c", "while ((SECONDS < 3)); do :; done"])?["id"].to_string();
        let shared = measure(&addresses, &mut all_shared)?;
        apollo(&["cancel", &batch])?;
        Ok([alone[0], shared[0], alone[1], shared[1], shared[1] / alone[1]])
    };
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    println!(
        "\nA real service on {cpus} CPUs, with requests from a {sender}, and isolation {}",
        apollo(&["hosts"])?[0]["isolation"]
    );
    let titles = ["CPU use alone, %", "with batch work", "p99 alone, ms", "with batch work", "over alone"];
    for (column, title) in titles.into_iter().enumerate() {
        let [least, median, most] = spread(rounds.iter().map(|round| round[column]).collect());
        println!("  {title:<20}{median:>7.2}  ({least:.2} to {most:.2})");
    }
    let (alone, shared) = (p99(&mut all_alone), p99(&mut all_shared));
    println!("  p99 of all rounds together: {alone:.2} and {shared:.2} ms, which is {:.2} ×", shared / alone);
    Ok(())
}
