//! `services`.

use anyhow::Result;

use crate::client::{Client, services};
use crate::output::json::Service;
use crate::output::{coloured, note, print_json, print_wide_table, safe, table};

pub async fn services(client: &mut Client, json: bool) -> Result<()> {
    let all = services::list(client).await?;
    if all.is_empty() && !json {
        note("No service is running. `apollo apply JOB.toml` starts those of a job file.");
        return Ok(());
    }
    print(&all, json)
}

pub fn print(all: &[Service], json: bool) -> Result<()> {
    if json {
        return print_json(&all);
    }
    let mut rows = table(&[">JOB", "SERVICE", ">READY", ">VERSION", "STATE", "HOST", "ADDRESS", ">RESTARTS"]);
    for service in all {
        let mut first = [service.job.to_string(), safe(&service.name), format!("{}/{}", service.ready, service.wanted)];
        if service.replicas.is_empty() {
            rows.add_row(first.clone());
        }
        for replica in &service.replicas {
            let [host, address] =
                [&replica.host, &replica.address].map(|text| safe(text.as_deref().unwrap_or_default()));
            let own =
                [replica.version.to_string(), coloured(replica.state), host, address, replica.restarts.to_string()];
            rows.add_row(std::mem::take(&mut first).into_iter().chain(own));
        }
    }
    print_wide_table(&rows, &["VERSION", "HOST"])?;
    for Service { job, name, trouble, .. } in all {
        trouble.iter().for_each(|why| {
            note(format_args!(
                "The newest version of {} was given up: {}. See `apollo status {job}`.",
                safe(name),
                safe(why)
            ))
        });
    }
    Ok(())
}
