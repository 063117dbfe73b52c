//! When this host renews its lease, and what it makes of the leader's grants. Either may be lost, repeated or late.
//!
//! In a large cluster, a host with no manager asks through a relay, which gathers its block's renewals for the leader. In a
//! very large one, every host asks through its gateway.

use std::collections::BTreeSet;

use apollo_shared::model::ids::{HostId, JobId, LeaseGeneration};
use apollo_shared::model::time::{Micros, Moment, Skew};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::lease::{Activity, CALM_GAP, Grant, LEASE, MANAGING_GAP, RENEWAL_GAP, Renewal};
use apollo_shared::wire::peer::note::{Note, RELAYS_TRIED};
use apollo_shared::wire::peer::quota::Allowance;

use super::{Effect, Node};

/// The gap between renewals while groups compete for quota, so that their tokens follow their demand closely.
const SHARING_GAP: Micros = Micros::from_millis(100);
const LEAST_GAP: Micros = Micros::from_millis(5);
const JOBS_GAP: Micros = Micros::from_secs(2);
/// With gateways, a renewal lists the host's jobs and its activity only this often, since those are most of its bytes.
const SPARING_JOBS_GAP: Micros = Micros::from_secs(8);
const JOBS_AT_ONCE: usize = 256;
/// A grant that took longer than this to come is not used to set the cluster's clock.
const PROMPT: Micros = Micros::from_secs(1);

/// A relay keeps other hosts' renewals for this long, to send them to the leader together.
const GATHERING: Micros = Micros::from_millis(250);
/// It keeps that of a host with managers only for this long, since they may be waiting for tokens.
const BRIEF_GATHERING: Micros = Micros::from_millis(50);
const MOST_GATHERED: usize = 256;
/// A host with managers asks the leader directly after this many unanswered renewals, before it could be suspected.
const MOST_UNANSWERED: usize = 2;
/// With less than this of its lease left, a host asks the leader directly and not through a relay.
const LEAST_LEFT: Micros = Micros::from_secs(4);

#[derive(Default)]
pub(super) struct Renewer {
    due: Moment,
    held: Option<(LeaseGeneration, Moment)>,
    lasts_long: bool,
    pub skew: Skew,
    asked: Moment,
    /// When the renewal was sent whose grant brought the quota allowances that are now in force.
    allowed: Moment,
    /// When a renewal should next ask whether this host's jobs have moved or ended, and from which job on.
    jobs_due: (Moment, JobId),
    /// The last renewal told the leader to expect the next only after [`CALM_GAP`].
    is_calm: bool,
    /// What tasks use in the whole cluster. Only the leader of a large cluster says.
    pub activity: Option<Activity>,
    /// How many renewals in a row have had no answer.
    unanswered: usize,
    /// Other hosts' renewals, which this one relays to the leader at `pass_at`.
    passed: Vec<Renewal>,
    pass_at: Option<Moment>,
}

impl Renewer {
    pub fn due(&self) -> Moment {
        self.pass_at.map_or(self.due, |at| at.min(self.due))
    }

    /// Which of the block's `relays` to ask next, if any.
    fn relay(&self, now: Moment, relays: impl Iterator<Item = HostId> + Clone) -> Option<HostId> {
        self.held.filter(|&(_, until)| until - now >= LEAST_LEFT)?;
        relays.cycle().nth(self.unanswered % RELAYS_TRIED)
    }

    pub fn pass_on(&mut self, now: Moment, renewal: Renewal) {
        let at = match renewal.is_calm {
            _ if self.passed.len() + 1 >= MOST_GATHERED => now,
            true => now + GATHERING,
            false => now + BRIEF_GATHERING,
        };
        self.passed.extend((self.passed.len() < 2 * MOST_GATHERED).then_some(renewal));
        self.pass_at = Some(self.pass_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn hurry(&mut self) {
        self.due = Moment(0);
    }

    /// Whether the grant's quota allowances should replace those in force. They should not if they are older.
    fn takes_allowances(&mut self, grant: &Grant) -> bool {
        if grant.asked <= self.allowed || grant.allowances.is_empty() {
            return false;
        }
        self.allowed = grant.asked;
        let is_sharing = |allowance: &Allowance| allowance.token_limit.is_some() || allowance.fair_share.is_some();
        if grant.allowances.iter().any(is_sharing) && grant.asked == self.asked {
            self.due = self.due.min(self.asked + SHARING_GAP);
        }
        true
    }

    /// Takes a grant, and gives the new lease if that is longer than the one held.
    fn on_granted(&mut self, now: Moment, grant: &Grant) -> Option<(LeaseGeneration, Moment)> {
        if now - grant.asked < PROMPT {
            self.skew = Some(Skew::between(now, grant.time)).filter(|skew| skew.is_large()).unwrap_or_default();
        }
        let lease = (grant.lease_generation?, grant.asked.min(now) + grant.lasts);
        if Some(lease) <= self.held {
            return None;
        }
        (self.held, self.activity) = (Some(lease), grant.activity.or(self.activity));
        if grant.asked == self.asked {
            self.unanswered = 0;
            // A calm host may wait longer, unless something has brought its next renewal forward meanwhile.
            if self.is_calm && self.due == self.asked + RENEWAL_GAP {
                self.due = self.asked + CALM_GAP;
            }
        }
        // Only in the simulator is a lease longer.
        self.lasts_long = grant.lasts > LEASE;
        if self.lasts_long {
            self.due = grant.asked + grant.lasts / 2;
        }
        self.held
    }
}

impl Node {
    /// Sends what is due: this host's own renewal, and those that it has gathered as a relay.
    pub(super) fn renew(&mut self, now: Moment) {
        let (renewer, roster) = (&mut self.renewer, self.view.roster());
        if self.managers.take_urgency() {
            renewer.due = renewer.due.min(renewer.asked + LEAST_GAP);
        }
        if renewer.is_calm && (self.managers.count() > 0 || (!roster.is_large() && !self.queue.is_idle())) {
            (renewer.is_calm, renewer.due) = (false, renewer.due.min(renewer.asked + RENEWAL_GAP));
        }
        if self.managers.count() > 0 && !renewer.lasts_long {
            renewer.due = renewer.due.min(renewer.asked + MANAGING_GAP);
        }
        let is_gathered = renewer.pass_at.take_if(|at| *at <= now).is_some();
        let mut renewals = if is_gathered { std::mem::take(&mut renewer.passed) } else { Vec::new() };
        if renewer.due <= now {
            let gateways = roster.gateway_block(self.here, self.tuning.gateways).filter(|_| roster.is_large());
            let relays = roster.relays(gateways.unwrap_or(roster.block_of(self.here)));
            let relay = renewer.relay(now, relays).filter(|_| roster.is_large());
            let is_gateway_answering = gateways.is_some() && renewer.unanswered < MOST_UNANSWERED;
            let renewal = self.own_renewal(now, gateways.is_some());
            match relay.filter(|_| renewal.is_calm || is_gateway_answering) {
                Some(relay) => self.note(now, relay, Note::Renew(Box::new(renewal))),
                None => renewals.push(renewal),
            }
        }
        if !renewals.is_empty() {
            self.out.effects.push(Effect::Renew(renewals));
        }
    }

    fn own_renewal(&mut self, now: Moment, is_sparing: bool) -> Renewal {
        let demands = self.managers.demands(now, &self.view);
        let (renewer, is_large) = (&mut self.renewer, self.view.roster().is_large());
        (renewer.asked, renewer.due) = (now, now + RENEWAL_GAP);
        renewer.unanswered = renewer.unanswered.saturating_add(1);
        renewer.is_calm = self.managers.count() == 0 && (is_large || self.queue.is_idle());
        let (mut jobs, lists_jobs) = (Vec::new(), renewer.jobs_due.0 <= now);
        let (gap, tells_activity) = if is_sparing { (SPARING_JOBS_GAP, lists_jobs) } else { (JOBS_GAP, is_large) };
        if lists_jobs {
            let fenced = self.queue.fences.doubtful().chain(self.managers.fences.doubtful());
            let all: BTreeSet<_> = self.queue.jobs().chain(self.managers.jobs()).chain(fenced).collect();
            let mut rest = all.range(renewer.jobs_due.1..).copied();
            jobs.extend(rest.by_ref().take(JOBS_AT_ONCE));
            renewer.jobs_due = rest.next().map_or((now + gap, JobId(0)), |next| (now, next));
        }
        Renewal {
            host: self.here,
            boot: self.boot,
            voter_id: None,
            lease_generation: renewer.held.map(|(lease_generation, _)| lease_generation),
            asked: now,
            managers: self.managers.count() as u32,
            is_calm: renewer.is_calm,
            is_spared: self.view.sparing(self.here) > Micros::ZERO,
            activity: self.view.report(self.here).filter(|_| tells_activity).map(|(report, _)| report.into()),
            jobs,
            demands,
            allowed: renewer.allowed,
        }
    }

    pub(super) fn on_granted(&mut self, now: Moment, grant: Grant) {
        if (grant.host, grant.boot) != (self.here, self.boot) {
            return;
        }
        // Job updates are applied before the lease, which would let a replaced manager's tasks start.
        for update in &grant.job_updates {
            self.queue.on_job_update(now, *update, &mut self.out);
            if update.is_over {
                self.managers.fences.on_ended(update.job, update.epoch);
            }
            if self.tuning.fences() {
                self.managers.depose(update.job, update.epoch);
            }
        }
        if let Some((lease_generation, until)) = self.renewer.on_granted(now, &grant) {
            self.queue.on_lease(now, lease_generation, until, &mut self.out);
        }
        if self.renewer.takes_allowances(&grant) {
            self.managers.on_allowances(now, &grant.allowances);
        }
    }
}
