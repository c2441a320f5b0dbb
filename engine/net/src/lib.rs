//! Datagrams between hosts: runs `keelgram-proto` on real links.
//!
//! The calling thread posts and polls. The background thread does the rest, and takes over the
//! polling when no thread of the program has done it lately.

mod armed_wait;
mod coalescer;
mod discovery_socket;
mod driver;
mod host;
mod inquiries;
mod lease;
pub mod link;
mod link_set;
mod net;
mod queue_budget;
pub mod ring;
mod rows;
mod shards;
mod shared_port;
mod sockets;
mod takeover;
mod tasks;
mod turns;

pub use armed_wait::ArmedWait;
pub use discovery_socket::DiscoverySocket;
pub use net::Net;
pub use shards::{Claimant, ShardSet, Shards};
pub use sockets::Sockets;
