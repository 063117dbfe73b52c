//! The job managers that this host runs, and the proposals in which their batches go to the ledger together.
//!
//! A manager's input is a user's job, and whatever made it panic here would do so on the next host. So every call into a
//! manager goes through [`Managers::guard`], where a panic fails that one job.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use apollo_job_manager::manager::{Assignment, Context, Manager};
use apollo_shared::codec::encoded_size;
use apollo_shared::model::ids::{Epoch, HostId, JobId};
use apollo_shared::model::sharing::{ByClass, Class};
use apollo_shared::model::time::{Micros, Moment, Skew};
use apollo_shared::stored::record::{Batch, JobEnd, JobRecord, JobState};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::calls::Order;
use apollo_shared::wire::peer::message::{Body, Message, ToHost, ToManager};
use apollo_shared::wire::peer::quota::{Allowance, Demand};
use rustc_hash::FxHashSet;

use super::fences::Fences;
use super::{Effect, Sender, require};
use crate::ledger::is_encrypted;

const PROPOSAL_BYTES: usize = 4 << 20;
const PROPOSE_AGAIN: Micros = Micros::from_millis(500);
/// Unclaimed room on a host wakes at most this many managers. The others will be offered room where they have left
/// their interest.
const MOST_WOKEN: usize = 8;

/// A renewal carries the quota demands of at most this many jobs, oldest first, which keeps it far below a frame's
/// size.
const MOST_DEMANDS: usize = 65_536;
const LONGEST_CAUSE: usize = 500;

/// At most one timer for each job.
#[derive(Default)]
struct Timers {
    by_job: BTreeMap<JobId, Moment>,
    by_time: BTreeSet<(Moment, JobId)>,
}

impl Timers {
    fn set(&mut self, job: JobId, at: Option<Moment>) {
        if let Some(before) = self.by_job.remove(&job) {
            self.by_time.remove(&(before, job));
        }
        if let Some(at) = at {
            self.by_job.insert(job, at);
            self.by_time.insert((at, job));
        }
    }

    fn next(&self) -> Option<Moment> {
        self.by_time.first().map(|&(at, _)| at)
    }

    fn pop_due(&mut self, now: Moment) -> Option<JobId> {
        let &(_, job) = self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.set(job, None);
        Some(job)
    }
}

/// Fails a job from a backup that was restored with another token. Its tasks must not run without their variables.
fn unreadable_environment(record: JobRecord, at: Moment) -> Batch {
    let cause = "its environment is encrypted with another token than this cluster's; submit it again, or restore the \
                 backup in a new home with the old token in APOLLO_TOKEN";
    let end = Some(JobEnd::bare(JobState::Failed, Some(cause.into()), at));
    let JobRecord { id: job, epoch, batches: number, progress, input_holders, .. } = record;
    Batch { job, epoch, number, progress, input_holders, end, ..Batch::default() }
}

#[derive(Default)]
pub(super) struct Managers {
    /// Boxed, since a manager is large and the map leaves half of its slots empty when jobs come in order.
    managers: BTreeMap<JobId, Box<Manager>>,
    pub fences: Fences,
    acts: Timers,
    batches: Timers,
    /// The jobs that have ready tasks and nowhere to put them, by class.
    short_of_room: ByClass<BTreeSet<JobId>>,
    /// The batches that have been proposed and not yet answered. They are proposed again at `propose_at`.
    proposal: Vec<Batch>,
    propose_at: Option<Moment>,
    /// Batches that fail jobs which cannot be managed.
    rejections: Vec<Batch>,
    /// The managers that have panicked, each with the cause to record for its job.
    panics: Vec<(JobId, Epoch, String)>,
    /// The last quota allowances said that several groups had work.
    is_contested: bool,
    /// The quota demands have changed so much that the next renewal should go at once.
    is_urgent: bool,
    /// What the managers have asked for, until the node passes it on.
    pub effects: Vec<Effect>,
}

impl Managers {
    pub fn count(&self) -> usize {
        self.managers.len()
    }

    pub fn has(&self, job: JobId, epoch: Epoch) -> bool {
        self.managers.get(&job).is_some_and(|manager| manager.epoch() == epoch)
    }

    pub fn on_assignment(&mut self, cx: &mut Context, assignment: Assignment) {
        let (job, epoch) = (assignment.record.id, assignment.record.epoch);
        if !self.fences.claim(job, epoch) {
            return;
        }
        self.replace(job);
        // Failures of the job's earlier epochs are dropped. The ledger would refuse them, and since its answer names
        // only the job, that would depose the new manager too.
        self.rejections.retain(|batch| batch.job != job);
        self.panics.retain(|&(other, ..)| other != job);
        let record = &assignment.record;
        if is_encrypted(&assignment.submission) && record.state != JobState::Cancelled && !record.is_repairing {
            return self.rejections.push(unreadable_environment(assignment.record, cx.skew.to_cluster(cx.now)));
        }
        match catch_unwind(AssertUnwindSafe(|| Manager::new(cx, assignment, self.is_contested))) {
            Ok(Ok(manager)) => _ = self.managers.insert(job, Box::new(manager)),
            Ok(Err(rejection)) => self.rejections.push(*rejection),
            Err(panic) => self.on_panic(job, epoch, &*panic),
        }
        self.acts.set(job, Some(cx.now));
    }

    /// Calls the job's manager. `None` if there is none here, or if it panics.
    pub fn guard<T>(&mut self, job: JobId, call: impl FnOnce(&mut Manager) -> T) -> Option<T> {
        let manager = self.managers.get_mut(&job)?;
        let epoch = manager.epoch();
        catch_unwind(AssertUnwindSafe(|| call(manager))).map_err(|panic| self.on_panic(job, epoch, &*panic)).ok()
    }

    /// As [`Self::guard`], if the job's manager is of this epoch.
    fn guard_in<T>(&mut self, job: JobId, epoch: Epoch, call: impl FnOnce(&mut Manager) -> T) -> Option<T> {
        self.guard(job, |manager| (manager.epoch() == epoch).then(|| call(manager)))?
    }

    /// Drops a manager that has panicked, since its state may be half changed, and has its job failed.
    fn on_panic(&mut self, job: JobId, epoch: Epoch, panic: &(dyn Any + Send)) {
        let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        let text: String = text.unwrap_or("no message").chars().take(LONGEST_CAUSE).collect();
        self.panics.push((job, epoch, format!("its manager panicked, which is a bug in Apollo: {text}")));
        self.remove(job);
    }

    /// Drops the job's manager if it is older than `epoch`. Its attempts go on, for its successor to adopt.
    pub fn depose(&mut self, job: JobId, epoch: Epoch) {
        if self.managers.get(&job).is_some_and(|manager| manager.epoch() < epoch) {
            self.replace(job);
        }
    }

    /// Drops the managers that were replaced while the ledger's feed was broken. Such a manager must not hear that a
    /// host is gone, or it would run tasks again that its successor has recorded.
    pub fn keep_only(&mut self, managed: &BTreeSet<(JobId, Epoch)>) {
        for job in Vec::from_iter(self.jobs()) {
            if !self.managers[&job].is_ending() && !managed.contains(&(job, self.managers[&job].epoch())) {
                self.replace(job);
            }
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.managers.keys().copied()
    }

    pub fn jobs_with_backlog(&self) -> impl Iterator<Item = JobId> {
        self.managers.iter().filter(|(_, manager)| manager.has_backlog()).map(|(&job, _)| job)
    }

    pub fn hosts_relied_on(&self, hosts: &mut FxHashSet<HostId>) {
        self.managers.values().for_each(|manager| hosts.extend(manager.hosts_relied_on()));
    }

    /// The job's next manager may be on this host too, and its agent must tell that one all that it knows.
    fn replace(&mut self, job: JobId) {
        let line = self.remove(job).and_then(|manager| manager.line());
        self.effects.extend(line.map(|line| Effect::HangUp(job, line)));
    }

    fn remove(&mut self, job: JobId) -> Option<Box<Manager>> {
        self.acts.set(job, None);
        self.batches.set(job, None);
        Class::BOTH.into_iter().for_each(|class| _ = self.short_of_room[class].remove(&job));
        self.managers.remove(&job).inspect(|manager| self.is_urgent |= manager.is_sharing())
    }

    pub fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_urgent)
    }

    pub fn demands(&mut self, now: Moment, view: &dyn ClusterView) -> Vec<Demand> {
        let jobs: Vec<_> = self.jobs().take(MOST_DEMANDS).collect();
        jobs.into_iter().filter_map(|job| self.guard(job, |manager| manager.demand(now, view))).collect()
    }

    pub fn on_allowances(&mut self, now: Moment, allowances: &[Allowance]) {
        for &allowance in allowances {
            self.is_contested = allowance.fair_share.is_some();
            if self.guard_in(allowance.job, allowance.epoch, |manager| manager.on_allowance(allowance)) == Some(true) {
                self.acts.set(allowance.job, Some(now));
            }
        }
    }

    pub fn tell(&mut self, now: Moment, job: JobId, news: impl FnOnce(&mut Manager)) {
        if self.guard(job, news).is_some() {
            self.acts.set(job, Some(now));
        }
    }

    pub fn on_orders(&mut self, now: Moment, job: JobId, line: u32, orders: Vec<Order>) {
        match self.guard(job, |manager| manager.on_orders(now, line, orders)) {
            Some(true) => self.acts.set(job, Some(now)),
            _ => self.effects.push(Effect::HangUp(job, line)),
        }
    }

    pub fn tell_all(&mut self, now: Moment, news: impl Fn(&mut Manager)) {
        Vec::from_iter(self.jobs()).into_iter().for_each(|job| self.tell(now, job, &news));
    }

    /// Passes a host's message to the manager that it is for. Here `from.host` is the sending host, not the manager's.
    pub fn on_message(&mut self, cx: &mut Context, from: Sender, message: ToManager) {
        let Sender { host, job, epoch } = from;
        match message {
            ToManager::Offer(offer) if !self.has(job, epoch) => {
                let body = Body::ToHost(ToHost::Interest { class: offer.class, job_rank: None, answer: None });
                cx.outbox.push((host, Message { job, epoch, body }));
            }
            ToManager::Started { .. } => {
                let take = |manager: &mut Manager| {
                    manager.on_message(cx, host, message);
                    manager.batch_due()
                };
                if let Some(due) = self.guard_in(job, epoch, take) {
                    self.batches.set(job, due);
                }
            }
            _ => {
                if self.guard_in(job, epoch, |manager| manager.on_message(cx, host, message)).is_some() {
                    self.acts.set(job, Some(cx.now));
                }
            }
        }
    }

    pub fn on_unclaimed_room(&mut self, now: Moment, class: Class) {
        for &job in self.short_of_room[class].iter().take(MOST_WOKEN) {
            self.acts.set(job, Some(now));
        }
    }

    /// Lets every manager that is due act, best job rank first, so that a later one's tasks do not bounce an earlier
    /// one's.
    pub fn act(&mut self, cx: &mut Context) {
        let mut due = Vec::new();
        while let Some(job) = self.acts.pop_due(cx.now) {
            due.extend(self.guard(job, |manager| manager.job_rank(cx.now, Class::Regular, cx.view)));
        }
        due.sort_unstable();
        for job in due.into_iter().map(|job_rank| job_rank.job) {
            let asked = self.guard(job, |manager| {
                manager.act(cx);
                (manager.take_lookups(cx.now), manager.take_survey())
            });
            let Some(manager) = self.managers.get_mut(&job) else { continue };
            let (lookups, survey) = asked.unwrap_or_default();
            self.effects.extend(lookups.map(|cache_keys| Effect::LookUp(job, manager.epoch(), cache_keys)));
            self.effects.extend(survey.map(|survey| Effect::Survey(job, manager.epoch(), survey)));
            self.effects.extend(manager.take_events().map(|(line, events)| Effect::Events(job, line, events)));
            self.is_urgent |= manager.take_urgency();
            self.acts.set(job, manager.wake_at());
            self.batches.set(job, manager.batch_due());
            for class in Class::BOTH {
                if manager.wants_room(class) {
                    self.short_of_room[class].insert(job)
                } else {
                    self.short_of_room[class].remove(&job)
                };
            }
        }
    }

    /// The batches to propose now. Only one proposal is out at a time, so each gathers what came while the last was
    /// out.
    pub fn propose(&mut self, now: Moment, skew: Skew, view: &dyn ClusterView) -> Option<Vec<Batch>> {
        if self.proposal.is_empty() {
            self.gather(now, now, skew, view);
        } else {
            self.propose_at.take_if(|at| *at <= now)?;
        }
        (!self.proposal.is_empty()).then(|| self.proposal.clone())
    }

    /// All the batches that the ledger lacks, for a daemon that is stopping.
    pub fn last_proposal(&mut self, now: Moment, skew: Skew, view: &dyn ClusterView) -> Vec<Batch> {
        self.gather(now, now + Micros::from_secs(1), skew, view);
        std::mem::take(&mut self.proposal)
    }

    fn gather(&mut self, now: Moment, due_by: Moment, skew: Skew, view: &dyn ClusterView) {
        self.proposal.append(&mut self.rejections);
        let mut bytes = 0;
        while bytes < PROPOSAL_BYTES
            && let Some(job) = self.batches.pop_due(due_by)
        {
            let take =
                |manager: &mut Manager| (manager.take_batch(now, view), manager.take_news(), manager.batch_due());
            if let Some((batch, news, next)) = self.guard(job, take) {
                bytes += encoded_size(self.proposal.push_mut(batch));
                self.effects.push(Effect::Count(news));
                self.batches.set(job, next);
            }
        }
        let at = skew.to_cluster(now);
        self.proposal.extend(self.panics.drain(..).map(|(job, epoch, cause)| Batch::abrupt_end(job, epoch, cause, at)));
    }

    /// Takes the ledger's answer to the proposal: the jobs that have a newer manager, or `None` if it was unreachable.
    pub fn on_recorded(&mut self, cx: &mut Context, deposed: Option<Vec<JobId>>) {
        let Some(deposed) = deposed else { return self.propose_at = Some(cx.now + PROPOSE_AGAIN) };
        for batch in std::mem::take(&mut self.proposal) {
            let (job, epoch) = (batch.job, batch.epoch);
            if deposed.contains(&job) {
                if self.has(job, epoch) {
                    self.replace(job);
                }
                continue;
            }
            match self.guard_in(job, epoch, |manager| (manager.on_recorded(cx, &batch), manager.awaits_ledger())) {
                Some((true, _)) => {
                    self.remove(job);
                    self.fences.on_ended(job, epoch);
                }
                Some((false, true)) => self.acts.set(job, Some(cx.now)),
                Some((false, false)) | None => {}
            }
        }
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        let ByClass { regular, opportunistic } = &self.short_of_room;
        let mut listed = self.batches.by_job.keys().chain(regular).chain(opportunistic);
        require(
            listed.all(|job| self.managers.contains_key(job)),
            "a job with no manager waits for room or to record",
        )?;
        for (&job, manager) in &self.managers {
            require(self.fences.get(job) == Some(manager.epoch()), "a manager is not of its job's latest epoch here")?;
            manager.check_invariants().map_err(|broken| format!("the manager of job {job}: {broken}"))?;
        }
        Ok(())
    }

    pub fn acts_due(&self) -> Option<Moment> {
        self.acts.next()
    }

    pub fn proposal_due(&self) -> Option<Moment> {
        match self.proposal.is_empty() {
            true if !self.panics.is_empty() => Some(Moment(0)),
            true => self.batches.next(),
            false => self.propose_at,
        }
    }
}
