//! Manifests, objects, and the differences from a snapshot.

use cubelet_sandbox_core::{
    adapter::{DiffEntry, DiffKind},
    object::ObjectKey,
};
use cubelet_service::{Action, Applied, ImportRequest};
use prost_types::{ListValue, NullValue, Struct, value::Kind};
use serde_json::{Map, Value};

use super::{Invalid, Wire, field};
use crate::{ApplyRequest, ApplyResponse, Manifest, ManifestFile, wire};

message!(DiffEntry);
enumeration!(DiffKind, DiffKind { Added, Changed, Deleted });

message!(ImportRequest, ImportOptions);

message!(ManifestFile);
message!(ApplyRequest);
message!(ApplyResponse);
enumeration!(Action, ObjectAction { Created, Configured, Unchanged, Deleted, NotFound });

impl Wire<wire::ObjectKey> for ObjectKey {
    fn to_wire(&self) -> wire::ObjectKey {
        let (namespace, name) = (self.namespace.to_string(), self.name.to_string());
        wire::ObjectKey { kind: self.kind.to_wire(), namespace, name }
    }

    fn from_wire(wire: wire::ObjectKey) -> Result<Self, Invalid> {
        Ok(Self::new(field("kind", wire.kind)?, &wire.namespace, &wire.name))
    }
}

impl Wire<wire::ObjectResult> for Applied {
    fn to_wire(&self) -> wire::ObjectResult {
        wire::ObjectResult { key: Some(self.key.to_wire()), action: self.action.to_wire() }
    }

    fn from_wire(wire: wire::ObjectResult) -> Result<Self, Invalid> {
        Ok(Self::new(field("key", wire.key.unwrap_or_default())?, field("action", wire.action)?))
    }
}

impl Wire<wire::Object> for Manifest {
    fn to_wire(&self) -> wire::Object {
        let manifest = self.json.as_object().map(to_struct);
        wire::Object { key: Some(self.key.to_wire()), manifest }
    }

    fn from_wire(wire: wire::Object) -> Result<Self, Invalid> {
        let json = from_struct(wire.manifest.unwrap_or_default());
        Ok(Self::new(field("key", wire.key.unwrap_or_default())?, json))
    }
}

fn to_struct(map: &Map<String, Value>) -> Struct {
    Struct { fields: map.iter().map(|(key, value)| (key.clone(), to_value(value))).collect() }
}

fn from_struct(Struct { fields }: Struct) -> Value {
    fields.into_iter().map(|(key, value)| (key, from_value(value))).collect()
}

fn to_value(json: &Value) -> prost_types::Value {
    let kind = match json {
        Value::Null => Kind::NullValue(NullValue::NullValue.into()),
        Value::Bool(holds) => Kind::BoolValue(*holds),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text.clone()),
        Value::Array(items) => {
            Kind::ListValue(ListValue { values: items.iter().map(to_value).collect() })
        }
        Value::Object(map) => Kind::StructValue(to_struct(map)),
    };
    prost_types::Value { kind: Some(kind) }
}

fn from_value(value: prost_types::Value) -> Value {
    match value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(holds)) => holds.into(),
        // Protobuf has only doubles here, and `replicas: 3.0` would not apply again.
        Some(Kind::NumberValue(number)) if number.fract() == 0.0 => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(from_value).collect(),
        Some(Kind::StructValue(map)) => from_struct(map),
    }
}
