//! Getting an identity and an address: by founding a cluster, by joining one, or from the home. A host that has been in
//! a cluster needs nobody's answer for this, since it may be the one that the others are waiting for.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use apollo_shared::model::ids::{Boot, HostId};
use apollo_shared::stored::record::{Command, HostProfile, HostRecord, Isolation, Temporary, Verdict};
use apollo_shared::transport::{Channel, DialError, Endpoint, Token};
use apollo_shared::wire::client::rpc::{Identify, ListHosts, Propose, Refusal};
use quinn::Connection;

use super::equipment::Equipment;
use crate::daemon::Options;
use crate::ledger;
use crate::net::address::{self, DEFAULT_PORT};
use crate::runner::software;
use crate::store::home::{Home, Membership};
use apollo_shared::stored::spec::labels;

const JOIN_PATIENCE: Duration = Duration::from_secs(7);
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
/// How long a wiped host waits for its name, which is free once the ledger has given up the host's last daemon.
const NAME_PATIENCE: Duration = Duration::from_secs(30);
const NAME_AGAIN: Duration = Duration::from_millis(250);

pub(crate) struct Admitted {
    pub endpoint: Endpoint,
    pub membership: Membership,
    pub host: HostRecord,
    /// The host that `--join` named, and the connection to it.
    pub contact: Option<(HostRecord, Connection)>,
    pub is_new: bool,
}

pub(crate) async fn admit(home: &Home, options: &Options, equipment: &Equipment) -> Result<Admitted> {
    ledger::upgrade_home(home)?;
    let before = home.membership()?;
    let given = match &options.join {
        Some(text) => address::resolve(text, DEFAULT_PORT).map_err(invalid)?,
        None => Vec::new(),
    };
    let mut membership = choose_membership(home, before.clone(), !given.is_empty(), options).map_err(invalid)?;
    let (endpoint, profile) = bind(&mut membership, given.first().copied(), options, equipment)?;
    // The boot number follows the clock too, so that it still rises in a home that was restored from a copy.
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().try_into().unwrap_or(0);
    membership.boot = Boot(membership.boot.0.saturating_add(1).max(clock));
    let is_new = membership.host.is_none();
    let mut host = HostRecord::unconfirmed(membership.host.unwrap_or(HostId(1)), membership.boot, profile);
    let mut contact = None;
    if is_new && given.is_empty() {
        let has_ledger = home.ledger().exists();
        ensure!(
            !has_ledger || before.is_some(),
            "{} has a ledger but no `membership` file; put that back, or use another --home",
            home.path().display()
        );
        // The membership is saved first, so that a start which is cut short leaves no ledger without one.
        home.save(&membership)?;
        ledger::found(&home.ledger(), host.id)
            .with_context(|| format!("cannot make the ledger {}", home.ledger().display()))?;
        membership.voters = vec![host.id];
    } else if is_new {
        let (other, connection, mut channel) = reach(&endpoint, &given, JOIN_PATIENCE).await?;
        host = join_through(&mut channel, host, options.name.is_none()).await?;
        // The home changes only after the cluster has answered, so that a wrong token or address leaves it as it was.
        if before.is_some() {
            let aside = home.set_history_aside()?;
            tracing::info!("the private daemon's jobs are kept apart: `apollo --home {} jobs`", aside.display());
        }
        contact = Some((other, connection));
    } else if !given.is_empty() {
        let reached =
            reach(&endpoint, &given, Duration::from_secs(1)).await.inspect_err(|error| tracing::warn!("{error}"));
        contact = reached.ok().map(|(other, connection, _)| (other, connection));
    }
    if let Some((other, _)) = contact.as_ref().filter(|(other, _)| other.id != host.id) {
        membership.contacts.retain(|known| known.id != other.id);
        membership.contacts.insert(0, other.into());
    }
    membership.host = Some(host.id);
    home.save(&membership)?;
    ledger::retire_former_tokens(home, &mut membership)?;
    Ok(Admitted { endpoint, membership, host, contact, is_new })
}

fn bind(
    membership: &mut Membership,
    given: Option<SocketAddr>,
    options: &Options,
    equipment: &Equipment,
) -> Result<(Endpoint, HostProfile)> {
    let contact = given.or(membership.contacts.first().map(|contact| contact.address));
    let listen = match (&options.listen, membership.listen) {
        _ if membership.private => (Ipv4Addr::LOCALHOST, 0).into(),
        (Some(text), _) => address::resolve(text, DEFAULT_PORT).map_err(invalid)?[0],
        (None, remembered) => remembered.unwrap_or((address::any_like(contact), DEFAULT_PORT).into()),
    };
    let endpoint = Endpoint::bind(listen, &membership.token)
        .with_context(|| format!("cannot listen on UDP {listen}; choose another address or port with --listen"))?;
    let bound = endpoint.address()?;
    membership.listen = (!membership.private).then_some(bound);
    membership.advertise =
        options.advertise.clone().or(membership.advertise.take().filter(|_| options.listen.is_none()));
    let address = match &membership.advertise {
        Some(text) => address::resolve(text, bound.port()).map_err(invalid)?[0],
        None => address::advertised(bound, contact),
    };
    ensure!(
        !address.ip().is_unspecified() && address.port() != 0,
        "other hosts cannot reach {address}; give --advertise a real address"
    );
    let machine_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let profile = HostProfile {
        key: membership.key,
        name: options.name.clone().or(membership.name.clone()).unwrap_or_else(machine_name),
        address,
        capacity: equipment.capacity,
        stocks: equipment.stocks.clone(),
        isolation: if equipment.cgroup.is_ok() { Isolation::Cgroup } else { Isolation::Watch },
        labels: options.labels.clone(),
        abilities: software::abilities()
            .into_iter()
            .chain(equipment.no_images.is_none().then(|| labels::IMAGES.into()))
            .collect(),
        temporary: options.tenure.map(|tenure| {
            Box::new(Temporary { span: tenure.term().map(|term| term.span), allocation: options.allocation.clone() })
        }),
    };
    Ok((endpoint, profile))
}

async fn join_through(channel: &mut Channel, host: HostRecord, rename: bool) -> Result<HostRecord> {
    let (start, name) = (Instant::now(), host.profile.name.clone());
    let request = Propose { command: Command::Join { profile: host.profile, id: None, boot: host.boot, rename } };
    let mut has_told = false;
    loop {
        let holder = match channel.call(request.clone()).await? {
            Verdict::NameTaken(holder) => holder,
            verdict => return Ok(welcome(verdict, &name)?),
        };
        tokio::time::sleep(NAME_AGAIN).await;
        let hosts = channel.call(ListHosts { with_reports: true }).await?;
        let status = hosts.into_iter().find(|status| status.host.id == holder);
        let age = status.and_then(|status| status.heard).map(Duration::from);
        // The host that has the name is alive if it has spoken since this daemon started.
        if age.is_some_and(|age| age + NAME_AGAIN < start.elapsed()) || start.elapsed() > NAME_PATIENCE {
            return Ok(welcome(Verdict::NameTaken(holder), &name)?);
        }
        if start.elapsed() > 8 * NAME_AGAIN && !std::mem::replace(&mut has_told, true) {
            tracing::info!("the host named `{name}` is silent; this one takes its place once its lease is over");
        }
    }
}

/// Gives this host's record from the ledger's answer to a join, or says why it was refused.
pub(crate) fn welcome(verdict: Verdict, name: &str) -> Result<HostRecord, Refusal> {
    match verdict {
        Verdict::Joined(host) => Ok(host),
        Verdict::NameTaken(_) => {
            Err(Refusal::Invalid(format!("another host is named `{name}`; choose another with --name")))
        }
        Verdict::Refused(reason) => Err(Refusal::Invalid(reason)),
        _ => Err(Refusal::unexpected()),
    }
}

/// Marks an error as the user's to mend.
fn invalid(error: anyhow::Error) -> Refusal {
    Refusal::Invalid(format!("{error:#}"))
}

fn choose_membership(
    home: &Home,
    before: Option<Membership>,
    is_joining: bool,
    options: &Options,
) -> Result<Membership> {
    let private = options.private_for.is_some();
    match before {
        Some(member) if member.is_in_cluster() => {
            ensure!(!private, "this home belongs to a cluster; start its daemon with `apollo up`");
            ensure!(
                options.token.as_ref().is_none_or(|token| *token == member.token),
                "this home belongs to a cluster with another token; use another --home, or delete {} with all its jobs and results",
                home.path().display()
            );
            Ok(member)
        }
        _ if is_joining => {
            let missing = "joining needs the cluster's token: set APOLLO_TOKEN or pass --token-file; `apollo token` prints it on any of its hosts";
            Ok(Membership::new(options.token.clone().context(missing)?, private)?)
        }
        Some(own) => Ok(Membership { private, ..own.with_token(options.token.clone()) }),
        None => Ok(Membership::new(options.token.clone().map_or_else(Token::generate, Ok)?, private)?),
    }
}

/// The first of `addresses` that answers.
async fn reach(
    endpoint: &Endpoint,
    addresses: &[SocketAddr],
    patience: Duration,
) -> Result<(HostRecord, Connection, Channel)> {
    let (start, mut failure) = (Instant::now(), String::new());
    for &address in addresses.iter().cycle().take_while(|_| start.elapsed() < patience) {
        let connection = match endpoint.dial(address).await {
            Ok(connection) => connection,
            Err(error @ (DialError::WrongToken(_) | DialError::WrongVersion(_))) => {
                bail!(Refusal::Unreachable(format!("cannot join: {error}")))
            }
            Err(error) => {
                failure = error.to_string();
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        let (writer, reader) = connection.open_bi().await.map_err(|error| Refusal::Unreachable(error.to_string()))?;
        let mut channel = Channel::new(reader, writer).patient_for(ANSWER_PATIENCE);
        let identity = channel.call(Identify {}).await?;
        return Ok((identity.host, connection, channel));
    }
    Err(anyhow!(Refusal::Unreachable(format!("cannot join: {failure}"))))
}
