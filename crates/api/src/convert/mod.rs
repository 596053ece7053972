//! Between the model and the wire.
//!
//! To carry a new field, add it to the schema, and add its name to the `message!` of its type; a
//! field of the schema that is not named there does not compile, and one of the model fails the
//! tests. A new message, enum or oneof is one more `message!`, `enumeration!` or `one_of!`.

use std::fmt::Display;

use cubelet_sandbox_core::Error;

/// A value of the model that travels as a `W`.
pub(crate) trait Wire<W>: Sized {
    fn to_wire(&self) -> W;
    fn from_wire(wire: W) -> Result<Self, Invalid>;
}

/// What is wrong with a message, and where.
#[derive(Debug)]
pub(crate) struct Invalid {
    path: String,
    problem: String,
}

impl Invalid {
    fn new(problem: impl Display) -> Self {
        Self { path: String::new(), problem: problem.to_string() }
    }

    fn within(self, parent: impl Display) -> Self {
        let dot = if self.path.is_empty() || self.path.starts_with('[') { "" } else { "." };
        Self { path: format!("{parent}{dot}{}", self.path), ..self }
    }
}

impl From<Invalid> for Error {
    fn from(Invalid { path, problem }: Invalid) -> Self {
        let error = Error::invalid(problem);
        if path.is_empty() { error } else { error.context(path) }
    }
}

impl From<Invalid> for tonic::Status {
    fn from(invalid: Invalid) -> Self {
        crate::status::to_status(invalid.into())
    }
}

/// Reads one field of a message.
pub(crate) fn field<M: Wire<W>, W>(name: &str, wire: W) -> Result<M, Invalid> {
    M::from_wire(wire).map_err(|invalid| invalid.within(name.trim_start_matches("r#")))
}

/// Pairs a struct with a message, field by field: `name`, or `name as wire_name`. A message that is
/// left out reads as the struct's default.
macro_rules! message {
    ($model:ty, $wire:ident { $($field:ident $(as $renamed:ident)?),* $(,)? }) => {
        message!(@pairs $model, $wire { $($field [$($renamed)? $field]),* });
    };
    (@pairs $model:ty, $wire:ident { $($field:ident [$name:ident $($unused:ident)?]),* }) => {
        impl Wire<wire::$wire> for $model {
            fn to_wire(&self) -> wire::$wire {
                #[cfg(test)]
                super::tests::assert_no_other_field(self, &[$(stringify!($field)),*]);
                wire::$wire { $($name: self.$field.to_wire()),* }
            }

            fn from_wire(wire: wire::$wire) -> Result<Self, Invalid> {
                let mut model = Self::default();
                $(model.$field = field(stringify!($name), wire.$name)?;)*
                Ok(model)
            }
        }

        optional!($model, wire::$wire);
    };
}

/// Lets a value that the model always has travel as a message that can be left out.
macro_rules! optional {
    ($model:ty, $wire:ty) => {
        impl Wire<Option<$wire>> for $model {
            fn to_wire(&self) -> Option<$wire> {
                Some(self.to_wire())
            }

            fn from_wire(wire: Option<$wire>) -> Result<Self, Invalid> {
                wire.map_or_else(|| Ok(Self::default()), Self::from_wire)
            }
        }
    };
}

/// Pairs two enums whose variants have the same names. Without a `default`, a value is required.
macro_rules! enumeration {
    ($model:ty, $wire:ident { $($variant:ident),* $(,)? } $(default $default:ident)?) => {
        impl Wire<i32> for $model {
            fn to_wire(&self) -> i32 {
                let pairs = [$((Self::$variant, wire::$wire::$variant)),*];
                let found = pairs.into_iter().find(|(model, _)| model == self);
                // A variant that the schema lacks must be refused, not taken for the default.
                found.map_or(-1, |(_, wire)| wire.into())
            }

            fn from_wire(number: i32) -> Result<Self, Invalid> {
                match wire::$wire::try_from(number) {
                    $(Ok(wire::$wire::$variant) => Ok(Self::$variant),)*
                    $(Ok(wire::$wire::Unspecified) => Ok(Self::$default),)?
                    _ => {
                        let known = [$(wire::$wire::$variant.as_str_name()),*].join(", ");
                        Err(Invalid::new(format_args!("use one of {known}")))
                    }
                }
            }
        }
    };
}

/// Pairs an enum whose variants hold one value each with a oneof: `Variant`, or `Variant as Other`.
/// `$choices` are the oneof's fields, for the error when none is set.
macro_rules! one_of {
    ($model:ty, $wire:ty, $choices:literal { $($variant:ident $(as $renamed:ident)?),* $(,)? }) => {
        one_of!(@pairs $model, $wire, $choices { $($variant [$($renamed)? $variant]),* });
    };
    (@pairs $model:ty, $wire:ty, $choices:literal { $($variant:ident [$name:ident $($unused:ident)?]),* }) => {
        impl Wire<Option<$wire>> for $model {
            fn to_wire(&self) -> Option<$wire> {
                type OneOf = $wire;
                $(if let Self::$variant(value) = self {
                    return Some(OneOf::$name(value.to_wire()));
                })*
                None
            }

            fn from_wire(wire: Option<$wire>) -> Result<Self, Invalid> {
                type OneOf = $wire;
                match wire {
                    $(Some(OneOf::$name(value)) => {
                        field(&super::field_name(stringify!($name)), value).map(Self::$variant)
                    })*
                    None => Err(Invalid::new(concat!("give one of ", $choices))),
                }
            }
        }
    };
}

/// Pairs such an enum with a message that holds only its oneof.
macro_rules! wrapped {
    ($model:ty, $wire:ident { $one_of:ident }) => {
        impl Wire<wire::$wire> for $model {
            fn to_wire(&self) -> wire::$wire {
                wire::$wire { $one_of: self.to_wire() }
            }

            fn from_wire(wire: wire::$wire) -> Result<Self, Invalid> {
                Self::from_wire(wire.$one_of)
            }
        }
    };
}

/// The field of the schema that a oneof's variant stands for.
fn field_name(variant: &str) -> String {
    let spelt = variant.char_indices().flat_map(|(index, letter)| {
        let gap = (index > 0 && letter.is_ascii_uppercase()).then_some('_');
        gap.into_iter().chain([letter.to_ascii_lowercase()])
    });
    spelt.collect()
}

mod change;
mod cleanup;
mod container;
mod image;
mod object;
mod probe;
mod request;
mod scalar;
mod spec;
mod status;
#[cfg(test)]
mod tests;
mod usage;
mod volume;
