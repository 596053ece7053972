//! Numbers, text, times and collections.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use cubelet_sandbox_core::{
    Digest, ImageRef, Name, Namespace, Quantity, SandboxId, Selector, Signal, Timestamp,
    object::Kind, spec::Destination,
};

use super::{Invalid, Wire};

const NANOS_PER_SECOND: i64 = 1_000_000_000;

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Wire<Self> for $type {
            fn to_wire(&self) -> Self {
                self.to_owned()
            }

            fn from_wire(wire: Self) -> Result<Self, Invalid> {
                Ok(wire)
            }
        }
    )*};
}

unchanged!(bool, f64, i32, u32, u64, String, Vec<u8>, BTreeMap<String, String>);

macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl Wire<String> for $type {
            fn to_wire(&self) -> String {
                self.to_string()
            }

            fn from_wire(text: String) -> Result<Self, Invalid> {
                text.parse().map_err(Invalid::new)
            }
        }
    )*};
}

as_text!(Destination, IpAddr, Ipv4Addr, Kind, Quantity, Selector, Signal);
as_text!(Digest, ImageRef, Name, Namespace, cubelet_sandbox_core::audit::AuditKind);

/// An ID that is yet to be given is empty.
impl Wire<String> for SandboxId {
    fn to_wire(&self) -> String {
        if *self == Self::default() { String::new() } else { self.to_string() }
    }

    fn from_wire(text: String) -> Result<Self, Invalid> {
        if text.is_empty() { Ok(Self::default()) } else { text.parse().map_err(Invalid::new) }
    }
}

impl Wire<String> for PathBuf {
    fn to_wire(&self) -> String {
        self.to_string_lossy().into_owned()
    }

    fn from_wire(text: String) -> Result<Self, Invalid> {
        Ok(text.into())
    }
}

impl Wire<u32> for u16 {
    fn to_wire(&self) -> u32 {
        (*self).into()
    }

    fn from_wire(number: u32) -> Result<Self, Invalid> {
        number.try_into().map_err(|_| Invalid::new(format_args!("{number} is more than 65535")))
    }
}

impl Wire<u32> for usize {
    fn to_wire(&self) -> u32 {
        (*self).try_into().unwrap_or(u32::MAX)
    }

    fn from_wire(number: u32) -> Result<Self, Invalid> {
        Ok(number as Self)
    }
}

/// For a number whose zero must show in JSON.
impl Wire<Option<i32>> for i32 {
    fn to_wire(&self) -> Option<i32> {
        Some(*self)
    }

    fn from_wire(number: Option<i32>) -> Result<Self, Invalid> {
        Ok(number.unwrap_or_default())
    }
}

impl Wire<prost_types::Timestamp> for Timestamp {
    fn to_wire(&self) -> prost_types::Timestamp {
        prost_types::Timestamp {
            seconds: self.unix_nanos().div_euclid(NANOS_PER_SECOND),
            nanos: self.unix_nanos().rem_euclid(NANOS_PER_SECOND) as i32,
        }
    }

    fn from_wire(time: prost_types::Timestamp) -> Result<Self, Invalid> {
        let nanos =
            i128::from(time.seconds) * i128::from(NANOS_PER_SECOND) + i128::from(time.nanos);
        Ok(Self::from_unix_nanos(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64))
    }
}

optional!(Timestamp, prost_types::Timestamp);

impl Wire<prost_types::Duration> for Duration {
    fn to_wire(&self) -> prost_types::Duration {
        let seconds = self.as_secs().try_into().unwrap_or(i64::MAX);
        prost_types::Duration { seconds, nanos: self.subsec_nanos() as i32 }
    }

    fn from_wire(duration: prost_types::Duration) -> Result<Self, Invalid> {
        match (duration.seconds.try_into(), duration.nanos.try_into()) {
            (Ok(seconds), Ok(nanos)) => Ok(Self::new(seconds, nanos)),
            _ => Err(Invalid::new("a duration cannot be negative")),
        }
    }
}

optional!(Duration, prost_types::Duration);

impl<M: Wire<W>, W> Wire<Option<W>> for Option<M> {
    fn to_wire(&self) -> Option<W> {
        self.as_ref().map(M::to_wire)
    }

    fn from_wire(wire: Option<W>) -> Result<Self, Invalid> {
        wire.map(M::from_wire).transpose()
    }
}

impl<M: Wire<W>, W> Wire<Vec<W>> for Vec<M> {
    fn to_wire(&self) -> Vec<W> {
        self.iter().map(M::to_wire).collect()
    }

    fn from_wire(wire: Vec<W>) -> Result<Self, Invalid> {
        let read = |(index, item)| {
            M::from_wire(item).map_err(|invalid| invalid.within(format_args!("[{index}]")))
        };
        wire.into_iter().enumerate().map(read).collect()
    }
}

impl<M: Wire<W>, W> Wire<W> for Arc<M> {
    fn to_wire(&self) -> W {
        M::to_wire(self)
    }

    fn from_wire(wire: W) -> Result<Self, Invalid> {
        M::from_wire(wire).map(Arc::new)
    }
}
