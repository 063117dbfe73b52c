//! Chooses the hosts of a gang: those on which the last could start soonest.

use apollo_shared::model::ids::HostId;
use apollo_shared::model::sharing::{Class, JobRank};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::NEVER;
use apollo_shared::stored::record::Lack;
use apollo_shared::wire::peer::message::LOOKAHEAD;
use fastrand::Rng;

use super::preflight::Checked;
use super::scoring::{Choice, Pass, Want};
use super::{Decided, Offers, Round};
use crate::manager::context::Context;

/// A gang chooses among this many hosts, and as many again as it needs.
const POOL: usize = 128;
/// A gang that has found too few hosts looks again no sooner than this.
const LOOKING_GAP: Micros = Micros::from_millis(20);
/// A gang that waits is compared with other hosts no more often than this. It moves to gain this much, and this part of its wait.
const REVIEW_GAP: Micros = Micros::from_millis(100);
const LEAST_GAIN: Micros = Micros::from_millis(100);
const PARTS_OF_WAIT: u64 = 16;

/// The hosts that have been chosen for a gang, the leader's first.
pub struct Gathered {
    pub choices: Vec<Choice>,
    /// The job's rank before the gang counted as placed, and when that would have become overdue.
    pub standing: (JobRank, Moment),
}

/// The hosts that suit, the best first, each with whether the gang could wait there.
fn candidates(cx: &Context, pass: &mut Pass, want: &Want, may_wait: bool, rng: &mut Rng) -> Vec<(Choice, bool)> {
    let (own, count) = (pass.job_rank, POOL + 2 * want.step.hosts as usize);
    let scored = pass.suitable(want, count, rng).into_iter().filter_map(|host| {
        let hold = cx.view.report(host)?.0.hold.as_deref();
        let is_taken =
            hold.is_some_and(|hold| if hold.job_rank.job == own.job { !may_wait } else { hold.job_rank < own });
        if let Some(hold) = hold.filter(|_| !is_taken) {
            pass.replace_timeline(host, &hold.timeline);
        }
        let choice = pass.score(host, want).filter(|choice| choice.is_able && choice.timing.wait < NEVER)?;
        Some((choice, may_wait && !is_taken))
    });
    let mut found = Vec::from_iter(scored);
    // The gap before another gang is of use to few tasks, so it goes first.
    found.sort_by_key(|&(choice, may_wait)| (choice.cost, may_wait));
    found
}

/// Either hosts that all have room now, or hosts on which the gang may wait.
fn choose(candidates: &[(Choice, bool)], size: usize) -> Option<Vec<Choice>> {
    let first = |allowed: &dyn Fn(&Choice, bool) -> bool| {
        let chosen = candidates.iter().filter(|(choice, may_wait)| allowed(choice, *may_wait)).map(|it| it.0);
        Some(Vec::from_iter(chosen.take(size))).filter(|chosen| chosen.len() == size)
    };
    let sets = [first(&|choice, _| choice.timing.wait <= LOOKAHEAD), first(&|_, may_wait| may_wait)];
    sets.into_iter().flatten().min_by_key(|chosen| chosen[size - 1].cost)
}

impl Round<'_> {
    /// Decides on a ready task of a step with `hosts`.
    pub(super) fn gather<'a>(
        &mut self,
        cx: &Context,
        pass: &mut Pass,
        (want, standing): (Want<'a>, (JobRank, Moment)),
        rng: &mut Rng,
        decided: &mut Decided<'a>,
    ) {
        let (gangs, size) = (&mut self.job.gangs, want.step.hosts as usize);
        if cx.now < gangs.rests_until {
            self.job.out.wake_by(gangs.rests_until);
            return decided.hold_shape(want.ready);
        }
        let is_waiting = |(_, it): &(Want, Gathered)| it.choices.iter().any(|choice| choice.timing.wait > LOOKAHEAD);
        let may_wait = gangs.waiting().is_none() && !decided.gangs.iter().any(is_waiting);
        let candidates = candidates(cx, pass, &want, may_wait, rng);
        let Some(mut choices) = choose(&candidates, size) else {
            (gangs.is_looking, decided.gangs_rest_until) = (true, Some(cx.now + LOOKING_GAP));
            self.job.out.wake_by(cx.now + cx.tuning.heartbeat);
            decided.misses.entry(want.ready.shape).or_default();
            if candidates.len() < size {
                gangs.mustered = cx.view.fitting(want.host_needs(cx.skew.to_cluster(cx.now)), 2 * size);
                if gangs.mustered.is_empty() {
                    return self.on_unfit(cx, &want, decided);
                }
                decided.lack = decided.lack.or((gangs.mustered.len() < size).then_some(Lack::Host(want.ready.step)));
            }
            decided.unplaced.push(want.ready);
            return decided.hold_shape(want.ready);
        };
        choices.sort_by_key(|choice| cx.view.record(choice.host).map(|host| &host.profile.name));
        let outside = choices.iter().map(|choice| choice.host).find(|&host| !self.job.scope.covers(host));
        let budget = |choice: &&Choice| cx.view.report(choice.host).map(|(report, _)| report.load.disk.budget);
        let smallest = choices.iter().min_by_key(budget).map_or(cx.here, |choice| choice.host);
        match self.preflight(cx, &want, outside.unwrap_or(smallest)) {
            Checked::Passed => {}
            Checked::Paused => return decided.held.push(want.ready),
            Checked::Withheld => return,
        }
        let latest = |time: fn(&Choice) -> Micros| choices.iter().map(time).max().unwrap_or_default();
        let (wait, start) = (latest(|it| it.timing.wait), latest(|it| it.timing.wait + it.timing.transfer));
        let (runtime, slowness) = (latest(|it| it.timing.runtime), choices.iter().map(|it| it.slowness).max());
        for choice in &mut choices {
            (choice.timing.wait, choice.timing.transfer, choice.timing.runtime) = (wait, start - wait, runtime);
            choice.slowness = slowness.unwrap_or_default();
            pass.book(choice);
            self.job.files.catalog.on_dispatched(want.ready.task, choice.host);
        }
        self.quota.choose(&self.job.tasks, Class::Regular, want.ready, &mut decided.chosen);
        decided.gangs.push((want, Gathered { choices, standing }));
    }

    /// Takes back the gang that waits, if other hosts could start it sooner.
    pub(super) fn review_waiting_gang(&mut self, cx: &mut Context) {
        let Some((leader, gang)) = self.job.gangs.waiting() else { return };
        if cx.now < self.job.gangs.reviewed_until {
            return self.job.out.wake_by(self.job.gangs.reviewed_until);
        }
        let (Some(told), Some(attempt)) = (gang.waits(cx.now), self.job.tasks.attempts().get(&leader)) else { return };
        let (job_rank, ready, plan, offers) =
            (gang.job_rank, attempt.ready, self.job.tasks.plan().clone(), Offers::new());
        let (want, mut rng) = (self.dispatcher.want(cx.now, self.job, &plan, ready, Micros::ZERO), cx.rng.fork());
        cx.view.refresh();
        let mut pass = Pass::new(cx, Class::Regular, job_rank, &offers, POOL);
        let mut candidates = candidates(cx, &mut pass, &want, true, &mut rng);
        // Its own hosts know better than their reports.
        let told_by = |host: HostId| told.iter().find(|it| it.0 == host).map(|it| it.1);
        let mut present = Micros::ZERO;
        for (choice, _) in &mut candidates {
            if let Some(wait) = told_by(choice.host) {
                choice.cost = choice.cost - choice.timing.wait - choice.timing.transfer + wait;
                (choice.timing.wait, present) = (wait, present.max(choice.cost));
            }
        }
        candidates.sort_by_key(|(choice, _)| choice.cost);
        let gain = LEAST_GAIN.max(told.iter().map(|it| it.1).max().unwrap_or_default() / PARTS_OF_WAIT);
        self.job.gangs.reviewed_until = cx.now + REVIEW_GAP;
        if choose(&candidates, told.len()).is_some_and(|best| best[told.len() - 1].cost + gain < present) {
            self.job.move_gang(cx.now, leader);
            self.job.out.send_deferred(cx);
        }
    }
}
