//! The routes under `/api/v1`, the OpenAPI document that is made from them, and what their lists have in common.

mod accuracy;
mod cluster;
mod events;
mod graph;
mod jobs;
mod logs;
mod page;
mod steer;
mod submit;
mod tasks;
mod timeline;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::page::BASE;
use super::error::{self, Error};
use super::{Server, guard};
use crate::output::json;

/// Jobs, tasks, logs, hosts and accuracy. `apollo dashboard --json` prints the token. Later versions may add routes,
/// fields and values. A list is one page of an array, with a `Link` header for the next page if there may be one.
#[derive(OpenApi)]
#[openapi(
    info(title = "Apollo", version = "1"),
    servers((url = "/api/v1")),
    components(schemas(Error, json::By, json::Payer, cluster::HostOrder, tasks::TaskOrder, logs::Stream))
)]
struct Document;

fn described() -> (Router<Arc<Server>>, utoipa::openapi::OpenApi) {
    OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(jobs::list_jobs, submit::submit_job))
        .routes(routes!(jobs::get_job))
        .routes(routes!(jobs::cancel_job))
        .routes(routes!(jobs::retry_job))
        .routes(routes!(steer::hold_job))
        .routes(routes!(steer::release_job))
        .routes(routes!(steer::update_job))
        .routes(routes!(steer::cancel_task))
        .routes(routes!(tasks::list_tasks))
        .routes(routes!(tasks::get_task))
        .routes(routes!(tasks::explain_task))
        .routes(routes!(logs::get_log))
        .routes(routes!(graph::get_graph))
        .routes(routes!(timeline::get_timeline))
        .routes(routes!(events::follow_job))
        .routes(routes!(events::follow_cluster))
        .routes(routes!(cluster::list_hosts))
        .routes(routes!(cluster::list_groups))
        .routes(routes!(cluster::list_pools))
        .routes(routes!(cluster::list_services))
        .routes(routes!(cluster::list_running))
        .routes(routes!(cluster::list_usage))
        .routes(routes!(cluster::get_cluster))
        .routes(routes!(cluster::get_backlog))
        .routes(routes!(cluster::get_session))
        .routes(routes!(accuracy::get_accuracy))
        .routes(routes!(accuracy::get_survey))
        .split_for_parts()
}

pub(super) fn routes(server: &Arc<Server>) -> Router<Arc<Server>> {
    let unknown =
        async || Error::new(StatusCode::NOT_FOUND, format!("there is no such route; {BASE}/openapi.json lists them"));
    let api = described().0.fallback(unknown).layer(DefaultBodyLimit::max(submit::LARGEST_BODY));
    let api = api.layer(from_fn_with_state(server.clone(), guard::check_token));
    let api = api.route("/openapi.json", get(async || Json(document())));
    Router::new().nest(BASE, api.layer(map_response(error::as_json)))
}

/// The OpenAPI document: the derived one, with the token and the errors that hold for every route.
fn document() -> Value {
    let mut document = json!(described().1);
    document["components"]["securitySchemes"] = json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["security"] = json!([{ "token": [] }]);
    let refusals = [
        ("400", "A parameter makes no sense."),
        ("401", "The token is missing or wrong."),
        ("403", "The Host or the Origin is not this server's, or the token can only look."),
        ("404", "There is no such job, task or attempt."),
        ("500", "A disk or a host failed at its part."),
        ("503", "The ledger or a host is out of reach. Asking again may help."),
    ];
    let body = json!({ "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } });
    for (status, description) in refusals {
        document["components"]["responses"][status] = json!({ "description": description, "content": body });
    }
    for operation in members(&mut document["paths"]).flat_map(members) {
        for (status, _) in refusals {
            operation["responses"][status] = json!({ "$ref": format!("#/components/responses/{status}") });
        }
    }
    let new_job = &mut document["components"]["schemas"]["NewJob"];
    new_job["oneOf"] = json!([{ "required": ["toml"] }, { "required": ["command"] }]);
    new_job["examples"] = json!([{ "command": ["echo", "hello"] }, { "toml": "[step.greet]\nrun = 'echo hello'" }]);
    members(&mut document["components"]["schemas"]).for_each(require_nullable);
    document
}

fn members(object: &mut Value) -> impl Iterator<Item = &mut Value> {
    object.as_object_mut().into_iter().flat_map(|object| object.values_mut())
}

/// Marks a schema's nullable fields as required, since an answer's field that has no value is null and not absent.
fn require_nullable(schema: &mut Value) {
    let is_null = |kind: &Value| *kind == "null" || kind["type"] == "null";
    let is_nullable =
        |field: &Value| ["type", "oneOf"].iter().filter_map(|key| field[key].as_array()).flatten().any(is_null);
    let fields = schema["properties"].as_object().into_iter().flatten();
    let nullable = fields.filter(|(_, field)| is_nullable(field)).map(|(name, _)| json!(name));
    let required: Vec<_> = schema["required"].as_array().into_iter().flatten().cloned().chain(nullable).collect();
    if !required.is_empty() {
        schema["required"] = required.into();
    }
    schema.get_mut("allOf").and_then(Value::as_array_mut).into_iter().flatten().for_each(require_nullable);
}

#[cfg(test)]
mod tests {
    /// The document is kept in docs/ so that a change to the API shows in the diff, and the dashboard's types follow it.
    #[test]
    fn the_published_document_is_the_one_that_is_served() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");
        let served = format!("{:#}\n", super::document());
        if std::env::var("INSTA_UPDATE").as_deref() == Ok("always") {
            std::fs::write(path, &served).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == served, "run this test with INSTA_UPDATE=always");
    }
}
