//! A job runs on every host of a cluster that uses relays, and the busiest relay is killed under it.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use apollo_bench::fleet::{Fleet, wait_until};
use rustix::process::Signal;

/// Long enough for the connections of the start to be closed.
const SETTLING: Duration = Duration::from_secs(35);
const WATCHED: Duration = Duration::from_secs(10);
const WAVES: usize = 12;

/// What the `hosts` send while they are watched, and their connections at the end.
fn traffic(fleet: &Fleet, hosts: usize, name: &str) -> Result<()> {
    let read = || {
        (0..hosts).map(|host| fleet.metrics(host, ["udp_sent_bytes_total", "connections"])).collect::<Result<Vec<_>>>()
    };
    let (start, before) = (Instant::now(), read()?);
    sleep(WATCHED);
    let (took, after) = (start.elapsed().as_secs_f64(), read()?);
    let summary =
        |values: Vec<f64>| (values.iter().sum::<f64>() / hosts as f64, values.into_iter().fold(0.0, f64::max));
    let (sent, most_sent) =
        summary(after.iter().zip(before).map(|(after, before)| (after[0] - before[0]) / took / 1e3).collect());
    let (open, most_open) = summary(after.iter().map(|after| after[1]).collect());
    println!(
        "  {name}: a host sends {sent:.2} KB a second and has {open:.1} connections; the most are {most_sent:.1} and {most_open}"
    );
    Ok(())
}

pub fn run(binary: &Path, hosts: usize) -> Result<()> {
    let start = Instant::now();
    let fleet = Fleet::start(binary, hosts, 1)?;
    println!("\n{hosts} daemons of one CPU, up after {:.0?}", start.elapsed());
    sleep(SETTLING);
    traffic(&fleet, hosts, "idle")?;

    let (own, tasks) = (hosts - 1, hosts * WAVES);
    let each = format!("--each=i=1-{tasks}");
    let job = fleet.json(own, &["submit", &each, "-o", "{i}", "-c", "sleep 3; touch $i"])?["id"].to_string();
    let start = Instant::now();
    let status = || fleet.json(own, &["status", &job]);
    wait_until("every host runs a task", || Ok(status()?["tasks"]["running"] == hosts))?;
    println!("  a job of {tasks} tasks of 3 s fills every host after {:.2?}", start.elapsed());
    traffic(&fleet, hosts, "in its first seconds")?;
    traffic(&fleet, hosts, "in the next")?;

    let subscribers =
        (0..own).map(|host| Ok((fleet.metrics(host, ["relay_subscribers"])?[0] as u32, std::cmp::Reverse(host))));
    let (count, std::cmp::Reverse(relay)) =
        subscribers.collect::<Result<Vec<_>>>()?.into_iter().max().context("no hosts")?;
    ensure!(count > 0, "no host is a relay");
    fleet.signal(relay, Signal::KILL)?;
    let (killed, mut oldest, mut moved) = (Instant::now(), 0.0, None);
    while killed.elapsed() < Duration::from_secs(5) {
        let others = fleet.json(own, &["hosts"])?.as_array().cloned().unwrap_or_default();
        let others = others.iter().filter(|host| host["name"] != *relay.to_string());
        let ages = others.map(|host| host["report_age_ms"].as_f64().unwrap_or(f64::INFINITY));
        oldest = ages.fold(oldest, f64::max);
        moved = moved.or((fleet.metrics(relay + 1, ["relay_subscribers"])?[0] > 0.0).then(|| killed.elapsed()));
        sleep(Duration::from_millis(100));
    }
    let moved = moved.context("the next host did not take its place")?;
    println!("  relay {relay} is killed, and the next has its subscribers after {moved:.2?}");
    println!("  meanwhile the manager's view of the other hosts was {:.2} s old at most", oldest / 1e3);

    fleet.json(own, &["wait", &job])?;
    let took = start.elapsed();
    let listed = fleet.json(own, &["tasks", &job])?.as_array().cloned().unwrap_or_default();
    let attempts = listed.iter().flat_map(|task| task["attempts"].as_array().into_iter().flatten());
    let (there, elsewhere): (Vec<_>, Vec<_>) = attempts
        .filter(|attempt| attempt["outcome"] != "succeeded")
        .partition(|attempt| attempt["host"] == *relay.to_string());
    let [lost, takeovers] = ["a host is lost", "gets a new manager"].map(|text| fleet.count_in_logs(text));
    println!(
        "  the job ends after {took:.1?}, with {} attempts in vain on the relay and {} elsewhere",
        there.len(),
        elsewhere.len()
    );
    println!("  the ledger has lost {lost} host, and given {takeovers} jobs a new manager");
    Ok(())
}
