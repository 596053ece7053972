//! Pulls, imports and unpacks OCI images for Cubelet.
