//! Jobs and members of arrays, one by one, with all that Slurm's commands show of them.

use anyhow::{Error, Result, bail};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::launch::slurm_names::host_list;
use apollo_shared::stored::record::{AttemptRecord, Ending, JobRecord, TaskRecord};

use super::queue::{Partitions, Selection, State, entries, is_array, resolve, visit_members};
use crate::client::Client;
use crate::output::clock::{actual, elapsed, now, present};

/// A job, or one or more members of an array.
pub(super) struct Row<'a> {
    pub job: &'a JobRecord,
    /// A member's own number, and else the job's.
    pub id: String,
    /// One index, or several in brackets.
    pub index: Option<String>,
    pub partition: Option<&'a str>,
    pub state: State,
    /// The attempt that counts, with the name of its host.
    pub attempt: Option<(&'a AttemptRecord, String)>,
    /// The names of its other hosts.
    pub others: Vec<String>,
    pub restarts: usize,
    /// When it should start and end.
    pub forecast: [Option<Moment>; 2],
}

impl<'a> Row<'a> {
    pub async fn new(
        client: &mut Client,
        partitions: &Partitions,
        job: &'a JobRecord,
        index: Option<u64>,
        state: State,
        task: Option<&'a TaskRecord>,
    ) -> Result<Self> {
        let attempt = match task.and_then(TaskRecord::deciding) {
            Some(attempt) => Some((attempt, client.host_name(attempt.host).await?)),
            None => None,
        };
        let mut others = Vec::new();
        for follower in attempt.iter().flat_map(|(attempt, _)| &attempt.followers) {
            others.push(client.host_name(follower.host).await?);
        }
        let index = index.map(|index| index.to_string());
        let id = match job.annotations.as_ref().zip(task) {
            Some((annotations, task)) => annotations.id_of(job.id, task.task, index.as_deref()),
            None => job.id.to_string(),
        };
        let restarts = task.map_or(0, |task| task.attempts.len().saturating_sub(1));
        Ok(Self {
            job,
            id,
            index,
            partition: partitions.of(job, task),
            state,
            attempt,
            others,
            restarts,
            forecast: [None; 2],
        })
    }

    /// Such as `12` or `12_3`.
    pub fn full_id(&self) -> String {
        self.index.as_ref().map_or(self.job.id.to_string(), |index| format!("{}_{index}", self.job.id))
    }

    pub fn used(&self) -> Micros {
        match &self.attempt {
            Some((attempt, _)) => actual(attempt, present(self.job)).runtime,
            None if self.state == State::Pending || self.job.annotations.is_some() => Micros::ZERO,
            None => elapsed(self.job),
        }
    }

    pub fn start(&self) -> Option<Moment> {
        let begin = Some(self.job.hold.not_before).filter(|&begin| self.state == State::Pending && begin > now());
        self.attempt.as_ref().map(|(attempt, _)| attempt.started).or(self.forecast[0]).or(begin)
    }

    pub fn end(&self) -> Option<Moment> {
        match &self.attempt {
            _ if !self.state.has_ended() => self.forecast[1],
            Some((attempt, _)) => Some(attempt.started + self.used() + attempt.usage.frozen),
            None => self.job.ended,
        }
    }

    pub fn limit(&self) -> Option<Micros> {
        self.job.annotations.as_ref()?.time_limit
    }

    pub fn host(&self) -> Option<String> {
        self.attempt.as_ref().map(|(_, host)| host.clone())
    }

    pub fn host_names(&self) -> impl Iterator<Item = &str> {
        self.attempt.iter().map(|(_, first)| first).chain(&self.others).map(String::as_str)
    }

    pub fn hosts(&self) -> Option<String> {
        self.attempt.as_ref().map(|_| host_list(self.host_names()))
    }

    pub fn nodes(&self) -> u32 {
        self.job.annotations.as_ref().map_or(1, |annotations| annotations.hosts).max(1 + self.others.len() as u32)
    }

    /// On all its hosts together.
    pub fn cpus(&self) -> Option<u32> {
        let given = self.attempt.as_ref().and_then(|(attempt, _)| attempt.info.cpus);
        Some(given.or(self.job.annotations.as_ref().map(|it| it.cpus))?.0.div_ceil(1_000).saturating_mul(self.nodes()))
    }

    /// The exit status and the signal, as `3:0` or `0:9`.
    pub fn exit_code(&self) -> String {
        let ending =
            self.attempt.as_ref().and_then(|(attempt, _)| attempt.ending.as_ref()).filter(|_| self.state.has_ended());
        let (status, signal) = match ending {
            Some(Ending::Exited(code) | Ending::Unstartable { code, .. }) => (*code, 0),
            Some(Ending::Signalled(signal)) => (0, *signal),
            Some(Ending::OutOfMemory(_)) => (0, 125),
            Some(Ending::Cancelled | Ending::TimedOut) => (0, libc::SIGTERM),
            _ => (matches!(self.state, State::Failed | State::NodeFail).into(), 0),
        };
        format!("{status}:{signal}")
    }

    pub fn reason(&self) -> &'static str {
        match self.state {
            State::Pending if self.job.hold.is_on => "JobHeldUser",
            State::Pending if !self.job.after.is_empty() => "Dependency",
            State::Pending if self.job.hold.applies(now()) => "BeginTime",
            State::Pending => "Resources",
            State::Failed => "NonZeroExitCode",
            State::TimedOut => "TimeLimit",
            State::OutOfMemory => "OutOfMemory",
            State::NodeFail => "NodeDown",
            _ => "None",
        }
    }
}

/// Visits the chosen jobs and members, or with no choice all that have not ended before `since`. Gives how many there were.
pub(super) async fn visit(
    client: &mut Client,
    chosen: &[Selection],
    since: Moment,
    admits: impl Fn(&JobRecord) -> bool,
    mut visit: impl AsyncFnMut(&mut Client, Row) -> Result<()>,
) -> Result<usize> {
    let (chosen, mut count) = (resolve(client, chosen.to_vec()).await?, 0);
    let only = (!chosen.is_empty()).then(|| chosen.iter().map(|selection| selection.job).collect());
    let entries = entries(client, since, only).await?;
    let partitions = Partitions::for_entries(client, &entries).await?;
    for (job, task) in entries.iter().filter(|(job, _)| admits(job)) {
        let mut offer = async |client: &mut Client, index, state, task: Option<&TaskRecord>| {
            if chosen.is_empty() || chosen.iter().any(|selection| selection.has(job.id, index)) {
                let row = Row::new(client, &partitions, job, index, state, task).await?;
                count += 1;
                visit(client, row).await?;
            }
            anyhow::Ok(())
        };
        if is_array(job) {
            let member = async |client: &mut Client, index, task: &TaskRecord| {
                offer(client, Some(index), State::of_member(job, task), Some(task)).await
            };
            visit_members(client, job.id, member).await?;
        } else {
            offer(client, None, State::of_job(job, task.as_ref()), task.as_ref()).await?;
        }
    }
    Ok(count)
}

/// Visits what one id stands for, and fails if that is nothing.
pub(super) async fn visit_one(
    client: &mut Client,
    selection: &Selection,
    each: impl AsyncFnMut(&mut Client, Row) -> Result<()>,
) -> Result<()> {
    if visit(client, std::slice::from_ref(selection), now(), |_| true, each).await? == 0 {
        bail!("Invalid job id specified");
    }
    Ok(())
}

pub(super) fn selections(words: &[String]) -> Result<Vec<Selection>> {
    Selection::all_in(words).collect::<Result<_, _>>().map_err(Error::msg)
}
