//! The commands that look after a cluster: `drain`, `undrain`, `label`, `forget`, `retention`, `backup`, `restore` and `recover`.

use std::io::{Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use apollo_process_node::daemon::{self, Claim, Home};
use apollo_shared::model::resources::Bytes;
use apollo_shared::model::time::Micros;
use apollo_shared::stored::record::{Command, Retention};
use apollo_shared::wire::client::rpc::{Backup, GetRetention, HostStatus};
use serde_json::json;

use crate::client::local::given_token;
use crate::client::{Client, Site, propose};
use crate::output::{self, usage};

/// A host that has not reported for this long may be forgotten, though it is not yet down.
const SILENT: Micros = Micros::from_secs(2);

/// Returns the host of that name, and all the other hosts.
async fn find(client: &mut Client, name: &str) -> Result<(HostStatus, Vec<HostStatus>)> {
    let mut hosts = client.hosts().await?;
    let position = hosts.iter().position(|status| status.host.profile.name == name);
    let position = position.ok_or_else(|| usage(format!("there is no host `{name}`; `apollo hosts` lists them")))?;
    Ok((hosts.swap_remove(position), hosts))
}

pub async fn drain(client: &mut Client, name: &str, is_draining: bool) -> Result<()> {
    let ((status, others), shown) = (find(client, name).await?, output::safe(name));
    propose(client, Command::Drain { host: status.host.id, is_draining }).await?;
    if !is_draining {
        output::note(format_args!("Host {shown} takes work again."));
        return Ok(());
    }
    let running = status.report.filter(|_| status.up).map_or(0, |(report, _)| report.load.running);
    let tasks = output::count(running, "task");
    output::note(format_args!(
        "Host {shown} is draining, with {tasks} running; `apollo hosts` shows when it is empty."
    ));
    if !others.iter().any(|other| other.up && other.host.takes_work()) {
        output::note("warning: no other host takes work, so jobs will wait");
    }
    Ok(())
}

pub async fn label(client: &mut Client, name: &str, labels: Vec<(String, String)>) -> Result<()> {
    let (status, _) = find(client, name).await?;
    let changes = labels.into_iter().map(|(key, value)| (key, Some(value).filter(|value| !value.is_empty())));
    propose(client, Command::Label(status.host.id, changes.collect())).await
}

pub async fn forget(client: &mut Client, name: &str) -> Result<()> {
    let (status, others) = find(client, name).await?;
    if !others.iter().any(|other| other.up) {
        bail!(usage(format!("no host but `{name}` is up, so nothing could take its place")));
    }
    if status.up && status.host.takes_work() && status.report.is_some_and(|(_, age)| age < SILENT) {
        bail!(usage(format!("host `{name}` is up; `apollo drain` it, or stop its daemon, first")));
    }
    propose(client, Command::Forget(status.host.id)).await?;
    let advice = if status.host.is_temporary() { "" } else { " To join again, it needs a new home." };
    output::note(format_args!("Host {} is forgotten.{advice}", output::safe(name)));
    Ok(())
}

pub async fn retention(site: &Site, age: Option<Micros>, jobs: Option<u64>, json: bool) -> Result<()> {
    if age.is_some_and(|age| age < Micros::from_secs(1)) {
        bail!(usage("--age must be at least 1s, and long enough to fetch a job's results"));
    }
    let mut client = Client::connect(site).await?;
    let before = client.call(GetRetention {}).await?;
    let retention = Retention { age: age.unwrap_or(before.age), jobs: jobs.unwrap_or(before.jobs) };
    if retention != before {
        propose(&mut client, Command::Retain(retention)).await?;
    }
    if json {
        return output::print_json(&json!({ "age_ms": retention.age.millis(), "jobs": retention.jobs }));
    }
    output::print(format_args!("Ended jobs are kept for {}, and at most the newest {}.", retention.age, retention.jobs))
}

pub async fn backup(site: &Site, path: &Path, json: bool) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    if path.metadata().is_ok_and(|meta| !meta.is_file()) {
        bail!(usage(format!("{}: it is not a file", cannot_write())));
    }
    if std::fs::File::open(path)
        .is_ok_and(|file| file.metadata().is_ok_and(|meta| meta.len() > 0) && daemon::check_backup(&file).is_err())
    {
        bail!(usage(format!("{}: it is there already, and is not a backup", cannot_write())));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file =
        tempfile::Builder::new().prefix(".apollo-").tempfile_in(folder).with_context(cannot_write).map_err(usage)?;
    let mut client = Client::connect(site).await?;
    let stream = client.channel.open(Backup { may_forward: true }).await?;
    while let Some(data) = client.channel.data(stream).await? {
        file.write_all(&data).with_context(cannot_write)?;
    }
    let size = Bytes(file.stream_position()?);
    daemon::check_backup(file.as_file()).context("the backup did not arrive whole")?;
    file.as_file().sync_all().and_then(|()| Ok(file.persist(path)?)).with_context(cannot_write)?;
    output::note(format_args!("Saved the ledger ({size}) in {}.", output::safe(&path.to_string_lossy())));
    if json { output::print_json(&json!({ "path": path.to_string_lossy(), "bytes": size.0 })) } else { Ok(()) }
}

pub async fn recover(home: Home, backup: Option<&Path>, force: bool, json: bool) -> Result<()> {
    let _claim = Claim::new(home.clone()).map_err(usage)?;
    let token = given_token(None).map_err(usage)?;
    let is_stranger = token.is_none() && !home.membership()?.is_some_and(|membership| membership.is_in_cluster());
    let recovered = daemon::recover(&home, backup, token, force).await?;
    if is_stranger {
        output::note(
            "warning: the cluster has a new token, so its old hosts cannot rejoin; to keep them, restore in another new home with the old one in APOLLO_TOKEN",
        );
    }
    if recovered.unreadable > 0 {
        output::note(format_args!(
            "warning: the environment of {} is encrypted with another token, and no task runs without it; to keep it, restore in another new home with the old token in APOLLO_TOKEN",
            output::count(recovered.unreadable as u32, "job")
        ));
    }
    let (hosts, last) = (output::count(recovered.hosts as u32, "host"), recovered.last_job);
    output::note(format_args!(
        "This host is now the only voter of a ledger with {hosts} and the jobs up to {last}.\nNext: `apollo up` here, and then `apollo forget` each host that is gone for good."
    ));
    if json { output::print_json(&json!({ "hosts": recovered.hosts, "last_job": last.0 })) } else { Ok(()) }
}
