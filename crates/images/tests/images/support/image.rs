//! Builds layers and images, hostile ones too.

use std::{collections::HashMap, fs, io::Write, path::Path};

use serde_json::{Value, json};
use tar::{EntryType, Header};

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const MTIME: u64 = 1_500_000_000;

pub(crate) fn digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    hash.as_ref().iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}"))
}

pub(crate) fn our_architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}

/// A tar stream whose names are written as they are given.
#[derive(Clone, Default)]
pub(crate) struct Tar(pub(crate) Vec<u8>);

impl Tar {
    pub(crate) fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        content: &[u8],
        change: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_mode(0o755);
        header.set_mtime(MTIME);
        header.set_size(content.len() as u64);
        change(&mut header);
        header.set_cksum();
        self.0.extend(header.as_bytes());
        self.0.extend(content);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub(crate) fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub(crate) fn owned(self, kind: EntryType, path: &str, mode: u32, owner: u64) -> Self {
        self.entry(kind, path, b"", |header| {
            header.set_mode(mode);
            header.set_uid(owner);
            header.set_gid(owner);
        })
    }

    pub(crate) fn dir(self, path: &str) -> Self {
        self.owned(EntryType::Directory, path, 0o755, 0)
    }

    pub(crate) fn symlink(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Symlink, path, b"", |_| {})
    }

    pub(crate) fn hard_link(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Link, path, b"", |_| {})
    }

    pub(crate) fn pax(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax_all(&[(key, value.as_ref())])
    }

    /// Applies to the next entry.
    pub(crate) fn pax_all(mut self, records: &[(&str, &[u8])]) -> Self {
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(records.iter().copied()).unwrap();
        self.0.extend(builder.get_ref());
        self
    }
}

pub(crate) fn tar() -> Tar {
    Tar::default()
}

/// Bytes that do not compress.
pub(crate) fn noise(count: usize) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| (state >> 56) as u8).take(count).collect()
}

pub(crate) struct TestImage {
    pub(crate) id: String,
    pub(crate) manifest: Vec<u8>,
    /// The digests of the compressed layers.
    pub(crate) layers: Vec<String>,
    pub(crate) blobs: HashMap<String, Vec<u8>>,
}

impl TestImage {
    pub(crate) fn new(layers: &[Tar]) -> Self {
        Self::with(layers, |_| {})
    }

    pub(crate) fn of_file(content: &str) -> Self {
        Self::new(&[tar().file("file", content)])
    }

    /// `change` gets the configuration.
    pub(crate) fn with(layers: &[Tar], change: impl FnOnce(&mut Value)) -> Self {
        let mut blobs = HashMap::new();
        let mut describe = |kind: &str, bytes: Vec<u8>| {
            let descriptor =
                json!({"mediaType": kind, "digest": digest(&bytes), "size": bytes.len()});
            blobs.insert(digest(&bytes), bytes);
            descriptor
        };
        let diff_ids: Vec<_> = layers.iter().map(|layer| digest(&layer.0)).collect();
        let mut config = json!({
            "os": "linux",
            "architecture": our_architecture(),
            "config": {"Env": null, "Cmd": ["run"]},
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        change(&mut config);
        let config =
            describe("application/vnd.oci.image.config.v1+json", config.to_string().into());
        let layers: Vec<_> = (layers.iter())
            .map(|layer| {
                let mut gzip =
                    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                gzip.write_all(&layer.0).unwrap();
                describe("application/vnd.oci.image.layer.v1.tar+gzip", gzip.finish().unwrap())
            })
            .collect();
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        let digest_of = |descriptor: &Value| descriptor["digest"].as_str().unwrap().to_owned();
        Self {
            id: digest_of(&config),
            manifest: manifest.to_string().into(),
            layers: layers.iter().map(digest_of).collect(),
            blobs,
        }
    }

    /// Writes the blobs into a layout, and answers with the manifest's descriptor.
    pub(crate) fn write_blobs(&self, layout: &Path) -> Value {
        for bytes in self.blobs.values() {
            write_blob(layout, "", bytes);
        }
        write_blob(layout, MANIFEST, &self.manifest)
    }

    pub(crate) fn write_layout(&self, layout: impl AsRef<Path>) {
        write_index(layout.as_ref(), &[self.write_blobs(layout.as_ref())]);
    }
}

pub(crate) fn write_blob(layout: &Path, kind: &str, bytes: &[u8]) -> Value {
    fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
    fs::write(layout.join("blobs").join(digest(bytes).replace(':', "/")), bytes).unwrap();
    json!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len()})
}

pub(crate) fn write_index(layout: &Path, entries: &[Value]) {
    let index = json!({"schemaVersion": 2, "manifests": entries});
    fs::write(layout.join("index.json"), index.to_string()).unwrap();
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
}

/// A layout with one index, of an image for each architecture. Its `/file` says which it is.
pub(crate) fn write_multi_platform(layout: &str, architectures: &[&str]) {
    let layout = Path::new(layout);
    let build = |architecture: &&str| {
        let layers = [tar().file("file", architecture)];
        let image = TestImage::with(&layers, |config| config["architecture"] = json!(architecture));
        let mut entry = image.write_blobs(layout);
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry
    };
    let kind = "application/vnd.oci.image.index.v1+json";
    let builds: Vec<_> = architectures.iter().map(build).collect();
    let index = json!({"schemaVersion": 2, "mediaType": kind, "manifests": builds});
    write_index(layout, &[write_blob(layout, kind, index.to_string().as_bytes())]);
}
