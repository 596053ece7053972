//! Asks the cluster who a caller is, and what it may do. No answer is no access.

use cubelet_sandbox_core::Error;
use hyper::{HeaderMap, StatusCode, header::AUTHORIZATION};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Shared, api::Api, json::Fields};

const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

/// A UserInfo.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Caller {
    pub(super) username: String,
    pub(super) groups: Vec<String>,
    pub(super) uid: String,
    pub(super) extra: Value,
}

pub(super) struct Refusal(pub(super) StatusCode, pub(super) String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        tracing::warn!(%error, "cannot ask the cluster about a caller");
        let why = "the node cannot ask the cluster about you; see its log";
        Self(StatusCode::SERVICE_UNAVAILABLE, why.to_owned())
    }
}

pub(super) struct Gate {
    node: String,
    /// Strangers' tokens wait in a queue of their own.
    authentication: Api,
    authorization: Api,
}

impl Gate {
    pub(super) fn new(shared: &Shared) -> Self {
        let (authentication, authorization) = (shared.api.apart(), shared.api.apart());
        Self { node: shared.name.clone(), authentication, authorization }
    }

    pub(super) async fn admit(
        &self,
        certified: Option<&Caller>,
        headers: &HeaderMap,
        verb: &str,
        subresource: &str,
    ) -> Result<(), Refusal> {
        let Caller { username, groups, uid, extra } = match certified {
            Some(caller) => caller.clone(),
            None => self.bearer(headers).await?,
        };
        let review = json!({ "spec": {
            "user": username,
            "groups": groups,
            "uid": uid,
            "extra": extra,
            "resourceAttributes": {
                "verb": verb,
                "version": "v1",
                "resource": "nodes",
                "subresource": subresource,
                "name": self.node,
            },
        }});
        if self.authorization.create(ACCESS_REVIEWS, &review).await?["status"]["allowed"] == true {
            return Ok(());
        }
        let why = format!("user {username:?} cannot {verb} nodes/{subresource} of {}", self.node);
        tracing::info!("{why}");
        Err(Refusal(StatusCode::FORBIDDEN, why))
    }

    async fn bearer(&self, headers: &HeaderMap) -> Result<Caller, Refusal> {
        let unknown = || {
            let why = "show a client certificate or a token that the cluster accepts";
            Refusal(StatusCode::UNAUTHORIZED, why.to_owned())
        };
        let offer = headers.get(AUTHORIZATION).and_then(|it| it.to_str().ok()?.split_once(' '));
        let (_, token) = offer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(unknown)?;
        let review = json!({ "spec": { "token": token.trim() } });
        let mut status = self.authentication.create(TOKEN_REVIEWS, &review).await?.remove("status");
        let caller = serde_json::from_value(status.remove("user")).ok();
        caller.filter(|_| status["authenticated"] == true).ok_or_else(unknown)
    }
}
