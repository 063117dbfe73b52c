//! How a gang ends: the end of any member stops the others, and the leader's counts once they are all gone.

use apollo_shared::model::ids::{AttemptId, HostId, LeaseGeneration, TaskId};
use apollo_shared::model::time::{Moment, Timing};
use apollo_shared::stored::record::{AttemptRecord, Ending, GangFollower, Usage};
use apollo_shared::wire::peer::message::{Exit, ToHost};

use super::{Fate, Gang, Gangs, Stage};
use crate::manager::job::ManagedJob;

impl Gang {
    fn have_followers_ended(&self) -> bool {
        self.members[1..].iter().all(|member| member.ended.is_some())
    }
}

impl Gangs {
    /// Whether the attempt leads a gang that may have run the task's command. `None` if it leads none.
    pub fn may_have_run(&self, leader: AttemptId) -> Option<bool> {
        let gang = self.all.get(&leader)?;
        Some(gang.stage == Stage::Launched && !matches!(gang.fate, Some(Fate::NeverStarted)))
    }

    pub fn has_lost_its_leader(&self, leader: AttemptId) -> bool {
        self.all.get(&leader).is_some_and(|gang| gang.fate.is_some())
    }

    /// Has the followers on this host told again to stop.
    pub fn repeat_halts(&mut self, host: HostId) {
        let members = self.all.values_mut().flat_map(|gang| &mut gang.members);
        members.filter(|member| member.record.host == host).for_each(|member| member.is_halted = false);
    }
}

impl ManagedJob {
    /// A follower's host has reported its end. One that lacked an input is no mark against the task or the host.
    pub fn on_follower_exited(&mut self, now: Moment, id: AttemptId, exit: Exit) {
        self.on_absent(now, &exit.absent);
        let ending = if exit.absent.is_empty() { exit.ending } else { Ending::Evicted };
        self.on_follower_ended(now, id, ending, exit.usage);
    }

    /// A follower has ended, or its host will not answer for it.
    pub fn on_follower_ended(&mut self, now: Moment, id: AttemptId, ending: Ending, usage: Usage) {
        let Some((leader, rank)) = self.gangs.find(id) else { return };
        let Some(gang) = self.gangs.all.get_mut(&leader).filter(|gang| gang.members[rank].ended.is_none()) else {
            return;
        };
        // An agent runs until it is stopped.
        let ending = match ending {
            Ending::Exited(code) => Ending::Broken(format!("Apollo's agent there has exited with {code}")),
            Ending::Signalled(signal) => Ending::Broken(format!("Apollo's agent there was killed by signal {signal}")),
            ending => ending,
        };
        let is_fault = ending != Ending::Cancelled;
        gang.at_fault = gang.at_fault.or(is_fault.then_some(rank));
        gang.members[rank].ended = Some((ending.clone(), usage));
        match gang.stage {
            Stage::Launched => self.wind_down(now, leader),
            _ if matches!(ending, Ending::Cancelled | Ending::Evicted | Ending::Lost) => self.take_back(now, leader),
            _ => self.finish(now, leader, Timing::default(), ending.into(), false),
        }
    }

    /// Stops the leader of a gang that has lost a follower, and the followers of one whose leader has ended.
    pub(super) fn wind_down(&mut self, now: Moment, leader: AttemptId) {
        let Some(gang) = self.gangs.all.get_mut(&leader) else { return };
        match &gang.fate {
            None if gang.members.iter().all(|member| member.ended.is_none()) => {}
            None => {
                if let Some(attempt) = self.tasks.attempt_mut(leader).filter(|attempt| !attempt.is_halted) {
                    attempt.is_halted = true;
                    self.out.defer(attempt.host, ToHost::Halt(leader));
                }
            }
            Some(Fate::NeverStarted) if gang.have_followers_ended() => self.take_back(now, leader),
            Some(Fate::Ended(actual, exit)) if gang.have_followers_ended() => {
                let (actual, exit) = (*actual, Exit::clone(exit));
                self.finish(now, leader, actual, exit, false)
            }
            Some(_) => {
                for (id, member) in gang.attempts(leader).skip(1).filter(|(_, member)| member.ended.is_none()) {
                    if !std::mem::replace(&mut member.is_halted, true) {
                        self.out.defer(member.record.host, ToHost::Halt(id));
                    }
                }
            }
        }
    }

    /// The attempt has never started. False if it leads a gang whose followers have yet to stop.
    pub(in crate::manager::job) fn release_gang(&mut self, now: Moment, leader: AttemptId) -> bool {
        let Some(gang) = self.gangs.all.get_mut(&leader) else { return true };
        if gang.stage == Stage::Launched && !gang.have_followers_ended() {
            gang.fate.get_or_insert(Fate::NeverStarted);
            self.wind_down(now, leader);
            return false;
        }
        self.dissolve(now, leader);
        true
    }

    /// Gives the end of an attempt as a whole, with the host on which it came about. `None` if it leads a gang whose
    /// followers have yet to stop.
    pub(in crate::manager::job) fn conclude_gang(
        &mut self,
        now: Moment,
        leader: AttemptId,
        (actual, exit): (Timing, Exit),
    ) -> Option<(Timing, Exit, Option<HostId>)> {
        let Some(gang) = self.gangs.all.get_mut(&leader) else { return Some((actual, exit, None)) };
        if !matches!(gang.fate, Some(Fate::Ended(..))) {
            gang.fate = Some(Fate::Ended(actual, Box::new(exit)));
        }
        let gang = match gang.stage {
            Stage::Launched if gang.have_followers_ended() => self.gangs.all.remove(&leader)?,
            Stage::Launched => {
                self.wind_down(now, leader);
                return None;
            }
            _ => self.dissolve(now, leader)?,
        };
        let Some(Fate::Ended(actual, mut exit)) = gang.fate else { return None };
        for (position, member) in gang.members[1..].iter().enumerate() {
            let Some((_, usage)) = &member.ended else { continue };
            (exit.usage.cpu, exit.usage.peak_mem) =
                (exit.usage.cpu + usage.cpu, exit.usage.peak_mem.max(usage.peak_mem));
            exit.usage.fetched += usage.fetched;
            self.tasks.journal.receipts_owed.insert(leader.follower(position));
        }
        // A script may go on to succeed, though its processes on that host are gone.
        let is_own_doing = matches!(exit.ending, Ending::TimedOut | Ending::OutOfMemory(_) | Ending::Lost);
        let fault =
            gang.at_fault.filter(|_| !is_own_doing).and_then(|rank| Some((rank, gang.members[rank].ended.clone()?)));
        let Some((rank, (ending, _))) = fault else { return Some((actual, *exit, None)) };
        exit.ending = ending;
        if let Some(follower) = self.recorded_follower(now, leader, gang.task, rank) {
            follower.is_at_fault = true;
        }
        Some((actual, *exit, Some(gang.members[rank].record.host)))
    }

    fn recorded_follower(
        &mut self,
        now: Moment,
        leader: AttemptId,
        task: TaskId,
        rank: usize,
    ) -> Option<&mut GangFollower> {
        let record = self.tasks.journal.edit(now, task);
        let started = record.attempts.iter_mut().rfind(|past| past.id == leader).map(|past| &mut past.followers);
        started.or(record.intent.as_mut().map(|intent| &mut intent.followers))?.get_mut(rank - 1)
    }

    /// As [`TaskTable::renew`](crate::manager::tasks::TaskTable::renew), for a follower.
    pub fn renew_follower(&mut self, now: Moment, id: AttemptId, lease_generation: LeaseGeneration) {
        let Some((leader, rank)) = self.gangs.find(id) else { return };
        let Some(gang) = self.gangs.all.get_mut(&leader).filter(|gang| gang.stage == Stage::Launched) else { return };
        let (task, member) = (gang.task, &mut gang.members[rank]);
        if member.ended.is_none() {
            (member.record.lease_generation, member.awaits_renewal, member.absent_since) =
                (lease_generation, true, None);
            if let Some(follower) = self.recorded_follower(now, leader, task, rank) {
                follower.lease_generation = lease_generation;
            }
            self.tasks.journal.hurry(now);
        }
    }

    /// The ledger has this record of a running attempt, so the followers that it renews may go on.
    pub fn on_gang_recorded(&mut self, past: &AttemptRecord) {
        for (position, recorded) in past.followers.iter().enumerate() {
            let id = past.id.follower(position);
            if let Some(member) = self.gangs.member_mut(id).filter(|member| member.record == *recorded)
                && std::mem::take(&mut member.awaits_renewal)
            {
                self.out.defer(recorded.host, ToHost::Renew(id, recorded.lease_generation));
            }
        }
    }
}
