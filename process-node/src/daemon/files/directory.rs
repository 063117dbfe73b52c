//! Asks hosts whether they see a submit directory. See [`crate::store::directory`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use apollo_shared::model::ids::HostId;
use apollo_shared::view::ClusterView;
use apollo_shared::wire::client::directory::{Challenge, DirectoryMatch, VisibilityQuery};
use apollo_shared::wire::client::rpc::{CheckDirectory, Refusal, SurveyDirectory};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::daemon::Host;
use crate::net::peers::Peers;
use crate::store::{directory, foreign};

const PATIENCE: Duration = Duration::from_secs(5);
/// How long to wait for the other hosts once one is known to see the directory. The job can then start, and its manager
/// asks the slow ones again.
const PATIENCE_AFTER_THE_FIRST: Duration = Duration::from_secs(1);
const MOST_ASKED: usize = 1_024;

async fn look_here(challenge: Challenge) -> Option<DirectoryMatch> {
    foreign::look_at(&challenge.dir.clone(), move || directory::look(&challenge)).await
}

async fn look_at(peers: Arc<Peers>, host: HostId, challenge: Challenge) -> Option<DirectoryMatch> {
    peers.call(host, CheckDirectory { challenge, hosts: vec![host] }).await.ok()?.first().copied()
}

pub(crate) async fn look(
    host: &Host,
    challenge: Challenge,
    hosts: Vec<HostId>,
) -> Result<Vec<DirectoryMatch>, Refusal> {
    let (here, mut sights, mut asking) =
        (host.identity.host.id, vec![DirectoryMatch::Unknown; hosts.len()], JoinSet::new());
    let mut asked = Vec::from_iter(hosts.into_iter().enumerate().take(MOST_ASKED));
    if asked.iter().any(|&(_, other)| other != here) {
        let heard = host.node.ask(move |node, now| {
            asked.retain(|&(_, other)| other == here || node.view().may_answer(now, other));
            asked
        });
        asked = heard.await?;
    }
    for (position, other) in asked {
        let (peers, challenge) = (host.peers.clone(), challenge.clone());
        asking.spawn(async move {
            (position, if other == here { look_here(challenge).await } else { look_at(peers, other, challenge).await })
        });
    }
    let mut deadline = Instant::now() + PATIENCE;
    while let Ok(Some(answer)) = timeout_at(deadline, asking.join_next()).await {
        if let Ok((position, Some(sight))) = answer {
            sights[position] = sight;
            if sight == DirectoryMatch::Same {
                deadline = deadline.min(Instant::now() + PATIENCE_AFTER_THE_FIRST);
            }
        }
    }
    Ok(sights)
}

/// Gives an answer for each of the survey's hosts.
pub(crate) async fn survey(host: &Host, survey: VisibilityQuery) -> Result<Vec<DirectoryMatch>, Refusal> {
    if survey.witness != host.identity.host.id {
        return host.peers.call(survey.witness, SurveyDirectory { survey }).await;
    }
    let surveying = async {
        let path = survey.dir.clone();
        let proof = foreign::look_at(&survey.dir, move || directory::inode(Path::new(&*path))).await.flatten();
        directory::survey((survey.dir, proof), survey.hosts, |challenge, hosts| look(host, challenge, hosts)).await
    };
    let sights = tokio::time::timeout(3 * PATIENCE, surveying).await;
    let sights = sights.map_err(|_| Refusal::Failed("the directory does not answer".into()))??;
    Ok(sights.into_iter().map(|(_, sight)| sight).collect())
}
