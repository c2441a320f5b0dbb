//! Links move packets between two engines over reliable, ordered channels.
//!
//! A link knows nothing of sessions, never blocks, and is used under its owner's lock. It has two
//! descriptors, so that a thread waiting for data is not woken by connection management.

mod poller;
pub(crate) mod ports;
pub mod rails;
mod sockaddr;
mod tcp;
mod verbs;
pub(crate) mod watcher;

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use keelgram_ops::settings;
pub use keelgram_proto::link::{Busy, ChannelId, Ending, Event, GREETING_BYTES, LinkKind};

pub use self::verbs::budget::{LockedMemory, locked_memory};
pub use self::verbs::checkup::{Checkup, Granted, check_ports};
pub use self::verbs::survey::{Device, check_rdma_core, devices};

/// Opens a link with no rails. A verbs link opens even without a device, and waits for one.
pub fn open(kind: LinkKind) -> io::Result<Box<dyn Link>> {
    Ok(match kind {
        LinkKind::Verbs => Box::new(verbs::VerbsLink::new()?),
        LinkKind::Tcp => Box::new(tcp::TcpLink::new()?),
    })
}

/// How long a path may leave a packet unanswered. With the wait for the next heartbeat, an idle
/// channel finds silent loss in four intervals.
fn path_timeout() -> Duration {
    settings::get().heartbeat.saturating_mul(3)
}

/// How often a link looks at channels that have unanswered packets.
fn watch_interval() -> Duration {
    settings::get().heartbeat / 2
}

type Greeting = [u8; GREETING_BYTES];

/// As much of `bytes` as fits in a greeting, then zeros.
fn padded(bytes: &[u8]) -> Greeting {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

type Sink<'a> = &'a mut dyn FnMut(Event<'_>);

impl keelgram_proto::link::Link for Box<dyn Link> {
    fn max_packet_bytes(&self) -> usize {
        (**self).max_packet_bytes()
    }

    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId> {
        (**self).connect(from, to, greeting)
    }

    fn accept(&mut self, channel: ChannelId, greeting: &[u8]) {
        (**self).accept(channel, greeting);
    }

    fn reject(&mut self, channel: ChannelId, greeting: &[u8]) {
        (**self).reject(channel, greeting);
    }

    fn close(&mut self, channel: ChannelId) {
        (**self).close(channel);
    }

    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy> {
        (**self).send(channel, parts)
    }

    fn acknowledge(&mut self, channel: ChannelId, value: u64) {
        (**self).acknowledge(channel, value);
    }

    fn poll_acks(&mut self, channel: ChannelId, is_on: bool) {
        (**self).heed_acknowledgements(channel, is_on);
    }

    fn heartbeat(&mut self, channel: ChannelId) {
        (**self).heartbeat(channel);
    }
}

/// Both `poll` and `service` may report any event.
pub trait Link: Send {
    /// Listens on exactly these local addresses, now and whenever they become usable. Channels on
    /// any other address end.
    fn set_rails(&mut self, rails: &[IpAddr]);
    /// Where peers can connect now: one entry for each rail that this link can use.
    fn listeners(&self) -> Vec<SocketAddr>;
    /// The longest packet that `send` takes and that can be received.
    fn max_packet_bytes(&self) -> usize;

    /// Starts to open a channel. It has no deadline of its own: `close` abandons it.
    fn connect(&mut self, from: IpAddr, to: SocketAddr, greeting: &[u8]) -> io::Result<ChannelId>;
    fn accept(&mut self, channel: ChannelId, greeting: &[u8]);
    fn reject(&mut self, channel: ChannelId, greeting: &[u8]);
    /// Ends a channel at once. No further event names it. What was flushed arrives if the path and
    /// the peer take it without delay.
    fn close(&mut self, channel: ChannelId);
    /// The local and remote TCP ports of an open channel, if it has such.
    fn ports(&self, _: ChannelId) -> Option<[u16; 2]> {
        None
    }

    /// Copies one packet into the channel's queue. It leaves by the next `flush` if the peer has
    /// room, and otherwise in a later `poll` or `service`.
    fn send(&mut self, channel: ChannelId, parts: &[IoSlice<'_>]) -> Result<(), Busy>;
    /// Tells the peer a number that only grows. Values may be merged; the last always arrives.
    fn acknowledge(&mut self, channel: ChannelId, value: u64);
    /// A link that must look for acknowledgements does so only on the channels named here, so that
    /// idle ones cost a `poll` nothing.
    fn heed_acknowledgements(&mut self, _: ChannelId, _is_heeding: bool) {}
    /// Tests the path with something the peer's adapter or kernel answers even while its process is
    /// stopped. A dead path ends the channel with [`Ending::PathFailed`].
    fn heartbeat(&mut self, channel: ChannelId);
    fn flush(&mut self);

    /// Reports packets, acknowledgements and free space. Cheap enough to spin on. An
    /// acknowledgement alone may not make `data_fd` readable.
    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>));
    /// For a spin, after `poll`: watches for packets alone, for a fraction of a microsecond or until
    /// one comes. A link that would need a system call does nothing.
    fn linger(&mut self, _: &mut dyn FnMut(Event<'_>)) {}
    /// Asks for `data_fd` to turn readable at the next packet. `poll` once more before sleeping.
    fn arm(&mut self);
    fn data_fd(&self) -> BorrowedFd<'_>;

    /// Handles connection and device events, and returns when it next needs to run unprompted.
    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant>;
    /// Readable when `service` has work.
    fn service_fd(&self) -> BorrowedFd<'_>;
}
