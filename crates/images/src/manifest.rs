//! Indexes, manifests and configurations, of OCI and of Docker. Only what we use is read, and
//! `null` is as good as absent: producers differ in all the rest.

use std::{collections::BTreeMap, fmt};

use cubelet_sandbox_core::{Error, ErrorKind, Result, adapter::ImageConfig};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use crate::{Settings, digest::Digest, excerpt, tarball::too_large};

/// How many indexes may lie between a name and its manifest.
pub(crate) const MAX_NESTING: usize = 4;

pub(crate) const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

pub(crate) fn or_default<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(from).map(Option::unwrap_or_default)
}

pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)).map_err(|error| {
        Error::invalid(format_args!("{what} is malformed: {}", excerpt(&error.to_string())))
    })
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    pub(crate) platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) annotations: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    #[serde(deserialize_with = "or_default")]
    os: String,
    #[serde(deserialize_with = "or_default")]
    architecture: String,
    #[serde(deserialize_with = "or_default")]
    variant: String,
}

pub(crate) fn our_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

impl Platform {
    fn ours() -> Self {
        Self { os: "linux".into(), architecture: our_architecture().into(), variant: String::new() }
    }

    /// Lower is better; `None` does not run here.
    fn rank(&self) -> Option<u8> {
        let ours = Self::ours();
        let same = [&*ours.architecture, std::env::consts::ARCH, ""].contains(&&*self.architecture);
        let baseline = matches!(
            (&*ours.architecture, &*self.variant),
            (_, "") | ("amd64", "v1") | ("arm64", "v8") | ("arm", "v7")
        );
        (same && matches!(&*self.os, "linux" | "")).then_some(u8::from(!baseline))
    }

    /// Build tools file signatures and provenance under this platform.
    pub(crate) fn is_attestation(&self) -> bool {
        self.os == "unknown"
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.variant.is_empty() { "" } else { "/" };
        write!(f, "{:.16}/{:.16}{slash}{:.16}", self.os, self.architecture, self.variant)
    }
}

fn not_for_us<'a>(platforms: impl Iterator<Item = &'a Platform>) -> Error {
    let listed = platforms.filter(|platform| !platform.is_attestation()).take(20);
    let listed = listed.map(Platform::to_string).collect::<Vec<_>>().join(", ");
    let listed = if listed.is_empty() { "no platform" } else { &listed };
    let ours = Platform::ours();
    let why = format!("it is built for {listed}, and this machine is {ours}: use a build for that");
    Error::new(ErrorKind::NotFound, why)
}

/// The entry of an index that suits this machine best.
pub(crate) fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    let rank = |entry: &Descriptor| entry.platform.as_ref().map_or(Some(u8::MAX), Platform::rank);
    let best = entries.iter().filter(|entry| rank(entry).is_some()).min_by_key(|entry| rank(entry));
    best.ok_or_else(|| not_for_us(entries.iter().filter_map(|entry| entry.platform.as_ref())))
}

pub(crate) struct Manifest {
    pub(crate) config: Descriptor,
    pub(crate) layers: Vec<Descriptor>,
}

pub(crate) enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

impl Document {
    pub(crate) fn parse(bytes: &[u8], settings: &Settings) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Either {
            schema_version: Option<u32>,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }

        let either: Either = parse_json(bytes, "its manifest")?;
        if either.schema_version == Some(1) {
            return Err(Error::invalid(
                "it has Docker's retired schema 1: push it with a newer tool",
            ));
        }
        let (config, layers) = match (either.manifests, either.config) {
            (Some(entries), None) => return Ok(Self::Index(entries)),
            (None, Some(config)) => (config, either.layers.unwrap_or_default()),
            _ => return Err(Error::invalid("its manifest is neither an image's nor an index")),
        };
        if !matches!(
            &*config.media_type,
            "application/vnd.oci.image.config.v1+json"
                | "application/vnd.docker.container.image.v1+json"
                | "application/octet-stream"
                | ""
        ) {
            let kind = excerpt(&config.media_type);
            return Err(Error::invalid(format_args!("it is a {kind}, not a container image")));
        }
        check_layer_count(layers.len(), settings)?;
        if config.size > settings.max_manifest_size.units() {
            return Err(Error::from(too_large("maxManifestSize")).context("its configuration"));
        }
        let mut total = 0_u64;
        for layer in &layers {
            total = total.saturating_add(layer.size);
            if layer.size > settings.max_layer_size.units() {
                return Err(too_large("maxLayerSize").into());
            } else if total > settings.max_image_size.units() {
                return Err(too_large("maxImageSize").into());
            }
        }
        Ok(Self::Manifest(Manifest { config, layers }))
    }
}

pub(crate) fn nested_too_deep() -> Error {
    Error::invalid(format_args!("its indexes are nested more than {MAX_NESTING} deep"))
}

pub(crate) fn check_layer_count(count: usize, settings: &Settings) -> Result<()> {
    if count > settings.max_layers.into() {
        return Err(Error::from(too_large("maxLayers")).context(format_args!("{count} layers")));
    }
    Ok(())
}

/// An image's configuration.
pub(crate) struct Configuration {
    pub(crate) id: Digest,
    pub(crate) run: ImageConfig,
    /// Lowest first.
    pub(crate) diff_ids: Vec<Digest>,
    pub(crate) bytes: Vec<u8>,
}

impl Configuration {
    pub(crate) fn parse(bytes: &[u8], layer_count: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct Whole {
            #[serde(flatten)]
            platform: Platform,
            config: Option<Run>,
            rootfs: Option<RootFs>,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Run {
            user: Option<String>,
            env: Option<Vec<String>>,
            entrypoint: Option<Vec<String>>,
            cmd: Option<Vec<String>>,
            working_dir: Option<String>,
            stop_signal: Option<String>,
        }
        #[derive(Deserialize)]
        struct RootFs {
            diff_ids: Option<Vec<Digest>>,
        }

        let whole: Whole = parse_json(bytes, "its configuration")?;
        if whole.platform.rank().is_none() {
            return Err(not_for_us([&whole.platform].into_iter()));
        }
        let diff_ids = whole.rootfs.and_then(|rootfs| rootfs.diff_ids).unwrap_or_default();
        if diff_ids.len() != layer_count {
            return Err(Error::invalid(format_args!(
                "its manifest has {layer_count} layers and its configuration {}: build it again",
                diff_ids.len()
            )));
        }
        let given = whole.config.unwrap_or_default();
        let mut run = ImageConfig::default();
        run.user = given.user.unwrap_or_default();
        run.env = (given.env.iter().flatten())
            .filter_map(|pair| pair.split_once('=').filter(|(name, _)| !name.is_empty()))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        run.entrypoint = given.entrypoint.unwrap_or_default();
        run.cmd = given.cmd.unwrap_or_default();
        run.working_dir = given.working_dir.unwrap_or_default();
        run.stop_signal = given.stop_signal.and_then(|signal| signal.parse().ok());
        Ok(Self { id: Digest::of(bytes), run, diff_ids, bytes: bytes.to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::digest::is_hex;

    fn descriptor() -> String {
        let platform = format!(r#"{{"os":"linux","architecture":"{}"}}"#, our_architecture());
        format!(r#"{{"digest":"{}","size":9,"platform":{platform}}}"#, Digest::of(b""))
    }

    fn index(entries: usize) -> String {
        format!(r#"{{"schemaVersion":2,"manifests":[{}]}}"#, vec![descriptor(); entries].join(","))
    }

    fn is_read(bytes: &[u8]) -> bool {
        let settings = Settings::default();
        match Document::parse(bytes, &settings) {
            Ok(Document::Index(entries)) => choose(&entries).is_ok(),
            Ok(Document::Manifest(Manifest { layers, .. })) => {
                let within = |layer: &Descriptor| layer.size <= settings.max_layer_size.units();
                assert!(layers.iter().all(|layer| within(layer) && is_hex(layer.digest.hex())));
                true
            }
            Err(error) => {
                assert!(error.message().len() < 2000, "{error}");
                Configuration::parse(bytes, 0).is_ok()
            }
        }
    }

    #[test]
    fn fuzzed_image_manifests_are_refused_briefly_or_within_the_limits() {
        let manifest = format!(r#"{{"config":{0},"layers":[{0}]}}"#, descriptor());
        let configuration =
            r#"{"os":"linux","config":{"Env":["A=b"],"Cmd":null,"StopSignal":"9"}}"#;
        cubelet_fuzz::fuzz(&[index(2), manifest, configuration.to_owned()], is_read);
    }

    #[test]
    fn indexes_scale_linearly() {
        cubelet_fuzz::assert_linear(20, index, |index| is_read(index.as_bytes()));
    }
}
