//! Delivers each webhook's events in order, and at least once.
//!
//! The audit record is the queue. A file for each webhook says how far it has got.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use cubelet_events::Backoff;
use cubelet_sandbox_core::{Error, Result, object::Kind};
use cubelet_service::AuditRequest;
use cubelet_tree::Cursor;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{SECRET_ENTRY, Webhook};
use crate::{
    app::App,
    clock::now,
    crypto::{random, uuid_of},
    events::LifecycleEvent,
};

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));
/// An event of this age is given up at its next failure, so that later ones get their turn.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);
const REREAD_DELAY: Duration = Duration::from_secs(5);

fn file_name(webhook: &Webhook) -> String {
    format!("{}_{}", webhook.namespace, webhook.id)
}

/// Keeps one task running for each enabled webhook. `directory` is for their cursors.
pub(crate) async fn run(app: Arc<App>, directory: PathBuf) {
    let mut running = HashMap::<String, (Webhook, AbortOnDropHandle<()>)>::new();
    let (mut changes, mut known) = (app.service.watch_objects(), None);
    while changes.next().await.is_some() {
        let Ok(mut webhooks) = app.webhooks(&"".into()).await else { continue };
        webhooks.retain(|webhook| webhook.enabled_at.is_some());
        if known.as_ref() == Some(&webhooks) {
            continue;
        }
        let by_name: HashMap<_, _> = webhooks.iter().map(|it| (file_name(it), it)).collect();
        running.retain(|name, (webhook, _)| by_name.get(name) == Some(&&*webhook));
        remove_cursors(&directory, |name| !by_name.contains_key(name)).await;
        for (name, webhook) in by_name {
            running.entry(name).or_insert_with_key(|name| {
                let cursor = Cursor::new(directory.join(name));
                let task = tokio::spawn(keep_delivering(app.clone(), webhook.clone(), cursor));
                (webhook.clone(), AbortOnDropHandle::new(task))
            });
        }
        known = Some(webhooks);
    }
}

async fn remove_cursors(directory: &Path, is_stale: impl Fn(&str) -> bool) {
    let Ok(mut files) = tokio::fs::read_dir(directory).await else { return };
    while let Ok(Some(file)) = files.next_entry().await {
        if is_stale(file.file_name().to_string_lossy().trim_end_matches(".new")) {
            let _ = tokio::fs::remove_file(file.path()).await;
        }
    }
}

async fn keep_delivering(app: Arc<App>, webhook: Webhook, cursor: Cursor) {
    let mut request = AuditRequest::default();
    (request.namespace, request.since) = (webhook.namespace.clone(), webhook.enabled_at);
    (request.after, request.follow) = (cursor.load(), true);
    loop {
        let followed = async {
            let mut events = app.lifecycle_events(request.clone(), webhook.events.clone()).await?;
            while let Some(event) = events.try_next().await? {
                deliver(&app, &webhook, &event).await;
                request.after = event.sequence;
                let cursor = cursor.clone();
                // If this fails, the next daemon repeats the event.
                let _ = tokio::task::spawn_blocking(move || cursor.save(event.sequence)).await;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = followed.await {
            tracing::warn!(webhook = webhook.id, %error, "cannot read a webhook's events");
        }
        sleep(REREAD_DELAY).await;
    }
}

async fn deliver(app: &App, webhook: &Webhook, event: &LifecycleEvent) {
    let body = event.payload().to_string();
    for delay in BACKOFF.delays() {
        let Err(error) = attempt(app, webhook, &body).await else { return };
        let (namespace, webhook) = (&*webhook.namespace, &*webhook.id);
        if now().since(event.time) >= MAX_AGE {
            return tracing::warn!(namespace, webhook, %error, "a webhook's event is given up");
        }
        tracing::info!(namespace, webhook, %error, ?delay, "a webhook's event is tried again");
        sleep(delay).await;
    }
}

async fn attempt(app: &App, webhook: &Webhook, body: &str) -> Result<()> {
    let secret = webhook.key(Kind::Secret);
    let digest = app.service.sign_with_secret(&secret, SECRET_ENTRY, body.as_bytes()).await?;
    let headers = [
        ("e2b-webhook-id", webhook.id.clone()),
        ("e2b-delivery-id", uuid_of(&random::<16>()?)),
        ("e2b-signature-version", "v1".to_owned()),
        ("e2b-signature", STANDARD_NO_PAD.encode(digest)),
    ];
    app.dialer.post(&webhook.url.parse()?, &app.sandboxes, &headers, body.to_owned()).await
}
