//! Who waits when a socket is full.
//!
//! The wait should fall on whoever caused it. So a socket with several peers writes past a full
//! receiver's quota rather than keep the others waiting, and a client that lets its own socket fill
//! may ask for no more. No thread waits for a socket that only it could read.

use std::net::SocketAddr;
use std::time::Duration;

use keelgram_ops::settings;
use keelgram_proto::Loss;
use keelgram_shm::{Flags, Level, Share, Store};
use keelgram_sys::clock::Tick;
use smallvec::SmallVec;

use crate::send::role::Role;

/// What a request is charged beyond its payload, so that empty ones are bounded too.
const REQUEST_OVERHEAD_BYTES: usize = 64;
const MAX_SHARES: usize = 32;

/// What becomes of a datagram for a stalled socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Write,
    Wait,
    Drop(Loss),
}

/// Whether the sending thread is the one that would have to make room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reader {
    Another,
    /// It read last, or nobody has, and another thread or process might read next.
    ProbablySender,
    Sender,
}

/// The terms on which one UDP socket sends to one destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub role: Role,
    pub never_waits: bool,
    /// `None` never drops.
    pub stall_timeout: Option<Duration>,
}

impl Terms {
    pub fn new(own: &Store, source_port: u16, destination_port: u16) -> Self {
        let settings = settings::get();
        let is_listed = |port| settings.no_wait_ports.contains(port);
        Self {
            role: Role::of(own),
            never_waits: is_listed(source_port) || is_listed(destination_port),
            stall_timeout: settings.stall_timeout,
        }
    }

    pub fn may_overdraw(&self) -> bool {
        self.role != Role::Client && !self.never_waits
    }

    /// Why a sender no longer waits for a reader that has taken nothing for `idle`.
    pub fn reason_to_drop(&self, idle: Duration) -> Option<Loss> {
        if self.never_waits {
            return Some(Loss::NoWait);
        }
        self.stall_timeout.filter(|timeout| idle >= *timeout).map(|_| Loss::StallTimeout)
    }

    /// Judges a datagram for `inbox`, which is stalled and has been read last `idle` ago.
    pub fn admit(
        &self,
        inbox: &Store,
        level: Level,
        idle: Duration,
        has_share: bool,
        reader: impl FnOnce() -> Reader,
    ) -> Admission {
        let receivers_wish = inbox.has(Flags::NO_WAIT).then_some(Loss::NoWait);
        if let Some(reason) = receivers_wish.or(self.reason_to_drop(idle)) {
            return if level == Level::Busy { Admission::Write } else { Admission::Drop(reason) };
        }
        let may_write = match level {
            // A busy reader makes room at once, so only a server has cause to go first.
            Level::Busy => has_share || self.role == Role::Server,
            Level::Full => has_share || self.may_overdraw(),
            Level::Overdrawn => self.may_overdraw(),
            Level::Spent => false,
        };
        if may_write {
            return Admission::Write;
        }
        let reader = match self.stall_timeout {
            None => Reader::Another,
            Some(_) if inbox.has(Flags::SHEDS) => Reader::Sender,
            Some(_) => reader(),
        };
        match (reader, level) {
            (Reader::Another, _) | (Reader::ProbablySender, Level::Spent) => Admission::Wait,
            (Reader::Sender, Level::Spent) => Admission::Drop(Loss::OwnSocket),
            _ => Admission::Write,
        }
    }
}

/// Why a holder drops, rather than leave waiting, what the door or a session brings now.
pub(crate) fn reason_to_shed(inbox: &Store) -> Option<Loss> {
    inbox.stalled_since()?;
    if inbox.has(Flags::NO_WAIT) {
        (inbox.level() > Level::Busy).then_some(Loss::NoWait)
    } else {
        (inbox.has(Flags::SHEDS) && inbox.level() == Level::Spent).then_some(Loss::OwnSocket)
    }
}

/// Whether the socket takes whatever comes, and sheds what has no room.
pub(crate) fn is_shedding(inbox: &Store) -> bool {
    inbox.has(Flags::NO_WAIT) || inbox.has(Flags::SHEDS)
}

/// One socket's shares of the stalled inboxes that it has met lately.
#[derive(Default)]
pub(crate) struct Shares(SmallVec<[(SocketAddr, Share); 1]>);

impl Shares {
    pub fn of(&mut self, destination: SocketAddr) -> &mut Share {
        let index = self.0.iter().position(|(known, _)| *known == destination);
        let index = index.unwrap_or_else(|| {
            if self.0.len() == MAX_SHARES {
                self.0.remove(0);
            }
            self.0.push((destination, Share::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }
}

/// The requests that a client has sent since its own socket stalled. It may send one for each
/// datagram that it reads, and one quota more.
#[derive(Default)]
pub(crate) struct Debt {
    requests: u64,
    read_position: u64,
    request_bytes: usize,
}

impl Debt {
    /// Whether a request must wait, because its replies would only pile up.
    pub fn holds_back(&mut self, own: &Store, destination: SocketAddr, bytes: usize) -> bool {
        let position = own.queue().position();
        let reads = position.wrapping_sub(std::mem::replace(&mut self.read_position, position));
        self.requests = self.requests.saturating_sub(reads);
        self.request_bytes = bytes;
        let allowance = own.quota_bytes() / (bytes + REQUEST_OVERHEAD_BYTES);
        self.requests >= allowance as u64 && is_filled_by(own, destination)
    }

    /// The length of the request that was last judged.
    pub fn request_bytes(&self) -> usize {
        self.request_bytes
    }

    pub fn note_request(&mut self) {
        self.requests += 1;
    }
}

fn is_filled_by(own: &Store, peer: SocketAddr) -> bool {
    let queue = own.queue();
    let ends = [queue.front(), queue.slot(queue.end().wrapping_sub(1))];
    ends.into_iter().flatten().any(|slot| own.record(slot).is_ok_and(|it| it.source() == peer))
}

/// How long a reader has taken nothing, given its stall's clock.
pub(crate) fn idle_since(since: Tick) -> Duration {
    Tick::now().since(since)
}
