//! Carries out one build, from finding its parent to its snapshot.

use std::sync::Arc;

use cubelet_build::{
    Base, BuildOptions, Event, EventKind, EventSink, Failure, MAX_STEPS, Plan, Stage, Step,
};
use cubelet_sandbox_core::{ErrorKind, adapter::RegistryLogin};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    parent::{Credentials, Parent, ParentName},
    steps::{self, BASE, FINALIZE, GivenStep, Planner},
    trial::{self, REPORT},
};
use crate::{
    app::App,
    base_template::HOST_IMAGE,
    error::{ApiError, ApiResult},
    live_builds::{Level, LiveBuild},
    template_store::{Build, Commands, DEFAULT_USER, Defaults, Reason, Startup, snapshot_request},
};

/// The most steps of a caller, which leaves room for our own.
const MAX_GIVEN_STEPS: usize = MAX_STEPS - 10;
const MAX_COMMAND_BYTES: usize = 16 << 10;
const NO_APT: &str = "; `base` has this machine's programs and no package database, so install \
                      packages on an image, as with from_image(\"debian:12\")";

/// The body of the request that starts a build.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StartRequest {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Credentials>,
    force: Option<bool>,
    steps: Option<Vec<GivenStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

/// A checked [`StartRequest`]. It is stored nowhere, since it has the registry's password.
pub(crate) struct Recipe {
    parent: ParentName,
    login: Option<RegistryLogin>,
    force: bool,
    steps: Vec<GivenStep>,
    startup: Option<Startup>,
}

impl Recipe {
    pub(crate) fn new(request: StartRequest) -> ApiResult<Self> {
        let given =
            |it: Option<String>| it.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let (parent, login) = match (given(request.from_image), given(request.from_template)) {
            (Some(image), None) => {
                let login = request.from_image_registry.map(|it| it.login(&image)).transpose()?;
                (ParentName::Image(image), login)
            }
            (None, Some(template)) => (ParentName::Template(template), None),
            _ => return Err(ApiError::invalid("give one of fromImage and fromTemplate")),
        };
        let steps = request.steps.unwrap_or_default();
        if steps.len() > MAX_GIVEN_STEPS {
            let count = steps.len();
            let why = format_args!("steps: there are {count}, and the most is {MAX_GIVEN_STEPS}");
            return Err(ApiError::invalid(why));
        }
        let [start, ready] = [request.start_cmd, request.ready_cmd].map(Option::unwrap_or_default);
        for (field, command) in [("startCmd", &start), ("readyCmd", &ready)] {
            if command.len() > MAX_COMMAND_BYTES {
                return Err(ApiError::invalid(format_args!("{field}: it exceeds 16 KiB")));
            }
        }
        let startup = Commands::new(&start, &ready).map(Startup::Commands);
        Ok(Self { parent, login, force: request.force == Some(true), steps, startup })
    }

    pub(super) fn is_forced(&self) -> bool {
        self.force || self.steps.iter().any(GivenStep::is_forced)
    }

    /// Words a failure as E2B does. Its users' tests look for these texts.
    fn explain(&self, failure: Failure, is_on_host: bool) -> Reason {
        let Failure { label, error, exit_code } = failure;
        let step = label.parse::<usize>().ok().and_then(|it| self.steps.get(it.checked_sub(1)?));
        let message = match step.and_then(GivenStep::command) {
            Some((command, Some(user))) if error.kind() == ErrorKind::UnknownUser => format!(
                "failed to run command '{command:.1000}': command failed: unauthenticated: \
                 invalid username: '{user:.80}'"
            ),
            Some((command, _)) => {
                let hint = if is_on_host && command.contains("apt") { NO_APT } else { "" };
                format!("failed to run command '{command:.1000}': {error}{hint}")
            }
            None if label == BASE && exit_code.is_some() => {
                format!("cannot prepare the base ({error}); the build's log says why")
            }
            None => error.to_string(),
        };
        Reason::new(&label, message)
    }
}

/// Writes a build's events to its log, except the trial's outcome, which goes to `report`.
fn sink(live: Arc<LiveBuild>, report: Arc<Mutex<Option<String>>>) -> EventSink {
    Arc::new(move |Event { label, kind }| {
        let (level, message) = match kind {
            EventKind::Output(line) if label == FINALIZE && line.contains(REPORT) => {
                // The start command's last output may lack a line end.
                let (output, outcome) = line.rsplit_once(REPORT).unwrap_or_default();
                *report.lock() = Some(outcome.to_owned());
                if output.is_empty() {
                    return;
                }
                (Level::Info, output.to_owned())
            }
            EventKind::Step { text, cached: true } => (Level::Info, format!("CACHED {text}")),
            EventKind::Output(line) if line.starts_with("warning: ") => (Level::Warn, line),
            EventKind::Step { text, .. } | EventKind::Output(text) | EventKind::Note(text) => {
                (Level::Info, text)
            }
        };
        live.log(level, &label, message);
    })
}

fn plan_of(label: &str, base: Base, steps: Vec<Step>) -> Plan {
    Plan { stages: vec![Stage { label: label.to_owned(), base, steps }] }
}

impl App {
    /// `options` has the build's namespace and size.
    pub(super) async fn run_build(
        &self,
        (template_id, record): (&str, &Build),
        mut recipe: Recipe,
        mut options: BuildOptions,
        live: &Arc<LiveBuild>,
    ) -> Result<(), Reason> {
        let report = Arc::<Mutex<Option<String>>>::default();
        options.uploads = self.uploads.of(&options.namespace);
        options.events = sink(live.clone(), report.clone());
        (options.logins, options.pull) = (Vec::from_iter(recipe.login.take()), recipe.force);
        let (ParentName::Image(name) | ParentName::Template(name)) = &recipe.parent;
        live.log(Level::Info, BASE, format!("[base] FROM {name:.500}"));
        let parent = self.find_parent(&recipe.parent, &mut options).await;
        let Parent { base, defaults, is_provisioned } =
            parent.map_err(|error| Reason::new(BASE, error.message))?;
        let is_on_host = base == Base::Image(HOST_IMAGE.into());
        let explain = |failure| recipe.explain(failure, is_on_host);

        let namespace = options.namespace.clone();
        let build = self.builder.start(options);
        let image = build.inspect(BASE, &base).await.map_err(explain)?.config;
        let mut planner = Planner::new(Defaults {
            user: DEFAULT_USER.to_owned(),
            env: image.env.into_iter().chain(defaults.env).collect(),
            startup: recipe.startup.clone().unwrap_or(defaults.startup),
            working_dir: defaults.working_dir,
        });
        let mut all = Vec::from_iter((!is_provisioned).then(steps::provision));
        for (step, number) in recipe.steps.iter().zip(1..) {
            let step = planner.plan(step, number, recipe.steps.len());
            all.push(step.map_err(|error| Reason::new(&number.to_string(), error))?);
        }
        all.extend(steps::finalize(template_id, &record.id));
        all[0].force |= recipe.force;
        let built = build.run(&plan_of(BASE, base, all)).await.map_err(explain)?;

        let mut state = planner.state;
        if let Startup::Commands(commands) = &state.startup
            && !commands.ready.is_empty()
        {
            let steps = vec![trial::step(&state, commands)];
            let plan = plan_of(FINALIZE, Base::Snapshot(built.snapshot.clone()), steps);
            let failure = build.run(&plan).await.err();
            let observed = match (report.lock().take(), failure) {
                (None, Some(failure)) => Err(failure.error),
                (report, _) => trial::read_report(&report.unwrap_or_default(), commands),
            };
            let observed = observed.map_err(|error| Reason::new(FINALIZE, error))?;
            if !observed.is_empty() {
                let all = observed.join(", ");
                let note = format!("[finalize] in place of that sleep, a create waits for {all}");
                live.log(Level::Info, FINALIZE, note);
            }
            state.startup = Startup::Commands(Commands { observed, ..commands.clone() });
        }
        let saved =
            build.save_snapshot(&built, snapshot_request(template_id, record, &state)).await;
        saved.map_err(|failure| Reason::new(FINALIZE, failure.error))?;
        let warm =
            async { self.warm_up(self.templates.request_from(&namespace, record).await?.0).await };
        match warm.await {
            Ok(true) => {
                live.log(Level::Info, FINALIZE, "[finalize] saved the running start command".into())
            }
            Ok(false) => {}
            Err(error) => {
                let note =
                    format!("warning: each sandbox runs the start command: {}", error.message);
                live.log(Level::Warn, FINALIZE, note);
            }
        }
        Ok(())
    }
}
