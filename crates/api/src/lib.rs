//! Cubelet's gRPC schema, server and client.
