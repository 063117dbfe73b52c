//! One host's roles, joined: its queue, its resource monitor and its job managers.
//!
//! A `Node` reads no clock, socket, disk or global random source. Its driver feeds it any number of [`Input`]s, calls
//! [`Node::flush`], carries out the [`Effect`]s, and comes back by [`Node::wake_at`].

mod admission;
mod claims;
mod fences;
mod lease;
mod link;
mod managers;
mod queue;

use std::collections::BTreeSet;
use std::sync::Arc;

use apollo_job_manager::manager::{Assignment, Context, News};
use apollo_resource_monitor::{Broadcast, View};
use apollo_shared::files::Pin;
use apollo_shared::ids::{AttemptId, Boot, Epoch, HostId, JobId, JobKey, TaskId, Tenure};
use apollo_shared::lease::{Grant, Renewal};
use apollo_shared::matrix::{Disk, Report};
use apollo_shared::message::{Body, Dispatch, Exit, FetchFailure, Keep, LOOKAHEAD, Message, Packet, ToHost, ToManager};
use apollo_shared::named::Stock;
use apollo_shared::overview::Outlook;
use apollo_shared::record::{Batch, HostRecord};
use apollo_shared::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::rpc::Why;
use apollo_shared::sharing::{Allowance, ByClass, Class};
use apollo_shared::spec::JobSpec;
use apollo_shared::time::{Moment, Skew};
use apollo_shared::timeline::SHORTEST;
use apollo_shared::tuning::Tuning;
use apollo_shared::view::ClusterView;
use fastrand::Rng;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use self::admission::Picks;
use self::lease::Renewer;
use self::link::Link;
use self::managers::Managers;
use self::queue::Queue;
pub use self::queue::Sender;

/// The queue and the managers of one host answer each other this many times in a flush, at most.
const MOST_ROUNDS: usize = 16;
#[derive(Debug)]
pub enum Input {
    Packet(Packet),
    /// From the ledger: a host's record has changed.
    Host(HostRecord),
    /// From the ledger: this host is to manage a job.
    Manage(Box<Assignment>),
    /// From the ledger.
    Cancel(JobId),
    /// From the ledger: the job has come to this epoch, with a manager elsewhere.
    Deposed(JobId, Epoch),
    /// Answers [`Effect::Renew`], unless that is lost.
    Granted(Grant),
    Disk(Disk),
    Measured(Measurement),
    /// The daemon is about to stop.
    Leave,
    /// Answers [`Effect::Record`] with the jobs that have a newer manager, or `None` if the ledger was out of reach.
    Recorded(Option<Vec<JobId>>),
    /// Answers [`Effect::Fetch`] with the bytes that were moved.
    Fetched(AttemptId, Result<Bytes, FetchFailure>),
    /// Answers [`Effect::Start`], once the attempt's processes are gone and its outputs are stored.
    Exited(AttemptId, Box<Exit>),
    /// Answers [`Effect::Keep`].
    Kept(Sender, u64, Option<FetchFailure>),
}

#[derive(Debug)]
pub enum Effect {
    Send(HostId, Packet),
    Record(Vec<Batch>),
    /// For the metrics.
    Count(News),
    /// Bring the inputs that this host does not hold into its store.
    Fetch(Arc<Dispatch>),
    /// With the ids that it has been given, of each resource that has them.
    Start(Arc<Dispatch>, Vec<Stock>),
    Stop(AttemptId),
    /// Kill it at once.
    Preempt(AttemptId),
    Control(AttemptId, Footing),
    Unpin(Vec<Pin>),
    Keep(Sender, Arc<Keep>),
    /// For the log: a host is taken for down.
    GaveUp(HostId),
    /// For the ledger's leader. The driver fills in the seat.
    Renew(Renewal),
    /// Exclusive attempts of this tenure may run until then, and must stand still after. Those of another are killed.
    Lease(Tenure, Moment),
    /// A job is over. With `purge`, drop all its files but the results.
    Close {
        key: JobKey,
        purge: bool,
    },
}

/// What is really in use on the host.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// Those that have run for long enough to tell.
    pub tasks: Vec<(AttemptId, Resources)>,
    /// The part of the capacity that other programs take.
    pub outside: Resources,
}

/// How an attempt is to run from now on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Footing {
    pub class: Class,
    pub is_frozen: bool,
}

/// What the roles have produced and the node has yet to pass on.
#[derive(Default)]
struct Output {
    messages: Vec<(HostId, Message)>,
    effects: Vec<Effect>,
}

pub struct Node {
    here: HostId,
    boot: Boot,
    tuning: Tuning,
    rng: Rng,
    view: View,
    broadcast: Broadcast,
    queue: Queue,
    managers: Managers,
    picks: Picks,
    renewer: Renewer,
    links: FxHashMap<HostId, Link>,
    /// The links that have something to send, now or later.
    busy_links: BTreeSet<HostId>,
    out: Output,
    last_flush: Moment,
    managers_reported: usize,
}

impl Node {
    pub fn new(now: Moment, host: HostRecord, seed: u64, tuning: Tuning) -> Self {
        let (here, boot, capacity) = (host.id, host.boot, host.profile.capacity);
        let (mut view, stocks) = (View::new(tuning.heartbeat), host.profile.stocks.clone());
        view.on_host(now, host);
        Self {
            here,
            boot,
            tuning,
            rng: Rng::with_seed(seed),
            view,
            broadcast: Broadcast::new(boot, capacity, tuning),
            queue: Queue::new(here, capacity, stocks, tuning),
            managers: Managers::default(),
            picks: Picks::default(),
            renewer: Renewer::default(),
            links: FxHashMap::default(),
            busy_links: BTreeSet::new(),
            out: Output::default(),
            last_flush: now,
            managers_reported: 0,
        }
    }

    pub fn handle(&mut self, now: Moment, input: Input) {
        match input {
            Input::Packet(packet) => self.on_packet(now, packet),
            Input::Host(host) => {
                let id = host.id;
                // A record of an earlier start of this daemon says nothing of this one.
                if (id != self.here || host.boot == self.boot) && self.view.on_host(now, host) {
                    if id == self.here {
                        self.renewer.hurry();
                    } else {
                        self.links.entry(id).or_insert_with(|| Link::new(self.boot)).send_by(now);
                        self.busy_links.insert(id);
                    }
                    self.managers.on_hosts_changed(now);
                }
            }
            Input::Manage(assignment) => {
                self.with_managers(now, |managers, cx| managers.on_assignment(cx, *assignment));
                self.picks.on_counted(self.here);
            }
            Input::Cancel(job) => self.managers.on_cancel(now, job),
            Input::Recorded(deposed) => self.with_managers(now, |managers, cx| managers.on_recorded(cx, deposed)),
            Input::Fetched(attempt, moved) => self.queue.on_fetched(now, attempt, moved, &mut self.out),
            Input::Exited(attempt, exit) => self.queue.on_exit(now, attempt, exit, &mut self.out),
            Input::Kept(sender, serial, failure) => sender.tell(&mut self.out, ToManager::Kept { serial, failure }),
            Input::Deposed(job, epoch) => self.managers.depose(job, epoch),
            Input::Granted(grant) => self.on_granted(now, grant),
            Input::Disk(disk) => self.queue.disk = disk,
            Input::Measured(measurement) => self.queue.on_measured(now, measurement),
            Input::Leave => self.queue.close(now, &mut self.out),
        }
        self.route(now);
    }

    fn with_managers(&mut self, now: Moment, action: impl FnOnce(&mut Managers, &mut Context)) {
        let Self { here, tuning, view, rng, out, managers, renewer, .. } = self;
        action(
            managers,
            &mut Context {
                now,
                skew: renewer.skew(),
                here: *here,
                tuning: *tuning,
                view,
                rng,
                outbox: &mut out.messages,
            },
        );
    }

    fn on_granted(&mut self, now: Moment, grant: Grant) {
        // The fences come first: a lease lets tasks start.
        for fate in &grant.fates {
            self.queue.on_fate(now, *fate, &mut self.out);
            if self.tuning.fence {
                self.managers.depose(fate.job, fate.epoch);
            }
        }
        if let Some((tenure, until)) = self.renewer.on_granted(now, &grant) {
            self.queue.on_lease(now, tenure, until, &mut self.out);
        }
        let is_sharing = |allowance: &Allowance| allowance.ration.is_some() || allowance.contest.is_some();
        if self.renewer.takes_allowances(&grant, grant.allowances.iter().any(is_sharing)) {
            self.managers.on_allowances(now, &grant.allowances);
        }
    }

    fn on_packet(&mut self, now: Moment, mut packet: Packet) {
        let from = packet.from;
        // A host that the ledger has not named to us yet will say it all again.
        let Some(link) = self.links.get_mut(&from) else { return };
        let Some(received) = link.receive(now, &mut packet) else { return };
        if link.due().is_some() {
            self.busy_links.insert(from);
        }
        if received.reset {
            self.forget_conversation(now, from);
        }
        if let Some(report) = packet.report {
            self.on_report(now, from, report, received.taken);
        }
        for message in received.messages {
            self.deliver(now, from, message);
        }
        if packet.leaving {
            self.on_down(now, from);
        }
    }

    fn on_report(&mut self, now: Moment, host: HostId, report: Arc<Report>, taken: u64) {
        let boot = report.sequence.0;
        let came_up = !self.view.is_up(host) || self.view.report(host).is_some_and(|(last, _)| last.sequence.0 != boot);
        // Reclamation always leaves scraps, which only the jobs that have asked for them need to hear of.
        let has_spare = report.spare.timeline.free_now().covers(Resources::new(MilliCpus::whole(1), Bytes(1)));
        let unclaimed = ByClass {
            regular: report.claim.is_none() && report.timeline.has_room_within(LOOKAHEAD),
            opportunistic: report.spare.claim.is_none() && has_spare,
        };
        match self.view.on_report(now, host, report, taken) {
            true if came_up => self.managers.on_hosts_changed(now),
            true => Class::BOTH
                .into_iter()
                .filter(|&class| unclaimed[class])
                .for_each(|class| self.managers.on_unclaimed_room(now, class)),
            false => {}
        }
    }

    fn on_down(&mut self, now: Moment, host: HostId) {
        self.view.on_down(host);
        self.forget_conversation(now, host);
        if let Some(link) = self.links.get_mut(&host) {
            link.give_up();
        }
    }

    /// Both sides do this. What has started goes on, and its manager asks after it when the two are back in touch.
    fn forget_conversation(&mut self, now: Moment, host: HostId) {
        self.view.drop_bookings(host);
        self.managers.on_reset(now, host);
        self.queue.give_back(now, |sender| sender.host == host, &mut self.out);
    }

    fn deliver(&mut self, now: Moment, from: HostId, Message { job, epoch, body }: Message) {
        let sender = Sender { host: from, job, epoch };
        match body {
            Body::ToHost(message) => self.queue.on_message(now, sender, message, &mut self.out),
            Body::ToManager(message) => {
                self.with_managers(now, |managers, cx| managers.on_message(cx, sender, message))
            }
        }
    }

    /// Hands each message to its link, or to its role here.
    fn route(&mut self, now: Moment) {
        while !self.out.messages.is_empty() {
            for (to, message) in std::mem::take(&mut self.out.messages) {
                let is_booked =
                    matches!(message.body, Body::ToHost(ToHost::Dispatch(_) | ToHost::Reclass(_, Class::Regular)));
                let mut count = 0;
                if to == self.here {
                    self.deliver(now, to, message);
                } else if let Some(link) = self.links.get_mut(&to).filter(|_| self.view.is_up(to)) {
                    let urgent = !matches!(
                        message.body,
                        Body::ToManager(ToManager::Started { .. })
                            | Body::ToHost(ToHost::Unpin(_) | ToHost::Pace(_) | ToHost::Recorded(_))
                    );
                    count = link.send(now, message, urgent);
                    self.busy_links.insert(to);
                }
                if is_booked {
                    self.view.on_sent(to, count);
                }
            }
        }
    }

    /// Does all that follows from the inputs so far and from the time.
    pub fn flush(&mut self, now: Moment, effects: &mut Vec<Effect>) {
        let is_due = |at: Option<Moment>| at.is_some_and(|at| at <= now);
        // Flushes are a heartbeat apart at most, so a longer gap means that this host stood still.
        if now - std::mem::replace(&mut self.last_flush, now) > self.tuning.heartbeat * 3 / 2 {
            self.view.on_own_pause(now);
        }
        let broadcasting = self.broadcast.due() <= now;
        let mut report = None;
        if broadcasting {
            report = Some(self.settle(now));
            let overflowing = self.links.iter().filter(|(_, link)| link.is_overflowing()).map(|(&host, _)| host);
            for host in overflowing.chain(self.view.silent(now)).collect::<Vec<_>>() {
                self.out.effects.push(Effect::GaveUp(host));
                self.on_down(now, host);
            }
        }
        for _ in 0..MOST_ROUNDS {
            if is_due(self.queue.due()) || self.managers.count() != self.managers_reported {
                report = Some(self.settle(now));
            }
            if !is_due(self.managers.acts_due()) {
                break;
            }
            self.view.refresh();
            self.with_managers(now, Managers::act);
            self.route(now);
        }
        self.out.effects.extend(self.managers.propose(now, &self.view).map(Effect::Record));
        self.out.effects.extend(self.managers.news.drain(..).map(Effect::Count));

        if self.managers.take_urgency() {
            self.renewer.ask_soon();
        }
        if self.renewer.due() <= now {
            let demands = self.managers.demands(now, &self.view);
            let jobs = || self.queue.jobs().chain(self.managers.jobs()).collect();
            let renewal = self.renewer.renew(now, self.here, self.boot, self.managers.count() as u32, demands, jobs);
            self.out.effects.push(Effect::Renew(renewal));
        }
        // A report must include every message that its packet acknowledges.
        if broadcasting || self.busy_links.iter().any(|host| is_due(self.links[host].due())) {
            let report = report.filter(|_| !is_due(self.queue.due())).unwrap_or_else(|| self.settle(now));
            self.send_packets(now, &report, broadcasting);
        }
        effects.append(&mut self.out.effects);
    }

    fn settle(&mut self, now: Moment) -> Arc<Report> {
        let mut outlook = self.queue.settle(now, &mut self.out);
        self.managers_reported = self.managers.count();
        outlook.load.managers = self.managers_reported as u32;
        let report = self.broadcast.report(now, outlook);
        self.on_report(now, self.here, report.clone(), u64::MAX);
        self.route(now);
        report
    }

    fn send_packets(&mut self, now: Moment, report: &Arc<Report>, to_all: bool) {
        // True if the link has more to send later.
        let mut drain = |host: HostId, link: &mut Link| {
            while link.due().is_some_and(|at| at <= now) {
                let packet = Packet { report: Some(report.clone()), ..link.take_packet(now, self.here) };
                self.out.effects.push(Effect::Send(host, packet));
            }
            link.due().is_some()
        };
        if to_all {
            self.broadcast.on_sent(now, report.clone());
            for (&host, link) in &mut self.links {
                link.send_by(now);
                drain(host, link);
            }
        }
        self.busy_links.retain(|&host| self.links.get_mut(&host).is_some_and(|link| drain(host, link)));
    }

    /// When to call [`Self::flush`] if no input comes first. It is always after the last flush.
    pub fn wake_at(&self) -> Moment {
        let links = self.busy_links.iter().map(|host| self.links[host].due());
        let others =
            [self.queue.due(), self.managers.acts_due(), self.managers.proposal_due(), Some(self.renewer.due())];
        let next = links.chain(others).flatten().fold(self.broadcast.due(), Moment::min);
        if next > self.last_flush { next } else { self.last_flush + SHORTEST }
    }

    /// What the ledger has yet to hear, and a goodbye for each host. Nothing may be fed to the node after this.
    pub fn leave(mut self, now: Moment) -> (Vec<Batch>, Vec<(HostId, Packet)>) {
        let up = self.links.iter_mut().filter(|(host, _)| self.view.is_up(**host));
        let goodbyes =
            up.map(|(&host, link)| (host, Packet { leaving: true, ..link.take_packet(now, self.here) })).collect();
        (self.managers.last_proposal(now, &self.view), goodbyes)
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn manages(&self, job: JobId, epoch: Epoch) -> bool {
        self.managers.has(job, epoch)
    }

    pub fn is_idle(&self) -> bool {
        self.managers.count() == 0 && self.queue.is_idle()
    }

    pub fn skew(&self) -> Skew {
        self.renewer.skew()
    }

    pub fn has_lease(&self, now: Moment) -> bool {
        self.queue.lease(now).is_some()
    }

    pub fn managers(&self) -> usize {
        self.managers.count()
    }

    /// Whether no attempt runs here, and none has a result that the ledger lacks.
    pub fn has_emptied(&self) -> bool {
        self.queue.jobs().next().is_none()
    }

    pub fn is_running(&self) -> bool {
        !self.queue.is_idle()
    }

    /// Whether every host that the ledger takes for present has heard from this one, and answered.
    pub fn is_greeted_by_all(&self) -> bool {
        self.links
            .iter()
            .all(|(&host, link)| link.is_greeted() || self.view.record(host).is_none_or(HostRecord::is_gone))
    }

    /// Says why, if no host that is up could run some step of the job.
    pub fn admit(&self, spec: &JobSpec) -> Result<(), String> {
        admission::check(&self.view, spec)
    }

    /// `None` unless this host manages the job, and the task waits.
    pub fn explain(&mut self, now: Moment, job: JobId, task: TaskId) -> Option<Why> {
        let mut why = None;
        self.view.refresh();
        self.with_managers(now, |managers, cx| why = managers.explain(cx, job, task));
        why
    }

    pub fn outlook(&self, now: Moment, job: JobId) -> Outlook {
        self.managers.outlook(now, job, &self.view)
    }

    pub fn pick_manager(&mut self, now: Moment) -> HostId {
        self.picks.pick(now, self.here, self.managers.count(), &self.view, &mut self.rng)
    }

    /// How many tasks of each step a new job may start in place before it has recorded anything.
    pub fn head_start(&self) -> u32 {
        self.view.cpus_up().0.div_ceil(1_000).max(1)
    }
}
