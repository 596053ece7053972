//! Work that several callers share, and that stops when the last of them goes.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, Weak},
};

use cubelet_sandbox_core::{Error, ErrorKind, Result, adapter::PullProgress};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::lock;

/// One piece of work, on a task of its own. Each holder is a passenger.
pub(crate) struct Flight<T> {
    outcome: watch::Receiver<Option<Result<T>>>,
    progress: watch::Receiver<Vec<PullProgress>>,
    task: JoinHandle<()>,
    cancel: DropGuard,
}

/// The work's own end of a [`Flight`].
pub(crate) struct Crew {
    pub(crate) cancel: CancellationToken,
    progress: watch::Sender<Vec<PullProgress>>,
}

impl Crew {
    /// Says how the layer at `index` is doing. Layers are first reported in order.
    pub(crate) fn report(&self, index: usize, progress: PullProgress) {
        self.progress.send_modify(|layers| match layers.get_mut(index) {
            Some(layer) => *layer = progress,
            None => layers.push(progress),
        });
    }

    /// Runs `work` for as long as there is a passenger.
    pub(crate) async fn while_wanted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.cancel.run_until_cancelled(work).await;
        outcome.unwrap_or_else(|| Err(Error::new(ErrorKind::Aborted, "the pull was abandoned")))
    }
}

impl<T: Clone + Send + Sync + 'static> Flight<T> {
    pub(crate) fn start<F>(work: impl FnOnce(Crew) -> F) -> Arc<Self>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (finished, outcome) = watch::channel(None);
        let (reporter, progress) = watch::channel(Vec::new());
        let cancel = CancellationToken::new();
        let work = work(Crew { cancel: cancel.clone(), progress: reporter });
        let task = tokio::spawn(async move { drop(finished.send(Some(work.await))) });
        Arc::new(Self { outcome, progress, task, cancel: cancel.drop_guard() })
    }

    /// Waits for the outcome. A latecomer is first told how things stand.
    pub(crate) async fn wait(&self, tell: impl Fn(PullProgress)) -> Result<T> {
        let mut progress = self.progress.clone();
        let mut told = Vec::new();
        loop {
            let layers = progress.borrow_and_update().clone();
            for (index, layer) in layers.iter().enumerate() {
                if told.get(index) != Some(layer) {
                    tell(layer.clone());
                }
            }
            told = layers;
            // This fails once the crew is gone and its last report has been seen.
            if progress.changed().await.is_err() {
                break;
            }
        }
        let mut outcome = self.outcome.clone();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or_else(|| Err(Error::internal("the pull ended without an answer")))
    }

    /// The last passenger waits until the work has stopped and let go of all that it had.
    pub(crate) async fn leave(self: Arc<Self>) {
        if let Some(Self { task, cancel, .. }) = Arc::into_inner(self) {
            drop(cancel);
            let _ = task.await;
        }
    }
}

/// The flights that are under way.
pub(crate) struct Flights<K, T>(Mutex<HashMap<K, Weak<Flight<T>>>>);

impl<K: Eq + Hash, T> Flights<K, T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    /// Joins the flight for `key`, or starts it.
    pub(crate) fn join(&self, key: K, start: impl FnOnce() -> Arc<Flight<T>>) -> Arc<Flight<T>> {
        let mut flights = lock(&self.0);
        let flight = flights.get(&key).and_then(Weak::upgrade);
        flight.filter(|flight| flight.outcome.borrow().is_none()).unwrap_or_else(|| {
            flights.retain(|_, flight| flight.strong_count() > 0);
            let flight = start();
            flights.insert(key, Arc::downgrade(&flight));
            flight
        })
    }
}
