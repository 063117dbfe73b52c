//! Asks for jobs' forecasts. A job has none once it has ended, or while it is between managers.

use std::collections::HashMap;

use anyhow::Result;
use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::JobRecord;
use apollo_shared::wire::client::rpc::{GetForecasts, GetTimetable};
use apollo_shared::wire::forecast::{Forecast, Timetable};

use super::Client;
use crate::output::clock::now;
use crate::output::json;

/// Nothing tells when a held job will be released. The leader may still have what it forecast before the hold.
fn has_one(job: &JobRecord) -> bool {
    !job.state.has_ended() && !job.hold.applies(now())
}

async fn ask(client: &mut Client, jobs: impl Iterator<Item = &JobRecord>, is_optional: bool) -> Result<Vec<Forecast>> {
    let jobs = Vec::from_iter(jobs.filter(|job| has_one(job)).map(|job| job.id));
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    Ok(client.call(GetForecasts { jobs, is_optional, is_forwarded: false }).await?)
}

pub async fn of_all(client: &mut Client, jobs: impl Iterator<Item = &JobRecord>) -> Result<HashMap<JobId, Forecast>> {
    Ok(ask(client, jobs, false).await?.into_iter().map(|forecast| (forecast.job, forecast)).collect())
}

pub async fn of(client: &mut Client, job: &JobRecord) -> Result<Option<Forecast>> {
    Ok(ask(client, [job].into_iter(), false).await?.pop())
}

/// For a job that has just been submitted or retried. That has been done whatever comes of this, so it never fails. Nor
/// does it hold up a program that submits thousands of jobs.
pub async fn of_new(client: &mut Client, job: &JobRecord) -> Option<Forecast> {
    ask(client, [job].into_iter(), true).await.ok()?.pop()
}

pub async fn timetable(client: &mut Client, job: &JobRecord) -> Result<Option<Timetable>> {
    if !has_one(job) {
        return Ok(None);
    }
    Ok(client.call(GetTimetable { job: job.id, is_forwarded: false }).await?)
}

/// Waits until the ledger has what was forecast of the jobs that have just ended, so that it is scored.
pub async fn have_recorded(client: &mut Client) -> Result<()> {
    client.call(GetForecasts { jobs: Vec::new(), is_optional: false, is_forwarded: false }).await?;
    Ok(())
}

/// A job as JSON has it, with its forecast.
pub async fn shown(client: &mut Client, job: &JobRecord) -> Result<json::Job> {
    let forecast = of(client, job).await?;
    json::Job::new(client, job, forecast).await
}

/// As [`shown`], with the forecast [of a new job](of_new).
pub async fn shown_new(client: &mut Client, job: &JobRecord) -> Result<json::Job> {
    let forecast = of_new(client, job).await;
    json::Job::new(client, job, forecast).await
}
