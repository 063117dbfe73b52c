//! `cargo bench -p apollo-bench`: real daemons, beside a bare spawn loop and the peers that are installed.

mod counts;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use apollo_bench::binary::build;
use apollo_bench::cluster::Cluster;
use apollo_bench::floor::{spawn_loop, xargs_sleep};
use apollo_bench::peers::{self, Peer};
use apollo_bench::replay;
use apollo_bench::spread::spread;
use apollo_bench::workload::{TRUE, Workload};
use apollo_simulator::workloads::wfformat::Workflow;
use clap::{Parser, ValueEnum};

const ARRAY: usize = 10_000;
const CHAIN: usize = 1_000;
const NAPS: usize = 1_600;
const SUBMITS: u32 = 15;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Array,
    OneHost,
    Counts,
    Sandboxes,
    Chain,
    Submit,
    Naps,
    HiddenChain,
    Widths,
    Replay,
}

#[derive(Parser)]
struct Args {
    /// Run only these workloads
    #[arg(long, value_delimiter = ',')]
    only: Vec<Kind>,
    /// A WfFormat recording to replay
    #[arg(long, required_if_eq("only", "replay"))]
    workflow: Option<PathBuf>,
    /// Scale the replay until its lower bound is this many seconds
    #[arg(long, default_value_t = 30.0)]
    seconds: f64,
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=256))]
    hosts: u32,
    /// For each host
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=1024))]
    cpus: u32,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// A Python that has the packages `distributed` and `ray`
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    #[arg(long)]
    no_peers: bool,
    /// Another `apollo` to measure in each round, such as that of the last release
    #[arg(long)]
    baseline: Option<PathBuf>,
}

struct Bench<'a> {
    args: &'a Args,
    binary: PathBuf,
    scratch: &'a Path,
    peers: Vec<Peer>,
}

fn main() -> Result<()> {
    let Some(args) = apollo_bench::flags::<Args>() else { return Ok(()) };
    let binary = build()?;
    // SAFETY: there is no other thread yet. Cargo's search path would slow every `exec`, and so flatter every ratio.
    unsafe { std::env::remove_var("LD_LIBRARY_PATH") };
    // Cargo starts a benchmark in its package's folder; paths are meant from the workspace's.
    std::env::set_current_dir("..")?;
    let python =
        if args.python.components().count() > 1 { std::path::absolute(&args.python)? } else { args.python.clone() };
    let found = if args.no_peers { Vec::new() } else { peers::find(&python) };
    let peers =
        found.into_iter().filter_map(|peer| peer.inspect_err(|error| println!("Left out: {error:#}")).ok()).collect();
    let scratch = tempfile::tempdir()?;
    let bench = Bench { args: &args, binary, scratch: scratch.path(), peers };
    let (cores, usual) = (std::thread::available_parallelism()?.get(), (args.hosts, args.cpus));
    println!(
        "{} hosts × {} CPUs on {cores} cores, unless it says otherwise. Medians of {} rounds, with the range of the ratio.",
        args.hosts, args.cpus, args.rounds
    );

    let wanted = |kind| args.only.is_empty() || args.only.contains(&kind);
    for (_, size @ (hosts, cpus)) in
        [(Kind::Array, usual), (Kind::OneHost, (1, 2))].into_iter().filter(|&(kind, _)| wanted(kind))
    {
        println!("\n{ARRAY} × {TRUE} on {hosts} × {cpus} CPUs, logs kept");
        let slots = (hosts * cpus) as usize;
        let floor =
            || Ok(spawn_loop(TRUE, ARRAY, cores.min(slots))?.min(spawn_loop(TRUE, ARRAY, slots)?).as_secs_f64());
        bench.compare(&Workload::array(&bench.scratch.join("array"), ARRAY)?, size, "spawn loop", floor, (1.0, "s"))?;
    }
    if wanted(Kind::Counts) {
        [usual, (1, 2)].into_iter().try_for_each(|size| bench.counts(size))?;
    }
    if wanted(Kind::Sandboxes) {
        println!("\n{ARRAY} × {TRUE}, each in a sandbox");
        let (alone, floor) = (Bench { peers: Vec::new(), binary: bench.binary.clone(), ..bench }, || {
            Ok(spawn_loop(TRUE, ARRAY, cores)?.as_secs_f64())
        });
        alone.compare(
            &Workload::sandboxes(&bench.scratch.join("sandboxes"), ARRAY)?,
            usual,
            "spawn loop",
            floor,
            (1.0, "s"),
        )?;
    }
    if wanted(Kind::Chain) {
        println!("\nOne hop of a chain of {CHAIN} × {TRUE} on 3 hosts");
        let (chain, floor) =
            (Workload::chain(&bench.scratch.join("chain"), CHAIN)?, || Ok(spawn_loop(TRUE, CHAIN, 1)?.as_secs_f64()));
        bench.compare(&chain, (3, args.cpus), "serial spawn", floor, (1e3 / CHAIN as f64, "ms"))?;
    }
    if wanted(Kind::Submit) {
        bench.one_command()?;
    }
    if wanted(Kind::Naps) {
        println!("\n{NAPS} × sleep 0.1");
        let floor = || Ok(xargs_sleep(NAPS, "0.1", args.hosts * args.cpus)?.as_secs_f64());
        let naps = Workload::naps(&bench.scratch.join("naps"), NAPS, "0.1")?;
        bench.compare(&naps, usual, "xargs -P", floor, (1.0, "s"))?;
    }
    if wanted(Kind::HiddenChain) {
        println!("\nA chain of 20 × sleep 0.25 listed after 300 independent ones, no hints");
        bench.against_lower_bound(&Workload::hidden_chain(&bench.scratch.join("hidden-chain"))?)?;
    }
    if wanted(Kind::Widths) && args.cpus >= 4 {
        println!("\n160 one-CPU and 40 four-CPU sleeps of 0.1 to 0.4 s, shuffled, no hints");
        bench.against_lower_bound(&Workload::mixed_widths(&bench.scratch.join("widths"))?)?;
    }
    match args.workflow.as_ref().filter(|_| wanted(Kind::Replay)) {
        Some(path) => bench.replay(path)?,
        None if wanted(Kind::Replay) => println!("\nTo replay a recorded workflow too, pass --workflow FILE."),
        None => {}
    }
    Ok(())
}

impl Bench<'_> {
    fn replay(&self, path: &Path) -> Result<()> {
        let json = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut workflow = Workflow::parse(&json)?;
        workflow.tasks.iter_mut().for_each(|task| task.cpus = task.cpus.min(self.args.cpus));
        let scale = self.args.seconds / workflow.lower_bound_s(self.args.hosts * self.args.cpus);
        ensure!(scale.is_normal() && scale > 0.0, "the workflow takes no time, or --seconds is not positive");
        let megabytes = workflow.files.iter().map(|&size| size as f64).sum::<f64>() * scale / 1e6;
        ensure!(megabytes < 20_000.0, "at this scale the files would take {megabytes:.0} MB; lower --seconds");
        let name = path.file_stem().unwrap_or_default().display();
        println!(
            "\nReplay of {name}: {} tasks, times and sizes × {scale:.4} ({megabytes:.0} MB)",
            workflow.tasks.len()
        );
        let workload = replay::write(&workflow, scale, &self.scratch.join("replay"))?;
        self.against_lower_bound(&workload)
    }

    fn binaries(&self) -> Result<Vec<(&'static str, PathBuf)>> {
        let baseline = self.args.baseline.as_deref().map(std::path::absolute).transpose()?;
        let baseline = baseline.map(|binary| ("Apollo, the baseline", binary));
        Ok([("Apollo", self.binary.clone())].into_iter().chain(baseline).collect())
    }

    fn counts(&self, (hosts, cpus): (u32, u32)) -> Result<()> {
        println!("\nWhat daemons and reapers do for each of {ARRAY} × {TRUE} on {hosts} × {cpus} CPUs");
        let array = Workload::array(&self.scratch.join("array"), ARRAY)?;
        for (name, binary) in self.binaries()? {
            let cluster = Cluster::start(&binary, &self.scratch.join("home"), hosts, cpus)?;
            let shown = |(what, count): (&str, f64)| format!("{:.1} {what}", count / ARRAY as f64);
            match counts::of_job(&binary, &cluster, &array.dir) {
                Ok(counts) => println!("  {name:<24}{}", Vec::from_iter(counts.into_iter().map(shown)).join(", ")),
                Err(error) => println!("  Left out: {error:#}"),
            }
        }
        Ok(())
    }

    fn one_command(&self) -> Result<()> {
        let (one, Args { hosts, cpus, rounds, .. }) = (Workload::array(&self.scratch.join("one"), 1)?, self.args);
        for hosts in [1, *hosts] {
            println!(
                "\nSubmitting {TRUE} and waiting for it, on {hosts} × {cpus} CPUs. Each round has the median of {SUBMITS}."
            );
            let (binaries, mut rows) = (self.binaries()?, BTreeMap::<&str, Vec<f64>>::new());
            for _ in 0..*rounds {
                for (name, binary) in &binaries {
                    let cluster = Cluster::start(binary, &self.scratch.join("home"), hosts, *cpus)?;
                    let times = (0..SUBMITS).map(|_| cluster.time(&["run", "--json", "--", TRUE], &one.dir));
                    rows.entry(name).or_default().push(spread(times.collect::<Result<_>>()?)[1]);
                }
                for peer in &self.peers {
                    let time = peer.run(&one, hosts, *cpus, SUBMITS)?;
                    rows.entry(&peer.name).or_default().extend(time.map(|time| time.as_secs_f64()));
                }
            }
            for (name, times) in rows {
                let [low, time, high] = spread(times).map(|time| time * 1e3);
                println!("  {name:<24}{time:>8.2} ms  ({low:.2} to {high:.2})");
            }
        }
        Ok(())
    }

    fn against_lower_bound(&self, workload: &Workload) -> Result<()> {
        let setup = apollo_simulator::Setup::new(self.args.hosts, self.args.cpus);
        let outcome = apollo_simulator::simulate(&setup, workload.simulated.as_slice(), None)?;
        let (time, bound) = (outcome.makespan.secs_f64(), outcome.lower_bound.secs_f64());
        self.compare(workload, (self.args.hosts, self.args.cpus), "lower bound", || Ok(bound), (1.0, "s"))?;
        println!("  {:<24}{time:>8.2} s  {:>8.3} ×", "Apollo, simulated", time / bound);
        Ok(())
    }

    /// Each round measures everything once, so that a noisy period slows the floor as much as the schedulers.
    fn compare(
        &self,
        workload: &Workload,
        (hosts, cpus): (u32, u32),
        floor_name: &str,
        floor: impl Fn() -> Result<f64>,
        (factor, unit): (f64, &str),
    ) -> Result<()> {
        let names = [floor_name, "Apollo", "Apollo, the baseline"]
            .into_iter()
            .chain(self.peers.iter().map(|peer| peer.name.as_str()));
        let mut rows: Vec<_> = names.map(|name| (name, Vec::new())).collect();
        let baseline = self.args.baseline.as_deref().map(std::path::absolute).transpose()?;
        let mut binaries = [(1, Some(&self.binary)), (2, baseline.as_ref())];
        for _ in 0..self.args.rounds {
            rows[0].1.push(floor()?);
            for (row, binary) in binaries.iter().filter_map(|&(row, binary)| Some((row, binary?))) {
                let cluster = Cluster::start(binary, &self.scratch.join("home"), hosts, cpus)?;
                rows[row].1.push(cluster.run(workload)?.as_secs_f64());
            }
            // The binaries take turns, so that neither always comes right after the floor.
            binaries.reverse();
            for (peer, (_, times)) in self.peers.iter().zip(&mut rows[3..]) {
                times.extend(peer.run(workload, hosts, cpus, 1)?.map(|took| took.as_secs_f64()));
            }
        }
        for (name, times) in rows.iter().filter(|(_, times)| !times.is_empty()) {
            let [_, time, _] = spread(times.clone());
            let [low, ratio, high] = spread(times.iter().zip(&rows[0].1).map(|(time, floor)| time / floor).collect());
            println!("  {name:<24}{:>8.2} {unit:<3}{ratio:>8.3} ×  ({low:.3} to {high:.3})", time * factor);
        }
        if baseline.is_some() {
            let [low, ratio, high] = spread(rows[1].1.iter().zip(&rows[2].1).map(|(own, other)| own / other).collect());
            println!("  {:<36}{ratio:>8.3} ×  ({low:.3} to {high:.3})", "Apollo over the baseline");
        }
        Ok(())
    }
}
