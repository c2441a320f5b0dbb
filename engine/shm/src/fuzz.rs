//! Uses an inbox while a sender scribbles on it. Nothing may panic, hang or leave the mapping.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsFd;

use keelgram_proto::{FlowSeq, Kind};
use keelgram_sys::clock::Tick;
use rustix::mm::MapFlags;
use zerocopy::FromBytes;

use crate::layout::{CHUNK_STATES_AT, ENTRIES, ENTRIES_AT, FLOWS_AT, RECORDS_AT};
use crate::{Inbox, Record, Store};

#[derive(FromBytes)]
#[repr(C, packed)]
struct Step {
    action: u8,
    place: u16,
    value: u64,
}

static PAYLOAD: [u8; u16::MAX as usize] = [0; u16::MAX as usize];

pub fn shared_memory(bytes: &[u8]) {
    let Some((&first, mut rest)) = bytes.split_first() else { return };
    let kind = if first % 2 == 0 { Kind::Udp } else { Kind::Rds };
    let (inbox, file) = Inbox::create(kind).expect("an inbox");
    inbox.set_quota(usize::from(first) << 10);
    while let Ok((Step { action, place, value }, after)) = Step::read_from_prefix(rest) {
        rest = after;
        let regions = [0, CHUNK_STATES_AT, ENTRIES_AT, FLOWS_AT, RECORDS_AT];
        let scribble = |at: usize| inbox.memory.write(at, &value.to_ne_bytes());
        let payload = &PAYLOAD[..usize::from(place)];
        let (record, mark) = (Record::default(), FlowSeq { flow: place.into(), sequence: value });
        match usize::from(action % 12) {
            region @ 0..5 => scribble(regions[region] + usize::from(place % 128) * 8),
            5 => scribble(usize::from(place) * 8),
            6 | 7 => _ = inbox.push(&record, &[IoSlice::new(payload)], payload.len()),
            8 => _ = inbox.push_once(mark, Tick::now(), &record, payload),
            9 | 10 => read(&inbox, usize::from(place)),
            _ => Store::open(file.as_fd(), MapFlags::PRIVATE).iter().for_each(observe),
        }
    }
    observe(&inbox);
}

fn read(inbox: &Inbox, room: usize) {
    let Some(slot) = inbox.queue().front() else { return };
    if let Ok(record) = inbox.record(slot) {
        _ = (record.source(), record.destination());
        let copied = inbox.copy_payload(slot, &mut [IoSliceMut::new(&mut vec![0; room])]);
        assert_eq!(copied, room.min(slot.bytes));
    }
    assert!(inbox.queue().take(slot));
    inbox.make_room();
}

/// What senders and `keelgram stat` ask.
fn observe(store: &Store) {
    assert!(store.unread().count() <= ENTRIES);
    _ = (store.names(), store.confirm_stall(), store.has_room_for_door(false));
    _ = (store.is_reader_unseen(Tick::now()), store.is_in_doubt(Tick::now()));
}

#[test]
fn random_scribbles_are_survived() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let mut bytes = [0; 200];
        random.fill(&mut bytes);
        shared_memory(&bytes);
    }
}
