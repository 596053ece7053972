//! Runs a test on a throw-away host, and checks it for leaks.
