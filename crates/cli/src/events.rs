//! `cubelet events`.

use clap::Args;
use cubelet_sandbox_core::Event;
use cubelet_service::EventsRequest;
use futures_util::TryStreamExt;

use crate::{Format, Globals, Outcome, output};

#[derive(Debug, Args)]
pub(crate) struct Events {
    /// Only the events of sandboxes with this name, or with this ID in any namespace, deleted ones too
    name: Option<String>,
    /// Keep printing new events
    #[arg(short, long)]
    follow: bool,
    /// Include every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    format: Format,
}

impl Events {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let mut request = EventsRequest::default();
        request.namespace = globals.scope(self.all_namespaces).into();
        (request.name, request.follow) =
            (self.name.clone().unwrap_or_default().into(), self.follow);
        let service = globals.connect().await?;
        let mut events = service.events(&request).await?;
        while let Some(event) = events.try_next().await? {
            let Event { time, severity, reason, message, namespace, name, uid, .. } = &event;
            // An older daemon ignores the request's name.
            if self.name.as_ref().is_some_and(|it| it != name && *it != uid.to_string()) {
                continue;
            }
            let severity = format!("{severity:?}");
            let about = if namespace.is_empty() { "node:" } else { &format!("{namespace}/") };
            let line = format_args!("{time:.3}  {severity:7}  {about}{name}  {reason}  {message}");
            if self.format.is_json() { output::json_line(&event) } else { output::line(line) }?;
        }
        Ok(())
    }
}
