//! Puts a sandbox's headers, secrets and tokens in a request.

use std::collections::BTreeSet;

use base64::prelude::*;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    adapter::{Observation, ObservationKind},
    spec::ValuePart,
};
use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};
use memchr::memmem;

use crate::{Caller, http::Site, redact::Secrets};

pub(crate) fn secret(caller: &dyn Caller, name: &str) -> Result<Vec<u8>> {
    let missing = || Error::new(ErrorKind::NotFound, format_args!("there is no secret {name}"));
    caller.secret(name).ok_or_else(missing)
}

fn header_value(bytes: &[u8], header: &str) -> Result<HeaderValue> {
    let unfit =
        |_| Error::precondition(format_args!("a secret for {header} has a line end or the like"));
    let mut value = HeaderValue::from_bytes(bytes).map_err(unfit)?;
    value.set_sensitive(true);
    Ok(value)
}

/// `None` if `text` lacks `from`.
fn replace(text: &[u8], from: &str, to: &[u8]) -> Option<Vec<u8>> {
    let start = memmem::find(text, from.as_bytes())?;
    Some([&text[..start], to, &text[start + from.len()..]].concat())
}

/// Replaces a stand-in in a header, also inside the Base64 of a login.
fn replace_stand_in(
    header: &[u8],
    stand_in: &str,
    value: &[u8],
    hidden: &mut Secrets,
) -> Option<Vec<u8>> {
    replace(header, stand_in, value).or_else(|| {
        let (scheme, login) =
            header.split_at_checked(6).filter(|it| it.0.eq_ignore_ascii_case(b"basic "))?;
        let login = replace(&BASE64_STANDARD.decode(login).ok()?, stand_in, value)?;
        hidden.add(&login);
        Some([scheme, BASE64_STANDARD.encode(login).as_bytes()].concat())
    })
}

/// Returns what the answer must not show: every secret of the host, since a server can store one
/// and echo it later.
pub(crate) async fn rewrite(site: &Site, headers: &mut HeaderMap) -> Result<Secrets> {
    let (sandbox, caller) = (site.caller.sandbox(), &*site.caller);
    let (network, mut hidden, mut used) =
        (&sandbox.spec.network, Secrets::default(), BTreeSet::new());
    for rule in network.secrets_for(&site.name) {
        let (stand_in, found) = (rule.stand_in(), secret(caller, &rule.name));
        let value = found.as_deref().unwrap_or_default();
        hidden.add(value);
        for (name, header) in headers.iter_mut() {
            if let Some(filled) = replace_stand_in(header.as_bytes(), &stand_in, value, &mut hidden)
            {
                found.as_ref().map_err(Error::clone)?;
                *header = header_value(&filled, name.as_str())?;
                used.insert((rule.name.as_str(), rule.host.as_str()));
            }
        }
    }
    if let Some(rule) = network.header_rule(&site.name) {
        for (name, template) in &rule.headers {
            let header = HeaderName::try_from(name).map_err(Error::internal)?;
            let sent = headers.remove(&header);
            let is_due =
                rule.only_if.get(name).is_none_or(|wanted| sent.is_some_and(|it| it == wanted));
            let mut value = Vec::new();
            for part in ValuePart::split(template)? {
                let filled = match part {
                    ValuePart::Text(text) => {
                        value.extend(text.as_bytes());
                        continue;
                    }
                    ValuePart::Secret(name) if !is_due => caller.secret(name).unwrap_or_default(),
                    ValuePart::Secret(name) => {
                        used.insert((name, &rule.host));
                        secret(caller, name)?
                    }
                    ValuePart::Token(name) => {
                        let audience = network.identity_tokens.get(name).map_or("", String::as_str);
                        site.proxy.issuer().await?.token(&sandbox.metadata, audience)?.into()
                    }
                };
                hidden.add(&filled);
                value.extend(filled);
            }
            if is_due {
                headers.insert(header, header_value(&value, name)?);
            }
        }
    }
    for (name, host) in used {
        let (kind, rule) =
            (ObservationKind::Secret(name.to_owned()), format!("the rule for {host}"));
        caller.observe(Observation::new(kind, &site.name, Some(site.port), true, rule));
    }
    Ok(hidden)
}
