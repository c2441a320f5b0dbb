//! The pair of channels that a session is using, and the heartbeats that test its path.

use std::time::{Duration, Instant};

use super::identity::SessionKey;
use super::outbox::Outbox;
use super::paths::Path;
use crate::context::{ChannelPair, Command, Context, Timer};
use crate::host::Host;
use crate::link::Link;
use crate::metric::Metric;
use crate::wire::control::{Control, Hello, Signature};

/// A session is busy for this long after a datagram.
pub(super) const BUSY_FOR: Duration = Duration::from_secs(1);
/// With more than a few sessions, the idle ones share one heartbeat in this time, so that their cost
/// does not grow with their number.
const IDLE_HEARTBEAT_SPACING: Duration = Duration::from_millis(64);
const FEW_SESSIONS: u32 = 4;
const SLOWEST_PACE: Duration = Duration::from_secs(64);
/// Slow heartbeats go in this many batches.
const BATCHES: u32 = 16;

/// A connection whose handshake has succeeded.
pub(crate) struct Established {
    pub number: u64,
    pub path: Path,
    pub channels: ChannelPair,
    pub hello: Hello,
    /// `Some` if the peer called: the signature with which to welcome it.
    pub welcome: Option<Signature>,
}

#[derive(Clone, Copy)]
pub(super) struct Connection {
    number: u64,
    is_incoming: bool,
    path: Path,
    channels: ChannelPair,
    adopted_at: Instant,
    is_polling_acks: bool,

    /// Whether anything has been sent since the last heartbeat was due.
    has_sent: bool,
    beats_at: Instant,
    /// The least time between idle heartbeats that each end has asked for.
    own_pace: Duration,
    peer_pace: Duration,
}

impl Connection {
    pub(super) fn new(established: &Established, now: Instant) -> Self {
        Self {
            number: established.number,
            is_incoming: established.welcome.is_some(),
            path: established.path,
            channels: established.channels,
            adopted_at: now,
            is_polling_acks: false,
            has_sent: true,
            beats_at: now,
            own_pace: Duration::ZERO,
            peer_pace: Duration::ZERO,
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn is_incoming(&self) -> bool {
        self.is_incoming
    }

    pub(super) fn path(&self) -> Path {
        self.path
    }

    #[inline]
    pub(super) fn channels(&self) -> ChannelPair {
        self.channels
    }

    pub(super) fn age(&self, now: Instant) -> Duration {
        now - self.adopted_at
    }

    #[inline]
    pub(super) fn note_sent(&mut self) {
        self.has_sent = true;
    }

    pub(super) fn set_peer_pace(&mut self, pace: Duration) {
        self.peer_pace = pace.min(SLOWEST_PACE);
    }

    /// An acknowledgement may arrive without waking anyone, so the session's `timer` must.
    #[inline(always)]
    pub(super) fn poll_acks<H>(
        &mut self,
        link: &mut dyn Link,
        timer: &mut Timer,
        cx: &mut Context<H>,
    ) {
        if !std::mem::replace(&mut self.is_polling_acks, true) {
            link.poll_acks(self.channels.control, true);
            cx.timers.set(timer, cx.now + cx.config.heartbeat);
        }
    }

    pub(super) fn stop_polling_acks<H>(&mut self, cx: &mut Context<H>) {
        if std::mem::take(&mut self.is_polling_acks) {
            cx.channels.queue(self.channels.link, self.channels.control, Command::StopPollingAcks);
        }
    }

    /// Sends a heartbeat if one is due, and returns when the next is.
    pub(super) fn beat<H: Host>(
        &mut self,
        is_busy: bool,
        sessions: usize,
        key: SessionKey,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Instant {
        let crowd = sessions.next_power_of_two() as u32;
        let pace = (IDLE_HEARTBEAT_SPACING * crowd).min(SLOWEST_PACE);
        let pace = if crowd > FEW_SESSIONS { pace } else { Duration::ZERO };
        if std::mem::replace(&mut self.own_pace, pace) != pace {
            outbox.push(Control::Pace { milliseconds: pace.as_millis() as u32 }, cx);
        }
        // Whatever is sent tests the path as well as a heartbeat would.
        if cx.now >= self.beats_at && !std::mem::take(&mut self.has_sent) {
            cx.channels.queue(self.channels.link, self.channels.control, Command::Heartbeat);
            cx.host.count(Metric::Heartbeats, 1);
        }
        let idle_pace = if is_busy { Duration::ZERO } else { pace.max(self.peer_pace) };
        let period = cx.config.heartbeat.max(idle_pace);
        let batch = if idle_pace.is_zero() { 0 } else { key.issued as u32 % BATCHES };
        let next = cx.next_tick(period) - period / BATCHES * batch;
        self.beats_at = if next > cx.now { next } else { next + period };
        self.beats_at
    }
}
