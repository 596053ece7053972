//! Creates that go on from a template's saved memory, and the saving of that memory.

use std::time::Duration;

use cubelet_sandbox_core::{Context, Error, ErrorKind, Name, Result, Source};
use cubelet_service::{BUILD_STEP, CreateRequest, Created, SandboxRef};
use futures_util::FutureExt;
use tokio::time::timeout;

use super::Engine;
use crate::controllers::warm_starts::Recipe;

/// How long a template's program may take to be ready.
const READY_TIMEOUT: Duration = Duration::from_secs(600);

impl Engine {
    /// Creates a sandbox from its template's memory if it can, and else as it was asked for.
    pub(super) async fn create_warm(&self, request: CreateRequest) -> Result<Created> {
        let cold = async |request| self.launch(request, false).await.map(|(created, _)| created);
        let Some(recipe) = self.parts.warm_starts.recipe(&request).await else {
            return cold(request).await;
        };
        let limit = request.ready_within.unwrap_or_default();
        let (recipe, snapshot) = match timeout(limit, self.warm_snapshot(recipe)).await {
            Ok(Ok(found)) => found,
            Err(_) if !limit.is_zero() => {
                let why =
                    "the sandbox was not ready in time: its template's program is still starting";
                return Err(Error::new(ErrorKind::DeadlineExceeded, why));
            }
            _ => return cold(request).await,
        };
        let mut warm = request.clone();
        warm.spec.snapshot_name = snapshot;
        let error = match cold(warm).await {
            Err(error) if may_be_the_snapshots(&error) => error,
            created => return created,
        };
        let created = cold(request).await?;
        let _ = self.parts.warm_starts.conclude(&recipe, Err(error)).await;
        Ok(created)
    }

    /// The snapshot of a recipe, which is made if need be.
    pub(super) async fn warm_snapshot(&self, recipe: Recipe) -> Result<(Recipe, Name)> {
        let controller = &self.parts.warm_starts;
        if let Some(name) = controller.find(&recipe) {
            return Ok((recipe, name));
        }
        let (engine, own) = (self.through(Source::Library), recipe.clone());
        let make = || {
            let task = self.parts.tasks.spawn(async move {
                let made = engine.save_source(&own).await;
                engine.parts.warm_starts.conclude(&own, made).await
            });
            task.map(|joined| joined.map_err(Error::internal)?).boxed().shared()
        };
        controller.ensure(&recipe, make).await?;
        let recipe = controller.with_inputs(recipe).await;
        let found = recipe.and_then(|recipe| controller.find(&recipe).map(|name| (recipe, name)));
        found.ok_or_else(|| Error::new(ErrorKind::Aborted, "the template has changed meanwhile"))
    }

    /// Starts a recipe's sandbox, takes its snapshot once it is ready, and deletes it.
    async fn save_source(&self, recipe: &Recipe) -> Result<Name> {
        let mut request = CreateRequest::new(recipe.source.clone());
        request.metadata = self.new_metadata("warm-start", Name::default(), &recipe.namespace);
        request.metadata.annotations.insert(BUILD_STEP.to_owned(), String::new());
        request.ready_within = Some(READY_TIMEOUT);
        let name = request.metadata.name.clone();
        let (created, _) = self.launch(request, false).await?;
        let target = SandboxRef::from(created.sandbox.metadata.uid);
        // The start may have pulled the image.
        let current = self.parts.warm_starts.with_inputs(recipe.clone()).await;
        let mut request = current.as_ref().unwrap_or(recipe).snapshot_request();
        request.name = name.clone();
        let taken = self.snapshot(&target, request).await;
        self.destroy(&target, Some(Duration::ZERO)).await?;
        taken.map(|_| name).context(|| "cannot save its program")
    }
}

/// Whether a create may have failed because the memory cannot be restored, or has just been removed.
fn may_be_the_snapshots(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::FailedPrecondition | ErrorKind::Internal | ErrorKind::NotFound
    )
}
