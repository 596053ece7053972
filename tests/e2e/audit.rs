//! The audit record, its export, and usage.

use std::sync::mpsc;

use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest, common::v1::any_value,
};
use prost::Message;
use serde_json::{Value, json};

use crate::support::{
    Node, Run, collector, eventually,
    manifests::{assert_contains, object},
    on_host, on_node, sh,
};

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn entries(node: &Node, words: &str) -> Vec<Value> {
    parse(&node.ok(&format!("audit -o json {words}")))
}

fn actions(node: &Node, words: &str) -> String {
    let all = entries(node, words);
    Vec::from_iter(all.iter().map(|entry| entry["action"].as_str().unwrap())).join(" ")
}

#[test]
fn a_sandboxs_timeline_outlives_it_and_a_crash_and_holds_no_value() {
    on_node(|node| {
        node.ok("run -d -n team --name box -e OWN=value-of-own host sleep 1000");
        let id = node.inspect("-n team box")["metadata"]["uid"].as_str().unwrap().to_owned();
        let script = "echo value-of-own value-of-given\n\x1b[2J; exit 3";
        node.script("exec -n team -u 1000 -w /tmp -e GIVEN=value-of-given box --", script).finish();
        node.attempt("exec -n team -w /missing box -- true").refused(&["/missing"]);
        node.ok(&format!("cp -n team {} box:/file", node.write("file", "value-of-file")));
        node.ok("cp -n team box:/file back");
        node.ok("update -n team box --label a=b");
        node.ok("pause -n team box");
        node.ok("resume -n team box");
        node.ok("rm --force -n team box");
        node.apply(object("Secret", "token", json!({"stringData": {"a": "value-of-secret"}})));
        node.ok("rm secret/token");
        let before = node.ok("audit -n team box");
        let is_written =
            || sh(&format!("cat {}/audit/* | grep -ac token || :", node.root.display()));
        eventually("the last entry is written", || is_written().trim() != "0");
        node.crash();
        node.start();

        assert_eq!(node.ok(&format!("audit {id}")), before);
        assert_eq!(node.ok("audit box"), "");
        assert_contains(&node.ok(&format!("events {id}")), &["Started", "Paused", "Deleted"]);
        let changes = actions(node, &format!("{id} --kind change"));
        assert_eq!(changes, "create update pause resume delete");
        assert_eq!(
            actions(node, &format!("{id} --kind lifecycle")),
            "started paused resumed ended"
        );
        assert_eq!(
            actions(node, &format!("{id} --kind command,file")),
            "start exit start upload download"
        );
        let [_, exit, missing] = &entries(node, &format!("{id} --kind command"))[..] else {
            panic!()
        };
        assert_eq!((&exit["actor"], &missing["failed"]), (&json!("grpc:uid=0"), &json!(true)));
        assert!(exit["command"]["durationMillis"].is_u64());
        let line =
            r"user=1000 dir=/tmp by grpc:uid=0: sh -c 'echo ${OWN} ${GIVEN}\n\u{1b}[2J; exit 3'";
        assert_contains(
            &before,
            &["exit code=3 took=", line, "upload /file bytes=", "uid=0: labels"],
        );
        assert_contains(&node.ok("audit token"), &["default/secret/token  create by grpc:uid=0"]);
        assert!(!node.ok("audit -A -o json").contains("value-of-"));
        assert_eq!(node.ok("audit -A --since 2200-01-01T00:00:00Z"), "");
        node.attempt("audit --kind nonsense").refused(&["nonsense", "connection"]);
    });
}

#[test]
fn a_follower_sees_new_entries_and_settings_narrow_the_record() {
    on_host(|node| {
        node.configure("engine: {audit: {namespaceSize: 1Ki}}");
        node.serve("").finish().refused(&["audit.namespaceSize", "256Ki"]);
        node.configure("engine: {audit: {commandArguments: false}}");
        node.start();
        node.ok("run -d --name box host sleep 1000");
        let mut follower = node.command("audit box -f --kind change,command").background();
        assert!(follower.line().ends_with("create by grpc:uid=0: image host: sleep"));
        node.ok("exec box -- echo private");
        assert!(follower.line().ends_with("start by grpc:uid=0: echo"));
        drop(follower);
        node.stop();

        node.configure("engine: {audit: {enabled: false}}");
        node.start();
        node.ok("exec box -- true");
        node.ok("pause box");
        assert_eq!(actions(node, "box --kind change,command"), "create start exit");
        assert!(node.ok("events box").contains("Paused"));
    });
}

#[test]
fn a_file_and_a_collector_that_was_down_each_get_every_entry_across_a_restart() {
    on_host(|node| {
        node.configure("auditExport: {file: missing/audit.jsonl}");
        node.serve("").finish().refused(&["auditExport.file", "missing/audit.jsonl"]);
        node.configure("auditExport: {otlpEndpoint: 'localhost:4317'}");
        node.serve("").finish().refused(&["auditExport.otlpEndpoint", "http://"]);

        let ((bodies, received), mut refusals) = (mpsc::channel(), 0..1);
        let url = collector("logs", move |body| {
            if refusals.next().is_some() {
                return "400 Bad Request";
            }
            let sent = ExportLogsServiceRequest::decode(body).unwrap().resource_logs.into_iter();
            for record in sent.flat_map(|it| it.scope_logs).flat_map(|it| it.log_records) {
                assert!(record.attributes.iter().any(|it| it.key == "cubelet.kind"));
                let body = record.body.and_then(|it| it.value);
                let Some(any_value::Value::StringValue(line)) = body else { panic!() };
                bodies.send(line + "\n").unwrap();
            }
            "200 OK"
        });
        node.configure(&format!("auditExport: {{file: audit.jsonl, otlpEndpoint: '{url}'}}"));
        let mut posted = String::new();
        for round in 0..2 {
            node.start();
            node.sh("run --rm host", "echo 'a\u{2028}b'");
            eventually("both have all", || {
                posted.extend(received.try_iter());
                let (all, written) =
                    (entries(node, "-A"), node.read("rotated") + &node.read("audit.jsonl"));
                let ended = all.iter().filter(|entry| entry["action"] == "Deleted").count();
                ended > round
                    && written.ends_with('\n')
                    && parse(&written) == all
                    && parse(&posted) == all
            });
            node.stop();
            sh(&format!("cd {}; [ -e rotated ] || mv audit.jsonl rotated", node.scratch.display()));
        }
        assert!(posted.contains(r"a\u2028b"));
    });
}

#[test]
fn usage_counts_a_short_life_to_its_namespace_and_outlives_the_daemon() {
    on_host(|node| {
        node.configure("metricsListen: 127.0.0.1:9100");
        node.start();
        let work = "import socket, time
while time.process_time() < 0.3: pass
server = open('/etc/resolv.conf').read().split('nameserver')[1].split()[0]
for _ in range(50): socket.socket(type=socket.SOCK_DGRAM).sendto(bytes(1000), (server, 53))";
        node.command("run --rm -n short host python3 -c").arg(work).finish().ok();
        node.ok("run -d -n long --name box host sleep 1000");
        node.sh("exec -n long box --", "head -c 1M /dev/zero >/file");
        let total = |node: &Node, namespace: &str, field: &str| {
            let totals = node.json(&format!("usage -n {namespace} -o json"));
            assert_eq!((&totals[0]["actor"], &totals[1]), (&json!("grpc:uid=0"), &Value::Null));
            totals[0][field].as_f64().unwrap()
        };
        assert!(total(node, "short", "cpuSeconds") >= 0.3);
        assert!(total(node, "short", "sentBytes") >= 50_000.0);
        assert!(total(node, "long", "memoryByteSeconds") > 0.0);
        assert!(total(node, "long", "diskByteSeconds") > 0.0);
        node.ok("pause -n long box");
        let used = |node: &Node| {
            [("long", "sandboxSeconds"), ("short", "cpuSeconds")].map(|it| total(node, it.0, it.1))
        };
        let before = used(node);
        node.stop();
        node.start();
        assert_eq!(used(node), before);

        // Its account is not saved yet, so its key has to come from the record.
        node.ok("run -d -n late --name box host sleep 1000");
        node.ok("exec -n late box -- true");
        node.crash();
        node.start();
        assert!(total(node, "late", "sandboxSeconds") > 0.0);
        let metrics = sh("curl -fsS --noproxy '*' 127.0.0.1:9100/metrics");
        let series = r#"cubelet_usage_cpu_seconds_total{namespace="short",actor="grpc:uid=0"}"#;
        assert_contains(&metrics, &[&format!("{series} {}", before[1])]);
        assert_contains(&node.ok("usage -A"), &["SANDBOX-SECONDS", "short", "long"]);
    });
}
