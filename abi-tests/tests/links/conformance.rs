//! What every link must do.

use std::fs;
use std::io::IoSlice;
use std::time::{Duration, Instant};

use keelgram_net::link::{ChannelId, Ending, Event, GREETING_BYTES};

use crate::lab::Site;
use crate::side::{Pair, Side};
use crate::{Case, cases};

pub const CASES: &[Case<Site>] = cases![
    greetings_cross_in_both_directions,
    a_rejection_carries_its_greeting,
    a_closed_port_has_no_listener,
    an_abandoned_request_ends_on_both_sides,
    packets_of_every_size_arrive_whole_and_in_order,
    the_last_acknowledgement_arrives,
    an_acknowledgement_keeps_until_it_is_heeded,
    what_was_flushed_arrives_before_the_close,
    a_stopped_peer_is_not_dead_and_loses_nothing,
    stopped_peers_leave_room_for_others,
    many_channels_share_a_link,
    a_warm_channel_allocates_nothing,
    a_withdrawn_rail_ends_its_channels_and_returns_on_its_port,
    a_dropped_link_ends_its_channels_and_keeps_no_descriptor,
];

/// A packet that depends on its number at every byte.
fn packet(number: usize, length: usize) -> Vec<u8> {
    let mut bytes = [number as u8, (number >> 8) as u8, length as u8].repeat(length / 3 + 1);
    bytes.truncate(length);
    bytes
}

/// Sends the largest packets until the channel has stayed full for a while. Says how many.
pub fn fill(side: &mut Side, channel: ChannelId) -> usize {
    let (length, mut sent) = (side.link.max_packet_bytes(), 0);
    while !side.log(channel).is_blocked {
        while side.offer(channel, &packet(sent, length)) {
            sent += 1;
            assert!(sent * length < 1 << 30, "the channel takes packets without limit");
        }
        assert_eq!(side.beat_for(channel, Duration::from_millis(100)), None);
    }
    sent
}

fn greetings_cross_in_both_directions(site: Site) {
    let mut pair = Pair::new(site);
    let (question, answer) = (packet(1, GREETING_BYTES), packet(2, GREETING_BYTES));
    let (near, far) = pair.request(&question);
    pair.accept(near, far, &answer);
    assert_eq!(pair.b.log(far).greeting, question);
    assert_eq!(pair.a.log(near).greeting, answer);
    pair.exchange(near, far);
}

fn a_rejection_carries_its_greeting(site: Site) {
    let mut pair = Pair::new(site);
    let (near, far) = pair.request(b"may I?");
    pair.b.link.reject(far, b"no");
    pair.until("the refusal arrives", |pair| pair.a.log(near).is_rejected);
    assert!(pair.a.log(near).greeting.starts_with(b"no\0"));
}

fn a_closed_port_has_no_listener(site: Site) {
    let Pair { mut a, b } = Pair::new(site);
    let vacant = b.listener();
    drop(b);
    let channel = a.link.connect(site.a, vacant, b"").unwrap();
    a.until("the channel ends", |a| a.log(channel).ending.is_some());
    assert_eq!(a.log(channel).ending, Some(Ending::NoListener));
}

fn an_abandoned_request_ends_on_both_sides(site: Site) {
    let mut pair = Pair::new(site);
    let (near, far) = pair.request(b"");
    pair.b.link.close(far);
    pair.until("the asker hears", |pair| pair.a.log(near).ending.is_some());

    let (near, far) = pair.request(b"");
    pair.a.link.close(near);
    pair.b.link.accept(far, b"");
    pair.until("the listener hears", |pair| pair.b.log(far).ending.is_some());
    assert!(!pair.a.log(near).is_established);
}

fn packets_of_every_size_arrive_whole_and_in_order(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    let most = pair.a.link.max_packet_bytes();
    let edges = (8..17).flat_map(|power| (1 << power) - 3..(1 << power) + 2);
    let lengths = (0..300).chain(edges).chain([most; 40]).chain([0, 1, most - 1]);
    let lengths: Vec<_> = lengths.map(|length| length.min(most)).collect();
    let (mut sent, mut received) = (0, 0);
    pair.until("all have arrived", |pair| {
        while sent < lengths.len() && pair.a.offer(near, &packet(sent, lengths[sent])) {
            sent += 1;
            if sent % 50 < 25 {
                pair.a.link.flush();
            }
        }
        pair.a.link.flush();
        for bytes in pair.b.log(far).packets.drain(..) {
            assert!(bytes == packet(received, lengths[received]), "packet {received} differs");
            received += 1;
        }
        received == lengths.len()
    });
}

fn the_last_acknowledgement_arrives(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    for value in (1..=500).chain([u64::MAX]) {
        for (side, channel) in [(&mut pair.a, near), (&mut pair.b, far)] {
            side.link.acknowledge(channel, value);
            side.link.flush();
        }
    }
    pair.spin_until("both have the last value", |pair| {
        pair.a.log(near).acknowledged == u64::MAX && pair.b.log(far).acknowledged == u64::MAX
    });
}

fn an_acknowledgement_keeps_until_it_is_heeded(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    pair.exchange(near, far);
    pair.b.link.poll_acks(far, false);
    pair.a.link.acknowledge(near, 7);
    pair.a.link.flush();
    pair.exchange(near, far);
    pair.b.link.poll_acks(far, true);
    pair.spin_until("it is reported", |pair| pair.b.log(far).acknowledged == 7);
}

fn what_was_flushed_arrives_before_the_close(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    pair.exchange(near, far);
    pair.a.link.acknowledge(near, 1);
    pair.a.send(near, b"goodbye");
    pair.a.link.acknowledge(near, 2);
    pair.a.link.flush();
    pair.a.link.close(near);
    pair.until("the peer hears", |pair| pair.b.log(far).ending.is_some());
    let log = pair.b.log(far);
    assert_eq!((log.ending, log.acknowledged), (Some(Ending::Closed), 2));
    assert_eq!(log.packets, [b"goodbye"]);
    assert_eq!(pair.a.log(near).ending, None);
}

fn a_stopped_peer_is_not_dead_and_loses_nothing(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    assert_eq!(pair.a.beat_for(near, Duration::from_millis(600)), None);
    let sent = fill(&mut pair.a, near);
    assert_eq!(pair.a.beat_for(near, Duration::from_secs(1)), None);
    pair.until("all have arrived", |pair| {
        pair.b.log(far).packets.len() == sent && !pair.a.log(near).is_blocked
    });
    let length = pair.a.link.max_packet_bytes();
    assert!(pair.b.log(far).packets.drain(..).eq((0..sent).map(|number| packet(number, length))));
}

fn stopped_peers_leave_room_for_others(site: Site) {
    let mut pair = Pair::new(site);
    let stuck: Vec<_> = (0..12).map(|_| pair.join().0).collect();
    let _stopped = std::mem::replace(&mut pair.b, Side::new(site.kind, site.b));
    let (near, far) = pair.join();
    for channel in stuck {
        fill(&mut pair.a, channel);
    }
    let (bytes, mut sent) = (packet(0, pair.a.link.max_packet_bytes()), 0);
    pair.until("the running peer has its packets", |pair| {
        while sent < 20 && pair.a.offer(near, &bytes) {
            sent += 1;
        }
        pair.a.link.flush();
        pair.b.log(far).packets.len() == 20
    });
}

fn many_channels_share_a_link(site: Site) {
    let mut pair = Pair::new(site);
    let channels: Vec<_> = (0..40).map(|_| pair.join()).collect();
    for (number, (near, _)) in channels.iter().enumerate() {
        pair.a.send(*near, &packet(number, 100));
    }
    for (number, (_, far)) in channels.iter().enumerate() {
        pair.until("each has its packet", |pair| !pair.b.log(*far).packets.is_empty());
        assert_eq!(pair.b.log(*far).packets, [packet(number, 100)]);
    }
}

fn a_warm_channel_allocates_nothing(site: Site) {
    let (mut pair, near, far) = Pair::joined(site);
    let bytes = packet(0, 10_000);
    let mut round = |number: u64| {
        let length = if number.is_multiple_of(2) { 64 } else { bytes.len() };
        pair.a.link.send(near, &[IoSlice::new(&bytes[..length])]).unwrap();
        pair.a.link.flush();
        let (start, mut has_arrived) = (Instant::now(), false);
        while !has_arrived {
            // The first long packet waits for the peer to make room.
            pair.a.link.poll(&mut |_| {});
            pair.b.link.poll(&mut |event| has_arrived |= matches!(event, Event::Packet { .. }));
            assert!(start.elapsed() < harness::PATIENCE, "packet {number} never arrived");
        }
        pair.b.link.acknowledge(far, number);
        pair.b.link.flush();
        pair.a.link.poll(&mut |_| {});
    };
    (1..50).for_each(&mut round);
    let counted = allocation_counter::measure(|| (50..550).for_each(&mut round));
    // A buffer may still grow, the first time that a packet arrives in two parts.
    assert!(counted.count_total <= 2, "{counted:?}");
}

fn a_withdrawn_rail_ends_its_channels_and_returns_on_its_port(site: Site) {
    let (mut pair, _, far) = Pair::joined(site);
    let (listener, changes) = (pair.b.listener(), pair.b.listener_changes);
    pair.b.link.set_rails(&[]);
    pair.until("the channel ends", |pair| pair.b.log(far).ending.is_some());
    assert_eq!(pair.b.log(far).ending, Some(Ending::PathFailed));
    assert_eq!((pair.b.link.listeners(), pair.b.listener_changes), (vec![], changes + 1));

    pair.b.link.set_rails(&[site.b]);
    assert_eq!(pair.b.link.listeners(), [listener]);
    let (near, far) = pair.join();
    pair.exchange(near, far);
}

fn a_dropped_link_ends_its_channels_and_keeps_no_descriptor(site: Site) {
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let run = || {
        let (Pair { a, mut b }, _, far) = Pair::joined(site);
        drop(a);
        b.until("the peer hears", |b| b.log(far).ending.is_some());
        assert_eq!(b.log(far).ending, Some(Ending::Closed));
    };
    run();
    let before = descriptors();
    run();
    assert_eq!(descriptors(), before);
}
