//! The rules for hooks and probes.

use super::{at_most, c_string, within};
use crate::{
    Result,
    names::require,
    spec::{Action, Container, HttpGet, NetworkMode, PortRef, SandboxSpec},
    text::quoted,
};

const MAX_HEADERS: usize = 64;

pub(super) fn check(spec: &SandboxSpec, container: &Container, long_running: bool) -> Result<()> {
    let only_sidecars = "an init container can have this only with restartPolicy: Always";
    let hooks = &container.lifecycle;
    for (field, hook) in [("postStart", &hooks.post_start), ("preStop", &hooks.pre_stop)] {
        let Some(action) = hook else { continue };
        let field = format!("lifecycle.{field}");
        require(long_running, &field, only_sidecars)?;
        let is_hook = matches!(action, Action::Exec(_) | Action::HttpGet(_) | Action::Sleep(_));
        require(is_hook, &field, "a hook is one of exec, httpGet and sleep")?;
        within(&field, check_action(spec, container, action))?;
    }
    for (field, probe, kills) in [
        ("startupProbe", &container.startup_probe, true),
        ("readinessProbe", &container.readiness_probe, false),
        ("livenessProbe", &container.liveness_probe, true),
    ] {
        let Some(probe) = probe else { continue };
        require(long_running, field, only_sidecars)?;
        let is_probe = !matches!(probe.action, Action::Sleep(_));
        require(is_probe, field, "a probe is one of exec, httpGet, tcpSocket and grpc")?;
        let threshold = format_args!("{field}.successThreshold");
        require(!kills || probe.success_threshold == 1, threshold, "has to be 1")?;
        within(field, check_action(spec, container, &probe.action))?;
    }
    Ok(())
}

fn check_action(spec: &SandboxSpec, container: &Container, action: &Action) -> Result<()> {
    match action {
        Action::Exec(exec) => {
            require(!exec.command.is_empty(), "exec.command", "name a program")?;
            exec.command.iter().try_for_each(|word| c_string("exec.command", word))
        }
        Action::HttpGet(get) => {
            within("httpGet", check_port(spec, container, &get.port))?;
            within("httpGet", check_request(get))
        }
        Action::TcpSocket(tcp) => within("tcpSocket", check_port(spec, container, &tcp.port)),
        Action::Grpc(grpc) => {
            within("grpc", check_port(spec, container, &PortRef::Number(grpc.port)))
        }
        Action::Sleep(_) => Ok(()),
    }
}

fn check_port(spec: &SandboxSpec, container: &Container, port: &PortRef) -> Result<()> {
    let unreachable = "no port of a sandbox with no network can be reached; use exec";
    require(spec.network.mode != NetworkMode::None, "port", unreachable)?;
    let problem = match port {
        PortRef::Number(_) => "has to be between 1 and 65535".to_owned(),
        PortRef::Name(name) => format!("the container has no port named {}", quoted(name)),
    };
    require(container.port_number(port).is_some_and(|number| number != 0), "port", problem)
}

fn check_request(get: &HttpGet) -> Result<()> {
    let is_line = |text: &str| text.len() <= 8192 && !text.contains(char::is_control);
    let problem = "has to be one line of at most 8 KiB";
    require(is_line(&get.path), "path", problem)?;
    at_most("httpHeaders", get.http_headers.len(), MAX_HEADERS)?;
    for (index, header) in get.http_headers.iter().enumerate() {
        let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        require(
            (1..=256).contains(&header.name.len()) && header.name.bytes().all(is_token),
            format_args!("httpHeaders[{index}].name"),
            format_args!("{} is not the name of a header", quoted(&header.name)),
        )?;
        require(is_line(&header.value), format_args!("httpHeaders[{index}].value"), problem)?;
    }
    Ok(())
}
