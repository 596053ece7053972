//! Runs the pods that are bound to this node. Each name has one task, so a new pod waits for the
//! old one of its name.

mod dns;
mod object;
mod resources;
mod services;
pub(crate) mod sources;
mod status;
pub(crate) mod table;
mod translate;
mod worker;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{ErrorKind, Event, Sandbox, Severity, Source, Timestamp};
use cubelet_service::{Change, EventsRequest, Filter};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;
use tracing::Instrument;

use self::{
    object::{Key, key_of, pod_uid_of},
    table::Slot,
    worker::PodWorker,
};
use crate::{api::Update, context::NodeContext, events::PendingEvent, tasks::until};

/// Runs the cluster's pods, for ever.
pub(crate) async fn run(context: Arc<NodeContext>) {
    let mut pods = context.api.all().watch(&format!("spec.nodeName={}", context.name));
    let run_pods = async {
        // Until the first list of pods has come, no sandbox is known to be unwanted.
        let first = pods.next().await;
        apply(&context, first, existing_sandboxes(&context).await);
        let watch_pods = async {
            loop {
                apply(&context, pods.next().await, HashMap::new());
            }
        };
        tokio::join!(watch_pods, watch_sandboxes(&context), relay_events(&context));
    };
    tokio::join!(run_pods, services::watch(&context.api, &context.sources.services));
}

fn apply(context: &Arc<NodeContext>, update: Update<Pod>, mut adopted: HashMap<Key, Arc<Sandbox>>) {
    match update {
        Update::Changed(pod) => set_pod(context, key_of(&pod), Some(pod), None),
        Update::Deleted(pod) => set_pod(context, key_of(&pod), None, None),
        Update::Listed(pods) => {
            let mut pods: HashMap<_, _> = pods.into_iter().map(|pod| (key_of(&pod), pod)).collect();
            let mut keys: BTreeSet<_> = context.pods.slots.lock().keys().cloned().collect();
            keys.extend(pods.keys().chain(adopted.keys()).cloned());
            for key in keys {
                let (pod, sandbox) = (pods.remove(&key), adopted.remove(&key));
                set_pod(context, key, pod, sandbox);
            }
        }
    }
}

/// The sandboxes that were made for pods. Of two with one name, the older is stuck in teardown.
async fn existing_sandboxes(context: &NodeContext) -> HashMap<Key, Arc<Sandbox>> {
    let mut found = context.service.list_all(Filter::default()).await.unwrap_or_default();
    found.retain(|sandbox| sandbox.metadata.source == Source::K8s);
    found.sort_by_key(|sandbox| sandbox.metadata.creation_timestamp);
    let key = |it: &Sandbox| (it.metadata.namespace.clone(), it.metadata.name.clone());
    found.into_iter().map(|sandbox| (key(&sandbox), sandbox)).collect()
}

async fn watch_sandboxes(context: &NodeContext) {
    while let Ok(mut changes) = context.service.watch(Filter::default(), None).await {
        while let Some(change) = changes.next().await {
            match change {
                Ok(Change::Added(it) | Change::Modified(it) | Change::Deleted(it)) => {
                    context.pods.observe(it);
                }
                Err(error) if error.kind() == ErrorKind::OutOfRange => break,
                Err(_) => return,
            }
        }
    }
}

/// Records the engine's events about the machine and the cluster's pods, until the engine stops.
async fn relay_events(context: &NodeContext) {
    let mut request = EventsRequest::default();
    (request.follow, request.since) = (true, Some(context.started_at));
    let mut relayed = Timestamp::default();
    while let Ok(mut events) = context.service.events(&request).await {
        let after = relayed;
        while let Some(event) = events.next().await {
            let event = match event {
                Ok(event) => event,
                Err(error) if error.kind() == ErrorKind::OutOfRange => break,
                Err(_) => return,
            };
            let object = match event.namespace.is_empty() {
                true => Some(context.recorder.node()),
                false => context.pods.reference(&event),
            };
            let Event { time, severity, reason, message, .. } = event;
            relayed = relayed.max(time);
            // A pod's status shows a normal end, and each Event is a write to etcd.
            let is_routine =
                severity == Severity::Normal && matches!(&*reason, "Exited" | "Deleted");
            if let Some(object) = object.filter(|_| time > after && !is_routine) {
                context.recorder.send(PendingEvent { object, time, severity, reason, message });
            }
        }
    }
}

/// Stores the cluster's pod of a name, and starts that name's task if it has none.
fn set_pod(context: &Arc<NodeContext>, key: Key, pod: Option<Pod>, adopted: Option<Arc<Sandbox>>) {
    let pod = pod.map(|pod| Arc::new(pod.into()));
    let mut slots = context.pods.slots.lock();
    if let Some(slot) = slots.get(&key) {
        slot.send_modify(|slot| slot.pod = pod);
    } else if pod.is_some() || adopted.is_some() {
        let slot = watch::Sender::new(Slot { pod, sandbox: adopted });
        slots.insert(key.clone(), slot.clone());
        let span = tracing::info_span!("pod", namespace = &*key.0, pod = &*key.1);
        context.tasks.spawn(run_slot(context.clone(), key, slot).instrument(span));
    }
}

/// Runs the pods of one name in turn, and ends when there is none.
async fn run_slot(context: Arc<NodeContext>, key: Key, slot: watch::Sender<Slot>) {
    loop {
        let Slot { pod, sandbox } = slot.borrow().clone();
        let uid = pod.as_ref().map(|pod| &*pod.uid);
        if let Some(orphan) = sandbox.filter(|sandbox| Some(pod_uid_of(sandbox)) != uid) {
            // The cluster has forgotten its pod, so nobody waits for a graceful end.
            let id = orphan.metadata.uid.into();
            if context.service.destroy(&id, Some(Duration::ZERO)).await.is_err() {
                return;
            }
            slot.send_modify(|slot| slot.sandbox = None);
        } else if let Some(pod) = &pod {
            let worker = PodWorker::new(&context, &slot, pod.clone());
            let vanished =
                |slot: &Slot| (slot.pod.as_ref().map(|it| &*it.uid) != uid).then_some(());
            tokio::select! {
                biased;
                () = until(&slot, vanished) => {}
                () = worker.run() => until(&slot, vanished).await,
            }
        } else {
            let mut slots = context.pods.slots.lock();
            if slot.borrow().pod.is_none() {
                slots.remove(&key);
                return;
            }
        }
    }
}
