//! Conversions between the model and the gRPC messages.
//!
//! A new field needs no change here: give it the same name in the model and in the schema. A field
//! that only the schema has does not compile, and one that only the model has fails the tests.
//! A new message, enum or oneof is one more `message!`, `enumeration!` or `one_of!`.

use std::fmt::Display;

use cubelet_sandbox_core::Error;

/// A model type that converts to and from the protobuf type `W`.
pub(crate) trait Wire<W>: Sized {
    fn to_wire(&self) -> W;
    fn from_wire(wire: W) -> Result<Self, Invalid>;
}

/// An invalid field of a message, with its path.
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

include!(concat!(env!("OUT_DIR"), "/schema_fields.rs"));

/// Converts between a struct and a message whose fields have the same names. If some differ, list
/// them all: `name`, or `name as wire_name`. A missing message reads as the struct's default.
macro_rules! message {
    ($name:ident) => {
        message_with_schema_fields!($name, $name);
    };
    ($model:ty, $wire:ident) => {
        message_with_schema_fields!($model, $wire);
    };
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

/// Converts a required value of the model to and from an optional message.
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

/// Converts between two enums whose variants have the same names. Without a `default`, a value is required.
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

/// Converts between an enum of one-value variants and a oneof: `Variant`, or `Variant as Other`.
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
                        field(&heck::ToSnakeCase::to_snake_case(stringify!($name)), value).map(Self::$variant)
                    })*
                    None => Err(Invalid::new(concat!("give one of ", $choices))),
                }
            }
        }
    };
}

/// Converts between such an enum and a message that holds only its oneof.
macro_rules! one_of_message {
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

mod audit;
mod build;
mod change;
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
