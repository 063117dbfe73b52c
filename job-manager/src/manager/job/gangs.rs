//! The gangs of a job: attempts that have room on several hosts at once.
//!
//! To the rest of the manager a gang is one attempt, that of its leader. A gang goes through three stages:
//!
//! 1. It *gathers*. Its holds are queued, and the manager tells each of them when the last should have room.
//! 2. Once all have room it *commits*. The followers start their agents, and the ledger is told who they are. Nothing of
//!    the user's has run yet, so if any host has lost its room the gang is simply dissolved.
//! 3. It is *launched*, and the leader starts. The leader's end counts only once every follower has surely stopped, so
//!    no process of one attempt meets the next.

mod ending;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use apollo_shared::model::ids::{AttemptId, HostId, TaskId};
use apollo_shared::model::sharing::JobRank;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::stored::record::{Ending, GangFollower, Intent, Usage};
use apollo_shared::wire::peer::message::{Exit, GangOrder, HoldOutlook, LOOKAHEAD, ToHost};

use super::ManagedJob;
use crate::manager::context::Context;

/// The holds are told of a new start if it is off by this much, and by this part of the wait.
const LEAST_NEWS: Micros = Micros::from_millis(50);
const PARTS_OF_WAIT: u64 = 32;
/// After a gang has been dissolved, the job waits this long before it tries again, and twice as long each time.
const FIRST_REST: Micros = Micros::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Gathering,
    Committed { is_recorded: bool },
    Launched,
}

/// One of a gang's hosts.
#[derive(Clone)]
pub struct Member {
    pub record: GangFollower,
    /// What its hold has last said, and when.
    outlook: Option<(Moment, HoldOutlook)>,
    agent: Option<SocketAddr>,
    pub ended: Option<(Ending, Usage)>,
    is_halted: bool,
    /// These two are as in an [`Attempt`](crate::manager::tasks::Attempt).
    pub absent_since: Option<Moment>,
    awaits_renewal: bool,
}

/// How the leader's attempt has ended.
enum Fate {
    NeverStarted,
    Ended(Timing, Box<Exit>),
}

pub struct Gang {
    pub task: TaskId,
    /// The leader comes first.
    members: Vec<Member>,
    stage: Stage,
    /// The job's rank before it had this gang. It does not change with what the gang holds, or it would cost the gang its place.
    pub job_rank: JobRank,
    overdue_at: Moment,
    /// What the holds were last told, and when.
    start: Moment,
    is_waiting: bool,
    renewed: Moment,
    /// The first member whose end has ended the gang.
    at_fault: Option<usize>,
    fate: Option<Fate>,
}

#[derive(Default)]
pub struct Gangs {
    /// By their leaders' attempts.
    all: BTreeMap<AttemptId, Gang>,
    /// No gang is placed before this time.
    pub rests_until: Moment,
    rest: Micros,
    /// The gang that waits is not compared with other hosts before this time.
    pub reviewed_until: Moment,
    /// Some ready task has found too few hosts.
    pub is_looking: bool,
    /// The hosts that are to come into view for it.
    pub mustered: Vec<HostId>,
    /// The hosts on which a backfilled task has held up an overdue gang. They let no more in before it.
    closed: BTreeMap<TaskId, Vec<HostId>>,
}

impl Gang {
    /// A gang whose holds have just been sent, for this start.
    pub fn new(
        now: Moment,
        task: TaskId,
        hosts: impl Iterator<Item = GangFollower>,
        (job_rank, overdue_at): (JobRank, Moment),
        predicted: Timing,
    ) -> Self {
        let member = |record| Member {
            record,
            outlook: None,
            agent: None,
            ended: None,
            is_halted: false,
            absent_since: None,
            awaits_renewal: false,
        };
        Self {
            task,
            members: hosts.map(member).collect(),
            stage: Stage::Gathering,
            job_rank,
            overdue_at,
            start: now + predicted.wait + predicted.transfer,
            is_waiting: predicted.wait > LOOKAHEAD,
            renewed: now,
            at_fault: None,
            fate: None,
        }
    }

    /// A gang that an earlier manager has recorded, and may have launched.
    pub fn recorded(task: TaskId, hosts: impl Iterator<Item = GangFollower>) -> Self {
        Self { stage: Stage::Launched, ..Self::new(Moment(0), task, hosts, Default::default(), Timing::default()) }
    }

    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.members.iter().map(|member| member.record.host)
    }

    /// How long each host has said that it will be until it could start. `None` until all have.
    pub fn waits(&self, now: Moment) -> Option<Vec<(HostId, Micros)>> {
        let wait = |it: &Member| it.outlook.map(|(at, outlook)| (it.record.host, outlook.start_in - (now - at)));
        self.members.iter().map(wait).collect()
    }

    /// Each member with its attempt.
    fn attempts(&mut self, leader: AttemptId) -> impl Iterator<Item = (AttemptId, &mut Member)> {
        [leader].into_iter().chain((0..).map(move |position| leader.follower(position))).zip(&mut self.members)
    }

    fn followers(&self) -> Vec<GangFollower> {
        self.members[1..].iter().map(|member| member.record).collect()
    }
}

impl Gangs {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn add(&mut self, leader: AttemptId, gang: Gang) {
        self.all.insert(leader, gang);
    }

    pub fn get(&self, leader: AttemptId) -> Option<&Gang> {
        self.all.get(&leader)
    }

    /// The leader of the gang that the attempt is a part of, and the attempt's rank.
    pub fn find(&self, id: AttemptId) -> Option<(AttemptId, usize)> {
        let (&leader, gang) = self.all.range(..=id).next_back().filter(|(leader, _)| leader.epoch == id.epoch)?;
        Some((leader, (id.serial - leader.serial) as usize)).filter(|&(_, rank)| rank < gang.members.len())
    }

    pub fn is_follower(&self, id: AttemptId) -> bool {
        self.find(id).is_some_and(|(_, rank)| rank > 0)
    }

    pub fn member_mut(&mut self, id: AttemptId) -> Option<&mut Member> {
        let (leader, rank) = self.find(id)?;
        self.all.get_mut(&leader)?.members.get_mut(rank)
    }

    /// The job's gang that waits for room. There is one at most.
    pub fn waiting(&self) -> Option<(AttemptId, &Gang)> {
        self.all.iter().find(|(_, gang)| gang.stage == Stage::Gathering && gang.is_waiting).map(|(&id, it)| (id, it))
    }

    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.all.values().flat_map(Gang::hosts).chain(self.mustered.iter().copied())
    }

    /// The followers that may be running a task's processes, each with its own attempt and its leader's.
    pub fn running_followers(&self) -> impl Iterator<Item = (AttemptId, AttemptId, &Member)> {
        self.all.iter().filter(|(_, gang)| gang.stage == Stage::Launched).flat_map(|(&leader, gang)| {
            let running = gang.members[1..].iter().enumerate().filter(|(_, member)| member.ended.is_none());
            running.map(move |(position, member)| (leader.follower(position), leader, member))
        })
    }

    pub fn on_outlook(&mut self, now: Moment, id: AttemptId, outlook: HoldOutlook) {
        let Some(task) = self.find(id).map(|(leader, _)| self.all[&leader].task) else { return };
        let Some(member) = self.member_mut(id) else { return };
        member.outlook = Some((now, outlook));
        let host = member.record.host;
        if outlook.is_overtaken && self.closed.get(&task).is_none_or(|hosts| !hosts.contains(&host)) {
            self.closed.entry(task).or_default().push(host);
        }
    }

    pub fn on_intent_recorded(&mut self, leader: AttemptId) {
        if let Some(Gang { stage: Stage::Committed { is_recorded }, .. }) = self.all.get_mut(&leader) {
            *is_recorded = true;
        }
    }
}

impl ManagedJob {
    /// False if the attempt is no follower.
    pub fn on_agent(&mut self, id: AttemptId, address: SocketAddr) -> bool {
        let Some((leader, _)) = self.gangs.find(id) else { return false };
        let task = self.gangs.all[&leader].task;
        if let Some(member) = self.gangs.member_mut(id) {
            member.agent = Some(address);
            self.files.catalog.on_fetched(task, member.record.host);
        }
        true
    }

    /// Moves each gang on as far as it can go.
    pub fn tend_gangs(&mut self, cx: &mut Context) {
        let mut has_waiting = false;
        for leader in Vec::from_iter(self.gangs.all.keys().copied()) {
            let gang = &self.gangs.all[&leader];
            if gang.stage == Stage::Launched {
                self.wind_down(cx.now, leader);
                continue;
            }
            let is_wanted =
                !self.tasks.is_stopped() && !self.tasks.is_held && !self.tasks.cancelling().contains(&gang.task);
            let is_second =
                gang.stage == Stage::Gathering && gang.is_waiting && std::mem::replace(&mut has_waiting, true);
            let is_present = |member: &Member| {
                let GangFollower { host, lease_generation, .. } = member.record;
                cx.view.is_heard(cx.now, host)
                    && cx.view.record(host).is_some_and(|it| !it.has_outlived(lease_generation))
            };
            if !is_wanted || is_second || !gang.members.iter().all(is_present) {
                self.take_back(cx.now, leader);
                continue;
            }
            self.advance(cx, leader);
        }
        self.gangs.rests_until = self.gangs.rests_until.min(cx.now + cx.tuning.heartbeat);
    }

    fn advance(&mut self, cx: &mut Context, leader: AttemptId) {
        let Self { gangs: Gangs { all, closed, rest, .. }, tasks, out, .. } = self;
        let (Some(gang), Some(attempt)) = (all.get_mut(&leader), tasks.attempt_mut(leader)) else { return };
        let outlooks: Option<Vec<_>> = gang.members.iter().map(|member| member.outlook).collect();
        let (mut start, mut is_waiting) = (gang.start.max(cx.now), gang.is_waiting);
        match (gang.stage, outlooks) {
            (Stage::Gathering, Some(outlooks)) if outlooks.iter().all(|(_, it)| it.start_in == Micros::ZERO) => {
                let intent =
                    Intent { attempt: leader, host: attempt.host, info: attempt.info, followers: gang.followers() };
                tasks.intend(cx.now, gang.task, intent);
                (gang.stage, gang.renewed) = (Stage::Committed { is_recorded: false }, cx.now);
                for (id, member) in gang.attempts(leader) {
                    out.send(cx, member.record.host, ToHost::Gang(id, GangOrder::Commit));
                }
                return out.wake_by(cx.now + cx.tuning.heartbeat);
            }
            (Stage::Gathering, Some(outlooks)) => {
                start = outlooks.iter().map(|&(at, it)| at + it.start_in).fold(cx.now, Moment::max);
                is_waiting = outlooks.iter().any(|(_, it)| it.room_in > LOOKAHEAD);
                attempt.told_start = Some(start);
            }
            (Stage::Committed { is_recorded: true }, _) => {
                let agent = |it: &Member| Some((cx.view.record(it.record.host)?.profile.name.clone(), it.agent?));
                if let Some(agents) = gang.members[1..].iter().map(agent).collect() {
                    (gang.stage, *rest) = (Stage::Launched, Micros::ZERO);
                    closed.remove(&gang.task);
                    return out.send(cx, attempt.host, ToHost::Gang(leader, GangOrder::Launch(agents)));
                }
            }
            _ => {}
        }
        let off_by = Micros(start.0.abs_diff(gang.start.max(cx.now).0));
        let has_moved = gang.stage == Stage::Gathering && off_by > LEAST_NEWS.max((start - cx.now) / PARTS_OF_WAIT);
        let renewal = cx.tuning.heartbeat * GangOrder::RENEWED_AFTER;
        if has_moved || is_waiting != gang.is_waiting || cx.now >= gang.renewed + renewal {
            (gang.start, gang.is_waiting, gang.renewed) = (start, is_waiting, cx.now);
            gang.job_rank.overdue |= cx.now >= gang.overdue_at;
            let (job_rank, closed) = (gang.job_rank, closed.get(&gang.task));
            for (id, member) in gang.attempts(leader) {
                let is_closed = closed.is_some_and(|hosts| hosts.contains(&member.record.host));
                let start_in = if is_closed { Micros::ZERO } else { start - cx.now };
                out.send(cx, member.record.host, ToHost::Gang(id, GangOrder::Hold { job_rank, start_in, is_waiting }));
            }
        }
        out.wake_by(gang.renewed + renewal);
    }

    /// Has the hosts of a gang that was never launched drop their parts.
    fn dissolve(&mut self, now: Moment, leader: AttemptId) -> Option<Gang> {
        let mut gang = self.gangs.all.remove(&leader)?;
        let (task, may_run) = (gang.task, gang.stage != Stage::Gathering);
        for (id, member) in gang.attempts(leader) {
            self.files.catalog.on_not_fetched(task, member.record.host);
            self.out.defer(member.record.host, if may_run { ToHost::Supersede(id) } else { ToHost::Recall(id) });
        }
        self.gangs.rest = (self.gangs.rest * 2).max(FIRST_REST);
        self.gangs.rests_until = now + self.gangs.rest;
        Some(gang)
    }

    /// Gives up the holds of a gang that other hosts can start sooner, so that it can be placed again at once.
    pub fn move_gang(&mut self, now: Moment, leader: AttemptId) {
        self.take_back(now, leader);
        (self.gangs.rest, self.gangs.rests_until) = (Micros::ZERO, now);
    }

    /// Messages to or from the host are lost. That ends the gangs there which have not been launched.
    pub fn reset_gangs(&mut self, now: Moment, host: HostId) {
        let is_cut = |gang: &Gang| gang.stage != Stage::Launched && gang.hosts().any(|other| other == host);
        let cut = Vec::from_iter(self.gangs.all.iter().filter(|(_, gang)| is_cut(gang)).map(|(&leader, _)| leader));
        cut.into_iter().for_each(|leader| self.take_back(now, leader));
    }
}
