//! What the ledger's leader does unasked: it grants leases, lends tokens, declares silent hosts lost, moves their jobs,
//! has lost copies of files replaced, and prunes old jobs and hosts. It knows only what it has heard since it began to lead.

use std::collections::{BTreeMap, BTreeSet};

use apollo_shared::model::ids::{Boot, Epoch, HostId, JobId, LeaseGeneration, VoterId};
use apollo_shared::model::time::{Micros, Moment, Skew};
use apollo_shared::stored::record::{Command, HostRecord, Presence};
use apollo_shared::wire::client::groups::GroupList;
use apollo_shared::wire::peer::lease::{
    Activity, CALM_GAP, Grant, JobUpdate, LEADER_LEASE, LEASE, MANAGING_GAP, RENEWAL_GAP, Renewal,
};

use super::allocator::QuotaAllocator;
use super::suspicion::{Punctuality, RunningClock};
use super::voters::{self, VoterPlan};
use crate::ledger::state::{Reader, Result};

/// A new leader has heard from every host that is alive after this long.
const ROLL_CALL: Micros = Micros::from_secs(2);
/// The last leader has already been silent for a whole election, so it gets only this long.
const LAST_LEADERS_CALL: Micros = Micros::from_millis(100);
/// A temporary host that has left is forgotten after this much silence, by when it has moved its vote. One that was lost
/// is forgotten once its term must be over, or after the second of these.
const LEFT_FOR_GOOD: Micros = Micros::from_secs(4);
const LOST_FOR_GOOD: Micros = Micros::from_secs(900);
/// A silent host is lost after this long. It allows for an earlier leader that still grants leases, and for clock drift.
const LOST_AFTER: Micros = Micros(LEASE.0 + LEADER_LEASE.0 + 1_000_000);
/// A longer gap between ticks means that the leader itself was paused, so the silence of others proves nothing.
const LONGEST_GAP: Micros = Micros::from_secs(1);
const CLOCKS_AT_ONCE: usize = 64;
const MOST_COMMANDS: usize = 256;
const MOST_JOBS_PER_RENEWAL: usize = 1_024;
/// Repairs wait this long after a roster change, so that a restarting host is back before its files are copied.
const REPAIR_DELAY: Micros = Micros::from_secs(5);
const SWEEP_GAP: Micros = Micros::from_secs(10);
const HISTORY_GAP: Micros = Micros::from_secs(3);
const MOST_REPAIRS: usize = 8;
/// The longest wait before a repair is tried again, as when no host had room for the copy.
const LONGEST_REPAIR_GAP: Micros = Micros::from_secs(900);
/// A job beyond the retained number still stays this long, so that `apollo run` can copy its results.
const PRUNE_DELAY: Micros = Micros::from_secs(600);

struct LastRenewal {
    boot: Boot,
    at: Moment,
    /// How much later than usual the next renewal may come, because the host is idle.
    slack: Micros,
    punctuality: Punctuality,
    voter_id: Option<VoterId>,
    managers: u32,
    is_spared: bool,
    activity: Option<Activity>,
    skew: Skew,
}

#[derive(Default)]
pub struct Controller {
    /// When this controller began to listen, or last resumed after a pause. Silence is counted from no earlier.
    listening_since: Moment,
    last_tick: Moment,
    running_clock: RunningClock,
    /// The host that led before this one.
    last_leader: Option<HostId>,
    /// How long after the last tick some host will be suspected, unless it renews its lease.
    next_suspicion: Option<Micros>,
    roster_version: u64,
    groups_version: u64,
    allocator: QuotaAllocator,
    hosts: BTreeMap<HostId, HostRecord>,
    heard: BTreeMap<HostId, LastRenewal>,
    /// When each host's present boot first appeared in the roster. The host cannot have asked for a lease before that.
    listed: BTreeMap<HostId, (Boot, Moment)>,
    /// The lease generations that are not renewed any more, though the ledger may not yet list their hosts as lost.
    revoked: BTreeSet<(HostId, LeaseGeneration)>,
    skew: Skew,
    /// As `skew`, but the earlier of two median clocks, so that one clock which is far ahead does not get jobs pruned.
    cautious_skew: Skew,
    /// The sum of all hosts' activity at the last tick.
    activity: Activity,
    is_idle: bool,
    history_due: Moment,
    /// The next job whose file locations are to be checked, and the earliest time for that.
    sweep: (JobId, Moment),
    repairing: Vec<JobId>,
    /// For each job repaired since the roster last changed: when it may be repaired again, and the next back-off.
    repaired: BTreeMap<JobId, (Moment, Micros)>,
}

impl Controller {
    /// How often to call [`Self::tick`].
    pub const TICK: Micros = Micros::from_millis(250);

    pub fn new(now: Moment) -> Self {
        let running_clock = RunningClock::starting(now, Self::TICK);
        Self { listening_since: now, last_tick: now, running_clock, sweep: (JobId(0), now), ..Self::default() }
    }

    /// For a leader that has been elected because `last_leader` fell silent.
    pub fn succeeding(now: Moment, last_leader: Option<HostId>) -> Self {
        Self { last_leader, ..Self::new(now) }
    }

    fn refresh(&mut self, now: Moment, ledger: Reader) -> Result<()> {
        let (version, groups_version) = (ledger.roster_version()?, ledger.groups_summary()?.version);
        let has_new_quotas = (version, groups_version) != (self.roster_version, self.groups_version);
        if version != self.roster_version {
            self.hosts = ledger.hosts()?.into_iter().map(|host| (host.id, host)).collect();
            let since = |host: &HostRecord| self.listed.get(&host.id).copied().filter(|&(boot, _)| boot == host.boot);
            self.listed = self.hosts.values().map(|host| (host.id, since(host).unwrap_or((host.boot, now)))).collect();
            self.heard.retain(|id, _| self.hosts.get(id).is_some_and(|host| !host.is_history()));
            self.revoked.retain(|(id, lease_generation)| {
                self.hosts.get(id).is_some_and(|host| !host.has_outlived(*lease_generation))
            });
            (self.roster_version, self.sweep) = (version, (JobId(0), now + REPAIR_DELAY));
            self.repaired.clear();
        }
        if has_new_quotas {
            let working = self.hosts.values().filter(|host| host.takes_work());
            self.allocator.set_quotas(ledger.groups()?, working.map(|host| host.profile.capacity.portable()).sum());
            self.groups_version = groups_version;
        }
        Ok(())
    }

    /// Answers a request for a lease. Returns `None` if the host has to join first.
    pub fn on_renewal(&mut self, now: Moment, ledger: Reader, renewal: &Renewal) -> Result<Option<Grant>> {
        self.refresh(now, ledger)?;
        let Some(host) = self.hosts.get(&renewal.host).filter(|host| host.boot == renewal.boot) else {
            return Ok(None);
        };
        let may_renew = !host.is_gone() && !self.revoked.contains(&(host.id, host.lease_generation));
        let lease_generation = may_renew.then_some(host.lease_generation);
        let before = self.heard.get(&host.id).filter(|heard| heard.boot == host.boot);
        let mut punctuality = before.map(|heard| heard.punctuality).unwrap_or_default();
        let gap = match renewal.managers {
            0 if renewal.is_calm => CALM_GAP,
            0 => RENEWAL_GAP,
            _ => MANAGING_GAP,
        };
        punctuality.on_renewal(self.running_clock.read(now), gap);
        let heard = LastRenewal {
            boot: host.boot,
            punctuality,
            at: now,
            slack: if renewal.is_calm { CALM_GAP } else { Micros::ZERO },
            voter_id: renewal.voter_id,
            managers: renewal.managers,
            is_spared: renewal.is_spared,
            activity: renewal.activity.or(before.and_then(|heard| heard.activity)),
            skew: Skew::between(now, renewal.asked),
        };
        // Each tick sets the clock too, so in a large cluster only the first few hosts need do it here.
        if self.heard.insert(host.id, heard).is_none() && self.heard.len() <= CLOCKS_AT_ONCE {
            self.set_clock();
        }
        let mut job_updates = Vec::new();
        // A host forgets jobs' epochs when it restarts, and misses new ones while it is lost, so a new lease lists them.
        if may_renew && lease_generation != renewal.lease_generation {
            for (job, epoch) in ledger.fences()? {
                job_updates.push(JobUpdate { job, epoch, is_over: false });
            }
        }
        let last_job = ledger.last_job()?;
        for &job in renewal.jobs.iter().take(MOST_JOBS_PER_RENEWAL).filter(|&&job| job <= last_job) {
            let (epoch, is_over) =
                ledger.job(job)?.map_or((Epoch(u32::MAX), true), |job| (job.epoch, !job.needs_manager()));
            job_updates.push(JobUpdate { job, epoch, is_over });
        }
        let allowances =
            if may_renew { self.allocator.lend(now, renewal, self.has_heard_enough(now)) } else { Vec::new() };
        Ok(Some(Grant {
            host: renewal.host,
            boot: renewal.boot,
            asked: renewal.asked,
            lease_generation,
            lasts: LEASE,
            time: self.skew.to_cluster(now),
            job_updates,
            allowances,
            activity: renewal.activity.map(|_| self.activity),
        }))
    }

    /// False while a new leader is still waiting for its first renewal from each host.
    fn has_heard_enough(&self, now: Moment) -> bool {
        now - self.listening_since >= ROLL_CALL
            || self.hosts.values().all(|host| host.is_gone() || self.heard.contains_key(&host.id))
    }

    pub fn groups(&mut self, now: Moment, ledger: Reader) -> Result<GroupList> {
        self.refresh(now, ledger).map(|()| self.allocator.group_list())
    }

    /// Sets cluster time to the hosts' median clock. Of two medians it takes the later, as a clock that was reset is behind.
    fn set_clock(&mut self) {
        let mut skews: Vec<_> = self.heard.values().map(|heard| heard.skew).collect();
        if let middle @ 1.. = skews.len() {
            self.skew = *skews.select_nth_unstable(middle / 2).1;
            self.cautious_skew = *skews.select_nth_unstable((middle - 1) / 2).1;
        }
    }

    fn silence(&self, now: Moment, host: HostId) -> Micros {
        now - self.heard.get(&host).map_or(self.listening_since, |heard| heard.at.max(self.listening_since))
    }

    fn just_heard(&self, now: Moment, host: HostId) -> Option<&LastRenewal> {
        self.heard.get(&host).filter(|heard| now - heard.at < ROLL_CALL / 2 + heard.slack)
    }

    /// How much longer the host may be silent before its jobs are moved.
    fn patience_left(&self, now: Moment, host: HostId) -> Micros {
        let call = if self.last_leader == Some(host) { LAST_LEADERS_CALL } else { ROLL_CALL };
        match self.heard.get(&host).filter(|heard| heard.at >= self.listening_since) {
            Some(heard) => heard.punctuality.suspected_at(heard.slack) - self.running_clock.read(now),
            None => self.listening_since + call + self.heard.get(&host).map_or(Micros::ZERO, |heard| heard.slack) - now,
        }
    }

    /// How soon after the last tick the next one should come, if that is sooner than [`Self::TICK`].
    pub fn urgent_tick(&self) -> Option<Micros> {
        self.next_suspicion.filter(|&left| left < Self::TICK)
    }

    /// Whether the last tick found every host idle, and nothing to propose.
    pub fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// Call this in place of [`Self::tick`] while proposals are under way, so that the wait is not taken for a pause.
    pub fn note_running(&mut self, now: Moment) {
        if now - std::mem::replace(&mut self.last_tick, now) > LONGEST_GAP {
            (self.listening_since, self.last_leader) = (now, None);
        }
        self.running_clock.on_tick(now, if self.is_idle { Self::TICK * 2 } else { Self::TICK });
    }

    /// Returns the commands to propose. The caller must wait for their outcome before the next tick.
    pub fn tick(&mut self, now: Moment, ledger: Reader) -> Result<Vec<Command>> {
        self.refresh(now, ledger)?;
        self.set_clock();
        self.note_running(now);
        self.activity =
            self.heard.values().filter(|heard| now - heard.at < LOST_AFTER).filter_map(|heard| heard.activity).sum();
        let (mut commands, mut unfit, mut next_suspicion) = (Vec::new(), Vec::new(), Micros::MAX);
        // A pool leaves thousands of records behind, which seldom have anything to do with a job.
        let minds_history = self.history_due <= now;
        if minds_history {
            self.history_due = now + HISTORY_GAP;
        }
        for host in self.hosts.values().filter(|host| minds_history || !host.is_history()) {
            let (silence, lease_generation) = (self.silence(now, host.id), host.lease_generation);
            let is_new = self.listed.get(&host.id).is_some_and(|&(_, since)| now - since < LOST_AFTER);
            if silence >= LOST_AFTER && !host.is_gone() && !is_new {
                self.revoked.insert((host.id, lease_generation));
            }
            let is_back =
                host.presence == Presence::Lost && !host.is_forgotten && self.just_heard(now, host.id).is_some();
            if is_back || self.revoked.contains(&(host.id, lease_generation)) {
                let presence = if is_back { Presence::Up } else { Presence::Lost };
                commands.push(Command::Presence { host: host.id, lease_generation, presence });
            }
            let patience = self.patience_left(now, host.id);
            let is_dead = patience == Micros::ZERO || host.is_gone();
            if !is_dead
                && (self.last_leader == Some(host.id) || self.heard.get(&host.id).is_some_and(|it| it.managers > 0))
            {
                next_suspicion = next_suspicion.min(patience);
            }
            if is_dead || !host.takes_work() {
                unfit.push((host.id, is_dead));
            }
        }
        self.next_suspicion = Some(next_suspicion);
        for (host, is_dead) in unfit {
            if is_dead {
                self.allocator.forget(host);
            }
            for job in ledger.managed_by(host)?.into_iter().take(MOST_COMMANDS.saturating_sub(commands.len())) {
                let Some(manager) = self.pick_manager(now, is_dead) else { break };
                commands.push(Command::Takeover { job: job.id, epoch: job.epoch, manager });
            }
        }
        self.repair(now, ledger, &mut commands)?;
        self.prune(now, ledger, &mut commands)?;
        self.forget_hosts(now, ledger, &mut commands)?;
        let is_calm = |host: &HostRecord| {
            host.is_gone() || self.just_heard(now, host.id).is_some_and(|heard| heard.slack > Micros::ZERO)
        };
        self.is_idle = commands.is_empty() && self.hosts.values().all(is_calm);
        Ok(commands)
    }

    /// The host with the fewest managers, but a spared one last. With `in_need`, a draining host will do if there is no other.
    fn pick_manager(&mut self, now: Moment, in_need: bool) -> Option<HostId> {
        let is_fit =
            |host: &&HostRecord| host.takes_work() || (in_need && host.presence == Presence::Up && !host.is_forgotten);
        let load = |host: &HostRecord| {
            let heard = self.just_heard(now, host.id).filter(|_| self.patience_left(now, host.id) > Micros::ZERO)?;
            Some((host.is_draining, heard.is_spared, host.manager_load(heard.managers as usize), host.id))
        };
        let (.., best) = self.hosts.values().filter(is_fit).filter_map(load).min()?;
        self.heard.entry(best).and_modify(|heard| heard.managers = heard.managers.saturating_add(1));
        Some(best)
    }

    /// Checks a few jobs that have no manager at each tick, and starts one for each whose files have too few copies.
    fn repair(&mut self, now: Moment, ledger: Reader, commands: &mut Vec<Command>) -> Result<()> {
        if now < self.sweep.1 {
            return Ok(());
        }
        for job in std::mem::take(&mut self.repairing) {
            self.repairing.extend(ledger.job(job)?.filter(|job| job.is_repairing).map(|job| job.id));
        }
        let working = self.hosts.values().filter(|host| host.takes_work()).count();
        let lasting = self.hosts.values().filter(|host| host.will_stay()).count();
        let page = ledger.file_locations_from(self.sweep.0)?;
        if page.is_empty() {
            self.sweep = (JobId(0), now + SWEEP_GAP);
        }
        for (id, file_locations) in page {
            if self.repairing.len() >= MOST_REPAIRS {
                break;
            }
            self.sweep.0 = JobId(id.0.saturating_add(1));
            let keepers = || file_locations.keepers().filter_map(|id| self.hosts.get(&id));
            let lacks_copies = file_locations.is_short || keepers().any(|host| !host.takes_work());
            // A temporary host takes no copy of what a lasting one has.
            let all_have = |test: fn(&HostRecord) -> bool| {
                file_locations
                    .holders
                    .iter()
                    .all(|holders| holders.iter().filter_map(|id| self.hosts.get(id)).any(test))
            };
            let has_partner = match all_have(HostRecord::is_safekeeper) {
                true => lasting > usize::from(all_have(HostRecord::will_stay)),
                false => working > 1,
            };
            let is_draining = |host: &HostRecord| host.is_draining && !host.is_history();
            let can_help = (has_partner || keepers().any(is_draining)) && keepers().any(|host| !host.is_gone());
            let (due, gap) = self.repaired.get(&id).copied().unwrap_or((now, SWEEP_GAP));
            if lacks_copies
                && can_help
                && due <= now
                && let Some(job) = ledger.job(id)?.filter(|job| !job.has_manager())
                && let Some(manager) = self.pick_manager(now, false)
            {
                commands.push(Command::Repair { job: id, epoch: job.epoch, manager });
                self.repairing.push(id);
                self.repaired.insert(id, (now + gap, (gap * 2).min(LONGEST_REPAIR_GAP)));
            }
        }
        Ok(())
    }

    fn prune(&mut self, now: Moment, ledger: Reader, commands: &mut Vec<Command>) -> Result<()> {
        // Until all hosts have had time to renew, cluster time may be the clock of just one of them.
        if now - self.listening_since < ROLL_CALL {
            return Ok(());
        }
        let (retention, (oldest, count), time) =
            (ledger.retention()?, ledger.oldest_ended()?, self.cautious_skew.to_cluster(now));
        for (position, ended) in (0..).zip(oldest) {
            let is_surplus = count.saturating_sub(position) > retention.jobs && time - ended.at > PRUNE_DELAY;
            if is_surplus || time - ended.at > retention.age {
                self.repaired.remove(&ended.job);
                commands.push(Command::Prune(ended));
            }
        }
        Ok(())
    }

    /// Forgets the temporary hosts that have gone for good, and drops the records that no job refers to any more.
    fn forget_hosts(&self, now: Moment, ledger: Reader, commands: &mut Vec<Command>) -> Result<()> {
        let oldest_job = if self.hosts.values().any(HostRecord::is_history) { ledger.oldest_job()? } else { None };
        let command = |host: &HostRecord| {
            let patience = host.profile.temporary.as_ref().and_then(|temporary| match host.presence {
                Presence::Left => Some(LEFT_FOR_GOOD),
                Presence::Lost => Some(temporary.span.unwrap_or(LOST_FOR_GOOD).min(LOST_FOR_GOOD)),
                _ => None,
            });
            let has_gone = patience.is_some_and(|patience| self.silence(now, host.id) >= patience);
            match host.last_job {
                // An earlier release did not note the last job of a host that it forgot.
                None => (has_gone || host.is_forgotten).then_some(Command::Forget(host.id)),
                Some(_) => host.may_be_dropped(oldest_job).then_some(Command::DropHost(host.id)),
            }
        };
        commands.extend(self.hosts.values().filter_map(command).take(MOST_COMMANDS));
        Ok(())
    }

    /// Which hosts should hold the ledger, given those that do now.
    pub fn plan_voters(&self, now: Moment, current: &VoterPlan, leader: VoterId) -> VoterPlan {
        if !self.has_heard_enough(now) {
            return current.clone();
        }
        voters::choose(self.hosts.values(), |host| Some(self.just_heard(now, host.id)?.voter_id), current, leader)
    }
}
