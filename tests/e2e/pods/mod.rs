//! The pod lifecycle, driven by manifests.

mod apply;
mod containers;
mod deadlines;
mod probes;
mod restarts;
mod sets;
mod termination;
mod volumes;

use crate::support::manifests::*;
