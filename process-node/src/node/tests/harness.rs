//! Drives one node by script. Each action is followed by [`Harness::expect`], with all that the node does in return, and
//! anything unexpected fails the test. The node's invariants are checked after every input.
//!
//! The node has four CPUs and 4G. Its one peer has none, and stands for the managers of jobs 11 and up. The ledger is the
//! real state machine, and answers renewals and batches by itself.

use std::sync::Arc;

use apollo_job_manager::manager::Assignment;
use apollo_resource_monitor::Broadcast;
use apollo_shared::model::estimate::Estimate;
use apollo_shared::model::ids::{AttemptId, Boot, Epoch, HostId, HostKey, JobId, JobKey, LeaseGeneration};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::JobRank;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Command, Ending, HostProfile, HostRecord, JobRecord, Presence, Submit, Verdict};
use apollo_shared::stored::spec::{JobSpec, Step, Submission};
use apollo_shared::tuning::Tuning;
use apollo_shared::wire::peer::message::{Body, Dispatch, Message, Packet, ToHost, ToManager};

use crate::ledger::leader::controller::Controller;
use crate::ledger::state::{Change, MemoryRecords, Reader, apply};
use crate::node::link::Link;
use crate::node::queue::Queue;
use crate::node::{Answer, Effect, Input, Node, Output, Query, Sender};

pub const HERE: HostId = HostId(1);
pub const PEER: HostId = HostId(2);
/// Each action takes this long, which is enough for every message that it causes to be sent.
const ACTION_TIME: Micros = Micros::from_millis(30);
const PEER_HEARTBEAT: Micros = Micros::from_millis(500);

pub fn room(cpus: u32, gib: u64) -> Resources {
    Resources::new(MilliCpus::whole(cpus), Bytes(gib << 30))
}

/// A regular attempt of job 11 in its first epoch, which may wait for an hour.
pub fn task(serial: u64, cpus: u32, secs: u64) -> Dispatch {
    Dispatch {
        attempt: AttemptId { job: JobId(11), epoch: Epoch(1), serial },
        need: room(cpus, 0),
        runtime: Estimate::exactly(Micros::from_secs(secs)),
        patience: Micros::from_secs(3_600),
        ..Dispatch::default()
    }
}

pub struct Harness {
    pub now: Moment,
    pub node: Node,
    /// While it is, the ledger's feed is broken, and renewals and batches get no answer.
    pub is_cut_off: bool,
    /// The serial numbers of the queued tasks that the manager has had news of, each with its wait in seconds.
    pub told_starts: Vec<(u64, u64)>,
    ledger: MemoryRecords,
    controller: Controller,
    peer: Peer,
    /// What the node has done since the last [`Self::expect`].
    events: Vec<String>,
    inputs: Vec<Input>,
    dispatched: Vec<AttemptId>,
    lease_generation: LeaseGeneration,
    /// The effects that wait for the test to answer them.
    load: Option<Box<JobRecord>>,
    proposal: Option<(Option<Presence>, Command)>,
}

struct Peer {
    link: Link,
    queue: Queue,
    broadcast: Broadcast,
    report_at: Moment,
}

impl Harness {
    /// Both hosts have joined and greeted each other, and the node has a lease.
    pub fn new() -> Self {
        let (now, tuning) = (Moment(0) + Micros::from_secs(1), Tuning::default());
        let profile = |key: u64, capacity| {
            HostProfile::plain(HostKey(key), format!("h{key}"), ([127, 0, 0, 1], key as u16).into(), capacity)
        };
        let mut harness = Self {
            now,
            node: Node::new(now, HostRecord::unconfirmed(HERE, Boot(1), profile(1, room(4, 4))), 1, tuning),
            is_cut_off: false,
            told_starts: Vec::new(),
            ledger: MemoryRecords::new(),
            controller: Controller::new(now),
            peer: Peer {
                link: Link::new(Boot(1)),
                queue: Queue::new(PEER, Resources::NONE, Vec::new(), tuning),
                broadcast: Broadcast::new(Boot(1), Resources::NONE, tuning),
                report_at: now,
            },
            events: Vec::new(),
            inputs: Vec::new(),
            dispatched: Vec::new(),
            lease_generation: LeaseGeneration(0),
            load: None,
            proposal: None,
        };
        for profile in [profile(1, room(4, 4)), profile(2, Resources::NONE)] {
            harness.apply(Command::Join { profile, id: None, boot: Boot(1), rename: false });
        }
        harness.wait(1).expect(["lease generation 1"]);
        harness
    }

    /// Asserts that the node has done just this since the last call, in any order.
    #[track_caller]
    pub fn expect<const N: usize>(&mut self, mut expected: [&str; N]) {
        let mut events = std::mem::take(&mut self.events);
        events.sort_unstable();
        expected.sort_unstable();
        assert_eq!(events, expected);
    }

    #[track_caller]
    pub fn wait(&mut self, secs: u64) -> &mut Self {
        self.run_for(Micros::from_secs(secs))
    }

    #[track_caller]
    pub fn input(&mut self, input: Input) -> &mut Self {
        self.inputs.push(input);
        self.run_for(ACTION_TIME)
    }

    /// Sends a message from the job's manager on the peer.
    #[track_caller]
    pub fn tell(&mut self, job: u64, epoch: u32, message: ToHost) -> &mut Self {
        let message = Message { job: JobId(job), epoch: Epoch(epoch), body: Body::ToHost(message) };
        self.peer.link.send(self.now, message, true);
        self.run_for(ACTION_TIME)
    }

    /// A job with a lower id has the better rank.
    #[track_caller]
    pub fn dispatch(&mut self, task: Dispatch) -> &mut Self {
        let AttemptId { job, epoch, .. } = *self.dispatched.push_mut(task.attempt);
        let task = Dispatch { job_rank: JobRank { job, ..JobRank::default() }, ..task };
        self.tell(job.0, epoch.0, ToHost::Dispatch(Arc::new(task)))
    }

    pub fn attempt(&self, serial: u64) -> AttemptId {
        *self.dispatched.iter().find(|attempt| attempt.serial == serial).unwrap()
    }

    #[track_caller]
    pub fn exit(&mut self, serial: u64, ending: Ending) -> &mut Self {
        self.input(Input::Exited(self.attempt(serial), Box::new(ending.into())))
    }

    /// Has the ledger commit a command that came from elsewhere.
    #[track_caller]
    pub fn command(&mut self, command: Command) -> &mut Self {
        self.apply(command);
        self.run_for(ACTION_TIME)
    }

    /// Submits a job with one task that fits no host, so that its manager only waits.
    #[track_caller]
    pub fn submit(&mut self, manager: HostId, after: &[u64]) -> &mut Self {
        let steps = vec![Step { cpus: MilliCpus::whole(64), ..Step::default() }];
        let spec =
            Arc::new(JobSpec { steps, after_any: after.iter().copied().map(JobId).collect(), ..JobSpec::default() });
        self.command(Command::Submit(Box::new(Submit {
            key: JobKey(self.ledger().last_job().unwrap().0 + 1),
            after: spec.after_any.clone(),
            submission: Submission { spec, blobs: Vec::new(), history: Vec::new() },
            tasks: 1,
            manager,
            input_holders: Vec::new(),
            initial_watermark: 1,
            at: self.now,
        })))
    }

    /// The answer to the load that is out.
    pub fn assignment(&mut self) -> Box<Assignment> {
        let record = *self.load.take().expect("no load is out");
        let submission = self.ledger().submission(record.id).unwrap().unwrap();
        Box::new(Assignment::new(record, submission))
    }

    #[track_caller]
    pub fn load(&mut self) -> &mut Self {
        let assignment = self.assignment();
        self.input(Input::Loaded(assignment))
    }

    /// Commits what the node's shutdown has announced or proposed.
    #[track_caller]
    pub fn commit(&mut self) -> &mut Self {
        let (presence, command) = self.proposal.take().expect("nothing is proposed");
        self.apply(command.clone());
        match presence {
            Some(presence) => self.input(Input::Announced(presence, Ok(()))),
            None => self.answer(Answer::Committed(command)),
        }
    }

    #[track_caller]
    pub fn answer(&mut self, answer: Answer) -> &mut Self {
        self.input(Input::Answered(Box::new(Ok(answer))))
    }

    pub fn ledger(&self) -> Reader<'_> {
        Reader(&self.ledger)
    }

    pub fn job(&self, job: u64) -> JobRecord {
        self.ledger().job(JobId(job)).unwrap().unwrap()
    }

    fn apply(&mut self, command: Command) -> Verdict {
        let mut changes = Vec::new();
        let verdict = apply(&mut self.ledger, command, &mut changes).unwrap();
        for change in changes.into_iter().filter(|_| !self.is_cut_off) {
            match change {
                Change::Host(host) => self.inputs.push(Input::Host(Box::new(host))),
                Change::Duty(HERE, job) => self.inputs.push(Input::Job(Box::new(job))),
                _ => {}
            }
        }
        verdict
    }

    #[track_caller]
    fn run_for(&mut self, time: Micros) -> &mut Self {
        self.expect([]);
        let end = self.now + time;
        loop {
            self.run_peer();
            for input in std::mem::take(&mut self.inputs) {
                self.node.handle(self.now, input);
                self.node.check_invariants().unwrap();
            }
            let mut effects = Vec::new();
            self.node.flush(self.now, &mut effects);
            self.node.check_invariants().unwrap();
            effects.into_iter().for_each(|effect| self.perform(effect));
            if self.inputs.is_empty() {
                let next =
                    self.peer.link.due().into_iter().fold(self.node.wake_at().min(self.peer.report_at), Moment::min);
                self.now = next.clamp(self.now, end);
                if next > end {
                    return self;
                }
            }
        }
    }

    fn run_peer(&mut self) {
        let (now, peer) = (self.now, &mut self.peer);
        if peer.report_at <= now || peer.link.due().is_some_and(|at| at <= now) {
            let report = peer.broadcast.report(now, peer.queue.settle(now, &mut Output::default()));
            self.inputs.push(Input::Packet(Packet { report: Some(report), ..peer.link.take_packet(now, PEER) }));
            peer.report_at = now + PEER_HEARTBEAT;
        }
    }

    fn perform(&mut self, effect: Effect) {
        let event = match effect {
            Effect::Send(_, mut packet) => {
                let received = self.peer.link.receive(self.now, &mut packet);
                return received
                    .into_iter()
                    .flat_map(|received| received.messages)
                    .for_each(|sent| self.on_message(sent));
            }
            Effect::Count(_) => return,
            Effect::Renew(_) if self.is_cut_off => return,
            Effect::Renew(renewals) => {
                let grant = self.controller.on_renewal(self.now, Reader(&self.ledger), &renewals[0]).unwrap();
                return self.inputs.extend(grant.map(Input::Granted));
            }
            Effect::Record(_) if self.is_cut_off => return self.inputs.push(Input::Recorded(None)),
            Effect::Record(batches) => {
                let Verdict::Recorded { deposed } = self.apply(Command::Record(batches)) else {
                    panic!("not recorded")
                };
                return self.inputs.push(Input::Recorded(Some(deposed)));
            }
            Effect::Lease(generation, _) if generation == self.lease_generation => return,
            Effect::Lease(generation, _) => {
                self.lease_generation = generation;
                format!("lease generation {}", generation.0)
            }
            Effect::Start(task, _, _) => format!("start {}", task.attempt.serial),
            Effect::Forget(_) | Effect::Probe(_) => return,
            Effect::Extend(attempt, generation) => format!("extend {} to {}", attempt.serial, generation.0),
            Effect::Fetch(task) => format!("fetch {}", task.attempt.serial),
            Effect::Stop(attempt) => format!("stop {}", attempt.serial),
            Effect::Evict(attempt) => format!("evict {}", attempt.serial),
            Effect::Preempt(attempt) => format!("kill {}", attempt.serial),
            Effect::Control(attempt, how) => {
                format!("{} {}", if how.is_frozen { "freeze" } else { "thaw" }, attempt.serial)
            }
            Effect::Close { key, .. } => format!("close job {}", key.0),
            Effect::Load(job) => {
                let job = self.load.insert(job);
                format!("load job {} in epoch {}", job.id.0, job.epoch.0)
            }
            Effect::Announce(presence, command) => {
                self.proposal = Some((Some(presence), command));
                format!("announce {presence:?}")
            }
            Effect::Ask(query) => self.describe(query),
            Effect::HandedOver(outcome) => {
                let stranded = Vec::from_iter(outcome.stranded.iter().map(|job| job.0));
                format!(
                    "handed over all but {stranded:?}{}",
                    outcome.trouble.map_or(String::new(), |why| format!(": {why}"))
                )
            }
            other => format!("{other:?}").to_lowercase(),
        };
        self.events.push(event);
    }

    fn describe(&mut self, query: Query) -> String {
        match query {
            Query::LiveJobs => "list live jobs".into(),
            Query::FileLocations(from) => format!("list files from job {}", from.0),
            Query::Job(job) => format!("read job {}", job.0),
            Query::SoleCopies(job, manager) => format!("ask host {} about job {}", manager.0, job.0),
            Query::HasLogs => "look for logs".into(),
            Query::CopyLogs(holder) => format!("copy logs to host {}", holder.0),
            Query::Propose(command) => match self.proposal.insert((None, command)).1 {
                Command::Repair { job, manager, .. } => format!("have host {} repair job {}", manager.0, job.0),
                Command::LogHolder { log_holder, .. } => format!("name host {} log holder", log_holder.0),
                ref other => format!("{other:?}"),
            },
        }
    }

    /// The peer's own queue answers the node's managers. What the node tells the peer's managers is an event.
    fn on_message(&mut self, Message { job, epoch, body }: Message) {
        let message = match body {
            Body::ToManager(message) => message,
            Body::ToHost(message) => {
                let mut out = Output::default();
                self.peer.queue.on_message(self.now, Sender { host: HERE, job, epoch }, message, &mut out);
                return out
                    .messages
                    .into_iter()
                    .for_each(|(_, answer)| _ = self.peer.link.send(self.now, answer, true));
            }
        };
        self.events.push(match message {
            ToManager::Queued { attempt, start_in, .. } => {
                return self.told_starts.push((attempt.serial, start_in.secs_f64().round() as u64));
            }
            ToManager::Outlook(..) => return,
            ToManager::Started { attempt, requeued: false, .. } => format!("{} started", attempt.serial),
            ToManager::Started { attempt, .. } => format!("{} started out of turn", attempt.serial),
            ToManager::Bounced { attempt, recalled: false, .. } => format!("{} bounced", attempt.serial),
            ToManager::Bounced { attempt, .. } => format!("{} recalled", attempt.serial),
            ToManager::Finished { attempt, exit, .. } => format!("{} ended {:?}", attempt.serial, exit.ending),
            ToManager::Frozen(attempt, true) => format!("{} frozen", attempt.serial),
            ToManager::Frozen(attempt, false) => format!("{} thawed", attempt.serial),
            ToManager::Holding { attempts, .. } => {
                format!("holding {:?}", Vec::from_iter(attempts.iter().map(|held| held.attempt.serial)))
            }
            other => format!("{other:?}"),
        });
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.expect([]);
        }
    }
}
