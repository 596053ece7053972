//! Traces, as a collector receives them.

use std::{collections::BTreeSet, process::Command, sync::mpsc};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use prost::Message;

use crate::support::{Node, Run, collector, on_host, require};

/// Starts a collector for OTLP over HTTP, and returns its address.
fn collect(spans: mpsc::Sender<Span>) -> String {
    collector("traces", move |body| {
        let sent = ExportTraceServiceRequest::decode(body).unwrap().resource_spans;
        let scopes = sent.into_iter().flat_map(|each| each.scope_spans);
        scopes.flat_map(|scope| scope.spans).for_each(|span| spans.send(span).unwrap());
        "200 OK"
    })
}

fn call(node: &Node, traceparent: &str, method: &str, request: &str) {
    let mut grpcurl = Command::new(require("grpcurl", "grpcurl"));
    grpcurl.args([
        "-plaintext",
        "-rpc-header",
        &format!("traceparent: {traceparent}"),
        "-d",
        request,
    ]);
    grpcurl.arg(format!("unix://{}", node.socket.display()));
    grpcurl.arg(format!("cubelet.v1.Sandboxes/{method}")).finish().ok();
}

/// Every byte of its trace's ID is `trace`, and every byte of its own is 0xaa.
fn caller(trace: u8, flags: &str) -> String {
    format!("00-{}-{}-{flags}", format!("{trace:02x}").repeat(16), "aa".repeat(8))
}

#[test]
fn a_traceparent_becomes_the_parent_of_the_request_and_its_steps() {
    on_host(|node| {
        let (sender, received) = mpsc::channel();
        node.configure(&format!("otlpEndpoint: {}\nlog: {{level: warn}}", collect(sender)));
        node.start();
        let sandbox = r#"{"metadata": {"name": "web"},
            "spec": {"containers": [{"image": "host", "command": ["sleep", "1000"]}]}}"#;
        call(node, &caller(1, "01"), "Create", sandbox);
        call(node, &caller(2, "00"), "Pause", r#"{"name": "web"}"#);
        call(node, "not-a-traceparent", "Resume", r#"{"name": "web"}"#);
        call(node, &caller(3, "01"), "Destroy", r#"{"name": "web", "grace": "0s"}"#);
        node.stop();

        let spans: Vec<_> = received.try_iter().collect();
        let request = |method: &str| {
            spans.iter().find(|it| it.name == format!("cubelet.v1.Sandboxes/{method}"))
        };
        let steps = |request: &Span| {
            let own = spans.iter().filter(|it| it.parent_span_id == request.span_id);
            let names = own
                .inspect(|it| assert_eq!(it.trace_id, request.trace_id))
                .map(|it| it.name.as_str());
            names.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(" ")
        };
        let [create, resume, destroy] =
            ["Create", "Resume", "Destroy"].map(|it| request(it).expect(it));
        assert_eq!((&*create.trace_id, &*create.parent_span_id), (&[1; 16][..], &[0xaa; 8][..]));
        assert_eq!(steps(create), "cgroup containers image network rootfs sandbox store volumes");
        assert_eq!(destroy.trace_id, [3; 16]);
        assert_eq!(
            steps(destroy),
            "detach kill remove-cgroup remove-files remove-link store vacate"
        );
        assert_eq!((resume.parent_span_id.len(), steps(resume).as_str()), (0, "thaw"));
        assert!(request("Pause").is_none(), "its caller did not sample it");
    });
}

#[test]
fn a_bad_collector_address_stops_the_start_and_a_dead_collector_stops_nothing() {
    on_host(|node| {
        node.attempt("serve --otlp-endpoint localhost:4317").refused(&["otlpEndpoint", "http://"]);
        node.configure("otlpEndpoint: http://127.0.0.1:1");
        node.start();
        assert_eq!(node.ok("run --rm host echo hello"), "hello");
    });
}
