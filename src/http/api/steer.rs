//! Holding, releasing and changing a job, and cancelling one of its tasks.

use apollo_shared::model::ids::JobId;
use apollo_shared::stored::record::Update;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;

use super::jobs::JobPath;
use super::tasks::{Found, TaskPath};
use crate::client::steer;
use crate::http::App;
use crate::http::error::{Error, Result};
use crate::output::json::Job;

async fn set_hold(State(server): App, path: JobPath, is_held: bool) -> Result<Json<Job>> {
    let (mut client, _) = server.job(path.job).await?;
    let job = steer::hold(&mut client, JobId(path.job), is_held).await.map_err(Error::blaming(StatusCode::CONFLICT))?;
    Ok(Json(Job::new(&mut client, &job, None).await?))
}

/// Start no more of a job's tasks.
///
/// Those that are running go on.
#[utoipa::path(post, path = "/jobs/{job}/hold", params(JobPath), responses(
    (status = 200, description = "The job.", body = Job),
    (status = 409, description = "It has ended.", body = Error),
))]
pub(super) async fn hold_job(server: App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    set_hold(server, path, true).await
}

/// Let a job that is held go on.
#[utoipa::path(post, path = "/jobs/{job}/release", params(JobPath), responses(
    (status = 200, description = "The job.", body = Job),
    (status = 409, description = "It has ended.", body = Error),
))]
pub(super) async fn release_job(server: App, Path(path): Path<JobPath>) -> Result<Json<Job>> {
    set_hold(server, path, false).await
}

/// What is left out stays as it is.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct JobChange {
    #[schema(nullable = false)]
    name: Option<String>,
    #[schema(nullable = false)]
    priority: Option<i32>,
    /// The steps that `keys` are for. With none, they are for all.
    steps: Vec<String>,
    /// Any of `cpus`, `mem`, `gpus`, `timeout`, `retries`, `max_parallel` and `on`, as in a job file. `"none"` takes a `mem`, a
    /// `timeout` or a `max_parallel` away.
    #[schema(value_type = Object)]
    keys: toml::Table,
    /// Take the change even if no present host could run the tasks then.
    wait_for_hosts: bool,
}

/// Change a job's name, its priority, or what its steps ask for.
#[utoipa::path(post, path = "/jobs/{job}/update", params(JobPath), request_body = JobChange,
    responses((status = 200, description = "The job.", body = Job)))]
pub(super) async fn update_job(
    State(server): App,
    Path(path): Path<JobPath>,
    Json(JobChange { name, priority, steps, keys, wait_for_hosts }): Json<JobChange>,
) -> Result<Json<Job>> {
    let (mut client, job) = server.job(path.job).await?;
    let changed = async {
        let update = Update { name, priority, keys: steer::step_update(keys)?, ..Update::default() };
        steer::update(&mut client, &job, update, &steps, !wait_for_hosts).await
    };
    let job = changed.await.map_err(Error::blaming(StatusCode::UNPROCESSABLE_ENTITY))?;
    Ok(Json(Job::new(&mut client, &job, None).await?))
}

/// Cancel one task.
///
/// The tasks that need it are skipped, and the others go on.
#[utoipa::path(post, path = "/jobs/{job}/tasks/{task}/cancel", params(TaskPath), responses(
    (status = 200, description = "The job.", body = Job),
    (status = 409, description = "It is a replica of a service, or a Python call.", body = Error),
))]
pub(super) async fn cancel_task(State(server): App, Path(path): Path<TaskPath>) -> Result<Json<Job>> {
    let Found { mut client, job, plan, record } = server.task(path).await?;
    let tasks = Vec::from_iter(Some(record.task.0..record.task.0 + 1));
    let job =
        steer::cancel_tasks(&mut client, job.id, &plan, tasks).await.map_err(Error::blaming(StatusCode::CONFLICT))?;
    Ok(Json(Job::new(&mut client, &job, None).await?))
}
