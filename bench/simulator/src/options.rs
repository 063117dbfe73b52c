//! The flags of `apollo simulate`, and the cluster and the jobs that they stand for.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use apollo_job_manager::compile::jobfile;
use apollo_shared::model::ids::FileId;
use apollo_shared::model::named::{Named, Units};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::JobSpec;
use apollo_shared::tuning::{Locality, Tuning};
use clap::{Parser, ValueEnum, value_parser};
use fastrand::Rng;

use crate::setup::check_fit;
use crate::workloads::mixes::{self, Mix};
use crate::workloads::wfformat::Workflow;
use crate::workloads::{trace, workflow};
use crate::{Job, MOST_HOSTS, Policy, Setup, fit_load};

const LARGEST_WORKFLOW: u64 = 1 << 30;
const LONGEST: Micros = Micros::from_secs(100 * 365 * 86_400);

#[derive(Parser, Clone)]
pub struct Options {
    /// A job file (.toml), a WfFormat workflow (.json) or a trace (.tr, .tr.xz)
    #[arg(required_unless_present = "mix")]
    file: Option<PathBuf>,
    /// A made-up stream of jobs, in place of a file
    #[arg(long, conflicts_with = "file")]
    mix: Option<Mix>,
    /// How many jobs of the mix, or only the first of a trace [default: 500 of a mix]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=200_000))]
    jobs: Option<u32>,
    /// Who places the tasks
    #[arg(long, default_value = "apollo")]
    policy: Policy,
    /// The same seed gives the same events
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Switch off parts of Apollo's scheduling, to see what they are worth
    #[arg(long, value_name = "PART,...", value_delimiter = ',')]
    without: Vec<Part>,
    /// Write a line for each event here
    #[arg(long, value_name = "FILE")]
    pub events: Option<PathBuf>,

    /// How many hosts
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=i64::from(MOST_HOSTS)), help_heading = "The cluster")]
    hosts: u32,
    /// CPUs of each host
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=1_024), help_heading = "The cluster")]
    cpus: u32,
    /// Memory of each host [default: 4G for each CPU]
    #[arg(long, value_name = "SIZE", help_heading = "The cluster")]
    mem: Option<Bytes>,
    /// GPUs of each host
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=256), help_heading = "The cluster")]
    gpus: u32,
    /// Bytes a second into and out of each host, such as 125M [default: a gigabit]
    #[arg(long, value_name = "SIZE", value_parser = bandwidth, help_heading = "The cluster")]
    bandwidth: Option<Bytes>,
    /// How long a message takes, one way
    #[arg(long, value_name = "TIME", default_value = "0.2ms", value_parser = brief, help_heading = "The cluster")]
    delay: Micros,
    /// Hosts in each rack [default: all in one]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = "The cluster")]
    rack_size: Option<u32>,
    /// Bytes a second into and out of each rack [default: a quarter of its hosts']
    #[arg(long, value_name = "SIZE", requires = "rack_size", value_parser = bandwidth, help_heading = "The cluster")]
    rack_bandwidth: Option<Bytes>,
    /// The share of the hosts that are slow, such as 0.1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = between(0.0, 1.0), help_heading = "The cluster")]
    slow_hosts: f64,
    /// How many times as long a slow host takes
    #[arg(long, value_name = "X", default_value_t = 5.0, requires = "slow_hosts", value_parser = between(0.01, 100.0), help_heading = "The cluster")]
    slowdown: f64,
    /// What starting a process adds to each task
    #[arg(long, value_name = "TIME", default_value = "1ms", value_parser = brief, help_heading = "The cluster")]
    start_cost: Micros,

    /// Stretch arrivals until work ÷ (CPUs × their span) is this [default: 0.8 for a mix]
    #[arg(long, value_name = "X", value_parser = between(0.001, 1_000.0), help_heading = "The work")]
    load: Option<f64>,
    /// Multiply all run times, estimates and arrivals
    #[arg(long, value_name = "X", value_parser = between(1e-9, 1e6), help_heading = "The work")]
    time_scale: Option<f64>,
    /// Make each step's estimate too high or too low by this factor
    #[arg(long, value_name = "X", value_parser = between(1.0, 1_000.0), help_heading = "The work")]
    estimate_error: Option<f64>,
    /// Move each task's run time by up to this share, at random
    #[arg(long, value_name = "SHARE", value_parser = between(0.0, 1.0), help_heading = "The work")]
    vary: Option<f64>,
    /// For a job file: the size of each file that a task writes [default: 0B]
    #[arg(long, value_name = "SIZE", help_heading = "The work")]
    output_size: Option<Bytes>,
    /// For a workflow: its initial inputs are on one host, and not on all
    #[arg(long, help_heading = "The work")]
    send_inputs: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Bounce,
    Requeue,
    Recall,
    Duplicate,
    /// Hosts say only what is free now
    Matrix,
    /// Ready tasks pick hosts one at a time
    Regret,
    /// Transfer time does not count
    Locality,
    /// Tasks always stay with their data
    Moving,
}

fn between(low: f64, high: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse::<f64>().ok().filter(|number| (low..=high).contains(number));
        number.ok_or(format!("give a number from {low} to {high}"))
    }
}

fn bandwidth(text: &str) -> Result<Bytes, String> {
    Some(text.parse()?).filter(|&bytes| bytes >= Bytes(1_024)).ok_or("give at least 1K".into())
}

fn brief(text: &str) -> Result<Micros, String> {
    Some(text.parse()?).filter(|&time| time <= Micros::from_millis(100)).ok_or("give at most 100ms".into())
}

impl Options {
    pub fn setup(&self) -> Setup {
        let (usual, has) = (Setup::new(self.hosts, self.cpus), |part| !self.without.contains(&part));
        let bandwidth = self.bandwidth.unwrap_or(usual.bandwidth);
        let uplink = |size: u32| self.rack_bandwidth.unwrap_or(Bytes(bandwidth.0.saturating_mul(size.into()) / 4));
        let tuning = Tuning {
            bounce: has(Part::Bounce),
            requeue: has(Part::Requeue),
            recall: has(Part::Recall),
            duplicate: has(Part::Duplicate),
            matrix: has(Part::Matrix),
            regret: has(Part::Regret),
            locality: match (has(Part::Locality), has(Part::Moving)) {
                (true, true) => Locality::Weighed,
                (true, false) => Locality::Always,
                (false, _) => Locality::Ignored,
            },
            ..usual.tuning
        };
        Setup {
            hosts: self.hosts,
            forecasts: false,
            capacity: Resources {
                mem: self.mem.unwrap_or(usual.capacity.mem),
                named: Named::of([Units::whole(self.gpus)]),
                ..usual.capacity
            },
            bandwidth,
            delay: self.delay,
            racks: self.rack_size.map(|size| (size, uplink(size))),
            slow_hosts: (self.slow_hosts, self.slowdown),
            start_cost: self.start_cost,
            policy: self.policy,
            tuning,
            seed: self.seed,
        }
    }

    /// Reads or makes up the jobs. Every error is a usage error. `warn` is told what had to be assumed.
    pub fn jobs(&self, warn: &mut dyn FnMut(String)) -> Result<Vec<Job>> {
        let (setup, mut rng) = (self.setup(), Rng::with_seed(!self.seed));
        ensure!(self.without.is_empty() || self.policy == Policy::Apollo, "--without is for --policy apollo");
        ensure!(
            ![Part::Locality, Part::Moving].iter().all(|part| self.without.contains(part)),
            "--without takes `locality` or `moving`, not both"
        );
        let (file, events) =
            (self.file.as_deref().unwrap_or(Path::new("")), self.events.as_deref().unwrap_or(Path::new("")));
        ensure!(
            events.canonicalize().ok().is_none_or(|events| file.canonicalize().ok() != Some(events)),
            "--events would overwrite the input"
        );
        let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
        ensure!(self.output_size.is_none() || extension == "toml", "--output-size is for job files");
        ensure!(!self.send_inputs || extension == "json", "--send-inputs is for WfFormat workflows");
        let cpus = setup.capacity.cpus;
        let mut jobs = match &self.file {
            Some(file) => self.read(file, cpus, warn)?,
            None => mixes::jobs(self.mix.context("give a file, or --mix")?, self.jobs.unwrap_or(500), cpus, self.seed)?,
        };
        jobs.truncate(self.jobs.map_or(usize::MAX, |count| count as usize));
        check_fit(&setup, &jobs)?;
        for job in &mut jobs {
            if let Some(share) = self.vary {
                job.runtimes.iter_mut().for_each(|runtime| *runtime = mixes::within(share, *runtime, &mut rng));
            }
            self.time_scale.map(|factor| job.scale_time(factor)).transpose()?;
            self.estimate_error.map(|factor| job.spoil_estimates(factor, &mut rng)).transpose()?;
        }
        if let Some(load) = self.load.or((self.mix.is_some() && jobs.len() > 1).then_some(0.8)) {
            fit_load(&mut jobs, load, setup.cpus())?;
        }
        let is_brief = |job: &Job| job.arrival <= LONGEST && job.work() / setup.cpus().as_f64() <= LONGEST.secs_f64();
        ensure!(jobs.iter().all(is_brief), "this would take more than a century; use --time-scale");
        Ok(jobs)
    }

    fn read(&self, path: &Path, cpus: MilliCpus, warn: &mut dyn FnMut(String)) -> Result<Vec<Job>> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "toml" {
            return Ok(vec![self.read_job_file(path, warn)?]);
        }
        let read = || -> Result<_> {
            let file = File::open(path)?;
            if extension == "tr" || extension == "xz" {
                return trace::read(file);
            }
            ensure!(extension == "json", "its name must end in .toml, .json, .tr or .tr.xz");
            let text = std::io::read_to_string(file.take(LARGEST_WORKFLOW + 1))?;
            ensure!(text.len() as u64 <= LARGEST_WORKFLOW, "it is over the limit of 1 GiB");
            Ok(vec![workflow::job(&Workflow::parse(text.trim_start_matches('\u{feff}'))?, cpus, self.send_inputs)?])
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// The job's estimates become its true run times. Its labels, named resources and group are ignored.
    fn read_job_file(&self, path: &Path, warn: &mut dyn FnMut(String)) -> Result<Job> {
        let plan = jobfile::load(path)?.plan;
        ensure!(
            !plan.can_grow(),
            "the job finds the values of an axis only as it runs; to simulate it, give that axis a `range`"
        );
        let (sizes, mut spec) = (jobfile::input_sizes(plan.spec()), JobSpec::clone(plan.spec()));
        spec.steps.iter_mut().for_each(|step| (step.on, step.resources) = Default::default());
        spec.group = None;
        let mut bare = spec.steps.iter().filter(|step| step.estimate.is_none() && step.service.is_none());
        if let Some(step) = bare.next() {
            let others = match bare.count() {
                0 => String::new(),
                more => format!(", like {more} more"),
            };
            let name = &step.name;
            warn(format!("step `{name}` has no `estimate`{others}, so each of its tasks is taken to run for 1s"));
        }
        let job = Job::new(spec, |step| step.estimate.unwrap_or(Micros::from_secs(1)))?;
        let sizes = (0..).map(FileId::submitted).zip(sizes).collect();
        Ok(Job { sizes, other_size: self.output_size.unwrap_or_default(), ..job })
    }
}
