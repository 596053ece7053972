//! Pauses and updates, whose callers wait for the state machine to reach the result.

use std::time::Instant;

use cubelet_sandbox_core::{
    Error, ErrorKind, Origin, Result, Sandbox, State,
    adapter::Feature,
    machine::Input,
    spec::{RestartPolicy, SandboxSpec},
    status::ContainerState,
};

use super::{
    Owner,
    handle::{Reply, SpecEdit},
};
use crate::Operation;

const MAX_WAITING_UPDATES: usize = 64;

/// The current spec, with the `keep_files` and restart policy of `wanted` if those may change.
///
/// They may for a claimed sandbox in which no container has restarted yet.
fn with_allowed_restart_settings(current: &Sandbox, wanted: &SandboxSpec) -> SandboxSpec {
    let mut spec = current.spec.clone();
    let is_first_run = (current.status.container_statuses.iter())
        .all(|it| it.restart_count == 0 && matches!(it.state, ContainerState::Running(_)));
    if matches!(current.metadata.origin, Origin::Claim(_)) && is_first_run {
        for (own, new) in spec.containers.iter_mut().zip(&wanted.containers) {
            own.keep_files |= new.keep_files;
        }
        if spec.restart_policy == RestartPolicy::Never {
            spec.restart_policy = wanted.restart_policy;
        }
    }
    spec
}

impl Owner {
    pub(super) fn ask_pause(&mut self, paused: bool, reply: Reply<()>) -> Option<Input> {
        if !matches!(self.machine.sandbox().state(), State::Running | State::Paused) {
            let _ = reply.send(Err(self.cannot_pause(paused)));
            return None;
        }
        if !paused && let Err(error) = self.admit_resume() {
            let name = &self.machine.sandbox().metadata.name;
            let _ = reply.send(Err(error.context(format_args!("cannot resume sandbox {name}"))));
            return None;
        }
        self.callers.pausers.retain(|(_, reply)| !reply.is_closed());
        self.callers.pausers.push((paused, reply));
        Some(Input::SetPaused(paused))
    }

    /// A hibernated sandbox has given up its place on the node.
    pub(super) fn admit_resume(&self) -> Result<()> {
        match self.machine.is_dormant() {
            true => self.context.admission.admit_resume(self.machine.sandbox()),
            false => Ok(()),
        }
    }

    pub(super) fn ask_hibernation(&mut self, reply: Reply<()>) -> Option<Input> {
        let state = self.machine.sandbox().state();
        if !matches!(state, State::Running | State::Paused) {
            let _ = reply.send(Err(Error::precondition(format_args!("it is {state}"))));
            return None;
        }
        self.callers.hibernators.retain(|reply| !reply.is_closed());
        self.callers.hibernators.push(reply);
        Some(Input::Hibernate)
    }

    pub(super) fn answer_pausers(&mut self) {
        if !self.machine.is_hibernating() {
            for reply in std::mem::take(&mut self.callers.hibernators) {
                let _ = reply.send(match self.machine.hibernation_error() {
                    _ if self.machine.is_dormant() => Ok(()),
                    Some(error) => Err(error.clone()),
                    None => Err(Error::precondition("another request came between")),
                });
            }
            let error = self.machine.hibernation_error().cloned();
            let outcome = error.map_or(Ok(self.machine.is_dormant()), Err);
            self.callers.idle_hibernator.take().map(|reply| reply.send(outcome));
        }
        if self.machine.is_changing_pause() {
            return;
        }
        for (paused, reply) in std::mem::take(&mut self.callers.pausers) {
            let wanted = if paused { State::Paused } else { State::Running };
            let reached =
                self.machine.sandbox().state() == wanted && self.machine.is_frozen() == paused;
            let _ = reply.send(if reached { Ok(()) } else { Err(self.cannot_pause(paused)) });
        }
    }

    fn cannot_pause(&self, paused: bool) -> Error {
        let (sandbox, verb) = (self.machine.sandbox(), if paused { "pause" } else { "resume" });
        if let Some(error) = self.machine.hibernation_error().filter(|_| self.machine.is_dormant())
        {
            return error
                .clone()
                .context(format_args!("cannot {verb} sandbox {}", sandbox.metadata.name));
        }
        let why = match sandbox.state() {
            State::Running | State::Paused => "another request came between".to_owned(),
            state => format!("it is {state}"),
        };
        let message = format_args!("cannot {verb} sandbox {}: {why}", sandbox.metadata.name);
        Error::precondition(message)
    }

    pub(super) fn queue_update(&mut self, edit: SpecEdit, reply: Reply<()>) {
        if self.callers.updates.len() < MAX_WAITING_UPDATES {
            return self.callers.updates.push_back((edit, reply));
        }
        let message =
            format_args!("{MAX_WAITING_UPDATES} updates of it are waiting; try again later");
        let _ = reply.send(Err(Error::new(ErrorKind::ResourceExhausted, message)));
    }

    /// Starts the next waiting update. Each edits the result of the one before it, so none is lost.
    pub(super) fn next_update(&mut self) -> Option<Input> {
        while !self.machine.is_updating() && !self.forgotten {
            let (edit, reply) = self.callers.updates.pop_front()?;
            match self.edited_sandbox(edit) {
                Ok(Some(Sandbox { metadata, spec, .. })) => {
                    self.callers.updating = Some((Instant::now(), reply));
                    return Some(Input::Update(Box::new((metadata, spec))));
                }
                unchanged => drop(reply.send(unchanged.map(drop))),
            }
        }
        None
    }

    fn edited_sandbox(&self, edit: SpecEdit) -> Result<Option<Sandbox>> {
        let current = self.machine.sandbox();
        let (mut wanted, mut metadata) = (current.clone(), current.metadata.clone());
        edit(&mut metadata, &mut wanted.spec)?;
        (wanted.metadata.labels, wanted.metadata.annotations) =
            (metadata.labels, metadata.annotations);
        wanted.spec.fill_defaults();
        if wanted == *current {
            return Ok(None);
        }
        if let Origin::Set(name) | Origin::Template(name) = &current.metadata.origin {
            let message = format_args!("it belongs to {name}; change that");
            return Err(Error::precondition(message));
        }
        wanted.metadata.validate()?;
        wanted.spec.validate()?;
        with_allowed_restart_settings(current, &wanted.spec).check_update(&wanted.spec)?;
        self.context.validator.check_spec(&wanted.spec)?;
        let mut pairs = current.spec.all_containers().zip(wanted.spec.all_containers());
        if pairs.any(|(own, new)| own.resources != new.resources) {
            self.workflows.class()?.require(Feature::Resize)?;
            self.context.admission.admit_resize(&wanted)?;
        }
        drop(pairs);
        Ok(Some(wanted))
    }

    pub(super) fn answer_update(&mut self, result: Result<()>) {
        if let Some((began, reply)) = self.callers.updating.take() {
            self.count(Operation::Update, began, result.is_ok());
            let _ = reply.send(result);
        }
    }
}
