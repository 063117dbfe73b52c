//! Gives forecasts what the manager knows of its job.

use apollo_shared::model::ids::FileId;
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment, Timing};
use apollo_shared::model::timeline::SHORTEST;
use apollo_shared::stored::record::TaskCounts;
use apollo_shared::wire::forecast::Outline;

use super::context::Context;
use super::files::Catalog;
use super::job::ManagedJob;
use super::recovery::replaced_in;
use super::tasks::Attempt;
use crate::forecast::{self, OnHost, Situation};

/// A longer time between an attempt's dispatch and its result, beyond what its host accounts for, was a fault.
const LONGEST_TURNAROUND: Micros = Micros::from_millis(250);

/// The numbers of the job's tasks, of the hosts, and of those that see the submit directory.
type Counts = (TaskCounts, usize, Option<usize>);

#[derive(Default)]
pub struct Outliner {
    /// The moving mean of a task's round trip, for which its room on a host stands empty.
    turnaround: Option<Micros>,
    /// The last outline, while the job has no task on a host. It holds until the counts change.
    idle: Option<(Counts, Outline)>,
}

fn size_and_copies(catalog: &Catalog, file: FileId) -> Option<(Bytes, usize)> {
    Some((catalog.blob(file)?.size, catalog.holders(file).len()))
}

fn situation<'a>(cx: &Context, job: &ManagedJob) -> Situation<'a> {
    let on_host = |id, attempt: &Attempt| OnHost {
        task: attempt.ready.task,
        host: attempt.host,
        followers: job.gangs.get(id).map(|gang| gang.hosts().skip(1).collect()).unwrap_or_default(),
        input: attempt.input,
        age: attempt.work_by(cx.now),
        start_in: attempt.started.map_or((attempt.expected_start() - cx.now).max(SHORTEST), |_| Micros::ZERO),
        is_frozen: attempt.frozen_since.is_some(),
        is_regular: attempt.info.class == Class::Regular,
    };
    // A silent host's task will start again. Once nothing holds it back, it is left out, and so counts as waiting.
    let as_expected = |(&id, attempt)| match replaced_in(cx, job, id, attempt) {
        None => Some(on_host(id, attempt)),
        Some(Micros::ZERO) => None,
        Some(start_in) => Some(OnHost { age: Micros::ZERO, start_in, is_frozen: false, ..on_host(id, attempt) }),
    };
    // Of a task's two attempts, the later should end first, unless only its host is silent.
    let prospect = |id| Some((replaced_in(cx, job, id, job.tasks.attempts().get(&id)?).is_none(), id));
    let is_best = |id, attempt: &Attempt| attempt.sibling.is_none_or(|sibling| prospect(sibling) < prospect(id));
    let attempts = job.tasks.attempts().iter().filter(|&(&id, attempt)| is_best(id, attempt));
    Situation {
        job: job.out.job,
        now: cx.now,
        hosts: cx.view.host_count(),
        cpus: cx.view.cpus_up(),
        sources: job.replicator.input_holders.clone(),
        viewers: job.viewers.if_not_all(),
        file: &|_| None,
        on_hosts: attempts.filter_map(as_expected).collect(),
        turnaround: None,
    }
}

/// Has a new manager rank its steps by the sizes that their inputs are predicted to have.
pub fn expect_inputs(cx: &Context, job: &mut ManagedJob) {
    let (situation, file) = (situation(cx, job), |file| size_and_copies(&job.files.catalog, file));
    job.tasks.expect_inputs(&mut Situation { file: &file, ..situation });
}

impl Outliner {
    pub fn on_finished(&mut self, now: Moment, attempt: Option<&Attempt>, actual: Timing) {
        let took = attempt.map(|attempt| now - attempt.dispatched - actual.total());
        if let Some(took) = took.filter(|&took| took < LONGEST_TURNAROUND) {
            self.turnaround = Some((self.turnaround.unwrap_or(took) * 31 + took) / 32);
        }
    }

    pub fn outline(&mut self, cx: &Context, job: &ManagedJob) -> Outline {
        let (graph, is_idle) = (job.tasks.graph(), job.tasks.attempts().is_empty());
        let counts = (graph.own_counts(), cx.view.host_count(), job.viewers.if_not_all().map(|hosts| hosts.len()));
        if let Some((_, outline)) = self.idle.as_ref().filter(|(then, _)| is_idle && *then == counts) {
            return Outline { age: cx.now - graph.born(), cost: Micros::ZERO, ..outline.clone() };
        }
        let file = |file| size_and_copies(&job.files.catalog, file);
        let outline =
            forecast::outline(graph, &mut Situation { file: &file, turnaround: self.turnaround, ..situation(cx, job) });
        self.idle = is_idle.then(|| (counts, outline.clone()));
        outline
    }
}
