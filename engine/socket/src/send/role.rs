//! A socket's part in its conversations, as far as its calls show it.

use std::net::SocketAddr;

use keelgram_ops::settings;
use keelgram_shm::{Flags, Store};
use keelgram_sys::clock::Tick;

/// About what Linux charges a receive buffer for a small datagram.
const KERNEL_DATAGRAM_BYTES: usize = 768;
/// What a receive buffer of the usual size holds of those.
const USUAL_DATAGRAMS: usize = 278;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It spoke first, and to one peer, or has yet to speak.
    Client,
    /// It spoke first, and to several.
    Publisher,
    /// It read first, or has a listed port and several peers.
    Server,
}

impl Role {
    pub fn of(inbox: &Store) -> Self {
        let is_listed = |name: SocketAddr| settings::get().udp_ports.contains(name.port());
        match (inbox.has(Flags::ANSWERS), inbox.has(Flags::SEVERAL_PEERS)) {
            (true, _) => Self::Server,
            (false, true) if inbox.names().local.is_some_and(is_listed) => Self::Server,
            (false, true) => Self::Publisher,
            (false, false) => Self::Client,
        }
    }
}

/// Follows where one process sends from a UDP socket, and keeps the socket's role up to date.
#[derive(Default)]
pub(crate) struct Audience {
    latest: Option<SocketAddr>,
    noted_at: Tick,
}

impl Audience {
    #[inline(always)]
    pub fn note_send(
        &mut self,
        own: &Store,
        destination: SocketAddr,
        has_read: impl FnOnce() -> bool,
        now: Tick,
    ) {
        match self.latest.replace(destination) {
            None => note_first_send(own, has_read()),
            Some(previous) if self.noted_at != now && previous != destination => {
                self.noted_at = now;
                note_another_peer(own, now);
            }
            Some(_) => {}
        }
    }
}

#[cold]
fn note_first_send(own: &Store, has_read: bool) {
    if !own.has(Flags::ASKS) && !own.has(Flags::ANSWERS) {
        own.set(if has_read { Flags::ANSWERS } else { Flags::ASKS }, true);
    }
}

/// A server of several peers queues no more datagrams than its kernel socket would.
#[cold]
fn note_another_peer(own: &Store, now: Tick) {
    if !own.has(Flags::SEVERAL_PEERS) {
        own.set(Flags::SEVERAL_PEERS, true);
    }
    if Role::of(own) == Role::Server {
        let datagrams = own.state().receive_buffer_bytes() / KERNEL_DATAGRAM_BYTES;
        own.keep_short(datagrams.max(USUAL_DATAGRAMS), now);
    }
}
