//! SandboxTemplates: specs for sandboxes, with set-up commands that run once.

use serde::{Deserialize, Serialize};

use super::PodTemplate;
use crate::{
    Error, Metadata, Name, Result, SandboxId,
    retry::Retry,
    spec::{Container, PullPolicy, SandboxSpec, TerminationMessagePolicy},
    status::Condition,
    text::is_default,
    validation::{require, within},
};

/// Leaves room for the suffixes of its builder's and its snapshot's names.
const MAX_NAME: usize = 100;
const MAX_COMMANDS: usize = 256;
const SETUP_SECONDS: u64 = 3600;
/// Takes a command's number and its text.
const RUN_STEP: &str =
    r#"/bin/sh -ec "$2" || { s=$?; echo "set-up command $1 exited with code $s" >&2; exit $s; }"#;

/// A named [`PodTemplate`], whose first container starts from the files that set-up commands leave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SandboxTemplate {
    /// The desired state.
    pub spec: TemplateSpec,
    /// The observed state.
    pub status: TemplateStatus,
}

/// The spec of a [`SandboxTemplate`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct TemplateSpec {
    /// The template of each sandbox. Its first container has the start command and the readiness
    /// check.
    pub template: PodTemplate,
    /// Shell commands that run as root in the first container's image, in order, once. Each is a
    /// step, as a Dockerfile's `RUN` is: it has a sandbox of its own, and only its files are kept.
    #[serde(skip_serializing_if = "is_default")]
    pub setup: Vec<String>,
    /// How long the set-up commands may take together, the pull included. The default is an hour.
    #[serde(skip_serializing_if = "is_default")]
    pub setup_timeout_seconds: Option<u64>,
    /// Start the first container's program once for each namespace, and save it when it is ready.
    /// Sandboxes go on from there. Where it cannot be saved, each starts its own.
    #[serde(skip_serializing_if = "is_default")]
    pub warm_start: bool,
}

/// The status of a [`SandboxTemplate`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct TemplateStatus {
    /// `Ready`. Until it holds, its reason is `SettingUp` or `SetupFailed`.
    pub conditions: Vec<Condition>,
    /// The snapshot that the set-up left.
    pub snapshot_name: Name,
    /// The commands that have succeeded, from the first on.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) steps: Vec<FinishedStep>,
    pub(super) failures: Retry,
    /// The builder whose failure was counted last, and why it failed.
    pub(super) last_failure: Option<(SandboxId, String)>,
}

/// A set-up command that need not run again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FinishedStep {
    /// The files after the command.
    pub(super) snapshot: Name,
    /// What the command took of the set-up's timeout.
    pub(super) seconds: u64,
}

impl TemplateSpec {
    pub(super) fn normalize(&mut self, name: &str) -> Result<()> {
        let too_long = format_args!("it exceeds {MAX_NAME} bytes");
        require(name.len() <= MAX_NAME, "metadata.name", too_long)?;
        let too_many = format_args!("there can be at most {MAX_COMMANDS} commands");
        require(self.setup.len() <= MAX_COMMANDS, "spec.setup", too_many)?;
        let fits = |command: &String| !command.contains('\0') && command.len() < 64 * 1024;
        let rule = "a command has to be below 64 KiB, with no NUL byte";
        require(self.setup.iter().all(fits), "spec.setup", rule)?;
        let has_time = self.setup_timeout_seconds != Some(0);
        require(has_time, "spec.setupTimeoutSeconds", "has to be above 0")?;
        within("spec.podTemplate", self.template.normalize())?;
        if self.warm_start { self.check_warm_start() } else { Ok(()) }
    }

    fn check_warm_start(&self) -> Result<()> {
        let (spec, field) = (&self.template.spec, "spec.warmStart");
        let (own, count) = (&spec.containers[0], spec.lasting_containers().count());
        require(count == 1, field, "the memory of several containers cannot be saved")?;
        let is_probed = own.startup_probe.is_some() || own.readiness_probe.is_some();
        require(is_probed, field, "it needs ready, or a probe, to tell when to save the program")?;
        let has_files = !(self.setup.is_empty() && spec.snapshot_name.is_empty());
        let rule = "a saved program keeps its image, so imagePullPolicy cannot be Always";
        require(has_files || own.image_pull_policy != PullPolicy::Always, field, rule)
    }

    /// The sandbox that runs the command after the `finished` ones, if there is such a command.
    pub(super) fn builder(&self, finished: &[FinishedStep]) -> Option<SandboxSpec> {
        let (command, mut builder) = (self.setup.get(finished.len())?, self.environment()?);
        let literal = |text: &str| match builder.expand_variables {
            true => text.replace('$', "$$"),
            false => text.to_owned(),
        };
        let number = (finished.len() + 1).to_string();
        builder.containers[0].command =
            ["/bin/sh", "-c", RUN_STEP, "setup", &number, command].map(literal).into();
        if let Some(last) = finished.last() {
            builder.snapshot_name.clone_from(&last.snapshot);
        }
        let spent = finished.iter().map(|step| step.seconds).sum();
        let left = self.setup_timeout_seconds.unwrap_or(SETUP_SECONDS).saturating_sub(spent);
        builder.active_deadline_seconds = Some(left.max(1));
        Some(builder)
    }

    /// What all builders have in common. It leaves out what cannot affect the files, so that a
    /// change to the start command or to a probe does not run the set-up again.
    fn environment(&self) -> Option<SandboxSpec> {
        let spec = &self.template.spec;
        let own = spec.containers.first()?.clone();
        let container = Container {
            name: own.name,
            image: own.image,
            image_pull_policy: own.image_pull_policy,
            user: "0:0".to_owned(),
            working_dir: own.working_dir,
            env: own.env,
            env_from: own.env_from,
            resources: own.resources,
            volume_mounts: own.volume_mounts,
            termination_message_policy: TerminationMessagePolicy::FallbackToLogsOnError,
            init: true,
            ..Container::default()
        };
        let mut builder = SandboxSpec {
            volumes: spec.volumes.clone(),
            host_aliases: spec.host_aliases.clone(),
            network: spec.network.clone(),
            shm_size: spec.shm_size.clone(),
            disk_io: spec.disk_io.clone(),
            expand_variables: spec.expand_variables,
            snapshot_name: spec.snapshot_name.clone(),
            runtime_class_name: spec.runtime_class_name.clone(),
            termination_grace_period_seconds: Some(0),
            ..SandboxSpec::new(container)
        };
        builder.fill_defaults();
        Some(builder)
    }
}

impl SandboxTemplate {
    /// A template that has not been set up yet.
    pub fn new(spec: TemplateSpec) -> Self {
        Self { spec, status: TemplateStatus::default() }
    }

    pub(super) fn updated(&self, spec: TemplateSpec) -> Self {
        let old = &self.spec;
        if spec.environment() != old.environment() {
            return Self::new(spec);
        }
        let has_same_time = spec.setup_timeout_seconds == old.setup_timeout_seconds;
        if spec.setup == old.setup && (has_same_time || !self.has_failed()) {
            return Self { spec, status: self.status.clone() };
        }
        let common = spec.setup.iter().zip(&old.setup).take_while(|(new, old)| new == old).count();
        let steps = self.status.steps.iter().take(common).cloned().collect();
        Self { spec, status: TemplateStatus { steps, ..TemplateStatus::default() } }
    }

    /// Whether the template's last set-up failed. It is tried again after a back-off.
    pub fn has_failed(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.reason == "SetupFailed")
    }

    /// The template of a new sandbox, given this object's metadata. An error says why it is not
    /// ready.
    pub fn resolve(&self, own: &Metadata) -> Result<PodTemplate> {
        let mut template = self.spec.template.clone();
        if self.spec.setup.is_empty() {
            return Ok(template);
        }
        if self.status.snapshot_name.is_empty() {
            let why = self.status.conditions.first().map(|condition| condition.message.as_str());
            let why = why.unwrap_or("its set-up has not begun");
            let message = format_args!("template {} is not ready: {why}", own.name);
            return Err(Error::precondition(message));
        }
        template.spec.snapshot_name =
            format!("{}/{}", own.namespace, self.status.snapshot_name).into();
        Ok(template)
    }
}
