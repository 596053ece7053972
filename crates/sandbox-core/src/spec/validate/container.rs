//! The rules for one container.

use super::{
    MAX_PIDS, MAX_PORTS, absolute_path, at_most, c_string, probe, relative_path, unique, user_id,
    variable_name, within,
};
use crate::{
    Quantity, Result,
    launch::{self, Place},
    names::{dns_label, object_name, require},
    spec::{
        Container, EnvFrom, EnvSource, EnvVar, KeyRef, Resources, RestartPolicy, SandboxSpec,
        SecurityContext, VolumeMount,
    },
    text::quoted,
};

/// Below this, no program gets as far as running.
const MIN_MEMORY_BYTES: u64 = 4 << 20;
const MIN_STORAGE_BYTES: u64 = 1 << 20;
/// The scheduler's shortest quota, per period of 100 ms.
const MIN_CPU_MILLIS: u64 = 10;
const MAX_MOUNTS: usize = 128;
const MAX_VARIABLES: usize = 4096;

pub(super) fn check(spec: &SandboxSpec, container: &Container, is_init: bool) -> Result<()> {
    dns_label("name", &container.name)?;
    require(!container.image.is_empty(), "image", "name an image, such as `host`")?;
    container.command.iter().try_for_each(|word| c_string("command", word))?;
    container.args.iter().try_for_each(|word| c_string("args", word))?;
    c_string("user", &container.user)?;
    for (field, path) in [
        ("workingDir", &container.working_dir),
        ("terminationMessagePath", &container.termination_message_path),
    ] {
        if !path.is_empty() {
            absolute_path(field, path)?;
        }
    }
    at_most("env", container.env.len() + container.env_from.len(), MAX_VARIABLES)?;
    for (index, variable) in container.env.iter().enumerate() {
        within(format_args!("env[{index}]"), check_variable(spec, variable))?;
    }
    for (index, source) in container.env_from.iter().enumerate() {
        within(format_args!("envFrom[{index}]"), check_env_from(source))?;
    }
    at_most("ports", container.ports.len(), MAX_PORTS)?;
    for (index, port) in container.ports.iter().enumerate() {
        let field = format_args!("ports[{index}].containerPort");
        require(port.container_port != 0, field, "has to be between 1 and 65535")?;
    }
    at_most("volumeMounts", container.volume_mounts.len(), MAX_MOUNTS)?;
    let targets = container.volume_mounts.iter().map(|each| each.mount_path.trim_end_matches('/'));
    unique("volumeMounts", "mountPath", targets)?;
    for (index, mount) in container.volume_mounts.iter().enumerate() {
        within(format_args!("volumeMounts[{index}]"), check_mount(spec, mount))?;
    }
    within("resources", check_resources(&container.resources))?;
    within("securityContext", check_security(&container.security_context))?;

    let is_sidecar = is_init && container.restart_policy == Some(RestartPolicy::Always);
    require(
        is_sidecar || container.restart_policy.is_none(),
        "restartPolicy",
        "only an init container can have one, and only Always; else use spec.restartPolicy",
    )?;
    probe::check(spec, container, !is_init || is_sidecar)
}

fn check_variable(spec: &SandboxSpec, variable: &EnvVar) -> Result<()> {
    variable_name("name", &variable.name)?;
    c_string("value", &variable.value)?;
    let Some(source) = &variable.value_from else { return Ok(()) };
    require(variable.value.is_empty(), "valueFrom", "give either this or value")?;
    match source {
        EnvSource::FieldRef(field) => {
            within("valueFrom.fieldRef", launch::check_field(field, Place::Variable))
        }
        EnvSource::ResourceFieldRef(field) => within(
            "valueFrom.resourceFieldRef",
            launch::check_resource(spec, field, Place::Variable),
        ),
        EnvSource::ConfigMapKeyRef(key) => within("valueFrom.configMapKeyRef", check_key(key)),
        EnvSource::SecretKeyRef(key) => within("valueFrom.secretKeyRef", check_key(key)),
    }
}

fn check_key(reference: &KeyRef) -> Result<()> {
    object_name("name", &reference.name)?;
    require(!reference.key.is_empty(), "key", "name a key")
}

fn check_env_from(source: &EnvFrom) -> Result<()> {
    require(!source.prefix.contains(['=', '\0']), "prefix", "it cannot hold '=' or NUL")?;
    match (&source.config_map_ref, &source.secret_ref) {
        (Some(object), None) => object_name("configMapRef.name", &object.name),
        (None, Some(object)) => object_name("secretRef.name", &object.name),
        _ => require(false, "configMapRef", "give either this or secretRef"),
    }
}

fn check_mount(spec: &SandboxSpec, mount: &VolumeMount) -> Result<()> {
    let known = spec.volumes.iter().any(|volume| volume.name == mount.name);
    require(known, "name", format_args!("there is no volume {}", quoted(&mount.name)))?;
    absolute_path("mountPath", &mount.mount_path)?;
    let mut parts = mount.mount_path.split('/').filter(|part| !matches!(*part, "" | "."));
    let first = parts.next();
    require(first.is_some(), "mountPath", "nothing can be mounted over /")?;
    require(first != Some("proc"), "mountPath", "nothing can be mounted in /proc")?;
    require(first.into_iter().chain(parts).all(|part| part != ".."), "mountPath", "it holds '..'")?;
    relative_path("subPath", &mount.sub_path)
}

fn check_resources(Resources { limits, requests }: &Resources) -> Result<()> {
    if let Some(memory) = &limits.memory {
        // In a manifest, `64m` is 64 thousandths of a byte.
        let hint =
            if memory.to_string().ends_with('m') { " (m is thousandths; use Mi)" } else { "" };
        let problem =
            format_args!("{memory} is too little to start a program{hint}; give at least 4Mi");
        require(memory.units() >= MIN_MEMORY_BYTES, "limits.memory", problem)?;
    }
    if let Some(cpu) = &limits.cpu {
        let problem = format_args!("{cpu} is less than the kernel can grant; give at least 0.01");
        require(cpu.millis() >= MIN_CPU_MILLIS, "limits.cpu", problem)?;
    }
    if let Some(pids) = &limits.pids {
        let problem = format_args!("{pids} is not between 1 and {MAX_PIDS}");
        require((1..=MAX_PIDS).contains(&pids.units()), "limits.pids", problem)?;
    }
    if let Some(storage) = &limits.ephemeral_storage {
        let problem = format_args!("{storage} is too little for a filesystem; give at least 1Mi");
        require(storage.units() >= MIN_STORAGE_BYTES, "limits.ephemeral-storage", problem)?;
    }
    let (request, limit) = (&requests.ephemeral_storage, &limits.ephemeral_storage);
    check_request("requests.ephemeral-storage", request, limit)?;
    require(requests.pids.is_none(), "requests.pids", "processes can only be limited")?;
    check_request("requests.cpu", &requests.cpu, &limits.cpu)?;
    check_request("requests.memory", &requests.memory, &limits.memory)
}

fn check_request(field: &str, request: &Option<Quantity>, limit: &Option<Quantity>) -> Result<()> {
    let Some(request) = request else { return Ok(()) };
    require(!request.is_negative(), field, format_args!("{request} is negative"))?;
    limit.as_ref().map_or(Ok(()), |limit| {
        let problem = format_args!("{request} is above the limit, {limit}");
        require(request.millis() <= limit.millis(), field, problem)
    })
}

fn check_security(context: &SecurityContext) -> Result<()> {
    user_id("runAsUser", context.run_as_user)?;
    user_id("runAsGroup", context.run_as_group)?;
    within("capabilities", launch::capabilities(&context.capabilities).map(drop))
}
