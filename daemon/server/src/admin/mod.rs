//! The admin port: probes, metrics, the cache's report and its page. It shows no prompt, token, key or salt.

mod exposition;
mod metrics;
mod report;

use std::sync::Arc;

use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use axum::{Json, Router};

use self::report::Report;
use crate::http::unknown;
use crate::replica::Replica;

/// Even a tenant's name that got into the page as markup could load and run nothing.
const CONTENT_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

type Shared = State<Arc<Replica>>;

pub fn router(replica: Arc<Replica>) -> Router {
    Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("page/index.html")))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("page/page.css")))
        .route("/page.js", asset(SCRIPT, include_str!("page/page.js")))
        .route("/charts.js", asset(SCRIPT, include_str!("page/charts.js")))
        .route("/elements.js", asset(SCRIPT, include_str!("page/elements.js")))
        .route("/format.js", asset(SCRIPT, include_str!("page/format.js")))
        .route("/report.js", asset(SCRIPT, include_str!("page/report.js")))
        .route("/tenants.js", asset(SCRIPT, include_str!("page/tenants.js")))
        .route("/healthz", get(async |State(replica): Shared| blocking(move || probe(liveness(&replica))).await))
        .route("/readyz", get(async |State(replica): Shared| probe(replica.readiness())))
        .route("/cache", get(async |State(replica): Shared| blocking(move || Json(Report::of(&replica))).await))
        .route("/metrics", get(async |State(replica): Shared| blocking(move || scrape(&replica)).await))
        .fallback(async |head: Parts| unknown::on_admin_port(StatusCode::NOT_FOUND, &head))
        .method_not_allowed_fallback(async |head: Parts| unknown::on_admin_port(StatusCode::METHOD_NOT_ALLOWED, &head))
        .with_state(replica)
}

fn asset(content_type: &'static str, body: &'static str) -> MethodRouter<Arc<Replica>> {
    get(async move || ([(header::CONTENT_TYPE, content_type), (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY)], body))
}

/// The engine's lock can be slow to come, and a report on thousands of tenants is slow to write.
async fn blocking<R: IntoResponse>(work: impl FnOnce() -> R + Send + 'static) -> Response {
    let response = tokio::task::spawn_blocking(|| work().into_response()).await;
    response.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

fn liveness(replica: &Replica) -> Result<(), &'static str> {
    match replica.state() {
        Some(state) if !state.model.engine.is_healthy() => Err("the engine has failed, or makes no progress"),
        _ => Ok(()),
    }
}

fn probe(verdict: Result<(), &str>) -> (StatusCode, String) {
    match verdict {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
    }
}

fn scrape(replica: &Replica) -> Response {
    match metrics::render(replica) {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
