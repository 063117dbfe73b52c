//! Listing, reading, cancelling and retrying jobs.

use anyhow::anyhow;
use apollo_shared::ids::JobId;
use apollo_shared::overview::JobQuery;
use apollo_shared::record::{JobRecord, JobState};
use apollo_shared::rpc::{LedgerRequest, Request};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use serde::Deserialize;
use utoipa::IntoParams;

use super::error::{Error, Result};
use super::{App, Server, api};
use crate::args::JobRef;
use crate::client::{Client, take_reply};
use crate::json::{self, Job};
use crate::submit::let_settle;

const STATES: [JobState; 5] =
    [JobState::Pending, JobState::Running, JobState::Succeeded, JobState::Failed, JobState::Cancelled];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct JobPath {
    /// The job's id.
    pub job: u64,
}

impl Server {
    pub(super) async fn job(&self, id: u64) -> Result<(Client, JobRecord)> {
        let mut client = self.client().await?;
        let job = client.job(JobRef::Id(JobId(id))).await?;
        Ok((client, job))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filter {
    state: Option<json::JobState>,
    /// Only those that have ended, or only those that have not.
    ended: Option<bool>,
    /// Only those with a lower id.
    before: Option<u64>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
}

/// List jobs, the newest first.
#[utoipa::path(get, path = "/jobs", params(Filter), responses((status = 200, description = "A page.", body = [Job], headers(("Link" = String)))))]
pub(super) async fn list_jobs(
    State(server): App,
    uri: Uri,
    Query(filter): Query<Filter>,
) -> Result<(HeaderMap, Json<Vec<Job>>)> {
    let (mut client, limit) = (server.client().await?, api::limit(filter.limit)?);
    let is_wanted = |state: &JobState| {
        filter.state.is_none_or(|wanted| wanted == (*state).into())
            && filter.ended.is_none_or(|ended| ended == state.has_ended())
    };
    let states = STATES.into_iter().filter(is_wanted).collect();
    let query = JobQuery { before: JobId(filter.before.unwrap_or(u64::MAX)), states, limit };
    let (found, mut jobs) = (take_reply!(client.ledger(LedgerRequest::SomeJobs(query)).await?, Jobs), Vec::new());
    for job in &found {
        jobs.push(Job::new(&mut client, job).await?);
    }
    Ok((api::link(&uri, "before", found.get(limit - 1).map(|last| last.id.0)), Json(jobs)))
}

/// Show a job.
#[utoipa::path(get, path = "/jobs/{job}", params(JobPath), responses((status = 200, description = "The job.", body = Job)))]
pub(super) async fn get_job(State(server): App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    let (mut client, job) = server.job(path.job).await?;
    Ok(Json(Job::new(&mut client, &job).await?))
}

/// Cancel a job.
///
/// One that has ended stays as it is.
#[utoipa::path(post, path = "/jobs/{job}/cancel", params(JobPath), responses((status = 200, description = "The job.", body = Job)))]
pub(super) async fn cancel_job(State(server): App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    let mut client = server.client().await?;
    let job = take_reply!(client.call(&Request::Cancel(JobId(path.job))).await?, Job);
    Ok(Json(Job::new(&mut client, &job).await?))
}

/// Run again the tasks of a job that did not succeed.
#[utoipa::path(post, path = "/jobs/{job}/retry", params(JobPath), responses(
    (status = 200, description = "The job.", body = Job),
    (status = 409, description = "It has not ended, has succeeded, or was to run after a job that did not.", body = Error),
))]
pub(super) async fn retry_job(State(server): App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    let (mut client, job) = server.job(path.job).await?;
    let_settle(&mut client, &job).await?;
    let reply = client
        .call(&Request::Retry(job.id))
        .await
        .map_err(|refusal| Error::blaming(StatusCode::CONFLICT)(anyhow!(refusal)));
    Ok(Json(Job::new(&mut client, &take_reply!(reply?, Job)).await?))
}
