//! The history of pulls: which tenant may use an image, and which repository has its layers.

use std::collections::HashSet;

use cubelet_sandbox_core::{Error, ErrorKind, Result, SandboxId, adapter::ImageConfig};

use super::{Catalog, Entry, Index};
use crate::{
    digest::{self, Digest},
    records::PullRecord,
    reference::{Patterns, Selector},
};

/// The most names under which an image remembers one tenant's pulls, or the operator's.
const MAX_PULLS: usize = 64;
/// The most images that are counted to a tenant. Each 64 KiB of configuration counts as one more.
const MAX_IMAGES: usize = 1000;

/// A tenant that looks for an image on the machine.
#[derive(Clone, Copy)]
pub(crate) struct Tenant<'a> {
    pub(crate) namespace: &'a str,
    pub(crate) shared: &'a Patterns,
    /// The sandbox that needs the image.
    pub(crate) sandbox: Option<SandboxId>,
    pub(crate) last_image_id: &'a str,
}

impl Catalog {
    /// The ID of the image that a tenant, or with `None` the operator, last pulled under a name,
    /// and the manifest digest that the name had then.
    pub(crate) fn last_pull(&self, name: &str, tenant: Option<&str>) -> Option<(Digest, Digest)> {
        let index = self.index.lock();
        let (id, pull) = index.last_pull(name, tenant)?;
        // An import, or a tenant's pull, may have taken the operator's name since.
        let is_current = tenant.is_some() || index.names.get(name) == Some(id);
        is_current.then(|| (id.clone(), pull.manifest.clone()))
    }

    /// The diff IDs of the layers that a repository is known to have sent.
    pub(crate) fn layers_from(&self, origin: &str) -> HashSet<Digest> {
        let index = self.index.lock();
        let is_from = |pull: &PullRecord| pull.origin.as_deref() == Some(origin);
        let images = index.images.values().filter(|entry| entry.pulls.iter().any(is_from));
        images.flat_map(|entry| entry.top.stack().map(|layer| layer.diff_id.clone())).collect()
    }

    /// Whether a tenant's pull may give an image this name in the machine's list. It never takes a
    /// name from an image that the operator has put there.
    pub(crate) fn is_name_free(&self, name: &str, id: &Digest) -> bool {
        let index = self.index.lock();
        let is_of_tenants = |entry: &Entry| {
            let mut pulls = entry.pulls.iter().filter(|pull| pull.name == name).peekable();
            !entry.pinned && pulls.peek().is_some() && pulls.all(|pull| pull.tenant.is_some())
        };
        match index.names.get(name) {
            Some(named) if named == id => true,
            named => {
                named.and_then(|named| index.images.get(named)).is_none_or(is_of_tenants)
                    && index.names_of(id).len() < MAX_PULLS
            }
        }
    }

    /// Makes room for one more image of a tenant, since each takes memory. Removes the tenant's
    /// least recently used images that nobody else has pulled. This waits for the disk.
    pub(crate) fn make_room_for(&self, namespace: &str) -> Result<()> {
        let index = self.index.lock();
        let (mut count, mut candidates) = (0, Vec::new());
        for (id, entry) in index.images.iter().filter(|(_, entry)| entry.namespace == namespace) {
            let weight = 1 + (memory_bytes(&entry.config) >> 16);
            count += weight;
            if entry.pulls.iter().all(|pull| pull.namespace == namespace) {
                candidates.push((entry.last_used_at.unwrap_or(entry.added_at), id.clone(), weight));
            }
        }
        drop(index);
        candidates.sort_by_key(|(last_used_at, ..)| *last_used_at);
        for (_, id, weight) in candidates {
            if count >= MAX_IMAGES && self.collect(&id).is_ok() {
                count -= weight;
            }
        }
        if count < MAX_IMAGES {
            return Ok(());
        }
        let why =
            format!("namespace {namespace} has reached its limit of {MAX_IMAGES} images in use");
        Err(Error::new(ErrorKind::ResourceExhausted, why))
    }

    /// Charges a namespace for an image that nobody has pulled, pinned or been charged for.
    pub(crate) fn charge_if_unclaimed(&self, id: &Digest, namespace: &str) -> Result<()> {
        let _writing = self.write_lock.lock();
        let is_unclaimed =
            |it: &Entry| it.namespace.is_empty() && it.pulls.is_empty() && !it.pinned;
        let entry = self.index.lock().images.get(id).cloned().filter(is_unclaimed);
        let Some(entry) = entry else { return Ok(()) };
        let charged = Entry { namespace: namespace.to_owned(), ..entry };
        self.rewrite(id, &charged, |entry| namespace.clone_into(&mut entry.namespace))
    }

    /// Records a pull durably. `namespace` is given if the pull brought the image, and is charged
    /// for it.
    pub(crate) fn note_pull(
        &self,
        id: &Digest,
        mut pull: PullRecord,
        namespace: Option<&str>,
    ) -> Result<()> {
        let _writing = self.write_lock.lock();
        let index = self.index.lock();
        let Some(mut entry) = index.images.get(id).cloned() else { return Ok(()) };
        let last = index.last_pull(&pull.name, pull.tenant.as_deref());
        pull.number = last.map_or(0, |(_, last)| last.number + 1);
        drop(index);

        if let Some(namespace) = namespace.filter(|_| entry.pulls.is_empty()) {
            namespace.clone_into(&mut entry.namespace);
        }
        let is_own = |it: &PullRecord| it.tenant == pull.tenant;
        entry.pulls.retain(|it| !(is_own(it) && it.name == pull.name));
        if entry.pulls.iter().filter(|it| is_own(it)).count() >= MAX_PULLS
            && let Some(oldest) = entry.pulls.iter().position(is_own)
        {
            entry.pulls.remove(oldest);
        }
        entry.pulls.push(pull);
        self.rewrite(id, &entry.clone(), |own| {
            (own.pulls, own.namespace) = (entry.pulls, entry.namespace);
        })
    }
}

fn memory_bytes(config: &ImageConfig) -> usize {
    let env = config.env.iter().flat_map(|(name, value)| [name, value]);
    let labels = config.labels.iter().flat_map(|(name, value)| [name, value]);
    let ImageConfig { entrypoint, cmd, volumes, exposed_ports, shell, on_build, .. } = config;
    let lists = [entrypoint, cmd, volumes, exposed_ports, shell, on_build].into_iter().flatten();
    let single = [&config.user, &config.working_dir, &config.healthcheck];
    let texts = env.chain(labels).chain(lists).chain(single);
    texts.map(|text| size_of::<String>() + text.len()).sum()
}

impl Index {
    fn last_pull(&self, name: &str, tenant: Option<&str>) -> Option<(&Digest, &PullRecord)> {
        let all = self.images.iter().flat_map(|(id, it)| it.pulls.iter().map(move |it| (id, it)));
        let own = all.filter(|(_, pull)| pull.tenant.as_deref() == tenant && pull.name == name);
        own.max_by_key(|(_, pull)| pull.number)
    }

    pub(super) fn resolve_for(
        &self,
        tenant: Tenant<'_>,
        selector: &Selector,
    ) -> Result<Option<Digest>> {
        // A sandbox keeps its image, also if that was never proved or is no longer shared.
        let is_held = |id: &Digest| self.holds.is_held_by(tenant.sandbox, id);
        let prefix = match selector {
            Selector::Host => None,
            Selector::Id(prefix) => Some(prefix),
            Selector::Name { reference, id_prefix } => {
                let name = reference.to_string();
                let named = self.names.get(&name).filter(|id| self.images.contains_key(id));
                let has_lost_its_name = || {
                    let last = digest::parse(tenant.last_image_id).ok()?;
                    (is_held(&last) && self.names_of(&last).is_empty()).then_some(last)
                };
                let found = (named.filter(|_| tenant.shared.covers(&name)))
                    .or_else(|| Some(self.last_pull(&name, Some(tenant.namespace))?.0))
                    .or_else(|| named.filter(|id| is_held(id)));
                if let Some(id) = found.cloned().or_else(has_lost_its_name) {
                    return Ok(Some(id));
                }
                id_prefix.as_ref()
            }
        };
        let Some(prefix) = prefix else { return Ok(None) };
        self.with_prefix(prefix, |id, entry| {
            entry.pulls.iter().any(|pull| pull.tenant.as_deref() == Some(tenant.namespace))
                || tenant.shared.covers_all()
                || self.names_of(id).iter().any(|name| tenant.shared.covers(name))
                || is_held(id)
        })
    }
}
