//! The E2B attributes of a sandbox that Cubelet's model has no field for, stored in an annotation.

use std::collections::BTreeMap;

use cubelet_sandbox_core::{
    Sandbox, Source, Timestamp,
    audit::{MAX_NOTE_BYTES, NOTE_ANNOTATION},
    spec::NetworkSpec,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const ANNOTATION: &str = "cubelet.dev/e2b";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Attributes {
    /// The template's name, as the caller gave it.
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    /// When the sandbox was created, claimed from a warm set, or last resumed.
    pub(crate) started_at: Timestamp,
    /// The timeout that the sandbox was created with.
    pub(crate) timeout_seconds: u64,
    pub(crate) auto_pause: bool,
    /// Whether the pause at the timeout keeps only files.
    pub(crate) auto_pause_drops_memory: bool,
    pub(crate) auto_resume: bool,
    /// Whether the current pause keeps only files. Set by a pause request or the start of a resume,
    /// and cleared by the end of a resume.
    pub(crate) pause_drops_memory: Option<bool>,
    pub(crate) paused_retention_seconds: Option<u64>,
    pub(crate) ingress: Ingress,
    pub(crate) egress: Egress,
    /// How many of the spec's deny rules come from the template. Those come first.
    pub(crate) template_denials: usize,
    pub(crate) volume_mounts: Vec<VolumeMount>,
    pub(crate) idempotency: Option<Idempotency>,
    /// The quota reservation that counted the sandbox before it had an ID.
    #[serde(rename = "ticket")]
    pub(crate) reservation_id: u64,
    /// `None` for a sandbox of an older release, whose tokens belong to no one key.
    pub(crate) creator: Option<Creator>,
}

/// Who made a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Creator {
    /// The ID of the API key.
    pub(crate) key: String,
    /// A keyed hash of the address that the request came from.
    pub(crate) client: String,
}

/// How the proxy reaches a sandbox's ports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Ingress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) https_ports: Option<Vec<u16>>,
}

impl Ingress {
    pub(crate) fn is_public(&self) -> bool {
        self.allow_public_traffic != Some(false)
    }

    pub(crate) fn masked_host(&self, port: u16) -> Option<String> {
        let mask = self.mask_request_host.as_ref().filter(|mask| !mask.is_empty())?;
        Some(mask.replace("${PORT}", &port.to_string()))
    }
}

/// A sandbox's egress rules, as the caller wrote them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Egress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) dns_servers: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub(crate) allow_internet_access: Option<bool>,
    /// Header rules by host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) rules: Option<BTreeMap<String, Value>>,
    /// Without its password.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) egress_proxy: Option<BTreeMap<String, Value>>,
}

impl Egress {
    /// Takes the caller's rules for the egress proxy out of a spec, and leaves the template's.
    pub(crate) fn remove_proxy_rules(&self, spec: &mut NetworkSpec) {
        let hosts = || self.rules.iter().flatten().map(|(host, _)| host.trim_end_matches('.'));
        spec.header_rules.retain(|rule| !hosts().any(|it| it.eq_ignore_ascii_case(&rule.host)));
        spec.socks_proxy.take_if(|_| self.egress_proxy.is_some());
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VolumeMount {
    pub(crate) name: String,
    pub(crate) path: String,
}

/// Lets a retried create find the sandbox of the first attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Idempotency {
    pub(crate) key: String,
    /// The hash of the request's body.
    pub(crate) request: String,
}

impl Attributes {
    /// `None` for a sandbox that is not E2B's, and that no key can see.
    pub(crate) fn of(sandbox: &Sandbox) -> Option<Self> {
        // A cluster's users write the annotations of its pods.
        let metadata = Some(&sandbox.metadata).filter(|it| it.source != Source::K8s)?;
        serde_json::from_str(metadata.annotations.get(ANNOTATION)?).ok()
    }

    pub(crate) fn write(&self, annotations: &mut BTreeMap<String, String>) {
        let json = serde_json::to_string(self).expect("attributes are plain data");
        annotations.insert(ANNOTATION.to_owned(), json);
        annotations.insert(NOTE_ANNOTATION.to_owned(), Note::of(self));
    }

    /// Whether a paused sandbox has to restart its processes when it resumes.
    pub(crate) fn has_dropped_memory(&self) -> bool {
        self.pause_drops_memory.unwrap_or(self.auto_pause_drops_memory)
    }
}

/// What a lifecycle event needs of a sandbox's attributes. The engine copies it into each lifecycle entry,
/// so it outlasts the sandbox.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Note {
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) started_at: Timestamp,
    /// Changes when a pause or a resume moves the deadline, which is then no `updated` event.
    is_pausing: bool,
}

impl Note {
    /// The note's text. Metadata that does not fit is left out.
    fn of(attributes: &Attributes) -> String {
        let text = |metadata| {
            let (template, started_at) = (attributes.template.clone(), attributes.started_at);
            let is_pausing = attributes.pause_drops_memory.is_some();
            let note = Self { template, metadata, started_at, is_pausing };
            serde_json::to_string(&note).expect("a note is plain data")
        };
        let whole = text(attributes.metadata.clone());
        if whole.len() <= MAX_NOTE_BYTES { whole } else { text(BTreeMap::new()) }
    }
}
