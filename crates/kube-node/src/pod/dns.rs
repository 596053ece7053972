//! A pod's `resolv.conf`.

use cubelet_sandbox_core::adapter::Resolver;
use serde_json::Value;

use crate::{Settings, json::Fields};

/// The C library's limit.
const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;

fn add<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

pub(super) fn resolver(pod: &Value, settings: &Settings, host: &Resolver) -> Resolver {
    let (spec, mut resolver) = (&pod["spec"], Resolver::default());
    match spec["dnsPolicy"].text() {
        "None" => {}
        policy if policy == "Default" || settings.cluster_dns.is_empty() => resolver = host.clone(),
        _ => {
            let (namespace, domain) =
                (pod["metadata"]["namespace"].text(), &settings.cluster_domain);
            resolver.servers.clone_from(&settings.cluster_dns);
            resolver.search =
                vec![format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.clone()];
            add(&mut resolver.search, host.search.iter().cloned());
            resolver.options = vec!["ndots:5".to_owned()];
        }
    }
    let own = &spec["dnsConfig"];
    let servers = own["nameservers"].items().iter().filter_map(|it| it.text().parse().ok());
    add(&mut resolver.servers, servers);
    add(&mut resolver.search, own["searches"].texts());
    for option in own["options"].items() {
        let name = option["name"].text();
        resolver.options.retain(|old| old.split(':').next() != Some(name));
        resolver.options.push(match option["value"].text() {
            "" => name.to_owned(),
            value => format!("{name}:{value}"),
        });
    }
    // The API server lets an option be any text, and a line break would start another setting.
    resolver.options.retain(|option| option.bytes().all(|byte| byte.is_ascii_graphic()));
    resolver.servers.truncate(MAX_SERVERS);
    resolver.search.truncate(MAX_SEARCHES);
    resolver
}

#[cfg(test)]
mod tests {
    use cubelet_sandbox_core::launch::resolver_file;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_policy_starts_from_its_own_servers() {
        let host = json!({ "servers": ["192.0.2.1"], "search": ["lan"], "options": ["edns0"] });
        let host: Resolver = serde_json::from_value(host).unwrap();
        let settings =
            Settings { cluster_dns: vec![[10, 96, 0, 10].into()], ..Settings::default() };
        let file = |policy: &str, config: Value| {
            let spec = json!({ "dnsPolicy": policy, "dnsConfig": config });
            let pod = json!({ "metadata": { "namespace": "a" }, "spec": spec });
            resolver_file(&resolver(&pod, &settings, &host))
        };
        let options = json!([{ "name": "ndots", "value": "2" }, { "name": "x\nnameserver" }]);
        assert_eq!(
            file("ClusterFirst", json!({ "options": options, "searches": ["lan", "b"] })),
            "nameserver 10.96.0.10\nsearch a.svc.cluster.local svc.cluster.local cluster.local lan b\n\
             options ndots:2\n"
        );
        assert_eq!(file("Default", Value::Null), resolver_file(&host));
        assert_eq!(file("None", json!({ "nameservers": ["192.0.2.9"] })), "nameserver 192.0.2.9\n");
    }

    #[test]
    fn servers_and_search_domains_past_the_limits_are_left_out() {
        let servers = Vec::from_iter((1..=4).map(|number| format!("192.0.2.{number}")));
        let searches = Vec::from_iter((0..33).map(|number| format!("d{number}")));
        let config = json!({ "nameservers": servers, "searches": searches });
        let pod = json!({ "spec": { "dnsPolicy": "None", "dnsConfig": config } });
        let resolver = resolver(&pod, &Settings::default(), &Resolver::default());
        assert_eq!((resolver.servers.len(), &resolver.search[..]), (3, &searches[..32]));
    }
}
