//! What a command is about: `NAME` or `KIND/NAME`.

use std::{fmt, str::FromStr};

use cubelet_sandbox_core::{
    Error, Result,
    object::{Kind, ObjectKey},
};

use super::Globals;

#[derive(Clone, Debug)]
pub(super) struct Target {
    kind: Option<Kind>,
    pub(super) name: String,
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((kind, name)) = text.split_once('/') else {
            return Ok(Self { kind: None, name: text.to_owned() });
        };
        if name.is_empty() {
            return Err(Error::invalid("write it as KIND/NAME, or NAME for a sandbox"));
        }
        let kind = kind.parse::<Kind>().map_err(|error| {
            Error::invalid(format_args!("{error}, and give a namespace with -n"))
        })?;
        Ok(Self { kind: Some(kind), name: name.to_owned() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.unwrap_or(Kind::Sandbox), self.name)
    }
}

impl Target {
    /// The object, which is of the kind `usual` unless another was given.
    pub(super) fn key(&self, usual: Kind, globals: &Globals) -> ObjectKey {
        ObjectKey::new(self.kind.unwrap_or(usual), &globals.scope(false), &self.name)
    }

    /// The object, unless it is a sandbox: those have calls of their own, which take IDs too.
    pub(super) fn object(&self, globals: &Globals) -> Option<ObjectKey> {
        Some(self.key(Kind::Sandbox, globals)).filter(|key| key.kind != Kind::Sandbox)
    }
}
