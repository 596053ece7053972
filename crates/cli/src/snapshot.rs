//! `cubelet snapshot`, `clone`, `fork`, `rollback` and `diff`.

use std::time::Duration;

use clap::Args;
use cubelet_manifest::sandbox_to_json;
use cubelet_sandbox_core::{
    Error, ErrorKind, Name, Result, Selector, adapter::DiffKind, object::Kind,
};
use cubelet_service::{CloneRequest, Service, SnapshotRequest};
use futures_util::{TryStreamExt, future::join_all};

use crate::{
    Format, Globals, Outcome, list::snapshots::e2b_name, output, run::print_created,
    target::Target, values,
};

#[derive(Debug, Args)]
pub(crate) struct Snapshot {
    /// A sandbox's name or ID
    name: String,
    /// The snapshot's name [default: a random one]
    snapshot: Option<String>,
    /// After this long the snapshot starts no more clones, and is deleted once none uses it
    #[arg(long, value_name = "TIME", value_parser = values::duration, allow_negative_numbers = true)]
    ttl: Option<Duration>,
    /// Save the processes too, so that they go on in each clone
    #[arg(long)]
    memory: bool,
    /// A label for the snapshot
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
}

impl Snapshot {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let mut request = SnapshotRequest::default();
        request.name = self.snapshot.unwrap_or_default().into();
        request.labels = self.label.into_iter().collect();
        request.memory = self.memory;
        request.ttl_seconds = self.ttl.map(|ttl| ttl.as_secs_f64().ceil() as u64);
        let taken =
            globals.connect().await?.snapshot(&globals.sandbox(&self.name), request).await?;
        self.format.print(&taken.json, || output::line(&taken.key.name))
    }
}

#[derive(Debug, Args)]
pub(crate) struct CloneCommand {
    /// A snapshot, or a template as template/NAME
    #[arg(value_name = "[KIND/]NAME")]
    source: Target,
    /// The sandbox's name [default: a random one]
    #[arg(long)]
    name: Option<String>,
    /// A label, besides those of the source
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::label)]
    label: Vec<(String, String)>,
    /// How long the sandbox may take to be ready; 0 does not wait [default: 1m if it has a probe, else 0]
    #[arg(long, value_name = "TIME", value_parser = values::duration, allow_negative_numbers = true)]
    ready_timeout: Option<Duration>,
    #[command(flatten)]
    format: Format,
    /// The command of the first container [default: the source's]
    #[arg(last = true)]
    command: Vec<String>,
}

impl CloneCommand {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let mut request = CloneRequest::new(self.source.key(Kind::Snapshot, globals));
        request.name = self.name.unwrap_or_default();
        request.labels = self.label.into_iter().collect();
        (request.command, request.ready_within) = (self.command, self.ready_timeout);
        print_created(&globals.connect().await?.create_clone(&request).await?, self.format)
    }
}

/// How long a fork's snapshot starts clones. It is deleted once none of them is left.
const FORK_TTL_SECONDS: u64 = 60;

#[derive(Debug, Args)]
pub(crate) struct Fork {
    /// A sandbox's name or ID
    name: String,
    /// How many copies to make
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=100))]
    count: u8,
    #[command(flatten)]
    format: Format,
}

impl Fork {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let (service, mut request) = (globals.connect().await?, SnapshotRequest::default());
        (request.memory, request.ttl_seconds) = (true, Some(FORK_TTL_SECONDS));
        let clone =
            CloneRequest::new(service.snapshot(&globals.sandbox(&self.name), request).await?.key);
        let one = async |_| print_created(&service.create_clone(&clone).await?, self.format);
        output::report_each(join_all((0..self.count).map(one)).await)
    }
}

/// The name of the snapshot that `text` means. Text with a colon is an ID from E2B's API.
pub(crate) async fn find(service: &dyn Service, globals: &Globals, text: &str) -> Result<Name> {
    let Some((name, tag)) = text.split_once(':') else {
        return Ok(text.strip_prefix("snapshot/").unwrap_or(text).into());
    };
    let (namespace, all) = (globals.namespace().into(), Selector::default());
    let name = name.strip_prefix(&format!("{namespace}/")).unwrap_or(name);
    let wanted = Some(format!("{name}:{tag}"));
    let mut snapshots = service.manifests(Kind::Snapshot, &namespace, &all, None).await?;
    while let Some(snapshot) = snapshots.try_next().await? {
        if e2b_name(&snapshot.json) == wanted {
            return Ok(snapshot.key.name);
        }
    }
    let message = format_args!("there is no snapshot {text:.300} in namespace {namespace}");
    Err(Error::new(ErrorKind::NotFound, message))
}

#[derive(Debug, Args)]
pub(crate) struct Rollback {
    /// A sandbox's name or ID
    name: String,
    /// A snapshot's name, or its ID from E2B's API
    snapshot: String,
    #[command(flatten)]
    format: Format,
}

impl Rollback {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let service = globals.connect().await?;
        let snapshot = find(&*service, globals, &self.snapshot).await?;
        let sandbox = service.rollback(&globals.sandbox(&self.name), &snapshot).await?;
        self.format.print(&sandbox_to_json(&sandbox), || output::line(&self.name))
    }
}

#[derive(Debug, Args)]
pub(crate) struct Diff {
    /// A sandbox's name or ID
    name: String,
    /// A snapshot's name, or its ID from E2B's API [default: the image or snapshot that the container started from]
    snapshot: Option<String>,
    /// The container [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Diff {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let service = globals.connect().await?;
        let snapshot = match &self.snapshot {
            Some(text) => Some(find(&*service, globals, text).await?),
            None => None,
        };
        let (target, container) = (globals.sandbox(&self.name), self.container.unwrap_or_default());
        let entries = service.diff(&target, &container, snapshot.as_ref()).await?;
        let lines = entries.iter().map(|entry| {
            let letter = match entry.kind {
                DiffKind::Added => 'A',
                DiffKind::Changed => 'C',
                DiffKind::Deleted => 'D',
            };
            vec![format!("{letter} {}", entry.path)]
        });
        self.format.print(&entries, || output::table(lines))
    }
}
