//! Addresses, links, port maps and egress rules for Cubelet sandboxes.
