//! One host's reaper: it runs, freezes and ends processes, and keeps them for the next daemon.

use std::sync::Arc;

use anyhow::Result;
use apollo_job_manager::compile::listing;
use apollo_process_node::node::{Input, Queued, RunMode, Survivor};
use apollo_shared::model::files::{Blob, Digest, Pin};
use apollo_shared::model::ids::{AttemptId, FileId, LeaseGeneration};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::sharing::Class;
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::model::timeline::FOREVER;
use apollo_shared::stored::record::{Checkpoint, Ending};
use apollo_shared::wire::peer::message::{Dispatch, Exit};

use super::events::Local;
use super::growth::values_in;
use super::{Cluster, Sabotage};

/// Tasks go on for this long without a daemon. It is shorter than the real default, so that some daemons come too late.
pub(super) const UNATTENDED_FOR: Micros = Micros::from_secs(30);

pub(super) struct Process {
    pub dispatch: Arc<Dispatch>,
    /// When the process ends. While it is frozen for want of a lease, the error is how long it has left.
    pub end: Result<Moment, Micros>,
    pub why: Option<Ending>,
    /// How long it had left when it was frozen to make room for regular tasks. Its `end` is then far off.
    pub paused: Option<Micros>,
    pub class: Class,
    pub lease_generation: LeaseGeneration,
    started: Moment,
}

impl Process {
    fn survivor(&self, now: Moment, exit: Option<Box<Exit>>) -> Survivor {
        let mode = RunMode { class: self.class, is_frozen: self.paused.is_some() };
        let (dispatch, age) = (self.dispatch.clone(), self.end.map_or(now, |end| end.min(now)) - self.started);
        Survivor { dispatch, granted: Vec::new(), queued: Queued::default(), age, frozen_for: Micros::ZERO, mode, exit }
    }
}

impl Cluster<'_> {
    /// A new daemon has come. Freezes the exclusive tasks, and lists all that the reaper has.
    pub(super) fn attach(&mut self, host: usize) -> Result<Vec<Input>> {
        let machine = &mut self.machines[host];
        machine.lease = None;
        machine.processes.values_mut().for_each(|process| process.lease_generation = LeaseGeneration(0));
        self.reap(host)?;
        let (now, machine) = (self.now(), &self.machines[host]);
        let running = machine.processes.values().map(|process| process.survivor(now, None));
        let ended = machine.ended.values().map(|(process, exit)| process.survivor(now, Some(exit.clone())));
        let survivors = Vec::from_iter(running.chain(ended).map(|survivor| Input::Survived(Box::new(survivor))));
        self.checks.tally.survivors += survivors.len() as u64;
        Ok(survivors)
    }

    /// Stores how much of its run time a process has behind it.
    fn checkpoint_of(&mut self, host: usize, dispatch: &Arc<Dispatch>, left: Micros) -> Checkpoint {
        let (file, mut digest) = (FileId::checkpoint(dispatch.task, self.rng.u32(..)), Digest::default());
        self.rng.fill(&mut digest.0);
        self.machines[host].store.insert((Pin { job: dispatch.work.key, file, result: false }, digest), false);
        let runtime = self.checks.runtime(dispatch);
        self.checks.checkpoints.insert(digest, (dispatch.clone(), runtime - left));
        Checkpoint { file, blob: Blob { digest, size: Bytes(1_000), ..Blob::default() } }
    }

    pub(super) fn save_checkpoint(&mut self, host: usize, attempt: AttemptId) -> Result<()> {
        let Some(process) = self.machines[host].processes.get(&attempt).filter(|it| it.why.is_none()) else {
            return Ok(());
        };
        let left = process.paused.unwrap_or(process.end.map_or_else(|left| left, |end| end - self.now()));
        let checkpoint = self.checkpoint_of(host, &process.dispatch.clone(), left);
        self.feed(host, vec![Input::Checkpointed(attempt, checkpoint)])
    }

    pub(super) fn kill_reaper(&mut self, host: usize) {
        for (_, process) in std::mem::take(&mut self.machines[host].processes) {
            self.checks.on_end(host, &process.dispatch, None);
        }
        self.machines[host].ended.clear();
    }

    pub(super) fn start(&mut self, host: usize, dispatch: Arc<Dispatch>) -> Result<()> {
        let absent = self.machines[host].absent(&Vec::from_iter(dispatch.work.files().cloned()));
        if !absent.is_empty() {
            let exit = Box::new(Exit { absent, ..Ending::Broken("an input is missing".into()).into() });
            self.later(host, Micros(100), Local::Input(Input::Exited(dispatch.attempt, exit)));
            return Ok(());
        }
        if dispatch.work.run.is_some() {
            return self.start_run(host, dispatch);
        }
        self.note(format_args!("h{host} starts {} {} (task {})", dispatch.attempt, dispatch.work.task, dispatch.task));
        self.checks.on_start(host, &dispatch, &self.records)?;
        let runtime = match dispatch.work.replica {
            Some(_) => self.replica_life(),
            None if dispatch.work.is_follower() => FOREVER,
            None => self.checks.runtime(&dispatch) - self.checks.on_resumed(&dispatch)?,
        };
        let (class, lease_generation, started) = (dispatch.info.class, dispatch.info.lease_generation, self.now());
        let process =
            Process { dispatch, end: Ok(started + runtime), why: None, paused: None, class, lease_generation, started };
        self.machines[host].processes.insert(process.dispatch.attempt, process);
        self.later(host, runtime, Local::Reap);
        Ok(())
    }

    /// Freezes, thaws, kills and ends processes, as the lease and the time say.
    pub(super) fn reap(&mut self, host: usize) -> Result<()> {
        let (now, lease) = (self.now(), self.machines[host].lease);
        for (attempt, mut process) in std::mem::take(&mut self.machines[host].processes) {
            let is_bound = process.dispatch.work.is_exclusive && self.sabotage != Some(Sabotage::Freeze);
            let own = process.lease_generation;
            let until = lease.filter(|&(generation, _)| generation == own).map(|(_, until)| until);
            let has_lapsed = is_bound && until.is_none_or(|until| until <= now);
            match (process.end, until) {
                (Err(_), _) if process.why.is_some() => process.end = Ok(now),
                (Ok(_), _) if has_lapsed && process.why.is_some() => process.end = Ok(now),
                (Ok(end), _) if has_lapsed && end > now => {
                    self.note(format_args!("h{host} freezes {attempt}"));
                    self.checks.on_frozen(&process.dispatch);
                    process.end = Err(end - now);
                }
                (Err(left), Some(until)) if until > now => {
                    self.note(format_args!("h{host} thaws {attempt}"));
                    self.checks.on_thawed(&process.dispatch)?;
                    process.end = Ok(now + left);
                    self.later(host, left, Local::Reap);
                }
                _ => {}
            }
            if process.end.is_ok_and(|end| end <= now) {
                self.end(host, process);
            } else {
                self.machines[host].processes.insert(attempt, process);
            }
        }
        Ok(())
    }

    fn end(&mut self, host: usize, process: Process) {
        let (dispatch, why) = (process.dispatch.clone(), process.why.clone());
        let (scripted, work) = (&self.script.jobs[dispatch.work.key.index()], &dispatch.work);
        let mut exit = Exit::from(why.unwrap_or(Ending::Exited((scripted.doomed == Some(dispatch.task.0)).into())));
        if exit.ending.is_success()
            && let Some(order) = &work.list
        {
            let listing = values_in(work.inputs.iter().map(|input| input.blob.digest));
            for (position, path) in (0..).zip(listing::members(order, &listing)) {
                let digest = blake3::Hasher::new()
                    .update(&work.inputs[0].blob.digest.0)
                    .update(path.as_bytes())
                    .finalize()
                    .into();
                let pin = Pin { job: work.key, file: FileId::output(dispatch.task, position), result: false };
                self.machines[host].store.entry((pin, digest)).or_insert(false);
                exit.outputs.push(Blob { digest, size: Bytes(1_000), ..Blob::default() });
            }
            exit.listing = Some(Arc::new(listing));
        } else if exit.ending.is_success() {
            let is_random = scripted.random >> (self.checks.plan(work.key).step_of(dispatch.task).0 % 32) & 1 == 1;
            let mut made = blake3::Hasher::new();
            made.update(&[work.key.0, if is_random { self.rng.u64(..) } else { 0 }].map(u64::to_le_bytes).concat());
            work.inputs.iter().for_each(|input| _ = made.update(&input.blob.digest.0));
            for output in &work.outputs {
                let digest = made.update(output.path.as_bytes()).finalize().into();
                self.machines[host].store.entry((output.pin, digest)).or_insert(false);
                exit.outputs.push(Blob { digest, size: Bytes(1_000), ..Blob::default() });
            }
        }
        if work.saves_checkpoints() && exit.ending == Ending::Cancelled {
            // A task that is warned saves again. This one has got no further than it was at its start.
            let resumed = self.checks.done_before(&dispatch);
            exit.checkpoint = Some(self.checkpoint_of(host, &dispatch, self.checks.runtime(&dispatch) - resumed));
        }
        self.note(format_args!("h{host} ends {} {}: {:?}", dispatch.attempt, work.task, exit.ending));
        self.checks.on_end(host, &dispatch, Some(&exit));
        self.machines[host].ended.insert(dispatch.attempt, (process, Box::new(exit.clone())));
        self.later(host, Micros(100), Local::Input(Input::Exited(dispatch.attempt, Box::new(exit))));
    }
}
