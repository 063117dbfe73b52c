//! `accuracy`.

use anyhow::Result;
use apollo_process_node::daemon::Home;
use apollo_shared::rpc::{Errors, LedgerRequest};
use apollo_shared::time::Micros;
use serde_json::{Map, json};

use super::{note, print, print_json, print_table, table};
use crate::args::JobRef;
use crate::client::{Client, take_reply};

pub async fn accuracy(home: &Home, job: Option<JobRef>, json: bool) -> Result<()> {
    let mut client = Client::connect(home).await?;
    let job = job.map(|job| client.resolve(job)).transpose()?;
    let found = take_reply!(client.ledger(LedgerRequest::Accuracy(job)).await?, Accuracy);
    let parts =
        [("wait", found.wait), ("transfer", found.transfer), ("runtime", found.runtime), ("finish", found.finish)];
    let (bounced, requeued) = (found.corrections.bounced, found.corrections.requeued);
    if json {
        let part = |Errors { count, p50_ms, p95_ms, bias_ms, within_25_percent }| json!({ "count": count, "p50_error_ms": p50_ms, "p95_error_ms": p95_ms, "bias_ms": bias_ms, "within_25_percent": within_25_percent });
        let mut all: Map<_, _> = parts.into_iter().map(|(name, errors)| (name.to_owned(), part(errors))).collect();
        // This version makes only the first two corrections.
        let corrections = json!({ "bounced": bounced, "requeued": requeued, "recalled": 0, "duplicated": 0, "preempted": 0, "upgraded": 0 });
        all.insert("corrections".into(), corrections);
        return print_json(&all);
    }
    if found.finish.count == 0 {
        note("No attempt has succeeded yet, so there is nothing to compare.");
        return Ok(());
    }
    let mut rows = table(&["ESTIMATE", ">ATTEMPTS", ">MEDIAN ERROR", ">P95 ERROR", ">BIAS", ">WITHIN 25%"]);
    for (name, errors) in parts {
        let bias = Micros::from_secs_f64(errors.bias_ms.abs() / 1e3);
        let sign = if bias.millis() == 0 {
            ""
        } else if errors.bias_ms < 0.0 {
            "-"
        } else {
            "+"
        };
        rows.add_row([
            name.into(),
            errors.count.to_string(),
            Micros::from_millis(errors.p50_ms).to_string(),
            Micros::from_millis(errors.p95_ms).to_string(),
            format!("{sign}{bias}"),
            format!("{:.0}%", errors.within_25_percent * 100.0),
        ]);
    }
    print_table(&rows)?;
    print(format_args!("\nBias is predicted less actual. Corrections: {bounced} bounced, {requeued} requeued."))
}
