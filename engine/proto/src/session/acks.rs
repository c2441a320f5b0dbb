//! Acknowledgements: a count of the data packets dealt with, which alone frees a datagram.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::outbox::Outbox;
use crate::config::Limits;
use crate::context::{Context, Violation};
use crate::host::Host;
use crate::link::{ChannelId, Link};
use crate::metric::Metric;

/// How long an acknowledgement waits for returning data to carry it.
const DELAY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Owed {
    #[default]
    Nothing,
    Since(Instant),
    Now,
}

/// What this end has received and acknowledged on one connection.
#[derive(Default)]
pub(super) struct Acks {
    packets_received: u64,
    /// Packets bounced and not yet noted. Acknowledgements stop short of the first.
    bounces: VecDeque<u64>,
    acknowledged: u64,
    owed: Owed,
    /// Whether the agenda has the session down for a delayed acknowledgement.
    is_on_agenda: bool,
}

impl Acks {
    /// Starts counting for a new connection, and returns the last one's count.
    pub(super) fn restart(&mut self) -> u64 {
        let fresh = Self { is_on_agenda: self.is_on_agenda, ..Self::default() };
        std::mem::replace(self, fresh).acknowledgeable()
    }

    pub(super) fn packets_received(&self) -> u64 {
        self.packets_received
    }

    #[inline]
    pub(super) fn acknowledgeable(&self) -> u64 {
        self.bounces.front().map_or(self.packets_received, |packet| packet - 1)
    }

    #[inline]
    pub(super) fn count_packet(&mut self, limits: &Limits) -> Result<(), Violation> {
        self.packets_received += 1;
        if self.bounces.len() > limits.flows * 2 { Err(Violation) } else { Ok(()) }
    }

    /// The packet just counted will be offered again.
    pub(super) fn uncount_packet(&mut self) {
        self.packets_received -= 1;
    }

    pub(super) fn note_bounce(&mut self, packet: u64) {
        self.bounces.push_back(packet);
    }

    pub(super) fn on_bounce_noted<H>(
        &mut self,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) -> Result<(), Violation> {
        self.bounces.pop_front().ok_or(Violation)?;
        self.schedule(true, outbox, cx);
        Ok(())
    }

    #[inline]
    pub(super) fn schedule<H>(
        &mut self,
        is_urgent: bool,
        outbox: &mut Outbox,
        cx: &mut Context<H>,
    ) {
        if is_urgent {
            self.owed = Owed::Now;
            outbox.wake(cx);
        } else if self.owed == Owed::Nothing {
            self.owed = Owed::Since(cx.now);
            self.delay(outbox, cx);
        }
    }

    #[inline]
    fn delay<H>(&mut self, outbox: &Outbox, cx: &mut Context<H>) {
        if !std::mem::replace(&mut self.is_on_agenda, true) {
            cx.agenda.add_delayed_ack(outbox.session(), &mut cx.timers, cx.now + DELAY);
        }
    }

    /// All sessions share one timer, so what has been owed only briefly waits for the next round.
    pub(super) fn on_timer<H>(&mut self, outbox: &mut Outbox, cx: &mut Context<H>) {
        self.is_on_agenda = false;
        match self.owed {
            Owed::Since(since) if cx.now - since < DELAY / 2 => self.delay(outbox, cx),
            Owed::Since(_) => self.schedule(true, outbox, cx),
            Owed::Nothing | Owed::Now => {}
        }
    }

    /// A segment has carried [`Self::acknowledgeable`] to the peer.
    #[inline]
    pub(super) fn note_carried(&mut self, count: u64) {
        (self.acknowledged, self.owed) = (count, Owed::Nothing);
    }

    /// Sends an acknowledgement on its own if one is due, and says whether it did.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        link: &mut dyn Link,
        channel: ChannelId,
        host: &mut impl Host,
    ) -> bool {
        let count = self.acknowledgeable();
        let is_due = self.acknowledged != count && self.owed == Owed::Now;
        if is_due {
            link.acknowledge(channel, count);
            host.count(Metric::Acks, 1);
            self.acknowledged = count;
        }
        if self.acknowledged == count {
            self.owed = Owed::Nothing;
        }
        is_due
    }
}
