//! Getting into a cluster: founding one, joining one, or coming back to the one that the home remembers.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use apollo_shared::ids::HostKey;
use apollo_shared::record::{Command, HostProfile, HostRecord, Verdict};
use apollo_shared::resources::Resources;
use apollo_shared::rpc::{LedgerRequest, Refusal, Reply, Request, Roster};
use apollo_shared::transport::{Channel, DialError, Endpoint, Token, random_u64};
use quinn::Connection;

use super::Options;
use super::address::{self, DEFAULT_PORT};
use super::home::{Home, Membership};
use super::ledger::Voter;

/// After a power cut, the host with the ledger may take this much longer to come back.
const REJOIN_PATIENCE: Duration = Duration::from_secs(30);
const JOIN_PATIENCE: Duration = Duration::from_secs(7);

pub(super) struct Joined {
    pub endpoint: Endpoint,
    pub membership: Membership,
    pub host: HostRecord,
    pub roster: Roster,
    pub seat: Seat,
}

pub(super) enum Seat {
    Voter(Arc<Voter>),
    /// The host that let us in, and the connection to it.
    Guest(HostRecord, Connection),
}

pub(super) async fn join(home: &Home, options: &Options) -> Result<Joined> {
    let before = home.membership()?.filter(|membership| membership.host.is_some() || membership.contacts.is_empty());
    let given = options
        .join
        .as_deref()
        .map(|text| address::resolve(text, DEFAULT_PORT))
        .transpose()
        .map_err(invalid)?
        .unwrap_or_default();
    let mut membership = choose_membership(home, before.clone(), &given, options).map_err(invalid)?;
    let contact = membership.contacts.first().copied();
    let listen = match (&options.listen, membership.listen) {
        _ if membership.private => (Ipv4Addr::LOCALHOST, 0).into(),
        (Some(text), _) => address::resolve(text, DEFAULT_PORT).map_err(invalid)?[0],
        (None, remembered) => remembered.unwrap_or((address::any_like(contact), DEFAULT_PORT).into()),
    };
    let endpoint = Endpoint::bind(listen, &membership.token)
        .with_context(|| format!("cannot listen on UDP {listen}; choose another address or port with --listen"))?;
    let bound = endpoint.address()?;
    membership.advertise = options.advertise.clone().or(membership.advertise.filter(|_| options.listen.is_none()));
    let address = match &membership.advertise {
        Some(text) => address::resolve(text, bound.port()).map_err(invalid)?[0],
        None => address::advertised(bound, contact),
    };
    ensure!(
        !address.ip().is_unspecified() && address.port() != 0,
        "other hosts cannot reach {address}; give --advertise a real address"
    );

    let detected = apollo_resource_monitor::detect_capacity().context("cannot tell this host's CPUs and memory")?;
    let machine_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let profile = HostProfile {
        key: membership.key,
        name: options.name.clone().or(membership.name.clone()).unwrap_or_else(machine_name),
        address,
        capacity: Resources { cpus: options.cpus.unwrap_or(detected.cpus), mem: options.mem.unwrap_or(detected.mem) },
        labels: options.labels.clone(),
    };
    let request =
        LedgerRequest::Propose(Command::Join { profile, start: random_u64()?, rename: options.name.is_none() });
    let (seat, joined, roster) = if membership.contacts.is_empty() {
        let voter = open_ledger(home, &membership).await?;
        (Seat::Voter(voter.clone()), voter.call(request).await?, voter.call(LedgerRequest::Roster).await?)
    } else {
        let patience = if membership.host.is_some() { REJOIN_PATIENCE } else { JOIN_PATIENCE };
        let (contact, connection, mut channel) = reach(&endpoint, &membership.contacts, patience).await?;
        // Only now, so that a wrong token or address leaves the home as it was.
        if before.is_some_and(|before| before.private) {
            let aside = home.set_history_aside()?;
            tracing::info!("the private daemon's jobs are kept apart: `apollo --home {} jobs`", aside.display());
        }
        home.save(&membership)?;
        let joined = channel.call(&Request::Ledger(request)).await?;
        (Seat::Guest(contact, connection), joined, channel.call(&Request::Ledger(LedgerRequest::Roster)).await?)
    };
    let (host, roster) = match (joined, roster) {
        (Reply::Verdict(Verdict::Joined(host)), Reply::Roster(roster)) => (host, roster),
        (Reply::Verdict(Verdict::Refused(reason)), _) => bail!(Refusal::Invalid(reason)),
        _ => bail!(Refusal::unexpected()),
    };

    membership.host = Some(host.id);
    if !membership.private {
        (membership.name, membership.listen) = (Some(host.profile.name.clone()), Some(bound));
    }
    if let Seat::Guest(_, connection) = &seat {
        let voters =
            roster.hosts.iter().filter(|host| roster.voters.contains(&host.id)).map(|host| host.profile.address);
        membership.contacts = [connection.remote_address()].into_iter().chain(voters).collect();
        membership.contacts.dedup();
    }
    home.save(&membership)?;
    Ok(Joined { endpoint, membership, host, roster, seat })
}

/// Marks an error as the user's to mend.
fn invalid(error: anyhow::Error) -> Refusal {
    Refusal::Invalid(format!("{error:#}"))
}

fn choose_membership(
    home: &Home,
    before: Option<Membership>,
    given: &[SocketAddr],
    options: &Options,
) -> Result<Membership> {
    let private = options.private_for.is_some();
    let start_over = format!("use another --home, or delete {} with all its jobs and results", home.path().display());
    let fresh = |token: Token| -> Result<_> {
        let (key, contacts) = (HostKey(random_u64()?), given.to_vec());
        Ok(Membership { token, key, host: None, private, contacts, name: None, listen: None, advertise: None })
    };
    match before {
        Some(mut member) if member.is_in_cluster() => {
            ensure!(!private, "this home belongs to a cluster; start its daemon with `apollo up`");
            let same_token = options.token.as_ref().is_none_or(|token| *token == member.token);
            ensure!(same_token, "this home belongs to a cluster with another token; {start_over}");
            ensure!(given.is_empty() || !member.contacts.is_empty(), "this home founded a cluster, so it cannot join one; drop --join, {start_over}");
            member.contacts.splice(..0, given.iter().copied());
            Ok(member)
        }
        _ if !given.is_empty() => {
            fresh(options.token.clone().context("joining needs the cluster's token: set APOLLO_TOKEN or pass --token-file; `apollo token` prints it on any of its hosts")?)
        }
        Some(own) => Ok(Membership { token: options.token.clone().unwrap_or(own.token), private, ..own }),
        None => fresh(options.token.clone().map_or_else(Token::generate, Ok)?),
    }
}

async fn open_ledger(home: &Home, membership: &Membership) -> Result<Arc<Voter>> {
    let path = home.ledger();
    let is_there = path.metadata().is_ok_and(|meta| meta.len() > 0);
    ensure!(
        is_there || membership.host.is_none(),
        "the ledger {} is missing or empty; put it back, or use another --home",
        path.display()
    );
    if membership.host.is_none() {
        ensure!(
            !is_there || home.membership()?.is_some(),
            "{} has a ledger but no `membership` file; put that back, or use another --home",
            home.path().display()
        );
        // Saved first, so that the key is the same if this start is cut short.
        home.save(membership)?;
    }
    Ok(Arc::new(Voter::open(&path).await.with_context(|| format!("cannot open the ledger {}", path.display()))?))
}

/// The first of `contacts` that answers.
async fn reach(
    endpoint: &Endpoint,
    contacts: &[SocketAddr],
    patience: Duration,
) -> Result<(HostRecord, Connection, Channel)> {
    let (start, mut failure) = (Instant::now(), String::new());
    for &contact in contacts.iter().cycle().take_while(|_| start.elapsed() < patience) {
        let connection = match endpoint.dial(contact).await {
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
        let mut channel = Channel::new(reader, writer);
        let Reply::Identity(identity) = channel.call(&Request::Identify).await? else { bail!(Refusal::unexpected()) };
        return Ok((identity.host, connection, channel));
    }
    Err(anyhow!(Refusal::Unreachable(format!("cannot join: {failure}"))))
}
