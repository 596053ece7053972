//! Translates a Dockerfile to a plan, and to the configuration of its image.

use std::collections::BTreeSet;

use async_trait::async_trait;
use cubelet_build::{self as plan, Action, Base, CopyFiles, MAX_STEPS, Mount, Plan, Source, Step};
use cubelet_sandbox_core::{Context, Error, Result, adapter::ImageConfig, without_logins};
use cubelet_service::{BuildRequest, ContextArchive, FileSelection};
use oci_spec::image::Arch;

use crate::{
    config, download,
    expand::{Expander, Variables},
    label,
    mount::{self, Requested, absolute},
    syntax::{self, Command, Copy, Dockerfile, Form, Instruction, Run, Stage},
    unsupported,
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The arguments that reach `RUN` with no `ARG`, in upper or lower case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
/// Where a here-document that starts with `#!` is while it runs.
const SCRIPT: &str = "/.cubelet-script";

/// What a translation needs from outside the Dockerfile.
#[async_trait]
pub(crate) trait Inputs: Sync {
    /// The configuration of an image.
    async fn config_of(&self, label: &str, image: &Base) -> Result<ImageConfig>;
    /// Finds files in the context.
    async fn select(&self, selection: FileSelection) -> Result<Vec<ContextArchive>>;
}

#[derive(Debug)]
pub(crate) struct Translation {
    pub(crate) plan: Plan,
    pub(crate) config: ImageConfig,
    /// The request's arguments that no `ARG` declares.
    pub(crate) unused_args: Vec<String>,
}

/// Translates the target stage and those that it needs. Others are only checked for their form.
pub(crate) async fn translate(request: &BuildRequest, inputs: &dyn Inputs) -> Result<Translation> {
    let file = syntax::parse(&request.dockerfile)?;
    let mut translator = Translator::new(&file, request, inputs)?;
    let target = translator.target()?;
    for index in translator.needed_by(target)? {
        translator.add_stage(index).await?;
    }
    translator.refuse_host()?;
    let config = translator.done.pop().map(|done| done.state.config).unwrap_or_default();
    let instructions =
        file.globals.iter().chain(file.stages.iter().flat_map(|it| &it.instructions));
    let mut unused: BTreeSet<_> = request.args.keys().filter(|name| !is_proxy(name)).collect();
    for instruction in instructions {
        if let Form::Arg(declared) = &instruction.form {
            declared.iter().for_each(|(name, _)| _ = unused.remove(name));
        }
    }
    let unused_args = unused.into_iter().cloned().collect();
    Ok(Translation { plan: translator.plan, config, unused_args })
}

pub(crate) fn is_proxy(name: &str) -> bool {
    PROXY_ARGS.iter().any(|proxy| name == *proxy || name == proxy.to_ascii_lowercase())
}

/// What a stage passes on to one that starts from it.
#[derive(Clone, Default)]
struct State {
    config: ImageConfig,
    /// Those of `ARG` and `ENV`. As in BuildKit, the later instruction wins.
    variables: Variables,
}

/// A stage that is in the plan.
struct Done {
    /// Its position in the Dockerfile.
    index: usize,
    state: State,
}

struct Translator<'a> {
    file: &'a Dockerfile,
    request: &'a BuildRequest,
    inputs: &'a dyn Inputs,
    expander: Expander,
    /// The `ARG`s before the first `FROM`, and those that describe the platform.
    globals: Variables,
    plan: Plan,
    /// One for each stage of `plan`.
    done: Vec<Done>,
    /// The position in the Dockerfile, and the state, of the stage that is being translated.
    index: usize,
    state: State,
    has_own_cmd: bool,
}

impl<'a> Translator<'a> {
    fn new(
        file: &'a Dockerfile,
        request: &'a BuildRequest,
        inputs: &'a dyn Inputs,
    ) -> Result<Self> {
        let (mut expander, arch) = (Expander::new(file.escape), Arch::default().to_string());
        let platform = format!("linux/{arch}");
        for side in ["BUILD", "TARGET"] {
            for (part, value) in
                [("PLATFORM", &*platform), ("OS", "linux"), ("ARCH", &arch), ("VARIANT", "")]
            {
                expander.variables.insert(format!("{side}{part}"), value.to_owned());
            }
        }
        for instruction in &file.globals {
            let Form::Arg(declared) = &instruction.form else { continue };
            for (name, default) in declared {
                let value = arg_value(name, default.as_deref(), request, &mut expander);
                let value = value.context(|| label(instruction.line))?;
                expander.variables.extend(value.map(|value| (name.clone(), value)));
            }
        }
        let globals = expander.variables.clone();
        let (plan, done, index, state, has_own_cmd) = Default::default();
        Ok(Self { file, request, inputs, expander, globals, plan, done, index, state, has_own_cmd })
    }

    fn target(&self) -> Result<usize> {
        let (stages, target) = (&self.file.stages, &self.request.target);
        if target.is_empty() {
            return Ok(stages.len() - 1);
        }
        self.stage_named(target).ok_or_else(|| {
            let names =
                Vec::from_iter(stages.iter().map(|it| &*it.name).filter(|it| !it.is_empty()));
            let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            Error::invalid(format_args!(
                "no stage is named {target:.80}; the Dockerfile names {names:.400}"
            ))
        })
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        self.file
            .stages
            .iter()
            .position(|it| !name.is_empty() && it.name.eq_ignore_ascii_case(name))
    }

    /// The earlier stage that `--from` means in the stage at `index`, or `None` for an image.
    fn stage_of_from(&self, from: &str, index: usize) -> Result<Option<usize>> {
        if from.contains('$') {
            let advice = "give the image a stage of its own, as FROM $IMAGE AS NAME";
            return Err(unsupported("a variable in --from", advice));
        }
        match from.parse().ok().or_else(|| self.stage_named(from)) {
            Some(found) if found >= index => Err(Error::invalid(format_args!(
                "the stage {from:.80} does not come before this one"
            ))),
            found => Ok(found),
        }
    }

    /// The name after a stage's `FROM`, and the earlier stage that has it, if any.
    fn base_of(&mut self, index: usize) -> Result<(String, Option<usize>)> {
        self.expander.variables.clone_from(&self.globals);
        let Stage { base, platform, .. } = &self.file.stages[index];
        let name = self.expander.word(base)?;
        if name.is_empty() {
            return Err(Error::invalid(format_args!("{base:.80} is empty: give its ARG a value")));
        }
        let platform = self.expander.words(platform)?.concat().to_ascii_lowercase();
        let ours = format!("linux/{}", Arch::default());
        let without_variant = platform.trim_end_matches("/v8").trim_end_matches("/v1");
        let spellings =
            [&ours, &format!("linux/{}", std::env::consts::ARCH), &ours[6..], "linux", ""];
        if !spellings.contains(&without_variant) {
            let advice = format!("this machine builds for {ours}");
            return Err(unsupported(format_args!("the platform {platform:.80}"), &advice));
        }
        let stage = self.stage_named(&name).filter(|found| *found < index);
        Ok((name, stage))
    }

    /// The positions of `target` and of the stages that it needs, in order.
    fn needed_by(&mut self, target: usize) -> Result<BTreeSet<usize>> {
        let mut needed = BTreeSet::from([target]);
        for (index, stage) in self.file.stages.iter().enumerate().rev() {
            if !needed.contains(&index) {
                continue;
            }
            needed.extend(self.base_of(index).context(|| label(stage.line))?.1);
            for Instruction { line, form, .. } in &stage.instructions {
                let sources = match form {
                    Form::Copy(copy) => Vec::from_iter(copy.flags.get("from")),
                    Form::Run(run) => run.flags.all("mount").filter_map(mount::from_of).collect(),
                    _ => continue,
                };
                for from in sources {
                    needed.extend(self.stage_of_from(from, index).context(|| label(*line))?);
                }
            }
        }
        Ok(needed)
    }

    /// The files of a stage of the Dockerfile or, with none, of the image `name`.
    fn files_of(&self, name: &str, stage: Option<usize>) -> Result<Base> {
        let Some(index) = stage else {
            return Ok(if name == "scratch" { Base::Scratch } else { Base::Image(name.into()) });
        };
        self.done.iter().position(|done| done.index == index).map(Base::Stage).ok_or_else(|| {
            unsupported(
                "a stage that only ONBUILD reads",
                "write the instruction in this Dockerfile",
            )
        })
    }

    /// What is built on `host` cannot become an image, which is better said before the steps run.
    fn refuse_host(&self) -> Result<()> {
        let mut stage = self.plan.stages.last();
        while let Some(plan::Stage { label, base, .. }) = stage {
            stage = match base {
                Base::Stage(position) => self.plan.stages.get(*position),
                Base::Image(name) if matches!(name.as_str(), "host" | "host:latest") => {
                    let advice = "it is this machine's own programs, so start from another image";
                    return Err(unsupported("an image on top of host", advice).context(label));
                }
                _ => None,
            };
        }
        Ok(())
    }

    async fn add_stage(&mut self, index: usize) -> Result<()> {
        let stage = &self.file.stages[index];
        let (base, triggers) = self.enter(index).await.context(|| label(stage.line))?;
        let mut steps = Vec::new();
        for (position, instruction) in triggers.iter().chain(&stage.instructions).enumerate() {
            let Instruction { line, text, form } = instruction;
            let (mut place, mut text) = (label(*line), without_logins(text));
            if position < triggers.len() {
                (place, text) = (format!("{place}, ONBUILD"), format!("ONBUILD {text}"));
            }
            let actions = self.actions(form).await.context(|| &place)?;
            let nothing = actions.is_empty().then_some(Action::Configure);
            for action in actions.into_iter().chain(nothing) {
                steps.push(Step {
                    force: self.request.no_cache,
                    ..Step::new(&place, &text, action)
                });
            }
        }
        self.plan.stages.push(plan::Stage { label: label(stage.line), base, steps });
        self.state.variables.clone_from(&self.expander.variables);
        self.done.push(Done { index, state: std::mem::take(&mut self.state) });
        Ok(())
    }

    /// Takes on the state of a stage's base. Returns that base, and its `ONBUILD` instructions.
    async fn enter(&mut self, index: usize) -> Result<(Base, Vec<Instruction>)> {
        let (line, (name, earlier)) = (self.file.stages[index].line, self.base_of(index)?);
        let base = self.files_of(&name, earlier)?;
        (self.index, self.has_own_cmd) = (index, false);
        match &base {
            Base::Scratch => {}
            Base::Stage(position) => self.state = self.done[*position].state.clone(),
            image => self.state.config = self.inputs.config_of(&label(line), image).await?,
        }
        let State { config, variables } = &mut self.state;
        if !config.env.iter().any(|(name, _)| name == "PATH") {
            config.env.push(("PATH".to_owned(), DEFAULT_PATH.to_owned()));
        }
        self.expander.variables = config.env.iter().cloned().chain(variables.clone()).collect();
        let mut triggers = Vec::new();
        for text in std::mem::take(&mut config.on_build) {
            triggers.extend(syntax::parse_trigger(&text, line).context(|| "the base's ONBUILD")?);
            if triggers.len() > MAX_STEPS {
                let why = format!("the base has over {MAX_STEPS} ONBUILD instructions");
                return Err(Error::invalid(why));
            }
        }
        Ok((base, triggers))
    }

    async fn actions(&mut self, form: &Form) -> Result<Vec<Action>> {
        let config = &mut self.state.config;
        match form {
            Form::Copy(copy) => return self.copy(copy).await,
            Form::Run(run) => return Ok(vec![Action::Run(self.run(run).await?)]),
            Form::Workdir(word) => {
                config.working_dir = absolute(&config.working_dir, &self.expander.word(word)?);
                self.expander.count(config.working_dir.len() + config.user.len())?;
                let (path, owner) = (config.working_dir.clone(), config.user.clone());
                return Ok(vec![Action::MakeDir { path, owner }]);
            }
            Form::Config(setting) => {
                config::apply(setting, config, &mut self.has_own_cmd, &mut self.expander)?;
            }
            Form::Arg(declared) => {
                for (name, default) in declared {
                    let value =
                        arg_value(name, default.as_deref(), self.request, &mut self.expander)?;
                    let value = value.or_else(|| self.globals.get(name).cloned());
                    self.expander.variables.extend(value.map(|value| (name.clone(), value)));
                }
            }
        }
        Ok(Vec::new())
    }

    async fn run(&mut self, Run { flags, command, heredocs }: &Run) -> Result<plan::Run> {
        let no_network = match flags.get("network").unwrap_or("default") {
            "default" => false,
            "none" => true,
            other => {
                let what = format_args!("RUN --network={other:.80}");
                return Err(unsupported(what, "the values are default and none"));
            }
        };
        let mut run = plan::Run { no_network, ..Default::default() };
        for text in flags.all("mount") {
            run.mounts.push(self.mount(text).await?);
        }
        let config = &self.state.config;
        let in_shell = |text| config::argv(&Command::Shell(text), config);
        run.argv = match (command, &heredocs[..]) {
            (Command::Shell(line), [only])
                if *line == only.word && only.content.starts_with("#!") =>
            {
                let source = Source::Text {
                    name: "script".to_owned(),
                    mode: 0o755,
                    text: only.content.clone(),
                };
                run.mounts.push(Mount::Bind { source, target: SCRIPT.to_owned() });
                vec![SCRIPT.to_owned()]
            }
            (Command::Shell(line), [only]) if *line == only.word => in_shell(only.content.clone()),
            (Command::Shell(line), _) => in_shell(syntax::with_bodies(line, heredocs)),
            (Command::Exec(argv), _) if argv.is_empty() => {
                return Err(Error::invalid("RUN needs a command"));
            }
            (Command::Exec(argv), _) => argv.clone(),
        };
        run.env = self.expander.variables.clone().into_iter().collect();
        (run.user, run.working_dir) = (config.user.clone(), absolute("/", &config.working_dir));
        let env = run.env.iter().flat_map(|(name, value)| [name, value]);
        let texts = env.chain(&run.argv).chain([&run.user, &run.working_dir]);
        self.expander.count(texts.map(String::len).sum())?;
        Ok(run)
    }

    async fn mount(&mut self, text: &str) -> Result<Mount> {
        let requested = mount::parse(text, &self.state.config.working_dir, &mut self.expander)?;
        let (from, source, target) = match requested {
            Requested::Ready(mount) => return Ok(mount),
            Requested::Bind { from, source, target } => (from, source, target),
        };
        if source.contains(['*', '?', '[']) {
            return Err(Error::invalid("the source of a bind mount has no wildcards"));
        }
        let source = match from {
            Some(from) => self.files_from(&from, vec![source])?,
            None => {
                let mut selection = FileSelection::default();
                selection.paths = vec![source];
                let archive = self.inputs.select(selection).await?.pop();
                upload(archive.ok_or_else(|| Error::invalid("the mount's source is missing"))?)
            }
        };
        Ok(Mount::Bind { source, target })
    }

    fn files_from(&self, from: &str, paths: Vec<String>) -> Result<Source> {
        let from = self.files_of(from, self.stage_of_from(from, self.index)?)?;
        let paths = paths.iter().map(|path| absolute("/", path)).collect();
        Ok(Source::Files { from, paths })
    }

    async fn copy(&mut self, copy: &Copy) -> Result<Vec<Action>> {
        let mut flag = |name| self.expander.words(copy.flags.get(name)).map(|it| it.concat());
        let (owner, mode) = (flag("chown")?, flag("chmod")?);
        let mode = (!mode.is_empty()).then(|| mode.parse()).transpose()?;
        let given = self.expander.word(&copy.target)?;
        let mut target = absolute(&self.state.config.working_dir, &given);
        let sources = self.sources(copy).await?;
        let names_directory = matches!(given.rsplit('/').next(), Some("" | "." | ".."));
        if target != "/" && (names_directory || sources.len() > 1) {
            target.push('/');
        }
        self.expander.count((target.len() + owner.len()) * sources.len())?;
        let action = |source| {
            let (target, owner) = (target.clone(), owner.clone());
            Action::Copy(CopyFiles { source, target, owner, mode, owns_directories: true })
        };
        Ok(sources.into_iter().map(action).collect())
    }

    async fn sources(&mut self, copy: &Copy) -> Result<Vec<Source>> {
        let Copy { is_add, flags, paths, heredocs, .. } = copy;
        let mut selection = FileSelection::default();
        let (urls, paths): (Vec<_>, _) =
            self.expander.words(paths)?.into_iter().partition(|path| download::is_remote(path));
        selection.paths = paths;
        selection.exclude = self.expander.words(flags.all("exclude"))?;
        selection.parents = flags.get("parents") == Some("true");
        selection.unpack = *is_add && flags.get("unpack") != Some("false");
        let checksum = self.expander.words(flags.get("checksum"))?.concat();
        if !checksum.is_empty() && (urls.len() != 1 || !selection.paths.is_empty()) {
            return Err(Error::invalid("--checksum needs one source, which is a URL"));
        } else if !urls.is_empty() && !is_add {
            return Err(Error::invalid("COPY takes no URL: use ADD"));
        } else if !urls.is_empty() && flags.get("unpack") == Some("true") {
            return Err(unsupported("--unpack with a URL", "unpack the file in RUN"));
        }
        let mut sources = Vec::new();
        for url in urls {
            sources.push(download::parse(&url, &checksum)?.source());
        }
        match flags.get("from").filter(|from| !from.is_empty()) {
            _ if selection.paths.is_empty() => {}
            Some(_) if selection.parents || !selection.exclude.is_empty() => {
                let what = "--exclude or --parents together with --from";
                return Err(unsupported(what, "arrange the files in that stage"));
            }
            Some(from) => sources.push(self.files_from(from, selection.paths)?),
            None => sources.extend(self.inputs.select(selection).await?.into_iter().map(upload)),
        }
        for heredoc in heredocs {
            let text = match heredoc.expands {
                true => self.expander.heredoc(&heredoc.content)?,
                false => heredoc.content.clone(),
            };
            sources.push(Source::Text { name: heredoc.name.clone(), mode: 0o644, text });
        }
        Ok(sources)
    }
}

fn upload(archive: ContextArchive) -> Source {
    Source::Upload { key: archive.key, path: archive.path }
}

/// The value that the request gives an `ARG`, or else its default.
fn arg_value(
    name: &str,
    default: Option<&str>,
    request: &BuildRequest,
    expander: &mut Expander,
) -> Result<Option<String>> {
    match request.args.get(name) {
        Some(given) => Ok(Some(given.clone())),
        None => default.map(|word| expander.word(word)).transpose(),
    }
}
