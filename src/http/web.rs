//! The dashboard's files. They hold no data, so they need no token.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use super::Server;

macro_rules! embedded {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!(concat!("../web/", $path)))),*] };
}

const FILES: &[(&str, &str)] = &embedded![
    "app.js",
    "base.css",
    "components/charts.js",
    "components/log.js",
    "components/parts.js",
    "components/scatter.js",
    "components/terminal.js",
    "core/api.js",
    "core/format.js",
    "core/lib.js",
    "core/route.js",
    "core/scroll.js",
    "core/store.js",
    "icon.svg",
    "index.html",
    "pages.css",
    "pages/accuracy.js",
    "pages/cluster.js",
    "pages/hosts.js",
    "pages/job.js",
    "pages/job/graph.js",
    "pages/job/lanes.js",
    "pages/job/task.js",
    "pages/job/tasks.js",
    "pages/job/timeline.js",
    "pages/job/update.js",
    "pages/jobs.js",
    "pages/services.js",
    "pages/usage.js",
    "vendor/LICENCES.txt",
    "vendor/hooks.umd.js",
    "vendor/htm.umd.js",
    "vendor/preact.umd.js",
    "vendor/uPlot.iife.min.js",
    "vendor/uPlot.min.css",
];

pub(super) fn routes() -> Router<Arc<Server>> {
    FILES.iter().fold(Router::new(), |routes, &(path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/plain; charset=utf-8",
        };
        let route = format!("/{}", path.trim_end_matches("index.html"));
        routes.route(&route, get(async move || ([(CONTENT_TYPE, kind)], text)))
    })
}
