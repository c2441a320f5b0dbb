use std::panic::catch_unwind;
use std::time::Duration;

use super::network::{Packet, channel};
use super::scenario::run;
use super::world::{FEED, STALL_TIMEOUT, World};
use crate::group::wire::{DATA_HEADER_BYTES, Message, Piece};
use crate::group::{GroupMetric, LEASE};
use crate::reason::Loss;

const GAP: Duration = Duration::from_micros(20);

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// A feed that is under way to one member in each of these hosts' engines.
fn feed_to(hosts: &[u8], fabric_loss: Option<f32>, never_waits: bool) -> World {
    let mut world = World::new(1, hosts);
    (1..=hosts.len()).for_each(|engine| world.add_socket(vec![engine], true));
    world.network().fabric_loss = fabric_loss;
    world.sender().open(FEED, channel(), never_waits);
    world.send(10, 8, Duration::from_millis(5));
    world
}

fn total(world: &World, wanted: GroupMetric) -> u64 {
    world.network().total(|_, metric| metric == wanted)
}

fn missed(world: &mut World) -> Vec<u64> {
    world.run_for(Duration::from_secs(1));
    let lack = |last: Option<u64>| world.sent - last.map_or(0, |it| it + 1);
    world.network().sockets.iter().map(|it| it.missed + lack(it.last_number)).collect()
}

#[test]
fn group_seeds_keep_every_promise() {
    let first = variable("SIMULATOR_FIRST_SEED", 0);
    let seeds = first..first + variable("SIMULATOR_SEEDS", 500);
    let fails = |seed: &u64| catch_unwind(|| run(*seed, |_| true)).is_err();
    let failures: Vec<u64> = seeds.filter(fails).take(10).collect();
    assert!(failures.is_empty(), "replay with SIMULATOR_FIRST_SEED set to one of {failures:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(7, |_| true), run(7, |_| true));
    assert_ne!(run(7, |_| true), run(8, |_| true));
}

#[test]
fn broken_repair_is_caught() {
    let drop_requests = |packet: &mut Packet| match packet {
        Packet::Message(_, _, bytes) => {
            !matches!(Message::from_bytes(bytes), Some((Message::Missing { .. }, _)))
        }
        _ => true,
    };
    assert!((0..100).any(|seed| catch_unwind(|| run(seed, drop_requests)).is_err()));
}

#[test]
fn noise_harms_no_engine() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut byte = || if random.u8(..4) == 0 { random.u8(..) } else { 0 };
        super::fuzz(&std::iter::repeat_with(&mut byte).take(2000).collect::<Vec<_>>());
    }
}

#[test]
fn a_piece_has_the_header_that_the_manual_draws() {
    let piece = Piece { feed: 1, sequence: 2, tos_and_ttl: [3, 4], length: 5, offset: 6 };
    let bytes = Message::Data { piece }.to_bytes();
    assert_eq!(*bytes, *b"KGRP\x01\x0b\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\x03\x04\0\x05\0\x06");
    assert_eq!(bytes.len(), DATA_HEADER_BYTES);
}

#[test]
fn an_engine_gets_one_copy_for_all_its_members() {
    let mut world = World::new(1, &[1]);
    (0..3).for_each(|_| world.add_socket(vec![1], true));
    world.sender().open(FEED, channel(), false);
    world.send(1000, 100, GAP);
    assert_eq!(missed(&mut world), [0; 3]);
    assert_eq!([GroupMetric::Copies, GroupMetric::Repairs].map(|it| total(&world, it)), [1000, 0]);
}

#[test]
fn a_fabric_carries_a_feed_once_and_its_failure_loses_nothing() {
    for (loss, most_unicasts) in [(0.0, 30), (0.02, 300), (1.0, 6100)] {
        let mut world = feed_to(&[1, 2, 3], Some(loss), false);
        world.send(2000, 100, GAP);
        assert_eq!(missed(&mut world), [0; 3]);
        let unicasts = total(&world, GroupMetric::Copies) + total(&world, GroupMetric::Repairs);
        assert!(unicasts <= most_unicasts, "{unicasts} at a loss of {loss}");
    }
}

#[test]
fn a_stopped_member_holds_the_feed_up_once_and_its_losses_are_counted() {
    let mut world = feed_to(&[1, 2], None, false);
    world.network().cut_host = Some(1);
    let waited = world.send(2000, 9000, GAP);
    assert!((STALL_TIMEOUT..STALL_TIMEOUT * 5 / 4).contains(&waited), "{waited:?}");
    world.network().cut_host = None;
    let lost = missed(&mut world);
    assert!(lost[0] > 0 && lost[1] == 0, "{lost:?}");
    assert_eq!(total(&world, GroupMetric::Lost(Loss::StallTimeout)), lost[0]);
    assert_eq!(total(&world, GroupMetric::LeftBehind), 1);
}

#[test]
fn what_a_dead_member_lacked_is_counted() {
    let mut world = feed_to(&[1], None, false);
    world.run_for(Duration::from_millis(100));
    world.engines[1] = None;
    world.send(7, 8, GAP);
    world.run_for(LEASE * 2);
    assert_eq!(total(&world, GroupMetric::Lost(Loss::PeerDied)), 7);
}

#[test]
fn no_member_slows_a_feed_that_never_waits() {
    let mut world = feed_to(&[1, 2], None, true);
    world.set_stopped(1, true);
    assert_eq!(world.send(2000, 9000, GAP), Duration::ZERO);
    assert_eq!(missed(&mut world)[1], 0);
}
