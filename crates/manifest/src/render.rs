//! Renders the model's objects as Kubernetes manifests.

use base64::{Engine, engine::general_purpose::STANDARD};
use cubelet_sandbox_core::{
    Metadata, Origin, Sandbox, Timestamp,
    object::{
        Amount, Body, KeyValues, Object, PersistentVolume, PodTemplate, SandboxClaim,
        SandboxTemplate, Set, Snapshot, Strategy, VolumeClaim,
    },
    spec::SandboxSpec,
};
use serde_json::{Value, json};

use crate::kinds::{CLAIM_DURATIONS, LAST_APPLIED, NO_DEADLINE, OUR_VERSION, REDACTED};

/// A sandbox as a Pod, with its status. That of an applied one can be applied again.
pub fn sandbox_to_json(sandbox: &Sandbox) -> Value {
    let fields = json!({ "spec": pod_spec(&sandbox.spec), "status": sandbox.status });
    manifest("v1", "Pod", &sandbox.metadata, fields)
}

/// An object as its Kubernetes kind, with its status. A set is a Deployment, and a sandbox a Pod.
///
/// It can be applied again, but for a Secret: that has its keys alone, and is refused.
pub fn to_json(object: &Object) -> Value {
    let (version, kind, fields) = match &object.body {
        Body::Sandbox(spec) => ("v1", "Pod", json!({ "spec": pod_spec(spec) })),
        Body::Set(set) if set.spec.warm => (OUR_VERSION, "SandboxSet", warm_set(set)),
        Body::Set(set) => ("apps/v1", "Deployment", deployment(set)),
        Body::ConfigMap(values) => ("v1", "ConfigMap", config_map(values)),
        Body::Secret(values) => ("v1", "Secret", secret(values)),
        Body::Volume(own) => ("v1", "PersistentVolume", volume(own)),
        Body::VolumeClaim(own) => ("v1", "PersistentVolumeClaim", claim(own)),
        Body::SandboxClaim(own) => (OUR_VERSION, "SandboxClaim", sandbox_claim(own)),
        Body::Template(own) => (OUR_VERSION, "SandboxTemplate", sandbox_template(own)),
        Body::Snapshot(own) => (OUR_VERSION, "SandboxSnapshot", snapshot(own)),
        _ => (OUR_VERSION, "Unknown", json!({})),
    };
    manifest(version, kind, &object.metadata, fields)
}

fn manifest(version: &str, kind: &str, own: &Metadata, mut fields: Value) -> Value {
    let mut annotations = own.annotations.clone();
    annotations.remove(LAST_APPLIED);
    let is_stored = own.creation_timestamp != Timestamp::default();
    let controller = |version: &str, kind: &str, name: &str| json!([{ "apiVersion": version, "kind": kind, "name": name, "controller": true }]);
    let owners = match &own.origin {
        Origin::Set(name) if own.claimable => controller(OUR_VERSION, "SandboxSet", name),
        Origin::Set(name) => controller("apps/v1", "Deployment", name),
        Origin::Template(name) => controller(OUR_VERSION, "SandboxTemplate", name),
        Origin::Claim(name) => {
            json!([{ "apiVersion": OUR_VERSION, "kind": "SandboxClaim", "name": name }])
        }
        _ => Value::Null,
    };
    fields["apiVersion"] = version.into();
    fields["kind"] = kind.into();
    fields["metadata"] = without_blanks(json!({
        "name": own.name,
        "namespace": own.namespace,
        "labels": own.labels,
        "annotations": annotations,
        "uid": (own.uid.bits() != 0).then_some(own.uid),
        "resourceVersion": (own.revision != 0).then(|| own.revision.to_string()),
        "creationTimestamp": is_stored.then_some(own.creation_timestamp),
        "deletionTimestamp": own.deletion_timestamp,
        "ownerReferences": owners,
    }));
    fields
}

/// Leaves out the fields of a map that say nothing.
fn without_blanks(mut fields: Value) -> Value {
    if let Some(map) = fields.as_object_mut() {
        map.retain(|_, value| {
            !(value.is_null() || *value == "" || *value == false || *value == json!({}))
        });
    }
    fields
}

fn pod_spec(spec: &SandboxSpec) -> Value {
    let mut fields = json!(spec);
    // A manifest's default is the opposite of the model's.
    if !spec.expand_variables {
        fields["expandVariables"] = false.into();
    } else if let Some(map) = fields.as_object_mut() {
        map.remove("expandVariables");
    }
    for volume in fields.get_mut("volumes").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(secret) = volume.get_mut("secret").and_then(Value::as_object_mut)
            && let Some(name) = secret.remove("name")
        {
            secret.insert("secretName".to_owned(), name);
        }
    }
    fields
}

fn deployment(Set { spec, status, .. }: &Set) -> Value {
    let amount = |amount| match amount {
        Amount::Count(count) => json!(count),
        Amount::Percent(percent) => json!(format!("{percent}%")),
    };
    let strategy = match spec.strategy {
        Strategy::RollingUpdate { max_unavailable, max_surge } => json!({
            "type": "RollingUpdate",
            "rollingUpdate": {
                "maxUnavailable": amount(max_unavailable),
                "maxSurge": amount(max_surge),
            },
        }),
        _ => json!({ "type": "Recreate" }),
    };
    json!({
        "spec": {
            "replicas": spec.replicas,
            "selector": { "matchLabels": spec.template.labels },
            "template": pod_template(&spec.template),
            "strategy": strategy,
            "minReadySeconds": spec.min_ready_seconds,
            "progressDeadlineSeconds": spec.progress_deadline_seconds.unwrap_or(NO_DEADLINE),
        },
        "status": {
            "replicas": status.replicas,
            "updatedReplicas": status.updated_replicas,
            "readyReplicas": status.ready_replicas,
            "availableReplicas": status.available_replicas,
            "unavailableReplicas": spec.replicas.saturating_sub(status.available_replicas),
            "conditions": status.conditions,
        },
    })
}

fn pod_template(template: &PodTemplate) -> Value {
    let metadata = json!({ "labels": template.labels, "annotations": template.annotations });
    json!({ "metadata": without_blanks(metadata), "spec": pod_spec(&template.spec) })
}

fn warm_set(set: &Set) -> Value {
    let (mut fields, own) = (deployment(set), &set.spec);
    let spec = &mut fields["spec"];
    spec["selector"].take();
    if !own.template_name.is_empty() {
        spec["template"].take();
    }
    spec["templateName"] = own.template_name.as_str().into();
    spec["refillPerSecond"] = own.refill_per_second.into();
    spec["progressDeadlineSeconds"] = own.progress_deadline_seconds.into();
    *spec = without_blanks(spec.take());
    fields
}

fn sandbox_claim(SandboxClaim { spec, status, .. }: &SandboxClaim) -> Value {
    let mut fields = json!(spec);
    let times = [spec.claim_timeout, spec.wait_ready_timeout, spec.ttl_after_completed];
    for (name, time) in CLAIM_DURATIONS.into_iter().zip(times) {
        // In seconds or less, since months and years would not be read back.
        fields[name] = match time.subsec_nanos() {
            0 => format!("{}s", time.as_secs()),
            _ => format!("{}ns", time.as_nanos()),
        }
        .into();
    }
    let sandboxes = status.sandboxes.iter().map(|(id, name)| json!({ "name": name, "uid": id }));
    let status = json!({
        "phase": status.phase,
        "sandboxes": sandboxes.collect::<Value>(),
        "message": status.failure.as_ref().map(ToString::to_string),
    });
    json!({ "spec": fields, "status": without_blanks(status) })
}

fn sandbox_template(SandboxTemplate { spec, status, .. }: &SandboxTemplate) -> Value {
    let spec = json!({
        "podTemplate": pod_template(&spec.template),
        "setup": spec.setup,
        "setupTimeoutSeconds": spec.setup_timeout_seconds,
        "warmStart": spec.warm_start.then_some(true),
    });
    let status = json!({ "conditions": status.conditions, "snapshotName": status.snapshot_name });
    json!({ "spec": without_blanks(spec), "status": without_blanks(status) })
}

fn snapshot(snapshot: &Snapshot) -> Value {
    let images: Value = snapshot.containers().map(|it| (&it.name, it.image.as_str())).collect();
    let status = json!({
        "phase": snapshot.status.phase,
        "message": snapshot.status.failure.as_ref().map(ToString::to_string),
        "takenAt": snapshot.status.taken_at,
        "expiresAt": snapshot.expires_at(),
        "sizeBytes": snapshot.status.size_bytes,
        "images": images,
        "parent": snapshot.status.source.spec.snapshot_name,
    });
    json!({ "spec": snapshot.spec, "status": without_blanks(status) })
}

fn config_map(values: &KeyValues) -> Value {
    let mut fields = json!({ "immutable": values.immutable });
    for (key, value) in values.data.iter() {
        match str::from_utf8(value) {
            Ok(text) => fields["data"][key] = text.into(),
            Err(_) => fields["binaryData"][key] = STANDARD.encode(value).into(),
        }
    }
    without_blanks(fields)
}

fn secret(values: &KeyValues) -> Value {
    let data: Value = values.data.keys().map(|key| (key, REDACTED)).collect();
    without_blanks(json!({ "type": "Opaque", "data": data, "immutable": values.immutable }))
}

fn volume(volume: &PersistentVolume) -> Value {
    let phase = match volume.claim_ref {
        _ if volume.bound => "Bound",
        Some(_) => "Released",
        None => "Available",
    };
    let spec = json!({
        "hostPath": volume.host_path.as_ref().map(|path| json!({ "path": path.to_string_lossy() })),
        "capacity": volume.capacity.as_ref().map(|size| json!({ "storage": size })),
        "storageClassName": volume.storage_class,
        "persistentVolumeReclaimPolicy": volume.reclaim_policy,
        "claimRef": volume.claim_ref,
    });
    json!({ "spec": without_blanks(spec), "status": { "phase": phase } })
}

fn claim(claim: &VolumeClaim) -> Value {
    let spec = json!({
        "volumeName": claim.volume_name,
        "storageClassName": claim.storage_class,
        "resources": claim.storage.as_ref().map(|size| json!({ "requests": { "storage": size } })),
    });
    let phase = if claim.bound { "Bound" } else { "Pending" };
    json!({ "spec": without_blanks(spec), "status": { "phase": phase } })
}
