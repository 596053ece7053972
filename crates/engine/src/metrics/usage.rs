//! The counters of usage, which are made anew for each scrape from the stored totals.

use std::sync::atomic::AtomicU64;

use cubelet_service::UsageTotal;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use super::{Labels, Metrics, OTHER_NAMESPACE, register};

impl Metrics {
    pub(crate) fn add_usage(&self, registry: &mut Registry, totals: &[UsageTotal]) {
        let mut counters = |name, help, amount: fn(&UsageTotal) -> f64| {
            let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
            let family = register(registry, name, help, family);
            for total in totals {
                let namespace = self.namespace_label(&total.namespace);
                let actor = if namespace == OTHER_NAMESPACE { namespace } else { &total.actor };
                let labels = vec![("namespace", namespace.into()), ("actor", actor.into())];
                family.get_or_create(&labels).inc_by(amount(total));
            }
        };
        counters("cubelet_usage_sandbox_seconds", "Time that sandboxes ran", |it| {
            it.sandbox_seconds
        });
        counters("cubelet_usage_cpu_seconds", "CPU time of sandboxes", |it| it.cpu_seconds);
        counters("cubelet_usage_memory_byte_seconds", "Memory over time", |it| {
            it.memory_byte_seconds
        });
        counters("cubelet_usage_disk_byte_seconds", "Disk space over time", |it| {
            it.disk_byte_seconds
        });
        counters("cubelet_usage_sent_bytes", "Bytes that sandboxes sent", |it| {
            it.sent_bytes as f64
        });
    }
}
