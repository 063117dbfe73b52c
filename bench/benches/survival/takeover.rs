//! What a takeover costs after many tasks have finished, beside one after few.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use apollo_bench::fleet::{Fleet, wait_until};
use apollo_bench::spread::spread;
use apollo_bench::usage::mebibytes;
use apollo_bench::workload::TRUE;
use rustix::process::Signal;

const HOSTS: usize = 3;
const FEW: u64 = 1_000;
/// The job has this many tasks more, so that it goes on through all rounds.
const SPARE: u64 = 500_000;

/// The job's manager, and how many of its tasks have succeeded.
fn status(fleet: &Fleet, witness: usize, job: &str) -> Result<(usize, u64)> {
    let job = fleet.json(witness, &["status", job])?;
    let manager = job["manager"].as_str().context("no manager")?.parse()?;
    Ok((manager, job["tasks"]["succeeded"].as_u64().context("no count")?))
}

/// Gives the id of a job of `tasks`, once `done` have succeeded.
fn start(fleet: &Fleet, tasks: u64, done: u64) -> Result<String> {
    let job = fleet.json(1, &["submit", &format!("--each=i=1-{tasks}"), "--", TRUE])?["id"].to_string();
    while let left @ 1.. = done.saturating_sub(status(fleet, 1, &job)?.1) {
        std::thread::sleep(Duration::from_micros(100 * left.min(50_000)));
    }
    Ok(job)
}

/// Kills the manager's host. Gives the seconds until the job goes on, and the peak memory of both managers' daemons.
fn kill_manager(fleet: &Fleet, job: &str) -> Result<[f64; 3]> {
    let peak = |host| fleet.pid(host).map_or(f64::NAN, |pid| mebibytes(pid, "VmHWM"));
    let victim = status(fleet, 0, job)?.0;
    let (witness, before, start) = ((victim + 1) % HOSTS, peak(victim), Instant::now());
    fleet.signal(victim, Signal::KILL)?;
    let mut moved = None;
    wait_until("the job goes on", || {
        let (manager, succeeded) = status(fleet, witness, job)?;
        Ok(manager != victim && succeeded > moved.get_or_insert((manager, succeeded)).1)
    })?;
    let figures = [start.elapsed().as_secs_f64(), before, peak(moved.map_or(victim, |(manager, _)| manager))];
    fleet.up(victim, &[], "")?;
    // The voters have to be three again before the next is killed.
    std::thread::sleep(Duration::from_secs(2));
    Ok(figures)
}

pub fn measure(binary: &Path, done: u64, rounds: u32) -> Result<()> {
    println!("\nThe manager's host is killed during an array of {} × {TRUE}, on {HOSTS} hosts × 4 CPUs", done + SPARE);
    let (fleet, mut times) = (Fleet::start(binary, HOSTS, 4)?, [Vec::new(), Vec::new()]);
    let large = start(&fleet, done + SPARE, done)?;
    for round in 0..rounds {
        let [seconds, first, second] = kill_manager(&fleet, &large)?;
        if round == 0 {
            println!("  the first manager's daemon peaked at {first:.0} MiB, and its successor's at {second:.0}");
        }
        times[0].push(seconds);
        fleet.json(0, &["hold", &large])?;
        let small = start(&fleet, done + SPARE, FEW)?;
        times[1].push(kill_manager(&fleet, &small)?[0]);
        fleet.json(0, &["cancel", &small])?;
        fleet.json(0, &["release", &large])?;
    }
    for (done, times) in [done, FEW].into_iter().zip(times) {
        let [low, time, high] = spread(times);
        println!("  with {done:>7} done, it goes on after {time:.2} s  ({low:.2} to {high:.2})");
    }
    Ok(())
}
