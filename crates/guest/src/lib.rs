//! Commands, terminals and files inside a running sandbox.
