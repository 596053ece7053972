//! The kernel's routing, nftables and conntrack interfaces.
//!
//! Routing messages come from `netlink-packet-route`, whose parser rejects a whole message for one
//! attribute that a newer kernel has changed. So it is given only the attributes that we use, one
//! at a time. Netfilter's messages are encoded here.
//!
//! The kernel does a request's work inside the `send` call, waiting for its own locks there. So
//! these sockets are plain blocking ones, used off the async threads.

mod attributes;
pub(crate) mod conntrack;
pub(crate) mod expression;
pub(crate) mod link;
pub(crate) mod nftables;
pub(crate) mod packet_log;
pub(crate) mod qdisc;
pub(crate) mod route;
pub(crate) mod routing_rule;
mod socket;

pub(crate) use self::{
    attributes::{Attrs, Fields, array_at},
    socket::{Message, Requests, Socket, routing_socket, tolerate},
};
