//! The sets of bits in an inbox. Their values are part of its format.

use bitflags::bitflags;
use zerocopy::{FromBytes, Immutable, IntoBytes};

bitflags! {
    /// What holders ask of writers.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// Someone relies on the doorbell to be readable exactly while datagrams are queued.
        const NOTIFY_ALWAYS = 1;
        /// Note the time of arrival.
        const STAMP = 2;
        /// Keep a segmented send in one piece.
        const COALESCE = 4;
        /// A hook has read the socket.
        const READER_SEEN = 8;
        /// Use kernel UDP from now on.
        const KERNEL_ONLY = 16;
        /// The socket has asked for packet info.
        const LOCATE = 32;
        /// The socket sent before it had read anything, as a client does.
        const ASKS = 1 << 8;
        /// It read first, as a server does.
        const ANSWERS = 1 << 9;
        /// It has sent to more than one destination.
        const SEVERAL_PEERS = 1 << 10;
        /// Until the stall ends, drop what has no room: the only reader is itself waiting to send.
        const SHEDS = 1 << 11;
        /// Drop rather than wait. A holder has the port in `KEELGRAM_NO_WAIT_PORTS`.
        const NO_WAIT = 1 << 12;
        /// Note in each record how many datagrams have been lost.
        const COUNT_DROPS = 1 << 13;
        /// More than one process has held the socket.
        const SHARED = 1 << 14;
        /// Note the time of arrival, for a capture.
        const CAPTURED = 1 << 16;
        /// A holder moves datagrams from the kernel socket to here.
        const ABSORBS = 1 << 20;
    }
}

bitflags! {
    /// The control messages that the program has asked to receive.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Reports: u64 {
        const TIMESTAMP = 1 << 0;
        const TIMESTAMP_NEW = 1 << 1;
        const TIMESTAMP_NS = 1 << 2;
        const TIMESTAMP_NS_NEW = 1 << 3;
        const TIMESTAMPING = 1 << 4;
        const GRO = 1 << 5;
        const PACKET_INFO = 1 << 6;
        const TTL = 1 << 7;
        const TOS = 1 << 8;
        const ORIGINAL_DESTINATION = 1 << 9;
        const PACKET_INFO6 = 1 << 10;
        const HOP_LIMIT = 1 << 11;
        const TRAFFIC_CLASS = 1 << 12;
        const OLD_PACKET_INFO6 = 1 << 13;
        const OLD_HOP_LIMIT = 1 << 14;
        const ORIGINAL_DESTINATION6 = 1 << 15;
        const DROPS = 1 << 16;
        const TIMESTAMPING_NEW = 1 << 17;
    }
}

impl Flags {
    pub(crate) const STAMPS: Self = Self::STAMP.union(Self::CAPTURED);
    /// Those that have a writer add something to each record.
    pub(crate) const ANNOTATIONS: Self = Self::STAMPS.union(Self::LOCATE).union(Self::COUNT_DROPS);
}

impl Reports {
    /// The reports of a datagram's time.
    pub const TIMESTAMPS: Self = Self::TIMESTAMP
        .union(Self::TIMESTAMP_NEW)
        .union(Self::TIMESTAMP_NS)
        .union(Self::TIMESTAMP_NS_NEW)
        .union(Self::TIMESTAMPING);
    /// With any of these, Linux does not keep the time for `SIOCGSTAMP`.
    pub const INSTEAD_OF_STAMP: Self = Self::TIMESTAMPS.union(Self::DROPS);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct RecordFlags(u8);

bitflags! {
    impl RecordFlags: u8 {
        /// The sender's previous datagram went through the kernel, and must be read first.
        const AFTER_KERNEL = 1;
        /// Counted when it arrived over a link.
        const REMOTE = 2;
        /// The socket had asked for packet info when it arrived.
        const LOCATED = 4;
        /// It was sent to a multicast or broadcast address.
        const GROUP = 8;
        /// It was moved here from the kernel socket.
        const ABSORBED = 128;
    }
}
