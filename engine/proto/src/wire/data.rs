//! The packets of a data channel. Each side numbers them from 1 by counting.

use super::{Encoded, Field, FlowAddrs, record, tagged};

/// Room for the longest header that precedes a payload.
pub const HEADER_BYTES: usize = 32;

record! {
    /// The header of a datagram, or of a piece of one. The payload follows it.
    #[derive(Copy)]
    Segment {
        wants_ack: bool,
        tos: u8,
        ttl: u8,
        /// Of the whole datagram. A flow's pieces come in order, so they need no offset.
        length: u32,
        flow: u64,
        sequence: u64,
        /// Data packets dealt with in the other direction.
        acknowledged: u64,
    }
}

impl Segment {
    /// The same as `Data::encode`, in a few stores.
    #[inline(always)]
    pub fn header(self) -> Encoded<HEADER_BYTES> {
        Data::Segment { segment: self }.encode_within()
    }
}

impl Data {
    #[inline]
    pub fn is_early_open(packet: &[u8]) -> bool {
        packet.first() == Some(&4)
    }
}

tagged! {
    Data {
        1 => Segment { segment: Segment },
        /// Precedes a flow's segments on each connection, and again after a bounce.
        2 => Open { flow: u64, addrs: FlowAddrs, inbox: u64, flow_token: u64 },
        /// The flow is over. A datagram sent only in part is dropped.
        3 => Retire { flow: u64 },
        /// An `Open` whose proof travels beside it.
        4 => EarlyOpen { flow: u64, addrs: FlowAddrs, inbox: u64 },
    }
}
