//! The ledger behind a faulty network, and what daemons and users ask of it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use apollo_job_manager::manager::Assignment;
use apollo_process_node::ledger::leader::controller::Controller;
use apollo_process_node::ledger::state::{self, Change, Reader};
use apollo_process_node::node::Input;
use apollo_shared::model::directory::Visibility;
use apollo_shared::model::files::{Blob, Digest, Pin};
use apollo_shared::model::ids::{Boot, Epoch, FileId, JobId, JobKey, TaskId};
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::{Command, JobRecord, Update, Verdict};
use apollo_shared::stored::reuse::CacheKey;
use apollo_shared::stored::spec::{JobSpec, Submission};
use apollo_shared::wire::client::directory::{DirectoryMatch, VisibilityQuery};

use super::events::{Call, Event, Local};
use super::{Cluster, Sabotage};

const POLL: Micros = Micros::from_millis(250);
/// How long a daemon waits for an answer that never comes.
const PATIENCE: Micros = Micros::from_secs(3);

impl Cluster<'_> {
    fn reaches_ledger(&self, host: usize) -> bool {
        self.controller.is_some() && self.can_talk(host, self.machines.len())
    }

    pub(super) fn call(&mut self, host: usize, call: Call) {
        let (ledger, life) = (self.machines.len(), self.machines[host].life);
        if self.rng.f64() < self.weather.repeats
            && let Some(delay) = self.travel(host, ledger)
        {
            let repeat =
                if let Call::Record(batches, _) = &call { Call::Record(batches.clone(), false) } else { call.clone() };
            self.after(delay, Event::Call(host, life, repeat));
        }
        match self.travel(host, ledger) {
            Some(delay) => self.after(delay, Event::Call(host, life, call)),
            None if matches!(call, Call::Record(..)) => self.later(host, PATIENCE, Local::Input(Input::Recorded(None))),
            None => {}
        }
    }

    pub(super) fn on_call(&mut self, host: usize, life: u32, call: Call) -> Result<()> {
        let (now, back) = (self.now(), self.travel(self.machines.len(), host));
        let answer = match (call, &mut self.controller) {
            (Call::Record(_, true), None) => Some((PATIENCE, Input::Recorded(None))),
            (_, None) => None,
            (Call::Renew(renewal), Some(controller)) => {
                back.zip(controller.on_renewal(now, Reader(&self.records), &renewal)?.map(Input::Granted))
            }
            (Call::Command(Command::Submit(submit)), _) => {
                // A user who has been refused, as for a job that is to run after a failed one, does not ask again.
                let number = submit.key.index();
                if !self.checks.refused.contains(&number)
                    && matches!(self.apply(Command::Submit(submit))?, Verdict::Refused(_))
                {
                    self.checks.on_refused(number, &self.records)?;
                }
                None
            }
            (Call::Command(command), _) => self.apply(command).map(|_| None)?,
            (Call::Record(mut batches, is_awaited), _) => {
                for batch in batches.iter_mut().filter(|_| self.sabotage == Some(Sabotage::LedgerEpoch)) {
                    batch.epoch = Reader(&self.records).job(batch.job)?.map_or(batch.epoch, |job| job.epoch);
                }
                let deposed = match self.apply(Command::Record(batches))? {
                    Verdict::Recorded { deposed } => back.map(|_| deposed),
                    _ => None,
                };
                is_awaited.then_some((back.unwrap_or(PATIENCE), Input::Recorded(deposed)))
            }
        };
        answer.into_iter().for_each(|(delay, input)| self.after(delay, Event::Local(host, life, Local::Input(input))));
        Ok(())
    }

    pub(super) fn look_up(&mut self, host: usize, job: JobId, epoch: Epoch, cache_keys: &[CacheKey]) -> Result<()> {
        // As if a page held only a few.
        let page = &cache_keys[..cache_keys.len().min(5)];
        let read =
            |cluster: &mut Self| Ok(Input::CachedResults(job, epoch, Reader(&cluster.records).cached_results(page)?));
        self.ask_ledger(host, read, Input::CachedResults(job, epoch, Vec::new()))
    }

    /// Has a host that sees the job's directory ask others whether they do. Those that it cannot reach give no answer.
    pub(super) fn survey(&mut self, host: usize, job: JobId, epoch: Epoch, survey: VisibilityQuery) {
        let witness = self.place_if_awake(survey.witness);
        let (mut delay, mut sights) = (PATIENCE, Vec::new());
        if let Some((witness, way)) = witness.and_then(|witness| Some((witness, self.travel(host, witness)?))) {
            delay = way;
            for id in survey.hosts {
                sights.push(match self.place_if_awake(id).filter(|&other| self.travel(witness, other).is_some()) {
                    Some(other) if self.script.sees_directory(other) => (id, DirectoryMatch::Same),
                    Some(_) => (id, DirectoryMatch::Other),
                    None => (id, DirectoryMatch::Unknown),
                });
            }
        }
        self.later(host, delay, Local::Input(Input::Surveyed(job, epoch, sights)));
    }

    pub(super) fn tick_controller(&mut self) -> Result<()> {
        self.after(Controller::TICK, Event::ControllerTick);
        let Some(controller) = &mut self.controller else { return Ok(()) };
        let commands = controller.tick(self.clock.now, Reader(&self.records))?;
        commands.into_iter().try_for_each(|command| self.apply(command).map(drop))
    }

    pub(super) fn apply(&mut self, command: Command) -> Result<Verdict> {
        if self.trace.is_some() {
            self.note(format_args!("ledger {:.2000}", format!("{command:?}")));
        }
        self.checks.on_command(&command, &self.records)?;
        let mut changes = Vec::new();
        let verdict = state::apply(&mut self.records, command, &mut changes)?;
        for change in changes {
            match change {
                Change::Host(record) => (0..self.machines.len())
                    .for_each(|host| self.tell(host, vec![Input::Host(Box::new(record.clone()))])),
                Change::Duty(id, job) => {
                    if let Some(host) = self.place_of(id) {
                        self.tell(host, vec![self.job_input(job)]);
                    }
                }
                Change::Job(job) => self.checks.on_changed(job, &self.records)?,
            }
        }
        Ok(verdict)
    }

    /// A job's record, as the feed gives it to a host.
    fn job_input(&self, mut job: JobRecord) -> Input {
        if self.sabotage == Some(Sabotage::Dependencies) {
            job.after.clear();
        }
        Input::Job(Box::new(job))
    }

    /// Gives the host what `answer` makes of the ledger, or `failure` if the question or the answer is lost.
    pub(super) fn ask_ledger(
        &mut self,
        host: usize,
        answer: impl FnOnce(&mut Self) -> Result<Input>,
        failure: Input,
    ) -> Result<()> {
        let ledger = self.machines.len();
        let has_arrived = self.travel(host, ledger).is_some() && self.reaches_ledger(host);
        let answer = has_arrived.then(|| answer(self)).transpose()?;
        let (delay, input) = self.travel(ledger, host).zip(answer).unwrap_or((PATIENCE, failure));
        self.later(host, delay, Local::Input(input));
        Ok(())
    }

    pub(super) fn load(&mut self, host: usize, record: JobRecord) -> Result<()> {
        let read = |cluster: &mut Self| {
            let (job, ledger) = (record.id, Reader(&cluster.records));
            let tasks = ledger.recorded(job, TaskId(0))?;
            ensure!(tasks.next.is_none(), "a simulated job has more than a page of tasks");
            let submission = ledger.submission(job)?.context("the ledger lost a job")?;
            let (segments, watermarks) = (ledger.all_segments(job)?, ledger.watermarks(job)?);
            let assignment = Assignment { record, submission, segments, tasks, watermarks, scope: ledger.scope(job)? };
            Ok(Input::Loaded(Box::new(assignment)))
        };
        self.ask_ledger(host, read, Input::LoadFailed)
    }

    /// Sends inputs over the ledger's feed, which keeps their order. The feed may be late, or break and be opened again
    /// from the present.
    fn tell(&mut self, host: usize, inputs: Vec<Input>) {
        let (now, delay) = (self.now(), self.travel(self.machines.len(), host).filter(|_| self.reaches_ledger(host)));
        let machine = &mut self.machines[host];
        match delay.filter(|_| machine.is_fed) {
            Some(delay) => {
                machine.fed_until = machine.fed_until.max(now + delay);
                let delay = machine.fed_until - now;
                self.later(host, delay, Local::Feed(now, inputs));
            }
            None => machine.is_fed = false,
        }
    }

    pub(super) fn poll(&mut self, host: usize) -> Result<()> {
        self.later(host, POLL, Local::Poll);
        if !self.reaches_ledger(host) || self.machines[host].is_fed {
            return Ok(());
        }
        if !self.machines[host].has_joined {
            let (id, boot) = (self.machines[host].id, Boot(self.machines[host].life));
            let join = Command::Join { profile: self.profile(host), id, boot, rename: false };
            let Verdict::Joined(record) = self.apply(join)? else { return Ok(()) };
            (self.machines[host].id, self.machines[host].has_joined) = (Some(record.id), true);
            self.make_node(host)?;
        }
        let (ledger, id) = (Reader(&self.records), self.machines[host].id.unwrap_or_default());
        let mut inputs = vec![Input::Managed(ledger.managed_by(id)?.iter().map(|job| (job.id, job.epoch)).collect())];
        inputs.extend(ledger.hosts()?.into_iter().map(Box::new).map(Input::Host));
        inputs.extend(ledger.managed_by(id)?.into_iter().map(|job| self.job_input(job)));
        self.machines[host].is_fed = true;
        self.tell(host, inputs);
        Ok(())
    }

    /// Submits a job through any host that can reach the ledger, as soon as there are two such and the jobs that it
    /// runs after exist.
    pub(super) fn submit(&mut self, number: usize) -> Result<()> {
        let (mut after, mut after_any, awaited) = (Vec::new(), Vec::new(), &self.script.jobs[number].after);
        for &(earlier, needs_only_end) in awaited {
            if self.checks.refused.contains(&earlier) {
                continue;
            }
            let Some(job) = self.checks.job(earlier, &self.records)? else {
                self.after(POLL, Event::Submit(number));
                return Ok(());
            };
            after.push(job.id);
            if needs_only_end {
                after_any.push(job.id);
            }
        }
        let is_fit = |&host: &usize| {
            self.machines[host].is_awake() && self.machines[host].has_joined && self.reaches_ledger(host)
        };
        let mut fit: Vec<_> = (0..self.machines.len()).filter(is_fit).collect();
        self.rng.shuffle(&mut fit);
        let witness = self.machines[0].id;
        let is_known = witness.is_some() || !self.script.is_directory_hidden;
        let (Some(&hosts), now) = (fit.first_chunk::<2>().filter(|_| is_known), self.now()) else {
            self.after(POLL, Event::Submit(number));
            return Ok(());
        };
        let (plan, key) = (&self.script.jobs[number].job.plan, JobKey(number as u64));
        let blob = Blob { digest: Digest([number as u8 + 1; 32]), ..Blob::default() };
        let blobs = vec![blob; plan.spec().files.len()];
        let pin = Pin { job: key, file: FileId::submitted(0), result: false };
        for host in hosts {
            self.machines[host].store.extend(blobs.iter().map(|blob| ((pin, blob.digest), true)));
        }
        let (input_holders, offset) =
            (hosts.iter().filter_map(|&host| self.machines[host].id).collect(), self.machines[hosts[0]].clock_offset);
        let Some(node) = &mut self.machines[hosts[0]].node else { return Ok(()) };
        // Only one host is known to see the directory, so the manager has to find the others.
        let seen_by = Vec::from_iter(witness);
        let visibility = self.script.is_directory_hidden.then_some(Visibility { seen_by, hidden_from: Vec::new() });
        let spec = Arc::new(JobSpec { visibility, after_any, ..JobSpec::clone(plan.spec()) });
        let submission = Submission { spec, blobs, history: Vec::new() };
        let command = node.submit(now + offset, key, submission, plan.own_task_count(), after, input_holders);
        // The command asks again until it has an answer.
        for delay in (0..100).map(|tries| POLL * 8 * tries) {
            self.after(delay, Event::Call(hosts[0], 0, Call::Command(command.clone())));
        }
        Ok(())
    }

    pub(super) fn drain(&mut self, host: usize, is_draining: bool) -> Result<()> {
        self.machines[host].id.map_or(Ok(()), |host| self.apply(Command::Drain { host, is_draining }).map(drop))
    }

    pub(super) fn cancel(&mut self, number: usize) -> Result<()> {
        let Some(job) = self.checks.job(number, &self.records)? else { return Ok(()) };
        self.apply(Command::Cancel { job: job.id, at: self.now() }).map(drop)
    }

    pub(super) fn update(&mut self, number: usize, update: Update) -> Result<()> {
        let Some(job) = self.checks.job(number, &self.records)? else { return Ok(()) };
        self.apply(Command::Update(job.id, Box::new(update))).map(drop)
    }

    pub(super) fn drop_tasks(&mut self, number: usize, first: u32, count: u32) -> Result<()> {
        let Some(job) = self.checks.job(number, &self.records)? else { return Ok(()) };
        self.checks.on_drop(number);
        self.apply(Command::Drop(job.id, Vec::from_iter(Some(first..first + count)))).map(drop)
    }

    pub(super) fn retry(&mut self, number: usize) -> Result<()> {
        let Some(job) = self.checks.job(number, &self.records)? else { return Ok(()) };
        let manager = self.machines[self.rng.usize(..self.machines.len())].id.unwrap_or(job.manager);
        self.apply(Command::Retry { job: job.id, epoch: job.epoch, manager }).map(drop)
    }
}
