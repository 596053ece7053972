//! Firewall rules, without their counters.

use super::output_of;

/// Each table, chain, rule, set and element, named with the blocks around it.
pub(super) fn nftables() -> Vec<String> {
    let ruleset = output_of("nft", "nftables", &["--stateless", "--numeric", "list", "ruleset"]);
    let mut items = Vec::new();
    let mut blocks = Vec::new();
    let mut in_elements = false;
    for line in ruleset.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#')) {
        let place = blocks.join(", ");
        let first_elements = line.strip_prefix("elements = {");
        if in_elements || first_elements.is_some() {
            in_elements = !line.ends_with('}');
            let elements = first_elements.unwrap_or(line).trim_end_matches('}').split(',');
            let elements = elements.map(str::trim).filter(|element| !element.is_empty());
            items.extend(elements.map(|element| format!("nftables: {place}: {element}")));
        } else if line == "}" {
            blocks.pop();
        } else if let Some(block) = line.split(" # ").next().and_then(|it| it.strip_suffix(" {")) {
            blocks.push(block);
            items.push(format!("nftables: {}", blocks.join(", ")));
        } else {
            items.push(format!("nftables: {place}: {line}"));
        }
    }
    items
}

/// Built-in chains that accept do not count: merely listing a table makes them, for good.
pub(super) fn legacy_iptables() -> Vec<String> {
    let mut items = Vec::new();
    for (family, tables) in [("iptables", "ip_tables_names"), ("ip6tables", "ip6_tables_names")] {
        let tables = std::fs::read(format!("/proc/thread-self/net/{tables}"));
        if tables.unwrap_or_default().is_empty() {
            continue;
        }
        let mut table = "";
        for line in output_of(&format!("{family}-legacy-save"), "iptables", &[]).lines() {
            let item = match line.split_at_checked(1) {
                Some(("*", name)) => {
                    table = name;
                    continue;
                }
                Some((":", chain)) if !chain.contains(" ACCEPT ") => {
                    format!("chain {}", chain.split(" [").next().unwrap_or(chain))
                }
                Some(("-", _)) => line.to_owned(),
                _ => continue,
            };
            items.push(format!("legacy {family}: {table}: {item}"));
        }
    }
    items
}
