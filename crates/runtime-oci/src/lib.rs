//! Cubelet's built-in container runtime.
