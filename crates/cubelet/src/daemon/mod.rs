//! `cubelet serve`, and the daemon that a client starts on demand.

#[cfg(feature = "kubernetes")]
mod cluster;
mod http;
mod node_flags;
mod on_demand;
pub(crate) mod root_lock;
mod systemd;

use std::{sync::Arc, time::Duration};

use clap::Args;
use cubelet_api::{Server, Socket};
use cubelet_build::Builder;
use cubelet_cli::{Globals, Outcome, Signals};
use cubelet_dockerfile::DockerfileBuilder;
use cubelet_engine::{Engine, Root};
use cubelet_sandbox_core::{Context, Error, ErrorKind, Result, Source};
use cubelet_telemetry::AuditExport;
use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        stat::{Mode, umask},
    },
    unistd::Group,
};
use tokio::time;
use tracing::Level;

pub(crate) use self::on_demand::start as start_on_demand;
use self::{
    http::{HttpListeners, HttpServers},
    node_flags::NodeFlags,
    on_demand::StartReport,
    root_lock::{ExitRequests, RESET_FIFO, RootLock, TAKEOVER_FIFO},
};
use crate::{Config, LogFormat, LogLevel, config::ConfigFlags, wiring};

/// How long an empty on-demand daemon stays after its last connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an idle thread for blocking work stays. Such threads take turns, so with a longer time
/// the periodic work would keep all those of a busy moment.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(1);
/// The file descriptor table is grown to this size at the start.
const EXPECTED_FILES: u64 = 16_384;
/// The most grace that sandboxes get when the machine shuts down. systemd waits 90 s by default.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(75);

#[derive(Debug, Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    config: ConfigFlags,
    /// A group that can use the socket; its members are as good as root
    #[arg(long, value_name = "GROUP")]
    socket_group: Option<String>,
    /// The lowest level that is logged [default: info]
    #[arg(long, value_name = "LEVEL", env = "CUBELET_LOG_LEVEL", ignore_case = true)]
    log_level: Option<LogLevel>,
    /// How log lines are written [default: text]
    #[arg(long, value_name = "FORMAT", env = "CUBELET_LOG_FORMAT", ignore_case = true)]
    log_format: Option<LogFormat>,
    /// Send traces to this OTLP collector, such as http://localhost:4318
    #[arg(long, value_name = "URL", env = "OTEL_EXPORTER_OTLP_ENDPOINT", hide_env_values = true)]
    otlp_endpoint: Option<String>,
    #[command(flatten)]
    node: NodeFlags,
    /// Report the start to a client on standard output, and exit when idle with no sandbox
    #[arg(long, hide = true)]
    on_demand: bool,
    #[command(flatten)]
    http: http::Flags,
    #[cfg(feature = "kubernetes")]
    #[command(flatten)]
    cluster: cluster::Flags,
}

impl Serve {
    pub(crate) fn run(self, globals: &Globals) -> Outcome {
        let mut start_report = self.on_demand.then(StartReport::take).transpose()?;
        let served = self.serve(globals, &mut start_report);
        if let Some(start_report) = start_report {
            start_report.send(&served);
        }
        Ok(served?)
    }

    fn serve(self, globals: &Globals, start_report: &mut Option<StartReport>) -> Result<()> {
        wiring::require_root("the daemon needs root")?;
        let mut config = self.config.load(globals.given_socket()?)?;
        config.socket_group = self.socket_group.or(config.socket_group);
        config.log.level = self.log_level.unwrap_or(config.log.level);
        config.log.format = self.log_format.unwrap_or(config.log.format);
        self.http.apply(&mut config);
        #[cfg(feature = "kubernetes")]
        self.cluster.apply(&mut config);
        config.otlp_endpoint =
            self.otlp_endpoint.or(config.otlp_endpoint).filter(|url| !url.is_empty());
        self.node.apply(&mut config)?;
        let group = config.socket_group.as_deref().map(group_id).transpose()?;

        prepare_process()?;
        let lock = RootLock::acquire(&config.root)?;
        if self.on_demand {
            if root_lock::is_listening(&config.socket) {
                return Ok(());
            }
            root_lock::refuse_if_served(&config)?;
        }
        let root = if self.on_demand {
            Root::open(&config.root)
        } else {
            root_lock::replace_daemon(&config.root, TAKEOVER_FIFO)
        }?;
        let _traces = cubelet_telemetry::install(&cubelet_telemetry::Options {
            level: match config.log.level {
                LogLevel::Error => Level::ERROR,
                LogLevel::Warn => Level::WARN,
                LogLevel::Info => Level::INFO,
                LogLevel::Debug => Level::DEBUG,
                LogLevel::Trace => Level::TRACE,
            },
            json: config.log.format == LogFormat::Json,
            file: self.on_demand.then(|| root.path().join(on_demand::LOG_FILE)).as_deref(),
            collector: config.otlp_endpoint.as_deref(),
        })?;

        let receivers = &config.audit_export;
        let mut export =
            AuditExport::new(receivers.file.as_deref(), receivers.otlp_endpoint.as_deref())?;

        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.enable_all().thread_keep_alive(THREAD_KEEP_ALIVE).build();
        let runtime = runtime.context(|| "cannot start threads")?;
        // The next owner must find the image stores unlocked, and those close after the engine's
        // shutdown. So both locks outlast the runtime, and the root's is freed first.
        let mut exit_lock = None;
        let _root_lock = root.keep_locked()?;
        let served = runtime.block_on(async {
            let daemon = Daemon::start(root, &config, group, self.on_demand).await?;
            drop(lock);
            if let Some(start_report) = start_report.take() {
                start_report.send(&Ok(()));
            }
            export.start(&(Arc::new(daemon.engine.clone()) as _), &config.root.join("audit"));
            let served = daemon.run(&config, &mut exit_lock).await;
            export.finish().await;
            served
        });
        runtime.shutdown_timeout(Duration::from_secs(1));
        served
    }
}

fn group_id(group: &str) -> Result<u32> {
    let named = Group::from_name(group).ok().flatten().map(|group| group.gid.as_raw());
    let missing = format_args!("socketGroup: there is no group {group:?}; make it with groupadd");
    let numbered = || group.parse().ok().filter(|id| *id != u32::MAX);
    named.or_else(numbered).ok_or_else(|| Error::invalid(missing))
}

/// Sets the umask and the limit on open files that an engine needs.
pub(crate) fn prepare_process() -> Result<()> {
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    raise_file_limit().context(|| "cannot raise the limit on open files")
}

/// Each sandbox takes a few descriptors, and the usual soft limit is 1,024.
fn raise_file_limit() -> std::io::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    // Once there are threads, each growth of the table of descriptors stalls them for milliseconds.
    let highest = hard.min(EXPECTED_FILES).saturating_sub(1) as i32;
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest);
    Ok(())
}

struct Daemon {
    socket: Socket,
    engine: Engine,
    server: Server,
    http: HttpServers,
    #[cfg(feature = "kubernetes")]
    prepared_node: Option<cubelet_kube_node::PreparedNode>,
    signals: Signals,
    /// Only an on-demand daemon yields to `serve`.
    takeover: Option<ExitRequests>,
    reset: Option<ExitRequests>,
}

impl Daemon {
    async fn start(
        root: Root,
        config: &Config,
        group: Option<u32>,
        on_demand: bool,
    ) -> Result<Self> {
        let signals = Signals::catch(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP])?;
        // A daemon that exits when it is idle is no use to the clients of these ports.
        let ports = if on_demand { HttpListeners::default() } else { HttpListeners::new(config)? };
        #[cfg(feature = "kubernetes")]
        let prepared_node = if on_demand { None } else { cluster::prepare(config).await? };
        // Bound first, so that clients wait in its queue while sandboxes are adopted.
        let socket = Socket::bind(&config.socket, group).await?;
        let engine = wiring::start_on(root, config).await?;
        let rest = async {
            let service = engine.with_source(Source::Grpc);
            let builds = DockerfileBuilder::new(Builder::new(service.clone()));
            let server = Server::with_builds(service, Arc::new(builds)).await?;
            let http = ports.serve(&engine, config).await?;
            if on_demand {
                Ok((server, http, Some(ExitRequests::listen(&config.root, TAKEOVER_FIFO)?)))
            } else {
                root_lock::mark_served(config).map(|()| (server, http, None))
            }
        };
        match rest.await {
            Ok((server, http, takeover)) => Ok(Self {
                socket,
                engine,
                server,
                http,
                #[cfg(feature = "kubernetes")]
                prepared_node,
                signals,
                takeover,
                // A daemon has to start on a full disk.
                reset: ExitRequests::listen(&config.root, RESET_FIFO).ok(),
            }),
            Err(error) => {
                let _ = engine.shutdown().await;
                Err(error)
            }
        }
    }

    async fn run(self, config: &Config, exit_lock: &mut Option<RootLock>) -> Result<()> {
        let Self { socket, engine, server, http, mut signals, takeover, reset, .. } = self;
        #[cfg(feature = "kubernetes")]
        let node = self.prepared_node.map(|node| cluster::join(node, &engine, config));
        let (root, path) = (config.root.display(), config.socket.display());
        let (version, on_demand) = (env!("CARGO_PKG_VERSION"), takeover.is_some());
        tracing::info!(version, %root, socket = %path, on_demand, "serving");
        // An on-demand daemon has its client's environment, and so perhaps its service's socket.
        let notify = |state| (!on_demand).then(|| systemd::notify(state));
        notify("READY=1");

        let idle = || async {
            server.idle().await;
            time::sleep(IDLE_TIMEOUT).await;
        };
        // Accepting and the choice to exit take turns here. So a client is either served, or sees
        // its connection close unanswered and starts the next daemon.
        let reason = loop {
            tokio::select! {
                biased;
                signal = signals.next() => {
                    if systemd::is_shutting_down().await {
                        // Clients are served meanwhile, and so see their programs end.
                        tokio::select! {
                            () = end_sandboxes(&engine) => {}
                            () = async { loop { server.accept(&socket).await } } => {}
                        }
                    }
                    *exit_lock = on_demand.then(|| RootLock::try_acquire(&config.root)).flatten();
                    break signal.to_string();
                }
                Some(()) = async { takeover.as_ref()?.requested().await } => break "takeover".into(),
                Some(()) = async { reset.as_ref()?.requested().await } => break "reset".into(),
                () = server.accept(&socket) => {}
                () = idle(), if on_demand => {
                    if engine.is_empty() && let Some(lock) = RootLock::try_acquire(&config.root) {
                        *exit_lock = Some(lock);
                        break "idle".into();
                    }
                }
            }
        };

        tracing::info!(reason, "stopping; sandboxes go on");
        notify("STOPPING=1");
        drop(socket);
        let stopped = async {
            #[cfg(feature = "kubernetes")]
            if let Some(node) = node {
                node.shutdown().await;
            }
            tokio::join!(server.shutdown(), http.shutdown());
            engine.shutdown().await
        };
        tokio::select! {
            stopped = stopped => stopped,
            signal = signals.next() => {
                Err(Error::new(ErrorKind::Aborted, format_args!("{signal} cut the shutdown short")))
            }
        }
    }
}

/// Drains the node for the machine's shutdown. Restart policies apply at the next boot.
async fn end_sandboxes(engine: &Engine) {
    tracing::info!("the machine is shutting down; ending the sandboxes");
    let drained = match time::timeout(SHUTDOWN_GRACE, engine.drain_for_shutdown(None)).await {
        Ok(drained) => drained,
        Err(_) => engine.drain_for_shutdown(Some(Duration::ZERO)).await,
    };
    if let Err(error) = drained {
        tracing::warn!(%error, "cannot end the sandboxes");
    }
}
