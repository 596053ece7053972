//! The audit record.
//!
//! An entry passes the `limiter`, gets its number, and joins the `backlog` in memory. Nobody waits
//! for more. The `writer` thread appends it to a journal at once, and within a second commits it
//! to the `database`, where `retention` bounds it. The `reader` joins the database and the backlog.

mod backlog;
pub(crate) mod calls;
mod database;
pub(crate) mod lifecycle;
mod limiter;
mod reader;
mod retention;
mod settings;
mod writer;

use std::{path::Path, sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Metadata, Result, SandboxId,
    audit::{AuditEntry, AuditKind},
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::settings::AuditSettings;
use self::{backlog::Backlog, database::Database, limiter::Limiter, writer::Writer};
use crate::now;

/// The time between two summaries of a flood.
pub(crate) const SUMMARY_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct AuditLog {
    settings: AuditSettings,
    limiter: Mutex<Limiter>,
    backlog: Arc<Backlog>,
    /// `None` in a simulation, which has only the backlog.
    database: Option<Arc<Database>>,
    writer_ended: CancellationToken,
    detached: calls::DetachedCommands,
}

impl AuditLog {
    /// Opens the record in `directory`. A full disk or a damaged file does not make this fail.
    pub(crate) fn open(directory: Option<&Path>, settings: AuditSettings) -> Result<Arc<Self>> {
        let (backlog, writer_ended) = (Arc::new(Backlog::default()), CancellationToken::new());
        let report_end = writer_ended.clone().drop_guard();
        let database = directory.map(|directory| Arc::new(Database::new(directory)));
        if let Some(database) = &database {
            let writer = Writer::recover(database.clone(), backlog.clone(), settings.clone());
            std::thread::Builder::new().name("cubelet-audit".to_owned()).spawn(move || {
                writer.run();
                drop(report_end);
            })?;
        }
        let (limiter, detached) = Default::default();
        Ok(Arc::new(Self { settings, limiter, backlog, database, writer_ended, detached }))
    }

    /// Records an entry about a sandbox or, if such entries come too fast, counts it for a
    /// summary. It does no I/O, and can be called from any thread.
    pub(crate) fn record_about(&self, about: &Metadata, entry: AuditEntry) {
        self.record(entry.about(about));
    }

    /// Like [`Self::record_about`], for an entry that has its subject.
    pub(crate) fn record(&self, mut entry: AuditEntry) {
        if !self.settings.enabled && !matches!(entry.kind, AuditKind::Event | AuditKind::Lifecycle)
        {
            return;
        }
        entry.sanitize();
        // Many sandboxes can flood the writer together, each within its own allowance.
        let must_wait = entry.network.is_some() && self.room() == 0;
        let admitted = self.limiter.lock().admit(entry, now(), must_wait);
        admitted.into_iter().for_each(|entry| self.backlog.push(entry));
    }

    /// Records the summaries of what the limiter has held back.
    pub(crate) fn summarize(&self) {
        self.summarize_up_to(self.room());
    }

    fn summarize_up_to(&self, max: usize) {
        let summaries = self.limiter.lock().take_summaries(now(), max);
        summaries.into_iter().for_each(|entry| self.backlog.push(entry));
    }

    /// How many entries a flood can add before the writer has to catch up.
    fn room(&self) -> usize {
        if self.database.is_some() { self.backlog.room() } else { usize::MAX }
    }

    /// Frees the memory that is held for a sandbox or an object. Its entries stay.
    pub(crate) fn forget(&self, subject: SandboxId) {
        self.detached.forget(subject);
        let summaries = self.limiter.lock().forget(subject);
        summaries.into_iter().for_each(|entry| self.backlog.push(entry));
    }

    /// The sandboxes and objects for which memory is held.
    #[cfg(test)]
    pub(crate) fn subjects(&self) -> std::collections::BTreeSet<SandboxId> {
        self.limiter.lock().subjects()
    }

    /// Returns once every entry is durable, or cannot be, and the files are closed.
    pub(crate) async fn close(&self) {
        self.summarize_up_to(usize::MAX);
        self.backlog.close();
        self.writer_ended.cancelled().await;
    }
}

/// Ends the writer of an engine that has failed to start.
impl Drop for AuditLog {
    fn drop(&mut self) {
        self.backlog.close();
    }
}

#[cfg(test)]
mod tests;
