//! Reliable, ordered datagrams over shared memory, verbs and TCP.
//!
//! This is the engine behind `libkeelgram.so`. Rust programs can use it directly, with no preloading,
//! through [`RdsSocket`]; `examples/echo.rs` in this crate shows a server and a client.
//!
//! # Stability
//!
//! [`RdsSocket`] and [`flush`] are the whole public interface. The other `keelgram-*` crates serve
//! this one, the preloaded library and the `keelgram` command, and any release may change them.

mod api;

pub use api::{RdsSocket, flush};
