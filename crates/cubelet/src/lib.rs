//! Runs isolated sandboxes for untrusted code.
