//! Answers requests, from a command or from another host.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::sync::Arc;

use apollo_job_manager::plan::Plan;
use apollo_shared::files::Blob;
use apollo_shared::ids::{JobId, JobKey};
use apollo_shared::record::{Command, Verdict};
use apollo_shared::resources::Bytes;
use apollo_shared::rpc::{HostStatus, LedgerRequest, LogRequest, Refusal, Reply, Request, Response};
use apollo_shared::spec::{JobSpec, Submission};
use apollo_shared::transport::{Channel, FrameError};
use apollo_shared::view::ClusterView;

use super::Host;
use super::ledger::Ledger;
use super::transfer::{blocking, relay, send_rest};
use crate::files::store::Store;
use crate::reaper::log_path;

pub(super) async fn serve(host: &Host, mut channel: Channel) {
    // Files that were uploaded for a job that has not been submitted.
    let mut unclaimed = None;
    loop {
        let response = match channel.receive().await {
            Ok(request) => answer(host, request, &mut channel, &mut unclaimed).await,
            Err(FrameError::Closed | FrameError::Io(_)) => break,
            Err(error) => {
                tracing::warn!(%error, "refused a request");
                let _ = channel.send(&Response::Err(error.into())).await;
                break;
            }
        };
        // After an upload that failed, what follows on the stream is the rest of that file.
        if channel.send(&response).await.is_err() || (response.is_err() && unclaimed.is_some()) {
            break;
        }
    }
    if let Some(key) = unclaimed {
        let store = host.store.clone();
        tokio::task::spawn_blocking(move || store.close(key, true));
    }
}

async fn answer(host: &Host, request: Request, channel: &mut Channel, unclaimed: &mut Option<JobKey>) -> Response {
    match request {
        Request::Ledger(request) => host.ledger.call(request).await,
        Request::Follow(follower) => match &host.ledger {
            Ledger::Here(voter) => voter.feed(follower, channel).await,
            Ledger::At(..) => Err(Refusal::Invalid("this host does not keep the ledger".into())),
        },
        Request::Identify => Ok(Reply::Identity(host.identity.clone())),
        Request::Hosts => hosts(host).await,
        Request::Stop { only_if_idle } => {
            if only_if_idle && !host.node.ask(|node, _| node.is_idle()).await? {
                return Err(Refusal::Invalid("it is running jobs".into()));
            }
            host.stop.notify_one();
            Ok(Reply::End)
        }
        Request::Upload { pin, kind } => {
            *unclaimed = Some(pin.job);
            let keep = move |store: &Store, incoming| store.commit(incoming, pin, kind);
            host.transfers.receive(channel, Bytes(u64::MAX), keep).await.map(Reply::Stored)
        }
        Request::Admit(spec) => {
            host.node.ask(move |node, _| node.admit(&spec)).await?.map(|()| Reply::End).map_err(Refusal::Invalid)
        }
        Request::Submit { key, spec, blobs, after } => {
            let submitted = submit(host, key, spec, blobs, after).await;
            // If the ledger did not answer, it may have the job all the same.
            unclaimed.take_if(|_| !matches!(submitted, Err(Refusal::Invalid(_) | Refusal::Failed(_))));
            submitted
        }
        Request::Environment(job, variables) if host.identity.private => {
            host.executor.set_environment(job, variables);
            Ok(Reply::End)
        }
        Request::Environment(..) => Err(Refusal::Invalid("only a private daemon takes an environment".into())),
        Request::Cancel(job) => job_of(host.ledger.propose(Command::Cancel { job, at: host.clock.now() }).await?),
        Request::Retry(job) => {
            let Reply::Job(record) = host.ledger.call(LedgerRequest::Job(job)).await? else {
                return Err(Refusal::unexpected());
            };
            let manager = host.node.ask(|node, now| node.pick_manager(now)).await?;
            job_of(host.ledger.propose(Command::Retry { job, epoch: record.epoch, manager }).await?)
        }
        Request::Download { blob, holders } => host.transfers.serve(blob, &holders, channel).await,
        Request::Gather(digests) => host.transfers.serve_small(digests).await,
        Request::Log(log) if log.host == host.identity.host.id => send_log(host, log, channel).await,
        Request::Log(log) => relay(host.peers.channel(log.host).await?, &request, channel).await,
    }
}

fn job_of(verdict: Verdict) -> Response {
    if let Verdict::Job(record) = verdict { Ok(Reply::Job(record)) } else { Err(Refusal::unexpected()) }
}

async fn hosts(host: &Host) -> Response {
    let voter = host.ledger.voter();
    let listed = host.node.ask(move |node, now| {
        let view = node.view();
        let status = view.records().map(|record| HostStatus {
            host: record.clone(),
            up: view.is_up(record.id),
            voter: record.id == voter,
            report: view.report(record.id).map(|(report, at)| (report.clone(), now - at)),
        });
        status.collect()
    });
    listed.await.map(Reply::Hosts)
}

async fn submit(host: &Host, key: JobKey, spec: Arc<JobSpec>, blobs: Vec<Blob>, after: Vec<JobId>) -> Response {
    let (store, checked, inputs) = (host.store.clone(), spec.clone(), blobs.len());
    let tasks = blocking(move || {
        store.sync(key, true)?;
        Ok(Plan::new(checked).ok().filter(|plan| plan.spec().files.len() == inputs).map(|plan| plan.task_count()))
    });
    let tasks = tasks.await?.ok_or_else(|| Refusal::Invalid("the job is malformed".into()))?;
    let manager = host.node.ask(|node, now| node.pick_manager(now)).await?;
    let submission = Submission { spec, blobs, origin: host.identity.host.id, history: Vec::new() };
    job_of(host.ledger.propose(Command::Submit { key, submission, tasks, after, manager, at: host.clock.now() }).await?)
}

async fn send_log(host: &Host, log: LogRequest, channel: &mut Channel) -> Response {
    let path = log_path(&host.home.logs(), log.attempt, log.stream);
    let mut file = None;
    loop {
        // Asked for before reading, so that no write falls between the two.
        let wrote = if log.follow { host.executor.watch(log.attempt).await } else { None };
        if file.is_none() {
            let path = path.clone();
            file = blocking(move || match File::open(path) {
                Ok(mut file) => {
                    let length = file.metadata()?.len();
                    file.seek(SeekFrom::Start(log.tail.map_or(0, |tail| length.saturating_sub(tail))))
                        .map(|_| Some(file))
                }
                // An attempt that has written nothing has no file.
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(error) => Err(error),
            })
            .await?;
        }
        if let Some(open) = file.take() {
            file = Some(send_rest(open, channel).await?);
        }
        let Some(mut wrote) = wrote else { return Ok(Reply::End) };
        tokio::select! {
            _ = wrote.changed() => {}
            () = channel.abandoned() => return Ok(Reply::End),
        }
    }
}
