//! ConfigMaps, Secrets and tokens, each kept up to date for as long as a pod needs it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use cubelet_sandbox_core::{Timestamp, launch::Data};
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};

use super::{key_of, services::Services, translate::TOKEN, uid_of};
use crate::{Shared, api::Retry, json::Fields, lock, now};

#[derive(Clone, Default, PartialEq)]
pub(super) enum Content {
    #[default]
    Unknown,
    Absent,
    Present(Arc<Data>),
}

/// It is followed until its last receiver is dropped.
pub(super) type Source = watch::Receiver<Content>;

#[derive(Default)]
pub(crate) struct Sources {
    /// By collection and name. Pods share a watch, since each takes a connection.
    objects: Mutex<HashMap<(String, String), Weak<Source>>>,
    pub(super) services: watch::Sender<Option<Services>>,
}

/// `resource` is `configmaps` or `secrets`. A node may watch those only by name.
pub(super) fn object(shared: &Shared, resource: &str, namespace: &str, name: &str) -> Arc<Source> {
    let key = (format!("/api/v1/namespaces/{namespace}/{resource}"), name.to_owned());
    let mut objects = lock(&shared.sources.objects);
    if let Some(source) = objects.get(&key).and_then(Weak::upgrade) {
        return source;
    }
    let (content, source) = watch::channel(Content::Unknown);
    let (api, source, is_secret) = (shared.api.clone(), Arc::new(source), resource == "secrets");
    objects.retain(|_, source| source.strong_count() > 0);
    objects.insert(key.clone(), Arc::downgrade(&source));
    shared.spawn(async move {
        let tell = |object: Option<Value>| {
            let new = object.map_or(Content::Absent, |it| Content::Present(data(&it, is_secret)));
            content.send_if_modified(|old| std::mem::replace(old, new) != *old);
        };
        tokio::select! {
            () = api.follow_one(&key.0, &key.1, tell) => {}
            () = content.closed() => {}
        }
    });
    source
}

fn data(object: &Value, is_secret: bool) -> Arc<Data> {
    let mut data = Data::new();
    for (field, is_encoded) in [("data", is_secret), ("binaryData", true)] {
        for (key, value) in object[field].as_object().into_iter().flatten() {
            let bytes = match is_encoded {
                true => BASE64_STANDARD.decode(value.text()).unwrap_or_default(),
                false => value.text().into(),
            };
            data.insert(key.clone(), bytes);
        }
    }
    Arc::new(data)
}

/// A token of the pod's service account that is bound to the pod. While a new one cannot be had,
/// the old one stays.
pub(super) fn token(shared: &Shared, pod: &Value, projection: &Value) -> Arc<Source> {
    let ((namespace, name), account) = (key_of(pod), pod["spec"]["serviceAccountName"].text());
    let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
    let request = json!({ "spec": {
        "audiences": Vec::from_iter(projection["audience"].as_str()),
        "expirationSeconds": projection["expirationSeconds"],
        "boundObjectRef": { "apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid_of(pod) },
    }});
    let (api, max_age) = (shared.api.clone(), shared.settings.max_token_age_seconds);
    let (content, source) = watch::channel(Content::Unknown);
    shared.spawn(async move {
        let renew = async {
            loop {
                let mut retry = Retry::default();
                let issued = loop {
                    match api.create(&path, &request).await {
                        Ok(issued) => break issued,
                        Err(error) => retry.after(&format!("get a token for {name}"), &error).await,
                    }
                };
                let token = (TOKEN.to_owned(), issued["status"]["token"].text().into());
                content.send_replace(Content::Present(Arc::new([token].into())));
                sleep(age_limit(&issued, now()).min(Duration::from_secs(max_age))).await;
            }
        };
        tokio::select! {
            () = renew => {}
            () = content.closed() => {}
        }
    });
    Arc::new(source)
}

/// Four fifths of a token's life. The floor is for a clock that is far from the server's.
fn age_limit(issued: &Value, now: Timestamp) -> Duration {
    let expiry: Timestamp = issued["status"]["expirationTimestamp"].text().parse().unwrap_or(now);
    (expiry.since(now) * 4 / 5).max(Duration::from_secs(60))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_replaced_well_before_it_expires() {
        let issued = json!({ "status": { "expirationTimestamp": "2030-01-01T00:10:00Z" } });
        let limit = |now: &str| age_limit(&issued, now.parse().unwrap()).as_secs();
        assert_eq!([limit("2030-01-01T00:00:00Z"), limit("2031-01-01T00:00:00Z")], [480, 60]);
    }
}
