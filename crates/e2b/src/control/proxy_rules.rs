//! E2B's `network.rules`, `network.egressProxy` and `iam`, as a sandbox's rules for the egress proxy.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State};
use cubelet_sandbox_core::spec::{HeaderRule, NetworkSpec, SocksProxy};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{request::deserialize, secrets::RANDOMIZED};
use crate::{
    app::App,
    error::{ApiError, ApiResult},
};

const SECRET: &str = "${e2b.secrets.";
const TOKEN: &str = "${e2b.identity.tokens.";

#[derive(Deserialize)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
struct Transform {
    headers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct EgressProxy {
    address: String,
    username: Option<String>,
    password: Option<String>,
    tls: Option<Tls>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Tls {
    enabled: bool,
    server_name: Option<String>,
    ca_cert: Option<String>,
}

fn is_randomized(value: &str) -> bool {
    value.contains(&format!("{SECRET}{RANDOMIZED}"))
}

/// A value with the model's placeholders in place of E2B's.
fn translate(value: &str) -> String {
    let mut pieces = value.split(SECRET);
    let mut all = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (name, rest) = piece.split_at(piece.find('}').unwrap_or(0));
        all += &format!("${{cubelet.secrets.{}{rest}", name.to_ascii_lowercase());
    }
    all.replace(TOKEN, "${cubelet.tokens.")
}

/// Adds a caller's rules to the template's, which it cannot replace.
pub(super) fn apply(network: &Value, spec: &mut NetworkSpec) -> ApiResult<()> {
    if let Some(proxy) = socks_proxy(network)?
        && spec.socks_proxy.replace(proxy).is_some()
    {
        return Err(ApiError::invalid("network.egressProxy: the template has one of its own"));
    }
    let rules: Option<BTreeMap<String, Vec<Rule>>> =
        deserialize("network.rules", &network["rules"])?;
    for (host, rules) in rules.unwrap_or_default() {
        if rules.len() > 1 {
            return Err(ApiError::invalid(format_args!(
                "network.rules: give one rule for {host:.128}"
            )));
        }
        let given = rules.into_iter().filter_map(|it| it.transform?.headers).flatten();
        let mut rule = HeaderRule::default();
        for (name, value) in given {
            rule.headers.insert(name.clone(), translate(&value));
            rule.only_if.extend(is_randomized(&value).then_some((name, value)));
        }
        rule.host = host;
        spec.header_rules.extend((!rule.headers.is_empty()).then_some(rule));
    }
    Ok(())
}

fn socks_proxy(network: &Value) -> ApiResult<Option<SocksProxy>> {
    let given: Option<EgressProxy> = deserialize("network.egressProxy", &network["egressProxy"])?;
    Ok(given.map(|given| {
        let mut proxy = SocksProxy::default();
        (proxy.address, proxy.username) = (given.address, given.username.unwrap_or_default());
        proxy.password = translate(&given.password.unwrap_or_default());
        if let Some(Tls { enabled, server_name, ca_cert }) = given.tls {
            (proxy.tls, proxy.server_name, proxy.ca_cert) =
                (enabled, server_name.unwrap_or_default(), ca_cert.unwrap_or_default());
        }
        proxy
    }))
}

/// Leaves out the headers that would give a randomized placeholder away.
pub(super) fn hide_randomized(rules: &mut BTreeMap<String, Value>) {
    let all = rules.values_mut().filter_map(Value::as_array_mut).flatten();
    for headers in all.filter_map(|rule| rule.pointer_mut("/transform/headers")?.as_object_mut()) {
        headers.retain(|_, value| !value.as_str().is_some_and(is_randomized));
    }
}

/// The audience of each token.
pub(super) fn identity_tokens(iam: &Value) -> ApiResult<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Token {
        audience: String,
        token_type: String,
    }
    let tokens: Option<BTreeMap<String, Token>> = deserialize("iam.tokens", &iam["tokens"])?;
    let read = |(name, token): (String, Token)| match token.token_type.as_str() {
        "JWT-SVID" => Ok((name, token.audience)),
        _ => {
            Err(ApiError::invalid(format_args!("iam.tokens.{name:.128}.tokenType: give JWT-SVID")))
        }
    };
    tokens.unwrap_or_default().into_iter().map(read).collect()
}

/// The public keys of identity tokens.
pub(super) async fn key_set(State(app): State<Arc<App>>) -> ApiResult<Json<Value>> {
    Ok(Json(app.service.identity_keys().await?.1))
}

/// OpenID Connect's discovery, from which a cloud learns where those keys are.
pub(super) async fn discovery(State(app): State<Arc<App>>) -> ApiResult<Json<Value>> {
    let (issuer, _) = app.service.identity_keys().await?;
    Ok(Json(json!({
        "jwks_uri": format!("{}/.well-known/jwks.json", issuer.trim_end_matches('/')),
        "issuer": issuer,
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256"],
    })))
}
