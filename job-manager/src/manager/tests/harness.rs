//! Drives one manager with no network, disk or clock.
//!
//! After each input the manager acts, and its invariants are checked. What it sends is kept as lines such as
//! `"2: dispatch a"`, with the host first. A script must [`Harness::expect`] them all before its next input and before its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apollo_shared::model::estimate::{Fit, StepHistory};
use apollo_shared::model::files::{Blob, Digest};
use apollo_shared::model::ids::{AttemptId, Epoch, HostId, JobId, JobKey, TaskId};
use apollo_shared::model::ranges;
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::stored::record::{Batch, Ending, JobRecord, JobState, Outcome, Presence, TaskRecord};
use apollo_shared::stored::spec::{JobSpec, Submission};
use apollo_shared::wire::peer::message::{Body, Dispatch, Exit, FetchFailure, Held, ToHost, ToManager};
use apollo_shared::wire::peer::quota::{Allowance, TokenLimit};
use fastrand::Rng;

use super::cluster::{FILE_SIZE, FakeCluster};
use crate::compile::jobfile::{Origin, compile};
use crate::graph::Phase;
use crate::manager::{Assignment, Context, Manager};

pub const SUCCESS: Ending = Ending::Exited(0);
/// Every step is known from earlier jobs to take this long.
const RUNTIME: Micros = Micros::from_secs(10);
const JOB: JobId = JobId(1);

pub struct Harness {
    pub manager: Manager,
    pub cluster: FakeCluster,
    /// The hosts that have the job's interest in regular room.
    pub interests: BTreeSet<u32>,
    now: Moment,
    /// The job as the ledger has it.
    stored: Assignment,
    pub summarised: BTreeSet<TaskId>,
    dispatches: Vec<(u32, Arc<Dispatch>)>,
    /// The serial numbers of each host's unanswered orders to keep files.
    orders: BTreeMap<u32, Vec<u64>>,
    unread: Vec<String>,
}

/// The manager's own host is 0, which is not in the cluster.
fn lend<T>(now: Moment, view: &mut FakeCluster, call: impl FnOnce(&mut Context) -> T) -> (T, Vec<(u32, ToHost)>) {
    let (mut rng, mut outbox, (skew, tuning)) = (Rng::with_seed(1), Vec::new(), Default::default());
    let result = call(&mut Context { now, skew, here: HostId(0), tuning, view, rng: &mut rng, outbox: &mut outbox });
    let sent = outbox.into_iter().map(|(host, message)| match message.body {
        Body::ToHost(message) => (host.0, message),
        other => panic!("a manager sent {other:?}"),
    });
    (result, sent.collect())
}

fn new_manager(now: Moment, cluster: &mut FakeCluster, stored: &Assignment) -> Manager {
    lend(now, cluster, |cx| Manager::new(cx, stored.clone(), false)).0.expect("the job is sound")
}

/// What a task writes on this host. It differs from host to host.
pub fn output_of(host: u32) -> Blob {
    Blob { digest: Digest([host as u8; 32]), size: FILE_SIZE, ..Blob::default() }
}

impl Harness {
    /// Starts a job with these steps, in the syntax of a job file.
    pub fn new(hosts: u32, steps: &str) -> Self {
        Self::with(hosts, steps, |_, _| {})
    }

    pub fn with(hosts: u32, steps: &str, change: impl FnOnce(&mut JobRecord, &mut JobSpec)) -> Self {
        let compiled = compile(&format!("defaults.run = 'work'\n{steps}"), ".".as_ref(), Origin::Flags);
        let mut spec = JobSpec::clone(compiled.unwrap_or_else(|problems| panic!("{problems}")).plan.spec());
        let now = Moment(100_000_000);
        let mut record = JobRecord {
            last_manager: None,
            id: JOB,
            key: JobKey(1),
            name: String::new(),
            group: String::new(),
            user: String::new(),
            state: JobState::Running,
            manager: HostId(0),
            epoch: Epoch(1),
            after: Vec::new(),
            after_any: Vec::new(),
            conditions: Default::default(),
            hold: Default::default(),
            updates: 0,
            settled: false,
            is_repairing: false,
            cause: None,
            submitted: now,
            ended: None,
            progress: Default::default(),
            batches: 0,
            segments: 0,
            calls: None,
            revision: None,
            software: Vec::new(),
            input_holders: Vec::new(),
            initial_watermark: u32::MAX,
            is_rationed: false,
            dropped: Vec::new(),
            annotations: None,
            single_copy: None,
            is_fetched: false,
        };
        change(&mut record, &mut spec);
        let runtime = Fit { samples: 8, mean: RUNTIME.secs_f64(), ..Fit::default() };
        let known = StepHistory { runtime, error: 0.05, ..StepHistory::default() };
        let submission =
            Submission { history: vec![Some(known); spec.steps.len()], spec: spec.into(), blobs: Vec::new() };
        let stored = Assignment::new(record, submission);
        let mut cluster = FakeCluster::new(hosts);
        let manager = new_manager(now, &mut cluster, &stored);
        let (interests, summarised, dispatches, orders, unread) = Default::default();
        let mut harness = Self { manager, cluster, interests, now, stored, summarised, dispatches, orders, unread };
        harness.act();
        harness
    }

    fn call(&mut self, call: impl FnOnce(&mut Manager, &mut Context)) {
        let ((), sent) = lend(self.now, &mut self.cluster, |cx| call(&mut self.manager, cx));
        self.manager.check_invariants().unwrap();
        sent.into_iter().for_each(|(host, message)| self.on_sent(host, message));
    }

    fn act(&mut self) {
        self.call(|manager, cx| manager.act(cx));
    }

    fn on_sent(&mut self, host: u32, message: ToHost) {
        let name = |id: AttemptId| {
            let sent = self.dispatches.iter().find(|(_, dispatch)| dispatch.attempt == id);
            sent.map_or("an unsent attempt".into(), |(_, dispatch)| dispatch.work.task.clone())
        };
        let line = match message {
            ToHost::Interest { class, job_rank, .. } => {
                if class == Class::Regular {
                    _ = if job_rank.is_some() { self.interests.insert(host) } else { self.interests.remove(&host) };
                }
                return;
            }
            ToHost::Dispatch(dispatch) => {
                self.dispatches.push((host, dispatch.clone()));
                let class = if dispatch.info.class == Class::Regular { "" } else { " as opportunistic" };
                format!("dispatch {}{class}", dispatch.work.task)
            }
            ToHost::Keep(keep) => {
                self.orders.entry(host).or_default().push(keep.serial);
                format!("{} {}", if keep.sync { "sync" } else { "keep" }, keep.files[0].path)
            }
            ToHost::Recall(id) => format!("recall {}", name(id)),
            ToHost::Supersede(id) => format!("supersede {}", name(id)),
            ToHost::Halt(id) => format!("halt {}", name(id)),
            ToHost::Reclass(id, Class::Regular) => format!("upgrade {}", name(id)),
            ToHost::Reclass(id, Class::Opportunistic) => format!("downgrade {}", name(id)),
            ToHost::Recorded(ids) => format!("recorded {}", Vec::from_iter(ids.into_iter().map(name)).join(" ")),
            ToHost::Renew(id, generation) => format!("renew {} to {}", name(id), generation.0),
            ToHost::NextCheckpoint(id) => format!("next checkpoint of {}", name(id)),
            ToHost::Unpin(_) => "unpin".into(),
            ToHost::Close { .. } => "close".into(),
            other => format!("{other:?}").to_lowercase(),
        };
        self.unread.push(format!("{host}: {line}"));
    }

    /// Asserts that exactly these messages have been sent since the last call.
    #[track_caller]
    pub fn expect(&mut self, lines: &[&str]) {
        assert_eq!(std::mem::take(&mut self.unread), lines);
    }

    /// The messages that have been sent since the last call, for a script that has too many to list.
    pub fn take_sent(&mut self) -> Vec<String> {
        std::mem::take(&mut self.unread)
    }

    /// Gives the manager any input, and lets it act.
    #[track_caller]
    pub fn input(&mut self, input: impl FnOnce(&mut Manager, &mut Context)) -> &mut Self {
        self.expect(&[]);
        self.call(input);
        self.act();
        self
    }

    /// Lets time pass. The manager acts only at the times that it has asked for.
    #[track_caller]
    pub fn wait(&mut self, secs: u64) -> &mut Self {
        self.expect(&[]);
        let until = self.now + Micros::from_secs(secs);
        while let Some(at) = self.manager.wake_at().filter(|&at| at <= until) {
            self.now = at.max(self.now + Micros::from_millis(1));
            self.act();
        }
        self.now = self.now.max(until);
        self
    }

    pub fn task(&self, name: &str) -> TaskId {
        let plan = self.manager.job.tasks.plan();
        plan.tasks().find(|&task| plan.task_name(task) == name).expect("the job has such a task")
    }

    pub fn phase(&self, name: &str) -> Phase {
        self.manager.job.tasks.phase(self.task(name))
    }

    /// The ledger's record of a task.
    pub fn stored(&self, name: &str) -> &TaskRecord {
        self.stored.tasks.records.iter().find(|record| record.task == self.task(name)).expect("the task is recorded")
    }

    /// The last dispatch of a task to a host.
    pub fn dispatch(&self, host: u32, name: &str) -> Arc<Dispatch> {
        let sent = self.dispatches.iter().rfind(|(to, dispatch)| *to == host && dispatch.work.task == name);
        sent.expect("the task was sent there").1.clone()
    }

    /// A host sends a message about its attempt of a task.
    #[track_caller]
    pub fn tell(&mut self, host: u32, name: &str, message: impl FnOnce(AttemptId) -> ToManager) -> &mut Self {
        let message = message(self.dispatch(host, name).attempt);
        if matches!(message, ToManager::Finished { .. } | ToManager::Bounced { .. } | ToManager::Unfetched { .. }) {
            self.cluster.host(host).booked.pop();
        }
        self.input(|manager, cx| manager.on_message(cx, HostId(host), message))
    }

    #[track_caller]
    pub fn start(&mut self, host: u32, name: &str) -> &mut Self {
        let (wait, transfer) = (Micros::ZERO, Micros::ZERO);
        self.tell(host, name, |attempt| ToManager::Started { attempt, wait, transfer, requeued: false })
    }

    #[track_caller]
    pub fn finish(&mut self, host: u32, name: &str, ending: Ending) -> &mut Self {
        self.leave(host, name, ending, output_of(host))
    }

    #[track_caller]
    pub fn leave(&mut self, host: u32, name: &str, ending: Ending, output: Blob) -> &mut Self {
        let count = if ending.is_success() { self.dispatch(host, name).work.outputs.len() } else { 0 };
        let exit = Box::new(Exit { outputs: vec![output; count], ..ending.into() });
        let actual = Timing { runtime: RUNTIME, ..Timing::default() };
        self.tell(host, name, |attempt| ToManager::Finished { attempt, actual, exit })
    }

    #[track_caller]
    pub fn bounce(&mut self, host: u32, name: &str, recalled: bool) -> &mut Self {
        self.tell(host, name, |attempt| ToManager::Bounced { attempt, fetched: false, recalled })
    }

    /// A host says that it has all the files that it was asked to keep.
    #[track_caller]
    pub fn kept(&mut self, host: u32) -> &mut Self {
        self.answer_orders(host, None)
    }

    #[track_caller]
    pub fn has_no_room(&mut self, host: u32) -> &mut Self {
        self.answer_orders(host, Some(FetchFailure { is_local: true, ..FetchFailure::default() }))
    }

    #[track_caller]
    fn answer_orders(&mut self, host: u32, failure: Option<FetchFailure>) -> &mut Self {
        let orders = self.orders.remove(&host).expect("the host has an order").into_iter();
        let answers = orders.map(|serial| ToManager::Kept { serial, failure: failure.clone() });
        self.input(|manager, cx| answers.for_each(|answer| manager.on_message(cx, HostId(host), answer)))
    }

    /// A host answers an `adopt`: it runs these tasks, and has dropped what was only queued.
    #[track_caller]
    pub fn holding(&mut self, host: u32, names: &[&str]) -> &mut Self {
        self.holding_since(host, names, Micros::ZERO)
    }

    #[track_caller]
    pub fn holding_since(&mut self, host: u32, names: &[&str], age: Micros) -> &mut Self {
        let held = |name: &&str| {
            let Dispatch { attempt, task, info, .. } = *self.dispatch(host, name);
            Held {
                attempt,
                task,
                info,
                age,
                actual: Timing::default(),
                is_frozen: false,
                checkpoint: None,
                probed: None,
                exit: None,
            }
        };
        let attempts = names.iter().map(held).collect();
        self.cluster.host(host).booked.truncate(names.len());
        let lease_generation = Some(self.cluster.host(host).record.lease_generation);
        let message = ToManager::Holding { attempts, lease_generation, is_last: true };
        self.input(|manager, cx| manager.on_message(cx, HostId(host), message))
    }

    /// The manager's own host gives up on a silent one. The ledger has yet to.
    #[track_caller]
    pub fn go_down(&mut self, host: u32) -> &mut Self {
        let host = self.cluster.host(host);
        (host.is_down, host.silence) = (true, Micros::from_secs(100));
        self.input(|manager, _| manager.on_hosts_changed())
    }

    /// The ledger says that a host's lease has run out.
    #[track_caller]
    pub fn lose(&mut self, host: u32) -> &mut Self {
        self.cluster.host(host).record.presence = Presence::Lost;
        self.go_down(host)
    }

    /// A host that was lost, or whose daemon has restarted, is up in a new lease generation.
    #[track_caller]
    pub fn come_back(&mut self, host: u32) -> &mut Self {
        let back = self.cluster.host(host);
        (back.is_down, back.silence, back.record.presence) = (false, Micros::ZERO, Presence::Up);
        back.record.lease_generation.0 += 1;
        self.input(|manager, cx| manager.on_reset(cx.now, HostId(host)))
    }

    /// The ledger's leader hears the job's demand, lends it tokens for this many CPUs, and lets it keep no more.
    #[track_caller]
    pub fn lend_tokens(&mut self, cpus: u32) -> &mut Self {
        let tokens = Resources::new(MilliCpus::whole(cpus), Bytes::mib(1 << 20));
        let token_limit = Some(TokenLimit { tokens, kept: tokens, has_loan: false });
        let allowance = Allowance { job: JOB, epoch: self.manager.epoch(), token_limit, fair_share: None };
        self.input(|manager, cx| {
            manager.demand(cx.now, cx.view);
            manager.on_allowance(allowance);
        })
    }

    /// The ledger takes the batch that is due.
    #[track_caller]
    pub fn record(&mut self) -> Batch {
        self.expect(&[]);
        assert!(self.manager.batch_due().is_some(), "no batch is due");
        let batch = self.manager.take_batch(self.now, &self.cluster);
        for new in &batch.tasks {
            let old = self.stored.tasks.records.extract_if(.., |old| old.task == new.task).next();
            self.stored.tasks.records.push(new.filled_in(old.as_ref()));
        }
        self.stored.tasks.records.sort_by_key(|record| record.task);
        self.summarised.retain(|&task| batch.tasks.iter().all(|record| record.task != task));
        self.summarised.extend(batch.summarised.iter().cloned().flatten().map(TaskId));
        ranges::unite(&mut self.stored.scope, batch.scope.iter().cloned());
        self.stored.watermarks.extend(&batch.watermarks);
        (self.stored.record.batches, self.stored.record.progress) = (batch.number + 1, batch.progress);
        self.input(|manager, cx| assert_eq!(manager.on_recorded(cx, &batch), batch.end.is_some()));
        batch
    }

    /// The manager dies, and a new one starts from what the ledger has.
    #[track_caller]
    pub fn take_over(&mut self) -> &mut Self {
        self.stored.record.epoch.0 += 1;
        let mut read = self.stored.clone();
        for record in read.tasks.records.extract_if(.., |record| self.summarised.contains(&record.task)) {
            read.tasks.summary.push(record.task.0..record.task.0 + 1, Outcome::of(&record).unwrap());
        }
        self.manager = new_manager(self.now, &mut self.cluster, &read);
        self.input(|_, _| {})
    }
}

impl Drop for Harness {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.expect(&[]);
        }
    }
}
