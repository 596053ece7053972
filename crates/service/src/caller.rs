//! Who a front door is working for, which the audit record and usage name.

use std::sync::Arc;

tokio::task_local! {
    static CALLER: Caller;
}

/// Whom a front door has authenticated: a key's ID or a user, and never a credential.
///
/// It belongs to a task, as a tracing span does, so no code between the front door and the engine
/// has to pass it on. Work that is spawned needs [`Caller::inherit`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Caller(Option<Arc<str>>);

impl Caller {
    /// A caller who is known by `id`.
    pub fn new(id: &str) -> Self {
        Self(Some(id.into()))
    }

    /// The caller of the current task. Outside any [`Caller::scope`], it has no ID.
    pub fn current() -> Self {
        CALLER.try_with(Self::clone).unwrap_or_default()
    }

    /// The caller's ID, if it is known.
    pub fn id(&self) -> Option<&str> {
        self.0.as_deref()
    }

    /// Makes the calls of `work` this caller's.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CALLER.scope(self, work)
    }

    /// Keeps the current caller for `work`, whichever task runs it.
    pub fn inherit<F: Future>(work: F) -> impl Future<Output = F::Output> {
        Self::current().scope(work)
    }
}
