//! The protocol between engines, with no I/O, threads or clock.
//!
//! A *flow* is the numbered datagrams from one socket of this process to one address and port.
//! Discovery ties a flow to a *session*, which joins two engines at a pair of addresses. A session
//! uses one *connection* at a time: a control and a data channel on one *path*. A datagram stays in
//! its flow's queue until acknowledged, so sessions and connections can be replaced at any moment.
//!
//! A driver calls [`Engine::set_time`], then any `handle_*` method or [`Engine::send`], then
//! [`Engine::transmit`], and comes back by [`Engine::deadline`]. Both `net` and the simulator do.

#![forbid(unsafe_code)]

mod absences;
mod acknowledging;
mod answering;
mod asking;
mod blockage;
mod config;
mod control;
mod detour;
mod engine;
mod failover;
mod flow;
mod handshake;
mod host;
mod lifecycle;
mod paths;
mod queue;
mod recall;
mod receiving;
mod replay;
mod secrets;
mod sending;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(test), allow(dead_code))]
mod simulator;
mod stalling;
mod state;
mod summary;
mod timers;
mod transmit;
pub mod wire;

pub use config::{Config, Limits, Locality};
pub use engine::Engine;
pub use host::{Backlog, Host, Links, Located, Notice, Terms};
pub use sending::Hindrance;
#[cfg(any(test, fuzzing))]
pub use simulator::fuzz;
