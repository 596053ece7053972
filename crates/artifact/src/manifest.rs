//! The first part of an artifact, which says what the others are.

use std::{
    env::consts::ARCH,
    io::Read,
    path::{Component, PathBuf},
};

use cubelet_sandbox_core::{Error, Metadata, Result, Sandbox, adapter::PackedFiles};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{damaged, framing::MAX_PARTS};

const MAX_BYTES: usize = 8 << 20;

/// What an artifact holds. The archives of `containers` follow it, and then the regular files of
/// `checkpoint`, each as one part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Manifest {
    architecture: String,
    /// The hibernated sandbox, or the snapshot's source with no status.
    pub sandbox: Sandbox,
    /// `None` for a hibernated sandbox.
    pub snapshot: Option<Metadata>,
    /// The files of each container and then of each sidecar.
    pub containers: Vec<PackedFiles>,
    /// The memory, if any. A directory comes before its files.
    pub checkpoint: Vec<CheckpointFile>,
}

/// A file or a directory of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CheckpointFile {
    /// Relative, with only plain names.
    pub path: PathBuf,
    /// A directory has no part.
    pub is_directory: bool,
    /// The permission bits.
    pub mode: u32,
    /// The time of the last change, in seconds and nanoseconds.
    pub modified: (i64, u32),
}

impl Manifest {
    /// The manifest of what this machine exports, with no files yet.
    pub fn new(sandbox: Sandbox, snapshot: Option<Metadata>) -> Self {
        let (containers, checkpoint) = Default::default();
        Self { architecture: ARCH.to_owned(), sandbox, snapshot, containers, checkpoint }
    }

    /// Fails if no root would read the result.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self).map_err(Error::internal)?;
        match json.len() <= MAX_BYTES && self.part_count() <= MAX_PARTS {
            true => Ok(json),
            false => Err(Error::precondition("its memory has too many files for an artifact")),
        }
    }

    /// Reads the first of an artifact's `part_count` parts. The spec is not validated.
    pub fn read(part: impl Read, part_count: usize) -> Result<Self> {
        let mut json = Vec::new();
        if part.take(MAX_BYTES as u64 + 1).read_to_end(&mut json)? > MAX_BYTES {
            return Err(Error::invalid(format_args!(
                "its manifest is over {} MiB",
                MAX_BYTES >> 20
            )));
        }
        let unreadable = |error: serde_json::Error| {
            Error::invalid(format_args!("cannot read its manifest: {:.200}", error.to_string()))
        };
        let given: Value = serde_json::from_slice(&json).map_err(unreadable)?;
        let manifest = Self::deserialize(&given).map_err(unreadable)?;
        let known = serde_json::to_value(&manifest.sandbox.spec).map_err(unreadable)?;
        if let Some(field) = unknown_field(&given["sandbox"]["spec"], &known) {
            return Err(Error::precondition(format_args!(
                "its spec has the field {field:.64}, which this version lacks: upgrade Cubelet"
            )));
        }
        manifest.check(part_count).map(|()| manifest)
    }

    fn part_count(&self) -> usize {
        let archives: usize = self.containers.iter().map(PackedFiles::archive_count).sum();
        1 + archives + self.checkpoint.iter().filter(|file| !file.is_directory).count()
    }

    fn check(&self, part_count: usize) -> Result<()> {
        let is_plain = |file: &CheckpointFile| {
            file.path.file_name().is_some()
                && file.path.components().all(|part| matches!(part, Component::Normal(_)))
        };
        if self.architecture != ARCH {
            let theirs = &self.architecture;
            Err(Error::precondition(format_args!(
                "it is for {theirs:.16}, and this machine is {ARCH}"
            )))
        } else if self.part_count() != part_count {
            Err(damaged("its manifest does not list its parts"))
        } else if self.containers.len() != self.sandbox.spec.lasting_containers().count() {
            Err(damaged("it does not have the files of each container"))
        } else if self.snapshot.is_none() && self.checkpoint.is_empty() {
            Err(damaged("its hibernated sandbox has no memory"))
        } else if !self.checkpoint.iter().all(is_plain) {
            Err(damaged("a path leads out of its checkpoint"))
        } else {
            Ok(())
        }
    }
}

/// A field of `given` that was dropped when it was read. It might have been a restriction.
fn unknown_field<'a>(given: &'a Value, known: &Value) -> Option<&'a str> {
    match given {
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(index, item)| unknown_field(item, &known[index]))
        }
        Value::Object(fields) => fields.iter().find_map(|(name, value)| match known.get(name) {
            Some(known) => unknown_field(value, known),
            None => Some(name.as_str()),
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use cubelet_sandbox_core::spec::{Container, SandboxSpec};

    use super::*;

    const PARTS: usize = 4;

    fn sample() -> String {
        let (mut sandbox, mut container) = (Sandbox::default(), Container::default());
        container.image = "app".into();
        sandbox.spec = SandboxSpec::new(container);
        let mut manifest = Manifest::new(sandbox, None);
        manifest.containers = vec![PackedFiles::new(Some(Default::default()), vec!["/".into()])];
        let (path, modified) = ("state/pages".into(), (1, 2));
        manifest.checkpoint = vec![CheckpointFile { path, is_directory: false, mode: 0, modified }];
        String::from_utf8(manifest.encode().unwrap()).unwrap()
    }

    #[test]
    fn a_manifest_that_cannot_be_followed_is_refused_with_its_cause() {
        for (old, new, cause) in [
            (ARCH, "vax", "it is for vax"),
            ("state/pages", "state/../../pages", "leads out"),
            ("state/pages", "/etc/passwd", "leads out"),
            (r#"["/"]"#, "[]", "does not list its parts"),
            (r#""image":"app""#, r#""image":"app","cage":true"#, "the field cage"),
        ] {
            let changed = sample().replace(old, new);
            let error = Manifest::read(changed.as_bytes(), PARTS).unwrap_err();
            assert!(error.message().contains(cause), "{error}");
        }
    }

    #[test]
    fn fuzzed_artifact_manifests_are_refused_briefly_or_read_back() {
        cubelet_fuzz::fuzz(&[sample()], |input| match Manifest::read(input, PARTS) {
            Ok(manifest) => {
                let again = Manifest::read(&manifest.encode().unwrap()[..], PARTS);
                assert_eq!(again.unwrap(), manifest);
                true
            }
            Err(error) => {
                assert!(error.message().len() < 2000, "{error}");
                false
            }
        });
    }
}
