//! Describes a socket's datagrams to the [`tap`].

use std::io::{IoSlice, IoSliceMut};

use keelgram_ops::stats::tap;
use keelgram_ops::stats::tap::{Direction, Sighting};
use keelgram_proto::Envelope;
use keelgram_shm::{Record, Slot, Store};
use keelgram_sys::clock;

/// The time, while a capture runs. Ask before passing a datagram on, or its answer may seem older.
#[inline(always)]
pub(crate) fn time() -> Option<u64> {
    tap::is_on().then(clock::wall_time)
}

#[cold]
pub(crate) fn sent(envelope: Envelope, parts: &[IoSlice<'_>], segment_bytes: u16, time: u64) {
    let bytes = parts.iter().map(|part| part.len()).sum();
    let seen = Sighting { envelope, direction: Direction::Sent, time, bytes, segment_bytes };
    tap::copy(&seen, parts.iter().map(|part| &**part));
}

#[cold]
pub(crate) fn came_by_link(envelope: Envelope, payload: &[u8], time: u64) {
    let (direction, bytes) = (Direction::Received, payload.len());
    let seen = Sighting { envelope, direction, time, bytes, segment_bytes: 0 };
    tap::copy(&seen, [payload].into_iter());
}

/// While a capture runs, all of a payload that the program reads only in part. Once the slot has
/// been taken it may be overwritten.
#[cold]
pub(crate) fn whole_payload(inbox: &Store, slot: Slot) -> Option<Vec<u8>> {
    tap::is_on().then(|| {
        let mut payload = vec![0; slot.bytes];
        inbox.copy_payload(slot, &mut [IoSliceMut::new(&mut payload)]);
        payload
    })
}

#[cold]
pub(crate) fn read(
    inbox: &Store,
    record: &Record,
    bytes: usize,
    parts: &[IoSliceMut<'_>],
    whole: Option<&[u8]>,
) {
    let Record { tos, ttl, segment_bytes, arrived_at, .. } = *record;
    let (source, destination) = (record.source(), record.destination());
    let envelope = Envelope { kind: inbox.kind(), source, destination, tos, ttl };
    let time = if arrived_at == 0 { clock::wall_time() } else { arrived_at };
    let seen = Sighting { envelope, direction: Direction::Received, time, bytes, segment_bytes };
    match whole {
        Some(whole) => tap::copy(&seen, [whole].into_iter()),
        None => tap::copy(&seen, parts.iter().map(|part| &**part)),
    }
}
