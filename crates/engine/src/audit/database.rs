//! The record's redb file: entries by number, and indexes by namespace and by subject.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use cubelet_sandbox_core::{Context, Error, Result, audit::AuditEntry};
use parking_lot::RwLock;
use redb::{ReadTransaction, ReadableDatabase, ReadableTable, Table, TableDefinition};

const FILE: &str = "entries.redb";
const CACHE_BYTES: usize = 2 << 20;
/// What an entry is counted for besides its JSON: about its rows in the indexes.
const INDEX_BYTES: u64 = 128;

/// A namespace, a subject's ID and a kind. Space is counted, and taken back, by holder.
pub(super) type Holder<'a> = (&'a str, u64, u8);

pub(super) const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
/// Namespace, kind and number.
pub(super) const BY_NAMESPACE: TableDefinition<(&str, u8, u64), ()> =
    TableDefinition::new("by-namespace");
/// Subject, namespace, kind and number.
pub(super) const BY_SUBJECT: TableDefinition<(u64, &str, u8, u64), ()> =
    TableDefinition::new("by-subject");
const HOLDER_BYTES: TableDefinition<Holder<'static>, u64> = TableDefinition::new("holder-bytes");
const NAMESPACE_BYTES: TableDefinition<&str, u64> = TableDefinition::new("namespace-bytes");

pub(super) type Outcome<T> = Result<T, redb::Error>;

pub(super) fn decode(json: &[u8]) -> Outcome<AuditEntry> {
    serde_json::from_slice(json).map_err(|_| redb::Error::Corrupted("an entry".to_owned()))
}

fn is_damage(error: &redb::Error) -> bool {
    use io::ErrorKind::{InvalidData, UnexpectedEof};
    match error {
        redb::Error::Io(error) => matches!(error.kind(), InvalidData | UnexpectedEof),
        error => matches!(error, redb::Error::Corrupted(_)),
    }
}

pub(super) struct Database {
    pub(super) directory: PathBuf,
    /// The file is made by the first write. After an error, redb has to be opened again.
    open: RwLock<Option<redb::Database>>,
    is_closed: AtomicBool,
    was_damaged: AtomicBool,
}

impl Database {
    pub(super) fn new(directory: &Path) -> Self {
        let (open, is_closed, was_damaged) = Default::default();
        Self { directory: directory.to_owned(), open, is_closed, was_damaged }
    }

    /// Runs a query. With no entry ever stored, the result is `None`.
    pub(super) fn read<T>(
        &self,
        query: impl FnOnce(&ReadTransaction) -> Outcome<T>,
    ) -> Result<Option<T>> {
        if !self.directory.join(FILE).exists() {
            return Ok(None);
        }
        let result = self.with(|database| match query(&database.begin_read()?) {
            Err(redb::Error::TableDoesNotExist(_)) => Ok(None),
            result => result.map(Some),
        });
        result.context(|| "cannot read the audit record")
    }

    /// Makes changes durably, all or none.
    pub(super) fn write(&self, change: impl FnOnce(&mut Tables<'_>) -> Outcome<()>) -> Result<()> {
        self.with(|database| {
            let mut transaction = database.begin_write()?;
            // Otherwise the start after a crash would read the whole file.
            transaction.set_quick_repair(true);
            change(&mut Tables {
                entries: transaction.open_table(ENTRIES)?,
                by_namespace: transaction.open_table(BY_NAMESPACE)?,
                by_subject: transaction.open_table(BY_SUBJECT)?,
                holder_bytes: transaction.open_table(HOLDER_BYTES)?,
                namespace_bytes: transaction.open_table(NAMESPACE_BYTES)?,
            })?;
            Ok(transaction.commit()?)
        })
    }

    pub(super) fn last_sequence(&self) -> Result<u64> {
        let last = self.read(|transaction| {
            Ok(transaction.open_table(ENTRIES)?.last()?.map(|(sequence, _)| sequence.value()))
        });
        Ok(last?.flatten().unwrap_or(0))
    }

    /// Whether a damaged file was set aside since the last call.
    pub(super) fn take_damage(&self) -> bool {
        self.was_damaged.swap(false, Ordering::Relaxed)
    }

    /// Unlocks the file for the next engine.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.open.write().take();
    }

    fn with<T>(&self, work: impl FnOnce(&redb::Database) -> Outcome<T>) -> Result<T> {
        let attempt = || loop {
            if let Some(database) = &*self.open.read() {
                return work(database);
            }
            let mut open = self.open.write();
            if self.is_closed.load(Ordering::SeqCst) {
                return Err(redb::Error::DatabaseClosed);
            }
            if open.is_none() {
                let mut options = File::options();
                options.read(true).write(true).create(true).mode(0o600);
                let file = options.open(self.directory.join(FILE))?;
                *open = Some(redb::Builder::new().set_cache_size(CACHE_BYTES).create_file(file)?);
            }
        };
        // Redb panics on some damage, such as a file that is shorter than its header says.
        let panicked = |_| Err(redb::Error::Corrupted("redb has panicked".to_owned()));
        catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(panicked).map_err(|error| {
            let mut open = self.open.write();
            let _ = catch_unwind(AssertUnwindSafe(|| drop(open.take())));
            // Sandboxes must not be kept from running by their record.
            if is_damage(&error) {
                let path = self.directory.join(FILE);
                let moved = fs::rename(&path, path.with_extension("damaged"));
                self.was_damaged.fetch_or(moved.is_ok(), Ordering::Relaxed);
            }
            match error {
                redb::Error::Io(error) => error.into(),
                redb::Error::DatabaseClosed => crate::stopped(),
                error => Error::internal(error),
            }
        })
    }
}

/// The tables of a write.
pub(super) struct Tables<'a> {
    pub(super) entries: Table<'a, u64, &'static [u8]>,
    pub(super) by_namespace: Table<'a, (&'static str, u8, u64), ()>,
    pub(super) by_subject: Table<'a, (u64, &'static str, u8, u64), ()>,
    pub(super) holder_bytes: Table<'a, Holder<'static>, u64>,
    pub(super) namespace_bytes: Table<'a, &'static str, u64>,
}

impl Tables<'_> {
    /// Adds entries with their JSON, except those that are there.
    pub(super) fn insert<'a>(
        &mut self,
        entries: impl Iterator<Item = (&'a AuditEntry, &'a [u8])>,
    ) -> Outcome<()> {
        let mut added = BTreeMap::<Holder<'a>, u64>::new();
        for (entry, json) in entries {
            let (namespace, subject, kind) = holder_of(entry);
            if self.entries.insert(entry.sequence, json)?.is_none() {
                self.by_namespace.insert((namespace, kind, entry.sequence), ())?;
                self.by_subject.insert((subject, namespace, kind, entry.sequence), ())?;
                *added.entry(holder_of(entry)).or_default() += json.len() as u64 + INDEX_BYTES;
            }
        }
        added.into_iter().try_for_each(|(holder, bytes)| self.count(holder, |held| held + bytes))
    }

    /// Removes an entry that exists, and returns the bytes that it was counted for.
    pub(super) fn remove(&mut self, sequence: u64) -> Outcome<u64> {
        let (entry, bytes) = match self.entries.remove(sequence)? {
            Some(json) => (decode(json.value())?, json.value().len() as u64 + INDEX_BYTES),
            None => return Err(redb::Error::Corrupted("an index".to_owned())),
        };
        let (namespace, subject, kind) = holder_of(&entry);
        self.by_namespace.remove((namespace, kind, sequence))?;
        self.by_subject.remove((subject, namespace, kind, sequence))?;
        self.count(holder_of(&entry), |held| held.saturating_sub(bytes)).map(|()| bytes)
    }

    fn count(&mut self, holder: Holder<'_>, change: impl Fn(u64) -> u64) -> Outcome<()> {
        let held = self.holder_bytes.get(holder)?.map_or(0, |it| it.value());
        match change(held) {
            0 => self.holder_bytes.remove(holder)?,
            bytes => self.holder_bytes.insert(holder, bytes)?,
        };
        let held = self.namespace_bytes.get(holder.0)?.map_or(0, |it| it.value());
        match change(held) {
            0 => self.namespace_bytes.remove(holder.0)?,
            bytes => self.namespace_bytes.insert(holder.0, bytes)?,
        };
        Ok(())
    }
}

fn holder_of(entry: &AuditEntry) -> Holder<'_> {
    (&entry.namespace, entry.uid.bits(), entry.kind as u8)
}
