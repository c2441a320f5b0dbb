//! How a sender takes on a member.
//!
//! The kernel's copy has no number, so a socket cannot tell which of them it will also get routed.
//! The sender therefore pauses while the socket starts to discard them: all before the pause have
//! come by the kernel, and all after it come routed. It pauses only for a socket that has just
//! answered by the way that the feed will take.

use std::time::{Duration, Instant};

use super::SUCCESSION;
use super::host::{Context, GroupHost, MemberId, Peer, Reach, Way};
use super::wire::Message;

const FIRST_REPEAT: Duration = Duration::from_millis(2);
const LONGEST_REPEAT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Reaching,
    Offering,
    Switching,
}

pub(super) struct Handshake {
    member: MemberId,
    peer: Peer,
    way: Way,
    step: Step,
    /// When the step began.
    since: Instant,
    /// When the sender first paused for it.
    paused_at: Option<Instant>,
    repeat_at: Instant,
}

impl Handshake {
    /// `joined_by` is the way by which the member's request came.
    pub fn new(member: MemberId, (peer, joined_by): (Peer, Way), now: Instant) -> Self {
        Self {
            member,
            peer,
            way: Way::Session,
            step: if joined_by == Way::Loopback { Step::Reaching } else { Step::Offering },
            since: now,
            paused_at: None,
            repeat_at: now,
        }
    }

    pub fn member(&self) -> MemberId {
        self.member
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    pub fn is_local(&self) -> bool {
        self.way == Way::Loopback
    }

    pub fn is_switching(&self) -> bool {
        self.step == Step::Switching
    }

    pub fn paused_at(&self) -> Option<Instant> {
        self.paused_at
    }

    /// Another holder of the same socket goes on, if this one has long been silent.
    pub fn offer_to(&mut self, (peer, way): (Peer, Way), now: Instant) {
        if peer != self.peer && now - self.since >= SUCCESSION {
            *self = Self { paused_at: self.paused_at, ..Self::new(self.member, (peer, way), now) };
        }
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    /// Whether this is the answer to the offer. Only a session shows a peer to be admitted.
    pub fn is_accepted_by(&self, from: Peer, way: Way) -> bool {
        self.step == Step::Offering && (from.remote, way) == (self.peer.remote, self.way)
    }

    pub fn begin_switch(&mut self, now: Instant) {
        (self.step, self.since, self.repeat_at) = (Step::Switching, now, now);
        self.paused_at.get_or_insert(now);
    }

    /// Sends what is due.
    pub fn advance<H: GroupHost>(&mut self, feed: u64, token: u64, cx: &mut Context<H>) {
        let pause = ((cx.now - self.since) / 4).clamp(FIRST_REPEAT, LONGEST_REPEAT);
        if !cx.is_due(&mut self.repeat_at, pause) {
            return;
        }
        if self.step == Step::Reaching {
            self.way = match cx.host.reach(feed, self.member.cookie) {
                Reach::Unknown => return,
                Reach::SharedMemory => Way::Loopback,
                Reach::Session => Way::Session,
            };
            self.step = Step::Offering;
        }
        let message = match self.step {
            Step::Switching => Message::Switch { feed, token },
            _ => Message::Offer { feed, secret: self.member.secret, token },
        };
        cx.send(self.peer, self.way, message);
    }
}
