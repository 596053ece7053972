//! Posts entries to a collector, as OTLP logs.

use std::time::SystemTime;

use cubelet_sandbox_core::{Error, ErrorKind, Result, Timestamp, audit::AuditEntry};
use opentelemetry::{
    InstrumentationScope,
    logs::{LogRecord, Logger, LoggerProvider, Severity},
};
use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::logs::{LogBatch, LogExporter, SdkLogRecord, SdkLogger, SdkLoggerProvider};

use super::{Sink, json_line};
use crate::traces::{resource, signal_url};

const SCOPE: &str = "cubelet.audit";
const SETTING: &str = "auditExport.otlpEndpoint";

/// It calls the exporter itself, since the SDK's batches are dropped when they fail.
pub(super) struct Logs {
    exporter: opentelemetry_otlp::LogExporter,
    /// Only makes empty records.
    logger: SdkLogger,
}

impl Logs {
    pub(super) fn new(collector: &str) -> Result<Self> {
        let url = signal_url(SETTING, collector, "logs")?;
        let built =
            opentelemetry_otlp::LogExporter::builder().with_http().with_endpoint(url).build();
        let mut exporter = built.map_err(|error| Error::invalid(error).context(SETTING))?;
        exporter.set_resource(&resource());
        Ok(Self { exporter, logger: SdkLoggerProvider::builder().build().logger(SCOPE) })
    }

    fn record(&self, entry: &AuditEntry) -> Result<SdkLogRecord> {
        let mut record = self.logger.create_log_record();
        record.set_timestamp(SystemTime::UNIX_EPOCH + entry.time.since(Timestamp::default()));
        record.set_observed_timestamp(SystemTime::now());
        record.set_severity_number(if entry.failed { Severity::Warn } else { Severity::Info });
        record.set_body(json_line(entry)?.into());
        let attributes = [
            ("cubelet.kind", entry.kind.to_string()),
            ("cubelet.action", entry.action.clone()),
            ("cubelet.namespace", entry.namespace.to_string()),
            ("cubelet.name", entry.name.to_string()),
            ("cubelet.actor", entry.actor.clone()),
        ];
        record.add_attributes(attributes.into_iter().filter(|(_, value)| !value.is_empty()));
        Ok(record)
    }
}

impl Sink for Logs {
    fn send(&self, entries: &[AuditEntry]) -> Result<()> {
        let records = entries.iter().map(|entry| self.record(entry)).collect::<Result<Vec<_>>>()?;
        let scope = InstrumentationScope::builder(SCOPE).build();
        let batch = Vec::from_iter(records.iter().map(|record| (record, &scope)));
        let sent = futures_executor::block_on(self.exporter.export(LogBatch::new(&batch)));
        sent.map_err(|error| Error::new(ErrorKind::Unavailable, error))
    }
}
