//! Exports each request, and the steps that it causes, by OTLP.

use std::{cell::RefCell, collections::HashMap, fmt::Debug, time::Duration};

use cubelet_sandbox_core::{Error, Result};
use opentelemetry::{
    ContextGuard,
    propagation::TextMapPropagator,
    trace::{Span as _, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{SdkTracerProvider, Span, SpanData, SpanProcessor},
};
use tracing::{
    Level, Metadata,
    field::{Field, Visit},
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, Registry, filter::dynamic_filter_fn, layer::Context};

/// How long the daemon's exit waits for a collector.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// Flushes the remaining spans when it is dropped.
pub(super) struct Exporter(SdkTracerProvider);

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// Where a collector takes traces or logs. It also readies TLS. An error starts with `setting`.
pub(super) fn signal_url(setting: &str, collector: &str, signal: &str) -> Result<String> {
    let url =
        url::Url::parse(collector).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let how = "write a collector's HTTP address, such as http://localhost:4318";
    let url = url.ok_or_else(|| Error::invalid(how).context(setting))?;
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(format!("{}/v1/{signal}", url.as_str().trim_end_matches('/')))
}

pub(super) fn resource() -> Resource {
    let name = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "cubelet".to_owned());
    Resource::builder().with_service_name(name).build()
}

/// Starts the exporter. `collector` is a base URL, as in `OTEL_EXPORTER_OTLP_ENDPOINT`.
pub(super) fn start(collector: &str) -> Result<(impl Layer<Registry> + use<>, Exporter)> {
    let endpoint = signal_url("otlpEndpoint", collector, "traces")?;
    let exporter = SpanExporter::builder().with_http().with_endpoint(endpoint).build();
    let exporter = exporter.map_err(|error| Error::invalid(error).context("otlpEndpoint"))?;
    let provider = SdkTracerProvider::builder()
        .with_resource(resource())
        .with_span_processor(NameByMethod)
        .with_batch_exporter(exporter)
        .build();
    let spans = tracing_opentelemetry::layer()
        .with_tracer(provider.tracer("cubelet"))
        .with_context_activation(false)
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false);
    let layer = EnterCaller.and_then(spans).and_then(LeaveCaller);
    Ok((layer.with_filter(dynamic_filter_fn(is_exported)), Exporter(provider)))
}

/// Only requests are exported. Background work, such as a set's refill, would flood the collector.
fn is_exported(metadata: &Metadata<'_>, context: &Context<'_, Registry>) -> bool {
    let is_in_request = || context.lookup_current().is_some();
    metadata.target().starts_with("cubelet")
        && match metadata.name() {
            "request" => true,
            "step" => is_in_request(),
            _ => metadata.is_event() && *metadata.level() <= Level::WARN && is_in_request(),
        }
}

/// Viewers group spans by name, so each request is called after its method.
#[derive(Debug)]
struct NameByMethod;

impl SpanProcessor for NameByMethod {
    fn on_start(&self, span: &mut Span, _: &opentelemetry::Context) {
        let attributes = span.exported_data().map(|data| data.attributes).unwrap_or_default();
        if let Some(method) = attributes.iter().find(|each| each.key.as_str() == "method") {
            span.update_name(method.value.to_string());
        }
    }

    fn on_end(&self, _: SpanData) {}

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

thread_local! {
    static CALLER: RefCell<Option<ContextGuard>> = const { RefCell::new(None) };
}

/// Makes the span in a `traceparent` field the current one while the exporter's layer sees the new
/// span. So API servers need only name the header, and do not depend on OpenTelemetry.
struct EnterCaller;
struct LeaveCaller;

impl Layer<Registry> for EnterCaller {
    fn on_new_span(&self, fields: &Attributes<'_>, _: &Id, _: Context<'_, Registry>) {
        let mut headers = Headers::default();
        fields.record(&mut headers);
        if !headers.0.is_empty() {
            CALLER.set(Some(TraceContextPropagator::new().extract(&headers.0).attach()));
        }
    }
}

impl Layer<Registry> for LeaveCaller {
    fn on_new_span(&self, _: &Attributes<'_>, _: &Id, _: Context<'_, Registry>) {
        CALLER.take();
    }
}

#[derive(Default)]
struct Headers(HashMap<String, String>);

impl Visit for Headers {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "traceparent" {
            self.0.insert(field.name().to_owned(), value.to_owned());
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}
