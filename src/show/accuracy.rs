//! `accuracy`.

use anyhow::Result;
use apollo_shared::record::Corrections;
use apollo_shared::rpc::{Accuracy, Backlog, Errors, LedgerRequest};
use apollo_shared::time::Micros;
use serde_json::{Value, json};

use super::{note, print, print_json, print_table, table};
use crate::args::JobRef;
use crate::client::{Client, take_reply};
use crate::site::Site;

pub async fn accuracy(site: &Site, job: Option<JobRef>, json: bool) -> Result<()> {
    let mut client = Client::connect(site).await?;
    let job = job.map(|job| client.resolve(job)).transpose()?;
    let found = take_reply!(client.ledger(LedgerRequest::Accuracy(job)).await?, Accuracy);
    if json {
        return print_json(&accuracy_json(&found));
    }
    if found.finish.count == 0 {
        note("No attempt has succeeded yet, so there is nothing to compare.");
        return Ok(());
    }
    print_accuracy(&found)
}

fn parts(found: &Accuracy) -> [(&str, Errors); 4] {
    [("wait", found.wait), ("transfer", found.transfer), ("runtime", found.runtime), ("finish", found.finish)]
}

fn errors_json(errors: Errors) -> Value {
    json!({
        "count": errors.count,
        "p50_error_ms": errors.p50_ms,
        "p95_error_ms": errors.p95_ms,
        "mean_error_ms": errors.mean_ms,
        "bias_ms": errors.bias_ms,
        "within_25_percent": errors.within_25_percent,
        "within_1_s": errors.within_1_s,
    })
}

pub(super) fn accuracy_json(found: &Accuracy) -> Value {
    let mut all: Value = parts(found).into_iter().map(|(name, errors)| (name, errors_json(errors))).collect();
    all["waited"] = errors_json(found.waited);
    all["waited"]["mean_wait_ms"] = found.mean_waited_ms.into();
    let (
        Backlog { mean_ms, p50_ms, p95_ms },
        Corrections { bounced, requeued, recalled, duplicated, preempted, upgraded },
    ) = (found.backlog, found.corrections);
    all["backlog"] = json!({ "mean_ms": mean_ms, "p50_ms": p50_ms, "p95_ms": p95_ms });

    all["corrections"] = json!({
        "bounced": bounced, "requeued": requeued, "recalled": recalled, "duplicated": duplicated,
        "preempted": preempted, "upgraded": upgraded,
    });
    all
}

pub(super) fn print_accuracy(found: &Accuracy) -> Result<()> {
    let mut rows = table(&["ESTIMATE", ">ATTEMPTS", ">MEDIAN ERROR", ">P95 ERROR", ">BIAS", ">WITHIN 25%"]);
    let waited = Some(("wait, if any", found.waited)).filter(|(_, errors)| errors.count > 0);
    for (name, errors) in parts(found).into_iter().chain(waited) {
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
    let [median, p95] = [found.backlog.p50_ms, found.backlog.p95_ms].map(Micros::from_millis);
    let Corrections { bounced, requeued, recalled, duplicated, preempted, upgraded } = found.corrections;
    print("\nBias is predicted less actual.")?;
    print(format_args!("Backlog, with the manager before any wait: median {median}, p95 {p95}."))?;
    print(format_args!(
        "Corrections: {bounced} bounced, {requeued} requeued, {recalled} recalled, {duplicated} duplicated, \
         {preempted} preempted, {upgraded} upgraded."
    ))
}
