//! The network on a throw-away host, with bare namespaces as sandboxes and as the outside world.

mod changes;
mod dns;
mod egress;
mod firewalls;
mod holdings;
mod lifecycle;
mod ports;
mod rig;
mod traffic;
