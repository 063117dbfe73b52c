//! Experiments with groups, opportunistic tasks and reclamation. The tests run them small, and the benchmark large.

use anyhow::{Context, Result};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::{Class, Group, Groups};
use apollo_shared::model::time::Micros;
use fastrand::Rng;

use crate::workloads::mixes::{log_uniform, within};
use crate::{Job, Outcome, Segment, Setup, TrueUse, fit_load, simulate_groups};

const fn secs(count: u64) -> Micros {
    Micros::from_secs(count)
}

/// An array of `tasks` tasks, which take `mean` give or take 50%. `keys` are further job-file keys for its step.
pub fn array(group: &str, tasks: u64, mean: Micros, keys: &str, rng: &mut Rng) -> Result<Job> {
    let (name, secs) = (rng.u64(..), mean.secs_f64());
    let text = format!(
        "group = '{group}'\naxes.i.range = '1-{tasks}'\n[step.s{name}]\neach = ['i']\nestimate = '{secs:.6}s'\n{keys}"
    );
    Job::from_toml(&text, |_| within(0.5, mean, rng))
}

pub fn quota(cpus: f64) -> Group {
    Group { cpus: Some(MilliCpus((cpus * 1e3) as u32)), ..Group::default() }
}

/// Each task uses 30 to 90% of the CPUs that it asks for and 40 to 90% of the memory. One in five comes to use all of
/// both, at some time in its run.
fn overask(job: &mut Job, rng: &mut Rng) {
    let true_use = |task| {
        let need = job.plan.step(job.plan.step_of(task)).first_needs().amount;
        let cpus = MilliCpus((f64::from(need.cpus.0) * (0.3 + 0.6 * rng.f64())) as u32);
        let first = Resources::new(cpus, Bytes((need.mem.0 as f64 * (0.4 + 0.5 * rng.f64())) as u64));
        let change = if rng.u8(..5) == 0 { job.runtimes[task.index()].times(rng.f64()) } else { Micros::MAX };
        TrueUse { first, change, then: need }
    };
    job.true_uses = job.plan.tasks().map(true_use).collect();
}

/// The mean of `amount` over a window, summed over the segments.
pub fn mean_in(segments: &[Segment], (from, to): (Micros, Micros), amount: impl Fn(&Segment) -> f64) -> f64 {
    let sum: f64 =
        segments.iter().map(|segment| amount(segment) * (segment.to.min(to) - segment.from.max(from)).secs_f64()).sum();
    sum / (to - from).secs_f64()
}

/// CPUs really used, over all that there are. A host counts for no more than it has.
fn cpu_use(setup: &Setup, segments: &[Segment], (from, to): (Micros, Micros)) -> f64 {
    let edges = |segment: &Segment| {
        [(segment.from, 1.0), (segment.to, -1.0)]
            .map(|(at, sign)| (segment.host, at.clamp(from, to), sign * segment.used.cpus.as_f64()))
    };
    let mut changes: Vec<_> = segments.iter().flat_map(edges).collect();
    changes.sort_by_key(|&(host, at, _)| (host, at));
    let (mut level, mut sum) = (0.0, 0.0);
    for (&(_, at, change), &(_, next, _)) in changes.iter().zip(changes.iter().skip(1)) {
        level += change;
        sum += f64::min(level, setup.capacity.cpus.as_f64()) * (next - at).secs_f64();
    }
    sum / (setup.cpus().as_f64() * (to - from).secs_f64())
}

#[derive(Clone, Copy, Debug)]
pub struct Filling {
    /// What the regular jobs ask for, over the capacity.
    pub demand: f64,
    pub use_alone: f64,
    pub cpu_use: f64,
    /// The regular jobs' mean time, over their mean time with no opportunistic work.
    pub slowdown: f64,
    /// CPU time of attempts that were killed, over all that was used, and over that of the opportunistic work.
    pub wasted: f64,
    pub wasted_of_filler: f64,
}

/// `count` regular jobs ask for 60% of the CPUs, and two groups have no end of opportunistic work. With `is_tight`,
/// tasks ask for as much of a host's memory as of its CPUs, so that some have to be killed.
pub fn filling(setup: &Setup, count: u32, is_tight: bool, overasks: bool) -> Result<Filling> {
    let (rng, mut arrival) = (&mut Rng::with_seed(setup.seed), Micros::ZERO);
    let per_cpu = (setup.capacity.mem.0 as f64 / setup.capacity.cpus.as_f64()) as u64 >> 20;
    let size = |cpus: u64, rng: &mut Rng| {
        let part = if is_tight { 0.5 + 0.5 * rng.f64() } else { 0.1 + 0.4 * rng.f64() };
        format!("cpus = {cpus}\nmem = '{}M'", ((cpus * per_cpu) as f64 * part) as u64)
    };
    let mut jobs = Vec::new();
    for _ in 0..count {
        let (cpus, mean) = ([1, 1, 2, 4][rng.usize(..4)], Micros::from_secs_f64(log_uniform(rng, 2.0, 60.0)));
        let tasks = (log_uniform(rng, 1.0, setup.cpus().as_f64() / 4.0) / cpus as f64).ceil() as u64;
        let keys = format!("class = 'regular'\n{}", size(cpus, rng));
        let job = jobs.push_mut(Job { arrival, ..array("promised", tasks, mean, &keys, rng)? });
        if overasks {
            overask(job, rng);
        }
        arrival += Micros::from_secs_f64(-(1.0 - rng.f64()).ln());
    }
    fit_load(&mut jobs, 0.6, setup.cpus())?;
    let (groups, last) =
        (Groups::from([("promised".into(), quota(setup.cpus().as_f64()))]), jobs[jobs.len() - 1].arrival);
    let alone = simulate_groups(setup, &groups, &jobs, Micros::MAX)?;
    let until = alone.makespan.times(1.1) + secs(10);
    for (group, mean) in [("short", secs(5)), ("long", secs(30))] {
        let tasks = (setup.cpus().as_f64() * until.secs_f64() / mean.secs_f64()) as u64;
        jobs.push(array(group, tasks, mean, &size(1, rng), rng)?);
    }
    let Outcome { segments, job_times, .. } = simulate_groups(setup, &groups, &jobs, until)?;
    let times = &job_times[..count as usize];
    anyhow::ensure!(!times.contains(&Micros::ZERO), "a regular job did not end");
    let work = |chosen: &dyn Fn(&Segment) -> bool| {
        let used = |segment: &Segment| if chosen(segment) { segment.used.cpus.as_f64() } else { 0.0 };
        mean_in(&segments, (Micros::ZERO, until), used)
    };
    let (window, wasted) = ((Micros::ZERO, last), work(&|segment| segment.is_wasted));
    Ok(Filling {
        demand: mean_in(&alone.segments, window, |segment| segment.need.cpus.as_f64()) / setup.cpus().as_f64(),
        use_alone: cpu_use(setup, &alone.segments, window),
        cpu_use: cpu_use(setup, &segments, window),
        slowdown: times.iter().map(|time| time.secs_f64()).sum::<f64>()
            / f64::from(count)
            / alone.mean_job_time().secs_f64(),
        wasted: wasted / work(&|_| true),
        wasted_of_filler: wasted / work(&|segment| segment.job >= count as usize),
    })
}

/// A group that is promised half of the cluster comes with `jobs` jobs, when another has filled all CPUs and memory with
/// tasks of an hour. Gives how long it is until the whole quota is in use.
pub fn arrival(setup: &Setup, jobs: u64) -> Result<Micros> {
    let (rng, cpus, at) = (&mut Rng::with_seed(setup.seed), setup.cpus().as_f64() as u64, secs(10));
    let size = format!("mem = '{}B'", setup.capacity.mem.0 / setup.capacity.cpus.as_f64() as u64);
    let groups = Groups::from([("late".into(), quota((cpus / 2) as f64))]);
    let mut all = vec![array("early", 2 * cpus, secs(3_600), &size, rng)?];
    for _ in 0..jobs {
        all.push(Job { arrival: at, ..array("late", (2 * cpus).div_ceil(jobs), secs(3_600), &size, rng)? });
    }
    let segments = simulate_groups(setup, &groups, &all, at * 2)?.segments;
    let before = mean_in(&segments, (at / 2, at), |segment| segment.need.cpus.as_f64());
    anyhow::ensure!(before.round() as u64 == cpus, "only {before} CPUs were in use when the group came");
    let promised = segments.iter().filter(|segment| segment.job > 0 && segment.class == Class::Regular);
    let mut starts: Vec<_> = promised.map(|segment| segment.from).collect();
    starts.sort_unstable();
    Ok(*starts.get((cpus / 2) as usize - 1).context("the group never had its quota")? - at)
}

/// One of several groups that compete for the cluster, each with more work than it can finish.
#[derive(Clone, Copy)]
pub struct Rival<'a> {
    pub weight: f64,
    /// Into how many jobs its work is cut.
    pub jobs: u64,
    /// Further job-file keys for the steps of those jobs.
    pub keys: &'a str,
}

/// The mean number of running tasks of each group, once the first tasks have ended. `task` is their run time.
pub fn rivalry(setup: &Setup, rivals: &[Rival], task: Micros) -> Result<Vec<f64>> {
    let (rng, window) = (&mut Rng::with_seed(setup.seed), (task * 2 + secs(2), task * 12 + secs(16)));
    let enough = (setup.cpus().as_f64() * window.1.secs_f64() / task.secs_f64()) as u64;
    let (mut groups, mut jobs, mut owners) = (Groups::new(), Vec::new(), Vec::new());
    for (number, rival) in rivals.iter().enumerate() {
        groups.insert(format!("g{number}"), Group { weight: rival.weight, ..Group::default() });
        for _ in 0..rival.jobs {
            jobs.push(array(&format!("g{number}"), enough.div_ceil(rival.jobs), task, rival.keys, rng)?);
            owners.push(number);
        }
    }
    let segments = simulate_groups(setup, &groups, &jobs, window.1)?.segments;
    let running = |number: usize| mean_in(&segments, window, |segment| f64::from(owners[segment.job] == number));
    Ok((0..rivals.len()).map(running).collect())
}

/// Borg's compaction: the fewest hosts like `setup`'s on which all but 0.2% of a set of long tasks are running, once
/// reservations have settled. They ask for the CPUs of all its hosts: 60% by regular tasks, and 40% by opportunistic ones.
/// As in packing from scratch, the widest of each class come first, and the second class once the first has been measured.
pub fn compaction(setup: &Setup) -> Result<u32> {
    fewest_hosts(setup, &long_tasks(setup, false)?.concat())
}

/// As [`compaction`], with services for the regular tasks. Gives the hosts for all the work in one cluster, and then those
/// for the services and for the batch work in a cluster each.
pub fn segregation(setup: &Setup) -> Result<[u32; 3]> {
    let [services, batch] = long_tasks(setup, true)?;
    let together = fewest_hosts(setup, &[&services[..], &batch].concat())?;
    Ok([together, fewest_hosts(setup, &services)?, fewest_hosts(setup, &batch)?])
}

/// The regular jobs, and the opportunistic ones.
fn long_tasks(setup: &Setup, has_services: bool) -> Result<[Vec<Job>; 2]> {
    let (rng, mut all) = (&mut Rng::with_seed(setup.seed), [Vec::new(), Vec::new()]);
    for (jobs, (class, part, from)) in all.iter_mut().zip([("regular", 0.6, secs(0)), ("opportunistic", 0.4, secs(30))])
    {
        let mut left = (setup.cpus().as_f64() * part) as u64;
        while left > 0 {
            let cpus = [1, 1, 2, 4][rng.usize(..4)].min(left);
            let (tasks, mem) = (rng.u64(1..=16).min(left / cpus), cpus * rng.u64(1_024..=4_096));
            let keys = format!("cpus = {cpus}\nmem = '{mem}M'\nclass = '{class}'");
            let mut job = array("default", tasks, secs(3_600), &keys, rng)?;
            overask(&mut job, rng);
            if has_services && class == "regular" {
                let service = Job::from_toml(&format!("[service.s]\nreplicas = {tasks}\n{keys}"), |_| Micros::ZERO)?;
                job = Job { true_uses: job.true_uses, ..service };
            }
            jobs.push(Job { arrival: from + secs(4 - cpus), ..job });
            left -= tasks * cpus;
        }
    }
    Ok(all)
}

fn fewest_hosts(setup: &Setup, jobs: &[Job]) -> Result<u32> {
    let (tasks, window) = (jobs.iter().map(|job| job.plan.task_count()).sum::<u32>(), (secs(40), secs(41)));
    let (mut too_few, mut enough) = (setup.hosts / 4, setup.hosts * 3 / 2);
    while enough - too_few > 1 {
        let hosts = too_few.midpoint(enough);
        let segments = simulate_groups(&Setup { hosts, ..*setup }, &Groups::new(), jobs, window.1)?.segments;
        if mean_in(&segments, window, |_| 1.0) >= f64::from(tasks) * 0.998 { enough = hosts } else { too_few = hosts }
    }
    anyhow::ensure!(enough < setup.hosts * 3 / 2, "no number of hosts carried the tasks");
    Ok(enough)
}
