//! `cargo bench -p apollo-bench --bench faults`: many seeds of simulated faults, on all cores.

use anyhow::{Result, ensure};
use apollo_bench::cores::on_all_cores;
use apollo_simulator::faults::{self, Sabotage, Tally};
use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MOST_SHOWN: usize = 30;

#[derive(Parser)]
struct Args {
    /// How many seeds
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Print all that happens under this one seed
    #[arg(long, value_name = "SEED")]
    trace: Option<u64>,
    /// Break a check on purpose, to see the checkers fail
    #[arg(long)]
    sabotage: Option<Sabotage>,
    /// 200 jobs on 36 hosts, with gangs of 2 to 32
    #[arg(long)]
    crowded: bool,
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    let run = if args.crowded { faults::run_crowded } else { faults::run };
    if let Some(seed) = args.trace {
        return run(seed, args.sabotage, Some(&mut |line| println!("{line}"))).map(drop);
    }
    let seeds = Vec::from_iter((args.from..).take(args.seeds as usize));
    let outcomes = on_all_cores(&seeds, |&seed| Ok(run(seed, args.sabotage, None)))?;
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    failures.iter().take(MOST_SHOWN).for_each(|failure| println!("{:.600}", format!("{failure:#}")));
    println!("Simulated: {:?}", outcomes.iter().flatten().fold(Tally::default(), |sum, &tally| sum + tally));
    ensure!(failures.is_empty(), "{} of {} seeds failed; see one with --trace SEED", failures.len(), seeds.len());
    println!("All {} seeds passed.", seeds.len());
    Ok(())
}
