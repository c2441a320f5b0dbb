//! The inbox against a plain queue, and under real threads.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use keelgram_proto::{Kind, MAX_MESSAGE_BYTES};

use crate::layout::QUOTA_DATAGRAMS;
use crate::prefetch::entry_at;
use crate::{Flags, Inbox, Level, Record, Rejected, Share, Writer};

/// Two mappings of one inbox, as a holder and a sender have them.
fn pair(kind: Kind, quota_bytes: usize) -> (Inbox, Inbox) {
    let (holder, file) = Inbox::create(kind).unwrap();
    holder.set_quota(quota_bytes);
    let sender = Inbox::open(file.as_fd(), holder.doorbell_fd()).unwrap();
    (holder, sender)
}

fn push(inbox: &Inbox, payload: &[u8]) -> Result<(), Rejected> {
    let (first, second) = payload.split_at(payload.len() / 3);
    inbox.push(&Record::default(), &[IoSlice::new(first), IoSlice::new(second)], payload.len())
}

fn pop(inbox: &Inbox) -> Option<Vec<u8>> {
    loop {
        let slot = inbox.queue().front()?;
        let mut payload = Vec::new();
        if inbox.record(slot).is_ok() {
            payload.resize(slot.bytes, 0);
            inbox.copy_payload(slot, &mut [IoSliceMut::new(&mut payload)]);
        }
        if inbox.queue().take(slot) {
            inbox.make_room();
            return Some(payload);
        }
    }
}

#[test]
fn behaves_as_a_plain_queue() {
    for (seed, kind, largest) in [(1, Kind::Udp, 65_527), (2, Kind::Rds, MAX_MESSAGE_BYTES)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let (holder, sender) = pair(kind, 4 << 20);
        let mut model = VecDeque::new();
        for number in 0..150_000_u32 {
            let is_filling = number / 10_000 % 2 == 0;
            if random.u8(..4) < if is_filling { 3 } else { 1 } && sender.stalled_since().is_none() {
                let most = if random.u8(..) == 0 { largest } else { 200 };
                let mut payload = vec![0; random.usize(..=most)];
                random.fill(&mut payload);
                sender.expect_more(random.bool(), payload.len());
                assert_eq!(push(&sender, &payload), Ok(()), "room runs out only above the quota");
                model.push_back(payload);
            } else {
                assert_eq!(pop(&holder), model.pop_front());
            }
            assert_eq!(holder.queue().depth().datagrams, model.len());
        }
        assert_eq!(holder.queue().depth().bytes, model.iter().map(Vec::len).sum());
    }
}

/// Takes one datagram from a stalled inbox, this long after its clock was last set.
fn take_after(inbox: &Inbox, pause: Duration) {
    assert!(inbox.queue().take(inbox.queue().front().unwrap()));
    if let Some(since) = inbox.stalled_since() {
        inbox.note_progress(since, since.after(pause));
    }
}

#[test]
fn stalls_above_the_quota_until_a_quick_reader_has_taken_half() {
    let (holder, sender) = pair(Kind::Udp, 1000);
    for queued in 1..=11 {
        push(&sender, &[0; 100]).unwrap();
        assert_eq!(sender.stalled_since().is_some(), queued == 11);
    }
    for left in (0..11).rev() {
        take_after(&holder, Duration::ZERO);
        assert_eq!(sender.stalled_since().is_some(), left >= 5);
    }
}

#[test]
fn a_slow_reader_restarts_the_clock_and_ends_a_udp_stall_as_room_appears() {
    for (kind, last_stalled) in [(Kind::Udp, 11), (Kind::Rds, 5)] {
        let (holder, sender) = pair(kind, 1000);
        (0..14).for_each(|_| push(&sender, &[0; 100]).unwrap());
        for left in (0..14).rev() {
            let (before, pause) = (sender.stalled_since(), Duration::from_secs(1));
            take_after(&holder, pause);
            let expected = before.filter(|_| left >= last_stalled).map(|it| it.after(pause));
            assert_eq!(sender.stalled_since(), expected, "{kind:?} with {left} left");
        }
    }
}

#[test]
fn a_share_is_small_and_returns_once_it_has_been_read() {
    let (holder, sender) = pair(Kind::Udp, 1000);
    (0..11).for_each(|_| push(&sender, &[0; 100]).unwrap());
    let mut share = Share::default();
    while share.has_room(&sender) {
        share.charge(&sender, 0);
        push(&sender, &[]).unwrap();
    }
    assert_eq!(holder.queue().depth().datagrams, 11 + 16);
    for taken in 1..=12 {
        pop(&holder).unwrap();
        assert_eq!(share.has_room(&sender), taken == 12);
    }
}

#[test]
fn an_overdraft_is_spent_before_the_memory_is() {
    for bytes in [0, 100, 1400, 9000, 52_400, 65_527] {
        let (_holder, sender) = pair(Kind::Udp, 1 << 20);
        while sender.level() != Level::Spent {
            assert_eq!(push(&sender, &vec![0; bytes]), Ok(()), "with {bytes} bytes");
        }
    }
}

#[test]
fn empty_datagrams_stall_too_and_never_overrun_the_ring() {
    let (holder, sender) = pair(Kind::Udp, 1000);
    let push_while = |goes_on: &dyn Fn() -> bool| {
        (0..).take_while(|_| goes_on() && push(&sender, &[]).is_ok()).count()
    };
    let before_stall = push_while(&|| sender.stalled_since().is_none());
    assert_eq!(before_stall, QUOTA_DATAGRAMS + 1);
    let accepted = before_stall + push_while(&|| true);
    assert_eq!(push(&sender, &[]), Err(Rejected::Full));
    assert_eq!(std::iter::from_fn(|| pop(&holder)).count(), accepted);
}

#[test]
fn every_sleeping_sender_gets_its_turn() {
    let (holder, sender) = pair(Kind::Udp, 1000);
    (0..11).for_each(|_| push(&sender, &[0; 100]).unwrap());
    let (started, limit) = (Instant::now(), Duration::from_secs(30));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                sender.await_relief(limit);
                push(&sender, b"turn").unwrap();
            });
        }
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(
            std::iter::repeat_with(|| pop(&holder))
                .take_while(|_| started.elapsed() < limit)
                .flatten()
                .take(15)
                .last()
                .unwrap(),
            b"turn"
        );
    });
    assert!(started.elapsed() < limit, "a sender was never woken");
}

#[test]
fn chunks_locked_by_dead_writers_come_back() {
    const NO_SUCH_PROCESS: u32 = i32::MAX as u32;
    let (holder, sender) = pair(Kind::Udp, 1000);
    push(&sender, b"before").unwrap();
    sender.chunk_states().iter().for_each(|chunk| chunk.writer.store(NO_SUCH_PROCESS, Relaxed));
    assert_eq!(pop(&holder).unwrap(), b"before");
    push(&sender, b"after").unwrap();
    assert_eq!(pop(&holder).unwrap(), b"after");
}

#[test]
fn a_damaged_entry_is_reported() {
    let (holder, sender) = pair(Kind::Udp, 1000);
    holder.queue().entries[0].store(7 << 48, Relaxed);
    assert_eq!(push(&sender, b"a"), Err(Rejected::Corrupt));
}

#[test]
fn a_wiped_inbox_is_as_new() {
    let (holder, _) = pair(Kind::Udp, 1000);
    (0..5).for_each(|_| push(&holder, b"old").unwrap());
    pop(&holder).unwrap();
    assert!(holder.wipe() && !holder.is_intact());
    holder.format();
    push(&holder, b"new").unwrap();
    assert_eq!((pop(&holder).unwrap(), pop(&holder)), (b"new".into(), None));
}

#[test]
fn racing_writers_and_readers_lose_and_damage_nothing() {
    const EACH: u32 = 30_000;
    let message = |writer: u32, number: u32| {
        (writer << 24 | number).to_ne_bytes().repeat(1 + number as usize % 300)
    };
    let (holder, sender) = pair(Kind::Udp, 64 << 10);
    let read_until_marker = || {
        let mut seen = Vec::new();
        loop {
            match pop(&holder) {
                Some(payload) if payload.is_empty() => return seen,
                Some(payload) => {
                    let name = u32::from_ne_bytes(*payload.first_chunk().unwrap());
                    assert!(payload == message(name >> 24, name & 0xff_ffff));
                    seen.push(name);
                }
                None => std::thread::yield_now(),
            }
        }
    };
    let write = |writer| {
        for number in 0..EACH {
            while sender.confirm_stall().is_some() {
                std::thread::yield_now();
            }
            push(&sender, &message(writer, number)).unwrap();
        }
    };
    let shares = std::thread::scope(|scope| {
        let readers = [(); 2].map(|()| scope.spawn(read_until_marker));
        let writers = [0, 1, 2].map(|writer| scope.spawn(move || write(writer)));
        let results = writers.map(|writer| writer.join());
        readers.iter().for_each(|_| push(&sender, &[]).unwrap());
        assert!(results.iter().all(Result::is_ok));
        readers.map(|reader| reader.join().unwrap())
    });
    for (share, writer) in shares.iter().flat_map(|share| (0..3).map(move |it| (share, it))) {
        assert!(share.iter().filter(|&name| name >> 24 == writer).is_sorted());
    }
    let mut all = shares.concat();
    all.sort_unstable();
    let sent = (0..3).flat_map(|writer| (0..EACH).map(move |number| writer << 24 | number));
    assert!(all.into_iter().eq(sent));
}

/// A sender that goes the short way whenever it can. Returns whether it did.
fn write_or_push(writer: &mut Writer, payload: &[u8]) -> bool {
    let is_written = writer.write(payload);
    if !is_written {
        push(writer.inbox(), payload).unwrap();
        writer.renew();
    }
    is_written
}

fn pair_with_writer(quota_bytes: usize) -> (Inbox, Writer) {
    let (holder, sender) = pair(Kind::Udp, quota_bytes);
    holder.set_reader_seen(true);
    let epoch = holder.epoch();
    (holder, Writer::new(Arc::new(sender), Record::default(), epoch))
}

#[test]
fn a_writer_leaves_an_inbox_as_pushes_would() {
    let mut random = fastrand::Rng::with_seed(7);
    let (holder, mut writer) = pair_with_writer(40_000);
    let (twin, twins_sender) = pair(Kind::Udp, 40_000);
    let (mut written, mut stalls) = (0, 0);
    for _ in 0..2000 {
        for _ in 0..random.usize(..200) {
            if twin.stalled_since().is_some() {
                stalls += 1;
                break;
            }
            let payload = vec![random.u8(..); random.usize(..600)];
            push(&twins_sender, &payload).unwrap();
            // Another process uses the same chunks.
            if random.u8(..10) == 0 {
                push(&holder, &payload).unwrap();
            } else {
                written += usize::from(write_or_push(&mut writer, &payload));
            }
            assert_eq!(holder.stalled_since().is_some(), twin.stalled_since().is_some());
        }
        while let Some(expected) = pop(&twin) {
            assert_eq!(pop(&holder), Some(expected));
        }
        assert_eq!((pop(&holder), holder.high_water_bytes()), (None, twin.high_water_bytes()));
    }
    assert!(written > 65_536 && stalls > 100, "{written} written, {stalls} stalls");
}

#[test]
fn the_ring_has_memory_as_far_as_a_reader_looks_ahead() {
    let (holder, mut writer) = pair_with_writer(1 << 20);
    for number in 0..5000_u64 {
        write_or_push(&mut writer, &vec![0; number as usize % 7 * 50]);
        assert!(writer.inbox().backing.covers(entry_at(number + 32)), "after {number}");
        pop(&holder).unwrap();
    }
}

#[test]
fn a_writer_notifies_a_sleeper_and_stops_at_any_change() {
    let changes: [fn(&Inbox); 3] = [
        |inbox| inbox.invalidate_routes(),
        |inbox| inbox.set(Flags::STAMP, true),
        |inbox| _ = inbox.set_quota(1),
    ];
    for change in changes {
        let (holder, mut writer) = pair_with_writer(1 << 20);
        assert!(!write_or_push(&mut writer, b"first"));
        holder.doorbell().arm();
        assert!(writer.write(b"second") && !holder.doorbell().is_armed());
        change(&holder);
        assert!(!writer.write(b"third"));
        assert_eq!(holder.queue().depth().datagrams, 2);
    }
}
