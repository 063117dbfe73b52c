//! Drives one real [`Node`] for each host, as a daemon does, with the ledger's real state machine behind a delay.
//! Nothing fails here, so files have one copy, and without groups leases last for ever. Failures are in
//! [`faults`](crate::faults).

mod forecasts;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use apollo_job_manager::manager::Assignment;
use apollo_process_node::ledger::leader::controller::Controller;
use apollo_process_node::ledger::leader::forecaster::Forecaster;
use apollo_process_node::ledger::state::{self, Change, MemoryRecords, Reader};
use apollo_process_node::node::{Effect, Input, Measurement, Node, RunMode};
use apollo_resource_monitor::{Roster, Scorecard};
use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{AttemptId, Boot, FileId, HostId, HostKey, JobKey};
use apollo_shared::model::named::{GPUS, NamedResource};
use apollo_shared::model::sharing::{Class, Groups};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{
    AttemptRecord, Command, Ending, HostProfile, JobRecord, PastForecasts, Usage, Verdict,
};
use apollo_shared::stored::spec::Submission;
use apollo_shared::tuning::Tuning;
use apollo_shared::wire::client::directory::DirectoryMatch;
use apollo_shared::wire::peer::lease::{Grant, Renewal};
use apollo_shared::wire::peer::message::{Dispatch, Exit, LOOKAHEAD, Probed};
use apollo_shared::wire::peer::report::Sending;

use crate::Outcome;
use crate::meter::{Meter, VOTERS};
use crate::world::{Event, FIRST_ARRIVAL, Process, Run, World};

/// How long a synced write takes: of the ledger's log, or of a job's results.
const SYNC: Micros = Micros::from_millis(1);

/// How long a killed task takes to give back its memory.
const KILLING: Micros = Micros::from_millis(20);
const GETTING_READY: Micros = Micros::from_millis(100);
const AGENT_START: Micros = Micros::from_millis(10);
/// The gap between measurements of running tasks, as in a real reaper.
const MEASURING: Micros = Micros::from_millis(500);

/// A debug build checks a node's invariants after each of a run's first inputs, and then after a sample, since a check
/// takes time in proportion to the tasks.
const ALL_CHECKED: u64 = 5_000;
const CHECKED_ONE_IN: u64 = 500;

pub(super) enum Happened {
    Input(usize, Input),
    Alarm(usize),
    /// A host's command has reached the ledger and its disk.
    Committed(usize, Box<Command>),
    Exited(usize, Arc<Dispatch>),
    Renewals(usize, Vec<Renewal>),
    Measure(usize),
    /// It is time to tell hosts what they are sending.
    Traffic,
    Forecast,
}

struct Cluster<'a> {
    world: World<'a, Happened>,
    nodes: Vec<Node>,
    alarms: Vec<Moment>,
    effects: Vec<Effect>,
    /// The running attempts of each host.
    processes: Vec<BTreeMap<AttemptId, Process>>,
    controller: Option<Controller>,
    has_opportunists: bool,
    records: MemoryRecords,
    scorecard: Scorecard,
    meter: Option<&'a mut Meter>,
    flushes: u64,
    /// What each host was last told of its sending, and when they are all told next.
    sending: Vec<Sending>,
    next_traffic: Moment,
    forecaster: Forecaster,
    next_forecast: Moment,
    forecasts: Vec<Option<(Moment, Moment, PastForecasts)>>,
    attempts: Vec<(usize, AttemptRecord)>,
}

/// The ledger numbers hosts from one.
fn index(host: HostId) -> usize {
    host.index() - 1
}

pub(super) fn run<'a>(
    world: World<'a, Happened>,
    groups: Option<&Groups>,
    meter: Option<&'a mut Meter>,
) -> Result<Outcome> {
    let mut cluster = Cluster { meter, ..Cluster::new(world, groups)? };
    while let Some(event) = cluster.world.next() {
        match event {
            Event::Arrival(job, host) => cluster.submit(job, host),
            Event::Own(Happened::Input(host, input)) => {
                if matches!(input, Input::Fetched(..)) {
                    cluster.look_at_traffic_in(cluster.world.setup.delay);
                }
                if let (Input::Packet(packet), round_trip) = (&input, cluster.world.setup.delay * 2)
                    && round_trip > LOOKAHEAD
                {
                    cluster.nodes[host].handle(cluster.world.now(), Input::RoundTrip(packet.from, round_trip));
                }
                cluster.feed(host, input)
            }
            Event::Own(Happened::Alarm(host)) if cluster.alarms[host] == cluster.world.now() => cluster.flush(host),
            Event::Own(Happened::Alarm(_)) => {}
            Event::Own(Happened::Committed(host, command)) => cluster.apply(host, *command)?,
            Event::Own(Happened::Exited(host, dispatch)) => cluster.on_exit(host, &dispatch),
            Event::Own(Happened::Renewals(host, renewals)) => cluster.grant(host, &renewals)?,
            Event::Own(Happened::Measure(host)) => cluster.measure(host),
            Event::Own(Happened::Traffic) if cluster.next_traffic == cluster.world.now() => cluster.tell_of_traffic(),
            Event::Own(Happened::Forecast) if cluster.next_forecast == cluster.world.now() => cluster.forecast()?,
            Event::Own(Happened::Traffic | Happened::Forecast) => {}
        }
    }
    Ok(Outcome {
        accuracy: cluster.scorecard.summary(),
        forecasts: cluster.forecasts,
        attempts: cluster.attempts,
        ..cluster.world.finish()?
    })
}

impl<'a> Cluster<'a> {
    fn new(mut world: World<'a, Happened>, groups: Option<&Groups>) -> Result<Self> {
        let (mut records, capacity) = (MemoryRecords::new(), world.setup.capacity);
        for (name, &group) in groups.into_iter().flatten() {
            state::apply(&mut records, Command::Group(name.clone(), Some(group)), &mut Vec::new())?;
        }
        let gpus: Vec<_> = (0..capacity.named.gpus().0 / 1_000).map(|id| id.to_string()).collect();
        let stocks = Vec::from_iter((!gpus.is_empty()).then(|| NamedResource::of_ids(GPUS, gpus)));
        for number in 1..=world.setup.hosts {
            let (key, name, address) = (HostKey(number.into()), format!("h{number}"), (Ipv4Addr::LOCALHOST, 0).into());
            let profile = HostProfile { stocks: stocks.clone(), ..HostProfile::plain(key, name, address, capacity) };
            let join = Command::Join { profile, id: None, boot: Boot(1), rename: false };
            state::apply(&mut records, join, &mut Vec::new())?;
        }
        let (hosts, tuning) =
            (Reader(&records).hosts()?, Tuning { heartbeat: world.heartbeat(), copies: 1, ..world.setup.tuning });
        let mut nodes: Vec<_> =
            hosts.iter().map(|host| Node::new(Moment(0), host.clone(), world.rng.u64(..), tuning)).collect();
        let mut roster = Roster::new(tuning.block);
        hosts.iter().for_each(|host| roster.insert(Arc::new(host.clone())));
        // Daemons do not start together, so their heartbeats do not come together.
        let spread = if roster.is_large() { (FIRST_ARRIVAL - Moment(0)) * 9 / 10 } else { Micros::ZERO };
        let (roster, mut alarms) = (Arc::new(roster), Vec::new());
        for (host, node) in nodes.iter_mut().enumerate() {
            node.share_roster(Moment(0), roster.clone());
            node.handle(Moment(0), Input::Voters(hosts.iter().take(VOTERS).map(|host| host.id).collect()));
            let start = Moment(0) + spread.times((host as f64 * 0.618).fract());
            world.at(*alarms.push_mut(start), Happened::Alarm(host));
            if world.jobs.iter().any(|job| !job.true_uses.is_empty()) {
                world.at(Moment(0) + MEASURING * host as u64 / hosts.len() as u64, Happened::Measure(host));
            }
        }
        Ok(Self {
            sending: vec![Sending::default(); nodes.len()],
            next_traffic: Moment(0),
            forecaster: Forecaster::default(),
            next_forecast: Moment(0),
            forecasts: vec![None; world.jobs.len()],
            attempts: Vec::new(),
            world,
            alarms,
            processes: vec![BTreeMap::new(); nodes.len()],
            nodes,
            effects: Vec::new(),
            controller: groups.map(|_| Controller::new(Moment(0))),
            has_opportunists: false,
            records,
            scorecard: Scorecard::default(),
            meter: None,
            flushes: 0,
        })
    }

    fn grant(&mut self, host: usize, renewals: &[Renewal]) -> Result<()> {
        let (now, mut grants) = (self.world.now(), Vec::new());
        for renewal in renewals {
            grants.push(match &mut self.controller {
                Some(controller) => {
                    controller.on_renewal(now, Reader(&self.records), renewal)?.context("the ledger lost a host")?
                }
                None => {
                    let Renewal { host, boot, asked, .. } = *renewal;
                    let lease_generation = Reader(&self.records).host(host)?.map(|record| record.lease_generation);
                    Grant { host, boot, asked, lease_generation, lasts: Micros::MAX, time: now, ..Grant::default() }
                }
            });
        }
        self.meter.iter_mut().for_each(|meter| meter.on_renewals(now, host, renewals, &grants));
        grants.into_iter().for_each(|grant| self.world.send(Happened::Input(host, Input::Granted(grant))));
        Ok(())
    }

    fn measure(&mut self, host: usize) {
        let processes = self.processes[host].iter();
        let tasks = processes.filter_map(|(&attempt, &process)| Some((attempt, self.world.measure(process)?)));
        let measurement = Measurement { tasks: tasks.collect(), ..Measurement::default() };
        self.world.at(self.world.now() + MEASURING, Happened::Measure(host));
        self.feed(host, Input::Measured(measurement));
    }

    fn look_at_traffic_in(&mut self, span: Micros) {
        let now = self.world.now();
        if self.next_traffic <= now || now + span < self.next_traffic {
            self.next_traffic = now + span;
            self.world.at(self.next_traffic, Happened::Traffic);
        }
    }

    fn tell_of_traffic(&mut self) {
        let sending = self.world.sending();
        for (host, &own) in sending.iter().enumerate() {
            if std::mem::replace(&mut self.sending[host], own) != own {
                self.feed(host, Input::Sending(own));
            }
        }
        if sending.iter().any(|own| own.files > 0) {
            self.look_at_traffic_in(self.world.heartbeat() / 2);
        }
    }

    fn stop(&mut self, host: usize, attempt: AttemptId, ending: Ending, takes: Micros) {
        if self.processes[host].remove(&attempt).is_some_and(|process| self.world.stop(process)) {
            self.world
                .at(self.world.now() + takes, Happened::Input(host, Input::Exited(attempt, Box::new(ending.into()))));
        }
    }

    fn feed(&mut self, host: usize, input: Input) {
        self.nodes[host].handle(self.world.now(), input);
        self.flush(host);
    }

    fn flush(&mut self, host: usize) {
        let (now, mut effects) = (self.world.now(), std::mem::take(&mut self.effects));
        self.nodes[host].flush(now, &mut effects);
        self.flushes += 1;
        if cfg!(debug_assertions) && (self.flushes < ALL_CHECKED || self.flushes.is_multiple_of(CHECKED_ONE_IN)) {
            assert_eq!(self.nodes[host].check_invariants(), Ok(()), "host {host} at {now:?}");
        }
        effects.drain(..).for_each(|effect| self.perform(host, effect));
        self.effects = effects;
        if self.has_opportunists {
            self.world.check_spare(self.processes[host].values().copied());
        }
        let wake_at = self.nodes[host].wake_at();
        if wake_at < self.alarms[host] || self.alarms[host] <= now {
            self.alarms[host] = wake_at;
            self.world.at(wake_at, Happened::Alarm(host));
        }
    }

    fn perform(&mut self, host: usize, effect: Effect) {
        let now = self.world.now();
        match effect {
            Effect::Send(to, packet) => {
                self.meter.iter_mut().for_each(|meter| meter.count(now, host, index(to), &packet));
                self.world.send(Happened::Input(index(to), Input::Packet(packet)))
            }
            // A simulated cluster has stored no results.
            Effect::LookUp(job, epoch, lookups) => self
                .world
                .send(Happened::Input(host, Input::CachedResults(job, epoch, vec![None; lookups.tasks.len()]))),
            // The simulated hosts share one file system.
            Effect::Survey(job, epoch, survey) => {
                let sights = survey.hosts.into_iter().map(|host| (host, DirectoryMatch::Same)).collect();
                self.world.send(Happened::Input(host, Input::Surveyed(job, epoch, sights)))
            }
            Effect::Record(batches) => self.propose(host, Command::Record(batches)),
            Effect::Fetch(dispatch) => {
                let (job, inputs) = (dispatch.work.key.index(), dispatch.work.inputs.iter());
                let files: Vec<_> =
                    inputs.filter_map(|input| Some((input.pin.file, index(*input.holders.first()?)))).collect();
                self.world.fetch(job, host, &files, |moved| {
                    Happened::Input(host, Input::Fetched(dispatch.attempt, moved.ok_or_else(Default::default)))
                });
                self.look_at_traffic_in(self.world.setup.delay * 2);
            }
            Effect::Start(dispatch, _, _) => {
                let class = dispatch.info.class;
                self.has_opportunists |= class == Class::Opportunistic;
                let run = Run { job: dispatch.work.key.index(), task: dispatch.task, host, need: dispatch.need };
                let (attempt, exited) = (dispatch.attempt, Happened::Exited(host, dispatch.clone()));
                let is_follower = dispatch.work.is_follower();
                let process =
                    if is_follower { self.world.follow(run, exited) } else { self.world.start(run, class, exited) };
                self.processes[host].insert(attempt, process);
                if let Some(gang) = dispatch.work.gang.as_ref().filter(|_| !is_follower) {
                    let runs = |&position: &usize| {
                        self.processes.iter().any(|own| own.contains_key(&attempt.follower(position)))
                    };
                    let missing = (0..gang.size as usize - 1).find(|position| !runs(position));
                    self.world.check(missing.map_or(Ok(()), |_| Err(anyhow!("{run} started without all of its gang"))));
                }
            }
            Effect::Probe(attempt) => {
                let probed = Probed { address: (Ipv4Addr::LOCALHOST, host as u16).into(), is_ready: true };
                let is_follower = self.processes[host].get(&attempt).is_some_and(|&it| self.world.is_follower(it));
                self.world.at(
                    now + if is_follower { AGENT_START } else { GETTING_READY },
                    Happened::Input(host, Input::Probed(attempt, probed)),
                );
            }
            Effect::Stop(attempt) => self.stop(host, attempt, Ending::Cancelled, Micros::ZERO),
            Effect::Evict(attempt) => self.stop(host, attempt, Ending::Evicted, Micros::ZERO),
            Effect::Preempt(attempt) => self.stop(host, attempt, Ending::Preempted, KILLING),
            Effect::Control(attempt, RunMode { class, is_frozen }) => {
                if let Some(&process) = self.processes[host].get(&attempt) {
                    self.world.control(process, class, is_frozen);
                }
            }
            Effect::Unpin(pins) => {
                pins.iter()
                    .filter(|pin| !pin.result)
                    .for_each(|pin| self.world.drop_file(pin.job.index(), pin.file, host));
            }
            Effect::Keep(sender, keep) => {
                self.world.at(now + SYNC, Happened::Input(host, Input::Kept(sender, keep.serial, None)))
            }
            Effect::Renew(renewals) => self.world.send(Happened::Renewals(host, renewals)),
            Effect::Close { .. } | Effect::Count(_) | Effect::Lease(..) | Effect::GaveUp(_) => {}
            // Jobs come to their hosts loaded, and no host stops.
            Effect::Load(_) | Effect::Leave(_) | Effect::CopyLogs(..) | Effect::Announce(..) | Effect::Ask(_) => {}
            Effect::HandedOver(_)
            | Effect::Exit
            | Effect::Detach
            | Effect::Extend(..)
            | Effect::Timeout(..)
            | Effect::Checkpoint(_)
            | Effect::Reply(..)
            | Effect::Events(..)
            | Effect::HangUp(..)
            | Effect::Forget(_) => {}
        }
    }

    fn blob(&self, job: usize, file: FileId) -> Blob {
        Blob { size: self.world.jobs[job].size(file), ..Blob::default() }
    }

    fn on_exit(&mut self, host: usize, dispatch: &Dispatch) {
        self.processes[host].remove(&dispatch.attempt);
        let outputs = dispatch.work.outputs.iter().map(|output| self.blob(dispatch.work.key.index(), output.pin.file));
        let true_use = self.world.jobs[dispatch.work.key.index()].true_uses.get(dispatch.task.index());
        let peak_mem = true_use.map(|used| used.first.mem.max(used.then.mem)).unwrap_or_default();
        let exit = Exit {
            outputs: outputs.collect(),
            usage: Usage { peak_mem, ..Usage::default() },
            ..Ending::Exited(0).into()
        };
        self.feed(host, Input::Exited(dispatch.attempt, Box::new(exit)));
    }

    fn submit(&mut self, job: usize, host: usize) {
        let (now, plan) = (self.world.now(), &self.world.jobs[job].plan);
        let blobs = (0..plan.spec().files.len() as u32).map(|file| self.blob(job, FileId::submitted(file))).collect();
        let submission = Submission { spec: plan.spec().clone(), blobs, history: Vec::new() };
        let (key, tasks, holders) = (JobKey(job as u64), plan.task_count(), vec![HostId(host as u32 + 1)]);
        let command = self.nodes[host].submit(now, key, submission, tasks, Vec::new(), holders);
        self.propose(host, command);
    }

    fn propose(&mut self, host: usize, command: Command) {
        if let Some(meter) = &mut self.meter {
            let gateway = self.nodes[host].gateways(HostId(host as u32 + 1)).first().copied().map(index);
            meter.on_command(self.world.now(), host, gateway, &command);
        }
        self.world.at(self.world.now() + self.world.setup.delay + SYNC, Happened::Committed(host, Box::new(command)));
    }

    fn apply(&mut self, from: usize, command: Command) -> Result<()> {
        let mut changes = Vec::new();
        match state::apply(&mut self.records, command, &mut changes)? {
            Verdict::Recorded { deposed } => self.world.send(Happened::Input(from, Input::Recorded(Some(deposed)))),
            Verdict::Refused(reason) => bail!("the ledger refused a command: {reason}"),
            _ => {}
        }
        for change in changes {
            match change {
                Change::Duty(_, record) => {
                    let submission = Reader(&self.records).submission(record.id)?.context("the ledger lost a job")?;
                    let host = index(record.manager);
                    let assignment = Assignment::new(record, submission);
                    // The feed takes one delay to bring the record, and loading the job takes two more.
                    let at = self.world.now() + self.world.setup.delay * 3;
                    self.world.at(at, Happened::Input(host, Input::Loaded(Box::new(assignment))));
                    if self.world.setup.forecasts {
                        self.forecast()?;
                    }
                }
                Change::Job(job) => {
                    if let Some(record) = Reader(&self.records).job(job)?.filter(|record| record.settled) {
                        self.on_settled(&record)?;
                    }
                }
                Change::Host(_) => {}
            }
        }
        Ok(())
    }

    /// The accepted results are those that the ledger has as successes.
    fn on_settled(&mut self, record: &JobRecord) -> Result<()> {
        let job = record.key.index();
        Reader(&self.records).visit_tasks(record.id, |task| {
            for attempt in
                task.attempts.iter().filter(|attempt| attempt.ending.as_ref().is_some_and(Ending::is_success))
            {
                self.scorecard.add(attempt);
                if self.world.setup.forecasts {
                    self.attempts.push((job, attempt.clone()));
                }
                self.world.accept(job, task.task, index(attempt.host));
            }
        })?;
        self.scorecard.add_corrections(record.progress.corrections);
        self.score_forecasts(record);
        self.world.end_job(job);
        Ok(())
    }
}
