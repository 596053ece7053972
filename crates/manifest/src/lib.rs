//! Reads Kubernetes manifests as Cubelet objects.
