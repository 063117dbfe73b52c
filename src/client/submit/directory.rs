//! Settles where a job's in-place steps run: on the hosts that see its directory, or if none does, in sandboxes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use apollo_process_node::store::directory;
use apollo_shared::model::directory::Visibility;
use apollo_shared::stored::record::HostRecord;
use apollo_shared::stored::spec::{JobSpec, Step};
use apollo_shared::wire::client::directory::DirectoryMatch;
use apollo_shared::wire::client::rpc::{CheckDirectory, ListHostsFor, Refusal};
use tokio::sync::Mutex;

use crate::client::Client;
use crate::output::{self, Warn};

const MOST_NAMED: usize = 3;

/// Sets the job's `visibility` and its steps' `sandbox`. Warns once if some hosts will get none of its in-place tasks.
pub async fn settle(client: &mut Client, spec: &mut JobSpec, warn: Warn<'_>) -> Result<()> {
    let hosts = client.call(ListHostsFor { spec: Arc::new(spec.clone()) }).await?;
    let client = &Mutex::new(client);
    let ask = |challenge, hosts| async move { client.lock().await.call(CheckDirectory { challenge, hosts }).await };
    // A command may wait for its own directory, and a second thread would make a short one a tenth slower.
    let proof = directory::inode(Path::new(&*spec.dir));
    let sights = directory::survey((spec.dir.clone(), proof), hosts.iter().map(|host| host.id).collect(), ask).await;
    // `sbatch --chdir` may name a directory that only the hosts have.
    if spec.launch.is_some() && matches!(sights, Err(Refusal::Invalid(_))) {
        return Ok(());
    }
    let hosts: Vec<(HostRecord, DirectoryMatch)> =
        hosts.into_iter().zip(sights?).map(|(host, (_, sight))| (host, sight)).collect();
    let is_hidden = |sight: DirectoryMatch| matches!(sight, DirectoryMatch::Other | DirectoryMatch::Absent);
    let ids = |chosen: &dyn Fn(DirectoryMatch) -> bool| {
        hosts.iter().filter(|(_, sight)| chosen(*sight)).map(|(host, _)| host.id).collect()
    };
    let visibility = Visibility { seen_by: ids(&|sight| sight == DirectoryMatch::Same), hidden_from: ids(&is_hidden) };

    let has_gangs = spec.steps.iter().any(|step| step.hosts > 1);
    let (mut left_out, mut sandboxed) = (BTreeSet::new(), Vec::new());
    for step in spec.steps.iter_mut().filter(|step| step.needs_directory()) {
        let fitting: Vec<_> = hosts.iter().filter(|(host, _)| fits(host, step)).collect();
        // With no fitting host yet, one that joins may see the directory if a present one does.
        let deciding = if fitting.is_empty() { hosts.iter().collect() } else { fitting.clone() };
        let seeing = deciding.iter().filter(|(_, sight)| !is_hidden(*sight)).count();
        if seeing > 0 && (seeing >= step.hosts as usize || deciding.len() < step.hosts as usize) {
            left_out.extend(fitting.iter().filter(|(_, sight)| is_hidden(*sight)).map(|(host, _)| &host.profile.name));
        } else if spec.launch.is_some() {
            // A batch script cannot run in a sandbox. It takes the hosts' own directories, as it would under Slurm.
            return Ok(());
        } else {
            step.sandbox = true;
            sandboxed.push(&step.name);
        }
    }
    let dir = output::safe(&spec.dir);
    if !left_out.is_empty() {
        let (hosts, verb) = if left_out.len() == 1 { ("Host", "does") } else { ("Hosts", "do") };
        warn(format!(
            "{hosts} {} {verb} not see {dir}, and will get no task that runs in place. To use every host, declare the files \
             (-i and -o, or `in` and `out`), or ask for a sandbox (--sandbox, or `sandbox = true`).",
            name_some(left_out.into_iter().collect())
        ));
    }
    if !sandboxed.is_empty() {
        let (steps, verb) = if sandboxed.len() == 1 { ("step", "runs") } else { ("steps", "run") };
        let who = if !has_gangs { "No host that could run it sees" } else { "Too few hosts see" };
        warn(format!(
            "{who} {dir}, so {steps} {} {verb} in a sandbox, which has none of the files here. \
             Send those that it reads with -i, or `in`. What it writes comes back.",
            name_some(sandboxed)
        ));
    }
    if visibility.seen_by.is_empty() && spec.steps.iter().any(Step::needs_directory) {
        bail!(Refusal::Unreachable(format!("no host has said in time whether it sees {dir}; is a mount hanging?")));
    }
    spec.visibility = Some(visibility);
    Ok(())
}

fn fits(host: &HostRecord, step: &Step) -> bool {
    host.takes_work() && host.profile.fit(step.first_needs()).is_some()
}

fn name_some(names: Vec<&String>) -> String {
    let first: Vec<_> = names.iter().take(MOST_NAMED).map(|name| format!("`{}`", output::safe(name))).collect();
    match names.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
