//! Webhooks. Each is a ConfigMap, with a Secret of the same name for its signatures.

mod delivery;

use std::{collections::BTreeMap, sync::Arc};

use cubelet_sandbox_core::{
    Metadata, Namespace, Result, Source, Timestamp,
    object::{Body, KeyValues, Kind, Object, ObjectKey},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use self::delivery::run as deliver;
use crate::app::App;

const LABEL: &str = "cubelet.dev/e2b-webhook";
const NAME_PREFIX: &str = "e2b-webhook-";
const SETTINGS_ENTRY: &str = "webhook.json";
const SECRET_ENTRY: &str = "signature-secret";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Webhook {
    #[serde(skip)]
    pub(crate) id: String,
    #[serde(skip)]
    pub(crate) namespace: Namespace,
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) events: Vec<String>,
    pub(crate) created_at: Timestamp,
    /// Events from this time on are delivered. `None` while it is disabled.
    pub(crate) enabled_at: Option<Timestamp>,
}

impl Webhook {
    fn read(Object { metadata, body, .. }: &Object) -> Option<Self> {
        // Whoever can write a ConfigMap in a cluster must not thereby get a namespace's events.
        let (Body::ConfigMap(values), false) = (body, metadata.source == Source::K8s) else {
            return None;
        };
        let stored = serde_json::from_slice(values.data.get(SETTINGS_ENTRY)?).ok()?;
        let id = metadata.name.strip_prefix(NAME_PREFIX)?.to_owned();
        Some(Self { id, namespace: metadata.namespace.clone(), ..stored })
    }

    fn key(&self, kind: Kind) -> ObjectKey {
        ObjectKey::new(kind, &self.namespace, format!("{NAME_PREFIX}{}", self.id))
    }

    fn object(&self, body: fn(KeyValues) -> Body, entry: &str, value: &str) -> (String, Object) {
        let (mut metadata, mut values) = (Metadata::default(), KeyValues::default());
        ObjectKey { namespace: metadata.namespace, name: metadata.name, .. } =
            self.key(Kind::ConfigMap);
        metadata.labels.insert(LABEL.to_owned(), "true".to_owned());
        values.data = Arc::new(BTreeMap::from([(entry.to_owned(), value.into())]));
        (format!("webhook {}", self.id), Object::new(metadata, body(values)))
    }
}

impl App {
    /// The webhooks of one namespace or, if that is empty, of all.
    pub(crate) async fn webhooks(&self, namespace: &Namespace) -> Result<Vec<Webhook>> {
        let objects = self.service.objects(Kind::ConfigMap, namespace, &LABEL.parse()?).await?;
        Ok(objects.iter().filter_map(|object| Webhook::read(object)).collect())
    }

    /// Without a `secret`, the webhook keeps the one that it has.
    pub(crate) async fn save_webhook(&self, webhook: &Webhook, secret: Option<&str>) -> Result<()> {
        let settings = json!(webhook).to_string();
        let mut objects = vec![webhook.object(Body::ConfigMap, SETTINGS_ENTRY, &settings)];
        objects.extend(secret.map(|secret| webhook.object(Body::Secret, SECRET_ENTRY, secret)));
        self.service.apply_objects(objects, false).await.map(drop)
    }

    pub(crate) async fn delete_webhook(&self, webhook: &Webhook) -> Result<()> {
        let keys = vec![webhook.key(Kind::ConfigMap), webhook.key(Kind::Secret)];
        self.service.delete_objects(keys, None, false).await.map(drop)
    }
}
