//! Answers requests, from a command or from another host.

use apollo_shared::model::files::Pin;
use apollo_shared::model::ids::{HostId, JobKey};
use apollo_shared::model::resources::Bytes;
use apollo_shared::stored::record::{Command, JobRecord, PoolId, Verdict};
use apollo_shared::transport::{Channel, FrameError};
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::overview::HostQuery;
use apollo_shared::wire::client::rpc::{
    Attach, Call, Download, ExplainTask, GetForecasts, GetJob, GetTimetable, Identity, Refusal, Request, Response,
    Supply, TryOutline,
};
use apollo_shared::wire::client::streams::StdinWrite;

use super::submit::{admit, submit};
use super::{agents, checkup, overview};
use crate::daemon::Host;
use crate::daemon::files::{directory, resume};
use crate::daemon::forecasts::ask_leader;
use crate::daemon::logs::{copies, reading};
use crate::net::stream::relay;
use crate::node::Node;
use crate::store::blobs::Hold;
use crate::store::blocking;

/// Files that have come over one stream, for a job that the ledger may not know yet.
#[derive(Default)]
struct Uploads {
    hold: Option<Hold>,
    /// No job will use the files if the stream ends now.
    are_unclaimed: bool,
}

impl Uploads {
    fn hold(&mut self, host: &Host, job: JobKey, are_unclaimed: bool) {
        if self.hold.as_ref().is_none_or(|hold| hold.job() != job) {
            self.hold = Some(host.store.hold(job));
        }
        self.are_unclaimed = are_unclaimed;
    }
}

pub(crate) async fn serve(host: &Host, mut channel: Channel) {
    let mut uploads = Uploads::default();
    loop {
        let response = match channel.next_request().await {
            Ok(Request::Attach { manager, job, line, reply }) => {
                agents::attach(host, channel, Attach { manager, job, line }, reply).await;
                break;
            }
            Ok(request) => answer(host, request, &mut channel, &mut uploads).await,
            Err(FrameError::Closed | FrameError::Silent | FrameError::Io(_)) => break,
            Err(error) => {
                tracing::warn!(%error, "refused a request");
                let _ = channel.respond(&Err(error.into())).await;
                break;
            }
        };
        // After an upload that failed, what follows on the stream is the rest of that file.
        if channel.respond(&response).await.is_err() || (response.is_err() && uploads.are_unclaimed) {
            break;
        }
    }
    if let Some(hold) = uploads.hold {
        tokio::task::spawn_blocking(move || hold.release(uploads.are_unclaimed));
    }
}

async fn answer(host: &Host, request: Request, channel: &mut Channel, uploads: &mut Uploads) -> Response {
    let here = host.identity.host.id;
    match request {
        Request::Ledger(request) => channel.working(host.ledger.forward(request)).await?,
        Request::Gateway(request) => channel.working(host.ledger.pass_to_leader(request)).await?,
        Request::Stage { packed, reply } => reply.with(host.ledger.stage(packed).await?),
        Request::Leader(request) => channel.working(host.ledger.lead(request)).await?,
        Request::Follow { following, stream } => host.ledger.serve_feed(following, channel, stream).await,
        Request::Raft { message, reply, stream } => {
            reply.with(host.ledger.serve_raft(&message, channel, &reply, stream).await?)
        }
        Request::ProbeLedger { reply } => reply.with(host.ledger.probe()),
        Request::Backup { may_forward, stream } => host.ledger.serve_backup(may_forward, channel, stream).await,
        Request::Identify { reply } => reply.with(Identity { now: host.node.now().await?, ..host.identity.clone() }),
        Request::ListHosts { with_reports, reply } => {
            let all = HostQuery { is_brief: !with_reports, limit: usize::MAX, ..HostQuery::default() };
            reply.with(overview::hosts(host, all).await?.0)
        }
        Request::SearchHosts { query, reply } => reply.with(overview::hosts(host, query).await?),
        Request::GetOverview { span, reply } => reply.with(overview::overview(host, span).await?),
        Request::Stop { only_if_idle, reply } => {
            if only_if_idle && !host.node.ask(|node, _| node.is_idle()).await? {
                return Err(Refusal::Invalid("it is running jobs".into()));
            }
            host.stop.notify_one();
            reply.with(())
        }
        Request::Leave { reply } => {
            host.leave.notify_one();
            let mut handover = host.handover.subscribe();
            let outcome = async { handover.wait_for(Option::is_some).await.ok()?.clone() };
            reply.with(channel.working(outcome).await?.unwrap_or_default())
        }
        Request::GetSoleCopies { job, host: on, reply } => {
            reply.with(host.node.ask(move |node, now| node.reliance(now, job, on)).await?)
        }
        Request::OfferLogs { files, reply } => reply.with(channel.working(copies::on_offer(host, files)).await??),
        Request::KeepLogs { pieces, reply } => reply.with(channel.working(copies::on_pieces(host, pieces)).await??),
        Request::Upload { pin, kind, reply, stream } => {
            uploads.hold(host, pin.job, !pin.file.is_value());
            let received = host.transfers.receive(channel, stream, Bytes(u64::MAX)).await?;
            reply.with(channel.working(received.keep(move |store, incoming| store.commit(incoming, pin, kind))).await??)
        }
        Request::Attach { .. } => Err(Refusal::unexpected()),
        Request::AdoptFile { pin, digest, path, reply } => {
            let store = host.store.clone();
            reply.with(channel.working(blocking(move || store.adopt(path.as_ref(), pin, digest))).await??)
        }
        Request::LinkFile { digest, path, reply } => {
            let store = host.store.clone();
            reply.with(channel.working(blocking(move || store.link(digest, path.as_ref()))).await??)
        }
        Request::PinStored { job, files, reply } => {
            uploads.hold(host, job, true);
            let store = host.store.clone();
            let pins =
                Vec::from_iter(files.into_iter().map(|(file, digest)| (Pin { job, file, result: false }, digest)));
            reply.with(channel.working(blocking(move || Ok(store.share_all(&pins)))).await??)
        }
        Request::KeepInputs { job, keep, reply } => {
            uploads.hold(host, job, false);
            let kept = channel.working(host.transfers.clone().keep(&keep)).await?;
            reply.with(kept.map_err(|failure| Refusal::Failed(failure.reason))?)
        }
        Request::ListHostsFor { spec, reply } => reply.with(host.node.ask(move |node, _| node.hosts_for(&spec)).await?),
        Request::CheckDirectory { challenge, hosts, reply } => {
            reply.with(channel.working(directory::look(host, challenge, hosts)).await??)
        }
        Request::SurveyDirectory { survey, reply } => {
            reply.with(channel.working(directory::survey(host, survey)).await??)
        }
        Request::LookUp { lookups, reply } => reply.with(channel.working(resume::look_up(host, lookups)).await??),
        Request::Inspect { inspection, reply } => {
            reply.with(channel.working(resume::inspect(host, inspection)).await??)
        }
        Request::WriteStdin { write, reply } if write.host == here => {
            reply.with(channel.working(host.processes.feed(write)).await?)
        }
        Request::Admit { spec, reply } => reply.with(channel.working(admit(host, spec)).await??),
        Request::SubmitJob { key, spec, blobs, after, reply } => {
            // If the ledger does not answer, it may have the job all the same.
            uploads.hold(host, key, false);
            let submitted = channel.working(submit(host, key, spec, blobs, after)).await?;
            uploads.are_unclaimed = matches!(submitted, Err(Refusal::Invalid(_)));
            reply.with(job_of(submitted?)?)
        }
        Request::ApplyJob { key, spec, blobs, holders, reply } => {
            reply.with(job_of(channel.working(super::submit::apply(host, key, spec, blobs, holders)).await??)?)
        }
        Request::BuildSoftware { host: asked, recipe, text, pin, reply } if asked == here => {
            pin.into_iter().for_each(|pin| uploads.hold(host, pin.job, false));
            reply.with(channel.working(super::software::build(host, recipe, text.into_vec(), pin)).await?)
        }
        Request::SetEnvironment { job, variables, reply } if host.identity.private => {
            host.processes.environments.set(job, variables);
            reply.with(())
        }
        Request::SetEnvironment { .. } => Err(Refusal::Invalid("only a private daemon takes an environment".into())),
        Request::CancelJob { job, reply } => {
            let cancel = Command::Cancel { job, at: host.node.now().await? };
            reply.with(job_of(channel.working(host.ledger.propose(cancel)).await??)?)
        }
        Request::RetryJob { job, reply } => {
            let epoch = channel.working(host.ledger.call(GetJob { job })).await??.epoch;
            let manager = host.node.ask(|node, now| node.pick_manager(now)).await?;
            reply.with(job_of(channel.working(host.ledger.propose(Command::Retry { job, epoch, manager })).await??)?)
        }
        Request::ExplainTask { manager, job, task, reply } => reply.with(match manager == here {
            true => host.node.ask(move |node, now| node.explain(now, job, task)).await?,
            false => channel.working(ask_manager(host, manager, ExplainTask { manager, job, task })).await??,
        }),
        Request::NudgeAttempt { host: asked, attempt, nudge, reply } if asked == here => {
            let runs = host.node.ask(move |node, now| node.running(now).iter().any(|it| it.attempt == attempt)).await?;
            host.processes.nudge(attempt, nudge).await;
            reply.with(runs)
        }
        Request::ListRunning { hosts, reply } => reply.with(channel.working(super::running::on(host, hosts)).await??),
        Request::GetOutlines { host: asked, reply } if asked == here => {
            reply.with(host.node.ask(Node::outlines).await?)
        }
        Request::GetForecasts { jobs, is_optional, is_forwarded, reply } => {
            let forwarded =
                (!is_forwarded).then(|| GetForecasts { jobs: jobs.clone(), is_optional, is_forwarded: true });
            reply.with(channel.working(ask_leader(host, forwarded, host.forecasting.of(&jobs, is_optional))).await?)
        }
        Request::GetTimetable { job, is_forwarded, reply } => {
            let forwarded = (!is_forwarded).then_some(GetTimetable { job, is_forwarded: true });
            reply.with(channel.working(ask_leader(host, forwarded, host.forecasting.timetable(job))).await?)
        }
        Request::TryOutline { outline, after, is_forwarded, reply } => {
            let forwarded = (!is_forwarded).then(|| TryOutline {
                outline: outline.clone(),
                after: after.clone(),
                is_forwarded: true,
            });
            reply
                .with(channel.working(ask_leader(host, forwarded, host.forecasting.try_outline(outline, after))).await?)
        }
        Request::HasBlobs { holder, digests, reply } if holder == here => {
            reply.with(digests.into_iter().map(|digest| host.store.lists(digest)).collect())
        }
        Request::GetCheckup { host: asked, dial, reply } if asked == here => {
            reply.with(channel.working(checkup::of(host, dial)).await??)
        }
        Request::GetPoolStatus { pool, reply } if pool.owner == here => {
            reply.with(host.pools.statuses.lock().get(&pool).cloned())
        }
        // The other host gets this very request, so its response is passed back unread.
        Request::HasBlobs { holder: other, .. }
        | Request::GetPoolStatus { pool: PoolId { owner: other, .. }, .. }
        | Request::GetCheckup { host: other, .. }
        | Request::GetOutlines { host: other, .. }
        | Request::BuildSoftware { host: other, .. }
        | Request::NudgeAttempt { host: other, .. }
        | Request::WriteStdin { write: StdinWrite { host: other, .. }, .. } => {
            channel.working(async { host.peers.channel(other).await?.exchange(&request).await? }).await?
        }
        Request::Download { blob, holder, stream } if holder == here => {
            host.transfers.serve(blob, channel, stream).await
        }
        Request::Download { blob, holder, stream } => {
            if host.node.ask(move |node, _| node.view().is_out_of_reach(holder)).await? {
                return Err(Refusal::Unreachable(format!("host `{}` is down", host.peers.name(holder))));
            }
            relay(host.peers.channel(holder), Download { blob, holder }, channel, stream).await
        }
        Request::Supply { blob, to, source, reply, stream } => {
            host.transfers.supply(Supply { blob, to, source }, channel, reply, stream).await
        }
        Request::Piece { digest, to, index, stream } => {
            host.transfers.send_piece(digest, to, index, channel, stream).await
        }
        Request::Gather { digests, reply } => reply.with(channel.working(host.transfers.serve_small(digests)).await??),
        Request::ReadLog { log, stream } => reading::send(host, log, channel, stream).await,
        Request::ReadLogCopy { log, stream } => reading::send_copy(host, log, channel, stream).await,
        Request::GetBacklog { reply } => reply.with(host.node.ask(Node::backlog).await?),
    }
}

/// Forwards a question to a job's manager on another host. If that host does not answer, the reply is the empty one.
async fn ask_manager<R: Call<Reply: Default>>(host: &Host, manager: HostId, request: R) -> Result<R::Reply, Refusal> {
    if !host.node.ask(move |node, now| node.view().may_answer(now, manager)).await? {
        return Ok(R::Reply::default());
    }
    match host.peers.call(manager, request).await {
        Err(Refusal::Unreachable(_)) => Ok(R::Reply::default()),
        answered => answered,
    }
}

fn job_of(verdict: Verdict) -> Result<JobRecord, Refusal> {
    if let Verdict::Job(record) = verdict { Ok(record) } else { Err(Refusal::unexpected()) }
}
