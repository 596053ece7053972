//! Translates a Pod to a sandbox. The fields that only have meaning in a cluster are resolved here,
//! and the rest is parsed as `cubelet apply` parses it.

use std::{collections::BTreeSet, mem::take, net::IpAddr};

use cubelet_sandbox_core::{Error, Result, launch::DataKind, object::Body, spec::SandboxSpec};
use cubelet_service::CreateRequest;
use k8s_openapi::api::core::v1::{
    ConfigMapEnvSource, Container, DownwardAPIVolumeFile, EnvFromSource, KeyToPath, Pod, PodSpec,
    SecretProjection, ServiceAccountTokenProjection, Volume,
};
use kube::{ResourceExt, api::ObjectMeta};

use super::object::{BoundPod, UID_ANNOTATION};

/// The key of a token in the Secret that stands for it.
pub(super) const TOKEN_KEY: &str = "token";

/// The values that a node fills in for a Pod.
pub(super) struct NodeValues<'a> {
    pub(super) name: &'a str,
    pub(super) ip: IpAddr,
    pub(super) cluster_domain: &'a str,
    /// Empty for the default class.
    pub(super) runtime_class: &'a str,
}

/// The cluster's objects that a sandbox refers to.
#[derive(Debug, Default)]
pub(super) struct References {
    pub(super) config_maps: BTreeSet<String>,
    pub(super) secrets: BTreeSet<String>,
    /// Each token's projection, and the name of the Secret that the spec has in its place.
    pub(super) tokens: Vec<(String, ServiceAccountTokenProjection)>,
    /// The name of the ConfigMap that stands for the variables of Services.
    pub(super) services: String,
    /// The domain of the pod's host name, which may be empty.
    pub(super) domain: String,
}

pub(super) struct Translation {
    pub(super) request: CreateRequest,
    pub(super) references: References,
    pub(super) warnings: Vec<String>,
}

pub(super) fn translate(pod: &BoundPod, node: &NodeValues) -> Result<Translation> {
    let mut spec = PodSpec {
        runtime_class_name: Some(node.runtime_class.to_owned()).filter(|it| !it.is_empty()),
        // The node acts on these itself.
        automount_service_account_token: None,
        dns_config: None,
        dns_policy: None,
        image_pull_secrets: None,
        readiness_gates: None,
        service_account: None,
        service_account_name: None,
        ..pod.spec.clone()
    };
    let mut references = References {
        services: format!("services.{}", pod.uid),
        domain: resolve_hostname(&mut spec, pod, node),
        ..References::default()
    };
    for (index, volume) in spec.volumes.iter_mut().flatten().enumerate() {
        if volume.persistent_volume_claim.is_some() {
            return Err(Error::invalid(format_args!(
                "spec.volumes[{index}].persistentVolumeClaim: not supported: a node mounts none of \
                 the cluster's volumes; use hostPath or emptyDir"
            )));
        }
        resolve_volume(volume, &pod.uid, &mut references);
    }
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        resolve_variables(container, pod, node, &references.services);
    }

    let ObjectMeta { name, namespace, labels, annotations, .. } = pod.metadata.clone();
    let metadata = ObjectMeta { name, namespace, labels, annotations, ..Default::default() };
    let mut manifest = Pod { metadata, spec: Some(spec), status: None };
    manifest.annotations_mut().insert(UID_ANNOTATION.to_owned(), pod.uid.clone());
    let manifest = serde_json::to_vec(&manifest).map_err(Error::internal)?;
    let parsed = cubelet_manifest::parse("pod", &manifest, "");
    let mut parsed = parsed.map_err(|error| Error::invalid(without_location(error.message())))?;
    let object = parsed.objects.pop().map(|(_, object)| (object.metadata, object.body));
    let Some((metadata, Body::Sandbox(spec))) = object else {
        return Err(Error::internal("a Pod gave no sandbox"));
    };
    let mut request = CreateRequest::new(*spec);
    request.metadata = metadata;
    collect_references(&request.spec, &mut references);
    let warnings = parsed.warnings.iter().map(|it| without_location(it).to_owned()).collect();
    Ok(Translation { request, references, warnings })
}

/// Strips the file and line from a message of the manifest parser, since a Pod has no file.
fn without_location(message: &str) -> &str {
    message.split_once(", line 1: ").map_or(message, |(_, cause)| cause)
}

/// Sets the host name, and returns the domain that goes with it.
fn resolve_hostname(spec: &mut PodSpec, pod: &BoundPod, node: &NodeValues) -> String {
    let full = |subdomain| format!("{subdomain}.{}.svc.{}", pod.namespace, node.cluster_domain);
    let mut domain = spec.subdomain.take().map(full).unwrap_or_default();
    if spec.set_hostname_as_fqdn.take() == Some(true) && !domain.is_empty() {
        let short = spec.hostname.as_deref().unwrap_or(pod.name.as_str());
        spec.hostname = Some(format!("{short}.{}", take(&mut domain)));
    }
    if let Some(name) = spec.hostname_override.take() {
        (spec.hostname, domain) = (Some(name), String::new());
    }
    domain
}

/// The sandbox has an ID of its own, so the pod's UID is read from an annotation.
fn resolve_uid(files: &mut Option<Vec<DownwardAPIVolumeFile>>) {
    let fields = files.iter_mut().flatten().filter_map(|file| file.field_ref.as_mut());
    for field in fields.filter(|field| field.field_path == "metadata.uid") {
        field.field_path = format!("metadata.annotations['{UID_ANNOTATION}']");
    }
}

fn resolve_volume(volume: &mut Volume, uid: &str, references: &mut References) {
    volume.downward_api.iter_mut().for_each(|it| resolve_uid(&mut it.items));
    for source in volume.projected.iter_mut().flat_map(|it| it.sources.iter_mut().flatten()) {
        source.downward_api.iter_mut().for_each(|it| resolve_uid(&mut it.items));
        if let Some(token) = source.service_account_token.take() {
            let name = format!("token-{}.{uid}", references.tokens.len());
            let file = KeyToPath { key: TOKEN_KEY.into(), path: token.path.clone(), mode: None };
            references.tokens.push((name.clone(), token));
            source.secret =
                Some(SecretProjection { name, items: Some(vec![file]), optional: None });
        }
    }
}

fn resolve_variables(container: &mut Container, pod: &BoundPod, node: &NodeValues, services: &str) {
    for variable in container.env.iter_mut().flatten() {
        let field = variable.value_from.as_ref().and_then(|source| source.field_ref.as_ref());
        let value = match field.map_or("", |field| &field.field_path) {
            "metadata.uid" => pod.uid.clone(),
            "spec.nodeName" => node.name.to_owned(),
            "spec.serviceAccountName" => pod.spec.service_account_name.clone().unwrap_or_default(),
            "status.hostIP" | "status.hostIPs" => node.ip.to_string(),
            _ => continue,
        };
        (variable.value, variable.value_from) = (Some(value), None);
    }
    let config_map_ref = Some(ConfigMapEnvSource { name: services.to_owned(), optional: None });
    // First, so that any other variable overrides those of Services.
    let services = EnvFromSource { config_map_ref, ..Default::default() };
    container.env_from.get_or_insert_default().insert(0, services);
}

fn collect_references(spec: &SandboxSpec, references: &mut References) {
    let names =
        |wanted| spec.references().filter(move |it| it.0 == wanted).map(|it| it.1.to_owned());
    let is_token = |name: &String| references.tokens.iter().any(|(token, _)| token == name);
    references.secrets = names(DataKind::Secret).filter(|name| !is_token(name)).collect();
    references.config_maps =
        names(DataKind::ConfigMap).filter(|name| *name != references.services).collect();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::object::from_json;

    fn read(annotation: &str, mut spec: Value) -> Result<Translation> {
        spec["containers"] = json!([{ "name": "c", "image": "host", "args": [annotation] }]);
        let metadata = json!({ "name": "web", "namespace": "shop", "uid": "u", "annotations": { "a": annotation } });
        let ip = [192, 0, 2, 1].into();
        let node = NodeValues { name: "n", ip, cluster_domain: "cluster.local", runtime_class: "" };
        translate(&from_json(json!({ "metadata": metadata, "spec": spec })), &node)
    }

    #[test]
    fn a_refusal_starts_with_its_field_and_a_later_release_s_field_is_not_seen() {
        let refusal = read("", json!({ "hostPID": true })).err().unwrap();
        assert!(refusal.message().starts_with("spec.hostPID: not supported"), "{refusal}");
        assert!(read("", json!({ "yetToBeInvented": 1 })).unwrap().warnings.is_empty());
    }

    #[test]
    fn a_subdomain_goes_into_the_hosts_file_or_the_host_name() {
        let short = read("", json!({ "subdomain": "db" })).unwrap();
        assert_eq!(short.references.domain, "db.shop.svc.cluster.local");
        let long = read("", json!({ "subdomain": "db", "setHostnameAsFQDN": true })).unwrap();
        assert_eq!(long.request.spec.hostname, "web.db.shop.svc.cluster.local");
    }

    proptest! {
        #![proptest_config(cubelet_fuzz::seeded())]

        #[test]
        fn any_text_arrives_as_it_was(text in "(?s)[^\\x00]{0,12}|[ \\x01-\\x1f\\x7f-\\xa0\u{2028}\u{feff}\u{ffff}]{0,6}") {
            let request = read(&text, json!({})).unwrap().request;
            prop_assert_eq!(&request.metadata.annotations["a"], &text);
            prop_assert_eq!(&request.spec.containers[0].args[0], &text);
        }
    }
}
