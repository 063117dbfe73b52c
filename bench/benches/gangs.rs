//! `cargo bench -p apollo-bench --bench gangs`: an empty gang on real daemons, and simulated gangs beside EASY backfill.

use anyhow::Result;
use apollo_bench::binary::build;
use apollo_bench::cluster::Cluster;
use apollo_bench::cores::on_all_cores;
use apollo_bench::spread::spread;
use apollo_simulator::Setup;
use apollo_simulator::experiments::gangs::{Figures, compare, jobs};
use clap::Parser;

const ROUNDS: usize = 41;
const LOADS: [Option<f64>; 3] = [None, Some(0.9), Some(0.7)];

#[derive(Parser)]
struct Args {
    /// How many workloads at each load
    #[arg(long, default_value_t = 6)]
    seeds: u64,
    #[arg(long, default_value_t = 200)]
    jobs: u32,
    #[arg(long, default_value_t = 64)]
    hosts: u32,
}

/// Times `run` from its start to its end, on four idle hosts.
fn empty_task() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let cluster = Cluster::start(&build()?, &scratch.path().join("home"), 4, 4)?;
    let cases: [&[&str]; 3] = [
        &["run", "--", "true"],
        &["run", "--hosts=4", "--", "true"],
        &["run", "--hosts=4", "--", "spread", "--", "true"],
    ];
    let mut times = cases.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (case, times) in cases.iter().zip(&mut times) {
            times.push(1e3 * cluster.time(&[&["--json"], *case].concat(), scratch.path())?);
        }
    }
    for (case, [least, median, most]) in cases.iter().zip(times.map(spread)) {
        println!("{}: {median:.1} ms ({least:.1} to {most:.1})", case.join(" "));
    }
    Ok(())
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    empty_task()?;
    println!(
        "Simulated: {} jobs on {} hosts of 8 CPUs, means of {} seeds, as Apollo / EASY.",
        args.jobs, args.hosts, args.seeds
    );
    for load in LOADS {
        let runs = on_all_cores(&Vec::from_iter(1..=args.seeds), |&seed| {
            let setup = Setup { seed, ..Setup::new(args.hosts, 8) };
            compare(&setup, &jobs(&setup, args.jobs, load)?)
        })?;
        let both = |figure: fn(&Figures) -> f64| {
            let [own, easy] =
                [0, 1].map(|side| runs.iter().map(|run| figure(&run[side])).sum::<f64>() / runs.len() as f64);
            format!("{own:.1} / {easy:.1} = {:.2}", own / easy)
        };
        println!("{}", load.map_or("All at once".into(), |load| format!("Load {load}")));
        println!("  use, %: {}", both(|it| 100.0 * it.cpu_use));
        println!("  mean wait, s: {}", both(|it| it.mean_wait));
        println!("  mean wait of a gang, s: {}", both(|it| it.mean_gang_wait));
        println!("  longest wait of a gang, s: {}", both(|it| it.longest_gang_wait));
    }
    Ok(())
}
