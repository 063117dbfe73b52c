//! How fast a real ledger takes results. A stand-in host manages many jobs, and offers each job's next batch as soon as the
//! last is acknowledged, over a stream of its own as a daemon does.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use apollo_bench::fleet::{Fleet, wait_until};
use apollo_bench::stand_in::{StandIn, now};
use apollo_bench::usage::cpu_seconds;
use apollo_job_manager::compile::jobfile::{Origin, compile};
use apollo_shared::codec::encoded_size;
use apollo_shared::model::ids::{AttemptId, HostId, JobKey, TaskId};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::{Micros, Timing};
use apollo_shared::stored::record::{
    AttemptRecord, Batch, Candidate, Command, Ending, JobRecord, Submit, TaskRecord, TaskState, Verdict,
};
use apollo_shared::stored::spec::Submission;
use apollo_shared::transport::{Channel, Endpoint};
use apollo_shared::wire::client::rpc::{Call, GetJob, LedgerRequest, Propose, Request};
use quinn::Connection;
use tokio::task::JoinSet;

const JOBS: u64 = 750;
const TASKS: u32 = 1_000_000;
const LASTS: Duration = Duration::from_secs(30);
/// A task's end is recorded this many batches after its start.
const RUNS_FOR: u32 = 12;

async fn call<R: Call + Into<LedgerRequest>>(connection: &Connection, request: R) -> Result<R::Reply> {
    let (writer, reader) = connection.open_bi().await?;
    Ok(R::unwrap(Channel::new(reader, writer).exchange(&Request::Leader(request.into())).await??)?)
}

fn record(job: &JobRecord, task: u32, has_ended: bool) -> TaskRecord {
    let timing = Timing { wait: Micros(300), runtime: Micros::from_secs(12), ..Timing::default() };
    let (id, host) = (AttemptId { job: job.id, epoch: job.epoch, serial: task.into() }, HostId(10_000 + task % 10_000));
    let (info, actual, usage, placement) = Default::default();
    let mut attempt = AttemptRecord {
        id,
        host,
        started: now(),
        info,
        actual,
        ending: None,
        frozen_since: None,
        usage,
        placement,
        followers: Vec::new(),
    };
    attempt.info.predicted = timing;
    attempt.placement.runners_up = [Some(Candidate { host, timing, is_avoided: false }); 2];
    if has_ended {
        (attempt.actual, attempt.ending, attempt.usage.peak_mem) = (timing, Some(Ending::Exited(0)), Bytes::mib(500));
    }
    let state = if has_ended { TaskState::Succeeded } else { TaskState::Running };
    TaskRecord { task: TaskId(task), state, has_succeeded: has_ended, attempts: vec![attempt], ..TaskRecord::default() }
}

/// Gives how long each command took, and their bytes.
async fn write(connection: Connection, job: JobRecord, records: u32, until: Instant) -> Result<(Vec<Duration>, usize)> {
    let (mut times, mut bytes, half) = (Vec::new(), 0, records / 2);
    while Instant::now() < until {
        let (number, start) = (times.len() as u32, Instant::now());
        let (started, ended) = ((number + RUNS_FOR) * half.., number * half..);
        let pairs = started.zip(ended).take(half as usize);
        let tasks = pairs.flat_map(|(new, old)| [record(&job, new, false), record(&job, old, true)]).collect();
        let JobRecord { id, epoch, progress, .. } = job;
        let batch = Batch { job: id, epoch, number: number.into(), tasks, progress, ..Batch::default() };
        bytes += encoded_size(&batch);
        let reply = call(&connection, Propose { command: Command::Record(vec![batch]) }).await?;
        ensure!(matches!(&reply, Verdict::Recorded { deposed } if deposed.is_empty()), "refused: {reply:?}");
        times.push(start.elapsed());
    }
    let stored = call(&connection, GetJob { job: job.id }).await?;
    ensure!(stored.batches == times.len() as u64, "the ledger lacks a batch");
    Ok((times, bytes))
}

async fn measure(fleet: &Fleet, voters: usize, records: u32) -> Result<()> {
    let token =
        fleet.json(0, &["token"])?["token"].as_str().context("no token")?.parse().map_err(anyhow::Error::msg)?;
    let mut host =
        StandIn::join(&Endpoint::bind(([127, 0, 0, 1], 0).into(), &token)?, fleet.address(0, "address")?, 1).await?;
    let (manager, connection) = (host.id, host.connection.clone());
    let renewing = tokio::spawn(async move {
        // As a daemon does, it goes on after a renewal that has failed.
        loop {
            host.renew(None).await.unwrap_or_else(|error| eprintln!("  a renewal failed: {error}"));
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
    });
    let text = format!("axes.i.range = '1-{TASKS}'\nstep.work = {{ each = ['i'], run = 'true' }}");
    let (spec, mut jobs) = (compile(&text, Path::new("/"), Origin::Flags)?.plan.spec().clone(), Vec::new());
    for key in (1..=JOBS).map(JobKey) {
        let submission = Submission { spec: spec.clone(), ..Submission::default() };
        let submit = Submit { key, submission, tasks: TASKS, manager, at: now(), ..Submit::default() };
        match call(&connection, Propose { command: Command::Submit(Box::new(submit)) }).await? {
            Verdict::Job(job) => jobs.push(job),
            other => bail!("a job was refused: {other:?}"),
        }
    }
    let leader = fleet.pid(0).context("no leader")?;
    let (start, cpu, mut times, mut bytes) = (Instant::now(), cpu_seconds(leader), Vec::new(), 0);
    let writers: JoinSet<_> =
        jobs.into_iter().map(|job| write(connection.clone(), job, records, start + LASTS)).collect();
    for written in writers.join_all().await {
        let (own_times, own_bytes) = written?;
        times.extend(own_times);
        bytes += own_bytes;
    }
    renewing.abort();
    times.sort_unstable();
    let (took, cores) = (start.elapsed().as_secs_f64(), (cpu_seconds(leader) - cpu) / start.elapsed().as_secs_f64());
    let (rate, slow) = (times.len() as f64 / took, times[times.len() * 99 / 100]);
    println!(
        "  {voters} voters: {rate:.0} commands a second, with {:.0} task records and {:.1} MB; p99 {slow:.0?}; the leader takes {cores:.2} cores",
        rate * f64::from(records / 2 * 2),
        bytes as f64 / took / 1e6,
    );
    Ok(())
}

pub fn run(binary: &Path, voters: usize, records: u32) -> Result<()> {
    ensure!([1, 3, 5].contains(&voters), "a ledger has 1, 3 or 5 voters");
    let fleet = Fleet::start(binary, if voters == 5 { 7 } else { voters }, 1)?;
    wait_until("the voters are seated", || Ok(fleet.metrics(0, ["ledger_voters"])? == [voters as f64]))?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure(&fleet, voters, records))
}
