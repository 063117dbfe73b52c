//! `cargo bench -p apollo-bench --bench sharing`: how well groups share a cluster.

use anyhow::Result;
use apollo_bench::cores::on_all_cores;
use apollo_shared::model::resources::{Bytes, Resources};
use apollo_shared::model::time::Micros;
use apollo_shared::tuning::Tuning;
use apollo_simulator::Setup;
use apollo_simulator::experiments::sharing::{self, Filling, Rival};
use clap::{Parser, ValueEnum};

mod real;
mod service;

const SEEDS: [u64; 5] = [1, 2, 3, 4, 5];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Experiment {
    Filling,
    Arrival,
    Weights,
    Textbook,
    Compaction,
    Segregation,
    Real,
    Service,
}

#[derive(Parser)]
struct Args {
    /// Run only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Experiment>,
    /// Use this binary, and build none
    #[arg(long)]
    binary: Option<std::path::PathBuf>,
}

fn main() -> Result<()> {
    if std::env::var_os(service::SENDER).is_some() {
        return service::replica();
    }
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    println!("Every figure is simulated, but for those of real daemons.");
    let chosen = if args.only.is_empty() { Experiment::value_variants() } else { &args.only };
    let binary = || args.binary.clone().map_or_else(apollo_bench::binary::build, Ok);
    chosen.iter().try_for_each(|experiment| match experiment {
        Experiment::Filling => filling(),
        Experiment::Arrival => arrival(),
        Experiment::Weights => weights(),
        Experiment::Textbook => textbook(),
        Experiment::Compaction => compaction(),
        Experiment::Segregation => segregation(),
        Experiment::Real => real::preemption(&binary()?),
        Experiment::Service => service::latency(&binary()?),
    })
}

fn seeded<T: Send>(setup: Setup, seeds: &[u64], run: impl Fn(&Setup) -> Result<T> + Sync) -> Result<Vec<T>> {
    on_all_cores(seeds, |&seed| run(&Setup { seed, ..setup }))
}

fn reclaiming(setup: Setup, reclaim: bool) -> Setup {
    Setup { tuning: Tuning { reclaim, ..setup.tuning }, ..setup }
}

fn filling() -> Result<()> {
    println!(
        "\n| Regular tasks | Demand | Use alone | CPU use | Regular job time | Wasted | Of the filler |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    for (name, is_tight, overasks, reclaim) in [
        ("Use what they ask for; memory is ample", false, false, true),
        ("Use what they ask for; memory is tight", true, false, true),
        ("Ask for too much; memory is tight", true, true, true),
        ("The same, without reclamation", true, true, false),
    ] {
        let runs = seeded(reclaiming(Setup::new(20, 16), reclaim), &SEEDS, |setup| {
            sharing::filling(setup, 300, is_tight, overasks)
        })?;
        let mean = |figure: fn(&Filling) -> f64| runs.iter().map(figure).sum::<f64>() / runs.len() as f64 * 100.0;
        let worst = runs.iter().map(|run| run.slowdown - 1.0).fold(f64::MIN, f64::max) * 100.0;
        println!(
            "| {name} | {:.0}% | {:.0}% | {:.1}% | {:+.2}% (worst {worst:+.2}%) | {:.1}% | {:.1}% |",
            mean(|run| run.demand),
            mean(|run| run.use_alone),
            mean(|run| run.cpu_use),
            mean(|run| run.slowdown - 1.0),
            mean(|run| run.wasted),
            mean(|run| run.wasted_of_filler),
        );
    }
    Ok(())
}

fn arrival() -> Result<()> {
    println!("\n| Hosts | Jobs | Until the quota is in use, at worst |\n|--:|--:|--:|");
    for (hosts, jobs) in [(20, 1), (20, 40), (200, 1), (200, 40)] {
        let times = seeded(Setup::new(hosts, 16), &SEEDS, |setup| sharing::arrival(setup, jobs))?;
        println!("| {hosts} | {jobs} | {} |", times.into_iter().max().unwrap_or_default());
    }
    Ok(())
}

fn weights() -> Result<()> {
    println!("\n| Class | Task | Jobs in each group | Shares, in sixths | Worst error |\n|---|--:|---|---|--:|");
    for (class, millis, jobs) in [
        ("regular", 10_000, [1, 1, 1]),
        ("regular", 200, [1, 1, 1]),
        ("regular", 10_000, [100, 10, 1]),
        ("regular", 200, [100, 10, 1]),
        ("opportunistic", 10_000, [1, 1, 1]),
        ("opportunistic", 10_000, [100, 10, 1]),
        ("opportunistic", 200, [100, 10, 1]),
    ] {
        let (keys, task) = (format!("class = '{class}'"), Micros::from_millis(millis));
        let rivals = [0, 1, 2].map(|group| Rival { weight: group as f64 + 1.0, jobs: jobs[group], keys: &keys });
        let setup = Setup::new(15, 8);
        let runs = seeded(setup, &SEEDS, |setup| sharing::rivalry(setup, &rivals, task))?;
        let sixths = |run: &Vec<f64>, group: usize| run[group] * 6.0 / setup.cpus().as_f64();
        let shares = [0, 1, 2]
            .map(|group| format!("{:.2}", runs.iter().map(|run| sixths(run, group)).sum::<f64>() / runs.len() as f64));
        let errors =
            runs.iter().flat_map(|run| [0, 1, 2].map(|group| (sixths(run, group) / rivals[group].weight - 1.0).abs()));
        let jobs = jobs.map(|count| count.to_string()).join(", ");
        println!("| {class} | {task} | {jobs} | {} | {:.1}% |", shares.join(" : "), errors.fold(0.0, f64::max) * 100.0);
    }
    Ok(())
}

fn textbook() -> Result<()> {
    println!("\n| Hosts | Class | Tasks of A, for each host | Of B |\n|--:|---|--:|--:|");
    for (hosts, class) in [(1, "regular"), (1, "opportunistic"), (10, "regular")] {
        let keys = ["cpus = 1\nmem = '4G'", "cpus = 3\nmem = '1G'"].map(|size| format!("{size}\nclass = '{class}'"));
        let rivals = [0, 1].map(|group| Rival { weight: 1.0, jobs: 1, keys: &keys[group] });
        let usual = Setup::new(hosts, 9);
        let setup = Setup { capacity: Resources { mem: Bytes(18 << 30), ..usual.capacity }, ..usual };
        let runs = seeded(setup, &SEEDS, |setup| sharing::rivalry(setup, &rivals, Micros::from_secs(10)))?;
        let [a, b] =
            [0, 1].map(|group| runs.iter().map(|run| run[group]).sum::<f64>() / runs.len() as f64 / f64::from(hosts));
        println!("| {hosts} | {class} | {a:.2} | {b:.2} |");
    }
    Ok(())
}

fn compaction() -> Result<()> {
    println!("\n| Reclamation | Fewest hosts, 90th percentile | Range |\n|---|--:|--:|");
    for (name, reclaim) in [("Off", false), ("On", true)] {
        let mut hosts = seeded(reclaiming(Setup::new(50, 16), reclaim), &Vec::from_iter(1..=11), sharing::compaction)?;
        hosts.sort_unstable();
        println!("| {name} | {} | {}–{} |", hosts[9], hosts[0], hosts[10]);
    }
    Ok(())
}

fn segregation() -> Result<()> {
    println!("\n| Seed | One cluster | Services alone | Batch work alone | More hosts |\n|--:|--:|--:|--:|--:|");
    for (seed, [together, services, batch]) in
        SEEDS.iter().zip(seeded(Setup::new(50, 16), &SEEDS, sharing::segregation)?)
    {
        let more = 100.0 * (f64::from(services + batch) / f64::from(together) - 1.0);
        println!("| {seed} | {together} | {services} | {batch} | {more:.0}% |");
    }
    Ok(())
}
