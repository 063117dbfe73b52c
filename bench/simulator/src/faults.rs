//! Puts real [`Node`](apollo_process_node::node::Node)s, the ledger's real state machine and its real controller
//! through faults. A seed gives a cluster, some jobs and a period of faults. Then all heals, and the cluster must
//! converge. Each node's invariants are checked after every input.
//!
//! Raft is not simulated: the ledger is one copy that is at times unreachable, or gets a new controller that knows
//! nothing.

mod checks;
mod events;
mod executor;
mod gangs;
mod growth;
mod ledger;
mod machine;
mod reaper;
mod script;
mod services;
mod shutdown;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use apollo_process_node::ledger::leader::controller::Controller;
use apollo_process_node::ledger::state::{MemoryRecords, apply};
use apollo_shared::model::ids::HostId;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::Command;
use apollo_shared::stored::record::Update;
use apollo_shared::wire::peer::message::Packet;
use fastrand::Rng;

use self::checks::Checks;
pub use self::checks::Tally;
use self::events::{Act, Event};
use self::executor::Executor;
use self::machine::Machine;
use self::script::{Fault, Script, Weather};
use crate::clock::Clock;

/// How long after healing all jobs must have ended, and how long after that for copies to be made and unrecorded
/// attempts to be stopped.
const TO_CONVERGE: Micros = Micros::from_secs(3_600);
const TO_SETTLE: Micros = Micros::from_secs(45);

/// A safeguard to break on purpose, to show that the checkers would notice.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Sabotage {
    /// Hosts obey a manager of an older epoch
    HostEpoch,
    /// The ledger records what such a manager says
    LedgerEpoch,
    /// Tasks are not frozen when their host's lease runs out
    Freeze,
    /// Hosts are not told that a job waits for others
    Dependencies,
    /// A host that stops is not told which results it holds
    Handover,
    /// A host that stops takes its tasks for ended as soon as it has signalled them
    Stopping,
}

struct Cluster<'a> {
    script: &'a Script,
    sabotage: Option<Sabotage>,
    rng: Rng,
    clock: Clock<Event>,
    machines: Vec<Machine>,
    records: MemoryRecords,
    /// `None` during an outage.
    controller: Option<Controller>,
    /// The pairs of machines, from and to, between which nothing arrives. The ledger has the number after the last
    /// machine's.
    cuts: BTreeSet<(usize, usize)>,
    weather: Weather,
    executor: Option<Executor>,
    checks: Checks<'a>,
    trace: Option<&'a mut dyn FnMut(String)>,
}

/// Fails with the first thing that a checker finds. `trace` is told all that happens.
pub fn run(seed: u64, sabotage: Option<Sabotage>, trace: Option<&mut dyn FnMut(String)>) -> Result<Tally> {
    let mut rng = Rng::with_seed(seed);
    let script = Script::of_seed(seed, &mut rng)?;
    run_script(&script, rng, sabotage, trace).with_context(|| format!("seed {seed}"))
}

/// As [`run`], with 200 managers and gangs of up to 32 hosts. A seed takes far longer, though invariants are
/// checked after only some inputs.
pub fn run_crowded(seed: u64, sabotage: Option<Sabotage>, trace: Option<&mut dyn FnMut(String)>) -> Result<Tally> {
    let mut rng = Rng::with_seed(seed);
    let script = Script::crowded(seed, &mut rng)?;
    run_script(&script, rng, sabotage, trace).with_context(|| format!("crowded seed {seed}"))
}

/// `rng` decides all that the script leaves open, such as how long each message takes.
fn run_script(
    script: &Script,
    mut rng: Rng,
    sabotage: Option<Sabotage>,
    trace: Option<&mut dyn FnMut(String)>,
) -> Result<Tally> {
    let mut records = MemoryRecords::new();
    for (name, &group) in &script.groups {
        apply(&mut records, Command::Group(name.clone(), Some(group)), &mut Vec::new())?;
    }
    let mut cluster = Cluster {
        script,
        sabotage,
        clock: Clock::new(Micros::ZERO),
        machines: (0..script.hosts).map(|number| Machine::new(number, &mut rng)).collect(),
        executor: script.has_executor.then(|| Executor::draw(&mut rng)).transpose()?,
        rng,
        records,
        controller: Some(Controller::new(Moment(0))),
        cuts: BTreeSet::new(),
        weather: Weather::default(),
        checks: Checks::new(script),
        trace: trace.map(|trace| trace as _),
    };
    let outcome = cluster.play();
    outcome.with_context(|| format!("at {:.3} s", cluster.now().0 as f64 / 1e6)).map(|()| cluster.checks.tally)
}

impl Cluster<'_> {
    fn now(&self) -> Moment {
        self.clock.now
    }

    fn after(&mut self, delay: Micros, event: Event) {
        self.clock.at(self.now() + delay, event);
    }

    fn note(&mut self, what: std::fmt::Arguments) {
        let now = self.now();
        self.trace.iter_mut().for_each(|trace| trace(format!("{:.4} {what}", now.0 as f64 / 1e6)));
    }

    fn play(&mut self) -> Result<()> {
        let script = self.script;
        (0..script.hosts).try_for_each(|host| self.start_daemon(host))?;
        script.faults.iter().for_each(|&(at, fault)| self.after(at, Event::Fault(fault)));
        script.jobs.iter().enumerate().for_each(|(number, job)| self.after(job.job.arrival, Event::Submit(number)));
        self.after(Controller::TICK, Event::ControllerTick);
        self.after(script.healed, Event::Healed);
        self.after(Micros::ZERO, Event::Executor(Act::Tick));
        let mut quiet_since = None;
        while let Some(event) = self.clock.next() {
            match event {
                Event::Fault(fault) => self.on_fault(fault)?,
                Event::Submit(job) => self.submit(job)?,
                Event::Packet(to, packet) => {
                    if let Some(to) = self.place_of(to) {
                        self.on_packet(to, packet)?
                    }
                }
                Event::Local(host, life, local) => self.on_local(host, life, local)?,
                Event::Call(host, life, call) => self.on_call(host, life, call)?,
                Event::Executor(act) => self.on_act(act)?,
                Event::ControllerTick => self.tick_controller()?,
                Event::Healed => {
                    let are_up = self
                        .machines
                        .iter()
                        .all(|machine| machine.is_on && !machine.is_leaving && machine.tenure.is_none());
                    let is_quiet = are_up && self.checks.all_settled(&self.records)?;
                    quiet_since = is_quiet.then(|| quiet_since.unwrap_or(self.now()));
                    if quiet_since.is_some_and(|since| self.now() - since >= TO_SETTLE)
                        && self.checks.none_managed(&self.records)?
                    {
                        break;
                    }
                    ensure!(
                        self.now() < Moment(0) + script.healed + TO_CONVERGE,
                        "it did not converge: {}",
                        self.checks.describe(&self.records)?
                    );
                    self.after(Micros::from_secs(1), Event::Healed);
                }
            }
        }
        self.check_executor()?;
        self.checks.at_the_end(&self.records, &self.machines)
    }

    /// How long a message takes, or `None` if it is lost.
    fn travel(&mut self, from: usize, to: usize) -> Option<Micros> {
        let Weather { loss, lateness, .. } = self.weather;
        let most = if self.rng.f64() < lateness { 8_000_000 } else { 2_000 };
        (!self.cuts.contains(&(from, to)) && self.rng.f64() >= loss).then(|| Micros(self.rng.u64(100..most)))
    }

    fn send_packet(&mut self, from: usize, id: HostId, packet: Packet) {
        let Some(to) = self.place_of(id) else { return };
        if self.rng.f64() < self.weather.repeats
            && let Some(delay) = self.travel(from, to)
        {
            self.after(delay, Event::Packet(id, packet.clone()));
        }
        if let Some(delay) = self.travel(from, to) {
            self.after(delay, Event::Packet(id, packet));
        }
    }

    fn can_talk(&self, one: usize, other: usize) -> bool {
        !self.cuts.contains(&(one, other)) && !self.cuts.contains(&(other, one))
    }

    fn on_fault(&mut self, fault: Fault) -> Result<()> {
        self.note(format_args!("FAULT {fault:?}"));
        let places = self.machines.len() + 1;
        let pairs = || (0..places).flat_map(|from| (0..places).map(move |to| (from, to)));
        match fault {
            Fault::Crash(host, how) => self.crash(host, how)?,
            Fault::Stop(host, mode) => self.stop(host, mode)?,
            Fault::Restart(host) => self.start_daemon(host)?,
            Fault::Pause(host) => self.machines[host].pause(),
            Fault::Resume(host) => self.resume(host)?,
            Fault::Split { side, is_one_way } => {
                let is_inside = |place: usize| side >> (place % 32) & 1 == 1;
                let is_cut = |from, to| is_inside(from) != is_inside(to) && (is_inside(from) || !is_one_way);
                self.cuts.extend(pairs().filter(|&(from, to)| is_cut(from, to)));
            }
            Fault::Cut(from, to) => self.cuts.extend((from != to).then_some((from, to))),
            Fault::Mend => self.cuts.clear(),
            Fault::Weather(weather) => self.weather = weather,
            Fault::Outage => self.controller = None,
            Fault::Election => self.controller = Some(Controller::new(self.now())),
            Fault::Drain(host, is_draining) => self.drain(host, is_draining)?,
            Fault::FullDisk(host, is_full) => self.machines[host].is_full = is_full,
            Fault::Panic(job) => self.panic_in_manager(job)?,
            Fault::Hold(job, is_held) => self.update(job, Update { is_held: Some(is_held), ..Update::default() })?,
            Fault::Update(job) => {
                let priority = Some(self.rng.i32(-2..=2));
                self.update(job, Update { priority, ..Update::default() })?
            }
            Fault::Cancel(job) => self.cancel(job)?,
            Fault::Apply(job) => self.apply_change(job)?,
            Fault::Retire(job) => self.retire(job)?,
            Fault::Retry(job) => self.retry(job)?,
            Fault::Drop { job, first, count } => self.drop_tasks(job, first, count)?,
        }
        Ok(())
    }
}
