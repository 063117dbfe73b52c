//! Draws a cluster, its jobs and its faults from a seed.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use apollo_job_manager::compile::dataflow;
use apollo_process_node::node::StopMode;
use apollo_shared::model::ids::FileId;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::{Class, Group, Groups};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::spec::{Input, JobSpec, Part, Pattern, Source};
use apollo_shared::tuning::Tuning;
use fastrand::Rng;

use crate::Job;
use crate::workloads::mixes::log_uniform;

/// What a manager says when [`Fault::Panic`] strikes it.
pub(super) const PANIC: &str = "a simulated bug";

/// The chances that the network loses a message, repeats it, or delays it by seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Weather {
    pub loss: f64,
    pub repeats: f64,
    pub lateness: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Crash {
    /// Only the daemon dies. Its reaper keeps the tasks for a while.
    Daemon,
    /// The daemon dies with its reaper and its tasks.
    Kill,
    /// Files that were not synced may be gone.
    PowerCut,
    /// The disk is lost, and the machine comes back as a new host of the same name.
    Wipe,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// A job is held, or with `false` released.
    Hold(usize, bool),
    /// A job gets another priority, and so a new manager.
    Update(usize),
    Crash(usize, Crash),
    /// The daemon is asked to stop in good order.
    Stop(usize, StopMode),
    Restart(usize),
    /// The daemon stands still. Its tasks and its reaper do not.
    Pause(usize),
    Resume(usize),
    /// Cuts the network in two. `side` has a bit for each host, and then one for the ledger.
    Split {
        side: u32,
        is_one_way: bool,
    },
    Cut(usize, usize),
    Mend,
    Weather(Weather),
    Outage,
    Election,
    Drain(usize, bool),
    /// While its disk is full, the host takes no copies of files.
    FullDisk(usize, bool),
    /// The manager of this job panics.
    Panic(usize),
    Cancel(usize),
    Retry(usize),
    /// This job of services is changed, or is looked at and then cancelled.
    Apply(usize),
    Retire(usize),
    Drop {
        job: usize,
        first: u32,
        count: u32,
    },
}

pub(super) struct Scripted {
    pub job: Job,
    /// The steps whose outputs differ from run to run, a bit each.
    pub random: u32,
    /// A task whose command always fails.
    pub doomed: Option<u32>,
    /// The numbers of the earlier jobs that it runs after, each with whether that need only end and not succeed.
    pub after: Vec<(usize, bool)>,
}

pub(super) struct Script {
    pub hosts: usize,
    pub capacity: Resources,
    pub jobs: Vec<Scripted>,
    pub faults: Vec<(Micros, Fault)>,
    pub healed: Micros,
    pub groups: Groups,
    pub tuning: Tuning,
    /// A node's invariants are checked in one of this many rounds of inputs.
    pub feeds_per_check: u64,
    /// Only the machines with even numbers see the submit directory.
    pub is_directory_hidden: bool,
    /// A Python client runs beside the jobs.
    pub has_executor: bool,
    /// The machines that are temporary hosts, each with how long it lives and how long it may be idle.
    pub stays: BTreeMap<usize, (Micros, Option<Micros>)>,
}

/// The shapes of jobs. `ONCE` stands for `true` or `false`.
const JOBS: [&str; 7] = [
    "step.array = { each = ['i', 'j'], once = ONCE }",
    "step = { a = {}, b.after = ['a'], c = { after = ['b'], each = ['i'] }, d = { after = ['c'], once = ONCE }, e.after = ['d'] }",
    "step.few = { each = ['i', 'j'], max_parallel = 2 }\nstep.next = { each = ['i'], after = ['few'] }",
    "step.map = { each = ['i'], out.p = 'p/{i}/{j}' }
     step.reduce = { each = ['j'], in.p = 'p/{i}/{j}', out.s = 's/{j}', once = ONCE }
     step.all = { in.s = 's/{j}', out.all = 'all' }",
    "step.a = { each = ['i'], out.a = 'a/{i}', once = ONCE }
     step.b = { each = ['i'], in.a = 'a/{i}', out.b = 'b/{i}', out.log = 'log/{i}' }
     step.c = { each = ['i'], in.b = 'b/{i}', out.c = 'c/{i}', keep = true }
     step.d = { each = ['i', 'j'], in.c = 'c/{i}', in.a = 'a/{i}', out.d = 'd/{i}/{j}' }",
    "step.seed.out.seed = 'seed'
     step.use = { each = ['i', 'j'], in.seed = 'seed', out.u = 'u/{i}/{j}' }
     step.note = { each = ['i'], after = ['use'] }",
    "step.make = { each = ['i'], out.m = 'm/{i}' }\nstep.some = { in.m = 'm/{i}', out.all = 'all', partial = true }",
];

/// Jobs that grow. A step with a random output gives other values whenever it is run again.
const GROWING_JOBS: [&str; 4] = [
    "axes.c.glob = 'split/{i}/{c}'
     step.split = { each = ['i'], out.parts = 'split/{i}/' }
     step.count = { each = ['c'], in.part = 'split/{i}/{c}', out.n = 'n/{i}/{c}' }
     step.total = { each = ['i'], in.n = 'n/{i}/{c}', out.sum = 'sum/{i}', once = ONCE }",
    "axes.c.glob = 'a/{c}'
     axes.d.glob = 'b/{c}/{d}'
     step.a.out.a = 'a/'
     step.b = { each = ['c'], in.a = 'a/{c}', out.b = 'b/{c}/' }
     step.c = { each = ['d', 'j'], in.b = 'b/{c}/{d}', out.o = 'c/{c}/{d}/{j}' }
     step.d = { each = ['j'], in.all = 'c/{c}/{d}/{j}', out.o = 'd/{j}', partial = ONCE }",
    "axes.c.lines = 'list'
     step.make.out = { list = 'list', seed = 'seed' }
     step.use = { each = ['c', 'i'], in.seed = 'seed', out.u = 'u/{c}/{i}' }
     step.note = { each = ['c'], after = ['use'], once = ONCE }
     step.end.after = ['note']",
    "axes.c.glob = 'x/{i}/{c}'
     axes.r.lines = 'regions'
     step.x = { each = ['i'], out.x = 'x/{i}/' }
     step.r.out = { list = 'regions', index = 'index' }
     step.both = { each = ['c', 'r'], in.x = 'x/{i}/{c}', in.index = 'index', out.y = 'y/{i}/{c}/{r}' }
     step.by_region = { each = ['r'], in.y = 'y/{i}/{c}/{r}', out.z = 'z/{r}' }
     step.all = { in.z = 'z/', out.all = 'all' }",
];

fn secs(rng: &mut Rng, low: f64, high: f64) -> Micros {
    Micros::from_secs_f64(log_uniform(rng, low, high))
}

fn stop_mode(rng: &mut Rng) -> StopMode {
    let limit = Duration::from(secs(rng, 0.05, 5.0));
    [StopMode::AtOnce, StopMode::Within(limit), StopMode::Thorough, StopMode::Thorough][rng.usize(..4)]
}

/// Has the job's first step read a file that comes with the job.
pub(super) fn add_submitted_file(spec: &mut JobSpec) {
    let pattern = Pattern { parts: vec![Part::Text("given".into())], directory: false };
    let source = Source::Listed { ends: vec![1], files: vec![FileId::submitted(0)] };
    spec.files.push("given".into());
    spec.steps[0].inputs.push(Input { name: "given".into(), pattern, source, is_optional: false });
}

/// `most` is the most values of the axes `i` and `j`.
fn job(rng: &mut Rng, shapes: &[&str], most: [u32; 2]) -> Result<Scripted> {
    let steps = shapes[rng.usize(..shapes.len())].replace("ONCE", if rng.u8(..3) == 0 { "true" } else { "false" });
    let text =
        format!("axes.i.range = '1-{}'\naxes.j.range = '1-{}'\n{steps}", rng.u32(1..=most[0]), rng.u32(1..=most[1]));
    let mut spec = JobSpec::clone(Job::from_toml(&text, |_| Micros::ZERO)?.plan.spec());
    if spec.steps[0].is_sandboxed() && rng.bool() {
        add_submitted_file(&mut spec);
    }
    let usual = secs(rng, 0.3, 20.0);
    let job = Job::new(spec, |_| usual.times(0.01 + 2.0 * rng.f64()))?;
    let doomed = (rng.u8(..6) == 0).then(|| rng.u32(..job.plan.task_count()));
    Ok(Scripted { job: Job { arrival: secs(rng, 1.0, 8.0), ..job }, random: rng.u32(..), doomed, after: Vec::new() })
}

impl Script {
    /// Some of the seeds add each further kind of trouble to what [`Self::draw`] gives.
    pub fn of_seed(seed: u64, rng: &mut Rng) -> Result<Self> {
        let hosts = rng.usize(2..=6);
        let mut script = Self::draw(rng, hosts)?;
        if seed % 31 >= 19 {
            script.grow(rng)?;
        }
        if seed % 3 == 2 {
            script.share(rng)?;
        }
        if matches!(seed % 10, 2 | 5 | 9) {
            script.repeat(rng)?;
        }
        if seed % 7 == 3 {
            script.hide_directory()?;
        }
        if matches!(seed % 11, 1 | 4) {
            script.fill_disks_and_panic(rng);
        }
        if seed % 13 < 4 {
            script.chain(rng);
        }
        if seed % 17 < 4 {
            script.stop_hosts(rng);
        }
        if seed % 19 < 7 {
            script.keep_tasks(rng);
        }
        if seed % 23 < 7 {
            script.keep_checkpoints()?;
        }
        if seed % 29 < 7 {
            script.make_hosts_temporary(rng);
        }
        if seed % 47 >= 32 {
            script.make_gangs(rng)?;
        }
        if seed % 41 >= 32 {
            script.add_services(rng)?;
        }
        if seed % 43 >= 36 {
            script.steer_jobs(rng);
        }
        script.has_executor = seed % 37 >= 27;
        // So few examples that even these small jobs have summaries.
        script.tuning.examples = if seed % 5 < 3 { 1 } else { script.tuning.examples };
        // Blocks so small that the hosts are a large cluster, and most have only a part of it in view.
        if seed % 4 == 3 {
            script.tuning = script.tuning.with_blocks_of(1 + (seed / 4) as u32 % (script.hosts as u32 - 1));
        }
        Ok(script)
    }

    /// A larger cluster, on which many managers compete with gangs.
    pub fn crowded(seed: u64, rng: &mut Rng) -> Result<Self> {
        let mut script = Self::draw(rng, 36)?;
        script.crowd(rng)?;
        // Each check goes through all the managers of a host.
        script.feeds_per_check = 32;
        if seed % 2 == 1 {
            script.keep_tasks(rng);
        }
        Ok(script)
    }

    fn draw(rng: &mut Rng, hosts: usize) -> Result<Self> {
        let cpus = MilliCpus::whole(rng.u32(1..=3));
        let jobs = (0..rng.u32(1..=3)).map(|_| job(rng, &JOBS, [8, 5])).collect::<Result<Vec<_>>>()?;
        // Trouble comes while there is work to be upset.
        let takes = |job: &Job| job.critical_path().secs_f64() + job.work() / (hosts as f64 * cpus.as_f64());
        let busy = jobs.iter().map(|scripted| takes(&scripted.job)).fold(8.0, f64::max);
        let (mut faults, mut may_wipe) = (Vec::new(), true);
        for _ in 0..rng.u32(1..=10) {
            let at = Micros::from_secs_f64(1.0 + busy.min(60.0) * rng.f64());
            let lasts = if rng.bool() { secs(rng, 0.2, 8.0) } else { secs(rng, 8.0, 40.0) };
            let host = rng.usize(..hosts);
            let mut spell = |begin, end| faults.extend([(at, begin), (at + lasts, end)]);
            match rng.u8(..16) {
                0 => spell(Fault::Stop(host, stop_mode(rng)), Fault::Restart(host)),
                1 | 2 => spell(Fault::Crash(host, Crash::Kill), Fault::Restart(host)),
                // There is one wipe at most, since two could take both copies of an input.
                3 if std::mem::take(&mut may_wipe) => spell(Fault::Crash(host, Crash::Wipe), Fault::Restart(host)),
                3 | 4 => spell(Fault::Crash(host, Crash::PowerCut), Fault::Restart(host)),
                5 if rng.bool() => {
                    (0..hosts).for_each(|host| spell(Fault::Crash(host, Crash::PowerCut), Fault::Restart(host)));
                    spell(Fault::Outage, Fault::Election);
                }
                5 => spell(Fault::Drain(host, true), Fault::Drain(host, false)),
                6 | 7 => spell(Fault::Pause(host), Fault::Resume(host)),
                8..=10 => spell(Fault::Split { side: rng.u32(..), is_one_way: rng.u8(..3) == 0 }, Fault::Mend),
                11 => spell(Fault::Cut(host, rng.usize(..=hosts)), Fault::Mend),
                12 | 13 => {
                    let weather =
                        Weather { loss: rng.f64() * 0.5, repeats: rng.f64() * 0.3, lateness: rng.f64() * 0.3 };
                    spell(Fault::Weather(weather), Fault::Weather(Weather::default()));
                }
                14 => spell(Fault::Outage, Fault::Election),
                _ => {
                    let job = rng.usize(..jobs.len());
                    spell(Fault::Cancel(job), Fault::Retry(job));
                }
            }
        }
        let healed = faults.iter().map(|&(at, _)| at).max().unwrap_or_default();
        Ok(Self {
            hosts,
            capacity: Resources::new(cpus, Bytes::mib(1_024)),
            jobs,
            faults,
            healed,
            groups: Groups::new(),
            tuning: Tuning::default(),
            feeds_per_check: 1,
            is_directory_hidden: false,
            has_executor: false,
            stays: BTreeMap::new(),
        })
    }

    /// Makes most jobs grow, with outputs that mostly differ from run to run.
    fn grow(&mut self, rng: &mut Rng) -> Result<()> {
        for (number, scripted) in self.jobs.iter_mut().enumerate() {
            if number == 0 || rng.bool() {
                let growing = job(rng, &GROWING_JOBS, [3, 2])?;
                *scripted = Scripted { random: growing.random | rng.u32(..), ..growing };
            }
        }
        Ok(())
    }

    /// Submits the first job again with `--resume`, before or after it has ended, and may cancel a few tasks of some job.
    fn repeat(&mut self, rng: &mut Rng) -> Result<()> {
        let Scripted { job: first, random, doomed, .. } = &self.jobs[0];
        let (spec, mut runtimes) =
            (JobSpec { resumes: true, ..JobSpec::clone(first.plan.spec()) }, first.runtimes.iter());
        let job = Job::new(spec, |_| runtimes.next().copied().unwrap_or_default())?;
        let arrival = first.arrival + self.healed.times(rng.f64());
        self.jobs.push(Scripted { job: Job { arrival, ..job }, random: *random, doomed: *doomed, after: Vec::new() });
        if rng.bool() {
            let (job, at) = (rng.usize(..self.jobs.len()), self.healed.times(rng.f64()));
            let plan = &self.jobs[job].job.plan;
            let first = rng.u32(..if plan.can_grow() { plan.task_count() + 4 } else { plan.id_limit() });
            self.faults.push((at, Fault::Drop { job, first, count: rng.u32(1..4) }));
        }
        Ok(())
    }

    /// Makes most jobs wait for some of the earlier ones.
    fn chain(&mut self, rng: &mut Rng) {
        for (number, scripted) in self.jobs.iter_mut().enumerate() {
            for earlier in 0..number {
                if rng.u8(..4) > 0 {
                    scripted.after.push((earlier, rng.bool()));
                }
            }
        }
    }

    fn steer_jobs(&mut self, rng: &mut Rng) {
        for _ in 0..rng.u32(1..=3) {
            let (job, at) = (rng.usize(..self.jobs.len()), self.healed.times(rng.f64()));
            self.faults.extend([
                (at, Fault::Hold(job, true)),
                (at + (self.healed - at).times(rng.f64()), Fault::Hold(job, false)),
            ]);
            self.faults.push((self.healed.times(rng.f64()), Fault::Update(job)));
        }
    }

    /// Stops the hosts one after another, late enough for some to hold the last reachable copy of a result.
    fn stop_hosts(&mut self, rng: &mut Rng) {
        let (mut at, mut stops) = (self.healed.times(0.5 + rng.f64()), Vec::new());
        for host in 0..rng.usize(2..=self.hosts) {
            at += secs(rng, 0.01, 5.0);
            stops.push((at, host, stop_mode(rng)));
        }
        let restart = at + secs(rng, 1.0, 20.0);
        for (at, host, mode) in stops {
            self.faults.extend([(at, Fault::Stop(host, mode)), (restart, Fault::Restart(host))]);
        }
        self.healed = self.healed.max(restart);
    }

    /// Restarts and kills daemons under their tasks. In half the scripts, managers wait for a task of a few seconds as they
    /// would for one of minutes.
    fn keep_tasks(&mut self, rng: &mut Rng) {
        if rng.bool() {
            self.tuning.patience_percent = 1_000;
        }
        for _ in 0..rng.u32(1..=4) {
            let (at, is_all) = (Micros::from_secs(1) + self.healed.times(0.6 * rng.f64()), rng.u8(..4) == 0);
            let (first, lasts) = (rng.usize(..self.hosts), secs(rng, 0.1, 40.0));
            for host in if is_all { 0..self.hosts } else { first..first + 1 } {
                let fault =
                    if rng.bool() { Fault::Crash(host, Crash::Daemon) } else { Fault::Stop(host, StopMode::Restart) };
                self.faults.extend([(at, fault), (at + lasts, Fault::Restart(host))]);
            }
        }
        self.healed = self.faults.iter().map(|&(at, _)| at).fold(self.healed, Micros::max);
    }

    fn make_hosts_temporary(&mut self, rng: &mut Rng) {
        for host in rng.usize(1..=2)..self.hosts {
            self.stays.insert(host, (secs(rng, 5.0, 60.0), rng.bool().then(|| secs(rng, 1.0, 20.0))));
        }
    }

    fn keep_checkpoints(&mut self) -> Result<()> {
        for Scripted { job, .. } in &mut self.jobs {
            let mut spec = JobSpec::clone(job.plan.spec());
            spec.steps.iter_mut().for_each(|step| step.checkpoint = step.builtin.is_none());
            job.plan = Job::new(spec, |_| Micros::ZERO)?.plan;
        }
        Ok(())
    }

    pub fn sees_directory(&self, machine: usize) -> bool {
        !self.is_directory_hidden || machine.is_multiple_of(2)
    }

    /// Keeps the submit directory from some hosts, and adds the steps that deliver files to it.
    fn hide_directory(&mut self) -> Result<()> {
        self.is_directory_hidden = true;
        // A wiped host comes back as a new one, and a job would wait for ever if only the old one was known to see its
        // directory.
        for (_, fault) in &mut self.faults {
            if let Fault::Crash(_, how @ Crash::Wipe) = fault {
                *how = Crash::PowerCut;
            }
        }
        for Scripted { job, .. } in &mut self.jobs {
            let (mut spec, mut runtimes) = (JobSpec::clone(job.plan.spec()), job.runtimes.iter().copied());
            dataflow::connect(&job.plan, &mut spec, &Default::default()).map_err(anyhow::Error::msg)?;
            let connected = Job::new(spec, |_| runtimes.next().unwrap_or(Micros::from_millis(50)))?;
            *job = Job { arrival: job.arrival, ..connected };
        }
        Ok(())
    }

    /// Fills most hosts' disks for a while, and has one job's manager panic.
    fn fill_disks_and_panic(&mut self, rng: &mut Rng) {
        for host in 1..self.hosts {
            let until = self.healed.times(rng.f64());
            let from = until - Micros::from_secs(15);
            self.faults.extend([(from, Fault::FullDisk(host, true)), (until, Fault::FullDisk(host, false))]);
        }
        let job = rng.usize(..self.jobs.len());
        let at = (self.jobs[job].job.arrival + secs(rng, 0.1, 10.0)).min(self.healed);
        self.faults.push((at, Fault::Panic(job)));
        if rng.bool() {
            self.faults.push((at + (self.healed - at).times(rng.f64()), Fault::Retry(job)));
        }
    }

    /// Gives the jobs groups, classes and sizes at which they have to preempt each other.
    fn share(&mut self, rng: &mut Rng) -> Result<()> {
        let cpus = self.hosts as u32 * self.capacity.cpus.0 / 1_000;
        let quota = (rng.u8(..4) > 0).then(|| MilliCpus::whole(rng.u32(1..cpus)));
        self.groups.insert("a".into(), Group { cpus: quota, ..Group::default() });
        for Scripted { job, .. } in &mut self.jobs {
            let mut spec = JobSpec::clone(job.plan.spec());
            spec.group = rng.bool().then(|| "a".into());
            for step in &mut spec.steps {
                let class = [None, None, Some(Class::Regular), Some(Class::Opportunistic)][rng.usize(..4)];
                (step.class, step.mem) =
                    (if step.once { step.class } else { class }, vec![Bytes::mib([100, 300, 600][rng.usize(..3)])]);
            }
            job.plan = Job::new(spec, |_| Micros::ZERO)?.plan;
        }
        Ok(())
    }
}
