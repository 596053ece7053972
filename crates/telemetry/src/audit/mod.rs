//! Sends the audit record out, in order and at least once.
//!
//! The record is the queue, so a slow or dead receiver holds up nobody. A file for each receiver
//! says how far it has got.

mod file;
#[cfg(feature = "otlp")]
mod otlp;

use std::{path::Path, sync::Arc, time::Duration};

use cubelet_events::Backoff;
use cubelet_sandbox_core::{Error, Result, audit::AuditEntry, printable_json};
use cubelet_service::{Audit, AuditRequest};
use cubelet_tree::Cursor;
use futures_util::StreamExt;
use tokio::{
    sync::watch,
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};

const BATCH_ENTRIES: usize = 512;
/// Lets entries gather, so that a busy node does not flush or post for each.
const BATCH_DELAY: Duration = Duration::from_millis(200);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// How long the daemon's exit waits for receivers.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// A receiver of entries.
trait Sink: Send + Sync {
    /// Blocks until the receiver has all of them.
    fn send(&self, entries: &[AuditEntry]) -> Result<()>;
}

fn json_line(entry: &AuditEntry) -> Result<String> {
    serde_json::to_string(entry).map(|json| printable_json(&json)).map_err(Error::internal)
}

/// The receivers that the operator has named, and their tasks.
pub struct AuditExport {
    sinks: Vec<(&'static str, Arc<dyn Sink>)>,
    tasks: JoinSet<()>,
    is_closing: watch::Sender<bool>,
}

impl AuditExport {
    /// Checks the receivers: a file for JSON lines, and the base URL of an OTLP collector.
    pub fn new(file: Option<&Path>, collector: Option<&str>) -> Result<Self> {
        let mut sinks: Vec<(_, Arc<dyn Sink>)> = Vec::new();
        if let Some(path) = file {
            sinks.push(("file", Arc::new(file::JsonLines::new(path)?)));
        }
        #[cfg(feature = "otlp")]
        if let Some(collector) = collector {
            sinks.push(("otlp", Arc::new(otlp::Logs::new(collector)?)));
        }
        #[cfg(not(feature = "otlp"))]
        if collector.is_some() {
            return Err(crate::traces::not_built("auditExport.otlpEndpoint"));
        }
        Ok(Self { sinks, tasks: JoinSet::new(), is_closing: watch::Sender::new(false) })
    }

    /// Sends each receiver what it lacks, and then new entries. Cursors are kept in `directory`.
    pub fn start(&mut self, audit: &Arc<dyn Audit>, directory: &Path) {
        for (name, sink) in self.sinks.clone() {
            let cursor = Cursor::new(directory.join(format!("exported-{name}")));
            self.tasks.spawn(export(
                audit.clone(),
                name,
                sink,
                cursor,
                self.is_closing.subscribe(),
            ));
        }
    }

    /// Sends the last entries of an engine that has shut down. The next daemon sends what is left.
    pub async fn finish(self) {
        self.is_closing.send_replace(true);
        let _ = timeout(FLUSH_TIMEOUT, self.tasks.join_all()).await;
    }
}

async fn export(
    audit: Arc<dyn Audit>,
    name: &str,
    sink: Arc<dyn Sink>,
    cursor: Cursor,
    mut is_closing: watch::Receiver<bool>,
) {
    let (mut request, mut failures) = (AuditRequest::default(), 0);
    (request.after, request.follow) = (cursor.load(), true);
    loop {
        let followed = async {
            let mut batches = audit.audit(&request).await?.ready_chunks(BATCH_ENTRIES);
            while let Some(batch) = batches.next().await {
                // An error is the stream's last item.
                let end = batch.last().and_then(|last| last.as_ref().err().cloned());
                let entries = Vec::from_iter(batch.into_iter().flatten());
                let is_behind = entries.len() >= BATCH_ENTRIES / 2;
                if let Some(last) = entries.last().map(|entry| entry.sequence) {
                    let (sink, cursor) = (sink.clone(), cursor.clone());
                    // If the cursor cannot be saved, the next daemon repeats these.
                    let send = move || sink.send(&entries).map(|()| drop(cursor.save(last)));
                    spawn_blocking(send).await.map_err(Error::internal)??;
                    (request.after, failures) = (last, 0);
                }
                end.map_or(Ok(()), Err)?;
                if !is_behind {
                    sleep(BATCH_DELAY).await;
                }
            }
            Ok::<_, Error>(())
        };
        let ended = followed.await;
        failures += 1;
        // The engine's shutdown ends the stream too, and that is worth no warning.
        if timeout(BACKOFF.delay(failures), is_closing.wait_for(|it| *it)).await.is_ok() {
            return;
        }
        if let Err(error) = ended {
            tracing::warn!(%error, receiver = name, "cannot export the audit record; trying again");
        }
    }
}
