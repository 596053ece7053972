#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod containers;
mod images;
mod setting;

pub use containers::{Container, ContainerPolicy, ContainerReason, ContainerRemoval};
pub use images::{
    Filesystem, Image, ImagePlan, ImagePolicy, ImageReason, ImageRemoval, Layer, Space,
};
pub use setting::PolicyError;
