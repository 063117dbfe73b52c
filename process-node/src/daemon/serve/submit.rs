//! Takes a job from a command. Its inputs are synced on two hosts before the ledger hears of it.

use std::sync::Arc;

use apollo_job_manager::plan::Plan;
use apollo_shared::model::files::{Blob, Pin};
use apollo_shared::model::ids::{FileId, HostId, JobId, JobKey};
use apollo_shared::stored::record::{Command, Submit, Verdict};
use apollo_shared::stored::spec::{JobSpec, Submission};
use apollo_shared::transport::Channel;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::rpc::{Following, GetFeedStart, KeepInputs, Refusal, Way, check_awaited};
use apollo_shared::wire::peer::message::{InputFile, Keep};

use crate::daemon::Host;
use crate::store::blocking;

const MOST_PARTNERS: usize = 3;
const FILES_IN_A_REQUEST: usize = 8_192;

/// Refuses a job that no host could run. This host may be behind the ledger, as after a pause, so it refuses only once
/// it has asked what it has missed.
pub(crate) async fn admit(host: &Host, spec: Arc<JobSpec>) -> Result<(), Refusal> {
    let (checked, since) = (spec.clone(), host.roster_version.borrow().unwrap_or(0));
    if host.node.ask(move |node, _| node.admit(&checked, &[])).await?.is_ok() {
        return Ok(());
    }
    let following = Following { host: host.identity.host.id, since, way: Way::Leader, block: None };
    let (roster, _) = host.ledger.call(GetFeedStart { following }).await?;
    host.node.ask(move |node, _| node.admit(&spec, &roster.hosts)).await?.map_err(Refusal::Invalid)
}

pub(crate) async fn submit(
    host: &Host,
    key: JobKey,
    spec: Arc<JobSpec>,
    blobs: Vec<Blob>,
    mut after: Vec<JobId>,
) -> Result<Verdict, Refusal> {
    after.sort_unstable();
    after.dedup();
    check_awaited(&after)?;
    let (tasks, input_holders, _partner) = secure(host, key, &spec, &blobs, Vec::new()).await?;
    let submission = Submission { spec, blobs, history: Vec::new() };
    let command =
        host.node.ask(move |node, now| node.submit(now, key, submission, tasks, after, input_holders)).await?;
    host.ledger.propose(command).await
}

/// `holders` have those files of the job's earlier revisions that this host lacks.
pub(crate) async fn apply(
    host: &Host,
    key: JobKey,
    spec: Arc<JobSpec>,
    blobs: Vec<Blob>,
    holders: Vec<HostId>,
) -> Result<Verdict, Refusal> {
    let (tasks, input_holders, _partner) = secure(host, key, &spec, &blobs, holders).await?;
    let submission = Submission { spec, blobs, history: Vec::new() };
    let submit = Submit { key, submission, tasks, input_holders, ..Submit::default() };
    match host.ledger.propose(Command::Apply(Box::new(submit))).await? {
        Verdict::Refused(reason) => Err(Refusal::Invalid(reason)),
        verdict => Ok(verdict),
    }
}

/// Checks a job, and syncs its files. Gives its number of tasks, the hosts that have the files, and the stream that
/// keeps them on the second.
async fn secure(
    host: &Host,
    key: JobKey,
    spec: &Arc<JobSpec>,
    blobs: &[Blob],
    holders: Vec<HostId>,
) -> Result<(u32, Vec<HostId>, Option<Channel>), Refusal> {
    let (here, checked, inputs) = (host.identity.host.id, spec.clone(), blobs.len());
    let tasks = blocking(move || {
        Ok(Plan::new(checked).ok().filter(|plan| plan.spec().files.len() == inputs).map(|plan| plan.own_task_count()))
    });
    let tasks = tasks.await?.ok_or_else(|| Refusal::Invalid("the job is malformed".into()))?;
    let file = |((position, path), &blob): ((u32, &String), &Blob)| InputFile {
        path: path.clone(),
        pin: Pin { job: key, file: FileId::submitted(position), result: false },
        blob,
        holders: [&[here], &holders[..]].concat(),
    };
    let own = Keep {
        serial: 0,
        files: (0..).zip(&spec.files).zip(blobs).map(file).filter(|it| !it.blob.is_nothing()).collect(),
        sync: true,
    };
    let (kept, partner) = tokio::join!(host.transfers.clone().keep(&own), find_partner(host, key, &own.files));
    kept.map_err(|failure| Refusal::Failed(format!("host `{}` {}", host.identity.host.profile.name, failure.reason)))?;
    let input_holders = [here].into_iter().chain(partner.as_ref().map(|&(partner, _)| partner)).collect();
    Ok((tasks, input_holders, partner.map(|(_, channel)| channel)))
}

/// Copies a job's inputs to a second host. Gives that host, and the stream that keeps the files there until the job
/// exists. If no host takes them, the job's manager tries again.
async fn find_partner(host: &Host, key: JobKey, files: &[InputFile]) -> Option<(HostId, Channel)> {
    let (here, mut tried) = (host.identity.host.id, Vec::new());
    while !files.is_empty() && tried.len() < MOST_PARTNERS {
        let shunned = tried.clone();
        let partner =
            host.node.ask(move |node, now| node.view().partner(now, &[here], &shunned, key.0)).await.ok()??;
        let copy = async {
            let mut channel = host.peers.channel(partner).await?;
            for files in files.chunks(FILES_IN_A_REQUEST) {
                let keep = Arc::new(Keep { serial: 0, files: files.to_vec(), sync: true });
                channel.call(KeepInputs { job: key, keep }).await?;
            }
            Ok::<_, Refusal>(channel)
        };
        match copy.await {
            Ok(channel) => return Some((partner, channel)),
            Err(error) => tracing::warn!(host = host.peers.name(partner), %error, "cannot copy a job's inputs"),
        }
        tried.push(partner);
    }
    None
}
