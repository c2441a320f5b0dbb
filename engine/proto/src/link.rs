//! What the protocol needs from a link: reliable, ordered channels of packets.
//!
//! A link knows nothing of sessions, and never blocks.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};

/// The most private data that `connect`, `accept` and `reject` carry. Receivers may see it padded
/// with zeros.
pub const GREETING_BYTES: usize = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LinkKind {
    Verbs,
    Tcp,
    /// Between endpoints on one machine. It has no listeners, and is never named on the wire.
    Shm,
}

/// Names one channel of one link. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ChannelId(pub u64);

/// The channel takes no more until it reports [`Event::Writable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

/// Why a channel ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer closed it, lost its adapter, or died.
    Closed,
    /// The peer's host answered that nobody listens.
    NoListener,
    /// The path stopped carrying packets, or the adapter went away.
    PathFailed,
}

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A peer asks for a channel. Answer with `accept` or `reject`.
    Requested {
        channel: ChannelId,
        local: IpAddr,
        peer: IpAddr,
        greeting: &'a [u8],
    },
    /// The channel carries packets from now on. `greeting` is empty on the accepting side.
    Established {
        channel: ChannelId,
        greeting: &'a [u8],
    },
    /// The peer called `reject`. The channel is gone.
    Rejected {
        channel: ChannelId,
        greeting: &'a [u8],
    },
    Packet {
        channel: ChannelId,
        bytes: &'a [u8],
    },
    /// The latest value that the peer passed to `acknowledge`.
    Acknowledged {
        channel: ChannelId,
        value: u64,
    },
    Writable {
        channel: ChannelId,
    },
    /// The channel is gone.
    Ended {
        channel: ChannelId,
        why: Ending,
    },
    /// The addresses at which the link listens have changed.
    ListenersChanged,
}

pub trait Link {
    /// The longest packet that `send` takes and that can be received.
    fn max_packet_bytes(&self) -> usize;

    /// Starts to open a channel. It has no deadline of its own: `close` abandons it.
    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId>;
    /// The same for [`LinkKind::Shm`], which finds an endpoint by its id.
    fn connect_by_id(&mut self, _endpoint: u64, _greeting: &[u8]) -> io::Result<ChannelId> {
        Err(io::ErrorKind::Unsupported.into())
    }
    fn accept(&mut self, channel: ChannelId, greeting: &[u8]);
    fn reject(&mut self, channel: ChannelId, greeting: &[u8]);
    /// Ends a channel at once. No further event names it. What was flushed arrives if the path and
    /// the peer take it without delay.
    fn close(&mut self, channel: ChannelId);

    /// Copies one packet into the channel's queue. It leaves when the driver flushes the link, or
    /// later if the peer has no room.
    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy>;
    /// Tells the peer a number that only grows. Values may be merged; the last always arrives.
    fn acknowledge(&mut self, channel: ChannelId, value: u64);
    /// A link that must poll for acknowledgements does so only on the channels named here, so that
    /// idle ones cost nothing.
    fn poll_acks(&mut self, _: ChannelId, _is_on: bool) {}
    /// Tests the path with something that the peer's adapter or kernel answers even while its process
    /// is stopped. A dead path ends the channel with [`Ending::PathFailed`].
    fn heartbeat(&mut self, channel: ChannelId);
}

/// The links that a process has open.
pub trait Links {
    fn get(&mut self, kind: LinkKind) -> Option<&mut dyn Link>;
}
