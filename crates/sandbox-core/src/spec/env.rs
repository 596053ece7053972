//! Where a container's variables come from.

use serde::{Deserialize, Serialize};

use crate::{Quantity, text::is_default};

/// An environment variable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct EnvVar {
    /// Its name.
    pub name: String,
    /// Its value.
    #[serde(skip_serializing_if = "is_default")]
    pub value: String,
    /// Where its value comes from instead.
    #[serde(skip_serializing_if = "is_default")]
    pub value_from: Option<EnvSource>,
}

impl EnvVar {
    /// Makes a variable with a fixed value.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into(), value_from: None }
    }
}

/// Where a variable's value comes from. It is read at each start of the container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum EnvSource {
    /// A field of the sandbox.
    FieldRef(FieldRef),
    /// A limit or request of a container.
    ResourceFieldRef(ResourceFieldRef),
    /// A key of a ConfigMap.
    ConfigMapKeyRef(KeyRef),
    /// A key of a Secret.
    SecretKeyRef(KeyRef),
}

/// A field of the sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct FieldRef {
    /// A path such as `metadata.name`, `metadata.labels['app']` or `status.podIP`.
    pub field_path: String,
}

/// A limit or request of a container.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ResourceFieldRef {
    /// The container. For a variable, its own by default.
    #[serde(skip_serializing_if = "is_default")]
    pub container_name: String,
    /// `limits.cpu`, `limits.memory`, `requests.cpu` or `requests.memory`.
    pub resource: String,
    /// The unit of the answer, which is rounded up. The default is 1.
    #[serde(skip_serializing_if = "is_default")]
    pub divisor: Option<Quantity>,
}

/// A key of a ConfigMap or a Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct KeyRef {
    /// The object's name.
    pub name: String,
    /// The key.
    pub key: String,
    /// Leave the variable unset if either is missing.
    #[serde(skip_serializing_if = "is_default")]
    pub optional: bool,
}

/// Every key of an object as a variable. One of the two references is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct EnvFrom {
    /// Goes in front of each name.
    #[serde(skip_serializing_if = "is_default")]
    pub prefix: String,
    /// A ConfigMap.
    #[serde(skip_serializing_if = "is_default")]
    pub config_map_ref: Option<ObjectRef>,
    /// A Secret.
    #[serde(skip_serializing_if = "is_default")]
    pub secret_ref: Option<ObjectRef>,
}

/// Names a ConfigMap or a Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct ObjectRef {
    /// The object's name.
    pub name: String,
    /// A missing object is no error.
    #[serde(skip_serializing_if = "is_default")]
    pub optional: bool,
}
