//! The API's error responses.

use apollo_job_manager::compile::jobfile::Problems;
use apollo_shared::stored::spec::BuildFailure;
use apollo_shared::wire::client::rpc::Refusal;
use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

pub(super) type Result<T> = std::result::Result<T, Error>;

#[derive(Serialize, ToSchema)]
pub(super) struct Error {
    #[serde(skip)]
    status: StatusCode,
    /// What happened, and what to do next. For people.
    error: String,
}

impl Error {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { status, error: error.into() }
    }

    /// Converts an error, with `status` if the mistake is the caller's.
    pub fn blaming(status: StatusCode) -> impl Fn(anyhow::Error) -> Self {
        move |error| {
            let status = match error.downcast_ref() {
                Some(Refusal::Invalid(_)) => status,
                Some(Refusal::Unreachable(_)) => StatusCode::SERVICE_UNAVAILABLE,
                _ if error.is::<Problems>() || error.is::<BuildFailure>() => status,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            Self::new(status, format!("{error:#}").replace("ass --wait-for-hosts", "ass `wait_for_hosts`"))
        }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    /// The daemon refuses a well-formed question only if it is about a job that does not exist.
    fn from(error: E) -> Self {
        Self::blaming(StatusCode::NOT_FOUND)(error.into())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

/// Turns the framework's own refusals, which are plain text or empty, into the API's JSON errors.
pub(super) async fn as_json(response: Response) -> Response {
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !response.status().is_client_error() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let text = match axum::body::to_bytes(body, 16 << 10).await {
        Ok(bytes) if !bytes.is_empty() => String::from_utf8_lossy(&bytes)
            .replace("Failed to deserialize the JSON body into the target type", "the body is not as expected")
            .replace("Failed to deserialize query string", "a parameter is not as expected")
            .replace("to a `u64`", "as a whole number"),
        _ => head.status.canonical_reason().unwrap_or_default().to_lowercase(),
    };
    [CONTENT_TYPE, CONTENT_LENGTH].into_iter().for_each(|name| _ = head.headers.remove(name));
    (head.status, head.headers, Error::new(head.status, text)).into_response()
}
