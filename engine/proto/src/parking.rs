//! Where a session's events wait while the socket for one of its packets is being located.
//!
//! To the session that is no different from a slow path. Other sessions wait only once it is full.

use std::collections::VecDeque;

use crate::context::{Inquiry, Purpose, SessionId};
use crate::link::{ChannelId, Ending, Event, LinkKind};
use crate::wire::FlowAddrs;

/// With this much parked, the links are polled only for their own upkeep.
const FULL_BYTES: usize = 1 << 20;
const MAX_SPARE_BYTES: usize = 256 << 10;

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
        self.queues.push(Queue { session, inquiry, events });
        inquiry
    }

    #[cold]
    pub(crate) fn push(&mut self, session: SessionId, (link, event): (LinkKind, &Event<'_>)) {
        let queue = self.queues.iter_mut().find(|queue| queue.session == session);
        queue.into_iter().for_each(|queue| queue.events.push(link, event));
    }

    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.queues.iter().map(|queue| queue.events.bytes()).sum::<usize>() >= FULL_BYTES
    }

    pub(crate) fn inquiries(&self) -> impl Iterator<Item = Inquiry> {
        self.queues.iter().map(|queue| queue.inquiry)
    }

    /// The events that waited for this inquiry, unless it has been answered before.
    pub(crate) fn take(&mut self, answered: u64) -> Option<Events> {
        let is_answered = |queue: &Queue| matches!(queue.inquiry.purpose, Purpose::Packet { number, .. } if number == answered);
        Some(self.queues.swap_remove(self.queues.iter().position(is_answered)?).events)
    }

    pub(crate) fn recycle(&mut self, events: Events) {
        if events.packets.capacity() <= MAX_SPARE_BYTES {
            self.spare = events;
        }
    }
}

impl Events {
    fn bytes(&self) -> usize {
        self.packets.len() - self.start
            + self.entries.len() * size_of::<(LinkKind, ChannelId, Entry)>()
    }

    fn push(&mut self, link: LinkKind, event: &Event<'_>) {
        if self.start > self.packets.len() / 2 {
            self.packets.drain(..std::mem::take(&mut self.start));
        }
        let (channel, entry) = match *event {
            Event::Packet { channel, bytes } => {
                self.packets.extend_from_slice(bytes);
                (channel, Entry::Packet { length: bytes.len() })
            }
            Event::Acknowledged { channel, value } => (channel, Entry::Acknowledged(value)),
            Event::Writable { channel } => (channel, Entry::Writable),
            Event::Ended { channel, why } => (channel, Entry::Ended(why)),
            _ => return,
        };
        self.entries.push_back((link, channel, entry));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datagram::Kind;

    #[test]
    fn it_is_full_until_enough_has_left_however_often_the_rest_is_parked_again() {
        let (mut parking, session) = (Parking::default(), SessionId::default());
        let address = "10.0.0.1:9".parse().unwrap();
        let addrs = FlowAddrs { kind: Kind::Udp, source: address, destination: address };
        let bytes = &vec![7; FULL_BYTES / 4];
        let packet = (LinkKind::Tcp, &Event::Packet { channel: ChannelId(1), bytes });
        parking.begin(session, addrs, packet);
        (0..4).for_each(|_| parking.push(session, packet));
        let fullness = [1, 2].map(|number| {
            let mut events = parking.take(number).unwrap();
            events.pop();
            parking.park(session, addrs, events);
            parking.is_full()
        });
        assert_eq!(fullness, [true, false]);
    }
}
