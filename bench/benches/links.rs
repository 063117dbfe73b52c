//! Files and short tasks across a link of 100 Mbit/s with 80 ms each way.

use std::fmt::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use apollo_bench::binary::build;
use apollo_bench::far::{FarCluster, Link};
use apollo_bench::spread::spread;
use clap::{Parser, ValueEnum};
use serde_json::Value;

/// Its buffer holds one round trip's worth, by the usual rule.
const CLEAN: Link = Link {
    bits_a_second: 100e6,
    delay: Duration::from_millis(80),
    loss: 0.0,
    buffer: Duration::from_millis(160),
    is_shared: false,
};
const LOSSY: Link = Link { loss: 0.02, ..CLEAN };
const TASKS: usize = 2_000;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Case {
    /// One file, with no loss
    Clean,
    /// With 2% loss
    Lossy,
    /// With no loss, and a buffer of 5 ms
    Shallow,
    /// Four hosts send through one link, with no loss, and a buffer of 20 ms
    Many,
    /// One file that two hosts have, each on a link of its own, with 2% loss
    Holders,
    /// Tasks of 50 ms on two equal hosts, with 2% loss
    Tasks,
}

#[derive(Parser)]
struct Args {
    #[arg(long, value_delimiter = ',')]
    only: Vec<Case>,
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How much each case moves
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u64).range(16..))]
    megabytes: u64,
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    let binary = build()?;
    let chosen = Case::value_variants().iter().filter(|case| args.only.is_empty() || args.only.contains(case));
    let mut rows = Vec::from_iter(chosen.map(|&case| (case, Vec::new())));
    for _ in 0..args.rounds {
        for (case, figures) in &mut rows {
            figures.push(measure(&binary, *case, args.megabytes * 1_000_000).with_context(|| format!("{case:?}"))?);
        }
    }
    println!("Medians of {} rounds, with the range. No job changed managers.", args.rounds);
    for (case, figures) in rows {
        let (figures, overflows) = figures.into_iter().unzip();
        let ([low, median, high], name) = (spread(figures), format!("{case:?}"));
        let unit = match case {
            Case::Tasks => "% of the tasks ran on the host that ran fewer".into(),
            _ => format!("MB/s, {:.0}% of one link", median * 8e8 / CLEAN.bits_a_second),
        };
        println!(
            "  {name:<8}{median:>6.1} ({low:.1} to {high:.1}) {unit}; {:.1}% overflowed a buffer",
            spread(overflows)[1]
        );
    }
    Ok(())
}

/// Gives the case's figure, and the percentage of bytes that overflowed a buffer.
fn measure(binary: &Path, case: Case, bytes: u64) -> Result<(f64, f64)> {
    let (link, hosts) = match case {
        Case::Clean => (CLEAN, 2),
        Case::Lossy | Case::Tasks => (LOSSY, 2),
        Case::Shallow => (Link { buffer: Duration::from_millis(5), ..CLEAN }, 2),
        Case::Many => (Link { buffer: Duration::from_millis(20), is_shared: true, ..CLEAN }, 5),
        Case::Holders => (LOSSY, 3),
    };
    let cluster = FarCluster::start(binary, link, hosts, 2)?;
    let figure = if case == Case::Tasks {
        let job = format!("axes.i.range = '1-{TASKS}'\nstep.nap = {{ each = 'i', run = ['sleep', '0.05'] }}");
        let tasks = run(&cluster, &job)?;
        let counts = ["h0", "h1"].map(|host| tasks.iter().filter(|task| task["attempts"][0]["host"] == host).count());
        ensure!(counts[0] + counts[1] == TASKS, "the hosts ran {counts:?} tasks");
        100.0 * counts[0].min(counts[1]) as f64 / TASKS as f64
    } else {
        transfer(&cluster, if case == Case::Many { 4 } else { 1 }, bytes, case == Case::Holders)?
    };
    Ok((figure, 100.0 * cluster.overflow()))
}

/// Gives the job's tasks, and fails if it has changed managers.
fn run(cluster: &FarCluster, job: &str) -> Result<Vec<Value>> {
    std::fs::write(cluster.work().join("job.toml"), job)?;
    let (first, has_ended) = (cluster.apollo(&["submit", "--json", "job.toml"])?, AtomicBool::new(false));
    std::thread::scope(|scope| {
        let watching = scope.spawn(|| {
            let began = Instant::now();
            while !has_ended.load(Ordering::Relaxed) {
                let manager = &cluster.apollo(&["status", "--json", "last"])?["manager"];
                ensure!(*manager == first["manager"], "the job changed managers after {:?}", began.elapsed());
                std::thread::sleep(Duration::from_millis(500));
            }
            Ok(())
        });
        let ended = cluster.apollo(&["wait", "--json", "last"]);
        has_ended.store(true, Ordering::Relaxed);
        watching.join().map_err(|_| anyhow!("a thread panicked"))?.and(ended)
    })?;
    Ok(serde_json::from_value(cluster.apollo(&["tasks", "--json", "last"])?)?)
}

/// Megabytes a second to `h0`, of one file from each of `sources` other hosts. With `is_copied`, a second host has it too.
fn transfer(cluster: &FarCluster, sources: u64, bytes: u64, is_copied: bool) -> Result<f64> {
    let (each, mut job, mut inputs) = (bytes / sources, String::new(), String::new());
    for n in 1..=sources {
        writeln!(
            job,
            "step.make{n} = {{ on.name = 'h{n}', out.f = 'f{n}', run = 'head -c {each} < <(yes {n}) > $f' }}"
        )?;
        write!(inputs, "in.f{n} = 'f{n}', ")?;
    }
    if is_copied {
        job += "step.copy = { on.name = 'h2', in.f = 'f1', run = 'true' }\n";
        inputs += "after = ['copy'], ";
    }
    writeln!(job, "step.read = {{ on.name = 'h0', {inputs}run = 'test $(stat -c %s $f1) = {each}' }}")?;
    let read = run(cluster, &job)?.into_iter().find(|task| task["step"] == "read");
    let took = read.and_then(|task| task["attempts"][0]["actual"]["transfer_ms"].as_f64());
    Ok((each * sources) as f64 / took.context("no file was moved")? / 1e3)
}
