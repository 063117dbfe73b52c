//! The same tasks in two forms: a job file for Apollo, and a plain list for its peers.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use apollo_job_manager::compile::jobfile;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::JobSpec;
use apollo_simulator::Job;
use fastrand::Rng;
use serde::Serialize;

pub const TRUE: &str = "/bin/true";

#[derive(Clone, Serialize)]
pub struct PlainTask {
    pub argv: Vec<String>,
    pub cpus: u32,
    /// The positions of the earlier tasks that this one waits for.
    pub after: Vec<usize>,
}

pub struct Workload {
    /// Holds `job.toml`, `tasks.json` and any inputs. Tasks of the peers run here.
    pub dir: PathBuf,
    pub tasks: Vec<PlainTask>,
    /// The same tasks as a simulated job, if they are long enough for a simulation to mean something.
    pub simulated: Option<Job>,
}

impl Workload {
    pub fn write(dir: &Path, job_file: &str, tasks: Vec<PlainTask>) -> Result<Self> {
        fs::create_dir_all(dir)?;
        fs::write(dir.join("job.toml"), job_file)?;
        fs::write(dir.join("tasks.json"), serde_json::to_vec(&tasks)?)?;
        Ok(Self { dir: dir.into(), tasks, simulated: None })
    }

    /// Independent tasks that do nothing.
    pub fn array(dir: &Path, count: usize) -> Result<Self> {
        let job = format!("axes.i.range = '1-{count}'\n[step.nothing]\neach = ['i']\nrun = ['{TRUE}']\n");
        Self::write(dir, &job, vec![nothing(None); count])
    }

    /// As [`Self::array`], with a sandbox for each task. The peers have no such thing.
    pub fn sandboxes(dir: &Path, count: usize) -> Result<Self> {
        let job =
            format!("axes.i.range = '1-{count}'\n[step.nothing]\neach = ['i']\nsandbox = true\nrun = ['{TRUE}']\n");
        Self::write(dir, &job, vec![nothing(None); count])
    }

    /// Tasks that do nothing, each after the last.
    pub fn chain(dir: &Path, count: usize) -> Result<Self> {
        let mut job = format!("[defaults]\nrun = ['{TRUE}']\n[step.s0]\n");
        for link in 1..count {
            write!(job, "[step.s{link}]\nafter = ['s{}']\n", link - 1)?;
        }
        Self::write(dir, &job, (0..count).map(|link| nothing(link.checked_sub(1))).collect())
    }

    /// An array of sleeps, with no hint of their length.
    pub fn naps(dir: &Path, count: usize, seconds: &str) -> Result<Self> {
        let job = format!("axes.i.range = '1-{count}'\n[step.nap]\neach = ['i']\nrun = ['sleep', '{seconds}']\n");
        let nap = PlainTask { argv: vec!["sleep".into(), seconds.into()], cpus: 1, after: Vec::new() };
        Self::write(dir, &job, vec![nap; count])
    }

    /// A chain of 20 sleeps, listed after 300 independent ones.
    pub fn hidden_chain(dir: &Path) -> Result<Self> {
        let sleeps = (0..320).map(|task| (Micros::from_millis(250), 1, (task > 300).then(|| task - 1)));
        Self::sleeps(dir, sleeps.collect())
    }

    /// 160 sleeps of one CPU and 40 of four, shuffled.
    pub fn mixed_widths(dir: &Path) -> Result<Self> {
        let mut rng = Rng::with_seed(1);
        let mut sleeps: Vec<_> = (0..200)
            .map(|task| (Micros::from_millis(rng.u64(100..=400)), if task < 160 { 1 } else { 4 }, None))
            .collect();
        rng.shuffle(&mut sleeps);
        Self::sleeps(dir, sleeps)
    }

    /// Each sleep has its length, its CPUs and the task that it waits for. No scheduler is told the lengths.
    fn sleeps(dir: &Path, sleeps: Vec<(Micros, u32, Option<usize>)>) -> Result<Self> {
        let (mut job, mut tasks) = (String::new(), Vec::new());
        for (number, &(length, cpus, after)) in sleeps.iter().enumerate() {
            let argv = vec!["sleep".into(), length.secs_f64().to_string()];
            let names: Vec<_> = after.iter().map(|earlier| format!("s{earlier}")).collect();
            writeln!(job, "step.s{number} = {{ run = {argv:?}, cpus = {cpus}, after = {names:?} }}")?;
            tasks.push(PlainTask { argv, cpus, after: after.into_iter().collect() });
        }
        let (workload, mut lengths) = (Self::write(dir, &job, tasks)?, sleeps.iter().map(|sleep| sleep.0));
        let spec = JobSpec::clone(jobfile::load(&dir.join("job.toml"))?.plan.spec());
        Ok(Self { simulated: Some(Job::new(spec, |_| lengths.next().unwrap_or_default())?), ..workload })
    }
}

fn nothing(after: Option<usize>) -> PlainTask {
    PlainTask { argv: vec![TRUE.into()], cpus: 1, after: after.into_iter().collect() }
}
