//! `cubelet ls`.

use std::process::ExitCode;

use clap::Args;
use cubelet_engine::ListRequest;
use cubelet_sandbox_core::{Sandbox, Selector, State, status::ContainerState};

use super::{
    Globals,
    connect::connect,
    failure::Outcome,
    output::{self, Format, or_dash, row},
};

#[derive(Debug, Args)]
pub(super) struct List {
    /// What to list
    #[arg(value_parser = ["sandboxes"])]
    kind: Option<String>,
    /// Only those whose labels match, such as app=web,tier!=db
    #[arg(short = 'l', long)]
    selector: Vec<Selector>,
    /// Only those that are pending, running, paused, terminating, succeeded, failed or unknown
    #[arg(long, value_delimiter = ',')]
    state: Vec<State>,
    /// List every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Changes nothing: ended sandboxes are always listed
    #[arg(short, long, hide = true)]
    all: bool,
    /// Print only IDs
    #[arg(short, long, conflicts_with = "output")]
    quiet: bool,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub(super) async fn run(self, globals: &Globals) -> Outcome {
        let mut request = ListRequest::default();
        request.filter.namespace = globals.scope(self.all_namespaces);
        let selectors =
            self.selector.iter().map(Selector::to_string).filter(|text| !text.is_empty());
        request.filter.selector = selectors.collect::<Vec<_>>().join(",").parse()?;
        request.filter.states = self.state;

        let (client, mut sandboxes) = (connect(globals).await?, Vec::new());
        loop {
            let page = client.list(&request).await?;
            sandboxes.extend(page.sandboxes);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }

        if self.format.is_json() {
            output::json(&sandboxes)?;
        } else if self.quiet {
            output::table(sandboxes.iter().map(|sandbox| row([&sandbox.metadata.uid])))?;
        } else {
            let head =
                ["NAMESPACE", "NAME", "ID", "IMAGE", "STATE", "RESTARTS", "AGE", "IP", "PORTS"];
            let rows = [head.map(str::to_owned).into()].into_iter();
            let rows = rows.chain(sandboxes.iter().map(|sandbox| summary(sandbox)));
            output::table(rows.map(|mut row| row.split_off(usize::from(!self.all_namespaces))))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn summary(sandbox: &Sandbox) -> Vec<String> {
    let Sandbox { metadata, spec, status, .. } = sandbox;
    let images: Vec<_> = spec.containers.iter().map(|container| &*container.image).collect();
    row([
        &metadata.namespace,
        &metadata.name,
        &metadata.uid,
        &images.join(","),
        &state(sandbox),
        &status
            .container_statuses
            .iter()
            .map(|container| u64::from(container.restart_count))
            .sum::<u64>(),
        &output::age(metadata.creation_timestamp),
        &or_dash(status.ip.map(|ip| ip.to_string()).unwrap_or_default()),
        &or_dash(output::ports(&status.ports)),
    ])
}

/// The state, with what is wrong if anything is.
fn state(sandbox: &Sandbox) -> String {
    let trouble =
        sandbox.status.container_statuses.iter().find_map(|container| match &container.state {
            ContainerState::Terminated(end) if end.reason == "OOMKilled" => {
                Some(end.reason.clone())
            }
            ContainerState::Terminated(end) if end.exit_code != 0 => {
                Some(end.exit_code.to_string())
            }
            ContainerState::Waiting(waiting) if waiting.reason.ends_with("BackOff") => {
                Some(waiting.reason.clone())
            }
            _ => None,
        });
    format!("{}{}", sandbox.state(), trouble.map(|why| format!("({why})")).unwrap_or_default())
}
