//! `version-1.txt` has each message of the first version. Its lines are never changed.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{FileMessage, Flush, Reply, Request};

fn read_and_written<T: Serialize + DeserializeOwned>(json: &str) -> Value {
    let message: T = serde_json::from_str(json).unwrap_or_else(|error| panic!("{json}: {error}"));
    serde_json::to_value(message).unwrap()
}

/// Whether `now` differs from `then` by new fields alone.
fn extends(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| extends(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| extends(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn every_message_of_the_first_version_is_still_read_and_written() {
    for line in include_str!("version-1.txt").lines() {
        let (kind, json) = line.split_once(' ').unwrap();
        let now = match kind {
            "Request" => read_and_written::<Request>(json),
            "Reply" => read_and_written::<Reply>(json),
            "FileMessage" => read_and_written::<FileMessage>(json),
            "Flush" => read_and_written::<Flush>(json),
            _ => panic!("{kind} is no kind of message"),
        };
        assert!(extends(&now, &serde_json::from_str(json).unwrap()), "{json} has become {now}");
    }
}
