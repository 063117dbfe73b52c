//! Says what a task waits for. It is all worked out when asked, so placement keeps nothing for it.

use std::collections::BTreeSet;

use apollo_shared::model::ids::TaskId;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::Micros;
use apollo_shared::model::timeline::BUSY;
use apollo_shared::stored::spec::Whole;
use apollo_shared::wire::client::pools::Backlog;
use apollo_shared::wire::client::why::{Obstacle, Why};

use super::context::Context;
use super::job::ManagedJob;
use super::placement::{Dispatcher, Offers, Pass};
use super::quota::{Chosen, Quota};
use crate::graph::{Phase, Ready};

const MOST_NAMED: usize = 5;
const MOST_COUNTED: u64 = 10_000;
const POOL: usize = 16;
/// A job's backlog is summed up for this many of its steps at most.
const MOST_BACKLOGS: usize = 16;

fn why(obstacle: Obstacle) -> Why {
    Why { obstacle, candidates: Vec::new() }
}

/// `None` unless the task waits.
pub fn explain_task(
    cx: &mut Context,
    job: &mut ManagedJob,
    quota: &Quota,
    dispatcher: &Dispatcher,
    task: TaskId,
) -> Option<Why> {
    cx.view.refresh();
    let tasks = &job.tasks;
    (tasks.plan().contains(task) && !tasks.is_stopped()).then_some(())?;
    match (tasks.phase(task), tasks.parked.awaited_by(task)) {
        (phase, _) if phase == Phase::Running || phase.has_ended() => None,
        (Phase::AwaitingIntent | Phase::Queued, _) => {
            let (&id, attempt) = tasks.attempts().iter().rfind(|(_, attempt)| attempt.ready.task == task)?;
            let start_in = attempt.expected_start() - cx.now;
            if let Some(gang) = job.gangs.get(id).filter(|_| tasks.step_of(task).hosts > 1) {
                let last = gang.waits(cx.now).and_then(|waits| waits.into_iter().max_by_key(|&(_, wait)| wait));
                return Some(why(Obstacle::Gang { last: last.map_or(attempt.host, |(host, _)| host), start_in }));
            }
            Some(why(Obstacle::Queue { host: attempt.host, start_in, fetched: attempt.fetched }))
        }
        (Phase::Placing, _) => {
            let run = tasks.run_of(task)?;
            Some(why(Obstacle::Queue { host: run.host, start_in: run.expected_start() - cx.now, fetched: run.fetched }))
        }
        _ if tasks.step_of(task).takes_calls && !job.calls.is_released(task) => Some(why(Obstacle::Agent)),
        (Phase::Parked, Some(host)) => Some(why(Obstacle::Contact(Some(host)))),
        (Phase::LookingUp, _) => Some(why(Obstacle::CachedResult)),
        _ => {
            let mut ready = tasks.graph().peek(cx.now, task);
            ready.shape.tier = tasks.tier(task).unwrap_or_default();
            ready.shape.tier.size = tasks.plan().size_of(task).unwrap_or_default();
            Some(upstream(job, ready).unwrap_or_else(|| in_queue(cx, job, quota, dispatcher, ready)))
        }
    }
}

/// The ready tasks that more hosts could run, by step.
pub fn backlog(cx: &mut Context, job: &mut ManagedJob, quota: &Quota, dispatcher: &Dispatcher) -> Vec<Backlog> {
    cx.view.refresh();
    let (plan, offers, mut rng) = (job.tasks.plan().clone(), Offers::new(), cx.rng.fork());
    let counts = job.tasks.graph().ready_counts(u32::MAX).filter(|&(.., count)| count > 0);
    let firsts = counts.filter_map(|(step, shape, count)| Some((job.tasks.graph().first_ready(step, shape)?, count)));
    let firsts: Vec<_> = firsts.take(if job.tasks.is_stopped() { 0 } else { MOST_BACKLOGS }).collect();
    let sum_up = |(ready, count): (Ready, u32)| {
        let may_run_as = |&class: &Class| quota.may_run_as(&job.tasks, class, ready, Chosen::default());
        // A step gets no tokens while no host could run it.
        let lacks_host = cx.view.slots(ready.shape.tier.needs(plan.step(ready.step))) == 0;
        let class = Class::BOTH.into_iter().find(may_run_as).or(lacks_host.then_some(Class::Regular))?;
        let want = dispatcher.want(cx.now, job, &plan, ready, Micros::ZERO);
        let job_rank = quota.job_rank(cx.now, job, class, cx.view);
        let best = Pass::new(cx, class, job_rank, &offers, POOL).consider(&want, &mut rng).map(|found| found.best);
        if want.step.is_gang() {
            let (size, present) = (want.step.hosts, cx.view.fitting(want.needs, want.step.hosts as usize).len() as u32);
            // Each member takes a host of its own.
            return Some(Backlog {
                amount: want.needs.amount,
                named: want.needs.named.to_vec(),
                on: want.needs.on.clone(),
                takes_all: Whole { cpus: true, ..want.needs.takes_all },
                count: if present < size { size - present } else { count.saturating_mul(size) },
                time_needed: want.time_needed,
                wait: best.filter(|best| best.is_able && present == size).map(|best| best.timing.wait),
                ..Backlog::default()
            });
        }
        want.step.builtin.is_none().then(|| Backlog {
            amount: want.needs.amount,
            named: want.needs.named.to_vec(),
            on: want.needs.on.clone(),
            takes_all: want.needs.takes_all,
            count,
            runtime: job.tasks.estimator().is_informed(ready.step).then_some(want.runtime.mean),
            time_needed: want.time_needed,
            wait: best.filter(|best| best.is_able).map(|best| best.timing.wait),
            slots: quota.slots(job, want.step, cx.view),
        })
    };
    firsts.into_iter().filter_map(sum_up).collect()
}

/// `None` unless the task waits for other tasks.
fn upstream(job: &ManagedJob, Ready { task, step, .. }: Ready) -> Option<Why> {
    let (tasks, plan, graph) = (&job.tasks, job.tasks.plan(), job.tasks.graph());
    // A step that the task waits for as a whole, or a large part of it, is named as one.
    let (few, whole): (Vec<_>, Vec<_>) = plan.after(step).partition(|&before| {
        let (theirs, own) = (&plan.layout(before).space, &plan.layout(step).space);
        theirs.shared_with(own).has_axes()
            && theirs.without(own).count(&plan.axes, &plan.locate(task).1) <= MOST_COUNTED
    });
    let mut producers: BTreeSet<_> = plan.input_files(task).into_iter().filter_map(|file| file.producer()).collect();
    few.into_iter().for_each(|before| plan.visit_awaited(task, before, |other| _ = producers.insert(other)));
    producers.retain(|&producer| plan.contains(producer) && !tasks.phase(producer).has_ended());
    let is_ready = graph.is_ready(task);
    (!is_ready || !producers.is_empty()).then_some(())?;
    let steps: Vec<_> = whole.into_iter().filter(|&before| !is_ready && !graph.has_ended(before)).collect();
    let (count, named) = (producers.len() as u32, producers.into_iter().take(MOST_NAMED).collect());
    Some(why(Obstacle::Upstream { count, tasks: named, steps }))
}

/// For a task that is ready.
fn in_queue(cx: &mut Context, job: &mut ManagedJob, quota: &Quota, dispatcher: &Dispatcher, ready: Ready) -> Why {
    let (plan, offers, mut rng) = (job.tasks.plan().clone(), Offers::new(), cx.rng.fork());
    let class = Class::BOTH.into_iter().find(|&class| quota.may_run_as(&job.tasks, class, ready, Chosen::default()));
    let (want, as_class) = (dispatcher.want(cx.now, job, &plan, ready, Micros::ZERO), class.unwrap_or_default());
    let (tasks, job_rank) = (&job.tasks, quota.job_rank(cx.now, job, as_class, cx.view));
    let Some(decision) = Pass::new(cx, as_class, job_rank, &offers, POOL).consider(&want, &mut rng) else {
        let has_host = cx.view.slots(job.viewers.needs(want.step, ready.shape.tier)) > 0;
        let runtime = Some(want.time_needed.least).filter(|&least| least > Micros::ZERO);
        return why(if has_host { Obstacle::Time(runtime) } else { Obstacle::NoHost });
    };
    let size = want.step.host_count() as usize;
    let fitting =
        if size > 1 { cx.view.fitting(job.viewers.needs(want.step, ready.shape.tier), size).len() } else { 1 };
    if fitting < size {
        return why(Obstacle::TooFewHosts(fitting as u32));
    }
    let (own, others) = tasks.graph().ahead_of(ready.task);
    match class {
        _ if job.awaits_service(cx, ready.step) => why(Obstacle::Service),
        _ if tasks.graph().is_at_max_parallel(ready.step) => why(Obstacle::Parallel),
        None => why(Obstacle::Tokens),
        Some(_) if !decision.best.is_able && decision.best.timing.wait >= BUSY => why(Obstacle::Contact(None)),
        Some(_) => {
            let candidates = [decision.best.candidate()].into_iter().chain(decision.runners_up.into_iter().flatten());
            Why { obstacle: Obstacle::Room(own + others), candidates: candidates.collect() }
        }
    }
}
