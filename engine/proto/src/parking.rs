//! Where a session's events wait while the socket for one of its packets is being located.
//!
//! To the session that is no different from a slow path. Other sessions do not wait.

use std::collections::VecDeque;

use crate::context::{Inquiry, Purpose, SessionId};
use crate::link::{ChannelId, Ending, Event, LinkKind};
use crate::wire::FlowAddrs;

/// Each time that this much more is parked, the inquiry is repeated. The thread that brought the
/// packets then answers it, and so cannot pile up more behind a thread that has lost its processor.
const BYTES_PER_INQUIRY: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Parking {
    queues: Vec<Queue>,
    /// Emptied, and kept so that a stream allocates nothing.
    spare: Events,
    last_number: u64,
}

struct Queue {
    session: SessionId,
    /// What its first event waits for.
    inquiry: Inquiry,
    events: Events,
    bytes_since_inquiry: usize,
}

/// Copies of a session's events.
#[derive(Default)]
pub(crate) struct Events {
    entries: VecDeque<(LinkKind, ChannelId, Entry)>,
    packets: Vec<u8>,
    /// Where the first entry's packet begins.
    start: usize,
}

#[derive(Clone, Copy)]
enum Entry {
    Packet { length: usize },
    Acknowledged(u64),
    Writable,
    Ended(Ending),
}

impl Parking {
    #[inline(always)]
    pub(crate) fn holds(&self, session: SessionId) -> bool {
        self.queues.iter().any(|queue| queue.session == session)
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn len(&self) -> usize {
        self.queues.len()
    }

    /// Begins a session's queue with a packet of the flow `addrs`.
    #[cold]
    pub(crate) fn begin(
        &mut self,
        session: SessionId,
        addrs: FlowAddrs,
        (link, event): (LinkKind, &Event<'_>),
    ) -> Inquiry {
        let mut events = std::mem::take(&mut self.spare);
        events.push(link, event);
        self.park(session, addrs, events)
    }

    /// The first of `events` is a packet of the flow `addrs`.
    pub(crate) fn park(&mut self, session: SessionId, addrs: FlowAddrs, events: Events) -> Inquiry {
        self.last_number += 1;
        let purpose = Purpose::Packet { session, number: self.last_number };
        let inquiry = Inquiry { addrs, purpose };
        self.queues.push(Queue { session, inquiry, events, bytes_since_inquiry: 0 });
        inquiry
    }

    /// Adds to a session's queue. Returns its inquiry, if that is to be repeated.
    #[cold]
    pub(crate) fn push(
        &mut self,
        session: SessionId,
        (link, event): (LinkKind, &Event<'_>),
    ) -> Option<Inquiry> {
        let queue = self.queues.iter_mut().find(|queue| queue.session == session)?;
        queue.bytes_since_inquiry += queue.events.push(link, event);
        (queue.bytes_since_inquiry >= BYTES_PER_INQUIRY).then(|| {
            queue.bytes_since_inquiry = 0;
            queue.inquiry
        })
    }

    /// The events that waited for this inquiry, unless it has been answered before.
    pub(crate) fn take(&mut self, answered: u64) -> Option<Events> {
        let is_answered = |queue: &Queue| matches!(queue.inquiry.purpose, Purpose::Packet { number, .. } if number == answered);
        Some(self.queues.swap_remove(self.queues.iter().position(is_answered)?).events)
    }

    pub(crate) fn recycle(&mut self, events: Events) {
        if events.packets.capacity() <= BYTES_PER_INQUIRY {
            self.spare = events;
        }
    }
}

impl Events {
    /// Returns the memory that it takes.
    fn push(&mut self, link: LinkKind, event: &Event<'_>) -> usize {
        if self.start > self.packets.len() / 2 {
            self.packets.drain(..std::mem::take(&mut self.start));
        }
        let before = self.packets.len();
        let (channel, entry) = match *event {
            Event::Packet { channel, bytes } => {
                self.packets.extend_from_slice(bytes);
                (channel, Entry::Packet { length: bytes.len() })
            }
            Event::Acknowledged { channel, value } => (channel, Entry::Acknowledged(value)),
            Event::Writable { channel } => (channel, Entry::Writable),
            Event::Ended { channel, why } => (channel, Entry::Ended(why)),
            _ => return 0,
        };
        self.entries.push_back((link, channel, entry));
        size_of_val(&(link, channel, entry)) + self.packets.len() - before
    }

    pub(crate) fn first(&self) -> Option<(LinkKind, Event<'_>)> {
        let &(link, channel, entry) = self.entries.front()?;
        let event = match entry {
            Entry::Packet { length } => {
                Event::Packet { channel, bytes: &self.packets[self.start..][..length] }
            }
            Entry::Acknowledged(value) => Event::Acknowledged { channel, value },
            Entry::Writable => Event::Writable { channel },
            Entry::Ended(why) => Event::Ended { channel, why },
        };
        Some((link, event))
    }

    pub(crate) fn pop(&mut self) {
        if let Some((.., Entry::Packet { length })) = self.entries.pop_front() {
            self.start += length;
        }
    }
}
