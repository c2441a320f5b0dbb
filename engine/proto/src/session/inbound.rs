//! The receiving end of a flow. It outlives connections, so that nothing resent arrives twice.

use std::time::{Duration, Instant};

use super::stream::MAX_INTERLEAVED_BYTES;
use crate::context::{Context, Event, Partial, Violation};
use crate::datagram::{FlowSeq, Kind, MAX_MESSAGE_BYTES, MAX_UDP_BYTES};
use crate::flow::PING_COOKIE;
use crate::host::{Delivery, Host, Inlet, InletOf};
use crate::link::LinkKind;
use crate::metric::Metric;
use crate::reason::Refusal;
use crate::wire::FlowAddrs;
use crate::wire::control::Bounce;
use crate::wire::data::Segment;

/// The time between checks that the program still reads the socket where the library can see.
const READER_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct InboundFlow<H: Host> {
    addrs: FlowAddrs,
    /// `None` for pings.
    inlet: Option<InletOf<H>>,
    inbox: u64,
    delivered: u64,
    /// Whether segments count. They do not between a bounce and the next `Open`.
    is_open: bool,
    partial: Option<Partial>,
    checks_reader_at: Instant,
}

/// What a segment led to.
pub(super) enum Arrival {
    /// Nothing that concerns the session.
    Absorbed,
    Delivered {
        stalled: bool,
    },
    Bounced(Bounce),
}

impl<H: Host> InboundFlow<H> {
    /// `None` unless the flow is of pings, or `inlet` leads to the socket that `inbox` names.
    pub(super) fn new(
        addrs: FlowAddrs,
        inbox: u64,
        inlet: Option<InletOf<H>>,
        cx: &mut Context<H>,
    ) -> Option<Self> {
        let inlet = inlet.filter(|it| cx.socket_secret(&it.socket).inbox() == inbox);
        (inlet.is_some() || addrs.is_ping()).then(|| Self {
            addrs,
            inlet,
            inbox,
            delivered: 0,
            is_open: true,
            partial: None,
            checks_reader_at: cx.now + READER_CHECK_INTERVAL,
        })
    }

    pub(super) fn addrs(&self) -> FlowAddrs {
        self.addrs
    }

    pub(super) fn socket(&self) -> Option<&H::Socket> {
        self.inlet.as_ref().map(|inlet| &inlet.socket)
    }

    pub(super) fn cookie(&self) -> u64 {
        self.socket().map_or(PING_COOKIE, H::cookie)
    }

    pub(super) fn delivered(&self) -> u64 {
        self.delivered
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether the socket must be located again before it is given this datagram.
    #[inline(always)]
    pub(super) fn is_stale_for(&mut self, sequence: u64) -> bool {
        sequence > self.delivered
            && self.inlet.as_mut().is_some_and(|inlet| !H::is_current(&mut inlet.route))
    }

    /// Says whether the flow still leads to its socket.
    pub(super) fn renew(&mut self, found: Option<InletOf<H>>) -> bool {
        let both = self.inlet.as_mut().zip(found);
        both.is_some_and(|(inlet, found)| H::renew(&mut inlet.route, found.route))
    }

    pub(super) fn check_reader_at(&mut self, at: Instant) {
        self.checks_reader_at = at;
    }

    /// When the datagram that has arrived in part last grew.
    pub(super) fn partial_grew_at(&self) -> Option<Instant> {
        self.partial.as_ref().map(Partial::grew_at)
    }

    /// Says whether it is still for the same socket, and so could be opened again.
    pub(super) fn reopen(&mut self, addrs: FlowAddrs, inbox: u64) -> Result<bool, Violation> {
        if self.is_open || self.addrs != addrs {
            return Err(Violation);
        }
        self.is_open = self.inbox == inbox;
        Ok(self.is_open)
    }

    /// `interleaved_bytes` is the length of all datagrams that the connection has brought in part.
    pub(super) fn close(&mut self, interleaved_bytes: &mut usize, cx: &mut Context<H>) {
        self.is_open = false;
        if let Some(partial) = self.partial.take() {
            *interleaved_bytes -= partial.length();
            cx.receive_memory.end_partial(partial);
        }
    }

    #[inline(always)]
    pub(super) fn on_segment(
        &mut self,
        segment: &Segment,
        payload: &[u8],
        link: LinkKind,
        interleaved_bytes: &mut usize,
        cx: &mut Context<H>,
    ) -> Result<Arrival, Violation> {
        let length = segment.length as usize;
        let longest = if self.addrs.kind == Kind::Udp { MAX_UDP_BYTES } else { MAX_MESSAGE_BYTES };
        if length > longest {
            Err(Violation)
        } else if self.partial.is_none() && payload.len() == length {
            Ok(self.deliver(segment, payload, link, cx))
        } else {
            self.reassemble(segment, payload, link, interleaved_bytes, cx)
        }
    }

    #[inline(never)]
    fn reassemble(
        &mut self,
        segment: &Segment,
        piece: &[u8],
        link: LinkKind,
        interleaved_bytes: &mut usize,
        cx: &mut Context<H>,
    ) -> Result<Arrival, Violation> {
        let length = segment.length as usize;
        let partial = match &mut self.partial {
            Some(partial) => partial,
            None if *interleaved_bytes + length > MAX_INTERLEAVED_BYTES => return Err(Violation),
            None if cx.receive_memory.reassembly_bytes() + length
                > cx.config.limits.reassembly_bytes =>
            {
                cx.report_limit(self.addrs.source.ip(), Refusal::Reassembly);
                return Ok(Arrival::Bounced(Bounce::Full));
            }
            none => {
                *interleaved_bytes += length;
                none.insert(cx.receive_memory.begin_partial(segment.sequence, length, cx.now))
            }
        };
        partial.extend(segment.sequence, length, piece, cx.now)?;
        let Some(whole) = self.partial.take_if(|partial| partial.is_whole()) else {
            return Ok(Arrival::Absorbed);
        };
        *interleaved_bytes -= length;
        let arrival = self.deliver(segment, whole.bytes(), link, cx);
        cx.receive_memory.end_partial(whole);
        Ok(arrival)
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        segment: &Segment,
        payload: &[u8],
        link: LinkKind,
        cx: &mut Context<H>,
    ) -> Arrival {
        let Segment { flow, sequence, tos, ttl, .. } = *segment;
        if sequence <= self.delivered {
            cx.host.count(Metric::Duplicates, 1);
            return Arrival::Absorbed;
        }
        let Some(Inlet { route, socket }) = &mut self.inlet else {
            self.delivered = sequence;
            cx.raise(Event::Ping(self.addrs.envelope(tos, ttl)));
            return Arrival::Absorbed;
        };
        if cx.now >= self.checks_reader_at {
            self.checks_reader_at = cx.now + READER_CHECK_INTERVAL;
            if self.addrs.kind == Kind::Udp && H::is_reader_unseen(socket) {
                return Arrival::Bounced(Bounce::Moved);
            }
        }
        if cx.receive_memory.is_over_ration(|| H::backlog(socket)) {
            return Arrival::Bounced(Bounce::Full);
        }
        let place = FlowSeq { flow, sequence };
        let arrival = match cx.host.deliver(route, [tos, ttl], place, link, payload) {
            Delivery::Accepted { stalled } => Arrival::Delivered { stalled },
            Delivery::Duplicate => {
                cx.host.count(Metric::Duplicates, 1);
                Arrival::Absorbed
            }
            Delivery::Dropped(reason) => {
                cx.report_loss(self.addrs, 1, reason);
                Arrival::Absorbed
            }
            Delivery::Full => return Arrival::Bounced(Bounce::Full),
            Delivery::Moved => return Arrival::Bounced(Bounce::Moved),
        };
        self.delivered = sequence;
        arrival
    }
}
