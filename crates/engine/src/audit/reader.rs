//! Streams the entries that a request asks for, a page at a time, from the database and the backlog.

use std::sync::Arc;

use cubelet_sandbox_core::{
    Error, Result, SandboxId,
    adapter::BoxStream,
    audit::{AuditEntry, AuditKind},
};
use cubelet_service::AuditRequest;
use futures_util::{TryStreamExt, stream};
use redb::ReadTransaction;

use super::{
    AuditLog,
    backlog::sequence_at,
    database::{BY_NAMESPACE, BY_SUBJECT, ENTRIES, Outcome, decode},
};
use crate::{blocking, stopped};

const PAGE_ENTRIES: usize = 256;

/// A request, and the numbers that are left to read.
#[derive(Clone)]
struct Query {
    request: AuditRequest,
    /// Include the node's own entries, which are in no namespace.
    with_node: bool,
    after: u64,
    up_to: u64,
}

/// The entries that match, and the last number that was looked at, if any was.
type Page = (Vec<AuditEntry>, Option<u64>);

impl AuditLog {
    /// The number of the newest entry.
    pub(crate) fn latest(&self) -> u64 {
        self.backlog.latest()
    }

    pub(crate) async fn read(
        self: &Arc<Self>,
        request: &AuditRequest,
        with_node: bool,
    ) -> Result<BoxStream<Result<AuditEntry>>> {
        if request.follow && request.newest_first {
            return Err(Error::invalid("give follow or newest_first, not both"));
        }
        let mut request = request.clone();
        if let (Ok(id), None) = (request.name.parse(), request.sandbox)
            && self.has_entries_of(id).await?
        {
            (request.sandbox, request.namespace, request.name) = (Some(id), "".into(), "".into());
        }
        let since = request.since.map_or(0, |time| sequence_at(time).saturating_sub(1));
        let up_to = if request.follow { u64::MAX } else { self.latest() };
        let query = Query { after: request.after.max(since), up_to, request, with_node };
        let state = (self.clone(), query, self.backlog.changed.subscribe());
        let pages = stream::try_unfold(state, |(log, mut query, mut changed)| async move {
            loop {
                let is_closed = *changed.borrow_and_update();
                match log.next_page(&mut query).await? {
                    Some(page) => {
                        let entries = stream::iter(page.into_iter().map(Ok::<_, Error>));
                        return Ok(Some((entries, (log, query, changed))));
                    }
                    None if !query.request.follow => return Ok(None),
                    None if is_closed => return Err(stopped()),
                    None => changed.changed().await.map_err(|_| stopped())?,
                }
            }
        });
        Ok(Box::pin(pages.try_flatten()))
    }

    async fn has_entries_of(&self, id: SandboxId) -> Result<bool> {
        let (recent, _) = self.backlog.read((0, u64::MAX), false, usize::MAX);
        let is_recent = recent.iter().any(|entry| entry.uid == id);
        let Some(database) = self.database.clone().filter(|_| !is_recent) else {
            return Ok(is_recent);
        };
        let find = move || database.read(|transaction| namespace_of(transaction, id));
        Ok(blocking(find).await?.flatten().is_some())
    }

    /// `None` if nothing is left to read, for now.
    async fn next_page(&self, query: &mut Query) -> Result<Option<Vec<AuditEntry>>> {
        let (newest_first, range) = (query.request.newest_first, (query.after, query.up_to));
        let (recent, floor) = self.backlog.read(range, newest_first, PAGE_ENTRIES);
        let stored = Query { up_to: query.up_to.min(floor), ..query.clone() };
        let (entries, last) = match recent.last() {
            _ if stored.after < stored.up_to && (recent.is_empty() || !newest_first) => {
                let end = if newest_first { stored.after + 1 } else { stored.up_to };
                let (entries, last) = self.stored_page(stored).await?;
                (entries, last.unwrap_or(end))
            }
            Some(last) => {
                let matching = recent.iter().filter(|entry| query.matches(entry));
                (matching.map(|entry| (**entry).clone()).collect(), last.sequence)
            }
            None => return Ok(None),
        };
        match newest_first {
            true => query.up_to = last.saturating_sub(1),
            false => query.after = last,
        }
        Ok(Some(entries))
    }

    async fn stored_page(&self, query: Query) -> Result<Page> {
        let Some(database) = self.database.clone() else { return Ok(Page::default()) };
        let page = blocking(move || database.read(|transaction| query.read(transaction)));
        Ok(page.await?.unwrap_or_default())
    }
}

fn namespace_of(transaction: &ReadTransaction, id: SandboxId) -> Outcome<Option<String>> {
    let index = transaction.open_table(BY_SUBJECT)?;
    let first = index.range((id.bits(), "", 0, 0)..)?.next().transpose()?;
    Ok(first.filter(|(key, _)| key.value().0 == id.bits()).map(|(key, _)| key.value().1.to_owned()))
}

impl Query {
    fn matches(&self, entry: &AuditEntry) -> bool {
        let AuditRequest { namespace, name, sandbox, kinds, since, .. } = &self.request;
        let is_nodes = self.with_node && entry.namespace.is_empty();
        (namespace.is_empty() || *namespace == entry.namespace || is_nodes)
            && (name.is_empty() || *name == entry.name)
            && sandbox.is_none_or(|id| id == entry.uid)
            && (kinds.is_empty() || kinds.contains(&entry.kind))
            && since.is_none_or(|time| time <= entry.time)
    }

    fn read(&self, transaction: &ReadTransaction) -> Outcome<Page> {
        let mut sequences = self.candidates(transaction)?;
        sequences.sort_unstable();
        if self.request.newest_first {
            sequences.reverse();
        }
        sequences.truncate(PAGE_ENTRIES);
        let (table, mut entries) = (transaction.open_table(ENTRIES)?, Vec::new());
        for sequence in &sequences {
            let entry = table.get(sequence)?.map(|json| decode(json.value())).transpose()?;
            entries.extend(entry.filter(|entry| self.matches(entry)));
        }
        Ok((entries, sequences.last().copied()))
    }

    /// The next numbers of each part of an index that the request concerns.
    fn candidates(&self, transaction: &ReadTransaction) -> Outcome<Vec<u64>> {
        let AuditRequest { namespace, sandbox, kinds, .. } = &self.request;
        let kinds = AuditKind::ALL.iter().filter(|it| kinds.is_empty() || kinds.contains(it));
        let (first, last, mut found) = (self.after + 1, self.up_to, Vec::new());
        if let Some(id) = *sandbox {
            let Some(own) = namespace_of(transaction, id)? else { return Ok(found) };
            let index = transaction.open_table(BY_SUBJECT)?;
            for kind in kinds {
                let key = |sequence| (id.bits(), own.as_str(), *kind as u8, sequence);
                let rows = index.range(key(first)..=key(last))?;
                found.extend(self.page_of(rows.map(|row| Ok(row?.0.value().3)))?);
            }
        } else if !namespace.is_empty() {
            let index = transaction.open_table(BY_NAMESPACE)?;
            for kind in kinds {
                for namespace in
                    [namespace.as_str()].into_iter().chain(self.with_node.then_some(""))
                {
                    let key = |sequence| (namespace, *kind as u8, sequence);
                    let rows = index.range(key(first)..=key(last))?;
                    found.extend(self.page_of(rows.map(|row| Ok(row?.0.value().2)))?);
                }
            }
        } else {
            let rows = transaction.open_table(ENTRIES)?.range(first..=last)?;
            found = self.page_of(rows.map(|row| Ok(row?.0.value())))?;
        }
        Ok(found)
    }

    fn page_of(&self, all: impl DoubleEndedIterator<Item = Outcome<u64>>) -> Outcome<Vec<u64>> {
        match self.request.newest_first {
            true => all.rev().take(PAGE_ENTRIES).collect(),
            false => all.take(PAGE_ENTRIES).collect(),
        }
    }
}
