//! Real servers. They end with the throw-away host.

use std::{
    fs::{self, File},
    net::TcpStream,
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use cubelet_test_host::{eventually, require, sh};
use serde_json::json;

#[expect(clippy::zombie_processes, reason = "the throw-away host ends it")]
pub(crate) fn serve(command: &mut Command, port: u16) {
    let log = File::create(format!("{port}.log")).unwrap();
    command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
}

/// Starts a registry. All of a test's registries have the same content. `more` continues the
/// `http` section of its config.
pub(crate) fn start(port: u16, more: &str) {
    let config = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: registry}}}}\n\
         http:\n  addr: 127.0.0.1:{port}\n{more}\n"
    );
    fs::write(format!("{port}.yaml"), config).unwrap();
    let mut command = Command::new(require("docker-registry", "docker-registry"));
    serve(command.arg("serve").arg(format!("{port}.yaml")), port);
}

pub(crate) fn skopeo_copy(arguments: &str) {
    require("skopeo", "skopeo");
    sh(&format!("skopeo --insecure-policy --tmpdir . copy -q --dest-tls-verify=false {arguments}"));
}

/// Makes `ca.pem`, and `cert.pem` with `key.pem` for registry.test and loopback.
pub(crate) fn make_certificates() {
    require("openssl", "openssl");
    let request = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    sh(&format!(
        "{request} -subj /CN=authority -keyout ca.key -out ca.pem
         {request} -subj /CN=registry -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:registry.test,IP:127.0.0.1"
    ));
}

/// Makes registry.test the only name that resolves, and to loopback.
pub(crate) fn name_loopback() {
    fs::write("hosts", "127.0.0.1 localhost registry.test\n").unwrap();
    fs::write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n").unwrap();
    sh("mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf");
}

pub(crate) fn log_in(host: &str, user_and_password: &str) {
    let config = json!({"auths": {host: {"auth": BASE64_STANDARD.encode(user_and_password)}}});
    fs::write("docker.json", config.to_string()).unwrap();
}
