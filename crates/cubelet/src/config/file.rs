//! The config file.

use std::path::{self, Path};

use cubelet_sandbox_core::{Context, Error, Result};
use serde::de::DeserializeOwned;
use serde_saphyr::{Error as YamlError, MessageFormatter, Options, UserMessageFormatter};

use super::{
    node,
    settings::{Config, NodeKeys},
};

impl Config {
    /// Reads a YAML or JSON file. Relative paths in it start from its directory.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut config = read(path.as_ref())?;
        config.resolve(NodeKeys::new()).map(|()| config)
    }

    /// Merges and applies the node's keys: `flags` beat the section `node`, which beats the
    /// kubelet's file.
    pub(crate) fn resolve(&mut self, flags: NodeKeys) -> Result<()> {
        let kubelet = self.kubelet_config.as_deref().map(load_kubelet).transpose()?;
        let sources = kubelet.into_iter().chain(self.node.clone()).chain([flags]);
        node::apply(sources.flatten().collect(), self)
    }
}

/// Like [`Config::load`], but leaves [`Config::resolve`] to the caller.
pub(super) fn read(path: &Path) -> Result<Config> {
    let text = cubelet_tree::read_text(path)?;
    if let Some(keys) = parse(&text, path).ok().filter(is_kubelet_config) {
        return Ok(Config { node: Some(node::from_kubelet(keys)), ..Config::default() });
    }
    let mut config: Config = parse(&text, path)?;
    let path = path::absolute(path).context(|| format!("cannot find {}", path.display()))?;
    let directory = path.parent().unwrap_or(&path);
    for (key, value) in [("root", &config.root), ("socket", &config.socket)] {
        if value.as_os_str().is_empty() {
            let problem = format_args!("{key}: give a path, or leave it out");
            return Err(Error::invalid(problem).context(path.display()));
        }
    }
    let paths = [&mut config.root, &mut config.socket, &mut config.network.resolv_conf];
    let paths = paths.into_iter().chain(&mut config.extra_cas).chain(&mut config.kubelet_config);
    #[cfg(feature = "e2b")]
    let paths =
        paths.chain(config.e2b.tls.iter_mut().flat_map(|it| [&mut it.certificate, &mut it.key]));
    let paths = paths.chain(&mut config.audit_export.file);
    let cni = &mut config.network.cni;
    let paths = paths.chain([&mut cni.config_dir]).chain(&mut cni.bin_dirs);
    #[cfg(feature = "kubernetes")]
    let paths = {
        let own = &mut config.kubernetes;
        let tls = [&mut own.tls_cert_file, &mut own.tls_key_file, &mut own.client_ca_file];
        let paths = paths.chain(&mut own.image_credential_provider_config);
        let paths = paths.chain(&mut own.image_credential_provider_bin_dir);
        paths.chain(&mut own.kubeconfig).chain(tls.into_iter().flatten())
    };
    let allowed = config.engine.allowed_host_paths.iter_mut();
    // An empty path stays empty, and is refused: it must not open the file's own directory.
    let paths = paths.chain(allowed.filter(|path| !path.as_os_str().is_empty()));
    for path in paths.chain(&mut config.images.docker_config).chain(&mut config.runtime.helper) {
        *path = directory.join(&path);
    }
    // A bare name is looked for in PATH.
    let programs = config.runtime_classes.values_mut().filter_map(|class| class.path.as_mut());
    let programs = programs.chain(&mut config.runtime.criu);
    for path in programs.filter(|path| path.components().count() > 1) {
        *path = directory.join(&path);
    }
    Ok(config)
}

fn is_kubelet_config(keys: &NodeKeys) -> bool {
    keys.get("kind").is_some_and(|kind| kind == "KubeletConfiguration")
}

fn load_kubelet(path: &Path) -> Result<NodeKeys> {
    let keys = parse(&cubelet_tree::read_text(path)?, path)?;
    if !is_kubelet_config(&keys) {
        return Err(Error::invalid("kind: it is not KubeletConfiguration").context(path.display()));
    }
    Ok(node::from_kubelet(keys))
}

fn options() -> Options {
    let mut options = Options::default();
    options.with_snippet = false;
    // This is also what lets a section or a list have nothing under it.
    options.null_as_string = true;
    options.alias_limits.max_total_replayed_events = 10_000;
    if let Some(budget) = &mut options.budget {
        budget.max_depth = 16;
        budget.max_nodes = 50_000;
        budget.max_aliases = 100;
        budget.max_anchors = 100;
        budget.max_documents = 100;
        budget.max_total_scalar_bytes = 2 << 20;
    }
    options
}

fn parse<T: DeserializeOwned + Default>(text: &str, path: &Path) -> Result<T> {
    let file = path.display();
    let parsed = serde_saphyr::from_multiple_with_options::<T>(text, options());
    let mut documents = parsed.map_err(|error| {
        let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
        let key = failing_key::<T>(text).map(|key| format!(" {key}:")).unwrap_or_default();
        let source =
            error.location().and_then(|at| text.lines().nth(at.line().checked_sub(1)? as usize));
        let problem = describe(&error, source.unwrap_or_default());
        Error::invalid(format_args!("{file}{line}:{key} {problem}"))
    })?;
    if documents.len() > 1 {
        let message = "it has several documents; remove the --- between them";
        return Err(Error::invalid(format_args!("{file}: {message}")));
    }
    Ok(documents.pop().unwrap_or_default())
}

/// Explains a parser error on a line of the file.
fn describe(error: &YamlError, line: &str) -> String {
    match error {
        _ if line.starts_with("```") => "remove the Markdown fence".into(),
        _ if line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}') => {
            "it has a no-break space; use plain spaces".into()
        }
        YamlError::AliasError { error, .. } => describe(error, line),
        YamlError::AliasReplayLimitExceeded { .. } => "its aliases repeat too much".into(),
        YamlError::Unexpected { expected, .. } => {
            format!(
                "expected {expected}; write a list as `[one, two]`, and a section as `key: value`"
            )
        }
        YamlError::InvalidScalar { ty: "u8" | "u16" | "u32" | "u64" | "usize", .. } => {
            "expected a whole number in its range, without quotes".into()
        }
        _ => UserMessageFormatter.format_message(error).into_owned(),
    }
}

/// Reads the text again, to learn under which key it fails.
fn failing_key<T: DeserializeOwned>(text: &str) -> Option<String> {
    let mut track = serde_path_to_error::Track::new();
    let _ = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
        T::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
    });
    let key = track.path().to_string();
    Some(key.trim_end_matches(['.', '?']).to_owned()).filter(|key| !key.is_empty())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::LogLevel;

    fn read(text: &str) -> Result<Config> {
        parse(text, Path::new("c.yaml"))
    }

    fn summary(text: &str) -> String {
        format!("{:?}", read(text).unwrap())
    }

    #[test]
    fn files_that_say_nothing_give_the_defaults() {
        let sections = "socketGroup:\nlog:\nproxy:\n  # http: x\nextraCas:\nengine:\nruntime:\nimages:\nnetwork:\n";
        for text in ["", "\n", "# all off\n", "---\n", "---\n...\n---\n", "{}", sections] {
            assert_eq!(summary(text), format!("{:?}", Config::default()), "{text:?}");
        }
    }

    #[test]
    fn json_and_empty_documents_read_as_plain_yaml() {
        let plain = "socketGroup: 27\nlog:\n  level: debug\nproxy:\n  noProxy: [a, .b]\n";
        let json =
            r#"{"socketGroup": "27", "log": {"level": "debug"}, "proxy": {"noProxy": "a, .b"}}"#;
        assert_eq!(read(plain).unwrap().log.level, LogLevel::Debug);
        assert_eq!(summary(json), summary(plain));
        assert_eq!(summary(&format!("---\n# none\n---\n{plain}---\n")), summary(plain));
    }

    #[test]
    fn a_fault_is_named_with_its_line_and_key() {
        for (text, start) in [
            ("root: /x\nsokcet: /y\n", "c.yaml:2: sokcet: "),
            ("\nlog:\n  levle: info\n", "c.yaml:3: log.levle: "),
            ("log:\n  level: loud\n", "c.yaml:2: log.level: "),
            ("engine:\n  pidsLimit: many\n", "c.yaml:2: engine.pidsLimit: expected a whole"),
            ("extraCas: ca.pem\n", "c.yaml:1: extraCas: expected sequence start; write a list"),
            ("\nroot:\u{a0}/x\n", "c.yaml:2: it has a no-break space"),
            ("```yaml\nroot: /x\n```\n", "c.yaml:1: remove the Markdown fence"),
            ("\nproxy:\n  http: a:1\n  https: ftp://u:secret@x\n", "c.yaml:4: proxy.https: "),
            ("root: /x\nroot: /y\n", "c.yaml:2: "),
            ("root: /x\n---\nsocket: /y\n", "c.yaml: it has several documents"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.message().starts_with(start), "{error}");
            assert!(!error.message().contains("secret"), "{error}");
        }
    }

    #[test]
    fn aliases_cannot_blow_a_file_up() {
        let mirrors = (0..99).map(|index| format!("    r{index}: *all\n")).collect::<String>();
        let text = format!("images:\n  mirrors:\n    r: &all [{}]\n{mirrors}", "m,".repeat(1000));
        assert!(read(&text).unwrap_err().message().contains("alias"));
    }

    #[test]
    fn relative_paths_start_from_the_file() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("config.yaml");
        let text = "\u{feff}root: state\r\nextraCas: [ca.pem, /etc/ca.pem]\r\n";
        fs::write(&file, format!("{text}engine: {{allowedHostPaths: [data, '']}}")).unwrap();
        let config = super::read(&file).unwrap();
        assert_eq!(config.engine.allowed_host_paths, [directory.path().join("data"), "".into()]);
        assert_eq!(config.root, directory.path().join("state"));
        assert_eq!(config.extra_cas, [directory.path().join("ca.pem"), "/etc/ca.pem".into()]);
    }

    #[test]
    fn deep_nesting_is_refused() {
        let nested = |depth| format!("node: {{a: {}{}}}", "[".repeat(depth), "]".repeat(depth));
        assert!(read(&nested(10)).is_ok());
        assert!(read(&nested(17)).is_err());
    }

    #[test]
    fn fuzzed_config_files_are_refused_by_name_or_read_alike_as_windows_saves_them() {
        let seeds = [
            "root: state\nlisten: 127.0.0.1:8787\nlog: {level: debug}\nextraCas: [&a ca.pem, *a]\n",
            "proxy:\n  http: http://u:p@proxy.example.com:3128\n  noProxy: a, .b\n",
            r#"{"engine": {"pidsLimit": 64}, "runtimeClasses": {"a": {"path": "bin/runsc"}}}"#,
            "node:\n  deadContainerTTL: 1h30m\n  systemReserved: cpu=500m,memory=1Gi\n",
            "kind: KubeletConfiguration\nevictionHard: {memory.available: 500Mi}\n",
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        let saved = |bytes: &[u8]| {
            fs::write(&file, bytes).unwrap();
            super::read(file.path())
        };
        cubelet_fuzz::fuzz_text(&seeds, |text| {
            let mut config = match saved(text.as_bytes()) {
                Ok(config) => config,
                Err(error) => {
                    assert_eq!(error.kind(), crate::ErrorKind::InvalidArgument);
                    assert!(error.message().contains(file.path().to_str().unwrap()), "{error}");
                    return false;
                }
            };
            assert!(config.root.is_absolute() && config.socket.is_absolute());
            assert!(config.extra_cas.iter().all(|path| path.is_absolute()));
            let windows = format!("\u{feff}{}", text.replace("\r\n", "\n").replace('\n', "\r\n"));
            let windows = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
            assert_eq!(format!("{:?}", saved(&windows).unwrap()), format!("{config:?}"));
            // Not `resolve`, which would open any file that the input names.
            node::apply(config.node.take().unwrap_or_default(), &mut config).is_ok()
        });
    }
}
