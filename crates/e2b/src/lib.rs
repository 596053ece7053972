//! An E2B-compatible HTTP API and port proxy.
