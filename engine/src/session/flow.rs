//! The sending end of a flow.

use std::time::{Duration, Instant};

use super::queue::Queue;
use super::replay::Pacer;
use super::state::SessionId;
use super::timers::Alarm;
use super::wire::Ends;
use super::wire::discovery::Holder;
use crate::link::LinkKind;
use crate::stats::Counter;

/// The most datagrams in flight on a flow that has been bounced, since each bounce wastes them all.
pub const THROTTLED_DATAGRAMS: u64 = 256;

pub struct Flow<S> {
    /// Random. The destination's inbox knows the flow by it.
    pub name: u64,
    pub ends: Ends,
    /// The sending socket's cookie.
    pub owner: u64,
    /// `None` once the socket is closed, and for answers to pings.
    pub origin: Option<S>,
    pub queue: Queue,

    pub route: Option<Route>,
    pub inquiry: Option<Box<Inquiry>>,
    /// Why datagrams go through the kernel. New ones wait behind what the queue still holds.
    pub fallback: Option<Counter>,
    pub pacer: Pacer,
    /// Whether a connection has ever been ready for this flow since it last fell back.
    pub was_carried: bool,
    /// Routes lost or refused since the last acknowledgement.
    pub setbacks: u32,
    /// Sessions in a row that ended because nobody seemed to listen.
    pub rejections: u32,
    /// The earliest start of the next inquiry.
    pub ask_at: Instant,

    /// The socket that was last sent to.
    pub inbox: u64,
    /// Shows any holder of that socket that the source has been proved.
    pub voucher: u64,
    /// The engine that last granted the flow, and its pass.
    pub granted_by: u64,
    pub pass: u64,
    /// The connection that the flow was last opened on.
    pub carrier: Option<Carrier>,
    /// Datagrams up to here may be in that socket. They may go there again, and nowhere else.
    pub doubtful: u64,
    pub cursor: Cursor,
    /// Whether the flow is in its session's ring of flows with something to send.
    pub is_ready: bool,
    pub is_throttled: bool,

    /// When the queue last shrank, or stopped being empty.
    pub progressed_at: Instant,
    pub alarm: Alarm,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub session: SessionId,
}

#[derive(Clone, Copy, Debug)]
pub struct Carrier {
    pub engine: u64,
    pub connection: u64,
    pub link: LinkKind,
}

/// How far a flow has got on the current connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    pub is_open: bool,
    /// Bounced for lack of room, and waiting for the port to recover.
    pub is_paused: bool,
    /// The last datagram sent whole.
    pub sent: u64,
    /// Bytes sent of the next.
    pub offset: usize,
}

/// One run of discovery.
pub struct Inquiry {
    pub nonce: u64,
    /// `Some` once an answer has come and the source is being proved.
    pub holder: Option<Holder>,
    pub gives_up_at: Instant,
    pub sends_at: Instant,
    pub pause: Duration,
    pub sends: u32,
    /// The last datagram queued before it began. A denial says nothing of later ones.
    pub covers: u64,
    /// The ways by which replies have come.
    pub heard: Heard,
    pub was_refused: bool,
    pub began_at: Instant,
    /// Answers that the holder has repeated while it left the proof or recall unanswered.
    pub repeated_answers: u32,
    /// `Some` if this is a recall, with how long the flow will then keep to the kernel.
    pub recall_rest: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heard {
    Never,
    /// The host is there, but the kernel's route to it may be dead.
    OnlyByDetour,
    Directly,
}

impl<S> Flow<S> {
    pub fn new(name: u64, ends: Ends, owner: u64, origin: Option<S>, now: Instant) -> Self {
        Self {
            name,
            ends,
            owner,
            origin,
            queue: Queue::default(),
            route: None,
            inquiry: None,
            fallback: None,
            pacer: Pacer::new(now),
            was_carried: false,
            setbacks: 0,
            rejections: 0,
            ask_at: now,
            inbox: 0,
            voucher: 0,
            granted_by: 0,
            pass: 0,
            carrier: None,
            doubtful: 0,
            cursor: Cursor::default(),
            is_ready: false,
            is_throttled: false,
            progressed_at: now,
            alarm: Alarm::default(),
        }
    }

    pub fn session(&self) -> Option<SessionId> {
        self.route.map(|route| route.session)
    }

    pub fn next_sequence(&self) -> u64 {
        self.queue.first().max(self.cursor.sent + 1)
    }

    pub fn has_unsent(&self) -> bool {
        let next = self.next_sequence();
        let is_held = self.is_throttled && next - self.queue.first() >= THROTTLED_DATAGRAMS;
        !self.cursor.is_paused && !is_held && next <= self.queue.last()
    }

    /// Whether its queue is on the way out through the kernel.
    pub fn is_replaying(&self) -> bool {
        self.fallback.is_some() && !self.queue.is_empty()
    }

    /// The length of the datagram that has been sent in part.
    pub fn partial_bytes(&self) -> usize {
        let entry = self.queue.get(self.next_sequence()).filter(|_| self.cursor.offset > 0);
        entry.map_or(0, |entry| entry.length as usize)
    }

    /// Goes back to the first unacknowledged datagram.
    pub fn rewind(&mut self, fate: Fate) {
        if fate == Fate::Unknown {
            self.doubtful = self.doubtful.max(self.cursor.sent);
        }
        self.cursor = Cursor::default();
    }
}

/// What became of datagrams that were sent and not acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    NotDelivered,
    Unknown,
}
