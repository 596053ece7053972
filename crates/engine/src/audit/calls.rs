//! The entries of calls that take time. Each is recorded when its call ends, however that is.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use cubelet_sandbox_core::{
    Error, ErrorKind, Result, Sandbox, SandboxId,
    adapter::{BoxStream, ByteStream, Command, FileCall, FileReply, Output, ProcessId},
    audit::{AuditCommand, AuditEntry, AuditKind, shell_word},
};
use futures_util::StreamExt;
use parking_lot::Mutex;

use super::AuditLog;
use crate::now;

/// A variable's value that is shorter is no secret, and would match all over a command.
const MIN_HIDDEN_BYTES: usize = 8;
/// How much of a command line is searched for values. It is more than an entry keeps.
const MAX_SEARCHED_BYTES: usize = 8192;
/// How many commands without a reader are remembered. A forgotten one gets no `exit` entry.
const MAX_DETACHED: usize = 4096;

/// An entry that is recorded when this is dropped, so also if the caller hangs up.
pub(crate) struct PendingEntry {
    log: Arc<AuditLog>,
    entry: Option<AuditEntry>,
}

impl Drop for PendingEntry {
    fn drop(&mut self) {
        self.entry.take().into_iter().for_each(|entry| self.log.record(entry));
    }
}

impl AuditLog {
    pub(crate) fn begin(self: &Arc<Self>, entry: AuditEntry) -> PendingEntry {
        PendingEntry { log: self.clone(), entry: Some(entry) }
    }
}

impl PendingEntry {
    pub(crate) fn edit(&mut self, change: impl FnOnce(&mut AuditEntry)) {
        self.entry.as_mut().map(change);
    }

    /// Records nothing after all.
    pub(crate) fn cancel(&mut self) {
        self.entry = None;
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        // The E2B API tries one user after another.
        if error.kind() == ErrorKind::UnknownUser {
            return self.cancel();
        }
        self.edit(|entry| (entry.failed, entry.message) = (true, error.to_string()));
    }

    /// Waits for `work`, and notes its failure, or that the caller did not wait for it.
    pub(crate) async fn watch<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut message = "the caller left before the answer".to_owned();
        self.edit(|entry| std::mem::swap(&mut entry.message, &mut message));
        let result = work.await;
        self.edit(|entry| entry.message = message);
        result.inspect_err(|error| self.fail(error))
    }

    fn count(&mut self, bytes: usize) {
        self.edit(|entry| entry.file.iter_mut().for_each(|file| file.bytes += bytes as u64));
    }

    /// Counts the bytes of a download. The entry is recorded when the stream is dropped.
    pub(crate) fn with_download(mut self, content: ByteStream) -> ByteStream {
        Box::pin(content.inspect(move |chunk| match chunk {
            Ok(chunk) => self.count(chunk.len()),
            Err(error) => self.fail(error),
        }))
    }

    /// Runs `upload` on `content`, and counts its bytes.
    pub(crate) async fn with_upload<T, F: Future<Output = Result<T>>>(
        self,
        content: ByteStream,
        upload: impl FnOnce(ByteStream) -> F,
    ) -> Result<T> {
        let pending = Arc::new(Mutex::new(self));
        let counter = pending.clone();
        let content = content.inspect(move |chunk| {
            chunk.iter().for_each(|chunk| counter.lock().count(chunk.len()));
        });
        upload(Box::pin(content)).await.inspect_err(|error| pending.lock().fail(error))
    }

    pub(crate) fn with_file_call(self, inner: Box<dyn FileCall>) -> Box<dyn FileCall> {
        Box::new(RecordedCall { inner, pending: self })
    }

    /// Records the start of a command now, and its exit when `output` has that.
    pub(crate) fn with_command(
        mut self,
        process: ProcessId,
        output: BoxStream<Result<Output>>,
    ) -> BoxStream<Result<Output>> {
        let Some(mut start) = self.entry.take() else { return output };
        start.command.iter_mut().for_each(|command| command.process = process.0);
        self.log.record(start.clone());
        RunningCommand { log: self.log.clone(), start: Some(start) }.watch(output)
    }
}

struct RecordedCall {
    inner: Box<dyn FileCall>,
    pending: PendingEntry,
}

#[async_trait]
impl FileCall for RecordedCall {
    async fn send(&mut self, data: &[u8]) -> Result<()> {
        self.inner.send(data).await.inspect_err(|error| self.pending.fail(error))?;
        self.pending.count(data.len());
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        self.inner.flush().await.inspect_err(|error| self.pending.fail(error))
    }

    async fn next(&mut self) -> Result<Option<FileReply>> {
        let reply = self.inner.next().await.inspect_err(|error| self.pending.fail(error))?;
        if let Some(FileReply::Data(data)) = &reply {
            self.pending.count(data.len());
        }
        Ok(reply)
    }
}

/// A command whose output somebody reads.
struct RunningCommand {
    log: Arc<AuditLog>,
    start: Option<AuditEntry>,
}

impl RunningCommand {
    fn watch(mut self, output: BoxStream<Result<Output>>) -> BoxStream<Result<Output>> {
        Box::pin(output.inspect(move |item| {
            if let Ok(Output::Exit(code)) = item {
                self.end("exit", Some(*code));
            }
        }))
    }

    fn end(&mut self, action: &str, exit_code: Option<i32>) {
        let Some(mut entry) = self.start.take() else { return };
        let took = now().since(std::mem::take(&mut entry.time)).as_millis() as u64;
        if let Some(command) = &mut entry.command {
            (command.exit_code, command.duration_millis) = (exit_code, Some(took));
        }
        entry.action = action.to_owned();
        self.log.record(entry);
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        self.start.iter().for_each(|start| self.log.detached.insert(start.clone()));
        self.end("detach", None);
    }
}

/// The `start` entries of the commands whose reader has left, for a later reader.
#[derive(Default)]
pub(super) struct DetachedCommands(Mutex<BTreeMap<(SandboxId, u64), AuditEntry>>);

impl DetachedCommands {
    fn insert(&self, mut start: AuditEntry) {
        start.sanitize();
        let mut all = self.0.lock();
        if all.len() >= MAX_DETACHED {
            let oldest = all.iter().min_by_key(|(_, entry)| entry.time).map(|(key, _)| *key);
            oldest.map(|key| all.remove(&key));
        }
        all.insert((start.uid, start.command.as_ref().map_or(0, |it| it.process)), start);
    }

    pub(super) fn forget(&self, sandbox: SandboxId) {
        self.0.lock().extract_if((sandbox, 0)..=(sandbox, u64::MAX), |_, _| true).for_each(drop);
    }
}

impl AuditLog {
    /// Records the exit of a command that had lost its reader, when `output` has that.
    pub(crate) fn reattach(
        self: &Arc<Self>,
        (sandbox, process): (SandboxId, ProcessId),
        output: BoxStream<Result<Output>>,
    ) -> BoxStream<Result<Output>> {
        let start = self.detached.0.lock().remove(&(sandbox, process.0));
        RunningCommand { log: self.clone(), start }.watch(output)
    }

    /// The `start` entry of a command. An empty `container` is the first one.
    pub(crate) fn command_entry(
        &self,
        sandbox: &Sandbox,
        container: &str,
        command: &Command,
    ) -> AuditEntry {
        let spec = &sandbox.spec;
        let own = spec.all_containers().find(|it| it.name == container);
        let own = own.or(spec.containers.first().filter(|_| container.is_empty()));
        let declared = own.iter().flat_map(|it| &it.env).map(|it| (&it.name, &it.value));
        let given = command.env.iter().map(|(name, value)| (name, value));
        let words = if self.settings.command_arguments { command.argv.len() } else { 1 };
        let or_own = |given: &String, own: Option<&String>| {
            own.filter(|_| given.is_empty()).unwrap_or(given).clone()
        };
        let mut shown = AuditCommand::default();
        shown.line = command_line(
            command.argv.iter().take(words),
            given.chain(&spec.command_env).chain(declared),
        );
        shown.container = own.map_or(container, |it| &it.name).to_owned();
        shown.user = or_own(&command.user, own.map(|it| &it.user));
        shown.working_dir = or_own(&command.working_dir, own.map(|it| &it.working_dir));
        let mut entry = AuditEntry::new(AuditKind::Command, "start").about(&sandbox.metadata);
        (entry.time, entry.command) = (now(), Some(shown));
        entry
    }
}

/// Quotes a command, with `${NAME}` wherever it has the value of a variable.
pub(super) fn command_line<'a>(
    argv: impl Iterator<Item = &'a String>,
    variables: impl Iterator<Item = (&'a String, &'a String)>,
) -> String {
    // No word has a NUL.
    let mut text = String::new();
    for word in argv {
        let room = MAX_SEARCHED_BYTES.saturating_sub(text.len());
        if room == 0 {
            break;
        }
        text.extend([&word[..word.floor_char_boundary(room)], "\0"]);
    }
    let mut variables = Vec::from_iter(variables.filter(|it| it.1.len() >= MIN_HIDDEN_BYTES));
    // One value can be a part of another.
    variables.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
    for (name, value) in variables {
        if text.contains(value.as_str()) {
            text = text.replace(value.as_str(), &format!("${{{name:.64}}}"));
            text.truncate(text.floor_char_boundary(MAX_SEARCHED_BYTES));
        }
    }
    Vec::from_iter(text.split_terminator('\0').map(shell_word)).join(" ")
}
