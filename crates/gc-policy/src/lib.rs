//! Decides what a container node should remove.
