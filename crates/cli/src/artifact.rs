//! `cubelet export`, `import` and `signing-key`.

use std::path::PathBuf;

use clap::Args;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result,
    object::{Kind, ObjectKey},
};
use cubelet_service::{ImportRequest, Service};
use serde_json::json;

use crate::{Format, Globals, Outcome, archive, output, snapshot, target::Target};

/// An artifact has the sandbox's variables, and whatever secret was in its memory.
const ARTIFACT_MODE: u32 = 0o600;

#[derive(Debug, Args)]
pub(crate) struct Export {
    /// A snapshot; with --artifact, a hibernated sandbox of that name comes first
    #[arg(value_name = "[KIND/]NAME")]
    source: String,
    /// Where the export goes, or - for standard output
    #[arg(value_name = "FILE")]
    output: PathBuf,
    /// Leave the memory out; the sandbox then need not be hibernated
    #[arg(long, requires = "artifact")]
    files_only: bool,
    /// Write all of it for 'cubelet import', and not one container as an OCI image
    #[arg(long)]
    artifact: bool,
    /// The image's name [default: localhost/SNAPSHOT:latest]
    #[arg(long, value_name = "REFERENCE", conflicts_with = "artifact")]
    name: Option<String>,
    /// The image's container [default: the first]
    #[arg(short, long, conflicts_with = "artifact")]
    container: Option<String>,
}

impl Export {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let start = async {
            let service = globals.connect().await?;
            let key = self.find(&*service, globals).await?;
            let [container, name] =
                [&self.container, &self.name].map(|it| it.as_deref().unwrap_or_default());
            match self.artifact {
                true => service.export(&key, self.files_only).await,
                false => service.export_snapshot(&key, container, name).await,
            }
        };
        let mode = if self.artifact { ARTIFACT_MODE } else { archive::IMAGE_MODE };
        archive::write_to(&self.output, mode, start).await
    }

    async fn find(&self, service: &dyn Service, globals: &Globals) -> Result<ObjectKey> {
        if self.source.contains(':') {
            let name = snapshot::find(service, globals, &self.source).await?;
            return Ok(ObjectKey::new(Kind::Snapshot, globals.namespace(), &name));
        }
        let target: Target = self.source.parse()?;
        let key = target.key(Kind::Snapshot, globals);
        if !self.artifact || target.object(globals).is_some() {
            return Ok(key);
        }
        match service.get(&globals.sandbox(&target.name)).await {
            Err(error) if error.kind() == ErrorKind::NotFound && key.kind == Kind::Snapshot => {
                let found = service.manifest(&key).await.map(|_| key);
                found
                    .map_err(|other| Error::new(other.kind(), format_args!("{error}, and {other}")))
            }
            found => found.map(|sandbox| {
                ObjectKey::new(Kind::Sandbox, &sandbox.metadata.namespace, &sandbox.metadata.name)
            }),
        }
    }
}

#[derive(Debug, Args)]
pub(crate) struct Import {
    /// What 'cubelet export --artifact' wrote, or - for standard input
    file: PathBuf,
    /// The name of the sandbox or the snapshot [default: the one that it had]
    #[arg(long)]
    name: Option<String>,
    /// Leave the memory out, and make a snapshot of the files
    #[arg(long)]
    files_only: bool,
    #[command(flatten)]
    format: Format,
}

impl Import {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let mut request = ImportRequest::default();
        (request.namespace, request.files_only) = (globals.namespace().into(), self.files_only);
        request.name = self.name.unwrap_or_default().into();
        let artifact = archive::fail_early(archive::read_from(self.file)?).await?;
        let imported = globals.connect().await?.import(artifact, &request).await?;
        let ObjectKey { kind, name, .. } = &imported.key;
        self.format.print(&imported.json, || output::line(format!("{kind}/{name}")))
    }
}

#[derive(Debug, Args)]
pub(crate) struct SigningKey {
    #[command(flatten)]
    format: Format,
}

impl SigningKey {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let key = globals.connect().await?.signing_key().await?;
        self.format.print(&json!({ "publicKey": key }), || output::line(&key))
    }
}
