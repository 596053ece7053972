//! End-to-end tests: the real `cubelet` on a throw-away host, with a leak check after each.

mod api;
mod bad_input;
mod classes;
mod cleanup;
mod commands;
mod containerd;
mod crashes;
mod damage;
mod faults;
mod images;
mod kubernetes;
mod leaving;
mod limits;
mod logs;
mod manual;
mod monitoring;
mod network;
mod package;
mod pods;
mod pools;
mod recovery;
mod run;
mod sdk;
mod support;
mod unruly;
mod upgrades;
