//! Describes a sandbox.

use std::collections::BTreeMap;

use cubelet_sandbox_core::{
    Origin, Sandbox,
    spec::{
        Action, Container, EnvSource, EnvVar, Medium, NetworkMode, PortRef, Probe, Scheme, Volume,
        VolumeSource,
    },
    status::{ContainerState, ContainerStatus},
};

use super::layout::{Fields, print_conditions, section};
use crate::{Outcome, output, output::age};

pub(super) fn print(sandbox: &Sandbox) -> Outcome {
    output::table(summary(sandbox).0)?;
    for (index, own) in sandbox.spec.all_containers().enumerate() {
        let role = match own.restart_policy {
            _ if index >= sandbox.spec.init_containers.len() => "Container",
            Some(_) => "Sidecar",
            None => "Init container",
        };
        let fields = container(own, sandbox.status.container(&own.name), &sandbox.spec.volumes);
        section(&format!("{role} {}", own.name), fields.0)?;
    }
    print_conditions(&sandbox.status.conditions)
}

fn pairs(map: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    map.iter().map(|(key, value)| format!("{key}={value}"))
}

fn summary(sandbox: &Sandbox) -> Fields {
    let Sandbox { metadata, spec, status, .. } = sandbox;
    let seconds = |seconds: Option<u64>| seconds.map(|seconds| format!("{seconds}s"));
    let mut fields = Fields::default();
    fields.one("Name", &metadata.name);
    fields.one("Namespace", &metadata.namespace);
    fields.one("ID", metadata.uid);
    let created = metadata.creation_timestamp;
    fields.one("Created", format_args!("{created:.0} ({} ago)", age(created)));
    match &metadata.origin {
        Origin::Set(set) => fields.one("Member of", format_args!("set/{set}")),
        Origin::Claim(claim) => fields.one("Taken by", format_args!("claim/{claim}")),
        Origin::Template(template) => fields.one("Sets up", format_args!("template/{template}")),
        _ => {}
    }
    fields.one("Snapshot", &spec.snapshot_name);
    fields.each("Labels", pairs(&metadata.labels));
    fields.each("Annotations", pairs(&metadata.annotations));
    let hibernated = if sandbox.status.hibernated { " (hibernated)" } else { "" };
    fields.one("State", format_args!("{}{hibernated}", sandbox.state()));
    fields.each("Grace ends", metadata.deletion_timestamp.map(|end| format!("{end:.0}")));
    fields.one("Reason", &status.reason);
    fields.one("Message", &status.message);
    fields.one("Restart", format_args!("{:?}", spec.restart_policy));
    fields.each("Active deadline", seconds(spec.active_deadline_seconds));
    fields.each("Progress deadline", seconds(spec.progress_deadline_seconds));
    let shutdown = spec.shutdown_time.map(|time| format!("{time:.0} ({:?})", spec.shutdown_policy));
    fields.each("Shutdown", shutdown);
    fields.each("Hibernate after idle", seconds(spec.hibernate_after_idle_seconds));
    fields.each("Network", (spec.network.mode == NetworkMode::None).then_some("none"));
    fields.each("IP", status.ip);
    fields.one("Ports", output::ports(&status.ports));
    fields.each("Allow", &spec.network.allow);
    fields.each("Deny", &spec.network.deny);
    fields.each("Except", &spec.network.except);
    fields
}

fn container(own: &Container, status: Option<&ContainerStatus>, volumes: &[Volume]) -> Fields {
    let mut fields = Fields::default();
    fields.one("Image", &own.image);
    fields.one("Command", words(own.command.iter().chain(&own.args)));
    if let Some(status) = status {
        fields.one("State", state(&status.state));
        fields.each("Last state", status.last_state.as_ref().map(state));
        fields.one("Ready", status.ready);
        fields.one("Restarts", status.restart_count);
    }
    fields.one("User", &own.user);
    fields.one("Directory", &own.working_dir);
    let limits = &own.resources.limits;
    fields.each("CPUs", &limits.cpu);
    fields.each("Memory", &limits.memory);
    fields.each("Processes", &limits.pids);
    fields.each("Post-start", own.lifecycle.post_start.as_ref().map(action));
    fields.each("Pre-stop", own.lifecycle.pre_stop.as_ref().map(action));
    fields.each("Startup", own.startup_probe.as_ref().map(probe));
    fields.each("Readiness", own.readiness_probe.as_ref().map(probe));
    fields.each("Liveness", own.liveness_probe.as_ref().map(probe));
    let whole = own.env_from.iter().flat_map(|from| {
        let maps = from.config_map_ref.iter().map(|it| ("configmap", it));
        let sources = maps.chain(from.secret_ref.iter().map(|it| ("secret", it)));
        sources.map(|(kind, source)| format!("{}* from {kind}/{}", from.prefix, source.name))
    });
    fields.each("Environment", whole.chain(own.env.iter().map(variable)));
    let mounts = own.volume_mounts.iter().filter_map(|mount| {
        let volume = volumes.iter().find(|volume| volume.name == mount.name)?;
        let mode = if mount.read_only || volume.source.is_generated() { "ro" } else { "rw" };
        let part = if mount.sub_path.is_empty() { "" } else { ", path " };
        let (target, source) = (&mount.mount_path, source(volume));
        Some(format!("{target} from {source} ({mode}{part}{})", mount.sub_path))
    });
    fields.each("Mounts", mounts);
    fields
}

fn words<'a>(words: impl IntoIterator<Item = &'a String>) -> String {
    let words = words.into_iter().map(|word| {
        let plain = !word.is_empty() && !word.contains([' ', '"', '\'']);
        if plain { word.clone() } else { format!("{word:?}") }
    });
    words.collect::<Vec<_>>().join(" ")
}

fn variable(EnvVar { name, value, value_from, .. }: &EnvVar) -> String {
    let source = match value_from {
        Some(EnvSource::FieldRef(field)) => field.field_path.clone(),
        Some(EnvSource::ResourceFieldRef(field)) => field.resource.clone(),
        Some(EnvSource::ConfigMapKeyRef(it)) => format!("key {} of configmap/{}", it.key, it.name),
        Some(EnvSource::SecretKeyRef(it)) => format!("key {} of secret/{}", it.key, it.name),
        _ => return format!("{name}={value}"),
    };
    format!("{name} from {source}")
}

fn source(volume: &Volume) -> String {
    match &volume.source {
        VolumeSource::HostPath(host) => host.path.display().to_string(),
        VolumeSource::EmptyDir(dir) => {
            let medium = if dir.medium == Medium::Memory { " in memory" } else { "" };
            let limit = dir.size_limit.as_ref().map(|limit| format!(", up to {limit}"));
            format!("emptyDir {}{medium}{}", volume.name, limit.unwrap_or_default())
        }
        VolumeSource::ConfigMap(files) => format!("configmap/{}", files.name),
        VolumeSource::Secret(files) => format!("secret/{}", files.name),
        VolumeSource::PersistentVolumeClaim(claim) => format!("pvc/{}", claim.claim_name),
        _ => volume.name.clone(),
    }
}

fn action(action: &Action) -> String {
    let port = |port: &PortRef| match port {
        PortRef::Number(number) => number.to_string(),
        PortRef::Name(name) => name.clone(),
    };
    match action {
        Action::Exec(exec) => format!("exec {}", words(&exec.command)),
        Action::HttpGet(get) => {
            let scheme = if get.scheme == Scheme::Https { "https" } else { "http" };
            format!("GET {scheme}://:{}/{}", port(&get.port), get.path.trim_start_matches('/'))
        }
        Action::TcpSocket(tcp) => format!("connect to :{}", port(&tcp.port)),
        Action::Grpc(grpc) => format!("gRPC :{}/{}", grpc.port, grpc.service),
        Action::Sleep(sleep) => format!("sleep {}s", sleep.seconds),
        other => format!("{other:?}"),
    }
}

fn probe(probe: &Probe) -> String {
    format!(
        "{} (delay {}s, period {}s, timeout {}s, successes {}, failures {})",
        action(&probe.action),
        probe.initial_delay_seconds,
        probe.period_seconds,
        probe.timeout_seconds,
        probe.success_threshold,
        probe.failure_threshold
    )
}

fn state(state: &ContainerState) -> String {
    let (summary, message) = match state {
        ContainerState::Waiting(why) => (format!("Waiting ({})", why.reason), &*why.message),
        ContainerState::Running(run) => (format!("Running for {}", age(run.started_at)), ""),
        ContainerState::Terminated(end) => {
            let (code, reason, when) = (end.exit_code, &end.reason, age(end.finished_at));
            (format!("Exited with code {code} ({reason}) {when} ago"), end.message.trim_end())
        }
    };
    if message.is_empty() { summary } else { format!("{summary}: {message}") }
}
