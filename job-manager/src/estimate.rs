//! What a step's next task will take: from its finished tasks, else from earlier jobs, else from the user's `estimate`,
//! else from its time limit or the job's other steps.

mod memory;
mod regression;

use apollo_shared::model::estimate::{Basis, Estimate, Fit, StepHistory};
use apollo_shared::model::files::Blob;
use apollo_shared::model::ids::{HistoryKey, MemTier, StepId, TaskId};
use apollo_shared::model::resources::{Bytes, MilliCpus};
use apollo_shared::model::time::Micros;
use apollo_shared::model::timeline::SHORTEST;

use self::regression::WINDOW;
use crate::plan::Plan;

/// The run time that is assumed in a job of which nothing is known.
const DEFAULT_SECS: f64 = 1.0;
/// In a task shorter than this, starting it and filling its sandbox stand out from the error of its `estimate`.
const SHORT_SECS: f64 = 0.1;
/// The error that is assumed of a hint or of a single sample, until more is known.
const FIRST_ERROR: f64 = 0.3;
/// Earlier jobs count for at most this many of this job's tasks.
const HISTORY_SAMPLES: u32 = 8;
/// A hint counts for half after two tasks, and for next to nothing after ten. The tasks that end first are the shortest.
const HINT_WEIGHT: f64 = 4.0;
/// A hint or a history that is off by more than this factor is dropped, and not slowly corrected.
const FAR_OFF: f64 = 3.0;
/// From the mean absolute error to the standard deviation, as for a normal distribution.
const SPREAD_PER_ERROR: f64 = 1.25;
const TRUSTED_AFTER: u32 = 3;
/// Once run times have proved this steady, one that is far off is more likely the host's doing than the step's.
const STEADY: f64 = 0.2;
/// The share of its time limit that a task is guessed to take, until other steps of its job show better.
const LIMIT_USED: f64 = 0.5;
/// A forecast rests on this many tasks, since it multiplies the error of their mean by all the tasks to come.
const LONG_WINDOW: u32 = 1_024;
/// What one task says of another may be this far off, before there are enough tasks to show their scatter.
const FIRST_DOUBT: f64 = 0.1;
/// So many tasks show how far the slow ones of a step stray.
const SHOW_TAIL: u32 = 24;
/// The sizes of this many of a step's outputs are learnt.
const MOST_OUTPUTS: usize = 8;

/// A step's run time as a forecast needs it. `scatter` and `doubt` are standard deviations, as shares of the mean: of
/// one task about the mean, and of the mean itself.
pub(crate) struct Expectation {
    pub mean: Micros,
    pub scatter: f64,
    pub doubt: f64,
}

/// A mean that starts from a guess and follows a drift.
#[derive(Clone, Copy, Default)]
struct Mean {
    value: f64,
    samples: u32,
}

impl Mean {
    /// `guess_weight` is how many samples the first value counts for.
    fn add(&mut self, value: f64, guess_weight: u32) {
        self.samples = self.samples.saturating_add(1);
        self.value += (value - self.value) / f64::from(self.samples.min(32) + guess_weight);
    }
}

#[derive(Default)]
struct StepModel {
    /// The user's `estimate`, in seconds. It is dropped once something better is known.
    hint: Option<f64>,
    timeout: Option<Micros>,
    /// No task counts as shorter. A process takes time to start, and a call does not.
    shortest: Micros,
    known: StepHistory,
    /// The run times of this job's tasks, over a longer window than that of `known`.
    long_run: Fit,
    /// As in `known`, for this job's tasks so far.
    slowest: f64,
    /// The mean size that was predicted for this job's inputs. It counts until a task has finished.
    expected_input: Option<Bytes>,
    /// How many of this job's tasks have succeeded, and the most memory that one of them used.
    finished: u32,
    peak_mem: Bytes,
    is_service: bool,
    cpus: MilliCpus,
    size: u32,
    unplaced: u32,
    /// The mean that the job's work is counted with, and the one that its paths were worked out with.
    counted_at: Micros,
    ranked_at: Micros,
    path: Micros,
}

impl StepModel {
    fn new(plan: &Plan, id: StepId, past: Option<&StepHistory>) -> Self {
        let (step, past) = (plan.step(id), past.filter(|past| past.runtime.samples > 0));
        let mut known = past.cloned().unwrap_or(StepHistory { error: FIRST_ERROR, ..StepHistory::default() });
        known.runtime.samples = known.runtime.samples.min(HISTORY_SAMPLES);
        Self {
            hint: step.estimate.filter(|_| past.is_none()).map(Micros::secs_f64),
            timeout: step.timeout,
            shortest: if step.takes_calls { Micros(1) } else { SHORTEST },
            known,
            is_service: step.service.is_some(),
            cpus: MilliCpus(step.cpus.0.saturating_mul(step.host_count())),
            size: plan.step_size(id),
            unplaced: plan.step_size(id),
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Estimator {
    steps: Vec<StepModel>,
    /// What the job's steps have in common, in seconds: a first task's run time, and what a short one takes beyond
    /// its hint.
    typical: Mean,
    overhead: Mean,
    /// The logarithm of actual over hinted time, and the error that is left after that.
    hint_bias: Mean,
    hint_error: Mean,
    /// The logarithm of the share of its time limit that a step's first task took.
    limit_used: Mean,
    /// [`Self::shared`] as of the last refresh.
    ranked_with: [f64; 3],
    unplaced_work: Micros,
    all_work: Micros,
    critical_path: Micros,
    drifted: bool,
}

impl Estimator {
    pub(crate) fn new(plan: &Plan, history: &[Option<StepHistory>]) -> Self {
        let steps =
            plan.steps().map(|(id, _)| StepModel::new(plan, id, history.get(id.index()).and_then(Option::as_ref)));
        let guess = |value| Mean { value, samples: 0 };
        let mut estimator = Self {
            steps: steps.collect(),
            typical: guess(DEFAULT_SECS),
            hint_error: guess(FIRST_ERROR),
            limit_used: guess(LIMIT_USED.ln()),
            ..Self::default()
        };
        estimator.refresh(plan);
        estimator
    }

    /// A task's run time on a usual host. Without `input`, for a task with the step's usual amount.
    pub fn runtime(&self, step: StepId, input: Option<Bytes>) -> Estimate {
        let StepModel { hint, timeout, shortest, known, expected_input, .. } = &self.steps[step.index()];
        let learnt = || regression::predict(&known.runtime, input.or(*expected_input).map(|bytes| bytes.0 as f64));
        let by_limit = |limit: Micros| limit.secs_f64() * self.limit_used.value.exp();
        let (secs, error) = match (*hint, known.runtime.samples) {
            (None, 0) => (timeout.map_or(self.typical.value, by_limit), 1.0 / SPREAD_PER_ERROR),
            (None, _) => (learnt(), known.error),
            (Some(hint), 0) => (hint * self.hint_bias.value.exp() + self.overhead.value, self.hint_error.value),
            (Some(hint), samples) => {
                let share = HINT_WEIGHT / (HINT_WEIGHT + f64::from(samples).powi(2));
                (hint * share + learnt() * (1.0 - share), known.error)
            }
        };
        let mean = Micros::from_secs_f64(secs).max(*shortest);
        Estimate { mean, spread: mean.times(error * SPREAD_PER_ERROR) }
    }

    /// The run time that the step counts with in the order of steps and of jobs. A time limit has no say in it, or a job
    /// with a generous one might wait for days before its first task showed how short it is.
    fn for_ranking(&self, step: StepId) -> Micros {
        match self.is_informed(step) {
            true => self.runtime(step, None).mean,
            false => Micros::from_secs_f64(self.typical.value).max(SHORTEST),
        }
    }

    pub(crate) fn expectation(&self, step: StepId, input: Option<Bytes>) -> Expectation {
        let StepModel { hint, known, shortest, long_run, size, unplaced, finished, .. } = &self.steps[step.index()];
        let (recent, scatter) = (self.runtime(step, input).mean, regression::scatter(&known.runtime));
        let doubt = |scatter: f64, samples: u32| {
            let samples = f64::from(samples.max(1));
            (scatter.powi(2) / samples + (FIRST_DOUBT / samples).powi(2)).sqrt()
        };
        // The long run gives way to recent tasks if those differ from it by more than chance. Many tasks that start
        // together end in the order of their lengths, which is no drift either.
        let running = f64::from(size.saturating_sub(unplaced.saturating_add(*finished)));
        let by_chance = 2.5 / f64::from(WINDOW).sqrt() + (running / f64::from(WINDOW)).min(2.0);
        let drift = regression::predict(long_run, Some(known.runtime.input)) / known.runtime.mean - 1.0;
        if long_run.samples > WINDOW && drift.abs() < by_chance * regression::scatter(long_run) {
            let mean = Micros::from_secs_f64(regression::predict(long_run, input.map(|bytes| bytes.0 as f64)));
            let scatter = regression::scatter(long_run);
            return Expectation { mean: mean.max(*shortest), scatter, doubt: doubt(scatter, long_run.samples) };
        }
        let samples = known.runtime.samples;
        // While a hint still has weight, the truth may lie anywhere between it and the tasks so far.
        let hinted = hint.filter(|_| samples > 0).map_or(0.0, |_| known.runtime.mean / recent.secs_f64() - 1.0);
        // The steps of an earlier run have had their luck already. Drawn again in full, the unluckiest would count twice.
        let trust = if self.basis(step) == Basis::History && samples == 1 { 0.3 } else { 1.0 };
        Expectation { mean: recent, scatter, doubt: (doubt(scatter, samples) * trust).hypot(hinted) }
    }

    /// See [`StepHistory::slowest`].
    pub(crate) fn slowest(&self, step: StepId) -> Option<f64> {
        self.steps[step.index()].known.slowest
    }

    pub fn basis(&self, step: StepId) -> Basis {
        match &self.steps[step.index()] {
            StepModel { finished: 1.., .. } => Basis::Measured,
            StepModel { known, .. } if known.runtime.samples > 0 => Basis::History,
            StepModel { hint: Some(_), .. } => Basis::Hint,
            _ => Basis::Guess,
        }
    }

    /// Whether the step's estimate rests on anything of its own: a hint, an earlier job or a finished task.
    pub fn is_informed(&self, step: StepId) -> bool {
        self.basis(step) > Basis::Guess
    }

    /// Whether enough tasks have borne the estimate out to judge a host or an attempt by it.
    pub fn is_trusted(&self, step: StepId) -> bool {
        let model = &self.steps[step.index()];
        model.known.runtime.samples >= TRUSTED_AFTER
            || (model.hint.is_some() && self.hint_error.samples >= TRUSTED_AFTER)
    }

    /// The memory to reserve for a task whose step declares none. Unless the size of its input tells more, that is the
    /// most that a task of the step has used, in this job or the last.
    pub fn mem_to_reserve(&self, step: StepId, input: Option<Bytes>) -> Bytes {
        let model = &self.steps[step.index()];
        let by_size = input.and_then(|input| memory::to_reserve(&model.known.memory, input));
        by_size.unwrap_or(model.peak_mem.max(model.known.peak_mem))
    }

    /// Which of the `sizes` in its step's `mem` a task should start at.
    pub(crate) fn first_mem_tier(&self, step: StepId, input: Bytes, sizes: &[Bytes]) -> MemTier {
        memory::first_tier(&self.steps[step.index()].known.memory, input, sizes)
    }

    /// The size of one file of a step's output, for a task with this much input, and its standard deviation. `None` until
    /// a task has made one.
    pub(crate) fn output_size(&self, step: StepId, output: usize, input: Option<Bytes>) -> Option<[Bytes; 2]> {
        let fit = self.steps[step.index()].known.outputs.get(output)?;
        let size = regression::predict(fit, input.map(|bytes| bytes.0 as f64));
        Some([size, size * regression::scatter(fit)].map(|bytes| Bytes(bytes as u64)))
    }

    /// Takes the predicted mean size of a step's inputs. [`Self::refresh`] must follow.
    pub(crate) fn expect_input(&mut self, step: StepId, input: Option<Bytes>) {
        let model = &mut self.steps[step.index()];
        model.expected_input = input.filter(|_| model.finished == 0);
    }

    /// The CPU time that each of the step's tasks counts for in [`Self::unplaced_work`].
    pub(crate) fn counted_work(&self, step: StepId) -> Micros {
        let model = &self.steps[step.index()];
        model.cpus.work(model.counted_at)
    }

    /// The longest time from the start of one of the step's tasks to the end of the job.
    pub fn path(&self, step: StepId) -> Micros {
        self.steps[step.index()].path
    }

    pub fn critical_path(&self) -> Micros {
        self.critical_path
    }

    /// The CPU time of the tasks that have not ended and are on no host.
    pub fn unplaced_work(&self) -> Micros {
        self.unplaced_work
    }

    pub(crate) fn all_work(&self) -> Micros {
        self.all_work
    }

    pub(crate) fn unplaced(&self, step: StepId) -> u32 {
        self.steps[step.index()].unplaced
    }

    /// The step history that later jobs start from.
    pub fn learnt(&self, plan: &Plan) -> Vec<(HistoryKey, StepHistory)> {
        let ran = plan.spec().history_keys().zip(&self.steps).filter(|(_, model)| model.finished > 0);
        let learnt = |model: &StepModel| {
            // The last tasks to end are the slowest, so a large step is remembered by all of them.
            let runtime = if model.finished > WINDOW { model.long_run } else { model.known.runtime };
            StepHistory { runtime, peak_mem: model.peak_mem, ..model.known.clone() }
        };
        ran.map(|(history_key, model)| (history_key, learnt(model))).collect()
    }

    /// A task has succeeded, and `runtime` is what it would have taken on a usual host.
    pub fn observe(&mut self, step: StepId, input: Bytes, runtime: Micros, peak_mem: Bytes) {
        let runtime = runtime.max(self.steps[step.index()].shortest);
        let (secs, predicted) = (runtime.secs_f64(), self.runtime(step, Some(input)).mean.secs_f64());
        let model = &mut self.steps[step.index()];
        if model.finished == 0 {
            self.typical.add(secs, 0);
            model.expected_input = None;
            if let Some(limit) = model.timeout {
                self.limit_used.add((secs / limit.max(SHORTEST).secs_f64()).min(1.0).ln(), 0);
            }
            if let Some(hint) = model.hint {
                self.hint_error.add((secs / predicted - 1.0).abs().min(1.0), 1);
                match hint < SHORT_SECS {
                    true => self.overhead.add((secs - hint).clamp(0.0, SHORT_SECS), 0),
                    false => self.hint_bias.add((secs / hint).clamp(1.0 / FAR_OFF, FAR_OFF).ln(), 2),
                }
            }
            let is_far_off = (secs / predicted).ln().abs() > FAR_OFF.ln() + 2.0 * model.known.error;
            if is_far_off {
                (model.known.runtime, model.known.error, model.known.slowest) = (Fit::default(), FIRST_ERROR, None);
            }
            model.hint.take_if(|hint| is_far_off || *hint < SHORT_SECS);
        }
        learn_runtime(&mut model.known, input.0 as f64, secs);
        if model.finished > TRUSTED_AFTER {
            model.slowest =
                model.slowest.max(secs / regression::predict(&model.long_run, Some(input.0 as f64)).max(1e-3));
            model.known.slowest = (model.finished >= SHOW_TAIL).then_some(model.slowest).or(model.known.slowest);
        }
        regression::learn(&mut model.long_run, LONG_WINDOW, input.0 as f64, secs);
        if peak_mem > Bytes::ZERO {
            regression::learn(&mut model.known.memory, WINDOW, input.0 as f64, peak_mem.0 as f64);
        }
        model.finished += 1;
        self.observe_peak(step, peak_mem);
        self.count(step, self.for_ranking(step), self.unplaced(step));

        let model = &self.steps[step.index()];
        let has_moved = |now: f64, before: f64| (now - before).abs() > before / 4.0;
        self.drifted |=
            model.finished < model.size && has_moved(model.counted_at.secs_f64(), model.ranked_at.secs_f64());
        self.drifted |= self.shared().into_iter().zip(self.ranked_with).any(|(now, before)| has_moved(now, before));
    }

    /// A task with this much input has made these `files`, which are all that its step has.
    pub(crate) fn observe_outputs(&mut self, plan: &Plan, task: TaskId, input: Bytes, files: &[Blob]) {
        let (starts, fits) = (plan.output_starts(task), &mut self.steps[plan.step_of(task).index()].known.outputs);
        fits.resize((starts.len() - 1).min(MOST_OUTPUTS), Fit::default());
        for (fit, &[start, end]) in fits.iter_mut().zip(starts.array_windows()) {
            let own = files.iter().take(end as usize).skip(start as usize);
            let mean = own.map(|file| file.size.0 as f64).sum::<f64>() / f64::from((end - start).max(1));
            regression::learn(fit, WINDOW, input.0 as f64, mean);
        }
    }

    /// More tasks have succeeded than those that were observed.
    pub(crate) fn add_finished(&mut self, step: StepId, tasks: u32) {
        let finished = &mut self.steps[step.index()].finished;
        *finished = if *finished == 0 { 0 } else { finished.saturating_add(tasks) };
    }

    /// An attempt of the step has used this much, even if it was cut short.
    pub(crate) fn observe_peak(&mut self, step: StepId, peak_mem: Bytes) {
        let model = &mut self.steps[step.index()];
        model.peak_mem = model.peak_mem.max(peak_mem);
    }

    /// What the estimates of steps that have not run depend on.
    fn shared(&self) -> [f64; 3] {
        [self.typical.value, self.overhead.value + SHORTEST.secs_f64(), self.hint_bias.value.exp()]
    }

    /// The plan has gained a last step.
    pub(crate) fn add_step(&mut self, plan: &Plan, past: Option<&StepHistory>) {
        self.steps.push(StepModel::new(plan, StepId(self.steps.len() as u32), past));
        self.refresh(plan);
    }

    /// The step has grown.
    pub(crate) fn add_tasks(&mut self, step: StepId, tasks: u32) {
        let model = &mut self.steps[step.index()];
        let work = model.cpus.work(model.counted_at) * tasks.into();
        (model.size, model.unplaced) = (model.size + tasks, model.unplaced + tasks);
        (self.all_work, self.unplaced_work) = (self.all_work + work, self.unplaced_work + work);
    }

    pub(crate) fn set_unplaced(&mut self, step: StepId, tasks: u32) {
        self.count(step, self.steps[step.index()].counted_at, tasks);
    }

    fn count(&mut self, step: StepId, mean: Micros, unplaced: u32) {
        let model = &mut self.steps[step.index()];
        let (before, now) = (model.cpus.work(model.counted_at), model.cpus.work(mean));
        self.unplaced_work = self.unplaced_work - before * model.unplaced.into() + now * unplaced.into();
        self.all_work = self.all_work - before * model.size.into() + now * model.size.into();
        (model.counted_at, model.unplaced) = (mean, unplaced);
    }

    /// Whether an estimate has moved far enough to change the order of steps.
    pub(crate) fn has_drifted(&self) -> bool {
        self.drifted
    }

    pub(crate) fn refresh(&mut self, plan: &Plan) {
        (self.drifted, self.ranked_with) = (false, self.shared());
        plan.steps().for_each(|(step, _)| self.count(step, self.for_ranking(step), self.unplaced(step)));
        let paths = plan.longest_paths(|step| self.steps[step.index()].counted_at);
        self.critical_path = paths.iter().copied().max().unwrap_or_default();
        for (model, path) in self.steps.iter_mut().zip(paths) {
            (model.ranked_at, model.path) = (model.counted_at, path);
        }
    }

    /// Each step's path, and up to one run time more if it is wide: narrow tasks can fill the gaps at the end.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = Micros> {
        let bonus = |model: &StepModel| model.ranked_at.times(1.0 - 1.0 / model.cpus.as_f64().max(1.0));
        // Services go first, since other steps may wait for them.
        let lead = |model: &StepModel| if model.is_service { self.critical_path * 2 } else { Micros::ZERO };
        self.steps.iter().map(move |model| model.path + bonus(model) + lead(model))
    }
}

fn learn_runtime(known: &mut StepHistory, bytes: f64, mut secs: f64) {
    let samples = known.runtime.samples;
    if samples > 0 {
        let predicted = regression::predict(&known.runtime, Some(bytes)).max(1e-3);
        if known.error < STEADY && samples >= 4 {
            secs = secs.min(predicted * (1.5 + 5.0 * known.error));
        }
        let error = ((secs - predicted).abs() / predicted).min(4.0);
        known.error += (error - known.error) / f64::from(WINDOW.min(samples.saturating_add(1)));
    }
    regression::learn(&mut known.runtime, WINDOW, bytes, secs);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::jobfile::{Origin, compile};

    const JOB: &str = "axes.i.range = '1-100'\ndefaults = { run = 'true', each = ['i'] }\n\
        step = { hinted.estimate = '100s', also_hinted.estimate = '10s', bare = {} }";
    const STEPS: [StepId; 3] = [StepId(0), StepId(1), StepId(2)];

    fn plan() -> Plan {
        compile(JOB, ".".as_ref(), Origin::Flags).unwrap().plan
    }

    fn means(estimator: &Estimator) -> [u64; 3] {
        STEPS.map(|step| estimator.runtime(step, None).mean.secs_f64().round() as u64)
    }

    fn observe(estimator: &mut Estimator, step: usize, secs: &[u64]) {
        secs.iter().for_each(|&secs| estimator.observe(STEPS[step], Bytes::ZERO, Micros::from_secs(secs), Bytes(secs)));
    }

    #[test]
    fn a_hint_gives_way_to_finished_tasks_and_they_inform_the_other_steps() {
        let mut estimator = Estimator::new(&plan(), &[]);
        assert_eq!(means(&estimator), [100, 10, 1]);
        observe(&mut estimator, 0, &[200]);
        assert_eq!(means(&estimator), [120, 13, 200]);
        observe(&mut estimator, 0, &[200; 30]);
        assert_eq!(means(&estimator)[0], 200);
        observe(&mut estimator, 1, &[900]);
        assert_eq!(means(&estimator)[1], 900, "a hint that is far off is dropped at once");
    }

    #[test]
    fn one_straggler_barely_moves_a_steady_step_but_a_lasting_change_does() {
        let mut estimator = Estimator::new(&plan(), &[]);
        observe(&mut estimator, 2, &[10; 32]);
        observe(&mut estimator, 2, &[500]);
        assert_eq!(means(&estimator)[2], 10);
        observe(&mut estimator, 2, &[50; 100]);
        assert!(means(&estimator)[2] > 45);
    }

    #[test]
    fn a_step_is_not_remembered_by_its_last_and_slowest_tasks() {
        let mut estimator = Estimator::new(&plan(), &[]);
        observe(&mut estimator, 2, &Vec::from_iter((0..300).map(|task| 70 + task / 5)));
        let learnt = estimator.learnt(&plan()).remove(0).1;
        assert!((learnt.runtime.mean - 100.0).abs() < 2.0 && learnt.slowest.is_some_and(|it| it < 1.4), "{learnt:?}");
    }

    #[test]
    fn a_time_limit_informs_a_guess_and_not_the_jobs_rank() {
        let job = "defaults = { run = 'true', timeout = '1000s' }\nstep = { a = {}, b = {}, c = {} }";
        let mut estimator = Estimator::new(&compile(job, ".".as_ref(), Origin::Flags).unwrap().plan, &[]);
        assert_eq!((means(&estimator), estimator.unplaced_work()), ([500; 3], Micros::from_secs(3)));
        observe(&mut estimator, 0, &[10]);
        assert_eq!((means(&estimator), estimator.basis(STEPS[1])), ([10; 3], Basis::Guess));
    }

    #[test]
    fn the_spread_is_learnt_too() {
        let mut estimator = Estimator::new(&plan(), &[]);
        observe(&mut estimator, 0, &[100; 40]);
        observe(&mut estimator, 2, &[50, 150].repeat(20));
        let [steady, _, varied] = STEPS.map(|step| estimator.runtime(step, None).spread.secs_f64());
        assert!(steady < 2.0 && (40.0..90.0).contains(&varied), "{steady} {varied}");
    }

    #[test]
    fn a_later_job_starts_from_what_an_earlier_one_learnt() {
        let (plan, mut first) = (plan(), Estimator::new(&plan(), &[]));
        observe(&mut first, 0, &[40, 40, 40]);
        let learnt = first.learnt(&plan);
        assert_eq!(learnt.len(), 1);
        let second = Estimator::new(&plan, &[Some(learnt[0].1.clone())]);
        assert_eq!((means(&second), second.mem_to_reserve(STEPS[0], None)), ([40, 10, 1], Bytes(40)));
    }
}
