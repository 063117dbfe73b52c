//! Checks Apollo's guarantees against what really happened on the simulated machines.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use apollo_job_manager::plan::Plan;
use apollo_process_node::ledger::state::{MemoryRecords, Reader};
use apollo_process_node::node::StopMode;
use apollo_shared::model::files::{Blob, Digest, Pin};
use apollo_shared::model::ids::{AttemptId, FileId, JobId, JobKey, TaskId};
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{
    Command, Ending, HostRecord, JobRecord, JobState, Presence, TaskRecord, TaskState,
};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::rpc::Handover;
use apollo_shared::wire::peer::message::{Dispatch, Exit};

use super::gangs::GangChecks;
use super::growth::check_values;
use super::machine::Machine;
use super::script::{PANIC, Script};
use crate::world::{Checks as Basics, Run};

/// Defines [`Tally`], so that each count is named once.
macro_rules! tally {
    ($($(#[$doc:meta])* $count:ident,)*) => {
        /// How often a run has exercised each mechanism.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Tally {
            $($(#[$doc])* pub $count: u64,)*
        }

        impl std::ops::Add for Tally {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self { $($count: self.$count + other.$count,)* }
            }
        }
    };
}

tally! {
    jobs,
    succeeded,
    takeovers,
    /// Attempts that one manager dispatched and another accepted.
    adopted,
    hosts_lost,
    /// Times that a temporary host left by itself.
    terms_ended,
    frozen,
    thawed,
    rebuilt,
    repairs,
    killed,
    upgraded,
    reused,
    dropped,
    panics,
    /// Times that a job or a repair ended with a result on one host.
    single_copies,
    /// Hand-overs that ran to their end.
    handovers,
    /// Attempts of jobs that were to run after others.
    dependent,
    /// Attempts that outlived a daemon, and exclusive ones that went on under a new lease generation.
    survivors,
    renewed,
    /// Attempts that were given up for lost, and counted all the same.
    revived,
    /// Attempts of tasks that had started before.
    reruns,
    /// The seconds of work that attempts found done in their checkpoints.
    resumed_secs,
    /// Segments that jobs added to their plans, and those that superseded others.
    segments,
    supersessions,
    /// The calls of executors that ran to their end, and the lines that their agents opened.
    calls,
    lines,
    /// Calls that rode in another's run, that went on from one as an attempt of their own, and that submitted others.
    riders,
    splits,
    callers,
    /// Large values that a client asked for and no host had.
    lost_values,
    /// Changes to jobs of services, and the replicas that were found ready in the end.
    revisions,
    replicas,
    /// Gangs that were launched, followers that started, and followers that went on after a freeze.
    gangs,
    followers,
    followers_thawed,
}

/// What a host's hand-over has to take care of, as of when it was asked to stop.
struct Stopping {
    /// The jobs that had succeeded, whose results no longer change.
    jobs: Vec<JobRecord>,
    /// The hosts that it knew to be gone, whose copies do not count unless they come back.
    gone: Vec<HostRecord>,
}

#[derive(Default)]
struct History {
    /// The task's attempts that are running and not frozen.
    running: BTreeSet<AttemptId>,
    last_started: Option<AttemptId>,
    /// How many attempts have started since the job was last retried.
    starts: u32,
}

/// A result that is reused or made again gets another time, and is the same version all the same.
fn undated(blob: &Blob) -> Blob {
    Blob { modified: Blob::NOTHING.modified, ..*blob }
}

pub(super) struct Checks<'a> {
    script: &'a Script,
    basics: Basics,
    gangs: GangChecks,
    classes: BTreeMap<AttemptId, Class>,
    /// By name, since a task of a growing axis gets another id when its values are superseded.
    tasks: BTreeMap<(JobKey, String), History>,
    /// Each job's plan, as far as it had grown in the ledger when that was last looked at.
    plans: Vec<Arc<Plan>>,
    segments_at_start: BTreeMap<AttemptId, usize>,
    successes: BTreeMap<AttemptId, (Arc<Dispatch>, Vec<Blob>)>,
    /// Each checkpoint's attempt, and how much of the task's run time it has behind it.
    pub checkpoints: BTreeMap<Digest, (Arc<Dispatch>, Micros)>,
    /// The attempts that a manager has recorded as lost.
    given_up: BTreeSet<AttemptId>,
    /// The jobs whose files have had a single copy at their end.
    short: BTreeSet<JobId>,
    /// Each job that has ever settled, by its number in the script, with whether it has succeeded.
    settled: BTreeMap<usize, bool>,
    /// The numbers of the jobs that the ledger would not take.
    pub refused: BTreeSet<usize>,
    stopping: BTreeMap<usize, Stopping>,
    pub has_wiped: bool,
    /// The jobs whose inputs were once on forgotten hosts alone. A temporary host may have brought them back since.
    lost_inputs: BTreeSet<JobId>,
    /// Some host has been wiped or has lost its power.
    pub may_have_lost_files: bool,
    pub tally: Tally,
}

fn run(host: usize, dispatch: &Dispatch) -> Run {
    Run { job: dispatch.work.key.index(), task: dispatch.task, host, need: dispatch.need }
}

fn has_panicked(cause: &Option<String>) -> bool {
    cause.as_ref().is_some_and(|cause| cause.ends_with(PANIC))
}

/// Whether a job has failed as a whole, while tasks were still to run.
fn was_stopped(cause: &Option<String>) -> bool {
    let is_stop =
        |cause: &String| cause.contains("other values, but the `once` task") || cause.ends_with("did not get ready");
    has_panicked(cause) || cause.as_ref().is_some_and(is_stop)
}

pub(super) fn tasks_of(job: JobId, records: &MemoryRecords) -> Result<BTreeMap<TaskId, TaskRecord>> {
    let mut tasks = BTreeMap::new();
    Reader(records).visit_tasks(job, |task| _ = tasks.insert(task.task, task))?;
    Ok(tasks)
}

impl<'a> Checks<'a> {
    pub fn new(script: &'a Script) -> Self {
        let mut basics = Basics::new(script.hosts, script.capacity);
        for (number, scripted) in script.jobs.iter().enumerate() {
            basics.on_arrival(Moment(0), number, &scripted.job);
        }
        Self {
            script,
            basics,
            gangs: GangChecks::default(),
            classes: BTreeMap::new(),
            tasks: BTreeMap::new(),
            plans: script.jobs.iter().map(|scripted| scripted.job.plan.clone()).collect(),
            segments_at_start: BTreeMap::new(),
            successes: BTreeMap::new(),
            checkpoints: BTreeMap::new(),
            given_up: BTreeSet::new(),
            short: BTreeSet::new(),
            settled: BTreeMap::new(),
            refused: BTreeSet::new(),
            stopping: BTreeMap::new(),
            has_wiped: false,
            lost_inputs: BTreeSet::new(),
            may_have_lost_files: false,
            tally: Tally::default(),
        }
    }

    pub fn job(&self, number: usize, records: &MemoryRecords) -> Result<Option<JobRecord>> {
        Ok(Reader(records).jobs(JobId(0))?.into_iter().find(|job| job.key.index() == number))
    }

    pub fn plan(&self, job: JobKey) -> Arc<Plan> {
        self.plans[job.index()].clone()
    }

    fn grow(&mut self, key: JobKey, job: JobId, records: &MemoryRecords) -> Result<Arc<Plan>> {
        let plan = &mut self.plans[key.index()];
        for segment in Reader(records).segments(job, plan.segments().len() as u32)? {
            ensure!(Arc::make_mut(plan).grow(segment).is_ok(), "job {job} has recorded a segment that does not fit");
            self.tally.segments += 1;
        }
        Ok(plan.clone())
    }

    pub fn on_revised(&mut self, number: usize, plan: Arc<Plan>) {
        self.plans[number] = plan;
        self.tally.revisions += 1;
    }

    pub fn runtime(&self, dispatch: &Dispatch) -> Micros {
        self.script.jobs[dispatch.work.key.index()].job.runtime(&self.plans[dispatch.work.key.index()], dispatch.task)
    }

    pub fn on_start(&mut self, host: usize, dispatch: &Dispatch, records: &MemoryRecords) -> Result<()> {
        let scripted = &self.script.jobs[dispatch.work.key.index()];
        let (attempt, name) = (dispatch.attempt, &dispatch.work.task);
        self.gangs.on_start(dispatch)?;
        if dispatch.work.is_follower() {
            self.tally.followers += 1;
            return self.basics.on_classed(run(host, dispatch), Class::Opportunistic, Class::Regular);
        }
        self.tally.gangs += u64::from(dispatch.work.gang.is_some());
        let plan = self.grow(dispatch.work.key, attempt.job, records)?;
        // A service's version gets another name when a later one comes.
        let is_named = || plan.task_name(dispatch.task) == *name || dispatch.work.replica.is_some();
        let is_known = plan.id_ranges().any(|ids| ids.contains(&dispatch.task.0)) && is_named();
        ensure!(is_known, "{attempt} of `{name}` started, and the ledger has another task of its id, or none");
        self.segments_at_start.insert(attempt, plan.segments().len());
        for &(earlier, needs_only_end) in &scripted.after {
            let is_over = self.settled.get(&earlier).is_some_and(|&has_succeeded| has_succeeded || needs_only_end);
            ensure!(is_over || self.refused.contains(&earlier), "{attempt} started before the job that it runs after");
            self.tally.dependent += 1;
        }
        let (step, history) = (
            plan.step(plan.step_of(dispatch.task)),
            self.tasks.entry((dispatch.work.key, dispatch.work.task.clone())).or_default(),
        );
        let others = &history.running;
        ensure!(!step.is_exclusive() || others.is_empty(), "{attempt} of `{name}` started beside {others:?}");
        ensure!(!step.once || history.starts == 0, "{attempt} started the `once` task `{name}` a second time");
        ensure!(
            !step.needs_directory() || self.script.sees_directory(host),
            "{attempt} of `{name}` started on a host that does not see its directory"
        );
        if !step.is_sandboxed() {
            let recorded =
                Reader(records).tasks(attempt.job, dispatch.task)?.into_iter().find(|task| task.task == dispatch.task);
            ensure!(
                recorded.is_none_or(|task| task.state != TaskState::Succeeded),
                "{attempt} ran `{name}` again after it was recorded"
            );
        }
        self.tally.reruns += u64::from(history.starts > 0);
        (history.last_started, history.starts) = (Some(attempt), history.starts + 1);
        history.running.insert(attempt);
        self.classes.insert(attempt, dispatch.info.class);
        let has_inputs = step.partial
            || !plan.contains(dispatch.task)
            || plan.listed_version(dispatch.task).is_some()
            || (plan.can_grow() && step.builtin.is_some())
            || dispatch.work.inputs.len() == plan.input_files(dispatch.task).len();
        self.basics.on_start(run(host, dispatch), dispatch.info.class, has_inputs).map(drop)
    }

    /// How much of its task's run time the attempt's checkpoint has behind it.
    pub fn done_before(&self, dispatch: &Dispatch) -> Micros {
        let saved = dispatch.work.checkpoint.as_ref().and_then(|file| self.checkpoints.get(&file.blob.digest));
        saved.map_or(Micros::ZERO, |&(_, done)| done)
    }

    /// An attempt may go on only from a checkpoint of its own task, made from the same inputs.
    pub fn on_resumed(&mut self, dispatch: &Dispatch) -> Result<Micros> {
        let Some(file) = &dispatch.work.checkpoint else { return Ok(Micros::ZERO) };
        let (saver, done) = self.checkpoints.get(&file.blob.digest).context("a checkpoint was never made")?;
        let basis =
            |it: &Dispatch| (it.work.key, it.task, Vec::from_iter(it.work.inputs.iter().map(|file| file.blob.digest)));
        ensure!(basis(saver) == basis(dispatch), "{} got the checkpoint of {}", dispatch.attempt, saver.attempt);
        self.tally.resumed_secs += done.0 / 1_000_000;
        Ok(*done)
    }

    pub fn on_classed(&mut self, host: usize, dispatch: &Dispatch, class: Class) -> Result<()> {
        let before = self.classes.insert(dispatch.attempt, class).unwrap_or_default();
        self.tally.upgraded += u64::from(class < before);
        self.basics.on_classed(run(host, dispatch), before, class)
    }

    /// Whether the job of this number needs another to succeed, which has failed or been cancelled.
    fn awaits_a_failure(&self, number: usize, records: &MemoryRecords) -> Result<bool> {
        let mut needed = self.script.jobs[number].after.iter().filter(|(_, needs_only_end)| !needs_only_end);
        needed.try_fold(false, |found, &(earlier, _)| {
            let state = self.job(earlier, records)?.map(|job| job.state);
            Ok(found || matches!(state, Some(JobState::Failed | JobState::Cancelled)))
        })
    }

    pub fn on_refused(&mut self, number: usize, records: &MemoryRecords) -> Result<()> {
        ensure!(self.awaits_a_failure(number, records)?, "the script's job {number} was refused for no reason");
        self.refused.insert(number);
        Ok(())
    }

    pub fn on_stop(&mut self, host: usize, mode: StopMode, machine: &Machine, records: &MemoryRecords) -> Result<()> {
        let mut jobs = Reader(records).jobs(JobId(0))?;
        jobs.retain(|job| job.state == JobState::Succeeded && job.calls.is_none());
        let known = machine.node.iter().flat_map(|node| node.view().records());
        self.stopping.remove(&host);
        if !matches!(mode, StopMode::AtOnce | StopMode::Restart) {
            self.stopping
                .insert(host, Stopping { jobs, gone: known.filter(|other| other.is_gone()).cloned().collect() });
        }
        Ok(())
    }

    /// Unless a hand-over says otherwise, each result on its host is on another too, which was not known to be gone.
    pub fn on_handed_over(
        &mut self,
        host: usize,
        outcome: &Handover,
        machines: &[Machine],
        records: &MemoryRecords,
    ) -> Result<()> {
        let Machine { id: Some(here), node: Some(node), .. } = &machines[host] else { return Ok(()) };
        let Some(Stopping { jobs, mut gone }) = self.stopping.remove(&host) else { return Ok(()) };
        if outcome.trouble.is_some() || !node.has_working_peer() {
            return Ok(());
        }
        self.tally.handovers += 1;
        gone.retain(|then| {
            node.view().record(then.id).is_some_and(|now| now.lease_generation == then.lease_generation)
        });
        let counts = |other: &&Machine| other.id.is_some_and(|id| id != *here && gone.iter().all(|gone| gone.id != id));
        for job in jobs.iter().filter(|job| !outcome.stranded.contains(&job.id) && !self.may_have_lost_files) {
            let plan = self.plan(job.key);
            for task in tasks_of(job.id, records)?.values().filter(|task| task.holders.contains(here)) {
                for (file, blob) in (0..).map(|position| FileId::output(task.task, position)).zip(&task.outputs) {
                    ensure!(
                        !plan.is_result(file) || machines.iter().filter(counts).any(|other| other.has(blob.digest)),
                        "host {host} took the last reachable copy of `{}` of job {} with it",
                        plan.file_path(file),
                        job.id
                    );
                }
            }
        }
        Ok(())
    }

    pub fn on_drop(&mut self, job: usize) {
        self.basics.on_drop(job);
    }

    pub fn on_frozen(&mut self, dispatch: &Dispatch) {
        self.tally.frozen += 1;
        self.gangs.on_frozen(dispatch);
        self.tasks
            .entry((dispatch.work.key, dispatch.work.task.clone()))
            .or_default()
            .running
            .remove(&dispatch.attempt);
    }

    pub fn on_thawed(&mut self, dispatch: &Dispatch) -> Result<()> {
        let history = self.tasks.entry((dispatch.work.key, dispatch.work.task.clone())).or_default();
        let attempt = dispatch.attempt;
        if dispatch.work.is_follower() {
            self.tally.followers_thawed += 1;
            return self.gangs.on_thawed(dispatch, history.last_started);
        }
        ensure!(history.last_started == Some(attempt), "{attempt} was thawed after another copy had started");
        history.running.insert(attempt);
        self.tally.thawed += 1;
        Ok(())
    }

    pub fn on_end(&mut self, host: usize, dispatch: &Arc<Dispatch>, exit: Option<&Exit>) {
        self.gangs.on_end(dispatch);
        if dispatch.work.is_follower() {
            return self.basics.on_exit(Moment(0), run(host, dispatch), Class::Regular, false);
        }
        self.tasks
            .entry((dispatch.work.key, dispatch.work.task.clone()))
            .or_default()
            .running
            .remove(&dispatch.attempt);
        let is_success = exit.is_some_and(|exit| exit.ending.is_success());
        // A `partial` task may start after any end of those that it waits for.
        let has_partial = self.script.jobs[dispatch.work.key.index()].job.plan.steps().any(|(_, step)| step.partial);
        self.tally.killed += u64::from(exit.is_some_and(|exit| exit.ending == Ending::Preempted));
        let class = self.classes.remove(&dispatch.attempt).unwrap_or_default();
        self.basics.on_exit(Moment(0), run(host, dispatch), class, is_success || has_partial);
        if is_success && let Some(exit) = exit {
            self.successes.insert(dispatch.attempt, (dispatch.clone(), exit.outputs.clone()));
        }
    }

    pub fn on_command(&mut self, command: &Command, records: &MemoryRecords) -> Result<()> {
        if matches!(command, Command::Forget(_) | Command::Join { .. } | Command::Record(_)) {
            self.note_lost_inputs(command, records)?;
        }
        match command {
            Command::Takeover { .. } => self.tally.takeovers += 1,
            Command::Repair { .. } => self.tally.repairs += 1,
            Command::Drop(..) => self.tally.dropped += 1,
            Command::Presence { presence: Presence::Lost, .. } => self.tally.hosts_lost += 1,
            Command::Retry { job, .. } => {
                let key = Reader(records).job(*job)?.filter(|job| job.state.has_ended()).map(|job| job.key);
                for (_, history) in self.tasks.iter_mut().filter(|((job, _), _)| Some(*job) == key) {
                    history.starts = 0;
                }
            }
            Command::Record(batches) => {
                self.tally.supersessions += batches.iter().filter(|batch| batch.supersession.is_some()).count() as u64;
                for (job, end) in batches.iter().filter_map(|batch| Some((batch.job, batch.end.as_ref()?))) {
                    if end.file_locations.is_short {
                        self.short.insert(job);
                    }
                    // Any other panic is a bug, which the node would otherwise hide from these checks.
                    ensure!(!end.is_abrupt || has_panicked(&end.cause), "a manager failed: {:?}", end.cause);
                    self.tally.panics += u64::from(end.is_abrupt);
                    self.tally.single_copies += u64::from(end.file_locations.single_copy.is_some());
                }
                for past in batches.iter().flat_map(|batch| &batch.tasks).flat_map(|task| &task.attempts) {
                    match past.ending {
                        Some(Ending::Lost) => _ = self.given_up.insert(past.id),
                        Some(Ending::Exited(0)) => self.tally.revived += u64::from(self.given_up.remove(&past.id)),
                        _ => {}
                    }
                }
                for batch in batches {
                    let is_adopted = |task: &&TaskRecord| {
                        task.state == TaskState::Succeeded
                            && task.deciding().is_some_and(|last| last.id.epoch < batch.epoch)
                    };
                    let adopted: Vec<_> = batch.tasks.iter().filter(is_adopted).collect();
                    let before = if adopted.is_empty() { BTreeMap::new() } else { tasks_of(batch.job, records)? };
                    let is_new = |task| before.get(&task).is_none_or(|old| old.state != TaskState::Succeeded);
                    self.tally.adopted += adopted.iter().filter(|record| is_new(record.task)).count() as u64;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// A job that has settled has one accepted result for each task that succeeded, all of one version.
    pub fn on_changed(&mut self, id: JobId, records: &MemoryRecords) -> Result<()> {
        let Some(job) = Reader(records).job(id)?.filter(|job| job.settled && job.calls.is_none()) else {
            return Ok(());
        };
        let (scripted, tasks) = (&self.script.jobs[job.key.index()], tasks_of(id, records)?);
        let plan = self.grow(job.key, id, records)?;
        if plan.can_grow() {
            check_values(&plan, &tasks, &self.segments_at_start).with_context(|| format!("in job {id}"))?;
        }
        let is_first = self.settled.insert(job.key.index(), job.state == JobState::Succeeded).is_none();
        if is_first && job.cause.as_ref().is_some_and(|cause| cause.starts_with("it was to run after")) {
            ensure!(self.awaits_a_failure(job.key.index(), records)?, "job {id} was cancelled for no reason: {job:?}");
        }
        for record in tasks.values() {
            let name = format!("`{}` of job {id}", plan.task_name(record.task));
            let accepted: Vec<_> =
                record.attempts.iter().filter(|attempt| attempt.ending == Some(Ending::Exited(0))).collect();
            let have_ended = record.attempts.iter().all(|attempt| attempt.ending.is_some());
            ensure!(
                accepted.iter().all(|it| !self.gangs.broken.contains(&it.id)),
                "{name} succeeded without a follower"
            );
            ensure!(have_ended, "{name} has an attempt with no end");
            if plan.step(plan.step_of(record.task)).service.is_some() {
                continue;
            }
            ensure!(
                accepted.len() + usize::from(record.reuse().is_some())
                    == usize::from(record.state == TaskState::Succeeded),
                "{name} has {} accepted results: {record:?}",
                accepted.len()
            );
            if record.state == TaskState::Failed {
                let lacks_input = record.cause.as_ref().is_some_and(|cause| cause.starts_with("no host has its input"));
                let is_excused = scripted.doomed == Some(record.task.0)
                    || plan.step(plan.step_of(record.task)).once
                    || record.crashes >= 4
                    || (lacks_input && self.lost_inputs.contains(&id));
                ensure!(is_excused, "{name} failed: {record:?}");
            }
            let has_result =
                (0..record.outputs.len() as u32).any(|position| plan.is_result(FileId::output(record.task, position)));
            let is_single = has_result && record.state == TaskState::Succeeded && record.holders.len() == 1;
            ensure!(
                !is_single
                    || job.single_copy.is_some()
                    || job.state != JobState::Succeeded
                    || job.is_repairing
                    || self.has_wiped
                    || self.script.hosts - self.script.stays.len() == 1,
                "{name} has one copy of its results, and the job does not say so"
            );
            let are_recorded = |outputs: &[Blob]| outputs.iter().map(undated).eq(record.outputs.iter().map(undated));
            let made = match accepted.first() {
                Some(accepted) => self.successes.get(&accepted.id).filter(|(dispatch, _)| dispatch.task == record.task),
                None if record.outputs.is_empty() => continue,
                None if record.reuse().is_some() => self.successes.values().find(|(_, outputs)| are_recorded(outputs)),
                None => continue,
            };
            let (dispatch, outputs) = made.with_context(|| format!("{name} has a result that was never made"))?;
            ensure!(are_recorded(outputs), "{name} has another attempt's outputs");
            for input in &dispatch.work.inputs {
                // A result that was reused has the numbers of another job's files.
                let path = &input.path;
                let file = plan.input_files(record.task).into_iter().find(|&file| plan.file_path(file) == *path);
                let file = file.with_context(|| format!("{name} read `{path}`"))?;
                let Some(producer) = file.producer() else { continue };
                let present = tasks.get(&producer).and_then(|producer| producer.outputs.get(file.position() as usize));
                let is_current = present.map(undated) == Some(undated(&input.blob));
                ensure!(is_current, "{name} read a version of `{path}` that is not the job's");
            }
        }
        let count = |state| tasks.values().filter(|task| task.state == state).count() as u32;
        let (succeeded, failed) = (count(TaskState::Succeeded), count(TaskState::Failed));
        let own =
            |state| tasks.range(..plan.first_builtin_task()).filter(|(_, task)| task.state == state).count() as u32;
        let counted = (job.progress.tasks.succeeded, job.progress.tasks.failed);
        ensure!((own(TaskState::Succeeded), own(TaskState::Failed)) == counted, "job {id} has miscounted: {job:?}");
        let is_right = match job.state {
            JobState::Succeeded => succeeded == plan.task_count(),
            JobState::Failed if was_stopped(&job.cause) => true,
            JobState::Failed => {
                failed > 0
                    && succeeded + failed + count(TaskState::Skipped) + count(TaskState::Cancelled) == plan.task_count()
            }
            state => state == JobState::Cancelled,
        };
        ensure!(is_right, "job {id} has the wrong state: {job:?}");
        Ok(())
    }

    pub fn all_settled(&self, records: &MemoryRecords) -> Result<bool> {
        let jobs = Reader(records).jobs(JobId(0))?;
        let all = self.script.jobs.len() + usize::from(self.script.has_executor);
        ensure!(jobs.len() <= all, "a submit made two jobs");
        Ok(jobs.len() + self.refused.len() == all && jobs.iter().all(|job| job.settled))
    }

    pub fn none_managed(&self, records: &MemoryRecords) -> Result<bool> {
        Ok(!Reader(records).jobs(JobId(0))?.iter().any(JobRecord::needs_manager))
    }

    pub fn describe(&self, records: &MemoryRecords) -> Result<String> {
        let mut jobs = Reader(records).jobs(JobId(0))?;
        jobs.retain(JobRecord::needs_manager);
        Ok(format!("{jobs:?}"))
    }

    /// A temporary host that dies is soon forgotten. With another such, or a wipe, it may take both copies of an input.
    fn note_lost_inputs(&mut self, command: &Command, records: &MemoryRecords) -> Result<()> {
        if self.script.stays.is_empty() {
            return Ok(());
        }
        let (hosts, has_wiped) = (Reader(records).hosts()?, self.has_wiped);
        let is_gone = |host: &HostRecord| {
            host.is_forgotten || *command == Command::Forget(host.id) || (has_wiped && host.presence == Presence::Lost)
        };
        for number in 0..self.script.jobs.len() {
            let Some(job) = self.job(number, records)?.filter(|job| !job.input_holders.is_empty()) else { continue };
            if hosts.iter().filter(|host| job.input_holders.contains(&host.id)).all(is_gone) {
                self.lost_inputs.insert(job.id);
                // Its tasks may now fail without running, and `partial` ones follow them.
                self.basics.on_drop(number);
            }
        }
        Ok(())
    }

    /// Nothing is left running, and every result is synced on two hosts.
    pub fn at_the_end(&mut self, records: &MemoryRecords, machines: &[Machine]) -> Result<()> {
        for (host, machine) in machines.iter().enumerate() {
            let is_clear = machine.node.as_ref().is_some_and(|node| node.is_idle() && node.has_emptied());
            ensure!(
                is_clear && machine.processes.is_empty() && machine.ended.is_empty(),
                "host {host} still has a task, a result or a manager"
            );
        }
        for job in Reader(records).jobs(JobId(0))?.into_iter().filter(|job| job.calls.is_none()) {
            let plan = self.plan(job.key);
            self.tally.jobs += 1;
            self.tally.succeeded += u64::from(job.state == JobState::Succeeded);
            for record in tasks_of(job.id, records)?.values() {
                self.tally.reused += u64::from(record.reuse().is_some());
                self.tally.rebuilt +=
                    record.attempts.iter().filter(|attempt| attempt.ending == Some(Ending::Vanished)).count() as u64;
                for (position, blob) in (0..).zip(&record.outputs).filter(|_| record.state == TaskState::Succeeded) {
                    let pin = Pin { job: job.key, file: FileId::output(record.task, position), result: true };
                    let keeps = |machine: &&Machine| {
                        machine.id.is_some_and(|id| record.holders.contains(&id))
                            && machine.store.get(&(pin, blob.digest)) == Some(&true)
                    };
                    let copies = machines.iter().filter(keeps).count();
                    // A job that is cancelled does not wait for its results to be safe.
                    let may_be_lost = job.state == JobState::Cancelled
                        || was_stopped(&job.cause)
                        || (self.has_wiped && self.short.contains(&job.id));
                    ensure!(
                        !plan.is_result(pin.file) || copies >= 2 || (copies == 0 && may_be_lost),
                        "`{}` of job {} has {copies} copies: {record:?}",
                        plan.file_path(pin.file),
                        job.id
                    );
                }
            }
        }
        Ok(())
    }
}
