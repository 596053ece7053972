//! Translates the flags of `run` to a sandbox's spec.

use std::{io, path, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use cubelet_sandbox_core::{
    Context, Error, Quantity, Result,
    spec::{
        Container, Destination, EnvVar, HostPath, NetworkMode, Port, PullPolicy, RestartPolicy,
        SandboxSpec, SecretRule, Volume, VolumeMount, VolumeSource,
    },
};
use cubelet_service::CreateRequest;

use crate::{
    attach::Streams,
    environment::Environment,
    secret,
    values::{self, Bind},
};

#[derive(Debug, Args)]
pub(super) struct SandboxFlags {
    /// Delete the sandbox when it ends
    #[arg(long)]
    rm: bool,
    #[command(flatten)]
    pub(super) streams: Streams,
    /// The sandbox's name [default: a random one]
    #[arg(long)]
    name: Option<String>,
    /// A label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = values::label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    environment: Environment,
    /// The working directory
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// USER or USER:GROUP, by name or number
    #[arg(short, long)]
    user: Option<String>,
    /// Replace the image's entrypoint and its arguments
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Run the program under an init that reaps orphans and forwards signals
    #[arg(long)]
    init: bool,
    /// When to start the program again
    #[arg(long, value_name = "POLICY", default_value = "no", ignore_case = true)]
    restart: Restart,
    /// The time between the stop signal and SIGKILL [default: 30, and 2 after Ctrl-C]
    #[arg(long, value_name = "SECONDS", value_parser = values::duration, allow_negative_numbers = true)]
    pub(super) stop_timeout: Option<Duration>,
    /// Hibernate the sandbox when it has been idle this long, such as 5m; 0 is never [default: the daemon's]
    #[arg(long, value_name = "TIME", value_parser = values::seconds, allow_negative_numbers = true)]
    hibernate_after_idle: Option<u64>,
    /// When to ask the registry for the image
    #[arg(long, value_name = "POLICY", default_value = "missing", ignore_case = true)]
    pull: Pull,
    /// The runtime class, such as builtin, runc, crun or runsc [default: the daemon's]
    #[arg(long, value_name = "CLASS")]
    runtime: Option<String>,

    /// The most memory, such as 512m or 2Gi [default: the daemon's defaultLimits]
    #[arg(short, long, value_name = "SIZE", value_parser = values::size, allow_hyphen_values = true)]
    memory: Option<Quantity>,
    /// The most CPU time, in cores, such as 0.5
    #[arg(long, value_name = "CORES", allow_negative_numbers = true)]
    cpus: Option<Quantity>,
    /// The most processes and threads [default: the daemon's pidsLimit]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    pids_limit: Option<Quantity>,
    /// The disk limit, for all that the sandbox writes outside -v
    #[arg(long, value_name = "SIZE", value_parser = values::size, allow_hyphen_values = true)]
    ephemeral_storage: Option<Quantity>,
    /// The size of /dev/shm [default: 64m]
    #[arg(long, value_name = "SIZE", value_parser = values::size, allow_hyphen_values = true)]
    shm_size: Option<Quantity>,
    /// The limit on disk reads, in bytes a second; 0 is no limit [default: the daemon's]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    disk_read_bps: Option<Quantity>,
    /// The limit on disk writes, in bytes a second
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    disk_write_bps: Option<Quantity>,
    /// The most disk reads a second
    #[arg(long, value_name = "N")]
    disk_read_iops: Option<Quantity>,
    /// The most disk writes a second
    #[arg(long, value_name = "N")]
    disk_write_iops: Option<Quantity>,

    /// Mount a file or directory of the host
    #[arg(short, long, value_name = "SRC:DST[:ro]", value_parser = values::bind)]
    volume: Vec<Bind>,
    /// Mount the image read-only
    #[arg(long)]
    read_only: bool,

    /// Whether the sandbox has a network
    #[arg(long, alias = "net", value_name = "MODE", default_value = "routed")]
    network: Network,
    /// Publish a port; with no HOST port, on a free one; with an IP, past the host's firewall
    #[arg(short, long, value_name = "[[IP:]HOST:]PORT[/udp]", value_parser = values::port)]
    publish: Vec<Port>,
    /// Allow egress to an address, a range or a name, with an optional :PORT
    #[arg(long, value_name = "DEST", value_delimiter = ',')]
    allow: Vec<Destination>,
    /// Deny egress to an address, a range or a name, unless --allow covers it
    #[arg(long, value_name = "DEST", value_delimiter = ',')]
    deny: Vec<Destination>,
    /// Set the variable NAME to a stand-in, which becomes that secret in HTTPS requests to HOST
    #[arg(long, value_name = "NAME@HOST", value_parser = secret::binding)]
    secret: Vec<(String, SecretRule)>,
    /// The limit on incoming traffic, in bits a second, such as 100M [default: the daemon's]
    #[arg(long, value_name = "RATE")]
    ingress_bandwidth: Option<Quantity>,
    /// The limit on outgoing traffic, in bits a second [default: the daemon's]
    #[arg(long, value_name = "RATE")]
    egress_bandwidth: Option<Quantity>,
    /// The host name inside [default: the sandbox's name]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,

    /// An image reference or `host`, then the command. All after IMAGE belongs to the command
    #[arg(required = true, trailing_var_arg = true, num_args = 1.., value_names = ["IMAGE", "COMMAND"])]
    image_and_command: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Restart {
    No,
    Never,
    #[value(alias = "OnFailure")]
    OnFailure,
    Always,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Pull {
    #[value(alias = "IfNotPresent")]
    Missing,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Network {
    #[value(alias = "bridge", alias = "default")]
    Routed,
    None,
}

impl From<Network> for NetworkMode {
    fn from(network: Network) -> Self {
        match network {
            Network::Routed => Self::Routed,
            Network::None => Self::None,
        }
    }
}

impl SandboxFlags {
    pub(super) fn request(&self) -> Result<CreateRequest> {
        let mut spec = SandboxSpec::new(self.container()?);
        for (index, bind) in self.volume.iter().enumerate() {
            let source = VolumeSource::HostPath(HostPath::new(host_path(&bind.source)?));
            spec.volumes.push(Volume::new(volume_name(index), source));
        }
        spec.restart_policy = match self.restart {
            Restart::No | Restart::Never => RestartPolicy::Never,
            _ if self.rm => return Err(Error::invalid("--rm and --restart conflict; drop one")),
            Restart::OnFailure => RestartPolicy::OnFailure,
            Restart::Always => RestartPolicy::Always,
        };
        spec.termination_grace_period_seconds =
            self.stop_timeout.map(|grace| grace.as_secs_f64().ceil() as u64);
        spec.hibernate_after_idle_seconds = self.hibernate_after_idle;
        spec.hostname = self.hostname.clone().unwrap_or_default();
        spec.network.mode = self.network.into();
        (spec.network.allow, spec.network.deny) = (self.allow.clone(), self.deny.clone());
        spec.network.ingress_bandwidth = self.ingress_bandwidth.clone();
        spec.network.egress_bandwidth = self.egress_bandwidth.clone();
        for (variable, rule) in &self.secret {
            spec.containers[0].env.insert(0, EnvVar::new(variable, rule.stand_in()));
            spec.network.secrets.push(rule.clone());
        }
        spec.shm_size = self.shm_size.clone();
        spec.disk_io.read_bps = self.disk_read_bps.clone();
        spec.disk_io.write_bps = self.disk_write_bps.clone();
        spec.disk_io.read_iops = self.disk_read_iops.clone();
        spec.disk_io.write_iops = self.disk_write_iops.clone();
        spec.auto_remove = self.rm;
        spec.runtime_class_name = self.runtime.clone().unwrap_or_default();

        let mut request = CreateRequest::new(spec);
        // Known before the daemon answers, so that Ctrl-C can find the sandbox.
        request.metadata.name = match self.name.clone().filter(|name| !name.is_empty()) {
            Some(name) => name.into(),
            None => format!("run-{:012x}", getrandom::u64().map_err(Error::internal)? >> 16).into(),
        };
        request.metadata.labels = self.label.iter().cloned().collect();
        Ok(request)
    }

    fn container(&self) -> Result<Container> {
        let mut words = self.image_and_command.iter();
        let mut container = Container::new(words.next().cloned().unwrap_or_default(), words);
        container.image_pull_policy = match self.pull {
            Pull::Missing => PullPolicy::IfNotPresent,
            Pull::Always => PullPolicy::Always,
            Pull::Never => PullPolicy::Never,
        };
        container.command = self.entrypoint.iter().cloned().collect();
        container.working_dir = self.workdir.clone().unwrap_or_default();
        container.user = self.user.clone().unwrap_or_default();
        let variables = self.environment.resolve()?.into_iter();
        container.env = variables.map(|(name, value)| EnvVar::new(name, value)).collect();
        container.ports = self.publish.clone();
        let limits = &mut container.resources.limits;
        (limits.cpu, limits.memory) = (self.cpus.clone(), self.memory.clone());
        limits.pids = self.pids_limit.clone();
        limits.ephemeral_storage = self.ephemeral_storage.clone();
        for (index, bind) in self.volume.iter().enumerate() {
            let mut mount = VolumeMount::new(volume_name(index), &bind.target);
            mount.read_only = bind.read_only;
            container.volume_mounts.push(mount);
        }
        container.security_context.read_only_root_filesystem = self.read_only;
        (container.stdin, container.tty) = (self.streams.interactive, self.streams.tty);
        container.init = self.init;
        Ok(container)
    }
}

fn volume_name(index: usize) -> String {
    format!("volume-{index}")
}

fn host_path(source: &path::Path) -> Result<PathBuf> {
    let resolved = match source.canonicalize() {
        // The daemon may see what we cannot.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            path::absolute(source).map_err(Error::from)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err(Error::invalid("it does not exist; make it first"))
        }
        resolved => resolved.map_err(Error::from),
    };
    let checked = resolved.and_then(|path| match path.to_str() {
        Some(_) => Ok(path),
        None => Err(Error::invalid("its full path is not UTF-8")),
    });
    checked.context(|| format!("cannot mount {}", source.display()))
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;
    use crate::{Cli, Command};

    fn request(line: &str) -> Result<CreateRequest> {
        let cli = <Cli>::try_parse_from(line.split(' ')).unwrap();
        let Command::Run(run) = cli.command else { panic!("{line} is not a run") };
        run.sandbox.request()
    }

    #[test]
    fn all_after_the_image_belongs_to_the_command() {
        let request = request("cubelet run host --rm -n x --help -- -e").unwrap();
        assert_eq!(request.spec.containers[0].args, ["--rm", "-n", "x", "--help", "--", "-e"]);
        assert!(!request.spec.auto_remove);
    }

    #[test]
    fn flags_become_the_spec() {
        let request = request(
            "cubelet run --rm -it --name web -l a=b -m 64m --cpus 0.5 --pids-limit 9 -p 80:8080 \
             -e A=1 -e A=2 -v .:/src:ro -w /src -u 1:2 --entrypoint sh --init --read-only \
             --pull never --stop-timeout 5 --hostname h --shm-size 1g --allow a.com --deny 1.1.1.1 \
             busybox -c true",
        );
        let request = request.unwrap();
        assert_eq!((&*request.metadata.name, &*request.metadata.labels["a"]), ("web", "b"));
        let spec = serde_json::to_value(&request.spec).unwrap();
        let container = json!({
            "name": "", "image": "busybox", "imagePullPolicy": "Never", "command": ["sh"],
            "args": ["-c", "true"], "workingDir": "/src", "user": "1:2",
            "env": [{"name": "A", "value": "2"}],
            "ports": [{"containerPort": 8080, "hostPort": 80, "protocol": "TCP"}],
            "resources": {"limits": {"cpu": "0.5", "memory": "64Mi", "pids": "9"}},
            "volumeMounts": [{"name": "volume-0", "mountPath": "/src", "readOnly": true}],
            "securityContext": {"readOnlyRootFilesystem": true},
            "stdin": true, "tty": true, "init": true,
        });
        let here = std::env::current_dir().unwrap();
        let expected = json!({
            "containers": [container],
            "volumes": [{"name": "volume-0", "hostPath": {"path": here}}],
            "restartPolicy": "Never", "terminationGracePeriodSeconds": 5, "hostname": "h",
            "network": {"allow": ["a.com"], "deny": ["1.1.1.1/32"]},
            "shmSize": "1Gi", "autoRemove": true,
        });
        assert_eq!(spec, expected);
    }

    #[test]
    fn a_missing_source_and_a_restarting_rm_are_refused() {
        let missing = request("cubelet run -v ./no-such:/x host").unwrap_err();
        assert_eq!(missing.message(), "cannot mount ./no-such: it does not exist; make it first");
        assert!(request("cubelet run --rm --restart always host").is_err());
    }
}
