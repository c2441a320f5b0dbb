//! A ring spares another user's busy flow the door's system calls, and keeps the door's promises.
//!
//! The holder makes it for one vetted source, and the sender can only add datagrams from that source.
//! They outlive the sender and wait for a stopped holder, as in a connection.
//!
//! A ring that is not empty always has a caller at the door: whoever writes to an armed ring *knocks*,
//! with an empty connection, and only answering the door arms it again. So no wait needs to know of
//! rings. A reader that finds its inbox empty merely looks in them first, and leaves the knock alone.
//!
//! Either end may give a ring up at any time. The sender goes on through the door, and the holder
//! empties its rings before it admits anything from there, so order is kept.

mod inbound;
mod outbound;

use keelgram_shm::Record;
use keelgram_sys::clock;

pub(crate) use self::inbound::{InboundRings, InboundRingsState};
pub(crate) use self::outbound::OutboundRing;

/// For one socket. Each turn of a spin looks at all of them.
pub(crate) const MAX_RINGS: usize = 32;

/// The tag of a datagram's record, and the time that precedes its payload there.
fn encode(record: &Record) -> (u32, [u8; 8]) {
    let [low, high] = record.segment_bytes.to_le_bytes();
    (u32::from_le_bytes([record.tos, record.ttl, low, high]), clock::wall_time().to_le_bytes())
}

fn decode<'a>(flow: &Record, tag: u32, bytes: &'a [u8]) -> Option<(Record, &'a [u8])> {
    let ([tos, ttl, low, high], (time, payload)) = (tag.to_le_bytes(), bytes.split_first_chunk()?);
    let (segment_bytes, arrived_at) = (u16::from_le_bytes([low, high]), u64::from_le_bytes(*time));
    Some((Record { tos, ttl, segment_bytes, arrived_at, ..*flow }, payload))
}
