//! The index of sandboxes, by ID and by name, with lists and watches.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    future::ready,
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{
    DEFAULT_NAMESPACE, Error, ErrorKind, Metadata, Name, Namespace, Origin, Result, Sandbox,
    SandboxId,
    adapter::BoxStream,
    machine::Input,
    object::{Kind, ObjectKey},
};
use cubelet_service::{Action, Applied, Change, Filter, ListRequest, Page, SandboxRef};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::{
    Handle, View,
    controllers::volumes::{VolumeUsers, uses_claim},
    history::History,
};

const MAX_PAGE: usize = 500;
const MAX_HISTORY: usize = 4096;

/// Namespace, name and ID. A sandbox whose cleanup is stuck is listed beside its name's next user.
type Key = (Namespace, Name, SandboxId);

#[derive(Clone)]
struct Transition {
    before: Option<Arc<Sandbox>>,
    after: Arc<Sandbox>,
    listed: bool,
}

#[derive(Default)]
struct Index {
    owners: BTreeMap<SandboxId, Handle>,
    names: HashMap<(Namespace, Name), SandboxId>,
    listed: BTreeMap<Key, Arc<Sandbox>>,
    /// The hibernated sandboxes, which have a name and no place on the node.
    dormant: HashSet<SandboxId>,
}

pub(crate) struct SandboxIndex {
    index: Mutex<Index>,
    history: Arc<History<Transition>>,
}

fn key(metadata: &Metadata) -> Key {
    (metadata.namespace.clone(), metadata.name.clone(), metadata.uid)
}

fn name_key(metadata: &Metadata) -> (Namespace, Name) {
    (metadata.namespace.clone(), metadata.name.clone())
}

impl SandboxIndex {
    /// Revisions of one epoch lie above all of the last, so not every one of them has to be stored.
    pub(crate) fn new(epoch: u64) -> Self {
        Self { index: Mutex::default(), history: History::new(epoch << 32, MAX_HISTORY) }
    }

    /// How many sandboxes count towards the node's limit.
    pub(crate) fn count(&self) -> usize {
        self.index.lock().places()
    }

    pub(crate) fn is_dormant(&self, id: SandboxId) -> bool {
        self.index.lock().dormant.contains(&id)
    }

    pub(crate) fn set_dormant(&self, id: SandboxId, is_dormant: bool) {
        let dormant = &mut self.index.lock().dormant;
        if is_dormant {
            dormant.insert(id)
        } else {
            dormant.remove(&id)
        };
    }

    /// Gives a hibernated sandbox a place again, if fewer than `max` are taken.
    pub(crate) fn wake(&self, id: SandboxId, max: usize) -> Result<()> {
        let mut index = self.index.lock();
        index.require_place(max).map(|()| _ = index.dormant.remove(&id))
    }

    /// Registers a new sandbox, if its name is free and there are fewer than `max`.
    pub(crate) fn admit(&self, metadata: &Metadata, owner: Handle, max: usize) -> Result<()> {
        let mut index = self.index.lock();
        if index.names.contains_key(&name_key(metadata)) {
            let (name, namespace) = (&metadata.name, &metadata.namespace);
            let message = format_args!(
                "sandbox {name} already exists in namespace {namespace}; remove it, or choose \
                 another name"
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        if index.owners.contains_key(&metadata.uid) {
            let message = format_args!("another sandbox has just taken the ID {}", metadata.uid);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        index.require_place(max)?;
        index.names.insert(name_key(metadata), metadata.uid);
        index.owners.insert(metadata.uid, owner);
        Ok(())
    }

    /// Registers a sandbox from the store.
    pub(crate) fn adopt(&self, metadata: &Metadata, owner: Handle, holds_name: bool) {
        let mut index = self.index.lock();
        index.names.extend(holds_name.then(|| (name_key(metadata), metadata.uid)));
        index.owners.insert(metadata.uid, owner);
    }

    /// Publishes a sandbox's new state under a new revision, or takes it off the list. `show` puts
    /// it in the owner's view, under the same lock: whoever hears of a change then also finds it.
    pub(crate) fn publish(
        &self,
        mut sandbox: Sandbox,
        holds_name: bool,
        listed: bool,
        show: impl FnOnce(Arc<Sandbox>),
    ) {
        let mut index = self.index.lock();
        sandbox.metadata.revision = self.history.latest() + 1;
        let after = Arc::new(sandbox);
        if !holds_name {
            index.free_name(&after.metadata);
        }
        let before = match listed {
            true => index.listed.insert(key(&after.metadata), after.clone()),
            false => index.listed.remove(&key(&after.metadata)),
        };
        if listed || before.is_some() {
            self.history.push(Transition { before, after: after.clone(), listed });
        }
        show(after);
    }

    /// Drops a sandbox that is not listed.
    pub(crate) fn forget(&self, metadata: &Metadata) {
        let mut index = self.index.lock();
        index.free_name(metadata);
        index.owners.remove(&metadata.uid);
        index.dormant.remove(&metadata.uid);
    }

    pub(crate) fn owner(&self, id: SandboxId) -> Option<Handle> {
        self.index.lock().owners.get(&id).cloned()
    }

    /// The sandbox of a key. `None` also for a key of another kind.
    pub(crate) fn named(&self, key: &ObjectKey) -> Option<Handle> {
        let name =
            (key.kind == Kind::Sandbox).then(|| (key.namespace.clone(), key.name.clone()))?;
        let index = self.index.lock();
        index.owners.get(index.names.get(&name)?).cloned()
    }

    /// The sandboxes of a namespace that are not gone.
    pub(crate) fn in_namespace(&self, namespace: &str) -> Vec<Arc<Sandbox>> {
        self.starting_with(namespace, "")
    }

    /// The sandboxes that a set or a template made, and that are neither gone nor claimed.
    pub(crate) fn made_by(&self, parent: &Metadata, origin: &Origin) -> Vec<Arc<Sandbox>> {
        let mut made = self.starting_with(&parent.namespace, &parent.name);
        made.retain(|each| each.metadata.origin == *origin);
        made
    }

    fn starting_with(&self, namespace: &str, prefix: &str) -> Vec<Arc<Sandbox>> {
        let index = self.index.lock();
        let from = index.listed.range((namespace.into(), prefix.into(), SandboxId::default())..);
        from.take_while(|((own, name, _), _)| own == namespace && name.starts_with(prefix))
            .map(|(_, sandbox)| sandbox.clone())
            .filter(|each| index.names.get(&name_key(&each.metadata)) == Some(&each.metadata.uid))
            .collect()
    }

    pub(crate) fn owners(&self) -> Vec<Handle> {
        self.index.lock().owners.values().cloned().collect()
    }

    /// The state of every sandbox that is not gone.
    pub(crate) fn views(&self) -> impl Iterator<Item = View> + use<> {
        self.owners().into_iter().map(|owner| owner.view()).filter(|view| !view.gone)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.index.lock().owners.is_empty()
    }

    /// An ID is tried first, so that nobody can take over another sandbox's ID as a name.
    pub(crate) fn find(&self, target: &SandboxRef) -> Result<Handle> {
        let index = self.index.lock();
        let namespace =
            if target.namespace.is_empty() { DEFAULT_NAMESPACE } else { &target.namespace };
        let by_id = target.name.parse().ok().and_then(|id| index.owners.get(&id)).filter(|owner| {
            let (found, name, id) = key(&owner.sandbox().metadata);
            let in_scope = target.namespace.is_empty() || found == namespace;
            let holds_name = index.names.get(&(found.clone(), name.clone())) == Some(&id);
            in_scope && (holds_name || index.listed.contains_key(&(found, name, id)))
        });
        let by_name = || {
            let name = (Namespace::from(namespace), target.name.clone());
            let stuck = || {
                let first = (name.0.clone(), name.1.clone(), SandboxId::default());
                let (found, _) = index.listed.range(first..).next()?;
                (found.0 == name.0 && found.1 == name.1).then_some(&found.2)
            };
            index.owners.get(index.names.get(&name).or_else(stuck)?)
        };
        by_id.or_else(by_name).cloned().ok_or_else(|| {
            let name: String = target.name.chars().take(128).collect();
            let message = format_args!("there is no sandbox {name:?} in namespace {namespace:.64}");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub(crate) fn list(&self, request: &ListRequest) -> Result<Page> {
        let start = match request.page_token.as_str() {
            "" => Bound::Unbounded,
            token => Bound::Excluded(parse_token(token)?),
        };
        let size =
            Some(request.page_size).filter(|size| (1..MAX_PAGE).contains(size)).unwrap_or(MAX_PAGE);
        let index = self.index.lock();
        let all = index.listed.range((start, Bound::Unbounded)).map(|(_, sandbox)| sandbox);
        let mut matching = all.filter(|sandbox| request.filter.matches(sandbox));
        let sandboxes: Vec<_> = matching.by_ref().take(size).cloned().collect();
        let last = sandboxes.last().filter(|_| matching.next().is_some());
        let token = last
            .map(|last| key(&last.metadata))
            .map(|(namespace, name, id)| format!("{namespace}/{name}/{id}"));
        let mut page = Page::default();
        (page.sandboxes, page.revision) = (sandboxes, self.history.latest());
        page.next_page_token = token.unwrap_or_default();
        Ok(page)
    }

    pub(crate) fn watch(
        &self,
        filter: Filter,
        from: Option<u64>,
    ) -> Result<BoxStream<Result<Change>>> {
        let index = self.index.lock();
        let existing = index.listed.values().filter(|each| from.is_none() && filter.matches(each));
        let existing: Vec<_> = existing.map(|sandbox| Ok(Change::Added(sandbox.clone()))).collect();
        let transitions = self.history.follow(from.unwrap_or(self.history.latest()))?;
        let changes = transitions.try_filter_map(move |Transition { before, after, listed }| {
            let was = before.is_some_and(|before| filter.matches(&before));
            ready(Ok(match (was, listed && filter.matches(&after)) {
                (false, true) => Some(Change::Added(after)),
                (true, true) => Some(Change::Modified(after)),
                (true, false) => Some(Change::Deleted(after)),
                (false, false) => None,
            }))
        });
        Ok(Box::pin(stream::iter(existing).chain(changes)))
    }

    /// Notifies the sandboxes that may refer to the changed objects.
    pub(crate) async fn notify_dependents(&self, changes: &[Applied]) {
        let is_referable = |change: &&Applied| {
            !matches!(change.action, Action::Unchanged | Action::NotFound)
                && change.key.kind < Kind::Sandbox
        };
        let namespaces: BTreeSet<_> =
            changes.iter().filter(is_referable).map(|each| each.key.namespace.as_str()).collect();
        self.notify_namespaces(&namespaces).await;
    }

    pub(crate) async fn notify_namespaces(&self, namespaces: &BTreeSet<&str>) {
        for owner in self.owners().into_iter().filter(|_| !namespaces.is_empty()) {
            // A volume has no namespace, so any sandbox may be waiting for it.
            if namespaces.contains("")
                || namespaces.contains(owner.sandbox().metadata.namespace.as_str())
            {
                owner.send(Input::DependencyChanged).await;
            }
        }
    }

    /// Waits until no sandbox is recovering or being cleaned up, for at most `timeout`.
    pub(crate) async fn settle(&self, timeout: Duration) {
        let settled = async {
            for owner in self.owners() {
                let _ = owner.until(|view| !view.settling).await;
            }
        };
        let _ = tokio::time::timeout(timeout, settled).await;
    }

    pub(crate) fn close(&self) {
        self.history.close();
        // This breaks a cycle: the workflows of each handle lead back to the sandbox index.
        self.index.lock().owners.clear();
    }
}

impl VolumeUsers for SandboxIndex {
    fn has_other_user(&self, claim: &ObjectKey, own: SandboxId) -> bool {
        let mut others = self.owners().into_iter().filter(|owner| owner.id() != own);
        others.any(|owner| owner.workflows.uses_volumes() && uses_claim(&owner.sandbox(), claim))
    }
}

impl Index {
    fn places(&self) -> usize {
        self.names.len().saturating_sub(self.dormant.len())
    }

    fn require_place(&self, max: usize) -> Result<()> {
        if self.places() < max {
            return Ok(());
        }
        let message = format_args!("there are {max} sandboxes; remove some, or raise maxSandboxes");
        Err(Error::new(ErrorKind::ResourceExhausted, message))
    }

    fn free_name(&mut self, metadata: &Metadata) {
        let name = name_key(metadata);
        if self.names.get(&name) == Some(&metadata.uid) {
            self.names.remove(&name);
        }
    }
}

fn parse_token(token: &str) -> Result<Key> {
    let parsed = match token.split('/').collect::<Vec<_>>()[..] {
        [namespace, name, id] => id.parse().ok().map(|id| (namespace.into(), name.into(), id)),
        _ => None,
    };
    parsed
        .ok_or_else(|| Error::invalid("page_token: pass on the token of the page before, as it is"))
}
