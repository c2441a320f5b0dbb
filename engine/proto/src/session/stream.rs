//! The packets that one end writes to one connection's data channel.

use std::collections::VecDeque;
use std::io::IoSlice;

use super::acks::Acks;
use crate::context::FlowId;
use crate::flow::{Flow, Grant, OVERHEAD_BYTES, THROTTLED_DATAGRAMS, Unsent};
use crate::link::{Busy, ChannelId, Link, LinkKind};
use crate::wire::Field;
use crate::wire::data::{Data, Segment};

/// The most bytes of datagrams that one connection may have sent in part.
pub(super) const MAX_INTERLEAVED_BYTES: usize = 4 << 20;

/// A datagram whose last segment was the data packet with this number.
#[derive(Clone, Copy, Debug)]
pub(super) struct InFlight {
    pub packet: u64,
    pub flow: FlowId,
    pub sequence: u64,
}

/// Where one round of transmission writes.
pub(super) struct Output<'a> {
    pub link: &'a mut dyn Link,
    pub channel: ChannelId,
    pub segment_bytes: usize,
    pub acks: &'a mut Acks,
}

/// What became of one flow's turn.
pub(super) enum Turn {
    Sent {
        is_resent: bool,
    },
    /// The flow may not start a datagram yet.
    Passed,
}

pub(super) struct Stream {
    connection: u64,
    link: LinkKind,
    packets_sent: u64,
    in_flight: VecDeque<InFlight>,
    partial_bytes: usize,
    /// The names of flows that have ended, for the peer to forget.
    retired: VecDeque<u64>,
    /// Charged bytes sent since an acknowledgement was last asked for.
    unasked_bytes: usize,
    /// Whether the peer is short of memory to reassemble datagrams in.
    holds_long_datagrams: bool,
}

impl Stream {
    pub(super) fn new(connection: u64, link: LinkKind) -> Self {
        Self {
            connection,
            link,
            packets_sent: 0,
            in_flight: VecDeque::new(),
            partial_bytes: 0,
            retired: VecDeque::new(),
            unasked_bytes: 0,
            holds_long_datagrams: false,
        }
    }

    pub(super) fn connection(&self) -> u64 {
        self.connection
    }

    pub(super) fn link(&self) -> LinkKind {
        self.link
    }

    pub(super) fn packets_sent(&self) -> u64 {
        self.packets_sent
    }

    pub(super) fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn hold_long_datagrams(&mut self, is_held: bool) {
        self.holds_long_datagrams = is_held;
    }

    /// Takes out the next run of one flow's datagrams that the first `packets` cover, and returns
    /// the last of it.
    #[inline]
    pub(super) fn pop_acknowledged(&mut self, packets: u64) -> Option<InFlight> {
        let mut last = *self.in_flight.front().filter(|first| first.packet <= packets)?;
        while let Some(&sent) = self.in_flight.front()
            && sent.packet <= packets
            && sent.flow == last.flow
        {
            self.in_flight.pop_front();
            last = sent;
        }
        Some(last)
    }

    /// Expects no acknowledgement for what the flow has sent.
    pub(super) fn forget_in_flight<S>(&mut self, flow: &Flow<S>) {
        if !flow.queue().is_empty() {
            self.in_flight.retain(|sent| sent.flow != flow.id());
        }
    }

    /// The flow will not finish the datagram that it has begun on this stream.
    pub(super) fn abandon_partial<S>(&mut self, flow: &Flow<S>) {
        self.partial_bytes -= flow.partial_bytes();
    }

    pub(super) fn retire(&mut self, flow: u64) {
        self.retired.push_back(flow);
    }

    #[inline]
    pub(super) fn send_retirements(&mut self, output: &mut Output<'_>) -> Result<(), Busy> {
        while let Some(&flow) = self.retired.front() {
            self.announce(&Data::Retire { flow }, output)?;
            self.retired.pop_front();
        }
        Ok(())
    }

    /// Sends the flow's next segment. Its socket stops at `window` unacknowledged bytes.
    #[inline]
    pub(super) fn take_turn<S>(
        &mut self,
        flow: &mut Flow<S>,
        window: usize,
        output: &mut Output<'_>,
    ) -> Result<Turn, Busy> {
        let Some(unsent) = flow.unsent() else { return Ok(Turn::Passed) };
        let (length, offset) = (unsent.entry.length as usize, unsent.offset);
        let partial_bytes = if length > output.segment_bytes { length } else { 0 };
        let is_crowded = self.partial_bytes + partial_bytes > MAX_INTERLEAVED_BYTES;
        if offset == 0 && partial_bytes != 0 && (self.holds_long_datagrams || is_crowded) {
            return Ok(Turn::Passed);
        }
        if !flow.is_open() {
            let Grant { inbox, flow_token, is_pending, .. } = flow.grant();
            let open = match (flow.name(), flow.addrs()) {
                (flow, addrs) if is_pending => Data::EarlyOpen { flow, addrs, inbox },
                (flow, addrs) => Data::Open { flow, addrs, inbox, flow_token },
            };
            self.announce(&open, output)?;
            flow.note_opened(self.connection, self.link);
        }

        let piece = (length - offset).min(output.segment_bytes);
        let pieces = flow.queue().read(unsent.entry, offset, piece);
        self.send_segment(flow, &unsent, pieces, window, output)?;
        if offset == 0 {
            self.partial_bytes += partial_bytes;
        }
        if offset + piece < length {
            flow.note_sent_up_to(offset + piece);
            return Ok(Turn::Sent { is_resent: false });
        }
        self.partial_bytes -= partial_bytes;
        Ok(Turn::Sent { is_resent: self.note_sent_whole(flow, unsent.sequence) })
    }

    /// Sends a datagram that fits one segment, and that the flow is ready for.
    #[inline(always)]
    pub(super) fn send_whole<S>(
        &mut self,
        flow: &mut Flow<S>,
        unsent: &Unsent,
        payload: &[u8],
        window: usize,
        output: &mut Output<'_>,
    ) -> Result<(), Busy> {
        self.send_segment(flow, unsent, [payload, &[]], window, output)?;
        self.note_sent_whole(flow, unsent.sequence);
        Ok(())
    }

    /// Says whether the datagram had been sent before.
    #[inline(always)]
    fn note_sent_whole<S>(&mut self, flow: &mut Flow<S>, sequence: u64) -> bool {
        self.in_flight.push_back(InFlight { packet: self.packets_sent, flow: flow.id(), sequence });
        flow.note_sent_whole(sequence)
    }

    /// The next piece of `unsent` is `front` and `back` together.
    #[inline(always)]
    fn send_segment<S>(
        &mut self,
        flow: &Flow<S>,
        &Unsent { sequence, entry, offset }: &Unsent,
        [front, back]: [&[u8]; 2],
        window: usize,
        output: &mut Output<'_>,
    ) -> Result<(), Busy> {
        let piece = front.len() + back.len();
        let unasked_bytes = self.unasked_bytes + piece + OVERHEAD_BYTES;
        let is_pressed = unasked_bytes >= window / 4 && flow.queue().charged_bytes() >= window / 4
            || flow.is_throttled() && sequence.is_multiple_of(THROTTLED_DATAGRAMS / 4);
        let segment = Segment {
            wants_ack: is_pressed && offset + piece == entry.length as usize,
            tos: entry.tos,
            ttl: entry.ttl,
            length: entry.length,
            flow: flow.name(),
            sequence: sequence + entry.skipped,
            acknowledged: output.acks.acknowledgeable(),
        };
        let header = segment.header();
        let parts = [&*header, front, back].map(IoSlice::new);
        self.send(&parts[..if back.is_empty() { 2 } else { 3 }], output)?;
        output.acks.note_carried(segment.acknowledged);
        self.unasked_bytes = if segment.wants_ack { 0 } else { unasked_bytes };
        Ok(())
    }

    #[inline(never)]
    fn announce(&mut self, packet: &Data, output: &mut Output<'_>) -> Result<(), Busy> {
        self.send(&[IoSlice::new(&packet.encode())], output)
    }

    #[inline]
    fn send(&mut self, parts: &[IoSlice<'_>], output: &mut Output<'_>) -> Result<(), Busy> {
        output.link.send(output.channel, parts)?;
        self.packets_sent += 1;
        Ok(())
    }
}
