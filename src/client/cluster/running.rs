//! Lists the tasks that are running, as their hosts see them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Result, ensure};
use apollo_shared::wire::client::rpc::{GetJob, ListRunning};

use crate::client::{Client, plan_of};
use crate::output::json::{Cpus, Millis, Running, RunningTask};
use crate::output::{safe, usage};

/// The `limit` tasks that use the most CPU, on the host of this name or on all.
pub async fn list(client: &mut Client, host: Option<&str>, limit: usize) -> Result<Running> {
    let mut hosts = client.hosts_in_brief().await?;
    hosts.retain(|status| host.map_or(status.up, |name| name == status.host.profile.name));
    ensure!(
        !hosts.is_empty() || host.is_none(),
        usage(format!("there is no host `{}`", safe(host.unwrap_or_default())))
    );
    let (mut busiest, mut total, mut silent_hosts) = (Vec::new(), 0, Vec::new());
    for some in hosts.chunks(ListRunning::MOST_HOSTS) {
        let answers = client.call(ListRunning { hosts: some.iter().map(|status| status.host.id).collect() }).await?;
        for (status, answer) in some.iter().zip(answers) {
            silent_hosts.extend(answer.is_none().then(|| status.host.profile.name.clone()));
            total += answer.as_ref().map_or(0, Vec::len) as u64;
            busiest.extend(answer.into_iter().flatten());
        }
        // In tenths of a CPU, so that the rows do not change places each time.
        busiest.sort_by_key(|it| (Reverse(it.used.map(|used| (used.cpus.0 + 50) / 100)), it.attempt));
        busiest.truncate(limit);
    }
    let (mut jobs, mut tasks) = (HashMap::new(), Vec::new());
    for running in busiest {
        let id = running.attempt.job;
        let (job, plan) = match jobs.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((client.call(GetJob { job: id }).await?, plan_of(client, id).await?)),
        };
        tasks.push(RunningTask {
            job: id.0,
            job_name: job.name.clone(),
            user: Some(job.user.clone()).filter(|user| !user.is_empty()),
            task: plan.contains(running.task).then(|| plan.task_name(running.task)),
            index: running.task.0,
            host: client.host_name(running.host).await?,
            class: running.class.into(),
            frozen: running.is_frozen,
            runtime_ms: Millis(running.runtime),
            cpus: Cpus(running.need.cpus),
            mem_bytes: running.need.mem.0,
            gpus: running.need.named.gpus().as_f64(),
            used_cpus: running.used.map(|used| Cpus(used.cpus)),
            used_mem_bytes: running.used.map(|used| used.mem.0),
        });
    }
    Ok(Running { total, silent_hosts, tasks })
}
