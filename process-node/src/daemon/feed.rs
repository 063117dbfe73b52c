//! A daemon's line to the ledger: it joins, passes the ledger's feed of host and job records on to the node, loads
//! jobs, and renews the lease.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use apollo_job_manager::manager::Assignment;
use apollo_shared::model::ids::{HostId, TaskId};
use apollo_shared::stored::record::{Command, HostRecord, JobRecord};
use apollo_shared::wire::client::rpc::{
    FeedEvent, Following, GetDispatchLimits, GetRecorded, GetSubmission, HostRecords, Refusal, Way,
};
use apollo_shared::wire::peer::lease::Renewal;
use tokio::sync::broadcast;
use tokio::time::sleep;

use super::Host;
use super::start::join;
use crate::ledger::Passing;
use crate::ledger::state::Change;
use crate::node::{FeedSources, Input};
use crate::store::blocking;
use crate::store::home::{Contact, Membership};

const AGAIN: Duration = Duration::from_millis(50);
const MOST_CONTACTS: usize = 64;
/// A host whose relay has failed tries that relay again after this long.
const DETOUR: Duration = Duration::from_secs(60);
/// A host that falls this many changes behind in the feed that this one relays starts again from the present.
const MOST_PASSED: usize = 1_024;

/// Runs for as long as the daemon does, and ends only if the ledger will not have this host.
pub(super) async fn follow(host: Arc<Host>, membership: Membership) -> Refusal {
    let mut follower = Follower { host: &host, membership, contacts: BTreeMap::new(), since: 0 };
    loop {
        let mut ledger_generation = host.peers.ledger_generation();
        match follower.join().await {
            Err(refusal @ Refusal::Invalid(_)) => return refusal,
            Err(error) => tracing::debug!(%error, "cannot join yet"),
            Ok(()) => tokio::select! {
                never = follower.follow() => match never {},
                // A recovered ledger may not know of this start of the daemon.
                _ = ledger_generation.changed() => {}
            },
        }
        sleep(AGAIN).await;
    }
}

struct Follower<'a> {
    host: &'a Host,
    membership: Membership,
    contacts: BTreeMap<HostId, Contact>,
    /// The version of the roster that the node has.
    since: u64,
}

async fn feed_sources(host: &Host) -> FeedSources {
    host.node.ask(|node, _| node.feed_sources()).await.unwrap_or_default()
}

impl Follower<'_> {
    async fn join(&mut self) -> Result<(), Refusal> {
        let HostRecord { id, boot, profile, .. } = self.host.identity.host.clone();
        let name = profile.name.clone();
        let verdict = self.host.ledger.propose(Command::Join { profile, id: Some(id), boot, rename: false }).await?;
        join::welcome(verdict, &name).map(drop)
    }

    async fn follow(&mut self) -> Infallible {
        let (host, mut sources, mut failed) = (self.host, FeedSources::default(), 0);
        self.since = 0;
        loop {
            let found = feed_sources(host).await;
            if std::mem::replace(&mut sources, found) != sources {
                failed = 0;
                host.ledger.set_gateways(&sources.gateways);
            }
            let relay = sources.relays.get(failed).copied();
            let may_pass = sources.block.is_some() || self.since == 0;
            host.ledger.set_passing(if may_pass { Passing::Soon } else { Passing::Never });
            tokio::select! {
                ended = self.read_feed(&sources, relay) => match ended {
                    Ok(Ok(())) => continue,
                    Ok(Err(error)) => tracing::debug!(%error, "the ledger's feed has ended"),
                    Err(error) => {
                        tracing::debug!(%error, "lost the ledger's feed");
                        failed += usize::from(relay.is_some());
                    }
                },
                () = host.ledger.leader_changed(), if relay.is_none() => continue,
                () = sleep(DETOUR), if failed > 0 => failed = 0,
            }
            sleep(AGAIN).await;
        }
    }

    /// Reads the feed until it should come from elsewhere. The outer error is the source's fault, and the inner one the
    /// leader's.
    async fn read_feed(
        &mut self,
        sources: &FeedSources,
        relay: Option<(HostId, Way)>,
    ) -> Result<Result<(), Refusal>, Refusal> {
        let (host, here) = (self.host, self.host.identity.host.id);
        let (relay, way) = relay.map_or((None, Way::Leader), |(relay, way)| (Some(relay), way));
        let following = Following { host: here, since: self.since, way, block: sources.block.clone() };
        let ((mut feed, stream), mut is_first) = (host.ledger.feed(relay, following).await?, true);
        loop {
            match feed.event(stream).await? {
                Ok(FeedEvent::Opened { leader, managed }) => {
                    relay.into_iter().for_each(|_| host.ledger.on_leader(leader));
                    host.node.tell(Input::Managed(managed)).await;
                }
                Ok(FeedEvent::Hosts(mut roster)) => {
                    if let Some(all) = roster.all_ids.take() {
                        roster.hosts.extend(host.node.ask(move |node, _| node.dropped_hosts(&all)).await?);
                    }
                    roster.hosts.iter().for_each(|record| host.ledger.pass_on(|| Change::Host(record.clone())));
                    self.on_roster(roster).await;
                    if feed_sources(host).await != *sources {
                        return Ok(Ok(()));
                    }
                    if std::mem::take(&mut is_first) && sources.block.is_some() {
                        host.ledger.set_passing(Passing::Now(broadcast::Sender::new(MOST_PASSED)));
                    }
                }
                Ok(FeedEvent::Assignment(of, job)) if of != here => host.ledger.pass_on(|| Change::Duty(of, job)),
                Ok(FeedEvent::Assignment(_, job)) => host.node.tell(Input::Job(Box::new(job))).await,
                Err(refusal @ Refusal::Invalid(_)) => return Err(refusal),
                Err(refusal) => return Ok(Err(refusal)),
            }
        }
    }

    async fn on_roster(&mut self, roster: HostRecords) {
        let (host, newest) = (self.host, roster.hosts.iter().map(|record| record.version).max());
        for record in roster.hosts {
            if record.is_forgotten {
                self.contacts.remove(&record.id);
            } else if record.id != host.identity.host.id {
                self.contacts.insert(record.id, (&record).into());
            }
            host.peers.on_host(&record);
            host.node.tell(Input::Host(Box::new(record))).await;
        }
        // The version moves only after all the records, since they are not in order and this future may be dropped half
        // way.
        self.since = self.since.max(newest.unwrap_or(0));
        host.node.tell(Input::Voters(roster.voters.clone())).await;
        host.ledger.on_voters(roster.voters);
        self.remember().await;
        host.roster_version.send_replace(Some(self.since));
    }

    /// Saves the voters and some contacts in the home, so that the next start finds the cluster.
    async fn remember(&mut self) {
        let voters = self.host.ledger.voters().borrow().clone();
        let mut contacts = Vec::from_iter(self.contacts.values());
        contacts.sort_by_key(|contact| !voters.contains(&contact.id));
        let contacts: Vec<_> = contacts.into_iter().take(MOST_CONTACTS).cloned().collect();
        let name = (!self.membership.private).then(|| self.host.identity.host.profile.name.clone());
        if (&voters, &contacts, &name) != (&self.membership.voters, &self.membership.contacts, &self.membership.name) {
            let (home, changed) =
                (self.host.home.clone(), Membership { voters, contacts, name, ..self.membership.clone() });
            match blocking(move || home.save(&changed).map(|()| changed).map_err(std::io::Error::other)).await {
                Ok(saved) => self.membership = saved,
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}

/// Reads what a manager needs to take the job on.
pub(super) async fn load(host: &Host, record: JobRecord) -> Result<Assignment, Refusal> {
    tracing::debug!(job = %record.id, epoch = %record.epoch, "managing");
    let submission = host.ledger.call(GetSubmission { job: record.id }).await?;
    let mut assignment = Assignment::new(record, submission);
    let job = assignment.record.id;
    if assignment.record.batches > 0 {
        (assignment.watermarks, assignment.scope) = host.ledger.call(GetDispatchLimits { job }).await?;
        (assignment.segments, assignment.tasks.next) =
            (host.ledger.segments(&assignment.record).await?, Some(TaskId(0)));
    }
    while let Some(from) = assignment.tasks.next {
        assignment.tasks.append(host.ledger.call(GetRecorded { job, from }).await?);
    }
    Ok(assignment)
}

pub(super) async fn renew(host: Arc<Host>, renewals: Vec<Renewal>) {
    for grant in host.ledger.renew(renewals).await.unwrap_or_default() {
        host.node.tell(Input::Granted(grant)).await;
    }
}

/// Saves the voters at exit. They may have changed just now, and the next start has to know them.
pub(super) fn remember_voters(host: &Host) -> anyhow::Result<()> {
    let voters = host.ledger.voters().borrow().clone();
    let outdated = host.home.membership()?.filter(|membership| membership.voters != voters);
    outdated.map_or(Ok(()), |membership| host.home.save(&Membership { voters, ..membership }))
}
