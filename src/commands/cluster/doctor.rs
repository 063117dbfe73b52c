//! `doctor`: checks this machine and its way to the other hosts, and says how to fix what is wrong.

mod findings;
mod network;

use std::path::Path;

use anyhow::Result;
use apollo_process_node::daemon::{Home, examine};
use apollo_shared::transport::Token;
use apollo_shared::wire::client::rpc::GetRoster;

use self::findings::Findings;
use crate::client::local::given_token;
use crate::client::{Client, Site};
use crate::commands::args::DoctorArgs;
use crate::output::{status, usage};

/// Runs every check that applies. It starts no daemon, and changes nothing.
pub async fn doctor(home: &Path, cluster: Option<&str>, args: &DoctorArgs, json: bool) -> Result<u8> {
    if cluster.is_some() && args.join.is_some() {
        return Err(usage("--join is about this machine; drop --cluster, and unset APOLLO_CLUSTER"));
    }
    let mut findings = Findings::default();
    match Home::open(home).and_then(|home| Ok((home.membership()?, home))) {
        Err(error) => {
            findings.fail("home", format!("{error:#}"), "name a directory of your own with APOLLO_HOME or --home")
        }
        Ok((member, home)) => {
            let own = member.filter(|member| member.is_in_cluster()).map(|member| member.token);
            let given = given_token(args.token_file.as_deref());
            if let Err(error) = &given {
                let fix = "copy it again from `apollo token` on a host of the cluster";
                findings.fail("token", format!("{error:#}"), fix);
            }
            let is_garbled = given.is_err();
            match (args.join.as_deref(), cluster, own, given.ok().flatten()) {
                (Some(_), _, _, None) | (_, Some(_), _, None) if is_garbled => {}
                (Some(_), _, _, None) | (_, Some(_), _, None) => {
                    let fix = "set APOLLO_TOKEN to what `apollo token` prints on a host of the cluster";
                    findings.fail("token", "there is none to try", fix);
                }
                (Some(contact), _, _, Some(token)) => {
                    network::before_joining(&mut findings, contact, args.listen.as_deref(), &token).await?;
                    findings.judge_machine(&examine(&home));
                }
                (_, Some(cluster), _, Some(token)) => match Client::at_once(&Site::new(home, Some(cluster))?).await {
                    Ok(client) => examine_cluster(&mut findings, client, &token).await,
                    Err(error) => findings.fail("network", format!("{error:#}"), "check the address, and APOLLO_TOKEN"),
                },
                (None, None, Some(token), given) => {
                    if given.is_some_and(|given| given != token) {
                        let fix = "unset it; a host remembers its token";
                        findings.warn("token", "APOLLO_TOKEN is not that of this home's cluster", fix);
                    }
                    examine_host(&mut findings, home, &token).await?;
                }
                (None, None, None, _) => {
                    findings.pass("daemon", "this home is in no cluster, so commands start a private daemon");
                    findings.judge_images(apollo_process_node::runner::software::why_no_images().as_deref());
                    findings.judge_machine(&examine(&home));
                }
            }
        }
    }
    findings.print(json)?;
    Ok(if findings.has_failure() { status::FAILED } else { status::DONE })
}

async fn examine_host(findings: &mut Findings, home: Home, token: &Token) -> Result<()> {
    match Client::to_running_daemon(&Site::new(home.clone(), None)?).await {
        Ok(Some(client)) => {
            let own = &client.identity.host.profile;
            findings.pass("daemon", format!("host {} is up at {}", own.name, own.address));
            examine_cluster(findings, client, token).await;
            return Ok(());
        }
        Ok(None) => {
            let fix = "start it with `apollo up --detach`, and the flags that it had";
            findings.fail("daemon", "it is not running", fix);
        }
        Err(error) => {
            let fix = format!("see {}, and restart it", home.daemon_log().display());
            findings.fail("daemon", format!("{error:#}"), fix);
        }
    }
    findings.judge_machine(&examine(&home));
    Ok(())
}

async fn examine_cluster(findings: &mut Findings, mut client: Client, token: &Token) {
    match client.call(GetRoster {}).await {
        Ok(roster) if roster.voters.len() >= 3 => {
            findings.pass("ledger", format!("it answers, and has {} voters", roster.voters.len()))
        }
        Ok(_) => {
            let fix = "start or join hosts until three are up";
            findings.warn("ledger", "it has one voter, and stops with that host", fix);
        }
        Err(error) => {
            let fix = "start most of the voters; if they are gone for good, see `apollo recover --help`";
            findings.fail("ledger", format!("{error:#}"), fix);
        }
    }
    match client.hosts_in_brief().await {
        Ok(hosts) => {
            if let Some(voter) = hosts.iter().find(|status| status.voter && !status.up) {
                let detail = format!("its voter {} is down, so it may not outlast another", voter.host.profile.name);
                findings.warn("ledger", detail, "start that host's daemon, or join another host");
            }
            network::between_hosts(findings, &client, hosts, token).await
        }
        Err(error) => findings.fail("daemon", format!("{error:#}"), "try again, or restart it"),
    }
}
