//! `/metrics`, the alert rules and the dashboard, with the real promtool and Prometheus.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::{
    pools::own,
    support::{Node, Run, eventually, manifests::object, on_host, require, sh},
};

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../monitoring");
const ADDRESS: &str = "127.0.0.1:9100";

/// Samples by their name and labels, as they are written.
struct Scrape(BTreeMap<String, f64>);

fn text() -> String {
    sh(&format!("curl -sf --noproxy '*' http://{ADDRESS}/metrics")) + "\n"
}

fn scrape() -> Scrape {
    let text = text();
    let samples =
        text.lines().filter(|line| !line.starts_with('#')).filter_map(|it| it.rsplit_once(' '));
    Scrape(samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect())
}

impl Scrape {
    /// The sum of a metric's series that have all these labels.
    fn sum(&self, name: &str, labels: &[&str]) -> f64 {
        let matches = |series: &str| {
            series.split('{').next() == Some(name) && labels.iter().all(|it| series.contains(it))
        };
        self.0.iter().filter(|(series, _)| matches(series)).map(|(_, value)| value).sum()
    }

    /// Each metric's name, followed by those of its labels.
    fn shapes(&self) -> BTreeSet<String> {
        let shape = |series: &String| {
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            let labels = labels.split(',').filter_map(|pair| Some(pair.split_once('=')?.0));
            let name = name.strip_suffix("_count").unwrap_or(name);
            [name].into_iter().chain(labels.collect::<BTreeSet<_>>()).collect::<Vec<_>>().join(" ")
        };
        let is_repeat = |shape: &String| shape.contains("_bucket ") || shape.contains("_sum ");
        self.0.keys().map(shape).filter(|shape| !is_repeat(shape)).collect()
    }
}

fn flags() -> String {
    format!("--metrics-listen {ADDRESS} --dead-container-ttl 1s")
}

fn with_metrics(test: impl FnOnce(&mut Node)) {
    on_host(|node| {
        node.start_with(&flags());
        test(node);
    });
}

fn make_pool(node: &Node) {
    let pod = json!({ "containers": [{ "name": "main", "image": "host", "stayUp": true }] });
    node.apply(own("SandboxSet", "pool", json!({ "replicas": 2, "template": { "spec": pod } })));
    node.ok("wait set/pool --for ready");
}

/// Does each thing that is counted, and leaves the set `pool`.
fn exercise(node: &Node) {
    make_pool(node);
    let claimed = node.ok("claim pool");
    for words in ["pause {}", "resume {}", "update {} --memory 200m", "snapshot {} base"] {
        node.ok(&words.replace("{}", &claimed));
    }
    let clone = node.ok("clone base");
    node.ok(&format!("rm --force {claimed} {clone}"));
    node.ok("rm snapshot/base");
    node.apply(own(
        "SandboxClaim",
        "brief",
        json!({ "setName": "pool", "ttlAfterCompleted": "0s" }),
    ));
    let never =
        json!({ "name": "main", "image": "host", "envFrom": [{ "secretRef": { "name": "x" } }] });
    node.apply(object(
        "Pod",
        "stuck",
        json!({ "spec": { "containers": [never], "progressDeadlineSeconds": 1 } }),
    ));
    eventually("a claim expires and a pod stalls", || {
        let now = scrape();
        let counts = ["sandboxclaim_expired_total", "sandbox_progress_deadline_exceeded_total"];
        counts.iter().all(|name| now.sum(name, &[]) > 0.0)
    });
    node.ok("rm --force stuck");
}

#[test]
fn the_names_and_labels_on_the_wire_are_those_of_the_manual_and_pass_promtool() {
    with_metrics(|node| {
        exercise(node);
        let mut promtool = Command::new(require("promtool", "prometheus"));
        promtool.args(["check", "metrics"]).feed(text().as_bytes()).ok();

        let page = |name| fs::read_to_string(format!("{MONITORING}/../docs/{name}.md")).unwrap();
        let manual = page("monitoring") + &page("cleanup");
        let mut documented = BTreeSet::new();
        for row in manual.lines().filter(|line| line.starts_with("| `sandbox")) {
            let cells: Vec<_> = row.split('|').collect();
            let words = |cell: &str| {
                cell.split('`').skip(1).step_by(2).map(str::to_owned).collect::<Vec<_>>()
            };
            let mut labels = BTreeSet::from_iter(words(cells[3]));
            labels.insert("namespace".to_owned());
            labels.extend((!cells[2].contains("gauge")).then(|| "source".to_owned()));
            let labels = Vec::from_iter(labels).join(" ");
            documented.extend(words(cells[1]).iter().map(|name| format!("{name} {labels}")));
        }
        // These take a proxy, and a freezer that fails. Their own tests look at them.
        documented.retain(|shape| !shape.contains("route_sync") && !shape.contains("abnormal"));
        let shapes = scrape().shapes();
        let served: BTreeSet<_> =
            shapes.iter().filter(|it| it.starts_with("sandbox")).cloned().collect();
        assert_eq!(served, documented);
        for shape in shapes.iter().filter(|it| !it.starts_with("sandbox")) {
            let name = shape.split(' ').next().unwrap();
            assert!(manual.contains(&format!("`{name}`")), "the manual lacks {name}");
        }
        node.ok("rm --force set/pool");
    });
}

#[test]
fn counts_are_true_and_no_series_outlives_its_subject() {
    with_metrics(|node| {
        let (ok, failed) = ("result=\"success\"", "result=\"failure\"");
        let churn = |node: &Node| {
            for _ in 0..3 {
                node.ok("run --rm host true");
                node.attempt("run --rm -n team host no-such-program").refused(&["no-such-program"]);
            }
        };
        let deletions = |count| {
            eventually("cleanup ends", || {
                scrape().sum("sandbox_deletion_duration_seconds_count", &[]) == count
            });
        };
        churn(node);
        deletions(6.0);
        let first = scrape();
        churn(node);
        deletions(12.0);
        let second = scrape();
        assert_eq!(Vec::from_iter(first.0.keys()), Vec::from_iter(second.0.keys()));
        let creations = |labels: &[&str]| second.sum("sandbox_creation_total", labels);
        assert_eq!(creations(&[ok, "namespace=\"default\"", "source=\"grpc\""]), 6.0);
        assert_eq!((creations(&[failed, "namespace=\"team\""]), creations(&[])), (6.0, 12.0));

        make_pool(node);
        node.ok("claim pool");
        node.attempt("claim nothing").refused(&["nothing"]);
        node.ok("wait set/pool --for ready");
        eventually("the set has refilled", || {
            scrape().sum("cubelet_sandboxes", &["running"]) == 3.0
        });
        let now = scrape();
        let of_pool = |name| now.sum(name, &["name=\"pool\""]);
        assert_eq!(of_pool("sandboxset_sandboxes_created_total"), 3.0);
        assert_eq!(of_pool("sandboxset_sandboxes_claimed_total"), 1.0);
        assert_eq!([ok, failed].map(|it| now.sum("sandboxset_claims_total", &[it])), [1.0, 1.0]);

        node.crash();
        node.start_with(&flags());
        let adopted = scrape();
        assert_eq!(adopted.sum("cubelet_sandboxes", &["running"]), 3.0);
        assert_eq!(adopted.sum("sandbox_creation_total", &[]), 0.0);
        node.ok("claim pool");
        node.ok("rm --force set/pool");
        assert!(!text().contains("\"pool\""), "{}", text());
    });
}

#[test]
fn each_alert_fires_on_a_sick_node_and_none_on_a_well_one() {
    let promtool = |words: [&str; 3]| {
        Command::new(require("promtool", "prometheus"))
            .args(words)
            .current_dir(MONITORING)
            .finish()
            .ok()
    };
    assert!(promtool(["check", "rules", "alerts.yaml"]).contains("8 rules found"));
    promtool(["test", "rules", "alerts.test.yaml"]);
}

#[test]
fn every_query_of_the_dashboard_has_data_in_a_real_prometheus() {
    with_metrics(|node| {
        let job = json!({ "job_name": "cubelet", "static_configs": [{ "targets": [ADDRESS] }] });
        let config = json!({
            "global": { "scrape_interval": "250ms" },
            "rule_files": [format!("{MONITORING}/alerts.yaml")],
            "scrape_configs": [job],
        });
        let mut prometheus = Command::new(require("prometheus", "prometheus"));
        prometheus.args(["--config.file", &node.write("prometheus.yaml", config.to_string())]);
        prometheus.args(["--storage.tsdb.path", &node.path("tsdb")]).stderr(Stdio::null());
        let _prometheus = prometheus.arg("--web.listen-address=127.0.0.1:9090").background();
        exercise(node);
        node.ok("run --name over host true");
        eventually("it is collected", || {
            node.ok("gc");
            node.attempt("inspect over").code != Some(0)
        });

        let dashboard = fs::read(format!("{MONITORING}/dashboard.json")).unwrap();
        let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
        let panels = dashboard["panels"].as_array().unwrap();
        for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
            let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "5m");
            let query = query.replace("$instance", ".*").replace("$namespace", ".*");
            eventually(&format!("{query} has data"), || {
                let mut curl = Command::new("curl");
                curl.args(["-s", "--noproxy", "*", "http://127.0.0.1:9090/api/v1/query"]);
                let answer = curl.args(["--data-urlencode", &format!("query={query}")]).finish();
                let answer: Value = serde_json::from_slice(&answer.bytes).unwrap_or_default();
                assert_ne!(answer["status"], "error", "{answer}");
                answer["data"]["result"].as_array().is_some_and(|series| !series.is_empty())
            });
        }
        node.ok("rm --force set/pool");
    });
}
