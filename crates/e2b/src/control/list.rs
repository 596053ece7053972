//! Lists, in pages that neither skip nor repeat while sandboxes come and go.

use std::collections::BTreeMap;

use axum::{
    Json,
    http::{HeaderName, HeaderValue},
    response::{IntoResponse, Response},
};
use cubelet_sandbox_core::{SandboxId, State, Timestamp};
use serde_json::Value;

use super::{Call, call::decoded, describe};
use crate::error::{Answer, ApiError};

const MAX_PAGE: usize = 100;
const NEXT_TOKEN: HeaderName = HeaderName::from_static("x-next-token");

/// Where an item is in a list.
pub(super) type Position = (Timestamp, SandboxId);

fn parse_token(token: &str) -> Answer<Position> {
    let parsed = token.split_once('_').and_then(|(nanos, id)| {
        Some((Timestamp::from_unix_nanos(nanos.parse().ok()?), id.parse().ok()?))
    });
    parsed.ok_or_else(|| ApiError::invalid("nextToken: pass on the token of the page before"))
}

/// One page of `items`, the newest first unless the caller says otherwise.
pub(super) fn page<T>(
    call: &Call,
    mut items: Vec<(Position, T)>,
    show: impl Fn(&T) -> Value,
) -> Answer<Response> {
    let ascending = match call.parameters("order").last() {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(_) => return Err(ApiError::invalid("order: give asc or desc")),
    };
    let limit = call.parameter::<std::num::NonZeroUsize>("limit", "a number above 0")?;
    let limit = limit.map_or(MAX_PAGE, |limit| limit.get().min(MAX_PAGE));
    if let Some(last) = call.parameters("nextToken").last().map(parse_token).transpose()? {
        items.retain(|(position, _)| if ascending { *position > last } else { *position < last });
    }
    items.sort_by(|(a, _), (b, _)| if ascending { a.cmp(b) } else { b.cmp(a) });

    let shown: Vec<_> = items.iter().take(limit).map(|(_, item)| show(item)).collect();
    let mut response = Json(shown).into_response();
    if items.len() > limit {
        let ((time, id), _) = &items[limit - 1];
        let token = HeaderValue::try_from(format!("{}_{id}", time.unix_nanos()));
        response.headers_mut().extend(token.map(|token| (NEXT_TOKEN, token)));
    }
    Ok(response)
}

/// The SDKs quote each key and value, and then put the pairs in a form.
fn metadata_filter(form: &str) -> Answer<BTreeMap<String, String>> {
    let unquoted = |text: &str| decoded(&decoded(&text.replace('+', " ")));
    let pairs = form.split('&').map(|pair| {
        let wrong = || ApiError::invalid("metadata: write it like key=value&other=value");
        let (key, value) = pair.split_once('=').ok_or_else(wrong)?;
        Ok((unquoted(key), unquoted(value)))
    });
    pairs.collect()
}

/// The first version of the endpoint has no pages, and lists those that run.
pub(super) fn sandboxes(call: &Call, is_v2: bool) -> Answer<Response> {
    let metadata = call.parameters("metadata").last().map(metadata_filter).transpose()?;
    let mut states: Vec<_> = call.parameters("state").flat_map(|list| list.split(',')).collect();
    if let Some(state) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(ApiError::invalid(format_args!("state: {state:.64} is not running or paused")));
    }
    states.extend((!is_v2 && states.is_empty()).then_some("running"));
    let after = call.parameter::<Timestamp>("startedAfter", "a time in RFC 3339")?;
    let template = call.parameters("template").last();

    let mut routes = call.sandboxes.routes.in_namespace(&call.key.namespace);
    routes.retain(|route| {
        let own = &route.profile;
        route.sandbox.state() != State::Pending
            && (states.is_empty() || states.contains(&describe::state(route)))
            && metadata.iter().flatten().all(|(key, value)| own.metadata.get(key) == Some(value))
            && after.is_none_or(|after| own.started_at >= after)
            && template.is_none_or(|template| own.template == template)
    });
    let show = |route: &_| describe::summary(&call.sandboxes, route);
    if !is_v2 {
        return Ok(Json(routes.iter().map(|route| show(route)).collect::<Vec<_>>()).into_response());
    }
    let items = routes.into_iter().map(|route| ((route.profile.started_at, route.id()), route));
    page(call, items.collect(), |route| show(route))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metadata_filter_is_unquoted_twice() {
        let filter = metadata_filter("a%2520b=1%252B1%253D2%2526%2525&plain=x+y&none=").unwrap();
        let expected = [("a b", "1+1=2&%"), ("plain", "x y"), ("none", "")];
        assert_eq!(filter, expected.map(|(key, value)| (key.into(), value.into())).into());
        assert!(metadata_filter("key").is_err());
    }
}
