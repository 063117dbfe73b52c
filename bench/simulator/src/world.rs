//! The machines: processes that take time, stores that hold files, and the network between them. It decides nothing.
//! A policy asks for things, and gets each one's event `E` back when it has happened.

mod checks;
mod network;
mod processes;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;

use anyhow::{Result, anyhow};
use apollo_shared::model::ids::{FileId, TaskId};
use apollo_shared::model::resources::{Bytes, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::FOREVER;
use apollo_shared::wire::peer::report::Sending;
use fastrand::Rng;
use rustc_hash::FxHashMap;

pub(crate) use self::checks::Checks;
use self::network::Network;
use self::processes::ProcessState;
pub(crate) use self::processes::{FIRST_ARRIVAL, Run};
use crate::clock::Clock;
use crate::outcome::lower_bound;
use crate::setup::Setup;
use crate::{Job, Outcome, Segment};

/// Longer runs have their heartbeats further apart, so that there are no more of them than this.
const MOST_HEARTBEATS: f64 = 50e6;
/// A run is given up once a job is open and no process or transfer has been under way for this many heartbeats.
const STALL: u64 = 600;

#[derive(Clone, Copy)]
pub(super) struct Process(u64);

pub(super) enum Event<E> {
    /// A job, and the host that it is submitted from.
    Arrival(usize, usize),
    Own(E),
}

enum Scheduled<E> {
    Arrival(usize),
    Exit(u64),
    /// Some transfer may have ended.
    Network,
    Own(E),
}

/// A copy of a file on a host. While it is still on its way, `flow` names the transfer that brings it.
#[derive(Clone, Copy, PartialEq)]
struct Replica {
    host: usize,
    flow: Option<u64>,
}

struct Flow {
    job: usize,
    files: Vec<FileId>,
    fetches: Vec<u64>,
}

pub(super) struct World<'a, E> {
    pub setup: &'a Setup,
    pub jobs: &'a [Job],
    pub rng: Rng,
    clock: Clock<Scheduled<E>>,
    network: Network,
    network_alarm: Option<Moment>,
    network_changed: bool,
    checks: Checks,
    fault: Option<anyhow::Error>,
    last_id: u64,
    processes: FxHashMap<u64, (ProcessState, E)>,
    /// When to stop. Only a run that keeps its segments has such a time.
    horizon: Option<Moment>,
    files: Vec<FxHashMap<FileId, Vec<Replica>>>,
    flows: FxHashMap<u64, Flow>,
    /// For each fetch, how many flows it still waits for, and the event to give when they have ended.
    fetches: FxHashMap<u64, (usize, E)>,
    open_jobs: usize,
    jobs_left: usize,
    first_arrival: Micros,
    last_change: Moment,
    /// The CPU seconds that tasks have occupied.
    held: f64,
    /// The CPU seconds of work that tasks have done, scaled to a host of normal speed.
    work_done: f64,
    outcome: Outcome,
    events: Option<&'a mut dyn Write>,
    events_hash: blake3::Hasher,
}

impl<'a, E> World<'a, E> {
    pub fn new(setup: &'a Setup, jobs: &'a [Job], events: Option<&'a mut dyn Write>) -> Self {
        let first_arrival = jobs.iter().map(|job| job.arrival).min().unwrap_or_default();
        let mut clock = Clock::new(setup.delay);
        for (number, job) in jobs.iter().enumerate() {
            clock.at(FIRST_ARRIVAL + (job.arrival - first_arrival), Scheduled::Arrival(number));
        }
        let lower_bound = lower_bound(setup, jobs);
        let packets = f64::from(setup.hosts) * f64::from(setup.hosts.min(setup.tuning.block));
        let heartbeat = setup.tuning.heartbeat.max(lower_bound.times(packets.max(50.0) / MOST_HEARTBEATS));
        let job_times = vec![Micros::ZERO; jobs.len()];
        Self {
            setup,
            jobs,
            rng: Rng::with_seed(setup.seed),
            clock,
            network: Network::new(setup),
            network_alarm: None,
            network_changed: false,
            checks: Checks::new(setup.hosts as usize, setup.capacity),
            fault: None,
            last_id: 0,
            processes: FxHashMap::default(),
            horizon: None,
            files: vec![FxHashMap::default(); jobs.len()],
            flows: FxHashMap::default(),
            fetches: FxHashMap::default(),
            open_jobs: 0,
            jobs_left: jobs.len(),
            first_arrival,
            last_change: Moment(0),
            held: 0.0,
            work_done: 0.0,
            outcome: Outcome { lower_bound, heartbeat, job_times, ..Outcome::default() },
            events,
            events_hash: blake3::Hasher::new(),
        }
    }

    pub fn keeping_segments(self, until: Micros) -> Self {
        Self { horizon: Some(FIRST_ARRIVAL + until), ..self }
    }

    /// Keeps the setup's heartbeat, however long that takes to simulate.
    pub fn with_usual_heartbeat(mut self) -> Self {
        self.outcome.heartbeat = self.setup.tuning.heartbeat;
        self
    }

    fn is_over(&self) -> bool {
        self.horizon.is_some_and(|at| self.now() >= at)
    }

    pub fn now(&self) -> Moment {
        self.clock.now
    }

    pub fn hosts(&self) -> usize {
        self.setup.hosts as usize
    }

    pub fn heartbeat(&self) -> Micros {
        self.outcome.heartbeat
    }

    pub fn at(&mut self, at: Moment, event: E) {
        self.clock.at(at, Scheduled::Own(event));
    }

    /// Gives `event` back after the delay of a message.
    pub fn send(&mut self, event: E) {
        self.clock.after_delay(Scheduled::Own(event));
    }

    /// The policy's next event. `None` once every job has ended, the time is up, or the run has failed or stalled.
    pub fn next(&mut self) -> Option<Event<E>> {
        while self.jobs_left > 0 && self.fault.is_none() && !self.is_over() {
            if std::mem::take(&mut self.network_changed) {
                self.set_network_alarm();
            }
            let scheduled = self.clock.next()?;
            let is_still = self.open_jobs > 0 && self.processes.is_empty() && self.network.is_idle();
            if is_still && self.now() - self.last_change > (self.heartbeat() + self.setup.delay) * STALL {
                return None;
            }
            match scheduled {
                Scheduled::Own(event) => return Some(Event::Own(event)),
                Scheduled::Arrival(job) => return Some(Event::Arrival(job, self.on_arrival(job))),
                Scheduled::Exit(id) => {
                    let is_due = self.processes.get(&id).is_some_and(|(state, _)| state.end() == Some(self.now()));
                    if is_due && let Some(event) = self.end_process(id, true) {
                        return Some(Event::Own(event));
                    }
                }
                Scheduled::Network if self.network_alarm == Some(self.now()) => self.on_network(),
                Scheduled::Network => {}
            }
        }
        None
    }

    fn note(&mut self, what: fmt::Arguments) {
        self.last_change = self.now();
        let line = format!("{:.6} {what}\n", self.now().0 as f64 / 1e6);
        self.events_hash.update(line.as_bytes());
        let written = self.events.as_mut().map_or(Ok(()), |events| events.write_all(line.as_bytes()));
        self.fault = self.fault.take().or(written.err().map(|error| anyhow!("cannot write the events: {error}")));
    }

    pub fn check(&mut self, checked: Result<()>) {
        if let Err(fault) = checked {
            self.fault.get_or_insert(fault.context(format!("a check failed at {:.6} s", self.now().0 as f64 / 1e6)));
        }
    }

    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    fn on_arrival(&mut self, job: usize) -> usize {
        let host = self.rng.usize(..self.hosts());
        self.note(format_args!("arrive job {job} host {host}"));
        self.checks.on_arrival(self.clock.now, job, &self.jobs[job]);
        self.open_jobs += 1;
        let submitted = (0..self.jobs[job].plan.spec().files.len() as u32).map(FileId::submitted);
        self.files[job].extend(submitted.map(|file| (file, vec![Replica { host, flow: None }])));
        host
    }

    pub fn holders(&self, job: usize, file: FileId) -> impl Iterator<Item = usize> {
        let replicas = self.files[job].get(&file).into_iter().flatten();
        replicas.filter(|replica| replica.flow.is_none()).map(|replica| replica.host)
    }

    pub fn drop_file(&mut self, job: usize, file: FileId, host: usize) {
        self.files[job]
            .entry(file)
            .and_modify(|replicas| replicas.retain(|&replica| replica != Replica { host, flow: None }));
    }

    pub fn sending(&self) -> Vec<Sending> {
        self.network.sending(self.now())
    }

    /// If a large file is on its way to as many hosts as one sends it to: the one that should pass it on next, and the
    /// flows that bring it to them all.
    fn passer_of(&self, job: usize, file: FileId) -> Option<(usize, Vec<u64>)> {
        (self.jobs[job].size(file) >= Sending::LARGE).then_some(())?;
        let replicas = self.files[job].get(&file)?.iter();
        let (hosts, flows): (Vec<_>, Vec<_>) = replicas.filter_map(|it| Some((it.host, it.flow?))).unzip();
        Some((hosts[(hosts.len() / Sending::BRANCHES).checked_sub(1)?], flows))
    }

    /// Brings each file to `host` from the source beside it, unless it is there or on its way. A large file that others are
    /// fetching comes through one of those, as it does between daemons. `done` is given the bytes
    /// that this moves, or `None` if a source lacks its file.
    pub fn fetch(&mut self, job: usize, host: usize, files: &[(FileId, usize)], done: impl FnOnce(Option<Bytes>) -> E) {
        let (fetch, mut by_source, mut awaited) = (self.new_id(), BTreeMap::<usize, Vec<FileId>>::new(), Vec::new());
        for &(file, source) in files {
            match self.files[job].get(&file).into_iter().flatten().find(|replica| replica.host == host) {
                Some(replica) => awaited.extend(replica.flow),
                None if self.holders(job, file).any(|holder| holder == source) => {
                    let (source, upstream) = self.passer_of(job, file).unwrap_or((source, Vec::new()));
                    awaited.extend(upstream);
                    by_source.entry(source).or_default().push(file)
                }
                None => return self.send(done(None)),
            }
        }
        let mut moved = Bytes::ZERO;
        for (source, files) in by_source {
            let (flow, bytes) =
                (self.new_id(), files.iter().fold(Bytes::ZERO, |sum, &file| sum + self.jobs[job].size(file)));
            files
                .iter()
                .for_each(|&file| self.files[job].entry(file).or_default().push(Replica { host, flow: Some(flow) }));
            self.note(format_args!("fetch job {job} host {host} from {source} bytes {}", bytes.0));
            self.network.begin(self.clock.now, flow, source, host, bytes.0);
            self.flows.insert(flow, Flow { job, files, fetches: Vec::new() });
            (moved, self.network_changed) = (moved + bytes, true);
            awaited.push(flow);
        }
        self.outcome.moved += moved;
        if awaited.is_empty() {
            return self.at(self.now(), done(Some(moved)));
        }
        awaited.iter().for_each(|flow| _ = self.flows.entry(*flow).and_modify(|flow| flow.fetches.push(fetch)));
        self.fetches.insert(fetch, (awaited.len(), done(Some(moved))));
    }

    fn set_network_alarm(&mut self) {
        self.network_alarm = self.network.next_end().map(|at| at.max(self.clock.now));
        self.network_alarm.into_iter().for_each(|at| self.clock.at(at, Scheduled::Network));
    }

    fn on_network(&mut self) {
        (self.network_changed, self.last_change) = (true, self.now());
        for id in self.network.take_ended(self.now()) {
            let Some(Flow { job, files, fetches }) = self.flows.remove(&id) else { continue };
            for file in files {
                let replicas = self.files[job].get_mut(&file).into_iter().flatten();
                replicas.for_each(|replica| _ = replica.flow.take_if(|flow| *flow == id));
            }
            for fetch in fetches {
                let Some((left, done)) = self.fetches.remove(&fetch) else { continue };
                match left {
                    // One delay is for the request, and one for the last byte.
                    1 => self.at(self.now() + self.setup.delay * 2, done),
                    _ => _ = self.fetches.insert(fetch, (left - 1, done)),
                }
            }
        }
    }

    pub fn start(&mut self, run: Run, class: Class, exited: E) -> Process {
        let job = &self.jobs[run.job];
        let is_here = |file| self.holders(run.job, file).any(|host| host == run.host);
        let has_inputs = job.plan.input_files(run.task).into_iter().all(is_here);
        let checked = self.checks.on_start(run, class, has_inputs);
        let ready = checked.as_ref().ok().copied().flatten().filter(|_| self.horizon.is_some());
        self.outcome.waits.extend(ready.map(|ready| (ready, self.clock.now - ready)));
        self.check(checked.map(drop));
        self.note(format_args!("start {run}"));
        let (id, runtime) = (self.new_id(), job.runtimes[run.task.index()].times(self.setup.slowness(run.host)));
        let runtime = if job.plan.step(job.plan.step_of(run.task)).service.is_some() { FOREVER } else { runtime };
        let (length, true_use) = (self.setup.start_cost + runtime, job.true_uses.get(run.task.index()).copied());
        self.clock.at(self.now() + length, Scheduled::Exit(id));
        self.processes.insert(id, (ProcessState::new(self.now(), run, class, length, true_use), exited));
        Process(id)
    }

    /// Starts a gang's follower, which runs until it is stopped.
    pub fn follow(&mut self, run: Run, never: E) -> Process {
        let checked = self.checks.on_classed(run, Class::Opportunistic, Class::Regular);
        self.check(checked);
        self.note(format_args!("follow {run}"));
        let (id, mut state) = (self.new_id(), ProcessState::new(self.now(), run, Class::Regular, FOREVER, None));
        state.is_follower = true;
        self.processes.insert(id, (state, never));
        Process(id)
    }

    pub fn is_follower(&self, process: Process) -> bool {
        self.processes.get(&process.0).is_some_and(|(state, _)| state.is_follower)
    }

    pub fn control(&mut self, process: Process, class: Class, is_frozen: bool) {
        let Some((state, _)) = self.processes.get_mut(&process.0) else { return };
        state.advance(self.clock.now, !is_frozen);
        let (run, before) = (state.run, std::mem::replace(&mut state.class, class));
        state.end().into_iter().for_each(|end| self.clock.at(end, Scheduled::Exit(process.0)));
        let checked = self.checks.on_classed(run, before, class);
        self.check(checked);
        let what = match class {
            _ if is_frozen => "freeze",
            _ if class == before => "thaw",
            Class::Regular => "upgrade",
            Class::Opportunistic => "downgrade",
        };
        self.note(format_args!("{what} {run}"));
    }

    pub fn measure(&mut self, process: Process) -> Option<Resources> {
        self.processes.get_mut(&process.0).map(|(state, _)| state.measure(self.clock.now))
    }

    /// Checks that all of one host's processes fit on it. Call it once the host's effects have been carried out.
    pub fn check_spare(&mut self, processes: impl Iterator<Item = Process>) {
        let checked =
            self.checks.spare(self.jobs, processes.filter_map(|process| Some(&self.processes.get(&process.0)?.0)));
        self.check(checked);
    }

    /// Kills the process, so that its exit event never comes. Returns whether it was still running.
    pub fn stop(&mut self, process: Process) -> bool {
        self.end_process(process.0, false).is_some()
    }

    fn end_process(&mut self, id: u64, is_complete: bool) -> Option<E> {
        let (mut state, exited) = self.processes.remove(&id)?;
        state.advance(self.now(), false);
        let (run, is_wasted) = (state.run, !is_complete && !self.is_over() && !state.is_follower);
        self.outcome.segments.extend(
            state.segments.iter().filter(|_| self.horizon.is_some()).map(|&segment| Segment { is_wasted, ..segment }),
        );
        self.note(format_args!("{} {run}", if is_complete { "exit" } else { "stop" }));
        self.checks.on_exit(self.clock.now, run, state.class, is_complete);
        let held = run.need.cpus.work(state.progress).secs_f64();
        self.held += held;
        if is_complete {
            self.work_done += self.jobs[run.job].task_work(run.task).secs_f64();
            for file in self.jobs[run.job].outputs(run.task) {
                self.files[run.job].entry(file).or_default().push(Replica { host: run.host, flow: None });
            }
        } else if !state.is_follower {
            self.work_done += held / self.setup.slowness(run.host);
        }
        Some(exited)
    }

    pub fn accept(&mut self, job: usize, task: TaskId, host: usize) {
        let checked = self.checks.on_accepted(job, task, host);
        self.check(checked);
    }

    pub fn end_job(&mut self, job: usize) {
        let checked = self.checks.on_end(job);
        self.check(checked);
        self.note(format_args!("end job {job}"));
        self.outcome.job_times[job] = self.now() - FIRST_ARRIVAL - (self.jobs[job].arrival - self.first_arrival);
        (self.open_jobs, self.jobs_left) = (self.open_jobs.saturating_sub(1), self.jobs_left.saturating_sub(1));
        self.files[job] = FxHashMap::default();
    }

    pub fn finish(mut self) -> Result<Outcome> {
        if let Some(job) = self.checks.first_open().filter(|_| !self.is_over()) {
            self.check(Err(anyhow!("job {job} never ended")));
        }
        self.outcome.waits.extend(self.checks.unstarted().map(|ready| (ready, Micros::MAX)));
        // Processes may be left, such as superseded attempts whose hosts have yet to be told.
        let mut left: Vec<_> = self.processes.keys().copied().collect();
        left.sort_unstable();
        left.into_iter().for_each(|id| _ = self.end_process(id, false));
        let (makespan, work) = (self.now() - FIRST_ARRIVAL, self.jobs.iter().map(Job::work).sum::<f64>());
        self.fault.map_or(Ok(()), Err)?;
        Ok(Outcome {
            makespan,
            utilization: self.held / (self.setup.cpus().as_f64() * makespan.secs_f64()).max(1e-9),
            extra_work: ((self.work_done - work) / work.max(1e-9) * 1e6).round().max(0.0) / 1e6,
            events_hash: self.events_hash.finalize().to_hex()[..16].to_owned(),
            ..self.outcome
        })
    }
}
