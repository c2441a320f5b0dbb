//! Where everything lies in an inbox's file. Version 1.
//!
//! ```text
//! | header | chunk states | entries | flows | chunks of records |
//! ```
//!
//! The file is sparse: only pages that have been used take memory. Fields are grouped in cache
//! lines by who writes them.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, AtomicU64};

use keelgram_proto::{Kind, MAX_MESSAGE_BYTES};
use keelgram_sys::memory::Atomics;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::kernel_queue::KernelQueueState;
use crate::{RecordFlags, SocketState};

pub const FILE_NAME: &CStr = c"keelgram-inbox";
/// Records start on cache lines.
pub const PLACE_BYTES: usize = 64;
pub const CHUNK_STATES_AT: usize = 1024;
pub const MAX_CHUNKS: usize = 128;
pub const ENTRIES_AT: usize = CHUNK_STATES_AT + MAX_CHUNKS * size_of::<ChunkState>();
pub const ENTRIES: usize = 1 << 16;
pub const FLOWS_AT: usize = ENTRIES_AT + ENTRIES * size_of::<AtomicU64>();
pub const FLOWS: usize = 8192;
pub const RECORDS_AT: usize = (FLOWS_AT + FLOWS * size_of::<Flow>()).next_multiple_of(4096);
/// The count above which a port stalls however small its datagrams are.
pub const QUOTA_DATAGRAMS: usize = ENTRIES / 2;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub kind: Kind,
    pub format: u64,
    pub chunks: usize,
    pub chunk_bytes: usize,
    /// The highest stall mark. The chunks hold about four times as much, for what is under way.
    pub max_quota_bytes: usize,
}

impl Shape {
    pub const fn of(kind: Kind) -> Self {
        match kind {
            Kind::Udp => Self {
                kind,
                format: u64::from_le_bytes(*b"KGudp\0\0\x01"),
                chunks: MAX_CHUNKS,
                chunk_bytes: 256 << 10,
                max_quota_bytes: 8 << 20,
            },
            Kind::Rds => Self {
                kind,
                format: u64::from_le_bytes(*b"KGrds\0\0\x01"),
                chunks: 63,
                chunk_bytes: MAX_MESSAGE_BYTES + 4096,
                max_quota_bytes: 16 << 20,
            },
        }
    }

    pub const fn file_bytes(&self) -> usize {
        RECORDS_AT + self.chunks * self.chunk_bytes
    }
}

const _: () = {
    assert!(size_of::<Header>() <= CHUNK_STATES_AT);
    assert!(std::mem::offset_of!(Header, socket) == 384);
    assert!(size_of::<Record>() == PLACE_BYTES);
    let rds = Shape::of(Kind::Rds);
    assert!(rds.chunks * rds.chunk_bytes <= super::queue::PLACES * PLACE_BYTES);
};

#[derive(FromBytes)]
#[repr(C)]
pub struct Header {
    pub control: Control,
    pub writers: Writers,
    pub readers: Readers,
    pub socket: SocketState,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for Header {}

/// Read for every datagram, written rarely.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct Control {
    pub format: AtomicU64,
    pub doorbell: AtomicU64,
    /// The tick at which the port stalled or, if later, its reader last took a datagram. Else 0.
    pub stalled_since: AtomicU64,
    pub quota_bytes: AtomicU64,
    pub pid_namespace: AtomicU64,
    /// Changes whenever the kernel might start to deliver elsewhere.
    pub epoch: AtomicU32,
    pub flags: AtomicU32,
    /// Counts the ends of stalls, for senders to sleep on.
    pub reliefs: AtomicU32,
    /// Not 0 if a sender may be asleep on `reliefs`.
    pub has_sleepers: AtomicU32,
    /// Until this tick a holder is exiting, and no route may be kept.
    pub in_doubt_until: AtomicU64,
    /// The tick of the first datagram since a hook last read the socket, or 0.
    pub unread_since: AtomicU64,
    pub cookie: AtomicU64,
    pub inode: AtomicU64,
    /// Taken off `QUOTA_DATAGRAMS` while the socket serves several peers.
    pub withheld_datagrams: AtomicU64,
    /// The tick at which that ends, unless it is renewed.
    pub withheld_until: AtomicU64,
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct Writers {
    pub tail_hint: AtomicU64,
    /// Routed datagrams that the socket has lost.
    pub drops: AtomicU32,
    /// What the kernel last said of its own queue's.
    pub kernel_drops: AtomicU32,
    pub high_water_bytes: AtomicU64,
    /// When `Flags::CAPTURED` lapses, in nanoseconds since 1970.
    pub captured_until: AtomicU64,
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct Readers {
    pub head: AtomicU64,
    /// The turn of the holder that is answering the door, or 0.
    pub answering_since: AtomicU64,
    /// What has come through the door during the present stall.
    pub door_bytes: AtomicU64,
    /// Which of the two queues the last peek showed.
    pub peeked: AtomicU32,
    /// The kernel's queue is read only once the head has reached this position.
    pub kernel_fence: AtomicU64,
    pub kernel_queue: KernelQueueState,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct ChunkState {
    /// The process that is writing, or 0.
    pub writer: AtomicU32,
    pub used_bytes: AtomicU32,
    /// The chunk is free once the head reaches this position.
    pub needed_until: AtomicU64,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for ChunkState {}

/// The last datagram accepted from one remote flow.
#[derive(FromBytes)]
#[repr(C)]
pub struct Flow {
    pub id: AtomicU64,
    pub sequence: AtomicU64,
    pub intent: AtomicU64,
    pub used_at: AtomicU64,
}

// SAFETY: its fields are atomics.
unsafe impl Atomics for Flow {}

/// What precedes each payload, in an inbox and at the door.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Record {
    /// IPv4 is mapped.
    pub source_ip: [u8; 16],
    pub destination_ip: [u8; 16],
    /// Nanoseconds since 1970, or 0 if the socket did not ask.
    pub arrived_at: u64,
    pub interface: u32,
    pub source_port: u16,
    pub destination_port: u16,
    /// The size of the datagrams that `UDP_GRO` finds joined here, or 0.
    pub segment_bytes: u16,
    pub tos: u8,
    pub ttl: u8,
    pub flags: RecordFlags,
    pub reserved: [u8; 3],
    /// In an inbox, what `SO_RXQ_OVFL` reports. At the door, what the sender has dropped since its
    /// last datagram.
    pub drops: u32,
    /// How much of an absorbed record's content is control messages, which follow the payload.
    pub control_bytes: u16,
    pub spare: [u8; 2],
}
