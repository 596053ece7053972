//! The signatures of file URLs, which the SDKs compute from a sandbox's access token.

use axum::http::Method;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use cubelet_sandbox_core::Timestamp;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::{
    FileQuery,
    failure::{Code, Failure, Outcome},
    filesystem::checked,
};

/// Refuses a URL that has expired. Else returns the test of whether a token has signed it.
pub(super) fn check(
    query: &FileQuery,
    method: &Method,
    now: Timestamp,
) -> Outcome<impl Fn(&str) -> bool + use<>> {
    let FileQuery { path, username, signature, signature_expiration: expiry } = query;
    // Each sandbox's token is tried, so the text must be short.
    checked(path.clone())?;
    // With a colon in the name, another path and operation could give the same signed text.
    if username.len() > 256 || username.contains(':') {
        return Err(Failure::invalid("username: it has a colon, or over 256 bytes"));
    }
    if expiry.is_some_and(|seconds| seconds < now.unix_nanos() / 1_000_000_000) {
        return Err(Failure::new(Code::Unauthenticated, "signature is already expired"));
    }
    let operation = if method == Method::POST { "write" } else { "read" };
    let before = format!("{path}:{operation}:{username}:");
    let after = expiry.map(|seconds| format!(":{seconds}")).unwrap_or_default();
    // A plus sign that was not escaped has become a space.
    let given = signature.replace(' ', "+");
    Ok(move |token: &str| {
        let hash = digest(&SHA256, format!("{before}{token}{after}").as_bytes());
        let right = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash));
        right.as_bytes().ct_eq(given.as_bytes()).into()
    })
}
