//! `cubelet update`.

use clap::Args;
use cubelet_manifest::sandbox_to_json;
use cubelet_sandbox_core::{Context, Error, Quantity, Result, spec::Destination};
use cubelet_service::Changes;

use crate::{
    Format, Globals, Outcome, environment::Environment, output, shutdown::Shutdown, values,
};

#[derive(Debug, Args)]
pub(crate) struct Update {
    /// A name or an ID
    name: String,
    /// The container that --memory, --cpus and --image are for [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    /// The most memory, such as 512m or 2Gi
    #[arg(short, long, value_name = "SIZE", value_parser = values::size, allow_hyphen_values = true)]
    memory: Option<Quantity>,
    /// The most CPU time, in cores, such as 0.5
    #[arg(long, value_name = "CORES", allow_negative_numbers = true)]
    cpus: Option<Quantity>,
    /// Restart the container on this image; volumes and the address stay
    #[arg(long, value_name = "REFERENCE")]
    image: Option<String>,
    /// Set a label, or remove it with KEY-
    #[arg(short, long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    #[command(flatten)]
    environment: Environment,
    /// Replace the sandbox's list of allowed destinations; '' empties it
    #[arg(long, value_name = "DEST", value_delimiter = ',')]
    allow: Option<Vec<String>>,
    /// Replace the sandbox's list of denied destinations; '' empties it
    #[arg(long, value_name = "DEST", value_delimiter = ',')]
    deny: Option<Vec<String>>,
    #[command(flatten)]
    shutdown: Shutdown,
    /// Remove the sandbox's shutdown time
    #[arg(long, conflicts_with = "shutdown_after")]
    no_shutdown: bool,
    /// Hibernate the sandbox when it has been idle this long, such as 5m; 0 is never
    #[arg(long, value_name = "TIME", value_parser = values::seconds, allow_negative_numbers = true)]
    hibernate_after_idle: Option<u64>,
    #[command(flatten)]
    format: Format,
}

impl Update {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let changes = self.changes()?;
        let sandbox =
            globals.connect().await?.update(&globals.sandbox(&self.name), &changes).await?;
        self.format.print(&sandbox_to_json(&sandbox), || output::line(&self.name))
    }

    fn changes(&self) -> Result<Changes> {
        let mut changes = Changes::default();
        (changes.memory, changes.cpu) = (self.memory.clone(), self.cpus.clone());
        changes.image.clone_from(&self.image);
        for label in &self.label {
            match label.strip_suffix('-').filter(|key| !key.contains('=')) {
                Some(key) => changes.remove_labels.push(key.to_owned()),
                None => changes.labels.extend([values::label(label).context(|| "--label")?]),
            }
        }
        changes.command_env = self.environment.resolve()?.into_iter().collect();
        changes.allow =
            self.allow.as_deref().map(destinations).transpose().context(|| "--allow")?;
        changes.deny = self.deny.as_deref().map(destinations).transpose().context(|| "--deny")?;
        (changes.shutdown_time, changes.shutdown_policy) =
            (self.shutdown.time(), self.shutdown.policy());
        changes.clear_shutdown_time = self.no_shutdown;
        changes.hibernate_after_idle_seconds = self.hibernate_after_idle;
        if changes == Changes::default() {
            let why = "say what to change, such as --memory, --cpus or --image";
            return Err(Error::invalid(why));
        }
        changes.container = self.container.clone().unwrap_or_default();
        Ok(changes)
    }
}

fn destinations(texts: &[String]) -> Result<Vec<Destination>> {
    texts.iter().filter(|text| !text.is_empty()).map(|text| text.parse()).collect()
}
