//! The entries of the audit record.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use strum_macros::Display;

use crate::{
    Error, Event, Metadata, Name, Namespace, SandboxId, Severity, Timestamp, printable,
    text::{is_default, is_not, without_logins},
};

/// The annotation whose value is copied into a sandbox's lifecycle entries, as the detail `note`.
pub const NOTE_ANNOTATION: &str = "cubelet.dev/audit-note";
/// A longer [`NOTE_ANNOTATION`] is not copied.
pub const MAX_NOTE_BYTES: usize = 4096;
/// Longer text in an entry is cut.
const MAX_TEXT_BYTES: usize = 2048;
/// The same for a name, such as that of a host or a user.
const MAX_NAME_BYTES: usize = 256;

/// What an [`AuditEntry`] tells of.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
// The numbers are stored, so a new kind goes last.
pub enum AuditKind {
    /// An [`Event`]. The action is its reason.
    #[default]
    Event,
    /// A caller asked to create, change or remove something.
    Change,
    /// A sandbox started, was paused or ended, whatever the cause.
    Lifecycle,
    /// A caller ran a command.
    Command,
    /// A caller transferred, moved or removed files.
    File,
    /// A sandbox looked up a name.
    Lookup,
    /// A sandbox opened a connection, or tried to.
    Connection,
    /// A secret was put into a sandbox's request, or withheld.
    Secret,
}

impl AuditKind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Event,
        Self::Change,
        Self::Lifecycle,
        Self::Command,
        Self::File,
        Self::Lookup,
        Self::Connection,
        Self::Secret,
    ];
}

impl FromStr for AuditKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|kind| kind.to_string() == text).ok_or_else(|| {
            let known = Vec::from_iter(Self::ALL.iter().map(Self::to_string)).join(", ");
            is_not(text, format_args!("a kind of entry: use one of {known}"))
        })
    }
}

/// One thing that happened. Its `Display` form is one line, without the time and the subject.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct AuditEntry {
    /// Orders the entries of a node, and identifies this one. The numbers have gaps.
    pub sequence: u64,
    /// When the entry was recorded.
    pub time: Timestamp,
    /// What the entry tells of.
    #[serde_with(skip_apply)]
    pub kind: AuditKind,
    /// The subject's namespace. Empty for the node, its images and its volumes.
    pub namespace: Namespace,
    /// The subject's name.
    pub name: Name,
    /// The subject's ID, if it is known.
    pub uid: SandboxId,
    /// The subject's kind, such as `secret` or `image`, if a caller changed it and it is no sandbox.
    pub object: String,
    /// Who asked: a front door and its caller, as in `e2b:KEY_ID` or `grpc:uid=1000`.
    pub actor: String,
    /// What happened, such as `create`, `exit` or `deny`.
    pub action: String,
    /// Whether it failed or was denied, or the event is a warning.
    pub failed: bool,
    /// An event's message, an error, or what was changed.
    pub message: String,
    /// If not 0, this entry stands for so many that came too fast to be recorded one by one.
    pub count: u64,
    /// The command of a `command` entry.
    pub command: Option<AuditCommand>,
    /// The file of a `file` entry.
    pub file: Option<AuditFile>,
    /// The destination of a `lookup`, `connection` or `secret` entry.
    pub network: Option<AuditNetwork>,
    /// More about a `lifecycle` entry.
    pub details: BTreeMap<String, String>,
}

/// A command that a caller ran.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct AuditCommand {
    /// The program and its arguments, quoted as for a shell.
    pub line: String,
    /// Pairs a command's start with its exit, within a sandbox.
    pub process: u64,
    /// The container's name.
    pub container: String,
    /// The user. Empty for the image's own.
    pub user: String,
    /// The working directory. Empty for the image's own.
    pub working_dir: String,
    /// The exit code, or 128+N for death by signal N.
    pub exit_code: Option<i32>,
    /// How long the command has run.
    pub duration_millis: Option<u64>,
}

/// A file or a directory that a caller has reached.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct AuditFile {
    /// The path, as the caller gave it.
    pub path: String,
    /// The user that the caller named.
    pub user: String,
    /// The bytes that were transferred, as an archive or compressed if they were.
    pub bytes: u64,
}

/// Where a sandbox wanted to go, and the decision.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, derive_new::new)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct AuditNetwork {
    /// A name or an address.
    #[new(into)]
    pub host: String,
    /// The port, or 0 for none.
    #[serde(skip_serializing_if = "is_default")]
    pub port: u16,
    /// Whether it was allowed.
    pub allowed: bool,
    /// The rule that decided, as in `deny 0.0.0.0/0`.
    #[new(into)]
    #[serde(skip_serializing_if = "is_default")]
    pub rule: String,
    /// The secret's name, in a `secret` entry.
    #[new(default)]
    #[serde(skip_serializing_if = "is_default")]
    pub secret: String,
}

impl AuditEntry {
    /// Makes an entry with no subject yet.
    pub fn new(kind: AuditKind, action: &str) -> Self {
        Self { kind, action: action.to_owned(), ..Self::default() }
    }

    /// Makes the entry of a name lookup.
    pub fn lookup(network: AuditNetwork) -> Self {
        Self::of_network(AuditKind::Lookup, network)
    }

    /// Makes the entry of a connection.
    pub fn connection(network: AuditNetwork) -> Self {
        Self::of_network(AuditKind::Connection, network)
    }

    /// Makes the entry of a use of the secret `name`.
    pub fn secret(name: &str, network: AuditNetwork) -> Self {
        Self::of_network(AuditKind::Secret, AuditNetwork { secret: name.to_owned(), ..network })
    }

    fn of_network(kind: AuditKind, network: AuditNetwork) -> Self {
        let (action, failed) = if network.allowed { ("allow", false) } else { ("deny", true) };
        Self { failed, network: Some(network), ..Self::new(kind, action) }
    }

    /// Sets the subject.
    #[must_use]
    pub fn about(self, Metadata { namespace, name, uid, .. }: &Metadata) -> Self {
        Self { namespace: namespace.clone(), name: name.clone(), uid: *uid, ..self }
    }

    /// Hides URLs' logins, cuts long text, and escapes control characters. A namespace that is not
    /// valid is moved into the name, so the entry becomes the node's.
    pub fn sanitize(&mut self) {
        let mut name = String::from(std::mem::take(&mut self.name));
        if !self.namespace.is_empty() && crate::validation::dns_label("", &self.namespace).is_err()
        {
            name = format!("{}/{name}", std::mem::take(&mut self.namespace));
        }
        let mut names = vec![&mut name, &mut self.object, &mut self.actor, &mut self.action];
        let mut texts = vec![&mut self.message];
        texts.extend(self.details.iter_mut().filter(|it| it.0 != "note").map(|(_, text)| text));
        if let Some(command) = &mut self.command {
            names.extend([&mut command.container, &mut command.user]);
            texts.extend([&mut command.line, &mut command.working_dir]);
        }
        if let Some(file) = &mut self.file {
            names.push(&mut file.user);
            texts.push(&mut file.path);
        }
        if let Some(network) = &mut self.network {
            names.extend([&mut network.host, &mut network.rule, &mut network.secret]);
        }
        names.into_iter().for_each(|text| shorten(text, MAX_NAME_BYTES));
        for text in texts {
            *text = without_logins(text);
            shorten(text, MAX_TEXT_BYTES);
        }
        self.name = name.into();
    }

    /// The event that an entry of that kind holds.
    pub fn into_event(self) -> Event {
        let Self { time, action: reason, mut message, namespace, name, uid, .. } = self;
        if self.count > 0 {
            message = format!("{message} (x{})", self.count);
        }
        let severity = if self.failed { Severity::Warning } else { Severity::Normal };
        Event { time, severity, reason, message, namespace, name, uid }
    }
}

impl From<Event> for AuditEntry {
    fn from(Event { time, severity, reason, message, namespace, name, uid }: Event) -> Self {
        let failed = severity == Severity::Warning;
        Self { time, action: reason, failed, message, namespace, name, uid, ..Self::default() }
    }
}

fn shorten(text: &mut String, max_bytes: usize) {
    if text.len() <= max_bytes && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return;
    }
    let mut safe = printable(&text[..text.floor_char_boundary(max_bytes + 4)]);
    if safe.len() > max_bytes {
        safe.truncate(safe.floor_char_boundary(max_bytes - 3));
        safe += "...";
    }
    *text = safe;
}

/// Text as one word of a shell's command line, so that it cannot pass for several.
pub fn shell_word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:=@%+,~*".contains(&byte);
    match !text.is_empty() && text.bytes().all(is_plain) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

impl fmt::Display for AuditEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = vec![self.action.clone()];
        let field = |name: &str, value: &str| {
            (!value.is_empty()).then(|| format!("{name}={}", shell_word(value)))
        };
        if let Some(AuditNetwork { host, port, rule, secret, .. }) = &self.network {
            let port = if *port == 0 { String::new() } else { format!(":{port}") };
            words.push(shell_word(host) + &port);
            words.extend([field("secret", secret), field("rule", rule)].into_iter().flatten());
        }
        if let Some(AuditFile { path, user, bytes }) = &self.file {
            words.push(shell_word(path));
            words.extend((*bytes > 0).then(|| format!("bytes={bytes}")));
            words.extend(field("user", user));
        }
        if let Some(command) = &self.command {
            words.extend(command.exit_code.map(|code| format!("code={code}")));
            words.extend(command.duration_millis.map(|millis| format!("took={millis}ms")));
            words.extend(field("user", &command.user));
            words.extend(field("dir", &command.working_dir));
        }
        let details = self.details.iter().filter(|(name, _)| *name != "note");
        words.extend(details.filter_map(|(name, value)| field(name, value)));
        words.extend((self.count > 0).then(|| format!("count={}", self.count)));
        if !self.actor.is_empty() {
            words.push(format!("by {}", self.actor));
        }
        if self.failed && self.network.is_none() {
            words.push(if self.kind == AuditKind::Event { "(warning)" } else { "(failed)" }.into());
        }
        // Free text comes last, where it cannot pass for a field.
        let mut line = words.join(" ");
        let free = [Some(&self.message), self.command.as_ref().map(|command| &command.line)];
        for text in free.into_iter().flatten().filter(|text| !text.is_empty()) {
            line = format!("{line}: {text}");
        }
        f.write_str(&printable(&line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_one_line_that_names_the_host_and_the_rule() {
        let denied = AuditNetwork::new("pypi.org", 443, false, "deny 0.0.0.0/0");
        let line = AuditEntry::connection(denied).to_string();
        assert_eq!(line, "deny pypi.org:443 rule='deny 0.0.0.0/0'");
        let used = AuditEntry::secret("token", AuditNetwork::new("a.test", 443, true, ""));
        assert_eq!(used.to_string(), "allow a.test:443 secret=token");
    }

    #[test]
    fn a_sandboxs_text_is_short_and_stays_in_its_field() {
        let host = "a by e2b:other\n\x1b[2J".to_owned() + &"é".repeat(10_000);
        let mut entry = AuditEntry::lookup(AuditNetwork::new(host, 0, false, ""));
        entry.namespace = "../x".into();
        entry.sanitize();
        let line = entry.to_string();
        assert!(line.starts_with(r"deny 'a by e2b:other\n\u{1b}[2Jé") && line.ends_with("é...'"));
        assert!(line.len() < 300);
        assert_eq!((&*entry.namespace, &*entry.name), ("", "../x/"));
    }

    #[test]
    fn fuzzed_entries_read_back_and_print_as_one_line() {
        let seeds = [
            r#"{"sequence":7,"kind":"command","command":{"line":"a\nb","exitCode":0}}"#,
            r#"{"kind":"secret","namespace":"a","network":{"host":"é","port":1,"allowed":true}}"#,
        ];
        cubelet_fuzz::fuzz_text(&seeds, |text| {
            let Ok(mut entry) = serde_json::from_str::<AuditEntry>(text) else { return false };
            entry.sanitize();
            let json = crate::printable_json(&serde_json::to_string(&entry).unwrap());
            assert_eq!(serde_json::from_str::<AuditEntry>(&json).unwrap(), entry);
            assert!(!entry.to_string().contains(char::is_control));
            true
        });
    }
}
