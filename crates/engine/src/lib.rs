//! The embeddable engine that owns sandboxes for their whole life.
