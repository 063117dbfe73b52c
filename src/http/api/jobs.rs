//! Listing, reading, cancelling and retrying jobs.

use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::{JobRecord, JobState};
use apollo_shared::wire::client::overview::JobCursor::{After, Before};
use apollo_shared::wire::client::overview::{JobQuery, JobSearch};
use apollo_shared::wire::client::rpc::{CancelJob, RetryJob, SearchJobs};
use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use serde::Deserialize;
use utoipa::IntoParams;

use super::page;
use crate::client::steer::retry::{let_settle, refuse_if_changed};
use crate::client::{Client, JobRef, forecast};
use crate::http::error::{Error, Result};
use crate::http::{App, Server};
use crate::output::json::{self, Job};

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
    /// Words, each of which is a part of the name, the group or the user. No filter minds case.
    #[serde(default)]
    search: String,
    /// A part of the name.
    #[serde(default)]
    name: String,
    /// The group's whole name.
    #[serde(default)]
    group: String,
    /// The submitter's whole login name.
    #[serde(default)]
    user: String,
    /// The page just below this id.
    before: Option<u64>,
    /// The page just above this id. It does not go with `before`.
    after: Option<u64>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<usize>,
}

/// List jobs, the newest first.
#[utoipa::path(get, path = "/jobs", params(Filter), responses((status = 200, description = "A page.", body = [Job], headers(
    ("Link" = String, description = "To the page of older jobs, if there are any."),
    ("X-Previous-Page" = String, description = "The path of the page of newer jobs, if there are any."),
))))]
pub(super) async fn list_jobs(
    State(server): App,
    uri: Uri,
    Query(filter): Query<Filter>,
) -> Result<(HeaderMap, Json<Vec<Job>>)> {
    if filter.before.is_some() && filter.after.is_some() {
        return Err(Error::new(StatusCode::BAD_REQUEST, "give either `before` or `after`"));
    }
    let (mut client, limit) = (server.client().await?, page::limit(filter.limit)?);
    let is_wanted = |state: &JobState| {
        filter.state.is_none_or(|wanted| wanted == (*state).into())
            && filter.ended.is_none_or(|ended| ended == state.has_ended())
    };
    let states: Vec<_> = STATES.into_iter().filter(is_wanted).collect();
    let words = JobSearch::new(&filter.search, &filter.name, &filter.group, &filter.user);
    let search =
        |cursor, limit| SearchJobs { query: JobQuery { cursor, states: states.clone(), search: words.clone(), limit } };
    // The ids from which the pages on either side are asked for.
    let (found, newer, older);
    if let Some(after) = filter.after {
        let mut page = client.call(search(After(JobId(after)), limit + 1)).await?;
        newer = page.get(1).filter(|_| page.len() > limit).map(|newest| newest.id.0);
        found = page.split_off(page.len().saturating_sub(limit));
        let edge = after.saturating_add(1);
        older = client.call(search(Before(JobId(edge)), 1)).await?.first().map(|_| edge);
    } else {
        let mut page = client.call(search(Before(JobId(filter.before.unwrap_or(u64::MAX))), limit + 1)).await?;
        older = page.get(limit).map(|_| page[limit - 1].id.0);
        page.truncate(limit);
        found = page;
        newer = match filter.before.map(|before| before.saturating_sub(1)) {
            Some(edge) => client.call(search(After(JobId(edge)), 1)).await?.first().map(|_| edge),
            None => None,
        };
    }
    let (mut headers, mut jobs) = (page::link(&uri, "before", older), Vec::new());
    if let Some(path) = newer.and_then(|after| page::page_at(&uri, "after", after).parse().ok()) {
        headers.insert("x-previous-page", path);
    }
    let forecasts = forecast::of_all(&mut client, found.iter()).await?;
    for job in &found {
        jobs.push(Job::new(&mut client, job, forecasts.get(&job.id).copied()).await?);
    }
    Ok((headers, Json(jobs)))
}

/// Show a job.
#[utoipa::path(get, path = "/jobs/{job}", params(JobPath), responses((status = 200, description = "The job.", body = Job)))]
pub(super) async fn get_job(State(server): App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    let (mut client, job) = server.job(path.job).await?;
    Ok(Json(forecast::shown(&mut client, &job).await?))
}

/// Cancel a job.
///
/// One that has ended stays as it is.
#[utoipa::path(post, path = "/jobs/{job}/cancel", params(JobPath), responses((status = 200, description = "The job.", body = Job)))]
pub(super) async fn cancel_job(State(server): App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    let mut client = server.client().await?;
    let job = client.call(CancelJob { job: JobId(path.job) }).await?;
    Ok(Json(Job::new(&mut client, &job, None).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct RetryQuery {
    /// Use the job file and the inputs as they were submitted, even if they have changed since.
    #[serde(default)]
    as_submitted: bool,
}

/// Run again the tasks of a job that did not succeed.
#[utoipa::path(post, path = "/jobs/{job}/retry", params(JobPath, RetryQuery), responses(
    (status = 200, description = "The job.", body = Job),
    (status = 409, description = "It has not ended, has succeeded, was to run after a job that did not, or its job file or an input has changed.", body = Error),
))]
pub(super) async fn retry_job(
    State(server): App,
    Path(path): Path<JobPath>,
    Query(query): Query<RetryQuery>,
) -> Result<Json<Job>> {
    let (mut client, job) = server.job(path.job).await?;
    if !query.as_submitted {
        refuse_if_changed(&mut client, &job).await.map_err(Error::blaming(StatusCode::CONFLICT))?;
    }
    let_settle(&mut client, &job).await?;
    let retried = client.call(RetryJob { job: job.id }).await;
    let job = retried.map_err(|refusal| Error::blaming(StatusCode::CONFLICT)(refusal.into()))?;
    Ok(Json(forecast::shown_new(&mut client, &job).await?))
}
