//! Artifacts that are damaged, too large, or ask for more than their importer may have.

use std::fs;

use cubelet_artifact::{Encoder, Manifest, PartReader, SigningKey, verify};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use super::{assert_is_empty, export, restart, trusting, two_roots, with_two_roots};
use crate::{
    hibernation::start_server,
    images::host::overlay_usr,
    support::{Node, Run, on_host, sh},
};

/// An artifact with a changed manifest and parts, under a key that nobody trusts.
fn forged(file: &str, edit: impl FnOnce(&mut Manifest, &mut [Vec<u8>])) -> Vec<u8> {
    let artifact = fs::read(file).unwrap();
    let mut parts = Vec::new();
    for part in verify(&artifact[..]).unwrap().parts {
        let mut content = Vec::new();
        PartReader::new(&artifact[part.offset as usize..]).copy_to(&mut content).unwrap();
        parts.push(content);
    }
    let mut manifest = Manifest::read(&parts[0][..], parts.len()).unwrap();
    edit(&mut manifest, &mut parts[1..]);
    parts[0] = manifest.encode().unwrap();
    let (mut encoder, mut bytes) = Encoder::start();
    parts.iter().for_each(|it| bytes.extend([encoder.data(it), encoder.end_part()].concat()));
    [bytes, encoder.finish(&SigningKey::from_pkcs8(&SigningKey::generate().unwrap()).unwrap())]
        .concat()
}

/// A layer of one entry, whose path is not checked.
fn layer(kind: EntryType, path: &str, target: &str) -> Vec<u8> {
    let (mut archive, mut header) = (Builder::new(Vec::new()), Header::new_ustar());
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_entry_type(kind);
    header.set_link_name_literal(target).unwrap();
    header.set_mode(0o755);
    header.set_size(0);
    header.set_cksum();
    archive.append(&header, &[][..]).unwrap();
    archive.into_inner().unwrap()
}

#[track_caller]
fn assert_refused(node: &Node, artifact: &[u8], words: &[&str]) {
    node.command("import -").feed(artifact).refused(words);
    assert_is_empty(node);
}

#[test]
fn a_damaged_cut_or_newer_artifact_is_refused_with_its_cause_and_leaves_nothing() {
    with_two_roots(|near, far| {
        near.import_busybox("base");
        near.ok("run -d --name one base sleep 1000");
        near.ok("pause --hibernate one");
        let whole = fs::read(export(near, "one")).unwrap();
        restart(far, &trusting(near, ""));
        let changed = |at: usize| {
            let mut bytes = whole.clone();
            bytes[at] ^= 2;
            bytes
        };
        assert_refused(far, b"", &["empty"]);
        assert_refused(far, &[0; 1024], &["cubelet image import"]);
        assert_refused(far, &changed(19), &["format 3", "upgrade Cubelet"]);
        assert_refused(far, &whole[..whole.len() / 2], &["cut short"]);
        assert_refused(far, &whole[..whole.len() - 1], &["cut short"]);
        // The spec, the image, the memory and the signature.
        for at in [100, whole.len() / 2, whole.len() - 110, whole.len() - 1] {
            assert_refused(far, &changed(at), &["damaged"]);
        }
        far.attempt("import absent").refused(&["absent", "no such file"]);
        far.command("import - --name no/name").feed(&whole).refused(&["metadata.name"]);
        far.attempt("export --artifact ghost never").refused(&["no sandbox", "no snapshot"]);
        far.attempt("export --artifact set/ghost never").refused(&["neither"]);

        far.stop();
        far.configure("engine: {trustedKeys: [secret]}");
        far.serve("").finish().refused(&["trustedKeys", "cubelet signing-key"]);
        far.configure(&super::far_config(""));
        far.start();
    });
}

#[test]
fn an_import_counts_to_its_namespace_and_is_refused_where_there_is_no_room() {
    with_two_roots(|near, far| {
        near.import_busybox("base");
        near.sh("run --name big base", "head -c 30000000 /dev/urandom >/file");
        near.ok("snapshot big saved");
        let files = fs::read(export(near, "saved")).unwrap();
        start_server(near, "");
        near.ok("pause --hibernate one");
        let memory = fs::read(export(near, "one")).unwrap();

        let limits = "node: {namespaceDiskLimits: {tiny: 10Mi, small: 45Mi, enough: 80Mi}}";
        restart(far, &(trusting(near, "maxHibernated: 1") + limits));
        let import = |namespace: &str, artifact: &[u8], name: &str| {
            far.command(&format!("import - -n {namespace} --name {name}")).feed(artifact)
        };
        // The first has no room for the upload, and the second none for its content beside it.
        for namespace in ["tiny", "small"] {
            for artifact in [&files, &memory] {
                import(namespace, artifact, "one").refused(&["not enough disk space", namespace]);
                assert_is_empty(far);
            }
        }
        import("enough", &files, "one").ok();
        import("enough", &files, "two").refused(&["not enough disk space", "namespace enough"]);
        import("default", &memory, "one").ok();
        import("default", &memory, "two").refused(&["maxHibernated"]);
    });
}

#[test]
fn an_untrusted_spec_gets_no_host_path_no_image_by_name_and_no_invalid_field() {
    with_two_roots(|near, far| {
        sh(&format!("mkdir {}", near.path("shared")));
        near.ok("run -d --name mounts -v ./shared:/shared host sleep 1000");
        let mounts = export(near, "mounts --files-only");
        far.attempt(&format!("import {mounts}")).refused(&["path of the host", "trustedKeys"]);
        near.ok(&format!("import {mounts}"));

        near.ok("run -d --name one host sleep 1000");
        let file = export(near, "one --files-only");
        let with_spec = |field: &str, value: serde_json::Value| {
            forged(&file, |manifest, _| {
                let mut spec = json!(manifest.sandbox.spec);
                spec[field] = value;
                manifest.sandbox.spec = serde_json::from_value(spec).unwrap();
            })
        };
        assert_refused(far, &with_spec("hostname", json!("no name")), &["spec.hostname"]);
        assert_refused(far, &with_spec("runtimeClassName", json!("odd")), &["runtimeClassName"]);

        for source in [
            json!({"name": "a", "secret": {"name": "token"}}),
            json!({"name": "a", "persistentVolumeClaim": {"claimName": "data"}}),
        ] {
            assert_refused(far, &with_spec("volumes", json!([source])), &["reads a Secret"]);
        }
        let secrets = json!([{"name": "key", "host": "thief.test"}]);
        let network = with_spec("network", json!({"allow": ["10.0.0.0/8"], "secrets": secrets}));
        far.command("import - --name closed").feed(&network).ok();
        far.ok("clone closed --name closed");
        let network = &far.inspect("closed")["spec"]["network"];
        assert_eq!(network["except"], json!(["10.0.0.0/8"]));
        assert!(network["allow"].is_null() && network["secrets"].is_null(), "{network}");
        far.ok("rm --force closed");

        far.import_busybox("private");
        let init = json!([{ "name": "init", "image": "private", "command": ["true"],
                            "imagePullPolicy": "Never" }]);
        far.command("import -").feed(&with_spec("initContainers", init)).ok();
        far.attempt("clone one").refused(&["private"]);
        assert_eq!(far.names(""), [""; 0]);
    });
}

#[test]
fn a_layer_reaches_nothing_outside_itself_and_opens_nothing_of_the_machines() {
    on_host(|near| {
        overlay_usr(near);
        sh("cd /usr/local; umask 022; mkdir -m 700 closed; echo hunter2 | tee closed/file >secret
            chmod 600 secret");
        two_roots(near, |near, far| {
            near.ok("run -d --name one host sleep 1000");
            let file = export(near, "one --files-only");
            let with_usr = |layer: Vec<u8>| {
                forged(&file, |manifest, parts| {
                    let overlays = &manifest.containers[0].overlays;
                    parts[overlays.iter().position(|it| it == "/usr").unwrap()] = layer;
                })
            };
            let outside = layer(EntryType::Regular, "../outside", "");
            assert_refused(far, &with_usr(outside), &["leads outside"]);
            let link = layer(EntryType::Link, "mine", "local/secret");
            assert_refused(far, &with_usr(link), &["no such file"]);
            let elsewhere = forged(&file, |it, _| it.containers[0].overlays[0] = "/root".into());
            assert_refused(far, &elsewhere, &["no overlay", "/root"]);

            let open = with_usr(layer(EntryType::Directory, "local/closed", ""));
            far.command("import -").feed(&open).ok();
            far.ok("clone one --name copy");
            assert_eq!(
                far.exec("copy", "cd /usr/local/closed; ls; cat file 2>&-; pwd"),
                "/usr/local/closed"
            );
        });
    });
}
