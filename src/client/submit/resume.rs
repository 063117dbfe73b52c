//! What `--resume` would run again, and why, worked out without submitting anything.

pub mod restore;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use apollo_job_manager::plan::Plan;
use apollo_process_node::runner::environment::own_environment;
use apollo_process_node::store::delivery::Entries;
use apollo_shared::model::files::{Blob, Digest};
use apollo_shared::model::ids::{FileId, HostId, JobId, JobKey, TaskId};
use apollo_shared::stored::record::{JobState, TaskRecord, TaskState};
use apollo_shared::stored::reuse::CachedResult;
use apollo_shared::stored::spec::JobSpec;
use apollo_shared::wire::client::overview::JobQuery;
use apollo_shared::wire::client::rpc::{HasBlobs, LookUp, Refusal, SearchJobs};
use apollo_shared::wire::lookup::{Lookup, LookupResult, Lookups, difference};
use serde::Serialize;

use super::inputs;
use crate::client::{Client, Records, outputs_of, submission_of};

const BATCH: usize = 4_096;
/// How many of the newest jobs are searched for an earlier run of the same name.
const JOBS_SEARCHED: usize = 1_000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// No task with the same cache key and toolchain has succeeded.
    Changed,
    /// One of its inputs is made anew. The task is still reused if that comes out as it was.
    Upstream,
    /// A file that it made is needed, and no host has it.
    Gone,
    /// Apollo cannot tell what the task reads or does, so it always runs.
    Untracked,
}

/// The tasks that would run, each with its reason as a code and as a sentence.
pub type Reruns = BTreeMap<TaskId, (Reason, String)>;

/// Finds the tasks that would run again. With no client there is no cluster, so that is all of them. The plan grows by the
/// values of the axes whose files would not be made again.
pub async fn forecast(client: Option<&mut Client>, plan: &mut Plan, record: &Entries) -> Result<Reruns> {
    let Some(client) = client else {
        let own = plan.tasks().filter(|&task| task < plan.first_builtin_task());
        return Ok(own.map(|task| (task, (Reason::Changed, "it has not run before".into()))).collect());
    };
    let submitted = inputs::fingerprints(plan.spec(), &client.site.home)?;
    let (recalled, listed) = restore::recall(client, plan).await?;
    let restorable = restore::find(client, &recalled, record).await?;
    let on_disk = restorable.iter().flat_map(|task| task.on_disk(&recalled)).map(|blob| blob.digest).collect();
    let mut spec = JobSpec::clone(plan.spec());
    spec.restored = restorable.into_iter().map(|task| (task.cache_key, task.cached)).chain(listed).collect();
    spec.restored.sort_by_key(|&(cache_key, _)| cache_key);
    if client.identity.private && spec.environment.is_none() {
        spec.environment = Some(own_environment().collect());
    }
    let earlier = Earlier::find(client, &plan.spec().name).await?;
    let (reruns, reused) = Default::default();
    let mut forecast = Forecast { plan, spec: Arc::new(spec), submitted, on_disk, earlier, reruns, reused };
    for step in forecast.plan.steps_in_order().to_vec() {
        for tasks in forecast.plan.tasks_of(step).collect::<Vec<_>>().chunks(BATCH) {
            forecast.look_up(client, tasks).await?;
        }
    }
    forecast.follow_losses(client).await;
    forecast.reruns.split_off(&forecast.plan.first_builtin_task());
    Ok(forecast.reruns)
}

struct Forecast<'a> {
    plan: &'a mut Plan,
    /// The job's spec as the hosts would get it.
    spec: Arc<JobSpec>,
    submitted: Vec<Blob>,
    /// The results that the cluster has dropped, and that are still on the user's disk.
    on_disk: HashSet<Digest>,
    earlier: Option<Earlier>,
    reruns: Reruns,
    reused: HashMap<TaskId, CachedResult>,
}

impl Forecast<'_> {
    fn contents(&self, file: FileId) -> Option<Blob> {
        let blobs = file.producer().map_or(Some(&self.submitted), |task| Some(&self.reused.get(&task)?.outputs))?;
        blobs.get(file.position() as usize).copied()
    }

    fn lookup(&self, task: TaskId) -> Result<Lookup, (Reason, String)> {
        let untracked = |why: &str| (Reason::Untracked, format!("{why}, so it always runs"));
        if let Some(why) = self.plan.never_reused(self.plan.step_of(task)) {
            return Err(untracked(why));
        }
        let mut awaits_values = false;
        if self.plan.can_grow() {
            self.plan.visit_needed(task, &mut |other| {
                awaits_values |=
                    self.plan.step(self.plan.step_of(other)).lists().is_some() && self.plan.listed_by(other).is_none()
            });
        }
        if awaits_values {
            return Err((Reason::Upstream, "the values of an axis that it gathers are read anew".into()));
        }
        let lookup = Lookup::of(self.plan.step_of(task), &self.plan.work_on(task, |file| self.contents(file)));
        let lookup = lookup.ok_or_else(|| untracked("it has an absolute input"))?;
        match self.plan.input_files(task).into_iter().find(|&file| self.contents(file).is_none()) {
            Some(file) => Err((Reason::Upstream, format!("its input `{}` is made anew", self.plan.file_path(file)))),
            None => Ok(lookup),
        }
    }

    async fn look_up(&mut self, client: &mut Client, tasks: &[TaskId]) -> Result<()> {
        let mut open = Vec::new();
        for &task in tasks {
            match self.lookup(task) {
                Ok(lookup) => open.push((task, lookup)),
                Err(why) => _ = self.reruns.insert(task, why),
            }
        }
        while !open.is_empty() {
            let tasks = open.iter().map(|(_, lookup)| lookup.clone()).collect();
            let lookups = Lookups { key: JobKey::default(), spec: self.spec.clone(), tasks };
            let found = client.call(LookUp { lookups }).await?;
            if !(1..=open.len()).contains(&found.len()) {
                return Err(Refusal::unexpected().into());
            }
            for ((task, _), finding) in open.drain(..found.len()).zip(found) {
                match finding {
                    LookupResult::Valid(cached) => {
                        let segment = cached.listing.clone().and_then(|listing| self.plan.segment_of(task, listing));
                        segment.into_iter().for_each(|segment| _ = self.plan.grow(segment));
                        self.reused.insert(task, cached);
                    }
                    LookupResult::Outdated => {
                        let why = "a program, file or variable that its command names has changed on the hosts";
                        self.reruns.insert(task, (Reason::Changed, why.into()));
                    }
                    LookupResult::Missing => _ = self.reruns.insert(task, (Reason::Changed, self.what_changed(task))),
                }
            }
        }
        Ok(())
    }

    fn what_changed(&self, task: TaskId) -> String {
        let found =
            self.earlier.as_ref().and_then(|earlier| Some((earlier, earlier.tasks.get(&self.plan.task_name(task))?)));
        let Some((earlier, &before)) = found else { return "it has not run before".into() };
        if !earlier.outputs.contains_key(&before) {
            return format!("it did not succeed in job {}", earlier.job);
        }
        let then = earlier.plan.work_on(before, |file| earlier.contents(file));
        let change = difference(&then, &self.plan.work_on(task, |file| self.contents(file)));
        change.map_or("its result is no longer stored".into(), |what| format!("{what} since job {}", earlier.job))
    }

    /// Marks the tasks whose outputs are needed and lost. A file is needed if it is a result, or if a task that runs
    /// reads it, so making one again can make its own inputs needed.
    async fn follow_losses(&mut self, client: &mut Client) {
        let (plan, mut stored) = (&*self.plan, still_stored(client, self.reused.values().collect()).await);
        stored.extend(&self.on_disk);
        let mut needed = HashSet::new();
        for task in plan.steps_in_order().iter().rev().flat_map(|&step| plan.tasks_of(step)) {
            let outputs = self.reused.get(&task).into_iter().flat_map(|cached| outputs_of(plan, task, &cached.outputs));
            let mut lost = outputs.filter(|(_, blob)| !stored.contains(&blob.digest)).map(|(file, _)| file);
            if let Some(file) = lost.find(|&file| plan.is_result(file) || needed.contains(&file)) {
                let advice = if plan.is_result(file) { "" } else { "; `keep` would have kept it" };
                let why = format!("its output `{}` is needed, and no host has it{advice}", plan.file_path(file));
                self.reruns.insert(task, (Reason::Gone, why));
            }
            if self.reruns.contains_key(&task) {
                needed.extend(plan.input_files(task));
            }
        }
    }
}

/// Asks the holders of these results which outputs they still have. A host that does not answer counts as having none.
async fn still_stored(client: &mut Client, cached_results: Vec<&CachedResult>) -> HashSet<Digest> {
    let (mut asked, mut stored) = (BTreeMap::<HostId, Vec<Digest>>::new(), HashSet::new());
    for cached in cached_results {
        for &holder in &cached.holders {
            asked.entry(holder).or_default().extend(cached.outputs.iter().map(|blob| blob.digest));
        }
    }
    for (holder, digests) in asked {
        for digests in digests.chunks(BATCH) {
            let request = HasBlobs { holder, digests: digests.to_vec() };
            let Ok(present) = client.call(request).await else { break };
            stored.extend(digests.iter().zip(present).filter_map(|(&digest, is_present)| is_present.then_some(digest)));
        }
    }
    stored
}

/// The last job of the same name. It serves only to say what has changed; which tasks are reused does not depend on it.
struct Earlier {
    job: JobId,
    plan: Plan,
    submitted: Vec<Blob>,
    tasks: HashMap<String, TaskId>,
    /// The outputs of each task that succeeded.
    outputs: HashMap<TaskId, Vec<Blob>>,
}

impl Earlier {
    async fn find(client: &mut Client, name: &str) -> Result<Option<Self>> {
        let states = vec![JobState::Succeeded, JobState::Failed, JobState::Cancelled];
        let query = JobQuery::newest(states, JOBS_SEARCHED);
        let jobs = client.call(SearchJobs { query }).await?;
        let Some(job) = jobs.iter().find(|job| job.name == name).map(|job| job.id) else { return Ok(None) };
        let (plan, submitted) = submission_of(client, job).await?;
        let (mut records, mut outputs) = (Records::new(job, &plan), HashMap::new());
        while let Some(TaskRecord { task, state, outputs: blobs, .. }) = records.next(client).await? {
            outputs.extend((state == TaskState::Succeeded).then_some((task, blobs)));
        }
        let tasks = plan.tasks().map(|task| (plan.task_name(task), task)).collect();
        Ok(Some(Self { job, plan, submitted, tasks, outputs }))
    }

    fn contents(&self, file: FileId) -> Option<Blob> {
        let blobs = file.producer().map_or(Some(&self.submitted), |task| self.outputs.get(&task))?;
        blobs.get(file.position() as usize).copied()
    }
}
