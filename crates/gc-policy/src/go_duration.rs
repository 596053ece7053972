//! Durations such as `1h30m`, for `#[serde(with = ...)]`.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::setting::Setting;

/// Writes a duration as Go does.
pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
    Setting::from_duration(*duration).serialize(to)
}

/// Reads a duration with its units, or 0.
pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    Setting::deserialize(from)?.duration("it").map_err(de::Error::custom)
}
