//! Snapshots under the names that E2B gives them: `NAMESPACE/NAME:TAG`, or `ID:default`.

use std::{collections::BTreeMap, sync::Arc};

use cubelet_engine::SnapshotRequest;
use cubelet_sandbox_core::{
    SandboxId, Selector,
    object::{Body, Kind, Object, Snapshot},
};
use serde::{Deserialize, Serialize};

use crate::{error::Answer, now, routes::Route, sandboxes::Sandboxes};

const ANNOTATION: &str = "cubelet.dev/e2b-snapshot";
pub(crate) const DEFAULT_TAG: &str = "default";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Note {
    pub(crate) name: Option<String>,
    pub(crate) tag: String,
    pub(crate) sandbox: SandboxId,
    pub(crate) template_denials: usize,
}

/// A snapshot that was taken through this API, and can be used.
pub(crate) struct Saved {
    pub(crate) object: Arc<Object>,
    pub(crate) note: Note,
}

/// A reference without its namespace, as its name and any tag.
pub(crate) fn split<'a>(namespace: &str, reference: &'a str) -> (&'a str, Option<&'a str>) {
    let own = reference.strip_prefix(namespace).and_then(|rest| rest.strip_prefix('/'));
    let own = own.unwrap_or(reference);
    own.split_once(':').map_or((own, None), |(name, tag)| (name, Some(tag)))
}

impl Saved {
    fn read(object: Arc<Object>) -> Option<Self> {
        let Body::Snapshot(snapshot) = &object.body else { return None };
        snapshot
            .check_usable(now())
            .ok()
            .filter(|()| object.metadata.deletion_timestamp.is_none())?;
        let note = serde_json::from_str(object.metadata.annotations.get(ANNOTATION)?).ok()?;
        Some(Self { object, note })
    }

    pub(crate) fn id(&self) -> String {
        let (own, tag) = (&self.object.metadata, &self.note.tag);
        match &self.note.name {
            Some(name) => format!("{}/{name}:{tag}", own.namespace),
            None => format!("{}:{tag}", own.name),
        }
    }

    /// A reference with no tag fits every tag.
    pub(crate) fn fits(&self, reference: &str) -> bool {
        let (name, tag) = split(&self.object.metadata.namespace, reference);
        (self.note.name.as_deref() == Some(name) || self.object.metadata.name == name)
            && tag.is_none_or(|tag| tag == self.note.tag)
    }
}

impl Sandboxes {
    /// The newest first.
    pub(crate) fn snapshots(&self, namespace: &str) -> Vec<Saved> {
        let objects = self.engine.objects(Kind::Snapshot, namespace, &Selector::default());
        let mut saved: Vec<_> = objects.into_iter().filter_map(Saved::read).collect();
        saved.sort_by_key(|each| std::cmp::Reverse(each.object.metadata.creation_timestamp));
        saved
    }

    pub(crate) async fn save(&self, route: &Route, name: Option<&str>, tag: &str) -> Answer<Saved> {
        let note = Note {
            name: name.map(str::to_owned),
            tag: tag.to_owned(),
            sandbox: route.id(),
            template_denials: route.profile.template_denials,
        };
        let mut request = SnapshotRequest::default();
        let json = serde_json::to_string(&note).expect("a note is plain data");
        request.annotations = BTreeMap::from([(ANNOTATION.to_owned(), json)]);
        Ok(Saved { object: self.engine.snapshot(&route.target(), request).await?, note })
    }

    /// Ends a snapshot's use at once. Its files go when no sandbox rests on them any more.
    pub(crate) async fn retire(&self, snapshot: &Object) -> Answer<()> {
        let Body::Snapshot(own) = &snapshot.body else { return Ok(()) };
        let expired = Body::Snapshot(Box::new(Snapshot::of(&own.spec.sandbox_name, Some(0))));
        let declared =
            (snapshot.key().to_string(), Object::new(snapshot.metadata.clone(), expired));
        Ok(self.engine.apply(vec![declared], false).await.map(drop)?)
    }
}
