//! Tasks on several hosts.

mod faults;
mod launching;
mod placement;
mod slurm;

use crate::harness::Host;

/// The lines of `text` in order, on one line.
fn sorted(text: &str) -> String {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    lines.join(", ")
}

/// The hosts of each attempt of a job, each attempt's first host first.
fn hosts_of(host: &Host, job: &str) -> Vec<Vec<String>> {
    host.attempts(job).iter().map(|attempt| serde_json::from_value(attempt["hosts"].clone()).unwrap()).collect()
}
