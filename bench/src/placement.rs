//! One manager placing batches against a large view. Both are the daemon's own; the reports are made up.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use apollo_job_manager::compile::jobfile::{Origin, compile};
use apollo_job_manager::manager::{Assignment, Context, Manager};
use apollo_process_node::ledger::state::{self, MemoryRecords};
use apollo_resource_monitor::View;
use apollo_shared::model::ids::{HostId, HostKey, JobKey};
use apollo_shared::model::time::{Micros, Moment};
use apollo_shared::stored::record::{Command, HostProfile, HostRecord, JobRecord, Submit, Verdict};
use apollo_shared::stored::spec::Submission;
use apollo_shared::tuning::Tuning;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::peer::message::{Body, ToHost};
use fastrand::Rng;

use crate::reports;

pub const BATCH: u32 = 100;
const NOW: Moment = Moment(1_000_000);

fn job() -> Result<(JobRecord, Submission)> {
    let text = format!(
        "axes.i.range = '1-{BATCH}'\nstep.work = {{ each = ['i'], run = ['work', '{{i}}'], cpus = 4, estimate = '10s' }}"
    );
    let spec = compile(&text, Path::new("/"), Origin::Flags)?.plan.spec().clone();
    let submission = Submission { spec, blobs: Vec::new(), history: Vec::new() };
    let submit = Submit {
        key: JobKey(1),
        submission: submission.clone(),
        tasks: BATCH,
        manager: HostId(1),
        initial_watermark: BATCH,
        at: NOW,
        ..Submit::default()
    };
    let verdict = state::apply(&mut MemoryRecords::new(), Command::Submit(Box::new(submit)), &mut Vec::new())?;
    let Verdict::Job(record) = verdict else { bail!("the ledger refused the job") };
    Ok((record, submission))
}

pub struct Cluster {
    view: View,
    hosts: u32,
    /// How many of the hosts have room.
    roomy: u32,
    sequence: u64,
    rng: Rng,
}

impl Cluster {
    pub fn new(hosts: u32, roomy: u32) -> Self {
        let view = View::new(Tuning { block: hosts, ..Tuning::default() });
        let mut cluster = Self { view, hosts, roomy, sequence: 0, rng: Rng::with_seed(1) };
        let address = ([127, 0, 0, 1], 0).into();
        for id in (1..=hosts).map(HostId) {
            let profile = HostProfile::plain(HostKey(id.0.into()), format!("h{id}"), address, reports::CAPACITY);
            cluster.view.on_host(NOW, HostRecord::unconfirmed(id, reports::BOOT, profile));
            cluster.report(id);
        }
        cluster.view.refresh();
        cluster
    }

    fn report(&mut self, host: HostId) {
        self.sequence += 1;
        let running = if host.0.is_multiple_of(self.hosts / self.roomy) { self.rng.u32(4..8) } else { 8 };
        self.view.drop_bookings(host);
        let report = Arc::new(reports::made_up(self.sequence, running, &mut self.rng));
        self.view.on_report(NOW, host, report, Micros::ZERO, u64::MAX);
    }

    /// The time from ready tasks to their dispatches, with taking in the reports that answered the batch before. It fails
    /// unless all are placed.
    pub fn place(&mut self, batches: u32) -> Result<Duration> {
        let (record, submission) = job()?;
        (0..batches).map(|_| self.place_one(record.clone(), submission.clone())).sum()
    }

    fn place_one(&mut self, record: JobRecord, submission: Submission) -> Result<Duration> {
        // The ledger has already let the job use every host.
        let assignment =
            Assignment { scope: Vec::from_iter(Some(1..self.hosts + 1)), ..Assignment::new(record, submission) };
        let (start, mut outbox) = (Instant::now(), Vec::new());
        self.view.refresh();
        let (view, rng) = (&mut self.view, &mut self.rng);
        let cx = &mut Context {
            now: NOW,
            skew: Default::default(),
            here: HostId(1),
            tuning: Tuning::default(),
            view,
            rng,
            outbox: &mut outbox,
        };
        Manager::new(cx, assignment, false).map_err(|_| anyhow!("the job was refused"))?.act(cx);
        let took = start.elapsed();
        outbox.retain(|(_, message)| matches!(message.body, Body::ToHost(ToHost::Dispatch(_))));
        ensure!(outbox.len() == BATCH as usize, "only {} tasks were placed", outbox.len());
        outbox.into_iter().for_each(|(host, _)| self.report(host));
        Ok(took)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_batch_is_placed_at_once_however_many_full_hosts_surround_the_room() {
        for (hosts, roomy) in [(200, 100), (3_000, 60), (3_000, 1_500)] {
            Cluster::new(hosts, roomy).place(3).unwrap();
        }
    }
}
