//! Kubernetes objects as JSON, in which a missing field and an empty one are the same.

use std::cmp::Ordering;

use cubelet_sandbox_core::Timestamp;
use serde_json::{Value, json};

pub(crate) trait Fields {
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
    fn items_mut(&mut self, key: &str) -> &mut [Value];
    fn texts(&self) -> Vec<String>;
    fn remove(&mut self, key: &str) -> Value;
    /// The item of a list whose `key` is `value`, or null.
    fn find(&self, key: &str, value: &str) -> &Value;
}

impl Fields for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map(Vec::as_slice).unwrap_or_default()
    }

    fn items_mut(&mut self, key: &str) -> &mut [Value] {
        self.get_mut(key).and_then(Value::as_array_mut).map(Vec::as_mut_slice).unwrap_or_default()
    }

    fn texts(&self) -> Vec<String> {
        self.items().iter().map(|item| item.text().to_owned()).collect()
    }

    fn remove(&mut self, key: &str) -> Value {
        self.as_object_mut().and_then(|map| map.remove(key)).unwrap_or_default()
    }

    fn find(&self, key: &str, value: &str) -> &Value {
        self.items().iter().find(|item| item[key] == value).unwrap_or(&Value::Null)
    }
}

/// A time as the API server keeps it: in whole seconds.
pub(crate) fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// The later of two versions of one object. `first` wins a tie.
pub(crate) fn latest<'a>(first: &'a Value, second: &'a Value) -> &'a Value {
    let version =
        |object: &Value| object["metadata"]["resourceVersion"].text().parse::<u128>().ok();
    match version(first).cmp(&version(second)) {
        Ordering::Less => second,
        _ => first,
    }
}

/// Whether writing `wanted` over `held` would change nothing. Null or empty text wants nothing there.
pub(crate) fn holds(held: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(key, wanted)| match key.as_str() {
            // Others have conditions of their own in this list.
            "conditions" => (wanted.items().iter())
                .all(|each| holds(held[key].find("type", each["type"].text()), each)),
            _ => holds(&held[key], wanted),
        }),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().filter(|item| item["$patch"].is_null()).collect();
            items.len() == held.items().len()
                && held.items().iter().zip(items).all(|(held, wanted)| holds(held, wanted))
        }
        Value::String(text) => held.text() == text,
        _ => held == wanted,
    }
}

/// A list that replaces the one that is there, where a strategic merge would add to it.
pub(crate) fn replacing(item: Value) -> Value {
    json!([item, { "$patch": "replace" }])
}

/// A condition, which keeps its time of transition if it is as it was in the status `before`.
pub(crate) fn condition(
    before: &Value,
    (kind, status): (&str, bool),
    (reason, message): (&str, &str),
    now: Timestamp,
) -> Value {
    let status = if status { "True" } else { "False" };
    let old = before["conditions"].find("type", kind);
    let since = old["lastTransitionTime"].as_str().filter(|_| old["status"] == status);
    json!({
        "type": kind,
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": since.map_or_else(|| time(now), str::to_owned),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_wanted_is_compared() {
        let held = json!({
            "conditions": [{ "type": "Theirs" }, { "type": "Ready", "status": "True" }],
            "podIPs": [{ "ip": "a" }],
            "qosClass": "Burstable",
        });
        let ready = |status| json!({ "conditions": [{ "type": "Ready", "status": status }] });
        for (wanted, expected) in [
            (ready("True"), true),
            (ready("False"), false),
            (json!({ "reason": "", "message": null }), true),
            (json!({ "qosClass": "" }), false),
            (json!({ "podIPs": replacing(json!({ "ip": "a" })) }), true),
            (json!({ "podIPs": replacing(json!({ "ip": "b" })) }), false),
            (json!({ "podIPs": [] }), false),
        ] {
            assert_eq!(holds(&held, &wanted), expected, "{wanted}");
        }
    }
}
