//! Follows a job until it ends: draws its progress, and prints its tasks' output and failures.

pub mod attached;
pub mod stdin;
mod streamed;
mod whole;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_shared::model::ids::{JobId, TaskId};
use apollo_shared::stored::record::{Ending, JobRecord, JobState, Lack, TaskRecord, TaskState};

use self::streamed::Streamed;
pub use self::whole::Style;
use self::whole::Whole;
use super::{Client, Watch, failure, forecast, pools};
use crate::output::{self, ProgressBar};

/// A wait for a host that is shorter than this is not worth a message.
const USUAL_WAIT: Duration = Duration::from_secs(4);
const FORECAST_GAP: Duration = Duration::from_millis(500);

/// What to do with the tasks' own output.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Hidden,
    /// Each task's output is printed in one piece, when the task has ended.
    Whole,
    /// The job is a single command, whose output is printed as it is written.
    Streamed,
}

pub struct Follower {
    /// It grows as the job's does.
    pub plan: Arc<Plan>,
    output: Output,
    bar: ProgressBar,
    whole: Whole,
    streamed: Streamed,
    /// What the user has been told already: with `None`, that a task's stderr was cut; with a count of attempts, that
    /// it failed.
    reported: HashSet<(TaskId, Option<usize>)>,
    /// The latest record of the job's task, if it has just one.
    only_task: Option<TaskRecord>,
    /// A command's own exit status is no news.
    pub is_terse: bool,
}

impl Follower {
    pub fn new(plan: Arc<Plan>, output: Output, bar: ProgressBar) -> Self {
        let (whole, streamed, reported, only_task) = Default::default();
        Self { plan, output, bar, whole, streamed, reported, only_task, is_terse: false }
    }

    pub fn set_style(&mut self, style: Style) {
        self.whole.style = style;
    }

    pub fn last_ending(&self) -> Option<&Ending> {
        self.only_task.as_ref()?.deciding()?.ending.as_ref()
    }

    pub async fn follow(&mut self, client: &mut Client, job: JobRecord, with_tasks: bool) -> Result<JobRecord> {
        self.bar.update(&job, None);
        let mut watch = Watch::new(job, with_tasks.then_some(0));
        let following = async {
            client.outlast_faults().await?;
            let (mut hostless_since, mut forecast, mut forecast_due) = (None, None, Instant::now());
            if self.bar.is_shown() {
                forecast = forecast::of(client, &watch.job).await?;
                self.bar.update(&watch.job, forecast);
            }
            while let Some(changed) = watch.next(client, &mut self.plan).await? {
                // A single command that has started shows no bar, so it does not wait for a forecast.
                let has_bar = self.bar.is_shown() && (self.output != Output::Streamed || changed.is_empty());
                if has_bar && forecast_due <= Instant::now() {
                    (forecast, forecast_due) = (forecast::of(client, &watch.job).await?, Instant::now() + FORECAST_GAP);
                }
                self.bar.update(&watch.job, forecast);
                if watch.job.state == JobState::Pending && watch.job.progress.lack == Some(Lack::Tokens) {
                    let (id, group) = (watch.job.id, output::safe(&watch.job.group));
                    self.bar.suspend(|| output::note_once(&format!("Job {id} waits for the quota of group {group}.")));
                }
                let lacks_host = matches!(watch.job.progress.lack, Some(Lack::Host(_)));
                hostless_since = hostless_since.or_else(|| Some(Instant::now())).filter(|_| lacks_host);
                if hostless_since.is_some_and(|since| since.elapsed() >= USUAL_WAIT) && changed.is_empty() {
                    self.tell_of_lack(client, &watch.job).await;
                }
                for record in changed {
                    self.on_task(client, watch.job.id, &record).await?;
                }
            }
            Ok(())
        };
        let followed: Result<()> = following.await;
        self.bar.clear();
        followed.map(|()| watch.job)
    }

    async fn tell_of_lack(&self, client: &mut Client, job: &JobRecord) {
        let mut text = format!("Job {0} waits for a host that can run it; `apollo why {0}` says more.", job.id);
        for pool in pools::list_as_heard(client).await.unwrap_or_default() {
            text.extend(pool.trouble.map(|trouble| format!(" Pool {} has had trouble: {trouble}.", pool.name)));
        }
        self.bar.suspend(|| output::note_once(&output::safe(&text)));
    }

    async fn on_task(&mut self, client: &mut Client, job: JobId, record: &TaskRecord) -> Result<()> {
        if self.output == Output::Whole {
            self.whole.on_task(client, &self.bar, &self.plan, record).await?;
        }
        let Some(last) = record.deciding() else { return self.tell_failure(client, job, record).await };
        if self.output == Output::Streamed {
            self.bar.clear();
            self.streamed.on_task(&client.site, self.plan.step(self.plan.step_of(record.task)), record).await?;
        }
        if self.plan.task_count() == 1 {
            self.only_task = Some(record.clone());
        }
        let is_cut = record.state == TaskState::Succeeded && last.usage.log_cut && self.output != Output::Hidden;
        if is_cut && self.reported.len() < failure::MOST_FAILURES && self.reported.insert((record.task, None)) {
            let task = output::safe(&self.plan.task_name(record.task));
            self.bar.suspend(|| output::note(format_args!("warning: the stderr of task `{task}` is not whole, as it passed `apollo up --log-cap`; to keep it all, redirect it to a declared file: -o FILE -c 'COMMAND 2> $out1'")));
        }
        self.tell_failure(client, job, record).await
    }

    async fn tell_failure(&mut self, client: &mut Client, job: JobId, record: &TaskRecord) -> Result<()> {
        if record.state == TaskState::Failed
            && !(self.is_terse && matches!(self.last_ending(), Some(Ending::Exited(_))))
            && self.reported.len() < failure::MOST_FAILURES
            && self.reported.insert((record.task, Some(record.attempts.len())))
        {
            let failure = failure::failure(client, job, &self.plan, record, self.output == Output::Hidden).await?;
            self.bar.suspend(|| output::note(failure));
        }
        Ok(())
    }

    /// Prints what is left of the output once the job has ended. It fails if any output is missing.
    pub async fn finish_output(&mut self, client: &mut Client) -> Result<()> {
        match (self.output, &self.only_task) {
            (Output::Whole, _) => self.whole.finish(client, &self.bar, &self.plan).await,
            (Output::Streamed, Some(record)) => self.streamed.finish(&client.site, record).await,
            _ => Ok(()),
        }
    }
}
