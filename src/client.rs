//! A command's connection to the daemon of its home.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use apollo_process_node::daemon::{AlreadyRunning, Home};
use apollo_shared::ids::{HostId, JobId};
use apollo_shared::record::JobRecord;
use apollo_shared::rpc::{Changes, HostStatus, Identity, LedgerRequest, Refusal, Reply, Request, Response};
use apollo_shared::transport::Channel;

use crate::args::JobRef;
use crate::{background, usage};

const PRIVATE_IDLE: &str = "1m";
/// For a daemon that another command is starting, or one that is just leaving.
const START_PATIENCE: Duration = Duration::from_secs(20);
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);

/// Takes the one kind of reply that a request has.
macro_rules! take_reply {
    ($reply:expr, $kind:ident) => {
        match $reply {
            apollo_shared::rpc::Reply::$kind(value) => value,
            _ => anyhow::bail!(apollo_shared::rpc::Refusal::unexpected()),
        }
    };
}
pub(crate) use take_reply;

pub struct Client {
    pub channel: Channel,
    pub identity: Identity,
    pub home: Home,
    names: BTreeMap<HostId, String>,
}

impl Client {
    /// Where no `apollo up` has used the home, starts a private daemon if need be.
    pub async fn connect(home: &Home) -> Result<Self> {
        let start = Instant::now();
        while start.elapsed() < START_PATIENCE {
            if let Some(client) = Self::to_running_daemon(home).await? {
                return Ok(client);
            }
            if home.membership()?.is_some_and(|membership| membership.is_in_cluster()) {
                let home = home.path().display();
                bail!(Refusal::Unreachable(format!(
                    "the daemon of {home} is not running; start it with `apollo up --detach`, and any --local, --cpus, --mem or --label that it had"
                )));
            }
            let command = background::command(home, ["up", "--http=off", "--private-for", PRIVATE_IDLE])?;
            match background::start(home, command).await {
                Ok(_) => {}
                Err(error) if error.is::<AlreadyRunning>() => tokio::time::sleep(Duration::from_millis(20)).await,
                Err(error) => bail!(Refusal::Unreachable(format!("cannot start a private daemon: {error:#}"))),
            }
        }
        bail!(Refusal::Unreachable(format!("the daemon is not taking commands; see {}", home.daemon_log().display())))
    }

    pub async fn to_running_daemon(home: &Home) -> Result<Option<Self>> {
        let (reader, writer) = match home.connect().await {
            Ok(stream) => stream.into_split(),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            Err(error) => {
                bail!(Refusal::Unreachable(format!("cannot reach the daemon of {}: {error}", home.path().display())))
            }
        };
        let mut channel = Channel::new(reader, writer);
        let identity = match tokio::time::timeout(ANSWER_PATIENCE, channel.call(&Request::Identify)).await {
            Ok(Err(Refusal::Unreachable(_))) => return Ok(None),
            Ok(reply) => take_reply!(
                reply.context("cannot talk to the daemon; restart it with this version of Apollo")?,
                Identity
            ),
            Err(_) => bail!(Refusal::Unreachable(format!("the daemon of {} does not answer", home.path().display()))),
        };
        let names = BTreeMap::from([(identity.host.id, identity.host.profile.name.clone())]);
        Ok(Some(Self { channel, identity, home: home.clone(), names }))
    }

    /// A second connection, for requests that run beside this one's.
    pub async fn another(home: &Home) -> Result<Self> {
        Self::to_running_daemon(home).await?.ok_or_else(|| Refusal::Unreachable("the daemon has stopped".into()).into())
    }

    pub async fn call(&mut self, request: &Request) -> Response {
        let answer = async {
            self.channel.send(request).await?;
            self.channel.receive::<Response>().await
        };
        answer.await.map_err(|error| match error.into() {
            Refusal::Unreachable(reason) => Refusal::Unreachable(format!("lost touch with the daemon: {reason}")),
            refusal => refusal,
        })?
    }

    pub async fn ledger(&mut self, request: LedgerRequest) -> Result<Reply> {
        Ok(self.call(&Request::Ledger(request)).await?)
    }

    pub async fn wait_for_exit(mut self, patience: Duration) -> Result<()> {
        let exited = tokio::time::timeout(patience, self.channel.abandoned()).await;
        exited.map_err(|_| anyhow!("the daemon (process {}) has not stopped yet", self.identity.pid))
    }

    pub fn resolve(&self, job: JobRef) -> Result<JobId> {
        match job {
            JobRef::Id(id) => Ok(id),
            JobRef::Last => {
                let last = std::fs::read_to_string(self.home.last_job()).ok().and_then(|text| text.trim().parse().ok());
                last.map(JobId).ok_or_else(|| usage("no job has been submitted from this home, so there is no `last`"))
            }
        }
    }

    pub async fn job(&mut self, job: JobRef) -> Result<JobRecord> {
        Ok(take_reply!(self.ledger(LedgerRequest::Job(self.resolve(job)?)).await?, Job))
    }

    /// Waits a few seconds at most for the job to differ from `seen`.
    pub async fn changes(&mut self, seen: &JobRecord, tasks_from: Option<u64>) -> Result<Changes> {
        let request = LedgerRequest::Changes { job: seen.id, seen: Some(Box::new(seen.clone())), tasks_from };
        Ok(take_reply!(self.ledger(request).await?, Changes))
    }

    pub async fn hosts(&mut self) -> Result<Vec<HostStatus>> {
        Ok(take_reply!(self.call(&Request::Hosts).await?, Hosts))
    }

    pub async fn host_name(&mut self, host: HostId) -> Result<String> {
        if !self.names.contains_key(&host) {
            let roster = take_reply!(self.ledger(LedgerRequest::Roster).await?, Roster);
            self.names.extend(roster.hosts.into_iter().map(|host| (host.id, host.profile.name)));
        }
        Ok(self.names.entry(host).or_insert_with(|| format!("#{host}")).clone())
    }
}
