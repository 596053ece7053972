//! End-to-end tests of Cubelet.
