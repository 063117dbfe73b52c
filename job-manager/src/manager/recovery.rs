//! Finds out what hosts are running for the job: all in its scope after a takeover, and one after its connection was reset.
//! Hosts stop nothing for want of a manager, so whatever they answer is adopted.

mod patience;
mod restore;

use std::collections::{BTreeMap, BTreeSet};

use apollo_shared::model::ids::{AttemptId, Epoch, HostId, LeaseGeneration, TaskId};
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::stored::record::{Checkpoint, Ending, HostRecord, JobRecord, Presence, Usage};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::message::{Exit, Held, ToHost};
use rustc_hash::FxHashSet;

pub use self::patience::replaced_in;
pub use self::restore::restore_job;
use super::context::Context;
use super::job::{ManagedJob, Scope};
use super::tasks::Attempt;
use crate::graph::{Phase, Ready};

/// A new manager waits this long for the answers of hosts that are not silent, so as to repeat none of their work.
const ANSWER_TIME: Micros = Micros::from_secs(1);
/// While a host is waited for, the wait is reconsidered this often, since the job may have been cancelled.
const REVIEW_GAP: Micros = Micros::from_secs(1);

/// A request that a host list its attempts.
#[derive(Default)]
struct Inquiry {
    /// The serial number of the last attempt before the request was sent. `None` until the host is up.
    sent_after: Option<u64>,
    listed: Vec<Held>,
}

/// An attempt as its host has listed it.
struct Listed {
    host: HostId,
    held: Held,
    started: Moment,
    was_running: bool,
}

impl Listed {
    fn is_worth_reviving(&self) -> bool {
        self.held.exit.as_ref().is_none_or(|exit| exit.ending.is_success())
    }

    /// Whether the attempt is exclusive and its lease generation is over. An earlier manager may have given it up then,
    /// and run its task elsewhere.
    fn is_outlived(&self, view: &dyn ClusterView, job: &ManagedJob) -> bool {
        job.tasks.step_of(self.held.task).is_exclusive()
            && has_outlived(view, self.host, self.held.info.lease_generation)
    }
}

#[derive(Default)]
pub struct Recovery {
    inquiries: BTreeMap<HostId, Inquiry>,
    /// Hosts that may be running tasks for an earlier manager, until they answer or this lease generation is over.
    doubted: BTreeMap<HostId, LeaseGeneration>,
    patient_until: Moment,
    /// The last manager's host, if the job was moved because that fell silent. Its answer is not waited for.
    silent: Option<HostId>,
    /// A host whose attempts are waited for, and when to reconsider that.
    absent: Option<(HostId, Moment)>,
    /// Attempts of which the ledger knew nothing, or that were given up for lost. Each is adopted once its task is ready,
    /// which may take another host's answer.
    unrecorded: BTreeMap<TaskId, Vec<Listed>>,
    /// When unrecorded attempts may next be told to stop.
    halts_at: Moment,
    /// Some host has come, gone or changed since the manager last acted.
    pub hosts_changed: bool,
    /// Some holder of the job's files may have yet to be heard from.
    awaits_holders: bool,
}

fn has_outlived(view: &dyn ClusterView, host: HostId, lease_generation: LeaseGeneration) -> bool {
    view.record(host).is_some_and(|record| record.has_outlived(lease_generation))
}

/// How an attempt has ended whose host is gone. A daemon that was stopped in good order is no mark against its tasks.
fn ending_on(view: &dyn ClusterView, attempt: &Attempt) -> Ending {
    let has_left = view.record(attempt.host).is_some_and(|host| {
        host.lease_generation == attempt.info.lease_generation
            && matches!(host.presence, Presence::Leaving | Presence::Left)
    });
    if has_left { Ending::Evicted } else { Ending::Lost }
}

/// The followers that may be running on the chosen hosts, each as if it were its gang's whole attempt.
fn followers(job: &ManagedJob, chosen: impl Fn(HostId) -> bool) -> Vec<(AttemptId, Attempt)> {
    let running = job.gangs.running_followers().filter(|(.., member)| chosen(member.record.host));
    let found = running.filter_map(|(id, leader, member)| {
        let mut attempt = *job.tasks.attempts().get(&leader)?;
        (attempt.host, attempt.absent_since) = (member.record.host, member.absent_since);
        attempt.info.lease_generation = member.record.lease_generation;
        // Once the leader has ended, nothing is gained by waiting.
        attempt.started.take_if(|_| job.gangs.has_lost_its_leader(leader));
        Some((id, attempt))
    });
    found.collect()
}

fn give_up_follower(now: Moment, job: &mut ManagedJob, id: AttemptId, follower: &Attempt, ending: Ending) {
    job.out.defer(follower.host, ToHost::Supersede(id));
    job.on_follower_ended(now, id, ending, Usage::default());
}

/// How the task's record says that the attempt has ended. The outer `None` is for an attempt that it does not have.
fn recorded_ending(job: &ManagedJob, task: TaskId, id: AttemptId) -> Option<Option<Ending>> {
    Some(job.tasks.record(task)?.attempts.iter().find(|past| past.id == id)?.ending.clone())
}

/// The task's only live attempt, if a listed one may take its place.
fn replaceable(job: &ManagedJob, task: TaskId, listed: &Listed) -> Option<(AttemptId, Ready)> {
    let has_one = matches!(job.tasks.phase(task), Phase::Queued | Phase::Running) && job.may_revive(task);
    let mut live = job.tasks.attempts().iter().take_while(|_| has_one && listed.is_worth_reviving());
    let (&id, copy) = live.find(|(_, attempt)| attempt.ready.task == task)?;
    let is_ahead = listed.held.exit.is_some() || copy.started.is_none_or(|started| listed.started < started);
    (copy.sibling.is_none() && !copy.is_halted && copy.info.read == listed.held.info.read && is_ahead)
        .then_some((id, copy.ready))
}

/// Tells a host to forget an attempt. A result that was accepted stays there until the ledger has it.
fn dismiss(job: &mut ManagedJob, host: HostId, id: AttemptId) {
    if !job.tasks.journal.receipts_owed.contains(&id) {
        job.out.defer(host, ToHost::Supersede(id));
    }
}

impl Recovery {
    pub fn new(cx: &Context, record: &JobRecord, scope: &Scope, has_files: bool) -> Self {
        let is_takeover = record.epoch > Epoch(1) && !record.is_repairing;
        let mut ids = if is_takeover { cx.view.host_ids() } else { Vec::new() };
        ids.retain(|&host| scope.covers(host));
        let hosts = || ids.iter().filter_map(|&host| cx.view.record(host));
        let may_hold = hosts().filter(|host| !host.is_history());
        Self {
            inquiries: may_hold.map(|host| (host.id, Inquiry::default())).collect(),
            doubted: hosts().filter(|host| !host.is_gone()).map(|host| (host.id, host.lease_generation)).collect(),
            patient_until: cx.now + ANSWER_TIME,
            silent: record.last_manager.filter(|&host| cx.view.record(host).is_some_and(HostRecord::takes_work)),
            absent: None,
            unrecorded: BTreeMap::new(),
            halts_at: cx.now,
            hosts_changed: true,
            awaits_holders: has_files,
        }
    }

    pub fn on_reset(&mut self, host: HostId, was_used: bool) {
        if was_used || self.inquiries.contains_key(&host) {
            self.inquiries.insert(host, Inquiry::default());
        }
        self.hosts_changed = true;
    }

    /// Asks a host for its attempts once it is up, unless its answer to that is on the way.
    pub fn inquire(&mut self, host: HostId) {
        self.inquiries.entry(host).or_default();
        self.hosts_changed = true;
    }

    /// A host that is out of touch, with an attempt that is worth waiting for.
    pub fn absent_host(&self, cx: &Context) -> Option<HostId> {
        self.absent.map(|(host, _)| host).filter(|&host| !cx.view.is_up(host))
    }

    /// The job has files on hosts that it had not used, which in a large cluster may not be in view yet.
    pub fn on_new_holders(&mut self) {
        self.awaits_holders = true;
    }

    /// In a large cluster, a holder that has not been listened to yet must not pass for one that is silent.
    pub fn awaits_holders(&mut self, cx: &Context, holders: &BTreeSet<HostId>) -> bool {
        let is_unheard = |&host: &HostId| cx.view.may_answer(cx.now, host) && !cx.view.is_up(host);
        self.awaits_holders = self.awaits_holders && holders.iter().any(is_unheard);
        self.awaits_holders
    }

    /// The hosts whose answers are awaited, or that have unrecorded attempts.
    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.inquiries.keys().copied().chain(self.unrecorded.values().flatten().map(|listed| listed.host))
    }

    /// A host that may be running tasks for an earlier manager.
    pub fn first_doubted(&self) -> Option<HostId> {
        self.doubted.keys().next().copied()
    }

    /// Has hosts stop the unrecorded attempts of tasks that are being voided. True if none of those can be running, on
    /// these hosts or on any that has yet to answer.
    pub fn halt_unrecorded(&mut self, cx: &Context, job: &mut ManagedJob) -> bool {
        let voided = self.unrecorded.iter().filter(|&(&task, _)| job.growth.is_voiding(task)).flat_map(|(_, all)| all);
        let running =
            Vec::from_iter(voided.filter(|listed| listed.held.exit.is_none() && !cx.view.is_down(listed.host)));
        if !running.is_empty() {
            if self.halts_at <= cx.now {
                self.halts_at = cx.now + REVIEW_GAP;
                running.iter().for_each(|listed| job.out.defer(listed.host, ToHost::Halt(listed.held.attempt)));
            }
            job.out.wake_by(self.halts_at);
        }
        let is_exclusive =
            |listed: &Listed| listed.held.exit.is_none() && job.tasks.step_of(listed.held.task).is_exclusive();
        let mut voided =
            self.unrecorded.iter().filter(|&(&task, _)| job.growth.is_voiding(task)).flat_map(|(_, all)| all);
        self.doubted.is_empty() && running.is_empty() && !voided.any(is_exclusive)
    }

    /// Until when nothing should be placed.
    pub fn awaited_until(&self, now: Moment, view: &dyn ClusterView) -> Option<Moment> {
        let may_answer = |&host: &HostId| {
            Some(host) != self.silent && !view.is_down(host) && view.silence(now, host) == Micros::ZERO
        };
        (now < self.patient_until && self.doubted.keys().any(may_answer)).then_some(self.patient_until)
    }

    fn forget_unrecorded(&mut self, mut is_gone: impl FnMut(&Listed) -> bool) {
        self.unrecorded.retain(|_, attempts| {
            attempts.retain(|listed| !is_gone(listed));
            !attempts.is_empty()
        });
    }

    /// Gives up the attempts whose hosts have been out of touch for too long.
    fn review_attempts(&mut self, cx: &Context, job: &mut ManagedJob) {
        let absences =
            job.tasks.attempts().iter().map(|(&id, it)| (id, it, patience::absent_since(cx, &job.tasks, it)));
        let changed = absences.filter(|(_, attempt, since)| attempt.absent_since.or(*since).is_some());
        self.absent = None;
        for (id, since) in changed.map(|(id, _, since)| (id, since)).collect::<Vec<_>>() {
            let Some(attempt) = job.tasks.attempt_mut(id) else { continue };
            (attempt.absent_since, attempt.fell_silent) = (since, true);
            let (attempt, Some(since)) = (*attempt, since) else { continue };
            let (deadline, ending) =
                (patience::deadline(cx, &job.tasks, &attempt, since), ending_on(cx.view, &attempt));
            if cx.now < deadline {
                let next = self.absent.map_or(cx.now + REVIEW_GAP, |(_, at)| at);
                self.absent = Some((attempt.host, next.min(deadline)));
            } else if ending == Ending::Lost {
                job.give_up_for_now(cx.now, id);
            } else {
                job.give_up(cx.now, id, ending, true);
            }
        }
        for (id, follower) in followers(job, |_| true) {
            let since = patience::absent_since(cx, &job.tasks, &follower);
            job.gangs.member_mut(id).into_iter().for_each(|member| member.absent_since = since);
            match since.map(|since| patience::deadline(cx, &job.tasks, &follower, since)) {
                Some(deadline) if cx.now < deadline => {
                    let next = self.absent.map_or(cx.now + REVIEW_GAP, |(_, at)| at);
                    self.absent = Some((follower.host, next.min(deadline)));
                }
                Some(_) => give_up_follower(cx.now, job, id, &follower, ending_on(cx.view, &follower)),
                None => {}
            }
        }
    }

    /// Gives up the attempts of hosts that are gone, and asks the hosts that are back. `last_serial` is that of the newest
    /// attempt.
    pub fn review_hosts(&mut self, cx: &Context, job: &mut ManagedJob, last_serial: u64) {
        if self.hosts_changed || self.absent.is_some_and(|(_, at)| at <= cx.now) {
            self.review_attempts(cx, job);
        }
        std::mem::take(&mut job.hosts_to_ask).into_iter().for_each(|host| self.inquire(host));
        if let Some((_, at)) = self.absent {
            job.out.wake_by(at);
        }
        if !std::mem::take(&mut self.hosts_changed) {
            return;
        }
        let view = &*cx.view;
        self.doubted.retain(|&host, &mut generation| view.record(host).is_some_and(|it| !it.has_outlived(generation)));
        self.forget_unrecorded(|listed| {
            let is_stale = listed.held.exit.is_none() && listed.is_outlived(view, job);
            if is_stale {
                dismiss(job, listed.host, listed.held.attempt);
            }
            is_stale
        });
        for (&host, inquiry) in &mut self.inquiries {
            if inquiry.sent_after.is_none() && view.is_up(host) {
                // An attempt that reached the host after the request would be missing from its answer, and yet run.
                job.take_back_unsent(cx.now, |_, attempt| attempt.host == host);
                inquiry.sent_after = Some(last_serial);
                job.out.defer(host, ToHost::Adopt);
            }
        }
        job.files.catalog.forget_localities();
        job.replicator.hand_over(cx, &mut job.tasks, &job.files, &job.out);
        job.replicator.check_all();
        job.checkpoints.on_hosts_changed();
        job.tasks.parked.look_now();
    }

    /// Takes a part of a host's list of attempts. `lease_generation` comes with the last part.
    pub fn on_holding(
        &mut self,
        cx: &Context,
        job: &mut ManagedJob,
        host: HostId,
        attempts: Vec<Held>,
        lease_generation: Option<Option<LeaseGeneration>>,
    ) {
        let Some(Inquiry { sent_after: Some(sent_after), listed }) = self.inquiries.get_mut(&host) else { return };
        listed.extend(attempts);
        let (Some(lease_generation), sent_after) = (lease_generation, *sent_after) else { return };
        let listed = std::mem::take(listed);
        self.inquiries.remove(&host);
        self.doubted.remove(&host);
        self.forget_unrecorded(|listed| listed.host == host);
        let ids: FxHashSet<_> = listed.iter().map(|held| held.attempt).collect();
        let missing = job.tasks.attempts().iter().filter(|(id, attempt)| {
            attempt.host == host && (id.epoch < job.out.epoch || id.serial <= sent_after) && !ids.contains(*id)
        });
        for (id, attempt) in missing.map(|(&id, &attempt)| (id, attempt)).collect::<Vec<_>>() {
            // A host forgets an attempt that has started only if it restarts without its reaper.
            let has_forgotten = lease_generation != Some(attempt.info.lease_generation);
            let ending = if has_forgotten { ending_on(cx.view, &attempt) } else { Ending::Evicted };
            job.give_up(cx.now, id, ending, has_forgotten);
        }
        for (id, follower) in followers(job, |other| other == host) {
            if (id.epoch < job.out.epoch || id.serial <= sent_after) && !ids.contains(&id) {
                let has_forgotten = lease_generation != Some(follower.info.lease_generation);
                let ending = if has_forgotten { ending_on(cx.view, &follower) } else { Ending::Evicted };
                give_up_follower(cx.now, job, id, &follower, ending);
            }
        }
        for held in listed {
            let (started, was_running) = (cx.now - held.age, held.exit.is_none());
            let (id, own) = (held.attempt, held.info.lease_generation);
            self.on_listed(cx, job, Listed { host, held, started, was_running });
            match lease_generation.filter(|&new| new > own && !has_outlived(cx.view, host, new)) {
                Some(new) if job.gangs.is_follower(id) => job.renew_follower(cx.now, id, new),
                Some(new)
                    if job
                        .tasks
                        .attempts()
                        .get(&id)
                        .is_some_and(|it| job.tasks.step_of(it.ready.task).is_exclusive()) =>
                {
                    job.tasks.renew(cx.now, id, new)
                }
                _ => {}
            }
        }
        job.gangs.repeat_halts(host);
        job.tasks.repeat_stop();
        job.tasks.repeat_halts();
        job.tasks.parked.look_now();
    }

    fn on_listed(&mut self, cx: &Context, job: &mut ManagedJob, listed: Listed) {
        let Held { attempt: id, task, .. } = listed.held;
        if job.gangs.is_follower(id) {
            if let Some(exit) = listed.held.exit {
                job.on_follower_exited(cx.now, id, *exit);
            } else if job.gangs.member_mut(id).is_some_and(|member| member.ended.is_some()) {
                // It was given up, and the word of that has been lost.
                job.out.defer(listed.host, ToHost::Supersede(id));
            }
            return;
        }
        let is_gang = job.tasks.plan().contains(task) && job.tasks.step_of(task).is_gang();
        if let Some(attempt) = job.tasks.attempts().get(&id) {
            // An earlier manager that never heard of the attempt's start may have run the task again without recording it.
            let is_in_doubt =
                attempt.started.is_none() && id.epoch < job.out.epoch && !job.tasks.step_of(task).once && !is_gang;
            return match is_in_doubt && listed.was_running && listed.is_outlived(cx.view, job) {
                true => job.give_up(cx.now, id, Ending::Evicted, false),
                false => self.catch_up(cx.now, job, listed),
            };
        }
        // Nothing tells which values an unrecorded attempt has followed from. But none that is exclusive still runs on old ones.
        let may_be_void = || {
            let step = job.tasks.step_of(task);
            job.growth.has_superseded && step.lists().is_none() && !(step.is_exclusive() && listed.was_running)
        };
        // A gang of which the ledger knows nothing was never launched.
        let is_wanted = job.tasks.plan().contains(task)
            && !is_gang
            && !job.out.superseded.contains(&id)
            && match recorded_ending(job, task, id) {
                Some(ending) => ending == Some(Ending::Lost) && job.may_revive(task) && listed.is_worth_reviving(),
                None => id.epoch != job.out.epoch && !listed.is_outlived(cx.view, job) && !may_be_void(),
            };
        if !is_wanted && listed.was_running {
            // Even if it is owed a receipt, as a follower is that was given up.
            job.out.defer(listed.host, ToHost::Supersede(id));
        } else if !is_wanted {
            dismiss(job, listed.host, id);
        } else {
            job.out.hosts_used.insert(listed.host);
            self.unrecorded.entry(task).or_default().push(listed);
        }
    }

    /// Takes in what a live attempt has done while the manager did not hear of it.
    fn catch_up(&mut self, now: Moment, job: &mut ManagedJob, Listed { host, held, started, was_running }: Listed) {
        let id = held.attempt;
        let Some(task) = job.tasks.attempts().get(&id).map(|attempt| attempt.ready.task) else { return };
        let is_exclusive = job.tasks.step_of(task).is_exclusive();
        if let Some(attempt) = job.tasks.attempt_mut(id) {
            attempt.is_fresh |= was_running && is_exclusive;
            if attempt.started.is_none() {
                attempt.dispatched = started - (held.actual.wait + held.actual.transfer);
            }
        }
        job.files.catalog.on_fetched(task, host);
        job.tasks.start(now, id, Timing { runtime: Micros::ZERO, ..held.actual });
        job.tasks.on_classed(now, id, held.info.class);
        if was_running && job.tasks.plan().spec().updates > 0 {
            job.out.defer(host, ToHost::Timeout(id, job.tasks.plan().sized_step(task).timeout));
        }
        job.tasks.on_frozen(now, id, held.is_frozen);
        held.probed.into_iter().for_each(|probed| job.on_probed(now, id, probed));
        if let Some(checkpoint) = held.checkpoint {
            job.checkpoints.on_saved(now, &mut job.tasks, id, checkpoint, true);
        }
        if let Some(exit) = held.exit {
            self.on_result(now, job, host, id, held.actual, exit);
        }
    }

    /// A host has stored a checkpoint of an attempt, which may be live or unrecorded.
    pub fn on_checkpoint(&mut self, now: Moment, job: &mut ManagedJob, id: AttemptId, checkpoint: Checkpoint) {
        job.checkpoints.on_saved(now, &mut job.tasks, id, checkpoint, true);
        let unrecorded = self.unrecorded.values_mut().flatten().filter(|listed| listed.held.attempt == id);
        unrecorded.for_each(|listed| listed.held.checkpoint = Some(checkpoint));
    }

    /// A host has reported the end of an attempt, which may be live, unrecorded or unknown.
    pub fn on_result(
        &mut self,
        now: Moment,
        job: &mut ManagedJob,
        host: HostId,
        id: AttemptId,
        actual: Timing,
        exit: Box<Exit>,
    ) {
        if job.gangs.is_follower(id) {
            return job.on_follower_exited(now, id, *exit);
        }
        if job.tasks.attempts().contains_key(&id) {
            job.tasks.journal.receipts_owed.insert(id);
            return job.finish(now, id, actual, *exit, !self.doubted.is_empty());
        }
        match self.unrecorded.values_mut().flatten().find(|listed| listed.held.attempt == id) {
            Some(listed) => (listed.held.actual, listed.held.exit) = (actual, Some(exit)),
            // The host's answer is on its way, and will list the attempt.
            None if self.inquiries.contains_key(&host) => {}
            None => dismiss(job, host, id),
        }
    }

    /// Makes a listed attempt live, in place of a `copy` that is behind it.
    fn take_on(&mut self, cx: &Context, job: &mut ManagedJob, ready: Ready, listed: Listed, copy: Option<AttemptId>) {
        let (id, task) = (listed.held.attempt, ready.task);
        let is_revived = recorded_ending(job, task, id).is_some();
        let attempt = restore::inherited(job, ready, listed.host, listed.held.info, listed.started);
        let started = is_revived.then_some(listed.started);
        restore::inherit(job, id, Attempt { started, sibling: copy, fell_silent: is_revived, ..attempt });
        if is_revived {
            job.tasks.revive(cx.now, task, id);
        }
        match copy.and_then(|copy| Some((copy, *job.tasks.attempts().get(&copy)?))) {
            Some((copy, Attempt { started: None, host, .. })) => {
                job.withdraw(cx.now, copy);
                job.out.defer(host, ToHost::Supersede(copy));
            }
            Some((copy, _)) => job.supersede(cx.now, copy),
            None => {}
        }
        self.hosts_changed |= cx.view.is_down(listed.host);
        self.catch_up(cx.now, job, listed);
    }

    /// Comes before each placement, so that no task is dispatched while an unrecorded attempt could stand for it.
    pub fn adopt(&mut self, cx: &Context, job: &mut ManagedJob) {
        let mut has_adopted = true;
        while std::mem::take(&mut has_adopted) {
            for (task, mut attempts) in std::mem::take(&mut self.unrecorded) {
                attempts.sort_by_key(|listed| listed.held.exit.as_ref().map(|exit| exit.ending.is_success()));
                while let Some(best) = attempts.last() {
                    let (copy, ready) = match replaceable(job, task, best) {
                        Some((copy, ready)) => (Some(copy), Some(ready)),
                        None => {
                            (None, job.tasks.graph().is_ready(task).then(|| job.tasks.claim(cx.now, task)).flatten())
                        }
                    };
                    let Some((ready, listed)) = ready.and_then(|ready| Some((ready, attempts.pop()?))) else { break };
                    self.take_on(cx, job, ready, listed, copy);
                    has_adopted = true;
                }
                // A replica does not end, so its spare attempt would run for ever.
                let is_spare = job.tasks.step_of(task).service.is_some() && job.tasks.phase(task) == Phase::Running;
                if job.tasks.phase(task).has_ended() || is_spare {
                    attempts.iter().for_each(|listed| dismiss(job, listed.host, listed.held.attempt));
                } else if !attempts.is_empty() {
                    self.unrecorded.insert(task, attempts);
                }
            }
        }
        if self.hosts_changed {
            job.out.wake_by(cx.now);
        }
    }
}
