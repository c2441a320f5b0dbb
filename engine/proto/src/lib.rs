//! The protocol between hosts, with no I/O, threads or clock. `docs/protocol.md` specifies it.
//!
//! Each process has one [`Endpoint`]. A *flow* is the numbered datagrams from one of its sockets to
//! one address and port. Discovery attaches a flow to a *session*, which joins two endpoints at a
//! pair of addresses. A session uses one *connection* at a time: a control and a data channel on one
//! *path*. A datagram stays in its flow's queue until it is acknowledged, so sessions and connections
//! can be replaced at any moment.
//!
//! The modules are layers, and each uses only those before it:
//!
//! | Module | Job |
//! |---|---|
//! | `wire` | Encodes and decodes messages. |
//! | `context` | What every layer shares: the host, the time, timers, channels and memory accounts. |
//! | `flow` | Queues one socket's datagrams for one destination. |
//! | `session` | Carries flows to one peer, and replaces failed connections. |
//! | `acceptor` | Checks incoming connections, and hands them to their sessions. |
//! | `discovery` | Finds each flow its session, or sends it through the kernel. |
//! | `parking` | Keeps a session's input while the kernel is asked which socket it is for. |
//! | `endpoint` | Takes input, and hands it to the layer that it concerns. |
//!
//! [`group`] is a protocol of its own, for multicast, whose messages travel in ordinary flows.
//!
//! A layer that needs one above it raises an event, which the endpoint dispatches before it returns.
//!
//! No table is hashed: peers choose some of the keys, and a simulator's seed must replay exactly.

#![forbid(unsafe_code)]

mod acceptor;
mod config;
mod context;
mod datagram;
mod discovery;
mod endpoint;
mod flow;
pub mod group;
mod host;
pub mod link;
mod metric;
mod pacer;
mod parking;
mod reason;
mod secrets;
mod session;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(test), allow(dead_code))]
mod simulator;
mod wire;

pub use config::{Config, Limits, LocalNetwork};
pub use context::Inquiry;
pub use datagram::{Envelope, FlowSeq, Kind, MAX_MESSAGE_BYTES, MAX_UDP_BYTES};
pub use endpoint::{Endpoint, Sending, Standing};
pub use flow::{FlushMark, QueuedMessage};
pub use host::{Backlog, Delivery, Host, Inlet, Located, Notice, SendPolicy};
pub use link::LinkKind;
pub use metric::Metric;
pub use pacer::Pacer;
pub use reason::{Fallback, Loss, Refusal, SendError};
pub use session::{Path, SessionSummary};
#[cfg(any(test, fuzzing))]
pub use simulator::fuzz;
pub use wire::discovery::{QUERY_BYTES, Query};
pub use wire::greeting::Cause;
pub use wire::{FlowAddrs, Listener};
