//! Binds claims to volumes, and reclaims volumes.

use std::{path::PathBuf, sync::Arc};

use cubelet_sandbox_core::{
    Error, Metadata, Result,
    object::{Binding, Body, Claim, Kind, Object, ObjectKey, PersistentVolume, ReclaimPolicy},
    spec::{HostPathKind, Volume, VolumeSource},
};

use super::Edit;
use crate::{blocking, engine::Shared, new_id, now, store::Transaction, volumes::host_path};

fn binding(claim: &Metadata) -> Binding {
    Binding::new(&claim.namespace, &claim.name)
}

impl Edit<'_> {
    fn volume(&self, name: &str) -> Option<(Metadata, PersistentVolume)> {
        let object = self.get(&ObjectKey::new(Kind::Volume, "", name))?;
        let Body::Volume(volume) = &object.body else { return None };
        Some((object.metadata.clone(), volume.clone()))
    }

    fn claim(&self, key: &ObjectKey) -> Option<(Metadata, Claim)> {
        let object = self.get(key)?;
        let Body::Claim(claim) = &object.body else { return None };
        Some((object.metadata.clone(), claim.clone()))
    }

    /// Gives each waiting claim a volume, if there is one that fits.
    pub(crate) fn bind_claims(&mut self) {
        let claims =
            self.of_kind(Kind::Claim).into_iter().filter_map(|each| self.claim(&each.key()));
        let mut waiting: Vec<_> = claims.filter(|(_, claim)| !claim.bound).collect();
        // One that names its volume must not lose it to one that would take any.
        waiting.sort_by_key(|(_, claim)| claim.volume_name.is_empty());
        for (metadata, claim) in waiting {
            let volumes = self.of_kind(Kind::Volume);
            let staying = volumes.iter().filter(|each| each.metadata.deletion_timestamp.is_none());
            let candidates = staying.filter_map(|each| match &each.body {
                Body::Volume(volume) => Some((each.metadata.name.as_str(), volume)),
                _ => None,
            });
            if let Some(volume) =
                claim.choose(&binding(&metadata), candidates).and_then(|name| self.volume(name))
            {
                self.bind((metadata, claim), volume);
            }
        }
    }

    fn bind(
        &mut self,
        (own, mut claim): (Metadata, Claim),
        (metadata, mut volume): (Metadata, PersistentVolume),
    ) {
        claim.volume_name.clone_from(&metadata.name);
        volume.claim_ref = Some(binding(&own));
        (claim.bound, volume.bound) = (true, true);
        self.put(Object::new(own, Body::Claim(claim)));
        self.put(Object::new(metadata, Body::Volume(volume)));
    }

    fn provision(&mut self, claim: (Metadata, Claim)) {
        let mut metadata = Metadata::default();
        metadata.uid = new_id();
        metadata.name = format!("pvc-{}", metadata.uid);
        metadata.creation_timestamp = now();
        let mut volume = PersistentVolume::default();
        volume.capacity.clone_from(&claim.1.storage);
        volume.storage_class.clone_from(&claim.1.storage_class);
        volume.reclaim_policy = ReclaimPolicy::Delete;
        self.bind(claim, (metadata, volume));
    }

    /// Removes a claim, and marks its volume for [`Shared::reclaim_volumes`] if its policy says so.
    pub(crate) fn remove_claim(&mut self, shared: &Shared, key: &ObjectKey) -> Result<()> {
        let is_of_it = |volume: &Volume| match &volume.source {
            VolumeSource::PersistentVolumeClaim(claim) => claim.claim_name == key.name,
            _ => false,
        };
        let user = shared.registry.in_namespace(&key.namespace).into_iter().find(|sandbox| {
            !sandbox.status.phase.is_terminal() && sandbox.spec.volumes.iter().any(is_of_it)
        });
        if let Some(user) = user {
            return Err(Error::unmet(format_args!(
                "{key} is in use by sandbox {}; delete that first",
                user.metadata.name
            )));
        }
        let bound = self.claim(key).filter(|(_, claim)| claim.bound);
        if let Some((mut metadata, mut volume)) =
            bound.and_then(|(_, claim)| self.volume(&claim.volume_name))
        {
            volume.bound = false;
            metadata.deletion_timestamp =
                (volume.reclaim_policy == ReclaimPolicy::Delete).then(now);
            self.put(Object::new(metadata, Body::Volume(volume)));
        }
        self.remove(key);
        Ok(())
    }

    /// Marks a volume for [`Shared::reclaim_volumes`].
    pub(crate) fn remove_volume(&mut self, key: &ObjectKey) -> Result<()> {
        let Some((mut metadata, volume)) = self.volume(&key.name) else { return Ok(()) };
        if let Some(Binding { namespace, name, .. }) =
            volume.claim_ref.as_ref().filter(|_| volume.bound)
        {
            return Err(Error::unmet(format_args!(
                "{key} is bound to claim {name} in namespace {namespace}; delete that first"
            )));
        }
        metadata.deletion_timestamp.get_or_insert(now());
        self.put(Object::new(metadata, Body::Volume(volume)));
        Ok(())
    }
}

impl Shared {
    fn managed_volume(&self, name: &str) -> PathBuf {
        self.root.join("volumes").join(name)
    }

    /// The directory behind a claim, and whether it is below the engine's root. The claim is bound,
    /// and the directory made, if need be.
    pub(crate) async fn claimed_directory(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<(PathBuf, bool)> {
        let key = ObjectKey::new(Kind::Claim, namespace, name);
        let mut edit = self.objects.edit().await;
        let missing = || {
            Error::unmet(format_args!(
                "there is no PersistentVolumeClaim {name:?} in namespace {namespace}"
            ))
        };
        let claim = edit.claim(&key).ok_or_else(missing)?;
        if claim.1.volume_name.is_empty() {
            edit.provision(claim);
        }
        let (_, claim) = edit.claim(&key).ok_or_else(missing)?;
        let (metadata, mut volume) =
            edit.volume(&claim.volume_name).filter(|_| claim.bound).ok_or_else(|| {
                Error::unmet(format_args!(
                    "claim {name} waits for PersistentVolume {}, which is missing or taken",
                    claim.volume_name
                ))
            })?;
        let (path, is_managed) = match &volume.host_path {
            Some(path) => {
                (host_path::resolve(path, Some(&self.settings.allowed_host_paths))?, false)
            }
            None => (self.managed_volume(&metadata.name), true),
        };
        volume.provisioned |= is_managed || !path.exists();
        edit.put(Object::new(metadata, Body::Volume(volume)));
        edit.commit(&self.store, Transaction::default()).await?;
        blocking(move || {
            match is_managed {
                true => crate::volumes::make_shared_dir(&path)?,
                false => host_path::provide(&path, HostPathKind::DirectoryOrCreate, 0o777)?,
            }
            Ok((path, is_managed))
        })
        .await
    }

    /// Removes the volumes that are marked, with the files of those whose policy is `Delete`. A
    /// directory of the host that was there before is never ours to remove.
    pub(crate) async fn reclaim_volumes(&self, except: &[Arc<Object>]) -> Result<()> {
        let _turn = self.objects.reclaimer.lock().await;
        let mut outcome = Ok(());
        let mut volumes = self.objects.of_kind(Kind::Volume);
        volumes.retain(|each| except.iter().all(|other| other.metadata.uid != each.metadata.uid));
        for object in volumes {
            let (Body::Volume(volume), Some(_)) =
                (&object.body, object.metadata.deletion_timestamp)
            else {
                continue;
            };
            let (managed, host) =
                (self.managed_volume(&object.metadata.name), volume.host_path.clone());
            let allowed = self.settings.allowed_host_paths.clone();
            let removed = match (volume.reclaim_policy, host) {
                (ReclaimPolicy::Delete, None) => {
                    blocking(move || cubelet_tree::remove(&managed)).await
                }
                (ReclaimPolicy::Delete, Some(path)) if volume.provisioned => {
                    blocking(move || host_path::remove(&path, &allowed)).await
                }
                _ => Ok(()),
            };
            if removed.is_ok() {
                let mut edit = self.objects.edit().await;
                edit.remove(&object.key());
                edit.save(&self.store);
            }
            outcome = outcome.and(removed);
        }
        outcome
    }
}
