//! The fast path of a send: a call like the last one goes the same way, with nothing decoded or
//! decided again.

use std::sync::Arc;

use keelgram_ops::stats::tap;
use keelgram_proto::Envelope;
use keelgram_shm::{Inbox, Record};
use keelgram_sys::clock::Tick;
use keelgram_sys::raw::Outgoing;
use keelgram_sys::sockaddr;

use crate::routes::{self, Route};
use crate::{Opt, Socket, rhythm};

/// All that decides a send's fate, short of its length and its route.
#[derive(Clone, Copy)]
pub(crate) struct Likeness {
    /// The program's own bytes, in words.
    name: [u64; 4],
    flags: i32,
    revision: u64,
}

/// A send that others may follow.
#[derive(Clone, Copy)]
pub(crate) struct Precedent {
    pub likeness: Likeness,
    pub most_bytes: usize,
}

/// Holds for as long as the route that it was made from is fresh.
pub(crate) struct Shortcut {
    pub precedent: Precedent,
    pub way: Way,
    pub checked_at: Tick,
    pub bindings: u32,
}

pub(crate) enum Way {
    Inbox { record: Record, inbox: Arc<Inbox>, epoch: u32 },
    Net(Envelope),
}

impl Shortcut {
    #[inline(always)]
    pub fn new(precedent: Precedent, route: &Route, way: Way) -> Self {
        Self { precedent, way, checked_at: route.checked_at, bindings: route.bindings }
    }
}

impl Likeness {
    /// Word by word: wider loads would stall on the stores that have just made one side.
    #[inline(always)]
    fn matches(&self, other: &Self) -> bool {
        (0..4).all(|word| self.name[word] == other.name[word])
            && self.flags == other.flags
            && self.revision == other.revision
    }
}

impl Socket {
    /// Ask before reading any option. `None` for a send that is out of the ordinary.
    #[inline(always)]
    pub(crate) fn likeness(&self, message: &Outgoing<'_>) -> Option<Likeness> {
        let name = message.name.map_or(Some([0; 4]), sockaddr::words)?;
        let revision = self.inbox.option(Opt::Revision);
        message.control.is_empty().then_some(Likeness { name, flags: message.flags, revision })
    }

    /// Returns the datagram's length if it was sent.
    #[inline(always)]
    pub(crate) fn send_by_shortcut(
        self: &Arc<Self>,
        message: &Outgoing<'_>,
        now: Tick,
    ) -> Option<usize> {
        let (likeness, bytes) = (self.likeness(message)?, message.bytes());
        let sending = self.sending.lock();
        let Shortcut { precedent, way, checked_at, bindings } = sending.shortcut.as_ref()?;
        let holds = precedent.likeness.matches(&likeness)
            && bytes <= precedent.most_bytes
            && *checked_at == now
            && *bindings == routes::bindings()
            && sending.cork.is_none()
            && !self.is_full_client()
            && !tap::was_on();
        let (record, inbox, epoch) = match way {
            _ if !holds => return None,
            Way::Inbox { record, inbox, epoch } => (record, inbox, *epoch),
            Way::Net(envelope) => {
                let envelope = *envelope;
                drop(sending);
                rhythm::note_send();
                return self.send_far(&envelope, message.parts).ok().map(|()| bytes);
            }
        };
        let is_open = epoch == inbox.epoch() && inbox.stalled_since().is_none();
        if !is_open || inbox.push(record, message.parts, bytes).is_err() {
            return None;
        }
        inbox.expect_more(rhythm::note_send(), bytes);
        drop(sending);
        self.count_sent(bytes);
        Some(bytes)
    }
}
