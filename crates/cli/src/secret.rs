//! `cubelet secret`.

use std::io::{IsTerminal, Read};

use clap::Subcommand;
use cubelet_sandbox_core::{
    Context, Error, ErrorKind, Result,
    object::Kind,
    spec::{EGRESS_SECRET, SECRET_KEY, SecretRule},
};
use cubelet_service::{ApplyRequest, Manifest, ManifestFile, Service};
use futures_util::TryStreamExt;
use serde_json::json;

use crate::{
    Format, Globals, Outcome,
    output::{self, report_each, row},
};

const MAX_VALUE_BYTES: u64 = 64 << 10;

#[derive(Debug, Subcommand)]
pub(crate) enum SecretCommand {
    /// Store a secret from standard input, or give it a new value
    Create {
        /// The secret's name, in any letter case
        name: String,
    },
    /// List the secrets; their values are never shown
    #[command(alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Remove secrets; the requests that need them then fail
    Rm {
        /// The secrets' names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

/// Parses `NAME@HOST`. Returns the variable for the stand-in, and the rule.
pub(crate) fn binding(text: &str) -> Result<(String, SecretRule)> {
    let (name, host) =
        text.split_once('@').ok_or_else(|| Error::invalid("write it as NAME@HOST"))?;
    Ok((name.replace(['-', '.'], "_"), SecretRule::new(name.to_ascii_lowercase(), host)))
}

fn read_value() -> Result<String> {
    if std::io::stdin().is_terminal() {
        return Err(Error::invalid("pipe the value in, so that the terminal does not show it"));
    }
    let mut bytes = Vec::new();
    let read = std::io::stdin().take(MAX_VALUE_BYTES + 1).read_to_end(&mut bytes);
    read.context(|| "cannot read the value")?;
    let text = str::from_utf8(&bytes).map_err(|_| Error::invalid("the value is not UTF-8"))?;
    match text.trim_start_matches('\u{feff}').trim() {
        _ if bytes.len() as u64 > MAX_VALUE_BYTES => {
            Err(Error::invalid("the value exceeds 64 KiB"))
        }
        "" => Err(Error::invalid("the value is empty")),
        value if value.contains(char::is_control) => {
            Err(Error::invalid("the value has a line end or the like, which no header can hold"))
        }
        value => Ok(value.to_owned()),
    }
}

async fn secrets(
    service: &dyn Service,
    globals: &Globals,
    selector: &str,
) -> Result<Vec<Manifest>> {
    let namespace = globals.namespace().into();
    service.manifests(Kind::Secret, &namespace, &selector.parse()?, None).await?.try_collect().await
}

impl SecretCommand {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let service = globals.connect().await?;
        match self {
            Self::Create { name } => {
                let (name, value) = (name.to_ascii_lowercase(), read_value()?);
                let others = secrets(&*service, globals, &format!("!{EGRESS_SECRET}")).await?;
                if others.iter().any(|other| *other.key.name == name) {
                    let why = format_args!(
                        "secret/{name} exists, for containers to read; choose another name"
                    );
                    return Err(Error::new(ErrorKind::AlreadyExists, why).into());
                }
                let metadata = json!({"name": name, "namespace": globals.namespace(), "labels": {EGRESS_SECRET: "true"}});
                let manifest = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {SECRET_KEY: value}});
                let file = ManifestFile::new("the secret", manifest.to_string());
                service.apply(ApplyRequest::new(vec![file])).await?;
                output::line(name)
            }
            Self::Ls { format } => {
                let all = secrets(&*service, globals, EGRESS_SECRET).await?;
                let rows = all.iter().map(|Manifest { key, json, .. }| {
                    let created =
                        serde_json::from_value(json["metadata"]["creationTimestamp"].clone());
                    row([&key.name, &output::age(created.unwrap_or_default())])
                });
                let table = || output::table([row([&"NAME", &"AGE"])].into_iter().chain(rows));
                format.print(&Vec::from_iter(all.iter().map(|it| &it.json)), table)
            }
            Self::Rm { names } => {
                let (all, mut results) =
                    (secrets(&*service, globals, EGRESS_SECRET).await?, Vec::new());
                for name in names {
                    results.push(remove(&*service, &all, &name).await);
                }
                report_each(results)
            }
        }
    }
}

async fn remove(service: &dyn Service, all: &[Manifest], name: &str) -> Outcome {
    let missing = || {
        Error::new(
            ErrorKind::NotFound,
            format_args!("there is no secret {name:.128}; see 'cubelet secret ls'"),
        )
    };
    let found = all.iter().find(|it| it.key.name.eq_ignore_ascii_case(name)).ok_or_else(missing)?;
    service.delete_objects(vec![found.key.clone()], None, false).await?;
    output::line(&found.key.name)
}
