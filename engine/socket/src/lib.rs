//! Routed sockets.
//!
//! A socket belongs to no one process. What its holders must agree on lives in its inbox; a
//! [`Socket`] is one process's view, shared by all of that process's descriptors for it. The
//! descriptors stay the program's, and calls that need one take it as `fd`.
//!
//! A socket is made of parts. Each is a module with its own private state, and with a type that
//! borrows the socket for one call:
//!
//! | Part | Job |
//! |---|---|
//! | [`udp::Udp`], [`rds::Rds`] | Names, and what else only one kind of socket has. |
//! | `UdpSender`, `RdsSender` | Check a send as Linux would, and turn refusals into errors. |
//! | `Sender` | Finds a datagram's path, and writes it there. |
//! | `Gate`, `Blocked` | Decide whether it must wait, and remember for whom. |
//! | `Repeater` | Sends as the last call did, with nothing decided again. |
//! | `Receiver` | Reads the inbox and the kernel socket as one queue. |
//! | [`wait::Waiter`] | Says when the socket is ready, and what to sleep on until then. |
//! | `Affinity` | Chooses the shard that serves it between hosts. |
//! | `Door`, `DoorServer` | Let other processes in. |
//! | [`Descriptors`], [`Options`] | Follow what the program does to the kernel socket. |
//! | [`Service`], [`handover::Handover`] | Run background tasks, and pass the socket on. |
//!
//! A [`Lane`] makes the plainest sends and receives with less. What the process's sockets share is in the [`Runtime`].

mod affinity;
mod backpressure;
mod capture;
mod descriptors;
mod door;
pub mod handover;
mod inbound;
mod lane;
pub mod lifecycle;
mod mapped_inboxes;
mod multicast;
mod options;
mod place;
mod pool;
pub mod rds;
mod receive;
mod registry;
mod remote;
mod runtime;
mod send;
mod service;
mod socket;
pub mod survey;
#[cfg(test)]
mod tests;
pub mod udp;
pub mod wait;

pub use descriptors::Descriptors;
pub use keelgram_net::ShardSet;
pub use keelgram_proto::{Kind, MAX_MESSAGE_BYTES};
pub use keelgram_shm::Names;
pub use lane::{Lane, Traffic};
pub use options::Options;
pub use receive::call::RESTART;
pub use registry::Registry;
pub use runtime::{Frozen, Runtime};
pub use service::{Service, WritableNotifier};
pub use socket::Socket;
pub use udp::send::Sent;
