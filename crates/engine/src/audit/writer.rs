//! The thread that stores entries: in a journal at once, which survives the daemon, and then in
//! the database, which survives a power cut.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    audit::{AuditEntry, AuditKind},
};

use super::{
    AuditSettings,
    backlog::{Backlog, sequence_at},
    database::Database,
    retention::{self, Limits},
};
use crate::{
    host::{Host, Linux},
    layout::make_private_dir,
    now,
};

const NICENESS: i32 = 10;
const COMMIT_DELAY: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(2);
const EXPIRY_PERIOD: Duration = Duration::from_secs(3600);
/// With so many entries, a commit does not wait.
const BATCH_ENTRIES: usize = 1024;
/// How many entries wait while commits fail. Beyond that the oldest are lost.
const MAX_PENDING: usize = 8192;
/// Space that the record leaves alone, so that it never takes what the store frees for deletes.
const MIN_FREE_BYTES: u64 = 8 << 20;
/// Entries take at most one part in this many of the filesystem.
const FILESYSTEM_DIVISOR: u64 = 50;

pub(super) struct Writer {
    database: Arc<Database>,
    backlog: Arc<Backlog>,
    settings: AuditSettings,
    /// The entries that the database lacks, with their JSON.
    pending: VecDeque<(Arc<AuditEntry>, Vec<u8>)>,
    journal: Option<File>,
    /// The lines in the journal.
    journaled: usize,
    lost: u64,
    is_failing: bool,
}

fn with_json(entry: Arc<AuditEntry>) -> (Arc<AuditEntry>, Vec<u8>) {
    let json = serde_json::to_vec(&*entry).expect("an entry is plain data");
    (entry, json)
}

impl Writer {
    /// Takes up the entries that an earlier engine left in the journal.
    pub(super) fn recover(
        database: Arc<Database>,
        backlog: Arc<Backlog>,
        settings: AuditSettings,
    ) -> Self {
        let stored = database.last_sequence().inspect_err(|error| tracing::warn!(%error));
        let (pending, journal, journaled, lost, is_failing) = Default::default();
        let mut this =
            Self { database, backlog, settings, pending, journal, journaled, lost, is_failing };
        let text = fs::read(this.journal_path()).unwrap_or_default();
        // A crash can cut a line short.
        let lines = text.split(|byte| *byte == b'\n');
        let mut left: Vec<Arc<AuditEntry>> =
            lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        left.sort_by_key(|entry| entry.sequence);
        this.journaled = left.len();
        let unknown = |_| left.first().map_or(sequence_at(now()), |it| it.sequence.max(1) - 1);
        let stored = stored.unwrap_or_else(unknown);
        left.retain(|entry| entry.sequence > stored);
        this.backlog.restore(stored, &left);
        this.pending = left.into_iter().map(with_json).collect();
        this.report_damage();
        this
    }

    pub(super) fn run(mut self) {
        // On Linux this concerns only the thread, which then does not preempt the call that woke it.
        let _ = rustix::process::nice(NICENESS);
        let mut due = Instant::now() + COMMIT_DELAY;
        while let Some(new) = self.backlog.take(due.saturating_duration_since(Instant::now())) {
            if !new.is_empty() && !self.is_failing {
                due = due.min(Instant::now() + COMMIT_DELAY);
            }
            self.append(new);
            if due <= Instant::now() || (self.pending.len() >= BATCH_ENTRIES && !self.is_failing) {
                let delay = self.commit();
                due = Instant::now() + delay;
            }
        }
        if !self.pending.is_empty() {
            self.commit();
        }
        self.database.close();
    }

    fn journal_path(&self) -> PathBuf {
        self.database.directory.join("journal")
    }

    /// The size of the filesystem. Fails if it is nearly full.
    fn check_space(&self) -> Result<u64> {
        make_private_dir(&self.database.directory)?;
        let (disk, _) = Linux.filesystem(&self.database.directory)?;
        match disk.available.bytes < MIN_FREE_BYTES {
            true => Err(Error::new(ErrorKind::ResourceExhausted, "less than 8 MiB is free")),
            false => Ok(disk.capacity.bytes),
        }
    }

    fn append(&mut self, new: Vec<Arc<AuditEntry>>) {
        // Each line starts with its line break, so one that was cut short spoils no other.
        let (mut lines, count) = (Vec::new(), new.len());
        for (entry, json) in new.into_iter().map(with_json) {
            lines.push(b'\n');
            lines.extend(&json);
            self.pending.push_back((entry, json));
        }
        let excess = self.pending.len().saturating_sub(MAX_PENDING);
        self.lost += self.pending.drain(..excess).count() as u64;
        if count == 0 || self.journaled >= MAX_PENDING {
            return;
        }
        if self.journal.is_none() && self.check_space().is_ok() {
            let mut options = File::options();
            options.create(true).append(true).mode(0o600);
            self.journal = options.open(self.journal_path()).ok();
        }
        // If this fails, so will the commit, which says why.
        if self.journal.as_mut().is_some_and(|file| file.write_all(&lines).is_ok()) {
            self.journaled += count;
        }
    }

    /// Returns the time until the next commit, if no entry comes.
    fn commit(&mut self) -> Duration {
        let stored = self.store();
        self.report_damage();
        let has_expired = match stored {
            Ok(has_expired) => has_expired,
            Err(error) => {
                if !std::mem::replace(&mut self.is_failing, true) {
                    tracing::error!(%error, "cannot write the audit record; entries wait in memory");
                }
                self.journal = None;
                return RETRY_DELAY;
            }
        };
        let last = self.pending.drain(..).next_back().map_or(0, |(entry, _)| entry.sequence);
        // Lines that stay are skipped at the next start.
        let _ = File::options().write(true).truncate(true).open(self.journal_path());
        (self.journaled, self.is_failing) = (0, false);
        let lost = std::mem::take(&mut self.lost) + self.backlog.release(last);
        if lost > 0 {
            self.warn("AuditEntriesLost", format!("{lost} entries could not be stored in time"));
        }
        if has_expired { COMMIT_DELAY } else { EXPIRY_PERIOD }
    }

    /// Returns whether expired entries are left.
    fn store(&self) -> Result<bool> {
        let AuditSettings { retention_days, namespace_size, total_size, .. } = &self.settings;
        let retention = Duration::from_secs(u64::from(*retention_days) * 24 * 3600);
        let limits = Limits {
            first_sequence: sequence_at(now()).saturating_sub(retention.as_micros() as u64),
            namespace_bytes: namespace_size.units(),
            total_bytes: total_size.units().min(self.check_space()? / FILESYSTEM_DIVISOR),
        };
        let mut has_expired = false;
        self.database.write(|tables| {
            tables.insert(self.pending.iter().map(|(entry, json)| (&**entry, &json[..])))?;
            retention::enforce(tables, limits).map(|left| has_expired = left)
        })?;
        Ok(has_expired)
    }

    fn report_damage(&self) {
        if self.database.take_damage() {
            let message = "audit/entries.redb is damaged, and is now audit/entries.damaged";
            self.warn("AuditRecordDamaged", format!("{message}; a new record begins"));
        }
    }

    fn warn(&self, reason: &str, message: String) {
        tracing::warn!(reason, "{message}");
        let mut entry = AuditEntry::new(AuditKind::Event, reason);
        (entry.failed, entry.message) = (true, message);
        self.backlog.push(entry);
    }
}
