//! One host: a daemon that drives a [`Node`], and a store.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use apollo_process_node::node::{Effect, Input, Node, RunMode, StopMode};
use apollo_shared::model::files::{Blob, Digest, Pin};
use apollo_shared::model::ids::{AttemptId, Boot, HostId, HostKey, LeaseGeneration};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::term::Tenure;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::BUSY;
use apollo_shared::stored::record::{Ending, HostProfile, HostRecord, Temporary};
use apollo_shared::tuning::Tuning;
use apollo_shared::wire::peer::message::{Absent, Exit, FetchFailure, InputFile, Packet};
use fastrand::Rng;

use super::events::{Act, Call, Event, Local};
use super::executor::Run;
use super::reaper::{Process, UNATTENDED_FOR};
use super::script::{Crash, Fault, PANIC};
use super::{Cluster, Sabotage};

/// How long a fetch from a silent holder takes to fail, and how often a restart looks whether the last daemon has
/// exited.
const GRACE: Micros = Micros::from_secs(3);

#[derive(Default)]
pub(super) struct Machine {
    pub key: HostKey,
    pub id: Option<HostId>,
    /// Rises when a daemon starts or stops, so that events meant for an earlier one are dropped.
    pub life: u32,
    pub is_on: bool,
    pub is_leaving: bool,
    pub is_restarting: bool,
    pub is_full: bool,
    pub tenure: Option<Tenure>,
    pub node: Option<Node>,
    pub has_joined: bool,
    pub is_fed: bool,
    /// When the last of the feed's news will have arrived. A daemon reads one feed at a time, so a new one comes after that.
    pub fed_until: Moment,
    /// When the ledger sent the last news that the daemon has read.
    last_fed: Moment,
    pub clock_offset: Micros,
    alarm: Moment,
    /// How often a node has been given inputs.
    feeds: u64,
    /// The events that have come while the daemon is paused. `None` unless it is.
    deferred: Option<Vec<Local>>,
    /// The stored files, each with whether it is synced to the disk.
    pub store: BTreeMap<(Pin, Digest), bool>,
    pub processes: BTreeMap<AttemptId, Process>,
    /// The processes that have ended, until the node says that no later daemon needs them.
    pub ended: BTreeMap<AttemptId, (Process, Box<Exit>)>,
    /// Runs of calls end with the daemon.
    pub runs: BTreeMap<AttemptId, Run>,
    pub lease: Option<(LeaseGeneration, Moment)>,
}

impl Machine {
    pub fn new(number: usize, rng: &mut Rng) -> Self {
        Self { key: HostKey(number as u64), clock_offset: Micros::from_secs(rng.u64(..1_200)), ..Self::default() }
    }

    pub fn pause(&mut self) {
        if self.is_on {
            self.deferred.get_or_insert_default();
        }
    }

    pub fn is_awake(&self) -> bool {
        self.node.is_some() && self.deferred.is_none()
    }

    /// Those of `files` that the store lacks.
    pub fn absent(&self, files: &[InputFile]) -> Vec<Absent> {
        let host = self.id.unwrap_or_default();
        let lacking = files.iter().filter(|file| !self.has(file.blob.digest));
        lacking.map(|file| Absent { host, file: file.pin.file, digest: file.blob.digest }).collect()
    }

    /// The failure to give if the disk has no room for a copy of these files.
    fn refusal(&self, files: &[InputFile]) -> Option<FetchFailure> {
        let absent = if self.is_full { self.absent(files) } else { Vec::new() };
        (!absent.is_empty()).then(|| FetchFailure { reason: "has no room".into(), is_local: true, absent })
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.store.keys().any(|&(_, other)| other == digest)
    }
}

impl Cluster<'_> {
    pub(super) fn later(&mut self, host: usize, delay: Micros, local: Local) {
        self.after(delay, Event::Local(host, self.machines[host].life, local));
    }

    pub(super) fn place_of(&self, id: HostId) -> Option<usize> {
        self.machines.iter().position(|machine| machine.id == Some(id))
    }

    pub(super) fn place_if_awake(&self, id: HostId) -> Option<usize> {
        self.place_of(id).filter(|&host| self.machines[host].is_awake())
    }

    pub(super) fn profile(&self, host: usize) -> HostProfile {
        let (key, address) = (self.machines[host].key, ([127, 0, 0, 1], host as u16).into());
        let span = |tenure: Tenure| Box::new(Temporary { span: tenure.term().map(|term| term.span), allocation: None });
        let temporary = self.machines[host].tenure.map(span);
        HostProfile { temporary, ..HostProfile::plain(key, format!("h{host}"), address, self.script.capacity) }
    }

    pub(super) fn start_daemon(&mut self, host: usize) -> Result<()> {
        let (now, machine) = (self.now(), &mut self.machines[host]);
        if machine.is_leaving {
            self.after(GRACE, Event::Fault(Fault::Restart(host)));
        } else if !std::mem::replace(&mut machine.is_on, true) {
            machine.life += 1;
            let stay = self.script.stays.get(&host).filter(|_| now < Moment(0) + self.script.healed);
            let end = |length| Some((now + machine.clock_offset + length, length));
            machine.tenure = stay.map(|&(length, idle)| Tenure { end: end(length), idle });
            self.later(host, Micros::ZERO, Local::Poll);
            self.make_node(host)?;
        }
        Ok(())
    }

    /// Starts the daemon's node, once the host has an id. One that has been in the cluster before need not wait for the
    /// ledger.
    pub(super) fn make_node(&mut self, host: usize) -> Result<()> {
        let Machine { id: Some(id), life, node: None, clock_offset, .. } = self.machines[host] else { return Ok(()) };
        let tuning = Tuning { fence: self.sabotage != Some(Sabotage::HostEpoch), ..self.script.tuning };
        let record = HostRecord::unconfirmed(id, Boot(life), self.profile(host));
        let survivors = self.attach(host)?;
        self.machines[host].node = Some(Node::new(self.now() + clock_offset, record, self.rng.u64(..), tuning));
        self.feed(host, self.machines[host].tenure.map(Input::Tenure).into_iter().chain(survivors).collect())
    }

    pub(super) fn crash(&mut self, host: usize, how: Crash) -> Result<()> {
        if how != Crash::Daemon {
            self.kill_reaper(host);
        }
        let machine = &mut self.machines[host];
        (machine.node, machine.deferred) = (None, None);
        machine.runs.clear();
        (machine.is_fed, machine.fed_until) = (false, Moment(0));
        (machine.is_on, machine.is_leaving, machine.has_joined, machine.life) = (false, false, false, machine.life + 1);
        machine.store.retain(|_, is_synced| match how {
            Crash::PowerCut => *is_synced || self.rng.bool(),
            how => how != Crash::Wipe,
        });
        self.checks.may_have_lost_files |= matches!(how, Crash::PowerCut | Crash::Wipe);
        if how == Crash::Wipe {
            (machine.key, machine.id) = (HostKey(self.rng.u64(..)), None);
            self.checks.has_wiped = true;
        }
        if how == Crash::Daemon {
            self.later(host, UNATTENDED_FOR, Local::Unattended);
        }
        Ok(())
    }

    pub(super) fn panic_in_manager(&mut self, number: usize) -> Result<()> {
        let Some(job) = self.checks.job(number, &self.records)? else { return Ok(()) };
        let Some(host) = self.place_if_awake(job.manager) else { return Ok(()) };
        let now = self.now() + self.machines[host].clock_offset;
        if let Some(node) = &mut self.machines[host].node {
            // Unlike `panic!`, this prints nothing.
            node.with_manager(now, job.id, |_, _| std::panic::resume_unwind(Box::new(PANIC)));
        }
        self.feed(host, Vec::new())
    }

    pub(super) fn resume(&mut self, host: usize) -> Result<()> {
        let (life, deferred) = (self.machines[host].life, self.machines[host].deferred.take());
        deferred.into_iter().flatten().try_for_each(|local| self.on_local(host, life, local))?;
        self.feed(host, Vec::new())
    }

    /// One host in five is taken to be far away, so that it is sent tasks ahead of its room.
    pub(super) fn on_packet(&mut self, host: usize, packet: Packet) -> Result<()> {
        let (now, machine) = (self.now(), &mut self.machines[host]);
        if let Some(node) = machine.node.as_mut().filter(|_| packet.from.0 % 5 == 3) {
            node.handle(now, Input::RoundTrip(packet.from, Micros::from_millis(160)));
        }
        self.on_local(host, self.machines[host].life, Local::Input(Input::Packet(packet)))
    }

    pub(super) fn on_local(&mut self, host: usize, life: u32, local: Local) -> Result<()> {
        let (now, machine) = (self.now(), &mut self.machines[host]);
        match (local, &mut machine.deferred) {
            (Local::Reap, _) => self.reap(host),
            _ if machine.life != life => Ok(()),
            (Local::Unattended, _) => self.crash(host, Crash::Kill),
            (local, Some(deferred)) => {
                deferred.push(local);
                Ok(())
            }
            (Local::Input(input), _) => self.feed(host, vec![input]),
            (Local::Feed(sent, mut inputs), _) => {
                ensure!(machine.last_fed <= sent, "host {host} read its feed out of order");
                machine.last_fed = sent;
                // A feed starts with all hosts, and so tells of those that were dropped while it was broken.
                if let (Some(Input::Managed(_)), Some(node)) = (inputs.first(), &machine.node) {
                    let id = |input: &Input| if let Input::Host(record) = input { Some(record.id) } else { None };
                    let dropped = node.dropped_hosts(&Vec::from_iter(inputs.iter().filter_map(id)));
                    inputs.splice(1..1, dropped.into_iter().map(Box::new).map(Input::Host));
                }
                self.feed(host, inputs)
            }
            (Local::Alarm, _) if machine.alarm > now => Ok(()),
            (Local::Alarm, _) => self.feed(host, Vec::new()),
            (Local::Checkpoint(attempt), _) => self.save_checkpoint(host, attempt),
            (Local::Probe(attempt), _) => self.probe(host, attempt),
            (Local::CallEnded(attempt), _) => self.end_call(host, attempt),
            (Local::Poll, _) => self.poll(host),
            (Local::Exit, _) => self.exit(host),
            (Local::Fetch(dispatch), _) => {
                let here = machine.id.unwrap_or_default();
                let missing: Vec<_> =
                    dispatch.work.files().filter(|input| !input.holders.contains(&here)).cloned().collect();
                let (delay, fetched) = self.obtain(host, &missing);
                self.later(host, delay, Local::Input(Input::Fetched(dispatch.attempt, fetched.map(|()| Bytes(1)))));
                Ok(())
            }
            (Local::Keep(sender, keep), _) => {
                let (delay, kept) = match machine.refusal(&keep.files) {
                    Some(refusal) => (Micros::ZERO, Err(refusal)),
                    None => self.obtain(host, &keep.files),
                };
                for file in keep.files.iter().filter(|_| keep.sync && kept.is_ok()) {
                    self.machines[host].store.insert((file.pin, file.blob.digest), true);
                }
                self.later(host, delay, Local::Input(Input::Kept(sender, keep.serial, kept.err())));
                Ok(())
            }
        }
    }

    /// Brings files into a host's store. Gives the outcome, and how long it takes to be known.
    fn obtain(&mut self, host: usize, files: &[InputFile]) -> (Micros, Result<(), FetchFailure>) {
        let (mut failure, mut delay) = (FetchFailure::default(), Micros::ZERO);
        for &InputFile { pin, blob: Blob { digest, .. }, ref holders, .. } in files {
            let mut absent = Vec::new();
            let is_got = self.machines[host].id.iter().chain(holders).any(|&holder| {
                let source = self.place_if_awake(holder).filter(|&source| self.can_talk(host, source));
                let has = source.map(|source| self.machines[source].has(digest));
                absent.extend((has == Some(false)).then_some(Absent { host: holder, file: pin.file, digest }));
                delay = if has.is_none() { GRACE } else { delay };
                has == Some(true)
            });
            if is_got {
                self.machines[host].store.entry((pin, digest)).or_insert(false);
            } else {
                failure.absent.extend(absent);
            }
        }
        (delay, if failure.absent.is_empty() { Ok(()) } else { Err(failure) })
    }

    pub(super) fn feed(&mut self, host: usize, inputs: Vec<Input>) -> Result<()> {
        let (now, machine, mut effects) = (self.now(), &mut self.machines[host], Vec::new());
        let Some(node) = &mut machine.node else { return Ok(()) };
        machine.feeds += 1;
        let is_checked = machine.feeds.is_multiple_of(self.script.feeds_per_check);
        let check = |node: &Node| match is_checked {
            true => node.check_invariants().map_err(|broken| anyhow!("on host {host}, {broken}")),
            false => Ok(()),
        };
        for input in inputs {
            node.handle(now + machine.clock_offset, input);
            check(node)?;
        }
        node.flush(now + machine.clock_offset, &mut effects);
        check(node)?;
        let wake_at = node.wake_at() - machine.clock_offset;
        if wake_at < machine.alarm || machine.alarm <= now {
            machine.alarm = wake_at;
            self.later(host, wake_at - now, Local::Alarm);
        }
        effects.into_iter().try_for_each(|effect| self.perform(host, effect))
    }

    pub(super) fn perform(&mut self, host: usize, effect: Effect) -> Result<()> {
        if let Effect::Stop(attempt) | Effect::Preempt(attempt) = effect {
            let ending = if matches!(effect, Effect::Stop(_)) { Ending::Cancelled } else { Ending::Preempted };
            if self.stop_run(host, attempt, ending)? {
                return Ok(());
            }
        }
        let (now, soon, machine) = (self.now(), Micros(self.rng.u64(100..200_000)), &mut self.machines[host]);
        match effect {
            Effect::Send(to, packet) => {
                if self.trace.is_some() {
                    packet.messages.iter().for_each(|message| {
                        self.note(format_args!("  h{host} -> #{to} {:.300}", format!("{message:?}")))
                    });
                }
                self.send_packet(host, to, packet);
            }
            Effect::Record(batches) => self.call(host, Call::Record(batches, true)),
            Effect::LookUp(job, epoch, lookups) => {
                self.look_up(host, job, epoch, &Vec::from_iter(lookups.tasks.iter().map(|task| task.cache_key)))?
            }
            Effect::Survey(job, epoch, survey) => self.survey(host, job, epoch, survey),
            Effect::Renew(renewals) => renewals.into_iter().for_each(|renewal| self.call(host, Call::Renew(renewal))),
            Effect::Fetch(dispatch) => self.later(host, soon, Local::Fetch(dispatch)),
            Effect::Keep(sender, keep) => self.later(host, soon, Local::Keep(sender, keep)),
            Effect::Start(dispatch, ..) => self.start(host, dispatch)?,
            Effect::Preempt(attempt) => {
                if let Some(process) = machine.processes.get_mut(&attempt) {
                    (process.why, process.end) =
                        (process.why.take().or(Some(Ending::Preempted)), process.end.map(|_| now));
                    self.later(host, soon, Local::Reap);
                }
            }
            Effect::Control(attempt, RunMode { class, is_frozen }) => {
                let Some(process) = machine.processes.get_mut(&attempt) else { return Ok(()) };
                process.class = class;
                self.checks.on_classed(host, &process.dispatch, class)?;
                if process.why.is_none() && process.paused.is_some() != is_frozen {
                    let left = process.end.map_or_else(|left| left, |end| end - now);
                    let left = std::mem::replace(&mut process.paused, is_frozen.then_some(left)).unwrap_or(BUSY);
                    process.end = process.end.map(|_| now + left).map_err(|_| left);
                    self.later(host, left, Local::Reap);
                }
            }
            Effect::Stop(attempt) if machine.is_leaving && self.sabotage == Some(Sabotage::Stopping) => {
                self.later(host, soon, Local::Input(Input::Exited(attempt, Box::new(Ending::Cancelled.into()))))
            }
            Effect::Stop(attempt) | Effect::Evict(attempt) => {
                let why = if matches!(effect, Effect::Stop(_)) { Ending::Cancelled } else { Ending::Evicted };
                if let Some(process) = machine.processes.get_mut(&attempt).filter(|process| process.why.is_none()) {
                    let grace = process.end.map_or(Micros::ZERO, |end| (end - now).min(soon * 15));
                    (process.why, process.end) = (Some(why), process.end.map(|_| now + grace));
                    self.later(host, grace, Local::Reap);
                }
            }
            Effect::Lease(lease_generation, until) => {
                let until = until - machine.clock_offset;
                machine.lease = Some((lease_generation, until));
                self.later(host, until - now, Local::Reap);
                self.reap(host)?;
            }
            Effect::Extend(attempt, lease_generation) => {
                machine.processes.entry(attempt).and_modify(|process| process.lease_generation = lease_generation);
                self.checks.tally.renewed += 1;
                self.reap(host)?;
            }
            Effect::Checkpoint(attempt) => self.later(host, Micros::from_secs(1), Local::Checkpoint(attempt)),
            Effect::Probe(attempt) => {
                let is_follower = machine.processes.get(&attempt).is_some_and(|it| it.dispatch.work.is_follower());
                self.later(host, if is_follower { soon / 4 } else { soon * 10 }, Local::Probe(attempt))
            }
            Effect::Forget(attempts) => attempts.iter().for_each(|attempt| _ = machine.ended.remove(attempt)),
            Effect::Detach => self.later(host, soon, Local::Input(Input::Detached)),
            Effect::Timeout(..) => {}
            Effect::Unpin(pins) => machine.store.retain(|(pin, _), _| !pins.contains(pin)),
            Effect::Close { key, purge } => machine.store.retain(|(pin, _), _| pin.job != key || pin.result || !purge),
            Effect::Load(job) => self.load(host, *job)?,
            Effect::Announce(presence, command) => self.announce(host, presence, command)?,
            Effect::Ask(query) => self.answer(host, query)?,
            Effect::HandedOver(outcome) => {
                self.note(format_args!("h{host} has handed over: {outcome:?}"));
                self.checks.on_handed_over(host, &outcome, &self.machines, &self.records)?
            }
            Effect::Exit => self.later(host, Micros::ZERO, Local::Exit),
            Effect::CopyLogs(sender, serial) => self.later(host, soon, Local::Input(Input::Kept(sender, serial, None))),
            Effect::Leave(_) if machine.is_leaving => {}
            // The machine comes back as a temporary host until the trouble is over, and then as a lasting one.
            Effect::Leave(_) => {
                self.checks.tally.terms_ended += 1;
                self.after(Micros::ZERO, Event::Fault(Fault::Stop(host, StopMode::Thorough)));
                self.after(soon * 100, Event::Fault(Fault::Restart(host)));
            }
            Effect::Reply(attempt, reply) => self.on_call_reply(host, attempt, &reply),
            Effect::Events(_, line, events) => self.tell_agent(Act::Events(line, events)),
            Effect::HangUp(_, line) => self.tell_agent(Act::HangUp(line)),
            Effect::Count(_) => {}
            Effect::GaveUp(other) => self.note(format_args!("h{host} takes #{other} for down")),
        }
        Ok(())
    }
}
