//! One OTLP span for each request, if the standard variables name a collector.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Context as _, Result, ensure};
use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracerProvider, Span};

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The setting for traces, or else the one for all signals.
fn otlp(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

pub fn start(model_name: &str) -> Result<()> {
    let is_disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || variable("OTEL_TRACES_EXPORTER").is_some_and(|value| value == "none");
    if is_disabled || otlp("ENDPOINT").is_none() {
        return Ok(());
    }
    let is_spoken = otlp("PROTOCOL").is_none_or(|protocol| protocol == "http/protobuf");
    ensure!(is_spoken, "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors take on port 4318");
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build().context("cannot export traces")?;
    let resource = Resource::builder()
        .with_service_name(variable("OTEL_SERVICE_NAME").unwrap_or("kvlodge".into()))
        .with_attribute(KeyValue::new("kvlodge.model", model_name.to_owned()));
    _ = PROVIDER
        .set(SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource.build()).build());
    Ok(())
}

/// Continues the trace that the request's `traceparent` names. The span ends when it is dropped.
pub fn span(route: &'static str, headers: &HeaderMap) -> Option<Span> {
    let tracer = PROVIDER.get()?.tracer("kvlodge");
    let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    let carrier: HashMap<String, String> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
    Some(tracer.span_builder(route).with_kind(SpanKind::Server).start_with_context(&tracer, &parent))
}

/// Sends the spans that are still queued.
pub fn finish() {
    _ = PROVIDER.get().map(SdkTracerProvider::shutdown);
}
