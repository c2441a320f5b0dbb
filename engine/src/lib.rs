//! Reliable, ordered datagrams over shared memory, verbs and TCP.
//!
//! This is the engine behind `libkeelgram.so`. Rust programs can use it directly, with no preloading,
//! through [`RdsSocket`]; `examples/echo.rs` in this crate shows a server and a client.
//!
//! # Stability
//!
//! [`RdsSocket`] and [`flush`] are the whole public interface. The modules that this documentation
//! hides serve the preloaded library and the `keelgram` command. They are unstable: any release may
//! change or remove them.

mod api;
mod inbox;
mod rhythm;

pub use api::{RdsSocket, flush};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use inbox::fuzz;

// Sends go socket → (inbox | net → session → link). Arrivals come back through `socket::remote`.
#[doc(hidden)]
pub mod background;
#[doc(hidden)]
pub use keelgram_proto as envelope;
#[doc(hidden)]
pub mod link;
#[doc(hidden)]
pub mod log;
#[doc(hidden)]
pub mod net;
#[doc(hidden)]
pub mod renumber;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod socket;
#[doc(hidden)]
pub mod stats;
#[doc(hidden)]
pub mod sys;
#[doc(hidden)]
pub mod wait;
