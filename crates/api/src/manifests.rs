//! Manifests on their way to a daemon, and back.

use std::{fmt, time::Duration};

use cubelet_engine::Applied;
use cubelet_sandbox_core::{
    Error, Result,
    object::{Object, ObjectKey},
};
use serde_json::Value;

/// The most that the files of one [`ApplyRequest`] hold together, with their names.
pub const MAX_APPLY_BYTES: usize = 16 << 20;
pub(crate) const MAX_APPLY_FILES: usize = 10_000;
const MAX_WARNINGS: usize = 1000;

/// YAML or JSON, with any number of documents.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ManifestFile {
    /// What messages call it.
    pub name: String,
    /// Its bytes, in any encoding that an editor saves.
    pub content: Vec<u8>,
}

impl ManifestFile {
    /// Names some bytes.
    pub fn new(name: impl Into<String>, content: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), content: content.into() }
    }
}

/// The content may hold a Secret.
impl fmt::Debug for ManifestFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManifestFile").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Asks for the objects of some files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApplyRequest {
    /// The files.
    pub files: Vec<ManifestFile>,
    /// For objects that name none. If it is not empty, an object that names another is refused.
    pub namespace: String,
    /// Check everything, and change nothing.
    pub dry_run: bool,
    /// Delete the objects instead.
    pub delete: bool,
    /// With `delete`, the time between the stop signal and SIGKILL, in place of each spec's.
    pub grace: Option<Duration>,
}

impl ApplyRequest {
    /// Asks for what the files declare.
    pub fn new(files: Vec<ManifestFile>) -> Self {
        Self { files, ..Self::default() }
    }

    /// Reads the files as a daemon would, but knows nothing of its objects or settings.
    pub fn parse(&self) -> Result<Declared> {
        self.check_size()?;
        let (mut declared, mut manifests) = (Declared::default(), 0);
        for file in &self.files {
            let parsed = cubelet_manifest::parse(&file.name, &file.content, &self.namespace)?;
            manifests += parsed.documents;
            declared.objects.extend(parsed.objects);
            declared.warnings.extend(parsed.warnings);
        }
        // Mostly a pipe whose writer failed.
        if manifests == 0 {
            return Err(match &self.files[..] {
                [file] => Error::invalid(format_args!("{}: it holds no manifest", file.name)),
                _ => Error::invalid("no file holds a manifest"),
            });
        }
        if let Some(more @ 1..) = declared.warnings.len().checked_sub(MAX_WARNINGS) {
            declared.warnings.truncate(MAX_WARNINGS);
            declared.warnings.push(format!("and {more} more warnings"));
        }
        Ok(declared)
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        let bytes: usize = self.files.iter().map(|file| file.name.len() + file.content.len()).sum();
        if bytes > MAX_APPLY_BYTES || self.files.len() > MAX_APPLY_FILES {
            return Err(Error::invalid(format_args!(
                "one apply takes at most {} MiB in {MAX_APPLY_FILES} files; apply fewer at a time",
                MAX_APPLY_BYTES >> 20
            )));
        }
        Ok(())
    }
}

/// What the files of a request declare.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Declared {
    /// The objects, each with its place in the files.
    pub objects: Vec<(String, Object)>,
    /// One line for each field that was left out.
    pub warnings: Vec<String>,
}

/// What an apply did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApplyResponse {
    /// One for each object, in the order of the files.
    pub results: Vec<Applied>,
    /// One line for each field that was left out.
    pub warnings: Vec<String>,
}

/// An object, as `kubectl get -o json` would show it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Manifest {
    /// Its kind, namespace and name.
    pub key: ObjectKey,
    /// The manifest, with its status. A Secret's values are left out.
    pub json: Value,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_past_the_limit_are_counted() {
        let secret = "{apiVersion: v1, kind: Secret, metadata: {name: a}, type: odd}";
        let request = ApplyRequest::new(vec![ManifestFile::new("f", secret); 1002]);
        assert_eq!(request.parse().unwrap().warnings[1000..], ["and 2 more warnings"]);
    }
}
