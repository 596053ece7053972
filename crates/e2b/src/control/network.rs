//! E2B's network options, as a sandbox's rules.

use axum::http::{StatusCode, uri::Authority};
use cubelet_sandbox_core::spec::{Destination, NetworkSpec, Target};
use serde_json::Value;

use super::{
    proxy_rules,
    request::{ApiRequest, Found, deserialize},
};
use crate::{
    attributes::{Egress, Ingress},
    envd,
    error::{ApiError, ApiResult},
};

const EVERYTHING: &str = "0.0.0.0/0";

/// Reads the egress options, without what a caller must not be shown again.
pub(super) fn egress(field: &str, network: &Value) -> ApiResult<Egress> {
    let mut egress: Egress = deserialize::<Option<_>>(field, network)?.unwrap_or_default();
    egress.egress_proxy.iter_mut().for_each(|proxy| _ = proxy.remove("password"));
    egress.rules.iter_mut().for_each(proxy_rules::hide_randomized);
    Ok(egress)
}

pub(super) fn ingress(network: &Value) -> ApiResult<Ingress> {
    let ingress: Ingress = deserialize::<Option<_>>("network", network)?.unwrap_or_default();
    if ingress.masked_host(1).is_some_and(|host| host.parse::<Authority>().is_err()) {
        return Err(ApiError::invalid("network.maskRequestHost: give a host name, or HOST:PORT"));
    }
    match ingress.https_ports.iter().flatten().find(|port| [0, envd::PORT].contains(port)) {
        Some(port) => {
            Err(ApiError::invalid(format_args!("network.httpsPorts: {port} is not allowed")))
        }
        None => Ok(ingress),
    }
}

fn destinations(field: &str, list: &Option<Vec<String>>) -> ApiResult<Vec<Destination>> {
    // Sandboxes have no IPv6, so a rule about it has nothing to open or close.
    let is_ipv6 = |text: &str| {
        text.split('/').next().is_some_and(|it| it.parse::<std::net::Ipv6Addr>().is_ok())
    };
    let parsed = list.iter().flatten().filter(|text| !is_ipv6(text)).map(|text| {
        let text = if text == "*" { EVERYTHING } else { text };
        text.parse().map_err(|error| ApiError::invalid(format_args!("network.{field}: {error}")))
    });
    parsed.collect()
}

/// Replaces the caller's rules, and keeps the first `template_denials`, which are the operator's.
/// What a caller allows is an exception to denials, and opens nothing that is closed by default.
pub(super) fn apply(
    (egress, given): (&Egress, &Value),
    template_denials: usize,
    spec: &mut NetworkSpec,
) -> ApiResult<()> {
    let mut allowed = destinations("allowOut", &egress.allow_out)?;
    let servers = destinations("dnsServers", &egress.dns_servers)?;
    if allowed.iter().any(|each| matches!(each.target, Target::Name(_))) {
        allowed.extend(servers);
    }
    if template_denials > 0 && !allowed.is_empty() {
        return Err(ApiError::invalid("network.allowOut: the template's own deny rules forbid it"));
    }
    spec.deny.truncate(template_denials);
    spec.deny.extend(destinations("denyOut", &egress.deny_out)?);
    if egress.allow_internet_access == Some(false) {
        spec.deny.push(EVERYTHING.parse()?);
    }
    proxy_rules::apply(given, spec)?;
    // The caller's own denials are not about the server that it has named.
    let is_callers =
        egress.egress_proxy.is_some() && template_denials == 0 && !spec.deny.is_empty();
    allowed
        .extend(spec.socks_proxy.iter().filter(|_| is_callers).flat_map(|it| it.address.parse()));
    spec.except = allowed;
    Ok(())
}

pub(super) async fn update(Found(entry): Found, request: ApiRequest) -> ApiResult<StatusCode> {
    let given = request.json()?;
    let egress = egress("", &given)?;
    let (_guard, entry) = request.app.lock_sandbox(entry.id()).await?;
    let (mut attributes, mut network) =
        (entry.attributes.clone(), entry.sandbox.spec.network.clone());
    attributes.egress.remove_proxy_rules(&mut network);
    apply((&egress, &given), attributes.template_denials, &mut network)?;
    attributes.egress = egress;
    request.app.edit(&entry, attributes, move |spec| spec.network = network.clone()).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rules(network: Value, spec: &mut NetworkSpec, denials: usize) -> ApiResult<Value> {
        apply((&egress("", &network)?, &network), denials, spec).map(|()| json!(spec))
    }

    #[test]
    fn a_callers_rules_replace_its_earlier_ones_and_never_the_templates() {
        let mut spec = NetworkSpec::default();
        let first = json!({"allowOut": ["a.test", "::/0"], "dnsServers": ["192.0.2.1"], "allow_internet_access": false});
        assert_eq!(
            rules(first, &mut spec, 0).unwrap(),
            json!({"deny": ["0.0.0.0/0"], "except": ["a.test", "192.0.2.1/32"]})
        );
        let second = json!({"denyOut": ["192.0.2.0/24"], "rules": {}, "egressProxy": null});
        assert_eq!(rules(second, &mut spec, 0).unwrap(), json!({"deny": ["192.0.2.0/24"]}));
        assert_eq!(rules(json!({}), &mut spec, 1).unwrap(), json!({"deny": ["192.0.2.0/24"]}));
        assert!(rules(json!({"allowOut": ["192.0.2.1"]}), &mut spec, 1).is_err());
    }
}
