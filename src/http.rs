//! The daemon's HTTP port.

use anyhow::{Context, Result};
use apollo_process_node::daemon::Metrics;
use apollo_process_node::daemon::address;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;

const DEFAULT_PORT: u16 = 7478;

/// The default port may be another daemon's, which is no reason not to start. One that was asked for is.
pub async fn bind(asked: Option<&str>) -> Result<Option<TcpListener>> {
    match asked {
        Some("off") => Ok(None),
        Some(text) => {
            let address = address::resolve(text, DEFAULT_PORT).map_err(crate::usage)?[0];
            let bound = TcpListener::bind(address).await;
            bound
                .map(Some)
                .with_context(|| format!("cannot serve HTTP on {address}; choose another with --http, or `--http off`"))
        }
        None => {
            let bound = TcpListener::bind(("127.0.0.1", DEFAULT_PORT)).await;
            Ok(bound
                .inspect_err(|error| tracing::warn!(%error, "serving no HTTP, as port {DEFAULT_PORT} is not free"))
                .ok())
        }
    }
}

/// Called once the daemon is ready, so `/healthz` answers only then.
pub fn serve(listener: TcpListener, metrics: Metrics) {
    let scrape = async move || match metrics.text().await {
        Ok(text) => Ok(([(CONTENT_TYPE, Metrics::CONTENT_TYPE)], text)),
        Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n"))),
    };
    let routes = Router::new().route("/healthz", get(async || "ok\n")).route("/metrics", get(scrape));
    tokio::spawn(axum::serve(listener, routes).into_future());
}
