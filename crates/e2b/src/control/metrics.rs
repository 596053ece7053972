//! What a sandbox has used.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Call, describe};
use crate::{error::Answer, lock};

/// Older SDKs send milliseconds. In seconds, this is the year 5138.
const SURELY_MILLISECONDS: i64 = 100_000_000_000;

pub(super) async fn history(call: &Call, id: &str) -> Answer<Response> {
    let route = call.find(id)?;
    let bound = |name| -> Answer<_> {
        let given = call.parameter::<i64>(name, "a Unix time")?;
        Ok(given.map(|time| if time >= SURELY_MILLISECONDS { time / 1000 } else { time }))
    };
    let range = bound("start")?.unwrap_or(i64::MIN)..=bound("end")?.unwrap_or(i64::MAX);
    let stats = call.sandboxes.engine.stats(&route.target()).await?;
    let samples = {
        let mut history = lock(&route.lasting.history);
        history.add(stats.time, stats.processes, Some(stats.disk.bytes));
        history.with_load(route.sandbox.metadata.creation_timestamp)
    };

    let size = call.sandboxes.sizes.of(&route.sandbox.spec);
    let shown = samples.into_iter().filter_map(|(sample, busy_cores)| {
        let seconds = sample.time.unix_nanos() / 1_000_000_000;
        range.contains(&seconds).then(|| {
            json!({
                "timestamp": describe::time(sample.time),
                "timestampUnix": seconds,
                "cpuCount": size.cpus,
                "cpuUsedPct": (busy_cores * 100.0 / size.cpus as f64).min(100.0),
                "memUsed": sample.processes.memory_bytes,
                "memCache": sample.processes.cache_bytes,
                "memTotal": size.memory_bytes,
                "diskUsed": sample.disk_bytes,
                "diskTotal": size.disk_bytes,
            })
        })
    });
    Ok(Json(shown.collect::<Vec<_>>()).into_response())
}
