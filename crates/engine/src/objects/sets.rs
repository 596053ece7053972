//! Carries out what sets decide.

use std::{sync::Arc, time::Duration};

use cubelet_sandbox_core::{
    Event, Metadata, Origin, Result, Severity, Timestamp,
    machine::{Admission, Input, Machine},
    object::{Body, Kind, Object, Set},
};
use futures_util::future::join_all;

use super::Edit;
use crate::{engine::Shared, new_id, now};

/// How many members one set makes before others get their turn.
const BURST: usize = 64;
/// Members that change in a storm are looked at together.
const BREATH: Duration = Duration::from_millis(5);
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) async fn keep_sets(shared: Arc<Shared>) {
    loop {
        let mut edit = shared.objects.edit().await;
        let mut deadlines = Vec::new();
        for object in edit.of_kind(Kind::Set) {
            deadlines.extend(keep(&shared, &mut edit, &object).await);
        }
        drop(edit);
        let wait =
            deadlines.into_iter().min().map(|deadline| deadline.since(now()).min(LONGEST_SLEEP));
        tokio::select! {
            () = shared.stopping.cancelled() => return,
            () = shared.objects.sets_changed.notified() => tokio::time::sleep(BREATH).await,
            () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
        }
    }
}

/// Returns when to look at the set again.
async fn keep(shared: &Arc<Shared>, edit: &mut Edit<'_>, object: &Object) -> Option<Timestamp> {
    let Body::Set(before) = &object.body else { return None };
    let tell = |severity, reason: &str, message: &str| {
        shared.journal.report(Event::new(now(), &object.metadata, severity, reason, message));
    };
    let members = shared.registry.members(&object.metadata);
    let members: Vec<_> = members.iter().map(Arc::as_ref).collect();
    let mut set = before.clone();
    if object.metadata.deletion_timestamp.is_some() {
        if members.is_empty() {
            edit.remove(&object.key());
            edit.save(&shared.store);
            shared.journal.forget(object.metadata.uid);
            return None;
        }
        set.spec.replicas = 0;
    }
    let mut plan = set.plan(&members, now());

    let leaving = plan.delete.iter().filter_map(|id| shared.registry.owner(*id));
    join_all(leaving.map(|owner| async move { owner.submit(Input::Delete { grace: None }).await }))
        .await;
    if !plan.delete.is_empty() {
        tell(
            Severity::Normal,
            "SuccessfulDelete",
            &format!("deleting {} of its members", plan.delete.len()),
        );
    }
    if plan.create > 0 {
        let count = plan.create.min(BURST);
        match create_members(shared, edit, &object.metadata, &set, count).await {
            Ok(()) => tell(
                Severity::Normal,
                "SuccessfulCreate",
                &format!("created {count} of its members"),
            ),
            Err(error) => {
                tell(Severity::Warning, "FailedCreate", error.message());
                set.note_failure(error.message(), now());
                plan.deadline = Some(now());
            }
        }
    }
    let stall = |set: &Set| {
        let mut conditions = set.status.conditions.iter();
        conditions.find(|each| each.kind == "Progressing" && !each.status).cloned()
    };
    if let (None, Some(stall)) = (stall(before), stall(&set)) {
        tell(Severity::Warning, &stall.reason, &stall.message);
    }
    edit.put(Object::new(object.metadata.clone(), Body::Set(set)));
    edit.save(&shared.store);
    plan.deadline
}

async fn create_members(
    shared: &Arc<Shared>,
    edit: &mut Edit<'_>,
    own: &Metadata,
    set: &Set,
    count: usize,
) -> Result<()> {
    let template = &set.spec.template;
    let members = (0..count).map(|_| {
        let mut metadata = Metadata::default();
        metadata.uid = new_id();
        metadata.name = format!("{}-{:.8}", own.name, metadata.uid.to_string());
        metadata.namespace.clone_from(&own.namespace);
        metadata.labels.clone_from(&template.labels);
        metadata.annotations.clone_from(&template.annotations);
        metadata.origin = Origin::Set(own.name.clone());
        Machine::new(metadata, template.spec.clone(), Admission::Persistent, now())
    });
    shared.check_room()?;
    shared.commit_with_sandboxes(edit, members.collect()).await
}
