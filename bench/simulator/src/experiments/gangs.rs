//! Gangs among small tasks, under Apollo and under a central scheduler with EASY backfill.

mod easy;

use anyhow::{Result, ensure};
use apollo_shared::model::sharing::Groups;
use apollo_shared::model::time::Micros;
use fastrand::Rng;

use super::sharing::{array, mean_in};
use crate::workloads::mixes::log_uniform;
use crate::{Job, Setup, fit_load, simulate_groups};

const MOST_HOSTS: u32 = 32;

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// The jobs' work over all the CPU time from the first arrival to the last end.
    pub cpu_use: f64,
    /// In seconds from a job's arrival to a task's start: over all tasks, over gangs, and the longest of a gang.
    pub mean_wait: f64,
    pub mean_gang_wait: f64,
    pub longest_gang_wait: f64,
}

/// Half the jobs are one gang, of 2 to 32 hosts of which it takes all or half. The others are arrays of tasks of one CPU.
/// A task is within 50% of its estimate. Without a `load`, all arrive at once.
pub fn jobs(setup: &Setup, count: u32, load: Option<f64>) -> Result<Vec<Job>> {
    let (rng, mut arrival, cpus) = (&mut Rng::with_seed(setup.seed), Micros::ZERO, setup.capacity.cpus.0 / 1_000);
    let mut jobs = Vec::new();
    for _ in 0..count {
        let job = if rng.bool() {
            let hosts = log_uniform(rng, 2.0, f64::from(MOST_HOSTS.min(setup.hosts) + 1)) as u32;
            let keys = format!("hosts = {hosts}\ncpus = {}", if rng.u8(..3) == 0 { cpus.div_ceil(2) } else { cpus });
            array("default", 1, Micros::from_secs_f64(log_uniform(rng, 10.0, 100.0)), &keys, rng)?
        } else {
            let (tasks, secs) = (log_uniform(rng, 1.0, 200.0) as u64, log_uniform(rng, 5.0, 50.0));
            array("default", tasks, Micros::from_secs_f64(secs), "", rng)?
        };
        jobs.push(Job { arrival, ..job });
        arrival += Micros::from_secs_f64(-(1.0 - rng.f64()).ln() * if load.is_some() { 1.0 } else { 1e-3 });
    }
    load.map_or(Ok(()), |load| fit_load(&mut jobs, load, setup.cpus())).map(|()| jobs)
}

/// `starts` has each task's job and start.
fn figures(setup: &Setup, jobs: &[Job], starts: &[(usize, Micros)], end: Micros) -> Figures {
    let waits = |of_gangs: bool| {
        let chosen = starts.iter().filter(move |(job, _)| !of_gangs || jobs[*job].plan.spec().steps[0].is_gang());
        chosen.map(|&(job, start)| (start - jobs[job].arrival).secs_f64())
    };
    Figures {
        cpu_use: jobs.iter().map(Job::work).sum::<f64>() / (setup.cpus().as_f64() * end.secs_f64()),
        mean_wait: waits(false).sum::<f64>() / waits(false).count() as f64,
        mean_gang_wait: waits(true).sum::<f64>() / waits(true).count() as f64,
        longest_gang_wait: waits(true).fold(0.0, f64::max),
    }
}

/// The figures of Apollo, and then those of EASY.
pub fn compare(setup: &Setup, jobs: &[Job]) -> Result<[Figures; 2]> {
    let outcome = simulate_groups(setup, &Groups::new(), jobs, Micros::MAX)?;
    let is_gang = |job: usize| jobs[job].plan.spec().steps[0].is_gang();
    let whole = || outcome.segments.iter().filter(|segment| !segment.is_wasted);
    let mut starts = Vec::from_iter(whole().filter(|it| !is_gang(it.job)).map(|it| (it.job, it.from)));
    // A gang's leader is the last of its processes to start.
    let last_start = |job| whole().filter(|it| it.job == job).map(|it| it.from).max().unwrap_or_default();
    starts.extend((0..jobs.len()).filter(|&job| is_gang(job)).map(|job| (job, last_start(job))));
    let held = mean_in(&outcome.segments, (Micros::ZERO, outcome.makespan), |segment| segment.need.cpus.as_f64());
    ensure!(held <= setup.cpus().as_f64(), "the hosts ran more than they have");
    let (easy_starts, easy_end) = easy::schedule(setup, jobs);
    Ok([figures(setup, jobs, &starts, outcome.makespan), figures(setup, jobs, &easy_starts, easy_end)])
}
