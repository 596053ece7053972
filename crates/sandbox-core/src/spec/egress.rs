//! What the egress proxy does for a sandbox: headers, secrets, identity tokens and a SOCKS5 server.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::destination::{Destination, Target};
use crate::{
    Error, Result,
    text::{is_default, quoted},
    validation::{at_most, object_name, require, unique},
};

/// The label of a Secret that only the egress proxy reads. Its one key is [`SECRET_KEY`].
pub const EGRESS_SECRET: &str = "cubelet.dev/egress-secret";
/// The key of such a Secret's value.
pub const SECRET_KEY: &str = "value";

const MAX_HEADERS: usize = 32;
const MAX_VALUE_BYTES: usize = 4096;
const MAX_PLACEHOLDERS: usize = 32;
/// These say where a request goes and where it ends, which the proxy has to know.
const RESERVED_HEADERS: [&str; 6] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te"];

/// Headers that the proxy sets on a sandbox's HTTPS requests to one host. It opens nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct HeaderRule {
    /// A name, or `*.` and a name. Of several rules, only the closest counts.
    pub host: String,
    /// Values by name. They can hold `${cubelet.secrets.NAME}` and `${cubelet.tokens.NAME}`.
    pub headers: BTreeMap<String, String>,
    /// A header that is listed here is set only if the request has it with this value, and is
    /// otherwise removed.
    #[serde(skip_serializing_if = "is_default")]
    pub only_if: BTreeMap<String, String>,
}

/// A secret whose [stand-in](SecretRule::stand_in) the proxy replaces in the headers of HTTPS
/// requests to one host. It opens nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[serde(default)]
#[non_exhaustive]
pub struct SecretRule {
    /// The secret, in the sandbox's namespace.
    #[new(into)]
    pub name: String,
    /// A name, or `*.` and a name.
    #[new(into)]
    pub host: String,
}

/// The SOCKS5 server through which a sandbox's TCP goes, once its rules have allowed it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, derive_more::Debug)]
#[debug("SocksProxy {{ address: {address:?}, .. }}")]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct SocksProxy {
    /// `HOST:PORT`. The sandbox's rules have to allow it.
    pub address: String,
    /// The user, if the server asks for one.
    #[serde(skip_serializing_if = "is_default")]
    pub username: String,
    /// The user's password. It can hold `${cubelet.secrets.NAME}`.
    #[serde(skip_serializing_if = "is_default")]
    pub password: String,
    /// Speak SOCKS5 inside TLS.
    #[serde(skip_serializing_if = "is_default")]
    pub tls: bool,
    /// The name in the server's certificate. The default is its host.
    #[serde(skip_serializing_if = "is_default")]
    pub server_name: String,
    /// The CAs to trust for the server, in PEM, in place of the machine's.
    #[serde(skip_serializing_if = "is_default")]
    pub ca_cert: String,
}

/// A part of a header's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValuePart<'a> {
    /// Plain text.
    Text(&'a str),
    /// The value of the secret of this name.
    Secret(&'a str),
    /// A token for the audience of this name in [`identity_tokens`](super::NetworkSpec::identity_tokens).
    Token(&'a str),
}

impl<'a> ValuePart<'a> {
    /// Splits a value at its placeholders. Any other `${…}` is text.
    pub fn split(mut value: &'a str) -> Result<Vec<Self>> {
        let mut parts = Vec::new();
        while let Some((text, rest)) = value.split_once("${cubelet.") {
            let wrong = || {
                Error::invalid(
                    "write a placeholder as ${cubelet.secrets.NAME} or ${cubelet.tokens.NAME}",
                )
            };
            let (inside, rest) = rest.split_once('}').ok_or_else(wrong)?;
            let (kind, name) = inside.split_once('.').ok_or_else(wrong)?;
            object_name("a placeholder", name)?;
            parts.extend((!text.is_empty()).then_some(Self::Text(text)));
            parts.push(match kind {
                "secrets" => Self::Secret(name),
                "tokens" => Self::Token(name),
                _ => return Err(wrong()),
            });
            value = rest;
        }
        parts.extend((!value.is_empty()).then_some(Self::Text(value)));
        Ok(parts)
    }
}

/// Whether a name in lower case fits a name, or `*.` and a name.
pub fn host_matches(pattern: &str, name: &str) -> bool {
    pattern.strip_prefix('*').map_or(name == pattern, |suffix| name.ends_with(suffix))
}

pub(super) fn check_host(host: &str) -> Result<()> {
    let is_name = matches!(host.parse(), Ok(Destination { target: Target::Name(_), port: None }));
    require(is_name, "host", format_args!("{} is not a host name, or *. and one", quoted(host)))
}

impl HeaderRule {
    pub(super) fn validate(&self, tokens: &BTreeMap<String, String>) -> Result<()> {
        check_host(&self.host)?;
        at_most("headers", self.headers.len(), MAX_HEADERS)?;
        let names = Vec::from_iter(self.headers.keys().map(|name| name.to_ascii_lowercase()));
        unique("headers", "name", names.iter().map(String::as_str))?;
        let is_token =
            |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        let mut placeholders = 0;
        for ((name, value), lower) in self.headers.iter().zip(&names) {
            let is_valid = (1..=128).contains(&name.len()) && name.bytes().all(is_token);
            let is_free = is_valid && !RESERVED_HEADERS.contains(&lower.as_str());
            require(
                is_free,
                "headers",
                format_args!("{} is not a header that can be set", quoted(name)),
            )?;
            let field = format!("headers.{name}");
            let is_text = value.len() <= MAX_VALUE_BYTES
                && !value.contains(|it: char| it.is_control() && it != '\t');
            require(is_text, &field, "a value has at most 4 KiB, and no control character")?;
            for part in ValuePart::split(value).map_err(|error| error.context(&field))? {
                placeholders += usize::from(!matches!(part, ValuePart::Text(_)));
                if let ValuePart::Token(name) = part {
                    require(
                        tokens.contains_key(name),
                        &field,
                        format_args!("the sandbox has no identity token {name}"),
                    )?;
                }
            }
        }
        require(
            placeholders <= MAX_PLACEHOLDERS,
            "headers",
            format_args!("they have more than {MAX_PLACEHOLDERS} placeholders"),
        )?;
        require(
            self.only_if.keys().all(|name| self.headers.contains_key(name)),
            "onlyIf",
            "it names a header that the rule does not set",
        )
    }
}

impl SecretRule {
    /// What the sandbox sends in place of the secret.
    pub fn stand_in(&self) -> String {
        format!("cubelet-{}-stand-in", self.name)
    }
}

impl SocksProxy {
    /// The server's name or address, and its port.
    pub fn server(&self) -> Result<(String, u16)> {
        match self.address.parse() {
            Ok(Destination { target: Target::Name(name), port: Some(port) })
                if !name.starts_with('*') =>
            {
                Ok((name, port))
            }
            Ok(Destination { target: Target::Range(range), port: Some(port) })
                if range.prefix_len() == 32 =>
            {
                Ok((range.addr().to_string(), port))
            }
            _ => Err(Error::invalid(format_args!(
                "address: {} is not HOST:PORT",
                quoted(&self.address)
            ))),
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.server()?;
        require(self.username.len() <= 255, "username", "it exceeds 255 bytes")?;
        require(self.password.len() <= 255, "password", "it exceeds 255 bytes")?;
        ValuePart::split(&self.password).map_err(|error| error.context("password"))?;
        require(
            self.password.is_empty() || !self.username.is_empty(),
            "password",
            "it needs a username",
        )?;
        require(
            self.tls || (self.server_name.is_empty() && self.ca_cert.is_empty()),
            "tls",
            "serverName and caCert need it",
        )?;
        let is_pem =
            self.ca_cert.is_empty() || self.ca_cert.contains("-----BEGIN CERTIFICATE-----");
        require(is_pem, "caCert", "it holds no certificate in PEM form")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_header_values() {
        let seeds = ["Bearer ${cubelet.secrets.key}", "${other} ${cubelet.tokens.a-b}$"];
        cubelet_fuzz::fuzz_text(&seeds, |value| {
            let Ok(parts) = ValuePart::split(value) else { return false };
            let write = |part| match part {
                ValuePart::Text(text) => text.to_owned(),
                ValuePart::Secret(name) => format!("${{cubelet.secrets.{name}}}"),
                ValuePart::Token(name) => format!("${{cubelet.tokens.{name}}}"),
            };
            assert_eq!(parts.into_iter().map(write).collect::<String>(), value);
            true
        });
    }
}
