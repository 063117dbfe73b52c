//! Every decision of one host: its task queue, its view of the cluster, its job managers, and its shutdown.
//!
//! A `Node` reads no clock, socket, disk or global random source. Its driver feeds it any number of [`Input`]s, calls
//! [`Node::flush`], carries out the [`Effect`]s, and comes back by [`Node::wake_at`].

mod admission;
mod assignments;
mod dissemination;
pub mod eviction;
mod fences;
mod lease;
mod link;
mod links;
mod managers;
pub mod pool;
mod queue;
mod routing;
mod seam;
mod shutdown;
mod tenure;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use apollo_job_manager::forecast;
use apollo_job_manager::manager::{Context, Manager};
use apollo_resource_monitor::{Broadcast, Heard, Roster, View};
use apollo_shared::codec::{MAX_PAYLOAD, encoded_size};
use apollo_shared::model::ids::{Boot, HostId, JobId, TaskId};
use apollo_shared::model::resources::{Bytes, MilliCpus, Resources};
use apollo_shared::model::sharing::{ByClass, Class};
use apollo_shared::model::term::Term;
use apollo_shared::model::time::{Micros, Moment, Skew};
use apollo_shared::model::timeline::SHORTEST;
use apollo_shared::stored::record::{Batch, HostRecord, Presence};
use apollo_shared::tuning::Tuning;
use apollo_shared::view::{ClusterView, DOWN_AFTER};
use apollo_shared::wire::client::pools::Backlog;
use apollo_shared::wire::client::rpc::SoleCopies;
use apollo_shared::wire::client::running::RunningAttempt;
use apollo_shared::wire::client::why::Why;
use apollo_shared::wire::forecast::Outline;
use apollo_shared::wire::peer::lease::Activity;
use apollo_shared::wire::peer::message::{Body, LOOKAHEAD, Message, Packet, ToHost, ToManager};
use apollo_shared::wire::peer::note::Note;
use apollo_shared::wire::peer::report::Report;
use fastrand::Rng;

use self::assignments::Assignments;
use self::dissemination::Dissemination;
use self::lease::Renewer;
use self::link::Link;
use self::links::Links;
use self::managers::Managers;
use self::queue::Queue;
pub use self::routing::{FeedSources, LogSources};
pub use self::seam::{Answer, Effect, Input, Parting, Query, Sender, StopMode};
use self::shutdown::Shutdown;
use self::tenure::Stay;
pub use crate::runner::{Measurement, Queued, RunMode, Survivor};

/// The queue and the managers of one host answer each other this many times in a flush, at most.
const MOST_ROUNDS: usize = 16;
/// A pool is told of the waiting tasks of this many jobs on each host.
const MOST_BACKLOGS: usize = 256;

/// What the queue and the managers have produced, and the node has yet to pass on.
#[derive(Default)]
struct Output {
    messages: Vec<(HostId, Message)>,
    effects: Vec<Effect>,
}

/// Gives `broken` as the error unless an invariant holds.
fn require(holds: bool, broken: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(broken.into()) }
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
    assignments: Assignments,
    /// The hosts that this one has lately chosen to manage a job, and when. Their reports do not count those jobs yet.
    picks: Vec<(HostId, Moment)>,
    renewer: Renewer,
    links: Links,
    dissemination: Dissemination,
    out: Output,
    last_flush: Moment,
    /// The number of managers in the last report.
    managers_reported: usize,
    stay: Stay,
    shutdown: Option<Shutdown>,
}

impl Node {
    pub fn new(now: Moment, host: HostRecord, seed: u64, tuning: Tuning) -> Self {
        let (here, boot, capacity) = (host.id, host.boot, host.profile.capacity);
        let (mut view, stocks) = (View::new(tuning), host.profile.stocks.clone());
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
            assignments: Assignments::default(),
            picks: Vec::new(),
            renewer: Renewer::default(),
            links: Links::new(boot),
            dissemination: Dissemination::new(here, tuning.heartbeat),
            out: Output::default(),
            last_flush: now,
            managers_reported: 0,
            stay: Stay::default(),
            shutdown: None,
        }
    }

    pub fn handle(&mut self, now: Moment, input: Input) {
        match input {
            Input::Packet(packet) => self.on_packet(now, packet),
            Input::RoundTrip(host, time) => self.view.on_round_trip(host, time),
            Input::Host(host) => self.on_host(now, *host),
            Input::Job(job) => self.on_job(now, *job),
            Input::Loaded(assignment) => self.on_loaded(now, *assignment),
            Input::LoadFailed => self.assignments.on_load_failed(now),
            Input::CachedResults(job, epoch, found) if self.managers.has(job, epoch) => {
                self.managers.tell(now, job, |manager| manager.on_cached_results(now, found))
            }
            Input::Surveyed(job, epoch, sights) if self.managers.has(job, epoch) => {
                self.managers.tell(now, job, |manager| manager.on_surveyed(&sights))
            }
            Input::CachedResults(..) | Input::Surveyed(..) => {}
            Input::Recorded(deposed) => self.with_managers(now, |managers, cx| managers.on_recorded(cx, deposed)),
            Input::Fetched(attempt, moved) => self.queue.on_fetched(now, attempt, moved, &mut self.out),
            Input::Fetching(attempt, bytes) => self.queue.on_fetching(now, attempt, bytes),
            Input::Copied(bytes, took) => self.queue.on_copied(now, bytes, took),
            Input::Sending(sending) => self.queue.on_sending(now, sending),
            Input::Exited(attempt, exit) => {
                self.stay.busy_at = now;
                self.queue.on_exit(now, attempt, exit, &mut self.out)
            }
            Input::Split(run, task, exit) => self.queue.on_split(now, run, task, exit, &mut self.out),
            Input::Lending(attempt, is_lending) => self.queue.on_lending(now, attempt, is_lending, &mut self.out),
            Input::Request(attempt, request) => self.queue.on_request(attempt, request, &mut self.out),
            Input::Orders(job, line, orders) => self.managers.on_orders(now, job, line, orders),
            Input::HungUp(job, line) => self.managers.tell(now, job, |manager| manager.on_hangup(now, line)),
            Input::Survived(survivor) => self.queue.on_survivor(now, *survivor, &mut self.out),
            Input::Checkpointed(attempt, checkpoint) => self.queue.on_checkpoint(attempt, checkpoint, &mut self.out),
            Input::Probed(attempt, probed) => self.queue.on_probed(attempt, probed, &mut self.out),
            Input::Detached => self.on_detached(now),
            Input::Kept(sender, serial, failure) => sender.tell(&mut self.out, ToManager::Kept { serial, failure }),
            Input::Managed(jobs) => self.on_managed(&jobs.into_iter().collect()),
            Input::Granted(grant) => self.note(now, grant.host, Note::Grant(Box::new(grant))),
            Input::Disk(disk) => self.queue.disk = disk,
            Input::DiskFull(is_full) => self.queue.on_disk_full(now, is_full, &mut self.out),
            Input::MostTasks(most) => self.queue.most_tasks = most.max(1),
            Input::Tenure(tenure) => (self.stay, self.queue.term) = (Stay::new(now, tenure), tenure.term()),
            Input::Measured(measurement) => self.queue.on_measured(now, measurement),
            Input::Voters(voters) => self.view.voters = voters,
            Input::Stop(mode) => self.on_stop(now, mode),
            Input::Announced(presence, outcome) => self.on_announced(now, presence, outcome),
            Input::Answered(answer) => self.on_answered(now, *answer),
        }
        self.route(now);
    }

    /// Takes all hosts' records at once, in place of an [`Input::Host`] for each, so that simulated hosts share one
    /// copy.
    pub fn share_roster(&mut self, now: Moment, roster: Arc<Roster>) {
        self.view.on_roster(now, roster);
    }

    fn on_host(&mut self, now: Moment, host: HostRecord) {
        let id = host.id;
        if id == self.here && host.is_forgotten && (host.boot == self.boot || !host.is_temporary()) {
            self.out.effects.push(Effect::Leave(Parting::Forgotten));
        }
        let (is_history, is_dropped) = (host.is_history() && id != self.here, host.presence == Presence::Dropped);
        // A record of an earlier start of this daemon says nothing of this one.
        if (id == self.here && host.boot != self.boot) || !self.view.on_host(now, host) {
            return;
        }
        if is_history {
            self.on_down(now, id);
        }
        if is_dropped {
            self.links.remove(id);
        }
        let roster = self.view.roster();
        if roster.block_of(id) == roster.block_of(self.here) {
            self.dissemination.relay.watch_again();
        }
        if id == self.here {
            self.renewer.hurry();
        } else if !roster.is_large() && !is_history {
            self.greet(now, id);
        }
        self.managers.tell_all(now, Manager::on_hosts_changed);
    }

    /// The records to feed this node, if the ledger has only the hosts with these sorted `ids`.
    pub fn dropped_hosts(&self, ids: &[HostId]) -> Vec<HostRecord> {
        let missing = self.view.records().filter(|host| host.id != self.here && ids.binary_search(&host.id).is_err());
        let (presence, is_forgotten) = (Presence::Dropped, true);
        missing.map(|host| HostRecord { presence, is_forgotten, version: host.version + 1, ..host.clone() }).collect()
    }

    fn with_managers<T>(&mut self, now: Moment, action: impl FnOnce(&mut Managers, &mut Context) -> T) -> T {
        let (skew, here, tuning) = (self.skew(), self.here, self.tuning);
        let Self { view, rng, out, managers, .. } = self;
        action(managers, &mut Context { now, skew, here, tuning, view, rng, outbox: &mut out.messages })
    }

    fn on_packet(&mut self, now: Moment, mut packet: Packet) {
        let from = packet.from;
        // A packet from a host that is not in the roster yet is dropped. Its sender will repeat the messages.
        if from == self.here || self.view.record(from).is_none() {
            return;
        }
        let Some(received) = self.links.change(from, |link| link.receive(now, &mut packet)) else { return };
        if received.reset {
            self.forget_conversation(now, from);
        }
        if let Some(report) = packet.report {
            self.dissemination.relay.on_report(now, self.view.roster(), from, &report);
            self.on_report(now, from, report, Micros::ZERO, received.taken);
        }
        for message in received.messages {
            self.deliver(now, from, message);
        }
        for note in packet.notes {
            self.on_note(now, from, note);
        }
        if packet.leaving {
            self.on_down(now, from);
        }
    }

    fn on_report(&mut self, now: Moment, host: HostId, report: Arc<Report>, age: Micros, taken: u64) {
        // Less than one spare CPU is nearly always left over, and is not worth waking managers that have not asked for
        // it.
        let has_spare = report.spare.timeline.free_now().covers(Resources::new(MilliCpus::whole(1), Bytes(1)));
        let unclaimed = ByClass {
            regular: report.claim.is_none() && report.timeline.has_room_within(LOOKAHEAD),
            opportunistic: report.spare.claim.is_none() && has_spare,
        };
        if report.load.is_bandwidth_measured {
            self.queue.bandwidth.hear(report.load.bandwidth);
        }
        match self.view.on_report(now, host, report, age, taken) {
            Heard::CameUp => self.managers.tell_all(now, Manager::on_hosts_changed),
            Heard::Again => Class::BOTH
                .into_iter()
                .filter(|&class| unclaimed[class])
                .for_each(|class| self.managers.on_unclaimed_room(now, class)),
            Heard::Nothing => {}
        }
    }

    fn on_down(&mut self, now: Moment, host: HostId) {
        self.view.on_down(host);
        if self.links.get(host).is_some() {
            self.forget_conversation(now, host);
            self.links.change(host, Link::give_up);
        }
    }

    /// Forgets all that is in flight between this host and another, as that one does too. Attempts that have started go
    /// on, and their managers adopt them when the two hosts are back in touch.
    fn forget_conversation(&mut self, now: Moment, host: HostId) {
        self.view.drop_bookings(host);
        self.managers.tell_all(now, |manager| manager.on_reset(now, host));
        self.queue.give_back(now, |sender| sender.host == host, &mut self.out);
    }

    fn deliver(&mut self, now: Moment, from: HostId, Message { job, epoch, body }: Message) {
        let sender = Sender { host: from, job, epoch };
        match body {
            Body::ToHost(message) => {
                self.stay.on_message(job, &message);
                self.queue.on_message(now, sender, message, &mut self.out)
            }
            Body::ToManager(message) => {
                self.with_managers(now, |managers, cx| managers.on_message(cx, sender, message))
            }
        }
    }

    /// Hands each outgoing message to the link to its host, or delivers it if that host is this one.
    fn route(&mut self, now: Moment) {
        while !self.out.messages.is_empty() {
            for (to, message) in std::mem::take(&mut self.out.messages) {
                let is_booked =
                    matches!(message.body, Body::ToHost(ToHost::Dispatch(_) | ToHost::Reclass(_, Class::Regular)));
                let mut count = 0;
                if to == self.here {
                    self.deliver(now, to, message);
                } else {
                    // A host that is asked to keep a copy may be outside the view, and its copy counts only while it is
                    // heard.
                    if matches!(message.body, Body::ToHost(ToHost::Keep(_))) && !self.view.expects(to) {
                        self.view.include(now, to);
                    }
                    let urgent = !matches!(
                        message.body,
                        Body::ToManager(ToManager::Started { .. })
                            | Body::ToHost(ToHost::Unpin(_) | ToHost::Pace(_) | ToHost::Recorded(_))
                    );
                    count = self.links.change(to, |link| link.send(now, message, urgent));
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
            self.on_own_pause(now);
        }
        self.leave_if_due(now);
        if is_due(self.dissemination_due()) {
            self.keep_in_touch(now);
        }
        let broadcasting = self.broadcast.due() <= now;
        let mut report = None;
        if broadcasting {
            report = Some(self.settle(now));
            self.give_up_the_silent(now);
        }
        for _ in 0..MOST_ROUNDS {
            if is_due(self.queue.due()) || self.managers.count() != self.managers_reported {
                report = Some(self.settle(now));
            }
            if !is_due(self.managers.acts_due()) {
                break;
            }
            self.with_managers(now, Managers::act);
            self.route(now);
        }
        self.out.effects.extend(self.assignments.take_load(now));
        self.advance_shutdown(now);
        self.out.effects.extend(self.managers.propose(now, self.renewer.skew, &self.view).map(Effect::Record));
        self.out.effects.append(&mut self.managers.effects);

        self.renew(now);
        // A report must include every message that its packet acknowledges.
        report.take_if(|_| is_due(self.queue.due()));
        if broadcasting {
            let report = report.get_or_insert_with(|| self.settle(now));
            self.send_broadcast(now, report);
        }
        while let Some((_, host)) = self.links.first_due().filter(|&(at, _)| at <= now) {
            let take = |link: &mut Link| (link.take_packet(now, self.here), std::mem::take(&mut link.owes_report));
            let (mut packet, is_owed) = self.links.change(host, take);
            if is_owed || !self.view.roster().is_large() {
                packet.report = Some(report.get_or_insert_with(|| self.settle(now)).clone());
            }
            self.out.effects.push(Effect::Send(host, packet));
        }
        effects.append(&mut self.out.effects);
    }

    fn settle(&mut self, now: Moment) -> Arc<Report> {
        let mut outlook = self.queue.settle(now, &mut self.out);
        self.managers_reported = self.managers.count();
        outlook.load.managers = self.managers_reported as u32;
        outlook.load.term = self.queue.term.map(|term| Term { closes: self.skew().to_cluster(term.closes), ..term });
        let report = self.broadcast.report(now, outlook);
        self.on_report(now, self.here, report.clone(), Micros::ZERO, u64::MAX);
        self.route(now);
        report
    }

    /// When to call [`Self::flush`] if no input comes first. It is always after the last flush.
    pub fn wake_at(&self) -> Moment {
        let links = self.links.first_due().map(|(at, _)| at);
        let tasks = [self.queue.due(), self.managers.acts_due(), self.managers.proposal_due(), self.assignments.due()];
        let (stop, leave) = (self.shutdown.as_ref().map(Shutdown::due), self.stay.due().map(|(at, _)| at));
        let hosts = [links, self.dissemination_due(), stop, leave];
        let next =
            tasks.into_iter().chain(hosts).flatten().fold(self.broadcast.due().min(self.renewer.due()), Moment::min);
        if next > self.last_flush { next } else { self.last_flush + SHORTEST }
    }

    /// Ends the node. Gives the batches that the ledger has yet to record, and unless this is a restart a goodbye
    /// packet for each host in touch.
    pub fn leave(mut self, now: Moment) -> (Vec<Batch>, Vec<(HostId, Packet)>) {
        let is_in_touch = |(host, link): (HostId, &Link)| {
            let is_recent = link.heard.is_some_and(|at| now - at < self.tuning.heartbeat * DOWN_AFTER);
            (is_recent && !self.view.is_down(host)).then_some(host)
        };
        let stays = self.shutdown.as_ref().is_some_and(Shutdown::is_restart);
        let hosts: Vec<_> = self.links.all().filter(|_| !stays).filter_map(is_in_touch).collect();
        let goodbye =
            |host| (host, Packet { leaving: true, ..self.links.change(host, |link| link.take_packet(now, self.here)) });
        let goodbyes = hosts.into_iter().map(goodbye).collect();
        (self.managers.last_proposal(now, self.renewer.skew, &self.view), goodbyes)
    }

    /// Says what is wrong, if the queue or a manager is in a state that should be impossible. It takes time in proportion
    /// to the tasks, so only tests and the simulator call it.
    pub fn check_invariants(&self) -> Result<(), String> {
        require(self.out.messages.is_empty(), "a message was left unrouted")?;
        self.queue.check_invariants()?;
        self.managers.check_invariants()
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn running(&self, now: Moment) -> Vec<RunningAttempt> {
        self.queue.running(now).collect()
    }

    pub fn is_idle(&self) -> bool {
        self.managers.count() == 0 && self.queue.is_idle()
    }

    /// What tasks use in the whole cluster.
    pub fn activity(&self) -> Activity {
        let up = self.view.remembered().filter(|host| self.view.seems_up(host));
        let heard = || up.filter_map(|host| Some(Activity::from(self.view.report(host.id)?.0))).sum();
        self.renewer.activity.filter(|_| self.view.roster().is_large()).unwrap_or_else(heard)
    }

    pub fn skew(&self) -> Skew {
        self.renewer.skew
    }

    pub fn has_lease(&self, now: Moment) -> bool {
        self.queue.lease(now).is_some()
    }

    /// How many hosts subscribe to this one's bulletins.
    pub fn subscribers(&self) -> usize {
        self.dissemination.relay.subscribers()
    }

    /// Whether no attempt runs here, and none has a result that the ledger lacks.
    pub fn has_emptied(&self) -> bool {
        self.queue.jobs().next().is_none()
    }

    /// Whether a host that has just started would show a command the cluster whole: it has a lease, the ledger has the
    /// voters that it should, and in a small cluster every host that is present has answered this one.
    pub fn has_settled_in(&self, now: Moment, voters: usize) -> bool {
        let has_answered = |host: &HostRecord| {
            host.id == self.here || host.is_gone() || self.links.get(host.id).is_some_and(|link| link.is_greeted)
        };
        let working = self.view.records().filter(|host| host.will_stay()).count();
        let is_greeted = self.view.roster().is_large() || self.view.records().all(has_answered);
        is_greeted && self.has_lease(now) && (working < 3 || voters >= 3)
    }

    /// Brings all hosts into the view for a while, for a user who lists them. True if they were not in it already.
    pub fn look_at_all(&mut self, now: Moment) -> bool {
        self.view.widen(now)
    }

    /// Why a task waits. `None` unless this host manages the job, and the task does wait.
    pub fn explain(&mut self, now: Moment, job: JobId, task: TaskId) -> Option<Why> {
        self.with_manager(now, job, |manager, cx| manager.explain(cx, task))?
    }

    /// The tasks that wait with this host's oldest managers, and that more hosts could run.
    pub fn backlog(&mut self, now: Moment) -> Vec<Backlog> {
        let jobs = Vec::from_iter(self.managers.jobs_with_backlog().take(MOST_BACKLOGS));
        jobs.into_iter().filter_map(|job| self.with_manager(now, job, Manager::backlog)).flatten().collect()
    }

    /// Whether the job has files that only `host` holds. `None` unless this host manages the job.
    pub fn reliance(&mut self, now: Moment, job: JobId, host: HostId) -> Option<SoleCopies> {
        self.with_manager(now, job, |manager, cx| manager.reliance(cx, host))
    }

    /// Calls `ask` on the job's manager, if that is here. A panic in `ask` fails the job, like any other in its
    /// manager.
    pub fn with_manager<T>(
        &mut self,
        now: Moment,
        job: JobId,
        ask: impl FnOnce(&mut Manager, &mut Context) -> T,
    ) -> Option<T> {
        self.with_managers(now, |managers, cx| managers.guard(job, |manager| ask(manager, cx)))
    }

    /// The outlines of the jobs that this host manages, as many as fit in a reply.
    pub fn outlines(&mut self, now: Moment) -> Vec<Outline> {
        let (jobs, mut size) = (Vec::from_iter(self.managers.jobs()), 0);
        let outlines = jobs.into_iter().filter_map(|job| self.with_manager(now, job, Manager::outline));
        let fits = |outline: &Outline| {
            let with_it = size + encoded_size(outline);
            (with_it < MAX_PAYLOAD).then(|| size = with_it).is_some()
        };
        outlines.filter(fits).collect()
    }

    /// The hosts that take work, as a forecast needs them. One that is out of view counts as being like this one.
    pub fn hosts_to_forecast(&self, now: Moment) -> Vec<forecast::Host> {
        let (view, now) = (&self.view, self.skew().to_cluster(now));
        let host = |record: &HostRecord| {
            let load = view.report(record.id).map(|(report, _)| report.load);
            let term = load.and_then(|load| load.term).filter(|_| record.profile.allocation().is_none());
            Some(forecast::Host {
                record: view.roster().get(record.id).filter(|_| load.is_none_or(|load| !load.is_disk_full))?.clone(),
                slowness: load.map(|load| load.slowness).unwrap_or_default(),
                bandwidth: load.map_or(self.queue.bandwidth.per_second(), |load| load.bandwidth),
                closes_in: term.map(|term| term.closes - now),
            })
        };
        view.records_working().filter_map(host).collect()
    }
}
