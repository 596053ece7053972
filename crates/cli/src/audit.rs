//! `cubelet audit`.

use clap::Args;
use cubelet_sandbox_core::{
    Timestamp,
    audit::{AuditEntry, AuditKind, shell_word},
};
use cubelet_service::AuditRequest;
use futures_util::TryStreamExt;

use crate::{Format, Globals, Outcome, output, values};

#[derive(Debug, Args)]
pub(crate) struct Audit {
    /// Only the entries of what has this name, or this ID in any namespace, even if it is deleted
    name: Option<String>,
    /// Leave out older entries, such as 10m or 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = values::since)]
    since: Option<Timestamp>,
    /// Only these kinds: event, change, lifecycle, command, file, lookup, connection or secret
    #[arg(long, value_delimiter = ',')]
    kind: Vec<AuditKind>,
    /// Keep printing new entries
    #[arg(short, long)]
    follow: bool,
    /// Include every namespace, and the node's own entries
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    format: Format,
}

impl Audit {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let mut request = AuditRequest::default();
        request.namespace = globals.scope(self.all_namespaces).into();
        request.name = self.name.unwrap_or_default().into();
        (request.since, request.kinds, request.follow) = (self.since, self.kind, self.follow);
        let service = globals.connect().await?;
        let mut entries = service.audit(&request).await?;
        while let Some(entry) = entries.try_next().await? {
            let AuditEntry { time, kind, .. } = &entry;
            match self.format.is_json() {
                true => output::json_line(&entry),
                false => {
                    output::line(format!("{time:.3}  {kind:10}  {}  {entry}", subject(&entry)))
                }
            }?;
        }
        Ok(())
    }
}

fn subject(AuditEntry { namespace, object, name, .. }: &AuditEntry) -> String {
    let parts = [namespace.as_str(), object, name].into_iter().filter(|part| !part.is_empty());
    let node = if namespace.is_empty() { "node:" } else { "" };
    shell_word(&format!("{node}{}", Vec::from_iter(parts).join("/")))
}
