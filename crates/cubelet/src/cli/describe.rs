//! `cubelet inspect`.

use std::{collections::BTreeMap, fmt::Display, process::ExitCode};

use clap::Args;
use cubelet_engine::EventsRequest;
use cubelet_sandbox_core::{
    Event, Sandbox,
    spec::{Container, NetworkMode, Volume, VolumeSource},
    status::{ContainerState, ContainerStatus},
};
use futures_util::TryStreamExt;

use super::{
    Globals,
    connect::connect,
    failure::Outcome,
    output::{self, Format, age, row},
};

const MAX_EVENTS: usize = 20;

#[derive(Debug, Args)]
pub(super) struct Inspect {
    /// The sandbox's name or ID
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub(super) async fn run(self, globals: &Globals) -> Outcome {
        let client = connect(globals).await?;
        let sandbox = client.get(&globals.target(&self.name)).await?;
        if self.format.is_json() {
            output::json(&sandbox)?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut request = EventsRequest::default();
        request.sandbox = Some(sandbox.metadata.uid);
        let events: Vec<Event> = client.events(&request).await?.try_collect().await?;

        output::table(describe(&sandbox).0)?;
        for container in &sandbox.spec.containers {
            let statuses = &sandbox.status.container_statuses;
            let status = statuses.iter().find(|status| status.name == container.name);
            output::line("")?;
            output::line(format_args!("Container {}:", container.name))?;
            output::table(describe_container(container, status, &sandbox.spec.volumes).0)?;
        }
        output::line("")?;
        output::line(if events.is_empty() { "Events: none" } else { "Events:" })?;
        output::table(events[events.len().saturating_sub(MAX_EVENTS)..].iter().map(|event| {
            let (when, severity) =
                (format!("  {} ago", age(event.time)), format!("{:?}", event.severity));
            row([&when, &severity, &event.reason, &event.message])
        }))?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Keys and their values. A key with no value is left out.
#[derive(Default)]
struct Fields(Vec<Vec<String>>);

impl Fields {
    fn one(&mut self, key: &str, value: impl Display) {
        self.each(key, [value]);
    }

    fn each(&mut self, key: &str, values: impl IntoIterator<Item = impl Display>) {
        let mut key = format!("{key}:");
        for value in values.into_iter().map(|value| value.to_string()) {
            if !value.is_empty() {
                self.0.push(vec![std::mem::take(&mut key), value]);
            }
        }
    }
}

fn pairs(map: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    map.iter().map(|(key, value)| format!("{key}={value}"))
}

fn describe(sandbox: &Sandbox) -> Fields {
    let Sandbox { metadata, spec, status, .. } = sandbox;
    let mut fields = Fields::default();
    fields.one("Name", &metadata.name);
    fields.one("Namespace", &metadata.namespace);
    fields.one("ID", metadata.uid);
    let created = metadata.creation_timestamp;
    fields.one("Created", format_args!("{created:.0} ({} ago)", age(created)));
    fields.each("Labels", pairs(&metadata.labels));
    fields.each("Annotations", pairs(&metadata.annotations));
    fields.one("State", sandbox.state());
    fields.one("Reason", &status.reason);
    fields.one("Message", &status.message);
    fields.one("Ready", status.is_ready());
    fields.one("Restart", format_args!("{:?}", spec.restart_policy));
    fields.each("Network", (spec.network.mode == NetworkMode::None).then_some("none"));
    fields.each("IP", status.ip);
    fields.one("Ports", output::ports(&status.ports));
    fields.each("Allow", &spec.network.allow);
    fields.each("Deny", &spec.network.deny);
    fields
}

fn describe_container(
    container: &Container,
    status: Option<&ContainerStatus>,
    volumes: &[Volume],
) -> Fields {
    let mut fields = Fields::default();
    fields.one("  Image", &container.image);
    let words = container.command.iter().chain(&container.args).map(|word| {
        let plain = !word.is_empty() && !word.contains([' ', '"', '\'']);
        if plain { word.clone() } else { format!("{word:?}") }
    });
    fields.one("  Command", words.collect::<Vec<_>>().join(" "));
    if let Some(status) = status {
        fields.one("  State", state(&status.state));
        fields.each("  Last state", status.last_state.as_ref().map(state));
        fields.one("  Restarts", status.restart_count);
    }
    fields.one("  User", &container.user);
    fields.one("  Directory", &container.working_dir);
    let limits = &container.resources.limits;
    fields.each("  CPUs", &limits.cpu);
    fields.each("  Memory", &limits.memory);
    fields.each("  Processes", &limits.pids);
    fields
        .each("  Environment", container.env.iter().map(|it| format!("{}={}", it.name, it.value)));
    let mounts = container.volume_mounts.iter().map(|mount| {
        let source = match volumes.iter().find(|volume| volume.name == mount.name) {
            Some(Volume { source: VolumeSource::HostPath(host), .. }) => {
                host.path.display().to_string()
            }
            _ => mount.name.clone(),
        };
        format!(
            "{} from {source} ({})",
            mount.mount_path,
            if mount.read_only { "ro" } else { "rw" }
        )
    });
    fields.each("  Mounts", mounts);
    fields
}

fn state(state: &ContainerState) -> String {
    let (summary, message) = match state {
        ContainerState::Waiting(waiting) => {
            (format!("Waiting ({})", waiting.reason), &*waiting.message)
        }
        ContainerState::Running(running) => {
            (format!("Running for {}", age(running.started_at)), "")
        }
        ContainerState::Terminated(end) => {
            let when = age(end.finished_at);
            (
                format!("Exited with code {} ({}) {when} ago", end.exit_code, end.reason),
                &*end.message,
            )
        }
    };
    if message.is_empty() { summary } else { format!("{summary}: {message}") }
}
