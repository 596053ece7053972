//! Flags, keys, and the kubelet's own file.

use crate::support::{Run, on_host};

/// As kubeadm writes it, with thresholds that no machine meets.
const KUBELET: &str = "\u{feff}apiVersion: kubelet.config.k8s.io/v1beta1\r
authentication: {anonymous: {enabled: false}, x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}\r
clusterDNS: [10.96.0.10]\r
evictionHard:\r
  memory.available: 900Ti\r
  pid.available: 10%\r
imageMaximumGCAge: 0s\r
imageMinimumGCAge: 0s\r
kind: KubeletConfiguration\r
logging: {flushFrequency: 0, options: {json: {infoBufferSize: \"0\"}}}\r
";

#[test]
fn a_flag_beats_a_key_which_beats_the_kubelets_file() {
    on_host(|node| {
        let kubelet = node.write("kubelet.yaml", KUBELET);
        let keys = "kubeletConfig: kubelet.yaml\nnode: {evictionHard: {memory.available: 800Ti}}";
        for (config, flags, threshold) in [
            (KUBELET, String::new(), "900Ti"),
            ("node:\n", format!("--kubelet-config {kubelet}"), "900Ti"),
            (keys, String::new(), "800Ti"),
            (keys, "--eviction-hard memory.available<700Ti".to_owned(), "700Ti"),
        ] {
            node.configure(config);
            node.start_with(&flags);
            node.attempt("run --rm host true").refused(&["short of memory", threshold]);
            node.stop();
        }
    });
}

#[test]
fn a_bad_or_contradictory_value_stops_the_start_and_names_its_key() {
    on_host(|node| {
        node.write("low.yaml", "node: {imageGCLowThresholdPercent: 90}");
        node.write("typo.yaml", "node: {imageGCHighThreshold: 90}");
        for (flags, words) in [
            ("--config low.yaml", &["imageGCLowThresholdPercent", "above"][..]),
            ("--config typo.yaml", &["node.imageGCHighThreshold is no key"]),
            ("--kubelet-config low.yaml", &["low.yaml", "KubeletConfiguration"]),
            ("--image-gc-high-threshold 50", &["--image-gc-high-threshold", "(80) is above"]),
            ("--eviction-hard nodefs.available<10MB", &["--eviction-hard", "evictionHard", "10MB"]),
            ("--dead-container-ttl soon", &["--dead-container-ttl", "deadContainerTTL"]),
            ("--container-gc-period 0", &["containerGCPeriod"]),
            ("--default-limits memory=512m", &["defaultLimits.memory", "Mi"]),
            ("--system-reserved memory=1Pi", &["systemReserved.memory", "leaves nothing"]),
        ] {
            node.command(&format!("serve {flags}")).finish().refused(words);
        }
        assert!(node.attempt("doctor --config low.yaml").stdout().contains("is above"));
        node.start_with(
            "--config low.yaml --image-gc-high-threshold 95 --maximum-dead-containers -1",
        );
    });
}
