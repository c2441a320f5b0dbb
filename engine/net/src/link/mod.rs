//! Links move packets between two engines over reliable, ordered channels.
//!
//! A link knows nothing of sessions, never blocks, and is used under its owner's lock. It has two
//! descriptors, so that a thread waiting for data is not woken by connection management.

mod poller;
pub(crate) mod ports;
pub mod rails;
pub(crate) mod shm;
mod sockaddr;
mod tcp;
mod verbs;
pub(crate) mod watcher;

use std::any::Any;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use keelgram_ops::settings;
pub use keelgram_proto::link::{Busy, ChannelId, Ending, Event, GREETING_BYTES, Link, LinkKind};

pub use self::verbs::budget::{LockedMemory, locked_memory};
pub use self::verbs::checkup::{Checkup, Granted, check_ports};
pub use self::verbs::fabric::Fabric;
pub use self::verbs::survey::{Device, check_rdma_core, devices};

/// Opens a link with no rails. A verbs link opens even without a device, and waits for one.
pub fn open(kind: LinkKind) -> io::Result<Box<dyn Transport>> {
    Ok(match kind {
        LinkKind::Verbs => Box::new(verbs::VerbsLink::new()?),
        LinkKind::Tcp => Box::new(tcp::TcpLink::new()?),
        LinkKind::Shm => Box::new(shm::ShmLink::new()?),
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

/// Runs a function on a link under its owner's lock, and gives the owner the events that result.
pub type Owner<'a> = &'a dyn Fn(&mut dyn FnMut(&mut dyn Transport, Sink<'_>));

/// The part of a link that makes slow calls. It takes the owner's lock only between them.
pub trait Manager: Send {
    /// Call before each [`Transport::service`]. Returns when it next needs to run unprompted.
    fn run(&mut self, now: Instant, owner: Owner<'_>) -> Option<Instant>;
}

/// A link as its driver sees it. Both `poll` and `service` may report any event.
pub trait Transport: Link + Send + Any {
    /// For an owner with a lock. Until then, `set_rails` and `service` do the manager's work too.
    fn take_manager(&mut self) -> Option<Box<dyn Manager>> {
        None
    }

    /// Listens on exactly these local addresses, now and whenever they become usable. Channels on
    /// any other address end.
    fn set_rails(&mut self, rails: &[IpAddr]);
    /// For a link that finds engines by their ids: listens under this one, or stops.
    fn set_id(&mut self, _engine: Option<u64>) {}
    /// Where peers can connect now: one entry for each rail that this link can use.
    fn listeners(&self) -> Vec<SocketAddr>;
    /// The local and remote TCP ports of an open channel, if it has such.
    fn ports(&self, _: ChannelId) -> Option<[u16; 2]> {
        None
    }

    /// Sends what was queued. What the peer has no room for leaves in a later `poll` or `service`.
    fn flush(&mut self);

    /// Reports packets, acknowledgements and free space. Cheap enough to spin on. An
    /// acknowledgement alone may not make `data_fd` readable.
    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>));
    /// For a spin, after `poll`: watches for packets alone, for a fraction of a microsecond or until
    /// one comes. A link that would need a system call does nothing.
    fn busy_poll(&mut self, _: &mut dyn FnMut(Event<'_>)) {}
    /// Asks for `data_fd` to turn readable at the next packet. `poll` once more before sleeping.
    fn arm(&mut self);
    fn data_fd(&self) -> BorrowedFd<'_>;

    /// Handles connection and device events, and returns when it next needs to run unprompted.
    fn service(&mut self, now: Instant, sink: &mut dyn FnMut(Event<'_>)) -> Option<Instant>;
    /// Readable when `service` has work.
    fn service_fd(&self) -> BorrowedFd<'_>;
}
